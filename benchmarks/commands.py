"""Wall time of whole commands, compared with equivalent scripts."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.steps import has_mclust
from benchmarks.tools import format_size, format_table, format_target, save_csv, time_command
from tests.support import FAITHFUL, HEIGHTS, draw_clusters

PEER = f"python {Path(__file__).with_name('peer.py')}"
MCLUST = (
    "Rscript -e 'suppressMessages(library(mclust)); set.seed(1);"
    ' cat(-Mclust(read.csv("all.csv"), G = 1:9, verbose = FALSE)$bic)\''
)


def format_row(label, ours, theirs, target, remark=""):
    ratio = theirs / ours
    return [
        label,
        f"{ours:.2f}",
        f"{theirs:.2f}",
        f"{ratio:.1f}x ({format_target(ratio, target)})",
        remark,
    ]


def format_limit_row(label, ours, max_seconds, remark=""):
    limit = f"(under {max_seconds} s{'' if ours < max_seconds else ', **missed**'})"
    return [label, f"{ours:.2f}", "", limit, remark]


def compare_fit(path, name, k, target, piped=False):
    theirs, their_likelihood = time_command(f"{PEER} fit {path} {k}")
    ours, output = time_command(f"emcli gmm {path} -k {k} --json")
    gain = round(json.loads(output)["log_likelihood"] - float(their_likelihood), 1) + 0
    yield format_row(f"`gmm`, {name}, k = {k}", ours, theirs, target, f"LL {gain:+,.1f}")
    if piped:
        ours = time_command(f"cat {path} | emcli gmm -k {k}")[0]
        yield format_row("The same, piped, as tables", ours, theirs, target)


def time_one_column():
    if has_mclust():
        script = Path(__file__).with_name("mclust_column.R")
        theirs, their_likelihood = time_command(f"Rscript {script} {HEIGHTS} height 2", 20)
        arguments = f"gmm {HEIGHTS} -k 2"
        ours = time_command(f"emcli {arguments}", 20)[0]
        record = json.loads(time_command(f"emcli {arguments} --json", 1)[1])
        remark = f"LL {record['log_likelihood'] - float(their_likelihood):+,.1f}"
        yield format_row("`gmm`, one small column, k = 2, against mclust", ours, theirs, 1, remark)


def time_fits():
    yield from compare_fit(FAITHFUL, "Old Faithful", 2, 2.5)
    for d, k in ((2, 5), (4, 4), (8, 8)):
        path = save_csv(draw_clusters(10**6, d, k, 100 + d, 3 / d**0.35), f"{d}.csv")
        yield from compare_fit(path, f"1M x {d}", k, 6, piped=d == 2)


def time_wide_fits():
    for n, d, k in ((100_000, 32, 10), (20_000, 100, 5), (5000, 300, 3)):
        path = save_csv(draw_clusters(n, d, k, 200 + d, 3 / d**0.35), "wide.csv")
        yield from compare_fit(path, f"{format_size(n)} x {d}", k, 2.5)


def time_model_selection():
    path = save_csv(draw_clusters(10**6, 4, 5, 204, 3 / 4**0.35), "choose.csv")
    theirs = time_command(f"{PEER} fit {path} 5", 2)[0]
    for command in ("gmm", "mix"):
        ours, output = time_command(f"emcli {command} {path} --json", 2)
        remark = f"It finds k = {json.loads(output)['k']}; the peer is told 5"
        yield format_row(f"`{command}` with no `-k`, 1M x 4", ours, theirs, 1, remark)


def time_groups():
    sizes = np.random.default_rng(0).integers(60, 181, 1000)
    for d in (1, 3):
        # A group's two centers are typically 3 to 4 sds apart, and often much closer.
        groups = (draw_clusters(n, d, 2, seed, 3 / d**0.5) for seed, n in enumerate(sizes))
        table = pd.DataFrame(np.concatenate([*groups]).round(5)).add_prefix("x")
        table.assign(group=np.arange(1000).repeat(sizes)).to_csv("groups.csv", index=False)
        theirs, their_likelihood = time_command(f"{PEER} fit_groups groups.csv 2", 1)
        # A group with no non-degenerate fit is an error, which makes the exit code 1.
        command = "emcli gmm groups.csv --by group {} --json || test $? = 1"
        ours, output = time_command(command.format("-k 2"), 1)
        records = [json.loads(line) for line in output.splitlines()]
        fitted = [record["log_likelihood"] for record in records if "error" not in record]
        remark = f"{len(sizes) - len(fitted)} failed"
        if len(fitted) == len(sizes):
            remark = f"LL {sum(fitted) - float(their_likelihood):+,.1f}"
        label = f"`--by`, 1,000 overlapping groups of 60 to 180 x {d}"
        yield format_row(f"{label}, k = 2", ours, theirs, 2, remark)
        chosen = time_command(command.format(""), 1)[0]
        yield format_limit_row(f"{label}, default k", chosen, round(5 * ours, 1), "5 times k = 2")


def time_structures():
    if has_mclust():
        save_csv(draw_clusters(10_000, 4, 4, seed=7, apart=2), "all.csv")
        theirs, their_bic = time_command(MCLUST, 1)
        ours, output = time_command("emcli gmm all.csv --covariance all -k 1-9 --json", 2)
        change = json.loads(output)["bic"] - float(their_bic)
        yield format_row(
            "`--covariance all -k 1-9`, 10k x 4, against mclust",
            ours,
            theirs,
            2,
            f"BIC {change:+.1f}",
        )


def time_streaming():
    time_command(f"{PEER} fit 4.csv 4 fit.pickle; emcli gmm 4.csv -k 4 -o fit.json", 1)
    for label, ours, theirs in (
        ("`predict`, 1M x 4, k = 4", "predict fit.json 4.csv", "predict fit.pickle 4.csv"),
        ("`simulate`, 5M rows", "simulate --n 5000000", "simulate 5000000"),
    ):
        yield format_row(
            label,
            time_command(f"emcli {ours} > /dev/null")[0],
            time_command(f"{PEER} {theirs} > /dev/null", 1)[0],
            3,
        )


def time_startup():
    numpy = time_command("python -c 'import numpy'", 20)[0]
    for arguments in (
        "--help",
        "coins 1101001011 --init 0.4,0.6,0.7",
        "coins 1101001011",
        "simulate --n 100",
    ):
        ours = time_command(f"emcli {arguments}", 20)[0]
        missed = "" if ours <= 2 * numpy else ", **missed**"
        yield [
            f"`{arguments}`",
            f"{ours:.3f}",
            f"{numpy:.3f}",
            f"takes {ours / numpy:.1f}x (2x at most{missed})",
            "against `import numpy`",
        ]


def time_small_fits():
    for label, arguments, max_seconds in (
        ("Old Faithful, `--covariance all`", "--covariance all", 2),
        ("Old Faithful, `--bootstrap 1000`", "-k 2 --bootstrap 1000", 3),
        ("Old Faithful, `--lrt 200`", "-k 2 --lrt 200", 5),
    ):
        ours = time_command(f"emcli gmm {FAITHFUL} {arguments}")[0]
        yield format_limit_row(label, ours, max_seconds)


def build_section():
    parts = (
        time_one_column,
        time_fits,
        time_model_selection,
        time_wide_fits,
        time_groups,
        time_structures,
        time_streaming,
        time_startup,
        time_small_fits,
    )
    header = ["Work", "emcli, s", "Peer, s", "Speed (target)", "Remark"]
    return format_table(header, [line for part in parts for line in part()])
