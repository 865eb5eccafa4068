"""Loading of saved results of every kind."""

import importlib
from typing import Any

from lvdask.core.errors import InputError
from lvdask.storage import format
from lvdask.storage.atomic import PathLike

_PLAIN_KINDS = ("Dataset", "DataArray", "DataFrame")
_MODULE_BY_KIND = {"Probe": "lvdask.insitu"}


def load(path: PathLike) -> Any:
    """Open what `lvdask.save`, an estimator's ``save`` or the command line wrote.

    Parameters
    ----------
    path : path

    Returns
    -------
    An object of the type that was saved. Large arrays stay on disk until they are used.

    Examples
    --------
    >>> lv.KMeans(2).fit(np.array([[0.0], [1.0], [9.0]])).save(directory / "k.zarr")
    >>> lv.load(directory / "k.zarr").cluster_centers_.ravel()
    array([0.5, 9. ])
    """
    kind, params, data = format.read_result(path)
    if kind in _PLAIN_KINDS:
        return format.decode_plain_object(kind, params, data)
    # Every other kind is named after a public class.
    cls = getattr(importlib.import_module(_MODULE_BY_KIND.get(kind, "lvdask")), kind, None)
    if not (isinstance(cls, type) and issubclass(cls, format.Storable)):
        raise InputError(f"{path} holds a {kind!r}, which this lvdask does not know: upgrade it")
    return cls._from_stored(params, data)
