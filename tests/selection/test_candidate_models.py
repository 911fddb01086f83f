"""Noise, zero inflation and one more component are candidates, which the criterion compares."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from tests.support import (
    get_component_values,
    get_warning_codes,
    run_emcli,
    run_expecting_error,
    run_fit,
    write_csv,
)


def draw_rows_with_rare_cluster(seed):
    """Return the rows, and the cluster's rows: 0.5% to 5% of all, 0.01 to 50 times as wide."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(2000, 1 + seed % 2))
    size, width = round(10 * 10 ** rng.random()), 10 ** rng.uniform(-2, 1.7)
    distance = 10 ** rng.uniform(1.2, 3) * max(width, 1)
    rows[:size] = distance + width * rng.normal(size=(size, rows.shape[1]))
    return rows, rows[:size]


@pytest.mark.parametrize("has_gross_error", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_rare_cluster_is_a_component_and_gross_error_is_noise(seed, has_gross_error):
    rows, cluster = draw_rows_with_rare_cluster(seed)
    if has_gross_error:
        rows[-1, 0] = cluster.max() * 10 ** (1 + seed % 5)
    record = run_fit(
        "gmm", write_csv(rows), "-k", "auto" if seed % 4 == 1 else 2, "--covariance", "full"
    )
    assert record["k"] == 2
    assert record["components"][1]["assigned"] == len(cluster)
    assert record["components"][1]["mean"] == approx(cluster.mean(0), rel=1e-5)
    assert record.get("noise", {"assigned": 0})["assigned"] == has_gross_error
    assert ("outlier" in get_warning_codes(record)) == has_gross_error


@pytest.mark.parametrize("seed", range(4))
def test_default_is_no_worse_than_the_fit_without_noise(seed):
    path = write_csv(np.random.default_rng(seed).standard_t(1.5, 400))
    without_noise = run_fit("gmm", path, "-k", 2, "--no-noise")
    assert (
        "spike" in get_warning_codes(without_noise)
        or run_fit("gmm", path, "-k", 2)["bic"] <= without_noise["bic"]
    )


@pytest.mark.parametrize("row_count", [500, 4000])
def test_zeros_that_no_component_explains_are_inflated(row_count):
    rng = np.random.default_rng(row_count)
    debt = np.exp(rng.normal(7, 1.0, row_count)).round() * (rng.random(row_count) < 0.17)
    debt[:3] = 1, 2, 9
    age = rng.normal(rng.choice([30, 55], row_count), 5).round(2)
    arguments = "mix", write_csv(debt=debt, age=age), "-k", 2, "--dist", "debt=negbin"
    record = run_fit(*arguments)
    assert record["masses"] == [{"column": "debt", "value": 0}]
    assert record["bic"] < run_fit(*arguments, "--masses", "none")["bic"]


def test_zeros_that_a_component_explains_are_not_inflated():
    rng = np.random.default_rng(0)
    is_customer = rng.random(600) < 0.5
    path = write_csv(
        visits=rng.poisson(9 * is_customer), score=rng.normal(6 * is_customer).round(3)
    )
    record = run_fit("mix", path, "-k", 2)
    assert "masses" not in record
    assert record["bic"] < run_fit("mix", path, "-k", 2, "--masses", "visits=0")["bic"]


def write_table_with_fixed_fees():
    """Each of two groups mostly pays one fee, and neither fee is a peak beside the other."""
    rng = np.random.default_rng(0)
    group = np.arange(400) % 2
    is_other_fee = (group == 1) & (rng.random(400) < 0.2)
    fee = np.where(is_other_fee, rng.integers(38, 44, 400), 35 + 10 * group)
    return write_csv(rng.normal(20 * group, size=(8, 400)).T.round(2), fee=fee)


def test_ties_that_prevent_every_fit_become_point_masses():
    record = run_fit("gmm", write_table_with_fixed_fees(), "-k", 2, "--covariance", "diag")
    assert {mass["value"] for mass in record["masses"]} == {35, 45}
    assert get_component_values(record, "assigned").tolist() == [200, 200]


def test_collapse_names_the_column_and_working_remedies():
    arguments = "gmm", write_csv(fee=[1.5, 2.5, 7, 7]), "-k", 3
    message = run_expecting_error(*arguments)
    assert "'fee'" in message
    remedies = message.partition(" Try ")[2].strip(".\n").replace(" or ", " ").split(", ")
    assert "-k auto" in remedies
    assert [run_emcli(*arguments, *remedy.split()).exit_code for remedy in remedies] == [0] * len(
        remedies
    )


@pytest.mark.parametrize(("rate", "cell"), [(12, "<10"), (7, "<5"), (20, ">22"), (4, "<=2")])
def test_censored_counts_are_counts(rate, cell):
    counts = pd.Series(np.random.default_rng(rate).poisson(rate, 1000))
    is_suppressed = counts.to_frame("x").eval(f"x {cell}")
    record = run_fit("mix", write_csv(cases=counts.astype(str).mask(is_suppressed, cell)), "-k", 1)
    assert record["distribution"] == "poisson"
    assert get_component_values(record, "rate") == approx(rate, rel=0.04)
