import json
import pickle

import numpy as np
import pytest
import scipy.sparse

import lvdask as lv
from lvdask.neighbors.tile_layout import TileLayout
from lvdask.storage.checkpoints import read_checkpoint, write_checkpoint
from lvdask.volumes.tables import CooccurrenceTable


def test_records_and_arrays_are_restored(tmp_path):
    pairs = scipy.sparse.csr_array([[0, 2], [0, 0]])
    table = CooccurrenceTable(np.arange(2), np.array([2**62, 1]), pairs)
    layout = TileLayout(np.empty(0, np.int64), np.arange(6.0).reshape(2, 3).T)
    result = ([table, layout], {"dtype": np.dtype("f4"), 1: np.float32(0.1), "absent": None})
    assert write_checkpoint(result, tmp_path / "0") is result
    restored = read_checkpoint(tmp_path / "0")
    assert repr(restored) == repr(result)
    assert restored[0][0].pairs.toarray().tolist() == [[0, 2], [0, 0]]


@pytest.mark.parametrize(
    "structure",
    [
        ["record", "pathlib", "Path", ["dict", []]],
        ["record", "lvdask.core.errors", "InputError", ["dict", []]],
        ["record", "lvdask.__main__", "run", ["dict", []]],
    ],
)
def test_only_records_are_constructed(tmp_path, structure):
    (tmp_path / "0").write_text(json.dumps([0, structure]))
    with pytest.raises(lv.InputError, match="unknown entry"):
        read_checkpoint(tmp_path / "0")


def test_truncated_and_pickled_files_are_rejected(tmp_path):
    path = tmp_path / "0"
    write_checkpoint(np.arange(9), path)
    for content in (path.read_bytes()[:-1], pickle.dumps(np.arange(9))):
        path.write_bytes(content)
        with pytest.raises(lv.InputError, match="is damaged"):
            read_checkpoint(path)
