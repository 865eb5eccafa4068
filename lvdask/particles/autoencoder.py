"""`PatchAutoencoder`: a latent vector for the neighbourhood of each particle."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import xarray as xr

from lvdask.core.devices import Array, get_array_module, is_on_gpu, to_device
from lvdask.core.errors import InputError, check_count, check_positive
from lvdask.datamodel.alignment import as_array
from lvdask.datamodel.attributes import choose_attributes, get_attribute_columns
from lvdask.datamodel.box import AXES
from lvdask.datamodel.particles import (
    DIM,
    as_steps,
    get_axis_names,
    label_particle_array,
    normalise_particles,
    split_components,
)
from lvdask.learning.estimator import Estimator
from lvdask.neighbors.chunked_particles import ChunkedParticles
from lvdask.neighbors.tile_graph import Tiling, scatter_to_rows
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.scheduling import one_blas_thread
from lvdask.particles.encoders.geoconv.network import Decoder, Encoder, compute_offset_basis
from lvdask.particles.encoders.geoconv.sums import COLUMNS_PER_ATTRIBUTE, GEOMETRY_COLUMN_COUNT
from lvdask.particles.patches import encode_tile, sample_training_patches
from lvdask.particles.scaling import Scaling
from lvdask.storage.format import get_stored_fields

_MAX_LATENT_DIM = 1024
_SCORING_BATCH_SIZE = 64
_SCORED_NEIGHBOURS = 256
# For each record, ``{field: stored_key}``.
_STORED_KEYS: dict[type, dict[str, str]] = {
    Encoder: {
        "hidden_weight": "hidden_weight",
        "hidden_bias": "hidden_bias",
        "latent_weight": "latent_weight",
        "direct_weight": "direct_weight",
        "latent_bias": "latent_bias",
    },
    Decoder: {
        "spread_weight": "spread_weight",
        "spread_bias": "spread_bias",
        "value_weight": "value_weight",
        "value_bias": "value_bias",
    },
    Scaling: {"center": "center", "knee": "knee", "mean": "mean", "scale": "scale"},
}
_DIMS = {
    "hidden_weight": ("sum", "hidden"),
    "hidden_bias": ("hidden",),
    "latent_weight": ("hidden", "latent"),
    "direct_weight": ("sum", "latent"),
    "latent_bias": ("latent",),
    "spread_weight": ("latent", "spread"),
    "spread_bias": ("spread",),
    "value_weight": ("channel", "column"),
    "value_bias": ("column",),
}


class PatchAutoencoder(Estimator):
    """Describe the particles around each particle by a short vector, learned without labels.

    A patch is all particles within `radius` of a centre. Patches that are alike in density, shape
    and attributes get latent vectors that are close, so clusters of those vectors are features.

    Parameters
    ----------
    attributes : list of str, optional
        Scalar or vector variables to use; ``[]`` uses positions alone. By default, every
        floating-point variable. A particle that lacks one of them (NaN) is left out of all patches,
        and its latent vector is NaN.
    radius : float or "auto"
        In the units of the positions. "auto" cross-validates between the radii that give a typical
        patch 16 and 100 particles.
    latent_dim : int or "auto"
        The length of a latent vector. "auto" takes the shortest of some random lengths that
        reconstructs nearly as well as the best.
    relative : bool or list of str
        Attributes to take relative to their mean over the patch, such as velocities whose bulk
        motion does not matter. True means all.
    n_patches : int
        About how many patches to train on, drawn from all steps, with rare values favoured.
    max_steps : int
        The most training steps. Training stops earlier once held-out patches stop improving.
    seed : int
        The same seed gives the same model, however the data is chunked.

    Examples
    --------
    >>> ds = lv.datasets.halos(5000)
    >>> model = lv.PatchAutoencoder(["velocity"], radius=4.0, max_steps=100).fit(ds)
    >>> model.transform(ds).sizes
    Frozen({'particle': 5000, 'latent': 16})
    """

    def __init__(
        self,
        attributes: str | Sequence[str] | None = None,
        radius: float | Literal["auto"] = "auto",
        latent_dim: int | Literal["auto"] = 16,
        *,
        relative: bool | str | Sequence[str] = False,
        n_patches: int = 16384,
        max_steps: int = 4000,
        seed: int = 0,
    ) -> None:
        self.attributes = attributes
        self.radius = radius
        self.latent_dim = latent_dim
        self.relative = relative
        self.n_patches = n_patches
        self.max_steps = max_steps
        self.seed = seed

    @property
    def attributes_(self) -> list[str]:
        """The variables that the model reads."""
        return list(dict.fromkeys(self._variables))

    @property
    def radius_(self) -> float:
        """The radius of a patch."""
        return float(self._state["radius"])

    @property
    def latent_dim_(self) -> int:
        """The length of a latent vector."""
        return self._state.sizes["latent"]

    @property
    def losses_(self) -> np.ndarray:
        """The loss on held-out patches, every 200 training steps."""
        return self._state["loss"].values

    def fit(self, data: xr.Dataset | Sequence[xr.Dataset], y: Any = None) -> Self:
        """Train on one particle Dataset, or on a sequence of time steps.

        Each chunk is read three times, or four with ``radius="auto"``. The network is small, and
        is trained on the host, even for GPU data. `y` is ignored, as in scikit-learn.
        """
        from lvdask.particles.training_data import prepare_training_data

        radius = None if _is_auto(self.radius) else check_positive("radius", self.radius)
        size = None if _is_auto(self.latent_dim) else check_count("latent_dim", self.latent_dim)
        if size is not None and size > _MAX_LATENT_DIM:
            raise InputError(f"latent_dim must be at most {_MAX_LATENT_DIM}, not {size}")
        n_patches = check_count("n_patches", self.n_patches)
        max_steps = check_count("max_steps", self.max_steps)
        seed = check_count("seed", self.seed, 0)

        steps = [normalise_particles(step) for step in as_steps(data)]
        names = choose_attributes(steps[0], self.attributes)
        variables, schema = (
            get_attribute_columns(steps[0], names)[1],
            _describe_schema(steps[0], names),
        )
        relative = self._find_relative_columns(variables)
        step_particles = [_check_and_chunk_particles(step, variables, schema) for step in steps]
        scaling, radius, patches = prepare_training_data(
            step_particles, variables, relative, radius, n_patches, seed
        )

        from lvdask.particles.encoders.geoconv.training import train_autoencoder

        encoder, decoder, losses = train_autoencoder(patches, relative, size, max_steps, seed)
        layers = get_stored_fields(encoder, _STORED_KEYS[Encoder])
        layers |= get_stored_fields(decoder, _STORED_KEYS[Decoder])
        columns = get_stored_fields(scaling, _STORED_KEYS[Scaling]) | {"relative": relative}
        self._fitted = xr.Dataset(
            {name: (_DIMS[name], array) for name, array in layers.items()}
            | {name: (("column",), array) for name, array in columns.items()}
            | {"radius": ((), radius), "loss": (("check",), losses)},
            attrs={"variables": variables, "schema": schema},
        )
        return self

    def transform(self, ds: xr.Dataset, at: Any = None) -> xr.DataArray:
        """Return the lazy latent vector of each particle's patch, in the input's row order.

        Parameters
        ----------
        ds : xarray.Dataset
        at : array of shape (points, axes), or a particle Dataset, optional
            Encode the patches of `ds` around these points instead. An empty patch gives NaN.

        Returns
        -------
        xarray.DataArray
            float32, with the dimensions ``particle`` (``point`` with `at`) and ``latent``, on the
            device of the input.
        """
        ds = normalise_particles(ds)
        particles = self._to_chunked_particles(ds)
        graph = GraphBuilder()
        centres = particles
        if at is not None:
            ds = _convert_points(at, len(particles.axes), is_on_gpu(particles.axes[0]))
            centres = ChunkedParticles.from_dataset(ds, box=particles.box.without_limits())
        # Tiles are balanced over the larger of the two sets.
        tiling = Tiling.from_particles(graph, max(particles, centres, key=len))
        # As the payload, `Scaling` adds the column ``values`` to each tile.
        tiles = tiling.gather(particles, cutoff=self.radius_, payload=self._scaling)
        points = [None] * tiling.count if at is None else tiling.gather(centres)
        encoder = graph.share(self._load_record(Encoder))
        encoded = [
            graph.add(encode_tile, tile, tile_points, self.radius_, encoder)
            for tile, tile_points in zip(tiles, points, strict=True)
        ]
        latent = scatter_to_rows(graph, encoded, centres, (self.latent_dim_,), np.float32("nan"))
        out = label_particle_array(ds, latent, "latent", "latent")
        return out if at is None else out.rename({DIM: "point"})

    def fit_transform(self, ds: xr.Dataset, y: Any = None) -> xr.DataArray:
        """Return ``fit(ds).transform(ds)``."""
        return self.fit(ds).transform(ds)

    def reconstruct(self, ds: xr.Dataset) -> xr.Dataset:
        """Return each particle's attributes as decoded from its own latent vector, lazily.

        They are in the data's units, with noise smoothed away. A `relative` attribute comes back
        as its difference from the mean of the patch.
        """
        self._check_has_attributes()
        ds = normalise_particles(ds)
        latent = self.transform(ds).data
        graph = GraphBuilder()
        model = graph.share((self._load_record(Decoder), self._output_scaling))
        values = graph.array(
            [graph.add(_decode_centres, block, model) for block in graph.blocks(latent)],
            (latent.chunks[0], (len(self._variables),)),
            latent._meta.astype(np.float64),
        )
        out = ds[self.attributes_].drop_encoding()
        for name in self.attributes_:
            start = self._variables.index(name)
            part = values[:, start : start + self._variables.count(name)]
            out[name] = out[name].copy(data=part.reshape(ds[name].shape))
        return out

    def psnr(self, ds: xr.Dataset, n_patches: int = 8192) -> xr.DataArray:
        """Return the peak signal-to-noise ratio of each attribute, in dB, over whole patches.

        Each of about `n_patches` evenly sampled patches is decoded at its particles (at most 256,
        weighted to represent all). The peak is the range of the attribute in `ds`. Each chunk is
        read twice.
        """
        from lvdask.particles.sampling import gather_patches, sample_particles

        self._check_has_attributes()
        particles = self._to_chunked_particles(normalise_particles(ds))
        scaling = self._output_scaling
        sample = sample_particles(
            particles, self._variables, check_count("n_patches", n_patches), self.seed
        )
        describe = functools.partial(
            sample_training_patches, sample_size=_SCORED_NEIGHBOURS, seed=self.seed
        )
        patches = gather_patches(
            "scoring", particles, self._scaling, sample.position, self.radius_, describe
        )

        encoder, decoder = self._load_record(Encoder), self._load_record(Decoder)
        relative, squares = self._state["relative"].values, np.zeros(len(self._variables))
        for start in range(0, len(patches["size"]), _SCORING_BATCH_SIZE):
            batch = {
                name: rows[start : start + _SCORING_BATCH_SIZE] for name, rows in patches.items()
            }
            size = batch["size"][:, None]
            patch, slot = np.nonzero(np.arange(_SCORED_NEIGHBOURS) < size)
            basis = compute_offset_basis(batch["offsets"][:, : size.max()])
            decoded = decoder(encoder(batch["sums"]), basis)[patch, slot]
            means = batch["sums"][patch, GEOMETRY_COLUMN_COUNT::COLUMNS_PER_ATTRIBUTE] * relative
            errors = scaling.inverse_transform(decoded) - scaling.inverse_transform(
                batch["values"][patch, slot] - means
            )
            squares += np.maximum(size[patch, 0] / _SCORED_NEIGHBOURS, 1) @ errors**2
        squares /= patches["size"].sum()
        scores = []
        for name in self.attributes_:
            is_component = np.equal(self._variables, name)
            peak = sample.high[is_component].max() - sample.low[is_component].min()
            with np.errstate(divide="ignore", invalid="ignore"):
                scores.append(
                    10 * np.log10(peak**2 / squares[is_component].mean()) if peak else np.nan
                )
        return xr.DataArray(
            scores, {"attribute": self.attributes_}, name="psnr", attrs={"units": "dB"}
        )

    @property
    def _variables(self) -> list[str]:
        return self._state.attrs["variables"]

    @property
    def _scaling(self) -> Scaling:
        return self._load_record(Scaling)

    @property
    def _output_scaling(self) -> Scaling:
        scaling, absolute = self._scaling, ~self._state["relative"].values
        return dataclasses.replace(
            scaling, center=scaling.center * absolute, mean=scaling.mean * absolute
        )

    def _load_record(self, record_class: type) -> Any:
        """Return the fitted `Encoder`, `Decoder` or `Scaling`, from the arrays of the state."""
        keys = _STORED_KEYS[record_class]
        return record_class(**{field: self._state[key].values for field, key in keys.items()})

    def _to_chunked_particles(self, ds: xr.Dataset) -> ChunkedParticles:
        """Check `ds` against the fitted schema and radius; return the columns to encode."""
        particles = _check_and_chunk_particles(ds, self._variables, self._state.attrs["schema"])
        particles.box.check_cutoff("radius", self.radius_)
        return particles

    def _find_relative_columns(self, variables: list[str]) -> np.ndarray:
        if isinstance(self.relative, bool):
            return np.full(len(variables), self.relative)
        names = [self.relative] if isinstance(self.relative, str) else list(self.relative)
        if unknown := [name for name in names if name not in variables]:
            raise InputError(f"relative names {unknown[0]!r}, which is not among the attributes")
        return np.array([name in names for name in variables], bool)

    def _check_has_attributes(self) -> None:
        if not self._variables:
            raise InputError("this model reads positions alone, so it has nothing to reconstruct")


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _describe_schema(ds: xr.Dataset, names: list[str]) -> dict[str, Any]:
    """Return what other data must have in common with `ds` for one model to fit both."""
    return {
        "ndim": len(get_axis_names(ds)),
        "components": {name: list(split_components(ds, name)) for name in names},
        "units": {k: str(ds[k].attrs["units"]) for k in ["x", *names] if "units" in ds[k].attrs},
    }


def _check_and_chunk_particles(
    ds: xr.Dataset, variables: list[str], schema: dict[str, Any]
) -> ChunkedParticles:
    """Return the positions and `variables` of `ds`; raise if they do not match `schema`."""
    names = list(dict.fromkeys(variables))
    columns, actual_schema = get_attribute_columns(ds, names)[0], _describe_schema(ds, names)
    if actual_schema["ndim"] != schema["ndim"]:
        raise InputError(
            f"these particles are {actual_schema['ndim']}-D, and the model {schema['ndim']}-D"
        )
    for name in names:
        actual, expected = actual_schema["components"][name], schema["components"][name]
        if len(actual) != len(expected) or (
            actual != expected and sorted(actual) == sorted(expected)
        ):
            raise InputError(
                f"{name!r} has the {len(actual)} components {', '.join(actual)} here, "
                f"and {', '.join(expected)} in the model"
            )
    for name, units in actual_schema["units"].items():
        if schema["units"].get(name, units) != units:
            raise InputError(
                f"{name!r} is in {units} here, and in {schema['units'][name]} in the model"
            )
    return ChunkedParticles.from_dataset(ds, columns)


def _convert_points(at: Any, ndim: int, gpu: bool) -> xr.Dataset:
    """Return the query points `at` as a particle Dataset, on the device of the particles."""
    if not isinstance(at, xr.Dataset) and not hasattr(at, "columns"):
        table = as_array(at)
        if table.ndim != 2 or table.shape[1] != ndim:
            raise InputError(f"at must have the shape (points, {ndim}), not {table.shape}")
        at = xr.Dataset({axis: (DIM, table[:, k]) for k, axis in enumerate(AXES[:ndim])})
    points = normalise_particles(at)
    if len(get_axis_names(points)) != ndim:
        raise InputError(f"at is {len(get_axis_names(points))}-D, and the particles are {ndim}-D")
    return to_device(points, "gpu" if gpu else "cpu")


def _decode_centres(latent: Array, model: tuple[Decoder, Scaling]) -> Array:
    xp = get_array_module(latent)
    decoder, basis = (
        Decoder(*map(xp.asarray, model[0])),
        xp.asarray(compute_offset_basis(np.zeros((1, 3)))),
    )
    out = xp.empty((len(latent), len(decoder.value_bias)), np.float32)
    with one_blas_thread:
        for start in range(0, len(latent), 2**14):  # the decoder's inner layer is wide
            out[start : start + 2**14] = decoder(latent[start : start + 2**14], basis)[:, 0]
    return model[1].inverse_transform(out)


def check_model(model: Any, *clusters: Any) -> None:
    """Raise `InputError` unless `model` is a `PatchAutoencoder` and `clusters` are clusterers."""
    if not isinstance(model, PatchAutoencoder):
        raise InputError(f"model must be a fitted PatchAutoencoder, not a {type(model).__name__}")
    for clusterer in clusters:
        if not hasattr(clusterer, "margin"):
            raise InputError(
                f"clusters must be a fitted KMeans or ClusterTree, not a {type(clusterer).__name__}"
            )
