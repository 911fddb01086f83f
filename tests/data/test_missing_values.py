"""Missing values, and undeclared sentinel values such as -999."""

import numpy as np
import pytest
from pytest import approx

from tests.support import (
    get_component_values,
    run_emcli,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)

X, Y = np.random.default_rng(0).normal(5, 1, (2, 60)).round(2)
TRIAL_TABLE = "a,b,c\nH,T,H\nH,,H\nT,T,H\nH,H,H\n"


def write_with_sentinel(sentinel):
    return write_csv(x=np.where(np.arange(60) % 20 == 7, sentinel, X), y=Y)


@pytest.mark.parametrize("command", [["mle"], ["gmm", "-k", 1], ["mle", "--dist", "gamma"]])
def test_group_with_an_all_missing_column_has_no_estimate(command):
    site = np.repeat(["north", "south"], 30)
    path = write_csv(site=site, x=X, y=np.where(site == "south", np.nan, Y))
    result = run_emcli(*command, path, "--by", "site", "--json", "-o", "fits.json")
    north, south = result.records
    assert (result.exit_code, north["n"], "components" in south) == (1, 30, False)
    assert "No row has a value in y" in south["error"]
    assert run_emcli("predict", "fits.json", path, "--impute").table.y[30:].isna().all()


@pytest.mark.parametrize("table", [TRIAL_TABLE, TRIAL_TABLE.replace("H", "1").replace("T", "0")])
def test_missing_option_applies_to_trials_in_several_columns(table):
    used, dropped = (
        run_fit("coins", "-k", 1, "--missing", policy, stdin=table) for policy in ("use", "drop")
    )
    assert (used["n"], get_component_values(used, "p")) == (4, approx(8 / 11))
    assert (dropped["n"], get_component_values(dropped, "p")) == (3, approx(6 / 9))
    assert dropped["input"]["left_out_lines"]["empty cells"] == {"count": 1, "lines": [3]}
    assert "line 3, column 'b'" in run_expecting_error(
        "coins", "-k", 1, "--missing", "error", stdin=table
    )


@pytest.mark.parametrize("sentinel", [-999, -9999, -99, 999, 9999, -999.9, -32768])
def test_undeclared_sentinel_is_rejected(sentinel):
    message = run_expecting_error("mle", write_with_sentinel(sentinel))
    assert "line 9, column 'x'" in message
    assert f"--na-value={sentinel}" in message
    declared = run_fit("mle", write_with_sentinel(sentinel), "-c", "x", f"--na-value={sentinel}")
    assert get_component_values(declared, "mean") == approx(np.delete(X, [7, 27, 47]).mean())


def test_sentinel_is_rejected_only_in_fitted_columns():
    path = write_with_sentinel(-999)
    assert "--na-value" in run_expecting_error("gmm", path, "-k", 2)
    assert run_fit("mle", path, "-c", "y")["n"] == 60
    assert run_fit("mle", path, "--keep-rows")["input"]["empty_cells"] == 0


@pytest.mark.parametrize(
    "others",
    [
        pytest.param(X, id="many"),
        pytest.param(X[:6], id="few"),
    ],
)
def test_univariate_mixture_reports_the_sentinel(others):
    assert (
        "--na-value=-999" in run_emcli("gmm", write_csv(x=np.r_[others, [-999] * 3]), "-k", 2).err
    )


def test_two_sentinels_in_one_column_are_rejected():
    path = write_csv(x=np.r_[X, -999, -999, -998, -998])
    assert "--na-value=-999" in run_expecting_error("mle", path)
    assert "--na-value=-998" in run_expecting_error("mle", path, "--na-value=-999")


def test_nines_within_the_data_range_are_not_sentinels():
    run_expecting_success(
        "mle", write_csv(price=np.r_[X * 100, 999, 999], change=np.r_[Y * 60 - 300, -99, -99])
    )
