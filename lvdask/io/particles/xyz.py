"""Plain and extended XYZ files."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, import_extra
from lvdask.datamodel.particles import DIM
from lvdask.io.blocks import create_particle_dataset, get_particle_dims
from lvdask.io.formats import to_storable_attrs
from lvdask.io.particles.boxes import create_box_attrs
from lvdask.io.particles.text_frames import (
    MAX_LINE_BYTES,
    open_frame_columns,
    read_nonblank_line,
    skip_rows,
)
from lvdask.io.sources import Source


def list_xyz_frames(path: str) -> list[Callable[[], xr.Dataset]]:
    """Return a function for each frame of a plain or extended XYZ file, which opens it."""
    source = Source.from_path(path)
    frames: list[Callable[[], xr.Dataset]] = []
    with source.open() as file:
        while line := read_nonblank_line(file):
            if not line.isdecimal():
                raise InputError(
                    f"frame {len(frames)}: expected a count of atoms, not {line[:40]!r}"
                )
            comment = file.readline(MAX_LINE_BYTES).decode(errors="replace").strip()
            offsets = skip_rows(file, int(line), len(frames))
            frames.append(functools.partial(_open_xyz_frame, source, offsets, int(line), comment))
    return frames


def _open_xyz_frame(source: Source, offsets: list[int], row_count: int, comment: str) -> xr.Dataset:
    info: dict[str, Any] = {"comment": comment} if comment else {}
    if re.search(r"(?i)\b(Lattice|Properties)\s*=", comment):
        info = import_extra("ase.io.extxyz", "formats").key_val_str_to_dict(comment)
    reserved_keys = {
        key.lower(): info.pop(key)
        for key in list(info)
        if re.fullmatch("(?i)lattice|properties|pbc|origin", key)
    }
    if "properties" not in reserved_keys:
        with source.open() as file:
            file.seek(offsets[0])
            extra = range(5, len(file.readline(MAX_LINE_BYTES).split()) + 1)
        reserved_keys["properties"] = "species:S:1:pos:R:3" + "".join(
            f":column_{k}:?:1" for k in extra
        )
    words = reserved_keys["properties"].split(":")
    fields = {
        n: (kind, int(size))
        for n, kind, size in zip(words[::3], words[1::3], words[2::3], strict=True)
    }
    if sum(size for _, size in fields.values()) > MAX_LINE_BYTES:
        raise InputError(f"Properties declares more than {MAX_LINE_BYTES:,} columns")
    parts = {name: [f"{name}:{k}" for k in range(size)] for name, (_, size) in fields.items()}
    kinds = "".join(
        {"R": "f", "I": "i", "?": "?"}.get(kind, "O") * size for kind, size in fields.values()
    )
    columns = open_frame_columns(
        source, offsets, row_count, list(itertools.chain(*parts.values())), kinds
    )
    variables: dict[str, Any] = {}
    for name, (kind, size) in fields.items():
        components = [columns[part] for part in parts[name]]
        if kind == "L":
            components = [
                xr.Variable(DIM, np.isin(part.data, ["T", "True", "true", "1"]))
                for part in components
            ]
        if name == "pos":
            variables |= dict(zip("xyz", components, strict=False))
        elif size == 1:
            variables[name] = components[0]
        else:
            stacked = da.stack([column.data for column in components], axis=1).rechunk({1: -1})
            variables[name] = xr.Variable(get_particle_dims(name, stacked.shape), stacked)
    attrs = to_storable_attrs(info)
    if "lattice" in reserved_keys:
        # ASE parses the key "Lattice" into a matrix with an edge in each column.
        lattice = np.asarray(reserved_keys["lattice"], float)
        vectors = lattice.T if lattice.ndim == 2 else lattice.reshape(3, 3)
        is_periodic = np.broadcast_to(reserved_keys.get("pbc", True), 3).tolist()
        attrs |= create_box_attrs(
            np.asarray(reserved_keys.get("origin", np.zeros(3)), float), vectors, is_periodic
        )
    return create_particle_dataset(variables, attrs)
