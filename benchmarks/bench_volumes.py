"""Voxel2Vec compared with NumPy: speed and memory."""

import functools
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr

import lvdask as lv
from benchmarks.harness import (
    Peer,
    compare_with_peer,
    get_data_path,
    measure_median_time,
    measure_peak_memory,
    report_result,
    start_two_workers,
    time_call,
)
from lvdask.volumes.tables import compute_window_offsets

DIMS = ("z", "y", "x")
HALF_WINDOW = compute_window_offsets((1, 1, 1))[13:]


def create_gyroid(side, noise=0.02, phase=0.0):
    line = np.linspace(phase, phase + 4 * np.pi, side, dtype=np.float32)
    z, y, x = line[:, None, None], line[:, None], line
    values = np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x)
    if noise:
        values += noise * np.random.default_rng(0).standard_normal(values.shape, np.float32)
    return xr.DataArray(values, dims=DIMS, name="field")


def quantise_values(values, bins=256):
    low, high = float(values.min()), float(values.max())
    return ((values - np.float32(low)) * ((bins - 0.01) / (high - low))).astype(np.uint8)


def count_pairs(symbols, symbol_count=256):
    """Count the symbol pairs of 13 offsets, with the narrowest dtype that holds the keys."""
    rows = symbols.astype(np.uint16 if symbol_count <= 256 else np.uint32) * symbol_count
    table = np.zeros(symbol_count * symbol_count, np.int64)
    for offset in HALF_WINDOW:
        centre_slices, neighbour_slices = (
            tuple(
                slice(max(-k, 0), size - max(k, 0))
                for k, size in zip(step, rows.shape, strict=True)
            )
            for step in (offset, -offset)
        )
        table += np.bincount(
            (rows[centre_slices] + symbols[neighbour_slices]).ravel(),
            minlength=symbol_count * symbol_count,
        )
    return table


def create_bincount_peer(function):
    return Peer("NumPy bincount", function, "only counts pairs of binned values", is_serial=True)


def compare_fit(name, volume, target=None, repeats=3):
    # The peer gets the model's bins: with even bins, skewed values would slow bincount down.
    edges = lv.Voxel2Vec().fit(volume).edges_["field"]
    symbols = np.empty(volume.shape, np.min_scalar_type(len(edges) - 2))
    for plane, values in zip(symbols, volume.values, strict=True):
        plane[:] = np.searchsorted(edges[1:-1], values, "right")
    peer = create_bincount_peer(lambda: count_pairs(symbols, len(edges) - 1))
    compare_with_peer(name, lambda: lv.Voxel2Vec().fit(volume), peer, target, repeats)


def bench_fit_512():
    compare_fit("fit 512^3 float32", create_gyroid(512), target=3, repeats=2)
    compare_fit("fit 512^3, graded bins", np.exp(6 * create_gyroid(512)), target=3, repeats=2)


def bench_fit_sizes():
    compare_fit("fit 64^3 float32", create_gyroid(64))
    compare_fit("fit 256^3 float32", create_gyroid(256))
    compare_fit("fit 256^3 int16", (create_gyroid(256) * 2000).astype(np.int16))
    compare_fit("fit 256^3 white noise", create_gyroid(256, noise=100))
    compare_fit("fit 256^3, 90% background", create_gyroid(256).clip(1.15))
    compare_fit("fit 256^3, graded bins", np.exp(6 * create_gyroid(256)))
    masked = create_gyroid(256).where(create_gyroid(256, phase=1) < 0.6)
    report_result(
        "fit 256^3, 30% NaN", f"{measure_median_time(lambda: lv.Voxel2Vec().fit(masked)):.3g} s"
    )


def create_variables(side, variable_count):
    return xr.Dataset({f"v{k}": create_gyroid(side, phase=k) for k in range(variable_count)})


def bench_fit_variables():
    ds = create_variables(256, 3)
    bins = len(lv.Voxel2Vec().fit(ds).edges_["v0"]) - 1
    codes = sum(
        quantise_values(v.values, bins) * np.uint32(bins**k) for k, v in enumerate(ds.values())
    )
    unique_codes, symbols = np.unique(codes, return_inverse=True)
    symbols = symbols.astype(np.uint16)
    name = f"fit 256^3, 3 variables, {len(unique_codes)} symbols"
    compare_with_peer(
        name,
        lambda: lv.Voxel2Vec().fit(ds),
        create_bincount_peer(lambda: count_pairs(symbols, len(unique_codes))),
    )


def bench_fit_many_symbols():
    ds, model = create_variables(128, 4), lv.Voxel2Vec(bins=48)
    lv.Voxel2Vec(bins=48, steps=1).fit(ds.isel(z=slice(4)))
    fit_time = time_call(lambda: model.fit(ds))
    classify_time = time_call(lambda: model.classify(ds))
    report_result(
        f"128^3, 4 variables, {len(model.vectors_):,} symbols",
        f"fit {fit_time:.3g} s; classify {classify_time:.3g} s",
    )


