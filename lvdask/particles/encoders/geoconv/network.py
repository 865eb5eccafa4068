"""The layers of the GeoConv autoencoder, for NumPy, CuPy and torch arrays."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

type Matrix = Any
"""A NumPy or CuPy array, or a torch tensor during training."""

BASIS_SIZE = 10
"""The number of functions of an offset that the decoder combines."""


class Encoder(NamedTuple):
    """From the sums of a patch to its latent vector.

    All of GeoConv before its first ReLU is linear in the sums, and so is one matrix here. A second
    one goes straight to the output, which lets density and mean values pass undistorted.
    """

    hidden_weight: Matrix
    hidden_bias: Matrix
    latent_weight: Matrix
    direct_weight: Matrix
    latent_bias: Matrix

    @property
    def size(self) -> int:
        """The length of a latent vector."""
        return len(self.latent_bias)

    def to(self, xp: Any) -> "Encoder":
        """Return the encoder on the device of the array module `xp`."""
        return Encoder(*map(xp.asarray, self))

    def __call__(self, sums: Matrix, matmul: Callable[..., Matrix] = operator.matmul) -> Matrix:
        """Encode rows of sums."""
        hidden = matmul(sums, self.hidden_weight)
        hidden += self.hidden_bias
        hidden = hidden.relu() if hasattr(hidden, "relu") else hidden.clip(min=0, out=hidden)
        latent = matmul(hidden, self.latent_weight)
        latent += matmul(sums, self.direct_weight)
        latent += self.latent_bias
        return latent


class Decoder(NamedTuple):
    """GeoDeConv: from a latent vector and offsets to the scaled attributes there."""

    spread_weight: Matrix
    spread_bias: Matrix
    value_weight: Matrix
    value_bias: Matrix

    def __call__(self, latent: Matrix, basis: Matrix) -> Matrix:
        """Decode (patches, latent) at the `compute_offset_basis` of (patches, offsets)."""
        channels = len(self.value_weight)
        coefficients = (latent @ self.spread_weight + self.spread_bias).reshape(
            -1, BASIS_SIZE, channels
        )
        return (basis @ coefficients).clip(min=0) @ self.value_weight + self.value_bias


def compute_offset_basis(offsets: np.ndarray) -> np.ndarray:
    """Return the weight of each of the decoder's matrices at `offsets`, given in radii.

    The six squared cosines fade towards the centre, which has no direction and a matrix of its
    own. The offsets themselves let the decoder represent a linear gradient.
    """
    distance = np.linalg.norm(offsets, axis=-1, keepdims=True)
    sides = np.concatenate([offsets.clip(min=0), offsets.clip(max=0)], axis=-1)
    parts = [sides**2 / distance.clip(min=1e-12), offsets, 1 - distance]
    return np.concatenate(parts, axis=-1, dtype=np.float32)
