"""Univariate CDFs, interval probabilities and censoring, for every family."""

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

from emcli.distributions import intervals
from emcli.em.dataset import Dataset
from emcli.em.estep import e_step
from emcli.em.loop import BatchedEM
from emcli.rows import LOWER, UPPER, Rows
from emcli.spec.model import ModelSpec, build_model
from emcli.spec.schema import CensoringSpec, ColumnSpec, DataSchema

# The public parameters, and the same distribution in SciPy.
FAMILIES = {
    "normal": ({"mean": [3], "covariance": [[4]]}, stats.norm(3, 2)),
    "t": ({"mean": [3], "scale": [[4]], "df": 5}, stats.t(5, 3, 2)),
    "lognormal": ({"meanlog": [1], "sdlog": [0.5]}, stats.lognorm(0.5, scale=np.e)),
    "gamma": ({"shape": [2.5], "scale": [2]}, stats.gamma(2.5, scale=2)),
    "weibull": ({"shape": [1.5], "scale": [4]}, stats.weibull_min(1.5, scale=4)),
    "gumbel": ({"location": [3], "scale": [2]}, stats.gumbel_r(3, 2)),
    "exponential": ({"rate": [0.25]}, stats.expon(scale=4)),
    "beta": ({"alpha": [2], "beta": [5]}, stats.beta(2, 5)),
    "poisson": ({"rate": [6]}, stats.poisson(6)),
    "negbin": ({"mean": [6], "size": [3]}, stats.nbinom(3, 1 / 3)),
    "binomial": ({"p": [0.3]}, stats.binom(20, 0.3)),
    "betabinomial": ({"p": [0.3], "concentration": [10]}, stats.betabinom(20, 3, 7)),
}
for_each_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(autouse=True)
def _ignore_float_errors():
    with np.errstate(all="ignore"):
        yield


def build_distribution(name, trials=20, **public):
    distribution = build_model(ModelSpec.from_families({"x": name}, trials=trials)).distribution
    public = {
        key: np.array(v, float)[None, None] for key, v in (FAMILIES[name][0] | public).items()
    }
    params = distribution.from_public_params(public)
    return distribution, distribution.get_row_params(params, Rows(np.zeros((1, 1)))), params


def make_intervals(reference):
    low, middle, high = reference.ppf([0.05, 0.4, 0.99])
    return np.array([-np.inf, low, middle, high]), np.array([low, middle, high, np.inf])


@for_each_family
def test_probabilities_means_and_quantiles_agree_with_scipy(name):
    (distribution, row_params, _), reference = build_distribution(name), FAMILIES[name][1]
    lower, upper = make_intervals(reference)
    probabilities = np.exp(
        intervals.compute_log_probability(distribution, row_params, lower, upper)
    ).ravel()
    assert probabilities == approx(reference.cdf(upper) - reference.cdf(lower), rel=1e-10)
    log_density = reference.logpmf if distribution.is_discrete else reference.logpdf
    assert distribution.compute_log_density(row_params, upper[:3]).ravel() == approx(
        log_density(upper[:3])
    )
    moments = np.array([reference.mean()]), np.array([reference.std()])
    means = intervals.compute_conditional_mean(
        distribution, row_params, lower, upper, *moments
    ).ravel()
    assert means @ probabilities == approx(reference.mean(), rel=1e-6)
    expected = reference.expect(
        lb=lower[1] + distribution.is_discrete, ub=upper[1], conditional=True
    )
    assert means[1] == approx(expected, rel=1e-6)
    levels = np.array([0.001, 0.5, 0.999])
    actual = intervals.compute_quantile(distribution, row_params, levels, lower[:1], upper[-1:])
    assert actual.ravel() == approx(reference.ppf(levels))


def sum_log_pmf(reference, first, last):
    return special.logsumexp(reference.logpmf(np.arange(first, last + 1)))


def integrate_log_pdf(reference, low, high):
    nodes, weights = special.roots_legendre(200)
    x = low + (high - low) * (nodes + 1) / 2
    return special.logsumexp(reference.logpdf(x), b=weights * (high - low) / 2)


