"""The statistics behind `check`, against SciPy, and their properties."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import emcli
from emcli.inference.drift.proportions import compare_proportions
from emcli.inference.drift.tally import THRESHOLDS, Tally, tally_columns
from emcli.results.codec import decode_model
from emcli.rows import Rows


def draw_latencies(n, seed):
    return np.random.default_rng(seed).lognormal(4, 0.5, n)


def draw_correlated(n, correlation, seed):
    rng = np.random.default_rng(seed)
    return rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], n)


@pytest.fixture(scope="module")
def latency_fit():
    return emcli.fit(draw_latencies(2000, 0), dist="lognormal", k=1)


def get_scipy_lognormal(fit):
    (component,) = fit.components
    return stats.lognorm(component["sdlog"], scale=np.exp(component["meanlog"]))


def test_the_proportion_test_is_the_g_test_with_half_a_row_moved():
    table = [[100.5, 899.5], [79.5, 420.5]]
    expected = stats.chi2_contingency(table, correction=False, lambda_="log-likelihood")
    test = compare_proportions(0.1, 1000, 0.16, 500)
    assert test.p_value == approx(expected.pvalue / 2)
    assert test.shift == approx(stats.norm.ppf(0.16) - stats.norm.ppf(0.1))


def test_the_tally_counts_the_rows_above_scipys_quantiles(latency_fit):
    x = draw_latencies(20_000, 1)  # enough rows for the CDF to be interpolated
    tally = tally_columns(decode_model(latency_fit.to_dict()), Rows(x[None]))[0]
    quantiles = get_scipy_lognormal(latency_fit).ppf(THRESHOLDS)
    assert tally.above == approx((x > quantiles[:, None]).sum(1), abs=1)


def test_counts_in_their_exact_proportions_are_uniform():
    fit = emcli.fit(np.array([1, 2, 3, 6] * 10), dist="poisson", k=1)
    counts = np.arange(40.0)
    rows = Rows(counts[None], stats.poisson.pmf(counts, 3))
    with np.errstate(all="ignore"):
        assert tally_columns(decode_model(fit.to_dict()), rows)[0].above == approx(1 - THRESHOLDS)


def test_the_sample_is_bounded_and_independent_of_the_parts():
    rows, samples = Rows(np.arange(50_000.0)[None]), []
    for part_size in (50_000, 777):
        tally = Tally(1000)
        for part in rows.split(part_size):
            tally.add_rows(part, {})
        samples.append(tally.get_sample().x[0])
    assert np.array_equal(*samples)
    assert 400 < samples[0].size <= 1000
    assert stats.kstest(samples[0], stats.uniform(0, 50_000).cdf).pvalue > 0.01


def test_the_reported_quantiles_and_proportions(latency_fit):
    x, fitted = 1.18 * draw_latencies(2000, 1), get_scipy_lognormal(latency_fit)
    (change,) = latency_fit.check(x).changes
    assert (change.kind, change.direction) == ("above", "higher")
    assert change.expected == approx(fitted.sf(change.value))
    assert change.observed == approx((x > change.value).mean())
    assert [quantile.probability for quantile in change.quantiles] == [0.5, 0.9, 0.99]
    for probability, expected, observed, percent in change.quantiles:
        assert expected == approx(fitted.ppf(probability))
        assert observed == np.quantile(x, probability, method="inverted_cdf")
        assert percent == approx(100 * (observed / expected - 1))


def test_a_censored_median_is_near_kaplan_meiers():
    def draw_lifetimes(scale, seed):
        rng = np.random.default_rng(seed)
        time, limit = scale * rng.weibull(1.5, 1500), rng.uniform(0, 30, 1500)
        return pd.DataFrame({"time": np.minimum(time, limit), "event": time < limit})

    fit = emcli.fit(draw_lifetimes(10, 0), columns="time", event="event", dist="weibull", k=1)
    assert fit.check(draw_lifetimes(10, 1))
    new = draw_lifetimes(7, 2)
    cdf = stats.ecdf(stats.CensoredData.right_censored(new.time, ~new.event)).cdf
    median = fit.check(new).changes[0].quantiles[0]
    assert median.observed == approx(cdf.quantiles[cdf.probabilities >= 0.5][0], rel=0.02)


def test_a_change_confined_to_the_tail(latency_fit):
    x = draw_latencies(2000, 1)
    (change,) = latency_fit.check(np.where(x > np.quantile(x, 0.98), 2 * x, x)).changes
    percents = {quantile.probability: quantile.percent for quantile in change.quantiles}
    assert abs(percents[0.5]) < 5
    assert percents[0.99] > 70


def test_a_small_baseline_causes_no_false_alarms():
    new, ks_failures = draw_latencies(5000, 100), 0
    for seed in range(15):
        fit = emcli.fit(draw_latencies(25, seed), dist="lognormal", k=1)
        assert fit.check(new, tolerance=0)
        ks_failures += stats.kstest(new, get_scipy_lognormal(fit).cdf).pvalue < 0.01
    assert ks_failures > 10  # a test that treats the fit as exact


def test_the_tolerance_is_in_standard_deviations():
    fit = emcli.fit(stats.norm.ppf((np.arange(1000) + 0.5) / 1000), k=1)
    fit = emcli.Fit(fit.to_dict() | {"n": 1e9, "goodness_of_fit": {}})
    x = stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000) + 0.06
    assert fit.check(x)
    assert fit.check(x, tolerance=0.05).changes[0].shift == approx(0.06, abs=0.005)


def test_a_wrong_family_passes_until_the_values_change():
    fit = emcli.fit(draw_latencies(2000, 0).round(), k=1)
    x = draw_latencies(5000, 1)
    assert fit.check(x.round())
    assert fit.check((0.82 * x).round(), direction="higher")
    result = fit.check((1.18 * x).round(), direction="higher")
    assert not result
    assert "fits its own rows poorly" in result.notes[0]


def test_a_change_in_correlation_alone():
    fit = emcli.fit(draw_correlated(1000, 0, 0), k=1, covariance="full")
    assert fit.check(draw_correlated(1000, 0, 1))
    x = draw_correlated(1000, 0.5, 1)
    (change,) = fit.check(x).changes
    assert (change.kind, change.columns) == ("correlation", ("x1", "x2"))
    assert change.observed == approx(stats.pearsonr(*x.T).statistic, abs=0.02)


def test_a_change_in_dependence_between_categories():
    def draw_answers(seed):
        rng = np.random.default_rng(seed)
        is_keen = rng.random((1000, 1)) < 0.5
        answers = np.where((rng.random((1000, 4)) < 0.9) == is_keen, "agree", "differ")
        return pd.DataFrame(answers, columns=[*"abcd"])

    fit, new = emcli.fit(draw_answers(0), dist="categorical", k=2), draw_answers(1)
    assert fit.check(new)
    assert fit.check(new.assign(a=new.a.mask(new.index % 2 == 0)))  # a different log-density
    (change,) = fit.check(new.assign(a=new.a.to_numpy()[::-1])).changes
    assert change.kind == "log-density"
    assert change.observed < change.expected
