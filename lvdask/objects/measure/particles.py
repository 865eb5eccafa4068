"""Per-group statistics of particles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.datamodel.attributes import choose_attributes, get_attribute_columns
from lvdask.datamodel.particles import (
    DIM,
    get_axis_names,
    get_particle_values,
    normalise_particles,
    split_components,
)
from lvdask.neighbors.chunked_particles import ChunkedParticles
from lvdask.objects.measure.particle_moments import (
    compute_chunk_moments,
    merge_moments,
    merge_unwrapped_groups,
)
from lvdask.parallel.graph import GraphBuilder

_MASS_NAMES = ("mass", "masses")


def measure(
    ds: xr.Dataset, groups: Any, weights: Any = None, attributes: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """Measure each group of particles, in one pass.

    Parameters
    ----------
    ds : xarray.Dataset
    groups : array of int or variable name
        As from `separate`. Particles with a negative label are ignored.
    weights : array or variable name, optional
        The mass of each particle. By default the variable ``mass`` or ``Masses``, if there is one;
        False gives equal weights.
    attributes : list of str, optional
        By default, every other floating-point variable.

    Returns
    -------
    pandas.DataFrame
        One row per group: ``count``; ``mass``, if weighted; the centroid ``x``, ``y``, ``z``;
        ``extent_x`` and so on; ``radius``, the root-mean-square distance from the centre; and the
        ``_mean``, ``_std`` (both weighted), ``_min`` and ``_max`` of each attribute, without NaN.
        A group that spans a periodic axis has no centre along it, and no radius.

    Examples
    --------
    >>> table = xr.Dataset({"x": ("particle", [9.5, 0.5, 1.0]), "y": ("particle", [3.0] * 3)})
    >>> ds = lv.as_particles(table, box=(0, 10), periodic=True)
    >>> lv.measure(ds, [0, 0, 0], weights=[1, 1, 2])[["count", "mass", "x", "extent_x"]]
           count  mass    x  extent_x
    group...
    0          3   4.0  0.5       1.5
    """
    source, ds = ds, normalise_particles(ds)
    if weights is None:
        masses = (name for name in ds.data_vars if str(name).lower() in _MASS_NAMES)
        weights = next((name for name in masses if ds[name].dims == (DIM,)), False)
    leading = [get_particle_values(ds, source, groups, "groups", "biu")]
    if weights is not False:
        leading.append(get_particle_values(ds, source, weights, "weights", "biuf"))
    names = choose_attributes(ds, attributes)
    if attributes is None and isinstance(weights, str):
        names = [name for name in names if name != weights]
    particles = ChunkedParticles.from_dataset(ds, leading + get_attribute_columns(ds, names)[0])
    labels = [label for name in names for label in split_components(ds, name)]
    if len(set(labels)) < len(labels):
        raise InputError("two attributes would share a column name: choose fewer, or rename one")

    graph = GraphBuilder()
    parts = graph.reduce_partially(
        merge_moments, particles.map(graph, compute_chunk_moments, weights is not False)
    )
    box, axes = particles.box, get_axis_names(ds)
    moments, spans_box = merge_unwrapped_groups(graph.compute("measuring", parts), box.periods)

    # Make each column contiguous, as in the DataFrame.
    weight, mean, variance, low, high = np.ascontiguousarray(moments.sums.T).transpose(0, 2, 1)
    mean[weight == 0] = variance[weight == 0] = low[low > high] = high[np.isinf(high)] = np.nan
    variance /= weight
    table = {"count": moments.size} | ({} if weights is False else {"mass": weight[:, 0]})
    centres = np.where(spans_box, np.nan, box.wrap(mean[:, :3]) + box.origin)
    extents = np.where(spans_box, box.periods, high[:, :3] - low[:, :3])
    table |= {axis: centres[:, k] for k, axis in enumerate(axes)}
    table |= {f"extent_{axis}": extents[:, k] for k, axis in enumerate(axes)}
    table["radius"] = np.where(spans_box.any(axis=1), np.nan, np.sqrt(variance[:, :3].sum(axis=1)))
    statistics = {"mean": mean, "std": np.sqrt(variance), "min": low, "max": high}
    for k, label in enumerate(labels, start=3):
        table |= {f"{label}_{name}": values[:, k] for name, values in statistics.items()}
    return pd.DataFrame(table, pd.Index(moments.key, name="group"))
