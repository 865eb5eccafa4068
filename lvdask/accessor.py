"""``ds.lv.…`` and ``da.lv.…``: the functions of lvdask as methods."""

import functools
import importlib
import operator
from collections.abc import Callable
from typing import Any

import xarray as xr

_FUNCTIONS = (
    "as_particles",
    "association",
    "cluster_surface",
    "encode_grid",
    "export",
    "extract_shapes",
    "insitu.break_point",
    "insitu.delay_time",
    "insitu.events",
    "insitu.replay",
    "isosurface",
    "isosurface_similarity",
    "explore",
    "measure",
    "project",
    "rank_variables",
    "representative_steps",
    "save",
    "separate",
    "study_parameters",
    "tile",
    "to_cpu",
    "to_dataframe",
    "to_gpu",
    "to_pyvista",
)
_PATHS = {path.rpartition(".")[2]: path for path in _FUNCTIONS}


@xr.register_dataset_accessor("lv")
@xr.register_dataarray_accessor("lv")
class Accessor:
    """``obj.lv.name(...)`` is ``lvdask.name(obj, ...)``."""

    def __init__(self, obj: xr.Dataset | xr.DataArray) -> None:
        self._obj = obj

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _PATHS:
            raise AttributeError(f".lv has no {name!r}; its methods are {', '.join(_PATHS)}")
        function = operator.attrgetter(_PATHS[name])(importlib.import_module("lvdask"))
        return functools.update_wrapper(functools.partial(function, self._obj), function)

    def __dir__(self) -> list[str]:
        return list(_PATHS)
