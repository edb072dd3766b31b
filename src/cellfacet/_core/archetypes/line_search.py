"""Improve the cells' weights without solving for them, for the rough descents of a search.

For each vertex in turn, a cell's mixture moves to the best point on the line through that vertex:
toward it, or away until its weight is zero (Wolfe's away step). Archetypes move little in a step,
so a descent takes about as many steps with this as with the exact weights of `simplex_qp`.

The searches are in float32. The weights still sum to 1 in float64, so their loss is a true one.
"""

import numpy as np

from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.vectors import aligned_zeros

_CYCLES = 2  # over the vertices; with one, a descent takes a tenth more steps
_LANES = 256  # points at once, for the vector unit
_LEAST_REST = 1e-3  # a step away from a vertex multiplies the other weights by at most 1 / this
_LEAST_WEIGHT = 1e-6  # a smaller one is what rounding left of zero


def improve_weights(points: np.ndarray, vertices: np.ndarray, weights: np.ndarray) -> None:
    """Lower the loss of `weights` (n, k), whose rows are on the simplex or zero, in place.

    They should be in Fortran order, in which the lanes are loaded without a transpose.
    """
    scaled = vertices / (np.vdot(vertices, vertices) or 1)  # so that products fit in float32
    gram = (vertices @ scaled.T).astype(np.float32)
    # Spare lanes would be slow with subnormal numbers in them.
    room = aligned_zeros((3, max(len(vertices), 4), _LANES), np.float32)
    _search_lines(gram, points, scaled, weights.T, room)


@kernel
def _search_lines(
    gram: np.ndarray,
    points: np.ndarray,
    vertices: np.ndarray,
    all_weights: np.ndarray,
    room: np.ndarray,
) -> None:
    """`improve_weights` of `points` (n, d). `vertices` (k, d) are scaled as `gram` (k, k) is.

    `all_weights` is (k, n), and `room` (3, at least 4 and k, lanes). For a point x and its mixture
    p, a lane keeps the products `pp` and `px`, and `pv` with the vertex v whose turn it is.
    """
    count = np.uint64(len(gram))  # unsigned indices need no check for wrapping around
    zero = np.float32(0)
    one = np.float32(1)
    all_linear = np.dot(vertices, points.T, np.empty((len(vertices), len(points))))
    weights = room[0]
    linear = room[1]
    pp, px, pv, step = room[2, 0], room[2, 1], room[2, 2], room[2, 3]
    totals = np.empty(_LANES)
    for start in range(0, len(points), _LANES):
        first = np.uint64(start)
        width = np.uint64(min(_LANES, len(points) - start))  # what spare lanes hold is never used
        for lane in range(_LANES):
            pp[lane] = px[lane] = totals[lane] = 0
        for j in range(count):
            for lane in range(width):
                linear[j, lane] = all_linear[j, first + lane]
                weights[j, lane] = all_weights[j, first + lane]
                totals[lane] += all_weights[j, first + lane]
        for lane in range(_LANES):
            weights[0, lane] += totals[lane] == 0
            totals[lane] = 0

        for cycle in range(1 + _CYCLES):
            for j in range(count):
                for lane in range(_LANES):
                    pv[lane] = 0
                for i in range(count):
                    entry = gram[j, i]
                    for lane in range(_LANES):
                        pv[lane] += entry * weights[i, lane]
                if cycle == 0:  # it only adds up the products
                    for lane in range(_LANES):
                        pp[lane] += weights[j, lane] * pv[lane]
                        px[lane] += weights[j, lane] * linear[j, lane]
                    continue
                vv = gram[j, j]
                for lane in range(_LANES):
                    outward = pv[lane] - pp[lane]
                    squared_length = vv - pv[lane] - outward
                    t = (linear[j, lane] - px[lane] - outward) / squared_length
                    t = t if (squared_length > zero) & (t == t) else zero
                    away = -weights[j, lane] / max(one - weights[j, lane], np.float32(_LEAST_REST))
                    t = step[lane] = max(min(t, one), away)
                    pp[lane] += t * (outward + outward + t * squared_length)
                    px[lane] += t * (linear[j, lane] - px[lane])
                for i in range(count):
                    target = np.float32(i == j)
                    for lane in range(_LANES):
                        moved = weights[i, lane] + step[lane] * (target - weights[i, lane])
                        weights[i, lane] = moved if moved > np.float32(_LEAST_WEIGHT) else zero

        for j in range(count):
            for lane in range(_LANES):
                totals[lane] += weights[j, lane]
        for j in range(count):
            for lane in range(width):
                all_weights[j, first + lane] = weights[j, lane] / totals[lane]
