"""Connected components of isosurfaces: labelled in each block, merged, and measured.

A *fragment* is a component within one block, a *patch* is one within the domain, and a *shape* is
a component of at least `min_points` vertices, connected across periodic boundaries too.
"""

import dataclasses
import operator

import numpy as np
import pandas as pd

from lvdask.core.devices import to_numpy
from lvdask.kernels.union_find import roots_to_labels
from lvdask.objects.label.merge import (
    ChunkAdjacency,
    find_periodic_components,
    find_unique_pairs,
    merge_chunk_labels,
    to_global_pairs,
)
from lvdask.objects.label.mesh_fragments import SHAPE_FRAGMENT_DTYPE, Fragments, find_fragments
from lvdask.objects.measure.meshes import (
    CoordinateSystem,
    create_shape_table,
    flip_moments,
    merge_moments,
    translate_moments,
)
from lvdask.parallel.chunking import Chunks
from lvdask.surfaces.block_graph import BlockGraph
from lvdask.surfaces.field import Field
from lvdask.surfaces.marching_cubes import Block

type _LabelledBlock = tuple[Fragments, list[np.ndarray]]

_FINGERPRINT_SAMPLES_PER_AXIS = 32


@dataclasses.dataclass
class IsosurfaceLabels:
    """The shapes of one volume, and the fragments from which to rebuild their meshes.

    Attributes
    ----------
    table : pandas.DataFrame
        Sorted by level, then by descending point count.
    fragments : (fragment_count,) array of `SHAPE_FRAGMENT_DTYPE`
        Sorted by shape.
    block_indices : (fragment_count,) integers
        The index of each fragment's block, in `BlockGraph` with ``closed=True`` and `chunks`.
    max_point_count : int
        The maximum point count of any component, including those below `min_points`.
    mirrored : bool
        Whether the blocks' meshes face inwards.
    fingerprint : int
        A hash of a regular sample of the volume, which distinguishes volumes of the same name.
    """

    table: pd.DataFrame
    fragments: np.ndarray
    block_indices: np.ndarray
    chunks: Chunks
    max_point_count: int
    mirrored: bool
    fingerprint: int


def label_isosurfaces(
    field: Field, levels: np.ndarray, min_points: int, system: CoordinateSystem
) -> IsosurfaceLabels:
    """Label and measure the connected components of all `levels`, reading each chunk once."""
    blocks = BlockGraph(field, closed=True)
    results, interior, periodic = _label_blocks(blocks, levels, min_points, system)
    ids = np.concatenate([block.ids for block in results])
    sizes = [block.moments["points"] for block in results]
    merged = merge_chunk_labels(sizes, [block.ids["key"] for block in results], interior)
    patch_of, patch_count = merged.components, len(merged.keys)
    moments = merge_moments(
        np.concatenate([block.moments for block in results]), patch_of, patch_count
    )
    if mirrored := sum(block.handedness for block in results) < 0:
        flip_moments(moments, system)
    level_indices = np.empty(patch_count, np.int32)
    level_indices[patch_of] = ids["level"]

    # Patches are numbered by size, so each component's largest is its root, and is not shifted.
    pairs = patch_of[to_global_pairs([adjacency for _, adjacency in periodic], merged.offsets)]
    axes = np.repeat([axis for axis, _ in periodic], [len(a.labels) for _, a in periodic])
    period_offsets = np.eye(3, dtype=int)[axes.astype(int)]
    roots, period_counts, wraps = find_periodic_components(patch_count, pairs, period_offsets)
    shifts = period_counts @ field.translations
    translate_moments(moments, shifts, system)
    component_of, roots = roots_to_labels(roots)
    table = create_shape_table(
        merge_moments(moments, component_of, len(roots)), wraps[roots], system
    )
    table.insert(0, "level", levels[level_indices[roots]])
    points = table["points"].to_numpy()
    order = np.lexsort((merged.keys[roots], -points, level_indices[roots]))
    order = order[points[order] >= min_points]

    shape_of = np.full(len(roots), -1)
    shape_of[order] = np.arange(len(order))
    fragments = np.empty(len(ids), SHAPE_FRAGMENT_DTYPE)
    fragments["shape"], fragments["label"] = shape_of[component_of[patch_of]], ids["label"]
    fragments["level"] = levels[ids["level"]]
    fragments["wraps"], fragments["shift"] = wraps[patch_of], shifts[patch_of]
    selected = np.argsort(fragments["shape"], kind="stable")[(fragments["shape"] < 0).sum() :]
    return IsosurfaceLabels(
        table.iloc[order].reset_index(drop=True),
        fragments[selected],
        np.repeat(np.arange(len(results)), np.diff(merged.offsets))[selected],
        blocks.chunks,
        max(int(points.max(initial=0)), *(block.max_dropped_size for block in results)),
        mirrored,
        sum(block.fingerprint for block in results) % 2**52 + 1,  # exact as a float too
    )


