import os

import numpy as np
import pytest

from lvdask.storage.spill import open_spill_file


def test_rows_are_read_back_and_truncation_is_detected(tmp_path):
    arrays = [np.arange(3).astype("M8[s]"), np.empty((0, 3)), np.arange(12.0).reshape(3, 4).T]
    with open_spill_file(tmp_path) as spill_array:
        spilled_arrays = [spill_array(array) for array in arrays]
    for spilled, array in zip(spilled_arrays, arrays, strict=True):
        np.testing.assert_array_equal(spilled[1:], array[1:], strict=True)
    os.truncate(spilled_arrays[0].path, 20)
    with pytest.raises(OSError, match="expected 24 bytes, read 20"):
        spilled_arrays[0][:]
