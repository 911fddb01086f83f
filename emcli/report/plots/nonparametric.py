"""Nonparametric estimates from censored, truncated or binned values."""

from typing import NamedTuple

import numpy as np

from emcli.rows import Array, count_values

MAX_ITERATIONS, TOLERANCE = 2000, 1e-7  # for Turnbull's EM; enough for a plot


class ObservedIntervals(NamedTuple):
    """One column's values as intervals (lower, upper], with truncation limits. All are (m,)."""

    lower: Array  # for an exact value, the float just below it
    upper: Array
    counts: Array
    lowest: Array  # a row is observable in (lowest, highest]
    highest: Array

    @property
    def is_exact(self) -> Array:
        return self.lower == np.nextafter(self.upper, -np.inf)


class StepDistribution(NamedTuple):
    """The probabilities of ascending, disjoint intervals (lower, upper]."""

    name: str
    lower: Array
    upper: Array
    probabilities: Array


def estimate_distribution(intervals: ObservedIntervals) -> StepDistribution:
    """Return the Kaplan-Meier estimate if it applies, and otherwise Turnbull's (1976).

    Kaplan-Meier requires exact or right-censored values, and one upper truncation limit.
    """
    is_right_censored = (intervals.upper == intervals.highest) & ~intervals.is_exact
    has_one_upper_limit = intervals.highest.min() == intervals.highest.max()
    if (
        has_one_upper_limit
        and intervals.is_exact.any()
        and (intervals.is_exact | is_right_censored).all()
    ):
        return _estimate_kaplan_meier(intervals)
    return _estimate_turnbull(intervals)


def _estimate_kaplan_meier(intervals: ObservedIntervals) -> StepDistribution:
    times, events = count_values(
        intervals.upper[intervals.is_exact], intervals.counts[intervals.is_exact]
    )

    def count_before(ends: Array) -> Array:
        distinct, counts = count_values(ends, intervals.counts)
        return np.r_[0, counts.cumsum()][np.searchsorted(distinct, times)]

    exits = np.where(intervals.is_exact, intervals.upper, intervals.lower)
    # By convention, a row that enters at an event time is not at risk of that event.
    after_limit, before_exit = np.nextafter(intervals.lowest, np.inf), np.nextafter(exits, -np.inf)
    entries = np.minimum(after_limit, before_exit)
    survival = np.cumprod(1 - events / (count_before(entries) - count_before(exits)))
    probabilities = -np.diff(np.r_[1, survival, 0])  # the last interval is beyond every row
    lower = np.r_[np.nextafter(times, -np.inf), exits.max()]
    return StepDistribution(
        "Kaplan-Meier", lower, np.r_[times, intervals.highest[0]], probabilities
    )


def _estimate_turnbull(intervals: ObservedIntervals) -> StepDistribution:
    # Only innermost intervals, from a left end to the next right end, can have probability.
    left_ends = np.unique([*intervals.lower, *intervals.highest])
    right_ends = np.unique([*intervals.upper, *intervals.lowest])
    left_ends = left_ends[left_ends < right_ends[-1]]
    upper = np.unique(right_ends[np.searchsorted(right_ends, left_ends, side="right")])
    lower = left_ends[np.searchsorted(left_ends, upper) - 1]

    def sum_ratios(probabilities: Array, span: Array) -> Array:
        """Return, for each interval, the sum of count / probability over the rows that span it."""
        cumulative = np.r_[0, probabilities.cumsum()]
        row_probabilities = cumulative[span[1]] - cumulative[span[0]]
        ratios = intervals.counts / np.maximum(row_probabilities, 1e-12)
        opened, closed = (np.bincount(end, ratios, upper.size + 1) for end in span)
        return (opened - closed).cumsum()[:-1]

    value_spans = np.searchsorted(upper, [intervals.lower, intervals.upper], side="right")
    limit_spans = np.searchsorted(upper, [intervals.lowest, intervals.highest], side="right")
    probabilities = np.full(upper.size, 1 / upper.size)
    for _ in range(MAX_ITERATIONS):
        # Self-consistency update: expected rows in an interval / rows observable in it.
        at_risk = np.maximum(sum_ratios(probabilities, limit_spans), 1e-12)
        previous = probabilities
        probabilities = previous * sum_ratios(previous, value_spans).clip(0) / at_risk
        probabilities /= probabilities.sum()
        if np.abs(probabilities - previous).max() < TOLERANCE:
            break
    return StepDistribution("Turnbull", lower, upper, probabilities)


MIN_BINS, MAX_BINS = 3, 100
EDGE_TOLERANCE = 1e-6  # relative to the narrowest bin; closer edges are merged


class Bins(NamedTuple):
    edges: Array  # an open-ended bin gets the width of its neighbor
    counts: Array
    is_open: tuple[bool, bool]  # for the first and last bins


def detect_bins(
    intervals: ObservedIntervals, ends: tuple[float, float], is_discrete: bool
) -> Bins | None:
    """Return the bins that `intervals` form, or None if they overlap. `ends` bound the support."""
    lower, upper = intervals.lower, intervals.upper
    if is_discrete:  # each count is one bin
        lower, upper = np.floor(np.maximum(lower, ends[0] - 1)) + 0.5, np.floor(upper) + 0.5
    elif intervals.is_exact.any():
        return None
    else:
        lower, upper = np.maximum(lower, ends[0]), np.minimum(upper, ends[1])
    edges = np.unique([lower, upper])
    tolerance = EDGE_TOLERANCE * (upper - lower).min()
    edges = edges[np.r_[True, np.diff(edges) > tolerance]]
    if not MIN_BINS < edges.size <= MAX_BINS:
        return None
    first, last = (np.searchsorted(edges, end, side="right") - 1 for end in (lower, upper))
    if (last - first != 1).any():
        return None
    is_open = bool(edges[0] == -np.inf), bool(edges[-1] == np.inf)
    if is_open[0]:
        edges[0] = 2 * edges[1] - edges[2]
    if is_open[1]:
        edges[-1] = 2 * edges[-2] - edges[-3]
    return Bins(edges, np.bincount(first, intervals.counts, edges.size - 1), is_open)