def _label_blocks(
    blocks: BlockGraph, levels: np.ndarray, min_points: int, system: CoordinateSystem
) -> tuple[list[Fragments], list[ChunkAdjacency], list[tuple[int, ChunkAdjacency]]]:
    """Return each block's fragments, the interior adjacencies, and the periodic ones by axis."""
    graph = blocks.graph
    options = graph.share((blocks.field.data.shape, levels, min_points, system))
    flat_indices = {span.index: k for k, span in enumerate(blocks.spans)}
    labelled = [
        graph.add(_label_block, blocks.read_block(k), options) for k in flat_indices.values()
    ]
    tasks = [graph.add(operator.getitem, block, 0) for block in labelled]
    boundaries = []
    for k, span in enumerate(blocks.spans):
        for axis in np.flatnonzero(span.shared).tolist():
            index = list(span.index)
            index[axis] += 1
            if is_periodic := tuple(index) not in flat_indices:
                index[axis] = 0
            neighbour = flat_indices[tuple(index)]
            tasks.append(graph.add(_find_adjacent_labels, labelled[k], labelled[neighbour], axis))
            boundaries.append((np.array([k, neighbour]), axis, is_periodic))
    results = graph.compute("sweeping levels", tasks)
    interior, periodic = [], []
    for (chunks, axis, is_periodic), pairs in zip(
        boundaries, results[len(labelled) :], strict=True
    ):
        if is_periodic:
            periodic.append((axis, ChunkAdjacency(chunks, pairs)))
        else:
            interior.append(ChunkAdjacency(chunks, pairs))
    return results[: len(labelled)], interior, periodic


def _label_block(block: Block, options: tuple) -> _LabelledBlock:
    shape, levels, min_points, system = options
    fragments, boundary_labels = find_fragments(block, levels, min_points, system)
    fragments.fingerprint = _compute_fingerprint(block, shape)
    return fragments, boundary_labels


def _compute_fingerprint(block: Block, shape: tuple[int, ...]) -> int:
    """Sum the hashes of index and value over the block's own points of a coarse lattice."""
    span, indices, slices = block.span, [], []
    for axis, size in enumerate(shape):
        step = -(-size // _FINGERPRINT_SAMPLES_PER_AXIS)
        start, origin = span.start[axis], span.origin[axis]
        first, stop = start + -start % step, start + span.points[axis] - span.shared[axis]
        indices.append(np.arange(first, stop, step))
        slices.append(slice(first - origin, stop - origin, step))
    values = to_numpy(block.values[tuple(slices)]).astype(np.float64).ravel()
    flat_indices = np.ravel_multi_index(np.ix_(*indices), shape).astype(np.uint64).ravel()
    return int(pd.util.hash_array(pd.util.hash_array(values) + flat_indices).sum())


def _find_adjacent_labels(lower: _LabelledBlock, upper: _LabelledBlock, axis: int) -> np.ndarray:
    return find_unique_pairs(lower[1][2 * axis + 1], upper[1][2 * axis])
