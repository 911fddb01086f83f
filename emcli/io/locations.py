"""Locations in the input, parse errors, and the lines that were not read as rows.

A *row ID* is one integer that packs a source's index and a 1-based line number.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from emcli.errors import EmcliError
from emcli.rows import Array
from emcli.text import format_count

LINE_BITS = 44
MAX_REPORTED_LINES = 10

# Reasons for leaving a line out. These are keys of `input.left_out_lines` in the JSON.
HEADER, UNITS, ABOVE_TABLE, SKIPPED = "header", "units", "above the table", "skipped"
EMPTY, COMMENT, DECORATION, CONTINUED = "empty", "comment", "decoration", "continued cell"
TOTAL, REMARK = "total", "remark"


def make_row_id(source: int, line: int) -> int:
    return (source << LINE_BITS) + line


def split_row_id(row_id: int) -> tuple[int, int]:
    """Return the source index and the line number in `row_id`."""
    return divmod(row_id, 1 << LINE_BITS)


class ParseError(NamedTuple):
    """The first of `occurrences` errors of one `kind`."""

    kind: str
    row_id: int
    column: str | None
    problem: str
    remedy: str
    occurrences: int = 1
    cell: str = ""


def find_first_error(errors: Iterable[ParseError | None]) -> ParseError | None:
    """Return the earliest of `errors`, with the total count of its kind."""
    present = [error for error in errors if error]
    if not present:
        return None
    first = min(present, key=lambda error: error.row_id)
    return first._replace(
        occurrences=sum(error.occurrences for error in present if error.kind == first.kind)
    )


class SourceName(NamedTuple):
    name: str
    line_unit: str = "line"  # "line", "row" or "value", for messages


class Locator(list[SourceName]):
    """The names of the sources opened so far, for formatting row IDs."""

    def format_location(self, row_id: int) -> str:
        source, line = split_row_id(row_id)
        return f"{self[source].name}, {self[source].line_unit} {line}"

    def raise_first_error(self, errors: Iterable[ParseError | None]) -> None:
        """Raise EmcliError for the earliest of `errors`, if there is one."""
        error = find_first_error(errors)
        if not error:
            return
        column = f", column '{error.column}'" if error.column else ""
        others = format_count(error.occurrences - 1, "more cell" if error.column else "more row")
        suffix = f" {others} like it." if error.occurrences > 1 else ""
        location = self.format_location(error.row_id) + column
        raise EmcliError(f"{location}: {error.problem}.{suffix} {error.remedy}")


class LineSummary(NamedTuple):
    total: int
    first_row_ids: list[int]


class LeftOutLines(dict[str, LineSummary]):
    """The lines that were left out, by reason."""

    def add(self, reason: str, row_ids: Array | list[int]) -> None:
        if len(row_ids):
            first = np.sort(row_ids)[:MAX_REPORTED_LINES].tolist()
            self.merge({reason: LineSummary(len(row_ids), first)})

    def merge(self, other: dict[str, LineSummary]) -> None:
        for reason, new in other.items():
            old = self.get(reason, LineSummary(0, []))
            first = sorted(old.first_row_ids + new.first_row_ids)[:MAX_REPORTED_LINES]
            self[reason] = LineSummary(old.total + new.total, first)


def format_total_notes(left_out: LeftOutLines, locator: Locator) -> list[str]:
    """Return at most one note, on the lines that were detected as totals or footers."""
    summaries = [left_out[reason] for reason in (TOTAL, REMARK) if reason in left_out]
    if not summaries:
        return []
    first = min(summary.first_row_ids[0] for summary in summaries)
    others = sum(summary.total for summary in summaries) - 1
    suffix = f", like {format_count(others, 'more line')}" if others else ""
    return [
        f"{locator.format_location(first)}: left out as a total or a footer{suffix}. "
        "To keep such lines, pass --keep-rows."
    ]
