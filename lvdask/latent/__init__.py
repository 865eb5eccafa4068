"""Clustering and projection of latent vectors from any encoder."""
