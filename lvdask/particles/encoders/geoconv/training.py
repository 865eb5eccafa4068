"""Training the patch autoencoder on a table of example patches."""

from typing import Any, NamedTuple

import numpy as np
import torch

from lvdask.learning.training import limit_torch_threads, minimize_loss
from lvdask.parallel.shuffle import RecordBatch
from lvdask.particles.encoders.geoconv.network import (
    BASIS_SIZE,
    Decoder,
    Encoder,
    compute_offset_basis,
)
from lvdask.particles.encoders.geoconv.sums import COLUMNS_PER_ATTRIBUTE, GEOMETRY_COLUMN_COUNT

_HIDDEN_SIZE = 64
_CHANNEL_COUNT = 32
_BATCH_SIZE = 192
_TRIAL_COUNT = 6
_TRIAL_STEPS = 400


class TrainedNetwork(NamedTuple):
    """A trained network, and its held-out loss at each check."""

    encoder: Encoder
    decoder: Decoder
    losses: list[float]


class _Examples:
    """Example patches as the network's inputs and targets."""

    def __init__(self, patches: RecordBatch, relative: np.ndarray, seed: int) -> None:
        sums = patches["sums"].astype(np.float64)
        means = GEOMETRY_COLUMN_COUNT + COLUMNS_PER_ATTRIBUTE * np.arange(len(relative))
        # Sums that hardly vary, such as those along z in 2-D, must not be amplified into noise.
        self.gain = 1 / np.hypot(sums.std(axis=0), 0.01)
        self.gain[means[relative]] = 0
        self.shift = sums.mean(axis=0)
        # Beside the attributes at each neighbour, the decoder reconstructs a summary:
        # the density, the shape of the patch, and the mean and spread of each attribute.
        summary_columns = np.r_[
            : 7 if len(relative) else GEOMETRY_COLUMN_COUNT, means[~relative], means + 1
        ]
        is_neighbour = np.arange(patches["values"].shape[1]) < patches["size"][:, None]
        # The weight of each summary column in distances. The decoded values contain the means.
        self.emphasis = np.where(
            summary_columns < GEOMETRY_COLUMN_COUNT, 1.0, np.isin(summary_columns, means + 1)
        )
        if len(relative):
            self.emphasis[summary_columns < GEOMETRY_COLUMN_COUNT] = _estimate_non_random_variance(
                sums[:, 0]
            )
        self.inputs, self.summary, self.basis, self.values, self.weights = (
            torch.from_numpy(np.ascontiguousarray(array, np.float32))
            for array in (
                (sums - self.shift) * self.gain,
                (sums - self.shift)[:, summary_columns],
                compute_offset_basis(patches["offsets"]),
                patches["values"] - (sums[:, means] * relative)[:, None],
                is_neighbour / is_neighbour.sum(axis=1, keepdims=True),
            )
        )
        order = np.random.default_rng(seed).permutation(len(sums))
        validation_size = max(len(order) // 10, 1)
        self.validation, self.training = (
            order[:validation_size],
            order[validation_size:] if len(order) > 1 else order,
        )


def _estimate_non_random_variance(log_weight: np.ndarray) -> float:
    """Return the share of the variance in density that random placement would not explain.

    Where particles only sample a field, Poisson noise in density would hide its weak features.
    Only the dense side is measured, since open boundaries lower the density in any data.
    """
    variance = 2 * np.square((log_weight - np.median(log_weight)).clip(min=0)).mean()
    weight = np.exp(log_weight)
    poisson_variance = (2 / 7 * (weight - 1) / weight**2).mean()  # 2/7 is <w²> / <w> over a ball
    return max(1 - poisson_variance / variance, 0.2) if variance else 1.0


def train_autoencoder(
    patches: RecordBatch, relative: np.ndarray, latent_dim: int | None, max_steps: int, seed: int
) -> TrainedNetwork:
    """Train on `patches`; with no `latent_dim`, find one by random search first."""
    data = _Examples(patches, relative, seed)
    with limit_torch_threads(1):  # reproducible only on one thread
        if latent_dim is None:
            latent_dim = _search_latent_dim(data, min(_TRIAL_STEPS, max_steps), seed)
        return _calibrate_latent_metric(
            _train_network(data, latent_dim, max_steps, seed, "training"), data
        )


def _search_latent_dim(data: _Examples, steps: int, seed: int) -> int:
    """Return the smallest of some random sizes that reconstructs nearly as well as the best."""
    quantiles = (
        np.arange(_TRIAL_COUNT) + np.random.default_rng(seed).random(_TRIAL_COUNT)
    ) / _TRIAL_COUNT
    sizes = np.unique(np.rint(2 * (data.inputs.shape[1] / 2) ** quantiles).astype(int)).tolist()
    losses = [
        min(_train_network(data, n, steps, seed, f"trying {n} dimensions").losses) for n in sizes
    ]
    return next(n for n, loss in zip(sizes, losses, strict=True) if loss <= 1.05 * min(losses))


def _train_network(
    data: _Examples, latent_dim: int, max_steps: int, seed: int, label: str
) -> TrainedNetwork:
    rng = np.random.default_rng(seed)

    def create_weight(inputs: int, outputs: int) -> Any:
        values = rng.normal(0, 0.5 / np.sqrt(inputs), (inputs, outputs))
        return torch.tensor(values, dtype=torch.float32, requires_grad=True)

    def create_bias(outputs: int) -> Any:
        return torch.zeros(outputs, dtype=torch.float32, requires_grad=True)

    input_count, value_count = data.inputs.shape[1], data.values.shape[2]
    encoder = Encoder(
        create_weight(input_count, _HIDDEN_SIZE),
        create_bias(_HIDDEN_SIZE),
        create_weight(_HIDDEN_SIZE, latent_dim),
        create_weight(input_count, latent_dim),
        create_bias(latent_dim),
    )
    decoder = Decoder(
        create_weight(latent_dim, BASIS_SIZE * _CHANNEL_COUNT),
        create_bias(BASIS_SIZE * _CHANNEL_COUNT),
        create_weight(_CHANNEL_COUNT, value_count),
        create_bias(value_count),
    )
    summary_weight = create_weight(latent_dim, data.summary.shape[1])

    def compute_loss(rows: np.ndarray) -> Any:
        index = torch.from_numpy(rows)
        latent = encoder(data.inputs[index])
        error = (latent @ summary_weight - data.summary[index]).square().sum()
        if value_count:
            residuals = decoder(latent, data.basis[index]) - data.values[index]
            error = error + (residuals.square() * data.weights[index][..., None]).sum()
        return error / len(rows)

    losses = minimize_loss(
        [*encoder, *decoder, summary_weight],
        lambda step: compute_loss(rng.choice(data.training, _BATCH_SIZE)),
        validate=lambda: compute_loss(data.validation),
        learning_rate=5e-3,
        max_steps=max_steps,
        check_every=200,
        label=label,
    )
    return TrainedNetwork(
        Encoder(*(tensor.detach().numpy() for tensor in encoder)),
        Decoder(*(tensor.detach().numpy() for tensor in decoder)),
        losses,
    )


def _calibrate_latent_metric(learned: TrainedNetwork, data: _Examples) -> TrainedNetwork:
    """Change the latent axes so that distances there are those between the decoded patches.

    Training fixes the latent space only up to a linear map, and k-means is sensitive to that map.
    The new axes are ordered by variance. The scaling of the inputs is folded in too.
    """
    encoder, decoder = learned.encoder, learned.decoder
    latent = encoder(data.inputs.numpy())
    probes = data.basis.numpy().reshape(-1, BASIS_SIZE)
    probes = probes[np.linspace(0, len(probes) - 1, 64).astype(int)]
    fields = decoder(latent, probes).reshape(len(latent), -1) / np.sqrt(len(probes))
    decoded = np.hstack([data.summary.numpy() * data.emphasis, fields], dtype=np.float64)

    center = latent.mean(axis=0, dtype=np.float64)
    variances, axes = np.linalg.eigh((latent - center).T @ (latent - center) / len(latent))
    whiten = axes / np.sqrt(variances.clip(min=0) + 1e-6 * variances.max() + 1e-12)
    slopes = ((latent - center) @ whiten).T @ (decoded - decoded.mean(axis=0)) / len(latent)
    effects, axes = np.linalg.eigh(slopes @ slopes.T)
    # The floor keeps the map invertible, so that the decoder loses nothing.
    forward = (whiten @ (axes * np.sqrt(effects.clip(min=0) + 1e-5)))[:, ::-1]
    # The sign of an eigenvector is arbitrary: point each axis towards its long tail.
    forward = forward * np.where((((latent - center) @ forward) ** 3).sum(axis=0) < 0, -1, 1)

    hidden_weight = data.gain[:, None] * encoder.hidden_weight
    direct_weight = data.gain[:, None] * encoder.direct_weight
    encoder = Encoder(
        hidden_weight,
        encoder.hidden_bias - data.shift @ hidden_weight,
        encoder.latent_weight @ forward,
        direct_weight @ forward,
        (encoder.latent_bias - data.shift @ direct_weight - center) @ forward,
    )
    decoder = decoder._replace(
        spread_weight=np.linalg.solve(forward, decoder.spread_weight),
        spread_bias=decoder.spread_bias + center @ decoder.spread_weight,
    )
    return TrainedNetwork(
        Encoder(*(array.astype(np.float32) for array in encoder)),
        Decoder(*(array.astype(np.float32) for array in decoder)),
        learned.losses,
    )
