import signal
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from cellfacet._core.parallel.workers import row_blocks, threads


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.mark.parametrize(("rows", "most"), [(0, 5), (1, 5), (10, 5), (11, 5), (7, 1)])
def test_blocks_cover_every_row_once(rows, most):
    parts = [range(rows)[block] for block in row_blocks(rows, most)]
    assert [row for part in parts for row in part] == list(range(rows))
    assert all(0 < len(part) <= most for part in parts)


def test_calls_that_overlap_in_two_threads_restore_the_blas_limit(threaded_blas):
    before, first, second = blas_threads(), threads(2), threads(2)
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert other.submit(blas_threads).result() == {1}
        other.submit(second.__exit__, None, None, None).result()
    assert blas_threads() == before


def test_workers_are_limited_inside_a_limit_of_the_caller():
    with threadpool_limits(2, "blas"):
        before = blas_threads()
        with threads(2) as workers:
            assert list(workers.map(lambda _: blas_threads(), "ab")) == [{1}, {1}]
        assert blas_threads() == before


def test_an_error_in_a_worker_reaches_the_caller():
    with threads(2) as workers, pytest.raises(ZeroDivisionError):
        workers.run(lambda number: 1 / number, [2, 1, 0])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends a signal")
def test_ctrl_c_stays_itself_when_a_kernel_returns_arrays():
    @numba.njit
    def three_arrays(steps):
        x = 0.0
        for _ in range(steps):
            x = np.cos(x)
        return np.full(1, x), np.zeros((1, 1)), np.ones(1, np.int64)

    def interrupted():
        with threads(1):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            while True:
                three_arrays(10**7)

    three_arrays(1)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupted()
    finally:
        signal.signal(signal.SIGALRM, before)
