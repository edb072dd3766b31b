"""The whole fit: find the lowest minima on a small coreset, then follow the best to all cells.

Each stage begins near its optimum, so the full data needs only a few passes. `_Search.plain` is the
plain fit. The relaxed fit, the robust fit and the fit to a user's coreset each change one stage.
"""

from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import numpy as np

from cellfacet._core.norms import squared_norms
from cellfacet._core.parallel.workers import Workers

from .coreset import Dataset, Summary
from .descent import (
    MAX_ITER,
    MOST_HULL_STEPS,
    ROUGH,
    START_HULL_STEPS,
    Iterate,
    Problem,
    a_step,
    descend,
    nearest_in_hull,
    split_workers,
)
from .refine import refine
from .robust import JOIN, LEAVE, RobustLoss, isolated, residual_scale
from .simplex_qp import HullProjector
from .starts import lowest_minima

# The sizes of the two coresets.
_SMALL_CORESET = 2000
_PER_ARCHETYPE = 100  # the least cells in the small one
_GROWTH = 5  # from the small one to the large
_LARGEST_FRACTION = 0.4  # of all cells, above which either gives way to all

# Minima are ranked again at this tolerance, since a rough descent can stop on a plateau.
_FINALIST_TOLERANCE = ROUGH / 10

# The robust fit's scale.
_SETTLED = 0.005  # a relative change that ends the rescaling
_MOST_RESCALINGS = 30

# In radii, a gap between a relaxed archetype and the hull that counts as none.
_TOUCHING = 1e-6


@dataclass(frozen=True, kw_only=True)
class Options:
    """What to fit and how, as `ArchetypalAnalysis` documents it. `coreset` counts cells."""

    n_archetypes: int
    delta: float = 0.0
    robust: str | None = None
    coreset: int | None = None
    coreset_method: str = "standard"
    init: str | np.ndarray = "auto"
    n_init: int | None = None
    tolerance: float = 1e-6
    max_iter: int = MAX_ITER


@dataclass(frozen=True, kw_only=True)
class Solution:
    """Where a search ended. `problem` and `iterate` are measured from `centre`.

    `archetypes = mean + alpha * (iterate.B @ cells[members] - mean)`.
    """

    problem: Problem
    iterate: Iterate
    centre: np.ndarray
    alpha: np.ndarray

    @property
    def archetypes(self) -> np.ndarray:
        return self.iterate.archetypes + self.centre

    @property
    def members(self) -> np.ndarray:
        return self.problem.rows[self.iterate.members]

    def resampled(self, times: np.ndarray) -> np.ndarray:
        """The archetypes after a rough descent from here, with each cell counted `times` times.

        A cell that counts 0 times is no part of them. The centre and any robust scale stay.
        """
        whole = self.problem
        (kept,) = times[whole.rows].nonzero()
        rows = whole.rows[kept]
        problem = replace(
            whole,
            rows=rows,
            points=whole.points.take(kept, axis=0),
            mass=whole.mass[kept] * times[rows],
            excluded=whole.excluded[kept],
        )
        start = nearest_in_hull(problem, self.iterate.archetypes, START_HULL_STEPS)
        start = replace(start, weights=self.iterate.initial_weights(whole).take(kept, axis=0))
        return descend(problem, start, ROUGH, MAX_ITER, Workers()).archetypes + self.centre


def search(data: Dataset, summary: Summary, options: Options, rng: np.random.Generator) -> Solution:
    """The best archetypes found."""
    # Any origin among the cells keeps their precision. The mean would follow a far outlier, but it
    # is what a relaxed hull grows from.
    centre = summary.mean if options.delta else np.median(summary.pilot, axis=0)
    run = _Search(data, summary, centre, options, rng)
    if options.coreset is None or options.coreset >= data.size:
        problem, best = run.converge(*run.rough())
    else:
        problem, best = run.on_coreset(options.coreset)
    alpha = np.ones(options.n_archetypes)
    if options.delta:
        best, alpha = run.scale_factors(problem, best)
    return Solution(problem=problem, iterate=best, centre=centre, alpha=alpha)


