"""Dask graphs: building, chunk sizes, halos, shuffles and scheduling."""
