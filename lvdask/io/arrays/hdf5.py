"""Lazy access to the datasets of an HDF5 file."""

import contextlib
import functools
import posixpath
from collections.abc import Iterator
from typing import Any

import fsspec
import h5py
import numpy as np

from lvdask.io.arrays.lazy import LazyArray, Slices, open_contiguous_array
from lvdask.io.formats import to_storable_attrs, wrap_read_errors
from lvdask.io.sources import Source, compute_fingerprint

_SCALE_ATTRS = ("CLASS", "NAME", "_Netcdf4Dimid", "_Netcdf4Coordinates")


@contextlib.contextmanager
def open_hdf5_file(path: str) -> Iterator[h5py.File]:
    """Yield a local or remote HDF5 file."""
    source = fsspec.open(path) if "://" in path else contextlib.nullcontext(path)
    with source as raw, h5py.File(raw) as file:
        yield file


def open_hdf5_array(path: str, array: h5py.Dataset) -> LazyArray:
    """Return a lazy array for a dataset of the open file at `path`."""
    for name in _list_virtual_sources(path, array):
        compute_fingerprint(name)  # HDF5 would read a missing part as zeros
    attrs = {k: v for k, v in to_storable_attrs(array.attrs).items() if k not in _SCALE_ATTRS}
    if array.dtype.kind == "f" and array.fillvalue and np.isfinite(array.fillvalue):
        attrs.setdefault("_FillValue", array.fillvalue)  # returned for unwritten values
    path = _get_owner_path(path, array)
    contiguous = open_if_contiguous(path, array)
    read = contiguous.read if contiguous else functools.partial(_read_slices, path, array.name)
    labels = [dim.label for dim in array.dims] if "DIMENSION_LABELS" in array.attrs else None
    return LazyArray(read, array.shape, array.dtype, array.chunks, attrs, labels)


def open_if_contiguous(path: str, array: h5py.Dataset) -> LazyArray | None:
    """Return a lazy array for a contiguous, unfiltered dataset, or else None.

    Its bytes are read directly, which avoids the global lock of the HDF5 library.
    """
    is_native = array.dtype.kind in "iuf" and array.id.get_type() == h5py.h5t.py_create(array.dtype)
    if is_native and array.id.get_storage_size() and (offset := array.id.get_offset()) is not None:
        return open_contiguous_array(
            Source.from_path(_get_owner_path(path, array)), offset, array.shape, array.dtype
        )
    return None


def _get_owner_path(path: str, array: h5py.Dataset) -> str:
    """Return the file that stores `array`, which differs from `path` for an external link."""
    return path if "://" in path else array.file.filename


def find_linked_files(path: str) -> list[str]:
    """Return the files that `path` references through external links or virtual datasets."""
    names: list[str] = []

    def collect_link(name: str, link: Any) -> None:
        if isinstance(link, h5py.ExternalLink) and name in file:
            names.append(posixpath.join(posixpath.dirname(path), link.filename))
        elif isinstance(link, h5py.HardLink) and isinstance(array := file[name], h5py.Dataset):
            names.extend(_list_virtual_sources(path, array))

    with open_hdf5_file(path) as file:
        file.visititems_links(collect_link)
    return names


def _list_virtual_sources(path: str, array: h5py.Dataset) -> list[str]:
    names = {part.file_name for part in array.virtual_sources()} if array.is_virtual else set()
    return [posixpath.join(posixpath.dirname(path), name) for name in sorted(names - {"."})]


def is_written(array: h5py.Dataset) -> bool:
    """Return whether a dataset has allocated, external or virtual storage."""
    return bool(array.is_virtual or array.external or array.id.get_storage_size())


def _read_slices(path: str, name: str, slices: Slices) -> np.ndarray:
    with wrap_read_errors(path), open_hdf5_file(path) as file:
        array = file[name]
        if array.ndim == 2 and array.shape[1] <= 4:
            # HDF5 reads a column element by element, which is far slower than reading whole rows.
            return array[slices[0]][:, slices[1]]
        return array[slices]
