"""Frequency tables, and tables of successes and failures."""

import numpy as np
import pytest
from pytest import approx

from tests.support import (
    get_component_values,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)

LENGTHS, COUNTS = np.arange(10, 18), np.array([2, 5, 11, 19, 14, 9, 0, 1])
SUCCESSES = np.array([5, 9, 8, 4, 7])


@pytest.mark.parametrize("name", ["freq", "Frequency", "频数"])
@pytest.mark.parametrize("step", [1, 2.5])
def test_frequencies_become_weights_with_a_note(name, step):
    path = write_csv(length=LENGTHS * step, **{name: COUNTS})
    record = run_fit("mle", path)
    assert (record["columns"], record["row_weights"], record["n"]) == (["length"], name, 61)
    assert get_component_values(record, "mean") == approx(
        np.average(LENGTHS * step, weights=COUNTS)
    )
    assert f"'{name}' is used as frequency weights" in run_expecting_success("mle", path).err


def test_contingency_table():
    table = "hair,eye,Freq\ndark,brown,60\ndark,blue,15\nfair,brown,5\nfair,blue,20\n"
    record = run_fit("mix", "--dist", "categorical", "-k", 1, stdin=table)
    assert (record["columns"], record["n"]) == (["hair", "eye"], 100)
    assert record["components"][0]["probabilities"]["hair"]["dark"] == approx(0.75)


def test_a_table_of_counts_from_zero():
    record = run_fit("mle", write_csv(deaths=LENGTHS - 10, freq=COUNTS), "--dist", "poisson")
    assert get_component_values(record, "rate") == approx(np.average(LENGTHS - 10, weights=COUNTS))


@pytest.mark.parametrize(
    "columns",
    [
        {"length": LENGTHS, "count": COUNTS},
        {"length": LENGTHS, "n": COUNTS},
        {"length": LENGTHS**0.5, "freq": COUNTS},
        {"lower": LENGTHS, "upper": LENGTHS + 1, "freq": COUNTS},
    ],
    ids=lambda columns: ",".join(columns),
)
def test_ambiguous_table_error_suggests_two_working_flags(columns):
    path, (first, *_, counts) = write_csv(**columns), columns
    message = run_expecting_error("mle", path)
    assert f"--row-weights {counts}" in message
    assert f"-c {counts}" in message
    assert run_fit("mle", path, "--row-weights", counts)["n"] == 61
    assert run_fit("mle", path, "-c", f"{first},{counts}")["n"] == 8


@pytest.mark.parametrize("name", ["freq", "count"])
@pytest.mark.parametrize("flags", ["-c low", "--interval low,high", "-c low --dist categorical"])
def test_chosen_columns_do_not_ignore_frequencies(name, flags):
    arguments = "mle", write_csv(low=LENGTHS, high=LENGTHS + 1, **{name: COUNTS}), *flags.split()
    assert f"--row-weights {name}" in run_expecting_error(*arguments)
    assert run_fit(*arguments, "--row-weights", name)["n"] == 61
    assert run_fit(*arguments, "--exclude", name)["n"] == 8


def test_suggestion_for_class_bounds_includes_interval():
    path = write_csv(low=LENGTHS, high=LENGTHS + 1, freq=COUNTS)
    assert "--row-weights freq --interval low,high" in run_expecting_error("mle", path)


@pytest.mark.parametrize("row_count", [6, 25, 200])
@pytest.mark.parametrize("rate", [1, 8, 440])
def test_measured_frequency_is_never_taken_as_weights(rate, row_count):
    frequency = np.random.default_rng(rate).poisson(rate, row_count)
    path = write_csv(unit=np.arange(1, row_count + 1), frequency=frequency)
    assert "-c frequency" in run_expecting_error("mle", path)
    assert run_fit("mle", path, "-c", "frequency")["n"] == row_count


def test_frequency_that_depends_on_a_setting_is_not_taken_as_weights():
    assert "-c frequency" in run_expecting_error(
        "mle", write_csv(length=LENGTHS, frequency=8000 // LENGTHS)
    )


def test_bimodal_histogram_is_taken_as_weights():
    counts = [1, 4, 12, 25, 31, 20, 9, 5, 11, 22, 28, 17, 6, 2]
    assert run_fit("mle", write_csv(size=np.arange(1, 15), freq=counts))["n"] == sum(counts)


def test_a_count_that_was_measured_is_fitted():
    assert run_fit("mle", write_csv(dose=LENGTHS // 2, freq=COUNTS))["n"] == 8
    assert "count" in run_fit("mle", write_csv(day=LENGTHS, count=COUNTS))["columns"]


@pytest.mark.parametrize("flags", [["--trials", 10], []])
@pytest.mark.parametrize(
    "columns",
    [
        {"heads": SUCCESSES, "tails": 10 - SUCCESSES},
        {"Tails": 10 - SUCCESSES, "Heads": SUCCESSES},
        {"successes": SUCCESSES, "failures": 10 - SUCCESSES},
    ],
    ids=lambda columns: ",".join(columns),
)
def test_successes_and_failures_are_one_binomial_count(columns, flags):
    record = run_fit("coins", write_csv(**columns), "-k", 2, "--starts", 4, *flags)
    assert get_component_values(record, "p") == approx([0.5139, 0.7934], abs=1e-3)
    assert record["log_likelihood"] == approx(-9.795, abs=1e-3)


def test_any_two_columns_that_add_up_to_the_trials_are_one_count():
    record = run_fit(
        "coins", write_csv(made=SUCCESSES, missed=10 - SUCCESSES), "-k", 1, "--trials", 10
    )
    assert (record["columns"], get_component_values(record, "p")) == (["made"], approx(0.66))


def test_unequal_trial_counts_are_scored_as_they_were_fitted():
    path = write_csv(heads=SUCCESSES, tails=COUNTS[:5])
    record = run_fit("coins", path, "-k", 1, "-o", "fit.json")
    assert (record["tails"], get_component_values(record, "p")) == ("tails", approx(33 / 84))
    scored = run_expecting_success("predict", "fit.json", path).table
    assert scored.log_density.sum() == approx(record["log_likelihood"])
