"""Time and peak memory, as each dimension of a job grows tenfold."""

import numpy as np
import pandas as pd

from benchmarks.tools import format_table, measure_peak_memory, save_csv
from tests.support import draw_clusters


def measure_command(arguments):
    return measure_peak_memory(f"{arguments} rows.csv --json")[:2]


def prepare_rows(n):
    save_csv(draw_clusters(n, 4, 3, seed=21, apart=2), "rows.csv")
    return "gmm -k 3"


def prepare_columns(d):
    save_csv(draw_clusters(5000, d, 3, seed=22, apart=3 / d**0.35), "rows.csv")
    return "gmm -k 3"


def prepare_diagonal_columns(d):
    x = np.random.default_rng(23).normal(np.arange(30)[:, None] % 2, 1, (30, d))
    save_csv(x, "rows.csv")
    return "gmm -k 2 --covariance diag"


def prepare_components(k):
    save_csv(draw_clusters(5000, 4, k, seed=24, apart=4), "rows.csv")
    return f"gmm -k {k}"


def prepare_levels(count):
    rng = np.random.default_rng(25)
    codes = (
        rng.integers(count // 2, size=(20_000, 3)) + rng.integers(2, size=(20_000, 1)) * count // 2
    )
    pd.DataFrame(codes, columns=[*"abc"]).map("v{}".format).to_csv("rows.csv", index=False)
    return "mix --dist categorical -c a,b,c -k 2"


def prepare_groups(count):
    x = np.concatenate([draw_clusters(100, 3, 2, seed, 3) for seed in range(count)]).round(5)
    table = pd.DataFrame(x, columns=[*"abc"]).assign(group=np.arange(count).repeat(100))
    table.to_csv("rows.csv", index=False)
    return "gmm -k 2 --by group"


def prepare_patterns(count):
    rng = np.random.default_rng(26)
    x = draw_clusters(5000, 20, 3, seed=26, apart=1)
    x[(rng.random((count, 20)) < 0.15)[rng.integers(count, size=len(x))]] = np.nan
    save_csv(x, "rows.csv")
    return "gmm -k 3 --missing use"


CASES = [
    ("Rows, of 4 columns", prepare_rows, 100_000),
    ("Columns, in 5,000 rows", prepare_columns, 10),
    ("Columns under `diag`, in 30 rows", prepare_diagonal_columns, 1000),
    ("k, in 5,000 rows", prepare_components, 3),
    ("Levels of 3 columns, in 20,000 rows", prepare_levels, 100),
    ("Groups of 100 rows", prepare_groups, 200),
    ("Missingness patterns, in 5,000 x 20", prepare_patterns, 100),
]


def build_section():
    lines = []
    for name, prepare, size in CASES:
        (seconds, peak), (large_seconds, large_peak) = (
            measure_command(prepare(n)) for n in (size, 10 * size)
        )
        lines.append(
            [
                name,
                f"{size:,}, {10 * size:,}",
                f"{seconds:.2f}, {large_seconds:.2f}",
                f"{large_seconds / seconds:.1f}x",
                f"{peak:.0f}, {large_peak:.0f}",
            ]
        )
    return format_table(["What grows", "Sizes", "Seconds", "Growth", "Peak MB"], lines)
