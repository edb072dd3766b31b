"""Kernel sums on a grid, in up to three dimensions, in time linear in the number of cells.

This is binned kernel estimation (Wand 1994), with cubic B-splines in place of linear binning. They
spread the cells' values onto the grid points, each axis is blurred, and the same splines read the
result back. The blur is narrowed by the splines' own width, so that the three steps together are
the kernel to within about 5e-4. `plan_grids` decides where a grid is quicker than direct sums.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import toeplitz

from cellfacet._core.parallel.jit import aligned_empty, kernel
from cellfacet._core.parallel.workers import row_blocks

from .tree import Tree, bounding_box, search

# Accuracy: grid points per bandwidth. The error falls with the fourth power of this.
_MIN_RESOLUTION = 3.0
_MAX_RESOLUTION = 8.0
# The blur ends this many bandwidths out, at 1e-9. Much further, its products would turn subnormal.
_BLUR_RADIUS = 4.5
# A cubic spline covers this many grid points on each axis.
_TAPS = 4

# Memory: sums held at once by a grid (64 MiB), and grid points along an axis that one matrix
# product blurs. The kernel reaches about as many more.
_GRID_ENTRIES = 2**23
_BLUR_ROWS = 32
# Values that are spread at once (1 MiB).
_SPREAD_ENTRIES = 2**18

# The planner's costs in nanoseconds, of which only the ratios matter. The last four are per column.
_PAIR_COST = 18.0
_SETUP_COST = 200_000.0
_PAIR_COLUMN_COST = 0.3
_TAP_COST = 0.4
_GRID_POINT_COST = 2.0
_BLUR_TERM_COST = 0.05
# A box tries to share the grid of this many of the first boxes, which are the largest.
_MERGE_CANDIDATES = 16


class Grid:
    """The unshifted sums, each cell's own weight included, anywhere in `box` (2, dimensions).

    They come from these `rows` of the points, which lie inside the larger `outer_box`.
    """

    def __init__(
        self,
        points: np.ndarray,
        values: np.ndarray,
        rows: np.ndarray,
        box: np.ndarray,
        outer_box: np.ndarray,
        bandwidth: float,
    ) -> None:
        # Up to about a grid point per two cells, a finer grid costs nothing.
        volume = np.prod((outer_box[1] - outer_box[0]) / bandwidth + 1)
        affordable = (len(rows) / 2 / volume) ** (1 / points.shape[1])
        resolution = np.clip(affordable, _MIN_RESOLUTION, _MAX_RESOLUTION)
        self._origin = box[0]
        self._density = resolution / bandwidth
        self._shape = ((box[1] - box[0]) * self._density).astype(int) + _TAPS
        self._n_columns = values.shape[1]

        outer_shape = ((outer_box[1] - outer_box[0]) * self._density).astype(int) + _TAPS
        grid = aligned_empty((outer_shape.prod() * self._n_columns,), float)
        grid.fill(0)
        self._strip = aligned_empty((_TAPS * self._n_columns,), np.float32)
        for block in row_blocks(len(rows), _SPREAD_ENTRIES // self._n_columns):
            own = points.take(rows[block], axis=0)
            stencils = _stencils(own, outer_box[0], self._density, outer_shape)
            _spread(stencils, values.take(rows[block], axis=0), self._strip, grid)
        grid = grid.astype(np.float32)  # only the long sums needed float64
        for axis, shift in enumerate((box[0] - outer_box[0]) * self._density):
            grid = grid.reshape(self._shape[:axis].prod(), outer_shape[axis], -1)
            grid = _blurred(grid, self._shape[axis], shift, resolution)
        self._grid = grid.ravel()

    def read(self, points: np.ndarray) -> np.ndarray:
        """The sums (points, columns) at points inside the box."""
        stencils = _stencils(points, self._origin, self._density, self._shape)
        sums = aligned_empty((len(points), self._n_columns), np.float32)
        _interpolate(stencils, self._grid, self._strip, sums)
        return sums


def _blurred(grid: np.ndarray, size: int, shift: float, resolution: float) -> np.ndarray:
    """Blur the middle axis onto `size` grid points, of which the first lies at `shift` on it.

    That is a product with a banded Toeplitz matrix, in which every block of rows is the same.
    """
    margin = int(_BLUR_RADIUS * resolution) + 1
    n_rows = min(size, _BLUR_ROWS)
    offsets = shift % 1 + np.arange(n_rows - 1 + margin, -n_rows - margin, -1)
    weights = _blur_weights(offsets, resolution)
    band = toeplitz(weights[n_rows - 1 :: -1], weights[n_rows - 1 :])
    result = aligned_empty((len(grid), size, grid.shape[2]), np.float32)
    for row in range(0, size, n_rows):
        first = int(shift) + row - margin
        block = band[: size - row, max(-first, 0) : grid.shape[1] - first]
        source = grid[:, max(first, 0) : first + band.shape[1]]
        np.matmul(block, source, out=result[:, row : row + n_rows])
    return result


def _blur_weights(offsets: np.ndarray, resolution: float) -> np.ndarray:
    """The kernel deconvolved by two splines, at offsets counted in grid points.

    A spline adds 1/3 to the variance, and -1/30 to the fourth cumulant, which an Edgeworth term
    takes back.
    """
    variance = resolution**2 / 2 - 2 / 3
    z2 = offsets**2 / variance
    edgeworth = 1 + (z2**2 - 6 * z2 + 3) / (360 * variance**2)
    weights = np.exp(-z2 / 2) * edgeworth * resolution / np.sqrt(2 * variance)
    return np.where(abs(offsets) < _BLUR_RADIUS * resolution, weights, 0).astype(np.float32)


class _Stencils(NamedTuple):
    """The grid points that some points' splines touch, as strips of four along the last axis."""

    corners: np.ndarray
    """(points,): the flat index of the first."""
    offsets: np.ndarray
    """(strips,): from there to the start of each strip."""
    strip_weights: np.ndarray
    """(strips, points): the product of the splines' weights on all other axes."""
    taps: np.ndarray
    """(4, points): the spline's weights within a strip."""


