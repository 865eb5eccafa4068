"""Valid ranges, unwritten values and undeclared fill values are missing."""

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import pyvista as pv
import tifffile
import xarray as xr

import lvdask as lv
from lvdask.datamodel.grid import decode_values
from lvdask.datamodel.missing import find_fill_values

NAN = np.nan
PACKING = {"scale_factor": np.float32(0.1), "add_offset": np.float32(270)}


def write_rows(path, dtype, rows, attrs, row_count=None, **options):
    """Write one stored value to each row of the variable ``v``; leave further rows unwritten."""
    with netCDF4.Dataset(path, "w", **options) as file:
        file.createDimension("y", row_count or len(rows))
        file.createDimension("x", 2)
        file.createVariable("x", "f8", "x")[:] = [0, 1]
        variable = file.createVariable("v", dtype, ("y", "x"))
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs)
        variable[: len(rows)] = np.array([rows, rows], dtype).T
    return path


def read_through_xarray(path, **options):
    with xr.open_dataset(path, **options) as ds:
        return decode_values(ds["v"]).compute()


READERS = {
    "open_volume": lambda path: lv.open_volume(path)["v"],
    "xarray": read_through_xarray,
    "undecoded": lambda path: read_through_xarray(path, mask_and_scale=False),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("dtype", "rows", "attrs", "expected"),
    [
        ("f4", [-1, 0, 0.1, 0.2], {"valid_range": [0, 0.1]}, [NAN, 0, 0.1, NAN]),
        ("f8", [-1, 5], {"valid_min": "0"}, [NAN, 5]),
        ("f4", [-5, 5], {"missing_value": "-5."}, [NAN, 5]),
        ("i1", [3, 4], {"valid_max": np.int8(3)}, [3, NAN]),
        (
            "i2",
            [-8, -7, 7, 8],
            {"valid_range": np.int16([-7, 7]), **PACKING},
            [NAN, 269.3, 270.7, NAN],
        ),
        ("i2", [0, 20], {"valid_range": np.float32([200, 271]), **PACKING}, [270, NAN]),
        ("i2", [1, 3], {"valid_max": np.int16(2), "scale_factor": -1.0}, [-1, NAN]),
        ("i1", [1, -7, -5], {"valid_range": np.int8([0, -6]), "_Unsigned": "true"}, [1, 249, NAN]),
        ("f4", [1, 2], {"valid_range": np.float32([0, 0])}, [1, 2]),
    ],
)
def test_values_outside_valid_range_are_nan(tmp_path, reader, dtype, rows, attrs, expected):
    values = READERS[reader](write_rows(tmp_path / "a.nc", dtype, rows, attrs))
    np.testing.assert_allclose(values[:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(
    ("dtype", "attrs", "expected"),
    [("i2", PACKING, 270.1), ("i4", {}, 1), ("f8", {"missing_value": -1.0}, 1)],
)
def test_unwritten_values_are_nan(tmp_path, reader, file_format, dtype, attrs, expected):
    path = write_rows(tmp_path / "a.nc", dtype, [1], attrs, 2, format=file_format)
    values = READERS[reader](path)
    np.testing.assert_allclose(values[:, 0], [expected, NAN], rtol=1e-6)
    values.to_netcdf(tmp_path / "copy.nc")
    np.testing.assert_array_equal(xr.load_dataarray(tmp_path / "copy.nc"), values)


def test_unwritten_integers_in_a_dask_array_are_nan(tmp_path):
    path = write_rows(tmp_path / "a.nc", "i2", [1], {}, 2)
    np.testing.assert_array_equal(read_through_xarray(path, chunks={"y": 1})[:, 0], [1, NAN])


def test_complete_integers_keep_their_dtype(tmp_path):
    path = write_rows(tmp_path / "a.nc", "i2", [1, 2], {"valid_max": np.int16(32767)})
    assert lv.open_volume(path)["v"].dtype == np.int16


@pytest.mark.parametrize("reader", ["open_volume", "xarray"])
def test_valid_range_does_not_apply_to_computed_values(tmp_path, reader):
    path = write_rows(tmp_path / "a.nc", "f4", [280, 290], {"valid_range": [200.0, 350.0]})
    kelvin = (lv.open_volume if reader == "open_volume" else xr.load_dataset)(path)["v"]
    with xr.set_options(keep_attrs=True):
        np.testing.assert_array_equal(decode_values(kelvin - 273)[:, 0], [7, 17])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_valid_range_of_an_array_in_memory(put, is_lazy):
    array = xr.DataArray([[1.0, -5.0]], attrs={"valid_min": 0.0})
    masked = decode_values(put(array.chunk() if is_lazy else array))
    np.testing.assert_array_equal(lv.to_cpu(masked), [[1, NAN]])


def test_hdf5_fill_value_and_valid_range(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("v", (3, 2), "f4", chunks=(1, 2), fillvalue=-5)
        array[:2], array.attrs["valid_max"] = [[1, 1], [7, 7]], 6.0
    np.testing.assert_array_equal(lv.open_volume(tmp_path / "a.h5")["v"][:, 0], [1, NAN, NAN])


def test_tiff_no_data_value(tmp_path):
    tags = [(42113, "s", 0, "-5", True)]
    tifffile.imwrite(tmp_path / "a.tif", np.int16([[1, -5], [0, 2]]), extratags=tags)
    np.testing.assert_array_equal(lv.open_volume(tmp_path / "a.tif")["values"], [[1, NAN], [0, 2]])


@pytest.mark.parametrize(
    "mask", [{"vtkValidPointMask": [1, 0, 1, 1]}, {"vtkGhostType": [0, 2, 1, 0]}]
)
@pytest.mark.parametrize("is_appended", [False, True])
def test_blanked_vtk_points_are_nan(tmp_path, mask, is_appended):
    from lvdask.io.export.meshes import save_vtk

    image = pv.ImageData(dimensions=(2, 2, 1))
    image["v"] = np.int16([1, 0, 3, 4])
    image.point_data.update({name: np.uint8(values) for name, values in mask.items()})
    (save_vtk if is_appended else pv.ImageData.save)(image, tmp_path / "a.vti")
    np.testing.assert_array_equal(lv.open_volume(tmp_path / "a.vti")["v"], [[1, NAN], [3, 4]])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-9999, -999, 0, 3000], [-9999, -999]),
        (
            [np.float32(-999.9), 1, 2, np.float32(9.96921e36)],
            [np.float32(-999.9), np.float32(9.96921e36)],
        ),
        ([-32768, 0, 1, 1e20], [-32768, 1e20]),
        ([-999, 0, 20000], [-999]),
        ([-(2.0**100), 1, 2, 32767], [-(2.0**100), 32767]),
        ([1.2e7 + 1, 3.4e8 + 1, 1e10], []),
        ([-999, -998, 2000], []),
        ([0, 800, 999], []),
        ([0, 999], []),
        ([999, 1020, 1030], []),
        ([1e30, 3e30, 4e30], []),
        ([-1024, 0, 1, 65535], []),
    ],
)
def test_fill_values_are_isolated_conventional_codes(values, expected):
    values, expected = (list(map(float, numbers)) for numbers in (values, expected))

    def compute_range(excluded_values):
        rest = [value for value in values if value not in excluded_values]
        return min(rest, default=np.inf), max(rest, default=-np.inf)

    fill_values, *valid_range = find_fill_values(min(values), max(values), compute_range)
    assert sorted(fill_values) == expected
    assert tuple(valid_range) == compute_range(expected)


