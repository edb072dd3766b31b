"""The scikit-learn estimator for archetypal analysis, and the weights of new cells on a fit."""

import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from cellfacet._core import checks
from cellfacet._core.parallel.matrices import is_dask
from cellfacet._core.parallel.workers import Workers, row_blocks, threads

from .coreset import UNIFORM_FRACTION, Dataset, Summary
from .descent import BLOCK_ROWS
from .robust import FUNCTIONS, RobustLoss
from .search import Options, search
from .starts import STARTS

# Analyses use 3 to 30. The time per cell grows with up to the cube of the count.
MAX_ARCHETYPES = 200
# A hundred find the lowest minimum of nearly any data.
_MOST_STARTS = 10_000


class ArchetypalAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Describe each cell as a mixture of a few archetypes, which are mixtures of cells.

    Minimises `||X - A B X||^2` over A and B whose rows are non-negative and sum to 1 (Cutler and
    Breiman 1994). The archetypes are `B X`, and A holds the cells' weights.
    `X` may be a Dask array.

    Parameters
    ----------
    n_archetypes
        At most 200, and at most the number of distinct cells.
    delta
        Lets archetypes lie up to `1 + delta` times as far from the mean as a mixture of cells can.
    robust
        `"bisquare"` or `"huber"` weighs cells down by their residuals, and keeps outliers out of
        the archetypes.
    coreset
        Fit on a weighted sample: a fraction of the cells, or a whole number of them.
    coreset_method
        A cell's chance to be drawn follows its squared distance from the mean (`"standard"`), is
        the same for all (`"uniform"`), or is half of each (`"lightweight"`).
    init
        How to start: `"plus_plus"`, `"furthest_sum"`, `"random"`, `"auto"` for a mix of the first
        two, or archetypes x dimensions.
    n_init
        How many starts to try, up to 10,000. By default 4, whose archetypes are then moved while
        that lowers the loss. Given archetypes are the only start, or the first of `n_init`.
    tol
        The fit has converged when a step lowers the loss by less than this share.
    max_iter
        The most steps in any one descent.
    n_jobs
        Threads; -1 uses all usable cores. The result does not depend on it.
    random_state
        Seeds the starts and the coresets.

    Attributes
    ----------
    archetypes_
        Archetypes x dimensions, in falling order of total weight. They equal
        `mean_ + alpha_[:, None] * (members_ @ X - mean_)`.
    members_
        B, as a sparse archetypes x cells array.
    alpha_
        Each archetype's scale factor, from 1 to `1 + delta`.
    mean_, spread_
        The cells' mean, and their root mean square distance from it. A robust fit takes both from
        up to 1,000 cells, less the isolated ones.
    weights_
        Cells x archetypes: `transform` of the fitted cells.
    residuals_
        Each fitted cell's distance from its mixture.
    robust_weights_
        Each fitted cell's weight under `robust`, or else 1.
    robust_scale_
        The median residual behind those weights, or `None`.
    rss_
        The sum of squared residuals over all cells, outliers too, each times its `sample_weight`.
    variance_explained_
        `1 - rss_ / ||X - mean||^2`, or 1 if all cells are equal.
    losses_
        The loss after each step of the last descent: the RSS, its estimate from a `coreset`, or the
        `robust` loss.
    n_iter_, converged_
        The number of those steps, and whether they ended before `max_iter`.

    Examples
    --------
    >>> import cellfacet as cf
    >>> cells = cf.datasets.simulate_archetypes(500, 3, 2, noise=0.02).obsm["X_pca"]
    >>> model = cf.ArchetypalAnalysis(3).fit(cells)
    >>> model.variance_explained_ > 0.99, model.transform(cells[:5]).shape
    (True, (5, 3))
    """

    def __init__(
        self,
        n_archetypes: int = 3,
        *,
        delta: float = 0.0,
        robust: str | None = None,
        coreset: float | None = None,
        coreset_method: str = "standard",
        init: str | ArrayLike = "auto",
        n_init: int | None = None,
        tol: float = 1e-6,
        max_iter: int = 1000,
        n_jobs: int | None = -1,
        random_state: checks.Seed = 0,
    ) -> None:
        self.n_archetypes = n_archetypes
        self.delta = delta
        self.robust = robust
        self.coreset = coreset
        self.coreset_method = coreset_method
        self.init = init
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Find the archetypes of cells x dimensions, each cell counting `sample_weight` times."""
        values = self._checked(X, reset=True)
        options = checked_options(self, values.shape)
        mass = None if sample_weight is None else _checked_mass(sample_weight, len(values))
        rng = np.random.default_rng(self.random_state)
        with threads(self.n_jobs, "Archetypes") as workers:
            data = Dataset(values, workers, mass)
            summary = data.summarise(rng, robust=options.robust is not None)
            check_count(options.n_archetypes, data, summary)
            best = search(data, summary, options, rng)
            weights, residuals = data.project(best.archetypes)
        if not best.iterate.converged:
            message = f"The archetypes were still moving after max_iter={self.max_iter} steps."
            warnings.warn(f"{message} Raise it.", ConvergenceWarning, stacklevel=2)

        mass = np.ones(len(values)) if mass is None else mass
        order = np.argsort(-(mass @ weights), kind="stable")
        for rows in row_blocks(len(weights), BLOCK_ROWS):
            weights[rows] = weights[rows].take(order, axis=1)
        B = sparse.coo_array(best.iterate.B[order])
        entries = B.data, (B.row, best.members[B.col])
        loss = best.problem.robust
        robust = loss.rescaled(residuals, mass, best.problem.radius) if loss else None

        self.archetypes_ = best.archetypes[order]
        self.alpha_ = best.alpha[order]
        self.members_ = sparse.csr_array(entries, (len(order), len(values)))
        self.mean_ = summary.mean
        self.spread_ = float(np.sqrt(summary.variance))
        self.weights_ = weights
        self.residuals_ = residuals
        self.robust_scale_ = robust.scale if robust else None
        self.robust_weights_ = robust.weights(residuals) if robust else np.ones(len(values))
        self.rss_ = float(mass @ residuals**2)
        self.variance_explained_ = summary.variance_explained(self.rss_)
        self.losses_ = np.maximum(best.iterate.losses, 0)
        self.n_iter_ = len(best.iterate.losses)
        self.converged_ = best.iterate.converged
        self._n_features_out = len(order)
        return self

    def fit_transform(
        self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Fit, and return the cells' weights."""
        return self.fit(X, sample_weight=sample_weight).weights_.copy()

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Each cell's weights: its nearest mixture, and the most even one if several are."""
        check_is_fitted(self)
        with threads(self.n_jobs, "Archetype weights") as workers:
            data = Dataset(self._checked(X, reset=False), workers)
            weights, residuals = data.project(self.archetypes_)
        checks.finite("X", residuals)
        return weights

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """The points that these weights describe."""
        check_is_fitted(self)
        weights = check_array(X)
        if weights.shape[1] != len(self.archetypes_):
            raise ValueError(
                f"X has {weights.shape[1]} weights per row, for {len(self.archetypes_)} archetypes."
            )
        return weights @ self.archetypes_

    def _checked(self, X: Any, reset: bool) -> Any:
        """An array of floats, or a Dask array, whose values the first pass checks."""
        if is_dask(X) and (X.ndim != 2 or not X.size > 0):
            raise ValueError(f"X must be cells x dimensions of known shape, not {X.shape}.")
        floats = [np.float64, np.float32]
        return validate_data(self, X, dtype=floats, reset=reset, skip_check_array=is_dask(X))


@dataclass(frozen=True, kw_only=True)
class Projection:
    """New cells on a fit, described as `ArchetypalAnalysis` describes the fitted ones."""

    weights: np.ndarray
    residuals: np.ndarray
    robust_weights: np.ndarray
    rss: float
    variance_explained: float
    pilot: np.ndarray
    """The coordinates of a random sample of the cells."""


def project(
    values: Any, archetypes: np.ndarray, robust: str | None, scale: float | None, workers: Workers
) -> Projection:
    """Place cells on fitted archetypes, with the `robust` function and `scale` of that fit."""
    data = Dataset(values, workers)
    summary = data.summarise(np.random.default_rng(0))
    weights, residuals = data.project(archetypes)
    loss = RobustLoss(robust, scale) if robust and scale else None
    rss = float(residuals @ residuals)
    return Projection(
        weights=weights,
        residuals=residuals,
        robust_weights=loss.weights(residuals) if loss else np.ones(len(residuals)),
        rss=rss,
        variance_explained=summary.variance_explained(rss),
        pilot=summary.pilot,
    )


def checked_options(model: ArchetypalAnalysis, shape: tuple[int, int]) -> Options:
    """The model's settings for cells of this shape."""
    n_cells, n_dims = shape
    count = checks.count("n_archetypes", model.n_archetypes)
    for name, value in ("delta", model.delta), ("tol", model.tol):
        if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
            raise ValueError(f"{name} must be a number of at least 0, not {value!r}.")
    checks.choice("robust", model.robust, [None, *FUNCTIONS])
    checks.choice("coreset_method", model.coreset_method, UNIFORM_FRACTION)
    init = model.init if isinstance(model.init, str) else checks.finite("init", model.init)
    if isinstance(init, str):
        checks.choice("init", init, ["auto", *STARTS])
    elif init.shape != (count, n_dims):
        raise ValueError(f"init has shape {init.shape}, and must have {(count, n_dims)}.")
    return Options(
        n_archetypes=count,
        delta=float(model.delta),
        robust=model.robust,
        coreset=_coreset_size(model.coreset, n_cells, count),
        coreset_method=model.coreset_method,
        init=init,
        n_init=None
        if model.n_init is None
        else checks.count("n_init", model.n_init, most=_MOST_STARTS),
        tolerance=model.tol,
        max_iter=checks.count("max_iter", model.max_iter),
    )


def check_count(count: int, data: Dataset, summary: Summary) -> None:
    """Refuse more archetypes than distinct cells, or than the limit."""
    # A few rows nearly always settle it, without sorting all.
    plenty = len(np.unique(summary.pilot[: 4 * count], axis=0)) >= count
    if not plenty and (distinct := data.n_distinct(count)) < count:
        raise ValueError(
            f"n_archetypes={count} is more than the {distinct} distinct cells "
            f"(n_samples={data.size}). Ask for fewer."
        )
    if count > MAX_ARCHETYPES:
        raise ValueError(f"n_archetypes={count} is above the limit of {MAX_ARCHETYPES}.")


def _coreset_size(coreset: Any, n_cells: int, count: int) -> int | None:
    if coreset is None:
        return None
    whole = isinstance(coreset, Integral)
    if isinstance(coreset, bool) or not (
        whole or (isinstance(coreset, Real) and 0 < float(coreset) <= 1)
    ):
        raise ValueError(
            "coreset must be a fraction above 0 and up to 1, or a whole number of cells, "
            f"not {coreset!r}."
        )
    size = int(coreset if whole else round(coreset * n_cells))
    if size < min(count, n_cells):
        raise ValueError(f"coreset={coreset} is {size} cells, for {count} archetypes. Raise it.")
    return size


def _checked_mass(sample_weight: ArrayLike, n_cells: int) -> np.ndarray:
    mass = checks.finite("sample_weight", sample_weight)
    if mass.shape != (n_cells,):
        raise ValueError(f"sample_weight has shape {mass.shape}, for {n_cells} cells.")
    if mass.min() < 0 or not mass.any():
        raise ValueError("Each sample_weight must be at least 0, and not all weights zero.")
    return np.array(mass)  # kernels are compiled for writable, contiguous arrays
