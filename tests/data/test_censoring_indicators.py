"""--event, --censored and --left-censored, and the warning for an undeclared indicator."""

import re
import shlex

import numpy as np
import pytest
from pytest import approx

import emcli
from tests.support import (
    get_component_values,
    get_warning_codes,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)

TIMES = np.random.default_rng(0).exponential(10, 60).round(2) + 0.01
SIDES = np.tile(["exact", "left", "exact", "right", "exact"], 12)
IS_LEFT, IS_RIGHT = SIDES == "left", SIDES == "right"
EXPONENTIAL = "-c", "time", "--dist", "exponential"


def write_table():
    return write_csv(time=TIMES, side=SIDES, low=IS_LEFT * 1, high=IS_RIGHT, died=~IS_RIGHT)


def fit_written_intervals(is_left, is_right):
    signs = np.select([is_left, is_right], ["<", ">"], "")
    return run_fit("mle", write_csv(time=np.char.add(signs, TIMES.astype(str))), *EXPONENTIAL)


@pytest.mark.parametrize(
    ("flags", "is_left", "is_right"),
    [
        ("--censored high", False, IS_RIGHT),
        ("--left-censored low", IS_LEFT, False),
        ("--censored side=right --left-censored side=left", IS_LEFT, IS_RIGHT),
        ("--event side=exact --left-censored side=left", IS_LEFT, IS_RIGHT),
        ("--event died --left-censored low", IS_LEFT, IS_RIGHT),
    ],
)
def test_indicators_equal_written_intervals_in_fit_predict_and_init(flags, is_left, is_right):
    path, expected = write_table(), fit_written_intervals(is_left, is_right)
    record = run_fit("mle", path, *EXPONENTIAL, *flags.split(), "-o", "fit.json")
    assert record["censoring"] == expected["censoring"]
    assert record["log_likelihood"] == approx(expected["log_likelihood"])
    assert "unused-indicator" not in get_warning_codes(record)
    scores = run_expecting_success("predict", "fit.json", path).table
    assert scores.log_density.sum() == approx(expected["log_likelihood"])
    assert run_fit("mix", path, "--init", "fit.json")["censoring"] == expected["censoring"]


def test_indicators_are_in_the_json_and_the_report():
    arguments = "mle", write_table(), *EXPONENTIAL, "--censored=high", "--left-censored=side=left"
    record = run_fit(*arguments)
    assert record["censored"] == {"column": "high", "value": None}
    assert record["left_censored"] == {"column": "side", "value": "left"}
    assert "event" not in record
    report = " ".join(run_expecting_success(*arguments).out.split())
    assert "right-censored where high is true; left-censored where side is left" in report


def test_python_keywords():
    keywords = {"censored": "high", "left_censored": {"side": "left"}}
    result = emcli.fit(write_table(), columns="time", dist="exponential", k=1, **keywords)
    expected = fit_written_intervals(IS_LEFT, IS_RIGHT)
    assert result.components[0]["rate"] == approx(get_component_values(expected, "rate"), rel=1e-4)


@pytest.mark.parametrize("name", ["CNSR", "cens", "isCensored", "alive", "Survived", "event free"])
def test_ambiguous_event_is_rejected_and_both_suggestions_work(name):
    path = write_csv(time=TIMES, **{name: IS_RIGHT})
    message = run_expecting_error("mle", path, *EXPONENTIAL, "--event", name)
    suggestions = dict(re.findall(r"pass (--event|--censored) (.+?)[,.] ", message))
    for flag, event_count in (("--censored", 48), ("--event", 12)):
        record = run_fit("mle", path, *EXPONENTIAL, flag, *shlex.split(suggestions[flag]))
        assert get_component_values(record, "rate") == approx(event_count / TIMES.sum(), rel=1e-4)


@pytest.mark.parametrize("name", ["status", "uncensored", "not_censored"])
def test_unambiguous_event_needs_no_value(name):
    record = run_fit(
        "mle", write_csv(time=TIMES, **{name: ~IS_RIGHT}), *EXPONENTIAL, "--event", name
    )
    assert record["censoring"][0]["right"] == 12


@pytest.mark.parametrize(
    ("column", "name"), [("lead", "cens"), ("AVAL", "CNSR"), ("time", "died"), ("days", "alive")]
)
def test_unused_indicator_warning_names_all_three_flags(column, name):
    path = write_csv(**{column: TIMES, name: IS_LEFT * 1})
    warnings = {entry["code"]: entry["message"] for entry in run_fit("mle", path)["warnings"]}
    for suggestion in (f"--event {name}=1", f"--censored {name}", f"--left-censored {name}"):
        assert suggestion in warnings["unused-indicator"]
    assert "unused-indicator" not in get_warning_codes(run_fit("mle", path, "--exclude", name))


@pytest.mark.parametrize(
    ("flags", "exit_code", "expected"),
    [
        ("--event died --censored high", 2, "--event is not supported with --censored"),
        ("--left-censored low --bin-width 1", 2, "not supported with --left-censored"),
        ("--censored low --left-censored low", 1, "line 3, column 'time'"),
        ("--censored side", 1, "--censored 'side=VALUE'"),
        ("--left-censored side=below", 1, "no row has 'below'"),
    ],
)
def test_invalid_indicators_are_rejected(flags, exit_code, expected):
    assert expected in run_expecting_error(
        "mle", write_table(), *EXPONENTIAL, *flags.split(), code=exit_code
    )


def test_written_interval_must_agree_with_its_indicator():
    table = "x,flag\n<1,1\n2,0\n3,0\n5,0\n"
    assert run_fit("mle", "--left-censored", "flag", stdin=table)["censoring"][0]["left"] == 1
    assert "contradicts" in run_expecting_error("mle", "--censored", "flag", stdin=table)
