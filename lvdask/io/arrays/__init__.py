"""Readers of array containers, which hold either particles or volumes."""
