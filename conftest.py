"""Set-up for the examples in docstrings."""

import numpy as np
import pytest
import xarray as xr

import lvdask as lv


@pytest.fixture(autouse=True)
def _add_doctest_names(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(lv=lv, np=np, xr=xr, directory=request.getfixturevalue("tmp_path"))
