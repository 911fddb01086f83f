"""Loading: read the inputs, infer the schema, and encode the rows."""

from collections.abc import Sequence
from functools import partial

from emcli.data.columns.categorical import (
    MAX_LEVELS,
    infer_class_levels,
    select_binary_columns,
    select_categorical_columns,
)
from emcli.data.columns.censoring import (
    check_unused_indicator,
    describe_class_gaps,
    detect_interval_columns,
    restrict_censoring,
    substitute_interval_midpoints,
    validate_indicators,
)
from emcli.data.columns.frequencies import find_frequency_column, suggest_frequency_weights
from emcli.data.columns.numeric import describe_discrete_columns, select_numeric_columns
from emcli.data.columns.panels import suggest_subject
from emcli.data.columns.profile import ColumnProfile, profile_columns
from emcli.data.columns.special_values import apply_special_values
from emcli.data.groups import prepare_groups
from emcli.data.prepared import PreparedData
from emcli.data.resolution import (
    EXCLUDED,
    Candidates,
    ColumnSelection,
    get_columns_to_read,
    resolve_columns,
)
from emcli.distributions import ALL, AUTO, takes_trials
from emcli.errors import Progress, UsageError
from emcli.io.column_names import ColumnNames
from emcli.io.layout import Layout
from emcli.io.locations import format_total_notes
from emcli.io.part import Part
from emcli.io.sources import Input
from emcli.io.table import RequiredColumns, Table, read_table
from emcli.parallel import Backend
from emcli.spec.options import MAX_COMPONENTS, ColumnOptions, FitOptions
from emcli.spec.schema import LEVEL, NUMBER, POOLED, TRIAL, DataSchema
from emcli.text import format_count, format_list
lazy from emcli.data.columns.mixed import (
    select_mixed_columns,
    select_outcome_columns,
    select_profiled_columns,
)
lazy from emcli.data.covariates import add_levels

MAX_GROUPS = 100_000


def load_data(
    inputs: Sequence[Input],
    options: FitOptions,
    backend: Backend,
    progress: Progress,
    default_columns: tuple[str, ...] = (),
) -> PreparedData:
    """Read `inputs`, infer their schema, and encode the rows of each group.

    `default_columns` are fitted if `options` name no columns and the table has them all.
    """

    def resolve_options(source: str, layout: Layout) -> tuple[DataSchema, Candidates]:
        names = ColumnNames(layout.names, source)
        column_options = _apply_default_columns(options.columns, default_columns, names)
        draft, candidates = resolve_columns(source, layout, column_options, options.model.dist)
        return draft._replace(is_markov=options.command == "hmm"), candidates

    def choose_columns_to_read(source: str, layout: Layout) -> RequiredColumns:
        return get_columns_to_read(*resolve_options(source, layout))

    table = read_table(inputs, options.reading, choose_columns_to_read, backend, progress)
    evidence = table.read_state
    notes = [*evidence.notes, *format_total_notes(evidence.left_out, evidence.locator)]
    draft, candidates = resolve_options(table.name, table.layout)
    described = {*candidates.names, *draft.described_columns}
    profiles = profile_columns(table, described, draft.frequencies)
    censoring, partly_censored = detect_interval_columns(table, draft, candidates, profiles)
    draft = draft._replace(
        censoring=censoring, na_values=options.reading.na_values, decimal=table.decisions.decimal
    )
    candidates = candidates._replace(partly_censored=partly_censored)
    validate_indicators(table, censoring.indicators)
    if censoring.columns:
        table = substitute_interval_midpoints(table, censoring)
        profiles |= profile_columns(table, censoring.columns, draft.frequencies)
    if weights := not draft.has_units and find_frequency_column(table, draft, candidates):
        draft = draft._replace(weights=weights)
        remaining = tuple(name for name in candidates.names if name != weights)
        candidates = candidates._replace(names=remaining)
        profiles = profile_columns(table, profiles.keys(), weights)
        notes.append(f"'{weights}' is used as frequency weights. To fit it, name it in -c.")
    selection = _select_columns(table, draft, candidates, profiles, options)
    if not draft.weights:
        notes += suggest_frequency_weights(candidates, profiles, selection.exclusion_reasons)
    if not (draft.weights or draft.subject):
        notes += suggest_subject(table.layout, draft)
    notes += describe_discrete_columns(selection, profiles)

    schema = _complete_schema(table, draft, candidates, selection)
    if draft.profiled:
        schema, profile_notes = _complete_profiled_columns(table, schema, candidates, profiles)
        notes += profile_notes
    if draft.outcomes:
        schema = schema._replace(
            outcomes=select_outcome_columns(table, schema, candidates, profiles)
        )
    notes += describe_class_gaps(schema)
    is_censored = censoring.indicators or {*censoring.columns} & {*schema.columns}
    schema = apply_special_values(table, schema, profiles, candidates.logged, options)
    groups = prepare_groups(table, schema, options.columns.missing, backend)
    if schema.frequencies and any(group.has_fractional_weights for group in groups):
        notes.append(
            f"'{schema.weights}' has fractions, and --row-weights takes them as numbers of "
            "observations. If they are survey weights, pass them to --sampling-weights instead."
        )
    return PreparedData(
        table.name if len(inputs) == 1 else format_count(len(inputs), "file"),
        schema,
        groups,
        selection.exclusion_reasons | dict.fromkeys(candidates.excluded, EXCLUDED),
        tuple(notes),
        evidence.locator,
        () if is_censored else check_unused_indicator(schema, table.layout, candidates.excluded),
    )


