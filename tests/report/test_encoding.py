"""Numbers and text keep their values in CSV and JSON output."""

import json
import os

import numpy as np
import pytest

from emcli.report.csv_output import encode_number_rows, join_columns
from emcli.results.files import to_json
from tests.support import draw_two_normals, run_expecting_success, run_fit, write_csv, write_file


@pytest.mark.parametrize("column_count", [1, 2, 7])
@pytest.mark.parametrize(("delimiter", "decimal"), [(",", "."), (";", ","), ("\t", ".")])
def test_csv_floats_round_trip(column_count, delimiter, decimal):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(column_count, 200)) * 10.0 ** rng.integers(-320, 300, 200)
    lines = encode_number_rows(values, delimiter, decimal).decode().splitlines()
    rows = [[float(cell.replace(",", ".")) for cell in line.split(delimiter)] for line in lines]
    assert rows == values.T.tolist()


def test_percent_signs_in_fields_and_delimiter_are_literal():
    assert join_columns([[b"5%", b"%b"], [b"a", b""]], "%") == b"5%%a\n%b%\n"


def test_csv_integers_and_empty_input():
    assert encode_number_rows(np.array([[1, 2**60], [-3, 4]])) == b"1,-3\n1152921504606846976,4\n"
    assert encode_number_rows(np.empty((3, 0))) == b""


def test_json_accepts_numpy_values_and_writes_null_for_non_finite_ones():
    record = {"a": np.float64(0.1), "b": np.arange(2), "c": [np.nan, -np.inf], "d": np.True_}
    assert json.loads(to_json([record])) == {"a": 0.1, "b": [0, 1], "c": [None, None], "d": True}


def test_json_escapes_a_file_name_that_is_not_utf8():
    text = write_csv(draw_two_normals()).read_text()
    paths = write_file(text, "a.csv"), write_file(text, os.fsdecode(b"caf\xe9.csv"))
    files = run_fit("mle", *paths)["input"]["left_out_lines"]["header"]["files"]
    assert files == ["a.csv", "caf\\udce9.csv"]


def test_a_saved_level_that_is_not_utf8_is_still_recognized():
    path = write_file(b"drink\n" + b"tea\ncaf\xe9\ncaf\xe9\ncaf\xe9\n" * 5)
    run_expecting_success(
        "mle", path, "--dist", "categorical", "--encoding", "utf-8", "-o", "fit.json"
    )
    lines = run_expecting_success(
        "predict", "fit.json", path, "--encoding", "utf-8"
    ).out_bytes.splitlines()
    level, *_, log_density = lines[2].split(b",")
    assert (level, float(log_density)) == (b"caf\xe9", pytest.approx(np.log(0.75)))
