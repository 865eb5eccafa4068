"""NumPy's npy and npz, and raw values with no header. Nothing is ever unpickled."""

import dataclasses
import functools
import math
import re
import struct
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lvdask.core.errors import InputError, check_count
from lvdask.io.arrays.lazy import LazyArray, Slices, open_contiguous_array
from lvdask.io.sources import Source

# As in skull_256x256x128_uint8.raw, where x comes first and varies fastest.
_LAYOUT_IN_NAME = re.compile(r"(\d+(?:x\d+){1,2})[_.-](u?int(?:8|16|32|64)|float(?:16|32|64))\b")


def open_npy_array(source: Source, start: int = 0) -> LazyArray:
    """Return the npy array at byte `start`, lazily."""
    with source.open() as file:
        file.seek(start)
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0
            if is_version_1
            else np.lib.format.read_array_header_2_0
        )
        shape, is_fortran_order, dtype = read_header(file)
        offset = file.tell()
    if not is_fortran_order:
        return open_contiguous_array(source, offset, shape, dtype)
    transposed = open_contiguous_array(source, offset, shape[::-1], dtype)
    return LazyArray(functools.partial(_read_transposed, transposed.read), shape, dtype)


def open_npz_arrays(source: Source) -> dict[str, LazyArray]:
    """Return the lazy arrays of an npz archive. Pickled members are skipped if others exist."""
    arrays, pickle_error = {}, InputError("the archive has no arrays")
    with source.open() as file, zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if not entry.filename.endswith(".npy"):
                continue
            with archive.open(entry) as member:
                is_pickled = b"'|O'" in member.read(4096).partition(b"\n")[0]
            if entry.compress_type == zipfile.ZIP_STORED:
                # The values follow the entry's own header, its name and its extra field.
                file.seek(entry.header_offset + 26)
                location = (
                    source,
                    entry.header_offset + 30 + sum(struct.unpack("<2H", file.read(4))),
                )
            else:
                location = dataclasses.replace(source, member=entry.filename), 0
            try:
                arrays[entry.filename.removesuffix(".npy")] = open_npy_array(*location)
            except InputError as error:
                if not is_pickled:
                    raise
                pickle_error = error
    if not arrays:
        raise pickle_error
    return arrays


def open_raw_array(
    source: Source, shape: Sequence[int] | None, dtype: Any, offset: int
) -> LazyArray:
    """Return raw values lazily; the file name supplies a `shape` or `dtype` that is None."""
    if match := _LAYOUT_IN_NAME.search(source.name):
        shape = [int(size) for size in match[1].split("x")][::-1] if shape is None else shape
        dtype = np.dtype(match[2]).newbyteorder("<") if dtype is None else dtype
    if shape is None or dtype is None:
        raise InputError(
            "raw values need shape=(nz, ny, nx) and dtype=, or a name that states them, x first, "
            "such as skull_256x256x128_uint8.raw"
        )
    shape = [check_count("each size in shape", size) for size in np.atleast_1d(shape).tolist()]
    dtype = np.dtype(dtype)
    if dtype.kind not in "biuf":
        raise InputError(f"dtype must be a type of real numbers, such as '>i2', not {dtype}")
    expected_size = check_count("offset", offset, 0) + math.prod(shape) * dtype.itemsize
    if (size := source.get_size()) != expected_size:
        raise InputError(
            f"the file has {size:,} bytes, but {tuple(shape)} of {dtype} from offset={offset} "
            f"require {expected_size:,}"
        )
    return open_contiguous_array(source, offset, shape, dtype)


def _read_transposed(read: Callable[[Slices], np.ndarray], slices: Slices) -> np.ndarray:
    return read(slices[::-1]).T
