"""Encoding only the particles near some boxes."""

from typing import Any

import numpy as np
from scipy.spatial import KDTree

from lvdask.core.devices import to_numpy
from lvdask.neighbors.chunked_particles import ChunkedParticles, ParticleChunk
from lvdask.neighbors.occupancy import OccupancyGrid
from lvdask.neighbors.tile_graph import select_particles
from lvdask.neighbors.tile_layout import create_balanced_layout, find_ghosts
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.scheduling import get_local_thread_count
from lvdask.parallel.shuffle import RecordBatch, concatenate_batches
from lvdask.particles.patches import encode_tile
from lvdask.particles.scaling import Scaling


def _select_particles(
    block: ParticleChunk, occupancy: OccupancyGrid, scaling: Scaling
) -> RecordBatch:
    return {
        name: to_numpy(column)
        for name, column in select_particles(block, scaling, occupancy).items()
    }


def select_particles_near(
    particles: ChunkedParticles,
    scaling: Scaling,
    centres: np.ndarray,
    half_widths: np.ndarray,
    margin: float,
) -> tuple[RecordBatch, list[np.ndarray]]:
    """Return, on the host, the particles within `margin` of some cubes, and those in each cube.

    Centres are relative to the box. Each chunk is read once.
    """
    graph, periods = GraphBuilder(), particles.box.periods
    grid = graph.share(OccupancyGrid.from_cubes(centres, half_widths + margin, periods))
    batch = concatenate_batches(
        graph.compute(
            "selecting", particles.map(graph, _select_particles, grid, graph.share(scaling))
        )
    )
    # A position just below zero can wrap to exactly one period, which SciPy rejects.
    position = particles.box.wrap(batch["position"])
    tree = KDTree(position, 64, compact_nodes=False, balanced_tree=False, boxsize=periods)
    members = [
        np.array(tree.query_ball_point(centre, half_width, np.inf), np.intp)
        for centre, half_width in zip(centres, half_widths, strict=True)
    ]
    return batch, members


def encode_selected(
    batch: RecordBatch, selected: np.ndarray, periods: np.ndarray, radius: float, encoder: Any
) -> np.ndarray:
    """Return latent vectors for the rows of `batch`, of which only the `selected` are filled in."""
    position, rows = batch["position"], np.arange(len(selected))
    one_tile = create_balanced_layout(position, 1)
    source, ghost_positions, _ = find_ghosts(
        position, np.zeros(len(rows), np.int32), one_tile, periods, radius
    )
    images = {"position": ghost_positions, "values": batch["values"][source], "row": ~source}
    tile = concatenate_batches([{**batch, "row": np.where(selected, rows, ~rows)}, images])
    encoded = encode_tile(tile, None, radius, encoder, get_local_thread_count())
    latent = np.empty((len(rows), encoder.size))
    latent[encoded["row"]] = encoded["value"]
    return latent
