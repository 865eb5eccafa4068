import dask
import numpy as np
import pytest
import xarray as xr
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import lvdask as lv
from lvdask.core.devices import is_on_gpu, require_gpu
from lvdask.core.errors import NotFittedError, OverwriteError
from lvdask.objects.measure.meshes import CoordinateSystem
from lvdask.shapes import graphs, training
from lvdask.shapes.point_clouds import sample_point_cloud
from tests.shapes.conftest import KINDS

SMALL = {"depth": 4, "width": 4, "bottleneck": 64, "batch_size": 2}


def compute_precision(codes):
    similarities = codes.values @ codes.values.T - 2 * np.eye(len(codes))
    kinds = codes["source"].values
    return (kinds[np.argsort(-similarities, axis=1)[:, :4]] == kinds[:, None]).mean()


def transform_meshes(shapes, change):
    return lv.Shapes.from_meshes(change(m["vertices"].values, m["faces"].values) for m in shapes)


def compute_cosines(one, other):
    return (one.values * other.values).sum(axis=1)


def test_training_improves_retrieval_precision(model, solids, codes):
    assert codes.dims == ("shape", "latent")
    np.testing.assert_allclose(compute_cosines(codes, codes), 1, atol=1e-5)
    assert compute_precision(codes) == 1
    untrained = lv.ShapeAutoencoder(depth=4, width=16, max_steps=0).fit(solids)
    before, after = (
        compute_precision(m.transform(solids, part="learned")) for m in (untrained, model)
    )
    assert after > before + 0.1


def test_undertrained_network_falls_back_to_histograms(model, solids, codes):
    undertrained = lv.ShapeAutoencoder(depth=4, width=16, max_steps=1).fit(solids)
    histograms_only = lv.ShapeAutoencoder(depth=4, max_steps=0).fit(solids).transform(solids)
    np.testing.assert_allclose(undertrained.transform(solids), histograms_only, atol=1e-5)
    learned = model.transform(solids, part="learned")
    assert np.median(compute_cosines(codes[:, 192:], learned)) == pytest.approx(0.4**0.5, abs=0.003)


ROTATION = Rotation.from_rotvec([1, 2, 0.5]).as_matrix()


@pytest.mark.parametrize(
    "change",
    [
        lambda v, f: (v * 1e-30, f),
        lambda v, f: (v * 1e50, f),
        lambda v, f: (v + 3e6, f),
        lambda v, f: (v @ ROTATION, f),
        lambda v, f: (v * [-1, 1, 1], f),
        lambda v, f: (v, np.where(np.arange(len(f))[:, None] % 3, f, f[:, ::-1])),
        lambda v, f: (np.r_[v, [[99.0, 0, 0]]], f),
    ],
    ids=[
        "tiny",
        "huge",
        "translated",
        "rotated",
        "mirrored",
        "random winding",
        "unreferenced vertex",
    ],
)
def test_codes_are_invariant_to_similarity_transforms_and_winding(model, solids, codes, change):
    assert (
        compute_cosines(model.transform(transform_meshes(solids[::3], change)), codes[::3]).min()
        > 0.9999
    )


def test_codes_are_robust_to_remeshing(model, solids, codes):
    def to_triangle_soup(vertices, faces):
        corners = vertices[np.random.default_rng(0).permutation(faces).ravel()]
        return corners, np.arange(faces.size).reshape(-1, 3)

    assert (
        compute_cosines(model.transform(transform_meshes(solids, to_triangle_soup)), codes).min()
        > 0.97
    )
    finer = model.transform(lv.datasets.solids(5, KINDS, size=32))
    assert compute_cosines(finer, codes).min() > 0.9


def test_open_surface_codes_are_invariant_to_orientation_and_units(model):
    volume = lv.datasets.scattered_solids(1, "star").isel(z=slice(14, None))
    metres = volume.assign_coords({d: volume[d].assign_attrs(units="m") for d in "xyz"})
    mixed = metres.assign_coords(z=(volume["z"] / 1000).assign_attrs(units="km"))
    collections = [
        lv.extract_shapes(field, levels=[level], min_points=1)[:1]
        for field, level in ((volume, 0.4), (-volume, -0.4), (mixed, 0.4))
    ]
    assert collections[0].table["volume"].isna().all()
    codes = model.transform(lv.Shapes.concat(collections)).values
    assert (codes @ codes[0]).min() > 0.97


