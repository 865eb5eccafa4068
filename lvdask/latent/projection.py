"""Two-dimensional embeddings of latent vectors, by t-SNE, UMAP or PCA."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.system import CPU_COUNT

from lvdask.core.devices import get_array_module, is_lazy
from lvdask.core.errors import InputError, check_count, import_extra
from lvdask.core.sampling import draw_uniform_by_row
from lvdask.latent.rows import ChunkedVectors
from lvdask.parallel.scheduling import one_blas_thread

_METHODS = ("tsne", "umap", "pca")
_MIN_NONLINEAR_ROWS = 5
_MIN_THREADED_ROWS = 500
_MIN_FFT_ROWS = 10_000


def project(
    z: Any, method: str = "tsne", weights: Any = None, *, sample: int = 5000, seed: int = 0
) -> xr.DataArray:
    """Embed a sample of latent vectors in two dimensions.

    The vectors are read once, and again only if most rows are missing.

    Parameters
    ----------
    z : xarray.DataArray, dataframe or array
        Vectors along ``latent``, or else the last dimension. Rows with NaN are excluded.
    method : {"tsne", "umap", "pca"}
        UMAP needs the ``umap`` extra. Fewer than five unique rows always use PCA.
    weights : array, optional
        One per row; the sampling probability is proportional to it.
    sample : int
        The maximum number of rows to draw.
    seed : int

    Returns
    -------
    xarray.DataArray
        On (sample, component). The coordinate ``row`` is the flat C-order index, and each leading
        dimension of `z` (or a dataframe's ``index``) gives the rows' labels, for ``z.sel``.

    Examples
    --------
    >>> z = xr.DataArray(np.eye(6), dims=["particle", "latent"])
    >>> lv.project(z, "pca", weights=[1, 0, 1, 0, 0, 1])["particle"].values
    array([0, 2, 5])
    """
    if method not in _METHODS:
        raise InputError(f"method must be one of {', '.join(_METHODS)}, not {method!r}")
    if method == "umap":
        import_extra("umap", "umap")
    rows = ChunkedVectors.from_input(z, weights)
    drawn = rows.draw_sample(check_count("sample", sample), check_count("seed", seed, 0))
    if len(drawn.indices) == 0:
        raise InputError("there is nothing to project: every row has a NaN or zero weight")
    selected = np.sort(draw_uniform_by_row(drawn.indices, seed + 1).argsort()[:sample])
    row_indices, source = drawn.indices[selected], rows.source
    coords: dict[Hashable, Any] = {"row": ("sample", row_indices), "component": [0, 1]}
    if isinstance(source, xr.DataArray):
        dim_indices = np.unravel_index(row_indices, source.shape[:-1])
        for dim, dim_index in zip(source.dims, dim_indices, strict=False):
            labels = source[dim].to_numpy()[dim_index] if dim in source.coords else dim_index
            coords[f"source_{dim}" if dim in ("sample", *coords) else dim] = ("sample", labels)
    elif hasattr(source, "columns"):
        index = source.index.to_dask_array(lengths=True) if is_lazy(source) else source.index
        index_labels = index[row_indices] if is_lazy(source) else pd.Index(index[row_indices])
        coords["index"] = ("sample", np.asarray(index_labels))
    points = get_array_module(rows.data).asarray(
        compute_embedding(drawn.vectors[selected], method, seed)
    )
    return xr.DataArray(points, coords, ("sample", "component"), method)


def compute_embedding(vectors: np.ndarray, method: str, seed: int) -> np.ndarray:
    """Return float64 coordinates, shaped (rows, 2), for finite `vectors`."""
    centred = vectors.astype(np.float64) - vectors.mean(axis=0, dtype=np.float64)
    scale = np.abs(centred).max()
    if scale == 0:
        return np.zeros((len(vectors), 2))
    centred /= scale
    with one_blas_thread:
        axes = np.linalg.svd(centred, full_matrices=False)[2][:2]
    axes *= np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1))
    pca = np.pad(centred @ axes.T, [(0, 0), (0, 2 - len(axes))])
    if method == "pca" or len(vectors) < _MIN_NONLINEAR_ROWS:
        return pca * scale
    # Duplicate rows, such as the voxels of one symbol, would fill each other's neighbour lists.
    _, unique, inverse = np.unique(centred, axis=0, return_index=True, return_inverse=True)
    if len(unique) < _MIN_NONLINEAR_ROWS:
        return pca * scale
    random_state = int(np.random.SeedSequence(seed).generate_state(1)[0] >> 1)
    if method == "umap":
        # UMAP starts from two principal components, which one column does not have.
        return _run_umap((centred if len(axes) == 2 else pca)[unique], random_state)[inverse]
    return _run_tsne(centred[unique], pca[unique], random_state)[inverse]


def _run_umap(vectors: np.ndarray, random_state: int) -> np.ndarray:
    from sklearn.neighbors import NearestNeighbors

    # Precomputed neighbours avoid the compilation of UMAP's own search, about 30 s.
    search = NearestNeighbors(n_neighbors=min(15, len(vectors) - 1)).fit(vectors)
    distance, index = search.kneighbors(vectors)
    distance[:, 0] = 0  # the distance to the row itself, which has rounding error
    model = import_extra("umap", "umap").UMAP(
        n_neighbors=index.shape[1],
        precomputed_knn=(index, distance.astype(np.float32), None),
        force_approximation_algorithm=True,
        random_state=random_state,
        n_jobs=1,
        init="pca",
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"precomputed_knn\[2\]")  # only `transform` needs that
        warnings.filterwarnings("ignore", "compatibility_layout was not set")
        return model.fit_transform(vectors).astype(np.float64)


def _run_tsne(vectors: np.ndarray, pca: np.ndarray, random_state: int) -> np.ndarray:
    from openTSNE import TSNE, affinity, nearest_neighbors

    row_count = len(vectors)
    initial = 1e-4 * (
        pca / pca.std() + np.random.default_rng(random_state).normal(0, 0.01, pca.shape)
    )
    is_large, job_count = (
        row_count >= _MIN_FFT_ROWS,
        CPU_COUNT if row_count >= _MIN_THREADED_ROWS else 1,
    )
    # By default openTSNE imports pynndescent if it is installed, which takes seconds.
    search = nearest_neighbors.Annoy if is_large else nearest_neighbors.Sklearn
    index = search(vectors, min(90, row_count - 1), n_jobs=job_count, random_state=random_state)
    affinities = affinity.PerplexityBasedNN(
        perplexity=index.k // 3, knn_index=index, n_jobs=job_count
    )
    model = TSNE(
        negative_gradient_method="fft" if is_large else "bh",
        n_jobs=job_count,
        random_state=random_state,
    )
    return np.array(model.fit(affinities=affinities, initialization=initial))
