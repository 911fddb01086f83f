"""The text output of `check`: the verdict, and each significant change."""

import math
from collections.abc import Iterator

from emcli.inference.drift.changes import Change, QuantileChange
from emcli.inference.drift.quantiles import compute_percent_change
from emcli.report.numbers import format_number
from emcli.report.styled_text import Line, render_paragraph, wrap_text
from emcli.results.check import CheckResult
from emcli.text import format_count, format_list

INDENT = "  "
MIN_PRINTED_P_VALUE = 1e-6


def render_check(result: CheckResult, by: str | None, width: int) -> list[Line]:
    """Render `result`. `by` is the name of the grouping column."""
    verdict = (
        "Passed: no change was found in" if result.passed else "Failed: the fit does not hold for"
    )
    title = (
        f"{verdict} {format_count(result.n, 'new row')} "
        f"(fitted to {format_count(result.baseline_n, 'row')})."
    )
    direction = "" if result.direction == "both" else f", direction {result.direction}"
    rule = f"Tolerance {result.tolerance:g} sd, significance {result.significance:g}{direction}."
    lines = render_paragraph(title, width, "bold") + render_paragraph(rule, width, "dim")
    for change in result.changes:
        group = "" if change.group is None else f"{by} = {change.group}, "
        p_value = f"= {change.p_value:.2g}"
        if change.p_value < MIN_PRINTED_P_VALUE:
            p_value = f"< {MIN_PRINTED_P_VALUE:g}"
        heading = f"{group}{format_list(change.columns)}: {change.direction or 'changed'}"
        lines += [[], *render_paragraph(f"{heading} (p {p_value})", width, "bold")]
        tested = f"{_describe_change(change)} ({change.shift:.2f} sd)"
        for detail in (*map(_describe_quantile, change.quantiles), tested):
            lines += [[(INDENT + line, "")] for line in wrap_text(detail, width - len(INDENT))]
    return lines


def _describe_quantile(quantile: QuantileChange) -> str:
    probability, expected, observed, _ = quantile
    name = "median" if probability == 0.5 else f"p{100 * probability:g}"
    return _describe_difference(name, expected, observed)


def _describe_difference(name: str, expected: float, observed: float) -> str:
    percent = compute_percent_change(expected, observed)
    if observed == expected:
        return f"{name} unchanged: {_format_value(observed)}"
    difference = abs(observed - expected)
    amount = _format_value(difference) if percent is None else _format_percent(abs(percent) / 100)
    return (
        f"{name} {amount} {'higher' if observed > expected else 'lower'}: "
        f"{_format_value(observed, difference)}, expected {_format_value(expected, difference)}"
    )


def _describe_change(change: Change) -> str:
    observed, expected, value = change.observed, change.expected, change.value
    if change.kind == "mean":
        return _describe_difference("mean", expected, observed)
    if change.kind == "correlation":
        return f"correlation within components about {observed:.2f}, expected {expected:.2f}"
    if change.kind == "log-density":
        return f"mean log-density of a row {observed:.2f}, expected {expected:.2f}"
    if value is None:
        percentile = 100 * (1 - expected if change.kind == "above" else expected)
        text = f"p{percentile:.6g} of their fitted distribution"
    else:
        text = f"'{value}'" if isinstance(value, str) else _format_value(value)
    relation = {"above": "above ", "below": "at or below "}.get(change.kind, "")
    return (
        f"{_format_percent(observed)} of the values are {relation}{text}, "
        f"expected {_format_percent(expected)}"
    )


def _format_value(value: float, resolution: float | None = None) -> str:
    is_integer = abs(value) < 1e15 and value == math.floor(value)
    return f"{value:.0f}" if is_integer else format_number(value, 4, resolution and resolution * 10)


def _format_percent(proportion: float) -> str:
    """Format to two significant digits, and more near 100%."""
    distance = min(max(100 * min(abs(proportion), abs(1 - proportion)), 0.01), 100)
    decimals = max(1 - math.floor(math.log10(distance)), 0)
    return f"{round(100 * proportion, decimals):,.6g}%"


def describe_untested(result: CheckResult, by: str | None) -> Iterator[str]:
    """Yield one message for each reason that something was not tested."""
    problems = {
        "no-fit": f"Not checked, because there is no fit for their {by}",
        "no-rows": f"Not checked, because no new row has their {by}",
        "too-few-values": "Too few values for any difference to be significant",
    }
    for reason, problem in problems.items():
        names = []
        for _, group, column, n in (entry for entry in result.untested if entry.reason == reason):
            name = " in ".join(f"'{text}'" for text in (column, group) if text is not None)
            names.append(f"{name or 'others'} ({format_count(n, 'row')})" if n else name)
        if names:
            yield f"{problem}: {format_list(names)}."
