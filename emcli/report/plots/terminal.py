"""Terminal plots: histograms, survival curves, scatter plots, profile plots and time series."""

import numpy as np

from emcli.report import numbers
from emcli.report.components import (
    build_palette,
    get_axis_name,
    get_component_labels,
    get_component_noun,
)
from emcli.report.plots.axis import Axis, make_linear_axis
from emcli.report.plots.cdf import compute_survival_curves
from emcli.report.plots.context import ABOVE, BELOW, BETWEEN, PlotContext, describe_omitted_columns
from emcli.report.plots.histogram import Histogram, compute_histogram
from emcli.report.plots.means import (
    compute_regression_curves,
    list_regression_terms,
    select_distinguishing_levels,
)
from emcli.report.plots.nonparametric import Bins
from emcli.report.styled_text import (
    Line,
    Span,
    get_display_width,
    render_heading,
    render_paragraph,
    wrap_text,
)
from emcli.results.format import FitRecord
from emcli.rows import Array, find_distinct_values
from emcli.text import escape_control_characters, format_count
lazy from emcli.report.plots.sequences import StateSeries, compute_state_series, describe_series
lazy from emcli.report.plots.trajectories import compute_trajectories, list_trajectory_columns

HISTOGRAM_HEIGHT, SCATTER_HEIGHT, SERIES_HEIGHT = 12, 16, 10
MAX_PLOT_WIDTH, TICK_LABEL_WIDTH = 100, 14
MAX_LEVELS = 24
MARKERS = "●○▲△■□◆◇▼▽★☆abcdefghijklmnopqrstuvwyz"  # distinguishable without color
ANSI_COLORS = ("blue", "dark_orange", "green", "magenta", "cyan", "red", "yellow")
BAR, POINT_MASS, NOISE, BLANK = ("░", "dim"), ("█", ""), ("×", "dim"), (" ", "")
DOT, OVERLAP, FITTED = ("·", "dim"), ("+", ""), ("•", "red")
SEPARATOR = "│", "dim"  # between sequences
CENSORING_SYMBOLS = {ABOVE: "↑", BELOW: "↓", BETWEEN: "↕"}


def render_plot(context: PlotContext, record: FitRecord, width: int) -> list[Line]:
    """Render the one or two most important numeric columns, and any categorical ones."""
    lines, width = list[Line](), min(width, MAX_PLOT_WIDTH)
    columns = context.sort_by_importance(context.numeric_columns, record)[:2]
    terms = list_regression_terms(context)
    if "transitions" in record:
        return _render_state_series(context, record, width) + _render_legend(record, width)
    if terms and "subject" in record and (responses := list_trajectory_columns(context)):
        for column in context.sort_by_importance(responses, record)[:2]:
            lines += _render_trajectories(context, record, column, width)
    elif terms:
        for column in context.sort_by_importance(range(context.distribution.d), record)[:2]:
            lines += _render_regression(context, record, terms[0], column, width)
    elif len(columns) == 2 and not any(map(context.is_censored, columns)):
        lines += _render_scatter(context, record, columns, width)
    else:
        for column in columns:
            render = _render_histogram if context.has_histogram(column) else _render_survival
            lines += render(context, record, column, width)
    note = describe_omitted_columns(columns, context.numeric_columns, record)
    lines += render_paragraph(note, width, "dim")
    if context.categorical_columns:
        lines += _render_profile_plot(context, record, width)
    shows_components = (
        terms or context.categorical_columns or any(map(context.has_histogram, columns))
    )
    return lines + _render_legend(record, width) if shows_components else lines


def _get_markers(record: FitRecord) -> list[Span]:
    k = record["k"]
    # ANSI colors follow the terminal's theme, but there are few of them.
    colors = ANSI_COLORS if k <= len(ANSI_COLORS) else build_palette(k)
    return [*((MARKERS[j % len(MARKERS)], colors[j]) for j in range(k)), NOISE]


