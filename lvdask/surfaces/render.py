"""A z-buffer rasteriser that needs no graphics library."""

import numpy as np

from lvdask.core.devices import Array
from lvdask.kernels.bits import atomic_min
from lvdask.kernels.launch import kernel, to_contiguous
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.surfaces.marching_cubes import get_index_dtype

_EMPTY = 2**64 - 1


@kernel
def _rasterise_faces(n: int, faces: Array, screen: Array, size: int, z_buffer: Array) -> None:
    """Store ``depth << 32 | face index`` of the nearest triangle in each pixel."""
    for f in range(get_thread_index(), n, get_thread_count()):
        a = faces[f, 0]
        b = faces[f, 1]
        c = faces[f, 2]
        ux = screen[b, 0] - screen[a, 0]
        uy = screen[b, 1] - screen[a, 1]
        vx = screen[c, 0] - screen[a, 0]
        vy = screen[c, 1] - screen[a, 1]
        area = ux * vy - uy * vx
        left = np.int64(np.rint(screen[a, 0] + min(min(ux, vx), 0)))
        right = np.int64(np.rint(screen[a, 0] + max(max(ux, vx), 0)))
        low = np.int64(np.rint(screen[a, 1] + min(min(uy, vy), 0)))
        high = np.int64(np.rint(screen[a, 1] + max(max(uy, vy), 0)))
        for row in range(low, high + 1):
            for column in range(left, right + 1):
                s = np.float64(0)
                t = np.float64(0)
                if left != right or low != high:  # else it covers a single pixel
                    s = ((column - screen[a, 0]) * vy - (row - screen[a, 1]) * vx) / area
                    t = ((row - screen[a, 1]) * ux - (column - screen[a, 0]) * uy) / area
                if s >= 0 and t >= 0 and s + t <= 1:
                    depth = (1 - s - t) * screen[a, 2] + s * screen[b, 2] + t * screen[c, 2]
                    key = np.uint64(depth) << np.uint64(32) | np.uint64(f)
                    atomic_min(z_buffer, row * size + column, key)


def compute_camera_axes(azimuth: float, elevation: float) -> np.ndarray:
    """Return the camera's right, down and forward unit vectors, with z upwards."""
    phi, theta = np.radians([azimuth, elevation])
    towards = np.array([np.cos(phi) * np.cos(theta), np.sin(phi) * np.cos(theta), np.sin(theta)])
    right = np.array([-np.sin(phi), np.cos(phi), 0])
    return np.stack([right, -np.cross(towards, right), -towards])


def project_points(
    points: np.ndarray, axes: np.ndarray, frame: np.ndarray | None = None
) -> np.ndarray:
    """Return (3, point) coordinates in [0, 1] along the camera `axes`, fitted to `frame`."""
    origin = (points if frame is None else frame)[0]
    screen = axes @ (points - origin).T
    fitted = screen if frame is None else axes @ (frame - origin).T
    low, high = fitted.min(axis=1, keepdims=True), fitted.max(axis=1, keepdims=True)
    spans = np.array([[(high - low)[:2].max()]] * 2 + [(high - low)[2]])
    return (screen - (low + high) / 2) / np.where(spans > 0, spans, 1) * 0.96 + 0.5


def render_mesh(
    vertices: np.ndarray,
    faces: np.ndarray,
    size: int,
    azimuth: float,
    elevation: float,
    frame: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Project a mesh onto a square of pixels, with z upwards and row 0 at the top.

    The square is fitted to the mesh, or to the corners `frame` of a box that holds it. Returns the
    visible triangle of each pixel or -1, its depth from 0 to 1, and the unit vector to the viewer.
    """
    axes = compute_camera_axes(azimuth, elevation)
    z_buffer = np.full((size, size), _EMPTY, np.uint64)
    if len(faces):
        screen = project_points(vertices, axes, frame) * [[size - 1], [size - 1], [2**32]]
        faces = to_contiguous(faces, get_index_dtype(len(vertices)))
        _rasterise_faces(len(faces), faces, to_contiguous(screen.T), size, z_buffer.ravel())
    visible = np.where(z_buffer == _EMPTY, -1, (z_buffer & (2**32 - 1)).astype(np.int64))
    return visible, (z_buffer >> 32) / 2**32, -axes[2]
