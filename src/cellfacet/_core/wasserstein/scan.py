"""Fit one geodesic component to each of many genes, and set its variance against chance.

A gene's values above its least, which is usually zero, are sorted once. One walk along them then
gives the quantile functions of all groups, for the true labels and for each permutation of them.
The components of a batch of genes are fitted together.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from cellfacet._core import checks
from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.workers import Workers
from cellfacet._core.quantiles import QuantileGrid, slopes, statistics

from .admm import first_components
from .constraints import Constraints
from .distributions import N_QUANTILES, weights_by_precision
from .estimator import sign_convention
from .genes import estimate_stored, map_genes, nonzeros

_COLUMNS = ["score", "variance", "noise_variance", "variance_ratio", "mean", "spread", "zeros"]

# A gene's score is its variance less the permutations' mean and this many of their deviations.
_N_PERMUTATIONS = 20
_DEVIATIONS = 2
# Values of cells and of slices in a batch of genes. These stay in the cache.
_BATCH_VALUES = 2**18


@dataclass(frozen=True)
class _Permutations:
    """The cells' groups. Each Dask worker permutes them for itself, so only these are sent."""

    groups: np.ndarray
    sizes: np.ndarray
    seed: int

    @cached_property
    def table(self) -> np.ndarray:
        """(cells, 1 + permutations): a cell's groups side by side, for one trip to memory."""
        rng = np.random.default_rng(self.seed)
        permuted = (rng.permutation(self.groups) for _ in range(_N_PERMUTATIONS))
        return np.column_stack([self.groups, *permuted])


@dataclass(frozen=True)
class _Gene:
    """The cells above a gene's least value, in descending order."""

    least: float
    excess: np.ndarray
    labels: np.ndarray
    """Their rows of `_Permutations.table`."""


def scan_genes(
    matrix: Any,
    genes: np.ndarray,
    used: np.ndarray,
    groups: np.ndarray,
    seed: checks.Seed,
    workers: Workers,
) -> tuple[pd.DataFrame, np.ndarray]:
    """For ascending `genes`, a table and the scores (genes, groups).

    A value that is NaN or inf raises a `FloatingPointError`.
    """
    sizes = np.bincount(groups)
    checks.memory("The scores", (len(genes), len(sizes)), "Give fewer keys.")
    compact = groups.astype(np.min_scalar_type(len(sizes)))
    permutations = _Permutations(compact, sizes, int(np.random.default_rng(seed).integers(2**63)))
    n_stored = estimate_stored(matrix, len(groups), workers)[genes]
    task = partial(_scan_blocks, permutations)
    rows = np.vstack(map_genes(workers, task, matrix, genes, n_stored, used))
    return pd.DataFrame(rows[:, : len(_COLUMNS)], columns=_COLUMNS), rows[:, len(_COLUMNS) :]


def _scan_blocks(permutations: _Permutations, workers: Workers, blocks: list) -> list[np.ndarray]:
    """For each gene of the blocks, its `_COLUMNS` and then its scores."""
    labels = permutations.table
    sizes = permutations.sizes
    grid = _grid(sizes)
    n_values: Any = sum(
        np.diff(block.indptr) if issparse(block) else np.count_nonzero(block, axis=0)
        for block in blocks
    )
    # Genes that are as rare share a batch, which then skips the slices that are zero in all.
    order = np.argsort(n_values, kind="stable")
    batch_of_gene = np.cumsum(n_values[order] + len(sizes) * len(grid)) // _BATCH_VALUES
    batches = np.split(order, np.flatnonzero(np.diff(batch_of_gene)) + 1)

    def scan(batch: np.ndarray) -> np.ndarray:
        return _scan_batch([_read_gene(blocks, gene, labels) for gene in batch], sizes, grid)

    return list(np.vstack(list(workers.map(scan, batches)))[order.argsort()])


def _grid(sizes: np.ndarray) -> QuantileGrid:
    """A fit's grid, with slices joined that lie in one cell in every group, and so are equal."""
    grid = QuantileGrid.fine_tails(N_QUANTILES)
    depths = _depths(sizes, grid)
    n_cells_beside = np.ceil(depths[:, :-2]) - np.floor(depths[:, 2:])
    return QuantileGrid(grid.borders[np.r_[True, n_cells_beside.max(axis=0) > 1, True]])


def _depths(sizes: np.ndarray, grid: QuantileGrid) -> np.ndarray:
    """(groups, slices + 1): how many of a group's cells lie above each border."""
    return np.outer(sizes, grid.borders[-1] - grid.borders) / grid.borders[-1]


def _read_gene(blocks: list, gene: int, labels: np.ndarray) -> _Gene:
    values, rows = nonzeros(blocks, gene)
    if not np.isfinite(values).all():
        raise FloatingPointError("A gene has NaN or inf.")
    least = 0.0
    if len(rows) == len(labels) or values.min(initial=0) < 0:
        column = np.bincount(rows, values, len(labels))  # with its zeros
        least = column.min()
        rows = np.flatnonzero(column > least)
        values = column[rows] - least
    order = np.argsort(-values)
    return _Gene(least, values[order], labels.take(rows[order], axis=0))


