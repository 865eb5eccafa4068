"""Joining the files that the processors of a parallel run write for one time step."""

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import xarray as xr

from lvdask.datamodel.missing import compute_finite_range


@dataclasses.dataclass(frozen=True)
class Frame:
    """Particles in one file, which may be only a part of their time step."""

    path: str
    read: Callable[[], xr.Dataset]
    snapshot_key: Hashable
    """Equal for the parts of one time step."""
    is_empty: bool = False


def group_frames(frames: Sequence[Frame]) -> list[list[int]]:
    """Return the indices of the frames that form each time step, in order of first occurrence.

    Parts have equal keys, and paths that differ only in numbers. So do the frames of restarts and
    replicas, which repeat the same particles and therefore stay separate steps.
    """
    candidates = collections.defaultdict(list)
    for index, frame in enumerate(frames):
        candidates[re.sub("[0-9]+", "", frame.path), frame.snapshot_key].append(index)
    # Particles are read for only one time step of each pattern of paths and number of files.
    partitions: dict[Hashable, list[list[int]]] = {}
    groups = []
    for (pattern, _), indices in candidates.items():
        non_empty = [index for index in indices if not frames[index].is_empty]
        if len({frames[index].path for index in indices}) < len(indices):
            groups += [(index, [index]) for index in indices]  # a file repeats the time step
        elif len(non_empty) < 2:
            groups.append((indices[0], non_empty or indices[:1]))
        else:
            if (key := (pattern, len(indices), len(non_empty))) not in partitions:
                partitions[key] = _partition_frames([frames[index] for index in non_empty])
            steps = [[non_empty[k] for k in members] for members in partitions[key]]
            groups += [(indices[0], steps[0]), *((step[0], step) for step in steps[1:])]
    return [step for _, step in sorted(groups)]


def _partition_frames(frames: Sequence[Frame]) -> list[list[int]]:
    """Start a new step at each frame that repeats the first frame of the current step."""
    steps, first = [[0]], frames[0].read()
    for index in range(1, len(frames)):
        if _has_same_particles(first, current := frames[index].read()):
            steps.append([])
            first = current
        steps[-1].append(index)
    return steps


def _has_same_particles(first: xr.Dataset, second: xr.Dataset) -> bool:
    if "id" in first.variables and "id" in second.variables:
        return bool(np.isin(second["id"].to_numpy(), first["id"].to_numpy()).any())
    # Without ids: copies have equal sizes and overlap, while processors own disjoint regions.
    axes = [axis for axis in "xyz" if axis in first.variables and axis in second.variables]
    lows, highs = np.transpose(
        [
            [compute_finite_range(part[axis].to_numpy()) for axis in axes]
            for part in (first, second)
        ],
        (2, 0, 1),
    )
    overlap = highs.min(axis=0) - lows.max(axis=0)
    return first.sizes == second.sizes and bool(np.all(2 * overlap >= (highs - lows).min(axis=0)))
