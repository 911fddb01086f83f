"""The tables of the parameters that the components share: transitions and random effects."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from emcli.report import numbers
from emcli.report.components import Path, get_component_labels, get_component_titles, get_nested
from emcli.report.styled_text import Line
from emcli.report.text.estimates import get_uncertainty_titles
from emcli.report.text.tables import Column, ReportStyle, render_titled_table
from emcli.results.format import FitRecord


def render_transitions(record: FitRecord, style: ReportStyle) -> list[Line]:
    if "transitions" not in record or record["k"] == 1:
        return []
    states, columns = range(record["k"]), list[Column]()
    for target, label in enumerate(get_component_labels(record)):
        paths = [("transitions", source, target) for source in states]
        columns += _build_columns(record, f"to {label}", paths, style.digits, is_probability=True)
    initial = [numbers.format_probability(p, style.digits) for p in record["initial_probabilities"]]
    durations = [numbers.format_fixed(c["expected_duration"], 1) for c in record["components"]]
    columns += [Column("initial", initial), Column("duration", durations)]
    note = "Duration: the expected number of consecutive rows in the state."
    if numbers.UNDEFINED in durations:
        note += " A dash: it is never left."
    stub = Column("from", get_component_titles(record), is_text=True)
    return render_titled_table("Transition probabilities", [stub], columns, style.width, note)


def render_random_effects(record: FitRecord, style: ReportStyle) -> list[Line]:
    if not (effects := record.get("random_effects")):
        return []
    terms, covariance = effects["terms"], effects["covariance"]
    pairs = [*combinations(range(len(terms)), 2)]
    paths: list[Path] = [("random_effects", "sd", i) for i in range(len(terms))]
    paths += [("random_effects", "covariance", *pair) for pair in pairs]
    labels = [f"sd of {term}" for term in terms]
    labels += [f"covariance of {terms[i]}, {terms[j]}" for i, j in pairs]
    correlations = [
        f"{terms[i]} and {terms[j]} {(covariance[i][j] or 0) / math.sqrt(product):.3f}"
        for i, j in pairs
        if (product := (covariance[i][i] or 0) * (covariance[j][j] or 0)) > 0
    ]
    note = "The sd of the estimates above is that within a subject."
    note += f" Correlations: {'; '.join(correlations)}." if correlations else ""
    columns = [*_build_columns(record, "", paths, style.digits, is_probability=False)]
    stub = Column("", labels, is_text=True)
    return render_titled_table("Random effects", [stub], columns, style.width, note)


def _build_columns(
    record: FitRecord, title: str, paths: Sequence[Path], digits: int, is_probability: bool
) -> Iterator[Column]:
    """Yield the estimates at `paths`, and any errors and limits under the spanning `title`."""
    format_value = numbers.format_probability if is_probability else numbers.format_number
    values: Any = record
    sources = {
        name: values[key] for key, name in get_uncertainty_titles(record).items() if key in record
    }
    for name, source in {"estimate": record, **sources}.items():
        cells = [format_value(get_nested(source, path), digits) for path in paths]
        yield Column(name, cells, title) if sources else Column(title or name, cells)
