"""Voxel kernels. All use grid-stride loops: launch them with `get_launch_size` items.

A block of symbols is flat and padded with the missing symbol, so each neighbour has a constant
offset and no loop needs a boundary test.
"""

from typing import Any

import numpy as np

from lvdask.core.devices import Array
from lvdask.kernels.histogram import add_pair, close_band, get_warp_size, open_band
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import atomic_add, get_thread_count, get_thread_index


@kernel
def quantise_values(
    n: int,
    values: Array,
    length: int,
    starts: Array,
    edges: Array,
    low: Any,
    high: float,
    origin: float,
    scale: float,
    span: int,
    place_value: int,
    missing: int,
    codes: Array,
) -> None:
    """Add the bin index of each value to `codes`, as the digit with weight `place_value`.

    Row r of `values`, of `length` items, is written to ``codes[starts[r]:]``. The bin is estimated
    from `origin` and `scale`, then refined by binary search over `span` bins, so the result agrees
    exactly with `edges`. A `place_value` of 1 overwrites the code.
    """
    last = np.float64(len(edges) - span)
    for row in range(
        get_thread_index() // get_warp_size(), len(starts), get_thread_count() // get_warp_size()
    ):
        source = np.uint64(row * length)
        target = np.uint64(starts[row])
        for i in range(get_thread_index() % get_warp_size(), length, get_warp_size()):
            value = np.float64(values[source + np.uint64(i)])
            inside = (value >= low) & (value <= high)
            value = value if inside else low
            k = np.uint64(np.int64(min(max((value - origin) * scale, np.float64(0)), last)))
            if span > 2:
                step = np.uint64(span) >> np.uint64(1)
                while step > np.uint64(1):
                    k += step * np.uint64(value >= edges[k + step])
                    step = step >> np.uint64(1)
            code = np.int64(k) + np.int64(value >= edges[k + np.uint64(1)])
            if place_value > 1:
                previous = np.int64(codes[target + np.uint64(i)])
                inside = inside & (previous != missing)
                code = previous + code * place_value
            codes[target + np.uint64(i)] = np.uint64(code if inside else missing)


@kernel
def count_pairs(
    n: int, centres: Array, contexts: Array, offsets: Array, table_width: int, table: Array
) -> None:
    """Count ``(centres[j], contexts[j + offset])`` for each offset; ``side - 1`` is missing."""
    band = open_band(table)
    unrolled_count = len(offsets) // 4 * 4
    for j in range(get_thread_index(), len(centres), get_thread_count()):
        index = np.uint64(j)
        centre = centres[index]
        if centre != table_width - 1:
            for k in range(0, unrolled_count, 4):
                a, b, c, d = _load_four_symbols(contexts, index, offsets, k)
                add_pair(band, table, table_width, centre, a)
                add_pair(band, table, table_width, centre, b)
                add_pair(band, table, table_width, centre, c)
                add_pair(band, table, table_width, centre, d)
            for m in range(unrolled_count, len(offsets)):
                add_pair(band, table, table_width, centre, contexts[index + offsets[np.uint64(m)]])
    close_band(band, table, table_width)


@device_function
def _load_four_symbols(
    symbols: Array, index: Any, offsets: Array, k: int
) -> tuple[int, int, int, int]:
    return (
        symbols[index + offsets[np.uint64(k)]],
        symbols[index + offsets[np.uint64(k + 1)]],
        symbols[index + offsets[np.uint64(k + 2)]],
        symbols[index + offsets[np.uint64(k + 3)]],
    )


@kernel
def look_up_keys(n: int, keys: Array, table: Array, out: Array) -> None:
    """Set ``out = table[keys]``, without the copy of the keys that indexing makes."""
    for j in range(get_thread_index(), len(keys), get_thread_count()):
        out[np.uint64(j)] = table[np.uint64(keys[np.uint64(j)])]


@kernel
def accumulate_keys(n: int, keys: Array, weights: Array, counts: Array, sums: Array) -> None:
    """Count each key, and sum its weights unless `weights` is empty."""
    for j in range(get_thread_index(), len(keys), get_thread_count()):
        key = keys[np.uint64(j)]
        atomic_add(counts, key, np.uint64(1))
        if len(weights) > 0:
            atomic_add(sums, key, weights[np.uint64(j)])


@kernel
def predict_centres(
    n: int,
    symbols: Array,
    step: int,
    centre: int,
    offsets: Array,
    scores: Array,
    missing: int,
    sums: Array,
    out: Array,
) -> None:
    """Find the symbol with the highest total score for each context; the lowest index on ties.

    Voxel j is ``symbols[j * step + centre]`` and its context ``symbols[j * step + offsets]``.
    `scores` is flat, with a row per context symbol and zeros for `missing`. Its width, the number
    of `sums` per thread, is a power of two that divides every score, so the low bits of a sum can
    encode the candidate's index.
    """
    width = len(sums) // get_thread_count()
    thread_id = np.uint64(get_thread_index())
    stride = np.uint64(get_thread_count())
    for j in range(get_thread_index(), len(out), get_thread_count()):
        index = np.uint64(j * step)
        out[j] = np.uint64(missing)
        if symbols[index + np.uint64(centre)] != missing:
            for w in range(width):
                sums[np.uint64(w) * stride + thread_id] = width - 1 - w
            has_context = False
            for k in range(0, len(offsets), 4):
                # A context has an even number of voxels, so the last iteration may have only two.
                a = np.int64(symbols[index + offsets[k]])
                b = np.int64(symbols[index + offsets[k + 1]])
                c = np.int64(missing)
                d = np.int64(missing)
                if k + 2 < len(offsets):
                    c = np.int64(symbols[index + offsets[k + 2]])
                    d = np.int64(symbols[index + offsets[k + 3]])
                has_context = has_context | (min(min(a, b), min(c, d)) != missing)
                row_a = np.uint64(a) * np.uint64(width)
                row_b = np.uint64(b) * np.uint64(width)
                row_c = np.uint64(c) * np.uint64(width)
                row_d = np.uint64(d) * np.uint64(width)
                for x in range(width):
                    u = np.uint64(x)
                    sums[u * stride + thread_id] += (
                        scores[row_a + u]
                        + scores[row_b + u]
                        + scores[row_c + u]
                        + scores[row_d + u]
                    )
            best = sums[thread_id]
            for y in range(width):
                best = max(best, sums[np.uint64(y) * stride + thread_id])
            if has_context:
                out[j] = np.uint64(width - 1 - (best & (width - 1)))
