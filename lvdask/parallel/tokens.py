"""Deterministic tokens for task keys, at a cost that does not grow with the data."""

import dataclasses
import functools
import hashlib
import types
import uuid
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from lvdask.core.devices import Array, is_lazy

MAX_HASHED_BYTES = 2**18
"""A larger in-memory input gets a random token: hashing it costs as much as a kernel."""

_MAX_HASHED_ARGUMENT_BYTES = 2**23  # Task arguments include the weights of models.
_STABLE_PACKAGES = {"lvdask", "builtins", "_operator", "dask"}
_LITERAL_TYPES = {type(None), bool, int, float, complex, str, bytes, slice, range}


def compute_token(*values: Any) -> str:
    """Return a token that is equal for equal values, in any process.

    Unlike with `dask.tokenize.tokenize`, a large or GPU array within the values makes it random.
    """
    return hash_text(repr(_normalize_value(values)))


def hash_text(text: str) -> str:
    """Return a token of 32 hexadecimal digits."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def is_cheap_to_hash(array: Array) -> bool:
    """Return whether `array` is a NumPy array of at most `MAX_HASHED_BYTES`."""
    return type(array) is np.ndarray and array.nbytes <= MAX_HASHED_BYTES


def snapshot_array(array: Array) -> tuple[Array, str]:
    """Return an in-memory array as the input of a graph, and its token.

    A small host array is hashed, and copied so that later writes cannot invalidate the token.
    """
    if is_cheap_to_hash(array):
        array = array.copy()
        return array, compute_token(array)
    return array, uuid.uuid4().hex


def _normalize_value(value: Any) -> Any:
    """Return nested literals whose ``repr`` identifies `value`."""
    cls = type(value)
    if cls in _LITERAL_TYPES:
        return value
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
        # In other packages a name may be defined again, as in a notebook.
        package = str(value.__module__).partition(".")[0]
        if package in _STABLE_PACKAGES and "<" not in value.__qualname__:
            return "global", value.__module__, value.__qualname__
    elif isinstance(value, tuple | list):
        return cls.__qualname__, [_normalize_value(item) for item in value]
    elif isinstance(value, dict):
        return cls.__qualname__, [_normalize_value(item) for item in value.items()]
    elif isinstance(value, functools.partial):
        return "partial", _normalize_value((value.func, value.args, value.keywords))
    elif dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return _normalize_value(cls), _normalize_value(fields)
    elif hasattr(value, "dtype") and hasattr(value, "nbytes") and not is_lazy(value):
        return "array", _hash_array(value)
    return "object", tokenize(value)


def _hash_array(array: Array) -> Any:
    is_numpy = type(array) is np.ndarray or isinstance(array, np.generic)
    if not is_numpy or array.dtype.hasobject or array.nbytes > _MAX_HASHED_ARGUMENT_BYTES:
        return uuid.uuid4().hex
    return array.dtype.descr, array.shape, hashlib.sha256(array.tobytes()).hexdigest()
