import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lvdask as lv
from lvdask.core.devices import to_numpy
from lvdask.neighbors.cell_list import build_cell_list, find_candidate_ranges, sort_columns
from lvdask.particles.encoders.geoconv.sums import compute_patch_sums
from tests.particles import reference


def run_kernel(put, position, values, centres, radius):
    cell_list = build_cell_list(put(position), radius)
    candidates = find_candidate_ranges(cell_list, put(centres / radius))
    return to_numpy(
        compute_patch_sums(candidates, cell_list.xyz, sort_columns(put(values), cell_list.order))
    )


@given(
    seed=st.integers(0, 99),
    n=st.integers(1, 200),
    attributes=st.integers(0, 5),
    radius=st.sampled_from([0.02, 0.2, 0.7]),
    outlier_offset=st.sampled_from([0, 1e3, -1e9]),
)
def test_sums_equal_the_reference(put, seed, n, attributes, radius, outlier_offset):
    rng = np.random.default_rng(seed)
    position = rng.normal(0, 0.3, (n, 3))
    position[: n // 10] = position[-1]
    position[0] += outlier_offset
    values = rng.normal(size=(n, attributes)).astype(np.float32)
    centres = np.vstack([position[:4], position[-4:], rng.normal(0, 0.3, (4, 3))])
    expected = np.array(
        [reference.compute_patch_sums(position - c, values, radius) for c in centres]
    )
    actual = run_kernel(put, position, values, centres, radius)
    empty = np.isnan(expected[:, 0])
    np.testing.assert_allclose(actual[~empty], expected[~empty], atol=2e-3)
    assert np.isnan(actual[empty, 1:]).all()


def test_a_linear_map_of_the_sums_equals_geoconv(put):
    rng = np.random.default_rng(0)
    position, values, radius = rng.random((150, 3)), rng.random((150, 2), np.float32), 0.4
    matrices = rng.normal(size=(6, 64, 5))  # for each direction: (offsets, attributes) to 64
    sums = run_kernel(put, position, values, position[:10], radius)
    for centre, row in zip(position[:10], sums, strict=True):
        total, expected = 0.0, np.zeros(64)
        for offset, value in zip(position - centre, values, strict=True):
            distance = np.linalg.norm(offset)
            weight = max(radius - distance, 0) ** 2
            total += weight
            for direction, matrix in zip(reference.DIRECTIONS, matrices, strict=True):
                if offset @ direction > 0:
                    cosine = offset @ direction / distance
                    expected += weight * cosine**2 * matrix @ np.r_[offset / radius, value]
        attribute_sums = row[25:].reshape(2, 8)
        directional = np.vstack(
            [row[7:25].reshape(3, 6), attribute_sums[:, 2:] + attribute_sums[:, :1] * row[1:7]]
        )
        actual = np.einsum("bhf,fb->h", matrices, directional)
        np.testing.assert_allclose(actual, expected / total, atol=1e-5)


@pytest.mark.parametrize("stretch", [(1, 1, 1), (1e4, 1e4, 1e4), (1e6, 1e-3, 1e-3)])
def test_candidate_count_is_bounded_for_a_cluster_in_a_large_box(stretch):
    rng = np.random.default_rng(0)
    position = np.vstack([rng.normal(0, 6, (20000, 3)), rng.uniform(-50, 50, (20000, 3)) * stretch])
    candidates = find_candidate_ranges(build_cell_list(position, 1.0), position)
    assert candidates.candidate_counts.mean() < 100  # whole columns would give thousands


def test_fill_values_as_positions_raise():
    with pytest.raises(lv.InputError, match="fill values"):
        build_cell_list(np.array([[0, 0, 0], [9.97e36, 0, 0]]), 1.0)
