"""A cure fraction: the rows that never have the event."""

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, stats

import emcli
from tests.support import (
    ROOT,
    get_component_values,
    get_warning_codes,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

WEIBULL = "-c", "time", "--event", "event", "--dist", "weibull"


def draw_follow_up(row_count=400, susceptible=0.6, entry=0, seed=0, is_rounded=False):
    rng = np.random.default_rng(seed)
    time = np.where(rng.random(row_count) < susceptible, 10 * rng.weibull(2, row_count), np.inf)
    time = np.ceil(time) if is_rounded else time
    time = time[time > entry]
    return np.minimum(time, 30), time < 30


def write_follow_up(**keywords):
    time, event = draw_follow_up(**keywords)
    return write_csv(time=time, event=event.astype(int))


def maximize_with_scipy(time, event, entry):
    def compute_loss(parameters):
        weight, shape, scale = parameters
        weibull = stats.weibull_min(shape, scale=scale)
        joint = np.where(event, weight * weibull.pdf(time), 1 - weight * weibull.cdf(time))
        return -np.log(joint / (1 - weight * weibull.cdf(entry))).sum()

    options = {"xatol": 1e-7, "fatol": 1e-9}
    return optimize.minimize(compute_loss, [0.5, 2, 10], method="Nelder-Mead", options=options)


@pytest.mark.parametrize("entry", [0, 4])
def test_default_selects_the_cure_fraction(entry):
    expected = maximize_with_scipy(*draw_follow_up(entry=entry), entry)
    truncation = ["--truncated", f"{entry},inf"] if entry else []
    record = run_fit("mix", write_follow_up(entry=entry), *WEIBULL, *truncation, "-k", "1-2")
    assert (record["k"], record["n_parameters"], get_warning_codes(record)) == (1, 3, [])
    assert record["log_likelihood"] == approx(-expected.fun, abs=1e-6)
    estimates = [get_component_values(record, key) for key in ("weight", "shape", "scale")]
    assert estimates == approx(expected.x, rel=1e-4)
    assert record["cure"]["weight"] == approx(1 - expected.x[0], rel=1e-4)


def test_no_cure_fraction_without_evidence_or_when_switched_off():
    lung = ROOT / "sample_data/lung.csv", "-c", "time", "--event", "died", "--dist", "weibull"
    assert "cure" not in run_fit("mix", *lung, "-k", "1-2")
    assert "cure" not in run_fit("mix", write_follow_up(), *WEIBULL, "-k", "1-2", "--no-cure")
    assert "cure" not in run_fit("mle", write_follow_up(), *WEIBULL)


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("susceptible", [0.02, 0.5])
def test_component_beyond_censoring_is_not_degenerate(susceptible, is_rounded):
    path = write_follow_up(row_count=2000, susceptible=susceptible, is_rounded=is_rounded)
    record = run_fit("mix", path, *WEIBULL, "-k", 2)
    assert (
        record["log_likelihood"] > run_fit("mle", path, *WEIBULL, "--cure")["log_likelihood"] - 1e-3
    )
    assert not {"spike", "redundant"} & set(get_warning_codes(record))


def test_saved_cure_fraction_predicts_simulates_and_restarts():
    path = write_follow_up()
    record = run_fit("mle", path, *WEIBULL, "--cure", "--quantiles", "0.3,0.9", "-o", "fit.json")
    cure, shape, scale = (
        record["cure"]["weight"],
        get_component_values(record, "shape"),
        get_component_values(record, "scale"),
    )
    weibull = stats.weibull_min(shape, scale=scale)
    assert [entry["value"] for entry in record["quantiles"]] == [
        approx(weibull.ppf(0.3 / (1 - cure))),
        None,
    ]
    assert record["cure"]["se"]["weight"] == approx(np.sqrt(cure * (1 - cure) / 400), rel=0.01)

    new_rows = write_file("time,event\n12,0\n12,1\n200,0\n")
    scored = run_expecting_success("predict", "fit.json", new_rows, "--outliers", 1e-4).table
    surviving = (1 - cure) * weibull.sf(12)
    assert scored.p_1.tolist() == approx([surviving / (surviving + cure), 1, 0])
    assert scored.component.tolist() == ["cure", "1", "cure"]
    assert "infinite" in run_expecting_error("predict", "fit.json", new_rows, "--impute", code=2)

    drawn = run_expecting_success("simulate", "--model", "fit.json", "--n", 1000, "--exact").table
    assert np.isinf(drawn.time).mean() == approx(cure, abs=1e-3)
    restarted = emcli.fit(path, dist="weibull", init="fit.json")
    assert restarted.log_likelihood == approx(record["log_likelihood"])


def test_cure_fraction_with_covariates():
    rng = np.random.default_rng(0)
    dose, age = rng.normal(size=(2, 2000))
    is_cured = rng.random(2000) < 1 / (1 + np.exp(-dose))
    time = np.where(is_cured, np.inf, 8 * np.exp(-0.3 * age) * rng.weibull(2, 2000))
    path = write_csv(time=np.minimum(time, 30), event=time < 30, dose=dose, age=age)
    flags = "-k", 1, "--cure", "--on", "age", "--weights-on", "dose", "-o", "fit.json"
    record = run_fit("mix", path, *WEIBULL, *flags)
    assert record["cure"]["weight_coefficients"]["dose"] == approx(1, abs=0.15)
    assert record["components"][0]["coefficients"]["age"] == approx(-0.3, abs=0.05)
    assert np.isfinite(run_expecting_success("predict", "fit.json", path).table.expected_time).all()


def test_cure_needs_one_right_censored_column():
    assert "no value is right-censored" in run_expecting_error(
        "mle", write_file("x\n1.5\n2.5\n4.5\n"), "--cure"
    )
    two_columns = write_file("x,y\n1.5,2.1\n>2.5,3.3\n4.5,1.2\n3.1,0.4\n")
    assert "one column" in run_expecting_error(
        "mle", two_columns, "--cure", "--covariance", "diag", code=2
    )
