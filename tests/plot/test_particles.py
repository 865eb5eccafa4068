import holoviews as hv
import numpy as np
import pytest

import lvdask as lv


@pytest.mark.parametrize("backend", ["bokeh", "matplotlib"])
def test_every_sampled_particle_is_drawn_once_per_view(backend):
    ds = lv.datasets.halos(3000).chunk(particle=1000)
    ds["x"].attrs["long_name"] = r"$\broken{$"
    figure = lv.plot.clusters(ds, np.arange(3000) % 40 - 1, max_points=500)
    assert [sum(len(layer) for layer in view) for view in figure] == [500] * 3
    assert hv.renderer(backend).html(figure)
    ds["y"].attrs["long_name"] = r"\(a\)"
    assert r"\(" not in lv.plot.clusters(ds, ds["in_halo"])[0].ddims[1].label


def test_two_dimensions_and_missing_positions(tmp_path):
    ds = lv.datasets.halos(100).drop_vars("z")
    ds["x"].values[0] = np.nan
    figure = lv.plot.clusters(ds, ds["in_halo"])
    assert [layer.label for layer in figure[0]] == ["cluster 0 (70%)", "cluster 1 (30%)"]
    lv.plot.save_png(figure, tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
