"""Tests each automatic zero inflation in the model that it is a part of."""

import math
from collections.abc import Collection
from itertools import pairwise

from emcli.em.estep import EStep
from emcli.em.evaluation import Criteria, assess_fit
from emcli.em.run import RELAXED_STEPS, Runner
from emcli.selection.plan import Plan, make_geometry
from emcli.selection.result import FitResult
from emcli.selection.search.candidates import RANKING_RULE
from emcli.selection.search.degeneracy import DegeneracyCheck
from emcli.selection.search.initialization import Initializer
from emcli.selection.search.sampling import Sample, WeightedRows
from emcli.spec.model import ModelSpec, build_model


def drop_redundant_inflation(result: FitResult, inflated: Collection[str]) -> Plan | None:
    """Return the plan without the inflations that the criterion rejects, or None if it keeps all.

    The components may explain the zeros of an `inflated` column, which it cannot show alone.
    """
    plan, pool, k = result.plan, result.sampler.pool, result.k
    if _is_gaining_more_than_penalty(result):
        return None
    score = assess_fit(result.model, result.params, pool.data).criteria.get_value(plan.criterion)
    rows = WeightedRows(pool.rows, pool.raw_counts, pool.is_whole)

    def is_redundant(name: str) -> bool:
        model = build_model(_remove_masses(plan.spec, [name]))
        sample = Sample(make_geometry(model, plan.inlier_range), rows)  # which may reorder them
        resp = EStep(result.model, result.params).compute_posterior(sample.rows).resp[:, :k]
        start = Initializer(model, sample).from_responsibilities(resp)
        penalty = Criteria.from_log_likelihood(
            0, model.count_parameters(k), pool.data.sample_size
        ).get_value(plan.criterion)
        is_collapsed = DegeneracyCheck(model, sample).is_collapsed
        required = (penalty - score) / 2  # the log-likelihood; under ICL, only a lower bound
        target = math.inf if plan.criterion == "icl" else required
        runner = Runner(model, RANKING_RULE, is_collapsed, to_beat=required, target=target)
        end = runner.run(sample.data, start).end.params
        return assess_fit(model, end, sample.data).criteria.get_value(plan.criterion) < score

    redundant = [name for name in inflated if is_redundant(name)]
    return plan._replace(spec=_remove_masses(plan.spec, redundant)) if redundant else None


def _is_gaining_more_than_penalty(result: FitResult) -> bool:
    """Return whether a costly fit stopped while each step gained more than an inflation costs.

    A test would then measure its own additional steps, and not the inflation.
    """
    objectives = [state.objective for state in result.run.trace[-1 - RELAXED_STEPS :]]
    if not result.search_outcome.is_costly or len(objectives) <= RELAXED_STEPS:
        return False
    median_gain = sorted(after - before for before, after in pairwise(objectives))[
        RELAXED_STEPS // 2
    ]
    at_gain = Criteria.from_log_likelihood(median_gain, result.k, result.data.sample_size)
    return at_gain.get_value(result.plan.criterion) < 0


def _remove_masses(spec: ModelSpec, names: Collection[str]) -> ModelSpec:
    return spec.map_columns(lambda c: c._replace(masses=()) if c.name in names else c)
