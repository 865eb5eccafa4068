"""Synthetic waves, a reference break point, and a loop that drives a probe."""

import numpy as np
import xarray as xr

import lvdask as lv

THRESHOLDS = np.array([0.1, 0.2, 0.5, 0.75, 1, 2, 5, 10, 20]) / 100


def create_pulse(steps=600, count=60, length=8.0, power=0.0, travel=50.0):
    t, x = np.linspace(0, 1, steps), np.arange(count)
    height = np.exp(-x / length) * (x + 1.0) ** -power
    return t, height * np.exp(-((x - travel * t[:, None]) ** 2) / 4)


def to_data_array(t, values):
    return xr.DataArray(values, {"time": t, "location": np.arange(values.shape[1])}, name="u")


def compute_true_radii(values, thresholds=THRESHOLDS):
    peaks = np.abs(values).max(axis=0)
    return np.array([np.flatnonzero(peaks >= level * peaks.max())[-1] for level in thresholds])


def run_probe(t, values, fraction=1.0, stop=False, locations=None, **options):
    rows = iter(values)
    if values.ndim == 1:
        probe = lv.insitu.Probe(lambda: next(rows), **options)
    else:
        locations = range(values.shape[1]) if locations is None else locations
        probe = lv.insitu.Probe(lambda at: next(rows), locations, **options)
    for sample_time in t[: round(fraction * len(t))]:
        with probe.step(time=sample_time):
            pass
        if stop and probe.converged:
            break
    return probe
