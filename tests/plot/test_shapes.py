import numpy as np
import pytest
import xarray as xr

import lvdask as lv


def test_level_similarity_outlines_blocks():
    coords = {"level": ("shape", [1, 2, 3, 9]), "points": ("shape", [1] * 4)}
    codes = xr.DataArray([[1, 0.1], [1, 0], [1, -0.1], [0, 1]], coords, ("shape", "latent"))
    image, boxes, dots = lv.plot.level_similarity(matrix := lv.isosurface_similarity(codes))
    np.testing.assert_allclose(image.data[::-1], matrix)
    assert boxes.array().tolist() == [[-0.5, -0.5, 2.5, 2.5], [2.5, 2.5, 3.5, 3.5]]
    assert dots.array().tolist() == [[1, 1], [3, 3]]
    with pytest.raises(lv.InputError, match="isosurface_similarity"):
        lv.plot.level_similarity(codes)


def test_matches_are_drawn_after_the_query(tmp_path):
    meshes = lv.datasets.solids(1, ["ring", "star", "hook"], size=20)
    shapes = lv.Shapes.from_meshes(meshes, "$\\b{x}$")
    index = lv.ShapeIndex(np.array([[1, 0], [0, 1], [3, 4]]), shapes)
    figure = lv.plot.matches(index, matches := index.query(0), 0)
    titles = [part.opts.get("plot", "bokeh").kwargs["title"].split("\n")[0] for part in figure]
    assert titles == ["query: shape 0", "shape 2: 0.60", "shape 1: 0.00"]
    redder = [part.data[..., 0].mean() > part.data[..., 2].mean() for part in figure]
    assert redder == [True, False, False]
    lv.plot.save_png(lv.plot.matches(shapes, matches[:1], meshes[0]), tmp_path / "matches.png")
    with pytest.raises(lv.InputError, match="not from these shapes"):
        lv.plot.matches(shapes[:2], matches)
    with pytest.raises(lv.InputError, match="pass the Shapes"):
        lv.plot.matches(lv.ShapeIndex(np.eye(3)), matches)
