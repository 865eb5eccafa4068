"""Snapshots in the HDF5 layout of Gadget, which AREPO, GIZMO and SWIFT share."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.particles import DIM
from lvdask.io.arrays.hdf5 import is_written, open_hdf5_array, open_hdf5_file
from lvdask.io.arrays.lazy import LazyArray, Slices
from lvdask.io.blocks import create_constant_array, create_particle_dataset, get_particle_dims
from lvdask.io.formats import to_storable_attrs, wrap_read_errors

_GAS, _DARK_MATTER = 0, 1
_SAMPLE_RUNS, _SAMPLE_RUN_ROWS = 4, 64
_BOX_MARGIN = 1e-3
_MAX_OUTSIDE_FRACTION = 0.4
_PART_SUFFIX = re.compile(r"\.[0-9]+(\.(?:hdf5|h5))$")


def find_snapshot_files(path: str) -> list[str]:
    """Return all files of the snapshot that `path` belongs to, or [] if it is not a snapshot."""
    with open_hdf5_file(path) as file:
        return list_snapshot_files(path, file)


def list_snapshot_files(path: str, file: h5py.File) -> list[str]:
    """Return `find_snapshot_files` of an open file, which may also be a catalogue of groups."""
    header = to_storable_attrs(file["Header"].attrs) if "Header" in file else {}
    if "NumPart_ThisFile" not in header and "Ngroups_ThisFile" not in header:
        return []
    file_count = int(header.get("NumFilesPerSnapshot", header.get("NumFiles", 1)))
    if file_count <= 1 or header.get("Virtual"):  # SWIFT's virtual file already joins the others
        return [path]
    if not _PART_SUFFIX.search(path) or file_count > 10**6:
        raise InputError(f"the file is 1 of {file_count}, but is not named like snapshot.0.hdf5")
    return [_PART_SUFFIX.sub(rf".{k}\1", path) for k in range(file_count)]


def open_gadget(files: list[str], particle_type: int | Sequence[int] | None) -> list[xr.Dataset]:
    """Return the particles of the chosen types, as a Dataset for each file and type."""
    parts: dict[int, list[xr.Dataset]] = {}
    samples: dict[int, np.ndarray] = {}
    for name in files:
        with wrap_read_errors(name), open_hdf5_file(name) as file:
            attrs, settings = _read_header(file)
            for key, group in file.items():
                if re.fullmatch("PartType[0-9]+", key) and len(_get_coordinates(group)):
                    type_index = int(key.removeprefix("PartType"))
                    parts.setdefault(type_index, []).append(
                        _open_particle_group(name, group, type_index, attrs)
                    )
                    if not settings and type_index not in samples:
                        samples[type_index] = _sample_rows(group.get("Coordinates"))
    if not parts:
        raise InputError("there are no particles")
    if particle_type is None:
        particle_type = _DARK_MATTER if _DARK_MATTER in parts else min(parts)
    type_indices = list(dict.fromkeys(np.atleast_1d(particle_type).tolist()))
    if not type_indices or any(type_index not in parts for type_index in type_indices):
        raise InputError(f"there are no particles of type {particle_type}; found {sorted(parts)}")
    if len(type_indices) > 1:
        parts = {
            type_index: [_rename_masses(part) for part in parts[type_index]]
            for type_index in type_indices
        }
    shared = set.intersection(
        *(set(part.data_vars) for type_index in type_indices for part in parts[type_index])
    )
    box = _infer_box_attrs(attrs, settings, type_indices == [_GAS])
    # Without settings, only the positions can show that BoxSize is unused or is not the period.
    if box and samples:
        sample = np.concatenate(list(samples.values()))
        is_outside = (sample < -_BOX_MARGIN * box["box_max"]) | (
            sample > (1 + _BOX_MARGIN) * box["box_max"]
        )
        box = {} if is_outside.any(axis=1).sum() > _MAX_OUTSIDE_FRACTION * len(sample) else box
    selected = []
    for type_index in type_indices:
        for part in parts[type_index]:
            part = part[[name for name in part.data_vars if name in shared]]
            if len(type_indices) > 1:
                part["type"] = create_constant_array(
                    np.int8(type_index), part.sizes[DIM]
                ).to_variable([DIM])
            if attrs.get("Dimension") == 2 or "TWODIMS" in settings:
                position = part["Coordinates"].variable
                part = part.drop_vars("Coordinates").assign(x=position[:, 0], y=position[:, 1])
            selected.append(part.assign_attrs(box, particle_type=type_indices))
    return selected


def open_group_catalog(files: list[str], table_name: str) -> list[xr.Dataset]:
    """Return the table ``Group`` or ``Subhalo`` of a FoF or SUBFIND catalogue, file by file."""
    parts = []
    for name in files:
        with wrap_read_errors(name), open_hdf5_file(name) as file:
            attrs, settings = _read_header(file)
            if row_count := len(file.get(f"{table_name}/{table_name}Pos", ())):
                variables = _open_arrays(name, file[table_name], row_count)
                variables["position"] = variables.pop(f"{table_name}Pos")
                parts.append(
                    create_particle_dataset(
                        variables, attrs | _infer_box_attrs(attrs, settings, False)
                    )
                )
    if not parts:
        raise InputError(f"there are no particles: the table {table_name!r} is missing or empty")
    return parts


def _get_coordinates(group: h5py.Group) -> Any:
    return group.get("Coordinates", group.get("IntCoordinates", ()))


def _sample_rows(coordinates: h5py.Dataset | None) -> np.ndarray:
    """Return a sample of positions, shaped (rows, 3), from evenly spaced row ranges."""
    if coordinates is None or coordinates.shape[1:] != (3,):
        return np.empty((0, 3))
    starts = {len(coordinates) * (2 * k + 1) // (2 * _SAMPLE_RUNS) for k in range(_SAMPLE_RUNS)}
    return np.concatenate([coordinates[start : start + _SAMPLE_RUN_ROWS] for start in starts])


def _rename_masses(part: xr.Dataset) -> xr.Dataset:
    """Give the masses of EAGLE and of SWIFT's black holes the name that other types use."""
    aliases = [name for name in ("Masses", "Mass", "DynamicalMasses") if name in part]
    return part.rename_vars({aliases[0]: "Masses"}) if aliases else part


