import threading

import numpy as np
import pytest

import lvdask as lv
from lvdask.dashboard.particles import spatial_views
from lvdask.plot.style import get_label_color
from tests.dashboard.browser import Tab, count_pixels, expect, get_launch_options

MARKUP = '<img src=x onerror="throw new Error(`ran`)">$$\\b$$'


def test_tap_split_name_and_revoke(open_page, blobs):
    ds, z, ball = blobs
    tab = open_page(app := lv.explore(ds, z))
    assert tab.get_vertex_counts("particles-3d") == [6000]

    tab.click("Split into")
    tab.tap_node(int(app.labels[ball.argmax()]))
    node = app.node
    assert (app.mask == (ball > 0)).all()
    assert tab.get_vertex_counts("particles-3d")[-1] == 3000

    tab.click("Split into")
    nodes = tab.get_data("nodes")
    heights = dict(zip(nodes["node"], nodes["y"], strict=True))
    assert heights == {0: 1, node: 0.5, 3 - node: 0, 3: 0, 4: 0}

    tab.tap_node(4)
    assert tab.get_vertex_counts("particles-3d")[-1] == 1000
    # One colour in the tree, the projection, the image and the scene, and the rest in grey.
    color = get_label_color(4)
    assert nodes["color"][nodes["node"].index(4)] == color
    highlighted = tab.get_data("highlighted")["color"]
    assert set(highlighted) == {color}
    assert len(highlighted) == (ball[app.projection["row"]] == 2).sum()
    assert color in tab.count_colors("pixels")
    assert get_label_color(3) not in tab.count_colors("pixels")
    scene = tab.take_screenshot("particles-3d")
    assert count_pixels(scene, color) > 100
    assert count_pixels(scene, get_label_color(3)) == 0
    assert tab.evaluate_model("image", "m.below[0].axis_label.text") == "x (km)"
    expect(tab.page.locator(".particles-3d").get_by_text("z (km)")).to_be_visible()

    tab.page.get_by_placeholder("name").fill("hot")
    tab.click("Name")
    assert app.tree.table.loc[4, "name"] == "hot"
    assert "hot\n17%" in tab.get_data("nodes")["text"]

    tab.tap_node(node)
    tab.click("Revoke")
    tab.page.locator(".k input").fill("3")
    tab.click("Split into")
    assert tab.get_data("nodes")["node"] == [0, 1, 2, 5, 6, 7]

    tab.click("Save")
    assert lv.load("explored.zarr/tree").leaves == app.tree.leaves
    tab.open(tab.page.url)
    assert tab.get_data("nodes")["node"] == [0, 1, 2, 5, 6, 7]


def test_lasso_colour_zoom_and_rotate(open_page, blobs):
    ds, z, ball = blobs
    tab = open_page(app := lv.explore(ds, z))
    points = tab.get_data("projected")
    x, y = np.array(points["x"]), np.array(points["y"])
    rows = app.projection["row"].values
    left, right = np.sort([x[ball[rows] == k].mean() for k in (1, 2)])
    middle, low, high = x[ball[rows] == 1].mean(), y.min() - 0.005, y.max() + 0.005
    half = (right - left) / 2
    tab.lasso(
        "projection",
        [(middle - half, low), (middle + half, low), (middle + half, high), (middle - half, high)],
    )
    np.testing.assert_array_equal(app.lassoed, rows[ball[rows] == 1])
    assert tab.get_vertex_counts("particles-3d")[-1] == len(app.lassoed)
    assert np.mean(tab.get_data("lassoed")["x"]) == pytest.approx(70, abs=0.5)
    tab.click("Clear lasso")
    assert tab.get_vertex_counts("particles-3d") == [6000]

    tab.select_option("Colour by", "heat")
    bar = tab.evaluate_model("image", "[m.right[0].title.text, m.right[0].color_mapper.high]")
    assert bar == ["heat (K)", pytest.approx(21, abs=0.1)]
    before = tab.take_screenshot("particles-3d")
    assert count_pixels(before, "#fde725", tolerance=40) > 100
    tab.select_option("Image axes", "x z")
    assert tab.evaluate_model("image", "m.left[0].axis_label.text") == "z (km)"

    position = tab.to_screen("image", 70, 50)
    with tab.wait_for_action():
        tab.page.mouse.move(*position)
        tab.page.mouse.wheel(0, -300)
    assert tab.evaluate_model("pixels", "m.data.dw[0]") < 90
    with tab.wait_for_action():
        tab.page.mouse.dblclick(*position)
    assert tab.evaluate_model("pixels", "m.data.dw[0]") == 100

    label = tab.page.locator(".particles-3d").get_by_text("x (km)")
    first = label.bounding_box()
    tab.page.mouse.move(400, 600)
    tab.page.mouse.down()
    tab.page.mouse.move(450, 620, steps=4)
    tab.page.mouse.up()
    tab.wait_for_paint()
    rotated = label.bounding_box()
    assert rotated != first
    tab.select_option("Colour by", "cluster (tree)")
    assert label.bounding_box() == pytest.approx(rotated, abs=1)


