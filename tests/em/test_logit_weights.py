"""--weights-on: membership by a multinomial logit."""

import numpy as np
import pytest
from pytest import approx

import emcli
from tests.support import (
    PENGUINS,
    ROOT,
    get_component_values,
    get_warning_codes,
    is_monotonic,
    run_expecting_success,
    run_fit,
    write_csv,
)

BIOCHEMISTS = ROOT / "sample_data/biochemists.csv"


def get_logit_coefficients(record, part=None):
    components = (c[part] if part else c for c in record["components"])
    return np.array([list(values["weight_coefficients"].values()) for values in components])


@pytest.mark.parametrize("seed", range(0, 10, 3))
def test_optimum_matches_flexmix(seed):
    options = {"c": "art", "dist": "poisson", "weights_on": "ment", "k": 2, "seed": seed}
    record = emcli.fit(BIOCHEMISTS, **options).to_dict()
    assert record["log_likelihood"] == approx(-1590.3018, abs=1e-4)
    assert get_component_values(record, "rate") == approx([0.9605, 3.6929], abs=1e-4)
    assert get_logit_coefficients(record) == approx(np.array([[0, 0], [-2.089, 0.1126]]), abs=2e-4)
    assert get_component_values(record, "weight") == approx(
        get_component_values(record, "rows") / 915, abs=1e-5
    )
    assert is_monotonic(record)


def test_separated_clusters_match_statsmodels_multinomial_logit():
    from statsmodels.discrete.discrete_model import MNLogit

    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2020, 300)
    group = (np.outer(year - 2005, [0, 0.1, -0.1]) + rng.gumbel(size=(300, 3))).argmax(1)
    path = write_csv(y=rng.normal(50 * group), year=year)
    record = run_fit("gmm", path, "-k", 3, "--weights-on", "year", "--se", "--bootstrap", 30)
    expected = MNLogit(group, np.c_[np.ones(300), year]).fit(disp=0)
    assert get_logit_coefficients(record)[1:] == approx(expected.params.T, rel=1e-5)
    assert get_logit_coefficients(record, "se")[1:] == approx(expected.bse.T, rel=1e-4)
    assert (get_logit_coefficients(record, "ci_low") <= get_logit_coefficients(record)).all()
    assert (get_logit_coefficients(record, "ci_high") >= get_logit_coefficients(record)).all()
    assert not get_warning_codes(record)


def test_perfect_separation_is_reported():
    rng = np.random.default_rng(0)
    dose = rng.normal(size=100)
    path = write_csv(y=rng.normal(20 * (dose > 0)), dose=dose, age=rng.normal(size=100))
    record = run_fit("gmm", path, "-k", 2, "--weights-on", "dose,age", "--se")
    assert get_warning_codes(record) == ["separation"]
    assert "'dose'" in record["warnings"][0]["message"]


def test_mixed_type_model_reports_odds_ratios():
    flags = "-c", "bill_length_mm,island", "-k", 2, "--weights-on", "sex", "--starts", 4
    report = run_expecting_success("mix", PENGUINS, *flags, "--plot").out
    assert "odds ratio" in report
    assert "sex=male" in report
    assert "(empty covariate)" in report
