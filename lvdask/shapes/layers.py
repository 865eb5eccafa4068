"""Convolutions on the nodes of an octree: a gather and a matrix product, forwards and backwards.

Autograd's own backward of a gather is a scatter, which is slow and nondeterministic on a GPU.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lvdask.shapes.octree import Level

# Gathered rows are 27 times the size of the features; blocks of this many values fit the cache.
_BLOCK_SIZES = {"cpu": 2**17, "cuda": 2**27}


def convolve(features: Tensor, weight: Tensor, level: Level[Tensor]) -> Tensor:
    """Apply a kernel of size 3, with `weight` (27 × in, out); absent nodes count as zeros."""
    return _Convolve.apply(features, weight, level.neighbours)


def downsample(features: Tensor, weight: Tensor, level: Level[Tensor]) -> Tensor:
    """Convolve from `level` to its parents, with size and stride 2 and `weight` (8 × in, out)."""
    gathered = _Rearrange.apply(features, level.children.view(-1), level.slots)
    return gathered.view(-1, len(weight)) @ weight


def upsample(features: Tensor, weight: Tensor, level: Level[Tensor]) -> Tensor:
    """Apply a transposed convolution from the parents to `level`, with `weight` (in, 8 × out)."""
    octants = (features @ weight).view(-1, weight.shape[1] // 8)
    return _Rearrange.apply(octants, level.slots, level.children.view(-1))


def _append_zero_row(features: Tensor) -> Tensor:
    return pad(features, (0, 0, 0, 1))


def _gather_patches(features: Tensor, neighbours: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of nodes, and their neighbours' features of shape (nodes, 27 × channels)."""
    padded, width = _append_zero_row(features), 27 * features.shape[1]
    step = max(_BLOCK_SIZES[features.device.type] // width, 256)
    for start in range(0, len(features), step):
        rows = slice(start, start + step)
        yield rows, padded.index_select(0, neighbours[rows].view(-1)).view(-1, width)


class _Rearrange(torch.autograd.Function):
    """A gather that takes each row at most once, so its gradient is the inverse gather."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, table: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return _gather_rows(features, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather_rows(gradient.contiguous(), ctx.inverse), None, None


def _gather_rows(features: Tensor, table: Tensor) -> Tensor:
    return (_append_zero_row(features) if len(table) > len(features) else features).index_select(
        0, table
    )


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, neighbours: Tensor) -> Tensor:
        ctx.save_for_backward(features, weight, neighbours)
        result = features.new_empty(len(features), weight.shape[1])
        for rows, patches in _gather_patches(features, neighbours):
            torch.mm(patches, weight, out=result[rows])
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        # A node is its neighbour's neighbour at the opposite offset, so one gather of the gradient
        # serves for both the features and the weights.
        features, weight, neighbours = ctx.saved_tensors
        width = features.shape[1]
        mirrored = weight.view(27, width, -1).flip(0).transpose(1, 2).reshape(-1, width)
        feature_gradient = torch.empty_like(features) if ctx.needs_input_grad[0] else None
        weight_gradient = weight.new_zeros(width, len(mirrored))
        for rows, patches in _gather_patches(gradient, neighbours):
            weight_gradient.addmm_(features[rows].T, patches)
            if feature_gradient is not None:
                torch.mm(patches, mirrored, out=feature_gradient[rows])
        weight_gradient = (
            weight_gradient.view(width, 27, -1).transpose(0, 1).flip(0).reshape(weight.shape)
        )
        return feature_gradient, weight_gradient, None