@pytest.mark.parametrize(
    ("name", "public", "lower", "upper", "expected"),
    [
        ("normal", {}, 2003, np.inf, lambda: stats.norm.logsf(1000)),
        ("normal", {}, -203, -197, lambda: integrate_log_pdf(stats.norm(3, 2), -199, -197)),
        ("normal", {}, 1, 1 + 2**-40, lambda: stats.norm(3, 2).logpdf(1) - 40 * np.log(2)),
        ("lognormal", {}, -np.inf, np.exp(-99), lambda: stats.norm.logcdf(-200)),
        ("t", {"df": 200}, 2003, np.inf, lambda: integrate_log_pdf(stats.t(200), 1000, 1300)),
        ("gamma", {}, 4000, np.inf, lambda: integrate_log_pdf(FAMILIES["gamma"][1], 4000, 4100)),
        (
            "gamma",
            {"shape": [1e4]},
            0,
            1e4,
            lambda: integrate_log_pdf(stats.gamma(1e4), 4950, 5000),
        ),
        ("weibull", {}, 4e4, np.inf, lambda: -1e6),
        ("weibull", {}, 0, 4e-300, lambda: -450 * np.log(10)),
        ("gumbel", {}, 2003, np.inf, lambda: -1000),
        ("gumbel", {}, -np.inf, -17, lambda: -np.exp(10)),
        ("exponential", {}, 4e4, 8e4, lambda: -1e4),
        ("beta", {"beta": [900]}, 0.9, 1, lambda: integrate_log_pdf(stats.beta(2, 900), 0.9, 0.91)),
        ("poisson", {}, 900, np.inf, lambda: sum_log_pmf(stats.poisson(6), 901, 999)),
        ("poisson", {"rate": [2000]}, -1, 9, lambda: sum_log_pmf(stats.poisson(2000), 0, 9)),
        ("negbin", {}, 5000, np.inf, lambda: sum_log_pmf(FAMILIES["negbin"][1], 5001, 5200)),
        ("binomial", {"trials": 5000}, -1, 30, lambda: sum_log_pmf(stats.binom(5000, 0.3), 0, 30)),
        ("binomial", {}, 18, 99, lambda: sum_log_pmf(FAMILIES["binomial"][1], 19, 20)),
    ],
)
def test_far_tails(name, public, lower, upper, expected):
    distribution, row_params, _ = build_distribution(name, **public)
    actual = intervals.compute_log_probability(
        distribution, row_params, np.array([lower], float), np.array([upper], float)
    )
    assert actual.item() == approx(expected(), rel=1e-10)


@pytest.mark.parametrize("trials", [1, 200, 20_000])
@pytest.mark.parametrize("p", [0.001, 0.4, 0.999])
@pytest.mark.parametrize("concentration", [1e-3, 20, 1e5])
def test_beta_binomial_tails_match_summed_probabilities(trials, p, concentration):
    distribution, row_params, _ = build_distribution(
        "betabinomial", trials, p=[p], concentration=[concentration]
    )
    reference = stats.betabinom(trials, p * concentration, (1 - p) * concentration)
    log_pmf = reference.logpmf(np.arange(trials + 1))
    distances = np.geomspace(1, trials, 30).astype(int)
    x = np.r_[distances - 1, trials - distances]
    below, above = np.logaddexp.accumulate(log_pmf), np.logaddexp.accumulate(log_pmf[::-1])[::-1]
    for is_upper, expected in ((False, below[x]), (True, above[x + 1])):
        assert distribution.compute_log_tail(row_params, x * 1.0, is_upper).ravel() == approx(
            expected, 1e-7, 1e-6
        )


def make_dataset(x, lower=None, upper=None):
    arrays = {} if lower is None else {LOWER: lower[None], UPPER: upper[None]}
    return Dataset.from_rows(Rows(x[None], arrays=arrays))


def build_censored_model(name, limits=None):
    censoring = CensoringSpec(("x",), limits=limits)
    schema = DataSchema((ColumnSpec("x", distribution=name),), censoring=censoring)
    return build_model(ModelSpec(schema, trials=20))


def run_to_convergence(model, data, start):
    em = BatchedEM(model, data, start)
    while not em.has_converged(1e-11)[0]:
        assert em.passes < 200
        em.take_step()
    return em.params


@for_each_family
def test_narrow_intervals_give_the_exact_fit(name):
    distribution, _, params = build_distribution(name)
    x, start = (
        FAMILIES[name][1].rvs(200, random_state=1) * 1.0,
        {"weight": np.ones((1, 1)), **params},
    )
    half = 0.5 if distribution.is_discrete else 1e-7
    exact = run_to_convergence(
        build_model(ModelSpec.from_families({"x": name}, trials=20)), make_dataset(x), start
    )
    narrow = run_to_convergence(
        build_censored_model(name), make_dataset(x, x - half, x + half), start
    )
    for key, value in exact.items():
        assert narrow[key] == approx(value, rel=2e-5)


@for_each_family
@pytest.mark.parametrize("is_truncated", [False, True])
def test_gradient_is_exact_and_plain_em_is_monotonic(name, is_truncated):
    (distribution, _, params), reference = build_distribution(name), FAMILIES[name][1]
    x = reference.rvs(150, random_state=2) * 1.0
    limits = (reference.ppf(0.03), reference.ppf(0.995)) if is_truncated else None
    x = x[(limits[0] <= x) & (x <= limits[1])] if limits else x
    lower, upper = (
        ends[np.searchsorted(make_intervals(reference)[1], x)] for ends in make_intervals(reference)
    )
    lower[::2] = upper[::2] = np.nan
    model = build_censored_model(name, limits)
    data = make_dataset(x, lower, upper)
    start = {key: np.concatenate([0.8 * value, 1.3 * value], 1) for key, value in params.items()}
    start["weight"] = np.array([[0.4, 0.6]])

    gradient = model.compute_gradient(start, e_step(model, start, data))
    for key in distribution.domains:
        step = np.zeros_like(start[key])
        step[:, 0] = 1e-5
        up, down = (e_step(model, start | {key: start[key] + s}, data) for s in (step, -step))
        slope = (up["log_likelihood"] - down["log_likelihood"]) / 2e-5
        assert gradient[key][:, 0].item() == approx(slope.item(), rel=1e-6, abs=1e-6)

    em = BatchedEM(model, data, start, accelerate=False)
    for _ in range(10):
        before = em.current.objective[0]
        em.take_step()
        assert em.has_moved[0]
        assert em.current.objective[0] > before
