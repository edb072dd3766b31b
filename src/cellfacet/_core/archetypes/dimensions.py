"""How many principal components repeat in cells that did not make them.

This is parallel analysis (Horn 1965), cross-validated. The components of one half of the cells are
applied to the other half. A real one is a set of genes that vary together there too, so it holds
more variance than after each gene is shuffled over the cells. Plain parallel analysis compares with
the shuffled genes' own components, which are single genes of high variance and hide real ones.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse.linalg import eigsh
from sklearn.utils.extmath import randomized_svd

from cellfacet._core.parallel.workers import Workers

# A variance counts as larger only by more than this fraction of the first, as it is in float32.
_ROUNDING = 1e-5
# Power iterations for the halves. Components that need more are too near the noise to repeat.
_POWER_ITERATIONS = 4


class ParallelAnalysis(NamedTuple):
    variance: np.ndarray
    """(components,): of the PCA of all cells."""
    held_out: np.ndarray
    """(components,): of each half's components in the other half, averaged."""
    shuffled: np.ndarray
    """(shuffles, components): the same with the other half's genes shuffled."""
    n_kept: int
    """The leading components whose held-out variance exceeds that of every shuffle."""


def parallel_analysis(
    values: np.ndarray,
    n_comps: int,
    n_permutations: int,
    rng: np.random.Generator,
    workers: Workers,
) -> ParallelAnalysis:
    """Compare up to `n_comps` components of at least 4 cells x genes, of which some must vary."""
    centred = values[rng.permutation(len(values))] - values.mean(axis=0, dtype=float)
    unit = max(centred.max(), -centred.min())
    genes = np.divide(centred.T, unit, out=np.empty(centred.shape[::-1], np.float32))
    del centred
    first, second = np.array_split(genes, 2, axis=1)
    n_comps = min(n_comps, min(second.shape) - 1)

    rngs = rng.spawn(3)
    halves = [(first, second, rngs[1]), (second, first, rngs[2])]
    one_way, other_way = workers.map(partial(_held_out_tasks, n_comps, n_permutations), halves)
    leading: Callable[[], np.ndarray] = partial(_leading_variances, genes, n_comps, rngs[0])
    tasks = [leading, *one_way, *other_way]
    found = workers.map(lambda task: task(), tasks, ahead=len(tasks))
    variance, *rest = (unit**2 * v.astype(float) for v in found)
    both = np.reshape(rest, (2, 1 + n_permutations, n_comps)).mean(axis=0)
    held_out = both[0]
    shuffled = both[1:]
    repeats = held_out > shuffled.max(axis=0) + _ROUNDING * variance[0]
    return ParallelAnalysis(variance, held_out, shuffled, int(np.cumprod(repeats).sum()))


def _leading_variances(genes: np.ndarray, n_comps: int, rng: np.random.Generator) -> np.ndarray:
    """The variances of the principal components of centred genes x cells."""
    wide = genes if len(genes) <= genes.shape[1] else genes.T
    start = rng.normal(size=len(wide)).astype(wide.dtype)
    found = eigsh(wide @ wide.T, n_comps, v0=start, tol=1e-5, return_eigenvectors=False)
    return np.sort(found)[::-1].clip(0) / (genes.shape[1] - 1)


def _held_out_tasks(
    n_comps: int, n_permutations: int, halves: tuple[np.ndarray, np.ndarray, np.random.Generator]
) -> list[Callable[[], np.ndarray]]:
    """Tasks for the second half's variance along the first's components: as it is, then shuffled.

    Both are genes x cells, in random order. So rotating each gene by its own random number of cells
    shuffles it, in a tenth of the time of a permutation.
    """
    fitted, held_out, rng = halves
    centred = fitted - fitted.mean(axis=1, keepdims=True)
    seed = rng.integers(2**32)
    loadings, _, _ = randomized_svd(centred, n_comps, n_iter=_POWER_ITERATIONS, random_state=seed)
    n_genes, n_cells = held_out.shape
    rotations = sliding_window_view(np.tile(held_out, 2), n_cells, axis=1)
    offsets = rng.integers(n_cells, size=(1 + n_permutations, n_genes))
    offsets[0] = 0

    def variances(own: np.ndarray) -> np.ndarray:
        return (loadings.T @ rotations[np.arange(n_genes), own]).var(axis=1, ddof=1)

    return [partial(variances, each) for each in offsets]
