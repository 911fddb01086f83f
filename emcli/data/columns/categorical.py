"""Selection of categorical and binary columns, and inference of their levels."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from emcli.data.columns.identifiers import GENERATED, IDS, find_generated_columns, is_balanced
from emcli.data.columns.profile import MAX_DISCRETE_VALUES, has_id_name, profile_columns
from emcli.data.levels import count_labels, get_missing_labels, infer_levels, normalize_label
from emcli.data.resolution import (
    CONSTANT,
    EMPTY,
    MAX_CATEGORY_CODES,
    TEXT,
    Candidates,
    ColumnSelection,
)
from emcli.distributions import resolve_trial_family
from emcli.distributions.design import INTERCEPT
from emcli.errors import EmcliError
from emcli.io import cells
from emcli.io.cells import fold_text, parse_outcomes, split_outcome_tokens
from emcli.io.table import Table
from emcli.spec.schema import (
    DIMENSIONS,
    LEVEL,
    ROUND,
    SINGLE_TRIALS,
    TRIAL,
    ClassColumn,
    ColumnSpec,
    Covariate,
    get_terms,
)
from emcli.text import format_count, format_list

MAX_LEVELS = 1000
MAX_DEFAULT_LEVELS = 30
MANY_VALUES = "many values"


def select_categorical_columns(
    table: Table, candidates: Candidates, is_pooled: bool
) -> ColumnSelection:
    """Select the categorical `candidates`. If `is_pooled`, they share their levels."""
    label_counts = count_labels(table, candidates.names)
    na_values = table.read_state.options.na_values
    levels = {name: infer_levels(counts, na_values) for name, counts in label_counts.items()}
    generated = find_generated_columns(table.layout.names)
    exclusion_reasons = {}
    for name, counts in label_counts.items():
        if candidates.are_explicit:
            validate_levels(table, name, levels[name])
        elif name in generated:
            exclusion_reasons[name] = GENERATED
        elif reason := find_categorical_exclusion(name, levels[name], counts):
            exclusion_reasons[name] = reason
    columns = get_remaining_columns(table, candidates, exclusion_reasons, "a few repeated values")
    if is_pooled:
        total = sum((label_counts[name] for name in columns), Counter[str]())
        levels = dict.fromkeys(columns, infer_levels(total, na_values))
    specs = tuple(ColumnSpec(name, LEVEL, "categorical", levels[name]) for name in columns)
    return ColumnSelection(specs, exclusion_reasons)


def find_categorical_exclusion(
    name: str, levels: tuple[str, ...], counts: Counter[str]
) -> str | None:
    """Return the reason not to fit column `name` as categorical, or None."""
    if len(levels) < 2:
        return CONSTANT if levels else EMPTY
    if len(levels) > MAX_DEFAULT_LEVELS or len(levels) == counts.total() > MAX_DISCRETE_VALUES:
        return IDS if has_id_name(name) else MANY_VALUES
    # A code with a few repeated values is a category.
    if has_id_name(name) and not name.lower().endswith("code"):
        level_counts = np.array([counts[level] for level in levels])
        return IDS if len(levels) > MAX_CATEGORY_CODES or is_balanced(level_counts) else None
    return None


def get_remaining_columns(
    table: Table, candidates: Candidates, exclusion_reasons: dict[str, str], description: str
) -> list[str]:
    """Return the `candidates` that are not excluded. Raise if there are none."""
    columns = [name for name in candidates.names if name not in exclusion_reasons]
    if not columns:
        raise EmcliError(
            f"{table.name} has no column of {description}. "
            f"Choose with -c from: {format_list(candidates.names)}."
        )
    return columns


def infer_class_levels(
    table: Table, classes: ClassColumn | None, flag: str, max_levels: int
) -> ClassColumn | None:
    """Return `classes`, the column of `flag`, with its levels."""
    if classes is None:
        return None
    column = classes.column
    counts = count_labels(table, [column])[column]
    levels = infer_levels(counts, table.read_state.options.na_values)
    if flag == "--by":  # every row belongs to a group, and NA may be a region
        keys = set(map(normalize_label, levels))
        levels += tuple(sorted(label for label in counts if normalize_label(label) not in keys))
    _validate_level_count(table, column, len(levels), flag, max_levels)
    return ClassColumn(column, levels)


def validate_levels(table: Table, column: str, levels: tuple[str, ...]) -> None:
    _validate_level_count(table, column, len(levels), "a categorical column", MAX_LEVELS)


def _validate_level_count(
    table: Table, column: str, level_count: int, purpose: str, max_levels: int
) -> None:
    if not 0 < level_count <= max_levels:
        raise EmcliError(
            f"{table.name}: the column '{column}' has {level_count:,} distinct values, and "
            f"{purpose} needs 1 to {max_levels:,}. Choose another column."
        )


MAX_COVARIATE_LEVELS = 100


def infer_covariate_levels(
    table: Table, covariates: tuple[Covariate, ...], label_columns: tuple[str, ...]
) -> tuple[Covariate, ...]:
    """Return `covariates` with the levels of those in `label_columns` that hold text."""
    if not covariates:
        return ()
    columns = [name for name, _ in covariates]
    profiles = profile_columns(table, [name for name in columns if name in label_columns])
    stored_as_text = {name for name, kind in table.layout.stored_as.items() if kind == TEXT}
    categorical = [
        name for name in profiles if name in stored_as_text or not profiles[name].is_numeric
    ]
    na_values = table.read_state.options.na_values
    levels = {
        name: infer_levels(counts, na_values)
        for name, counts in count_labels(table, categorical).items()
    }
    for name, column_levels in levels.items():
        if not 2 <= len(column_levels) <= MAX_COVARIATE_LEVELS:
            level_count = format_count(len(column_levels), "level")
            raise EmcliError(
                f"{table.name}: the covariate '{name}' has {level_count}, "
                f"and a categorical one needs 2 to {MAX_COVARIATE_LEVELS}. Remove it, or recode it."
            )
    covariates = tuple(Covariate(name, levels.get(name, ())) for name in columns)
    names = [INTERCEPT, *get_terms(covariates)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise EmcliError(
            f"{table.name}: two coefficients would both be called '{repeated[0]}'. "
            "Rename that column, or leave it out: there is always an intercept."
        )
    return covariates


NOT_BINARY = "not tosses"


def select_binary_columns(
    table: Table,
    candidates: Candidates,
    success_label: str | None,
    sums_rows: bool,
    splits_sequences: bool,
    family: str | None,
) -> ColumnSelection:
    """Select the binary `candidates`.

    With `sums_rows`, a row's trials are one binomial count. With `splits_sequences`, HHT is three
    observations.
    """
    na_values = table.read_state.options.na_values
    label_counts = {
        name: drop_missing_labels(counts, na_values)
        for name, counts in count_labels(table, candidates.names).items()
    }
    generated = find_generated_columns(table.layout.names)
    exclusion_reasons = {}
    for name, counts in () if candidates.are_explicit else label_counts.items():
        if name in generated:
            exclusion_reasons[name] = GENERATED
        elif reason := _find_binary_exclusion(name, counts, success_label):
            exclusion_reasons[name] = reason
    description = (
        "binary outcomes (0/1, H/T, true/false, yes/no). For other labels give --heads, and for "
        "counts of successes --trials"
    )
    columns = get_remaining_columns(table, candidates, exclusion_reasons, description)
    specs = build_binary_specs(
        {name: label_counts[name] for name in columns}, success_label, table.name
    )

    first = label_counts[columns[0]]
    has_sequences = any(len(specs[0].parse_trials(label) or "") > 1 for label in first)
    if len(columns) > 1 or not has_sequences:
        combination = ROUND if sums_rows and len(columns) > 1 else DIMENSIONS
    elif sums_rows and first.total() > 1:
        combination = ROUND
    else:
        combination = SINGLE_TRIALS if sums_rows or splits_sequences else DIMENSIONS
    distribution = resolve_trial_family(family, is_grouped=combination == ROUND)
    specs = tuple(spec._replace(distribution=distribution) for spec in specs)
    return ColumnSelection(specs, exclusion_reasons, combination)


def drop_missing_labels(counts: Mapping[str, int], na_values: tuple[str, ...]) -> Counter[str]:
    missing = get_missing_labels(na_values)
    labels = (label for label in counts if normalize_label(label) not in missing)
    return Counter({label: counts[label] for label in labels if not cells.is_missing(label)})


def _find_binary_exclusion(
    name: str, counts: Counter[str], success_label: str | None
) -> str | None:
    if not counts:
        return EMPTY
    if has_id_name(name) and len(counts) == counts.total():
        return IDS
    if success_label and fold_text(success_label) in map(fold_text, counts):
        return None
    others = [label for label in counts if not parse_outcomes(label)]
    # A column of counts or of row numbers holds 0, 1 and 10 as well.
    are_counts = len(others) > 1 and all(map(cells.is_number, others))
    is_mostly_other = 2 * sum(counts[label] for label in others) >= counts.total()
    return NOT_BINARY if are_counts or is_mostly_other else None


def build_binary_specs(
    label_counts: Mapping[str, Counter[str]], success_label: str | None, source: str
) -> tuple[ColumnSpec, ...]:
    """Return a spec with the success label of each column in `label_counts`.

    T is success (true) if the column has F, and failure (tails) if it has H. If it has neither, the
    other columns decide.
    """
    if success_label:
        return tuple(
            _build_labeled_spec(name, counts, success_label)
            for name, counts in label_counts.items()
        )
    inferred = {name: _infer_success_letter(counts) for name, counts in label_counts.items()}
    letters = set(inferred.values()) - {None}
    common = letters.pop() if len(letters) == 1 else None
    for name, counts in label_counts.items():
        if not (inferred[name] or common) and any(
            "t" in split_outcome_tokens(label) for label in counts
        ):
            raise EmcliError(
                f"{source}, column '{name}': T could be true or tails, and no F or H shows which. "
                "Pass --heads T if it is true, or --heads H if it is tails."
            )
    return tuple(ColumnSpec(name, TRIAL, heads=inferred[name] or common) for name in label_counts)


def _infer_success_letter(counts: Counter[str]) -> str | None:
    """Return H if `counts` has heads and tails, T if it has true and false, or else None."""
    words = {word for label in counts for word in split_outcome_tokens(label)}
    has_coin_letters = any(word != "t" and set(word) <= set("ht") for word in words if word)
    if has_coin_letters or words & {"heads", "tails"}:
        return "H"
    return "T" if words & {"f", "true", "false"} else None


def _build_labeled_spec(name: str, counts: Counter[str], success_label: str) -> ColumnSpec:
    standard = ColumnSpec(
        name, TRIAL, heads=success_label.upper() if fold_text(success_label) in ("h", "t") else None
    )
    if standard.parse_trials(success_label) == "1" and all(map(standard.parse_trials, counts)):
        return standard
    others = sorted(
        (-count, label)
        for label, count in counts.items()
        if fold_text(label) != fold_text(success_label)
    )
    return ColumnSpec(name, TRIAL, heads=success_label, tails=others[0][1] if others else "")
