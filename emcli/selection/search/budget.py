"""The computational budget of one search."""

import math
from typing import NamedTuple

from emcli.distributions.capabilities import HasCovarianceStructure, find_blocks
from emcli.em.model import Mixture
from emcli.selection.search import policy
from emcli.selection.search.sampling import Sample


class SearchBudget(NamedTuple):
    starts: int | None = None  # per round; None for as many as are affordable
    start_fraction: float = 1.0  # of the affordable number
    max_stalled_rounds: int = 3  # consecutive rounds of moves without improvement
    passes: int = 150  # per start
    tolerance: float = 0.002  # on a start's remaining gain
    optima: int = 8  # non-degenerate optima to keep per round; the rest are not checked
    has_random_starts: bool = True  # in addition to any warm starts
    has_pilot: bool = True
    is_compared: bool = True  # whether the result will be compared with another model's
    target: float = math.inf  # the search ends on reaching this objective

    def count_starts(self, affordable: float) -> int:
        default = min(max(affordable, policy.MIN_STARTS), policy.MAX_STARTS)
        return self.starts or max(int(default * self.start_fraction), 2)

    def compute_max_rounds(self, affordable: float, k: int) -> int:
        """Return the limit on rounds of moves. With many optima, every round gains a little."""
        return min(
            policy.MAX_ROUNDS + k,
            math.ceil(policy.ROUNDS_PER_START * affordable * self.start_fraction),
        )

    def compute_stall_limit(self, affordable: float, agreeing_count: int, sample: Sample) -> int:
        """Return the stalled rounds to allow: more when `agreeing_count` is low."""
        starts = self.count_starts(affordable)
        if agreeing_count >= policy.HIGH_AGREEMENT * starts:
            limit = 1 if sample.rows.size > policy.TINY_SAMPLE_SIZE else 0
        elif not sample.is_whole:  # a sample's minor optima are sampling noise
            limit = 1 if agreeing_count > 2 or affordable < policy.FEW_STARTS else 2
        else:
            limit = max(round(self.max_stalled_rounds * affordable / starts), 2)
        return min(limit, self.max_stalled_rounds)


# Screening budgets. The leading candidates then get the full search.
SCREENING_K = SearchBudget(start_fraction=0.4, max_stalled_rounds=1, passes=48, tolerance=0.01)
SCREENING_STRUCTURES = SearchBudget(start_fraction=0.4, max_stalled_rounds=1)
SCREENING_BOTH = SearchBudget(start_fraction=0.13, max_stalled_rounds=0, passes=16, tolerance=0.05)
WARM_START_ONLY = SCREENING_BOTH._replace(start_fraction=0.06, has_random_starts=False)
PRUNING = WARM_START_ONLY._replace(passes=24)
# The pilot's starts, and then moves from the best of them.
BRIEF = SearchBudget(
    start_fraction=0.5, max_stalled_rounds=1, passes=32, tolerance=0.01, has_random_starts=False
)
RESUMING = SearchBudget(passes=100, tolerance=0.01)
# For a leading candidate, where both k and the structure are chosen.
CONTENDING = SearchBudget(
    start_fraction=0.25, max_stalled_rounds=1, passes=64, tolerance=0.01, has_pilot=False
)


def estimate_affordable_starts(model: Mixture, k: int, sample: Sample) -> float:
    """Return the number of starts that fit in ROUND_COST."""
    return policy.ROUND_COST / estimate_pass_cost(model, k, sample.rows.size, sample.n_patterns)


def estimate_pass_cost(model: Mixture, k: int, row_count: int, pattern_count: int = 1) -> float:
    """Return the approximate microseconds of one run's pass over `row_count` rows."""
    blocks, parameter_count = model.distribution.blocks, model.distribution.count_parameters(k) / k
    structured = find_blocks(HasCovarianceStructure, model.distribution)
    d = sum(block.distribution.d for block, family in structured if family.has_correlations)
    iterated_columns = _count_iterated_columns(model)

    # The cost of one component: per row, and for its matrix operations.
    per_row = 0.004 + 0.0001 * parameter_count + 0.002 * (len(blocks) - 1) + 0.01 * iterated_columns
    matrices = 1 + 0.05 * parameter_count + 0.1 * d * d
    if model.distribution.n_slopes or model.weights.design:  # no sufficient statistics
        per_row += 0.008 * (model.distribution.d if model.distribution.n_slopes else 1)
    if model.latent and model.latent.spans_blocks:  # the products of transfer matrices
        per_row += 0.012 + 0.003 * k
    if pattern_count > 1:  # one conditional covariance per missingness pattern
        per_row += 0.006 * d
        matrices += pattern_count * 0.02 * d * d
    return k * (row_count * per_row + matrices)


def estimate_batch_cost(
    model: Mixture, k: int, b: float, row_count: int, pattern_count: int
) -> float:
    """Return the microseconds of one pass of `b` runs, with what `estimate_pass_cost` leaves out.

    That sizes rounds of one model. A budget for any model also needs the overhead of each block,
    the softmax of many components, and the special functions of iterated columns.
    """
    blocks, iterated_columns = model.distribution.blocks, _count_iterated_columns(model)
    per_row = 0.008 + 0.05 * iterated_columns + 0.003 * model.distribution.d * (len(blocks) > 1)
    per_run = estimate_pass_cost(model, k, row_count, pattern_count) + k * row_count * per_row
    return 600 * len(blocks) + b * per_run


def _count_iterated_columns(model: Mixture) -> int:
    """Return the number of columns whose M-step has no closed form."""
    families = (block.distribution for block in model.distribution.blocks)
    return sum(family.d for family in families if not family.has_closed_form)
