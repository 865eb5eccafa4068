import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import DBSCAN

import lvdask as lv
from lvdask.core.devices import is_on_gpu
from tests.particles.reference import (
    chunk_particles,
    chunkings,
    compute_offsets,
    get_positions,
    make_clustered_particles,
    make_particles,
)


def compute_reference_labels(ds, mask, eps, min_samples, min_size):
    """Label cores with scikit-learn, assign border points to the nearest core, and rank by size."""
    distances = np.array(
        [np.linalg.norm(compute_offsets(ds, p), axis=1) for p in get_positions(ds)]
    )
    labels, rows = np.full(len(mask), -1), np.flatnonzero(mask)
    if len(rows):
        fit = DBSCAN(eps, min_samples=min_samples, metric="precomputed").fit(
            distances[np.ix_(rows, rows)]
        )
        cores = rows[fit.core_sample_indices_]
        labels[cores] = fit.labels_[fit.core_sample_indices_]
        for row in np.setdiff1d(rows[fit.labels_ >= 0], cores):
            labels[row] = labels[cores[distances[row, cores].argmin()]]
    members = [np.flatnonzero(labels == k) for k in range(labels.max() + 1)]
    ranked_labels = np.full(len(mask), -1)
    for k, group in enumerate(sorted(members, key=lambda m: (-len(m), m[0]))):
        ranked_labels[group] = k if len(group) >= min_size else -1
    return ranked_labels


@given(
    chunks=chunkings(150),
    seed=st.integers(0, 9),
    side=st.sampled_from([(1.0, 1.0, 1.0), (1.0, 0.7)]),
    periodic=st.sampled_from([True, False, "y"]),
    eps=st.sampled_from([0.04, 0.09, 0.16, 0.35]),
    min_samples=st.sampled_from([1, 2, 3, 7]),
    min_size=st.sampled_from([1, 4]),
    selected_fraction=st.sampled_from([1, 0.6, 0]),
)
def test_equals_the_reference(
    put, chunks, seed, side, periodic, eps, min_samples, min_size, selected_fraction
):
    ds = make_clustered_particles(150, seed, side, periodic)
    mask = np.random.default_rng(seed).random(150) < selected_fraction
    groups = lv.separate(
        put(chunk_particles(ds, chunks)), mask, eps, min_samples, min_size
    ).compute()
    assert is_on_gpu(groups.data) == is_on_gpu(put(mask))
    np.testing.assert_array_equal(
        lv.to_cpu(groups), compute_reference_labels(ds, mask, eps, min_samples, min_size)
    )


@pytest.mark.parametrize("min_samples", [2, 5])
@pytest.mark.parametrize("chunk", [13, 200])
def test_many_tiles_on_a_cluster(client, no_compute, min_samples, chunk):
    ds = make_clustered_particles(600)
    with no_compute():
        groups = lv.separate(ds.chunk(particle=chunk), eps=0.07, min_samples=min_samples)
    np.testing.assert_array_equal(
        groups, compute_reference_labels(ds, np.ones(600, bool), 0.07, min_samples, 1)
    )


@pytest.mark.parametrize(("scale", "shift"), [(0.1, 0), (1e-30, 0), (1e50, 0), (1, 1e7)])
def test_a_lattice_exactly_eps_apart_and_a_tied_border(scale, shift):
    # Two crosses, whose centres are core, share the border particle between them.
    position = np.array([[2, 0], [1, 0], [0, 0], [-1, 0], [3, 0], [0, 1], [0, -1], [2, 1], [2, -1]])
    ds = make_particles((position + shift) * float(scale))
    for chunk in (9, 2):
        groups = lv.separate(ds.chunk(particle=chunk), eps=scale, min_samples=4)
        assert groups.values.tolist() == [0, 0, 1, 1, 0, 1, 1, 0, 0]


def test_missing_positions_are_noise_and_a_mask_may_be_named():
    ds = make_particles(np.array([[0, 0], [np.nan, 0], [1, 0], [2, 0.0]]), keep=np.arange(4) < 3)
    assert lv.separate(ds, "keep", eps=1).values.tolist() == [0, -1, 0, -1]


@pytest.mark.parametrize(
    ("chunks", "periodic", "count"), [(-1, True, 680), (30_000, True, 680), (None, False, 683)]
)
def test_abacus_friends_of_friends(data, chunks, periodic, count):
    ds = lv.open_particles(data / "particles/abacus_mini.nc", chunks=chunks, periodic=periodic)
    groups = lv.separate(ds, linking_length=0.2, min_size=20)
    assert groups.attrs["eps"] == pytest.approx(0.1)
    assert groups.values.max() + 1 == count


def test_abacus_cores_equal_scikit_learns(data):
    ds = lv.open_particles(data / "particles/abacus_mini.nc", periodic=False).isel(
        particle=slice(0, None, 3)
    )
    reference = DBSCAN(0.15, min_samples=8).fit(get_positions(ds))
    groups, cores = lv.separate(ds, eps=0.15, min_samples=8).values, reference.core_sample_indices_
    np.testing.assert_array_equal(groups < 0, reference.labels_ < 0)
    pairs = set(zip(groups[cores], reference.labels_[cores], strict=True))
    assert len(pairs) == groups.max() + 1 == reference.labels_.max() + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give either eps"),
        ({"eps": 0.1, "linking_length": 0.2}, "give either eps"),
        ({"eps": 0.6}, "half the periodic box"),
        ({"eps": 0}, "eps must be"),
        ({"eps": 0.1, "min_samples": 0}, "min_samples must be"),
        ({"eps": 0.1, "mask": np.ones(20, int)}, "mask must be True or False"),
        ({"eps": 0.1, "mask": np.ones(3, bool)}, "each of the 20 particles"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(lv.InputError, match=message):
        lv.separate(make_clustered_particles(20), **options)


@pytest.mark.parametrize(
    ("selected_rows", "expected_count"), [([0], 100), ([0, 399], 400), ([], 400)]
)
def test_linking_length_counts_only_the_selected_types(put, selected_rows, expected_count):
    x, y = np.random.default_rng(0).random((2, 400))
    particles = xr.Dataset({"x": ("particle", x), "y": ("particle", y)})
    particles["type"] = "particle", np.repeat([1, 0], [100, 300])
    particles = lv.as_particles(particles, box=([0, 0], [1, 1])).chunk(particle=150)
    mask = np.isin(np.arange(400), selected_rows)
    groups = lv.separate(put(particles), mask, linking_length=0.2)
    assert groups.attrs["eps"] == pytest.approx(0.2 / expected_count**0.5)


@pytest.mark.parametrize(("eps", "exceeds_limit"), [(0.5, False), (2.0, True)])
def test_neighbour_limit_counts_neighbours_not_candidates(put, monkeypatch, eps, exceeds_limit):
    monkeypatch.setattr("lvdask.neighbors.cell_list.MAX_NEIGHBOURS", 700)
    columns = np.random.default_rng(0).random((3, 2000))
    particles = put(xr.Dataset({k: ("particle", v) for k, v in zip("xyz", columns, strict=True)}))
    if exceeds_limit:
        with pytest.raises(lv.InputError, match="more than 700 particles"):
            lv.separate(particles, eps=eps).compute()
    else:
        assert int(lv.to_cpu(lv.separate(particles, eps=eps)).min()) == 0
