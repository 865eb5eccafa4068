"""Errors, devices, sampling, buffers and the version."""
