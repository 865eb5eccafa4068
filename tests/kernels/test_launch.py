import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lvdask.core.devices import to_numpy
from lvdask.kernels.launch import kernel, to_contiguous
from lvdask.kernels.primitives import argsort_by_key, atomic_add, get_thread_count, get_thread_index
from lvdask.kernels.simd import (
    PADDING,
    broadcast_scalar,
    compute_sqrt,
    create_tail_mask,
    get_lane_count,
    load_vector,
    reduce_sum,
    to_float32,
)


@kernel
def count_missing(n, values, out):
    for i in range(get_thread_index(), n, get_thread_count()):
        if values[i] != values[i]:
            atomic_add(out, 0, 1)


@kernel
def clipped_root_sums(n, values, shift, out):
    for i in range(get_thread_index(), n, get_thread_count()):
        sums = broadcast_scalar(np.float32(0))
        for j in range(0, i, get_lane_count()):
            value = min(
                max(to_float32(load_vector(values, j) - shift), np.float32(0)), np.float32(0.5)
            )
            sums += compute_sqrt(value) / np.float32(2) * create_tail_mask(j, i)
        out[i] = reduce_sum(sums)


def test_kernels_detect_nan(put):
    out = put(np.zeros(1, np.int32))
    count_missing(3, put(np.array([np.nan, 1.0, np.nan])), out)
    assert to_numpy(out)[0] == 2


def test_simd_matches_numpy_for_every_length(put):
    values = 1e9 + np.random.default_rng(0).random(50 + PADDING)
    out = put(np.empty(50, np.float32))
    clipped_root_sums(50, put(values), 1e9 + 0.2, out)
    terms = np.sqrt(np.clip(values[:49] - (1e9 + 0.2), 0, 0.5)) / 2
    np.testing.assert_allclose(to_numpy(out), np.r_[0, terms.cumsum()], rtol=1e-5)


def test_read_only_arrays_compile_nothing_new():
    values, out = np.array([np.nan, 1.0]), np.zeros(1, np.int32)
    count_missing(2, values, out)
    compiled = len(count_missing.for_cpu.signatures)
    count_missing(2, np.frombuffer(values.tobytes()), out)
    assert (out[0], len(count_missing.for_cpu.signatures)) == (2, compiled)


def test_to_contiguous_normalises_layout_and_byte_order():
    values, out = np.array([np.nan, 1, np.nan, 2], ">f8")[::2], np.zeros(1, np.int32)
    with pytest.raises(TypeError, match="contiguous"):
        count_missing(2, values, out)
    count_missing(2, to_contiguous(values), out)
    assert out[0] == 2


def test_kernels_pickle_by_name():
    assert pickle.loads(pickle.dumps(count_missing)) is count_missing


@given(st.lists(st.integers(0, 6), max_size=60))
def test_argsort_by_key_is_stable(put, keys):
    keys = np.array(keys, np.int32)
    order, starts = argsort_by_key(put(keys), 7)
    np.testing.assert_array_equal(to_numpy(order), keys.argsort(kind="stable"))
    np.testing.assert_array_equal(np.diff(to_numpy(starts)), np.bincount(keys, minlength=7))
