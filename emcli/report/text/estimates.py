"""The tables of estimates and correlations."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from emcli.distributions import get_family
from emcli.distributions.base import COEFFICIENTS, LEVELS, REALS
from emcli.distributions.capabilities import HasLocation
from emcli.report import numbers
from emcli.report.components import (
    RecordBlock,
    get_all_components,
    get_blocks,
    get_component_labels,
    get_component_noun,
    get_component_titles,
    get_fitted_columns,
    get_nested,
    get_point_mass_columns,
    has_many_columns,
)
from emcli.report.styled_text import Line
from emcli.report.text.parameters import (
    POINT_MASS,
    WEIGHT_PARAMETER,
    Parameter,
    Values,
    drop_incomparable_moments,
    get_column_label,
    get_parametric_component,
    list_block_parameters,
)
from emcli.report.text.summary import get_confidence_level
from emcli.report.text.tables import Column, ReportStyle, render_titled_table
from emcli.results.format import FitRecord
from emcli.text import format_list

ZERO_TOLERANCE = 1e-8  # relative to the largest sd; a smaller moment is printed as 0
UNCERTAINTY_KEYS = ("se", "ci_low", "ci_high", "p_value")


class EstimateRow(NamedTuple):
    name: str
    detail: str
    cells: list[str]  # one for each component; trailing ones may be omitted
    parameter: Parameter | None = None  # None for a derived value, which has no standard error


def get_uncertainty_titles(record: FitRecord) -> dict[str, str]:
    tail = 50 * (1 - get_confidence_level(record))
    titles = "std. error", f"{tail:.10g}%", f"{100 - tail:.10g}%", "p"
    return dict(zip(UNCERTAINTY_KEYS, titles, strict=True))


def render_estimates(record: FitRecord, style: ReportStyle) -> list[Line]:
    rows = list(_build_estimate_rows(record, style.digits))
    names = [row.name for row in rows]
    without_repeats = [
        n if n != previous else "" for n, previous in zip(names, ["", *names], strict=False)
    ]
    stub = [Column("", without_repeats, is_text=True)]
    if any(row.detail for row in rows):
        stub.append(Column("", [row.detail for row in rows], is_text=True))
    title = "Maximum a posteriori estimates" if "prior" in record else "Estimates"
    columns = list(_build_estimate_columns(record, rows, style.digits))
    note = " ".join(_build_notes(record, rows, style.digits))
    return render_titled_table(title, stub, columns, style.width, note)


def _build_estimate_rows(record: FitRecord, digits: int) -> Iterator[EstimateRow]:
    components = [
        drop_incomparable_moments(record, component) for component in get_all_components(record)
    ]

    def build_row(parameter: Parameter) -> EstimateRow:
        cells = [parameter.format_value(component, digits) for component in components]
        return EstimateRow(parameter.name, parameter.detail, cells, parameter)

    is_mixture = len(components) > 1
    if is_mixture:
        yield build_row(WEIGHT_PARAMETER)
    points = [numbers.format_exact(c["point"]) if "point" in c else "" for c in components]
    if any(points):
        yield EstimateRow("point mass at", "", points)
    for block in get_blocks(record):
        parameters = list_block_parameters(record, block, get_parametric_component(components))
        if "blocks" in record:
            yield EstimateRow(f"[{block.distribution}]", "", [])
        yield from (build_row(p) for p in parameters if not p.is_off_diagonal)
        yield from map(build_row, _select_covariances(parameters, components))
        if "moments" in record:
            yield from _build_moment_rows(record, block, parameters, digits)
    for pair in [] if has_many_columns(record) else find_strongest_pairs(record)[0]:
        cells = [numbers.format_fixed(value, digits) for value in pair.correlations]
        yield EstimateRow("correlation", pair.label, cells)
    if is_mixture:
        if "subjects" in components[0]:
            cells = [numbers.format_fixed(c["subjects"], 1) for c in components]
            yield EstimateRow("subjects", "", cells)
        yield EstimateRow("rows", "", [numbers.format_fixed(c["rows"], 1) for c in components])
        cells = [numbers.format_fixed(c["certainty"], 3) for c in components]
        yield EstimateRow("avg. posterior", "", cells)


def _select_covariances(parameters: list[Parameter], components: list[Values]) -> list[Parameter]:
    """Return the covariances if they have errors to show; otherwise correlations replace them."""
    pairs = [parameter for parameter in parameters if parameter.is_off_diagonal]
    if not get_parametric_component(components).keys() & UNCERTAINTY_KEYS:
        return []
    return [pair for pair in pairs if any(pair.get_value(component) for component in components)]


def _build_moment_rows(
    record: FitRecord, block: RecordBlock, parameters: list[Parameter], digits: int
) -> Iterator[EstimateRow]:
    """Yield the mean and sd in data units, for columns whose parameters do not include them."""
    names = {parameter.name for parameter in parameters} - {POINT_MASS}
    # A single parameter, such as a rate, is interpretable as it is; a shape and a scale are not.
    needs_moments = block.support not in (REALS, LEVELS) and len(names) > 1
    mass_columns, columns = get_point_mass_columns(record), get_fitted_columns(record)
    transformed = mass_columns | set(record.get("log", []))
    for name in ("mean", "sd"):
        for column in block.columns:
            if not (column in transformed or (needs_moments and name not in names)):
                continue
            cells = [
                numbers.format_number(mean, digits, sd)
                if name == "mean"
                else numbers.format_number(sd, digits)
                for mean, sd in _get_moments(record, columns.index(column), column in mass_columns)
            ]
            detail = column if len(columns) > 1 or column in transformed else ""
            yield EstimateRow(name, f"{detail} *" if column in mass_columns else detail, cells)


def _get_moments(record: FitRecord, column: int, has_masses: bool) -> list[list[float]]:
    """Return each component's mean and sd in `column`."""
    moments = np.array([(m["mean"][column], m["sd"][column]) for m in record["moments"]], float)
    if has_masses:  # an all-zero component keeps residuals of the other values
        sds = moments[:, 1]
        largest_sd = sds.max(where=np.isfinite(sds), initial=0)
        moments[np.abs(moments) < ZERO_TOLERANCE * largest_sd] = 0
    return moments.tolist()


