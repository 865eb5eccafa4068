"""Selecting the attribute columns of a particle Dataset."""

from collections.abc import Sequence

import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.integers import mask_sentinel
from lvdask.datamodel.particles import DIM, get_axis_names, split_components

MAX_COLUMNS = 256


def choose_attributes(ds: xr.Dataset, attributes: str | Sequence[str] | None) -> list[str]:
    """Return the named variables; by default the floating-point ones, since integers are labels."""
    if attributes is None:
        return [str(k) for k, v in ds.data_vars.items() if DIM in v.dims and v.dtype.kind == "f"]
    return list(dict.fromkeys([attributes] if isinstance(attributes, str) else attributes))


def get_attribute_columns(
    ds: xr.Dataset, names: Sequence[str]
) -> tuple[list[xr.Variable], list[str]]:
    """Return every component of the named variables, and the name of the variable of each."""
    columns: list[xr.Variable] = []
    variables = []
    for name in names:
        if name not in ds.variables or DIM not in ds[name].dims:
            known = [
                str(k) for k in ds.variables if DIM in ds[k].dims and k not in get_axis_names(ds)
            ]
            raise InputError(
                f"the particles have no attribute {name!r}; they have {', '.join(known) or 'none'}"
            )
        if ds[name].dtype.kind not in "biuf":
            raise InputError(f"the attribute {name!r} holds {ds[name].dtype}, not real numbers")
        if len(columns) + ds[name].size // ds.sizes[DIM] > MAX_COLUMNS:
            raise InputError(f"the attributes have over {MAX_COLUMNS} components: choose fewer")
        parts = split_components(ds, name).values()
        columns += map(mask_sentinel, parts)
        variables += [name] * len(parts)
    return columns, variables
