"""Replacing an output loses and exposes nothing."""

import argparse
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import xarray as xr

import lvdask as lv
from lvdask.cli.resuming import open_resumable_job
from lvdask.storage import atomic
from lvdask.storage.permissions import walk_tree

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def _set_permissive_umask():
    previous_umask = os.umask(0o002)
    yield
    os.umask(previous_umask)


def create_dataset(value):
    return xr.Dataset({"value": ("row", [value])})


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("change", ["derived", "modified", "part", "file in array"])
def test_store_that_another_program_wrote_is_not_replaced(tmp_path, change):
    path = tmp_path / "result.zarr"
    lv.save(create_dataset(1), path, {"part": create_dataset(1)})
    if change == "derived":
        xr.open_zarr(path).to_zarr(path := tmp_path / "copy.zarr", zarr_format=2)
    elif change == "modified":
        xr.open_zarr(path).load().assign(value=("row", [5])).to_zarr(path, mode="a")
    elif change == "part":
        create_dataset(5).to_zarr(path / "part", mode="w", zarr_format=2)
    else:
        (path / "value/notes.txt").write_text("notes")
    with pytest.raises(FileExistsError, match="lvdask did not write"):
        lv.save(create_dataset(2), path)


def test_format_1_result_is_replaced_only_if_its_header_was_written_last(tmp_path):
    path = shutil.copytree(FIXTURES / "attributes_format_1.zarr", tmp_path / "result.zarr")
    os.utime(path / ".zattrs", (0, 0))
    with pytest.raises(FileExistsError, match="lvdask did not write"):
        lv.save(create_dataset(2), path)
    (path / ".zattrs").touch()
    lv.save(create_dataset(2), path)
    assert list(lv.load(path)) == ["value"]


def test_copied_result_is_replaced(tmp_path):
    lv.save(create_dataset(1), tmp_path / "result.zarr")
    path = shutil.copytree(tmp_path / "result.zarr", tmp_path / "copy", copy_function=shutil.copy)
    lv.save(create_dataset(2), path)
    assert lv.load(path)["value"].values.tolist() == [2]


def test_each_entry_keeps_its_permissions(tmp_path):
    path = tmp_path / "result.zarr"
    lv.save(create_dataset(1), path, {"part": create_dataset(1)})
    for entry in walk_tree(path):
        entry.chmod(0o750 if entry.is_dir() else 0o640)
    (path / "part").chmod(0o700)
    lv.save(create_dataset(2).assign(added=1), path, {"part": create_dataset(2)})
    modes = {entry: get_mode(entry) for entry in walk_tree(path)}
    assert modes.pop(path / "part") == 0o700
    assert {(entry.is_dir(), mode) for entry, mode in modes.items()} == {
        (True, 0o750),
        (False, 0o640),
    }


def test_intermediate_data_of_private_output_is_private(tmp_path):
    path = tmp_path / "result.nc"
    lv.export(create_dataset(1), path)
    assert get_mode(path) == 0o664
    path.chmod(0o600)
    with open_resumable_job(argparse.Namespace(), path), atomic.write_atomically(path) as draft:
        draft.write_text("private")
        assert [get_mode(entry) for entry in tmp_path.iterdir() if entry != path] == [0o700] * 2
    assert [get_mode(entry) for entry in tmp_path.iterdir()] == [0o600]


@pytest.mark.parametrize(
    ("write", "name", "protected"),
    [
        (lv.save, "a.zarr", "a.zarr"),
        (lv.save, "a.zarr", "a.zarr/value/0"),
        (lv.export, "a.nc", "a.nc"),
    ],
)
def test_write_protected_output_is_not_replaced(tmp_path, write, name, protected):
    write(create_dataset(1), tmp_path / name)
    (tmp_path / protected).chmod(0o555)
    with pytest.raises(FileExistsError, match="write-protected"):
        write(create_dataset(2), tmp_path / name)
    assert xr.load_dataset(tmp_path / name)["value"].values.tolist() == [1]
    assert os.listdir(tmp_path) == [name]  # noqa: PTH208


def test_undeletable_old_version_is_never_loaded(tmp_path, monkeypatch):
    path = tmp_path / "result.zarr"
    lv.save(create_dataset(1), path)
    monkeypatch.setattr(atomic, "_remove_path", lambda path: None)
    lv.save(create_dataset(2), path)
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError):
        lv.load(path)


def test_concurrent_saves_all_succeed(tmp_path):
    path = tmp_path / "result.zarr"
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda value: lv.save(create_dataset(value), path), range(24)))
    assert lv.load(path)["value"].values[0] in range(24)
    assert list(tmp_path.iterdir()) == [path]


def test_scratch_removes_only_directories_of_ended_processes(tmp_path):
    ended_tag = f"{atomic.get_process_tag().rpartition('-')[0]}-1"
    with lv.scratch(tmp_path):
        (active,) = tmp_path.iterdir()
        (tmp_path / f".lvdask-scratch.{ended_tag}.abc").mkdir()
        (remote := tmp_path / ".lvdask-scratch.otherhost-1-1.abc").mkdir()
        with lv.scratch(tmp_path):
            pass
        assert set(tmp_path.iterdir()) == {active, remote}


def test_copied_format_1_result_with_parts_is_replaced_unless_modified(tmp_path):
    path = shutil.copytree(FIXTURES / "particles_v1.zarr", tmp_path / "result.zarr")
    for entry in walk_tree(path):  # Each header was copied before the arrays.
        os.utime(entry, (2, 2) if entry.name == ".zattrs" else (3, 3))
    os.utime(path / "label/.zarray", (1, 1))
    with pytest.raises(FileExistsError, match="newer than its format 1 header"):
        lv.save(create_dataset(2), path)
    os.utime(path / "label/.zarray", (3, 3))
    lv.save(create_dataset(2), path)
    assert list(lv.load(path)) == ["value"]


def test_draft_is_private_after_a_save_was_killed_between_renames(tmp_path):
    (tmp_path / ".result.lvdask-previous").mkdir(0o700)
    with atomic.write_atomically(tmp_path / "result") as draft:
        draft.mkdir()
        assert [get_mode(entry) for entry in tmp_path.iterdir()] == [0o700] * 2
