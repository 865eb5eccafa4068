"""Per-block task functions of `lvdask.volumes.graphs`; pair counting is in `tables`."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from lvdask.core.devices import Array, get_array_module, is_on_gpu, to_numpy
from lvdask.core.errors import InputError
from lvdask.core.sampling import sample_rows
from lvdask.datamodel.missing import compute_finite_range
from lvdask.kernels.launch import to_contiguous
from lvdask.parallel.halos import Box, to_slices
from lvdask.parallel.scheduling import one_blas_thread
from lvdask.volumes import kernels, symbols
from lvdask.volumes.bins import ValueSample
from lvdask.volumes.tables import CooccurrenceTable, compute_window_offsets, count_dense
from lvdask.volumes.training import compute_noise_distribution

MAX_PREDICTION_SYMBOLS = 8192

_GPU_ACCUMULATOR_COUNT = 2**25  # score accumulators of all GPU threads together


@dataclasses.dataclass(frozen=True)
class Predictor:
    """The codes of a model, and the score matrix for `kernels.predict_centres`."""

    codes: np.ndarray
    scores: np.ndarray


def make_predictor(
    table: CooccurrenceTable, centres: np.ndarray, contexts: np.ndarray, context_size: int
) -> Predictor:
    """Quantise the score of each symbol pair to an integer, so sums are equal on all devices.

    A score estimates log(P(context | centre) / noise). It is capped at its value for P = 1: a
    background is never a negative for the rare symbols inside it, so their scores would otherwise
    exceed its own. Likelihoods alone favour rare symbols, so the centre's log frequency is added as
    a prior, once per four context voxels because these are strongly correlated.
    """
    symbol_count = len(table.codes)
    if symbol_count > MAX_PREDICTION_SYMBOLS:
        raise InputError(
            f"prediction supports up to {MAX_PREDICTION_SYMBOLS:,} symbols, but the bins give "
            f"{symbol_count:,}: use fewer bins"
        )
    width = max(1 << (symbol_count - 1).bit_length(), 16)
    dtype: Any = np.int32 if width * context_size <= 2**17 else np.int64
    levels = min(np.iinfo(dtype).max // (width * context_size) - 2, 2**24)
    with one_blas_thread:
        exact = contexts @ centres.T
    np.minimum(exact, -np.log(compute_noise_distribution(table))[:, None], out=exact)
    exact += np.log(table.voxels / table.voxels.sum()) / min(context_size, 4)
    exact -= exact.min(axis=1, keepdims=True, initial=0)
    scores = np.zeros((symbol_count + 1, width), dtype)
    scores[:symbol_count, :symbol_count] = np.floor(
        exact * (levels / max(exact.max(initial=0), 1e-20))
    )
    return Predictor(table.codes, scores * dtype(width))


def sample_values(
    values: list[Array], box: Box, shape: tuple[int, ...], size: int, seed: int
) -> ValueSample:
    """Return the contribution of a block to the `ValueSample` of an array of `shape`."""
    corners = np.ravel_multi_index([(a, b - 1) for a, b in box], shape).tolist()
    rows = sample_rows(math.prod(shape), size, seed, corners[0], corners[1] + 1)
    inside, local = _select_in_box(np.unravel_index(rows, shape), box)
    index = tuple(get_array_module(values[0]).asarray(i) for i in local)
    sample = np.array([to_numpy(block[index]) for block in values], np.float64)
    low, high = np.array([compute_finite_range(block) for block in values]).T
    return ValueSample(low, high, rows[inside], sample, values[0].size)


def merge_samples(parts: Sequence[ValueSample]) -> ValueSample:
    """Merge the samples of several blocks."""
    return ValueSample(
        np.min([part.low for part in parts], axis=0),
        np.max([part.high for part in parts], axis=0),
        np.concatenate([part.rows for part in parts]),
        np.concatenate([part.sample for part in parts], axis=1),
        sum(part.size for part in parts),
    )


def map_symbols(
    values: list[Array], edges: list[np.ndarray], codes: np.ndarray, table: np.ndarray
) -> Array:
    """Return the entry of `table` for each voxel's symbol."""
    flat = symbols.map_codes(
        symbols.encode_values(values, edges), codes, symbols.count_codes(edges), table
    )
    return flat.reshape(values[0].shape)


def take_rows(block: Array, rows: np.ndarray) -> Array:
    """Return ``rows[block]``, on the device of the block."""
    return get_array_module(block).asarray(rows).take(block, axis=0)


def measure_symbols(block: Array, *factors: Array, n_keys: int) -> np.ndarray:
    """Return each symbol's voxel count and total size, shaped (1, ..., 1, 2, `n_keys`)."""
    xp, weights = get_array_module(block), None
    if factors:
        product = functools.reduce(operator.mul, sorted(map(xp.asarray, factors), key=np.size))
        weights = to_contiguous(xp.broadcast_to(product, block.shape)).ravel()
    counts, sums = symbols.count_keys(to_contiguous(block).ravel(), n_keys, weights)
    return np.array([counts, sums if factors else counts], np.float64)[(None,) * block.ndim]


def predict_symbols(
    block: Array, core: Box, radius: tuple[int, ...], predictor: Predictor
) -> Array:
    """Return the symbols that their contexts predict for the voxels in `core`."""
    xp, missing = get_array_module(block), len(predictor.codes)
    layout = symbols.PaddedLayout(block.shape, radius)
    flat = xp.full(layout.size, missing, block.dtype)
    layout.view_voxels(flat)[...] = block
    out = xp.empty_like(flat)
    start, stop = (
        int(layout.strides @ ends) for ends in np.transpose([(a, b - 1) for a, b in core])
    )
    shifts = layout.flatten_offsets(compute_window_offsets(radius))
    core_output = out[layout.margin + start : layout.margin + stop + 1]
    _predict_centres(flat[start:], 1, layout.margin, shifts, predictor, core_output)
    return layout.view_voxels(out)[to_slices(core)].copy()


