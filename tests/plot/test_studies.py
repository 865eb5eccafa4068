import holoviews as hv
import numpy as np
import pytest
from bokeh.models import Plot

import lvdask as lv
from lvdask.plot.style import UNLABELLED, get_label_color
from tests.latent.reference import make_gaussian_clusters


def test_each_clustering_is_drawn_on_the_embedding():
    study = lv.study_parameters(make_gaussian_clusters()[0], embeddings=[])
    figure = lv.plot.study(study)
    point_colors = figure.traverse(lambda points: points["color"], hv.Points)
    assert [(colors == get_label_color(2)).sum() for colors in point_colors] == [
        (study.labels(method) == 2).sum() for method in ("valleys", "optics", "dbscan", "kmeans")
    ]
    assert figure.traverse(lambda labels: set(labels["Label"]), hv.Labels) == [{"3"}]
    # Four diagnostics, four sweeps, and four clusterings on the PCA embedding.
    assert len(list(hv.render(figure, backend="bokeh").select({"type": Plot}))) == 12


def test_no_structure_shows_no_clusters():
    study = lv.study_parameters(np.random.default_rng(0).random((200, 3)), embeddings=[])
    point_colors = lv.plot.study(study).traverse(lambda points: points["color"], hv.Points)
    assert set(np.ravel(point_colors)) == {UNLABELLED}
    with pytest.raises(lv.InputError, match="study_parameters"):
        lv.plot.study(study.vectors)
