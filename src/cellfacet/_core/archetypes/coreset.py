"""Passes over all cells, in memory or in Dask, and the weighted samples that stand in for them.

A coreset is a sample whose weighted loss estimates that of all cells. Cells far from the mean are
drawn more often (Mair and Brefeld 2019), without replacement, by priority sampling (Duffield, Lund
and Thorup 2007). In every pass, a block sends back only a summary or a few of its cells.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from operator import add
from typing import Any, NamedTuple

import numpy as np

from cellfacet._core import checks
from cellfacet._core.moments import Moments
from cellfacet._core.norms import residual_norms, squared_norms
from cellfacet._core.parallel.workers import Workers, row_blocks
from cellfacet._core.sampling import sampling_rates

from .descent import BLOCK_ROWS, Quadratic, block_rows
from .members import extreme_points
from .robust import JOIN, RobustLoss, isolated
from .simplex_qp import HullProjector

# Sampling. The fraction of draws that are uniform is above 0, so that any cell is drawn in the end.
UNIFORM_FRACTION = {"standard": 1e-12, "lightweight": 0.5, "uniform": 1.0}
_PILOT = 1000  # cells that show where the middle is, and how dense the cells are
_OVERSAMPLING = 1.3  # so that one pass nearly always gives enough cells

# The solvers divide by small fractions of squared coordinates, which must not underflow.
_LEAST_RANGE = 1e-90

# Candidates for the archetypes' members.
_PER_BLOCK = 8  # per archetype, from each block
_PER_PASS = 48  # per archetype, kept of those
_BATCH = 32  # blocks whose candidates are held at once


@dataclass(frozen=True)
class Summary:
    """Where the cells are. For a robust fit, `mean` and `variance` leave out isolated cells."""

    pilot: np.ndarray
    """A uniform sample of the cells."""
    mass: float
    sum_squares: float
    mean: np.ndarray
    variance: float
    cap: float = np.inf
    """The largest squared distance from the mean that raises a cell's chance to be drawn."""

    def variance_explained(self, rss: float) -> float:
        return float(1 - rss / self.sum_squares) if self.sum_squares else 1.0


class Coreset(NamedTuple):
    """Rows of the data, their coordinates, and how many cells each stands for."""

    rows: np.ndarray
    points: np.ndarray
    mass: np.ndarray


class PrioritySample(NamedTuple):
    """Cells in order of `priority`: a uniform number over their `probability` in a single draw."""

    rows: np.ndarray
    points: np.ndarray
    mass: np.ndarray
    probability: np.ndarray
    priority: np.ndarray

    def coreset(self, size: int) -> Coreset:
        """The first cells, with masses that make their sums unbiased."""
        inclusion = 1 if size >= len(self.rows) else self.probability[:size] * self.priority[size]
        mass = self.mass[:size] / np.minimum(inclusion, 1)
        return Coreset(self.rows[:size], self.points[:size], mass)


class Scan(NamedTuple):
    """From a pass: the cells that lie furthest along some directions, and perhaps the loss."""

    rows: np.ndarray
    points: np.ndarray
    loss: Quadratic = Quadratic(np.zeros(0), np.zeros(0), 0.0)


