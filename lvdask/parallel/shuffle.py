"""Record batches, and the shuffle that moves their rows between chunks."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from lvdask.core.devices import Array, get_array_module, is_on_gpu, to_numpy
from lvdask.kernels.primitives import argsort_by_key
from lvdask.parallel.graph import GraphBuilder

type RecordBatch = dict[str, Array]
"""Named arrays with the same rows. In `shuffle_rows`, ``"to"`` is each row's target."""


_MAX_FAN_OUT = 16


def shuffle_rows(
    graph: GraphBuilder, batches: Sequence[TaskRef], target_count: int
) -> list[list[TaskRef]]:
    """Send each row to its target, and return the pieces that each receives, in source order.

    The shuffle has stages with a fan-out of at most 16, so the task count is O(n log n), not O(n²).
    """
    return _route_rows(graph, [[batch] for batch in batches], 0, target_count)


def concatenate_batches(batches: Sequence[RecordBatch]) -> RecordBatch:
    """Concatenate the rows of `batches`, which have the same columns."""
    if len(batches) == 1:
        return batches[0]
    return {
        name: get_array_module(column).concatenate([batch[name] for batch in batches])
        for name, column in batches[0].items()
    }


def take_rows(batch: RecordBatch, index: Array) -> RecordBatch:
    """Return the rows `index` of `batch`."""
    return {
        name: column.take(index if is_on_gpu(column) else to_numpy(index), axis=0)
        for name, column in batch.items()
    }


def _route_rows(
    graph: GraphBuilder, sources: list[list[TaskRef]], low: int, high: int
) -> list[Any]:
    """Return the pieces that each target in ``range(low, high)`` receives from `sources`."""
    target_count = high - low
    if target_count == 1:
        return [[piece for source in sources for piece in source]]
    stage_count = math.ceil(math.log(target_count, _MAX_FAN_OUT) - 1e-9)
    group_size = -(-target_count // math.ceil(target_count ** (1 / stage_count) - 1e-9))
    starts = range(low, high, group_size)
    splits = [
        graph.add(_split_by_target, source, low, group_size, len(starts)) for source in sources
    ]
    received = []
    for k, start in enumerate(starts):
        pieces = [graph.add(operator.getitem, split, k) for split in splits]
        merged = [pieces[i : i + len(starts)] for i in range(0, len(pieces), len(starts))]
        received += _route_rows(graph, merged, start, min(start + group_size, high))
    return received


def _split_by_target(
    batches: list[RecordBatch], low: int, group_size: int, group_count: int
) -> list[RecordBatch]:
    """Return one batch for each group of `group_size` consecutive targets, from target `low`."""
    batch = dict(concatenate_batches(batches))
    targets = batch["to"] if group_size > 1 else batch.pop("to")
    order, starts = argsort_by_key(
        ((targets - low) // group_size).astype(np.int32, copy=False), group_count
    )
    offsets = to_numpy(starts)
    # Copies and not views, so that a worker can free or spill each piece separately.
    return [take_rows(batch, order[offsets[k] : offsets[k + 1]]) for k in range(group_count)]
