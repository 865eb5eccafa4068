import numpy as np
import pytest

import lvdask as lv
from tests.particles.reference import compute_offsets, make_particles


@pytest.fixture(scope="module")
def ball():
    """A hot ball of radius 0.3 across a face of a periodic box, with its model and clusters."""
    position = np.random.default_rng(0).random((20_000, 3))
    ds = make_particles(position, (0, 1), True)
    inside = np.linalg.norm(compute_offsets(ds, [0.1, 0.5, 0.5]), axis=1) < 0.3
    ds["heat"] = ("particle", inside * 1.0)
    model = lv.PatchAutoencoder(radius=0.08, max_steps=200, n_patches=2000).fit(ds)
    tree = lv.ClusterTree().fit(model.transform(ds).compute())
    tree.rename(tree.split(tree.root)[1], "hot")
    return ds, model, tree


def test_the_grid_holds_the_patches_at_its_points(put, ball, no_compute):
    ds, model, _ = ball
    with no_compute():
        grid = lv.encode_grid(put(ds.chunk(particle=7000)), model, 0.02, region=(0, (1, 0.5, 0.4)))
    assert (grid.dims, grid.shape) == (("z", "y", "x", "latent"), (21, 26, 51, 16))
    actual = lv.to_cpu(grid).sel(x=0.9, y=0.3, z=0.4, method="nearest")
    np.testing.assert_allclose(actual, model.transform(ds, at=[[0.9, 0.3, 0.4]])[0], atol=1e-4)


def test_the_surface_of_a_ball(ball, no_compute):
    with no_compute():
        lazy = lv.cluster_surface(*ball, "hot")
    mesh = lazy.compute()
    offsets = (mesh["vertices"].values - [0.1, 0.5, 0.5] + 0.5) % 1 - 0.5
    radii = np.linalg.norm(offsets, axis=1)
    assert radii.mean() == pytest.approx(0.3, abs=0.01)
    assert radii.std() < 0.015
    assert ((mesh["normals"].values * offsets).sum(axis=1) > 0).mean() > 0.99
    corners = mesh["vertices"].values[mesh["faces"].values]
    area = np.linalg.norm(
        np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]), axis=1
    )
    assert area.sum() / 2 == pytest.approx(4 * np.pi * 0.09, rel=0.15)


def test_features_are_counted_at_each_step(ball):
    ds, model, tree = ball
    cut = ds.assign(heat=ds["heat"] * (abs(ds["y"] - 0.5) > 0.08))
    series = [
        step.assign_attrs(time=t)
        for t, step in enumerate([ds, cut, ds.assign(heat=ds["heat"] * 0)])
    ]
    counts = lv.count_features(series, model, tree, "hot", eps=0.07, min_size=20)
    assert (counts.values.tolist(), counts["time"].values.tolist()) == ([1, 2, 0], [0, 1, 2])


def test_too_small_a_spacing_raises(ball):
    with pytest.raises(lv.InputError, match="use a larger one"):
        lv.encode_grid(*ball[:2], spacing=1e-6)
