"""Invalid input gives one error message, with its cause and location."""

import gzip
import json
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

from emcli.io.sources import delimited
from tests.support import (
    FAITHFUL,
    HEIGHTS,
    SAXONY,
    get_component_values,
    run_expecting_error,
    run_fit,
    write_file,
)

ROWS = [f"{160 + i % 23}.5,{50 + i % 17}.25" for i in range(60)]


def build_csv(changes, header="height,mass"):
    """Return CSV text with the lines in `changes`, by 1-based number, replaced."""
    return "".join(changes.get(i, line) + "\n" for i, line in enumerate([header, *ROWS], 1))


@pytest.mark.parametrize(
    "cell", ["17o.2", "165cm", "#DIV/0!", "inf", "-Infinity", "1e999", "1.2.3", "~5", "tall", "10²"]
)
@pytest.mark.parametrize("line", [2, 30, 61])
def test_an_invalid_cell_is_reported_with_its_location(cell, line):
    message = run_expecting_error("gmm", write_file(build_csv({line: f"{cell},51.0"}), "a.csv"))
    assert message.startswith(f"Error: a.csv, line {line}, column 'height': ")


@pytest.mark.parametrize("cell", ["17o.2", "165cm", "#DIV/0!", "inf"])
@pytest.mark.parametrize("top", ["", "height\n"])
def test_an_invalid_first_cell_is_not_a_header(top, cell):
    assert f"'{cell}' is not a number" in run_expecting_error(
        "mle", stdin=f"{top}{cell}\n1.5\n2.5\n3.5\n4\n"
    )


def test_line_numbers_count_physical_lines():
    text = '# note\n\nname,x\n"two\nlines",1.5\n\nb,2.5\nc,3.5\nd,oops\ne,4\nf,5x\n'
    text = text.replace("\n", "\r\n")
    assert "line 9, column 'x': 'oops' is not a number. 1 more cell" in run_expecting_error(
        "mle", stdin=text
    )


def test_an_invalid_cell_in_a_later_part_is_located(monkeypatch):
    monkeypatch.setattr(delimited, "PART_SIZE", 70_000)
    lines = [f"{value:.4f}" for value in np.random.default_rng(0).normal(size=60_000)]
    lines[41_000] = lines[59_000] = "17o.2"
    assert "line 41002, column 'x': '17o.2' is not a number. 1 more" in run_expecting_error(
        "gmm", stdin="\n".join(["x", *lines])
    )


def test_an_invalid_cell_in_an_unused_column_is_ignored():
    assert run_fit("mle", "-c", "mass", stdin=build_csv({9: "17o.2,51.0"}))["n"] == 60


@pytest.mark.parametrize("row", ["170.5", "170.5,51.0,3", "170,5,51,0"])
@pytest.mark.parametrize("line", [2, 30, 61])
def test_a_ragged_row_is_rejected(row, line):
    assert f"line {line}: the row has {row.count(',') + 1} cell" in run_expecting_error(
        "mle", stdin=build_csv({line: row})
    )


def test_a_long_row_does_not_hide_a_short_one():
    assert "line 5" in run_expecting_error("mle", stdin=build_csv({5: "170.5", 9: "170.5,51.0,"}))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("a,b\n", "no rows"),
        ("height\n", "no rows"),
        ("a,b\nx,y\nz,w\n", "no numeric column"),
        ("h\n165cm\n170cm\n", "'165cm'"),
        ("a,b\n1.5,2,3\n4.5,5,6\n", "line 2: the row has 3 cells"),
        ("a,b,c\n1.5,2\n4.5,5\n", "line 2: the row has 2 cells"),
        ('a,b\n1.5,2\n"4.5,5\n6,7\n', "line 3: a quote"),
        ("1,75\n1,62\n1,81\n", "--decimal , for one column"),
        ('x\n"1,234"\n"2,500"\n"7,125"\n', "--decimal"),
        ("x;y\n1.234;1\n950;2\n2.500;4\n", "--decimal"),
        ("x\n1e-170\n3e-170\n4e-170\n", "other units"),
        ("x\n1.200\n950\n1.430\n", "--decimal"),
        ("Имя;Рост\nИван;170,5\nПётр;180,2\n".encode("cp1251"), "--encoding"),
        ("x\n1.5\n2.5\n3,5\n4.5\n", "line 4"),
        ("x\n4\n4\n4\n", "constant"),
        ("x\nabout 1.5\n2.5\n4\n", "line 2"),
        ("x,y\n1.5,3 mm\n2.5,4 mm\n4,7 mm\n", "Remove the unit"),
        (bytes(range(256)) * 4, "binary"),
        (gzip.compress(b"x\n1\n2\n", mtime=0), "binary"),
        (
            ",".join(f"c{i}" for i in range(10_001)) + "\n" + ",".join("1" * 10_001),
            "limit is 10,000",
        ),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_unparsable_text_is_rejected(text, cause):
    assert cause in run_expecting_error("gmm", stdin=text)


