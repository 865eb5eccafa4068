"""Export of results to external file formats."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.devices import is_lazy, to_cpu
from lvdask.core.errors import InputError, OverwriteError, import_extra
from lvdask.datamodel.particles import as_dataset
from lvdask.io.export import meshes, netcdf, tables, vtk
from lvdask.storage.atomic import (
    SIGNATURE,
    PathLike,
    check_file_replaceable,
    resolve_local_path,
    write_atomically,
)
from lvdask.storage.permissions import check_writable
from lvdask.surfaces import LazyMesh
from lvdask.surfaces.mesh import create_mesh_dataset, is_mesh

_WRITERS: dict[str, Callable[[xr.Dataset, Path], None]] = {
    ".nc": netcdf.write_netcdf,
    ".parquet": tables.write_parquet,
    ".csv": tables.write_csv,
    **dict.fromkeys(vtk.SUFFIXES, vtk.write_vtk),
}
SUFFIXES = tuple(dict.fromkeys([*meshes.WRITERS, *_WRITERS]))


def export(obj: Any, path: PathLike) -> None:
    """Write a result atomically in an external format, which the suffix of `path` selects.

    netCDF, Parquet and CSV are written chunk by chunk. The other formats hold the result in memory,
    and need the ``formats`` extra. A file is replaced only if it has lvdask's signature, which CSV
    cannot store.

    Parameters
    ----------
    obj : xarray.Dataset, xarray.DataArray, DataFrame, LazyMesh, Shapes or ShapeIndex
    path : path
        ``.nc`` takes anything, with CF attributes. ``.parquet`` and ``.csv`` take particles, tables
        and volumes, with a row for each item. For VTK, particles go to ``.vtp`` or ``.vtu``, and
        volumes to ``.vti`` (uniform), ``.vtr`` (rectilinear) or ``.vts`` (any coordinates);
        ``.vtk`` takes all of these. Meshes go to ``.vtp``, ``.vtu``, ``.vtk``, ``.ply``, ``.obj``
        or ``.stl``, and tracks to ``.vtp`` as lines. Shapes go to a mesh file as one mesh, with
        ``shape`` and ``level`` on its vertices, and to ``.csv`` or ``.parquet`` as their table.

    Examples
    --------
    >>> lv.export(lv.datasets.halos(100), directory / "halos.parquet")
    >>> lv.open_particles(directory / "halos.parquet").sizes["particle"]
    100
    >>> peak = xr.DataArray(np.pad([[[1]]], 1), dims=("z", "y", "x"))
    >>> lv.export(peak, directory / "peak.vti")
    >>> lv.export(lv.isosurface(peak, 0.5), directory / "peak.ply")
    """
    resolve_local_path(path)
    suffix = Path(path).suffix.lower()
    if _is_shape_collection(obj) and suffix in (".csv", ".parquet"):
        obj = obj.table.reset_index()
    if suffix in meshes.WRITERS and (_is_surface(obj) or suffix not in _WRITERS):
        write = functools.partial(_write_mesh, meshes.get_mesh_writer(path))
    elif suffix in _WRITERS:
        if suffix in vtk.SUFFIXES:
            import_extra("pyvista", "formats")
        write = functools.partial(_write_dataset, _WRITERS[suffix])
    else:
        suffixes = ", ".join(SUFFIXES)
        raise InputError(f"{path}: the suffix must be one of {suffixes}; for Zarr use lv.save")
    # Checked twice, since another process may write to `path` during a long computation.
    with write_atomically(
        _check_replaceable(path), check=lambda _: _check_replaceable(path)
    ) as temporary_path:
        write(obj, temporary_path)


def to_pyvista(obj: Any) -> Any:
    """Return a copy of a mesh, of particles or of a volume as a PyVista object.

    Parameters
    ----------
    obj : LazyMesh, Shapes, xarray.Dataset or xarray.DataArray

    Returns
    -------
    pyvista.DataSet
        ``PolyData`` for meshes and particles, and for a volume the most specific grid type.

    Examples
    --------
    >>> peak = xr.DataArray(np.pad([[[1]]], 1), dims=("z", "y", "x"))
    >>> lv.to_pyvista(lv.isosurface(peak, 0.5)).n_cells
    8
    """
    return vtk.to_vtk_object(_to_dataset(obj))


def _check_replaceable(path: PathLike) -> Path:
    if Path(path).suffix.lower() == ".csv" and resolve_local_path(path).exists():
        raise OverwriteError(f"{path} exists, and a CSV file is never replaced: remove it first")
    # netCDF has no space for a signature in its header, but ignores trailing bytes.
    if (target := resolve_local_path(path)).is_file() and target.stat().st_size > len(SIGNATURE):
        with target.open("rb") as file:
            file.seek(-len(SIGNATURE), os.SEEK_END)
            if file.read() == SIGNATURE.encode():
                check_writable(target)
                return target
    return check_file_replaceable(path)


def _is_surface(obj: Any) -> bool:
    return isinstance(obj, LazyMesh) or is_mesh(obj) or _is_shape_collection(obj)


def _is_shape_collection(obj: Any) -> bool:
    return type(obj).__name__ in ("Shapes", "ShapeIndex")  # a higher layer, so not importable


def _merge_shapes(obj: Any) -> xr.Dataset:
    """Return a collection of shapes as one mesh, with ``shape`` and ``level`` on its vertices."""
    if not (shapes := getattr(obj, "shapes", obj)):
        raise InputError(f"this {type(obj).__name__} holds no mesh: write its table, as .csv")
    parts = [to_cpu(mesh) for mesh in shapes]
    sizes = [part.sizes["vertex"] for part in parts]
    starts = np.cumsum([0, *sizes])
    arrays = {
        **{name: np.concatenate([p[name].data for p in parts]) for name in ("vertices", "normals")},
        "faces": np.concatenate([part["faces"].data + starts[k] for k, part in enumerate(parts)]),
        "shape": np.repeat(np.arange(len(parts), dtype=np.int32), sizes),
        "level": np.repeat(shapes.table["level"].to_numpy(), sizes),
    }
    return create_mesh_dataset(arrays, {})


def _write_mesh(write: Callable[[meshes.HostMesh, Path], None], obj: Any, path: Path) -> None:
    if not _is_surface(obj):
        raise InputError(
            f"this {type(obj).__name__} is not a mesh, which {path.suffix} requires: pass "
            "the result of lv.isosurface or one shape, such as shapes[0], or write .nc or .vtk"
        )
    write(meshes.HostMesh.from_dataset(_to_dataset(obj)), path)


def _write_dataset(write: Callable[[xr.Dataset, Path], None], obj: Any, path: Path) -> None:
    is_table_format = write in (tables.write_parquet, tables.write_csv)
    write(_to_dataset(obj, keep_pandas_dtypes=is_table_format), path)


def _to_dataset(obj: Any, keep_pandas_dtypes: bool = False) -> xr.Dataset:
    if isinstance(obj, LazyMesh):
        obj = obj.compute()
    elif _is_shape_collection(obj):
        obj = _merge_shapes(obj)
    elif isinstance(obj, xr.DataArray):
        taken_names = {None, *obj.coords, *obj.dims}
        name = "values" if obj.name in taken_names else obj.name
        while name in taken_names:
            name = f"{name}_"
        obj = obj.to_dataset(name=name)
    elif isinstance(obj, pd.DataFrame) or (is_lazy(obj) and hasattr(obj, "columns")):
        obj = tables.dataframe_to_dataset(obj, keep_pandas_dtypes)
    if not isinstance(obj, xr.Dataset):
        raise InputError(
            f"cannot export a {type(obj).__name__}: pass an xarray object, a DataFrame or a mesh; "
            "a fitted estimator is saved with lv.save"
        )
    if not keep_pandas_dtypes:
        obj = as_dataset(obj)
    return netcdf.assign_cf_attrs(to_cpu(obj))
