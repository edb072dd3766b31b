"""The Dask graphs behind `workers` and `exchange`. Dask is optional, and loads on first use."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial, wraps
from itertools import chain, groupby
from math import prod
from operator import call
from typing import Any

from . import blas
from .matrices import block_entries, is_dask, on_rows, tidy

# Rows per task, if they are narrow. A task costs the scheduler about a millisecond.
_TASK_ROWS = 50_000
# Results that one task adds up.
_TERMS = 4
# An array in the client's memory goes straight to a cluster's workers from this size, in bytes.
_SCATTERED = 2**18


def _repeated_if_lost(compute: Callable) -> Callable:
    """Dask cannot recompute what was scattered to a worker that is lost, and cancels the graph."""

    @wraps(compute)
    def repeated(*arguments: Any) -> Any:
        try:
            return compute(*arguments)
        except CancelledError:
            return compute(*arguments)

    return repeated


@_repeated_if_lost
def map_blocks(function: Callable, blocks: list[slice], arrays: Sequence[Any]) -> list:
    """`function(*rows of the arrays)` for each block."""
    import dask

    return list(chain.from_iterable(dask.compute(*_over(function, blocks, arrays, list))))


@_repeated_if_lost
def sum_blocks(function: Callable, blocks: list[slice], arrays: Sequence[Any]) -> Any:
    """The sum of those, added up on the workers."""
    import dask

    tasks = _over(function, blocks, arrays, sum)
    while len(tasks) > 1:
        tasks = [dask.delayed(sum)(tasks[i : i + _TERMS]) for i in range(0, len(tasks), _TERMS)]
    return tasks[0].compute()


@_repeated_if_lost
def map_columns(function: Callable, blocks: list, matrix: Any, per_cell: Sequence[Any]) -> list:
    """`function(matrix[:, block], *per_cell)` for each block of columns, with all rows."""
    import dask

    shared = [
        _one_chunk(array) if is_dask(array) else dask.delayed(_sent(array, [slice(None)])[0])
        for array in per_cell
    ]
    held = dask.delayed(partial(_on_columns, function))
    tasks = [dask.delayed(call)(held, _one_chunk(matrix[:, block]), *shared) for block in blocks]
    return list(dask.compute(*tasks))


@_repeated_if_lost
def shuffle(split: Callable, count: int, function: Callable, arrays: Sequence[Any]) -> tuple:
    """`split` each chunk of rows into `count` pieces, and call `function` on each partition.

    Partition `i` is the list of every chunk's piece `i`.
    """
    import dask

    ends = [*range(0, arrays[0].shape[0], _task_rows(arrays)), arrays[0].shape[0]]
    chunks = _chunks(arrays, list(map(slice, ends, ends[1:])))
    pieces = [dask.delayed(split)(*chunk) for chunk in chunks]
    partitions = ([of_chunk[i] for of_chunk in pieces] for i in range(count))
    held = dask.delayed(function)  # as an argument, it reaches each worker once and not per task
    return dask.compute(*(dask.delayed(call)(held, partition) for partition in partitions))


def computed(fields: dict[str, Any]) -> dict[str, Any]:
    """With its Dask arrays read in one graph. A graph for each takes twice as long, or more."""
    if not any(map(is_dask, fields.values())):
        return fields
    import dask

    return dask.compute(fields)[0]


def _over(function: Callable, blocks: list[slice], arrays: Sequence[Any], join: Callable) -> list:
    """One task for each run of blocks, which `join`s the results of its blocks."""
    import dask

    length = _task_rows(arrays)
    runs = [list(run) for _, run in groupby(blocks, lambda rows: rows.stop // length)]
    chunks = _chunks(arrays, [slice(run[0].start, run[-1].stop) for run in runs])
    return [
        dask.delayed(partial(_on_blocks, function, join, run))(*own)
        for run, own in zip(runs, chunks, strict=True)
    ]


def _task_rows(arrays: Sequence[Any]) -> int:
    fitting = (block_entries(array) // prod(array.shape[1:]) for array in filter(is_dask, arrays))
    return max(min(_TASK_ROWS, *fitting), 1)


def _chunks(arrays: Sequence[Any], spans: list[slice]) -> list[tuple]:
    """For each span, its rows of the arrays. The spans cover all rows in order."""
    sizes = tuple(span.stop - span.start for span in spans)
    chunks = [_rechunked(each, sizes) if is_dask(each) else _sent(each, spans) for each in arrays]
    return list(zip(*chunks, strict=True))


def _rechunked(array: Any, sizes: tuple[int, ...]) -> Any:
    """Delayed chunks of whole rows. A cluster's default method fails on sparse chunks."""
    return array.rechunk((sizes, *array.shape[1:]), method="tasks").to_delayed().ravel()


def _one_chunk(array: Any) -> Any:
    return _rechunked(array, array.shape[:1])[0]


def _sent(array: Any, spans: list[slice]) -> list:
    """These rows of an array in memory. On a cluster they do not travel in the graph."""
    from dask.base import get_scheduler

    chunks = [array[span] for span in spans]
    client: Any = getattr(get_scheduler(), "__self__", None)
    n_bytes = getattr(array, "nbytes", 0)
    if n_bytes < _SCATTERED or not hasattr(client, "scatter"):
        return chunks
    return client.scatter(chunks, hash=False)


def _on_blocks(function: Callable, join: Callable, blocks: list[slice], *arrays: Any) -> Any:
    inside = [slice(rows.start - blocks[0].start, rows.stop - blocks[0].start) for rows in blocks]
    with blas.serial():
        return join(on_rows(function, arrays, rows) for rows in inside)


def _on_columns(function: Callable, table: Any, *per_cell: Any) -> Any:
    with blas.serial():
        return function(tidy(table.copy(), "csc"), *per_cell)
