"""Which k a search tries next, and when it stops: on a stalled criterion or a spent budget."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from emcli.em.dataset import Dataset
from emcli.em.model import MAX_PARAMETER_FLOATS, Mixture
from emcli.selection.search import policy
from emcli.selection.search.budget import estimate_batch_cost
from emcli.selection.search.sampling import Sampler


class SearchScope(NamedTuple):
    """The candidates to consider."""

    ks: range  # excluding point masses
    stops_early: bool  # whether to stop once the criterion stops improving
    tries_every_structure: bool
    starts: int | None = None  # in each round of each search


class Growth:
    """The sequence of k for one model, and its budget. Costs are in approximate microseconds."""

    def __init__(
        self,
        model: Mixture,
        data: Dataset,
        sampler: Sampler,
        scope: SearchScope,
        min_mean_rows: float,
        budget_factor: float = 1,
    ) -> None:
        """Under `auto`, components average at least `min_mean_rows` rows."""
        self.model, self.data, self.sampler, self.scope = model, data, sampler, scope
        self.min_mean_rows = min_mean_rows
        self.budget = budget_factor * self.compute_budget(policy.BASE_BUDGET)
        self.cost = 0.0  # so far; the search adds to it
        self.last_k = 0

    def iter_ks(
        self, first: int, get_scores: Callable[[], dict[int, float]], min_last: int = 0
    ) -> Iterator[int]:
        """Yield each k from `first`. `get_scores` gives the best criterion so far for each k.

        Every k of a given range is tried. Elsewhere, and under `auto`, k grows geometrically.
        """
        ks, stops_early = self.scope.ks, self.scope.stops_early
        k, stalled_count = first, 0
        while k < ks.stop:
            before = get_scores()
            yield k
            self.last_k = k
            has_gained = self._has_gained(k, get_scores().get(k, math.inf), before)
            stalled_count = 0 if has_gained else stalled_count + 1
            is_stalled = stalled_count >= policy.MAX_K_PAST_BEST and k >= min_last
            if stops_early and (is_stalled or self.is_over_budget(k)):
                return
            last = ks[-1] if stops_early else ks.start
            k = max(min(int(k * policy.K_GROWTH), last), k + 1)
            if stops_early and not self.can_fit(k):
                return

    def _has_gained(self, k: int, score: float, earlier: dict[int, float]) -> bool:
        """Return whether `score` beats the `earlier` ones by enough for the added components."""
        best_k = min((j for j in earlier if j < k), key=earlier.__getitem__, default=None)
        if best_k is None:
            return math.isfinite(score)
        row_count = max(self.data.n - policy.INITIAL_SAMPLE_SIZE, 0)
        return score < earlier[best_k] - 2 * policy.MIN_GAIN_PER_ROW * row_count * (k - best_k)

    def can_fit(self, k: int) -> bool:
        pool = self.sampler.pool
        has_enough_rows = k <= pool.rows.size and (
            k == 2 or k * self.min_mean_rows <= pool.unexpanded.total
        )
        if self.model.latent:
            has_enough_rows &= k * policy.MIN_UNITS_PER_COMPONENT <= self.data.sample_size
        return has_enough_rows and self.model.count_parameters(k) <= MAX_PARAMETER_FLOATS / 2

    def is_at_limit(self, best_k: int) -> bool:
        """Return whether `auto` stopped while the criterion was still improving."""
        return self.scope.stops_early and best_k >= self.last_k > 0 and self.can_fit(best_k + 1)

    def compute_budget(self, base: float) -> float:
        """Return `base` microseconds, plus an allowance for each value of the data."""
        return base + policy.BUDGET_PER_VALUE * self.data.size * self.model.distribution.d

    def estimate_cost(self, k: int, row_count: int, b: int = 1) -> float:
        """Return the cost of one pass of `b` runs."""
        pattern_count = self.sampler.get_sample().n_patterns
        return estimate_batch_cost(self.model, k, b, row_count, pattern_count)

    def is_over_budget(self, k: int) -> bool:
        """Whether the search so far and a final run with `k` components exceed the budget."""
        final_cost = policy.MIN_FINAL_PASSES * self.estimate_cost(k, self.data.size)
        return self.cost + final_cost > self.budget

    @property
    def is_costly(self) -> bool:
        return self.cost > policy.COSTLY_BUDGET_FRACTION * self.budget

    def count_final_passes(self, k: int) -> int:
        """Return the passes for which a final run keeps the usual tolerance."""
        affordable = self.compute_budget(policy.FINAL_BUDGET) / self.estimate_cost(
            k, self.data.size
        )
        return int(min(max(affordable, policy.MIN_FINAL_PASSES), policy.MAX_FINAL_PASSES))
