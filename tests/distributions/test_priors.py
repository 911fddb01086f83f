"""--prior against SciPy's optimization of a log posterior that is written from docs/models.md."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, special, stats

import emcli
from tests.support import get_warning_codes, run_expecting_success, run_fit, write_csv

RNG, ROW_COUNT = np.random.default_rng(0), 40
X = RNG.normal(size=(ROW_COUNT, 2)) @ [[2, 1], [0, 0.5]] + [10, -3]
CENTERED = X - X.mean(0)
GROUP = np.arange(ROW_COUNT) % 2
Y = (CENTERED @ [[1, 0.5], [-2, 0]] + 6) * GROUP[:, None] + RNG.normal(size=(ROW_COUNT, 2))
TABLE = pd.DataFrame(
    {
        "u": X[:, 0],
        "v": X[:, 1],
        "a": Y[:, 0],
        "b": Y[:, 1],
        "time": np.exp(Y[:, 0] / 3),
        "successes": RNG.binomial(9, special.expit(Y[:, 0] / 2 - 1)),
        "heavy": X[:, 0] + RNG.standard_t(2, ROW_COUNT),
        "is_high": (X[:, 0] > 10).astype(int),
    }
)


def maximize(log_posterior, start):
    """Return the maximum that BFGS finds from a perturbation of `start`."""
    start = np.asarray(start) + np.random.default_rng(1).normal(0, 0.03, len(start))
    return optimize.minimize(lambda z: -log_posterior(z), start, jac="3-point", tol=1e-8).x


def center_coefficients(coefficients):
    """Return the linear predictor at the means of the covariates, and then the slopes."""
    intercept, *slopes = coefficients.values()
    return [intercept + X.mean(0) @ slopes, *slopes]


@pytest.mark.parametrize(
    ("dist", "columns", "covariance", "k"),
    [
        ("normal", ["a"], "full", 2),
        ("normal", ["a", "b"], "full", 2),
        ("normal", ["a", "b"], "diag", 1),
        ("t", ["heavy"], "full", 1),
        ("lognormal", ["time"], None, 1),
    ],
)
def test_linear_regression_maximizes_the_posterior(dist, columns, covariance, k):
    fit = emcli.fit(
        TABLE, columns=columns, on=["u", "v"], dist=dist, covariance=covariance, k=k, prior=True
    )
    y, d = TABLE[columns].to_numpy(), len(columns)
    y = np.log(y) if dist == "lognormal" else y
    design = np.c_[np.ones(ROW_COUNT), CENTERED]
    center = np.linalg.lstsq(design, y)[0]
    scale = np.atleast_2d(np.cov((y - design @ center).T)) / k ** (2 / d)
    row_covariance = np.linalg.inv(0.01 * design.T @ design / ROW_COUNT)
    free = np.diag_indices(d) if covariance == "diag" else np.tril_indices(d)

    def compute_log_posterior(z):
        by_component = z.reshape(k, -1)
        log_prior, log_joint = 0, []
        for values, log_weight in zip(
            by_component, special.log_softmax(by_component[:, -1]), strict=True
        ):
            coefficients, root = values[: 3 * d].reshape(d, 3).T, np.zeros((d, d))
            root[free] = values[3 * d : -2]
            sigma = root @ root.T
            log_prior += stats.matrix_normal.logpdf(coefficients, center, row_covariance, sigma)
            if covariance == "diag":
                log_prior += stats.invgamma.logpdf(
                    np.diag(sigma), d / 2 + 1, 0, np.diag(scale) / 2
                ).sum()
            else:
                log_prior += stats.invwishart.logpdf(sigma, d + 2, scale)
            errors = (
                stats.multivariate_t(shape=sigma, df=np.exp(values[-2]))
                if dist == "t"
                else stats.multivariate_normal(cov=sigma)
            )
            log_joint.append(log_weight + errors.logpdf(y - design @ coefficients))
        return log_prior + special.logsumexp(log_joint, 0).sum()

    def flatten(c):
        by_column = c["coefficients"].values() if d > 1 else [c["coefficients"]]
        sigma = c.get("covariance") or c.get("scale") or [[c["sdlog"] ** 2]]
        parts = *map(center_coefficients, by_column), np.linalg.cholesky(sigma)[free]
        return np.r_[*parts, np.log(c.get("df", 1)), np.log(c["weight"])]

    actual = np.array([flatten(c) for c in fit.components])
    expected = maximize(compute_log_posterior, actual.ravel()).reshape(k, -1)
    assert actual[:, :-2] == approx(expected[:, :-2], abs=1e-3)
    assert compute_log_posterior(actual.ravel()) > compute_log_posterior(expected.ravel()) - 1e-5


def get_rate_prior(mode):
    return stats.gamma(2, scale=mode).logpdf


@pytest.mark.parametrize(
    ("dist", "column", "inverse_link", "make_distribution", "log_prior"),
    [
        ("bernoulli", "is_high", special.expit, stats.bernoulli, stats.beta(2, 2).logpdf),
        (
            "binomial",
            "successes",
            special.expit,
            lambda p: stats.binom(9, p),
            stats.beta(2, 2).logpdf,
        ),
        ("poisson", "successes", np.exp, stats.poisson, get_rate_prior(TABLE.successes.mean())),
        (
            "exponential",
            "time",
            np.exp,
            lambda rate: stats.expon(0, 1 / rate),
            get_rate_prior(1 / TABLE.time.mean()),
        ),
    ],
)
def test_generalized_regression_maximizes_the_posterior(
    dist, column, inverse_link, make_distribution, log_prior
):
    trials = ["--trials", 9] if dist == "binomial" else []
    flags = "-c", column, "--on", "u,v", "--dist", dist, "--prior", *trials
    record = run_fit("mle", write_csv(TABLE), *flags)

    def compute_log_posterior(z):
        distribution = make_distribution(inverse_link(z[0] + CENTERED @ z[1:]))
        log_density = distribution.logpdf if dist == "exponential" else distribution.logpmf
        slope_prior = stats.logistic.logpdf(z[1:] * X.std(0)).sum()
        return log_density(TABLE[column]).sum() + log_prior(inverse_link(z[0])) + slope_prior

    actual = center_coefficients(record["components"][0]["coefficients"])
    assert actual == approx(maximize(compute_log_posterior, actual), abs=1e-3)
    assert "separation" not in get_warning_codes(record)


def test_fit_with_a_prior_is_saved_and_restarted():
    table = write_csv(TABLE.assign(b=TABLE.b.mask(TABLE.index % 7 == 0)))
    flags = "-c", "a,b", "--on", "u,v", "--prior"
    record = run_fit("gmm", table, *flags, "-k", 2, "--se", "-o", "fit.json")
    predicted = run_expecting_success("predict", "fit.json", table).table
    assert predicted.log_density.sum() == approx(record["log_likelihood"])
    restarted = run_fit("gmm", table, *flags, "--init", "fit.json")
    assert restarted["log_posterior"] == approx(record["log_posterior"])


def test_prior_bounds_an_exact_regression():
    record = run_fit(
        "mle", write_csv(x=np.arange(9.0), y=np.arange(9) * 1.5), "--on", "x", "--prior"
    )
    (c,) = record["components"]
    assert c["coefficients"]["x"] == approx(1.5, rel=0.01)
    assert c["sd"][0] > 0.5


@pytest.mark.parametrize(("dist", "rate"), [("poisson", 3.0), ("exponential", 1 / 3)])
def test_rate_prior_adds_one_event(dist, rate):
    rows = write_csv(x=[1, 1, 1, 9], kind=[*"aaab"])
    record = run_fit("mix", rows, "-c", "x", "--dist", dist, "--known", "kind", "-k", 2, "--prior")
    rates = [4 / (3 + 1 / rate), 10 / (1 + 1 / rate) if dist == "poisson" else 2 / (9 + 1 / rate)]
    assert [c["rate"] for c in record["components"]] == approx(rates)


def test_categorical_prior_adds_one_row_to_each_level():
    record = run_fit("mle", write_csv(x=[*"aaaaabbc"]), "--dist", "categorical", "--prior")
    assert record["components"][0]["probabilities"]["x"] == approx(
        {"a": 6 / 11, "b": 3 / 11, "c": 2 / 11}
    )


def test_prior_on_one_block_does_not_excuse_a_collapse_in_another():
    rng = np.random.default_rng(0)
    time = np.r_[rng.gamma(3, 2, 80), 30, 30.0001, 30, 30.0001]
    path = write_csv(time=time, level=rng.choice([*"ab"], 84))
    flags = "--dist", "time=gamma,level=categorical", "--masses", "none", "--no-noise"
    plain = run_fit("mix", path, *flags, "-k", 2)
    with_prior = run_fit("mix", path, *flags, "-k", 2, "--prior")
    assert with_prior["log_likelihood"] == approx(plain["log_likelihood"], abs=2)
