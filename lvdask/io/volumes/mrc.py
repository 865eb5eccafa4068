"""MRC and CCP4 maps. mrcfile parses the header, and the values are read directly."""

import warnings

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, import_extra
from lvdask.io.arrays.lazy import create_grid_dataset, open_contiguous_array
from lvdask.io.formats import check_min_size, check_real_dtype
from lvdask.io.particles.boxes import compute_cell_vectors
from lvdask.io.sources import Source

_MRC_HEADER_BYTES = 1024
_IMOD_MAGIC = 1146047817


def open_mrc(path: str) -> xr.Dataset:
    """Open a map, with its dimensions in the file's order and named after the axes they follow."""
    interpreter = import_extra("mrcfile.mrcinterpreter", "formats")
    utils = import_extra("mrcfile.utils", "formats")
    source = Source.from_path(path)
    check_min_size(source, _MRC_HEADER_BYTES)
    with source.open() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # older maps lack the MRC2014 identifiers
        reader = interpreter.MrcInterpreter(permissive=True)
        # Read only the header: mrcfile would allocate an extended header of any declared size.
        reader._iostream, reader._read_only = file, True
        reader._read_header()
        header = reader.header
    dtype = check_real_dtype(utils.data_dtype_from_header(header))
    imod = np.frombuffer(header.tobytes(), header.dtype["nx"], count=2, offset=152)
    if dtype == np.int8 and imod[0] == _IMOD_MAGIC and not imod[1] & 1:
        dtype = np.dtype(np.uint8)
    order = [int(header[name]) - 1 for name in ("mapc", "mapr", "maps")]
    order = [0, 1, 2] if order == [-1] * 3 else order  # left unset
    if sorted(order) != [0, 1, 2]:
        raise InputError(f"the header is corrupt: the axis order is {[k + 1 for k in order]}")
    # Many volumes are flagged as stacks of images, so only a stack of several volumes is a series.
    shape = [int(header[name]) for name in ("nz", "ny", "nx")]
    dims = ["xyz"[k] for k in order[::-1]]
    counts = np.array([header.mx, header.my, header.mz], float)
    if utils.spacegroup_is_volume_stack(header.ispg) and 0 < header.mz < header.nz:
        shape, dims = list(utils.data_shape_from_header(header)), ["member", *dims]
    lengths = np.array(header.cella.tolist(), float)
    has_size = (lengths > 0) & (counts > 0)
    sizes = np.divide(lengths, counts, np.ones(3), where=has_size)
    steps = compute_cell_vectors(sizes, [angle or 90 for angle in header.cellb.tolist()]).T
    start = np.zeros(3)
    start[order] = header.nxstart, header.nystart, header.nzstart
    # Crystallography sets the start indices, and microscopy the origin, which takes precedence.
    origin = np.nan_to_num(np.array(header.origin.tolist(), float))
    array = open_contiguous_array(source, _MRC_HEADER_BYTES + int(header.nsymbt), shape, dtype)
    units = "angstrom" if has_size[0] else ""
    ds = create_grid_dataset(
        {"values": array.to_variable(dims)}, origin if origin.any() else steps @ start, steps, units
    )
    for axis in (axis for axis, is_known in zip("xyz", has_size, strict=True) if not is_known):
        ds[axis].attrs = {}
    return ds.squeeze(dims[0]) if shape[0] == 1 else ds
