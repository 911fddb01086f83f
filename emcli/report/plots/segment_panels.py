"""The panels for a fit of many columns: the projection and the columns' importance."""

import numpy as np
from matplotlib.axes import Axes

from emcli.report.components import (
    DARK_GRAY,
    NOISE_COLOR,
    get_component_colors,
    get_component_labels,
    get_component_noun,
)
from emcli.report.plots.context import PlotContext
from emcli.report.plots.drawing import MANY_POINTS, MAX_VECTOR_POINTS, shorten_name
from emcli.report.plots.projection import Projection
from emcli.results.format import FitRecord

MAX_IMPORTANCE_BARS = 12
MAX_MARKER_AREA = 150  # in square points


def draw_projection(
    axes: Axes, context: PlotContext, record: FitRecord, projection: Projection
) -> None:
    """Draw the projected rows, colored by most probable component, and label each center."""
    points, colors = context.points, get_component_colors(record)
    x, y = projection.scores
    size = 9 if len(points.counts) < MANY_POINTS else 5
    assignments, areas = points.assignments, np.full(x.size, float(size))
    if not context.continuous_columns:  # identical rows coincide, so the area shows their number
        _, first, inverse = np.unique(x + 1j * y, return_index=True, return_inverse=True)
        counts = np.bincount(inverse, points.counts)
        x, y, assignments = x[first], y[first], assignments[first]
        areas = counts * min(size / counts.min(), MAX_MARKER_AREA / counts.max())
        areas = np.maximum(areas, 3)
    row_colors = np.array(colors)[assignments]
    axes.scatter(x, y, areas, row_colors, alpha=0.6, lw=0, rasterized=x.size > MAX_VECTOR_POINTS)
    labels = get_component_labels(record)
    for label, color, center in zip(labels, colors, projection.centers.T, strict=False):
        box = {"boxstyle": "round,pad=0.3", "fc": "white", "ec": color, "alpha": 0.9}
        text = axes.annotate(
            shorten_name(label),
            center,
            ha="center",
            va="center",
            fontsize=7,
            weight="bold",
            bbox=box,
        )
        text.set_in_layout(False)
    titles = [
        f"discriminant {number} ({proportion:.0%} of the separation)"
        for number, proportion in enumerate(projection.proportions, 1)
    ]
    titles.append("largest remaining variation")
    for axis, title, name in zip(
        (axes.xaxis, axes.yaxis), titles, projection.features, strict=False
    ):
        axis.set_label_text(f"{title}\nincreases with {shorten_name(name)}", fontsize=8)
        axis.set_ticks([])
    axes.set_title("Discriminant projection of the rows", fontsize=9)


def draw_importance(axes: Axes, record: FitRecord) -> None:
    entries = record["column_importance"]
    shown = entries[:MAX_IMPORTANCE_BARS]
    bars = axes.barh(range(len(shown)), [entry["score"] for entry in shown], 0.6, color=NOISE_COLOR)
    axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7, color=DARK_GRAY)
    names = [shorten_name(entry["column"]) for entry in shown]
    axes.set_yticks(range(len(shown)), names, fontsize=8)
    axes.set(xlim=(0, 1), ylim=(max(len(shown), 6) - 0.5, -0.5), xticks=[0, 0.5, 1])
    axes.set_xlabel(f"1 determines\nthe {get_component_noun(record)}", fontsize=8)
    omitted = f"\n({len(shown)} of {len(entries):,})" if len(shown) < len(entries) else ""
    axes.set_title(f"Column importance{omitted}", fontsize=9)
