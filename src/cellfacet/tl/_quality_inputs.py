"""Read keys and batches as the core takes them, without making any gene dense as a whole."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress, groupby
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from cellfacet._adata import inputs, variables
from cellfacet._adata.names import Keys, as_list
from cellfacet._core import checks
from cellfacet._core.counts import LARGEST_LOG, Expression
from cellfacet._core.moments import Moments
from cellfacet._core.parallel.matrices import by_column, dense, is_dask
from cellfacet._core.parallel.workers import Workers, row_blocks
from cellfacet._core.variance import (
    N_DEFAULT_GENES,
    KeyValues,
    Scale,
    Space,
    Variables,
    indicators,
    informative_genes,
)

# The default genes are chosen on this many cells. A type of 1 cell in 100 still has 20 of them.
_SAMPLE_CELLS = 2000
# Genes of a matrix that is stored by column are read this many at a time.
_BLOCK_COLUMNS = 500
# Up to this many values of keys are always held, zeros included (512 MiB at most).
_PERSISTED_ENTRIES = 2**26
# A column with more labels than this holds identifiers. Each label costs as much as a gene.
_MAX_LABELS = 1000
# More names than this are no help in a message.
_MAX_NAMED = 10

Source: TypeAlias = int | pd.Series
"""A gene's position, or a column's values."""


def read_space(embedding: inputs.Embedding, scale: Scale, workers: Workers) -> Space:
    return Space.of(embedding.values, scale, workers, inputs.describe(embedding.name))


def read_batches(cells: inputs.Cells, batch_key: Keys | None) -> np.ndarray | None:
    """Each cell's batch as a code from 0. Several columns give their combinations."""
    if batch_key is None:
        return None
    labelled, batches = inputs.groups(cells, "batch_key", batch_key)
    cells.refuse(~cells.take(labelled.used), f"batch_key: {batch_key!r} has no label")
    n_batches = len(batches.categories)
    most = min(_MAX_LABELS, len(batches) // 2)
    if n_batches > most:
        raise ValueError(
            f"batch_key: {batch_key!r} has {n_batches} different labels for {len(batches)} cells, "
            f"above the limit of {most}. Give a column that cells share, such as their sample."
        )
    return batches.codes.astype(int)


def read_keys(
    cells: inputs.Cells,
    genes: variables.Genes,
    argument: str,
    keys: Keys | None,
    workers: Workers,
    *,
    persist: bool = True,
    keep_constant: bool = False,
    batches: np.ndarray | None = None,
    rng: checks.Seed = 0,
) -> KeyValues:
    """The given keys, or the default genes. Constant ones are left out, with a warning.

    Genes of a Dask array stay one. Its workers hold them, and read them only once, if they are few
    or with `persist`.
    """
    factors = None
    if keys is None:
        positions, factors = _default_genes(cells, genes, batches, workers, rng)
        named: list[tuple[str, Source]] = [(genes.names[each], each) for each in positions]
    else:
        named = [(key, _source(cells, genes, argument, key)) for key in as_list(argument, keys)]
    gene_table = partial(_gene_table, cells, genes, workers, persist, factors)
    found = _read(argument, named, gene_table, workers)

    first_columns = np.cumsum([0, *found.sizes[:-1]])
    for column in np.flatnonzero(~np.isfinite(found.variables.extremes).all(axis=0))[:1]:
        name, position = named[first_columns.searchsorted(column)]
        values = dense(gene_table([position])).ravel()
        variables.refuse_missing(cells, pd.Series(values, dtype=float, name=name))

    varying = ~found.variables.is_constant[first_columns]
    if keep_constant or varying.all():
        return found
    constant = list(compress(found.names, ~varying))
    fault = f"{argument}: {constant[:_MAX_NAMED]} are constant in these cells"
    if len(constant) > _MAX_NAMED:
        fault += f", as are {len(constant) - _MAX_NAMED} more"
    if not varying.any():
        raise ValueError(f"{fault}. Give others.")
    warnings.warn(f"{fault}. They are left out.", stacklevel=3)
    found = _read(argument, list(compress(named, varying)), gene_table, workers)
    return replace(found, left_out=constant)


def _default_genes(
    cells: inputs.Cells,
    genes: variables.Genes,
    batches: np.ndarray | None,
    workers: Workers,
    rng: checks.Seed,
) -> tuple[list[int], np.ndarray | None]:
    """Their positions, and if the matrix holds counts the factor that normalises each cell."""
    if genes.matrix is None or not len(genes.names):
        raise ValueError("adata has no X to choose genes from. Give keys, or a layer.")
    rng = np.random.default_rng(rng)
    sampled = cells.sample(_SAMPLE_CELLS, rng)
    rows = cells.take(sampled.used)
    sample = _all_genes(sampled, genes, workers)
    is_finite = np.isfinite(sample.sum(axis=0, dtype=float))
    if not is_finite.all():  # the gene is returned, so that it is reported and not passed over
        return [int(is_finite.argmin())], None

    factors = None
    # The total of a small panel is no measure of depth.
    if len(genes.names) > N_DEFAULT_GENES and _holds_counts(sample):
        totals = Expression.read(workers, genes.matrix, cells.used).survey.totals
        cells.refuse(~np.isfinite(totals), f"{genes.source} has NaN or inf")
        factors = np.median(totals[totals > 0]) / np.where(totals > 0, totals, 1)
        sample = _log_normalised(sample, factors[rows, None])
    groups = np.zeros(rows.sum(), int) if batches is None else batches[rows]
    positions = informative_genes(sample, groups, rng).tolist()
    if not positions:
        where = f"among the {len(rows)} cells" if batches is None else "inside a batch"
        raise ValueError(f"No gene of {genes.source} varies {where}.")
    return positions, factors


def _all_genes(cells: inputs.Cells, genes: variables.Genes, workers: Workers) -> Any:
    """Used cells x all genes, dense or CSC."""
    n_genes = len(genes.names)
    blocks = row_blocks(n_genes, _BLOCK_COLUMNS if by_column(genes.matrix) else n_genes)
    tables = [genes.table(cells, list(range(n_genes)[block]), workers) for block in blocks]
    return sparse.hstack(tables, "csc") if sparse.issparse(tables[0]) else tables[0]


def _holds_counts(sample: Any) -> bool:
    """Whether the values are whole, or larger than logarithms or scaled values are."""
    values = sample.data if sparse.issparse(sample) else sample
    if not values.size or values.min() < 0:
        return False
    if (values == np.rint(values)).all():
        return True
    # The variance is asked as well, since scaling without centring leaves a few large values.
    return values.max() > LARGEST_LOG and Moments.of(sample).variance.max() > LARGEST_LOG


def _log_normalised(counts: Any, factors: np.ndarray) -> Any:
    """`factors` are (cells, 1)."""
    if sparse.issparse(counts):
        return counts.multiply(factors).asformat(counts.format).log1p()
    return np.log1p(counts * factors)


def _source(cells: inputs.Cells, genes: variables.Genes, argument: str, key: str) -> Source:
    position = variables.gene_position(cells, genes, argument, key)
    if position is not None:
        return position
    (values,) = variables.lookup(cells, genes, argument, [key])
    variables.refuse_missing(cells, values)
    return values.cat.remove_unused_categories() if variables.is_categorical(values) else values


def _read(
    argument: str,
    named: list[tuple[str, Source]],
    gene_table: Callable[[list[int]], Any],
    workers: Workers,
) -> KeyValues:
    """Adjacent genes share one table, so that the matrix is read once for them."""
    tables = []
    sizes = []
    labels = {}
    for is_column, run in groupby(named, lambda each: isinstance(each[1], pd.Series)):
        sources: list[Any] = [source for _, source in run]
        if not is_column:
            tables.append(gene_table(sources))
            sizes += [1] * len(sources)
            continue
        for values in sources:
            if variables.is_categorical(values):
                tables.append(_indicators(argument, values))
                labels[values.name] = values
            else:
                tables.append(values.to_numpy()[:, None])
            sizes.append(tables[-1].shape[1])
    names = [name for name, _ in named]
    return KeyValues(names, sizes, Variables.of(tables, workers), labels, left_out=[])


def _gene_table(
    cells: inputs.Cells,
    genes: variables.Genes,
    workers: Workers,
    persist: bool,
    factors: np.ndarray | None,
    positions: list[int],
) -> Any:
    """Used cells x these genes, as sparse as the matrix, and log-normalised given `factors`."""
    if not is_dask(genes.matrix) or by_column(genes.matrix):
        table = genes.table(cells, positions, workers)
        return table if factors is None else _log_normalised(table, factors[:, None])

    import dask.array

    table = cells.take(genes.matrix[:, positions])
    if factors is not None:
        chunked = dask.array.from_array(factors[:, None], (table.chunks[0], 1))
        table = table.map_blocks(_log_normalised, chunked, meta=table._meta.astype(float))
    return table.persist() if persist or table.size <= _PERSISTED_ENTRIES else table


def _indicators(argument: str, labels: pd.Series) -> sparse.csr_array:
    count = len(labels.cat.categories)
    if count > _MAX_LABELS:
        raise ValueError(
            f"{argument}: {labels.name!r} has {count} different labels, above the limit of "
            f"{_MAX_LABELS}. If they are numbers, convert the column."
        )
    return indicators(labels.cat.codes.to_numpy(int))
