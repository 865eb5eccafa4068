"""Synthetic particle data."""

import numpy as np
import xarray as xr

from lvdask.core.errors import check_count


def halos(n: int = 100_000, seed: int = 0) -> xr.Dataset:
    """Return a synthetic cosmic web: hot, dense halos and filaments in a sparse background.

    Parameters
    ----------
    n : int
        The number of particles, in a periodic box of side 100.
    seed : int

    Returns
    -------
    xarray.Dataset
        With the vector ``velocity``, and ``in_halo``, which marks the particles of halos.

    Examples
    --------
    >>> float(lv.datasets.halos(1000)["in_halo"].mean())
    0.3
    """
    rng, side = np.random.default_rng(seed), 100.0
    halo_count, filament_count = check_count("n", n) * 3 // 10, n // 4
    centres, masses = rng.random((40, 3)) * side, rng.uniform(0.1, 1, 40) ** 2

    host = rng.choice(len(centres), halo_count, p=masses / masses.sum())
    size = np.cbrt(masses[host])[:, None]
    in_halos = centres[host] + 1.3 * size * rng.normal(size=(halo_count, 3))

    # Connect each halo to its two nearest neighbours.
    offsets = (centres - centres[:, None] + side / 2) % side - side / 2
    neighbours = np.linalg.norm(offsets, axis=2).argsort(axis=1)[:, 1:3]
    start = rng.integers(len(centres), size=filament_count)
    directions = offsets[start, neighbours[start, rng.integers(2, size=filament_count)]]
    in_filaments = centres[start] + directions * rng.random((filament_count, 1))
    in_filaments += 1.4 * rng.normal(size=(filament_count, 3))

    background = rng.random((n - halo_count - filament_count, 3)) * side
    position = np.concatenate([in_halos, in_filaments, background]) % side
    dispersion = np.concatenate(
        [400 * size[:, 0], np.full(filament_count, 80), np.full(len(background), 20)]
    )
    velocity = 60 * np.sin(2 * np.pi / side * np.roll(position, 1, axis=1))
    velocity += dispersion[:, None] * rng.normal(size=(n, 3))

    order = rng.permutation(n)
    axes = {
        name: ("particle", position[order, k].astype("f4"), {"units": "Mpc"})
        for k, name in enumerate("xyz")
    }
    return xr.Dataset(
        {
            "velocity": (("particle", "axis"), velocity[order].astype("f4"), {"units": "km/s"}),
            "in_halo": ("particle", (order < halo_count).astype("i1")),
        },
        {**axes, "id": ("particle", order), "axis": list("xyz")},
        {"box_min": np.zeros(3), "box_max": np.full(3, side), "periodic": np.ones(3, "i4")},
    )
