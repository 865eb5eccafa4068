"""Lazily indexed arrays backed by files, and their conversion to labelled Datasets."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from dask.tokenize import tokenize
from xarray.core import indexing

from lvdask.core.errors import InputError
from lvdask.io.formats import check_min_size, wrap_read_errors
from lvdask.io.sources import Source

type Slices = tuple[slice, ...]

_MIN_SEEK_BYTES = 2**16


@dataclasses.dataclass
class LazyArray:
    """An array whose values come from ``read(slices)``, with one unit-step slice for each axis.

    `read` is pickled for workers, so it opens the file itself. `chunks` is the shape of the
    smallest independently readable block, and `dims` are the file's dimension names, if any.
    """

    read: Callable[[Slices], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: Sequence[int] | None = None
    attrs: dict[str, Any] = dataclasses.field(default_factory=dict)
    dims: Sequence[str] | None = None

    def to_variable(self, dims: Sequence[Hashable]) -> xr.Variable:
        """Return a lazily indexed variable with the dimensions `dims`."""
        preferred = dict(zip(dims, self.chunks, strict=True)) if self.chunks else {}
        data = indexing.LazilyIndexedArray(_BackendAdapter(self.read, self.shape, self.dtype))
        return xr.Variable(dims, data, self.attrs, {"preferred_chunks": preferred})

    def split_fields(self) -> dict[str, "LazyArray"]:
        """Return a lazy array for each field of a structured array."""
        return {
            name: LazyArray(
                functools.partial(_read_field, self.read, name, len(self.shape)),
                (*self.shape, *self.dtype[name].shape),
                self.dtype[name].base,
            )
            for name in self.dtype.names or ()
        }


def open_contiguous_array(
    source: Source, offset: int, shape: Sequence[int], dtype: Any
) -> LazyArray:
    """Return the C-contiguous array at byte `offset`, after checking the file size."""
    shape, dtype = tuple(int(size) for size in shape), np.dtype(dtype)
    if dtype.hasobject:
        raise InputError(
            "the file has pickled objects, which are never loaded: save numeric arrays"
        )
    if min((offset, *shape)) < 0:
        raise InputError(f"the header is corrupt: shape={shape}, offset={offset}")
    check_min_size(source, offset + math.prod(shape) * dtype.itemsize)
    return LazyArray(
        functools.partial(_read_contiguous, source, offset, shape, dtype), shape, dtype
    )


def index_last_axes(slices: Slices) -> Any:
    """Return the index that applies `slices` to the last axes of an array."""
    return (..., *slices)


def chunk_dataset(ds: xr.Dataset, sizes: Mapping[Hashable, Any], token: str) -> xr.Dataset:
    """Chunk the variables along the dimensions in `sizes`, with deterministic task keys."""
    variables = {
        name: variable.chunk(
            {dim: sizes.get(dim, -1) for dim in variable.dims},
            name=f"read-{tokenize(token, name, repr(sizes))}",
        )
        for name, variable in ds.variables.items()
        if set(sizes) & set(variable.dims) and name not in ds.xindexes
    }
    coords = {name: variables.pop(name) for name in list(variables) if name in ds.coords}
    return ds.assign(variables).assign_coords(coords)


def split_channels(variable: xr.Variable) -> dict[str, xr.Variable]:
    """Return a variable for each index along ``channel`` and ``sample``; else just ``values``."""
    variables = {"values": variable}
    for dim in ("channel", "sample"):
        if dim in variable.dims:
            variables = {
                f"{name}_{dim}_{k}".removeprefix("values_"): part.isel({dim: k})
                for name, part in variables.items()
                for k in range(part.sizes[dim])
            }
    return variables


def create_grid_dataset(
    variables: Mapping[str, xr.Variable],
    origin: np.ndarray,
    step_matrix: np.ndarray,
    units: str = "",
    dims: Sequence[str] = "xyz",
) -> xr.Dataset:
    """Return a Dataset with index (i, j, k) along `dims` at ``origin + step_matrix @ (i, j, k)``.

    An axis-aligned grid gets 1-D coordinates. Any other gets indices and the attribute ``affine``.
    """
    if not (
        np.isfinite(step_matrix).all() and np.isfinite(origin).all() and np.linalg.det(step_matrix)
    ):
        raise InputError(
            f"the header has a singular or non-finite voxel geometry: origin={origin.tolist()}, "
            f"steps={step_matrix.tolist()}"
        )
    dataset = xr.Dataset(variables)
    is_axis_aligned = not (step_matrix - np.diag(np.diag(step_matrix))).any()
    for k, dim in enumerate(dims):
        if dim in dataset.dims:
            index = np.arange(dataset.sizes[dim])
            attrs = {"units": units} if units and is_axis_aligned else {}
            dataset[dim] = (
                dim,
                origin[k] + step_matrix[k, k] * index if is_axis_aligned else index,
                attrs,
            )
    if not is_axis_aligned:
        matrix = np.column_stack([step_matrix, origin]).ravel().tolist()
        for array in dataset.data_vars.values():
            array.attrs.update(affine=matrix, affine_dims=list(dims), affine_units=units)
    return dataset


class _BackendAdapter(xr.backends.BackendArray):
    def __init__(self, read: Callable[..., np.ndarray], shape: Sequence[int], dtype: Any) -> None:
        self.read = read
        self.shape = tuple(int(size) for size in shape)
        self.dtype = np.dtype(dtype).newbyteorder("=")

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read_values)

    def _read_values(self, key: tuple[int | slice, ...]) -> np.ndarray:
        index_ranges = [
            range(size)[k] if isinstance(k, slice) else range(k, k + 1)
            for k, size in zip(key, self.shape, strict=True)
        ]
        post_index = tuple(slice(None, None, k.step) if isinstance(k, slice) else 0 for k in key)
        if not all(index_ranges):
            return np.empty(
                [len(r) for r, k in zip(index_ranges, post_index, strict=True) if k], self.dtype
            )
        values = self.read(tuple(slice(r[0], r[-1] + 1) for r in index_ranges))
        return np.asarray(values, self.dtype)[post_index]


def _read_field(
    read: Callable[[Slices], np.ndarray], name: str, ndim: int, slices: Slices
) -> np.ndarray:
    return read(slices[:ndim])[name][index_last_axes(slices[ndim:])].copy()


def _read_contiguous(
    source: Source, offset: int, shape: tuple[int, ...], dtype: np.dtype, slices: Slices
) -> np.ndarray:
    sizes = [axis_slice.stop - axis_slice.start for axis_slice in slices]
    sliced_axes = [k for k, size in enumerate(sizes) if size < shape[k]]
    # Each read is one contiguous run along the last sliced axis that is large enough for a seek.
    strides = [math.prod(shape[k + 1 :]) * dtype.itemsize for k in range(len(shape))]
    axis = max((k for k in sliced_axes if shape[k] * strides[k] > _MIN_SEEK_BYTES), default=0)
    values = np.empty([*sizes[: axis + 1], *shape[axis + 1 :]], dtype)
    offset += sum(axis_slice.start * strides[k] for k, axis_slice in enumerate(slices[: axis + 1]))
    with wrap_read_errors(source.path), source.open() as file:
        for index in np.ndindex(*sizes[:axis]):
            file.seek(offset + sum(i * stride for i, stride in zip(index, strides, strict=False)))
            run = values[(*index, ...)].reshape(-1).view(np.uint8)
            if file.readinto(run) < run.size:  # type: ignore[attr-defined]
                raise InputError("the file was truncated after it was opened")
    if not dtype.isnative and dtype.names is None:
        values = values.byteswap(inplace=True).view(dtype.newbyteorder())
    return values[index_last_axes(slices[axis + 1 :])].astype(values.dtype, "C", copy=False)
