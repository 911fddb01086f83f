"""Answers that can be checked by hand, or that are published."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from tests.support import (
    FAITHFUL,
    HEIGHTS,
    SAXONY,
    TOSSES,
    get_component_values,
    get_warning_codes,
    is_monotonic,
    run_emcli,
    run_expecting_success,
    run_fit,
    write_csv,
)

WAITING = ("gmm", FAITHFUL, "-c", "waiting", "--init-means", "50,80", "--init-sds", "5,5")


def test_seven_heads_in_ten():
    record = run_fit("mle", "正正反正正正反反正正")
    assert get_component_values(record, "p") == approx(0.7)
    assert get_component_values(record, "p", "se") == approx(0.1449, abs=5e-5)


def test_variance_is_divided_by_n():
    record = run_fit("mle", stdin="1\n2\n3\n4\n5\n")
    assert (
        get_component_values(record, "mean"),
        get_component_values(record, "covariance"),
    ) == approx((3, 2))
    assert (record["log_likelihood"], record["bic"]) == approx((-8.8276, 20.874), abs=5e-4)
    assert "divided by n" in run_expecting_success("mle", stdin="1\n2\n3\n4\n5\n").out


@pytest.mark.parametrize(
    ("start", "end"), [("0.5,0.5,0.5", (0.5, 0.6, 0.6)), ("0.4,0.6,0.7", (0.4064, 0.5368, 0.6432))]
)
def test_three_coins(start, end):
    record = run_fit("coins", "1101001011", "--init", start)
    assert (
        get_component_values(record, "weight")[0],
        *get_component_values(record, "p"),
    ) == approx(end, abs=5e-5)
    assert record["log_likelihood"] == approx(-6.7301, abs=5e-5)
    assert get_warning_codes(record) == ["not-identifiable"]


@pytest.mark.parametrize(("steps", "p"), [(1, (0.7130, 0.5813)), (10, (0.7967, 0.5197))])
@pytest.mark.parametrize("data", [[TOSSES], ["5,9,8,4,7", "--trials", 10]])
def test_rounds_with_fixed_weights(data, steps, p):
    record = run_fit(
        "coins", *data, "--init", "0.5,0.6,0.5", "--fix", "weights", "--tol", 0, "--max-iter", steps
    )
    assert get_component_values(record, "p") == approx(p, abs=5e-5)
    assert (record["iterations"], record["n_parameters"], get_warning_codes(record)) == (
        steps,
        2,
        [],
    )


def test_default_population_is_recovered():
    record = run_fit(
        "gmm",
        "-",
        "-k",
        2,
        stdin=run_expecting_success("simulate", "--n", 100, "--seed", 1).out_bytes,
    )
    assert get_component_values(record, "mean") == approx([160, 170], abs=0.2)
    assert get_component_values(record, "sd") == approx([0.1, 0.5], rel=0.3)
    assert get_component_values(record, "weight") == approx([0.4, 0.6], abs=0.12)


def test_plain_steps_from_equal_means_are_monotonic():
    drawn = run_expecting_success("simulate", "--n", 100, "--seed", 1)
    mean, sd = drawn.table.height.mean(), drawn.table.height.std() ** 0.5
    start = ("--init-means", f"{mean},{mean}", "--init-sds", f"{sd},{sd + 0.5}")
    record = run_fit("gmm", *start, stdin=drawn.out_bytes)
    assert is_monotonic(record)
    assert sorted(get_component_values(record, "mean")) == approx([160, 170], abs=0.2)


def test_one_step_on_old_faithful():
    record = run_fit(*WAITING, "--tol", 0, "--max-iter", 1)
    assert get_component_values(record, "weight") == approx([0.34853, 0.65147], abs=5e-6)
    assert get_component_values(record, "mean") == approx([54.17423, 79.84365], abs=5e-6)
    assert get_component_values(record, "sd") == approx([5.46263, 6.08616], abs=5e-6)


@pytest.mark.parametrize("flag", ["--plain", "--accelerate"])
def test_old_faithful_converged(flag):
    record = run_fit(*WAITING, flag)
    assert get_component_values(record, "weight") == approx([0.36089, 0.63911], abs=6e-6)
    assert get_component_values(record, "mean") == approx([54.61486, 80.09107], abs=6e-6)
    assert get_component_values(record, "sd") == approx([5.87122, 5.86773], abs=6e-6)
    assert record["log_likelihood"] == approx(-1034.00175, abs=6e-6)


def test_galton_in_a_few_dozen_steps():
    record = run_fit("gmm", HEIGHTS, "-k", 2)
    assert get_component_values(record, "weight") == approx([0.53988, 0.46012], abs=6e-6)
    assert get_component_values(record, "mean") == approx([64.26727, 69.65429], abs=6e-6)
    assert get_component_values(record, "sd") == approx([2.34944, 2.38097], abs=6e-6)
    assert record["log_likelihood"] == approx(-2499.14938, abs=6e-6)
    assert record["iterations"] < 40


@pytest.mark.parametrize("flag", ["--plain", "--accelerate"])
def test_a_saddle_is_crossed(flag):
    meters = write_csv(height=pd.read_csv(HEIGHTS).height * 0.0254)
    record = run_fit("gmm", meters, "--init-means", "1.75,1.62", "--init-variances", "50,30", flag)
    assert sorted(get_component_values(record, "mean")) == approx([1.63239, 1.76922], abs=6e-6)
    assert record["log_likelihood"] == approx(931.4383, abs=6e-5)
    assert is_monotonic(record)


@pytest.mark.parametrize("sds", ["3,3", "3000,2000"])
def test_a_saddle_that_cannot_be_left_is_not_convergence(sds):
    result = run_emcli("gmm", HEIGHTS, "--init-means", "66,66", "--init-sds", sds, "--json")
    assert result.exit_code == 3
    assert not result.records[0]["converged"]


def test_two_rows_of_fifteen_can_be_a_component():
    record = run_fit("gmm", "-k", 2, stdin="-67,-48,6,8,14,16,23,24,28,29,41,49,56,60,75")
    assert get_component_values(record, "mean") == approx([-57.5, 33.0], abs=0.05)


def test_saxony():
    record = run_fit("coins", SAXONY, "-c", "nMales", "--trials", 12, "--row-weights", "Freq")
    assert get_component_values(record, "weight") == approx([0.72005, 0.27995], abs=6e-6)
    assert get_component_values(record, "p") == approx([0.48143, 0.61640], abs=6e-6)
    assert (record["log_likelihood"], record["n"]) == approx((-12492.4062, 6115), abs=6e-5)


def test_death_notices():
    table = write_csv(deaths=range(10), days=[162, 267, 271, 185, 111, 61, 27, 8, 3, 1])
    record = run_fit("mix", table, "--dist", "poisson", "-k", 2, "--row-weights", "days")
    assert get_component_values(record, "weight") == approx([0.35989, 0.64011], abs=6e-6)
    assert get_component_values(record, "rate") == approx([1.2561, 2.6634], abs=6e-5)
    assert record["log_likelihood"] == approx(-1989.94586, abs=6e-6)


def _compute_changes(rule, trace):
    if rule == "loglik":
        return np.diff([step["log_likelihood"] for step in trace])
    values = [
        np.ravel([get_component_values(step, key) for key in ("weight", "mean", "sd")])
        for step in trace
    ]
    return np.linalg.norm(np.diff(values, axis=0), axis=1)


@pytest.mark.parametrize("rule", ["loglik", "params"])
def test_stopping_rule_stops_at_the_first_small_step(rule):
    changes = _compute_changes(rule, run_fit(*WAITING, "--stop", rule, "--tol", 1e-3)["trace"])
    assert changes[-1] < 1e-3 <= changes[:-1].min()


def test_q_rule_and_explanation_match_a_calculation_by_scipy():
    from scipy.stats import norm

    trace = run_fit(*WAITING, "--stop", "q", "--tol", 1e-3, "--explain")["trace"]
    x = pd.read_csv(FAITHFUL).waiting.to_numpy()[:, None]
    joints = [
        np.log(get_component_values(s, "weight"))
        + norm.logpdf(x, get_component_values(s, "mean"), get_component_values(s, "sd"))
        for s in trace
    ]
    changes = []
    for before, step, old, new in zip(trace, trace[1:], joints, joints[1:], strict=False):
        resp = np.exp(old) / np.exp(old).sum(1, keepdims=True)
        assert step["q"] == approx((resp * new).sum())
        assert step["lower_bound"] == approx((resp * (new - np.log(resp))).sum())
        assert before["log_likelihood"] <= step["lower_bound"] <= step["log_likelihood"]
        changes.append((resp * (new - old)).sum())
        if "working" in step:
            sums, first = step["working"]["sums"], step["working"]["rows"][0]
            assert first["responsibilities"] == approx(resp[0])
            assert [entry["sum r x"][0] / entry["sum r"] for entry in sums] == approx(
                get_component_values(step, "mean")
            )
            squares = [entry["sum r (x - mean)^2"][0] / entry["sum r"] for entry in sums]
            assert squares == approx(get_component_values(step, "sd") ** 2)
    assert changes[-1] < 1e-3 <= min(changes[:-1])


def test_running_out_of_iterations_still_prints_the_result():
    result = run_emcli(*WAITING, "--max-iter", 2, "--json")
    (record,) = result.records
    assert (result.exit_code, record["iterations"], get_warning_codes(record)) == (
        3,
        2,
        ["not-converged"],
    )
    assert record["log_likelihood"] == approx(record["trace"][-1]["log_likelihood"], rel=1e-14)


@pytest.mark.parametrize(
    ("heads", "trials", "k", "warns"),
    [("0,1,2,2", 2, 2, True), ("0,1,3,3,0,2", 3, 2, False), ("0,1,4,4,2", 4, 3, True)],
)
def test_k_coins_need_2k_minus_1_tosses(heads, trials, k, warns):
    assert (
        "not-identifiable"
        in get_warning_codes(run_fit("coins", heads, "--trials", trials, "-k", k))
    ) == warns
