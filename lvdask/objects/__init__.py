"""Connected objects: labelling, measuring and linking them."""
