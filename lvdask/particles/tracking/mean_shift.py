"""Mean shift on a histogram of latent vectors, for one feature and one step.

Offsets are in half-widths of the feature's box, so the box spans -1 to 1 on each axis.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

SEARCH_EXTENT = 2.0
"""The half-width of the search window. Its particles outside the box are the background."""

_COMPONENT_COUNT = 4
_BINS_PER_AXIS = 10
_BIN_COUNT_FACTOR = 0.8
"""The bins that a box spans along its widest axis, per cube root of its particle count."""
_BACKGROUND_FACTOR = 2
"""The multiple of the expected background that is subtracted, to allow for sampling noise."""
_MAX_ITERATIONS = 30
_SHIFT_TOLERANCE = 0.005
_DUPLICATE_SHIFT_TOLERANCE = 0.1
_MIN_PARTICLE_COUNT = 3


class SearchWindow(NamedTuple):
    """The particles within `SEARCH_EXTENT` of the centre of one box."""

    offsets: np.ndarray
    """Shaped (particles, axes)."""
    latent: np.ndarray
    """Shaped (particles, latent)."""


class Match(NamedTuple):
    """The offset of a feature in a search window, and the Bhattacharyya coefficient there."""

    shift: np.ndarray
    similarity: float


def _compute_kernel_weights(offsets: np.ndarray) -> np.ndarray:
    """Return the product Epanechnikov kernel over the last axis: 1 at the centre, 0 on faces."""
    return (1 - offsets**2).clip(min=0).prod(axis=-1)


@dataclass(frozen=True)
class _Binning:
    """A grid over the leading principal components of a box's latent vectors."""

    origin: np.ndarray
    axes: np.ndarray
    """The components divided by the bin width, shaped (latent, components)."""

    @classmethod
    def fit(cls, latent: np.ndarray, weights: np.ndarray) -> Self:
        mean = weights @ latent / weights.sum()
        centred = latent - mean
        axes = np.linalg.eigh(centred.T * weights @ centred)[1][:, ::-1][:, :_COMPONENT_COUNT]
        axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])])
        scores = centred[weights > 0] @ axes
        # Few particles get few bins, or else two samples of one feature would hardly overlap.
        bin_count = np.clip(np.cbrt(len(scores)) * _BIN_COUNT_FACTOR, 1.5, _BINS_PER_AXIS - 3)
        # All axes share one bin width, since the minor components are mostly noise.
        width = np.ptp(scores, axis=0).max() / bin_count or 1.0
        return cls(mean + axes @ (scores.max(axis=0) + scores.min(axis=0)) / 2, axes / width)

    def assign_bins(self, latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return flat bin indices and their fractions, both shaped (2**components, particles).

        Linear binning keeps the histogram of few particles smooth.
        """
        coordinates = (latent - self.origin) @ self.axes + (_BINS_PER_AXIS - 1) / 2
        coordinates = coordinates.clip(0, _BINS_PER_AXIS - 1.001)
        floors = coordinates.astype(np.intp)
        bins, fractions = np.zeros((1, len(latent)), np.intp), np.ones((1, len(latent)))
        for low, remainder in zip(floors.T, (coordinates - floors).T, strict=True):
            bins = np.concatenate([bins * _BINS_PER_AXIS + low, bins * _BINS_PER_AXIS + low + 1])
            fractions = np.concatenate([fractions * (1 - remainder), fractions * remainder])
        return bins, fractions

    def compute_histogram(
        self, bins: np.ndarray, fractions: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        size = _BINS_PER_AXIS ** self.axes.shape[1]
        return np.bincount(bins.ravel(), (fractions * weights).ravel(), size)


@dataclass(frozen=True)
class TargetModel:
    """The background-subtracted histogram of a box, with the mean offset of each bin."""

    binning: _Binning
    background: np.ndarray
    """The histogram of a box of background particles, times `_BACKGROUND_FACTOR`."""
    foreground: np.ndarray
    """The histogram of the box minus `background`, clipped at 0."""
    foreground_fraction: np.ndarray
    """`foreground` divided by the histogram of the box."""
    bin_offsets: np.ndarray
    """The mean offset of each bin's particles, shaped (axes, bins)."""
    foreground_mean: np.ndarray
    """The mean latent vector of the foreground."""
    background_median: np.ndarray | None
    """The median latent vector of the background, or None if it has no particles."""

    @classmethod
    def from_window(cls, window: SearchWindow, shift: np.ndarray) -> Self | None:
        """Fit the box at `shift`; return None if it has too few particles, or no foreground."""
        offsets = window.offsets - shift
        weights, ndim = _compute_kernel_weights(offsets), len(shift)
        inside = weights > 0
        if inside.sum() < _MIN_PARTICLE_COUNT:
            return None
        outside = window.latent[~inside]
        latent, offsets, weights = window.latent[inside], offsets[inside], weights[inside]
        binning = _Binning.fit(latent, weights)
        # The kernel's volume is (4/3)ⁿ, and the box's 2ⁿ.
        volume_ratio = (4 / 3) ** ndim / ((2 * SEARCH_EXTENT) ** ndim - 2**ndim)
        counts = binning.compute_histogram(*binning.assign_bins(outside), np.ones(len(outside)))
        background = _BACKGROUND_FACTOR * volume_ratio * counts
        bins, fractions = binning.assign_bins(latent)
        histogram = binning.compute_histogram(bins, fractions, weights)
        foreground = (histogram - background).clip(min=0)
        if not foreground.any():
            return None
        inverse = 1 / np.where(histogram > 0, histogram, 1)
        sums = [binning.compute_histogram(bins, fractions, weights * axis) for axis in offsets.T]
        foreground_fraction = foreground * inverse
        foreground_weights = weights * (fractions * foreground_fraction[bins]).sum(axis=0)
        return cls(
            binning,
            background,
            foreground,
            foreground_fraction,
            bin_offsets=np.array(sums) * inverse,
            foreground_mean=foreground_weights @ latent / foreground_weights.sum(),
            background_median=np.median(outside, axis=0) if len(outside) else None,
        )

    def find_match(self, window: SearchWindow, starts: np.ndarray) -> Match:
        """Run mean shift from each of `starts`, shaped (starts, axes), and return the best match.

        Each particle votes for its offset minus its bin's mean offset, weighted by the bin's
        foreground fraction. On unchanged data, a zero shift is therefore a fixed point.
        """
        bins, fractions = self.binning.assign_bins(window.latent)
        bin_weights = fractions * self.foreground_fraction[bins]
        voters = np.flatnonzero(bin_weights.any(axis=0))
        bin_weights, offsets = bin_weights[:, voters], window.offsets[voters]
        weights = bin_weights.sum(axis=0)
        expected = (self.bin_offsets[:, bins[:, voters]] * bin_weights).sum(axis=1).T
        votes = offsets * weights[:, None] - expected

        shifts = starts.copy()
        for _ in range(_MAX_ITERATIONS):
            kernel = _compute_kernel_weights(offsets - shifts[:, None])
            total = (kernel @ weights)[:, None]
            updated = np.divide(kernel @ votes, total, out=shifts.copy(), where=total > 0)
            updated = updated.clip(1 - SEARCH_EXTENT, SEARCH_EXTENT - 1)
            has_converged, shifts = np.abs(updated - shifts).max() < _SHIFT_TOLERANCE, updated
            if has_converged:
                break

        best, target_mass = Match(starts[0], 0.0), self.foreground.sum()
        for k, shift in enumerate(shifts):
            if (np.abs(shifts[:k] - shift).max(axis=1) > _DUPLICATE_SHIFT_TOLERANCE).all():
                kernel = _compute_kernel_weights(window.offsets - shift)
                histogram = self.binning.compute_histogram(bins, fractions, kernel)
                foreground = (histogram - self.background).clip(min=0)
                # Normalised by at least the target's mass, so that a weak remnant scores low.
                norm = np.sqrt(target_mass * max(target_mass, foreground.sum()))
                similarity = float(np.sqrt(foreground * self.foreground).sum() / norm)
                best = Match(shift, similarity) if similarity > best.similarity else best
        return best


def create_search_starts(ndim: int) -> np.ndarray:
    """Return one initial shift per orthant, which together cover the search window."""
    return np.array(list(itertools.product((-0.75, 0.75), repeat=ndim)))
