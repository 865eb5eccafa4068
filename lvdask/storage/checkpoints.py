"""Checkpoints of task results in the scratch directory, from which a killed job resumes."""

import dataclasses
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import TaskRef

from lvdask.core.devices import to_cpu
from lvdask.core.errors import InputError
from lvdask.parallel.graph import GraphBuilder
from lvdask.storage.atomic import write_atomically
from lvdask.storage.scratch import check_shared_directory, create_step_directory
from lvdask.storage.serialization import decode_value, encode_value


def checkpoint_tasks(
    graph: GraphBuilder, results: list[TaskRef], task_layout: Any
) -> list[TaskRef]:
    """Return tasks that checkpoint `results`, or that read the checkpoints of an earlier run.

    Results are NumPy arrays and records of them. `task_layout` is as for `create_step_directory`.
    Without a scratch directory, `results` is returned.
    """
    if (directory := create_step_directory(len(results), task_layout)) is None:
        return results
    paths = _get_checkpoint_paths(directory, len(results))
    return [
        graph.add(read_checkpoint, path)
        if path.exists()
        else graph.add(write_checkpoint, result, path)
        for path, result in zip(paths, results, strict=True)
    ]


def checkpoint_array(array: da.Array) -> da.Array:
    """Return `array` on the host, with a checkpoint for each chunk."""
    graph, array = GraphBuilder(), to_cpu(array)
    blocks = graph.blocks(array)
    checkpoints = checkpoint_tasks(graph, blocks, array.chunks)
    return array if checkpoints is blocks else graph.array(checkpoints, array.chunks, array._meta)


def load_or_compute_checkpoints(
    directory: Path, task_count: int, compute_missing: Callable[[dict[int, Path]], object]
) -> list[Any]:
    """Return the result of each task from its checkpoint; the eager form of `checkpoint_tasks`.

    ``compute_missing({task_index: path})`` must call `write_checkpoint` for each of these paths.
    """
    paths = _get_checkpoint_paths(directory, task_count)
    if missing := {index: path for index, path in enumerate(paths) if not path.exists()}:
        compute_missing(missing)
    return [read_checkpoint(path) for path in paths]


def _get_checkpoint_paths(directory: Path, task_count: int) -> list[Path]:
    """Return the path of each task's checkpoint."""
    return [directory / f"{index}.checkpoint" for index in range(task_count)]


def write_checkpoint(result: Any, path: Path) -> Any:
    """Write a result to `path` atomically, and return it.

    The file holds one line of JSON with the structure, and then each array in the npy format.
    """
    check_shared_directory(path.parent)
    arrays: list[np.ndarray] = []
    structure = _encode_result(result, arrays)
    with write_atomically(path, remove_orphaned_drafts=False) as draft, draft.open("wb") as file:
        file.write(json.dumps([len(arrays), structure]).encode() + b"\n")
        for array in arrays:
            np.lib.format.write_array(file, array, allow_pickle=False)
    return result


def read_checkpoint(path: Path) -> Any:
    """Read what `write_checkpoint` wrote."""
    try:
        with path.open("rb") as file:
            array_count, structure = json.loads(file.readline())
            arrays = [np.lib.format.read_array(file) for _ in range(array_count)]
        return _decode_result(structure, arrays)
    except (ValueError, TypeError, LookupError, EOFError, ImportError, AttributeError) as error:
        raise InputError(f"checkpoint {path} is damaged ({error}): delete it and rerun") from error


def _get_field_names(cls: Any) -> list[str] | None:
    """Return the fields of a dataclass or named tuple of lvdask, or None for all other objects."""
    if not (isinstance(cls, type) and cls.__module__.startswith("lvdask.")):
        return None
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if field.init]
    return list(cls._fields) if hasattr(cls, "_fields") else None


def _encode_result(value: Any, arrays: list[np.ndarray]) -> list[Any]:
    """Return ``[tag, ...]`` for `value`, and append its arrays to `arrays`."""
    cls = type(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays.append(value)
        return ["array", len(arrays) - 1]
    if isinstance(value, scipy.sparse.csr_array):
        members = (value.data, value.indices, value.indptr), value.shape
        return ["csr_array", _encode_result(members, arrays)]
    if (names := _get_field_names(cls)) is not None:
        fields = {name: getattr(value, name) for name in names}
        return ["record", cls.__module__, cls.__name__, _encode_result(fields, arrays)]
    if cls in (list, tuple, dict):
        items = value.items() if cls is dict else value
        return [cls.__name__, [_encode_result(item, arrays) for item in items]]
    return ["value", encode_value(value, "a checkpoint")]


def _decode_result(structure: list[Any], arrays: list[np.ndarray]) -> Any:
    match structure:
        case ["array", index]:
            return arrays[index]
        case ["csr_array", members]:
            return scipy.sparse.csr_array(*_decode_result(members, arrays))
        case ["record", str(module), name, fields] if module.startswith("lvdask."):
            # `lvdask.__main__` would run the command line on import.
            cls = None if "__" in module else getattr(importlib.import_module(module), name)
            if cls is not None and _get_field_names(cls) is not None:
                return cls(**_decode_result(fields, arrays))
        case ["list" | "tuple" | "dict" as tag, items]:
            container = {"list": list, "tuple": tuple, "dict": dict}[tag]
            return container([_decode_result(item, arrays) for item in items])
        case ["value", value]:
            return decode_value(value)
    raise ValueError(f"unknown entry {structure[:3]}")
