import numpy as np
import pytest

import lvdask as lv
from lvdask.plot.style import get_label_color
from tests.dashboard.browser import expect
from tests.latent.reference import make_gaussian_clusters


@pytest.fixture(scope="module")
def pairs():
    """Four clusters in two distant pairs."""
    z, truth = make_gaussian_clusters((200, 150, 100, 50))
    z[truth >= 2, 0] += 60
    return lv.study_parameters(z, embeddings=[]), z, truth


def test_the_explorer_in_python(pairs, tmp_path):
    study, z, truth = pairs
    app = lv.explore(study)
    assert (app.method, int(app.labels.max())) == ("valleys", 3)
    app.cut(eps=20)
    with pytest.raises(lv.InputError, match="eps"):
        app.cut(eps=-1)
    app.save(tmp_path / "explored.zarr")
    reopened = lv.explore(tmp_path / "explored.zarr")
    assert (reopened.method, reopened.eps) == ("dbscan", 20)
    np.testing.assert_array_equal(reopened.predict(z), truth // 2)
    with pytest.raises(lv.InputError, match="alone"):
        lv.explore(study, z)


def test_dragging_eps_and_narrowing(pairs, open_page):
    app = lv.explore(pairs[0])
    tab = open_page(app)
    assert get_label_color(3) in tab.get_data("pca-dots")["color"]
    tab.lasso("reachability", [(250, app.eps), (250, 5), (250, 20)])
    tab.wait_for("pca-dots", "new Set(m.data.color).size == 2")
    expect(tab.page.get_by_text("DBSCAN: 2 clusters, 0% noise")).to_be_visible()
    tab.wait_for("sweep-line", "Math.abs(m.location - 20) < 3")
    assert app.eps == pytest.approx(20, abs=3)

    tab.enter_text(tab.page.get_by_label("Limit n_clusters"), "4 x")
    tab.click("Narrow")
    expect(tab.status).to_contain_text("must be numbers")
    tab.enter_text(tab.page.get_by_label("Limit n_clusters"), "")
    tab.enter_text(tab.page.get_by_label("Limit eps"), "15 30")
    tab.click("Narrow")
    expect(tab.page.locator(".consensus")).to_contain_text("DBSCAN: eps 15 to 30")
    tab.click("Widen")
    tab.select_option("Clustering", "k-means")
    assert (app.method, app.settings) == ("kmeans", {"k": 4})
