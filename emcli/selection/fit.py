"""Fits a plan to a dataset, and lets the criterion choose the model's optional parts.

Noise, a cure fraction and zero inflation are each fitted as a candidate model. Point masses in a
continuous column change the likelihood's dominating measure, so no criterion can compare them:
they are detected from the values, or added when a tied column prevents every fit.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from emcli.distributions import SHRINKAGE
from emcli.distributions.parameters import Params
from emcli.em.dataset import Dataset
from emcli.em.evaluation import assess_fit
from emcli.em.model import Mixture
from emcli.errors import EmcliError, Progress
from emcli.rows import LOWER
from emcli.selection import outliers, validation
from emcli.selection.given_start import complete_start
from emcli.selection.plan import Plan, make_geometry
from emcli.selection.point_masses import add_masses_for_ties, detect_point_masses
from emcli.selection.result import BestRun, FitResult, SearchOutcome
from emcli.selection.search.degeneracy import DegeneracyCheck
from emcli.selection.search.sampling import Sampler, WeightedRows, draw_pool
from emcli.selection.validation import DegenerateFitError
from emcli.spec.model import build_model
lazy from emcli.selection.best_run import find_best_run
lazy from emcli.selection.shrunk_run import estimate_prior, find_best_shrunk_run
lazy from emcli.selection.stacked_fit import PlainFit
lazy from emcli.selection.zero_inflation import drop_redundant_inflation


def select_model(
    plan: Plan, data: Dataset, progress: Progress, plain: PlainFit | None = None
) -> FitResult:
    """Return the best fit of `data` among the models that `plan` leaves open.

    `plain` is the fit without any optional part, if that has already been found.
    """
    validation.check_size(plan, data)
    pool = draw_pool(data, len(plan.spec.columns), plan.seed)
    if LOWER in pool.rows.arrays:
        validation.check_intervals(plan.spec.columns, data)
    if plan.cure is not False:
        plan = validation.check_cure(plan, data)
    fitter = _Fitter(data, pool, progress, plain)
    try:
        result = fitter.fit_with_point_masses(plan)
    except DegenerateFitError as error:
        remedies = fitter.find_remedies(detect_point_masses(plan, pool))
        raise error.with_remedies([*remedies]) from None
    if plan.may_be_poisson:
        result = fitter.select_best([_replace_with_poisson(result.plan)], result)
    columns = result.plan.spec.column_specs
    inflated = [column.name for column in columns if column.masses and column.support.is_discrete]
    is_inflation_open = (
        inflated and plan.detects_masses and not result.plan.spec.has_mass_components
    )
    if is_inflation_open and (reduced := drop_redundant_inflation(result, inflated)):
        return fitter.select_best([reduced], result)
    return result


def _replace_with_poisson(plan: Plan) -> Plan:
    spec = plan.spec.map_columns(
        lambda c: c._replace(distribution="poisson") if c.name in plan.may_be_poisson else c
    )
    return plan._replace(spec=spec)


class _Fitter(NamedTuple):
    """Fits variants of a plan to the same rows."""

    data: Dataset
    pool: WeightedRows
    progress: Progress
    plain: PlainFit | None

    def fit_with_point_masses(self, plan: Plan) -> FitResult:
        detected = detect_point_masses(plan, self.pool)
        if not plan.detects_masses or plan.spec.has_mass_components:
            return self.select_extras(detected)
        given = detect_point_masses(plan._replace(detects_masses=False), self.pool)
        if detected.spec.masses != given.spec.masses:
            with suppress(EmcliError):  # too few values may be left off the masses
                return self._fit_with_masses_for_ties(detected)
            return self.select_extras(given)
        return self._fit_with_masses_for_ties(detected)

    def _fit_with_masses_for_ties(self, plan: Plan) -> FitResult:
        """While ties in a column prevent a non-degenerate fit, make them point masses."""
        try:
            result = self.select_extras(plan)
        except DegenerateFitError as error:
            if extended := add_masses_for_ties(plan, self.pool, error.column):
                with suppress(DegenerateFitError):  # the first error names the tied column
                    return self._fit_with_masses_for_ties(extended)
            raise
        has_unused_component = not result.assessment.assigned[: result.k].all()
        if result.search_result and (result.is_degenerate or has_unused_component):
            column = validation.find_collapsing_column(
                result.model, result.search_result.collapse_counts
            )
            if extended := add_masses_for_ties(plan, self.pool, column):
                with suppress(EmcliError):
                    if not (retried := self._fit_with_masses_for_ties(extended)).is_degenerate:
                        return retried
        return result

    def select_extras(self, plan: Plan) -> FitResult:
        """Fit `plan` with and without each optional component that it leaves open."""
        if plan.noise is not None:
            return self.select_best(_list_cure_variants(plan))
        with_noise = plan._replace(noise=True, is_noise_automatic=True)
        without_noise = _list_cure_variants(plan._replace(noise=False))
        if inlier_range := outliers.find_inlier_range(plan.spec, self.pool):
            with_noise = with_noise._replace(inlier_range=inlier_range)
            return self.select_best([*_list_cure_variants(with_noise), *without_noise])
        result = self.select_best(without_noise)
        if outliers.may_noise_improve_fit(result):
            return self.select_best([with_noise._replace(cure=result.plan.cure)], result)
        return result

    def select_best(self, plans: list[Plan], best: FitResult | None = None) -> FitResult:
        """Return the best of `best` and the fits of `plans`, or raise the last plan's error."""
        for plan in plans:
            try:
                result = self._fit_variant(plan, best if best and not best.is_degenerate else None)
            except EmcliError:
                if not best and plan is plans[-1]:
                    raise
                continue
            if result and result.uses_extras and (not best or result.rank < best.rank):
                best = result
        assert best
        return best

    def find_remedies(self, plan: Plan) -> Iterator[str]:
        """Yield the flags under which `plan` gets a non-degenerate fit. Each is tried."""
        spec = plan.spec
        variants = {"-k auto": plan._replace(ks=range(1, 2))}  # k = 1 is among its candidates
        if spec.has_structure:
            variants["--covariance tied"] = plan._replace(structures=("tied",))
        if spec.can_prior_bound_likelihood and not (plan.prior or SHRINKAGE in plan.structures):
            variants["--prior"] = plan._replace(prior=True)
        if plan.noise:
            variants["--no-noise"] = plan._replace(noise=False)
        if plan.cure:
            variants["--no-cure"] = plan._replace(cure=False)
        for flag, variant in variants.items():
            with suppress(EmcliError):
                if not self.select_extras(variant).is_degenerate:
                    yield flag

    def _fit_variant(self, plan: Plan, rival: FitResult | None) -> FitResult | None:
        """Fit one variant. Return None if the search shows that it cannot beat `rival`."""
        data, plain = self.data, self.plain if self.plain and self.plain.is_fit_of(plan) else None
        if plain and plain.best:
            return self._make_result(plan, plain.sampler, plain.best)
        specs = plan.make_specs(data)
        spec = next(iter(specs.values()))
        model, is_shrunk = build_model(spec), spec.covariance == SHRINKAGE
        sampler = Sampler(make_geometry(model, plan.inlier_range), self.pool, plan.seed)
        validation.check_scale(sampler.pool)
        if plan.start:
            start = complete_start(plan.start, model, sampler.get_sample(), data)
            if is_shrunk:
                spec, start = estimate_prior(spec, start, data, sampler)
                model = build_model(spec)
            is_diverging = DegeneracyCheck(model, sampler.pool).is_diverging
            run = plan.make_runner(model, is_diverging, self.progress).run(data, start)
            if run.has_collapsed:
                raise validation.describe_collapse(run)
            return self._make_result(plan, sampler, BestRun(run, spec, model, [], SearchOutcome()))
        if is_shrunk:
            best = find_best_shrunk_run(plan, spec, data, sampler, self.progress, rival)
        else:
            to_beat = rival.score if rival else math.inf
            warm_starts = plain.warm_starts if plain else ()
            best = find_best_run(plan, specs, data, sampler, self.progress, to_beat, warm_starts)
        return self._make_result(plan, sampler, best) if best else None

    def _make_result(self, plan: Plan, sampler: Sampler, best: BestRun) -> FitResult:
        data, (run, spec, model, ranked, outcome) = self.data, best
        is_shrunk = spec.covariance == SHRINKAGE
        params, compared = run.end.params, plan.spec.schema.compare
        class_count = len(compared.levels) if compared else 0
        assessment = assess_fit(model, params, data, class_count, run.end.log_likelihood)
        if ranked:
            if is_shrunk and ranked[0].assessment:  # only the search integrates the parameters out
                assessment = assessment.with_evidence(ranked[0].assessment.criteria.log_evidence)
            ranked[0] = ranked[0]._replace(params=params, assessment=assessment)
        order = _get_report_order(plan, model, params)
        plan, model = plan._replace(spec=spec), model.with_reference(order[0])
        return FitResult(plan, model, data, sampler, run, assessment, order, ranked, outcome)


def _list_cure_variants(plan: Plan) -> list[Plan]:
    # The model with a cure fraction comes first, since the other may diverge without one.
    return [plan._replace(cure=True), plan._replace(cure=False)] if plan.cure is None else [plan]


def _get_report_order(plan: Plan, model: Mixture, params: Params) -> list[int]:
    """Sort the components by first mean. A given start and known classes keep their order."""
    means = np.append(model.distribution.compute_moments(params)[0][0, :, 0], model.extras.masses)
    if plan.start and not model.extras.masses:
        return list(range(len(means)))
    means[: len(plan.class_names)] = -np.inf
    return np.argsort(means, kind="stable").tolist()
