"""The mesh data model: a Dataset of ``vertices``, ``normals`` and ``faces``."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.devices import Array, to_cpu
from lvdask.core.errors import InputError

RESERVED_NAMES = ("vertices", "normals", "faces", "vertex", "face", "corner", "axis")
"""Names that a variable on the vertices cannot have."""

_CHUNK_ROWS = 2**18  # chunks of a few megabytes, so that one shape of a collection is quick to read
_DIMS = {"vertices": ("vertex", "axis"), "normals": ("vertex", "axis"), "faces": ("face", "corner")}


def create_mesh_dataset(
    arrays: Mapping[str, Array],
    attrs: Mapping[str, Any],
    variable_attrs: Mapping[str, Mapping[str, Any]] | None = None,
) -> xr.Dataset:
    """Create a mesh Dataset; arrays other than vertices, normals and faces are per-vertex."""
    variables = {
        name: xr.Variable(
            _DIMS.get(name, ("vertex",)), array, (variable_attrs or {}).get(name), fastpath=True
        )
        for name, array in arrays.items()
    }
    return xr.Dataset(variables, _get_axis_coordinate(), dict(attrs))


def get_axis_attrs(coordinate_system: Any) -> dict[str, Any]:
    """Return the axis attributes of a mesh, from a `Geometry` or a `CoordinateSystem`."""
    return {
        "axis_names": list(coordinate_system.names),
        "axis_units": list(coordinate_system.units),
        "positive": "down" if coordinate_system.down else "up",
    }


def is_mesh(obj: Any) -> bool:
    """Return whether `obj` is a Dataset with vertices and faces."""
    return isinstance(obj, xr.Dataset) and {"vertices", "faces"} <= set(obj.variables)


def check_mesh_arrays(vertices: Any, faces: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Validate the mesh `name`, and return its vertices and triangles as NumPy arrays."""
    try:
        vertices, faces = (
            np.asarray(to_cpu(part) if hasattr(part, "dtype") else part)
            for part in (vertices, faces)
        )
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths: triangulate it first") from error
    if vertices.shape[1:] != (3,) or vertices.dtype.kind not in "iuf":
        raise InputError(f"the vertices of {name} must be (n, 3) numbers, not {vertices.shape}")
    if faces.shape[1:] != (3,) or faces.dtype.kind not in "iu":
        raise InputError(
            f"the faces of {name} must be (n, 3) integers, not {faces.shape} {faces.dtype}: "
            "triangulate it first"
        )
    if not np.isfinite(vertices).all():
        raise InputError(f"{name} has vertices that are not finite: remove them and their faces")
    if len(faces) and not 0 <= faces.min() <= faces.max() < len(vertices):
        raise InputError(
            f"the faces of {name} index vertices {faces.min()} to {faces.max()}, but it has "
            f"{len(vertices)}: count them from 0"
        )
    return vertices, faces


def concatenate_delayed(
    parts: Sequence[Any], sizes: Sequence[int], like: np.ndarray, name: str
) -> Array:
    """Concatenate entry `name` of the delayed dicts `parts`, with `sizes` rows, lazily."""
    import dask.array as da

    from lvdask.parallel.graph import GraphBuilder

    if not (total := sum(sizes)):
        return like
    graph, edges = GraphBuilder(), list(itertools.accumulate(sizes, initial=0))
    sources, blocks = graph.delayed(parts), []
    for start in range(0, total, _CHUNK_ROWS):
        # One task per slice, so that only the slice is transferred between workers.
        spans = iterate_overlaps(edges, start, min(start + _CHUNK_ROWS, total))
        slices = [graph.add(_slice_rows, sources[k], name, rows) for k, rows in spans]
        blocks.append(slices[0] if len(slices) == 1 else graph.add(np.concatenate, slices))
    chunks = da.core.normalize_chunks((_CHUNK_ROWS, *like.shape[1:]), (total, *like.shape[1:]))
    return graph.array(blocks, chunks, like)


def _slice_rows(part: Mapping[str, Array], name: str, rows: slice) -> Array:
    return part[name][rows]


def iterate_overlaps(edges: list[int], start: int, stop: int) -> Iterator[tuple[int, slice]]:
    """Yield the index and local slice of each interval of `edges` overlapping ``start:stop``."""
    for k in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
        if edges[k] < edges[k + 1]:
            yield k, slice(max(start - edges[k], 0), stop - edges[k])


@functools.cache
def _get_axis_coordinate() -> xr.Coordinates:
    return xr.Coordinates({"axis": np.array(["x", "y", "z"])})
