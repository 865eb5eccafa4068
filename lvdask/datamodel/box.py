"""The simulation box of a particle Dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lvdask.core.errors import InputError

AXES = ("x", "y", "z")

# As a fraction of the box. Simulations wrap positions only periodically, so some lie outside.
_TOLERANCE = 0.1


@dataclass(frozen=True)
class Box:
    """Corners and periodicity, one entry an axis. Corners that are not known are infinite."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    periodic: tuple[bool, ...]
    bounded: bool = True
    """Whether a position far outside is an error."""

    @classmethod
    def from_attrs(
        cls, attrs: Mapping[Any, Any], ndim: int, box: Any = None, periodic: Any = None
    ) -> Self:
        """Read the box from the attributes of a Dataset; `box` and `periodic` override them."""
        # The attributes have one entry too many once z has been dropped.
        corners = {
            key: np.ravel(attrs[key])[:ndim] for key in ("box_min", "box_max") if key in attrs
        }
        if periodic is None:
            periodic = attrs.get("periodic", False)
            periodic = periodic if isinstance(periodic, str) else np.ravel(periodic)[:ndim]
        flags = _parse_periodic(periodic, ndim)
        # The extent of the particles is smaller than their period.
        if box is None and any(flags) and (len(corners) < 2 or "box_is_extent" in attrs):
            raise InputError("periodic particles need their box: pass box=(low, high)")
        if box is None and len(corners) == 2:
            box = corners["box_min"], corners["box_max"]
        if box is None:
            return cls((-np.inf,) * ndim, (np.inf,) * ndim, flags)
        try:
            low, high = (np.broadcast_to(np.asarray(corner, float), ndim) for corner in box)
        except (TypeError, ValueError):
            raise InputError(
                f"box must be (low, high), each one number or {ndim} numbers, not {box!r}"
            ) from None
        extent = high - low
        if not np.all(np.isfinite(extent) & np.where(flags, extent > 0, extent >= 0)):
            raise InputError(f"box must be finite, with low below high, not {low} to {high}")
        return cls(tuple(low.tolist()), tuple(high.tolist()), flags)

    @property
    def known(self) -> bool:
        """Whether the corners are known."""
        return bool(np.isfinite(self.low).all())

    @property
    def periods(self) -> np.ndarray:
        """The period of x, y and z; 0 along an open or absent axis."""
        lengths = np.where(self.periodic, np.subtract(self.high, self.low), 0.0)
        return np.pad(lengths, (0, 3 - len(lengths)))

    @property
    def origin(self) -> np.ndarray:
        """The low corner in x, y and z; 0 where it is not known."""
        return np.pad(np.nan_to_num(self.low, neginf=0.0), (0, 3 - len(self.low)))

    @property
    def limits(self) -> np.ndarray:
        """The lowest and highest position that fits, shaped (3, 2)."""
        extent = np.subtract(self.high, self.low)
        tolerance = (
            _TOLERANCE * np.where(self.periodic, extent, extent.max()) if self.bounded else np.inf
        )
        limits = np.stack([np.subtract(self.low, tolerance), np.add(self.high, tolerance)], axis=1)
        return np.pad(limits, ((0, 3 - len(limits)), (0, 0)))

    def wrap(self, position: np.ndarray) -> np.ndarray:
        """Wrap positions that are relative to `origin`, with axes last, to within one period."""
        periods = self.periods[: position.shape[-1]]
        divisor = np.where(periods > 0, periods, 1)
        # Twice, as a value just below zero first rounds up to the period itself.
        return np.where(periods > 0, position % divisor % divisor, position)

    def to_minimum_image(self, offsets: np.ndarray) -> np.ndarray:
        """Apply the minimum image convention to offsets in x, y and z."""
        periods = self.periods
        return offsets - periods * np.rint(offsets / np.where(periods > 0, periods, np.inf))

    def without_limits(self) -> Self:
        """Return the box for query points, which may lie anywhere."""
        return replace(self, bounded=False)

    def attrs(self) -> dict[str, np.ndarray]:
        """Return the attributes of a particle Dataset."""
        return {
            "box_min": np.array(self.low),
            "box_max": np.array(self.high),
            "periodic": np.array(self.periodic, np.int32),
        }

    def check_fits(self, axis: int, lowest: float, highest: float) -> None:
        """Raise `InputError` if positions lie far outside the box."""
        if lowest < self.limits[axis, 0] or highest > self.limits[axis, 1]:
            raise InputError(
                f"the box no longer fits its positions: {AXES[axis]} runs from {lowest:g} to "
                f"{highest:g}, and the box from {self.low[axis]:g} to {self.high[axis]:g}; "
                "set it with lv.as_particles(ds, box=(low, high)), or wrap the positions"
            )

    def find_periodic_jumps(self, paths: np.ndarray) -> np.ndarray:
        """Mark the moves that cross a periodic boundary, for positions shaped (..., step, axis)."""
        periods = self.periods[: paths.shape[-1]]
        displacements = np.abs(np.diff(paths, axis=-2))
        return np.any(displacements > np.where(periods > 0, periods / 2, np.inf), axis=-1)

    def check_cutoff(self, name: str, length: float) -> None:
        """Raise `InputError` if the cutoff `length` exceeds half of a period."""
        for axis, period in zip(AXES, self.periods, strict=True):
            if 0 < period < 2 * length:
                raise InputError(
                    f"{name} {length:g} is more than half the periodic box along {axis} "
                    f"({period:g}); use at most {period / 2:g}"
                )


def _parse_periodic(periodic: Any, ndim: int) -> tuple[bool, ...]:
    if isinstance(periodic, str):
        if set(periodic) <= set(AXES[:ndim]):
            return tuple(axis in periodic for axis in AXES[:ndim])
    elif np.size(periodic) in (1, ndim) and np.isin(periodic, (0, 1)).all():
        return tuple(bool(flag) for flag in np.broadcast_to(np.ravel(periodic), ndim))
    raise InputError(
        f"periodic must be True, False, {ndim} such values, or axis names as in 'xy', "
        f"not {periodic!r}"
    )
