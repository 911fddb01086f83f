"""A censored Weibull against R's survreg, and false alarm rates of `poor-fit` and --outliers."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

import emcli
from benchmarks.tools import format_table, format_target, time_command
from tests.inference.samples import SAMPLERS, draw_censored, fit_sample, has_poor_fit_warning
from tests.support import FAITHFUL, IRIS, draw_clusters, draw_customers

ROWS, SIZES, REPEATS = 10**6, (10, 30, 100, 400), 200
THRESHOLDS = (1e-2, 1e-3, 1e-4)


def build_section():
    return "\n".join([compare_survreg(), measure_false_warnings(), count_flagged_rows()])


def compare_survreg():
    table, _ = draw_censored(np.random.default_rng(0), ROWS)
    times = pd.DataFrame({"time": table["x"].round(6), "died": table["died"].astype(int)})
    times.to_csv("times.csv", index=False)
    ours, output = time_command("emcli mle times.csv -c time --event died --dist weibull --json")
    (component,) = json.loads(output)["components"]
    rows = [["emcli", f"{ours:.2f}", f"{component['shape']:.5f}", f"{component['scale']:.3f}", ""]]
    if shutil.which("Rscript"):
        theirs, output = time_command(f"Rscript {Path(__file__).with_name('survreg.R')} times.csv")
        shape, scale = map(float, output.split())
        ratio = f"{theirs / ours:.1f}x (target {format_target(theirs / ours, 5)})"
        rows.append(["R's survreg", f"{theirs:.2f}", f"{shape:.5f}", f"{scale:.3f}", ratio])
    return format_table(
        ["Censored Weibull, 1M rows", "Seconds", "Shape", "Scale", "emcli's lead"], rows
    )


def measure_false_warnings(repeats=REPEATS):
    def measure_rate(name, n):
        is_warned = []
        for seed in range(repeats):
            with contextlib.suppress(emcli.EmcliError):  # ten rows may be too few to fit
                is_warned.append(has_poor_fit_warning(fit_sample(name, n, seed)))
        return f"{np.mean(is_warned):.1%}"

    rows = [[name, *(measure_rate(name, n) for n in SIZES)] for name in SAMPLERS]
    return format_table(["`poor-fit` under the right model", *(f"n = {n}" for n in SIZES)], rows)


def count_flagged_rows():
    mixed = {"dist": "auto", "exclude": ["segment", "months"]}
    fits = {
        "Old Faithful, k = 2": emcli.fit(FAITHFUL, k=2),
        "Iris, t, k = 3": emcli.fit(IRIS, dist="t", k=3),
        "10 columns, k = 4": emcli.fit(draw_clusters(2000, 10, 4), k=4),
        "Gamma, k = 2": emcli.fit(FAITHFUL, columns="waiting", dist="gamma", k=2),
        "Poisson, k = 2": emcli.fit(FAITHFUL, columns="waiting", dist="poisson", k=2),
        "Mixed-type columns with point masses": emcli.fit(draw_customers(), k=2, **mixed),
    }
    rows = []
    for name, fit in fits.items():
        tails = fit.predict(fit.simulate(ROWS, seed=1), outliers=THRESHOLDS[0]).tail_probability
        rows.append([name, *(f"{(tails < limit).sum():,}" for limit in THRESHOLDS)])
    limits = [f"P = {limit:g} ({limit * ROWS:,.0f} expected)" for limit in THRESHOLDS]
    return format_table(["`--outliers`, of 1M rows from the fit", *limits], rows)
