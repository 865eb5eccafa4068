"""Files that reference other files, and results that are opened as input."""

import h5py
import numpy as np
import pytest

import lvdask as lv
from lvdask.io.companions import list_with_companions


@pytest.mark.parametrize("chunks", [None, (4, 3)])
def test_snapshot_is_read_through_an_external_link(tmp_path, chunks):
    position = np.random.default_rng(0).random((10, 3))
    with h5py.File(tmp_path / "values.h5", "w") as file:
        file.create_dataset("dark/Coordinates", data=position, chunks=chunks)
    with h5py.File(snapshot := tmp_path / "snap.hdf5", "w") as file:
        file.create_group("Header").attrs.update(BoxSize=1.0, NumPart_ThisFile=[0, 10])
        file["PartType1"] = h5py.ExternalLink("values.h5", "dark")
        file["other"] = np.zeros(1000)
    np.testing.assert_array_equal(lv.open_particles(snapshot)["y"], position[:, 1])
    assert list_with_companions([str(snapshot)]) == [str(snapshot), str(tmp_path / "values.h5")]


def test_pvtu_pieces_and_virtual_sources_are_companions(tmp_path):
    (tmp_path / "a.pvtu").write_text(
        '<VTKFile type="PUnstructuredGrid"><Piece Source="a_0.vtu"/></VTKFile>'
    )
    layout = h5py.VirtualLayout((4,), "f8")
    layout[:] = h5py.VirtualSource("part.h5", "values", (4,))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("deep/values", layout)
    paths = list_with_companions([str(tmp_path / "a.pvtu"), str(tmp_path / "all.h5")])
    assert paths == [str(tmp_path / name) for name in ("a.pvtu", "a_0.vtu", "all.h5", "part.h5")]


def test_result_is_checked_when_it_is_opened_as_input(tmp_path):
    ds = lv.datasets.halos(100).chunk(particle=50)
    lv.save(ds, path := tmp_path / "a.zarr")
    opened = lv.open_particles(path)
    lv.save(ds, path)
    with pytest.raises(lv.InputError, match="was replaced"):
        opened.compute()
    (path / "x/1").unlink()
    with pytest.raises(lv.InputError, match="is damaged: x"):
        lv.open_particles(path)
