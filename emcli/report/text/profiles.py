"""Sections that characterize the components: the overview, --profile and --compare."""

from collections.abc import Iterator

import numpy as np

from emcli.report import numbers
from emcli.report.components import (
    get_all_components,
    get_component_labels,
    get_component_noun,
    get_component_titles,
    has_many_columns,
    has_subject_components,
)
from emcli.report.features import (
    Feature,
    describe_state,
    find_distinguishing_features,
    format_component_size,
    list_separating_columns,
)
from emcli.report.styled_text import Line, render_heading, render_paragraph
from emcli.report.text.tables import Column, ReportStyle, render_table, render_titled_table
from emcli.results.format import ColumnProfile, FitRecord


def render_overview(record: FitRecord, style: ReportStyle) -> list[Line]:
    if not has_many_columns(record) or record["k"] < 2 or "on" in record:
        return []
    features, titles = find_distinguishing_features(record), get_component_titles(record)
    rows = []
    for j, (title, component) in enumerate(zip(titles, get_all_components(record), strict=True)):
        size = format_component_size(record, component)
        rows.append((f"{title}: {numbers.format_percent(component['weight'])}, {size}", "", "", ""))
        if j < record["k"]:  # noise has no features
            feature_rows = [_format_feature_row(feature, j) for feature in features[j]]
            rows += feature_rows or [("  no single column", "", "", "")]
            rows += [(f"  {phrase}", "", "", "") for phrase in describe_state(record, j)]
    noun = get_component_noun(record)
    labels, own, others, directions = zip(*rows, strict=True)
    columns = [Column(noun, own), Column("others", others), Column("", directions, is_text=True)]
    title = f"Distinguishing features of each {noun}"
    table = render_titled_table(title, [Column("", labels, is_text=True)], columns, style.width)
    return table + _render_separating_columns(record, style.width)


def _format_feature_row(feature: Feature, component: int) -> tuple[str, str, str, str]:
    own, others = feature.format_values(component)
    return f"  {feature.label}", own, others, "high" if feature.is_high(component) else "low"


def _render_separating_columns(record: FitRecord, width: int) -> list[Line]:
    """Name as many of the most important columns as fit on one line."""
    names = list_separating_columns(record)
    for count in range(len(names), 0, -1):
        lines = render_paragraph(f"Most separating: {', '.join(names[:count])}.", width)
        if len(lines) == 1:
            return lines
    return []


MAX_IMPORTANCE_ROWS = 20


def _render_importance(record: FitRecord, style: ReportStyle) -> list[Line]:
    if not (entries := record.get("column_importance")):
        return []
    shown = entries[:MAX_IMPORTANCE_ROWS]
    stub = Column("", [entry["column"] for entry in shown], is_text=True)
    scores = Column("score", [numbers.format_fixed(entry["score"], 3) for entry in shown])
    noun = get_component_noun(record)
    note = f"1: the column alone determines a row's {noun}. 0: it says nothing about it."
    if len(shown) < len(entries):
        note += f" The highest {len(shown)} of {len(entries):,}; all are in --json."
    return render_titled_table("Column importance", [stub], [scores], style.width, note)


MAX_PROFILE_LEVELS = 4  # overall; each component's mode is shown as well


def render_profile(record: FitRecord, style: ReportStyle) -> list[Line]:
    if not record.get("profile"):
        return []
    rows = [
        row for column in record["profile"] for row in _build_profile_rows(column, style.digits)
    ]
    names, *by_component, overall = zip(*rows, strict=True)
    columns = [
        Column(label, cells, get_component_noun(record))
        for label, cells in zip(get_component_labels(record), by_component, strict=True)
    ]
    columns.append(Column("all rows", overall))
    note = "Means and proportions of the most frequent levels, weighted by responsibility."
    stub = Column("", names, is_text=True)
    table = render_titled_table("Profile", [stub], columns, style.width, note)
    return _render_importance(record, style) + table


def _build_profile_rows(column: ColumnProfile, digits: int) -> Iterator[list[str]]:
    """Yield rows of a label, a cell for each component, and a cell for the whole sample."""
    values = np.array([*column["components"], column["overall"]], float)
    if "levels" not in column:
        finite = values[np.isfinite(values)]
        value_range = float(np.ptp(finite)) if finite.size else 0.0
        # Do not add digits for differences that are only rounding error.
        resolution = (
            10 * value_range if value_range > 1e-12 * np.abs(finite).max(initial=0) else None
        )
        means = np.where(np.abs(values) < 1e-9 * value_range, 0, values)
        yield [
            column["column"],
            *(numbers.format_number(mean, digits, resolution) for mean in means),
        ]
        return
    proportions = np.nan_to_num(values)
    most_frequent = {*np.argsort(-proportions[-1])[:MAX_PROFILE_LEVELS], *proportions.argmax(1)}
    for level in sorted(most_frequent):
        label = f"{column['column']} = {column['levels'][level]}"
        yield [label, *map(numbers.format_percent, values[:, level])]


def render_comparison(record: FitRecord, style: ReportStyle) -> list[Line]:
    if "compare" not in record:
        return []
    comparison, noun = record["compare"], get_component_noun(record)
    units = "Subjects" if has_subject_components(record) else "Rows"
    columns = [
        Column(label, [f"{row[j]:.15g}" for row in comparison["table"]], noun)
        for j, label in enumerate(get_component_labels(record))
    ]
    sentence = f"Adjusted Rand index {comparison['adjusted_rand_index']:.4f}"
    if "cluster_adjusted_rand_index" in comparison:
        sentence += f"; for the clusters, {comparison['cluster_adjusted_rand_index']:.4f}"
    return [
        *render_heading(f"{units} by {comparison['column']} and most probable {noun}", style.width),
        *render_table([Column("", comparison["classes"], is_text=True)], columns, style.width),
        *render_paragraph(sentence + ".", style.width),
    ]
