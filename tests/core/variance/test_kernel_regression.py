import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.utils.estimator_checks import parametrize_with_checks

from cellfacet import KernelRegression

ISOTROPIC, ANISOTROPIC = "nearest_neighbors_isotropic", "nearest_neighbors_anisotropic"


def brute_force(points, values, queries, bandwidths):
    steps = (points - queries[:, None]) / bandwidths[:, None]
    return softmax(-(steps**2).sum(axis=2), axis=1) @ values


@parametrize_with_checks([KernelRegression(), KernelRegression(1.0)])
def test_it_is_a_scikit_learn_regressor(estimator, check):
    check(estimator)


def test_every_form_of_bandwidth_matches_pcafold(folded):
    for case in folded["kernel_regression"]["cases"]:
        fitted = case.get("bandwidth", case.get("bandwidth_per_dimension", 1))
        per_query = case.get("bandwidth_per_query", case.get("bandwidth_per_query_and_dimension"))
        model = KernelRegression(fitted, n_neighbors=case.get("n_neighbors", 10))
        model.fit(folded["X"], folded["Y"])
        predicted = model.predict(folded["kernel_regression"]["query"], per_query)
        assert_allclose(predicted, case["predicted"], atol=1e-9)


@pytest.mark.parametrize("dims", [1, 2, 3, 7])
def test_the_fast_paths_match_brute_force(rng, draw, limits, dims):
    limits(_EXACT_PAIRS=0)
    points = draw(3000, dims)
    queries = draw(1000, dims) + rng.normal(size=(1000, dims)) / 500
    queries[1] += 300
    values = np.column_stack([np.tanh(points[:, 0]), rng.normal(size=len(points))])
    model, steps = KernelRegression(1).fit(points, values), abs(points - queries[1:80, None])
    forms = [
        0.01,
        0.2,
        5,
        rng.uniform(0.1, 1, (1, dims)),
        *np.split(rng.uniform(0.02, 0.3, (1000, dims + 1)), [1], axis=1),
    ]
    widths = [np.broadcast_to(form, queries.shape)[1:80] for form in forms]
    widths.append(np.sort(np.linalg.norm(steps, axis=2), axis=1)[:, 9:10])
    for form, width in zip([*forms, ISOTROPIC], widths, strict=True):
        expected = brute_force(points, values, queries[1:80], width)
        assert_allclose(model.predict(queries, form)[1:80], expected, atol=4e-3)


@pytest.mark.parametrize("bandwidth", [1e-300, 1e-3, 1, [1, 2], ANISOTROPIC])
def test_a_far_query_or_a_tiny_bandwidth_gives_the_nearest_value(bandwidth):
    model = KernelRegression(bandwidth, n_neighbors=1).fit([[0, 0], [9, 1], [19, 2]], [5, 6, 7])
    assert model.predict([[9, 1]]) == pytest.approx(6)
    if bandwidth is not ANISOTROPIC:
        assert_allclose(model.predict([[1e30, 0], [-1e9, 5]]), [7, 5])


def test_leave_one_out_finds_the_brute_force_optimum(rng):
    points = rng.uniform(0, 50, (300, 1))
    values = np.sin(points[:, 0] / 3) + rng.normal(size=300) / 2
    squared = (points - points.T) ** 2 + np.diag(np.full(300, np.inf))
    grid = np.geomspace(0.1, 20, 200)
    errors = [np.sum((values - softmax(-squared / s**2, axis=1) @ values) ** 2) for s in grid]
    chosen = KernelRegression().fit(points, values).bandwidth_
    assert chosen == pytest.approx(grid[np.argmin(errors)], rel=0.03)


@pytest.mark.parametrize(
    ("fitted", "given", "cause"),
    [
        (0, None, "must be positive"),
        ([1, 2, 3], None, "per query go to predict"),
        ("nearest", None, "must be one of"),
        (ISOTROPIC, None, "n_neighbors=10, but X has 3"),
        (1, np.ones(5), r"shape \(5,\)"),
    ],
)
def test_a_bad_bandwidth_is_refused_with_its_cause(fitted, given, cause):
    points = np.eye(3, 2)
    with pytest.raises(ValueError, match=cause):
        KernelRegression(fitted).fit(points, [1, 2, 3]).predict(points, given)


def test_a_tiny_bandwidth_tells_apart_two_cells_that_nearly_tie():
    """So many pairs take the tree, whose search lists both cells."""
    places = np.arange(-3000.0, 3001)
    queries = places[:-1] + 0.5 - 1e-13
    found = KernelRegression(1e-9).fit(places[:, None], places).predict(queries[:, None])
    is_resolved = abs(queries) < 50  # further out, float64 loses the difference
    assert_allclose(found[is_resolved], places[:-1][is_resolved], atol=1e-3)
