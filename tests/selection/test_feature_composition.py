"""One model with mixed-type columns, point masses, a logarithm and exposure, in every feature."""

import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from tests import oracle
from tests.support import (
    ROOT,
    CommandResult,
    draw_customers,
    get_component_values,
    get_warning_codes,
    is_monotonic,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

COLUMNS = ["age", "spend", "region", "visits"]
MODEL_FLAGS = (
    *("-c", ",".join(COLUMNS), "--dist", "age=normal,spend=normal,visits=poisson"),
    *("--log", "spend", "--masses", "0", "--exposure", "months"),
)
FIT_FLAGS = (*MODEL_FLAGS, "-k", 2, "--starts", 4)
SAVED = ROOT / "tests/distributions/format-1/mixed.json"  # fitted to make_table_with_outlier()
TABLE = draw_customers()


def make_table_with_outlier():
    return TABLE.assign(age=TABLE.age.mask(TABLE.index == 7, 5000))


def flatten_numbers(value):
    """Return every number in the nested `value`."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return np.concatenate([flatten_numbers(item) for item in items])
    return np.array([value], float)


def get_parameters(record, part=None):
    chosen = [c[part] if part else c for c in record["components"]]
    return flatten_numbers([[c["weight"], c["blocks"], c["mass_probabilities"]] for c in chosen])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fit")
    TABLE.to_csv(directory / "table.csv", index=False)
    inference = ("--se", "--bootstrap", 60, "--profile", "--compare", "segment")
    run_fit("mix", directory / "table.csv", *FIT_FLAGS, *inference, "-o", directory / "fit.json")
    return directory / "fit.json"


@pytest.fixture
def record(saved):
    return json.loads(saved.read_text())


def test_likelihood_matches_scipy_and_segments_are_recovered(record):
    assert record["log_likelihood"] == approx(oracle.log_likelihood(record, TABLE))
    assert record["n_parameters"] == 1 + 2 * (5 + 1 + 1 + 2)
    assert record["compare"]["adjusted_rand_index"] > 0.95
    assert is_monotonic(record)
    assert get_warning_codes(record) == []


def test_log_densities_sum_to_the_likelihood(saved, record):
    scored = run_expecting_success("predict", saved, write_csv(TABLE)).table
    assert scored.log_density.sum() == approx(record["log_likelihood"])
    assert scored.p_1.sum() == approx(record["components"][0]["rows"])


def test_missing_values_of_every_type_are_imputed(saved):
    imputed = run_expecting_success("predict", saved, write_csv(TABLE), "--impute").table[COLUMNS]
    assert imputed.notna().all(axis=None)
    pd.testing.assert_frame_equal(imputed.where(TABLE[COLUMNS].notna()), TABLE[COLUMNS])
    assert set(imputed.region) == {"north", "south"}


def test_simulated_rows_recover_the_parameters(saved, record):
    rows = run_expecting_success("simulate", "--model", saved, "--n", 2000, "--seed", 1).out_bytes
    refit = run_fit("mix", *FIT_FLAGS, "--se", stdin=rows)
    assert (
        np.abs(get_parameters(refit) - get_parameters(record)) < 4.5 * get_parameters(refit, "se")
    ).all()


def test_a_saved_fit_is_a_start_that_needs_no_other_flag(saved, record):
    again = run_fit("mix", write_csv(TABLE), "--init", saved, "--tol", 0, "--max-iter", 0)
    assert get_parameters(again) == approx(get_parameters(record), rel=1e-12)
    assert again["log_likelihood"] == approx(record["log_likelihood"])


def test_standard_errors_agree_with_the_bootstrap(record):
    widths = get_parameters(record, "ci_high") - get_parameters(record, "ci_low")
    assert widths / (2 * 1.96) == approx(get_parameters(record, "se"), rel=0.45)


def test_the_profile_is_the_means_weighted_by_responsibility(saved, record):
    p, profile = (
        run_expecting_success("predict", saved, write_csv(TABLE)).table.p_1,
        record["profile"],
    )
    by_column = {entry["column"]: entry for entry in profile}
    is_observed = TABLE.spend.notna()
    assert by_column["spend"]["overall"] == approx(TABLE.spend.mean())
    expected = np.average(TABLE.spend[is_observed], weights=p[is_observed])
    assert by_column["spend"]["components"][0] == approx(expected)
    assert by_column["segment"]["levels"] == ["calm", "keen"]
    keen = np.average(TABLE.segment == "keen", weights=p)
    assert by_column["segment"]["components"][0] == approx([1 - keen, keen])


def test_the_ratio_test_rejects_one_component():
    record = run_fit("mix", write_csv(TABLE), *MODEL_FLAGS, "-k", 1, "--lrt", 3)
    assert record["lrt"]["statistic"] > 100
    assert record["lrt"]["p_value"] == 1 / (4 - record["lrt"]["failed"])


def test_each_group_is_fitted_and_scored_as_if_alone():
    table = TABLE.assign(half=np.where(TABLE.index < 150, "first", "second"))
    path = write_csv(table)
    records = run_expecting_success(
        "mix", path, *FIT_FLAGS, "--by", "half", "--json", "-o", "fits.json"
    ).records
    totals = (
        run_expecting_success("predict", "fits.json", path).table.groupby("half").log_density.sum()
    )
    for record in records:
        rows = table[table.half == record["group"]]
        assert record["log_likelihood"] == approx(oracle.log_likelihood(record, rows))
        assert record["log_likelihood"] == approx(totals[record["group"]])


def test_the_explained_bound_lies_between_successive_likelihoods():
    trace = run_fit("mix", write_csv(TABLE), *FIT_FLAGS, "--explain")["trace"]
    likelihoods = np.array([step["log_likelihood"] for step in trace])
    bounds = np.array([step["lower_bound"] for step in trace[1:]])
    assert (likelihoods[:-1] - 1e-8 <= bounds).all()
    assert (bounds <= likelihoods[1:] + 1e-8).all()
    assert sum(sums["sum r"] for sums in trace[1]["working"]["sums"]) == approx(len(TABLE))


def test_known_classes_name_the_components():
    table = TABLE.assign(segment=TABLE.segment.where(TABLE.index < 30))
    record = run_fit("mix", write_csv(table), *FIT_FLAGS, "--known", "segment")
    assert [component["name"] for component in record["components"]] == ["calm", "keen"]
    assert get_component_values(record, "weight") == approx([2 / 3, 1 / 3], abs=0.02)


def test_prior_is_centered_on_logarithms_without_point_masses(record):
    with_prior = run_fit("mix", write_csv(TABLE), *FIT_FLAGS, "--prior")
    centre = TABLE.age.mean(), np.log(TABLE.spend[TABLE.spend > 0]).mean()
    assert with_prior["prior"]["mean"] == approx(centre, rel=0.02)
    assert is_monotonic(with_prior, "log_posterior")
    assert 0 < record["log_likelihood"] - with_prior["log_likelihood"] < 3


@pytest.mark.parametrize("backend_flags", [("--memory", 0), ("--cluster", "local", "--threads", 1)])
def test_the_fit_is_the_same_on_disk_and_on_a_cluster(backend_flags, saved):
    rows = run_expecting_success("simulate", "--model", saved, "--n", 40_000, "--seed", 1).out_bytes
    arguments = ("mix", write_file(rows), "--init", saved, "--tol", 0, "--max-iter", 2, "--profile")
    actual, expected = run_fit(*arguments, *backend_flags), run_fit(*arguments)
    assert get_parameters(actual) == approx(get_parameters(expected), rel=1e-9)
    assert flatten_numbers(actual["profile"][0]["components"]) == approx(
        flatten_numbers(expected["profile"][0]["components"])
    )


def test_outlier_is_assigned_to_the_noise(record):
    table = make_table_with_outlier()
    noisy = run_fit("mix", write_csv(table), *FIT_FLAGS)
    assert (noisy["noise"]["assigned"], get_warning_codes(noisy)) == (1, ["outlier"])
    assert noisy["log_likelihood"] == approx(oracle.log_likelihood(noisy, table))
    assert get_component_values(noisy, "weight") == approx(
        get_component_values(record, "weight"), abs=0.02
    )


def test_format_1_fit_with_point_masses_logarithms_and_noise_loads():
    (record,), path = (
        CommandResult(0, SAVED.read_bytes(), "").records,
        write_csv(make_table_with_outlier()),
    )
    scored = run_expecting_success("predict", SAVED, path).table
    assert scored.log_density.sum() == approx(
        oracle.log_likelihood(record, make_table_with_outlier())
    )
    assert scored.component[7] == "noise"
    start = run_fit("mix", path, "--init", SAVED, "--tol", 0, "--max-iter", 0)
    assert get_parameters(start) == approx(get_parameters(record), rel=1e-12)
    drawn = run_expecting_success("simulate", "--model", SAVED, "--n", 3000, "--seed", 0).out_bytes
    assert np.isfinite(
        run_expecting_success("predict", SAVED, "-", stdin=drawn).table.log_density
    ).all()
