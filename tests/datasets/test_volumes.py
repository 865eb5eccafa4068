import numpy as np
from scipy.integrate import solve_ivp

import lvdask as lv
from lvdask.datamodel.grid import find_grid


def test_abc_path_lines_agree_with_an_adaptive_solver():
    def compute_velocity(t, position):
        a, b = 3**0.5 + (1 - np.exp(-t / 10)) * np.sin(2 * np.pi * t), 2**0.5
        x, y, z = position
        return [a * np.sin(z) + np.cos(y), b * np.sin(x) + a * np.cos(z), np.sin(y) + b * np.cos(x)]

    flow = lv.datasets.abc_flow(6, times=(0, 1.25))
    point = flow.isel(time=1, x=1, y=2, z=4)
    start = np.array([point[axis] for axis in "xyz"])
    end = solve_ivp(compute_velocity, (1.25, 1.25 + 2 * np.pi), start, rtol=1e-9, atol=1e-9).y[
        :, -1
    ]
    np.testing.assert_allclose(
        [point[name] for name in "uvw"], compute_velocity(1.25, start), atol=1e-5
    )
    np.testing.assert_allclose(point["displacement"], np.linalg.norm(end - start), rtol=0.01)
    assert (flow["mean_speed"] * 2 * np.pi >= flow["displacement"]).all()
    assert all(find_grid(flow).periodic)


def test_the_ocean_is_global_with_land_and_four_masses():
    ocean = lv.datasets.ocean(resolution=5)
    assert find_grid(ocean).periodic == (False, False, True)
    assert 0.25 < ocean["salinity"][0, 0].isnull().mean() < 0.32
    assert np.unique(ocean["water_mass"]).tolist() == [-1, 0, 1, 2, 3]
