"""The simulations of the in-situ benchmarks, as (times, values of shape (time, location))."""

import contextlib
import functools
import tempfile

import numpy as np
import xarray as xr

from benchmarks.harness import SkipBenchmark, get_data_path


def load_lulesh(size):
    with xr.open_dataset(get_data_path(f"series/lulesh_sedov_s{size}.nc")) as ds:
        return ds["time"].values, ds["xd"].values


@contextlib.contextmanager
def open_pyro_sedov(cell_count, end_time, radius):
    """Yield pyro's Sedov problem, and a provider of the velocity along x from its centre."""
    try:
        from pyro import Pyro
    except ImportError as error:
        raise SkipBenchmark("pyro-hydro is not installed") from error
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
    ):  # pyro writes a file
        solver = Pyro("compressible")
        inputs = {
            "mesh.nx": cell_count,
            "mesh.ny": cell_count,
            "driver.tmax": end_time,
            "sedov.r_init": radius,
        }
        solver.initialize_problem("sedov", inputs_dict=inputs)
    data = solver.sim.cc_data
    centre = data.grid.ilo + cell_count // 2
    momentum, density = (np.asarray(data.get_var(name)) for name in ("x-momentum", "density"))
    yield solver, lambda at: momentum[centre + at, centre] / density[centre + at, centre]


