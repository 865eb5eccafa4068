"""SIMD vectors: consecutive array items that a kernel handles as one value.

On the CPU a vector fills a vector register; on a GPU, where threads are the lanes, it is one
number. They serve loops that are too short or have too many branches for LLVM to vectorise::

    sums = broadcast_scalar(np.float32(0))
    for j in range(start, stop, get_lane_count()):
        sums += load_vector(values, j) * create_tail_mask(j, stop)
    result = reduce_sum(sums)

Vectors support ``+ - * /``, ``min``, ``max`` and `compute_sqrt`; a scalar operand is broadcast.
`load_vector` reads past its index, so arrays must end in `PADDING` extra, finite items.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from lvdask.core.devices import Array
from lvdask.kernels.launch import device_primitive

PADDING = 16
_LANE_COUNT = 16 if binding.get_host_cpu_features().get("avx512f") else 8


class _VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"lanes({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _VectorType) -> None:
        item = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(item, _LANE_COUNT))


def _emit_broadcast(builder: Any, item: Any) -> Any:
    empty = ir.Constant(ir.VectorType(item.type, _LANE_COUNT), None)
    one = builder.insert_element(empty, item, ir.IntType(32)(0))
    return builder.shuffle_vector(one, empty, ir.VectorType(ir.IntType(32), _LANE_COUNT)(None))


def _call_llvm(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    bits = 32 if isinstance(args[-1].type.element, ir.FloatType) else 64
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(returns, [arg.type for arg in args]),
        f"llvm.{name}.v{_LANE_COUNT}f{bits}",
    )
    return builder.call(function, args, fastmath=("reassoc", "nsz"))


def _define_binary_operator(operators: list[Any], emit: Callable[[Any, Any, Any], Any]) -> None:
    """Register a binary operation on vectors with Numba."""

    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        lanes = a if isinstance(a, _VectorType) else b

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = [
                arg
                if numba_type == lanes
                else _emit_broadcast(builder, context.cast(builder, arg, numba_type, lanes.dtype))
                for arg, numba_type in zip(args, signature.args, strict=True)
            ]
            return emit(builder, *operands)

        return lanes(a, b), generate

    def select(a, b):  # type: ignore[no-untyped-def]  # must match the lambda's signature
        if isinstance(a, _VectorType) or isinstance(b, _VectorType):
            return lambda a, b: apply(a, b)
        return None

    for function in operators:
        overload(function, jit_options={"forceinline": True})(select)


_define_binary_operator(
    [operator.add, operator.iadd], lambda build, a, b: build.fadd(a, b, flags=("contract",))
)
_define_binary_operator(
    [operator.sub, operator.isub], lambda build, a, b: build.fsub(a, b, flags=("contract",))
)
_define_binary_operator(
    [operator.mul, operator.imul], lambda build, a, b: build.fmul(a, b, flags=("contract",))
)
_define_binary_operator([operator.truediv], lambda build, a, b: build.fdiv(a, b))
_define_binary_operator(
    [max], lambda build, a, b: build.select(build.fcmp_ordered(">", a, b), a, b)
)
_define_binary_operator(
    [min], lambda build, a, b: build.select(build.fcmp_ordered("<", a, b), a, b)
)


def _emit_pointer(context: Any, builder: Any, numba_type: Any, array: Any, j: Any) -> Any:
    data = context.make_array(numba_type)(context, builder, array).data
    vector = context.get_value_type(_VectorType(numba_type.dtype))
    return builder.bitcast(builder.gep(data, [j]), vector.as_pointer())


@intrinsic
def _load_intrinsic(typing: Any, array: Any, j: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, array, *args), align=1)

    return _VectorType(array.dtype)(array, types.int64), generate


@intrinsic
def _broadcast_intrinsic(typing: Any, value: Any) -> Any:
    return _VectorType(value)(value), lambda context, builder, signature, args: _emit_broadcast(
        builder, args[0]
    )


@intrinsic
def _tail_mask_intrinsic(typing: Any, remaining: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        numbers = ir.VectorType(ir.IntType(32), _LANE_COUNT)(list(range(_LANE_COUNT)))
        inside = builder.icmp_signed("<", numbers, _emit_broadcast(builder, args[0]))
        return builder.uitofp(inside, ir.VectorType(ir.FloatType(), _LANE_COUNT))

    return _VectorType(types.float32)(types.int32), generate


@intrinsic
def _to_float32_intrinsic(typing: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fptrunc(args[0], ir.VectorType(ir.FloatType(), _LANE_COUNT))

    return _VectorType(types.float32)(lanes), generate


@intrinsic
def _sqrt_intrinsic(typing: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm(builder, "sqrt", args[0].type, args[0])

    return lanes(lanes), generate


@intrinsic
def _reduce_sum_intrinsic(typing: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        item = args[0].type.element
        return _call_llvm(builder, "vector.reduce.fadd", item, item(0), args[0])

    return lanes.dtype(lanes), generate


def _get_lane_count_on_gpu() -> int:
    return 1


def _load_vector_on_gpu(array: Array, j: int) -> Any:
    return array[j]


def _identity(value: Any) -> Any:
    return value


def _create_tail_mask_on_gpu(j: int, stop: int) -> Any:
    return np.float32(1)


def _to_float32_on_gpu(value: Any) -> Any:
    return np.float32(value)


def _sqrt_on_gpu(value: Any) -> Any:
    return np.sqrt(value)


@device_primitive(gpu=_get_lane_count_on_gpu)
def get_lane_count() -> int:
    """Return the number of lanes of a vector."""
    return _LANE_COUNT


@device_primitive(gpu=_load_vector_on_gpu)
def load_vector(array: Array, j: int) -> Any:
    """Return the vector of items of a 1-D float `array` that starts at index `j`."""
    return _load_intrinsic(array, j)


@device_primitive(gpu=_identity)
def broadcast_scalar(value: Any) -> Any:
    """Return a vector with the float `value` in every lane."""
    return _broadcast_intrinsic(value)


@device_primitive(gpu=_create_tail_mask_on_gpu)
def create_tail_mask(j: int, stop: int) -> Any:
    """Return 1 in each lane whose index, counted from `j`, is less than `stop`, else 0."""
    return _tail_mask_intrinsic(stop - j)


@device_primitive(gpu=_to_float32_on_gpu)
def to_float32(lanes: Any) -> Any:
    """Round a float64 vector to float32."""
    return _to_float32_intrinsic(lanes)


@device_primitive(gpu=_sqrt_on_gpu)
def compute_sqrt(lanes: Any) -> Any:
    """Return the square root of each lane."""
    return _sqrt_intrinsic(lanes)


@device_primitive(gpu=_identity)
def reduce_sum(lanes: Any) -> Any:
    """Return the sum over the lanes."""
    return _reduce_sum_intrinsic(lanes)
