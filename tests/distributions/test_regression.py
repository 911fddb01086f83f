"""--on: one component against statsmodels and R, and mixtures against their known optima."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, special, stats

import emcli
from tests.support import (
    ROOT,
    get_component_values,
    get_warning_codes,
    is_monotonic,
    load_r_dataset,
    run_fit,
    write_csv,
)

TONE, BIOCHEMISTS = ROOT / "sample_data/tone.csv", ROOT / "sample_data/biochemists.csv"


def get_coefficients(record, part=None):
    entries = (c[part] if part else c for c in record["components"])
    return np.array([list(values["coefficients"].values()) for values in entries]).squeeze()


def simulate_regression_data(n=200):
    rng = np.random.default_rng(0)
    x, is_b, size = rng.normal(3, 2, n), rng.random(n) < 0.4, rng.integers(1, 9, n)
    mean = np.exp(0.2 * x - 0.5 * is_b)
    columns = {
        "x": x,
        "g": np.where(is_b, "b", "a"),
        "size": size,
        "amount": rng.gamma(4, mean / 4),
        "count": rng.poisson(rng.gamma(2, mean * size / 2)),
        "successes": rng.binomial(size, mean / (1 + mean)),
        "yes": rng.binomial(1, mean / (1 + mean)),
        "heavy": x + rng.standard_t(3, n),
    }
    return pd.DataFrame(columns), np.c_[np.ones(n), x, is_b]


@pytest.mark.parametrize(
    "distribution", ["normal", "lognormal", "gamma", "poisson", "negbin", "binomial", "bernoulli"]
)
def test_one_component_agrees_with_statsmodels(distribution):
    from statsmodels.discrete.discrete_model import Logit, NegativeBinomial, Poisson
    from statsmodels.genmod import families
    from statsmodels.genmod.generalized_linear_model import GLM
    from statsmodels.regression.linear_model import OLS

    table, z = simulate_regression_data()
    amount, count, successes, size = table[["amount", "count", "successes", "size"]].to_numpy().T
    newton = {"method": "newton", "disp": 0, "tol": 1e-12}
    flags, reference = {
        "normal": (["amount"], OLS(amount, z).fit),
        "lognormal": (["amount"], OLS(np.log(amount), z).fit),
        "gamma": (
            ["amount"],
            lambda: GLM(amount, z, families.Gamma(families.links.Log())).fit(tol=1e-14),
        ),
        "poisson": (
            ["count", "--exposure", "size"],
            lambda: Poisson(count, z, exposure=size).fit(**newton),
        ),
        "negbin": (
            ["count", "--exposure", "size"],
            lambda: NegativeBinomial(count, z, exposure=size).fit([0, 0.2, -0.5, 0.5], **newton),
        ),
        "binomial": (
            ["successes", "--trials", "size"],
            GLM(np.c_[successes, size - successes], z, families.Binomial()).fit,
        ),
        "bernoulli": (["yes"], lambda: Logit(table.yes.to_numpy(), z).fit(**newton)),
    }[distribution]
    record, expected = (
        run_fit("mle", write_csv(table), "--dist", distribution, "--on", "x,g", "-c", *flags),
        reference(),
    )
    assert list(record["components"][0]["coefficients"]) == ["intercept", "x", "g=b"]
    assert get_coefficients(record) == approx(expected.params[:3], abs=1e-6)
    assert ("poor-fit" in get_warning_codes(record)) == (
        distribution == "poisson"
    )  # they are overdispersed
    if distribution == "gamma":  # whose shape statsmodels does not maximize
        return
    log_jacobian = -np.log(amount).sum() if distribution == "lognormal" else 0
    assert record["log_likelihood"] == approx(expected.llf + log_jacobian, abs=1e-6)
    df_correction = np.sqrt(197 / 200) if distribution.endswith("normal") else 1
    assert get_coefficients(record, "se") == approx(expected.bse[:3] * df_correction, abs=1e-6)


def test_exponential_regression_has_the_gamma_coefficients_negated():
    flags = "mle", write_csv(simulate_regression_data()[0]), "-c", "amount", "--on", "x,g", "--dist"
    exponential, gamma = (get_coefficients(run_fit(*flags, d)) for d in ("exponential", "gamma"))
    assert exponential == approx(-gamma, abs=1e-6)


def test_t_regression_maximizes_the_scipy_likelihood():
    table, z = simulate_regression_data()
    record = run_fit("mle", write_csv(table), "-c", "heavy", "--dist", "t", "--on", "x,g")
    best = np.r_[
        get_coefficients(record),
        get_component_values(record, "scale") ** 0.5,
        get_component_values(record, "df"),
    ]

    def log_likelihood(theta):
        return stats.t.logpdf(table.heavy, theta[4], z @ theta[:3], theta[3]).sum()

    assert record["log_likelihood"] == approx(log_likelihood(best), abs=1e-8)
    for step in 1e-5 * np.eye(5):
        assert abs(log_likelihood(best + step) - log_likelihood(best - step)) < 2e-8


@pytest.mark.parametrize("distribution", ["gumbel", "betabinomial"])
def test_regression_maximizes_the_scipy_likelihood(distribution):
    rng = np.random.default_rng(0)
    x, trials = rng.normal(size=300), rng.integers(1, 400, 300)

    def build_reference(intercept, slope, other):
        if distribution == "gumbel":
            return stats.gumbel_r(intercept + slope * x, other)
        p = special.expit(intercept + slope * x)
        return stats.betabinom(trials, p * other, (1 - p) * other)

    y = build_reference(-2, 1.5, 3).rvs(random_state=rng)

    def compute_log_likelihood(theta):
        reference = build_reference(*theta)
        return (reference.logpdf if distribution == "gumbel" else reference.logpmf)(y).sum()

    flags = ("--dist", distribution, *["--trials", "trials"] * (distribution != "gumbel"))
    record = run_fit("mle", write_csv(x=x, y=y, trials=trials), "-c", "y", "--on", "x", *flags)
    other = get_component_values(record, "scale" if distribution == "gumbel" else "concentration")
    estimate = np.r_[get_coefficients(record), other]
    assert record["log_likelihood"] == approx(compute_log_likelihood(estimate), abs=1e-8)
    gradient = optimize.approx_fprime(estimate, compute_log_likelihood, 1e-7)
    assert gradient == approx(np.zeros(3), abs=2e-3)


def test_gumbel_regression_converges_with_a_low_outlier():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=1500), np.r_[-300, rng.gumbel(10, 2, 1499)]
    record = run_fit("mle", write_csv(x=x, y=y), "-c", "y", "--on", "x", "--dist", "gumbel")
    assert record["converged"]
    assert record["log_likelihood"] > stats.gumbel_r.logpdf(y, *stats.gumbel_r.fit(y)).sum()


def test_a_censored_weibull_agrees_with_survreg():
    lung = write_csv(load_r_dataset("survival", "cancer"))
    flags = "--dist", "weibull", "--event", "status=2", "--on", "age,sex"
    record = run_fit("mle", lung, "-c", "time", *flags)
    assert record["log_likelihood"] == approx(-1147.0544, abs=1e-4)
    assert get_coefficients(record)[1:] == approx([-0.012257, 0.382085], abs=1e-6)
    assert get_coefficients(record, "se")[1:] == approx([0.006957, 0.127477], abs=1e-6)


def test_truncated_regression_recovers_coefficients():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    y = rng.normal(x)
    record = run_fit("mle", write_csv(x=x[y > 0], y=y[y > 0]), "--on", "x", "--truncated", "0,inf")
    (intercept, slope), sd = get_coefficients(record), get_component_values(record, "sd")
    population = stats.norm(intercept + slope * x[y > 0], sd)
    assert record["log_likelihood"] == approx(
        (population.logpdf(y[y > 0]) - population.logsf(0)).sum()
    )
    assert (np.abs(get_coefficients(record) - [0, 1]) < 3 * get_coefficients(record, "se")).all()


@pytest.mark.parametrize("seed", range(0, 10, 3))
def test_reaches_known_optima(seed):
    """A third of the tunings lie almost exactly on y = x, which mixtools' 141.1984 misses."""
    tone = emcli.fit(TONE, c="tuned", on="stretchratio", k=2, seed=seed)
    assert tone.log_likelihood == approx(145.4168, abs=1e-4)
    assert tone.components[1]["rows"] > 50
    articles = emcli.fit(BIOCHEMISTS, c="art", dist="poisson", on="kid5,ment", k=2, seed=seed)
    assert (articles.log_likelihood, articles.n_parameters) == (approx(-1572.4024, abs=1e-4), 7)


