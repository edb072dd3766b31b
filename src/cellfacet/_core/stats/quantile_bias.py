"""The bias of sample quantiles, which makes small samples differ from large ones by their size.

Few cells blur a quantile function: its tails are pulled in and its steps are smoothed. The blur is
linear, and follows from the binomial law of order statistics (David and Nagaraja 2003). So what
each size does to the samples' mean quantile function can be computed, and taken off.
"""

from functools import lru_cache

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.special import bdtr, ndtr
from scipy.stats import norm
from sklearn.utils.extmath import randomized_svd

# The blur depends on the shape inside slices, which are cut further at these ranks.
_CUTS = ndtr(np.linspace(-4, 4, 81))
# Its cost grows with the square of the slices. More than fit between these ranks are merged.
_FINEST = np.r_[0, ndtr(np.linspace(-4, 4, 255)), 1]
# A binomial count is never this many standard deviations from its mean.
_NEVER = 8
# Principal axes are exact up to so many samples, and are found in such a subspace beyond.
_SUBSPACE = 60


def quantile_bias(quantiles: np.ndarray, sizes: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Each sample's expected error, less their mean, in the shape of the `quantiles`.

    Those are (samples, keys, slices): the means between the `edges`, which run from 0 to 1. The
    bias is computed at sizes that are at most a factor of 2 apart, and interpolated between them.
    """
    if sizes.min() == sizes.max() or len(edges) < 3:
        return np.zeros(quantiles.shape)
    if len(edges) > len(_FINEST):
        kept = np.unique(edges.searchsorted(_FINEST))
        merged = _merged(quantiles, edges, kept)
        return np.repeat(quantile_bias(merged, sizes, edges[kept]), np.diff(kept), axis=-1)
    is_new = abs(_CUTS[:, None] - edges).min(axis=1) > 1e-6
    fine_edges = np.union1d(edges, _CUTS[is_new])
    typical = _refined(np.tensordot(sizes / sizes.sum(), quantiles, axes=1), edges, fine_edges)
    n_nodes = 2 + int(np.log2(sizes.max() / sizes.min()))
    nodes = np.unique(np.geomspace(sizes.min(), sizes.max(), n_nodes).round().astype(int))
    blurs = (_blur(size, tuple(edges), tuple(fine_edges)) for size in nodes)
    blurred = np.array([typical @ blur.T for blur in blurs])
    shares = np.array([np.interp(-1 / sizes, -1 / nodes, node) for node in np.eye(len(nodes))]).T
    return np.tensordot(shares - shares.mean(axis=0), blurred, axes=1)


def unbiased_scores(
    scores: np.ndarray,
    components: np.ndarray,
    points: np.ndarray,
    bias: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """The `scores` of `points` on `components`, as they would be without the points' `bias`.

    Taking off its projection is not enough. Components turn toward the bias, and so toward whatever
    noise the small samples share. How far they turn is taken from a weighted PCA with and without
    the bias, whose axes are rotated onto the scores.
    """
    roots = np.sqrt(weights)[:, None]

    def centred(rows: np.ndarray) -> np.ndarray:
        return rows - np.average(rows, axis=0, weights=weights)

    def axes(rows: np.ndarray) -> np.ndarray:
        weighted = roots * centred(rows)
        _, _, own = randomized_svd(
            weighted,
            len(components),
            n_oversamples=min(len(rows), _SUBSPACE),
            n_iter="auto" if len(rows) > _SUBSPACE else 0,
            random_state=0,
        )
        left, _, right = np.linalg.svd(own @ weighted.T @ (roots * scores), full_matrices=False)
        return own.T @ left @ right

    turn = axes(points - bias) - axes(points)
    return scores - bias @ components.T + centred(points - bias) @ turn


def _refined(means: np.ndarray, edges: np.ndarray, fine_edges: np.ndarray) -> np.ndarray:
    """(keys, fine slices): with the same slice means, and straight in a normal quantile plot."""

    def normal_means(cuts: np.ndarray) -> np.ndarray:
        return -np.diff(norm.pdf(norm.ppf(cuts))) / np.diff(cuts)

    fine = make_interp_spline(normal_means(edges), means, k=1, axis=1)(normal_means(fine_edges))
    starts = fine_edges.searchsorted(edges)
    return fine + np.repeat(means - _merged(fine, fine_edges, starts), np.diff(starts), axis=1)


def _merged(means: np.ndarray, edges: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The means (..., slices) between the edges at these positions, which include both ends."""
    return np.add.reduceat(means * np.diff(edges), kept[:-1], axis=-1) / np.diff(edges[kept])


@lru_cache(maxsize=16)  # gene after gene is fitted on the same samples
def _blur(size: int, edges: tuple[float, ...], fine_edges: tuple[float, ...]) -> np.ndarray:
    """(slices, fine slices): what share of each slice of a sample comes from each true one."""
    rank, chance = np.broadcast_arrays(size * np.array(edges)[:, None], fine_edges)
    # The expected number of cells that are below both a rank and a true quantile.
    both = np.minimum(rank, size * chance)
    spread = np.sqrt(size * chance * (1 - chance)) + 1
    near = (abs(rank - size * chance) < _NEVER * spread) & (rank < size)
    whole = rank[near].astype(int)
    fewer = np.where(whole > 0, bdtr(np.maximum(whole - 1, 0), size - 1, chance[near]), 0)
    both[near] = size * chance[near] * fewer + rank[near] * (1 - bdtr(whole, size, chance[near]))
    return np.diff(np.diff(both, axis=0), axis=1) / (size * np.diff(edges)[:, None])
