"""Applying a function to the meshes of a collection, over Dask."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lvdask.objects.measure.meshes import CoordinateSystem
from lvdask.objects.measure.winding import orient_faces
from lvdask.parallel.graph import GraphBuilder
from lvdask.parallel.scheduling import get_active_client, get_task_slot_count, one_blas_thread
from lvdask.shapes.collection import Shapes, read_job
from lvdask.shapes.mesh_stores import Mesh
from lvdask.surfaces.graphs import MAX_BATCH_VERTICES, Opaque, split_by_size

_SHAPES_PER_TASK = 128
_MAX_POINTS_IN_MEMORY = 2**23

type MeshFunction = Callable[[list[tuple[Mesh, CoordinateSystem]], Any], list[Any]]
"""Maps (mesh, coordinate system) pairs and a shared value to one result for each mesh."""


def map_meshes(shapes: Shapes, function: MeshFunction, shared: Any, label: str) -> list[Any]:
    """Return the result of `function` for each shape.

    Tasks read saved meshes directly. Other meshes are loaded in this process, in bounded batches.
    """
    # Use storage order, so that few tasks read each chunk.
    order = np.lexsort((shapes._table["_row"], shapes._table["_store"]))
    shapes, results = shapes[order], []
    is_saved = all(store.is_saved for store in shapes._get_used_stores())
    points = shapes._table["points"].to_numpy()
    for start, stop in (
        [(0, len(shapes))] if is_saved else split_by_size(points, _MAX_POINTS_IN_MEMORY)
    ):
        results += _map_batch(shapes[start:stop], is_saved, function, shared, label)
    return [results[k] for k in np.argsort(order)]


def _map_batch(
    shapes: Shapes, is_saved: bool, function: MeshFunction, shared: Any, label: str
) -> list[Any]:
    spans = list(_split_into_spans(shapes._table["points"].to_numpy()))
    if is_saved:
        jobs = shapes._create_read_jobs(spans, "")
    else:
        meshes = shapes._read_meshes(slice(None))
        jobs = [Opaque(meshes[start:stop]) for start, stop in spans]
    graph, client = GraphBuilder(), get_active_client()
    if client is None:
        shared_input = graph.share(Opaque(shared))
    else:
        # Scatter, because the scheduler keeps a copy of all data embedded in the graph.
        shared_input = client.scatter(Opaque(shared), hash=False)
        jobs = jobs if is_saved else client.scatter(jobs, hash=False)
    table = shapes._table
    # Isosurfaces and meshes with a volume are known to have consistent winding.
    needs_reorientation = table["level"].isna() & table["volume"].isna()
    metadata = list(
        zip([shapes._spaces[k] for k in table["_space"]], needs_reorientation, strict=True)
    )
    tasks = [
        graph.add(
            _apply_to_meshes, function, job, is_saved, Opaque(metadata[start:stop]), shared_input
        )
        for job, (start, stop) in zip(jobs, spans, strict=True)
    ]
    return [result for batch in graph.compute(label, tasks) for result in batch.value]


def _split_into_spans(points: np.ndarray) -> Iterator[tuple[int, int]]:
    """Split shapes into spans of bounded point and shape count, several for each task slot."""
    max_count = min(-(-len(points) // (4 * get_task_slot_count())), _SHAPES_PER_TASK)
    return split_by_size(
        np.maximum(points, MAX_BATCH_VERTICES // max(max_count, 1)), MAX_BATCH_VERTICES
    )


def _apply_to_meshes(
    function: MeshFunction, job: Opaque, is_saved: bool, metadata: Opaque, shared: Opaque
) -> Opaque:
    meshes = read_job(job) if is_saved else job.value
    pairs = []
    for mesh, (space, reorient) in zip(meshes, metadata.value, strict=True):
        if reorient:
            mesh = mesh | {"faces": orient_faces(mesh["vertices"], mesh["faces"])}
        pairs.append((mesh, space))
    with one_blas_thread:
        return Opaque(function(pairs, shared.value))
