"""Tasks on one tile: encoding its patches, or listing their particles."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lvdask.core.buffers import BufferPool
from lvdask.core.devices import Array, get_array_module, to_numpy
from lvdask.core.sampling import draw_uniform_by_row
from lvdask.kernels.launch import kernel
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.kernels.simd import PADDING
from lvdask.neighbors.cell_list import (
    CandidateRanges,
    build_cell_list,
    find_candidate_ranges,
    sort_columns,
    split_into_batches,
)
from lvdask.parallel.scheduling import limit_blas_threads, open_thread_pool
from lvdask.parallel.shuffle import RecordBatch, take_rows
from lvdask.particles.encoders.geoconv.network import Encoder
from lvdask.particles.encoders.geoconv.sums import compute_patch_sums

DISTANCE_BINS = 64
_MAX_LISTED_NEIGHBOURS = 2**20


class Neighbours(NamedTuple):
    """The particles of each patch of a batch, copied side by side."""

    candidates: CandidateRanges
    """One range for each centre."""
    xyz: Array
    values: Array


def encode_tile(
    tile: RecordBatch, points: RecordBatch | None, radius: float, encoder: Encoder, threads: int = 1
) -> RecordBatch:
    """Return ``row`` and the latent ``value`` of `points`, or else of the tile's own particles."""
    cell_list = build_cell_list(tile["position"], radius)
    values = sort_columns(tile["values"], cell_list.order)
    xp = get_array_module(values)
    if points is None:
        rows = tile["row"].take(cell_list.order)
        centre_indices = xp.flatnonzero(rows >= 0)  # ghosts have negative rows
        rows = rows.take(centre_indices)
    else:
        # Sorting the points too makes neighbouring ones read the same memory.
        points = take_rows(points, build_cell_list(points["position"], radius).order)
        rows = points["row"]
    out = xp.empty((len(rows), encoder.size), np.float32)
    encoder = encoder.to(xp)

    def encode_batches(thread_batches: list[slice]) -> None:
        pool = BufferPool(xp)
        with limit_blas_threads(values):
            for batch in thread_batches:
                if points is None:
                    index = centre_indices[batch]
                    centres = xp.ascontiguousarray(cell_list.xyz.take(index, axis=1).T)
                else:
                    index, centres = None, points["position"][batch] / radius
                sums = compute_patch_sums(
                    find_candidate_ranges(cell_list, centres, pool),
                    cell_list.xyz,
                    values,
                    index,
                    pool,
                )
                out[batch] = encoder(sums, pool.matmul)
                pool.release_all()

    batch_slices = list(split_into_batches(rows))
    threads = min(threads, len(batch_slices))
    with open_thread_pool(threads) as parallel_map:
        parallel_map(encode_batches, [batch_slices[k::threads] for k in range(threads)])
    return {"row": rows, "value": out}


@kernel
def _list_neighbours(
    n: int,
    centres: Array,
    range_counts: Array,
    ranges: Array,
    xyz: Array,
    listed: Array,
    index: Array,
) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        cursor = listed[i, 0, 0]
        for range_index in range(range_counts[i]):
            for j in range(ranges[i, range_index, 0], ranges[i, range_index, 1]):
                dx, dy = xyz[0, j] - centres[i, 0], xyz[1, j] - centres[i, 1]
                dz = xyz[2, j] - centres[i, 2]
                index[cursor] = j
                cursor += np.int32(dx * dx + dy * dy + dz * dz <= 1)
        listed[i, 0, 1] = cursor


