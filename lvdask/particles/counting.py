"""Counting the connected features of one cluster through time."""

from collections.abc import Sequence
from typing import Any

import xarray as xr

from lvdask.datamodel.particles import as_steps, create_step_coords
from lvdask.objects.label.particles import separate
from lvdask.parallel.scheduling import compute_with_progress, create_progress_bar, progress


def count_features(
    series: Sequence[xr.Dataset], model: Any, clusters: Any, cluster: int | str, **options: Any
) -> xr.DataArray:
    """Count the separate pieces of one cluster at every time step.

    Parameters
    ----------
    series : sequence of xarray.Dataset
    model : PatchAutoencoder
    clusters : KMeans or ClusterTree
        Fitted to the latent vectors of any one step.
    cluster : int or str
        The cluster or node that is the feature.
    **options
        Passed to `separate`: ``eps`` or ``linking_length``, ``min_samples`` and ``min_size``.

    Returns
    -------
    xarray.DataArray
        The count along ``step``.

    Examples
    --------
    >>> ds = lv.datasets.halos(5000)
    >>> model = lv.PatchAutoencoder(radius=4.0, max_steps=100).fit(ds)
    >>> kmeans = lv.KMeans(2).fit(model.transform(ds))
    >>> lv.count_features([ds, ds], model, kmeans, 1, eps=2.0, min_size=20).dims
    ('step',)
    """
    from lvdask.particles.autoencoder import check_model  # `separate` alone needs no torch

    steps, counts = as_steps(series), []
    check_model(model, clusters)
    coords = create_step_coords(steps)
    with create_progress_bar("counting features", len(steps)) as bar, progress(False):
        for ds in steps:
            groups = separate(ds, clusters.mask(model.transform(ds), cluster), **options)
            counts.append(int(compute_with_progress("", groups.data.max())[0]) + 1)
            bar.update()
    return xr.DataArray(counts, coords, "step", "count", {"long_name": "features"})
