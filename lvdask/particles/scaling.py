"""Standardising particle attributes, with one scale for all components of a vector."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lvdask.core.devices import Array, get_array_module
from lvdask.neighbors.chunked_particles import ParticleChunk
from lvdask.parallel.shuffle import RecordBatch

_MAX_SCALED_VALUE = 1e3  # standard deviations; squares of these still sum safely in float32


def find_vector_groups(variables: Sequence[str]) -> np.ndarray:
    """Return a group index for each column, shared by the components of one vector.

    Components are those of one variable, or variables named like ``vx, vy``, ``x_vel, y_vel``
    or ``u, v, w``.
    """
    stems = {name: name for name in variables}
    for pattern in (r"(?i)[xyz]$", r"(?i)^[xyz]", r"(?i)^[uvw]$"):
        families: dict[str, list[str]] = {}
        for name in stems:
            if stems[name] == name and variables.count(name) == 1 and re.search(pattern, name):
                families.setdefault(re.sub(pattern, "\0", name), []).append(name)
        stems |= {
            name: stem for stem, names in families.items() if len(names) > 1 for name in names
        }
    order = list(dict.fromkeys(stems.values()))
    return np.array([order.index(stems[name]) for name in variables], np.int64)


@dataclass(frozen=True)
class Scaling:
    """For each column: ``(compress(value - center) - mean) / scale``.

    For heavy tails, ``compress(x)`` is ``asinh(x / knee)``, which is linear near the median and
    logarithmic far from it. With a `knee` of 0 it is the identity.
    """

    center: np.ndarray
    knee: np.ndarray
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(
        cls, sample: np.ndarray, ranges: np.ndarray, groups: np.ndarray, linear: np.ndarray
    ) -> Self:
        """Give each scalar, and each vector as a whole, a variance of 1 over the sample's rows.

        `ranges` is each column's range over all particles, and `groups` is from
        `find_vector_groups`. Columns that are true in `linear` are never compressed.
        """
        center = np.median(sample, axis=0)
        knee, mean, scale = np.zeros((3, len(center)))
        for group in np.unique(groups):
            members = groups == group
            values = sample[:, members] - center[members]
            norms = np.sort(np.linalg.norm(values, axis=1))
            tail_count = max(len(norms) // 100, 1)
            # In a normal distribution, the outermost 1% holds 8% of the variance.
            is_heavy_tailed = (norms[-tail_count:] ** 2).sum() > 0.5 * (norms**2).sum()
            if is_heavy_tailed and not linear[members].any():
                knee[members] = np.median(norms[norms > 0])
                values = np.arcsinh(values / knee[members])
            mean[members] = values.mean(axis=0)
            # If the sample is constant, use the range, which includes values that it missed.
            candidates = np.sqrt(values.var(axis=0).sum()), ranges[members].max(), 1.0
            scale[members] = next(value for value in candidates if value > 0)
        return cls(center, knee, mean, scale)

    def transform_columns(self, columns: Sequence[Array], out: Array) -> Array:
        """Write scaled columns into the rows of `out`; infinities become NaN."""
        xp = get_array_module(out)
        for k, column in enumerate(columns):
            value = column.astype(np.float64)
            value -= self.center[k]
            if self.knee[k]:
                value = xp.arcsinh(value / self.knee[k])
            value -= self.mean[k]
            value /= self.scale[k]
            out[:, k] = xp.where(
                xp.isinf(value), np.nan, value.clip(-_MAX_SCALED_VALUE, _MAX_SCALED_VALUE)
            )
        return out

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return scaled float32 values; columns are the last axis of the 2-D `values`."""
        return self.transform_columns(list(values.T), np.empty(values.shape, np.float32))

    def inverse_transform(self, scaled: Array) -> Array:
        """Return values in the data's units; columns are the last axis."""
        xp = get_array_module(scaled)
        value = scaled * xp.asarray(self.scale) + xp.asarray(self.mean)
        for k in np.flatnonzero(self.knee):
            value[..., k] = xp.sinh(value[..., k]) * self.knee[k]
        return value + xp.asarray(self.center)

    def __call__(self, block: ParticleChunk) -> tuple[RecordBatch, Array | None]:
        """Return a chunk's scaled values, and the mask of rows without NaN (None if all are)."""
        xp = get_array_module(block.axes[0])
        values = self.transform_columns(
            block.columns, xp.empty((len(block), len(self.scale)), np.float32)
        )
        missing = xp.isnan(values)
        return {"values": values}, ~missing.any(axis=1) if missing.any() else None
