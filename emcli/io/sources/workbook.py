"""Spreadsheets: .xlsx, .xls and .ods. Numeric cells are read as stored, ignoring their format."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
lazy from xml.etree import ElementTree

import pandas as pd

from emcli.errors import EmcliError, import_extra
from emcli.io import cells, locations
from emcli.io.files import translate_read_errors
from emcli.io.header import check_first_row, detect_structure
from emcli.io.layout import build_layout, check_column_count, sample_records
from emcli.io.options import ReadOptions
from emcli.io.records import Record
from emcli.io.sources import ParseJob, ParseResult, Source, UnparsedPart, dataframe
from emcli.text import format_list, truncate_text

type Grid = list[list[Any]]
type Formulas = dict[tuple[int, int], str]  # by row and column index

# These patterns only decide whether a slower parser needs to inspect the sheet.
_XLSX_FORMULA = re.compile(rb"[<:]f[\s>/]")
_XLSX_FORMULA_WITHOUT_VALUE = re.compile(
    rb"(?:</(?:\w+:)?f>|<(?:\w+:)?f\b[^>]*/>)(?!\s*<(?:\w+:)?v>[^<])"
)
_ODS_ROW_SPAN_OR_FORMULA = re.compile(rb"""number-rows-spanned=["'](?!1["'])|:formula=""")

_RECALCULATES_ON_LOAD = re.compile(rb"""fullCalcOnLoad=["'](?:1|true)""")
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"


class RowsWithFormulas(NamedTuple):
    """Rows of a sheet with uncalculated formulas, whose text must not be used as labels."""

    rows: UnparsedPart
    first_formula_rows: dict[str, int]  # by column name, from 1

    def parse(self, job: ParseJob) -> ParseResult:
        errors = [
            locations.ParseError(
                "formula",
                locations.make_row_id(job.source, row),
                column,
                "the formula has no stored value",
                cells.RECALCULATION_HINT,
            )
            for column, row in self.first_formula_rows.items()
            if column in job.labels
        ]
        return self.rows.parse(job)._replace(error=locations.find_first_error(errors))


def open_workbook(path: str, options: ReadOptions) -> Source:
    calamine = import_extra("python_calamine", "excel", f"Reading {path}")
    with (
        translate_read_errors(path),
        open(path, "rb") as file,
        calamine.load_workbook(file) as book,
    ):
        sheet = _select_sheet(calamine, book, path, options.sheet)
        grid = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        for row in grid:
            row[:] = [cell.value if isinstance(cell, calamine.CellError) else cell for cell in row]
        formulas = _verify_sheet(path, sheet.name, grid)
        if formulas:
            grid = _insert_cells(grid, formulas)
        if _supports_merged_cells(path):
            _fill_merged_cells(grid, sheet.merged_cell_ranges)

    def format_row(line: int) -> list[str]:
        return ["" if cell is None else cells.to_text(cell) for cell in grid[line]]

    lines = range(options.skip_lines, len(grid))
    sample = sample_records((Record(line, line + 1, format_row(line)) for line in lines), options)
    if not sample:
        raise EmcliError(f"{path} is empty. emcli needs at least one row of data.")
    first_lines = ["".join(format_row(line)) for line in range(sample[-1].end)]
    skipped = dict.fromkeys(range(options.skip_lines), locations.SKIPPED)
    structure = detect_structure(sample, options)
    check_first_row(path, "row", structure, options)
    layout = build_layout(structure, first_lines, skipped)
    check_column_count(path, layout)
    body = pd.DataFrame(grid[len(layout.lines_above) :], dtype=object).infer_objects()
    contents: Iterator[UnparsedPart] = dataframe.split_frame(
        body.iloc[:, : len(layout.names)], len(layout.lines_above) + 1, True
    )
    if formulas:
        first_rows = {
            layout.names[column]: row + 1
            for row, column in sorted(formulas, reverse=True)
            if column < len(layout.names)
            and len(layout.lines_above) <= row < len(grid) - options.skip_last
        }
        contents = (RowsWithFormulas(rows, first_rows) for rows in contents)
    return Source(locations.SourceName(path, "row"), layout, contents)


def _select_sheet(calamine: Any, book: Any, path: str, requested: str | None) -> Any:
    """Return the `requested` sheet, or else the only visible non-empty one."""
    worksheet, visible_state = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == worksheet]
    names = [sheet.name for sheet in sheets]
    get_sheet = partial(book.get_sheet_by_name, load_merged_cells=_supports_merged_cells(path))
    if requested:
        by_position = {str(position): name for position, name in enumerate(names, 1)}
        if requested not in names and requested not in by_position:
            raise EmcliError(
                f"{path} has no sheet '{requested}'. Choose with --sheet: {format_list(names)}."
            )
        return get_sheet(requested if requested in names else by_position[requested])
    visible = [sheet.name for sheet in sheets if sheet.visible == visible_state]
    nonempty = [sheet for sheet in map(get_sheet, visible) if sheet.height]
    if len(nonempty) > 1:
        raise EmcliError(f"{path} has several sheets. Choose with --sheet: {format_list(visible)}.")
    return nonempty[0] if nonempty else get_sheet(names[0])


