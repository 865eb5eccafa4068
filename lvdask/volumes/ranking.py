"""Ranking of the variables of a volume by entropy and mutual information."""

import functools
import itertools
import operator

import numpy as np
import xarray as xr

from lvdask.core.devices import Array, get_array_module, is_lazy
from lvdask.core.errors import InputError, check_count
from lvdask.datamodel.grid import Dims
from lvdask.kernels.launch import to_contiguous
from lvdask.parallel.chunking import choose_array_chunks
from lvdask.parallel.scheduling import compute_with_progress
from lvdask.volumes import graphs, symbols
from lvdask.volumes.bins import check_bins, choose_edges
from lvdask.volumes.fields import Fields, extract_fields
from lvdask.volumes.sizes import compute_cell_sizes
from lvdask.volumes.value_sample import sample_valid_values

_MAX_COUNTERS = 2**26
_VOXELS_PER_BIN_PAIR = 20  # minimum mean with automatic bins


def rank_variables(
    volume: xr.Dataset,
    bins: int | None = None,
    *,
    binning: str = "auto",
    spatial_dims: Dims = None,
    seed: int = 0,
) -> xr.Dataset:
    """Order variables by the information that each adds to those before it.

    The first has the highest entropy. Each next one has the highest entropy minus its largest
    mutual information with an earlier one, so a copy of a variable comes last. Voxels are weighted
    by their size. Each chunk is read twice.

    Parameters
    ----------
    volume : xarray.Dataset
    bins : int, optional
        For each variable: by default 64, or fewer if pairs of bins would average under 20 voxels.
    binning, spatial_dims, seed
        As for `Voxel2Vec`.

    Returns
    -------
    xarray.Dataset
        In bits, along ``variable`` in ranked order: ``entropy``, ``gain``, and the matrix
        ``mutual_information``, each pair over the voxels where both have values.

    Examples
    --------
    >>> flow = lv.datasets.abc_flow(16)[["u", "v"]]
    >>> ranking = lv.rank_variables(flow.assign(twice_u=2 * flow["u"]))
    >>> str(ranking["variable"].values[-1]), float(ranking["gain"][-1].round(6))
    ('twice_u', 0.0)
    """
    fields = extract_fields(volume, spatial_dims)
    cells, fields = compute_cell_sizes(volume, fields), fields.trim()
    names, variable_count = fields.names, len(fields.names)
    if bins is None:
        bins = int(np.clip((fields.like.size / _VOXELS_PER_BIN_PAIR) ** 0.5, 4, 64))
    if (variable_count * check_count("bins", bins, 2)) ** 2 > _MAX_COUNTERS:
        raise InputError(
            f"bins={bins} for {variable_count} variables exceeds {_MAX_COUNTERS:,} counters"
        )
    check_bins(bins, binning, names)
    value_sample = sample_valid_values(fields, check_count("seed", seed, 0))
    edges = choose_edges(value_sample, names, bins, binning)
    if cells.is_uniform:
        joint = graphs.compute_joint_histograms(fields, edges)
    else:
        joint = _sum_joint_sizes(fields, edges, cells.factors)
    information = np.zeros((variable_count, variable_count))
    for a, b in zip(*np.triu_indices(variable_count), strict=True):
        marginal_entropy = _compute_entropy(joint[a, b].sum(axis=0)) + _compute_entropy(
            joint[a, b].sum(axis=1)
        )
        information[a, b] = information[b, a] = max(
            marginal_entropy - _compute_entropy(joint[a, b]), 0
        )
    order: list[int] = []
    gains = []
    for _ in range(variable_count):
        gain = (information.diagonal() - information[order].max(axis=0, initial=0)).clip(0)
        gain[order] = -np.inf
        order.append(int(gain.round(12).argmax()))
        gains.append(gain[order[-1]])
    information, ranked = information[np.ix_(order, order)], [names[k] for k in order]
    to_device, bits = get_array_module(fields.arrays[0]).array, {"units": "bit"}
    return xr.Dataset(
        {
            "entropy": ("variable", to_device(information.diagonal()), bits),
            "gain": ("variable", to_device(gains), bits),
            "mutual_information": (("variable", "other_variable"), to_device(information), bits),
        },
        {"variable": ranked, "other_variable": ranked},
    )


def _sum_joint_sizes(fields: Fields, edges: list[np.ndarray], factors: list[Array]) -> np.ndarray:
    """Return `graphs.compute_joint_histograms`, weighting voxels by the product of `factors`."""
    import dask
    import dask.array as da

    chunks, shape = choose_array_chunks(fields.arrays[0]), fields.like.shape
    blocks = []
    for array in (*fields.arrays, *factors):
        array_chunks = tuple(
            c if variable_count > 1 else (1,)
            for c, variable_count in zip(chunks, array.shape, strict=True)
        )
        array = (
            array.rechunk(array_chunks)
            if is_lazy(array)
            else da.from_array(array, array_chunks, name=False)
        )
        blocks.append(da.broadcast_to(array, shape, chunks).to_delayed(False).ravel())
    parts = [dask.delayed(_sum_block_sizes)(edges, *block) for block in zip(*blocks, strict=True)]
    while len(parts) > 1:
        parts = [dask.delayed(sum)(parts[k : k + 8]) for k in range(0, len(parts), 8)]
    return compute_with_progress("counting values", parts[0])[0]


def _sum_block_sizes(edges: list[np.ndarray], *blocks: Array) -> np.ndarray:
    variable_count, table_width, xp = len(edges), max(map(len, edges)), get_array_module(blocks[0])
    weights = to_contiguous(
        functools.reduce(operator.mul, map(xp.asarray, blocks[variable_count:]))
    ).ravel()
    codes = [symbols.encode_values([block], [e]) for block, e in zip(blocks, edges, strict=False)]
    sums = np.zeros((variable_count, variable_count, table_width, table_width))
    for a, b in itertools.combinations_with_replacement(range(variable_count), 2):
        keys = codes[a].astype(np.uint32) * np.uint32(table_width) + codes[b]
        table = symbols.count_keys(keys, table_width * table_width, weights)[1].reshape(
            table_width, table_width
        )
        valid = slice(len(edges[a]) - 1), slice(len(edges[b]) - 1)  # the next code is "missing"
        sums[a, b][valid] = table[valid]
    return sums


def _compute_entropy(counts: np.ndarray) -> float:
    probabilities = counts[counts > 0] / counts.sum()
    return float(-(probabilities * np.log2(probabilities)).sum())
