"""Consistent triangle orientation for user-supplied meshes."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lvdask.objects.measure import mesh_kernels


def orient_faces(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return consistently oriented faces. Components that needed flips face outwards."""
    vertex_keys, n = np.empty(len(vertices), np.int64), len(faces)
    mesh_kernels.hash_positions(len(vertices), vertices.view(np.uint64), vertex_keys)
    corners = np.unique(vertex_keys, return_inverse=True)[1][faces]
    starts, ends = corners.ravel(), np.roll(corners, 1, axis=1).ravel()
    edges = np.minimum(starts, ends) * len(vertices) + np.maximum(starts, ends)
    order = np.argsort(edges)
    # Non-manifold edges (three or more triangles) do not constrain the orientation.
    same = np.r_[False, np.diff(edges[order]) == 0, False]
    index = np.flatnonzero(same[1:-1] & ~same[:-2] & ~same[2:] & (starts != ends)[order[1:]])
    first, second = order[index], order[index + 1]
    if not (is_conflict := starts[first] == starts[second]).any():
        return faces

    # Node n + k is face k flipped, so each mesh component gives one graph component per
    # orientation.
    first, second = first // 3, second // 3
    links = np.r_[first, first + n], np.r_[second + n * is_conflict, second + n * ~is_conflict]
    labels = connected_components(coo_array((np.ones(2 * len(first)), links), (2 * n,) * 2), False)[
        1
    ]
    component, flip = np.minimum(labels[:n], labels[n:]), labels[:n] > labels[n:]
    a, b, c = vertices[faces.T] - vertices[faces[0, 0]]
    centres = np.stack([np.bincount(component, column) for column in a.T], axis=1)
    a, b, c = (
        corner - centres[component] / np.bincount(component)[component, None]
        for corner in (a, b, c)
    )
    volumes = np.einsum("ij,ij->i", a, np.cross(b, c)) * np.where(flip, -1, 1)
    flip ^= np.bincount(component, volumes)[component] < 0
    return np.where(
        (flip & np.isin(component, component[first[is_conflict]]))[:, None], faces[:, ::-1], faces
    )
