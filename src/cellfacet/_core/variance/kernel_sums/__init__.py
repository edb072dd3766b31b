"""The kernel sums of Nadaraya-Watson regression, and the choice of how to compute them.

`base` defines the sums and what a back end offers. `kdtree` is the one for few dimensions,
with `planner`, `grid` and `blur`. `all_pairs` and `sampled` are the others, with `lists`, `binning`
and `products`. The limits below are listed in docs/reference/embedding-quality.md.
"""

import numpy as np

from cellfacet._core import checks
from cellfacet._core.parallel.workers import Workers
from cellfacet._core.sampling import lightweight_sample, sampling_rates

from ..inputs import Space, Variables
from .all_pairs import AllPairs, ExactPairs
from .base import Backend, KernelSums
from .kdtree import KDTreeBackend
from .neighbours import over_neighbours
from .sampled import SampledClusters, SampledShells
from .tree import TREE_DIMS

__all__ = ["Backend", "KernelSums", "SampledClusters", "choose_backend", "over_neighbours"]

# Exact or approximate. Float64 weights take about a tenth of a second for the curves of this many
# cells, and for a regression with this many pairs of a query and a cell.
_EXACT_CELLS = 1000
_EXACT_PAIRS = 3 * 10**7
# All pairs or a tree. All pairs are quicker up to the first number of cells. Up to the second they
# take a few tenths of a second, are more accurate, and spare a first call seconds of compiling.
_TREE_BREAK_EVEN = 2000
_TREE_CELLS = 7000

# All cells or a sample as queries. A second or two pays for this many pairs times variables, where
# a pair itself costs as much as 40 variables, or in a tree for this many cells times variables.
_PAIR_BUDGET = 2 * 10**10
_PAIR_OVERHEAD = 40
_TREE_BUDGET = 3_000_000
_TREE_OVERHEAD = 10
# The default sample gives the mean score of 50 genes a standard error of about 0.003. The smallest
# leaves just enough cells per fold for a standard error.
DEFAULT_QUERIES = 4000
FEWEST_QUERIES = 100

# All cells or a sample around each query. Up to these many cells, sampling saves no time.
ALL_PAIRS_CELLS = 20_000
_ALL_FAR_CELLS = 5000
# All pairs of this many cells take a core about half an hour, and more are refused.
_MOST_PAIRED_CELLS = 500_000


def choose_backend(
    space: Space,
    workers: Workers,
    rng: checks.Seed = 0,
    *,
    variables: Variables | None = None,
    max_cells: int | None = None,
    every_cell: bool = False,
    sample_far_cells: bool = False,
    exact: bool = True,
    queries: np.ndarray | None = None,
) -> Backend:
    """The quickest back end for the number of cells and dimensions.

    Parameters
    ----------
    variables
        Half of any sample goes by the cells' part in their variance, or it would miss a rare gene.
    max_cells
        About how many cells to take as queries. By default all, where that is quick.
    every_cell
        Take all cells as queries, though it takes long.
    sample_far_cells
        Allow a sample of each query's far cells above 3 dimensions. Ranges are then not exact.
    exact
        Give few cells the most accurate back end. A caller with many such sets wants the quickest.
    queries
        For `Backend.means`: scaled points to take as queries, which leave no cell out.
    """
    rng = np.random.default_rng(rng)
    n_cells = len(space)
    n_queries = n_cells
    if queries is None:
        is_exact = exact and n_cells <= _EXACT_CELLS
        suits_tree = n_cells > (_TREE_CELLS if exact else _TREE_BREAK_EVEN)
        if not every_cell:
            n_queries = _n_queries(space, variables, max_cells)
    else:
        is_exact = n_cells * len(queries) <= _EXACT_PAIRS
        suits_tree = True

    if is_exact:
        return ExactPairs(space.points(workers), workers, queries=queries)
    if n_queries >= n_cells and suits_tree and space.n_dims <= TREE_DIMS:
        return KDTreeBackend(space.points(workers), workers, queries)

    is_thinned = sample_far_cells and n_cells > _ALL_FAR_CELLS and space.n_dims > TREE_DIMS
    if n_queries >= n_cells and not is_thinned:
        if queries is None and n_cells > _MOST_PAIRED_CELLS:
            raise ValueError(
                f"Predicting each of {n_cells:,} cells in {space.n_dims} dimensions takes all "
                f"pairs, and the limit for that is {_MOST_PAIRED_CELLS:,} cells. Leave max_cells "
                "and part_size at their defaults. For a figure per cell, use tl.local_quality."
            )
        return AllPairs(space.points(workers), workers, queries=queries)
    importance = np.ones(n_cells) if variables is None else variables.importance
    rates = sampling_rates(importance, importance.mean())
    query_weights: np.ndarray = np.ones(n_cells)
    if n_queries < n_cells:
        rows, weights = lightweight_sample(importance, n_queries, rng)
        query_weights = np.bincount(rows, weights, n_cells)
        if n_cells > ALL_PAIRS_CELLS and not is_thinned:
            return SampledShells(space, query_weights, rates, workers, rng)
    if is_thinned:
        return SampledClusters(space.points(workers), query_weights, rates, workers, rng)
    return AllPairs(space.points(workers), workers, query_weights)


def _n_queries(space: Space, variables: Variables | None, max_cells: int | None) -> int:
    """The number that was asked for, or else all cells within the budget, or else the default."""
    if max_cells is not None:
        return checks.count("max_cells", max_cells, FEWEST_QUERIES)
    n_columns = 1 if variables is None else variables.n_columns
    by_tree = _TREE_BUDGET // (n_columns + _TREE_OVERHEAD) if space.n_dims <= TREE_DIMS else 0
    by_pairs = min((_PAIR_BUDGET / (n_columns + _PAIR_OVERHEAD)) ** 0.5, ALL_PAIRS_CELLS)
    return len(space) if len(space) <= max(by_tree, by_pairs) else DEFAULT_QUERIES
