import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.insitu.waves import run_probe


def draw_uneven_times(n, end, rng):
    t = np.cumsum(rng.uniform(0.2, 1.8, n))
    return t * end / t[-1]


@given(st.integers(0, 1000))
def test_noiseless_extrema_equal_gradient_sign_changes(seed):
    rng = np.random.default_rng(seed)
    t = draw_uneven_times(400, 30, rng)
    y = np.sin(t + seed) * (1 + 0.3 * np.sin(t / 3)) + rng.uniform(-0.2, 0.2) * t
    events, rises = run_probe(t, y).events(), np.diff(y) > 0
    for kind, is_extremum in (
        ("maximum", rises[:-1] & ~rises[1:]),
        ("minimum", ~rises[:-1] & rises[1:]),
    ):
        np.testing.assert_allclose(events[events["kind"] == kind]["time"], t[1:-1][is_extremum])


@pytest.mark.parametrize(("n", "noise"), [(200, 0), (1000, 0.01), (1000, 0.1), (20_000, 0.1)])
@pytest.mark.parametrize("scale", [1e-30, 1e50])
def test_noisy_sine_has_no_spurious_events(n, noise, scale):
    rng = np.random.default_rng(1)
    t = draw_uneven_times(n, 6 * np.pi, rng)
    events = run_probe(t, scale * (100 + np.sin(t) + noise * rng.standard_normal(n))).events()
    assert events["kind"].tolist() == (["maximum", "inflection", "minimum", "inflection"] * 3)[:-1]
    expected = np.arange(1, 12) * np.pi / 2
    np.testing.assert_allclose(events["time"], expected, atol=0.15)
    np.testing.assert_allclose(events["value"] / scale - 100, np.sin(expected), atol=0.12)
    assert ((events["earliest"] <= expected) & (expected <= events["latest"])).all()


@pytest.mark.parametrize(
    "kind", ["line", "parabola", "noise", "growing noise", "rounded", "float32", "digit"]
)
def test_featureless_curve_has_no_events_or_change_points(kind):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        t, noise = draw_uneven_times(800, 1, rng), rng.standard_normal(800)
        y = {
            "line": 3 * t + 1e6,
            "parabola": t**2 + 0.02 * noise,
            "noise": noise,
            "growing noise": np.exp(5 * t) * (1 + 0.05 * noise),
            "rounded": (t / 5).round(2),
            "float32": (1 + 1e-5 * t).astype(np.float32),
            "digit": (2.7845652 + 5e-7 * t).round(6) * 1e33,
        }[kind]
        probe = run_probe(t, y)
        assert probe.events().empty
        assert np.isnan(probe.delay_time()["delay"].item())
        assert not probe.converged


def test_steep_start_or_damped_oscillation_is_no_change_point():
    t = np.linspace(0, 100, 700)
    for y in (1 / (t + 0.6), np.log(t + 0.15), t**0.25, np.exp(-t / 20) * np.cos(t / 5)):
        assert np.isnan(run_probe(t, y).delay_time()["delay"].item())


def test_aliased_oscillation_gives_no_events():
    t = np.arange(4000.0)
    assert run_probe(t, np.sin(2 * np.pi * t / 31), history=128).events().empty


REGIME_CHANGES = {
    "plateau": lambda s: 2 - 0.03 * np.maximum(s, 0),
    "slowing": lambda s: 1e50 * (s - 0.4 * np.logaddexp(0, 2 * s)),
    "step": lambda s: np.tanh(s / 2),
    "jump": lambda s: 1e-30 * (s > 0),
    "relaxation": lambda s: np.exp(-np.maximum(s, 0) / 6),
    "saturation": lambda s: np.exp(np.minimum(s, 0) / 8),
    "diffusion": lambda s: np.sqrt(np.maximum(s, 0)),
}


@pytest.mark.parametrize("kind", REGIME_CHANGES)
@pytest.mark.parametrize("noise", [0, 0.02])
def test_delay_time_and_convergence(kind, noise):
    rng = np.random.default_rng(2)
    t = draw_uneven_times(2500, 80, rng)
    y = REGIME_CHANGES[kind](t - 31.2)
    y = y + noise * np.ptp(y) * rng.standard_normal(len(t))
    y[rng.random(len(t)) < 0.02] = np.nan
    result = run_probe(t, y).delay_time().isel(location=0)
    assert result["delay"] == pytest.approx(31.2, rel=0.01)
    assert result["low"] <= 31.2 <= result["high"] < result["low"] + 1
    probe = run_probe(t, y, stop=True)
    assert 31.2 < t[probe.iteration - 1] < 75
    assert probe.delay_time()["delay"].item() == pytest.approx(31.2, rel=0.01)


def test_change_point_is_robust_to_outliers():
    t = np.linspace(0, 80, 800)
    y = np.maximum(t - 31.2, 0) ** 2
    y[[50, 333, 700]] = 1e4
    assert run_probe(t, y).delay_time()["delay"].item() == pytest.approx(31.2, rel=0.01)


def test_the_energy_peaks_of_the_white_dwarfs(data):
    table = np.loadtxt(data / "series/castro_wdmerger_freefall_diag.out")
    peaks = run_probe(table[:, 0], table[:, [5, 7]]).events().query("kind == 'maximum'")
    highest = peaks.loc[peaks.groupby("location")["value"].idxmax()]
    assert highest["time"].round(1).tolist() == [34.9, 36.3]
