import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from rich.cells import cell_len
from scipy.stats import norm
from sklearn.metrics import adjusted_rand_score

from emcli.report.numbers import format_number
from tests.support import (
    FAITHFUL,
    HEIGHTS,
    IRIS,
    SAXONY,
    draw_clusters,
    draw_two_normals,
    get_component_values,
    run_expecting_success,
    run_fit,
    write_csv,
)


@pytest.mark.parametrize(("d", "k"), [(1, 2), (1, 12), (2, 3), (4, 9), (30, 2)])
@pytest.mark.parametrize("scale", [1, -1.234567e-5, 1e15])
def test_any_size_of_model_fits_80_columns(d, k, scale):
    table = pd.DataFrame(
        draw_clusters(150 * k, d, k, apart=30) * scale,
        columns=[f"身高 measure {j}" for j in range(d)],
    )
    report = run_expecting_success(
        "gmm", write_csv(table), "-k", k, "--starts", 2, "--plot", *["--se"] * (d < 5)
    ).out
    assert max(map(cell_len, report.splitlines())) <= 80
    assert "…" not in report


@pytest.mark.parametrize(
    ("value", "resolution", "expected"),
    [
        (64.267274, None, "64.267"),
        (-1.234567e-5, None, "-1.2346e-05"),
        (99999.7, None, "100000"),
        (1700000006.0312, 1, "1700000006.03"),
    ],
)
def test_format_number(value, resolution, expected):
    assert format_number(value, 5, resolution) == expected


def test_trace_lengths():
    slow = ("gmm", HEIGHTS, "--init-means", "62,72", "--tol", 0, "--max-iter", 50, "--trace")
    rows = [
        len(re.findall(r"^ +\d+ +-2", run_expecting_success(*slow, mode).out, re.M))
        for mode in ("all", "auto", "none")
    ]
    assert rows == [51, 12, 0]


@pytest.mark.parametrize("name", ["mass [kg]", "x [/s]", "[bold]a", "$x_{1$", ":smile:", "{0}"])
def test_column_names_are_not_parsed_as_markup(name):
    path = write_csv(pd.DataFrame({name: draw_two_normals()}))
    assert name in run_expecting_success("gmm", path, "-k", 1, "--plot", "--figure", "a.svg").out
    assert name in Path("a.svg").read_text()


def test_escape_codes_never_reach_the_terminal():
    path = write_csv(
        pd.DataFrame({"a\x1b[2J": draw_two_normals(), "g": np.tile(["\x1b]0;x\x07", "b"], 500)})
    )
    for flags in (["--compare", "g", "--plot"], ["--by", "g"], ["--known", "g"]):
        result = run_expecting_success("gmm", path, "-k", 2, "--starts", 2, *flags)
        assert "\x1b" not in result.out + result.err
        assert "a\\x1b[2J" in result.out


def test_decision_boundary_and_classification_statistics():
    record = run_fit("gmm", HEIGHTS, "-k", 2, "--compare", "sex", "-o", "fit.json")
    (boundary,) = record["boundaries"]
    first, second = get_component_values(record, "weight") * norm.pdf(
        boundary["value"], get_component_values(record, "mean"), get_component_values(record, "sd")
    )
    assert first == approx(second, rel=1e-9)
    table = run_expecting_success("predict", "fit.json", HEIGHTS).table
    assert record["compare"]["table"] == pd.crosstab(table.sex, table.component).to_numpy().tolist()
    assert record["compare"]["adjusted_rand_index"] == approx(
        adjusted_rand_score(table.sex, table.component)
    )
    assert get_component_values(record, "rows") == approx(table[["p_1", "p_2"]].sum().to_numpy())
    assert record["icl"] == approx(
        record["bic"] - 2 * np.log(table[["p_1", "p_2"]].max(axis=1)).sum()
    )


@pytest.mark.parametrize(
    ("arguments", "name", "magic"),
    [
        (["gmm", FAITHFUL, "-k", "1-3", "--covariance", "full,tied", "--noise"], "a.pdf", b"%PDF"),
        (["gmm", IRIS, "-k", 2], "a.png", b"\x89PNG"),
        (["coins", SAXONY, "--trials", 12, "--row-weights", "Freq"], "a.svg", b"<?xml"),
        (["mle", HEIGHTS, "--dist", "all"], "a.PNG", b"\x89PNG"),
    ],
)
def test_figures(arguments, name, magic):
    run_expecting_success(*arguments, "--figure", name)
    assert Path(name).read_bytes().startswith(magic)


def test_diverging_odds_ratio_is_printed_in_scientific_notation():
    report = run_expecting_success(
        "gmm", HEIGHTS, "-k", 2, "--starts", 2, "--weights-on", "sex"
    ).out
    assert re.search(r"sex=male +[\d.]+ +\d\.\d{4}e\+\d+$", report, re.MULTILINE)


@pytest.mark.parametrize("flags", [("-c", "a,b"), ("-c", "a,b", "--on", "x")])
def test_asterisk_note_appears_only_with_marked_rows(flags):
    table = pd.DataFrame(np.random.default_rng(0).normal(9, 1, (80, 3)), columns=[*"abx"])
    table.loc[:19, "a"] = 0
    table.to_csv("zeros.csv", index=False)
    report = run_expecting_success("gmm", "zeros.csv", "-k", 1, "--masses", "a=0", *flags).out
    assert "Point mass:" in report
    assert ("a *" in report) == ("marked *" in " ".join(report.split())) == ("--on" not in flags)
