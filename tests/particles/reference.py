"""Brute-force reference implementations of the particle kernels, and synthetic test data."""

import dask.array as da
import numpy as np
import xarray as xr
from hypothesis import strategies as st

import lvdask as lv

DIRECTIONS = np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]])


def make_particles(position, box=None, periodic=None, **variables):
    columns = {name: (("particle", "axis")[: np.ndim(v)], v) for name, v in variables.items()}
    axes = {axis: ("particle", position[:, k]) for k, axis in enumerate("xyz"[: position.shape[1]])}
    return lv.as_particles(xr.Dataset(columns, axes), box, periodic)


def make_clustered_particles(n, seed=0, side=(1.0, 1.0, 1.0), periodic=True):
    """Return particles with a scalar and a vector; half form a cluster across a box corner."""
    rng = np.random.default_rng(seed)
    position = rng.random((n, len(side)))
    position[::2] = rng.normal(0, 0.08, position[::2].shape) % 1
    heat = np.sin(6 * position[:, 0]) + 0.1 * rng.normal(size=n)
    return make_particles(
        position * side, (0, side), periodic, heat=heat, v=rng.normal(size=(n, 3))
    )


def get_positions(ds):
    return np.column_stack([ds[axis].values for axis in "xyz" if axis in ds.coords]).astype(float)


def compute_offsets(ds, centre):
    """Return the minimum-image offsets from `centre` to every particle, shaped (particles, 3)."""
    offsets = get_positions(ds) - centre
    side = np.subtract(ds.attrs["box_max"], ds.attrs["box_min"])
    for axis in np.flatnonzero(ds.attrs["periodic"]):
        offsets[:, axis] -= side[axis] * np.round(offsets[:, axis] / side[axis])
    return np.pad(offsets, ((0, 0), (0, 3 - offsets.shape[1])))


def compute_geoconv(offsets, features, radius):
    """Evaluate equations 1 to 3 with identity matrices; the shape is (features, directions)."""
    sums, total = np.zeros((features.shape[1], 6)), 0.0
    for offset, feature in zip(offsets, features, strict=True):
        distance = np.linalg.norm(offset)
        if distance < radius:
            weight = (radius - distance) ** 2
            total += weight
            for b, direction in enumerate(DIRECTIONS):
                if offset @ direction > 0:
                    sums[:, b] += weight * (offset @ direction / distance) ** 2 * feature
    return sums / total


def compute_patch_sums(offsets, values, radius):
    """The row of `lvdask.particles.encoders.geoconv.sums` for one patch."""
    is_neighbour = np.linalg.norm(offsets, axis=1) < radius
    offsets, values = offsets[is_neighbour], values[is_neighbour]
    if len(offsets) == 0:
        return np.full(25 + 8 * values.shape[1], np.nan)
    weights = (1 - np.linalg.norm(offsets, axis=1) / radius) ** 2
    shape = compute_geoconv(
        offsets, np.column_stack([np.ones(len(offsets)), offsets / radius]), radius
    )
    mean = weights @ values / weights.sum()
    std = np.sqrt(weights @ (values - mean) ** 2 / weights.sum() + 1e-4)
    attributes = np.column_stack([mean, std, compute_geoconv(offsets, values - mean, radius)])
    return np.r_[np.log(max(weights.sum(), 1)), shape.ravel(), attributes.ravel()]


@st.composite
def chunkings(draw, n):
    """Draw chunk sizes that sum to `n`, including empty chunks."""
    cuts = sorted(draw(st.lists(st.integers(0, n), max_size=6)))
    return tuple(np.diff([0, *cuts, n]).tolist())


def chunk_particles(ds, chunks):
    """Like `ds.chunk`, which would drop empty chunks."""
    out = ds.copy()
    for name, variable in out.variables.items():
        if "particle" in variable.dims:
            variable.data = da.from_array(ds[name].values, (chunks, *variable.shape[1:]))
    return out


def compute_best_f1(labels, truth):
    labels, truth = np.asarray(labels), np.asarray(truth, bool)
    return (2 * np.bincount(labels, truth) / (np.bincount(labels) + truth.sum())).max()
