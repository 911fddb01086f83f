"""Confidence intervals of parameters, quantiles and boundaries, against independent answers."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy import optimize, stats

import emcli
from emcli.inference import confidence_intervals, profile_likelihood
from tests.support import (
    FAITHFUL,
    HEIGHTS,
    draw_two_normals,
    get_component_values,
    load_r_dataset,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)

WEIBULL = "--event", "status", "--dist", "weibull"


def get_limits(entry):
    return [entry["ci_low"], entry["ci_high"]]


def get_parameter_limits(record, key):
    return np.array([get_component_values(record, key, part) for part in ("ci_low", "ci_high")])


def write_genfan():
    """Nelson's (1982) 70 generator fans, of which 12 failed."""
    failed = [450, 1150, 1150, 1600, 2070, 2070, 2080, 3100, 3450, 4600, 6100, 8750]
    running = {
        460: 1, 1560: 1, 1660: 1, 1850: 5, 2030: 3, 2200: 1, 3000: 4, 3200: 1, 3750: 2, 4150: 4,
        4300: 4, 4850: 4, 5000: 3, 6100: 3, 6300: 1, 6450: 2, 6700: 1, 7450: 1, 7800: 2, 8100: 2,
        8200: 1, 8500: 3, 8750: 2, 9400: 1, 9900: 1, 10100: 3, 11500: 1,
    }  # fmt: skip
    hours = [*failed, *np.repeat([*running], [*running.values()])]
    return write_csv(hours=hours, status=[1] * 12 + [0] * 58)


def test_unadjusted_limits_are_those_of_the_likelihood_ratio(monkeypatch):
    arguments = "mle", write_genfan(), "-c", "hours", *WEIBULL, "--quantiles", 0.1
    (adjusted,) = run_fit(*arguments)["quantiles"]
    monkeypatch.setattr(profile_likelihood, "MAX_ADJUSTMENT", 0)
    (plain,) = run_fit(*arguments)["quantiles"]
    assert [plain["value"], *get_limits(plain)] == approx([3137, 1420, 5662], rel=1e-3)
    assert 0.9 < adjusted["ci_low"] / plain["ci_low"] < adjusted["ci_high"] / plain["ci_high"] < 1


def test_quantile_at_covariates(monkeypatch):
    motors = load_r_dataset("MASS", "motors").rename(columns={"cens": "status"})
    arguments = "mle", write_csv(motors), "-c", "time", *WEIBULL, "--on", "temp", "--quantiles", 0.1
    first, second = run_fit(*arguments, "--at", "temp=130", "--at", "TEMP=150")["quantiles"]
    assert (first["at"], second["at"]) == ({"temp": 130}, {"temp": 150})
    assert first["value"] == approx(15935, abs=1)
    assert get_limits(first) == approx([10349, 24535], rel=0.11)  # Wald's, from R's survival
    monkeypatch.setattr(confidence_intervals, "MAX_SMALL_ROWS", 0)
    (wald,) = run_fit(*arguments, "--at", "temp=130")["quantiles"]
    assert get_limits(wald) == approx([10349, 24535], rel=0.2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--on", "x,kind", "--quantiles", 0.5], "as in --at temp=130"),
        (["--on", "x,kind", "--quantiles", 0.5, "--at", "x=1"], "the covariates are x, kind"),
        (["--on", "kind", "--quantiles", 0.5, "--at", "kind=c"], "no level 'c'. It has a, b"),
        (["--on", "x", "--quantiles", 0.5, "--at", "x=hot"], "'hot' is not a finite number"),
        (["--on", "x", "--at", "x=1"], "no --quantiles"),
        (["--confidence", 95], "such as 0.9"),
    ],
)
def test_invalid_requests(flags, message):
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    path = write_csv(y=y, x=x, kind=["a", "b"] * 10)
    assert message in run_expecting_error("mle", path, "-c", "y", *flags, code=2)


def test_quantile_at_a_level_in_python():
    table = pd.DataFrame({"y": draw_two_normals()[::10], "kind": np.repeat(["a", "b, c"], 50)})
    fit = emcli.fit(table, k=1, columns="y", on="kind", quantiles=0.5, at={"kind": "b, c"})
    assert fit.quantiles[0]["value"] == approx(table.y[50:].mean())


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_normal_limits_are_near_the_exact_ones(level):
    x = stats.norm.ppf((np.arange(12) + 0.5) / 12, 10, 2)
    record = run_fit("mle", write_csv(x), "--confidence", level)
    assert record["intervals"] == {"level": level, "method": "likelihood-ratio"}
    exact_sd = np.sqrt(12 * x.var() / np.array(stats.chi2.interval(level, 11)))[::-1]
    assert get_parameter_limits(record, "sd") == approx(exact_sd, rel=0.02)
    exact_mean = stats.t.interval(level, 11, 10, stats.sem(x))
    assert get_parameter_limits(record, "mean") == approx(exact_mean, abs=0.04)


def test_large_samples_get_wald_limits_and_p_values():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2))
    y = rng.poisson(np.exp(x @ [0.3, 0.01]))
    path = write_csv(x, y=y)
    record = run_fit("mle", path, "-c", "y", "--dist", "poisson", "--on", "x1,x2", "--se")
    expected = sm.GLM(y, sm.add_constant(x), sm.families.Poisson()).fit()
    low, high, p_values = (
        [*record["components"][0][part]["coefficients"].values()]
        for part in ("ci_low", "ci_high", "p_value")
    )
    assert np.c_[low, high] == approx(expected.conf_int(), abs=1e-5)
    assert p_values == approx(expected.pvalues, abs=1e-4)


