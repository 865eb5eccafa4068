"""`ShapeAutoencoder`: the second stage of IsoExplorer."""

import hashlib
import logging
import numbers
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.devices import to_device, to_numpy
from lvdask.core.errors import DeviceError, InputError, check_count
from lvdask.learning.estimator import Estimator
from lvdask.shapes.codes import label_codes
from lvdask.shapes.collection import Shapes
from lvdask.shapes.graphs import MeshFunction, map_meshes
from lvdask.shapes.octree import FULL_DEPTH
from lvdask.shapes.statistics import Reduction
from lvdask.storage.atomic import PathLike
from lvdask.surfaces import LazyMesh
from lvdask.surfaces.mesh import create_mesh_dataset, is_mesh

if TYPE_CHECKING:
    from lvdask.shapes.inference import FittedModel
    from lvdask.shapes.network import Architecture

_PARAMETER_RANGES = {
    "latent_dim": (8, 4096),
    "depth": (4, 8),
    "width": (4, 256),
    "bottleneck": (64, 16384),
    "batch_size": (1, 256),
}
_PARTS = ("both", "learned", "statistics", "bottleneck")
_SCORE_COLUMNS = ["accuracy", "all_occupied", "overlap"]
_MAX_DEFAULT_STEPS = 2000
_VIEWS_PER_SHAPE = 100
_MAX_HELD_OUT = 100


