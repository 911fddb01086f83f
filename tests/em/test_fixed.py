"""--fix, against direct maximization of the likelihood by SciPy."""

import json

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import expit
from statsmodels.tools.numdiff import approx_hess

from tests.support import (
    HEIGHTS,
    IRIS,
    draw_two_normals,
    get_component_values,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

N = 300
IS_SECOND = np.arange(N) % 5 < 2


def maximize(log_likelihood, start):
    """Run BFGS in units of 0.01, so that its first step stays within the parameter space."""
    result = optimize.minimize(lambda z: -log_likelihood(start + z / 100), np.zeros(len(start)))
    return start + result.x / 100, -result.fun


def compute_errors(log_likelihood, theta):
    return np.sqrt(np.diag(np.linalg.inv(-approx_hess(theta, log_likelihood))))


def save_start(record):
    return write_file(json.dumps(record), "start.json")


def test_one_components_mean_and_sd():
    x = draw_two_normals()[::4]
    flags = "--init-means", "0.5,5", "--init-sds", "1.3,2", "--fix", "sds:1,means:1", "--se"
    record = run_fit("gmm", write_csv(x), *flags)

    def log_likelihood(theta):
        weight, mean, sd = theta
        first, second = stats.norm.pdf(x, 0.5, 1.3), stats.norm.pdf(x, mean, sd)
        return np.log((1 - weight) * first + weight * second).sum()

    theta, maximum = maximize(log_likelihood, [0.5, 6, 1])
    keys = "weight", "mean", "sd"
    assert record["log_likelihood"] == pytest.approx(maximum, abs=1e-6)
    assert (record["fixed"], record["n_parameters"]) == (["sds:1", "means:1"], 3)
    assert [get_component_values(record, key)[0] for key in keys[1:]] == [0.5, 1.3]
    assert [get_component_values(record, key, "se")[0] for key in keys[1:]] == [0, 0]
    errors = [get_component_values(record, key, "se")[1] for key in keys]
    assert errors == pytest.approx(compute_errors(log_likelihood, theta), rel=1e-3)
    assert not record["warnings"]


@pytest.mark.parametrize("acceleration", ["--plain", "--accelerate"])
def test_one_weight_of_three(acceleration):
    x = np.random.default_rng(0).normal(np.repeat([0, 3, 7], [60, 90, 150]))
    start = "--init-means", "0,3,7", "--init-sds", "1,1,1", "--init-weights", "0.3,0.35,0.35"
    record = run_fit("gmm", write_csv(x), *start, "--fix", "weights:1,sds", "--se", acceleration)

    def log_likelihood(theta):
        weights = np.array([0.3, theta[0], 0.7 - theta[0]])
        return np.log(stats.norm.pdf(x[:, None], theta[1:]) @ weights).sum()

    theta, maximum = maximize(
        lambda t: log_likelihood(np.r_[0.7 * expit(t[0]), t[1:]]), [0, 0, 3, 7]
    )
    theta[0] = 0.7 * expit(theta[0])
    error = compute_errors(log_likelihood, theta)[0]
    assert record["log_likelihood"] == pytest.approx(maximum, abs=1e-6)
    assert get_component_values(record, "weight") == pytest.approx(
        [0.3, theta[0], 0.7 - theta[0]], abs=1e-4
    )
    assert get_component_values(record, "weight", "se") == pytest.approx(
        [0, error, error], rel=1e-3
    )
    assert record["n_parameters"] == 4


# family -> SciPy's distribution, its arguments from emcli's, and those of two components
FAMILIES = {
    "gamma": (stats.gamma, lambda a, s: (a, 0, s), {"shape": (3, 20), "scale": (1, 1.5)}),
    "weibull": (stats.weibull_min, lambda c, s: (c, 0, s), {"shape": (2, 6), "scale": (1, 6)}),
    "beta": (stats.beta, lambda a, b: (a, b), {"alpha": (2, 30), "beta": (9, 8)}),
    "gumbel": (stats.gumbel_r, lambda m, s: (m, s), {"location": (1, 12), "scale": (1, 1.5)}),
    "negbin": (stats.nbinom, lambda m, n: (n, n / (n + m)), {"mean": (3, 40), "size": (3, 12)}),
    "lognormal": (
        stats.lognorm,
        lambda m, s: (s, 0, np.e**m),
        {"meanlog": (1, 4), "sdlog": (1, 1)},
    ),
    "poisson": (stats.poisson, lambda rate: (rate,), {"rate": (2, 9)}),
}


@pytest.mark.parametrize(
    ("family", "word"),
    [
        ("gamma", "shape"),
        ("gamma", "scale:2"),
        ("weibull", "shape:1"),
        ("weibull", "scale"),
        ("beta", "alpha:2"),
        ("gumbel", "location:1"),
        ("negbin", "size"),
        ("lognormal", "meanlog:1"),
        ("poisson", "rate:1"),
    ],
)
def test_public_parameters_of_each_family(family, word):
    distribution, to_arguments, truth = FAMILIES[family]
    true_values = np.array([*truth.values()], float)
    x = distribution.rvs(*to_arguments(*true_values[:, IS_SECOND * 1]), random_state=0)
    data, (name, _, number) = write_csv(x), word.partition(":")
    start = run_fit(
        "mix", data, "--dist", family, "-k", 2, "--starts", 2, "--no-noise", "--masses", "none"
    )
    is_fixed = np.array([[key == name and number in ("", j) for j in "12"] for key in truth])
    values = np.array([get_component_values(start, key) for key in truth]) * np.where(
        is_fixed, 1.25, 1
    )
    for component, value in zip(start["components"], values[[*truth].index(name)], strict=True):
        component[name] = value
    record = run_fit("mix", data, "--init", save_start(start), "--fix", word, "--se")

    def log_likelihood(theta):
        values[~is_fixed] = theta[1:]
        density = distribution.pmf if x.dtype == int else distribution.pdf
        return np.log(density(x[:, None], *to_arguments(*values)) @ [theta[0], 1 - theta[0]]).sum()

    estimates, errors = (
        np.array([get_component_values(record, key, part) for key in truth])
        for part in (None, "se")
    )
    theta = np.r_[get_component_values(record, "weight")[0], estimates[~is_fixed]]
    assert estimates[is_fixed] == pytest.approx(values[is_fixed], rel=1e-12)
    assert record["n_parameters"] == len(theta)
    maximum = maximize(lambda t: log_likelihood(theta * np.exp(t)), theta * 0 + 0.02)[1]
    assert record["log_likelihood"] == pytest.approx(maximum, abs=1e-5)
    assert errors[~is_fixed] == pytest.approx(compute_errors(log_likelihood, theta)[1:], rel=5e-3)
    assert not errors[is_fixed].any()


def test_mixed_type_model_fixes_the_means_of_every_block():
    rng = np.random.default_rng(0)
    x, y = rng.normal(3 * IS_SECOND), rng.negative_binomial(4, np.where(IS_SECOND, 0.2, 0.6))
    data = write_csv(x=x, y=y)
    start = run_fit(
        "mix", data, "--dist", "x=normal,y=negbin", "-k", 2, "--masses", "none", "--no-noise"
    )
    for component, means in zip(start["components"], [(0.3, 2), (2.5, 19)], strict=True):
        component["blocks"][0]["mean"], component["blocks"][1]["mean"] = [means[0]], means[1]
    record = run_fit("mix", data, "--init", save_start(start), "--fix", "means")

    def log_likelihood(theta):
        sd, size, weight = np.exp(theta[:2]), np.exp(theta[2:4]), expit(theta[4])
        density = stats.norm.pdf(x[:, None], [0.3, 2.5], sd)
        density *= stats.nbinom.pmf(y[:, None], size, size / (size + np.array([2, 19])))
        return np.log(density @ [weight, 1 - weight]).sum()

    assert record["log_likelihood"] == pytest.approx(
        maximize(log_likelihood, np.ones(5))[1], abs=1e-5
    )
    assert record["n_parameters"] == 5


def test_fixed_regression_coefficients_leave_the_residual_variance_about_them():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=50), rng.normal(size=(2, 50))
    data = write_csv(x=x, a=y[0], b=y[1])
    start = run_fit("mle", data, "-c", "a,b", "--on", "x", "--dist", "normal")
    start["components"][0]["coefficients"] = {name: {"intercept": 1, "x": 2} for name in "ab"}
    record = run_fit("mix", data, "--init", save_start(start), "--fix", "coefficients")
    residuals = y - 1 - 2 * x
    assert get_component_values(record, "covariance") == pytest.approx(residuals @ residuals.T / 50)
    assert record["n_parameters"] == 3


