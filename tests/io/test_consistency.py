"""Booleans, decimal marks, missing-value codes and levels agree across files and parts."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from tests.io.samples import ROWS, X, join_lines, use_small_parts
from tests.support import (
    get_component_values,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_file,
)

ONE_COIN = ("coins", "-k", 1)
INTEGERS = [str(value) for value in range(100, 1000, 7)]  # longer than the layout sample


@pytest.mark.parametrize(("other", "p"), [("F", 8 / 12), ("f", 8 / 12), ("H", 4 / 12)])
def test_a_column_of_only_t_follows_the_other_columns(other, p):
    text = join_lines("q1,q2,q3", "T,T,F", "T,F,T", "T,T,T", "T,F,F").replace("F", other)
    assert get_component_values(run_fit(*ONE_COIN, stdin=text), "p") == approx(p)


@pytest.mark.parametrize(("other", "p"), [("F", 0.75), ("H", 0.25)])
@pytest.mark.parametrize("order", [1, -1])
def test_t_is_parsed_consistently_across_parts_and_files(other, p, order, monkeypatch):
    use_small_parts(monkeypatch, 100)
    tosses = (["T"] * 150 + [other] * 50)[::order]
    assert get_component_values(run_fit("mle", stdin=join_lines("ok", *tosses)), "p") == approx(p)
    files = write_file(join_lines("ok", *tosses[:50])), write_file(join_lines("ok", *tosses[50:]))
    assert get_component_values(run_fit(*ONE_COIN, *files), "p") == approx(p)


@pytest.mark.parametrize("other", ["F", "H"])
def test_predict_parses_t_as_the_fit_did(other):
    run_fit("mle", "-o", "fit.json", stdin=join_lines("ok", "T", other, "T", "T"))
    scored = run_expecting_success("predict", "fit.json", stdin=join_lines("ok", "T", "T")).table
    assert np.exp(scored.log_density).tolist() == approx([0.75, 0.75])


def test_t_alone_requires_the_heads_flag():
    text = join_lines("a,b", "T,T", "T,0", "T,T")
    assert "--heads T" in run_expecting_error(*ONE_COIN, stdin=text)
    assert get_component_values(run_fit(*ONE_COIN, "--heads", "T", stdin=text), "p") == approx(
        5 / 6
    )
    assert get_component_values(run_fit(*ONE_COIN, "--heads", "H", stdin=text), "p") == approx(
        0, abs=1e-6
    )


def test_heads_may_be_any_word_and_is_saved():
    record = run_fit("mle", "--heads", "won", "-o", "fit.json", stdin="game\nwon\nlost\nwon\nwon\n")
    assert get_component_values(record, "p") == approx(0.75)
    scored = run_expecting_success("predict", "fit.json", stdin="game\nlost\n").table
    assert np.exp(scored.log_density[0]) == approx(0.25)


@pytest.mark.parametrize("delimiter", ";\t|")
@pytest.mark.parametrize("order", [1, -1])
def test_an_ambiguous_point_is_rejected_in_any_row(delimiter, order, monkeypatch):
    use_small_parts(monkeypatch, 500)
    cells = [*INTEGERS, "1.003", "1.250"][::order]
    text = join_lines(f"k{delimiter}v", *(f"a{delimiter}{cell}" for cell in cells))
    message = run_expecting_error("mle", "-c", "v", stdin=text)
    assert f"line {2 if order < 0 else len(INTEGERS) + 2}, column 'v'" in message
    assert "--decimal" in message
    mean = np.mean([int(cell.replace(".", "")) for cell in cells])
    assert get_component_values(
        run_fit("mle", "-c", "v", "--decimal", ",", stdin=text), "mean"
    ) == approx(mean)


@pytest.mark.parametrize(
    ("ambiguous", "unambiguous", "values"),
    [
        ("1.250", "2,5", [1250, 2.5]),
        ("1.250", "2.5", [1.25, 2.5]),
        ("1,250", "2,5", [1.25, 2.5]),
        ("1,250", "2.5", [1250, 2.5]),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_any_one_cell_determines_the_decimal_mark(
    ambiguous, unambiguous, values, order, monkeypatch
):
    use_small_parts(monkeypatch, 300)
    rows = [f"a\t{cell}" for cell in [ambiguous, *INTEGERS, unambiguous][::order]]
    mean = approx(np.mean([*values, *map(int, INTEGERS)]))
    assert (
        get_component_values(run_fit("mle", "-c", "v", stdin=join_lines("k\tv", *rows)), "mean")
        == mean
    )
    files = write_file(join_lines("k\tv", *rows[:1])), write_file(join_lines("k\tv", *rows[1:]))
    assert get_component_values(run_fit("mle", "-c", "v", *files), "mean") == mean


@pytest.mark.parametrize("order", [1, -1])
def test_an_ambiguous_file_uses_the_mark_of_the_others(order):
    files = write_file("k;v\na;1.234,5\nb;2.000,5\n"), write_file("k;v\nc;1.234\nd;3.531\n")
    assert get_component_values(run_fit("mle", *files[::order]), "mean") == approx(2000)


@pytest.mark.parametrize("order", [1, -1])
def test_two_decimal_marks_in_one_file_are_rejected(order, monkeypatch):
    use_small_parts(monkeypatch, 300)
    rows = [f"a;{cell}" for cell in ["2,5", *INTEGERS, "3.5"][::order]]
    assert "one decimal mark" in run_expecting_error(
        "mle", "-c", "v", stdin=join_lines("k;v", *rows)
    )


def test_predict_defaults_to_the_saved_decimal_mark():
    run_fit("mle", "-o", "fit.json", stdin="k;v\na;1.234,5\nb;2.000,5\nc;900\n")
    ambiguous, plain = (
        run_expecting_success("predict", "fit.json", stdin=f"k;v\nd;{cell}\n").out
        for cell in ("1.234", "1234")
    )
    assert ambiguous.replace("1.234", "1234", 1) == plain


@pytest.mark.parametrize(
    ("code", "cell"), [("-999", "-999"), ("-999", "-999.0"), ("-999.0", "-999"), ("gone", "gone")]
)
def test_a_missing_code_is_saved_with_the_fit(code, cell):
    text = join_lines("name,x", *ROWS, f"q,{cell}")
    assert run_fit("mle", f"--na-value={code}", "-o", "fit.json", stdin=text)["n"] == 30
    scored = run_expecting_success("predict", "fit.json", stdin=text).table
    assert scored.log_density.isna().tolist() == [False] * 30 + [True]
    filled = run_expecting_success("predict", "fit.json", "--impute", stdin=text).table
    assert filled.x.iloc[-1] == approx(X.mean())


@pytest.mark.parametrize(("one", "other"), [("1", "1.0"), ("1.5", "1.50"), ("TRUE", "true")])
def test_two_spellings_of_a_value_are_one_level(one, other):
    categorical = ("mle", "--dist", "categorical", "-c", "g", "-o", "fit.json")
    record = run_fit(*categorical, stdin=join_lines("g", one, other, "7", one))
    assert record["log_likelihood"] == approx(3 * np.log(0.75) + np.log(0.25))

    run_fit(*categorical, stdin=join_lines("g", one, one, "7", one))
    scored = run_expecting_success(
        "predict", "fit.json", "--header", stdin=join_lines("g", other)
    ).table
    assert np.exp(scored.log_density[0]) == approx(0.75)

    rows = join_lines("g,x", f"{one},1.5", f"{other},2.5", f"{one},4", f"{other},9")
    assert run_fit("mle", "--by", "g", stdin=rows)["n"] == 4


def test_a_level_is_the_same_in_every_format():
    run_fit(
        "mle", "--dist", "categorical", "-o", "fit.json", stdin=join_lines("g", "1", "2", "1", "1")
    )
    pd.DataFrame({"g": [1.0, 2.0]}).to_parquet("new.parquet")
    scored = run_expecting_success("predict", "fit.json", "new.parquet").table
    assert np.exp(scored.log_density).tolist() == approx([0.75, 0.25])


@pytest.mark.parametrize("name", ["Δx", "σ²", "é", "ñ", "µg", "°C", "рост", "身高", "📏"])
def test_valid_utf_8_is_detected(name):
    assert run_fit("mle", stdin=join_lines(name, "1.2", "2.5", "3.1", "0.4"))["columns"] == [name]
    rows = join_lines("g,x", f"{name},1.5", f"{name},2.5", f"{name},4")
    assert run_fit("mle", "--by", "g", stdin=rows)["group"] == name


@pytest.mark.parametrize("padding", range(3))
def test_a_character_may_span_the_end_of_the_encoding_sample(padding):
    rows = [f"{x},{'高' * 800}" for x in X]
    text = join_lines("身高,note" + "s" * padding, *rows)
    assert run_fit("mle", stdin=text)["columns"] == ["身高"]


@pytest.mark.parametrize(("header", "row"), [("k;v", "a;{1}"), ("n;v", "{0};{1}")])
def test_three_digits_after_every_point_are_ambiguous_between_semicolons(header, row):
    rows = [row.format(i * i % 7, f"{x / 20:.3f}") for i, x in enumerate(X)]
    text, mean = join_lines(header, *rows), np.mean([float(row.split(";")[1]) for row in rows])
    assert "--decimal . or --decimal ," in run_expecting_error("mle", stdin=text)
    for mark, expected in {".": mean, ",": 1000 * mean}.items():
        assert get_component_values(
            run_fit("mle", "-c", "v", "--decimal", mark, stdin=text), "mean"
        ) == approx(expected)
    assert get_component_values(
        run_fit("mle", "-c", "v", stdin=text.replace(";", "\t")), "mean"
    ) == approx(mean)
