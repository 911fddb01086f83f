"""The hmm command. Known answers are from hmmlearn 0.3.3."""

import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import emcli
from emcli.data import units
from emcli.distributions import REGISTRY
from emcli.em import dataset, simulate
from tests.support import (
    ROOT,
    get_component_values,
    is_monotonic,
    load_r_dataset,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

NILE = ROOT / "sample_data/nile.csv"
NORMAL = "--dist", "normal", "-k", 2


def draw_series(n=400, seed=0):
    """Return two regimes that each last 20 rows on average."""
    rng = np.random.default_rng(seed)
    state = np.cumsum(rng.random(n) < 0.05) % 2
    t = rng.normal(size=n).round(2)
    return pd.DataFrame(
        {
            "x": rng.normal(3 * state + t / 2).round(3),
            "t": t,
            "count": rng.poisson(1 + 5 * state),
            "word": np.where(rng.random(n) < 0.15 + 0.7 * state, "wet", "dry"),
            "state": state,
        }
    )


def test_nile():
    record = run_fit("hmm", NILE, "-o", "fit.json")
    assert (record["k"], record["log_likelihood"]) == (2, approx(-629.8045, abs=1e-4))
    assert get_component_values(record, "mean") == approx([850.757, 1097.153], abs=1e-3)
    assert [c["expected_duration"] for c in record["components"]] == [None, approx(27.84, abs=0.01)]
    table = run_expecting_success("predict", "fit.json", NILE).table
    assert table.year[table.component == 2].tolist() == list(range(1871, 1899))
    assert table.log_density.sum() == approx(record["log_likelihood"])
    assert table.p_1.mean() == approx(record["components"][0]["weight"])


@pytest.mark.parametrize(("k", "log_likelihood"), [(2, -3492.9875), (3, -3444.9747)])
def test_stock_returns(k, log_likelihood):
    record = run_fit("hmm", write_csv(load_r_dataset("MASS", "SP500")), "--dist", "normal", "-k", k)
    assert record["log_likelihood"] == approx(log_likelihood, abs=1e-4)
    assert is_monotonic(record)
    if k == 2:
        assert get_component_values(record, "sd") == approx([1.3291, 0.6114], abs=1e-4)
        assert np.diag(record["transitions"]) == approx([0.9766, 0.9859], abs=1e-4)


@pytest.mark.parametrize("dist", sorted(REGISTRY))
def test_every_distribution(dist):
    table = draw_series(150)
    values = {
        "beta": 1 / (1 + np.exp(1.5 - table.x)),
        "bernoulli": (table.word == "wet") * 1,
        "categorical": table.word,
    }
    values |= dict.fromkeys(("poisson", "negbin", "binomial", "betabinomial"), table["count"])
    path = write_csv(
        y=values.get(dist, np.exp(table.x / 1.5)).mask(table.index == 9), state=table.state
    )
    trials = ["--trials", 15] * dist.endswith("binomial")
    record = run_fit(
        "hmm", path, "-c", "y", "--dist", dist, *trials, "-k", 2, "--starts", 4, "-o", "fit.json"
    )
    scores = run_expecting_success("predict", "fit.json", path).table
    assert scores.log_density.sum() == approx(record["log_likelihood"])
    assert abs(np.corrcoef(scores.component, table.state)[0, 1]) > 0.6


def test_mixed_columns_with_missing_values_choose_k():
    table = draw_series()
    table[["x", "count", "word"]] = table[["x", "count", "word"]].mask(
        np.random.default_rng(1).random((400, 3)) < 0.2
    )
    record = run_fit("hmm", write_csv(table), "--exclude", "t", "--compare", "state")
    assert (record["k"], record["compare"]["adjusted_rand_index"] > 0.9) == (2, True)


def test_regression_with_errors_and_a_parametric_bootstrap():
    record = run_fit(
        "hmm", write_csv(draw_series()), "-c", "x", "--on", "t", *NORMAL, "--se", "--bootstrap", 30
    )
    assert [c["coefficients"]["t"] for c in record["components"]] == approx([0.5, 0.5], abs=0.15)
    leaving, rows = record["transitions"][0][1], record["components"][0]["rows"]
    assert record["se"]["transitions"][0][1] == approx(np.sqrt(leaving / rows), rel=0.15)
    assert record["ci_low"]["transitions"][0][1] < leaving < record["ci_high"]["transitions"][0][1]


def test_a_row_with_no_values_keeps_its_position():
    table = draw_series(120)[["x"]].assign(day=range(120))
    table.loc[40:60, "x"] = np.nan
    record = run_fit("hmm", path := write_csv(table), "-c", "x", *NORMAL, "-o", "fit.json")
    without = run_fit("hmm", write_csv(table.dropna()), "-c", "x", *NORMAL)
    assert (record["n"], without["n"]) == (99, 99)
    assert abs(record["log_likelihood"] - without["log_likelihood"]) > 0.05
    blank_lines = write_file("x\n" + "".join(f"{x}\n".replace("nan", "") for x in table.x))
    assert run_fit("hmm", blank_lines, *NORMAL)["log_likelihood"] == approx(
        record["log_likelihood"]
    )
    for each in (path, blank_lines):
        scores = run_expecting_success("predict", "fit.json", each, "--impute").table
        assert scores[["x", "component", "p_1"]].notna().all(axis=None)
        assert scores.log_density.sum() == approx(record["log_likelihood"])


def test_double_spacing_adds_no_steps():
    path = write_csv(draw_series(60)[["x"]])
    spaced = write_file(path.read_text().replace("\n", "\n\n"))
    assert run_fit("hmm", spaced, *NORMAL)["log_likelihood"] == approx(
        run_fit("hmm", path, *NORMAL)["log_likelihood"]
    )


@pytest.mark.parametrize("has_subjects", [False, True])
def test_order_files_and_spilling_change_nothing(has_subjects, monkeypatch):
    table = draw_series().assign(
        id=np.minimum(np.arange(400) ** 2 // 9000, 11),
        date=pd.date_range("2020-01-01", periods=400),
    )
    arguments = "-c", "x", *NORMAL, *(["--subject", "id"] * has_subjects)
    expected = run_fit("hmm", write_csv(table), *arguments)
    shuffled = table.sample(frac=1, random_state=0)
    paths = [write_csv(shuffled[start::3]) for start in range(3)]
    monkeypatch.setattr(units, "MAX_SORTED_VALUES", 90)
    monkeypatch.setattr(dataset, "MAX_SMALL_VALUES", 500)
    ordered = *arguments, "--order-by", "date", "--memory", 0, "--bootstrap", 3, "--profile"
    record = run_fit("hmm", *paths, *ordered, "-o", "fit.json")
    assert record["log_likelihood"] == approx(expected["log_likelihood"])
    assert record.get("n_subjects") == expected.get("n_subjects") == (12 if has_subjects else None)
    assert get_component_values(record, "rows") == approx(
        get_component_values(expected, "rows"), abs=1e-3
    )
    scores = emcli.load("fit.json").predict(shuffled)
    assert scores.log_density.sum() == approx(expected["log_likelihood"])
    assert (scores.component - 1 == scores.state).mean() > 0.95
    if not has_subjects:
        in_order = [write_csv(table[start : start + 100]) for start in range(0, 400, 100)]
        assert run_fit("hmm", *in_order, *arguments, "--memory", 0)["log_likelihood"] == approx(
            expected["log_likelihood"]
        )


def test_structural_zeros_stay_and_do_not_underflow():
    record = run_fit("hmm", NILE, "-c", "flow", *NORMAL)
    record |= {"transitions": [[1, 0], [0.1, 0.9]], "initial_probabilities": [0, 1]}
    write_file(json.dumps(record), "start.json")
    refit = run_fit("hmm", NILE, "--init", "start.json")
    assert (refit["transitions"][0], refit["log_likelihood"]) == (
        [1, 0],
        approx(-629.8045, abs=1e-4),
    )
    assert refit["n_parameters"] == record["n_parameters"] - 2
    # The low rows are e^-2000 as likely in state 2, but leaving it early would cost even more.
    path = write_csv(flow=np.repeat([850.0, 1100], [1200, 3000]))
    assert run_expecting_success("predict", "start.json", path).table.p_2.min() > 0.9
    assert len(run_expecting_success("predict", "start.json", write_csv(flow=[900.0])).table) == 1


def test_simulation_continues_across_blocks(monkeypatch):
    fit = emcli.fit_hmm(draw_series(), columns="x", dist="normal", k=2)
    monkeypatch.setattr(simulate, "BLOCK_VALUES", 10)
    states = fit.simulate(4000, labels=True, seed=0).true_component
    counts = pd.crosstab(states[:-1].to_numpy(), states[1:].to_numpy(), normalize="index")
    assert counts.to_numpy() == approx(np.array(fit.transitions), abs=0.015)
    assert set(fit.to_frame().parameter) >= {"transitions", "initial_probabilities", "mean"}
    assert "Transition probabilities" in fit.summary()


def test_groups_and_a_sampled_search():
    table = pd.concat([draw_series(n).assign(site=f"s{n}") for n in (200, 9000)])
    fits = emcli.fit_hmm(table, by="site", columns="x", dist="normal", k=2)
    assert np.diag(fits["s9000"].transitions) == approx([0.95, 0.95], abs=0.01)
    assert (fits.predict(table).eval("component - 1 == state")).mean() > 0.97


def test_explain_shows_the_forward_and_backward_tables():
    arguments = "hmm", "HHTHHHHTTTHTTTTT", "-k", 2, "--explain"
    before, step = run_fit(*arguments)["trace"][:2]
    forward, backward, resp = (
        np.array([row[key] for row in step["working"]["rows"]])
        for key in ("forward", "backward", "responsibilities")
    )
    likelihood = np.exp(before["log_likelihood"])
    assert forward * backward == approx(resp * likelihood)
    counts = np.array(step["working"]["expected_counts"]["transitions"])
    assert counts / counts.sum(1, keepdims=True) == approx(np.array(step["transitions"]))
    text = run_expecting_success(*arguments).out
    assert "alpha 1" in text
    assert f"{before['initial_probabilities'][0]:.5f}" in text
    assert "rescaled" in run_expecting_success("hmm", NILE, "-k", 2, "--explain").out


@pytest.mark.parametrize(
    "date_format", ["%d/%m/%Y", "%m/%d/%Y %H:%M", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y"]
)
def test_dates_as_spreadsheets_write_them_order_the_rows(date_format):
    table = draw_series(60).assign(date=pd.date_range("2020-01-02", periods=60, freq="5D"))
    arguments = "-c", "x", *NORMAL, "--starts", 2
    expected = run_fit("hmm", write_csv(table), *arguments)["log_likelihood"]
    shuffled = table.assign(date=table.date.dt.strftime(date_format)).sample(frac=1, random_state=0)
    record = run_fit("hmm", write_csv(shuffled), *arguments, "--order-by", "date")
    assert record["log_likelihood"] == approx(expected)


@pytest.mark.parametrize("pattern", ["{month:02}.{year}", "{year}.{month}", "15{month:02}{year}"])
def test_dates_that_sort_wrongly_as_numbers_are_refused(pattern):
    dates = [pattern.format(month=1 + i % 12, year=1971 + i // 12) for i in range(24)]
    arguments = "hmm", write_csv(x=range(24), date=dates), "-c", "x", "--order-by", "date"
    assert "unambiguous date" in run_expecting_error(*arguments)


def test_the_interval_of_a_quantile_allows_for_the_dependence():
    arguments = "hmm", write_csv(draw_series(1000)), "-c", "x", *NORMAL, "--quantiles", 0.3
    widths = [
        np.diff([run_fit(*arguments, *flags)["quantiles"][0][end] for end in ("ci_low", "ci_high")])
        for flags in (["--se"], ["--bootstrap", 100])
    ]
    assert widths[0] == approx(widths[1], rel=0.3)


def test_states_that_explain_overdispersion_get_poisson_counts():
    path = write_csv(count=load_r_dataset("datasets", "discoveries").value)
    assert run_fit("mix", path, "-k", 2)["distribution"] == "negbin"
    record, expected = (run_fit("hmm", path, "-k", 2, "--dist", d) for d in ("auto", "poisson"))
    assert (record["distribution"], record["bic"]) == ("poisson", approx(expected["bic"]))


def test_refusals():
    path = write_csv(draw_series(30).assign(date="1/2/2020"))
    assert "unambiguous date" in run_expecting_error("hmm", path, "-c", "x", "--order-by", "date")
    assert "--weights-on" not in run_expecting_success("hmm", "--help").out
    assert "transitions" in run_expecting_error("hmm", path, "--weights-on", "t", code=2)
    with pytest.raises(emcli.EmcliError, match="other than hmm"):
        emcli.fit(path, order_by="t")
    run_expecting_success("hmm", NILE, "-k", 2, "-o", "fit.json")
    assert "one at a time" in run_expecting_error("check", "fit.json", NILE, code=2)
