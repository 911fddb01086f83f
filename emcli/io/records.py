"""Tokenization of lines into records. Quoting takes precedence over comment detection."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple
lazy from _csv import Reader

from emcli.io import locations
from emcli.io.cells import quote_cell

SPACES = " "  # any run of white space
ALIGNED = "  "  # two spaces or more, so that a cell may hold single ones
NO_DELIMITER = "\x1f"  # one column
MAX_RECORD_LENGTH = 1 << 24  # characters

_SPACED_CELL = {
    SPACES: re.compile(r'"(?:[^"]|"")*"(?!\S)|\S+'),
    ALIGNED: re.compile(r'"(?:[^"]|"")*"(?!\S)|\S+(?: \S+)*'),
}
# Horizontal rules and row counts from database clients, Markdown fences, and the DOS EOF byte.
_ROW_COUNT = r"\(\d+ rows?( affected)?\)|\d+ rows? (in set|selected).*"
_DECORATION = re.compile(rf"(?=.*(---|===))[-+|=:,; \t]*|{_ROW_COUNT}|```\w*|\x1a")
_NON_DATA_PREFIX = re.compile(r"\n *(?:[#(`\x1a]|\d+ row)")


class Record(NamedTuple):
    line: int  # first line, 0-based
    end: int  # last line, exclusive
    cells: list[str]
    skip_reason: str | None = None  # set for a comment or a decoration
    has_open_quote: bool = False  # whether it ends inside quotes

    @property
    def width(self) -> int:
        """The number of cells, excluding trailing empty ones."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width


def get_separator(delimiter: str) -> str:
    """Return the field separator of a record with `delimiter` once it is converted to CSV."""
    return "," if delimiter in _SPACED_CELL else delimiter


def classify_non_data(line: str) -> str | None:
    if line.startswith("# "):
        return locations.COMMENT
    return locations.DECORATION if _DECORATION.fullmatch(line.strip()) else None


def may_contain_non_data(text: str) -> bool:
    """Whether `text` may have comments or decorations. Fast, with no false negatives."""
    if "---" in text or "===" in text:
        return True
    has_marker = any(mark in text for mark in ("#", "(", "`", "\x1a", " row"))  # faster
    return has_marker and bool(_NON_DATA_PREFIX.search("\n" + text))


def convert_spaces_to_csv(text: str, delimiter: str) -> str:
    """Convert whitespace-delimited `text` to CSV, line for line. Return other text unchanged."""
    if delimiter not in _SPACED_CELL:
        return text
    if delimiter == SPACES and '"' not in text and "," not in text:
        return "\n".join(",".join(line.split()) for line in text.split("\n"))

    def convert_line(line: str) -> str:
        cells = _SPACED_CELL[delimiter].findall(line)
        return ",".join(c if c[0] == c[-1] == '"' != c else quote_cell(c, ",") for c in cells)

    return "\n".join(map(convert_line, text.split("\n")))


def parse_records(
    lines: Iterable[str], delimiter: str, classify: Callable[[str], str | None] = lambda line: None
) -> Iterator[Record]:
    """Yield the records of `lines`, which have no terminators.

    `classify` is called on each record's first line, and returns a reason to skip it, or None.
    """
    lines, separator, start = iter(lines), get_separator(delimiter), 0
    for line in lines:
        if reason := classify(line):
            record = Record(start, start + 1, [], reason)
        elif '"' not in (line := convert_spaces_to_csv(line, delimiter)):
            record = Record(start, start + 1, line.split(separator) if line else [])
        else:
            record = _parse_quoted_record(start, chain([line], lines), separator)
        start = record.end
        yield record


@contextmanager
def open_csv_reader(lines: Iterable[str], separator: str) -> Iterator[Reader]:
    """Yield a reader of `lines` that accepts cells as long as a record may be."""
    previous_limit = csv.field_size_limit(MAX_RECORD_LENGTH)
    try:
        yield csv.reader(lines, delimiter=separator, skipinitialspace=True)
    finally:
        csv.field_size_limit(previous_limit)


def _parse_quoted_record(start: int, lines: Iterator[str], separator: str) -> Record:
    is_exhausted = False

    def append_newlines() -> Iterator[str]:
        nonlocal is_exhausted
        for line in lines:  # `yield from` would close `lines` when this generator closes
            yield line + "\n"
        is_exhausted = True

    with open_csv_reader(append_newlines(), separator) as reader:
        try:
            cells = next(reader)
        except csv.Error:
            cells, is_exhausted = [], True
    return Record(start, start + reader.line_num, cells, has_open_quote=is_exhausted)


def split_record(record: str, delimiter: str) -> list[str]:
    return next(parse_records(record.split("\n"), delimiter)).cells
