"""The fallback when a candidate's best fit fails its final run."""

import numpy as np

from emcli.errors import ignore_progress
from emcli.rows import Rows
from emcli.selection.search import policy
from emcli.selection.search.candidates import Candidates
from emcli.selection.search.halving import LocalOptimum, SearchResult
from emcli.selection.search.sampling import CoordinateMap, Sampler, WeightedRows
from emcli.selection.search.search import Search
from emcli.spec.model import ModelSpec, build_model
from tests.support import draw_clusters, draw_two_normals, run_fit, write_csv


def demote_best(have_converged, count=1):
    rows, model = (
        Rows(draw_two_normals()[None]),
        build_model(ModelSpec.from_families({"x": "normal"})),
    )
    sampler = Sampler(CoordinateMap(model.distribution), WeightedRows(rows, rows.counts, True), 0)
    params = model.distribution.initialize_params(np.array([[[0.0], [6]]]), np.ones((1, 2, 1)))
    params["weight"] = np.full((1, 2), 0.5)
    optima = [
        LocalOptimum(True, -rank, params, params, has_converged)
        for rank, has_converged in enumerate(have_converged)
    ]
    candidates = Candidates({"full": model}, sampler.pool.data, sampler, "bic", ignore_progress)
    candidates.add_result("full", 2, SearchResult(optima, 20, 9, 0, np.zeros(1), True, True))
    for _ in range(count):
        candidates.demote_best_fit(candidates.get_ranking()[0])
    return candidates.get_ranking()[0].search_result


def test_next_fit_is_promoted_even_if_it_has_not_converged():
    assert demote_best((False, False, True)).best.objective == -1


def test_failed_fit_is_marked_degenerate_and_then_discarded():
    assert not demote_best((True,)).best.is_nondegenerate
    assert demote_best((True,), count=2).best is None


def test_demotion_resets_the_confirmation():
    result = demote_best((True, True))
    assert (result.reached_best, result.is_confirmed) == (1, False)


def test_winner_that_degenerates_after_a_plateau_is_not_reported_without_a_warning():
    x = draw_clusters(74, 1, 2, 186, 3).round(5)
    record = run_fit("gmm", write_csv(x), "-k", 2)
    assert "spike" in {warning["code"] for warning in record["warnings"]}


def test_search_with_few_starts_that_all_collapse_is_repeated_with_more(monkeypatch):
    run_search, budgets = Search.run, []

    def fail_first_search(search, warm_starts=()):
        budgets.append(search.budget.starts)
        failure = SearchResult([], 3, 0, 3, np.zeros(1), False, True)
        return run_search(search, warm_starts) if len(budgets) > 1 else failure

    monkeypatch.setattr(Search, "run", fail_first_search)
    assert run_fit("gmm", write_csv(draw_two_normals()), "-k", 2)["converged"]
    assert budgets == [None, policy.MIN_STARTS_BEFORE_FAILURE]
