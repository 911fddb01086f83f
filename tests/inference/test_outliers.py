import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import special, stats

import emcli
from tests.support import (
    FAITHFUL,
    HEIGHTS,
    draw_customers,
    run_emcli,
    run_expecting_success,
    write_file,
)

TAIL_PROBABILITIES = np.array([0.5, 1e-2, 1e-4, 1e-8])


def predict_tails(fit, rows):
    return fit.predict(rows, outliers=0.01).tail_probability.to_numpy()


@pytest.mark.parametrize(("dist", "d"), [("normal", 1), ("normal", 8), ("t", 3)])
def test_elliptical_tails_match_closed_form(dist, d):
    fit = emcli.fit(np.random.default_rng(0).standard_t(5, (200, d)), dist=dist, k=1)
    (c,) = fit.components
    squared_distances = (
        d * stats.f.isf(TAIL_PROBABILITIES, d, c["df"])
        if dist == "t"
        else stats.chi2.isf(TAIL_PROBABILITIES, d)
    )
    axis = np.linalg.cholesky(c.get("scale") or c["covariance"])[:, 0]
    assert predict_tails(fit, c["mean"] + np.outer(np.sqrt(squared_distances), axis)) == approx(
        TAIL_PROBABILITIES, rel=0.05
    )


def test_missing_values_are_marginalized():
    fit = emcli.fit(FAITHFUL, k=1)
    (c,) = fit.components
    rows = {
        "eruptions": np.nan,
        "waiting": c["mean"][1] + c["sd"][1] * stats.norm.isf(TAIL_PROBABILITIES / 2),
    }
    assert predict_tails(fit, pd.DataFrame(rows)) == approx(TAIL_PROBABILITIES, rel=0.05)


def test_tail_includes_tied_outcomes():
    fit = emcli.fit(np.array([3, 4, 5, 6, 7]), dist="binomial", trials=10, k=1)
    expected = [stats.binomtest(successes, 10).pvalue for successes in range(11)]
    assert predict_tails(fit, np.arange(11)) == approx(expected)


def test_tail_is_conditional_on_exposure():
    rng = np.random.default_rng(0)
    years, counts = rng.uniform(1, 2, 60), np.arange(100)[:, None]
    table = pd.DataFrame({"x": rng.poisson(5 * years), "years": years})
    fit = emcli.fit(table, dist="poisson", exposure="years", k=1)
    distribution = stats.poisson(fit.components[0]["rate"] * years)
    expected = (
        distribution.pmf(counts) * (distribution.pmf(counts) <= distribution.pmf(table.x))
    ).sum(0)
    actual, is_small = predict_tails(fit, table), expected < 0.04
    assert is_small.any()
    assert actual[is_small] == approx(expected[is_small])
    assert (actual > 0.97 * expected).all()


@pytest.mark.parametrize(
    ("data", "keywords"),
    [
        (draw_customers(), {"dist": "auto", "exclude": ["segment", "months"]}),
        (FAITHFUL, {"noise": True}),
        (FAITHFUL, {"columns": "waiting", "dist": "gamma", "truncated": "43,96"}),
    ],
)
def test_about_p_of_simulated_rows_are_flagged(data, keywords):
    fit = emcli.fit(data, k=2, starts=2, **keywords)
    rows = fit.simulate(20_000, seed=1)
    rows = rows.mask(np.random.default_rng(0).random(rows.shape) < 0.1).dropna(how="all")
    actual = predict_tails(fit, rows)
    assert [np.mean(actual < 0.1), np.mean(actual < 0.01)] == approx([0.1, 0.01], rel=0.2)
    assert predict_tails(fit, rows[:5]) == approx(actual[:5], rel=1e-12)


def test_interval_is_scored_at_its_densest_point():
    fit = emcli.fit(HEIGHTS, k=1)
    wide, distant, bound = predict_tails(fit, pd.DataFrame({"height": [">20", ">85", "85"]}))
    assert (wide, distant) == (approx(1, abs=0.01), approx(bound))


