"""Delimited text, split at record boundaries into independently parsed parts.

A CSV reader splits the cells. If it does not return one row per line, the records are normalized
first.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from typing import IO, NamedTuple
lazy import zlib

import numpy as np

from emcli.errors import EmcliError
from emcli.io import cells, locations
from emcli.io.columns import Column, CsvDialect, read_small_csv
from emcli.io.files import (
    HEAD_SIZE,
    TextFile,
    decode_stream,
    get_display_name,
    make_binary_error,
    open_text,
    translate_read_errors,
)
from emcli.io.layout import Layout, detect_text_layout
from emcli.io.locations import LeftOutLines, ParseError, SourceName, make_row_id
from emcli.io.options import ReadOptions
from emcli.io.part import NOT_A_NUMBER, Numbers, Part
from emcli.io.records import (
    MAX_RECORD_LENGTH,
    Record,
    classify_non_data,
    convert_spaces_to_csv,
    may_contain_non_data,
    parse_records,
    split_record,
)
from emcli.io.sources import ParseJob, ParseResult, Source, UnparsedPart
from emcli.rows import Array
lazy from emcli.io.sources.dataframe import read_large_csv

PART_SIZE = 1 << 22  # characters
MAX_SMALL_SIZE = 1 << 20  # characters; up to this, importing pandas costs more than it saves
MIN_SAMPLE_LINES = 20
_ALL_BUT_QUOTES_AND_LINE_ENDS = bytes(set(range(256)) - set(b'"\n'))


class FileSpan(NamedTuple):
    """A range of whole records in an uncompressed file, which a worker reads directly."""

    path: str
    encoding: str
    position: int  # from the text stream's `tell`
    length: int  # characters
    first_line: int
    line_count: int
    checksum: int  # of the text as the command read it

    def parse(self, job: ParseJob) -> ParseResult:
        with (
            translate_read_errors(f"A worker's copy of {self.path}"),
            open(self.path, "rb") as file,
        ):
            stream = decode_stream(file, self.encoding)
            stream.seek(self.position)
            text = stream.read(self.length)
        if _compute_checksum(text) != self.checksum:
            raise EmcliError(
                f"A worker's copy of {self.path} differs from this machine's, at or after line "
                f"{self.first_line:,}. Copy the file to every worker, or pipe it to stdin."
            )
        return TextRows(text, self.first_line, self.line_count).parse(job)


@contextmanager
def open_delimited(path: str, options: ReadOptions, is_remote: bool) -> Iterator[Source]:
    name = get_display_name(path)
    with open_text(path, options.encoding) as file:
        head = _read_whole_lines(file.stream, HEAD_SIZE, name).removeprefix("\ufeff")
        while head.count("\n") < options.skip_lines + MIN_SAMPLE_LINES:
            if len(head) > MAX_RECORD_LENGTH or not (
                more := _read_whole_lines(file.stream, HEAD_SIZE, name)
            ):
                break
            head += more
        if "\x00" in head:
            raise make_binary_error(name)
        layout = detect_text_layout(name, ensure_newline(head).split("\n")[:-1], options)
        skipped_count = len(layout.lines_above)
        body = ensure_newline(head).split("\n", skipped_count)[-1]
        shared_path = os.path.abspath(path) if is_remote and file.plain_size else None
        yield Source(
            SourceName(name, "value" if layout.is_transposed else "line"),
            layout,
            _split_text(file, name, body, skipped_count + 1, layout.delimiter, shared_path),
            file.plain_size and file.plain_size / PART_SIZE,
            () if file.encoding.startswith("utf-8") else (f"{name}: read as {file.encoding}.",),
        )


def _split_text(
    file: TextFile, name: str, prefix: str, first_line: int, delimiter: str, shared_path: str | None
) -> Iterator[UnparsedPart]:
    """Yield the parts of `file`. `prefix` is the text already read for layout detection."""
    position, is_first = None, True
    while text := prefix + _read_whole_lines(file.stream, PART_SIZE, name):
        text += _read_rest_of_record(text, file.stream, delimiter, name)
        line_count = _count_lines(ensure_newline(text))
        if shared_path and position is not None:
            span = position, len(text), first_line, line_count, _compute_checksum(text)
            yield FileSpan(shared_path, file.encoding, *span)
        else:
            yield TextRows(text, first_line, line_count, is_first)
        prefix, first_line, is_first = "", first_line + line_count, False
        position = file.stream.tell() if shared_path else None


def _compute_checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogateescape"))


def _count_lines(text: str) -> int:
    """Count the newlines in `text`, several times faster than `text.count`."""
    octets = np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
    return int(np.count_nonzero(octets == ord("\n")))


def _read_whole_lines(stream: IO[str], size: int, name: str) -> str:
    """Read `size` characters from `stream`, and then to the end of the line."""
    with translate_read_errors(name):
        text, rest = stream.read(size), stream.readline(MAX_RECORD_LENGTH)
    if len(rest) == MAX_RECORD_LENGTH:
        raise EmcliError(
            f"{name} has a line of over {MAX_RECORD_LENGTH:,} characters, which is the limit. "
            "Put one row on each line."
        )
    return text + rest


def _read_rest_of_record(text: str, stream: IO[str], delimiter: str, name: str) -> str:
    """Read from `stream` the remaining lines of a quoted cell that is open at the end of `text`."""
    if '"' not in text:
        return ""
    quotes = text.encode(errors="surrogateescape").translate(None, _ALL_BUT_QUOTES_AND_LINE_ENDS)
    if b'"' not in quotes.replace(b'""', b""):  # every line's quotes pair up
        return ""
    lines, extra_lines = ensure_newline(text).split("\n")[:-1], []

    def iterate_lines() -> Iterator[str]:
        yield from lines
        while line := _read_whole_lines(stream, 0, name):
            extra_lines.append(line)
            yield line.removesuffix("\n")

    for record in parse_records(iterate_lines(), delimiter, classify_non_data):
        if record.end >= len(lines):
            break
    return "".join(extra_lines)


def ensure_newline(text: str) -> str:
    return text if text.endswith("\n") or not text else text + "\n"


class _RegularCsv(NamedTuple):
    """CSV in which every record is a data row with the expected field count."""

    text: str
    lines: Array  # each row's line index
    ragged_counts: Array | None = None
    records: list[str] | None = None  # None if they are the lines of `text`


class TextRows(NamedTuple):
    text: str
    first_line: int  # 1-based
    line_count: int
    is_first: bool = False  # in its source

    def parse(self, job: ParseJob) -> ParseResult:
        # The limit falls with each source, so that many small files count as a large one.
        is_small = self.is_first and len(self.text) * (job.source + 1) <= MAX_SMALL_SIZE
        read_csv = partial(_read_csv, job, is_small)
        layout, text = job.layout, ensure_newline(self.text)
        first_row_id = make_row_id(job.source, 1 if layout.is_transposed else self.first_line)
        left_out, error = LeftOutLines(), None
        csv = (
            _transpose_values(text, layout)
            if layout.is_transposed
            else convert_spaces_to_csv(text, layout.delimiter)
        )
        columns = read_csv(csv)
        if columns and (
            layout.is_transposed
            or (
                columns[0].array.size == self.line_count and _is_regular(columns, text, csv, layout)
            )
        ):
            rows = _RegularCsv(csv, np.arange(columns[0].array.size))
        else:
            rows, error = _normalize_records(text, job, first_row_id, left_out)
            columns = read_csv(rows.text)
        if not columns or columns[0].array.size != len(rows.lines):
            problem = "the text from this line on cannot be parsed as a table"
            error = ParseError(
                "malformed", first_row_id, None, problem, "Export it again, or set --delimiter."
            )
            rows = _RegularCsv("", np.arange(0))
            columns = [Column.from_codes(rows.lines, [])] * layout.field_count
        part = _build_part(columns, rows, first_row_id, job)
        fractional = [j for j in range(len(layout.names)) if columns[j].array.dtype.kind == "f"]
        if not layout.decimal and fractional and "." in rows.text:
            without_points = read_csv(rows.text.replace(".", ""))
            assert without_points
            for j in fractional:
                name = layout.names[j]
                part.numbers[name] = _add_comma_values(part.get_values(name), without_points[j])
        return ParseResult(part, left_out, error)


def _transpose_values(text: str, layout: Layout) -> str:
    parsed = parse_records(text.split("\n"), layout.delimiter, classify_non_data)
    values = (cell for record in parsed for cell in record.cells[: record.width])
    return "".join(cells.quote_cell(value, layout.separator) + "\n" for value in values)


def _read_csv(job: ParseJob, is_small: bool, text: str) -> list[Column] | None:
    """Split `text` into columns, or return None if it is not tabular."""
    layout, separator = job.layout, job.layout.separator
    if "\x00" in text:  # pandas would end the cell there
        text = text.replace("\x00", "␀")
    if not separator.isascii():
        text, separator = text.replace(separator, "\x1f"), "\x1f"
    label_names = set(job.labels)
    dialect = CsvDialect(
        separator,
        layout.decimal or cells.POINT,
        layout.field_count,
        cells.MISSING_NUMBERS.union(filterfalse(cells.is_number, job.options.na_values)),
        frozenset(j for j, name in enumerate(layout.names) if name in label_names),
    )
    read = read_small_csv if is_small else read_large_csv
    return read(text.encode(errors="surrogateescape"), dialect)


def _is_regular(columns: list[Column], text: str, csv: str, layout: Layout) -> bool:
    """Whether each line is a data row with the expected field count, given one record per line."""
    width = len(layout.names)
    # pandas rejects a long row, except the first, but silently pads a short one.
    first_cells = split_record(csv[: csv.find("\n")], layout.separator)
    if len(first_cells) > layout.field_count:
        return False
    if not all(column.find_empty_cells().all() for column in columns[width:]):
        return False
    has_text = any(column.distinct for column in columns)
    if has_text and (may_contain_non_data(text) or _may_repeat_header(text, layout)):
        return False
    may_have_short_row = width > 1 and columns[width - 1].find_empty_cells().any()
    return not may_have_short_row or _has_no_short_row(csv, layout)


def _may_repeat_header(text: str, layout: Layout) -> bool:
    """Whether `text` may repeat the header, as concatenated files do."""
    header = layout.header or ()
    variants = layout.delimiter.join(header), layout.delimiter.join(f'"{name}"' for name in header)
    return bool(header) and any(text.startswith(f"{s}\n") or f"\n{s}\n" in text for s in variants)


def _has_no_short_row(csv: str, layout: Layout) -> bool:
    octets = np.frombuffer(csv.encode(errors="surrogateescape"), np.uint8)
    is_separator = octets == layout.separator.encode()[-1]
    if '"' in csv:
        is_separator &= ~np.logical_xor.accumulate(octets == ord('"'))
    is_end = octets == ord("\n")
    nonblank_count = np.count_nonzero(is_end[1:] & ~is_end[:-1])
    return bool(np.count_nonzero(is_separator) == nonblank_count * (layout.field_count - 1))


def _normalize_records(
    text: str, job: ParseJob, first_row_id: int, left_out: LeftOutLines
) -> tuple[_RegularCsv, ParseError | None]:
    """Return the data rows of `text`, truncated or padded to one length. Updates `left_out`."""
    layout, lines, width = job.layout, text.split("\n")[:-1], len(job.layout.names)
    # If the first column is text, a complete row that starts with '# ' is data.
    may_start_with_hash = job.options.keep_rows or (width > 1 and 0 not in layout.numeric_columns)

    def classify_row(line: str) -> str | None:
        reason = classify_non_data(line)
        if reason == locations.COMMENT and may_start_with_hash:
            return (
                None if len(split_record(line, layout.delimiter)) == layout.field_count else reason
            )
        return reason

    headers = [layout.header, *layout.subheaders]
    rows, skipped, error = [], dict[str, list[int]](), None
    for record in parse_records(lines, layout.delimiter, classify_row):
        is_repeated_header = record.cells in headers and (width > 1 or layout.numeric_columns)
        if reason := record.skip_reason or (is_repeated_header and locations.HEADER):
            skipped.setdefault(reason, []).append(first_row_id + record.line)
            continue
        rows.append(record)
        if record.has_open_quote or record.end > record.line + 1:
            error = error or _find_quote_error(record, lines, layout, first_row_id)
            continuation_ids = range(first_row_id + record.line + 1, first_row_id + record.end)
            skipped.setdefault(locations.CONTINUED, []).extend(continuation_ids)
    for reason, row_ids in skipped.items():
        left_out.add(reason, row_ids)

    def get_ragged_count(record: Record) -> int:
        if len(record.cells) == width or not record.width:
            return 0
        return (
            record.width
            if record.width > width
            else len(record.cells) * (len(record.cells) < width)
        )

    padding = [""] * layout.field_count
    csv_records = [
        cells.join_cells((row.cells[:width] + padding)[: layout.field_count], layout.separator)
        if row.cells
        else ""
        for row in rows
    ]
    first_lines = np.array([row.line for row in rows], int)
    ragged = np.array([*map(get_ragged_count, rows)], int)
    csv = "".join(row + "\n" for row in csv_records)
    return _RegularCsv(csv, first_lines, ragged, csv_records), error


def _find_quote_error(
    record: Record, lines: list[str], layout: Layout, first_row_id: int
) -> ParseError | None:
    """Return an error if a quote in `record` is unclosed, or encloses lines that are valid rows."""

    def is_valid_row(line: str) -> bool:
        unquoted = split_record(
            line.replace('"', "'") if line.count('"') % 2 else line, layout.delimiter
        )
        if len(unquoted) != layout.field_count:
            return False
        values = [unquoted[j] for j in layout.numeric_columns if j < len(unquoted)]
        return all(cells.is_quantity(cell.strip("' ")) or cells.is_missing(cell) for cell in values)

    enclosed = [line for line in lines[record.line : record.end] if line.strip()]
    has_lone_quote = '"' in map(str.strip, enclosed[0].split(layout.separator))
    is_decidable = bool(layout.numeric_columns) or has_lone_quote
    if record.has_open_quote:
        problem = "a quote opens here and is never closed"
    elif is_decidable and len(enclosed) > 1 and all(map(is_valid_row, enclosed)):
        problem = (
            f"a quote opens here and encloses the next {record.end - record.line - 1:,} line(s)"
        )
    else:
        return None
    remedy = 'Close it or remove it. A cell that is only a quote mark is written """".'
    return ParseError("quote", first_row_id + record.line, None, problem, remedy)