def test_sheet_code_is_continuous_where_orientation_flips(model):
    z, y, x = np.ogrid[-0.5:0.7:20j, -1:1:32j, -1:1:32j]
    bumps = 0.3 * (np.sin(1.5 * np.pi * x) * np.sin(1.5 * np.pi * y)) ** 4
    sheets = lv.Shapes.concat(
        lv.extract_shapes(xr.DataArray(field, dims=("z", "y", "x")), levels=[0], min_points=1)
        for field in (z - bumps - bowl * (x * x + y * y) for bowl in (-0.12, -0.1))
    )
    meshes = sheets._read_meshes(slice(None))
    clouds = [sample_point_cloud(mesh, CoordinateSystem(), 4) for mesh in meshes]
    assert {cloud.points[:, 3:].mean(axis=0) @ cloud.axes[2] > 0 for cloud in clouds} == {0, 1}
    for part, min_cosine in (("statistics", 0.98), ("learned", 0.93)):  # 0.86 without blending
        codes = model.transform(sheets, part=part)
        assert compute_cosines(codes[:1], codes[1:]) > min_cosine


@pytest.mark.parametrize("globe", [False, True])
def test_a_mesh_from_a_collection_is_encoded_in_its_physical_space(model, globe):
    volume = lv.datasets.scattered_solids(1, "coil", 20)
    if globe:
        volume = volume.assign_coords(x=40 * volume["x"], y=40 * volume["y"] + 30)
        volume = volume.rename(x="lon", y="lat")
    shapes = lv.extract_shapes(
        volume, levels=[0.3], min_points=50, scale={"z": 4e6 if globe else 4}
    )
    assert compute_cosines(model.transform(shapes[0]), model.transform(shapes[[0]])) > 0.9999
    xr.testing.assert_allclose(model.reconstruct(shapes[0]), model.reconstruct(shapes[[0]]))


def test_reconstruction_exceeds_baseline_and_matches_surface(model, solids):
    assert len(model.held_out_) == 2
    table = model.score(solids[model.held_out_])
    np.testing.assert_allclose(model.accuracy_, table, atol=1e-3)
    assert table["accuracy"].mean() > 0.8
    assert table["all_occupied"].mean() < 0.5
    assert table["overlap"][4] > 0.25
    (far,) = transform_meshes(solids[[5]], lambda v, f: (100 * v + 5000, f))
    mesh = model.reconstruct(far)
    distances, nearest = KDTree(far["vertices"]).query(mesh["vertices"])
    assert np.median(distances) < 100 / 8
    assert np.vecdot(mesh["normals"].values, far["normals"].values[nearest]).mean() > 0.3


def test_the_score_of_a_flat_square_is_known(model):
    corners = np.array([[-2, -1, 0], [2, -1, 0], [2, 1, 0], [-2, 1, 0.0]])
    corners[:, 2] = [0, 0.001, 0, 0.001]
    baseline = model.score((corners, np.array([[0, 1, 2], [0, 2, 3]])))["all_occupied"]
    # 4 × 2 cells in one or both of the two layers that the square lies between.
    assert 8 / 64 <= baseline[2] <= 16 / 64
    assert 0.4 < baseline[4] <= 0.5


def test_storage_order_and_scheduler_change_nothing(model, solids, codes, tmp_path, monkeypatch):
    solids[:12].save(tmp_path / "s.zarr")
    saved, order = lv.load(tmp_path / "s.zarr"), [11, 3, 3, 19, 0, 14]
    xr.testing.assert_allclose(model.transform(saved[::-1]), codes[11::-1], atol=1e-5)
    monkeypatch.setattr(graphs, "_MAX_POINTS_IN_MEMORY", 1000)
    with dask.config.set(scheduler="synchronous"):
        mixed = model.transform((saved + solids[12:])[order])
    xr.testing.assert_allclose(mixed, codes[order], atol=1e-5)
    assert model.transform(solids[:0]).shape == (0, 256)


def test_on_a_cluster(client, model, tmp_path):
    volume = lv.datasets.scattered_solids(2, size=20).chunk(24)
    shapes = lv.extract_shapes(volume, levels=[0.3], min_points=50)
    shapes.save(tmp_path / "s.zarr")
    saved = lv.load(tmp_path / "s.zarr")
    with dask.config.set(scheduler="synchronous"):
        expected = model.transform(saved)
        serial = lv.ShapeAutoencoder(max_steps=3, **SMALL).fit(saved)
    for collection in (shapes, saved):
        xr.testing.assert_allclose(model.transform(collection), expected, atol=1e-5)
    distributed = lv.ShapeAutoencoder(max_steps=3, **SMALL).fit(saved)
    xr.testing.assert_allclose(distributed._state, serial._state, atol=1e-4)
    assert lv.ShapeIndex(expected, saved, model).query(saved[2], k=1).index == [2]


