"""Goodness of fit: Kuiper's statistic for one numeric column, and G² for latent classes."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import BINARY, COUNTS, LEVELS
from emcli.distributions.capabilities import HasFiniteOutcomes, HasUnivariateCdf, find_blocks
from emcli.distributions.parameters import Params
from emcli.em.estep import EStep
from emcli.em.marginal import Marginal
from emcli.em.model import Mixture
from emcli.errors import FitWarning
from emcli.rows import (
    COVARIATES,
    EXPOSURE,
    KNOWN,
    LIMITS,
    LOWER,
    TRIALS,
    UPPER,
    WEIGHT_COVARIATES,
    Array,
    Rows,
    mix_bits,
    remove_float_error,
)
from emcli.selection.result import FitResult
from emcli.selection.search.sampling import Sample
from emcli.text import format_alternatives

# Ties are attributed to rounding up to this proportion of the rows: a step of about one sd.
MAX_TIE_WIDTH = 0.4
MIN_RANGE_WIDTH = 1e-9


class IntegralTransform(NamedTuple):
    """Each row covers the range of F from `start` to `end`. Both are (m,)."""

    start: Array
    end: Array
    proportions: Array  # row weights, which sum to 1
    bounds: Array  # (2, m): `start` and `end` in the data's units

    @property
    def resolution(self) -> float:
        """1 minus the mean width of the rows' ranges; 1 for exact values."""
        return max(1 - float(self.proportions @ (self.end - self.start)), 0.0)

    def compute_empirical_cdf(self) -> tuple[Array, Array, Array]:
        """Return the empirical CDF's knots, ascending: F, the proportion of rows below, and x."""
        slopes = self.proportions / (self.end - self.start)
        knots = np.concatenate([self.start, self.end])
        order = np.argsort(knots, kind="stable")
        knots, slope_after = knots[order], np.concatenate([slopes, -slopes])[order].cumsum()
        observed = np.zeros(knots.size)
        observed[1:] = (slope_after[:-1] * (knots[1:] - knots[:-1])).cumsum()
        return knots, observed.clip(0, 1), self.bounds.ravel()[order]


def is_identically_distributed(rows: Rows) -> bool:
    """Return whether trials, exposure, limits and covariates are the same in all `rows`."""
    names = TRIALS, EXPOSURE, LIMITS, COVARIATES, WEIGHT_COVARIATES
    conditions = (rows.arrays[name] for name in names if name in rows.arrays)
    return all((values == values[..., :1]).all() for values in conditions)


def compute_integral_transform(model: Mixture, params: Params, rows: Rows) -> IntegralTransform:
    """Return the range of F(x) for each row. F(x) is uniform under a correct fit.

    A count, point mass, bin or censored value covers a range of F, and is distributed uniformly
    over it (Czado, Gneiting and Held, 2009).
    """
    marginal = Marginal(model, params, like=rows)
    x = rows.x[0]
    proportions = rows.counts / rows.total

    def compute_cdf(values: Array) -> Array:
        if not model.truncation:
            return marginal.compute_cdf(values)[0]
        limits = rows.arrays.get(LIMITS, np.array(model.truncation.limits)[:, None])
        return marginal.compute_truncated_cdf(values, *limits)[0]

    lower, upper = np.nextafter(x, -np.inf), x
    is_range = np.full(x.size, marginal.is_discrete)
    for mass in marginal.masses:
        is_range |= x == mass
    if LOWER in rows.arrays:
        is_censored = ~np.isnan(rows.arrays[LOWER][0])
        lower = np.where(is_censored, rows.arrays[LOWER][0], lower)
        upper = np.where(is_censored, rows.arrays[UPPER][0], upper)
        is_range |= is_censored
    end = compute_cdf(upper)
    start = compute_cdf(lower) if is_range.any() else end.copy()
    if (is_exact := ~is_range).any():
        start[is_exact], end[is_exact] = _widen_ties(
            x[is_exact], end[is_exact], proportions[is_exact]
        )
    start = np.minimum(start, 1 - MIN_RANGE_WIDTH)
    return IntegralTransform(
        start, np.maximum(end, start + MIN_RANGE_WIDTH), proportions, np.array([lower, upper])
    )


