"""Readers of volume formats."""
