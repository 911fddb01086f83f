"""The calculations that --explain prints: an estimate's derivation, or EM's E-steps and M-steps."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from emcli.report import numbers
from emcli.report.components import get_component_labels, get_component_noun, get_fitted_columns
from emcli.report.styled_text import Line, render_heading, render_paragraph
from emcli.report.text.iterations import get_step_components
from emcli.report.text.parameters import SUM_OF_WEIGHTS, get_parametric_component, list_parameters
from emcli.report.text.tables import Column, ReportStyle, render_table
from emcli.results.format import FitRecord, Iteration, Parameters, SharedParameters, Working


def render_derivation(record: FitRecord, style: ReportStyle) -> list[Line]:
    if not (derivation := record.get("derivation")):
        return []
    width, sums = style.width, dict(derivation["sums"])
    sums[SUM_OF_WEIGHTS] = sums.pop("n")
    values = {}
    for term in list_parameters(record, sums):
        name = "n" if term.name == SUM_OF_WEIGHTS else term.label
        values[name] = f"{term.get_value(sums):.{style.digits + 1}g}"
    stub = Column("", list(values), is_text=True)
    solution = [_substitute_values(formula, values) for formula in derivation["solution"]]
    no_closed_form = (
        "There is no closed form, so Newton's method finds where the derivatives are 0."
    )
    sections = {
        "Log-likelihood": [f"L = {derivation['log_likelihood']}"],
        "Derivatives, which are 0 at the maximum": derivation["derivatives"],
        "Solution": solution or [no_closed_form],
    }
    lines = list[Line]()
    for title, formulas in sections.items():
        lines += render_heading(title, width)
        for formula in formulas:
            lines += render_paragraph(formula, width)
    lines += render_heading("Sums at the solution", width)
    return lines + render_table([stub], [Column("value", list(values.values()))], width)


def _substitute_values(formula: str, values: dict[str, str]) -> str:
    """Append `formula` with its sums' `values`, unless several columns have their own."""
    names = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    expression = formula.partition(" = ")[2]
    substituted = re.sub(rf"(?<!\w)({names})(?!\w)", lambda match: values[match[0]], expression)
    is_numeric = not re.search("[A-Za-z]", re.sub(r"sqrt|\de[-+]", "", substituted))
    return f"{formula} = {substituted}" if is_numeric else formula


def render_worked_steps(record: FitRecord, style: ReportStyle) -> list[Line]:
    lines, width = list[Line](), style.width
    for before, step in pairwise(record.get("trace", [])):
        if "working" not in step:
            break
        number, working = step["iteration"], step["working"]
        if len(working["sums"]) > 1:
            noun = get_component_noun(record)
            title = f"Iteration {number}, E-step: each {noun}'s density f and responsibility r"
            lines += render_heading(title, width)
            if "transitions" in before:
                lines += [*_render_chain(record, before, "A from", style), []]
            lines += _render_responsibilities(record, before, working, style)
        lines += render_heading(f"Iteration {number}, M-step: sums over all rows", width)
        lines += _render_sums(record, working["sums"], style)
        if counts := working.get("expected_counts"):
            lines += [[], *_render_chain(record, counts, "expected transitions from", style)]
        lines += render_paragraph(working.get("formulas", ""), width, "dim")
        if "q" in step:
            lines += _render_jensen_bound(before, step, style)
    return lines


