"""Choose the figure's panels, and arrange them in grids."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from emcli.report.components import get_axis_name, has_ranked_columns
from emcli.report.plots.cdf import compute_weibull_plot
from emcli.report.plots.context import PlotContext, describe_omitted_columns
from emcli.report.plots.means import list_regression_terms, select_distinguishing_levels
from emcli.report.plots.panels import (
    draw_histogram,
    draw_profile,
    draw_qq_plot,
    draw_regression,
    draw_scatter,
    draw_survival,
    draw_weibull_plot,
)
from emcli.report.plots.projection import compute_projection
from emcli.report.plots.search_panels import draw_iterations, draw_selection, get_trace
from emcli.report.plots.segment_panels import draw_importance, draw_projection
from emcli.report.plots.sequences import compute_state_series, describe_series
from emcli.report.plots.trajectories import (
    compute_trajectories,
    describe_trajectories,
    list_time_functions,
    list_trajectory_columns,
)
from emcli.report.plots.unit_panels import (
    draw_series,
    draw_state_proportions,
    draw_state_ranges,
    draw_state_strip,
    draw_trajectories,
)
from emcli.results.format import FitRecord

type Panel = Callable[[Axes], None]

MAX_PAIRED_COLUMNS, MAX_HISTOGRAMS, MAX_FIGURE_LEVELS = 6, 12, 36
# Fewer suffice if the columns are ranked by importance.
MAX_RANKED_PAIRED_COLUMNS, MAX_RANKED_HISTOGRAMS, MAX_RANKED_LEVELS = 4, 6, 20
MAX_SERIES_COLUMNS, MAX_OVERVIEW_COLUMNS = 4, 2


class PanelGrid(NamedTuple):
    """A grid of panels. A figure is a vertical stack of these."""

    height: float  # in inches
    panels: Sequence[Panel | None]  # in row-major order; None leaves a gap
    column_count: int = 1
    shares_axes: bool = False  # share x within each grid column, and label only the outer axes
    widths: tuple[float, ...] | None = None  # relative widths of the grid's columns
    note: str = ""  # printed below the grid
    heights: tuple[float, ...] | None = None  # relative heights of the grid's rows


def build_panel_grids(context: PlotContext, record: FitRecord) -> list[PanelGrid]:
    return [
        *_build_series_grids(context, record),
        *_build_trajectory_grids(context, record),
        *_build_segment_grids(context, record),
        *_build_numeric_grids(context, record),
        *_build_categorical_grids(context, record),
        *_build_search_grids(context, record),
    ]


def _build_series_grids(context: PlotContext, record: FitRecord) -> Iterator[PanelGrid]:
    if "transitions" not in record:
        return
    columns = context.sort_by_importance(range(context.distribution.d), record)[:MAX_SERIES_COLUMNS]
    series = compute_state_series(context, columns)
    arguments: dict[str, Any] = {"record": record, "series": series}
    note = describe_series(series, record)
    panels: list[Panel]
    if overview := series.overview:
        numeric = [i for i, j in enumerate(columns) if j not in context.categorical_columns]
        panels = [partial(draw_state_proportions, overview=overview, **arguments)]
        panels += [
            partial(draw_state_ranges, context=context, index=index, **arguments)
            for index in numeric[:MAX_OVERVIEW_COLUMNS]
        ]
        heights = (0.9, *[1.3] * (len(panels) - 1))
        overview_note = f"In bins of {overview.bin_width:,} rows"
        overview_note += ", with each state's range of values." if numeric else "."
        yield PanelGrid(
            0.6 + sum(heights), panels, shares_axes=True, note=overview_note, heights=heights
        )
        note = f"The first {series.states.size} rows. {note}"
    panels = [
        partial(draw_series, context=context, index=i, **arguments) for i in range(len(columns))
    ]
    heights = (2.2 if len(columns) == 1 and not overview else 1.2,) * len(columns)
    if record["k"] > 1:
        panels, heights = [partial(draw_state_strip, **arguments), *panels], (0.15, *heights)
    yield PanelGrid(0.7 + sum(heights), panels, shares_axes=True, note=note, heights=heights)


def _build_trajectory_grids(context: PlotContext, record: FitRecord) -> Iterator[PanelGrid]:
    columns = context.sort_by_importance(list_trajectory_columns(context), record)
    by_column = {j: compute_trajectories(context, j) for j in columns[:MAX_SERIES_COLUMNS]}
    panels: list[Panel] = [
        partial(draw_trajectories, context=context, record=record, column=j, trajectories=each)
        for j, each in by_column.items()
    ]
    if panels:
        note = describe_trajectories(context, by_column.values(), record["n_subjects"])
        yield _arrange_in_two_columns(panels, 4.2, note)


def _build_segment_grids(context: PlotContext, record: FitRecord) -> Iterator[PanelGrid]:
    # Regression components differ in their slopes, which a projection of the responses hides.
    if has_ranked_columns(record) and "on" not in record:
        panels: list[Panel] = [partial(draw_importance, record=record)]
        if projection := compute_projection(context, record):
            draw = partial(draw_projection, context=context, record=record, projection=projection)
            yield PanelGrid(3.6, [draw, *panels], 2, widths=(3, 1))
        else:
            yield PanelGrid(2.3, panels)


def _build_numeric_grids(context: PlotContext, record: FitRecord) -> Iterator[PanelGrid]:
    columns = context.sort_by_importance(context.numeric_columns, record)
    are_all_continuous = len(context.continuous_columns) == context.distribution.d and not any(
        map(context.is_censored, columns)
    )
    if terms := list_regression_terms(context)[:MAX_PAIRED_COLUMNS]:
        yield from _build_regression_grids(context, record, terms)
    elif len(columns) == 1:
        yield _build_univariate_grid(context, record, columns[0])
    elif are_all_continuous and len(columns) == 2:
        yield PanelGrid(4.2, [_make_scatter_panel(context, record, *columns)])
    elif are_all_continuous:
        yield _build_scatter_matrix(context, record, columns)
    elif columns:
        yield _build_marginal_grid(context, record, columns)


def _build_regression_grids(
    context: PlotContext, record: FitRecord, terms: list[int]
) -> Iterator[PanelGrid]:
    if list_trajectory_columns(context):  # the trajectories show time
        time_functions = list_time_functions(context)
        terms = [term for term in terms if term not in time_functions]
    responses = context.sort_by_importance(range(context.distribution.d), record)
    drawn = responses[:MAX_HISTOGRAMS]
    panels: list[Panel] = [
        partial(draw_regression, context=context, record=record, term=term, column=column)
        for column in drawn
        for term in terms[: MAX_HISTOGRAMS // len(drawn)]
    ]
    if weibull_panel := _make_weibull_panel(context, record):
        panels.append(weibull_panel)
    if panels:
        note = describe_omitted_columns(drawn, responses, record)
        yield _arrange_in_two_columns(panels, 2.8 if context.result.model.latent else 4.2, note)


def _arrange_in_two_columns(panels: list[Panel], single_height: float, note: str) -> PanelGrid:
    """Return a grid of two columns, or of `single_height` inches if there is one panel."""
    if len(panels) == 1:
        return PanelGrid(single_height, panels, note=note)
    return PanelGrid(0.6 + 2.4 * math.ceil(len(panels) / 2), panels, 2, note=note)


def _build_univariate_grid(context: PlotContext, record: FitRecord, column: int) -> PanelGrid:
    marginal_panel = _make_marginal_panel(context, record, column)
    # With random effects, `Marginal` would omit the variance between subjects.
    if context.distribution.d > 1 or "random_effects" in record:
        return PanelGrid(3.4, [marginal_panel])
    if weibull_panel := _make_weibull_panel(context, record):
        return PanelGrid(3.2, [marginal_panel, weibull_panel], 2, widths=(1, 1))
    qq_panel = partial(draw_qq_plot, context=context, record=record)
    return PanelGrid(3.2, [marginal_panel, qq_panel], 2, widths=(3, 2))


def _build_scatter_matrix(context: PlotContext, record: FitRecord, columns: list[int]) -> PanelGrid:
    """Return scatter plots in the lower triangle, and marginal distributions on the diagonal."""
    is_ranked = has_ranked_columns(record)
    paired = columns[: MAX_RANKED_PAIRED_COLUMNS if is_ranked else MAX_PAIRED_COLUMNS]
    panels: list[Panel | None] = []
    for row, column in enumerate(paired):
        panels += [_make_scatter_panel(context, record, other, column) for other in paired[:row]]
        panels.append(_make_marginal_panel(context, record, column))
        panels += [None] * (len(paired) - row - 1)
    note = describe_omitted_columns(paired, columns, record)
    return PanelGrid(5.2 if is_ranked else 6.8, panels, len(paired), shares_axes=True, note=note)


def _build_marginal_grid(context: PlotContext, record: FitRecord, columns: list[int]) -> PanelGrid:
    max_panels = MAX_RANKED_HISTOGRAMS if has_ranked_columns(record) else MAX_HISTOGRAMS
    panels = [_make_marginal_panel(context, record, column) for column in columns[:max_panels]]
    continuous = [j for j in columns if not context.is_discrete(j)]
    if len(continuous) > 1 and len(panels) < max_panels:
        panels.append(_make_scatter_panel(context, record, *continuous[:2]))
    column_count = 2 if len(panels) in (2, 4) else 3
    note = describe_omitted_columns(columns[:max_panels], columns, record)
    return PanelGrid(2.1 * math.ceil(len(panels) / column_count), panels, column_count, note=note)


def _make_marginal_panel(context: PlotContext, record: FitRecord, column: int) -> Panel:
    draw = draw_histogram if context.has_histogram(column) else draw_survival
    return partial(draw, context=context, record=record, column=column)


def _make_scatter_panel(context: PlotContext, record: FitRecord, x: int, y: int) -> Panel:
    return partial(draw_scatter, context=context, record=record, x_column=x, y_column=y)


def _make_weibull_panel(context: PlotContext, record: FitRecord) -> Panel | None:
    plot = compute_weibull_plot(context, record)
    return partial(draw_weibull_plot, plot=plot, name=get_axis_name(record, 0)) if plot else None


def _build_categorical_grids(context: PlotContext, record: FitRecord) -> Iterator[PanelGrid]:
    if context.categorical_columns:
        is_shortened = has_ranked_columns(record) and context.numeric_columns
        max_levels = MAX_RANKED_LEVELS if is_shortened else MAX_FIGURE_LEVELS
        levels, level_count = select_distinguishing_levels(context, max_levels)
        panel = partial(draw_profile, record=record, levels=levels, level_count=level_count)
        yield PanelGrid(0.9 + 0.18 * len(levels), [panel])


def _build_search_grids(context: PlotContext, record: FitRecord) -> Iterator[PanelGrid]:
    panels: list[Panel | None] = []
    if len((trace := get_trace(context, record)).values) > 1:
        panels.append(partial(draw_iterations, trace=trace))
    if len(record["selection"]) > 1:
        panels.append(partial(draw_selection, record=record))
    if panels:
        yield PanelGrid(2.3, panels, len(panels))
