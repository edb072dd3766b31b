"""The model of a study. Each column of the values is one draw of a simulation."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from cellfacet._core.stats import (
    DesignError,
    Study,
    compare,
    compare_jointly,
    effects_over_cells,
    fdr,
    moderate,
    permutation_pvals,
    quantile_bias,
    total_variances,
)

DRAWS = 4000


def study(labels, donors=None, **options):
    return Study(pd.Series(pd.Categorical(labels), name="condition"), donors, **options)


def arms(first, second):
    return np.repeat([0, 1], [first, second])


def rate(pvals):
    return np.mean(np.asarray(pvals) < 0.05)


@pytest.fixture
def cohort(rng):
    labels = {
        "condition": rng.permutation(list("abc") * 8),
        "batch": rng.permutation(list("xyz") * 8),
    }
    table = pd.DataFrame(labels).astype("category")
    return table.assign(age=rng.normal(50, 9, 24), y=rng.normal(size=24), v=rng.uniform(1, 5, 24))


def assert_same_test(found, fit, terms):
    assert_allclose(found.effect[:, 0], fit.params[terms])
    assert_allclose(found.pval[:, 0], fit.pvalues[terms])
    assert_allclose(np.hstack(found.interval()), fit.conf_int().loc[terms])


@pytest.mark.parametrize("batch_as", ["adjust", "donors"])
def test_labels_get_the_weighted_linear_model_of_statsmodels(cohort, batch_as):
    adjust = cohort[["age", "batch"] if batch_as == "adjust" else ["age"]]
    donors = None if batch_as == "adjust" else cohort["batch"].cat.codes.to_numpy()
    found = compare(
        Study(cohort["condition"], donors, adjust, reference="b"),
        cohort[["y"]].to_numpy(),
        variances=cohort[["v"]].to_numpy(),
    )
    term = "C(condition, Treatment('b'))"
    fit = smf.wls(f"y ~ {term} + age + batch", cohort, weights=1 / cohort["v"]).fit()
    assert_same_test(found, fit, [f"{term}[T.a]", f"{term}[T.c]"])


def test_a_number_gets_the_slope_of_statsmodels_and_missing_samples_are_left_out(cohort):
    cohort.loc[3, "age"] = cohort.loc[5, "batch"] = np.nan
    found = compare(Study(cohort["age"], adjust=cohort[["batch"]]), cohort[["y"]].to_numpy())
    assert_same_test(found, smf.ols("y ~ age + batch", cohort).fit(), ["age"])


def test_each_of_three_labels_is_compared_with_the_mean_of_the_rest(cohort):
    cohort = cohort[3:]
    values = cohort[["y"]].to_numpy()
    own = [cohort["condition"] == label for label in "abc"]
    expected = [values[rows].mean(axis=0) - values[~rows].mean(axis=0) for rows in own]
    assert_allclose(compare(Study(cohort["condition"]), values).effect, expected)
    adjusted = Study(cohort["condition"], adjust=cohort[["age", "batch"]])
    assert_allclose(effects_over_cells(adjusted, values), compare(adjusted, values).effect)


def test_partly_paired_samples_get_nearly_the_mixed_model_of_statsmodels(rng):
    donors = np.append(np.arange(40).repeat(2), np.arange(40, 100))
    table = pd.DataFrame({"x": np.arange(140) % 2})
    table["y"] = 0.3 * table["x"] + rng.normal(size=140) + 1.5 * rng.normal(size=100)[donors]
    fit = smf.mixedlm("y ~ x", table, groups=donors).fit()
    found = compare(study(table["x"], donors), table[["y"]].to_numpy())
    assert found.effect.item() == pytest.approx(fit.params["x"], abs=0.1 * fit.bse["x"])
    assert found.se.item() == pytest.approx(fit.bse["x"], rel=0.05)


@pytest.mark.parametrize("size", [3, 8])
def test_equal_clean_designs_get_the_t_test(rng, size):
    values = rng.normal(size=(2 * size, DRAWS)) + 1.5 * arms(size, size)[:, None]
    for donors, test in (None, stats.ttest_ind), (np.tile(range(size), 2), stats.ttest_rel):
        found = compare(study(arms(size, size), donors), values, noise=np.ones(2 * size))
        expected = test(values[size:], values[:size]).pvalue
        clean = ~found.outliers.any(axis=0)
        assert_allclose(found.pval[0, clean], expected[clean])
        assert rate(found.pval) > 0.98 * rate(expected)


def test_a_donor_s_samples_are_averaged_if_they_share_their_label(rng):
    donors = np.arange(30) % 10
    values = rng.normal(size=(30, 5))
    means = values.reshape(3, 10, 5).mean(axis=0)
    expected = stats.ttest_ind(means[4:], means[:4]).pvalue
    assert_allclose(compare(study(donors >= 4, donors), values, robust=False).pval[0], expected)


@pytest.mark.parametrize("between_samples", [0, 0.01, 1])
@pytest.mark.parametrize("counts", [(8, 8), (4, 12)])
def test_an_arm_of_small_samples_stays_at_five_percent(rng, counts, between_samples):
    noise = 1 / np.where(arms(*counts), 600, 40)
    values = rng.normal(size=(16, DRAWS)) * np.sqrt(noise + between_samples)[:, None]
    found = compare(study(arms(*counts)), values, noise=noise)
    assert rate(found.pval) < 0.07


def test_the_interval_leaves_out_zero_exactly_if_p_is_below_five_percent(rng):
    values = rng.normal(size=(9, 200)) + arms(4, 5)[:, None]
    design = study(arms(4, 5), np.array([0, 1, 2, 3, 0, 1, 4, 5, 6]))
    found = compare(design, values, noise=1 / rng.integers(100, 200, 9))
    low, high = found.interval()
    assert 0.1 < rate(found.pval) < 0.9
    assert np.array_equal((low > 0) | (high < 0), found.pval < 0.05)


@pytest.mark.parametrize("correlation", [0.2, 0.9])
@pytest.mark.parametrize(("n_pairs", "n_single"), [(1, 19), (5, 10), (7, 2)])
def test_partly_paired_designs_are_calibrated_and_use_all_donors(
    rng, n_pairs, n_single, correlation
):
    donors = np.append(np.arange(n_pairs).repeat(2), n_pairs + np.arange(n_single))
    treated = np.arange(len(donors)) % 2
    values = np.sqrt(1 - correlation) * rng.normal(size=(len(donors), DRAWS))
    values += np.sqrt(correlation) * rng.normal(size=(donors[-1] + 1, DRAWS))[donors]
    assert rate(compare(study(treated, donors), values).pval) < 0.07
    values += treated[:, None]
    unpaired = stats.ttest_ind(values[1::2], values[::2]).pvalue
    assert rate(compare(study(treated, donors), values).pval) > 0.95 * rate(unpaired)


def test_a_batch_that_mostly_follows_the_condition_makes_no_finding(rng):
    batch = np.roll(arms(12, 12), 2)
    values = rng.normal(size=(24, DRAWS)) + 5 * batch[:, None]
    assert rate(compare(study(arms(12, 12)), values).pval) > 0.99
    adjust = pd.DataFrame({"batch": pd.Categorical(batch)})
    for design in study(arms(12, 12), adjust=adjust), study(arms(12, 12), batch):
        assert 0.035 < rate(compare(design, values).pval) < 0.07


@pytest.mark.parametrize(("size", "paired"), [(3, False), (5, True), (8, False)])
def test_one_outlying_donor_neither_makes_a_finding_nor_hides_one(rng, size, paired):
    design = study(arms(size, size), np.tile(range(size), 2) if paired else None)
    values = rng.normal(size=(2 * size, DRAWS))
    values[0] += 50
    null = compare(design, values)
    assert rate(null.pval) < 0.07
    assert null.outliers[0].mean() > 0.95
    assert rate(compare(design, values + 6 * arms(size, size)[:, None]).pval) > 0.95


def test_an_outlier_in_an_arm_of_two_makes_no_finding(rng):
    values = rng.normal(size=(12, 100))
    values[0] += 50
    assert compare(study(arms(2, 10)), values).pval.min() > 0.2


def test_rounding_does_not_change_p(rng):
    values = rng.integers(3, size=(10, 120)) / 7
    values[:, 0] = 0.1
    jittered = values * (1 + 1e-15 * rng.integers(2, size=values.shape))
    design = study(arms(5, 5))
    assert_allclose(compare(design, jittered).pval, compare(design, values).pval, atol=1e-4)
    for column in range(20):
        pvals = [
            permutation_pvals(design, each[:, [column]], None, 999, 0)
            for each in (values, jittered)
        ]
        assert pvals[0] == pvals[1]


def test_few_permutations_are_all_counted(rng):
    values = rng.normal(size=(10, 1)) + arms(5, 5)[:, None]
    pairs = study(arms(5, 5), np.tile(range(5), 2))
    assert permutation_pvals(pairs, values + 9 * arms(5, 5)[:, None], None, 9999, 0) == 2 / 2**5
    gaps = [abs(values[list(rows)].mean() - values.mean()) for rows in combinations(range(10), 5)]
    expected = np.mean(np.array(gaps) >= gaps[0] - 1e-12)
    assert permutation_pvals(study(arms(5, 5)), values, None, 9999, 0) == pytest.approx(expected)
    signs = Study.of_mean("slope", np.ones(6, bool))
    assert permutation_pvals(signs, abs(values[:6]), None, 99, 0) == 2 / 2**6


def test_random_permutations_agree_with_the_model_on_normal_noise(cohort):
    design = Study(cohort["condition"], cohort["batch"].cat.codes.to_numpy(), cohort[["age"]])
    values = cohort[["y"]].to_numpy()
    found = permutation_pvals(design, values, None, 1999, 0)
    assert_allclose(found, compare(design, values).pval[:, 0], atol=0.05)


@pytest.mark.parametrize("shift", [0, 2, 1000])
def test_the_joint_test_of_points_on_a_line_is_the_t_test(rng, shift):
    values = rng.normal(size=6) + shift * arms(3, 3)
    found = compare_jointly(study(arms(3, 3)), np.outer(values, np.full(25, 0.2)))
    assert_allclose(found.pval, stats.ttest_ind(values[3:], values[:3]).pvalue, rtol=1e-4)
    assert_allclose(found.distance, abs(values[3:].mean() - values[:3].mean()))


def test_the_joint_test_of_three_against_three_has_uniform_p_values(rng):
    design = study(arms(3, 3))
    draws = rng.normal(size=(500, 6, 20)) / np.arange(1, 21)
    pvals = [compare_jointly(design, points).pval.item() for points in draws]
    assert stats.kstest(pvals, "uniform").pvalue > 0.01
    assert (
        rate([compare_jointly(design, points + arms(3, 3)[:, None]).pval for points in draws[:20]])
        > 0.9
    )


@pytest.mark.parametrize("n_slices", [10, 20_000])
def test_the_bias_of_quantiles_is_that_of_simulated_samples(rng, n_slices):
    edges = np.linspace(0, 1, n_slices + 1)
    sizes = np.array([20, 20_000])
    means = [np.sort(rng.exponential(size=(2_000_000 // n, n))).mean(axis=0) for n in sizes]
    steps = [np.repeat(each, sizes.max() // len(each)) for each in means]
    quantiles = np.reshape(steps, (2, 1, n_slices, -1)).mean(axis=3)
    corrected = quantiles - quantile_bias(quantiles, sizes, edges)
    assert np.linalg.norm(np.diff(corrected, axis=0)) < 0.3 * np.linalg.norm(
        np.diff(quantiles, axis=0)
    )


def test_moderation_finds_the_prior_and_gains_power(rng):
    trend = np.linspace(0, 3, DRAWS)
    true = np.exp(trend) * 8 / rng.chisquare(8, DRAWS)
    values = rng.normal(size=(6, DRAWS)) * np.sqrt(true)
    assert np.median(moderate(values.var(axis=0, ddof=1), 5, trend)[1]) == pytest.approx(8, abs=2.5)
    design = study(arms(3, 3))
    assert 0.035 < rate(compare(design, values, trend=trend).pval) < 0.07
    values += 2.5 * np.sqrt(true) * arms(3, 3)[:, None]
    assert rate(compare(design, values, trend=trend).pval) > 1.1 * rate(
        compare(design, values).pval
    )


def test_the_variance_between_samples_is_recovered(rng):
    sampling = rng.uniform(0.2, 0.6, (12, DRAWS))
    values = rng.normal(size=(12, DRAWS)) * np.sqrt(sampling + 2)
    found = total_variances(study(arms(6, 6)), values, sampling, rng.random(DRAWS))
    assert np.mean(found - sampling) == pytest.approx(2, rel=0.05)


def test_a_missing_p_value_is_no_test():
    assert_allclose(fdr(np.array([[0.01, np.nan], [0.04, 0.5]])), [[0.03, np.nan], [0.06, 0.5]])


@pytest.mark.parametrize(
    ("design", "reason"),
    [
        (study([0, 1]), "no replicates"),
        (study(arms(3, 3), arms(3, 3), pair_key="batch"), "2 independent values of 'batch'"),
        (study([0, 0, 0]), "does not vary"),
        (
            study(
                arms(3, 3), adjust=pd.DataFrame({"age": np.arange(6.0), "lane": 5.0 * arms(3, 3)})
            ),
            "'condition' cannot be told apart from 'lane':",
        ),
        (study(list("abcbc"), reference="a").subset(np.arange(5) > 0), "has no sample"),
    ],
)
def test_a_design_that_cannot_answer_says_why(design, reason):
    with pytest.raises(DesignError, match=reason):
        compare(design, np.ones((len(design.key), 1)))
