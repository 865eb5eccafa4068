import json
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import lvdask as lv
from tests.volumes import reference


def compute_results(model, volume):
    features = model.fit(volume).classify(volume)
    parts = model.vectors_, features, model.transform(volume), model.predict(volume)
    return [lv.to_cpu(part) for part in dask.compute(*parts)]


def assert_results_equal(actual, expected):
    xr.testing.assert_equal(actual[0], expected[0])
    for a, b in zip(actual[1:], expected[1:], strict=True):
        xr.testing.assert_allclose(a, b, rtol=1e-12, atol=0)


@pytest.fixture(scope="module")
def small_case():
    volume = lv.datasets.ocean(resolution=20, months=2).isel(depth=slice(0, None, 3))
    return volume, compute_results(lv.Voxel2Vec(8, latent_dim=8, steps=10), volume)


def draw_chunks(n):
    return st.lists(st.integers(0, n), max_size=2).map(lambda c: tuple(np.diff([0, *sorted(c), n])))


@settings(max_examples=6)
@given(
    chunks=st.fixed_dictionaries(
        {"time": draw_chunks(2), "depth": draw_chunks(7), "lon": draw_chunks(18)}
    )
)
def test_results_are_independent_of_chunks_and_device(small_case, chunks, put):
    volume, expected = small_case
    assert_results_equal(
        compute_results(lv.Voxel2Vec(8, latent_dim=8, steps=10), put(volume.chunk(chunks))),
        expected,
    )


def test_a_cluster_gives_the_same_result(small_case, client):
    volume, expected = small_case
    for variant in (volume.chunk(depth=3, lon=10), volume):
        assert_results_equal(
            compute_results(lv.Voxel2Vec(8, latent_dim=8, steps=10), variant), expected
        )


def test_results_stay_on_the_device(small_case, put):
    volume = put(small_case[0])
    model = lv.Voxel2Vec(8, steps=2).fit(volume)
    lazy = (
        model.transform(volume),
        model.predict(volume)["salinity"],
        model.classify(volume)["label"],
    )
    assert {type(array.compute().data) for array in lazy} == {type(volume["salinity"].data)}


def test_fit_reads_twice_classify_once_and_the_rest_never(
    create_smooth_field, track_reads, no_compute
):
    volume, reads = track_reads(create_smooth_field(), {"z": 10, "x": 8})
    model = lv.Voxel2Vec(16, steps=2, periodic=True).fit(volume)
    assert len(reads) == 2 * 6
    with no_compute():
        model.transform(volume), model.predict(volume), model.similarity()
    assert model.classify(volume)["label"].chunks == volume.chunks
    assert len(reads) == 3 * 6
    lv.Voxel2Vec([-9, 0, 9], steps=2).fit(volume)
    assert len(reads) == 4 * 6


@pytest.mark.parametrize(("factor", "shift"), [(1e-30, 0), (1e50, 0), (1, 1e6)])
def test_labels_are_invariant_to_scale_and_offset(create_smooth_field, factor, shift):
    volume = create_smooth_field()
    expected, actual = (
        lv.Voxel2Vec(32).fit(v).classify(v)["label"] for v in (volume, volume * factor + shift)
    )
    xr.testing.assert_equal(actual, expected)


def test_results_are_independent_of_dimension_order(ocean):
    model = lv.Voxel2Vec(8, window={"depth": 0, "lon": 2}, steps=5).fit(ocean)
    transposed = ocean.transpose("lon", "depth", "time", "lat")
    other = lv.Voxel2Vec(8, window=(2, 0, 1), steps=5).fit(transposed)
    xr.testing.assert_equal(other.vectors_, model.vectors_)
    xr.testing.assert_equal(
        model.predict(transposed).transpose(*ocean.dims),
        model.predict(ocean).transpose(*ocean.dims),
    )


def test_a_repeated_column_counts_once_and_keeps_its_label(ocean, ocean_model):
    closed = xr.concat([ocean, ocean.isel(lon=[0]).assign_coords(lon=[360.0])], "lon")
    closed["lon"].attrs = ocean["lon"].attrs
    xr.testing.assert_equal(lv.Voxel2Vec().fit(closed).vectors_, ocean_model.vectors_)
    features = ocean_model.classify(closed)
    xr.testing.assert_allclose(features.isel(lon=slice(-1)), ocean_model.classify(ocean))
    for result in (features["label"], ocean_model.predict(closed)["salinity"]):
        np.testing.assert_array_equal(result.sel(lon=360), result.sel(lon=0))


def test_only_a_full_circle_is_periodic():
    lon = np.arange(0.0, 360, 30)
    ramp = xr.DataArray(np.tile(np.arange(12), (3, 1)), {"lon": lon}, ["lat", "lon"])
    assert lv.Voxel2Vec(steps=1).fit(ramp).counts_[0, 11] == 7
    assert lv.Voxel2Vec(steps=1).fit(ramp[:, :11]).counts_[0, 10] == 0


