"""Outliers and point masses beside covariates, known classes and censoring."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, special, stats

from tests.support import (
    get_component_values,
    get_warning_codes,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)


def draw_two_groups(seed=0, row_count=400):
    """Means 10 and 20, whose membership depends on `z`, with a slope of 2 on `x`."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, row_count)).round(3)
    is_second = rng.random(row_count) < special.expit(1.5 * z)
    y = rng.normal(10 + 10 * is_second).round(3)
    return pd.DataFrame({"y": y, "x": x, "z": z, "group": np.where(is_second, "b", "a")})


def maximize(log_likelihood, start):
    options = {"xatol": 1e-7, "fatol": 1e-9, "maxiter": 5000, "adaptive": True}
    result = optimize.minimize(
        lambda theta: -log_likelihood(*theta), start, method="Nelder-Mead", options=options
    )
    return -result.fun


@pytest.mark.parametrize(
    "flags",
    [
        ["--weights-on", "z"],
        ["--known", "group"],
        ["--censored", "capped"],
        ["--bin-width", 0.5],
        ["--truncated", "5,inf"],
    ],
    ids=lambda flags: flags[0],
)
def test_outlier_is_noise_beside(flags):
    table = draw_two_groups()
    table = table.assign(capped=table.y > 21, y=table.y.clip(upper=21))
    if "--censored" not in flags:
        table["y"] = (draw_two_groups().y * 2).round() / 2
    table.loc[0, ["y", "capped"]] = 2000, False
    path = write_csv(table)
    record = run_fit("gmm", path, "-c", "y", "-k", 2, *flags, "--se", "-o", "fit.json")
    assert get_component_values(record, "mean") == approx([10, 20], abs=0.2)
    assert (record["noise"]["assigned"], get_warning_codes(record)) == (1, ["outlier"])
    assert np.isfinite(get_component_values(record, "mean", "se")).all()
    assert (
        "noise" in run_expecting_success("gmm", path, "-c", "y", "--init", "fit.json", *flags).out
    )
    if "--known" not in flags:  # `predict` ignores the classes
        scored = run_expecting_success("predict", "fit.json", path).table
        assert scored.log_density.sum() == approx(record["log_likelihood"])


def test_noise_has_a_constant_weight_under_weights_on():
    table = draw_two_groups()
    table.loc[0, "y"] = 2000
    record = run_fit("gmm", write_csv(table), "-c", "y", "-k", 2, "--weights-on", "z")
    y, z = table.y.to_numpy(), table.z.to_numpy()

    def log_likelihood(noise, intercept, slope, mean_1, sd_1, mean_2, sd_2):
        second = special.expit(intercept + slope * z)
        normal = (1 - second) * stats.norm.pdf(y, mean_1, sd_1)
        normal += second * stats.norm.pdf(y, mean_2, sd_2)
        return np.log((1 - noise) * normal + noise / np.ptp(y)).sum()

    assert record["n_parameters"] == 7
    expected = maximize(log_likelihood, [0.0025, 0.1, 1.5, 10, 1, 20, 1])
    assert record["log_likelihood"] == approx(expected, abs=1e-4)


@pytest.mark.parametrize("error", [2000, 18], ids=["gross", "only in its residual"])
def test_outlier_is_noise_beside_regression(error):
    table = draw_two_groups()
    table["y"] += 20 * table.x
    table.loc[0, ["x", "y"]] = -2.5, error + 20
    record = run_fit("gmm", write_csv(table), "-c", "y", "--on", "x", "-k", 2)
    assert record["noise"]["assigned"] == 1
    assert [c["coefficients"]["x"] for c in record["components"]] == approx([20, 20], abs=0.25)


def test_point_mass_beside_regression():
    table = draw_two_groups().query("group == 'a'")
    table["y"] = (table.y + 2 * table.x).mask(np.arange(len(table)) % 4 == 0, 0)
    record = run_fit("gmm", write_csv(table), "-c", "y", "--on", "x")
    positive = table.query("y != 0")
    mass, line = record["components"]
    assert (mass["point"], mass["weight"]) == (0, approx(1 - len(positive) / len(table)))
    assert list(line["coefficients"].values()) == approx(
        np.polyfit(positive.x, positive.y, 1)[::-1]
    )


def test_each_known_class_has_its_own_point_mass():
    table = draw_two_groups()
    table["y"] = table.y.mask(np.arange(400) % np.where(table.group == "a", 2, 10) == 0, 0)
    flags = "-c", "y", "--known", "group", "-k", 2, "--quantiles", 0.2, "-o", "fit.json"
    record = run_fit("gmm", write_csv(table), *flags)
    expected = (table.y == 0).groupby(table.group).mean()
    assert get_component_values(record, "mass_probabilities") == approx(expected.to_numpy())
    assert get_component_values(record, "mean") == approx(
        table.query("y > 0").groupby("group").y.mean().to_numpy()
    )
    assert (record["quantiles"][0]["value"], get_warning_codes(record)) == (0, [])
    assert run_expecting_success(
        "predict", "fit.json", write_file("y\n0\n")
    ).table.component.tolist() == ["a"]


