"""Descend from one start to a local minimum of `||X - A Z||^2`, where `Z = B X` are the archetypes.

This is alternating minimisation (Cutler and Breiman 1994). The A step updates every cell's weights
and sums `A'A` and `A'X`, which is all that the B step needs. The B step moves each
archetype in turn to its best place in the hull of a small working set of cells. Each A step
extrapolates the archetypes' last move, and the momentum restarts if the loss rises.

A step takes a fraction of a millisecond. It is a few whole kernels, as between many short calls of
NumPy the threads would queue for the GIL.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import Literal, Self

import numpy as np
from scipy.spatial.distance import cdist

from cellfacet._core.norms import residual_norms, squared_norms
from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.workers import Workers, row_blocks

from .line_search import improve_weights
from .members import coordinate_descent, extreme_points
from .robust import RobustLoss
from .simplex_qp import update_weights

# The size of a task.
BLOCK_ROWS = 5000  # cells: enough to hide the cost of a call, few enough to stay in cache
SLOW_COUNT = 30  # with more archetypes, tasks shrink so that Ctrl-C gets in

# New cells per archetype in a B step. It seldom gains more at once.
_CANDIDATES = 4

# When to stop.
MAX_ITER = 1000
ROUGH = 2e-4  # a tolerance that is enough to rank minima, and needs no exact weights
_OUTLOOK = 10  # later steps seldom add up to more than this many times the last gain
_NEGLIGIBLE = 1e-4  # a loss per cell of this many squared radii is a perfect fit
_STILL = 1e-9  # in radii, a move that ends a projection onto the hull
MOST_HULL_STEPS = 200  # each adds a few cells, and a point needs at most dimensions + 1
START_HULL_STEPS = 6  # a start need only be near the hull; fewer would inflate a bootstrap spread


@dataclass(frozen=True)
class Quadratic:
    """The loss at fixed A, as a function of Z: `tr(Z' AtA Z) - 2 tr(Z' AtX) + constant`."""

    AtA: np.ndarray
    AtX: np.ndarray
    constant: float

    @classmethod
    def of(
        cls, points: np.ndarray, norms: np.ndarray, mass: np.ndarray, A: np.ndarray, constant: float
    ) -> Self:
        """The loss of points with these squared `norms`, plus a `constant`."""
        AtA, AtX, sum_squares = _weighted_sums(points, norms, mass, A)
        return cls(AtA, AtX, sum_squares + constant)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.AtA + other.AtA, self.AtX + other.AtX, self.constant + other.constant
        )

    def descent_direction(self, archetypes: np.ndarray) -> np.ndarray:
        """Half the negative gradient."""
        return self.AtX - self.AtA @ archetypes

    def loss(self, archetypes: np.ndarray) -> float:
        slope = self.AtX + self.descent_direction(archetypes)
        return self.constant - float(np.vdot(slope, archetypes))


@dataclass(frozen=True)
class Problem:
    """The cells that a descent works on, in memory and centred, with its loss and constraints."""

    rows: np.ndarray
    """(n,): where the points are among all cells."""
    points: np.ndarray
    mass: np.ndarray
    """(n,): how many cells each point stands for."""
    excluded: np.ndarray
    """(n,): the points that may not become part of an archetype."""
    radius: float
    """A typical distance from the centre."""
    hull_scale: float = 1.0
    """Archetypes lie in the points' hull, enlarged by this factor."""
    robust: RobustLoss | None = None
    correction: Quadratic | None = None
    """Is added to the loss."""

    @cached_property
    def squared_norms(self) -> np.ndarray:
        return squared_norms(self.points)

    @cached_property
    def _negligible(self) -> float:
        return _NEGLIGIBLE * self.radius**2 * self.mass.sum()

    def loss_scale(self, loss: float) -> float:
        """What to measure a change in `loss` against: itself, unless the fit is perfect."""
        return max(loss, self._negligible)

    def with_candidates(self, rows: np.ndarray, points: np.ndarray) -> Self:
        """With more cells for the archetypes to be made of, which count for nothing in the loss."""
        return replace(
            self,
            rows=np.append(self.rows, rows),
            points=np.vstack([self.points, points]),
            mass=np.pad(self.mass, (0, len(rows))),
            excluded=np.pad(self.excluded, (0, len(rows))),
        )


@dataclass(frozen=True)
class Iterate:
    """A state of the descent: `archetypes = hull_scale * B @ points[members]`."""

    members: np.ndarray
    B: np.ndarray
    archetypes: np.ndarray
    losses: tuple[float, ...] = ()
    """After each step so far."""
    converged: bool = False
    weights: np.ndarray | None = None
    """A of the problem's first rows at a recent step, for the next to start from."""

    @classmethod
    def at_points(cls, problem: Problem, chosen: Iterable) -> Self:
        """An archetype at each of these points."""
        members = np.fromiter(chosen, np.int64)
        return cls(members, np.eye(len(members)), problem.hull_scale * problem.points[members])

    @property
    def loss(self) -> float:
        return self.losses[-1] if self.losses else np.inf

    def restarted(self) -> Self:
        """The same archetypes, as the start for another loss."""
        return replace(self, losses=())

    def initial_weights(self, problem: Problem, exact: bool = True) -> np.ndarray:
        """A new array for `a_step` to start from."""
        weights = np.zeros((len(problem.points), len(self.archetypes)), order=_order(exact))
        if self.weights is not None:
            weights[: len(self.weights)] = self.weights
        return weights


