"""Co-occurrence tables of (centre, context) symbols, within and across chunk boundaries."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from lvdask.core.devices import Array, get_array_module, to_numpy
from lvdask.core.errors import InputError
from lvdask.kernels.histogram import get_launch_size
from lvdask.parallel.halos import Box, to_slices
from lvdask.volumes import kernels
from lvdask.volumes.symbols import (
    PaddedLayout,
    count_codes,
    count_keys,
    encode_values,
    find_unique_codes,
    to_symbols,
)

MAX_SYMBOLS = 1_000_000
MAX_PAIRS = 200_000_000

_ALWAYS_DENSE_SYMBOLS = 512
_MAX_DENSE_SYMBOLS = 4096
_COUNTER_LIMIT = 2**32 - 1
_SORT_BATCH_SIZE = 2**24


@dataclasses.dataclass(frozen=True)
class CooccurrenceTable:
    """Symbol and co-occurrence counts, in host memory.

    Attributes
    ----------
    codes : (symbol,) int64
        The codes that occur, ascending.
    voxels : (symbol,) int64
    pairs : (symbol, symbol) sparse int64
        Each pair of neighbouring voxels once, on either side of the diagonal.
    """

    codes: np.ndarray
    voxels: np.ndarray
    pairs: sp.csr_array

    def to_symmetric(self) -> sp.csr_array:
        """Return the symmetric co-occurrence matrix: centres as rows, contexts as columns."""
        return (self.pairs + self.pairs.T).tocsr().sorted_indices()


def compute_window_offsets(radius: Sequence[int]) -> np.ndarray:
    """Return the offsets of a voxel's context, in C order: the second half mirrors the first."""
    offsets = np.array(list(itertools.product(*(range(-n, n + 1) for n in radius))), np.int64)
    return offsets[offsets.any(axis=1)]


