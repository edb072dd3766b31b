import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from cellfacet import normalized_variance, smooth_feature_sizes, subsampled_derivatives

BOTH = {"sample_variance": True, "sample_range": True}


def test_the_cells_curves_match_pcafold(case):
    curves = normalized_variance(case["X"], case["Y"], **BOTH)
    for name in BOTH:
        expected = case[f"{name}_first_variable_first_20_rows"]
        assert_allclose(getattr(curves, name)[:20, :, 0], expected, atol=1e-9)


def test_maps_and_their_smoothers_match_pcafold(folded):
    curves = normalized_variance(folded["X"], folded["Y"], **BOTH)
    expected = folded["feature_size_first_variable"]
    assert_allclose(curves.feature_size_map(cutoff=10)[:, 0], expected["from_range_cutoff_10"])
    sizes = curves.feature_size_map("variance")
    assert_allclose(sizes[:, 0], expected["from_variance_cutoff_1"])
    for method, smooth in expected["from_variance_smoothed_10_neighbors"].items():
        assert_allclose(smooth_feature_sizes(folded["X"], sizes, method)[:, 0], smooth)


def test_a_map_starts_at_the_chosen_bandwidth(folded):
    curves = normalized_variance(folded["X"], folded["Y"], sample_range=True)
    start = curves.bandwidths[8]
    capped = np.minimum(curves.feature_size_map(), start)
    assert_allclose(curves.feature_size_map(start=1.05 * start), capped)


@pytest.mark.parametrize("dims", [1, 2, 3, 8])
def test_the_fast_paths_give_every_cells_curves(rng, draw, dims):
    points = draw(1100, dims)
    values = np.column_stack([np.tanh(points[:, 0]), rng.normal(size=len(points))])
    curves = normalized_variance(points, values, [0.002, 0.11, 1.3, 40], scale=None, **BOTH)
    distances, total = cdist(points, points), curves.global_variance
    for b, bandwidth in enumerate(curves.bandwidths):
        ranges = [np.ptp(values[row <= bandwidth], axis=0) for row in distances]
        assert_allclose(curves.sample_range[:, b] * total, np.square(ranges), atol=1e-4)
        kernel = np.exp(-(np.minimum(distances / bandwidth, 20) ** 2))
        residuals = abs(values - kernel @ values / kernel.sum(axis=1, keepdims=True))
        assert_allclose(np.sqrt(curves.sample_variance[:, b] * total), residuals, atol=5e-3)


@pytest.mark.parametrize("n_cells", [16_000, 60_000])
def test_grids_keep_their_accuracy_where_many_cells_share_a_node(rng, n_cells):
    """The first size is about the most that a grid adds up in float32."""
    points = rng.integers(2, size=(n_cells, 2)) + rng.normal(size=(n_cells, 2)) / 50
    values = np.column_stack([points[:, 0] > 0.5, rng.normal(size=n_cells)])
    bandwidths = np.geomspace(0.3, 30, 7)
    curves = normalized_variance(points, values, bandwidths, scale=None, sample_variance=True)
    found = np.sqrt(curves.sample_variance[:50] * curves.global_variance)
    for b, bandwidth in enumerate(bandwidths):
        kernel = np.exp(-cdist(points[:50], points, "sqeuclidean") / bandwidth**2)
        residuals = abs(values[:50] - kernel @ values / kernel.sum(axis=1, keepdims=True))
        assert_allclose(found[:, b], residuals, atol=1e-3)


def test_smoothing_in_many_dimensions_uses_the_nearest_cells(rng):
    points, sizes = rng.normal(size=(300, 20)), rng.random(300)
    expected = sizes[cdist(points, points).argsort(axis=1)[:, :7]].mean(axis=1)
    assert_allclose(smooth_feature_sizes(points, sizes, "mean", 7, scale=None), expected)


def test_a_folds_peak_moves_under_subsampling_and_a_features_stays(rng):
    t, other = rng.uniform(-1, 1, 4000), rng.random(4000)
    points = np.column_stack([abs(t), other])  # folded in half
    values = np.column_stack([t, np.sin(6 * other)])
    found = subsampled_derivatives(points, values, [1, 1 / 16], np.geomspace(1e-3, 3, 40))
    whole, thinned = found.derivative_bandwidths[found.derivative.argmax(axis=1)]
    assert_allclose(thinned / whole, [4, 1], rtol=0.25)  # spacing goes with the root, in a plane


def test_all_of_the_cells_give_the_plain_derivative(folded):
    found = subsampled_derivatives(folded["X"], folded["Y"], 1)
    assert_allclose(found.derivative[0].T, folded["derivative"], atol=1e-9)
    assert_allclose(found.max_derivative[0], folded["max_derivative"])


def test_a_variable_that_a_subsample_misses_adds_zeros(rng):
    found = subsampled_derivatives(rng.random(500), np.arange(500) == 0, [0.01], n_repeats=2)
    assert not found.derivative.any()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: normalized_variance(x, x).feature_size_map(), "sample_range=True"),
        (lambda x: normalized_variance(x, x, **BOTH).feature_size_map(cutoff=200), "percentage"),
        (lambda x: smooth_feature_sizes(x, x, "mode"), "method must be one of"),
        (lambda x: smooth_feature_sizes(x, x[1:]), "sizes has 49"),
        (lambda x: subsampled_derivatives(x, x, [50]), "at most 1"),
        (lambda x: subsampled_derivatives(x, x, [0.01]), "2 or more of 50"),
    ],
)
def test_bad_options_are_refused_with_their_cause(rng, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(rng.random(50))


@pytest.mark.parametrize("n_neighbors", [1, 7, 100, 211])
def test_smoothing_finds_the_nearest_cells_in_many_dimensions(rng, n_neighbors):
    points, sizes = rng.normal(size=(211, 12)), rng.random(211)
    nearest = cdist(points, points).argsort(axis=1)[:, :n_neighbors]
    found = smooth_feature_sizes(points, sizes, "mean", n_neighbors, scale=None)
    assert_allclose(found, sizes[nearest].mean(axis=1))
