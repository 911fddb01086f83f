"""Fits one plan to many small data sets at once, without noise or other optional parts.

`select_model` searches alone a data set that this does not resolve, and only briefly if k is given.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from emcli.distributions import SHRINKAGE
from emcli.distributions.normal.covariance import use_batch_invariant_factors
from emcli.distributions.parameters import Params
from emcli.em.convergence import StoppingRule
from emcli.em.dataset import Dataset
from emcli.em.evaluation import Criteria, assess_fit
from emcli.em.run import Run
from emcli.em.stack import compute_padded_size
from emcli.errors import EmcliError
from emcli.rows import Array
from emcli.selection import validation
from emcli.selection.best_run import make_scope
from emcli.selection.plan import Plan, make_geometry
from emcli.selection.result import BestRun, SearchOutcome
from emcli.selection.search import policy
from emcli.selection.search.candidates import Candidate
from emcli.selection.search.growth import Growth
from emcli.selection.search.sample_stack import (
    SampleStack,
    can_screen_in_float32,
    is_stackable_sample,
)
from emcli.selection.search.sampling import Sample, Sampler, draw_pool
from emcli.selection.search.stacked_search import StackedSearch
from emcli.spec.model import ModelSpec, build_model
lazy from emcli.selection.shrunk_run import find_stacked_shrunk_runs


class PlainFit(NamedTuple):
    plan: Plan
    sampler: Sampler
    best: BestRun | None  # None if the search of a given k found no non-degenerate optimum
    warm_starts: tuple[Params, ...] = ()  # for the bounded search that then follows

    def is_fit_of(self, variant: Plan) -> bool:
        """Return whether `variant` of this fit's plan has the same candidate models."""
        is_same_search = (variant.ks, variant.structures) == (self.plan.ks, self.plan.structures)
        return is_same_search and not _has_optional_parts(variant)


def _has_optional_parts(plan: Plan) -> bool:
    return bool(plan.noise or plan.cure or plan.prior or plan.spec.masses)


def get_stack_key(plan: Plan, data: Dataset) -> Hashable | None:
    """Return a key that is equal for the groups of one table that can share a stack, or None."""
    is_default_run = plan.rule == StoppingRule() and plan.accelerate
    is_default_search = not (plan.start or plan.starts) and len(plan.structures) == 1
    has_small_k = not plan.ks or plan.ks[-1] <= min(policy.MAX_STACKED_K, data.size)
    is_small = has_small_k and data.size <= policy.MAX_STACKED_ROWS
    if not (is_default_run and is_default_search and is_small) or _has_optional_parts(plan):
        return None
    size, is_float32 = compute_padded_size(data.size), can_screen_in_float32(data.n)
    return size, is_float32, plan.structures, plan.spec.trials, plan.spec.exposure


def find_plain_fits(
    plan: Plan, datasets: Sequence[Dataset], report_fraction: Callable[[float], None]
) -> list[PlainFit | None]:
    """Return the fit of each of `datasets` that is resolved. They have the same stack key.

    `report_fraction` is called with the fraction of them whose search has ended.
    """
    (spec,) = plan.make_specs(datasets[0]).values()
    model, fits = build_model(spec), list[PlainFit | None]([None] * len(datasets))
    pools = (draw_pool(data, len(spec.columns), plan.seed) for data in datasets)
    every_sampler = [Sampler(make_geometry(model), pool, plan.seed) for pool in pools]
    indices = [index for index, each in enumerate(every_sampler) if _can_stack(each.pool)]
    if not indices:
        return fits
    samplers = [every_sampler[index] for index in indices]
    stack = SampleStack(model, [sampler.pool for sampler in samplers])
    warm_starts: dict[int, tuple[Params, ...]] = {}
    if spec.covariance == SHRINKAGE:
        best_runs = find_stacked_shrunk_runs(plan, spec, stack, samplers)
    else:
        selection = _StackedSelection(plan, spec, stack, samplers)
        with use_batch_invariant_factors():
            best_runs = selection.find_best_runs(report_fraction)
        warm_starts = selection.collect_warm_starts(best_runs)
    for member, (index, best) in enumerate(zip(indices, best_runs, strict=True)):
        if best or member in warm_starts:
            fits[index] = PlainFit(plan, samplers[member], best, warm_starts.get(member, ()))
    return fits


def _can_stack(sample: Sample) -> bool:
    try:
        validation.check_scale(sample)
    except EmcliError:  # which `select_model` raises again, for this data set alone
        return False
    return is_stackable_sample(sample)


