from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from lvdask.parallel.scheduling import create_progress_bar, map_steps, one_blas_thread, progress


def get_numpy_thread_count():
    libraries = [lib for lib in threadpool_info() if lib["user_api"] == "blas"]
    return next((lib for lib in libraries if np.__name__ in lib["filepath"]), libraries[0])[
        "num_threads"
    ]


def test_blas_limit_is_restored_for_any_order_of_tasks():
    with ThreadPoolExecutor(1) as setter:
        original_limits = setter.submit(threadpool_limits, 2, "blas").result()
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:
        for first, last in ((a, b), (b, a), (a, b)):
            first.submit(one_blas_thread.__enter__).result()
            last.submit(one_blas_thread.__enter__).result()
            first.submit(one_blas_thread.__exit__).result()
            assert last.submit(get_numpy_thread_count).result() == 1
            last.submit(one_blas_thread.__exit__).result()
            assert get_numpy_thread_count() == 2
        a.submit(original_limits.restore_original_limits).result()


def test_a_long_series_gets_one_progress_bar(capsys):
    def compute_square(step):
        with create_progress_bar("inner", 1):
            return step**2

    with progress():
        assert map_steps("outer", compute_square, 4) == [0, 1, 4, 9]
    output = capsys.readouterr().err
    assert (output.count("\n"), "outer" in output, "inner" in output) == (1, True, False)
