"""Estimate the curves from a back end's sums, and choose their bandwidths.

Normalized variance (Armstrong and Sutherland 2021) is the squared error of kernel regression over
the global variance, as a function of the bandwidth. It is taken as published, and with each cell
left out of its own estimate. Normalized range (Zdybal et al. 2023) is its counterpart for labels:
the mean over cells of `F(r^2)`, where r is the labels' range within a bandwidth of the cell.
"""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from cellfacet._core import checks
from cellfacet._core.parallel.workers import Workers

from .curves import Curves, SubsampledDerivatives, VarianceCurves
from .inputs import EXTREME, Space, Variables
from .kernel_sums import Backend, KernelSums, choose_backend, over_neighbours

Activation = Literal["step", "arctan"]
Smoother = Literal["median", "mean", "max", "min"]
SMOOTHERS: dict[str, Callable] = {
    "median": np.median,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
}

# The published number of bandwidths.
_PUBLISHED_COUNT = 25
# Bandwidths, subsamples per fraction and fractions beyond any use.
_MAX_BANDWIDTHS = 1000
_MAX_REPEATS = 1000
_MAX_FRACTIONS = 100
# The standard bandwidths, as powers of ten times the largest range. The step is fine enough for a
# spline to find a held-out curve's minimum, which is sharp in many dimensions.
_LOWEST_POWER = -5
_HIGHEST_POWER = 1
_PER_DECADE = 8
# They go down to this fraction of the radius that typically holds this fraction of the cells, as
# measured around so many cells.
_RADIUS_FRACTION = 0.02
_CELL_FRACTION = 0.02
_N_RADII = 64

# Errors are summed within random folds of the cells. This many give a standard error to about 12%.
N_FOLDS = 32
# The limit is the curve at this fraction of the least bandwidth.
_VANISHING = 1e-12


