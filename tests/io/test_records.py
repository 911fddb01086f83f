"""Quoting takes precedence over line classification, and no line is dropped without evidence."""

import pandas as pd
import pytest

from tests.io.samples import (
    ROWS,
    X,
    assert_fits_sample,
    get_left_out_lines,
    join_lines,
    use_small_parts,
)
from tests.support import (
    get_component_values,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)

# Inside a quoted cell, these are not comments, blank lines, rules, totals or headers.
NOTES = [
    "see\n# 2",
    "a\n\nb",
    "a\n-----\nb",
    "a\n(30 rows)\nb",
    "a\nTotal,1490\nb",
    "a\nx,note\nb",
    'a "b"\n# c\n"d"',
]


@pytest.mark.parametrize("note", NOTES)
def test_a_quoted_cell_is_preserved(note, monkeypatch):
    use_small_parts(monkeypatch, 150)
    table = pd.DataFrame({"x": X, "note": [note, "ok", "ok"] * 9 + ["ok", "ok", note]})
    record = run_fit("mle", path := write_csv(table), "-o", "fit.json")
    assert_fits_sample(record)
    assert record["input"]["left_out_lines"]["continued cell"]["count"] == 10 * note.count("\n")
    assert (
        run_expecting_success("predict", "fit.json", path).table.note.tolist()
        == table.note.tolist()
    )


def test_a_text_cell_of_a_typed_format_is_preserved():
    table = pd.DataFrame({"x": X, "note": (NOTES * 5)[:30]})
    table.to_parquet("a.parquet")
    table.to_excel("a.xlsx", index=False)
    for path in ("a.parquet", "a.xlsx"):
        assert_fits_sample(run_fit("mle", path, "-o", "fit.json"))
        assert (
            run_expecting_success("predict", "fit.json", path).table.note.tolist()
            == table.note.tolist()
        )


@pytest.mark.parametrize("ditto_rows", [[4], [4, 5], [4, 11], [1, 29], [4, 11, 20], [29]])
@pytest.mark.parametrize("row", ["{site},{x}", "{x},{site}"])
def test_an_unmatched_quote_is_rejected(ditto_rows, row):
    rows = [row.format(site='"' if i in ditto_rows else "north", x=x) for i, x in enumerate(X)]
    message = run_expecting_error("mle", stdin=join_lines(row.format(site="site", x="x"), *rows))
    assert f"line {ditto_rows[0] + 2}: a quote opens here" in message


def test_a_quote_inside_a_cell_is_literal():
    assert_fits_sample(run_fit("mle", stdin=join_lines("size,x", *(f'A4 8",{x}' for x in X))))


BAR = "+------+-------+"
CLIENTS = {
    "psql": join_lines(
        " name |   x", "------+-------", *(f" ann  | {x}" for x in X), "(30 rows)", ""
    ),
    "psql, one column": join_lines("   x", "-------", *(f" {x}" for x in X), "(30 rows)", ""),
    "psql, unaligned": join_lines("name|x", *(f"ann|{x}" for x in X), "(30 rows)"),
    "sqlcmd": join_lines(
        "name   x", "------ -----", *(f"ann    {x}" for x in X), "", "(30 rows affected)"
    ),
    "sqlcmd, commas": join_lines("name,x", "----,-", *ROWS, "", "(30 rows affected)"),
    "mysql": join_lines(
        BAR,
        "| name | x     |",
        BAR,
        *(f"| ann  | {x:5} |" for x in X),
        BAR,
        "30 rows in set (0.00 sec)",
    ),
    "sqlplus": join_lines(
        "", "name   x", "------ -----", *(f"ann    {x}" for x in X), "", "30 rows selected."
    ),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_database_client_output_is_parsed(client):
    record = run_fit("mle", stdin=CLIENTS[client])
    assert_fits_sample(record)
    assert set(get_left_out_lines(record)) <= {"header", "decoration", "empty"}


@pytest.mark.parametrize("words", [["pending"], ["pending", "pending"], ["late", "lost", "ill"]])
@pytest.mark.parametrize(("header", "row"), [("name,x", "p{0},{1}"), ("x", "{1}")])
def test_text_in_the_first_data_rows_is_not_a_header(words, header, row):
    rows = [row.format(i, cell) for i, cell in enumerate([*words, *X[:6]])]
    text = join_lines(header, *rows)
    assert f"line 2, column 'x': '{words[0]}' is not a number" in run_expecting_error(
        "mle", stdin=text
    )
    record = run_fit("mle", *(f"--na-value={word}" for word in words), stdin=text)
    assert (record["columns"], record["n"]) == (["x"], 6)


@pytest.mark.parametrize("space", [" ", "\u00a0", "\u202f"])
def test_spaces_as_thousands_separators_are_not_delimiters(space):
    text = join_lines("12 500", "48 250", "31 075", "9 900", "77 310").replace(" ", space)
    assert get_component_values(run_fit("mle", stdin=text), "mean") == 35807
    assert get_component_values(run_fit("mle", stdin="price\n" + text), "mean") == 35807


def test_an_ambiguous_space_is_rejected():
    text = join_lines("12 500", "48 250", "31 175", "9 900", "77 310")
    assert "--delimiter none" in run_expecting_error("mle", stdin=text)
    assert get_component_values(run_fit("mle", "-d", "none", stdin=text), "mean") == 35827
    assert len(run_fit("mle", "-d", "space", stdin=text)["columns"]) == 2


def test_a_repeated_header_is_left_out():
    record = run_fit("mle", stdin=join_lines("name,x", *ROWS[:12], "name,x", *ROWS[12:]))
    assert_fits_sample(record)
    assert get_left_out_lines(record) == {"header": [1, 14]}


def test_each_left_out_line_has_a_reason():
    top = ["junk", "# made by a script", "A survey", "", "name,x", ",kg", "-----,-----"]
    end = ["q,NA", '"two', 'lines",NA', f"Total,{X.sum():.2f}", "", "Source: us,"]
    record = run_fit("mle", "--skip-lines", 1, stdin=join_lines(*top, *ROWS, *end))
    assert_fits_sample(record)
    assert get_left_out_lines(record) == {
        "skipped": [1],
        "comment": [2],
        "above the table": [3],
        "empty": [4, 42],
        "header": [5],
        "units": [6],
        "decoration": [7],
        "no values": [38, 39],
        "continued cell": [40],
        "total": [41],
        "remark": [43],
    }


@pytest.mark.parametrize("top", [[], ["# by a script"], ["#,x"], ["tag,x"]])
def test_labels_that_start_with_a_hash_are_data(top):
    record = run_fit(
        "mle", "-c", 2, stdin=join_lines(*top, "#1,1.5", "#ff0,2.5", "c,4", "d,7.5", "e,9.5")
    )
    assert (record["n"], get_component_values(record, "mean")) == (5, 5)


@pytest.mark.parametrize("names", [["1st", "2nd"], ["2020Q1", "2020Q2"], ["8:00.a", "8:15.a"]])
def test_names_may_start_with_digits(names):
    record = run_fit("mle", stdin=join_lines(",".join(names), "1.5,3", "2.5,1", "4,8", "7,2"))
    assert (record["columns"], record["n"]) == (names, 4)
