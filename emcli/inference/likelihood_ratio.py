"""The likelihood ratio test of k against k + 1 components, by the parametric bootstrap."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import select_members
from emcli.em.convergence import StoppingRule
from emcli.em.dataset import Dataset
from emcli.em.run import Runner
from emcli.em.simulate import redraw_rows
from emcli.errors import EmcliError, Progress
from emcli.parallel.executor import map_in_processes
from emcli.rows import OUTCOMES, PROFILED, SAMPLING_WEIGHT, Array, Rng, Rows
from emcli.selection.result import FitResult
from emcli.selection.search import policy
from emcli.selection.search.budget import SearchBudget
from emcli.selection.search.degeneracy import DegeneracyCheck
from emcli.selection.search.sample_stack import (
    SampleStack,
    count_stackable,
    is_stackable,
    is_stackable_sample,
)
from emcli.selection.search.sampling import Sampler, draw_pool
from emcli.selection.search.search import Search, WarmStart
from emcli.selection.search.stacked_search import StackedSearch

MAX_SIMULATED_ROWS = 10_000_000
LRT_SEARCH_BUDGET = SearchBudget(start_fraction=0.15, max_stalled_rounds=0, passes=60)
LRT_STACKED_ROUNDS = 2
LRT_STOPPING_RULE = StoppingRule(tol=1e-3, max_iter=100)


class LikelihoodRatioTest(NamedTuple):
    statistic: float
    p_value: float
    replicates: int
    failed: int


def run_likelihood_ratio_tests(
    result: FitResult, replicates: int, progress: Progress
) -> dict[int, LikelihoodRatioTest]:
    """Test the selected k against k + 1, and likewise each other pair in a given range of k.

    Return the tests by the smaller k. A pair without non-degenerate fits has none.
    """
    if result.data.n > MAX_SIMULATED_ROWS:
        raise EmcliError(
            f"--lrt simulates every row, and the limit is {MAX_SIMULATED_ROWS:,}. "
            "With so many rows, choose k with -k auto."
        )
    null_fits = {result.k: result}
    for candidate in result.candidates if result.plan.ks else ():  # the best structure first
        has_alternative = any(other.k == candidate.k + 1 for other in result.candidates)
        if candidate.params and candidate.is_nondegenerate and has_alternative:
            run = result.run._replace(trace=[result.run.end._replace(params=candidate.params)])
            null_fits.setdefault(candidate.k, result._replace(model=candidate.model, run=run))

    def run_test(k: int) -> LikelihoodRatioTest | None:
        stage = f"Likelihood ratio test, k = {k} against {k + 1}"
        return _run_test(null_fits[k], replicates, partial(progress, stage))

    ks = sorted(null_fits, reverse=True)  # the costliest first
    tests = zip(ks, (map_in_processes if len(ks) > 1 else map)(run_test, ks), strict=True)
    if not (by_k := {k: test for k, test in tests if test}):
        raise EmcliError(
            f"--lrt found no non-degenerate fit with {len(result.order) + 1} components to test "
            "against. The data support no more than this k."
        )
    return by_k


def _run_test(
    result: FitResult, replicates: int, show_progress: Callable[[float], None]
) -> LikelihoodRatioTest | None:
    """The data and the replicates get the same search, so missed optima do not bias the test."""
    model, rng = result.model, np.random.default_rng([result.plan.seed, 2])
    design = _expand_weights(result.data.collect_rows(), rng)
    row_count = result.data.size if model.distribution.is_discrete else design.size  # distinct
    is_stacked = is_stackable(model, row_count) and result.k < policy.MAX_STACKED_K
    observed = _compute_statistics(result, [result.data], [result.plan.seed], is_stacked).item()
    if np.isnan(observed):
        return None
    statistics, batch_size = np.empty(replicates), count_stackable(model, row_count)
    for batch in batched(range(replicates), batch_size if is_stacked else 1, strict=False):
        show_progress(batch[0] / replicates)
        datasets = [_simulate_replicate(result, design, rng) for _ in batch]
        statistics[[*batch]] = _compute_statistics(result, datasets, batch, is_stacked)
    usable = statistics[~np.isnan(statistics)]
    p_value = (1 + np.count_nonzero(usable >= observed - 0.01)) / (1 + len(usable))
    return LikelihoodRatioTest(observed, float(p_value), replicates, replicates - len(usable))


def _expand_weights(rows: Rows, rng: Rng) -> Rows:
    """Return one row for each observation, with fractional frequencies rounded at random."""
    if rows.has_units:
        return rows
    repeats = np.floor(rows.multiplicities + rng.random(rows.size)).astype(np.intp)
    repeated = (
        rows.drop_array(PROFILED).drop_array(OUTCOMES).take(np.arange(rows.size).repeat(repeats))
    )
    return repeated._replace(weights=repeated.arrays.get(SAMPLING_WEIGHT), row_ids=None)


def _simulate_replicate(result: FitResult, design: Rows, rng: Rng) -> Dataset:
    rows, _ = redraw_rows(result.model, result.params, design, rng)
    return Dataset.from_rows(rows.merge_duplicates())


def _compute_statistics(
    result: FitResult, datasets: Sequence[Dataset], seeds: Sequence[int], is_stacked: bool
) -> Array:
    """Return the statistic of each of `datasets`; NaN if either model has only degenerate fits."""
    geometry, d = result.sampler.geometry, result.model.distribution.d
    samplers = [
        Sampler(geometry, draw_pool(data, d, seed), seed)
        for data, seed in zip(datasets, seeds, strict=True)
    ]
    gains = np.full(len(datasets), np.nan)
    pools = {index: sampler.pool for index, sampler in enumerate(samplers) if is_stacked}
    if pools := {index: pool for index, pool in pools.items() if is_stackable_sample(pool)}:
        gains[[*pools]] = _search_stack(result, SampleStack(result.model, [*pools.values()]))
    for index in np.flatnonzero(~np.isfinite(gains)).tolist():
        gains[index] = _search_alone(result, datasets[index], samplers[index])
    return np.maximum(2 * gains, 0)


def _search_stack(result: FitResult, stack: SampleStack) -> Array:
    """Return each sample's gain from one more component. It is not finite if a search fails."""
    null, larger = (StackedSearch(stack, k, result.plan.seed) for k in (result.k, result.k + 1))
    indices = np.arange(len(stack.samples))
    null.run_round(indices, select_members(result.params, np.zeros_like(indices)))
    if (indices := np.flatnonzero(null.has_fit)).size:
        if result.k > 1:
            null.run_moves(indices, null, 0)
        for round_index in range(LRT_STACKED_ROUNDS):
            larger.run_moves(indices, null, round_index)
    return larger.objective - null.objective


def _search_alone(result: FitResult, data: Dataset, sampler: Sampler) -> float:
    """Return the gain from one more component, or NaN if a search fails."""
    model, params = result.model, result.params
    runner = Runner(model, LRT_STOPPING_RULE, DegeneracyCheck(model, sampler.pool).is_collapsed)
    objectives = []
    for k in (result.k, result.k + 1):
        best = Search(model, k, sampler, LRT_SEARCH_BUDGET).run([WarmStart(model, params)]).best
        if not (best and best.is_nondegenerate):
            return np.nan
        params, _, objective = runner.run(data, best.end).end
        objectives.append(objective)
    return objectives[1] - objectives[0]
