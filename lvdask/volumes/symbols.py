"""Encoding of blocks of values as symbols, on the CPU or the GPU.

A voxel's *code* is a mixed-radix number whose digits are the bin indices of its variables, with the
first variable least significant. The *symbols* are the codes that occur, indexed in ascending
order.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lvdask.core.devices import Array, get_array_module, to_numpy
from lvdask.kernels.histogram import get_launch_size
from lvdask.kernels.launch import to_contiguous
from lvdask.volumes import kernels

_MAX_LOOKUP_TABLE_SIZE = 2**22


@dataclasses.dataclass(frozen=True)
class PaddedLayout:
    """The layout of a flat block padded with `radius` missing voxels beyond each face.

    Consecutive rows share the padding between them.
    """

    shape: tuple[int, ...]
    radius: tuple[int, ...]

    @functools.cached_property
    def strides(self) -> np.ndarray:
        """The stride of each axis, in items."""
        padded = np.add(self.shape, self.radius)
        return np.append(np.cumprod(padded[:0:-1])[::-1], 1).astype(np.int64)

    @property
    def margin(self) -> int:
        """The number of items before the first voxel, and after the last."""
        return int(self.strides @ self.radius)

    @property
    def size(self) -> int:
        """The total number of items."""
        return int(self.strides @ np.subtract(self.shape, 1)) + 1 + 2 * self.margin

    def compute_row_starts(self, xp: Any) -> Array:
        """Return the flat index of the first voxel of each row along the last axis."""
        starts = xp.full(1, self.margin, np.int64)
        for size, step in zip(self.shape[:-1], self.strides.tolist(), strict=False):
            starts = (starts[:, None] + step * xp.arange(size)).ravel()
        return starts

    def flatten_offsets(self, offsets: np.ndarray) -> np.ndarray:
        """Flatten (offset, axis) `offsets`, relative to `margin` items before a voxel."""
        return (offsets @ self.strides + self.margin).astype(np.uint64)

    def view_voxels(self, flat: Array) -> Array:
        """Return a view of the voxels in `flat`."""
        strided = get_array_module(flat).lib.stride_tricks.as_strided
        return strided(flat[self.margin :], self.shape, (self.strides * flat.itemsize).tolist())


def count_codes(edges: Sequence[np.ndarray]) -> int:
    """Return the number of possible codes, which is also the code of a missing voxel."""
    return math.prod(len(e) - 1 for e in edges)


def decode_bins(codes: np.ndarray, edges: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Return the bin of each variable in `codes`."""
    return np.unravel_index(codes, [len(e) - 1 for e in edges], order="F")


def get_code_dtype(missing: int) -> type[np.integer]:
    """Return the smallest supported dtype for codes or symbols up to `missing`."""
    return np.uint16 if missing < 2**16 else np.uint32 if missing < 2**32 else np.int64


def encode_values(
    values: Sequence[Array], edges: Sequence[np.ndarray], layout: PaddedLayout | None = None
) -> Array:
    """Return the flat codes of a block of each variable.

    Bins are half-open, except the last. NaN and values outside the edges get the missing code.
    """
    xp = get_array_module(values[0])
    layout = layout or PaddedLayout(values[0].shape, (0,) * values[0].ndim)
    missing = count_codes(edges)
    codes = xp.full(layout.size, missing, get_code_dtype(missing))
    starts = layout.compute_row_starts(xp)
    bins = [len(e) - 1 for e in edges]
    place_values = np.cumprod([1, *bins[:-1]]).tolist()
    # A variable with one bin only masks. It is processed last, with a place value above 1, so that
    # it does not overwrite the code.
    order = sorted(range(len(bins)), key=lambda k: bins[k] == 1)
    for iteration, k in enumerate(order):
        padded, *search = _compute_search_parameters(edges[k])
        kernels.quantise_values(
            get_launch_size(codes),
            to_contiguous(values[k], _get_kernel_dtype(values[k].dtype)).ravel(),
            layout.shape[-1],
            starts,
            xp.asarray(padded),
            *search,
            max(place_values[k], 2) if iteration else 1,
            missing,
            codes,
        )
    return codes


def find_unique_codes(codes: Array, missing: int) -> np.ndarray:
    """Return the sorted codes that occur, other than `missing`, on the host."""
    if missing <= _MAX_LOOKUP_TABLE_SIZE:
        return np.flatnonzero(count_keys(codes, missing + 1)[0][:-1])
    unique_codes = to_numpy(get_array_module(codes).unique(codes, return_counts=True)[0]).astype(
        np.int64
    )
    return unique_codes[unique_codes != missing]


def map_codes(codes: Array, known_codes: np.ndarray, missing: int, entries: np.ndarray) -> Array:
    """Return ``entries[k]`` for each code equal to ``known_codes[k]``, else ``entries[-1]``."""
    xp = get_array_module(codes)
    if missing > _MAX_LOOKUP_TABLE_SIZE:
        ordered = xp.asarray(np.append(known_codes, missing).astype(codes.dtype))
        rows = xp.searchsorted(ordered, codes)
        return xp.asarray(entries)[xp.where(ordered[rows] == codes, rows, len(known_codes))]
    table = np.full(missing + 1, entries[-1])
    table[known_codes] = entries[:-1]
    out = xp.empty(len(codes), entries.dtype)
    kernels.look_up_keys(get_launch_size(codes), codes, xp.asarray(table), out)
    return out


def to_symbols(codes: Array, known_codes: np.ndarray, missing: int) -> Array:
    """Return the index of each code in `known_codes`, or ``len(known_codes)`` if absent."""
    return map_codes(
        codes,
        known_codes,
        missing,
        np.arange(len(known_codes) + 1, dtype=get_code_dtype(len(known_codes))),
    )


def count_keys(
    keys: Array, key_count: int, weights: Array | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the count and the summed weight of each key, on the host."""
    xp = get_array_module(keys)
    counts, sums = xp.zeros(key_count, np.uint64), xp.zeros(0 if weights is None else key_count)
    kernels.accumulate_keys(
        get_launch_size(keys), keys, sums if weights is None else weights, counts, sums
    )
    return to_numpy(counts).astype(np.int64), to_numpy(sums)


def _get_kernel_dtype(dtype: np.dtype) -> type | None:
    return np.uint8 if dtype.kind == "b" else np.float32 if dtype == np.float16 else None


def _compute_search_parameters(
    edges: np.ndarray,
) -> tuple[np.ndarray, float, float, float, float, int]:
    """Return the arguments of `kernels.quantise_values` from ``edges`` to ``span``."""
    bins, inner = len(edges) - 1, edges[1:-1]
    origin, scale, span = 0.0, 0.0, max(1 << (bins - 1).bit_length(), 2)
    if len(inner) > 1:
        step = (inner[-1] - inner[0]) / (len(inner) - 1)
        if np.abs(inner - np.linspace(inner[0], inner[-1], len(inner))).max() < step / 4:
            # Half a bin low, so that the estimate is the correct bin or its predecessor.
            origin, scale, span = float(inner[0] - step / 2), float(1 / step), 2
    padded = np.append(edges[:-1], np.full(max(span - bins, 0), np.inf))
    return padded, float(edges[0]), float(edges[-1]), origin, scale, span