def test_one_covariance_matrix_stays_fixed_in_the_bootstrap():
    start = run_fit("gmm", IRIS, "-k", 2, "--no-noise")
    record = run_fit("gmm", IRIS, "--init", save_start(start), "--fix", "sds:2", "--bootstrap", 10)
    low, high = (get_component_values(record, "sd", part) for part in ("ci_low", "ci_high"))
    assert record["n_parameters"] == start["n_parameters"] - 10
    assert (low[0] < high[0]).all()
    assert low[1] == pytest.approx(high[1], rel=1e-12)


def test_explanation_names_the_fixed_parameters():
    flags = "--init-means", "62,72", "--fix", "means:1", "--explain", "--tol", 0, "--max-iter", 1
    assert "means:1 held fixed" in " ".join(
        run_expecting_success("gmm", HEIGHTS, *flags).out.split()
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--init-means 62,72 --fix means:3", "from 1 to 2"),
        ("--init-means 62,72 --fix means:first", "from 1 to 2"),
        ("--init-means 62,72 --fix shape", "only weights, means, sds"),
        ("--init-means 62,72 --fix sds:1 --covariance tied", "share covariance parameters"),
        ("-k 2 --fix weights:1", "needs a start"),
    ],
)
def test_invalid_requests(flags, message):
    assert message in run_expecting_error("gmm", HEIGHTS, *flags.split(), code=2)
