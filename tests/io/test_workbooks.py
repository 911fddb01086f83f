"""Spreadsheets are read as their cells are stored."""

import datetime
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest
from pytest import approx

from tests.io.samples import (
    X,
    assert_fits_sample,
    create_zip,
    get_left_out_lines,
    write_ods,
    write_workbook,
)
from tests.support import (
    get_component_values,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_file,
)

FORMATS = ["book.xlsx", "book.xls", "book.ods"]
CELLS = [["site", "x"], *(["north" if i < 15 else "south", x] for i, x in enumerate(X.tolist()))]


def write_edited_workbook(edit, rows=CELLS):
    book = openpyxl.load_workbook(path := write_workbook(rows))
    edit(book)
    book.save(path)
    return path


def patch_xml(path, pattern, replacement, member="xl/worksheets/sheet1.xml"):
    """Replace `pattern` in the XML of `member`, to imitate another program's output."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member], changes = re.subn(pattern, replacement, members[member])
    assert changes
    return write_file(create_zip(members), path)


@pytest.mark.parametrize("name", FORMATS)
def test_a_title_a_margin_and_a_total_are_left_out(name):
    rows = [["A survey", None], [None, None], *CELLS, ["Total", X.sum().item()]]
    record = run_fit("mle", write_workbook([[None, *row] for row in rows], name))
    assert_fits_sample(record)
    assert get_left_out_lines(record) == {
        "above the table": [1],
        "empty": [2],
        "header": [3],
        "total": [34],
    }


@pytest.mark.parametrize("extent", [b"A1:B11", b"A1", b"A1:Z999"])
def test_the_declared_sheet_dimension_is_ignored(extent):
    path = patch_xml(write_workbook(CELLS), rb'(?<=<dimension ref=")[^"]*', extent)
    assert_fits_sample(run_fit("mle", path))


def test_a_merged_label_applies_to_each_of_its_rows():
    path = write_edited_workbook(
        lambda book: [book.active.merge_cells(cells) for cells in ("A2:A16", "A17:A31")]
    )
    records = run_expecting_success("mle", path, "--by", "site", "--json").records
    assert [(record["group"], record["n"]) for record in records] == [("north", 15), ("south", 15)]


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_and_empty_sheets_are_skipped(state):
    def add_sheets(book):
        book.create_sheet("blank")
        lists = book.create_sheet("lists", 0)
        lists.sheet_state = state
        for cell in ("y", 1.5, 2.5, 5):
            lists.append([cell])

    assert_fits_sample(run_fit("mle", path := write_edited_workbook(add_sheets)))
    assert get_component_values(run_fit("mle", path, "--sheet", "lists"), "mean") == 3


def test_one_of_several_sheets_must_be_chosen():
    path = write_edited_workbook(lambda book: book.create_sheet("notes", 0).append(["made by Ann"]))
    assert "--sheet: notes, Sheet1" in run_expecting_error("mle", path)
    assert "no sheet 'third'" in run_expecting_error("mle", path, "--sheet", "third")
    assert_fits_sample(run_fit("mle", path, "--sheet", 2))


@pytest.mark.parametrize("name", FORMATS)
def test_the_decimal_mark_applies_only_to_text_cells(name):
    numbers = write_workbook([["x"], [1.234], [2.5], [950]], name)
    assert get_component_values(run_fit("mle", numbers, "--decimal", ","), "mean") == approx(
        953.734 / 3
    )
    mixed = write_workbook([["x"], [1.234], ["2,5"], ["1.000"], [950]], name)
    for flags in ([], ["--decimal", ","]):
        assert get_component_values(run_fit("mle", mixed, *flags), "mean") == approx(1953.734 / 4)


@pytest.mark.parametrize("rows", [range(30), [0], [17]])
def test_a_formula_with_no_stored_value_is_rejected(rows):
    cells = [["x"], *([f"={x}*1" if i in rows else x] for i, x in enumerate(X.tolist()))]
    message = run_expecting_error("mle", write_workbook(cells))
    assert f"row {rows[0] + 2}, column 'x'" in message
    assert "formula with no stored value" in message


def test_a_formula_is_read_as_its_stored_value():
    path = write_workbook([["x"], *([f"={x}"] for x in X)])
    assert_fits_sample(
        run_fit("mle", patch_xml(path, rb"<f>([\d.]+)</f><v[^c]*", rb"<f>\1</f><v>\1</v></"))
    )


def test_an_error_cell_is_rejected_unless_it_is_na():
    assert "row 32, column 'x': '#DIV/0!'" in run_expecting_error(
        "mle", write_workbook([*CELLS, ["a", "#DIV/0!"]])
    )
    assert_fits_sample(run_fit("mle", write_workbook([*CELLS, ["a", "#N/A"]])))


def test_dates_times_and_booleans_are_not_fitted_by_default():
    rows = [
        [datetime.datetime(2024, 1, i + 1), datetime.time(9, i), i % 3 == 0, x]
        for i, x in enumerate(X.tolist())
    ]
    path = write_workbook([["day", "at", "ok", "x"], *rows])
    assert_fits_sample(run_fit("mle", path))
    assert get_component_values(run_fit("mle", path, "-c", "ok"), "p") == approx(1 / 3)


def write_formula_cell(xml, recalculates_on_load):
    """Return a workbook of CELLS whose cell B32 has the attributes and content in `xml`."""
    path = write_workbook([*CELLS, ["south", "=1"]])
    patch_xml(path, rb'<c r="B32".*?</c>', b'<c r="B32"' + xml + b"</c>")
    if not recalculates_on_load:
        patch_xml(path, rb"<calcPr[^>]*>", b'<calcPr calcId="1"/>', "xl/workbook.xml")
    return path


@pytest.mark.parametrize(
    ("xml", "recalculates_on_load"),
    [
        (b"><f>B2*2</f><v>0</v>", True),
        (b'><f t="array" ref="B32:B33">B2:B3</f><v>0</v>', True),
        (b' t="str"><f>-B2</f>', False),
        (b"><f>B2*2</f>", False),
    ],
    ids=["XlsxWriter", "array", "openxlsx", "no value"],
)
def test_a_placeholder_is_not_a_formula_result(xml, recalculates_on_load):
    message = run_expecting_error("mle", write_formula_cell(xml, recalculates_on_load))
    assert "row 32, column 'x'" in message
    assert "no stored value" in message


def test_a_calculated_result_may_be_zero_or_empty():
    assert run_fit("mle", write_formula_cell(b"><f>B2*0</f><v>0</v>", False))["n"] == 31
    assert_fits_sample(run_fit("mle", write_formula_cell(b' t="str"><f>""</f><v></v>', False)))


def test_an_uncalculated_formula_is_not_a_label():
    path = write_workbook([*CELLS[:-1], ["=A30", CELLS[-1][1]]])
    assert "row 31, column 'site': the formula" in run_expecting_error("mle", path, "--by", "site")
    assert_fits_sample(run_fit("mle", path))


@pytest.mark.parametrize(
    ("attribute", "cause"),
    [
        (b'table:number-rows-spanned="2"', "merged over several rows"),
        (b'table:formula="of:=[.A2]"', "no stored value"),
    ],
)
def test_ods_cells_that_would_be_read_as_missing_are_rejected(attribute, cause):
    write_ods({"clean": CELLS, "other": [["site", "x"], ["a", 1.5], ["mark", 2.5]]}, "book.ods")
    pattern = rb"<table:table-cell[^>]*><text:p>mark</text:p></table:table-cell>"
    path = patch_xml("book.ods", pattern, b"<table:table-cell %s/>" % attribute, "content.xml")
    assert cause in run_expecting_error("mle", path, "--sheet", "other")
    assert_fits_sample(run_fit("mle", path, "--sheet", "clean"))


@pytest.mark.parametrize("name", ["book.xlsx", "book.ods"])
def test_a_corrupt_value_fails_the_checksum(name):
    with (
        zipfile.ZipFile(write_workbook(CELLS, name)) as source,
        zipfile.ZipFile("a.zip", "w") as stored,
    ):
        for member in source.namelist():
            stored.writestr(member, source.read(member))
    data = Path("a.zip").read_bytes().replace(b"%.2f" % X[1], b"99.99")
    assert "corrupt" in run_expecting_error("mle", write_file(data, name))
