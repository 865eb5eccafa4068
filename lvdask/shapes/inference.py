"""Inference with a trained network: encoding, reconstruction and reconstruction metrics."""

from typing import NamedTuple

import numpy as np
import torch

from lvdask.learning.training import unflatten_tensors
from lvdask.objects.measure.meshes import CoordinateSystem
from lvdask.shapes.mesh_stores import Mesh
from lvdask.shapes.network import (
    Architecture,
    Batch,
    Network,
    build_batch,
    compute_cell_centres,
    get_occupancy,
)
from lvdask.shapes.octree import FULL_DEPTH
from lvdask.shapes.point_clouds import PointCloud, sample_point_cloud
from lvdask.shapes.statistics import Reduction, compute_histograms, normalise_rows

_BATCH_SIZE = 8
_LEARNED_WEIGHT = 0.4  # of the squared norm; tuned on the shape retrieval benchmark
_AGREEMENT_RANGE = 0.6, 0.9  # cosines over which the network's weight increases from 0 to 1
_QUAD_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


class FittedModel(NamedTuple):
    """The serialisable state of a fitted model that an inference task needs."""

    architecture: Architecture
    weights: np.ndarray
    reduction: Reduction
    trained: bool
    gpu: bool
    part: str = "both"

    def build_network(self) -> Network:
        """Return the network, on its device."""
        network = (
            Network(self.architecture, 0).to("cuda" if self.gpu else "cpu").requires_grad_(False)
        )
        unflatten_tensors(self.weights, list(network.parameters()))
        return network

    def create_batch(self, clouds: list[PointCloud]) -> Batch:
        """Return the octrees of `clouds`, without rotation."""
        rotations = np.tile(np.eye(3), (len(clouds), 1, 1))
        return build_batch(
            [cloud.points for cloud in clouds], rotations, self.architecture.depth, self.gpu
        )


def encode_meshes(
    meshes: list[tuple[Mesh, CoordinateSystem]], model: FittedModel
) -> list[np.ndarray]:
    """Return the code of each mesh, or the part of it that `model.part` selects."""
    network, codes = model.build_network(), []
    for start in range(0, len(meshes), _BATCH_SIZE):
        clouds = [
            sample_point_cloud(*pair, model.architecture.depth)
            for pair in meshes[start : start + _BATCH_SIZE]
        ]
        codes += list(normalise_rows(_encode_clouds(clouds, network, model)))
    return codes


def _encode_clouds(clouds: list[PointCloud], network: Network, model: FittedModel) -> np.ndarray:
    if model.part == "bottleneck":
        return network.encode(model.create_batch(clouds))[0].reshape(len(clouds), -1).cpu().numpy()
    if model.part == "learned":
        return _compute_learned_codes(clouds, network, model)
    statistics = model.reduction(np.stack(list(map(compute_histograms, clouds))))
    if model.part == "statistics":
        return statistics
    tail = normalise_rows(statistics[:, : model.architecture.code])
    if model.trained:
        # The network is trained towards `tail`. A low cosine indicates an out-of-distribution
        # shape, for which `tail` is used instead.
        learned = _compute_learned_codes(clouds, network, model)
        network_weight = np.interp(
            (learned * tail).sum(axis=1, keepdims=True), _AGREEMENT_RANGE, (0, 1)
        )
        tail = normalise_rows(tail + network_weight * (learned - tail))
    return np.hstack([statistics * (1 - _LEARNED_WEIGHT) ** 0.5, tail * _LEARNED_WEIGHT**0.5])


def _compute_learned_codes(
    clouds: list[PointCloud], network: Network, model: FittedModel
) -> np.ndarray:
    uncertain = [k for k, cloud in enumerate(clouds) if cloud.orientation_uncertainty]
    batch = model.create_batch(clouds + [clouds[k].flip_normals() for k in uncertain])
    codes, flipped_codes = np.split(network.encode(batch)[2].cpu().numpy(), [len(clouds)])
    for k, flipped_code in zip(uncertain, flipped_codes, strict=True):
        codes[k] = normalise_rows(clouds[k].blend_orientations(codes[k], flipped_code))
    return codes


def reconstruct_meshes(
    meshes: list[tuple[Mesh, CoordinateSystem]], model: FittedModel
) -> list[Mesh]:
    """Return one quad for each decoded leaf cell, in each mesh's own coordinates."""
    network = model.build_network()
    return [
        _reconstruct_cloud(sample_point_cloud(*pair, model.architecture.depth), network, model)
        for pair in meshes
    ]


def _reconstruct_cloud(cloud: PointCloud, network: Network, model: FittedModel) -> Mesh:
    depth = model.architecture.depth
    *_, (_, level, decoded) = network.decode(network.encode(model.create_batch([cloud]))[0], None)
    positions = compute_cell_centres(level, depth).cpu().numpy() @ cloud.axes.T
    normals = normalise_rows(decoded.cpu().numpy() @ cloud.axes.T)
    tangents = normalise_rows(np.cross(normals, np.eye(3)[np.abs(normals).argmin(axis=1)]))
    sides = np.stack([tangents, np.cross(normals, tangents)], axis=1)
    # The quads overlap, to leave no gaps.
    corners = positions[:, None] + _QUAD_CORNERS @ sides * (1.3 / 2**depth)
    faces = 4 * np.arange(len(positions))[:, None, None] + [[0, 1, 2], [0, 2, 3]]
    return {
        "vertices": cloud.centre + cloud.size * corners.reshape(-1, 3),
        "normals": normals.astype(np.float32).repeat(4, axis=0),
        "faces": faces.reshape(-1, 3).astype(np.int32),
    }


def score_meshes(
    meshes: list[tuple[Mesh, CoordinateSystem]], model: FittedModel
) -> list[np.ndarray]:
    """Return each mesh's accuracy, all-occupied baseline and IoU, shaped (depths, 3)."""
    network = model.build_network()
    return [
        _score_batch(
            network, model.create_batch([sample_point_cloud(*pair, model.architecture.depth)])
        )
        for pair in meshes
    ]


def _score_batch(network: Network, batch: Batch) -> np.ndarray:
    mean, rows = network.encode(batch)[0], []
    teacher_forced, free_running = network.decode(mean, batch.levels), network.decode(mean, None)
    for depth, ((logits, level, _), (_, decoded, _)) in enumerate(
        zip(teacher_forced, free_running, strict=True), FULL_DEPTH + 1
    ):
        predicted, expected = logits > 0, get_occupancy(level)
        filled = expected.any(dim=1)
        if depth == FULL_DEPTH + 1:  # a cell of the grid is occupied if any of its octants is
            grid = predicted.any(dim=1)
            rows.append(
                _compute_metrics(
                    grid, filled, int((grid & filled).sum()), int((grid | filled).sum())
                )
            )
        cell_count = len(level.cells) + len(decoded.cells)
        union = len(torch.cat([level.cells, decoded.cells]).unique(dim=0))
        rows.append(
            _compute_metrics(predicted[filled], expected[filled], cell_count - union, union)
        )
    return np.array(rows)


def _compute_metrics(
    predicted: torch.Tensor, expected: torch.Tensor, intersection: int, union: int
) -> list[float]:
    return [
        float((predicted == expected).float().mean()),
        float(expected.float().mean()),
        intersection / union,
    ]
