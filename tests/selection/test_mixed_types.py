"""Counts, point masses and mixed-type columns, against other programs' results."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, stats

from tests import oracle
from tests.support import (
    PENGUINS,
    draw_customers,
    draw_two_normals,
    get_component_values,
    get_warning_codes,
    is_monotonic,
    load_r_dataset,
    run_expecting_error,
    run_fit,
    write_csv,
)

FAST_FLAGS = ("-k", 2, "--starts", 4)


@pytest.fixture
def articles():
    return write_csv(load_r_dataset("pscl", "bioChemists")[["art"]])


def test_the_negative_binomial_wins_on_articles_as_in_mass(articles):
    record = run_fit("mle", articles, "--dist", "all")
    (component,) = record["components"]
    assert [entry["distribution"] for entry in record["selection"]] == ["negbin", "poisson"]
    assert (component["mean"], component["size"]) == approx((1.69290, 1.70620), abs=1e-4)
    assert record["log_likelihood"] == approx(-1609.9367, abs=1e-4)


def test_zero_inflation_agrees_with_pscl(articles):
    record = run_fit("mix", articles, "--dist", "poisson", "--masses", 0, "-k", 2)
    zeros, counts = record["components"]
    assert (zeros["point"], zeros["weight"]) == approx((0, 0.20662), abs=1e-4)
    assert counts["rate"] == approx(2.13377, abs=1e-4)
    assert record["log_likelihood"] == approx(-1679.3911, abs=1e-4)


def test_penguins_are_fitted_at_least_as_well_as_by_stepmix():
    table = pd.read_csv(PENGUINS).dropna(subset="bill_length_mm")
    columns = ("-c", "bill_length_mm,bill_depth_mm,island")
    record = run_fit(
        "mix",
        write_csv(table),
        *columns,
        "--dist",
        "normal,island=categorical",
        "--covariance",
        "diag",
        "-k",
        3,
    )
    assert record["n_parameters"] == 20
    assert record["log_likelihood"] >= -1881.0513
    assert record["log_likelihood"] == approx(oracle.log_likelihood(record, table))


def test_zeros_beside_a_gamma_are_a_point_mass():
    path = write_csv(load_r_dataset("AER", "CreditCard")[["expenditure"]])
    zeros, spent = run_fit("mix", path, "--dist", "gamma", "-k", 2)["components"]
    assert (zeros["point"], zeros["weight"]) == approx((0, 0.24033), abs=1e-5)
    assert (spent["shape"], spent["scale"]) == approx((0.98800, 246.563), rel=1e-4)


def test_a_poisson_rate_under_exposure_is_events_over_time():
    table = draw_customers().dropna()
    record = run_fit(
        "mle", write_csv(table), "-c", "visits", "--dist", "poisson", "--exposure", "months"
    )
    assert get_component_values(record, "rate") == approx(table.visits.sum() / table.months.sum())
    assert get_component_values(record, "rate", "se") == approx(
        table.visits.sum() ** 0.5 / table.months.sum(), 1e-3
    )


def test_a_negative_binomial_under_exposure_agrees_with_scipy():
    table = draw_customers().dropna()
    record = run_fit(
        "mle", write_csv(table), "-c", "visits", "--dist", "negbin", "--exposure", "months"
    )

    def compute_loss(logs):
        mean, size = np.exp(logs)
        return -stats.nbinom.logpmf(table.visits, size, size / (size + mean * table.months)).sum()

    best = optimize.minimize(compute_loss, [0, 0])
    assert record["log_likelihood"] == approx(-best.fun, abs=1e-4)
    assert [get_component_values(record, "mean"), get_component_values(record, "size")] == approx(
        np.exp(best.x), rel=1e-3
    )


@pytest.mark.parametrize(("alpha", "beta"), [(0.2, 0.3), (2, 5), (3000, 40), (0.1, 50)])
def test_the_beta_agrees_with_scipy(alpha, beta):
    x = np.random.default_rng(0).beta(alpha, beta, 300)
    record = run_fit("mle", write_csv(x), "--dist", "beta")
    expected = stats.beta.fit(x, floc=0, fscale=1)[:2]
    assert [get_component_values(record, "alpha"), get_component_values(record, "beta")] == approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize(("mean", "size"), [(0.1, 0.05), (3, 50), (5000, 2), (200, 0.1)])
def test_the_negative_binomial_reaches_its_maximum(mean, size):
    x = np.random.default_rng(0).negative_binomial(size, size / (size + mean), 400)
    record = run_fit("mle", write_csv(x), "--dist", "negbin")
    sizes = np.geomspace(0.01, 1e4, 300)[:, None]
    by_size = stats.nbinom.logpmf(x, sizes, sizes / (sizes + x.mean())).sum(1)
    assert record["converged"]
    assert record["log_likelihood"] == approx(by_size.max(), abs=0.05)
    assert record["log_likelihood"] > by_size.max() - 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_plain_steps_on_few_counts_are_monotonic_and_reach_the_maximum(seed):
    """With so few rows, the scoring step for the dispersion often overshoots."""
    x = np.random.default_rng(seed).negative_binomial(3, 0.1, 8)
    record = run_fit("mix", write_csv(x), "--dist", "negbin", "-k", 1, "--plain")
    sizes = np.geomspace(0.1, 1e4, 300)[:, None]
    by_size = stats.nbinom.logpmf(x, sizes, sizes / (sizes + x.mean())).sum(1)
    assert is_monotonic(record)
    assert record["log_likelihood"] > by_size.max() - 1e-4


def test_log_fits_the_logarithms_and_keeps_the_likelihood_in_the_datas_units():
    table = draw_customers()[["age", "spend"]].dropna().query("spend > 0")
    logged = run_fit("gmm", write_csv(table), "--log", "spend", *FAST_FLAGS)
    by_hand = run_fit("gmm", write_csv(table.assign(spend=np.log(table.spend))), *FAST_FLAGS)
    assert logged["log"] == ["spend"]
    assert get_component_values(logged, "mean") == approx(
        get_component_values(by_hand, "mean"), rel=1e-4
    )
    jacobian = -np.log(table.spend).sum()
    assert logged["log_likelihood"] == approx(by_hand["log_likelihood"] + jacobian)


@pytest.mark.parametrize(
    ("masses", "expected"),
    [("auto", ["spend"]), ("0", ["spend", "visits"]), ("visits=0", ["visits"]), ("none", [])],
)
def test_point_masses_are_detected_or_given(masses, expected):
    columns = "age,spend" if masses == "auto" else "age,spend,visits"
    flags = ("-c", columns, "--masses", masses, "--covariance", "tied", "--no-noise", *FAST_FLAGS)
    record = run_fit("gmm", write_csv(draw_customers()), *flags)
    assert record.get("masses", []) == [{"column": column, "value": 0} for column in expected]


def test_a_component_with_only_zeros_has_no_estimate_there_and_still_predicts():
    rng = np.random.default_rng(0)
    spend = np.r_[np.zeros(100), rng.normal(50, 5, 100)]
    path = write_csv(x=rng.normal(np.repeat([0, 40], 100)), spend=spend)
    record = run_fit("gmm", path, *FAST_FLAGS, "--se", "-o", "fit.json")
    assert get_component_values(record, "mass_probabilities") == approx([1, 0], abs=1e-6)
    assert record["components"][0]["mean"][1] is None
    assert get_warning_codes(record) == ["boundary"]
    again = run_fit("gmm", path, "--init", "fit.json")
    assert again["log_likelihood"] == approx(record["log_likelihood"])


def test_mix_ranks_distributions():
    x = np.random.default_rng(0).lognormal(np.repeat([0, 6], 150), 1)
    record = run_fit("mix", write_csv(x), "--dist", "all", *FAST_FLAGS)
    ranking = {entry["distribution"]: entry["bic"] for entry in record["selection"]}
    assert record["distribution"] == "lognormal"
    assert {"normal", "gamma", "weibull", "t"} < set(ranking)
    assert list(ranking.values()) == sorted(ranking.values())


def test_outlier_is_reported_and_assigned_to_the_noise():
    path = write_csv(np.r_[draw_two_normals(), 1e9])
    record = run_fit("mix", path, *FAST_FLAGS)
    assert get_component_values(record, "mean") == approx([0, 6], abs=0.15)
    assert record["noise"]["assigned"] == 1
    assert get_warning_codes(record) == ["outlier"]
    assert "line 1002" in record["warnings"][0]["message"]
    assert "noise" not in run_fit("mix", write_csv(draw_two_normals()), *FAST_FLAGS)


def test_no_noise_keeps_an_outlier_in_the_components():
    path = write_csv(np.r_[draw_two_normals(), 40])
    assert "noise" in run_fit("gmm", path, *FAST_FLAGS)
    assert "noise" not in run_fit("gmm", path, *FAST_FLAGS, "--no-noise")


def test_noise_supports_files_whose_first_rows_are_all_incomplete():
    x = np.random.default_rng(0).normal(size=(40_000, 2)).round(5)
    paths = write_csv(np.where(np.arange(40_000)[:, None] % 2 == [0, 1], np.nan, x)), write_csv(x)
    record = run_fit("gmm", *paths, "-k", 1, "--noise", "--max-iter", 2, "--tol", 0)
    assert get_component_values(record, "mean") == approx([0, 0], abs=0.05)


@pytest.mark.parametrize(
    ("flags", "code", "phrase"),
    [
        ("--dist age=cauchy", 2, "give one of"),
        ("--dist height=normal", 1, "height"),
        ("--dist region=poisson", 1, "region"),
        ("--dist age=poisson", 1, "whole numbers"),
        ("--dist age=beta", 1, "between 0 and 1"),
        ("--dist visits=binomial", 2, "--trials"),
        ("-c age --dist spend=gamma", 2, "not fitted"),
        ("--dist spend=gamma --masses none", 1, "above 0"),
        ("--log spend --masses none", 1, "above 0"),
        ("--log region", 2, "region"),
        ("--log visits --dist visits=poisson", 2, "normal and t"),
        ("--masses age=1000", 2, "no row has"),
        ("--masses region=0", 2, "region"),
        ("--masses many", 2, "give auto, none"),
        ("-c age --exposure months", 2, "poisson and negbin"),
        ("-c visits --exposure spend", 1, "spend"),
        ("-c visits --exposure region", 1, "region"),
        ("-c region,visits --covariance diag --dist visits=poisson", 2, "independent"),
        ("-c age --dist all --log age", 2, "Name one"),
    ],
)
def test_invalid_model_gets_one_error_message(flags, code, phrase):
    assert phrase in run_expecting_error(
        "mix", write_csv(draw_customers(90)), *FAST_FLAGS, *flags.split(), code=code
    )


def test_zero_inflation_is_suggested_only_with_zeros():
    counts = np.random.default_rng(0).poisson(np.repeat([10, 40], 150))
    for zeros, is_suggested in ((0, False), (30, True)):
        path = write_csv(visits=np.r_[counts, np.zeros(zeros, int)])
        (warning,) = run_fit("mle", path, "--dist", "poisson", "--masses", "none")["warnings"]
        assert (warning["code"], "--masses 0" in warning["message"]) == ("poor-fit", is_suggested)
