import numpy as np
import pytest
from pytest import approx
from scipy.stats import multivariate_normal, multivariate_t

from tests.support import (
    draw_clusters,
    get_component_values,
    is_monotonic,
    load_r_dataset,
    run_expecting_error,
    run_fit,
    write_csv,
)


def test_air_quality():
    air = (
        "gmm",
        write_csv(load_r_dataset("datasets", "airquality")),
        "-c",
        "Ozone,Solar.R,Wind,Temp",
        "-k",
        1,
    )
    record = run_fit(*air)
    assert get_component_values(record, "mean") == approx(
        [41.87117, 184.84681, 9.95752, 77.88235], abs=6e-6
    )
    assert record["log_likelihood"] == approx(-2326.6974, abs=6e-5)
    assert (record["input"]["empty_cells"], record["input"]["dropped_rows"]) == (44, 0)
    dropped = run_fit(*air, "--missing", "drop")
    assert (get_component_values(dropped, "mean")[0], dropped["input"]["dropped_rows"]) == approx(
        (42.0991, 42), abs=6e-5
    )
    assert "line 6, column 'Ozone'" in run_expecting_error(*air, "--missing", "error")


def test_few_incomplete_rows_are_not_a_component():
    rng = np.random.default_rng(1)
    x = rng.normal(rng.integers(2, size=(40, 1)) * 5, 1, (40, 3))
    x[rng.random(x.shape) < 0.3] = np.nan
    assert run_fit("gmm", write_csv(x), "-k", "1-3")["k"] == 2


def test_mean_is_unbiased_when_missing_at_random():
    x, y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 4000).T
    assert get_component_values(
        run_fit("gmm", write_csv(x=x, y=np.where(x > 0, np.nan, y)), "-k", 1), "mean"
    )[1] == approx(0, abs=0.08)


@pytest.mark.parametrize(("n", "d"), [(150, 6), (1500, 2)], ids=["many patterns", "long runs"])
@pytest.mark.parametrize("structure", ["full", "diag", "VEV"])
@pytest.mark.parametrize("dist", ["normal", "t"])
def test_observed_data_likelihood_matches_scipy(dist, structure, n, d):
    x = draw_clusters(n, d, 2)
    x[np.random.default_rng(1).random(x.shape) < 0.2] = np.nan
    x = x[~np.isnan(x).all(1)]
    record = run_fit(
        "mix", write_csv(x), "--dist", dist, "-k", 2, "--covariance", structure, "--starts", 6
    )

    def compute_density(component, rows, is_observed):
        mean = np.array(component["mean"])[is_observed]
        scale = np.array(component["covariance" if dist == "normal" else "scale"])[
            np.ix_(is_observed, is_observed)
        ]
        distribution = (
            multivariate_normal(mean, scale)
            if dist == "normal"
            else multivariate_t(mean, scale, component["df"])
        )
        return component["weight"] * distribution.pdf(rows[:, is_observed])

    total = 0
    for is_observed in np.unique(~np.isnan(x), axis=0):
        rows = x[(np.isnan(x) != is_observed).all(1)]
        total += np.log(
            sum(compute_density(component, rows, is_observed) for component in record["components"])
        ).sum()
    assert record["log_likelihood"] == approx(total, rel=1e-11)
    assert is_monotonic(record)


def test_singular_covariance_is_traced_to_missing_values():
    table = write_csv(load_r_dataset("DAAG", "bomregions2018"))
    message = run_expecting_error("mle", table)
    assert "Only 19 of 119 distinct rows are complete" in message
    assert "co2mlo, co2law, avDMI" in message
