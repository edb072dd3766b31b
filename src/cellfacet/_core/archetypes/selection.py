"""Measure how well each number of archetypes describes the cells.

A count is judged by cross-validation, by the bootstrap, by its archetypes' genes and by permutation
tests. `verdict.py` has the rules that choose among the counts.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from cellfacet._core.norms import squared_norms
from cellfacet._core.parallel.workers import Workers

from .coreset import Dataset, Summary
from .descent import ROUGH
from .distinctness import Expression, nearest_cells
from .estimator import ArchetypalAnalysis, check_count, checked_options
from .permutation import last_shuffled, mirrored, shuffled, simplex_test
from .robust import isolated
from .search import Options, Solution, search
from .shape import Layout, fill, interior, shape
from .simplex_qp import HullProjector
from .verdict import Row, count_states, decide, failed_test

_FOLDS = 5
_STARTS = 6  # per count; the minima that more would find differ too little to move an elbow
_LEAST_GAIN = 0.002  # any gain in variance explained counts as this, so that none divides by noise
_FURTHER_DIMS = 3  # for the elbow of a count that uses up the dimensions
_FURTHER_PERMUTATIONS = 39  # enough for the second and third test, which are at 5%
_ALL_TESTED = 3  # a sweep of so few counts tests them all, and not only the candidates


class Bootstrap(NamedTuple):
    archetypes: np.ndarray
    """(k, d): the fit to all cells."""
    refits: np.ndarray
    """(resamples, k, d), matched to those."""
    spread: np.ndarray
    """(k,): the root mean square move, over the cells' distance from their mean."""


class Sweep(NamedTuple):
    rows: list[Row]
    verdict: str
    bootstraps: list[Bootstrap]
    n_cells: int


def sweep(
    points: np.ndarray,
    counts: list[int],
    *,
    further: np.ndarray,
    genes: Any,
    delta: float,
    robust: str | None,
    n_bootstrap: int,
    n_permutations: int,
    rng: np.random.Generator,
    workers: Workers,
) -> Sweep:
    """Judge these rising counts, and suggest at most one.

    `points` is (n, d), and `further` holds the embedding's later dimensions, if it has any. `genes`
    is (n, genes) on the linear scale, or `None`.
    """
    options = checked_options(ArchetypalAnalysis(delta=delta, robust=robust), points.shape)
    n_dims = points.shape[1]
    origin = np.median(points, axis=0)
    unit = abs(points - origin).max() or 1.0
    beyond = further[:, :_FURTHER_DIMS]
    wide = np.hstack([points - origin, beyond - beyond[0]]) / unit
    order = rng.permutation(len(wide))
    data = Dataset(wide[order, :n_dims], workers)
    if robust:
        order = order[~isolated(wide[order, :n_dims], data.summarise(rng).pilot)]
        data = Dataset(wide[order, :n_dims], workers)
    check_count(counts[-1], data, data.summarise(rng))
    if len(order) < _FOLDS:
        raise ValueError(f"A sweep needs {_FOLDS} cells to hold some out, not {len(order)}.")

    cells = _Cells(
        points=wide[order, :n_dims],
        expression=None if genes is None else Expression.of(genes[order]),
        options=replace(options, n_init=1, tolerance=ROUGH),
        seed=int(rng.integers(2**63)),
        workers=workers,
    )
    # The triangle shows the cells' overall shape, which more archetypes blur.
    fits = {count: _Fit(cells, count) for count in sorted({3, *_with_neighbours(counts)})}
    bootstraps = [fits[count].bootstrap(n_bootstrap) for count in counts]
    rows = []
    for count, bootstrap in zip(counts, bootstraps, strict=True):
        around = fits
        if count == n_dims + 1 and further.size:
            # One more archetype would gain nothing here, whatever the cells' shape.
            wider = replace(cells, points=wide[order])
            around = {k: _Fit(wider, k) for k in _with_neighbours([count])}
        rows.append(fits[count].row(_elbow(around, count), bootstrap, fits[3], unit))

    n_states = count_states({count: fit.distinctness for count, fit in fits.items() if count > 1})

    def test(row: Row) -> str:
        fit = fits[row.n_archetypes]
        if not row.tested_on:
            fit.test(row, n_permutations, "embedding")
            if failed_test(row, n_permutations) and row.n_archetypes == n_states:
                fit.test(row, n_permutations, "genes")
        return failed_test(row, n_permutations)

    if len(rows) <= _ALL_TESTED:
        for row in rows:
            test(row)
    verdict = decide(rows, n_dims, n_states, test)
    in_units = [
        Bootstrap(origin + unit * each.archetypes, origin + unit * each.refits, each.spread)
        for each in bootstraps
    ]
    return Sweep(rows, verdict, in_units, len(order))


def _with_neighbours(counts: list[int]) -> set[int]:
    return {count + step for count in counts for step in (-1, 0, 1)}


def _elbow(fits: dict[int, "_Fit"], count: int) -> float:
    """This count's gain in held-out variance explained, over the next count's."""
    explained = [fits[count + step].held_out for step in (-1, 0, 1)]
    gain, next_gain = np.diff(explained).clip(_LEAST_GAIN)
    return gain / next_gain


@dataclass(frozen=True, kw_only=True)
class _Cells:
    """What the fits of all counts share. The cells are in random order."""

    points: np.ndarray
    expression: Expression | None
    options: Options
    seed: int
    workers: Workers

    @cached_property
    def sum_squares(self) -> float:
        return squared_norms(self.points - self.points.mean(axis=0)).sum()

    @cached_property
    def summary(self) -> Summary:
        data = Dataset(self.points, Workers())
        return data.summarise(np.random.default_rng(self.seed), bool(self.options.robust))

    @cached_property
    def n_distinct(self) -> int:
        return len(np.unique(self.points, axis=0))


