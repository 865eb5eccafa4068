"""Particle species in HDF5 files of the openPMD standard."""

import functools
import posixpath
import re
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.particles import DIM
from lvdask.io.arrays.hdf5 import open_hdf5_array, open_hdf5_file
from lvdask.io.arrays.lazy import LazyArray, Slices
from lvdask.io.blocks import create_constant_array
from lvdask.io.formats import to_storable_attrs
from lvdask.io.paths import get_natural_sort_key

_BASE_UNITS = ("m", "kg", "s", "A", "K", "mol", "cd")
_NON_ATTRIBUTE_RECORDS = ("position", "positionOffset", "particlePatches")


def find_species(file: h5py.File, selection: str | None) -> list[tuple[str, str]]:
    """Return the paths of the iteration and of the species, for each iteration that has it.

    `selection` is the name or the path of a species, or the path of an iteration.
    """
    attrs = to_storable_attrs(file.attrs)
    prefix, has_iterations, suffix = attrs.get("basePath", "/data/%T/").partition("%T")
    names = sorted(file.get(prefix, ()), key=get_natural_sort_key) if has_iterations else [""]
    groups = []
    for iteration in (posixpath.normpath(prefix + name + suffix) for name in names):
        parent = file.get(posixpath.join(iteration, attrs.get("particlesPath", "particles")), {})
        members = [parent] if "position" in parent else parent.values()
        groups += [
            (iteration, posixpath.normpath(member.name))
            for member in members
            if isinstance(member, h5py.Group) and "position" in member
        ]
    available = sorted({posixpath.basename(path) for _, path in groups})
    if selection and (selection := selection.strip("/")):
        groups = [group for group in groups if f"/{selection}/" in f"{group[1]}/"]
    if len({posixpath.basename(path) for _, path in groups}) != 1 and available:
        raise InputError(
            f"it holds the openPMD species {', '.join(available)}: choose one with group="
        )
    return groups


def get_species_selection(group: str | None, positions: Sequence[str] | None) -> str | None:
    """Return `group`, or else the species in paths of positions such as ``ions/position/x``."""
    match = re.fullmatch("(.+)/position/[xyz]", positions[0]) if positions else None
    return group or (match[1] if match else None)


def open_species(path: str, iteration_path: str, species_path: str) -> list[xr.Dataset]:
    """Open one species of one iteration, with absolute positions and all values in SI units."""
    with open_hdf5_file(path) as file:
        species, attrs = file[species_path], to_storable_attrs(file[iteration_path].attrs)
        if len(axes := [axis for axis in "xyz" if axis in species["position"]]) < 2:
            raise InputError(f"{species_path} has positions along {axes}, not 2 or 3 axes")
        arrays = {}
        # A 2-D run may have the axes x and z, which become x and y.
        for name, axis in zip("xyz", axes, strict=False):
            position = _open_component(path, species["position"][axis])
            if (offset := species.get(f"positionOffset/{axis}")) is not None:
                position = _combine_arrays(np.add, position, _open_component(path, offset))
            position.attrs = {"units": "m", "long_name": f"position along {axis}"}
            arrays[name] = position
        for name, record in species.items():
            if name in _NON_ATTRIBUTE_RECORDS:
                continue
            is_scalar = isinstance(record, h5py.Dataset) or "value" in record.attrs
            components = (
                {name: record} if is_scalar else {f"{name}_{n}": c for n, c in record.items()}
            )
            for label, component in components.items():
                array = _open_component(path, component)
                if array.shape == arrays["x"].shape and label not in arrays:
                    array.attrs = _get_unit_attrs(record)
                    arrays[label] = array
        mass_attrs = to_storable_attrs(species["mass"].attrs) if "mass" in arrays else {}
    # Groups are measured by the mass of macroparticles, and the file may give that of one particle.
    if "weighting" in arrays and mass_attrs.get("macroWeighted") == 0:
        arrays["mass"] = _combine_arrays(np.multiply, arrays["mass"], arrays["weighting"])
    time = {"time": attrs["time"] * attrs.get("timeUnitSI", 1.0)} if "time" in attrs else {}
    return [xr.Dataset({n: array.to_variable([DIM]) for n, array in arrays.items()}, attrs=time)]


def _get_unit_attrs(record: h5py.HLObject) -> dict[str, Any]:
    powers = zip(_BASE_UNITS, record.attrs.get("unitDimension", ()), strict=False)
    units = " ".join(unit + f"{power:g}" * int(power != 1) for unit, power in powers if power)
    return {"units": units} if units else {}


def _open_component(path: str, component: h5py.Dataset | h5py.Group) -> LazyArray:
    attrs = to_storable_attrs(component.attrs)
    if isinstance(component, h5py.Dataset):
        array = open_hdf5_array(path, component)
    else:
        array = create_constant_array(attrs["value"], int(np.prod(attrs["shape"])))
    scale = np.float64(attrs.get("unitSI", 1))
    return (
        array
        if scale == 1
        else _combine_arrays(np.multiply, array, create_constant_array(scale, array.shape[0]))
    )


def _combine_arrays(operation: np.ufunc, first: LazyArray, second: LazyArray) -> LazyArray:
    """Apply `operation` lazily and in float64, since offsets are large and SI values tiny."""
    read = functools.partial(_read_combined, operation, first, second)
    return LazyArray(read, first.shape, np.dtype(np.float64), first.chunks, first.attrs)


def _read_combined(
    operation: np.ufunc, first: LazyArray, second: LazyArray, slices: Slices
) -> np.ndarray:
    return operation(first.read(slices), second.read(slices), dtype=np.float64)