def _render_responsibilities(
    record: FitRecord, before: Iteration, working: Working, style: ReportStyle
) -> list[Line]:
    rows = working["rows"]
    columns = [
        Column(title, [_format_data_value(row["values"][j]) for row in rows])
        for j, title in enumerate(get_fitted_columns(record))
    ]
    if "trials" in rows[0]:
        columns.append(Column("trials", [_format_data_value(row["trials"]) for row in rows]))
    are_independent = not record.keys() & {"subject", "transitions"}
    if are_independent:
        columns.append(Column("rows", [_format_data_value(row["count"]) for row in rows]))
    labels = get_component_labels(record)
    weights = [entry["weight"] for entry in get_step_components(record, before)]
    entries: list[Mapping[str, Any]] = [*rows]
    for key, symbol in (("densities", "f"), ("forward", "alpha"), ("backward", "beta")):
        for j, label in enumerate(labels if key in rows[0] else ()):
            cells = [numbers.format_number(row[key][j], style.digits) for row in entries]
            columns.append(Column(f"{symbol} {label}", cells))
    if are_independent and "densities" in rows[0]:
        totals = np.array([row["densities"] for row in rows], float) @ weights
        columns.append(Column("sum w f", [numbers.format_number(x, style.digits) for x in totals]))
    for j, label in enumerate(labels):
        cells = [
            numbers.format_probability(row["responsibilities"][j], style.digits) for row in rows
        ]
        columns.append(Column(f"r {label}", cells))
    lines = render_table(columns[:1], columns[1:], style.width)
    omitted_count = record["n"] - sum(row["count"] for row in rows)
    if omitted_count > 0.5:
        lines += render_paragraph(f"... and {omitted_count:,.15g} more rows", style.width, "dim")
    formula = _describe_e_step(record, working, weights, style.digits)
    return lines + render_paragraph(formula, style.width, "dim")


def _describe_e_step(record: FitRecord, working: Working, weights: list[float], digits: int) -> str:
    if "transitions" in record:
        formula = (
            "alpha(j) = f(j) times the sum over i of the previous alpha(i) A(i, j), from the "
            "initial probabilities. beta(i) = the sum over j of A(i, j) times the next f(j) "
            "beta(j), from 1 at the end. r = alpha beta / sum alpha beta."
        )
        return formula + " Here both are rescaled, so that alpha sums to 1." * working["scaled"]
    shown = ", ".join(numbers.format_probability(weight, digits) for weight in weights)
    formula = f"r = w f / sum w f, with weights w = {shown}."
    if "subject" in record:
        return f"For one subject. Its f is the product of its rows', and {formula}"
    return formula


def _render_chain(
    record: FitRecord, chain: SharedParameters, title: str, style: ReportStyle
) -> list[Line]:
    """Render the transitions and first states of `chain`: probabilities, or expected counts."""
    labels = get_component_labels(record)
    by_title = {
        f"to {label}": [row[j] for row in chain["transitions"]] for j, label in enumerate(labels)
    } | {"initial": chain["initial_probabilities"]}
    columns = [
        Column(name, [numbers.format_fixed(value, style.digits) for value in values])
        for name, values in by_title.items()
    ]
    return render_table([Column(title, labels, is_text=True)], columns, style.width)


def _format_data_value(value: float | str | None) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.15g}" if numbers.is_defined(value) else ""


def _render_sums(record: FitRecord, sums: list[Parameters], style: ReportStyle) -> list[Line]:
    terms = list_parameters(record, get_parametric_component(sums))
    stub = Column("", [term.label for term in terms], is_text=True)
    # One extra digit, so that a ratio of two sums reproduces every digit of the estimate.
    columns = [
        Column(
            f"{get_component_noun(record)} {label}",
            [term.format_value(totals, style.digits + 1) for term in terms],
        )
        for label, totals in zip(get_component_labels(record), sums, strict=True)
    ]
    return render_table([stub], columns, style.width)


def _render_jensen_bound(before: Iteration, step: Iteration, style: ReportStyle) -> list[Line]:
    if "log_posterior" in step:
        objective, old, new = "log-posterior", before["log_posterior"], step["log_posterior"]
    else:
        objective, old, new = "log-likelihood", before["log_likelihood"], step["log_likelihood"]
    caption = f"Q = {step['q']:.{style.digits}f}. Old {objective} <= Jensen bound <= new:"
    values = " <= ".join(f"{value:.{style.digits}f}" for value in (old, step["lower_bound"], new))
    return render_paragraph(caption, style.width) + render_paragraph(values, style.width)
