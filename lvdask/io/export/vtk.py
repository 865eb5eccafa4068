"""Particles, volumes and meshes as VTK objects, in the data's own coordinates."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, import_extra
from lvdask.datamodel.box import Box
from lvdask.datamodel.geometry import find_geometry
from lvdask.datamodel.grid import find_grid
from lvdask.datamodel.particles import DIM, get_axis_names
from lvdask.io.export import meshes
from lvdask.parallel.scheduling import compute_with_progress
from lvdask.surfaces.mesh import is_mesh

# Grid types, from the most specific to the most general.
_GRID_SUFFIXES = (".vti", ".vtr", ".vts")
SUFFIXES = (".vtp", ".vtu", ".vtk", *_GRID_SUFFIXES)


def write_vtk(ds: xr.Dataset, path: Path) -> None:
    """Write the VTK file that the suffix names."""
    meshes.save_vtk(to_vtk_object(ds, path.suffix.lower()), path)


def to_vtk_object(ds: xr.Dataset, suffix: str | None = None) -> Any:
    """Return a copy of `ds` as the PyVista type for `suffix`, by default the most specific."""
    pyvista = import_extra("pyvista", "formats")
    is_track = ds.attrs.get("featureType") == "trajectory" and {"center", "lost"} <= set(ds)
    if not (is_track or is_mesh(ds)) and len(get_axis_names(ds)) < 2:
        data = _convert_grid(pyvista, ds, suffix)
    elif suffix in _GRID_SUFFIXES:
        raise InputError(
            f"{suffix} holds a grid: write particles, tracks and meshes as .vtp, .vtu or .vtk"
        )
    elif is_track:
        data = _convert_tracks(pyvista, ds)
    elif is_mesh(ds):
        data = meshes.to_polydata(meshes.HostMesh.from_dataset(ds))
    else:
        (ds,) = compute_with_progress("computing", ds)
        axes = [ds[axis].to_numpy() for axis in get_axis_names(ds)]
        points = np.column_stack([*axes, np.zeros_like(axes[0])][:3])
        data = pyvista.PolyData(points if points.dtype.kind == "f" else points.astype(np.float64))
        _add_values(data, ds.drop_vars(get_axis_names(ds)), [DIM])
    data = data.cast_to_unstructured_grid() if suffix == ".vtu" else data
    # VTK has no attributes, so they become field data, named as ncdump names them.
    for name, attrs in [("", ds.attrs), *((n, v.attrs) for n, v in ds.variables.items())]:
        for key, value in attrs.items():
            if np.size(value) and not (key == "long_name" and value == str(name).replace("_", " ")):
                _add_array(data.field_data, f"{name}:{key}", np.atleast_1d(value))
    return data


def _convert_tracks(pyvista: Any, ds: xr.Dataset) -> Any:
    """Return a point for each tracked position, and lines that break at periodic boundaries."""
    dims = ("trajectory", "step")
    ds = ds.expand_dims([dim for dim in dims if dim not in ds.dims]).compute()
    centres = ds["center"].transpose(*dims, "axis").to_numpy()
    is_tracked = np.isfinite(centres).all(axis=2)
    is_connected = (
        is_tracked[:, :-1]
        & is_tracked[:, 1:]
        & ~Box.from_attrs(ds.attrs, centres.shape[2]).find_periodic_jumps(centres)
    )
    starts = (np.cumsum(is_tracked).reshape(is_tracked.shape) - 1)[:, :-1][is_connected]
    data = pyvista.PolyData(np.pad(centres[is_tracked], [(0, 0), (0, 3 - centres.shape[2])]))
    data.lines = np.column_stack([np.full_like(starts, 2), starts, starts + 1]).ravel()
    rows = {
        dim: xr.Variable(DIM, indices)
        for dim, indices in zip(dims, np.nonzero(is_tracked), strict=True)
    }
    values = ds.drop_vars(["center", "lost", "axis", *"xyz"], errors="ignore").isel(rows)
    _add_values(data, values, [DIM])
    return data


def _convert_grid(pyvista: Any, ds: xr.Dataset, suffix: str | None) -> Any:
    if suffix in (".vtp", ".vtu"):
        raise InputError(
            f"{suffix} holds particles with x and y, or a mesh: write a volume as .vti, .vtr, .vts "
            "or .vtk, and a table as .parquet"
        )
    grid = find_grid(ds)
    for dim in grid.pooled:
        if ds.sizes[dim] == 1:
            ds = ds.squeeze(dim)
        elif not str(dim).startswith(("component", "latent")):
            raise InputError(
                f"a VTK file holds one step, but the data has {ds.sizes[dim]} along {dim!r}: "
                f"choose one with .isel({dim}=0) or --isel {dim}=0, or write .nc"
            )
    dims = [grid.dims[grid.axes.index(axis)] for axis in sorted(grid.axes, reverse=True)]
    fields = [name for name, array in ds.items() if set(dims) <= set(array.dims)]
    ds = ds.assign(ds[fields].transpose(..., *grid.dims).data_vars)
    (ds,) = compute_with_progress("computing", ds)
    # VTK requires ascending coordinates.
    descending = [
        d for d in dims if d in ds.coords and ds[d].dtype.kind in "iuf" and ds[d][-1] < ds[d][0]
    ]
    ds = ds.isel(dict.fromkeys(descending, slice(None, None, -1)))
    geometry = find_geometry(ds, grid)
    order = [grid.dims.index(dim) for dim in dims]
    sizes = [ds.sizes[grid.dims[grid.axes.index(a)]] if a in grid.axes else 1 for a in "xyz"]
    coords = [coord.ravel() for coord in geometry.coords]
    steps = [
        (values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else 1.0
        for values in coords
    ]
    is_rectilinear = [len(values) for values in coords] == sizes
    is_uniform = is_rectilinear and all(map(_is_uniform, coords, steps))
    has_affine = geometry.affine is not None
    is_representable = {".vti": is_uniform, ".vtr": is_rectilinear and not has_affine, ".vts": True}
    if suffix == ".vtk":  # older readers of the legacy format drop an image's direction
        is_representable[".vti"] &= not has_affine
    most_specific = next(
        grid_suffix for grid_suffix in _GRID_SUFFIXES if is_representable[grid_suffix]
    )
    if not is_representable.get(suffix or "", True):
        raise InputError(f"{suffix} cannot hold these coordinates: write {most_specific} instead")
    grid_suffix = suffix if suffix in _GRID_SUFFIXES else most_specific
    affine = np.eye(3, 4) if geometry.affine is None else geometry.affine
    if grid_suffix == ".vti":
        edges = affine[:, :3] * steps
        spacing = np.linalg.norm(edges, axis=0)
        for k in np.flatnonzero(spacing == 0):  # the axis that a slice lacks
            edges[:, k] = np.cross(edges[:, k - 2], edges[:, k - 1])
        spacing = np.linalg.norm(edges, axis=0)
        origin = affine @ [*(values[0] for values in coords), 1]
        data = pyvista.ImageData(dimensions=sizes, spacing=spacing, origin=origin)
        data.SetDirectionMatrix((edges / spacing).ravel())
    elif grid_suffix == ".vtr":
        data = pyvista.RectilinearGrid(*coords)
    else:
        broadcast_coords = (
            np.broadcast_to(coord, geometry.shape).transpose(order) for coord in geometry.coords
        )
        data = pyvista.StructuredGrid()
        data.points = (
            np.stack(list(broadcast_coords), axis=-1).reshape(-1, 3) @ affine[:, :3].T
            + affine[:, 3]
        )
        data.dimensions = sizes
    _add_values(
        data, ds.drop_vars([n for n, c in ds.coords.items() if set(c.dims) & set(dims)]), dims
    )
    return data


def _is_uniform(coord: np.ndarray, step: float) -> bool:
    # Single-precision coordinates are uniform only up to rounding error.
    rounding = (
        2 * np.finfo(np.float32).eps * np.abs(coord).max()
        if np.all(coord == coord.astype(np.float32))
        else 0
    )
    error = np.abs(coord[0] + step * np.arange(len(coord)) - coord).max()
    return bool(step > 0 and error <= max(1e-6 * step, min(rounding, 1e-2 * step)))


def _add_values(data: Any, ds: xr.Dataset, dims: Sequence[Hashable]) -> None:
    """Put variables along `dims` on the points, and the others, such as a table, in field data."""
    for name, variable in ds.variables.items():
        if name in ds.dims and variable.dtype.kind not in "iuf":
            continue
        if not set(dims) & set(variable.dims):
            values = np.atleast_1d(variable.values)
            _add_array(
                data.field_data,
                str(name),
                values.reshape(len(values), -1) if values.ndim > 2 else values,
            )
            continue
        component_sizes = {dim: size for dim, size in variable.sizes.items() if dim not in dims}
        sizes = {dim: ds.sizes[dim] for dim in dims} | component_sizes
        values = variable.to_base_variable().set_dims(sizes).values
        _add_array(
            data.point_data, str(name), values.reshape(data.n_points, *[-1] * bool(component_sizes))
        )


def _add_array(group: Any, name: str, values: np.ndarray) -> None:
    from vtkmodules.util.numpy_support import numpy_to_vtk
    from vtkmodules.vtkCommonCore import vtkStringArray

    if values.dtype.kind in "biuf":
        dtype = {"|b1": "u1", "<f2": "f4"}.get(values.dtype.str, values.dtype.newbyteorder("="))
        array = numpy_to_vtk(np.ascontiguousarray(values, dtype), deep=True)
    else:
        array = vtkStringArray()
        array.SetNumberOfComponents(values[:1].size or 1)
        for item in values.flat:
            array.InsertNextValue(
                item.decode(errors="replace") if isinstance(item, bytes) else str(item)
            )
    array.SetName(name)
    group.VTKObject.AddArray(array)
