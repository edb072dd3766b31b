"""What holds for any cells, including repeated ones and ones on a lattice."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import nnls

from cellfacet import ArchetypalAnalysis
from cellfacet._core.archetypes import simplex_qp
from cellfacet._core.archetypes.line_search import improve_weights

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)


@st.composite
def clouds(draw, most=60):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    shape = draw(st.integers(1, most)), draw(st.integers(1, 7))
    kinds = {
        "normal": rng.normal(size=shape),
        "heavy": rng.standard_cauchy(shape),
        "lattice": rng.integers(0, 3, shape).astype(float),
        "line": np.outer(rng.normal(size=shape[0]), rng.normal(size=shape[1])),
        "repeats": rng.normal(size=(4, shape[1]))[rng.integers(4, size=shape[0])],
    }
    return kinds[draw(st.sampled_from(sorted(kinds)))] * draw(st.sampled_from([1e-8, 1, 1e8]))


def distance_from_hull(point, corners):
    system = np.vstack([(corners - point).T, np.ones(len(corners))])
    weights = nnls(system, np.append(np.zeros(len(point)), 1))[0]
    return np.linalg.norm(system[:-1] @ weights / weights.sum())


@pytest.fixture(scope="module", params=[0, np.inf], ids=["pivoting", "active set"])
def solve(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simplex_qp, "_FEWEST_PIVOTED", request.param)
        yield simplex_qp.solve


@seeded
@given(clouds(most=16), st.integers(0, 1000), st.booleans())
def test_projections_are_the_nearest_from_any_start(solve, corners, seed, warm):
    rng, unit = np.random.default_rng(seed), abs(corners).max() or 1
    points = np.vstack([corners, unit * rng.normal(size=(70, corners.shape[1])) / 2])
    weights = np.eye(len(corners))[rng.integers(len(corners), size=len(points))] * warm
    solve(corners @ corners.T, points @ corners.T, weights)
    assert weights.min() >= 0
    assert_allclose(weights.sum(axis=1), 1)
    expected = [distance_from_hull(point, corners / unit) for point in points / unit]
    assert_allclose(np.linalg.norm(points - weights @ corners, axis=1) / unit, expected, atol=1e-6)


@seeded
@given(clouds(most=16), st.integers(0, 1000), st.sampled_from([1e-60, 1, 1e60]))
def test_line_searches_keep_weights_valid_and_raise_no_distance(corners, seed, factor):
    rng, unit = np.random.default_rng(seed), abs(corners).max() or 1
    points = np.vstack([corners, unit * rng.normal(size=(300, corners.shape[1]))])
    weights = np.asfortranarray(rng.dirichlet(np.ones(len(corners)), len(points)))
    before = np.linalg.norm(points - weights @ corners, axis=1)
    improve_weights(factor * points, factor * corners, weights)
    assert weights.min() >= 0
    assert_allclose(weights.sum(axis=1), 1, rtol=1e-14)
    assert (np.linalg.norm(points - weights @ corners, axis=1) <= before + 3e-3 * unit).all()


def test_repeated_line_searches_reach_the_nearest_points(rng):
    corners, points = rng.normal(size=(8, 10)), rng.normal(size=(300, 10))
    weights = np.zeros((300, 8), order="F")
    for _ in range(100):
        improve_weights(points, corners, weights)
    expected = [distance_from_hull(point, corners) for point in points]
    assert_allclose(np.linalg.norm(points - weights @ corners, axis=1), expected, rtol=1e-6)


@seeded
@given(
    clouds(),
    st.integers(1, 7),
    st.sampled_from([0, 0.3]),
    st.sampled_from([None, "bisquare", "huber"]),
    st.sampled_from([None, 10]),
)
def test_any_fit_is_a_valid_factorisation(cells, count, delta, robust, coreset):
    assume(count <= len(np.unique(cells, axis=0)))
    model = ArchetypalAnalysis(count, delta=delta, robust=robust, coreset=coreset, n_init=2)
    model.fit(cells)
    unit = abs(cells).max() or 1
    for factor in model.weights_, model.members_.toarray():
        assert factor.min() >= 0
        assert_allclose(factor.sum(axis=1), 1)
    inside = model.mean_ + (model.archetypes_ - model.mean_) / model.alpha_[:, None]
    assert_allclose(inside / unit, model.members_ @ cells / unit, atol=1e-7)
    assert (np.diff(model.losses_) <= 0).all()
    assert ((model.robust_weights_ >= 0) & (model.robust_weights_ <= 1)).all()
    if not robust and not coreset:
        assert model.losses_[-1] / unit**2 == pytest.approx(model.rss_ / unit**2, 1e-3, 1e-5)


def test_weights_sum_to_one_when_the_corners_are_a_speck(solve, rng):
    points = rng.normal(size=(50, 2))
    for count in 1, 2, 3:
        corners, weights = 1e-17 * rng.normal(size=(count, 2)), np.zeros((50, count))
        solve(corners @ corners.T, points @ corners.T, weights)
        assert_allclose(weights, np.eye(count)[(points @ corners.T).argmax(axis=1)])
