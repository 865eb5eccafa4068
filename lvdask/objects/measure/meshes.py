"""Moments of labelled meshes, and the table of shapes derived from them."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from lvdask.core.devices import Array, get_array_module, to_numpy
from lvdask.datamodel.geometry import EARTH_RADIUS, Geometry
from lvdask.datamodel.grid import Grid
from lvdask.objects.measure import mesh_kernels
from lvdask.objects.measure.mesh_kernels import (
    ANGLES,
    AREA,
    AUXILIARY,
    ITEMS_PER_THREAD,
    MOMENT,
    SUM_COUNT,
    VOLUME,
)

_POLAR_LATITUDE = 85
_FULL_CIRCLE = 345  # 360 degrees, minus the longitude step of a coarse grid

MOMENTS_DTYPE = np.dtype(
    [
        ("points", np.int64),
        ("cut_points", np.int64),  # the vertex count when cut at periodic boundaries
        ("triangles", np.int64),
        ("boundary_hash", np.uint64),  # 0 for a closed mesh
        ("sums", np.float64, SUM_COUNT),
        ("low", np.float64, 3),
        ("high", np.float64, 3),
    ]
)
"""The additive measurements of a connected component, or of its part in one block."""


@dataclasses.dataclass(frozen=True)
class CoordinateSystem:
    """The coordinate system of a set of shapes; the fields are those of `Geometry`."""

    names: tuple[str, ...] = ("x", "y", "z")
    units: tuple[str, ...] = ("", "", "")
    unit: str = ""
    factors: tuple[float, ...] = (1.0, 1.0, 1.0)
    spherical: bool = False
    down: bool = False

    def __post_init__(self) -> None:
        for name in ("names", "units", "factors"):  # JSON gives lists
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @classmethod
    def from_geometry(cls, geometry: Geometry) -> "CoordinateSystem":
        """Extract the coordinate system of `geometry`; raises if an axis needs a scale."""
        return cls(*(getattr(geometry, field.name) for field in dataclasses.fields(cls)))

    def to_physical(self, points: Array) -> Array:
        """Convert (point, 3) real coordinates to Cartesian coordinates in `unit`."""
        if not self.spherical and self.factors == (1.0, 1.0, 1.0):
            return points
        grid = Grid(tuple("xyz"), tuple("xyz"), (False,) * 3, (0,) * 3, ())
        scale = dict(zip("xyz", self.factors, strict=True))
        return Geometry(
            *(grid, (), (), self.names, self.units, None, ()), self.spherical, self.down, {}, scale
        ).to_physical(points)


def compute_moments(
    vertices: Array,
    faces: Array,
    labels: Array,
    label_count: int,
    vertex_keys: Array,
    boundary_flags: Array,
    coordinate_system: CoordinateSystem,
) -> dict[str, Array]:
    """Return the fields of `MOMENTS_DTYPE` for each labelled component, on the mesh's device."""
    xp = get_array_module(vertices)
    sizes, counts = xp.zeros((2, label_count, 2), np.uint64)
    bounds, sums = ~xp.zeros((label_count, 6), np.uint64), xp.zeros((label_count, SUM_COUNT))
    if coordinate_system.spherical:  # a pole is one point, so edges around it are not a boundary
        vertex_keys = xp.where(xp.abs(vertices[:, 1]) == 90, -1, vertex_keys)
    mesh_kernels.accumulate_vertices(
        *(
            -(-len(vertices) // ITEMS_PER_THREAD),
            len(vertices),
            labels,
            boundary_flags,
            vertices.view(np.int64),
        ),
        *(sizes.ravel(), bounds.ravel()),
    )
    mesh_kernels.accumulate_faces(
        *(-(-len(faces) // ITEMS_PER_THREAD), len(faces), faces, labels, vertex_keys, vertices),
        *(
            coordinate_system.to_physical(vertices),
            EARTH_RADIUS * coordinate_system.spherical,
            sums.ravel(),
            counts.ravel(),
        ),
    )
    return {
        **{"points": sizes[:, 0], "cut_points": sizes[:, 1], "triangles": counts[:, 0]},
        **{
            "boundary_hash": counts[:, 1],
            "sums": sums,
            "low": bounds[:, :3],
            "high": bounds[:, 3:],
        },
    }


def to_records(columns: dict[str, Array], rows: Any = slice(None)) -> np.ndarray:
    """Return `rows` of the result of `compute_moments` as a host array of `MOMENTS_DTYPE`."""
    selected = {name: to_numpy(column[rows]) for name, column in columns.items()}
    for name, ordered in (("low", selected["low"]), ("high", ~selected["high"])):
        selected[name] = np.where(ordered >> 63, ordered ^ np.uint64(2**63), ~ordered).view(
            np.float64
        )
    result = np.empty(len(selected["points"]), MOMENTS_DTYPE)
    for name, column in selected.items():
        result[name] = column
    return result


def merge_moments(parts: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Merge the moments `parts` by their index in `groups`."""
    merged = np.zeros(group_count, MOMENTS_DTYPE)
    order = np.argsort(groups, kind="stable")
    starts, parts = np.searchsorted(groups[order], np.arange(group_count)), parts[order]
    for name in MOMENTS_DTYPE.names or ():
        reduction = {"low": np.minimum, "high": np.maximum}.get(name, np.add)
        merged[name] = reduction.reduceat(parts[name], starts)
    return merged


def translate_moments(
    parts: np.ndarray, shifts: np.ndarray, coordinate_system: CoordinateSystem
) -> None:
    """Update `parts` in place for a translation by `shifts`, in real coordinates."""
    parts["low"] += shifts
    parts["high"] += shifts
    sums, moments = parts["sums"], parts["sums"][:, MOMENT : MOMENT + 3]
    if coordinate_system.spherical:
        rotated = (moments[:, 0] + 1j * moments[:, 1]) * np.exp(1j * np.radians(shifts[:, 0]))
        moments[:, 0], moments[:, 1] = rotated.real, rotated.imag
    else:
        moments += sums[:, AREA, None] * shifts * coordinate_system.factors
        sums[:, VOLUME] += sums[:, AUXILIARY] * shifts[:, 2] * coordinate_system.factors[2]


def flip_moments(parts: np.ndarray, coordinate_system: CoordinateSystem) -> None:
    """Update `parts` in place for a reversed triangle winding."""
    parts["sums"][:, [VOLUME] if coordinate_system.spherical else [VOLUME, AUXILIARY]] *= -1


def create_shape_table(
    components: np.ndarray, wraps: np.ndarray, coordinate_system: CoordinateSystem
) -> pd.DataFrame:
    """Return the measured columns of the table of shapes."""
    sums, low, high = components["sums"], components["low"], components["high"]
    area, middle = sums[:, AREA], (low + high) / 2
    with np.errstate(invalid="ignore"):
        centre = sums[:, MOMENT : MOMENT + 3] / area[:, None]
        height, angles = sums[:, AUXILIARY] / area, sums[:, ANGLES : ANGLES + 2] / area[:, None]
    volume = sums[:, VOLUME]
    poles = (low[:, 1] == -90).astype(int) + (high[:, 1] == 90)
    if coordinate_system.spherical:
        x, y, z = centre.T
        east = np.degrees(np.arctan2(y, x))
        east += 360 * np.rint((middle[:, 0] - east) / 360)
        sign = -1 if coordinate_system.down else 1  # depth mirrors the mesh
        # The centre of mass of a band lies near the Earth's axis, so its direction gives the
        # latitude only if the piece covers a pole: a row of the grid, or inside a curvilinear one.
        is_near_pole = (low[:, 1] < -_POLAR_LATITUDE) != (high[:, 1] > _POLAR_LATITUDE)
        is_cap = np.where(wraps, poles == 1, is_near_pole & (high[:, 0] - low[:, 0] > _FULL_CIRCLE))
        north = np.where(is_cap, np.degrees(np.arctan2(z, np.hypot(x, y))), angles[:, 1])
        east = np.where(wraps & ~is_cap, angles[:, 0], east)
        centre = np.stack([east, north, sign * height], axis=1)
        volume = sign * volume
    centre = np.where(area[:, None] > 0, centre / coordinate_system.factors, middle)
    # A sheet across a periodic box or over a whole globe has no boundary, yet encloses nothing.
    closed = (components["boundary_hash"] == 0) & (
        poles < 2 if coordinate_system.spherical else ~wraps
    )
    return pd.DataFrame(
        {
            "points": np.where(wraps, components["cut_points"], components["points"]),
            "triangles": components["triangles"],
            "area": area,
            "volume": np.where(closed, np.abs(volume), np.nan),
            "cavity": closed & (volume < 0),
            "wraps": wraps,
            **{axis: centre[:, k] for k, axis in enumerate("xyz")},
            **{
                f"{axis}_{end}": bound[:, k]
                for k, axis in enumerate("xyz")
                for end, bound in (("min", low), ("max", high))
            },
        }
    )
