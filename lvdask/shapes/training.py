"""Training the octree autoencoder on a collection that need not fit in memory."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from lvdask.learning.training import (
    TrainingCheckpoint,
    flatten_tensors,
    limit_torch_threads,
    minimize_loss,
)
from lvdask.objects.measure.meshes import CoordinateSystem
from lvdask.shapes.collection import Shapes
from lvdask.shapes.graphs import map_meshes
from lvdask.shapes.mesh_stores import Mesh
from lvdask.shapes.network import Architecture, Network, build_batch, get_occupancy
from lvdask.shapes.octree import FULL_DEPTH
from lvdask.shapes.point_clouds import sample_point_cloud
from lvdask.shapes.statistics import Reduction, compute_histograms, normalise_rows

POOL_SIZE = 512
"""The number of shapes in memory at once, at depth 6."""

_EPOCHS_PER_POOL = 6
_WARMUP_STEPS = 30
_DECAY_FRACTION = 0.6  # of the steps, over which the learning rate decays to zero
_TARGET_NEIGHBOUR_COUNT = 4
_LEARNING_RATE = 6e-3
_NORMAL_WEIGHT = 0.5
_CODE_WEIGHT = 4.0
_MAX_THREADS = 4


class TrainingConfig(NamedTuple):
    """The hyperparameters of a training run."""

    architecture: Architecture
    statistic_count: int
    steps: int
    batch_size: int
    kl_weight: float
    seed: int
    gpu: bool

    def format_key(self) -> str:
        """Return the text that identifies a checkpoint; changing it invalidates saved ones."""
        return (
            "Plan(sizes=Architecture(depth={}, width={}, bottleneck={}, code={}), n_statistics={}, "
            "steps={}, batch_size={}, kl_weight={}, seed={}, gpu=False)"
        ).format(*self.architecture, *self[1:-1])


class _ShapePool:
    """The shapes in memory. They are a function of the step alone, so a run can resume."""

    def __init__(self, shapes: Shapes, config: TrainingConfig) -> None:
        self.shapes, self.config = shapes, config
        self.size = min(
            len(shapes),
            max(POOL_SIZE >> 2 * max(config.architecture.depth - 6, 0), config.batch_size),
        )
        pool_count = config.steps * config.batch_size // (_EPOCHS_PER_POOL * self.size)
        self.pool_count = 1 if self.size == len(shapes) else max(pool_count, 1)
        self._load_pool(0)
        self.reduction = Reduction.fit(self.statistics, config.statistic_count, config.seed)
        self.targets = self._compute_targets()

    def load_for_step(self, step: int) -> None:
        if (pool_index := step * self.pool_count // self.config.steps) != self.pool_index:
            self._load_pool(pool_index)
            self.targets = self._compute_targets()

    def _load_pool(self, pool_index: int) -> None:
        self.pool_index, self.clouds = pool_index, []
        rows = (pool_index * self.size + np.arange(self.size)) % len(self.shapes)
        prepared = map_meshes(
            self.shapes[rows], _prepare_meshes, self.config.architecture.depth, "reading shapes"
        )
        self.clouds = [points for points, _ in prepared]
        self.statistics = np.stack([row for _, row in prepared])

    def _compute_targets(self) -> np.ndarray:
        """Return each shape's target: a weighted mean of its nearest neighbours' statistics."""
        codes = self.reduction(self.statistics)
        cosines = codes @ codes.T
        min_cosine = np.sort(cosines, axis=1)[:, -min(_TARGET_NEIGHBOUR_COUNT, len(codes)), None]
        weights = np.where(cosines >= min_cosine, cosines.clip(0) ** 3, 0)
        return normalise_rows((weights @ codes)[:, : self.config.architecture.code])


def _prepare_meshes(
    meshes: list[tuple[Mesh, CoordinateSystem]], depth: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    clouds = (sample_point_cloud(mesh, space, depth) for mesh, space in meshes)
    return [(cloud.points, compute_histograms(cloud)) for cloud in clouds]


def train_network(
    shapes: Shapes, config: TrainingConfig, checkpoint: TrainingCheckpoint | None
) -> tuple[np.ndarray, Reduction, list[float]]:
    """Train on shuffled `shapes`; return the weights, the reduction and sampled losses."""
    pool = _ShapePool(shapes, config)
    network = Network(config.architecture, config.seed).to("cuda" if config.gpu else "cpu")
    warmup_steps = min(_WARMUP_STEPS, config.steps / 10)
    with limit_torch_threads(_MAX_THREADS):
        losses = minimize_loss(
            network.parameters(),
            lambda step: _compute_loss(network, pool, step),
            learning_rate=_LEARNING_RATE * min(32 / config.architecture.width, 1),
            max_steps=config.steps,
            schedule=lambda step: min(
                (step + 1) / warmup_steps, 1, (1 - step / config.steps) / _DECAY_FRACTION
            ),
            checkpoint=checkpoint,
        )
    return flatten_tensors(network.parameters()), pool.reduction, losses


def _compute_loss(network: Network, pool: _ShapePool, step: int) -> Tensor:
    pool.load_for_step(step)
    config, rng = pool.config, np.random.default_rng([pool.config.seed, step])
    rows = np.resize(rng.permutation(pool.size), config.batch_size)
    clouds = [pool.clouds[row] for row in rows]
    batch = build_batch(
        clouds, _draw_rotations(rng, len(rows)), config.architecture.depth, config.gpu
    )
    mean, log_deviation, codes = network.encode(batch)
    noise, targets = (
        torch.from_numpy(array).to(mean)
        for array in (rng.standard_normal(tuple(mean.shape), np.float32), pool.targets[rows])
    )
    deviation = log_deviation.exp()
    loss = config.kl_weight * ((mean**2 + deviation**2 - 1) / 2 - log_deviation).mean()
    # The target does not depend on the rotation, which trains the code to be invariant.
    loss = loss + _CODE_WEIGHT * (1 - (codes * targets).sum(dim=1)).mean()
    stages = network.decode(mean + deviation * noise, batch.levels)
    for (logits, level, normals), target_normals in zip(
        stages, batch.normals[FULL_DEPTH + 1 :], strict=True
    ):
        loss = loss + functional.binary_cross_entropy_with_logits(
            logits, get_occupancy(level).float()
        )
        loss = loss + _NORMAL_WEIGHT * functional.mse_loss(normals, target_normals)
    return loss


def _draw_rotations(rng: np.random.Generator, n: int) -> np.ndarray:
    """Return `n` random matrices: half uniform rotations, half perturbed axis reflections."""
    perturbations = Rotation.from_rotvec(rng.normal(0, 0.1, (n, 3))).as_matrix()
    uniform = Rotation.from_quat(rng.normal(size=(n, 4))).as_matrix()
    return np.where(
        rng.random((n, 1, 1)) < 0.5, uniform, perturbations * rng.choice([-1, 1], (n, 1, 3))
    )
