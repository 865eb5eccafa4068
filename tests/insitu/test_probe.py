import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import lvdask as lv
from lvdask.insitu import Probe
from tests.insitu.waves import THRESHOLDS, create_pulse, run_probe

FIXTURE = Path(__file__).parents[1] / "fixtures/probe_format_1.zarr"


def test_import_loads_no_heavy_dependencies():
    code = (
        "import sys, lvdask.insitu as m; p = m.Probe(abs, range(9)); [p.end() for _ in range(99)]\n"
        "heavy = {'dask', 'torch', 'numba', 'holoviews', 'mpi4py'} & set(sys.modules)\n"
        "assert not heavy, heavy"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@given(st.integers(1, 700), st.integers(1, 90), st.integers(0, 9))
def test_the_record_and_the_peaks_equal_a_slow_reference(steps, batch, seed):
    rng = np.random.default_rng(seed)
    t, values = np.cumsum(rng.uniform(0.1, 2, steps)), rng.standard_normal((steps, 3))
    values[1:][rng.random((steps - 1, 3)) < 0.05 * seed] = np.nan
    result = run_probe(t, values, batch=batch, history=32).to_xarray()
    reference = xr.DataArray(
        values, dims=["iteration", "location"], coords={"time": ("iteration", t)}
    )
    means = reference.coarsen(iteration=result.attrs["stride"], boundary="pad").mean()
    assert result.sizes["iteration"] <= 32
    np.testing.assert_allclose(result["value"], means, atol=1e-12)
    np.testing.assert_allclose(result["time"], means["time"])
    np.testing.assert_array_equal(result["value_peak"], np.nanmax(abs(values), axis=0))
    np.testing.assert_array_equal(result["value_peak_time"], t[np.nanargmax(abs(values), axis=0)])


@pytest.mark.parametrize("batch", [1, 7, 500])
def test_spatial_model_equals_least_squares_on_all_samples(batch):
    values = np.random.default_rng(0).standard_normal((200, 9)).cumsum(axis=1) + 1e4
    values[50, 4] = np.nan
    model = run_probe(np.arange(200), values, order=3, lag=5, batch=batch).forecast(locations=[9])
    rows = np.array(
        [
            [values[t, x], 1, *values[t - 5, x - 3 : x][::-1]]
            for t in range(5, 200)
            for x in range(3, 9)
        ]
    )
    rows = rows[np.isfinite(rows).all(axis=1)]
    expected = np.linalg.lstsq(rows[:, 1:], rows[:, 0])[0]
    result = model["value"].attrs
    np.testing.assert_allclose([result["intercept"], *result["upstream"]], expected, atol=1e-6)
    np.testing.assert_allclose(
        model["value"][5:50, 0], expected[0] + values[:45, :5:-1][:, :3] @ expected[1:]
    )


def test_forecasts_go_forward_in_space_and_time():
    t, values = create_pulse(steps=801, length=20)  # sixteen samples from one location to the next
    spatial = run_probe(t, values[:, :15], 0.6).forecast(locations=[15, 20, 25])["value"]
    np.testing.assert_allclose(spatial[200:], values[200:481, [15, 20, 25]], atol=1e-3)
    assert spatial.attrs["lag"] in (8, 16)
    predicted = run_probe(t, values, 0.4).forecast(100)
    np.testing.assert_allclose(predicted["value"], values[320:420], atol=0.01)
    np.testing.assert_allclose(predicted["time"], t[320:420])
    np.testing.assert_array_equal(predicted["iteration"], range(320, 420))


def test_order_and_lag_suit_a_noisy_series():
    t = np.arange(3000.0)
    clean = 5 + np.sin(t / 20) + 0.5 * np.sin(t / 9)
    values = clean + 0.01 * np.random.default_rng(0).standard_normal(len(t))
    predicted = run_probe(t, values, 0.9, history=128).forecast(64)
    np.testing.assert_allclose(predicted["time"], t[2700:2764])
    np.testing.assert_allclose(predicted["value"][:, 0], clean[2700:2764], atol=0.1)
    assert (len(predicted["value"].attrs["own"]), predicted["value"].attrs["lag"]) == (4, 16)


def test_diverging_forecast_is_nan():
    t = np.arange(200.0)
    predicted = run_probe(t, np.exp(t / 100)).forecast(2000)["value"].values[:, 0]
    np.testing.assert_allclose(predicted[:60], np.exp(np.arange(200, 260) / 100), rtol=1e-3)
    assert np.isnan(predicted[300:]).all()
    growing = np.sin(t / 5)[:, None] * 2.0 ** np.arange(9)
    spatial = run_probe(t, growing).forecast(locations=[9, 30])["value"]
    assert spatial.isnull().all("iteration").values.tolist() == [False, True]


def test_the_state_does_not_grow():
    t, values = create_pulse(steps=6000, count=20)
    probes = [run_probe(t, values, fraction) for fraction in (0.3, 1)]
    assert all(sum(r.size for _, r in p._analyses["value"]._pending) < 2**13 for p in probes)
    assert len({probe._to_stored()[1].nbytes for probe in probes}) == 1


def test_several_variables_on_either_device(put):
    t, values = create_pulse()
    fields = put(values)
    providers = {"u": lambda at: fields[k, at], "mass": lambda at: [fields[0, 59] + 1] * len(at)}
    probe, both = Probe(providers, range(60), watch="u"), Probe(providers, range(60))
    for k in range(240):
        for each in (probe, both):
            each.begin()
            each.end(time=t[k])
    assert (probe.converged, both.converged) == (True, False)
    result = probe.break_point(THRESHOLDS)
    expected = run_probe(t, values, 0.4).break_point(THRESHOLDS)
    xr.testing.assert_identical(result.sel(variable="u", drop=True), expected)
    assert result["radius"].sel(variable="mass").isnull().all()


def test_iterations_times_and_failed_steps():
    state = {"t": 0.0}
    probe = Probe(lambda at: at * state["t"], [3, 1, 2], iterations=[1, 2, 4])
    for _ in range(6):
        with probe.step(time=lambda: state["t"]):
            state["t"] += 0.5
        with pytest.raises(ZeroDivisionError), probe.step():
            raise ZeroDivisionError
    result = probe.to_xarray()
    assert result["iteration"].values.tolist() == [1, 2, 4]
    np.testing.assert_array_equal(result["value"], np.outer([1, 1.5, 2.5], [1, 2, 3]))


def test_non_increasing_times_are_skipped():
    probe = run_probe(np.array([0, 1, 1, np.nan, 0.5, np.inf, 2]), np.arange(7.0))
    assert probe.to_xarray()["value"].values.ravel().tolist() == [0, 1, 6]
    assert "4 skipped" in repr(probe)


def test_provider_return_types():
    rows = iter([[1, 2], np.ma.array([3, 4], mask=[0, 1]), None, np.array([[5], [6]], ">f4")])
    probe = Probe(lambda at: next(rows), [0, 1])
    for _ in range(4):
        probe.end()
    expected = [[1, 2], [3, np.nan], [np.nan, np.nan], [5, 6]]
    np.testing.assert_array_equal(probe.to_xarray()["value"], expected)


def test_queries_have_no_side_effects():
    t, values = create_pulse(power=0.5)
    probe, flags = Probe(lambda at: values[k, at], range(60)), []
    for k in range(300):
        probe.end(t[k])
        if k % 23 == 0:
            probe.break_point(0.1)
        flags.append(probe.converged)
    assert flags.index(True) + 1 == run_probe(t, values, stop=True).iteration
    xr.testing.assert_allclose(probe.peaks(end_time=1), run_probe(t, values, 0.5).peaks(end_time=1))


@pytest.mark.parametrize("saved_at", [0, 5, 100])
def test_resumed_probe_equals_uninterrupted_probe(tmp_path, saved_at):
    t, values = create_pulse()
    options = {"thresholds": THRESHOLDS, "end_time": 1.0, "history": 64}
    locations = np.random.default_rng(0).permutation(60)
    first = run_probe(t, values[:, locations], saved_at / 600, locations=locations, **options)
    first.save(tmp_path / "probe.zarr")
    probe = lv.load(tmp_path / "probe.zarr")
    with pytest.raises(lv.InputError, match="resume"):
        probe.end()
    probe.resume(lambda at: values[probe.iteration, locations])
    while not probe.converged:
        probe.end(t[probe.iteration])
    reference = run_probe(t, values, stop=True, **options)
    assert probe.iteration == reference.iteration > saved_at
    xr.testing.assert_identical(probe.break_point(), reference.break_point())
    xr.testing.assert_allclose(probe.to_xarray(), reference.to_xarray())
    xr.testing.assert_allclose(probe.forecast(5), reference.forecast(5), atol=1e-6)
    with pytest.raises(lv.InputError, match="saved with"):
        probe.resume(abs, range(30))


def test_probe_is_picklable():
    probe = Probe(np.sqrt, range(9))
    probe.end()
    probe = pickle.loads(pickle.dumps(probe))
    probe.end()
    np.testing.assert_array_equal(probe.to_xarray()["value"], np.sqrt([range(9)] * 2))


def test_a_probe_of_the_first_format_opens(tmp_path):
    t, values = create_pulse(steps=200, count=24, length=5, travel=22)
    probe = lv.load(shutil.copytree(FIXTURE, tmp_path / "probe.zarr"))
    assert (probe.iteration, probe.thresholds) == (100, [0.02, 0.05])
    assert probe.break_point()["radius"].values.tolist() == [19, 14]
    probe.resume(lambda at: values[probe.iteration, at])
    for sample_time in t[100:]:
        probe.end(sample_time)
    assert probe.converged
    assert probe.break_point()["observed"].values.tolist() == [19, 14]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Probe(np.ones(3), range(3)), "provider must be a function"),
        (lambda: Probe({"time": abs}, range(3)), "cannot be named"),
        (lambda: Probe(abs, []), "locations is empty"),
        (lambda: Probe(abs, [1, 1]), "twice"),
        (lambda: Probe(abs, 31), "range"),
        (lambda: Probe(abs, [(0, 1), (1, 1)]), "locations must be"),
        (lambda: Probe(abs, range(3), 100), r"range\(100\)"),
        (lambda: Probe(abs, range(3), [-1]), "iterations"),
        (lambda: Probe(abs, range(3), thresholds=5), "for 5% pass 0.05"),
        (lambda: Probe(abs, range(3), tolerance=3), "tolerance"),
        (lambda: Probe(abs, range(3), watch="p"), "watch"),
        (lambda: Probe(abs, range(3), lag=10**9), "lag"),
        (lambda: Probe(abs, range(3), comm=True), "communicator"),
        (lambda: Probe(np.sum, range(3)).end(), "one value for each of its 3"),
        (lambda: Probe(lambda at: at * 1j, range(3)).end(), "real numbers"),
        (lambda: Probe(lambda at: {"u": at}, range(3)).end(), "dict of providers"),
        (lambda: Probe(abs, range(3)).end("noon"), "time must be"),
        (lambda: Probe(abs, range(3)).step().step(), "with probe.step"),
        (lambda: Probe(abs, range(3)).break_point(), "pass thresholds"),
        (lambda: Probe(abs, range(3)).break_point(0.1, model="linear"), "model must be"),
        (lambda: Probe(abs, range(3)).break_point(0.1, end_time=np.nan), "end_time"),
        (lambda: Probe(abs, range(3)).forecast(), "pass steps"),
        (lambda: Probe(abs, range(3)).forecast(locations=[1]), "beyond"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(lv.InputError, match=message):
        call()
