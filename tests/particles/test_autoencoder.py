import collections
import pickle

import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given

import lvdask as lv
from lvdask.core.devices import is_on_gpu
from lvdask.particles.encoders.geoconv.network import Encoder
from tests.particles import reference
from tests.particles.reference import (
    chunk_particles,
    chunkings,
    compute_best_f1,
    compute_offsets,
    get_positions,
    make_clustered_particles,
    make_particles,
)

PARTICLE_COUNT = 600
TOLERANCE = 1e-4


def make_small_model(**options):
    return lv.PatchAutoencoder(**{"radius": 0.15, "max_steps": 30, "n_patches": 300} | options)


def get_values(z):
    return lv.to_cpu(z).values


@pytest.fixture(scope="module")
def ds():
    return make_clustered_particles(PARTICLE_COUNT)


@pytest.fixture(scope="module")
def model(ds):
    return make_small_model().fit(ds)


@pytest.fixture(scope="module")
def z(ds, model):
    return model.transform(ds).values


def transform_reference(model, ds, centres):
    raw = np.column_stack(
        [ds[name].values for name in model.attributes_] or [np.empty((PARTICLE_COUNT, 0))]
    )
    scaled = model._scaling.transform(raw)
    sums = [
        reference.compute_patch_sums(compute_offsets(ds, c), scaled, model.radius_) for c in centres
    ]
    return model._load_record(Encoder)(np.array(sums))


@pytest.mark.parametrize(
    ("side", "periodic", "attributes"),
    [
        ((1, 1, 1), True, None),
        ((2, 0.3, 1), "y", "heat"),
        ((1, 1), "x", None),
        ((1, 1, 1), False, []),
    ],
)
def test_transform_equals_the_reference(put, side, periodic, attributes):
    ds = make_clustered_particles(PARTICLE_COUNT, side=np.array(side, float), periodic=periodic)
    model = make_small_model(attributes=attributes).fit(put(ds))
    z = model.transform(put(ds.chunk(particle=170)))
    assert is_on_gpu(z.compute().data) == is_on_gpu(put(np.zeros(1)))
    assert (z.dims, z.dtype, z.chunks[0]) == (("particle", "latent"), "f4", (170, 170, 170, 90))
    np.testing.assert_allclose(
        get_values(z)[:40], transform_reference(model, ds, get_positions(ds)[:40]), atol=TOLERANCE
    )


@given(chunks=chunkings(PARTICLE_COUNT))
def test_chunks_do_not_change_the_latents(put, ds, model, z, chunks):
    np.testing.assert_allclose(
        get_values(model.transform(put(chunk_particles(ds, chunks)))), z, atol=TOLERANCE
    )


def test_multistage_shuffle(ds, model, z):
    np.testing.assert_allclose(model.transform(ds.chunk(particle=16)), z, atol=TOLERANCE)


def test_tiled_input(ds, model, z):
    tiled = lv.tile(ds.chunk(particle=100))
    np.testing.assert_allclose(model.transform(tiled).compute().sortby("row"), z, atol=TOLERANCE)


@pytest.mark.parametrize("chunks", [(PARTICLE_COUNT,), (0, 7, 293, 0, 300)])
def test_fit_is_deterministic_for_any_chunks(ds, chunks):
    one, other = (
        make_small_model(radius="auto").fit(data) for data in (ds, chunk_particles(ds, chunks))
    )
    xr.testing.assert_identical(one._state, other._state)


def test_the_seed_changes_the_latents(ds, z):
    assert not np.allclose(make_small_model(seed=1).fit_transform(ds), z, atol=0.01)


def test_distributed_results_equal_local_ones(ds, model, z, client):
    lazy = ds.chunk(particle=170)
    with lv.progress():
        fitted = make_small_model().fit(lazy)
    xr.testing.assert_identical(fitted._state, model._state)
    np.testing.assert_allclose(fitted.transform(lazy), z, atol=TOLERANCE)
    np.testing.assert_allclose(
        fitted.transform(lv.tile(lazy)).compute().sortby("row"), z, atol=TOLERANCE
    )
    np.testing.assert_allclose(fitted.reconstruct(lazy)["v"], model.reconstruct(ds)["v"], atol=1e-3)


def test_lazy_calls_compute_nothing_and_share_one_model(ds, model, no_compute):
    with no_compute():
        z = model.transform(ds.chunk(particle=100))
        model.transform(ds.chunk(particle=100), at=np.zeros((3, 3)))
        model.reconstruct(ds.chunk(particle=100))
    tasks = dict(z.data.__dask_graph__()).values()
    assert sum(b"Encoder" in pickle.dumps(task) for task in tasks) == 1


