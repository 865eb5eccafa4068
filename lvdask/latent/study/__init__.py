"""The parameter study: clustering settings on which several methods agree."""
