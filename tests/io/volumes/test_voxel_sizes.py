"""Voxel sizes and units of image formats, and the coordinates of a series of files."""

import mrcfile
import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import lvdask as lv
from lvdask.datamodel.geometry import find_geometry
from lvdask.datamodel.grid import find_grid
from lvdask.io.companions import list_with_companions

STACK = np.arange(5 * 6 * 7, dtype=np.uint16).reshape(5, 6, 7)


def read_voxel_size(path, **options):
    """Return the size of the first voxel, and its unit of length."""
    field = next(iter(lv.open_volume(path, **options).values()))
    geometry = find_geometry(field, find_grid(field))
    return pytest.approx(geometry.compute_cell_volumes().flat[0]), geometry.unit


def test_imagej_units_origin_and_calibration(tmp_path):
    metadata = {"axes": "ZYX", "unit": "\\u00B5m", "yunit": "nm", "zunit": "mm", "spacing": 2}
    metadata |= {"xorigin": 4, "cf": 0, "c0": -10.0, "c1": 0.5, "vunit": "HU"}
    tifffile.imwrite(tmp_path / "a.tif", STACK, imagej=True, resolution=(2, 4), metadata=metadata)
    assert read_voxel_size(tmp_path / "a.tif") == (0.5 * 0.25e-3 * 2e3, "µm")
    field = lv.open_volume(tmp_path / "a.tif")["values"]
    np.testing.assert_array_equal(field, STACK / 2 - 10)
    assert (field["x"][0], field.attrs["units"]) == (-2, "HU")


@pytest.mark.parametrize("depth", [{"PhysicalSizeZ": 3, "PhysicalSizeZUnit": "nm"}, {}])
def test_planes_have_a_volume_only_if_they_state_their_spacing(tmp_path, depth):
    for index, plane in enumerate(STACK):
        metadata = {"PhysicalSizeX": 2, "PhysicalSizeY": 2, **depth}
        tifffile.imwrite(tmp_path / f"{index}.ome.tif", plane, metadata=metadata)
    if depth:
        assert read_voxel_size(tmp_path / "*.tif") == (12e-3, "µm")
    else:
        with pytest.raises(lv.InputError, match="'z' has no units"):
            read_voxel_size(tmp_path / "*.tif")


def test_ome_tiff_with_a_file_for_each_channel(tmp_path):
    uuids = [f"urn:uuid:00000000-0000-4000-8000-00000000000{k}" for k in range(2)]
    planes = "".join(
        f'<TiffData FirstC="{k}" PlaneCount="5">'
        f'<UUID FileName="{k}.ome.tif">{uuid}</UUID></TiffData>'
        for k, uuid in enumerate(uuids)
    )
    for k, uuid in enumerate(uuids):
        xml = (
            f'<?xml version="1.0"?><OME UUID="{uuid}"><Image><Pixels DimensionOrder="XYZCT" '
            f'Type="uint16" SizeX="7" SizeY="6" SizeZ="5" SizeC="2" SizeT="1">{planes}'
            "</Pixels></Image></OME>"
        )
        tifffile.imwrite(tmp_path / f"{k}.ome.tif", STACK + k, description=xml, metadata=None)
    for name in ("1.ome.tif", "*.tif"):
        image = lv.open_volume(tmp_path / name, chunks={"z": 2})
        np.testing.assert_array_equal(image.to_dataarray(), [STACK, STACK + 1])
    assert str(tmp_path / "1.ome.tif") in list_with_companions([str(tmp_path / "0.ome.tif")])
    (tmp_path / "1.ome.tif").unlink()
    with pytest.raises(lv.InputError, match=r"1\.ome\.tif"):
        lv.open_volume(tmp_path / "0.ome.tif")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_levels_channels_and_transformations(tmp_path, zarr_format):
    root = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=zarr_format)
    group = root.create_group("0")
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [
        {"name": "z", "unit": "millimeter"},
        *({"name": n, "unit": "micrometer"} for n in "yx"),
    ]
    levels = []
    for step in (1, 2):
        values = np.array([[STACK, 2 * STACK]])[..., ::step, ::step]
        group.create_array(f"s{step}", data=values)
        scale = {"type": "scale", "scale": [1, 1, 1, 1e3 * step, 1e3 * step]}
        shift = {"type": "translation", "translation": [0, 0, 5, 0, 0]}
        levels.append({"path": f"s{step}", "coordinateTransformations": [scale, shift]})
    overall = [{"type": "scale", "scale": [1, 1, 3, 1, 1]}]
    image = {
        "multiscales": [{"axes": axes, "datasets": levels, "coordinateTransformations": overall}]
    }
    for node, attrs in ((root, {"bioformats2raw.layout": 3}), (group, image)):
        node.attrs.update(attrs if zarr_format == 2 else {"ome": attrs})
    field = lv.open_volume(tmp_path / "a.zarr")["channel_1"]
    np.testing.assert_array_equal(field, 2 * STACK)
    assert field["z"][0] == 15
    assert read_voxel_size(tmp_path / "a.zarr") == (3, "millimeter")
    assert read_voxel_size(tmp_path / "a.zarr", group="0/s2") == (12, "millimeter")


