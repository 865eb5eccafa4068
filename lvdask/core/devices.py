"""Array placement: NumPy on the host, CuPy on a GPU."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from lvdask.core.errors import DeviceError, InputError

if TYPE_CHECKING:
    import dask.array as da

type Array = NDArray[Any]
"""An in-memory array. A CuPy array has the same interface, and is annotated the same."""

type AnyArray = Array | da.Array
"""An in-memory array, or a Dask array of NumPy or CuPy chunks."""


def is_lazy(array: Any) -> "TypeGuard[da.Array]":
    """Return whether `array` is a Dask collection, without importing Dask."""
    return hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None


def is_on_gpu(array: object) -> bool:
    """Return whether an array, or the chunks of a Dask array, are CuPy's."""
    return type(getattr(array, "_meta", array)).__module__.partition(".")[0] == "cupy"


def get_array_module(array: object) -> Any:
    """Return ``cupy`` for an array on a GPU, else ``numpy``."""
    if is_on_gpu(array):
        import cupy

        return cupy
    return np


def to_numpy(array: Any) -> np.ndarray:
    """Return an in-memory array as a NumPy array."""
    return array.get() if is_on_gpu(array) else np.asarray(array)


def to_cupy(array: Array) -> Array:
    """Return an in-memory array as a CuPy array."""
    import cupy

    return cupy.asarray(array)


def require_gpu() -> None:
    """Raise `DeviceError` unless CuPy is installed and finds a GPU."""
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            "a GPU was requested, but CuPy is not installed: install lvdask with its 'gpu' "
            "extra, or use device='cpu'"
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f"a GPU was requested, but none can be used ({error}); use device='cpu'"
        ) from error


def get_gpu_memory() -> int:
    """Return the bytes that CuPy may allocate: the limit of its memory pool, or all of the GPU."""
    import cupy

    return cupy.get_default_memory_pool().get_limit() or cupy.cuda.Device().mem_info[1]


def to_device[T](obj: T, device: str) -> T:
    """Move `obj` to ``"cpu"`` or ``"gpu"``."""
    if device not in ("cpu", "gpu"):
        raise InputError(f"device must be 'cpu' or 'gpu', not {device!r}")
    return to_gpu(obj) if device == "gpu" else to_cpu(obj)


def to_gpu[T](obj: T) -> T:
    """Move an xarray object or an array to the GPU; lazy data moves chunk by chunk, when used.

    Parameters
    ----------
    obj : xarray.Dataset, xarray.DataArray or array
        Index coordinates, text and dates stay on the host.

    Returns
    -------
    The same type, backed by CuPy.

    Raises
    ------
    DeviceError
        If there is no usable GPU.

    Examples
    --------
    >>> ds = lv.to_gpu(lv.datasets.halos(1000))  # doctest: +SKIP
    """
    require_gpu()
    return _convert_arrays(
        obj, to_cupy, lambda array: not is_on_gpu(array) and array.dtype.kind in "biuf"
    )


def to_cpu[T](obj: T) -> T:
    """Move an xarray object or an array to the host; lazy data stays lazy.

    Parameters
    ----------
    obj : xarray.Dataset, xarray.DataArray or array

    Returns
    -------
    The same type, backed by NumPy.

    Examples
    --------
    >>> type(lv.to_cpu(xr.DataArray([1, 2])).data)
    <class 'numpy.ndarray'>
    """
    return _convert_arrays(obj, to_numpy, is_on_gpu)


def _convert_arrays(
    obj: Any, convert: Callable[[Array], Array], needs_conversion: Callable[[Any], bool]
) -> Any:
    if isinstance(obj, xr.Dataset | xr.DataArray):
        result = obj.copy(deep=False)
        if isinstance(result, xr.Dataset):
            variables = dict(result.variables)
        else:
            variables = {**result.coords.variables, None: result.variable}
        for name, variable in variables.items():
            # `_data`, because `.data` would read a variable that is still in its file.
            if name not in result.xindexes and needs_conversion(variable._data):
                variable.data = _convert_arrays(variable.data, convert, needs_conversion)
        return result
    if not hasattr(obj, "dtype"):
        raise InputError(f"expected an xarray object or an array, not {type(obj).__name__}")
    if not needs_conversion(obj):
        return obj
    return obj.map_blocks(convert, meta=convert(obj._meta)) if is_lazy(obj) else convert(obj)
