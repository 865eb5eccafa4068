"""Opening volumes: one file, a series of them, or data that is already labelled."""

import os
import re
import uuid
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from lvdask.core.devices import is_lazy, to_device
from lvdask.core.errors import InputError, check_positive
from lvdask.datamodel.axes import infer_axis, is_latitude, is_longitude, is_pooled
from lvdask.datamodel.coordinates import assign_cell_edges
from lvdask.datamodel.derived_coordinates import assign_derived_coordinates
from lvdask.datamodel.geometry import find_geometry
from lvdask.datamodel.grid import Dims, Grid, Periodic, decode_values, find_grid
from lvdask.io.arrays import containers
from lvdask.io.arrays.numpy import open_raw_array
from lvdask.io.formats import FORMAT_DESCRIPTIONS, detect_format, wrap_read_errors
from lvdask.io.paths import Files, find_files
from lvdask.io.sources import Source, compute_fingerprint
from lvdask.io.volumes.mrc import open_mrc
from lvdask.io.volumes.nifti import open_nifti
from lvdask.io.volumes.nrrd import open_nrrd
from lvdask.io.volumes.ome_zarr import open_ome_zarr
from lvdask.io.volumes.tiff import open_tiff
from lvdask.io.vtk import open_vtk_grid
from lvdask.parallel.chunking import choose_file_chunk_shape

_READERS = {
    "nrrd": open_nrrd,
    "mrc": open_mrc,
    "nifti": open_nifti,
    "tiff": open_tiff,
    "vtk_grid": open_vtk_grid,
}
VOLUME_FORMATS = (*containers.CONTAINER_FORMATS, *_READERS, "raw")


def open_volume(
    files: Files | xr.DataArray | xr.Dataset,
    *,
    chunks: Any = None,
    spatial_dims: Dims = None,
    periodic: Periodic = None,
    group: str | None = None,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    offset: int = 0,
    spacing: float | Sequence[float] | None = None,
    device: str = "cpu",
) -> xr.Dataset:
    """Open gridded data as a lazy Dataset, with its own dimension names, order and coordinates.

    Parameters
    ----------
    files : path, pattern, fsspec URL, list of these, or xarray object
        netCDF, Zarr, OME-Zarr, HDF5, MRC or CCP4, NIfTI, NRRD, TIFF, VTK, npy or npz, detected by
        content, or raw values. Files with the same variables are joined in natural order: along the
        time or member in which they differ, else along a new ``time``, or ``z`` for 2-D TIFF
        images. Files with different variables are merged.
    chunks : optional
        As for `xarray.Dataset.chunk`. By default about 64 MB, in whole chunks of the file.
    spatial_dims : sequence of names, optional
        The two or three spatial dimensions, if attributes and names do not identify them.
    periodic : bool or names, optional
        The periodic dimensions; True for all. A full circle of longitude is detected. The period
        is stored as the coordinate's ``modulo``, so a subset selected later is not periodic.
    group : str, optional
        The group to open in a netCDF, HDF5 or Zarr file, or the resolution level in OME-Zarr.
    shape, dtype, offset : optional
        For raw values: their shape with the fastest axis last, as in ``(nz, ny, nx)``; their type,
        such as ``">i2"``; and the bytes before them. A name such as ``skull_256x256x128_uint8.raw``
        (x first) states shape and type too.
    spacing : number or sequence of numbers, optional
        The size of a voxel along each spatial dimension, in the array's order. It replaces the
        file's coordinates.
    device : {"cpu", "gpu"}

    Returns
    -------
    xarray.Dataset
        Packed integers are unpacked, and fill values and values outside the valid range are NaN.
        Sigma and hybrid-height levels along ``dim`` get their heights as the coordinate
        ``z_<dim>``.

    Raises
    ------
    InputError
        For a file of another format, a corrupt file, or an unstructured grid.

    Examples
    --------
    >>> for step in range(3):
    ...     field = xr.DataArray(np.full((4, 5, 6), step), dims=["z", "y", "x"], name="density")
    ...     field.to_netcdf(directory / f"run_{step}.nc")
    >>> dict(lv.open_volume(directory / "run_*.nc")["density"].sizes)
    {'time': 3, 'z': 4, 'y': 5, 'x': 6}
    >>> np.arange(24, dtype=">i2").tofile(path := directory / "scan.raw")
    >>> scan = lv.open_volume(path, shape=(2, 3, 4), dtype=">i2", spacing=(5, 1, 1))
    >>> int(scan["values"].sel(z=5, y=0, x=1))
    13
    """
    if isinstance(files, xr.DataArray):
        files = files.to_dataset(name="values" if files.name is None else files.name)
    if isinstance(files, xr.Dataset):
        paths, parts = ["the data"], [_decode_fields(files)]
    else:
        paths, parts = _open_files(find_files(files), group, (shape, dtype, offset))
    with wrap_read_errors(paths[0]):
        grid = find_grid(parts[0], None if len(parts) > 1 and _is_slice(parts[0]) else spatial_dims)
    parts = [
        _chunk_volume(assign_cell_edges(part), chunks, part.encoding.get("token")) for part in parts
    ]
    dataset = parts[0] if len(parts) == 1 else _combine_files(parts, paths, grid)
    dataset.encoding = {}
    dataset.attrs.pop("slice_of_stack", None)
    with wrap_read_errors(paths[0]):
        grid = find_grid(dataset, spatial_dims, periodic)
    if spacing is not None:
        dataset = _assign_spacing(dataset, grid, spacing)
    else:
        dataset = assign_derived_coordinates(dataset)
    if spatial_dims is not None:
        for array in dataset.data_vars.values():
            if set(grid.dims) <= set(array.dims):
                array.attrs["spatial_dims"] = list(grid.dims)
    if periodic is not None:
        dataset = _assign_periods(dataset, grid)
    return to_device(dataset, device)


