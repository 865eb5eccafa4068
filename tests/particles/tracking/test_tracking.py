import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.ndimage import map_coordinates

import lvdask as lv
from lvdask.cli import main
from lvdask.particles.tracking import selection
from tests.particles.reference import compute_offsets, make_particles

STARTS = np.array([[0.85, 0.5], [0.3, 0.1]])
VELOCITIES = np.array([[0.04, 0.01], [-0.02, -0.035]])


def make_step(centres, strengths, seed, kind):
    """Return newly sampled particles: hot spots at uniform density, or dense clumps."""
    rng = np.random.default_rng(seed)
    position = rng.random((int(rng.integers(18_000, 22_000)), 2))
    if kind == "clumps":
        sizes = [int(600 * strength) for strength in strengths]
        clumps = [rng.normal(c, 0.015, (n, 2)) for c, n in zip(centres, sizes, strict=True)]
        return make_particles(
            rng.permutation(np.vstack([position[:5000], *clumps])) % 1, (0, 1), True
        )
    ds = make_particles(position, (0, 1), True)
    heat = 0.1 * rng.normal(size=len(position))
    for centre, strength in zip(centres, strengths, strict=True):
        heat += strength * np.exp(-np.square(compute_offsets(ds, centre) / 0.035).sum(axis=1))
    return ds.assign(heat=("particle", heat))


def make_series(kind, strengths=(1,) * 7):
    return [make_step(STARTS + k * VELOCITIES, (s, 1), k, kind) for k, s in enumerate(strengths)]


def compute_position_errors(path):
    truth = STARTS[:, None] + path["step"].values[:, None] * VELOCITIES[:, None]
    return np.abs((path["center"].values - truth + 0.5) % 1 - 0.5).max(axis=-1)


@pytest.fixture(scope="module", params=["spots", "clumps"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def model(kind):
    return lv.PatchAutoencoder(radius=0.02, max_steps=200, n_patches=2000).fit(make_series(kind)[0])


def test_both_directions_across_periodic_boundaries(put, kind, model):
    series = [put(step) for step in make_series(kind)]
    path = lv.track(series, model, STARTS + 2 * VELOCITIES, 0.14, start=2)
    assert compute_position_errors(path).max() < 0.01
    assert ((path["center"] >= 0) & (path["center"] < 1)).all()
    assert not path["lost"].any()
    back = lv.track(
        series, model, STARTS[0] + 2 * VELOCITIES[0], 0.14, start=2, direction="backward"
    )
    assert back["center"].dims == ("step", "axis")
    np.testing.assert_allclose(back["center"], path["center"][0, :3], atol=1e-4)


def test_an_off_centre_box_does_not_drift_on_unchanged_data(kind, model):
    path = lv.track(make_series(kind)[:1] * 4, model, STARTS[0] + 0.02, 0.14)
    np.testing.assert_allclose(path["center"] - STARTS[0], 0.02, atol=1e-6)


@pytest.mark.parametrize("strengths", [(1, 1, 1, 0, 0, 1), (1, 0.7, 0.45, 0.25, 0.1, 0.02, 0, 0)])
def test_a_feature_that_vanishes_is_lost(kind, model, strengths):
    path = lv.track(make_series(kind, strengths), model, STARTS, 0.14)
    lost = path["lost"].values
    assert not lost[0, :3].any()
    assert lost[0, strengths.index(0) :].all()
    assert not lost[1].any()
    np.testing.assert_array_equal(path["x"].isnull(), lost)
    assert np.nanmax(compute_position_errors(path)) < 0.03


def test_tracks_are_invariant_to_chunks_and_scheduler(kind, model, client):
    series = make_series(kind)[:3]
    lazy = [step.chunk(particle=3000) for step in series]
    xr.testing.assert_allclose(
        lv.track(lazy, model, STARTS, 0.14), lv.track(series, model, STARTS, 0.14)
    )


def test_only_nearby_particles_are_encoded(kind, model, monkeypatch):
    sizes, encode = [], selection.encode_tile
    monkeypatch.setattr(
        selection,
        "encode_tile",
        lambda tile, *a: sizes.append(len(tile["row"])) or encode(tile, *a),
    )
    series = make_series(kind)[:2]
    lv.track(series, model, STARTS[0], 0.1)
    assert len(sizes) == 2
    assert max(sizes) < 0.25 * series[0].sizes["particle"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"center": (1, 2, 3)}, "center must be"),
        ({"center": (np.nan, 0)}, "finite"),
        ({"width": [0.1, 0.2, 0.3]}, "width one number"),
        ({"width": 0.7}, "half the periodic box"),
        ({"width": 1e-6}, "nothing in the box"),
        ({"start": 5}, "start must be"),
        ({"direction": "up"}, "direction must be"),
    ],
)
def test_invalid_arguments_raise(kind, model, options, message):
    with pytest.raises(lv.InputError, match=message):
        lv.track(make_series(kind, (1, 1)), model, **{"center": STARTS, "width": 0.14} | options)


