"""Containers of named arrays. xarray opens labelled ones; the others get dimension names here."""

import collections
import dataclasses
import math
import posixpath
from collections.abc import Mapping
from typing import Any

import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.integers import decode_keeping_identifiers
from lvdask.datamodel.missing import mask_invalid
from lvdask.io.arrays.lazy import LazyArray
from lvdask.io.arrays.netcdf import open_labelled_dataset
from lvdask.io.arrays.numpy import open_npy_array, open_npz_arrays
from lvdask.io.formats import to_storable_attrs
from lvdask.io.sources import Source

CONTAINER_FORMATS = ("netcdf3", "hdf5", "zarr", "npy", "npz")


@dataclasses.dataclass
class UnlabelledArrays:
    """Arrays without named dimensions, by their path in the file, and each group's attributes."""

    arrays: dict[str, LazyArray]
    attrs: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        # A structured array becomes a group with an array for each field.
        self.arrays = {
            posixpath.join(name, field) if field else name: part
            for name, array in self.arrays.items()
            for field, part in (array.split_fields() or {"": array}).items()
        }

    def format_listing(self) -> str:
        """Return the names and shapes of the first arrays, for a message."""
        names = [f"{name} {array.shape}" for name, array in self.arrays.items()]
        return ", ".join(names[:12] + ["..."] * (len(names) > 12)) or "no arrays with values"


def open_arrays(path: str, format_name: str, group: str | None) -> xr.Dataset | UnlabelledArrays:
    """Open a file of one of `CONTAINER_FORMATS`."""
    if format_name == "hdf5":
        return _open_hdf5(path, group)
    if format_name == "zarr":
        return _open_zarr(path, group)
    if format_name == "netcdf3":
        return open_labelled_dataset(path, format_name)
    source = Source.from_path(path)
    return UnlabelledArrays(
        open_npz_arrays(source) if format_name == "npz" else {"values": open_npy_array(source)}
    )


def label_volume_arrays(container: UnlabelledArrays) -> xr.Dataset:
    """Name the dimensions of each array with ndim >= 2; 1-D x, y and z become coordinates."""
    leaves = {name: posixpath.basename(name) for name in container.arrays}
    leaf_counts = collections.Counter(leaves.values())
    axis_arrays = {
        leaf.lower(): container.arrays[name]
        for name, leaf in leaves.items()
        if len(container.arrays[name].shape) == 1
        and leaf.lower() in tuple("xyz")
        and leaf_counts[leaf] == 1
    }
    fields = {
        name: array
        for name, array in container.arrays.items()
        if len(array.shape) >= 2 and array.dtype.kind in "biuf" and not _is_point_list(array.shape)
    }
    if not fields:
        raise InputError(
            f"it holds no grid of real numbers, only {container.format_listing()}; "
            "particles open with lv.open_particles"
        )
    sizes = {dim: axis_array.shape[0] for dim, axis_array in axis_arrays.items()}
    variables = {}
    for name in sorted(fields, key=lambda name: -math.prod(fields[name].shape)):
        dims = []
        for dim, size in zip(_infer_dims(fields[name], sizes), fields[name].shape, strict=True):
            dims.append(dim if sizes.setdefault(dim, size) == size else f"{dim}_{size}")
        variable_name = leaves[name] if leaf_counts[leaves[name]] == 1 else name.replace("/", "_")
        variables[variable_name] = fields[name].to_variable(dims)
    coords = {dim: axis_array.to_variable([dim]).load() for dim, axis_array in axis_arrays.items()}
    return decode_cf_values(xr.Dataset(variables, coords))


def decode_cf_values(ds: xr.Dataset) -> xr.Dataset:
    """Lazily apply the CF scale factors, fill values and valid ranges."""
    ds = decode_keeping_identifiers(
        ds, decode_times=False, decode_timedelta=False, decode_coords=False, concat_characters=False
    )
    return ds.assign({name: mask_invalid(array.variable) for name, array in ds.items()})


def _is_point_list(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is that of a list of points rather than of an image."""
    return len(shape) == 2 and min(shape) <= 3 and max(shape) > 64


def _open_hdf5(path: str, group: str | None) -> xr.Dataset | UnlabelledArrays:
    import h5py

    from lvdask.io.arrays.hdf5 import (
        is_written,
        open_hdf5_array,
        open_hdf5_file,
        open_if_contiguous,
    )

    with open_hdf5_file(path) as file:
        if not isinstance(root := file.get(group or "/"), h5py.Group):
            raise InputError(f"group={group!r} not found; the root has {', '.join(file)}")
        items: dict[str, Any] = {"": root}
        root.visititems(items.__setitem__)
        arrays = {
            n: a for n, a in items.items() if isinstance(a, h5py.Dataset) and a.shape is not None
        }
        labelled = {n for n, array in arrays.items() if "DIMENSION_LIST" in array.attrs}
        if not labelled or any(
            a.ndim > 1 and not a.is_scale for n, a in arrays.items() if n not in labelled
        ):
            return UnlabelledArrays(
                {
                    name: open_hdf5_array(path, array)
                    for name, array in arrays.items()
                    if is_written(array)
                },
                {n: to_storable_attrs(item.attrs) for n, item in items.items() if n not in arrays},
            )
        main_name = min(sorted(labelled), key=lambda name: (arrays[name].ndim < 2, name.count("/")))
        group = posixpath.dirname(arrays[main_name].name)
        contiguous_arrays = {
            posixpath.basename(array.name): contiguous
            for array in map(arrays.__getitem__, labelled)
            if posixpath.dirname(array.name) == group
            and (contiguous := open_if_contiguous(path, array))
        }
    return open_labelled_dataset(path, "hdf5", group, contiguous_arrays)


def _open_zarr(path: str, group: str | None) -> xr.Dataset | UnlabelledArrays:
    import zarr

    def to_lazy_array(array: Any) -> LazyArray:
        attrs = to_storable_attrs(dict(array.attrs))
        return LazyArray(
            array.__getitem__, array.shape, array.dtype, array.chunks, attrs, get_dims(array)
        )

    def get_dims(array: Any) -> Any:
        return getattr(array.metadata, "dimension_names", None) or array.attrs.get(
            "_ARRAY_DIMENSIONS"
        )

    root = zarr.open(path, mode="r", path=group)
    if isinstance(root, zarr.Array):
        return UnlabelledArrays({"values": to_lazy_array(root)})
    array_dims = [get_dims(array) for _, array in root.arrays() if array.ndim]
    if array_dims and all(array_dims):
        return open_labelled_dataset(path, "zarr", group)
    members = sorted(root.members(max_depth=None), key=lambda member: member[0])
    arrays = {name: to_lazy_array(item) for name, item in members if isinstance(item, zarr.Array)}
    return UnlabelledArrays(arrays, {"": to_storable_attrs(dict(root.attrs))})


def _infer_dims(array: LazyArray, sizes: Mapping[str, int]) -> list[str]:
    if array.dims and all(array.dims):
        return list(array.dims)
    is_vector = len(array.shape) > 3 and array.shape[-1] <= 4
    shape = array.shape[: len(array.shape) - is_vector]
    spatial_dims = list("zyx"[-len(shape) :])
    lengths = [sizes.get(dim) for dim in spatial_dims]
    if list(shape[-3:]) != lengths and list(shape[-3:]) == lengths[::-1]:
        spatial_dims.reverse()
    leading = [f"step_{k}" if k else "step" for k in range(len(shape) - len(spatial_dims))]
    return leading + spatial_dims + ["component"] * is_vector
