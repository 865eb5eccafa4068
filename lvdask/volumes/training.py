"""Skip-gram with negative sampling, trained on a co-occurrence table.

The objective sums over voxels, but depends on each only through its symbol and context symbols. A
step therefore visits every symbol once, reads its contexts from its table row, and weights it by
its expected voxel count after subsampling. The closed-form gradient is exact for a small table, and
estimated from a few pairs per symbol for a large one.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from lvdask.kernels.simd import PADDING
from lvdask.parallel.scheduling import create_progress_bar, one_blas_thread
from lvdask.volumes import training_kernels as kernels
from lvdask.volumes.tables import CooccurrenceTable

_LEARNING_RATE = 0.3
_INITIAL_NORM = 0.1
_NOISE_POWER = 0.75  # as in word2vec
_MAX_RESAMPLE_ATTEMPTS = 20  # for a rejected negative
_SELF_PACED_FRACTION = 0.8  # of the steps, during which the threshold increases
_MAX_EXACT_SYMBOLS = 600


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The training parameters of `lvdask.Voxel2Vec`. Calling it trains on a table."""

    context_size: int
    latent_dim: int
    negatives: int
    subsample: float | None
    adaptive: bool
    self_paced: bool
    penalty: float
    steps: int
    seed: int

    def __call__(self, table: CooccurrenceTable) -> tuple[np.ndarray, np.ndarray]:
        """Return each symbol's vectors as centre and as context; zeros if it has no neighbour."""
        n, dim = len(table.codes), -(-self.latent_dim // PADDING) * PADDING
        vectors = np.zeros((2 * n, dim), np.float32)
        if table.pairs.nnz:
            rng = np.random.default_rng(self.seed)
            start = rng.standard_normal((2 * n, self.latent_dim), np.float32)
            vectors[:, : self.latent_dim] = start * (_INITIAL_NORM / math.sqrt(self.latent_dim))
            objective = Objective(table, self)
            compute_gradient = (
                ExactGradient(objective)
                if n <= _MAX_EXACT_SYMBOLS
                else SampledGradient(objective, rng)
            )
            with one_blas_thread, create_progress_bar("training", self.steps) as bar:
                self._optimise(vectors, compute_gradient, bar.update)
            vectors[np.tile(objective.centre_weights == 0, 2)] = 0
        used = vectors[:, : self.latent_dim]
        return used[:n].copy(), used[n:].copy()

    def _optimise(
        self,
        vectors: np.ndarray,
        compute_gradient: "ExactGradient | SampledGradient",
        on_step: Callable[[], Any],
    ) -> None:
        rows, dim = vectors.shape
        gradients, momentum = np.zeros((2, rows, dim), np.float32)
        second_moments = np.zeros(rows, np.float32)
        for step in range(self.steps):
            progress = step / self.steps
            # Softmax scores all start near 1 / n: the threshold rises from twice that to 1.
            is_self_paced = self.self_paced and progress < _SELF_PACED_FRACTION
            threshold = (
                (4 / rows) ** (1 - progress / _SELF_PACED_FRACTION) if is_self_paced else np.inf
            )
            vector_weights = compute_gradient(vectors, np.float32(threshold), gradients)
            vector_weights[rows // 2 :] /= self.negatives + 1
            bias_correction = math.sqrt(1 - 0.95 ** (step + 1)) / (1 - 0.8 ** (step + 1))
            kernels.apply_adam_step(
                rows,
                vectors.ravel(),
                dim,
                gradients.ravel(),
                vector_weights * np.float32(self.penalty),
                momentum.ravel(),
                second_moments,
                np.float32(_LEARNING_RATE * (1 - progress) * bias_correction),
            )
            on_step()


def compute_noise_distribution(table: CooccurrenceTable) -> np.ndarray:
    """Return the distribution that negatives are drawn from."""
    weights = table.voxels**_NOISE_POWER
    return weights / weights.sum()


class Objective:
    """The weights of symbol pairs in the objective.

    Attributes
    ----------
    contexts : sparse (symbol, symbol)
        Co-occurrence counts; a normalised row is the distribution of a centre's positives.
    centre_weights : (symbol,) float32
        The expected voxel count after subsampling, relative to its mean.
    noise : (symbol,) float64
        The distribution of negatives.
    absence : (entry + 1,) float32
        For each entry of `contexts`, the probability that a voxel's context lacks the symbol, which
        can only then be a negative. The last item is for a centre's own symbol.
    negative_scale : (symbol,) float32
        The factor that compensates for a centre's rejected negatives.
    """

    def __init__(self, table: CooccurrenceTable, settings: Trainer) -> None:
        self.negatives, self.contexts = settings.negatives, table.to_symmetric()
        totals = self.contexts.sum(axis=1)
        frequency = table.voxels / table.voxels.sum()
        weights = frequency * (totals > 0)
        if settings.subsample is not None:
            weights *= np.minimum(
                np.sqrt(settings.subsample / frequency) + settings.subsample / frequency, 1
            )
        self.centre_weights = (weights / weights.mean()).astype(np.float32)
        self.noise = compute_noise_distribution(table)
        self.absence = np.ones(self.contexts.nnz + 1, np.float32)
        self.negative_scale = np.ones(len(frequency), np.float32)
        if settings.adaptive:
            self.absence[:-1] -= self.contexts.data / np.repeat(
                totals, np.diff(self.contexts.indptr)
            )
            self.absence **= settings.context_size
            self.absence[-1] = 0
            self.absence[self.absence < 1e-12] = 0
            self_absence = (
                1 - self.contexts.diagonal() / np.maximum(totals, 1)
            ) ** settings.context_size
            allowed = np.clip(
                1 - self.compute_presence() @ self.noise - self_absence * self.noise, 1e-9, 1
            )
            # Equivalent to resampling a rejected negative a bounded number of times.
            self.negative_scale[:] = (1 - (1 - allowed) ** _MAX_RESAMPLE_ATTEMPTS) / allowed

    def compute_presence(self) -> sp.csr_array:
        """Return ``1 - absence`` as a sparse matrix."""
        table = self.contexts
        return sp.csr_array((1 - self.absence[:-1], table.indices, table.indptr), table.shape)


class ExactGradient:
    """The gradient over all pairs of symbols."""

    def __init__(self, objective: Objective) -> None:
        counts, self.centre_weights = objective.contexts.toarray(), objective.centre_weights
        negative = 1 - objective.compute_presence().toarray()
        negative[np.diag_indices_from(negative)] *= objective.absence[-1]
        negative *= objective.negatives * np.outer(
            self.centre_weights * objective.negative_scale, objective.noise
        )
        positive = counts * (self.centre_weights / np.maximum(counts.sum(axis=1), 1))[:, None]
        self.positive, self.negative = positive.astype(np.float32), negative

    def __call__(
        self, vectors: np.ndarray, threshold: np.float32, gradients: np.ndarray
    ) -> np.ndarray:
        """Write the gradient, without penalties, to `gradients`; return each vector's weight."""
        n, negative = len(self.centre_weights), self.negative
        odds = vectors[:n] @ vectors[n:].T
        np.exp(odds.clip(-30, 30, out=odds), out=odds)
        if threshold < np.inf:
            negative = negative * (odds < threshold * odds.sum(axis=1, keepdims=True))
        factors = negative * odds
        factors -= self.positive
        odds += 1
        factors /= odds
        np.matmul(factors, vectors[n:], out=gradients[:n])
        np.matmul(factors.T, vectors[:n], out=gradients[n:])
        return np.concatenate([self.centre_weights, negative.sum(axis=0)])


class SampledGradient:
    """An estimate of the gradient from a few pairs for each symbol, called like `ExactGradient`."""

    def __init__(self, objective: Objective, rng: np.random.Generator) -> None:
        table, n = objective.contexts, len(objective.centre_weights)
        cumulative_counts = np.zeros(table.nnz + 1)
        np.cumsum(table.data, dtype=np.float64, out=cumulative_counts[1:])
        starts, columns = (a.astype(np.int32, copy=False) for a in (table.indptr, table.indices))
        noise = np.append(0, objective.noise.cumsum())
        guide_table = np.searchsorted(noise[1:-1], np.linspace(0, 1, 4 * n), "right").astype(
            np.int32
        )
        entries = np.full(n, -1, np.int32)
        self.sampler_inputs = (
            starts,
            columns,
            cumulative_counts,
            objective.absence,
            noise,
            guide_table,
            entries,
        )
        positives = min(max(2**13 // n, 2), 16)
        sampled_symbols = np.zeros(n * positives * (1 + objective.negatives), np.int32)
        self.samples = (
            positives,
            sampled_symbols,
            *np.zeros((2, len(sampled_symbols)), np.float32),
        )
        self.centre_weights, self.weights = (
            objective.centre_weights,
            (objective.centre_weights / positives, objective.negative_scale),
        )
        self.softmax_sums, self.rng = np.full(n, n, np.float32), rng

    def __call__(
        self, vectors: np.ndarray, threshold: np.float32, gradients: np.ndarray
    ) -> np.ndarray:
        """Add the gradient, without penalties, to `gradients`; return each vector's weight."""
        n, vector_weights = (
            len(self.centre_weights),
            np.append(self.centre_weights, np.zeros_like(self.centre_weights)),
        )
        phases = self.rng.random((2, n))
        # In a large table, consecutive centres share their negatives for cache locality.
        group_size = min(n // 4096 + 1, 8)
        phases[1] = phases[1, ::group_size].repeat(group_size)[:n]
        kernels.sample_pairs(1, *self.sampler_inputs, phases.ravel(), *self.samples)
        kernels.accumulate_gradients(
            n,
            vectors.ravel(),
            vectors.shape[1],
            *self.samples,
            *self.weights,
            threshold,
            self.softmax_sums,
            gradients.ravel(),
            vector_weights,
        )
        return vector_weights
