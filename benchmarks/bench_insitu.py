"""In-situ probes: the error of early forecasts, their calibration, and the cost to a simulation."""

import collections
import statistics
import time

import numpy as np
import xarray as xr

import lvdask as lv
from benchmarks import insitu_data as runs
from benchmarks.harness import Peer, compare_with_peer, get_data_path, report_result, time_call

THRESHOLDS = np.array([0.1, 0.2, 0.5, 0.75, 1, 2, 5, 10, 20]) / 100


def compute_true_radii(values):
    peaks = np.abs(values).max(axis=0)
    return np.array([np.flatnonzero(peaks >= level * peaks.max())[-1] for level in THRESHOLDS])


def run_probe(t, values, fraction=1.0, stop=False, x=None, **options):
    rows, x = iter(values), range(values.shape[1]) if x is None else x
    probe = lv.insitu.Probe(lambda at: next(rows), x, **options)
    for current_time in t[: round(fraction * len(t))].tolist():
        with probe.step(time=current_time):
            pass
        if probe.converged and stop:
            break
    return probe


def report_errors(name, radius, values, mean_limit=None, worst_limit=None):
    error = np.abs(radius - compute_true_radii(values))
    report_result(f"{name}: mean error", f"{error.mean():.2f}", error.mean(), at_most=mean_limit)
    report_result("  worst", f"{error.max():.0f}", error.max(), at_most=worst_limit)


def bench_break_points():
    cases = {
        "LULESH 30": lambda: runs.load_lulesh(30),
        "LULESH 20": lambda: runs.load_lulesh(20),
        "pyro 64^2": lambda: runs.simulate_pyro_blast(64, 0.1, 0.01),
        "pyro 96^2": lambda: runs.simulate_pyro_blast(96, 0.15, 0.02),
        "exponential": runs.create_exponential_wave,
        "Burgers": runs.simulate_burgers,
        "membrane": runs.simulate_membrane,
        "flood": runs.simulate_flood,
        "chain": runs.simulate_chain,
    }
    for name, simulate in cases.items():
        t, values = simulate()
        for fraction, limits in ((0.4, (1, 3)), (0.2, (1.5, None))):
            result = run_probe(t, values, fraction).break_point(THRESHOLDS, end_time=t[-1])
            report_errors(f"{name} from {fraction:.0%}", result["radius"].values, values, *limits)
        probe = run_probe(t, values, stop=True, thresholds=THRESHOLDS, end_time=t[-1], batch=8)
        worst = np.abs(probe.break_point()["radius"].values - compute_true_radii(values)).max()
        text = f"at {probe.iteration / len(t):.0%}, worst error {worst:.0f}"
        report_result("  converged, in batches of 8", text if probe.converged else "never")


def bench_paper_model():
    t, values = runs.load_lulesh(30)
    for name, terms in (
        ("order 3, lag 50", {"order": 3, "lag": 50}),
        ("automatic order and lag", {}),
    ):
        probe = run_probe(t, values, 0.4, **terms)
        for suffix, end in (("", None), (", truncated at the front", t[-1])):
            result = probe.break_point(THRESHOLDS, end_time=end, model="autoregressive")
            report_errors(name + suffix, result["radius"].values, values)


def bench_forecasts():
    t, values = runs.load_lulesh(30)
    probe = run_probe(t, values, 0.4)
    for steps in (10, 50, 200):
        truth = values[probe.iteration :][:steps]
        error, persistence_error = (
            np.linalg.norm(forecast - truth) / np.linalg.norm(truth)
            for forecast in (probe.forecast(steps)["value"].values, values[probe.iteration - 1])
        )
        report_result(
            f"LULESH, {steps} iterations ahead",
            {"Error": f"{error:.1%}", "Error of the last sample": f"{persistence_error:.1%}"},
        )


def bench_calibration():
    report_calibration(runs.create_noisy_wave)


def bench_irregular_calibration():
    report_calibration(runs.create_irregular_wave)