def descend(
    problem: Problem,
    start: Iterate,
    tolerance: float,
    max_iter: int,
    workers: Workers,
    rival: float = np.inf,
) -> Iterate:
    """Go on until a step gains under `tolerance` of the loss, or a `rival` loss is out of reach.

    The losses continue those of `start`, which must be of this problem.
    """
    exact = tolerance < ROUGH
    weights = start.initial_weights(problem, exact)
    best = start
    extrapolated = start.archetypes
    streak = 0  # steps since the momentum restarted
    for _ in range(max_iter):
        new = b_step(problem, best, a_step(problem, extrapolated, weights, workers, exact))
        gain = best.loss - new.loss
        if gain <= tolerance * problem.loss_scale(new.loss):
            if gain >= 0 or streak <= 1:
                return replace(new if gain >= 0 else best, converged=True, weights=weights)
            extrapolated = best.archetypes
            streak = 0
            continue
        extrapolated = new.archetypes + streak / (streak + 1) * (new.archetypes - best.archetypes)
        streak += 1
        best = new
        if best.loss - _OUTLOOK * gain > rival:
            break
    return replace(best, converged=False, weights=weights)


def a_step(
    problem: Problem,
    archetypes: np.ndarray,
    weights: np.ndarray,
    workers: Workers,
    exact: bool = True,
) -> Quadratic:
    """Update A in place, and return the loss at that A."""
    update = partial(update_weights, n_in_all=len(weights)) if exact else improve_weights

    def on_block(rows: slice) -> Quadratic:
        points = problem.points[rows]
        A = np.asarray(weights[rows], order=_order(exact))
        update(points, archetypes, A)
        weights[rows] = A
        mass = problem.mass[rows]
        constant = 0.0
        if problem.robust:
            residuals = residual_norms(points, A, archetypes)
            mass, constant = problem.robust.majorise(residuals, mass)
        return Quadratic.of(points, problem.squared_norms[rows], mass, A, constant)

    blocks = row_blocks(len(weights), block_rows(len(archetypes)))
    total = reduce(add, workers.map(on_block, blocks))
    return total + problem.correction if problem.correction else total


def b_step(problem: Problem, old: Iterate, loss: Quadratic) -> Iterate:
    """Move the archetypes within the hull of their members and of the most promising points."""
    directions = loss.descent_direction(old.archetypes)
    new = extreme_points(problem.points, problem.excluded, directions, _CANDIDATES)
    members = np.concatenate([old.members, new])
    archetypes, B, n_used = coordinate_descent(
        problem.points, problem.hull_scale, loss.AtA, loss.AtX, members, old.B
    )
    return Iterate(
        members[:n_used], B[:, :n_used].copy(), archetypes, (*old.losses, loss.loss(archetypes))
    )


def nearest_in_hull(
    problem: Problem, targets: np.ndarray, max_iter: int = MOST_HULL_STEPS
) -> Iterate:
    """The points of the problem's hull that are nearest to the targets."""
    distances = cdist(targets, problem.points, "sqeuclidean")
    distances[:, problem.excluded] = np.inf
    best = Iterate.at_points(problem, distances.argmin(axis=1))
    loss = Quadratic(np.eye(len(targets)), np.ascontiguousarray(targets), 0.0)
    for _ in range(max_iter):
        last = best.archetypes
        best = b_step(problem, best, loss)
        if abs(best.archetypes - last).max() <= _STILL * problem.radius:
            break
    return best.restarted()


def split_workers(workers: Workers, n_archetypes: int) -> tuple[Workers, Workers]:
    """The workers across several descents, and those within each.

    Threads take a descent each, unless one runs too long to wait for after Ctrl-C.
    """
    return (Workers(), workers) if n_archetypes > SLOW_COUNT else (workers, Workers())


def block_rows(n_archetypes: int) -> int:
    """Cells per task that finds their weights."""
    return BLOCK_ROWS * min(n_archetypes, SLOW_COUNT) ** 2 // n_archetypes**2


def _order(exact: bool) -> Literal["C", "F"]:
    """How weights lie in memory. The solver works cell by cell, and the line searches by vertex."""
    return "C" if exact else "F"


@kernel
def _weighted_sums(
    points: np.ndarray, norms: np.ndarray, mass: np.ndarray, A: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """`A'A`, `A'X` and the sum of `norms` (n,), with each of `points` (n, d) `mass` times."""
    n_points, count = A.shape
    weighted = np.empty((count, n_points))
    sum_squares = 0.0
    for i in range(n_points):
        sum_squares += mass[i] * norms[i]
    for k in range(count):
        for i in range(n_points):
            weighted[k, i] = mass[i] * A[i, k]
    AtA = np.dot(weighted, A, np.empty((count, count)))
    AtX = np.dot(weighted, points, np.empty((count, points.shape[1])))
    return AtA, AtX, sum_squares
