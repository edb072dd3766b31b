"""Nadaraya-Watson regression: as a scikit-learn estimator, and as a smoother of many cells.

The estimate at a query u is the mean of the values, weighted by `exp(-|(x - u) / bandwidth|^2)`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from cellfacet._core import checks
from cellfacet._core.parallel.matrices import readable
from cellfacet._core.parallel.workers import Workers, row_blocks, threads

from .copies import originals
from .estimation import check_positive, check_same_order, standard_bandwidths, variance_curves
from .inputs import KeyValues, Space, Variables
from .kernel_sums import DEFAULT_QUERIES, choose_backend, over_neighbours
from .kernel_sums.tree import TREE_DIMS
from .parts import over_parts, pilot_curves, split_into_parts

_LEAVE_ONE_OUT = "leave_one_out"
_ISOTROPIC = "nearest_neighbors_isotropic"
_RULES = _LEAVE_ONE_OUT, _ISOTROPIC, "nearest_neighbors_anisotropic"

# The smoother rounds bandwidths to this many steps per decade, so that keys share their passes, and
# holds this many values at once (64 MiB).
_PER_DECADE = 16
_SMOOTHED_ENTRIES = 2**23


class KernelRegression(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """The mean of the training values, weighted by `exp(-|(x - query) / bandwidth|^2)`.

    A query far from all training points gets the formula's limit: the nearest one's value.

    Parameters
    ----------
    bandwidth
        In the units of `X`: one number, one per dimension, or a rule. `"leave_one_out"` is the
        number with the best mean leave-one-out R2. `"nearest_neighbors_isotropic"` is each query's
        distance to its `n_neighbors`-th nearest training point, and
        `"nearest_neighbors_anisotropic"` takes that distance in each dimension separately.
        Bandwidths per query go to `predict`.
    n_neighbors
        For those two rules. At most 10,000.
    n_jobs
        Threads; -1 uses all usable cores.
    random_state
        Seeds the sample of points on which `"leave_one_out"` judges a large training set.

    Attributes
    ----------
    bandwidth_
        `bandwidth`, with `"leave_one_out"` replaced by the number that it chose.

    Examples
    --------
    >>> import cellfacet as cf
    >>> model = cf.KernelRegression(bandwidth=0.5).fit([[0], [1], [2]], [0, 10, 40])
    >>> model.predict([[0.5], [1000]]).round(1)
    array([ 5., 40.])
    """

    def __init__(
        self,
        bandwidth: ArrayLike | str = _LEAVE_ONE_OUT,
        *,
        n_neighbors: int = 10,
        n_jobs: int | None = -1,
        random_state: checks.Seed = 0,
    ) -> None:
        self.bandwidth = bandwidth
        self.n_neighbors = n_neighbors
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Keep the training points, cells x dimensions, and their values: one or a row each."""
        check_same_order(X, "y", y)
        points, values = validate_data(
            self, readable(X), readable(y), dtype=float, multi_output=True, y_numeric=True
        )
        values = checks.finite("y", values).copy()
        self._check(self.bandwidth, len(points), shapes=[(), points.shape[1:]])
        # From the median, coordinates keep their precision beside a far outlier.
        self._centre = np.median(points, axis=0)
        self._points = np.subtract(points, self._centre, order="C")
        self._values = values
        self.bandwidth_ = self._chosen(self.bandwidth)
        return self

    def predict(self, X: ArrayLike, bandwidth: ArrayLike | str | None = None) -> np.ndarray:
        """The estimates at the rows of `X`.

        Parameters
        ----------
        X
            The queries.
        bandwidth
            In place of the fitted one: any of its forms, one per query, or queries x dimensions.
            With as many queries as dimensions, a vector is read as one per query.
        """
        check_is_fitted(self)
        queries = (
            validate_data(self, readable(X), dtype=float, order="C", reset=False) - self._centre
        )
        points = self._points
        n_queries, n_dims = queries.shape
        chosen = self.bandwidth_
        if bandwidth is not None:
            per_query = [(n_queries,), (n_queries, 1), (n_queries, n_dims)]
            self._check(bandwidth, len(points), shapes=[(), (n_dims,), (1, n_dims), *per_query])
            chosen = self._chosen(bandwidth)

        with threads(self.n_jobs, "Kernel regression") as workers:
            if isinstance(chosen, str):
                widths = _neighbour_bandwidths(points, queries, chosen, self.n_neighbors, workers)
            elif bandwidth is not None and np.shape(bandwidth)[:1] == (n_queries,):
                widths = np.asarray(chosen, float).reshape(n_queries, -1)
            else:  # stretch the axes, so that one number serves them all
                per_axis = np.asarray(chosen, float).reshape(1, -1)
                widths = per_axis.max(keepdims=True)
                points = points * (widths / per_axis)
                queries = queries * (widths / per_axis)
            backend = choose_backend(Space.as_given(points), workers, queries=queries)
            means = backend.means(self._values.reshape(len(points), -1), widths)
        return means.reshape(n_queries, *self._values.shape[1:])

    def _check(self, bandwidth: ArrayLike | str, n_cells: int, shapes: list) -> None:
        if not isinstance(bandwidth, str):
            if (shape := check_positive("bandwidth", bandwidth).shape) not in shapes:
                raise ValueError(
                    f"bandwidth has shape {shape}, not one of {shapes}. "
                    "Bandwidths per query go to predict."
                )
            return
        checks.choice("bandwidth", bandwidth, _RULES)
        if bandwidth != _LEAVE_ONE_OUT and checks.count("n_neighbors", self.n_neighbors) > n_cells:
            raise ValueError(f"n_neighbors={self.n_neighbors}, but X has {n_cells} sample(s).")

    def _chosen(self, bandwidth: ArrayLike | str) -> ArrayLike | str:
        """The bandwidth, with `"leave_one_out"` replaced by the number with the best mean score."""
        if not isinstance(bandwidth, str) or bandwidth != _LEAVE_ONE_OUT:
            return bandwidth
        if not self._points.any():  # at a single place, every bandwidth gives the mean
            return 1.0
        rng = np.random.default_rng(self.random_state)
        with threads(self.n_jobs, "Kernel regression") as workers:
            space = Space.of(self._points, None, workers)
            variables = Variables.of([self._values.reshape(len(space), -1)], workers)
            # In few dimensions each bandwidth takes a pass, and the best is a broad minimum.
            in_tree = space.n_dims <= TREE_DIMS
            bandwidths = standard_bandwidths(space)[:: 2 if in_tree else 1]
            max_cells = None if in_tree else DEFAULT_QUERIES
            backend = choose_backend(space, workers, rng, variables=variables, max_cells=max_cells)
            curves = variance_curves(space, variables, backend, bandwidths, rng)
        return float(curves.averaged().best_bandwidth[0])


