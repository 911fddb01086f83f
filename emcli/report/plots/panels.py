"""The panels that show the data and the fit. Each function draws on the given matplotlib axes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from emcli.report.components import DARK_GRAY, LIGHT_GRAY, get_component_colors, get_component_noun
from emcli.report.numbers import format_exact
from emcli.report.plots.axis import Axis
from emcli.report.plots.cdf import (
    WeibullPlot,
    compute_fitted_cdf,
    compute_quantile_pairs,
    compute_survival_curves,
    to_weibull_scale,
)
from emcli.report.plots.context import PlotContext
from emcli.report.plots.drawing import (
    ACCENT_COLOR,
    FRAMED_LEGEND,
    MANY_POINTS,
    add_exact_x,
    draw_points,
    format_name,
    format_ticks,
    label_axis,
)
from emcli.report.plots.histogram import PointMassBar, compute_histogram
from emcli.report.plots.means import Level, compute_regression_curves
from emcli.report.plots.nonparametric import Bins
from emcli.results.format import FitRecord
from emcli.rows import Array
from emcli.text import format_count

MAX_HISTOGRAM_BINS = 60
MAX_CENSORING_MARKS = 200
CONTOUR_HEIGHT = 0.05  # relative to a component's peak; for a normal, the 95% ellipse


def draw_histogram(axes: Axes, context: PlotContext, record: FitRecord, column: int) -> None:
    """Draw the histogram of `column`, with each component's and the mixture's expected counts."""
    histogram = compute_histogram(context, column, MAX_HISTOGRAM_BINS)
    edges, observed, grid, expected, masses, unit = histogram
    is_discrete, colors = context.is_discrete(column), get_component_colors(record)
    centers, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges) * (0.85 if is_discrete else 1)
    axes.bar(centers, observed, widths, color=LIGHT_GRAY, ec="white", lw=0.3, label="observed")
    if (bins := context.get_bins(column)) and any(bins.is_open):
        _draw_open_bins(axes, context, column, bins, widths)
    for limit in context.get_limits(column):
        position = float(context.get_axis(column).transform(np.array(limit)))
        if edges[0] <= position <= edges[-1]:
            axes.axvline(position, color=DARK_GRAY, lw=0.8, ls=":")
    marker_style: dict[str, Any] = {"marker": "o", "ms": 2.5} if is_discrete else {}
    if len(expected) > 1:
        for curve, color in zip(expected, colors, strict=True):
            axes.plot(grid, curve, color=color, lw=1 if is_discrete else 1.6, **marker_style)
    axes.plot(grid, expected.sum(0), color=DARK_GRAY, lw=1, label="expected", **marker_style)
    # A density may be unbounded at the end of its support.
    top = min(axes.get_ylim()[1], 2 * observed.max()) or 1.0
    for mass in masses:
        _draw_point_mass(axes, mass, colors, top)
    axes.set(ylim=(0, 1.15 * top if masses else top), ylabel=unit)
    label_axis(axes, "x", context, record, column)
    if context.distribution.d == 1:
        axes.legend(loc="upper center" if masses else "best")


def _draw_open_bins(
    axes: Axes, context: PlotContext, column: int, bins: Bins, widths: Array
) -> None:
    """Draw the open-ended bins, with a dashed line at the expected count."""
    ends, sizes = np.array([0, -1])[list(bins.is_open)], np.diff(bins.edges)
    first_cdf, last_cdf = compute_fitted_cdf(
        context, column, context.get_intervals(column), bins.edges[[1, -2]]
    )
    expected = bins.counts.sum() * np.array([first_cdf, 1 - last_cdf])[ends]
    centers, scale = bins.edges[:-1][ends] + sizes[ends] / 2, sizes.min() / sizes[ends]
    hatched: dict[str, Any] = {"color": LIGHT_GRAY, "ec": "white", "lw": 0, "hatch": "////"}
    axes.bar(centers, bins.counts[ends] * scale, widths[ends], label="open-ended", **hatched)
    left, right = centers - widths[ends] / 2, centers + widths[ends] / 2
    axes.hlines(
        expected * scale, left, right, DARK_GRAY, "dashed", lw=1, label="expected, open-ended"
    )


def _draw_point_mass(axes: Axes, mass: PointMassBar, colors: list[str], top: float) -> None:
    """Draw a point mass as a stem divided among the components, clipped at `top`."""
    height = min(mass.observed, top)
    ends = height * np.cumsum([0, *mass.expected]) / (mass.expected.sum() or 1)
    axes.vlines([mass.position] * len(colors), ends[:-1], ends[1:], colors, lw=4)
    axes.plot(mass.position, height, "^" if mass.observed > top else "o", color=DARK_GRAY, ms=5)
    is_on_the_left = mass.position < np.mean(axes.get_xlim())
    axes.annotate(
        f"{format_count(round(mass.observed), 'row')} at {format_exact(mass.value)}",
        (mass.position, height),
        (-3 if is_on_the_left else 3, 5),
        textcoords="offset points",
        ha="left" if is_on_the_left else "right",
        fontsize=7,
    )


def draw_scatter(
    axes: Axes, context: PlotContext, record: FitRecord, x_column: int, y_column: int
) -> None:
    """Draw the rows, colored by most probable component. Outliers are crosses at the edge."""
    points, x_axis, y_axis = context.points, context.get_axis(x_column), context.get_axis(y_column)
    x, y = x_axis.to_positions(points.x[x_column]), y_axis.to_positions(points.x[y_column])
    colors = np.array(get_component_colors(record))[points.assignments]
    is_outlier = x_axis.is_off_scale(points.x[x_column]) | y_axis.is_off_scale(points.x[y_column])
    size = 9 if len(x) < MANY_POINTS and context.distribution.d == 2 else 4
    censoring = points.censoring[[x_column, y_column]]
    draw_points(axes, np.where(is_outlier, np.nan, [x, y]), censoring, colors, size)
    axes.plot(x[is_outlier], y[is_outlier], "x", color=DARK_GRAY, ms=5)
    _draw_contours(axes, context, record, x_column, y_column)
    for set_limits, (low, high) in ((axes.set_xlim, x_axis.limits), (axes.set_ylim, y_axis.limits)):
        padding = 0.1 * (high - low or 1)
        set_limits(low - padding, high + padding)
    label_axis(axes, "x", context, record, x_column)
    label_axis(axes, "y", context, record, y_column)


def _draw_contours(
    axes: Axes, context: PlotContext, record: FitRecord, x_column: int, y_column: int
) -> None:
    columns, steps = [x_column, y_column], np.linspace(-4, 4, 80)
    x_axis, y_axis = map(context.get_axis, columns)
    x_grids, y_grids = (context.compute_component_grids(column, steps) for column in columns)
    for j, color in enumerate(get_component_colors(record)[: len(x_grids)]):
        mesh = np.meshgrid(x_grids[j], y_grids[j])
        x, y = x_axis.inverse_transform(mesh[0].ravel()), y_axis.inverse_transform(mesh[1].ravel())
        has_density = context.has_density(x_column, x) & context.has_density(y_column, y)
        log_joint = context.compute_log_joint(columns, np.array([x, y]))[j]
        log_height = np.where(has_density, log_joint, -np.inf)
        if not (_has_continuous_part(context, j, columns) and np.isfinite(log_height.max())):
            continue
        height = np.exp(log_height - log_height.max())
        height = height * x_axis.compute_jacobian(x) * y_axis.compute_jacobian(y)
        height = height.reshape(mesh[0].shape) / height.max()
        lines = axes.contour(*mesh, height, [CONTOUR_HEIGHT], colors=color, linewidths=1.1)
        lines.sticky_edges.x[:] = lines.sticky_edges.y[:] = []


def _has_continuous_part(context: PlotContext, component: int, columns: list[int]) -> bool:
    """Return whether `component` has at least 2 expected rows outside the point masses."""
    x, _, counts, resp = context.points
    is_continuous = np.all([~np.isin(x[j], context.get_point_masses(j)) for j in columns], axis=0)
    return bool((resp[component] * counts)[is_continuous].sum() >= 2)


def draw_profile(axes: Axes, record: FitRecord, levels: list[Level], level_count: int) -> None:
    """Draw a profile plot: each latent class's probability of each level."""
    by_component = np.array([level.probabilities for level in levels]).T
    starts = [i for i in range(1, len(levels)) if levels[i].column != levels[i - 1].column]
    # A line joins a column's levels, or all the columns if each has one level.
    breaks = starts if len(starts) + 1 < len(levels) else []
    heights = np.insert(np.arange(len(levels), dtype=float), breaks, np.nan)
    offsets = np.linspace(-0.25, 0.25, len(by_component) + 2)[1:-1]  # so equal values stay visible
    for probabilities, offset, color in zip(
        by_component, offsets, get_component_colors(record), strict=False
    ):
        x = np.insert(probabilities, breaks, np.nan)
        axes.plot(x, heights + offset, color=color, lw=0.7, marker="o", ms=4)
    axes.set_yticks(range(len(levels)), [format_name(level.label) for level in levels])
    for row in starts:
        axes.axhline(row - 0.5, color=LIGHT_GRAY, lw=0.5, zorder=0)
    label = f"probability in the {get_component_noun(record)}"
    if len(levels) < level_count:
        label += f" (the {len(levels)} of {level_count:,} levels that differ most)"
    axes.set(xlim=(-0.03, 1.03), ylim=(len(levels) - 0.5, -0.5), xlabel=label)


