import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
from scipy import ndimage
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import DBSCAN
from sklearn.metrics import adjusted_rand_score

import lvdask as lv
from lvdask.datamodel.geometry import find_geometry
from lvdask.datamodel.grid import find_grid
from lvdask.volumes import clustering
from lvdask.volumes.clustering import cluster_symbols
from tests.volumes import reference


@pytest.mark.parametrize(("eps", "min_voxels"), [(0.05, 15), (0.08, 40), (0.06, 1)])
def test_explicit_eps_matches_sklearn_dbscan(eps, min_voxels):
    rng = np.random.default_rng(0)
    points, voxels = rng.random((300, 2)), rng.integers(1, 10, 300)
    actual = cluster_symbols(
        points, voxels, sp.eye_array(300).tocsr(), eps, min_voxels, keep_noise=True
    )
    expected = DBSCAN(eps, min_samples=min_voxels).fit(points, sample_weight=voxels)
    cores = expected.core_sample_indices_
    np.testing.assert_array_equal(actual.labels < 0, expected.labels_ < 0)
    assert adjusted_rand_score(actual.labels[cores], expected.labels_[cores]) == 1
    assert actual.labels.max() == expected.labels_.max() > 2


def compute_ari_gain(seed):
    volume = lv.datasets.materials(64, 3, noise=0.6, seed=seed).to_dataset()
    truth = volume["material"].values.ravel()
    error = np.random.default_rng(seed).normal(0, 0.6, volume["material"].shape)
    volume["second"] = (volume["material"] == 1) + error
    model = lv.Voxel2Vec().fit(volume)
    labels = model.classify(volume)["label"].values.ravel()
    vocabulary = model._get_vocabulary()
    values = np.column_stack([model.vectors_[name] for name in volume])
    by_value = cluster_symbols(values, vocabulary.table.voxels, model.counts_).labels
    codes = reference.compute_codes([array.values for array in volume.values()], vocabulary.edges)
    baseline = by_value[np.searchsorted(vocabulary.table.codes, codes.ravel())]
    assert labels.max() == 2
    return adjusted_rand_score(truth, labels) - adjusted_rand_score(truth, baseline)


def test_context_finds_overlapping_materials_better_than_value_does():
    gains = [compute_ari_gain(seed) for seed in range(4)]
    assert min(gains) > -0.01
    assert np.mean(gains) > 0.005, gains


def test_phases_that_differ_by_orders_of_magnitude():
    density = 100 ** lv.datasets.materials(48, 3, noise=0.2)
    labels = lv.Voxel2Vec().fit(density).classify(density)["label"]
    assert adjusted_rand_score(density["material"].values.ravel(), labels.values.ravel()) > 0.95


@pytest.mark.parametrize("value", [3.5, 50])
def test_a_small_inclusion_in_a_material_is_a_feature(value):
    volume = lv.datasets.materials(64, 3, noise=0.2)
    ball = ((np.indices(volume.shape) - 20) ** 2).sum(axis=0) < 16
    volume = volume.where(~ball, volume - volume["material"] + value)
    labels = lv.Voxel2Vec().fit(volume).classify(volume)["label"].values
    assert labels.max() == 3
    assert ((labels == 3) != ball).sum() < 15


def test_peaks_of_a_smooth_field_are_not_bodies(create_smooth_field):
    volume = np.exp(create_smooth_field(4, shape=(48, 48, 48)))
    assert lv.Voxel2Vec().fit(volume).classify(volume)["voxels"].min() > 0.01 * volume.size


def test_features_are_stable_across_seeds():
    flow = lv.datasets.abc_flow(32)[["u", "v", "w"]]
    runs = [lv.Voxel2Vec(seed=k).fit(flow).classify(flow)["label"].values.ravel() for k in range(3)]
    assert np.mean([adjusted_rand_score(runs[k - 1], runs[k]) for k in range(3)]) > 0.6


def test_a_volume_in_other_units_gives_a_warning(ocean, ocean_model):
    with pytest.warns(UserWarning, match="no voxel gets a label"):
        ocean_model.classify(ocean + 273.15)


def test_noise_is_one_feature_and_a_small_body_in_it_another():
    values = np.random.default_rng(0).normal(size=(48, 48, 48))
    ball = ((np.indices(values.shape) - 20) ** 2).sum(axis=0) < 16
    for volume, expected in ((values, ball & False), (values + 12 * ball, ball)):
        volume = xr.DataArray(volume)
        assert (lv.Voxel2Vec().fit(volume).classify(volume)["label"] != expected).sum() < 10


