"""Selection of k and the covariance structure by an information criterion.

Each k is screened by a short search under its promising structures. One E-step at a fit gives
every structure's M-step, whose increase in Q bounds the increase in the log-likelihood. The leaders
then get a longer, independent search, which also shows whether the choice is stable.
"""

import math
from collections.abc import Mapping

from emcli.distributions import STRUCTURE_NAMES
from emcli.distributions.capabilities import HasCovarianceStructure, find_blocks
from emcli.distributions.parameters import Params
from emcli.em.estep import e_step
from emcli.em.evaluation import Criteria, assess_fit
from emcli.em.model import Mixture
from emcli.selection.search import policy
from emcli.selection.search.budget import (
    CONTENDING,
    PRUNING,
    RESUMING,
    SCREENING_BOTH,
    SCREENING_K,
    SCREENING_STRUCTURES,
    WARM_START_ONLY,
    SearchBudget,
)
from emcli.selection.search.candidates import (
    Candidate,
    Candidates,
    SearchJob,
    refine_close_candidates,
)
from emcli.selection.search.growth import Growth, SearchScope
from emcli.selection.search.search import WarmStart


class ModelSelection:
    def __init__(
        self, candidates: Candidates, scope: SearchScope, shrunk_fits: Mapping[int, WarmStart]
    ) -> None:
        """`shrunk_fits` are the fits under shrinkage, by k and best first. There may be none."""
        self.candidates, self.scope, self.shrunk_fits = candidates, scope, shrunk_fits
        self.structures = list(candidates.models)
        self.has_structure_choice = len(self.structures) > 1
        self.screening = self._select_screening_budget()
        # With a shared variance, a component of a single row would not be degenerate.
        min_mean_rows = policy.MIN_ROWS_PER_COMPONENT * self.has_structure_choice
        model, factor = candidates.models[self.structures[0]], len(self.structures)
        self.growth = Growth(
            model, candidates.data, candidates.sampler, scope, min_mean_rows, factor
        )

    def _select_screening_budget(self) -> SearchBudget | None:
        """Return the screening budget, or None if every candidate gets the full search."""
        if self.scope.starts or len(self.structures) * len(self.scope.ks) == 1:
            return None
        if not self.has_structure_choice:
            return SCREENING_K
        return SCREENING_STRUCTURES if len(self.scope.ks) == 1 else SCREENING_BOTH

    @property
    def leader(self) -> Candidate:
        return self.candidates.get_ranking()[0]

    @property
    def is_over_budget(self) -> bool:
        return self.scope.stops_early and self.growth.is_over_budget(self.leader.k)

    def search_candidates(self, to_beat: float = math.inf) -> bool:
        """Search, and return whether another seed would probably select the same fit.

        Return False early if the best criterion cannot get below `to_beat`.
        """
        candidates = self.candidates
        self._screen_ks(self.scope.ks.start)
        if math.isinf(to_beat):
            self._retry_failed_search()
        if candidates.best_score > to_beat + policy.RIVAL_MARGIN:
            return False
        if self.is_over_budget:  # `k-at-limit` then says that the search was cut short
            return True
        if self.screening:
            self._search_contenders()
            self._prune_leader()
        if candidates.best_score > to_beat + policy.NEGLIGIBLE_MARGIN:
            return False
        if self.screening not in (None, SCREENING_BOTH):  # the same search as `-k N`
            self._run_jobs([SearchJob(self.leader.structure, self.leader.k, SearchBudget())])
        return self._confirm_leader()

    def search_from(self, fits: tuple[Params, ...]) -> bool:
        """Run a short search of the only candidate from `fits`. Return whether it is stable."""
        ((structure, model),) = self.candidates.models.items()
        budget = SearchBudget(max_stalled_rounds=1)
        starts = tuple(WarmStart(model, f) for f in fits)
        self._run_jobs([SearchJob(structure, self.scope.ks.start, budget, starts)])
        result = self.leader.search_result
        return not self.leader.is_nondegenerate or result.reached_best >= policy.CONFIRMING_STARTS

    def _retry_failed_search(self) -> None:
        """A costly model gets few starts, so try more before reporting that they all collapse."""
        leader, count = self.leader, policy.MIN_STARTS_BEFORE_FAILURE
        has_failed = leader.k > 1 and not leader.search_result.best
        if has_failed and leader.search_result.starts < count and not self.scope.starts:
            self._run_jobs([SearchJob(leader.structure, leader.k, SearchBudget(count))])

    def _run_jobs(self, jobs: list[SearchJob]) -> None:
        self.growth.cost += self.candidates.run_jobs(jobs)

    # Screening

    def _screen_ks(self, first_k: int) -> None:
        """Screen each k from `first_k`, while the criterion improves."""
        candidates, scope = self.candidates, self.scope
        has_rivals = len(self.structures) * len(scope.ks) > 1
        budget = self.screening or SearchBudget(scope.starts, is_compared=has_rivals)
        shrunk_k = next(iter(self.shrunk_fits), 0)
        for k in self.growth.iter_ks(first_k, candidates.get_scores, shrunk_k):
            if len(scope.ks) > 1:
                last_k = k + policy.MAX_K_PAST_BEST if scope.stops_early else scope.ks[-1]
                candidates.fraction_done = (k - scope.ks.start) / (last_k - scope.ks.start + 2)
            self._screen_structures(k, budget)
            refine_close_candidates(candidates)
        self._screen_skipped_ks(budget)
        self._search_adjacent_structures()
        if budget.passes < RESUMING.passes:  # a run that stopped early may be about to degenerate
            candidates.converge_leader()
        if not candidates.sampler.get_sample().is_whole and not self.is_over_budget:
            self._prune_leader()
        refine_close_candidates(candidates)

    def _screen_skipped_ks(self, budget: SearchBudget) -> None:
        """Screen the leader's neighbors that geometric steps skipped, until it has none."""
        while not self.is_over_budget:
            k, tried = self.leader.k, {k for _, k in self.candidates.tried}
            skipped = [j for j in (k - 1, k + 1) if min(tried) < j < max(tried) and j not in tried]
            if not skipped:
                return
            self._screen_structures(skipped[0], budget)
            refine_close_candidates(self.candidates)

    def _screen_structures(self, k: int, budget: SearchBudget) -> None:
        if self.scope.tries_every_structure or not self.has_structure_choice:
            for first in range(0, len(self.structures), policy.PARALLEL_STRUCTURES):
                batch = self.structures[first : first + policy.PARALLEL_STRUCTURES]
                self._search_structures(batch, k, budget)
        elif k == 1:
            self._search_structures(select_single_component_structures(self.structures), k, budget)
        else:
            self._search_structures(self._select_initial_structures(k), k, budget)
            self._search_promising_structures(k)

    def _select_initial_structures(self, k: int) -> list[str]:
        """Return the leader at the last k, and the best structure for the shrinkage partition."""
        possible = self._list_untried_structures(k)
        if len(self.structures) <= policy.MAX_STRUCTURES:
            return possible or self.structures[:1]
        ranked = self.candidates.get_ranking(self._get_previous_k(k))
        selected = [c.structure for c in ranked[:1] if c.is_nondegenerate]
        if k in self.shrunk_fits:
            shrunk = self.shrunk_fits[k]
            criteria = assess_fit(*shrunk, self.candidates.data).criteria
            selected += self._rank_structures(shrunk, criteria, possible)
        selected = [name for name in dict.fromkeys(selected) if name in possible]
        selected = (selected or possible or self.structures)[: policy.PARALLEL_STRUCTURES]
        # Missing values are imputed with the current correlations, which an M-step then retains.
        needs_diagonal = self.candidates.sampler.pool.has_missing and "VVI" in possible
        return [*dict.fromkeys([*selected, "VVI"])] if needs_diagonal else selected

    def _search_structures(
        self, structures: list[str], k: int, budget: SearchBudget | None = None
    ) -> None:
        budget = budget or (
            SearchBudget(self.scope.starts) if self.scope.starts else WARM_START_ONLY
        )
        self._run_jobs(
            [SearchJob(name, k, budget, self._collect_warm_starts(name, k)) for name in structures]
        )

    def _get_previous_k(self, k: int) -> int:
        return max((j for _, j in self.candidates.tried if j < k), default=0)

    def _collect_warm_starts(self, structure: str, k: int) -> tuple[WarmStart, ...]:
        """Return the fits at `k` under shrinkage and other structures, and at neighboring k."""
        smaller = self.candidates.get_ranking(self._get_previous_k(k))
        smaller.sort(key=lambda c: c.structure != structure)
        others = [c for c in self.candidates.get_ranking(k) if c.structure != structure]
        larger = [c for c in self.candidates.get_ranking(k + 1) if c.structure == structure]
        sources = *others[:3], *smaller[:1], *larger
        starts = [WarmStart(c.model, c.params) for c in sources if c.params]
        return (*starts, self.shrunk_fits[k]) if k in self.shrunk_fits else tuple(starts)

    def _list_untried_structures(self, k: int) -> list[str]:
        untried = [name for name in self.structures if (name, k) not in self.candidates.tried]
        return [name for name in untried if self.candidates.has_enough_rows(name, k)]

    def _search_promising_structures(self, k: int) -> None:
        """Search the untried structures that one M-step brings close to the best fit at `k`."""
        candidates = self.candidates
        while (remaining := policy.MAX_STRUCTURES - len(ranked := candidates.get_ranking(k))) > 0:
            best = ranked[0]
            if not (best.params and best.assessment):
                return
            margin = policy.PROMISING_MARGIN if best.is_nondegenerate else math.inf
            promising = self._rank_structures(
                WarmStart(best.model, best.params),
                best.assessment.criteria,
                self._list_untried_structures(k),
                candidates.score(best) + margin,
            )
            if not promising:
                return
            self._search_structures(promising[: min(remaining, policy.PARALLEL_STRUCTURES)], k)

    def _rank_structures(
        self, fit: WarmStart, fitted: Criteria, structures: list[str], limit: float = math.inf
    ) -> list[str]:
        """Return the `structures` whose criterion after an M-step from `fit` is below `limit`."""
        if not structures:
            return []
        candidates, k = self.candidates, fit.model.count_components(fit.params)
        general = max(candidates.models.values(), key=_has_correlations)
        public = fit.model.distribution.to_public_params(fit.params)
        params = fit.params | general.distribution.from_public_params(public)
        stats = e_step(general, params, candidates.sampler.pool.data)
        block, family = next(find_blocks(HasCovarianceStructure, general.distribution))
        gains = family.compute_structure_gains(
            block.extract_params(params), block.extract_params(stats), structures
        )
        scores = {
            name: Criteria.from_log_likelihood(
                fitted.log_likelihood + gain,
                candidates.models[name].count_parameters(k),
                candidates.data.sample_size,
                (fitted.bic - fitted.icl) / 2,
            ).get_value(candidates.criterion)
            for name, gain in zip(structures, gains, strict=True)
        }
        return sorted((name for name in structures if scores[name] < limit), key=scores.__getitem__)

    def _search_adjacent_structures(self) -> None:
        """Near the best k, search the structures that were close to the best at k - 1 or k + 1."""
        candidates, best_k = self.candidates, self.leader.k
        limit = candidates.best_score + policy.PROMISING_MARGIN
        ks = {k for _, k in candidates.tried if k > 1 and abs(k - best_k) <= 1}
        adjacent = dict.fromkeys(
            (c.structure, k)
            for c in candidates.get_ranking()
            for k in (c.k - 1, c.k + 1)
            if k in ks and candidates.score(c) < limit
        )
        untried = [(name, k) for name, k in adjacent if name in self._list_untried_structures(k)]
        for name, k in untried[: policy.ADJACENT_K_STRUCTURES]:
            self._search_structures([name], k)

    def _prune_leader(self) -> None:
        """Search k - 1 from the leader's fit, and repeat if that becomes the leader.

        This corrects a k that leads only because the search of k - 1 missed its optimum.
        """
        leader = self.leader
        if leader.params and leader.k > 2 and leader.k - 1 in self.scope.ks:
            warm_starts = (WarmStart(leader.model, leader.params),)
            self._run_jobs([SearchJob(leader.structure, leader.k - 1, PRUNING, warm_starts)])
            if self.leader.k < leader.k:
                self._prune_leader()

    # The leaders

    def _search_contenders(self) -> None:
        """Give the leaders a longer search."""
        candidates, contenders = self.candidates, self._select_contenders()
        jobs = [SearchJob(c.structure, c.k, self._select_contender_budget(c)) for c in contenders]
        if len(jobs) == 1 and self._should_repeat_concurrently(contenders[0]):
            jobs.append(jobs[0]._replace(is_repeat=True))
        score_before = candidates.best_score
        self._run_jobs(jobs)
        refine_close_candidates(candidates)
        has_gained = candidates.best_score < score_before - policy.NEGLIGIBLE_MARGIN
        if has_gained and not self.is_over_budget:
            # Other structures and larger k were screened from a worse fit, so screen them again.
            self._search_promising_structures(self.leader.k)
            if self.growth.can_fit(self.leader.k + 1):
                self._screen_ks(self.leader.k + 1)

    def _select_contenders(self) -> list[Candidate]:
        """Return the leaders whose optima no independent starts have confirmed."""
        candidates = self.candidates
        limit = candidates.best_score + policy.CONTENDER_MARGIN
        close = [c for c in candidates.get_ranking() if candidates.score(c) <= limit]
        return [c for c in close[: policy.MAX_CONTENDERS] if not c.search_result.is_confirmed]

    def _should_repeat_concurrently(self, candidate: Candidate) -> bool:
        """Return whether a confirming search will probably be needed, and so can run now."""
        sampler = self.candidates.sampler
        has_many_optima = candidate.search_result.reached_best <= policy.LOW_AGREEMENT_COUNT
        if sampler.get_sample().is_whole:
            return has_many_optima or self.screening is SCREENING_BOTH
        return has_many_optima and sampler.pool.rows.size <= policy.MAX_SEARCHED_ROWS

    def _select_contender_budget(self, candidate: Candidate) -> SearchBudget:
        if self.screening is not SCREENING_BOTH:
            return SearchBudget(self.scope.starts)
        best = candidate.search_result.best
        return CONTENDING._replace(target=best.objective) if best else CONTENDING

    def _confirm_leader(self) -> bool:
        """Return whether the best optimum was found twice, running one more search if needed."""
        leader = self.leader
        best = leader.search_result.best
        if not (leader.is_nondegenerate and best) or leader.search_result.is_confirmed:
            return True
        if self.candidates.has_repeated(leader):
            return False
        budget = self._select_contender_budget(leader)
        budget = budget._replace(target=best.objective, has_pilot=False)
        self._run_jobs([SearchJob(leader.structure, leader.k, budget, is_repeat=True)])
        return self.leader.search_result.is_confirmed


def select_single_component_structures(structures: list[str]) -> list[str]:
    """Return one spherical, one diagonal and one full structure. At k = 1 the rest equal these."""

    def get_shape(name: str) -> tuple[bool, bool]:
        code = STRUCTURE_NAMES.get(name, name)
        is_spherical, is_diagonal = code[1] == "I", code[2] == "I"
        return is_spherical, is_diagonal

    return list({get_shape(name): name for name in structures}.values())


def _has_correlations(model: Mixture) -> bool:
    return any(
        family.has_correlations
        for _, family in find_blocks(HasCovarianceStructure, model.distribution)
    )