def draw_regression(
    axes: Axes, context: PlotContext, record: FitRecord, term: int, column: int
) -> None:
    """Draw the rows, colored by most probable component, and each component's mean curve."""
    curves = compute_regression_curves(context, term, column)
    colors = get_component_colors(record)
    size = 9 if len(curves.x) < MANY_POINTS else 4
    censoring = add_exact_x(context.points.censoring[column])
    row_colors = np.array(colors)[context.points.assignments]
    draw_points(axes, np.array([curves.x, curves.y]), censoring, row_colors, size)
    limits = axes.get_ylim()  # a curve may extend far beyond the data
    for means, color in zip(curves.means, colors, strict=False):
        axes.plot(curves.grid, means, color=color, lw=1.6)
    suffix = " (others at their means)" if context.distribution.n_slopes > 1 else ""
    x_label = format_name(curves.x_label) + suffix
    axes.set(ylim=limits, xlabel=x_label, ylabel=format_name(curves.y_label))


def draw_survival(axes: Axes, context: PlotContext, record: FitRecord, column: int) -> None:
    """Draw the nonparametric and fitted survival functions of `column`."""
    name, knots, observed, grid, expected, censored = compute_survival_curves(context, column)
    axes.plot(knots, observed, color=DARK_GRAY, lw=1, label=name)
    if 0 < censored.size <= MAX_CENSORING_MARKS:
        heights = observed[np.searchsorted(knots, censored, side="right") - 1]
        axes.plot(censored, heights, "|", color=DARK_GRAY, ms=5, mew=0.6, label="censored")
    axes.plot(grid, expected, color=ACCENT_COLOR, lw=1.6, label="fitted")
    axes.set(ylim=(0, 1.02), ylabel="survival probability")
    label_axis(axes, "x", context, record, column)
    axes.legend(fontsize=7 if context.distribution.d > 1 else None)


