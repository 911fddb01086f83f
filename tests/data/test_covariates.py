"""Covariates as they are read: for a fit, for `predict` and for `simulate`."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import emcli
from tests.support import (
    ROOT,
    get_warning_codes,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

SAVED = ROOT / "tests/data/covariates-format-1.json"
BIOCHEMISTS = ROOT / "sample_data/biochemists.csv"


def make_table(n=40):
    rng = np.random.default_rng(0)
    x = rng.integers(20, size=n)
    columns = {"x": x, "twice": 2 * x + 1, "g": np.resize([*"ab"], n), "flat": 7, "word": "a"}
    return pd.DataFrame(columns | {"y": rng.normal(x) + 9, "z": rng.normal(size=n), "high": x > 9})


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("-c y --on x,g,twice", 1, "'twice' follows exactly from 'x',"),
        ("-c y --weights-on flat", 1, "'flat' is the same in every fitted row"),
        ("-c y --on word", 1, "'word' has 1 level"),
        ("-c y --on y", 1, "cannot be fitted too"),
        ("-c y --on nothing", 1, "nothing"),
        ("-c y --on x --dist beta", 2, "no location parameter (beta)"),
        ("-c y --on x --quantiles 0.5", 2, "its own quantiles"),
        ("-c y --on x --explain", 2, "--plain --trace all"),
        ("-c y --weights-on x --fix weights", 2, "is not supported with"),
    ],
)
def test_invalid_covariates_are_rejected(flags, code, message):
    assert message in run_expecting_error(
        "mix", write_csv(make_table()), "-k", 2, *flags.split(), code=code
    )


def test_separation_gives_a_warning():
    assert get_warning_codes(
        run_fit("mle", write_csv(make_table()), "-c", "high", "--on", "x")
    ) == ["separation"]


def test_rows_with_a_missing_covariate_are_dropped_and_counted():
    rows = make_table().astype({"x": float})
    rows.loc[3, "x"], rows.loc[5, "g"] = np.nan, None
    record = run_fit("mle", write_csv(rows), "-c", "y", "--on", "x,g")
    assert (record["n"], record["input"]["dropped_rows"]) == (38, 2)
    assert record["input"]["left_out_lines"]["empty covariate"] == {"count": 2, "lines": [5, 7]}
    assert "line 5" in run_expecting_error(
        "mle", write_csv(rows), "-c", "y", "--on", "x", "--missing", "error"
    )


def test_grouped_and_out_of_core_regressions_agree():
    rows, flags = make_table(), ("-c", "y", "--on", "x", "--json")
    by_group = run_expecting_success("mle", write_csv(rows), *flags, "--by", "g").records
    (single_group,) = run_expecting_success(
        "mle", write_csv(rows[rows.g == "b"]), *flags, "--memory", "1KB"
    ).records
    assert by_group[1]["log_likelihood"] == approx(single_group["log_likelihood"])


def test_a_saved_fit_still_scores_and_restarts():
    """The file is never regenerated: it proves that old ones still open."""
    saved = emcli.load(SAVED)
    scored = run_expecting_success("predict", SAVED, BIOCHEMISTS).table
    assert scored.log_density.sum() == approx(saved.log_likelihood)
    assert run_fit("mix", BIOCHEMISTS, "--init", SAVED)["log_likelihood"] == approx(
        saved.log_likelihood
    )
    assert "same covariates" in run_expecting_error(
        "mix", BIOCHEMISTS, "--init", SAVED, "--on", "phd", code=2
    )


def test_predict_needs_no_y():
    first, second = emcli.load(SAVED).components
    odds = np.exp(np.dot([*second["weight_coefficients"].values()], [1, 10]))
    rates = [np.exp(np.dot([*c["coefficients"].values()], [1, 1, 2])) for c in (first, second)]
    path = write_file("fem,kid5,ment\nWomen,2,10\nMen,,3\n")
    for scored in (
        run_expecting_success("predict", SAVED, path).table,
        emcli.load(SAVED).predict(pd.read_csv(path)),
    ):
        assert scored.p_2[0] == approx(odds / (1 + odds))
        assert scored.expected_art[0] == approx((rates[0] + odds * rates[1]) / (1 + odds))
        assert scored.log_density.isna().all()
        assert np.isnan(scored.expected_art[1])
    with_y = emcli.load(SAVED).predict(pd.read_csv(path).assign(art=9))
    assert with_y.expected_art[0] == approx(scored.expected_art[0])
    assert with_y.p_2[0] > 0.9


def test_unseen_level_is_rejected():
    path = write_file("fem,kid5,ment\nWomen,2,10\nOther,1,3\n")
    assert "no level 'Other'" in run_expecting_error("predict", SAVED, path)
    assert "no level 'Other'" in run_expecting_error("simulate", "--model", SAVED, path)


def test_simulate_draws_a_row_for_each_row_of_covariates():
    simulated = run_expecting_success(
        "simulate", "--model", SAVED, BIOCHEMISTS, "--seed", 1, "--labels"
    ).table
    covariates = ["fem", "kid5", "ment"]
    assert list(simulated) == [*covariates, "art", "true_component"]
    assert simulated[covariates].equals(pd.read_csv(BIOCHEMISTS)[covariates])
    saved = emcli.load(SAVED)
    assert simulated.art.mean() == approx(saved.predict(simulated).expected_art.mean(), abs=0.2)
    assert np.corrcoef(simulated.ment, simulated.true_component)[0, 1] > 0.2
    assert saved.simulate(covariates=simulated[covariates], seed=1).art.equals(simulated.art)
    assert "Give a table of them" in run_expecting_error("simulate", "--model", SAVED, code=2)


def test_plots_show_the_regression_lines():
    flags = "-c", "y", "--on", "g,x", "--plot", "--figure", "lines.svg"
    assert "y against x" in run_expecting_success("mle", write_csv(make_table()), *flags).out
    with open("lines.svg") as figure:
        assert "x (others at their means)" in figure.read()


def test_masses_and_log_scales_are_found_under_weights_on_but_not_under_on():
    rng = np.random.default_rng(0)
    spend = rng.lognormal(3, 1, 300) * (rng.random(300) < 0.7)
    data = write_csv(spend=spend, age=rng.normal(40, 9, 300))
    record = run_fit("mix", data, "-k", 2, "--weights-on", "age")
    assert (record["log"], record["components"][0]["point"]) == (["spend"], 0)
    assert "log" not in run_fit("mix", data, "-k", 1, "--on", "age")


@pytest.mark.parametrize("dtype", ["category", str, "string"])
def test_digits_that_are_stored_as_text_become_indicators(dtype):
    frame = make_table().assign(cyl=np.resize([4, 6, 8], 40))
    fitted = emcli.fit(frame.astype({"cyl": dtype}), columns="y", on=["cyl", "x"], k=1)
    with_words = emcli.fit(
        frame.assign(cyl=np.resize([*"abc"], 40)), columns="y", on=["cyl", "x"], k=1
    )
    assert fitted.log_likelihood == approx(with_words.log_likelihood)
    assert fitted.predict(frame)["expected_y"].notna().all()


@pytest.mark.parametrize("outcomes", [(0, 1), ("no", "yes")])
def test_auto_infers_bernoulli_for_a_binary_response(outcomes):
    data = write_csv(make_table().assign(low=np.resize(outcomes, 40)))
    assert run_fit("mix", data, "-c", "low", "--on", "x", "-k", 1)["distribution"] == "bernoulli"


def test_predict_counts_the_rows_with_a_missing_covariate():
    run_expecting_success("mle", write_csv(make_table()), "-c", "y", "--on", "x", "-o", "line.json")
    assert (
        "1 row could not be scored"
        in run_expecting_success("predict", "line.json", write_file("x,y\n1,9\n,9\n")).err
    )


def test_a_named_response_with_few_numbers_is_not_taken_for_codes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    path = write_csv(x=x, pulse=(72 + x + rng.normal(size=200)).round().clip(68, 76))
    record = run_fit("mix", path, "-c", "pulse", "--on", "x", "-k", 1)
    assert record["distribution"] == "normal"
