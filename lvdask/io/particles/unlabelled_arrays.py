"""Particles in arrays that have no named dimensions: HDF5 of any layout, Zarr, npy and npz."""

import posixpath
import re
from collections.abc import Sequence

import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.particles import DIM
from lvdask.datamodel.positions import VECTOR_NAME, find_position_columns
from lvdask.io.arrays.containers import UnlabelledArrays, decode_cf_values
from lvdask.io.arrays.lazy import LazyArray
from lvdask.io.blocks import create_particle_dataset, get_particle_dims
from lvdask.io.paths import get_natural_sort_key
from lvdask.io.tables.text_headers import get_default_names

_MAX_TABLE_COLUMNS = 1000


def label_particle_arrays(
    container: UnlabelledArrays, positions: Sequence[str] | None
) -> list[xr.Dataset]:
    """Return a Dataset for each step that has a group of its own, or else just one.

    A Dataset holds the arrays in and below the positions' group that have the same row count.
    Positions that are given as paths are named by `get_leaf_names`.
    """
    if len(container.arrays) == 1 and not (positions and positions[0] in container.arrays):
        ((name, array),) = container.arrays.items()
        if len(array.shape) == 2 and 3 < min(array.shape) <= _MAX_TABLE_COLUMNS:
            table = array.to_variable(["row", "column"])
            names = get_default_names(array.shape[1])[:_MAX_TABLE_COLUMNS]
            return [xr.Dataset({name: table[:, k] for k, name in enumerate(names)})]
        if not positions:
            return [
                _create_dataset(
                    UnlabelledArrays({"position": array}, container.attrs), "", ["position"]
                )
            ]
    groups: dict[str, list[str]] = {}
    for name in container.arrays:
        groups.setdefault(posixpath.dirname(name), []).append(posixpath.basename(name))
    candidates = {
        group: position_names
        for group, leaves in groups.items()
        if (position_names := _find_positions_in_group(group, leaves, positions))
    }
    if not candidates:
        expected = f"no {', '.join(positions)}" if positions else "no positions"
        raise InputError(
            f"found {expected} among {container.format_listing()}: name them with positions="
        )
    # As in position/x beside momentum/x: the former are the positions, and their parent the group.
    nested = {g: n for g, n in candidates.items() if VECTOR_NAME.fullmatch(posixpath.basename(g))}
    candidates = nested or candidates
    if len({re.sub("[0-9]+", "", group) for group in candidates}) > 1 or any(
        re.search("(?i)type|species", group) for group in candidates if len(candidates) > 1
    ):
        first = next(iter(candidates))
        example = " ".join(posixpath.join(first, name) for name in candidates[first])
        raise InputError(
            f"several groups hold positions ({', '.join(candidates)}): choose one with group=, or "
            f"give the positions' paths, as in {example}"
        )
    return [
        _create_dataset(container, group, candidates[group])
        for group in sorted(candidates, key=get_natural_sort_key)
    ]


def get_leaf_names(positions: Sequence[str] | None) -> list[str] | None:
    """Return the names that positions given by their paths have in the Dataset."""
    return [posixpath.basename(name) for name in positions] if positions else None


def _find_positions_in_group(
    group: str, leaves: list[str], positions: Sequence[str] | None
) -> list[str] | None:
    if not positions:
        return find_position_columns(leaves, leaves)
    names = [posixpath.basename(name) for name in positions]
    parents = {posixpath.dirname(name).strip("/") for name in positions} - {""}
    is_inside = all(f"/{group}".endswith(f"/{parent}") for parent in parents)
    return names if is_inside and set(names) <= set(leaves) else None


def _create_dataset(container: UnlabelledArrays, group: str, positions: list[str]) -> xr.Dataset:
    position_paths = {posixpath.join(group, name): name for name in positions}
    if VECTOR_NAME.fullmatch(posixpath.basename(group)):
        group = posixpath.dirname(group)
    shape = container.arrays[next(iter(position_paths))].shape
    is_transposed = len(positions) == 1 and len(shape) == 2 and shape[1] not in (2, 3)
    row_shape = shape if len(positions) > 1 else shape[1:] if is_transposed else shape[:-1]
    if len(row_shape) not in (1, 2) or (
        len(positions) == 1 and shape[0 if is_transposed else -1] not in (2, 3)
    ):
        raise InputError(
            f"positions are shaped (n, 2), (n, 3) or (steps, n, 3), not {shape}; "
            "a grid opens with lv.open_volume"
        )
    variables = {}
    for path, array in container.arrays.items():
        if path.startswith(prefix := f"{group}/" if group else ""):
            name = position_paths.get(path) or path.removeprefix(prefix).replace("/", "_")
            if dims := _infer_dims(name, array, row_shape, is_transposed):
                variables[name] = array.to_variable(dims)
    parents = [group[:end] for end in range(len(group) + 1) if group[:end] in container.attrs]
    attrs = {key: value for parent in parents for key, value in container.attrs[parent].items()}
    return decode_cf_values(create_particle_dataset(variables, attrs))


def _infer_dims(
    name: str, array: LazyArray, row_shape: tuple[int, ...], is_transposed: bool
) -> list[str] | None:
    shape = array.shape
    if len(row_shape) == 2 and shape[:2] == row_shape:
        return ["step", *get_particle_dims(name, shape[1:])]
    if shape[:1] == row_shape[-1:]:
        return get_particle_dims(name, shape)
    if is_transposed and shape[1:] == row_shape:
        return [get_particle_dims(name, shape[::-1])[1], DIM]
    if name.lower() == "time" and shape == row_shape[:-1]:
        return ["step"] if shape else None
    return None
