"""Kernel sums in up to three dimensions, without visiting all pairs.

A KD-tree splits the queries into boxes. At each bandwidth, a box whose queries have many cells
within the kernel's cut-off gets a grid of its own, and the remaining queries add up their few
neighbours directly. So dense clusters, empty space and far outliers each cost what they need to.
"""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import chain, takewhile
from threading import Event
from typing import NamedTuple

import numpy as np

from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.workers import Workers, row_blocks

from ..inputs import SHORT_VECTOR, padded
from .base import MARGIN, Backend, KernelSums, RangeSummariser, Summary
from .grid import BLOCK_ENTRIES, Grid
from .neighbours import over_neighbours
from .planner import plan_grids, shared_grids
from .products import TILE_QUERIES, GaussianProducts
from .tree import Tree, axes, bounding_box, find_maxima, find_nearest, search

# Accuracy: the most weight that a query drops, were all cells just beyond the cut-off. A grid's
# error is relative to the kernel's peak, so a query whose other cells weigh little does without.
_DROPPED_WEIGHT = 1e-3
_MIN_GRID_WEIGHT = 0.5

# Memory: values held by a call (128 MiB).
_VALUE_ENTRIES = 2**25
# The fewest and the most queries per task without a grid, and leaves per task for ranges.
_MIN_TASK_QUERIES = 256
_TASK_QUERIES = 2000
_TASK_LEAVES = 64


class _GridJob(NamedTuple):
    """One grid, for the queries in the last of `boxes` that are in none of the others."""

    bandwidth_slice: slice
    boxes: np.ndarray
    """(boxes, 2, dimensions)."""


