"""`explore`: create the explorer for a result in memory or on disk."""

import importlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

import lvdask as lv
from lvdask.core.devices import to_device
from lvdask.core.errors import InputError
from lvdask.storage.atomic import resolve_local_path

if TYPE_CHECKING:
    from lvdask.dashboard.explorer import Explorer

# For self-contained results: the module that defines ``open_explorer``.
_MODULE_BY_CLASS = {"Shapes": "shapes", "ShapeIndex": "shapes", "ParameterStudy": "study"}
_PARTS = ("model", "kmeans", "tree", "groups", "table", "track", "association")
_PART_BY_CLASS = {
    "PatchAutoencoder": "model",
    "Voxel2Vec": "model",
    "KMeans": "kmeans",
    "ClusterTree": "tree",
}
_PART_BY_VARIABLE = {"association": "association", "layout_radius": "features", "lost": "track"}


def explore(
    data: Any,
    *results: Any,
    step: int | None = None,
    source: Any = None,
    device: str = "cpu",
    seed: int = 0,
) -> "Explorer":
    """Open linked views of a result: as a cell's output in Jupyter, or with ``.serve()``.

    Each control of the page is a method of the returned explorer, and each result is an
    attribute. This needs the ``dashboard`` extra.

    Parameters
    ----------
    data : path, particles, series of particles, volume, Shapes, ShapeIndex or ParameterStudy
        A path is a result of the command ``particles``, ``volume``, ``shapes`` or ``study``, or of
        an explorer's ``save``.
    *results
        In any order. For particles: latent vectors, a `PatchAutoencoder` or both, and optionally
        a `ClusterTree`, a `KMeans` or a track. For a volume: any of a `Voxel2Vec`, the result of
        its ``classify``, and that of `association`. For shapes: their codes or model.
    step : int, optional
        The step of a series to start at, which the latent vectors belong to; by default the last.
    source : files, series or volume, optional
        The input of a saved result, if it has moved.
    device : {"cpu", "gpu"}
        The device that a saved result is loaded to.
    seed : int

    Returns
    -------
    An explorer for that kind of data.

    Examples
    --------
    >>> ds = lv.datasets.halos(2000)
    >>> app = lv.explore(ds, ds["velocity"])
    >>> app.split(k=3)
    [1, 2, 3]
    >>> app.select(2)
    >>> app.rename("stream")
    >>> app.save(directory / "explored.zarr")
    >>> lv.explore(directory / "explored.zarr").tree.table["name"].tolist()
    ['', '', 'stream', '']
    """
    opened_path = resolve_local_path(data) if isinstance(data, str | os.PathLike) else None
    if opened_path:
        data = lv.load(opened_path)
    if (kind := type(data).__name__) in _MODULE_BY_CLASS:
        if step is not None or source is not None or device != "cpu":
            raise InputError(f"step, source and device do not apply to {kind}: omit them")
        module = importlib.import_module(f"lvdask.dashboard.{_MODULE_BY_CLASS[kind]}")
        return module.open_explorer(data, results, opened_path, seed)
    parts: dict[str, Any] = {}
    for result in results:
        if (name := _get_part_name(result)) in parts:
            raise InputError(f"two of the results are both the {name}: pass one")
        parts[name] = result
    if opened_path:
        if step is not None:
            raise InputError(f"step={step!r} does not apply to a saved result: call go_to(step)")
        return _open_saved(data, opened_path, parts, source, device, seed)
    if source is not None:
        raise InputError("source= is for a saved result: pass the series or volume as data")
    volume_parts = {"features", "association"} & set(parts)
    if volume_parts or type(parts.get("model")).__name__ == "Voxel2Vec":
        return _import_volume_explorer()(data, parts, seed)
    return _import_particle_explorer()(data, parts, seed, step)


def _import_particle_explorer() -> Any:
    from lvdask.dashboard.particles.explorer import ParticleExplorer

    return ParticleExplorer


def _import_volume_explorer() -> Any:
    from lvdask.dashboard.volumes.explorer import VolumeExplorer

    return VolumeExplorer


# For each ``lvdask_job``: its explorer, and the function that reopens its input files.
_JOBS = {
    "particles": (_import_particle_explorer, "open_particle_series"),
    "volume": (_import_volume_explorer, "open_volume"),
}


def _get_part_name(result: Any) -> str:
    if type(result).__name__ in _PART_BY_CLASS:
        return _PART_BY_CLASS[type(result).__name__]
    if isinstance(result, xr.Dataset):
        for variable, name in _PART_BY_VARIABLE.items():
            if variable in result:
                return name
    elif hasattr(result, "shape"):
        return "latent"
    raise InputError(
        f"the dashboard has no view of this {type(result).__name__}: pass latent vectors, a fitted "
        "model, or the result of classify, association or track"
    )


def _open_saved(
    saved: Any, path: Path, extra_parts: dict[str, Any], source: Any, device: str, seed: int
) -> "Explorer":
    job = saved.attrs.get("lvdask_job") if isinstance(saved, xr.Dataset) else None
    if job not in _JOBS:
        raise InputError(
            f"the dashboard has no view of {path}: it opens the results of "
            + ", ".join(f"'lvdask {name}'" for name in (*_JOBS, "shapes", "study"))
        )
    import_explorer, opener = _JOBS[job]
    names = [name for name in _PARTS if (path / name).is_dir() and name not in saved.variables]
    parts = {name: lv.load(path / name) for name in names} | extra_parts

    recorded, notes = json.loads(saved.attrs.get("lvdask_source", "{}")), []
    if source is None and recorded:
        # Accept only local files: an untrusted result must not trigger a request to a URL.
        if missing_files := [name for name in recorded["files"] if not Path(name).exists()]:
            notes.append(
                f"{missing_files[0]} is not on this machine; pass its path as --source or source="
            )
        else:
            source = recorded["files"]
    is_file_list = isinstance(source, Sequence) and isinstance(source[0], str | os.PathLike)
    if is_file_list or isinstance(source, os.PathLike):
        source = getattr(lv, opener)(source, **recorded.get("options", {}) | {"device": device})
    app = import_explorer().from_saved(to_device(saved, device), source, parts, seed)
    app.notes[:0], app._opened_path = notes, path
    return app
