"""A fixed-size history: single samples at first, then means of blocks of doubling length."""

import numpy as np

_REDUCERS = {"total": np.add, "count": np.add, "low": np.fmin, "high": np.fmax, "clock": np.add}


def choose_block_count(location_count: int) -> int:
    """Return the default block count: 1,024, or fewer where that would exceed 128 MiB."""
    return min(max(2**22 // location_count, 32), 1024) // 2 * 2


class BlockRecord:
    """Statistics of blocks of `stride` samples. When all are full, adjacent pairs are merged."""

    def __init__(self, block_count: int, location_count: int) -> None:
        self.sample_count, self.stride = 0, 1
        self.clock = np.zeros((block_count, 2))  # the sums of time and of iteration
        self.total = np.zeros((block_count, location_count))
        self.count = np.zeros((block_count, location_count))
        # Zero pages are allocated lazily. `_merge_block_pairs` sets unused blocks to NaN.
        self.low, self.high = np.zeros(self.total.shape), np.zeros(self.total.shape)

    def add_rows(self, clock: np.ndarray, rows: np.ndarray, all_finite: bool) -> None:
        """Add `rows` and their times and iterations. `all_finite` means that they have no NaN."""
        while self.sample_count + len(rows) > self.stride * len(self.clock):
            self._merge_block_pairs()
        counts = np.ones(rows.shape) if all_finite else np.isfinite(rows).astype(float)
        total = rows if all_finite else np.where(counts, rows, 0.0)
        block, offset = divmod(self.sample_count, self.stride)
        starts = np.arange(-offset, len(rows), self.stride)
        starts[0] = 0
        for (name, merge), new in zip(
            _REDUCERS.items(), (total, counts, rows, rows, clock), strict=True
        ):
            part = getattr(self, name)[block : block + len(starts)]
            if self.stride == 1:
                part[:] = new
            else:
                merge(part, merge.reduceat(new, starts), out=part)
        self.sample_count += len(rows)

    def _merge_block_pairs(self) -> None:
        half = len(self.clock) // 2
        self.low[len(self) :] = self.high[len(self) :] = np.nan
        for name, merge in _REDUCERS.items():
            array = getattr(self, name)
            array[:half] = merge(array[::2], array[1::2])
            array[half:] = 0 if merge is np.add else np.nan
        self.stride *= 2

    def __len__(self) -> int:
        return -(-self.sample_count // self.stride)

    def get_block_times(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean time and the mean iteration of each block."""
        sizes = np.minimum(self.sample_count - self.stride * np.arange(len(self)), self.stride)
        time, iteration = self.clock[: len(self)].T / sizes
        return time, iteration

    def get_value_range(self, where: int | slice = slice(None)) -> tuple[float, float]:
        """Return the lowest and the highest value of all locations, or of one."""
        low, high = self.low[: len(self), where], self.high[: len(self), where]
        return np.fmin.reduce(low, None, initial=np.nan), np.fmax.reduce(high, None, initial=np.nan)

    def get_means(self) -> np.ndarray:
        """Return the mean of each block, or NaN for blocks without finite values."""
        count = self.count[: len(self)]
        return self.total[: len(self)] / np.where(count > 0, count, np.nan)
