"""Type inference for mixed-type tables.

A numeric column that --dist does not name stays AUTO: its family is selected later.
"""

from collections import Counter

from emcli.data.columns.categorical import (
    build_binary_specs,
    drop_missing_labels,
    find_categorical_exclusion,
    validate_levels,
)
from emcli.data.columns.numeric import (
    NUMBERS_AS_TEXT,
    find_dependent_columns,
    find_numeric_exclusions,
    reject_degenerate_columns,
    reject_unparsed_cells,
)
from emcli.data.columns.profile import ColumnProfile
from emcli.data.levels import count_labels, infer_levels
from emcli.data.resolution import MAX_CATEGORY_CODES, TEXT, Candidates, ColumnSelection
from emcli.distributions import AUTO
from emcli.errors import EmcliError, UsageError
from emcli.io import cells
from emcli.io.cells import parse_outcomes
from emcli.io.table import Table
from emcli.spec.schema import LEVEL, NUMBER, ColumnSpec, DataSchema
from emcli.text import format_list

MIN_DISTINCT_COUNTS = 4
MAX_TOP_PROPORTION = 0.02  # of the rows at the maximum: counts are unbounded, so it is rare


def select_mixed_columns(
    table: Table,
    draft: DataSchema,
    candidates: Candidates,
    profiles: dict[str, ColumnProfile],
    default: str,
    success_label: str | None,
) -> ColumnSelection:
    """Choose the columns to fit, and a distribution for each.

    `default` is the distribution of the columns that --dist does not name.
    """
    if unfitted := [name for name in candidates.distributions if name not in candidates.names]:
        raise UsageError(
            f"--dist names {format_list(unfitted)}, which is not fitted. Check -c and --exclude."
        )
    na_values = table.read_state.options.na_values
    label_counts = count_labels(
        table, [name for name in candidates.names if name in candidates.read_as_labels]
    )
    reasons = find_numeric_exclusions(table, draft, candidates, profiles, allow_discrete=True)
    numeric = {*candidates.logged, *(draft.censoring.interval or ()), *candidates.partly_censored}
    specs, exclusion_reasons = [], {}
    for name in candidates.names:
        distribution, reason = candidates.distributions.get(name, default), reasons[name]
        is_required = candidates.are_explicit or name in candidates.distributions
        counts = label_counts.get(name, Counter())
        levels = infer_levels(counts, na_values)
        are_midpoints = bool(draft.censoring.bin_width) and profiles[name].is_numeric
        is_response = bool(draft.location_covariates) and is_required and len(levels) > 2
        is_numeric = are_midpoints or name in numeric or (is_response and profiles[name].is_numeric)
        has_exposure = bool(draft.exposure) and candidates.names == (name,)
        may_be_categorical = distribution == AUTO and not (
            is_numeric or (has_exposure and profiles[name].are_counts)
        )
        is_binary_response = bool(draft.location_covariates) and len(levels) == 2
        if may_be_categorical and _is_categorical(profiles[name], reason, levels, counts):
            distribution = "bernoulli" if is_binary_response else "categorical"
        if distribution == "categorical":
            if reason in (None, TEXT, NUMBERS_AS_TEXT):
                reason = find_categorical_exclusion(name, levels, counts)
            spec = ColumnSpec(name, LEVEL, distribution, levels)
        elif distribution == "bernoulli" and name in label_counts:
            success = success_label
            if is_binary_response and not _is_binary(profiles[name], levels):
                success = success_label or levels[1]  # the first level is the reference
            (spec,) = build_binary_specs(
                {name: drop_missing_labels(counts, na_values)}, success, table.name
            )
            spec = spec._replace(distribution=distribution)
        else:
            spec = ColumnSpec(name, NUMBER, distribution)
        if reason and not is_required:
            exclusion_reasons[name] = reason
        else:
            specs.append(spec)
    selection = ColumnSelection(tuple(specs), exclusion_reasons)
    return _validate_selection(table, candidates, profiles, reasons, selection)


def _is_categorical(
    profile: ColumnProfile, reason: str | None, levels: tuple[str, ...], counts: Counter[str]
) -> bool:
    """Return whether a column has words or a few repeated codes, not mistyped numbers."""
    has_few_levels = 0 < len(levels) <= min(MAX_CATEGORY_CODES, max(counts.total() / 3, 2))
    if reason in (TEXT, NUMBERS_AS_TEXT):
        are_quantities = all(map(cells.is_quantity, levels[:100]))
        return has_few_levels or not (are_quantities and len(levels) > MAX_CATEGORY_CODES)
    if profile.unparsed:  # such as 0, 1, 2 and 3+, whereas a typo occurs once
        return has_few_levels and profile.unparsed.occurrences > 1
    return has_few_levels and not _is_count_column(profile, len(levels))


