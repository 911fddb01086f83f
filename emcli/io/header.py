"""Detection of the header rows and the start of the data among a source's first records."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from emcli.errors import EmcliError, UsageError
from emcli.io import cells
from emcli.io.cells import parse_outcomes
from emcli.io.options import ReadOptions
from emcli.io.records import Record

MAX_PREAMBLE_RECORDS = 40  # metadata records above the table, which may resemble data
# A first row that is less probable than this, given the rows below it, may belong to the header.
MIN_FIRST_ROW_PROBABILITY = 0.002
_QUALTRICS_ID = '{"ImportId":'  # starts each cell in the last row of such a header
_ENDS_IN_DECIMAL = re.compile(r"(?<![\w.])\d+[.,]\d+$")  # "about 73.2" is a typo, not a name
_UNIT = rf"(?i)[(\[（<].*[)\]）>]|.*[/%°^²³µμ$€£].*|[-=:+ ]*|units?|[ckfn]|{cells.UNITS}"
_OUTCOME_LIKE_NAMES = ("y", "n", "f", "heads")


class TableStructure(NamedTuple):
    field_count: int  # the modal field count, including an empty field after a trailing separator
    header: Record | None
    subheaders: list[Record]  # additional header rows, such as units or question texts
    body: list[Record]
    numeric_columns: list[int]
    header_matches: bool = True  # whether the record above the body has a matching field count

    @property
    def regular_records(self) -> list[Record]:
        return [record for record in self.body if len(record.cells) == self.field_count]


def detect_structure(records: list[Record], options: ReadOptions) -> TableStructure:
    """Split `records` into the header, additional header rows and the body.

    `records` must be non-empty, and contain no empty record.
    """
    lengths = Counter(len(record.cells) for record in records[len(records) // 4 :])
    fields = max(lengths, key=lambda n: (lengths[n], n == len(records[0].cells), n))
    regular = [record for record in records if len(record.cells) == fields]
    numeric = [j for j in range(fields) if _is_mostly_numbers(regular[len(regular) // 4 :], j)]
    width = max(record.width for record in regular)

    if options.header_rows and options.header is False:
        raise UsageError("--header-rows is not supported with --no-header. Pass one of them.")
    start, row_count = (0, options.header_rows) if options.header_rows else (None, 1)
    if start is None and options.header is not False:
        start, row_count = _find_header_rows(records, numeric, width)
    has_header = options.header or bool(options.header_rows)
    if start is None and has_header:
        start = next(i for i, record in enumerate(records) if len(record.cells) >= width)
    if start is None:
        return TableStructure(fields, None, [], records, numeric)

    header, *subheaders = records[start : start + row_count]
    body = records[start + row_count :]
    if len(header.cells) == fields - 1 and _has_row_names(body) and body[0].line == header.end:
        header = header._replace(cells=["", *header.cells])  # R's write.table
    elif header.width == 1 and width > (2 if len(header.cells) > 1 else 1) and not has_header:
        # The record is only a title.
        return TableStructure(fields, None, [], records[start + 1 :], numeric, False)
    widest = max((record.width for record in body if len(record.cells) == fields), default=0)
    fits = len(header.cells) >= widest and header.width <= fields
    return TableStructure(fields, header, subheaders, body, numeric, fits)


def _find_header_rows(
    records: list[Record], numeric: list[int], width: int
) -> tuple[int | None, int]:
    """Return the index of the record with the column names, and the number of header records."""
    for index, record in enumerate(records[1:MAX_PREAMBLE_RECORDS], 1):
        if all(cell.startswith(_QUALTRICS_ID) for cell in record.cells[: record.width]):
            return max(index - 2, 0), min(index + 1, 3)
    finder = _HeaderFinder(numeric, width)
    start = finder.find_header(records) if numeric else _find_text_header(records, width)
    if start is None:
        return None, 1
    end = start + 1
    for record in records[end:]:
        has_units = end == start + 1 and is_units_row(record, numeric)
        if not (has_units or _repeats_name(record, records[start], numeric)):
            break
        end += 1
    return start, end - start


def _repeats_name(record: Record, header: Record, numeric: list[int]) -> bool:
    """Whether `record` has no number, and has a numeric column's name in that column."""
    pairs = list(zip(record.cells, header.cells, strict=False))
    return not any(map(cells.is_number, record.cells)) and any(
        cell.replace(" ", "").casefold() == name.replace(" ", "").casefold()
        for cell, name in (pairs[j] for j in numeric if j < len(pairs))
        if not cells.is_missing(cell)
    )


