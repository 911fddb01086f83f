"""Tail and interval probabilities, with their scores, conditional means and quantiles.

An interval is (lower, upper], and either end may be infinite. All functions are elementwise.
"""

from collections.abc import Callable

import numpy as np
lazy from scipy import special

from emcli.distributions.capabilities import HasUnivariateCdf
from emcli.distributions.parameters import TINY, Params
from emcli.rows import Array

# Log tails closer than this would cancel, so the density is integrated instead.
MIN_LOG_TAIL_RATIO = 1e-3
GAUSS_LEGENDRE = ((0.5 - 0.15**0.5, 5 / 18), (0.5, 8 / 18), (0.5 + 0.15**0.5, 5 / 18))  # on (0, 1)
# The finite-difference step, in link units. Rounding and truncation errors are both near 1e-10.
SCORE_STEP = 2e-5
MIN_LOG_P = -1e9  # below this, density / probability loses too many digits
# Quadrature nodes for conditional means: log(distance / sd).
LOG_DISTANCES = np.arange(-16, 16, 0.25)


def compute_log_tail(
    distribution: HasUnivariateCdf, row_params: Params, x: Array, is_upper: bool
) -> Array:
    """Return log P(X > x) if `is_upper`, else log P(X <= x). `x` may be outside the support."""
    (low, high), is_discrete = distribution.support.ends, distribution.support.is_discrete
    x = np.floor(x) if is_discrete else x
    is_under, is_over = x < low if is_discrete else x <= low, x >= high
    if not (is_outside := is_under | is_over).any():
        return distribution.compute_log_tail(row_params, x, is_upper)
    inside = distribution.compute_log_tail(
        row_params, np.where(is_outside, 0 if is_discrete else 0.5, x), is_upper
    )
    is_certain = is_under if is_upper else is_over
    return np.where(is_outside, np.where(is_certain, 0, -np.inf), inside)


def compute_log_probability(
    distribution: HasUnivariateCdf, row_params: Params, lower: Array, upper: Array
) -> Array:
    """Return log P(lower < X <= upper)."""
    if (upper == np.inf).all():
        return compute_log_tail(distribution, row_params, lower, is_upper=True)
    below_upper = compute_log_tail(distribution, row_params, upper, is_upper=False)
    if (lower == -np.inf).all():
        return below_upper
    # Subtract in the smaller tail, which has full relative precision.
    above_lower = compute_log_tail(distribution, row_params, lower, is_upper=True)
    is_high = above_lower < below_upper
    tail = np.where(is_high, above_lower, below_upper)
    beyond = np.where(
        is_high,
        compute_log_tail(distribution, row_params, upper, True),
        compute_log_tail(distribution, row_params, lower, False),
    )
    log_ratio = np.fmin(beyond - tail, 0)
    result = tail + np.log(-np.expm1(log_ratio))
    is_narrow = (log_ratio > -MIN_LOG_TAIL_RATIO) & np.isfinite(upper - lower) & (tail > -np.inf)
    if distribution.support.is_discrete or not is_narrow.any():
        return result
    width = upper - lower
    at_nodes = [
        distribution.compute_log_density(row_params, lower + at * width) + np.log(w)
        for at, w in GAUSS_LEGENDRE
    ]
    return np.where(is_narrow, np.logaddexp.reduce(at_nodes) + np.log(width), result)


def compute_link_scores(
    distribution: HasUnivariateCdf, row_params: Params, lower: Array, upper: Array, log_p: Array
) -> Params:
    """Return the derivatives of an interval's log-probability `log_p` on each link scale."""
    scores: Params = {}
    is_extreme = (log_p < MIN_LOG_P).all(1)  # under every component
    if not is_extreme.any():
        # Leibniz's rule: each end contributes its density times the quantile's derivative.
        for end, sign in ((lower, 1), (upper, -1)):
            is_inside = (distribution.support.ends[0] < end) & (end < distribution.support.ends[1])
            if is_inside.any() and (
                slopes := distribution.compute_quantile_derivatives(row_params, end)
            ):
                contribution = sign * np.exp(
                    distribution.compute_log_density(row_params, end) - log_p
                )
                for key, slope in slopes.items():
                    scores[key] = scores.get(key, 0) + _zero_nonfinite(
                        contribution * slope, is_inside
                    )
    for key in [key for key in distribution.row_param_domains if key not in scores]:
        domain, value = distribution.row_param_domains[key], row_params[key]
        step = SCORE_STEP * distribution.get_link_units(row_params)[key]
        up, down = domain.apply_link_step(value, step), domain.apply_link_step(value, -step)
        above, below = (
            compute_log_probability(distribution, row_params | {key: v}, lower, upper)
            for v in (up, down)
        )
        # Central difference, divided by the step after rounding.
        scores[key] = _zero_nonfinite(
            (above - below) * (domain.compute_link_derivative(value) / (up - down))
        )
    return scores


