"""What a column's name suggests, and summary statistics of its values.

A name hint only selects the test that the values must pass. The statistics do not depend on
row order or partitioning.
"""

import re
from collections.abc import Collection, Sequence
from enum import IntEnum
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

from emcli.io.layout import Layout
from emcli.io.locations import ParseError, find_first_error
from emcli.io.part import Part
from emcli.io.table import Table
from emcli.rows import Array, find_distinct_values
from emcli.text import split_words


class Hint(IntEnum):
    NONE = 0
    WEAK = 1  # measurements have such names too: NO, Madrid, time
    STRONG = 2  # patient_id, zip, timestamp


class NameHints(NamedTuple):
    identifier: Hint = Hint.NONE
    date: Hint = Hint.NONE
    year: Hint = Hint.NONE


_ENTITY = (
    r"row|obs|case|subj(ect)?|patient|serial|record|account|acct|order|invoice|customer|ticket"
    r"|person|child|student|school|user|house(hold)?|hh|fam(ily)?|firm|sample|item|product"
    r"|town|dist(rict)?|county|state|country"
)
# The strong and the weak pattern of each hint. They match lowercase words joined by spaces.
_PATTERNS = (
    (
        rf"(.* )?([pu]?id|uuid|zip|plz|fips|(zip|post|postal|bar) ?code)( \d)?|id \D*|\w?code"
        rf"|(id|{_ENTITY}) ?(id|no|nr|num|number|code|key|names?)|subject|patient|(tele)?phone"
        r"|seqn|unnamed \d+|level 0|index level \d+|.*(编号|序号|学号|工号)",
        r".*(id|code)|(.* )?(no|nr|key|ref)|index|idx|seq|row|obs|case|serial|line ?n(o|um|umber)|",
    ),
    (
        r"(.* )?(ts|epoch|unix\w*|timestamp|date(time)?|datum|created|updated)( .*)?|.* at|when"
        r"|.*日期",
        r"(.* )?(t|day|\w*time|\w*date)( .*)?",
    ),
    (r"year|yr|jahr|ann[eé]e|año|年份?", r".* (year|yr|jahr)"),
)
_QUANTITY_NAME = r". (per|of|to) (?!birth)"  # hours_per_year, lines_of_code, revenue_to_date


@lru_cache(maxsize=1 << 14)
def get_name_hints(name: str) -> NameHints:
    words = " ".join(split_words(name))
    if re.search(_QUANTITY_NAME, words):
        return NameHints()
    return NameHints(*(_match_hint(words, *patterns) for patterns in _PATTERNS))


def get_column_hints(layout: Layout, name: str) -> NameHints:
    """Return the hints of `name`. R and pandas write their row index under an empty header."""
    if layout.header and name == layout.names[0] and not layout.header[0].strip():
        return NameHints(identifier=Hint.STRONG)
    return get_name_hints(name)


def has_id_name(name: str) -> bool:
    """Return whether `name` is one that measurements do not have, such as id, row_no or zip."""
    return get_name_hints(name).identifier == Hint.STRONG


def _match_hint(words: str, strong_pattern: str, weak_pattern: str) -> Hint:
    if re.fullmatch(strong_pattern, words):
        return Hint.STRONG
    return Hint.WEAK if re.fullmatch(weak_pattern, words) else Hint.NONE


MAX_DISCRETE_VALUES = 7  # distinct values of a column that may be discrete
MAX_INTEGER_OFFSET = 2000  # integers are counted individually up to this far above the minimum
MAX_COUNTED_VALUES = 10_000
TIMESTAMP_RANGE = 7.9e8, 2.4e9  # seconds since 1970: the years 1995 to 2045
TIMESTAMP_UNITS = 1, 1e3, 1e6, 1e9  # per second
COMPACT_DATE_RANGE = 19_000_101, 20_991_231  # YYYYMMDD
COMPACT_DATE_UNITS = 1, 1e4, 1e6  # with no time of day, with HHMM, and with HHMMSS


class ValueCounts(NamedTuple):
    """The lowest MAX_COUNTED_VALUES distinct values of a column, ascending, and their counts."""

    values: Array
    counts: Array

    def merge(self, other: ValueCounts) -> ValueCounts:
        values, indices = np.unique(np.r_[self.values, other.values], return_inverse=True)
        counts = np.bincount(indices, np.r_[self.counts, other.counts])
        return ValueCounts(values[:MAX_COUNTED_VALUES], counts[:MAX_COUNTED_VALUES])


