"""Latent vectors in any container (DataArray, dataframe or array), processed as chunks of rows."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.array.core import slices_from_chunks
from dask.task_spec import TaskRef
from numpy.typing import DTypeLike

from lvdask.core.devices import AnyArray, Array, get_array_module, is_lazy, is_on_gpu, to_numpy
from lvdask.core.errors import InputError
from lvdask.core.sampling import draw_uniform_by_row, sample_rows
from lvdask.datamodel.alignment import align_rows, as_array
from lvdask.parallel.chunking import choose_chunks
from lvdask.parallel.graph import GraphBuilder, chunk_without_copy, delay_function
from lvdask.parallel.scheduling import compute_with_progress

type RowFunction = Callable[[Array], Array]
"""Maps vectors shaped (rows, latent) to an array with one entry per row."""

_SMALLEST_TASK = 2**15
"""The minimum number of rows for which a Dask task pays off."""


class VectorChunk(NamedTuple):
    """One chunk of a `ChunkedVectors`, as a task receives it."""

    vectors: Array
    """Shaped (leading dimensions..., latent)."""
    weights: Array | None
    slices: tuple[slice, ...]
    """The chunk's location along the leading dimensions of the whole array."""
    shape: tuple[int, ...]
    """The leading shape of the whole array."""
    row_filter: RowFunction | None

    def flatten_rows(self) -> tuple[Array, Array | None]:
        """Return the vectors as (rows, latent), and float64 weights with NaN replaced by 0."""
        vectors = self.vectors.reshape(-1, self.vectors.shape[-1])
        if self.weights is None:
            return vectors, None
        xp = get_array_module(vectors)
        weights = xp.asarray(self.weights).reshape(-1).astype(np.float64)
        if (weights < 0).any() or xp.isinf(weights).any():
            raise InputError("weights must be finite, and not negative")
        return vectors, xp.nan_to_num(weights)

    def select_rows(self) -> tuple[Array, Array | None]:
        """Return `flatten_rows`, without the rows that `row_filter` rejects."""
        vectors, weights = self.flatten_rows()
        if self.row_filter is None:
            return vectors, weights
        index = get_array_module(vectors).flatnonzero(self.row_filter(vectors))
        return vectors.take(index, axis=0), None if weights is None else weights.take(index)

    def get_row_indices(self) -> np.ndarray:
        """Return the flat, C-order index of each row in the whole array."""
        ranges = np.ix_(*(np.arange(part.start, part.stop) for part in self.slices))
        return np.ravel_multi_index(ranges, self.shape).ravel()


