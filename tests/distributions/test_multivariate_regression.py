"""Several responses under --on, against least squares, statsmodels and direct likelihoods."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, stats
from scipy.special import expit

from tests.support import (
    get_component_values,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

N = 200
SEARCH = "-k", 2, "--starts", 4, "--no-noise"


@pytest.fixture(scope="module")
def table():
    """Two components with crossing lines, and residual correlation 0.6 between a and b."""
    rng = np.random.default_rng(0)
    x, sign = rng.normal(size=N), np.where(np.arange(N) % 5 < 2, 1, -1)
    errors = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], N).T * rng.gamma(4, 0.1, N)
    return pd.DataFrame(
        {
            "x": x,
            "a": sign * (1 + x) + errors[0],
            "b": 1 - sign * x + errors[1],
            "count": rng.poisson(np.exp(1 + sign * x / 2)),
            "visits": rng.poisson(np.exp(x / 3)),
            "sex": np.where(rng.random(N) < expit(x), "male", "female"),
            "region": rng.choice(["east", "north", "west"], N),
        }
    )


def get_coefficients(block):
    """Return (responses, terms)."""
    return np.array([[*terms.values()] for terms in block["coefficients"].values()])


def assert_is_maximum(log_likelihood, theta, record):
    result = optimize.minimize(lambda z: -log_likelihood(theta + z / 100), theta * 0)
    assert log_likelihood(theta) == pytest.approx(record["log_likelihood"], abs=1e-8)
    assert -result.fun == pytest.approx(record["log_likelihood"], abs=1e-5)
    assert record["n_parameters"] == len(theta)


def test_one_component_is_multivariate_least_squares(table):
    (component,) = run_fit("mle", write_csv(table), "-c", "a,b", "--on", "x")["components"]
    design, y = sm.add_constant(table.x.to_numpy()), table[["a", "b"]].to_numpy()
    coefficients = np.linalg.lstsq(design, y)[0]
    covariance = np.cov((y - design @ coefficients).T, bias=True)
    variances = np.outer(np.diag(covariance), np.diag(np.linalg.inv(design.T @ design)))
    assert [*component["coefficients"]] == ["a", "b"]
    assert get_coefficients(component) == pytest.approx(coefficients.T)
    assert np.array(component["covariance"]) == pytest.approx(covariance)
    assert get_coefficients(component["se"]) == pytest.approx(np.sqrt(variances), rel=1e-4)


def test_one_mixed_type_component_is_a_glm_for_each_response(table):
    families = "count=poisson,sex=bernoulli,visits=poisson"
    flags = "-c", "count,sex,visits", "--dist", families, "--on", "x"
    record = run_fit("mix", write_csv(table), *flags, "-k", 1, "--se", "--masses", "none")
    design, poisson = sm.add_constant(table.x), sm.families.Poisson()
    models = [sm.GLM(table[name], design, poisson).fit() for name in ("count", "visits")]
    models.append(sm.GLM(table.sex == "male", design, sm.families.Binomial()).fit())
    (component,) = record["components"]
    for part, name in (component, "params"), (component["se"], "bse"):
        expected = np.array([getattr(model, name) for model in models])
        actual = np.vstack([get_coefficients(block) for block in part["blocks"]])
        assert actual == pytest.approx(expected, abs=1e-4)
    assert record["log_likelihood"] == pytest.approx(sum(model.llf for model in models))


@pytest.mark.parametrize(("family", "structure"), [("normal", "full"), ("t", "tied")])
def test_two_joint_components_with_missing_values(table, family, structure):
    table = table.assign(b=table.b.mask(table.index % 7 == 0))
    flags = "-c", "a,b", "--on", "x", "--dist", family, "--covariance", structure
    record = run_fit("mix", write_csv(table), *flags, *SEARCH)
    design, y = sm.add_constant(table.x.to_numpy()), table[["a", "b"]].to_numpy()
    matrices = get_component_values(record, "scale" if family == "t" else "covariance")
    theta = np.r_[
        get_component_values(record, "weight")[0],
        np.ravel([get_coefficients(component) for component in record["components"]]),
        np.linalg.cholesky(matrices)[
            : 1 if structure == "tied" else 2, *np.tril_indices(2)
        ].ravel(),
        np.log(get_component_values(record, "df")) if family == "t" else [],
    ]

    def log_likelihood(theta):
        total = 0
        for j, weight in enumerate([theta[0], 1 - theta[0]]):
            residuals = y - design @ theta[1:9].reshape(2, 2, 2)[j].T
            root = np.zeros((2, 2))
            root[np.tril_indices(2)] = (
                theta[9:12] if structure == "tied" else theta[9 + 3 * j :][:3]
            )
            if family == "t":
                df = np.exp(theta[12 + j])
                joint = stats.multivariate_t.pdf(np.nan_to_num(residuals), None, root @ root.T, df)
                marginal = stats.t.pdf(residuals[:, 0], df, 0, root[0, 0])
            else:
                joint = stats.multivariate_normal.pdf(np.nan_to_num(residuals), None, root @ root.T)
                marginal = stats.norm.pdf(residuals[:, 0], 0, root[0, 0])
            total += weight * np.where(np.isnan(y[:, 1]), marginal, joint)
        return np.log(total).sum()

    assert_is_maximum(log_likelihood, theta, record)


def test_two_components_of_a_censored_response_and_a_count(table):
    is_censored = table.a < -1.5
    data = write_csv(table.assign(a=table.a.astype(str).mask(is_censored, "<-1.5")))
    flags = "-c", "count,a", "--dist", "a=normal,count=poisson", "--on", "x", "--masses", "none"
    record = run_fit("mix", data, *flags, *SEARCH)
    design = sm.add_constant(table.x.to_numpy())
    by_component = [
        np.r_[get_coefficients(count)[0], get_coefficients(a)[0], a["sd"]]
        for count, a in (component["blocks"] for component in record["components"])
    ]

    def log_likelihood(theta):
        total = 0
        for weight, values in zip([theta[0], 1 - theta[0]], theta[1:].reshape(2, 5), strict=True):
            normal = design @ values[2:4], values[4]
            density = np.where(
                is_censored, stats.norm.cdf(-1.5, *normal), stats.norm.pdf(table.a, *normal)
            )
            total += (
                weight * density * stats.poisson.pmf(table["count"], np.exp(design @ values[:2]))
            )
        return np.log(total).sum()

    assert_is_maximum(
        log_likelihood, np.r_[get_component_values(record, "weight")[0], *by_component], record
    )


def test_logged_response_with_a_point_mass_is_scored_and_simulated(table):
    is_zero = table.index % 4 == 0
    data = write_csv(table[["x", "a"]].assign(spend=np.exp(table.b / 3) * ~is_zero))
    flags = "-c", "a,spend", "--on", "x", "--log", "spend", "--masses", "spend=0", "--no-noise"
    record = run_fit("gmm", data, *flags, "-k", 1)
    (component,), saved = record["components"], write_file(json.dumps(record), "fit.json")
    predicted = run_expecting_success("predict", saved, data).table
    means = sm.add_constant(table.x.to_numpy()) @ get_coefficients(component).T
    covariance = np.array(component["covariance"])
    assert component["mass_probabilities"] == pytest.approx([0.25])
    assert predicted.log_density.sum() == pytest.approx(record["log_likelihood"])
    assert predicted.expected_a.to_numpy() == pytest.approx(means[:, 0])
    expected_spend = 0.75 * np.exp(means[:, 1] + covariance[1, 1] / 2)
    assert predicted.expected_spend.to_numpy() == pytest.approx(expected_spend)

    drawn = run_expecting_success(
        "simulate", "--model", saved, write_csv(x=np.ones(4000)), "--seed", 1
    ).table
    assert (drawn.spend == 0).mean() == pytest.approx(0.25, abs=0.03)
    values = drawn.query("spend > 0").assign(spend=lambda t: np.log(t.spend))[["a", "spend"]]
    assert values.mean().to_numpy() == pytest.approx(get_coefficients(component).sum(1), abs=0.1)
    assert values.cov().to_numpy() == pytest.approx(covariance, rel=0.15)


def test_saved_start_bootstrap_report_and_figure(table):
    data = write_csv(table)
    start = run_fit("gmm", data, "-c", "a,b", "--on", "x", "--covariance", "VEE", *SEARCH)
    flags = (
        "--init",
        write_file(json.dumps(start), "fit.json"),
        "--bootstrap",
        10,
        "--figure",
        "fit.svg",
    )
    report = run_expecting_success("gmm", data, *flags, "-o", "refit.json").out
    record, figure = json.loads(Path("refit.json").read_text()), Path("fit.svg").read_text()
    assert record["log_likelihood"] == pytest.approx(start["log_likelihood"], abs=1e-6)
    for component in record["components"]:
        assert (
            get_coefficients(component["ci_low"]) < get_coefficients(component["ci_high"])
        ).all()
    assert all(label in report for label in ("a: intercept", "b: x", "correlation"))
    assert all(f">{name}</text>" in figure for name in "ab")


def test_categorical_response_is_refused_by_name(table):
    message = run_expecting_error("mix", write_csv(table), "-c", "a,region", "--on", "x", code=2)
    assert "(region)" in message
    assert "no location" in message


def test_second_level_of_a_binary_response_is_the_success(table):
    report = run_expecting_success("mix", write_csv(table), "-c", "sex", "--on", "x", "-k", 1).out
    assert "Success: sex = male." in " ".join(report.split())
