"""Detection of identifiers, row numbers, dates and timestamps from a column's values."""

import math
import re
from collections.abc import Sequence

import numpy as np

from emcli.data.columns.profile import (
    COMPACT_DATE_RANGE,
    COMPACT_DATE_UNITS,
    TIMESTAMP_RANGE,
    TIMESTAMP_UNITS,
    ColumnProfile,
    Hint,
    NameHints,
    ValueCounts,
    find_unit,
)
from emcli.rows import Array, find_distinct_values

IDS, ROW_NUMBERS, DATES, TIMESTAMPS = "IDs", "row numbers", "dates", "timestamps"
GENERATED = "added by emcli"

LOG_DURATION_RANGE = 60, 3.2e8  # seconds: a minute to ten years
SERIAL_DATE_RANGE = 18_000, 55_000  # days since 1900, as spreadsheets count them: 1949 to 2050
YEAR_RANGE, RECENT_YEAR_RANGE = (1600, 2100), (1900, 2050)
PERIODS_PER_YEAR = (1, 2, 4, 12, 52, 365)
LONG_SEQUENCE_LENGTH = 100  # so many measurements would not all differ while leaving no gaps
MIN_IRREGULAR_SEQUENCE_LENGTH = 20  # from this length, a sequence may have gaps or restart
MIN_SEQUENCE_COVERAGE = 0.8  # rows may have been removed
# Measurements have one tie for every two adjacent pairs, so P(no tie) is (2/3) ** pairs.
MIN_ADJACENT_PAIRS = 15
MIN_GROUP_COUNT = 8
MIN_TIE_RATIO = 1.3  # of equal to adjacent pairs; about 1 for a measurement
MIN_EXPECTED_GAPS = 5  # values that random draws would miss, but that a numbering has
MIN_UNIFORM_LOG_RATIO = 6
MAX_UNIFORM_LOG_RATIO = 0.33  # per row. Uniform values give 0.18, and two clusters about 0.5
NEGLIGIBLE_DISTANCE = 0.1
MAX_UNIFORM_DISTANCE = 1.6  # Kolmogorov's statistic times sqrt(n), at the 1% level


def classify_identifier(hints: NameHints, profile: ColumnProfile, is_weighted: bool) -> str | None:
    """Return the reason that the column of `profile` is not a measurement, or None.

    If `is_weighted`, the table is one of frequencies, so consecutive values are no evidence.
    """
    if profile.values <= {0, 1}:
        return None
    may_be_years = not is_weighted and _is_within(profile, YEAR_RANGE)
    if value_counts := profile.value_counts:
        if _are_timestamps(hints.date, profile, value_counts):
            return TIMESTAMPS
        if _are_dates(hints.date, profile, value_counts):
            return DATES
        if may_be_years and _are_years(hints, profile, value_counts):
            return DATES
        has_hint = hints.identifier > (Hint.WEAK if is_weighted else Hint.NONE)
        if has_hint and _are_identifiers(hints.identifier, profile.is_integer_valued, value_counts):
            return IDS
    if is_weighted or not profile.is_integer_valued or not (step := _find_sequence_step(profile)):
        return None
    if may_be_years and step == 1:
        return DATES
    has_counter_origin = profile.low in (0, 1) or (profile.low >= 100 and profile.low % 100 <= 1)
    return (
        ROW_NUMBERS
        if (has_counter_origin and step == 1) or profile.numeric_count > LONG_SEQUENCE_LENGTH
        else None
    )


def is_balanced(counts: Array) -> bool:
    """Return whether 3 in 4 of `counts` are equal, as the rows of each subject in a panel are."""
    return bool(np.mean(counts == np.median(counts)) >= 0.75)


def _are_identifiers(hint: Hint, is_integer_valued: bool, value_counts: ValueCounts) -> bool:
    """Return whether the ties in `value_counts` differ from those of a measurement.

    Measurements tie by chance: adjacent values are about equally frequent, and the extremes are
    rare. Identifiers are unique, or repeat once for each row of a group.
    """
    values, counts = value_counts
    gaps = np.diff(values)
    is_adjacent = gaps < 1.01 * (1 if is_integer_valued else gaps.min())
    is_dense = is_adjacent.mean() >= MIN_SEQUENCE_COVERAGE
    is_strong = hint == Hint.STRONG
    if counts.max() == 1:
        is_sequence = is_adjacent.sum() >= MIN_ADJACENT_PAIRS or (is_dense and len(values) > 3)
        return bool(is_sequence or (is_strong and is_integer_valued))
    if not is_integer_valued:
        return False
    if np.median(counts) > 1 and is_balanced(counts):
        return True
    if len(values) < MIN_GROUP_COUNT:
        return False
    row_count = counts.sum()
    is_flat = _compute_uniform_log_ratio(value_counts, resolution=1) > 0
    is_numbering = values[0] == 1 and is_adjacent.all()
    is_uniform = is_flat and _is_uniform(value_counts)
    if is_strong and (is_uniform or is_numbering or len(values) >= 0.9 * row_count):
        return True
    if is_numbering and len(values) * math.exp(-row_count / len(values)) > MIN_EXPECTED_GAPS:
        return True
    return (is_strong or is_flat) and _has_excess_ties(value_counts)


