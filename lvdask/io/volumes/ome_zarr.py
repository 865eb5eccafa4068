"""OME-Zarr (OME-NGFF 0.1 to 0.5): one resolution level of a multiscale image."""

import posixpath
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.units import unify_units
from lvdask.io.arrays.lazy import LazyArray, split_channels

if TYPE_CHECKING:
    import zarr

_DIMS_BY_TYPE = {"time": "time", "channel": "channel"}
_DIMS_BY_NAME = {"t": "time", "c": "channel"}


def open_ome_zarr(path: str, group: str | None) -> xr.Dataset | None:
    """Open the full resolution of an image, or the level that `group` names.

    Returns None for a Zarr store that is not an OME-Zarr image.
    """
    import zarr

    node, level_path = zarr.open(path, mode="r", path=group), None
    if isinstance(node, zarr.Array):
        if not group:
            return None
        parent_path, level_path = posixpath.split(group.strip("/"))
        node = zarr.open_group(path, mode="r", path=parent_path)
    elif "bioformats2raw.layout" in _get_metadata(node) and "0" in node:
        node = node["0"]
    multiscales = _get_metadata(node).get("multiscales")
    if not isinstance(node, zarr.Group) or not isinstance(multiscales, list) or not multiscales:
        return None
    image = multiscales[0]
    level = next((d for d in image.get("datasets", []) if level_path in (None, d["path"])), None)
    if level is None or not isinstance(array := node[level["path"]], zarr.Array):
        return None
    axes = [a if isinstance(a, dict) else {"name": a} for a in image.get("axes", "tczyx")]
    if len(axes) != array.ndim:
        raise InputError(f"the OME metadata lists {len(axes)} axes for the shape {array.shape}")
    dims = [
        _DIMS_BY_TYPE.get(axis.get("type", ""), _DIMS_BY_NAME.get(axis["name"], axis["name"]))
        for axis in axes
    ]
    scale, offset = _compose_transformations([level, image], array.ndim)
    factors, units = unify_units([axis.get("unit", "") for axis in axes])
    coords = {
        dim: (
            dim,
            factors[k] * (offset[k] + scale[k] * np.arange(array.shape[k])),
            {"units": units[k]} if units[k] else {},
        )
        for k, dim in enumerate(dims)
        if dim != "channel"
    }
    read: Any = array.__getitem__
    variable = LazyArray(read, array.shape, array.dtype, array.chunks).to_variable(dims)
    # Writers pad every image to five dimensions.
    padding = [dim for dim in dims[:-2] if variable.sizes[dim] == 1]
    variables = split_channels(variable.isel(dict.fromkeys(padding, 0)))
    return xr.Dataset(variables, {dim: c for dim, c in coords.items() if dim not in padding})


def _get_metadata(node: "zarr.Group | zarr.Array") -> dict[str, Any]:
    """Return the OME attributes, which version 0.5 moved under the key ``ome``."""
    attrs: dict[str, Any] = dict(node.attrs)
    return attrs["ome"] if isinstance(attrs.get("ome"), dict) else attrs


def _compose_transformations(
    owners: list[dict[str, Any]], ndim: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the offset that all transformations of `owners` apply in turn."""
    scale, offset = np.ones(ndim), np.zeros(ndim)
    for step in (s for owner in owners for s in owner.get("coordinateTransformations") or []):
        kind = step.get("type")
        if kind == "scale" and kind in step:
            scale, offset = scale * step[kind], offset * step[kind]
        elif kind == "translation" and kind in step:
            offset = offset + step[kind]
        elif kind != "identity":
            raise InputError(f"the coordinate transformation {step} is not supported")
    return scale, offset
