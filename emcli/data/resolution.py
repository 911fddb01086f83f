"""Resolution of the column options against a table's header and first rows."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from emcli.data.columns.profile import has_id_name
from emcli.distributions import ALL, takes_trials
from emcli.errors import EmcliError, UsageError
from emcli.io import cells
from emcli.io.cells import fold_text, parse_infinity, parse_outcomes
from emcli.io.column_names import ColumnNames
from emcli.io.layout import Layout
from emcli.io.table import RequiredColumns
from emcli.spec.options import ColumnOptions, IndicatorKind
from emcli.spec.schema import (
    DIMENSIONS,
    LEVEL,
    NUMBER,
    POOLED,
    TRIAL,
    CensoringIndicator,
    CensoringSpec,
    ClassColumn,
    ColumnSpec,
    DataSchema,
)
from emcli.spec.values import Distributions
from emcli.text import format_list
lazy from emcli.data.covariates import add_covariates, add_random_effects

# Reasons for excluding a column. They are values in the JSON.
TEXT, EMPTY, CONSTANT, EXCLUDED = "text", "empty", "constant", "excluded"


class Candidates(NamedTuple):
    """The columns from which the fitted ones are selected."""

    names: tuple[str, ...]
    are_explicit: bool  # the user named them, so each is either fitted or an error
    excluded: tuple[str, ...]  # by --exclude
    kind: str  # NUMBER, LEVEL or TOSS, or ANY_KIND if it varies by column
    distributions: dict[str, str]  # of the columns that --dist names
    logged: tuple[str, ...]
    read_as_labels: tuple[str, ...] = ()  # columns whose text is kept, to infer their levels
    partly_censored: tuple[str, ...] = ()  # with cells such as <5 among exact values


class ColumnSelection(NamedTuple):
    column_specs: tuple[ColumnSpec, ...]
    exclusion_reasons: dict[str, str]  # by column
    combination: str = DIMENSIONS


def resolve_columns(
    source: str, layout: Layout, options: ColumnOptions, dist: Distributions
) -> tuple[DataSchema, Candidates]:
    """Return a draft schema, and the candidates for its fitted columns.

    The draft has every auxiliary column, but no `column_specs` and no levels: those depend on
    all the rows.
    """
    names = ColumnNames(layout.names, source)
    explicit, excluded = names.find_all(options.columns), names.find_all(options.exclude)
    draft = _build_draft_schema(names, options, explicit)
    explicit = tuple(dict.fromkeys((*draft.censoring.columns, *explicit)))
    if options.has_covariates:
        is_fitted = partial(_is_named_individually, options=options, explicit=explicit)
        draft = add_covariates(draft, options, names, is_fitted)
    if options.random_effects:
        draft = add_random_effects(draft, options.random_effects, names)
    unavailable = {*draft.list_numeric_columns(), *draft.list_label_columns(), *excluded}
    unavailable.update(spec.name for spec in draft.outcomes)
    if conflicts := unavailable.intersection(draft.censoring.columns):
        raise EmcliError(f"The column '{conflicts.pop()}' is given to --interval. Name it once.")
    columns = tuple(name for name in explicit or layout.names if name not in unavailable)
    if not columns:
        others = format_list(sorted(unavailable))
        raise EmcliError(f"{source} has no column left to fit besides {others}.")

    may_have_failures = takes_trials(dist.default) and not (dist.by_column or options.trials)
    if may_have_failures and (pair := find_success_failure_columns(layout, columns)):
        columns = explicit = pair[:1]
        draft = draft._replace(failures_column=pair[1])
    has_trials = bool(options.trials or draft.failures_column)
    kind = infer_column_kind(layout, columns, dist, has_trials, options.heads)
    if kind == TRIAL and any(draft.censoring) and not dist.default:
        kind = NUMBER
    distributions = {
        column: distribution
        for pattern, distribution in dist.by_column
        for column in names.find_all([pattern])
    }
    logged = names.find_all(options.log)
    candidates = Candidates(columns, bool(explicit), excluded, kind, distributions, logged)
    label_columns = _find_label_columns(layout, draft, candidates, dist.default)
    return draft, candidates._replace(read_as_labels=label_columns)


def get_columns_to_read(draft: DataSchema, candidates: Candidates) -> RequiredColumns:
    numbers = (
        *candidates.names,
        *draft.described_columns,
        *draft.list_numeric_columns(),
    )
    labels = *candidates.read_as_labels, *draft.list_label_columns()
    return RequiredColumns(tuple(dict.fromkeys(numbers)), tuple(dict.fromkeys(labels)))


def _build_draft_schema(
    names: ColumnNames, options: ColumnOptions, explicit: tuple[str, ...]
) -> DataSchema:
    has_fixed_trials = bool(options.trials and options.trials.isdecimal())
    arguments = {
        "--row-weights": options.row_weights,
        "--sampling-weights": options.sampling_weights,
        "--trials": None if has_fixed_trials else options.trials,
        "--exposure": options.exposure,
        "--known": options.known,
        "--compare": options.compare,
        "--by": options.by,
        "--subject": options.subject,
        "--order-by": options.order_by,
    }
    by_flag = {flag: names.find(name) for flag, name in arguments.items() if name is not None}
    last_flag = {name: flag for flag, name in by_flag.items()}
    for flag, name in by_flag.items():
        has_two_roles = last_flag[name] != flag and flag not in ("--known", "--compare")
        if has_two_roles or _is_named_individually(name, options, explicit):
            raise EmcliError(
                f"The column '{name}' is given to {flag}, so it can have no other role in the "
                "fit. Name it once."
            )
    weights = by_flag.get("--row-weights") or by_flag.get("--sampling-weights")
    classes = {flag: ClassColumn(name, ()) for flag, name in by_flag.items()}
    profiled = names.names if options.profile else []
    outcomes = names.find_all(options.outcome)
    for name in outcomes:
        if _is_named_individually(name, options, explicit):
            raise EmcliError(
                f"The column '{name}' is given to --outcome, so it cannot be fitted too. Name it "
                "once."
            )
    return DataSchema(
        (),
        POOLED if options.pool else DIMENSIONS,
        trials=float(options.trials or 0) if has_fixed_trials else by_flag.get("--trials"),
        weights=weights,
        has_sampling_weights="--sampling-weights" in by_flag,
        exposure=by_flag.get("--exposure"),
        known=classes.get("--known"),
        compare=classes.get("--compare"),
        by=classes.get("--by"),
        profiled=tuple(ColumnSpec(name) for name in profiled if name != weights),
        outcomes=tuple(map(ColumnSpec, outcomes)),
        censoring=resolve_censoring(names, options),
        subject=by_flag.get("--subject"),
        order_by=by_flag.get("--order-by"),
    )


def _is_named_individually(name: str, options: ColumnOptions, explicit: tuple[str, ...]) -> bool:
    """Return whether -c names `name` itself. A range or a pattern skips auxiliary columns."""
    items = {item.strip() for text in options.columns for item in text.split(",")}
    return name in items or explicit == (name,)


def _find_label_columns(
    layout: Layout, draft: DataSchema, candidates: Candidates, default_distribution: str | None
) -> tuple[str, ...]:
    """Return the columns that are categorical or binary, or that may prove to be."""
    untyped = [*draft.described_columns, *(name for name, _ in draft.covariates)]
    if candidates.kind == ANY_KIND:
        untyped += candidates.names
    columns = [name for name in untyped if may_be_categorical_column(layout, name)]
    if candidates.kind in (LEVEL, TRIAL) or default_distribution == "categorical":
        columns += candidates.names
    for name, distribution in candidates.distributions.items():
        if distribution in ("categorical", "bernoulli"):
            columns.append(name)
    return tuple(columns)


ANY_KIND = "any"
MAX_CATEGORY_CODES = 12  # distinct values of a numeric column that is treated as categorical
_SUCCESS_FAILURE_NAMES = (
    ("heads", "tails"), ("head", "tail"), ("h", "t"), ("successes", "failures"),
    ("success", "failure"), ("wins", "losses"), ("正面", "反面"),
)  # fmt: skip
_NON_NUMERIC_OUTCOMES = re.compile(r"[^01.]|^0[01]|^[01]{8}")  # words, lists, long sequences


def infer_column_kind(
    layout: Layout,
    candidates: Sequence[str],
    dist: Distributions,
    has_trials: bool,
    success_label: str | None,
) -> str:
    """Return the type of all `candidates`, or ANY_KIND if it is inferred for each."""
    if dist.varies_by_column:
        return ANY_KIND
    if dist.default == "categorical":
        return LEVEL
    if has_trials:
        return NUMBER
    if dist.default == "bernoulli" or takes_trials(dist.default) or success_label:
        return TRIAL
    is_binary = dist.default in (None, ALL) and _has_binary_outcomes(layout, candidates)
    return TRIAL if is_binary else NUMBER


def may_be_categorical_column(layout: Layout, name: str) -> bool:
    """Return whether the first rows are consistent with `name` being categorical."""
    values = set(_get_first_cells(layout, name))
    return (
        name in layout.stored_as
        or len(values) <= MAX_CATEGORY_CODES
        or not all(map(cells.is_number, values))
    )


def match_success_failure_names(columns: Sequence[str]) -> tuple[str, str] | None:
    """Return (successes, failures) if two of `columns` have such names."""
    by_name = {fold_text(name): name for name in columns}
    pairs = (
        (by_name[a], by_name[b]) for a, b in _SUCCESS_FAILURE_NAMES if a in by_name and b in by_name
    )
    return next(pairs, None)


def _get_first_cells(layout: Layout, name: str) -> list[str]:
    index = layout.names.index(name)
    texts = [row[index].strip() for row in layout.first_rows if index < len(row)]
    return [cell for cell in texts if not cells.is_missing(cell)]


def find_success_failure_columns(
    layout: Layout, candidates: Sequence[str]
) -> tuple[str, str] | None:
    """Return the (successes, failures) columns among `candidates`, if they hold counts."""
    pair = match_success_failure_names(candidates)
    return pair if pair and all(map(cells.is_number, _get_first_cells(layout, pair[0]))) else None


def _has_binary_outcomes(layout: Layout, candidates: Sequence[str]) -> bool:
    """Return whether `candidates` have non-numeric binary outcomes, and no measurements."""
    has_non_numeric = False
    for name in candidates:
        values = _get_first_cells(layout, name)
        outcomes = [cell for cell in values if parse_outcomes(cell)]
        is_row_number = values in (
            [*map(str, range(start, start + len(values)))] for start in (0, 1)
        )
        is_identifier = has_id_name(name) and all(map(str.isalnum, values))
        if 2 * len(outcomes) > len(values):
            has_non_numeric |= any(_NON_NUMERIC_OUTCOMES.search(cell) for cell in outcomes)
        elif any(map(cells.is_number, values)) and not (is_identifier or is_row_number):
            return False
    return has_non_numeric


type Limits = tuple[float | str, float | str]  # numbers or column names


def resolve_censoring(names: ColumnNames, options: ColumnOptions) -> CensoringSpec:
    """Match the censoring, binning and truncation `options` to the columns in `names`."""
    indicators = tuple(
        _resolve_indicator(kind, argument, names)
        for kind, argument in options.indicator_arguments.items()
    )
    censoring = CensoringSpec(indicators=indicators, bin_width=options.bin_width)
    if options.interval:
        low, high = map(names.find, _split_pair("--interval", options.interval, names))
        if low == high:
            raise UsageError(f"--interval names '{low}' twice. Give two columns, LOW,HIGH.")
        censoring = censoring._replace(columns=(low,), interval=(low, high))
    if options.truncated:
        censoring = censoring._replace(limits=_resolve_limits(options.truncated, names))
    return censoring


def _resolve_indicator(
    kind: IndicatorKind, argument: str | tuple[str, str | None], names: ColumnNames
) -> CensoringIndicator:
    column, value = _split_indicator(argument, names) if isinstance(argument, str) else argument
    return CensoringIndicator(kind, names.find(column), value and value.strip())


def _split_indicator(text: str, names: ColumnNames) -> tuple[str, str | None]:
    """Split `text` as COLUMN[=VALUE]. The column name and the value may both contain '='."""
    if text in names or "=" not in text:
        return text, None
    separators = [index for index, character in enumerate(text) if character == "="]
    index = next((index for index in separators if text[:index] in names), separators[0])
    return text[:index], text[index + 1 :]


def _split_pair(flag: str, text: str | tuple[str, str], names: ColumnNames) -> tuple[str, str]:
    """Split `text` as LOW,HIGH, unless it is a tuple. A column name may contain a comma."""
    if not isinstance(text, str):
        return text
    splits = [(text[:i].strip(), text[i + 1 :].strip()) for i, c in enumerate(text) if c == ","]
    if len(splits) > 1:
        splits = [pair for pair in splits if all(_is_limit(side, names) for side in pair)]
    if len(splits) != 1 or not all(splits[0]):
        raise UsageError(f"{flag} {text}: give LOW,HIGH, with one comma between them.")
    return splits[0]


def _parse_limit(text: str) -> float | str:
    """Return `text` as a number or, if it is a column name, unchanged."""
    number = parse_infinity(text) or (
        None if "," in text else cells.parse_number(text, cells.POINT)
    )
    return text if number is None else number


def _is_limit(text: str, names: ColumnNames) -> bool:
    return text in names or not isinstance(_parse_limit(text), str)


def _resolve_limits(argument: str | Limits, names: ColumnNames) -> Limits | None:
    """Return the truncation limits, or None if both are infinite.

    A string in a tuple is always a column name, even if it looks like a number.
    """
    if isinstance(argument, str):
        low_text, high_text = _split_pair("--truncated", argument, names)
        argument = _parse_limit(low_text), _parse_limit(high_text)
    low, high = (names.find(end) if isinstance(end, str) else float(end) for end in argument)
    lowest = -math.inf if isinstance(low, str) else low
    if not lowest < (math.inf if isinstance(high, str) else high):
        shown = ",".join(end if isinstance(end, str) else f"{end:.15g}" for end in (low, high))
        raise UsageError(f"--truncated {shown}: LOW must be below HIGH.")
    return None if (low, high) == (-math.inf, math.inf) else (low, high)
