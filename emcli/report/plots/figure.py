"""--figure: draw the grids of panels under a legend, and encode the figure."""

import io
import logging
import math
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure, SubFigure
from matplotlib.font_manager import get_font_names
from matplotlib.lines import Line2D

from emcli.report.components import get_component_colors, get_component_titles
from emcli.report.plots.context import PlotContext
from emcli.report.plots.drawing import format_name
from emcli.report.plots.layout import PanelGrid, build_panel_grids
from emcli.report.styled_text import get_display_width
from emcli.results.format import FitRecord

FIGURE_WIDTH, LEGEND_ROW_HEIGHT = 7.2, 0.2  # inches
LEGEND_COLUMNS, LEGEND_CHARACTERS = 5, 100  # the most that fit across the figure
RC_PARAMS: dict[str, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # a column may be called $x$
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}
_MISSING_FONT_NOTE = (
    "No installed font has all the characters of the names, so the figure shows boxes for some. "
    "Install a font such as Noto Sans CJK, or save the figure as .svg."
)


class EncodedFigure(NamedTuple):
    content: bytes
    notes: list[str]


def create_styled_figure(context: PlotContext, record: FitRecord) -> Figure:
    """Return the figure of a fit. The user's matplotlib settings are ignored, and restored."""
    with _use_style():
        return _build_figure(context, record)


def encode_figure(figure: Figure, file_format: str) -> EncodedFigure:
    file = io.BytesIO()
    with _use_style(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure.savefig(file, format=file_format, dpi=200)
    lacks_glyphs = any("missing from font" in str(warning.message) for warning in caught)
    notes = [_MISSING_FONT_NOTE] if lacks_glyphs and file_format != "svg" else []
    return EncodedFigure(file.getvalue(), notes)


def encode_fit_figure(
    context: PlotContext, record: FitRecord, file_formats: Iterable[str]
) -> dict[str, EncodedFigure]:
    """Return the figure of a fit in each of `file_formats`, with matplotlib's messages silenced."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        figure = create_styled_figure(context, record)
    return {file_format: encode_figure(figure, file_format) for file_format in file_formats}


def _use_style() -> AbstractContextManager[None]:
    style: Any = ["default", RC_PARAMS | {"font.family": _find_fonts()}]
    return matplotlib.style.context(style)


def _find_fonts() -> list[str]:
    """Return the default font, followed by installed CJK fonts."""
    keywords = ("CJK", "YaHei", "PingFang", "Hiragino", "WenQuanYi", "SimHei")
    installed = [name for name in get_font_names() if any(keyword in name for keyword in keywords)]
    return ["DejaVu Sans", *sorted(installed)[:3]]


def _build_figure(context: PlotContext, record: FitRecord) -> Figure:
    grids, names = build_panel_grids(context, record), get_component_titles(record)
    if context.distribution.d == 1 and not (
        context.has_histogram(0) or "on" in record or context.result.model.latent
    ):
        names = []  # a survival curve shows no components
    names = [*map(format_name, names)]
    longest = max(map(get_display_width, names), default=0)
    legend_columns = max(min(LEGEND_COLUMNS, LEGEND_CHARACTERS // (longest + 8)), 1)
    heights = [grid.height for grid in grids]
    if len(names) > 1:  # a separate row, so that the legend covers no panel
        heights.insert(0, 0.1 + LEGEND_ROW_HEIGHT * math.ceil(len(names) / legend_columns))
    figure = Figure(figsize=(FIGURE_WIDTH, sum(heights)), layout="constrained")
    subfigures = list(figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0])
    if len(names) > 1:
        handles = [Line2D([], [], color=color, lw=3) for color in get_component_colors(record)]
        subfigures.pop(0).legend(handles, names, loc="center", ncols=legend_columns)
    for subfigure, grid in zip(subfigures, grids, strict=True):
        _draw_panel_grid(subfigure, grid)
    return figure


def _draw_panel_grid(subfigure: SubFigure, grid: PanelGrid) -> None:
    row_count = math.ceil(len(grid.panels) / grid.column_count)
    axes_grid = subfigure.subplots(
        row_count,
        grid.column_count,
        squeeze=False,
        sharex="col" if grid.shares_axes else "none",
        width_ratios=grid.widths,
        height_ratios=grid.heights,
    )
    if grid.note:
        subfigure.supxlabel(grid.note, fontsize=8, style="italic")
    gaps = [None] * (axes_grid.size - len(grid.panels))
    for axes, draw in zip(axes_grid.flat, [*grid.panels, *gaps], strict=True):
        if draw is None:
            axes.remove()
            continue
        draw(axes)
        if grid.shares_axes:
            axes.label_outer()
