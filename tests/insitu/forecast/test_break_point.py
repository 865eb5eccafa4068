import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from tests.insitu.waves import THRESHOLDS, compute_true_radii, create_pulse, run_probe


@pytest.mark.parametrize(("fraction", "mean", "worst"), [(0.2, 1.5, 3), (0.4, 1, 3), (1, 0, 0)])
def test_lulesh(data, fraction, mean, worst):
    with xr.open_dataset(data / "series/lulesh_sedov_s30.nc") as ds:
        t, values = ds["time"].values, ds["xd"].values
    result = run_probe(t, values, fraction).break_point(THRESHOLDS, end_time=0.01)
    expected = np.array([26, 26, 26, 25, 25, 20, 10, 7, 4])
    error = np.abs(result["radius"].values - expected)
    assert error.mean() <= mean
    assert error.max() <= worst
    assert ((result["low"] <= expected) & (expected <= result["high"])).all()


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("exponential", {}),
        ("power", {"length": np.inf, "power": 1.5}),
        ("damped", {"length": 15, "power": 1}),
    ],
)
def test_backtest_selects_the_decay_model(family, shape):
    t, values = create_pulse(**shape)
    probe = run_probe(t, values, 0.4)
    result = probe.break_point(THRESHOLDS, end_time=1)
    assert set(result["model"].values) == {family}
    assert np.abs(result["radius"] - compute_true_radii(values)).max() <= 1
    np.testing.assert_array_equal(result["observed"], compute_true_radii(values[:240]))
    wrong = probe.break_point(THRESHOLDS, end_time=1, model="power" if not shape else "exponential")
    assert np.abs(wrong["radius"] - compute_true_radii(values)).max() > 3


def test_autoregression_predicts_an_exactly_autoregressive_wave():
    t, values = create_pulse(steps=501)  # ten samples from one location to the next
    probe = run_probe(t, values, 0.4, order=1, lag=10)
    result = probe.break_point(THRESHOLDS[2:], model="autoregressive")
    np.testing.assert_array_equal(result["radius"], compute_true_radii(values)[2:])


def test_front_limits_radius_only_with_end_time():
    t, values = create_pulse(length=30, travel=40)
    probe = run_probe(t, values, 0.4)
    assert probe.front in (16, 17)
    assert probe.break_point(0.01, end_time=1)["radius"] == compute_true_radii(values, [0.01])
    unbounded = probe.break_point(0.01)
    assert (unbounded["radius"].item(), unbounded["beyond"].item()) == (59, True)
    further = probe.break_point(0.01, locations=range(200))
    assert abs(further["radius"].item() - 30 * np.log(100)) < 2
    assert not further["beyond"]
    earlier = probe.break_point(THRESHOLDS, end_time=t[100])
    np.testing.assert_array_equal(earlier["radius"], compute_true_radii(values[:101]))


@pytest.mark.parametrize(
    ("scale", "tick", "epoch", "spacing", "origin"),
    [(1e-30, 1e50, 0, 1e-30, 0), (-1e50, 1e-30, 0, 1e20, 0), (1, 1, 1e6, 1, 6e7), (1, 1, 0, -2, 5)],
)
def test_result_is_invariant_to_units_origin_and_direction(scale, tick, epoch, spacing, origin):
    t, values = create_pulse(length=20, power=0.7)
    reference = run_probe(t, values, 0.4)
    locations = origin + spacing * np.arange(60)
    probe = run_probe(epoch + tick * t, scale * values, 0.4, locations=locations)
    result = probe.break_point(THRESHOLDS, end_time=epoch + tick)
    expected = reference.break_point(THRESHOLDS, end_time=1)
    for name, other in zip(
        ("low", "radius", "high"), ("low", "radius", "high")[:: int(np.sign(spacing))], strict=True
    ):
        np.testing.assert_array_equal(result[name], locations[expected[other].values.astype(int)])
    assert probe.converged == reference.converged
    np.testing.assert_allclose(
        probe.forecast(9)["value"] / scale, reference.forecast(9)["value"], atol=1e-5
    )


@pytest.mark.parametrize(
    "background", [0.25, -0.03, np.linspace(0.03, 0, 60), -np.arange(60) / 3000]
)
def test_a_wave_on_a_background(background):
    t, values = create_pulse(length=10)
    levels = [0.02, 0.05, 0.1, 0.2, 0.205, 0.22]
    probe = run_probe(t, values + background, 0.35)
    result = probe.break_point(levels, end_time=1)
    np.testing.assert_array_equal(result["radius"], compute_true_radii(values + background, levels))
    assert probe.front in (18, 19)


def test_stronger_second_wave_invalidates_forecast():
    t, first = create_pulse()
    values = first + 2 * np.exp(
        -np.arange(60) / 8 - (np.arange(60) - 50 * t[:, None] + 15) ** 2 / 4
    )
    assert run_probe(t, values, 0.27).converged
    during, after = run_probe(t, values, 0.4), run_probe(t, values, 0.85)
    assert (during.converged, after.converged) == (False, True)
    assert during.break_point(THRESHOLDS, end_time=1)["radius"].isnull().all()
    result = after.break_point(THRESHOLDS[3:], end_time=1)
    np.testing.assert_array_equal(result["radius"], compute_true_radii(values)[3:])


def test_gap_over_global_maximum_gives_nan():
    t, values = create_pulse()
    values[:70] = np.nan
    probe = run_probe(t, values, 0.5)
    assert not probe.converged
    assert probe.break_point(THRESHOLDS, end_time=1)["radius"].isnull().all()