def _zero_nonfinite(score: Array, applies: Array | bool = True) -> Array:
    """Return `score`, with 0 where the interval is impossible or the parameter is on a bound."""
    return np.where(np.isfinite(score) & applies, score, 0)


def compute_quantile(
    distribution: HasUnivariateCdf,
    row_params: Params,
    probability: Array,
    lower: Array,
    upper: Array,
) -> Array:
    """Return the smallest x with P(X <= x | lower < X <= upper) >= `probability`."""
    target = np.log(probability) + compute_log_probability(distribution, row_params, lower, upper)
    low, high = (np.broadcast_to(end, target.shape) for end in (lower, upper))
    return bisect_floats(
        lambda x: compute_log_probability(distribution, row_params, lower, x) >= target, low, high
    )


def bisect_floats(
    predicate: Callable[[Array], Array], lower: Array, upper: Array, is_discrete: bool = False
) -> Array:
    """Return the smallest x in (lower, upper] that satisfies the monotonic `predicate`.

    It bisects the floats' bit patterns, so 64 steps suffice at any scale. If `is_discrete`, the
    predicate depends only on floor(x), and fewer are needed.
    """
    low, high = _to_ordered_bits(lower.view(np.int64)), _to_ordered_bits(upper.view(np.int64))
    for _ in range(64):
        if is_discrete:
            below, above = (np.floor(_to_ordered_bits(end).view(float)) for end in (low, high))
            if (above - below <= 1).all():
                return above + 0.0
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_high = predicate(_to_ordered_bits(middle).view(float))
        low, high = np.where(is_high, low, middle), np.where(is_high, middle, high)
    return _to_ordered_bits(high).view(float) + 0.0  # -0 becomes 0


def _to_ordered_bits(bits: Array) -> Array:
    """Map float bit patterns to integers in the same order. The map is its own inverse."""
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


def compute_conditional_mean(
    distribution: HasUnivariateCdf,
    row_params: Params,
    lower: Array,
    upper: Array,
    mean: Array,
    sd: Array,
) -> Array:
    """Return E[X | lower < X <= upper], given the approximate `mean` and `sd` of X.

    For a center c, it is c + the integral of P(X > x) above c - that of P(X <= x) below c.
    """
    is_discrete = distribution.support.is_discrete
    support_min, support_max = distribution.support.ends
    log_total = compute_log_probability(distribution, row_params, lower, upper)
    low, high = (np.floor(lower) + 1, np.floor(upper)) if is_discrete else (lower, upper)
    low, high = np.maximum(low, support_min), np.minimum(high, support_max)
    center = np.clip(np.round(mean) if is_discrete else mean, low, high)

    def compute_upper_tail(distance: Array) -> Array:
        return np.exp(
            compute_log_probability(distribution, row_params, center + distance, upper) - log_total
        )

    def compute_lower_tail(distance: Array) -> Array:
        end = center - distance - is_discrete
        return np.exp(compute_log_probability(distribution, row_params, lower, end) - log_total)

    def accumulate_tail(tail: Callable[[Array], Array], length: Array) -> Array | float:
        if not length.any():
            return 0.0
        return _sum_tail(tail) if is_discrete else _integrate_tail(tail, length, sd)

    above = accumulate_tail(compute_upper_tail, high - center)
    below = accumulate_tail(compute_lower_tail, center - low)
    return np.clip(center + above - below, low, high)


def _integrate_tail(tail: Callable[[Array], Array], length: Array, sd: Array) -> Array:
    """Integrate `tail` from 0 to `length` by the trapezoid rule, on a logistic grid."""
    total, spacing = np.zeros(length.shape), LOG_DISTANCES[1] - LOG_DISTANCES[0]
    for multiple in np.exp(LOG_DISTANCES):
        distance = np.minimum(sd, length) * multiple
        shrinkage = 1 / (1 + distance / (length + TINY))
        total = total + np.nan_to_num(tail(distance * shrinkage)) * distance * shrinkage**2
    return total * spacing


def _sum_tail(tail: Callable[[Array], Array]) -> Array:
    """Sum `tail` over 0, 1, 2, ..., interpolating linearly over growing strides after 128 terms."""
    distance, term = 0, np.nan_to_num(tail(np.zeros(1)))
    total = term / 2
    while term.max() * (distance + 1) > 1e-12 and distance < 2**53:
        stride = 1 + distance // 128
        distance += stride
        previous, term = term, np.nan_to_num(tail(np.full(1, float(distance))))
        total += (previous + term) * stride / 2
    return total