def test_missing_and_unseen_values_stay_missing(create_smooth_field):
    volume = create_smooth_field()
    volume = volume.where(np.abs(volume - 1) > 0.3)
    volume[0, 0, :2] = [np.inf, -np.inf]
    model = lv.Voxel2Vec(32).fit(volume)
    assert model.vectors_["voxels"].sum() == np.isfinite(volume).sum()
    volume[0, 0, 2:4] = [1, 99]  # in a gap, and beyond the range
    expected = ~np.isfinite(volume)
    expected[0, 0, 2:4] = True
    xr.testing.assert_equal(model.transform(volume).isnull().any("latent"), expected)
    xr.testing.assert_equal(model.classify(volume)["label"] == -1, expected)
    assert model.predict(volume).isnull().values[expected.values].all()


def test_undecoded_fill_values_are_missing(put):
    packed = xr.DataArray([[2, 4, -99], [2, 4, 4]], attrs={"_FillValue": -99, "scale_factor": 0.5})
    symbols = lv.Voxel2Vec().fit(put(packed)).vectors_
    assert (symbols["values"].values.tolist(), symbols["voxels"].values.tolist()) == (
        [1, 2],
        [2, 3],
    )


@pytest.mark.parametrize(("window", "bins"), [(1, 20), ((0, 0, 1), 5), ((2, 1, 0), 300)])
def test_predict_takes_the_best_summed_score(create_smooth_field, window, bins, put):
    volume = create_smooth_field(shape=(6, 7, 8)).where(lambda v: v > -1.5)
    model = lv.Voxel2Vec(bins, window, periodic="x").fit(volume)
    vocabulary = model._get_vocabulary()
    rows = np.searchsorted(
        vocabulary.table.codes, codes := reference.compute_codes([volume.values], vocabulary.edges)
    )
    noise = vocabulary.table.voxels**0.75 / (vocabulary.table.voxels**0.75).sum()
    scores = np.minimum(vocabulary.context_vectors @ vocabulary.vectors.T, -np.log(noise)[:, None])
    predicted = lv.to_cpu(model.predict(put(volume.chunk(3)))).values
    radius = np.broadcast_to(window, 3)
    scores += np.log(vocabulary.table.voxels) / min(np.prod(2 * radius + 1) - 1, 4)
    for index, context in reference.iterate_contexts(
        np.where(codes < 0, -1, rows), radius, [0, 0, 1]
    ):
        if not context:
            assert np.isnan(predicted[index])
            continue
        sums = scores[context].sum(axis=0)
        (chosen,) = sums[model.vectors_["field"] == predicted[index]]
        assert chosen > sums.max() - 0.01


def test_predict_is_not_biased_to_rare_extremes():
    volume = lv.datasets.materials(48, noise=0.4)
    assert np.abs(lv.Voxel2Vec().fit(volume).predict(volume) - volume["material"]).mean() < 0.2


def test_predict_keeps_a_background(create_smooth_field):
    rain = (create_smooth_field(3, shape=(48, 48, 48)) - 1).clip(0) ** 2
    predicted = lv.Voxel2Vec().fit(rain).predict(rain).values
    assert (predicted[rain.values == 0] == 0).mean() > 0.9


def test_classifying_the_prediction_smooths_the_labels():
    volume = lv.datasets.materials(48, noise=0.4)
    model = lv.Voxel2Vec().fit(volume)
    rough, smoothed = (model.classify(v)["label"].values for v in (volume, model.predict(volume)))
    assert (np.diff(smoothed) != 0).mean() < (np.diff(rough) != 0).mean() / 4


def test_transform_has_bounded_chunks_and_works_with_kmeans():
    volume = lv.datasets.materials(64, 2, noise=0.2)
    z = lv.Voxel2Vec().fit(volume).transform(volume.chunk())
    assert np.prod(z.data.chunksize) * 4 <= 2**26
    agree = (lv.KMeans(2).fit(z).predict(z) == volume["material"]).mean()
    assert max(agree, 1 - agree) > 0.98


def test_four_variables_with_over_100000_symbols():
    values = np.random.default_rng(0).random((4, 3, 200, 200), np.float32)
    volume = xr.Dataset({f"v{k}": (("z", "y", "x"), values[k]) for k in range(4)}).chunk(y=100)
    model = lv.Voxel2Vec(256, (0, 0, 1), latent_dim=8, steps=3).fit(volume)
    assert len(model.vectors_) > 100_000
    assert model.counts_.sum() == 2 * 3 * 200 * 199
    assert model.classify(volume, eps=0.5)["voxels"].sum() == values[0].size
    assert model.similarity(slice(5)).shape == (5, 5)
    for too_large in (model.similarity, lambda: model.predict(volume)):
        with pytest.raises(lv.InputError, match="symbols"):
            too_large()


def test_too_many_variables_give_a_warning():
    values = np.random.default_rng(0).random((14, 60, 60))
    with pytest.warns(UserWarning, match="14 variables"):
        lv.Voxel2Vec(steps=1).fit(xr.DataArray(values).to_dataset("dim_0"))


