"""Regroup a matrix that is read in blocks of rows: into whole columns, or into parts of the cells.

In memory that is indexing. With Dask it is a shuffle: every chunk of rows is split into pieces, one
for each partition, and a task then works on a whole partition without the client seeing the data.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from . import dask_graphs
from .matrices import block_entries, by_column, in_memory, is_dask, stacked, submatrix, tidy
from .spill import spilling
from .workers import Workers, row_blocks, threads

Result = TypeVar("Result")

# The most partitions of a shuffle. The number of pieces is this times the number of chunks.
_PARTITIONS = 64


def read_columns(workers: Workers, matrix: Any, columns: np.ndarray, used: np.ndarray) -> Any:
    """Some columns of the rows where `used` is true, in memory, and sparse if the matrix is."""
    return stacked(_column_blocks(workers, matrix, columns, used, "csr"))


def over_columns(
    workers: Workers,
    function: Callable[..., Result],
    matrix: Any,
    columns: np.ndarray,
    used: np.ndarray,
    spill: bool,
) -> Iterable[Result]:
    """`function(workers, blocks)` for consecutive runs of the columns, in one pass over the rows.

    `blocks` is a list of dense or CSC blocks of the used rows. To `spill`, they must fit in
    `room_to_spill`.
    """
    if not is_dask(matrix):
        return [function(workers, _column_blocks(workers, matrix, columns, used, "csc"))]
    runs = row_blocks(len(columns), -(-len(columns) // _PARTITIONS))
    if by_column(matrix):
        n_jobs = max(workers.count // len(runs), 1)
        on_columns = partial(_on_columns, function, n_jobs)
        return dask_graphs.map_columns(on_columns, [columns[run] for run in runs], matrix, [used])
    split = partial(_split_columns, columns, runs)
    if not spill:
        return _shuffle(workers, split, len(runs), function, (matrix, used))
    with spilling(split, function) as (split_and_write, read_and_call):
        return _shuffle(workers, split_and_write, len(runs), read_and_call, (matrix, used))


def over_parts(
    workers: Workers, function: Callable[..., Result], parts: np.ndarray, *arrays: Any
) -> Iterator[tuple[np.ndarray, Result]]:
    """Yield each part's rows with `function(part, workers, *those rows of the arrays)`.

    `parts` gives each row's part, counted from 0. Rows of part -1 are left out.
    """
    if not any(map(is_dask, arrays)):
        return _on_parts(function, workers, parts, *arrays)
    n_parts = parts.max() + 1
    count = min(n_parts, _PARTITIONS)
    split = partial(_split_rows, count, n_parts)
    results = _shuffle(workers, split, count, partial(_on_row_pieces, function), (parts, *arrays))
    return zip(_rows_by_part(parts), chain.from_iterable(results), strict=True)


def _column_blocks(
    workers: Workers, matrix: Any, columns: np.ndarray, used: np.ndarray, layout: str
) -> list:
    """The columns as blocks of rows, which are dense or in this sparse layout."""
    if by_column(matrix):
        ascending, order = np.unique(columns, return_inverse=True)  # as HDF5 reads them
        return [submatrix(order, layout, in_memory(matrix[:, ascending]), used)]
    most = block_entries(matrix) // matrix.shape[1]
    if not (sparse.issparse(matrix) or isinstance(matrix, np.ndarray)):
        return list(workers.over(partial(submatrix, columns, layout), most, matrix, used))

    def pick(rows: np.ndarray) -> Any:  # in memory, the other rows need not be touched
        return tidy(matrix[np.ix_(rows, columns)], layout)

    return list(workers.over(pick, most, np.flatnonzero(used)))


def _shuffle(
    workers: Workers, split: Callable, count: int, function: Callable, arrays: tuple
) -> tuple:
    """Partitions that are too few to keep the threads busy get several threads each."""
    n_jobs = max(workers.count // count, 1)
    return dask_graphs.shuffle(split, count, partial(_on_partition, function, n_jobs), arrays)


def _rows_by_part(parts: np.ndarray) -> list[np.ndarray]:
    """The rows of each part that has any."""
    order = np.argsort(parts, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(parts[order], prepend=-1)))[1:]


def _on_parts(function: Callable, workers: Workers, parts: np.ndarray, *arrays: Any) -> Iterator:
    for rows in _rows_by_part(parts):
        own = arrays if len(rows) == len(parts) else [array[rows] for array in arrays]
        yield rows, function(int(parts[rows[0]]), workers, *own)


def _split_columns(columns: np.ndarray, runs: list[slice], block: Any, used: np.ndarray) -> list:
    table = submatrix(columns, "csc", block, used)
    return [table[:, run] for run in runs]


def _split_rows(count: int, n_parts: int, parts: np.ndarray, *blocks: Any) -> list:
    partitions = parts.astype(np.int64) * count // n_parts
    return [[tidy(each[partitions == i]) for each in (parts, *blocks)] for i in range(count)]


def _on_partition(function: Callable, n_jobs: int, pieces: list) -> Any:
    with threads(n_jobs) as workers:
        return function(workers, pieces)


def _on_columns(function: Callable, n_jobs: int, table: Any, used: np.ndarray) -> Any:
    return _on_partition(function, n_jobs, [table if used.all() else table[used]])


def _on_row_pieces(function: Callable, workers: Workers, pieces: list) -> list:
    tables = map(stacked, zip(*pieces, strict=True))
    return [result for _, result in _on_parts(function, workers, *tables)]
