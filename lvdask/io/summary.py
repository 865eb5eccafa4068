"""The description of a file that ``lvdask info`` prints, as (label, text) lines."""

import collections
import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.geometry import find_geometry
from lvdask.datamodel.grid import find_grid
from lvdask.datamodel.particles import DIM, get_axis_names
from lvdask.io.formats import FORMAT_DESCRIPTIONS, detect_format, wrap_read_errors
from lvdask.io.particles.dispatch import PARTICLE_FORMATS
from lvdask.io.particles.reader import choose_step, open_particle_series
from lvdask.io.paths import Files, find_files
from lvdask.io.volumes.reader import VOLUME_FORMATS, open_volume
from lvdask.storage import format

type Lines = list[tuple[str, str]]

_MAX_LISTED_SOURCES = 20


def describe_files(
    files: Files, particle_options: dict, volume_options: dict, step: int = 0
) -> Lines:
    """Open `files` as a saved result, as particles or as a volume, and describe the content."""
    paths = find_files(files)
    if all(map(is_saved_result, paths)):
        return [line for path in paths for line in _describe_saved_result(path)]
    format_name = _choose_format(paths[0], volume_options)
    name = paths[0] if len(paths) == 1 else f"{len(paths)} files, from {paths[0]} to {paths[-1]}"
    lines = [
        ("file", name),
        ("format", FORMAT_DESCRIPTIONS["parquet" if format_name == "directory" else format_name]),
    ]
    ds, step_count = open_particles_or_volume(paths, particle_options, volume_options, step)
    return lines + (
        _describe_particles(ds, step % step_count, step_count)
        if step_count
        else _describe_volume(ds)
    )


def open_particles_or_volume(
    paths: list[str], particle_options: dict, volume_options: dict, step: int | None
) -> tuple[xr.Dataset, int]:
    """Return a step of particles and the number of steps, or else a volume and 0."""
    format_name = _choose_format(paths[0], volume_options)
    particle_errors: list[str] = []
    if format_name in PARTICLE_FORMATS:
        try:
            series = open_particle_series(paths, **particle_options)
            return series[choose_step(series, step, paths)], len(series)
        except InputError as error:
            if format_name not in VOLUME_FORMATS or any(
                particle_options.get(k) for k in ("positions", "particle_type")
            ):
                raise
            particle_errors.append(str(error))
    try:
        return open_volume(paths, **volume_options), 0
    except InputError as error:
        if particle_errors in ([], [str(error)]):
            raise
        first, second = (
            text.removeprefix(paths[0]).lstrip(": ") for text in (*particle_errors, str(error))
        )
        raise InputError(f"{paths[0]} as particles: {first}. As a volume: {second}") from error


def _choose_format(path: str, volume_options: dict) -> str:
    with wrap_read_errors(path):
        return "raw" if volume_options.get("shape") else detect_format(path)


def is_saved_result(path: str) -> bool:
    """Return whether `path` is a result that lvdask saved."""
    return "://" not in path and format.read_header(Path(path)) is not None


def _describe_saved_result(path: str) -> Lines:
    kind, params, ds = format.read_result(path)
    header = format.read_header(Path(path)) or {}
    job = f" from 'lvdask {ds.attrs['lvdask_job']}'" if "lvdask_job" in ds.attrs else ""
    lines = [("file", path), ("format", f"{kind}{job}, saved by lvdask {header['version']}")]
    if kind == "DataFrame":
        table = format.decode_plain_object(kind, params, ds)
        lines.append(("kind", f"table of {len(table):,} rows"))
        return lines + _align_rows(
            [[str(name), str(dtype)] for name, dtype in table.dtypes.items()]
        )
    if kind in ("Shapes", "ShapeIndex"):
        return lines + _describe_shapes(params, ds)
    if settings := [f"{key}={value!r}" for key, value in params.items() if kind != "DataArray"]:
        lines.append(("parameters", ", ".join(settings)))
    if get_axis_names(ds) and "box_min" in ds.attrs:
        lines += _describe_particles(ds, 0, 1)
    elif ds.attrs.get("lvdask_job") == "volume":
        lines += _describe_volume(ds)
    else:
        sizes = ", ".join(f"{size:,} {dim}" for dim, size in ds.sizes.items())
        lines += [
            ("size", f"{sizes}; {_format_bytes(ds.nbytes)}"),
            *_describe_fields(ds, list(ds.data_vars)),
        ]
    parts = [
        f"{name} ({part['kind']})"
        for name in header["entries"]
        if (part := format.read_header(Path(path, name)))
    ]
    return lines + [("parts", ", ".join(parts))] * bool(parts)


def _describe_shapes(params: dict[str, Any], ds: xr.Dataset) -> Lines:
    lines = [("size", f"{ds.sizes['shape']:,} shapes; {_format_bytes(ds.nbytes)}")]
    if "code" in ds:
        contents = [f"codes of length {ds.sizes['latent']}"]
        contents += [name for name in ("shapes", "model") if name in params]
        lines.append(("holds", ", ".join(contents)))
        sources = ds["table_source"].to_numpy() if "table_source" in ds else np.array([])
    else:
        sources = np.array(params["sources"])[ds["source"].to_numpy()]
    counts = collections.Counter(sources.tolist())
    rows = [[str(name), f"{count:,} shapes"] for name, count in counts.items()]
    more = [("", f"and {len(rows) - _MAX_LISTED_SOURCES:,} more")] * (
        len(rows) > _MAX_LISTED_SOURCES
    )
    return lines + _align_rows(rows[:_MAX_LISTED_SOURCES], "sources") + more


