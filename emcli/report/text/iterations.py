"""The table of iterations."""

from typing import NamedTuple

from emcli.report import numbers
from emcli.report.components import get_component_labels, has_many_columns
from emcli.report.styled_text import Line
from emcli.report.text.parameters import (
    WEIGHT,
    WEIGHT_PARAMETER,
    Parameter,
    Values,
    drop_incomparable_moments,
    get_parametric_component,
    list_parameters,
)
from emcli.report.text.tables import Column, ReportStyle, count_panels, render_titled_table
from emcli.results.format import FitRecord, Iteration

MAX_LINES = 14  # `--trace auto` elides the middle of a longer run
MAX_BRIEF_LINES = 6  # the same limit, when only the weights are shown
MAX_PANELS = 2
SELF_TRANSITION = "stay"  # the probability of a transition from a state to itself


class TraceTable(NamedTuple):
    stub: list[Column]
    columns: list[Column]


def render_iterations(record: FitRecord, style: ReportStyle) -> list[Line]:
    trace = record.get("trace")
    if not trace or ("derivation" in record and record["derivation"]["solution"]):
        return []
    trace_table, note = None, ""
    if style.shows_every_iteration or not has_many_columns(record):
        trace_table = _build_full_table(record, style)
    if trace_table is None:
        trace_table = _build_brief_table(record, style)
        note = "The other parameters are in --trace all."
    is_accelerated = record["accelerated"] and len(trace) > 1
    title = "Iterations (accelerated)" if is_accelerated else "Iterations"
    return render_titled_table(title, *trace_table, style.width, note)


def _build_full_table(record: FitRecord, style: ReportStyle) -> TraceTable | None:
    """Lay out every parameter by iteration, or else by component. Return None if too wide."""
    component_count = len(get_component_labels(record))
    parameters = list_parameters(record, get_parametric_component(record["trace"][0]["components"]))
    parameters = [parameter for parameter in parameters if not parameter.is_off_diagonal]
    if "transitions" in record:  # the weights are not parameters of a Markov chain
        parameters[0] = Parameter(SELF_TRANSITION, "", (SELF_TRANSITION,), is_probability=True)
    if component_count == 1:
        parameters = [
            parameter for parameter in parameters if parameter.name not in (WEIGHT, SELF_TRANSITION)
        ]
    steps = _select_iterations(record, MAX_LINES, style)
    trace_table = _tabulate_by_iteration(record, steps, parameters, style)
    has_details = any(parameter.detail for parameter in parameters)
    if component_count > 1 and (has_details or count_panels(*trace_table, style.width) > 1):
        steps = _select_iterations(record, MAX_LINES // component_count, style)
        trace_table = _tabulate_by_component(record, steps, parameters, style)
    is_composite = "blocks" in record or "masses" in record
    is_too_wide = count_panels(*trace_table, style.width) > (1 if is_composite else MAX_PANELS)
    return None if is_too_wide and not style.shows_every_iteration else trace_table


def _build_brief_table(record: FitRecord, style: ReportStyle) -> TraceTable:
    """Lay out the log-likelihood, and the weights if they fit."""
    steps = _select_iterations(record, MAX_BRIEF_LINES, style)
    trace_table = _tabulate_by_iteration(record, steps, [WEIGHT_PARAMETER], style)
    if len(trace_table.columns) > 1 and count_panels(*trace_table, style.width) == 1:
        return trace_table
    return TraceTable(trace_table.stub[:1], trace_table.stub[1:])


def _select_iterations(
    record: FitRecord, max_lines: int, style: ReportStyle
) -> list[Iteration | None]:
    """Return the iterations to show in `max_lines`, with None for an elided range."""
    trace, max_lines = record["trace"], max(max_lines, 3)
    if style.shows_every_iteration or len(trace) <= max_lines:
        return list(trace)
    last_count = max(max_lines // 4, 1)
    first_count = max(max_lines - last_count - 2, 1)
    return [*trace[:first_count], None, *trace[-last_count:]]


def get_step_components(record: FitRecord, step: Iteration) -> list[Values]:
    components = [drop_incomparable_moments(record, component) for component in step["components"]]
    for j, row in enumerate(step.get("transitions", ())):
        components[j] = {**components[j], SELF_TRANSITION: row[j]}
    extra_weights = step.get("cure_weight"), step.get("noise_weight")
    return components + [{WEIGHT: weight} for weight in extra_weights if weight is not None]


def _build_iteration_stub(
    record: FitRecord, steps: list[Iteration | None], style: ReportStyle
) -> list[Column]:
    def build_column(title: str, key: str) -> Column:
        values: list[Values | None] = [*steps]
        return Column(
            title, [numbers.format_fixed(v[key], style.decimals) if v else "" for v in values]
        )

    stub = [
        Column("iter", [str(step["iteration"]) if step else "..." for step in steps]),
        build_column("log-likelihood", "log_likelihood"),
    ]
    if "log_posterior" in record["trace"][0]:
        stub.append(build_column("log-posterior", "log_posterior"))
    return stub


def _build_parameter_column(parameter: Parameter, components: list[Values], digits: int) -> Column:
    cells = [parameter.format_value(component, digits) for component in components]
    if parameter.detail:
        return Column(parameter.detail, cells, group=parameter.name)
    return Column(parameter.name, cells)


def _tabulate_by_iteration(
    record: FitRecord,
    steps: list[Iteration | None],
    parameters: list[Parameter],
    style: ReportStyle,
) -> TraceTable:
    names, columns = get_component_labels(record), []
    by_step = [get_step_components(record, step) if step else None for step in steps]
    for parameter in parameters:
        for j, name in enumerate(names):
            history = [components[j] if components else {} for components in by_step]
            column = _build_parameter_column(parameter, history, style.digits)
            if len(names) > 1:
                column = column._replace(title=f"{column.title} {name}")
            if any(column.cells):
                columns.append(column)
    return TraceTable(_build_iteration_stub(record, steps, style), columns)


def _tabulate_by_component(
    record: FitRecord,
    steps: list[Iteration | None],
    parameters: list[Parameter],
    style: ReportStyle,
) -> TraceTable:
    by_step: list[list[Values]] = [
        get_step_components(record, step) if step else [{}] for step in steps
    ]

    def pad_to_component_rows(column: Column) -> Column:
        cells = []
        for cell, components in zip(column.cells, by_step, strict=True):
            cells += [cell] + [""] * (len(components) - 1)
        return column._replace(cells=cells)

    names = [name for step in steps for name in (get_component_labels(record) if step else [""])]
    stub = [
        *map(pad_to_component_rows, _build_iteration_stub(record, steps, style)),
        Column("", names),
    ]
    components = [component for step_components in by_step for component in step_components]
    return TraceTable(
        stub, [_build_parameter_column(p, components, style.digits) for p in parameters]
    )
