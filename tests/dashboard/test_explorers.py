import json

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from lvdask.dashboard.particles import frame
from lvdask.dashboard.particles.spatial_views import sample_selection
from lvdask.dashboard.scene import SceneBuilder
from lvdask.dashboard.volumes import previews
from lvdask.dashboard.volumes.spatial_views import FieldLayer
from lvdask.plot.raster import labels_to_rgb, rasterize_particles, values_to_rgb
from lvdask.plot.style import get_label_color


def test_particle_state_round_trips_through_save(drifting_series, tmp_path):
    series, model = drifting_series
    app = lv.explore(series, model, step=1)
    app.select(app.split()[1])
    app.rename("dense")
    app.place_box(app.separate(0.7).loc[0, ["x", "y", "z"]], 8)
    app.track()
    app.place_box([1, 2, 3], 4)
    app.lasso([5, 3])
    app.save(tmp_path / "a.zarr")

    for source in (series, None):
        reopened = lv.explore(tmp_path / "a.zarr", source=source)
        assert reopened.tree.table.equals(app.tree.table)
        assert (reopened.step, reopened.node, reopened.box, reopened.color) == (
            1,
            2,
            app.box,
            app.color,
        )
        assert reopened.lassoed.tolist() == [3, 5]
        assert reopened.table.equals(app.table)
        for name in ("groups", "labels", "latent"):
            np.testing.assert_array_equal(getattr(reopened, name), getattr(app, name))
        xr.testing.assert_equal(reopened.path["center"], app.path["center"])
    with pytest.raises(lv.InputError, match="is open in this dashboard"):
        reopened.save(tmp_path / "a.zarr")


def test_input_tree_is_used_and_not_modified(blobs):
    ds, z, ball = blobs
    tree = lv.ClusterTree().fit(z)
    tree.split(0, 3)
    app = lv.explore(ds, tree, z)
    assert (app.labels == ball + 1).all()
    assert app.sizes.tolist() == [6000, 3000, 2000, 1000]
    app.revoke()
    assert tree.leaves == [1, 2, 3]


@pytest.mark.parametrize("memory", [0, 2**40])
def test_chunks_units_and_memory_do_not_change_the_views(blobs, monkeypatch, memory):
    def render_views(ds, z):
        app = lv.explore(ds, z)
        app.select(app.split(3)[1])
        app.color_by("heat")
        x, y, _ = app._frame.positions
        window = (0, 1), (0, 1)
        image = rasterize_particles(
            x, y, app._get_selection_mask(), app._get_colouring().values, window, (40, 40)
        )
        return *sample_selection(app)[:2], image

    ds, z, _ = blobs
    monkeypatch.setattr("lvdask.dashboard.particles.spatial_views.MAX_POINTS", 300)
    expected = render_views(ds, z)
    free = frame.psutil.virtual_memory()._replace(available=memory)
    monkeypatch.setattr(frame.psutil, "virtual_memory", lambda: free)
    far = ds.assign_coords({a: (ds[a] + 1e8) * 1e40 for a in "xyz"}).assign(heat=ds["heat"] * 1e50)
    far = lv.as_particles(far.chunk(particle=1700), box=(1e48, (1e8 + 100) * 1e40))
    actual = render_views(far, da.from_array(z, ((1, 0, 999, 5000), -1)))
    assert 250 < len(expected[0]) < 350
    for actual_array, expected_array, tolerance in zip(
        actual, expected, (1e-6, 1e-6, 3), strict=True
    ):
        np.testing.assert_allclose(actual_array, expected_array, atol=tolerance)


def test_explorer_runs_on_a_distributed_cluster(blobs, client):
    ds, z, _ = blobs
    app = lv.explore(ds.chunk(particle=2000), da.from_array(z, (1500, -1)))
    app.select(app.split(3)[2])
    assert app.separate(3.0)["count"].tolist() == [1000]
    assert len(sample_selection(app)[0]) == 1000


