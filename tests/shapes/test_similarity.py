import numpy as np
import pytest
import xarray as xr

import lvdask as lv


def create_codes(rows, levels, points=1, source="a"):
    columns = {"level": levels, "points": points, "source": source}
    coords = {
        name: ("shape", np.broadcast_to(values, len(rows))) for name, values in columns.items()
    }
    return xr.DataArray(np.array(rows, float), coords, ("shape", "latent"))


def test_a_level_is_the_sum_of_its_shapes_by_size():
    codes = create_codes([[0, 5], [2, 0], [1, 0], [0, 1]], [7, 7, -1, np.nan], [30, 40, 9, 9])
    matrix = lv.isosurface_similarity(codes)
    np.testing.assert_allclose(matrix, [[1, 0.8], [0.8, 1]])
    assert matrix["level"].values.tolist() == [-1, 7]
    assert matrix["shapes"].values.tolist() == [1, 2]


@pytest.mark.parametrize("scale", [1, 200])
def test_blocks_and_their_representatives(scale):
    rows = np.eye(5)[np.repeat([0, 1, 0], np.multiply([4, 3, 5], scale))]
    rows[:, 4] = 0.2 * np.repeat([-1, 0, 1, 0.1, 1, -1, 0, 0, 1, 1, -1, -1], scale)
    codes = create_codes(rows, np.arange(len(rows)))
    matrix = lv.isosurface_similarity(codes)
    sizes = np.bincount(matrix["block"])
    np.testing.assert_allclose(sizes / scale, [4, 3, 5], atol=0.02)
    assert (np.flatnonzero(matrix["representative"]) // scale).tolist() == [1, 6, 7]
    assert lv.isosurface_similarity(codes, 5)["representative"].sum() == 5
    assert not lv.isosurface_similarity(codes[: 4 * scale])["block"].any()


def test_the_lower_of_two_tied_levels_is_the_representative():
    for rows in np.random.default_rng(0).normal(size=(30, 2, 16)):
        matrix = lv.isosurface_similarity(create_codes(rows, [0, 1]), 1)
        assert matrix["representative"].values.tolist() == [True, False]


def test_skin_and_bone_are_separate_blocks(data):
    (head,) = lv.open_volume(data / "volumes/headsq/quarter.nhdr").values()
    shapes = lv.extract_shapes(head.compute(), levels=range(400, 1700, 100))
    codes = lv.ShapeAutoencoder(max_steps=0).fit(shapes).transform(shapes)
    matrix = lv.isosurface_similarity(codes, 2)
    skin, bone = slice(400, 900), slice(1150, 1600)
    assert (matrix["block"].loc[skin] == 0).all()
    assert (matrix["block"].loc[bone] == 1).all()
    assert matrix.loc[skin, bone].max() + 0.3 < min(matrix.loc[s, s].min() for s in (skin, bone))


def test_bad_calls():
    two = create_codes(np.eye(3), [1, 2, 1], source=["a", "a", "b"])
    assert lv.isosurface_similarity(two, source="b").shape == (1, 1)
    for codes, options, message in (
        (two, {}, "choose source= 'a', 'b'"),
        (two, {"source": "c"}, "source must be"),
        (two, {"source": "a", "n": 3}, "n is 3"),
        (create_codes(np.eye(2), np.nan), {}, "no levels"),
        (np.eye(2), {}, "no levels"),
        (create_codes(np.ones((9000, 1)), np.arange(9000)), {}, "8,192 levels"),
    ):
        with pytest.raises(lv.InputError, match=message):
            lv.isosurface_similarity(codes, **options)
