"""The search under covariance shrinkage: grow k by splits, then try the best fit's neighbors."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from emcli.distributions import SHRINKAGE
from emcli.distributions.combinators.shrunk_block import ShrunkBlock
from emcli.distributions.normal.shrinkage import Hyperparameters
from emcli.distributions.parameters import Params, concatenate_batches
from emcli.em.dataset import Dataset
from emcli.em.empirical_bayes import EmpiricalBayesEM
from emcli.em.evaluation import assess_fit
from emcli.em.model import Mixture
from emcli.errors import Progress
from emcli.rows import Array
from emcli.selection.search import policy
from emcli.selection.search.candidates import Candidate
from emcli.selection.search.growth import Growth, SearchScope
from emcli.selection.search.halving import LocalOptimum, SearchResult
from emcli.selection.search.initialization import Initializer, make_random_starts
from emcli.selection.search.moves import SplitMergeMoves
from emcli.selection.search.sampling import Sample, Sampler
from emcli.selection.search.search import WarmStart
from emcli.selection.search.shrunk_passes import PassRequest, ShrunkRuns, Steps, run_alone
from emcli.selection.search.splits import apply_splits, find_splits, iter_k_means


class ShrunkFit(NamedTuple):
    candidate: Candidate
    hyperparameters: Hyperparameters  # b = 1
    score: float  # the criterion; lower is better

    @property
    def k(self) -> int:
        return self.candidate.k

    @property
    def is_finite(self) -> bool:
        """False if the last M-step, which followed the evidence, left the parameter space."""
        assert self.candidate.assessment
        return math.isfinite(self.score + self.candidate.assessment.criteria.log_likelihood)

    @property
    def params(self) -> Params:
        assert self.candidate.params
        return self.candidate.params


def get_rounding_variances(model: Mixture, sampler: Sampler) -> Array:
    """Return step^2 / 12 for each of the joint columns."""
    return sampler.pool.steps[ShrunkBlock(model.distribution).block.span] ** 2 / 12


class ShrinkageSearch:
    def __init__(
        self,
        model: Mixture,
        data: Dataset,
        sampler: Sampler,
        scope: SearchScope,
        criterion: str,
        progress: Progress,
    ) -> None:
        """`model` has full covariances and no prior. Fits are ranked by `criterion` on `data`."""
        self.model, self.data, self.sampler, self.scope = model, data, sampler, scope
        self.criterion, self.progress = criterion, progress
        self.min_variances = get_rounding_variances(model, sampler)
        self.sample = sampler.get_sample()
        self.rng = np.random.default_rng(sampler.seed)
        self.moves = SplitMergeMoves(Initializer(model, self.sample), self.rng)
        self.fits: dict[int, ShrunkFit] = {}  # the best of each k
        self.sample_evidence: dict[int, float] = {}  # the best of each k, on its finalists' sample
        self.tried_moves: set[tuple[int, float, int]] = set()  # source k and score, target k
        self.growth = Growth(model, data, sampler, scope, policy.MIN_MEAN_SHRUNK_ROWS)
        self.is_at_limit = False  # whether growth stopped while the criterion was improving

    def get_ranking(self) -> list[ShrunkFit]:
        return sorted(self.fits.values(), key=lambda fit: (fit.score, fit.k))

    def run(self, earlier: WarmStart | None = None) -> None:
        """Search. `earlier` is the fit of a similar model, from which to start without growth."""
        run_alone(self.model, self.iter_steps(earlier))

    def iter_steps(self, earlier: WarmStart | None = None) -> Steps[None]:
        """Search as `run` does, but leave the passes to the caller."""
        if self.data.size <= len(self.min_variances):  # the target would be singular
            return
        if earlier:
            resp = self.moves.compute_memberships(*earlier)
            start = self.moves.initializer.from_responsibilities(resp[None])
            yield from self._fit_starts(len(resp), [start])
        if self.fits:
            self.growth.cost += self.growth.budget  # only that of the restarts is left
        else:
            yield from self._increase_k()
        if self.fits and not self.is_at_limit:
            yield from self._restart_neighbors()
        self.fits = {k: fit for k, fit in self.fits.items() if k in self.scope.ks}

    def _increase_k(self) -> Steps[None]:
        """Fit ever larger k, each from splits of the last fit and from k-means."""
        initializer = self.moves.initializer
        views = self.sample.standardized, self.sample.whitened
        k_means = zip(*(iter_k_means(view, initializer.weights) for view in views), strict=True)
        # No cut along an axis separates regressions that cross.
        has_slopes = self.model.distribution.n_slopes > 0
        random_count = self.scope.starts or has_slopes * policy.SHRUNK_REGRESSION_STARTS
        previous: ShrunkFit | None = None
        previous_k, first_k = 0, max(self.model.extras.class_count, 1)
        for k in self.growth.iter_ks(first_k, self._get_scores, policy.MIN_LARGEST_K):
            partitions = next(itertools.islice(k_means, k - previous_k - 1, None))
            starts = [initializer.from_memberships(np.array(partitions[: 1 if k == 1 else None]))]
            if previous:
                starts += self._make_split_starts(previous, k)
            if random_count and k > 1:
                starts.append(make_random_starts(initializer, k, random_count, self.rng))
            previous, previous_k = (yield from self._fit_starts(k, starts)) or previous, k
        self.is_at_limit = bool(self.fits) and self.growth.is_at_limit(self.get_ranking()[0].k)

    def _get_scores(self) -> dict[int, float]:
        return {k: fit.score for k, fit in self.fits.items()}

    def _restart_neighbors(self) -> Steps[None]:
        """Restart the best k and its neighbors from one another, until none improves."""
        self.growth.budget *= 1 + policy.RESTART_BUDGET_FRACTION
        while not self.growth.is_over_budget(self.get_ranking()[0].k):
            best = self.get_ranking()[0].k
            moves = [(best + 1, best), (best, best - 1), (best, best + 1), (best - 1, best)]
            pending = [
                (source, self.fits[source].score, target)
                for source, target in moves
                if source in self.fits and target > 1 and target in self.scope.ks
            ]
            pending = [move for move in pending if move not in self.tried_moves]
            if not pending:
                return
            self.tried_moves.add(pending[0])
            source, _, target = pending[0]
            fit = self.fits[source]
            if target < source:
                yield from self._fit_starts(
                    target, [self.moves.remove_component(fit.params, policy.PRUNED_STARTS)]
                )
            elif self.growth.can_fit(target):
                yield from self._fit_starts(target, self._make_split_starts(fit, target))

    def _make_split_starts(self, source: ShrunkFit, k: int) -> list[Params]:
        """Return starts with `k` components, each from splitting some of those of `source`."""
        self.tried_moves.add((source.k, source.score, k))
        resp = self.moves.compute_memberships(self.model, source.params)
        by_kind = find_splits(self.sample.standardized, self.sample.rows.counts, resp)
        count = k - source.k
        # Each kind's best splits come first, and then its next best instead of the last.
        choices = [
            [*splits[: count - 1], splits[rank]]
            for rank in range(count - 1, source.k)
            for splits in by_kind
            if rank < len(splits)
        ]
        affordable = policy.SPLIT_ROUND_COST / self.growth.estimate_cost(k, self.sample.rows.size)
        choices = choices[: int(np.clip(affordable, *policy.SPLIT_STARTS))]
        starts = []
        if choices:
            memberships = np.array([apply_splits(resp, splits) for splits in choices])
            starts.append(self.moves.initializer.from_responsibilities(memberships))
        if count == 1 and self.moves.has_large_noise(self.model, source.params):
            starts.append(self.moves.grow_from_noise(self.model, source.params, resp))
        return starts

    def _fit_starts(self, k: int, batches: list[Params]) -> Steps[ShrunkFit | None]:
        """Run the starts, keep the best if it improves on this k's fit, and return that."""
        if not batches:
            return None
        self.progress(f"Searching, k = {k + len(self.model.extras.masses)}", None)
        starts = concatenate_batches(batches)
        runs = yield from self._run_passes(self.sample, starts, None, policy.SCREENING_PASSES)
        screened = self._get_valid_evidence(runs)
        runs = runs.take(np.argsort(-screened, kind="stable")[: policy.SHRUNK_FINALISTS])
        larger = self._get_larger_sample(k)
        runs = yield from self._run_passes(
            larger, runs.params, runs.hyperparameters, policy.FINALIST_PASSES
        )
        evidence = self._get_valid_evidence(runs)
        if not np.isfinite(evidence.max()):
            return None
        runs = runs.take(evidence.argmax(keepdims=True))
        if larger.rows.size < self.data.size:
            # A restart that does no better on the same sample is not worth passes over all rows.
            if evidence.max() < self.sample_evidence.get(k, -math.inf) + policy.MIN_IMPROVEMENT:
                return self.fits.get(k)
            self.sample_evidence[k] = evidence.max()
            runs = self._evaluate_on_all_rows(runs.params, runs.hyperparameters)
            self.growth.cost += 2 * self.growth.estimate_cost(k, self.data.size)
        fit = self._make_fit(k, runs, screened)
        is_better = k not in self.fits or fit.score < self.fits[k].score - policy.MIN_IMPROVEMENT
        if fit.is_finite and is_better:
            self.fits[k] = fit
        return self.fits.get(k)

    def _evaluate_on_all_rows(
        self, params: Params, hyperparameters: Hyperparameters | None
    ) -> ShrunkRuns:
        """Return the run from `params` after one step on all the rows, with its evidence."""
        em = EmpiricalBayesEM(self.model, self.data, params, self.min_variances, hyperparameters)
        em.take_step(forces_update=True)
        return ShrunkRuns.from_em(em)

    def update_evidence(self, fit: ShrunkFit, params: Params) -> Candidate:
        """Return the candidate of `fit` with the evidence at `params`, if that bound is higher."""
        assessment = fit.candidate.assessment
        assert assessment
        at_params = self._evaluate_on_all_rows(params, fit.hyperparameters).log_evidence.item()
        log_evidence = max(at_params, assessment.criteria.log_evidence)
        return fit.candidate._replace(assessment=assessment.with_evidence(log_evidence))

    def _get_larger_sample(self, k: int) -> Sample:
        """Return the largest sample on which the finalists are cheap, or that their means need."""
        size = policy.INITIAL_SAMPLE_SIZE
        needed = policy.MIN_ROWS_PER_MEAN * k * self.model.distribution.d
        while size < self.sampler.pool.rows.size and (
            size < needed or self.growth.estimate_cost(k, 2 * size) < policy.FINALIST_PASS_COST
        ):
            size *= 2
        return self.sampler.get_sample(size)

    def _run_passes(
        self, sample: Sample, start: Params, hyperparameters: Hyperparameters | None, passes: int
    ) -> Steps[ShrunkRuns]:
        runs = yield PassRequest(sample, self.min_variances, start, hyperparameters, passes)
        k, b = self.model.count_components(start), len(runs.log_evidence)
        self.growth.cost += runs.passes * self.growth.estimate_cost(k, sample.rows.size, b)
        return runs

    def _get_valid_evidence(self, runs: ShrunkRuns) -> Array:
        """Return each run's log evidence (b,), or -inf if a component has too few rows."""
        k = self.model.count_components(runs.params)
        rows = runs.params["weight"][:, :k] * self.data.n / self.sampler.pool.unit_weight
        required = policy.MIN_SHRUNK_ROWS + policy.ROWS_PER_SLOPE * self.model.distribution.n_slopes
        min_rows = required if k > self.scope.ks.start else 0  # some k must be left
        return np.where(rows.min(1) >= min_rows, runs.log_evidence, -np.inf)

    def _make_fit(self, k: int, runs: ShrunkRuns, screened: Array) -> ShrunkFit:
        """Assess the one run of `runs`. `screened` is the log evidence of each of the starts."""
        log_evidence = float(runs.log_evidence[0])
        assessment = assess_fit(self.model, runs.params, self.data).with_evidence(log_evidence)
        result = SearchResult(
            [LocalOptimum(True, log_evidence, runs.params, runs.params, has_converged=False)],
            starts=len(screened),
            reached_best=int((screened >= screened.max() - policy.AGREEMENT_TOLERANCE).sum()),
            failed=int(np.isinf(screened).sum()),
            collapse_counts=np.zeros(len(self.sample.points), int),
            is_confirmed=True,
            is_on_all_rows=self.sample.is_whole,
        )
        candidate = Candidate(SHRINKAGE, k, self.model, result, runs.params, assessment)
        return ShrunkFit(
            candidate, runs.hyperparameters, assessment.criteria.get_value(self.criterion)
        )
