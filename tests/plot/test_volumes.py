import holoviews as hv
import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lvdask as lv


@pytest.fixture(scope="module")
def figures():
    ocean = lv.datasets.ocean(resolution=6, months=3)
    salinity, joint_model = ocean["salinity"], lv.Voxel2Vec().fit(ocean)
    model, pairs = lv.Voxel2Vec(64).fit(salinity), lv.association(salinity, bins=32, sample=500)
    features, z = joint_model.classify(ocean), joint_model.transform(ocean)
    return {
        "similarity": lv.plot.similarity(model.similarity(), model.representative_values(4)),
        "combinations": lv.plot.similarity(joint_model.similarity()),
        "transfer": lv.plot.transfer_function(model.transfer_function()),
        "features": lv.plot.features(features),
        "flat": lv.plot.features(features["label"].isel(depth=0)),
        "vectors": lv.plot.voxel_vectors(z),
        "prediction": lv.plot.prediction(salinity, model.predict(salinity)),
        "association": lv.plot.association(pairs, lv.representative_steps(pairs, 2)),
        "ranking": lv.plot.variable_ranking(lv.rank_variables(ocean)),
        "projection": lv.plot.projection(lv.project(z, "pca", sample=900), features["label"]),
    }


def test_every_figure_renders_with_bokeh_and_to_png(figures, tmp_path):
    for name, figure in figures.items():
        hv.render(figure, backend="bokeh")
        lv.plot.save_png(figure, tmp_path / f"{name}.png")
        with Image.open(tmp_path / f"{name}.png") as image:
            assert (np.ptp(np.array(image.convert("RGB")), axis=2) > 40).mean() > 0.002, name


def test_slices_show_the_labels_at_their_coordinates():
    labels = lv.datasets.ocean(resolution=10)["water_mass"].transpose("lon", "time", "depth", "lat")
    across_depth = next(iter(lv.plot.features(labels)))
    expected = labels.isel(time=0, depth=10).sortby("lat").T
    np.testing.assert_array_equal(across_depth.dimension_values(2, flat=False), expected)


def test_results_record_spatial_dimensions():
    volume = xr.DataArray(np.random.default_rng(0).random((2, 8, 9, 10)), dims=list("abcd"))
    model = lv.Voxel2Vec(steps=2, spatial_dims=list("bcd")).fit(volume)
    assert len(lv.plot.features(model.classify(volume))) == 4
    assert len(lv.plot.voxel_vectors(model.transform(volume))) == 3
    assert len(lv.plot.prediction(volume, model.predict(volume))) == 3


def test_a_region_across_the_date_line_is_contiguous():
    labels = xr.DataArray(np.eye(4, dtype=int), {"lon": [170, 175, -180, -175]}, ["lat", "lon"])
    (view,) = lv.plot.features(labels)
    assert view.dimension_values(0, expanded=False).tolist() == [170, 175, 180, 185]


@pytest.mark.parametrize(
    ("frequency", "expected_label"), [("D", "2016-02-01"), ("6h", "2016-02-01 12:00")]
)
def test_step_labels_omit_common_time_of_day(frequency, expected_label):
    times = xr.date_range("2016-02-01 12:00", periods=3, freq=frequency)
    matrix = xr.DataArray(np.eye(3), {"time": times}, ("time", "other_time"))
    figure = lv.plot.association(xr.Dataset({"association": matrix, "distance": matrix}))
    assert next(iter(figure)).opts.get(backend="bokeh").kwargs["xticks"][0] == (0, expected_label)
