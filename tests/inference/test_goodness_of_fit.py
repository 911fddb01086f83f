import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, stats

import emcli
from tests.inference.samples import SAMPLERS, fit_sample, has_poor_fit_warning
from tests.support import (
    FAITHFUL,
    HEIGHTS,
    PENGUINS,
    ROOT,
    get_warning_codes,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)


def compute_kuiper_statistic(cdf, x):
    return sum(stats.kstest(x, cdf, alternative=side).statistic for side in ("less", "greater"))


def test_kuiper_statistic_matches_scipy():
    x = np.random.default_rng(0).gamma(3, size=2000)
    result = emcli.fit(x, k=1).goodness_of_fit
    distribution, worst_range = stats.norm(x.mean(), x.std()), result["worst_range"]
    assert result["statistic"] == approx(
        compute_kuiper_statistic(distribution.cdf, x), abs=2 / len(x)
    )
    assert worst_range["observed"] == approx(
        np.mean((worst_range["low"] < x) & (x < worst_range["high"])), abs=2e-3
    )
    assert worst_range["expected"] == approx(
        distribution.cdf(worst_range["high"]) - distribution.cdf(worst_range["low"]), abs=2e-3
    )


@pytest.mark.parametrize("mean", [0.1, 4, 2000])
def test_poisson_fit_to_overdispersed_counts_warns(mean):
    x = np.random.default_rng(0).negative_binomial(mean / 7, 1 / 8, 600)
    poisson, counts = emcli.fit(x, dist="poisson", k=1), np.arange(-1, x.max() + 1)
    differences = stats.ecdf(x).cdf.evaluate(counts) - stats.poisson.cdf(counts, x.mean())
    assert poisson.goodness_of_fit["statistic"] == approx(np.ptp(differences), abs=1e-5)
    assert has_poor_fit_warning(poisson)


def test_only_large_distances_warn():
    result = run_expecting_success("mle", FAITHFUL, "-c", "waiting")
    assert "Kuiper's statistic" in result.out
    assert "between 55 and 75" in result.err
    assert get_warning_codes(run_fit("mle", HEIGHTS)) == []
    nearly_normal = np.random.default_rng(0).standard_t(15, 50_000)
    assert not has_poor_fit_warning(emcli.fit(nearly_normal, k=1))


@pytest.mark.parametrize("options", [{"fix": "means", "accelerate": True}, {"max_iter": 1}])
def test_fixed_or_stopped_run_does_not_warn(options):
    result = emcli.fit(FAITHFUL, columns="waiting", init_means=[60, 61], **options)
    assert result.goodness_of_fit["statistic"] > result.goodness_of_fit["threshold"]
    assert not has_poor_fit_warning(result)


def test_false_positive_rate_is_low():
    warnings = [
        has_poor_fit_warning(fit_sample(name, n, seed=0))
        for name in SAMPLERS
        for n in (20, 100, 400)
    ]
    assert np.mean(warnings) < 0.02


def test_poor_fit_is_detected_under_censoring():
    table, keywords = SAMPLERS["censored Weibull"](np.random.default_rng(0), 1500)
    assert has_poor_fit_warning(
        emcli.fit(table, columns="x", k=1, **keywords | {"dist": "exponential"})
    )


def test_latent_classes_get_g_squared():
    table = pd.read_csv(PENGUINS)[["species", "island", "sex"]].dropna()
    result = emcli.fit(table, dist="categorical", k=1).goodness_of_fit
    counts = stats.contingency.crosstab(*table.to_numpy(str).T).count
    test = stats.chi2_contingency(counts, lambda_="log-likelihood")
    assert (result["statistic"], result["df"]) == (approx(test.statistic), test.dof)


def test_common_fits_do_not_import_scipy():
    script = (
        "import sys, emcli; x = [1, 2, 2, 3, 5, 9]\n"
        "assert all(emcli.fit(x, dist=d, k=1).goodness_of_fit for d in ('normal', 'poisson'))\n"
        "assert 'scipy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_quantiles_of_a_mixture():
    flags = "-k", 2, "--starts", 2, "--quantiles", "1e-9,0.5,0.99", "--bootstrap", 20
    record = run_fit("gmm", FAITHFUL, "-c", "waiting", *flags)

    def compute_cdf_error(x, probability):
        components = record["components"]
        return (
            sum(c["weight"] * stats.norm.cdf(x, *c["mean"], *c["sd"]) for c in components)
            - probability
        )

    for entry in record["quantiles"]:
        assert entry["value"] == approx(
            optimize.brentq(compute_cdf_error, 0, 200, entry["probability"])
        )
        assert entry["ci_low"] < entry["value"] < entry["ci_high"]


def test_quantiles_of_counts_are_those_before_truncation():
    path, probabilities = write_csv(x=[1, 1, 1, 2, 2, 3, 1, 4]), [0.1, 0.5, 0.999]
    flags = "--dist", "poisson", "--truncated", "1,inf", "--quantiles", "0.1,0.5,0.999"
    record = run_fit("mle", path, *flags)
    expected = stats.poisson.ppf(probabilities, record["components"][0]["rate"])
    assert [entry["value"] for entry in record["quantiles"]] == expected.tolist()
    assert "Quantiles of x, before truncation" in run_expecting_success("mle", path, *flags).out


def test_quantiles_of_heavy_tailed_counts():
    x, probabilities = np.random.default_rng(0).negative_binomial(0.1, 0.05, 300), [0.5, 0.999]
    result = emcli.fit(x, dist="negbin", k=1, quantiles=probabilities)
    size, mean = result.components[0]["size"], result.components[0]["mean"]
    expected = stats.nbinom.ppf(probabilities, size, size / (size + mean))
    assert [entry["value"] for entry in result.quantiles] == expected.tolist()


def test_quantiles_require_one_numeric_column():
    assert "one column" in run_expecting_error("mle", FAITHFUL, "--quantiles", 0.5, code=2)
    assert "categorical" in run_expecting_error(
        "mix", PENGUINS, "-c", "island", "--quantiles", 0.5, code=2
    )
    assert "below 1" in run_expecting_error("mle", HEIGHTS, "--quantiles", 95, code=2)


def test_t_converges_quickly_to_its_df_bound():
    assert run_fit("mle", FAITHFUL, "-c", "waiting", "--dist", "t")["iterations"] < 20


@pytest.mark.parametrize("edge", [0, 0.1, -7, 1e6])
def test_the_worst_range_has_the_bounds_as_written(edge):
    bins = pd.DataFrame({"low": edge + 10 * np.arange(5), "rows": [300, 20, 10, 20, 100]})
    bins["high"] = bins.low + 10
    result = emcli.fit(bins, interval=("low", "high"), row_weights="rows", k=1)
    worst = result.goodness_of_fit["worst_range"]
    assert (worst["low"], worst["high"]) == (edge, edge + 10)
    assert f"between {edge:.12g} and {edge + 10:.12g}," in result.warnings[-1]["message"]


def test_zero_inflation_is_not_suggested_where_zeros_are_fewer_than_expected():
    counts = np.r_[0, np.random.default_rng(0).binomial(4, 0.8, 500)]
    (warning,) = emcli.fit(counts, dist="poisson", k=1).warnings
    assert (warning["code"], "--masses" in warning["message"]) == ("poor-fit", False)
