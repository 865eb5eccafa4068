"""Wide layers of chunks, whose boundary planes are contoured as separate blocks."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.callbacks import Callback

import lvdask as lv
from tests.surfaces.reference import chunk_volume, to_dataarray


@pytest.mark.parametrize("layers", [(12, 0, 15, 13), (40,)])
@pytest.mark.parametrize("periodic", [False, True, "x", ["y", "z"]])
def test_boundary_blocks_give_the_same_results(put, tmp_path, layers, periodic):
    values = np.random.default_rng(0).random((40, 6, 7))
    values[values < 0.01] = np.nan
    volume = to_dataarray(values)
    lazy = put(chunk_volume(volume, (layers, (1, 3, 2), (4, 3))))
    options = {"periodic": periodic, "sample": {"both": 2 * lazy, "plane": lazy[0]}}
    lv.isosurface(lazy, 0.7, **options).to_zarr(tmp_path / "mesh")
    options["sample"] = {"both": 2 * volume, "plane": volume[0]}
    expected_mesh = lv.isosurface(volume, 0.7, **options).compute()
    xr.testing.assert_allclose(
        lv.load(tmp_path / "mesh").compute(), expected_mesh, rtol=1e-6, atol=1e-6
    )

    options = {"levels": [0.8], "min_points": 1, "periodic": periodic}
    shapes, expected = lv.extract_shapes(lazy, **options), lv.extract_shapes(volume, **options)
    pd.testing.assert_frame_equal(shapes.table, expected.table, atol=1e-6)
    xr.testing.assert_allclose(lv.to_cpu(shapes[0]), expected[0], rtol=1e-6, atol=1e-6)


def test_about_one_layer_of_chunks_is_in_memory():
    data, cached_counts = da.zeros((96, 64, 64), chunks=(12, 8, 8)).map_blocks(np.cos), []

    def count_cached_chunks(key, result, graph, state, worker):
        cached_counts.append(sum(key[0] == data.name for key in state["cache"]))

    with Callback(posttask=count_cached_chunks):
        lv.isosurface(to_dataarray(data), 0.5, periodic=True).compute()
    assert 0 < max(cached_counts) < 1.5 * 64
