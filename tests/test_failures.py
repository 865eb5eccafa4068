"""Results are unchanged when a worker, a save or a command is killed."""

import collections
import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import xarray as xr
from distributed import Client, WorkerPlugin

import lvdask as lv
from lvdask.cli import main
from lvdask.parallel import chunking
from lvdask.particles import autoencoder
from lvdask.surfaces import graphs
from lvdask.volumes import tables


class KillWorkerOnce(WorkerPlugin):
    """Kills the first worker that finishes a few tasks, while `trigger_file` exists."""

    def __init__(self, trigger_file):
        self.trigger_file, self.finished_count = trigger_file, 0

    def transition(self, key, start, finish, **kwargs):
        if (start, finish) == ("executing", "memory") and self.trigger_file.exists():
            self.finished_count += 1
            if self.finished_count % 4 == 0:
                try:
                    self.trigger_file.unlink()
                except FileNotFoundError:  # the other worker was first
                    return
                os._exit(1)


@pytest.fixture(scope="module")
def pipelines():
    ds = lv.datasets.halos(4000).chunk(particle=500)
    model = lv.PatchAutoencoder(radius=5.0, max_steps=10).fit(ds)
    rng = np.random.default_rng(0)
    steps = xr.DataArray(
        rng.random((3, 16, 16, 16)).cumsum(1), dims=["time", *"zyx"], name="a"
    ).chunk(8)

    def encode_in_scratch(directory):
        with lv.scratch(directory):
            return model.transform(ds).values

    def save_mesh(directory):
        lv.isosurface(steps[0], 3.0).to_zarr(directory / "mesh.zarr")
        return lv.load(directory / "mesh.zarr")["faces"].values

    return {
        "encode": lambda _: model.transform(ds).values,
        "encode through files": encode_in_scratch,
        "k-means": lambda _: lv.KMeans(3).fit_predict(ds["velocity"]).values,
        "separate": lambda _: lv.separate(ds, eps=2.0, min_samples=3).values,
        "voxel2vec": lambda _: lv.Voxel2Vec(bins=16).fit(steps).similarity().values,
        "association": lambda _: lv.association(steps, bins=16)["association"].values,
        "isosurface": save_mesh,
        "shapes": lambda _: (
            lv.extract_shapes(steps[0], n_levels=4, min_points=1).table["area"].to_numpy()
        ),
    }


