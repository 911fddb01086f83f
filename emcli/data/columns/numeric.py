"""Selection of the numeric columns to fit, with a reason for each exclusion."""

from functools import partial

import numpy as np

from emcli.data.columns import identifiers
from emcli.data.columns.collinearity import find_linear_dependencies
from emcli.data.columns.identifiers import DATES, GENERATED, IDS, ROW_NUMBERS, TIMESTAMPS
from emcli.data.columns.profile import MAX_DISCRETE_VALUES, ColumnProfile, get_column_hints
from emcli.data.resolution import (
    CONSTANT,
    EMPTY,
    TEXT,
    Candidates,
    ColumnSelection,
    match_success_failure_names,
)
from emcli.distributions import get_family
from emcli.errors import EmcliError
from emcli.io import cells
from emcli.io.part import Part
from emcli.io.table import Table
from emcli.spec.schema import NUMBER, POOLED, ColumnSpec, DataSchema
from emcli.text import format_list

FEW_VALUES, NUMBERS_AS_TEXT = "few values", "stored as text"
# The columns with the first of these exclusion reasons that occurs are fitted.
FALLBACK_ORDER = (None, FEW_VALUES, NUMBERS_AS_TEXT, ROW_NUMBERS, TIMESTAMPS, DATES, IDS, CONSTANT)


def select_numeric_columns(
    table: Table,
    draft: DataSchema,
    candidates: Candidates,
    profiles: dict[str, ColumnProfile],
    distribution: str | None,
) -> ColumnSelection:
    """Select the numeric `candidates`. `distribution` defaults to Bernoulli or normal."""
    is_pooled = draft.combination == POOLED
    allow_discrete = is_pooled or get_family(distribution or "normal").support.is_discrete
    reasons = find_numeric_exclusions(table, draft, candidates, profiles, allow_discrete)
    if is_pooled:  # a column of a pooled sample may have one value, or one row
        reasons = {name: None if reason == CONSTANT else reason for name, reason in reasons.items()}
    tiers = (
        [name for name, reason in reasons.items() if reason == tier] for tier in FALLBACK_ORDER
    )
    columns = list(reasons) if candidates.are_explicit else next(filter(None, tiers), [])
    reject_unparsed_cells(table, profiles, reasons, columns)
    if not columns:
        raise _build_no_numeric_error(table, [profiles[name] for name in reasons])
    is_binary = all(profiles[name].values <= {0, 1} for name in columns)
    distribution = distribution or ("bernoulli" if is_binary else "normal")
    exclusion_reasons = {
        name: reason for name, reason in reasons.items() if reason and name not in columns
    }
    has_density = not get_family(distribution).support.is_discrete
    if not is_pooled:
        reject_degenerate_columns(table, {name: profiles[name] for name in columns}, has_density)
        if has_density:
            exclusion_reasons |= find_dependent_columns(table, columns, candidates.are_explicit)
        elif draft.trials and len(columns) == 2:
            exclusion_reasons |= _find_failure_column(table, columns, draft.trials)
    specs = [
        ColumnSpec(name, NUMBER, distribution) for name in columns if name not in exclusion_reasons
    ]
    return ColumnSelection(tuple(specs), exclusion_reasons)


def find_numeric_exclusions(
    table: Table,
    draft: DataSchema,
    candidates: Candidates,
    profiles: dict[str, ColumnProfile],
    allow_discrete: bool,
) -> dict[str, str | None]:
    """Return the reason not to fit each of `candidates` as numeric, or None.

    Unless `allow_discrete`, a column that resembles category codes is excluded.
    """
    layout = table.layout
    generated = identifiers.find_generated_columns(layout.names)

    def find_reason(name: str) -> str | None:
        profile, stored_as = profiles[name], layout.stored_as.get(name)
        if stored_as and stored_as != TEXT:
            return stored_as
        if not profile.is_numeric:
            return TEXT if profile.unparsed else EMPTY
        if name in generated or stored_as:
            return GENERATED if name in generated else NUMBERS_AS_TEXT
        if len(profile.values) == 1:
            return CONSTANT
        hints = get_column_hints(layout, name)
        if reason := identifiers.classify_identifier(hints, profile, bool(draft.frequencies)):
            return reason
        is_continuous = not (allow_discrete or name in candidates.partly_censored)
        return FEW_VALUES if is_continuous and _are_codes(profile) else None

    return {name: find_reason(name) for name in candidates.names}


