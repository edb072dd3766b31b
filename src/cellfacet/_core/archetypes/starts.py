"""Find the lowest of the loss's many local minima.

On real data as few as one fresh start in twenty reaches it, but the other minima share most of its
archetypes. So after a few starts, the search moves a few archetypes of a low minimum to cells
that it fits badly, and descends again. This is iterated local search with the moves of random swap
clustering (Franti 2018).
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from cellfacet._core.norms import residual_norms, squared_norms
from cellfacet._core.parallel.workers import Workers

from .descent import (
    ROUGH,
    START_HULL_STEPS,
    Iterate,
    Problem,
    descend,
    nearest_in_hull,
    split_workers,
)
from .line_search import improve_weights

# How many descents.
_STARTS = 4
_ROUND = 8  # swaps at once, whatever the threads, so that those do not affect which are tried
_PATIENCE = 0.48  # swaps that may fail in a row, times the squared count
_MOST_DESCENTS = 120
_MANY_ARCHETYPES = 10  # above this, the most descents fall as each one's cost rises

# The swaps.
_FATIGUE = 0.03  # a minimum counts as this much higher after a swap per archetype
_MOST_MOVED = 3  # archetypes at once
_DRAWN_CELLS = 300  # among which their new places are drawn by squared residual

# Which minima to return.
_SAME_PLACE = 0.1  # in one minimum, no archetype differs by this fraction of its norm
_CONTENDER = 0.05  # a coreset can misrank minima whose losses are this close
_MOST_MINIMA = 16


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
    n_starts = n_init or (_STARTS if isinstance(init, str) else 1)
    n_descents = n_starts
    if n_init is None and isinstance(init, str):
        affordable = _MOST_DESCENTS * _MANY_ARCHETYPES**2 // count**2
        n_descents = min(max(affordable, _STARTS + _ROUND), _MOST_DESCENTS)
    seeds = rng.integers(2**63, size=n_descents)
    across, within = split_workers(workers, count)

    def attempt(rival: float, task: tuple[int, _Minimum | None]) -> Iterate:
        number, parent = task
        draws = np.random.default_rng(seeds[number])
        if parent:
            start = _swap(problem, parent.iterate, parent.n_swaps, draws)
        elif not isinstance(init, str) and number == 0:
            start = nearest_in_hull(problem, init, START_HULL_STEPS)
        else:
            mixed = furthest_sum if number in (1, 3) else plus_plus
            method = STARTS.get(init, mixed) if isinstance(init, str) else mixed
            start = method(problem, count, draws)
        return descend(problem, start, ROUGH, max_iter, within, rival)

    minima: list[_Minimum] = []
    lowest = np.inf
    n_failures = 0
    patience = np.inf
    for first, stop in pairwise([0, *range(_STARTS, n_descents, _ROUND), n_descents]):
        numbers = range(first, stop)
        tasks = [
            (number, _next_parent(minima) if number >= n_starts else None) for number in numbers
        ]
        for end in across.map(partial(attempt, lowest), tasks):
            _record(minima, end)
        gain = lowest - minima[0].iterate.loss
        lowest = minima[0].iterate.loss
        n_failures += len(tasks)
        if gain > 2 * ROUGH * problem.loss_scale(lowest):
            n_failures = 0
        if first < n_starts:  # starts that all agree need only be confirmed
            patience = 1 if len(minima) == 1 else _PATIENCE * count**2
        elif n_failures >= patience:
            break
    best, *others = [minimum.iterate for minimum in minima]
    return [best, *(other for other in others if other.loss < lowest * (1 + _CONTENDER))]


def _next_parent(minima: list[_Minimum]) -> _Minimum:
    """A copy of the minimum that is due a swap, which is counted."""
    chosen = min(minima, key=_Minimum.priority)
    chosen.n_swaps += 1
    return _Minimum(chosen.iterate, chosen.n_swaps)


def _record(minima: list[_Minimum], end: Iterate) -> None:
    """Add a descent's end to the distinct minima, which stay sorted by loss."""
    count, n_dims = end.archetypes.shape
    known = np.reshape([minimum.iterate.archetypes for minimum in minima], (-1, n_dims))
    distances = cdist(known, end.archetypes).reshape(len(minima), count, count).min(axis=1)
    is_same = (distances <= _SAME_PLACE * np.sqrt(squared_norms(end.archetypes))).all(axis=1)
    if is_same.any():
        same = minima[is_same.argmax()]
        same.iterate = min(same.iterate, end, key=attrgetter("loss"))
    else:
        minima.append(_Minimum(end))
    minima.sort(key=attrgetter("iterate.loss"))
    del minima[_MOST_MINIMA:]


def _swap(problem: Problem, parent: Iterate, turn: int, rng: np.random.Generator) -> Iterate:
    """Move the archetype whose `turn` it is to a badly fitted cell, and perhaps a few others."""
    count = len(parent.archetypes)
    moved = [turn % count, *rng.integers(count, size=rng.integers(_MOST_MOVED))]
    weights = parent.initial_weights(problem, exact=False)
    cells = _draw(problem.mass, rng, _DRAWN_CELLS)
    odds = residual_norms(problem.points[cells], weights[cells], parent.archetypes) ** 2
    chosen = cells[_draw(odds, rng, len(moved))]

    members = np.append(parent.members, chosen)
    B = np.hstack([parent.B, np.zeros((count, len(moved)))])
    B[moved] = np.eye(len(moved), len(members), len(parent.members))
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
    all_weights = np.zeros((len(points), count), order="F")
    while len(chosen) < count:
        weights = all_weights[:, : len(chosen)]
        improve_weights(points, points[chosen], weights)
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