@pytest.mark.parametrize("clustered", [2048, 100])
def test_water_masses_and_their_table(ocean, ocean_model, monkeypatch, clustered):
    monkeypatch.setattr(clustering, "MAX_CLUSTERED", clustered)
    features = ocean_model.classify(ocean).compute()
    labels, is_ocean = features["label"], ocean["water_mass"].values >= 0
    np.testing.assert_array_equal(labels >= 0, is_ocean)
    assert adjusted_rand_score(ocean["water_mass"].values[is_ocean], labels.values[is_ocean]) > 0.8
    assert labels.coords.equals(ocean.coords)
    assert (features["volume"].diff("feature") <= 0).all()
    cells = find_geometry(ocean, find_grid(ocean)).compute_cell_volumes()
    width = np.diff(ocean_model.edges_["salinity"]).max()
    for k in features["feature"].values:
        row, inside = features.sel(feature=k), labels.values == k
        salinity = ocean["salinity"].values[inside]
        assert row["voxels"] == inside.sum()
        np.testing.assert_allclose(row["volume"], (inside * cells).sum() / 2)
        assert 0 <= salinity.min() - row["salinity_low"] <= width
        assert 0 <= row["salinity_high"] - salinity.max() <= width
        weights = np.broadcast_to(cells, inside.shape)[inside]
        median = np.quantile(salinity, 0.5, weights=weights, method="inverted_cdf")
        assert abs(row["salinity_median"] - median) <= width


def test_discs_of_the_layout_are_sized_by_voxels_and_do_not_overlap(create_smooth_field):
    volume = create_smooth_field()
    features = lv.Voxel2Vec(24).fit(volume).classify(volume, eps=1e-3, min_voxels=1)
    radii = features["layout_radius"].values
    distances = squareform(pdist(np.column_stack([features["layout_x"], features["layout_y"]])))
    assert len(radii) > 20
    assert (distances + np.eye(len(radii)) >= radii + radii[:, None]).all()
    assert np.ptp(radii**2 / features["voxels"].values) < 1e-12
    rank = features["field_median"].values.argsort()
    assert distances[rank[1:], rank[:-1]].mean() < distances.mean() / 2


def test_pressure_levels_require_a_scale(create_smooth_field):
    volume = (
        create_smooth_field()
        .rename(z="level")
        .assign_coords(
            level=("level", 1000 - 10 * np.arange(20), {"units": "hPa"}),
            y=("y", np.arange(22), {"units": "km"}),
            x=("x", np.arange(24), {"units": "m"}),
        )
    )
    model = lv.Voxel2Vec(8).fit(volume)
    with pytest.warns(UserWarning, match="scale={'level'"):
        assert "volume" not in model.classify(volume)
    total = model.classify(volume, scale={"level": 8})["volume"].sum()
    np.testing.assert_allclose(total, volume.size * 80 * 1000)


def test_parameters_that_give_only_noise_raise(ocean, ocean_model):
    with pytest.raises(lv.InputError, match="every symbol is noise"):
        ocean_model.classify(ocean, eps=1e-3, min_voxels=ocean["salinity"].size // 2)


def test_arctic_water_masses_are_connected(data):
    ocean = lv.open_volume(data / "volumes/Arctic20_1to5Feb_2016.nc")[["temperature", "salinity"]]
    labels = lv.Voxel2Vec().fit(ocean).classify(ocean)["label"].compute()
    assert labels.coords.equals(ocean.coords)
    np.testing.assert_array_equal(labels < 0, ocean.to_dataarray().isnull().any("variable"))
    first = labels[0].values
    components = [ndimage.label(first == k, np.ones((3, 3, 3)))[0] for k in range(first.max() + 1)]
    largest = sum(np.bincount(component.ravel(), minlength=2)[1:].max() for component in components)
    assert 6 <= len(components) <= 16
    assert largest > 0.7 * (first >= 0).sum()


def test_a_single_level_has_areas(ocean):
    one, flat = ocean.isel(depth=[0]), ocean.isel(depth=0)
    actual, expected = (lv.Voxel2Vec().fit(v).classify(v)["volume"] for v in (one, flat))
    assert actual.attrs["units"] == "m2"
    np.testing.assert_allclose(actual, expected)


def test_curvilinear_longitudes_are_periodic_for_any_array_type(ocean, put):
    salt = ocean["salinity"].isel(time=0, depth=0).reset_coords(drop=True)
    lat, lon = (c.variable.to_base_variable() for c in xr.broadcast(salt["lat"], salt["lon"]))
    curvilinear = xr.Dataset(
        {
            "salt": (("j", "i"), salt.values),
            "corners": (("j", "i", "n"), np.zeros((*salt.shape, 4))),
        }
    )
    curvilinear = curvilinear.assign_coords(
        lat=(("j", "i"), lat.values), lon=(("j", "i"), lon.values, {"bounds": "corners"})
    )
    expected = lv.Voxel2Vec().fit(salt)
    for volume in (curvilinear, put(curvilinear), curvilinear.chunk(i=20)):
        model = lv.Voxel2Vec().fit(volume)
        assert (model.counts_ != expected.counts_).nnz == 0
        sizes = model.classify(volume)["volume"]
        np.testing.assert_allclose(sizes, expected.classify(salt)["volume"], rtol=0.02)
