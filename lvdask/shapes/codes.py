"""Shape codes as labelled arrays: their coordinates, and input validation."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.devices import Array, to_cpu
from lvdask.core.errors import InputError

_COLUMNS = ["source", "level", "points", "triangles", "area", "volume", "cavity", "wraps", *"xyz"]
_COLUMNS += [f"{axis}_{end}" for axis in "xyz" for end in ("min", "max")]
_COLUMN_ORDER = {name: rank for rank, name in enumerate(_COLUMNS)}


class Codes(NamedTuple):
    """Unit vectors (shapes, latent), one table row for each, and their model's name or ""."""

    rows: np.ndarray
    table: pd.DataFrame
    model: str


def label_codes(rows: Array, table: pd.DataFrame, model: str) -> xr.DataArray:
    """Return codes with the table's columns as coordinates."""
    coords: dict[Any, Any] = {
        name: ("shape", column.to_numpy(None if column.dtype.kind in "biufmM" else object))
        for name, column in table.items()
    }
    # `model` is a coordinate, because xr.concat keeps only the first array's attributes.
    return xr.DataArray(rows, coords | {"model": model}, ("shape", "latent"), "code")


def read_codes(codes: Any) -> Codes:
    """Validate and normalise one or more codes, and collect their coordinates in a table."""
    if isinstance(codes, xr.DataArray):
        codes = to_cpu(codes).compute()
    rows, model = read_unit_vectors(codes)
    table = pd.DataFrame(index=pd.RangeIndex(len(rows), name="shape"))
    if isinstance(codes, xr.DataArray):
        latent_dim = "latent" if "latent" in codes.dims else codes.dims[-1]
        # Restore the column order: a loaded array has its coordinates in alphabetical order.
        for name in sorted(
            codes.coords, key=lambda name: _COLUMN_ORDER.get(str(name), len(_COLUMN_ORDER))
        ):
            coord = codes.coords[name]
            if latent_dim not in coord.dims and name not in ("model", "shape"):
                table[str(name)] = to_pandas_column(np.broadcast_to(coord.values, len(rows)))
    return Codes(rows, table, model)


def to_pandas_column(values: np.ndarray) -> np.ndarray:
    """Return a copy of a coordinate, with NumPy string dtypes converted to object."""
    return values.astype(object if values.dtype.kind in "UT" else values.dtype)


def read_unit_vectors(codes: Any) -> tuple[np.ndarray, str]:
    """Return one or more codes as float32 unit vectors, and the name of their model."""
    model = ""
    if isinstance(codes, xr.DataArray):
        if "model" in codes.coords:
            names = pd.unique(codes.coords.variables["model"].values.ravel())
            if len(names) > 1:
                raise create_model_mismatch_error(*names[:2])
            model = str(names[0]) if len(names) else ""
        codes = codes.data.T if codes.dims[:1] == ("latent",) else codes.data
    if not (hasattr(codes, "dtype") or isinstance(codes, list | pd.DataFrame)):
        raise InputError(
            f"expected codes, not a {type(codes).__name__}: create them with "
            "lv.ShapeAutoencoder().fit(shapes).transform(shapes)"
        )
    try:
        rows = np.asarray(to_cpu(codes) if hasattr(codes, "device") else codes, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"codes must be an array of numbers: {error}") from error
    if rows.ndim not in (1, 2) or not rows.shape[-1]:
        raise InputError(f"codes must be shaped (shape, latent) or (latent,), not {rows.shape}")
    rows = np.atleast_2d(rows)
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if len(invalid := np.flatnonzero(~(np.isfinite(lengths) & (lengths > 0)))):
        raise InputError(f"code {invalid[0]} is all zeros or not finite, so it has no direction")
    return np.divide(rows, lengths[:, None], out=np.empty(rows.shape, np.float32)), model


def create_model_mismatch_error(one: str, other: str) -> InputError:
    """Return the error for codes that cannot be compared."""
    return InputError(
        f"codes from different models ({one or 'unnamed'} and {other or 'unnamed'}) cannot be "
        "compared: transform all shapes with the same fitted model"
    )


def disambiguate_sources(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with a distinct source for each fingerprint: "name", "name (2)", ..."""
    if not {"source", "fingerprint"} <= set(table) or table.empty:
        return table
    volume_indices, volumes = pd.MultiIndex.from_frame(table[["source", "fingerprint"]]).factorize()
    owners: dict[str, int] = {}
    names = []
    for source, fingerprint in volumes:
        candidates = (f"{source} ({n})".lstrip() if n > 1 else source for n in itertools.count(1))
        for name in candidates:
            if not fingerprint or owners.setdefault(name, fingerprint) == fingerprint:
                names.append(name)
                break
    return table.assign(source=pd.Series(names).take(volume_indices).set_axis(table.index))


def find_source_rows(table: pd.DataFrame, source: Any) -> np.ndarray:
    """Return the indices of the rows from `source`, which is a name or a list of names."""
    available = table["source"].unique() if "source" in table else []
    requested = list(source) if np.iterable(source) and not isinstance(source, str) else [source]
    if not requested or not set(requested) <= set(available):
        raise InputError(f"source must be among {format_names(available)}, not {source!r}")
    return np.flatnonzero(table["source"].isin(requested))


def format_names(names: Any) -> str:
    """Format the first few names for an error message."""
    return ", ".join(map(repr, names[:8])) + (", …" if len(names) > 8 else "") or "none"
