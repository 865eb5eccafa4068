"""Contouring of all blocks of a volume, into memory or through spill files."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np

from lvdask.core.devices import Array
from lvdask.parallel.scheduling import get_local_thread_count
from lvdask.storage.checkpoints import load_or_compute_checkpoints, write_checkpoint
from lvdask.storage.scratch import create_step_directory
from lvdask.storage.spill import open_spill_file
from lvdask.surfaces.block_graph import BlockGraph, create_single_block
from lvdask.surfaces.field import Field
from lvdask.surfaces.marching_cubes import (
    Block,
    BlockMesh,
    flip_orientation,
    get_index_dtype,
    get_sample_dtype,
)
from lvdask.surfaces.mesh import concatenate_delayed
from lvdask.surfaces.welding import compute_plane_sizes, slice_planes, weld_meshes

MAX_BATCH_VERTICES = 2**20
"""Vertices that one task welds for saving; a single plane or shape may exceed it."""


class Opaque:
    """Wraps a long list, so that Dask neither traverses it for tasks nor sizes each item."""

    def __init__(self, value: Any) -> None:
        self.value = value


def compute_mesh(field: Field, level: float) -> dict[str, Array]:
    """Return the arrays of the whole mesh."""
    if field.lazy:
        blocks = BlockGraph(field)
        pieces = blocks.map(
            "contouring", _contour_block, dict.fromkeys(range(len(blocks.spans)), (level,))
        )
    else:
        pieces = [create_single_block(field).contour(level, threads=get_local_thread_count())]
    mesh = weld_meshes(pieces, get_local_thread_count())
    return flip_orientation(mesh) if sum(piece.handedness for piece in pieces) < 0 else mesh


def build_spilled_mesh(field: Field, level: float, directory: str) -> dict[str, da.Array]:
    """Spill each block's mesh to `directory`, and return Dask arrays that weld these files."""
    spilled_blocks = _spill_blocks(field, level, directory)
    vertex_count = sum(int(sizes[0].sum()) for _, sizes in spilled_blocks)
    mirrored = sum(piece.handedness for piece, _ in spilled_blocks) < 0
    parts, vertex_counts, face_counts, vertex_offset = [], [], [], 0
    for first_plane, group in itertools.groupby(spilled_blocks, lambda item: item[0].span.start[0]):
        pieces, sizes = zip(*group, strict=True)
        layer, planes = dask.delayed(Opaque(pieces)), np.sum(sizes, axis=0)
        for start, stop in split_by_size(planes[0] + planes[1] // 2, 2 * MAX_BATCH_VERTICES):
            parts.append(
                dask.delayed(_weld_planes)(
                    layer,
                    first_plane + start,
                    first_plane + stop,
                    vertex_offset,
                    vertex_count,
                    mirrored,
                )
            )
            vertex_counts.append(int(planes[0, start:stop].sum()))
            face_counts.append(int(planes[1, start:stop].sum()))
            vertex_offset += vertex_counts[-1]
    templates: dict[str, np.ndarray] = {
        "vertices": np.empty((0, 3)),
        "normals": np.empty((0, 3), np.float32),
    }
    templates |= {
        name: np.empty(0, get_sample_dtype(array.dtype)) for name, array in field.samples.items()
    }
    templates["faces"] = np.empty((0, 3), get_index_dtype(vertex_count))
    row_counts = dict.fromkeys(templates, vertex_counts) | {"faces": face_counts}
    return {
        name: concatenate_delayed(parts, row_counts[name], templates[name], name)
        for name in templates
    }


def split_by_size(sizes: np.ndarray, max_size: int) -> Iterator[tuple[int, int]]:
    """Yield ``(start, stop)`` ranges with a total size of at most `max_size`, or a single item."""
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        stop = int(np.searchsorted(ends, ends[start] - sizes[start] + max_size, "right"))
        yield start, max(stop, start + 1)
        start = max(stop, start + 1)


def _spill_blocks(field: Field, level: float, directory: str) -> list[tuple[BlockMesh, np.ndarray]]:
    """Return each block's spilled piece, and its vertex and face counts, of shape (2, plane).

    An active scratch directory is used instead of `directory`, with a checkpoint for each block.
    """
    blocks = BlockGraph(field)
    block_count = len(blocks.spans)
    if (checkpoint_directory := create_step_directory(blocks.chunks)) is None:
        return blocks.map(
            "contouring", _spill_block, dict.fromkeys(range(block_count), (level, directory))
        )

    def spill_missing(paths: dict[int, Path]) -> None:
        blocks.map("contouring", _checkpoint_block, {k: (level, path) for k, path in paths.items()})

    return load_or_compute_checkpoints(checkpoint_directory, block_count, spill_missing)


def _checkpoint_block(block: Block, level: float, path: Path) -> None:
    write_checkpoint(_spill_block(block, level, str(path.parent)), path)


def _contour_block(block: Block, level: float) -> BlockMesh:
    return block.contour(level)


def _spill_block(block: Block, level: float, directory: str) -> tuple[BlockMesh, np.ndarray]:
    piece = block.contour(level)
    with open_spill_file(directory) as write_array:
        # Welding only slices these arrays, which `SpilledArray` supports.
        spill_array: Callable[[Array], Any] = write_array
        spilled = dataclasses.replace(
            piece,
            columns={name: spill_array(column) for name, column in piece.columns.items()},
            faces=spill_array(piece.faces),
            vertex_starts=spill_array(piece.vertex_starts),
            face_starts=spill_array(piece.face_starts),
            owned_counts=None if piece.owned_counts is None else spill_array(piece.owned_counts),
        )
    return spilled, compute_plane_sizes(piece)


def _weld_planes(
    layer: Opaque, start: int, stop: int, base: int, total: int, mirrored: bool
) -> dict[str, Array]:
    mesh = weld_meshes(
        [slice_planes(piece, start, stop) for piece in layer.value], base=base, total=total
    )
    return flip_orientation(mesh) if mirrored else mesh
