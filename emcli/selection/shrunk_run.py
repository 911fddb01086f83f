"""Fits under covariance shrinkage: estimates the prior, and makes the final run with it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from emcli.distributions.combinators.shrunk_block import ShrunkBlock
from emcli.distributions.normal.covariance import DENSE, use_batch_invariant_factors
from emcli.distributions.normal.shrinkage import (
    Hyperparameters,
    ShrinkagePrior,
    compute_corrections,
)
from emcli.distributions.parameters import Params
from emcli.em.dataset import Dataset
from emcli.em.empirical_bayes import EmpiricalBayesEM
from emcli.em.estep import EStep
from emcli.em.loop import run_em
from emcli.em.model import Mixture
from emcli.em.run import Run, has_slowed
from emcli.errors import EmcliError, Progress, ignore_progress
from emcli.selection import validation
from emcli.selection.best_run import make_scope
from emcli.selection.plan import Plan
from emcli.selection.result import BestRun, FitResult, SearchOutcome
from emcli.selection.search import policy
from emcli.selection.search.degeneracy import DegeneracyCheck
from emcli.selection.search.sampling import Sampler
from emcli.selection.search.search import WarmStart
from emcli.selection.search.shrinkage_search import ShrinkageSearch, get_rounding_variances
from emcli.selection.search.shrunk_passes import run_together
from emcli.spec.model import ModelSpec, build_model
lazy from emcli.selection.search.sample_stack import SampleStack

# Of a column's smallest variance. Below it, nearly collinear columns lose all precision.
MIN_RELATIVE_VARIANCE = 1e-7


def find_best_shrunk_run(
    plan: Plan,
    spec: ModelSpec,
    data: Dataset,
    sampler: Sampler,
    progress: Progress,
    rival: FitResult | None,
) -> BestRun | None:
    """Choose k, and run its fit on all the rows. Return None if it does not beat `rival`."""
    if sampler.pool.is_whole:  # the same rows, but ordered by their patterns of point masses
        data = sampler.pool.data
    model = build_model(spec)
    scope = make_scope(plan, model)
    search = ShrinkageSearch(model, data, sampler, scope, plan.criterion, progress)
    warm = rival if rival and rival.search_outcome.is_costly else None
    search.run(WarmStart(warm.model, warm.params) if warm else None)
    ranking = search.get_ranking()
    if ranking and rival and ranking[0].score > rival.score + policy.CONTENDER_MARGIN:
        return None
    best = _run_best_fit(plan, spec, search, progress)
    if warm:
        outcome = best.search_outcome._replace(is_at_limit=warm.search_outcome.is_at_limit)
        return best._replace(search_outcome=outcome)
    return best


def find_stacked_shrunk_runs(
    plan: Plan, spec: ModelSpec, stack: SampleStack, samplers: Sequence[Sampler]
) -> list[BestRun | None]:
    """Return `find_best_shrunk_run` of each sample of `stack`, or None where it fails."""
    model, scope = stack.model, make_scope(plan, stack.model)
    searches = [
        ShrinkageSearch(model, sampler.pool.data, sampler, scope, plan.criterion, ignore_progress)
        for sampler in samplers
    ]
    with use_batch_invariant_factors():
        run_together(stack, [search.iter_steps() for search in searches])
    best_runs: list[BestRun | None] = [None] * len(searches)
    for index, search in enumerate(searches):
        with suppress(EmcliError):
            best_runs[index] = _run_best_fit(plan, spec, search, ignore_progress)
    return best_runs


def _run_best_fit(
    plan: Plan, spec: ModelSpec, search: ShrinkageSearch, progress: Progress
) -> BestRun:
    model, data, sampler, ranking = search.model, search.data, search.sampler, search.get_ranking()
    for rank, fit in enumerate(ranking):  # a fit that loses a component gives way to the next
        prior = _make_prior(model, fit.params, fit.hyperparameters, sampler)
        shrunk_spec = replace(spec, shrinkage=prior)
        shrunk = build_model(shrunk_spec)
        start = ShrunkBlock(model.distribution).apply_variance_floor(prior, fit.params)
        run = _run_final(plan, shrunk, start, search, progress)
        min_rows = run.end.params["weight"][0, : fit.k].min() * data.n / sampler.pool.unit_weight
        if not run.has_collapsed and (min_rows >= 0.5 or fit is ranking[-1]):
            ranked = [
                search.update_evidence(fit, run.end.params),
                *(f.candidate for f in ranking[rank + 1 :]),
            ]
            outcome = SearchOutcome(True, search.is_at_limit, search.growth.is_costly)
            return BestRun(run, shrunk_spec, shrunk, ranked, outcome)
    collapse_counts = np.zeros(len(sampler.pool.points), int)
    raise validation.describe_failed_search(model, search.scope.ks.start, data, collapse_counts)


def estimate_prior(
    spec: ModelSpec, start: Params, data: Dataset, sampler: Sampler
) -> tuple[ModelSpec, Params]:
    """Return `spec` with the prior that EM from `start` estimates, and the start under it."""
    model = build_model(spec)
    min_variances = get_rounding_variances(model, sampler)
    em = EmpiricalBayesEM(model, data, start, min_variances)
    run_em(em, lambda em: np.array([em.passes < policy.SCREENING_PASSES]))
    assert em.hyperparameters
    prior = _make_prior(model, em.params, em.hyperparameters, sampler)
    return replace(spec, shrinkage=prior), em.block.apply_variance_floor(prior, start)


def _make_prior(
    model: Mixture, params: Params, fitted: Hyperparameters, sampler: Sampler
) -> ShrinkagePrior:
    """Return the prior of the final run, from a run that ended at `params`."""
    block, sample, df = ShrunkBlock(model.distribution), sampler.get_sample(), fitted.df.item()
    covariances = block.get_covariances(params)[0]
    smallest = DENSE.get_variances(covariances).min(0)
    floor = np.maximum(get_rounding_variances(model, sampler), MIN_RELATIVE_VARIANCE * smallest)
    resp = EStep(model, params).compute_posterior(sample.rows).resp[0, : len(covariances)]
    is_complete = ~np.isnan(sample.points[block.block.span]).any(0)
    counts = resp @ sample.rows.counts, resp @ (sample.rows.counts * is_complete)
    return ShrinkagePrior(df, floor, compute_corrections(covariances, *counts, df))


def _run_final(
    plan: Plan, model: Mixture, start: Params, search: ShrinkageSearch, progress: Progress
) -> Run:
    """Run on all the rows. The default tolerance is relaxed once the budget is spent."""
    data = search.data
    plan = plan.relax_tolerance(search.growth.count_final_passes(model.count_components(start)))
    is_collapsed = DegeneracyCheck(model, search.sampler.pool).is_collapsed
    runner = plan.make_runner(model, is_collapsed, progress)
    if search.sampler.pool.is_whole:
        run = runner.run(data, start)
    else:
        run = runner.run_after_sample(data, search.sampler.get_subsample(data), start)
    if run.has_collapsed and has_slowed(run.trace, data.n):  # rounding error stopped its progress
        return run._replace(has_converged=math.isfinite(plan.rule.relax_after), has_collapsed=False)
    return run
