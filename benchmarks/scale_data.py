"""Inputs larger than a worker's memory, written chunk by chunk."""

from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr


def write_particles(directory, particle_count, rows_per_file=1_000_000):
    """Write spatially unordered Parquet files: half clustered, half uniform, mean density 1."""
    side = round(particle_count ** (1 / 3))
    centres = np.random.default_rng(0).random((particle_count // 2000, 3), np.float32) * side
    Path(directory).mkdir()
    for k in range(particle_count // rows_per_file):
        rng = np.random.default_rng(k + 1)
        position = rng.random((rows_per_file, 3), np.float32) * side
        offsets = 2 * rng.standard_normal((rows_per_file // 2, 3), np.float32)
        position[::2] = (
            centres[rng.integers(len(centres), size=rows_per_file // 2)] + offsets
        ) % side
        table = pd.DataFrame(position, columns=list("xyz"))
        table["heat"] = rng.standard_normal(rows_per_file, np.float32) * np.tile(
            np.float32([3, 1]), rows_per_file // 2
        )
        table.attrs = {"box_min": [0] * 3, "box_max": [side] * 3, "periodic": [1] * 3}
        table.to_parquet(f"{directory}/part_{k}.parquet", use_dictionary=False)


def write_gyroid(path, depth, side=1280):
    """Write a float32 gyroid whose surface has the same area in every part of the volume."""
    z, y, x = (da.arange(n, chunks=256, dtype="f4") / 20 for n in (depth, side, side))
    z, y = z.rechunk(128)[:, None, None], y[:, None]
    values = np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x)
    field = xr.DataArray(values, dims=("z", "y", "x"), name="gyroid")
    field.to_zarr(path, zarr_format=2, encoding={"gyroid": {"compressors": None}})
