"""Kernel sums and ranges from a list of cells for each query, in any number of dimensions.

The method is linear binning (Fan and Marron 1994) of the shifted squared distances. Each listed
cell is visited once, whatever the number of bandwidths: its values are split between the two bins
around its distance, and every kernel is then applied to the few bins in use. The bins are the
floats whose mantissa ends in zeros, so they are even in log and a number's bits say where it falls.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from cellfacet._core.parallel.jit import aligned_empty, kernel
from cellfacet._core.parallel.workers import Workers, row_blocks

from .base import MARGIN, NEGLIGIBLE, Backend, KernelSums, RangeSummariser, Summary

# The first bin, as a fraction of the least squared bandwidth. It takes all that is nearer.
_FIRST_BIN = 1e-5


class Lists(NamedTuple):
    """Cells around each query, laid out as the rows of a CSR matrix."""

    starts: np.ndarray
    """(queries + 1,): query i's entries run from `starts[i]` to `starts[i + 1]`."""
    cells: np.ndarray
    squared_distances: np.ndarray
    """(entries,), like `cells`. An entry at infinity counts for nothing."""
    weights: np.ndarray
    """(cells,): for how many cells each one stands in these lists."""

    def minima(self) -> np.ndarray:
        """Each list's least squared distance, which is infinite if it is empty."""
        minima = np.full(len(self.starts) - 1, np.inf)
        filled = np.flatnonzero(np.diff(self.starts))
        minima[filled] = np.minimum.reduceat(self.squared_distances, self.starts[filled])
        return minima


class ListBackend(Backend):
    """A back end that lists each query's cells, for blocks of up to `task_queries` queries."""

    _zero_bits = 48
    """At the end of a bin. That leaves 16 bins per octave, and weights true to 2e-4."""

    def __init__(self, query_weights: np.ndarray, task_queries: int, workers: Workers) -> None:
        self.query_weights = query_weights
        self._query_cells = np.flatnonzero(query_weights)
        self._blocks = row_blocks(len(self._query_cells), task_queries)
        self._workers = workers

    @abstractmethod
    def _lists(self, block: slice) -> tuple[np.ndarray, list[Lists]]:
        """A block of queries' `squared_nearest`, and lists that together stand for all cells."""

    @cached_property
    def squared_nearest(self) -> np.ndarray:
        found = self._workers.map(lambda block: self._lists(block)[0], self._blocks)
        return np.concatenate(list(found))

    def sums(
        self, values: np.ndarray, bandwidths: np.ndarray, summarise: Callable[[KernelSums], Summary]
    ) -> Iterator[Summary]:
        add = self._adder(values, bandwidths)

        def task(block: slice) -> Summary:
            nearest, found = self._lists(block)
            sums: np.ndarray = np.zeros(
                (len(nearest), len(bandwidths), values.shape[1]), self.dtype
            )
            for lists in found:
                add(lists, nearest, sums)
            cells = self._query_cells[block]
            return summarise(
                KernelSums(cells, slice(None), bandwidths, nearest, values[cells], sums)
            )

        return self._workers.map(task, self._blocks)

    def ranges(
        self, values: np.ndarray, radii: np.ndarray, summarise: RangeSummariser[Summary]
    ) -> Iterator[Summary]:
        signed = np.hstack([values, -values])  # range = max(x) + max(-x)

        def task(block: slice) -> Summary:
            cells = self._query_cells[block]
            maxima = np.repeat(signed[cells, None], len(radii), axis=1)
            for lists in self._lists(block)[1]:
                _raise_maxima(lists, signed, MARGIN * radii**2, maxima)
            highest, minus_lowest = np.split(np.maximum.accumulate(maxima, axis=1), 2, axis=2)
            return summarise(cells, highest + minus_lowest)

        return self._workers.map(task, self._blocks)

    def _adder(self, values: np.ndarray, bandwidths: np.ndarray) -> Callable[..., None]:
        """A function of `lists`, `squared_nearest` and `sums` that adds the lists to the sums."""
        first, kernels = _kernels_at_bins(tuple(bandwidths), self._zero_bits)

        def add(lists: Lists, squared_nearest: np.ndarray, sums: np.ndarray) -> None:
            room = aligned_empty((len(kernels) + 1, values.shape[1]), np.float32)
            room.fill(0)
            _add_binned(
                lists, squared_nearest, values.ravel(), first, self._zero_bits, kernels, room, sums
            )

        return add