@pytest.mark.parametrize(("radius", "passes"), [(0.15, 3), ("auto", 4)])
def test_read_count_per_chunk(ds, radius, passes):
    reads = collections.Counter()

    def count_read(block, block_id):
        reads[block_id] += 1
        return block

    lazy = ds.chunk(particle=200)
    lazy["heat"].data = lazy["heat"].data.map_blocks(count_read, meta=np.empty(0))
    fitted = make_small_model(radius=radius).fit(lazy)
    assert set(reads.values()) == {passes}
    fitted.transform(lazy).compute()
    assert set(reads.values()) == {passes + 1}


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e50, 0), (1, 1e6)])
def test_labels_are_invariant_to_units_and_origin(ds, scale, shift):
    moved = make_particles(
        (get_positions(ds) + shift) * scale,
        (shift * scale, (1 + shift) * scale),
        True,
        heat=(ds["heat"].values + shift) * scale,
        v=ds["v"].values / scale,
    )
    one, other = (make_small_model(radius="auto").fit(data) for data in (ds, moved))
    assert other.radius_ == pytest.approx(one.radius_ * scale, rel=1e-6)
    labels = [lv.KMeans(2).fit_predict(m.transform(d)) for m, d in ((one, ds), (other, moved))]
    assert (labels[0].values == labels[1].values).mean() > 0.995


@pytest.mark.parametrize(
    ("name", "invalid_value"), [("x", np.nan), ("heat", np.nan), ("v", np.inf)]
)
def test_missing_particles_are_excluded(put, ds, model, name, invalid_value):
    with_missing = ds.copy(deep=True)
    with_missing[name].values[::7] = invalid_value
    is_valid = np.arange(PARTICLE_COUNT) % 7 > 0
    z = get_values(model.transform(put(with_missing.chunk(particle=250))))
    assert np.isnan(z[~is_valid]).all()
    np.testing.assert_allclose(
        z[is_valid], model.transform(ds.isel(particle=is_valid)), atol=TOLERANCE
    )
    assert np.isfinite(
        get_values(make_small_model(radius="auto").fit_transform(put(with_missing)))[is_valid]
    ).all()


def test_transform_at_query_points(put, ds, model, z):
    points = np.vstack(
        [
            get_positions(ds)[:20],
            get_positions(ds)[:20] + np.array([3, -1, 0]),
            [[0.01, 0.99, 0.02]],
        ]
    )
    actual = model.transform(put(ds.chunk(particle=250)), at=points)
    assert actual.dims == ("point", "latent")
    expected = np.vstack([z[:20], z[:20], transform_reference(model, ds, points[-1:])])
    np.testing.assert_allclose(get_values(actual), expected, atol=2e-3)
    open_box = lv.as_particles(ds, periodic=False)
    assert model.transform(open_box, at=[[5, 5, 5]]).isnull().all()


def test_relative_velocities_ignore_bulk_motion(ds):
    model = make_small_model(relative="v").fit(ds)
    moving = ds.assign(v=ds["v"] + np.array([30.0, -5, 2]))
    np.testing.assert_allclose(model.transform(moving), model.transform(ds), atol=TOLERANCE)
    assert abs(model.reconstruct(moving)["v"].mean()) < 0.5


def test_a_constant_attribute_does_not_affect_clustering(ds):
    constant = (
        ds[[]].assign_coords(ds.coords).assign(mass=("particle", np.full(PARTICLE_COUNT, 1e40)))
    )
    model = make_small_model(max_steps=200).fit(constant)
    assert (
        compute_best_f1(
            lv.KMeans(2).fit_predict(model.transform(constant)), np.arange(PARTICLE_COUNT) % 2
        )
        > 0.85
    )
    np.testing.assert_allclose(model.reconstruct(constant)["mass"], 1e40, rtol=1e-6)


@pytest.mark.parametrize("n", [1, 2, 5])
def test_very_few_particles(n):
    ds = make_clustered_particles(n, periodic=False)
    assert np.isfinite(make_small_model(radius="auto" if n > 1 else 0.1).fit_transform(ds)).all()


def test_reconstruction_and_psnr_exceed_the_patch_mean_baseline():
    def make_wave(seed):
        position = np.random.default_rng(seed).random((4000, 2))
        return make_particles(position, (0, 1), True, a=1e6 + np.sin(8 * np.pi * position[:, 0]))

    model, unseen = (
        make_small_model(radius=0.06, max_steps=600, n_patches=4000).fit(
            [make_wave(0), make_wave(1)]
        ),
        make_wave(2),
    )
    assert (model.reconstruct(unseen)["a"] - unseen["a"]).std() < 0.08
    assert model.psnr(unseen).item() > 28  # the patch mean gives 13
    model._state["value_weight"][:] = 0  # a decoder that always outputs its bias
    prediction = model.reconstruct(unseen)["a"].values[0]
    expected = 10 * np.log10(4 / np.square(unseen["a"] - prediction).mean())
    assert model.psnr(unseen).item() == pytest.approx(float(expected), abs=0.1)


def test_a_heavy_tailed_attribute_separates_regions_not_outliers():
    rng = np.random.default_rng(0)
    position = rng.random((6000, 2))
    dense = position[:, 0] < 0.4
    ds = make_particles(
        position, (0, 1), True, density=np.exp(2 * rng.normal(size=6000) + 5 * dense)
    )
    assert (
        compute_best_f1(
            lv.KMeans(2).fit_predict(
                make_small_model(radius="auto", max_steps=200).fit_transform(ds)
            ),
            dense,
        )
        > 0.93
    )