def test_slide_separate_and_track(open_page, drifting_series):
    series, model = drifting_series
    tab = open_page(app := lv.explore(series, model, step=0))
    tab.click("Split into")
    tab.tap_node(2)
    tab.page.get_by_label("Link distance").fill("0.7")
    tab.click("Separate")
    mask = app.tree.mask(model.transform(series[0]), 2)
    expected = lv.measure(series[0], lv.separate(series[0], mask, 0.7, min_size=10))
    assert tab.get_data("groups")["column_1"] == expected["count"].tolist()
    expect(tab.status).to_contain_text(f"Found {len(expected)} groups")

    halo = expected.loc[0, ["x", "y", "z"]].to_numpy(float)
    with tab.wait_for_action():
        tab.page.locator(".slick-row").first.locator(".slick-cell").nth(2).click()
    np.testing.assert_allclose(app.box[0], halo, atol=0.01)
    with tab.wait_for_action():
        tab.enter_text(tab.page.get_by_label("Width"), "8")
    tab.tap("image", halo[0] + 0.5, halo[1])
    np.testing.assert_allclose(app.box[0], halo + np.array([0.5, 0, 0]), atol=0.4)
    start = np.mean(tab.get_data("overlay")["xs"][0][:4])

    tab.click("Track")
    expect(tab.status).to_contain_text("3 of 3 steps")
    tab.press_slider_key("step", "ArrowRight")
    assert app.step == 1
    expect(tab.page.get_by_text("time 0.5")).to_be_visible()
    assert np.mean(tab.get_data("overlay")["xs"][0][:4]) == pytest.approx(start + 2, abs=0.5)
    assert (app.labels == app.tree.predict(model.transform(series[1]))).all()


def test_an_error_is_a_message_and_keeps_the_tree(
    open_page, blobs, server_errors, tmp_path, monkeypatch
):
    tab = open_page(app := lv.explore(*blobs[:2]))
    tab.click("Split into")
    tab.click("Split into")
    expect(tab.page.locator(".status.error")).to_contain_text("split already")
    tab.page.get_by_label("Link distance").fill("far")
    tab.click("Separate")
    expect(tab.status).to_contain_text("Link distance must be a number, not 'far'")

    lv.save(blobs[0], tmp_path / "explored.zarr")
    tab.click("Save")
    expect(tab.status).to_contain_text("exists already")
    assert "label" not in lv.load(tmp_path / "explored.zarr")

    monkeypatch.setattr(lv, "project", lambda *args, **kwargs: 1 / 0)
    tab.click("t-SNE")
    expect(tab.status).to_contain_text("ZeroDivisionError")
    assert [record.exc_info[0] for record in server_errors] == [ZeroDivisionError]
    server_errors.clear()
    expect(tab.page.locator(".bk-active")).to_have_text("PCA")
    tab.tap_node(1)
    expect(tab.status).to_have_text("")
    assert tab.get_data("nodes")["node"] == app.tree.table.index.tolist() == [0, 1, 2]


