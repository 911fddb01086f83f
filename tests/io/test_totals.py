"""Total rows are detected by their values, are reported, and can be kept with --keep-rows."""

import numpy as np
import pytest
from pytest import approx

from tests.io.samples import (
    ROWS,
    X,
    assert_fits_sample,
    get_left_out_lines,
    join_lines,
    use_small_parts,
    write_workbook,
)
from tests.support import (
    get_component_values,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)


def format_total(label, values=X):
    return f"{label},{values.sum():.2f}"


FIRST, SECOND = (
    [*ROWS[:15], format_total("a Total", X[:15])],
    [*ROWS[15:], format_total("b Total", X[15:])],
)
# Each case has the rows, and the line numbers of the totals among them.
TOTALS = {
    "at the end": ([*ROWS, format_total("Total")], [32]),
    "on top": ([format_total("Total"), *ROWS], [2]),
    "in another language": ([*ROWS, format_total("Yhteensä")], [32]),
    "with no label": ([*ROWS, format_total("")], [32]),
    "subtotals": ([*FIRST, *SECOND], [17, 33]),
    "subtotals and a total": ([*FIRST, *SECOND, format_total("Grand Total")], [17, 33, 34]),
    "subtotals above their rows": ([*FIRST[::-1], *SECOND[::-1]], [2, 18]),
    "subtotals of one name": (
        [
            *ROWS[:15],
            format_total("Subtotal", X[:15]),
            *ROWS[15:],
            format_total("Subtotal", X[15:]),
        ],
        [17, 33],
    ),
    "an unknown label on top": ([format_total("All regions"), *ROWS], [2]),
    "an unknown label and a mean": (
        [*ROWS, format_total("All"), f"Average,{X.mean():.1f}"],
        [32, 33],
    ),
    "a mean and an unknown label": (
        [*ROWS, f"Average,{X.mean():.1f}", format_total("All")],
        [32, 33],
    ),
    "two unknown labels": (
        [*ROWS, format_total("Yhteensä"), f"Keskiarvo,{X.mean():.2f}"],
        [32, 33],
    ),
    "a sum and a mean on top": ([format_total("All"), f"Average,{X.mean():.1f}", *ROWS], [2, 3]),
    "a sum on top and a mean below": (
        [format_total("All"), *ROWS, f"Average,{X.mean():.3f}"],
        [2, 33],
    ),
    "a sum at both ends": ([format_total("All"), *ROWS, format_total("All")], [2, 33]),
    "a mean": ([*ROWS, f"Average,{X.mean():.3f}"], [32]),
}


@pytest.mark.parametrize("kind", TOTALS)
def test_totals_are_left_out_and_listed(kind, monkeypatch):
    use_small_parts(monkeypatch, 40)
    rows, total_lines = TOTALS[kind]
    result = run_expecting_success("mle", "--json", stdin=join_lines("name,x", *rows))
    assert_fits_sample(result.records[0])
    assert get_left_out_lines(result.records[0]) == {"header": [1], "total": total_lines}
    assert f"line {total_lines[0]}: left out as a total" in result.err
    assert "--keep-rows" in result.err


@pytest.mark.parametrize("kind", ["at the end", "on top", "with no label", "subtotals"])
def test_keep_rows_disables_total_detection(kind):
    rows, _ = TOTALS[kind]
    record = run_fit("mle", "--keep-rows", stdin=join_lines("name,x", *rows))
    assert (record["n"], get_left_out_lines(record)) == (len(rows), {"header": [1]})


@pytest.mark.parametrize(
    "kind", ["at the end", "on top", "an unknown label on top", "subtotals and a total"]
)
def test_predict_and_workbooks_leave_out_the_same_rows(kind, monkeypatch):
    use_small_parts(monkeypatch, 40)
    rows = ["name,x", *TOTALS[kind][0]]
    cells = [row.split(",") for row in rows]
    book = write_workbook([cells[0], *([name, float(x)] for name, x in cells[1:])])
    assert_fits_sample(run_fit("mle", book, "-o", "fit.json"))
    assert (
        run_expecting_success("predict", "fit.json", stdin=join_lines(*rows)).table.x.tolist()
        == X.tolist()
    )


def test_each_file_has_its_own_total():
    assert_fits_sample(
        run_fit(
            "mle",
            write_file(join_lines("name,x", *FIRST)),
            write_file(join_lines("name,x", *SECOND)),
        )
    )