# A discrete CDF is summed directly up to this many counts, and this many terms in total.
MAX_SUMMED_COUNTS, MAX_SUMMED_TERMS = 1024, 1 << 18


def compute_cdf(distribution: HasUnivariateCdf, row_params: Params, x: Array) -> Array:
    """Return P(X <= x) (b, k, d, m) for any `x` (m,), avoiding the SciPy import if possible.

    It is inaccurate far into the tails. Use `compute_log_tail` there.
    """
    (low, high), is_discrete = distribution.support.ends, distribution.support.is_discrete
    is_under, is_over = x < low if is_discrete else x <= low, x >= high
    inside = np.where(is_under | is_over, 0.5, x)
    below = (
        _compute_discrete_cdf(distribution, row_params, np.floor(inside))
        if is_discrete
        else distribution.compute_cdf(row_params, inside)
    )
    return np.where(is_under, 0, np.where(is_over, 1, below))


def _compute_discrete_cdf(distribution: HasUnivariateCdf, row_params: Params, x: Array) -> Array:
    n_counts, n_distributions = int(x.max()) + 1, np.broadcast(*row_params.values()).size
    if n_counts > MAX_SUMMED_COUNTS or n_counts * n_distributions > MAX_SUMMED_TERMS:
        return distribution.compute_cdf(row_params, x)
    counts = np.arange(float(n_counts)).reshape(-1, 1, 1, 1, 1)
    # Terms beyond a row's trials are invalid, but by then the sum has reached 1.
    sums = np.fmin(np.exp(distribution.compute_log_density(row_params, counts)).cumsum(0), 1)
    return np.take_along_axis(sums, x.astype(np.intp).reshape(1, 1, 1, 1, -1), 0)[0]


# Below this probability, a continued fraction gives the logarithm (DLMF 8.9 and 8.17).
UNDERFLOW = 1e-250
CONTINUED_FRACTION_TERMS = 40


def compute_log_gamma_tail(shape: Array, x: Array, is_upper: bool) -> Array:
    """Return a log tail probability of the gamma distribution with scale 1."""
    if is_upper:
        return _log_with_fallback(special.gammaincc(shape, x), _expand_upper_gamma, shape, x)
    return _log_with_fallback(special.gammainc(shape, x), _expand_lower_gamma, shape, x)


def compute_log_beta_tail(a: Array, b: Array, x: Array, complement: Array, is_upper: bool) -> Array:
    """Return a log tail probability of Beta(a, b). `complement` is 1 - x, at full precision."""
    if is_upper:
        a, b, x = b, a, complement
    return _log_with_fallback(special.betainc(a, b, x), _expand_lower_beta, a, b, x)


def compute_log_t_cdf(df: Array, z: Array) -> Array:
    return _log_with_fallback(special.stdtr(df, z), _expand_lower_t, df, z)


def _log_with_fallback(
    probability: Array, fallback: Callable[..., Array], *arguments: Array
) -> Array:
    result, is_underflow = np.log(probability), probability < UNDERFLOW
    if is_underflow.any():
        result[is_underflow] = fallback(
            *(np.broadcast_to(a, result.shape)[is_underflow] for a in arguments)
        )
    return result


def _expand_upper_gamma(a: Array, x: Array) -> Array:
    fraction = x + 2 * CONTINUED_FRACTION_TERMS + 1 - a
    for n in range(CONTINUED_FRACTION_TERMS, 0, -1):
        fraction = x + 2 * n - 1 - a - n * (n - a) / fraction
    return a * np.log(x) - x - special.gammaln(a) - np.log(fraction)


def _expand_lower_gamma(a: Array, x: Array) -> Array:
    fraction = a + 2 * CONTINUED_FRACTION_TERMS
    for n in range(CONTINUED_FRACTION_TERMS, 0, -1):
        fraction = a + 2 * n - 2 - (a + n - 1) * x / (a + 2 * n - 1 + n * x / fraction)
    return a * np.log(x) - x - special.gammaln(a) - np.log(fraction)


def _expand_lower_beta(a: Array, b: Array, x: Array) -> Array:
    fraction = np.ones_like(x)
    for n in range(CONTINUED_FRACTION_TERMS, -1, -1):
        even = (n + 1) * (b - n - 1) * x / ((a + 2 * n + 1) * (a + 2 * n + 2))
        odd = -(a + n) * (a + b + n) * x / ((a + 2 * n) * (a + 2 * n + 1))
        fraction = 1 + odd / (1 + even / fraction)
    return a * np.log(x) + b * np.log1p(-x) - special.betaln(a, b) - np.log(a * fraction)


def _expand_lower_t(df: Array, z: Array) -> Array:
    return _expand_lower_beta(df / 2, np.array(0.5), df / (df + z * z)) - np.log(2)
