"""Union-find inside kernels, and connected components of a list of pairs.

A kernel calls `union_sets` on a parent array, `find_roots` flattens it, and `roots_to_labels`
converts roots to labels. A root is always the lowest index of its set, so no result depends on
the order of the unions.
"""

from typing import Any

import numpy as np

from lvdask.core.devices import Array, get_array_module
from lvdask.core.errors import InputError
from lvdask.kernels.launch import device_function, device_primitive, kernel, to_contiguous
from lvdask.kernels.primitives import get_thread_count, get_thread_index

jit: Any = None  # the launcher binds this name to cupyx.jit


def _compare_and_swap_on_gpu(table: Array, i: int, expected: int, value: int) -> Any:
    return np.int64(jit.atomic_cas(table, i, np.int32(expected), np.int32(value)))


@device_primitive(gpu=_compare_and_swap_on_gpu)
def _compare_and_swap(table: Array, i: int, expected: int, value: int) -> Any:
    """Atomically set ``table[i]`` if it equals `expected`; return the previous value."""
    table[np.uint64(i)] = value
    return expected


@device_function
def find_root(parent: Array, item: int) -> Any:
    """Return the root of `item` as int64, with path splitting."""
    node = np.int64(item)
    node_parent = np.int64(parent[np.uint64(node)])
    while node_parent != node:
        # Safe in a race: only roots are ever linked, and any ancestor is a valid parent.
        grandparent = np.int64(parent[np.uint64(node_parent)])
        if grandparent != node_parent:
            parent[np.uint64(node)] = grandparent
        node = node_parent
        node_parent = grandparent
    return node


@device_function
def union_sets(parent: Array, a: Any, b: Any) -> Any:
    """Merge the sets of `a` and `b`, and return their root as this thread observed it."""
    root_a = find_root(parent, a)
    root_b = find_root(parent, b)
    while root_a != root_b:
        high = max(root_a, root_b)
        root_a = min(root_a, root_b)
        previous = _compare_and_swap(parent, high, high, root_a)
        root_b = root_a if previous == high else find_root(parent, previous)
        root_a = root_a if previous == high else find_root(parent, root_a)
    return root_a


@kernel
def _union_rows(n: int, rows: Array, width: int, parent: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        root = np.int64(rows[i, 0])
        for column in range(1, width):
            root = union_sets(parent, root, rows[i, column])


@kernel
def _write_roots(n: int, parent: Array, roots: Array) -> None:
    for i in range(get_thread_index(), n, get_thread_count()):
        roots[i] = find_root(parent, i)


def create_parent_array(item_count: int, like: Array | None = None) -> Array:
    """Return the int32 parent array of `item_count` singleton sets, on the device of `like`."""
    if item_count >= 2**31:
        raise InputError(
            f"item_count={item_count:,} exceeds the int32 label limit of 2**31 - 1; reduce `chunks`"
        )
    return get_array_module(like).arange(item_count, dtype=np.int32)


def find_roots(parent: Array) -> Array:
    """Return the root of every item, after all unions."""
    roots = get_array_module(parent).empty_like(parent)
    _write_roots(len(parent), parent, roots)
    return roots


def roots_to_labels(roots: Array) -> tuple[Array, Array]:
    """Number the groups in the order of their roots; return each item's group, and the roots."""
    xp = get_array_module(roots)
    unique_roots = xp.flatnonzero(roots == xp.arange(len(roots), dtype=roots.dtype))
    labels = xp.empty(len(roots), np.int32)
    labels[unique_roots] = xp.arange(len(unique_roots), dtype=np.int32)
    return labels.take(roots), unique_roots


def find_components(item_count: int, rows: Array) -> Array:
    """Return the root of each item, given `rows` of connected items, such as pairs."""
    parent = create_parent_array(item_count, rows)
    _union_rows(len(rows), to_contiguous(rows, np.int32), rows.shape[1], parent)
    return find_roots(parent)