def _decode_fields(ds: xr.Dataset) -> xr.Dataset:
    return ds.assign({name: decode_values(array).variable for name, array in ds.items()})


def _open_files(
    paths: list[str], group: str | None, raw_options: tuple[Any, Any, int]
) -> tuple[list[str], list[xr.Dataset]]:
    """Open `paths`, other than those that belong to the multi-file image of an earlier one."""
    opened_paths, parts, member_paths = [], [], set()
    for path in paths:
        if os.path.realpath(path) not in member_paths:
            opened_paths.append(path)
            parts.append(_open_file(path, group, raw_options))
            members = parts[-1].encoding.get("member_paths", [])
            member_paths |= {os.path.realpath(member) for member in members if member != path}
    return opened_paths, parts


def _open_file(path: str, group: str | None, raw_options: tuple[Any, Any, int]) -> xr.Dataset:
    """Open one file. The encoding ``token`` is a hash of its fingerprint and the options."""
    with wrap_read_errors(path):
        format_name = detect_format(path)
        if format_name not in ("directory", "zarr") and (
            raw_options[0] is not None or raw_options[1] is not None
        ):
            format_name = "raw"
        if group is not None and format_name not in ("hdf5", "zarr"):
            raise InputError(
                f"group={group!r}, but the file is {FORMAT_DESCRIPTIONS[format_name]}, "
                "which does not support groups"
            )
        if format_name in _READERS:
            ds = _READERS[format_name](path)
        elif format_name == "raw":
            array = open_raw_array(Source.from_path(path), *raw_options)
            ds = containers.label_volume_arrays(containers.UnlabelledArrays({"values": array}))
        elif format_name == "zarr" and (image := open_ome_zarr(path, group)) is not None:
            ds = image
        elif format_name in containers.CONTAINER_FORMATS:
            opened = containers.open_arrays(path, format_name, group)
            if isinstance(opened, containers.UnlabelledArrays):
                ds = _decode_fields(containers.label_volume_arrays(opened))
            else:
                ds = _promote_grid_coordinates(opened)
        else:
            hints = {
                "directory": f", and not a Zarr store: pass its files, as in {path}/*",
                "unknown": ": for raw values pass shape= and dtype=",
            }
            hint = hints.get(
                format_name, " and holds no volume; particles open with lv.open_particles"
            )
            raise InputError(f"{path} is {FORMAT_DESCRIPTIONS[format_name]}{hint}")
        if not any(array.size and array.ndim > 1 for array in ds.data_vars.values()):
            raise InputError("it holds no grid of values; particles open with lv.open_particles")
        ds.encoding["token"] = tokenize(
            compute_fingerprint(path), ds.encoding.get("fingerprints"), group, repr(raw_options)
        )
        return ds


