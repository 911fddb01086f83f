"""Compute the trajectories of a sample of subjects, and each component's mean curve."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import BINARY, LEVELS
from emcli.distributions.parameters import TINY
from emcli.report.plots.context import EXACT, PlotContext
from emcli.report.plots.means import compute_component_mean
from emcli.rows import COVARIATES, Array, Rows, find_bin_starts, find_distinct_values

MAX_TRAJECTORIES, MIN_COMPONENT_TRAJECTORIES = 100, 5
MAX_TRAJECTORY_POINTS = 200
CURVE_POINTS, AVERAGED_SUBJECTS = 100, 200
MAX_TIME_BINS, MIN_BIN_ROWS = 25, 3  # for the observed means
MIN_INCREASING_PROPORTION = 0.9  # of a subject's successive values, in a term that measures time
MIN_WITHIN_VARIANCE = 0.01  # as a proportion of the total
MAX_TOTAL_VARIATION = 4  # relative to its range, of a term that is a function of time
INDEX_LABEL = "row within the subject"


class Trajectory(NamedTuple):
    component: int
    times: Array  # ascending
    values: Array
    censoring: Array


class MeanCurve(NamedTuple):
    """One component's means, over the times at which it has subjects."""

    grid: Array
    fitted: Array
    bin_times: Array
    observed: Array  # at `bin_times`, weighted by responsibility


class Trajectories(NamedTuple):
    """Components are in display order."""

    lines: list[Trajectory]
    curves: list[MeanCurve]
    x_label: str
    y_label: str
    is_binary: bool


def list_trajectory_columns(context: PlotContext) -> list[int]:
    """Return the columns that have a mean, if subjects have components and repeated rows."""
    spec, data = context.result.plan.spec, context.result.data
    if not spec.schema.subject or spec.schema.is_markov or data.unit_count == data.size:
        return []
    names = context.distribution.columns
    return [j for j, name in enumerate(names) if len(spec.levels.get(name, ())) <= 2]


def _find_time_term(context: PlotContext) -> int | None:
    """Return the index of the term that most likely measures time, or None if none does."""
    rows, design = context.point_rows, context.result.plan.spec.design
    if not design:
        return None
    subjects, scores = rows.subjects, dict[int, float]()
    for index, values in enumerate(design.get_terms(rows)):
        is_indicator = len(find_distinct_values(values)) < min(3, subjects.sizes.max())
        proportion = _compute_within_proportion(values, rows)
        if proportion > MIN_WITHIN_VARIANCE and not is_indicator:
            steps = np.delete(np.diff(values), subjects.starts[1:] - 1)
            is_increasing = np.mean(steps > 0) >= MIN_INCREASING_PROPORTION
            # Rounded, so that time precedes its square if --on lists it first.
            scores[index] = math.inf if is_increasing else round(proportion, 1)
    return max(scores, key=scores.__getitem__, default=None)


def _get_times(context: PlotContext, rows: Rows) -> tuple[Array, str]:
    """Return the time term (m,) and its name, or else each row's index within its subject."""
    design, term = context.result.plan.spec.design, _find_time_term(context)
    if design and term is not None:
        return design.get_terms(rows)[term], design.terms[term]
    return np.arange(1.0, rows.size + 1) - rows.subjects.expand(rows.subjects.starts), INDEX_LABEL


def list_time_functions(context: PlotContext) -> list[int]:
    """Return the indices of the terms that time determines, such as itself and its square."""
    rows = context.point_rows
    times, _ = _get_times(context, rows)
    return [
        index
        for index, values in enumerate(rows.arrays.get(COVARIATES, ()))
        if _compute_within_proportion(values, rows) > MIN_WITHIN_VARIANCE
        and _is_function_of_time(values, times)
    ]


def _is_function_of_time(values: Array, times: Array) -> bool:
    order = np.argsort(times, kind="stable")
    changes = np.diff(values[order])
    total_variation = np.abs(changes).sum()
    return bool(total_variation <= MAX_TOTAL_VARIATION * np.ptp(values))


def _compute_within_proportion(values: Array, rows: Rows) -> float:
    """Return the proportion of the variance of `values` (m,) that is within subjects."""
    means = rows.subjects.expand(rows.subjects.sum(values) / rows.subjects.sizes)
    return float(np.var(values - means) / max(np.var(values), TINY))


