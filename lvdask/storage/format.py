"""The saved format: a Zarr group that xarray can open, with a header in one attribute."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

import pandas as pd
import xarray as xr

from lvdask.core.devices import to_cpu
from lvdask.core.errors import InputError, MissingFileError, OverwriteError
from lvdask.core.version import VERSION
from lvdask.storage.atomic import (
    PathLike,
    find_latest_complete,
    lock_path,
    resolve_local_path,
    write_atomically,
)
from lvdask.storage.dataset_encoding import decode_dataset, decode_format_1, encode_dataset
from lvdask.storage.permissions import check_writable
from lvdask.storage.provenance import (
    HEADER_ATTRIBUTE,
    count_entries,
    find_foreign_content,
    is_rewritten,
    write_signature,
)
from lvdask.storage.provenance import read_header as read_header
from lvdask.storage.serialization import decode_value, encode_value
from lvdask.storage.table_encoding import decode_table, encode_table

FORMAT = 2
_VALUES = "values"


@runtime_checkable
class Storable(Protocol):
    """An object that is saved as parameters and a Dataset; its class name is its kind."""

    def _to_stored(self) -> tuple[dict[str, Any], xr.Dataset]: ...

    @classmethod
    def _from_stored(cls, params: dict[str, Any], data: xr.Dataset) -> Self: ...


def save(obj: Any, path: PathLike, parts: Mapping[str, Any] | None = None) -> None:
    """Save a result or a fitted estimator as a Zarr directory, atomically.

    Lazy data is computed and written chunk by chunk. An earlier lvdask result at `path` is
    replaced, and keeps its permissions; anything else there, or a write-protected result, raises
    `OverwriteError`. `load` returns identical values, dtypes and attributes.

    Parameters
    ----------
    obj : xarray.Dataset, xarray.DataArray, pandas.DataFrame or estimator
    path : path
    parts : dict, optional
        Further objects to store in subdirectories, each read by ``lv.load(f"{path}/{name}")``.

    Examples
    --------
    >>> lv.save(xr.DataArray([1, 2], name="n"), directory / "n.zarr")
    >>> lv.load(directory / "n.zarr").values
    array([1, 2])
    """
    if hasattr(type(obj), "_save_in_parts") and not parts:  # meshes, whose size is not yet known
        obj._save_in_parts(path)
        return
    with open_result_draft(path) as draft:
        write_result(draft, *_to_stored_form(obj), parts or {})


@contextlib.contextmanager
def open_result_draft(path: PathLike) -> Iterator[Path]:
    """Yield a path for `write_result`; it replaces `path` when the block ends without error."""
    # Checked twice, since another process may write to `path` during a long computation.
    with write_atomically(check_replaceable(path), check=_check_existing_result) as draft:
        yield draft


def check_replaceable(path: PathLike) -> Path:
    """Return `path` resolved; raise unless it is absent, empty or only an lvdask result."""
    target = resolve_local_path(path)
    if target.exists():
        with lock_path(target):
            _check_existing_result(target)
    return target


def _check_existing_result(path: Path) -> None:
    if path.exists() and (reason := find_foreign_content(path)):
        raise OverwriteError(f"{path} {reason}, so it is not replaced: choose another path")
    check_writable(path)


def write_result(
    directory: Path,
    kind: str,
    params: Mapping[str, Any],
    data: xr.Dataset,
    parts: Mapping[str, Any],
) -> None:
    """Write a result of the given kind to a new directory, not atomically."""
    import zarr

    from lvdask.parallel.scheduling import compute_with_progress

    for name in [*data.variables, *parts]:
        if not isinstance(name, str) or set(name) & set("/\\\0") or name[:1] in ("", "."):
            raise InputError(f"cannot save {name!r}: rename it, with no slash and no leading dot")
        if name == "zarr.json":
            raise InputError("cannot save 'zarr.json': Zarr reserves this name, so rename it")
    if clash := set(parts) & set(data.variables):
        raise InputError(f"parts and variables share the name {clash.pop()!r}")
    stored_params = {
        name: encode_value(value, f"the parameter {name!r}") for name, value in params.items()
    }
    data, schema = encode_dataset(to_cpu(data))
    writes = data.to_zarr(directory, mode="w-", zarr_format=2, consolidated=False, compute=False)
    if any(variable.chunks is not None for variable in data.variables.values()):
        compute_with_progress("computing, saving", writes)
    for name, part in parts.items():
        save(part, directory / name)
    header = {
        "format": FORMAT,
        "kind": kind,
        "params": stored_params,
        "version": VERSION,
        "entries": count_entries(directory),
        "schema": schema,
    }
    group = zarr.open_group(directory, mode="r+", zarr_format=2, use_consolidated=False)
    group.attrs[HEADER_ATTRIBUTE] = json.dumps(header)
    zarr.consolidate_metadata(directory, zarr_format=2)
    write_signature(directory)


def read_result(path: PathLike) -> tuple[str, dict[str, Any], xr.Dataset]:
    """Return the kind, the parameters and the lazy Dataset saved at `path`."""
    header, store = open_checked_store(path)
    stored = xr.open_zarr(
        store,
        zarr_format=2,
        consolidated=(store.root / ".zmetadata").exists(),
        decode_cf=False,
        create_default_indexes=False,
    )
    del stored.attrs[HEADER_ATTRIBUTE]
    if header["format"] == 1:
        return header["kind"], header["params"], decode_format_1(stored)
    params = {name: decode_value(value) for name, value in header["params"].items()}
    return header["kind"], params, decode_dataset(stored, header["schema"])


def open_checked_store(path: PathLike) -> tuple[dict[str, Any], Any]:
    """Return the header and the Zarr store of a result, if it is complete and of a known format."""
    from lvdask.storage.zarr_store import ChangeDetectingStore

    directory = find_latest_complete(resolve_local_path(path))
    if not directory.exists():
        raise MissingFileError(f"{path} does not exist")
    store, header = ChangeDetectingStore(directory), read_header(directory)
    if header is None:
        raise InputError(f"{path} was not saved by lvdask; use an lv.open_* function")
    if header["format"] > FORMAT:
        raise InputError(
            f"{path} has format {header['format']}, from lvdask {header['version']}, and this "
            f"is lvdask {VERSION}, which reads up to format {FORMAT}: upgrade lvdask"
        )
    present = count_entries(directory)
    damaged = [name for name, count in header["entries"].items() if present.get(name, -1) < count]
    # An inherited header lists the entries of another store.
    if damaged and not is_rewritten(directory, header):
        raise InputError(f"{path} is damaged: {', '.join(damaged)} is missing or incomplete")
    return header, store


def decode_plain_object(kind: str, params: dict[str, Any], data: xr.Dataset) -> Any:
    """Rebuild a saved Dataset, DataArray or DataFrame."""
    if kind == "DataArray" and len(data.data_vars) == 1:  # Another program can append variables.
        (array,) = data.data_vars.values()
        array.name = params["name"]
        return array
    return decode_table(params, data) if kind == "DataFrame" else data


def get_stored_fields(record: object, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the attributes of `record` by stored key; `keys` is ``{attribute: stored_key}``."""
    return {key: getattr(record, attribute) for attribute, key in keys.items()}


