"""Synthetic shapes of known kinds, as meshes or embedded in a volume."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, check_count

if TYPE_CHECKING:
    from lvdask.shapes import Shapes

__all__ = ["scattered_solids", "solids"]

_KINDS = ("ring", "star", "worm", "dumbbell", "tripod", "coil", "fork", "hook", "comb", "eight")
_HALF_EXTENT = 1.45


def solids(
    n: int = 10, kinds: Sequence[str] | None = None, size: int = 32, seed: int = 0
) -> "Shapes":
    """Return meshes of several kinds, each randomly stretched, bent, thickened and rotated.

    Parameters
    ----------
    n : int
        Shapes of each kind.
    kinds : sequence of str, optional
        Among ring, star, worm, dumbbell, tripod, coil, fork, hook, comb and eight; by default all.
    size : int
        Points along each side of the grid on which they are meshed, which changes nothing else.
    seed : int

    Returns
    -------
    Shapes
        Grouped by kind, with the kind as ``source``.

    Examples
    --------
    >>> list(lv.datasets.solids(2, kinds=["ring", "fork"]).table["source"])
    ['ring', 'ring', 'fork', 'fork']
    """
    from lvdask.shapes import Shapes
    from lvdask.surfaces import isosurface

    names = np.repeat(_check_kinds(kinds), check_count("n", n)).tolist()
    rng, size = np.random.default_rng(seed), check_count("size", size, 16)
    coordinates = np.linspace(-_HALF_EXTENT, _HALF_EXTENT, size)
    fields = (
        xr.DataArray(_compute_density(kind, coordinates, rng), dict.fromkeys("zyx", coordinates))
        for kind in names
    )
    return Shapes.from_meshes((isosurface(field, 0.5).compute() for field in fields), names)


def scattered_solids(
    side: int = 3, kinds: Sequence[str] | None = None, size: int = 32, seed: int = 0
) -> xr.DataArray:
    """Return a volume with ``side**3`` solids in it, one to each cube of length 1.

    Its values fall from 1, along the middle of each solid, through 0.5 at its surface, to 0.

    Parameters
    ----------
    side : int
    kinds, size, seed
        As for `solids`; `size` is that of one cube.

    Returns
    -------
    xarray.DataArray
        On (z, y, x). The attribute ``kinds`` names the solids, with x varying fastest.

    Examples
    --------
    >>> volume = lv.datasets.scattered_solids(2, kinds=["ring", "star"])
    >>> len(lv.extract_shapes(volume, levels=[0.5], min_points=100))
    8
    """
    rng, size = np.random.default_rng(seed), check_count("size", size, 16)
    names = rng.permutation(np.resize(_check_kinds(kinds), check_count("side", side) ** 3)).tolist()
    cubes = np.array(
        [
            _compute_density(kind, np.linspace(-_HALF_EXTENT, _HALF_EXTENT, size), rng)
            for kind in names
        ]
    )
    values = cubes.reshape((side,) * 3 + (size,) * 3).transpose(0, 3, 1, 4, 2, 5)
    coordinates = (np.arange(side * size) + 0.5) / size
    values = values.reshape((side * size,) * 3)
    return xr.DataArray(
        values, dict.fromkeys("zyx", coordinates), name="density", attrs={"kinds": names}
    )


def _check_kinds(kinds: Sequence[str] | None) -> list[str]:
    names = list(_KINDS) if kinds is None else [kinds] if isinstance(kinds, str) else list(kinds)
    if not names or not set(names) <= set(_KINDS):
        raise InputError(f"kinds must be among {', '.join(_KINDS)}, not {kinds!r}")
    return names


def _compute_density(kind: str, coordinates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a density that is 0.5 on a union of balls along a deformed skeleton."""
    from scipy.spatial.transform import Rotation

    points = _create_skeleton(kind)
    radii = np.full(len(points), 0.15 * rng.uniform(0.85, 1.2))
    if kind == "dumbbell":
        radii[[0, -1]] *= 2
    points = points * rng.uniform(0.85, 1.15, 3)
    points += 0.15 * np.sin(points @ rng.normal(0, 1.2, (3, 3)) + rng.uniform(0, 2 * np.pi, 3))
    points = Rotation.from_quat(rng.normal(size=4)).apply(points - points.mean(axis=0))
    points /= np.linalg.norm(points, axis=1).max()
    min_squares = np.full((len(coordinates),) * 3, np.inf, np.float32)
    squares = (((coordinates - points[..., None]) / radii[:, None, None]) ** 2).astype(np.float32)
    for x, y, z in squares:
        np.minimum(min_squares, z[:, None, None] + (y[:, None] + x), out=min_squares)
    return np.exp2(-min_squares.clip(max=30))


def _create_skeleton(kind: str) -> np.ndarray:
    t = np.linspace(0, 1, 24)[:, None]
    x, y, z = np.eye(3)

    def create_arc(turns: float) -> np.ndarray:
        angles = np.linspace(0, 2 * np.pi * turns, 72)[:, None]
        return x * np.cos(angles) + y * np.sin(angles)

    rod = x * (2 * t - 1)
    parts = {
        "ring": [create_arc(1)],
        "star": [axis * (2 * t - 1) for axis in (x, y, z)],
        "worm": [rod + 0.2 * y * np.sin(7 * t)],
        "dumbbell": [rod],
        "tripod": [t * (leg - 0.8 * z) for leg in create_arc(1)[::24]],
        "coil": [0.55 * create_arc(2) + z * np.linspace(-0.9, 0.9, 72)[:, None]],
        "fork": [-x * t, t * (x + 0.6 * y), t * (x - 0.6 * y)],
        "hook": [0.5 * create_arc(0.55), 0.5 * x - 1.2 * y * t],
        "comb": [rod, *(x * at + 0.8 * y * t for at in (-1, 0, 1))],
        "eight": [(create_arc(1) + x) / 2, (create_arc(1) - x) / 2],
    }
    return np.concatenate(parts[kind])
