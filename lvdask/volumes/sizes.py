"""The sizes of a volume's cells, as weights for the statistics of its values."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.devices import Array, is_lazy
from lvdask.core.errors import InputError
from lvdask.datamodel.coordinates import load_horizontal_coordinates
from lvdask.datamodel.geometry import find_geometry
from lvdask.datamodel.grid import find_grid
from lvdask.volumes.fields import Fields


@dataclasses.dataclass(frozen=True)
class CellSizes:
    """The sizes of the cells of trimmed fields.

    Attributes
    ----------
    factors : list of arrays
        They broadcast against the fields, and their product is the size of each cell.
    attrs : dict
        The attributes of a sum of sizes.
    error : str or None
        The reason that the sizes are relative, or None if they are physical.
    """

    factors: list[Array]
    attrs: dict[str, str]
    error: str | None = None

    @property
    def is_uniform(self) -> bool:
        """Whether all cells are equally large, to the precision of float32 coordinates."""
        return not any(is_lazy(f) or np.ptp(f) > 1e-3 * f.max() for f in self.factors)


def compute_cell_sizes(
    volume: xr.DataArray | xr.Dataset, fields: Fields, scale: Mapping[Hashable, float] | None = None
) -> CellSizes:
    """Return the cell sizes of the trimmed `fields`, which were extracted from `volume`."""
    grid, scale = fields.grid, dict(scale or {})
    source: Any = volume if isinstance(volume, xr.Dataset) else fields.like
    source = load_horizontal_coordinates(grid.trim(source), grid)
    dims = list(fields.like.dims)
    geometry = find_geometry(source, grid.include_pooled(dims), scale)
    for dim, axis in zip(grid.dims, grid.axes, strict=True):
        # A single level with no stated bounds has no thickness: its features have areas.
        if source.sizes[dim] == 1 and axis not in geometry.bounds and len(grid.dims) == 3:
            others = [other for other in grid.dims if other != dim]
            periodic_dims = [other for other in others if grid.periodic[grid.dims.index(other)]]
            grid = find_grid(source := source.isel({dim: 0}), others, periodic_dims)
            dims.remove(dim)
            scale.pop(dim, None)
            geometry = find_geometry(source, grid.include_pooled(dims), scale)
    power, error = len(grid.dims), None
    attrs = {"long_name": "volume" if power == 3 else "area"}
    if fields.grid.pooled:
        attrs["long_name"] += f", mean over {', '.join(map(str, fields.grid.pooled))}"
    try:
        factors = geometry.compute_cell_factors()
        if geometry.unit:
            attrs["units"] = f"{geometry.unit}{power}"
    except InputError as cause:
        factors, error = geometry.compute_relative_factors(), str(cause)
    index = tuple(slice(None) if dim in dims else None for dim in fields.like.dims)
    return CellSizes([np.where(np.isnan(f), 0, f)[index] for f in factors], attrs, error)