def _promote_grid_coordinates(ds: xr.Dataset) -> xr.Dataset:
    """Convert longitude, latitude and cell bounds from data variables to coordinates."""
    bounds_names = {
        v.attrs.get(key) for v in ds.variables.values() for key in ("bounds", "climatology")
    }
    geographic_names = [
        name
        for name, array in ds.items()
        if (is_longitude(array) or is_latitude(array))
        and sum(not is_pooled(array[dim]) for dim in array.dims) <= 2
    ]
    edges = [
        name
        for name, array in ds.items()
        if name in bounds_names
        or (re.search("_(bnds|bounds)$", str(name)) and array.shape[-1:] <= (4,))
    ]
    return ds.set_coords([*geographic_names, *edges])


def _is_slice(ds: xr.Dataset) -> bool:
    return bool(ds.attrs.get("slice_of_stack"))


def _assign_spacing(ds: xr.Dataset, grid: Grid, spacing: Any) -> xr.Dataset:
    if np.size(spacing) not in (1, len(grid.dims)):
        raise InputError(
            f"spacing={spacing!r} must be a scalar, or match the dimensions {grid.dims}"
        )
    for array in ds.data_vars.values():
        array.attrs = {k: value for k, value in array.attrs.items() if not k.startswith("affine")}
    steps = [check_positive("spacing", step) for step in np.resize(spacing, len(grid.dims))]
    # Auxiliary coordinates would take precedence over the new ones.
    replaced = [n for n, c in ds.coords.items() if set(c.dims) & set(grid.dims) and infer_axis(c)]
    return ds.drop_vars(replaced).assign_coords(
        {dim: step * np.arange(ds.sizes[dim]) for dim, step in zip(grid.dims, steps, strict=True)}
    )


def _chunk_volume(dataset: xr.Dataset, chunks: Any, token: str | None) -> xr.Dataset:
    dataset = dataset.copy()
    if chunks is None:
        chunks = {}
        # Variables share the chunks of the largest, so that their blocks align.
        for array in sorted(dataset.data_vars.values(), key=lambda array: array.nbytes):
            existing_chunks = array.chunks if token is None else None
            chunks.update(
                zip(array.dims, existing_chunks or choose_file_chunk_shape(array), strict=True)
            )
    elif isinstance(chunks, dict):
        chunks = {dim: size for dim, size in chunks.items() if dim in dataset.dims}
    # Coordinates of up to two dimensions are small and determine periodicity, so they are loaded.
    small_coords = {
        name: coord.variable.compute()
        for name, coord in dataset.coords.items()
        if coord.ndim <= 2 and name not in dataset.xindexes and not is_lazy(coord.variable._data)
    }
    if token is None and all(array.variable._in_memory for array in dataset.data_vars.values()):
        token = uuid.uuid4().hex  # avoids hashing the values
    chunked = dataset.chunk(chunks, token=token).assign_coords(small_coords)
    chunked.encoding = dataset.encoding
    return chunked


