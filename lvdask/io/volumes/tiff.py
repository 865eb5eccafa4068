"""TIFF stacks, with the axes and voxel sizes of ImageJ and OME metadata."""

import contextlib
import functools
import itertools
import logging
import math
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, MissingExtraError, import_extra
from lvdask.datamodel.units import unify_units
from lvdask.io.arrays.containers import decode_cf_values
from lvdask.io.arrays.lazy import (
    LazyArray,
    Slices,
    index_last_axes,
    open_contiguous_array,
    split_channels,
)
from lvdask.io.formats import check_min_size, check_real_dtype, wrap_read_errors
from lvdask.io.sources import Source

_DIMS = {"X": "x", "Y": "y", "Z": "z", "T": "time", "C": "channel", "S": "sample"}


def open_tiff(path: str) -> xr.Dataset:
    """Open the first series of images in a file. Each channel or colour is a variable.

    The encoding ``member_paths`` lists the files of a multi-file OME-TIFF image.
    """
    source = Source.from_path(path)
    with _open_file(source) as file:
        series = file.series[0]
        shape, axes, page = series.shape, series.axes, series.keyframe
        pages = list(series.pages) if series.dataoffset is None else []
        # A stack that was written a slice at a time has a series for each.
        if len(file.series) > 1 and all(s.shape == page.shape for s in file.series):
            pages, shape, axes = (
                [s.keyframe for s in file.series],
                (len(file.series), *shape),
                f"Z{axes}",
            )
        dtype = check_real_dtype(np.dtype(series.dtype), allow_bool=True)
        sources = [source]
        if pages:
            if any(p is None for p in pages):
                raise InputError("images that the metadata lists, or their files, are missing")
            paths = [path if p.parent is file else p.parent.filehandle.path for p in pages]
            source_indices = {name: k for k, name in enumerate(dict.fromkeys(paths))}
            sources = [Source.from_path(name) for name in source_indices]
            locations = np.array(
                [(source_indices[n], p.index) for n, p in zip(paths, pages, strict=True)]
            )
            _check_pages([sources[k] for k in locations[:, 0]], pages, shape)
            locations = locations.reshape(*shape[: len(shape) - len(page.shape)], 2)
            chunks = [1] * (locations.ndim - 1) + list(page.shape)
            read = functools.partial(_read_pages, sources, locations, page.shape)
            array = LazyArray(read, shape, dtype, chunks)
        else:
            array = open_contiguous_array(
                source, series.dataoffset, shape, dtype.newbyteorder(file.byteorder)
            )
        array.attrs = _read_value_attrs(file, page, dtype)
        voxel = _read_ome_voxel(file) if file.is_ome else _read_imagej_voxel(file, page, axes)
    unnamed = [k for k, axis in enumerate(axes) if axis not in _DIMS]
    dims = [_DIMS.get(axis, f"step_{k}") for k, axis in enumerate(axes)]
    if unnamed and "z" not in dims:
        dims[unnamed[-1]] = "z"
    ds = decode_cf_values(xr.Dataset(split_channels(array.to_variable(dims))))
    factors, units = unify_units([unit for _, _, unit in voxel.values()])
    for (dim, (step, origin, _)), factor, unit in zip(voxel.items(), factors, units, strict=True):
        attrs = {"units": unit} if unit else {}
        if dim in ds.dims:
            ds[dim] = (dim, factor * step * (np.arange(ds.sizes[dim]) - origin), attrs)
        elif dim == "z":
            ds.encoding["slice_spacing"] = factor * step, attrs
    ds.encoding["fingerprints"] = [member.fingerprint for member in sources]
    ds.encoding["member_paths"] = [member.path for member in sources]
    return ds.assign_attrs(slice_of_stack=1) if len(ds.dims) == 2 else ds


