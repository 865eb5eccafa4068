import tempfile
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import lvdask as lv
from lvdask.storage.spill import open_spill_file
from lvdask.surfaces import graphs
from tests.surfaces.reference import (
    compute_area,
    compute_signed_volume,
    create_ball,
    create_globe,
    create_lens,
    to_dataarray,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
CORNERS = np.array([[0, 0, 0], [3, 0, 0], [0, 2, 0], [0, 0, 1]])
FACES = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])


def create_mixed_shapes():
    noise = to_dataarray(np.random.default_rng(0).random((6, 7, 9))).chunk(4)
    return (
        lv.extract_shapes(noise, 3, min_points=20, periodic="x", source="=noise")
        + lv.Shapes.from_meshes([(CORNERS, FACES)], "given", "mm")
        + lv.extract_shapes(create_lens(create_globe(10.0), 0), levels=[0], min_points=1)
    )


def assert_shapes_equal(shapes, expected):
    pd.testing.assert_frame_equal(shapes.table, expected.table)
    for mesh, other in zip(shapes, expected, strict=True):
        xr.testing.assert_identical(mesh, other)


@pytest.mark.parametrize("batch", [100, 10**6])
def test_a_joined_collection_is_saved_and_saved_again(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(graphs, "MAX_BATCH_VERTICES", batch)
    shapes, path = create_mixed_shapes(), tmp_path / "shapes.zarr"
    assert shapes.table["unit"].tolist()[-3:] == ["", "mm", "m"]
    shapes.save(path)
    assert_shapes_equal(lv.load(path), shapes)
    (lv.load(path)[[-1, 0, 0, 2]] + shapes[::-2]).save(path)
    assert_shapes_equal(lv.load(path), shapes[[-1, 0, 0, 2]] + shapes[::-2])
    assert list(tmp_path.iterdir()) == [path]


def test_the_general_save_takes_shapes_and_an_empty_collection(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    for shapes in (create_mixed_shapes(), create_mixed_shapes()[:0], lv.Shapes.concat([])):
        lv.save(shapes, tmp_path / "shapes.zarr")
        assert_shapes_equal(lv.load(tmp_path / "shapes.zarr"), shapes)


def test_shapes_may_be_a_part_of_a_result(tmp_path):
    lv.save(
        create_mixed_shapes().table, tmp_path / "all.zarr", parts={"shapes": create_mixed_shapes()}
    )
    assert_shapes_equal(lv.load(tmp_path / "all.zarr/shapes"), create_mixed_shapes())


def test_tasks_do_not_grow_with_scattered_shapes(tmp_path):
    shapes = lv.Shapes.from_meshes([(CORNERS + k, FACES) for k in range(60)])
    shapes.save(tmp_path / "shapes.zarr")
    both, counts = lv.load(tmp_path / "shapes.zarr") + shapes, []

    def count_tasks(graph, keys, **options):
        counts.append(len(graph.__dask_graph__()))
        return dask.get(graph, keys)

    for rows in (np.arange(120), np.random.default_rng(0).permutation(120)):
        with dask.config.set(scheduler=count_tasks):
            both[rows].save(tmp_path / "again.zarr")
        first_coordinates = [
            mesh["vertices"].values[0, 0] for mesh in lv.load(tmp_path / "again.zarr")
        ]
        np.testing.assert_array_equal(first_coordinates, rows % 60)
    assert counts == [counts[0]] * 2


def test_loading_reads_no_mesh(tmp_path):
    create_mixed_shapes().save(tmp_path / "shapes.zarr")
    (tmp_path / "shapes.zarr/vertices/0.0").write_bytes(b"unreadable")
    pd.testing.assert_frame_equal(
        lv.load(tmp_path / "shapes.zarr").table, create_mixed_shapes().table
    )


def test_indexing():
    shapes = create_mixed_shapes()
    table = shapes.table
    closed = shapes[table["volume"].notna()]
    assert closed.table["area"].tolist() == table.dropna(subset="volume")["area"].tolist()
    assert shapes[table.nlargest(1, "area").index][0].attrs["source"] == "lens"
    np.testing.assert_array_equal(shapes[-2]["vertices"], CORNERS)
    assert len(shapes[[]]) == 0
    assert f"{len(table)} shapes" in repr(shapes)
    with pytest.raises(IndexError, match="a number, a slice"):
        shapes["area"]
    with pytest.raises(lv.InputError, match="only Shapes"):
        shapes + table


def test_a_mask_follows_its_index_and_not_its_order():
    shapes = create_mixed_shapes()
    mask = shapes.table.sort_values("area")["source"] == "given"
    for key in (mask, mask.astype("boolean").where(mask)):
        assert shapes[key].table["source"].tolist() == ["given"]
    with pytest.raises(IndexError, match="not from the table"):
        shapes[1:][shapes.table.index.to_series() == 0]


def test_meshes_and_table_are_copies():
    shapes = lv.Shapes.from_meshes([(CORNERS, FACES)])
    table = shapes.table
    shapes[0]["vertices"][:] = table.loc[0, "area"] = 0
    assert_shapes_equal(shapes, lv.Shapes.from_meshes([(CORNERS, FACES)]))


def test_modified_source_raises(tmp_path):
    volume, path = create_ball(10), tmp_path / "shapes.zarr"
    shapes = lv.extract_shapes(volume, levels=[-0.7], min_points=1)
    shapes.save(path)
    saved = lv.load(path)
    for factor in (1.0001, 100):
        volume *= factor
        with pytest.raises(lv.InputError, match="has changed"):
            shapes.save(path)
    assert saved[0].sizes["vertex"] == shapes.table["points"][0]
    create_mixed_shapes().save(path)
    with pytest.raises(lv.InputError, match="load it again"):
        saved[0]


def test_inaccessible_scratch_directory_raises(tmp_path):
    with (
        pytest.raises(lv.InputError, match="all workers share"),
        open_spill_file(str(tmp_path / "far")),
    ):
        pass


def test_external_meshes_are_measured_and_oriented_outwards():
    sphere = lv.isosurface(create_ball(), -0.7).compute()
    vertices, faces = sphere["vertices"].values, sphere["faces"].values
    soup = vertices[faces].reshape(-1, 3), np.arange(faces.size).reshape(-1, 3)
    meshes = [sphere, (vertices, faces[:, ::-1]), soup, (vertices, faces[1:])]
    shapes = lv.Shapes.from_meshes(iter(meshes), source=list("abcd"))
    np.testing.assert_allclose(
        shapes.table["volume"], [compute_signed_volume(sphere)] * 3 + [np.nan]
    )
    np.testing.assert_allclose(shapes.table["area"][:3], compute_area(sphere))
    for mesh in shapes:
        assert (mesh["normals"] * mesh["vertices"] / 0.7).sum("axis").min() > 0.97


@pytest.mark.parametrize(
    ("meshes", "message"),
    [
        ((CORNERS, FACES), "list of pairs"),
        ([(CORNERS, FACES + 1)], "from 0"),
        ([(CORNERS, FACES - 1)], "from 0"),
        ([(CORNERS, [[0, 1, 2, 3]])], "triangulate"),
        ([(CORNERS, [[0, 1, 2], [0, 1, 2, 3]])], "triangulate"),
        ([(CORNERS[:, :2], FACES)], r"\(n, 3\) numbers"),
        ([(CORNERS * np.nan, FACES)], "not finite"),
        ([(CORNERS, FACES), (CORNERS, FACES[:0])], "mesh 1 has no faces"),
    ],
)
def test_invalid_meshes_raise(meshes, message):
    with pytest.raises(lv.InputError, match=message):
        lv.Shapes.from_meshes(meshes)


@pytest.mark.parametrize("units", ["m", ""])
def test_degrees_are_not_measured_as_lengths(units):
    volume = create_lens(create_globe(10.0), 90)
    volume.depth.attrs["units"] = units
    with pytest.raises(lv.InputError, match="not lengths in one unit"):
        lv.Shapes.from_meshes([lv.isosurface(volume, 0).compute()])


def test_the_benchmark_meshes(data):
    with np.load(data / "shapes/labeled_psb_half.npz") as file:
        vertices = np.split(file["vertices"], file["n_vertices"].cumsum()[:-1])
        faces = np.split(file["faces"], file["n_faces"].cumsum()[:-1])
    shapes = lv.Shapes.from_meshes(zip(vertices, faces, strict=True))
    assert shapes.table["volume"].notna().mean() > 0.9
    np.testing.assert_allclose(shapes.table["area"], [compute_area(mesh) for mesh in shapes])


def test_the_first_saved_formats_still_open():
    shapes = lv.load(FIXTURES / "shapes_format_1.zarr")
    assert shapes.table["source"].tolist() == ["peak", "tetrahedron"]
    assert shapes.table["unit"].tolist() == ["", "mm"]
    np.testing.assert_allclose(shapes.table["volume"], [1 / 6, 1])
    np.testing.assert_allclose([compute_signed_volume(mesh) for mesh in shapes], [1 / 6, 1])
    mesh = lv.load(FIXTURES / "mesh_format_1.zarr")
    assert (mesh.attrs["level"], compute_signed_volume(mesh)) == (0.5, pytest.approx(1 / 6))