def compute_trajectories(context: PlotContext, column: int) -> Trajectories:
    rows, resp = context.subject_posterior
    subjects, (times, x_label) = rows.subjects, _get_times(context, rows)
    x, censoring = context.locate_values(rows)
    values = x[column] / context.get_denominators(rows, column)
    components, lines = resp[:, subjects.starts].argmax(0), []
    for subject in _sample_subjects(components):
        indices = subjects.starts[subject] + np.arange(subjects.sizes[subject])
        indices = indices[~np.isnan(values[indices])]
        indices = indices[np.argsort(times[indices], kind="stable")]
        if indices.size:
            indices = indices[:: math.ceil(indices.size / MAX_TRAJECTORY_POINTS)]
            arrays = times[indices], values[indices], censoring[column, indices]
            lines.append(Trajectory(int(components[subject]), *arrays))
    curves = []
    for j in range(len(context.result.order)):
        assigned = times[subjects.expand(components == j)]
        span = assigned if assigned.size and np.ptp(assigned) else times
        grid = np.linspace(span.min(), span.max(), CURVE_POINTS)
        fitted = _compute_fitted_means(context, column, j, times, grid)
        # A censored column has no observed means, since its plotted values are bounds.
        weights = resp[j] * (censoring[column] == EXACT).all()
        curves.append(MeanCurve(grid, fitted, *_compute_observed_means(times, values, weights)))
    is_binary = context.get_support(column) in (BINARY, LEVELS)
    name = context.get_response_label(column)
    if levels := context.result.plan.spec.levels.get(name):
        name += f" = {levels[-1]}"
    return Trajectories(lines, curves, x_label, name, is_binary)


def _sample_subjects(components: Array) -> list[int]:
    """Return subject indices, stratified by component. The order by hash is already random."""
    rate, selected = MAX_TRAJECTORIES / len(components), list[int]()
    for component in find_distinct_values(components):
        members = np.flatnonzero(components == component)
        selected += members[: max(round(rate * len(members)), MIN_COMPONENT_TRAJECTORIES)].tolist()
    return sorted(selected)


def _compute_fitted_means(
    context: PlotContext, column: int, component: int, times: Array, grid: Array
) -> Array:
    """Return the mean of `component` at each time in `grid`, averaged over its subjects."""
    rows, resp = context.subject_posterior
    if COVARIATES not in rows.arrays:
        return compute_component_mean(context, column, component, None).repeat(grid.size)
    weights = resp[component] + TINY
    quantiles = (np.arange(AVERAGED_SUBJECTS) + 0.5) / AVERAGED_SUBJECTS
    drawn = np.searchsorted(weights.cumsum(), quantiles * weights.sum())
    mean_time = np.average(times, weights=weights)
    terms = np.empty((len(rows.arrays[COVARIATES]), AVERAGED_SUBJECTS, grid.size))
    for term, values in zip(terms, rows.arrays[COVARIATES], strict=True):
        if _compute_within_proportion(values, rows) <= MIN_WITHIN_VARIANCE:
            term[:] = values[drawn, None]
        elif _is_function_of_time(values, times):
            order = np.argsort(times)
            term[:] = np.interp(grid, times[order], values[order])
        else:  # such as an interaction with time, which follows its trend in this component
            deviations = times - mean_time
            slope = (weights * deviations) @ values / max(weights @ deviations**2, TINY)
            term[:] = np.average(values, weights=weights) + slope * (grid - mean_time)
    means = compute_component_mean(context, column, component, terms.reshape(len(terms), -1))
    return means.reshape(AVERAGED_SUBJECTS, -1).mean(0)


def _compute_observed_means(times: Array, values: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted means of `times` and `values` in quantile bins of time."""
    order = np.flatnonzero(~np.isnan(values))
    order = order[np.argsort(times[order])]
    times, values, weights = times[order], values[order], weights[order]
    starts = np.flatnonzero(np.diff(times, prepend=-np.inf))
    if len(starts) > MAX_TIME_BINS:
        bin_count = np.clip(np.sqrt(weights.sum()), 1, MAX_TIME_BINS)
        starts = find_bin_starts(times, np.ones(times.size), bin_count)
    sums = np.add.reduceat(np.array([weights, weights * times, weights * values]), starts, 1)
    totals, time_sums, value_sums = sums[:, sums[0].round() >= MIN_BIN_ROWS]
    return time_sums / totals, value_sums / totals


def describe_trajectories(
    context: PlotContext, panels: Collection[Trajectories], subject_count: int
) -> str:
    """Return the caption, with the number of subjects drawn out of `subject_count`."""
    drawn_count = max(len(panel.lines) for panel in panels)
    subjects = f"{drawn_count} of {subject_count:,}" if drawn_count < subject_count else "the"
    caption = f"Thin lines: {subjects} subjects. Thick lines: fitted means"
    if context.distribution.n_slopes > len(list_time_functions(context)):
        caption += ", averaged over the other covariates"
    has_observed_means = any(curve.observed.size for panel in panels for curve in panel.curves)
    return caption + (". Circles: observed means." if has_observed_means else ".")
