"""Building Dask graphs task by task."""

import dataclasses
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from lvdask.core.devices import AnyArray, Array
from lvdask.parallel.scheduling import (
    compute_with_progress,
    create_progress_bar,
    get_local_thread_count,
)
from lvdask.parallel.tokens import compute_token, hash_text, is_cheap_to_hash, snapshot_array

_REDUCTION_FAN_IN = 8


class Call(NamedTuple):
    """A function call. As an argument of a task, it runs inside that task and is never sent."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class _PendingRef(TaskRef):
    """A reference to a task that has no Dask key yet: `key` is its index in the builder."""

    __slots__ = ()


class GraphBuilder:
    """A list of calls, which `array` or `compute` converts to the Dask tasks that a result needs.

    The keys of a lazy result, from `array`, are a function of its calls and their inputs. Those of
    `compute` are random: they never leave the call, and its tasks may write files.

    Parameters
    ----------
    local : bool
        Whether `compute` uses threads of this process, whatever the active scheduler. Data in
        memory takes longer to send to a cluster than to process.
    """

    def __init__(self, local: bool = False) -> None:
        self._local = local
        self._tasks: list[Call | DataNode] = []
        self._inputs: list[Any] = []
        self._is_deterministic = True
        # The state that successive calls of `array` share.
        self._token, self._hashed_count = "", 0
        self._refs: dict[int, TaskRef] = {}
        self._layers: dict[str, dict[Any, Any]] = {}
        self._dependencies: dict[str, set[str]] = {}

    def add(self, function: Callable[..., Any], *args: Any) -> TaskRef:
        """Add a call. An argument is a literal, a reference, a `Call`, or a list of those."""
        self._tasks.append(Call(function, tuple([a[:] if type(a) is list else a for a in args])))
        return _PendingRef(len(self._tasks) - 1)

    def reduce(self, function: Callable[[list[Any]], Any], parts: list[TaskRef]) -> TaskRef:
        """Combine `parts` with a tree reduction."""
        parts = self.reduce_partially(function, parts)
        return parts[0] if len(parts) == 1 else self.add(function, parts)

    def reduce_partially(
        self, function: Callable[[list[Any]], Any], parts: list[TaskRef]
    ) -> list[TaskRef]:
        """Combine `parts` with a tree reduction, omitting its last level."""
        while len(parts) > _REDUCTION_FAN_IN:
            starts = range(0, len(parts), _REDUCTION_FAN_IN)
            parts = [self.add(function, parts[k : k + _REDUCTION_FAN_IN]) for k in starts]
        return parts

    def share(self, value: Any) -> TaskRef:
        """Store `value` once in the graph, for all tasks that use it."""
        self._tasks.append(DataNode("shared", value))
        return _PendingRef(len(self._tasks) - 1)

    def share_array(self, array: Array) -> TaskRef:
        """Store an in-memory input: copied and hashed if it is small, else with random keys."""
        if is_cheap_to_hash(array):
            return self.share(array.copy())
        self._is_deterministic = False
        return self.share(array)

    def blocks(self, array: da.Array) -> list[TaskRef]:
        """Return references to the blocks of `array`, in C order."""
        self._inputs.append(array)
        name = array.name
        return [TaskRef((name, *index)) for index in np.ndindex(*array.numblocks)]

    def delayed(self, values: Sequence[Any]) -> list[TaskRef]:
        """Return references to `dask.delayed` values."""
        self._inputs += values
        return [TaskRef(value.key) for value in values]

    def array(self, blocks: Sequence[TaskRef], chunks: tuple[Any, ...], meta: AnyArray) -> da.Array:
        """Return the array whose blocks, in C order, are the results of the tasks `blocks`.

        The arrays of one builder share their intermediate tasks.
        """
        indices = [block.key for block in blocks]
        token = self._update_token((indices, chunks, meta.dtype.str))
        name = f"{_get_prefix(self._tasks[indices[0]])}-{hash_text(token)}"
        converter = _TaskConverter(self._tasks, token, self._refs)
        keys = [(name, *index) for index in np.ndindex(*map(len, chunks))]
        outputs = {key: converter.create_task(key, k) for key, k in zip(keys, indices, strict=True)}
        graph = HighLevelGraph.from_collections(name, outputs, self._inputs)
        # Culling drops unused layers, so indirect dependencies are stated too.
        input_layers = graph.dependencies[name]
        if layer := converter.create_dependency_layer():
            self._dependencies[f"tasks-{token}"] = {*input_layers, *self._layers}
            self._layers[f"tasks-{token}"] = layer
        graph = HighLevelGraph(
            {**self._layers, **graph.layers},
            {**self._dependencies, **graph.dependencies, name: {*input_layers, *self._layers}},
        )
        return da.Array(graph, name, chunks, meta=meta)

    def compute(self, label: str, results: Sequence[TaskRef]) -> list[Any]:
        """Run the tasks that `results` need, and return their values."""
        if not results:
            return []
        token = uuid.uuid4().hex
        converter = _TaskConverter(self._tasks, token, {})
        keys = [converter.convert_argument(result).key for result in results]
        layer = converter.create_dependency_layer()
        graph = HighLevelGraph.from_collections(token, layer, self._inputs)
        if self._local:
            return _compute_on_threads(label, graph, keys)
        return compute_with_progress(label, _Results(graph.cull(set(keys)), keys))[0]

    def _update_token(self, output_description: Any) -> str:
        """Hash the previous token, the calls added since, and the literals `output_description`."""
        if not self._is_deterministic:
            return uuid.uuid4().hex
        description = _describe_arguments(self._tasks[self._hashed_count :], {})
        self._hashed_count = len(self._tasks)
        self._token = hash_text(repr((self._token, description, output_description)))
        return self._token


@dataclasses.dataclass
class _TaskConverter:
    """Converts calls to Dask tasks. `refs` maps the index of each converted call to its key."""

    tasks: list[Call | DataNode]
    token: str
    refs: dict[int, TaskRef]
    _queue: list[int] = dataclasses.field(default_factory=list)

    def create_task(self, key: Any, index: int) -> Task | DataNode:
        """Return task `index` under `key`, and enqueue its unconverted dependencies."""
        task = self.tasks[index]
        if isinstance(task, Call):
            return Task(key, task.function, *map(self.convert_argument, task.args))
        return DataNode(key, task.value)

    def convert_argument(self, argument: Any) -> Any:
        """Return `argument` in Dask's task specification."""
        cls = type(argument)
        if cls is _PendingRef:
            index = argument.key
            if index not in self.refs:
                self.refs[index] = TaskRef(
                    (f"{_get_prefix(self.tasks[index])}-{self.token}", index)
                )
                self._queue.append(index)
            return self.refs[index]
        if cls is list:
            return List(list(map(self.convert_argument, argument)))
        if cls is Call:
            return Task(None, argument.function, *map(self.convert_argument, argument.args))
        return argument

    def create_dependency_layer(self) -> dict[Any, Any]:
        """Return the enqueued tasks and their transitive dependencies, by key."""
        layer = {}
        for index in self._queue:  # grows during the loop
            key = self.refs[index].key
            layer[key] = self.create_task(key, index)
        return layer


