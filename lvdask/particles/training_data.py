"""From particles to the examples that the patch autoencoder is trained on."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lvdask.core.errors import InputError
from lvdask.neighbors.chunked_particles import ChunkedParticles
from lvdask.parallel.scheduling import map_steps
from lvdask.parallel.shuffle import RecordBatch, concatenate_batches, take_rows
from lvdask.particles.patches import compute_shell_sums, sample_training_patches
from lvdask.particles.radius import (
    check_radius,
    cross_validate,
    find_nearest_neighbours,
    find_radius_bounds,
)
from lvdask.particles.sampling import (
    ParticleSample,
    RarityWeights,
    choose_centres,
    gather_patches,
    sample_particles,
)
from lvdask.particles.scaling import Scaling, find_vector_groups

_SAMPLE_SIZE = 2**18
_MIN_STEP_SAMPLE_SIZE = 2**13
_VALIDATION_SIZE = 2048
_NEIGHBOURS_PER_PATCH = 32


class TrainingData(NamedTuple):
    """The attribute scaling, the radius and the example patches that training needs."""

    scaling: Scaling
    radius: float
    patches: RecordBatch


def prepare_training_data(
    steps: Sequence[ChunkedParticles],
    variables: Sequence[str],
    relative: np.ndarray,
    radius: float | None,
    n_patches: int,
    seed: int,
) -> TrainingData:
    """Scale the attributes, choose the radius and sample patches, evenly over the steps."""
    # Each step and each purpose draws from its own stream.
    seeds = np.random.SeedSequence(seed).generate_state(3 * len(steps)).reshape(3, -1).tolist()
    size = max(_SAMPLE_SIZE // len(steps), _MIN_STEP_SAMPLE_SIZE)
    samples = map_steps(
        "sampling", lambda k: sample_particles(steps[k], variables, size, seeds[0][k]), len(steps)
    )
    if radius is not None:
        for particles, sample in zip(steps, samples, strict=True):
            particles.box.check_cutoff("radius", radius)
            check_radius(radius, sample.position, sample.n, particles.box)

    groups = find_vector_groups(variables)
    values = np.concatenate([sample.values for sample in samples])
    ranges = np.max([s.high for s in samples], axis=0) - np.min([s.low for s in samples], axis=0)
    scaling = Scaling.fit(values, ranges, groups, linear=relative)
    if relative.any():
        scaling = _scale_to_local_differences(scaling, samples, groups, relative)
    rarity = RarityWeights.fit(scaling.transform(values), groups)
    size = max(n_patches // len(steps), 32)
    centres = map_steps(
        "choosing patches",
        lambda k: choose_centres(steps[k], samples[k], scaling, rarity, size, seeds[1][k]),
        len(steps),
    )
    if radius is None:
        radius = _choose_radius(steps, samples, centres, scaling, varies=ranges.any())

    def gather_step(k: int) -> RecordBatch:
        describe = functools.partial(
            sample_training_patches, sample_size=_NEIGHBOURS_PER_PATCH, seed=seeds[2][k]
        )
        position = centres[k]["position"]
        return gather_patches("gathering patches", steps[k], scaling, position, radius, describe)

    patches = concatenate_batches(map_steps("gathering patches", gather_step, len(steps)))
    sizes = patches["size"]
    if len(sizes) > 100 and (sizes > 1).mean() < 0.001:
        raise InputError(
            f"radius {radius:g} leaves nearly every particle alone in its patch; it is in the "
            "units of the positions: use a larger one, or 'auto'"
        )
    return TrainingData(scaling, radius, patches)


def _scale_to_local_differences(
    scaling: Scaling, samples: list[ParticleSample], groups: np.ndarray, relative: np.ndarray
) -> Scaling:
    """Give relative attributes a variance of 1 among neighbours, however fast the bulk moves."""
    squares = np.zeros(len(groups))
    for sample in samples:
        if len(sample.position) > 1:
            rows, _, others = find_nearest_neighbours(
                sample.position, min(8, len(sample.position) - 1)
            )
            differences = (sample.values[others] - sample.values[rows, None]) / scaling.scale
            squares += np.square(differences).mean(axis=(0, 1)) / 2 / len(samples)
    local = np.sqrt(np.bincount(groups, squares))[groups]
    # Not below a hundredth, so that scaled values stay below the clipping limit.
    return replace(scaling, scale=scaling.scale * np.where(relative, local.clip(min=0.01), 1))


def _choose_radius(
    steps: Sequence[ChunkedParticles],
    samples: list[ParticleSample],
    centres: list[RecordBatch],
    scaling: Scaling,
    varies: bool,
) -> float:
    ndim = len(steps[0].axes)
    periods = np.concatenate([particles.box.periods for particles in steps])
    brackets = [find_radius_bounds(sample.position, sample.n, ndim) for sample in samples]
    low, high = np.median(brackets, axis=0).clip(max=periods[periods > 0].min(initial=np.inf) / 2)
    if not varies:
        return float(np.sqrt(low * high))
    label = "choosing the radius"

    def measure_shells(k: int) -> tuple[np.ndarray, np.ndarray]:
        count = len(centres[k]["position"])
        subset = take_rows(
            centres[k], np.arange(0, count, max(count * len(steps) // _VALIDATION_SIZE, 1))
        )
        table = gather_patches(
            label, steps[k], scaling, subset["position"], high, compute_shell_sums
        )
        return table["shells"], subset["values"]

    tables, values = zip(*map_steps(label, measure_shells, len(steps)), strict=True)
    return float(
        min(cross_validate(np.concatenate(tables), np.concatenate(values), low, high), high)
    )
