"""Kernel sums and ranges from a list of cells for each query, in any number of dimensions."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.vectors import VECTOR, aligned_zeros
from cellfacet._core.parallel.workers import Workers, row_blocks

from ..inputs import padded
from .base import MARGIN, Backend, KernelSums, RangeSummariser, Summary
from .binning import BinnedLists, Bins, add_binned, bins_and_kernels, position


class Lists(NamedTuple):
    """Cells around each query, laid out as the rows of a CSR matrix."""

    starts: np.ndarray
    """(queries + 1,): query i's entries run from `starts[i]` to `starts[i + 1]`."""
    cells: np.ndarray
    """(entries,), or only the first query's if all list the same cells."""
    squared_distances: np.ndarray
    """(entries,). An entry at infinity counts for nothing."""
    weights: np.ndarray
    """(cells,): for how many cells each one stands in these lists."""

    def minima(self) -> np.ndarray:
        """Each list's least squared distance, which is infinite if it is empty."""
        minima = np.full(len(self.starts) - 1, np.inf)
        filled = np.flatnonzero(np.diff(self.starts))
        minima[filled] = np.minimum.reduceat(self.squared_distances, self.starts[filled])
        return minima

    def binned(self, squared_nearest: np.ndarray, bins: Bins) -> BinnedLists:
        positions = np.empty(len(self.squared_distances), np.uint32)
        _fill_positions(self, squared_nearest, bins, positions)
        return BinnedLists(self.starts, self.cells, positions, self.weights)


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
        if values.shape[1] % VECTOR:  # binning takes whole vectors
            values = padded(values, self.dtype, VECTOR)

        def task(block: slice) -> Summary:
            cells = self._query_cells[block]
            sums = aligned_zeros((len(cells), len(bandwidths), values.shape[1]), self.dtype)
            nearest = self._fill_sums(block, values, bandwidths, sums)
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

    def _fill_sums(
        self, block: slice, values: np.ndarray, bandwidths: np.ndarray, sums: np.ndarray
    ) -> np.ndarray:
        """Fill a block of queries' `sums`, which are zero, and return their `squared_nearest`."""
        bins, kernels = bins_and_kernels(tuple(bandwidths), self._zero_bits)
        nearest, found = self._binned_lists(block, bins)
        for lists in found:
            add_binned(lists, values, kernels, sums)
        return nearest

    def _binned_lists(self, block: slice, bins: Bins) -> tuple[np.ndarray, list[BinnedLists]]:
        nearest, found = self._lists(block)
        return nearest, [lists.binned(nearest, bins) for lists in found]


@kernel
def _fill_positions(
    lists: Lists, squared_nearest: np.ndarray, bins: Bins, positions: np.ndarray
) -> None:
    """Fill `positions` (entries,) from the distances, shifted by `squared_nearest` (queries,)."""
    starts, _, squared_distances, _ = lists
    for i, shift in enumerate(squared_nearest):
        for entry in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
            positions[entry] = position(squared_distances[entry] - shift, bins)


@kernel
def _raise_maxima(
    lists: Lists, values: np.ndarray, squared_radii: np.ndarray, maxima: np.ndarray
) -> None:
    """Raise `maxima` (queries, radii, columns) to each listed cell's values (cells, columns).

    A cell counts only at the first radius that holds it.
    """
    starts, cells, squared_distances, _ = lists
    for i in range(len(maxima)):
        listed = cells[starts[i] % len(cells) :]
        for entry, squared in enumerate(squared_distances[starts[i] : starts[i + 1]]):
            first = 0
            for b in range(len(squared_radii)):
                first += squared_radii[b] < squared
            if first < len(squared_radii):
                cell = listed[entry]
                for column in range(values.shape[1]):
                    maxima[i, first, column] = max(maxima[i, first, column], values[cell, column])
