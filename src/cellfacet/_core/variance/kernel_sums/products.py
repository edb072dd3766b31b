"""Kernel regression at given bandwidths, whose weights come from tiles of a matrix product."""

import numpy as np
from numpy.typing import DTypeLike

from cellfacet._core.norms import squared_norms
from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.workers import Workers, row_blocks

from .base import NEGLIGIBLE

# A tile of a regression, which stays in a core's own cache. In float32 it has so few cells that
# BLAS multiplies them without first packing a copy.
TILE_QUERIES = 192
_TILE_CELLS = 768
_FLOAT32_TILE_CELLS = 128

# Products of coordinates resolve no bandwidth below this fraction of them.
_RESOLUTION = 1e-6
# float32 gives weights to 1e-4 for a query within this many squared bandwidths of the centre, if no
# factor is so large that products overflow, and the total weight is well above the smallest.
_FLOAT32_OFFSET = 200
_FLOAT32_FACTOR = 1e20
_FLOAT32_WEIGHT = 1e-12

# Powers of 2 are quicker than those of e.
_LOG2_E = 1 / np.log(2)


class GaussianProducts:
    """The kernel's exponents as a matrix product, for bandwidths per query and dimension.

    With precisions `p = 1 / bandwidth^2`, the exponent of cell x at query u is `p.x^2 - 2 (p u).x`
    plus an offset `p.u^2`, which cancels in a mean. So a query far from all cells loses no digits.
    """

    def __init__(self, points: np.ndarray, queries: np.ndarray, bandwidths: np.ndarray) -> None:
        is_isotropic = bandwidths.shape[1] == 1
        magnitudes = abs(np.clip(queries, points.min(axis=0), points.max(axis=0)))
        if is_isotropic:
            magnitudes = np.linalg.norm(magnitudes, axis=1, keepdims=True)
        self.bandwidths = np.maximum(bandwidths, _RESOLUTION * magnitudes)
        precisions = self.bandwidths**-2.0
        self._terms = np.column_stack(
            [points, squared_norms(points) if is_isotropic else points**2]
        )
        self._factors = np.hstack([-2 * precisions * queries, precisions])
        self._offsets = (precisions * queries**2).sum(axis=1)

    def sums(self, values: np.ndarray, workers: Workers) -> np.ndarray:
        """Every query's sums (queries, columns) over all cells, each with some shift of its own."""
        sums = np.zeros((len(self._factors), values.shape[1]))
        if values.dtype == np.float32:
            self._fill_central_sums(values, sums, workers)

        def task(rows: np.ndarray) -> None:
            sums[rows] = self.shifted_sums(rows, values, slice(None))

        workers.run(task, _query_tiles(~(sums[:, -1] > _FLOAT32_WEIGHT)))
        return sums

    def shifted_sums(
        self, rows: np.ndarray, values: np.ndarray, cells: np.ndarray | slice
    ) -> np.ndarray:
        """These queries' sums (rows, columns) over some cells, by a running log-sum-exp."""
        factors = self._factors[rows]
        terms = self._terms[cells]
        values = values[cells]
        sums = np.zeros((len(rows), values.shape[1]))
        shifts: np.ndarray = np.full(len(rows), np.inf)
        for tile in row_blocks(len(terms), TILE_QUERIES * _TILE_CELLS // len(rows)):
            exponents = factors @ terms[tile].T
            new_shifts = np.minimum(shifts, exponents.min(axis=1))
            sums *= np.exp(new_shifts - shifts)[:, None]
            shifts = new_shifts
            sums += shifted_weights(exponents, shifts, 1.0, values.dtype) @ values[tile]
        return sums

    def _fill_central_sums(self, values: np.ndarray, sums: np.ndarray, workers: Workers) -> None:
        """Fill the sums of the queries near the centre, twice as fast: in float32 and unshifted."""
        units = abs(self._terms).max(axis=0) + np.finfo(float).tiny
        terms = np.column_stack([self._terms / units, np.ones(len(self._terms))])
        terms = terms.astype(np.float32, order="C")
        factors = np.column_stack([self._factors * units, self._offsets]) * -_LOG2_E

        def task(rows: np.ndarray) -> None:
            tile_factors = np.ascontiguousarray(factors[rows].T, np.float32)
            sums[rows] = _float32_sums(tile_factors, terms, values).T

        is_safe = (self._offsets < _FLOAT32_OFFSET) & (abs(factors).max(axis=1) < _FLOAT32_FACTOR)
        workers.run(task, _query_tiles(is_safe))


def shifted_weights(
    squared: np.ndarray, shifts: np.ndarray, bandwidth: float, dtype: DTypeLike
) -> np.ndarray:
    """`exp((shift - squared) / bandwidth^2)`, for a tile (queries, cells) and a shift per query."""
    weights = np.empty(squared.shape, dtype)
    _log2_weights(squared, shifts, bandwidth**-2, weights)
    return np.exp2(weights, out=weights)


def _query_tiles(wanted: np.ndarray) -> list[np.ndarray]:
    rows = np.flatnonzero(wanted)
    return [rows[tile] for tile in row_blocks(len(rows), TILE_QUERIES)]


@kernel
def _log2_weights(
    squared: np.ndarray, shifts: np.ndarray, precision: float, out: np.ndarray
) -> None:
    """Fill `out` (queries, cells) with the base-2 logarithms of `shifted_weights`."""
    for i, shift in enumerate(shifts):
        for j in range(squared.shape[1]):
            out[i, j] = max((shift - squared[i, j]) * precision, -NEGLIGIBLE) * _LOG2_E


@kernel
def _float32_sums(factors: np.ndarray, terms: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values.T @ 2^(terms @ factors)`, which is (columns, queries), a tile of cells at a time."""
    sums = np.zeros((values.shape[1], factors.shape[1]))
    for first in range(0, len(terms), _FLOAT32_TILE_CELLS):
        weights = np.dot(terms[first : first + _FLOAT32_TILE_CELLS], factors)
        _exp2_in_place(weights.ravel())
        part = np.dot(values[first : first + _FLOAT32_TILE_CELLS].T, weights)
        for column in range(len(sums)):
            for query in range(sums.shape[1]):
                sums[column, query] += part[column, query]
    return sums


@kernel
def _exp2_in_place(powers: np.ndarray) -> None:
    """Replace each float32 x by `2^x`, to 3e-6: its fraction by a series, and the rest by bits."""
    real = np.float32
    for i in range(len(powers)):
        x = max(powers[i], real(-2 * NEGLIGIBLE))
        whole = np.floor(x + real(0.5))
        t = (x - whole) * real(1 / _LOG2_E)
        series = real(1 / 120)
        for coefficient in real(1 / 24), real(1 / 6), real(1 / 2), real(1), real(1):
            series = series * t + coefficient
        powers[i] = series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