def test_a_flag_resolves_an_ambiguity():
    assert (
        get_component_values(run_fit("mle", "--decimal", ",", stdin="1,75\n1,25\n"), "mean") == 1.5
    )
    assert len(run_fit("mle", "-d", ",", stdin="1,75\n2,25\n7,31\n")["columns"]) == 2
    assert (
        get_component_values(
            run_fit("mle", "--decimal", ".", stdin='x\n"1,000"\n"3,000"\n'), "mean"
        )
        == 2000
    )
    assert get_component_values(run_fit("mle", stdin="1,050.5\n2,949.5\n"), "mean") == 2000
    assert run_fit("mle", "--header", stdin="7\n1\n2\n4\n")["columns"] == ["7"]
    assert run_fit("mle", "--skip-lines", 2, "--no-header", stdin="7\n9\n1\n2\n4\n")["n"] == 3
    assert run_fit("mle", "--encoding", "koi8-r", stdin="рост\n1\n2\n4\n".encode("koi8-r"))[
        "columns"
    ] == ["рост"]


def test_an_overlong_line_is_rejected():
    assert "limit" in run_expecting_error("gmm", stdin="1," * 9_000_000)


def test_invalid_paths_are_rejected():
    assert "is a directory" in run_expecting_error("gmm", ".")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/a.csv"
        assert "does not fetch" in run_expecting_error("gmm", url)
    write_file("x\n1\n", "tosses.csv")
    assert "no such file. Did you mean tosses.csv?" in run_expecting_error("coins", "toses.csv")
    assert "nor a sequence of tosses" in run_expecting_error("coins", "1102011")
    assert "same columns" in run_expecting_error("gmm", HEIGHTS, FAITHFUL)
    for name in ("a.csv.gz", "a.zip", "a.xlsx", "a.parquet"):
        assert "truncated" in run_expecting_error(
            "gmm", write_file(gzip.compress(build_csv({}).encode())[:-20], name)
        )


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.xlsx", "python_calamine", "excel"), ("a.parquet", "pyarrow.parquet", "parquet")],
)
def test_a_missing_extra_is_named(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"[{extra}]" in run_expecting_error("gmm", write_file("x", name))


def test_invalid_column_options_are_rejected():
    assert "Did you mean 'height'?" in run_expecting_error("gmm", HEIGHTS, "-c", "hieght")
    assert "line 2, column 'sex'" in run_expecting_error("gmm", HEIGHTS, "-c", "sex")
    assert "--compare" in run_expecting_error("gmm", HEIGHTS, "-c", "height", "--compare", "height")
    assert "line 3, column 'w'" in run_expecting_error(
        "mle", "--row-weights", "w", stdin="x,w\n1,1\n2,-1\n4,2\n"
    )
    assert "line 3, column 'w'" in run_expecting_error(
        "mle", "--row-weights", "w", stdin="x,w\n1,1\n2,\n4,2\n"
    )
    too_few_trials = "coins", SAXONY, "--row-weights", "Freq", "--trials", 10
    assert "line 13, column 'nMales': 11 successes" in run_expecting_error(*too_few_trials)
    assert "--trials" in run_expecting_error("coins", stdin="heads\n5\n9\n8\n")
    assert "line 4, column 't': 'X' is not a binary outcome" in run_expecting_error(
        "coins", stdin="t\nH\nT\nX\nH\n"
    )


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda r: r.update(format=2), "newer"),
        (lambda r: r.pop("columns"), "lacks 'columns'"),
        (lambda r: r["components"][0].update(weight=0.9), "sum to 1"),
        (lambda r: r["components"][0].update(mean=[1]), "damaged"),
        (lambda r: r["components"][0].update(mean=[None, 1]), "damaged"),
        (lambda r: r["components"][0].update(covariance=[[1, 5], [5, 1]]), "not positive"),
    ],
)
def test_a_corrupt_saved_fit_is_rejected(corrupt, cause):
    record = run_fit("gmm", FAITHFUL, "-k", 2, "--starts", 2)
    corrupt(record)
    path = write_file(json.dumps(record))
    for command in (
        ["predict", path, FAITHFUL],
        ["simulate", "--model", path],
        ["gmm", FAITHFUL, "--init", path],
    ):
        assert cause in run_expecting_error(*command)


def test_a_file_that_is_not_a_saved_fit_is_rejected():
    run_fit("mle", HEIGHTS, "-o", "fit.json")
    for content in (
        Path("fit.json").read_bytes()[:200],
        b"",
        b"[1]",
        b"\xff\x00\x01",
        HEIGHTS.read_bytes(),
    ):
        assert "not a saved fit" in run_expecting_error("predict", write_file(content), HEIGHTS)
