"""Tables with one row for each particle, including the text catalogues of halo finders."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.positions import find_position_columns
from lvdask.io.particles.boxes import BOX_CHECK, DISCARD_BOX
from lvdask.io.particles.processor_files import Frame
from lvdask.io.sources import Source
from lvdask.io.tables.reader import open_table_parts, require_columns
from lvdask.io.tables.text_headers import get_default_names

_HEADER_BYTES = 2**13
_GEOGRAPHIC_NAME = re.compile("(?i)lon(g|gitude)?|lat(itude)?")
# Rockstar and Consistent Trees state the side of the periodic box, in the unit of the positions.
_BOX_SIZE = re.compile(r"(?im)^#\s*(?:full )?box size\s*[:=]\s*(\d[\d.]*(?:e[-+]?\d+)?)\s*Mpc/h")


def open_particle_table(
    path: str, positions: Sequence[str] | None, decimal: str | None
) -> list[xr.Dataset]:
    """Open a table as a Dataset for each of its files."""
    find_keys = require_columns(positions) if positions else _find_position_keys
    parts = open_table_parts(path, decimal, find_keys, "f")
    table, names = parts[0], list(map(str, parts[0].variables))
    if "preamble" not in table.encoding:
        return parts
    if match := _BOX_SIZE.search(table.encoding["preamble"]):
        box = {"box_min": np.zeros(3), "box_max": np.full(3, float(match[1]))}
        table = table.assign_attrs(box | {BOX_CHECK: DISCARD_BOX}, periodic=np.ones(3, np.int32))
    if not positions and names == get_default_names(len(names)):
        if len(names) > 3:
            raise InputError(
                f"the table has no line that names its {len(names)} columns: add one, or "
                "pass positions=['column_1', 'column_2', 'column_3']"
            )
        table = table.rename_vars(dict(zip(names, "xyz", strict=False)))
    return [table]


def find_rockstar_part(path: str, read: Callable[[], list[xr.Dataset]]) -> Frame | None:
    """Return a frame if the file is the catalogue of one of Rockstar's processors."""
    head = Source.from_path(path).read_head(_HEADER_BYTES)
    scale_factor = re.search(rb"(?m)^#a = (\S+)", head)
    if not scale_factor or b"\n#Bounds: " not in head:
        return None
    is_empty = len(head) < _HEADER_BYTES and not re.search(rb"(?m)^[^#\s]", head)
    return Frame(path, lambda: read()[0], scale_factor[1], is_empty)


def _find_position_keys(names: list[str]) -> list[str] | None:
    if 2 <= len(names) <= 3 and names == get_default_names(len(names)):
        return names
    geographic = list(filter(_GEOGRAPHIC_NAME.fullmatch, names))
    return find_position_columns(names) or (geographic if len(geographic) > 1 else None)