def sample_contexts(
    values: list[Array], edges: list[np.ndarray], sampling_spec: tuple[Any, ...]
) -> tuple[np.ndarray, Array]:
    """Return the codes of the sampled voxels and their contexts that lie in a block.

    Returns the indices of the samples that overlap the block, and a (sample, 1 + context) array
    with the centre in column 0. Voxels outside the block have the missing code.
    """
    box, shape, radius, periodic, size, seed = sampling_spec
    xp, missing = get_array_module(values[0]), symbols.count_codes(edges)
    centres = np.unravel_index(sample_rows(math.prod(shape), size, seed), shape)
    is_overlapping = np.ones(len(centres[0]), bool)
    for i, (a, b), n, length in zip(centres, box, radius, shape, strict=True):
        is_overlapping &= (i - a + n) % length < b - a + 2 * n
    # One table per axis: the flat index in the block of each offset from each centre.
    offsets = np.vstack([np.zeros(len(shape), np.int64), compute_window_offsets(radius)])
    flat, outside = 0, -(2 * values[0].size)
    strides = symbols.PaddedLayout(values[0].shape, (0,) * len(shape)).strides
    for k, (a, b) in enumerate(box):
        index = centres[k][is_overlapping, None] + np.arange(-radius[k], radius[k] + 1)
        index = index % shape[k] if periodic[k] else index
        steps = np.where((index >= a) & (index < b), (index - a) * strides[k], outside)
        flat = flat + xp.asarray(steps).take(xp.asarray(offsets[:, k] + radius[k]), axis=1)
    gathered = [to_contiguous(block).ravel().take(xp.maximum(flat, 0)) for block in values]
    codes = symbols.encode_values(gathered, edges).reshape(gathered[0].shape)
    codes[flat < 0] = missing
    return np.flatnonzero(is_overlapping), codes


def compute_accuracies(
    parts: list[tuple[np.ndarray, Array]], edges: list[np.ndarray], models: list[Predictor]
) -> list[float]:
    """Return the fraction of the sampled voxels that each model predicts exactly."""
    xp, missing = get_array_module(parts[0][1]), symbols.count_codes(edges)
    sample_count = 1 + max(rows.max(initial=0) for rows, _ in parts)
    codes = xp.full((int(sample_count), parts[0][1].shape[1]), missing, parts[0][1].dtype)
    for rows, part in parts:
        codes[xp.asarray(rows)] = xp.minimum(codes[xp.asarray(rows)], part)
    codes = codes[(codes[:, 0] != missing) & (codes[:, 1:] != missing).any(axis=1)]
    if len(codes) == 0:
        return [math.nan] * len(models)
    codes = codes[codes[:, 0].argsort()]  # similar contexts reuse cached score rows
    shifts = np.arange(1, codes.shape[1], dtype=np.uint64)
    accuracies = []
    for model in models:
        if len(model.codes) == 0:
            accuracies.append(math.nan)
            continue
        indices = symbols.to_symbols(codes.ravel(), model.codes, missing)
        out, truth = xp.empty(len(codes), indices.dtype), indices[:: codes.shape[1]]
        _predict_centres(indices, codes.shape[1], 0, shifts, model, out)
        accuracies.append(float(((out == truth) & (truth != len(model.codes))).mean()))
    return accuracies


def compute_joint_histograms(values: list[Array], edges: list[np.ndarray]) -> np.ndarray:
    """Return the (variable, variable, bin, bin) joint histograms; upper triangle only."""
    bin_count = max(len(e) for e in edges) - 1
    coded = [
        symbols.map_codes(
            symbols.encode_values([block], [e]),
            np.arange(len(e) - 1),
            len(e) - 1,
            np.append(np.arange(len(e) - 1), bin_count).astype(np.uint16),
        )
        for block, e in zip(values, edges, strict=True)
    ]
    counts = np.zeros((len(values), len(values), bin_count, bin_count), np.int64)
    for a, b in itertools.combinations_with_replacement(range(len(values)), 2):
        table = count_dense(coded[a], coded[b], np.zeros(1, np.uint64), np.arange(bin_count))
        counts[a, b] = table.pairs.toarray()
    return counts


def _predict_centres(
    flat: Array, step: int, centre: int, shifts: np.ndarray, predictor: Predictor, out: Array
) -> None:
    xp, scores = get_array_module(flat), predictor.scores
    width = scores.shape[1]
    thread_count = _GPU_ACCUMULATOR_COUNT // width // 128 * 128 if is_on_gpu(flat) else 1
    sums = _align_to_cache_line(xp.empty(thread_count * width, scores.dtype))
    table, missing = _align_to_cache_line(xp.asarray(scores.ravel())), len(predictor.codes)
    kernels.predict_centres(
        thread_count, flat, step, centre, xp.asarray(shifts), table, missing, sums, out
    )


def _align_to_cache_line(flat: Array) -> Array:
    """Return a copy of `flat` aligned to a cache line, so no vector load spans two lines."""
    if is_on_gpu(flat):
        return flat
    buffer = np.empty(len(flat) + 64, flat.dtype)
    aligned = buffer[-buffer.ctypes.data % 64 // flat.itemsize :][: len(flat)]
    aligned[:] = flat
    return aligned


def _select_in_box(index: Sequence[np.ndarray], box: Box) -> tuple[np.ndarray, list[np.ndarray]]:
    inside = np.all([(i >= a) & (i < b) for i, (a, b) in zip(index, box, strict=True)], axis=0)
    return inside, [i[inside] - a for i, (a, _) in zip(index, box, strict=True)]
