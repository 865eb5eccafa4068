"""Kernels for one step of skip-gram training on a co-occurrence table.

`vectors` is a flat (2 n, `dim`) array: the centre vectors of the n symbols, then their context
vectors. `dim` is a multiple of the SIMD padding.
"""

from typing import Any

import numpy as np

from lvdask.core.devices import Array
from lvdask.kernels.launch import device_function, kernel
from lvdask.kernels.primitives import atomic_add, get_thread_count, get_thread_index
from lvdask.kernels.simd import broadcast_scalar, get_lane_count, load_vector, reduce_sum


@device_function
def _compute_dot(vectors: Array, a: int, b: int, dim: int) -> Any:
    sums = broadcast_scalar(np.float32(0))
    for d in range(np.int64(0), dim, get_lane_count()):
        sums += load_vector(vectors, a * dim + d) * load_vector(vectors, b * dim + d)
    return reduce_sum(sums)


@device_function
def _add_scaled(target: Array, a: int, source: Array, b: int, dim: int, factor: float) -> None:
    target_start = np.uint64(a * dim)
    source_start = np.uint64(b * dim)
    for d in range(dim):
        value = factor * source[source_start + np.uint64(d)]
        atomic_add(target, target_start + np.uint64(d), value)  # type: ignore[arg-type]


@device_function
def _search_sorted(ascending: Array, start: Any, stop: Any, value: float) -> Any:
    """Return the last index in ``start:stop`` whose item is at most `value`, else `start`."""
    index = np.int64(start)
    span = np.int64(stop) - index
    while span > 1:
        half = span >> 1
        index += half * np.int64(ascending[np.uint64(index + half)] <= value)
        span -= half
    return index


@kernel
def sample_pairs(
    n: int,
    starts: Array,
    columns: Array,
    cumulative_counts: Array,
    absence: Array,
    noise: Array,
    guide_table: Array,
    entries: Array,
    phases: Array,
    positives: int,
    sampled_symbols: Array,
    weights: Array,
    inverse_rates: Array,
) -> None:
    """Sample a row of `sampled_symbols` for each centre: `positives` contexts, then negatives.

    Sampling is systematic (even spacing from a random phase), which reduces the variance.
    `cumulative_counts` and `noise` are prefix sums from 0, of the sparse table and of the noise
    distribution; `guide_table` inverts the latter at even steps. A negative is weighted by its
    probability of `absence` from the centre's context. `inverse_rates` is the reciprocal of a
    symbol's expected sample count, positives and negatives together. `entries` is scratch space for
    one dense table row per thread.
    """
    symbols = len(starts) - 1
    sample_count = len(sampled_symbols) // symbols
    for c in range(get_thread_index(), symbols, get_thread_count()):
        low = np.int64(starts[c])
        high = np.int64(starts[c + 1])
        contexts = cumulative_counts[high] - cumulative_counts[low]
        for k in range(low, high):
            entries[np.uint64(columns[np.uint64(k)] * get_thread_count() + get_thread_index())] = k
        for j in range(sample_count if high > low else np.int64(0)):
            if j < positives:
                quantile = (j + phases[c]) / positives
                other = np.int64(
                    columns[
                        _search_sorted(
                            cumulative_counts,
                            low,
                            high,
                            cumulative_counts[low] + quantile * contexts,
                        )
                    ]
                )
            else:
                quantile = (j - positives + phases[symbols + c]) * (1 / (sample_count - positives))
                other = np.int64(guide_table[np.int64(quantile * (len(guide_table) - 1))])
                while other < symbols - 1 and noise[other + 1] <= quantile:
                    other += 1
            index = np.int64(entries[other * get_thread_count() + get_thread_index()])
            weight = np.float32(1)
            rate = (sample_count - positives) * (noise[other + 1] - noise[other])
            if index >= low and index < high:
                weight = absence[index]
                rate += (
                    positives * (cumulative_counts[index + 1] - cumulative_counts[index]) / contexts
                )
            weight = absence[len(absence) - 1] if other == c else weight
            sampled_symbols[c * sample_count + j] = other
            weights[c * sample_count + j] = weight if j >= positives else np.float32(1)
            inverse_rates[c * sample_count + j] = np.float32(1) / np.float32(rate)


@kernel
def accumulate_gradients(
    n: int,
    vectors: Array,
    dim: int,
    positives: int,
    sampled_symbols: Array,
    weights: Array,
    inverse_rates: Array,
    centre_weights: Array,
    negative_scale: Array,
    threshold: np.float32,
    softmax_sums: Array,
    gradients: Array,
    vector_weights: Array,
) -> None:
    """Add the sampled gradient to `gradients`, and each negative's weight to `vector_weights`.

    A centre is weighted by `centre_weights`, and its negatives also by `negative_scale`. A negative
    with a softmax score above `threshold` is skipped; the denominator is estimated from the
    samples.
    """
    sample_count = len(sampled_symbols) // n
    one = np.float32(1)
    for c in range(get_thread_index(), n, get_thread_count()):
        limit = threshold * softmax_sums[c]
        estimate = np.float32(0)
        for j in range(c * sample_count, (c + 1) * sample_count):
            other = n + sampled_symbols[j]
            odds = np.exp(min(_compute_dot(vectors, c, other, dim), np.float32(30)))
            estimate += odds * inverse_rates[j]
            weight = centre_weights[c] * weights[j]
            factor = -weight / (one + odds)
            if j >= c * sample_count + positives:
                weight = weight * negative_scale[c] if odds < limit else np.float32(0)
                factor = weight * odds / (one + odds)
                atomic_add(vector_weights, other, weight)
            if factor != 0:
                _add_scaled(gradients, c, vectors, other, dim, factor)
                _add_scaled(gradients, other, vectors, c, dim, factor)
        softmax_sums[c] += np.float32(0.3) * (estimate - softmax_sums[c])


@kernel
def apply_adam_step(
    n: int,
    vectors: Array,
    dim: int,
    gradients: Array,
    penalties: Array,
    momentum: Array,
    second_moments: Array,
    rate: np.float32,
) -> None:
    """Apply an Adam step with `penalties` on the vector norms, and reset `gradients` to 0.

    Each vector has one step size, so rare symbols converge as fast as frequent ones and the update
    is rotation invariant.
    """
    epsilon = np.float32(1e-30)
    for row in range(get_thread_index(), n, get_thread_count()):
        decay = penalties[row] / np.sqrt(_compute_dot(vectors, row, row, dim) + epsilon)
        _add_scaled(gradients, row, vectors, row, dim, decay)
        second_moments[row] += np.float32(0.05) * (
            _compute_dot(gradients, row, row, dim) - second_moments[row]
        )
        step = rate / np.sqrt(second_moments[row] + epsilon)
        for d in range(dim):
            index = np.uint64(row * dim) + np.uint64(d)
            average = momentum[index] + np.float32(0.2) * (gradients[index] - momentum[index])
            # Flush to 0: the momentum of an unused vector would decay to slow denormals.
            momentum[index] = average if average * average > np.float32(1e-36) else np.float32(0)
            vectors[index] -= step * average
            gradients[index] = 0
