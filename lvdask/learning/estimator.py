"""The base class of the estimators: parameters, repr and saving."""

import inspect
from typing import Any, Self

import sklearn.exceptions
import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, TransformerTags

from lvdask.core import errors
from lvdask.storage.atomic import PathLike
from lvdask.storage.format import get_library_class, save


class NotFittedError(errors.NotFittedError, sklearn.exceptions.NotFittedError):
    """The error of an unfitted estimator, which handlers for either library's class catch."""


class Estimator(BaseEstimator):
    """Base of the estimators, which work with ``clone``, ``Pipeline`` and ``check_is_fitted``.

    A subclass stores each argument of ``__init__`` under its own name, and all that ``fit`` learns
    in one host Dataset, ``self._fitted``. That Dataset is what is saved. The second parameter of
    ``fit`` is ``y``, which a ``Pipeline`` passes by position.
    """

    _fitted: xr.Dataset | None = None

    # scikit-learn's HTML diagram would hide `__repr__` in notebooks, and evaluate every property.
    _repr_html_ = None
    _repr_mimebundle_ = None

    @property
    def _state(self) -> xr.Dataset:
        if self._fitted is None:
            raise NotFittedError(f"this {type(self).__name__} is not fitted: call fit first")
        return self._fitted

    def set_params(self, **params: Any) -> Self:
        """Set constructor parameters, and discard the fitted state."""
        if unknown := set(params) - set(self.get_params()):
            raise errors.InputError(f"{type(self).__name__} has no parameter {unknown.pop()!r}")
        if params:
            self._fitted = None
        return super().set_params(**params)

    def save(self, path: PathLike) -> None:
        """Save the fitted estimator as a Zarr directory, which `lvdask.load` reads back."""
        save(self, path)

    def __repr__(self) -> str:
        names = inspect.signature(type(self)).parameters
        params = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({params})"

    def __dir__(self) -> list[str]:
        return list(object.__dir__(self))  # scikit-learn's would evaluate every property.

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        if hasattr(self, "transform"):
            tags.transformer_tags = TransformerTags(preserves_dtype=["float32"])
        elif hasattr(self, "fit_predict"):
            tags.estimator_type = "clusterer"
        return tags

    def _to_stored(self) -> tuple[dict[str, Any], xr.Dataset]:
        names = inspect.signature(get_library_class(self)).parameters
        return {name: getattr(self, name) for name in names}, self._state

    @classmethod
    def _from_stored(cls, params: dict[str, Any], data: xr.Dataset) -> Self:
        estimator = cls(**params)
        estimator._fitted = data.compute(scheduler="synchronous")
        return estimator
