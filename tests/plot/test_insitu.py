import holoviews as hv
import numpy as np
import pytest

import lvdask as lv
from tests.insitu.waves import create_pulse, run_probe


def test_a_wave_shows_its_forecast_and_break_points():
    probe = run_probe(*create_pulse(), 0.4, thresholds=[0.01, 0.05], end_time=1)
    figure = lv.plot.forecast(probe)
    traces, peaks = figure
    points = peaks.Scatter.Break_point
    assert points.array().tolist() == [[36, 0.01], [23, 0.05]]
    assert max(curve.range(0)[1] for curve in traces.traverse(specs=hv.Curve)) > 0.43
    hv.render(figure, backend="bokeh")


def test_a_series_shows_its_events_and_change_of_stage():
    t = np.linspace(0, 50, 201)
    (panel,) = lv.plot.forecast(run_probe(t, -abs(t - 20)))
    assert [dots.array().tolist() for dots in panel.traverse(specs=hv.Scatter)] == [
        [[20, 0]],
        [],
        [],
    ]
    assert panel.traverse(specs=hv.VLine)[0].x == pytest.approx(20, abs=0.05)


@pytest.mark.parametrize("fraction", [0, 1])
def test_probe_without_finite_observations_renders(fraction, tmp_path):
    probe = run_probe(np.arange(50.0), np.full((50, 9), np.nan), fraction)
    lv.plot.save_png(lv.plot.forecast(probe, 0.1), tmp_path / "empty.png")
    with pytest.raises(lv.InputError, match="variable"):
        lv.plot.forecast(probe, variable="u")
