"""How many cores we may use, and keeping the threads of BLAS from fighting ours for them.

Some builds of BLAS have a limit per thread. Others have one for the whole process, which
threadpoolctl lets only the thread that set it lift. So each thread limits itself, inside a
process-wide limit that a thread of its own holds from the first of overlapping calls to the last.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import numba
import scipy.linalg  # noqa: F401 (loads the BLAS that kernels call, so that it is found)
import sklearn  # noqa: F401 (loads OpenMP, so that its limit is found)
from joblib import cpu_count
from threadpoolctl import ThreadpoolController


def usable_cores() -> int:
    """The cores of this job, or fewer if `NUMBA_NUM_THREADS` or `OMP_NUM_THREADS` says so."""
    openmp = [library["num_threads"] for library in _libraries().select(user_api="openmp").info()]
    settings: Any = numba.config
    return min(cpu_count(), settings.NUMBA_NUM_THREADS, *openmp)


def limit() -> AbstractContextManager:
    """Limit the calling thread, from now until the result is exited."""
    return _libraries().select(user_api="blas").limit(limits=1)


@contextmanager
def serial() -> Iterator[None]:
    with _WHOLE_PROCESS, limit():
        yield


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def _is_threaded() -> bool:
    """It is not in most Dask workers and cluster jobs, which set `OMP_NUM_THREADS=1`."""
    libraries = _libraries().select(user_api="blas").info()
    return any(library["num_threads"] != 1 for library in libraries)


@contextmanager
def _held_by_another_thread() -> Iterator[None]:
    with ThreadPoolExecutor(1) as keeper:
        held = ExitStack()
        try:
            keeper.submit(lambda: held.enter_context(limit())).result()
            yield
        finally:
            keeper.submit(held.close)


class _SharedLimit:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._limit = ExitStack()
        self._holders = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders and _is_threaded():
                self._limit.enter_context(_held_by_another_thread())
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._limit.close()


_WHOLE_PROCESS = _SharedLimit()
