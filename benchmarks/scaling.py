"""Each feature at one size and at ten times that size, from a file and from a pipe."""

import numpy as np
import pandas as pd

from benchmarks.tools import format_size, format_table, save_csv, time_command
from tests.support import ROOT, draw_clusters

SAVED = ROOT / "tests/distributions/format-1"


def write_gaussian(n):
    return save_csv(draw_clusters(n, 3, 3, seed=11, apart=2.5), "rows.csv")


def write_with_missing(n):
    x = draw_clusters(n, 6, 3, seed=12, apart=2)
    x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
    return save_csv(x, "rows.csv")


def write_grouped(n):
    x = np.random.default_rng(0).normal(np.arange(n) // 1000 % 2 * 5).round(4)
    pd.DataFrame({"x": x, "group": np.arange(n) % 1000}).to_csv("rows.csv", index=False)
    return "rows.csv"


def make_simulator(options):
    def write_rows(n):
        time_command(f"emcli simulate {options} --n {n} --seed 1 -o rows.csv", 1)
        return "rows.csv"

    return write_rows


def make_mixture_case(name, extra=""):
    return f"mix --dist {name} -k 2{extra}", make_simulator(f"--model {SAVED / name}.json"), 100_000


CASES = [
    ("gmm", write_gaussian, 100_000),
    ("gmm -k 3 --se -o fit.json", write_gaussian, 100_000),
    ("predict fit.json", write_gaussian, 100_000),
    ("gmm -k 3 --trace all --plot --figure fit.png", write_gaussian, 100_000),
    ("mle", write_gaussian, 100_000),
    ("gmm -k 3 --missing use", write_with_missing, 100_000),
    *map(
        make_mixture_case,
        ("poisson", "exponential", "gamma", "lognormal", "weibull", "t", "categorical"),
    ),
    make_mixture_case("binomial", " --trials 20"),
    ("coins", make_simulator("--coins 0.4,0.6,0.7"), 10_000_000),
    ("gmm -k 2 --by group", write_grouped, 100_000),
]


def build_section():
    rows = []
    for arguments, write_rows, n in CASES:
        small = time_command(f"emcli {arguments} {write_rows(n)} > /dev/null", 1)[0]
        path = write_rows(10 * n)
        large = time_command(f"emcli {arguments} {path} > /dev/null", 1)[0]
        piped = time_command(f"cat {path} | emcli {arguments} > /dev/null", 1)[0]
        rows.append(
            [
                f"`{arguments}`",
                format_size(n),
                *(f"{seconds:.2f}" for seconds in (small, large, piped)),
                f"{large / small:.1f}",
            ]
        )
    return format_table(
        ["Command", "Rows", "Seconds", "At 10x the rows", "That, piped", "Growth"], rows
    )
