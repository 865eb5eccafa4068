from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import lvdask as lv
from lvdask.objects.link.levels import link_across_levels
from lvdask.shapes import search

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def multilevel_shapes(model):
    """Eight solids at four levels in each of two volumes, and their codes."""
    volumes = [lv.datasets.scattered_solids(2, ["ring", "star"], 20, seed) for seed in (0, 1)]
    shapes = lv.Shapes.concat(
        lv.extract_shapes(volume, levels=[0.2, 0.22, 0.24, 0.26], min_points=50, source=name)
        for volume, name in zip(volumes, "ab", strict=True)
    )
    cubes = shapes.table[["x", "y", "z"]].to_numpy().astype(int) @ [1, 2, 4]
    cubes += 8 * (shapes.table["source"] == "b").to_numpy()
    kinds = np.concatenate([volume.attrs["kinds"] for volume in volumes])[cubes]
    return shapes, model.transform(shapes), cubes, kinds


@given(st.integers(0, 999), st.integers(1, 40), st.booleans(), st.booleans(), st.booleans())
def test_search_matches_sorting_with_ties_to_the_lowest_row(seed, k, distinct, stored, use_subset):
    rng = np.random.default_rng(seed)
    rows = rng.integers(-2, 3, (30, 3)).astype(np.float32) / 4
    objects, excluded_row = rng.integers(0, 12, 30), 0 if stored else None
    candidate_rows = (
        np.sort(rng.choice(30, rng.integers(1, 30), replace=False)) if use_subset else None
    )
    names, expected = objects if distinct else np.arange(30), []
    seen = {names[0]} if stored else set()
    for row in sorted(
        range(30) if candidate_rows is None else candidate_rows, key=lambda r: -rows[r] @ rows[0]
    ):
        if names[row] not in seen:
            seen.add(names[row])
            expected.append(row)
    matches, _ = search.CosineSearch(rows, objects, None, 0).find_nearest(
        rows[0], k, candidate_rows, excluded_row, distinct
    )
    assert matches.tolist() == expected[:k]


def test_distinct_query_returns_each_object_once(multilevel_shapes):
    _, codes, cubes, kinds = multilevel_shapes
    index = lv.ShapeIndex(codes)
    assert (pd.factorize(index.table["object"])[0] == pd.factorize(cubes)[0]).all()
    assert (cubes[index.query(0, 31, distinct=False).index] == cubes[0]).sum() == 3
    matches = index.query(0, 7).index
    assert len(set(cubes[matches]) - {cubes[0]}) == 7
    assert set(kinds[matches]) == {kinds[0]}
    assert len(index.query(0, 99)) == 15
    for source, count in (("a", 7), ("b", 8), (["a", "b"], 15)):
        matches = index.query(0, 99, source=source)
        assert (len(matches), set(matches["source"])) == (count, set(source))


def test_duplicate_source_names_are_disambiguated(model, tmp_path):
    def extract_at_levels(volume, *levels):
        return lv.extract_shapes(volume, levels=levels, min_points=50, periodic="x")

    a, b, c = (lv.datasets.scattered_solids(1, "ring", 36, seed) for seed in range(3))
    (extract_at_levels(a, 0.2, 0.25) + extract_at_levels(b, 0.2, 0.25)).save(tmp_path / "both.zarr")
    codes = model.transform(both := lv.load(tmp_path / "both.zarr"))
    with pytest.raises(lv.InputError, match=r"choose source= 'density', 'density \(2\)'"):
        lv.isosurface_similarity(codes)
    index = lv.ShapeIndex(codes.values, both)
    assert list(index.table["object"]) == [0, 0, 2, 2]
    # More levels of a known volume join it, however it is chunked.
    index = lv.ShapeIndex(codes, both, model)
    index.add(
        extract_at_levels(c, 0.3)
        + extract_at_levels(b.chunk(x=19, y=1, z=13), 0.3)
        + extract_at_levels(a, 0.3)
    )
    names = [f"density{end}" for end in ("", "", " (2)", " (2)", " (3)", " (2)", "")]
    assert list(index.table["source"]) == list(index.shapes.table["source"]) == names
    assert list(index.table["object"]) == [0, 0, 2, 2, 4, 2, 0]


def test_objects_split_and_vanish():
    def create_row(level, low, high, source="a", cavity=False):
        ends = {f"{a}_{end}": at for a in "xyz" for end, at in (("min", low), ("max", high))}
        return {"source": source, "level": level, "cavity": cavity, **ends}

    rows = [
        create_row(2, 7, 9.5),
        create_row(1, 0, 10),
        create_row(2, 0.5, 6),
        create_row(3, 7.5, 9),
        create_row(4, 8, 8.1),
    ]
    rows += [create_row(2, 0, 10, "b"), create_row(3, 0.5, 6, cavity=True), create_row(5, 20, 20.1)]
    rows += [create_row(np.nan, 0, 10), create_row(np.nan, 0, 10)]
    assert link_across_levels(pd.DataFrame(rows)).tolist() == [0, 1, 1, 0, 4, 5, 6, 7, 8, 9]


def test_a_new_shape_is_a_code_a_mesh_or_a_collection(model, solids, codes):
    index, mesh = lv.ShapeIndex(codes, solids, model), solids[7]
    arrays = mesh["vertices"].values, mesh["faces"].values
    for query in (codes[7], 3 * codes[7].values, mesh, arrays, solids[[7]]):
        matches = index.query(query, k=3)
        assert list(matches.index) == [7, *index.query(7, k=2).index]
        np.testing.assert_allclose(
            matches["similarity"], codes[matches.index].values @ codes[7].values, 1e-4
        )
    for several in (codes[[7, 2]], codes[[7, 2]].T, solids[[7, 2]]):
        assert list(index.query(several, k=1).index) == [(0, 7), (1, 2)]


