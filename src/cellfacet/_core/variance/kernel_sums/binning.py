"""Kernel sums by linear binning (Fan and Marron 1994) of the shifted squared distances.

Each cell is visited once per query, whatever the number of bandwidths: its values are split between
the two bins around its distance, and every kernel is then applied to the few bins in use. The bins
are the floats whose mantissa ends in zeros, so they are even in log, and a number's leading bits
say where it falls.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cellfacet._core.parallel.jit import inlined, kernel
from cellfacet._core.parallel.vectors import VECTOR, add_vector, aligned_zeros

from .base import NEGLIGIBLE

# The first bin, as a fraction of the least squared bandwidth. It takes all that is nearer.
_FIRST_BIN = 1e-5
# A position among the bins is a fixed-point number, whose low 16 bits are the fraction.
_FRACTION_BITS = 16
_FRACTION_UNIT = np.float32(2**-_FRACTION_BITS)


class Bins(NamedTuple):
    """The float64 numbers that end in `zero_bits` zeros, and lead with `first` to `last`."""

    first: int
    last: int
    """This bin takes all that no kernel reaches."""
    zero_bits: int


class BinnedLists(NamedTuple):
    """`lists.Lists`, with each shifted squared distance replaced by its `position`."""

    starts: np.ndarray
    cells: np.ndarray
    positions: np.ndarray
    weights: np.ndarray


@lru_cache(maxsize=2)  # each of many small batches asks for the same
def bins_and_kernels(bandwidths: tuple[float, ...], zero_bits: int) -> tuple[Bins, np.ndarray]:
    """The bins that these bandwidths need, and the weights there (bins, bandwidths)."""
    squares = np.square(bandwidths)
    ends = np.array([_FIRST_BIN * squares[0], NEGLIGIBLE * squares[-1]])
    first, last = ends.view(np.int64) >> zero_bits
    bins = (np.arange(first, last + 2) << zero_bits).view(float)
    exponents = np.minimum(bins[:, None] / squares, NEGLIGIBLE)
    # A straight line between two bins lies above the kernel, by this much on average.
    bias = (np.gradient(bins)[:, None] / bins[:, None] * exponents) ** 2 / 12
    kernels = np.where(exponents < NEGLIGIBLE, np.exp(-exponents) / (1 + bias), 0)
    return Bins(first, last + 1, zero_bits), kernels.astype(np.float32)


@inlined
def position(shifted: float, bins: Bins) -> int:
    """Where a shifted squared distance falls among the bins, counted from the first."""
    leading = int(np.float64(shifted).view(np.int64)) >> bins.zero_bits - _FRACTION_BITS
    first = bins.first << _FRACTION_BITS
    return min(max(leading, first), bins.last << _FRACTION_BITS) - first


def add_binned(
    lists: BinnedLists, values: np.ndarray, kernels: np.ndarray, sums: np.ndarray
) -> None:
    """Add the listed cells' `values` (cells, columns) to `sums` (queries, bandwidths, columns)."""
    binned = aligned_zeros((len(kernels), 2, values.shape[1]), np.float32)
    _add_binned(lists, values, kernels, binned, sums)


@kernel
def _add_binned(
    lists: BinnedLists,
    values: np.ndarray,
    kernels: np.ndarray,
    binned: np.ndarray,
    sums: np.ndarray,
) -> None:
    """`add_binned`, for whole vectors of columns. `binned` (bins, 2, columns) starts as zeros.

    A bin holds two sums of its cells' values: a plain one, and one weighted by the fractions of
    their positions. The second is the next bin's part of the first.
    """
    starts, cells, positions, weights = lists
    n_columns = np.uint64(sums.shape[2])  # unsigned indices need no check for wrapping around
    n_bandwidths = sums.shape[1]
    vector = np.uint64(VECTOR)
    for i in range(len(sums)):
        listed = cells[starts[i] % len(cells) :]
        located = positions[starts[i] : starts[i + 1]]
        if n_columns == vector:  # the constant spares each cell a loop
            _bin(listed, located, weights, values, binned, vector)
        else:
            _bin(listed, located, weights, values, binned, n_columns)

        # The nearest cell is in bin 0, and then this many are empty. For bin 0 it wraps around.
        n_empty = np.uint32(len(kernels))
        for entry in range(len(located)):
            n_empty = min(n_empty, np.uint32((located[entry] >> _FRACTION_BITS) - 1))
        each = 0
        while each < len(kernels) - 1:
            if binned[each, 0, -1] <= 0:  # the total weight
                each = max(each, int(n_empty)) + 1
                continue
            for column in range(np.uint64(0), n_columns, vector):
                plain = np.uint64(2 * each) * n_columns + column
                weighted = plain + n_columns
                add_vector(binned, plain, -_FRACTION_UNIT, binned, weighted)
                add_vector(binned, weighted + n_columns, _FRACTION_UNIT, binned, weighted)
                for b in range(n_bandwidths - 1, -1, -1):
                    weight = kernels[each, np.uint64(b)]
                    if weight == 0:  # and so are those of all narrower bandwidths
                        break
                    row = np.uint64(i * n_bandwidths + b)
                    add_vector(sums, row * n_columns + column, weight, binned, plain)
            for column in range(n_columns):
                binned[each, 0, column] = binned[each, 1, column] = 0
            each += 1


@inlined
def _bin(
    cells: np.ndarray,
    positions: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    binned: np.ndarray,
    n_columns: np.uint64,
) -> None:
    """Add one list's `values` (cells, columns) to its bins."""
    for entry in range(np.uint64(len(positions))):
        cell = cells[entry]
        source = cell * n_columns
        plain = np.uint64(positions[entry] >> _FRACTION_BITS) * np.uint64(2) * n_columns
        weight = weights[cell]
        moment = weight * np.float32(np.uint16(positions[entry]))
        column = np.uint64(0)
        while column < n_columns:
            add_vector(binned, plain + column, weight, values, source + column)
            add_vector(binned, plain + n_columns + column, moment, values, source + column)
            column += np.uint64(VECTOR)
