"""`gmm --covariance all` against mclust on held-out tables: BIC and speed."""

import numpy as np

from benchmarks.default import PLAIN_MIXTURE, TIMEOUT_SECONDS, run_gmm, run_mclust
from benchmarks.held_out import HELD_OUT, load_table
from benchmarks.steps import has_mclust
from benchmarks.tools import format_fraction, format_table, mark_missed

BIC_MARGIN = 0.1


def compare_table(table):
    """Return emcli's BIC less mclust's, emcli's seconds, and mclust's."""
    path = table.save_csv()
    theirs = run_mclust(path)
    seconds, fit = run_gmm(table, path, "--covariance", "all", *PLAIN_MIXTURE)
    return fit.get("bic", np.inf) - theirs.bic, seconds if fit else TIMEOUT_SECONDS, theirs.seconds


def build_section(names=HELD_OUT):
    if not has_mclust():
        return "R's mclust is not installed.\n"
    results = {name: compare_table(load_table(name)) for name in names}
    results = {name: result for name, result in results.items() if not np.isnan(result[0])}
    differences, seconds, their_seconds = np.array(list(results.values())).T
    is_no_worse, speeds = differences < BIC_MARGIN, their_seconds / seconds
    losses = [f"{name} {bic:+.1f}" for name, (bic, *_) in results.items() if bic >= BIC_MARGIN]
    target = mark_missed("92%", is_no_worse.mean() >= 0.92)
    rows = [
        ["BIC no worse", f"{format_fraction(is_no_worse)}; the target is {target}"],
        ["Median BIC", f"{np.median(differences):+.1f}"],
        ["Worse on", ", ".join(losses) or "None"],
        ["Total seconds: emcli, mclust", f"{seconds.sum():.1f}, {their_seconds.sum():.1f}"],
        ["Speed, geometric mean", f"{np.exp(np.log(speeds).mean()):.2f}x"],
        ["Speed, the least", f"{speeds.min():.2f}x"],
    ]
    return format_table(["", "Result"], rows)
