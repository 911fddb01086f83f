"""Successive halving of a batch of starts, and the optima that rounds of it have found."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import Params, concatenate_batches, select_members
from emcli.em.loop import BatchedEM, run_em
from emcli.rows import Array
from emcli.selection.search import policy
from emcli.selection.search.budget import SearchBudget, estimate_batch_cost
from emcli.selection.search.degeneracy import DegeneracyCheck
from emcli.selection.search.sampling import Sample


class LocalOptimum(NamedTuple):
    is_nondegenerate: bool
    objective: float
    start: Params
    end: Params
    has_converged: bool  # otherwise it reached the pass limit, and may still improve or collapse

    @property
    def rank(self) -> tuple[bool, float]:
        """A sort key: non-degenerate before degenerate, then by objective. Higher is better."""
        return self.is_nondegenerate, self.objective


class HalvingResult(NamedTuple):
    optima: list[LocalOptimum]  # best first
    final_objectives: Array  # each start's final objective; NaN if it failed
    collapse_counts: Array  # per coordinate, the starts whose variance collapsed in it
    cost: float  # in the cost model's microseconds


def run_successive_halving(
    check: DegeneracyCheck,
    sample: Sample,
    starts: Params,
    finalists: int,
    budget: SearchBudget,
    to_beat: float = -np.inf,
    tick: Callable[[], None] = lambda: None,
) -> HalvingResult:
    """Run `starts`, keeping SURVIVOR_FRACTION of them at each rung, and at least `finalists`.

    Any run is dropped if it improves too slowly to reach `to_beat` or a non-degenerate optimum.
    """
    em, tolerance = BatchedEM(check.model, sample.data, starts), sample.optimum_tolerance
    history, next_rung = _RunHistory(check, sample, starts), policy.FIRST_RUNG

    def select_active(em: BatchedEM) -> Array:
        nonlocal next_rung, to_beat
        tick()
        objective, params = em.current.objective, em.params
        has_failed = em.has_failed | check.is_collapsed(params)
        has_converged = em.has_converged(budget.tolerance * sample.expansion_factor)
        is_done = ~has_failed & (has_converged | (em.passes >= budget.passes))
        is_active = ~(has_failed | is_done)
        history.add(em, has_failed, is_done, has_converged)

        if is_done.any() and is_active.any():
            leader = int(np.where(is_done, objective, -np.inf).argmax())
            is_new_best = objective[leader] > to_beat + tolerance
            if is_new_best and check.is_nondegenerate(select_members(params, [leader]), sample)[0]:
                to_beat = objective[leader]

        if em.passes >= policy.FIRST_RUNG:
            reach = history.extrapolate_objectives(em, policy.MAX_CATCH_UP_FACTOR)
            is_active &= reach > to_beat - tolerance
        if em.passes == next_rung:
            next_rung *= 2
            survivor_count = max(int(is_active.sum() * policy.SURVIVOR_FRACTION), finalists)
            if is_active.sum() > survivor_count:
                has_time_to_catch_up = budget.passes > 2 * policy.FIRST_RUNG
                scores = objective
                if has_time_to_catch_up:
                    scores = history.extrapolate_objectives(em, policy.RECENT_GAIN_BONUS)
                is_nondegenerate = check.is_nondegenerate(select_members(params, is_active), sample)
                is_active[is_active] = _select_survivors(
                    scores[is_active], is_nondegenerate, survivor_count
                )

        return is_active

    run_em(em, select_active)
    return history.build_result(budget.optima)


def _select_survivors(scores: Array, is_nondegenerate: Array, survivor_count: int) -> Array:
    """Return a mask of the best runs by `scores`. A few degenerate ones stay, and may recover."""
    order = np.argsort(-scores)
    is_valid = is_nondegenerate[order]
    valid, degenerate = order[is_valid][:survivor_count], order[~is_valid]
    survives = np.zeros(len(scores), bool)
    degenerate_count = max(
        survivor_count // policy.SURVIVORS_PER_DEGENERATE_RUN, survivor_count - len(valid)
    )
    survives[valid] = survives[degenerate[:degenerate_count]] = True
    return survives


class ObjectiveHistory:
    """The objective of each start after each pass, and the scores that extrapolate it."""

    def __init__(self, start_count: int) -> None:
        self.by_pass = [np.full(start_count, np.nan)]  # NaN at first, and after a failure

    @property
    def latest(self) -> Array:
        return self.by_pass[-1]

    def add_pass(self, em: BatchedEM, has_failed: Array) -> None:
        self.by_pass.append(self.latest.copy())
        self.latest[em.members] = np.where(has_failed, np.nan, em.current.objective)

    def extrapolate_objectives(self, em: BatchedEM, factor: float) -> Array:
        """Return each run's objective plus `factor` times its gain over its recent passes."""
        recent_passes = max(em.passes // 4, policy.MIN_RECENT_PASSES)
        objective = em.current.objective
        return objective + factor * (objective - self.by_pass[-1 - recent_passes][em.members])


class _RunHistory(ObjectiveHistory):
    """The objective history and the final state of each start."""

    def __init__(self, check: DegeneracyCheck, sample: Sample, starts: Params) -> None:
        self.check, self.sample, self.starts = check, sample, starts
        super().__init__(len(starts["weight"]))
        self.collapse_counts = np.zeros(len(check.steps))
        self.ends: dict[int, Params] = {}
        self.run_passes = 0  # summed over the runs
        self.has_converged = np.zeros(len(starts["weight"]), bool)

    def add(self, em: BatchedEM, has_failed: Array, is_done: Array, has_converged: Array) -> None:
        """Record the latest pass. The masks index the runs that are still in `em`."""
        self.run_passes += len(em.members)
        self.add_pass(em, has_failed)
        if not (has_failed.any() or is_done.any()):
            return
        params = em.params
        if has_failed.any():
            self.collapse_counts += self.check.find_collapsed_columns(
                select_members(params, has_failed)
            ).sum(0)
        for run in np.flatnonzero(is_done).tolist():
            self.ends[int(em.members[run])] = select_members(params, [run])
            self.has_converged[em.members[run]] = has_converged[run]

    def build_result(self, required_count: int) -> HalvingResult:
        """Return the distinct optima, best first, until `required_count` are non-degenerate."""
        objectives = self.latest
        distinct: list[int] = []
        for member in sorted(self.ends, key=lambda member: -objectives[member]):
            if (
                not distinct
                or objectives[distinct[-1]] - objectives[member] > self.sample.optimum_tolerance
            ):
                distinct.append(member)
        optima: list[LocalOptimum] = []
        while (
            len(optima) < len(distinct)
            and sum(optimum.is_nondegenerate for optimum in optima) < required_count
        ):
            optima += self._check_optima(distinct[len(optima) : 2 * (len(optima) + required_count)])
        model, pass_count = self.check.model, len(self.by_pass) - 1
        shape = self.run_passes / pass_count, self.sample.rows.size, self.sample.n_patterns
        cost = pass_count * estimate_batch_cost(model, model.count_components(self.starts), *shape)
        return HalvingResult(sort_optima(optima), objectives, self.collapse_counts, cost)

    def _check_optima(self, members: list[int]) -> list[LocalOptimum]:
        flags = self.check.is_nondegenerate(
            concatenate_batches([self.ends[member] for member in members]), self.sample
        )
        return [
            LocalOptimum(
                bool(is_nondegenerate),
                float(self.latest[member]),
                select_members(self.starts, [member]),
                self.ends[member],
                bool(self.has_converged[member]),
            )
            for member, is_nondegenerate in zip(members, flags, strict=True)
        ]


def sort_optima(optima: list[LocalOptimum]) -> list[LocalOptimum]:
    return sorted(optima, key=lambda optimum: optimum.rank, reverse=True)


class Rounds:
    """Rounds of starts, all on one sample so that their objectives are comparable."""

    def __init__(
        self, check: DegeneracyCheck, sample: Sample, budget: SearchBudget, tick: Callable[[], None]
    ) -> None:
        self.check, self.sample, self.budget, self.tick = check, sample, budget, tick
        self.optima: list[LocalOptimum] = []  # best first
        self.final_objectives: Array = np.zeros(0)  # each start's last objective; NaN if it failed
        self.collapse_counts = np.zeros(len(check.steps))  # failed starts, by collapsed coordinate
        self.cost = 0.0

    @property
    def has_nondegenerate_fit(self) -> bool:
        return bool(self.optima) and self.optima[0].is_nondegenerate

    def run(self, starts: Params, finalists: int | None = None) -> bool:
        """Run a round of `starts`, and return whether it improved the best optimum."""
        best_before = self.optima[0].rank if self.optima else (False, -np.inf)
        to_beat = self.optima[0].objective if self.has_nondegenerate_fit else -np.inf
        finalists = finalists or self._count_finalists(len(starts["weight"]))
        outcome = run_successive_halving(
            self.check, self.sample, starts, finalists, self.budget, to_beat, self.tick
        )
        self.final_objectives = np.r_[self.final_objectives, outcome.final_objectives]
        self.collapse_counts += outcome.collapse_counts
        self.cost += outcome.cost
        for new in outcome.optima:
            comparable = [
                old.objective for old in self.optima if old.is_nondegenerate >= new.is_nondegenerate
            ]
            if all(abs(new.objective - old) > self.sample.optimum_tolerance for old in comparable):
                self.optima.append(new)
        self.optima = sort_optima(self.optima)
        return bool(self.optima) and self.optima[0].rank > best_before

    def _count_finalists(self, starts: int) -> int:
        """Keep more finalists when degenerate runs have the highest log-likelihoods."""
        has_many_failures = self.final_objectives.size > 0 and (
            not self.has_nondegenerate_fit
            or np.isnan(self.final_objectives).mean() > policy.HIGH_FAILURE_RATE
        )
        starts_each = (
            policy.STARTS_PER_FINALIST_IF_FAILING
            if has_many_failures
            else policy.STARTS_PER_FINALIST
        )
        return max(starts // starts_each, 2)

    def count_agreeing(self, among_first: int | None = None) -> int:
        """Return how many starts (of the first `among_first`) reached the best optimum."""
        best = self.optima[0].objective if self.optima else np.inf
        distances = np.abs(self.final_objectives[:among_first] - best)
        return int(
            (distances <= policy.BASIN_TOLERANCE_FACTOR * self.sample.optimum_tolerance).sum()
        )


class SearchResult(NamedTuple):
    optima: list[LocalOptimum]  # the best few, best first
    starts: int
    reached_best: int
    failed: int
    collapse_counts: Array  # per coordinate, the starts whose variance collapsed in it
    is_confirmed: bool  # whether independent starts, or searches, reached the best optimum
    is_on_all_rows: bool  # whether the optima are those of the data, and not of a sample
    cost: float = 0.0  # of one search, in the cost model's microseconds

    @property
    def best(self) -> LocalOptimum | None:
        return self.optima[0] if self.optima else None

    def reaches_optimum(self, optimum: LocalOptimum, tolerance: float) -> bool:
        return bool(self.best and abs(self.best.objective - optimum.objective) <= tolerance)

    def restrict_to(self, optima: list[LocalOptimum]) -> SearchResult:
        """Return the result restricted to `optima`, and no longer confirmed."""
        return self._replace(optima=optima, reached_best=1, is_confirmed=False)

    def merge(self, later: SearchResult, tolerance: float) -> SearchResult:
        """Combine this result with `later`. Objectives within `tolerance` confirm each other."""
        optima = sort_optima([*self.optima, *later.optima])[: policy.MAX_PROMOTED]
        reaching = [
            result for result in (self, later) if result.reaches_optimum(optima[0], tolerance)
        ]
        return SearchResult(
            optima,
            self.starts + later.starts,
            sum(result.reached_best for result in reaching),
            self.failed + later.failed,
            self.collapse_counts + later.collapse_counts,
            len(reaching) > 1 or reaching[0].is_confirmed,
            self.is_on_all_rows,
        )
