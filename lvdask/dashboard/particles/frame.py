"""One time step. Arrays stay chunked; only samples and images are gathered."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import psutil
import xarray as xr

from lvdask.core.devices import to_cpu
from lvdask.core.errors import InputError
from lvdask.core.sampling import draw_uniform_by_row, sample_rows
from lvdask.dashboard.figures import compute_color_limits, detect_fill_values
from lvdask.dashboard.widgets import format_title, format_with_units
from lvdask.datamodel.box import Box
from lvdask.datamodel.missing import mask_values
from lvdask.datamodel.particles import DIM, as_particles, get_axis_names, split_components
from lvdask.latent.rows import ChunkedVectors
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.scheduling import (
    compute_with_progress,
    get_active_client,
    persist_with_progress,
)

_MAX_COMPONENTS = 9
_MAX_LABELS = 64
_MIN_LOG_SCALE_RATIO = 1000


class Colouring(NamedTuple):
    """Per-particle colour values: integer labels, or floats scaled from `limits` to [0, 1]."""

    values: da.Array
    title: str
    limits: tuple[float, float] | None = None


class Frame:
    """The particles of one step and their latent vectors.

    Attributes
    ----------
    positions : list of dask.array.Array
        One per axis, normalised to [0, 1] across the box, so float32 suffices in any units.
    """

    def __init__(self, ds: Any, z: Any) -> None:
        self.ds = ds = as_particles(ds)
        self.size, self.axes = ds.sizes[DIM], get_axis_names(ds)
        vectors = ChunkedVectors.from_input(z).vectors
        if vectors.shape[:-1] != (self.size,):
            raise InputError(
                f"there must be one latent vector for each of the {self.size:,} particles, "
                f"and these are shaped {vectors.shape}"
            )
        self.z = persist_if_fits(vectors)
        self.box = Box.from_attrs(ds.attrs, len(self.axes))
        self.low, extent = np.array(self.box.low), np.subtract(self.box.high, self.box.low)
        self.extent = np.where(extent > 0, extent, extent.max() or 1.0)
        self.titles = [format_title(ds[axis]) for axis in self.axes]
        self.positions = [
            persist_if_fits(
                self.get_column(ds[axis].variable).map_blocks(
                    _normalise_positions, *limits, meta=np.empty(0, "f4")
                )
            )
            for axis, *limits in zip(
                self.axes, self.low, self.extent, self.box.periodic, strict=True
            )
        ]
        self.attributes = _find_color_attributes(ds)
        self._cache: dict[str, tuple[Hashable, Any]] = {}

    def get_cached(self, slot: str, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return the value cached in `slot`; call `compute` if `key` has changed."""
        if slot not in self._cache or self._cache[slot][0] != key:
            self._cache[slot] = key, compute()
        return self._cache[slot][1]

    def get_column(self, variable: xr.Variable) -> da.Array:
        """Return one value per particle, on the host, in the chunks of the vectors."""
        return to_cpu(variable.chunk({DIM: self.z.chunks[0]}).data)

    def compute_colouring(self, name: str, seed: int) -> Colouring:
        """Scale an attribute for colouring, by its logarithm if it spans many decades."""
        parts, units = self.attributes[name]
        columns = [self.get_column(part) for part in parts]
        values = columns[0].astype(np.float64)
        for column in columns[1:]:
            values = np.hypot(values, column)
        (sample,) = compute_with_progress("drawing", values[sample_rows(self.size, 20_000, seed)])
        title = format_with_units(name, units)
        is_integer = len(columns) == 1 and parts[0].dtype.kind in "biu"
        if is_integer and sample.min() >= -1 and sample.max() < _MAX_LABELS:
            return Colouring(persist_if_fits(columns[0].astype(np.int32)), title)
        fill_values = detect_fill_values(sample)
        values = values.map_blocks(mask_values, fill_values, meta=np.empty(0))
        sample = mask_values(sample, fill_values)
        limits = compute_color_limits(sample)
        logarithmic = limits[1] > _MIN_LOG_SCALE_RATIO * limits[0] > 0 and (
            np.nanmedian(sample) < limits[1] / 20
        )
        if logarithmic:
            title, limits = f"log10 {title}", tuple(np.log10(limits).tolist())
        scaled = values.map_blocks(_normalise_values, *limits, logarithmic, meta=np.empty(0, "f4"))
        return Colouring(persist_if_fits(scaled), title, limits)

    def sample_particles(
        self, mask: da.Array, rate: float, values: da.Array, seed: int
    ) -> tuple[Any, Any]:
        """Return the positions and `values` of a fraction `rate` of the particles in `mask`."""
        graph = GraphBuilder()
        starts = np.cumsum([0, *self.z.chunks[0][:-1]]).tolist()
        blocks = zip(starts, *map(graph.blocks, (mask, values, *self.positions)), strict=True)
        parts = graph.compute("drawing", [graph.add(_sample_chunk, rate, seed, *b) for b in blocks])
        positions, sampled_values = map(np.concatenate, zip(*parts, strict=True))
        return positions, sampled_values

    def take_rows(self, rows: np.ndarray, values: da.Array) -> tuple[Any, Any]:
        """Return the positions and `values` of `rows`."""
        *positions, sampled_values = compute_with_progress(
            "drawing", *(array[rows] for array in (*self.positions, values))
        )
        return np.column_stack(positions), sampled_values


def persist_if_fits(array: da.Array) -> da.Array:
    """Persist `array` if it needs at most a third of the available memory."""
    if (client := get_active_client()) is None:
        available_bytes = psutil.virtual_memory().available
    else:
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        available_bytes = sum(worker["memory_limit"] or np.inf for worker in workers)
    return persist_with_progress("loading", array) if array.nbytes <= available_bytes / 3 else array


def _find_color_attributes(ds: xr.Dataset) -> dict[str, tuple[list[xr.Variable], Any]]:
    """Return the columns and units of each colour attribute; several columns mean their norm."""
    attributes = {}
    for name in [*ds.data_vars, *ds.coords]:
        array = ds[name]
        if name in ("id", DIM) or "latent" in (name, *array.dims) or DIM not in array.dims:
            continue
        if array.dtype.kind in "biuf" and array.size <= _MAX_COMPONENTS * ds.sizes[DIM]:
            columns, units = split_components(ds, name), array.attrs.get("units")
            if len(columns) > 1:
                attributes[f"|{name}|"] = list(columns.values()), units
            attributes |= {label: ([column], units) for label, column in columns.items()}
    return attributes


def _normalise_positions(
    position: np.ndarray, low: float, extent: float, periodic: bool
) -> np.ndarray:
    normalised = (position.astype(np.float64) - low) / extent
    normalised[np.isinf(normalised)] = np.nan
    return (normalised - np.floor(normalised) if periodic else normalised).astype(np.float32)


def _normalise_values(values: np.ndarray, low: float, high: float, logarithmic: bool) -> np.ndarray:
    if logarithmic:
        values = np.log10(values.clip(10.0**low))
    return ((values - low) / (high - low)).clip(0, 1).astype(np.float32)


def _sample_chunk(
    rate: float, seed: int, start: int, mask: np.ndarray, values: np.ndarray, *positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    rows = np.flatnonzero(mask)
    rows = rows[draw_uniform_by_row(rows + start, seed) < rate]
    points = np.column_stack([column[rows] for column in positions])
    is_finite = np.isfinite(points).all(axis=1)
    return points[is_finite], values[rows[is_finite]]
