"""`isosurface` and its result, `LazyMesh`."""

import copy
from typing import Any

import xarray as xr

from lvdask.core.devices import Array
from lvdask.datamodel.grid import Dims, Periodic
from lvdask.datamodel.missing import mask_distant_fill_values
from lvdask.storage.atomic import PathLike
from lvdask.storage.spill import save_with_spill_directory
from lvdask.surfaces import graphs
from lvdask.surfaces.field import Field, check_level
from lvdask.surfaces.mesh import create_mesh_dataset, get_axis_attrs


def isosurface(
    volume: xr.DataArray,
    level: float,
    *,
    sample: Any = None,
    spatial_dims: Dims = None,
    periodic: Periodic = None,
    curvilinear: bool = True,
) -> "LazyMesh":
    """Return the surface on which a volume has the value `level`; nothing is computed yet.

    The mesh has no duplicate vertices, and its arrays are the same for any chunking. It is closed
    except at the edges of the grid and beside cells that have a NaN or infinite corner, which give
    no triangle. Values at or above `level` are inside; normals and the winding of the triangles
    point away from them.

    Parameters
    ----------
    volume : xarray.DataArray
        Three spatial dimensions, backed by NumPy, CuPy or Dask.
    level : float
    sample : DataArray, or a list, dict or Dataset of them, optional
        Variables on the same grid, to be interpolated onto the vertices.
    spatial_dims : sequence of names, optional
        Needed only where names and CF attributes are ambiguous.
    periodic : bool or names, optional
        By default, a longitude that spans the circle. The cells between the last point and the
        first are meshed too, and the mesh is cut open there, so no triangle crosses the map.
    curvilinear : bool
        False prefers 1-D coordinates, where a volume also has 2-D longitudes or 3-D depths.

    Returns
    -------
    LazyMesh

    Examples
    --------
    >>> x = xr.DataArray(np.linspace(-1, 1, 20), dims="x")
    >>> ball = 1 - np.sqrt(x**2 + x.rename(x="y") ** 2 + x.rename(x="z") ** 2)
    >>> mesh = lv.isosurface(ball.chunk(8), 0.4, sample={"east": x}).compute()
    >>> mesh.sizes["vertex"] - mesh.sizes["face"] // 2  # the Euler characteristic of a sphere
    2
    >>> mesh["east"].dims
    ('vertex',)
    """
    level = check_level(level)
    return LazyMesh(Field(volume, spatial_dims, periodic, curvilinear, sample=sample), level)


class LazyMesh:
    """An isosurface that has not been computed. `lvdask.isosurface` makes one.

    Each of its methods reads every chunk of the volume once.

    Attributes
    ----------
    level : float
    """

    def __init__(self, field: Field, level: float) -> None:
        self._field, self.level = field, level

    def compute(self) -> xr.Dataset:
        """Return the mesh, on the device of the volume.

        Returns
        -------
        xarray.Dataset
            ``vertices`` (vertex, axis), float64, in the volume's own x, y and z; unit ``normals``
            (vertex, axis), float32; ``faces`` (face, corner); and each sampled variable (vertex).
            All have length 0 if the level is never crossed.

        Examples
        --------
        >>> peak = xr.DataArray(np.pad([[[1]]], 1), dims=("z", "y", "x"))
        >>> lv.isosurface(peak, 0.5).compute()["vertices"].values[0]
        array([1. , 1. , 0.5])
        """
        field = self._prepare_field()
        return self._to_dataset(field, graphs.compute_mesh(field, self.level))

    def to_zarr(self, path: PathLike) -> None:
        """Save the Dataset of `compute` chunk by chunk; `lvdask.load` opens it.

        Parameters
        ----------
        path : path
            An earlier lvdask result there is replaced atomically. Writing needs disk space for an
            uncompressed copy of the mesh in the same directory.

        Examples
        --------
        >>> peak = xr.DataArray(np.pad([[[1]]], 1), dims=("z", "y", "x"))
        >>> lv.isosurface(peak, 0.5).to_zarr(directory / "peak.zarr")
        >>> lv.load(directory / "peak.zarr").sizes["face"]
        8
        """

        def prepare_result(scratch_directory: str) -> tuple[dict[str, Any], xr.Dataset]:
            field = self._prepare_field()
            return {}, self._to_dataset(
                field, graphs.build_spilled_mesh(field, self.level, scratch_directory)
            )

        save_with_spill_directory(path, "Dataset", prepare_result)

    _save_in_parts = to_zarr  # what `lvdask.save` calls

    def __repr__(self) -> str:
        field = self._field
        sizes = ", ".join(
            f"{d}: {n}" for d, n in zip(field.grid.dims, field.data.shape, strict=True)
        )
        return f"<LazyMesh of {field.name or 'a volume'} ({sizes}) at level {self.level:g}>"

    def _prepare_field(self) -> Field:
        field = copy.copy(self._field.load_coordinates())
        field.data = mask_distant_fill_values(field.data, [self.level])
        return field

    def _to_dataset(self, field: Field, arrays: dict[str, Array]) -> xr.Dataset:
        attrs = {"level": self.level, "variable": field.name, **get_axis_attrs(field.geometry)}
        return create_mesh_dataset(arrays, attrs, field.sample_attrs)
