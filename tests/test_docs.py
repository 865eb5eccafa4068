"""The examples of each page run, in order, in a directory that holds the files they name."""

import glob
import re
import shlex
import subprocess
import types
from pathlib import Path

import pytest

import lvdask as lv
from lvdask import cli

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Small stand-ins for the files of a user."""
    directory = tmp_path_factory.mktemp("files")
    ds = lv.datasets.halos(10_000).drop_vars("in_halo")
    ds.to_netcdf(directory / "snap.hdf5")
    for step in range(3):
        moved = ds.assign_coords(x=(ds["x"] + step) % 100)
        columns = {f"v{axis}": ds["velocity"].sel(axis=axis).variable for axis in "xyz"}
        moved.drop_dims("axis").assign(columns).to_netcdf(directory / f"snap_{step}.nc")
    sea = lv.datasets.ocean(resolution=6, months=4)
    sea.to_netcdf(directory / "ocean.nc")
    for step in range(4):
        sea.isel(time=[step]).to_netcdf(directory / f"ocean_{step}.nc")
    head = 900 * lv.datasets.materials(32, noise=0.05)
    head.values.astype("<i2").tofile(directory / "head.raw")
    fields = "type: short", "dimension: 3", "sizes: 32 32 32", "endian: little", "encoding: raw"
    (directory / "head.nhdr").write_text(
        "\n".join(["NRRD0004", *fields, "data file: head.raw", ""])
    )
    return directory


def run_shell(code):
    if not re.search("^(lvdask|make) ", code, re.MULTILINE):
        subprocess.run(["bash", "-eu"], input=code, text=True, check=True)
        return
    for line in code.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "make":  # these set up and run the tests themselves
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True)
            continue
        assert program == "lvdask"
        words = [name for word in words for name in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
        assert cli.main(words) == 0, line


@pytest.mark.parametrize("page", [p for p in PAGES if "```" in p.read_text()], ids=name_of)
def test_the_examples_run(page, files, tmp_path, monkeypatch):
    blocks = BLOCK.findall(page.read_text())
    assert {language for language, _ in blocks} <= {"python", "sh", "console", "text"}
    for path in files.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    monkeypatch.chdir(tmp_path)
    # `lvdask explore` serves until it is interrupted.
    at_once = types.SimpleNamespace(Event=lambda: types.SimpleNamespace(wait=lambda: None))
    monkeypatch.setattr(cli.explore, "threading", at_once)
    names = {"__name__": __name__}
    for number, (language, code) in enumerate(blocks):
        if language == "python":
            exec(compile(code, f"{page.name}, block {number + 1}", "exec"), names)
        elif language == "sh":
            run_shell(code)
        elif language == "console":
            run_shell("\n".join(re.findall(r"^\$ (.*)", code, re.MULTILINE)))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`([\w.]+)", (ROOT / "docs/api.md").read_text()))
    public = {*lv.__all__, *lv.plot.__all__, *lv.datasets.__all__, *lv.insitu.__all__}
    assert public - {word for name in listed for word in name.split(".")} == set()
