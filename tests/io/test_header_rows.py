"""In a multi-row header, the first row names the columns and no row is fitted."""

import pytest

from tests.io.samples import X, assert_fits_sample, get_left_out_lines, join_lines, write_workbook
from tests.support import run_expecting_error, run_expecting_success, run_fit

NAMES = "Duration (in seconds),x,Q1,Q2"
QUESTIONS = "Duration (in seconds),How tall are you today?,Do you like tea?,Do you like jam?"
IMPORT_IDS = ",".join(f'"{{""ImportId"":""QID{i}""}}"' for i in range(4))
ANSWERS = [f"{'Yes' if i % 2 else 'No'},{'Often' if i % 3 else 'Never'}" for i in range(30)]
ROWS = [f"{90 + i * i},{x},{ANSWERS[i]}" for i, x in enumerate(X)]
CATEGORICAL = ("mle", "-c", "Q1,Q2", "--dist", "categorical")


@pytest.mark.parametrize("header", [[NAMES, QUESTIONS], [NAMES, QUESTIONS, IMPORT_IDS]])
def test_a_survey_header_is_detected(header):
    text = join_lines(*header, *ROWS)
    record = run_fit("mle", "-c", "x", stdin=text)
    assert_fits_sample(record)
    assert get_left_out_lines(record) == {"header": [*range(1, len(header) + 1)]}
    assert run_fit(*CATEGORICAL, stdin=text)["n"] == 30
    assert run_fit(*CATEGORICAL, stdin=text * 2)["n"] == 60


def test_a_survey_header_is_detected_in_a_workbook():
    path = write_workbook([row.split(",") for row in (NAMES, QUESTIONS, *ROWS)])
    assert_fits_sample(run_fit("mle", "-c", "x", path))


@pytest.mark.parametrize("title", [[], ["A survey", ""]])
@pytest.mark.parametrize("subheaders", [["Tea?,Jam?"], ["Tea?,Jam?", "first,second"]])
def test_an_ambiguous_header_row_is_rejected_and_both_hints_work(title, subheaders):
    text = join_lines(*title, "Q1,Q2", *subheaders, *ANSWERS * 3)
    message = run_expecting_error(*CATEGORICAL, stdin=text)
    for count in (1, 1 + len(subheaders)):
        flags = f"{'--skip-lines 2 ' if title else ''}--header-rows {count}"
        assert f"{flags} if" in message
        record = run_fit(*CATEGORICAL, *flags.split(), "-o", "fit.json", stdin=text)
        assert record["n"] == 91 + len(subheaders) - count
        assert (
            len(run_expecting_success("predict", "fit.json", *flags.split(), stdin=text).table)
            == record["n"]
        )


@pytest.mark.parametrize("first_row", ["Maybe,Often", "Maybe,"])
def test_a_rare_answer_in_the_first_row_is_data(first_row):
    assert run_fit(*CATEGORICAL, stdin=join_lines("Q1,Q2", first_row, *ANSWERS * 3))["n"] == 91


def test_header_rows_conflicts_with_no_header():
    flags = "--header-rows", 2, "--no-header"
    assert "--no-header" in run_expecting_error(
        "mle", *flags, stdin=join_lines(NAMES, *ROWS), code=2
    )
