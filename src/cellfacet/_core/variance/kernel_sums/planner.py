"""Decide where in a KD-tree a grid is quicker than direct sums, by a model of both costs."""

from typing import NamedTuple

import numpy as np

from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.workers import row_blocks

from .grid import MAX_RESOLUTION, MIN_RESOLUTION, TAPS
from .tree import Tree, axes, bounding_box, search

# Memory: sums held at once by a grid (64 MiB).
_GRID_ENTRIES = 2**23
# Bandwidths share a grid of up to this many points, while all their columns are this many.
_SHARED_POINTS = 4096
_SHARED_COLUMNS = 256

# The planner's costs in nanoseconds, of which only the ratios matter. The last four are per column.
_PAIR_COST = 18.0
_SETUP_COST = 200_000.0
_PAIR_COLUMN_COST = 0.3
_TAP_COST = 0.4
_GRID_POINT_COST = 2.0
_BLUR_COST = 3.0
# A box tries to share the grid of this many of the first boxes, which are the largest.
_MERGE_CANDIDATES = 16


def shared_grids(bounds: np.ndarray, bandwidths: np.ndarray, n_columns: int) -> list[slice]:
    """Runs of the widest bandwidths, which need so few grid points that each run shares them."""
    sides = MAX_RESOLUTION * (bounds[1] - bounds[0]) / bandwidths[:, None] + TAPS
    first = int((np.log(sides).sum(axis=1) > np.log(_SHARED_POINTS)).sum())
    runs = row_blocks(len(bandwidths) - first, _SHARED_COLUMNS // n_columns)
    return [slice(first + run.start, first + run.stop) for run in runs]


class _Problem(NamedTuple):
    """What the cost of a grid depends on, apart from its box."""

    bounds: np.ndarray
    """(2, dimensions): the box around all cells and queries."""
    bandwidth: float
    radius: float
    """Beyond which the kernel is cut off."""
    n_columns: int


def plan_grids(
    cells: Tree, queries: Tree, bandwidth: float, radius: float, n_columns: int
) -> np.ndarray:
    """The boxes of queries (boxes, 2, dimensions) that get a grid, so that the time is least."""
    problem = _Problem(bounding_box(cells, queries), bandwidth, radius, n_columns)
    sides = problem.bounds[1] - problem.bounds[0]
    size = np.prod(MIN_RESOLUTION * sides / bandwidth + TAPS)
    if size <= min(len(cells.points), _GRID_ENTRIES // n_columns):
        return queries.boxes[:1]  # one small grid serves all
    chosen = np.empty_like(queries.boxes)
    return chosen[: _choose_boxes(cells, queries, problem, chosen)].copy()


@kernel
def _choose_boxes(cells: Tree, queries: Tree, problem: _Problem, chosen: np.ndarray) -> int:
    """Fill the first rows of `chosen` with the boxes of `plan_grids`, and return their number."""
    _, spans, boxes, _ = queries
    found = np.empty_like(cells.spans)

    # From the leaves up, a node takes a grid if that is cheaper than the best for its children.
    costs = np.empty(len(spans))
    has_grid = np.zeros(len(spans), np.bool_)
    for node in range(len(spans) - 1, -1, -1):
        is_leaf = 2 * node + 1 >= len(spans)
        if not is_leaf:
            costs[node] = costs[2 * node + 1] + costs[2 * node + 2]
            if costs[node] < _SETUP_COST:
                continue
        size = spans[node, 1] - spans[node, 0]
        grid_cost, direct_cost = _costs(cells, boxes[node], size, problem, found)
        if is_leaf:
            costs[node] = direct_cost
        has_grid[node] = grid_cost < costs[node]
        costs[node] = min(grid_cost, costs[node])

    # From the root down, take each highest node with a grid. Merge it with an earlier one if that
    # is cheaper: around a far cell, a tree splits off many boxes that would spread the same cells.
    chosen_sizes = np.empty(len(spans), np.int64)
    chosen_costs = np.empty(len(spans))
    union = np.empty_like(boxes[0])
    n_chosen = 0
    for node in range(len(spans)):
        if node > 0 and has_grid[(node - 1) // 2]:
            has_grid[node] = True
        elif has_grid[node]:
            size = spans[node, 1] - spans[node, 0]
            for other in range(min(n_chosen, _MERGE_CANDIDATES)):
                _unite(boxes[node], chosen[other], union)
                cost = _costs(cells, union, size + chosen_sizes[other], problem, found)[0]
                if cost < costs[node] + chosen_costs[other]:
                    _unite(union, union, chosen[other])
                    chosen_sizes[other] += size
                    chosen_costs[other] = cost
                    break
            else:
                _unite(boxes[node], boxes[node], chosen[n_chosen])
                chosen_sizes[n_chosen] = size
                chosen_costs[n_chosen] = costs[node]
                n_chosen += 1
    return n_chosen


@kernel
def _unite(first: np.ndarray, second: np.ndarray, union: np.ndarray) -> None:
    """Fill `union` with the box around two boxes. All are (2, dimensions)."""
    for axis in axes(union.shape[1]):
        union[0, axis] = min(first[0, axis], second[0, axis])
        union[1, axis] = max(first[1, axis], second[1, axis])


@kernel
def _costs(
    cells: Tree, box: np.ndarray, n_queries: int, problem: _Problem, found: np.ndarray
) -> tuple[float, float]:
    """The costs of a grid and of direct sums, for the queries in a box. `found` is for `search`."""
    bounds, bandwidth, radius, n_columns = problem
    n_cells = 0
    for span in range(search(cells, box[0], box[1], radius**2, found)):
        n_cells += found[span, 1] - found[span, 0]
    n_neighbours = float(n_cells)
    grid_size = 1.0
    for axis in axes(box.shape[1]):
        low = box[0, axis]
        high = box[1, axis]
        n_neighbours *= radius / (radius + high - low)
        side = min(high + radius, bounds[1, axis]) - max(low - radius, bounds[0, axis])
        grid_size *= side * MIN_RESOLUTION / bandwidth + TAPS
    n_taps = (n_queries + n_cells) * (TAPS ** box.shape[1] + TAPS)
    per_column = _TAP_COST * n_taps + grid_size * (_GRID_POINT_COST + _BLUR_COST * box.shape[1])
    fits = grid_size * n_columns <= _GRID_ENTRIES
    grid_cost = _SETUP_COST + n_columns * per_column if fits else np.inf
    return grid_cost, n_queries * n_neighbours * (_PAIR_COST + _PAIR_COLUMN_COST * n_columns)
