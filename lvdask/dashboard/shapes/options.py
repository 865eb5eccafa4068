"""Limits of the query options, shared by the shape explorer and its controls."""

SCOPES = ("all", "same", "other")
MAX_MATCHES = 23
"""With the query, this fills four rows of thumbnails."""
