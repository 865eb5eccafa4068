"""The voxel2vec estimator."""

import math
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse as sp
import xarray as xr

from lvdask.core.errors import InputError, check_count, check_positive
from lvdask.datamodel.grid import Dims, Periodic
from lvdask.learning.estimator import Estimator
from lvdask.storage.atomic import PathLike
from lvdask.volumes import graphs, values
from lvdask.volumes.bins import check_bins, choose_edges
from lvdask.volumes.blocks import make_predictor
from lvdask.volumes.clustering import cluster_symbols, normalise_rows
from lvdask.volumes.features import create_feature_dataset
from lvdask.volumes.fields import Fields, extract_fields
from lvdask.volumes.sizes import compute_cell_sizes
from lvdask.volumes.training import Trainer
from lvdask.volumes.value_sample import sample_valid_values
from lvdask.volumes.vocabulary import Vocabulary

_MAX_SIMILARITY_SYMBOLS = 16_384
_MIN_VOXELS_PER_SYMBOL = 10


class Voxel2Vec(Estimator):
    """Learn a vector for each value of a volume, or combination of values, from its neighbours.

    Values with similar neighbourhoods get similar vectors, regardless of their numeric difference.
    Time and members are pooled, and NaN, infinities and fill values are missing. A value, or
    combination, whose bin was empty or beyond the edges in `fit` is missing for the other methods.

    Parameters
    ----------
    bins : "auto", int, sequence of edges, or dict of these by variable
        "auto" is 256 for one variable, and for several the finest bins that give about 2,000
        combinations; fewer where a combination would have under 50 voxels. Integers whose range
        fits get one bin per value.
    binning : {"auto", "even", "quantile"}
        Even bins span the values without their outliers, which get a bin at either end. "auto" is
        even, unless most values would then share a few bins, as those of a density or of rain do:
        then the bins are graded, from narrow where values are dense to wide in the tails.
    window : int, sequence or dict
        The context radius in voxels: for all spatial dimensions, for each in the array's
        order, or by name, as in ``{"depth": 0}``, where omitted dimensions default to 1.
    latent_dim : int
    negatives : int
        Negative samples for each positive one.
    subsample : float or None
        Symbols more frequent than this are down-weighted; None disables subsampling.
    adaptive : bool
        Never take a voxel's own symbol, or one in its context, as a negative.
    self_paced : bool
        Start with low-scoring negatives, and raise the score threshold during training.
    penalty : float
        Weight of the penalty on the vectors' lengths.
    steps : int
        Passes over the table of counts.
    spatial_dims, periodic : optional
        As for `lvdask.open_volume`, if the volume's metadata is ambiguous.
    seed : int

    Examples
    --------
    >>> volume = lv.datasets.materials(32, n_materials=2, noise=0.2)
    >>> model = lv.Voxel2Vec().fit(volume)
    >>> model.classify(volume)["density_median"].round().values + 0
    array([1., 0.])
    """

    def __init__(
        self,
        bins: Any = "auto",
        window: Any = 1,
        latent_dim: int = 100,
        *,
        binning: str = "auto",
        negatives: int = 3,
        subsample: float | None = 1e-5,
        adaptive: bool = True,
        self_paced: bool = True,
        penalty: float = 0.005,
        steps: int = 100,
        spatial_dims: Dims = None,
        periodic: Periodic = None,
        seed: int = 0,
    ) -> None:
        self.bins = bins
        self.window = window
        self.latent_dim = latent_dim
        self.binning = binning
        self.negatives = negatives
        self.subsample = subsample
        self.adaptive = adaptive
        self.self_paced = self_paced
        self.penalty = penalty
        self.steps = steps
        self.spatial_dims = spatial_dims
        self.periodic = periodic
        self.seed = seed

    def fit(self, volume: xr.DataArray | xr.Dataset, y: Any = None) -> Self:
        """Count the contexts of a volume and train on the counts.

        Each chunk is read twice, or once if all edges are given; and once more if the cells differ
        in size, or if an extreme value may be an undeclared fill value.

        Parameters
        ----------
        volume : xarray.DataArray or xarray.Dataset
            Of a Dataset, all variables that are fields in space are combined.
        y : optional
            Ignored, as in scikit-learn.
        """
        fields, radius, trainer = self._prepare_fit(volume)
        cells = compute_cell_sizes(volume, extract_fields(volume, self.spatial_dims, self.periodic))
        edges = check_bins(self.bins, self.binning, fields.names)
        if not all(isinstance(given, np.ndarray) for given in edges):
            value_sample = sample_valid_values(fields, self.seed)
            edges = choose_edges(value_sample, fields.names, self.bins, self.binning)
        table = graphs.count_cooccurrences(fields, edges, radius)
        names = ", ".join(map(repr, fields.names))
        if len(table.codes) == 0:
            raise InputError(f"no voxel has a finite value, inside the bins, for all of {names}")
        if len(table.codes) == 1:
            raise InputError(
                f"{names} is constant, or falls in one bin: fit needs at least 2 symbols"
            )
        if table.pairs.nnz == 0:
            raise InputError(
                f"no two voxels of {names} with values are neighbours: increase window"
            )
        has_minimum_bins = len(edges) > 1 and all(len(e) <= 3 for e in edges)
        if has_minimum_bins and table.voxels.mean() < _MIN_VOXELS_PER_SYMBOL:
            warnings.warn(
                f"even at two bins each, {len(edges)} variables leave only "
                f"{table.voxels.mean():.1f} voxels for each combination, too few to learn from: "
                "choose fewer, as with lv.rank_variables",
                stacklevel=2,
            )
        sizes = table.voxels
        if not cells.is_uniform:
            measured = graphs.measure_symbols(fields, edges, table.codes, cells.factors)[1, :-1]
            sizes = measured * (sizes.sum() / measured.sum()) if measured.any() else sizes
        by_dim = dict(zip(fields.like.dims, radius, strict=True))
        self._fitted = Vocabulary(
            fields.names,
            [str(attrs.get("units", "")) for attrs in fields.attrs],
            edges,
            {
                axis: by_dim[dim]
                for dim, axis in zip(fields.grid.dims, fields.grid.axes, strict=True)
            },
            table,
            *trainer(table),
            sizes,
        ).to_dataset()
        return self

    @property
    def edges_(self) -> dict[str, np.ndarray]:
        """The edges of each variable's bins."""
        vocabulary = self._get_vocabulary()
        return dict(zip(vocabulary.names, vocabulary.edges, strict=True))

    @property
    def vectors_(self) -> xr.DataArray:
        """The learned (symbol, latent) vectors, with each symbol's values and voxels."""
        vocabulary = self._get_vocabulary()
        coords = {"voxels": ("symbol", vocabulary.table.voxels)}
        for k, name in enumerate(vocabulary.names):
            coords[name] = ("symbol", vocabulary.get_bins(k)[1], vocabulary.get_attrs(k))  # type: ignore[assignment]
        return xr.DataArray(vocabulary.vectors, coords, ("symbol", "latent"), "vector")

    @property
    def counts_(self) -> sp.csr_array:
        """The co-occurrence counts, with centre symbols as rows and context symbols as columns."""
        return self._get_vocabulary().table.to_symmetric()

    def similarity(self, symbols: Any = None) -> xr.DataArray:
        """Return the similarity map: the pairwise cosine of the symbols' vectors, clipped at 0.

        Parameters
        ----------
        symbols : index, optional
            The rows of `vectors_` to compare; needed where there are over 16,384.

        Returns
        -------
        xarray.DataArray
            On (value, other_value) for one variable; else on (symbol, other_symbol), with each
            variable's values as coordinates.

        Examples
        --------
        >>> model = lv.Voxel2Vec().fit(lv.datasets.materials(32, n_materials=2, noise=0.2))
        >>> model.similarity().sel(value=0, other_value=[0.2, 1], method="nearest").values > 0.7
        array([ True, False])
        """
        vocabulary = self._get_vocabulary()
        vectors = self.vectors_ if symbols is None else self.vectors_.isel(symbol=symbols)
        if len(vectors) > _MAX_SIMILARITY_SYMBOLS:
            raise InputError(
                f"a map of {len(vectors):,} symbols is too large: choose with symbols="
            )
        directions = normalise_rows(vectors.to_numpy())
        matrix = (directions @ directions.T).clip(0, 1)
        dim = "value" if len(vocabulary.names) == 1 else "symbol"
        coords = {}
        for k, name in enumerate(vocabulary.names):
            attrs = {"long_name": name, **vocabulary.get_attrs(k)}
            for side in ("", "other_"):
                key = side + (dim if dim == "value" else name)
                coords[key] = (side + dim, vectors[name].to_numpy(), attrs)
        return xr.DataArray(matrix, coords, (dim, f"other_{dim}"), "similarity")

    def representative_values(self, n: int = 3) -> pd.DataFrame:
        """Partition one variable into `n` ranges of similar values, each with a representative.

        Returns
        -------
        pandas.DataFrame
            A row for each range, ascending: its most representative ``value``, its ``low`` and
            ``high`` bounds, and its ``voxels``.

        Examples
        --------
        >>> model = lv.Voxel2Vec().fit(lv.datasets.materials(32, n_materials=2, noise=0.2))
        >>> float(model.representative_values(2)["high"][0].round(1))
        0.5
        """
        return values.find_representative_values(self._get_vocabulary(), n)

    def transfer_function(self, n: int = 3, path: PathLike | None = None) -> pd.DataFrame:
        """Return a colour per range, and an opacity that is high for rare, representative values.

        Parameters
        ----------
        n : int
        path : path, optional
            A ``.json`` file to write, for *Import* among ParaView's colour map presets.

        Returns
        -------
        pandas.DataFrame
            ``value``, ``red``, ``green``, ``blue`` and ``opacity`` of each symbol.

        Examples
        --------
        >>> model = lv.Voxel2Vec().fit(lv.datasets.materials(16))
        >>> list(model.transfer_function(3, directory / "materials.json"))
        ['value', 'red', 'green', 'blue', 'opacity']
        """
        function = values.create_transfer_function(self._get_vocabulary(), n)
        if path is not None:
            values.write_preset(function, self._get_vocabulary(), path)
        return function

    def transform(self, volume: xr.DataArray | xr.Dataset) -> xr.DataArray:
        """Return lazily the vector of each voxel, along a last dimension ``latent``.

        Vectors have length 1, so that `lvdask.KMeans` compares them by cosine. Missing is NaN.

        Examples
        --------
        >>> volume = lv.datasets.materials(16)
        >>> lv.Voxel2Vec(latent_dim=8).fit(volume).transform(volume).shape
        (16, 16, 16, 8)
        """
        vocabulary = self._get_vocabulary()
        fields = extract_fields(volume, self.spatial_dims, False, vocabulary.names)
        rows = normalise_rows(np.vstack([vocabulary.vectors, 0 * vocabulary.vectors[0]]))
        rows[~rows.any(axis=1)] = np.nan
        data = graphs.take_rows(
            graphs.compute_symbols(fields, vocabulary.edges, vocabulary.table.codes), rows
        )
        return fields.to_dataarray(data, "latent_vector", {})

    def predict(self, volume: xr.DataArray | xr.Dataset) -> xr.DataArray | xr.Dataset:
        """Return lazily the value that each voxel's context predicts: a bin centre.

        A model of several variables returns a Dataset. A voxel that is missing, or whose whole
        context is, gets NaN.

        Examples
        --------
        >>> volume = lv.datasets.materials(16, noise=0)
        >>> bool((lv.Voxel2Vec().fit(volume).predict(volume) == volume).mean() > 0.9)
        True
        """
        vocabulary, fields = self._get_vocabulary(), self._extract_fields(volume)
        radius = fields.resolve_window(
            [vocabulary.window_radius[axis] for axis in fields.grid.axes]
        )
        codes = vocabulary.table.codes
        predictor = make_predictor(
            vocabulary.table,
            vocabulary.vectors,
            vocabulary.context_vectors,
            _compute_context_size(radius),
        )
        symbols = graphs.compute_symbols(fields.trim(), vocabulary.edges, codes)
        symbols = graphs.predict_symbols(symbols, radius, fields.periodic, predictor)
        symbols = fields.undo_trim(symbols)
        results = []
        for k, (name, array) in enumerate(zip(fields.names, fields.arrays, strict=True)):
            centres = np.append(vocabulary.get_bins(k)[1], np.nan).astype(
                np.result_type(array.dtype, "f4")
            )
            results.append(
                fields.to_dataarray(
                    graphs.take_rows(symbols, centres), name, vocabulary.get_attrs(k)
                )
            )
        return results[0] if len(results) == 1 else xr.Dataset({r.name: r for r in results})

    def classify(
        self,
        volume: xr.DataArray | xr.Dataset,
        eps: float | str = "auto",
        min_voxels: int | None = None,
        *,
        keep_noise: bool = False,
        scale: Mapping[Hashable, float] | None = None,
    ) -> xr.Dataset:
        """Cluster the symbols into features with DBSCAN, and label and measure a volume.

        The features depend on the model alone, so they mean the same in every volume. The table
        reads each chunk once; the labels stay lazy.

        Parameters
        ----------
        volume : xarray.DataArray or xarray.Dataset
        eps : "auto" or float
            The distance, between vectors of length 1, within which symbols are neighbours. "auto"
            selects the most spatially coherent features, after merging clusters without a distinct
            boundary, and recurses into each feature. It also separates small bodies.
        min_voxels : int, optional
            The voxels, in `fit`, that the neighbours of a core symbol must hold; chosen like eps.
        keep_noise : bool
            Label DBSCAN's noise -1, where by default it joins the nearest feature.
        scale : dict, optional
            Metres per unit of an axis that is not a length, such as ``{"level": 8.0}`` for hPa.
            Without it there is a warning, and no ``volume``.

        Returns
        -------
        xarray.Dataset
            ``label`` on the volume's coordinates: 0 for the feature with the largest volume in
            `fit`, -1 for none. Along ``feature``:
            ``voxels``; ``symbols``; the physical ``volume`` (an area in 2-D), averaged
            over time and members; ``<variable>_low``, ``_median`` (by volume) and ``_high``, to the
            nearest bin; ``layout_x``, ``layout_y`` and ``layout_radius``; ``eps`` and
            ``min_voxels``.

        Examples
        --------
        >>> sea = lv.datasets.ocean(resolution=4)
        >>> features = lv.Voxel2Vec().fit(sea).classify(sea)
        >>> features["volume"].attrs["units"]
        'm3'
        """
        vocabulary, fields = self._get_vocabulary(), self._extract_fields(volume)
        clustering = cluster_symbols(
            normalise_rows(vocabulary.vectors),
            vocabulary.table.voxels,
            vocabulary.table.pairs,
            None if eps == "auto" else check_positive("eps", eps),
            None if min_voxels is None else check_count("min_voxels", min_voxels),
            keep_noise,
            vocabulary.sizes,
        )
        return create_feature_dataset(vocabulary, clustering, volume, fields, scale, self.seed)

    def _get_vocabulary(self) -> Vocabulary:
        return Vocabulary.from_dataset(self._state)

    def _extract_fields(self, volume: Any) -> Fields:
        return extract_fields(volume, self.spatial_dims, self.periodic, self._state.attrs["names"])

    def _prepare_fit(self, volume: Any) -> tuple[Fields, tuple[int, ...], Trainer]:
        """Validate all parameters against a volume without reading its values."""
        fields = extract_fields(volume, self.spatial_dims, self.periodic).trim()
        radius = fields.resolve_window(self.window)
        check_bins(self.bins, self.binning, fields.names)
        trainer = Trainer(
            _compute_context_size(radius),
            latent_dim=check_count("latent_dim", self.latent_dim, 2),
            negatives=check_count("negatives", self.negatives),
            subsample=check_positive("subsample", self.subsample) if self.subsample else None,
            adaptive=bool(self.adaptive),
            self_paced=bool(self.self_paced),
            penalty=check_positive("penalty", self.penalty) if self.penalty else 0.0,
            steps=check_count("steps", self.steps),
            seed=check_count("seed", self.seed, 0),
        )
        return fields, radius, trainer


def _compute_context_size(radius: tuple[int, ...]) -> int:
    return math.prod(2 * n + 1 for n in radius) - 1