def test_hashed_search_recall(monkeypatch):
    monkeypatch.setattr(search, "MAX_EXACT_SIZE", 2**18)
    rng = np.random.default_rng(0)
    rows = np.tanh(rng.normal(size=(12_000, 6)) @ rng.normal(size=(6, 64))) + 2
    names = ("shape", np.array(["a", "b"])[np.arange(12_000) % 2])
    codes = xr.DataArray(rows, {"source": names}, ("shape", "latent"))
    hashed, exact = lv.ShapeIndex(codes), lv.ShapeIndex(codes, exact=True)
    for options in ({}, {"source": "b"}):
        matches = [[index.query(k, 10, **options) for k in range(20)] for index in (hashed, exact)]
        assert np.mean([a.index.isin(b.index) for a, b in zip(*matches, strict=True)]) >= 0.95
    assert "_lsh_index" in vars(hashed._search)
    assert "_lsh_index" not in vars(exact._search)
    assert len(hashed.add(codes[:5]).query(0, 50_000)) == 12_004


def test_hashed_search_expands_candidates_for_object_with_many_levels():
    rows = np.random.default_rng(0).normal(size=(20_000, 8)).astype(np.float32)
    rows[:1000] = rows[0] + rows[:1000] / 100
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    objects = np.where(np.arange(20_000) < 1000, 0, np.arange(20_000))
    hashed, exact = (
        search.CosineSearch(rows, objects, exact, 0).find_nearest(rows[0], 5, None, 0, True)[0]
        for exact in (False, True)
    )
    assert hashed.tolist() == exact.tolist()


def test_adding_saving_and_loading(model, multilevel_shapes, tmp_path):
    shapes, codes, *_ = multilevel_shapes
    path, expected = tmp_path / "index.zarr", lv.ShapeIndex(codes)
    lv.save(lv.ShapeIndex(codes[:20], shapes[:20], model), path)
    index = lv.load(path).add(codes[20:60], shapes[20:60]).add(shapes[60:])
    index.save(path)  # overwrites the store that backs its first shapes
    for instance in (index, lv.load(path)):
        pd.testing.assert_frame_equal(instance.table, expected.table)
        pd.testing.assert_frame_equal(instance.query(3), expected.query(3), atol=1e-5)
        xr.testing.assert_identical(instance.shapes[3], shapes[3])
        assert instance.query(shapes[61], k=1).index == [61]
    lv.save(codes, tmp_path / "codes.zarr")
    pd.testing.assert_frame_equal(
        lv.ShapeIndex(lv.load(tmp_path / "codes.zarr")).table, expected.table
    )


def test_the_first_format_opens():
    index = lv.load(FIXTURES / "shape_index_format_1.zarr")
    model = lv.load(FIXTURES / "shape_autoencoder_format_1.zarr")
    assert list(index.table["source"]) == ["ring", "ring", "star"]
    assert index.query(index.shapes[2], k=1).index == [2]
    for instance in (model, index.model):
        xr.testing.assert_allclose(instance.transform(index.shapes), index.codes, atol=0.01)


def test_codes_from_different_models_raise(model, solids, codes):
    other = lv.ShapeAutoencoder(depth=4, max_steps=0).fit(solids[:2])
    other_codes, index = other.transform(solids[:2]), lv.ShapeIndex(codes)
    mixed = xr.concat([codes, other_codes], "shape", coords="different", compat="equals")
    for call in (
        lambda: index.query(other_codes[0]),
        lambda: index.query(model.transform(solids[0], part="learned")),
        lambda: index.add(other_codes),
        lambda: index.add(codes.values),
        lambda: lv.ShapeIndex(mixed),
        lambda: lv.ShapeIndex(codes, model=other),
        lambda: lv.isosurface_similarity(mixed),
    ):
        with pytest.raises(lv.InputError, match="different models"):
            call()
    assert len(index) == 20


def test_bad_calls(model, solids, codes):
    index = lv.ShapeIndex(codes, solids)
    for call, message in (
        (lambda: lv.ShapeIndex(solids), "expected codes"),
        (lambda: lv.ShapeIndex(codes.where(codes["source"] != "star")), "code 5"),
        (lambda: lv.ShapeIndex(codes, solids[::-1]), "row by row"),
        (lambda: lv.ShapeIndex(codes, model), "must be Shapes"),
        (lambda: index.query(20), "no shape 20"),
        (lambda: index.query(0, k=0), "k must"),
        (lambda: index.query(0, source="rung"), "'ring'"),
        (lambda: index.query(np.ones(3)), "length 256"),
        (lambda: index.query(solids[0]), "no model"),
        (lambda: index.add(codes), "pass them"),
    ):
        with pytest.raises(lv.InputError, match=message):
            call()


def test_an_index_may_start_empty(model, solids, codes):
    index = lv.ShapeIndex(codes[:0], solids[:0], model)
    assert index.query(codes[0]).empty
    assert lv.ShapeIndex(codes.values).query(codes[3], k=1).index == [3]
    assert index.add(solids[:2]).query(0).index == [1]


def test_a_lazy_mesh_is_a_query(model, solids, codes):
    surface = lv.isosurface(lv.datasets.scattered_solids(1, kinds=["ring"]), 0.5)
    index = lv.ShapeIndex(codes, solids, model)
    assert index.query(surface).equals(index.query(surface.compute()))
