"""Readers of particle formats."""
