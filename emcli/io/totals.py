"""Detection of total rows, summary statistics and footer text.

A label alone never removes a row: its values must match the sums, or it must be separated from the
table. A first or last row that is labeled 'total' without such confirmation is an error.
"""

import math
import re
from collections import Counter
from decimal import Decimal
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from emcli.io import cells, locations
from emcli.io.locations import ParseError
from emcli.io.part import Part
from emcli.rows import Array

LEADING_ROWS, FOOTER_ROWS = 4, 12  # rows at each end that may be unlabeled summaries
MAX_SUBTOTALS = 60  # subtotals that one total may span
# Relative tolerances of a total. It is looser over many rows, where a total may be stale.
TOLERANCE, LOOSE_TOLERANCE, MIN_ROWS_FOR_LOOSE = 0.005, 0.02, 10
SIGNIFICANCE = 0.02  # a less probable match is not a coincidence
STRICT_SIGNIFICANCE = 0.001  # the same, for a sum followed by other rows

_TOTAL = (
    r"(sub ?)?total(s|e| g[ée]n[ée]ral)?|totaal|(gesamt)?ergebnis|итого|[合总小][计計]|總計|汇总"
)
_SUM = rf"((grand|overall) ?)?({_TOTAL}|sums?|summe|suma|gesamt(summe)?|总和)"
_MEAN = r"mean|avg|mittelwert|moyenne|平均值?"
_STATISTIC = rf"{_SUM}|{_MEAN}|median|st(d|andard)?\.? ?dev(iation)?\.?|标准差"
_AMBIGUOUS = r"average|n|count|sd|se|sem|std|var|variance|min(imum)?|max(imum)?|range|mode|cv"
_TOTAL_WORDS = rf"{_SUM}|.* ({_TOTAL})|({_TOTAL}) .*"
_MEAN_WORDS = rf"{_MEAN}|average"
_SUMMARY_WORDS = rf"{_STATISTIC}|{_AMBIGUOUS}"
_TOTAL_STEMS = ("tota", "sum", "gesamt", "ergebnis", "итого", "计", "計", "总")


class EdgeRow(NamedTuple):
    """One of the first or last rows."""

    row_id: int
    label: str  # its first non-numeric cell
    label_column: int
    values: Array  # (columns,); NaN where there is no number
    cell_count: int  # non-missing


class RowStats(NamedTuple):
    """The statistics from which totals are detected. Those of consecutive parts concatenate."""

    moments: Array  # (3, columns): count, sum and sum of squares of rows not labeled 'total'
    total_row_ids: Array  # (t,) row IDs of the rows labeled 'total'
    total_values: Array  # (t, columns)
    sums_above: Array  # (t, columns + 1): sums of the unlabeled rows above, then their count
    row_count: int  # not labeled 'total'
    first_rows: list[EdgeRow]
    last_rows: list[EdgeRow]
    blank_lines: frozenset[int]  # row IDs of the blank lines among the last rows
    labels: Counter[str]  # occurrences of each summary label

    @classmethod
    def from_part(cls, part: Part, skip_last: int) -> RowStats:
        columns = [column.values for column in part.numbers.values()]
        is_total, labels = _find_summary_labels(part)
        totals, is_data = np.flatnonzero(is_total), ~(is_total | part.is_blank)
        moments, sums_above = np.empty((3, len(columns))), np.empty((len(totals), len(columns) + 1))
        for j, column in enumerate(columns):
            count = len(column)
            if totals.size or not np.isfinite(total := column.sum()):
                is_included = np.isfinite(column) & is_data
                column, count = np.where(is_included, column, 0), int(is_included.sum())
                total, sums_above[:, j] = column.sum(), column.cumsum()[totals]
            moments[:, j] = count, total, column @ column
        sums_above[:, -1] = is_data.cumsum()[totals] if totals.size else 0
        nonblank = np.flatnonzero(~part.is_blank)
        last = nonblank[-FOOTER_ROWS - skip_last :]
        blank_lines = part.row_ids[part.is_blank][-2 * len(last) - FOOTER_ROWS :]
        return cls(
            moments,
            part.row_ids[totals],
            np.array([column[totals] for column in columns]).T,
            sums_above,
            int(is_data.sum()),
            _extract_edge_rows(part, nonblank[:LEADING_ROWS]),
            _extract_edge_rows(part, last),
            frozenset(blank_lines.tolist()),
            labels,
        )

    def concatenate(self, other: RowStats, skip_last: int) -> RowStats:
        return RowStats(
            self.moments + other.moments,
            np.r_[self.total_row_ids, other.total_row_ids],
            np.r_[self.total_values, other.total_values],
            np.r_[self.sums_above, other.sums_above + np.r_[self.moments[1], self.row_count]],
            self.row_count + other.row_count,
            (self.first_rows + other.first_rows)[:LEADING_ROWS],
            (self.last_rows + other.last_rows)[-FOOTER_ROWS - skip_last :],
            self.blank_lines | other.blank_lines,
            self.labels + other.labels,
        )

    def get_moments_without(self, rows: list[EdgeRow]) -> Array:
        counted = {row.row_id: row.values for row in rows if row.row_id not in self.total_row_ids}
        values = np.reshape([*counted.values()], (-1, self.moments.shape[1]))
        return self.moments - [np.nansum(values**p + 0 * values, 0) for p in range(3)]

    def get_moments_above(self, row: EdgeRow, leading: list[EdgeRow]) -> Array:
        """Return the moments of the rows between `leading` and `row`, one of the last rows."""
        below = [other for other in self.last_rows if other.row_id >= row.row_id]
        return self.get_moments_without(leading + below)

    def may_start_with_sum(self) -> bool:
        """Whether a first row is large enough to be a sum. More rows never turn this true."""
        with np.errstate(all="ignore"):
            squares = self.get_moments_without(self.first_rows + self.last_rows)[2]
            return any(_exceeds_rows(row.values, squares).any() for row in self.first_rows)


