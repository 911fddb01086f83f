"""The default `gmm` against mclust on held-out tables: prediction, classes, speed and stability."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.held_out import HELD_OUT, load_table
from benchmarks.steps import has_mclust
from benchmarks.tools import (
    EMCLI,
    format_fraction,
    format_table,
    format_target,
    map_in_parallel,
    mark_missed,
    time_process,
)

MCLUST = ["Rscript", str(Path(__file__).with_name("mclust.R"))]
TIMEOUT_SECONDS = 60
TIE_MARGIN = 0.01  # in log-likelihood for each row
PLAIN_MIXTURE = ("--masses", "none", "--no-noise")  # a density that is comparable with mclust's
EXACT_INPUT = ("--header", "--keep-rows")  # the rows that R reads; some column names are numbers


@dataclass(frozen=True)
class MclustFit:
    seconds: float = np.nan
    model: str = "failed"
    bic: float = np.nan
    rand_index: float = np.nan
    test_log_density: float = np.nan


@functools.cache  # the `structures` section needs the same fits
def run_mclust(*paths):
    seconds, process = time_process([*MCLUST, *paths], TIMEOUT_SECONDS)
    if process is None or process.returncode or len(fields := process.stdout.split()) != 5:
        print(f"mclust has no result for {paths[0]}.", flush=True)
        return MclustFit()
    k, structure, *figures = fields
    return MclustFit(seconds, f"{structure} {k}", *map(float, figures))


def run_emcli(*arguments):
    """Return the seconds and stdout, which is empty after an error or a timeout."""
    seconds, process = time_process([EMCLI, *arguments], TIMEOUT_SECONDS)
    if process is None or not process.stdout:
        reason = process.stderr if process else f"timeout after {TIMEOUT_SECONDS} s"
        print(f"emcli {' '.join(arguments)}: {reason}", flush=True)
        return seconds, ""
    return seconds, process.stdout


def run_gmm(table, path, *flags):
    """Return the seconds and the JSON fit, or {}."""
    columns = f"1-{table.measurements.shape[1]}"
    seconds, output = run_emcli("gmm", path, "-c", columns, *EXACT_INPUT, "--json", *flags)
    return seconds, json.loads(output or "{}")


def compute_test_gain(table, path):
    """Return emcli's mean log density of the test rows less mclust's."""
    rows = table.measurements.sample(frac=1, random_state=1)
    training_count = int(0.75 * len(rows))
    training, test, saved, scored = (
        f"{path}.{suffix}" for suffix in ("training.csv", "test.csv", "json", "scored.csv")
    )
    rows.iloc[:training_count].to_csv(training, index=False)
    rows.iloc[training_count:].to_csv(test, index=False)
    log_density = -np.inf
    if run_gmm(table, training, *PLAIN_MIXTURE, "--threads", "1", "-o", saved)[1]:
        output = run_emcli("predict", saved, test, *EXACT_INPUT, "--threads", "1")[1]
        if output:
            Path(scored).write_text(output)
            log_density = pd.read_csv(scored).log_density.fillna(-np.inf).mean()
    return log_density - run_mclust(training, test).test_log_density


def measure_untimed(table, path):
    fit = run_gmm(table, path, "--seed", "1", "--threads", "1")[1]
    return {"gain": compute_test_gain(table, path), "second_k": fit.get("k", np.nan)}


def measure_timed(table, path):
    theirs = run_mclust(path)
    has_classes = table.classes is not None
    seconds, fit = run_gmm(table, path, *(("--compare", "label") if has_classes else ()))
    comparison = fit.get("compare", {})
    rand_index = comparison.get("adjusted_rand_index", 0 if has_classes else np.nan)
    return {
        "table": table.name,
        "dimensions": "{} x {}".format(*table.measurements.shape),
        "k": fit.get("k", np.nan),
        "unstable": any(warning["code"] == "unstable" for warning in fit.get("warnings", ())),
        "their_model": theirs.model,
        "rand_index": rand_index,
        "cluster_rand_index": comparison.get("cluster_adjusted_rand_index", rand_index),
        "their_rand_index": theirs.rand_index,
        "seconds": seconds,
        "their_seconds": theirs.seconds,
        "speed": theirs.seconds / (seconds if fit else TIMEOUT_SECONDS),
    }


def summarize_results(results):
    gains = results.gain.dropna()
    wins, median_gain = gains > TIE_MARGIN, gains.median()
    yield [
        "Test log-likelihood: wins",
        f"{format_fraction(wins)}; {(gains < -TIE_MARGIN).sum()} losses",
        mark_missed("75%", wins.mean() >= 0.75),
    ]
    yield ["Its median gain", f"{median_gain:+.2f}", mark_missed("+0.2", median_gain >= 0.2)]
    labeled = results.dropna(subset="their_rand_index")
    theirs = labeled.their_rand_index.mean()
    for name, column in (("components", "rand_index"), ("clusters", "cluster_rand_index")):
        ours = labeled[column].mean()
        yield [
            f"Mean Rand index of the {name}, {len(labeled)} tables",
            f"{ours:.3f} against {theirs:.3f}: {ours - theirs:+.3f}",
            mark_missed("+0.03", ours - theirs >= 0.03),
        ]
    mean_speed, least_speed = np.exp(np.log(results.speed).mean()), results.speed.min()
    yield ["Speed, geometric mean", f"{mean_speed:.2f}x", format_target(mean_speed, 4)]
    yield ["Speed, the least", f"{least_speed:.2f}x", format_target(least_speed, 0.8)]
    agreements = results.k == results.second_k
    yield [
        "Seeds 0 and 1 agree on k",
        format_fraction(agreements),
        mark_missed("90%", agreements.mean() >= 0.9),
    ]
    yield [
        "Warned `unstable`",
        format_fraction(results.unstable),
        mark_missed("At most 15%", results.unstable.mean() <= 0.15),
    ]


def format_row(result):
    indices = result.rand_index, result.cluster_rand_index, result.their_rand_index
    return [
        result.table,
        result.dimensions,
        f"{result.k:.0f}, {result.second_k:.0f}" + (" (unstable)" if result.unstable else ""),
        result.their_model,
        f"{result.gain:+.2f}",
        "" if np.isnan(result.rand_index) else ", ".join(f"{index:.2f}" for index in indices),
        f"{result.seconds:.2f}, {result.their_seconds:.2f}",
        f"{result.speed:.1f}x",
    ]


def build_section(names=HELD_OUT):
    if not has_mclust():
        return "R's mclust is not installed.\n"
    cases = [(table, table.save_csv()) for table in map(load_table, names)]
    timed = [measure_timed(*case) for case in cases]  # serial, so that each has every core
    results = pd.DataFrame(timed).join(pd.DataFrame(map_in_parallel(measure_untimed, cases)))
    header = ["Table", "Size", "k for seeds 0, 1", "mclust", "Gain", "Rand index"]
    summary = format_table(["", "Result", "Target"], summarize_results(results))
    rows = map(format_row, results.itertuples())
    return f"{summary}\n{format_table([*header, 'Seconds: emcli, mclust', 'Speed'], rows)}"
