"""Separating particles into groups that are connected in space."""

from collections import Counter
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.devices import Array, to_numpy
from lvdask.core.errors import InputError, check_count, check_positive
from lvdask.datamodel.particles import (
    get_particle_values,
    label_particle_array,
    normalise_particles,
)
from lvdask.neighbors.chunked_particles import ChunkedParticles
from lvdask.objects.label.particle_graph import build_label_array
from lvdask.parallel.graph import GraphBuilder

_TYPE_NAMES = ("type", "typeid")


def separate(
    ds: xr.Dataset,
    mask: Any = None,
    eps: float | None = None,
    min_samples: int = 2,
    min_size: int = 1,
    *,
    linking_length: float | None = None,
) -> xr.DataArray:
    """Group particles by exact DBSCAN in space, across chunks and periodic boundaries, lazily.

    Parameters
    ----------
    ds : xarray.Dataset
    mask : array of bool or variable name, optional
        The particles to group, such as one cluster. All others are noise.
    eps : float
        The maximum distance between neighbours, in the units of the positions.
    min_samples : int
        A particle with this many neighbours, itself included, is core, and links to other cores.
        Any other joins its nearest core neighbour. The default, 2, is friends-of-friends.
    min_size : int
        Smaller groups become noise.
    linking_length : float, optional
        Instead of `eps`: a fraction, often 0.2, of the mean spacing of the particles in the box. If
        they have a ``type``, only the types that `mask` selects count; finding those reads ``type``
        and, if there are several, `mask` at once.

    Returns
    -------
    xarray.DataArray
        The group of each particle: 0 is the largest, and -1 is noise. Groups of equal size are
        ordered by their first row.

    Examples
    --------
    >>> ds = xr.Dataset({"x": ("particle", [9, 0, 1, 5, 8, 2]), "y": ("particle", [0] * 6)})
    >>> lv.separate(ds, eps=1).values
    array([ 1,  0,  0, -1,  1,  0])
    """
    source, ds = ds, normalise_particles(ds)
    masks = [] if mask is None else [get_particle_values(ds, source, mask, "mask", "b")]
    particles = ChunkedParticles.from_dataset(ds, masks)
    if (eps is None) == (linking_length is None):
        raise InputError(
            "give either eps (a distance) or linking_length (a fraction of the mean spacing); "
            f"got eps={eps!r} and linking_length={linking_length!r}"
        )
    if eps is None:
        extent = np.subtract(particles.box.high, particles.box.low)
        if not (particles.box.known and extent.all()):
            raise InputError("linking_length needs a box with a volume: see lv.as_particles")
        linking_length = check_positive("linking_length", linking_length)
        particle_count = _count_selected_types(ds, masks[0]) if masks else len(particles)
        spacing = np.prod(extent ** (1 / len(extent))) / particle_count ** (1 / len(extent))
        eps = linking_length * float(spacing)
    eps = check_positive("eps", eps)
    particles.box.check_cutoff("eps", eps)
    limits = check_count("min_samples", min_samples), check_count("min_size", min_size)
    return label_particle_array(
        ds, build_label_array(particles, eps, *limits), "group"
    ).assign_attrs(eps=eps)


def _count_selected_types(ds: xr.Dataset, mask: xr.Variable) -> int:
    """Return the number of particles whose ``type`` occurs under `mask`."""
    name = next((name for name in _TYPE_NAMES if name in ds and ds[name].dims == mask.dims), None)
    if name is None:
        return mask.size
    particles = ChunkedParticles.from_dataset(ds, [ds[name].variable, mask])
    types, is_selected = particles.columns
    counts = _count_types(types)
    selected_types = _count_types(types, is_selected) if len(counts) > 1 else counts
    return sum(counts[particle_type] for particle_type in selected_types) or mask.size


def _count_types(*arrays: da.Array) -> Counter[Any]:
    """Return the number of particles of each type, for an array of types and an optional mask."""
    graph = GraphBuilder()
    chunks = zip(*map(graph.blocks, arrays), strict=True)
    tasks = [graph.add(_count_chunk_types, *chunk) for chunk in chunks]
    return sum(graph.compute("counting types", tasks), Counter())


def _count_chunk_types(types: Array, mask: Array | None = None) -> Counter[Any]:
    types = to_numpy(types) if mask is None else to_numpy(types)[to_numpy(mask)]
    return Counter(pd.Series(types).value_counts().to_dict())
