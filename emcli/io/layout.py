"""Detection of a source's delimiter and layout from its first lines."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from emcli.errors import EmcliError
from emcli.io import cells, locations
from emcli.io.cells import parse_outcomes
from emcli.io.decimal_marks import detect_decimal_mark
from emcli.io.header import TableStructure, check_first_row, detect_structure, is_units_row
from emcli.io.options import ReadOptions
from emcli.io.records import (
    ALIGNED,
    NO_DELIMITER,
    SPACES,
    Record,
    classify_non_data,
    get_separator,
    parse_records,
    split_record,
)

MAX_COLUMNS = 10_000


class Layout(NamedTuple):
    names: list[str]  # unique, and never empty
    header: list[str] | None  # as written
    first_rows: list[list[str]]
    lines_above: Sequence[str] = ()  # the reason for leaving out each line above the data
    delimiter: str = ","
    decimal: str | None = None  # None if the first rows do not determine it
    field_count: int = 0  # per regular record; any beyond `names` are empty
    numeric_columns: Sequence[int] = ()
    is_transposed: bool = False  # whether one line holds all the values of one column
    stored_as: Mapping[str, str] = {}  # columns whose stored type is not numeric, and that type
    subheaders: Sequence[list[str]] = ()  # additional header rows, as written

    @property
    def separator(self) -> str:
        return NO_DELIMITER if self.is_transposed else get_separator(self.delimiter)


def detect_text_layout(
    name: str, lines: list[str], options: ReadOptions, comment: str = "#"
) -> Layout:
    """Detect the delimiter, header and first rows of delimited text.

    `lines` are the text's first lines. Leading lines that start with `comment` are skipped.
    """
    reasons = dict.fromkeys(range(min(options.skip_lines, len(lines))), locations.SKIPPED)
    nonblank = [i for i, line in enumerate(lines) if line.strip() and i not in reasons]
    if nonblank and (declared := re.fullmatch(r'"?sep=([^"\w])"?\W*', lines[nonblank[0]], re.I)):
        options = options._replace(delimiter=options.delimiter or declared[1])
        reasons[nonblank.pop(0)] = locations.DECORATION
    is_comment = re.compile(rf"(?!{cells.SPREADSHEET_ERROR}){comment}").match
    first_content = next((i for i in nonblank if not is_comment(lines[i])), 0)
    comments = [i for i in nonblank if i < first_content]
    reasons |= dict.fromkeys(comments, locations.COMMENT)
    remaining = ["" if i in reasons else line for i, line in enumerate(lines)]
    delimiter, structure = detect_delimiter(name, remaining, options)
    check_first_row(name, "line", structure, options)
    if comments and not structure.header:
        last = split_record(lines[comments[-1]], delimiter)
        is_row = len(last) == structure.field_count > 1 and any(map(cells.is_number, last))
        if is_row and not last[0].startswith("# ") and comment == "#":  # a label such as #1
            return detect_text_layout(name, lines, options, "# ")
        if options.header is not False:
            structure = _apply_commented_header(
                structure, comments[-1], lines[comments[-1]], delimiter
            )

    layout = build_layout(structure, [classify_non_data(line) or line for line in lines], reasons)
    is_one_line = not structure.header and len(structure.body) == 1 < len(layout.names)
    if is_one_line and _is_value_list(structure.body[0]):
        column = [[cell] for cell in structure.body[0].cells[:MAX_SAMPLE_CELLS]]
        layout = Layout(
            ["column1"], None, column, layout.lines_above, field_count=1, is_transposed=True
        )
    check_column_count(name, layout)
    decimal = options.decimal or detect_decimal_mark(layout.first_rows, delimiter)
    return layout._replace(delimiter=delimiter, decimal=decimal)


def build_layout(
    structure: TableStructure, lines: list[str], known_reasons: Mapping[int, str]
) -> Layout:
    """Build the layout of a text or a sheet from its `structure`.

    `lines` are its first lines. `known_reasons` maps line indices to reasons for leaving them out.
    """
    header = structure.header.cells if structure.header else None
    width = max((record.width for record in structure.regular_records), default=1)
    if structure.header:
        width = max(structure.header.width, min(width, len(structure.header.cells)))
    reasons = dict(known_reasons)
    header_records = [structure.header, *structure.subheaders] if structure.header else []
    for record in header_records:
        has_units = record is not structure.header and is_units_row(
            record, structure.numeric_columns
        )
        reason = locations.UNITS if has_units else locations.HEADER
        reasons |= dict.fromkeys(range(record.line, record.end), reason)

    def classify_line(line: int) -> str:
        if lines[line] in (locations.COMMENT, locations.DECORATION):
            return lines[line]
        return locations.ABOVE_TABLE if lines[line].strip(" ,;\t") else locations.EMPTY

    last_above = header_records[-1] if header_records else None
    first_line = (
        last_above.end if last_above else structure.body[0].line if structure.body else len(lines)
    )
    first_line = max(first_line, max(known_reasons, default=-1) + 1)
    return Layout(
        make_unique_names(header, width),
        header,
        [record.cells for record in structure.body],
        [reasons.get(line) or classify_line(line) for line in range(first_line)],
        field_count=max(structure.field_count, width)
        if structure.header_matches or not header
        else width,
        numeric_columns=structure.numeric_columns,
        subheaders=[record.cells for record in structure.subheaders],
    )


def check_column_count(name: str, layout: Layout) -> None:
    if len(layout.names) > MAX_COLUMNS:
        raise EmcliError(
            f"{name} has {len(layout.names):,} columns, and the limit is {MAX_COLUMNS:,}. "
            "If its rows are the variables, transpose it."
        )


def make_unique_names(header: Sequence[str] | None, width: int) -> list[str]:
    """Return `width` unique, printable names. An unnamed column is named by its position."""
    names: dict[str, None] = {}
    for index in range(width):
        raw_name = header[index].strip() if header and index < len(header) else ""
        name = raw_name.encode(errors="surrogateescape").decode(errors="backslashreplace")
        name = name or f"column{index + 1}"
        while name in names:
            name += f".{index + 1}"
        names[name] = None
    return list(names)


def _is_value_list(record: Record) -> bool:
    row = record.cells[:MAX_SAMPLE_CELLS]
    return 2 * sum(map(cells.is_number, row)) > len(row) or all(map(parse_outcomes, row))


def _apply_commented_header(
    structure: TableStructure, line: int, comment: str, delimiter: str
) -> TableStructure:
    """Return `structure` with `comment` as its header, if that has a name for each field."""
    names = split_record(comment.lstrip("# "), delimiter)
    is_prose = len(names) == 1 and " " in names[0].strip()
    if len(names) != structure.field_count or is_prose or any(map(cells.is_number, names)):
        return structure
    return structure._replace(header=Record(line, line + 1, names))


MAX_SAMPLE_RECORDS, MAX_SAMPLE_CELLS = 120, 20_000
# Ties go to the earlier delimiter, which is less likely to occur inside cells.
DELIMITERS = ("\t", ";", "|", NO_DELIMITER, SPACES, ALIGNED, ",", "，")
# Among this many numbers with thousands separators, some digit group would start with 0.
MIN_LINES_FOR_THOUSANDS = 50


def sample_records(candidates: Iterable[Record], options: ReadOptions) -> list[Record]:
    """Return the first non-empty `candidates`, with `options.na_values` replaced by NA."""
    sample: list[Record] = []
    for record in filter(lambda record: record.width, candidates):
        values = ["NA" if cell.strip() in options.na_values else cell for cell in record.cells]
        sample.append(record._replace(cells=values))
        if len(sample) >= max(min(MAX_SAMPLE_RECORDS, MAX_SAMPLE_CELLS // len(values)), 6):
            break
    return sample


def detect_delimiter(
    name: str, lines: list[str], options: ReadOptions
) -> tuple[str, TableStructure]:
    text = "".join(lines) + NO_DELIMITER + SPACES
    structures = {}
    for delimiter in [options.delimiter] if options.delimiter else DELIMITERS:
        occurs = options.delimiter or delimiter in text
        if occurs and (
            sampled := sample_records(parse_records(lines, delimiter, classify_non_data), options)
        ):
            structures[delimiter] = detect_structure(sampled, options)
    if not structures:
        skipped = " after --skip-lines" if options.skip_lines else ""
        raise EmcliError(f"{name} is empty{skipped}. emcli needs at least one row of data.")
    best = _select_delimiter(structures)
    if NO_DELIMITER in structures:
        best = _resolve_digit_separator(name, best, structures, options)
    return best, structures[best]


def _count_numeric_cells(structure: TableStructure) -> int:
    columns = structure.numeric_columns
    return sum(
        cells.is_number(record.cells[j]) for record in structure.regular_records for j in columns
    )


def _is_plausible(delimiter: str, structure: TableStructure) -> bool:
    """Whether `delimiter` gives a table. Spaces and NO_DELIMITER fit any text, so need more."""
    if delimiter == NO_DELIMITER:
        return 2 * _count_numeric_cells(structure) > len(structure.body) > 0
    if structure.field_count == 1 or delimiter not in (SPACES, ALIGNED):
        return structure.field_count > 1
    has_full_header = (
        structure.header is not None and len(structure.header.cells) == structure.field_count
    )
    is_grid = has_full_header and len(structure.regular_records) == len(structure.body) > 1
    return is_grid or _count_numeric_cells(structure) > 0


def _select_delimiter(structures: dict[str, TableStructure]) -> str:
    def score_delimiter(delimiter: str) -> tuple[bool, int, int]:
        structure = structures[delimiter]
        regular_rows = len(structure.regular_records) if structure.field_count > 1 else 0
        return structure.header_matches, _count_numeric_cells(structure), regular_rows

    plausible = [
        delimiter
        for delimiter, structure in structures.items()
        if _is_plausible(delimiter, structure)
    ]
    if len(plausible) == 1:
        return plausible[0]
    if plausible or NO_DELIMITER not in structures:
        return max(plausible or structures, key=score_delimiter)
    comma_header = structures[","].header if "," in structures else None
    return "," if comma_header and len(comma_header.cells) > 1 else NO_DELIMITER


def _resolve_digit_separator(
    name: str, best: str, structures: dict[str, TableStructure], options: ReadOptions
) -> str:
    """Decide whether lines such as 1,75 or 12 500 are one number or two, or raise EmcliError."""
    single_column = structures[NO_DELIMITER]
    lines = [
        cells.normalize_cell(r.cells[0])
        for r in single_column.body
        if not cells.is_missing(r.cells[0])
    ]
    mark = SPACES if best == SPACES else ","
    if best not in (mark, NO_DELIMITER) or not any(mark in line for line in lines):
        return best
    has_header = bool(single_column.header or structures[mark].header)
    marks = [cells.get_possible_marks(line) for line in lines]
    if (has_header and mark == ",") or not all(m and (options.decimal or "") in m for m in marks):
        return best
    if options.decimal == mark or any(mark not in s or re.search(rf"{mark}0\d", s) for s in lines):
        return NO_DELIMITER
    could_be_decimals = mark == "," and cells.POINT not in marks and not options.decimal
    rules_out_thousands = len(lines) >= MIN_LINES_FOR_THOUSANDS and not could_be_decimals
    are_binary = all(re.fullmatch("[01],[01]", line) for line in lines)
    if has_header or rules_out_thousands or are_binary or len(lines) == 1:
        return best
    flag = "--decimal ," if could_be_decimals else "--delimiter none"
    raise EmcliError(
        f"{name}, line {single_column.body[0].line + 1}: '{lines[0]}' could be one number or "
        f"several, and there is no header. Pass {flag} for one column, or --delimiter "
        f"{'space' if mark == SPACES else mark} for several."
    )
