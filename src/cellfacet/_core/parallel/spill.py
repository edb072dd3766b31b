"""Hold the pieces of a shuffle in a temporary file, where Dask runs in this process's threads.

A cluster's workers may be on other machines, and do not share the file.
"""

import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import SEEK_END
from threading import Lock
from typing import Any

from .matrices import by_column, is_dask

# The file takes at most this fraction of the free space, and this many bytes. A task reads back
# about a 64th of it.
_FREE_FRACTION = 0.5
_MOST_BYTES = 2**34


def room_to_spill(matrix: Any) -> float:
    """How many bytes of a shuffle of this matrix may go to a file."""
    if not is_dask(matrix) or by_column(matrix):
        return 0
    import dask.base
    import dask.local
    import dask.threaded

    if dask.base.get_scheduler(collections=[matrix]) not in (
        dask.threaded.get,
        dask.local.get_sync,
    ):
        return 0
    try:
        folder = tempfile.gettempdir()
    except FileNotFoundError:  # no folder is writable
        return 0
    return min(_FREE_FRACTION * shutil.disk_usage(folder).free, _MOST_BYTES)


@contextmanager
def spilling(split: Callable, function: Callable) -> Iterator[tuple[Callable, Callable]]:
    """The `split` and the `function` of a shuffle, with the pieces in a file between them.

    The file has no name, so nobody else can open it and it is gone however the process ends.
    """
    lock = Lock()
    with tempfile.TemporaryFile() as file:

        def write(piece: Any) -> int:
            with lock:
                offset = file.seek(0, SEEK_END)
                pickle.dump(piece, file, pickle.HIGHEST_PROTOCOL)
            return offset

        def read(offset: int) -> Any:
            with lock:
                file.seek(offset)
                return pickle.load(file)

        def split_and_write(*chunk: Any) -> list[int]:
            return [write(piece) for piece in split(*chunk)]

        def read_and_call(workers: Any, offsets: list[int]) -> Any:
            return function(workers, [read(offset) for offset in offsets])

        yield split_and_write, read_and_call
