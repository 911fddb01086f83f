"""The search for the best non-degenerate optimum of one model with k components."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from emcli.distributions.capabilities import HasCovarianceStructure
from emcli.distributions.parameters import Params, concatenate_batches
from emcli.em.model import Mixture
from emcli.parallel.executor import map_in_processes
from emcli.rows import Array, Rng
from emcli.selection.search import partitions, policy
from emcli.selection.search.budget import BRIEF, SearchBudget, estimate_affordable_starts
from emcli.selection.search.degeneracy import DegeneracyCheck
from emcli.selection.search.halving import (
    LocalOptimum,
    Rounds,
    SearchResult,
    run_successive_halving,
)
from emcli.selection.search.initialization import (
    Initializer,
    find_best_k_means,
    make_random_starts,
    make_start_beyond_censoring,
)
from emcli.selection.search.moves import SplitMergeMoves
from emcli.selection.search.sampling import Sample, Sampler


class WarmStart(NamedTuple):
    """A fit of the same rows under another structure, or with fewer components or one more."""

    model: Mixture
    params: Params


class Search:
    def __init__(
        self,
        model: Mixture,
        k: int,
        sampler: Sampler,
        budget: SearchBudget,
        tick: Callable[[], None] = lambda: None,
        stream: int = 0,
    ) -> None:
        """Each value of `stream` generates different starts."""
        self.model, self.k, self.sampler, self.budget, self.tick = model, k, sampler, budget, tick
        self.check, self.stream = DegeneracyCheck(model, sampler.pool), stream
        self.is_chain = bool(model.latent and model.latent.spans_blocks)
        self.is_well_separated = k == 1  # if so, no further search is needed

    @cached_property
    def rng(self) -> Rng:
        return np.random.default_rng([self.sampler.seed, self.k, self.stream])

    def run(self, warm_starts: Sequence[WarmStart] = ()) -> SearchResult:
        """Search once or, for a Markov chain, twice briefly and concurrently.

        A chain's passes are costly even for one run, so two cores are better spent on two searches.
        """
        is_default = self.budget == SearchBudget(is_compared=self.budget.is_compared)
        if not (self.is_chain and is_default and self.k > 1) or warm_starts or self.stream:
            return self._run_once(warm_starts)

        def run_briefly(stream: int) -> SearchResult:
            budget = BRIEF._replace(is_compared=self.budget.is_compared)
            return Search(self.model, self.k, self.sampler, budget, self.tick, stream)._run_once(())

        first, second = map_in_processes(run_briefly, (0, 2))
        if not (first.best and second.best):
            return self._run_once(())
        tolerance = policy.AGREEMENT_TOLERANCE * self.sampler.get_sample().expansion_factor
        return first.merge(second, tolerance)._replace(cost=first.cost + second.cost)

    def _run_once(self, warm_starts: Sequence[WarmStart]) -> SearchResult:
        """Search on an initial sample, then promote the best fits up to the sampler's pool."""
        size = policy.INITIAL_SAMPLE_SIZE
        while size < policy.MIN_ROWS_PER_MEAN * self.k * self.model.distribution.d:
            size *= 2
        first = last = Rounds(self.check, self.sampler.get_sample(size), self.budget, self.tick)
        self._run_initial_rounds(first, warm_starts)
        independent_starts = 0 if warm_starts else len(first.final_objectives)
        if not self.is_well_separated:
            self._run_further_rounds(first, warm_starts)
        cost = first.cost
        needs_ranking = self.k == 1 or self.budget.is_compared or not self.is_well_separated
        while needs_ranking and last.optima and last.sample is not self.sampler.pool:
            size *= policy.SAMPLE_GROWTH
            sample = self.sampler.pool if self.is_well_separated else self.sampler.get_sample(size)
            last = self._promote_optima(last.optima, sample)
            cost += last.cost

        required_count = max(min(policy.CONFIRMING_STARTS, independent_starts / 2), 1)
        return SearchResult(
            last.optima[: policy.MAX_PROMOTED],
            starts=len(first.final_objectives),
            reached_best=first.count_agreeing(),
            failed=int(np.isnan(first.final_objectives).sum()),
            collapse_counts=first.collapse_counts,
            is_confirmed=self.k == 1 or first.count_agreeing(independent_starts) >= required_count,
            is_on_all_rows=last.sample.is_whole,
            cost=cost,
        )

    def resume_runs(self, result: SearchResult) -> SearchResult:
        """Return `result` after continuing its best runs under this search's budget."""
        rounds = Rounds(self.check, self.sampler.pool, self.budget, self.tick)
        leaders = result.optima[: policy.MAX_RESUMED]
        rounds.run(concatenate_batches([optimum.end for optimum in leaders]))
        has_kept_lead = rounds.has_nondegenerate_fit and rounds.optima[0].rank >= leaders[0].rank
        return (
            result._replace(optima=rounds.optima)
            if has_kept_lead
            else result.restrict_to(rounds.optima)
        )

    def _make_moves(self, sample: Sample) -> SplitMergeMoves:
        return SplitMergeMoves(Initializer.get_cached(self.model, sample), self.rng)

    def _estimate_affordable_starts(self, sample: Sample) -> float:
        return estimate_affordable_starts(self.model, self.k, sample)

    def _run_initial_rounds(self, rounds: Rounds, warm_starts: Sequence[WarmStart]) -> None:
        """Run the pilot, if any, and then one round of random starts and `warm_starts`."""
        initializer, budget = Initializer.get_cached(self.model, rounds.sample), self.budget
        if self.k == 1:
            rounds.run(initializer.from_memberships(np.ones((1, 1, initializer.m))))
            return
        moves = self._make_moves(rounds.sample)
        affordable = self._estimate_affordable_starts(rounds.sample)
        # Screening a costly model uses only a few warm starts.
        is_minimal = affordable < policy.MIN_STARTS and not budget.max_stalled_rounds
        has_random_starts = not warm_starts or (budget.has_random_starts and not is_minimal)
        k_means = None
        if has_random_starts and affordable < policy.FEW_STARTS and policy.K_MEANS_RUNS:
            k_means = find_best_k_means(initializer, self.k, policy.K_MEANS_RUNS, self.rng)

        if budget.has_pilot and policy.PILOT_STARTS and not (warm_starts or budget.starts):
            if k_means is None:
                self.is_well_separated = run_pilot(rounds, moves, self.k)
            else:
                self.is_well_separated = run_k_means_pilot(rounds, moves, k_means[0])
            if self.is_well_separated or (
                rounds.has_nondegenerate_fit and not budget.has_random_starts
            ):
                return

        count = budget.count_starts(affordable)
        n_grown = policy.MIN_STARTS if is_minimal else max(count // 2, min(self.k, 6))
        starts = [
            self._convert_warm_start(moves, warm_start, n_grown) for warm_start in warm_starts
        ]
        if has_random_starts:
            starts.append(make_random_starts(initializer, self.k, count, self.rng))
        if k_means is not None:
            starts.append(initializer.from_memberships(k_means))
        if beyond_censoring := make_start_beyond_censoring(initializer, self.k):
            starts.append(beyond_censoring)
        rounds.run(concatenate_batches(starts))

    def _convert_warm_start(
        self, moves: SplitMergeMoves, warm_start: WarmStart, count: int
    ) -> Params:
        k = warm_start.model.count_components(warm_start.params)
        if k == self.k:
            return moves.initializer.from_responsibilities(
                moves.compute_memberships(*warm_start)[None]
            )
        if k > self.k:
            return moves.remove_component(warm_start.params, count)
        if k < self.k - 1:
            return moves.split_components(*warm_start, self.k)
        return moves.add_component(warm_start.params, count, model=warm_start.model)

    def _run_further_rounds(self, rounds: Rounds, warm_starts: Sequence[WarmStart]) -> None:
        affordable = self._estimate_affordable_starts(rounds.sample)
        count = self.budget.count_starts(affordable)
        # Try growing a fit with k - 1 components.
        if not (warm_starts or rounds.has_nondegenerate_fit):
            short_budget = self.budget._replace(max_stalled_rounds=0, has_pilot=False)
            if (
                smaller := Search(self.model, self.k - 1, self.sampler, short_budget, self.tick)
                .run()
                .best
            ):
                rounds.run(self._make_moves(rounds.sample).add_component(smaller.end, count))
        agreeing_count = rounds.count_agreeing() if rounds.has_nondegenerate_fit else 0
        self._run_move_rounds(
            rounds,
            count,
            self.budget.compute_stall_limit(affordable, agreeing_count, rounds.sample),
        )

    def _run_move_rounds(self, rounds: Rounds, count: int, max_stalled_rounds: int) -> None:
        """Run rounds of moves from the best optimum, and from others after a stalled round."""
        moves, stalled_rounds = self._make_moves(rounds.sample), 0
        for _ in range(
            self.budget.compute_max_rounds(self._estimate_affordable_starts(rounds.sample), self.k)
        ):
            if stalled_rounds >= max_stalled_rounds or self._has_met_target(rounds):
                return
            eligible = rounds.optima[
                : 2 + policy.MOVE_SOURCES * stalled_rounds if stalled_rounds else 1
            ]
            ranks = self.rng.permutation(len(eligible))[: policy.MOVE_SOURCES]
            sources = [eligible[rank].end for rank in ranks]
            starts = [
                self._make_exchange_starts(moves, source, count // len(sources))
                for source in sources
            ]
            if stalled_rounds or not sources:
                starts.append(
                    make_random_starts(moves.initializer, self.k, count // 2 + 1, self.rng)
                )
            has_improved = rounds.run(concatenate_batches(starts))
            stalled_rounds = 0 if has_improved else stalled_rounds + 1

    def _has_met_target(self, rounds: Rounds) -> bool:
        if not (rounds.has_nondegenerate_fit and rounds.sample.is_whole):
            return False
        return abs(rounds.optima[0].objective - self.budget.target) <= policy.AGREEMENT_TOLERANCE

    def _make_exchange_starts(self, moves: SplitMergeMoves, params: Params, count: int) -> Params:
        """Return starts in which one component is removed and another is added."""
        weakest = moves.rank_components(params)[: max(count // policy.STARTS_PER_MERGE, 1)]
        count_each = max(count // 2 // len(weakest), 2)
        starts = [
            moves.add_component(params, count_each, without=component) for component in weakest
        ]
        if policy.GROW_THEN_PRUNE:
            starts += self._grow_then_prune(moves, params, count)
        return concatenate_batches(starts)

    def _grow_then_prune(self, moves: SplitMergeMoves, params: Params, count: int) -> list[Params]:
        """Return starts from short fits with k + 1 components, each with one component removed."""
        grown = moves.add_component(params, max(count // 2, self.k * 3 // 2))
        is_costly = count < policy.FEW_STARTS
        passes, kept = (2, 1) if is_costly else (policy.FIRST_RUNG - 1, policy.GROWN_FITS)
        short_budget = SearchBudget(passes=passes, optima=kept)
        larger = run_successive_halving(
            self.check, moves.sample, grown, kept, short_budget, tick=self.tick
        )
        prunings = max(count // policy.STARTS_PER_PRUNING, 2)
        return [moves.remove_component(fit.end, prunings) for fit in larger.optima[:kept]]

    def _promote_optima(self, optima: list[LocalOptimum], sample: Sample) -> Rounds:
        """Run the best `optima` on the larger `sample`, which may rank them differently."""
        is_searched, passes = sample.rows.size <= policy.MAX_SEARCHED_ROWS, self.budget.passes
        if not is_searched:
            passes = min(passes, policy.RANKING_PASSES)
        rounds = Rounds(self.check, sample, self.budget._replace(passes=passes), self.tick)

        count = int(self.budget.start_fraction * self._estimate_affordable_starts(sample))
        least_count = policy.MIN_PROMOTED_CHAINS if self.is_chain and is_searched else 1
        leader_count = min(max(count // 2, least_count), policy.MAX_PROMOTED)
        leaders, reserves = optima[:leader_count], optima[leader_count:]
        # A cluster that looks spurious in a sample may be significant in more rows.
        leaders += [other for other in reserves if other.objective > leaders[0].objective][:2]
        for entrants in (leaders, reserves[: policy.MAX_PROMOTED]):
            if entrants and not rounds.has_nondegenerate_fit:
                rounds.run(concatenate_batches([optimum.end for optimum in entrants]), finalists=2)

        if not rounds.optima or not self.budget.max_stalled_rounds or self.is_well_separated:
            return rounds
        if is_searched and count >= self.k and not self.is_chain:
            self._run_move_rounds(rounds, count, max_stalled_rounds=1)
        elif not self.model.latent:  # dense regions of single rows say little about dependent ones
            starts = self._make_moves(sample).move_to_dense_regions(rounds.optima[0].end)
            if starts:
                rounds.run(starts)
        return rounds


def run_pilot(rounds: Rounds, moves: SplitMergeMoves, k: int) -> bool:
    """Return whether most pilot starts reach one optimum whose components barely overlap."""
    count = policy.PILOT_STARTS
    rounds.run(make_random_starts(moves.initializer, k, count, moves.rng), finalists=count)
    if not rounds.has_nondegenerate_fit or rounds.count_agreeing() < policy.PILOT_AGREEMENT * count:
        return False
    resp = moves.compute_memberships(moves.model, rounds.optima[0].end)
    counts = rounds.sample.rows.counts
    if moves.has_large_noise(moves.model, rounds.optima[0].end):
        return False
    average_posterior = resp**2 @ counts / (resp @ counts)
    return bool(average_posterior.min() >= policy.PILOT_MIN_POSTERIOR)


def run_k_means_pilot(rounds: Rounds, moves: SplitMergeMoves, memberships: Array) -> bool:
    """Return whether k-means `memberships` (k, m) are well separated: a costly model's pilot."""
    initializer = moves.initializer
    # Categories and point masses are always separated, so their separation is no evidence.
    if not isinstance(initializer.model.distribution, HasCovarianceStructure):
        return False
    points, weights = initializer.get_points(0), initializer.weights
    if partitions.compute_min_separation(points, weights, memberships) >= policy.MIN_SEPARATION:
        rounds.run(initializer.from_memberships(memberships[None]))
    if not rounds.has_nondegenerate_fit:
        return False
    return not moves.has_large_noise(moves.model, rounds.optima[0].end)
