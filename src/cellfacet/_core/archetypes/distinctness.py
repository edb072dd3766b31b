"""Ask the genes whether an archetype is a state of its own.

Expression mixes linearly in counts. The logarithm bends a straight gradient into an arch and makes
depth an axis, and an archetype can sit on either. On the linear scale such an archetype's profile
is a mixture of the others' profiles. Its distinctness is the squared distance from that mixture,
over the profiles' mean squared distance from their centre. The distance is the product of two
estimates, from two halves of the cells, so that their noise cancels.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from cellfacet._core.norms import squared_norms

from .simplex_qp import HullProjector

# A cell supports an archetype that has twice the weight of all the others together.
SUPPORT = 2 / 3
# A profile is the mean of at most this fraction of the cells, unless they are fewer than so many.
_NEAREST = 0.05
_FEWEST_NEAREST = 20


def nearest_cells(weights: np.ndarray, residuals: np.ndarray) -> list[np.ndarray]:
    """The cells that stand for each archetype, heaviest first: those that support it, up to 5%."""
    n_cells, count = weights.shape
    fewest = np.clip(n_cells // count, 2, _FEWEST_NEAREST)
    nearest = []
    for own in weights.T.round(6):  # many cells have weight 1, and their residuals break the tie
        size = max(min(np.sum(own > SUPPORT), int(_NEAREST * n_cells)), fewest)
        (heavy,) = np.nonzero(own >= np.sort(own)[-size:][0])
        nearest.append(heavy[np.lexsort([residuals[heavy], -own[heavy]])[:size]])
    return nearest


@dataclass(frozen=True)
class Expression:
    """Cells x genes on the linear scale, and the factors that normalise them.

    Each cell is divided by its total, and each gene by the root of its mean. That gives all genes
    the same Poisson noise.
    """

    values: sparse.csr_array
    cell_factors: np.ndarray
    gene_factors: np.ndarray

    @classmethod
    def of(cls, values: sparse.csr_array) -> Self:
        totals = values.sum(axis=1)
        cell_factors = 1 / np.where(totals > 0, totals, np.inf)
        means = cell_factors @ values / len(totals)
        return cls(values, cell_factors, np.where(means > 0, means, np.inf) ** -0.5)

    def profiles(self, groups: list[np.ndarray]) -> np.ndarray:
        """(groups, genes): the mean of each group of cells."""
        sizes = np.array([len(group) for group in groups])
        rows = np.concatenate(groups)
        factors = self.cell_factors[rows] / sizes.repeat(sizes)
        shape = len(groups), len(self.cell_factors)
        means = sparse.csr_array((factors, rows, np.append(0, sizes.cumsum())), shape) @ self.values
        return means.toarray() * self.gene_factors

    def distinctness(self, nearest: list[np.ndarray], abundance: np.ndarray) -> np.ndarray:
        """(k,): 0 for a mixture of the others, and 2.25 for a corner of a regular triangle.

        The spread weighs each archetype by its `abundance`, its mean weight, or a rare and far one
        would make all others look alike. It is NaN for one archetype, or for more than genes.
        """
        count = len(nearest)
        if not 2 <= count <= len(self.gene_factors):
            return np.full(count, np.nan)
        halves = np.array([self.profiles([rows[half::2] for rows in nearest]) for half in (0, 1)])
        halves -= (abundance @ halves)[:, None]
        halves /= np.sqrt(abundance @ squared_norms(halves.mean(axis=0))) or 1
        profiles = halves.mean(axis=0)
        products = np.empty(count)
        for k in range(count):
            others = np.arange(count) != k
            mixture = HullProjector(profiles[others]).weights(profiles[[k]])[0]
            first, second = halves[:, k] - mixture @ halves[:, others]
            products[k] = first @ second
        return products.clip(0)

    def coordinates(self, weights: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """(cells / 2, k - 1): the odd cells, projected on the profiles of the even ones.

        A cell's own noise would draw it toward a profile that it is part of, and make a corner.
        """
        profiles = self.profiles([2 * rows for rows in nearest_cells(weights[::2], residuals[::2])])
        axes = np.linalg.svd(profiles - profiles.mean(axis=0), full_matrices=False).Vh[:-1]
        projected = self.values @ (axes * self.gene_factors).T * self.cell_factors[:, None]
        return projected[1::2]