def _open_arrays(path: str, group: h5py.Group, row_count: int) -> dict[str, xr.Variable]:
    return {
        name: open_hdf5_array(path, array).to_variable(get_particle_dims(name, array.shape))
        for name, array in group.items()
        if isinstance(array, h5py.Dataset) and (array.shape or ())[:1] == (row_count,)
    }


def _read_scaled(read: Callable[[Slices], np.ndarray], scale: float, slices: Slices) -> np.ndarray:
    return read(slices) * scale


def _open_particle_group(
    path: str, group: h5py.Group, type_index: int, attrs: dict[str, Any]
) -> xr.Dataset:
    row_count = len(coordinates := _get_coordinates(group))
    declared_count = np.ravel(attrs["NumPart_ThisFile"])[type_index : type_index + 1].sum()
    if declared_count > row_count or not is_written(coordinates):
        raise InputError(
            f"the header declares {max(declared_count, row_count):,} particles of type "
            f"{type_index}, but the file has fewer"
        )
    variables = _open_arrays(path, group, row_count)
    if "Coordinates" not in variables:
        # Gadget-4 maps BoxSize onto the range of the unsigned integers, also in a stretched box.
        scale = float(attrs["BoxSize"]) / 2 ** (8 * coordinates.dtype.itemsize)
        read = functools.partial(_read_scaled, open_hdf5_array(path, coordinates).read, scale)
        scaled = LazyArray(read, coordinates.shape, np.dtype(np.float64), coordinates.chunks)
        variables["Coordinates"] = scaled.to_variable(variables.pop("IntCoordinates").dims)
    masses = np.ravel(attrs.get("MassTable", []))
    if "Masses" not in variables and type_index < len(masses) and masses[type_index] > 0:
        variables["Masses"] = create_constant_array(
            np.float64(masses[type_index]), row_count
        ).to_variable([DIM])
    return create_particle_dataset(variables, attrs)


def _read_header(file: h5py.File) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the Dataset attributes, and the run-time and compile-time settings."""
    settings = {
        key: value
        for name in ("Parameters", "RuntimePars", "Units", "Config")
        if name in file
        for key, value in to_storable_attrs(file[name].attrs).items()
    }
    retained = {
        k: value for k, value in settings.items() if k.startswith(("Unit", "Hubble", "Omega"))
    }
    return to_storable_attrs(file["Header"].attrs) | retained, settings


def _infer_box_attrs(
    attrs: dict[str, Any], settings: dict[str, Any], is_gas: bool
) -> dict[str, Any]:
    side = np.resize(np.asarray(attrs.get("BoxSize", 0), float), 3)
    # Older files do not record periodicity. Their BoxSize is 0 unless they are periodic.
    is_periodic = np.ones(3, bool)
    for key in ("InitialConditions:periodic", "PeriodicBoundariesOn"):  # SWIFT; Gadget-2, AREPO
        if key in settings and float(settings[key]) == 0:
            is_periodic[:] = False
    if "SofteningComovingClass0" in settings or "NSOFTCLASSES" in settings:  # Gadget-4
        is_periodic[:] = "PERIODIC" in settings
    # In AREPO this affects only gravity: the gas mesh still fills a periodic box.
    if "GRAVITY_NOT_PERIODIC" in settings:
        is_periodic[:] = is_gas
    is_bounded = is_periodic.any()  # also by reflective walls
    for k, axis in enumerate("XYZ"):
        # AREPO stretches a side by a factor, and Gadget-4 halves it a number of times.
        side[k] *= _parse_setting(settings, f"LONG_{axis}", 1) / 2 ** _parse_setting(
            settings, f"LONG_{axis}_BITS", 0
        )
        is_periodic[k] &= f"REFLECTIVE_{axis}" not in settings
    if not (is_bounded and (side[:2] > 0).all()):
        return {}  # an isolated system is unbounded, and often centred on 0
    return {
        "box_min": np.zeros(3),
        "box_max": side,
        "periodic": (is_periodic & (side > 0)).astype("i4"),
    }


def _parse_setting(settings: dict[str, Any], key: str, default: float) -> float:
    # A compile-time option may be stored as an expression, such as (1.0/3.0).
    numerator, _, denominator = str(settings.get(key, default)).strip("() ").partition("/")
    return float(numerator) / float(denominator or 1)