@functools.cache
def simulate_pyro_blast(cell_count, end_time, radius):
    with open_pyro_sedov(cell_count, end_time, radius) as (solver, velocity):
        samples = []
        while not solver.sim.finished():
            solver.single_step()
            samples.append((solver.sim.cc_data.t, velocity(np.arange(cell_count // 2))))
    return tuple(map(np.array, zip(*samples, strict=True)))


def create_exponential_wave(
    length=8.0, width=1.5, distance_travelled=50.0, step_count=900, location_count=60
):
    t, x = np.linspace(0, 1, step_count), np.arange(location_count)
    return t, np.exp(-x / length - ((x - distance_travelled * t[:, None]) / width) ** 2 / 2)


def create_blast_wave(
    decay=1.0,
    deceleration=2.0,
    width=1.0,
    distance_travelled=50.0,
    step_count=900,
    location_count=60,
):
    """A front that slows as a power of distance, with a long tail, and growing time steps."""
    t, x = np.linspace(0.01, 1, step_count) ** 1.5, np.arange(location_count)
    front_offset = (x - distance_travelled * t[:, None] ** (1 / deceleration)) / width
    return t, (x + 1.0) ** -decay * np.where(
        front_offset > 0, np.exp(-(front_offset**2) / 2), 1 / (1 - front_offset / 6)
    )


def simulate_burgers(location_count=80, step_count=1500):
    """A pulse that steepens into a shock and spreads: viscous Burgers, by upwind differences."""
    x, rows = np.arange(location_count + 20), []
    u = 2.2 * np.exp(-(((x - 2) / 1.5) ** 2))
    for _ in range(step_count):
        flux = np.append(0, u * u / 2) - 0.05 * np.pad(np.diff(u), 1)
        u = u - 0.2 * np.diff(flux)
        rows.append(u[:location_count])
    return 0.2 * np.arange(1, step_count + 1), np.array(rows)


def simulate_membrane(location_count=90, step_count=700):
    """A struck, damped membrane: the 2-D wave equation, whose pulse oscillates and changes sign."""
    x = np.arange(location_count + 30)
    u = np.exp(-(x[:, None] ** 2 + x**2) / 8)
    v, rows = np.zeros_like(u), []
    for _ in range(step_count):
        p = np.pad(u, 1, mode="reflect")
        v += 0.1 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u - 0.08 * v)
        u = u + 0.1 * v
        rows.append(u[0, :location_count])
    return 0.1 * np.arange(1, step_count + 1), np.array(rows)


def simulate_flood(location_count=70, step_count=900):
    """A circular dam break with bed friction: shallow water, with Rusanov fluxes."""
    r = np.arange(location_count + 30) + 0.5
    state, rows = np.array([1 + 6.0 * (r < 3), 0 * r]), []
    for _ in range(step_count):
        h, q = padded = np.pad(state, ((0, 0), (1, 1)), mode="edge")
        q[0] *= -1
        flux, speed = np.array([q, q * q / h + h * h / 2]), np.abs(q / h) + np.sqrt(h)
        faces = flux[:, 1:] + flux[:, :-1] - np.maximum(speed[1:], speed[:-1]) * np.diff(padded)
        u = state[1] / state[0]
        state = state - 0.05 * (np.diff(faces) / 2 + state * u / r)
        state[1] -= 0.05 * 0.02 * u * np.abs(u)
        rows.append(u[:location_count])
    return 0.05 * np.arange(1, step_count + 1), np.array(rows)


def simulate_chain(location_count=80, step_count=1200):
    """A struck chain of beads with dissipative Hertzian contacts, which carries a solitary wave."""
    displacement, speed, rows = np.zeros(location_count + 20), np.eye(location_count + 20)[0], []
    for _ in range(step_count):
        overlap = np.maximum(-np.diff(displacement), 0)
        force = overlap**1.5 - 0.12 * np.diff(speed) * np.sqrt(overlap)
        speed = speed - 0.08 * np.diff(np.pad(force, 1))
        displacement = displacement + 0.08 * speed
        rows.append(speed[:location_count])
    return 0.08 * np.arange(1, step_count + 1), np.array(rows)


def create_noisy_wave(seed):
    """Return a name, times, locations, and the clean and noisy values of a random wave."""
    rng = np.random.default_rng(seed)
    options = {"width": rng.uniform(0.8, 2.5), "distance_travelled": rng.uniform(35, 56)}
    options["step_count"] = int(rng.integers(500, 1500))
    name = ("LULESH", "exponential", "blast", "damped blast")[seed % 4]
    if name == "LULESH":
        t, clean = load_lulesh(30)
    elif name == "exponential":
        t, clean = create_exponential_wave(rng.uniform(5, 16), **options)
    else:
        t, clean = create_blast_wave(rng.uniform(0.6, 1.6), rng.uniform(1.1, 2.6), **options)
        if name == "damped blast":
            clean = clean * np.exp(-np.arange(60) / rng.uniform(15, 60))
    relative, absolute = rng.uniform(0.005, 0.05), 10 ** rng.uniform(-5, -3) * clean.max()
    noise = rng.standard_normal((2, *clean.shape))
    noisy = clean * (1 + relative * noise[0]) + absolute * noise[1]
    return name, t, np.arange(clean.shape[1]), clean, noisy


def create_irregular_wave(seed):
    """Return a name, times, locations, and clean and noisy values, of an irregular wave."""
    rng = np.random.default_rng(seed)
    names = ("inner source", "far source", "stretched grid", "rough medium", "slope", "ringing")
    name, location_count = names[seed % 6], int(rng.integers(40, 200))
    t, x = (
        np.linspace(0, 1, int(rng.integers(400, 1200))),
        np.arange(location_count) / location_count,
    )
    x = np.expm1(2 * x) / np.expm1(2) if name == "stretched grid" else x
    source_distance = np.abs(
        x - rng.uniform(0.05, 0.3) * {"inner source": 1, "far source": -1}.get(name, 0)
    )
    amplitude = (source_distance + rng.uniform(0.02, 0.1)) ** -rng.uniform(0, 1.5)
    amplitude *= np.exp(-source_distance / rng.uniform(0.15, 1))
    if name == "rough medium":
        roughness = np.convolve(rng.standard_normal(location_count), np.hanning(9), "same")
        amplitude *= np.exp(0.08 * roughness / roughness.std())
    front = rng.uniform(0.6, 0.95) * source_distance.max() * t[:, None] ** rng.uniform(0.5, 1)
    front_offset = (source_distance - front) * location_count / rng.uniform(1.5, 3)
    clean = (
        amplitude * np.exp(-(front_offset**2) / 2) * np.cos(2 * front_offset * (name == "ringing"))
    )
    clean = -clean / np.abs(clean).max() + (name == "slope") * rng.uniform(-0.03, 0.03) * (1 - x)
    noise = rng.standard_normal((2, *clean.shape))
    return name, t, x, clean, clean * (1 + 0.01 * noise[0]) + 1e-5 * noise[1]


def create_change_point_curve(seed):
    """Return a name, uneven times, a curve with 0.5 to 2% noise, and its change point."""
    rng = np.random.default_rng(seed)
    t = np.cumsum(rng.uniform(0.3, 1.7, int(rng.integers(300, 3000))))
    t *= 60 / t[-1]
    change_time = rng.uniform(22, 40)
    time_since_change = np.maximum(t - change_time, 0)
    name, y = [
        ("plateau, then a fall", 2 - 0.03 * time_since_change),
        ("a rise that slows", 1e9 * (t - 0.85 * np.logaddexp(0, 2 * (t - change_time)) / 2)),
        ("a gradual step", np.tanh((t - change_time) / rng.uniform(0.5, 4)) + 0.003 * t),
        ("a relaxation", 1e50 * np.exp(-time_since_change / rng.uniform(4, 15))),
        ("a curved rise, then flat", (t - time_since_change) ** 2 + 5 * time_since_change),
    ][seed % 5]
    return (
        name,
        t,
        y + rng.uniform(0.005, 0.02) * np.ptp(y) * rng.standard_normal(len(t)),
        change_time,
    )
