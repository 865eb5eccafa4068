"""Marching cubes on one block of a volume, on the CPU or the GPU."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lvdask.core.devices import Array, get_array_module, is_on_gpu
from lvdask.kernels.bits import view_as_runs
from lvdask.kernels.launch import to_contiguous
from lvdask.parallel.scheduling import open_thread_pool
from lvdask.surfaces import cases, topology, vertex_kernels
from lvdask.surfaces.topology import PADDING_BITS, POINTS_PER_WORD

_VOXELS_PER_THREAD = 2**19
_VERTICES_PER_BATCH = 2**17


@dataclasses.dataclass(frozen=True)
class BlockExtent:
    """The extent of a block in the volume. All fields have one entry per array axis.

    A block meshes `points` grid points from `start`. Where `shared` is set, the last plane belongs
    to the next block; its vertices are *ghosts*, duplicated here so that this block's triangles can
    reference them.

    Attributes
    ----------
    index
        The index of the block in the grid of blocks.
    origin
        The volume index of the first value, including the halo.
    cells
        The start and stop volume indices of the valid cells.
    """

    index: tuple[int, ...]
    origin: tuple[int, ...]
    start: tuple[int, ...]
    points: tuple[int, ...]
    shared: tuple[bool, ...]
    cells: tuple[tuple[int, int], ...]

    @property
    def key_offset(self) -> int:
        """The offset from a block-local edge key to the global key."""
        return sum(at * 2 ** (42 - 20 * axis) for axis, at in enumerate(self.origin))


@dataclasses.dataclass(frozen=True)
class CoordinateMapping:
    """The mapping from grid indices to real coordinates.

    Attributes
    ----------
    lines : three 1-D arrays
        The coordinate along each array axis, or its indices if the grid is curvilinear.
    order : three int
        The Cartesian axis (0 to 2) of each of `lines`.
    affine : (3, 4) array or None
        Applied last.
    x_period : float
        360 if x is a longitude, else 0.
    """

    lines: tuple[np.ndarray, ...]
    order: tuple[int, ...]
    affine: np.ndarray | None
    x_period: float


@dataclasses.dataclass
class BlockMesh:
    """The mesh of one level in one block, including ghost vertices, in row order.

    Attributes
    ----------
    columns : dict
        Per-vertex arrays: ``vertices``, and optionally ``normals`` and samples.
    vertex_starts, face_starts : (row + 1,) int64
        The offset of each row of grid points.
    owned_counts : (row,) int64 or None
        The vertex count of each row without its trailing ghosts; None if there are none.
    edges : (vertex,) int64
        The block-local edge key of each vertex; empty unless requested.
    handedness : int
        On a curvilinear grid, the sum of the Jacobian's signs at the vertices. The mesh faces
        inwards if the total over all blocks is negative; one block is insufficient where layers
        have zero thickness.
    """

    span: BlockExtent
    columns: dict[str, Array]
    faces: Array
    vertex_starts: Array
    face_starts: Array
    owned_counts: Array | None = None
    edges: Array = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    handedness: int = 0

    def __sizeof__(self) -> int:  # for the memory manager of Dask's workers
        arrays = [*self.columns.values(), self.faces, self.vertex_starts, self.face_starts]
        return sum(getattr(array, "nbytes", 0) for array in arrays)


class Block:
    """Values with a halo of one point before and two after, ready to be contoured at any level.

    `curvilinear_coords` holds x, y and z of a curvilinear grid, and `samples` other variables. All
    broadcast against `values`.
    """

    def __init__(
        self,
        span: BlockExtent,
        placement: CoordinateMapping,
        values: Array,
        curvilinear_coords: list[Array],
        samples: dict[str, Array],
    ) -> None:
        self.xp = xp = get_array_module(values)
        self.span, self.placement = span, placement
        self.curvilinear_coords = [
            to_contiguous(xp.asarray(coord), np.float64) for coord in curvilinear_coords
        ]
        self.samples = {
            name: _to_kernel_array(xp.asarray(array)) for name, array in samples.items()
        }
        for coord in self.curvilinear_coords:
            if not (is_finite := xp.isfinite(coord)).all():
                values = xp.where(is_finite, values, np.float32(np.nan))
        self.values = _to_kernel_array(values)
        self._layout = self._compute_layout(self.values)
        lines, order, affine = placement.lines, placement.order, placement.affine
        self._coordinate_table = xp.asarray(vertex_kernels.create_coordinate_table(lines))
        strides, length = (values.shape[1] * values.shape[2], values.shape[2], 1), max(values.shape)
        steps = [(strides[axis], 4 * length * axis, order[axis]) for axis in (0, 1, 2, 0, 1)]
        self._axis_table = xp.asarray(np.array(steps, np.int64).ravel())
        flips = sum(int(line[1] < line[0]) for line in lines) + ((order[1] - order[0]) % 3 == 2)
        self._affine_matrices = None
        if affine is not None:
            self._affine_matrices = xp.asarray(
                to_contiguous(np.concatenate([affine.T, np.linalg.inv(affine[:, :3])]))
            )
            flips += np.linalg.slogdet(affine[:, :3])[0] < 0
        device_id = values.device.id if is_on_gpu(values) else None  # type: ignore[attr-defined]
        self._case_tables = _get_device_tables(xp, bool(flips % 2), device_id)

    def contour(
        self, level: float, normals: bool = True, edges: bool = False, threads: int = 1
    ) -> BlockMesh:
        """Return the mesh at `level`, computed by up to `threads` threads."""
        xp, span = self.xp, self.span
        threads = (
            1 if is_on_gpu(self.values) else min(threads, self.values.size // _VOXELS_PER_THREAD)
        )
        with open_thread_pool(threads) as parallel_map:
            above, masks, vertex_starts, face_starts = self._count_crossings(
                level, parallel_map, max(threads, 1)
            )
            vertex_count, face_count = int(vertex_starts[-1]), int(face_starts[-1])
            keys = xp.empty(vertex_count * edges, np.int64)
            faces = xp.empty((face_count, 3), get_index_dtype(vertex_count))
            columns = {"vertices": xp.empty((vertex_count, 3))}
            if normals:
                columns["normals"] = xp.empty((vertex_count, 3), np.float32)
            for name, sample in self.samples.items():
                columns[name] = xp.empty(vertex_count, get_sample_dtype(sample.dtype))

            def fill_rows(rows: tuple[int, int, int, int]) -> int:
                start, stop, a, b = rows
                batch_keys = keys[a:b] if edges else xp.empty(b - a, np.int64)
                topology.list_edges(
                    stop - start, start, self._layout, masks, vertex_starts, batch_keys
                )
                topology.write_triangles(
                    *(stop - start, start, above, self._layout, *self._case_tables),
                    *(masks, vertex_starts, face_starts, faces.ravel()),
                )
                return self._compute_vertices(
                    level, batch_keys, {name: c[a:b] for name, c in columns.items()}
                )

            handedness = sum(
                parallel_map(fill_rows, _split_rows(vertex_starts, vertex_count, threads))
            )
        piece = BlockMesh(span, columns, faces, vertex_starts, face_starts, handedness=handedness)
        if edges:
            piece.edges = keys
        if span.shared[2]:
            ghosts = masks[:, -1, :3] >> (span.points[2] - 1) % POINTS_PER_WORD & 1
            piece.owned_counts = xp.diff(vertex_starts) - ghosts[:, 0] - ghosts[:, 1] - ghosts[:, 2]
        return piece

    def _count_crossings(
        self, level: float, parallel_map: Callable[..., Any], part_count: int
    ) -> tuple[Array, ...]:
        """Return the inside bits, the crossing masks, and the vertex and face offsets of rows."""
        xp, values, points = self.xp, self.values.ravel(), self.span.points
        rows = points[0] * points[1]
        above, missing = xp.zeros((2, (values.size + PADDING_BITS) // 64 + 3), np.int64)
        masks = xp.zeros((rows, -(-points[2] // POINTS_PER_WORD), 4), np.int64)
        vertex_counts, face_counts = xp.zeros((2, rows + 1), np.int64)
        bounds = _compute_bounds(level, values.dtype)
        if bounds is not None:
            bounds, runs = xp.asarray(bounds), (view_as_runs(above), view_as_runs(missing))
            counts = self._case_tables[0]
            parallel_map(
                lambda part: topology.classify_voxels(*part, values, values.size, bounds, *runs),
                _split_range(-(-values.size // (8 * runs[0].itemsize)), part_count),
            )
            parallel_map(
                lambda part: topology.count_crossings(
                    *part, above, missing, self._layout, counts, masks, vertex_counts, face_counts
                ),
                _split_range(rows, part_count if part_count == 1 else 4 * part_count),
            )
        return above, masks, xp.cumsum(vertex_counts), xp.cumsum(face_counts)

    def _compute_layout(self, array: Array) -> Array:
        """Return the (3, 6) layout table of `array`; see `lvdask.surfaces.topology`."""
        span, shape = self.span, self.values.shape
        rows = []
        for axis, (size, origin) in enumerate(zip(shape, span.origin, strict=True)):
            step = math.prod(array.shape[axis + 1 :]) * (array.shape[axis] > 1)
            low, high = (cell - origin for cell in span.cells[axis])
            first = span.start[axis] - origin
            rows.append((size, step, first, span.points[axis], max(low, 0), min(high, size - 1)))
        return self.xp.asarray(np.array(rows, np.int64))

    def _interpolate_array(
        self,
        keys: Array,
        fractions: Array,
        array: Array,
        period: float,
        out: Array,
        gradients: Array,
    ) -> None:
        vertex_kernels.interpolate_edges(
            *(len(keys), keys, fractions, array.ravel(), self._compute_layout(array)),
            *(period, np.bool_(len(gradients)), out, gradients),
        )

    def _compute_vertices(self, level: float, keys: Array, columns: dict[str, Array]) -> int:
        """Fill the columns of some vertices; return their `BlockMesh.handedness`."""
        xp, n, vertices, handedness = self.xp, len(keys), columns["vertices"], 0
        normals = columns["normals"] if "normals" in columns else xp.empty((0, 3), np.float32)
        fractions = xp.empty(n * bool(self.curvilinear_coords or self.samples))
        vertex_kernels.compute_vertices(
            *(n, keys, self.values.ravel(), level, self._axis_table, self._coordinate_table),
            *(np.bool_(len(normals)), np.bool_(len(fractions))),
            *(vertices.ravel(), normals.ravel(), fractions),
        )
        for name, sample in self.samples.items():
            self._interpolate_array(keys, fractions, sample, 0.0, columns[name], xp.empty((0, 3)))
        if self.curvilinear_coords:
            points, gradients, signs = xp.empty((3, n)), xp.empty((3, n, 3)), xp.empty(n, np.int32)
            for c, coord in enumerate(self.curvilinear_coords):
                period = self.placement.x_period * (c == 0)
                self._interpolate_array(keys, fractions, coord, period, points[c], gradients[c])
            vertices[:] = points.T
            vertex_kernels.transform_normals(
                n, gradients, normals if len(normals) else xp.ones((n, 3), "f4"), signs
            )
            handedness = int(signs.sum())
        if self._affine_matrices is not None:
            vertex_kernels.apply_affine(
                n, self._affine_matrices, np.bool_(len(normals)), vertices, normals
            )
        return handedness


def flip_orientation(mesh: dict[str, Array]) -> dict[str, Array]:
    """Return the arrays of a mesh with reversed normals and winding."""
    return {**mesh, "normals": -mesh["normals"], "faces": to_contiguous(mesh["faces"][:, ::-1])}


def get_index_dtype(vertex_count: int) -> type:
    """Return the dtype of the vertex indices of a mesh."""
    return np.int32 if vertex_count < 2**31 else np.int64


def get_sample_dtype(dtype: Any) -> np.dtype:
    """Return the float type that holds values interpolated from `dtype`."""
    return np.result_type(dtype, np.float32)


def _to_kernel_array(array: Array) -> Array:
    """Return `array` C-contiguous, in a dtype that kernels support; integers stay integers."""
    substitutes = {"?": np.uint8, "e": np.float32, "g": np.float64}
    dtype = np.dtype(substitutes.get(array.dtype.char, array.dtype)).newbyteorder("=")
    if is_on_gpu(array) or array.flags.c_contiguous or np.abs(array.strides).argmin() != 0:
        return to_contiguous(array, dtype)
    # Transpose by planes: NumPy's copy of a Fortran-ordered array misses the cache on each item.
    transposed = np.empty(array.shape, dtype)
    for j in range(array.shape[1]):
        transposed[:, j] = array[:, j].copy(order="F")
    return transposed


def _compute_bounds(level: float, dtype: np.dtype) -> np.ndarray | None:
    """Return the bounds for `classify_voxels`, or None if `level` is out of range for `dtype`."""
    if dtype.kind != "f":
        if not np.iinfo(dtype).min < level <= np.iinfo(dtype).max:
            return None
        return np.array([math.ceil(level), 0, 0], dtype)
    largest = np.finfo(dtype).max
    if abs(level) > float(largest):
        return None
    rounded = dtype.type(level)
    threshold = rounded if float(rounded) >= level else np.nextafter(rounded, largest)
    return np.array([threshold, -largest, np.inf], dtype)


@functools.cache
def _get_device_tables(xp: Any, mirrored: bool, device: int | None) -> tuple[Array, Array]:
    counts, selectors = cases.create_case_tables(mirrored)
    return xp.asarray(counts), xp.asarray(selectors)


def _split_range(n: int, part_count: int) -> list[tuple[int, int]]:
    """Split `n` items into `part_count` contiguous ranges, as (length, start)."""
    cuts = [n * k // part_count for k in range(part_count + 1)]
    return [(stop - start, start) for start, stop in itertools.pairwise(cuts)]


def _split_rows(starts: Array, vertex_count: int, threads: int) -> list[tuple[int, ...]]:
    """Return cache-sized batches of rows, as (row start, row stop, vertex start, vertex stop)."""
    rows = len(starts) - 1
    part_count = max(vertex_count // _VERTICES_PER_BATCH, threads)
    if vertex_count == 0:
        return []
    if is_on_gpu(starts) or part_count <= 1:
        return [(0, rows, 0, vertex_count)]
    cuts = [
        *np.searchsorted(starts, np.arange(part_count) * vertex_count // part_count).tolist(),
        rows,
    ]
    return [(a, b, int(starts[a]), int(starts[b])) for a, b in itertools.pairwise(cuts)]
