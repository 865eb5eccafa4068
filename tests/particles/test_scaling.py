import numpy as np
import pytest

from lvdask.particles.sampling import RarityWeights
from lvdask.particles.scaling import Scaling, find_vector_groups


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        (["vx", "vy", "vz", "ax", "ay", "rho"], [0, 0, 0, 1, 1, 2]),
        (["v", "v", "v", "energy", "flux"], [0, 0, 0, 1, 2]),
        (["U", "V", "W", "T"], [0, 0, 0, 1]),
        (["x_vel", "y_vel", "density", "vorticity"], [0, 0, 1, 2]),
        (["u", "v", "v", "v"], [0, 1, 1, 1]),
    ],
)
def test_components_of_one_vector_are_grouped(names, groups):
    assert find_vector_groups(names).tolist() == groups


def fit_scaling(values, groups):
    return Scaling.fit(
        values, np.ptp(values, axis=0), np.array(groups), np.zeros(len(groups), bool)
    )


def test_vector_components_share_one_scale():
    values = np.random.default_rng(0).normal(5, [3, 1, 100], (9000, 3))
    stds = fit_scaling(values, [0, 0, 1]).transform(values).std(axis=0)
    np.testing.assert_allclose(stds, [0.9**0.5, 0.1**0.5, 1], rtol=0.03)


def test_heavy_tails_are_compressed_invertibly():
    values = np.random.default_rng(0).lognormal(0, 4, (9000, 1))
    scaling = fit_scaling(values, [0])
    scaled = scaling.transform(values)
    assert scaled.max() < 10
    np.testing.assert_allclose(scaling.inverse_transform(scaled), values, rtol=1e-4, atol=1e-5)


def test_one_outlier_does_not_dominate_the_scale():
    values = np.random.default_rng(0).normal(300, 1, (9000, 1))
    values[0] = 1e20
    assert fit_scaling(values, [0]).transform(values)[1:].std() > 0.7


def test_rare_and_common_values_get_equal_total_weight():
    values = np.r_[np.zeros(990), np.ones(10)][:, None]
    weights = RarityWeights.fit(values, np.array([0]))(values)
    assert weights[:990].sum() == pytest.approx(weights[990:].sum())
