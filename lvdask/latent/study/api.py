"""`study_parameters`: the settings on which OPTICS, DBSCAN, k-means, t-SNE and UMAP agree."""

import functools
import importlib.util
import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.errors import InputError, check_count, check_positive, import_extra
from lvdask.latent import optics
from lvdask.latent.cluster_validation import compute_spacing_limits
from lvdask.latent.distances import standardise_vectors
from lvdask.latent.kmeans.cluster_count import MIN_ROW_COUNT, get_default_min_size
from lvdask.latent.kmeans.estimator import KMeans
from lvdask.latent.nearest import assign_labels
from lvdask.latent.preprocessing import (
    dither_quantised_columns,
    draw_shuffled_sample,
    find_unique_rows,
)
from lvdask.latent.rows import ChunkedVectors, RowFunction, get_column_names, label_rows
from lvdask.latent.study.consensus import (
    EMBEDDING_METHODS,
    METHOD_TITLES,
    Range,
    Settings,
    compute_consensus,
    format_range,
    get_stored_ordering,
    intersect_ranges,
    parse_limits,
)
from lvdask.latent.study.label_transfer import (
    label_by_nearest_reference,
    label_normalised_rows,
    to_unit_directions,
)
from lvdask.latent.study.parameter_sweep import create_min_samples_grid, run_parameter_sweep
from lvdask.storage.atomic import PathLike
from lvdask.storage.format import save

logger = logging.getLogger(__name__)

MAX_SAMPLE_SIZE = 100_000
MAX_MIN_SAMPLES = 1000
_SETTING_NAMES = {
    "optics": ("eps", "min_samples"),
    "dbscan": ("eps", "min_samples"),
    "valleys": ("min_samples", "faint"),
    "kmeans": ("k",),
    "tsne": ("k",),
    "umap": ("k",),
}


def study_parameters(
    z: Any,
    *,
    sample: int = 5000,
    min_samples: Sequence[int] | None = None,
    min_size: int | None = None,
    embeddings: Sequence[str] | None = None,
    metric: str = "euclidean",
    seed: int = 0,
) -> "ParameterStudy":
    """Find the number of clusters, and the settings, on which five methods agree.

    The vectors are read once, and again only if most rows are missing. Coarsely quantised columns
    are dithered, and remaining duplicate rows count once.

    Parameters
    ----------
    z : xarray.DataArray, dataframe or array
        Vectors along ``latent``, or else the last dimension. Rows with NaN are excluded.
    sample : int
        The maximum number of rows to study; at most 100,000, since the time is quadratic in it.
    min_samples : list of int, optional
        The values to sweep; by default eight, from 4 to a fortieth of the sample.
    min_size : int, optional
        The minimum cluster size, in rows of the sample; by default 0.5%, and at least about 10.
    embeddings : list of {"tsne", "umap"}, optional
        By default both, or t-SNE alone without the ``umap`` extra. They take most of the time.
    metric : {"euclidean", "cosine"}
        For the cosine, vectors are scaled to length 1, and eps is a distance between those.
    seed : int

    Returns
    -------
    ParameterStudy

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> z = 9 * np.eye(4)[rng.integers(3, size=600)] + rng.normal(size=(600, 4))
    >>> study = lv.study_parameters(z, embeddings=[])
    >>> study.n_clusters, study.recommended["kmeans"]
    ((3, 3), {'k': 3})
    >>> lv.study_parameters(rng.normal(size=(600, 4)), embeddings=[]).status
    'no structure'
    """
    if not MIN_ROW_COUNT <= check_count("sample", sample) <= MAX_SAMPLE_SIZE:
        raise InputError(
            f"sample must be from {MIN_ROW_COUNT} to {MAX_SAMPLE_SIZE:,}, not {sample:,}"
        )
    if metric not in ("euclidean", "cosine"):
        raise InputError(f"metric must be 'euclidean' or 'cosine', not {metric!r}")
    embedding_methods, notes = _select_embedding_methods(embeddings)
    rows = ChunkedVectors.from_input(z)
    row_indices, vectors, _ = draw_shuffled_sample(rows, sample, check_count("seed", seed, 0))
    if metric == "cosine":
        row_indices, vectors = (array[vectors.any(axis=1)] for array in (row_indices, vectors))
        vectors = to_unit_directions(vectors)
    elif (dithered := dither_quantised_columns(vectors, seed)) is not vectors:
        vectors = dithered
        notes.append("quantised values are dithered within their step")
    unique = find_unique_rows(vectors)
    if (row_count := len(unique)) < MIN_ROW_COUNT:
        raise InputError(
            f"a study needs {MIN_ROW_COUNT} unique rows with no NaN, and the sample has "
            f"{row_count}; lv.KMeans('auto') accepts fewer"
        )
    if row_count < 0.99 * len(vectors):
        notes.append(
            f"equal rows count once: {row_count:,} of the {len(vectors):,} drawn are different"
        )
    grid = create_min_samples_grid(row_count)
    if min_samples is not None:
        grid = np.unique([_check_min_samples(m, row_count) for m in np.ravel(min_samples).tolist()])
        if not 1 <= len(grid) <= 64:
            raise InputError(f"min_samples must contain from 1 to 64 values, not {len(grid)}")
    size = get_default_min_size(row_count) if min_size is None else min_size
    size = check_count("min_size", size, 4)
    if size > row_count // 2:
        raise InputError(
            f"min_size must be at most half of the {row_count:,} rows studied, not {size:,}"
        )
    logger.info("studying %d rows with min_samples=%s, min_size=%d", row_count, grid.tolist(), size)
    data = run_parameter_sweep(vectors[unique], grid, size, embedding_methods, seed)
    data = data.assign_coords(row=("sample", row_indices[unique]))
    params = {"min_size": size, "metric": metric, "seed": seed, "rows": rows.row_count}
    params |= {"notes": notes, "limits": {}}
    return ParameterStudy(data.assign_attrs(columns=get_column_names(z)), params)


