"""Squared distances by matrix products, and searches for the nearest cells or those in a radius.

The products use `|q - x|^2 = |q|^2 - 2 q.x + |x|^2`, for a tile of queries and cells at a time.
"""

from collections.abc import Callable

import numpy as np
from scipy.sparse import coo_array
from scipy.spatial import KDTree

from cellfacet._core import checks
from cellfacet._core.norms import squared_norms
from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.workers import Workers, row_blocks

from .base import MARGIN
from .tree import TREE_DIMS, Tree, search

# Accuracy: in float64, products cancel badly below this fraction of a squared norm. In float32 they
# are off by less than this fraction of the two squared norms, per dimension.
_CANCELLATION = 1e-7
_FLOAT32_ERROR = 3e-7

# A tile against all cells: its queries, and its entries between those limits (16 MiB).
_MIN_TILE_ROWS = 8
_MAX_TILE_ROWS = 96
_TILE_ENTRIES = 2**21
# A tile of a radius search, which stays in a core's own cache.
_SEARCH_CELLS = 1024
_SEARCH_ENTRIES = 2**17
# Above this many dimensions a tree visits most cells anyway. Below, a task finds so many cells.
_SCIPY_TREE_DIMS = 8
_TASK_NEIGHBOURS = 2**15
# More neighbours than this are no neighbourhood, and would take hours for a million cells.
_MAX_NEIGHBOURS = 10_000

Pairs = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The queries, the cells and the squared distances of some pairs."""


def tile_rows(n_cells: int) -> int:
    """For how many queries to hold the distances to all cells at once."""
    return int(np.clip(_TILE_ENTRIES // n_cells, _MIN_TILE_ROWS, _MAX_TILE_ROWS))


def product_terms(points: np.ndarray) -> np.ndarray:
    """(points, dimensions + 2): the points' side of the product in `squared_distances`."""
    return np.column_stack([points, squared_norms(points), np.ones(len(points))])


def product_factors(queries: np.ndarray) -> np.ndarray:
    """The queries' side."""
    return np.column_stack([-2 * queries, np.ones(len(queries)), squared_norms(queries)])


