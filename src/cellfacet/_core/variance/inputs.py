"""The embedding and the variables, scaled block by block as they are read.

Neither is ever converted as a whole, so they may be float32, sparse, or Dask arrays.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from cellfacet._core import checks
from cellfacet._core.moments import Moments
from cellfacet._core.parallel.matrices import dense
from cellfacet._core.parallel.vectors import VECTOR, aligned_empty
from cellfacet._core.parallel.workers import Workers, row_blocks

Scale = Literal["unit_box", "isotropic"] | None

# Curves are flat beyond this factor from the range, and its cube is still a float.
EXTREME = 1e100
# Cells that tell an embedding's centre and spacing.
_PILOT_CELLS = 1000
# Entries that are converted at once (4 MiB).
_BLOCK_ENTRIES = 2**19
# Values in the narrowest vector register.
SHORT_VECTOR = 4


@dataclass(frozen=True)
class Scaling:
    """Turns coordinates into points: keeps some `axes`, centres them and divides them."""

    axes: np.ndarray
    centre: np.ndarray
    divisors: np.ndarray

    def __call__(self, block: Any) -> np.ndarray:
        points = np.subtract(dense(block).take(self.axes, axis=1), self.centre, order="C")
        points /= self.divisors
        return points


@dataclass(frozen=True)
class Space:
    """An embedding, whose points have a largest range of 1 and no constant dimension."""

    coordinates: Any
    scaling: Scaling
    unit: float
    """The bandwidth, as the user counts it, of a length of 1 between points."""
    diagonal: float
    """Of the points' bounding box."""
    pilot: np.ndarray
    """The points of about a thousand cells."""

    @classmethod
    def of(cls, coordinates: Any, scale: Scale, workers: Workers, name: str = "X") -> Self:
        checks.choice("scale", scale, ["unit_box", "isotropic", None])
        n_cells, n_dims = coordinates.shape
        in_pilot = np.arange(n_cells) % -(-n_cells // _PILOT_CELLS) == 0
        found = workers.over(_survey, _BLOCK_ENTRIES // n_dims, coordinates, in_pilot)
        extremes, pilot = (np.vstack(parts).astype(float) for parts in zip(*found, strict=True))
        if abs(extremes).max() > np.finfo(float).max / 2:
            raise ValueError(f"{name} has values too large to subtract. Rescale them.")
        axes = np.flatnonzero(np.ptp(extremes, axis=0))
        if not len(axes):
            raise ValueError(
                f"{name} puts all {n_cells} cells at the same point, so it has no scales."
            )
        ranges = np.ptp(extremes, axis=0)[axes]
        divisors = ranges if scale == "unit_box" else np.full(len(axes), ranges.max())
        # From the median, coordinates keep their precision beside a far outlier.
        scaling = Scaling(axes, np.median(pilot, axis=0)[axes], divisors)
        unit = ranges.max() if scale is None else 1.0
        diagonal = float(np.linalg.norm(ranges / divisors))
        return cls(coordinates, scaling, unit, diagonal, scaling(pilot))

    @classmethod
    def as_given(cls, points: np.ndarray) -> Self:
        """Points that need no scaling, for a regression at given bandwidths."""
        n_dims = points.shape[1]
        identity = Scaling(np.arange(n_dims), np.zeros(n_dims), np.ones(n_dims))
        return cls(points, identity, unit=1.0, diagonal=np.nan, pilot=points[:0])

    def __len__(self) -> int:
        return self.coordinates.shape[0]

    @property
    def n_dims(self) -> int:
        return len(self.scaling.axes)

    def subset(self, used: np.ndarray) -> Self:
        """Some of the cells, on the scale of all."""
        return self if used.all() else replace(self, coordinates=self.coordinates[used])

    def stretched(self, factors: np.ndarray) -> Self:
        """With each dimension multiplied by its factor."""
        factors = factors[self.scaling.axes]
        scaling = replace(self.scaling, divisors=self.scaling.divisors / factors)
        return replace(self, scaling=scaling, pilot=self.pilot * factors)

    def lengths(self, bandwidths: np.ndarray) -> np.ndarray:
        """The user's bandwidths as lengths between points."""
        return np.clip(bandwidths / self.unit, 1 / EXTREME, EXTREME)

    def points(self, workers: Workers, used: np.ndarray | None = None) -> np.ndarray:
        return _map_rows(self.scaling, [self.coordinates], workers, used)

    def hashes(self, workers: Workers) -> np.ndarray:
        """A hash of each cell's coordinates."""
        return _map_rows(_row_hashes, [self.coordinates], workers)


@dataclass(frozen=True)
class Variables:
    """Tables with a row per cell, side by side. They are read standardised by `moments`."""

    tables: Sequence[Any]
    workers: Workers
    moments: Moments
    extremes: np.ndarray
    """(2, columns): the least and the largest values, which also show any NaN or inf."""

    @classmethod
    def of(cls, tables: Sequence[Any], workers: Workers) -> Self:
        block_rows = _BLOCK_ENTRIES // sum(table.shape[1] for table in tables)
        moments, extremes = zip(*workers.over(_describe, block_rows, *tables), strict=True)
        return cls(tables, workers, sum(moments[1:], moments[0]), _extremes(np.vstack(extremes)))

    def __len__(self) -> int:
        return self.tables[0].shape[0]

    @property
    def n_columns(self) -> int:
        return len(self.moments.mean)

    @property
    def is_constant(self) -> np.ndarray:
        return self.moments.sum_squares == 0

    @property
    def deviation(self) -> np.ndarray:
        """What each column is divided by."""
        return np.where(self.is_constant, 1, np.sqrt(self.moments.variance))

    def subset(self, used: np.ndarray) -> Self:
        """Some of the cells, with their own moments."""
        return self if used.all() else self.of([each[used] for each in self.tables], self.workers)

    def values(self, columns: np.ndarray, used: np.ndarray | None, dtype: type) -> np.ndarray:
        """These columns of the used cells, standardised and `padded`."""
        edges = np.cumsum([0, *(table.shape[1] for table in self.tables)])
        owners = np.searchsorted(edges, columns, "right") - 1
        # Each run of columns from one table: the table's number, and the positions in it.
        runs = np.split(np.arange(len(columns)), np.flatnonzero(np.diff(owners)) + 1)
        sources = [(owners[run[0]], columns[run] - edges[owners[run]]) for run in runs]
        mean = self.moments.mean[columns]
        read = partial(_standardised, sources, mean, self.deviation[columns], dtype)
        return _map_rows(read, self.tables, self.workers, used, len(columns))

    def column_blocks(
        self, size: int, used: np.ndarray, dtype: type
    ) -> Iterator[tuple[slice, Any]]:
        """Slices of up to `size` columns, with their `values`."""
        for columns in row_blocks(self.n_columns, size):
            yield columns, self.values(np.arange(columns.start, columns.stop), used, dtype)

    def per_cell(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Stack `function` of blocks of the standardised values, (cells, columns)."""
        apply = partial(_on_standardised, function, self.moments.mean, self.deviation)
        return _map_rows(apply, self.tables, self.workers)

    @cached_property
    def importance(self) -> np.ndarray:
        """Each cell's sum of squared standardised values."""
        return self.per_cell(_sum_of_squares)

    @cached_property
    def hashes(self) -> np.ndarray:
        """(cells, 3): hashes of the even and odd columns, and how many values are at no extreme."""
        return _map_rows(partial(_hashes_and_counts, self.extremes), self.tables, self.workers)


@dataclass(frozen=True)
class KeyValues:
    """Keys as variables: one column for numbers, and an indicator for each label of a category."""

    names: list[str]
    sizes: list[int]
    """Each key's number of columns."""
    variables: Variables
    labels: dict[str, pd.Series]
    """The categorical keys."""
    left_out: list[str]
    """Constant keys that are not among these."""

    def subset(self, used: np.ndarray) -> Self:
        labels = {name: values[used] for name, values in self.labels.items()}
        return replace(self, variables=self.variables.subset(used), labels=labels)


def padded(values: np.ndarray, dtype: type, multiple: int | None = None) -> np.ndarray:
    """Values as the back ends take them: with one or more columns of ones, up to whole vectors.

    The columns come to a `multiple` of this, by default of the widest vector that they would fill.
    """
    n_columns = values.shape[1]
    multiple = multiple or (SHORT_VECTOR if n_columns < VECTOR else VECTOR)
    result = aligned_empty((len(values), (n_columns // multiple + 1) * multiple), dtype)
    result[:, :n_columns] = values
    result[:, n_columns:] = 1
    return result


def _map_rows(
    function: Callable[..., np.ndarray],
    tables: Sequence[Any],
    workers: Workers,
    used: np.ndarray | None = None,
    n_columns: int | None = None,
) -> np.ndarray:
    """Stack `function(*blocks)` of the used rows. It converts `n_columns`, by default all."""
    used = np.ones(tables[0].shape[0], bool) if used is None else used
    block_rows = _BLOCK_ENTRIES // (n_columns or sum(table.shape[1] for table in tables))
    result = None
    n_filled = 0
    for part in workers.over(partial(_on_used, function), block_rows, used, *tables):
        if result is None:
            result = aligned_empty((used.sum(), *part.shape[1:]), part.dtype)
        result[n_filled : n_filled + len(part)] = part
        n_filled += len(part)
    return np.asarray(result)


def _on_used(function: Callable[..., np.ndarray], used: np.ndarray, *blocks: Any) -> np.ndarray:
    return function(*(blocks if used.all() else (block[used] for block in blocks)))


def _side_by_side(blocks: Sequence[Any]) -> np.ndarray:
    return np.ascontiguousarray(np.hstack([dense(block) for block in blocks], dtype=float))


def _extremes(values: np.ndarray) -> np.ndarray:
    if values.shape[1] < VECTOR:  # NumPy is slow over short rows
        values = np.asfortranarray(values)
    return np.array([values.min(axis=0), values.max(axis=0)])


def _survey(block: Any, in_pilot: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    block = dense(block)
    return _extremes(block), block[in_pilot]


def _describe(*blocks: Any) -> tuple[Moments, np.ndarray]:
    values = _side_by_side(blocks)
    return Moments.of(values), _extremes(values)


def _standardised(
    sources: list, mean: np.ndarray, deviation: np.ndarray, dtype: type, *blocks: Any
) -> np.ndarray:
    values = _side_by_side([blocks[table][:, positions] for table, positions in sources])
    values -= mean
    values /= deviation
    return padded(values, dtype)


def _on_standardised(
    function: Callable, mean: np.ndarray, deviation: np.ndarray, *blocks: Any
) -> np.ndarray:
    values = _side_by_side(blocks)
    values -= mean
    values /= deviation
    return function(values)


def _sum_of_squares(values: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", values, values)


def _row_hashes(block: Any, seed: int = 0) -> np.ndarray:
    """Multiply-add hashing of the values' bits, with random odd multipliers."""
    bits = _side_by_side([block]).view(np.uint64)
    bits ^= bits >> np.uint64(32)  # a product carries no bit downward
    return bits @ (np.random.default_rng(seed).integers(2**64, size=bits.shape[1], dtype="u8") | 1)


def _hashes_and_counts(extremes: np.ndarray, *blocks: Any) -> np.ndarray:
    values = _side_by_side(blocks)
    n_inner = ((values > extremes[0]) & (values < extremes[1])).sum(axis=1, dtype=np.uint64)
    return np.column_stack([_row_hashes(values[:, ::2]), _row_hashes(values[:, 1::2], 1), n_inner])