@dataclass(frozen=True)
class _Search:
    """The stages of one fit. Problems and iterates are measured from `centre`."""

    data: Dataset
    summary: Summary
    centre: np.ndarray
    options: Options
    rng: np.random.Generator

    def rough(self) -> tuple[Problem, Iterate]:
        """Nearly converged archetypes of the large coreset."""
        small, large = self.coresets()
        return (self.robust if self.options.robust else self.plain)(small, large)

    def plain(self, small: Problem, large: Problem) -> tuple[Problem, Iterate]:
        minima = self.minima(small)
        if len(minima) == 1 and len(large.rows) == len(small.rows) and not self.options.delta:
            return large, minima[0]
        return large, self.best_of(large, minima)

    def coresets(self) -> tuple[Problem, Problem]:
        """Two that favour far cells, where rare extremes are. The large starts with the small."""
        first = max(_SMALL_CORESET, _PER_ARCHETYPE * self.options.n_archetypes)
        n_cells = self.data.size
        sizes = [
            n if n < _LARGEST_FRACTION * n_cells else n_cells for n in (first, _GROWTH * first)
        ]
        sample = self.data.sample(sizes[-1], "lightweight", self.summary, self.rng)
        squares = squared_norms(self.summary.pilot - self.centre)
        radius = np.sqrt(np.median(squares) or self.summary.variance or 1)
        small, large = (
            Problem(rows, points - self.centre, mass, np.zeros(len(rows), bool), radius)
            for rows, points, mass in map(sample.coreset, sizes)
        )
        return small, replace(large, hull_scale=1 + self.options.delta)

    def minima(self, problem: Problem) -> list[Iterate]:
        options = self.options
        init = options.init if isinstance(options.init, str) else options.init - self.centre
        return lowest_minima(
            problem,
            options.n_archetypes,
            init,
            options.n_init,
            options.max_iter,
            self.rng,
            self.data.workers,
        )

    def best_of(self, problem: Problem, minima: list[Iterate]) -> Iterate:
        """Descend from each of the small coreset's minima on this problem, and keep the lowest."""
        options = self.options
        tolerance = max(_FINALIST_TOLERANCE, options.tolerance)

        def finish(workers: Workers, rival: float, start: Iterate) -> Iterate:
            # From the plain archetypes, a relaxed simplex grows no further than the cells ask.
            if options.delta:
                start = nearest_in_hull(problem, start.archetypes)
            return descend(problem, start.restarted(), tolerance, options.max_iter, workers, rival)

        first = finish(self.data.workers, np.inf, minima[0])
        across, within = split_workers(self.data.workers, options.n_archetypes)
        others = across.map(partial(finish, within, first.loss), minima[1:])
        return min([first, *others], key=attrgetter("loss"))

    def converge(self, problem: Problem, start: Iterate) -> tuple[Problem, Iterate]:
        """Descend to the full tolerance on all cells."""
        tolerance = self.options.tolerance
        max_iter = self.options.max_iter
        if np.count_nonzero(problem.mass) == self.data.size:
            return problem, descend(problem, start, tolerance, max_iter, self.data.workers)
        return refine(self.data, self.centre, problem, start, tolerance, max_iter)

    def robust(self, small: Problem, large: Problem) -> tuple[Problem, Iterate]:
        """Start without the isolated cells, then alternate descents with new estimates of scale."""
        options = self.options
        workers = self.data.workers
        outlying = isolated(small.points, self.summary.pilot - self.centre)
        outlying &= not outlying.all()
        small = replace(small, mass=small.mass * ~outlying, excluded=outlying)
        minima = self.minima(small)
        _, residuals = HullProjector(minima[0].archetypes).project(small.points)
        scale = residual_scale(residuals, small.mass, ~outlying, small.radius)
        loss = RobustLoss(str(options.robust), scale)
        problem, loss = _rescaled(large, minima[0], loss)

        best = self.best_of(problem, minima)
        for _ in range(_MOST_RESCALINGS):
            rescaled, new_loss = _rescaled(problem, best, loss)
            must_leave = rescaled.excluded[best.members].any()
            if not must_leave and abs(new_loss.scale / loss.scale - 1) <= _SETTLED:
                break
            problem = rescaled
            loss = new_loss
            start = nearest_in_hull(problem, best.archetypes) if must_leave else best
            best = descend(problem, start.restarted(), options.tolerance, options.max_iter, workers)
        return problem, best

    def on_coreset(self, size: int) -> tuple[Problem, Iterate]:
        """Minimise the loss of a user's coreset, with archetypes that are made of any cells."""
        data = self.data
        sample = data.sample(size, self.options.coreset_method, self.summary, self.rng)
        rows, points, mass = sample.coreset(size)
        inner = replace(self, data=Dataset(points, data.workers, mass))
        problem, best = inner.rough()

        # A sample's hull is smaller than that of all cells, and would hold the archetypes back.
        loss = a_step(problem, best.archetypes, best.initial_weights(problem), data.workers)
        directions = loss.descent_direction(best.archetypes)
        if problem.robust:  # it takes their weights to tell the outliers
            found = data.a_step(self.centre, directions, best.archetypes, problem.robust)
        else:
            found = data.extremes(self.centre, directions)
        problem = problem.with_candidates(len(rows) + np.arange(len(found.rows)), found.points)

        problem, best = inner.converge(problem, best)
        return replace(problem, rows=np.append(rows, found.rows)[problem.rows]), best

    def scale_factors(self, problem: Problem, relaxed: Iterate) -> tuple[Iterate, np.ndarray]:
        """Write relaxed archetypes as `diag(alpha) B X`, with each `alpha` as near to 1 as can be.

        The centre is in the hull, so the relaxed problem is the plain one in a hull enlarged by
        `1 + delta`. While `z / alpha` is outside the true hull, the plane that separates them tells
        how far `alpha` must rise at least.
        """
        excluded = problem.excluded.copy()
        excluded[relaxed.members] = False
        plain = replace(problem, hull_scale=1.0, excluded=excluded)
        alpha: np.ndarray = np.ones(len(relaxed.archetypes))
        for _ in range(MOST_HULL_STEPS):
            targets = relaxed.archetypes / alpha[:, None]
            inside = nearest_in_hull(plain, targets)
            normals = targets - inside.archetypes
            gaps = squared_norms(normals)
            heights = np.sum(normals * inside.archetypes, axis=1)
            outside = (gaps > (_TOUCHING * problem.radius) ** 2) & (alpha < problem.hull_scale)
            if not outside.any():
                break
            alpha[outside] *= 1 + gaps[outside] / np.maximum(
                heights[outside], _TOUCHING**2 * gaps[outside]
            )
            alpha = np.minimum(alpha, problem.hull_scale)
        archetypes = alpha[:, None] * inside.archetypes
        return replace(relaxed, members=inside.members, B=inside.B, archetypes=archetypes), alpha


def _rescaled(problem: Problem, fit: Iterate, last: RobustLoss) -> tuple[Problem, RobustLoss]:
    """The problem under the loss at the next scale, with its far cells excluded, and that loss."""
    _, residuals = HullProjector(fit.archetypes).project(problem.points)
    loss = last.rescaled(residuals, problem.mass, problem.radius)
    excluded = residuals > JOIN * loss.scale
    excluded[fit.members] = residuals[fit.members] > LEAVE * loss.scale
    return replace(problem, robust=loss, excluded=excluded), loss