def check_first_row(
    source: str, line_unit: str, structure: TableStructure, options: ReadOptions
) -> None:
    """Raise EmcliError if the first row may be either data or an additional header row."""
    if options.header_rows or not structure.header:
        return
    count = 0
    while count < len(structure.body) and _is_unlike_rows_below(structure.body[count:], structure):
        count += 1
    if not count:
        return
    header_count = 1 + len(structure.subheaders)
    skip = f"--skip-lines {structure.header.line} " if structure.header.line else ""
    first_line, data_line = structure.body[0].line + 1, structure.body[count].line + 1
    raise EmcliError(
        f"{source}, {line_unit} {first_line}: the row has no number, and no value that occurs in "
        f"the rows below it, so it may be part of the header. Pass {skip}--header-rows "
        f"{header_count + count} if the data start at {line_unit} {data_line}, or "
        f"{skip}--header-rows {header_count} if the row is data."
    )


def _is_unlike_rows_below(records: Sequence[Record], structure: TableStructure) -> bool:
    first, *below = records
    if any(map(cells.is_number, first.cells)):
        return False
    probabilities = []
    for index, cell in enumerate(first.cells):
        values = Counter(
            value.strip() for record in below for value in _get_values(record, [index])
        )
        if cells.is_missing(cell) or not values:
            continue
        is_numeric = index in structure.numeric_columns
        if cell.strip() in values or (is_numeric and cells.is_quantity(cell.lstrip("<>≤≥= "))):
            return False
        # The Good-Turing estimate of the probability of a new category.
        singletons = sum(n == 1 and not cells.is_number(value) for value, n in values.items())
        probabilities.append((singletons + 1) / (values.total() + 1))
    return math.prod(probabilities) < MIN_FIRST_ROW_PROBABILITY


def _is_mostly_numbers(records: list[Record], column: int) -> bool:
    values = [r.cells[column] for r in records if not cells.is_missing(r.cells[column])]
    return 2 * sum(map(cells.is_number_like, values)) >= len(values) > 0


def _get_values(record: Record, columns: list[int]) -> list[str]:
    values = [record.cells[j] for j in columns if j < len(record.cells)]
    return [cell for cell in values if not cells.is_missing(cell)]


