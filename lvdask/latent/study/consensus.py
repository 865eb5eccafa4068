"""From a parameter sweep to each method's range of cluster counts, a vote, and settings.

The vote weights and thresholds were tuned on ``python -m benchmarks study``.
"""

import itertools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, check_count, check_positive
from lvdask.latent import optics

type Range = tuple[Any, Any]
"""A closed interval, ``(low, high)``."""
type Settings = dict[str, Any]
type _Proposal = tuple[float, Settings] | None
"""The votes for the cluster count that some settings give, and those settings."""

METHOD_TITLES = {
    "tsne": "t-SNE",
    "umap": "UMAP",
    "kmeans": "k-means",
    "dbscan": "DBSCAN",
    "optics": "OPTICS",
    "valleys": "valleys",
}
EMBEDDING_METHODS = ("tsne", "umap")

_VOTE_WEIGHTS = {"dbscan": 0.5}
"""1 by default. DBSCAN uses the same density estimate as OPTICS, so its vote is not independent."""
_QUORUM = 1.5
_VALLEY_BONUS = 1
"""Added to the votes for the valley settings in the ranking, as they are the strongest evidence."""
_MAX_NOISE_FRACTIONS = (0.5, 0.9)
"""The preferred limit on the noise fraction, and the fallback."""
_MIN_SWEEP_FRACTIONS = (0.1, 0.02)
"""The fraction of valid DBSCAN settings that must give a clear, and a faint, cluster count."""
_NARROWED_EPS_GRID_SIZE = 25


class Consensus(NamedTuple):
    """The attributes of `ParameterStudy` that depend on its limits."""

    status: str
    n_clusters: Range | None
    ranges: dict[str, dict[str, Range | None]]
    recommended: dict[str, Settings]
    """Sorted by descending votes."""
    notes: list[str]


def intersect_ranges(a: Range | None, b: Range | None) -> Range | None:
    """Return the intersection of two closed ranges, or None if it is empty."""
    if a is None or b is None:
        return None
    low, high = max(a[0], b[0]), min(a[1], b[1])
    return (low, high) if low <= high else None


def format_range(bounds: Range | None) -> str:
    """Return ``"low to high"``, a single value, or ``"none"``."""
    if bounds is None:
        return "none"
    low, high = bounds
    return f"{low:.3g}" if low == high else f"{low:.3g} to {high:.3g}"


def parse_limits(limits: dict[str, Any]) -> dict[str, Range]:
    """Validate the arguments of `ParameterStudy.narrow`, and return them as ranges."""
    return {name: _parse_limit(name, value) for name, value in limits.items() if value is not None}


def _parse_limit(name: str, value: Any) -> Range:
    bounds = [value] * 2 if isinstance(value, numbers.Number) else np.ravel(value).tolist()
    if len(bounds) != 2:
        raise InputError(f"{name} must be a number or (low, high), not {value!r}")
    check: Callable[[str, Any], Any] = check_positive if name == "eps" else check_count
    low = 0 if bounds[0] in (None, 0) else check(name, bounds[0])
    high = np.inf if bounds[1] in (None, np.inf) else check(name, bounds[1])
    if low > high:
        raise InputError(f"{name} must be (low, high), with the low end first, not {value!r}")
    return low, high


def get_stored_ordering(data: xr.Dataset, min_samples: int) -> optics.Ordering:
    """Return the OPTICS ordering that a parameter sweep stored for `min_samples`."""
    index = data.indexes["min_samples"].get_loc(min_samples)
    keys = optics.ORDERING_KEYS
    return optics.Ordering(**{field: data[key].values[index] for field, key in keys.items()})


