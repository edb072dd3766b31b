"""Kernel sums on a grid, in up to three dimensions, in time linear in the number of cells.

This is binned kernel estimation (Wand 1994), with cubic B-splines in place of linear binning. They
spread the cells' values onto the grid points, each axis is blurred, and the same splines read the
result back. The three steps together are the kernel to within about 5e-4. `planner` decides where a
grid is quicker than direct sums.
"""

from typing import NamedTuple

import numpy as np

from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.vectors import aligned_empty, aligned_zeros
from cellfacet._core.parallel.workers import row_blocks

from .blur import blur

# Accuracy: grid points per bandwidth. The error falls with the fourth power of this.
MIN_RESOLUTION = 3.0
MAX_RESOLUTION = 8.0
# A cubic spline covers this many grid points on each axis.
TAPS = 4

# In float32, a sum of this many cells is still as accurate as the grid.
_FLOAT32_CELLS = 2**14
# Values that are spread or read at once (1 MiB).
BLOCK_ENTRIES = 2**18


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


class Grid:
    """The unshifted sums of these `rows` of the points, anywhere in `box` (2, dimensions).

    The box holds those points. All the ascending `bandwidths` share the spacing of the first.
    """

    def __init__(
        self,
        points: np.ndarray,
        values: np.ndarray,
        rows: np.ndarray,
        box: np.ndarray,
        bandwidths: np.ndarray,
    ) -> None:
        # Up to about a grid point per two cells, a finer grid costs nothing.
        volume = np.prod((box[1] - box[0]) / bandwidths[0] + 1)
        affordable = (len(rows) / 2 / volume) ** (1 / points.shape[1])
        self._density = np.clip(affordable, MIN_RESOLUTION, MAX_RESOLUTION) / bandwidths[0]
        self._origin = box[0]
        self._shape = ((box[1] - box[0]) * self._density).astype(int) + TAPS
        n_columns = values.shape[1]

        dtype = np.float32 if len(rows) <= _FLOAT32_CELLS else np.float64
        grid = aligned_zeros((*self._shape, n_columns), dtype)
        strip = aligned_empty((TAPS * n_columns,), np.float32)
        for block in row_blocks(len(rows), BLOCK_ENTRIES // n_columns):
            stencils = self._stencils(points.take(rows[block], axis=0))
            _spread(stencils, values.take(rows[block], axis=0), strip, grid.ravel())

        is_shared = len(bandwidths) > 1
        grids = [grid.astype(np.float32, copy=is_shared) for _ in bandwidths]
        for each, bandwidth in zip(grids, bandwidths, strict=True):
            blur(each, bandwidth * self._density)
        self._grid = np.stack(grids, axis=-2) if is_shared else grids[0][..., None, :]

    def read(self, points: np.ndarray) -> np.ndarray:
        """The sums (points, bandwidths, columns) at points inside the box."""
        sums = aligned_empty((len(points), *self._grid.shape[-2:]), np.float32)
        strip = aligned_empty((TAPS * sums[0].size,), np.float32)
        _interpolate(self._stencils(points), self._grid.ravel(), strip, sums.reshape(len(sums), -1))
        return sums

    def _stencils(self, points: np.ndarray) -> _Stencils:
        corners = np.zeros(len(points), np.int64)
        taps = np.empty((len(self._shape), TAPS, len(points)), np.float32)
        _fill_splines(points, self._origin, self._density, self._shape, corners, taps)
        offsets: np.ndarray = np.zeros(1, np.int64)
        strip_weights: np.ndarray = np.ones((1, len(points)), np.float32)
        for axis_taps, next_size in zip(taps[:-1], self._shape[1:], strict=True):
            offsets = (offsets[:, None] + np.arange(TAPS)).ravel() * next_size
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
    """Fill `corners` (points,), which is zero on entry, and `taps` (dimensions, 4, points).

    `density` is grid points per unit of length.
    """
    for axis in range(len(shape)):
        low = origin[axis]
        size = shape[axis]
        for row in range(len(points)):
            position = (points[row, axis] - low) * density
            first = min(np.int64(position), size - TAPS)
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
