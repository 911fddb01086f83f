"""`gmm` and `mix` with no flags on large real tables, against only reading them with pandas."""

import json
import sys

from benchmarks.tools import EMCLI, format_table, mark_missed, time_process
from tests.support import load_r_dataset

LARGE_TABLES = (
    "ISLR::Wage",
    "modeldata::wa_churn",
    "wooldridge::alcohol",
    "modeldata::hotel_rates",
    "Ecdat::VietNamI",
    "openintro::nycflights",
    "ggplot2::diamonds",
    "ggplot2movies::movies",
)
TARGET_RATIO, TIMEOUT_RATIO = 20, 30
READER = [sys.executable, "-c", "import sys, pandas; pandas.read_csv(sys.argv[1])"]


def measure_command(command, path, read_seconds):
    """Return the cells for k and for the time of `emcli command path`."""
    seconds, process = time_process([EMCLI, command, path, "--json"], TIMEOUT_RATIO * read_seconds)
    if process is None:
        return "", mark_missed(f"Stopped at {seconds:.1f} s", False)
    if not process.stdout:
        print(f"emcli {command} {path}: {process.stderr}", flush=True)
        return "", mark_missed(f"Exit code {process.returncode}", False)
    fit, ratio = json.loads(process.stdout), seconds / read_seconds
    is_at_limit = any(warning["code"] == "k-at-limit" for warning in fit["warnings"])
    return (
        f"{fit['k']}" + (" (at limit)" if is_at_limit else ""),
        mark_missed(f"{seconds:.1f} s, {ratio:.1f}x", ratio <= TARGET_RATIO),
    )


def measure_table(name):
    table, path = load_r_dataset(*name.split("::")), f"{name.replace('::', '.')}.csv"
    table.to_csv(path, index=False)
    # The best of two, since noise in this short time would scale both ratios.
    read_seconds = min(time_process([*READER, path], None)[0] for _ in range(2))
    return [
        name,
        "{:,} x {}".format(*table.shape),
        f"{read_seconds:.2f} s",
        *measure_command("gmm", path, read_seconds),
        *measure_command("mix", path, read_seconds),
    ]


def build_section(names=LARGE_TABLES):
    header = ["Table", "Size", "pandas", "`gmm`: k", "Time, ratio", "`mix`: k", "Time, ratio"]
    return format_table(header, map(measure_table, names))
