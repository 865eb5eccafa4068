import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from lvdask.core.devices import is_on_gpu
from tests.insitu.waves import THRESHOLDS, create_pulse, run_probe, to_data_array


@pytest.fixture(scope="module")
def members():
    runs = [to_data_array(*create_pulse(steps=300, length=length))[:120] for length in (6, 9, 14)]
    return xr.concat(runs, "member").assign_coords(member=["a", "b", "c"])


def create_curves():
    t = xr.DataArray(np.linspace(0, 50, 200), dims="time")
    bend = xr.DataArray([[20.0, 25], [30, np.nan]], dims=["member", "site"])
    return (1 - abs(t - bend) / 40).assign_coords(time=t)


def test_each_run_equals_a_live_probe(members, put):
    result = lv.insitu.break_point(put(members), THRESHOLDS, end_time=1)
    assert is_on_gpu(result["radius"].data) == is_on_gpu(put(members).data)
    for name in members["member"].values:
        run = members.sel(member=name, drop=True)
        live, replayed = run_probe(run["time"].values, run.values), lv.insitu.replay(put(run))
        expected = live.break_point(THRESHOLDS, end_time=1)
        xr.testing.assert_identical(lv.to_cpu(result).sel(member=name, drop=True), expected)
        xr.testing.assert_identical(replayed.break_point(THRESHOLDS, end_time=1), expected)
        assert (replayed.iteration, replayed.converged) == (120, live.converged)


@pytest.mark.parametrize("chunks", [{"member": 1}, {"time": 7, "member": 2}])
def test_lazy_results_compute_nothing_and_equal_eager_ones(members, no_compute, chunks):
    calls = [
        (lambda data: lv.insitu.break_point(data, THRESHOLDS, end_time=1), members),
        (lambda data: lv.insitu.events(data, max_events=3), create_curves()),
        (lv.insitu.delay_time, create_curves()),
    ]
    for call, data in calls:
        with no_compute():
            lazy = call(data.chunk(chunks))
        assert all(array.chunks for array in lazy.values())
        xr.testing.assert_identical(lazy.compute(), call(data))


def test_on_a_cluster(members, client):
    result = lv.insitu.break_point(members.chunk(member=1), 0.05).compute()
    assert result["radius"].values.ravel().tolist() == [17, 26, 41]


def test_events_and_delays_by_curve():
    expected = [[20, 25], [30, np.nan]]
    np.testing.assert_allclose(lv.insitu.delay_time(create_curves())["delay"], expected, atol=0.05)
    events = lv.insitu.events(create_curves())
    assert events["kind"].values.tolist() == [[["maximum"]] * 2, [["maximum"], [""]]]
    np.testing.assert_allclose(events["time"][..., 0], expected, atol=0.15)
    assert lv.insitu.events(create_curves() * 0).sizes["event"] == 0
    with pytest.raises(lv.InputError, match="max_events"):
        lv.insitu.events(np.sin(create_curves() * 30), max_events=2)


def test_result_is_invariant_to_row_order_transposition_and_restarts(members):
    expected = lv.insitu.break_point(members, THRESHOLDS)
    rng = np.random.default_rng(0)
    shuffled = members.isel(time=rng.permutation(120), location=rng.permutation(60)).T
    restarted = xr.concat([members[:, 50:70] * 9, members], "time")
    renamed = members.rename(time="cycle", location="cell").assign_coords(
        t=("cycle", members.time.values)
    )
    for data in (shuffled, restarted):
        xr.testing.assert_identical(lv.insitu.break_point(data, THRESHOLDS), expected)
        replayed = lv.insitu.replay(data.sel(member="a")).break_point(THRESHOLDS)
        xr.testing.assert_identical(replayed, expected.sel(member="a", drop=True))
    xr.testing.assert_identical(
        lv.insitu.break_point(renamed, THRESHOLDS, location_dim="cell"), expected
    )


def test_each_run_may_have_its_own_times():
    data = create_curves().isel(site=0).rename(time="step")
    data = data.drop_vars("step").assign_coords(
        time=data["step"].drop_vars("step") * xr.DataArray([1, 2], dims="member")
    )
    np.testing.assert_allclose(lv.insitu.delay_time(data)["delay"], [20, 60], atol=0.1)


def test_dates(members):
    dates = xr.date_range("2001-01-01", periods=200, freq="D")
    data = create_curves().isel(member=0, site=0).assign_coords(time=dates)
    delay = lv.insitu.delay_time(data)["delay"].values
    assert abs(delay - np.datetime64("2001-03-21T14:24")) < np.timedelta64(3, "h")
    assert np.isnat(lv.insitu.delay_time((data * 0).chunk())["delay"].values)
    model_dates = xr.date_range("2001-01-01", periods=200, calendar="360_day")
    delay = xr.decode_cf(lv.insitu.delay_time(data.assign_coords(time=model_dates)))["delay"].item()
    assert (delay.month, delay.day) == (3, 20)
    result = lv.insitu.break_point(
        members.assign_coords(time=dates[:120]), 0.01, end_time="2001-07-20"
    )
    xr.testing.assert_identical(result, lv.insitu.break_point(members, 0.01, end_time=200 / 299))


def test_a_replayed_probe_is_saved_with_its_labels(members, tmp_path):
    data = members[0].assign_attrs(units="m/s").to_dataset(name="speed")
    probe = lv.insitu.replay(data.assign(twice=2 * data["speed"]).chunk(time=50))
    lv.save(probe, tmp_path / "probe.zarr")
    loaded = lv.load(tmp_path / "probe.zarr")
    xr.testing.assert_identical(loaded.to_xarray(), probe.to_xarray())
    assert loaded.to_xarray()["speed"].attrs == {"units": "m/s"}
    assert loaded.break_point(0.05)["radius"].values.tolist() == [[17], [17]]


def test_bad_input(members):
    for call, message in [
        (lambda: lv.insitu.events(members.to_dataset()), "DataArray"),
        (lambda: lv.insitu.events(members.rename(time="a")), "Pass dim"),
        (lambda: lv.insitu.events(members, dim="day"), "dim must be"),
        (lambda: lv.insitu.events(members, dim="member"), "numbers or dates"),
        (lambda: lv.insitu.events(members.assign_coords(time=np.arange(120) // 3)), "repeat"),
        (lambda: lv.insitu.break_point(members.rename(location="a"), 0.1), "location_dim"),
        (lambda: lv.insitu.replay(members), "at most one"),
    ]:
        with pytest.raises(lv.InputError, match=message):
            call()