class _HeaderFinder(NamedTuple):
    """Finds the header of a table with numeric columns: the text row above the numbers."""

    numeric: list[int]
    width: int

    def is_data(self, record: Record) -> bool:
        values = _get_values(record, self.numeric)
        is_complete = len(record.cells) >= self.width
        return is_complete and bool(values) and all(map(cells.is_number_like, values))

    def is_text(self, record: Record) -> bool:
        return bool(_get_values(record, self.numeric)) and not any(
            map(cells.is_number, record.cells)
        )

    def find_header(self, records: list[Record]) -> int | None:
        start = self._find_preamble_end(records)
        data = list(islice((i for i in range(start, len(records)) if self.is_data(records[i])), 2))
        # Names may start with digits, as 1st and 2020Q1 do.
        if data[:1] == [start] and len(self.numeric) > 1 and self.is_text(records[start]):
            data = data[1:] if data[1:] and not self.is_text(records[data[1]]) else data
        first_data = data[0] if data else None
        if first_data is not None and self._is_numbered_header(records[first_data:]):
            return first_data
        above = range(start, len(records) if first_data is None else first_data)
        filled = [i for i in above if _get_values(records[i], self.numeric)]
        text_rows = [i for i in filled if self._may_be_header(records[i], is_first=i == filled[0])]
        full = [i for i in text_rows if records[i].width >= self.width]
        if not full:
            wide = [i for i in text_rows if i == above[-1] or records[i].width > 1]
            return max(wide or filled, default=None)
        # The first of consecutive text rows is the header. The others are units, or data that must
        # not be dropped.
        index = full[-1]
        while index - 1 in full and not self._is_title(records[index - 1], records[index]):
            index -= 1
        return index

    def _may_be_header(self, record: Record, is_first: bool) -> bool:
        has_typo = any(map(_ENDS_IN_DECIMAL.search, _get_values(record, self.numeric)))
        return self.is_text(record) and (is_first or not has_typo)

    def _is_title(self, record: Record, below: Record) -> bool:
        if _repeats_name(below, record, self.numeric):
            return False
        if record.end < below.line or record.cells[0].rstrip().endswith(":"):
            return True
        is_sentence = len(" ".join(record.cells).split()) > 2 * self.width
        names_groups = len(set(record.cells)) < len(record.cells)
        return (is_sentence or names_groups) and not is_units_row(below, self.numeric)

    def _find_preamble_end(self, records: list[Record]) -> int:
        """Return the index after a preamble such as 'Rows,40', which a blank line or key ends."""
        for i in range(1, min(MAX_PREAMBLE_RECORDS, len(records) // 2)):
            record, above = records[i], records[i - 1]
            is_separated = record.line > above.end or above.cells[0].rstrip().endswith(":")
            is_names = record.width >= self.width > 1 and self._may_be_header(record, False)
            if is_separated and is_names and not self.is_data(record):
                is_another_table = sum(map(self.is_data, records[:i])) >= max(i - 1, 2)
                return 0 if is_another_table and self.is_text(records[0]) else i
        return 0

    def _is_numbered_header(self, records: list[Record]) -> bool:
        """Whether only the first record is pandas' 0, 1, 2 or ascending years."""
        first = records[0].cells
        rest = [record.cells for record in records[1:] if len(record.cells) == len(first)]
        columns = [j for j in self.numeric if first[j].strip()]
        if not (rest and all(re.fullmatch("[0-9]{1,4}", first[j].strip()) for j in columns)):
            return False
        numbers = [int(first[j]) for j in columns]
        if numbers == list(range(len(numbers))) and not first[0].strip():
            return 0 in self.numeric and all(row[0].strip() for row in rest)
        if len(numbers) > 1 and numbers == list(range(len(numbers))):
            return all("." in row[j] or not row[j] for row in rest for j in columns)
        is_years = len(numbers) > 1 and all(1800 < a < b < 2200 for a, b in pairwise(numbers))
        years_below = any(re.fullmatch(r"(1[89]|2[01])\d\d", row[columns[0]]) for row in rest)
        return is_years and not years_below


def _find_text_header(records: list[Record], width: int) -> int | None:
    """Return the index of the first full record, unless its cells resemble those below it."""
    start = next((i for i, record in enumerate(records) if record.width >= min(width, 2)), 0)

    def resembles_column(j: int) -> bool:
        cell = records[start].cells[j].strip()
        below = [
            record.cells[j].strip() for record in records[start + 1 :] if j < len(record.cells)
        ]
        is_binary = parse_outcomes(cell) and cell.lower() not in _OUTCOME_LIKE_NAMES
        return cell in below or bool(is_binary and all(map(parse_outcomes, below[:5])))

    if all(map(resembles_column, range(records[start].width))):
        return start - 1 if start else None
    return start


def is_units_row(record: Record, numeric: list[int]) -> bool:
    values = [cell.strip() for cell in _get_values(record, numeric)]
    if not values or any(map(cells.is_number_like, values)):
        return False
    return 2 * sum(bool(re.fullmatch(_UNIT, cell)) for cell in values) >= len(values)


def _has_row_names(body: list[Record]) -> bool:
    names = [record.cells[0].strip() for record in body]
    if len(set(names)) < len(names) or not any(r.width == len(r.cells) for r in body):
        return False
    is_sequential = len(names) > 3 and names in (
        [*map(str, range(i, i + len(names)))] for i in (0, 1)
    )
    return is_sequential or not any(map(cells.is_number_like, names))