def _build_estimate_columns(
    record: FitRecord, rows: list[EstimateRow], digits: int
) -> Iterator[Column]:
    components: list[Values] = [*get_all_components(record)]
    is_mixture = len(components) > 1
    titles = get_component_titles(record)
    for j, (title, component) in enumerate(zip(titles, components, strict=True)):
        cells = [row.cells[j] if j < len(row.cells) else "" for row in rows]
        uncertainties = [key for key in UNCERTAINTY_KEYS if key in component]
        if not uncertainties:
            yield Column(title if is_mixture else "estimate", cells)
            continue
        group = title if is_mixture else ""
        yield Column("estimate", cells, group)
        for key in uncertainties:
            cells = [_format_uncertainty(row.parameter, component, key, digits) for row in rows]
            if key != "p_value" or any(cells):
                yield Column(get_uncertainty_titles(record)[key], cells, group)


def _format_uncertainty(
    parameter: Parameter | None, component: Values, key: str, digits: int
) -> str:
    if parameter is None or (value := parameter.get_value(component[key])) is None:
        return ""
    if key == "p_value":
        return numbers.format_p_value(value)
    if key == "se":
        return parameter.format_error(component[key], digits)
    return parameter.format_value(component[key], digits, scale_source=component)


def _format_links(record: FitRecord) -> str:
    """Return the regression's link functions, each with its responses if there are several."""
    columns_by_link: dict[str, list[str]] = {}
    for block in get_blocks(record):
        family = get_family(block.distribution)
        assert issubclass(family, HasLocation)
        for column in block.columns:
            is_logged = column in record.get("log", [])
            link = "identity, for the log-transformed values" if is_logged else family.link_name
            columns_by_link.setdefault(link, []).append(column)
    if len(columns_by_link) == 1:
        return next(iter(columns_by_link))
    return "; ".join(f"{link} ({format_list(names)})" for link, names in columns_by_link.items())


