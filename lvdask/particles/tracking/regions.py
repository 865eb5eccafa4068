"""Tracking boxes from step to step, and detecting when their features are lost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lvdask.particles.tracking.mean_shift import (
    SEARCH_EXTENT,
    Match,
    SearchWindow,
    TargetModel,
    create_search_starts,
)

type WindowLoader = Callable[[int, np.ndarray, np.ndarray], list[SearchWindow]]
"""Returns the search windows of boxes, given a step index, their centres and their half-widths."""

_CONFIDENT_SIMILARITY = 0.8
"""Below this similarity, the whole search window is searched for a better match."""
_MIN_CONTRAST_RATIO = 0.25
"""A feature is lost when its contrast with the initial background falls to this fraction."""


@dataclass
class _Track:
    """The state of one feature, tracked in one direction of time."""

    centre: np.ndarray
    half_width: float
    initial_target: TargetModel
    target: TargetModel
    velocity: np.ndarray

    def find_match(self, window: SearchWindow) -> Match:
        """Locate the feature in `window`, which is centred on ``centre + velocity``."""
        previous = (-self.velocity / self.half_width).clip(-1, 1)
        match = self.target.find_match(window, np.array([np.zeros_like(previous), previous]))
        if match.similarity >= _CONFIDENT_SIMILARITY:
            return match
        distant = self.target.find_match(window, create_search_starts(len(previous)))
        # A similar neighbouring feature scores about as well, so a jump requires a clear gain.
        is_better = distant.similarity > match.similarity + 1 - _CONFIDENT_SIMILARITY
        return distant if is_better else match

    def apply_match(self, window: SearchWindow, match: Match, min_similarity: float) -> float:
        """Move to `match`; return its similarity, or NaN if the feature is lost."""
        if not match.similarity >= min_similarity:
            return np.nan
        # The target is refitted at each step, since features change over time.
        target = TargetModel.from_window(window, match.shift)
        if target is None or self._has_lost_contrast(target):
            return np.nan
        self.velocity = self.velocity + match.shift * self.half_width
        self.centre, self.target = self.centre + self.velocity, target
        return match.similarity

    def _has_lost_contrast(self, target: TargetModel) -> bool:
        background = self.initial_target.background_median
        if background is None:
            return False
        initial, current = (
            np.linalg.norm(model.foreground_mean - background)
            for model in (self.initial_target, target)
        )
        return bool(current < _MIN_CONTRAST_RATIO * initial)


def _match_tracks(
    load_windows: WindowLoader, step: int, tracks: dict[int, _Track], retry: bool = True
) -> dict[int, tuple[SearchWindow, Match]]:
    if not tracks:
        return {}
    predicted = np.array([track.centre + track.velocity for track in tracks.values()])
    windows = load_windows(step, predicted, np.array([t.half_width for t in tracks.values()]))
    matches, clipped = {}, {}
    for (k, track), window in zip(tracks.items(), windows, strict=True):
        match = track.find_match(window)
        matches[k] = window, match
        # A box that reached the edge of its window is matched once more, in a window centred there.
        if retry and np.abs(match.shift).max() >= SEARCH_EXTENT - 1:
            track.velocity = track.velocity + match.shift * track.half_width
            clipped[k] = track
    return matches | _match_tracks(load_windows, step, clipped, retry=False)


def track_regions(
    load_windows: WindowLoader,
    centres: np.ndarray,
    half_widths: np.ndarray,
    start: int,
    step_ranges: Sequence[range],
    min_similarity: float,
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield ``(step, centres, similarities)`` for `start`, and then along each of `step_ranges`.

    Centres are shaped (features, axes) and are not wrapped into a periodic box. A lost feature has
    NaN for the rest of the range.
    """
    zero = np.zeros(centres.shape[1])
    windows = load_windows(start, centres, half_widths)
    targets = [TargetModel.from_window(window, zero) for window in windows]
    is_valid = np.array([target is not None for target in targets])
    yield start, np.where(is_valid[:, None], centres, np.nan), np.where(is_valid, 1.0, np.nan)
    for steps in step_ranges:
        tracks = {
            k: _Track(centres[k], half_widths[k], target, target, zero)
            for k, target in enumerate(targets)
            if target is not None
        }
        for step in steps:
            positions, similarities = np.full(centres.shape, np.nan), np.full(len(centres), np.nan)
            for k, (window, match) in _match_tracks(load_windows, step, tracks).items():
                similarities[k] = tracks[k].apply_match(window, match, min_similarity)
                if np.isnan(similarities[k]):
                    del tracks[k]
                else:
                    positions[k] = tracks[k].centre
            yield step, positions, similarities
