"""HOOMD-blue's GSD trajectories."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, import_extra
from lvdask.io.blocks import Arrays, create_particle_dataset, read_single_block
from lvdask.io.formats import wrap_read_errors
from lvdask.io.particles.boxes import create_box_attrs
from lvdask.io.sources import Source

_NOT_PER_PARTICLE = ("particles/N", "particles/types", "particles/type_shapes")


def list_gsd_frames(path: str) -> list[Callable[[], xr.Dataset]]:
    """Return a function for each frame, which opens it."""
    source = Source.from_path(path)
    with _open_file(source) as file:
        if file.schema != "hoomd":
            raise InputError(f"the GSD schema is {file.schema!r}, but only 'hoomd' is supported")
        return [functools.partial(_open_frame, source, frame) for frame in range(file.nframes)]


@contextlib.contextmanager
def _open_file(source: Source) -> Iterator[Any]:
    layer = import_extra("gsd.fl", "formats")
    with (
        wrap_read_errors(source.path),
        source.open_local_path() as path,
        layer.open(path, "r") as file,
    ):
        yield file


def _read_chunk(file: Any, frame: int, name: str, default: Any = None) -> Any:
    # A chunk that is unchanged since frame 0 is stored only there.
    for k in (frame, 0):
        if file.chunk_exists(k, name):
            return file.read_chunk(k, name)
    return default


def _open_frame(source: Source, frame: int) -> xr.Dataset:
    with _open_file(source) as file:
        box = _read_chunk(file, frame, "configuration/box", [1, 1, 1, 0, 0, 0])
        (dimensions,) = _read_chunk(file, frame, "configuration/dimensions", [3])
        (step,) = _read_chunk(file, frame, "configuration/step", [0])
        types = _read_chunk(file, frame, "particles/types", [])
    lx, ly, lz, xy, xz, yz = map(float, box)
    ndim = 2 if dimensions == 2 or lz == 0 else 3
    vectors = np.array([[lx, 0, 0], [xy * ly, ly, 0], [xz * lz, yz * lz, lz]])[:ndim, :ndim]
    attrs = create_box_attrs(-vectors.sum(axis=0) / 2, vectors, [True] * ndim)
    arrays, _ = read_single_block(functools.partial(_read_particle_arrays, source, frame))
    position = arrays.pop("position")
    arrays |= {axis: position[:, k] for k, axis in enumerate("xyz"[:ndim])}
    arrays["id"] = da.arange(len(position), chunks=-1)  # rows are in the order of the tags
    ds = create_particle_dataset(arrays, attrs | {"timestep": int(step), "time": int(step)})
    if "typeid" in ds and len(types):
        names = [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in types]
        ds["typeid"].attrs["type_names"] = " ".join(names)
    return ds


def _read_particle_arrays(source: Source, frame: int) -> Arrays:
    # gsd.hoomd would allocate every array of the schema, and read the bonds and all of frame 0.
    defaults = import_extra("gsd.hoomd", "formats").ParticleData._default_value
    arrays = {}
    with _open_file(source) as file:
        (particle_count,) = _read_chunk(file, frame, "particles/N", [0])
        for prefix in ("log/particles/", "particles/"):
            # These are the names in any frame, so that all frames have the same variables.
            for name in file.find_matching_chunk_names(prefix):
                if name in _NOT_PER_PARTICLE:
                    continue
                values, label = _read_chunk(file, frame, name), name.removeprefix(prefix)
                if values is not None and len(values) == particle_count:
                    arrays[label.replace("/", "_")] = values
                elif prefix == "particles/" and label in defaults and label != "position":
                    shape = (particle_count, *np.shape(defaults[label]))
                    arrays[label] = np.broadcast_to(defaults[label], shape)
    if "position" not in arrays:
        raise InputError(f"frame {frame} has {particle_count:,} particles but no positions")
    return {name: np.ascontiguousarray(values) for name, values in arrays.items()}
