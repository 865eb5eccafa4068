"""Tracking particle features through time by mean shift on latent vectors."""
