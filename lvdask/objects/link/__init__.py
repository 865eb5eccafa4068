"""Identifying the same object in different labellings."""