def _widen_ties(x: Array, cdf: Array, proportions: Array) -> tuple[Array, Array]:
    """Return a range of F around `cdf` for each value, as wide as its proportion of tied rows.

    This needs no rounding step, so it also handles digit preference.
    """
    codes = np.unique(remove_float_error(x), return_inverse=True)[1]
    width = np.minimum(np.bincount(codes, proportions)[codes], MAX_TIE_WIDTH)
    start = np.clip(cdf - width / 2, 0, 1 - width)
    return start, start + width


# The 1% critical value of sqrt(n) * distance for known parameters (Stephens, 1970). It is
# conservative for estimated ones.
KUIPER_CRITICAL_VALUE = 2.0
MIN_RELEVANT_DISTANCE = 0.1  # a normal fitted to uniform values slightly exceeds this
SAMPLE_ROWS = 20_000  # the sample's distance is within about 0.005 of the full data's
LOOSE_TOLERANCE = 1e-3  # a --tol above this stops a run early
OPEN_END_TOLERANCE = 1e-6  # a range within this of probability 0 or 1 is open-ended
MAX_PATTERNS = 1 << 22  # held in memory for G²


class KuiperDistance(NamedTuple):
    """Kuiper's statistic, and the range whose observed and fitted probabilities differ most."""

    distance: float
    threshold: float  # a larger distance is both statistically and practically significant
    observed: float
    expected: float
    low: float  # infinite for an open end
    high: float
    scale: str  # of `low` and `high`: "value", or "probability" if distributions vary by row


class Deviance(NamedTuple):
    g_squared: float
    df: int
    n: float  # the number of complete rows


def compute_goodness_of_fit(result: FitResult) -> KuiperDistance | Deviance | None:
    blocks = result.model.distribution.blocks
    if result.model.latent:  # both measures assume independent rows
        return None
    if result.model.distribution.d == 1 and isinstance(blocks[0].distribution, HasUnivariateCdf):
        return _compute_kuiper_distance(result)
    if all(block.distribution.support in (LEVELS, BINARY) for block in blocks):
        return _compute_deviance(result)
    return None


def _compute_kuiper_distance(result: FitResult) -> KuiperDistance | None:
    sample = result.sampler.get_sample(SAMPLE_ROWS)
    transformed = compute_integral_transform(result.model, result.params, sample.rows)
    fitted, observed, values = transformed.compute_empirical_cdf()
    differences = observed - fitted
    if not np.isfinite(differences).all():
        return None
    extremes = sorted([differences.argmin(), differences.argmax()])
    start, end = fitted[extremes].tolist()
    observed_start, observed_end = observed[extremes].tolist()
    low, high, scale = start, end, "probability"
    if is_identically_distributed(sample.rows):
        (low, high), scale = values[extremes].tolist(), "value"
        if result.model.distribution.is_discrete:
            low, high = float(np.floor(low) + 1), float(np.floor(high))
        else:
            low, high = _restore_closed_bound(low), _restore_closed_bound(high)
    return KuiperDistance(
        float(differences.max() - differences.min()),
        _compute_threshold(transformed, sample),
        observed_end - observed_start,
        end - start,
        -math.inf if start < OPEN_END_TOLERANCE else low,
        math.inf if end > 1 - OPEN_END_TOLERANCE else high,
        scale,
    )


def _restore_closed_bound(bound: float) -> float:
    """Return `bound` as it was written. A closed lower bound is stored as the float below it."""
    return min(bound, math.nextafter(bound, math.inf) + 0.0, key=lambda value: len(repr(value)))


def _compute_threshold(transformed: IntegralTransform, sample: Sample) -> float:
    weights = sample.raw_counts
    n = float(weights.sum())
    if (weights != weights.round()).any():  # not frequencies: use Kish's effective sample size
        n = min(n, n**2 / float(weights @ weights))
    scale = math.sqrt(transformed.resolution)
    # Add 1 / n for rare events, where the normal approximation fails.
    return max(KUIPER_CRITICAL_VALUE * scale / math.sqrt(n) + 1 / n, MIN_RELEVANT_DISTANCE * scale)


