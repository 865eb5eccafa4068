"""Sorting particles into spatial tiles once, for many passes."""

import operator

import dask.array as da
import numpy as np
import xarray as xr

from lvdask.core.devices import get_array_module, to_numpy
from lvdask.datamodel.particles import DIM, normalise_particles
from lvdask.neighbors.chunked_particles import LAYOUT_ATTRS, ChunkedParticles, ParticleChunk
from lvdask.neighbors.tile_graph import Tiling
from lvdask.neighbors.tile_layout import TileLayout, find_owner_tiles
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.shuffle import RecordBatch, concatenate_batches, shuffle_rows


def tile(ds: xr.Dataset) -> xr.Dataset:
    """Reorder particles so that each chunk is one compact region of space, and persist them.

    Every neighbourhood method does this shuffle itself. Doing it once saves time on a cluster
    when many passes follow, since then only particles near a tile boundary are transferred.
    It reads the positions at most three times, and all other variables once.

    Parameters
    ----------
    ds : xarray.Dataset

    Returns
    -------
    xarray.Dataset
        The same particles, in tiles of nearly equal size. The coordinate ``row`` is each one's
        index in `ds`, so ``result.sortby("row")`` restores that order.

    Examples
    --------
    >>> ds = lv.datasets.halos(4000).chunk(particle=1000)
    >>> tiled = lv.tile(ds)
    >>> bool((tiled["x"].values == ds["x"].values[tiled["row"].values]).all())
    True
    """
    ds = normalise_particles(ds)
    names = [name for name, variable in ds.variables.items() if DIM in variable.dims]
    particles = ChunkedParticles.from_dataset(ds, [ds[name].variable for name in names])

    graph = GraphBuilder()
    tiling = Tiling.from_particles(graph, ChunkedParticles.from_dataset(ds))
    counts = graph.add(
        sum, ChunkedParticles.from_dataset(ds).map(graph, _count_per_tile, tiling.layout)
    )
    layout, sizes = graph.compute("balancing tiles", [tiling.layout, counts])

    graph = GraphBuilder()
    batches = particles.map(graph, _assign_tiles, graph.share(layout))
    tiles = [
        graph.add(concatenate_batches, pieces)
        for pieces in shuffle_rows(graph, batches, tiling.count)
    ]

    def create_column(key: str, like: da.Array) -> da.Array:
        blocks = [graph.add(operator.getitem, batch, key) for batch in tiles]
        return graph.array(blocks, (tuple(sizes.tolist()), *like.chunks[1:]), like._meta)

    variables = {
        name: xr.Variable(ds[name].dims, create_column(str(k), array), ds[name].attrs)
        for k, (name, array) in enumerate(zip(names, particles.columns, strict=True))
    }
    coords = {name: variables.pop(name) for name in names if name in ds.coords}
    if "row" not in names:
        coords["row"] = xr.Variable(DIM, create_column("row", particles.axes[0].astype(np.int64)))
    out = ds.drop_dims(DIM).assign(variables).assign_coords(xr.Coordinates(coords, indexes={}))
    return out.assign_attrs(dict(zip(LAYOUT_ATTRS, layout, strict=True))).persist()


def _count_per_tile(block: ParticleChunk, layout: TileLayout) -> np.ndarray:
    return np.bincount(
        to_numpy(find_owner_tiles(block.positions()[0], layout)), minlength=len(layout.cuts) + 1
    )


def _assign_tiles(block: ParticleChunk, layout: TileLayout) -> RecordBatch:
    targets = find_owner_tiles(block.positions()[0], layout)
    rows = get_array_module(targets).arange(block.start, block.start + len(block))
    return {
        "to": targets,
        "row": rows,
        **{str(k): create_column for k, create_column in enumerate(block.columns)},
    }
