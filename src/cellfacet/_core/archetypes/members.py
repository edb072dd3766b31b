"""The kernels of the B step, which choose the cells that each archetype is a mixture of."""

import numpy as np

from cellfacet._core.parallel.jit import kernel

from .simplex_qp import active_set

_CYCLES = 2  # over the archetypes, which affect each other; far cheaper than an A step


@kernel
def extreme_points(
    points: np.ndarray, excluded: np.ndarray, directions: np.ndarray, count: int
) -> np.ndarray:
    """The rows of `points` (n, d) among the `count` furthest along any of `directions` (k, d).

    Each is given once, and none that is `excluded` (n,).
    """
    scores = np.dot(directions, points.T, np.empty((len(directions), len(points))))
    top = np.empty(count)
    rows = np.empty(count, np.int64)
    found = np.empty(len(scores) * count, np.int64)
    n_found = 0
    for k in range(len(scores)):
        size = 0
        least = -np.inf
        for row in range(len(points)):
            if scores[k, row] > least and not excluded[row]:
                size = min(size + 1, count)
                rank = size - 1  # insertion sort
                while rank > 0 and scores[k, row] > top[rank - 1]:
                    top[rank] = top[rank - 1]
                    rows[rank] = rows[rank - 1]
                    rank -= 1
                top[rank] = scores[k, row]
                rows[rank] = row
                if size == count:
                    least = top[size - 1]
        for rank in range(size):
            found[n_found] = rows[rank]
            first = 0
            while found[first] != rows[rank]:
                first += 1
            n_found += first == n_found
    return found[:n_found]


@kernel
def coordinate_descent(
    points: np.ndarray,
    hull_scale: float,
    AtA: np.ndarray,
    AtX: np.ndarray,
    members: np.ndarray,
    old_B: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, int]:
    """Better archetypes (k, d) and their B (k, m), from an `old_B` of the first `members` (m,).

    With the others fixed, archetype k's best place is `(A'X[k] - sum A'A[k, j] z_j) / A'A[k, k]`
    over j other than k, projected onto the hull of the members. Those in use move to the front,
    and their number is returned too.
    """
    count, n_dims = AtX.shape
    size = len(members)
    vertices = np.empty((size, n_dims))
    B = np.empty((count, size))
    for i in range(size):
        for axis in range(n_dims):
            vertices[i, axis] = hull_scale * points[members[i], axis]
        for k in range(count):
            B[k, i] = old_B[k, i] if i < old_B.shape[1] else 0.0
    gram = np.dot(vertices, vertices.T, np.empty((size, size)))
    AtXV = np.dot(AtX, vertices.T, np.empty((count, size)))

    linear = np.empty((count, size))
    row = np.empty(1, np.int64)
    for turn in range(_CYCLES * count):
        k = turn % count
        if AtA[k, k] == 0:  # no cell uses it
            continue
        for i in range(size):
            linear[k, i] = AtXV[k, i] / AtA[k, k]
        for vertex in range(size):
            overlap = 0.0
            for j in range(count):
                overlap += AtA[k, j] * B[j, vertex] if j != k else 0.0
            if overlap:
                for i in range(size):
                    linear[k, i] -= overlap / AtA[k, k] * gram[vertex, i]
        row[0] = k
        active_set(gram, linear, B, row)
    archetypes = np.dot(B, vertices, np.empty((count, n_dims)))

    n_used = 0
    for i in range(size):
        members[n_used] = members[i]
        total = 0.0
        for k in range(count):
            total += B[k, i]
            B[k, n_used] = B[k, i]
        n_used += total > 0
    return archetypes, B, n_used