@contextlib.contextmanager
def _open_file(source: Source) -> Iterator[Any]:
    """Yield the file, and raise for corruption, which tifffile only logs before dropping pages."""
    tifffile = import_extra("tifffile", "formats")
    errors, thread = [], threading.get_ident()

    def capture_error(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.ERROR:
            errors.append(record.getMessage())
        return record.thread != thread

    tifffile.logger().addFilter(capture_error)
    try:
        with wrap_read_errors(source.path), source.open() as raw, tifffile.TiffFile(raw) as file:
            yield file
    finally:
        tifffile.logger().removeFilter(capture_error)
        if errors:
            raise InputError(f"{source.path} is corrupt or truncated: {errors[0]}")


def _check_pages(sources: list[Source], pages: list[Any], shape: tuple[int, ...]) -> None:
    """Check that each of `pages` is complete in the corresponding entry of `sources`."""
    first = pages[0].keyframe
    if len(pages) * first.size != math.prod(shape):
        raise InputError(f"the file is truncated: {len(pages)} images for the shape {shape}")
    ends = [max(map(sum, zip(p.dataoffsets, p.databytecounts, strict=True))) for p in pages]
    is_uncompressed = first.compression == 1 and all(first.databytecounts)
    # No codec reaches a compression ratio of 2**20.
    required = dict.fromkeys(
        sources, first.size * first.bitspersample // (8 if is_uncompressed else 2**23)
    )
    for source, end in zip(sources, ends, strict=True):
        required[source] = max(required[source], end)
    for source, byte_count in required.items():
        check_min_size(source, byte_count)
    if first.compression not in import_extra("tifffile", "formats").TIFF.DECOMPRESSORS:
        import_extra("imagecodecs", "formats")
        raise MissingExtraError(f"no installed codec reads the compression {first.compression!r}")


def _read_value_attrs(file: Any, page: Any, dtype: np.dtype) -> dict[str, Any]:
    """Return ImageJ's linear calibration and GDAL's no-data value as CF attributes."""
    attrs: dict[str, Any] = {}
    imagej = file.imagej_metadata or {}
    if imagej.get("cf") == 0 and {"c0", "c1"} <= set(imagej) and dtype.kind in "iu":
        attrs = {"scale_factor": np.float32(imagej["c1"]), "add_offset": np.float32(imagej["c0"])}
        if (unit := _unescape_text(imagej.get("vunit", "Gray Value"))) != "Gray Value":
            attrs["units"] = unit
    # tifffile reports 0 for a value that the data type cannot hold.
    if (text := page.tags.valueof("GDAL_NODATA")) and (page.nodata or not text.strip("0. ")):
        attrs["_FillValue"] = dtype.type(page.nodata)
    return attrs


def _read_ome_voxel(file: Any) -> dict[str, tuple[float, float, str]]:
    """Return the voxel size, the index of the origin, and the unit of each axis that has a size."""
    images = import_extra("tifffile", "formats").xml2dict(file.ome_metadata)["OME"].get("Image")
    if not images:  # the metadata is in a companion file
        return {}
    pixels = (images[0] if isinstance(images, list) else images)["Pixels"]
    return {
        axis.lower(): (float(size), 0, _parse_unit(pixels.get(f"PhysicalSize{axis}Unit", "µm")))
        for axis in "XYZ"
        if (size := pixels.get(f"PhysicalSize{axis}"))
    }


def _read_imagej_voxel(file: Any, page: Any, axes: str) -> dict[str, tuple[float, float, str]]:
    """Return `_read_ome_voxel` for ImageJ, where ``yunit`` and ``zunit`` default to ``unit``."""
    imagej = file.imagej_metadata or {}
    # Otherwise the resolution tag is a print resolution, such as 72 dpi.
    if "unit" not in imagej and "spacing" not in imagej:
        return {}
    steps = {
        axis: 1 / (resolution or 1)
        for axis, resolution in zip("xy", page.get_resolution(), strict=True)
    }
    if "spacing" in imagej or len(axes) > len(page.axes):  # a stack omits a spacing of 1
        steps["z"] = abs(float(imagej.get("spacing", 1))) or 1.0
    return {
        axis: (
            step,
            float(imagej.get(f"{axis}origin", 0)),
            _parse_unit(imagej.get(f"{axis}unit", imagej.get("unit", ""))),
        )
        for axis, step in steps.items()
    }


def _parse_unit(text: Any) -> str:
    unit = _unescape_text(text)
    return "" if unit in ("pixel", "pixels", "reference frame") else unit


def _unescape_text(text: Any) -> str:
    """Decode the escapes with which ImageJ writes characters outside ASCII."""
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), str(text))


def _read_pages(
    sources: list[Source], locations: np.ndarray, plane_shape: tuple[int, ...], slices: Slices
) -> np.ndarray:
    """Read `slices`; `locations` holds the source index and the page index of each plane."""
    ndim = locations.ndim - 1
    selected = locations[slices[:ndim]]
    parts = []
    for source_index, rows in itertools.groupby(
        selected.reshape(-1, 2).tolist(), lambda row: row[0]
    ):
        with _open_file(sources[source_index]) as file:
            values = file.asarray([index for _, index in rows], maxworkers=1)
        parts.append(values.reshape(-1, *plane_shape))
    values = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return values.reshape(*selected.shape[:-1], *plane_shape)[index_last_axes(slices[ndim:])]
