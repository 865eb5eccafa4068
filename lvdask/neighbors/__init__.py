"""Neighbour search for particles: spatial tiles across chunks, and cell lists within them."""
