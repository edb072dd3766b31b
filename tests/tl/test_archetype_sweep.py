from unittest.mock import Mock

import numpy as np
import pytest
from anndata import AnnData
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse
from scipy.spatial import ConvexHull
from sklearn.decomposition import PCA

import cellfacet as cf
from cellfacet._core.archetypes.permutation import shuffled, simplex_test
from cellfacet._core.parallel.workers import Workers, threads
from cellfacet.datasets import simulate_archetypes


def swept(data, counts, **options):
    adata = data if isinstance(data, AnnData) else AnnData(data, obsm={"X_pca": data})
    cf.tl.archetype_sweep(adata, counts, **{"n_bootstrap": 2, "n_permutations": 19} | options)
    return cf.get.archetype_sweep(adata)


@pytest.mark.parametrize("n_dims", [2, 5, 20])
def test_two_states_mixed_in_counts_are_no_simplex(mixture, n_dims):
    table = swept(mixture(2), range(3, 6), n_dims=n_dims)
    assert table.attrs["suggested"] is None
    assert "Only two states" in table.attrs["verdict"]
    assert "mixture of the others" in table["reason"][0]


@pytest.mark.parametrize("n_dims", [4, 20])
def test_three_states_mixed_in_counts_are_a_continuum_of_three(mixture, n_dims):
    table = swept(mixture(3), range(2, 6), n_dims=n_dims).set_index("n_archetypes")
    assert table.attrs["suggested"] == 3
    assert table.attrs["unchecked"] == ""
    assert table.loc[3, "shape"] == "continuum"
    assert (table["reason"] == "").tolist() == [False, True, False, False]


def test_three_states_that_the_embedding_rounds_off_are_found_in_the_genes(rng):
    blob = rng.normal(size=(1000, 2))
    state = np.floor(3 * np.arctan2(blob[:, 0], blob[:, 1]) / (2 * np.pi)) % 3
    counts = rng.poisson(1 + 4 * (state[:, None] == np.arange(90) % 3))
    table = swept(AnnData(counts, obsm={"X_pca": blob}), range(3, 7))
    assert table.attrs["suggested"] == 3
    assert table["tested_on"][0] == "genes"


def test_a_state_that_depth_hides_is_found_by_the_remedy_in_the_verdict(mixture):
    adata = mixture(3, depth=1000)
    assert "regress it out" in swept(adata, range(3, 7), n_dims=4).attrs["verdict"]
    design = np.vander(np.log(adata.layers["counts"].sum(axis=1)), 3)
    adata.obsm["X_pca"] -= design @ np.linalg.lstsq(design, adata.obsm["X_pca"], rcond=None)[0]
    assert swept(adata, range(3, 7), n_dims=4).attrs["suggested"] == 3


def test_counts_and_their_logarithms_give_the_same_distinctness(mixture):
    adata = mixture(3)
    from_counts = swept(adata, 3, n_dims=4)["distinctness"]
    del adata.layers["counts"]
    assert_allclose(swept(adata, 3, n_dims=4)["distinctness"], from_counts, 1e-4)
    adata.X = adata.X / np.log(2)
    adata.uns["log1p"] = {"base": 2}
    adata.raw = adata.copy()
    adata.X = adata.X - 1
    assert_allclose(swept(adata, 3, n_dims=4)["distinctness"], from_counts, 1e-4)


def test_without_usable_genes_the_verdict_says_what_it_did_not_check(adata):
    adata.X -= adata.X.mean(axis=0)
    table = swept(adata, 3)
    assert table.attrs["suggested"] == 3
    assert table["distinctness"].isna().all()
    assert "Not checked, because X has negative values" in table.attrs["verdict"]


@pytest.mark.parametrize("n_dims", [3, 4, 20])
def test_the_mixtures_of_three_cell_lines_have_three_corners(tian, n_dims):
    table = swept(tian, range(2, 7), n_dims=n_dims)
    assert table.attrs["suggested"] == 3
    assert table["pval"].notna().tolist() == [False, True, False, False, False]


