"""Samplers for each kind of univariate data. Each returns a table and the keywords that fit it."""

import numpy as np

import emcli


def _make_sampler(draw, **keywords):
    return lambda rng, n: ({"x": draw(rng, n)}, keywords)


def _draw_heaped(rng, n):
    x = rng.normal(67, 3, n)
    return np.where(rng.random(n) < 0.7, x.round(), x.round(1))


def _draw_with_exposure(rng, n):
    years = rng.lognormal(0, 1, n)
    return {"x": rng.poisson(3 * years), "years": years}, {"dist": "poisson", "exposure": "years"}


def _draw_with_trials(rng, n):
    trials = rng.integers(1, 30, n)
    return {"x": rng.binomial(trials, 0.3), "m": trials}, {"dist": "binomial", "trials": "m"}


def draw_censored(rng, n):
    time, end = 100 * rng.weibull(1.5, n), rng.uniform(20, 200, n)
    table = {"x": np.minimum(time, end), "died": time <= end}
    return table, {"dist": "weibull", "event": "died"}


def _draw_late_entry(rng, n):
    entry = rng.uniform(0, 2, n)
    table = {"x": entry + rng.exponential(1, n), "entry": entry}
    return table, {"dist": "exponential", "truncated": "entry,inf"}


def _draw_weighted(rng, n):
    return {"x": rng.normal(size=n), "w": rng.lognormal(3, 1, n)}, {"row_weights": "w"}


SAMPLERS = {
    "normal": _make_sampler(lambda rng, n: rng.normal(size=n)),
    "two normals": _make_sampler(lambda rng, n: rng.normal(rng.choice([0, 4], n)), k=2, starts=4),
    "rounded to one sd": _make_sampler(lambda rng, n: rng.normal(20, 1, n).round()),
    "heaped": _make_sampler(_draw_heaped),
    "binned": _make_sampler(lambda rng, n: rng.normal(20, 2, n).round(), bin_width=1),
    "exponential": _make_sampler(lambda rng, n: rng.exponential(size=n), dist="exponential"),
    "gamma": _make_sampler(lambda rng, n: rng.gamma(0.7, size=n), dist="gamma"),
    "t": _make_sampler(lambda rng, n: rng.standard_t(3, n), dist="t"),
    "zeros and a lognormal": _make_sampler(
        lambda rng, n: rng.lognormal(size=n) * (rng.random(n) > 0.3), dist="lognormal", masses=0
    ),
    "Poisson, mean 0.3": _make_sampler(lambda rng, n: rng.poisson(0.3, n), dist="poisson"),
    "Poisson, mean 40": _make_sampler(lambda rng, n: rng.poisson(40, n), dist="poisson"),
    "negative binomial": _make_sampler(
        lambda rng, n: rng.negative_binomial(2, 0.2, n), dist="negbin"
    ),
    "exposure": _draw_with_exposure,
    "varying trials": _draw_with_trials,
    "censored Weibull": draw_censored,
    "truncated": _make_sampler(
        lambda rng, n: rng.exponential(size=n) + 1, dist="exponential", truncated="1,inf"
    ),
    "late entry": _draw_late_entry,
    "survey weights": _draw_weighted,
}


def fit_sample(name, n, seed):
    table, keywords = SAMPLERS[name](np.random.default_rng([seed, n]), n)
    return emcli.fit(table, **{"columns": "x", "k": 1, "trace": "none"} | keywords)


def has_poor_fit_warning(fit):
    return any(warning["code"] == "poor-fit" for warning in fit.warnings)
