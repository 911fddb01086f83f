"""The panels for dependent rows: trajectories, or a series and its states."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from emcli.distributions.base import BINARY, LEVELS
from emcli.report.components import DARK_GRAY, get_component_colors
from emcli.report.plots.axis import Axis
from emcli.report.plots.context import EXACT, PlotContext
from emcli.report.plots.drawing import (
    MANY_POINTS,
    MAX_VECTOR_POINTS,
    SMALL_LABEL_WIDTH,
    add_exact_x,
    draw_points,
    format_name,
    format_ticks,
    shorten_name,
)
from emcli.report.plots.sequences import Overview, StateSeries
from emcli.report.plots.trajectories import Trajectories
from emcli.report.styled_text import wrap_text
from emcli.results.format import FitRecord
from emcli.rows import Array

BINARY_JITTER = 0.06  # the largest vertical offset of a subject's line
MANY_LINES = 60
MAX_LEVEL_TICKS = 12


def draw_trajectories(
    axes: Axes, context: PlotContext, record: FitRecord, column: int, trajectories: Trajectories
) -> None:
    """Draw a thin line for each subject, colored by component, under the components' means."""
    lines, curves, x_label, y_label, is_binary = trajectories
    colors = np.array(get_component_colors(record))
    offsets = np.random.default_rng(0).uniform(-1, 1, len(lines)) * BINARY_JITTER * is_binary
    paths = [
        np.column_stack([line.times, line.values + offset])
        for line, offset in zip(lines, offsets, strict=True)
    ]
    line_colors, sizes = colors[[line.component for line in lines]], np.array([*map(len, paths)])
    alpha = 0.15 if is_binary else 0.5 if len(lines) <= MANY_LINES else 0.35
    axes.add_collection(LineCollection(paths, colors=line_colors.tolist(), lw=0.6, alpha=alpha))
    points, kinds = np.concatenate(paths).T, np.concatenate([line.censoring for line in lines])
    is_marked = (kinds != EXACT) | (sizes == 1).repeat(sizes) | is_binary
    censoring = add_exact_x(kinds[is_marked])
    draw_points(axes, points[:, is_marked], censoring, line_colors.repeat(sizes)[is_marked], 4)
    for curve, color in zip(curves, colors, strict=False):
        axes.plot(curve.bin_times, curve.observed, "o", mfc="white", mec=color, ms=4, zorder=4)
    shown = np.concatenate([points[1], *(curve.observed for curve in curves)])
    y_label = _set_value_scale(axes, context, column, shown, y_label)
    limits = axes.get_ylim()  # a curve may extend far beyond the data
    outline = withStroke(linewidth=4, foreground="white")
    for curve, color in zip(curves, colors, strict=False):
        axes.plot(curve.grid, curve.fitted, color=color, lw=2.4, path_effects=[outline], zorder=3)
    if (points[0] == points[0].round()).all():
        axes.xaxis.set_major_locator(_make_integer_locator())
    axes.set(ylim=limits, xlabel=format_name(x_label), ylabel=y_label)


def _set_value_scale(
    axes: Axes, context: PlotContext, column: int, values: Array, name: str
) -> str:
    """Make the y axis logarithmic if the column's other panels are. Return the axis label."""
    axis, values = context.get_axis(column), values[np.isfinite(values)]
    is_rate = np.ndim(context.get_denominators(context.rows, column)) > 0
    shift = axis.shift or (axis.low if 0 in axis.masses else 0.0)  # so that 0 can be drawn
    if is_rate or not (axis.is_log and values.size and values.min() + shift > 0):
        if context.is_discrete(column) and not is_rate and values.max(initial=0) > 2:
            axes.yaxis.set_major_locator(_make_integer_locator())
        return format_name(name)
    axis = Axis(float(values.min()), float(values.max()), is_log=True, shift=shift)
    axes.set_yscale("function", functions=(axis.transform, axis.inverse_transform))
    ticks, (start, end) = axis.compute_log_ticks(), axis.ends
    axes.set_yticks(ticks, format_ticks(ticks))
    padding = 0.05 * (end - start or 1)
    axes.set_ylim(*axis.inverse_transform(np.array([start - padding, end + padding])))
    return f"{format_name(name)} (log scale)"


def draw_state_strip(axes: Axes, record: FitRecord, series: StateSeries) -> None:
    """Draw the state of each row, including rows whose values are all missing."""
    starts = np.flatnonzero(np.diff(series.states, prepend=-1))
    spans = np.column_stack([starts + 0.5, np.diff(starts, append=series.states.size)])
    for state, color in enumerate(get_component_colors(record)):
        axes.broken_barh(spans[series.states[starts] == state].tolist(), (0, 1), fc=color, lw=0)
    axes.set(ylim=(0, 1), yticks=[0.5], yticklabels=["state"])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    _label_rows(axes, record, series, series.states.size)