class ColumnProfile(NamedTuple):
    numeric_count: int = 0
    unparsed: ParseError | None = None
    values: frozenset[float] = frozenset()  # all, or over `MAX_DISCRETE_VALUES`
    is_integer_valued: bool = True
    low: float = np.inf
    high: float = -np.inf
    integer_counts: Array = np.zeros(0)  # of low, low + 1, ..., for integers
    value_counts: ValueCounts | None = None  # only if the column may hold identifiers or dates

    def merge(self, other: ColumnProfile) -> ColumnProfile:
        low, counts = min(self.low, other.low), np.zeros(0)
        if self.is_integer_valued and other.is_integer_valued:
            counts = np.zeros(MAX_INTEGER_OFFSET)
            for profile in (self, other):
                offset = profile.low - low if profile.numeric_count else np.inf
                start = int(min(offset, MAX_INTEGER_OFFSET))
                shifted = profile.integer_counts[: MAX_INTEGER_OFFSET - start]
                counts[start : start + len(shifted)] += shifted
        value_counts = self.value_counts if self.numeric_count else other.value_counts
        if self.numeric_count and other.numeric_count:
            value_counts = (
                value_counts and other.value_counts and value_counts.merge(other.value_counts)
            )
        return ColumnProfile(
            self.numeric_count + other.numeric_count,
            find_first_error([self.unparsed, other.unparsed]),
            frozenset(sorted(self.values | other.values)[: MAX_DISCRETE_VALUES + 1]),
            self.is_integer_valued and other.is_integer_valued,
            low,
            max(self.high, other.high),
            counts,
            value_counts,
        )

    @property
    def is_numeric(self) -> bool:
        return self.numeric_count >= (self.unparsed.occurrences if self.unparsed else 1)

    @property
    def are_counts(self) -> bool:
        return self.is_numeric and self.is_integer_valued and self.low >= 0


def profile_columns(
    table: Table, columns: Collection[str], weights: str | None = None
) -> dict[str, ColumnProfile]:
    """Return the profile of each of `columns`, ignoring the rows whose `weights` are 0."""
    has_hint = {name: any(get_column_hints(table.layout, name)) for name in columns}
    parts = list(table.map(partial(_profile_part, has_hint, weights)))
    return {name: reduce(ColumnProfile.merge, (part[name] for part in parts)) for name in columns}


def find_unit(
    low: float, high: float, limits: tuple[float, float], units: Sequence[float]
) -> float:
    """Return the one of `units` in which `low` and `high` lie within `limits`, or else 0."""
    return next(
        (unit for unit in units if limits[0] <= low / unit and high // unit <= limits[1]), 0
    )


def _profile_part(
    has_hint: dict[str, bool], weights: str | None, part: Part
) -> dict[str, ColumnProfile]:
    has_weight = part.get_values(weights) > 0 if weights else slice(None)
    return {
        name: _profile_column(part, name, part.get_values(name)[has_weight], has_hint[name])
        for name in has_hint
    }


def _profile_column(part: Part, name: str, x: Array, has_hint: bool) -> ColumnProfile:
    unparsed = None
    low, high = float(x.min(initial=np.inf)), float(x.max(initial=-np.inf))
    if not np.isfinite(low + high):
        x, unparsed = x[np.isfinite(x)], part.find_unparsed_cells(name)
        if not x.size:
            return ColumnProfile(unparsed=unparsed)
        low, high = float(x.min()), float(x.max())
    values = set(x[:100].tolist())
    if len(values) <= MAX_DISCRETE_VALUES:
        values.update(
            find_distinct_values(x[~np.isin(x, list(values))])[: MAX_DISCRETE_VALUES + 1].tolist()
        )
    is_integer_valued = all(value.is_integer() for value in values) and bool(
        (x == np.floor(x)).all()
    )
    counts = (
        np.bincount((x[x - low < MAX_INTEGER_OFFSET] - low).astype(np.intp))
        if is_integer_valued
        else x[:0]
    )
    value_counts = None
    if (
        has_hint
        or find_unit(low, high, TIMESTAMP_RANGE, TIMESTAMP_UNITS)
        or find_unit(low, high, COMPACT_DATE_RANGE, COMPACT_DATE_UNITS)
    ):
        distinct = np.unique(x, return_counts=True)
        value_counts = ValueCounts(*(array[:MAX_COUNTED_VALUES].copy() for array in distinct))
    return ColumnProfile(
        len(x),
        unparsed,
        frozenset(values),
        is_integer_valued,
        low,
        high,
        counts.copy(),
        value_counts,
    )
