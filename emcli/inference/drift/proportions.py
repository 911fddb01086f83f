"""The two-sample test of a proportion, and the scale of --tolerance."""

import math
from typing import NamedTuple
lazy from statistics import NormalDist


class ProportionTest(NamedTuple):
    shift: float  # the difference of the proportions' standard normal quantiles
    p_value: float  # one-sided, in the direction of `shift`


def compute_normal_tail(z: float) -> float:
    return math.erfc(z / math.sqrt(2)) / 2


def compare_proportions(
    expected: float, baseline_size: float, observed: float, new_size: float
) -> ProportionTest:
    """Return the likelihood-ratio test of two binomial proportions, with Yates's correction."""
    expected, observed = min(max(expected, 0), 1), min(max(observed, 0), 1)
    # Each count moves half a row toward the other sample's.
    sign = math.copysign(1, observed - expected)
    baseline, new = expected + sign / 2 / baseline_size, observed - sign / 2 / new_size
    if (new - baseline) * sign <= 0:
        return ProportionTest(0.0, 0.5)
    pooled = (baseline * baseline_size + new * new_size) / (baseline_size + new_size)
    g_squared = 2 * baseline_size * _compute_divergence(baseline, pooled)
    g_squared += 2 * new_size * _compute_divergence(new, pooled)
    # A proportion of 0 or 1 has no quantile, and takes its corrected value.
    start = expected if 0 < expected < 1 else baseline
    end = observed if 0 < observed < 1 else new
    shift = NormalDist().inv_cdf(end) - NormalDist().inv_cdf(start)
    return ProportionTest(shift, compute_normal_tail(math.sqrt(max(g_squared, 0))))


def _compute_divergence(p: float, q: float) -> float:
    """Return the Kullback-Leibler divergence of Bernoulli(`q`) from Bernoulli(`p`)."""
    return p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q))