def draw_spending(seed=0, row_count=500):
    """A third are 0. Half of the values below 4 are written `<4`, and all above 20 as `>20`."""
    rng = np.random.default_rng(seed)
    spend = rng.lognormal(2, 0.7, row_count).round(3) * (rng.random(row_count) > 1 / 3)
    is_left = (spend < 4) & (rng.random(row_count) < 0.5)
    cells = np.where(is_left, "<4", np.where(spend > 20, ">20", spend.astype(str)))

    def log_likelihood(zero, meanlog, sdlog):
        positive = stats.lognorm(sdlog, scale=np.exp(meanlog))
        probability = np.select(
            [is_left, spend > 20, spend == 0],
            [zero + (1 - zero) * positive.cdf(4), (1 - zero) * positive.sf(20), zero],
            (1 - zero) * positive.pdf(spend),
        )
        return np.log(probability).sum()

    return cells, maximize(log_likelihood, [0.3, 2, 0.7])


def test_point_mass_component_beside_censoring():
    cells, expected = draw_spending()
    record = run_fit("mix", write_csv(spend=cells), "--dist", "lognormal", "-k", 2)
    assert record["components"][0]["point"] == 0
    assert record["log_likelihood"] == approx(expected, abs=1e-5)


def test_point_mass_beside_censoring_in_several_columns():
    cells, expected = draw_spending()
    age = np.random.default_rng(1).normal(40, 5, len(cells)).round(2)
    flags = "--dist", "spend=lognormal,age=normal", "-k", 1, "-o", "fit.json"
    record = run_fit("mix", write_csv(spend=cells, age=age), *flags)
    expected += stats.norm.logpdf(age, age.mean(), age.std()).sum()
    assert record["log_likelihood"] == approx(expected, abs=1e-5)

    (component,) = record["components"]
    (zero,), block = component["mass_probabilities"], component["blocks"][0]
    positive = stats.lognorm(block["sdlog"], scale=np.exp(block["meanlog"]))
    below = (1 - zero) * positive.expect(ub=4) / (zero + (1 - zero) * positive.cdf(4))
    means = [below, positive.expect(lb=20, conditional=True), (1 - zero) * positive.mean()]
    new_rows = write_file("spend,age\n<4,40\n>20,40\n,40\n")
    assert run_expecting_success(
        "predict", "fit.json", new_rows, "--impute"
    ).table.spend.tolist() == approx(means)


def test_point_mass_beside_truncation_in_several_columns():
    rng = np.random.default_rng(0)
    a, b = rng.normal(3, 2, size=(2, 4000)).round(3)
    table = pd.DataFrame({"a": np.where(rng.random(4000) < 0.2, 9.5, a), "b": b})
    table = table[(table > 2).all(axis=1)]
    flags = "--truncated", "2,inf", "--masses", "a=9.5", "--covariance", "diag", "-o", "fit.json"
    record = run_fit("mle", write_csv(table), *flags)
    assert get_component_values(record, "mass_probabilities") == approx(0.2, abs=0.03)
    drawn = run_expecting_success(
        "simulate", "--model", "fit.json", "--n", 20_000, "--seed", 1
    ).table
    assert (drawn.a == 9.5).mean() == approx((table.a == 9.5).mean(), abs=0.01)
    assert drawn.min(axis=None) >= 2


def test_zero_inflation_beside_censored_counts():
    rng = np.random.default_rng(0)
    counts = rng.poisson(6, 800) * (rng.random(800) > 0.3)
    record = run_fit("mix", write_csv(visits=np.where(counts > 8, ">8", counts.astype(str))))

    def log_likelihood(zero, rate):
        probability = np.where(
            counts > 8, stats.poisson.sf(8, rate), stats.poisson.pmf(counts, rate)
        )
        return np.log((1 - zero) * probability + zero * (counts == 0)).sum()

    assert (record["distribution"], record["n_parameters"]) == ("poisson", 2)
    assert record["log_likelihood"] == approx(maximize(log_likelihood, [0.3, 6]), abs=1e-5)


def test_outlier_does_not_move_the_expected_response():
    table = draw_two_groups()
    table["y"] += 2 * table.x
    table.loc[0, "y"] = 2000
    path = write_csv(table)
    record = run_fit("gmm", path, "-c", "y", "--on", "x", "-k", 2, "-o", "fit.json")
    assert record["noise"]["assigned"] == 1
    expected_y = run_expecting_success("predict", "fit.json", path).table.expected_y
    assert expected_y.mean() == approx(table.y[1:].mean(), abs=0.05)


def test_outlier_is_noise_beside_lifetimes_that_span_orders_of_magnitude():
    times = np.random.default_rng(0).weibull(0.8, 150) * 100
    times[0] = 80 * times.max()
    record = run_fit("mix", write_csv(time=times.round(3)), "--dist", "weibull", "-k", "1-2")
    assert (record["k"], record["noise"]["assigned"]) == (1, 1)
    shape, _, scale = stats.weibull_min.fit(times[1:].round(3), floc=0)
    assert record["components"][0]["shape"] == approx(shape, rel=0.02)
    assert record["components"][0]["scale"] == approx(scale, rel=0.02)