def squared_distances(
    queries: np.ndarray, terms: np.ndarray, left_out: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The tile (queries, points), with each query's `left_out` point at infinity, and its minima.

    Products that cancelled are taken again directly, so that equal coordinates give exactly 0.
    """
    factors = product_factors(queries)
    tile = factors @ terms.T
    if left_out is not None:
        tile[np.arange(len(tile)), left_out] = np.inf
    minima = tile.min(axis=1)
    limits = _CANCELLATION * factors[:, -1]
    if (minima > limits).all():
        return tile, minima
    i, j = np.divmod(np.flatnonzero(tile <= limits[:, None]), len(terms))
    for pairs in row_blocks(len(i), _TILE_ENTRIES // terms.shape[1]):
        tile[i[pairs], j[pairs]] = squared_norms(queries[i[pairs]] - terms[j[pairs], :-2])
    return tile, tile.min(axis=1)


def over_neighbours(
    points: np.ndarray,
    queries: np.ndarray,
    n_neighbors: int,
    summarise: Callable[[np.ndarray, np.ndarray], np.ndarray],
    workers: Workers,
) -> np.ndarray:
    """A row per query, from `summarise(distances, cells)` of blocks of (queries, n_neighbors).

    These are each query's nearest points, in any order.
    """
    checks.count("n_neighbors", n_neighbors, most=_MAX_NEIGHBOURS)
    tree = KDTree(points, balanced_tree=False) if points.shape[1] <= _SCIPY_TREE_DIMS else None
    terms = product_terms(points) if tree is None else points
    # In a tree's order, a query finds in the cache what the last one read.
    in_tree_order = tree is not None and np.array_equal(queries, points)
    order = tree.indices if tree and in_tree_order else np.arange(len(queries))

    def task(rows: slice) -> np.ndarray:
        if tree is not None:
            distances, cells = tree.query(queries[order[rows]], range(1, n_neighbors + 1))
            return summarise(distances, cells)
        tile, _ = squared_distances(queries[rows], terms)
        cells = _least_columns(tile, n_neighbors)
        return summarise(np.sqrt(np.take_along_axis(tile, cells, axis=1)), cells)

    task_rows = tile_rows(len(points)) if tree is None else _TASK_NEIGHBOURS // n_neighbors
    found = np.concatenate(list(workers.map(task, row_blocks(len(queries), task_rows))))
    found[order] = found.copy()
    return found


def _least_columns(tile: np.ndarray, count: int) -> np.ndarray:
    """The columns (rows, count) of each row's least entries, in any order.

    Minima are far quicker than a partition. So the columns are dealt into groups, and only the
    `count` groups with the least minima are searched, with the few columns that were left over.
    """
    n_rows, n_columns = tile.shape
    group_size = int((n_columns / count) ** 0.5)
    n_groups = n_columns // group_size
    n_dealt = group_size * n_groups
    minima = tile[:, :n_dealt].reshape(n_rows, group_size, n_groups).min(axis=1)
    groups = minima.argpartition(count - 1, axis=1)[:, :count, None]
    members = (groups + np.arange(0, n_dealt, n_groups)).reshape(n_rows, -1)
    columns = np.hstack([members, np.tile(np.arange(n_dealt, n_columns), (n_rows, 1))])
    least = np.take_along_axis(tile, columns, axis=1).argpartition(count - 1, axis=1)
    return np.take_along_axis(columns, least[:, :count], axis=1)


class RadiusSearch:
    """Finds the cells strictly within each query's radius.

    A quick test passes over most points: a tree's boxes, or a float32 product that bounds distances
    from below. The remaining candidates are measured exactly.
    """

    def __init__(self, queries: np.ndarray, squared_radii: np.ndarray) -> None:
        self._queries = queries
        self._squared_radii = squared_radii
        self._factors = np.column_stack([-2 * queries, np.ones(len(queries))]).astype(np.float32)
        limits = squared_radii / _slack(queries) - _slack(queries) * squared_norms(queries)
        self._limits = limits[:, None].astype(np.float32) + np.finfo(np.float32).tiny

    def pairs(self, points: np.ndarray, cells: np.ndarray) -> list[Pairs]:
        """The pairs with these points, which are reported by their numbers in `cells`."""
        if points.shape[1] <= TREE_DIMS:
            tree = Tree.of(points, Workers())
            flat = _candidates(tree, self._queries, MARGIN * self._squared_radii)
            cells = cells[tree.order]
            return [_confirm(flat, self._queries, self._squared_radii, tree.points, cells)]

        terms = np.vstack([points.T, _slack(points) * squared_norms(points)], dtype=np.float32)
        found = []
        for tile in row_blocks(len(points), _SEARCH_CELLS):
            n_points = tile.stop - tile.start
            candidates = [
                np.flatnonzero(self._factors[rows] @ terms[:, tile] <= self._limits[rows])
                + rows.start * n_points
                for rows in row_blocks(len(self._queries), _SEARCH_ENTRIES // n_points)
            ]
            flat = np.concatenate(candidates)
            found.append(
                _confirm(flat, self._queries, self._squared_radii, points[tile], cells[tile])
            )
        return found


def by_query(found: list[Pairs], n_queries: int, n_cells: int) -> tuple[np.ndarray, ...]:
    """Sort pairs into the `starts`, `cells` and `squared_distances` of a list for each query."""
    queries, cells, squared = map(np.concatenate, zip(*found, strict=True))
    pairs = coo_array((squared, (queries, cells)), shape=(n_queries, n_cells))
    pairs.has_canonical_format = True  # no pair repeats, so a counting sort is all it takes
    lists = pairs.tocsr()
    return lists.indptr.astype(np.int64), lists.indices.astype(np.uint32), lists.data


def _slack(points: np.ndarray) -> float:
    """A factor just below 1 on the squared norms, which makes up for float32's rounding."""
    return 1 - _FLOAT32_ERROR * (points.shape[1] + 4)


@kernel
def _candidates(tree: Tree, queries: np.ndarray, squared_radii: np.ndarray) -> np.ndarray:
    """Flat indices into (queries, points) of the leaves that touch each query's radius."""
    found = np.empty_like(tree.spans)
    entries = np.empty(0, np.int64)
    for is_filling in range(2):  # the first round only counts
        n_entries = 0
        for i in range(len(queries)):
            for span in range(search(tree, queries[i], queries[i], squared_radii[i], found)):
                for row in range(found[span, 0], found[span, 1]):
                    if is_filling:
                        entries[n_entries] = i * len(tree.points) + row
                    n_entries += 1
        if not is_filling:
            entries = np.empty(n_entries, np.int64)
    return entries


@kernel
def _confirm(
    candidates: np.ndarray,
    queries: np.ndarray,
    squared_radii: np.ndarray,
    points: np.ndarray,
    cells: np.ndarray,
) -> Pairs:
    """The pairs within the radii, of candidates that index (queries, points) query by query."""
    pair_queries = np.empty(len(candidates), np.int32)
    pair_cells = np.empty(len(candidates), np.int32)
    squared = np.empty(len(candidates))
    n_pairs = i = 0
    for candidate in candidates:
        while candidate >= (i + 1) * len(points):
            i += 1
        j = candidate - i * len(points)
        total = 0.0
        for axis in range(points.shape[1]):
            total += (queries[i, axis] - points[j, axis]) ** 2
        pair_queries[n_pairs] = i
        pair_cells[n_pairs] = cells[j]
        squared[n_pairs] = total
        n_pairs += total < squared_radii[i]
    return pair_queries[:n_pairs], pair_cells[:n_pairs], squared[:n_pairs]
