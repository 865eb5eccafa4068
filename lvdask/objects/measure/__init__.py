"""Sizes, positions and statistics of labelled objects."""