@lru_cache(maxsize=2)  # each of many small batches asks for the same
def _kernels_at_bins(bandwidths: tuple[float, ...], zero_bits: int) -> tuple[int, np.ndarray]:
    """The leading bits of the first bin, and the weights (bins, bandwidths)."""
    squares = np.square(bandwidths)
    ends = np.array([_FIRST_BIN * squares[0], NEGLIGIBLE * squares[-1]])
    first, last = ends.view(np.int64) >> zero_bits
    bins = (np.arange(first, last + 2) << zero_bits).view(float)
    exponents = np.minimum(bins[:, None] / squares, NEGLIGIBLE)
    # A straight line between two bins lies above the kernel, by this much on average.
    bias = (np.gradient(bins)[:, None] / bins[:, None] * exponents) ** 2 / 12
    kernels = np.where(exponents < NEGLIGIBLE, np.exp(-exponents) / (1 + bias), 0)
    return first, kernels.astype(np.float32)


@kernel
def _add_binned(
    lists: Lists,
    squared_nearest: np.ndarray,
    values: np.ndarray,
    first_bin: int,
    zero_bits: int,
    kernels: np.ndarray,
    binned: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the listed cells' `values` (cells x columns,) to `sums` (queries, bandwidths, columns).

    `kernels` (bins, bandwidths) are the weights at the bins, from the one whose leading bits are
    `first_bin`. The last `zero_bits` of a squared distance are its place between two bins.
    `binned` (bins + 1, columns) is zero, and room to work in.
    """
    starts, cells, squared_distances, weights = lists
    n_columns = np.uint64(sums.shape[2])  # unsigned indices need no check for wrapping around
    beyond = len(kernels) - 1  # this bin and the next take what no kernel reaches
    flat = binned.ravel()
    filled_values = np.empty((beyond, sums.shape[2]), np.float32)
    filled_kernels = np.empty((beyond, sums.shape[1]), np.float32)
    product = np.empty((sums.shape[1], sums.shape[2]), np.float32)
    lower_bins = np.empty(len(weights), np.uint32)
    fractions = np.empty(len(weights), np.float32)
    for i in range(len(sums)):
        start = np.uint64(starts[i])
        n_entries = np.uint64(starts[i + 1]) - start
        for entry in range(n_entries):  # on its own, this loop is vectorised
            shifted = np.float64(squared_distances[start + entry] - squared_nearest[i])
            bits = max(int(shifted.view(np.int64)) - (first_bin << zero_bits), 0)
            lower_bins[entry] = min(bits >> zero_bits, beyond)
            fractions[entry] = np.int32((bits >> zero_bits - 24) & 2**24 - 1) * np.float32(2**-24)
        for entry in range(n_entries):
            cell = cells[start + entry]
            source = cell * n_columns
            lower = lower_bins[entry] * n_columns
            upper_weight = weights[cell] * fractions[entry]
            lower_weight = weights[cell] - upper_weight
            for column in range(n_columns):
                value = values[source + column]
                flat[lower + column] += lower_weight * value
                flat[lower + n_columns + column] += upper_weight * value

        n_filled = 0
        for each in range(beyond):
            if binned[each, -1] > 0:  # the total weight
                for column in range(n_columns):
                    filled_values[n_filled, column] = binned[each, column]
                    binned[each, column] = 0
                for b in range(kernels.shape[1]):
                    filled_kernels[n_filled, b] = kernels[each, b]
                n_filled += 1
        if n_filled:
            np.dot(filled_kernels[:n_filled].T, filled_values[:n_filled], product)
            for b in range(len(product)):
                for column in range(n_columns):
                    sums[i, b, column] += product[b, column]


@kernel
def _raise_maxima(
    lists: Lists, values: np.ndarray, squared_radii: np.ndarray, maxima: np.ndarray
) -> None:
    """Raise `maxima` (queries, radii, columns) to each listed cell's values (cells, columns).

    A cell counts only at the first radius that holds it.
    """
    starts, cells, squared_distances, _ = lists
    for i in range(len(maxima)):
        for entry in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
            first = 0
            for b in range(len(squared_radii)):
                first += squared_radii[b] < squared_distances[entry]
            if first < len(squared_radii):
                cell = cells[entry]
                for column in range(values.shape[1]):
                    maxima[i, first, column] = max(maxima[i, first, column], values[cell, column])
