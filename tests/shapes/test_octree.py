import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torch.nn import functional

from lvdask.core.devices import is_on_gpu, to_numpy
from lvdask.shapes import layers, octree
from lvdask.shapes.network import build_batch

DEPTH = 4


def draw_clouds(seed, sizes=(300, 1, 40)):
    rng = np.random.default_rng(seed)
    clouds = [rng.uniform(-0.57, 0.57, (n, 6)).astype(np.float32) for n in sizes]
    return clouds, Rotation.from_quat(rng.normal(size=(len(sizes), 4))).as_matrix()


@given(seed=st.integers(0, 99), depth=st.integers(2, 8))
def test_nodes_neighbours_and_normals_match_a_dictionary_of_cells(put, seed, depth):
    clouds, rotations = draw_clouds(seed, (60, 1, 9))
    # Axis-aligned rotations, so that rounding moves no point to another cell; include the corners.
    rotations = np.stack([np.eye(3), np.eye(3)[[1, 2, 0]], -np.eye(3)]).astype(np.float32)
    clouds[0][:2, :3] = [[1], [-1]]
    levels, sums = octree.build_octrees([put(cloud) for cloud in clouds], put(rotations), depth)
    for d in range(2, depth + 1):
        expected = {}
        for k, (cloud, rotation) in enumerate(zip(clouds, rotations, strict=True)):
            cell_coordinates = (
                ((cloud[:, :3] @ rotation.T + 1) * 2 ** (d - 1)).astype(int).clip(0, 2**d - 1)
            )
            for cell, normal in zip(
                cell_coordinates.tolist(), cloud[:, 3:] @ rotation.T, strict=True
            ):
                expected[k, *cell] = expected.get((k, *cell), 0) + np.append(normal, 1)
        cells = list(map(tuple, to_numpy(levels[d].cells).tolist()))
        assert len(cells) == (3 * 64 if d == 2 else len(expected))
        assert set(cells) >= set(expected)
        expected_sums = [expected.get(cell, np.zeros(4)) for cell in cells]
        np.testing.assert_allclose(to_numpy(sums[d]), expected_sums, atol=1e-5)
        cell_indices = {cell: k for k, cell in enumerate(cells)}
        expected_neighbours = [
            [
                cell_indices.get((k, x + a - 1, y + b - 1, z + c - 1), len(cells))
                for a, b, c in offsets
            ]
            for k, x, y, z in cells
            for offsets in [np.ndindex(3, 3, 3)]
        ]
        assert to_numpy(levels[d].neighbours).tolist() == expected_neighbours


def to_dense_grid(features, level, depth):
    k, x, y, z = level.cells.long().T
    grid = features.new_zeros(3, *(2**depth,) * 3, features.shape[1])
    return grid.index_put((k, x, y, z), features).movedim(-1, 1)


DENSE_LAYERS = {
    "convolve": lambda x, w: functional.conv3d(
        x, w.view(3, 3, 3, 5, 2).permute(4, 3, 0, 1, 2), padding=1
    ),
    "downsample": lambda x, w: functional.conv3d(
        x, w.view(2, 2, 2, 5, 2).permute(4, 3, 0, 1, 2), stride=2
    ),
    "upsample": lambda x, w: functional.conv_transpose3d(
        x, w.view(5, 2, 2, 2, 2).permute(0, 4, 1, 2, 3), stride=2
    ),
}


@pytest.mark.parametrize(
    ("depth", "sizes"), [(4, (900, 1, 40)), (3, (1, 1, 1)), (3, (20_000,) * 3)], ids=str
)
@pytest.mark.parametrize(
    ("name", "shape", "start", "end"),
    [("convolve", (135, 2), 0, 0), ("downsample", (40, 2), 0, -1), ("upsample", (5, 16), -1, 0)],
)
def test_layers_and_their_gradients_match_dense_ones(put, name, shape, start, end, depth, sizes):
    clouds, rotations = draw_clouds(0, sizes)
    if sizes[0] > 1000:  # a solid cube, in which no octant is missing
        clouds, rotations = [1.75 * cloud for cloud in clouds], np.tile(np.eye(3), (3, 1, 1))
    levels = build_batch(clouds, rotations, DEPTH, is_on_gpu(put(np.zeros(1)))).levels
    source, target, rng = levels[depth + start], levels[depth + end], np.random.default_rng(0)
    features, weight, output_gradient = (
        torch.tensor(rng.normal(size=size), device=source.slots.device, requires_grad=True)
        for size in ((len(source.slots), 5), shape, (len(target.slots), 2))
    )
    actual = getattr(layers, name)(features, weight, levels[depth])
    grid = DENSE_LAYERS[name](to_dense_grid(features, source, depth + start), weight)
    expected = grid.movedim(1, -1)[tuple(target.cells.long().T)]
    torch.testing.assert_close(actual, expected)
    gradients = (
        torch.autograd.grad(out, (features, weight), output_gradient) for out in (actual, expected)
    )
    torch.testing.assert_close(*gradients)
