"""The error rate of each tail of 95% confidence intervals, on simulated data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

import emcli
from benchmarks.tools import format_table, map_in_parallel

REPLICATES = 200
METHODS = {"`--se`": {"se": True}, "`--bootstrap`": {"bootstrap": REPLICATES}}
WEIBULL = {"k": 1, "dist": "weibull", "columns": "t", "event": "failed", "quantiles": [0.1, 0.5]}


class Design(NamedTuple):
    title: str
    sample_counts: tuple[int, int]  # for each of METHODS
    draw_table: Callable
    keywords: dict
    truths: dict  # maps a quantity to its path in the record, and its true value


def censor_lifetimes(lifetimes, limits):
    return {"t": np.minimum(lifetimes, limits), "failed": (lifetimes <= limits) * 1}


def describe_weibull(shape, scale=1):
    low, median = stats.weibull_min(shape, scale=scale).ppf([0.1, 0.5])
    return {
        "10% quantile": (("quantiles", 0), low),
        "median": (("quantiles", 1), median),
        "shape": (("components", 0, "shape"), shape),
    }


def draw_accelerated_test(rng):
    stress = np.repeat([1.0, 2, 3], 10)
    return censor_lifetimes(np.exp(-stress) * rng.weibull(2, 30), 0.15) | {"stress": stress}


def draw_mixture(rng):
    is_second = rng.random(300) < 0.6
    return {"x": rng.normal(4 * is_second, 1 + is_second / 2)}


def draw_overlapping_mixture(rng):
    return {"x": rng.normal(2.5 * (rng.random(200) < 0.6))}


def compute_log_odds(x):
    return np.log(0.4 / 0.6) + stats.norm.logpdf(x) - stats.norm.logpdf(x, 4, 1.5)


DESIGNS = (
    Design(
        "Weibull: 70 units in service, about 12 failures",
        (800, 240),
        lambda rng: censor_lifetimes(rng.weibull(1.06, 70), np.linspace(0.02, 0.42, 70)),
        WEIBULL,
        describe_weibull(1.06),
    ),
    Design(
        "Weibull: 20 units, stopped at the median",
        (800, 240),
        lambda rng: censor_lifetimes(rng.weibull(2, 20), np.log(2) ** 0.5),
        WEIBULL,
        describe_weibull(2),
    ),
    Design(
        "Weibull regression: 30 units, about 20 failures, extrapolated",
        (400, 0),
        draw_accelerated_test,
        WEIBULL | {"on": "stress", "at": {"stress": 0}},
        describe_weibull(2),
    ),
    Design(
        "300 rows of 40% N(0, 1) and 60% N(4, sd 1.5)",
        (400, 240),
        draw_mixture,
        {"k": 2},
        {
            "weight": (("components", 0, "weight"), 0.4),
            "mean": (("components", 0, "mean"), 0),
            "sd": (("components", 0, "sd"), 1),
            "boundary": (("boundaries", -1), optimize.brentq(compute_log_odds, 0, 4)),
        },
    ),
    Design(
        "200 rows of 40% N(0, 1) and 60% N(2.5, 1), which overlap",
        (400, 120),
        draw_overlapping_mixture,
        {"k": 2},
        {
            "weight": (("components", 0, "weight"), 0.4),
            "mean": (("components", 0, "mean"), 0),
            "sd": (("components", 0, "sd"), 1),
        },
    ),
)


def find_misses(design_index, method, seed):
    """Return whether each true value is below its interval, and whether it is above."""
    design = DESIGNS[design_index]
    table = design.draw_table(np.random.default_rng(seed))
    fit = emcli.fit(table, threads=1, trace="none", **design.keywords, **METHODS[method])
    misses = []
    for (key, index, *name), truth in design.truths.values():
        entry = getattr(fit, key)[index]
        limits = (entry[end][name[0]] if name else entry[end] for end in ("ci_low", "ci_high"))
        low, high = (np.array(limit, float).item() for limit in limits)  # an open end is NaN
        misses.append([truth < low, truth > high])
    return misses


def build_section():
    rows = []
    for index, design in enumerate(DESIGNS):
        columns = []
        for method, count in zip(METHODS, design.sample_counts, strict=True):
            misses = map_in_parallel(find_misses, [(index, method, seed) for seed in range(count)])
            rates = np.mean(misses, 0) if count else []
            columns.append([f"{below:.1%}, {above:.1%}" for below, above in rates] or [""] * 3)
        counts = [f"N = {count}" if count else "" for count in design.sample_counts]
        rows += [[f"**{design.title}**", *counts], *zip(design.truths, *columns, strict=True)]
    return format_table(["", *METHODS], rows)