def test_the_image_holds_every_particle_in_the_shared_colours():
    rng = np.random.default_rng(0)
    x, y = rng.random((2, 4000), np.float32)
    labels, left = (y > 0.5) * 20, x < 0.5

    def rasterize(values):
        arrays = (da.from_array(a, 900) for a in (x, y, left, values))
        return rasterize_particles(*arrays, ((0, 1), (0, 1)), (2, 2)).astype(int)

    assert [f"#{bytes(rgb).hex()}" for rgb in labels_to_rgb(np.array([-1, 0, 20]))] == [
        get_label_color(k) for k in (-1, 0, 20)
    ]
    np.testing.assert_allclose(rasterize(labels)[:, 0], labels_to_rgb(np.array([0, 20])), atol=3)
    assert (np.ptp(rasterize(labels)[:, 1], axis=-1) == 0).all()
    with_nans = np.where(rng.random(4000) < 0.5, np.nan, y).astype(np.float32)
    np.testing.assert_allclose(
        rasterize(with_nans)[:, 0], values_to_rgb(np.array([0.25, 0.75])), atol=6
    )


def test_colour_scale_depends_on_attribute_distribution(blobs):
    ds, z, ball = blobs
    density = 10 ** np.linspace(0, 6, 6000)
    pull = np.column_stack([3 * ball, 4 * ball]).astype(float)
    ds = ds.assign(
        density=("particle", density),
        ball=("particle", ball),
        pull=(("particle", "side"), pull),
        same=("particle", np.zeros(6000)),
        word=("particle", ["a"] * 6000),
    )
    app, limits_by_title = lv.explore(ds, z), {}
    for name in app.colors[1:]:
        app.color_by(name)
        limits_by_title[app._get_colouring().title] = app._get_colouring().limits
    assert limits_by_title["log10 density"] == pytest.approx((0, 6), abs=0.05)
    assert (limits_by_title["ball"], limits_by_title["|pull|"], limits_by_title["same"]) == (
        None,
        (0, 10),
        (0, 1),
    )
    assert "word" not in limits_by_title


def test_particle_colours_ignore_undeclared_fill_values(blobs):
    ds, z, _ = blobs
    heat, is_fill = ds["heat"] + 100, np.arange(6000) % 10 == 0
    app = lv.explore(ds.assign(heat=("particle", np.where(is_fill, -999, heat))), z)
    app.color_by("heat")
    colouring = app._get_colouring()
    assert colouring.limits == pytest.approx((100, 121), abs=0.1)
    np.testing.assert_array_equal(np.isnan(colouring.values), is_fill)


def test_slice_colours_ignore_undeclared_fill_values(ocean):
    def render_slice(volume):
        app = lv.explore(volume, model)
        layer = FieldLayer(app)
        image = app._axes.load_slice(app._select_array(*layer.get_step_key()), "depth", 0)
        pixels, _, (_, limits) = layer.render_slice(image)
        return pixels, limits

    temperature, model, _ = ocean
    assert temperature[0, 0].isnull().any()
    np.testing.assert_equal(render_slice(temperature.fillna(-999)), render_slice(temperature))


def test_volume_state_round_trips_through_save(ocean, tmp_path):
    temperature, model, pairs = ocean
    app = lv.explore(temperature, pairs, model)
    app.set_levels(12, 5)
    app.go_to(time=2)
    app.select([2, 0])
    app.compare(3, 1)
    expected = lv.isosurface(temperature[2], 5).compute()
    np.testing.assert_array_equal(app.surfaces[1].compute()["vertices"], expected["vertices"])
    assert app.mask.sum() == app.features["voxels"][[0, 2]].sum()
    xr.testing.assert_equal(app.compared["temperature"], temperature[[3, 1]])

    app.save(tmp_path / "v.zarr")
    assert (lv.load(tmp_path / "v.zarr/mask") == app.mask).all()
    reopened = lv.explore(tmp_path / "v.zarr", source=temperature)
    assert (reopened.levels, reopened.selected, reopened.pair) == ([12, 5], [0, 2], [3, 1])
    assert reopened.position == app.position
    assert "need the volume" in lv.explore(tmp_path / "v.zarr").notes[0]
    with pytest.raises(lv.InputError, match="features are of a volume shaped"):
        lv.explore(tmp_path / "v.zarr", source=temperature[:2])


