"""Treat dense and sparse matrices alike, whether they are in memory, in a file or in Dask."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

# Entries of an expression matrix that are read at once: 32 MiB if dense.
BLOCK_ENTRIES = 2**22
# A sparse matrix of counts stores about one entry in this many, or fewer.
_SPARSITY = 8


def is_dask(matrix: Any) -> bool:
    return hasattr(matrix, "__dask_graph__")


def by_column(matrix: Any) -> bool:
    """Whether whole columns are cheap to read, and blocks of rows are not."""
    return getattr(matrix._meta if is_dask(matrix) else matrix, "format", None) == "csc"


def readable(matrix: Any) -> Any:
    """A matrix of plain numbers in native byte order, of known shape. Masked values become NaN."""
    if is_dask(matrix) and np.isnan(matrix.shape).any():
        matrix = matrix.copy().compute_chunk_sizes()
    if np.ma.isMaskedArray(matrix):
        return np.ma.filled(matrix.astype(float), np.nan)
    if isinstance(matrix, np.ndarray) or is_dask(matrix):
        if matrix.dtype.kind == "O":
            return matrix.map_blocks(_numbers, dtype=float) if is_dask(matrix) else _numbers(matrix)
        if matrix.dtype.type is np.longdouble:  # which LAPACK and the kernels lack
            return matrix.astype(float)
        if not matrix.dtype.isnative:
            return matrix.astype(matrix.dtype.newbyteorder("="))
    return np.asarray(matrix) if isinstance(matrix, np.matrix) else matrix


def in_memory(matrix: Any) -> Any:
    """An ndarray or a sparse matrix, from those or from what lives in a file or in Dask."""
    loaded = matrix.compute() if is_dask(matrix) else matrix
    return loaded if sparse.issparse(loaded) else np.asarray(loaded)


def dense(matrix: Any) -> np.ndarray:
    loaded = in_memory(matrix)
    return loaded.toarray() if sparse.issparse(loaded) else loaded


def block_entries(matrix: Any) -> int:
    """How many entries of an expression matrix, zeros included, make a block."""
    is_sparse = hasattr(matrix._meta if is_dask(matrix) else matrix, "format")
    return BLOCK_ENTRIES * (_SPARSITY if is_sparse else 1)


def tidy(block: Any, layout: str | None = None) -> Any:
    """Add up the entries that a sparse block, which is a copy, stores for the same place."""
    if sparse.issparse(block):
        block = block.asformat(layout)
        block.sum_duplicates()
    return block


def submatrix(columns: np.ndarray, layout: str, block: Any, used: np.ndarray) -> Any:
    """These columns of the used rows: dense, or in this sparse layout."""
    return tidy(block[:, columns] if used.all() else block[:, columns][used], layout)


def stacked(blocks: Sequence[Any]) -> Any:
    return sparse.vstack(blocks, "csr") if sparse.issparse(blocks[0]) else np.concatenate(blocks)


def on_rows(function: Callable, arrays: Sequence[Any], rows: slice) -> Any:
    return function(*(tidy(array[rows]) for array in arrays))


def _numbers(objects: np.ndarray) -> np.ndarray:
    try:
        return objects.astype(float)
    except ValueError as error:
        raise ValueError(
            f"The matrix holds text that is no number ({error}). Convert it first: if it "
            "came from a table, pandas.read_csv takes thousands=, decimal= and na_values=."
        ) from None