class _Fit:
    """One count's archetypes, in falling order of total weight, and their criteria."""

    def __init__(self, cells: _Cells, count: int) -> None:
        self.cells = cells
        self.count = count
        self.options = replace(cells.options, n_archetypes=min(count, cells.n_distinct))

        def descend(rng: np.random.Generator) -> tuple[Solution, np.ndarray]:
            found = search(Dataset(cells.points, Workers()), cells.summary, self.options, rng)
            return found, HullProjector(found.archetypes).project(cells.points)[1] ** 2

        starts = cells.workers.map(descend, self._rng(0).spawn(_STARTS))
        self.minima, losses = zip(*starts, strict=True)
        self.losses = np.array(losses)  # (starts, n): each cell's squared residual
        self.best = self.minima[self.losses.sum(axis=1).argmin()]
        weights, self.residuals = HullProjector(self.best.archetypes).project(cells.points)
        order = np.argsort(-weights.sum(axis=0), kind="stable")
        self.archetypes = self.best.archetypes[order]
        self.weights = weights[:, order]

    @cached_property
    def held_out(self) -> float:
        """The variance explained in each fold by a refit to the other folds."""
        points = self.cells.points
        folds = np.arange(len(points)) % _FOLDS

        def rss(fold: int) -> float:
            found = self.best.resampled(folds != fold)
            _, residuals = HullProjector(found).project(points[folds == fold])
            return residuals @ residuals

        return 1 - sum(self.cells.workers.map(rss, range(_FOLDS))) / self.cells.sum_squares

    @cached_property
    def distinctness(self) -> float:
        """That of the least distinct archetype."""
        if self.cells.expression is None:
            return np.nan
        nearest = nearest_cells(self.weights, self.residuals)
        return self.cells.expression.distinctness(nearest, self.weights.mean(axis=0)).min()

    @cached_property
    def layout(self) -> Layout:
        explained = 1 - self.residuals @ self.residuals / self.cells.sum_squares
        return Layout(fill(self.weights, self.archetypes), interior(self.weights), explained)

    def bootstrap(self, n_bootstrap: int) -> Bootstrap:
        """Refits to cells drawn with replacement.

        Each starts from the minimum that suits its cells best. From the same one every time they
        would look steady, however near the other minima are.
        """
        n = len(self.cells.points)

        def resampled(rng: np.random.Generator) -> np.ndarray:
            times = np.bincount(rng.integers(n, size=n), minlength=n).astype(float)
            start = self.minima[(self.losses @ times).argmin()]
            found = start.resampled(times)
            return found[linear_sum_assignment(cdist(self.archetypes, found, "sqeuclidean"))[1]]

        refits = np.array(list(self.cells.workers.map(resampled, self._rng(2).spawn(n_bootstrap))))
        moves = np.sum((refits - self.archetypes) ** 2, axis=2).mean(axis=0)
        return Bootstrap(self.archetypes, refits, np.sqrt(moves * n / self.cells.sum_squares))

    def row(self, elbow: float, bootstrap: Bootstrap, triangle: "_Fit", unit: float) -> Row:
        """The figures that need no permutations. The points are in multiples of `unit`."""
        rss = self.residuals @ self.residuals
        return Row(
            n_archetypes=self.count,
            variance_explained=self.layout.variance_explained,
            held_out_variance_explained=self.held_out,
            elbow=elbow,
            information_criterion=self._information_criterion(rss) + 2 * np.log(unit),
            bootstrap_spread=bootstrap.spread.mean(),
            distinctness=self.distinctness,
            fill=self.layout.fill,
            interior=self.layout.interior,
            shape=shape(self.layout, triangle.layout),
        )

    def test(self, row: Row, n_permutations: int, tested_on: str) -> None:
        """Fill in the permutation tests, on the `"embedding"` or the `"genes"`, until one fails.

        Depth and the logarithm can round a simplex off, which on the genes' linear scale is plain.
        Only the genes' own count may use that scale: on it, a wide blob has tails like corners.
        """
        points = self.cells.points
        if tested_on == "genes" and self.cells.expression is not None:
            points = self.cells.expression.coordinates(self.weights, self.residuals)
        rng = self._rng(3)
        run = partial(simplex_test, points, self.count, rng=rng, workers=self.cells.workers)
        n_further = min(n_permutations, _FURTHER_PERMUTATIONS)
        row.tested_on = tested_on
        row.last_axis_pval = row.mirror_pval = np.nan
        row.t_ratio, row.t_ratio_pval, row.pval = run(shuffled, n_permutations)
        if not failed_test(row, n_permutations):
            row.last_axis_pval = run(last_shuffled, n_further).pval
        if not failed_test(row, n_permutations):
            row.mirror_pval = run(mirrored, n_further).pval

    def _information_criterion(self, rss: float) -> float:
        """Suleman's (2017): `log(RSS / (N D)) + 2 (2K - 1) / trace(cov(A Z) cov(X)^-1)`."""
        points = self.cells.points
        fitted = np.atleast_2d(np.cov((self.weights @ self.archetypes).T))
        observed = np.atleast_2d(np.cov(points.T))
        efficiency = np.trace(fitted @ np.linalg.pinv(observed, hermitian=True))
        with np.errstate(divide="ignore"):
            return np.log(rss / points.size) + 2 * (2 * self.count - 1) / efficiency

    def _rng(self, stream: int) -> np.random.Generator:
        """A count's figures do not depend on which others are asked for."""
        return np.random.default_rng([self.cells.seed, self.count, stream])