def _stencils(
    points: np.ndarray, origin: np.ndarray, density: float, shape: np.ndarray
) -> _Stencils:
    """`density` is grid points per unit of length."""
    corners = np.zeros(len(points), np.int64)
    taps = np.empty((len(shape), _TAPS, len(points)), np.float32)
    _fill_splines(points, origin, density, shape, corners, taps)
    offsets: np.ndarray = np.zeros(1, np.int64)
    strip_weights: np.ndarray = np.ones((1, len(points)), np.float32)
    for axis_taps, next_size in zip(taps[:-1], shape[1:], strict=True):
        offsets = (offsets[:, None] + np.arange(_TAPS)).ravel() * next_size
        strip_weights = (strip_weights[:, None] * axis_taps).reshape(len(offsets), -1)
    return _Stencils(corners, offsets, strip_weights, taps[-1])


@kernel
def _fill_splines(
    points: np.ndarray,
    origin: np.ndarray,
    density: float,
    shape: np.ndarray,
    corners: np.ndarray,
    taps: np.ndarray,
) -> None:
    """Fill `corners` (points,), which is zero on entry, and `taps` (dimensions, 4, points)."""
    for axis in range(len(shape)):
        low = origin[axis]
        size = shape[axis]
        for row in range(len(points)):
            position = (points[row, axis] - low) * density
            first = min(np.int64(position), size - _TAPS)
            corners[row] = corners[row] * size + first
            t = position - first
            u = 1 - t
            taps[axis, 0, row] = u**3 / 6
            taps[axis, 1, row] = 2 / 3 - t**2 + t**3 / 2
            taps[axis, 2, row] = 2 / 3 - u**2 + u**3 / 2
            taps[axis, 3, row] = t**3 / 6


@kernel
def _spread(stencils: _Stencils, values: np.ndarray, strip: np.ndarray, grid: np.ndarray) -> None:
    """Add `values` (points, columns) to `grid`, which is (*shape, columns) flattened.

    `strip` (4 x columns,) is room to work in.
    """
    corners, offsets, strip_weights, taps = stencils
    n_columns = np.uint64(values.shape[1])  # unsigned indices need no check for wrapping around
    for row in range(len(corners)):
        a, b, c, d = taps[0, row], taps[1, row], taps[2, row], taps[3, row]
        for column in range(n_columns):
            value = values[row, column]
            strip[column] = a * value
            strip[column + n_columns] = b * value
            strip[column + n_columns + n_columns] = c * value
            strip[column + n_columns + n_columns + n_columns] = d * value
        for s in range(len(offsets)):
            first = np.uint64(corners[row] + offsets[s]) * n_columns
            weight = strip_weights[s, row]
            for entry in range(np.uint64(len(strip))):
                grid[first + entry] += weight * strip[entry]


@kernel
def _interpolate(
    stencils: _Stencils, grid: np.ndarray, strip: np.ndarray, sums: np.ndarray
) -> None:
    """Fill `sums` (points, columns) with the values on `grid`: the transpose of `_spread`."""
    corners, offsets, strip_weights, taps = stencils
    n_columns = np.uint64(sums.shape[1])
    for row in range(len(corners)):
        for entry in range(len(strip)):
            strip[entry] = 0
        for s in range(len(offsets)):
            first = np.uint64(corners[row] + offsets[s]) * n_columns
            weight = strip_weights[s, row]
            for entry in range(np.uint64(len(strip))):
                strip[entry] += weight * grid[first + entry]
        a, b, c, d = taps[0, row], taps[1, row], taps[2, row], taps[3, row]
        for column in range(n_columns):
            sums[row, column] = (
                a * strip[column]
                + b * strip[column + n_columns]
                + c * strip[column + n_columns + n_columns]
                + d * strip[column + n_columns + n_columns + n_columns]
            )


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
    size = np.prod(_MIN_RESOLUTION * sides / bandwidth + _TAPS)
    if size <= min(len(cells.points) // 4, _GRID_ENTRIES // n_columns):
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
    for axis in range(union.shape[1]):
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
    blur_terms = 0.0
    for axis in range(box.shape[1]):
        low = box[0, axis]
        high = box[1, axis]
        n_neighbours *= radius / (radius + high - low)
        side = min(high + radius, bounds[1, axis]) - max(low - radius, bounds[0, axis])
        grid_size *= side * _MIN_RESOLUTION / bandwidth + _TAPS
        blur_terms += min((high - low) * _MIN_RESOLUTION / bandwidth + _TAPS, 2 * _BLUR_ROWS)
    n_taps = (n_queries + n_cells) * (_TAPS ** box.shape[1] + _TAPS)
    per_column = _TAP_COST * n_taps + grid_size * (_GRID_POINT_COST + _BLUR_TERM_COST * blur_terms)
    fits = grid_size * n_columns <= _GRID_ENTRIES
    grid_cost = _SETUP_COST + n_columns * per_column if fits else np.inf
    return grid_cost, n_queries * n_neighbours * (_PAIR_COST + _PAIR_COLUMN_COST * n_columns)