@pytest.mark.parametrize(
    ("values", "header", "expected"),
    [
        (STACK, {"spacings": [1, 2, 3], "units": ["mm", "mm", "cm"]}, 60),
        (STACK, {"space directions": np.eye(3)[::-1], "space units": ["mm", "cm", "m"]}, 1e4),
        (STACK[0], {"space directions": [[0, 2, 0], [0, 0, 3]], "space units": ["mm"] * 3}, 6),
    ],
)
def test_nrrd_units_and_slices(tmp_path, values, header, expected):
    nrrd.write(str(tmp_path / "a.nrrd"), values, header, index_order="C")
    assert read_voxel_size(tmp_path / "a.nrrd") == (expected, "mm")


def test_axis_of_unknown_spacing_gives_no_volume(tmp_path):
    header = {"spacings": [1, 1, np.nan], "units": ["mm"] * 3}
    nrrd.write(str(tmp_path / "a.nrrd"), STACK, header, index_order="C")
    mrcfile.write(tmp_path / "a.mrc", STACK, voxel_size=(2, 2, 0))
    for name in ("a.nrrd", "a.mrc"):
        with pytest.raises(lv.InputError, match="'z' has no units"):
            read_voxel_size(tmp_path / name)


def test_images_with_different_affines_are_not_joined(tmp_path):
    for k in (1, 2):
        nibabel.Nifti1Image(STACK, np.diag([k, k, k, 1])[[1, 0, 2, 3]]).to_filename(
            tmp_path / f"{k}.nii"
        )
    with pytest.raises(lv.InputError, match="the affine differs"):
        lv.open_volume(tmp_path / "*.nii")


def test_spacing_replaces_auxiliary_coordinates():
    longitude, latitude = np.meshgrid(np.arange(7.0), np.arange(6.0))
    coords = {"lon": (("y", "x"), longitude), "lat": (("y", "x"), latitude)}
    assert read_voxel_size(xr.DataArray(STACK[0], coords, ("y", "x")), spacing=3) == (9, "")


def test_series_keeps_the_auxiliary_coordinates_of_each_file(tmp_path):
    dims = ("record", "z", "y", "x")
    for k in range(2):
        coords = {
            "stamp": ("record", [k], {"units": "days since 2000-01-01"}),
            "depth": (dims[1:], STACK + k, {"units": "m"}),
        }
        xr.Dataset({"v": (dims, [STACK])}, coords).to_netcdf(tmp_path / f"{k}.nc")
    series = lv.open_volume(tmp_path / "*.nc")["v"]
    assert series.dims == dims
    assert series["stamp"].dt.day.values.tolist() == [1, 2]
    np.testing.assert_array_equal(series["depth"], [STACK, STACK + 1])
    assert find_grid(series.isel(z=0)).pooled == ("record",)