def test_a_count_is_not_suggested_because_the_dimensions_run_out():
    adata = simulate_archetypes(600, 7, 6, 0.05)
    assert "no elbow" in swept(adata, 3, n_dims=2)["reason"][0]
    assert swept(adata.obsm["X_pca"][:, :2], 3)["elbow"][0] > 1.5


def test_cells_along_a_curve_are_a_path(rng):
    angle = rng.uniform(0, 3.5, 600)
    curve = np.column_stack([np.cos(angle), np.sin(angle), np.zeros((600, 3))])
    table = swept(curve + rng.normal(0, 0.03, curve.shape), range(3, 7))
    assert (table["shape"] == "path").all()
    assert "no trade-off" in table.attrs["verdict"]


def test_an_outlier_does_not_make_a_triangle_a_path():
    adata = simulate_archetypes(600, 3, 4, 0.05)
    adata.obsm["X_pca"][0, 3] = 50
    assert (swept(adata, range(3, 7))["shape"] == "continuum").all()


def test_treated_and_control_monocytes_are_two_clusters(kang):
    monocytes = kang[kang.obs["cell_type"] == "CD14+ Monocytes"][::4].copy()
    monocytes.obsm["X_pca"] = PCA(10, random_state=0).fit_transform(monocytes.X.toarray())
    cf.tl.archetype_dimensions(monocytes, 20)
    assert 3 <= cf.get.archetype_dimensions(monocytes).attrs["suggested"] <= 12
    table = swept(monocytes, range(2, 7))
    assert table.attrs["suggested"] == 2
    assert (table["shape"] == "clusters").all()


def test_the_scale_of_the_embedding_does_not_matter(adata):
    expected = swept(adata, 3).drop(columns="information_criterion")
    corners = cf.get.archetype_bootstrap(adata)
    adata.obsm["X_pca"] *= 2.0**-200
    assert_frame_equal(swept(adata, 3).drop(columns="information_criterion"), expected)
    assert_allclose(cf.get.archetype_bootstrap(adata) * 2.0**200, corners)


def test_the_genes_of_real_cells_repeat_in_no_dimension_once_shuffled(tian, rng):
    tian.X = rng.permuted(tian.X.toarray(), axis=0)
    cf.tl.archetype_dimensions(tian, 10, n_permutations=99)
    assert cf.get.archetype_dimensions(tian).attrs["suggested"] == 0


@pytest.mark.parametrize("count", range(3, 9))
def test_the_true_count_is_suggested(count):
    table = swept(simulate_archetypes(700, count, 9, 0.05), range(count - 1, count + 3))
    assert table["suggested"].tolist() == [False, True, False, False]
    assert table.attrs["suggested"] == count
    assert (table["shape"] == "continuum").all()


def test_noise_on_the_last_axis_earns_no_corner():
    table = swept(simulate_archetypes(1000, 3, 3, 0.2), [4])
    assert table["pval"][0] == 0.05
    assert table["elbow"][0] > 2
    assert table.attrs["suggested"] is None


@pytest.mark.parametrize("blob", ["round", "tilted", "heavy"])
def test_a_blob_gets_no_suggestion(rng, blob):
    cells = rng.normal(size=(600, 3))
    cells = cells @ rng.normal(size=(3, 3)) if blob == "tilted" else cells
    cells = cells / np.sqrt(rng.chisquare(5, (600, 1))) if blob == "heavy" else cells
    assert not swept(cells, range(2, 6))["suggested"].any()


def test_a_square_is_no_simplex(rng):
    table = swept(rng.random((500, 2)) * [1, 2] @ [[1, 0.5], [0, 1]], [4])
    assert table["elbow"][0] > 2
    assert table.attrs["suggested"] is None


