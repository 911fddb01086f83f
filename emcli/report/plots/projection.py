"""Project rows of any column types onto the plane that best separates the components."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import TINY
from emcli.report.plots.context import PlotContext
from emcli.results.format import FitRecord
from emcli.rows import Array

MAX_COLUMNS, MAX_LEVELS = 60, 12  # the most important columns, and each one's most frequent levels
# Added to the within-component covariance of standardized features, which is singular if a level
# determines the component.
RIDGE = 0.05
MIN_SEPARATION = 1e-3  # the least proportion of the separation that makes an axis a discriminant


class Projection(NamedTuple):
    scores: Array  # (2, m), for the rows of `PlotContext.points`
    centers: Array  # (2, k)
    proportions: list[float]  # of the separation, for each axis that is a discriminant
    features: list[str]  # the feature that is most correlated with each axis, positively


def compute_projection(context: PlotContext, record: FitRecord) -> Projection | None:
    """Return Fisher's discriminants, weighted by responsibility, or None if there is no plane.

    Two components have one discriminant, so the second axis is the residuals' principal component.
    """
    resp, k = context.points.resp, record["k"]
    weights = resp[:k] * context.points.counts
    weights = weights / weights.sum()  # (k, m)
    row_weights, sizes = weights.sum(0), np.maximum(weights.sum(1), TINY)
    names, columns = [], []
    for column in context.sort_by_importance(range(context.distribution.d), record)[:MAX_COLUMNS]:
        for name, values in _encode_column(context, column):
            if (standardized := _standardize(values, resp, weights)) is not None:
                names.append(name)
                columns.append(standardized)
    if len(columns) < 2:
        return None
    x = np.array(columns)  # (e, m)
    means = x @ weights.T / sizes
    total, between = (x * row_weights) @ x.T, (means * sizes) @ means.T
    # The ridge grows with e / n, since otherwise many columns separate any labels.
    within = total - between + (RIDGE + len(x) / record["n"]) * np.eye(len(x))
    whitening = np.linalg.inv(np.linalg.cholesky(within))
    ratios, vectors = np.linalg.eigh(whitening @ between @ whitening.T)
    proportions = (ratios[::-1][:2] / max(ratios.sum(), TINY)).tolist()
    scores = vectors[:, ::-1][:, :2].T @ whitening @ x
    if proportions[1] < MIN_SEPARATION:
        del proportions[1]
        slopes = (x * row_weights) @ scores[0] / max(row_weights @ scores[0] ** 2, TINY)
        residuals = x - np.outer(slopes, scores[0])
        scores[1] = np.linalg.eigh((residuals * row_weights) @ residuals.T)[1][:, -1] @ residuals
    covariances = (scores * row_weights) @ x.T
    strongest = np.abs(covariances).argmax(1)
    scores *= np.where(covariances[[0, 1], strongest] < 0, -1, 1)[:, None]
    return Projection(
        scores, scores @ weights.T / sizes, proportions, [names[i] for i in strongest]
    )


def _encode_column(context: PlotContext, column: int) -> Iterator[tuple[str, Array]]:
    """Yield named features (m,): a number's axis position, or an indicator for each level."""
    name, values = context.distribution.columns[column], context.points.x[column]
    if column not in context.categorical_columns:
        yield name, context.get_axis(column).to_positions(values)
        return
    levels, is_missing = context.get_levels(name), np.isnan(values)
    counts = np.bincount(values[~is_missing].astype(int), minlength=len(levels))
    for index in [1] if len(levels) == 2 else np.argsort(-counts)[:MAX_LEVELS].tolist():
        yield f"{name} = {levels[index]}", np.where(is_missing, np.nan, values == index)


def _standardize(values: Array, resp: Array, weights: Array) -> Array | None:
    """Return z-scores, or None if constant. A missing value is its expectation under `resp`."""
    is_observed = np.isfinite(values)
    if not (observed_weights := weights * is_observed).any():
        return None
    values, row_weights = np.where(is_observed, values, 0), observed_weights.sum(0)
    if np.ptp(values[row_weights > 0]) == 0:
        return None
    deviations = values - np.average(values, weights=row_weights)
    means = observed_weights @ deviations / np.maximum(observed_weights.sum(1), TINY)
    deviations = np.where(is_observed, deviations, means @ resp[: len(means)])
    return deviations / max(np.sqrt(weights.sum(0) @ deviations**2), TINY)
