"""The passes over the data in `fit`: sampling particles, and gathering their patches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import dask.array as da
import numpy as np
from scipy.optimize import brentq

from lvdask.core.devices import get_array_module, to_numpy
from lvdask.core.errors import InputError
from lvdask.core.sampling import draw_uniform_by_row, sample_rows
from lvdask.datamodel.box import Box
from lvdask.neighbors.chunked_particles import ChunkedParticles, ParticleChunk
from lvdask.neighbors.occupancy import OccupancyGrid
from lvdask.neighbors.tile_graph import Tiling
from lvdask.neighbors.tile_layout import create_balanced_layout
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.shuffle import RecordBatch, concatenate_batches, take_rows
from lvdask.particles.patches import describe_patches
from lvdask.particles.scaling import Scaling

_BIN_COUNT = 32


class ParticleSample(NamedTuple):
    """A uniform sample of the complete particles of one step, and the range of each column."""

    position: np.ndarray
    values: np.ndarray
    n: int
    """How many complete particles there are."""
    low: np.ndarray
    high: np.ndarray


def sample_particles(
    particles: ChunkedParticles, names: Sequence[str], size: int, seed: int
) -> ParticleSample:
    """Sample about `size` particles in one pass; `names` are those of the columns."""
    graph = GraphBuilder()
    parts = graph.compute(
        "sampling", particles.map(graph, _sample_block, len(particles), size, seed)
    )
    position, values, counts, lows, highs = zip(*parts, strict=True)
    statistics = ParticleSample(
        np.concatenate(position),
        np.concatenate(values),
        sum(counts),
        np.min(lows, 0),
        np.max(highs, 0),
    )
    if empty := [name for name, low in zip(names, statistics.low, strict=True) if low == np.inf]:
        raise InputError(f"the attribute {empty[0]!r} is missing (NaN) for every particle")
    if len(statistics.position) == 0:
        raise InputError(
            f"only {statistics.n} of the {len(particles):,} particles have a position and every "
            "attribute, with no NaN: drop the others, or choose other attributes"
        )
    return statistics


def _sample_block(block: ParticleChunk, n: int, size: int, seed: int) -> ParticleSample:
    xp = get_array_module(block.axes[0])
    complete = xp.ones(len(block), bool)
    low, high = [], []
    for column in [*block.axes, *block.columns]:
        finite = xp.isfinite(column)
        complete &= finite
        present = column if finite.all() else column[finite]
        low.append(float(present.min()) if len(present) else np.inf)
        high.append(float(present.max()) if len(present) else -np.inf)
    ndim = len(block.axes)
    for axis in range(ndim):
        block.box.check_fits(axis, low[axis], high[axis])
    index = sample_rows(n, size, seed, block.start, block.start + len(block)) - block.start
    sample = block.subset(index[to_numpy(complete[xp.asarray(index)])])
    values = np.empty((len(sample), len(sample.columns)))
    for k, column in enumerate(sample.columns):
        values[:, k] = to_numpy(column)
    position = to_numpy(sample.positions()[0])
    return ParticleSample(
        position, values, int(complete.sum()), np.array(low[ndim:]), np.array(high[ndim:])
    )


@dataclass(frozen=True)
class RarityWeights:
    """Inverse-histogram weights: rare values are features, and common ones background.

    Each scalar, and the length of each vector, has its own histogram, since a joint one over many
    attributes would be empty nearly everywhere.
    """

    groups: np.ndarray
    edges: list[np.ndarray]
    inverse: list[np.ndarray]

    @classmethod
    def fit(cls, scaled: np.ndarray, groups: np.ndarray) -> Self:
        """Build the histograms from a uniform sample."""
        edges, inverse = [], []
        for magnitude in _compute_magnitudes(scaled, groups):
            edges.append(np.linspace(magnitude.min(), magnitude.max(), _BIN_COUNT + 1)[1:-1])
            counts = np.bincount(edges[-1].searchsorted(magnitude), minlength=_BIN_COUNT)
            inverse.append(1 / counts.clip(min=1) / np.count_nonzero(counts))
        return cls(groups, edges, inverse)

    def __call__(self, scaled: np.ndarray) -> np.ndarray:
        """Return the weight of each row."""
        weights = np.full(len(scaled), 0.0 if self.edges else 1.0)
        for k, magnitude in enumerate(_compute_magnitudes(scaled, self.groups)):
            weights += self.inverse[k][self.edges[k].searchsorted(magnitude)]
        return weights


def _compute_magnitudes(scaled: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    parts = (scaled[:, groups == group] for group in np.unique(groups))
    return [part[:, 0] if part.shape[1] == 1 else np.linalg.norm(part, axis=1) for part in parts]


def choose_centres(
    particles: ChunkedParticles,
    statistics: ParticleSample,
    scaling: Scaling,
    rarity: RarityWeights,
    size: int,
    seed: int,
) -> RecordBatch:
    """Draw about `size` particles in one pass, with probabilities proportional to `rarity`."""
    weights = rarity(scaling.transform(statistics.values))
    fraction = size / statistics.n
    # Probabilities are clipped at 1, so the gain that gives `size` has no closed form.
    gain = np.inf
    if fraction < 1:
        gain = brentq(lambda g: np.minimum(g * weights, 1).mean() - fraction, 0, 2 / weights.min())
    graph = GraphBuilder()
    shared = graph.share(scaling), graph.share(rarity), gain, seed
    return concatenate_batches(
        graph.compute("choosing patches", particles.map(graph, _choose_block_centres, *shared))
    )


def _choose_block_centres(
    block: ParticleChunk, scaling: Scaling, rarity: RarityWeights, gain: float, seed: int
) -> RecordBatch:
    scaled = to_numpy(scaling(block)[0]["values"])
    draws = draw_uniform_by_row(np.arange(block.start, block.start + len(block)), seed)
    index = np.flatnonzero((draws < gain * rarity(scaled)) & ~np.isnan(scaled).any(axis=1))
    position = to_numpy(block.subset(index).positions()[0])
    chosen = {"position": position, "values": scaled[index]}
    return take_rows(chosen, np.flatnonzero(np.isfinite(position).all(axis=1)))


def gather_patches(
    label: str,
    particles: ChunkedParticles,
    scaling: Scaling,
    position: np.ndarray,
    radius: float,
    describe: Callable[..., RecordBatch],
) -> RecordBatch:
    """Return `describe` of the patches at box-relative positions, in their order, in one pass."""
    graph = GraphBuilder()
    # Only the particles near a centre are shuffled; the layout depends on no chunk.
    count = len(particles.chunks)
    tiling = Tiling(graph, graph.share(create_balanced_layout(position, count)), count)
    occupancy = graph.add(
        OccupancyGrid.from_cubes, position, np.full(len(position), radius), particles.box.periods
    )
    xp = get_array_module(particles.axes[0])
    axes = [da.from_array(xp.asarray(axis), -1, name=False) for axis in position.T]
    points = tiling.gather(replace(particles, box=Box.from_attrs({}, 3), axes=axes, columns=[]))
    parts = [
        graph.add(describe_patches, tile, centres, radius, describe)
        for tile, centres in zip(
            tiling.gather(particles, radius, scaling, occupancy), points, strict=True
        )
    ]
    patches = concatenate_batches([batch for part in graph.compute(label, parts) for batch in part])
    return take_rows(patches, patches.pop("row").argsort())
