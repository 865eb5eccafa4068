"""k-means clustering of latent vectors."""