def test_downsampled_preview_preserves_geometry(monkeypatch):
    monkeypatch.setattr(previews, "MAX_VOXELS", 30**3)
    monkeypatch.setattr(previews, "MAX_TRIANGLES", 1000)
    coords = {
        "z": np.linspace(0, 3, 50) ** 2,
        "y": np.linspace(9, 0, 70),
        "x": np.linspace(0, 9, 90),
    }
    z, y, x = (xr.DataArray(line, {dim: line}) for dim, line in coords.items())
    radius = np.sqrt((z - 5) ** 2 + (y - 3) ** 2 + (x - 6) ** 2).chunk(32)
    axes = previews.VolumeAxes(radius, None)
    preview = axes.load_preview(axes.select_step(radius, {}))
    assert 20**3 < preview.values.size <= 30**3
    builder = SceneBuilder("xyz", [0] * 3, [9] * 3, [1] * 3)
    assert "from 1 voxel in" in preview.add_surface(
        builder, -preview.values, -2.5, False, (0, 0, 0)
    )
    layer = builder.content["layers"][-1]
    points, normals = (np.frombuffer(layer[k], "f4").reshape(-1, 3) for k in ("points", "normals"))
    outwards = (points + 0.5) * 9 - [6, 3, 5]
    np.testing.assert_allclose(np.linalg.norm(outwards, axis=1), 2.5, atol=0.1)
    assert (outwards * normals).sum(axis=1).min() > 2.3
    assert len(layer["cells"]) <= 1000 * 16


def test_a_result_never_makes_the_machine_fetch_a_url(blobs, tmp_path):
    ds, z, ball = blobs
    source = json.dumps({"files": ["memory://steps/a.nc"], "options": {}})
    result = ds.assign(latent=(("particle", "latent"), z), label=("particle", ball))
    lv.save(result.assign_attrs(lvdask_job="particles", lvdask_source=source), tmp_path / "r.zarr")
    app = lv.explore(tmp_path / "r.zarr")
    assert "is not on this machine" in app.notes[0]
    assert len(app.series) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds, z: lv.explore(ds), "nothing to explore"),
        (lambda ds, z: lv.explore(ds, z[:5]), "one latent vector for each"),
        (lambda ds, z: lv.explore(ds, z, z), "both the latent"),
        (lambda ds, z: lv.explore(ds, "z"), "no view of this str"),
        (lambda ds, z: lv.explore([ds, ds], z), "needs the model"),
        (lambda ds, z: lv.explore(ds, z, step=3), "step must be from 0 to 0"),
        (lambda ds, z: lv.explore(ds, z).track(), "needs a series"),
        (lambda ds, z: lv.explore(ds, z).revoke(), "is not split"),
        (lambda ds, z: lv.explore(ds, z).color_by("cold"), "choose among"),
        (lambda ds, z: lv.explore(ds, z).lasso([6000]), "rows must be"),
        (lambda ds, z: lv.explore(ds, z).place_box([1, 2], 1), "each of x, y, z"),
        (lambda ds, z: lv.explore(ds, z).serve(70_000), "at most 65535"),
    ],
)
def test_invalid_input_raises_input_error(blobs, call, message):
    with pytest.raises(lv.InputError, match=message):
        call(*blobs[:2])


def test_split_chooses_cluster_count_automatically():
    ds = lv.datasets.halos(1500)
    z = np.random.default_rng(0).normal(size=(1500, 4)) + 20 * (np.arange(1500) % 3)[:, None]
    app = lv.explore(ds, z)
    app.select(app.split("auto")[2])
    with pytest.raises(lv.InputError, match="shows no clusters"):
        app.split("auto")