def _are_codes(profile: ColumnProfile) -> bool:
    """Return whether `profile` has a few repeated values, spaced as category codes are."""
    value_count = len(profile.values)
    if value_count > min(MAX_DISCRETE_VALUES, profile.numeric_count / 3):
        return False
    # The median gap ignores a distant code for missing values, such as 99.
    is_consecutive = value_count == 3 or bool(np.median(np.diff(sorted(profile.values))) == 1)
    return value_count == 2 or (profile.is_integer_valued and is_consecutive)


def describe_discrete_columns(
    selection: ColumnSelection, profiles: dict[str, ColumnProfile]
) -> list[str]:
    """Return a note on the columns excluded as FEW_VALUES, which may be counts or ratings."""
    names = [
        name
        for name, reason in selection.exclusion_reasons.items()
        if reason == FEW_VALUES and len(profiles[name].values) > 2
    ]
    note = (
        f"Not fitted: {format_list(names)}, with at most {MAX_DISCRETE_VALUES} distinct values, "
        "too few for a continuous distribution. To include counts or ratings, use emcli mix, or "
        "name them in -c."
    )
    return [note] if names else []


def reject_unparsed_cells(
    table: Table,
    profiles: dict[str, ColumnProfile],
    reasons: dict[str, str | None],
    fitted: list[str],
) -> None:
    """Raise for a non-numeric cell in a numeric column, so that a typo cannot exclude it."""

    def must_be_numeric(name: str) -> bool:
        error, reason = profiles[name].unparsed, reasons[name]
        if reason == TEXT and error:  # numbers with a unit or an ambiguous separator
            return cells.is_quantity(error.cell) or cells.is_formula(error.cell)
        return reason not in (IDS, GENERATED) and name not in table.layout.stored_as

    checked = {*fitted, *filter(must_be_numeric, reasons)}
    table.read_state.locator.raise_first_error(
        profiles[name].unparsed for name in reasons if name in checked
    )


def find_dependent_columns(table: Table, columns: list[str], are_explicit: bool) -> dict[str, str]:
    """Return the reason for each linearly dependent column. Raise instead if `are_explicit`."""
    dependencies = find_linear_dependencies(table, columns, allow_rounding=not are_explicit)
    if dependencies and are_explicit:
        raise EmcliError(
            f"{table.name}: the column '{dependencies[0].column}' is a linear function of "
            f"{format_list(dependencies[0].sources)}, so the covariance is singular. "
            "Remove it from -c."
        )
    return {
        dependency.column: f"follows from {format_list(dependency.sources)}"
        for dependency in dependencies
    }


def _find_failure_column(table: Table, columns: list[str], trials: float | str) -> dict[str, str]:
    """Return the exclusion reason of the failure counts, if two `columns` sum to `trials`."""
    if not all(table.map(partial(_are_complementary, trials, columns))):
        return {}
    successes, failures = match_success_failure_names(columns) or columns
    return {failures: f"follows from {successes}"}


def _are_complementary(trials: float | str, columns: list[str], part: Part) -> bool:
    total = part.get_values(columns[0]) + part.get_values(columns[1])
    expected = part.get_values(trials) if isinstance(trials, str) else trials
    return bool(((total == expected) | np.isnan(total)).all())


def reject_degenerate_columns(
    table: Table, profiles: dict[str, ColumnProfile], has_density: bool
) -> None:
    """Raise if a column has no values, or is constant and `has_density`."""
    for name, profile in profiles.items():
        if not profile.numeric_count:
            raise EmcliError(
                f"{table.name}: the column '{name}' has no values. Choose another with -c."
            )
        if has_density and len(profile.values) == 1:
            raise EmcliError(
                f"{table.name}: the column '{name}' is constant ({profile.low:.15g}), so its "
                "variance is 0. Choose other columns with -c, or add rows."
            )


def _build_no_numeric_error(table: Table, profiles: list[ColumnProfile]) -> EmcliError:
    errors = [profile.unparsed for profile in profiles if profile.unparsed]
    example = ""
    if error := max(errors, key=lambda error: cells.is_number_like(error.cell), default=None):
        location = table.read_state.locator.format_location(error.row_id).removeprefix(
            f"{table.name}, "
        )
        example = f" ({location}, column '{error.column}', holds '{error.cell}')"
    return EmcliError(
        f"{table.name} has no numeric column to fit{example}. Remove any units from the cells, "
        "set --delimiter or --decimal, or for text use mix, with --dist categorical or none."
    )