class ShapeAutoencoder(Estimator):
    """Encode shapes as vectors, so that similar shapes have a high cosine similarity.

    A code is invariant to translation, scaling, rotation and reflection, and insensitive to the
    meshing. A quarter of it comes from a variational autoencoder on octrees, and the rest from
    histograms of distances, thickness and curvature. No labels are needed.

    Parameters
    ----------
    latent_dim : int
        The length of a code.
    depth : int
        The octree depth, from 4 to 8: shapes are voxelised with ``2**depth`` cells a side.
    width : int
        The channels two levels above the finest; the others follow from it.
    bottleneck : int
        The size of the latent grid that is decoded, a multiple of 64. The paper has 2048.
    kl_weight : float
    batch_size : int
    max_steps : int, optional
        By default 2000, or fewer for under 180 shapes. With 0, codes hold the histograms alone.
    seed : int

    Attributes
    ----------
    accuracy_ : pandas.DataFrame
        The `score` of the shapes in `held_out_`; NaN with under 10 shapes, or no steps.
    held_out_ : numpy.ndarray
        The rows that were excluded from training: a tenth, up to 100.
    loss_ : numpy.ndarray
        The loss of every hundredth batch, and of the last.

    Examples
    --------
    >>> shapes = lv.datasets.solids(3, kinds=["ring", "star"])
    >>> model = lv.ShapeAutoencoder(depth=4, max_steps=10).fit(shapes)
    >>> codes = model.transform(shapes)
    >>> dict(codes.sizes)
    {'shape': 6, 'latent': 256}
    >>> list(lv.ShapeIndex(codes).query(0, k=2)["source"])
    ['ring', 'ring']
    """

    def __init__(
        self,
        latent_dim: int = 256,
        *,
        depth: int = 6,
        width: int = 32,
        bottleneck: int = 1024,
        kl_weight: float = 0.1,
        batch_size: int = 8,
        max_steps: int | None = None,
        seed: int = 0,
    ) -> None:
        self.latent_dim = latent_dim
        self.depth = depth
        self.width = width
        self.bottleneck = bottleneck
        self.kl_weight = kl_weight
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.seed = seed

    @property
    def accuracy_(self) -> pd.DataFrame:
        """The `score` of the held-out shapes."""
        return self._to_score_table(self._state["score"].values)

    @property
    def held_out_(self) -> np.ndarray:
        """The rows that were excluded from training."""
        return self._state["held_out"].values

    @property
    def loss_(self) -> np.ndarray:
        """The loss of every hundredth batch, and of the last."""
        return self._state["loss"].values

    def fit(
        self,
        shapes: Shapes,
        y: Any = None,
        *,
        checkpoint: PathLike | None = None,
        device: str | None = None,
    ) -> Self:
        """Train on randomly rotated shapes, of which about 500 are in memory at a time.

        Parameters
        ----------
        shapes : Shapes
        y : optional
            Ignored, as in scikit-learn.
        checkpoint : path, optional
            A directory in which the state is saved every 100 steps. The same call resumes from it,
            and gives the same model as an uninterrupted run.
        device : {"cpu", "gpu"}, optional
            Where the network runs; by default, where the shapes' volume is.

        Examples
        --------
        >>> shapes = lv.datasets.solids(1)
        >>> model = lv.ShapeAutoencoder(depth=4, max_steps=2)
        >>> len(model.fit(shapes, checkpoint=directory / "state.zarr").loss_)
        1
        """
        self._check_parameters()
        if not len(shapes := to_shapes(shapes)):
            raise InputError("shapes is empty: there are no shapes to train on")
        gpu = _should_use_gpu(shapes, device)
        # After the checks, as torch is slow to import.
        from lvdask.learning.training import TrainingCheckpoint
        from lvdask.shapes.training import TrainingConfig, train_network

        order = np.random.default_rng(self.seed).permutation(len(shapes))
        held_out, training_rows = np.split(order, [min(len(shapes) // 10, _MAX_HELD_OUT)])
        steps = min(
            -(-_VIEWS_PER_SHAPE * len(training_rows) // self.batch_size), _MAX_DEFAULT_STEPS
        )
        steps = steps if self.max_steps is None else int(self.max_steps)
        logging.getLogger(__name__).info(
            "training for %d steps on %d shapes", steps, len(training_rows)
        )
        architecture = self._get_architecture()
        config = TrainingConfig(
            *(architecture, int(self.latent_dim) - architecture.code, steps, int(self.batch_size)),
            *(float(self.kl_weight), int(self.seed), gpu),
        )
        checkpointer = None
        if checkpoint is not None:
            table = shapes.table[["points", "triangles", "area"]].to_csv(float_format="%.5g")
            checkpointer = TrainingCheckpoint(
                checkpoint, _compute_digest((config.format_key() + table).encode())
            )
            checkpointer.read()  # validate the path before training
        weights, reduction, losses = train_network(shapes[training_rows], config, checkpointer)
        state = xr.Dataset(
            {
                "weight": ("parameter", weights),
                "centre": ("bin", reduction.centre),
                "reduction": (("bin", "statistic"), reduction.matrix),
                "loss": ("check", np.array(losses, float)),
                "held_out": ("held", np.sort(held_out)),
            },
            attrs={"name": _compute_digest(weights, reduction.matrix)},
        )
        scores = self._compute_scores(
            shapes[held_out if steps else []], self._create_fitted_model(state, gpu)
        )
        self._fitted = state.assign(score=(("level", "measure"), scores))
        return self

    def transform(
        self,
        shapes: Any,
        *,
        part: Literal["both", "learned", "statistics", "bottleneck"] = "both",
        device: str | None = None,
    ) -> xr.DataArray:
        """Compute the codes of shapes, over Dask; each mesh is read once.

        Parameters
        ----------
        shapes : Shapes, or one mesh
        part : str
            One part of the code alone, or the mean of the bottleneck, which is the paper's code.
        device : {"cpu", "gpu"}, optional
            As for `fit`. The codes are on that device too.

        Returns
        -------
        xarray.DataArray
            Unit vectors on (shape, latent), in memory. Its coordinates are the columns of
            `Shapes.table`, and ``model`` and ``fingerprint``, which identify the model and volume.

        Examples
        --------
        >>> shapes = lv.datasets.solids(1, kinds=["ring", "star"])
        >>> model = lv.ShapeAutoencoder(depth=4, max_steps=0).fit(shapes)
        >>> model.transform(shapes[1], part="statistics").shape
        (1, 192)
        """
        if part not in _PARTS:
            raise InputError(f"part must be one of {', '.join(_PARTS)}, not {part!r}")
        state, shapes = self._state, to_shapes(shapes)
        model = self._create_fitted_model(state, _should_use_gpu(shapes, device))
        model = model._replace(part=part)
        from lvdask.shapes.inference import encode_meshes

        learned = model.architecture.code
        sizes = self.latent_dim, learned, self.latent_dim - learned, self.bottleneck
        rows = np.array(_map_shapes(shapes, encode_meshes, model, "encoding shapes"), np.float32)
        rows = rows.reshape(len(shapes), sizes[_PARTS.index(part)])
        name = self._name + ("" if part == "both" else f"/{part}")
        return label_codes(
            to_device(rows, "gpu" if model.gpu else "cpu"), shapes._get_code_columns(), name
        )

    def score(self, shapes: Any, *, device: str | None = None) -> pd.DataFrame:
        """Return reconstruction metrics for each depth, averaged over the shapes.

        ``accuracy``
            The fraction of cells correctly classified as occupied or empty, among the 64 of depth 2
            and, at greater depths, the eight children of each truly occupied cell.
        ``all_occupied``
            The baseline accuracy of classifying all those cells as occupied.
        ``overlap``
            Intersection over union with the cells of `reconstruct`, where errors accumulate.

        Examples
        --------
        >>> shapes = lv.datasets.solids(1, kinds=["ring"])
        >>> list(lv.ShapeAutoencoder(depth=4, max_steps=0).fit(shapes).score(shapes).index)
        [2, 3, 4]
        """
        shapes = to_shapes(shapes)
        model = self._create_fitted_model(self._state, _should_use_gpu(shapes, device))
        return self._to_score_table(self._compute_scores(shapes, model))

    def reconstruct(self, shape: Any, *, device: str | None = None) -> xr.Dataset:
        """Encode one shape, and return the decoder's reconstruction from the bottleneck.

        Parameters
        ----------
        shape : mesh Dataset, (vertices, faces), or Shapes of length 1
        device : {"cpu", "gpu"}, optional

        Returns
        -------
        xarray.Dataset
            A mesh of one small square for each cell, in the shape's position, pose and size. Its
            coordinates are Cartesian, in the shape's unit of length.

        Examples
        --------
        >>> shapes = lv.datasets.solids(1, kinds=["ring"])
        >>> list(lv.ShapeAutoencoder(depth=4, max_steps=5).fit(shapes).reconstruct(shapes[0]))
        ['vertices', 'normals', 'faces']
        """
        if len(shapes := to_shapes(shape)) != 1:
            raise InputError(f"reconstruct takes one shape, not {len(shapes)}: pass shapes[[k]]")
        model = self._create_fitted_model(self._state, _should_use_gpu(shapes, device))
        from lvdask.shapes.inference import reconstruct_meshes

        space = shapes._spaces[shapes._table["_space"].item()]
        (mesh,) = _map_shapes(shapes, reconstruct_meshes, model, "reconstructing")
        attrs = {"source": "reconstruction", "axis_units": [space.unit] * 3}
        attrs["positive"] = "down" if space.down and not space.spherical else "up"
        return to_device(create_mesh_dataset(mesh, attrs), "gpu" if model.gpu else "cpu")

    @property
    def _name(self) -> str:
        return self._state.attrs["name"]

    def _check_parameters(self) -> None:
        for name, (low, high) in _PARAMETER_RANGES.items():
            if check_count(name, getattr(self, name), low) > high:
                raise InputError(f"{name} must be from {low} to {high}, not {getattr(self, name)}")
        if self.bottleneck % 8**FULL_DEPTH:
            raise InputError(f"bottleneck must be a multiple of 64, not {self.bottleneck}")
        if not isinstance(self.kl_weight, numbers.Real) or not 0 <= self.kl_weight < np.inf:
            raise InputError(f"kl_weight must be a number, 0 or more, not {self.kl_weight!r}")
        check_count("max_steps", 0 if self.max_steps is None else self.max_steps, 0)
        check_count("seed", self.seed, 0)

    def _get_architecture(self) -> "Architecture":
        from lvdask.shapes.network import Architecture

        sizes = self.depth, self.width, self.bottleneck, self.latent_dim // 4
        return Architecture(*map(int, sizes))

    def _create_fitted_model(self, state: xr.Dataset, gpu: bool) -> "FittedModel":
        from lvdask.shapes.inference import FittedModel

        reduction = Reduction(state["centre"].values, state["reduction"].values)
        return FittedModel(
            self._get_architecture(), state["weight"].values, reduction, state["loss"].size > 0, gpu
        )

    def _compute_scores(self, shapes: Shapes, model: "FittedModel") -> np.ndarray:
        from lvdask.shapes.inference import score_meshes

        if not len(shapes):
            return np.full((self.depth - FULL_DEPTH + 1, len(_SCORE_COLUMNS)), np.nan)
        return np.mean(_map_shapes(shapes, score_meshes, model, "reconstructing"), axis=0)

    def _to_score_table(self, scores: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(
            scores, pd.RangeIndex(FULL_DEPTH, self.depth + 1, name="depth"), _SCORE_COLUMNS
        )


def to_shapes(value: Any) -> Shapes:
    """Return a collection unchanged, and wrap a single mesh in a collection."""
    if isinstance(value, Shapes):
        return value
    value = value.compute() if isinstance(value, LazyMesh) else value
    if is_mesh(value) and (space := value.encoding.get("space")):  # from a collection
        vertices = space.to_physical(to_numpy(value["vertices"].data))
        return Shapes.from_meshes([(vertices, value["faces"])], unit=space.unit)
    if is_mesh(value) or (isinstance(value, tuple) and len(value) == 2):
        return Shapes.from_meshes([value])
    raise InputError(
        f"expected Shapes or one mesh, not a {type(value).__name__}: create them with "
        "lv.extract_shapes, lv.Shapes.from_meshes or lv.load"
    )


def _map_shapes(
    shapes: Shapes, function: MeshFunction, model: "FittedModel", label: str
) -> list[Any]:
    from lvdask.learning.training import limit_torch_threads

    with limit_torch_threads(1):  # Dask supplies the threads
        return map_meshes(shapes, function, model, label) if len(shapes) else []


def _should_use_gpu(shapes: Shapes, device: str | None) -> bool:
    if device is None:
        device = "gpu" if any(store.on_gpu for store in shapes._get_used_stores()) else "cpu"
    to_device(np.empty(0), device)  # raises for an unknown device or a missing GPU
    if device == "gpu":
        import torch

        if not torch.cuda.is_available():
            raise DeviceError("this torch has no CUDA: install one that has, or use device='cpu'")
    return device == "gpu"


def _compute_digest(*buffers: Any) -> str:
    return hashlib.sha256(b"".join(bytes(memoryview(part)) for part in buffers)).hexdigest()[:16]
