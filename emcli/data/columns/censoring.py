"""Detection of columns of intervals, and validation of censoring indicators."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
lazy import shlex

import numpy as np

from emcli.data.bounds import FALSE_KEYS, TRUE_KEYS, BoundsReader
from emcli.data.columns.frequencies import COUNT_NAME
from emcli.data.columns.numeric import find_numeric_exclusions
from emcli.data.columns.profile import ColumnProfile, has_id_name
from emcli.data.levels import count_labels, infer_levels, normalize_label
from emcli.data.resolution import ANY_KIND, Candidates
from emcli.errors import EmcliError, FitWarning
from emcli.io import cells
from emcli.io.cells import Interval, parse_interval
from emcli.io.layout import Layout
from emcli.io.part import Numbers, Part
from emcli.io.table import Table
from emcli.spec.schema import NUMBER, CensoringIndicator, CensoringSpec, ColumnSpec, DataSchema
from emcli.text import format_list, split_words

YEAR_RANGE = 1800, 2100


def detect_interval_columns(
    table: Table, draft: DataSchema, candidates: Candidates, profiles: dict[str, ColumnProfile]
) -> tuple[CensoringSpec, tuple[str, ...]]:
    """Return `draft.censoring` with the `candidates` whose cells are written as intervals.

    Also return those that have comparisons among exact values, and so are never categorical.
    """
    text_columns = [name for name in candidates.names if profiles[name].unparsed]
    if candidates.kind not in (NUMBER, ANY_KIND) or draft.censoring.interval or not text_columns:
        return draft.censoring, ()
    by_part = list(table.map(partial(_count_intervals, text_columns)))
    reasons = find_numeric_exclusions(table, draft, candidates, profiles, allow_discrete=False)
    has_measurements = any(
        reason is None and not COUNT_NAME.fullmatch(name) for name, reason in reasons.items()
    )
    gaps: dict[str, float | None] = {}
    partly_censored = []
    for name in text_columns:
        counts = sum((part[name] for part in by_part), Counter[Interval | None]())
        intervals = [cell for cell in counts if cell]
        is_named = candidates.are_explicit or name in candidates.distributions
        has_numbers = bool(profiles[name].numeric_count) or any(i.low == i.high for i in intervals)
        # Beside other measurements, a column of only bins (age groups) is categorical.
        may_be_codes = has_id_name(name) and any(cell.is_range for cell in intervals)
        is_eligible = is_named or (not may_be_codes and (has_numbers or not has_measurements))
        # A few unparsed cells are tolerated, so that the error points to them.
        is_mostly_intervals = counts.total() + profiles[name].numeric_count > 2 * counts[None]
        is_repeated = (
            counts.total() > len(counts) or len(candidates.names) > 1 or bool(draft.frequencies)
        )
        has_intervals = any(cell.low != cell.high for cell in intervals)
        is_censored = is_eligible and has_intervals and is_mostly_intervals
        if is_censored and _are_unambiguous(intervals, is_named, is_repeated):
            gaps[name] = _compute_class_gap(intervals)
            # Repeated words among the numbers indicate survey answers.
            if has_numbers and counts[None] <= 1 and any(cell.is_comparison for cell in intervals):
                partly_censored.append(name)
    censoring = draft.censoring._replace(
        columns=(*draft.censoring.columns, *gaps),
        class_gaps={name: gap for name, gap in gaps.items() if gap is not None},
    )
    return censoring, tuple(partly_censored)


def _count_intervals(names: Sequence[str], part: Part) -> dict[str, Counter[Interval | None]]:
    """Count each distinct interval in the columns `names`. Other text counts as None."""
    interval_counts = {name: Counter[Interval | None]() for name in names}
    for name, counts in interval_counts.items():
        values, _, texts = part.numbers[name]
        cells = texts.take(np.flatnonzero(np.isinf(values))).count_levels() if texts else {}
        for cell, count in cells.items():
            counts[parse_interval(cell, part.decimal)] += count
            if counts[None] > 100 + part.size / 1000:  # a text column: stop parsing
                counts[None] = part.size
                break
    return interval_counts


def _are_unambiguous(intervals: list[Interval], is_named: bool, is_repeated: bool) -> bool:
    """Return whether `intervals` cannot be dates, scores or codes, which also have dashes."""
    ranges = sorted(cell for cell in intervals if cell.is_range)
    if not ranges:
        return True
    if any(cell.low != cell.high and not cell.is_range for cell in intervals):
        return is_named or all(cell.low <= cell.high for cell in ranges)
    ascending = [cell for cell in ranges if cell.low < cell.high]
    are_bins = len(ascending) > 1 and all(a.high <= b.low for a, b in pairwise(ascending))
    are_years = all(YEAR_RANGE[0] <= end <= YEAR_RANGE[1] for cell in ranges for end in cell[:2])
    covers_range = are_bins and sum(cell.high - cell.low for cell in ascending) >= (
        (ascending[-1].high - ascending[0].low) / 3
    )
    is_plain = ascending == ranges and is_repeated and not are_years
    return covers_range and (is_named or is_plain)


def _compute_class_gap(intervals: list[Interval]) -> float | None:
    """Return 0 for 50-55, 55-60; 1 for 50-54, 55-59; None if the ranges are not bins."""
    ranges = sorted(cell for cell in intervals if cell.is_range)
    gaps = [b.low - a.high for a, b in pairwise(ranges)]
    if not gaps or min(gaps) < 0:
        return None
    gap = float(f"{min(gaps):.6g}")
    is_last_digit = gap > 0 and gap <= 1 and np.log10(gap).is_integer()
    return gap if gap == 0 or is_last_digit else None


def substitute_interval_midpoints(table: Table, censoring: CensoringSpec) -> Table:
    """Return a view of `table` with each interval replaced by its midpoint or finite bound."""
    cell_censoring = censoring._replace(indicators=(), bin_width=None)
    return table._replace(view=partial(_substitute_midpoints, cell_censoring))


def _substitute_midpoints(censoring: CensoringSpec, part: Part) -> Part:
    reader, numbers = BoundsReader(censoring, part, ()), dict(part.numbers)
    for name in censoring.columns:
        numbers[name] = Numbers(reader.read_bounds(name).x, None, numbers[name].raw_text)
    return part._replace(numbers=numbers)


def restrict_censoring(censoring: CensoringSpec, fitted: Sequence[ColumnSpec]) -> CensoringSpec:
    """Validate `censoring` against the `fitted` columns, and restrict it to them."""
    numbers = [spec.name for spec in fitted if spec.kind == NUMBER]
    if censoring.interval and censoring.interval[0] not in numbers:
        raise EmcliError("--interval needs a numeric column. Name a numeric family in --dist.")
    flags: dict[str, object] = {indicator.flag: indicator for indicator in censoring.indicators}
    flags["--bin-width"] = censoring.bin_width
    for flag, value in (flags | {"--truncated": censoring.limits}).items():
        if value and not numbers:
            raise EmcliError(f"{flag} needs a numeric column, and none is fitted. Check -c.")
    if censoring.indicators and len(numbers) > 1:
        raise EmcliError(
            f"{censoring.indicators[0].flag} applies to one numeric column, and the fit has "
            f"{format_list(numbers)}. Choose it with -c or, to fit other columns beside it, "
            "write its censored cells as >100 or <5."
        )
    columns = [name for name in numbers if name in censoring.columns or any(flags.values())]
    gaps = {name: gap for name, gap in censoring.class_gaps.items() if name in columns}
    return censoring._replace(columns=tuple(columns), class_gaps=gaps)


def describe_class_gaps(schema: DataSchema) -> list[str]:
    """Return a note for each column of `schema` whose bins hold rounded values."""
    return [
        f"The bins of '{name}' are {gap:g} apart, so its values are treated as rounded: each "
        f"bin extends {gap / 2:g} beyond its written bounds. To override this, write [low,high)."
        for name, gap in schema.censoring.class_gaps.items()
        if gap
    ]


MAX_INDICATOR_LEVELS = 4

# These patterns match lowercase words that are separated by single spaces.
_CENSORING_NAME = r"(?<!un)(?<!not )(?<!non )(cens(?!us)|cnsr)|\b(non ?detects?|bdl|blq|bloq)\b"
_NO_EVENT_NAME = (
    r"alive|surviv|\b(surv|cen|csr|lived?|living|active|ongoing|running|working|retained|stayed"
    r"|cured|free|lost|ltfu|withdr\w+|drop ?out|suspen\w+|run ?out|no|not|non|nd|below|lod|loq)\b"
)
_STATUS_NAME = (
    r"\b(f?status|fustat|events?|died|dead|deaths?|delta|fail(ed|ure)?|relapsed?|alive|survived"
    r"|detect(ed)?)$"
)
_TIME_NAME = r"time|dur|surv|days|weeks|months|years|hours|tenure|^t ?\d?$"


def validate_indicators(table: Table, indicators: tuple[CensoringIndicator, ...]) -> None:
    """Reject a VALUE that no row has, and a bare --event whose column may mark censoring."""
    for indicator in indicators:
        _, column, value = indicator
        is_ambiguous = indicator.kind == "event" and _has_matching_name(
            rf"{_NO_EVENT_NAME}|{_CENSORING_NAME}", re.sub(r"(?i)no[nt][\W_]?cens", "", column)
        )
        if value is None and not is_ambiguous:
            continue
        levels = infer_levels(
            count_labels(table, [column])[column], table.read_state.options.na_values
        )
        observed = f"Its values are: {format_list(levels) or 'none'}."
        if value is None:
            true_level = next(
                (level for level in levels if normalize_label(level).lower() in TRUE_KEYS), "VALUE"
            )
            explicit = shlex.quote(f"{column}={true_level}")
            censored = shlex.quote(column) if _are_boolean(set(levels)) else explicit
            raise EmcliError(
                f"--event {column} is ambiguous: the name suggests that '{column}' marks the rows "
                f"without an event. If it does, pass --censored {censored}, or --left-censored "
                f"{censored} for values below a limit. If it marks the events, pass --event "
                f"{explicit}. {observed}"
            )
        if normalize_label(value) not in map(normalize_label, levels):
            raise EmcliError(
                f"{indicator.flag} {indicator.argument}: no row has '{value}' in '{column}'. "
                f"{observed}"
            )


def check_unused_indicator(
    schema: DataSchema, layout: Layout, excluded: tuple[str, ...]
) -> tuple[FitWarning, ...]:
    """Return a warning if `schema` ignores a column that looks like a censoring indicator."""
    numeric = [spec for spec in schema.column_specs if spec.kind == NUMBER]
    is_lifetime = (
        len(numeric) == len(schema.column_specs) == 1
        and not schema.trials
        and (numeric[0].support.ends[0] == 0 or _has_matching_name(_TIME_NAME, numeric[0].name))
    )
    pattern = f"{_CENSORING_NAME}|{_STATUS_NAME}" if is_lifetime else _CENSORING_NAME
    assigned = {*schema.list_numeric_columns(), *schema.list_label_columns()} - {*schema.columns}
    for index, column in enumerate(layout.names):
        if column in assigned or column in excluded or not _has_matching_name(pattern, column):
            continue
        fitted = [spec.name for spec in numeric if spec.name != column]
        levels = {row[index].strip() for row in layout.first_rows if index < len(row)}
        levels = {level for level in levels if not cells.is_missing(level)}
        if fitted and 0 < len(levels) <= MAX_INDICATOR_LEVELS:
            return (FitWarning("unused-indicator", _format_warning(fitted, column, levels)),)
    return ()


def _format_warning(fitted: list[str], column: str, levels: set[str]) -> str:
    value, event_argument = "VALUE", shlex.quote(f"{column}=VALUE")
    argument = event_argument
    if _are_boolean(levels):
        value = min(
            (level for level in levels if normalize_label(level).lower() in TRUE_KEYS), default="1"
        )
        argument, event_argument = shlex.quote(column), shlex.quote(f"{column}={value}")
    return (
        f"Every value of {format_list(fitted)} is fitted as exact, but '{column}' may be a "
        f"censoring indicator. If the rows where it is {value} are exact and the others "
        f"right-censored, pass --event {event_argument}. If they are right-censored (above the "
        f"recorded value), pass --censored {argument}. If they are left-censored (below it, as "
        f"non-detects are), pass --left-censored {argument}. If it is not an indicator, pass "
        f"--exclude {shlex.quote(column)}."
    )


def _has_matching_name(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, " ".join(split_words(name))))


def _are_boolean(levels: set[str]) -> bool:
    return all(normalize_label(level).lower() in TRUE_KEYS + FALSE_KEYS for level in levels)
