"""Kernel sums over all pairs of a query and a cell, a tile of distances at a time.

The tile is a float32 product. Its error would show only in the weights of cells about as near as
the nearest, which narrow kernels must tell apart. So those few are measured again, exactly.
"""

import numpy as np

from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.workers import Workers

from ..inputs import SHORT_VECTOR, padded
from .binning import BinnedLists, Bins, position
from .lists import ListBackend, Lists
from .neighbours import product_factors, product_terms, squared_distances, tile_rows
from .products import GaussianProducts, shifted_weights

# Cells are measured again up to this fraction of the product's terms beyond the nearest. Further
# out, float32 moves no weight by more than 2e-4. The second number keeps clear of underflow.
_REMEASURED = 1e-3
_TINY = 1e-30
# The search for those cells skips chunks of this many.
_CHUNK = 256


class AllPairs(ListBackend):
    """Lists every cell for each query. By default all cells are queries."""

    max_columns = 127

    def __init__(
        self,
        points: np.ndarray,
        workers: Workers,
        query_weights: np.ndarray | None = None,
        queries: np.ndarray | None = None,
    ) -> None:
        n_cells = len(points)
        weights = np.ones(n_cells) if query_weights is None else query_weights
        super().__init__(weights, tile_rows(n_cells), workers)
        self.needed = np.ones(n_cells, bool)
        self._points = points
        self._queries = points if queries is None else queries
        self._terms = product_terms(points)
        self._cells = np.arange(n_cells, dtype=np.uint32)
        self._unit_weights = np.ones(n_cells, np.float32)
        if queries is None:
            self._float32_terms = np.ascontiguousarray(self._terms.T, np.float32)
            self._float32_factors = product_factors(points[self._query_cells]).astype(np.float32)

    def _lists(self, block: slice) -> tuple[np.ndarray, list[Lists]]:
        own = self._query_cells[block]
        tile, nearest = squared_distances(self._points[own], self._terms, own)
        starts = np.arange(len(tile) + 1) * tile.shape[1]
        return nearest, [Lists(starts, self._cells, tile.ravel(), self._unit_weights)]

    def _binned_lists(self, block: slice, bins: Bins) -> tuple[np.ndarray, list[BinnedLists]]:
        own = self._query_cells[block]
        tile = self._float32_factors[block] @ self._float32_terms
        tile[np.arange(len(own)), own] = np.inf
        nearest = np.empty(len(own))
        _to_positions(tile.view(np.int32), self._points[own], self._points, bins, nearest)
        starts = np.arange(len(tile) + 1) * tile.shape[1]
        positions = tile.view(np.uint32).ravel()
        return nearest, [BinnedLists(starts, self._cells, positions, self._unit_weights)]

    def _means(self, values: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
        products = GaussianProducts(self._points, self._queries, bandwidths)
        columns = padded(values, self.dtype, SHORT_VECTOR)  # BLAS needs no more
        sums = products.sums(columns, self._workers)
        return sums[:, : values.shape[1]] / sums[:, -1:]


class ExactPairs(AllPairs):
    """Takes every weight in float64, without binning."""

    dtype: type = np.float64
    max_columns = 255

    def _fill_sums(
        self, block: slice, values: np.ndarray, bandwidths: np.ndarray, sums: np.ndarray
    ) -> np.ndarray:
        own = self._query_cells[block]
        tile, nearest = squared_distances(self._points[own], self._terms, own)
        for b, bandwidth in enumerate(bandwidths):
            weights = shifted_weights(tile, nearest, bandwidth, self.dtype)
            weights[np.arange(len(own)), own] = 0
            sums[:, b] = weights @ values
        return nearest


@kernel
def _to_positions(
    tile: np.ndarray,
    queries: np.ndarray,
    points: np.ndarray,
    bins: Bins,
    squared_nearest: np.ndarray,
) -> None:
    """Replace the float32 squared distances in `tile` (queries, points) by their `position`.

    Fills `squared_nearest` (queries,). The distances come as their bits, which have the same order
    and, unlike floats, a minimum that is vectorised.
    """
    n_points = np.uint64(len(points))  # unsigned indices need no check for wrapping around
    minima = np.empty(-(-len(points) // _CHUNK), np.int32)
    near = np.empty(len(points), np.uint64)
    exact = np.empty(len(points))
    for i in range(len(tile)):
        least = tile[i, 0]
        for chunk in range(len(minima)):
            start = np.uint64(chunk * _CHUNK)
            chunk_least = tile[i, start]
            for j in range(start, min(start + np.uint64(_CHUNK), n_points)):
                chunk_least = min(chunk_least, tile[i, j])
            minima[chunk] = chunk_least
            least = min(least, chunk_least)
        roughly_nearest = magnitude = np.float64(np.int32(max(least, 0)).view(np.float32))
        for axis in range(points.shape[1]):
            magnitude += queries[i, axis] ** 2
        limit = np.float32(roughly_nearest + _REMEASURED * magnitude + _TINY).view(np.int32)

        n_near = 0
        nearest = np.inf
        for chunk in range(len(minima)):
            if minima[chunk] > limit:
                continue
            start = np.uint64(chunk * _CHUNK)
            for j in range(start, min(start + np.uint64(_CHUNK), n_points)):
                if tile[i, j] <= limit:
                    squared = 0.0
                    for axis in range(points.shape[1]):
                        squared += (queries[i, axis] - points[j, axis]) ** 2
                    near[n_near] = j
                    exact[n_near] = squared
                    n_near += 1
                    nearest = min(nearest, squared)

        squared_nearest[i] = nearest
        for j in range(n_points):
            squared = np.float64(np.int32(tile[i, j]).view(np.float32))
            tile[i, j] = position(squared - nearest, bins)
        for k in range(n_near):
            tile[i, near[k]] = position(exact[k] - nearest, bins)
