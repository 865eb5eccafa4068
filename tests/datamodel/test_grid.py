import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from lvdask.datamodel.grid import find_grid, get_data
from lvdask.parallel import chunking
from lvdask.parallel.chunking import choose_array_chunks, choose_file_chunk_shape


def field(dims, **coords):
    return xr.DataArray(np.zeros([4] * len(dims)), coords, dims)


@pytest.mark.parametrize(
    ("dims", "axes"),
    [
        ("time depth lat lon", "-zyx"),
        ("lon lat member", "xy-"),
        ("dim_0 dim_1 dim_2", "zyx"),
        ("Time bottom_top south_north west_east_stag", "-zyx"),
        ("ocean_time s_rho eta_rho xi_rho", "-zyx"),
        ("time st_ocean yt_ocean xt_ocean", "-zyx"),
        ("x scenario z y", "x-zy"),
        ("t a b", "-yx"),
        ("z x", "zx"),
    ],
)
def test_usual_names(dims, axes):
    grid = find_grid(field(dims.split()))
    assert grid.dims == tuple(d for d, a in zip(dims.split(), axes, strict=True) if a != "-")
    assert "".join(grid.axes) == axes.replace("-", "")


def test_attributes_come_before_names():
    line = np.arange(4)
    attrs = {
        "a": {"units": "degrees_east"},
        "b": {"units": "days since 2000-01-01"},
        "c": {"positive": "down"},
        "x": {"axis": "Y"},
    }
    grid = find_grid(field(list(attrs), **{k: (k, line, v) for k, v in attrs.items()}))
    assert (grid.dims, grid.axes) == (("a", "c", "x"), ("x", "z", "y"))


@pytest.mark.parametrize("dims", ["what y x", "a b c d", "time x"])
def test_ambiguous_dims_require_spatial_dims(dims):
    with pytest.raises(lv.InputError, match="spatial_dims="):
        find_grid(field(dims.split()))


@pytest.mark.parametrize(
    "volume",
    [
        field(["lev", "ncol"]),
        field(["depth", "p"], lon=("p", range(4)), lat=("p", range(4))),
        field(["depth", "p"]).assign_attrs(mesh="mesh", location="face"),
    ],
)
def test_unstructured_grids_are_rejected_by_name(volume):
    with pytest.raises(lv.InputError, match="unstructured"):
        find_grid(volume)


@pytest.mark.parametrize(
    ("lon", "periodic", "repeated"),
    [
        (np.arange(0, 360, 0.1, dtype=np.float32), True, 0),
        (np.linspace(-180, 180, 37), True, 1),
        (np.linspace(360, 0, 37), True, 1),
        (np.arange(80.0, 440, 10) % 360, True, 0),
        (np.arange(-10.0, 370, 10), True, 2),
        (np.arange(0.0, 350, 10), False, 0),
        (np.r_[0:30:10, 340:360:10], False, 0),
        (np.r_[170:180, -180:-170], False, 0),
    ],
)
def test_a_full_circle_is_periodic(lon, periodic, repeated):
    volume = xr.DataArray(np.zeros((2, len(lon))), {"lon": lon}, ["lat", "lon"])
    grid = find_grid(volume)
    assert (grid.periodic, grid.repeated) == ((False, periodic), (0, repeated))
    assert grid.trim(volume).sizes["lon"] == len(lon) - repeated
    assert find_grid(volume, periodic=False).repeated == (0, 0)


@pytest.mark.parametrize("columns", [36, 30])
def test_a_lazy_curvilinear_longitude_with_land_left_out(columns, no_compute):
    lon = np.tile(np.arange(0.0, 10 * columns, 10), (20, 1))
    lon[5:, 3:9] = np.nan
    volume = xr.DataArray(0 * lon, {"lon": (("j", "i"), lon)}, ["j", "i"]).chunk(7)
    assert find_grid(volume).periodic == (False, columns == 36)
    with no_compute():
        find_grid(volume, periodic=False)


@pytest.mark.parametrize("stored", [{}, {"dim_1": 100, "dim_2": 100, "dim_3": 100}])
def test_default_chunks_fit_the_budget_and_the_file(stored):
    volume = xr.DataArray(np.broadcast_to(np.float32(0), (9, 3000, 3000, 3000)))
    volume.encoding["preferred_chunks"] = stored
    chunks = choose_file_chunk_shape(volume)
    assert chunking.CHUNK_BYTES / 3 < np.prod(chunks) * 4 <= chunking.CHUNK_BYTES
    assert all(size >= 32 and size % (100 if stored else 1) == 0 for size in chunks[1:])


def test_an_array_in_memory_is_chunked_for_every_thread(monkeypatch):
    monkeypatch.setattr(chunking, "get_task_slot_count", lambda: 4)
    assert choose_array_chunks(np.zeros((2, 128, 64, 64))) == ((1, 1), (32,) * 4, (64,), (64,))


def test_a_variable_left_in_its_file_is_not_read_whole(tmp_path):
    field(["y", "x"]).to_netcdf(tmp_path / "a.nc")
    with xr.open_dataarray(tmp_path / "a.nc") as opened:
        assert hasattr(get_data(opened), "dask")