def test_the_command_writes_cf_trajectories(kind, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for k, step in enumerate(make_series(kind, (1, 1, 1, 0))):
        time = np.datetime64("2020-01-01") + np.timedelta64(k, "D")
        step.assign_coords(time=time).to_netcdf(f"snap_{8 + k}.nc")
    model.save("model.zarr")
    centres = [argument for centre in STARTS for argument in ("--center", *map(str, centre))]
    files = sorted(path.name for path in tmp_path.glob("snap_*"))  # as a shell does: 10 before 8
    arguments = ["track", *files, "--model", "model.zarr", *centres, "--width", "0.14"]
    assert main([*arguments, "-o", "paths.zarr", "-q"]) == 0
    assert "at step 2; lost beyond" in capsys.readouterr().out
    lv.load("paths.zarr").to_netcdf("paths.nc")
    with xr.open_dataset("paths.nc") as path:
        assert (path.featureType, path["trajectory"].cf_role) == ("trajectory", "trajectory_id")
        assert path["time"].dt.day.values.tolist() == [1, 2, 3, 4]
        assert np.nanmax(compute_position_errors(path)) < 0.01
    assert (tmp_path / "paths.png").stat().st_size > 10_000


def test_a_sinking_salt_fingertip_is_tracked(data):
    with xr.open_dataset(data / "volumes/salt_fingers.nc") as volume:
        fields = volume["concentration"].sel(time=slice(25, 35)).values
    series = []
    for step, field in enumerate(fields):
        position = np.random.default_rng(step).random((100_000, 3)) * 63
        series.append(
            make_particles(
                position, (0, 63), salt=map_coordinates(field, position[:, ::-1].T, order=1)
            )
        )
    model = lv.PatchAutoencoder(radius=3.15, max_steps=400, n_patches=4000).fit(series[::5])
    path = lv.track(series, model, (53, 24, 43), width=10)
    # By the last step the tip has detached as a drop, a local maximum of the concentration.
    x, y, z = path["center"].values[-1].round().astype(int)
    assert z < 38
    assert fields[-1][z, y, x] > 0.7 * fields[-1][z - 4 : z + 5, y - 4 : y + 5, x - 4 : x + 5].max()


def test_a_labelled_centre_and_a_large_first_displacement(kind, model):
    series = [make_step([STARTS[0] + [0, 0.085 * k]], [1], k, kind) for k in range(3)]
    path = lv.track(series, model, pd.Series({"y": 0.5, "x": 0.85}), 0.14)
    np.testing.assert_allclose(path["center"][-1], [0.85, 0.67], atol=0.01)


def test_steps_out_of_order_raise(kind, model):
    series = [
        step.assign_attrs(time=t) for step, t in zip(make_series(kind), (0, 10, 2), strict=False)
    ]
    with pytest.raises(lv.InputError, match="out of order"):
        lv.track(series, model, STARTS, 0.14)