class _StackedSelection:
    """Selects k by the plan's criterion in each sample of a stack."""

    def __init__(
        self, plan: Plan, spec: ModelSpec, stack: SampleStack, samplers: Sequence[Sampler]
    ) -> None:
        self.plan, self.spec, self.stack, self.model = plan, spec, stack, stack.model
        self.scope = make_scope(plan, self.model)
        self.growths = [Growth(self.model, s.pool.data, s, self.scope, 0) for s in samplers]
        self.searches: dict[int, StackedSearch] = {}  # by k
        self.ranked: list[list[Candidate]] = [[] for _ in samplers]  # empty if unresolved

    def find_best_runs(self, report_fraction: Callable[[float], None]) -> list[BestRun | None]:
        self._increase_k(report_fraction)
        runs: dict[int, Run] = {}
        for k, search in self.searches.items():
            leading = self._find_confirmed(k, range(len(self.ranked)))
            runs |= search.replay_winners(leading)
            if failed := [index for index in leading.tolist() if index not in runs]:
                search.run_again(np.array(failed), self.searches.get(k - 1))
                for index in failed:
                    del self.ranked[index][0]
                    self._add_candidate(index, search)
                runs |= search.replay_winners(self._find_confirmed(k, failed))
        return [
            self._make_best_run(index, runs[index]) if index in runs else None
            for index in range(len(self.ranked))
        ]

    def collect_warm_starts(
        self, best_runs: Sequence[BestRun | None]
    ) -> dict[int, tuple[Params, ...]]:
        """Return the fits with k - 1 and k components, where `best_runs` lacks a given k."""
        k = self.scope.ks.start
        if self.plan.has_choice or k == 1 or k not in self.searches:
            return {}
        searches = self.searches[k - 1], self.searches[k]
        return {
            index: tuple(
                search.get_fits(np.array([index])) for search in searches if search.has_fit[index]
            )
            for index, best in enumerate(best_runs)
            if not best and searches[0].has_fit[index]
        }

    def _find_confirmed(self, k: int, indices: Iterable[int]) -> Array:
        """Return those of `indices` whose best candidate has `k` components, and is confirmed."""
        leaders = ((index, best) for index in indices for best in self.ranked[index][:1])
        confirmed = [i for i, best in leaders if best.k == k and best.search_result.is_confirmed]
        return np.array(confirmed, np.intp)

    def _make_best_run(self, index: int, run: Run) -> BestRun:
        is_at_limit = self.growths[index].is_at_limit(self.ranked[index][0].k)
        outcome = SearchOutcome(is_at_limit=is_at_limit, is_stacked=True)
        return BestRun(run, self.spec, self.model, self.ranked[index], outcome)

    def _increase_k(self, report_fraction: Callable[[float], None]) -> None:
        """Search each k from the fits with k - 1, in the samples whose growth continues."""
        sequences = [
            growth.iter_ks(1, partial(self._get_scores, index))
            for index, growth in enumerate(self.growths)
        ]
        indices, smaller = np.arange(len(sequences)), None
        for k in itertools.count(1):
            indices = indices[[next(sequences[index], None) is not None for index in indices]]
            report_fraction(1 - len(indices) / len(sequences))
            if k > policy.MAX_STACKED_K or not indices.size:
                break
            search = self.searches[k] = StackedSearch(self.stack, k, self.plan.seed)
            to_beat = np.full(len(sequences), np.inf)  # a k below the range only provides starts
            if k in self.scope.ks:
                to_beat[indices] = [self._compute_threshold(index, k) for index in indices.tolist()]
            search.run_until_confirmed(indices, smaller, to_beat)
            for index in indices.tolist() if k in self.scope.ks else ():
                self._add_candidate(index, search)
            indices, smaller = indices[search.has_fit[indices]], search
        for index in indices.tolist():  # which would grow beyond MAX_STACKED_K
            self.ranked[index].clear()

    def _get_scores(self, index: int) -> dict[int, float]:
        return {candidate.k: self._get_score(candidate) for candidate in self.ranked[index]}

    def _get_score(self, candidate: Candidate) -> float:
        assessment = candidate.assessment
        return assessment.criteria.get_value(self.plan.criterion) if assessment else 0.0

    def _compute_threshold(self, index: int, k: int) -> float:
        """Return the log-likelihood at which `k` is within CONTENDER_MARGIN of a sample's best."""
        if not self.ranked[index]:
            return -np.inf
        n = self.stack.samples[index].data.n
        penalties = Criteria.from_log_likelihood(0, self.model.count_parameters(k), n)
        limit = self._get_score(self.ranked[index][0]) + policy.CONTENDER_MARGIN
        return (penalties.get_value(self.plan.criterion) - limit) / 2

    def _add_candidate(self, index: int, search: StackedSearch) -> None:
        """Add the best fit of `search`. Without one, the sample is unresolved."""
        result, ranked = search.get_result(index), self.ranked[index]
        if not result.best:
            ranked.clear()
            return
        params, data = result.best.end, self.stack.samples[index].data
        # A sole candidate is assessed only after its final run.
        assessment = assess_fit(self.model, params, data) if self.plan.has_choice else None
        structure = self.spec.covariance
        ranked.append(Candidate(structure, search.k, self.model, result, params, assessment))
        ranked.sort(key=self._get_score)