def _is_binary(profile: ColumnProfile, levels: tuple[str, ...]) -> bool:
    """Return whether `levels` are 0 and 1, or labels for them such as no and yes."""
    are_outcomes = all(len(parse_outcomes(level) or "") == 1 for level in levels)
    return len(levels) == 2 and (are_outcomes or profile.values == {0, 1})


def _is_count_column(profile: ColumnProfile, distinct_count: int) -> bool:
    if not (profile.are_counts and profile.low == 0 and distinct_count >= MIN_DISTINCT_COUNTS):
        return False
    count_at_maximum = profile.integer_counts[int(profile.high) :][:1].sum()
    return bool(count_at_maximum <= max(MAX_TOP_PROPORTION * profile.numeric_count, 1))


def _validate_selection(
    table: Table,
    candidates: Candidates,
    profiles: dict[str, ColumnProfile],
    reasons: dict[str, str | None],
    selection: ColumnSelection,
) -> ColumnSelection:
    """Return `selection` without linearly dependent columns. Raise if one cannot be fitted."""
    numbers = [spec for spec in selection.column_specs if spec.kind == NUMBER]
    labels = {spec.name for spec in selection.column_specs if spec.kind != NUMBER}
    numeric_reasons = {name: reason for name, reason in reasons.items() if name not in labels}
    reject_unparsed_cells(table, profiles, numeric_reasons, [spec.name for spec in numbers])
    if not selection.column_specs:
        listing = format_list(
            [f"{name} ({reason})" for name, reason in selection.exclusion_reasons.items()]
        )
        raise EmcliError(f"{table.name} has no column to fit: {listing}. Choose some with -c.")
    for spec in selection.column_specs:
        if spec.kind == LEVEL:
            validate_levels(table, spec.name, spec.levels)
        elif spec.kind == NUMBER:
            has_density = not spec.support.is_discrete
            profile = {spec.name: profiles[spec.name]}
            reject_degenerate_columns(table, profile, has_density)
    continuous = [spec.name for spec in numbers if not spec.support.is_discrete]
    dependent = find_dependent_columns(table, continuous, candidates.are_explicit)
    kept = tuple(spec for spec in selection.column_specs if spec.name not in dependent)
    return ColumnSelection(kept, selection.exclusion_reasons | dependent)


def select_profiled_columns(
    table: Table, schema: DataSchema, candidates: Candidates, profiles: dict[str, ColumnProfile]
) -> list[ColumnSpec]:
    """Return the columns that --profile describes: all but identifiers, dates and free text."""
    profiled = candidates._replace(names=tuple(spec.name for spec in schema.profiled))
    reasons = find_numeric_exclusions(table, schema, profiled, profiles, allow_discrete=True)
    label_counts = count_labels(
        table, [name for name in profiled.names if name in candidates.read_as_labels]
    )
    specs = []
    for name, reason in reasons.items():
        counts = label_counts.get(name, Counter())
        levels = infer_levels(counts, table.read_state.options.na_values)
        is_categorical = _is_categorical(profiles[name], reason, levels, counts)
        if is_categorical and not find_categorical_exclusion(name, levels, counts):
            specs.append(ColumnSpec(name, LEVEL, "categorical", levels))
        elif reason is None:
            specs.append(ColumnSpec(name))
    return specs


def select_outcome_columns(
    table: Table, schema: DataSchema, candidates: Candidates, profiles: dict[str, ColumnProfile]
) -> tuple[ColumnSpec, ...]:
    """Return the columns of --outcome. Numbers, even 0 and 1, have means, and text has levels."""
    names = [spec.name for spec in schema.outcomes]
    label_counts = count_labels(table, [n for n in names if n in candidates.read_as_labels])
    specs = []
    for name in names:
        profile, counts = profiles[name], label_counts.get(name, Counter())
        levels = infer_levels(counts, table.read_state.options.na_values)
        if profile.is_numeric and not _is_categorical(profile, None, levels, counts):
            table.read_state.locator.raise_first_error([profile.unparsed])
        if profile.is_numeric and not profile.unparsed:
            specs.append(ColumnSpec(name))
        else:
            validate_levels(table, name, levels)
            specs.append(ColumnSpec(name, LEVEL, "categorical", levels))
    return tuple(specs)
