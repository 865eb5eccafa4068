import numpy as np
import pandas as pd
import pytest
from hypothesis import given

import lvdask as lv
from tests.particles.reference import chunk_particles, chunkings, make_particles


def create_periodic_groups(scale=1.0, shift=0.0):
    """Return the Dataset, and the table that plain NumPy gives for the unwrapped positions."""
    rng = np.random.default_rng(0)
    groups = rng.choice([-1, 0, 3, 10**12], 200)
    corners = {-1: (0, 0, 0), 0: (0.9, 0.95, 0), 3: (0.45, 0.2, 3), 10**12: (0.2, 0.2, 0.2)}
    sizes = np.where(groups[:, None] == 3, [0.8, 0.1, 2], 0.2)
    unwrapped = np.array([corners[k] for k in groups]) + sizes * rng.random((200, 3))
    mass, heat = rng.random(200), 1e9 + rng.normal(size=200)
    heat[::9] = np.nan
    wrapped = np.column_stack([unwrapped[:, :2] % 1, unwrapped[:, 2]])
    box = (shift * scale, (np.array([1, 1, 5]) + shift) * scale)
    ds = make_particles((wrapped + shift) * scale, box, "xy", mass=mass, heat=heat, group=groups)
    rows = {}
    for k in (0, 3, 10**12):
        is_member, is_valid = groups == k, (groups == k) & ~np.isnan(heat)
        centre = np.average(unwrapped[is_member], 0, mass[is_member])
        mean = np.average(heat[is_valid] - 1e9, 0, mass[is_valid])
        rows[k] = [
            is_member.sum(),
            mass[is_member].sum(),
            *(centre[:2] % 1),
            centre[2],
            *np.ptp(unwrapped[is_member], axis=0),
            np.average(np.square(unwrapped[is_member] - centre).sum(axis=1), 0, mass[is_member])
            ** 0.5,
            mean + 1e9,
            np.average(np.square(heat[is_valid] - 1e9 - mean), 0, mass[is_valid]) ** 0.5,
            heat[is_valid].min(),
            heat[is_valid].max(),
        ]
    columns = (
        "count mass x y z extent_x extent_y extent_z radius heat_mean heat_std heat_min heat_max"
    )
    return ds, pd.DataFrame.from_dict(rows, "index", columns=columns.split()).rename_axis("group")


@given(chunks=chunkings(200))
def test_equals_the_reference(put, chunks):
    ds, expected = create_periodic_groups()
    actual = lv.measure(put(chunk_particles(ds, chunks)), "group")
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1e-5)


def test_many_chunks_on_a_cluster(client):
    ds, expected = create_periodic_groups()
    pd.testing.assert_frame_equal(
        ds.chunk(particle=9).lv.measure("group"), expected, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e50, 0), (1, 1e6)])
def test_units_and_origin(scale, shift):
    ds, expected = create_periodic_groups(scale, shift)
    actual = lv.measure(ds, "group")
    np.testing.assert_allclose(actual["x"] / scale - shift, expected["x"], atol=1e-8)
    np.testing.assert_allclose(actual["radius"] / scale, expected["radius"], atol=1e-8)


def test_a_group_spanning_a_periodic_axis_has_no_centre_along_it():
    ring = np.column_stack([np.linspace(0, 1, 50, endpoint=False), np.full(50, 0.3)])
    row = lv.measure(make_particles(ring, (0, 1), True), np.zeros(50, int)).loc[0]
    np.testing.assert_allclose(row[["x", "y", "extent_x", "radius"]], [np.nan, 0.3, 1, np.nan])


def test_no_groups_missing_values_and_no_weights():
    ds = make_particles(
        np.array([[0, 0], [2, 0], [np.nan, 0]]), mass=np.array([1, 3, 1.0]), a=np.full(3, np.nan)
    )
    assert lv.measure(ds, [-1, -1, -1]).empty
    row = lv.measure(ds, [0, 0, 0], weights=False).loc[0]
    np.testing.assert_array_equal(
        row[["count", "x", "mass_mean", "a_mean", "a_min"]], [2, 1, 2, np.nan, np.nan]
    )
    with pytest.raises(lv.InputError, match="not negative"):
        lv.measure(ds, [0, 0, 0], weights=[1, -1, 1])
    with pytest.raises(lv.InputError, match="groups must be a whole number"):
        lv.measure(ds, "mass")