def report_calibration(simulate, seeds=range(100)):
    intervals, stops = collections.defaultdict(list), collections.defaultdict(list)
    for seed in seeds:
        name, t, x, clean, noisy = simulate(seed)
        truth, tolerance = x[compute_true_radii(clean)], 0.1 * np.ptp(x)
        for fraction in (0.2, 0.4):
            result = run_probe(t, noisy, fraction, x=x).break_point(THRESHOLDS, end_time=t[-1])
            low, radius, high = (result[key].values for key in ("low", "radius", "high"))
            rows = np.array([(low <= truth) & (truth <= high), high - low, np.abs(radius - truth)])
            # A radius that was already observed does not test the interval.
            rows = rows[
                :, (result["observed"].values != radius) | (low != high) | (radius != truth)
            ]
            for key in (f"from {fraction:.0%}", f"from {fraction:.0%}, {name}"):
                intervals[key].append(rows)
        for key, options in (
            ("with", {"thresholds": THRESHOLDS, "end_time": t[-1]}),
            ("without", {}),
        ):
            probe = run_probe(t, noisy, stop=True, x=x, **options)
            radius = probe.break_point(THRESHOLDS, end_time=t[-1])["radius"].values
            if probe.converged:
                stops[key].append(
                    (not np.abs(radius - truth).max() <= tolerance, probe.iteration / len(t))
                )
    for key, rows in sorted(intervals.items()):
        is_covered, width, error = np.hstack(rows)
        has_estimate = np.isfinite(error)
        cells = {
            "Coverage": f"{is_covered[has_estimate].mean():.1%} of {has_estimate.sum()}",
            "Mean width": f"{width[has_estimate].mean():.3g}",
            "Mean error": f"{error[has_estimate].mean():.2g}",
            "No estimate": (~has_estimate).sum(),
        }
        report_result(f"interval {key}", cells)
    for key, rows in stops.items():
        wrong, fractions = np.array(rows).T
        cells = {
            "Converged": f"{len(rows)} of {len(seeds)}",
            "Wrong": f"{wrong.sum():.0f}",
            "Median fraction of the run": f"{np.median(fractions):.0%}",
        }
        report_result(f"converged, {key} thresholds and end_time", cells)


def bench_delay_times(seeds=range(100)):
    results = collections.defaultdict(list)
    for seed in seeds:
        name, t, y, change_time = runs.create_change_point_curve(seed)
        row = run_probe(t, y[:, None]).delay_time().isel(location=0)
        stopped = run_probe(t, y[:, None], stop=True)
        early = stopped.delay_time()["delay"].item() if stopped.converged else np.nan
        errors = [abs(delay / change_time - 1) * 100 for delay in (row["delay"].item(), early)]
        for key in (name, "all"):
            results[key].append(
                [*errors, row["low"] <= change_time <= row["high"], stopped.iteration / len(t)]
            )
    for name, rows in sorted(results.items()):
        error, early, is_covered, fraction = np.array(rows).T
        text = f"mean {error.mean():.2f}%, worst {error.max():.2f}%; {np.sum(error <= 1)} within 1%"
        report_result(name, f"{text}; coverage {is_covered.mean():.0%}", error.max(), at_most=1)
        text = f"in {np.isfinite(early).sum()}, at {np.median(fraction):.0%}; error over 1% in"
        report_result("  converged", f"{text} {np.sum(early > 1)}")
    false_positive_count = 0
    for seed in seeds:
        rng, t = np.random.default_rng(seed), np.linspace(0, 1, 600)
        y = [0 * t, t, t * t, np.exp(3 * t), np.sin(20 * t)][seed % 5]
        y = y + 0.02 * max(np.ptp(y), 1) * rng.standard_normal(len(t))
        false_positive_count += np.isfinite(run_probe(t, y[:, None]).delay_time()["delay"].item())
    report_result(
        "curves without a change point",
        f"a change reported in {false_positive_count} of {len(seeds)}",
    )


def bench_wdmerger():
    table = np.loadtxt(get_data_path("series/castro_wdmerger_freefall_diag.out"))
    for name, column in (("kinetic", 5), ("internal", 7)):
        events = run_probe(table[:, 0], table[:, [column]]).events().query("kind == 'maximum'")
        result, truth = (
            events["time"][events["value"].idxmax()],
            table[table[:, column].argmax(), 0],
        )
        report_result(
            f"peak of {name} energy", f"at {result:.2f}; the file's maximum at {truth:.2f}"
        )


def flush_probe(probe):
    """Process the probe's deferred rows, so that its measured cost includes them."""
    for analysis in probe._get_analyses().values():
        analysis.flush_pending()