def _iterate_neighbours(
    tile: RecordBatch, centres: Array, radius: float
) -> Iterator[tuple[slice, Neighbours]]:
    """List patches in batches. The order within a patch does not depend on the tiles."""
    xp = get_array_module(centres)
    tile = take_rows(tile, xp.maximum(tile["row"], ~tile["row"]).argsort())
    cell_list = build_cell_list(tile["position"], radius)
    values = sort_columns(tile["values"], cell_list.order)
    candidates = find_candidate_ranges(cell_list, centres / radius)
    ends = np.r_[0, to_numpy(candidates.candidate_counts).cumsum()]
    start = 0
    while start < len(centres):
        stop = max(int(ends.searchsorted(ends[start] + _MAX_LISTED_NEIGHBOURS)) - 1, start + 1)
        batch = CandidateRanges(*(array[start:stop] for array in candidates))
        bounds = xp.empty((stop - start, 1, 2), np.int32)
        bounds[:, 0, 0] = xp.asarray(ends[start:stop] - ends[start])
        index = xp.full(ends[stop] - ends[start] + PADDING, len(cell_list.order), np.int32)
        _list_neighbours(stop - start, *batch[:3], cell_list.xyz, bounds, index)
        listed_ranges = CandidateRanges(
            batch.centres,
            xp.ones_like(batch.range_counts),
            bounds,
            bounds[:, 0, 1] - bounds[:, 0, 0],
        )
        yield (
            slice(start, stop),
            Neighbours(listed_ranges, cell_list.xyz.take(index, 1), values.take(index, 1)),
        )
        start = stop


def describe_patches(
    tile: RecordBatch,
    points: RecordBatch,
    radius: float,
    describe: Callable[[Neighbours, np.ndarray], RecordBatch],
) -> list[RecordBatch]:
    """Return ``describe(neighbours, rows)`` and ``row`` for batches of points, on the host."""
    rows = to_numpy(points["row"])
    return [
        {
            "row": rows[batch],
            **{k: to_numpy(v) for k, v in describe(neighbours, rows[batch]).items()},
        }
        for batch, neighbours in _iterate_neighbours(tile, points["position"], radius)
    ]


def sample_training_patches(
    neighbours: Neighbours, rows: np.ndarray, sample_size: int, seed: int
) -> RecordBatch:
    """Return each patch's sums and size, and `sample_size` of its particles, evenly drawn.

    A smaller patch gives all of its particles, and then repeats the last.
    """
    xp, size = get_array_module(neighbours.xyz), neighbours.candidates.candidate_counts[:, None]
    steps = xp.asarray(draw_uniform_by_row(rows, seed)[:, None] + np.arange(sample_size))
    indices = xp.minimum((steps * xp.maximum(size / sample_size, 1)).astype(np.int32), size - 1)
    indices += neighbours.candidates.ranges[:, :, 0]
    offsets = neighbours.xyz.T[indices] - neighbours.candidates.centres[:, None]
    return {
        "sums": compute_patch_sums(neighbours.candidates, neighbours.xyz, neighbours.values),
        "size": size[:, 0],
        "offsets": offsets.astype(np.float32),
        "values": neighbours.values.T[indices],
    }


@kernel
def _accumulate_shells(
    n: int, centres: Array, ranges: Array, xyz: Array, values: Array, out: Array
) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        for j in range(ranges[i, 0, 0], ranges[i, 0, 1]):
            dx, dy = xyz[0, j] - centres[i, 0], xyz[1, j] - centres[i, 1]
            dz = xyz[2, j] - centres[i, 2]
            distance = np.sqrt(dx * dx + dy * dy + dz * dz)
            if distance > 0:
                shell = np.int32(min(distance * DISTANCE_BINS, np.float64(DISTANCE_BINS - 1)))
                out[i, 0, shell] += 1
                for k in range(len(values)):
                    out[i, k + 1, shell] += values[k, j]


def compute_shell_sums(neighbours: Neighbours, rows: np.ndarray) -> RecordBatch:
    """Return the count and the summed values in shells around each centre, itself left out."""
    out = get_array_module(neighbours.xyz).zeros(
        (len(rows), 1 + len(neighbours.values), DISTANCE_BINS)
    )
    _accumulate_shells(
        len(rows),
        neighbours.candidates.centres,
        neighbours.candidates.ranges,
        neighbours.xyz,
        neighbours.values,
        out,
    )
    return {"shells": out}
