import inspect
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from sklearn.base import clone

import lvdask as lv
from lvdask.core.devices import is_on_gpu, require_gpu

IMPORT = """
import os, sys, warnings
import numpy as np, xarray as xr

def state():
    return dict(os.environ), list(warnings.filters), np.geterr(), dict(xr.get_options())

before = state()
import lvdask.cli
assert state() == before
assert hasattr(xr.Dataset, "lv")
heavy = {"dask", "numba", "torch", "holoviews", "sklearn", "cupy"} & set(sys.modules)
assert not heavy, heavy
"""


def test_importing_is_light_and_changes_nothing():
    subprocess.run([sys.executable, "-c", IMPORT], check=True)


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(lv, name).__doc__ for name in lv.__all__)


def test_the_accessor_has_each_function_that_takes_an_xarray_object():
    non_xarray_functions = {"count_features", "load", "progress", "scratch", "track"}
    functions = {
        name: getattr(module, name)
        for module in (lv, lv.insitu)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
        and not (name.startswith("open_") or name in non_xarray_functions)
    }
    accessor = xr.Dataset().lv
    assert {name: getattr(accessor, name).__wrapped__ for name in dir(accessor)} == functions


@pytest.mark.parametrize("name", [n for n in lv.__all__ if hasattr(getattr(lv, n), "fit")])
def test_estimators_follow_scikit_learn(name):
    estimator = getattr(lv, name)(seed=3)
    assert clone(estimator).get_params() == estimator.get_params()
    assert eval(repr(estimator), {name: type(estimator)}).seed == 3


def test_a_gpu_is_used_or_its_absence_is_an_error():
    try:
        require_gpu()
    except lv.DeviceError:
        with pytest.raises(lv.DeviceError, match="device='cpu'"):
            lv.to_gpu(np.ones(3))
    else:
        ds = lv.datasets.halos(50).chunk(particle=20)
        assert is_on_gpu(lv.to_gpu(ds).compute()["x"].data)
        xr.testing.assert_identical(lv.to_cpu(lv.to_gpu(ds)), ds)