def test_a_cold_stream_of_equal_density_is_found_with_early_stopping():
    rng = np.random.default_rng(0)
    position = rng.random((30_000, 3))
    cold = np.hypot(position[:, 1] - 0.5, position[:, 2] - 0.5) < 0.3
    v = rng.normal(size=(30_000, 3)) * np.where(cold, 0.1, 1)[:, None]
    ds = make_particles(position, (0, 1), True, v=v)
    model = lv.PatchAutoencoder().fit(ds)
    assert len(model.losses_) < model.max_steps / 200 * 0.7
    assert compute_best_f1(lv.KMeans(2).fit_predict(model.transform(ds)), cold) > 0.9


def test_auto_latent_dim_grows_with_the_attribute_count():
    position = np.random.default_rng(0).random((3000, 2))
    fields = {f"a{k}": np.sin((5 + 3 * k) * position[:, k % 2] + k) for k in range(6)}
    sizes = [
        make_small_model(attributes=names, radius=0.08, latent_dim="auto", max_steps=150)
        .fit(make_particles(position, **fields))
        .latent_dim_
        for names in (["a0"], list(fields))
    ]
    assert 2 <= sizes[0] < sizes[1]


@pytest.mark.parametrize("radius", [0.32, "auto"])
def test_abacus_halos(data, radius):
    ds = lv.open_particles(data / "particles/abacus_mini.nc")
    model = lv.PatchAutoencoder(radius=radius).fit(ds)
    assert model.attributes_ == ["vx", "vy", "vz"]
    labels = lv.KMeans(2).fit_predict(model.transform(ds).persist())
    assert compute_best_f1(labels, ds["in_group"]) >= (0.85 if radius == "auto" else 0.93)


@pytest.mark.parametrize("attributes", [None, []])
def test_save_and_load(ds, tmp_path, attributes):
    model = make_small_model(attributes=attributes).fit(ds)
    model.save(tmp_path / "model.zarr")
    loaded = lv.load(tmp_path / "model.zarr")
    assert repr(loaded) == repr(model)
    np.testing.assert_array_equal(loaded.transform(ds), model.transform(ds))


def test_fit_preserves_global_state(ds):
    import torch

    before = torch.get_rng_state(), torch.get_num_threads(), dict(dask.config.config)
    make_small_model().fit(ds)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (torch.get_num_threads(), dask.config.config) == before[1:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attributes": ["hat"]}, "no attribute 'hat'; they have heat, v"),
        ({"radius": 0.51}, "more than half the periodic box"),
        ({"radius": -1}, "radius must be"),
        ({"radius": "big"}, "radius must be"),
        ({"latent_dim": 0}, "latent_dim must be"),
        ({"latent_dim": 10**9}, "latent_dim must be"),
        ({"relative": ["u"]}, "relative names 'u'"),
    ],
)
def test_invalid_arguments_raise(ds, options, message):
    with pytest.raises(lv.InputError, match=message):
        make_small_model(**options).fit(ds)


def test_invalid_data_raises(ds, model):
    with pytest.raises(lv.InputError, match=r"puts about [\d,]+ of the 5,000 particles"):
        make_small_model(radius=2.0).fit(make_clustered_particles(5000, periodic=False))
    with pytest.raises(lv.InputError, match="'heat' is missing"):
        make_small_model().fit(ds.assign(heat=ds["heat"] * np.nan))
    with pytest.raises(lv.InputError, match="no particles"):
        make_small_model().fit(ds.isel(particle=[]))
    with pytest.raises(lv.InputError, match="particles coincide"):
        make_small_model(radius="auto").fit(make_particles(np.ones((50, 3))))
    with pytest.raises(lv.InputError, match="2-D"):
        model.transform(make_clustered_particles(9, side=(1, 1)))
    with pytest.raises(lv.InputError, match="2 components"):
        model.transform(ds.isel(axis=[0, 1]))
    with pytest.raises(lv.LvdaskError, match="call fit first"):
        make_small_model().transform(ds)


def test_positions_in_another_unit_raise(model):
    position = np.random.default_rng(0).random((500_000, 3)) / 1000
    tiny = make_particles(position, heat=position[:, 0], v=position)
    with pytest.raises(lv.InputError, match="another unit"):
        model.transform(tiny).compute()


def test_other_units_component_orders_and_tiny_radii_raise():
    ds = lv.datasets.halos(2000)
    model = make_small_model(radius=5.0).fit(ds)
    with pytest.raises(lv.InputError, match="velocity_z, velocity_y, velocity_x here"):
        model.transform(ds.sel(axis=list("zyx")))
    with pytest.raises(lv.InputError, match="in m/s here, and in km/s"):
        model.transform(ds.assign(velocity=ds["velocity"].assign_attrs(units="m/s")))
    with pytest.raises(lv.InputError, match="alone in its patch"):
        make_small_model(radius=1e-4).fit(ds)