def test_outlier_exit_code_with_groups():
    run_expecting_success("mle", HEIGHTS, "--by", "sex", "-o", "fits.json")
    rows = write_file("sex,height\nmale,75\nfemale,75\nmale,\n")
    result = run_emcli("predict", "fits.json", rows, "--outliers", 1e-4)
    assert result.exit_code == 4
    assert (result.table.tail_probability < 1e-4).tolist() == [False, True, False]
    assert "in 1 row" in result.err
    assert run_emcli("predict", "fits.json", rows, "--outliers", 1e-9).exit_code == 0


def sum_tail(probabilities, observed):
    """Return the total of the `probabilities` (outcomes, m) that do not exceed `observed` (m,)."""
    return (probabilities * (probabilities <= observed * (1 + 1e-8))).sum(0)


def test_beta_binomial_with_many_trials():
    rng, trials = np.random.default_rng(0), 2**17
    fit = emcli.fit(
        rng.binomial(trials, rng.beta(8, 20, 100)), dist="betabinomial", trials=trials, k=1
    )
    (c,) = fit.components
    distribution = stats.betabinom(trials, *c["concentration"] * np.array([c["p"], 1 - c["p"]]))
    counts = np.array([1000, 10_000, 30_000, 80_000, 110_000])
    expected = sum_tail(distribution.pmf(np.arange(trials + 1))[:, None], distribution.pmf(counts))
    assert predict_tails(fit, counts) == approx(expected, rel=0.1, abs=0)


def draw_regressions(n=300):
    """Return responses of several types, from two components that depend on x."""
    rng = np.random.default_rng(0)
    x, trials = rng.normal(size=n), rng.integers(5, 60, n)
    is_first = rng.random(n) < special.expit(x)
    predictor = np.where(is_first, 1 + 0.5 * x, 2.5 - 0.3 * x)
    cost = rng.gamma(5, np.exp(predictor) / 5)
    columns = {
        "x": x,
        "a": 3 * predictor + rng.normal(size=n),
        "b": predictor + rng.normal(size=n),
        "cost": cost,
        "claim": cost * (rng.random(n) < 0.7),
        "visits": rng.poisson(np.exp(predictor)),
        "successes": rng.binomial(trials, special.expit(predictor - 2)),
        "trials": trials,
        "kind": np.where(is_first ^ (rng.random(n) < 0.2), "u", "v"),
    }
    return pd.DataFrame(columns)


def get_predictor(coefficients, x):
    return coefficients["intercept"] + coefficients["x"] * np.asarray(x)


def test_linear_regression_tails_are_exact():
    fit = emcli.fit(draw_regressions(), columns="a", on="x", k=1)
    (c,) = fit.components
    x, z = np.linspace(-50, 50, 6), np.array([0.01, -1, 3, -6, 12, -30])
    rows = pd.DataFrame({"x": x, "a": get_predictor(c["coefficients"], x) + c["sd"][0] * z})
    assert predict_tails(fit, rows) == approx(2 * stats.norm.sf(abs(z)), rel=1e-6, abs=0)


@pytest.mark.parametrize("dist", ["poisson", "binomial"])
def test_count_regression_tails_are_exact(dist):
    table = draw_regressions()
    keywords = {"trials": "trials"} if dist == "binomial" else {}
    fit = emcli.fit(table, columns="successes", on="x", dist=dist, k=1, **keywords)
    predictor = get_predictor(fit.components[0]["coefficients"], table.x)
    distribution = (
        stats.binom(table.trials, special.expit(predictor))
        if keywords
        else stats.poisson(np.exp(predictor))
    )
    expected = sum_tail(
        distribution.pmf(np.arange(300)[:, None]), distribution.pmf(table.successes)
    )
    assert expected.min() < 1e-4
    assert predict_tails(fit, table) == approx(expected, rel=1e-8, abs=0)


def test_tail_includes_the_valley_between_regressions():
    fit = emcli.fit(draw_regressions(), columns="a", on="x", weights_on="x", k=2, starts=2)
    grid, step = np.linspace(-40, 40, 400_001, retstep=True)
    rows = pd.DataFrame({"x": [-3, -3, -3, 1, -5], "a": [-3, 4, 16, 5, 3]})
    odds = np.exp([get_predictor(c["weight_coefficients"], rows.x) for c in fit.components])

    def compute_density(y):
        return sum(
            weight * stats.norm.pdf(y, get_predictor(c["coefficients"], rows.x), c["sd"][0])
            for weight, c in zip(odds / odds.sum(0), fit.components, strict=True)
        )

    expected = step * sum_tail(compute_density(grid[:, None]), compute_density(rows.a))
    assert predict_tails(fit, rows) == approx(expected, rel=2e-3, abs=0)