def make_ball(fill_value):
    """Return distances from the centre of a cube, with `fill_value` in one corner."""
    distances = np.linalg.norm(np.indices((14, 14, 14), np.float32) - 6.5, axis=0)
    distances[:4, :4] = fill_value
    return xr.DataArray(distances, dims=["z", "y", "x"], name="v")


@pytest.mark.parametrize(("fill_value", "smooth"), [(-9999, 0), (1e20, 0.5)])
def test_undeclared_fill_value_gives_the_shapes_of_nan(put, fill_value, smooth):
    options = {"n_levels": 4, "min_points": 1, "smooth": smooth}
    expected = lv.extract_shapes(make_ball(NAN), **options).table
    for volume in (make_ball(fill_value), make_ball(fill_value).chunk(5)):
        pd.testing.assert_frame_equal(lv.extract_shapes(put(volume), **options).table, expected)


def test_undeclared_fill_value_gives_the_features_of_nan(put):
    volumes = put(make_ball(-1e34)), make_ball(NAN)
    actual, expected = (lv.Voxel2Vec(16, steps=10).fit(v).classify(v) for v in volumes)
    xr.testing.assert_identical(lv.to_cpu(actual), expected)


def test_isolated_value_distorts_neither_levels_nor_bin_values():
    volume = make_ball(-4321)
    levels = lv.extract_shapes(volume, 4, min_points=1).table["level"].unique()
    assert len(levels) == 4
    assert (levels > 0).sum() == 3
    assert lv.Voxel2Vec(16, steps=1).fit(volume).vectors_["v"][0] == pytest.approx(-4321)


@pytest.mark.parametrize("value", [255, -1000])
def test_constant_inclusion_gets_a_default_level(value):
    values = np.random.default_rng(0).random((10, 10, 10))
    values[3:7, 3:7, 3:7] = value
    table = lv.extract_shapes(xr.DataArray(values, dims=["z", "y", "x"]), 8, min_points=1).table
    (volume,) = table["volume"][table["level"].abs() > 1]
    assert volume == pytest.approx(58.67, rel=0.01)  # a cube of 4 voxels with chamfered edges


@pytest.mark.parametrize("fill_value", [-999, 1e37])
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_undeclared_fill_value_gives_no_shape_at_a_given_level(put, fill_value, chunk_size):
    volume = make_ball(fill_value).chunk(chunk_size) if chunk_size else make_ball(fill_value)
    actual, expected = (
        lv.extract_shapes(v, levels=[3, 7], min_points=1).table
        for v in (put(volume), make_ball(NAN))
    )
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(("value", "level"), [(1e20, 5e19), (-999, -500), (9999, 0.5)])
def test_code_enclosed_by_a_given_level_is_data(value, level):
    volume = xr.DataArray(np.pad(np.full((4, 4, 4), float(value)), 4), dims=["z", "y", "x"])
    assert len(lv.extract_shapes(volume.chunk(4), levels=[level], min_points=1)) == 1


def test_undeclared_fill_value_is_logged(caplog):
    lv.extract_shapes(make_ball(-9999), 2, min_points=1)
    assert "fill values [-9999.0]" in caplog.text


def test_colour_range_of_a_prediction_excludes_fill_values():
    volumes = (make_ball(v).rename(z="x", x="z") for v in (1e37, NAN))
    view = next(iter(lv.plot.prediction(*volumes)))
    assert view.opts.get().kwargs["clim"][1] == pytest.approx(float(make_ball(NAN)[..., 7].max()))


@pytest.mark.parametrize("fill_value", [-999, 1e37])
def test_undeclared_fill_value_gives_no_isosurface(fill_value):
    expected = lv.isosurface(make_ball(NAN), 7).compute()
    for volume in (make_ball(fill_value), make_ball(fill_value).chunk(4)):
        xr.testing.assert_identical(lv.isosurface(volume, 7).compute(), expected)