@dataclass(frozen=True)
class Dataset:
    """Cells x dimensions, each cell counting `mass` times or else once."""

    values: Any
    workers: Workers
    mass: np.ndarray | None = None

    @property
    def size(self) -> int:
        """How many cells count at all."""
        return len(self.values) if self.mass is None else int(np.count_nonzero(self.mass))

    def summarise(self, rng: np.random.Generator, robust: bool = False) -> Summary:
        n = len(self.values)
        if self.mass is None:
            chosen = rng.choice(n, min(n, _PILOT), replace=False)
        else:
            chosen = rng.choice(n, _PILOT, p=self.mass / self.mass.sum())
        pilots, parts = zip(*self._over(partial(_summarise, np.sort(chosen))), strict=True)
        pilot = np.vstack(pilots)
        moments = reduce(add, parts)
        mass = moments.count.item()
        sum_squares = moments.sum_squares.sum()
        if not np.isfinite(sum_squares):
            raise ValueError("X has NaN, inf, or values too large to square. Remove or fill them.")
        if 0 < np.ptp(pilot, axis=0).max() < _LEAST_RANGE:
            raise ValueError(
                f"X varies by less than {_LEAST_RANGE}, too little to square. Scale it."
            )
        if not robust:
            return Summary(pilot, mass, sum_squares, moments.mean, sum_squares / mass)
        inliers = pilot[~isolated(pilot, pilot)]
        mean = Moments.of(inliers).mean
        squares = squared_norms(inliers - mean)
        return Summary(pilot, mass, sum_squares, mean, squares.mean(), squares.max())

    def n_distinct(self, enough: int) -> int:
        """How many different cells there are, if fewer than `enough`."""
        return len(np.unique(np.vstack(list(self._over(partial(_distinct, enough)))), axis=0))

    def sample(
        self, size: int, method: str, summary: Summary, rng: np.random.Generator
    ) -> PrioritySample:
        """Enough cells for coresets of up to `size`."""
        summary = replace(summary, pilot=np.empty(0))  # it would travel with every task
        draw = partial(_draw, UNIFORM_FRACTION[method], summary, int(rng.integers(2**63)))
        limit = _OVERSAMPLING * size if size < self.size else np.inf
        while True:
            fields = zip(*self._over(partial(draw, limit)), strict=True)
            drawn = PrioritySample._make(map(np.concatenate, fields))
            if len(drawn.rows) >= min(size + 1, self.size):
                order = drawn.priority.argsort()[: size + 1]
                return PrioritySample._make(field.take(order, 0) for field in drawn)
            limit *= 2 * (size + 1) / max(len(drawn.rows), 1)  # a few far cells took the chances

    def extremes(self, centre: np.ndarray, directions: np.ndarray) -> Scan:
        """The centred cells that lie furthest along the directions."""
        return _merge(self._over(partial(_extremes, centre, directions)), directions)

    def a_step(
        self,
        centre: np.ndarray,
        directions: np.ndarray,
        archetypes: np.ndarray,
        robust: RobustLoss | None,
    ) -> Scan:
        """The loss of the centred archetypes, and the `extremes` that are no outliers."""
        projector = HullProjector(archetypes, self.size)
        step = partial(_a_step, centre, directions, archetypes, projector, robust)
        return _merge(self._over(step, block_rows(len(archetypes))), directions)

    def project(self, archetypes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every cell's weights, and the norm of its residual."""
        shape = len(self.values), len(archetypes)
        checks.memory("The cells' weights", shape, "Use fewer cells or archetypes.")
        weights = np.empty(shape)
        residuals = np.empty(len(weights))
        blocks = row_blocks(len(weights), block_rows(len(archetypes)))
        projector = HullProjector(archetypes, len(weights))
        results = self.workers.over(projector.project, blocks, self.values)
        for rows, result in zip(blocks, results, strict=True):
            weights[rows], residuals[rows] = result
        return weights, residuals

    def _over(self, function: Callable, most: int = BLOCK_ROWS) -> Iterator:
        """`function(block, rows, mass)` of each block."""
        task = partial(_on_block, function)
        rows = range(len(self.values))
        if self.mass is None:
            return self.workers.over(task, most, self.values, rows)
        return self.workers.over(task, most, self.values, rows, self.mass)


def _on_block(function: Callable, block: np.ndarray, rows: range, mass: Any = None) -> Any:
    return function(block, rows, np.ones(len(rows)) if mass is None else mass)


def _centred(block: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.subtract(block, centre, dtype=float, order="C")


def _summarise(
    chosen: np.ndarray, block: np.ndarray, rows: range, mass: np.ndarray
) -> tuple[np.ndarray, Moments]:
    """The block's part of the pilot sample, and its moments."""
    first, last = chosen.searchsorted([rows.start, rows.stop])
    return block[chosen[first:last] - rows.start].astype(float), Moments.of(block, mass)


def _distinct(enough: int, block: np.ndarray, rows: range, mass: np.ndarray) -> np.ndarray:
    return np.unique(block[mass > 0], axis=0)[:enough]


def _draw(
    uniform: float,
    summary: Summary,
    seed: int,
    limit: float,
    block: np.ndarray,
    rows: range,
    mass: np.ndarray,
) -> PrioritySample:
    """The cells of a block whose priority is below the limit."""
    importance = np.minimum(squared_norms(_centred(block, summary.mean)), summary.cap)
    probability = mass / summary.mass * sampling_rates(importance, summary.variance, uniform)
    with np.errstate(divide="ignore"):
        priority = (1 - np.random.default_rng([seed, rows.start]).random(len(block))) / probability
    (kept,) = (priority < limit).nonzero()
    return PrioritySample(
        rows.start + kept, block[kept], mass[kept], probability[kept], priority[kept]
    )


def _extremes(
    centre: np.ndarray, directions: np.ndarray, block: np.ndarray, rows: range, mass: np.ndarray
) -> Scan:
    points = _centred(block, centre)
    found = extreme_points(points, mass == 0, directions, _PER_BLOCK)
    return Scan(rows.start + found, points[found])


def _a_step(
    centre: np.ndarray,
    directions: np.ndarray,
    archetypes: np.ndarray,
    projector: HullProjector,
    robust: RobustLoss | None,
    block: np.ndarray,
    rows: range,
    mass: np.ndarray,
) -> Scan:
    points = _centred(block, centre)
    weights = projector.weights(points)
    excluded = mass == 0
    constant = 0.0
    if robust:
        residuals = residual_norms(points, weights, archetypes)
        excluded |= residuals > JOIN * robust.scale
        mass, constant = robust.majorise(residuals, mass)
    found = extreme_points(points, excluded, directions, _PER_BLOCK)
    loss = Quadratic.of(points, squared_norms(points), mass, weights, constant)
    return Scan(rows.start + found, points[found], loss)


def _merge(scans: Iterator[Scan], directions: np.ndarray) -> Scan:
    """Add up the blocks' losses and keep their furthest cells, a few blocks at a time."""
    merged: list[Scan] = []
    while batch := list(islice(scans, _BATCH)):
        parts = merged + batch
        rows = np.concatenate([part.rows for part in parts])
        points = np.concatenate([part.points for part in parts])
        best = extreme_points(points, np.zeros(len(rows), bool), directions, _PER_PASS)
        merged = [Scan(rows[best], points[best], reduce(add, [part.loss for part in parts]))]
    return merged[0]