def _build_notes(record: FitRecord, rows: list[EstimateRow], digits: int) -> Iterator[str]:
    components: list[Values] = [*get_all_components(record)]
    if "masses" in record:
        yield "Point mass: the probability of that exact value."
        if any(row.detail.endswith(" *") for row in rows):
            yield "Only rows marked * include the point masses."
    if "on" in record:
        yield f"Link: {_format_links(record)}."
        for column, label in record.get("reading", {}).get("heads", {}).items():
            yield f"Success: {column} = {label}."
    if "cure" in record:
        yield "Cure: the fraction that never has the event."
    if "exposure" in record:
        yield f"Counts are for one unit of {record['exposure']}."
    is_sample_variance = record.keys().isdisjoint(
        {"prior", "shrinkage", "censoring", "truncated", "random_effects"}
    )
    if len(components) == 1 and "sd" in components[0] and is_sample_variance:
        variance = numbers.format_number(components[0]["sd"][0] ** 2, digits)
        value = f" ({variance})" if len(record["columns"]) == 1 else ""
        parameters = list_block_parameters(record, get_blocks(record)[0], components[0])
        coefficient_count = sum(COEFFICIENTS in parameter.path for parameter in parameters)
        mean_parameter_count = max(coefficient_count // len(components[0]["sd"]), 1)
        yield f"The variance{value} is divided by n, not n - {mean_parameter_count}."
    if "shrinkage" in record and len(components) > 1:
        df = record["shrinkage"]["degrees_of_freedom"]
        yield f"The covariances are shrunk toward a common matrix, which counts as {df:,.0f} rows."
    elif "shrinkage" in record and len(record["shrinkage"]["target"]) > 1:
        yield "The correlations are shrunk toward 0. Pass -k 1 for maximum likelihood."
    if "fixed" in record:
        yield f"Fixed at their initial values: {', '.join(record['fixed'])}."
    if len(components) > 1:
        noun = get_component_noun(record)
        yield f"Avg. posterior: average posterior probability of a {noun}'s assigned rows."


MAX_PAIRS = 10  # all the pairs of five columns
CORRELATION_DECIMALS = 2


class CorrelatedPair(NamedTuple):
    label: str
    correlations: list[float]  # in each component


def render_correlations(record: FitRecord, style: ReportStyle) -> list[Line]:
    """Render the table for many columns. With two columns, the estimates table has the row."""
    pairs, pair_count = find_strongest_pairs(record) if has_many_columns(record) else ([], 0)
    if not pairs:
        return []
    columns = [
        Column(
            label,
            [numbers.format_fixed(p.correlations[j], CORRELATION_DECIMALS) for p in pairs],
            get_component_noun(record),
        )
        for j, label in enumerate(get_component_labels(record)[: record["k"]])
    ]
    if record["k"] == 1:
        columns = [Column("estimate", columns[0].cells)]
    stub = Column("", [pair.label for pair in pairs], is_text=True)
    note = ""
    if pair_count > len(pairs):
        note = f"The strongest {len(pairs)} of {pair_count:,} pairs. The covariances are in --json."
    return render_titled_table("Correlations", [stub], columns, style.width, note)


def find_strongest_pairs(record: FitRecord) -> tuple[list[CorrelatedPair], int]:
    """Return the most correlated pairs, in column order, and the number of nonzero pairs."""
    components, pairs, pair_count = record["components"], [], 0
    weights = np.array([component["weight"] for component in components])
    for block in get_blocks(record):
        for name, value in get_nested(get_parametric_component(components), block.path).items():
            is_matrix = isinstance(value, list) and isinstance(value[0], list)
            if not is_matrix or len(value) < 2:
                continue
            matrices = np.array([get_nested(c, (*block.path, name)) for c in components], float)
            sd = np.sqrt(np.diagonal(matrices, axis1=1, axis2=2))
            first, second = np.triu_indices(len(value), 1)
            by_pair = matrices[:, first, second] / sd[:, first] / sd[:, second]
            strength = weights @ np.abs(np.nan_to_num(by_pair))
            pair_count += int(np.count_nonzero(strength))
            columns = [get_column_label(record, column) for column in block.columns]
            pairs += [
                CorrelatedPair(f"{columns[first[i]]}, {columns[second[i]]}", by_pair[:, i].tolist())
                for i in np.sort(np.argsort(-strength)[:MAX_PAIRS])
                if strength[i] > 0
            ]
    return pairs, pair_count
