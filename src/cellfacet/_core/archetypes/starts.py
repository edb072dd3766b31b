"""Find the lowest of the loss's many local minima.

On real data as few as one fresh start in twenty reaches it, but the other minima share most of its
archetypes. So after a few starts, the search moves one or two archetypes of a low minimum to cells
that it fits badly, and descends again. This is iterated local search with the moves of random swap
clustering (Franti 2018).
"""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from cellfacet._core.parallel.workers import Workers

from .descent import SLOW_COUNT, Iterate, Problem, descend, nearest_in_hull
from .simplex_qp import residual_norms, squared_norms, update_weights

# A descent to this tolerance is enough to rank the minima.
ROUGH = 2e-4
# Given archetypes are only a start, so they need only come near to the cells' hull.
_HULL_STEPS = 3

# How many descents.
_ROUND = 4  # at once, whatever the threads, so that those do not affect which are tried
_PATIENCE = 2.4  # swaps per archetype that may fail in a row
_MOST_DESCENTS = 80
_MANY_ARCHETYPES = 10  # above this, the most descents fall as each one's cost rises

# The swaps.
_FATIGUE = 0.03  # a minimum counts as this much higher after a swap per archetype
_DRAWS = 4  # cells from which an archetype's new place is chosen

# Which minima to return.
_SAME_PLACE = 0.1  # in one minimum, no archetype differs by this fraction of its norm
_CONTENDER = 0.05  # a coreset can misrank minima whose losses are this close
_MOST_MINIMA = 8


@dataclass
class _Minimum:
    iterate: Iterate
    n_swaps: int = 0

    def priority(self) -> float:
        """Swaps start from the lowest minimum, and from others once it has had its share."""
        return self.iterate.loss * (1 + _FATIGUE * self.n_swaps / len(self.iterate.archetypes))


def lowest_minima(
    problem: Problem,
    count: int,
    init: str | np.ndarray,
    n_init: int | None,
    max_iter: int,
    rng: np.random.Generator,
    workers: Workers,
) -> list[Iterate]:
    """The few lowest distinct minima, best first: of `n_init` starts, or of starts and swaps."""
    n_starts = n_init or (_ROUND if isinstance(init, str) else 1)
    n_descents = n_starts
    if n_init is None and isinstance(init, str):
        affordable = _MOST_DESCENTS * _MANY_ARCHETYPES**2 // count**2
        n_descents = min(max(affordable, 3 * _ROUND), _MOST_DESCENTS)
    seeds = rng.integers(2**63, size=n_descents)
    # Threads take a descent each, unless one runs too long to wait for after Ctrl-C.
    across = Workers() if count > SLOW_COUNT else workers
    within = workers if count > SLOW_COUNT else Workers()

    def attempt(rival: float, task: tuple[int, _Minimum | None]) -> Iterate:
        number, parent = task
        draws = np.random.default_rng(seeds[number])
        if parent:
            start = _swap(problem, parent.iterate, parent.n_swaps, draws)
        elif not isinstance(init, str) and number == 0:
            start = nearest_in_hull(problem, init, _HULL_STEPS)
        else:
            mixed = furthest_sum if number == 1 else plus_plus
            method = STARTS.get(init, mixed) if isinstance(init, str) else mixed
            start = method(problem, count, draws)
        return descend(problem, start, ROUGH, max_iter, within, rival)

    minima: list[_Minimum] = []
    lowest = np.inf
    n_failures = 0
    patience = np.inf
    for first in range(0, n_descents, _ROUND):
        numbers = range(first, min(first + _ROUND, n_descents))
        tasks = [
            (number, _next_parent(minima) if number >= n_starts else None) for number in numbers
        ]
        for end in across.map(partial(attempt, lowest), tasks):
            _record(minima, end)
        gain = lowest - minima[0].iterate.loss
        lowest = minima[0].iterate.loss
        n_failures = 0 if gain > 2 * ROUGH * problem.loss_scale(lowest) else n_failures + _ROUND
        if first < n_starts:  # starts that all agree need only be confirmed
            patience = _ROUND if len(minima) == 1 else _PATIENCE * count
        elif n_failures >= patience:
            break
    best, *others = [minimum.iterate for minimum in minima[:_MOST_MINIMA]]
    return [best, *(other for other in others if other.loss < lowest * (1 + _CONTENDER))]