def compute_consensus(data: xr.Dataset, min_size: int, limits: Mapping[str, Range]) -> Consensus:
    """Combine the methods' cluster counts by vote, within the user's `limits`."""
    unlimited = _compute_count_ranges(data, data)
    clear_methods = [method for method, bounds in unlimited.items() if bounds and bounds[0] > 1]
    data = data.sel(min_samples=slice(*limits.get("min_samples", [None])))
    sweep = _restrict_eps_sweep(data, min_size, limits)
    allowed: Range | None = limits.get("n_clusters", (1, np.inf))
    detected = _compute_count_ranges(data, sweep)
    if "eps" in limits:
        attained = sweep["n_clusters"].values[sweep["noise"].values <= _MAX_NOISE_FRACTIONS[-1]]
        allowed = intersect_ranges(allowed, _get_range(attained))
        detected["optics"] = detected["dbscan"]  # valleys may be cut only within the eps limits
    counts = {method: intersect_ranges(bounds, allowed) for method, bounds in detected.items()}
    votes = np.zeros(max(high for _, high in [(1, 1), *filter(None, detected.values())]) + 2)
    for method, bounds in counts.items():
        if bounds is not None:
            votes[max(bounds[0], 2) : bounds[1] + 1] += _VOTE_WEIGHTS.get(method, 1)

    status, agreed, notes = "agreed", _find_agreed_range(votes), []
    max_clear_count = max((bounds[0] for bounds in counts.values() if bounds), default=0)
    if agreed and votes.max() <= _QUORUM and max_clear_count > agreed[1]:
        agreed = None  # a bare quorum does not override a method that finds more clusters
    # Both embeddings amplify the same random gaps, so they count only if OPTICS has a faint valley.
    if not set(clear_methods) - set(() if unlimited["optics"] else EMBEDDING_METHODS):
        status, agreed = "no structure", None
        notes.append("no structure: no method finds a clear division of the vectors")
        if clear_methods:
            names = " and ".join(METHOD_TITLES[method] for method in clear_methods)
            notes.append(f"only {names} found clusters, and embeddings also split single clusters")
    elif agreed is None:
        status = "no agreement"
        notes.append("the methods do not agree" + " within these limits" * bool(limits))
    elif others := [METHOD_TITLES[m] for m in counts if not intersect_ranges(counts[m], agreed)]:
        notes.append(f"not supported by {', '.join(others)}")

    # An explicit n_clusters limit gets settings even if the methods do not support it.
    target = agreed or (allowed if "n_clusters" in limits else None)
    ranges = {method: {"n_clusters": bounds} for method, bounds in counts.items()}
    proposals = {"valleys": _propose_valley_settings(data, target, votes)}
    for method in EMBEDDING_METHODS:
        if method in data:
            proposals[method] = _propose_embedding_settings(data, method, target, votes)
    proposals["kmeans"] = _propose_kmeans_settings(data, target, votes)
    for method in optics.METHODS[::-1]:
        extra, proposals[method] = _propose_eps_settings(sweep.sel(algorithm=method), target, votes)
        ranges[method] |= extra
    ranked = sorted(((m, p) for m, p in proposals.items() if p), key=lambda item: -item[1][0])
    recommended = {method: settings for method, (_, settings) in ranked}
    return Consensus(status, agreed, ranges, recommended, notes)


def _get_range(values: np.ndarray) -> Range | None:
    return (values.min().item(), values.max().item()) if values.size else None


def _restrict_eps_sweep(data: xr.Dataset, min_size: int, limits: Mapping[str, Range]) -> xr.Dataset:
    """Return the eps sweep, recomputed within eps limits, which may fall between grid values."""
    sweep = data[["n_clusters", "noise"]]
    if "eps" not in limits:
        return sweep
    # The labels are constant outside the original grid.
    low, high = np.clip(data["eps"].values[[0, -1]], *limits["eps"])
    eps = np.unique(np.geomspace(low, high, _NARROWED_EPS_GRID_SIZE).clip(low, high))
    orderings = [get_stored_ordering(data, m) for m in data["min_samples"].values]
    dims, (counts, noise) = sweep["noise"].dims, optics.sweep_eps(orderings, eps, min_size)
    coords = {"algorithm": sweep["algorithm"], "min_samples": sweep["min_samples"], "eps": eps}
    return xr.Dataset({"n_clusters": (dims, counts), "noise": (dims, noise)}, coords)


def _compute_count_ranges(data: xr.Dataset, sweep: xr.Dataset) -> dict[str, Range | None]:
    """Return each method's range from its clear to its faint cluster count; None if under 2."""
    counts = {m: data[f"{m}_k"].values for m in EMBEDDING_METHODS if m in data}
    counts["kmeans"] = data["kmeans_count"].values
    valley_counts = data["valley"].values.max(axis=2) + 1
    # A DBSCAN count above the number of faint valleys includes random fragments.
    swept, noise = (sweep[name].sel(algorithm="dbscan").values for name in ("n_clusters", "noise"))
    valid = swept[
        (swept >= 2) & (swept <= valley_counts[1][:, None]) & (noise <= _MAX_NOISE_FRACTIONS[0])
    ]
    frequency = np.bincount(valid, minlength=2)
    masks = (frequency >= max(fraction * len(valid), 1) for fraction in _MIN_SWEEP_FRACTIONS)
    dbscan_counts = np.array([np.flatnonzero(mask).max(initial=0) for mask in masks])
    # A faint valley stays faint even if many DBSCAN settings separate it.
    counts["dbscan"] = np.minimum(dbscan_counts, valley_counts.max(axis=1))
    counts["optics"] = valley_counts.max(axis=1)
    return {m: _get_range(n.clip(1)) if n.max() > 1 else None for m, n in counts.items()}