def _supports_merged_cells(path: str) -> bool:
    """Whether calamine can list the merged cells of `path`. For .ods it cannot."""
    return not path.lower().endswith(".ods")


def _fill_merged_cells(grid: Grid, ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """Copy the value of each merged range in `ranges` to all of its rows in `grid`."""
    for (first_lines, column), (bottom, _) in ranges:
        for row in grid[first_lines + 1 : bottom + 1]:
            if column < len(row):
                row[column] = grid[first_lines][column]


def _verify_sheet(path: str, sheet: str, grid: Grid) -> Formulas:
    """Check what calamine does not, and return the formulas that have no calculated value."""
    if path.lower().endswith(".xls"):
        return {}
    with zipfile.ZipFile(path) as archive:
        if member := archive.testzip():  # calamine stops reading before a member's checksum
            raise zipfile.BadZipFile(f"bad CRC-32 for {member}")
        if path.lower().endswith(".ods"):
            _verify_ods_sheet(archive.read("content.xml"), path, sheet)
            return {}
        names = [name for name in archive.namelist() if name.endswith(".xml")]
        workbooks = (archive.read(name) for name in names if name.endswith("workbook.xml"))
        has_placeholders = any(map(_RECALCULATES_ON_LOAD.search, workbooks))
        pattern = _XLSX_FORMULA if has_placeholders else _XLSX_FORMULA_WITHOUT_VALUE
        sheets = (archive.read(name) for name in names if "worksheets/" in name)
        if not any((b"<f" in xml or b":f" in xml) and pattern.search(xml) for xml in sheets):
            return {}
    # A writer that leaves the calculation to the spreadsheet program stores 0 as each result.
    placeholders = (None, 0) if has_placeholders else (None,)
    return {
        (row, column): formula
        for (row, column), formula in _read_formulas(path, sheet).items()
        if row >= len(grid) or column >= len(grid[row]) or grid[row][column] in placeholders
    }


def _read_formulas(path: str, sheet: str) -> Formulas:
    openpyxl = import_extra("openpyxl", "excel", f"Reading {path}")
    formulas = {}
    with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
        worksheet = openpyxl.load_workbook(file, read_only=True)[sheet]
        worksheet.reset_dimensions()  # the declared extent may be wrong
        for cell in (cell for row in worksheet.rows for cell in row if cell.data_type == "f"):
            if isinstance(cell.value, str):
                formulas[cell.row - 1, cell.column - 1] = cell.value
            else:  # an array formula or a data table, which fills a range
                text = getattr(cell.value, "text", "=TABLE()")
                for row, column in openpyxl.worksheet.cell_range.CellRange(cell.value.ref).cells:
                    formulas[row - 1, column - 1] = text
    return formulas


def _insert_cells(grid: Grid, formulas: Formulas) -> Grid:
    """Return `grid` with the text of `formulas`, so that a column that uses one is rejected."""
    height = max(len(grid), *(row + 1 for row, _ in formulas))
    width = max(*map(len, grid[:1]), 0, *(column + 1 for _, column in formulas))
    padded = [row + [None] * (width - len(row)) for row in grid + [[]] * (height - len(grid))]
    for (row, column), formula in formulas.items():
        padded[row][column] = formula
    return padded


def _verify_ods_sheet(content: bytes, path: str, sheet: str) -> None:
    """Reject row merges and uncalculated formulas, which calamine reads as missing values."""
    if not _ODS_ROW_SPAN_OR_FORMULA.search(content):
        return
    tables = ElementTree.fromstring(content).iter(f"{_ODS_TABLE}table")
    table = next(table for table in tables if table.get(f"{_ODS_TABLE}name") == sheet)
    for cell in table.iter(f"{_ODS_TABLE}table-cell"):
        if int(cell.get(f"{_ODS_TABLE}number-rows-spanned", 1)) > 1:
            raise EmcliError(
                f"{path}, sheet '{sheet}': the cell '{truncate_text(''.join(cell.itertext()))}' is "
                "merged over several rows, which is not supported in .ods. Save the file as .xlsx."
            )
        formula = cell.get(f"{_ODS_TABLE}formula")
        if formula and not len(cell) and not cell.get(f"{_ODS_OFFICE}value-type"):
            raise EmcliError(
                f"{path}, sheet '{sheet}': the formula '{truncate_text(formula)}' has no stored "
                f"value. {cells.RECALCULATION_HINT}"
            )