def get_library_class(obj: object) -> type:
    """Return the class of `obj`, or for a user's subclass the lvdask class that it extends."""
    for cls in type(obj).__mro__:
        # `Estimator`, in lvdask.learning, is abstract.
        if cls.__module__.startswith("lvdask.") and ".learning." not in cls.__module__:
            return cls
    raise InputError(f"cannot save a {type(obj).__name__}: lv.load does not know this class")


def _to_stored_form(obj: Any) -> tuple[str, dict[str, Any], xr.Dataset]:
    if isinstance(obj, Storable):
        return get_library_class(obj).__name__, *obj._to_stored()
    if isinstance(obj, xr.Dataset):
        return "Dataset", {}, obj
    if isinstance(obj, xr.DataArray):
        name = obj.name if isinstance(obj.name, str) and obj.name.isidentifier() else _VALUES
        if name in {*obj.coords, *obj.dims}:
            name = _VALUES
        while name in {*obj.coords, *obj.dims}:
            name += "_"
        return "DataArray", {"name": obj.name}, obj.to_dataset(name=name)
    if isinstance(obj, pd.DataFrame):
        return "DataFrame", *encode_table(obj)
    raise InputError(
        f"cannot save a {type(obj).__name__}: pass an xarray object, a pandas DataFrame or "
        "a fitted lvdask estimator"
    )