def _compute_deviance(result: FitResult) -> Deviance | None:
    """Return G² = 2 sum observed * log(observed / expected) over the complete rows' patterns."""
    finite = find_blocks(HasFiniteOutcomes, result.model.distribution)
    outcomes = math.prod(float(part.count_outcomes()) for _, part in finite)
    if outcomes > 2**53 or result.data.size > MAX_PATTERNS:
        return None
    by_block = result.data.map_blocks(partial(_score_patterns, EStep(result.model, result.params)))
    counts, log_p, keys = map(np.concatenate, zip(*by_block, strict=True))
    if not counts.size:
        return None
    observed, n = np.bincount(np.unique(keys, return_inverse=True)[1], counts), counts.sum()
    g_squared = 2 * float(observed @ np.log(observed / n) - counts @ log_p)
    df = int(outcomes) - 1 - result.assessment.criteria.n_parameters
    return Deviance(max(g_squared, 0.0), df, float(n))


def _score_patterns(step: EStep, rows: Rows) -> tuple[Array, Array, Array]:
    """Return each complete row's count, log-probability and response-pattern hash."""
    rows = rows.drop_array(KNOWN).take(np.flatnonzero(~np.isnan(rows.x).any(0)))
    log_p = (
        [tile.log_density[0] for tile in step.iter_posteriors(rows)] if rows.size else [np.empty(0)]
    )
    keys = np.zeros(rows.size, np.uint64)
    for column in rows.x:
        keys = mix_bits(keys + column.astype(np.uint64) + np.uint64(1))
    return rows.counts, np.concatenate(log_p), keys


def check_goodness_of_fit(
    result: FitResult, goodness: KuiperDistance | Deviance | None
) -> Iterator[FitWarning]:
    """Warn of a poor fit, unless parameters were fixed or the run was stopped early."""
    has_finished = result.run.has_converged and (result.plan.rule.tol or 0) <= LOOSE_TOLERANCE
    is_poor = isinstance(goodness, KuiperDistance) and goodness.distance > goodness.threshold
    if is_poor and has_finished and not result.model.fixed:
        assert isinstance(goodness, KuiperDistance)
        yield FitWarning(
            "poor-fit",
            f"The model fits '{result.model.distribution.columns[0]}' poorly: about "
            f"{goodness.observed:.0%} of the rows are {_format_range(goodness)}, where it expects "
            f"{goodness.expected:.0%}. Try {_suggest_remedies(result)}. "
            "--figure shows the misfit.",
        )


def _format_range(goodness: KuiperDistance) -> str:
    if goodness.scale == "probability":
        start, end = (round(100 * min(max(end, 0), 1)) for end in (goodness.low, goodness.high))
        return f"between percentiles {start} and {end} of their fitted distributions"
    is_narrow = goodness.high - goodness.low < abs(goodness.low) / 1000
    low, high = (f"{end:.{12 if is_narrow else 6}g}" for end in (goodness.low, goodness.high))
    if goodness.low == -math.inf:
        return f"at or below {high}"
    if goodness.high == math.inf:
        return f"at or above {low}"
    return f"at {low}" if low == high else f"between {low} and {high}"


def _suggest_remedies(result: FitResult) -> str:
    spec = result.plan.spec
    family = result.model.distribution.blocks[0].distribution
    support = family.support
    if support.is_discrete and support is not COUNTS and len(family.domains) == 1:
        return "more components (coins -k auto)"
    remedies = ["--dist all to rank the distributions"]
    may_inflate = support is COUNTS and not (spec.masses or spec.censored)
    if may_inflate and _has_excess_zeros(result):
        remedies.append("--masses 0 for zero inflation")
    remedies.append("a larger -k" if result.k > 1 else "a mixture (mix -k auto)")
    return format_alternatives(remedies)


def _has_excess_zeros(result: FitResult) -> bool:
    """Return whether the count column has more zeros than the fit expects."""
    rows = result.sampler.get_sample(SAMPLE_ROWS).rows
    expected = Marginal(result.model, result.params, like=rows).compute_cdf(np.zeros(rows.size))[0]
    return bool(rows.counts @ (rows.x[0] == 0) > rows.counts @ expected)
