"""Encoding particle patches: speed, memory, and the quality of the latent vectors."""

import subprocess
import sys
import tempfile

import numpy as np
from scipy.spatial import KDTree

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
from benchmarks.particle_data import (
    compute_best_f1,
    create_particles,
    get_positions,
    label_with_scipy,
    load_abacus,
    sample_salt_particles,
    sample_uniform_particles,
)


def compare_encoding(name, ds, radius, target=None, repeats=3):
    # The time to encode does not depend on how well the model is trained.
    model = lv.PatchAutoencoder(radius=radius, max_steps=10).fit(ds)
    position, side = get_positions(ds)
    compare_with_peer(
        name,
        lambda: model.transform(ds).compute(),
        Peer(
            "SciPy query_pairs",
            lambda: KDTree(position, boxsize=side).query_pairs(radius, output_type="ndarray"),
            "only lists the pairs, and encodes nothing",
            is_serial=True,
        ),
        target,
        repeats,
    )


def bench_encode_2m():
    compare_encoding("2M uniform, 1 attribute", *sample_uniform_particles(2_000_000), target=2)


def bench_encode_others():
    ds, radius = sample_uniform_particles(2_000_000)
    compare_encoding("2M in 16 file-order chunks", ds.chunk(particle=125_000), radius, repeats=1)
    compare_encoding("2M, 7 attributes", *sample_uniform_particles(2_000_000, 7), repeats=1)
    compare_encoding("20k uniform", *sample_uniform_particles(20_000), repeats=9)
    compare_encoding("Abacus, clustered, periodic, 3 attributes", load_abacus(), 0.32)


def bench_encode_memory():
    ds, radius = sample_uniform_particles(2_000_000)
    model = lv.PatchAutoencoder(radius=radius, max_steps=10).fit(ds)
    size = ds.nbytes + model.transform(ds).compute().nbytes
    ratio = measure_peak_memory(lambda: model.transform(ds).compute()) / size
    report_result("2M: peak over input + output", f"{ratio:.1f}x", ratio, at_most=4)


def bench_encode_on_a_cluster():
    ds, radius = sample_uniform_particles(2_000_000)
    model = lv.PatchAutoencoder(radius=radius, max_steps=10).fit(ds)
    with tempfile.TemporaryDirectory() as directory:
        ds.to_netcdf(f"{directory}/uniform.nc")

        def encode_file():
            model.transform(lv.open_particles(f"{directory}/uniform.nc")).data.sum().compute()

        report_result("2M from netCDF, threads", f"{measure_median_time(encode_file):.3g} s")
        with start_two_workers():
            report_result(
                "2M from netCDF, 2 worker processes", f"{measure_median_time(encode_file):.3g} s"
            )


def report_split_score(name, ds, truth, target=None, **options):
    """Report the F1 of a 2-means split of the latent vectors, and of the log density alone."""
    model = lv.PatchAutoencoder(**options).fit(ds)
    labels = lv.KMeans(2).fit_predict(model.transform(ds).values)
    score = compute_best_f1(labels, truth)
    position, side = get_positions(ds)
    counts = KDTree(position, boxsize=side).query_ball_point(
        position, model.radius_, return_length=True
    )
    density = compute_best_f1(lv.KMeans(2).fit_predict(np.log(counts)[:, None]), truth)
    cells = {
        "Radius": f"{model.radius_:.4g}",
        "F1": f"{score:.3f}",
        "F1 of density alone": f"{density:.3f}",
    }
    report_result(name, cells, score, at_least=target)
    return labels


def bench_halos():
    ds = load_abacus()
    report_split_score("Abacus, given radius", ds, ds["in_group"], 0.93, radius=0.32)
    report_split_score("Abacus, automatic radius", ds, ds["in_group"], 0.85)

    # The Gadget file has no catalogue, so its halos are friends-of-friends groups of 20 or more.
    ds = lv.open_particles(get_data_path("particles/gadget_snapshot_004.hdf5")).load()
    position, side = get_positions(ds)
    spacing = side[0] / len(position) ** (1 / 3)
    groups = label_with_scipy(position, side, 0.2 * spacing)
    sizes = np.bincount(groups)
    # 0.64 mean spacings is the given radius of the Abacus case.
    for name, radius in (("given", 0.64 * spacing), ("automatic", "auto")):
        options = {"attributes": ["Velocities"], "radius": radius}
        labels = report_split_score(f"Gadget, {name} radius", ds, sizes[groups] >= 20, **options)
        dense = labels == labels[groups == sizes.argmax()].mean().round()
        is_recovered = (np.bincount(groups, dense) > sizes / 2)[sizes >= 20]
        report_result(
            f"Gadget, {name} radius: halos mostly in the dense cluster",
            f"{is_recovered.sum()} of {len(is_recovered)}",
        )


def bench_cold_stream():
    rng = np.random.default_rng(1)
    position = rng.random((200_000, 3))
    cold = np.hypot(position[:, 1] - 0.5, position[:, 2] - 0.5) < 0.2
    velocity = rng.normal(size=position.shape) * np.where(cold, 0.1, 1)[:, None]
    ds = create_particles(position, (0, 1), True, velocity=velocity)
    report_split_score("cold stream at rest, equal density", ds, cold, 0.9)


def bench_salt_reconstruction():
    radius, ds = 0.05 * 63, sample_salt_particles(25)
    model = lv.PatchAutoencoder(radius=radius).fit(
        [sample_salt_particles(step) for step in (20, 30, 35, 40)]
    )
    position, values = get_positions(ds)[0], ds["concentration"].values
    linear, mean = [], []
    for patch in KDTree(position).query_ball_point(position[:8192], radius):
        design = np.column_stack([position[patch], np.ones(len(patch))])
        linear.append(values[patch] - design @ np.linalg.lstsq(design, values[patch])[0])
        mean.append(values[patch] - values[patch].mean())
    linear, mean = (20 * np.log10(np.ptp(values) / np.concatenate(e).std()) for e in (linear, mean))
    psnr = model.psnr(ds).item()
    text = f"{psnr:.1f} dB; linear fit {linear:.1f}; patch mean {mean:.1f}"
    report_result("PSNR of step 25, not trained on", text, psnr, at_least=round(linear, 1))


def bench_command():
    def create_runner(*arguments):
        command_line = [sys.executable, "-m", "lvdask", *map(str, arguments)]
        return lambda: subprocess.run(command_line, check=True, capture_output=True)

    elapsed = measure_median_time(create_runner("--help"), 5)
    report_result("lvdask --help", f"{elapsed:.2f} s", elapsed, at_most=0.5)
    with tempfile.TemporaryDirectory() as directory:
        file = get_data_path("particles/abacus_mini.nc")
        elapsed = time_call(create_runner("particles", file, "-o", f"{directory}/halos.zarr"))
        report_result("lvdask particles, Abacus", f"{elapsed:.1f} s", elapsed, at_most=60)
        report_result(
            "lvdask demo",
            f"{time_call(create_runner('demo', '-o', f'{directory}/demo.zarr')):.1f} s",
        )
