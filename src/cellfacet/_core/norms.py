"""The lengths of points, and of what a mixture of vertices leaves of them."""

import numpy as np


def residual_norms(points: np.ndarray, weights: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """How far each point is from its mixture of the vertices."""
    residuals = weights @ vertices
    residuals -= points
    return np.sqrt(squared_norms(residuals))


def squared_norms(points: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", points, points)
