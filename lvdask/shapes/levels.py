"""Preprocessing for shape extraction: masking fill values, smoothing, and choosing levels."""

import functools
import logging
from collections.abc import Sequence

import dask.array as da
import numpy as np

from lvdask.core.devices import AnyArray, Array, get_array_module, is_lazy, is_on_gpu
from lvdask.core.errors import InputError
from lvdask.datamodel.missing import compute_finite_range, find_fill_values, mask_values
from lvdask.parallel.halos import Box, map_with_halo, to_slices
from lvdask.parallel.scheduling import (
    compute_with_progress,
    get_local_thread_count,
    open_thread_pool,
)
from lvdask.surfaces.marching_cubes import get_sample_dtype

_TRUNCATE = 4  # standard deviations
_ISOLATION_FACTOR = 10  # times the range of all other values
_SAMPLE_SIZE = 2**14


def smooth_volume(data: AnyArray, sigmas: Sequence[float], periodic: Sequence[bool]) -> AnyArray:
    """Apply a Gaussian filter that ignores non-finite values; lazy if `data` is."""
    radii = [int(_TRUNCATE * sigma + 0.5) for sigma in sigmas]
    depth = [(radius, radius) for radius in radii]
    result: da.Array = map_with_halo(
        _smooth_block, data, depth, periodic, tuple(sigmas), dtype=get_sample_dtype(data.dtype)
    )
    return result if is_lazy(data) else result.compute(scheduler="threads")


def prepare_levels(
    data: AnyArray, n: int, sigmas: Sequence[float], periodic: Sequence[bool]
) -> tuple[AnyArray, np.ndarray]:
    """Return `data` smoothed and without undeclared fill values, and `n` levels for it.

    The levels are the midpoints of equal intervals of the range. An isolated extreme value, such as
    a bright inclusion, gets one level in the adjacent gap.
    """
    smooth = functools.partial(smooth_volume, sigmas=sigmas, periodic=periodic)
    arrays = [data, smooth(data)] if any(sigmas) else [data]
    ranges = _compute_ranges(arrays)
    compute_range = functools.partial(_compute_range_without, data)
    if fill_values := find_fill_values(ranges[0][0], ranges[0][1], compute_range)[0]:
        masked = mask_values(data, fill_values)
        arrays = [smooth(masked) if any(sigmas) else masked]
        ranges = _compute_ranges(arrays)
    data, (low, high, *sample_range) = arrays[-1], ranges[-1]
    if low > high:
        raise InputError("the volume has no finite value, so it has no surfaces")
    if low == high:
        raise InputError(f"the volume is {low:g} throughout, so it has no surfaces")
    # All levels in the gap beside an isolated value give the same surface. The sample only rules
    # such a value out, so the result does not depend on it.
    gap_levels: list[float] = []
    if not sample_range[0] < sample_range[1] or _find_isolated((low, high), *sample_range):
        inner = _compute_range_without(data, (low, high))
        isolated = _find_isolated((low, high), *inner)
        isolated = isolated if len(isolated) < n else []
        gap_levels = [(a + b) / 2 for a, b in zip((low, high), inner, strict=True) if a in isolated]
        low, high = (b if a in isolated else a for a, b in zip((low, high), inner, strict=True))
    n -= len(gap_levels)
    logging.getLogger(__name__).info("levels: %d in (%g, %g), and %s", n, low, high, gap_levels)
    return data, np.unique([*gap_levels, *(low + (high - low) / n * (np.arange(n) + 0.5))])


def _find_isolated(extremes: Sequence[float], low: float, high: float) -> list[float]:
    """Return those `extremes` that lie far outside the range from `low` to `high`."""
    margin = _ISOLATION_FACTOR * (high - low)
    return [v for v in extremes if low < high and not low - margin <= v <= high + margin]


def _compute_range_without(data: AnyArray, excluded_values: Sequence[float]) -> tuple[float, float]:
    low, high, *_ = _compute_ranges([data], excluded_values)[0]
    return low, high


def _compute_ranges(
    arrays: list[AnyArray], excluded_values: Sequence[float] = ()
) -> list[tuple[float, ...]]:
    """Return for each array its finite range, and that of a sample without these two values."""
    summarize = functools.partial(_summarize_block, excluded_values=tuple(excluded_values))
    if is_lazy(arrays[0]):
        meta = np.empty((0, 0, 0))
        lazy = [da.map_blocks(summarize, array, chunks=(1, 1, 4), meta=meta) for array in arrays]
        summaries = list(compute_with_progress("finding the range", *lazy))
    else:
        threads = 1 if is_on_gpu(arrays[0]) else get_local_thread_count()
        slab_count, xp = max(threads, arrays[0].size >> 22), get_array_module(arrays[0])
        with open_thread_pool(threads) as map_in_threads:
            summaries = [map_in_threads(summarize, xp.array_split(a, slab_count)) for a in arrays]
    ranges: list[tuple[float, ...]] = []
    for rows in (np.reshape(summary, (-1, 4)) for summary in summaries):
        low, high = rows[:, 0].min(), rows[:, 1].max()
        inner = rows[(rows > low) & (rows < high)]
        ranges.append((low, high, inner.min(initial=np.inf), inner.max(initial=-np.inf)))
    return ranges


def _summarize_block(values: Array, excluded_values: Sequence[float]) -> np.ndarray:
    values = mask_values(values, excluded_values)
    low, high = compute_finite_range(values)
    stride = max(int((values.size / _SAMPLE_SIZE) ** (1 / 3)), 1)
    sample = values[::stride, ::stride, ::stride]
    sample_range = compute_finite_range(sample[(sample > low) & (sample < high)])
    return np.reshape([low, high, *sample_range], (1, 1, 4))


def _smooth_block(values: Array, core: Box, sigmas: tuple[float, ...]) -> Array:
    if is_on_gpu(values):
        from cupyx.scipy.ndimage import gaussian_filter
    else:
        from scipy.ndimage import gaussian_filter

    xp, dtype = get_array_module(values), get_sample_dtype(values.dtype)

    def apply_filter(array: Array) -> Array:
        return gaussian_filter(array.astype(dtype), sigmas, mode="nearest", truncate=_TRUNCATE)

    is_finite = xp.isfinite(values)
    if is_finite.all():  # the same weights as below, to the last bit, at half the cost
        return apply_filter(values)[to_slices(core)] / apply_filter(is_finite[:1, :1, :1])
    total, weight = (
        apply_filter(array)[to_slices(core)]
        for array in (xp.where(is_finite, values, 0), is_finite)
    )
    return total / xp.where(is_finite[to_slices(core)], weight, dtype.type(np.nan))