def _matches_label(label: str, pattern: str) -> bool:
    """Whether `label` matches `pattern`, with an optional colon or parenthesized suffix."""
    return bool(label and re.fullmatch(rf"(?:{pattern})\s*([:：]|\(.*\))?", label, re.IGNORECASE))


def _find_summary_labels(part: Part) -> tuple[Array, Counter[str]]:
    """Return a mask of the rows with a total label and a number, and counts of summary labels."""
    is_total, label_counts = np.zeros(part.size, bool), Counter[str]()
    for raw_text in filter(None, (column.raw_text for column in part.numbers.values())):
        if any(map("\n".join(raw_text.levels).lower().__contains__, _TOTAL_STEMS)):
            is_total |= raw_text.map_levels(
                [_matches_label(s, _TOTAL_WORDS) for s in raw_text.levels]
            )
        if len(raw_text.levels) < part.size:  # otherwise no label repeats
            label_counts.update(
                {
                    s: n
                    for s, n in raw_text.count_levels().items()
                    if _matches_label(s, _SUMMARY_WORDS)
                }
            )
    if is_total.any():
        is_total &= np.any([np.isfinite(column.values) for column in part.numbers.values()], 0)
    return is_total, label_counts


def _extract_edge_rows(part: Part, rows: Array) -> list[EdgeRow]:
    columns = list(part.numbers.values())
    edge_rows = []
    for row, values in zip(rows, np.array([c.values[rows] for c in columns]).T, strict=True):
        texts = {int(j): columns[j].get_text(row) for j in np.flatnonzero(np.isinf(values))}
        column = next((j for j, text in texts.items() if not cells.is_number_like(text)), -1)
        numbers, filled = np.where(np.isinf(values), np.nan, values), (~np.isnan(values)).sum()
        edge_rows.append(
            EdgeRow(int(part.row_ids[row]), texts.get(column, ""), column, numbers, filled)
        )
    return edge_rows


