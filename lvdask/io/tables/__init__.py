"""Readers of text and Parquet tables."""
