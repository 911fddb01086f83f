"""--explain for one distribution and for a mixture's E-step, and typed numbers."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from emcli.distributions import REGISTRY
from tests.support import get_component_values, run_expecting_error, run_expecting_success, run_fit


def get_text(*arguments):
    return " ".join(run_expecting_success(*arguments).out.split())


def test_mle_is_derived_without_an_e_step():
    text = get_text("mle", "1.70,1.65,1.80", "--explain")
    assert "mean = sum x / n = 5.15 / 3" in text
    assert "sd = sqrt(sum (x - mean)^2 / n) = sqrt(0.0116667 / 3)" in text
    assert "E-step" not in text
    assert "p = sum heads / (sum heads + sum tails) = 7 / (7 + 3)" in get_text(
        "mle", "HHTHHHTTHH", "--explain"
    )


@pytest.mark.parametrize("dist", sorted({*REGISTRY} - {"t", "bernoulli"}))
def test_every_family_has_a_derivation(dist):
    values = "0.1,0.35,0.5,0.2,0.9" if dist == "beta" else "2,9,4,4,15,3"
    trials = ["--trials", 20] * dist.endswith("binomial")
    text = get_text("mle", values, "--dist", dist, *trials, "--explain")
    assert "Derivatives, which are 0 at the maximum dL/d" in text


def test_the_derivatives_shown_are_zero():
    sums = run_fit("mle", "2,9,4,4,15,3", "--dist", "weibull", "--explain")["derivation"]["sums"]
    assert [sums["sum z"], sums["sum z t"] - sums["sum t"]] == approx([6, 6], abs=1e-4)


def test_e_step_shows_the_densities():
    arguments = "gmm", "1,2,4,7,8", "--init-means", "2,7", "--init-sds", "1,2", "--explain"
    rows = run_fit(*arguments)["trace"][1]["working"]["rows"]
    expected = stats.norm([2, 7], [1, 2]).pdf([row["values"] for row in rows])
    assert np.array([row["densities"] for row in rows]) == approx(expected)
    assert "value rows f 1 f 2 sum w f r 1 r 2" in get_text(*arguments)


@pytest.mark.parametrize(
    ("arguments", "mean"),
    [
        (["1.70", "1.65", "1.80"], 5.15 / 3),
        (["1.70,", "1.65,", "1.80"], 5.15 / 3),
        (["1.70 1.65;1.80"], 5.15 / 3),
        (["-1.5,2,-.5,1e1"], 2.5),
        (["-1", "--digits", "3", "-2"], -1.5),
        (["1,2,3"], 2),  # neither row numbers nor a total
        (["100,110,101"], 311 / 3),
        (["1,2,3,4,999"], 201.8),
    ],
)
def test_typed_numbers(arguments, mean):
    assert get_component_values(run_fit("mle", *arguments), "mean") == approx(mean)


def test_typed_numbers_are_validated():
    assert "-2 is outside" in run_expecting_error("mle", "1,-2,3", "--dist", "gamma")
    assert "give --trials" in run_expecting_error("coins", "3,5,2")
    assert run_fit("mle", "5", "--dist", "poisson")["n"] == 1
    assert "thousands" in run_expecting_error("mle", "1,200", "1,350")
    assert "'x' among" in run_expecting_error("mle", "1,2,x")
