"""The exception classes, and shared argument checks."""

import importlib
import math
import numbers
from types import ModuleType
from typing import Any


class LvdaskError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(LvdaskError, ValueError):
    """Data or an argument that cannot be used."""


class MissingFileError(LvdaskError, FileNotFoundError):
    """A path or pattern that matches no file."""


class OverwriteError(LvdaskError, FileExistsError):
    """An output path that holds something lvdask did not write."""


class NotFittedError(LvdaskError, RuntimeError):
    """An estimator used before ``fit``."""


class DeviceError(LvdaskError, RuntimeError):
    """A GPU was requested, and none is available."""


class MissingExtraError(LvdaskError, ImportError):
    """An optional library is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or raise an error that names its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        if not isinstance(error, ModuleNotFoundError):
            raise MissingExtraError(
                f"{library} is installed, but fails to import: {error}"
            ) from error
        raise MissingExtraError(
            f"{library} is needed for this: install lvdask with its '{extra}' extra, "
            f'as in pip install "lvdask[{extra}]"'
        ) from error


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    """Return `value` as a float, if it is finite and above zero."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number above zero, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be finite and above zero, not {value!r}")
    return float(value)