@pytest.mark.parametrize(
    "counts", [[1, 0, 2, 0, 1, 3, 7], [1, 2, 3], [0, 0, 0, 1, 1], [2, 3, 1, 4, 2, 5, 3, 20]]
)
def test_a_small_count_may_equal_the_sum_by_chance(counts):
    text = join_lines("site,count", *(f"{s},{n}" for s, n in zip("ABCDEFGH", counts, strict=False)))
    record = run_fit("mle", "--dist", "poisson", stdin=text)
    assert record["n"] == len(counts)
    assert get_component_values(record, "rate") == approx(sum(counts) / len(counts))


@pytest.mark.parametrize("label", ["Average", "Max", "N", "Range", "Sumner", "SD"])
def test_a_label_alone_removes_no_row(label):
    rows = [f"{x},{rating}" for x, rating in zip(X, ["Good", "Poor"] * 15, strict=True)]
    assert_fits_sample(run_fit("mle", stdin=join_lines("x,rating", *rows[:-1], f"{X[-1]},{label}")))


@pytest.mark.parametrize("label", ["Total", "Mean"])
def test_a_repeated_label_is_a_category(label):
    rows = [f"{kind},{x}" for kind, x in zip(["Male", "Female", label] * 10, X, strict=True)]
    assert_fits_sample(run_fit("mle", stdin=join_lines("kind,x", *rows)))


@pytest.mark.parametrize("label", ["Total", "Sum", "Mean", "合计"])
def test_an_unconfirmed_summary_is_rejected(label):
    text = join_lines("name,x", *ROWS, f"{label},700")
    assert "line 32: the row is labeled as a total" in run_expecting_error("mle", stdin=text)
    assert run_fit("mle", "--keep-rows", stdin=text)["n"] == 31
    assert_fits_sample(run_fit("mle", "--skip-last", 1, stdin=text))


@pytest.mark.parametrize("size", [40, 4000])
def test_skip_last_ignores_the_content_of_rows(size, monkeypatch):
    use_small_parts(monkeypatch, size)
    text = join_lines("name,x", *ROWS, "q,1.5", "checked by,Ann,Bo", "", "end")
    record = run_fit("mle", "--skip-last", 3, "-o", "fit.json", stdin=text)
    assert_fits_sample(record)
    assert get_left_out_lines(record)["skipped"] == [32, 33, 35]
    assert (
        len(run_expecting_success("predict", "fit.json", "--skip-last", 3, stdin=text).table) == 30
    )


def test_an_unlabeled_sum_of_one_column_is_left_out():
    record = run_fit("mle", stdin=join_lines("x", *map(str, X), f"{X.sum():.2f}"))
    assert_fits_sample(record)
    assert get_left_out_lines(record)["total"] == [32]


def test_skipping_every_row_is_rejected():
    assert "--skip-last" in run_expecting_error(
        "mle", "--skip-last", 40, stdin=join_lines("name,x", *ROWS)
    )


def test_a_sum_above_a_footer_is_left_out():
    record = run_fit(
        "mle", stdin=join_lines("name,x", *ROWS, format_total("All"), "Source: a survey,")
    )
    assert_fits_sample(record)
    assert get_left_out_lines(record) == {"header": [1], "total": [32], "remark": [33]}


def test_a_sum_above_unidentified_rows_is_rejected():
    text = join_lines("name,x", *ROWS, format_total("Yhteensä"), f"Hajonta,{X.std():.2f}")
    message = run_expecting_error("mle", stdin=text)
    assert "line 32: the row equals the sum" in message
    assert "--skip-last 2" in message
    assert_fits_sample(run_fit("mle", "--skip-last", 2, stdin=text))
    assert run_fit("mle", "--keep-rows", stdin=text)["n"] == 32


def test_a_large_first_row_that_is_not_the_sum_is_data():
    assert run_fit("mle", stdin=join_lines("name,x", f"China,{X.sum() + 1:.2f}", *ROWS))["n"] == 31


@pytest.mark.parametrize("order", [1, -1])
def test_one_of_many_columns_may_equal_the_sum_by_chance(order):
    counts = np.random.default_rng(0).poisson(10, (12, 20))
    counts[0, 0] = counts[1:, 0].sum()
    path = write_csv(**{f"gene{j}": column for j, column in enumerate(counts[::order].T)})
    assert run_fit("mle", path, "-c", "gene1")["n"] == 12
