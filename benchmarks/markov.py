"""Hidden Markov models against hmmlearn: one Baum-Welch step, and whole commands."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.tools import (
    format_size,
    format_table,
    format_target,
    save_csv,
    time_call,
    time_command,
)
from emcli.em.dataset import Dataset
from emcli.em.estep import e_step
from emcli.em.forward_backward import follow_maps
from emcli.parallel import executor
from emcli.rows import STEP, Rows
from emcli.spec.model import ModelSpec, build_model
from tests.support import load_r_dataset

PEER = f"python {Path(__file__).with_name('hmmlearn_peer.py')}"
STEP_CASES = ((200_000, 3), (200_000, 8), (10**6, 3), (10**6, 5), (10**6, 8))  # rows, states
# Package, table, columns, distribution, k, and whether to take percent log returns
REAL_CASES = (
    ("MASS", "geyser", ["waiting"], "normal", 3, False),
    ("datasets", "LakeHuron", ["value"], "normal", 3, False),
    ("datasets", "discoveries", ["value"], "poisson", 2, False),
    ("datasets", "sunspot.year", ["value"], "normal", 3, False),
    ("datasets", "treering", ["value"], "normal", 2, False),
    ("datasets", "EuStockMarkets", ["DAX", "FTSE"], "normal", 3, True),
    ("AER", "NYSESW", ["dat"], "normal", 3, True),
)
SIMULATED_CASES = ((200_000, 2, 5), (10**6, 1, 3))  # rows, columns, states
LOG_LIKELIHOOD_TOLERANCE = 0.01


def draw_sequence(n, d, k, seed):
    """Return rows (n, d) of a chain that stays 20 steps on average, and its transitions."""
    rng = np.random.default_rng(seed)
    transitions = 0.95 * np.eye(k) + 0.05 * rng.dirichlet(np.ones(k), k)
    uniform = rng.random(n)
    maps = np.column_stack([row.cumsum()[:-1].searchsorted(uniform) for row in transitions])
    states = follow_maps(maps, 0)
    means = np.column_stack([1.5 * rng.permutation(k) for _ in range(d)])
    return rng.normal(means[states], rng.uniform(0.7, 1.3, (k, d))[states]), transitions


def compare_step(n, k):
    from hmmlearn.hmm import GaussianHMM

    x, transitions = draw_sequence(n, 1, k, seed=k)
    means, variances, initial = 1.5 * np.arange(k)[:, None], np.ones((k, 1)), np.full(k, 1 / k)
    spec = ModelSpec.from_families({"x": "normal"})
    model = build_model(replace(spec, schema=spec.schema._replace(is_markov=True)))
    params = {"mean": means, "covariance": variances, "transitions": transitions}
    params = {key: value[None] for key, value in params.items()}
    params |= dict.fromkeys(("weight", "initial_probabilities"), initial[None])
    data = Dataset.from_rows(Rows(x.T, None, {STEP: np.arange(n)}, np.arange(n)))

    def take_step():
        stats = e_step(model, params, data)
        model.maximize(params, stats)
        return stats["log_likelihood"][0]

    def take_peer_step(implementation):
        peer = GaussianHMM(k, n_iter=1, init_params="", implementation=implementation)
        peer.startprob_, peer.transmat_ = initial, transitions
        peer.means_, peer.covars_ = means, variances
        return peer.fit(x).monitor_.history[0]

    with executor.use_threads(None):
        ours = time_call(take_step, 7)
        assert np.isclose(take_step(), take_peer_step("scaling"), rtol=1e-10)
    theirs = min(
        time_call(lambda name=name: take_peer_step(name), 3) for name in ("scaling", "log")
    )
    times = f"{1000 * ours:.0f} ms", f"{1000 * theirs:.0f} ms"
    return [f"One step, {format_size(n)} rows, k = {k}", *times, format_ratio(theirs / ours, 2), ""]


def format_ratio(ratio, target):
    return f"{ratio:.1f}x ({format_target(ratio, target)})"


def compare_command(name, x, family, k):
    path, repeats = save_csv(x, "series.csv"), 3 if len(x) < 10**5 else 1
    if family == "poisson":
        np.savetxt(path, x, "%d", header="x1", comments="")
    command = f"emcli hmm {path} -c '*' --dist {family} -k {k} --masses none --json"
    ours, output = time_command(command, repeats)
    theirs = time_command(f"{PEER} {path} {family} {k} 1", repeats)[0]
    start_count = 10 if len(x) < 10**5 else 3
    best = float(time_command(f"{PEER} {path} {family} {k} {start_count}", 1)[1])
    gain = json.loads(output)["log_likelihood"] - best
    return [
        f"`hmm`, {name}, {len(x):,} x {x.shape[1]}, k = {k}",
        f"{ours:.2f} s",
        f"{theirs:.2f} s",
        format_ratio(theirs / ours, 3),
        f"{round(gain, 2) + 0:+.2f}" + (", **behind**" if gain < -LOG_LIKELIHOOD_TOLERANCE else ""),
    ]


def iter_command_cases():
    for package, name, columns, family, k, takes_returns in REAL_CASES:
        x = load_r_dataset(package, name)[columns].to_numpy(float)
        yield name, 100 * np.diff(np.log(x), axis=0) if takes_returns else x, family, k
    for n, d, k in SIMULATED_CASES:
        yield "simulated", draw_sequence(n, d, k, seed=100 + k)[0], "normal", k


def build_section():
    if not find_spec("hmmlearn"):
        return "hmmlearn is not installed.\n"
    rows = [compare_step(*case) for case in STEP_CASES]
    rows += [compare_command(*case) for case in iter_command_cases()]
    return format_table(["Work", "emcli", "hmmlearn", "Speed (target)", "LL gain"], rows)
