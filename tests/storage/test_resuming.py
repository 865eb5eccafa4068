"""The conditions under which a command reuses the checkpoints of an unfinished run."""

import argparse
import errno
import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import lvdask as lv
from lvdask.cli.clusters import use_scheduler
from lvdask.cli.resuming import open_resumable_job
from lvdask.io.formats import wrap_read_errors
from lvdask.storage.atomic import get_process_tag, is_process_alive
from lvdask.storage.scratch import use_scratch_directory


@pytest.fixture
def run_failing_job(tmp_path, monkeypatch):
    """Return a function that runs a job that fails after one step, and returns whether it ran."""
    monkeypatch.chdir(tmp_path)
    header = "NRRD0004\ntype: uchar\ndimension: 2\nsizes: 2 2\nencoding: raw\ndata file: b.raw\n"
    Path("a.nhdr").write_text(header)
    Path("b.raw").write_bytes(bytes(4))

    def run_job(error=KeyboardInterrupt, **settings):
        calls, args = [], argparse.Namespace(files=["a.nhdr"], **settings)
        expected_error = pytest.raises((KeyboardInterrupt, lv.InputError))
        with (
            expected_error,
            open_resumable_job(args, Path("out.zarr")) as job,
            wrap_read_errors("a.nhdr"),
        ):
            job.load_or_compute("step", lambda: calls.append(1) or xr.DataArray([1]))
            raise error
        return bool(calls)

    return run_job


def test_detached_data_and_a_model_count_as_input_but_a_log_does_not(run_failing_job):
    assert run_failing_job()
    Path("a.log").write_text("killed")
    assert not run_failing_job()
    Path("b.raw").write_bytes(bytes(5))
    assert run_failing_job()
    for _ in range(2):
        lv.save(xr.DataArray([1]), "model.zarr")
        assert run_failing_job(model="model.zarr")


def test_checkpoints_survive_os_error_but_not_input_error(run_failing_job):
    assert run_failing_job(lv.InputError("invalid input"))
    assert not list(Path().glob(".out*"))
    assert run_failing_job(OSError(errno.EIO, "Input/output error"))
    assert not run_failing_job()


def test_an_earlier_process_with_the_same_pid_is_not_alive():
    assert is_process_alive(get_process_tag())
    assert not is_process_alive(f"{get_process_tag().split('-')[0]}-{os.getpid()}-1")


def test_job_resumes_with_another_worker_count(tmp_path):
    ds = lv.datasets.halos(20_000).chunk(-1)
    expected = lv.separate(ds, eps=0.5).values
    for workers in (4, 2):
        with use_scheduler("threads", workers), use_scratch_directory(tmp_path):
            np.testing.assert_array_equal(lv.separate(ds, eps=0.5), expected)