def draw_series(
    axes: Axes, context: PlotContext, record: FitRecord, series: StateSeries, index: int
) -> None:
    """Draw the column `series.columns[index]` row by row, colored by state."""
    column, y = series.columns[index], series.values[index]
    x, colors = np.arange(1.0, y.size + 1), np.array(get_component_colors(record))[series.states]
    name, is_rasterized = context.get_response_label(column), y.size > MAX_VECTOR_POINTS
    if context.get_support(column) in (BINARY, LEVELS):
        levels = context.get_levels(name)
        width = float(np.clip(300 / y.size, 0.4, 2))
        axes.vlines(x, y - 0.35, y + 0.35, colors.tolist(), lw=width, rasterized=is_rasterized)
        labels = [shorten_name(level) for level in levels]
        labels = labels if len(levels) <= MAX_LEVEL_TICKS else []
        axes.set_yticks(range(len(labels)), labels, fontsize=7)
        axes.set_ylim(-0.6, len(levels) - 0.4)
        label = format_name(name)
    else:
        # Each row has half of the line to either neighbor, unless that is in another sequence.
        points = np.column_stack([x, y])
        between = (points[1:] + points[:-1]) / 2
        midpoints = np.pad(between, [(1, 1), (0, 0)])
        midpoints[[*series.edges[series.edges < y.size], y.size]] = np.nan
        paths = np.stack([midpoints[:-1], points, midpoints[1:]], 1)
        is_long = y.size > MANY_POINTS
        lines = LineCollection([*paths], colors=colors.tolist(), lw=0.4 if is_long else 0.8)
        lines.set_rasterized(is_rasterized)
        axes.add_collection(lines, autolim=False)
        censoring = add_exact_x(series.censoring[index])
        draw_points(axes, points.T, censoring, colors, 2 if is_long else 9)
        label = _set_value_scale(axes, context, column, y, name)
    _label_values(axes, label)
    _label_rows(axes, record, series, y.size)


def draw_state_proportions(
    axes: Axes, record: FitRecord, series: StateSeries, overview: Overview
) -> None:
    """Draw each bin's proportion of rows in each state, stacked."""
    tops = overview.counts.cumsum(0) / overview.counts.sum(0)
    edges = _get_bin_edges(series, overview)
    for top, color in reversed([*zip(tops, get_component_colors(record), strict=True)]):
        axes.stairs(top, edges, fill=True, color=color, lw=0)
    axes.set(ylim=(0, 1), yticks=[0, 1])
    axes.set_ylabel("proportion\nin each state", fontsize=8)
    _label_rows(axes, record, series, int(series.edges[-1]))


def draw_state_ranges(
    axes: Axes, context: PlotContext, record: FitRecord, series: StateSeries, index: int
) -> None:
    """Draw each state's range of values in each bin, with the narrowest state on top."""
    assert series.overview
    column = series.columns[index]
    low, high = series.overview.low[index], series.overview.high[index]
    edges, colors = _get_bin_edges(series, series.overview), get_component_colors(record)
    widths = np.nansum(high - low, 1) / np.maximum(np.isfinite(low).sum(1), 1)
    centers = (edges[1:] + edges[:-1]) / 2
    for state in np.argsort(-widths).tolist():
        axes.vlines(centers, low[state], high[state], colors[state], lw=0.8, capstyle="projecting")
    name = context.get_response_label(column)
    _label_values(axes, _set_value_scale(axes, context, column, np.array([low, high]), name))
    _label_rows(axes, record, series, int(series.edges[-1]))


def _make_integer_locator() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10])


def _get_bin_edges(series: StateSeries, overview: Overview) -> Array:
    edges = np.arange(overview.counts.shape[1] + 1) * overview.bin_width
    return np.minimum(edges, series.edges[-1]) + 0.5


def _label_values(axes: Axes, label: str) -> None:
    axes.set_ylabel("\n".join(wrap_text(label, SMALL_LABEL_WIDTH, True)), fontsize=8)


def _label_rows(axes: Axes, record: FitRecord, series: StateSeries, row_count: int) -> None:
    """Label the x axis of the first `row_count` rows, and separate their sequences."""
    edges = np.r_[series.edges[series.edges < row_count], row_count] + 0.5
    order = f", in the order of {format_name(record['order_by'])}" if "order_by" in record else ""
    axes.set_xlim(edges[0], edges[-1])
    if len(edges) == 2:
        axes.xaxis.set_major_locator(_make_integer_locator())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.set_xlabel(f"row{order}")
        return
    for edge in edges[1:-1]:
        axes.axvline(edge, color=DARK_GRAY, lw=0.6)
    centers = (edges[1:] + edges[:-1]) / 2
    is_labeled = np.diff(edges) > row_count / 60  # a shorter sequence has no room for its number
    axes.set_xticks(centers[is_labeled], [str(i + 1) for i in np.flatnonzero(is_labeled)])
    axes.tick_params("x", length=0)
    subject = format_name(record["subject"])
    axes.set_xlabel(f"sequences by {subject}, numbered as they occur in the input")
