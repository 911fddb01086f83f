"""Compute the components' means: probabilities of levels, and regression curves."""

from typing import NamedTuple

import numpy as np

from emcli.distributions.base import LEVELS
from emcli.distributions.parameters import TINY
from emcli.report.plots.context import DENOMINATOR_UNITS, PlotContext
from emcli.rows import COVARIATES, Array, Rows


class Level(NamedTuple):
    column: str
    name: str
    probabilities: Array  # (k,) in display order

    @property
    def label(self) -> str:
        return f"{self.column} = {self.name}"


def select_distinguishing_levels(context: PlotContext, max_levels: int) -> tuple[list[Level], int]:
    """Return the `max_levels` levels that differ most between classes, and the level count."""
    levels = [
        level
        for column in context.categorical_columns
        for level in _compute_levels(context, column)
    ]
    ranked = sorted(
        range(len(levels)),
        key=lambda i: (-np.ptp(levels[i].probabilities), -levels[i].probabilities.max()),
    )
    return [levels[i] for i in sorted(ranked[:max_levels])], len(levels)


def _compute_levels(context: PlotContext, column: int) -> list[Level]:
    name, k = context.distribution.columns[column], len(context.result.order)
    levels = context.get_levels(name)
    codes = np.arange(len(levels), dtype=float)
    joint = np.exp(context.compute_log_joint([column], codes[None]))[:k]
    probabilities = joint / np.maximum(joint.sum(1, keepdims=True), TINY)
    results = [Level(name, level, p) for level, p in zip(levels, probabilities.T, strict=True)]
    # For a binary column, one level determines the other.
    return results[1:] if len(results) == 2 else results


REGRESSION_POINTS = 200


class RegressionCurves(NamedTuple):
    x: Array  # (m,) the term, for the sampled rows
    y: Array  # (m,) the response, per unit of exposure or per trial
    grid: Array  # (steps,) values of the term
    means: Array  # (components, steps), with the other terms at their means
    x_label: str
    y_label: str


def list_regression_terms(context: PlotContext) -> list[int]:
    """Return the indices of the regression terms, if any, with indicator terms last."""
    if not (design := context.get_block(0).design):
        return []
    is_indicator = np.isin(design.get_terms(context.rows), (0, 1)).all(1)
    return np.argsort(is_indicator, kind="stable").tolist()


def compute_regression_curves(context: PlotContext, term: int, column: int) -> RegressionCurves:
    rows, design = context.point_rows, context.get_block(0).design
    assert design
    x = design.get_terms(rows)[term]
    y = context.points.x[column] / context.get_denominators(rows, column)
    grid = np.linspace(x.min(), x.max(), REGRESSION_POINTS)
    terms = design.mean[:, None].repeat(REGRESSION_POINTS, 1)
    terms[term] = grid
    components = range(len(context.result.order))
    means = np.array([compute_component_mean(context, column, j, terms) for j in components])
    return RegressionCurves(
        x, y, grid, means, design.terms[term], context.get_response_label(column)
    )


def compute_component_mean(
    context: PlotContext, column: int, component: int, terms: Array | None
) -> Array:
    """Return the mean (m,) at `terms` (p, m), or else (1,), per trial or unit of exposure.

    The mean of a categorical column is the probability of its last level.
    """
    result, size = context.result, 1 if terms is None else terms.shape[1]
    if context.get_support(column) is LEVELS:
        return np.full(size, _compute_levels(context, column)[-1].probabilities[component])
    arrays = {name: np.ones(size) for name in DENOMINATOR_UNITS if name in context.rows.arrays}
    if terms is not None:
        arrays[COVARIATES] = terms
    missing = Rows(np.full((context.distribution.d, size), np.nan), arrays=arrays, has_missing=True)
    one_hot = np.zeros((len(result.full_order), size))
    one_hot[result.order[component]] = 1
    return result.model.impute(result.params, missing, one_hot)[column]
