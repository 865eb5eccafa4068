"""The variational autoencoder on octrees."""

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lvdask.core.devices import Array, to_cupy
from lvdask.shapes import layers, octree
from lvdask.shapes.octree import FULL_DEPTH, Level

BOTTLENECK_CELL_COUNT = 8**FULL_DEPTH
"""The bottleneck is a grid of this many cells."""


class Architecture(NamedTuple):
    """The sizes of a network."""

    depth: int
    width: int
    bottleneck: int
    code: int


class Batch(NamedTuple):
    """The octrees of some shapes, as tensors; each list has an entry for each depth."""

    levels: list[Level[Tensor]]
    normals: list[Tensor]
    counts: list[Tensor]


def build_batch(
    clouds: Sequence[np.ndarray], rotations: np.ndarray, depth: int, gpu: bool
) -> Batch:
    """Build the octrees of `clouds` after applying `rotations`, on a GPU or on the host."""
    convert = to_cupy if gpu else np.asarray
    levels, array_sums = octree.build_octrees(
        [convert(c) for c in clouds], convert(rotations.astype(np.float32, "C")), depth
    )
    sums = [torch.as_tensor(level_sums) for level_sums in array_sums]
    normals = [level_sums[:, :3] / level_sums[:, 3:].clamp(min=1) for level_sums in sums]
    return Batch(list(map(_to_tensors, levels)), normals, [level_sums[:, 3] for level_sums in sums])


def _to_tensors(level: Level[Array]) -> Level[Tensor]:
    return Level(*map(torch.as_tensor, level))


class _Layer(nn.Module):
    """A linear map of nodes, or an octree convolution, and a bias."""

    def __init__(
        self,
        rng: np.random.Generator,
        in_channels: int,
        out_channels: int,
        kind: Callable[..., Tensor] | None = None,
        gain: float = 1,
    ) -> None:
        super().__init__()
        tap_counts: dict[object, tuple[int, int]] = {
            layers.convolve: (27, 13),
            layers.downsample: (8, 4),
        }
        taps, filled = tap_counts.get(kind, (1, 1))
        shape = taps * in_channels, out_channels * (8 if kind is layers.upsample else 1)
        # A surface fills about half of the taps.
        weight = rng.standard_normal(shape, np.float32) * (gain * (filled * in_channels) ** -0.5)
        self.kind, self.weight = kind, nn.Parameter(torch.from_numpy(weight))
        self.bias = nn.Parameter(torch.zeros(out_channels, dtype=torch.float32))

    def forward(self, features: Tensor, level: Level[Tensor] | None = None) -> Tensor:
        if self.kind is None:
            return torch.addmm(self.bias, features, self.weight)
        return self.kind(features, self.weight, level) + self.bias


