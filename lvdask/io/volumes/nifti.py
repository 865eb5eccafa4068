"""NIfTI images. nibabel parses the header, and the values are read directly."""

import re

import numpy as np
import xarray as xr

from lvdask.core.errors import import_extra
from lvdask.io.arrays.containers import decode_cf_values
from lvdask.io.arrays.lazy import create_grid_dataset, open_contiguous_array
from lvdask.io.formats import check_real_dtype
from lvdask.io.sources import Source


def open_nifti(path: str) -> xr.Dataset:
    """Open NIfTI-1 or NIfTI-2, whose voxel axes i, j and k are named x, y and z."""
    nibabel = import_extra("nibabel", "formats")
    source = Source.from_path(path)
    head = source.read_head(nibabel.Nifti2Header.sizeof_hdr)
    header_class = nibabel.Nifti2Header if head[4:7] in (b"n+2", b"ni2") else nibabel.Nifti1Header
    header = header_class(head[: header_class.sizeof_hdr], check=False)
    offset = header.get_data_offset()
    if header["magic"].item().startswith(b"ni"):  # a header and image pair
        source = Source.from_path(get_nifti_data_path(path))
    else:
        offset = max(offset, header_class.single_vox_offset)
    sizes = header.get_data_shape()
    names = ["x", "y", "z", "time", "component", "component_6", "component_7"][: len(sizes)]
    array = open_contiguous_array(
        source, offset, sizes[::-1], check_real_dtype(header.get_data_dtype())
    )
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        array.attrs = {"scale_factor": np.float64(slope), "add_offset": np.float64(intercept)}
    has_voxel_size = header["sform_code"] or header["pixdim"][1 : min(len(sizes), 3) + 1].all()
    # The same corrections of pixdim that nibabel applies on loading.
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][1:4] = np.where(header["pixdim"][1:4], np.abs(header["pixdim"][1:4]), 1)
    affine = header.get_best_affine()
    length, duration = header.get_xyzt_units()
    units = "" if length == "unknown" or not has_voxel_size else length
    ds = decode_cf_values(
        create_grid_dataset(
            {"values": array.to_variable(names[::-1])}, affine[:3, 3], affine[:3, :3], units
        )
    )
    if ds.sizes.get("time", 1) > 1 and (step := float(header["pixdim"][4])) > 0:
        times = float(header["toffset"]) + step * np.arange(ds.sizes["time"])
        ds["time"] = ("time", times, {} if duration == "unknown" else {"units": duration})
    ds.encoding["fingerprints"] = [source.fingerprint]
    return ds.squeeze([dim for dim in names[3:] if ds.sizes[dim] == 1])


def get_nifti_data_path(path: str) -> str:
    """Return the file that holds the values of a NIfTI image."""
    return re.sub(r"\.hdr(?=(\.gz)?$)", ".img", path)