def standard_bandwidths(space: Space) -> np.ndarray:
    """The same bandwidths for every embedding, so that their costs can be compared.

    They continue downward only if far outliers or wide gaps squeeze the cells into specks.
    """
    distances = cdist(space.pilot[:: -(-len(space.pilot) // _N_RADII)], space.pilot)
    positive = (np.sort(row[row > 0]) for row in distances if row.any())
    radii = [row[int(_CELL_FRACTION * len(row))] for row in positive]
    lowest = min(_LOWEST_POWER, np.floor(np.log10(_RADIUS_FRACTION * np.median(radii or [1]))))
    steps = np.arange(lowest * _PER_DECADE, _HIGHEST_POWER * _PER_DECADE + 1)
    return space.unit * 10 ** (steps / _PER_DECADE)


def requested_bandwidths(
    space: Space,
    backend: Backend,
    workers: Workers,
    bandwidths: ArrayLike | None,
    smallest: float | None = None,
    largest: float | None = None,
) -> np.ndarray:
    """The given values, or so many between two ends, which by default are the published ones."""
    check_bandwidths(bandwidths)
    if bandwidths is not None and not isinstance(bandwidths, Integral):
        if smallest is not None or largest is not None:
            raise ValueError("Give either the bandwidths' values or their ends, not both.")
        return np.unique(np.asarray(bandwidths, float))
    low = space.unit * _least_spacing(space, backend, workers) if smallest is None else smallest
    high = space.unit * 10 * space.diagonal if largest is None else largest
    if not check_positive("min_bandwidth", low) < check_positive("max_bandwidth", high):
        raise ValueError(f"min_bandwidth ({low:.3g}) must be below max_bandwidth ({high:.3g}).")
    return np.geomspace(low, high, _PUBLISHED_COUNT if bandwidths is None else int(bandwidths))


def variance_curves(
    space: Space,
    variables: Variables,
    backend: Backend,
    bandwidths: np.ndarray,
    rng: np.random.Generator,
    sample_variance: bool = False,
) -> VarianceCurves:
    """The curves over a back end's queries. A constant variable's are flat, with a score of 0.

    For `sample_variance`, every cell must be a query.
    """
    lengths = space.lengths(bandwidths)
    lengths = np.append(max(_VANISHING * lengths[0], 1 / EXTREME), lengths)
    weights = backend.query_weights / len(space)
    queries = np.flatnonzero(weights)
    n_folds = min(N_FOLDS, len(queries))
    folds = np.zeros(len(weights), np.int64)
    folds[queries] = rng.permutation(len(queries)) % n_folds
    sum_by_fold = csr_array((weights[queries], (folds[queries], np.arange(len(queries)))))

    # Maps read one bandwidth and variable at a time, so the cells are adjacent in memory.
    shape = (len(space) if sample_variance else 0, len(lengths), variables.n_columns)
    samples: np.ndarray = np.zeros(shape, backend.dtype, order="F")

    def summarise(columns: slice, block: KernelSums) -> tuple[slice, np.ndarray]:
        if sample_variance:
            part = samples[None, :, block.bandwidth_slice, columns]
            block.add_errors(block.cells, weights[block.cells], part)
        return block.bandwidth_slice, block.errors(folds[block.cells], weights[block.cells])

    errors = np.zeros((2, n_folds, len(lengths), variables.n_columns))
    fold_variance = np.empty((n_folds, variables.n_columns))
    for columns, values in variables.column_blocks(
        backend.max_columns, backend.needed, backend.dtype
    ):
        n_columns = columns.stop - columns.start
        fold_variance[:, columns] = sum_by_fold @ values[queries, :n_columns] ** 2
        for bandwidth_slice, part in backend.sums(values, lengths, partial(summarise, columns)):
            errors[:, : part.shape[1], bandwidth_slice, columns] += part[..., :n_columns]
    published, held_out = errors
    published[..., variables.is_constant] = 0
    held_out[..., variables.is_constant] = fold_variance[:, variables.is_constant] = 1 / n_folds

    curves = published.sum(axis=0) / fold_variance.sum(axis=0)
    return VarianceCurves(
        bandwidths=bandwidths,
        variance=curves[1:],
        limit=curves[0],
        global_variance=variables.moments.sum_squares,
        n_evaluated=len(queries),
        fold_errors=published[:, 1:],
        fold_held_out_errors=held_out[:, 1:],
        fold_variance=fold_variance,
        sample_variance=samples[:, 1:] if sample_variance else None,
    )


def range_curves(
    space: Space,
    labels: list[pd.Series],
    backend: Backend,
    bandwidths: np.ndarray,
    activation: Activation,
    multiplier: float,
) -> Curves:
    """The normalized range over a back end's queries."""
    numbers, max_ranges = zip(*map(_as_numbers, labels), strict=True)

    def summarise(cells: np.ndarray, ranges: np.ndarray) -> np.ndarray:
        if activation == "step":
            return np.tensordot(backend.query_weights[cells], ranges > 0, 1)
        mixing = np.arctan(multiplier * np.minimum(ranges, max_ranges) ** 2) / (np.pi / 2)
        return np.tensordot(backend.query_weights[cells], mixing, 1)

    radii = np.append(0, space.lengths(bandwidths))
    totals = backend.ranges(np.column_stack(numbers)[backend.needed], radii, summarise)
    curves = np.divide(sum(totals), backend.query_weights.sum())
    return Curves(bandwidths, variance=curves[1:], limit=curves[0])


def subsample_derivatives(
    curves_of: Callable[[np.ndarray], VarianceCurves],
    n_cells: int,
    rng: np.random.Generator,
    *,
    fractions: np.ndarray,
    n_repeats: int,
) -> SubsampledDerivatives:
    """The mean derivatives on random fractions of the cells. `curves_of` takes a mask of them."""
    derivatives = []
    maxima = []
    for fraction in fractions:
        repeats = [
            curves_of(rng.permutation(n_cells) < round(fraction * n_cells))
            for _ in range(1 if fraction == 1 else n_repeats)
        ]
        derivatives.append(np.mean([curves.derivative for curves in repeats], axis=0))
        maxima.append(np.mean([curves.max_derivative for curves in repeats], axis=0))
    bandwidths = repeats[0].derivative_bandwidths
    return SubsampledDerivatives(fractions, bandwidths, np.array(derivatives), np.array(maxima))


def subset_curves(
    space: Space,
    variables: Variables,
    bandwidths: np.ndarray,
    max_cells: int | None,
    rng: np.random.Generator,
    used: np.ndarray,
) -> VarianceCurves:
    """The curves of the used cells alone."""
    cells = space.subset(used)
    values = variables.subset(used)
    backend = choose_backend(cells, values.workers, rng, variables=values, max_cells=max_cells)
    return variance_curves(cells, values, backend, bandwidths, rng)


def smooth_map(
    space: Space, values: np.ndarray, method: Smoother, n_neighbors: int, workers: Workers
) -> np.ndarray:
    """Replace each cell's values by a summary over its nearest cells, itself included."""

    def summarise(_: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return SMOOTHERS[method](values[cells], axis=1)

    points = space.points(workers)
    return over_neighbours(points, points, min(n_neighbors, len(points)), summarise, workers)


def check_positive(name: str, given: ArrayLike) -> np.ndarray:
    """Refuse anything but numbers above 0."""
    values = checks.finite(name, given)
    if not values.size or values.min() <= 0:
        raise ValueError(f"{name} must be positive, not {given!r}.")
    return values


def check_bandwidths(bandwidths: ArrayLike | None) -> None:
    """Refuse anything but `None`, a count or positive values."""
    if isinstance(bandwidths, Integral):
        checks.count("bandwidths", bandwidths, most=_MAX_BANDWIDTHS)
    elif bandwidths is not None:
        size = check_positive("bandwidths", bandwidths).size
        checks.count("The number of bandwidths", size, most=_MAX_BANDWIDTHS)


def check_same_order(X: object, name: str, other: object) -> None:
    """Rows are paired by position, so refuse two tables that name the same rows in other orders."""
    tables = pd.DataFrame | pd.Series
    if not (isinstance(X, tables) and isinstance(other, tables)) or X.index.equals(other.index):
        return
    if len(X) == len(other) and X.index.isin(other.index).all():
        raise ValueError(
            f"X and {name} name the same rows in different orders. Give {name}.loc[X.index], "
            "or arrays to pair them by position."
        )


def check_activation(activation: Activation, multiplier: float) -> None:
    checks.choice("activation", activation, ["step", "arctan"])
    check_positive("multiplier", multiplier)


def check_fractions(fractions: ArrayLike, n_repeats: int, n_cells: int) -> np.ndarray:
    checks.count("n_repeats", n_repeats, most=_MAX_REPEATS)
    values = checks.finite("fractions", fractions).ravel()
    checks.count("The number of fractions", len(values), most=_MAX_FRACTIONS)
    if values.max() > 1 or round(values.min() * n_cells) < 2:
        raise ValueError(
            f"fractions must be at most 1 and leave 2 or more of {n_cells} cells, "
            f"not {fractions!r}."
        )
    return values


def _least_spacing(space: Space, backend: Backend, workers: Workers) -> float:
    """The least non-zero distance to a nearest cell, or to another place if all have a twin."""
    if not backend.squared_nearest.any():
        is_first = np.zeros(len(space), bool)
        is_first[np.unique(space.hashes(workers), return_index=True)[1]] = True
        backend = choose_backend(space.subset(is_first), workers)
    squared = backend.squared_nearest
    return float(np.sqrt(squared[squared > 0].min()))


def _as_numbers(labels: pd.Series) -> tuple[np.ndarray, float]:
    """Numbers with the labels' ranges, and the widest range that counts."""
    if labels.isna().any():
        raise ValueError(
            f"labels is missing in {labels.isna().sum()} of {len(labels)} cells. Leave them out."
        )
    if labels.dtype.kind in "biuf":
        return checks.finite("labels", labels), np.inf
    categories = pd.Categorical(labels)
    return categories.codes.astype(float), np.inf if categories.ordered else 1