class _Residual(nn.Module):
    """A convolution of size 3 between two of size 1, added to its input."""

    def __init__(self, rng: np.random.Generator, width: int) -> None:
        super().__init__()
        inner = max(width // 2, 1)
        self.project_in = _Layer(rng, width, inner)
        self.middle = _Layer(rng, inner, inner, layers.convolve, 1.4)
        self.project_out = _Layer(rng, inner, width, gain=0.5)

    def forward(self, features: Tensor, level: Level[Tensor]) -> Tensor:
        return features + self.project_out(self.middle(self.project_in(features), level).relu_())


class Network(nn.Module):
    """An encoder to a grid of 4 × 4 × 4 cells, a decoder from it, and a pooled code.

    Saved weights are flattened in the order of `parameters`: do not reorder the submodules.
    """

    def __init__(self, architecture: Architecture, seed: int) -> None:
        super().__init__()
        self.architecture, rng = architecture, np.random.default_rng(seed)
        channels = architecture.bottleneck // BOTTLENECK_CELL_COUNT
        # From the finest level to the coarsest. Fine levels have the most nodes, so are narrow.
        multipliers = [1, 2, 4, *[8] * architecture.depth][: architecture.depth - FULL_DEPTH + 1]
        widths = [max(architecture.width * multiplier // 4, 1) for multiplier in multipliers]
        self.stem = _Layer(rng, 4, widths[0], layers.convolve, 2)
        self.downs, self.geometry_layers, self.encoders = (nn.ModuleList() for _ in range(3))
        for fine, coarse in itertools.pairwise(widths):
            self.downs.append(_Layer(rng, fine, coarse, layers.downsample, 1.4))
            self.geometry_layers.append(_Layer(rng, 4, coarse))
            self.encoders.append(_Residual(rng, coarse))
        self.posterior = _Layer(rng, widths[-1], 2 * channels, gain=0.5)
        self.hidden = _Layer(rng, sum(widths[1:]), 8 * architecture.width, gain=1.4)
        self.code = _Layer(rng, 8 * architecture.width, architecture.code)

        widths[1] *= 2  # this level decides most of the cells
        widths.reverse()
        self.entry, self.start = _Layer(rng, channels, widths[0]), _Residual(rng, widths[0])
        self.splits, self.ups, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        self.normals = nn.ModuleList()
        for k, (coarse, fine) in enumerate(itertools.pairwise(widths)):
            self.splits.append(_Layer(rng, coarse, 8, gain=0.5))
            self.ups.append(_Layer(rng, coarse, fine, layers.upsample, 1.4))
            blocks = 1 if k == len(widths) - 2 else 2
            self.decoders.append(nn.ModuleList(_Residual(rng, fine) for _ in range(blocks)))
            self.normals.append(_Layer(rng, fine, 3, gain=0.2))

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean and the log deviation of the bottleneck's cells, and each code."""
        depth, n = self.architecture.depth, len(batch.counts[0])
        features = functional.pad(batch.normals[depth], (0, 1), value=1.0)
        features, pooled = self.stem(features, batch.levels[depth]).relu_(), []
        for down, geometry_layer, block in zip(
            self.downs, self.geometry_layers, self.encoders, strict=True
        ):
            features = down(features, batch.levels[depth])
            level, depth = batch.levels[depth - 1], depth - 1
            geometry = _compute_node_geometry(level, batch.normals[depth], depth)
            features = (features + geometry_layer(geometry)).relu_()
            features = block(features, level)
            # Pool over the surface with a matrix product: scatter-add is nondeterministic on a GPU.
            membership = level.cells[:, 0] == torch.arange(n, device=features.device)[:, None]
            pooled.append(
                (membership * batch.counts[depth]) @ features.relu() / batch.counts[0][:, None]
            )
        mean, deviation = self.posterior(features).chunk(2, dim=1)
        summary = torch.cat([functional.layer_norm(part, part.shape[1:]) for part in pooled], dim=1)
        code = self.code(self.hidden(summary).relu_())
        return mean, functional.logsigmoid(deviation - 2), functional.normalize(code)

    def decode(
        self, latent: Tensor, target_levels: list[Level[Tensor]] | None
    ) -> Iterator[tuple[Tensor, Level[Tensor], Tensor]]:
        """Yield for each depth the logits of the parents' octants, the level, and its normals.

        The decoder follows `target_levels`, as in training, or for one shape its own predictions.
        """
        xp: Any = importlib.import_module("cupy") if latent.is_cuda else np
        level = _to_tensors(octree.create_full_levels(len(latent) // BOTTLENECK_CELL_COUNT, xp)[-1])
        features = self.start(self.entry(latent), level)
        stages = zip(self.splits, self.ups, self.decoders, self.normals, strict=True)
        for depth, (split, up, blocks, normal) in enumerate(stages, FULL_DEPTH + 1):
            logits = split(features)
            if target_levels is None:
                occupied = xp.asarray(_select_octants(logits, depth))
                level = _to_tensors(
                    octree.subdivide_level(Level(*map(xp.asarray, level)), occupied)
                )
            else:
                level = target_levels[depth]
            features = up(features, level).relu_()
            for block in blocks.children():
                features = block(features, level)
            yield logits, level, normal(features)


def _select_octants(logits: Tensor, depth: int) -> Tensor:
    """Return the mask of predicted octants: at least one, and at most ``4 * 4**depth``."""
    ranked = logits.view(-1).topk(min(logits.numel(), 4 * 4**depth))
    selected = torch.zeros(logits.numel(), dtype=torch.bool, device=logits.device)
    selected[ranked.indices[: max(int((ranked.values > 0).sum()), 1)]] = True
    return selected.view(-1, 8)


def _compute_node_geometry(level: Level[Tensor], normals: Tensor, depth: int) -> Tensor:
    """Return rotation-invariant node features: radius, normal offset, tilt and flatness."""
    positions = compute_cell_centres(level, depth)
    radius, height = positions.norm(dim=1), (positions * normals).sum(dim=1)
    return 2 * torch.stack([radius - 0.5, height, height / radius, normals.norm(dim=1) - 0.5], 1)


def compute_cell_centres(level: Level[Tensor], depth: int) -> Tensor:
    """Return the centres of the nodes, in the cube from -1 to 1."""
    return (level.cells[:, 1:].float() + 0.5) / 2 ** (depth - 1) - 1


def get_occupancy(level: Level[Tensor]) -> Tensor:
    """Return which octants of its parents hold a node of `level`."""
    return level.children < len(level.slots)