def test_mixtools_solution_is_a_local_optimum():
    start = run_fit(
        "gmm", TONE, "-c", "tuned", "--on", "stretchratio", "-k", 2, "--covariance", "tied"
    )
    assert np.ptp(get_component_values(start, "sd")) == 0
    assert start["n_parameters"] == 6
    record = emcli.fit(TONE, init=start, covariance="full").to_dict()
    assert is_monotonic(record)
    assert record["log_likelihood"] == approx(141.1984, abs=1e-4)
    expected = np.array([[1.91638, 0.04255], [-0.01927, 0.99230]])
    assert get_coefficients(record) == approx(expected, abs=1e-4)
    assert get_component_values(record, "sd") == approx([0.04619, 0.13283], abs=1e-4)


def test_a_poisson_regression_agrees_with_glm():
    record = run_fit("mle", BIOCHEMISTS, "-c", "art", "--dist", "poisson", "--on", "fem,kid5,ment")
    expected = {"intercept": 0.43673, "fem=Women": -0.24311, "kid5": -0.14379, "ment": 0.02565}
    assert record["components"][0]["coefficients"] == approx(expected, abs=1e-5)
    assert record["log_likelihood"] == approx(-1654.2965, abs=1e-4)


def test_fit_is_invariant_to_covariate_units_and_offsets():
    table, flags = pd.read_csv(BIOCHEMISTS), ("-c", "art", "--dist", "poisson", "-k", 2, "--se")
    as_seconds = table.assign(ment=1.7e9 + 86400 * table.ment, kid5=2000 + table.kid5 / 1000)
    plain, transformed = (
        run_fit("mix", write_csv(rows), *flags, "--on", "kid5,ment", "--weights-on", "ment")
        for rows in (table, as_seconds)
    )
    assert transformed["log_likelihood"] == approx(plain["log_likelihood"], abs=1e-6)
    for part in (None, "se"):
        slopes = get_coefficients(transformed, part)[:, 1:] * [1e-3, 86400]
        assert slopes == approx(get_coefficients(plain, part)[:, 1:], rel=1e-3)


