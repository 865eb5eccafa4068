import numpy as np
import pytest

import lvdask as lv
from tests.dashboard.browser import expect
from tests.dashboard.test_particle_page import MARKUP


@pytest.fixture(scope="module")
def index():
    volume = lv.datasets.scattered_solids(2, ["ring", "star"], 20)
    shapes = lv.extract_shapes(volume, levels=[0.2, 0.25, 0.3], min_points=50, source=MARKUP)
    shapes += lv.datasets.solids(2, "ring", 20)
    model = lv.ShapeAutoencoder(depth=4, max_steps=0).fit(shapes)
    return lv.ShapeIndex(model.transform(shapes), shapes, model)


def test_opening_and_saving(index, tmp_path):
    app, shapes = lv.explore(index), index.shapes
    app.save(tmp_path / "saved.zarr")
    for arguments in (
        [tmp_path / "saved.zarr"],
        [shapes, index.codes.values],
        [shapes, index.model],
    ):
        assert list(lv.explore(*arguments).matches.index) == list(app.matches.index)
    app.query(scope="other")
    assert sorted(app.matches.index) == [24, 25]
    for call, message in (
        (lambda: app.query(26), "no shape 26"),
        (lambda: app.query(k=99), "k must be at most 23"),
        (lambda: lv.explore(lv.ShapeIndex(index.codes)), "no shapes"),
        (lambda: lv.explore(shapes, "codes"), "unexpected str"),
    ):
        with pytest.raises(lv.InputError, match=message):
            call()


def test_levels_table_matches_and_scene_are_linked(open_page, index):
    tab, table = open_page(app := lv.explore(index)), index.table

    def assert_views_match():
        rows = [app.shape, *index.query(app.shape, app.k).index]
        captions = tab.get_data("match-captions")["text"]
        assert [int(text.split(":")[0].split()[1]) for text in captions] == rows
        local_matches = table.loc[rows].query("source == @app.source")
        assert tab.get_vertex_counts("locations")[1:] == list(local_matches["points"])

    assert_views_match()
    tab.tap("levels-map", 2, 0)
    assert (app.level, app.shape) == (0.3, 16)
    assert tab.get_data("shapes")["shape"] == list(range(16, 24))
    with tab.wait_for_action():
        tab.page.locator(".slick-row").nth(3).click()
    assert app.shape == 19
    assert_views_match()
    second = app.matches.index[1]
    tab.tap("matches", 2.5, -0.6)
    assert app.shape == second
    with tab.wait_for_action():
        tab.enter_text(tab.page.get_by_label("Query"), "24")
    assert (app.source, app.similarity) == ("ring", None)
    expect(tab.page.get_by_text("Similarity of levels")).to_be_hidden()
    assert_views_match()
    tab.select_option("Volume", MARKUP)
    expect(tab.page.get_by_text("Similarity of levels")).to_be_visible()
    assert np.ptp(tab.take_screenshot("locations"), axis=-1).max() > 50
