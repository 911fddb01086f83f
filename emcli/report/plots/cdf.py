"""Compute the plots of a column's CDF: survival curves, Q-Q plots and Weibull plots."""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtri

from emcli.distributions.intervals import bisect_floats
from emcli.em.marginal import Marginal
from emcli.inference.goodness_of_fit import compute_integral_transform, is_identically_distributed
from emcli.report.plots.context import MAX_POINTS, PlotContext
from emcli.report.plots.nonparametric import ObservedIntervals, estimate_distribution
from emcli.results.format import FitRecord
from emcli.rows import LIMITS, Array, Rows, count_values

CURVE_POINTS, MAX_QUANTILES, CONDITION_QUANTILES = 200, 400, 60
MIN_STEP_PROBABILITY = 1e-6


class SurvivalCurves(NamedTuple):
    """Survival probabilities. `knots`, `grid` and `censored` are axis positions."""

    name: str  # of the nonparametric estimator
    knots: Array
    observed: Array
    grid: Array
    expected: Array
    censored: Array  # the right-censoring times


class QuantilePairs(NamedTuple):
    fitted: Array
    observed: Array
    are_scores: bool  # normal scores if distributions vary by row; otherwise data units


def compute_survival_curves(context: PlotContext, column: int) -> SurvivalCurves:
    axis, intervals = context.get_axis(column), context.get_intervals(column, use_sample=True)
    name, lower, upper, probabilities = estimate_distribution(intervals)
    survival_probabilities = (1 - np.r_[0, probabilities.cumsum()]).clip(0)
    if context.is_discrete(column):
        lower = np.floor(lower) + 1
    # A step within an interval is drawn as a slope across it.
    values = np.r_[axis.low, np.column_stack([lower, upper]).ravel(), axis.high]
    observed = np.repeat(survival_probabilities, 2)
    if upper[-1] > axis.high:
        values, observed = values[:-2], observed[:-2]
    if lower[0] < axis.low:
        values, observed = values[2:], observed[2:]
    grid = np.linspace(*axis.ends, CURVE_POINTS)
    expected = 1 - compute_fitted_cdf(context, column, intervals, axis.inverse_transform(grid))
    censored = np.unique(intervals.lower[(intervals.upper == np.inf) & (name == "Kaplan-Meier")])
    return SurvivalCurves(
        name, axis.to_positions(values), observed, grid, expected, axis.to_positions(censored)
    )


def compute_fitted_cdf(
    context: PlotContext, column: int, intervals: ObservedIntervals, x: Array
) -> Array:
    """Return the CDF at `x`, within the widest truncation limits and averaged over exposures."""
    rows, array_names = context.rows, context.get_block(column).distribution.array_names
    conditions = {name: rows.arrays[name] for name in array_names if name in rows.arrays}
    probabilities = (
        (np.arange(CONDITION_QUANTILES) + 0.5) / CONDITION_QUANTILES if conditions else np.ones(1)
    )
    curves = []
    for probability in probabilities:
        arrays = {
            name: np.quantile(values, [probability], weights=rows.counts, method="inverted_cdf")
            for name, values in conditions.items()
        }
        template = Rows(np.empty((1, 1)), arrays=arrays)
        marginal = Marginal(context.result.model, context.marginal_params, column, template)
        if context.result.model.truncation:
            lowest = np.nextafter(intervals.lowest.min(keepdims=True), np.inf)
            curves.append(
                marginal.compute_truncated_cdf(x, lowest, intervals.highest.max(keepdims=True))[0]
            )
        else:
            curves.append(marginal.compute_cdf(x)[0])
    return np.mean(curves, axis=0)


def compute_quantile_pairs(context: PlotContext) -> QuantilePairs:
    """Return the points of a Q-Q plot for a univariate fit."""
    if not is_identically_distributed(context.rows.drop_array(LIMITS)):
        return _compute_normal_score_pairs(context)
    intervals = context.get_intervals(0, use_sample=context.is_censored(0))
    values, cdf = compute_plotting_positions(intervals)
    if not values.size:
        return QuantilePairs(np.empty(0), np.empty(0), are_scores=False)
    ends = np.full(values.size, np.inf)
    fitted = bisect_floats(
        lambda x: ~(compute_fitted_cdf(context, 0, intervals, x) < cdf), -ends, ends
    )
    return QuantilePairs(fitted, values, are_scores=False)


