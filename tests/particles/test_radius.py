import numpy as np
import pytest

import lvdask as lv
from lvdask.neighbors.chunked_particles import ChunkedParticles
from lvdask.particles.patches import compute_shell_sums
from lvdask.particles.radius import cross_validate, find_radius_bounds
from lvdask.particles.sampling import gather_patches
from lvdask.particles.scaling import Scaling
from tests.particles.reference import compute_offsets, make_particles


def test_the_search_finds_the_minimum_of_leave_one_out_error(put):
    rng = np.random.default_rng(0)
    position = rng.random((1500, 2))
    values = np.sin(6 * np.pi * position[:, 0]) + 0.4 * rng.normal(size=1500)
    ds = make_particles(position, (0, 1), True, a=values)
    distances = np.array(
        [np.linalg.norm(compute_offsets(ds, centre), axis=1) for centre in position]
    )
    np.fill_diagonal(distances, np.inf)

    def compute_error(radius):
        weights = (radius - distances).clip(min=0) ** 2
        return np.square(weights @ values / weights.sum(axis=1).clip(min=1e-300) - values).mean()

    ds = put(ds)
    unscaled = Scaling(*np.array([[0.0], [0], [0], [1]]))
    table = gather_patches(
        "",
        ChunkedParticles.from_dataset(ds, [ds["a"].variable]),
        unscaled,
        np.pad(position, ((0, 0), (0, 1))),
        0.3,
        compute_shell_sums,
    )
    actual = cross_validate(table["shells"], values[:, None], 0.02, 0.3)
    assert actual == pytest.approx(min(np.geomspace(0.02, 0.3, 60), key=compute_error), rel=0.08)


@pytest.mark.parametrize("sampled", [100_000, 5000])
def test_radius_bounds_give_16_to_100_neighbours(sampled):
    sample = np.random.default_rng(0).random((sampled, 3))
    neighbours = 100_000 * 4 / 3 * np.pi * find_radius_bounds(sample, 100_000, 3) ** 3
    np.testing.assert_allclose(neighbours, [16, 100], rtol=0.15)


@pytest.mark.parametrize(
    ("kind", "low", "high"), [("none", 30, 55), ("noise", 80, 125), ("smooth", 12, 25)]
)
def test_auto_radius_depends_on_attribute_smoothness(kind, low, high):
    rng = np.random.default_rng(0)
    position = rng.random((8000, 3))
    values = {
        "none": {},
        "noise": {"a": rng.normal(size=8000)},
        "smooth": {"a": np.sin(25 * position[:, 0])},
    }
    model = lv.PatchAutoencoder(max_steps=1).fit(make_particles(position, **values[kind]))
    assert low < 8000 * 4 / 3 * np.pi * model.radius_**3 < high