def test_server_responds_and_shows_progress_during_long_task(open_page, blobs, monkeypatch):
    tab = open_page(app := lv.explore(*blobs[:2]))
    release, project = threading.Event(), lv.project

    def project_after_release(z, method, seed):
        release.wait(120)
        return project(z, "pca").rename(method)

    monkeypatch.setattr(lv, "project", project_after_release)
    with tab.wait_for_action():
        try:
            tab.page.get_by_role("button", name="t-SNE").click()
            tab.page.locator(".status.busy progress").wait_for()
            expect(tab.status).to_have_text("Projecting")
            tab.page.get_by_role("button", name="Split into").click()
            tab.page.get_by_text("Splitting").wait_for()
        finally:
            release.set()
    assert tab.evaluate_model("projection", "m.below[0].axis_label.text") == "t-SNE 1"
    assert app.tree.leaves == [1, 2]


def test_python_updates_the_page_and_only_samples_are_sent(open_page, tab, monkeypatch):
    monkeypatch.setattr(spatial_views, "MAX_POINTS", 2000)
    ds, received = lv.datasets.halos(2_000_000), []
    tab.page.on("websocket", lambda s: s.on("framereceived", lambda f: received.append(len(f))))
    open_page(app := lv.explore(ds, ds["velocity"]))
    assert tab.get_vertex_counts("particles-3d") == [pytest.approx(2000, rel=0.1)]
    assert 10**5 < sum(received) < ds["x"].nbytes  # with the page's scripts
    app.rename("all")
    tab.wait_for("nodes", "m.data.text[0].startsWith('all')")


def test_2d_particles_with_nans_and_markup_in_names(open_page, blobs):
    ds, z, _ = blobs
    ds = ds.drop_vars("z").drop_attrs().rename(heat=MARKUP).copy(deep=True)
    ds[MARKUP].attrs["units"] = ds["x"].attrs["units"] = ds["y"].attrs["units"] = MARKUP
    ds["x"][:50], ds[MARKUP][25:80], z = np.nan, np.nan, z.copy()
    z[:50] = np.nan
    tab = open_page(lv.explore(ds, z))
    assert tab.page.locator(".particles-3d").count() == 0
    tab.select_option("Colour by", MARKUP)
    assert len(tab.count_colors("pixels")) > 20
    tab.page.get_by_placeholder("name").fill(MARKUP)
    tab.click("Name")
    expect(tab.page.get_by_text(f"node 0 ({MARKUP}): 5,950 particles")).to_be_visible()
    tab.page.mouse.move(*tab.to_screen("tree", 0.5, 0.5))
    tab.page.get_by_text(f"{MARKUP}: 5,950 particles").wait_for()
    tab.click("Separate")
    tab.page.get_by_text(f"{MARKUP}_mean").wait_for(state="attached")
    tab.page.get_by_label("Link distance").fill(MARKUP)
    tab.click("Separate")
    expect(tab.status).to_contain_text("<img src=x")
    assert tab.page.locator("img").count() == 0


def test_without_webgl_the_other_views_work(browser, blobs):
    browser_without_webgl = browser.browser_type.launch(**get_launch_options("--disable-3d-apis"))
    with lv.explore(*blobs[:2]).serve() as server:
        tab = Tab(browser_without_webgl).open(server.url)
        tab.page.get_by_text("This browser has no WebGL").wait_for()
        tab.click("Split into")
        assert {get_label_color(1), get_label_color(2)} <= set(tab.count_colors("pixels"))
    browser_without_webgl.close()
    assert tab.errors == []
