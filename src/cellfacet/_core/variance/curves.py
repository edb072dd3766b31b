"""Normalized-variance curves, and the figures that are read from them.

The derivative, its peaks and the feature size map follow Armstrong and Sutherland (2021) and Zdybal
et al. (2023), and the cost follows Zdybal et al. (2022).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.signal import find_peaks

from cellfacet._core import checks

from .kernel_sums.base import MARGIN

Measure = Literal["range", "variance"]

# Peaks. The one that sets a feature size must stand out this much, and any other a tenth as much:
# less could be a back end's error. A curve whose slope never reaches the second value is flat.
_PROMINENCE = 1e-3
_FLAT = 1e-9
# The published rise.
_RISE = 0.1
# The held-out minimum is searched at this many points of a spline between two bandwidths, unless
# some are further apart than this factor, where a spline could invent one.
_SPLINE_POINTS = 16
_MAX_SPLINE_STEP = 2

_PENALTIES = None, "peak", "sigma", "log-sigma", "log-sigma-over-peak"
_NORMS: dict[str | None, Callable] = {
    None: np.asarray,
    "cumulative": np.sum,
    "average": np.mean,
    "L2": np.linalg.norm,
    "normalized-L2": lambda costs: np.linalg.norm(costs) / len(costs),
    "max": np.max,
    "min": np.min,
    "median": np.median,
}


class Maxima(NamedTuple):
    """One variable's peaks, from left to right."""

    bandwidths: np.ndarray
    heights: np.ndarray


@dataclass(frozen=True, repr=False, eq=False)
class Curves:
    """A curve per variable, with its derivative and cost. Curves are bandwidths x variables.

    Attributes
    ----------
    bandwidths
        Ascending, in the scaled embedding.
    variance
        The published curves: the normalized variance, or the normalized range of labels.
    limit
        `variance` as the bandwidth goes to 0. It is 0 unless cells share coordinates.

    Examples
    --------
    >>> import numpy as np, cellfacet as cf
    >>> x = np.linspace(0, 1, 200)
    >>> curves = cf.normalized_variance(x, np.sin([30 * x, 3 * x]).T)
    >>> curves.feature_size.round(2)
    array([0.09, 0.31])
    """

    bandwidths: np.ndarray
    variance: np.ndarray
    limit: np.ndarray

    def __repr__(self) -> str:
        shape = f"{len(self.bandwidths)} bandwidths x {len(self.limit)} variables"
        return f"{type(self).__name__}({shape})"

    @property
    def ten_percent_rise(self) -> np.ndarray:
        """Per variable, the first bandwidth where `variance` reaches 0.1, or inf if none does."""
        return np.where(self.variance >= _RISE, self.bandwidths[:, None], np.inf).min(axis=0)

    @property
    def derivative_bandwidths(self) -> np.ndarray:
        """The bandwidths without the first and the last."""
        return self.bandwidths[1:-1]

    @property
    def derivative(self) -> np.ndarray:
        """`d variance / d log10(bandwidth) + limit`, scaled to a maximum of 1 (0 if it is flat)."""
        top = self.max_derivative
        return self._slope() / np.where(top > _FLAT, top, np.inf)

    @property
    def max_derivative(self) -> np.ndarray:
        """Per variable, the maximum that `derivative` was divided by."""
        return self._slope().max(axis=0)

    @property
    def feature_size(self) -> np.ndarray:
        """Per variable, the bandwidth of the derivative's rightmost peak.

        A curve without an interior peak gives the bandwidth where its derivative is largest, and a
        flat one gives the widest.
        """
        return self.derivative_bandwidths[[_rightmost_peak(d) for d in self.derivative.T]]

    def local_maxima(self, threshold: float = 0.01) -> list[Maxima]:
        """Per variable, the `bandwidths` and `heights` of the derivative's peaks above `threshold`.

        Each is refined by a cubic in log bandwidth through four points around it. A curve without
        an interior peak has none.
        """
        axis = np.log10(self.derivative_bandwidths)
        result = []
        for curve in self.derivative.T:
            peaks = find_peaks(curve, threshold, prominence=_PROMINENCE / 10)[0]
            places, heights = np.reshape([_refined(axis, curve, p) for p in peaks], (-1, 2)).T
            result.append(Maxima(10**places, heights))
        return result

    def cost(
        self,
        penalty: str | None = None,
        power: float = 1,
        vertical_shift: float = 1,
        integrate_to_peak: bool = False,
        peak_shift: float | None = None,
        norm: str | None = None,
    ) -> np.ndarray | float:
        """The area under the derivative times a penalty (Zdybal et al. 2022). Lower is better.

        Parameters
        ----------
        penalty
            `None` is 1; `"peak"` is `1 / peak`; `"sigma"` is `s^-power`; `"log-sigma"` is
            `|log10(s)|^power + vertical_shift / p`; `"log-sigma-over-peak"` is the same with
            `s / peak`. Here s is the bandwidth, `peak` is `feature_size`, and p is the peak's
            position on the log axis, from 0 to 1 and at least one step.
        integrate_to_peak
            Keep only bandwidths up to the peak.
        peak_shift
            Move the peak this percentage of the way to the derivative's last bandwidth.
        norm
            Join the variables: `"cumulative"`, `"average"`, `"L2"`, `"normalized-L2"`, `"max"`,
            `"min"` or `"median"`. `None` gives one value each.
        """
        cost = Cost(penalty, power, vertical_shift, integrate_to_peak, peak_shift, norm)
        return cost.joined(cost.per_variable(self))

    def _slope(self) -> np.ndarray:
        if len(self.bandwidths) < 3:
            raise ValueError(f"A derivative needs 3 bandwidths, not {len(self.bandwidths)}.")
        axis = np.log10(self.bandwidths)[:, None]
        return (self.variance[2:] - self.variance[:-2]) / (axis[2:] - axis[:-2]) + self.limit