class ParameterStudy:
    """The result of `study_parameters`. A range is ``(low, high)``, with both ends included.

    Attributes
    ----------
    status : {"agreed", "no agreement", "no structure"}
    n_clusters : range or None
        The cluster counts that at least two methods support; None unless they agree.
    ranges : dict
        For each method, the range of ``n_clusters`` that it finds by itself; for OPTICS and DBSCAN
        also those of ``eps`` and ``min_samples`` within which they give the agreed count.
    recommended : dict
        The settings of each method that can give the agreed count, by descending votes.
        ``"valleys"`` is OPTICS with each valley cut at its own eps.
    notes : list of str
        Skipped methods, preprocessing of the sample, and the methods that disagree.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> z = 9 * np.eye(4)[np.repeat([0, 1, 2], [300, 200, 100])] + rng.normal(size=(600, 4))
    >>> study = lv.study_parameters(z, embeddings=[])
    >>> study.narrow(min_samples=(5, 10)).ranges["dbscan"]["min_samples"]
    (5, 10)
    >>> np.bincount(study.predict(z, "kmeans"))
    array([300, 200, 100])
    """

    def __init__(self, data: xr.Dataset, params: dict[str, Any]) -> None:
        self._data, self._params = data, params
        self.min_size: int = params["min_size"]
        self.limits: dict[str, Range] = {name: (a, b) for name, (a, b) in params["limits"].items()}
        consensus = compute_consensus(data, self.min_size, self.limits)
        self.status, self.n_clusters, self.ranges, self.recommended, notes = consensus
        self.notes: list[str] = [*notes, *params["notes"]]

    @property
    def matrix(self) -> pd.DataFrame:
        """The pairwise intersections of the methods' cluster count ranges; None where empty."""
        counts = {method: ranges["n_clusters"] for method, ranges in self.ranges.items()}
        cells = {a: {b: intersect_ranges(counts[a], counts[b]) for b in counts} for a in counts}
        return pd.DataFrame(cells, dtype=object)

    @property
    def sweeps(self) -> xr.Dataset:
        """``n_clusters`` and ``noise`` on (algorithm, min_samples, eps), and scores by k."""
        return self._data[["n_clusters", "noise", "inertia", "silhouette"]].drop_attrs()

    @property
    def vectors(self) -> xr.DataArray:
        """The sample; its coordinate ``row`` is the flat C-order index into the input."""
        return self._data["vector"]

    @property
    def embeddings(self) -> dict[str, xr.DataArray]:
        """The sample's coordinates in each embedding, or by PCA if none was computed."""
        methods = [method for method in EMBEDDING_METHODS if method in self._data] or ["pca"]
        return {method: self._data[method] for method in methods}

    def reachability(self, min_samples: int | None = None) -> xr.DataArray:
        """Return the reachability plot: its coordinate ``sample`` is the order of OPTICS."""
        min_samples = self._get_default_min_samples() if min_samples is None else min_samples
        ordering = self._get_ordering(min_samples)
        coords = {"sample": ("order", ordering.order), "min_samples": min_samples}
        return xr.DataArray(ordering.reachability, coords, "order", "reachability")

    def narrow(
        self,
        *,
        n_clusters: int | Range | None = None,
        eps: float | Range | None = None,
        min_samples: int | Range | None = None,
    ) -> Self:
        """Return the study within limits, each a range or one value; other ranges are recomputed.

        A limit replaces an earlier one of its name, and None for either end leaves that end open.
        """
        arguments = {"n_clusters": n_clusters, "eps": eps, "min_samples": min_samples}
        limits = self.limits | parse_limits(arguments)
        swept = self._data["min_samples"].values.tolist()
        if "min_samples" in limits and not any(
            intersect_ranges((m, m), limits["min_samples"]) for m in swept
        ):
            raise InputError(
                f"min_samples={min_samples!r} contains none of the swept values, {swept}"
            )
        return type(self)(self._data, self._params | {"limits": limits})

    def widen(self) -> Self:
        """Return the study without any limits."""
        return type(self)(self._data, self._params | {"limits": {}})

    def labels(self, method: str | None = None, **settings: Any) -> xr.DataArray:
        """Return the clusters of the sample. The arguments are those of `predict`."""
        method, settings = self._resolve_settings(method, settings)
        if method in optics.METHODS:
            ordering = self._get_ordering(settings["min_samples"])
            labels = optics.extract_clusters(ordering, settings["eps"], method, self.min_size)
        else:
            labels = self._create_classifier(method, settings)(self.vectors.values)
        return xr.DataArray(labels, self.vectors["row"].coords, "sample", "label")

    def predict(self, z: Any, method: str | None = None, **settings: Any) -> Any:
        """Transfer a clustering of the sample to all rows: 0 is the largest, and -1 is noise.

        For k-means, a row joins the nearest centroid. Otherwise it joins the cluster of the nearest
        core row of the sample, if that is within eps or the cluster's spacing limit. The labels
        are lazy if `z` is, on its device, and in the same container type.

        Parameters
        ----------
        z : latent vectors
        method : {"valleys", "optics", "dbscan", "kmeans", "tsne", "umap"}, optional
            By default the first in `recommended`.
        **settings
            Overrides of the recommended settings, as in ``eps=0.3``.
        """
        classifier = self._create_classifier(*self._resolve_settings(method, settings))
        if self._params["metric"] == "cosine":
            classifier = functools.partial(label_normalised_rows, classifier=classifier)
        return label_rows(z, classifier, self._data)

    def save(self, path: PathLike) -> None:
        """Save the study as a Zarr store, which `lvdask.load` and ``lvdask explore`` open."""
        save(self, path)

    def __repr__(self) -> str:
        n, width = self.vectors.shape
        lines = [
            ("studied", f"{n:,} of {self._params['rows']:,} rows, in {width} dimensions"),
            *(("limit", f"{name} {format_range(bounds)}") for name, bounds in self.limits.items()),
            ("clusters", format_range(self.n_clusters) if self.n_clusters else self.status),
        ]
        for method, ranges in self.ranges.items():
            parts = [format_range(ranges["n_clusters"])]
            for name in ("eps", "min_samples"):
                if bounds := ranges.get(name):
                    parts.append(f"{name} {format_range(bounds)}")
            lines.append((f"  {METHOD_TITLES[method]}", ", ".join(parts)))
        for k, (method, settings) in enumerate(self.recommended.items()):
            values = (f"{n}={v:.4g}" if n == "eps" else f"{n}={v}" for n, v in settings.items())
            lines.append(("" if k else "recommended", f"{method}: {', '.join(values)}"))
        lines += [("note", note) for note in self.notes]
        return "\n".join(f"{name:<12}{text}" for name, text in lines)

    def _get_default_min_samples(self) -> int:
        swept = self._data["min_samples"].sel(
            min_samples=slice(*self.limits.get("min_samples", [None]))
        )
        settings = self.recommended.get("optics") or self.recommended.get("valleys") or {}
        return settings.get("min_samples", int(swept[len(swept) // 2]))

    def _get_ordering(self, min_samples: int) -> optics.Ordering:
        min_samples = _check_min_samples(min_samples, len(self.vectors))
        if min_samples in self._data.indexes["min_samples"]:
            return get_stored_ordering(self._data, min_samples)
        scaled, _, scale = standardise_vectors(self.vectors.values)
        graph = optics.build_neighbour_graph(scaled, min_samples)
        return optics.compute_ordering(graph, min_samples).scale_distances(scale)

    def _resolve_settings(self, method: str | None, arguments: Settings) -> tuple[str, Settings]:
        if method is None:
            if not self.recommended:
                raise InputError(
                    f"the study found {self.status}, so it recommends nothing: pass a method and "
                    "its settings, as in ('kmeans', k=3), or narrow(n_clusters=3) first"
                )
            method = next(iter(self.recommended))
            logger.info("chose method=%r, recommended with %s", method, self.recommended[method])
        valid_values = [*self.ranges, "valleys"]
        if method not in valid_values:
            raise InputError(f"method must be one of {', '.join(valid_values)}, not {method!r}")
        names = _SETTING_NAMES[method]
        if unknown := set(arguments) - set(names):
            raise InputError(f"{method} takes {' and '.join(names)}, not {unknown.pop()}")
        defaults = {"min_samples": self._get_default_min_samples(), "faint": False}
        settings = defaults | self.recommended.get(method, {}) | arguments
        if missing := [name for name in names if name not in settings]:
            raise InputError(
                f"the study recommends no {missing[0]} for {method}: pass {missing[0]}="
            )
        if "eps" in names:
            check_positive("eps", settings["eps"])
        return method, settings

    def _create_classifier(self, method: str, settings: Settings) -> RowFunction:
        """Return a function that maps rows to int32 labels."""
        data, vectors = self._data, self.vectors.values
        if method == "kmeans":
            model = KMeans(settings["k"], seed=self._params["seed"]).fit(vectors)
            return functools.partial(assign_labels, centroids=model.cluster_centers_)
        if method in optics.METHODS:
            ordering, eps = self._get_ordering(settings["min_samples"]), settings["eps"]
            labels = optics.extract_clusters(ordering, eps, method, self.min_size)
            labels[ordering.core_distance > eps] = -1
            radii = np.full(labels.max() + 2, eps)
        else:
            name, dim = ("min_samples",) * 2 if method == "valleys" else ("k", f"{method}_k")
            if (value := settings[name]) not in (valid_values := data[dim].values.tolist()):
                raise InputError(
                    f"for {method}, {name} must be one of {valid_values}, not {value!r}"
                )
            data = data.sel({dim: value})
            if method == "valleys":
                labels = data["valley"].values[int(bool(settings["faint"]))]
            else:
                labels = data[f"{method}_label"].values
            radii = compute_spacing_limits(data["spacing"].values, labels)
        references, labels = vectors[labels >= 0].astype(np.float64), labels[labels >= 0]
        return functools.partial(
            label_by_nearest_reference, references=references, labels=labels, radii=radii[labels]
        )

    def _to_stored(self) -> tuple[dict[str, Any], xr.Dataset]:
        return self._params, self._data

    @classmethod
    def _from_stored(cls, params: dict[str, Any], data: xr.Dataset) -> Self:
        return cls(data.compute(scheduler="synchronous"), params)


def _select_embedding_methods(embeddings: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """Return the embedding methods to run, and a note for each that is skipped."""
    if embeddings is None:
        if importlib.util.find_spec("umap") is None:
            return ["tsne"], ["UMAP is left out: it needs lvdask's 'umap' extra"]
        embeddings = EMBEDDING_METHODS
    requested = [embeddings] if isinstance(embeddings, str) else list(embeddings)
    if unknown := [name for name in requested if name not in EMBEDDING_METHODS]:
        raise InputError(f"embeddings may contain 'tsne' and 'umap', not {unknown[0]!r}")
    if "umap" in requested:
        import_extra("umap", "umap")
    notes = [
        f"{METHOD_TITLES[name]} is left out, as asked"
        for name in EMBEDDING_METHODS
        if name not in requested
    ]
    return [name for name in EMBEDDING_METHODS if name in requested], notes


def _check_min_samples(value: Any, row_count: int) -> int:
    if check_count("min_samples", value, 2) > (maximum := min(row_count, MAX_MIN_SAMPLES)):
        raise InputError(f"min_samples must be at most {maximum:,}, not {value:,}")
    return int(value)
