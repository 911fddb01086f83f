import numpy as np
import pytest

from tests.support import (
    draw_two_normals,
    load_r_dataset,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)

X = draw_two_normals()[::5]
SHUFFLED = np.random.default_rng(0).permutation(200)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("c", 7.5, "constant"),
        ("n", np.arange(200), "row numbers"),
        ("n", SHUFFLED, "row numbers"),
        ("PatientID", SHUFFLED * 37 % 1009, "IDs"),
        ("day", 20240101 + SHUFFLED % 28, "dates"),
        ("same", X, "follows from x"),
        ("cm", X * 2.54 + 10, "follows from x"),
        ("cm", (X * 25.4).round(1), "follows from x"),
        ("year", 2007 + SHUFFLED % 3, "dates"),
        ("grade", 7 + SHUFFLED % 3, "few values"),
        ("true_component", SHUFFLED % 9, "added by emcli"),
        ("name", "a", "text"),
        ("nothing", np.nan, "empty"),
    ],
)
def test_non_measurement_is_excluded_with_a_reason(name, values, reason):
    record = run_fit("mle", write_csv(x=X, **{name: values}))
    assert (record["columns"], record["input"]["left_out"]) == (
        ["x"],
        [{"column": name, "reason": reason}],
    )


def test_excluded_count_is_reported_but_an_indicator_is_not():
    result = run_expecting_success(
        "mle", write_csv(x=X, children=SHUFFLED % 5, smokes=SHUFFLED % 2)
    )
    assert "Not fitted: children, with at most 7 distinct values" in result.err


@pytest.mark.parametrize("step", [1.5, 10])
def test_measurement_with_few_values_is_fitted(step):
    assert run_fit("mle", write_csv(x=X, rate=50 + SHUFFLED % 5 * step))["columns"] == ["x", "rate"]


def test_sum_of_columns_is_excluded():
    assert run_fit("mle", write_csv(a=X, b=X[SHUFFLED], total=X + X[SHUFFLED]))["columns"] == [
        "a",
        "b",
    ]


def test_measurements_that_resemble_excluded_columns_are_fitted():
    noise = np.random.default_rng(1).normal(size=200)
    path = write_csv(
        sorted_whole=np.sort(SHUFFLED**2), x=X, near=X + 1e-3 * noise, width=SHUFFLED % 50 * 3
    )
    assert run_fit("mle", path)["input"]["left_out"] == []


def test_explicit_columns_are_fitted_unless_degenerate():
    path = write_csv(x=X, n=np.arange(200), c=1.5, copy=2 * X)
    assert run_fit("mle", path, "-c", " N ,1")["columns"] == ["n", "x"]
    assert "'c' is constant" in run_expecting_error("gmm", path, "-c", "x,c")
    assert "'copy' is a linear function of x" in run_expecting_error("gmm", path, "-c", "x,copy")


def test_names_that_differ_only_in_case():
    path = write_csv(Ab=X, aB=X[SHUFFLED])
    assert run_fit("mle", path, "-c", "aB")["columns"] == ["aB"]
    assert "exact case" in run_expecting_error("mle", path, "-c", "ab")


def test_penguins():
    record = run_fit("gmm", write_csv(load_r_dataset("palmerpenguins", "penguins")), "-k", 1)
    assert record["columns"] == [
        "bill_length_mm",
        "bill_depth_mm",
        "flipper_length_mm",
        "body_mass_g",
    ]
    assert (record["n"], record["input"]["dropped_rows"]) == (342, 2)


def test_predict_output_columns_are_excluded_under_any_prefix():
    path = write_csv(x=X)
    run_fit("gmm", path, "-k", 2, "-o", "fit.json")
    assert run_fit(
        "mle", stdin=run_expecting_success("predict", "fit.json", path, "--prefix", "em_").out_bytes
    )["columns"] == ["x"]


def test_frequency_table_error_suggests_row_weights():
    table = "height,count\n160,3\n165,10\n170,22\n175,12\n180,4\n"
    assert "--row-weights count" in run_expecting_error("mle", stdin=table)
    assert run_fit("mle", "--row-weights", "count", stdin=table)["columns"] == ["height"]
