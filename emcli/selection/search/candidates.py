"""The candidate models searched so far, each with its best fit.

On large data, candidates are fitted to the pool, and to all rows only if they may be the best.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import Params
from emcli.em.convergence import StoppingRule
from emcli.em.dataset import Dataset
from emcli.em.evaluation import Assessment, Criteria, assess_fit
from emcli.em.model import Mixture
from emcli.em.run import Run, Runner
from emcli.errors import Progress
from emcli.parallel.executor import map_in_processes
from emcli.selection.search import policy
from emcli.selection.search.budget import RESUMING, SearchBudget, estimate_affordable_starts
from emcli.selection.search.degeneracy import DegeneracyCheck
from emcli.selection.search.halving import SearchResult, sort_optima
from emcli.selection.search.sampling import Sampler
from emcli.selection.search.search import Search, WarmStart

MIN_FORK_MILLISECONDS = 25


class Candidate(NamedTuple):
    structure: str
    k: int  # excluding point masses
    model: Mixture
    search_result: SearchResult
    params: Params | None = None  # None if no start gave a fit
    assessment: Assessment | None = None
    # The estimated criterion at the optimum of all rows: midway between the criterion on the
    # pool, which is optimistic, and that of the pool's fit on all rows, which is pessimistic.
    estimated_score: float = np.inf
    refinement: Run | None = None  # the run on all rows that gave `params`, if any

    @property
    def is_nondegenerate(self) -> bool:
        return bool(
            self.assessment and self.search_result.best and self.search_result.best.is_nondegenerate
        )


class SearchJob(NamedTuple):
    structure: str
    k: int
    budget: SearchBudget
    warm_starts: tuple[WarmStart, ...] = ()
    is_repeat: bool = False  # uses a different random stream from the first search


class Candidates:
    """Runs searches, and keeps the best fit of each structure and k."""

    def __init__(
        self,
        models: dict[str, Mixture],
        data: Dataset,
        sampler: Sampler,
        criterion: str,
        progress: Progress,
    ) -> None:
        """`models` maps structure names to models. Fits are ranked by `criterion` on `data`."""
        self.models, self.data, self.sampler = models, data, sampler
        self.criterion, self.progress = criterion, progress
        self.fraction_done: float | None = None  # estimated, for the progress display
        self.tried: dict[tuple[str, int], Candidate] = {}  # by structure and k
        # A search without warm starts is deterministic, so it runs only once.
        self.added_jobs: set[SearchJob] = set()

    def score(self, candidate: Candidate) -> float:
        """Return the criterion of `candidate`. Lower is better."""
        assessment = candidate.assessment
        return assessment.criteria.get_value(self.criterion) if assessment else np.inf

    def compute_score_at(self, candidate: Candidate, log_likelihood: float) -> float:
        """Return the criterion that the model of `candidate` would have at `log_likelihood`."""
        parameter_count = candidate.model.count_parameters(candidate.k)
        return Criteria.from_log_likelihood(
            log_likelihood, parameter_count, self.data.sample_size
        ).get_value(self.criterion)

    @property
    def best_score(self) -> float:
        return self.score(self.get_ranking()[0])

    def get_ranking(self, k: int | None = None) -> list[Candidate]:
        """Return the candidates (with this `k`), non-degenerate first, then by criterion."""
        candidates = [c for c in self.tried.values() if k in (None, c.k)]
        return sorted(candidates, key=lambda c: (not c.is_nondegenerate, self.score(c)))

    def run_jobs(self, jobs: Sequence[SearchJob]) -> float:
        """Run `jobs`, in parallel if worthwhile, and keep their best fits. Return their cost."""
        jobs = [job for job in jobs if job.warm_starts or job not in self.added_jobs]
        is_worth_forking = (
            len(jobs) > 1
            and min(map(self._estimate_milliseconds, jobs[:2])) > MIN_FORK_MILLISECONDS
        )
        results = list((map_in_processes if is_worth_forking else map)(self._run_job, jobs))
        for job, result in zip(jobs, results, strict=True):
            self.add_result(job.structure, job.k, result)
            if not job.warm_starts:
                self.added_jobs.add(job)
        return sum(result.cost for result in results)

    def converge_leader(self) -> None:
        """Resume unconverged runs until the leading candidate has converged."""
        resumed: set[tuple[str, int]] = set()
        while (
            leader := self.get_ranking()[0]
        ).search_result.best and not leader.search_result.best.has_converged:
            key = leader.structure, leader.k
            if key in resumed:
                return
            resumed.add(key)
            self._store_result(
                *key, self._make_search(SearchJob(*key, RESUMING)).resume_runs(leader.search_result)
            )

    def has_repeated(self, candidate: Candidate) -> bool:
        repeated = {(job.structure, job.k) for job in self.added_jobs if job.is_repeat}
        return (candidate.structure, candidate.k) in repeated

    def add_result(self, structure: str, k: int, result: SearchResult) -> None:
        """Merge `result` with any earlier result for the same model."""
        earlier = self.tried.get((structure, k))
        if earlier and earlier.search_result.best:
            tolerance = policy.AGREEMENT_TOLERANCE * self.sampler.get_sample().expansion_factor
            result = earlier.search_result.merge(result, tolerance)
            is_same_optimum = earlier.search_result.reaches_optimum(result.optima[0], tolerance)
            is_same_fit = result.best is earlier.search_result.best
            if is_same_fit or (earlier.refinement and is_same_optimum):
                self.tried[structure, k] = earlier._replace(search_result=result)
                return
        self._store_result(structure, k, result)

    def get_scores(self) -> dict[int, float]:
        """Return the best criterion of a non-degenerate fit at each k."""
        return {c.k: self.score(c) for c in reversed(self.get_ranking()) if c.is_nondegenerate}

    def _run_job(self, job: SearchJob) -> SearchResult:
        return self._make_search(job).run(job.warm_starts)

    def _make_search(self, job: SearchJob) -> Search:
        model = self.models[job.structure]
        stage = f"Searching, k = {job.k + len(model.extras.masses)}"
        stage += f", {job.structure}" if len(self.models) > 1 else ""
        tick = partial(self.progress, stage, self.fraction_done)
        return Search(model, job.k, self.sampler, job.budget, tick, int(job.is_repeat))

    def _estimate_milliseconds(self, job: SearchJob) -> float:
        if job.k == 1:
            return 0
        affordable = estimate_affordable_starts(
            self.models[job.structure], job.k, self.sampler.get_sample()
        )
        per_pass = 0.4 + job.budget.count_starts(affordable) / affordable * policy.ROUND_COST / 1000
        return per_pass * min(job.budget.passes, 30) * (1 + 2 * job.budget.max_stalled_rounds)

    def demote_best_fit(self, candidate: Candidate) -> None:
        """Mark the best fit of `candidate`, which failed its final run, as degenerate.

        One that was already degenerate is discarded.
        """
        result = candidate.search_result
        failed, *optima = result.optima
        if failed.is_nondegenerate:
            optima = sort_optima([*optima, failed._replace(is_nondegenerate=False)])
        self._store_result(candidate.structure, candidate.k, result.restrict_to(optima))

    def has_enough_rows(self, structure: str, k: int) -> bool:
        """Return whether the pool has the minimum number of rows for `k` components."""
        pool = self.sampler.pool
        min_rows = DegeneracyCheck(self.models[structure], pool).minimum_rows - 1
        return k * min_rows <= pool.unexpanded.total

    def _store_result(self, structure: str, k: int, result: SearchResult) -> None:
        """Store `result`, with its best fit evaluated on all rows."""
        candidate = Candidate(structure, k, self.models[structure], result)
        if result.best:
            assessment = assess_fit(candidate.model, result.best.end, self.data)
            on_pool, on_all_rows = result.best.objective, assessment.criteria.log_likelihood
            optimism = 0 if candidate.model.has_prior else on_pool - on_all_rows
            forecast = assessment.criteria.get_value(self.criterion) - optimism
            candidate = candidate._replace(
                params=result.best.end, assessment=assessment, estimated_score=forecast
            )
        self.tried[structure, k] = candidate


RANKING_RULE = StoppingRule(tol=0.5, max_iter=12)  # accurate enough to rank candidates


def refine_close_candidates(candidates: Candidates) -> None:
    """Refit on all rows the candidates that are within sampling error of the best."""
    pool = candidates.sampler.pool
    valid = [c for c in candidates.get_ranking() if c.is_nondegenerate]
    if candidates.data.size <= pool.rows.size or not valid:
        return
    margin = policy.CONTENDER_MARGIN + policy.SAMPLING_MARGIN * pool.expansion_factor
    limit = min(candidate.estimated_score for candidate in valid) + margin
    close = [c for c in valid if c.estimated_score <= limit or c is valid[0]]
    if len(close) == 1:
        return
    for candidate in close:
        if not candidate.refinement:
            candidates.tried[candidate.structure, candidate.k] = _refine_candidate(
                candidate, candidates
            )


def _refine_candidate(candidate: Candidate, candidates: Candidates) -> Candidate:
    assert candidate.params
    model, data, sampler = candidate.model, candidates.data, candidates.sampler
    is_collapsed = DegeneracyCheck(model, sampler.pool).is_collapsed
    tick = partial(candidates.progress, "Ranking", None)
    runner = Runner(
        model,
        RANKING_RULE,
        is_collapsed,
        True,
        tick,
        _compute_contender_threshold(candidate, candidates),
    )
    run = runner.run_after_sample(data, sampler.get_subsample(data), candidate.params)
    params = run.end.params
    return candidate._replace(
        params=params, assessment=assess_fit(model, params, data), refinement=run
    )


def _compute_contender_threshold(candidate: Candidate, candidates: Candidates) -> float:
    """Return the log-likelihood that brings `candidate` within CONTENDER_MARGIN of the best."""
    if candidate.model.has_prior:
        return -np.inf
    penalty = candidates.compute_score_at(candidate, log_likelihood=0)
    return (penalty - candidates.best_score - policy.CONTENDER_MARGIN) / 2
