import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lvdask.core.devices import to_numpy
from lvdask.kernels.bits import count_bits, create_low_mask, find_lowest_bit, read_word
from lvdask.kernels.launch import _gpu_implementations, _rebind_globals, kernel
from lvdask.kernels.primitives import get_thread_count, get_thread_index
from lvdask.surfaces.topology import classify_voxels

words = st.lists(st.integers(-(2**63), 2**63 - 1).filter(bool), min_size=2, max_size=2)


@kernel
def bit_facts(n, words, out):
    for i in range(get_thread_index(), n, get_thread_count()):
        out[i, 0] = read_word(words, i)
        out[i, 1] = create_low_mask(i - 1)
        out[i, 2] = count_bits(words[0])
        out[i, 3] = find_lowest_bit(words[0])


@given(words)
def test_bit_operations_match_python_integers(put, pair):
    out = put(np.empty((64, 4), np.int64))
    bit_facts(64, put(np.array(pair, np.int64)), out)
    low, high = (word % 2**64 for word in pair)
    for i, row in enumerate(to_numpy(out).view(np.uint64).tolist()):
        expected = (high << 64 | low) >> i & 2**64 - 1, 2 ** max(i - 1, 0) - 1
        assert row == [*expected, low.bit_count(), (low & -low).bit_length() - 1]


@pytest.mark.filterwarnings("ignore:overflow encountered")
@given(words)
def test_the_bit_counts_written_for_gpus_are_right_on_the_host(pair):
    word, count = pair[0], _gpu_implementations[count_bits]
    lowest = _rebind_globals(_gpu_implementations[find_lowest_bit], {"count_bits": count})
    assert count(np.int64(word)) == (word % 2**64).bit_count()
    assert lowest(np.int64(word)) == (word & -word).bit_length() - 1


def test_classifying_compiles_for_the_bytes_that_a_gpu_writes(tmp_path):
    from tests.test_gpu_build import compile_kernel

    count, values, runs = ("int64", 0), ("float32", 1), ("int8", 1)
    signature = (count, count, values, count, values, runs, runs)
    assert compile_kernel(classify_voxels, signature, tmp_path).startswith(b"\x7fELF")
