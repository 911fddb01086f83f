"""The markers, axis labels and names that the figure's panels share."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from emcli.report.components import DARK_GRAY, LIGHT_GRAY, OKABE_ITO, get_axis_name
from emcli.report.plots.axis import POINT_MASS_OFFSET
from emcli.report.plots.context import ABOVE, BELOW, BETWEEN, EXACT, PlotContext
from emcli.report.styled_text import wrap_text
from emcli.results.format import FitRecord
from emcli.rows import Array
from emcli.text import escape_control_characters, truncate_text

SMALL_LABEL_WIDTH = 20  # the characters that fit along a small panel
MAX_LABEL_LENGTH = 24
MANY_POINTS, MAX_VECTOR_POINTS = 500, 2000
# Without a frame, a legend's markers look like data.
FRAMED_LEGEND: dict[str, Any] = {"fontsize": 7, "frameon": True, "edgecolor": LIGHT_GRAY}
ACCENT_COLOR = OKABE_ITO[5]  # of a fitted curve, and of the selected candidate

# By the censoring of x and of y. A triangle points toward the true value.
CENSORING_MARKERS = {
    (ABOVE, EXACT): (">", "greater"),
    (BELOW, EXACT): ("<", "less"),
    (EXACT, ABOVE): ("^", "greater"),
    (EXACT, BELOW): ("v", "less"),
    (BETWEEN, EXACT): ("s", "interval"),
    (EXACT, BETWEEN): ("s", "interval"),
}
BOTH_CENSORED_MARKER = "D", "both"


def draw_points(axes: Axes, points: Array, censoring: Array, colors: Array, size: float) -> None:
    """Draw `points` (2, m): exact ones as dots, and censored ones as hollow markers."""
    is_drawn, is_rasterized = ~np.isnan(points).any(0), len(colors) > MAX_VECTOR_POINTS
    is_exact = (censoring == EXACT).all(0)
    x, y = points[:, is_drawn & is_exact]
    axes.scatter(x, y, size, colors[is_drawn & is_exact], alpha=0.6, lw=0, rasterized=is_rasterized)
    handles = {}
    for x_kind, y_kind in np.unique(censoring[:, is_drawn & ~is_exact], axis=1).T.tolist():
        marker, description = CENSORING_MARKERS.get((x_kind, y_kind), BOTH_CENSORED_MARKER)
        has_kind = is_drawn & (censoring[0] == x_kind) & (censoring[1] == y_kind)
        x, y = points[:, has_kind]
        axes.scatter(
            x, y, 2 * size, marker=marker, facecolors="none", edgecolors=colors[has_kind],
            lw=0.6, rasterized=is_rasterized,
        )  # fmt: skip
        handles[marker] = Line2D(
            [], [], ls="", marker=marker, ms=4, mfc="none", mew=0.6, color=DARK_GRAY,
            label=f"censored ({description})",
        )  # fmt: skip
    if handles:
        axes.legend(
            handles=[*handles.values()], fontsize=7, loc="lower left", bbox_to_anchor=(0, 1),
            ncols=2, borderpad=0, handletextpad=0,
        )  # fmt: skip


def add_exact_x(y_censoring: Array) -> Array:
    """Return the `censoring` (2, m) of `draw_points` for points whose x is exact."""
    return np.array([np.full_like(y_censoring, EXACT), y_censoring])


def label_axis(
    axes: Axes,
    dimension: Literal["x", "y"],
    context: PlotContext,
    record: FitRecord,
    column: int,
    with_masses: bool = True,
) -> None:
    """Label an axis with the name of `column`, and with ticks in data units."""
    mpl_axis = axes.xaxis if dimension == "x" else axes.yaxis
    axis = context.get_axis(column)
    axis = axis if with_masses else axis._replace(masses=())
    label = context.format_axis_label(column, format_name(get_axis_name(record, column)))
    is_small_panel = context.distribution.d > 2
    if is_small_panel:
        parts = label.replace(" (", "\n(").split("\n")
        lines = [line for part in parts for line in wrap_text(part, SMALL_LABEL_WIDTH, True)]
        mpl_axis.set_label_text("\n".join(lines), fontsize=7)
    else:
        mpl_axis.set_label_text(label)
    if not (axis.is_log or axis.displaced_masses):
        if context.is_discrete(column):
            mpl_axis.set_major_locator(MaxNLocator("auto", integer=True))
        return
    ticks = (
        axis.compute_log_ticks() if axis.is_log else MaxNLocator(4).tick_values(axis.low, axis.high)
    )
    values = np.array([t for t in ticks if axis.low <= t <= axis.high])
    if is_small_panel and len(values) > 3:
        values = values[::2]
    start, end = axis.ends
    for position in axis.displaced_masses.values():  # remove ticks that would overlap their labels
        distances = np.abs(axis.transform(values) - position)
        values = values[distances > 2 * POINT_MASS_OFFSET * (end - start)]
    values = np.array([*values, *axis.displaced_masses])
    mpl_axis.set_ticks(axis.to_positions(values), format_ticks(values))


def format_ticks(values: Iterable[float]) -> list[str]:
    return [f"{value:.10g}" for value in values]


def format_name(name: str) -> str:
    """Return a name from the data, made printable and short enough for a label."""
    return truncate_text(escape_control_characters(name))


def shorten_name(name: str) -> str:
    """Elide the middle of a long `name`, since similar names tend to differ at an end."""
    name, half = escape_control_characters(name), MAX_LABEL_LENGTH // 2
    return name if len(name) <= MAX_LABEL_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
