"""The flags that select columns and rows."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from tests.support import (
    get_component_values,
    run_emcli,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

NAMES = ["A1", "A2", "A3", "N1", "N2", "size [cm]"]
FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 6)).round(3), columns=NAMES)


@pytest.mark.parametrize(
    ("command", "table"),
    [
        (["mle"], "x\n1.5\n2.5\n4\n"),
        (["coins", "-k", 1], "toss\nH\nT\nH\n"),
        (["mix", "--dist", "bernoulli", "-k", 1], "a,b\n1,0\n0,1\n1,1\n"),
        (["mix", "--dist", "binomial", "--trials", 5, "-k", 1], "heads\n1\n4\n2\n"),
        (["gmm", "-k", 1], "x\n1.5\n2.5\n4\n"),
    ],
)
def test_a_dash_is_stdin(command, table):
    assert run_fit(*command, "-", stdin=table) == run_fit(*command, write_file(table))


@pytest.mark.parametrize(
    ("flags", "indices"),
    [
        (["-c", "A1:A3"], [0, 1, 2]),
        (["-c", "a3:a1"], [2, 1, 0]),
        (["-c", "2-4"], [1, 2, 3]),
        (["-c", "N*"], [3, 4]),
        (["-c", "?2"], [1, 4]),
        (["-c", "*[cm]"], [5]),
        (["-c", "6,A1:A2", "-c", "n*"], [5, 0, 1, 3, 4]),
        (["-c", "A*,1-4"], [0, 1, 2, 3]),
        (["--exclude", "A2,N1"], [0, 2, 4, 5]),
        (["--exclude", "A*", "--exclude", "5-6"], [3]),
        (["-c", "A*", "--exclude", "A2"], [0, 2]),
    ],
)
def test_ranges_and_patterns(flags, indices):
    assert run_fit("mle", write_csv(FRAME), *flags)["columns"] == [NAMES[j] for j in indices]


@pytest.mark.parametrize("name", ["1-2", "A1:A2", "A*", "2"])
def test_exact_name_takes_precedence(name):
    assert run_fit("mle", write_csv(FRAME.rename(columns={"N2": name})), "-c", name)["columns"] == [
        name
    ]


@pytest.mark.parametrize("flag", ["-c", "--exclude"])
@pytest.mark.parametrize("pattern", ["Z*", "A1:A9", "2-7"])
def test_unmatched_pattern_is_rejected(flag, pattern):
    assert f"no column '{pattern}'" in run_expecting_error("mle", write_csv(FRAME), flag, pattern)


def test_range_skips_auxiliary_columns():
    path = write_csv(a=FRAME.A1, weight=np.arange(30) % 3 + 1, b=FRAME.A2)
    assert run_fit("mle", path, "-c", "a:b", "--row-weights", "weight")["columns"] == ["a", "b"]


def test_exclude_keeps_automatic_selection():
    path = write_csv(id=np.arange(30), x=FRAME.A1, typo=["1o.2", *FRAME.A2[1:]])
    assert run_fit("mle", path, "--exclude", "typo")["input"]["left_out"] == [
        {"column": "id", "reason": "IDs"},
        {"column": "typo", "reason": "excluded"},
    ]
    assert "no column left" in run_expecting_error("mle", path, "--exclude", "*")


def test_pooled_columns_are_one_sample():
    frame = FRAME.copy()
    frame.loc[25:, "A3"] = np.nan
    values = frame[["A1", "A2", "A3"]].melt().value.dropna()
    record = run_fit("mle", write_csv(frame), "-c", "A*", "--pool", "-o", "fit.json")
    assert (record["columns"], record["pooled"], record["n"]) == (["value"], NAMES[:3], 85)
    assert record["log_likelihood"] == approx(run_fit("mle", write_csv(x=values))["log_likelihood"])
    for path in (write_csv(frame), write_csv(value=values)):
        densities = run_expecting_success("predict", "fit.json", path).table.filter(
            like="log_density"
        )
        assert densities.sum().sum() == approx(record["log_likelihood"])


def test_categorical_and_binary_columns_can_be_pooled():
    levels = run_fit("mle", "--pool", "--dist", "categorical", stdin="a,b\nx,y\ny,z\nx,y\n")
    assert levels["components"][0]["probabilities"] == {
        "value": approx({"x": 2 / 6, "y": 3 / 6, "z": 1 / 6})
    }
    tosses = run_fit("coins", "-k", 1, "--pool", stdin="a,b\nH,T\nH,H\nT,H\n")
    assert (tosses["n"], get_component_values(tosses, "p")) == (6, approx(4 / 6))


@pytest.mark.parametrize(
    ("cells", "heads", "p"),
    [
        ("T T T T", "T", 1),
        ("T T T T", "H", 0),
        ("H T T T", "T", 0.75),
        ("1 0 0 0", "0", 0.75),
        ("no yes no no", "No", 0.75),
        ("won lost lost lost", "won", 0.25),
    ],
)
def test_heads_sets_the_success_label(cells, heads, p):
    record = run_fit("mle", write_csv(result=cells.split()), "--heads", heads)
    assert (record["n"], get_component_values(record, "p")) == (4, approx(p))


def test_third_label_is_not_counted_as_failure():
    path = write_csv(result=["won", "lost", "lost", "drawn"])
    assert "line 5" in run_expecting_error("mle", path, "--heads", "won")


def test_unknown_success_label_is_rejected():
    assert "--heads" in run_expecting_error(
        "mle", write_csv(result=["won", "lost", "lost"]), "--heads", "win"
    )


def test_skip_last_counts_rows_in_each_file():
    first, second = write_file("x\n1\n2\n90\n\n80\n\n"), write_file("x\n6\n70\nthe end\n")
    record = run_fit("mle", first, second, "--skip-last", 2)
    assert (record["n"], get_component_values(record, "mean")) == (3, approx(3))
    assert record["input"]["left_out_lines"]["skipped"] == {
        "count": 4,
        "lines": [4, 6, 3, 4],
        "files": [first.name] * 2 + [second.name] * 2,
    }


def test_predict_accepts_the_row_flags():
    path = write_file("site,x\na,1.5\nb,2.25\nc,4\nTotal,7.75\n")
    assert run_fit("mle", path, "-o", "fit.json")["n"] == 3
    for flags, rows in ((["--keep-rows"], 4), (["--keep-rows", "--skip-last", 2], 2)):
        assert run_fit("mle", path, *flags)["n"] == rows
        assert len(run_expecting_success("predict", "fit.json", path, *flags).table) == rows


@pytest.mark.parametrize(
    "command", [["mle"], ["gmm", "-k", 1], ["mix", "--dist", "normal", "-k", 1]]
)
def test_strict_turns_a_warning_into_exit_code_4(command):
    assert run_emcli(*command, write_csv(id=np.arange(30), x=FRAME.A1), "--strict").exit_code == 0
    warned = (*command, write_csv(x=FRAME.A1, w=1 / 30), "--row-weights", "w", "--json")
    lenient, strict = run_emcli(*warned), run_emcli(*warned, "--strict", "-o", "fit.json")
    assert (lenient.exit_code, strict.exit_code, strict.out) == (0, 4, lenient.out)
    assert "Warning" in strict.err


def test_strict_covers_coins_and_a_run_that_did_not_converge():
    assert run_emcli("coins", "1101001011", "-k", 2, "--strict").exit_code == 4
    unconverged = ("gmm", write_csv(x=FRAME.A1), "--init-means=-1,1", "--max-iter", 2)
    assert (run_emcli(*unconverged).exit_code, run_emcli(*unconverged, "--strict").exit_code) == (
        3,
        4,
    )
