"""With no start given: search for the best model, and run its winning start on all the rows."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from emcli.distributions import SHRINKAGE
from emcli.distributions.capabilities import HasCovarianceStructure
from emcli.distributions.parameters import Params
from emcli.em.dataset import Dataset
from emcli.em.model import Mixture
from emcli.em.run import Run
from emcli.errors import Progress
from emcli.rows import Array
from emcli.selection import validation
from emcli.selection.plan import Plan
from emcli.selection.result import BestRun, SearchOutcome
from emcli.selection.search import policy
from emcli.selection.search.candidates import Candidate, Candidates, refine_close_candidates
from emcli.selection.search.degeneracy import DegeneracyCheck
from emcli.selection.search.growth import SearchScope
from emcli.selection.search.model_selection import ModelSelection
from emcli.selection.search.sampling import Sample, Sampler
from emcli.selection.search.search import WarmStart
from emcli.spec.model import ModelSpec, build_model
from emcli.spec.options import MAX_COMPONENTS
lazy from emcli.selection.search.shrinkage_search import ShrinkageSearch


def find_best_run(
    plan: Plan,
    specs: dict[str, ModelSpec],
    data: Dataset,
    sampler: Sampler,
    progress: Progress,
    to_beat: float = math.inf,
    stacked_fits: tuple[Params, ...] = (),
) -> BestRun | None:
    """Choose the model, and run its winning start on all the rows.

    A winner that degenerates or loses a component on all the rows gives way to the next.
    Return None if the search shows that no criterion will come below `to_beat`.
    If a stack has already searched the only candidate, a short search starts from `stacked_fits`.
    """
    if sampler.pool.is_whole and sampler.pool.has_missing:  # it groups patterns of point masses
        data = sampler.pool.data
    models = {name: build_model(spec) for name, spec in specs.items()}
    ranking_data = data if plan.has_choice else sampler.get_sample().data
    if ranking_data.size < data.size:  # a sample's criterion is not comparable
        to_beat = math.inf
    candidates = Candidates(models, ranking_data, sampler, plan.criterion, progress)
    scope = make_scope(plan, next(iter(models.values())))
    shrunk_fits = _find_shrunk_fits(specs, scope, sampler, progress)
    selection = ModelSelection(candidates, scope, shrunk_fits)
    is_stable = (
        selection.search_from(stacked_fits)
        if stacked_fits
        else selection.search_candidates(to_beat)
    )
    if candidates.best_score > to_beat + policy.NEGLIGIBLE_MARGIN:
        return None
    while True:
        refine_close_candidates(candidates)
        best = candidates.get_ranking()[0]
        final_plan = plan
        if scope.stops_early and selection.growth.is_costly:
            final_plan = plan.relax_tolerance(selection.growth.count_final_passes(best.k))
        run = _run_winner(final_plan, best, data, sampler, progress)
        min_rows = run.end.params["weight"][0, : best.k].min() * data.n
        has_emptied = plan.has_choice and min_rows < sampler.pool.unit_weight / 2
        if run.has_collapsed or (has_emptied and best.is_nondegenerate):
            candidates.demote_best_fit(best)
            is_stable = is_stable and candidates.get_ranking()[0].search_result.is_confirmed
        else:
            return BestRun(
                run,
                specs[best.structure],
                best.model,
                candidates.get_ranking(),
                SearchOutcome(is_stable, selection.growth.is_at_limit(best.k)),
            )


def _find_shrunk_fits(
    specs: dict[str, ModelSpec], scope: SearchScope, sampler: Sampler, progress: Progress
) -> dict[int, WarmStart]:
    """Return the fits under shrinkage, by k and best first, if they will guide the search."""
    spec = next(iter(specs.values()))
    joint_columns = spec.find_columns(HasCovarianceStructure)
    has_one_block = len(joint_columns) > 1 == len({spec.families[name] for name in joint_columns})
    has_matrices = not specs.keys().isdisjoint(("full", "VVV"))
    can_shrink = has_one_block and has_matrices and not spec.schema.has_units
    if scope.tries_every_structure or len(scope.ks) == 1 or not can_shrink:
        return {}
    model = build_model(replace(spec, covariance=SHRINKAGE, prior=None))
    search = ShrinkageSearch(model, sampler.pool.data, sampler, scope, "evidence", progress)
    search.run()
    return {fit.k: WarmStart(model, fit.params) for fit in search.get_ranking()}


def make_scope(plan: Plan, model: Mixture) -> SearchScope:
    """Convert the plan's k, which counts point masses, to the search's, which does not."""
    mass_count = len(model.extras.masses)
    ks = plan.ks or range(1, MAX_COMPONENTS + 1)
    min_k = max(ks.start - mass_count, len(plan.class_names), 1)
    ks = range(min_k, max(ks.stop - mass_count, min_k + 1))
    return SearchScope(ks, plan.ks is None, plan.tries_every_structure, plan.starts)


def _run_winner(
    plan: Plan, best: Candidate, data: Dataset, sampler: Sampler, progress: Progress
) -> Run:
    """Run the winner alone, under the user's stopping rule and with its trace.

    It is replayed from its start if the search ran it to convergence on all the rows.
    """
    winner = best.search_result.best
    degeneracy = DegeneracyCheck(best.model, sampler.pool)
    if not (winner and best.params and best.assessment):
        raise validation.describe_failed_search(
            best.model, best.k, data, best.search_result.collapse_counts
        )
    # If all fits are degenerate the best will do, unless it has too few rows for a variance.
    min_rows = best.assessment.rows[: best.k].min() / sampler.pool.unit_weight
    if not winner.is_nondegenerate and min_rows < degeneracy.minimum_rows - policy.MAX_ROW_DEFICIT:
        raise validation.describe_failed_search(
            best.model, best.k, data, best.search_result.collapse_counts
        )

    def run_from(start: Params, steps_between_checks: int) -> Run:
        guard: Callable[[Params], Array] = degeneracy.is_collapsed
        if winner.is_nondegenerate and plan.accelerate:
            guard = _make_degeneracy_guard(degeneracy, sampler.pool, steps_between_checks)
        runner = plan.make_runner(best.model, guard, progress)
        if best.refinement:
            return runner.run(data, start, best.refinement.curvature)
        if not best.search_result.is_on_all_rows:
            return runner.run_after_sample(data, sampler.get_subsample(data), start)
        return runner.run(data, start)

    def check_end(run: Run) -> Run:
        """The search's tolerance accepts a plateau, beyond which a run may degenerate."""
        if run.has_collapsed or not winner.is_nondegenerate:
            return run
        samples = sampler.get_sample(), sampler.pool  # the first is cheaper, and usually suffices
        passes = (degeneracy.is_nondegenerate(run.end.params, sample)[0] for sample in samples)
        return run._replace(has_collapsed=not any(passes))

    run_from_end = partial(run_from, best.params, policy.STEPS_BETWEEN_CHECKS)
    if not (winner.has_converged and best.search_result.is_on_all_rows):
        return check_end(run_from_end())
    run = run_from(winner.start, policy.REPLAYED_STEPS_BETWEEN_CHECKS)
    # Other steps from the same start can end at another optimum.
    is_at_optimum = run.has_converged and plan.rule.stop == "auto" and not plan.rule.tol
    has_ended_lower = (
        is_at_optimum and run.end.objective < winner.objective - policy.OPTIMUM_TOLERANCE
    )
    has_ended_higher = (
        is_at_optimum and run.end.objective > winner.objective + policy.MAX_REPLAY_GAIN
    )
    has_failed_early = run.has_collapsed and run.end.objective < winner.objective
    if has_failed_early or has_ended_lower or has_ended_higher:
        return check_end(run_from_end())
    # A replay that the user's stopping rule ended early may only look degenerate.
    return check_end(run) if is_at_optimum or run.end.objective >= winner.objective else run


def _make_degeneracy_guard(
    degeneracy: DegeneracyCheck, pool: Sample, period: int
) -> Callable[[Params], Array]:
    """Return a test for a collapse at every step, and for degeneracy every `period` steps."""
    steps = itertools.count(1)

    def is_degenerate(params: Params) -> Array:
        is_due = next(steps) % period == 0
        return (
            ~degeneracy.is_nondegenerate(params, pool)
            if is_due
            else degeneracy.is_collapsed(params)
        )

    return is_degenerate
