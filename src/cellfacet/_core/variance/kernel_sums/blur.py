"""Convolve a grid with the kernel, one axis after another, in place.

The kernel is narrowed by the width of the splines that spread values onto the grid and read them.
"""

from math import ceil, prod

import numpy as np

from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.vectors import aligned_empty

# The blur ends this many bandwidths out, at 1e-9. Much further, its products would turn subnormal.
_RADIUS = 4.5
# A band of this many parallel lines is convolved at once, and this many of its sums at a time. Then
# all that they read stays in a core's first cache.
_BAND_LINES = 128
_BLOCK_SUMS = 1024


def blur(grid: np.ndarray, resolution: float) -> None:
    """`grid` is float32 (*shape, columns), with `resolution` grid points per bandwidth."""
    for axis, length in enumerate(grid.shape[:-1]):
        margin = 2 * ceil(min(_RADIUS * resolution, length) / 2)
        weights = _weights(np.arange(-margin, margin), resolution)
        band, sums = aligned_empty((2, (length + len(weights)) * _BAND_LINES), np.float32)
        _convolve(grid.reshape(prod(grid.shape[:axis]), -1), length, weights, band, sums)


def _weights(offsets: np.ndarray, resolution: float) -> np.ndarray:
    """The kernel deconvolved by two splines, at offsets counted in grid points.

    A spline adds 1/3 to the variance, and -1/30 to the fourth cumulant, which an Edgeworth term
    takes back.
    """
    variance = resolution**2 / 2 - 2 / 3
    z2 = offsets**2 / variance
    edgeworth = 1 + (z2**2 - 6 * z2 + 3) / (360 * variance**2)
    weights = np.exp(-z2 / 2) * edgeworth * resolution / np.sqrt(2 * variance)
    return np.where(abs(offsets) < _RADIUS * resolution, weights, 0).astype(np.float32)


@kernel
def _convolve(
    planes: np.ndarray, length: int, weights: np.ndarray, band: np.ndarray, sums: np.ndarray
) -> None:
    """Convolve each of `planes` (planes, length x lines) along its length.

    `weights` (taps,) have their centre at `taps / 2`, and `taps` is a multiple of 4. `band` and
    `sums` are room to work in: a band of lines is copied out between two margins of zeros.
    """
    n_lines = np.uint64(planes.shape[1] // length)  # unsigned: no check for wrapping around
    for plane in range(len(planes)):
        for left in range(np.uint64(0), n_lines, np.uint64(_BAND_LINES)):
            width = min(np.uint64(_BAND_LINES), n_lines - left)
            size = np.uint64(length) * width
            margin = np.uint64(len(weights) // 2) * width
            run = size if width == n_lines else width  # values that are adjacent in the plane
            for entry in range(margin):
                band[entry] = band[margin + size + entry] = 0
            for row in range(size // run):
                for entry in range(run):
                    band[margin + row * run + entry] = planes[plane, left + row * n_lines + entry]

            for start in range(np.uint64(0), size, np.uint64(_BLOCK_SUMS)):
                stop = min(start + np.uint64(_BLOCK_SUMS), size)
                for entry in range(start, stop):
                    sums[entry] = 0
                for tap in range(0, len(weights), 4):
                    a, b, c, d = weights[tap], weights[tap + 1], weights[tap + 2], weights[tap + 3]
                    for entry in range(start, stop):
                        first = entry + np.uint64(tap) * width
                        sums[entry] += (
                            a * band[first]
                            + b * band[first + width]
                            + c * band[first + width + width]
                            + d * band[first + width + width + width]
                        )

            for row in range(size // run):
                for entry in range(run):
                    planes[plane, left + row * n_lines + entry] = sums[row * run + entry]
