"""Small groups are searched together in stacks, and each gets the fit that it would get alone."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from emcli import pipeline
from emcli.em.stack import compute_padded_size
from emcli.inference import likelihood_ratio
from emcli.selection import fit, groups
from emcli.selection.search import policy
from emcli.selection.search.model_selection import ModelSelection
from tests.support import draw_clusters, run_emcli, run_expecting_success, run_fit, write_csv

SIZES = 66, 90, 75, 120


def make_table(arrays):
    tables = (pd.DataFrame(x).add_prefix("x").assign(g=f"g{i}") for i, x in enumerate(arrays))
    return pd.concat(tables)


def draw_normal_groups(d):
    return make_table([draw_clusters(n, d, 2, seed, 2.5).round(3) for seed, n in enumerate(SIZES)])


def draw_count_groups():
    rng = np.random.default_rng(0)
    return make_table([rng.poisson(rng.choice([4, 15], (n, 1)), (n, 2)) for n in SIZES])


def draw_mixed_groups():
    table = draw_normal_groups(1)
    is_high = table["x0"] + np.random.default_rng(0).normal(size=len(table)) > 0
    return table.assign(answer=np.where(is_high, "yes", "no"), size=np.exp(table.pop("x0") / 3))


CASES = {
    "one column": (lambda: draw_normal_groups(1), "gmm -k 2"),
    "three columns": (lambda: draw_normal_groups(3), "gmm -k 2"),
    "tied": (lambda: draw_normal_groups(2), "gmm -k 2 --covariance tied"),
    "BIC": (lambda: draw_normal_groups(1), "gmm"),
    "range": (lambda: draw_normal_groups(1), "gmm -k 2-3"),
    "shrinkage": (lambda: draw_normal_groups(3), "gmm"),
    "counts": (draw_count_groups, "mix -k 2 --dist poisson --masses none"),
    "product": (draw_mixed_groups, "mix -k 2 --dist size=lognormal"),
}


def fit_table(table, arguments, *options):
    command, *flags = arguments.split()
    return run_emcli(command, write_csv(table), *flags, "--by", "g", "--json", *options).records


def forbid_single_searches(monkeypatch):
    for name in ("find_best_run", "find_best_shrunk_run"):
        monkeypatch.setattr(fit, name, lambda *_: pytest.fail("A group was searched alone."))


def drop_input_keys(record):
    return {key: value for key, value in record.items() if key not in ("input", "reading")}


@pytest.mark.parametrize("name", CASES)
def test_stacked_fit_is_as_good_as_a_single_search_and_ignores_other_groups(name, monkeypatch):
    draw_table, arguments = CASES[name]
    table = draw_table()
    with monkeypatch.context() as patch:
        patch.setattr(groups, "get_stack_key", lambda *_: None)
        searched = fit_table(table[table["g"] < "g2"], arguments)
    forbid_single_searches(monkeypatch)
    stacked = fit_table(table, arguments)
    for expected, record in zip(searched, stacked[:2], strict=True):
        assert (record["k"], record["converged"]) == (expected["k"], True)
        assert record["log_likelihood"] == approx(expected["log_likelihood"], abs=1e-4)
        assert record["trace"][-1]["log_likelihood"] == record["log_likelihood"]

    (alone,) = fit_table(table[table["g"] == "g2"], arguments)
    assert drop_input_keys(alone) == drop_input_keys(stacked[2])


def test_output_does_not_depend_on_the_batches(monkeypatch):
    table = pd.concat([draw_normal_groups(2).assign(g=lambda t, i=i: t["g"] + i) for i in "abc"])
    expected = fit_table(table, "gmm -k 2", "--threads", 1)
    assert fit_table(table, "gmm -k 2", "--threads", 2) == expected
    monkeypatch.setattr(groups, "count_stackable", lambda *_: 2)
    assert fit_table(table, "gmm -k 2") == expected


@pytest.mark.parametrize("arguments", ["gmm -k 2", "gmm"])
def test_groups_that_a_stack_cannot_resolve_get_the_single_search(arguments, monkeypatch):
    x = draw_clusters(30, 2, 2, seed=1).round(2)
    arrays = [
        x[:1],
        x[:3],
        np.ones_like(x),
        x * 1e200,
        x * 1e-150,
        np.vstack([x, x + 1e9]),
        np.where(np.arange(60).reshape(30, 2) == 7, np.nan, x),
    ]
    table = make_table(arrays)
    records = fit_table(table, arguments, "-c", "x0,x1")
    monkeypatch.setattr(groups, "get_stack_key", lambda *_: None)
    assert records == fit_table(table, arguments, "-c", "x0,x1")
    assert {"error" in record for record in records} == {True, False}


def test_group_whose_stacked_winner_degenerates_gets_a_bounded_search(monkeypatch):
    table = make_table([draw_clusters(74, 1, 2, 186, 3).round(5)])
    monkeypatch.delattr(ModelSelection, "search_candidates")
    (record,) = fit_table(table, "gmm -k 2")
    assert record["converged"]
    assert "spike" not in {warning["code"] for warning in record["warnings"]}


def test_batched_modes_and_boundaries_equal_those_of_one_fit():
    table = make_table([draw_clusters(40, 1, 2, seed, 2).round(3) for seed in range(6)])
    records = fit_table(table, "gmm -k 2")
    assert {"clusters" in record for record in records} == {True, False}
    for record in records[:4]:
        (alone,) = fit_table(table[table["g"] == record["group"]], "gmm -k 2")
        assert drop_input_keys(alone) == drop_input_keys(record)


def test_stacked_group_still_gets_noise_and_point_masses():
    x = np.random.default_rng(0).normal([10, 20], 1, (50, 2)).round(3).reshape(-1, 1)
    table = make_table([np.vstack([x, [[500]]]), np.vstack([x, np.zeros((20, 1))]), x])
    with_outlier, with_zeros, plain = fit_table(table, "gmm")
    assert "noise" in with_outlier
    assert [component.get("point") for component in with_zeros["components"]] == [0, None, None]
    assert (plain["k"], "noise" in plain) == (2, False)


def test_progress_advances_for_each_group_of_a_stack(monkeypatch):
    fractions, map_groups = [], groups.map_groups

    def record_progress(function, planner, members, _):
        return map_groups(function, planner, members, lambda _, done: fractions.append(done))

    monkeypatch.setattr(pipeline, "map_groups", record_progress)
    table = make_table([draw_clusters(30, 1, 2, seed, 9).round(3) for seed in range(4)])
    fit_table(table, "gmm -k 2", "--threads", 1)
    assert fractions == sorted(fractions)
    assert set(fractions) == {0, 0.5, 0.625, 0.75, 0.875, 1}


def test_padding_adds_under_half_of_the_rows():
    for row_count in range(32, policy.MAX_STACKED_ROWS + 1):
        assert row_count <= compute_padded_size(row_count) < 1.5 * row_count


def test_lrt_replicates_are_stacked(monkeypatch):
    arguments = "gmm", write_csv(draw_clusters(80, 1, 2, seed=3).round(3)), "-k", 1, "--lrt", 19
    with monkeypatch.context() as patch:
        patch.setattr(likelihood_ratio, "is_stackable", lambda *_: False)
        expected = run_fit(*arguments)["lrt"]
    monkeypatch.setattr(likelihood_ratio, "_search_alone", lambda *_: pytest.fail("Not stacked."))
    stacked = run_fit(*arguments)["lrt"]
    assert stacked["statistic"] == approx(expected["statistic"], abs=0.01)
    assert (stacked["p_value"], stacked["failed"]) == (0.05, 0)


def test_each_group_has_its_own_mean_exposure():
    days = np.repeat([1, 100], 30)
    path = write_csv(group=days == 1, days=days, events=np.random.default_rng(0).poisson(2 * days))
    arguments = "mle", path, "--dist", "poisson", "--exposure", "days", "--by", "group", "--json"
    assert {r["mean_exposure"] for r in run_expecting_success(*arguments).records} == {1, 100}
