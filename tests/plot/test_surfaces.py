import holoviews as hv
import numpy as np
import pytest

import lvdask as lv
from lvdask.surfaces.render import render_mesh
from tests.surfaces.reference import create_ball


def get_pixels(figure):
    return figure.traverse(specs=hv.RGB)[0].data


def get_opaque_mask(figure):
    return get_pixels(figure)[..., 3] == 255


def test_render_projects_front_faces_of_sphere_to_disc():
    mesh = lv.isosurface(create_ball(), -0.7).compute()
    vertices, faces = mesh["vertices"].values, mesh["faces"].values
    face_indices, _, view_direction = render_mesh(vertices, faces, 101, 30, 20)
    radius = np.hypot(*(np.indices(face_indices.shape) - 50))
    assert (face_indices[radius < 47] >= 0).all()
    assert (face_indices[radius > 49] == -1).all()
    assert (vertices[faces[face_indices[radius < 44]]] @ view_direction > 0).all()


@pytest.mark.parametrize(("positive", "top_is_bright"), [("up", True), ("down", False)])
def test_colours_follow_a_sample_and_depth_points_down(positive, top_is_bright):
    volume = create_ball()
    volume.z.attrs["positive"] = positive
    figure = lv.plot.surface(lv.isosurface(volume, -0.7, sample={"h": volume.z}), "h")
    green = get_pixels(figure)[:, 410, 1][get_opaque_mask(figure)[:, 410]]
    assert (green[50] > green[-50]) == top_is_bright


@pytest.mark.parametrize("azimuth", [-60, 30, 200])
def test_tick_positions_match_mesh_coordinates(azimuth):
    volume = create_ball(24)
    volume = volume.assign_coords(x=volume.x * 10 + 500, y=volume.y * 10, z=volume.z * 10 - 70)
    mesh = lv.isosurface(volume, -0.7, sample={"h": volume.z}).compute()
    figure = lv.plot.surface(mesh, azimuth=azimuth, elevation=0)
    labels = figure.traverse(specs=hv.Labels)[0].dframe().set_index("text")
    assert {"x", "y", "z", "500", "-70"} <= set(labels.index)
    rows = np.flatnonzero(get_opaque_mask(figure).any(axis=1)) / len(get_pixels(figure))
    radius = float(mesh["vertices"][:, 2].max()) + 70
    for z in (-74, -70, -66):
        expected = (z + 70) / radius * np.ptp(rows) / 2
        assert labels.loc[str(z), "y"] == pytest.approx(expected, abs=0.005)


def test_a_degree_of_longitude_is_half_as_long_at_60_degrees():
    volume = create_ball(24)
    volume = volume.assign_coords(
        x=("x", volume.x.values * 2, {"units": "degrees_east"}),
        y=("y", volume.y.values + 60, {"units": "degrees_north"}),
        z=volume.z.assign_attrs(units="m"),
    )
    mask = get_opaque_mask(lv.plot.surface(lv.isosurface(volume, -0.7), azimuth=-90, elevation=90))
    assert mask.any(axis=0).sum() == pytest.approx(mask.any(axis=1).sum(), rel=0.02)


def test_mesh_above_vertex_limit_is_drawn_as_points(monkeypatch):
    monkeypatch.setitem(lv.plot.surface.__globals__, "_MAX_VERTICES", 500)
    assert 200 < get_opaque_mask(lv.plot.surface(lv.isosurface(create_ball(), -0.7))).sum() <= 500


def test_figures_render_on_both_back_ends(tmp_path):
    volume = create_ball(10).rename("$a_{b} {label}$")
    shapes = lv.extract_shapes(volume, 5, min_points=1)
    empty = lv.plot.surface(lv.isosurface(volume, 5))
    assert not get_opaque_mask(empty).any()
    flat = lv.plot.surface(lv.isosurface(volume * 0 + volume.z, 0.05))
    for figure in (empty, flat, lv.plot.surface(shapes[0]), lv.plot.gallery(shapes, 2)):
        hv.render(figure, backend="bokeh")
        lv.plot.save_png(figure, tmp_path / "figure.png")
    with pytest.raises(lv.InputError, match="no variable 'heat'"):
        lv.plot.surface(shapes[0], "heat")
    with pytest.raises(lv.InputError, match="no shapes"):
        lv.plot.gallery(shapes[:0])
