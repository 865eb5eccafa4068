"""Bitsets for kernels, with one bit for each voxel in int64 words."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lvdask.core.devices import Array, is_on_gpu
from lvdask.kernels.launch import device_function, device_primitive

jit: Any = None  # the launcher binds this name to cupyx.jit


@intrinsic
def _count_bits_intrinsic(typing: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def _lowest_bit_intrinsic(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


@intrinsic
def _compare_run_intrinsic(typing: Any, array: Any, start: Any, bound: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        vector = ir.VectorType(args[2].type, 64)
        items = builder.load(
            builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer()), align=1
        )
        one = builder.insert_element(vector(None), args[2], cgutils.int32_t(0))
        bounds = builder.shuffle_vector(one, one, ir.VectorType(cgutils.int32_t, 64)(None))
        if isinstance(array.dtype, types.Float):
            compare = builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if array.dtype.signed else builder.icmp_unsigned
        return builder.bitcast(compare(">=", items, bounds), ir.IntType(64))

    return types.int64(array, types.int64, array.dtype), generate


def _count_bits_on_gpu(word: int) -> Any:
    # cupyx.jit has no population count, so add up pairs of bits, then nibbles, then bytes.
    sums = np.uint64(word)
    sums -= (sums >> np.uint64(1)) & np.uint64(0x5555555555555555)
    sums = (sums & np.uint64(0x3333333333333333)) + (
        (sums >> np.uint64(2)) & np.uint64(0x3333333333333333)
    )
    sums = (sums + (sums >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64((sums * np.uint64(0x0101010101010101)) >> np.uint64(56))


@device_primitive(gpu=_count_bits_on_gpu)
def count_bits(word: int) -> Any:
    """Return how many bits of `word` are set."""
    return _count_bits_intrinsic(word)


def _find_lowest_bit_on_gpu(word: int) -> Any:
    return count_bits(~word & (word - 1))


@device_primitive(gpu=_find_lowest_bit_on_gpu)
def find_lowest_bit(word: int) -> Any:
    """Return the index of the lowest set bit."""
    return _lowest_bit_intrinsic(word)


def _get_run_length_on_gpu() -> int:
    return 8


@device_primitive(gpu=_get_run_length_on_gpu)
def get_run_length() -> int:
    """Return how many items `compare_run` compares: few on a GPU, so that reads coalesce."""
    return 64


def view_as_runs(words: Array) -> Array:
    """View int64 `words` as integers of `get_run_length` bits each."""
    return words.view(np.int8) if is_on_gpu(words) else words


def _compare_run_on_gpu(array: Array, start: int, bound: Any) -> Any:
    bits = np.int32(0)
    for k in range(8):
        bits |= np.int32(array[start + k] >= bound) << k
    return np.int64(bits)


@device_primitive(gpu=_compare_run_on_gpu)
def compare_run(array: Array, start: int, bound: Any) -> Any:
    """Return one bit for each of `get_run_length` items from `start`: ``item >= bound``."""
    return _compare_run_intrinsic(array, start, bound)


@device_function
def read_word(words: Array, start: int) -> Any:
    """Return the 64 bits from bit index `start`. The following word is read too."""
    index = np.uint64(start >> 6)
    shift = np.uint64(start & 63)
    low = np.uint64(words[index]) >> shift
    high = (np.uint64(words[index + np.uint64(1)]) << np.uint64(1)) << (np.uint64(63) - shift)
    return np.int64(low | high)


@device_function
def create_low_mask(count: int) -> Any:
    """Return a word whose lowest `count` bits are set; `count` is clipped to 0..63."""
    return np.int64((np.uint64(1) << np.uint64(min(max(count, 0), 63))) - np.uint64(1))


def _atomic_min_on_gpu(table: Array, i: int, value: Any) -> Any:
    return jit.atomic_min(table, i, value)


@device_primitive(gpu=_atomic_min_on_gpu)
def atomic_min(table: Array, i: int, value: Any) -> Any:
    """Atomically lower the uint64 ``table[i]`` to at most `value`; return the previous value."""
    previous = table[i]
    table[i] = min(previous, value)
    return previous