def measure_iteration_cost(t, values, **options):
    """Return the mean microseconds per iteration, with `converged` read, minus the provider's."""
    times = t.tolist()

    def run_provider_only():
        rows = iter(values)
        provider = lambda at: next(rows)  # noqa: E731
        for _ in times:
            provider(None)

    def run_with_probe():
        flush_probe(run_probe(t, values, **options))

    return statistics.median(
        (time_call(run_with_probe) - time_call(run_provider_only)) / len(t) * 1e6 for _ in range(9)
    )


def bench_cost():
    t, values = runs.load_lulesh(30)
    known_options = {"thresholds": THRESHOLDS, "end_time": t[-1]}
    for name, run, options, limit in (
        ("LULESH, whole", (t, values), {}, 15),
        ("  with thresholds and end_time", (t, values), known_options, 15),
        ("LULESH, first 40%", (t[:373], values[:373]), {}, 15),
        ("  with thresholds and end_time", (t[:373], values[:373]), known_options, 15),
        ("pyro 64^2, 109 iterations", runs.simulate_pyro_blast(64, 0.1, 0.01), {}, 15),
        ("60 locations, 900 iterations", runs.create_exponential_wave(), {}, 15),
        (
            "60 locations, 20,000 iterations",
            runs.create_exponential_wave(step_count=20_000),
            {},
            15,
        ),
        (
            "1,000 locations, 2,000 iterations",
            runs.create_exponential_wave(130, 9, 900, 2000, 1000),
            {},
            None,
        ),
        (
            "one series with a change point",
            (lambda c: (c[1], c[2][:, None]))(runs.create_change_point_curve(0)),
            {},
            15,
        ),
    ):
        cost = measure_iteration_cost(*run, **options)
        report_result(name, f"{cost:.1f} µs per iteration", cost, at_most=limit)


def bench_cost_inside_pyro():
    """The solver evicts the probe's data from the CPU caches before each call."""
    runs.simulate_pyro_blast(64, 0.1, 0.01)  # to compile the solver
    with runs.open_pyro_sedov(64, 0.1, 0.01) as (solver, velocity):
        provider_times = []

        def provide_values(at):
            before = time.perf_counter()
            values = velocity(at)
            provider_times.append(time.perf_counter() - before)
            return values

        probe_class, start = lv.insitu.Probe, time.perf_counter()  # the import is not counted
        probe = probe_class(provide_values, range(32))
        step_times = [time.perf_counter() - start]
        while not solver.sim.finished():
            solver.single_step()
            current_time, before = solver.sim.cc_data.t, time.perf_counter()
            with probe.step(time=current_time):
                pass
            step_times.append(time.perf_counter() - before)
        before = time.perf_counter()
        flush_probe(probe)
        step_times.append(time.perf_counter() - before)
        total = time.perf_counter() - start
    probe_time, iteration_count = sum(step_times) - sum(provider_times), probe.iteration
    text = f"{probe_time / iteration_count * 1e6:.0f} µs of "
    text += f"{total / iteration_count * 1e3:.1f} ms per step: {probe_time / total:.2%}"
    report_result("the probe", text, 100 * probe_time / total, at_most=0.1)
    report_result(
        "  in the median step",
        f"{np.median(np.subtract(step_times[1:-1], provider_times)) * 1e6:.0f} µs",
    )
    report_result("the provider", f"{np.mean(provider_times) * 1e6:.0f} µs")


def bench_stored_events():
    from scipy.signal import find_peaks, savgol_filter

    rng, t = np.random.default_rng(0), np.linspace(0, 20 * np.pi, 4000)
    curves = np.sin(t) + rng.choice([0.01, 0.1, 0.5], (60, 1)) * rng.standard_normal((60, len(t)))
    data = xr.DataArray(curves, {"time": t}, ["member", "time"])

    def count_maxima_with_scipy():
        return [len(find_peaks(savgol_filter(y, 51, 3), prominence=0.1)[0]) for y in curves]

    maximum_counts = (lv.insitu.events(data)["kind"] == "maximum").sum("event").values
    peer_count = count_maxima_with_scipy().count(10)
    text = f"in {np.sum(maximum_counts == 10)} of 60; SciPy at one setting {peer_count}"
    report_result("exactly the ten maxima", text)
    compare_with_peer(
        "60 curves of 4,000",
        lambda: lv.insitu.events(data),
        Peer(
            "SciPy savgol_filter and find_peaks",
            count_maxima_with_scipy,
            "maxima only, without minima or inflections",
            is_serial=True,
        ),
    )
