"""Every kernel compiles for sm_90, with or without a GPU.

Each is built for the argument types that an earlier run of the other tests launched it with.
"""

import importlib
import json
import os
import pkgutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import lvdask
from lvdask.kernels.launch import KERNELS

cupy = pytest.importorskip("cupy")

for module in pkgutil.walk_packages(lvdask.__path__, "lvdask."):
    if "@kernel" in Path(importlib.util.find_spec(module.name).origin).read_text():
        importlib.import_module(module.name)


def cuda_type(dtype, ndim):
    from cupyx.jit import _cuda_types

    if ndim:
        return _cuda_types.CArray(np.dtype(dtype), ndim, True, True)
    return _cuda_types.Scalar(np.dtype(dtype))


def compile_kernel(kernel, signature, pch_directory):
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import compiler
    from cupyx.jit import _compile, _cuda_types

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code = _compile.transpile(
            kernel.for_gpu._func,
            ['extern "C"', "__global__"],
            "cuda",
            tuple(cuda_type(*argument) for argument in signature),
            _cuda_types.void,
        ).code
    cupy_include = Path(cupy.__file__).parent / "_core/include"
    include_paths = [
        cupy_include,
        *(cupy_include / "cupy/_cccl").iterdir(),
        find_nvidia_header_directory("cudart"),
    ]
    source = '#include "cupy/carray.cuh"\n#include "cupy/atomics.cuh"\n' + code
    options = ["-arch=sm_90", "--std=c++17", "--device-as-default-execution-space"]
    options += ["-DCUPY_JIT_MODE", *(f"-I{path}" for path in include_paths)]
    # Parsing CuPy's headers takes most of the time, so they are precompiled once per process.
    options += ["-pch", f"-pch-dir={pch_directory}"]
    program = compiler._NVRTCProgram(source, "kernel.cu", method="cubin")
    return program.compile(tuple(options))[0]


@pytest.fixture(scope="module")
def pch_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pch")


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda k: f"{k.__module__}.{k.__name__}")
def test_kernel_compiles_for_sm_90(kernel, cache, pch_directory):
    noted = cache.mkdir("kernels") / f"{kernel.__module__}.{kernel.__name__}"
    if not noted.exists():
        # `make test` runs everything, so there a kernel that no test ran is a gap in the tests.
        report = pytest.fail if os.environ.get("LVDASK_ALL_TESTS") else pytest.skip
        report("no test ran this kernel")
    for signature in json.loads(noted.read_text()):
        assert compile_kernel(kernel, signature, pch_directory).startswith(b"\x7fELF")
