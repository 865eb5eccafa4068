"""LAMMPS text dumps."""

import functools
import re

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.particles import DIM
from lvdask.io.particles.boxes import ADJUST_BOX, BOX_CHECK, create_box_attrs
from lvdask.io.particles.processor_files import Frame
from lvdask.io.particles.text_frames import open_frame_columns, read_nonblank_line, skip_rows
from lvdask.io.sources import Source

_INTEGER_COLUMN = re.compile(r"id|mol|proc|procp1|i[xyz]|i2?_.*")
_LENGTH_UNITS = {
    "real": "angstrom",
    "metal": "angstrom",
    "si": "m",
    "cgs": "cm",
    "electron": "bohr",
    "micro": "um",
    "nano": "nm",
}


def list_lammps_frames(path: str) -> list[Frame]:
    """Return the frames of a text dump."""
    source = Source.from_path(path)
    frames: list[Frame] = []
    units: list[str] = []
    with source.open() as file:
        items: dict[str, list[str]] = {}
        while line := read_nonblank_line(file):
            if not line.startswith("ITEM: "):
                if not items or len(next(reversed(items.values()))) >= 3:
                    raise InputError(f"frame {len(frames)}: expected 'ITEM:', not {line[:40]!r}")
                next(reversed(items.values())).append(line)
            elif not line.startswith("ITEM: ATOMS"):
                items[line.removeprefix("ITEM: ")] = []
            else:
                if not items.get("NUMBER OF ATOMS"):
                    raise InputError(f"frame {len(frames)} has no NUMBER OF ATOMS")
                units = items.setdefault("UNITS", units)  # only the first frame states them
                row_count = int(items["NUMBER OF ATOMS"][0])
                offsets = skip_rows(file, row_count, len(frames))
                names = line.split()[2:]
                read = functools.partial(
                    _open_lammps_frame, source, offsets, row_count, names, items
                )
                # The files of all processors have the same header, except for the count.
                header = [item for item in items.items() if item[0] != "NUMBER OF ATOMS"]
                frames.append(Frame(path, read, repr((header, names)), row_count == 0))
                items = {}
    if items:
        raise InputError(f"frame {len(frames)} is truncated, or lists no ATOMS")
    return frames


def _open_lammps_frame(
    source: Source,
    offsets: list[int],
    row_count: int,
    names: list[str],
    items: dict[str, list[str]],
) -> xr.Dataset:
    names = [name if name not in names[:k] else f"{name}_{k + 1}" for k, name in enumerate(names)]
    if not names:
        raise InputError(
            "the line 'ITEM: ATOMS' names no columns: add them, as in id type xs ys zs"
        )
    special_kinds = {"element": "O", "typelabel": "O", "type": "?"}
    kinds = "".join(
        special_kinds.get(n, "i" if _INTEGER_COLUMN.fullmatch(n) else "f") for n in names
    )
    columns = open_frame_columns(source, offsets, row_count, names, kinds)
    origin, vectors, periodic = _parse_cell(items)
    # Each axis has its own style: wrapped or unwrapped (u), absolute or scaled (s).
    styles = {
        axis: present_styles[0]
        for axis in "xyz"
        if (present_styles := [style for style in ("", "u", "s", "su") if axis + style in columns])
    }
    axes = list(styles)
    position_columns = {
        "xyz".index(axis): columns.pop(axis + style) for axis, style in styles.items()
    }
    for k, column in position_columns.items():
        axis = "xyz"[k]
        if "s" in styles[axis]:
            edges = [j for j in position_columns if vectors[j, k]]
            if any("s" not in styles["xyz"[j]] for j in edges):
                raise InputError("in a tilted box, positions must be scaled along all axes or none")
            column = xr.Variable(
                DIM, origin[k] + sum(position_columns[j].data * vectors[j, k] for j in edges)
            )
            if edges == [k]:
                scaled_range = np.asarray(position_columns[k].encoding["range"])
                column.encoding["range"] = origin[k] + scaled_range * vectors[k, k]
        if unit := _LENGTH_UNITS.get("".join(items["UNITS"])):
            column.attrs["units"] = unit
        columns[axis] = column
    # A 2-D run keeps z at 0, in the middle of a thin box.
    if "z" in axes and vectors[2, 2] <= 1 and not np.any(columns["z"].encoding.get("range", 1)):
        del columns["z"]
    attrs = create_box_attrs(origin, vectors, periodic) | {BOX_CHECK: ADJUST_BOX}
    if items.get("TIMESTEP"):
        attrs["timestep"] = attrs["time"] = int(items["TIMESTEP"][0].split()[0])
    if items.get("TIME"):
        attrs["time"] = float(items["TIME"][0])
    # Other styles of the position become coordinates, so that models do not train on them.
    others = [name for name in columns if re.fullmatch("[xyz](u|s|su)", name)]
    return xr.Dataset(columns, attrs=attrs).set_coords(others)


def _parse_cell(items: dict[str, list[str]]) -> tuple[np.ndarray, np.ndarray, list[bool]]:
    """Return the corner of the box, its edges as rows, and the periodicity of each axis."""
    title = next((title for title in items if title.startswith("BOX BOUNDS")), None)
    if title is None or len(items[title]) != 3:
        raise InputError("a frame has no BOX BOUNDS")
    words = title.split()[2:]
    rows = np.array([line.split() for line in items[title]], float)
    flags = [word == "pp" for word in words if re.fullmatch("[pfsm]{2}", word)] or [False] * 3
    if "abc" in words:
        return rows[:, 3], rows[:, :3], flags
    xy, xz, yz = rows[:, 2] if rows.shape[1] > 2 else (0, 0, 0)
    # For a sheared box the file has the bounds of its axis-aligned bounding box.
    low = rows[:, 0] - [min(0, xy, xz, xy + xz), min(0, yz), 0]
    high = rows[:, 1] - [max(0, xy, xz, xy + xz), max(0, yz), 0]
    return low, np.diag(high - low) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]]), flags
