"""HDF5 dumps of the SPH code Phantom."""

import functools
from collections.abc import Callable

import h5py
import numpy as np
import xarray as xr

from lvdask.datamodel.particles import DIM
from lvdask.io.arrays.hdf5 import open_hdf5_array, open_hdf5_file
from lvdask.io.arrays.lazy import LazyArray, Slices
from lvdask.io.blocks import create_particle_dataset, get_particle_dims
from lvdask.io.formats import to_storable_attrs
from lvdask.io.particles.boxes import BOX_CHECK, DISCARD_BOX

_GAS = 1


def is_phantom_dump(file: h5py.File) -> bool:
    """Return whether an HDF5 file has Phantom's layout."""
    return "header/massoftype" in file and "particles/xyz" in file


def open_phantom(path: str) -> list[xr.Dataset]:
    """Open the particles of a dump, without sinks and without dead or accreted particles."""
    with open_hdf5_file(path) as file:
        header = to_storable_attrs(
            {
                name: item[()]
                for name, item in file["header"].items()
                if isinstance(item, h5py.Dataset)
            }
        )
        row_count = len(file["particles/xyz"])
        arrays = {
            "id" if name == "iorig" else name: open_hdf5_array(path, item)
            for name, item in file["particles"].items()
            if isinstance(item, h5py.Dataset) and item.shape[:1] == (row_count,)
        }
    type_masses = np.ravel(header["massoftype"]).astype(np.float64)
    read_types = arrays["itype"].read if "itype" in arrays else None
    read_masses = functools.partial(_read_masses, read_types, type_masses)
    arrays["mass"] = LazyArray(read_masses, (row_count,), type_masses.dtype)
    if all(axis + end in header for axis in "xyz" for end in ("min", "max")):
        # The header has a domain even for a run without one, and does not state periodicity.
        header |= {
            "box_min": np.array([header[f"{axis}min"] for axis in "xyz"], float),
            "box_max": np.array([header[f"{axis}max"] for axis in "xyz"], float),
            BOX_CHECK: DISCARD_BOX,
        }
    variables = {
        n: array.to_variable(get_particle_dims(n, array.shape)) for n, array in arrays.items()
    }
    particles = create_particle_dataset(variables, header)
    # Dead and accreted particles stay in the arrays, with a smoothing length of 0 or less.
    if "h" in arrays and not (is_alive := arrays["h"].read((slice(0, row_count),)) > 0).all():
        particles = particles.isel({DIM: np.flatnonzero(is_alive)})
    return [particles]


def _read_masses(
    read_types: Callable[[Slices], np.ndarray] | None, type_masses: np.ndarray, slices: Slices
) -> np.ndarray:
    if read_types is None:
        return np.full(slices[0].stop - slices[0].start, type_masses[_GAS - 1])
    # Types count from 1, and are negative for particles that are inactive in this time step.
    return type_masses[np.maximum(np.abs(read_types(slices)), _GAS) - 1]
