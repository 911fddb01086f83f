"""Censored, binned and truncated values, from the input table to the estimates."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import emcli
from tests.support import (
    FAITHFUL,
    ROOT,
    get_component_values,
    get_warning_codes,
    is_monotonic,
    load_r_dataset,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

LUNG, BINNED, ASSAY = (
    ROOT / "sample_data" / f"{n}.csv" for n in ("lung", "faithful_binned", "assay")
)
WAITING = pd.read_csv(FAITHFUL).waiting
FEW_STARTS = "--starts", 8
# Kefford et al. (2007), from R's fitdistrplus: 108 tolerances of salinity, as LOW,HIGH*rows.
SALINITY = """
20,*8 21.5,21.5*1 15,30*1 20,25*1 23.7,23.7*1 25,*5 20,30*3 3.2,47*2 26.1,26.1*1 26.2,26.2*1
25,30*1 29.1,29.1*2 30,*10 30,30*1 30,35*2 35,35*1 35,*2 25,47*1 30,47*1 30,50*1 35,47*1
43.9,43.9*1 35,55*1 45.7,45.7*1 47,*3 47,47*2 49,49*1 0.1,*5 0.23,*1 3.2,*3 6.4,*6 3.2,12.8*1
6.4,12.8*1 0.1,20*1 3.2,20*1 12.6,12.6*1 12.8,12.8*2 12.8,*10 12.8,15*2 15,*7 15,15*3 6.4,25*1
15,20*1 6.4,30*1 12.8,25*2 3.2,35*1 15,25*1 12.8,20*1
"""


def approx_values(*values):
    return approx(values if len(values) > 1 else values[0], rel=2e-4)


def write_lines(*cells, header="x"):
    return write_file("\n".join(map(str, [header, *cells])) + "\n")


def test_survival_times():
    record = run_fit("mle", LUNG, "-c", "time", "--event", "died", "--dist", "weibull")
    assert (
        get_component_values(record, "shape"),
        get_component_values(record, "scale"),
    ) == approx_values(1.31684, 417.759)
    assert record["log_likelihood"] == approx(-1153.8512, abs=1e-4)
    assert record["censoring"] == [
        {"column": "time", "exact": 165, "left": 0, "right": 63, "interval": 0}
    ]
    ranking = run_fit("mle", LUNG, "--event", "died=1", "--dist", "all")["selection"]
    by_name = {entry["distribution"]: entry["log_likelihood"] for entry in ranking}
    assert ranking[0]["distribution"] == "weibull"
    assert by_name["lognormal"] == approx(-1169.2691, abs=1e-4)


def test_two_columns_of_bounds():
    rows = [cell.split("*") for cell in SALINITY.split()]
    path = write_lines(*(row[0] for row in rows for _ in range(int(row[-1]))), header="left,right")
    record = run_fit("mle", path, "--interval", "left,right", "--dist", "lognormal")
    assert (
        get_component_values(record, "meanlog"),
        get_component_values(record, "sdlog"),
    ) == approx_values(3.38537, 0.49614)
    assert (
        get_component_values(record, "meanlog", "se"),
        get_component_values(record, "sdlog", "se"),
    ) == approx_values(0.06486, 0.05455)
    assert record["log_likelihood"] == approx(-139.0550, abs=1e-4)


def check_mixture(record, weight, means, sds, log_likelihood):
    assert get_component_values(record, "weight")[0] == approx_values(weight)
    assert [
        *get_component_values(record, "mean"),
        *get_component_values(record, "sd"),
    ] == approx_values(*means, *sds)
    assert record["log_likelihood"] == approx(log_likelihood, abs=1e-4)
    assert is_monotonic(record)
    assert not get_warning_codes(record)


def test_bins():
    record = run_fit("gmm", BINNED, "--row-weights", "count", *FEW_STARTS)
    check_mixture(record, 0.3574, (54.6587, 80.4935), (6.1003, 5.9115), -587.7624)


def test_doubly_censored_mixture():
    path = write_lines(*("<52" if w < 52 else ">84" if w > 84 else w for w in WAITING))
    record = run_fit("gmm", path, "-k", 2, *FEW_STARTS, "--bootstrap", 20)
    check_mixture(record, 0.3733, (54.886, 80.051), (6.6216, 5.2012), -875.8336)
    assert (get_component_values(record, "sd", "ci_low") < get_component_values(record, "sd")).all()


def test_a_truncated_mixture_is_fitted_scored_and_simulated():
    path = write_lines(*WAITING[WAITING.between(50, 90)])
    record = run_fit("gmm", path, "-k", 2, "--truncated", "50,90", *FEW_STARTS, "-o", "fit.json")
    check_mixture(record, 0.4895, (49.798, 80.505), (9.3935, 5.8283), -874.2993)
    saved = emcli.load("fit.json")
    assert saved.predict(path).log_density.sum() == approx(record["log_likelihood"])
    x = saved.simulate(2000, seed=1).x
    weight, mean, sd = (get_component_values(record, key) for key in ("weight", "mean", "sd"))

    def compute_cdf(x):
        return stats.norm.cdf(np.reshape(x, (-1, 1)), mean, sd) @ weight

    assert (
        stats.kstest(
            (compute_cdf(x) - compute_cdf(50)) / (compute_cdf(90) - compute_cdf(50)), "uniform"
        ).pvalue
        > 0.01
    )


def test_half_a_normal_is_one_component():
    x = np.abs(np.random.default_rng(0).normal(size=500))
    assert run_fit("gmm", write_csv(x), "--truncated", "0,inf", *FEW_STARTS)["k"] == 1


def test_left_truncated_exponential_matches_the_closed_form():
    table = load_r_dataset("boot", "channing").query("entry < exit")
    result = emcli.fit(
        table, c="exit", dist="exponential", k=1, event="cens=1", truncated="entry,inf"
    )
    assert result.components[0]["rate"] == approx_values(
        table.cens.sum() / (table.exit - table.entry).sum()
    )


def test_count_intervals_respect_open_and_closed_bounds():
    path = write_lines("<2", "≤2", 3, 3, 4, "[2;4)", ">5", "5+", "≥6", header="x")
    record = run_fit("mle", path, "--dist", "poisson", "-d", "none")
    p = stats.poisson(get_component_values(record, "rate"))
    cells = [*p.cdf([1, 2]), *p.pmf([3, 3, 4]), p.cdf(3) - p.cdf(1), *p.sf([5, 4, 5])]
    assert record["log_likelihood"] == approx(np.log(cells).sum())


def test_every_notation_of_the_same_bins_agrees():
    def fit_bins(cells, *flags, header="x"):
        path = write_lines(
            *(f"{c};{n}" for c, n in zip(cells, (3, 9, 4), strict=True)), header=header + ";n"
        )
        record = run_fit("mle", path, "--row-weights", "n", *flags)
        return record["log_likelihood"], get_component_values(record, "mean").item()

    expected = approx(fit_bins(["9.5-14.5", "14.5-19.5", "19.5-24.5"]))
    assert fit_bins(["10-14", "15–19", "20 to 24"]) == expected
    assert fit_bins(["[9.5,14.5)", "[14.5, 19.5)", "(19.5,24.5]"]) == expected
    assert fit_bins([12, 17, 22], "--bin-width", 5) == expected
    assert (
        fit_bins(["9,5;14,5", "14,5;19,5", "19,5;24,5"], "--interval", "a,b", header="a;b")
        == expected
    )


def test_independent_columns_groups_and_pools():
    x = np.random.default_rng(1).normal(size=(2, 80)).round(3)
    path = write_csv(a=[f"<{-0.5}" if v < -0.5 else v for v in x[0]], b=x[1], g=["p", "q"] * 40)
    assert "--covariance diag" in run_expecting_error("gmm", path, "-k", 1, code=2)
    assert "--dist normal" in run_expecting_error(
        "mle", path, "--dist", "t", "--covariance", "diag", code=2
    )
    expected = sum(run_fit("mle", path, "-c", name)["log_likelihood"] for name in "ab")
    assert run_fit("mle", path, "--covariance", "diag")["log_likelihood"] == approx(expected)
    assert run_fit("mle", path, "--covariance", "diag", "--memory", 0)["log_likelihood"] == approx(
        expected
    )
    assert len(run_expecting_success("mle", path, "-c", "a", "--by", "g", "--json").records) == 2
    (pooled,) = run_fit("mle", path, "-c", "a,b", "--pool")["censoring"]
    assert (pooled["left"], pooled["exact"]) == ((x[0] < -0.5).sum(), 160 - (x[0] < -0.5).sum())


def test_profile_excludes_a_censored_column():
    record = run_fit(
        "gmm", write_csv(x=["<1", 2, 3.5, 7], y=[1, 5, 2, 9]), "-c", "x", "-k", 1, "--profile"
    )
    assert [entry["column"] for entry in record["profile"]] == ["y"]


@pytest.mark.parametrize("fitted", [(1, 2, 2.5, 4, "<2"), (1, 2, 2.5, 4)])
def test_predict_scores_and_imputes_intervals(fitted):
    record = run_fit("mle", write_lines(*fitted), "-o", "fit.json")
    reference = stats.norm(get_component_values(record, "mean"), get_component_values(record, "sd"))
    table = run_expecting_success(
        "predict", "fit.json", write_lines("<1", 3, ">9"), "--impute"
    ).table
    assert list(table.log_density) == approx(
        [reference.logcdf(1), reference.logpdf(3), reference.logsf(9)]
    )
    upper_tail = stats.truncnorm(
        (9 - reference.mean()) / reference.std(), np.inf, reference.mean(), reference.std()
    )
    assert list(table.x) == approx_values(
        reference.expect(ub=1, conditional=True), 3, upper_tail.mean()
    )


def test_a_component_beyond_the_last_time_has_a_weight_and_a_warning():
    x = np.random.default_rng(0).normal(10, 1, 150).round(2)
    path = write_lines(*x, *[">30"] * 50)
    record = run_fit("gmm", path, "-k", 2, *FEW_STARTS)
    assert get_warning_codes(record) == ["not-identifiable"]
    assert list(get_component_values(record, "weight")) == approx_values(0.75, 0.25)


@pytest.mark.parametrize(
    "cells",
    [
        ["2020-01", "2020-02", "2020-11"],
        ["2018-2019", "2019-2020", "2020-2021"],
        ["555-1234", "555-9876", "556-1000"],
        ["3-1", "0-2", "1-4"],
        ["1001-1005", "2001-2003", "7001-7009"],
    ],
)
def test_text_with_dashes_stays_text(cells):
    assert "no numeric column" in run_expecting_error("mle", write_lines(*cells * 4))
    record = run_fit("mle", write_csv(text=cells * 4, y=np.arange(12) ** 1.5))
    assert record["columns"] == ["y"]


def test_age_groups_beside_measurements_are_excluded():
    record = run_fit("mle", write_csv(age=["18-24", "25-34", "35+"] * 4, y=np.arange(12) ** 1.5))
    assert record["input"]["left_out"] == [{"column": "age", "reason": "text"}]


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("x 1.2 3-4 2.2 5", "", "line 3, column 'x': '3-4' is not a number"),
        ("x 1.2 <1 2..2 5", "", "line 4, column 'x': '2..2' is not a number"),
        ("x <5 5-10 20-10", "-c x", "line 4, column 'x': the bounds in '20-10' are in the wrong"),
        ("a,b 1,2 5,3", "--interval a,b", "line 3, column 'a': the lower bound, 5, is above"),
        ("a,b 1,2 3,x", "--interval a,b", "line 3, column 'b': 'x' is not a number"),
        ("a,b 1,5 2,6 3,7", "--interval a,b", "could be one value"),
        ("x <5 <6 >9 >8", "", "is an open interval"),
        ("x,e 1,0 2,0 4,0", "--event e", "is an open interval"),
        ("x,e 1,1 2,2 4,1", "--event e", "--event 'e=VALUE'"),
        ("x,e 1,1 2, 4,1", "--event e", "line 3, column 'e': the censoring indicator is missing"),
        ("x,y,e 1,5,1 2,3,0 4,9,1", "--event e", "Choose it with -c"),
        ("x 1 2 -3.5", "--truncated 0,inf", "line 4, column 'x': -3.5 is outside the limits"),
        ("x 1 2 <0", "--dist gamma", "line 4, column 'x': the interval at 0 lies wholly outside"),
    ],
)
def test_invalid_cells_are_rejected(table, flags, message):
    assert message in run_expecting_error(
        "mle", write_file(table.replace(" ", "\n") + "\n"), *flags.split()
    )


@pytest.mark.parametrize("flags", ["--lrt 9", "--explain", "--truncated 5,1", "--truncated 5"])
def test_invalid_flags_are_rejected(flags):
    assert flags.split()[0] in run_expecting_error(
        "gmm", write_lines(1, 2, 4, "<1"), *flags.split(), code=2
    )


def make_assay_table():
    rng = np.random.default_rng(0)
    lead, zinc = rng.normal(3, 1, (2, 90)).round(2)
    cells = np.where(lead < 2, "<2", lead.astype(str))
    return pd.DataFrame({"lead": cells, "zinc": zinc, "died": rng.integers(2, size=90)})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-c zinc", ["zinc", "died"]),
        ("-c lead", ["zinc", "died"]),
        ("-c zinc --event died", ["died"]),
    ],
)
def test_profile_excludes_censored_columns(flags, expected):
    result = run_expecting_success(
        "gmm", write_csv(make_assay_table()), "-k", 1, "--profile", "--json", *flags.split()
    )
    assert [entry["column"] for entry in result.records[0]["profile"]] == expected
    assert "--profile leaves out lead" in result.err


def test_auto_uses_diagonal_covariance_with_a_censored_column():
    data = write_csv(make_assay_table())
    assert run_fit("mix", data, "-k", 1)["covariance"] == "diag"
    assert run_fit("mix", data, "-k", "1-2")["covariance"].endswith("I")


def test_unknown_event_value_error_lists_the_levels():
    message = run_expecting_error(
        "mle", write_csv(make_assay_table()), "-c", "zinc", "--event", "died=dead"
    )
    assert "no row has 'dead' in 'died'. Its values are: 0" in message


@pytest.mark.parametrize("word", ["ND", "Under 10"])
def test_non_detect_label_error_suggests_notation_except_in_covariates(word):
    data = write_csv(make_assay_table().replace("<2", word))
    assert "write it as <10" in run_expecting_error("mle", data, "-c", "lead")
    assert "<10" not in run_expecting_error("mle", data, "-c", "zinc", "--on", "lead")


def test_a_covariate_cannot_be_censored():
    assert "cannot be censored" in run_expecting_error(
        "mle", write_csv(make_assay_table()), "-c", "zinc", "--on", "lead"
    )


@pytest.mark.parametrize(
    "flags", ["-c lead", "-c zinc --bin-width 0.01", "-c zinc --truncated -9,9"]
)
def test_censored_or_truncated_report_omits_the_variance_divisor(flags):
    assert (
        "divided by n"
        not in run_expecting_success("mle", write_csv(make_assay_table()), *flags.split()).out
    )


@pytest.mark.parametrize("command", ["mix", "gmm"])
@pytest.mark.parametrize(("lowest", "highest"), [("<=0.125", ">16"), ("0.125", "≥32")])
def test_dilution_series_is_censored_numbers(command, lowest, highest):
    dilutions = np.repeat([lowest, "0.25", "1", "4", highest], [10, 20, 30, 20, 10])
    path = write_csv(mic=dilutions, zinc=make_assay_table().zinc)
    record = run_fit(command, path, "-k", 1, "--covariance", "diag")
    assert record["columns"] == ["mic", "zinc"]
    (censoring,) = record["censoring"]
    assert (censoring["left"], censoring["right"]) == (10 * lowest.startswith("<"), 10)


@pytest.mark.parametrize("levels", [["0", "1", "2", "3+"], ["<1", "1", "2", "never"]])
def test_survey_answers_stay_categorical(levels):
    assert (
        run_fit("mix", write_csv(answer=np.repeat(levels, 20)), "-k", 1)["distribution"]
        == "categorical"
    )