def _get_prefix(task: Call | DataNode) -> str:
    return task.function.__name__.strip("_") if isinstance(task, Call) else "shared"


def _describe_arguments(arguments: Sequence[Any], tokens: dict[int, str]) -> str:
    """Return text that identifies `arguments`; `tokens` caches the tokens of objects by ``id``."""
    parts = []
    for argument in arguments:
        cls = type(argument)
        if cls is _PendingRef or cls is TaskRef:
            parts.append(f"<{argument.key!r}>")
        elif cls is int:
            parts.append(str(argument))
        elif cls is Call:
            parts.append(f"({_describe_arguments((argument.function, *argument.args), tokens)})")
        elif cls is list:
            parts.append(f"[{_describe_arguments(argument, tokens)}]")
        else:
            if id(argument) not in tokens:
                tokens[id(argument)] = compute_token(
                    argument.value if cls is DataNode else argument
                )
            parts.append(tokens[id(argument)])
    return ",".join(parts)


def _compute_on_threads(label: str, graph: HighLevelGraph, keys: list[Any]) -> list[Any]:
    # Calls the scheduler directly, because Dask's configuration is shared by all threads.
    with create_progress_bar(label, len(graph)) as bar:
        callbacks = [(None, None, None, lambda *_: bar.update(), None)]
        thread_count = get_local_thread_count()
        results = dask.threaded.get(
            dict(graph), keys, num_workers=thread_count, callbacks=callbacks
        )
        bar.update(len(graph) - bar.n)  # data nodes and unused input tasks do not run
        return list(results)


@dataclasses.dataclass
class _Results:
    """Keys of a graph as one Dask collection: optimised once, and gathered without a final task."""

    graph: Any
    keys: list

    __dask_scheduler__ = staticmethod(dask.threaded.get)
    __dask_optimize__ = None

    def __dask_graph__(self) -> Any:
        return self.graph

    def __dask_keys__(self) -> list:
        return self.keys

    def __dask_layers__(self) -> tuple[str]:
        return (list(self.graph.layers)[-1],)

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex

    def __dask_postcompute__(self) -> tuple[Any, tuple]:
        return list, ()

    def __dask_postpersist__(self) -> tuple[Any, tuple]:
        return _Results, (self.keys,)


def chunk_without_copy(data: Array, chunks: Any) -> da.Array:
    """Chunk an in-memory array. `da.from_array` would copy it, and add a task for each chunk."""
    chunks = da.core.normalize_chunks(chunks, data.shape)
    data, token = snapshot_array(data)
    name = f"views-{hash_text(repr((token, chunks)))}"
    blocks = zip(np.ndindex(*map(len, chunks)), da.core.slices_from_chunks(chunks), strict=True)
    return da.Array({(name, *index): data[box] for index, box in blocks}, name, chunks, meta=data)


def delay_function(function: Callable[..., Any]) -> Any:
    """Return ``[function]`` as a delayed value, which a graph stores once for all its tasks."""
    return dask.delayed([function], name=f"shared-{compute_token(function)}", traverse=False)