def _render_legend(record: FitRecord, width: int) -> list[Line]:
    lines, used = list[Line](), width
    for marker, label in zip(_get_markers(record), get_component_labels(record), strict=False):
        text = f" {escape_control_characters(label)}"
        if used + 4 + get_display_width(text) > width:
            lines.append([])
            used = 0
        lines[-1] += [("   ", ""), marker, (text, "")]
        used += 4 + get_display_width(text)
    return lines


def _to_cell_indices(positions: Array, limits: tuple[float, float], size: int) -> Array:
    """Return the index of each position among `size` equal cells between `limits`."""
    low, high = limits
    return np.clip((positions - low) / ((high - low) or 1) * size, 0, size - 1).astype(int)


def _format_axis_ends(axis: Axis) -> tuple[str, str]:
    ends = min([axis.low, *axis.masses]), max([axis.high, *axis.masses])
    resolution = None if axis.is_log else 10 * (axis.high - axis.low)

    def format_end(end: float) -> str:
        is_short = end.is_integer() and abs(end) < 1e6
        return numbers.format_exact(end) if is_short else numbers.format_number(end, 3, resolution)

    return format_end(ends[0]), format_end(ends[1])


def _add_axes(
    canvas: list[Line], x_labels: tuple[str, str], y_labels: tuple[str, str]
) -> list[Line]:
    """Add axes with end labels to `canvas`, whose first line is the bottom one."""
    (left, right), (bottom, top), size = x_labels, y_labels, len(canvas[0])
    margin = max(len(top), len(bottom)) + 2
    ticks = [top, *[""] * (len(canvas) - 2), bottom]
    rows = zip(ticks, reversed(canvas), strict=True)
    ends = left + right.rjust(max(size - len(left), len(right) + 1))
    return [
        *([(f"{tick:>{margin}} │", "dim"), *row] for tick, row in rows),
        [(" " * margin + " └" + "─" * size, "dim")],
        [(" " * (margin + 2) + ends, "dim")],
    ]


def _compute_canvas_width(y_axis: Axis, width: int) -> int:
    return width - max(TICK_LABEL_WIDTH, *(len(label) + 4 for label in _format_axis_ends(y_axis)))


def _locate_cells(x: Array, y: Array, x_axis: Axis, y_axis: Axis, size: int) -> tuple[Array, Array]:
    """Return the line and cell indices of the positions `x` and `y` in a scatter plot."""
    levels = _to_cell_indices(y, y_axis.limits, SCATTER_HEIGHT)
    return levels, _to_cell_indices(x, x_axis.limits, size)


def _draw_bars(heights: Array) -> list[Line]:
    return [[BAR if bar > level else BLANK for bar in heights] for level in range(HISTOGRAM_HEIGHT)]


def _render_survival(
    context: PlotContext, record: FitRecord, column: int, width: int
) -> list[Line]:
    axis, curves = context.get_axis(column), compute_survival_curves(context, column)
    size = width - TICK_LABEL_WIDTH
    centers = np.linspace(*axis.ends, 2 * size + 1)[1::2]
    bars = np.interp(centers, curves.knots, curves.observed) * HISTOGRAM_HEIGHT - 0.3
    canvas = _draw_bars(bars)
    fitted = _to_cell_indices(
        np.interp(centers, curves.grid, curves.expected), (0, 1), HISTOGRAM_HEIGHT
    )
    for cell, level in enumerate(fitted):
        canvas[level][cell] = FITTED
    label = context.format_axis_label(column, get_axis_name(record, column))
    title = f"Survival probability by {label}"
    legend = render_paragraph(f"   {BAR[0]} {curves.name} estimate   {FITTED[0]} fitted", width)
    frame = _add_axes(canvas, _format_axis_ends(axis), ("0", "1"))
    return render_heading(title, width) + frame + legend