@dataclass(frozen=True, repr=False, eq=False)
class VarianceCurves(Curves):
    """What `normalized_variance` returns: `Curves`, with the held-out ones and their scores.

    Attributes
    ----------
    global_variance
        Each variable's sum of squares about its mean.
    n_evaluated
        How many cells were predicted.
    fold_errors, fold_held_out_errors, fold_variance
        The sums behind the curves within random folds of the cells (first axis), as fractions of
        `global_variance`.
    sample_variance, sample_range
        If asked for, cells x bandwidths x variables, over `global_variance`: each cell's squared
        error, and the squared range of the values within a bandwidth of it.

    Examples
    --------
    >>> import numpy as np, cellfacet as cf
    >>> x, noise = np.random.default_rng(0).random((2, 500))
    >>> curves = cf.normalized_variance(x, np.column_stack([x**2, noise]))
    >>> abs(curves.score.round(1))
    array([1., 0.])
    """

    global_variance: np.ndarray
    n_evaluated: int
    fold_errors: np.ndarray
    fold_held_out_errors: np.ndarray
    fold_variance: np.ndarray
    sample_variance: np.ndarray | None = None
    sample_range: np.ndarray | None = None

    @property
    def variance_se(self) -> np.ndarray:
        """The standard error of `variance`, as a mean over the evaluated cells."""
        return _standard_error(_influence(self.fold_errors, self.fold_variance[:, None]))

    @property
    def held_out_variance(self) -> np.ndarray:
        """The curve with each cell left out of its own estimate."""
        return self.fold_held_out_errors.sum(axis=0) / self.fold_variance.sum(axis=0)

    @property
    def score(self) -> np.ndarray:
        """Per variable, the best leave-one-out R2 over the bandwidths, and between close ones."""
        return 1 - self._held_out_minimum[1]

    @property
    def best_bandwidth(self) -> np.ndarray:
        """Per variable, the bandwidth that gives `score`."""
        return self._held_out_minimum[0]

    @property
    def score_se(self) -> np.ndarray:
        """The standard error of each `score`, as a mean over the evaluated cells."""
        return _standard_error(self._score_influence())

    @property
    def mean_score_se(self) -> float:
        """The standard error of `score.mean()`, allowing for errors that variables share."""
        return float(_standard_error(self._score_influence().mean(axis=1)))

    def feature_size_map(
        self, measure: Measure = "range", cutoff: float = 1, start: float | None = None
    ) -> np.ndarray:
        """Cells x variables: the least bandwidth at which a variable varies around each cell.

        Parameters
        ----------
        measure
            Judge by `sample_range` or by `sample_variance`, which must have been asked for.
        cutoff
            A cell takes a bandwidth where its measure exceeds this percentage of the largest.
        start
            The size of cells that take none, rounded to the nearest of the derivative's bandwidths.
            By default `feature_size`.
        """
        check_map(measure, cutoff, start)
        samples = self.sample_range if measure == "range" else self.sample_variance
        if samples is None:
            raise ValueError(
                f"measure={measure!r} needs normalized_variance(..., sample_{measure}=True)."
            )
        starts = self.feature_size if start is None else np.full(len(self.limit), start)
        maps = [
            feature_sizes(self.derivative_bandwidths, samples[:, 1:-1, column], cutoff, first)
            for column, first in enumerate(starts)
        ]
        return np.column_stack(maps)

    def pooled(self, sizes: list[int]) -> Self:
        """Join consecutive runs of variables, such as a label's indicators, into one curve each."""
        join = partial(np.add.reduceat, indices=np.cumsum([0, *sizes[:-1]]), axis=-1)
        weights = pooling_weights(self.global_variance, sizes)
        names = "variance", "limit", "fold_errors", "fold_held_out_errors", "fold_variance"
        parts = {name: getattr(self, name) for name in (*names, "sample_variance", "sample_range")}
        joined: dict[str, Any] = {
            name: join(part * weights) for name, part in parts.items() if part is not None
        }
        return replace(self, global_variance=join(self.global_variance), **joined)

    def averaged(self) -> Self:
        """One curve: the mean of all."""
        n_variables = len(self.limit)
        return replace(self, global_variance=np.ones(n_variables)).pooled([n_variables])

    @cached_property
    def _held_out_minimum(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each held-out curve is lowest and how low, by a spline around the grid's best."""
        curves = self.held_out_variance
        steps = np.arange(len(self.bandwidths))
        if len(steps) == 1 or np.diff(np.log(self.bandwidths)).max() > np.log(_MAX_SPLINE_STEP):
            return self.bandwidths[curves.argmin(axis=0)], curves.min(axis=0)
        fine = np.linspace(0, steps[-1], steps[-1] * _SPLINE_POINTS + 1)
        axis = np.interp(fine, steps, np.log(self.bandwidths))
        spline = np.maximum(CubicSpline(np.log(self.bandwidths), curves)(axis), 0)
        spline[abs(fine[:, None] - curves.argmin(axis=0)) > 1] = np.inf
        return np.exp(axis[spline.argmin(axis=0)]), spline.min(axis=0)

    def _score_influence(self) -> np.ndarray:
        best = self.held_out_variance.argmin(axis=0)
        errors = self.fold_held_out_errors[:, best, np.arange(len(best))]
        return _influence(errors, self.fold_variance)


@dataclass(frozen=True, repr=False, eq=False)
class SubsampledDerivatives:
    """What `subsampled_derivatives` returns.

    Attributes
    ----------
    fractions
        The fractions of the cells, as given.
    derivative_bandwidths
        The bandwidths without the first and the last.
    derivative
        Fractions x bandwidths x variables: the scaled derivative, averaged over the repeats.
    max_derivative
        Fractions x variables: what it was divided by, averaged likewise.

    Examples
    --------
    >>> import numpy as np, cellfacet as cf
    >>> x = np.linspace(0, 1, 100)
    >>> cf.subsampled_derivatives(x, x**2, [1, 0.5]).derivative.shape
    (2, 23, 1)
    """

    fractions: np.ndarray
    derivative_bandwidths: np.ndarray
    derivative: np.ndarray
    max_derivative: np.ndarray

    def __repr__(self) -> str:
        layout = "SubsampledDerivatives({} fractions x {} bandwidths x {} variables)"
        return layout.format(*self.derivative.shape)


@dataclass(frozen=True)
class Cost:
    """The checked options of the published cost. `Curves.cost` says what they mean."""

    penalty: str | None
    power: float
    vertical_shift: float
    integrate_to_peak: bool
    peak_shift: float | None
    norm: str | None

    def __post_init__(self) -> None:
        checks.choice("penalty", self.penalty, _PENALTIES)
        checks.choice("norm", self.norm, _NORMS)
        for name, value in ("power", self.power), ("vertical_shift", self.vertical_shift):
            if not 0 <= value < np.inf:
                raise ValueError(f"{name} must be a number from 0 up, not {value}.")
        if not 0 <= (self.peak_shift or 0) <= 100:
            raise ValueError(
                f"peak_shift must be a percentage from 0 to 100, not {self.peak_shift}."
            )

    def per_variable(self, curves: Curves) -> np.ndarray:
        """The trapezoid integral over log bandwidth of the derivative times the penalty."""
        derivative = curves.derivative
        if len(derivative) < 2:
            raise ValueError(f"A cost needs 4 bandwidths, not {len(curves.bandwidths)}.")
        peak = curves.feature_size
        sigma = curves.derivative_bandwidths[:, None]
        axis = np.log10(sigma)
        position = (np.maximum(np.log10(peak), axis[1]) - axis[0]) / (axis[-1] - axis[0])
        peak = peak + (sigma[-1] - peak) * (self.peak_shift or 0) / 100
        match self.penalty:
            case None:
                factor = np.ones(1)
            case "peak":
                factor = 1 / peak
            case "sigma":
                factor = sigma ** -float(self.power)
            case _:
                origin = 0 if self.penalty == "log-sigma" else np.log10(peak)
                factor = abs(axis - origin) ** self.power + self.vertical_shift / position
        height = derivative * factor
        areas = (height[1:] + height[:-1]) / 2 * np.diff(axis, axis=0)
        if self.integrate_to_peak:
            areas *= sigma[1:] <= peak * MARGIN
        return areas.sum(axis=0)

    def joined(self, costs: np.ndarray) -> np.ndarray | float:
        return _NORMS[self.norm](costs)


def _rightmost_peak(derivative: np.ndarray) -> int:
    peaks = find_peaks(derivative, prominence=_PROMINENCE)[0]
    return int(peaks[-1] if len(peaks) else len(derivative) - 1 - derivative[::-1].argmax())


def _influence(errors: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """How far each fold moves the ratio of the two totals, to first order."""
    total = variance.sum(axis=0)
    return (errors - errors.sum(axis=0) / total * variance) / total


def _standard_error(influence: np.ndarray) -> np.ndarray:
    return np.sqrt(len(influence)) * influence.std(axis=0, ddof=1)


def _refined(axis: np.ndarray, curve: np.ndarray, peak: int) -> tuple[float, float]:
    """The top of the cubic through the peak, two points before it and one after."""
    first = max(peak - 2, 0)
    window = slice(first, first + 4)
    spline = CubicSpline(axis[window], curve[window])
    turns = np.append(spline.derivative().roots(extrapolate=False), axis[peak])
    turns = turns[(axis[peak - 1] < turns) & (turns < axis[peak + 1])]
    return turns[spline(turns).argmax()], spline(turns).max()


def pooling_weights(squares: np.ndarray, sizes: list[int]) -> np.ndarray:
    """Each column's fraction of its run's sum of `squares`. In a constant run they are equal."""
    totals = np.repeat(np.add.reduceat(squares, np.cumsum([0, *sizes[:-1]])), sizes)
    return np.divide(squares, totals, out=1 / np.repeat(sizes, sizes), where=totals > 0)


def check_map(measure: Measure, cutoff: float, start: float | None) -> None:
    """Refuse bad options of a feature size map."""
    checks.choice("measure", measure, ["range", "variance"])
    if not 0 <= cutoff <= 100:
        raise ValueError(f"cutoff must be a percentage from 0 to 100, not {cutoff}.")
    if start is not None and not 0 < start < np.inf:
        raise ValueError(f"start must be a positive bandwidth, not {start}.")


def feature_sizes(
    bandwidths: np.ndarray, samples: np.ndarray, cutoff: float, start: float
) -> np.ndarray:
    """Each cell's least bandwidth up to `start` where `samples` (cells, bandwidths) stand out."""
    last = abs(np.log(bandwidths / start)).argmin()
    narrower = samples[:, :last]
    stands_out = narrower > cutoff / 100 * narrower.max(axis=0)
    steps_down = stands_out * np.arange(last, 0, -1, dtype=np.uint16)
    return bandwidths[last::-1].take(steps_down.max(axis=1, initial=0))
