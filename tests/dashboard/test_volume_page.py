import numpy as np
import pytest

import lvdask as lv
from lvdask.plot.style import get_label_color
from tests.dashboard.browser import expect
from tests.dashboard.test_particle_page import MARKUP


def count_vertices(field, level):
    return lv.isosurface(field, level, periodic=False).compute().sizes["vertex"]


def test_the_similarity_map_picks_isosurfaces(open_page, ocean):
    temperature, model, _ = ocean
    tab = open_page(app := lv.explore(temperature, model))
    values = model.similarity()["value"].values
    tab.tap("similarity-map", 0.6 * len(values), 0.6 * len(values))
    assert app.levels == [pytest.approx(values[int(0.6 * len(values))], abs=0.4)]
    assert tab.get_vertex_counts("values-3d") == [count_vertices(temperature[0], app.levels[0])]
    assert tab.take_screenshot("values-3d").min(axis=-1).mean() < 252
    assert tab.get_data("values-1-lines")["color"] == [get_label_color(1)]
    expect(tab.page.locator(".values-3d").get_by_text("depth (m)")).to_be_visible()
    assert tab.evaluate_model("values-1", "m.left[0].axis_label.text") == "depth (m)"
    assert tab.evaluate_model("values-1", "m.y_range.start > m.y_range.end")

    with tab.wait_for_action():
        tab.enter_text(tab.page.get_by_label("Blocks"), "4")
    tab.page.get_by_role("button", name="Block", exact=True).click()
    tab.tap("similarity-map", 2, len(values) - 3)
    assert app.levels == model.representative_values(4)["value"][[0, 3]].tolist()
    assert len(tab.get_data("similarity-markers")["x"]) == 2

    with tab.wait_for_action():
        tab.enter_text(tab.page.get_by_label("Isosurface at"), "15")
    tab.press_slider_key("step", "End")
    assert tab.get_vertex_counts("values-3d") == [count_vertices(temperature[3], 15)]
    expect(tab.page.get_by_text("2000-04-01")).to_be_visible()
    before = tab.count_colors("values-0-pixels")
    tab.press_slider_key("values-0", "Home")
    assert app.position["depth"] == 0
    after = tab.count_colors("values-0-pixels")
    assert after != before
    land = after[get_label_color(-1)] / sum(after.values())
    assert land == pytest.approx(float(temperature[3, 0].isnull().mean()), abs=0.01)


def test_the_features_are_linked_to_slices_and_surfaces(open_page, ocean):
    temperature, model, _ = ocean
    tab = open_page(app := lv.explore(temperature, model))
    tab.click("Features")
    discs, voxels = tab.get_data("discs"), app.features["voxels"].values
    x, y, radius = (np.array(discs[name]) for name in ("x", "y", "radius"))
    volumes = app.features["volume"].values
    np.testing.assert_allclose(radius**2 / radius[0] ** 2, volumes[app.kept] / volumes[0])
    gaps = np.hypot(x - x[:, None], y - y[:, None]) - radius - radius[:, None]
    assert gaps[np.triu_indices(len(x), 1)].min() >= 0

    tab.tap("features", x[0], y[0])
    assert app.selected == [0]
    colors = tab.count_colors("features-1-pixels")
    assert discs["color"][0] in colors
    assert discs["color"][1] not in colors
    (vertex_count,) = tab.get_vertex_counts("features-3d")
    tab.page.get_by_role("button", name="Choose several").click()
    tab.tap("features", x[1], y[1])
    assert app.selected == [0, 1]
    assert tab.get_vertex_counts("features-3d")[0] == vertex_count
    assert len(tab.get_vertex_counts("features-3d")) == 2
    tab.page.get_by_role("button", name="Choose several").click()

    labels = app.features["label"][0, app.position["depth"]].compute()
    row, column = np.argwhere(labels.values[2:-2, 2:-2] >= 0)[-1] + 2
    tab.tap("features-0", labels["lon"][column], labels["lat"][row])
    assert app.selected == [labels[row, column]]
    assert (app.position["lat"], app.position["lon"]) == (row, column)

    between = 100 * np.sort(voxels)[-3:-1].mean() / voxels.sum()
    with tab.wait_for_action():
        tab.enter_text(tab.page.get_by_label("Hide below"), f"{between:.1f}")
    assert tab.get_data("discs")["feature"] == ["0", "1"]


def test_the_association_matrix_picks_two_volumes(open_page, ocean):
    temperature, model, pairs = ocean
    tab = open_page(app := lv.explore(temperature, model, pairs))
    app.set_levels(15)
    tab.click("Steps")
    tab.tap("association-map", 1, 3)
    assert app.pair == [1, 3]
    assert tab.get_vertex_counts("side0-3d") == [count_vertices(temperature[1], 15)]
    assert tab.get_vertex_counts("side1-3d") == [count_vertices(temperature[3], 15)]
    assert tab.count_colors("side0-slice-pixels") != tab.count_colors("side1-slice-pixels")
    limits = [tab.evaluate_model(f"side{k}-slice", "m.right[0].color_mapper.high") for k in (0, 1)]
    assert limits[0] == limits[1]
    tab.click("distance")
    expect(tab.page.get_by_text(f"{float(pairs['distance'][1, 3]):.3f}; tap")).to_be_visible()
    tab.tap("association-map", 2, 0)
    assert app.pair == [2, 0]


def test_a_map_of_two_variables_with_markup_for_names(open_page):
    flat = lv.datasets.ocean(resolution=4, months=2).isel(depth=[0]).drop_vars("water_mass")
    flat = flat.rename(salinity=MARKUP).assign_coords(time=[MARKUP, "b"])
    flat[MARKUP].attrs["units"] = MARKUP
    tab = open_page(app := lv.explore(flat, lv.Voxel2Vec().fit(flat), lv.association(flat)))
    assert tab.page.locator(".frame").count() == 0
    assert get_label_color(app.selected[0]) in tab.count_colors("features-0-pixels")
    tab.page.get_by_text(MARKUP).first.wait_for()
    tab.click("Steps")
    with tab.wait_for_action():
        tab.page.locator("select").select_option(label=MARKUP)
    assert tab.evaluate_model("side0-slice", "m.right[0].title.text") == f"{MARKUP} ({MARKUP})"
    assert tab.page.locator("img").count() == 0