def bench_inference():
    volume = create_gyroid(256)
    model = lv.Voxel2Vec().fit(volume)
    edges, part = model.edges_["field"], volume[:32]
    table = np.arange(len(edges) + 1, dtype=np.int32) % 7

    def classify_with_numpy():
        labels = table[np.searchsorted(edges, volume.values)]
        return labels, np.bincount(labels.ravel())

    compare_with_peer(
        "classify 256^3, labels computed",
        lambda: model.classify(volume).compute(),
        Peer(
            "NumPy",
            classify_with_numpy,
            "only bins and looks up labels, without clustering",
            is_serial=True,
        ),
    )
    z = model.transform(volume[:64])
    report_result(
        "transform 64 x 256^2 to 100 floats",
        f"{measure_median_time(lambda: z.data[..., 0].sum().compute()):.3g} s",
    )
    scores = np.random.default_rng(0).random((256, 256), np.float32)
    symbols = quantise_values(volume.values[:10])

    def predict_with_numpy():
        for z, y in itertools.product(range(1, 9), range(1, 255)):
            sum(
                scores[symbols[z + a, y + b, 1 + c : 255 + c]]
                for a, b, c in compute_window_offsets((1, 1, 1))
            ).argmax(axis=1)

    compare_with_peer(
        "predict 8 x 256^2",
        lambda: model.predict(part[:8]).compute(),
        Peer(
            "NumPy", predict_with_numpy, "binned input, without the volume's border", is_serial=True
        ),
    )
    report_result(
        "predict 256^3", f"{measure_median_time(lambda: model.predict(volume).compute(), 1):.3g} s"
    )


def bench_project():
    z = np.random.default_rng(0).normal(size=(10**6, 16)).astype(np.float32)
    lv.project(z[:100])
    for method in ("pca", "tsne"):
        elapsed = time_call(functools.partial(lv.project, z, method))
        report_result(f"project 5,000 of 1M rows, {method}", f"{elapsed:.3g} s")


def bench_association():
    speed = lv.open_volume(get_data_path("volumes/isabel_speed.nc"))["speed"].load()
    report_result(
        "association, Isabel's 12 steps",
        f"{measure_median_time(lambda: lv.association(speed)):.3g} s",
    )
    series = xr.concat([create_gyroid(192, noise=0.02 * k) for k in range(1, 13)], "time")
    symbols = quantise_values(series.values)
    compare_with_peer(
        "association, 12 steps of 192^3",
        lambda: lv.association(series),
        create_bincount_peer(lambda: [count_pairs(step) for step in symbols]),
        repeats=1,
    )
    long_series = xr.concat([create_gyroid(32, noise=0.005 * k) for k in range(100)], "time")
    report_result(
        "association, 100 steps of 32^3", f"{time_call(lambda: lv.association(long_series)):.3g} s"
    )


def bench_interfaces():
    volume = create_gyroid(512)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "gyroid.nc"
        volume.to_netcdf(path)

        def time_fit(source):
            return f"{measure_median_time(lambda: lv.Voxel2Vec().fit(source), 2):.3g} s"

        report_result("fit 512^3 in 64 chunks, threads", time_fit(volume.chunk(128)))
        report_result("fit 512^3 from netCDF, threads", time_fit(lv.open_volume(path)))
        with start_two_workers():
            report_result("fit 512^3 from netCDF, 2 workers", time_fit(lv.open_volume(path)))


def bench_command():
    with tempfile.TemporaryDirectory() as directory:
        for side in (64, 512):
            create_gyroid(side).to_netcdf(path := f"{directory}/{side}.nc")
            command = [
                Path(sys.executable).with_name("lvdask"),
                "volume",
                path,
                "-o",
                f"{path}.zarr",
            ]
            run = functools.partial(subprocess.run, command, check=True, capture_output=True)
            report_result(
                f"lvdask volume, {side}^3 from netCDF", f"{measure_median_time(run, 1):.3g} s"
            )


def bench_memory():
    with tempfile.TemporaryDirectory() as directory:
        for side in (512, 1280):
            line = da.linspace(0, 4 * np.pi, side, chunks=256, dtype=np.float32)
            z, y, x = da.sin(line)[:, None, None], da.cos(line)[:, None], da.sin(2 * line)
            volume = xr.DataArray(x * y + z, dims=DIMS, name="field")
            path = f"{directory}/{side}.zarr"
            volume.to_zarr(path, zarr_format=2, encoding={"field": {"compressors": None}})
            model, opened, elapsed = lv.Voxel2Vec(), lv.open_volume(path), []
            peak = measure_peak_memory(lambda: elapsed.append(time_call(lambda: model.fit(opened))))  # noqa: B023
            text = f"{elapsed[0]:.3g} s; {peak / 1e6:.0f} MB, {peak / 2**26:.1f} chunks"
            report_result(
                f"fit {volume.nbytes / 1e9:.1f} GB of Zarr", text, peak / 2**26, at_most=10
            )
