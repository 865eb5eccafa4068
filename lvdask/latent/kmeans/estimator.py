"""`KMeans` for latent vectors of any size."""

import functools
from typing import Any, Self

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, check_count
from lvdask.latent.kmeans.centroids import DEFAULT_SAMPLE_SIZE, fit_centroids
from lvdask.latent.kmeans.cluster_count import resolve_cluster_count
from lvdask.latent.nearest import DecisionPath, assign_labels, compute_margins, compute_path_mask
from lvdask.latent.rows import ChunkedVectors, check_ignored_target, get_column_names, label_rows
from lvdask.learning.estimator import Estimator


class KMeans(Estimator):
    """k-means on dask-ml, fitted to a sample and applied to every row.

    The vectors `z` of each method are a DataArray with any leading dimensions (the vectors lie
    along ``latent`` or ``variable``, or else along the last), a pandas or Dask DataFrame, or an
    array.

    Parameters
    ----------
    k : int or "auto"
        The number of clusters. ``"auto"`` estimates it from 2,500 rows, and gives 1 if they have no
        structure; `k_` holds the result.
    sample : int or None
        The approximate number of rows to fit. None fits all rows, persisted in worker memory.
    seed : int

    Examples
    --------
    >>> z = np.array([[9.0], [0.0], [1.0], [np.nan]])
    >>> lv.KMeans(2).fit(z).predict(z)
    array([ 1,  0,  0, -1], dtype=int32)
    """

    def __init__(
        self, k: int | str = 8, *, sample: int | None = DEFAULT_SAMPLE_SIZE, seed: int = 0
    ) -> None:
        self.k = k
        self.sample = sample
        self.seed = seed

    @property
    def k_(self) -> int:
        """The number of clusters that were fitted."""
        return self._state.sizes["cluster"]

    @property
    def cluster_centers_(self) -> np.ndarray:
        """The centroids, shaped (k, latent), from the largest cluster to the smallest."""
        return self._state["center"].values

    @property
    def sizes_(self) -> np.ndarray:
        """The number of rows, or the summed weight, of each cluster in the fitted data."""
        return self._state["size"].values

    @property
    def inertia_(self) -> float:
        """The summed, weighted squared distance of all fitted rows to their centroids."""
        return float(self._state["inertia"])

    def fit(self, z: Any, y: Any = None, *, weights: Any = None) -> Self:
        """Fit the centroids, excluding rows with NaN.

        Lazy vectors are computed twice, and once more for each of `weights`, ``sample=None`` and
        ``k="auto"``: persist them first if they are costly.

        Parameters
        ----------
        z : latent vectors
        y : array of labels, optional
            Ignored, as in scikit-learn. Floats or a DataArray raise: pass `weights` by keyword.
        weights : array-like, optional
            The weight of each row, such as its mass. A DataArray is broadcast by dimension names.
        """
        check_ignored_target(y)
        sample_size = None if self.sample is None else check_count("sample", self.sample)
        rows = ChunkedVectors.from_input(z, weights)
        clusters = fit_centroids(
            rows, resolve_cluster_count(rows, self.k, 1, self.seed), sample_size, self.seed
        )
        self._fitted = xr.Dataset(
            {
                "center": (("cluster", "latent"), clusters.centroids),
                "size": ("cluster", clusters.sizes),
                "inertia": clusters.inertia,
            },
            attrs={"columns": get_column_names(z)},
        )
        return self

    def predict(self, z: Any) -> Any:
        """Return the cluster of each row: 0 is the largest, and a row with NaN gets -1.

        The labels are lazy if `z` is, on its device, and in the same container type.
        """
        labels = functools.partial(assign_labels, centroids=self.cluster_centers_)
        return label_rows(z, labels, self._state)

    def mask(self, z: Any, cluster: int) -> Any:
        """Return a boolean mask of the rows that belong to `cluster`."""
        path = self._get_path(cluster)
        return label_rows(
            z, functools.partial(compute_path_mask, path=path), self._state, "mask", bool
        )

    def margin(self, z: Any, cluster: int) -> Any:
        """Return each row's signed distance to the boundary of `cluster`; negative is outside."""
        path = self._get_path(cluster)
        return label_rows(
            z, functools.partial(compute_margins, path=path), self._state, "margin", float
        )

    def fit_predict(self, z: Any, y: Any = None, *, weights: Any = None) -> Any:
        """Return ``fit(z, weights=weights).predict(z)``."""
        return self.fit(z, y, weights=weights).predict(z)

    def _get_path(self, cluster: int) -> DecisionPath:
        if check_count("cluster", cluster, 0) >= len(self.sizes_):
            raise InputError(
                f"there is no cluster {cluster}; cluster must be from 0 to {self.k_ - 1}"
            )
        return [(self.cluster_centers_, cluster)]
