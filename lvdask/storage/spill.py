"""Spill files, which hold intermediate arrays as raw bytes, and the shuffle that uses them."""

import contextlib
import dataclasses
import math
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from dask.task_spec import TaskRef

from lvdask.core.devices import Array, to_cupy, to_numpy
from lvdask.kernels.primitives import argsort_by_key
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.shuffle import RecordBatch
from lvdask.storage.atomic import PathLike
from lvdask.storage.checkpoints import load_or_compute_checkpoints, write_checkpoint
from lvdask.storage.format import open_result_draft, write_result
from lvdask.storage.scratch import check_shared_directory

type SpilledBatch = dict[str, SpilledArray]
"""The columns of a record batch, all in one spill file."""


@dataclasses.dataclass(frozen=True, slots=True)
class SpilledArray:
    """A C-contiguous array at byte `offset` of a spill file. Slicing reads rows into memory."""

    path: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        values = np.empty((stop - start, *self.shape[1:]), self.dtype)
        with Path(self.path).open("rb") as file:
            self.read_rows(file, start, values)
        return values

    def read_rows(self, file: Any, start: int, out: np.ndarray) -> None:
        """Fill the C-contiguous `out` with the rows from `start` on; `file` is `path`, opened."""
        file.seek(self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)
        if (byte_count := file.readinto(out.reshape(-1).view(np.uint8))) < out.nbytes:
            raise OSError(
                f"spill file {self.path} is truncated: expected {out.nbytes} bytes, read "
                f"{byte_count}. Delete {Path(self.path).parent} and rerun"
            )


@contextlib.contextmanager
def open_spill_file(directory: PathLike) -> Iterator[Callable[[Array], SpilledArray]]:
    """Create a spill file in `directory`, and yield a function that appends an array to it."""
    check_shared_directory(Path(directory))
    path = Path(directory) / uuid.uuid4().hex  # Unique, since Dask may run a task twice.
    with path.open("xb") as file:

        def spill_array(array: Array) -> SpilledArray:
            spilled = SpilledArray(str(path), file.tell(), array.shape, array.dtype)
            file.write(np.ascontiguousarray(to_numpy(array)).reshape(-1).view(np.uint8).data)
            return spilled

        yield spill_array


def save_with_spill_directory(
    path: PathLike, kind: str, prepare: Callable[[str], tuple[dict[str, Any], xr.Dataset]]
) -> None:
    """Save the parameters and the Dataset from ``prepare(spill_directory)`` as a result of `kind`.

    The spill directory is inside the draft of the result, so workers can access it, and it is
    deleted with the draft of a killed save.
    """
    with open_result_draft(path) as draft:
        spill_directory = draft / ".scratch"  # Variable names cannot begin with a dot.
        spill_directory.mkdir(parents=True)
        params, data = prepare(str(spill_directory))
        # Zarr writes only into an empty directory.
        write_result(spill_directory / "result", kind, params, data, {})
        for entry in list((spill_directory / "result").iterdir()):
            entry.rename(draft / entry.name)
        shutil.rmtree(spill_directory)


def shuffle_rows_on_disk(
    label: str,
    graph: GraphBuilder,
    batches: list[TaskRef],
    target_count: int,
    directory: Path,
    gpu: bool,
) -> list[list[TaskRef]]:
    """Like `shuffle_rows`, but spill `batches` now, and return tasks that only read files.

    Batches that have a checkpoint in `directory` are not computed again.
    """

    def spill_missing(paths: dict[int, Path]) -> None:
        tasks = [graph.add(_spill_batch, batches[k], target_count, paths[k]) for k in paths]
        graph.compute(label, tasks)

    checkpoints = load_or_compute_checkpoints(directory, len(batches), spill_missing)
    spilled_batches, row_starts = zip(*checkpoints, strict=True)
    sources, starts = graph.share(spilled_batches), np.array(row_starts)
    return [
        [graph.add(_read_target_rows, directory, sources, starts[:, [target, target + 1]], gpu)]
        for target in range(target_count)
    ]


def _spill_batch(batch: RecordBatch, target_count: int, checkpoint_path: Path) -> None:
    """Spill `batch` sorted by target, and checkpoint its columns and each target's first row."""
    order, row_starts = argsort_by_key(batch["to"], target_count)
    with open_spill_file(checkpoint_path.parent) as spill_array:
        columns = {
            name: spill_array(column.take(order, axis=0))
            for name, column in batch.items()
            if name != "to"
        }
    write_checkpoint((columns, to_numpy(row_starts)), checkpoint_path)


def _read_target_rows(
    directory: Path, sources: tuple[SpilledBatch, ...], row_ranges: np.ndarray, gpu: bool
) -> RecordBatch:
    """Concatenate one range of rows of each source; `row_ranges` has shape (source, 2)."""
    check_shared_directory(directory)
    row_count = int(np.diff(row_ranges).sum())
    batch = {
        name: np.empty((row_count, *column.shape[1:]), column.dtype)
        for name, column in sources[0].items()
    }
    offset = 0
    for columns, (start, stop) in zip(sources, row_ranges.tolist(), strict=True):
        if stop == start:
            continue
        with Path(next(iter(columns.values())).path).open("rb") as file:
            for name, column in columns.items():
                column.read_rows(file, start, batch[name][offset : offset + stop - start])
        offset += stop - start
    return {name: to_cupy(array) for name, array in batch.items()} if gpu else batch
