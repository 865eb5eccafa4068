"""Encoders, which reduce the patch around a particle to a latent vector."""
