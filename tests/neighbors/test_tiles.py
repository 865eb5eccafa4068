import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import lvdask as lv
from lvdask.core.devices import to_numpy
from lvdask.neighbors.chunked_particles import ChunkedParticles
from lvdask.neighbors.tile_graph import Tiling
from lvdask.parallel.graph import GraphBuilder
from tests.particles.reference import (
    chunk_particles,
    chunkings,
    compute_offsets,
    get_positions,
    make_clustered_particles,
    make_particles,
)


def tiles_of(ds, reach):
    graph, cloud = GraphBuilder(), ChunkedParticles.from_dataset(ds)
    tiles = graph.compute("", Tiling.from_particles(graph, cloud).gather(cloud, reach))
    return [{name: to_numpy(column) for name, column in tile.items()} for tile in tiles]


@given(
    chunks=chunkings(120),
    periodic=st.tuples(*[st.booleans()] * 3),
    reach=st.sampled_from([0.03, 0.25, 0.5]),
)
def test_each_particle_has_one_owner_tile_with_all_its_neighbours_once(
    put, chunks, periodic, reach
):
    ds = make_clustered_particles(120, side=(1.0, 2.0, 1.5), periodic=periodic)
    owned_rows = []
    for tile in tiles_of(put(chunk_particles(ds, chunks)), reach):
        for row, centre in zip(tile["row"], tile["position"], strict=True):
            if row >= 0:
                owned_rows.append(row)
                near = tile["row"][np.linalg.norm(tile["position"] - centre, axis=1) <= reach]
                expected = np.flatnonzero(
                    np.linalg.norm(compute_offsets(ds, centre), axis=1) <= reach
                )
                np.testing.assert_array_equal(np.sort(np.maximum(near, ~near)), expected)
    assert sorted(owned_rows) == list(range(120))


@pytest.mark.parametrize("count", [7, 40])
def test_tiles_balance_with_half_of_the_particles_in_a_thousandth_of_the_box(count):
    position = np.random.default_rng(0).random((140_000, 3))
    position[:70_000] = 0.3 + position[:70_000] / 10
    ds = make_particles(position, (0, 1), True).chunk(particle=140_000 // count)
    sizes = [(tile["row"] >= 0).sum() for tile in tiles_of(ds, 0.002)]
    assert len(sizes) == count
    assert max(sizes) < 1.15 * np.mean(sizes)


def test_tasks_grow_about_as_chunks_do():
    def tasks(chunks):
        x = da.zeros(chunks * 1000, chunks=1000)
        graph, cloud = (
            GraphBuilder(),
            ChunkedParticles.from_dataset(xr.Dataset(coords=dict.fromkeys("xy", ("particle", x)))),
        )
        Tiling.from_particles(graph, cloud).gather(cloud, 1.0)
        return len(graph._tasks)

    assert tasks(1000) < 45 * 1000


def test_tile_keeps_every_variable_and_row(put):
    ds = make_clustered_particles(3000).assign(
        name=("particle", np.arange(3000).astype(str)), time=3.0
    )
    ds["x"].values[5] = np.nan
    tiled = lv.tile(put(ds.chunk(particle=700)))
    assert len(tiled.chunks["particle"]) == 5
    restored = lv.to_cpu(tiled).compute().sortby("row").drop_vars("row")
    xr.testing.assert_equal(restored, ds)


def test_after_tile_only_ghosts_change_chunk():
    tiled = lv.tile(make_clustered_particles(3000).chunk(particle=700))
    starts = ChunkedParticles.from_dataset(tiled).starts
    for k, tile in enumerate(tiles_of(tiled, 0.05)):
        assert sorted(tile["row"][tile["row"] >= 0]) == list(range(starts[k], starts[k + 1]))


def test_positions_just_outside_wrap_and_far_outside_are_rejected():
    ds = make_particles(np.array([[1.01, 0.5], [-0.02, 0.5]]), (0, 1), True)
    (tile,) = tiles_of(ds, None)
    np.testing.assert_allclose(tile["position"][:, 0], [0.01, 0.98])
    stale = ds.assign_coords(x=("particle", get_positions(ds)[:, 0] * 1000)).chunk()
    with pytest.raises(lv.InputError, match="no longer fits"):
        tiles_of(stale, None)