def _combine_files(parts: list[xr.Dataset], paths: list[str], grid: Grid) -> xr.Dataset:
    series: dict[frozenset[Hashable], list[xr.Dataset]] = {}
    for part, path in zip(parts, paths, strict=True):
        for name, coord in parts[0].coords.items():
            is_spatial = coord.ndim in (1, 2) and set(coord.dims) <= set(grid.dims)
            if is_spatial and not (
                name in part.coords and coord.variable.equals(part[name].variable)
            ):
                raise InputError(f"{path} and {paths[0]} have different grids: {name!r} differs")
        if any(part.sizes.get(dim) != parts[0].sizes[dim] for dim in grid.dims):
            raise InputError(f"{path} and {paths[0]} have grids of different sizes")
        if _get_affine(part) != _get_affine(parts[0]):
            raise InputError(f"{path} and {paths[0]} have different grids: the affine differs")
        fields = [name for name, array in part.items() if set(grid.dims[-2:]) <= set(array.dims)]
        series.setdefault(frozenset(fields), []).append(part)
    if len(series) > 1 and (shared := frozenset.intersection(*series)) in series:
        extra_names = sorted(map(str, frozenset.union(*series) - shared))
        raise InputError(f"only some files like {paths[0]} hold {', '.join(extra_names)}")
    try:
        joined = [_concatenate_series(files, grid) for files in series.values()]
        return xr.merge(joined, join="exact", compat="override", combine_attrs="override")
    except ValueError as error:
        raise InputError(f"the files like {paths[0]} cannot be combined: {error}") from error


def _concatenate_series(parts: list[xr.Dataset], grid: Grid) -> xr.Dataset:
    first = parts[0]
    if len(parts) == 1:
        return first
    pooled = [dim for dim in grid.pooled if dim in first.dims]
    scalars = [name for name, coord in first.coords.items() if coord.ndim == 0]
    differing = [
        name
        for name, coord in first.coords.items()
        if set(coord.dims) <= set(pooled)
        and not all(name in p.coords and coord.variable.equals(p[name].variable) for p in parts)
    ]
    # Concatenate along the dimension or scalar coordinate whose labels differ between files.
    indexed = [name for name in (*pooled, *scalars) if name in differing]
    auxiliary = [first[name].dims[0] for name in differing if first[name].ndim == 1]
    unlabelled = [dim for dim in pooled if dim not in first.coords and "time" in str(dim).lower()]
    auxiliary = [dim for dim in auxiliary if dim not in first.coords]
    new_dim_candidates = ("z",) if _is_slice(first) else ("time", "member", "file")
    new_dim = next(name for name in new_dim_candidates if name not in {*first.dims, *scalars})
    dim = [*indexed, *auxiliary, *unlabelled, new_dim][0]
    # Three-dimensional coordinates are too large to compare, and may move between files.
    heights = [name for name, coord in first.coords.items() if coord.ndim > 2 and infer_axis(coord)]
    # Beside variables that have the dimension, those without it are the same in every file.
    data_vars = "minimal" if dim in pooled else "all"
    joined = xr.concat(
        parts,
        dim,
        data_vars=data_vars,
        coords=[name for name in (*differing, *heights) if name not in (dim, *pooled)] or "minimal",
        compat="override",
        join="exact",
    )
    if dim != "z":
        return joined
    # With one slice per chunk, every voxel would be on a chunk boundary.
    largest = max(joined.data_vars.values(), key=lambda array: array.nbytes)
    joined = joined.chunk(z=choose_file_chunk_shape(largest)[0])
    if "slice_spacing" not in first.encoding:
        return joined
    step, attrs = first.encoding["slice_spacing"]
    return joined.assign_coords(z=("z", step * np.arange(len(parts)), attrs))


def _get_affine(ds: xr.Dataset) -> list[float]:
    """Return the affine of the variables, rounded to the precision of image headers."""
    matrix: Any = next(
        (array.attrs["affine"] for array in ds.values() if "affine" in array.attrs), []
    )
    return [float(f"{value:.5g}") for value in np.ravel(matrix)]


def _assign_periods(dataset: xr.Dataset, grid: Grid) -> xr.Dataset:
    periods = find_geometry(grid.trim(dataset), grid, curvilinear=False).periods
    for dim, axis, is_periodic in zip(grid.dims, grid.axes, grid.periodic, strict=True):
        period = abs(periods["xyz".index(axis)]) if is_periodic else 0.0
        values = dataset[dim].to_numpy() if dim in dataset.coords else np.arange(dataset.sizes[dim])
        dataset = dataset.assign_coords(
            {dim: (dim, values, {**dataset[dim].attrs, "modulo": period})}
        )
    return dataset
