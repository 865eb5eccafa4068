"""Comparing the steps of a time series, or the members of an ensemble."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
import scipy.sparse as sp
import xarray as xr

from lvdask.core.devices import get_array_module, to_numpy
from lvdask.core.errors import InputError, check_count
from lvdask.volumes import graphs
from lvdask.volumes.bins import choose_edges
from lvdask.volumes.model import Voxel2Vec
from lvdask.volumes.tables import CooccurrenceTable
from lvdask.volumes.value_sample import sample_valid_values

MAX_STEPS = 2000

_MAX_SYMBOLS = 500
_PREDICTION_BUDGET = 5 * 10**7  # predicted voxels over all pairs of steps
_MIN_SAMPLE, _MAX_SAMPLE = 1000, 20_000  # voxels per step
_MAX_CONTEXT_CODES = 2**23  # sampled context voxels per step
_COLUMN_BATCH = 4096


def association(
    volume: xr.DataArray | xr.Dataset,
    dim: Hashable | None = None,
    *,
    sample: int | None = None,
    **settings: Any,
) -> xr.Dataset:
    """Compare the steps or members of a volume by their values and contexts, ignoring position.

    Each step gets its own `Voxel2Vec`, with shared bins. Each chunk is read twice.

    Parameters
    ----------
    volume : xarray.DataArray or xarray.Dataset
    dim : name, optional
        The dimension to compare along, if there are several besides space; the others are pooled.
    sample : int, optional
        The voxels of each step that are predicted. By default 20,000, which gives ``association``
        to about 0.003; over 50 steps fewer, down to 1,000.
    **settings
        Arguments of `Voxel2Vec`.

    Returns
    -------
    xarray.Dataset
        Two symmetric matrices on (`dim`, ``other_<dim>``); a step with no values has NaN.
        ``association`` is the fraction of a step's voxels that the other's model predicts exactly,
        symmetrised. ``distance``, for clustering, is the Hellinger distance between the
        steps' distributions of (centre, context) pairs: 0 if identical, 1 if disjoint.

    Examples
    --------
    >>> steps = [lv.datasets.materials(16, noise=noise) for noise in (0.1, 0.12, 0.5)]
    >>> pairs = lv.association(xr.concat(steps, "time"))
    >>> pairs["distance"][0].argsort().values
    array([0, 1, 2])
    """
    model = Voxel2Vec().set_params(**settings)
    fields, radius, trainer = model._prepare_fit(volume)
    pooled = fields.grid.pooled
    if dim is None and len(candidates := [d for d in pooled if fields.like.sizes[d] > 1]) == 1:
        dim = candidates[0]
    if dim not in pooled:
        raise InputError(
            f"dim must name a time or member dimension, not {dim!r}; besides space "
            f"{fields.grid.dims}, the volume has {pooled or 'none'}"
        )
    step_count = fields.like.sizes[dim]
    if step_count > MAX_STEPS:
        raise InputError(
            f"{dim!r} has {step_count:,} steps, but the limit is {MAX_STEPS:,}: subsample it, "
            f"as in .thin({{{dim!r}: {-(-step_count // MAX_STEPS)}}})"
        )
    sample_size = (
        min(
            max(_PREDICTION_BUDGET // step_count**2, _MIN_SAMPLE),
            _MAX_SAMPLE,
            _MAX_CONTEXT_CODES // trainer.context_size,
        )
        if sample is None
        else sample
    )
    sample_size = check_count("sample", sample_size)
    value_sample = sample_valid_values(fields, model.seed)
    value_sample = dataclasses.replace(value_sample, size=value_sample.size // step_count)
    edges = choose_edges(value_sample, fields.names, model.bins, model.binning, _MAX_SYMBOLS)
    accuracies, tables = graphs.compute_transfer_accuracies(
        fields, fields.like.dims.index(dim), edges, radius, trainer, sample_size
    )
    dims, xp = (dim, f"other_{dim}"), get_array_module(fields.arrays[0])
    coords = {name: c.variable for name, c in fields.like.coords.items() if c.dims == (dim,)}
    if dim in coords:
        coords[dims[1]] = xr.Variable(dims[1], coords[dim].data, coords[dim].attrs)
    matrices = {
        "association": (accuracies + accuracies.T) / 2,
        "distance": _compute_hellinger_distances(tables),
    }
    return xr.Dataset({name: (dims, xp.asarray(m)) for name, m in matrices.items()}, coords)


def representative_steps(pairs: xr.Dataset, n: int = 3) -> xr.DataArray:
    """Select the `n` steps that minimise the total distance to the nearest selected step.

    These are k-medoids, computed by greedy initialisation followed by swaps until convergence.

    Parameters
    ----------
    pairs : xarray.Dataset
        From `association`.
    n : int

    Returns
    -------
    xarray.DataArray
        The labels of the steps, in their order, for ``volume.sel``. Its coordinate ``position`` is
        for ``isel``, and ``stands_for`` counts the steps nearest to each.

    Examples
    --------
    >>> steps = [lv.datasets.materials(16, noise=noise) for noise in (0.1, 0.11, 0.12, 0.5)]
    >>> lv.representative_steps(lv.association(xr.concat(steps, "time")), 2).values
    array([1, 3])
    """
    if not isinstance(pairs, xr.Dataset) or "distance" not in pairs:
        raise InputError("representative_steps takes the result of lv.association")
    dim, distances = pairs["distance"].dims[0], to_numpy(pairs["distance"].compute().data)
    usable = np.flatnonzero(np.isfinite(distances.diagonal()))
    if check_count("n", n) > len(usable):
        raise InputError(f"n is {n}, but only {len(usable)} steps have values")
    distances = distances[np.ix_(usable, usable)]

    def compute_costs(others: list[int]) -> np.ndarray:
        sums = np.minimum(distances, distances[others].min(axis=0, initial=np.inf)).sum(axis=1)
        sums[others] = np.inf
        return sums

    medoids: list[int] = []
    for _ in range(n):
        medoids.append(int(compute_costs(medoids).argmin()))
    unchanged = 0
    while unchanged < n:
        oldest, *others = medoids
        sums = compute_costs(others)
        better = sums.min() < sums[oldest] - 1e-12
        medoids = [*others, int(sums.argmin()) if better else oldest]
        unchanged = 0 if better else unchanged + 1
    medoids.sort()
    return pairs[dim][usable[medoids]].assign_coords(
        position=(dim, usable[medoids]),
        stands_for=(dim, np.bincount(distances[medoids].argmin(axis=0), minlength=n)),
    )


def _compute_hellinger_distances(tables: list[CooccurrenceTable]) -> np.ndarray:
    """Return the pairwise Hellinger distances of the tables; NaN for an empty table."""
    codes = np.unique(np.concatenate([table.codes for table in tables]))
    keys, roots = [], []
    for table in tables:
        pairs, rows = sp.triu(table.to_symmetric()), np.searchsorted(codes, table.codes)
        counts = pairs.data * np.where(pairs.row == pairs.col, 1, 2)
        keys.append(rows[pairs.row] * len(codes) + rows[pairs.col])
        roots.append(np.sqrt(counts / counts.sum()))
    unique_keys, columns = np.unique(np.concatenate(keys), return_inverse=True)
    starts = np.cumsum([0, *map(len, keys)])
    matrix = sp.csr_array(
        (np.concatenate(roots), columns, starts), (len(tables), len(unique_keys))
    ).tocsc()
    overlap = np.zeros((len(tables),) * 2)
    for start in range(0, len(unique_keys), _COLUMN_BATCH):
        part = matrix[:, start : start + _COLUMN_BATCH].toarray()
        overlap += part @ part.T
    squared_norms = np.where(np.diff(starts) > 0, overlap.diagonal(), np.nan)
    return np.sqrt(((squared_norms + squared_norms[:, None]) / 2 - overlap).clip(0, 1))
