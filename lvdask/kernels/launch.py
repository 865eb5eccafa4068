"""One kernel source, compiled by Numba for NumPy arrays and by ``cupyx.jit`` for CuPy arrays.

A kernel takes the item count first, returns nothing, and iterates over its items in a grid-stride
loop. ``docs/architecture.md`` lists the subset of Python that both compilers accept.
"""

import dis
import functools
import sys
import threading
import types
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from lvdask.core.devices import is_on_gpu

KERNELS: list["Kernel"] = []
"""Every kernel of the modules imported so far."""

_THREADS_PER_BLOCK = 128
_MAX_BLOCKS = 2**31 - 1

# _nrt=False: kernels allocate nothing, and reference counting of array arguments would cost more
# than many device functions do. fastmath is off because it removes NaN checks.
_NUMBA_OPTIONS = {"error_model": "numpy", "_nrt": False}

_gpu_implementations: dict[Any, Any] = {}
_compilation_lock = threading.RLock()


def device_function[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from kernels, on both devices."""
    return device_primitive(gpu=function)(function)


def device_primitive[F: Callable[..., Any]](gpu: Callable[..., Any]) -> Callable[[F], F]:
    """Make a function callable from kernels, with a separate GPU implementation `gpu`.

    Inside `gpu`, the name ``jit`` is bound to ``cupyx.jit``.
    """

    def register(function: F) -> F:
        _gpu_implementations[function] = gpu
        register_jitable(forceinline=True, **_NUMBA_OPTIONS)(function)
        return function

    return register


class Kernel:
    """A loop that runs on the device of its arrays. The `kernel` decorator creates one.

    Arrays must be C-contiguous and in the machine's byte order (see `to_contiguous`). Python
    integers and floats arrive as int64 and float64 on both devices.
    """

    def __init__(self, function: types.FunctionType) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self._gpu_signatures: set[tuple[Any, ...]] = set()
        KERNELS.append(self)

    def __reduce__(self) -> str:
        # By name: a compiled GPU kernel that was pickled by value no longer launches.
        return self.function.__qualname__

    def __call__(self, item_count: int, *args: Any) -> None:
        """Run the kernel over `item_count` items."""
        if item_count == 0:
            return
        values = [_convert_argument(value) for value in (int(item_count), *args)]
        if any(is_on_gpu(value) for value in values):
            self._launch_on_gpu(item_count, values)
        else:
            with _compilation_lock:
                compiled = self.for_cpu
            compiled(*values)

    @functools.cached_property
    def for_cpu(self) -> Any:
        """The Numba dispatcher."""
        function = _rebind_globals(self.function, {})
        # Numba invalidates its cache only when the kernel's own file changes, not its callees'.
        function.__qualname__ += f"_{_compute_source_checksum(self.function):08x}"
        compiled = numba.njit(nogil=True, **_NUMBA_OPTIONS)(function)
        try:
            compiled.enable_caching()
        except RuntimeError:  # no writable cache directory: each process compiles
            return compiled
        return compiled

    @functools.cached_property
    def for_gpu(self) -> Any:
        """The ``cupyx.jit`` kernel."""
        return _create_gpu_function(self.function, device=False)

    def _launch_on_gpu(self, item_count: int, values: list[Any]) -> None:
        blocks = min(-(-int(item_count) // _THREADS_PER_BLOCK), _MAX_BLOCKS)
        arguments = (blocks,), (_THREADS_PER_BLOCK,), tuple(values)
        signature = tuple([(value.dtype, value.ndim) for value in values])
        if signature in self._gpu_signatures:
            self.for_gpu(*arguments)
            return
        # The first launch with these types transpiles. Warning filters are shared by all threads.
        with _compilation_lock, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Decorator .* may not supported", RuntimeWarning)
            warnings.filterwarnings("ignore", ".* is experimental", FutureWarning)
            self.for_gpu(*arguments)
        self._gpu_signatures.add(signature)


def kernel(function: Any) -> Kernel:
    """Turn a plain Python loop into a `Kernel`."""
    return Kernel(function)


def to_contiguous(array: Any, dtype: Any = None) -> Any:
    """Return `array` C-contiguous and in native byte order, as kernels take it."""
    dtype = np.dtype(array.dtype if dtype is None else dtype).newbyteorder("=")
    return array.astype(dtype, order="C", copy=False)


def _convert_argument(value: Any) -> Any:
    if type(value) is int:
        return np.int64(value)
    if type(value) is float:
        return np.float64(value)
    if type(value) is bool:
        return np.bool_(value)
    if not getattr(value, "ndim", 0):
        return value
    if not value.flags.c_contiguous:
        raise TypeError("kernel arguments must be C-contiguous: call `to_contiguous` first")
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        # Numba would recompile for each combination of read-only inputs, such as a worker receives.
        # This view of the same memory has the usual type; no kernel writes to its inputs.
        interface = {**value.__array_interface__, "data": (value.ctypes.data, False)}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=value))
    return value


def _find_device_functions(function: Any) -> dict[str, Any]:
    """Return the device functions that `function` calls, by their global names."""
    # `co_names` would also list attributes, such as the ``atomic_add`` of ``jit.atomic_add``.
    names = [i.argval for i in dis.get_instructions(function) if i.opname == "LOAD_GLOBAL"]
    values = {name: function.__globals__.get(name) for name in names}
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, types.FunctionType) and value in _gpu_implementations
    }


def _compute_source_checksum(function: Any) -> int:
    """Return a checksum of the files that hold `function` and all that it calls."""
    visited, pending = set(), {function}
    while pending:
        visited.add(current := pending.pop())
        pending |= set(_find_device_functions(current).values()) - visited
    files = {str(sys.modules[current.__module__].__file__) for current in visited}
    return zlib.crc32(b"".join(Path(file).read_bytes() for file in sorted(files)))


def _rebind_globals(function: Any, names: dict[str, Any]) -> Any:
    return types.FunctionType(function.__code__, {**function.__globals__, **names})


@functools.cache
def _create_gpu_function(function: Any, device: bool) -> Any:
    import cupy
    from cupyx import jit

    names = {
        name: _create_gpu_function(_gpu_implementations[f], True)
        for name, f in _find_device_functions(function).items()
    }
    return jit.rawkernel(device=device)(
        _rebind_globals(function, {"np": cupy, "jit": jit, **names})
    )
