"""`emcli check`, `Fit.check` and --unknown-levels, as a user runs them."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import emcli
from tests.support import (
    ROOT,
    run_emcli,
    run_expecting_error,
    run_expecting_success,
    write_csv,
)

HAS_CHANGED = 4


def write_latencies(factor=1.0, seed=1):
    return write_csv(ms=factor * np.random.default_rng(seed).lognormal(4, 0.5, 2000))


@pytest.fixture
def fit_path():
    run_expecting_success("mle", write_latencies(seed=0), "--dist", "lognormal", "-o", "fit.json")
    return "fit.json"


def test_the_exit_code_follows_the_direction(fit_path):
    slower, faster = write_latencies(1.18), write_latencies(0.82)
    result = run_emcli("check", fit_path, slower)
    assert result.exit_code == HAS_CHANGED
    assert "ms: higher" in result.out
    assert re.search(r"median 1[6-9]% higher", result.out)
    assert run_emcli("check", fit_path, faster).exit_code == HAS_CHANGED
    run_expecting_success("check", fit_path, faster, "--direction", "higher")
    run_expecting_success("check", fit_path, slower, "--direction", "lower")
    run_expecting_success("check", fit_path, slower, "--tolerance", 1)


def test_files_stdin_and_python_agree(fit_path):
    path = write_latencies(1.18)
    table = pd.read_csv(path)
    halves = write_csv(table[:700]), write_csv(table[700:])
    expected = emcli.load(fit_path).check(path).to_dict()
    assert (expected["passed"], expected["n"]) == (False, 2000)
    assert json.loads(run_emcli("check", fit_path, *halves, "--json").out) == expected
    assert (
        json.loads(run_emcli("check", fit_path, "--json", stdin=path.read_text()).out) == expected
    )


def test_rows_that_cannot_be_tested_never_pass(fit_path):
    for text, message in {
        "ms\n": "No row has a value in ms",
        "ms\nNA\nNA\n": "No row has a value in ms",
        "ms\n5000\n": "no difference could be significant",
        "ms\n50\n-1\n": "line 3, column 'ms': -1 is outside",
        "a,b\n1,2\n": "has no column 'ms'",
    }.items():
        assert message in run_expecting_error("check", fit_path, stdin=text)
    for text in ("5000\n6000\n7000\n", "55\n" * 50, "1e300\n1e-300\n" * 20, ">200\n55\n" * 20):
        assert run_emcli("check", fit_path, stdin="ms\n" + text).exit_code == HAS_CHANGED
    assert "may be missed" in run_expecting_success("check", fit_path, stdin="ms\n50\n60\n40\n").err


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/distributions/format-1").iterdir()), ids=lambda path: path.stem
)
def test_every_family_of_format_1(path):
    fit = emcli.load(path)
    rows, column = fit.simulate(600), fit.columns[0]
    assert fit.check(rows)
    assert fit.check(rows.sort_values(column)[300:]).changes[0].columns == (column,)


def draw_features(n, seed, factor=1.0):
    rng = np.random.default_rng(seed)
    x, hours, trials = rng.normal(size=n), rng.uniform(1, 5, n), rng.integers(5, 30, n)
    is_zero, positive = rng.random(n) < 0.4, rng.normal(factor**2, 1, 4 * n)
    columns = {
        "x": x,
        "hours": hours,
        "trials": trials,
        "y": rng.normal(2 * x + 2 * factor),
        "events": rng.poisson(2 * factor * hours),
        "successes": rng.binomial(trials, 0.3 * factor),
        "spend": np.where(is_zero, 0, factor**2 * rng.gamma(3, 2, n)),
        "positive": positive[positive > 0][:n],
        "switch": rng.normal(5 * (rng.logistic(size=n) < x + 4 * (factor - 1))),
        "noisy": np.where(
            rng.random(n) < 0.05, rng.uniform(-50, 50, n), rng.normal(9 * factor, 1, n)
        ),
        "region": rng.choice(["north", "south", "west", None], n),
    }
    return pd.DataFrame(columns)


@pytest.mark.parametrize(
    "keywords",
    [
        {"columns": "y", "on": "x"},
        {"columns": "events", "dist": "poisson", "exposure": "hours"},
        {"columns": "successes", "dist": "binomial", "trials": "trials"},
        {"columns": "spend", "dist": "gamma", "masses": 0},
        {"columns": "positive", "truncated": "0,inf"},
        {"columns": "switch", "weights_on": "x", "k": 2},
        {"columns": ["noisy", "region"], "dist": "auto", "noise": True},
        {"columns": "y", "row_weights": "trials", "k": 1},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_model_features(keywords):
    def draw_rows(seed, factor=1.0):
        rows = draw_features(500, seed, factor)
        return rows.assign(trials=rows.index % 2, y=rows.y - 2 * rows.x) if is_weighted else rows

    is_weighted = "row_weights" in keywords
    fit = emcli.fit(draw_rows(0), **{"k": 1, **keywords})
    result = fit.check(draw_rows(1))
    assert (result.passed, result.n) == (True, 250 if is_weighted else 500)
    (change,) = fit.check(draw_rows(2, 1.5)).changes
    assert (change.columns, change.direction) == ((fit.columns[0],), "higher")


def test_each_group_is_checked_against_its_own_fit():
    rng, escape = np.random.default_rng(0), "\x1b[31m[bold]b"

    def draw_hosts(means):
        hosts = np.repeat([*means], 200)
        return pd.DataFrame({"host": hosts, "x": rng.normal([means[host] for host in hosts])})

    fits = emcli.fit_groups(draw_hosts({"a": 0, escape: 10, "idle": 0}), by="host", k=1)
    new = draw_hosts({"a": 0, escape: 11, "new": 5})
    with pytest.raises(emcli.EmcliError, match=r"no fit for the host of 200 rows \('new'\)"):
        fits.check(new)
    result = fits.check(new, unknown_levels="missing")
    assert [change.group for change in result.changes] == [escape]
    assert result.untested == [("no-fit", "new", None, 200), ("no-rows", "idle", None, 0)]
    fits.save("fits.json")
    printed = run_emcli("check", "fits.json", write_csv(new), "--unknown-levels", "missing")
    assert printed.exit_code == HAS_CHANGED
    assert r"host = \x1b[31m[bold]b, x: higher" in printed.out
    assert "no fit for their host: 'new' (200 rows)" in printed.err
    assert "no fit for the host of any row" in run_expecting_error(
        "check", "fits.json", write_csv(new[400:]), "--unknown-levels", "missing"
    )
    only_one_host = "check", "fits.json", write_csv(new[:200])
    assert run_emcli(*only_one_host).exit_code == 0
    assert run_emcli(*only_one_host, "--strict").exit_code == HAS_CHANGED


def test_an_empty_column_is_an_error():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "b"])
    with pytest.raises(emcli.EmcliError, match="No row has a value in b"):
        emcli.fit(table, k=1).check(table.assign(b=np.nan))


@pytest.mark.parametrize(("direction", "sign"), [("higher", 1), ("lower", -1)])
def test_after_an_allowed_change_only_the_tail_in_the_direction_fails(direction, sign):
    rng = np.random.default_rng(0)
    fit = emcli.fit(sign * rng.normal(100, 10, 3000), k=1)
    assert fit.check(sign * rng.normal(95, 4, 3000), direction=direction)
    assert not fit.check(sign * rng.normal(95, 20, 3000), direction=direction)


def test_row_weights_count_as_repeated_rows():
    rng = np.random.default_rng(0)
    fit = emcli.fit(pd.DataFrame({"x": rng.poisson(5, 2000)}), dist="poisson", k=1)
    new = pd.DataFrame({"x": rng.poisson(6, 2000)})
    (expected,) = fit.check(new).changes
    (change,) = fit.check(new.value_counts().reset_index(name="w"), row_weights="w").changes
    assert change.observed == pytest.approx(expected.observed, abs=0.02)


@pytest.mark.parametrize(
    "keywords",
    [{"columns": ["x", "region"], "dist": "auto"}, {"columns": "x", "on": "region"}],
    ids=["fitted", "covariate"],
)
def test_unknown_levels(keywords):
    rows = draw_features(200, 0)[["x", "region"]].dropna()
    fit = emcli.fit(rows, k=1, **keywords)
    fit.save("fit.json")
    is_replaced = np.arange(len(rows)) < 3
    unknown, missing = (
        rows.assign(region=rows.region.mask(is_replaced, v)) for v in ("east", None)
    )
    for command in ("predict", "check"):
        arguments = command, "fit.json", write_csv(unknown)
        assert "--unknown-levels missing" in run_expecting_error(*arguments)
        assert "3 cells" in run_expecting_success(*arguments, "--unknown-levels", "missing").err
    with pytest.raises(emcli.EmcliError, match="unknown_levels='missing'"):
        fit.predict(unknown)
    scored = fit.predict(unknown, unknown_levels="missing")
    assert scored.log_density.equals(fit.predict(missing).log_density)
    assert "3 cells" in scored.attrs["notes"][0]


def test_an_unknown_binary_outcome():
    fit = emcli.fit(pd.DataFrame({"answer": ["yes", "no"] * 50}), dist="bernoulli", k=1)
    new = pd.DataFrame({"answer": ["yes", "no", "maybe"] * 20})
    with pytest.raises(emcli.EmcliError, match="unknown_levels='missing'"):
        fit.check(new)
    assert fit.check(new, unknown_levels="missing").n == 40
