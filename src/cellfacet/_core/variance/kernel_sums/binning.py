"""Kernel sums by linear binning (Fan and Marron 1994) of the shifted squared distances.

Each cell is visited once per query, whatever the number of bandwidths: its values are split between
the two bins around its distance, and every kernel is then applied to the few bins in use. The bins
are the floats whose mantissa ends in zeros, so they are even in log, and a number's leading bits
say where it falls.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cellfacet._core.parallel.jit import VECTOR, aligned_empty, inlined, kernel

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
    binned = aligned_empty((len(kernels), 2, values.shape[1]), np.float32)
    binned.fill(0)
    filled_values = np.zeros((len(kernels), values.shape[1]), np.float32)
    _add_binned(lists, values, kernels, binned, filled_values, sums)


@kernel
def _add_binned(
    lists: BinnedLists,
    values: np.ndarray,
    kernels: np.ndarray,
    binned: np.ndarray,
    filled_values: np.ndarray,
    sums: np.ndarray,
) -> None:
    """`add_binned`. `binned` (bins, 2, columns) and `filled_values` (bins, columns) start as zeros.

    A bin holds two sums of its cells' values: a plain one, and one weighted by the fractions of
    their positions. The second is the next bin's part of the first.
    """
    starts, cells, positions, weights = lists
    n_columns = np.uint64(sums.shape[2])  # unsigned indices need no check for wrapping around
    vector = np.uint64(VECTOR)
    # Rows of one vector are binned twice as fast if the compiler knows that much. But it would
    # unroll a loop of constant length into scalars, so it gets a length that is a vector or 0.
    lanes = np.uint64(values.shape[1] & VECTOR)
    flat_values = values.ravel()
    flat_binned = binned.ravel()
    filled_kernels = np.empty((len(kernels), sums.shape[1]), np.float32)
    product = np.empty((sums.shape[1], sums.shape[2]), np.float32)
    for i in range(len(sums)):
        listed = cells[starts[i] % len(cells) :]
        located = positions[starts[i] : starts[i + 1]]
        if n_columns == vector:
            _bin(listed, located, weights, flat_values, flat_binned, vector, lanes)
        else:
            _bin(listed, located, weights, flat_values, flat_binned, n_columns, n_columns)

        # The nearest cell is in bin 0, and then this many are empty. For bin 0 it wraps around.
        n_empty = np.uint32(len(kernels))
        for entry in range(len(located)):
            n_empty = min(n_empty, np.uint32((located[entry] >> _FRACTION_BITS) - 1))
        n_filled = 0
        each = 0
        while each < len(kernels) - 1:
            if binned[each, 0, -1] > 0 or filled_values[n_filled, -1] > 0:  # the total weights
                for column in range(n_columns):
                    upper = binned[each, 1, column] * _FRACTION_UNIT
                    filled_values[n_filled, column] += binned[each, 0, column] - upper
                    filled_values[n_filled + 1, column] = upper
                    binned[each, 0, column] = binned[each, 1, column] = 0
                for b in range(kernels.shape[1]):
                    filled_kernels[n_filled, b] = kernels[each, b]
                n_filled += 1
                each += 1
            else:
                each = max(each, int(n_empty)) + 1
        if n_filled:
            np.dot(filled_kernels[:n_filled].T, filled_values[:n_filled], product)
            for b in range(len(product)):
                for column in range(n_columns):
                    sums[i, b, column] += product[b, column]
            for column in range(n_columns):
                filled_values[0, column] = 0


@inlined
def _bin(
    cells: np.ndarray,
    positions: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    binned: np.ndarray,
    stride: np.uint64,
    n_columns: np.uint64,
) -> None:
    """Add one list to its bins. `values` and `binned` are flat, with rows `stride` apart."""
    for entry in range(np.uint64(len(positions))):
        cell = cells[entry]
        source = cell * stride
        target = np.uint64(positions[entry] >> _FRACTION_BITS) * np.uint64(2) * stride
        weight = weights[cell]
        moment = weight * np.float32(np.uint16(positions[entry]))
        for column in range(n_columns):
            value = values[source + column]
            binned[target + column] += weight * value
            binned[target + stride + column] += moment * value