def _scan_batch(genes: list[_Gene], sizes: np.ndarray, grid: QuantileGrid) -> np.ndarray:
    widths = grid.widths
    walk = partial(
        _walk,
        depths=_depths(sizes, grid),
        starts=np.append(0, np.cumsum(sizes + 1)).astype(np.uint64),
        ends=np.empty(len(sizes), np.uint64),
        dealt=np.empty((sizes.sum() + len(sizes), 2)),
        barycenter=np.zeros(len(grid)),
    )
    fractions = sizes / sizes.sum()
    excess: np.ndarray = np.zeros((len(genes), len(sizes), len(grid)))
    for gene, quantiles in zip(genes, excess, strict=True):
        walk(gene.excess, gene.labels, 0, fractions, widths, quantiles, np.empty(1))

    # Slices that are zero in all groups and genes cannot move. Leave out all but one.
    least = np.array([gene.least for gene in genes])[:, None]
    first = 0 if least.any() else max(int(excess.any(axis=(0, 1)).argmax()) - 1, 0)
    excess = excess[..., first:]
    metric = np.append(widths[: first + 1].sum(), widths[first + 1 :])
    summaries = statistics(excess + least[..., None], metric)
    between = (excess - (fractions @ excess)[:, None]) ** 2 @ metric @ fractions
    weights = weights_by_precision(summaries[..., 1] ** 2 @ fractions, between, sizes)
    weights /= weights.sum(axis=1, keepdims=True)

    null = np.empty((len(genes), _N_PERMUTATIONS))
    unused = np.empty((len(sizes), len(grid)))
    for gene, own_weights, variances in zip(genes, weights, null, strict=True):
        walk(gene.excess, gene.labels, 1, own_weights, widths, unused, variances)

    # Measured from one group, the mean is exact wherever all groups agree.
    displacements = excess - excess[:, :1]
    shifts = np.vecmat(weights, displacements)
    displacements -= shifts[:, None]
    supports = np.column_stack([np.where(least < 0, -np.inf, -least), np.full(len(genes), np.inf)])
    constraints = Constraints(excess[:, 0] + shifts, supports)
    directions, scores, losses = first_components(displacements, weights, metric, constraints)
    scores *= np.copysign(1, directions @ sign_convention(grid)[first:])[:, None]

    variance = np.vecdot(weights, displacements**2 @ metric)
    ratio = (variance - losses) / np.where(variance > 0, variance, 1)
    noise = null.mean(axis=1)
    score = variance - noise - _DEVIATIONS * null.std(axis=1, ddof=1)
    effects = slopes(summaries, scores[..., None], weights)[:, 0]
    return np.column_stack([score, variance, noise, ratio, effects, scores])


@kernel
def _walk(
    excess: np.ndarray,
    labels: np.ndarray,
    first_labelling: int,
    weights: np.ndarray,
    widths: np.ndarray,
    quantiles: np.ndarray,
    variances: np.ndarray,
    depths: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    dealt: np.ndarray,
    barycenter: np.ndarray,
) -> None:
    """The groups' quantiles, and their mean squared W2 to their barycenter, under some labellings.

    excess (values,), labels (values, labellings)
        Those of `_Gene`. All other cells have an excess of zero.
    weights (groups,), widths (slices,)
        Both sum to 1.
    quantiles (groups, slices), variances (n,)
        Filled for the n labellings from `first_labelling`. Slices that are zero are not written.
    depths (groups, slices + 1)
        See `_depths`.
    starts (groups,), ends (groups,), dealt (cells + groups, 2), barycenter (slices,)
        Room to work in. A group's part of `dealt` holds its values, each beside the sum of those
        before it. `barycenter` is zero before and after.
    """
    one = np.uint64(1)  # positions are unsigned, so that indexing need not look for negatives
    for labelling in range(len(variances)):
        for g in range(len(weights)):
            ends[g] = starts[g]
            dealt[starts[g], 1] = 0
        for i in range(len(excess)):
            g = labels[i, first_labelling + labelling]
            end = ends[g]
            dealt[end, 0] = excess[i]
            dealt[end + one, 1] = dealt[end, 1] + excess[i]
            ends[g] = end + one

        squares = 0.0
        for g in range(len(weights)):
            start = starts[g]
            count = np.float64(ends[g] - start)
            dealt[ends[g], 0] = 0
            sum_above = 0.0
            top = dealt[start, 0]
            s = np.uint64(len(widths))
            while s > 0 and depths[g, s] < count:
                s -= one
                depth = depths[g, s] if depths[g, s] < count else count
                whole = np.uint64(depth)
                bottom = dealt[start + whole, 0]
                total = dealt[start + whole, 1] + (depth - whole) * bottom
                mean = (total - sum_above) / (depths[g, s] - depths[g, s + one])
                mean = top if top == bottom else mean  # so that ties stay exact
                quantiles[g, s] = mean
                barycenter[s] += weights[g] * mean
                squares += weights[g] * widths[s] * mean * mean
                sum_above = total
                top = bottom
        for j in range(len(widths)):
            squares -= widths[j] * barycenter[j] * barycenter[j]
            barycenter[j] = 0
        variances[labelling] = squares
