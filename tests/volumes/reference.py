"""Unoptimised reference implementations of lvdask.volumes."""

import collections
import itertools

import numpy as np


def compute_codes(arrays, edges):
    """Return each voxel's code, or -1."""
    codes, valid, place_value = np.zeros(arrays[0].shape, np.int64), True, 1
    for values, e in zip(arrays, edges, strict=True):
        values = values.astype(np.float64)
        valid = valid & (values >= e[0]) & (values <= e[-1])
        codes += place_value * np.searchsorted(e[1:-1], values, "right")
        place_value *= len(e) - 1
    return np.where(valid, codes, -1)


def iterate_contexts(codes, radius, periodic):
    """Yield the index of each voxel that is not missing, and the codes around it."""
    steps = [s for s in itertools.product(*(range(-n, n + 1) for n in radius)) if any(s)]
    for index in zip(*np.nonzero(codes >= 0), strict=True):
        context = []
        for step in steps:
            neighbour = [
                (i + s) % n if is_periodic else i + s
                for i, s, n, is_periodic in zip(index, step, codes.shape, periodic, strict=True)
            ]
            if all(0 <= i < n for i, n in zip(neighbour, codes.shape, strict=True)):
                context.append(int(codes[tuple(neighbour)]))
        yield index, [code for code in context if code >= 0]


def count_pairs(codes, radius, periodic):
    return collections.Counter(
        (int(codes[index]), other)
        for index, context in iterate_contexts(codes, radius, periodic)
        for other in context
    )


def train_skip_gram(codes, adaptive, self_paced, subsample=1e-5, seed=0):
    """Train on single voxels and their own contexts, with autograd, and return the vectors."""
    import torch

    rng, n, k, steps = np.random.default_rng(seed), codes.max() + 1, 3, 150
    voxels = [(codes[i], c) for i, c in iterate_contexts(codes, (1, 1, 1), [True] * 3)]
    centres, contexts = (np.array(column) for column in zip(*voxels, strict=True))
    frequency = np.bincount(centres) / len(centres)
    keep_probability = np.minimum(np.sqrt(subsample / frequency) + subsample / frequency, 1)[
        centres
    ]
    noise = frequency**0.75 / (frequency**0.75).sum()
    z, z_context = (
        torch.tensor(rng.normal(0, 0.01, (n, 100)), requires_grad=True) for _ in range(2)
    )
    optimiser = torch.optim.Adam([z, z_context], 0.02)
    for step in range(steps):
        batch = rng.choice(len(centres), 256, p=keep_probability / keep_probability.sum())
        batch_centres, batch_contexts = centres[batch], contexts[batch]
        allowed = np.ones((len(batch), n), bool)
        if adaptive:
            np.put_along_axis(
                allowed, np.column_stack([batch_centres, batch_contexts]), False, axis=1
            )
        cumulative_weights = (allowed * noise).cumsum(axis=1)
        draws = rng.random((len(batch), 26 * k)) * cumulative_weights[:, -1:]
        negatives = np.array(
            [np.searchsorted(*pair) for pair in zip(cumulative_weights, draws, strict=True)]
        )
        scores = z @ z_context.T
        used = torch.ones(negatives.shape)
        if self_paced:
            threshold = (2 / n) ** max(1 - step / (0.8 * steps), 0)
            used = used * (scores.softmax(dim=1)[batch_centres[:, None], negatives] < threshold)
        log_sigmoid = torch.nn.functional.logsigmoid
        negative_terms = log_sigmoid(-scores[batch_centres[:, None], negatives])
        negative_terms = negative_terms - 0.005 / (k + 1) * z_context.norm(dim=1)[negatives]
        gain = (
            log_sigmoid(scores[batch_centres[:, None], batch_contexts]).sum()
            + (used * negative_terms).sum()
        )
        optimiser.zero_grad()
        (26 * 0.005 * z.norm(dim=1)[batch_centres].sum() - gain).backward()
        optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        optimiser.step()
    return z.detach().numpy()
