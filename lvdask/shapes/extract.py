"""`extract_shapes`: the first stage of IsoExplorer."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.devices import is_lazy, to_cpu
from lvdask.core.errors import InputError, check_count, check_positive
from lvdask.datamodel.grid import Dims, Periodic
from lvdask.datamodel.missing import mask_distant_fill_values
from lvdask.objects.label.meshes import label_isosurfaces
from lvdask.objects.measure.meshes import CoordinateSystem
from lvdask.shapes.collection import Shapes
from lvdask.shapes.levels import prepare_levels, smooth_volume
from lvdask.shapes.mesh_stores import VolumeMeshStore
from lvdask.surfaces.field import Field, check_level

MAX_LEVELS = 2**16
MAX_SMOOTH = 64


def extract_shapes(
    volume: xr.DataArray,
    n_levels: int = 255,
    *,
    levels: Sequence[float] | None = None,
    min_points: int = 1500,
    smooth: float | Mapping[Hashable, float] = 0,
    source: str | None = None,
    scale: Mapping[Hashable, float] | None = None,
    spatial_dims: Dims = None,
    periodic: Periodic = None,
    curvilinear: bool = True,
) -> Shapes:
    """Split the isosurfaces of many levels into connected components, and measure them.

    Components are merged across chunk and periodic boundaries. Each chunk is read once, or twice if
    the value range is needed. Only the table is kept: meshes are extracted on demand, so call
    `Shapes.save` if they will be read often.

    Parameters
    ----------
    volume : xarray.DataArray
        As for `lvdask.isosurface`.
    n_levels : int
        The number of evenly spaced levels in the range of the values. Undeclared fill values,
        such as -999 or 1e37, are missing, and an isolated extreme value gets one level.
    levels : sequence of float, optional
        The levels themselves, in place of `n_levels`.
    min_points : int
        Components with fewer vertices are dropped, with a warning if none remains.
    smooth : float, or dict by dimension
        The standard deviation, in voxels, of a Gaussian to smooth with first. Missing values stay
        missing, and are excluded from their neighbours' means.
    source : str, optional
        The volume's name in the table; by default its own, with its time or member.
    scale : dict, optional
        Length per unit of an axis that is not a length, such as ``{"level": 8.0}`` for
        hectopascals; in metres, or in the unit that the other axes share.
    spatial_dims, periodic, curvilinear : optional
        As for `lvdask.isosurface`.

    Returns
    -------
    Shapes
        In the order of their levels, and within a level the largest first.

    Examples
    --------
    >>> x = xr.DataArray(np.linspace(-1, 1, 60), dims="x")
    >>> x = x.assign_coords(x=x)
    >>> ball = 1 - np.sqrt(x**2 + x.rename(x="y") ** 2 + x.rename(x="z") ** 2)
    >>> table = lv.extract_shapes(ball, levels=[-0.1, 0.5]).table
    >>> table[["level", "area", "volume"]].round(1).values
    array([[-0.1, 11.1,  nan],
           [ 0.5,  3.1,  0.5]])
    """
    min_points = check_count("min_points", min_points, 0)
    field = Field(volume, spatial_dims, periodic, curvilinear, scale).load_coordinates()
    space, grid = CoordinateSystem.from_geometry(field.geometry), field.grid
    for dim, axis, wraps in zip(grid.dims, grid.axes, grid.periodic, strict=True):
        if space.spherical and wraps and axis != "x":
            raise InputError(
                f"on a globe only longitude can be periodic, not {dim!r}: pass "
                f"periodic={grid.dims[grid.axes.index('x')]!r}"
            )
    if levels is not None:
        level_values = levels if np.iterable(levels) else [levels]
        n_levels = len(selected_levels := np.unique([check_level(level) for level in level_values]))
    elif np.iterable(n_levels):
        raise InputError("n_levels is a count: pass the levels themselves as levels=[...]")
    if check_count("the number of levels", n_levels) > MAX_LEVELS:
        raise InputError(f"the number of levels must be at most {MAX_LEVELS:,}, not {n_levels:,}")
    sigmas = _check_sigmas(smooth, grid.dims)
    if levels is None:
        field.data, selected_levels = prepare_levels(field.data, n_levels, sigmas, grid.periodic)
    else:
        field.data = mask_distant_fill_values(field.data, selected_levels.tolist())
        if any(sigmas):
            field.data = smooth_volume(field.data, sigmas, grid.periodic)
    components = label_isosurfaces(field, selected_levels, max(min_points, 1), space)
    if not len(components.table):
        reason = "the values cross none of the levels"
        if largest := components.max_point_count:
            reason = f"the largest component has {largest:,} points: lower min_points={min_points}"
        warnings.warn(f"no shapes were found, since {reason}", stacklevel=2)
    source = _format_source_name(field) if source is None else source
    return Shapes._from_store(
        VolumeMeshStore(field, components), source, [space], 0, components.fingerprint
    )


def _check_sigmas(smooth: Any, dims: tuple[Hashable, ...]) -> list[float]:
    by_dim = smooth if isinstance(smooth, Mapping) else dict.fromkeys(dims, smooth or 0)
    if unknown := set(by_dim) - set(dims):
        raise InputError(f"smooth names {unknown.pop()!r}, which is not among {dims}")
    sigmas = [check_positive("smooth", by_dim[dim]) if by_dim.get(dim) else 0.0 for dim in dims]
    if max(sigmas) > MAX_SMOOTH:
        raise InputError(
            f"smooth is in voxels and must be at most {MAX_SMOOTH}, not {max(sigmas):g}: "
            "coarsen the volume first"
        )
    return sigmas


def _format_source_name(field: Field) -> str:
    labels = [
        f"{name}={to_cpu(coord).expand_dims('one').to_series().iloc[0]}"
        for name, coord in field.coords.items()
        if coord.ndim == 0 and not is_lazy(coord)
    ]
    return f"{field.name} ({', '.join(labels)})".strip() if labels else field.name
