"""Particle sets that several benchmarks use."""

import numpy as np
import xarray as xr
from scipy.ndimage import map_coordinates
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

import lvdask as lv
from benchmarks.harness import get_data_path


def create_particles(position, box=None, periodic=None, **variables):
    columns = {name: (("particle", "axis")[: v.ndim], v) for name, v in variables.items()}
    axes = {
        axis: ("particle", column.copy()) for axis, column in zip("xyz", position.T, strict=True)
    }
    return lv.as_particles(xr.Dataset(columns, axes), box, periodic)


def get_positions(ds):
    """Return float64 positions from the box minimum, and the periodic box size or None."""
    position = np.column_stack([ds[axis] for axis in "xyz"]) - ds.attrs["box_min"]
    side = ds.attrs["box_max"] - ds.attrs["box_min"]
    return (position % side, side) if all(ds.attrs["periodic"]) else (position, None)


def sample_uniform_particles(particle_count, attributes=1, neighbours=100):
    """Return uniform particles in the unit cube, and the radius that contains `neighbours`."""
    rng = np.random.default_rng(0)
    position = rng.random((particle_count, 3), np.float32)
    values = {
        f"a{k}": np.sin((9 + k) * position[:, k % 3])
        + 0.1 * rng.standard_normal(particle_count, np.float32)
        for k in range(attributes)
    }
    return create_particles(position, (0, 1), **values), (
        neighbours / (particle_count * 4 / 3 * np.pi)
    ) ** (1 / 3)


def load_abacus():
    return lv.open_particles(get_data_path("particles/abacus_mini.nc")).load()


def sample_salt_particles(step, particle_count=190_000):
    """Return particles at random positions in the salt run, seeded by `step`."""
    with xr.open_dataset(get_data_path("volumes/salt_fingers.nc")) as volume:
        field = volume["concentration"].sel(time=step).values
    position = np.random.default_rng(step).random((particle_count, 3)) * 63
    values = map_coordinates(field, position[:, ::-1].T, order=1)
    return create_particles(position, (0, 63), concentration=values)


def label_with_scipy(position, side, eps):
    """Return each particle's friends-of-friends label, computed with SciPy."""
    pairs = KDTree(position, boxsize=side).query_pairs(eps, output_type="ndarray")
    links = coo_array((np.ones(len(pairs), bool), pairs.T), (len(position),) * 2)
    return connected_components(links, directed=False)[1]


def compute_best_f1(labels, truth):
    """Return the F1 score of the cluster that matches `truth` best."""
    labels, truth = np.asarray(labels), np.asarray(truth, bool)
    true_positives, sizes = np.bincount(labels, truth), np.bincount(labels)
    return (2 * true_positives / (sizes + truth.sum())).max()
