"""What every back end computes, and the squared errors that follow from it.

A query is a cell whose values are predicted. For query i and bandwidth s, the kernel sums are

    sum over cells j != i of exp(-(d_ij^2 - nearest_i^2) / s^2) * values[j],

where d is the distance and nearest_i the least d_ij. As in log-sum-exp, this shift gives the
nearest cell a weight of 1, so nothing underflows. The last column of `values` is 1, which sums the
weights. Both curves follow: with leave-one-out residual r and the other cells' unshifted total
weight W, the residual with the cell itself in its estimate is `r W / (1 + W)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from cellfacet._core.parallel.jit import kernel

from ..inputs import EXTREME

Summary = TypeVar("Summary")
RangeSummariser = Callable[[np.ndarray, np.ndarray], Summary]

# A weight of exp(-this) is lost in rounding beside a weight of 1.
NEGLIGIBLE = 40.0
# Times this factor, a radius holds a cell at its very edge, however the distance was rounded.
MARGIN = 1 + 1e-12


@dataclass(frozen=True)
class KernelSums:
    """The sums of a block of queries, at a slice of the bandwidths."""

    cells: np.ndarray
    """(queries,): their positions among the back end's `needed` cells."""
    bandwidth_slice: slice
    bandwidths: np.ndarray
    squared_nearest: np.ndarray
    """(queries,). It is empty for a grid's sums, which are not shifted and hold the query too."""
    own_values: np.ndarray
    """(queries, columns)."""
    sums: np.ndarray
    """(queries, bandwidths, columns). A total weight of 0 marks sums that come in another block."""

    def errors(self, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Weighted sums of squared errors by group of queries: (2, groups, bandwidths, columns).

        The first are with each cell in its own estimate, and the second with it left out.
        """
        errors = np.zeros((2, groups.max() + 1, *self.sums.shape[1:]))
        self.add_errors(groups, weights, errors)
        return errors

    def add_errors(self, groups: np.ndarray, weights: np.ndarray, errors: np.ndarray) -> None:
        """Add to `errors`, which may be only the first kind, and only the first columns."""
        _add_errors(
            self.sums, self.own_values, self.squared_nearest, self.bandwidths, groups, weights,
            errors,
        )  # fmt: skip

    def cell_errors(self) -> np.ndarray:
        """`errors` with each query as a group of its own."""
        return self.errors(np.arange(len(self.cells)), np.ones(len(self.cells)))


class Backend(ABC):
    """A way to visit the cells around each query. `values` come from `inputs.padded`."""

    needed: np.ndarray
    """For each cell, whether its values are needed. All else counts among these cells."""
    query_weights: np.ndarray
    """For how many cells each one stands as a query: 0 if it is none."""
    dtype: type = np.float32
    """Of the values."""
    max_columns: int = 63
    """How many variables to give one call."""

    @property
    @abstractmethod
    def squared_nearest(self) -> np.ndarray:
        """Each query's squared distance to its nearest other cell, in any order."""

    @abstractmethod
    def sums(
        self, values: np.ndarray, bandwidths: np.ndarray, summarise: Callable[[KernelSums], Summary]
    ) -> Iterator[Summary]:
        """Yield `summarise(block)`, computed in the threads, for ascending bandwidths."""

    @abstractmethod
    def ranges(
        self, values: np.ndarray, radii: np.ndarray, summarise: RangeSummariser[Summary]
    ) -> Iterator[Summary]:
        """Yield `summarise(cells, ranges)` for blocks of queries. These values are not padded.

        `ranges` (queries, radii, columns) are the largest less the least value within each radius.
        """

    def means(self, values: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
        """The regression (queries, columns) of unpadded values, at `queries` that were given.

        `bandwidths` are (1, 1), (queries, 1) or (queries, dimensions).
        """
        centre = values.mean(axis=0)
        spread = np.ptp(values, axis=0)
        scaled = (values - centre) / np.where(spread > 0, spread, 1)
        return self._means(scaled, np.clip(bandwidths, 1 / EXTREME, EXTREME)) * spread + centre

    def _means(self, values: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@kernel
def _add_errors(
    sums: np.ndarray,
    own_values: np.ndarray,
    squared_nearest: np.ndarray,
    bandwidths: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    errors: np.ndarray,
) -> None:
    """`KernelSums.add_errors`. The sums give one of the two residuals, and a factor the other."""
    for i in range(sums.shape[0]):
        group = np.uint64(groups[i])
        for b in range(sums.shape[1]):
            total = sums[i, b, -1]
            if total == 0:
                continue
            published = held_out = weights[i]
            if len(squared_nearest):
                shift = squared_nearest[i] / bandwidths[b] ** 2
                others = total * np.exp(-shift) if shift < NEGLIGIBLE else 0.0
                published *= (others / (1 + others)) ** 2
            else:
                held_out *= (total / (total - 1)) ** 2
            for kind in range(len(errors)):
                factor = held_out if kind else published
                if factor == 0:
                    continue
                for column in range(errors.shape[3]):
                    residual = own_values[i, column] - sums[i, b, column] / total
                    errors[kind, group, b, column] += factor * residual * residual
