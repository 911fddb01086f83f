"""The class enumeration table, bivariate residuals, distal outcomes and sampling weights."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy import special

from tests.support import (
    get_component_values,
    get_warning_codes,
    load_r_dataset,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)

ITEMS = "-c", "x1:x6"


def draw_answers(n=600, seed=0, accuracy=0.8):
    """Return six binary items (n, 6), and each row's class."""
    rng = np.random.default_rng(seed)
    classes = rng.random(n) < 0.4
    return ((rng.random((n, 6)) < accuracy) == classes[:, None]) * 1, classes


def predict_responsibilities(*arguments):
    run_expecting_success(*arguments, "-o", "fit.json")
    return run_expecting_success("predict", "fit.json", arguments[1]).table.filter(like="p_").values


def test_enumeration_table():
    arguments = "mix", write_csv(draw_answers(300)[0]), "-k", "1-3", "--lrt", 19
    one, two, three = run_fit(*arguments)["selection"]
    assert (one["lrt_p_value"], two["lrt_p_value"]) == (None, 0.05)
    assert three["lrt_p_value"] > 0.05
    assert two["sabic"] == approx(13 * np.log(302 / 24) - 2 * two["log_likelihood"])
    resp = predict_responsibilities(*arguments[:2], "-k", 2)
    assert two["entropy"] == approx(1 - special.entr(resp).sum() / 300 / np.log(2), abs=1e-3)
    assert two["smallest_weight"] == approx(resp.mean(0).min(), abs=1e-3)
    out = run_expecting_success(*arguments[:-1], 1, "--criterion", "sabic").out
    assert "k LL npar AIC BIC SABIC entropy smallest p" in " ".join(out.split())


def test_bivariate_residuals_are_pearson_statistics():
    x, _ = draw_answers()
    record = run_fit("mix", write_csv(x), "-k", 2)
    assert (len(record["bivariate_residuals"]), get_warning_codes(record)) == (15, [])
    first, second = record["bivariate_residuals"][0]["columns"]
    expected = 600 * sum(
        c["weight"] * np.outer(*([*c["probabilities"][name].values()] for name in (first, second)))
        for c in record["components"]
    )
    observed = pd.crosstab(x[:, int(first[1]) - 1], x[:, int(second[1]) - 1]).to_numpy()
    statistic = ((observed - expected) ** 2 / expected).sum()
    assert record["bivariate_residuals"][0]["statistic"] == approx(statistic, rel=1e-4)


def test_local_dependence_replaces_a_sparse_g_squared():
    result = run_expecting_success(
        "mix", write_csv(load_r_dataset("psych", "bfi")), "-c", "N1:N5", "-k", 4
    )
    assert "[local-dependence]: 'N1' and 'N2'" in result.err
    assert "Largest bivariate residuals" in result.out
    assert "G²" not in result.out


def test_local_dependence_between_numeric_and_categorical_columns():
    x, _ = draw_answers(accuracy=0.85)
    y = np.random.default_rng(1).normal(x[:, 0])
    record = run_fit("mix", write_csv(x, y=y), "-k", 2, "--dist", "y=normal")
    assert record["bivariate_residuals"][0]["columns"] == ["x1", "y"]
    assert "local-dependence" in get_warning_codes(record)