def count_block(
    values: list[Array], edges: Sequence[np.ndarray], radius: tuple[int, ...]
) -> CooccurrenceTable:
    """Count the voxels of a block, and the pairs that lie wholly inside it."""
    layout = PaddedLayout(values[0].shape, radius)
    symbols, codes = _encode_block(values, edges, layout)
    offsets = compute_window_offsets(radius)
    return _count_pairs(symbols, symbols, codes, layout, offsets[len(offsets) // 2 :])


def count_boundary_pairs(
    boundaries: list[tuple[list[Array], tuple[int, Box]]],
    edges: Sequence[np.ndarray],
    radius: tuple[int, ...],
) -> CooccurrenceTable:
    """Count the voxel pairs that cross the upper faces of a block.

    Each of `boundaries` holds the values around one face, the face's axis, and the block's box
    within those values. A pair is assigned to the first axis along which its voxels lie in
    different blocks, so the values extend beyond the block only along that axis and later ones.
    """
    offsets, tables = compute_window_offsets(radius), []
    for values, (axis, core) in boundaries:
        layout = PaddedLayout(values[0].shape, radius)
        beyond, codes = _encode_block(values, edges, layout)
        inside = get_array_module(beyond).full_like(beyond, len(codes))
        layout.view_voxels(inside)[to_slices(core)] = layout.view_voxels(beyond)[to_slices(core)]
        layout.view_voxels(beyond)[(*[slice(None)] * axis, slice(core[axis][1]))] = len(codes)
        table = _count_pairs(inside, beyond, codes, layout, offsets[offsets[:, axis] > 0])
        tables.append(dataclasses.replace(table, voxels=np.zeros_like(table.voxels)))
    return merge_tables(tables)


def merge_tables(tables: Sequence[CooccurrenceTable]) -> CooccurrenceTable:
    """Return the sum of `tables`, over the union of their codes."""
    if len(tables) == 1:
        return tables[0]
    codes = np.unique(np.concatenate([table.codes for table in tables]))
    _check_size(len(codes))
    voxels = np.zeros(len(codes), np.int64)
    pairs = sp.csr_array((len(codes), len(codes)), dtype=np.int64)
    for table in sorted(tables, key=lambda table: table.pairs.nnz):
        rows = np.searchsorted(codes, table.codes).astype(np.int32)
        voxels[rows] += table.voxels
        lengths = np.zeros(len(codes) + 1, np.int32)
        lengths[rows + 1] = np.diff(table.pairs.indptr)
        entries = (table.pairs.data, rows[table.pairs.indices], lengths.cumsum(dtype=np.int32))
        pairs += sp.csr_array(entries, pairs.shape)
        _check_size(len(codes), pairs.nnz)
    return CooccurrenceTable(codes, voxels, pairs)


def _encode_block(
    values: list[Array], edges: Sequence[np.ndarray], layout: PaddedLayout
) -> tuple[Array, np.ndarray]:
    """Return a block as flat indices into its own array of codes, and that array."""
    flat, missing = encode_values(values, edges, layout), count_codes(edges)
    if missing <= _ALWAYS_DENSE_SYMBOLS:
        return flat, np.arange(missing)
    codes = find_unique_codes(flat, missing)
    _check_size(len(codes))
    return to_symbols(flat, codes, missing), codes


def _count_pairs(
    centres: Array, contexts: Array, codes: np.ndarray, layout: PaddedLayout, offsets: np.ndarray
) -> CooccurrenceTable:
    centres = centres[layout.margin : layout.size - layout.margin]
    shifts = layout.flatten_offsets(offsets)
    is_dense = len(codes) <= min(
        max(_ALWAYS_DENSE_SYMBOLS, (len(centres) * len(shifts)) ** 0.5), _MAX_DENSE_SYMBOLS
    )
    return (count_dense if is_dense else _count_sorted)(centres, contexts, shifts, codes)


def count_dense(
    centres: Array, contexts: Array, shifts: np.ndarray, codes: np.ndarray
) -> CooccurrenceTable:
    """Count the pairs ``(centres[j], contexts[j + shift])`` of indices into `codes`."""
    xp, table_width, tables = get_array_module(centres), len(codes) + 1, []
    batch_size = max(_COUNTER_LIMIT // len(shifts), 1)  # prevents uint32 overflow
    for start in range(0, len(centres), batch_size):
        counts = xp.zeros((table_width, table_width), np.uint32)
        kernels.count_pairs(
            get_launch_size(counts),
            centres[start : start + batch_size],
            contexts[start:],
            xp.asarray(shifts),
            table_width,
            counts.ravel(),
        )
        counts = to_numpy(counts)[:-1]
        # Each voxel is counted once per offset, including pairs with a missing neighbour.
        voxels = counts.sum(axis=1, dtype=np.int64) // len(shifts)
        counts[:, -1] = 0
        keys = np.flatnonzero(counts.ravel() != 0)
        tables.append(_create_table(codes, voxels, keys, counts.ravel()[keys]))
    return merge_tables(tables)


def _count_sorted(
    centres: Array, contexts: Array, shifts: np.ndarray, codes: np.ndarray
) -> CooccurrenceTable:
    xp, missing = get_array_module(centres), len(codes)
    tables: list[CooccurrenceTable] = []
    key_type = np.uint32 if missing < 2**16 else np.uint64
    batch_size = max(_SORT_BATCH_SIZE // len(shifts), 1)
    for start in range(0, len(centres), batch_size):
        batch = centres[start : start + batch_size]
        keys = xp.empty((len(shifts), len(batch)), key_type)
        for row, shift in zip(keys, shifts.tolist(), strict=True):
            other = contexts[start + shift : start + shift + len(batch)]
            # The larger symbol is the major key, so pairs with a missing voxel sort last.
            row[...] = xp.maximum(batch, other)
            row *= key_type(missing + 1)
            row += xp.minimum(batch, other)
        keys = keys.ravel()
        keys.sort()
        starts = xp.flatnonzero(xp.concatenate([xp.ones(1, bool), keys[1:] != keys[:-1]]))
        unique_keys = to_numpy(keys[starts]).astype(np.int64)
        counts = np.diff(to_numpy(starts), append=len(keys))
        valid_count = np.searchsorted(unique_keys, missing * (missing + 1))
        table = _create_table(
            codes,
            count_keys(batch, missing + 1)[0][:-1],
            unique_keys[:valid_count],
            counts[:valid_count],
        )
        tables = [merge_tables([*tables, table])]
    return tables[0]


def _create_table(
    codes: np.ndarray, voxels: np.ndarray, keys: np.ndarray, counts: np.ndarray
) -> CooccurrenceTable:
    """Create a table from the ascending keys ``row * (len(codes) + 1) + column``."""
    table_width = len(codes) + 1
    starts = np.searchsorted(keys, np.arange(table_width) * table_width).astype(np.int32)
    entries = (counts.astype(np.int64), (keys % table_width).astype(np.int32), starts)
    return CooccurrenceTable(codes, voxels, sp.csr_array(entries, (len(codes), len(codes))))


def _check_size(symbol_count: int, pair_count: int = 0) -> None:
    if symbol_count > MAX_SYMBOLS or pair_count > MAX_PAIRS:
        raise InputError(
            f"the bins give over {MAX_SYMBOLS:,} combinations of values or {MAX_PAIRS:,} pairs "
            "of them: use fewer bins or variables"
        )


def drop_unused_codes(table: CooccurrenceTable) -> CooccurrenceTable:
    """Drop the codes with a voxel count of 0."""
    used = np.flatnonzero(table.voxels)
    if len(used) == len(table.codes):
        return table
    return CooccurrenceTable(table.codes[used], table.voxels[used], table.pairs[used][:, used])