def test_boundary_limits_are_those_of_the_profile_likelihood(monkeypatch):
    monkeypatch.setattr(profile_likelihood, "MAX_ADJUSTMENT", 0)
    record = run_fit("gmm", FAITHFUL, "-c", "waiting", "-k", 2, "--se")
    x = pd.read_csv(FAITHFUL).waiting.to_numpy()

    def compute_loss(theta, boundary):
        components = stats.norm(*theta.reshape(2, 2))
        weights = 1 / components.pdf(boundary)
        return -np.log(components.pdf(x[:, None]) @ weights / weights.sum()).sum()

    for limit in get_limits(record["boundaries"][0]):
        loss = optimize.minimize(
            compute_loss, [54.6, 80.1, 5.9, 5.9], (limit,), bounds=[(3, 99)] * 4
        ).fun
        assert 2 * (loss + record["log_likelihood"]) == approx(3.8415, abs=0.01)


@pytest.mark.parametrize("dist", ["poisson", "negbin", "gamma", "lognormal", "t", "gumbel"])
def test_methods_agree_for_every_kind_of_family(dist, monkeypatch):
    rng = np.random.default_rng(1)
    x = 1 + rng.negative_binomial(30, 30 / (30 + np.repeat([30, 90], 300)))
    path = write_csv(x if dist in ("poisson", "negbin") else x + rng.standard_t(3, 600) / 9)
    arguments = "mix", path, "--dist", dist, "-k", 2, "--quantiles", "0.2,0.9", "--no-noise"
    records = [run_fit(*arguments, "--se"), run_fit(*arguments, "--bootstrap", 60)]
    monkeypatch.setattr(confidence_intervals, "MAX_SMALL_ROWS", 0)
    records.append(run_fit(*arguments, "--se"))
    profile, percentile, wald = (
        np.array([get_limits(entry) for entry in (*record["quantiles"], *record["boundaries"])])
        for record in records
    )
    assert (profile[:, 0] < profile[:, 1]).any()
    assert profile == approx(wald, abs=1.01)
    assert profile == approx(percentile, abs=2.5)


def test_a_quantile_that_the_cured_may_exceed_has_no_upper_limit():
    rng = np.random.default_rng(2)
    times = np.where(np.arange(60) < 27, np.inf, rng.weibull(2, 60))
    path = write_csv(t=np.minimum(times, 4), status=(times < 4) * 1)
    record = run_fit("mle", path, "-c", "t", *WEIBULL, "--cure", "--quantiles", "0.5,0.6")
    median, beyond = record["quantiles"]
    assert median["ci_low"] < median["value"]
    assert (median["ci_high"], beyond["value"], beyond["ci_high"]) == (None, None, None)
    assert median["ci_low"] < beyond["ci_low"] < 4


def test_studentized_limits_of_a_mean():
    x = stats.norm.ppf((np.arange(15) + 0.5) / 15)
    record = run_fit("mle", write_csv(x), "--bootstrap", 400, "--quantiles", 0.5)
    assert record["intervals"]["method"] == "studentized"
    exact = stats.t.interval(0.95, 14, x.mean(), stats.sem(x))
    assert get_parameter_limits(record, "mean") == approx(exact, abs=0.45 * stats.sem(x))
    assert get_limits(record["quantiles"][0]) == approx(exact, abs=0.45 * stats.sem(x))


def test_report_names_the_level_and_the_components():
    out = run_expecting_success("gmm", HEIGHTS, "-k", 2, "--confidence", 0.9, "--names", "F,M").out
    assert "from F to M at 67.123 (90% interval: 65.6" in " ".join(out.split())
    assert "5% 95%" in " ".join(out.split())


def test_names_are_saved_and_predicted():
    run_expecting_success("gmm", HEIGHTS, "-k", 2, "--names", "short, tall", "-o", "fit.json")
    table = run_expecting_success("predict", "fit.json", HEIGHTS).table
    assert table.groupby("component").height.mean().idxmax() == "tall"
    assert "the fit has 2 components" in run_expecting_error(
        "gmm", HEIGHTS, "-k", 2, "--names", "a"
    )
    assert "different name" in run_expecting_error("gmm", HEIGHTS, "--names", "a,a", code=2)


@pytest.mark.parametrize(("n", "seed"), [(500, 19), (100, 9)])
def test_intervals_of_overlapping_components_contain_their_estimates(n, seed):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=n) + 2 * (rng.random(n) < 0.4)).round(3)
    record = emcli.fit(x, k=2, se=True, quantiles=[0.5]).to_dict()
    for key in ("weight", "mean", "sd"):
        (low, high), values = get_parameter_limits(record, key), get_component_values(record, key)
        assert (low < values).all()
        assert (values < high).all()
    (median,) = record["quantiles"]
    assert median["ci_low"] < median["value"] < median["ci_high"]


def test_a_boundary_that_may_leave_the_data_has_no_limit_there():
    record = run_fit("gmm", FAITHFUL, "-c", "eruptions", "-k", 3, "--se")
    assert record["boundaries"][0]["ci_low"] is None
    assert None not in get_limits(record["boundaries"][-1])


def test_an_infinite_quantile_has_a_lower_bootstrap_limit():
    rng = np.random.default_rng(0)
    time = np.where(rng.random(150) < 0.3, np.inf, rng.weibull(2, 150))
    path = write_csv(time=np.minimum(time, 3), status=(time < 3) * 1)
    record = run_fit("mle", path, *WEIBULL, "--cure", "--quantiles", 0.75, "--bootstrap", 40)
    (quantile,) = record["quantiles"]
    assert (quantile["value"], quantile["ci_high"]) == (None, None)
    assert 1 < quantile["ci_low"] < 3
