import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import lvdask as lv


@pytest.fixture(scope="session")
def create_smooth_field():
    """Return a factory of periodic random fields with a correlation length of `width` voxels."""

    def create_array(width=2.0, seed=0, shape=(20, 22, 24)):
        noise = np.random.default_rng(seed).normal(size=shape)
        values = ndimage.gaussian_filter(noise, width, mode="wrap")
        return xr.DataArray(values / values.std(), dims=["z", "y", "x"], name="field")

    return create_array


@pytest.fixture(scope="session")
def ocean():
    return lv.datasets.ocean(resolution=6, months=2)


@pytest.fixture(scope="session")
def ocean_model(ocean):
    return lv.Voxel2Vec().fit(ocean)


@pytest.fixture
def track_reads():
    """Return a function that chunks a DataArray and records each chunk read."""
    reads = []

    def record_read(block):
        reads.append(block.shape)
        return block

    def create_array(array, chunks):
        lazy = array.variable.chunk(chunks).data
        return array.copy(data=lazy.map_blocks(record_read, meta=lazy._meta)), reads

    return create_array