def test_codes_are_on_the_device_of_the_volume(put, model):
    volume = lv.datasets.scattered_solids(1)
    shapes, host = (lv.extract_shapes(v, 3, min_points=50) for v in (put(volume), volume))
    codes = model.transform(shapes)
    assert is_on_gpu(codes.data) == is_on_gpu(put(volume).data)
    assert compute_cosines(lv.to_cpu(codes), model.transform(host)).min() > 0.999
    trained = lv.ShapeAutoencoder(max_steps=2, **SMALL).fit(shapes)
    assert is_on_gpu(trained.reconstruct(shapes[:1])["faces"].data) == is_on_gpu(codes.data)
    assert is_on_gpu(lv.isosurface_similarity(codes).data) == is_on_gpu(codes.data)


def test_a_streamed_training_resumes_to_the_same_model(solids, tmp_path, monkeypatch):
    solids.save(tmp_path / "s.zarr")
    saved, state = lv.load(tmp_path / "s.zarr"), tmp_path / "state.zarr"
    monkeypatch.setattr(training, "POOL_SIZE", 6)
    monkeypatch.setattr(training, "_EPOCHS_PER_POOL", 12)
    read, steps, map_meshes, loss = [], [], training.map_meshes, training._compute_loss
    monkeypatch.setattr(training, "map_meshes", lambda s, *a: read.append(s) or map_meshes(s, *a))
    uninterrupted = lv.ShapeAutoencoder(max_steps=110, **SMALL).fit(saved)
    assert list(map(len, read)) == [6, 6, 6]
    seen = set(lv.Shapes.concat(read).table["area"])
    assert seen == set(saved.table["area"].drop(uninterrupted.held_out_))

    def fail_at_step(network, pool, step):
        steps.append(step)
        if len(steps) == 104:
            raise KeyboardInterrupt
        return loss(network, pool, step)

    monkeypatch.setattr(training, "_compute_loss", fail_at_step)
    interrupted = lv.ShapeAutoencoder(max_steps=110, **SMALL)
    with pytest.raises(KeyboardInterrupt):
        interrupted.fit(saved, checkpoint=state)
    xr.testing.assert_identical(
        interrupted.fit(saved, checkpoint=state)._state, uninterrupted._state
    )
    assert steps[104:] == list(range(100, 110))
    with pytest.raises(OverwriteError, match="other data or settings"):
        interrupted.fit(saved[1:], checkpoint=state)
    with pytest.raises(OverwriteError, match="is no checkpoint"):
        interrupted.fit(saved, checkpoint=tmp_path / "s.zarr")


def test_a_saved_model_gives_the_same_codes(model, solids, codes, tmp_path):
    model.save(tmp_path / "m.zarr")
    loaded = lv.load(tmp_path / "m.zarr")
    xr.testing.assert_identical(loaded.transform(solids), codes)
    assert loaded.accuracy_.equals(model.accuracy_)


def test_one_shape_is_enough_and_degenerate_ones_get_codes(solids):
    corners = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [2, 0, 0.0]])
    degenerate = lv.Shapes.from_meshes([(corners, [[0, 1, 2]]), (corners, [[0, 1, 3]])])
    model = lv.ShapeAutoencoder(depth=4, width=8).fit(solids[0])
    assert model.accuracy_.isna().all(axis=None)
    assert compute_precision(model.transform(solids)) > 0.9
    codes = lv.ShapeAutoencoder(max_steps=2, **SMALL).fit(degenerate).transform(degenerate)
    np.testing.assert_allclose(compute_cosines(codes, codes), 1, atol=1e-5)


def test_published_hyperparameters(solids):
    model = lv.ShapeAutoencoder(bottleneck=2048, batch_size=16, max_steps=1).fit(solids[:2])
    assert model.transform(solids[0], part="bottleneck").shape == (1, 2048)
    assert list(model.accuracy_.index) == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("depth", 9), ("depth", 6.5), ("bottleneck", 100), ("latent_dim", 2), ("width", 0)],
        *[("kl_weight", -1), ("kl_weight", "x"), ("max_steps", -1), ("seed", None)],
    ],
)
def test_error_names_invalid_parameter(solids, name, value):
    with pytest.raises(lv.InputError, match=name):
        lv.ShapeAutoencoder(**{name: value}).fit(solids)


def test_bad_calls(model, solids):
    with pytest.raises(NotFittedError):
        lv.ShapeAutoencoder().transform(solids)
    for call, message in (
        (lambda: lv.ShapeAutoencoder().fit(solids[:0]), "no shapes"),
        (lambda: model.transform(xr.DataArray([1.0])), "extract_shapes"),
        (lambda: model.transform(solids, part="all"), "part must be"),
        (lambda: model.transform(solids, device="cuda"), "device must be"),
        (lambda: model.reconstruct(solids), "one shape"),
    ):
        with pytest.raises(lv.InputError, match=message):
            call()
    try:
        require_gpu()
    except lv.DeviceError:
        with pytest.raises(lv.DeviceError):
            model.transform(solids, device="gpu")