def _render_histogram(
    context: PlotContext, record: FitRecord, column: int, width: int
) -> list[Line]:
    axis, max_size = context.get_axis(column), width - TICK_LABEL_WIDTH
    histogram = compute_histogram(context, column, max_size // 2)
    edges, observed, grid, expected, masses, _ = histogram
    limits = min(edges[0], axis.limits[0]), max(edges[-1], axis.limits[1])
    # Give every bin the same number of cells.
    size = max_size if masses or len(observed) > max_size else max_size - max_size % len(observed)
    top = max(observed.max(), min(expected.max(initial=0), 1.5 * observed.max())) or 1.0

    centers = limits[0] + (np.arange(size) + 0.5) / size * (limits[1] - limits[0])
    counts = np.pad(observed, 1)[np.searchsorted(edges, centers)]
    bars = np.ceil(counts / top * HISTOGRAM_HEIGHT - 0.3).clip(counts > 0)
    canvas = _draw_bars(bars)
    for marker, curve in zip(_get_markers(record), expected, strict=False):
        peaks = np.zeros(size)
        np.maximum.at(peaks, _to_cell_indices(grid, limits, size), curve)
        levels = _to_cell_indices(peaks, (0, top), HISTOGRAM_HEIGHT)
        for cell in np.flatnonzero(peaks > top / HISTOGRAM_HEIGHT / 4):
            canvas[levels[cell]][cell] = marker
    for mass in masses:
        mass_cell = _to_cell_indices(np.array(mass.position), limits, size)
        mass_level = _to_cell_indices(np.array(mass.observed), (0, top), HISTOGRAM_HEIGHT)
        for line in canvas[: mass_level + 1]:
            line[mass_cell] = POINT_MASS

    notes = _render_histogram_notes(histogram, context.get_bins(column), width)
    title = context.format_axis_label(column, get_axis_name(record, column))
    frame = _add_axes(canvas, _format_axis_ends(axis), ("0", numbers.format_number(top, 3)))
    return render_heading(title, width) + frame + notes


def _render_histogram_notes(histogram: Histogram, bins: Bins | None, width: int) -> list[Line]:
    lines = list[Line]()
    for mass in histogram.masses:
        rows, value = format_count(round(mass.observed), "row"), numbers.format_exact(mass.value)
        lines += render_paragraph(f"   {POINT_MASS[0]} {rows} at exactly {value}", width)
    if histogram.unit != "rows":
        note = f"   Bin widths differ, so heights are {histogram.unit}."
        lines += render_paragraph(note, width, "dim")
    if bins and any(bins.is_open):
        note = "   An open-ended bin is drawn as wide as the next one."
        lines += render_paragraph(note, width, "dim")
    return lines


def _render_scatter(
    context: PlotContext, record: FitRecord, columns: list[int], width: int
) -> list[Line]:
    markers = _get_markers(record)
    x_axis, y_axis = map(context.get_axis, columns)
    size = _compute_canvas_width(y_axis, width)
    is_complete = ~np.isnan(context.points.x[columns]).any(0)
    x, y = context.points.x[columns][:, is_complete]
    counts = np.zeros((SCATTER_HEIGHT, size, len(markers)))
    cells = _locate_cells(x_axis.to_positions(x), y_axis.to_positions(y), x_axis, y_axis, size)
    np.add.at(counts, (*cells, context.points.assignments[is_complete]), 1)
    canvas = _select_markers(counts, markers)
    x_name, y_name = (context.format_axis_label(j, get_axis_name(record, j)) for j in columns)
    frame = _add_axes(canvas, _format_axis_ends(x_axis), _format_axis_ends(y_axis))
    return render_heading(f"{y_name} against {x_name}", width) + frame


def _render_regression(
    context: PlotContext, record: FitRecord, term: int, column: int, width: int
) -> list[Line]:
    """Render a scatter plot with each component's mean as a dotted curve."""
    curves, markers = compute_regression_curves(context, term, column), _get_markers(record)
    x_axis, y_axis = make_linear_axis(curves.x), make_linear_axis(curves.y)
    size = _compute_canvas_width(y_axis, width)
    canvas = [[BLANK] * size for _ in range(SCATTER_HEIGHT)]

    def draw_markers(marker: Span, x: Array, y: Array) -> None:
        x, y = x[~np.isnan(y)], y[~np.isnan(y)]
        for level, cell in zip(*_locate_cells(x, y, x_axis, y_axis, size), strict=True):
            canvas[level][cell] = marker

    for (_, color), means in zip(markers, curves.means, strict=False):
        is_inside = (y_axis.low <= means) & (means <= y_axis.high)
        draw_markers((DOT[0], color), curves.grid[is_inside], means[is_inside])
    assignments, censoring = context.points.assignments, context.points.censoring[column]
    for j in np.argsort(-np.bincount(assignments)):  # draw small components last
        for kind in find_distinct_values(censoring[assignments == j]):
            symbol, color = markers[j]
            is_drawn = (assignments == j) & (censoring == kind)
            marker = CENSORING_SYMBOLS.get(kind, symbol), color
            draw_markers(marker, curves.x[is_drawn], curves.y[is_drawn])
    frame = _add_axes(canvas, _format_axis_ends(x_axis), _format_axis_ends(y_axis))
    note = "Dotted lines are the component means"
    note += ", with other covariates at their means." if context.distribution.n_slopes > 1 else "."
    if symbols := [symbol for kind, symbol in CENSORING_SYMBOLS.items() if kind in censoring]:
        note += f" Censored values are {' or '.join(symbols)}."
    title = render_heading(f"{curves.y_label} against {curves.x_label}", width)
    return title + frame + render_paragraph(note, width, "dim")


def _render_trajectories(
    context: PlotContext, record: FitRecord, column: int, width: int
) -> list[Line]:
    """Render a sample of subjects against time, with each component's mean as a dotted curve."""
    subjects, curves, x_label, y_label, _ = compute_trajectories(context, column)
    x = np.concatenate([subject.times for subject in subjects])
    y = np.concatenate([subject.values for subject in subjects])
    x_axis, y_axis = make_linear_axis(x), make_linear_axis(y)
    size = _compute_canvas_width(y_axis, width)
    markers = _get_markers(record)
    counts = np.zeros((SCATTER_HEIGHT, size, len(markers)))
    components = [subject.component for subject in subjects for _ in subject.times]
    np.add.at(counts, (*_locate_cells(x, y, x_axis, y_axis, size), components), 1)
    # Relative to each component's rows, so that a small one stays visible.
    canvas = _select_markers(counts / np.maximum(counts.sum((0, 1)), 1), markers)
    for (_, color), curve in zip(markers, curves, strict=False):
        is_inside = (y_axis.low <= curve.fitted) & (curve.fitted <= y_axis.high)
        cells = _locate_cells(curve.grid[is_inside], curve.fitted[is_inside], x_axis, y_axis, size)
        for level, cell in zip(*cells, strict=True):
            if canvas[level][cell] == BLANK:
                canvas[level][cell] = DOT[0], color
    frame = _add_axes(canvas, _format_axis_ends(x_axis), _format_axis_ends(y_axis))
    note = "Each row has its subject's component. Dotted lines are the component means."
    title = render_heading(f"{y_label} against {x_label}", width)
    return title + frame + render_paragraph(note, width, "dim")


def _render_state_series(context: PlotContext, record: FitRecord, width: int) -> list[Line]:
    """Render the most important numeric columns over time, or else only the states."""
    columns = context.sort_by_importance(context.numeric_columns, record)[:2]
    series, markers = compute_state_series(context, columns), _get_markers(record)
    row_count, lines = int(series.edges[-1]), list[Line]()
    x_labels = "1", f"{row_count:,}"
    for index, column in enumerate(columns):
        rows, values, states = _list_series_points(series, index)
        if not values.size:
            continue
        axis = make_linear_axis(values)
        size = _compute_canvas_width(axis, width)
        counts = np.zeros((SERIES_HEIGHT, size, len(markers)))
        levels = _to_cell_indices(values, axis.limits, SERIES_HEIGHT)
        np.add.at(counts, (levels, _to_cell_indices(rows + 0.5, (0, row_count), size), states), 1)
        canvas = _select_markers(counts, markers)
        _draw_sequence_separators(canvas, series)
        lines += render_heading(f"{context.get_response_label(column)} by row", width)
        lines += _add_axes(canvas, x_labels, _format_axis_ends(axis))
    if not columns:
        lines += render_heading("State by row", width)
        lines += _render_state_strip(series, markers, width)
    lines += render_paragraph(describe_series(series, record), width, "dim")
    if context.categorical_columns:
        lines += _render_profile_plot(context, record, width)
    return lines


def _list_series_points(series: StateSeries, index: int) -> tuple[Array, Array, Array]:
    """Return row indices, values and states: of all the rows, or spanning each bin's range."""
    if not (overview := series.overview):
        rows = np.flatnonzero(~np.isnan(series.values[index]))
        return rows, series.values[index, rows], series.states[rows]
    states, bins = np.nonzero(~np.isnan(overview.low[index]))
    low, high = overview.low[index, states, bins], overview.high[index, states, bins]
    values = np.linspace(low, high, SERIES_HEIGHT).ravel()
    return np.tile(bins * overview.bin_width, SERIES_HEIGHT), values, np.tile(states, SERIES_HEIGHT)


def _draw_sequence_separators(canvas: list[Line], series: StateSeries) -> None:
    for cell in _to_cell_indices(series.edges[1:-1], (0, series.edges[-1]), len(canvas[0])):
        for line in canvas:
            line[cell] = SEPARATOR if line[cell] == BLANK else line[cell]


def _render_state_strip(series: StateSeries, markers: list[Span], width: int) -> list[Line]:
    """Render the most frequent state in each cell's rows."""
    overview = series.overview
    counts = overview.counts.T if overview else np.eye(len(markers))[series.states]
    size = min(width - TICK_LABEL_WIDTH, len(counts))
    by_cell = np.add.reduceat(counts, np.arange(size) * len(counts) // size)
    canvas = [*_select_markers(by_cell[None], markers), [BLANK] * size]
    _draw_sequence_separators(canvas, series)
    return _add_axes(canvas, ("1", f"{series.edges[-1]:,}"), ("", ""))


def _select_markers(counts: Array, markers: list[Span]) -> list[Line]:
    """Return the most frequent marker in each cell of `counts` (lines, cells, markers)."""
    return [[markers[cell.argmax()] if cell.any() else BLANK for cell in line] for line in counts]


def _render_profile_plot(context: PlotContext, record: FitRecord, width: int) -> list[Line]:
    levels, level_count = select_distinguishing_levels(context, MAX_LEVELS)
    names = [wrap_text(level.label, width // 2 - 4, break_long_words=True) for level in levels]
    margin = max(get_display_width(part) for name in names for part in name) + 2
    size = width - margin - 3
    markers = _get_markers(record)
    lines = render_heading(f"Probability of each level, by {get_component_noun(record)}", width)
    for level, (*first_lines, last_line) in zip(levels, names, strict=True):
        line = [DOT] * size
        cells = _to_cell_indices(level.probabilities, (0, 1), size)
        for marker, cell in zip(markers, cells, strict=False):
            line[cell] = marker if line[cell] == DOT else OVERLAP
        lines += [[(f"  {part}", "")] for part in first_lines]
        padding = " " * (margin - 2 - get_display_width(last_line))
        lines.append([(f"  {last_line}{padding}", ""), (" │", "dim"), *line, ("│", "dim")])
    lines.append([(" " * (margin + 2) + "0" + "0.5".center(size - 2) + "1", "dim")])
    notes = []
    if any(OVERLAP in line for line in lines):
        notes.append(f"{OVERLAP[0]} marks overlapping components.")
    if len(levels) < level_count:
        notes.append(f"These are the {len(levels)} of {level_count:,} levels that differ most.")
    return lines + render_paragraph(" ".join(notes), width, "dim")
