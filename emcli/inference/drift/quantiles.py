"""Quantiles and means of the fit and the new rows, to describe a change in the data's units."""

from typing import NamedTuple

import numpy as np

from emcli.distributions import intervals
from emcli.em.evaluation import compute_expected_values, predict
from emcli.inference.drift.changes import QuantileChange
from emcli.inference.drift.probabilities import ColumnDistribution, compute_cdf_ranges
from emcli.inference.drift.tally import subsample_rows
from emcli.rows import Array, Rows
from emcli.spec.fitted import FittedModel

MIN_TAIL_ROWS = 2  # a quantile with fewer rows beyond it is not reported
MEAN_NODES = 50
AVERAGED_ROWS = 2048  # whose CDFs are averaged, if covariates make them differ
CENSORED_ROWS, CENSORED_BINS, SELF_CONSISTENCY_STEPS = 4096, 500, 40
ROUNDING_ERROR = 1e-12


class ThresholdLocation(NamedTuple):
    value: float
    # Expected and observed, if a count or point mass at `value` makes them differ from the tally's.
    proportions_above: tuple[float, float] | None


def locate_threshold(
    fit: FittedModel, rows: Rows, column: int, probability: float, is_higher: bool
) -> ThresholdLocation | None:
    """Return the fit's quantile at `probability`, or None if it is infinite or varies by row."""
    if not rows.size:
        return None
    distribution = ColumnDistribution(fit.model, fit.params, column, rows)
    if not distribution.is_shared:
        return None
    (value,) = _compute_fitted_quantiles(fit, rows, column, np.array([probability])).tolist()
    x = rows.get_exact_values()[column]
    if not np.isfinite(value):
        return None
    if np.isnan(x).any() or not (distribution.is_discrete or value in distribution.masses):
        return ThresholdLocation(value, None)
    # A quantile lies within the step at `value`. Use the side with the larger difference.
    sides = []
    for side in (value, value - 1) if distribution.is_discrete else (value,):
        expected = 1 - float(distribution.evaluate_cdf(np.array([side]))[0])
        sides.append((side, expected, float((x > side) @ rows.counts / rows.total)))
    sign = 1 if is_higher else -1
    side, expected, observed = max(sides, key=lambda side: sign * (side[2] - side[1]))
    return ThresholdLocation(side, (expected, observed))


def compare_quantiles(
    fit: FittedModel, rows: Rows, column: int, threshold: float
) -> tuple[QuantileChange, ...]:
    """Compare the medians, and the quantiles of the tail on the side of `threshold`."""
    tail = np.array([0.5, 0.1, 0.01, 0.001])[: 4 if min(threshold, 1 - threshold) < 0.01 else 3]
    tail = tail[(tail == 0.5) | (tail * rows.total >= MIN_TAIL_ROWS)]
    probabilities = 1 - tail if threshold >= 0.2 else tail
    if not rows.size:
        return ()
    fitted = _compute_fitted_quantiles(fit, rows, column, probabilities).tolist()
    new = _compute_observed_quantiles(fit, rows, column, probabilities).tolist()
    return tuple(
        QuantileChange(p, expected, observed, compute_percent_change(expected, observed))
        for p, expected, observed in zip(probabilities.tolist(), fitted, new, strict=True)
        if np.isfinite([expected, observed]).all()
    )


def compare_means(fit: FittedModel, rows: Rows, column: int) -> tuple[float, float]:
    """Return the expected and observed means of `column`, apart from any noise or cure.

    A censored value counts as its conditional mean.
    """
    model = fit.model
    prediction = predict(model, fit.params, rows, impute=True)
    k = len(prediction.resp) - len(model.extras.labels)
    weights = rows.counts * prediction.resp[:k].sum(0)
    if model.truncation:  # the mean within the limits is that of the quantile function
        midpoints = (np.arange(MEAN_NODES) + 0.5) / MEAN_NODES
        quantiles = _compute_fitted_quantiles(fit, rows, column, midpoints)
        expected = np.full(rows.size, quantiles.mean())
    else:
        expected = compute_expected_values(model, fit.params, rows)[column]
    observed = np.nan_to_num(prediction.imputed[column], posinf=0)
    return float(expected @ weights / weights.sum()), float(observed @ weights / weights.sum())


def compute_percent_change(expected: float, observed: float) -> float | None:
    return 100 * (observed / expected - 1) if expected > 0 and observed >= 0 else None


def _compute_fitted_quantiles(
    fit: FittedModel, rows: Rows, column: int, probabilities: Array
) -> Array:
    """Return the quantiles of `column` that the fit predicts for rows like `rows`."""
    rows = subsample_rows(rows, AVERAGED_ROWS)
    distribution = ColumnDistribution(fit.model, fit.params, column, rows)

    def is_reached(x: Array) -> Array:
        if distribution.is_shared:
            return distribution.evaluate_cdf(x) >= probabilities - ROUNDING_ERROR
        by_row = np.array([distribution.evaluate_cdf(np.full(rows.size, value)) for value in x])
        return by_row @ rows.counts / rows.total >= probabilities - ROUNDING_ERROR

    ends = np.full(probabilities.size, np.inf)
    return intervals.bisect_floats(is_reached, -ends, ends, distribution.is_discrete)


def _compute_observed_quantiles(
    fit: FittedModel, rows: Rows, column: int, probabilities: Array
) -> Array:
    """Return the least values of `column` at which the CDF of `rows` reaches `probabilities`."""
    x = rows.get_exact_values()[column]
    if np.isnan(x).any():
        return _estimate_censored_quantiles(fit, rows, column, probabilities)
    order = np.argsort(x)
    cumulative = rows.counts[order].cumsum() / rows.total
    return x[order][np.searchsorted(cumulative, probabilities - ROUNDING_ERROR).clip(0, x.size - 1)]


def _estimate_censored_quantiles(
    fit: FittedModel, rows: Rows, column: int, probabilities: Array
) -> Array:
    """Return quantiles by Turnbull's self-consistency algorithm, on bins of the fit's CDF.

    A quantile is NaN if the rows do not determine it, as beyond the last uncensored value.
    """
    rows = subsample_rows(rows, CENSORED_ROWS)
    start, end = compute_cdf_ranges(ColumnDistribution(fit.model, fit.params, column, rows), rows)
    first = (start * CENSORED_BINS).astype(np.intp).clip(0, CENSORED_BINS - 1)
    stop = np.ceil(end * CENSORED_BINS).astype(np.intp).clip(first + 1, CENSORED_BINS)
    edges = np.linspace(0, 1, CENSORED_BINS + 1)
    cdf = edges
    for _ in range(SELF_CONSISTENCY_STEPS):
        density = rows.counts / rows.total / (cdf[stop] - cdf[first])
        steps = np.bincount(first, density, edges.size) - np.bincount(stop, density, edges.size)
        cdf = np.r_[0, (np.diff(cdf) * steps.cumsum()[:-1]).cumsum()]
    positions = np.interp(probabilities, cdf, edges)
    bounds = np.r_[start, end]
    inner = bounds[(bounds > 0) & (bounds < 1)]
    lowest = max(inner.min(initial=1), edges[1])
    highest = min(inner.max(initial=0), edges[-2])
    quantiles = _compute_fitted_quantiles(fit, rows, column, positions)
    return np.where((positions >= lowest) & (positions <= highest), quantiles, np.nan)
