"""The GeoConv encoder: directional sums, and a small network."""
