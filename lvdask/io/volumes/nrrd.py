"""NRRD: attached or detached data, in one file or one file a slice."""

import dataclasses
import functools
import math
import posixpath
from collections.abc import Callable
from typing import Any

import fsspec
import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, import_extra
from lvdask.datamodel.units import unify_units
from lvdask.io.arrays.lazy import LazyArray, Slices, create_grid_dataset, open_contiguous_array
from lvdask.io.formats import check_min_size, wrap_read_errors
from lvdask.io.sources import Source, compute_fingerprint

_SPATIAL_KINDS = ("domain", "space", "???", "none")
_COMPRESSIONS = {"raw": None, "gzip": "gzip", "gz": "gzip", "bzip2": "bz2", "bz2": "bz2"}


def open_nrrd(path: str) -> xr.Dataset:
    """Open a NRRD file. The encoding ``fingerprints`` identifies the data files."""
    nrrd = import_extra("nrrd", "formats")
    try:
        header, files, start = read_nrrd_header(path)
        dtype = nrrd.reader._determine_datatype(header)
        shape = [int(size) for size in header["sizes"][::-1]]
    except (nrrd.NRRDError, KeyError) as error:
        raise InputError(f"{path} has an invalid NRRD header: {error}") from error
    if shape[0] % len(files):
        raise InputError(f"{path}: {len(files)} data files cannot hold {shape[0]} slices evenly")
    file_shape = (shape[0] // len(files), *shape[1:])
    sources = [Source(name, compute_fingerprint(name)) for name in files]
    reads = [_create_file_reader(source, start, header, file_shape, dtype) for source in sources]
    read = (
        reads[0] if len(reads) == 1 else functools.partial(_read_across_files, reads, file_shape[0])
    )
    dims, origin, steps, units = _parse_geometry(header)
    chunks = None if header["encoding"].lower() in _COMPRESSIONS else file_shape
    variable = LazyArray(read, tuple(shape), dtype, chunks).to_variable(dims[::-1])
    # An affine has one unit; if axis-aligned, an axis of unknown spacing has none.
    ds = create_grid_dataset(
        {"values": variable}, origin, steps, units[0] if len(set(units)) == 1 else ""
    )
    if "affine" not in ds["values"].attrs:
        for axis, unit in zip("xyz", units, strict=False):
            ds[axis].attrs = {"units": unit} if unit else {}
    ds.encoding["fingerprints"] = [source.fingerprint for source in sources]
    return ds


def _create_file_reader(
    source: Source, start: int, header: dict[str, Any], shape: tuple[int, ...], dtype: np.dtype
) -> Callable[[Slices], np.ndarray]:
    """Return a function that reads slices of one data file."""
    line_skip, byte_skip = (
        header.get(f"{w} skip", header.get(f"{w}skip", 0)) for w in ("line", "byte")
    )
    if line_skip:
        with source.open() as file:
            file.seek(start)
            start += sum(len(line) for _, line in zip(range(line_skip), file, strict=False))
    encoding = header["encoding"].lower()
    if encoding not in _COMPRESSIONS:
        check_min_size(source, start + 2 * math.prod(shape) - 1)  # a digit and a blank for each
        fields = {key: header[key] for key in ("dimension", "type", "encoding")}
        fields |= {"sizes": np.array(shape[::-1]), "endian": "little"}
        return functools.partial(_read_text, source, start + max(byte_skip, 0), fields)
    if _COMPRESSIONS[encoding]:
        source = dataclasses.replace(source, compression=_COMPRESSIONS[encoding], start=start)
        start = 0
    if byte_skip == -1:  # the data is at the end of the file
        byte_skip = max(source.get_size() - start - math.prod(shape) * dtype.itemsize, 0)
    return open_contiguous_array(source, start + byte_skip, shape, dtype).read


def read_nrrd_header(path: str) -> tuple[dict[str, Any], list[str], int]:
    """Return the header fields, the paths of the data files, and the byte offset of the data."""
    lines = []
    with fsspec.open(path) as file:
        while line := file.readline(2**20).rstrip():
            lines.append(line.decode("utf-8", "replace"))
        start = file.tell()
    list_lines = [
        k for k, line in enumerate(lines) if line.replace(" ", "").startswith("datafile:LIST")
    ]
    end = list_lines[0] + 1 if list_lines else len(lines)
    header = dict(import_extra("nrrd", "formats").read_header(lines[:end]))
    data_file = header.pop("data file", header.pop("datafile", None))
    if data_file is None:
        return header, [path], start
    pattern, *numbers = data_file.split()
    if list_lines:
        names = lines[end:]
    elif "%" in pattern and len(numbers) >= 3:
        first, last, step = map(int, numbers[:3])
        names = [pattern % k for k in range(first, last + (1 if step > 0 else -1), step)]
    else:
        names = [data_file]
    return header, [posixpath.join(posixpath.dirname(path), name) for name in names], 0


def _parse_geometry(header: dict[str, Any]) -> tuple[list[str], np.ndarray, np.ndarray, list[str]]:
    """Return the dimensions, fastest first, and the origin, steps and units of the spatial ones."""
    ndim = len(header["sizes"])
    kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * ndim)]
    directions = header.get("space directions")
    if directions is None:
        spatial = [k for k in range(ndim) if kinds[k] in _SPATIAL_KINDS]
        spatial = spatial[1:4] if len(spatial) > 3 and header["sizes"][0] <= 4 else spatial[:3]
    else:
        spatial = [k for k in range(ndim) if np.isfinite(directions[k][:3]).all()][:3]
    dims = [
        "xyz"[spatial.index(k)] if k in spatial else "component" if k < ndim - 1 else "time"
        for k in range(ndim)
    ]
    origin, steps = np.zeros(3), np.eye(3)
    space_origin = header.get("space origin", [])[:3]
    origin[: len(space_origin)] = space_origin
    stated_units = header.get("space units", [])[:3] or [
        unit for k, unit in enumerate(header.get("units", [])) if k in spatial
    ]
    factors, units = unify_units([*stated_units, "", "", ""][:3])
    for axis, k in enumerate(spatial):
        if directions is not None:
            steps[: len(directions[k]), axis] = directions[k][:3]
            continue
        spacing, low, high = (
            header.get(field, header.get(field.replace(" ", ""), [np.nan] * ndim))[k]
            for field in ("spacings", "axis mins", "axis maxs")
        )
        is_cell_centred = (
            header.get("centerings", header.get("centers", "").split() or [""] * ndim)[k] != "node"
        )
        if np.isnan(spacing):
            spacing = (high - low) / max(header["sizes"][k] - (not is_cell_centred), 1)
        if np.isnan(spacing):
            spacing, factors[axis], units[axis] = 1.0, 1.0, ""
        steps[axis, axis] = spacing
        if not np.isnan(low):
            origin[axis] = low + is_cell_centred * steps[axis, axis] / 2
    origin, steps = origin * factors, steps * np.array(factors)[:, None]
    if len(spatial) == 2 and steps[2, :2].any():  # a slice out of the xy plane
        normal = np.cross(steps[:, 0], steps[:, 1])
        steps[:, 2] = normal / (np.linalg.norm(normal) or 1)
    return dims, origin, steps, units[: len(spatial)]


def _read_across_files(
    reads: list[Callable[[Slices], np.ndarray]], slices_per_file: int, slices: Slices
) -> np.ndarray:
    parts = []
    for k in range(slices[0].start // slices_per_file, (slices[0].stop - 1) // slices_per_file + 1):
        local_slice = slice(
            max(slices[0].start - k * slices_per_file, 0),
            min(slices[0].stop - k * slices_per_file, slices_per_file),
        )
        parts.append(reads[k]((local_slice, *slices[1:])))
    return np.concatenate(parts)


def _read_text(source: Source, start: int, fields: dict[str, Any], slices: Slices) -> np.ndarray:
    import nrrd

    with wrap_read_errors(source.path), source.open_local_path() as path, open(path, "rb") as file:  # noqa: PTH123
        file.seek(start)
        return nrrd.read_data(fields, file, index_order="C")[slices]
