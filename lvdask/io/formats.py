"""Format detection, attribute conversion and error handling, shared by all readers."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import fsspec
import numpy as np

from lvdask.core.errors import InputError, LvdaskError, MissingFileError
from lvdask.io.sources import Source

FORMAT_DESCRIPTIONS = {
    "netcdf3": "classic netCDF",
    "hdf5": "netCDF-4 or HDF5",
    "zarr": "Zarr",
    "parquet": "Parquet",
    "directory": "a directory",
    "npy": "NumPy's npy",
    "npz": "NumPy's npz",
    "raw": "raw values",
    "nrrd": "NRRD",
    "nifti": "NIfTI",
    "mrc": "MRC or CCP4",
    "tiff": "TIFF",
    "vtk_grid": "a VTK grid",
    "vtk_points": "VTK points",
    "gsd": "GSD",
    "lammps": "a LAMMPS dump",
    "xyz": "XYZ",
    "text": "text",
    "unknown": "of no known format",
}
"""The description in messages of each format that `detect_format` detects."""

_ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
_TEXT_PREFIX = rb"(\xef\xbb\xbf)?\s*"
_SIGNATURES = {
    "netcdf3": rb"CDF[\x01\x02\x05]",
    # HDF5 may put a user block before its signature.
    "hdf5": rb"(|.{512}|.{1024}|.{2048})\x89HDF",
    "parquet": rb"PAR1",
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04.{26}[^\x00]{1,255}?\.npy",
    "nrrd": rb"NRRD",
    "nifti": rb".{344}n[+i]1\x00|.{4}n[+i]2\x00",
    "tiff": rb"II[*+]\x00|MM\x00[*+]",
    "gsd": rb"\xdf\x65\xdf\x65\xdf\x65\xdf\x65",
    "vtk_grid": rb"(?i:# vtk.*?\nDATASET\s+(STRUCTURED_POINTS|RECTILINEAR_GRID))"
    rb"|.*<VTKFile[^>]*type=.P?(ImageData|RectilinearGrid)",
    "vtk_points": rb"(?i:# vtk DataFile)|.*<VTKFile",
    "lammps": _TEXT_PREFIX + rb"ITEM: ",
    "mrc": rb"(?=.{0,15}\x00).{208}MAP",
    # An atom count, a comment line, and an element symbol with three coordinates.
    "xyz": _TEXT_PREFIX
    + rb"\d+[ \t\r]*\n([^\n]*Properties=|[^\n]*\n[ \t]*\w+([ \t]+[-+.\d]\S*){3})",
}
_FORMATS_BY_SUFFIX = {".raw": "raw"} | dict.fromkeys(
    (".mrc", ".mrcs", ".map", ".ccp4", ".rec"), "mrc"
)


def detect_format(path: str) -> str:
    """Return the key in `FORMAT_DESCRIPTIONS` for `path`, by content or else by suffix."""
    try:
        filesystem, inner_path = fsspec.core.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise InputError(f"{path} cannot be accessed: {error}") from error
    if any(
        filesystem.isfile(f"{inner_path.rstrip('/')}/{filename}")
        for filename in _ZARR_METADATA_FILES
    ):
        return "zarr"
    if not filesystem.isfile(inner_path) and filesystem.isdir(inner_path):
        return "directory"
    source = Source.from_path(path)
    if not (head := source.read_head(4096)):
        raise InputError(f"{path} is empty")
    by_content = next(
        (name for name, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)),
        None,
    )
    if source.compression and by_content in ("hdf5", "parquet"):
        raise InputError(
            f"{path} is {FORMAT_DESCRIPTIONS[by_content]} compressed with {source.compression}: "
            "decompress it first"
        )
    is_text = b"\0" not in head or head.startswith((b"\xff\xfe", b"\xfe\xff"))
    by_suffix = _FORMATS_BY_SUFFIX.get(PurePosixPath(source.name).suffix.lower())
    return by_content or by_suffix or ("text" if is_text else "unknown")


def to_storable_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the attributes that netCDF and Zarr can store: strings, numbers and 1-D arrays."""
    storable: dict[str, Any] = {}
    for key, value in attrs.items():
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.ravel()[0]
        if isinstance(value, bytes | str):
            storable[key] = (
                value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            )
            continue
        with contextlib.suppress(ValueError):  # a ragged sequence
            if (array := np.asarray(value)).dtype.kind in "biuf":
                array = array.astype(np.int8) if array.dtype.kind == "b" else array
                storable[key] = array.ravel() if array.ndim else array[()]
    return storable


def check_min_size(source: Source, min_bytes: int) -> None:
    """Raise `InputError` if the file is shorter than `min_bytes`, which its header implies."""
    if (size := source.get_size()) < min_bytes:
        raise InputError(
            f"{source.path} is truncated: its header requires {min_bytes:,} bytes, but its "
            f"size is {size:,}"
        )


def check_real_dtype(dtype: np.dtype, allow_bool: bool = False) -> np.dtype:
    """Return `dtype`, or raise `InputError` if it is not an integer or floating-point type."""
    if dtype.kind not in ("biuf" if allow_bool else "iuf"):
        raise InputError(f"the values are {'colours' if dtype.names else dtype}, not real numbers")
    return dtype


@contextlib.contextmanager
def wrap_read_errors(path: str) -> Iterator[None]:
    """Convert exceptions in the block to a one-line `LvdaskError` that names `path`."""
    try:
        yield
    except LvdaskError as error:
        if path in str(error):
            raise
        raise type(error)(f"{path}: {error}") from error
    except FileNotFoundError as error:
        missing = error.filename or error
        raise MissingFileError(f"{path} cannot be opened: {missing} is missing") from error
    except Exception as error:  # each library raises its own exception types for a corrupt file
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"{path} cannot be read: {cause}") from error
