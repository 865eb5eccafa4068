"""Mesh storage for a collection: concatenated arrays, or a volume contoured on demand."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from lvdask.core.devices import AnyArray, Array, is_lazy, is_on_gpu, to_numpy
from lvdask.core.errors import InputError
from lvdask.objects.label.mesh_fragments import MeshPart, extract_mesh_parts, weld_mesh_parts
from lvdask.objects.label.meshes import IsosurfaceLabels
from lvdask.parallel.scheduling import get_local_thread_count, open_thread_pool
from lvdask.storage.spill import open_spill_file
from lvdask.surfaces.block_graph import BlockGraph
from lvdask.surfaces.field import Field
from lvdask.surfaces.graphs import Opaque
from lvdask.surfaces.marching_cubes import Block, flip_orientation
from lvdask.surfaces.mesh import iterate_overlaps

type Mesh = dict[str, Array]
type Reader = Callable[[], list[Mesh]]
MESH_ARRAY_NAMES = ("vertices", "normals", "faces")


class MeshStore:
    """The meshes of the rows of `table`."""

    table: pd.DataFrame

    def read_meshes(self, rows: np.ndarray) -> list[Mesh]:
        """Return the meshes of some rows, which are sorted and distinct."""
        raise NotImplementedError

    def create_readers(self, groups: list[np.ndarray], scratch_directory: str) -> list[Reader]:
        """Return a small, serialisable reader function for each group of rows."""
        raise NotImplementedError

    @property
    def is_saved(self) -> bool:
        """Whether tasks can read the meshes directly, without a scratch directory."""
        return False

    @property
    def on_gpu(self) -> bool:
        """Whether `read_meshes` returns CuPy arrays."""
        return False


class ArrayMeshStore(MeshStore):
    """Meshes concatenated in NumPy or Dask arrays."""

    def __init__(self, table: pd.DataFrame, arrays: Mesh) -> None:
        self.table, self.arrays = table, arrays
        points, triangles = (np.cumsum(np.r_[0, table[name]]) for name in ("points", "triangles"))
        self._starts = dict(zip(MESH_ARRAY_NAMES, (points, points, triangles), strict=True))

    def read_meshes(self, rows: np.ndarray) -> list[Mesh]:
        """Return the meshes of some rows; each chunk that they touch is read once."""
        return self._create_reader(rows)()

    def create_readers(self, groups: list[np.ndarray], scratch_directory: str) -> list[Reader]:
        """Return independent readers, as chunks shared between tasks would stay in memory."""
        if self.is_saved:
            return [self._create_reader(rows) for rows in groups]
        return [functools.partial(list, self.read_meshes(rows)) for rows in groups]

    @property
    def is_saved(self) -> bool:
        """Whether the arrays lie on disk."""
        return is_lazy(self.arrays["vertices"])

    def _create_reader(self, rows: np.ndarray) -> Reader:
        spans = {
            name: np.c_[offsets[rows], offsets[rows + 1]] for name, offsets in self._starts.items()
        }
        return functools.partial(_read_spans, self.arrays, spans)


class VolumeMeshStore(MeshStore):
    """Meshes extracted on demand from the blocks and levels that contain them."""

    def __init__(self, field: Field, sweep: IsosurfaceLabels) -> None:
        self.field, self.sweep, self.table = field, sweep, sweep.table

    def read_meshes(self, rows: np.ndarray) -> list[Mesh]:
        """Return the meshes of some rows; each chunk that they touch is read once."""
        threads = 1 if self.on_gpu else get_local_thread_count()
        return self._create_reader(rows, self._extract_parts(rows, _extract_block_parts), threads)()

    @property
    def on_gpu(self) -> bool:
        """Whether the volume is on a GPU."""
        return is_on_gpu(self.field.data)

    def create_readers(self, groups: list[np.ndarray], scratch_directory: str) -> list[Reader]:
        """Contour each block once into scratch files, and return readers that weld the parts."""
        parts = self._extract_parts(
            np.unique(np.concatenate(groups)), _spill_block_parts, scratch_directory
        )
        return [self._create_reader(rows, parts, 1) for rows in groups]

    def _create_reader(
        self, rows: np.ndarray, parts: dict[int, list[MeshPart]], threads: int
    ) -> Reader:
        expected = self.table.iloc[rows][["points", "triangles", "x_min", "x_max"]].to_numpy()
        shapes = list(zip([parts[row] for row in rows.tolist()], expected, strict=True))
        return functools.partial(_weld_shapes, shapes, self.sweep.mirrored, threads)

    def _extract_parts(
        self, rows: np.ndarray, function: Callable[..., Opaque], *args: Any
    ) -> dict[int, list[MeshPart]]:
        fragments, block_indices = self.sweep.fragments, self.sweep.block_indices
        selected = np.flatnonzero(np.isin(fragments["shape"], rows))
        selected = selected[np.argsort(block_indices[selected], kind="stable")]
        used, starts = np.unique(block_indices[selected], return_index=True)
        requested = [(group, *args) for group in np.split(fragments[selected], starts[1:])]
        blocks, parts = (
            BlockGraph(self.field, True, self.sweep.chunks),
            collections.defaultdict(list),
        )
        for result in blocks.map(
            "meshing", function, dict(zip(used.tolist(), requested, strict=True))
        ):
            for shape, part in result.value:
                parts[shape].append(part)
        return parts


def _extract_block_parts(block: Block, requested: np.ndarray) -> Opaque:
    return Opaque(list(extract_mesh_parts(block, requested)))


def _spill_block_parts(block: Block, requested: np.ndarray, scratch_directory: str) -> Opaque:
    with open_spill_file(scratch_directory) as spill:
        return Opaque(
            [
                (shape, MeshPart._make(map(spill, part)))
                for shape, part in extract_mesh_parts(block, requested)
            ]
        )


def _weld_shapes(
    shapes: list[tuple[list[MeshPart], np.ndarray]], mirrored: bool, threads: int
) -> list[Mesh]:
    def weld_shape(shape: tuple[list[MeshPart], np.ndarray]) -> Mesh:
        parts = [
            MeshPart(*(array[:] for array in part)) for part in shape[0]
        ]  # loads spilled arrays
        mesh = _verify_mesh(weld_mesh_parts(parts) if parts else None, shape[1])
        return flip_orientation(mesh) if mirrored else mesh

    with open_thread_pool(threads) as map_in_threads:
        return map_in_threads(weld_shape, shapes)


def _read_spans(arrays: Mesh, spans: dict[str, np.ndarray]) -> list[Mesh]:
    columns = [_copy_spans(arrays[name], spans[name].tolist()) for name in MESH_ARRAY_NAMES]
    return [dict(zip(MESH_ARRAY_NAMES, mesh, strict=True)) for mesh in zip(*columns, strict=True)]


def _copy_spans(array: AnyArray, spans: list[list[int]]) -> list[np.ndarray]:
    """Return copies of ascending row spans; slicing a Dask array costs a millisecond each."""
    if not is_lazy(array):
        return [array[start:stop].copy() for start, stop in spans]
    edges = np.cumsum((0, *array.chunks[0])).tolist()
    chunk = functools.lru_cache(1)(lambda k: array.blocks[k].compute(scheduler="synchronous"))
    return [
        np.concatenate([chunk(k)[selection] for k, selection in iterate_overlaps(edges, *span)])
        for span in spans
    ]


def concatenate_meshes(meshes: Iterable[Mesh]) -> Mesh:
    """Return the arrays of some meshes concatenated, on the host."""
    columns = zip(
        *([to_numpy(mesh[name]) for name in MESH_ARRAY_NAMES] for mesh in meshes), strict=True
    )
    return dict(zip(MESH_ARRAY_NAMES, map(np.concatenate, columns), strict=True))


def _verify_mesh(mesh: Mesh | None, expected: np.ndarray) -> Mesh:
    """Return `mesh` if its size and x bounds match the table's `expected` values."""
    points, triangles, low, high = expected
    if mesh is not None and (len(mesh["vertices"]), len(mesh["faces"])) == (points, triangles):
        x = mesh["vertices"][:, 0]
        # The bounds include ghost vertices, which round differently across a periodic boundary.
        tolerance = 1e-12 * (abs(low) + abs(high))
        if abs(float(x.min()) - low) <= tolerance and abs(float(x.max()) - high) <= tolerance:
            return mesh
    raise InputError("the volume has changed since these shapes were extracted: extract them again")