def _build_part(columns: list[Column], rows: _RegularCsv, first_row_id: int, job: ParseJob) -> Part:
    layout, na_values = job.layout, job.options.na_values
    by_name = dict(zip(layout.names, columns, strict=False))
    numbers = {name: by_name[name].to_numbers(na_values, layout.decimal) for name in by_name}
    labels = {name: by_name[name].to_labels() for name in job.labels}

    def get_records() -> list[str]:
        return rows.records or rows.text.split("\n")[:-1]

    blank = columns[0].find_empty_cells() & columns[len(layout.names) - 1].find_empty_cells()
    if blank.any():  # as opposed to rows of missing values
        lines, blank_characters = get_records(), layout.separator + " \t"
        blank[blank] = [
            not lines[row].strip(blank_characters) for row in np.flatnonzero(blank).tolist()
        ]
    kept = get_records() if job.keep_records else None
    return Part(
        first_row_id + rows.lines, numbers, labels, blank, layout.decimal, rows.ragged_counts, kept
    )


def _add_comma_values(values: Array, without_points: Column) -> Numbers:
    """Add the values under a decimal comma, given the column parsed `without_points`.

    A point can be a thousands separator only in a cell such as 1.234, which then equals 1234.
    """
    digits = without_points.to_numbers((), cells.POINT).values
    is_thousands = np.isclose(digits, 1000 * values, rtol=1e-12, atol=0)
    is_thousands &= (np.abs(values) >= 1) & (np.abs(values) < 1000)
    comma_values = np.where(is_thousands | (digits == values), digits, NOT_A_NUMBER)
    return Numbers.from_both_marks(values, np.where(np.isnan(values), np.nan, comma_values))