def test_clusters_pass_the_t_ratio_test_but_are_called_clusters(rng):
    cells = 8 * np.eye(3)[rng.choice(3, 600, p=[0.6, 0.3, 0.1])] + rng.normal(size=(600, 3))
    row = swept(cells, [3]).iloc[0]
    assert row["t_ratio_pval"] == 1 / 20  # the observed statistic counts
    assert row["shape"] == "clusters"
    assert swept(simulate_archetypes(600, 3, 3, concentration=0.4), [3])["shape"][0] == "continuum"


def test_p_values_of_gaussian_cells_are_uniform(rng):
    blobs = (rng.normal(size=(60, 3)) @ rng.normal(size=(3, 3)) for _ in range(60))
    tests = [simplex_test(blob, 3, shuffled, 19, rng, Workers()) for blob in blobs]
    for name in "pval", "t_ratio_pval":
        pvals = np.array([getattr(test, name) for test in tests])
        assert 0.01 <= np.mean(pvals <= 0.1) <= 0.22
        assert pvals.mean() == pytest.approx(0.58, abs=0.12)  # stopping early rounds them up


def test_many_threads_start_few_fits_in_vain_before_a_test_stops(rng):
    blob = rng.normal(size=(200, 3))
    counts = []
    for n_jobs in 1, 32:
        scramble = Mock(side_effect=shuffled)
        with threads(n_jobs) as workers:
            simplex_test(blob, 3, scramble, 99, np.random.default_rng(0), workers)
        counts.append(len(scramble.call_args_list))
    assert counts[0] < 60
    assert counts[1] <= counts[0] + 4


def test_the_figures_follow_their_definitions():
    adata = simulate_archetypes(300, 3, 2, 0.1)
    cells, row = adata.obsm["X_pca"], swept(adata, [3], n_bootstrap=8).iloc[0]
    model = cf.ArchetypalAnalysis(3).fit(cells)
    ratio = np.cov(model.weights_.dot(model.archetypes_).T) @ np.linalg.inv(np.cov(cells.T))
    criterion = np.log(model.rss_ / 600) + 2 * 5 / np.trace(ratio)
    volumes = ConvexHull(model.archetypes_).volume / ConvexHull(cells).volume
    assert row["variance_explained"] == pytest.approx(model.variance_explained_, abs=1e-4)
    assert row["information_criterion"] == pytest.approx(criterion, abs=0.01)
    assert row["t_ratio"] == pytest.approx(volumes, abs=0.02)
    assert row["held_out_variance_explained"] < row["variance_explained"]

    clouds = cf.get.archetype_bootstrap(adata)
    moves = clouds.drop(0).to_numpy().reshape(8, 3, 2) - clouds.loc[0].to_numpy()
    spread = np.sqrt(np.mean(np.sum(moves**2, axis=2), axis=0) / cells.var(axis=0).sum())
    assert_allclose(clouds.attrs["spread"], spread)
    assert 0 < row["bootstrap_spread"] == pytest.approx(spread.mean())
    assert spread.max() < 0.5  # a mismatched corner would be 3


def test_the_bootstrap_spread_is_that_of_whole_fits_to_resampled_real_cells(kang, rng):
    points = kang.obsm["X_pca"][:2500, :10].astype(float)

    def ends(cells):
        found = cf.ArchetypalAnalysis(2, random_state=0).fit(cells).archetypes_
        return found[found[:, 0].argsort()]

    moves = np.array([ends(rng.choice(points, len(points))) for _ in range(30)]) - ends(points)
    spread = np.sqrt(np.mean(np.sum(moves**2, axis=2), axis=0) / points.var(axis=0).sum())
    row = swept(points, [2], n_bootstrap=30).iloc[0]
    assert row["bootstrap_spread"] == pytest.approx(spread.mean(), rel=0.35)


def test_a_surplus_archetype_is_unsteady():
    spread = swept(simulate_archetypes(600, 3, 8), [3, 4], n_bootstrap=8)["bootstrap_spread"]
    assert spread[1] > 2 * spread[0]


