"""Each option, through the command and through Python, at a usual size and at ten times that."""

from functools import partial

import numpy as np
import pandas as pd

import emcli
from benchmarks.tools import format_table, time_call, time_command
from tests.support import draw_clusters

ROW_COUNT = 1000
JOINT = {"columns": "x0,x1,x2,x3", "k": 3}
CASES = {
    "k given": JOINT,
    "k chosen": {"columns": JOINT["columns"]},
    "k chosen, one column": {"columns": "x0"},
    "All structures": {"columns": JOINT["columns"], "covariance": "all"},
    "Standard errors": JOINT | {"se": True},
    "200 bootstrap replicates": JOINT | {"bootstrap": 200},
    "A likelihood-ratio test of 19 replicates": JOINT | {"lrt": 19},
    "A prior": JOINT | {"prior": True},
    "Noise": JOINT | {"noise": True},
    "Known classes": JOINT | {"known": "part"},
    "t components": JOINT | {"dist": "t"},
    "Missing values in 6 columns": {"columns": "m0:m5", "k": 3, "missing": "use"},
    "Point masses in 6 correlated columns": {"columns": "z0:z5", "k": 3},
    "Point masses in 6 correlated columns, k chosen": {"columns": "z0:z5"},
    "Mixed-type columns, k chosen": {"columns": "x0,x1,visits,level", "dist": "auto"},
    "All families": {"columns": "time", "dist": "all", "k": 2},
    "Censoring": {"columns": "time", "dist": "weibull", "event": "event", "k": 2},
    "Binning": {"columns": "rounded", "bin_width": 1, "k": 2},
    "Regressions": {"columns": "y", "on": "x1,x2", "k": 2},
    "Regressions, k chosen": {"columns": "y", "on": "x1,x2"},
    "Covariates of the weights": {"columns": "x0,x1", "weights_on": "x2", "k": 3},
    "Quantiles": {"columns": "x0", "k": 3, "quantiles": "0.05,0.5,0.95"},
}


def draw_table(n):
    rng = np.random.default_rng(31)
    x = draw_clusters(n, 6, 3, seed=31, apart=1.6)
    is_high = x[:, 0] > np.median(x[:, 0])
    time = rng.weibull(np.where(is_high, 3, 1.5)) * np.where(is_high, 40, 10)
    blocks = {
        "x": x,
        "m": np.where(rng.random(x.shape) < 0.15, np.nan, x),
        "z": np.maximum(x - np.quantile(x, 0.25, 0), 0),
    }
    frames = (pd.DataFrame(values).add_prefix(prefix) for prefix, values in blocks.items())
    return pd.concat(frames, axis=1).assign(
        part=np.where(is_high & (rng.random(n) < 0.05), "high", None),
        visits=rng.poisson(np.where(is_high, 9, 3)),
        level=rng.choice([*"abc"], n) + np.where(is_high, "1", "2"),
        time=time,
        event=(rng.random(n) < 0.8).astype(int),
        rounded=x[:, 0].round(),
        y=np.where(rng.random(n) < 0.5, 1, -1) * x[:, 1] + rng.normal(size=n),
    )


def format_flags(keywords):
    flags = {
        "-k" if name == "k" else f"--{name}".replace("_", "-"): value
        for name, value in keywords.items()
    }
    return " ".join(flag if value is True else f"{flag} {value}" for flag, value in flags.items())


def time_case(keywords, n):
    """Return the seconds of the command and of the Python call."""
    table, keywords = draw_table(n), {"dist": "normal"} | keywords
    table.to_csv("rows.csv", index=False, float_format="%.5f")
    command_seconds = time_command(f"emcli mix rows.csv {format_flags(keywords)}", 1)[0]
    return command_seconds, time_call(partial(emcli.fit, pd.read_csv("rows.csv"), **keywords), 1)


def build_section():
    rows = []
    for name, keywords in CASES.items():
        timings = (time_case(keywords, n) for n in (ROW_COUNT, 10 * ROW_COUNT))
        rows.append([name, *("{:.2f}, {:.2f}".format(*seconds) for seconds in timings)])
    return format_table(["", f"{ROW_COUNT:,} rows", f"{10 * ROW_COUNT:,} rows"], rows)