def test_multivariate_regression_tails_match_closed_form():
    fit = emcli.fit(draw_regressions(), columns=["a", "b"], on="x", k=1)
    (c,) = fit.components
    x, distances = np.array([-9, 0, 2, 30]), np.sqrt(stats.chi2.isf(TAIL_PROBABILITIES, 2))
    axis = dict(zip("ab", np.linalg.cholesky(c["covariance"])[:, 0], strict=True))
    rows = {
        name: get_predictor(c["coefficients"][name], x) + distances * axis[name] for name in axis
    }
    assert predict_tails(fit, pd.DataFrame(rows | {"x": x})) == approx(
        TAIL_PROBABILITIES, rel=0.05, abs=0
    )


def test_tails_of_several_counts_match_enumeration():
    table = draw_regressions()
    fit = emcli.fit(table, columns=["visits", "successes"], on="x", dist="poisson", k=1)
    rows = table[:20]
    first, second = (
        stats.poisson(np.exp(get_predictor(coefficients, rows.x)))
        for coefficients in fit.components[0]["coefficients"].values()
    )
    counts = np.arange(120)[:, None]
    joint = (first.pmf(counts)[:, None] * second.pmf(counts)).reshape(-1, len(rows))
    expected = sum_tail(joint, first.pmf(rows.visits) * second.pmf(rows.successes))
    assert expected.min() < 1e-4
    assert predict_tails(fit, rows) == approx(expected, rel=0.2, abs=0)


@pytest.mark.parametrize(
    "keywords",
    [
        {"columns": "claim", "dist": "gamma", "on": "x"},
        {"columns": "cost", "dist": "exponential", "on": "x", "prior": True, "k": 1},
        {"columns": "a", "on": "x", "truncated": "-3,14", "noise": True},
        {"columns": ["a", "cost"], "on": "x", "log": "cost", "dist": "t"},
        {"columns": ["a", "claim", "visits"], "dist": "auto", "on": "x"},
        {"columns": ["a", "kind"], "dist": "auto", "weights_on": "x"},
    ],
)
def test_about_p_of_rows_are_flagged_given_covariates(keywords):
    fit = emcli.fit(draw_regressions(), **{"k": 2, "starts": 1} | keywords)
    rng = np.random.default_rng(1)
    rows = fit.simulate(covariates=pd.DataFrame({"x": rng.normal(size=4000)}), seed=1)
    responses = rows.columns.difference(["x"])
    if len(responses) > 1:
        rows.loc[rng.random(len(rows)) < 0.2, responses[-1]] = np.nan
    actual = predict_tails(fit, rows)
    assert np.mean(actual < 0.1) == approx(0.1, rel=0.15)
    assert np.mean(actual < 0.01) == approx(0.01, rel=0.5)
    assert predict_tails(fit, rows[7:12]) == approx(actual[7:12], rel=1e-9)


def test_rows_without_a_response_or_a_covariate_are_not_flagged():
    table = write_file(draw_regressions().to_csv(index=False))
    run_expecting_success("mle", table, "-c", "a", "--on", "x", "-o", "fit.json")
    rows = write_file("x,a\n0,5\n0,90\n0,\n,90\n0,>90\n0,>-90\n")
    result = run_emcli("predict", "fit.json", rows, "--outliers", 1e-4)
    tails = result.table.tail_probability
    assert (result.exit_code, tails.isna().tolist()) == (4, [0, 0, 1, 1, 0, 0])
    assert (tails < 1e-4).tolist() == [0, 1, 0, 0, 1, 0]
    assert result.table.expected_a[0] == approx(5, abs=1.5)
    assert "in 2 rows" in result.err


@pytest.mark.parametrize("columns", [["visits"], ["visits", "successes"]])
def test_counts_at_extreme_covariates_are_flagged(columns):
    fit = emcli.fit(draw_regressions(), columns=columns, on="x", dist="poisson", k=2, starts=1)
    rows = pd.DataFrame({"x": [-1e6, 1e6], "visits": 5, "successes": 5})
    assert (predict_tails(fit, rows) < 1e-10).all()
