import numpy as np
import pytest
from scipy.sparse import csgraph, csr_array

import lvdask as lv
from lvdask.objects.measure.meshes import CoordinateSystem
from lvdask.objects.measure.winding import orient_faces
from lvdask.shapes import statistics
from lvdask.shapes.point_clouds import sample_point_cloud


@pytest.fixture(scope="module")
def mesh():
    return lv.datasets.solids(1, "coil")._read_meshes([0])[0]


@pytest.fixture(scope="module")
def pairs(mesh):
    """Points (6, n), and their pairwise squared distances, plane depths and normal cosines."""
    points = statistics.subsample_points(
        sample_point_cloud(mesh, CoordinateSystem(), 5).points, 256
    )
    positions, normals = points[:, :3].astype(float), points[:, 3:].astype(float)
    steps = positions[:, None] - positions
    depths = np.einsum("ijk,ik->ij", steps, normals)
    return points.T.copy(), (steps**2).sum(axis=2), depths, normals @ normals.T


def test_points_cover_triangles_by_their_area():
    vertices = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 3], [9, 9, 9.0]]) + 1e6
    faces = np.array([[0, 2, 1], [1, 1, 2], [0, 1, 3]])
    cloud = sample_point_cloud({"vertices": vertices, "faces": faces}, CoordinateSystem(), 6)
    positions = cloud.centre + cloud.size * cloud.points[:, :3] @ cloud.axes.T - 1e6
    normals = cloud.points[:, 3:] @ cloud.axes.T
    floor = normals[:, 2] < -0.999
    assert floor.mean() == pytest.approx(0.25, abs=1e-3)
    assert (normals[~floor, 1] < -0.999).all()
    np.testing.assert_allclose(positions[floor].mean(axis=0), [1 / 3, 1 / 3, 0], atol=2e-3)
    np.testing.assert_allclose(positions[~floor].mean(axis=0), [1 / 3, 0, 1], atol=2e-3)
    assert 0.97 < np.linalg.norm(cloud.points[:, :3], axis=1).max() <= 1
    assert cloud.area * cloud.size**2 == pytest.approx(2)


@pytest.mark.parametrize("order", [1, -1])
def test_a_thin_shell_faces_outwards(mesh, order):
    x, y, z = mesh["vertices"].T
    shell = {"vertices": np.c_[x, y, 1e-5 * z], "faces": mesh["faces"][:, ::order]}
    cloud = sample_point_cloud(shell, CoordinateSystem(), 6)
    positions = cloud.centre + cloud.size * cloud.points[:, :3].astype(float) @ cloud.axes.T
    assert (positions[:, 2] * (cloud.points[:, 3:] @ cloud.axes[2])).mean() > 0


@pytest.mark.parametrize("side", [1, -1])
def test_ball_curvatures_match_reference(pairs, side):
    rows, squares, depths, cosines = pairs
    opposite = (cosines < 0) & (side * depths.T > 0)
    expected = np.where(opposite, 2 * side * depths / (squares + 1e-12), 0).max(axis=1)
    np.testing.assert_allclose(statistics.compute_ball_curvatures(rows, side), expected, 1e-3, 1e-4)


def test_plane_depths_match_reference(pairs):
    rows, squares, depths, _ = pairs
    weights = (1 - squares / 0.09).clip(0) ** 2
    expected = (weights * depths).sum(axis=1) / weights.sum(axis=1) / 0.3
    np.testing.assert_allclose(statistics.compute_plane_depths(rows, 0.3), expected, atol=1e-5)


def test_neighbours_and_paths_match_dijkstra(pairs):
    rows, squares, depths, cosines = pairs
    facing = (cosines < 0) & (depths < 0) & (depths.T < 0)
    costs = np.sqrt(squares) * np.where(facing, 8, 1) + np.diag([np.inf] * 256)
    nearest, lengths = statistics.find_neighbours(rows, 7)
    np.testing.assert_allclose(lengths, np.sort(costs, axis=1)[:, :7], 1e-4)
    np.testing.assert_allclose(lengths, np.take_along_axis(costs, nearest, axis=1), 1e-4)
    graph = csr_array((lengths.ravel(), nearest.ravel().astype("i4"), np.arange(0, 1793, 7, "i4")))
    start = np.where(np.eye(256), 0, np.inf).astype(np.float32)
    actual = statistics.compute_shortest_paths(nearest, lengths, start)
    np.testing.assert_allclose(actual, csgraph.dijkstra(graph, directed=False), 1e-5)


@pytest.mark.parametrize("bins", [(4, 3, 5), (2, 3, 4, 5)])
def test_soft_histograms_are_products_of_hat_functions(bins):
    values = np.random.default_rng(0).uniform(-0.2, 1.2, (len(bins), 50))
    expected = np.ones((50, 1))
    for column, n in zip(values.clip(0, 1), bins, strict=True):
        hat_weights = (1 - np.abs(column[:, None] * (n - 1) - np.arange(n))).clip(0)
        expected = (expected[:, :, None] * hat_weights[:, None]).reshape(50, -1)
    actual = statistics.compute_soft_histogram(list(values), bins)
    np.testing.assert_allclose(actual, expected.mean(axis=0), atol=1e-4)


def test_reduction_preserves_out_of_sample_distances():
    rows = np.random.default_rng(0).random((42, sum(statistics.HISTOGRAM_SIZES)), np.float32) / 100
    reduction = statistics.Reduction.fit(rows[:2], 192, 0)
    steps = np.diff(rows[2:], axis=0)
    ratios = np.linalg.norm(steps @ reduction.matrix, axis=1) / np.linalg.norm(steps, axis=1)
    np.testing.assert_allclose(ratios, 0.05**-0.5, rtol=0.2)


@pytest.mark.parametrize("soup", [False, True])
def test_random_winding_is_made_consistent(mesh, soup):
    vertices, faces = mesh["vertices"], mesh["faces"]
    vertices, faces = np.r_[vertices, vertices + 5], np.r_[faces, faces + len(vertices)]
    if soup:
        vertices, faces = vertices[faces.ravel()], np.arange(faces.size).reshape(-1, 3)
    assert orient_faces(vertices, faces) is faces
    flipped = np.random.default_rng(0).random((len(faces), 1)) < 0.5
    assert (orient_faces(vertices, np.where(flipped, faces[:, ::-1], faces)) == faces).all()
