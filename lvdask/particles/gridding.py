"""Latent vectors on a regular grid, and the surface of a cluster."""

import logging
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, check_positive
from lvdask.datamodel.box import Box
from lvdask.datamodel.particles import DIM, get_axis_names, normalise_particles
from lvdask.parallel.chunking import choose_particle_chunks
from lvdask.particles.autoencoder import PatchAutoencoder, check_model

if TYPE_CHECKING:
    from lvdask.latent.kmeans.estimator import KMeans
    from lvdask.latent.tree import ClusterTree
    from lvdask.surfaces.lazy_mesh import LazyMesh

logger = logging.getLogger(__name__)

_MAX_POINTS = 2**35
_DEFAULT_POINTS_PER_PARTICLE = 32
_MIN_DEFAULT_POINT_LIMIT = 128**3


def encode_grid(
    ds: xr.Dataset, model: PatchAutoencoder, spacing: float | None = None, *, region: Any = None
) -> xr.DataArray:
    """Encode the patches around the points of a regular grid, lazily.

    Parameters
    ----------
    ds : xarray.Dataset
    model : PatchAutoencoder
    spacing : float, optional
        The maximum distance between points. By default half the model's radius, increased if
        needed to limit the grid to 32 points per particle or 128³, whichever is more.
    region : (low, high), optional
        The corners of the grid; by default those of the box, whose periodic axes stay periodic.

    Returns
    -------
    xarray.DataArray
        A volume on (z, y, x, latent), which is NaN where a patch is empty.

    Examples
    --------
    >>> ds = lv.datasets.halos(5000)
    >>> model = lv.PatchAutoencoder(radius=4.0, max_steps=100).fit(ds)
    >>> lv.encode_grid(ds, model, spacing=10).shape
    (10, 10, 10, 16)
    """
    ds = normalise_particles(ds)
    check_model(model)
    axes = get_axis_names(ds)
    box = Box.from_attrs(ds.attrs if region is None else {}, len(axes), region)
    extent = np.subtract(box.high, box.low)
    if not (box.known and extent.all()):
        raise InputError(
            "a grid needs a box of nonzero volume: see lv.as_particles, or pass region="
        )
    if spacing is None:
        point_limit = max(_DEFAULT_POINTS_PER_PARTICLE * ds.sizes[DIM], _MIN_DEFAULT_POINT_LIMIT)
        spacing = max(
            model.radius_ / 2,
            float(np.prod((extent / point_limit ** (1 / len(axes))) ** (1 / len(axes)))),
        )
        logger.info("chose spacing=%g", spacing)
    interval_counts = np.ceil(extent / check_positive("spacing", spacing) - 1e-9).clip(min=2)
    if np.prod(interval_counts + 1) > _MAX_POINTS:
        raise InputError(f"spacing {spacing:g} gives over {_MAX_POINTS:,} points: use a larger one")

    coords = {}
    for k, axis in enumerate(axes):
        is_periodic = box.periodic[k]
        values = np.linspace(
            box.low[k], box.high[k], int(interval_counts[k]) + (not is_periodic), not is_periodic
        )
        attrs = {key: ds[axis].attrs[key] for key in ("units",) if key in ds[axis].attrs}
        coords[axis] = xr.Variable(
            axis, values, attrs | ({"modulo": extent[k]} if is_periodic else {})
        )
    dims = axes[::-1]
    shape = [coords[dim].size for dim in dims]
    # Slabs along the first dimension, so that flattening and reshaping move no data.
    slab_size = max(max(choose_particle_chunks(int(np.prod(shape)))) // int(np.prod(shape[1:])), 1)
    axis_values = [
        da.from_array(coords[dim].values, slab_size if dim == dims[0] else -1) for dim in dims
    ]
    grids = da.meshgrid(*axis_values, indexing="ij")
    points = xr.Dataset({dim: (DIM, grid.ravel()) for dim, grid in zip(dims, grids, strict=True)})
    flat = model.transform(ds, at=points).data
    block_shape = (-1, *shape[1:], model.latent_dim_)
    chunks = (*grids[0].chunks, (model.latent_dim_,))
    latent = flat.map_blocks(
        np.reshape, block_shape, chunks=chunks, new_axis=range(1, len(dims)), meta=flat._meta
    )
    return xr.DataArray(latent, coords, (*dims, "latent"), "latent")


def cluster_surface(
    ds: xr.Dataset,
    model: PatchAutoencoder,
    clusters: "KMeans | ClusterTree",
    cluster: int | str,
    spacing: float | None = None,
    *,
    region: Any = None,
) -> "LazyMesh":
    """Return the lazy surface around the region of space that belongs to one cluster.

    The surface is the zero level of the cluster's ``margin`` on the grid of `encode_grid`, which
    is smoother than a contour of labels. Empty space is outside.

    Parameters
    ----------
    ds : xarray.Dataset
    model : PatchAutoencoder
    clusters : KMeans or ClusterTree
    cluster : int or str
    spacing, region : optional
        As for `encode_grid`.

    Returns
    -------
    LazyMesh

    Examples
    --------
    >>> ds = lv.datasets.halos(5000)
    >>> model = lv.PatchAutoencoder(radius=4.0, max_steps=100).fit(ds)
    >>> kmeans = lv.KMeans(2).fit(model.transform(ds))
    >>> lv.cluster_surface(ds, model, kmeans, 1, spacing=4).compute()["faces"].shape[1]
    3
    """
    from lvdask.surfaces import isosurface

    if len(get_axis_names(normalise_particles(ds))) < 3:
        raise InputError("a surface needs 3-D particles; in 2-D, contour the labels of encode_grid")
    check_model(model, clusters)
    grid = encode_grid(ds, model, spacing, region=region)
    margin = clusters.margin(grid, cluster)  # type: ignore[arg-type]  # KMeans rejects a name
    # Latent units are standard deviations of the attributes, so clipping at 1 keeps the boundary.
    return isosurface(margin.clip(-1, 1).fillna(-1).astype(np.float32), 0.0)