def _next_parent(minima: list[_Minimum]) -> _Minimum:
    """A copy of the minimum that is due a swap, which is counted."""
    chosen = min(minima, key=_Minimum.priority)
    chosen.n_swaps += 1
    return _Minimum(chosen.iterate, chosen.n_swaps)


def _record(minima: list[_Minimum], end: Iterate) -> None:
    """Add a descent's end to the distinct minima, which stay sorted by loss."""
    radii = _SAME_PLACE * np.sqrt(squared_norms(end.archetypes))
    for known in minima:
        if (cdist(end.archetypes, known.iterate.archetypes).min(axis=1) <= radii).all():
            known.iterate = min(known.iterate, end, key=attrgetter("loss"))
            break
    else:
        minima.append(_Minimum(end))
    minima.sort(key=attrgetter("iterate.loss"))


def _swap(problem: Problem, parent: Iterate, turn: int, rng: np.random.Generator) -> Iterate:
    """Move the archetype whose `turn` it is to a badly fitted cell, and perhaps a second."""
    count = len(parent.archetypes)
    weights = parent.initial_weights(problem)
    mixtures = weights @ parent.archetypes
    residuals = problem.points - mixtures
    odds = problem.mass * squared_norms(residuals)
    moved = [turn % count, int(rng.integers(count))][: rng.integers(1, 3)]
    drawn = _draw(odds if odds.any() else problem.mass, rng, len(moved) * _DRAWS)

    # Of each few drawn cells take the one that gains most, if every mixture may move toward it.
    cells = problem.points[drawn]
    slopes = cells @ residuals.T - np.einsum("ij,ij->i", mixtures, residuals)
    squares = cdist(cells, mixtures, "sqeuclidean")
    steps = np.divide(slopes, squares, out=np.zeros_like(slopes), where=squares > 0).clip(0, 1)
    gains = (steps * (2 * slopes - steps * squares)) @ problem.mass
    chosen = drawn.reshape(-1, _DRAWS)[range(len(moved)), gains.reshape(-1, _DRAWS).argmax(axis=1)]

    members = np.append(parent.members, chosen)
    B = np.pad(parent.B, [(0, 0), (0, len(moved))])
    B[moved] = np.eye(len(members))[-len(moved) :]
    return Iterate(members, B, problem.hull_scale * B @ problem.points[members], weights=weights)


def furthest_sum(problem: Problem, count: int, rng: np.random.Generator) -> Iterate:
    """Take in turn the cell furthest in total from those taken (Morup and Hansen 2012)."""
    points = problem.points
    total_distance = np.where(problem.excluded, -np.inf, 0)
    seed_point = points[_draw(problem.mass, rng)]
    chosen = [(total_distance + squared_norms(points - seed_point)).argmax()]
    while len(chosen) < count:
        total_distance += np.sqrt(squared_norms(points - points[chosen[-1]]))
        total_distance[chosen[-1]] = -1e300  # still before an excluded cell
        chosen.append(total_distance.argmax())
    return Iterate.at_points(problem, chosen)


def plus_plus(problem: Problem, count: int, rng: np.random.Generator) -> Iterate:
    """Draw in turn a cell by its squared distance from the hull so far (Mair and Sjolund 2024)."""
    points = problem.points
    chosen = [_draw(problem.mass, rng)]
    weights: np.ndarray = np.zeros((len(points), 0))
    while len(chosen) < count:
        weights = np.column_stack([weights, np.zeros(len(points))])
        update_weights(points, points[chosen], weights)
        odds = problem.mass * residual_norms(points, weights, points[chosen]) ** 2
        chosen.append(_draw(odds if odds.any() else problem.mass, rng))
    return Iterate.at_points(problem, chosen)


def random(problem: Problem, count: int, rng: np.random.Generator) -> Iterate:
    """Draw cells with equal chances."""
    shuffled = rng.permutation(np.flatnonzero(problem.mass))
    return Iterate.at_points(problem, np.resize(shuffled, count))


STARTS = {"plus_plus": plus_plus, "furthest_sum": furthest_sum, "random": random}


def _draw(odds: np.ndarray, rng: np.random.Generator, size: int | None = None) -> Any:
    cumulative = np.cumsum(odds)
    return cumulative.searchsorted((1 - rng.random(size)) * cumulative[-1])