@pytest.fixture(scope="module")
def failing_cluster(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        trigger_file = tmp_path_factory.mktemp("trigger") / "kill"
        client.register_plugin(KillWorkerOnce(trigger_file))
        yield client, trigger_file


@pytest.mark.parametrize(
    "name",
    [
        "encode",
        "encode through files",
        "k-means",
        "separate",
        "voxel2vec",
        "association",
        "isosurface",
        "shapes",
    ],
)
def test_a_killed_worker_changes_nothing(pipelines, failing_cluster, tmp_path, name):
    import dask

    (client, trigger_file), expected = failing_cluster, pipelines[name](tmp_path)
    client.wait_for_workers(2, timeout=60)
    trigger_file.touch()
    with client.as_current(), dask.config.set(scheduler="dask.distributed"):
        actual = pipelines[name](tmp_path)
    assert not trigger_file.exists()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


SAVE_LOOP_SCRIPT = """
import itertools, sys, numpy as np, xarray as xr, lvdask as lv
for k in itertools.count():
    array = xr.DataArray(np.full(8, k)).chunk(2)
    lv.save(array, sys.argv[1], {"part": array})
    print(flush=True)
"""


def test_a_save_killed_at_any_moment_leaves_one_complete_result(tmp_path):
    path, rng = tmp_path / "a.zarr", random.Random(0)
    for _ in range(8):
        with subprocess.Popen(
            [sys.executable, "-c", SAVE_LOOP_SCRIPT, path], stdout=subprocess.PIPE
        ) as saver:
            assert saver.stdout.readline()
            time.sleep(rng.uniform(0, 0.1))
            saver.kill()
        assert len({*lv.load(path).values, *lv.load(path / "part").values}) == 1
    lv.save(xr.DataArray([1]), path)
    assert list(tmp_path.iterdir()) == [path]


FULL_DISK_SCRIPT = """
import resource, sys, numpy as np, xarray as xr, lvdask as lv
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
lv.save(xr.DataArray(np.random.default_rng(0).random(10**5)).chunk(30_000), sys.argv[1])
"""


def test_a_full_disk_leaves_the_earlier_result(tmp_path):
    pytest.importorskip("resource")
    lv.save(xr.DataArray([1, 2]), tmp_path / "a")
    run = subprocess.run(
        [sys.executable, "-B", "-c", FULL_DISK_SCRIPT, tmp_path / "a"], capture_output=True
    )
    assert b"File too large" in run.stderr
    assert lv.load(tmp_path / "a").values.tolist() == [1, 2]


def count_calls(monkeypatch, module, name):
    """Count a function's calls, and raise KeyboardInterrupt at call number ``calls["stop"]``."""
    calls, function = collections.Counter(), getattr(module, name)

    def count_and_call(*args, **kwargs):
        calls["count"] += 1
        if calls["count"] == calls["stop"]:
            raise KeyboardInterrupt
        return function(*args, **kwargs)

    monkeypatch.setattr(module, name, count_and_call)
    return calls


def test_the_particle_command_resumes_from_its_finished_tiles(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lv.datasets.halos(3000).to_netcdf("snap.nc")
    arguments = [
        "particles",
        "snap.nc",
        "-o",
        "out.zarr",
        "--radius",
        "5",
        "--chunks",
        "500",
        "--scheduler",
        "synchronous",
        "-q",
    ]
    assert main(arguments) == 0
    expected = lv.load("out.zarr").compute()
    tile_calls, fit_calls = (
        count_calls(monkeypatch, autoencoder, "encode_tile"),
        count_calls(monkeypatch, lv.PatchAutoencoder, "fit"),
    )

    def interrupt_command():
        tile_calls.clear(), fit_calls.clear()
        tile_calls["stop"] = 5
        assert main(arguments) == 130
        xr.testing.assert_identical(lv.load("out.zarr"), expected)
        tile_calls.clear(), fit_calls.clear(), capsys.readouterr()

    interrupt_command()
    assert main(arguments) == 0
    assert (tile_calls["count"], fit_calls["count"]) == (2, 0)
    xr.testing.assert_identical(lv.load("out.zarr"), expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.png", "out.zarr", "snap.nc"]

    interrupt_command()
    assert main([*arguments, "--seed", "1"]) == 0
    assert (tile_calls["count"], fit_calls["count"]) == (6, 1)

    expected = lv.load("out.zarr").compute()
    interrupt_command()
    lv.datasets.halos(3000, seed=1).to_netcdf("snap.nc")
    assert main(arguments) == 0
    assert (tile_calls["count"], fit_calls["count"]) == (6, 1)
    assert "restarting" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "module", "task"),
    [
        ("volume", tables, "count_block"),
        ("isosurface --level 0.5 --no-picture", graphs, "_spill_block"),
    ],
)
def test_volume_commands_resume_from_their_finished_chunks(
    tmp_path, monkeypatch, command, module, task
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(chunking, "CHUNK_BYTES", 2**14)
    field = xr.DataArray(np.random.default_rng(0).random((48, 16, 16)), dims=list("zyx"), name="a")
    field.to_netcdf("a.nc")
    arguments = f"{command} a.nc -o out.zarr --scheduler synchronous -q".split()
    calls = count_calls(monkeypatch, module, task)
    assert main(arguments) == 0
    expected, chunks = lv.load("out.zarr").compute(), calls.pop("count")
    calls["stop"] = 4
    assert main(arguments) == 130
    calls.clear()
    assert main(arguments) == 0
    assert calls["count"] == chunks - 3
    xr.testing.assert_identical(lv.load("out.zarr"), expected)


def test_scratch_gives_the_same_results_and_cleans_up(put, tmp_path):
    ds = put(lv.datasets.halos(3000).chunk(particle=(0, 1000, 2000)))
    model = lv.PatchAutoencoder([], radius=5.0, max_steps=10).fit(ds)
    with lv.scratch(tmp_path):
        lazy = [
            model.transform(ds),
            lv.separate(ds, eps=2.0),
            lv.separate(ds, np.zeros(3000, bool), 2.0),
        ]
        z, groups, none = (lv.to_cpu(result).values for result in lazy)
    np.testing.assert_allclose(z, lv.to_cpu(model.transform(ds)), atol=1e-5)
    np.testing.assert_array_equal(groups, lv.to_cpu(lv.separate(ds, eps=2.0)))
    assert (none == -1).all()
    assert not list(tmp_path.iterdir())
    with pytest.raises(lv.InputError, match=r"inside lv\.scratch"):
        lazy[0].compute()
