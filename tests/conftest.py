import json
import os
from pathlib import Path

import dask
import hypothesis
import pytest

import lvdask as lv
from lvdask.core.devices import require_gpu
from lvdask.kernels.launch import KERNELS
from lvdask.storage.atomic import write_atomically

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_sessionfinish(session):
    """Record the types that kernels ran with, for which test_gpu_build.py then compiles them."""
    for kernel in KERNELS:
        if "for_cpu" in vars(kernel) and (signatures := kernel.for_cpu.signatures):
            # Signatures differ in one dtype, so the first and last represent the rest.
            extreme_signatures = [
                [(str(getattr(kind, "dtype", kind)), getattr(kind, "ndim", 0)) for kind in kinds]
                for kinds in dict.fromkeys([signatures[0], signatures[-1]])
            ]
            path = session.config.cache.mkdir("kernels") / f"{kernel.__module__}.{kernel.__name__}"
            with write_atomically(path, remove_orphaned_drafts=False) as draft:
                draft.write_text(json.dumps(extreme_signatures))


def pytest_collection_modifyitems(items):
    try:
        require_gpu()
    except lv.DeviceError:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def put(request):
    """Move an array or an xarray object to the device under test."""
    return lv.to_gpu if request.param == "gpu" else lv.to_cpu


@pytest.fixture(scope="session")
def data():
    """The directory of real data."""
    directory = Path(os.environ.get("LVDASK_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        pytest.skip("no real data: set LVDASK_TEST_DATA to its directory")
    return directory


@pytest.fixture(scope="session")
def _cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        yield cluster


@pytest.fixture
def client(_cluster):
    """Run the test on two worker processes."""
    with _cluster.get_client() as client:
        yield client


@pytest.fixture
def no_compute():
    """A context in which any Dask computation fails the test."""

    def fail_on_compute(*args, **kwargs):
        pytest.fail("a lazy call computed something")

    return lambda: dask.config.set(scheduler=fail_on_compute)
