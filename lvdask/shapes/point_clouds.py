"""Sampling a mesh as an oriented point cloud, normalised in position, scale and rotation."""

from typing import NamedTuple

import numpy as np

from lvdask.core.devices import to_numpy
from lvdask.kernels.launch import to_contiguous
from lvdask.objects.measure.meshes import CoordinateSystem
from lvdask.shapes import point_cloud_kernels as kernels
from lvdask.shapes.mesh_stores import Mesh

_MAX_NORMALIZED_AREA = 4.0
_POINTS_PER_CELL = 6
_MIN_POINT_COUNT = 8192
_MIN_VOLUME_PER_OPENING = 0.5


class PointCloud(NamedTuple):
    """Uniform samples of a surface, scaled into the unit ball and aligned to principal axes."""

    points: np.ndarray
    """Positions and unit normals, float32 of shape (points, 6)."""
    area: float
    axes: np.ndarray
    """The inverse transform is ``centre + size * position @ axes.T``."""
    centre: np.ndarray
    size: float
    orientation_uncertainty: float = 0.0
    """From 0 for a closed or concave surface, to 1 for a sheet with no distinct outside."""

    def flip_normals(self) -> "PointCloud":
        """Return the cloud with its normals reversed."""
        return self._replace(points=self.points * np.array([1, 1, 1, -1, -1, -1], np.float32))

    def blend_orientations(self, result: np.ndarray, flipped_result: np.ndarray) -> np.ndarray:
        """Interpolate the results of both orientations, for continuity where the outside flips."""
        return result + np.float32(self.orientation_uncertainty / 2) * (flipped_result - result)


def sample_point_cloud(mesh: Mesh, space: CoordinateSystem, depth: int) -> PointCloud:
    """Sample enough points on `mesh` to fill the surface cells of an octree of `depth`."""
    faces = to_contiguous(to_numpy(mesh["faces"]), np.int32)
    vertices = space.to_physical(to_numpy(mesh["vertices"]))
    origin = vertices[faces[0, 0]]
    vertices = to_contiguous(vertices - origin)
    extent = max(vertices.max(), -vertices.min()) or 1.0
    vertices /= extent
    areas, vertex_weights, flux = np.empty(len(faces)), np.zeros(len(vertices)), np.zeros(4)
    kernels.compute_face_areas(len(faces), faces, vertices, areas, vertex_weights, flux)
    if not vertex_weights.any():  # all triangles are degenerate, as at a pole
        dot = np.tile(np.array([0, 0, 0, 0, 0, 1], np.float32), (_MIN_POINT_COUNT, 1))
        return PointCloud(dot, 1.0, np.eye(3), origin, extent)

    centre = np.einsum("i,ij", vertex_weights, vertices) / vertex_weights.sum()
    vertices -= centre
    radius = np.sqrt(np.einsum("ij,ij->i", vertices, vertices)[vertex_weights > 0].max())
    # Scale down shapes of large area, which bounds the number of occupied cells.
    cumulative_areas = np.cumsum(areas)
    size = max(radius, np.sqrt(cumulative_areas[-1] / _MAX_NORMALIZED_AREA))
    vertices /= size
    area = cumulative_areas[-1] / size**2
    n = max(round(_POINTS_PER_CELL * area * 4 ** (depth - 1) / 1024) * 1024, _MIN_POINT_COUNT)
    area_offsets = (np.arange(n) + 0.5) * (cumulative_areas[-1] / n)
    face_indices = np.searchsorted(cumulative_areas, area_offsets)
    points = np.empty((n, 6))
    area_fractions = (cumulative_areas[face_indices] - area_offsets) / areas[face_indices]
    kernels.sample_faces(n, faces, vertices, face_indices, area_fractions, points)

    positions, normals = points[:, :3], points[:, 3:]
    # Orient the normals by the signed volume of the mesh; the samples are too sparse to estimate it
    # for a thin shell.
    if (signed_volume := flux[3] - flux[:3] @ centre) < 0:
        normals *= -1
    # The sign is unreliable for an open surface whose volume is small relative to its opening.
    opening = _MIN_VOLUME_PER_OPENING * radius * np.linalg.norm(flux[:3])
    uncertainty = float(1 - abs(signed_volume) / opening) if opening > abs(signed_volume) else 0.0
    axes = np.linalg.eigh(positions.T @ positions)[1]
    projected = positions @ axes
    axes *= np.where(np.einsum("ij,ij,ij->j", projected, projected, projected) < 0, -1, 1)
    points = (points.reshape(-1, 3) @ axes).astype(np.float32).reshape(n, 6)
    return PointCloud(
        points, float(area), axes, origin + extent * centre, extent * size, uncertainty
    )