class RowSample(NamedTuple):
    """Finite rows on the host, with importance weights that make weighted means unbiased."""

    indices: np.ndarray
    vectors: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class ChunkedVectors:
    """Vectors along the last axis of an array, with their weights and their container."""

    source: Any
    """The container, which supplies the coordinates of results."""
    data: AnyArray
    """A Dask array, or an in-memory array that is processed as one chunk without a graph."""
    weights: da.Array | None = None
    row_filter: RowFunction | None = None
    """Returns the mask of rows to use in samples and statistics; by default, the finite rows."""

    @classmethod
    def from_input(cls, z: Any, weights: Any = None) -> Self:
        """Wrap a DataArray (see `find_vector_dim`), a dataframe or an array."""
        source, data = _extract_vectors(z)
        if weights is not None:
            rows = cls(source, _to_dask_array(data))
            return replace(rows, weights=rows._align_weights(weights))
        needs_graph = is_lazy(data) or (
            not is_on_gpu(data) and math.prod(data.shape[:-1]) >= _SMALLEST_TASK
        )
        return cls(source, _to_dask_array(data) if needs_graph else data)

    @property
    def vectors(self) -> da.Array:
        """The vectors as a Dask array with one chunk along the last axis."""
        return self.data if is_lazy(self.data) else _to_dask_array(self.data)

    @property
    def row_count(self) -> int:
        """The number of vectors."""
        return math.prod(self.data.shape[:-1])

    @property
    def vector_length(self) -> int:
        """The number of values in a vector."""
        return self.data.shape[-1]

    def get_row_coords(self) -> xr.Coordinates:
        """Return the coordinates along the leading dimensions of a DataArray source."""
        coords = self.source.coords.to_dataset()
        return coords.drop_dims(self.source.dims[-1:], errors="ignore").coords

    def compute_per_chunk[T](self, label: str, function: Callable[..., T], *args: Any) -> list[T]:
        """Return ``function(chunk, *args)`` for each `VectorChunk`."""
        if not is_lazy(self.data):
            shape = self.data.shape[:-1]
            slices = tuple(slice(0, size) for size in shape)
            return [function(VectorChunk(self.data, None, slices, shape, self.row_filter), *args)]
        graph = GraphBuilder()
        shared = [graph.share(arg) for arg in args]
        results = [graph.add(function, chunk, *shared) for chunk in self.add_chunk_tasks(graph)]
        return graph.compute(label, results)

    def map_rows(
        self, label: str, function: RowFunction, dtype: DTypeLike, *value_shape: int
    ) -> AnyArray:
        """Apply `function`, which returns `value_shape` values per row; lazy if the source is."""
        if not is_lazy(self.data):
            return _map_chunk(self.data, function)
        graph, source, vectors = GraphBuilder(), self.source, self.vectors
        shared, meta = graph.share(function), get_array_module(vectors).empty(0, dtype)
        blocks = [graph.add(_map_chunk, block, shared) for block in graph.blocks(vectors)]
        mapped = graph.array(blocks, (*vectors.chunks[:-1], *((n,) for n in value_shape)), meta)
        if is_lazy(source.variable if isinstance(source, xr.DataArray) else source):
            return mapped
        return compute_with_progress(label, mapped)[0]

    def add_chunk_tasks(self, graph: GraphBuilder) -> Iterator[TaskRef]:
        """Add a task to `graph` for each `VectorChunk`, and yield references to them."""
        vectors = self.vectors
        blocks = graph.blocks(vectors)
        weights = [None] * len(blocks) if self.weights is None else graph.blocks(self.weights)
        row_filter = graph.share(self.row_filter)
        for parts in zip(blocks, weights, slices_from_chunks(vectors.chunks[:-1]), strict=True):
            yield graph.add(VectorChunk, *parts, vectors.shape[:-1], row_filter)

    def compute_total_weight(self) -> float:
        """Return the sum of the weights, or the row count if there are none."""
        if self.weights is None:
            return float(self.row_count)
        weights_only = replace(self, data=self.weights[..., None])  # does not read the vectors
        return sum(weights_only.compute_per_chunk("summing weights", _sum_weights))

    def draw_sample(self, size: int, seed: int, valid_fraction: float = 1.0) -> RowSample:
        """Return about `size` valid rows in input order, with probability proportional to weight.

        `valid_fraction` is the expected fraction of rows that are finite and pass `row_filter`.
        The vectors are read once, and again with more draws while under ``size / 4`` are valid.
        """
        total = self.compute_total_weight()
        draw_count = int(size / valid_fraction)
        while True:
            rate = draw_count / total if draw_count < self.row_count and total else np.inf
            parts = self.compute_per_chunk("sampling", _sample_chunk, draw_count, rate, seed)
            sample = RowSample(*map(np.concatenate, zip(*parts, strict=True)))
            if len(sample.indices) >= size / 4 or draw_count >= self.row_count:
                order = sample.indices.argsort()
                return RowSample(*(array.take(order, axis=0) for array in sample))
            draw_count *= min(size // (len(sample.indices) + 1), 1000)

    def _align_weights(self, weights: Any) -> da.Array:
        shape = self.data.shape[:-1]
        if isinstance(weights, xr.DataArray) and isinstance(self.source, xr.DataArray):
            sizes: dict[Hashable, int] = dict(zip(self.source.dims[:-1], shape, strict=True))
            variable = xr.Variable(weights.dims, align_rows(self.source, weights, "weights"))
            try:
                weights = variable.set_dims(sizes).transpose(*sizes)
            except ValueError as error:
                raise InputError(f"weights cannot be broadcast to {sizes}: {error}") from error
        weights = align_rows(self.source, weights, "weights")
        if weights.shape != shape or weights.dtype.kind not in "biuf":
            raise InputError(
                f"weights must be numeric with one value per row, shape {shape}; "
                f"got dtype {weights.dtype}, shape {weights.shape}"
            )
        chunks = self.vectors.chunks[:-1]
        return weights.rechunk(chunks) if is_lazy(weights) else chunk_without_copy(weights, chunks)


def label_rows(
    z: Any,
    function: RowFunction,
    fitted: xr.Dataset,
    name: str = "label",
    dtype: DTypeLike = np.int32,
) -> Any:
    """Apply `function`, which returns one `dtype` value per row; the container type is `z`'s.

    The vectors must match `fitted`, as in `match_fitted_columns`.
    """
    is_table = hasattr(type(z), "columns")
    z = _select_named_columns(z, fitted)
    if is_table and is_lazy(z):  # map_partitions avoids computing the partition lengths
        meta = pd.Series(name=name, dtype=np.dtype(dtype))
        return z.map_partitions(_label_partition, delay_function(function), name, meta=meta)

    rows = ChunkedVectors.from_input(z)
    _check_vector_length(rows.vector_length, fitted)
    source, labels = rows.source, rows.map_rows("labelling", function, dtype)
    if isinstance(source, xr.DataArray):
        return xr.DataArray(labels, rows.get_row_coords(), source.dims[:-1], name)
    return pd.Series(labels, source.index, name=name) if is_table else labels


def find_vector_dim(z: xr.DataArray) -> Hashable:
    """Return the dimension along which the vectors lie.

    That is ``latent``, or ``variable`` as from ``Dataset.to_dataarray``, or else the last that is
    not ``particle``.
    """
    others = [dim for dim in reversed(z.dims) if dim != "particle"]
    return next(dim for dim in ("latent", "variable", *others, "particle") if dim in z.dims)


def check_ignored_target(y: Any) -> None:
    """Raise `InputError` if `y` looks like weights, which clustering would silently ignore."""
    if y is None:
        return
    dtype = y.dtype if hasattr(y, "dtype") else np.asarray(y).dtype
    if isinstance(y, xr.DataArray) or dtype.kind == "f":
        raise InputError(
            f"the second argument is y, which clustering ignores, but it holds {dtype} values: "
            "pass weights by keyword, as in fit(z, weights=mass)"
        )


def get_column_names(z: Any) -> list[str]:
    """Return the columns of a dataframe, or the variables of ``Dataset.to_dataarray``, or []."""
    return [str(name) for name in _get_column_labels(z)]


def match_fitted_columns(z: Any, fitted: xr.Dataset) -> Any:
    """Return `z` with the columns of `fitted`, in their order; raise `InputError` on a mismatch.

    The dimension ``latent`` of `fitted` gives the vector length, and its attribute ``columns`` the
    column names, if it was fitted to named columns.
    """
    if get_column_names(z):
        return _select_named_columns(z, fitted)
    _check_vector_length(_extract_vectors(z)[1].shape[-1], fitted)
    return z


def get_table_values(frame: Any) -> AnyArray:
    """Return the values of a pandas or Dask DataFrame: float32 if all columns are, else float64."""
    for name, dtype in frame.dtypes.items():
        if not pd.api.types.is_numeric_dtype(dtype):
            raise InputError(f"the column {name!r} does not hold numbers (dtype {dtype}): drop it")
    is_float32 = all(dtype == np.float32 for dtype in frame.dtypes)
    frame = frame.astype(np.float32 if is_float32 else np.float64)
    return as_array(frame) if is_lazy(frame) else frame.to_numpy()


def _extract_vectors(z: Any) -> tuple[Any, AnyArray]:
    """Return the container and its validated array, both with the vectors along the last axis."""
    if isinstance(z, xr.Dataset):
        raise InputError(f"expected latent vectors, not a Dataset: choose one of {list(z)}")
    if isinstance(z, xr.DataArray):
        z = z.transpose(..., find_vector_dim(z)) if z.ndim else z
        data = z.data if z.variable._in_memory or z.chunks else z.chunk("auto").data
    elif hasattr(z, "columns"):
        data = get_table_values(z)
    else:
        data = z = as_array(z)
    if data.ndim < 2 or 0 in data.shape or data.dtype.kind not in "biuf":
        raise InputError(
            f"latent vectors must be numeric, shaped (rows, ..., latent) and not empty; "
            f"got dtype {data.dtype}, shape {data.shape}"
        )
    return z, data


def _get_column_labels(z: Any) -> Any:
    if isinstance(z, xr.DataArray) and z.ndim and find_vector_dim(z) == "variable":
        return z.indexes.get("variable", ())
    return z.columns if hasattr(type(z), "columns") else ()


def _select_named_columns(z: Any, fitted: xr.Dataset) -> Any:
    """Apply `match_fitted_columns` to a dataframe or a `z` with named columns; else return `z`."""
    names, columns = get_column_names(z), fitted.attrs["columns"]
    if names and columns:
        labels = dict(zip(names, _get_column_labels(z), strict=True))
        if missing := [name for name in columns if name not in labels]:
            raise InputError(f"the table lacks the column {missing[0]!r}, which was fitted")
        selected = [labels[name] for name in columns]
        return z.sel(variable=selected) if isinstance(z, xr.DataArray) else z[selected]
    if names or hasattr(type(z), "columns"):
        _check_vector_length(len(names), fitted)
    return z


def _check_vector_length(length: int, fitted: xr.Dataset) -> None:
    if length != (expected := fitted.sizes["latent"]):
        raise InputError(f"the vectors have length {length}; expected {expected}, as in the fit")


def _to_dask_array(data: AnyArray) -> da.Array:
    if is_lazy(data):
        return data.rechunk({-1: -1})
    if is_on_gpu(data):
        return chunk_without_copy(data, -1)
    chunks = choose_chunks(data.shape[:-1], max_size=2**21, min_size=_SMALLEST_TASK)
    return chunk_without_copy(data, (*chunks, -1))


def _sum_weights(chunk: VectorChunk) -> float:
    weights = chunk.flatten_rows()[1]
    return 0.0 if weights is None else float(weights.sum())


def _sample_chunk(chunk: VectorChunk, size: int, rate: float, seed: int) -> RowSample:
    """Return the chunk's part of a sample that does not depend on the chunking.

    Weighted rows are drawn with probability ``rate * weight``. Unweighted rows are those among
    `size` rows of the whole array.
    """
    vectors, row_weights = chunk.flatten_rows()
    if row_weights is not None:
        indices, row_weights = chunk.get_row_indices(), to_numpy(row_weights)
        with np.errstate(invalid="ignore"):  # a zero weight times the infinite rate of a full draw
            local = np.flatnonzero(draw_uniform_by_row(indices, seed) < rate * row_weights)
        indices, weights = indices[local], np.maximum(row_weights[local], 1 / rate)
    elif len(vectors) and size < np.prod(chunk.shape):
        corners = [part.start for part in chunk.slices], [part.stop - 1 for part in chunk.slices]
        low, high = (int(np.ravel_multi_index(corner, chunk.shape)) for corner in corners)
        indices = sample_rows(int(np.prod(chunk.shape)), size, seed, low, high + 1)
        offsets = np.array(np.unravel_index(indices, chunk.shape)) - np.array(corners[0])[:, None]
        local_shape = chunk.vectors.shape[:-1]
        inside = ((offsets >= 0) & (offsets < np.array(local_shape)[:, None])).all(axis=0)
        local = np.ravel_multi_index(tuple(offsets[:, inside]), local_shape)
        indices, weights = indices[inside], np.ones(len(local))
    else:
        local, weights = np.arange(len(vectors)), np.ones(len(vectors))
        indices = chunk.get_row_indices() if len(vectors) else local
    xp = get_array_module(vectors)
    drawn = vectors.take(xp.asarray(local), axis=0)
    mask = xp.isfinite(drawn).all(axis=1) if chunk.row_filter is None else chunk.row_filter(drawn)
    valid = np.flatnonzero(to_numpy(mask))
    return RowSample(*(array.take(valid, axis=0) for array in (indices, to_numpy(drawn), weights)))


def _map_chunk(vectors: Array, function: RowFunction) -> Array:
    values = function(vectors.reshape(-1, vectors.shape[-1]))
    return values.reshape(*vectors.shape[:-1], *values.shape[1:])


def _label_partition(frame: pd.DataFrame, shared: list[RowFunction], name: str) -> pd.Series:
    return pd.Series(shared[0](get_table_values(frame)), frame.index, name=name)