def _apply_default_columns(
    options: ColumnOptions, defaults: tuple[str, ...], names: ColumnNames
) -> ColumnOptions:
    if options.columns or options.pool:
        return options
    excluded = names.find_all(options.exclude)
    are_available = all(name in names and names.find(name) not in excluded for name in defaults)
    return options._replace(columns=defaults) if are_available else options


def _select_columns(
    table: Table,
    draft: DataSchema,
    candidates: Candidates,
    profiles: dict[str, ColumnProfile],
    options: FitOptions,
) -> ColumnSelection:
    """Dispatch on `candidates.kind`."""
    family, success_label = options.model.dist.default, options.columns.heads
    is_pooled = draft.combination == POOLED
    if candidates.kind == NUMBER:
        if draft.trials:
            family = family if takes_trials(family) else "binomial"
        elif family == ALL:
            family = None
        return select_numeric_columns(table, draft, candidates, profiles, family)
    if candidates.kind == LEVEL:
        return select_categorical_columns(table, candidates, is_pooled)
    if candidates.kind == TRIAL:
        sums_rows = takes_trials(family) and not is_pooled
        return select_binary_columns(
            table, candidates, success_label, sums_rows, not options.is_mixture, family
        )
    if is_pooled:
        raise UsageError("--pool makes one sample of the columns. Name its distribution in --dist.")
    return select_mixed_columns(table, draft, candidates, profiles, family or AUTO, success_label)


def _complete_schema(
    table: Table, draft: DataSchema, candidates: Candidates, selection: ColumnSelection
) -> DataSchema:
    """Return `draft` with its fitted columns, and the levels of its classes and covariates."""
    schema = draft._replace(
        column_specs=selection.column_specs,
        combination=POOLED if draft.combination == POOLED else selection.combination,
        known=infer_class_levels(table, draft.known, "--known", MAX_COMPONENTS),
        compare=infer_class_levels(table, draft.compare, "--compare", MAX_LEVELS),
        by=infer_class_levels(table, draft.by, "--by", MAX_GROUPS),
        censoring=restrict_censoring(draft.censoring, selection.column_specs),
    )
    return add_levels(schema, table, candidates.read_as_labels) if schema.covariates else schema


def _complete_profiled_columns(
    table: Table, schema: DataSchema, candidates: Candidates, profiles: dict[str, ColumnProfile]
) -> tuple[DataSchema, list[str]]:
    """Return `schema` with typed --profile columns, and a note on any whose mean is biased."""
    censoring = schema.censoring
    censored = {*(censoring.interval or ())}
    if censoring.indicators or censoring.bin_width:
        censored.update(censoring.columns)
    specs = select_profiled_columns(table, schema, candidates, profiles)
    inexact = [
        spec.name
        for spec in specs
        if spec.name in censored or (not spec.levels and _has_text(table, spec.name))
    ]
    schema = schema._replace(profiled=tuple(spec for spec in specs if spec.name not in inexact))
    note = (
        f"--profile leaves out {format_list(inexact)}: with censored, binned or non-numeric "
        "values, the sample mean would be biased."
    )
    return schema, [note] if inexact else []


def _has_text(table: Table, column: str) -> bool:
    """Return whether `column` has a cell that is neither a number nor missing."""
    return any(table._replace(view=None).map(partial(Part.find_unparsed_cells, name=column)))