def test_a_field_without_time_or_depth_is_broadcast(ocean):
    volume = ocean[["salinity"]].assign(floor=ocean["salinity"][0].notnull().sum("depth"), g=9.8)
    model = lv.Voxel2Vec(4, steps=1).fit(volume.assign(salinity=volume["salinity"].chunk(lat=7)))
    assert list(model.edges_) == ["salinity", "floor"]
    assert (model.counts_ != lv.Voxel2Vec(4, steps=1).fit(volume).counts_).nnz == 0


def test_an_axis_shorter_than_the_window(create_smooth_field):
    flat = create_smooth_field()[:1]
    expected = lv.Voxel2Vec(8, window=2, steps=3).fit(flat[0])
    xr.testing.assert_equal(
        lv.Voxel2Vec(8, window=2, steps=3).fit(flat).vectors_, expected.vectors_
    )


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (lambda v: v * 0 + 3, {}, "constant"),
        (lambda v: v * np.nan, {}, "no finite value"),
        (lambda v: v[:0], {}, "empty"),
        (lambda v: v.astype(complex), {}, "real numbers"),
        (lambda v: v.values, {}, "xr.DataArray"),
        (lambda v: v.expand_dims(component=3), {}, "vector"),
        (lambda v: xr.Dataset({"a": v.where(v > 0), "b": v.where(v < 0)}), {}, "no voxel"),
        (lambda v: xr.Dataset({"a": v, "b": v[1:].rename(z="zu")}), {}, "one grid"),
        (lambda v: v, {"window": 0}, "neighbour"),
        (lambda v: v, {"window": (1, 1)}, "one for each"),
        (lambda v: v, {"window": 19}, "exceeds the limit"),
        (lambda v: v[:3], {"window": 2, "periodic": True}, "overlap itself"),
        (lambda v: v, {"latent_dim": 0}, "latent_dim"),
    ],
)
def test_errors_name_the_cause(create_smooth_field, change, settings, cause):
    with pytest.raises(lv.InputError, match=cause):
        lv.Voxel2Vec(**settings).fit(change(create_smooth_field()))


def test_a_volume_must_have_the_fitted_variables(ocean, ocean_model):
    for partial in (ocean[["salinity"]], ocean["salinity"]):
        with pytest.raises(lv.InputError, match="temperature"):
            ocean_model.transform(partial)


def test_head_ct_gives_skin_and_bone(data):
    head = lv.open_volume(data / "volumes/headsq/quarter.nhdr")
    air, skin, bone = lv.Voxel2Vec().fit(head).representative_values(3).itertuples()
    assert air.value < 200 < 400 < skin.value < 800
    assert skin.low < 500 < skin.high
    assert bone.low < 1150 < bone.value < 2500


def test_ranges_follow_the_materials_and_cover_all_values():
    volume = lv.datasets.materials(48, 3, noise=0.25)
    ranges = lv.Voxel2Vec().fit(volume).representative_values(3)
    np.testing.assert_allclose(ranges["high"][:2], [0.5, 1.5], atol=0.12)
    assert ranges["voxels"].sum() == volume.size


def test_transfer_function_writes_a_preset_and_overwrites_only_lvdask_files(
    create_smooth_field, tmp_path, ocean_model
):
    model, path = lv.Voxel2Vec(32).fit(create_smooth_field()), tmp_path / "preset.json"
    model.transfer_function(2, path)
    function = model.transfer_function(3, path)
    (preset,) = json.loads(path.read_text())
    points = np.reshape(preset["RGBPoints"], (-1, 4))
    np.testing.assert_array_equal(points[1:-1], function.iloc[:, :4])
    np.testing.assert_array_equal(
        points[[0, -1], 0], [create_smooth_field().min(), create_smooth_field().max()]
    )
    np.testing.assert_array_equal(preset["Points"][1::4][1:-1], function["opacity"])
    assert function["value"].is_monotonic_increasing
    assert len(function.drop_duplicates(["red", "green", "blue"])) == 3
    path.write_text("[]")
    with pytest.raises(FileExistsError):
        model.transfer_function(3, path)
    with pytest.raises(lv.InputError, match="one variable"):
        ocean_model.transfer_function()


def test_save_and_load_preserve_results(ocean, tmp_path):
    bins = {"temperature": np.linspace(-3, 25, 9), "salinity": 6}
    model = lv.Voxel2Vec(bins, window=(0, 1, 1), steps=5).fit(ocean)
    model.save(tmp_path / "model.zarr")
    loaded = lv.load(tmp_path / "model.zarr")
    xr.testing.assert_identical(loaded.classify(ocean), model.classify(ocean))
    xr.testing.assert_identical(loaded.predict(ocean), model.predict(ocean))
    xr.testing.assert_identical(loaded.fit(ocean).vectors_, model.vectors_)


def test_the_first_saved_format_still_opens():
    model = lv.load(Path(__file__).parents[1] / "fixtures/voxel2vec.zarr")
    halves = xr.DataArray(np.repeat([[0, 1, 0, 1, 7, 8, 7, 8]], 8, axis=0), dims=["y", "x"])
    assert model.vectors_["values"].values.tolist() == [0, 1, 7, 8]
    assert model.counts_[0, 1] == 66
    assert model.classify(halves, eps=0.01, min_voxels=1)["voxels"].values.tolist() == [16] * 4
    assert model.predict(halves).notnull().all()