def test_change_points_do_not_converge_with_thresholds():
    t, x = np.linspace(0, 1, 600), np.array([4, 6, 8])
    values = np.exp(-x / 8) * (x < 20 * t[:, None])
    assert run_probe(t, values, locations=x).converged
    assert not run_probe(t, values, locations=x, thresholds=0.01).converged


def test_convergence_limits_extrapolation_ratio():
    t, values = create_pulse(count=200, length=30, travel=190)
    near, far = (run_probe(t, values, stop=True, thresholds=level) for level in (0.5, 0.005))
    assert far.break_point()["radius"] == 158
    assert near.front < 158 / 4 < far.front < 158 / 2


def test_sampling_may_begin_late_and_skip_iterations():
    t, values = create_pulse(steps=1500)
    probe = lv.insitu.Probe(lambda at: values[k, at], range(60), range(150, 700, 5))
    for k in range(800):
        probe.end(t[k])
    result = probe.break_point(THRESHOLDS[3:], end_time=1)
    assert np.abs(result["radius"] - compute_true_radii(values[150:])[3:]).max() <= 1


def create_noisy_pulse(seed):
    rng = np.random.default_rng(seed)
    t, clean = create_pulse(
        length=rng.uniform(8, 40), power=rng.uniform(0, 1), travel=rng.uniform(35, 55)
    )
    noise = rng.standard_normal((2, *clean.shape))
    return t, clean, clean * (1 + 0.02 * noise[0]) + 1e-4 * noise[1]


def test_intervals_and_the_stop_signal_are_calibrated():
    covered, widths, errors = [], [], []
    for t, clean, values in map(create_noisy_pulse, range(20)):
        expected = compute_true_radii(clean)
        result = run_probe(t, values, 0.4).break_point(THRESHOLDS[:6], end_time=1)
        covered.append((result["low"] <= expected[:6]) & (expected[:6] <= result["high"]))
        widths.append(result["high"] - result["low"])
        probe = run_probe(t, values, stop=True, thresholds=THRESHOLDS, end_time=1)
        if probe.converged and probe.iteration < 0.8 * len(t):
            errors.append(np.abs(probe.break_point()["radius"] - expected).max())
    assert np.mean(covered) >= 0.9
    assert np.mean(widths) < 10
    assert len(errors) >= 15
    assert np.sum(np.array(errors) > 5.9) <= 1


def test_one_fit_is_not_convergence():
    t, values = create_pulse()
    early = run_probe(t, values, 0.2, batch=120, thresholds=0.05)
    assert early.break_point()["radius"] == compute_true_radii(values, [0.05])
    assert not early.converged
    assert run_probe(t, values, 0.4, batch=120, thresholds=0.05).converged


@pytest.mark.parametrize("transmission", [0, 0.2])
def test_barrier_resets_convergence(transmission):
    t, values = create_pulse(length=20)
    values[:, 25:] *= transmission
    assert run_probe(t, values, 0.45).converged
    probe = run_probe(t, values, 0.68)
    assert not probe.converged
    if transmission == 0:
        assert np.isnan(probe.break_point(0.01, end_time=1)["radius"])


@pytest.mark.parametrize("kind", ["zero", "flat", "nan", "inf", "noise", "standing", "huge"])
def test_no_wave_gives_nan(kind):
    t, rng = np.linspace(0, 1, 300), np.random.default_rng(0)
    values = (
        np.zeros((300, 30))
        + {
            "zero": 0,
            "flat": 3.0,
            "nan": np.nan,
            "inf": np.inf,
            "noise": rng.standard_normal((300, 30)),
            "standing": np.sin(9 * t)[:, None] * np.exp(-np.arange(30) / 4),
            "huge": rng.uniform(-1, 1, (300, 30)) * 1e308,
        }[kind]
    )
    with np.errstate(all="raise"):
        probe = run_probe(t, values)
    assert not probe.converged
    radius = probe.break_point([0.01, 0.1], end_time=2)["radius"]
    np.testing.assert_array_equal(radius, [18, 9] if kind == "standing" else np.nan)
    assert probe.delay_time()["delay"].isnull().all()
    assert probe.events().empty == (kind != "standing")
    assert probe.forecast(3)["value"].isnull().all() == (kind in ("nan", "inf", "huge"))


@pytest.mark.parametrize("samples", [0, 1, 2, 5, 40])
def test_too_few_samples_give_nan(samples):
    t, values = create_pulse()
    probe = run_probe(t, values, samples / len(t))
    result = probe.break_point([0.01], end_time=1)
    assert result[["radius", "high"]].to_dataarray().isnull().all()
    assert not probe.converged
    assert probe.to_xarray().sizes["iteration"] == samples
    assert probe.forecast(2).sizes == {"iteration": 2, "location": 60}
    assert probe.forecast(locations=[60]).sizes == {"iteration": samples, "location": 1}
    assert probe.delay_time().sizes == probe.peaks().sizes == {"location": 60}


@pytest.mark.parametrize("gap", ["scattered", "dead", "outage", "start", "end"])
def test_radius_is_robust_to_missing_values(gap):
    t, clean = create_pulse()
    values = clean.copy()
    values[
        {
            "scattered": np.random.default_rng(0).random(values.shape) < 0.1,
            "dead": np.s_[:, [7, 12, 13, 30]],
            "outage": np.s_[100:160],
            "start": np.s_[:3],
            "end": np.s_[200:],
        }[gap]
    ] = np.nan
    result = run_probe(t, values, 0.45).break_point(THRESHOLDS, end_time=1)
    assert np.abs(result["radius"].values - compute_true_radii(clean)).max() <= 1
