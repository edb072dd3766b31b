"""Work through an expression matrix gene by gene, with a bounded part of it in memory."""

from collections.abc import Callable
from itertools import accumulate, chain
from typing import Any

import numpy as np
from scipy import sparse

from cellfacet._core.parallel.exchange import over_columns
from cellfacet._core.parallel.matrices import by_column, is_dask, stacked
from cellfacet._core.parallel.spill import room_to_spill
from cellfacet._core.parallel.workers import Workers, row_blocks

# Bytes of the matrix that are held at once. Each such part takes a pass over all of it, so where
# that would be over so many passes the parts grow, up to a limit. Dask reads slowly, so its
# parts go to a temporary file if they can be larger there.
_HELD_BYTES = 2**29
_MOST_PASSES = 16
_MOST_HELD_BYTES = 2**32
# The sample that tells how large the parts are: so many runs, each of so many adjacent cells.
_SAMPLED_RUNS = 8
_RUN_ROWS = 200


def estimate_stored(matrix: Any, n_cells: int, workers: Workers) -> np.ndarray:
    """(genes,): about how many values so many of the cells store."""
    sample = matrix
    if not by_column(matrix) and matrix.shape[0] > _SAMPLED_RUNS * _RUN_ROWS:
        blocks = row_blocks(matrix.shape[0], matrix.shape[0] // _SAMPLED_RUNS)
        runs = [matrix[rows.start : rows.start + _RUN_ROWS] for rows in blocks]
        sample = np.concatenate(runs) if is_dask(matrix) else stacked(runs)
    return np.ceil(workers.gene_sums(_count_stored, sample) * n_cells / sample.shape[0]).astype(int)


def count_not_finite(matrix: Any, used: np.ndarray, workers: Workers) -> np.ndarray:
    """(genes,): how many values of the used cells are NaN or inf."""
    return workers.gene_sums(_count_not_finite, matrix, used)


def map_genes(
    workers: Workers,
    function: Callable[[Workers, list], list],
    matrix: Any,
    genes: np.ndarray,
    n_stored: np.ndarray,
    used: np.ndarray,
) -> list:
    """Join the lists that `function(workers, blocks)` gives for runs of the ascending `genes`.

    `blocks` are dense or CSC blocks of the used rows, with a column for each gene of the run.
    """
    cumulative_bytes = n_stored.cumsum() * (matrix.dtype.itemsize + 4)  # with their indices
    total = cumulative_bytes[-1] + 1
    n_parts = max(min(-(-total // _HELD_BYTES), _MOST_PASSES), -(-total // _MOST_HELD_BYTES))
    room = room_to_spill(matrix)
    spill = n_parts > 1 and room > total / n_parts
    if spill:
        n_parts = int(np.ceil(total / room))
    part_of_gene = cumulative_bytes * n_parts // total
    results: list = []
    for held in np.split(genes, np.flatnonzero(np.diff(part_of_gene)) + 1):
        results += chain.from_iterable(over_columns(workers, function, matrix, held, used, spill))
    return results


def nonzeros(blocks: list, gene: int) -> tuple[np.ndarray, np.ndarray]:
    """A gene's values that are not zero, and their rows."""
    if sparse.issparse(blocks[0]):
        starts = accumulate((block.shape[0] for block in blocks), initial=0)
        spans = [slice(block.indptr[gene], block.indptr[gene + 1]) for block in blocks]
        values = np.concatenate([b.data[span] for b, span in zip(blocks, spans, strict=True)])
        parts = zip(blocks, spans, starts, strict=False)
        rows = np.concatenate([block.indices[span] + start for block, span, start in parts])
    else:
        values = np.concatenate([block[:, gene] for block in blocks])
        rows = np.arange(len(values))
    filled = values != 0
    return values[filled].astype(float), rows[filled]


def _count_stored(block: Any) -> np.ndarray:
    if not sparse.issparse(block):
        return np.full(block.shape[1], len(block))
    return np.diff(block.tocsc().indptr).astype(int)


def _count_not_finite(block: Any, used: np.ndarray) -> np.ndarray:
    if not sparse.issparse(block):
        return (~np.isfinite(block[used])).sum(axis=0)
    rows = sparse.csr_array(block[used])
    return np.bincount(rows.indices[~np.isfinite(rows.data)], minlength=block.shape[1])
