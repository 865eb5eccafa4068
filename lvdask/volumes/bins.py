"""Selection of bin edges from a sample of the values and their exact range."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import entr, ndtri

from lvdask.core.errors import InputError, check_count
from lvdask.volumes.symbols import count_codes, encode_values

MAX_BINS = 65_536
BINNINGS = ("auto", "even", "quantile")

_DEFAULT_BINS = 256
_VOXELS_PER_SYMBOL = 50  # minimum mean with automatic bins
_CANDIDATE_BIN_COUNTS = (3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64)  # multivariate
_TAIL_FRACTION = 1e-3  # of the distinct values, searched for outliers at each end
_BACKGROUND_FRACTION = 0.05  # a mode more frequent than this is a background value
_LINEAR_WEIGHT = 0.25  # of the linear scale in graded bins; bounds their width to 4 even bins
_MIN_PERPLEXITY_RATIO = 3  # of graded to even bins, above which "auto" uses graded bins
_MIN_BINS_FOR_OUTLIER_EDGES = 8

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ValueSample:
    """The exact range of each variable and a sample of its values, from one pass.

    Attributes
    ----------
    low, high : (variable,) float64
        The range of the finite values; infinite where there are none.
    rows : (sample,) int64
        The flat indices of the sampled voxels.
    sample : (variable, sample) float64
    size : int
        The number of voxels, missing or not.
    """

    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray
    sample: np.ndarray
    size: int


def choose_edges(
    value_sample: ValueSample,
    names: Sequence[str],
    bins: Any,
    binning: str,
    max_symbols: int = 2000,
) -> list[np.ndarray]:
    """Return the edges of each variable's bins; see `lvdask.Voxel2Vec` for the arguments.

    Automatic bins for several variables are the finest with at most `max_symbols` in the sample.
    """
    requests = check_bins(bins, binning, names)
    for name, low in zip(names, value_sample.low, strict=True):
        if not np.isfinite(low):
            raise InputError(f"{name!r} has no finite value: all of it is NaN or infinite")
    complete = value_sample.sample[:, np.isfinite(value_sample.sample).all(axis=0)]
    voxel_count = value_sample.size * complete.shape[1] / value_sample.sample.shape[1]
    symbol_budget = max(int(voxel_count / _VOXELS_PER_SYMBOL), 8)
    distributions = [
        _Distribution(values, low, high)
        for values, low, high in zip(
            value_sample.sample, value_sample.low, value_sample.high, strict=True
        )
    ]

    def compute_all_edges(bin_count: int, max_integer_bins: int = 0) -> list[np.ndarray]:
        return [
            request
            if isinstance(request, np.ndarray)
            else distribution.compute_edges(
                request or bin_count, binning, request or max(max_integer_bins, bin_count)
            )
            for request, distribution in zip(requests, distributions, strict=True)
        ]

    if len(names) == 1:
        edges = compute_all_edges(
            min(symbol_budget, _DEFAULT_BINS) if voxel_count else _DEFAULT_BINS, _DEFAULT_BINS
        )
        _logger.info("using %d bins for %s", len(edges[0]) - 1, names[0])
        return edges
    edges = compute_all_edges(2)
    if count_codes(edges) >= 2**62:
        raise InputError("the bins have over 2**62 combinations: use fewer bins or variables")
    # A mostly missing volume has few sampled voxels, which bound the observable symbol count.
    symbol_limit = min(symbol_budget, max_symbols, complete.shape[1] // 4)
    for bin_count in _CANDIDATE_BIN_COUNTS:
        finer = compute_all_edges(bin_count)
        if count_codes(finer) >= 2**62 or not complete.size:
            break
        codes = np.sort(encode_values(list(complete), finer))
        if np.count_nonzero(codes[1:] != codes[:-1]) >= symbol_limit:
            break
        edges = finer
    _logger.info("using %s bins for %s", [len(e) - 1 for e in edges], names)
    return edges


def check_bins(bins: Any, binning: str, names: Sequence[str]) -> list[Any]:
    """Return for each variable its edges, its number of bins, or None to choose them."""
    if binning not in BINNINGS:
        raise InputError(f"binning must be one of {', '.join(BINNINGS)}, not {binning!r}")
    if not isinstance(bins, Mapping):
        return [_parse_bins(bins)] * len(names)
    if unknown := set(bins) - set(names):
        raise InputError(f"bins has the key {unknown.pop()!r}, which is not among {list(names)}")
    return [_parse_bins(bins.get(name, "auto")) for name in names]


def compute_bin_centres(edges: np.ndarray) -> np.ndarray:
    """Return the centre of each bin."""
    return edges[:-1] + np.diff(edges) / 2


def _parse_bins(bins: Any) -> Any:
    if isinstance(bins, str) and bins == "auto":
        return None
    if np.ndim(bins) == 0:
        choice: Any = check_count("bins", bins, minimum=2)
    else:
        choice = np.array(bins, np.float64)
        is_increasing = (
            choice.ndim == 1 and np.isfinite(choice).all() and (np.diff(choice) > 0).all()
        )
        if not is_increasing or len(choice) < 3:
            raise InputError(
                f"bins={bins!r} must be 3 or more finite, strictly increasing edges; use a dict "
                "to specify bins per variable"
            )
    if (choice if isinstance(choice, int) else len(choice) - 1) > MAX_BINS:
        raise InputError(f"bins exceeds the limit of {MAX_BINS:,} bins per variable")
    return choice


class _Distribution:
    """The distribution of one variable, estimated from a sample and the exact range."""

    def __init__(self, sample: np.ndarray, low: float, high: float) -> None:
        self.low, self.high = low, high
        self.sorted_sample = np.sort(sample[np.isfinite(sample)])
        self.values, self.counts = np.unique(
            np.append(self.sorted_sample, [low, high]), return_counts=True
        )
        # Test the values, not the dtype: masking converts integers to floats.
        self.is_integer = (np.rint(self.values) == self.values).all() and max(-low, high) < 2**51
        self.inlier_range = _find_inlier_range(self.values)

    def compute_edges(self, bins: int, binning: str, max_integer_bins: int) -> np.ndarray:
        """Return the edges of at most `bins` bins, or of up to `max_integer_bins` unit bins."""
        if self.low == self.high:
            return np.array([self.low, self.high])
        if self.is_integer and self.high - self.low < max_integer_bins:
            return np.arange(self.low, self.high + 2) - 0.5
        if binning == "quantile" and len(inner := self._compute_quantile_edges(bins)):
            return np.concatenate([[self.low], inner, [self.high]])
        start, stop = self.inlier_range
        reserved_count = int(start > self.low) + int(stop < self.high)
        extra_edges = self._outlier_edges if bins >= _MIN_BINS_FOR_OUTLIER_EDGES else []
        reserved_count += len(extra_edges)
        if bins <= 3:  # too few to reserve any: outliers fall in the outer bins
            reserved_count = 0
        if self.is_integer and stop - start < max_integer_bins - reserved_count:
            edges = np.arange(start, stop + 2) - 0.5
        else:
            graded = binning == "auto" and self._is_heavy_tailed
            edges = (
                self._compute_graded_edges(bins - reserved_count)
                if graded
                else self._compute_even_edges(bins - reserved_count)
            )
            if stop < self.high:  # the largest inlier must not fall in the outlier bin
                edges[-1] = max(edges[-1], np.nextafter(stop, math.inf))
        ends = [min(self.low, edges[0]), max(self.high, edges[-1])]
        return np.union1d(edges if reserved_count else edges[1:-1], [*ends, *extra_edges])

    @property
    def _outlier_edges(self) -> list[float]:
        """Edges that separate outliers from the empty gap, so bin centres lie near the data."""
        below, above = self.values < self.inlier_range[0], self.values > self.inlier_range[1]
        extra_edges = [np.nextafter(value, math.inf) for value in self.values[below][-1:]]
        return extra_edges + [np.nextafter(value, -math.inf) for value in self.values[above][:1]]

    def _compute_quantile_edges(self, bins: int) -> np.ndarray:
        if len(self.sorted_sample) == 0:
            return self.sorted_sample
        inner = np.unique(self.sorted_sample[np.arange(1, bins) * len(self.sorted_sample) // bins])
        above = self.sorted_sample[self.sorted_sample > self.low]
        # A minimum that spans several quantiles, such as a background, gets a dedicated bin.
        return np.union1d(inner[inner > self.low], above[:1] if inner[0] == self.low else [])

    def _compute_even_edges(self, bins: int) -> np.ndarray:
        return np.linspace(*self.inlier_range, bins + 1)

    def _compute_graded_edges(self, bins: int) -> np.ndarray:
        """Return edges that are evenly spaced in normal scores.

        This scale is logarithmic for log-normal values, handles a tail at either end, and is
        translation invariant. A linear term bounds the bin width, which resolves values that the
        sample does not contain.
        """
        values, counts = self._foreground
        start, stop = self.inlier_range
        scores = ndtri((counts.cumsum() - counts / 2) / counts.sum())
        scale = (1 - _LINEAR_WEIGHT) * (scores - scores[0]) / (scores[-1] - scores[0])
        scale += _LINEAR_WEIGHT * (values - start) / (stop - start)
        # Isolate a background value, such as zero precipitation, from adjacent values.
        extra_edges = [np.nextafter(value, math.inf) for value in self._background if value < stop]
        extra_edges += [value for value in self._background if value > start]
        extra_edges = extra_edges[: bins - 1]
        inner = np.interp(np.linspace(0, 1, bins - len(extra_edges) + 1)[1:-1], scale, values)
        edges = np.concatenate([[start], np.union1d(inner, extra_edges), [stop]])
        if self.is_integer:
            edges = np.ceil(edges) - 0.5
            edges[-1] += 1
        return edges

    @functools.cached_property
    def _background(self) -> np.ndarray:
        """The mode of the inliers if it exceeds `_BACKGROUND_FRACTION`, else an empty array."""
        inside = (self.values >= self.inlier_range[0]) & (self.values <= self.inlier_range[1])
        mode = (self.counts * inside).argmax()
        return self.values[[mode]][
            : int(self.counts[mode] > _BACKGROUND_FRACTION * self.counts.sum())
        ]

    @functools.cached_property
    def _foreground(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct inliers and their counts, with a count of 1 for the background value."""
        inside = (self.values >= self.inlier_range[0]) & (self.values <= self.inlier_range[1])
        counts = np.where(np.isin(self.values, self._background), 1, self.counts)
        return self.values[inside], counts[inside]

    @functools.cached_property
    def _is_heavy_tailed(self) -> bool:
        """Whether graded bins have `_MIN_PERPLEXITY_RATIO` times the perplexity of even bins."""
        values, counts = self._foreground

        def compute_perplexity(edges: np.ndarray) -> float:
            histogram = np.bincount(np.searchsorted(edges[1:-1], values, "right"), counts)
            return math.exp(entr(histogram / counts.sum()).sum())

        even, graded = (
            compute_perplexity(make(_DEFAULT_BINS))
            for make in (self._compute_even_edges, self._compute_graded_edges)
        )
        return graded > _MIN_PERPLEXITY_RATIO * even


def _find_inlier_range(values: np.ndarray) -> tuple[float, float]:
    """Return the range without outliers: extreme values beyond a gap wider than the remainder.

    `values` are sorted and distinct, so a frequent background or sentinel does not set the scale.
    """
    tail_length = max(min(math.ceil(len(values) * _TAIL_FRACTION) + 2, len(values) // 10), 1)
    if len(values) < 2 * tail_length + 2:
        return values[0], values[-1]
    ends = []
    for outward, opposite in (
        (values[tail_length::-1], values[-1 - tail_length]),
        (values[-1 - tail_length :], values[tail_length]),
    ):
        is_gap = np.abs(np.diff(outward)) > np.abs(outward[:-1] - opposite)
        ends.append(float(outward[np.append(is_gap, True).argmax()]))
    return ends[0], ends[1]