class KDTreeBackend(Backend):
    """The queries are the cells, each left out of its own sums, unless others are given."""

    def __init__(self, points: np.ndarray, workers: Workers, queries: np.ndarray | None) -> None:
        self.needed = np.ones(len(points), bool)
        self.query_weights = np.ones(len(points))
        self.max_columns = int(np.clip(_VALUE_ENTRIES // len(points), 8, 64)) - 1
        self._workers = workers
        self._cells = self._queries = Tree.of(points, workers)
        if queries is not None and not np.array_equal(queries, points):
            self._queries = Tree.of(queries, workers)
        self._leaves_out = queries is None
        self._own_rows = np.arange(len(points)) if queries is None else np.full(len(queries), -1)
        self._bounds = bounding_box(self._cells, self._queries)
        self._cut_off = np.sqrt(np.log(len(points) / _DROPPED_WEIGHT))  # in bandwidths
        # Many variables take several calls, at the same bandwidths.
        self._plan = cache(partial(plan_grids, self._cells, self._queries))

    @cached_property
    def squared_nearest(self) -> np.ndarray:
        blocks = row_blocks(len(self._own_rows), _TASK_QUERIES)
        return np.concatenate(list(self._workers.map(self._squared_nearest, blocks)))

    def sums(
        self, values: np.ndarray, bandwidths: np.ndarray, summarise: Callable[[KernelSums], Summary]
    ) -> Iterator[Summary]:
        values = values.take(self._cells.order, axis=0)
        pending = np.ones((len(bandwidths), len(self._own_rows)), bool)  # not served by any grid
        abandoned = Event()

        def by_grid(job: _GridJob) -> list[Summary]:
            blocks = self._grid_sums(job, values, bandwidths, pending)
            return list(map(summarise, takewhile(lambda _: not abandoned.is_set(), blocks)))

        def by_neighbours(rows: np.ndarray) -> Summary:
            return summarise(self._direct_sums(rows, values, bandwidths, pending))

        jobs = self._grid_jobs(bandwidths, values.shape[1])
        try:
            for summaries in self._workers.map(by_grid, jobs):
                yield from summaries
        finally:  # a large box takes seconds, which Ctrl-C should not wait for
            abandoned.set()
        # Each of the cells is in one of these blocks, which tell its `squared_nearest`.
        rows = np.flatnonzero(pending.any(axis=0) | self._leaves_out)
        task_rows = max(BLOCK_ENTRIES // (len(bandwidths) * values.shape[1]), _MIN_TASK_QUERIES)
        blocks = row_blocks(len(rows), min(task_rows, _TASK_QUERIES))
        yield from self._workers.map(by_neighbours, [rows[block] for block in blocks])

    def ranges(
        self, values: np.ndarray, radii: np.ndarray, summarise: RangeSummariser[Summary]
    ) -> Iterator[Summary]:
        tree = self._cells
        ordered = values[tree.order].T
        signed = np.ascontiguousarray(np.vstack([ordered, -ordered]))  # range = max(x) + max(-x)
        maxima = tree.maxima(signed)
        all_leaves = np.arange(len(tree.spans) // 2, len(tree.spans))

        def task(block: slice) -> Summary:
            leaves = all_leaves[block]
            cells = tree.order[tree.spans[leaves[0], 0] : tree.spans[leaves[-1], 1]]
            found = np.empty((len(signed), len(radii), len(cells)))
            for column, result in enumerate(found):
                find_maxima(tree, leaves, signed[column], maxima[column], MARGIN * radii**2, result)
            return summarise(cells, (found[: len(ordered)] + found[len(ordered) :]).T)

        return self._workers.map(task, row_blocks(len(all_leaves), _TASK_LEAVES))

    def _squared_nearest(self, rows: slice | np.ndarray) -> np.ndarray:
        queries = self._queries.points[rows]
        found = np.empty(len(queries))
        find_nearest(self._cells, queries, self._own_rows[rows], found)
        return found

    def _grid_jobs(self, bandwidths: np.ndarray, n_columns: int) -> list[_GridJob]:
        """The grids that these bandwidths get, roughly from the slowest to the quickest."""

        def plan(b: int) -> list[_GridJob]:
            boxes = self._plan(bandwidths[b], self._cut_off * bandwidths[b], n_columns)
            return [_GridJob(slice(b, b + 1), boxes[: last + 1]) for last in range(len(boxes))]

        shared = shared_grids(self._bounds, bandwidths, n_columns)
        narrower = range(shared[0].start if shared else len(bandwidths))
        # Where no box has a grid, none would have one at a narrower bandwidth either.
        plans = list(takewhile(len, self._workers.map(plan, reversed(narrower), ahead=1)))
        jobs = [_GridJob(run, self._queries.boxes[:1]) for run in shared]
        return jobs + list(chain.from_iterable(reversed(plans)))

    def _grid_sums(
        self, job: _GridJob, values: np.ndarray, bandwidths: np.ndarray, pending: np.ndarray
    ) -> Iterator[KernelSums]:
        """Yield the sums of a job's queries, and strike them off `pending` (bandwidths, rows)."""
        cells = self._cells
        queries = self._queries
        run, boxes = job
        bandwidths = bandwidths[run]
        radius = self._cut_off * bandwidths[-1]
        lower, upper = box = boxes[-1]
        overlaps = ((boxes[:, 0] <= upper) & (boxes[:, 1] >= lower)).all(axis=1)
        served = _rows_of_last_box(queries, _spans(queries, box, 0.0), boxes[overlaps])
        outer_box = np.clip([lower - radius, upper + radius], *self._bounds)
        sources = _rows_of_last_box(cells, _spans(cells, box, radius), outer_box[None])
        grid = Grid(cells.points, values, sources, outer_box, bandwidths)
        for block in row_blocks(len(served), BLOCK_ENTRIES // (len(bandwidths) * values.shape[1])):
            rows = served[block]
            sums = grid.read(queries.points.take(rows, axis=0))
            own_weight = 1 if self._leaves_out else 0
            is_light = sums[..., -1] < own_weight + _MIN_GRID_WEIGHT
            pending[run, rows] = is_light.T
            sums[is_light, -1] = 0
            own = self._own_values(values, rows)
            yield KernelSums(queries.order[rows], run, bandwidths, np.empty(0), own, sums)

    def _direct_sums(
        self, rows: np.ndarray, values: np.ndarray, bandwidths: np.ndarray, pending: np.ndarray
    ) -> KernelSums:
        """The sums of these queries at the bandwidths for which they are `pending`."""
        wanted = pending.take(rows, axis=1)
        run = slice(0, np.flatnonzero(wanted.any(axis=1)).max(initial=0) + 1)
        nearest = self._squared_nearest(rows)
        sums = np.zeros((len(rows), run.stop, values.shape[1]), self.dtype)
        _sum_neighbours(
            self._cells, values, self._queries.points.take(rows, axis=0), self._own_rows[rows],
            nearest, wanted[run], bandwidths[run], self._cut_off**2, sums,
        )  # fmt: skip
        own = self._own_values(values, rows)
        return KernelSums(self._queries.order[rows], run, bandwidths[run], nearest, own, sums)

    def _own_values(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return values.take(rows, axis=0) if self._leaves_out else values[:0]

    def _means(self, values: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
        if bandwidths.size > 1:
            return self._variable_bandwidth_means(values, bandwidths)
        means = np.empty((len(self._own_rows), values.shape[1]))
        for columns in row_blocks(values.shape[1], self.max_columns):
            batch = values[:, columns]
            for block in self.sums(padded(batch, self.dtype), bandwidths[0], lambda block: block):
                filled = block.sums[:, 0, -1] > 0
                sums = block.sums[filled, 0]
                means[block.cells[filled], columns] = sums[:, : batch.shape[1]] / sums[:, -1:]
        return means

    def _variable_bandwidth_means(self, values: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
        """No grid serves these. Each group of close queries visits the cells in a box around it."""
        points = self._cells.points
        queries = self._queries.points[np.argsort(self._queries.order)]
        columns = padded(values[self._cells.order], self.dtype, SHORT_VECTOR)
        products = GaussianProducts(points, queries, bandwidths)
        nearest = over_neighbours(points, queries, 1, lambda _, cells: cells[:, 0], self._workers)
        shifts = (((points[nearest] - queries) / products.bandwidths) ** 2).sum(axis=1)
        radii = MARGIN * products.bandwidths * np.sqrt(shifts + self._cut_off**2)[:, None]
        means = np.empty((len(queries), values.shape[1]))

        def task(rows: np.ndarray) -> None:
            lower = (queries[rows] - radii[rows]).min(axis=0)
            upper = (queries[rows] + radii[rows]).max(axis=0)
            starts, stops = _spans(self._cells, np.array([lower, upper]), 0.0).T
            ends = np.cumsum(stops - starts)
            near = np.arange(ends[-1]) + np.repeat(stops - ends, stops - starts)
            is_most = 2 * len(near) > len(points)  # then a copy costs more than it saves
            sums = products.shifted_sums(rows, columns, slice(None) if is_most else near)
            means[rows] = sums[:, : values.shape[1]] / sums[:, -1:]

        self._workers.run(task, self._queries.groups(TILE_QUERIES))
        return means


def _spans(tree: Tree, box: np.ndarray, radius: float) -> np.ndarray:
    """Spans of rows (spans, 2) that hold all of the tree's points within a radius of the box."""
    found = np.empty_like(tree.spans)
    return found[: search(tree, box[0], box[1], radius**2, found)]


@kernel
def _rows_of_last_box(tree: Tree, spans: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The spans' rows that lie in the last of `boxes` (boxes, 2, dimensions), and in no other."""
    points = tree.points
    rows = np.empty(len(points), np.int64)
    n_rows = 0
    for span in range(len(spans)):
        for row in range(spans[span, 0], spans[span, 1]):
            for box in range(len(boxes)):
                is_inside = True
                for axis in axes(boxes.shape[2]):
                    is_inside &= boxes[box, 0, axis] <= points[row, axis] <= boxes[box, 1, axis]
                if is_inside:
                    rows[n_rows] = row
                    n_rows += box == len(boxes) - 1
                    break
    return rows[:n_rows]


@kernel
def _sum_neighbours(
    cells: Tree,
    values: np.ndarray,
    queries: np.ndarray,
    own_rows: np.ndarray,
    squared_nearest: np.ndarray,
    wanted: np.ndarray,
    bandwidths: np.ndarray,
    max_exponent: float,
    sums: np.ndarray,
) -> None:
    """Fill `sums` (queries, bandwidths, columns) where `wanted` (bandwidths, queries) is true.

    One search per query lists its neighbours at the widest bandwidth, apart from its own row. The
    list then shrinks as the bandwidth falls.
    """
    points = cells.points
    found = np.empty_like(cells.spans)
    neighbours = np.empty(len(points), np.uint64)
    squared = np.empty(len(points))
    weights = np.empty(len(points), np.float32)
    for i in range(len(queries)):
        widest = len(bandwidths) - 1
        while widest >= 0 and not wanted[widest, i]:
            widest -= 1
        if widest < 0:
            continue
        squared_radius = squared_nearest[i] * MARGIN + max_exponent * bandwidths[widest] ** 2
        own_row = np.uint64(own_rows[i])
        n_listed = np.uint64(0)  # unsigned indices need no check for wrapping around
        for span in range(search(cells, queries[i], queries[i], squared_radius, found)):
            for row in range(np.uint64(found[span, 0]), np.uint64(found[span, 1])):
                total = 0.0
                for axis in axes(points.shape[1]):
                    total += (queries[i, axis] - points[row, axis]) ** 2
                neighbours[n_listed] = row
                squared[n_listed] = total
                n_listed += np.uint64((total <= squared_radius) & (row != own_row))
        shift = squared_radius  # taken from this list, so that it is rounded in the same way
        for j in range(n_listed):
            shift = min(shift, squared[j])

        for b in range(widest, -1, -1):
            precision = 1 / bandwidths[b] ** 2
            n_kept = np.uint64(0)
            for j in range(n_listed):
                neighbours[n_kept] = neighbours[j]
                squared[n_kept] = squared[j]
                n_kept += np.uint64((squared[j] - shift) * precision <= max_exponent)
            n_listed = n_kept
            if not wanted[b, i]:
                continue
            weights[0] = 1
            if n_listed > 1:
                for j in range(n_listed):
                    weights[j] = _exp_minus((squared[j] - shift) * precision)
            for j in range(n_listed):
                row = neighbours[j]
                weight = weights[j]
                for column in range(values.shape[1]):
                    sums[i, b, column] += weight * values[row, column]


@kernel
def _exp_minus(x: float) -> float:
    """`exp(-x)` to within 1e-9 for x from 0 to 40. Unlike `np.exp`, a loop of it is vectorised."""
    t = -x / 64
    power = 1 + t * (1 + t / 2 * (1 + t / 3 * (1 + t / 4 * (1 + t / 5))))
    for _ in range(6):
        power *= power
    return power
