"""A balanced KD-tree (Bentley 1975) as plain arrays, so that kernels can search it."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from cellfacet._core.parallel.jit import inlined, kernel
from cellfacet._core.parallel.workers import Workers, row_blocks

# A grid grows as a power of the dimensions, and beyond this many costs more than all pairs.
TREE_DIMS = 3
# Leaves hold this many cells, or up to twice as many: about as quick to scan as to search.
_LEAF_SIZE = 16
# The size of a search's stack. No tree is deeper.
_MAX_DEPTH = 64
# Rows that one task splits.
_TASK_ROWS = 2**16


class Tree(NamedTuple):
    """Node i has the children 2i + 1 and 2i + 2. The second half of the nodes are leaves."""

    points: np.ndarray
    """(cells, dimensions), reordered so that each node's rows are adjacent."""
    spans: np.ndarray
    """(nodes, 2): where each node's rows start and stop."""
    boxes: np.ndarray
    """(nodes, 2, dimensions): the lower and the upper corner of each node's bounding box."""
    order: np.ndarray
    """(cells,): where each row of `points` came from."""

    @classmethod
    def of(cls, points: np.ndarray, workers: Workers) -> Self:
        """Rows move with each split, which makes this several times as fast as a library's tree."""
        n_cells, n_dims = points.shape
        n_levels = max((n_cells - 1) // _LEAF_SIZE, 1).bit_length()
        spans = np.empty((2**n_levels - 1, 2), np.int64)
        spans[0] = 0, n_cells
        boxes = np.empty((len(spans), 2, n_dims))
        tree = cls(np.array(points, float, order="C"), spans, boxes, np.arange(n_cells))
        for n_nodes in 2 ** np.arange(n_levels):
            nodes = np.arange(n_nodes - 1, 2 * n_nodes - 1)
            tasks = row_blocks(n_nodes, n_nodes * _TASK_ROWS // n_cells)
            workers.run(partial(_split, tree), [nodes[task] for task in tasks])
        return tree

    def groups(self, max_size: int) -> list[np.ndarray]:
        """The original rows, split into the largest nodes of at most this size."""
        first = np.argmax(np.diff(self.spans).ravel() <= max_size)
        stops = self.spans[first:, 1]
        return np.split(self.order, stops[: np.argmax(stops == len(self.order))])

    def maxima(self, values: np.ndarray) -> np.ndarray:
        """Each node's largest values (columns, nodes), for `values` (columns, rows)."""
        levels = [np.maximum.reduceat(values, self.spans[len(self.spans) // 2 :, 0], axis=1)]
        while levels[0].shape[1] > 1:
            levels.insert(0, np.maximum(levels[0][:, ::2], levels[0][:, 1::2]))
        return np.ascontiguousarray(np.hstack(levels))


def bounding_box(first: Tree, second: Tree) -> np.ndarray:
    """(2, dimensions): the corners of the box around both trees' points."""
    corners = np.vstack([first.boxes[0], second.boxes[0]])
    return np.array([corners.min(axis=0), corners.max(axis=0)])


@inlined
def axes(n_dims: int) -> range:
    """`range(n_dims)`, with a bound that lets the compiler unroll the loop."""
    return range(min(n_dims, TREE_DIMS))


@kernel
def _split(tree: Tree, nodes: np.ndarray) -> None:
    """Fill these nodes' boxes, and halve the rows of those with children along the widest axis."""
    points, spans, boxes, order = tree
    for node in nodes:
        start = spans[node, 0]
        stop = spans[node, 1]
        widest = int(np.int64(0))  # a literal would compile the call below twice
        for axis in axes(points.shape[1]):
            low = np.inf
            high = -np.inf
            for row in range(np.uint64(start), np.uint64(stop)):  # unsigned: no check for negatives
                low = min(low, points[row, axis])
                high = max(high, points[row, axis])
            boxes[node, 0, axis] = low
            boxes[node, 1, axis] = high
            if high - low > boxes[node, 1, widest] - boxes[node, 0, widest]:
                widest = axis
        left = 2 * node + 1
        if left < len(spans):
            middle = (start + stop) // 2
            spans[left, 0] = start
            spans[left, 1] = spans[left + 1, 0] = middle
            spans[left + 1, 1] = stop
            _quickselect(points, order, widest, start, middle, stop)


@kernel
def _quickselect(
    points: np.ndarray, order: np.ndarray, axis: int, start: int, middle: int, stop: int
) -> None:
    """Permute these rows so that, on the axis, none before `middle` is above one from there on.

    A pivot with no row below it is used again, to move the rows that tie with it.
    """
    is_new_pivot = True
    random = start
    while start < middle < stop:
        if is_new_pivot:
            random = (random * 1103515245 + 12345) % 2**31  # a linear congruential generator
            pivot = points[start + random % (stop - start), axis]
        edge = np.uint64(start)
        for row in range(np.uint64(start), np.uint64(stop)):  # Lomuto's partition, without a branch
            is_low = points[row, axis] < pivot if is_new_pivot else not points[row, axis] > pivot
            for each in axes(points.shape[1]):
                points[edge, each], points[row, each] = points[row, each], points[edge, each]
            order[edge], order[row] = order[row], order[edge]
            edge += np.uint64(is_low)
        split = int(np.int64(edge))
        if not is_new_pivot and middle <= split:
            return
        is_new_pivot = split > start
        if middle < split:
            stop = split
        else:
            start = split


@kernel
def search(
    tree: Tree, lower: np.ndarray, upper: np.ndarray, squared_radius: float, found: np.ndarray
) -> int:
    """Find spans of rows that hold all cells within a radius of the box from `lower` to `upper`.

    They go to the first rows of `found` (nodes, 2), and their number is returned.
    """
    _, spans, boxes, _ = tree
    n_found = node = 0
    while True:
        nearest = farthest = 0.0
        for axis in axes(len(lower)):
            low = boxes[node, 0, axis]
            high = boxes[node, 1, axis]
            nearest += max(low - upper[axis], lower[axis] - high, 0.0) ** 2
            farthest += max(high - upper[axis], lower[axis] - low, 0.0) ** 2
        if nearest <= squared_radius:
            if farthest > squared_radius and 2 * node + 1 < len(spans):
                node = 2 * node + 1
                continue
            found[n_found, 0] = spans[node, 0]
            found[n_found, 1] = spans[node, 1]
            n_found += 1
        while node > 0 and node % 2 == 0:  # climb out of second children
            node = node // 2 - 1
        if node == 0:
            return n_found
        node += 1


@kernel
def find_nearest(tree: Tree, queries: np.ndarray, own_rows: np.ndarray, found: np.ndarray) -> None:
    """Fill `found` (queries,) with the least squared distance to a cell outside `own_rows`.

    The search is depth first, with the nearer child first.
    """
    points, spans, boxes, _ = tree
    stack = np.empty(_MAX_DEPTH, np.int64)
    lower_bounds = np.empty(_MAX_DEPTH)
    for i in range(len(queries)):
        best = np.inf
        stack[0] = 0
        lower_bounds[0] = 0.0
        depth = 1
        while depth:
            depth -= 1
            node = stack[depth]
            left = 2 * node + 1
            if lower_bounds[depth] >= best:
                continue
            if left >= len(spans):
                for row in range(spans[node, 0], spans[node, 1]):
                    squared = np.inf if row == own_rows[i] else 0.0
                    for axis in axes(points.shape[1]):
                        squared += (queries[i, axis] - points[row, axis]) ** 2
                    best = min(best, squared)
                continue
            to_left = to_right = 0.0
            for axis in axes(points.shape[1]):
                x = queries[i, axis]
                to_left += max(boxes[left, 0, axis] - x, x - boxes[left, 1, axis], 0.0) ** 2
                to_right += (
                    max(boxes[left + 1, 0, axis] - x, x - boxes[left + 1, 1, axis], 0.0) ** 2
                )
            stack[depth] = left + (to_left <= to_right)
            stack[depth + 1] = left + (to_left > to_right)
            lower_bounds[depth] = max(to_left, to_right)
            lower_bounds[depth + 1] = min(to_left, to_right)
            depth += 2
        found[i] = best


@kernel
def find_maxima(
    tree: Tree,
    leaves: np.ndarray,
    values: np.ndarray,
    node_maxima: np.ndarray,
    squared_radii: np.ndarray,
    found: np.ndarray,
) -> None:
    """Fill `found` (radii, cells of adjacent leaves) with the largest value within each radius.

    `values` are (rows,), `node_maxima` (nodes,), and the radii ascend. This is branch and bound: a
    leaf's cells search together, and skip each node whose maximum all of them have `reached`.
    """
    points, spans, boxes, _ = tree
    stack = np.empty(_MAX_DEPTH, np.int64)
    best = np.empty(2 * _LEAF_SIZE + 1)
    own = np.zeros((TREE_DIMS, len(best)))  # padded to 3 dimensions, for a loop that vectorises
    other = np.zeros(TREE_DIMS)
    for leaf in leaves:
        start = spans[leaf, 0]
        size = spans[leaf, 1] - start
        reached = np.inf
        for i in range(size):
            best[i] = values[start + i]
            reached = min(reached, best[i])
            for axis in axes(points.shape[1]):
                own[axis, i] = points[start + i, axis]
        for b, squared_radius in enumerate(squared_radii):
            stack[0] = 0
            depth = 1
            while depth:
                depth -= 1
                node = stack[depth]
                if node_maxima[node] <= reached:
                    continue
                nearest = farthest = 0.0
                for axis in axes(points.shape[1]):
                    ahead = boxes[node, 0, axis] - boxes[leaf, 1, axis]
                    behind = boxes[leaf, 0, axis] - boxes[node, 1, axis]
                    nearest += max(ahead, behind, 0.0) ** 2
                    farthest += min(ahead, behind) ** 2
                if farthest <= squared_radius:
                    reached = node_maxima[node]
                elif nearest <= squared_radius and 2 * node + 1 < len(spans):
                    right_first = node_maxima[2 * node + 2] > node_maxima[2 * node + 1]
                    stack[depth] = 2 * node + 2 - right_first
                    stack[depth + 1] = 2 * node + 1 + right_first
                    depth += 2
                elif nearest <= squared_radius:
                    for row in range(spans[node, 0], spans[node, 1]):
                        value = values[row]
                        if value <= reached:
                            continue
                        for axis in axes(points.shape[1]):
                            other[axis] = points[row, axis]
                        x, y, z = other[0], other[1], other[2]
                        for i in range(size):
                            squared = (own[0, i] - x) ** 2 + (own[1, i] - y) ** 2
                            is_near = squared + (own[2, i] - z) ** 2 <= squared_radius
                            best[i] = value if is_near & (value > best[i]) else best[i]
                    lowest = np.inf
                    for i in range(size):
                        lowest = min(lowest, best[i])
                    reached = max(reached, lowest)
            for i in range(size):
                best[i] = max(best[i], reached)
                found[b, start - spans[leaves[0], 0] + i] = best[i]
