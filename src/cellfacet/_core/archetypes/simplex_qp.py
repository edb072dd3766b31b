"""Project points onto the convex hull of a few vertices, exactly.

Both halves of archetypal analysis are this problem: cells onto the archetypes, and archetypes onto
the cells. With `gram = V V'` for vertices V and `linear = V x`, the weights of a point x minimise
`w' gram w / 2 - linear' w` on the simplex.

Two solvers start from the weights that they are given, and from a good start mostly end after one
small solve. The active-set method (Wolfe 1976) always succeeds. Block principal pivoting (Judice
and Pires 1994) runs on many points at once in SIMD lanes, and leaves it the few that fail.

Kernels call each other as little as can be, because numba compiles a callee again for each caller.
"""

from statistics import median_high

import numpy as np

from cellfacet._core.norms import residual_norms
from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.vectors import aligned_empty

# Tolerances, as fractions of a vertex's squared norm.
_LEAST_GAIN = 1e-14  # a vertex enters if it gains this much: just above rounding
_LEAST_PIVOT = 1e-12  # a smaller pivot means that the vertex depends on the others
_RIDGE = 1e-9  # makes the weights unique; moves no point visibly, yet is far above rounding
_TINY = 1e-100  # stands in for 0 in a division

# Block pivoting.
_MOST_PIVOTED = 12  # vertices; with more, solving for only the few in use is faster
_FEWEST_PIVOTED = 7000  # points in all; fewer never win back the second that it takes to compile
_LANES = 128  # points per solve: enough to fill the vector unit, few enough to stay in cache
_PIVOT_ROUNDS = 8  # pivoting can cycle, and nearly all points are done by then
_SUM_ERROR = 1e-9  # weights that miss a sum of 1 by more have cancelled, as for a very far point


class HullProjector:
    """Projects points onto the hull of fixed vertices, with no earlier weights to start from.

    Where many mixtures give the nearest point, it takes the most even one (of least norm).
    If the points will come in blocks, `n_in_all` counts them.
    """

    def __init__(self, vertices: np.ndarray, n_in_all: int = 0) -> None:
        self.n_in_all = n_in_all
        count = len(vertices)
        self.origin = np.median(vertices, axis=0)  # a far vertex must not cost the others precision
        self.vertices = vertices - self.origin
        self.gram = self.vertices @ self.vertices.T
        zero_sum = np.linalg.svd(np.ones((1, count))).Vh[1:].T  # a basis of moves that keep the sum
        curvature, axes = np.linalg.eigh(zero_sum.T @ self.gram @ zero_sum)
        axes = zero_sum @ axes
        squares = self.gram.diagonal()
        least = max(_RIDGE * np.median(squares), _TINY * (squares.max() or 1))
        ridge = max(least - curvature.min(initial=np.inf), 0)
        self.gram.flat[:: count + 1] += ridge
        # The best weights of any sign are linear in the point. Their positive part is the start.
        self.slope = axes / np.maximum(curvature + ridge, least) @ axes.T
        self.intercept = 1 / count - self.gram.mean(axis=0) @ self.slope

    def weights(self, points: np.ndarray) -> np.ndarray:
        linear = (points - self.origin) @ self.vertices.T
        weights = np.maximum(linear @ self.slope + self.intercept, 0)
        solve(self.gram, linear, weights, self.n_in_all)
        return weights

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and the norm of each point's residual."""
        weights = self.weights(points)
        return weights, residual_norms(points - self.origin, weights, self.vertices)


def update_weights(
    points: np.ndarray, vertices: np.ndarray, weights: np.ndarray, n_in_all: int
) -> None:
    """`solve` for `points` (n, d) and `vertices` (k, d)."""
    transposed = vertices.T.copy()  # BLAS is several times faster on it
    solve(vertices @ transposed, points @ transposed, weights, n_in_all)


def solve(gram: np.ndarray, linear: np.ndarray, weights: np.ndarray, n_in_all: int = 0) -> None:
    """Solve the problem above for `gram` (k, k) and each row of `linear` (n, k).

    `weights` (n, k) holds a start on the simplex, or zeros, and receives the solutions. These
    rows may be a block of `n_in_all`.
    """
    count = len(gram)
    rows: np.ndarray = np.arange(len(linear))
    if count <= _MOST_PIVOTED and max(len(rows), n_in_all) >= _FEWEST_PIVOTED:
        # The KKT matrix. A constant in `gram` moves no weights that sum to 1, and makes it regular.
        kkt = np.ones((count + 1, count + 1))
        kkt[:count, :count] = gram + median_high(gram.diagonal().tolist())
        kkt[count, count] = 0
        systems = aligned_empty((count + 1, count + 2, _LANES), float)
        rows = rows[: _block_pivoting(kkt, linear, weights, rows, systems)]
    if len(rows):
        active_set(gram, linear, weights, rows)