@dataclass(frozen=True)
class Smoothed:
    values: np.ndarray
    """(cells, columns)."""
    n_parts: int
    bandwidths: np.ndarray | None
    score: np.ndarray | None
    """Like `bandwidths`: each key's, if leave-one-out chose them."""


def smooth_keys(
    space: Space,
    keys: KeyValues,
    *,
    bandwidth: ArrayLike | str,
    n_neighbors: int,
    part_size: int | None,
    rng: checks.Seed,
) -> Smoothed:
    """The regression at each cell, itself included. The options are `tl.kernel_smooth`'s."""
    checks.count("n_neighbors", n_neighbors)
    rng = np.random.default_rng(rng)
    variables = keys.variables
    parts = split_into_parts(space, part_size, rng)
    best = score = None
    widths: np.ndarray | str
    if not isinstance(bandwidth, str):
        given = check_positive("bandwidth", bandwidth)
        n_dims = space.coordinates.shape[1]
        if given.shape not in [(), (n_dims,)]:
            raise ValueError(
                f"bandwidth must be one number or {n_dims}, one per dimension, not {given.shape}."
            )
        space = space.stretched(np.broadcast_to(given.max() / given, n_dims))
        widths = np.full(variables.n_columns, given.max())
    elif bandwidth == _LEAVE_ONE_OUT:
        best, score = _best_bandwidths(space, keys, part_size, rng)
        widths = np.repeat(best, keys.sizes)
    else:
        checks.choice("bandwidth", bandwidth, _RULES)
        widths = bandwidth

    found = over_parts(partial(_smooth_part, widths, n_neighbors), space, variables, parts)
    if parts.any():
        values = np.empty((len(space), variables.n_columns))
        for rows, part in found:
            values[rows] = part
    else:  # the result may be large, and needs no copy
        _, values = next(found)
    return Smoothed(values, parts.max() + 1, best, score)


def _best_bandwidths(
    space: Space, keys: KeyValues, part_size: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each key's bandwidth and score by leave-one-out, without copies, which would make it 0."""
    distinct = originals(space, keys.variables) == np.arange(len(space))
    space = space.subset(distinct)
    parts = split_into_parts(space, part_size, rng)
    curves = pilot_curves(space, keys.variables.subset(distinct), parts, rng).pooled(keys.sizes)
    steps = np.round(np.log10(curves.best_bandwidth / space.unit) * _PER_DECADE)
    return space.unit * 10 ** (steps / _PER_DECADE), curves.score


def _smooth_part(
    bandwidths: np.ndarray | str, n_neighbors: int, _: int, space: Space, variables: Variables
) -> np.ndarray:
    """One part's smoothed values, for a bandwidth per column or for a nearest-neighbour rule."""
    workers = variables.workers
    points = space.points(workers)
    passes: list[tuple[np.ndarray, np.ndarray]]
    if isinstance(bandwidths, str):
        n_neighbors = min(n_neighbors, len(points))
        widths = _neighbour_bandwidths(points, points, bandwidths, n_neighbors, workers)
        passes = [(np.arange(variables.n_columns), widths)]
    else:
        passes = [
            (np.flatnonzero(bandwidths == each), space.lengths(np.array([[each]])))
            for each in np.unique(bandwidths)
        ]
    backend = choose_backend(Space.as_given(points), workers, queries=points)
    result = np.empty((len(space), variables.n_columns))
    for pass_columns, widths in passes:
        for batch in row_blocks(len(pass_columns), _SMOOTHED_ENTRIES // len(points)):
            columns = pass_columns[batch]
            values = variables.values(columns, None, np.float64)[:, : len(columns)]
            result[:, columns] = backend.means(values, widths)
    result *= variables.deviation
    result += variables.moments.mean
    least, largest = variables.extremes
    return np.clip(result, least, largest, out=result)  # a grid's error can step just outside


def _neighbour_bandwidths(
    points: np.ndarray, queries: np.ndarray, rule: str, n_neighbors: int, workers: Workers
) -> np.ndarray:
    """Each query's distance to its k-th nearest point: overall, or in each dimension."""

    def farthest(distances: np.ndarray, _: np.ndarray) -> np.ndarray:
        return distances.max(axis=1)

    subspaces = [slice(None)] if rule == _ISOTROPIC else row_blocks(points.shape[1], 1)
    radii = [
        over_neighbours(points[:, axes], queries[:, axes], n_neighbors, farthest, workers)
        for axes in subspaces
    ]
    return np.column_stack(radii)