def _describe_particles(ds: xr.Dataset, step: int, step_count: int) -> Lines:
    axes = get_axis_names(ds)
    lines = [("kind", f"particles in {len(axes)}-D")]
    if step_count > 1:
        lines.append(("steps", f"{step_count:,}; below is step {step}"))
    lines.append(("size", f"{ds.sizes[DIM]:,} particles; {_format_bytes(ds.nbytes)}"))
    if "particle_type" in ds.attrs:
        lines.append(("type", " ".join(map(str, np.ravel(ds.attrs["particle_type"])))))
    corners = zip(axes, ds.attrs["box_min"], ds.attrs["box_max"], ds.attrs["periodic"], strict=True)
    lines += _align_rows(
        [
            [
                axis,
                _format_range(low, high, ds[axis].attrs.get("units")),
                "periodic" if is_periodic else "open",
            ]
            for axis, low, high, is_periodic in corners
        ],
        "box",
    )
    if "origin_longitude" in ds.attrs:
        location = f"{ds.attrs['origin_longitude']:g} E, {ds.attrs['origin_latitude']:g} N"
        lines.append(("origin", f"{location}; x, y and z point east, north and up from there"))
    names = [
        name for name in [*ds.data_vars, *ds.coords] if DIM in ds[name].dims and name not in axes
    ]
    sizes = ds["x"].chunksizes[DIM]
    return [
        *lines,
        *_describe_fields(ds, names),
        ("chunks", f"{len(sizes):,} of up to {max(sizes):,} particles"),
    ]


def _describe_volume(ds: xr.Dataset) -> Lines:
    grid = find_grid(ds)
    first_step = ds.isel(dict.fromkeys(grid.pooled, 0))
    first_step = grid.trim(first_step) if grid.starts else first_step
    geometry = find_geometry(first_step, grid, curvilinear=False)
    shape = " x ".join(f"{ds.sizes[dim]:,} {dim}" for dim in (*grid.pooled, *grid.dims))
    rows = []
    for dim, axis, is_periodic in zip(grid.dims, grid.axes, grid.periodic, strict=True):
        k = "xyz".index(axis)
        values = np.asarray(geometry.coords[k])
        steps = np.diff(values.ravel())
        if geometry.affine is not None:
            edge = geometry.affine[:, k] * (steps[0] if len(steps) else 1)
            extent, spacing_text = "", f"steps by {_format_point(edge)} {geometry.units[k]}"
        elif values.size > ds.sizes[dim]:
            extent, spacing_text = (
                _format_range(np.nanmin(values), np.nanmax(values), geometry.units[k]),
                "curved",
            )
        else:
            extent = _format_range(values.flat[0], values.flat[-1], geometry.units[k])
            is_uniform = len(steps) and np.allclose(steps, steps.mean(), rtol=1e-3, atol=0)
            spacing_text = (
                f"steps of {steps.mean():.6g}" if is_uniform else "uneven steps" * bool(len(steps))
            )
        rows.append([str(dim), extent, spacing_text, "periodic" if is_periodic else "open"])
    lines = [
        ("kind", f"volume in {len(grid.dims)}-D"),
        ("size", f"{shape}; {_format_bytes(ds.nbytes)}"),
    ]
    lines += _align_rows(rows, "box")
    if geometry.affine is not None:
        corner = geometry.affine @ [*(np.asarray(coord).flat[0] for coord in geometry.coords), 1]
        lines.append(
            (
                "origin",
                f"{_format_point(corner)} {geometry.units[0]}; the grid is rotated or sheared",
            )
        )
    pooled = [
        [str(dim), _format_range(ds[dim].values[0], ds[dim].values[-1], ds[dim].attrs.get("units"))]
        for dim in grid.pooled
        if dim in ds.coords
    ]
    largest = max(ds.data_vars.values(), key=lambda array: array.size)
    chunks = largest.chunks or [(size,) for size in largest.shape]
    chunk_count, chunk_shape = (
        math.prod(map(len, chunks)),
        " x ".join(str(max(sizes)) for sizes in chunks),
    )
    lines += _align_rows(pooled, "steps") + _describe_fields(ds, list(ds.data_vars))
    return [*lines, ("chunks", f"{chunk_count:,} of up to {chunk_shape}")]


def _describe_fields(ds: xr.Dataset, names: list[Hashable]) -> Lines:
    rows = []
    for name in names:
        array = ds[name]
        dims = [
            f"{size}" if DIM in array.dims else str(dim)
            for dim, size in array.sizes.items()
            if dim != DIM
        ]
        dtype = "text" if array.dtype.kind in "OSUT" else array.dtype.name
        rows.append(
            [
                str(name),
                dtype + f" ({', '.join(dims)})" * bool(dims),
                str(array.attrs.get("units", "")),
            ]
        )
    return _align_rows(rows or [["none"]])


def _align_rows(rows: list[list[str]], title: str = "fields") -> Lines:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    texts = ("  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True) if w) for row in rows)
    return [("" if k else title, text) for k, text in enumerate(texts)]


def _format_range(first: Any, last: Any, units: Any) -> str:
    def format_value(value: Any) -> str:
        if isinstance(value, np.datetime64):
            return str(np.datetime_as_string(value, "auto"))
        return f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)

    return f"{format_value(first)} to {format_value(last)} {units or ''}".strip()


def _format_point(values: np.ndarray) -> str:
    return "(" + ", ".join(f"{value:.6g}" for value in values + 0.0) + ")"


def _format_bytes(byte_count: int) -> str:
    power = min(int(math.log10(max(byte_count, 1))) // 3, 5)
    return f"{byte_count / 1000**power:.3g} {' kMGTP'[power].strip()}B"
