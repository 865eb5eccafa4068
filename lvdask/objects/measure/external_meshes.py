"""Measurement of user-supplied meshes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.axes import is_longitude
from lvdask.objects.measure import mesh_kernels
from lvdask.objects.measure.meshes import (
    MOMENTS_DTYPE,
    CoordinateSystem,
    compute_moments,
    create_shape_table,
    flip_moments,
    to_records,
)
from lvdask.surfaces.mesh import check_mesh_arrays, is_mesh


def measure_meshes(meshes: Iterable[Any]) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Return the measurement table of `meshes`, and their concatenated arrays."""
    all_moments = [np.empty(0, MOMENTS_DTYPE)]
    columns = [(np.empty((0, 3)), np.empty((0, 3), np.float32), np.empty((0, 3), np.int32))]
    for k, mesh in enumerate(meshes):
        vertices, faces = _extract_arrays(mesh, f"mesh {k}")
        vertex_keys, zeros = np.empty(len(vertices), np.int64), np.zeros(len(vertices), np.int32)
        # Identify vertices by position, so that a triangle soup can be recognised as closed.
        mesh_kernels.hash_positions(len(vertices), vertices.view(np.uint64), vertex_keys)
        moments = to_records(
            compute_moments(
                vertices, faces, zeros, 1, vertex_keys, zeros.astype(np.uint8), CoordinateSystem()
            )
        )
        if moments["boundary_hash"][0] == 0 and moments["sums"][0, mesh_kernels.VOLUME] < 0:
            faces = faces[:, ::-1]
            flip_moments(moments, CoordinateSystem())
        all_moments.append(moments)
        columns.append((vertices, _compute_vertex_normals(vertices, faces), faces))
    table = create_shape_table(
        np.concatenate(all_moments), np.zeros(len(all_moments) - 1, bool), CoordinateSystem()
    )
    table.insert(0, "level", np.nan)
    arrays = map(np.concatenate, zip(*columns, strict=True))
    return table, dict(zip(("vertices", "normals", "faces"), arrays, strict=True))


def _extract_arrays(mesh: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    if is_mesh(mesh):
        _check_cartesian(mesh, name)
        mesh = mesh["vertices"], mesh["faces"]
    if not isinstance(mesh, tuple | list) or len(mesh) != 2:
        raise InputError(
            f"{name} is a {type(mesh).__name__}: pass a list of pairs, [(vertices, faces), ...]"
        )
    vertices, faces = check_mesh_arrays(mesh[0], mesh[1], name)
    if not len(faces):
        raise InputError(f"{name} has no faces: remove it from the list")
    # Adding 0 turns -0 into 0, so that equal positions have equal bits.
    return vertices.astype(np.float64, order="C") + 0.0, faces.astype(np.int32, order="C")


def _check_cartesian(mesh: xr.Dataset, name: str) -> None:
    axes, units = mesh.attrs.get("axis_names", "xyz"), mesh.attrs.get("axis_units", [""])
    if len(set(units)) > 1 or is_longitude(
        xr.DataArray(0, name=axes[0], attrs={"units": units[0]})
    ):
        raise InputError(
            f"the axes of {name}, {', '.join(axes)}, are not lengths in one unit: measure the "
            "volume with lv.extract_shapes, or pass Cartesian (vertices, faces)"
        )


def _compute_vertex_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    a, b, c = vertices.take(faces.T, axis=0)
    weights = np.cross(b - a, c - a).repeat(3, axis=0).T
    sums = np.stack([np.bincount(faces.ravel(), w, len(vertices)) for w in weights], axis=1)
    sums[~sums.any(axis=1), 2] = 1  # a vertex with no triangle, or whose triangles cancel
    return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).astype(np.float32)
