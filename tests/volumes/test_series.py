import itertools

import numpy as np
import pytest
import xarray as xr
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import adjusted_rand_score, mutual_info_score

import lvdask as lv

FAST_PARAMS = {"bins": 12, "steps": 20, "latent_dim": 16}


def compute_clustering_ari(distances, truth):
    groups = fcluster(linkage(distances, "average"), len(set(truth)), "maxclust")
    return adjusted_rand_score(truth, groups)


@pytest.fixture(scope="module")
def series(create_smooth_field):
    steps = [
        create_smooth_field(width, shape=(8, 9, 10)).where(lambda v: v < 1.8)
        for width in (0.7, 1, 2)
    ]
    return xr.concat(steps, "member").assign_coords(member=list("abc"))


def test_both_matrices_follow_from_each_steps_own_model(series):
    settings = {**FAST_PARAMS, "bins": np.linspace(-2, 1.5, 9), "periodic": "x"}
    pairs = lv.association(series, **settings)
    models = [lv.Voxel2Vec(**settings).fit(step) for step in series]
    hits = np.zeros((3, 3))
    for (i, step), (j, model) in itertools.product(enumerate(series), enumerate(models)):
        predicted = model.predict(step).compute()
        hits[i, j] = (np.abs(predicted - step) < 3.5 / 16).sum() / predicted.count()
    np.testing.assert_allclose(pairs["association"], (hits + hits.T) / 2)
    roots = [np.sqrt(m.counts_.toarray() / m.counts_.sum()).ravel() for m in models]
    np.testing.assert_allclose(pairs["distance"], squareform(pdist(roots)) / 2**0.5)
    assert pairs["other_member"].values.tolist() == list("abc")


@pytest.mark.parametrize("chunks", [{"member": 2, "z": (3, 0, 1, 4)}, {"y": 4, "x": (1, 8, 1)}])
def test_association_is_independent_of_chunks_and_device(series, chunks, put):
    settings = {"sample": 300, "periodic": "x", "window": (1, 1, 2), **FAST_PARAMS}
    transposed = series.transpose("z", "member", ...)
    actual = lv.to_cpu(lv.association(put(transposed.chunk(chunks)), **settings))
    xr.testing.assert_allclose(actual, lv.association(series, **settings), rtol=1e-12)


def test_on_a_cluster(series, client):
    actual = lv.association(series.chunk(z=4), **FAST_PARAMS)
    xr.testing.assert_allclose(actual, lv.association(series, **FAST_PARAMS), rtol=1e-12)


def test_each_chunk_is_read_twice(series, track_reads):
    lazy, reads = track_reads(series, {"member": 2, "z": 4})
    lv.association(lazy, **FAST_PARAMS)
    assert len(reads) == 2 * 4


def test_distance_is_shift_invariant_and_separates_textures(create_smooth_field):
    ordered = np.sort(create_smooth_field().values.ravel())
    fields = [
        ordered[create_smooth_field(w, seed=1).values.ravel().argsort().argsort()]
        for w in (1, 1.5, 2.5)
    ]
    copies = [np.roll(f.reshape(20, 22, 24), n, (0, 1, 2)) for f in fields for n in (0, 7, 13)]
    truth = np.repeat(range(3), 3)
    pairs = lv.association(xr.DataArray(copies, dims=["time", "z", "y", "x"]))
    assert compute_clustering_ari(squareform(pairs["distance"]), truth) == 1
    assert compute_clustering_ari(pdist(np.reshape(copies, (9, -1))), truth) < 0.3


@pytest.mark.parametrize("bins", ["auto", 32])
def test_isabel_clusters_into_its_three_phases(data, bins):
    speed = lv.open_volume(data / "volumes/isabel_speed.nc")["speed"]
    pairs = lv.association(speed.drop_vars("phase"), bins=bins, sample=1000)
    assert compute_clustering_ari(squareform(pairs["distance"]), speed["phase"].values) == 1
    assert speed["phase"].sel(time=lv.representative_steps(pairs, 3)).to_series().nunique() == 3


def test_an_empty_step_is_nan_and_a_constant_step_is_distant(series):
    degenerate = series.copy()
    degenerate[0], degenerate[1] = np.nan, 0
    pairs = lv.association(degenerate, **FAST_PARAMS)
    assert pairs.isel(member=0).to_dataarray().isnull().all()
    assert pairs["association"][1, 1] == 1
    assert pairs["distance"][1, 2] > 0.7
    assert lv.representative_steps(pairs, 2).values.tolist() == ["b", "c"]
    with pytest.raises(lv.InputError, match="only 2 steps"):
        lv.representative_steps(pairs, 3)


def test_other_dimensions_are_pooled_and_dim_is_validated(ocean):
    ensemble = xr.concat([ocean, ocean + 1], "member")
    assert lv.association(ensemble, "member", **FAST_PARAMS)["distance"].shape == (2, 2)
    for dim in (None, "lat"):
        with pytest.raises(lv.InputError, match="dim must name"):
            lv.association(ensemble, dim)


def test_representative_steps_are_the_best_medoids():
    distances = squareform(pdist(np.random.default_rng(1).random((12, 2))))
    pairs = xr.Dataset({"distance": (("time", "other_time"), distances)})
    steps = lv.representative_steps(pairs, 3)
    best = min(
        itertools.combinations(range(12), 3), key=lambda c: distances[list(c)].min(axis=0).sum()
    )
    assert steps.values.tolist() == list(best)
    assert steps["stands_for"].sum() == 12


def test_ranking_measures_information_in_bits(put):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 16, (2, 12, 12, 12))
    fields = {
        "half": a // 2,
        "coin": b % 2,
        "full": a,
        "flat": 0 * a,
        "holed": np.where(b > 3, b, np.nan),
    }
    volume = xr.Dataset({name: (("z", "y", "x"), values) for name, values in fields.items()})
    ranking = lv.to_cpu(lv.rank_variables(put(volume.chunk(z=5)), bins=16))
    assert ranking["variable"].values[:2].tolist() == ["full", "holed"]
    for p, q in itertools.product(fields, repeat=2):
        both = np.isfinite(fields[p] + fields[q])
        expected = mutual_info_score(fields[p][both].astype(int), fields[q][both].astype(int))
        actual = ranking["mutual_information"].sel(variable=p, other_variable=q)
        np.testing.assert_allclose(actual, expected / np.log(2), atol=1e-12)
