import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import lvdask as lv
from lvdask.core.devices import to_numpy
from lvdask.volumes import graphs, symbols, tables
from lvdask.volumes.fields import extract_fields
from tests.volumes import reference

DIMS = ("z", "time", "y", "x")


def to_pair_counts(table):
    pairs = table.to_symmetric().tocoo()
    keys = zip(table.codes[pairs.row].tolist(), table.codes[pairs.col].tolist(), strict=True)
    return dict(zip(keys, pairs.data.tolist(), strict=True))


def assert_counts_match_reference(arrays, edges, radius, periodic, put, chunks=None):
    data = [a if chunks is None else da.from_array(a, chunks) for a in arrays]
    volume = put(xr.Dataset({f"v{k}": (DIMS, a) for k, a in enumerate(data)}))
    wraps = [dim for dim, wraps in zip(DIMS, periodic, strict=True) if wraps]
    table = graphs.count_cooccurrences(extract_fields(volume, periodic=wraps), edges, radius)
    codes = reference.compute_codes(arrays, edges)
    assert to_pair_counts(table) == reference.count_pairs(codes, radius, periodic)
    np.testing.assert_array_equal(
        [table.codes, table.voxels], np.unique(codes[codes >= 0], return_counts=True)
    )


@st.composite
def draw_cases(draw):
    sizes = st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(sum).map(tuple)
    chunks = (draw(sizes), draw(st.sampled_from([(1,), (2,), (1, 1)])), draw(sizes), draw(sizes))
    z, y, x = draw(st.tuples(*[st.integers(0, 2)] * 3).filter(any))
    periodic = [draw(st.booleans()) and dim != "time" for dim in DIMS]
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    bins = draw(st.sampled_from([[4], [3, 1, 2], [1, 5], [40, 30], [256] * 4, [900] * 6]))
    arrays = [rng.random(tuple(map(sum, chunks))) for _ in bins]
    arrays[0][rng.random(arrays[0].shape) < 0.1] = np.nan
    edges = [np.linspace(0, 0.98, n + 1) for n in bins]
    return arrays, edges, (z, 0, y, x), periodic, draw(st.sampled_from([chunks, chunks, None]))


@settings(max_examples=60)
@given(case=draw_cases())
def test_counts_are_exact_for_any_chunks_window_and_wrapping(case, put):
    *settings, chunks = case
    with dask.config.set(scheduler="synchronous"):
        assert_counts_match_reference(*settings, put, chunks)


def test_counts_on_a_cluster(client):
    values = np.random.default_rng(0).random((5, 2, 6, 7))
    periodic = (False, False, True, True)
    assert_counts_match_reference(
        [values], [np.linspace(0, 1, 6)], (1, 0, 1, 1), periodic, lv.to_cpu, (2, 1, 3, 4)
    )


@pytest.mark.parametrize("bins", [[3], [300], [60, 60]])
def test_batched_counting_matches_the_reference(monkeypatch, put, bins):
    monkeypatch.setattr(tables, "_COUNTER_LIMIT", 2000)
    monkeypatch.setattr(tables, "_SORT_BATCH_SIZE", 2000)
    arrays = list(np.random.default_rng(0).random((len(bins), 9, 1, 9, 9)))
    assert_counts_match_reference(
        arrays, [np.linspace(0, 1, n + 1) for n in bins], (1, 0, 1, 1), [False] * 4, put
    )


def test_a_pair_count_can_exceed_32_bits(put):
    n, radius = 1400, 34
    table = tables.count_block([put(np.zeros((n, n)))], [np.array([0.0, 1])], (radius, radius))
    along_one_axis = n * (2 * radius + 1) - radius * (radius + 1)
    assert table.pairs[0, 0] == (along_one_axis**2 - n * n) // 2 > 2**32
    assert table.voxels.tolist() == [n * n]


@pytest.mark.parametrize("dtype", ["f4", "f8", ">f4", "f2", "i2", "u1", "?"])
@pytest.mark.parametrize(
    "edges",
    [
        np.linspace(0, 1, 11),
        np.r_[-9, np.linspace(0, 1, 21), 7],
        np.geomspace(0.01, 5, 14),
        np.r_[0, 1, 2.0],
    ],
)
def test_values_at_and_next_to_edges_get_the_correct_bin(edges, dtype, put):
    values = np.concatenate([edges, np.nextafter(edges, -99), np.nextafter(edges, 99), [-20, 20]])
    values = np.append(values, [np.nan, np.inf, -np.inf]) if "f" in dtype else np.abs(values)
    values = values.astype(dtype)[None]
    expected = reference.compute_codes([values], [edges]).ravel() % len(edges)
    if dtype == ">f4" and put is lv.to_gpu:
        values = values.astype("f4")
    np.testing.assert_array_equal(to_numpy(symbols.encode_values([put(values)], [edges])), expected)


def test_too_many_symbols_raise(monkeypatch):
    monkeypatch.setattr(tables, "MAX_SYMBOLS", 600)
    values = list(np.random.default_rng(0).random((2, 40, 40)))
    with pytest.raises(lv.InputError, match="fewer bins"):
        tables.count_block(values, [np.linspace(0, 1, 99)] * 2, (1, 1))