def find_non_data_rows(
    stats: RowStats, skip_last: int, keep_rows: bool
) -> tuple[dict[int, str], ParseError | None]:
    """Return the reasons by row ID, and an error if a row may or may not be a summary."""
    rows = stats.last_rows[: max(len(stats.last_rows) - skip_last, 0)]
    reasons = {row.row_id: locations.SKIPPED for row in stats.last_rows[len(rows) :]}
    if keep_rows or not rows:
        return reasons, None
    matches_sum = _verify_totals(stats)
    totals = stats.total_row_ids[matches_sum].tolist()
    leading, footer_start = _find_edge_summaries(stats, rows, totals)
    for row in leading + rows[footer_start:]:
        reasons[row.row_id] = locations.REMARK if np.isnan(row.values).all() else locations.TOTAL
    unconfirmed = [
        row_id for row_id in stats.total_row_ids[~matches_sum].tolist() if row_id not in reasons
    ]
    if len(unconfirmed) > len(totals):  # so 'Total' is a name or a category here
        totals, unconfirmed = [], []
    reasons = dict.fromkeys(totals, locations.TOTAL) | reasons
    first_totals = [row for row in stats.first_rows[:1] if row.row_id in stats.total_row_ids]
    for row in (*first_totals, rows[-1]):
        is_summary = _matches_label(row.label, _STATISTIC) and stats.labels[row.label] < 2
        if is_summary and row.row_id not in reasons and not np.isnan(row.values).all():
            unconfirmed.append(row.row_id)
    if not unconfirmed:
        data_rows = [row for row in rows if row.row_id not in reasons]
        return reasons, _find_sum_among_data(stats, data_rows, leading)
    problem = "the row is labeled as a total or a summary, but its values do not confirm that"
    remedy = "Pass --keep-rows if it is data. If not, remove it, or use --skip-last if it is last."
    return reasons, ParseError("total", min(unconfirmed), None, problem, remedy)


def _verify_totals(stats: RowStats) -> Array:
    """Return whether each labeled row sums the rows between it and another one, or an end."""
    values, count = stats.total_values, len(stats.total_row_ids)
    end = np.r_[stats.moments[1], stats.row_count]
    cumulative_sums = np.vstack([0 * end, stats.sums_above, end])
    max_offset = min(count, MAX_SUBTOTALS) if count else -1
    matches_sum = np.zeros(count, bool)
    for offset in (-count, *range(-max_offset, max_offset + 1), count):
        others = cumulative_sums[(np.arange(count) + 1 + offset).clip(0, count + 1)]
        between = (others - cumulative_sums[1:-1]) * np.sign(offset)
        sums, rows = between[:, :-1], between[:, -1]
        tolerance = np.where(rows >= MIN_ROWS_FOR_LOOSE, LOOSE_TOLERANCE, TOLERANCE)[:, None]
        agrees = np.abs(values - sums) < tolerance * np.abs(sums)
        repeats = agrees.any(1) & (agrees | (values == sums) | ~np.isfinite(values)).all(1)
        matches_sum |= np.where(rows > 1, agrees.any(1), repeats & (rows == 1))
    return matches_sum


def _find_edge_summaries(
    stats: RowStats, rows: list[EdgeRow], totals: list[int]
) -> tuple[list[EdgeRow], int]:
    """Return the summaries above the data, and the index in `rows` at which the footer starts."""
    for count in range(len(stats.first_rows), 0, -1) if stats.may_start_with_sum() else ():
        leading = stats.first_rows[:count]
        start = _find_footer_start(stats, rows, totals, leading)
        footer = stats.last_rows[start:]
        if _is_summary_block(stats, leading, stats.get_moments_without(leading + footer)):
            return leading, start
    return [], _find_footer_start(stats, rows, totals, [])


def _is_summary_block(stats: RowStats, block: list[EdgeRow], moments: Array) -> bool:
    """Whether one row of `block` has the sums in `moments`, and the others are statistics."""
    others = [row for row in block if not _is_sum(row, moments)]
    return len(others) < len(block) and all(
        _has_summary_label(stats, row) or (row.label and _is_mean(row, moments, every_column=True))
        for row in others
    )


def _has_summary_label(stats: RowStats, row: EdgeRow) -> bool:
    return _matches_label(row.label, _SUMMARY_WORDS) and stats.labels[row.label] < 2


def _find_sum_among_data(
    stats: RowStats, rows: list[EdgeRow], leading: list[EdgeRow]
) -> ParseError | None:
    """Return an error if one of `rows` is an exact sum, and those below may or may not be data."""
    for row in rows:
        moments = stats.get_moments_above(row, leading)
        if _get_sum_probability(row, moments) < STRICT_SIGNIFICANCE:
            count = sum(other.row_id >= row.row_id for other in stats.last_rows)
            problem = "the row equals the sum of the rows above it, but other rows follow it"
            remedy = (
                f"Pass --skip-last {count} if none of these is data, or --keep-rows if all of "
                "them are. Otherwise remove the row."
            )
            return ParseError("total", row.row_id, None, problem, remedy)
    return None


