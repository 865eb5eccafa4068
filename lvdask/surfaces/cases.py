"""The marching-cubes case table, derived from one disambiguation rule.

On an ambiguous face (alternating corners), the two inside corners are separated. The rule depends
only on the face, so both adjacent cells generate the same segments and surfaces are watertight.

Corner ``4 i + 2 j + k`` of a cell is bit ``4 i + 2 j + k`` of its case. An edge is identified by
its lower corner and its axis.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from lvdask.kernels.memory import MAX_SELECTION_SIZE

type Corner = tuple[int, ...]
type Edge = tuple[Corner, int]
type Triangle = tuple[Edge, Edge, Edge]


@functools.cache
def triangulate_case(case: int) -> list[Triangle]:
    """Return the triangles of a case, anticlockwise from outside if i, j, k are right-handed."""
    successors = dict(_iterate_segments(case))
    result: list[Triangle] = []
    while successors:
        polygon = [min(successors)]
        while (edge := successors.pop(polygon[-1])) != polygon[0]:
            polygon.append(edge)
        result += _triangulate_polygon(tuple(polygon))[1]
    return result


@functools.cache
def create_case_tables(mirrored: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of triangles of each case, and the selectors of their vertex indices.

    Vertices are numbered along each row of points, by k and then by axis. A cell touches the rows
    (0, 0), (0, 1), (1, 0) and (1, 1); let r0 to r3 be the first indices after its own k in each.
    Two edges of other cells can lie between those and the cell's own vertices, so r4 is r2 plus
    the vertex on ((1, 0, 1), 0), if any, and r5 is r1 minus that on ((0, 1, 0), 1). For each corner
    of each triangle, the second table holds which of the six to take and what to add to it, as
    `lvdask.kernels.memory.write_selection` reads them.
    """
    counts = np.array([len(triangulate_case(case)) for case in range(256)], np.uint8)
    selectors = np.zeros((256, 2, MAX_SELECTION_SIZE), np.int8)
    special: dict[Edge, int] = {((1, 0, 1), 1): 4, ((0, 1, 0), 0): 5}
    for case in range(256):
        edges = [
            e for triangle in triangulate_case(case) for e in triangle[:: -1 if mirrored else 1]
        ]
        for c, (corner, axis) in enumerate(edges):
            crossed = [not corner[a] and _is_crossed(case, (corner, a)) for a in range(3)]
            selectors[case, 0, c] = special.get((corner, axis), 2 * corner[0] + corner[1])
            # Offset forwards or backwards from the first vertex of the next point.
            selectors[case, 1, c] = sum(crossed[:axis]) if corner[2] else -sum(crossed[axis:])
    return counts, selectors.ravel()


def _is_inside(case: int, corner: Corner) -> bool:
    return bool(case >> (4 * corner[0] + 2 * corner[1] + corner[2]) & 1)


def _is_crossed(case: int, edge: Edge) -> bool:
    corner, axis = edge
    return _is_inside(case, corner) != _is_inside(case, (*corner[:axis], 1, *corner[axis + 1 :]))


def _iterate_segments(case: int) -> Iterator[tuple[Edge, Edge]]:
    """Yield the directed segments that separate each run of inside corners on a face."""
    for axis, side in itertools.product(range(3), range(2)):
        square = [(side, u, v) for u, v in ((0, 0), (1, 0), (1, 1), (0, 1))][:: 1 if side else -1]
        ring = [corner[3 - axis :] + corner[: 3 - axis] for corner in square] * 3
        for k in range(1, 5):
            if _is_inside(case, ring[k]) and not _is_inside(case, ring[k - 1]):
                out = next(m for m in range(k, k + 4) if not _is_inside(case, ring[m]))
                yield _get_edge(ring[k - 1], ring[k]), _get_edge(ring[out - 1], ring[out])


def _get_edge(a: Corner, b: Corner) -> Edge:
    return min(a, b), next(axis for axis in range(3) if a[axis] != b[axis])


@functools.cache
def _triangulate_polygon(polygon: tuple[Edge, ...]) -> tuple[float, list[Triangle]]:
    """Triangulate a polygon; return the minimum total cost of the diagonals, and the triangles."""
    if len(polygon) < 3:
        return 0.0, []
    options = []
    for k in range(1, len(polygon) - 1):
        sides = polygon[: k + 1], polygon[k:]
        cost = sum(
            _triangulate_polygon(side)[0] + _compute_diagonal_cost(side[0], side[-1])
            for side in sides
            if len(side) > 2
        )
        inner = [triangle for side in sides for triangle in _triangulate_polygon(side)[1]]
        options.append((cost, [(polygon[0], polygon[k], polygon[-1]), *inner]))
    return min(options, key=lambda option: option[0])


def _compute_diagonal_cost(a: Edge, b: Edge) -> float:
    p, q = ([x + 0.5 * (k == axis) for k, x in enumerate(corner)] for corner, axis in (a, b))
    # The adjacent cell could use the same in-face diagonal, which would be a non-manifold edge.
    if any(x == y != 0.5 for x, y in zip(p, q, strict=True)):
        return math.inf
    # Long diagonals give the areas of the classic table; short ones give up to 1.5% less.
    return -sum((x - y) ** 2 for x, y in zip(p, q, strict=True))