def compute_plotting_positions(intervals: ObservedIntervals) -> tuple[Array, Array]:
    """Return observed values, and the nonparametric estimate of the CDF at each."""
    shares_limits = all(ends.min() == ends.max() for ends in (intervals.lowest, intervals.highest))
    if intervals.is_exact.all() and shares_limits:
        values, counts = count_values(intervals.upper, intervals.counts)
        probabilities, is_exact = counts / counts.sum(), np.ones(values.size, bool)
    else:
        _, lower, values, probabilities = estimate_distribution(intervals)
        is_exact = lower == np.nextafter(values, -np.inf)
    # Plot an exact value at the middle of its step, and an interval at its upper end.
    cdf = probabilities.cumsum() - np.where(is_exact, probabilities / 2, 0)
    is_drawn = (
        np.isfinite(values)
        & (probabilities > MIN_STEP_PROBABILITY)
        & (cdf < 1 - MIN_STEP_PROBABILITY / 2)
    )
    indices = _thin_indices(np.flatnonzero(is_drawn))
    return values[indices], cdf[indices]


def _compute_normal_score_pairs(context: PlotContext) -> QuantilePairs:
    result = context.result
    fitted, observed, _ = compute_integral_transform(
        result.model, context.marginal_params, context.rows
    ).compute_empirical_cdf()
    size = int(np.clip(result.data.n, 2, MAX_QUANTILES))
    cdf = (np.arange(size) + 0.5) / size
    fitted_cdf = np.interp(cdf, observed, fitted).clip(1e-9, 1 - 1e-9)
    return QuantilePairs(ndtri(cdf), ndtri(fitted_cdf), are_scores=True)


def _thin_indices(indices: Array) -> Array:
    """Return at most MAX_QUANTILES of `indices`, spaced more densely in the tails."""
    if indices.size <= MAX_QUANTILES:
        return indices
    fractions = (1 - np.cos(np.linspace(0, np.pi, MAX_QUANTILES))) / 2
    return np.unique(indices[(fractions * (indices.size - 1)).round().astype(int)])


class WeibullPlot(NamedTuple):
    """Positive values, and cumulative probabilities."""

    values: Array
    observed: Array  # the Kaplan-Meier or Turnbull estimate at `values`
    grid: Array
    expected: Array
    censored: Array  # the right-censoring values
    are_residuals: bool  # Cox-Snell residuals, if the distribution varies by row


def to_weibull_scale(probabilities: Array) -> Array:
    """Return log(-log(1 - F)), which for a Weibull is shape * (log t - log scale)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(-np.log1p(-probabilities))


def compute_weibull_plot(context: PlotContext, record: FitRecord) -> WeibullPlot | None:
    """Return the plot for a fit of one Weibull column, or None if there is none."""
    if record["distribution"] != "weibull" or context.distribution.d > 1:
        return None
    intervals = context.get_intervals(0, use_sample=True)
    are_residuals = not is_identically_distributed(context.rows.drop_array(LIMITS))
    if are_residuals and context.result.model.truncation:
        return None
    if are_residuals:
        intervals = _compute_residuals(context, intervals)
    values, observed = compute_plotting_positions(intervals)
    if not (is_positive := values > 0).any():
        return None
    values, observed = values[is_positive], observed[is_positive]
    censored = np.unique(intervals.lower[(intervals.upper == np.inf) & (intervals.lower > 0)])
    grid = np.geomspace(values[0] / 1.2, 1.2 * censored.max(initial=values[-1]), CURVE_POINTS)
    expected = (
        -np.expm1(-grid) if are_residuals else compute_fitted_cdf(context, 0, intervals, grid)
    )
    return WeibullPlot(values, observed, grid, expected, censored, are_residuals)


def _compute_residuals(context: PlotContext, intervals: ObservedIntervals) -> ObservedIntervals:
    """Return -log P(T > t | row) for each end t, which is Weibull(1, 1) under the model."""
    result = context.result
    rows = result.sampler.get_sample(MAX_POINTS).rows
    marginal = Marginal(result.model, result.params, 0, rows.take(~np.isnan(rows.x[0])))
    with np.errstate(all="ignore"):
        lower, upper = (
            -np.log(marginal.compute_tail(ends, is_upper=True)[0])
            for ends in (intervals.lower, intervals.upper)
        )
    return intervals._replace(
        lower=np.where(intervals.is_exact, np.nextafter(upper, -np.inf), lower),
        upper=np.where(intervals.upper == np.inf, np.inf, upper),
    )