def _find_footer_start(
    stats: RowStats, rows: list[EdgeRow], totals: list[int], leading: list[EdgeRow]
) -> int:
    """Return the index of the first of `rows` that is evidently not data, or their count."""
    width = stats.moments.shape[1]

    def is_footer_text(row: EdgeRow) -> bool:
        return bool(row.label) and row.cell_count == 1 < width

    def is_summary_or_text(row: EdgeRow) -> bool:
        return _has_summary_label(stats, row) or is_footer_text(row) or row.row_id in totals

    def starts_summary_block(index: int) -> bool:
        block = [
            row for row in rows[index:] if not is_footer_text(row) and row.row_id not in totals
        ]
        moments = stats.get_moments_above(rows[index], leading)
        return bool(block) and block[0] is rows[index] and _is_summary_block(stats, block, moments)

    block_start = next(filter(starts_summary_block, range(len(rows))), len(rows))
    run_start = max(len(rows) - len([*takewhile(is_summary_or_text, rows[::-1])]), 1)
    is_double_spaced = (
        sum(row.row_id - 1 in stats.blank_lines for row in rows[:run_start]) > run_start / 2
    )
    for i, row in enumerate(rows[run_start:block_start], run_start):
        is_separated = row.row_id - 1 in stats.blank_lines and not is_double_spaced
        is_among_numbers = (
            row.cell_count > 1 and 2 * stats.moments[0, row.label_column] > stats.row_count
        )
        more_statistics = [r for r in rows[i + 1 :] if r.row_id not in totals and r.cell_count > 1]
        starts_statistics = _matches_label(row.label, _STATISTIC) and more_statistics
        is_mean = _matches_label(row.label, _MEAN_WORDS) and _is_mean(
            row, stats.get_moments_above(row, leading)
        )
        if is_separated or is_among_numbers or starts_statistics or is_mean or row.row_id in totals:
            return i
    return block_start


def _get_resolution(values: Array) -> Array:
    """Return the value of one unit in the last digit of each of `values`."""
    finite = [value if math.isfinite(value) else 0 for value in values.tolist()]
    exponents = [Decimal(f"{value:.12g}").as_tuple().exponent for value in finite]
    return 10.0 ** np.array(exponents)


def _is_mean(row: EdgeRow, moments: Array, every_column: bool = False) -> bool:
    count, total, squares = moments
    mean, digit = total / count, _get_resolution(row.values)
    agrees = np.abs(row.values - mean) <= digit * (0.5 + 1e-6)  # a tie may round either way
    if every_column:
        return bool(agrees.any() and (agrees | np.isnan(row.values)).all())
    probability = digit / (2.5 * np.sqrt(squares / count - mean**2))  # of a coincidental match
    return bool(np.prod(probability[agrees].clip(max=1)) < SIGNIFICANCE)


def _exceeds_rows(sums: Array, squares: Array) -> Array:
    """Whether `sums` are too large to be values of the rows whose sums of squares are given."""
    return sums**2 > 4 * squares


def _get_sum_probability(row: EdgeRow, moments: Array) -> float:
    """Return the probability that a data row matches the sums in `moments` as well as `row`."""
    _, total, squares = moments
    agrees = (np.abs(row.values - total) <= 1e-9 * np.abs(total)) & _exceeds_rows(total, squares)
    probability = np.prod(_get_resolution(row.values[agrees]) / np.abs(total[agrees]))
    # Among many columns, one is more likely to match by coincidence.
    return float(probability * (1 + np.count_nonzero(np.isfinite(row.values) & ~agrees)))


def _is_sum(row: EdgeRow, moments: Array) -> bool:
    """Whether `row`, with a label in any language or none, holds the sums in `moments`."""
    is_partly_empty = row.cell_count < len(row.values) and not row.label
    return _get_sum_probability(row, moments) < (1 if is_partly_empty else SIGNIFICANCE)
