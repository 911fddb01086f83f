"""How often `check` fails on unchanged data, and on data with a known change."""

import numpy as np
import pandas as pd

import emcli
from benchmarks.tools import format_table, map_in_parallel

SIZES = [(30, 10_000), (300, 300), (3000, 30), (3000, 10_000)]  # fitted rows, new rows
BASELINES, SAMPLES_PER_BASELINE = 40, 2
POWER_ROWS, POWER_BASELINES = 2000, 40


def draw_latencies(rng, n):
    return pd.DataFrame({"ms": rng.lognormal(4, 0.5, n)})


def draw_two_normals(rng, n):
    return pd.DataFrame({"x": rng.normal(5 * (rng.random(n) < 0.4))})


def draw_counts(rng, n):
    hours = rng.uniform(1, 5, n)
    return pd.DataFrame({"events": rng.poisson(2 * hours), "hours": hours})


def draw_correlated(rng, n, correlation=0.6):
    covariance = np.eye(3) + correlation * (1 - np.eye(3))
    return pd.DataFrame(rng.multivariate_normal(np.zeros(3), covariance, n), columns=[*"abc"])


def draw_levels(rng, n, probabilities=(0.6, 0.3, 0.1)):
    return pd.DataFrame({"status": rng.choice(["ok", "retry", "failed"], n, p=probabilities)})


def draw_regression(rng, n):
    x = rng.normal(size=n)
    return pd.DataFrame({"x": x, "y": rng.normal(2 * x)})


def draw_groups(rng, n):
    host = np.arange(n) % 3
    return pd.DataFrame({"host": host, "x": rng.normal(host)})


def draw_rounded_skewed(rng, n):
    return pd.DataFrame({"x": rng.gamma(4, 2, n).round()})


MODELS = {
    "Lognormal": (draw_latencies, {"dist": "lognormal"}),
    "Two normals": (draw_two_normals, {"k": 2}),
    "Poisson with exposure": (draw_counts, {"dist": "poisson", "exposure": "hours"}),
    "Categorical": (draw_levels, {"dist": "categorical"}),
    "Three correlated columns": (draw_correlated, {}),
    "Regression": (draw_regression, {"columns": "y", "on": "x"}),
    "Three groups": (draw_groups, {"by": "host"}),
    "Normal fitted to rounded gamma": (draw_rounded_skewed, {}),
}


def draw_slow_tail(rng, n):
    table = draw_latencies(rng, n)
    return table.mask(table > table.quantile(0.98), 2 * table)


def draw_one_shifted(rng, n):
    return draw_correlated(rng, n) + np.array([0.25, 0, 0])


CHANGES = {
    "Latencies 18% higher": ("Lognormal", lambda rng, n: 1.18 * draw_latencies(rng, n)),
    "Latencies 10% higher": ("Lognormal", lambda rng, n: 1.1 * draw_latencies(rng, n)),
    "The slowest 2% of latencies doubled": ("Lognormal", draw_slow_tail),
    "One of three columns 0.25 sd higher": ("Three correlated columns", draw_one_shifted),
    "Correlations from 0.6 to 0.45": (
        "Three correlated columns",
        lambda rng, n: draw_correlated(rng, n, 0.45),
    ),
    "A level from 10% to 15%": (
        "Categorical",
        lambda rng, n: draw_levels(rng, n, (0.55, 0.3, 0.15)),
    ),
}


def fit_baseline(model, rng, n):
    draw, keywords = MODELS[model]
    fit = emcli.fit_groups if "by" in keywords else emcli.fit
    return fit(draw(rng, n), **{"k": 1, "masses": "none", "noise": False, **keywords})


def count_false_alarms(model, baseline_rows, new_rows):
    """Return the numbers of failures with the default tolerance and with 0."""
    rng, failures = np.random.default_rng([baseline_rows, new_rows]), np.zeros(2, int)
    for _ in range(BASELINES):
        fit = fit_baseline(model, rng, baseline_rows)
        for _ in range(SAMPLES_PER_BASELINE):
            rows = MODELS[model][0](rng, new_rows)
            # What passes with no tolerance passes with any.
            if not fit.check(rows, tolerance=0, unknown_levels="missing"):
                failures += [not fit.check(rows, unknown_levels="missing"), 1]
    return failures


def measure_power(change):
    (model, draw), rng = CHANGES[change], np.random.default_rng(0)
    fits = (fit_baseline(model, rng, POWER_ROWS) for _ in range(POWER_BASELINES))
    return np.mean([not fit.check(draw(rng, POWER_ROWS)) for fit in fits])


def build_section():
    cases = [(model, *sizes) for model in MODELS for sizes in SIZES]
    counts = np.reshape(map_in_parallel(count_false_alarms, cases), (len(MODELS), len(SIZES), 2))
    rates = counts / (BASELINES * SAMPLES_PER_BASELINE)
    rows = [
        [name, *(f"{default:.1%}, {zero:.1%}" for default, zero in by_size)]
        for name, by_size in zip([*MODELS, "All"], [*rates, rates.mean(0)], strict=True)
    ]
    header = [
        "False alarms (default, `--tolerance 0`)",
        *(f"{fitted:,} fitted, {new:,} new" for fitted, new in SIZES),
    ]
    powers = map_in_parallel(measure_power, [(change,) for change in CHANGES])
    power_rows = [[change, f"{power:.0%}"] for change, power in zip(CHANGES, powers, strict=True)]
    power_header = [f"Change ({POWER_ROWS:,} fitted, {POWER_ROWS:,} new)", "Detected"]
    return format_table(header, rows) + "\n" + format_table(power_header, power_rows)
