"""Tracks and collections of shapes, exported and then read by other libraries."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv
from tests.surfaces.reference import create_ball

pyvista = pytest.importorskip("pyvista")


def create_tracks():
    x = np.array([[8.0, 9, 0, 1], [4, 5, np.nan, np.nan]])
    dims = ("trajectory", "step")
    return xr.Dataset(
        {
            "center": ((*dims, "axis"), np.stack([x, x * 0 + 2], axis=-1)),
            "similarity": (dims, x / 10),
            "lost": (dims, np.isnan(x)),
        },
        {"trajectory": [3, 7], "step": range(4), "axis": ["x", "y"], "x": (dims, x)},
        {"featureType": "trajectory", "box_min": [0, 0], "box_max": [10, 10], "periodic": [1, 1]},
    )


def test_track_lines_end_when_lost_and_break_at_periodic_boundaries(tmp_path):
    lv.export(create_tracks(), tmp_path / "paths.vtp")
    loaded = pyvista.read(tmp_path / "paths.vtp")
    assert loaded.points[loaded.lines.reshape(-1, 3)[:, 1:], 0].tolist() == [[8, 9], [0, 1], [4, 5]]
    assert loaded["trajectory"].tolist() == [3, 3, 3, 3, 7, 7]
    assert loaded["step"].tolist() == [0, 1, 2, 3, 0, 1]
    np.testing.assert_allclose(loaded["similarity"], loaded.points[:, 0] / 10)
    assert lv.to_pyvista(create_tracks().isel(trajectory=1)).n_lines == 1
    assert lv.to_pyvista(create_tracks().isel(step=0)).n_lines == 0


def test_shapes_become_one_mesh_or_their_table(tmp_path):
    shapes = lv.extract_shapes(create_ball(10), levels=[-0.8, -0.5], min_points=1)
    for name, collection in {"shapes": shapes, "index": lv.ShapeIndex(np.eye(2), shapes)}.items():
        lv.export(collection, tmp_path / f"{name}.vtp")
        loaded = pyvista.read(tmp_path / f"{name}.vtp")
        second = loaded.regular_faces[loaded["shape"][loaded.regular_faces[:, 0]] == 1]
        expected = shapes[1]["vertices"].values[shapes[1]["faces"].values]
        np.testing.assert_array_equal(loaded.points[second], expected)
        assert set(loaded["level"][second].flat) == {-0.5}
    lv.export(shapes, tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv", index_col="shape")
    np.testing.assert_allclose(table["area"], shapes.table["area"])
    for empty in (shapes[:0], lv.ShapeIndex(np.eye(2))):
        with pytest.raises(lv.InputError, match="holds no mesh"):
            lv.export(empty, tmp_path / "none.ply")