@kernel
def active_set(gram: np.ndarray, linear: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> None:
    """`solve` these `rows`, one at a time. The first `size` of `support` are in use."""
    count = len(gram)
    support = np.empty(count, np.int64)
    optimum = np.empty(count)
    gradient = np.empty(count)
    factor = np.empty((count, count))

    for row in rows:
        size = 0
        for j in range(count):
            support[size] = j
            size += weights[row, j] > 0
        if size == 0:  # start at the nearest vertex
            best = 0
            for j in range(count):
                if gram[j, j] - 2 * linear[row, j] < gram[best, best] - 2 * linear[row, best]:
                    best = j
            support[0] = best
            size = 1
            weights[row, best] = 1

        for _ in range(10 * count):  # rounding could cycle between equally good supports
            _solve_on_support(gram, linear, row, support, size, factor, optimum)
            if not np.isfinite(optimum[size - 1]):  # the support is singular beyond repair
                break

            # Walk toward that optimum until a weight reaches zero.
            step = 1.0
            leaving = -1
            for a in range(size):
                now = weights[row, support[a]]
                if optimum[a] < 0 and now <= step * (now - optimum[a]):
                    step = now / (now - optimum[a])
                    leaving = a
            for a in range(size):
                now = weights[row, support[a]]
                weights[row, support[a]] = max(now + step * (optimum[a] - now), 0.0)
            if leaving >= 0:
                weights[row, support[leaving]] = 0
                size -= 1
                support[leaving] = support[size]
                continue

            # Admit the vertex that lowers the loss fastest, if any does by more than rounding.
            for j in range(count):
                gradient[j] = _LEAST_GAIN * gram[j, j] - linear[row, j]
            for a in range(size):
                vertex = support[a]
                weight = optimum[a]
                for j in range(count):
                    gradient[j] += weight * gram[vertex, j]
            lowest = 0.0
            for a in range(size):
                vertex = support[a]
                lowest += optimum[a] * (gradient[vertex] - 2 * _LEAST_GAIN * gram[vertex, vertex])
                gradient[vertex] = np.inf
            entering = -1
            for j in range(count):
                if gradient[j] < lowest:
                    lowest = gradient[j]
                    entering = j
            if entering < 0:
                break
            support[size] = entering
            size += 1


@kernel
def _solve_on_support(
    gram: np.ndarray,
    linear: np.ndarray,
    row: int,
    support: np.ndarray,
    size: int,
    factor: np.ndarray,
    optimum: np.ndarray,
) -> None:
    """Fill `optimum[:size]` with the best weights on `support[:size]` that sum to 1, of any sign.

    One vertex serves as origin, which leaves an unconstrained system for an LDL' solve. A far one
    would cost the others their precision, so the shortest is moved to the end of `support` for it.
    `factor` (k, k) is scratch space, for L below the diagonal, 1 / D on it and L D above.
    """
    free = size - 1
    for a in range(free):
        if gram[support[a], support[a]] < gram[support[free], support[free]]:
            support[a], support[free] = support[free], support[a]
    origin = support[free]
    for a in range(free):
        vertex = support[a]
        shift = gram[origin, origin] - gram[vertex, origin]
        target = linear[row, vertex] - linear[row, origin] + shift
        for b in range(a + 1):
            entry = gram[vertex, support[b]] - gram[origin, support[b]] + shift
            for c in range(b):
                entry -= factor[a, c] * factor[c, b]
            if b < a:
                factor[b, a] = entry
                factor[a, b] = entry * factor[b, b]
                target -= factor[a, b] * optimum[b]
            else:
                least = _LEAST_GAIN * gram[vertex, vertex] or _TINY * (abs(target) or 1)
                factor[a, a] = 1 / max(entry, least)
        optimum[a] = target
    optimum[free] = 1
    for a in range(free - 1, -1, -1):
        value = optimum[a] * factor[a, a]
        for b in range(a + 1, free):
            value -= factor[b, a] * optimum[b]
        optimum[a] = value
        optimum[free] -= value


@kernel
def _block_pivoting(
    kkt: np.ndarray, linear: np.ndarray, weights: np.ndarray, rows: np.ndarray, systems: np.ndarray
) -> int:
    """`solve` most of `rows`, which are 0 to n. Move the others to its front, and count them.

    Each row has a guess of its support, with a bit per vertex. A solve on it gives a weight for
    each vertex inside and a gain for each outside. The row is done if no weight is negative and no
    vertex would gain. Otherwise all those vertices change sides, and it goes again.
    `systems` is room for `_solve_lanes`.
    """
    count = np.uint64(weights.shape[1])  # unsigned indices need no check for wrapping around
    right = np.uint64(len(kkt))
    guesses = np.empty(len(rows), np.int64)
    for place in range(len(rows)):
        guess = 0
        for j in range(count):
            guess |= (weights[place, j] > 0) << j
        guesses[place] = guess if guess else -1

    supports = np.empty(_LANES, np.int64)
    violations = np.empty(_LANES, np.int64)
    n_unsolved = len(rows)
    for _ in range(_PIVOT_ROUNDS):
        n_rows = n_unsolved
        n_unsolved = 0
        for first in range(0, n_rows, _LANES):
            width = min(_LANES, n_rows - first)
            for lane in range(_LANES):
                place = first + min(lane, width - 1)  # spare lanes repeat the last row
                row = np.uint64(rows[place])
                supports[lane] = guesses[place]
                for j in range(count):
                    systems[j, right, lane] = linear[row, j]
            _solve_lanes(kkt, supports, systems, violations)
            for lane in range(width):
                row = np.uint64(rows[first + lane])
                total = 0.0
                for j in range(count):
                    total += systems[j, right, lane]
                if violations[lane] or not abs(total - 1) <= _SUM_ERROR:
                    rows[n_unsolved] = row
                    guesses[n_unsolved] = supports[lane] ^ violations[lane]
                    n_unsolved += 1
                else:
                    for j in range(count):
                        weights[row, j] = systems[j, right, lane]
    return n_unsolved


@kernel
def _solve_lanes(
    kkt: np.ndarray, supports: np.ndarray, systems: np.ndarray, violations: np.ndarray
) -> None:
    """Solve `kkt (k + 1, k + 1) @ [weights, multiplier] = [linear, 1]` by Gaussian elimination.

    `systems` (k + 1, k + 2, lanes) holds `linear` in its last column, and receives the solutions
    there. All lanes take the same steps: a vertex outside `supports` (lanes,) gets 0 for its
    inverse pivot, and drops out. `violations` (lanes,) receives a bit for each that must change.
    """
    one = np.uint64(1)
    size = right = np.uint64(len(kkt))
    multiplier = size - one
    for lane in range(_LANES):
        systems[multiplier, right, lane] = 1
        violations[lane] = 0

    # Only the upper triangle is kept, with the inverse pivots on its diagonal.
    ratio = systems[multiplier, 0]
    for j in range(size):
        for i in range(j, size):
            entry = kkt[j, i]
            for lane in range(_LANES):
                systems[j, i, lane] = entry
        for above in range(j):
            for lane in range(_LANES):
                ratio[lane] = systems[above, j, lane] * systems[above, above, lane]
            for i in range(j, size + one):
                for lane in range(_LANES):
                    systems[j, i, lane] -= ratio[lane] * systems[above, i, lane]
        least = _LEAST_PIVOT * kkt[j, j]
        for lane in range(_LANES):
            pivot = systems[j, j, lane]
            is_used = (j == multiplier) | ((supports[lane] >> j) & 1) & (pivot > least)
            systems[j, j, lane] = 1 / pivot if is_used else 0.0

    for step in range(size):
        row = multiplier - np.uint64(step)
        for i in range(row + one, size):
            for lane in range(_LANES):
                systems[row, right, lane] -= systems[row, i, lane] * systems[i, right, lane]
        least = _LEAST_GAIN * kkt[row, row]
        bit = np.int64(row < multiplier) << row
        for lane in range(_LANES):
            gain = systems[row, right, lane]
            margin = gain if systems[row, row, lane] > 0 else least - gain
            violations[lane] |= 0 if margin >= 0 else bit
            systems[row, right, lane] = gain * systems[row, row, lane]
