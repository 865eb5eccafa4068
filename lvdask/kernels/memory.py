"""Primitives that move data faster on the CPU than a plain loop does."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lvdask.core.devices import Array
from lvdask.kernels.launch import device_function, device_primitive

MAX_SELECTION_SIZE = 16
"""The maximum item count of `write_selection`. A row of its table is twice as long."""


@intrinsic
def _prefetch_intrinsic(typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # read, keep, data
        return args[1]

    return types.int64(array, types.int64), generate


@intrinsic
def _select_intrinsic(typing: Any, out: Any, index: Any, table: Any, row: Any, options: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def emit_pointer(kind: Any, array: Any, start: Any) -> Any:
            data = context.make_array(kind)(context, builder, array).data
            vector = ir.VectorType(context.get_value_type(kind.dtype), MAX_SELECTION_SIZE)
            return builder.bitcast(builder.gep(data, [start]), vector.as_pointer())

        vector = ir.VectorType(context.get_value_type(out.dtype), MAX_SELECTION_SIZE)
        source = emit_pointer(table, args[2], args[3])
        slots, offsets = (
            builder.load(builder.gep(source, [cgutils.int32_t(half)]), align=1) for half in (0, 1)
        )
        chosen = vector(None)
        for k, option in enumerate(cgutils.unpack_tuple(builder, args[4])):
            item = context.cast(builder, option, options.dtype, out.dtype)
            one = builder.insert_element(vector(None), item, cgutils.int32_t(0))
            same = builder.shuffle_vector(
                one, one, ir.VectorType(cgutils.int32_t, MAX_SELECTION_SIZE)(None)
            )
            is_selected = builder.icmp_signed("==", slots, slots.type([k] * MAX_SELECTION_SIZE))
            chosen = builder.select(is_selected, same, chosen)
        result = builder.add(chosen, builder.sext(offsets, vector))
        builder.store(result, emit_pointer(out, args[0], args[1]), align=1)
        return args[1]

    return types.int64(out, types.int64, table, types.int64, options), generate


def _prefetch_on_gpu(array: Array, index: int) -> int:
    return index


@device_primitive(gpu=_prefetch_on_gpu)
def prefetch_item(array: Array, index: int) -> Any:
    """Start to bring ``array[index]`` into the cache; `index` may lie outside the array."""
    return _prefetch_intrinsic(array, index)


@device_function
def _select_in_loop(
    out: Array,
    index: int,
    count: int,
    end: int,
    table: Array,
    row: int,
    a: int,
    b: int,
    c: int,
    d: int,
    e: int,
    f: int,
) -> Any:
    for k in range(count):
        slot = table[row + k]
        low = a if slot == 0 else (b if slot == 1 else c)
        high = d if slot == 3 else (e if slot == 4 else f)
        out[index + k] = (low if slot < 3 else high) + table[row + MAX_SELECTION_SIZE + k]
    return index


@device_primitive(gpu=_select_in_loop)
def write_selection(
    out: Array,
    index: int,
    count: int,
    end: int,
    table: Array,
    row: int,
    a: int,
    b: int,
    c: int,
    d: int,
    e: int,
    f: int,
) -> Any:
    """Write `count` items from ``out[index]`` on: each is one of `a` to `f`, plus an offset.

    The int8 `table` holds the choices from `row` on, and `MAX_SELECTION_SIZE` later the offsets.
    The CPU, which processes items in order, may overwrite what follows, up to ``out[end]``.
    """
    if index + MAX_SELECTION_SIZE <= end:
        return _select_intrinsic(out, index, table, row, (a, b, c, d, e, np.int64(f)))
    return _select_in_loop(out, index, count, end, table, row, a, b, c, d, e, f)