def test_a_robust_sweep_sees_past_outliers(rng):
    adata = simulate_archetypes(600, 3, 5, 0.05)
    adata.obsm["X_pca"][:5] = 100 * rng.normal(size=(5, 5))
    table = swept(adata, [2, 3, 4], robust="bisquare")
    assert [table.attrs[name] for name in ("suggested", "n_cells", "n_isolated")] == [3, 595, 5]


@pytest.mark.parametrize("repeats", [1, 3])
def test_resamples_with_few_distinct_cells_are_fitted(rng, repeats):
    table = swept(rng.normal(size=(6, 4)).repeat(repeats, axis=0), [5, 6], n_bootstrap=10)
    assert table["variance_explained"][1] == pytest.approx(1)
    assert np.isfinite(table[["bootstrap_spread", "pval", "elbow"]]).all(axis=None)


def test_threads_and_other_counts_do_not_change_a_row(adata):
    alone = swept(adata, 3, n_jobs=1, max_cells=200)
    assert alone.attrs["n_cells"] == 200
    assert_frame_equal(alone, swept(adata, [5, 3], n_jobs=3, max_cells=200)[:1])


@pytest.mark.parametrize(
    ("counts", "options", "cause"),
    [
        ([1, 2], {}, "at least 2"),
        ([], {}, "is empty"),
        (range(2, 10**9), {}, "over 50 counts"),
        ([3], {"n_bootstrap": 10**9}, "n_bootstrap.*1,?000"),
        ([3], {"n_permutations": 10**9}, "n_permutations.*10,?000"),
        ([3, 200], {}, "is 200, above the limit of 100"),
        ([80], {"mask": np.arange(300) < 60}, "60 distinct cells"),
        ([3], {"n_permutations": 5}, "n_permutations.* 19"),
        ([2], {"mask": np.arange(300) < 4}, "needs 5 cells"),
    ],
)
def test_a_bad_sweep_is_refused(adata, counts, options, cause):
    with pytest.raises(ValueError, match=cause):
        swept(adata, counts, **options)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.csc_array])
@pytest.mark.parametrize(("cells", "genes"), [(400, 300), (60, 300)])
def test_the_dimensions_above_shuffled_genes_are_those_of_the_simplex(form, cells, genes):
    adata = simulate_archetypes(cells, 4, 3, n_genes=genes)
    counts = adata.X.toarray()
    adata.X = form(counts)
    cf.tl.archetype_dimensions(adata, 8, n_permutations=5)
    table = cf.get.archetype_dimensions(adata)
    expected = PCA(8, svd_solver="full").fit(counts).explained_variance_
    assert_allclose(table["variance"], expected, rtol=1e-4)
    assert table.attrs["suggested"] == 3


@pytest.mark.parametrize("flag", [bool, np.int32])
def test_only_the_variable_genes_are_shuffled(rng, flag):
    adata = simulate_archetypes(300, 3, 2, n_genes=60)
    adata.X = np.hstack([adata.X.toarray()[:, :30], rng.poisson(2, (300, 30))])
    adata.var["highly_variable"] = (np.arange(60) >= 30).astype(flag)
    cf.tl.archetype_dimensions(adata)
    assert cf.get.archetype_dimensions(adata).attrs == {
        "suggested": 0,
        "n_cells": 300,
        "n_genes": 30,
    }
    cf.tl.archetype_dimensions(adata, mask_var=None)
    assert cf.get.archetype_dimensions(adata).attrs["suggested"] == 2


def test_too_few_genes_to_tell_the_corners_apart_are_named(adata):
    adata = adata[:, :2].copy()
    cf.tl.archetype_sweep(adata, [2, 3], n_bootstrap=1, n_permutations=19)
    table = cf.get.archetype_sweep(adata)
    assert table["distinctness"].isna().tolist() == [False, True]
    assert "only 2 genes" in table.attrs["unchecked"]
    cf.tl.archetypes(adata, 3)
    cf.tl.archetype_diagnostics(adata)
    assert "fewer genes than archetypes" in cf.get.archetype_diagnostics(adata).attrs["unchecked"]
