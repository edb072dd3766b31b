"""Test whether cells have the shape of a simplex, by permutation (Hart et al. 2015).

K archetypes span K - 1 dimensions, so a test works on that many principal axes. There a simplex
must hold the cells better than it holds scrambled cells with the same covariance. A test stops once
it is clear that it fails (Besag and Clifford 1991).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import factorial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull

from cellfacet._core.parallel.workers import Workers

from .descent import MAX_ITER, ROUGH, Problem, descend
from .starts import plus_plus

_TEST_CELLS = 1000  # a simplex of 8 corners stands out clearly among this many
_HULL_DIMS = 7  # the most for one hull; each more takes ten times as long
_SHUFFLED_HULL_DIMS = 5  # the most for a hull per shuffle
_ABSENT = 1e-6  # an axis below this fraction of the first one's standard deviation
_TIE = 1e-9  # statistics that differ by less are equal but for rounding
_OBSERVED_STARTS = 7  # the median one stands for the cells, as one poor minimum would fail them
_STOP = 0.1  # a test ends when this fraction of all scrambles have done as well as the cells
# Such small fits hold the GIL for half their time. More threads would only start more of them in
# vain before a test ends.
_MOST_THREADS = 3

Scramble = Callable[[np.ndarray, np.random.Generator], np.ndarray]


class SimplexTest(NamedTuple):
    t_ratio: float
    t_ratio_pval: float
    pval: float


def simplex_test(
    points: np.ndarray,
    count: int,
    scramble: Scramble,
    n_permutations: int,
    rng: np.random.Generator,
    workers: Workers,
) -> SimplexTest:
    """The t-ratio with its p-value, and the p-value of the RSS, for points in random order.

    Only `shuffled` gets a t-ratio. It is NaN for a flat simplex, and where hulls are too slow.
    """
    some = points[:_TEST_CELLS]
    axes, singular_values, _ = np.linalg.svd(some - some.mean(axis=0), full_matrices=False)
    dims = min(count - 1, np.sum(singular_values > _ABSENT * singular_values[0]))
    if dims < 2:  # a line is the same after a shuffle
        return SimplexTest(t_ratio=np.nan, t_ratio_pval=np.nan, pval=1.0)
    scores = np.ascontiguousarray(axes[:, :dims])
    scales = singular_values[:dims] / singular_values[0]
    has_volume = dims == count - 1 and scramble is shuffled

    def fit(cells: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        n = len(cells)
        problem = Problem(np.arange(n), cells, np.ones(n), np.zeros(n, bool), radius=n**-0.5)
        end = descend(problem, plus_plus(problem, count, rng), ROUGH, MAX_ITER, Workers())
        return end.archetypes, end.loss

    def statistics(cells: np.ndarray, archetypes: np.ndarray, rss: float, limit: int) -> np.ndarray:
        """The t-ratio, in up to `limit` dimensions, and the negative RSS. Higher is better."""
        has_hull = has_volume and dims <= limit
        return np.array([_t_ratio(archetypes, cells) if has_hull else np.nan, -rss])

    def scrambled_statistics(rng: np.random.Generator) -> np.ndarray:
        cells = scales * _whitened(scramble(scores, rng))
        archetypes, rss = fit(cells, rng)
        return statistics(cells, archetypes, rss, _SHUFFLED_HULL_DIMS)

    tries = workers.map(partial(fit, scales * scores), rng.spawn(_OBSERVED_STARTS))
    archetypes, rss = sorted(tries, key=itemgetter(1))[_OBSERVED_STARTS // 2]
    observed = statistics(scales * scores, archetypes, rss, _HULL_DIMS)

    enough = np.ceil(_STOP * (n_permutations + 1))
    few_workers = replace(workers, count=min(workers.count, _MOST_THREADS))
    results = few_workers.map(scrambled_statistics, rng.spawn(n_permutations), ahead=1)
    n_as_good = np.zeros(2)
    pvals: np.ndarray = np.full(2, np.nan)
    for n_done, scrambled in enumerate(results, 1):
        n_as_good += np.heaviside(scrambled - observed + _TIE, 1)  # NaN without a hull
        pvals[np.isnan(pvals) & (n_as_good == enough)] = enough / n_done
        if not (n_as_good < enough).any():
            break
    # In a test that ran to its end the observed statistic counts too, so no p-value is 0.
    pvals = np.where(np.isnan(pvals), (n_as_good + 1) / (n_permutations + 1), pvals)
    return SimplexTest(t_ratio=observed[0], t_ratio_pval=pvals[0], pval=pvals[1])


def shuffled(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each axis in its own random order."""
    return rng.permuted(scores, axis=0)


def last_shuffled(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The last axis in random order.

    A triangle with a third axis of noise beats its shuffles with four archetypes too, but not this.
    """
    return np.column_stack([scores[:, :-1], rng.permutation(scores[:, -1])])


def mirrored(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random half of the cells mirrored through the mean.

    A blob with heavy tails differs from its shuffles too. But it is symmetric, and no simplex is.
    """
    return scores * rng.choice([-1.0, 1.0], (len(scores), 1))


def _whitened(scores: np.ndarray) -> np.ndarray:
    """The nearest scores that are exactly centred and uncorrelated, as the observed ones are."""
    left, _, right = np.linalg.svd(scores - scores.mean(axis=0), full_matrices=False)
    return left @ right


def _t_ratio(archetypes: np.ndarray, cells: np.ndarray) -> float:
    """The simplex's volume over that of the cells' hull."""
    volume = abs(np.linalg.det(archetypes[1:] - archetypes[0])) / factorial(cells.shape[1])
    # Joggling gives a volume also to cells on a lattice or in a plane.
    return min(volume / ConvexHull(cells, qhull_options="QJ").volume, 1)
