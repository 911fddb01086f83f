"""The tables of bivariate residuals and of distal outcomes."""

from typing import Any

from emcli.report import numbers
from emcli.report.components import get_component_titles, has_warning
from emcli.report.styled_text import Line, render_heading, render_paragraph
from emcli.report.text.tables import Column, ReportStyle, render_table, render_titled_table
from emcli.results.format import FitRecord

MAX_RESIDUALS = 5


def render_residuals(record: FitRecord, style: ReportStyle) -> list[Line]:
    if not has_warning(record, "local-dependence"):
        return []
    entries = record["bivariate_residuals"][:MAX_RESIDUALS]
    stub = Column("", [", ".join(entry["columns"]) for entry in entries], is_text=True)
    columns = [
        Column("chi2", [f"{entry['statistic']:,.1f}" for entry in entries]),
        Column("df", [str(entry["df"]) for entry in entries]),
        Column("chi2 / df", [f"{entry['statistic'] / entry['df']:,.1f}" for entry in entries]),
    ]
    return render_titled_table("Largest bivariate residuals", [stub], columns, style.width)


def render_outcomes(record: FitRecord, style: ReportStyle) -> list[Line]:
    lines, titles = list[Line](), get_component_titles(record)[: record["k"]]
    for outcome in record.get("outcomes", ()):
        columns = []
        for index, level in enumerate(outcome.get("levels", [""])):
            means, errors = (
                [_get_level(values, index) for values in outcome[key]] for key in ("means", "se")
            )
            cells = [
                numbers.format_probability(mean, 3)
                if level
                else numbers.format_number(mean, style.digits, se)
                for mean, se in zip(means, errors, strict=True)
            ]
            columns.append(Column("proportion" if level else "mean", cells, level))
            cells = [
                numbers.format_fixed(se, 3) if level else numbers.format_number(se, style.digits)
                for se in errors
            ]
            columns.append(Column("std. error", cells, level))
        test = (
            "Test of no difference: Wald statistic "
            f"{numbers.format_fixed(outcome['statistic'], 2)} on "
            f"{outcome['df']} df, p-value {numbers.format_p_value(outcome['p_value'])}."
        )
        lines += render_heading(f"Outcome {outcome['column']} (BCH method)", style.width)
        lines += render_table([Column("", titles, is_text=True)], columns, style.width)
        lines += render_paragraph(test, style.width)
    return lines


def _get_level(values: Any, index: int) -> float | None:
    return values[index] if isinstance(values, list) else values