def test_bch_removes_attenuation_and_matches_its_definition():
    x, classes = draw_answers(3000, accuracy=0.72)
    y = np.random.default_rng(1).normal(1e9 + 2 * classes)
    path = write_csv(x, y=y, high=np.where(y > 1e9 + 1, "yes", "no"), flag=(y > 1e9 + 1) * 1)
    record = run_fit("mix", path, "-k", 2, "--outcome", "y,high,flag")
    numeric, text, binary = record["outcomes"]
    assert record["columns"] == [f"x{j}" for j in range(1, 7)]
    assert abs(np.diff(numeric["means"]).item()) == approx(2, abs=0.15)

    resp = predict_responsibilities("mix", path, *ITEMS, "-k", 2)
    assigned = np.eye(2)[resp.argmax(1)]
    weights = assigned @ np.linalg.inv(resp.T @ assigned / resp.sum(0)[:, None])
    means = (y - 1e9) @ weights / weights.sum(0)
    influence = weights * (y[:, None] - 1e9 - means) / weights.sum(0)
    assert np.array(numeric["means"]) - 1e9 == approx(means, abs=1e-4)
    assert numeric["se"] == approx(np.linalg.norm(influence, axis=0), rel=1e-3)
    assert numeric["statistic"] == approx(
        np.diff(means).item() ** 2 / (np.diff(influence) ** 2).sum(), rel=1e-3
    )
    assert np.array(text["means"])[:, 1] == approx(binary["means"])
    assert (text["statistic"], text["df"]) == (approx(binary["statistic"]), 1)
    assert (
        "Outcome high (BCH method)"
        in run_expecting_success("mix", path, "-k", 2, "--outcome", "y,high,flag").out
    )


def test_invalid_outcomes():
    x, _ = draw_answers(100)
    path = write_csv(x, y=[*np.linspace(0, 1, 99) ** 2, "oops"])
    assert "cannot be fitted too" in run_expecting_error(
        "mix", path, "-c", "x1,y", "--outcome", "y"
    )
    assert "line 101" in run_expecting_error("mix", path, "--outcome", "y")
    assert "the fit has one" in run_expecting_error(
        "mix", path, "-c", "x1:x5", "-k", 1, "--outcome", "x6"
    )


def test_sampling_weights_choose_k_in_any_scale():
    x, _ = draw_answers(400)
    weights = np.random.default_rng(1).lognormal(0, 0.7, 400)
    small, large = (
        run_fit("mix", write_csv(x, wt=weights * scale), "--sampling-weights", "wt", "--se")
        for scale in (1e-3, 50)
    )
    assert (small["k"], get_warning_codes(small)) == (2, [])
    assert small["n"] == approx(weights.sum() ** 2 / (weights**2).sum())
    assert small["bic"] == approx(large["bic"])
    assert get_component_values(small, "weight", "se") == approx(
        get_component_values(large, "weight", "se"), rel=1e-4
    )


def test_fractional_row_weights_point_to_sampling_weights():
    path = write_csv(draw_answers(50)[0], wt=np.linspace(1, 2, 50))
    assert (
        "--sampling-weights"
        in run_expecting_success("mix", path, "-k", 1, "--row-weights", "wt").err
    )


@pytest.mark.parametrize("flags", [(), ("--memory", 0)])
def test_sandwich_errors(flags):
    rng = np.random.default_rng(0)
    x, weights = rng.integers(4, size=500), rng.choice([1, 3, 20], 500)
    y = rng.poisson(1 + x**2)
    path = write_csv(x=x, y=y, wt=weights)
    record = run_fit(
        "mle", path, "-c", "y", "--on", "x", "--sampling-weights", "wt", "--bootstrap", 300, *flags
    )
    expected = sm.WLS(y, sm.add_constant(x), weights).fit(cov_type="HC0")
    (component,) = record["components"]
    assert [*component["coefficients"].values()] == approx(expected.params)
    assert [*component["se"]["coefficients"].values()] == approx(expected.bse, rel=1e-4)
    limits = [component[part]["coefficients"]["x"] for part in ("ci_low", "ci_high")]
    assert np.diff(limits).item() == approx(3.92 * expected.bse[1], rel=0.15)


def test_a_shared_exposure_is_not_local_dependence():
    rng = np.random.default_rng(0)
    exposure, rate = rng.uniform(1, 20, 600), rng.choice([1, 4], 600)
    a, b = rng.poisson(exposure * rate, (2, 600))
    path = write_csv(a=a, b=b, days=exposure)
    record = run_fit("mix", path, "--exposure", "days", "--dist", "poisson", "-k", 2)
    assert "local-dependence" not in get_warning_codes(record)
