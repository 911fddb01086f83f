"""An ablation study: the search with each heuristic disabled in turn."""

import multiprocessing
import time
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from unittest import mock

import numpy as np

import emcli
from benchmarks.tables import TUNING, load_measurements
from benchmarks.tools import format_table
from emcli.parallel.limits import get_core_count
from emcli.selection.search import policy
from tests.support import draw_clusters

SEEDS, TABLE_COUNT = range(2), 38  # the first TABLE_COUNT of TUNING
WITH_GIVEN_K = {
    "k-means starts": {"START_METHODS": ("voronoi", "voronoi")},
    "Voronoi starts": {"START_METHODS": ("k-means", "k-means")},
    "Successive halving": {"SURVIVOR_FRACTION": 1},
    "The bonus for recent gain": {"RECENT_GAIN_BONUS": 0},
    "Dropping runs that cannot catch up": {"MAX_CATCH_UP_FACTOR": 1e9},
    "More finalists when starts fail": {"HIGH_FAILURE_RATE": 1},
    "Split and merge moves": {"MAX_ROUNDS": -200},
    "Splits": {"SPLIT_FRACTION": 0},
    "Dense regions": {"GRID_WIDTHS": ()},
    "Growing before pruning": {"GROW_THEN_PRUNE": False},
}
ON_SEPARATED_CLUSTERS = {"The pilot's early stop": {"PILOT_STARTS": 0}}
ON_LARGE_DATA = {
    "k-means starts": WITH_GIVEN_K["k-means starts"],
    "Splits": WITH_GIVEN_K["Splits"],
    "Dense regions": WITH_GIVEN_K["Dense regions"],
    "The best of many k-means": {"K_MEANS_RUNS": 0},
    "Oversampling remote rows": {"MAX_OVERSAMPLING": 1},
}
WITH_SELECTION = {
    "Promising structures": {"MAX_STRUCTURES": 0},
    "Structures from an adjacent k": {"ADJACENT_K_STRUCTURES": 0},
    "A longer search for the leaders": {"CONTENDER_MARGIN": -1},
    "The second k past the best": {"MAX_K_PAST_BEST": 1},
}


def fit_bic(x, k, seed):
    try:
        covariance = "all" if k == "auto" else None
        return emcli.fit(x, k=k, covariance=covariance, seed=seed, trace="none", threads=1).bic
    except emcli.EmcliError:
        return np.inf


def run_cases(cases, constants):
    """Return the BIC of each case and seed under the policy `constants`, and the CPU seconds."""
    start = time.process_time()
    with mock.patch.multiple(policy, **constants) if constants else nullcontext():
        bics = [[fit_bic(x, k, seed) for seed in SEEDS] for x, k in cases]
    return np.array(bics), time.process_time() - start


def compare_ablations(kind, cases, ablations):
    with multiprocessing.get_context("fork").Pool(get_core_count()) as pool:
        results = pool.map(partial(run_cases, cases), [{}, *ablations.values()], 1)
    (baseline, baseline_seconds), *others = results
    for name, (bics, seconds) in zip(ablations, others, strict=True):
        change = (bics - baseline) / 2
        counts = f"{(change > 0.1).sum()} / {(change < -0.1).sum()} of {change.size}"
        loss = f"{change.mean():+.2f}" if np.isfinite(change).all() else "Some had no fit"
        yield [kind, name, counts, loss, f"{seconds / baseline_seconds:.2f}"]


def make_large_cases():
    rng = np.random.default_rng(0)
    remote = np.r_[draw_clusters(300_000, 2, 2), rng.normal(30, 0.3, (25, 2))]
    tight = [np.r_[rng.normal(size=(20_000, 3)), rng.normal(0.7, 0.02, (60, 3))] for _ in range(4)]
    many = [(draw_clusters(3000, 3, 20, seed, 6), 14) for seed in range(2)]
    return [(remote, 3), (draw_clusters(10_000, 32, 8, 1, 0.9), 8), *many, *((x, 2) for x in tight)]


def build_section():
    tables = [load_measurements(*table).drop(columns="label") for table in TUNING[:TABLE_COUNT]]
    tables = [
        table for table in tables if "masses" not in emcli.fit(table, k=2, starts=2).to_dict()
    ]
    given = [(table.iloc[:, :4], k) for table, k in zip(tables, cycle([3, 4]), strict=False)]
    chosen = [(table, "auto") for table in tables if table.size < 1400]
    separated = [(draw_clusters(200, 3, 3, seed, 4), 3) for seed in range(15)]
    header = ["Search", "Disabled", "Fits worse / better", "Mean loss in LL", "Time"]
    return format_table(
        header,
        [
            *compare_ablations("k given", given, WITH_GIVEN_K),
            *compare_ablations("Separated clusters", separated, ON_SEPARATED_CLUSTERS),
            *compare_ablations("Large data", make_large_cases(), ON_LARGE_DATA),
            *compare_ablations("Structure and k chosen", chosen, WITH_SELECTION),
        ],
    )