def _has_excess_ties(value_counts: ValueCounts) -> bool:
    """Return whether pairs of equal values outnumber pairs of adjacent ones beyond chance."""
    values, counts = value_counts
    gaps = np.diff(values)
    step = np.gcd.reduce(np.minimum(gaps, 2**62).astype(np.int64))  # above 1 if rounded
    counts = np.minimum(counts, np.sort(counts)[-2])  # one point mass is no evidence
    tied_pairs = counts @ (counts - 1)
    adjacent_pairs = counts[:-1] @ np.where(gaps == step, counts[1:], 0)
    return bool(tied_pairs > MIN_TIE_RATIO * adjacent_pairs + MIN_ADJACENT_PAIRS)


def _are_timestamps(hint: Hint, profile: ColumnProfile, value_counts: ValueCounts) -> bool:
    """Return whether the values are Unix times. The weaker `hint`, the more evidence is needed."""
    unit = find_unit(profile.low, profile.high, TIMESTAMP_RANGE, TIMESTAMP_UNITS)
    if not unit or hint == Hint.STRONG:
        return bool(unit)
    log_ratio = _compute_uniform_log_ratio(value_counts)
    if hint == Hint.WEAK:
        return log_ratio > 0
    return (
        LOG_DURATION_RANGE[0] < (profile.high - profile.low) / unit < LOG_DURATION_RANGE[1]
        and MIN_UNIFORM_LOG_RATIO < log_ratio < MAX_UNIFORM_LOG_RATIO * value_counts.counts.sum()
        and _is_uniform(value_counts)
    )


def _are_dates(hint: Hint, profile: ColumnProfile, value_counts: ValueCounts) -> bool:
    """Return whether all values are valid as YYYYMMDD, or are spreadsheet serial dates."""
    if unit := find_unit(profile.low, profile.high, COMPACT_DATE_RANGE, COMPACT_DATE_UNITS):
        months, days = np.divmod(value_counts.values // unit % 10_000, 100)
        is_valid = (months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)
        return profile.is_integer_valued and bool(is_valid.all())
    if not (hint and _is_within(profile, SERIAL_DATE_RANGE)):
        return False
    if hint == Hint.STRONG:
        return profile.is_integer_valued or _compute_uniform_log_ratio(value_counts) > 0
    return (
        profile.is_integer_valued
        and bool(np.isin(np.diff(value_counts.values), (1, 2, 3, 7)).all())
        and (is_balanced(value_counts.counts))
    )


def _are_years(hints: NameHints, profile: ColumnProfile, value_counts: ValueCounts) -> bool:
    """Return whether the values are calendar years, or dates such as 1991.25 in a series."""
    rows_per_year = (profile.numeric_count - 1) / (profile.high - profile.low)
    if hints.date and np.isclose(rows_per_year, PERIODS_PER_YEAR, rtol=0.005).any():
        return True
    if not hints.year:
        return False
    is_likely = hints.year == Hint.STRONG or _is_within(profile, RECENT_YEAR_RANGE)
    return (is_likely and profile.is_integer_valued) or _compute_uniform_log_ratio(value_counts) > 0


def _is_within(profile: ColumnProfile, limits: tuple[float, float]) -> bool:
    return limits[0] <= profile.low and profile.high <= limits[1]


def _is_uniform(value_counts: ValueCounts) -> bool:
    """Return whether `value_counts` pass Kolmogorov's test of uniformity over their range."""
    values, counts = value_counts
    row_count = counts.sum()
    observed = (counts.cumsum() - counts / 2) / row_count
    distance = np.abs(observed - (values - values[0]) / (values[-1] - values[0])).max()
    return bool(distance < max(MAX_UNIFORM_DISTANCE / math.sqrt(row_count), NEGLIGIBLE_DISTANCE))


def _compute_uniform_log_ratio(value_counts: ValueCounts, resolution: float = 0) -> float:
    """Return the log-likelihood ratio of a uniform to a normal fit of `value_counts`.

    `resolution` is the width of the interval that each value represents.
    """
    values, counts = value_counts
    width = values[-1] - values[0] + resolution
    scaled = (values - values[0]) / width
    mean = np.average(scaled, weights=counts)
    variance = np.average((scaled - mean) ** 2, weights=counts) + (resolution / width) ** 2 / 12
    return float(counts.sum()) * math.log(2 * math.pi * math.e * variance) / 2


def _find_sequence_step(profile: ColumnProfile) -> int | None:
    """Return the step if the values are an arithmetic sequence in any order, or else None."""
    offsets = np.flatnonzero(profile.integer_counts)
    if len(offsets) < 4:
        return None
    counts, step = profile.integer_counts[offsets], int(np.gcd.reduce(offsets))
    length = (profile.high - profile.low) / step + 1
    if counts.max() == 1:
        min_count = length * (
            MIN_SEQUENCE_COVERAGE if length >= MIN_IRREGULAR_SEQUENCE_LENGTH else 1
        )
        return step if min_count <= profile.numeric_count <= length else None
    # Files that were each numbered from 0 or 1.
    is_contiguous = offsets[-1] + 1 == len(offsets) >= MIN_IRREGULAR_SEQUENCE_LENGTH
    restarts = is_contiguous and profile.low in (0, 1) and (np.diff(counts) <= 0).all()
    return 1 if restarts and len(find_distinct_values(counts)) < len(counts) / 4 else None


def find_generated_columns(names: Sequence[str]) -> set[str]:
    """Return the `names` that `simulate --labels` or `predict` wrote, under any --prefix."""
    prefixes = [name.removesuffix("log_density") for name in names if name.endswith("log_density")]
    prefixes = [re.escape(prefix) for prefix in prefixes if prefix + "component" in names]
    patterns = ["true_component", *(rf"{p}(component|log_density|p_\d+)" for p in prefixes)]
    return {name for name in names if re.fullmatch("|".join(patterns), name)}
