"""The panels that show how the fit was found: the iterations, and the candidates' criterion."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from emcli.report.components import DARK_GRAY, LIGHT_GRAY
from emcli.report.plots.context import PlotContext
from emcli.report.plots.drawing import ACCENT_COLOR, FRAMED_LEGEND
from emcli.report.text.selection import (
    describe_criterion,
    get_criterion_key,
    get_selected_candidate,
    get_varying_keys,
)
from emcli.results.format import FitRecord
from emcli.rows import Array

MAX_MARKED_ITERATIONS = 60
# The y axis spans SPAN_FACTOR times the delta of the runner-up at REFERENCE_RANK.
REFERENCE_RANK, SPAN_FACTOR = 3, 4
MIN_CRITERION_RANGE = 30  # three times a decisive difference in BIC


class Trace(NamedTuple):
    name: str  # of the objective
    iterations: list[int]
    values: list[float]


def get_trace(context: PlotContext, record: FitRecord) -> Trace:
    """Return the objective that EM increased, which under a prior is the log-posterior."""
    # The record's trace comes first, since `Fit.plot` evaluates a fit in a run of no iterations.
    if steps := record.get("trace"):
        name = "log-posterior" if "log_posterior" in steps[0] else "log-likelihood"
        values = [step.get("log_posterior", step["log_likelihood"]) for step in steps]
        return Trace(name, [step["iteration"] for step in steps], values)
    states = context.result.run.trace
    name = "log-posterior" if context.result.model.has_prior else "log-likelihood"
    return Trace(name, [*range(len(states))], [state.objective for state in states])


def draw_iterations(axes: Axes, trace: Trace) -> None:
    marker = "o" if len(trace.values) < MAX_MARKED_ITERATIONS else ""
    axes.plot(trace.iterations, trace.values, color=DARK_GRAY, lw=1, marker=marker, ms=2.5)
    axes.set(xlabel="iteration", ylabel=trace.name)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.ticklabel_format(useOffset=False)
    if np.ptp(trace.values) < 0.01:  # do not magnify the last digits of a converged start
        axes.set_ylim(trace.values[-1] - 0.02, trace.values[-1] + 0.01)


def draw_selection(axes: Axes, record: FitRecord) -> None:
    """Draw each candidate's criterion, with a line for each covariance structure if k varies."""
    criterion, x_key = record["criterion"], get_varying_keys(record["selection"])[0]
    y_key = get_criterion_key(criterion)
    selected: Mapping[str, Any] = get_selected_candidate(record)
    lines: dict[str | None, list[Mapping[str, Any]]] = {}
    for candidate in record["selection"]:
        lines.setdefault(candidate["covariance"] if x_key == "k" else None, []).append(candidate)
    for structure, candidates in lines.items():
        is_selected = selected in candidates
        axes.plot(
            [candidate[x_key] for candidate in candidates],
            np.array([candidate[y_key] for candidate in candidates], float),
            color=DARK_GRAY if is_selected else LIGHT_GRAY,
            lw=1 if x_key == "k" else 0,
            marker="o",
            ms=2.5,
            zorder=3 if is_selected else 2,
            label=structure if is_selected and len(lines) > 1 else None,
        )
    axes.plot(selected[x_key], selected[y_key], "o", ms=8, mfc="none", c=ACCENT_COLOR, zorder=4)
    _limit_to_best_candidates(axes, record, x_key)
    axes.set_xlabel(x_key)
    axes.set_ylabel(describe_criterion(criterion).replace(" (", "\n("))
    axes.ticklabel_format(axis="y", useOffset=False)
    if x_key == "k":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    else:
        axes.tick_params("x", rotation=45, rotation_mode="xtick", labelsize=7)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(**FRAMED_LEGEND)


def _limit_to_best_candidates(axes: Axes, record: FitRecord, x_key: str) -> None:
    """Limit the y axis to the best candidates, and mark the others at its edge."""
    y_key = get_criterion_key(record["criterion"])
    sign = -1 if record["criterion"] == "evidence" else 1
    candidates: list[Mapping[str, Any]] = [*record["selection"]]
    x = np.array([candidate[x_key] for candidate in candidates])
    losses = sign * np.array([candidate[y_key] for candidate in candidates], float)
    x, losses = x[np.isfinite(losses)], losses[np.isfinite(losses)]
    if not losses.size:
        return
    best, distinct = losses.min(), np.unique(x)
    deltas = np.array([losses[x == value].min() for value in distinct]) - best
    span = _choose_criterion_span(deltas)
    if losses.max() - best <= span:
        return
    axes.set_ylim(*sorted([sign * (best - 0.08 * span), sign * (best + 1.04 * span)]))
    if (off_scale := distinct[deltas > span]).size:
        axes.plot(
            off_scale, np.full(off_scale.size, sign * (best + span)), "^" if sign > 0 else "v",
            color=DARK_GRAY, mfc="white", ms=4, mew=0.7, label="off scale",
        )  # fmt: skip


def _choose_criterion_span(deltas: Array) -> float:
    """Return the largest delta to show. `deltas` are differences from the best criterion."""
    runners_up = np.sort(deltas)[1:]
    if not runners_up.size:
        return MIN_CRITERION_RANGE
    reference = runners_up[min(REFERENCE_RANK - 1, (runners_up.size - 1) // 2)]
    return max(SPAN_FACTOR * float(reference), MIN_CRITERION_RANGE)