def draw_qq_plot(axes: Axes, context: PlotContext, record: FitRecord) -> None:
    """Draw a Q-Q plot for a univariate fit."""
    fitted, observed, are_scores = compute_quantile_pairs(context)
    if not are_scores:
        axis = context.get_axis(0)
        is_shown = ~axis.is_off_scale(observed) & ~np.isin(observed, [*axis.displaced_masses])
        fitted, observed = axis.transform(fitted[is_shown]), axis.transform(observed[is_shown])
        if not axis.displaced_masses or axis.is_log:
            label_axis(axes, "x", context, record, 0, with_masses=False)
            label_axis(axes, "y", context, record, 0, with_masses=False)
    all_values = np.r_[fitted, observed]
    if (all_values := all_values[np.isfinite(all_values)]).size:
        axes.plot(*[[all_values.min(), all_values.max()]] * 2, color=LIGHT_GRAY, lw=1.2)
    axes.plot(fitted, observed, "o", color=DARK_GRAY, ms=4 if fitted.size < 30 else 2.2, mew=0)
    quantity = "normal score" if are_scores else "quantile"
    axes.set(xlabel=f"fitted {quantity}", ylabel=f"observed {quantity}")
    axes.set_title("Q-Q plot", fontsize=9)


PERCENT_TICKS = np.array([0.001, 0.01, 0.1, 1, 2, 5, 10, 20, 50, 90, 99, 99.99])


def draw_weibull_plot(axes: Axes, plot: WeibullPlot, name: str) -> None:
    """Draw the observed and fitted CDF of the column `name`, on Weibull probability axes."""
    heights, curve = to_weibull_scale(plot.observed), to_weibull_scale(plot.expected)
    axes.plot(np.log(plot.grid), curve, color=ACCENT_COLOR, lw=1.4, label="fitted")
    size = 4 if heights.size < 30 else 2.2
    axes.plot(np.log(plot.values), heights, "o", color=DARK_GRAY, ms=size, mew=0, label="observed")
    low, high = heights.min() - 0.6, heights.max() + 0.6
    if 0 < plot.censored.size <= MAX_CENSORING_MARKS:
        marks = np.log(plot.censored), np.full(plot.censored.size, low + 0.03 * (high - low))
        axes.plot(*marks, "|", color=DARK_GRAY, ms=5, mew=0.6, label="censored")
    positions = to_weibull_scale(PERCENT_TICKS / 100)
    axes.set_yticks(positions, [f"{percent:g}%" for percent in PERCENT_TICKS])
    axis = Axis(float(plot.grid[0]), float(plot.grid[-1]), is_log=True)
    if len(ticks := axis.compute_log_ticks()) < 3:
        ticks = [t for t in MaxNLocator(4).tick_values(axis.low, axis.high) if t > 0]
    ticks = ticks[:: 2 if len(ticks) > 4 else 1]
    axes.set_xticks(np.log(ticks), format_ticks(ticks))
    label = "Cox-Snell residual" if plot.are_residuals else format_name(name)
    axes.set(xlim=axis.ends, ylim=(low, high))
    axes.set(xlabel=f"{label} (log scale)", ylabel="cumulative probability")
    axes.grid(color=LIGHT_GRAY, lw=0.4)
    axes.set_title("Weibull probability plot", fontsize=9)
    axes.legend(loc="upper left", **FRAMED_LEGEND)