def test_spurious_regression_component_is_not_selected():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(2, 60))
    assert emcli.fit({"a": x[0], "b": x[1], "y": rng.normal(x[0])}, on="a,b").k == 1


def test_small_residual_variance_is_not_degenerate():
    x = np.tile(np.arange(20), 2)
    y = np.random.default_rng(0).normal(np.r_[x[:20], 100 + 3 * x[:20]], 0.01).round(3)
    record = emcli.fit({"x": x, "y": y}, on="x", k=2).to_dict()
    assert get_component_values(record, "sd") == approx([0.01, 0.01], rel=0.5)


def test_point_mass_with_counts_is_zero_inflation():
    flags = "--dist", "poisson", "--masses", 0, "-k", 2, "--on", "ment", "--weights-on", "ment"
    record = run_fit("mix", BIOCHEMISTS, "-c", "art", *flags)
    zeros, counts = record["components"]
    table = pd.read_csv(BIOCHEMISTS)
    z = np.c_[np.ones(len(table)), table.ment]
    odds, rate = (np.exp(z @ [*counts[f"{of}coefficients"].values()]) for of in ("weight_", ""))
    likelihood = ((table.art == 0) + odds * stats.poisson.pmf(table.art, rate)) / (1 + odds)
    assert zeros["point_mass"]
    assert record["log_likelihood"] == approx(np.log(likelihood).sum())
