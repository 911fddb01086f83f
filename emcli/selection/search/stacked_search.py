"""The search for the best non-degenerate optimum with k components, in each sample of a stack."""

import math

import numpy as np

from emcli.distributions.parameters import ParamLayout, Params, concatenate_batches, select_members
from emcli.em.loop import BatchedEM, run_em
from emcli.em.run import Run, run_stack
from emcli.rows import Array
from emcli.selection.search import policy
from emcli.selection.search.budget import SearchBudget
from emcli.selection.search.halving import LocalOptimum, ObjectiveHistory, SearchResult
from emcli.selection.search.sample_stack import SampleStack
from emcli.selection.search.stacked_starts import Draws, make_stacked_starts


class StackedSearch:
    """Arrays have one entry for each of the g samples, and `indices` select samples."""

    def __init__(self, stack: SampleStack, k: int, seed: int) -> None:
        self.stack, self.k, self.seed = stack, k, seed
        self.tolerance = SearchBudget().tolerance
        g = len(stack.samples)
        template = stack.make_starts(np.zeros(1, np.intp), np.ones((1, 1, k, stack.size)))
        self.layout = ParamLayout(template)
        # The best non-degenerate optimum so far.
        self.objective = np.full(g, -np.inf)
        self.start, self.end = np.full((2, g, self.layout.size), np.nan)
        self.start_counts, self.failure_counts, self.agreeing_counts = np.zeros((3, g), int)
        self.is_confirmed = np.zeros(g, bool)

    @property
    def has_fit(self) -> Array:
        return np.isfinite(self.objective)

    def get_fits(self, indices: Array) -> Params:
        return self.layout.unflatten(self.end[indices])

    def get_result(self, index: int) -> SearchResult:
        start, end = (self.layout.unflatten(ends[index, None]) for ends in (self.start, self.end))
        best = LocalOptimum(True, float(self.objective[index]), start, end, has_converged=True)
        return SearchResult(
            [best] if math.isfinite(best.objective) else [],
            int(self.start_counts[index]),
            int(self.agreeing_counts[index]),
            int(self.failure_counts[index]),
            np.zeros(self.stack.steps.shape[1]),
            bool(self.is_confirmed[index]),
            is_on_all_rows=True,
        )

    def run_until_confirmed(
        self, indices: Array, smaller: StackedSearch | None, to_beat: Array
    ) -> None:
        """Run rounds until each best optimum is confirmed, or is below `to_beat` (g,).

        `smaller` has a fit with k - 1 components of each of `indices`, unless k is 1.
        """
        if not smaller:
            memberships = np.ones((len(indices), 1, 1, self.stack.size))
            self.run_round(indices, self.stack.make_starts(indices, memberships))
            self.is_confirmed = self.has_fit
            return
        model, coordinate_count = self.stack.model, self.stack.steps.shape[1]
        added_count = model.count_parameters(self.k) - model.count_parameters(self.k - 1)
        gain, gain_per_parameter = policy.DECISIVE_GAIN
        decisive = smaller.objective + gain + gain_per_parameter * added_count
        exchange_count = policy.ROUNDS_PER_COMPONENT * (self.k - 2)
        indecisive_count = min(coordinate_count, policy.MAX_INDECISIVE_ROUNDS) + exchange_count
        for round_index in range(policy.MAX_STACKED_ROUNDS + exchange_count):
            before = self.objective[indices]
            self.run_moves(indices, smaller, round_index)
            objective, agreeing = self.objective[indices], self.agreeing_counts[indices]
            is_confirmed = agreeing >= policy.STACKED_CONFIRMING_STARTS
            is_confirmed |= (objective == before) & (agreeing > 1)
            self.is_confirmed[indices] = is_confirmed
            # A component that gains little competes with the many that a few rows form by chance.
            if round_index < indecisive_count:
                is_confirmed &= objective > decisive[indices]
            is_behind = self.has_fit[indices] & (objective < to_beat[indices]) & (round_index > 0)
            indices = indices[~(is_confirmed | is_behind)]
            if round_index == policy.MAX_INDECISIVE_ROUNDS - 1:
                unfitted, indices = indices[~self.has_fit[indices]], indices[self.has_fit[indices]]
                self._run_remaining_rounds(unfitted, smaller, round_index + 1)
                indices = np.r_[indices, unfitted[self.has_fit[unfitted]]]
            if not indices.size:
                return

    def _run_remaining_rounds(self, indices: Array, smaller: StackedSearch, first: int) -> None:
        """Run the rounds from `first` as one batch. Without a fit, they are independent."""
        every_draws = [*map(self._make_draws, range(first, policy.MAX_STACKED_ROUNDS))]
        size = len(self.objective) // len(every_draws) + 1  # for the memory of one round
        for chunk in (indices[start : start + size] for start in range(0, len(indices), size)):
            sources = smaller.get_fits(chunk)
            starts = (
                make_stacked_starts(self.stack, chunk, self.k, sources, d) for d in every_draws
            )
            by_sample = np.hstack([self.layout.flatten(s).reshape(len(chunk), -1) for s in starts])
            self.run_round(chunk, self.layout.unflatten(by_sample.reshape(-1, self.layout.size)))

    def run_again(self, indices: Array, smaller: StackedSearch | None) -> None:
        """Discard best fits that were only plateaus, and search with a tighter tolerance."""
        self.objective[indices], self.tolerance = -np.inf, policy.PLATEAU_TOLERANCE
        self.run_until_confirmed(indices, smaller, np.full(len(self.objective), -np.inf))

    def replay_winners(self, indices: Array) -> dict[int, Run]:
        """Run each winning start to convergence. Omit those that degenerate or lose precision."""
        if not indices.size:
            return {}
        stack = self.stack
        runs = run_stack(
            stack.model,
            stack.data.with_owners(indices),
            self.layout.unflatten(self.start[indices]),
            policy.STACKED_FINAL_PASSES,
            policy.STACKED_HISTORY_SIZE,
            stack.is_collapsed,
        )
        ends = concatenate_batches([run.end.params for run in runs])
        is_valid = stack.is_nondegenerate(ends, indices)
        is_valid &= stack.estimate_rounding_errors(ends, indices) <= policy.MAX_LOG_LIKELIHOOD_ERROR
        return {
            index: run
            for index, run, has_valid_end in zip(indices.tolist(), runs, is_valid, strict=True)
            if run.has_converged and has_valid_end
        }

    def _make_draws(self, round_index: int) -> Draws:
        subset_count = policy.PILOT_SUBSETS
        if round_index:
            subset_count = policy.SUBSETS_PER_COORDINATE * self.stack.steps.shape[1]
            subset_count = min(max(subset_count, policy.MIN_SUBSETS), policy.MAX_SUBSETS)
        # The best trials may all degenerate, so every second late round takes arbitrary subsets.
        is_arbitrary = round_index > policy.MAX_INDECISIVE_ROUNDS and round_index % 2 == 0
        trials = (1,) if is_arbitrary else policy.SUBSET_TRIALS
        seed = [self.seed, self.k, round_index]
        return Draws(subset_count, trials, round_index // 2 % self.k, seed)

    def run_moves(self, indices: Array, source: StackedSearch, round_index: int) -> None:
        """Run a round of moves from the fits of `source`. Odd ones start from this search's."""
        draws = self._make_draws(round_index)
        is_exchanged = self.has_fit[indices] & (round_index % 2 == 1 and self.k > 2)
        parts = (indices[is_exchanged], self), (indices[~is_exchanged], source)
        starts = [
            make_stacked_starts(self.stack, part, self.k, search.get_fits(part), draws)
            for part, search in parts
            if part.size
        ]
        exchanged = indices[is_exchanged]
        objective, agreeing = self.objective[exchanged], self.agreeing_counts[exchanged]
        self.run_round(np.concatenate([part for part, _ in parts]), concatenate_batches(starts))
        # Exchanges from one fit are not independent starts, so they confirm nothing.
        has_improved = self.objective[exchanged] > objective
        self.agreeing_counts[exchanged] = np.where(has_improved, 1, agreeing)

    def run_round(self, indices: Array, starts: Params) -> None:
        """Run `starts`, which has equally many consecutive starts for each of `indices`."""
        # Where the leaders have all degenerated so far, they must not displace the other runs.
        keeps_all = ~self.has_fit[indices] & (self.start_counts[indices] > 0)
        halving = _StackedHalving(
            self.stack, indices, starts, self.objective[indices], keeps_all, self.tolerance
        )
        halving.run_starts()
        has_improved = halving.winners >= 0
        improved, winners = indices[has_improved], halving.winners[has_improved]
        self.objective[improved] = halving.to_beat[has_improved]
        self.start[improved] = self.layout.flatten(starts)[winners]
        self.end[improved] = halving.ends[winners]

        objectives = halving.history.latest.reshape(len(indices), -1)
        differences = objectives - self.objective[indices, None]
        distances = np.abs(differences)
        is_agreeing = distances <= policy.BASIN_TOLERANCE_FACTOR * policy.OPTIMUM_TOLERANCE
        self.agreeing_counts[improved] = 0
        self.agreeing_counts[indices] += is_agreeing.sum(1)
        self.start_counts[indices] += objectives.shape[1]
        self.failure_counts[indices] += np.isnan(objectives).sum(1)


class _StackedHalving:
    """Successive halving of s starts in each of g samples. Run i belongs to sample i // s."""

    def __init__(
        self,
        stack: SampleStack,
        indices: Array,
        starts: Params,
        to_beat: Array,
        keeps_all: Array,
        tolerance: float,
    ) -> None:
        """`keeps_all` (g,) is true where a rung eliminates only degenerate runs."""
        b = len(starts["weight"])
        self.stack, self.s, self.to_beat = stack, b // len(indices), to_beat
        self.tolerance, self.next_rung = tolerance, policy.FIRST_RUNG
        self.owners, self.keeps_all = indices.repeat(self.s), keeps_all
        data = stack.screening_data if tolerance > policy.PLATEAU_TOLERANCE else stack.data
        data = data.with_owners(self.owners)
        self.em = BatchedEM(stack.model, data, starts, history_size=policy.STACKED_HISTORY_SIZE)
        self.history = ObjectiveHistory(b)
        self.ends = np.empty(self.em.current.theta.shape)
        self.is_pending = np.zeros(b, bool)  # whether a run has ended, and has not been checked
        self.winners = np.full(len(indices), -1)  # the run that raised `to_beat`, if any

    def run_starts(self) -> None:
        run_em(self.em, self._select_active)
        self._update_winners()

    def _select_active(self, em: BatchedEM) -> Array:
        members = em.members
        has_failed = em.has_failed | self.stack.is_collapsed(em.params, self.owners[members])
        is_done = ~has_failed & em.has_converged(self.tolerance)
        is_active = ~(has_failed | is_done) & (em.passes < policy.STACKED_PASSES)
        self.history.add_pass(em, has_failed)
        self.ends[members[is_done]] = em.current.theta[is_done]
        self.is_pending[members[is_done]] = True
        if em.passes < policy.FIRST_RUNG:
            return is_active

        if em.passes % policy.MIN_RECENT_PASSES == 0:
            self._update_winners()
        reach = self.history.extrapolate_objectives(em, policy.MAX_CATCH_UP_FACTOR)
        is_active &= reach > self.to_beat[members // self.s] - policy.OPTIMUM_TOLERANCE
        if em.passes == self.next_rung and is_active.any():
            self.next_rung *= 2
            scores = self.history.extrapolate_objectives(em, policy.RECENT_GAIN_BONUS)[is_active]
            params = select_members(em.params, is_active)
            is_active[is_active] = self._select_survivors(members[is_active], params, scores)
        return is_active

    def _select_survivors(self, members: Array, params: Params, scores: Array) -> Array:
        """Return a mask of each sample's best runs. A few degenerate ones stay, and may recover."""
        is_valid = self.stack.is_nondegenerate(params, self.owners[members])
        samples = members // self.s
        counts = np.bincount(samples)[samples] * policy.SURVIVOR_FRACTION
        counts = np.maximum(counts.astype(int), policy.STACKED_FINALISTS)
        counts[~is_valid] = counts[~is_valid] // policy.SURVIVORS_PER_DEGENERATE_RUN
        is_leading = _rank_within_classes(2 * samples + is_valid, scores) < counts
        return is_leading | (is_valid & self.keeps_all[samples])

    def _update_winners(self) -> None:
        """Check the runs that have ended above `to_beat`, and raise it to the best that pass."""
        objectives = self.history.latest
        is_higher = objectives > self.to_beat.repeat(self.s) + policy.OPTIMUM_TOLERANCE
        members = np.flatnonzero(self.is_pending & is_higher)
        self.is_pending[:] = False
        if not members.size:
            return
        params = self.em.layout.unflatten(self.ends[members])
        members = members[self.stack.is_nondegenerate(params, self.owners[members])]
        members = members[_rank_within_classes(members // self.s, objectives[members]) == 0]
        self.winners[members // self.s] = members
        self.to_beat[members // self.s] = objectives[members]


def _rank_within_classes(classes: Array, scores: Array) -> Array:
    """Return each entry's rank among those of its class, from 0 for the highest of `scores`."""
    order, ranks = np.lexsort([-scores, classes]), np.empty(len(scores), int)
    ordered = classes[order]
    ranks[order] = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return ranks