def _find_agreed_range(votes: np.ndarray) -> Range | None:
    """Return the consecutive counts with a quorum around the maximum vote; None for a tie."""
    groups = itertools.groupby(range(len(votes)), key=lambda count: votes[count] >= _QUORUM)
    runs = [list(run) for has_quorum, run in groups if has_quorum]
    best = [(run[0], run[-1]) for run in runs if votes[run].max() == votes.max()]
    return best[0] if len(best) == 1 else None


def _get_support(counts: np.ndarray, target: Range | None, votes: np.ndarray) -> np.ndarray:
    """Return the votes for each of `counts`, or -1 outside `target`."""
    inside = target is not None and (counts >= max(target[0], 1)) & (counts <= target[1])
    return np.where(inside, votes[counts.clip(max=len(votes) - 1)], -1)


def _propose_valley_settings(
    data: xr.Dataset, target: Range | None, votes: np.ndarray
) -> _Proposal:
    # Ties go to the most stable settings: the clear level, and the largest min_samples.
    support = _get_support(data["valley"].values.max(axis=2) + 1, target, votes)[:, ::-1]
    level, index = np.unravel_index(support.argmax(), support.shape)
    settings = {"min_samples": int(data["min_samples"][-1 - index]), "faint": bool(level)}
    return (support.max() + _VALLEY_BONUS, settings) if support.max() >= 0 else None


def _propose_embedding_settings(
    data: xr.Dataset, method: str, target: Range | None, votes: np.ndarray
) -> _Proposal:
    counts = data[f"{method}_k"].values[::-1]  # ties go to the largest count
    support = _get_support(counts, target, votes)
    return (support.max(), {"k": int(counts[support.argmax()])}) if support.max() >= 0 else None


def _propose_kmeans_settings(
    data: xr.Dataset, target: Range | None, votes: np.ndarray
) -> _Proposal:
    if target is None:
        return None
    counts = data["k"].values
    support = _get_support(counts, target, votes)
    best = np.lexsort([data["silhouette"].values, support])[-1]
    if support[best] < 0:
        return 0, {"k": target[0]}
    return support[best], {"k": int(counts[best])}


def _propose_eps_settings(
    sweep: xr.Dataset, target: Range | None, votes: np.ndarray
) -> tuple[dict[str, Range | None], _Proposal]:
    """Return the ranges of eps and min_samples that give `target`, and the most stable pair.

    A plateau is a run of consecutive eps values that give the same cluster count.
    """
    counts, noise = sweep["n_clusters"].values, sweep["noise"].values
    eps, min_samples = sweep["eps"].values, sweep["min_samples"].values
    support = _get_support(counts, target, votes)
    for max_noise in _MAX_NOISE_FRACTIONS:
        plateaus = []
        for row, row_counts in enumerate(
            np.where((support >= 0) & (noise <= max_noise), counts, -1)
        ):
            for count, run in itertools.groupby(range(len(eps)), key=row_counts.__getitem__):
                if count >= 0:
                    indices = list(run)
                    plateaus.append((support[row, indices[0]], len(indices), row, indices))
        if plateaus:
            best_support, length, row, indices = max(plateaus)
            stable = [plateau for plateau in plateaus if 4 * plateau[1] >= length]
            ranges = {
                "eps": _get_range(eps[np.concatenate([plateau[3] for plateau in stable])]),
                "min_samples": _get_range(min_samples[[plateau[2] for plateau in stable]]),
            }
            # Two thirds along the plateau, since a larger eps leaves less noise.
            settings = {
                "eps": float(eps[indices[2 * length // 3]]),
                "min_samples": int(min_samples[row]),
            }
            return ranges, (best_support, settings)
    return {"eps": None, "min_samples": None}, None
