"""Covariance shrinkage: its formulas, its search, and when it is the default."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import special, stats

from emcli.distributions.normal.shrinkage import ComponentSums, Hyperparameters, compute_corrections
from emcli.selection.search import policy
from tests.support import (
    FAITHFUL,
    HEIGHTS,
    IRIS,
    draw_clusters,
    draw_customers,
    get_component_values,
    get_warning_codes,
    is_monotonic,
    load_r_dataset,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)


def write_matrix(x):
    return write_csv(pd.DataFrame(x).add_prefix("x"))


def test_marginal_likelihood_follows_from_bayes_rule():
    """p(x) = p(x | covariance) p(covariance) / p(covariance | x), at any covariance."""
    x = np.random.default_rng(0).normal(size=(9, 3)) * [1, 2, 0.5]
    target, scatter = np.diag([1.5, 3.0, 0.4]), x.T @ x
    sums = ComponentSums(np.array([[9.0]]), np.zeros((1, 1, 3)), scatter[None, None])
    start = Hyperparameters(np.ones(1), target[None] / 2, np.full((1, 1), 2.0))
    fitted, log_marginal = start.select_df(sums, sums.row_counts.mean(1))
    df, covariance = fitted.df.item(), np.eye(3)
    expected = stats.multivariate_normal.logpdf(x, cov=covariance).sum()
    expected += stats.invwishart.logpdf(covariance, df, df * target)
    expected -= stats.invwishart.logpdf(covariance, df + 9, df * target + scatter)
    assert log_marginal.item() - x.size / 2 * np.log(2 * np.pi) == approx(expected, abs=2e-3)


def test_fit_satisfies_the_documented_equations():
    record, x = run_fit("gmm", IRIS), pd.read_csv(IRIS).iloc[:, :4].to_numpy()
    assert (record["covariance"], record["criterion"], record["k"]) == ("shrinkage", "evidence", 3)
    assert max(record["selection"], key=lambda entry: entry["log_evidence"])["k"] == 3
    assert is_monotonic(record, "log_posterior")

    weights, means, covariances = (
        get_component_values(record, key) for key in ("weight", "mean", "covariance")
    )
    densities = [
        stats.multivariate_normal.logpdf(x, *pair) for pair in zip(means, covariances, strict=True)
    ]
    joint = np.log(weights)[:, None] + densities
    assert special.logsumexp(joint, 0).sum() == approx(record["log_likelihood"])
    df, target, volumes, corrections = map(np.array, record["shrinkage"].values())
    for j, resp in enumerate(special.softmax(joint, 0)):
        scatter = np.cov(x.T, aweights=resp, ddof=0) * resp.sum()
        expected = (scatter + corrections[j] + df * volumes[j] * target) / (resp.sum() - 1 + df)
        assert covariances[j] == approx(expected, rel=1e-5)
        assert means[j] == approx(np.average(x, 0, resp), rel=1e-6)
    precisions = np.linalg.inv(covariances / volumes[:, None, None])
    assert np.linalg.inv(precisions.mean(0)) == approx(target, rel=1e-6)


def test_report_says_that_estimates_are_shrunk():
    report = run_expecting_success("gmm", FAITHFUL, "--figure", "fit.png").out
    assert "shrunk toward a common matrix" in report
    assert "Choice of k by log evidence (higher is better)" in report


def test_result_ignores_units_row_order_and_seed():
    x = draw_clusters(240, 4, 4, seed=3, apart=2.0)
    scales = np.array([1e-4, 1, 300, 1e6])
    plain = run_fit("gmm", write_matrix(x))
    scaled = run_fit("gmm", write_matrix(x[::-1] * scales + 7 * scales), "--seed", 5)
    assert plain["k"] == scaled["k"] == 4
    expected = plain["log_likelihood"] - len(x) * np.log(scales).sum()
    assert scaled["log_likelihood"] == approx(expected, abs=1e-3)


@pytest.mark.parametrize("shape", [(25, 2), (400, 3), (60, 12), (70, 30)])
def test_one_normal_gets_one_component(shape):
    rng = np.random.default_rng(shape)
    x = rng.normal(size=shape) @ (np.eye(shape[1]) + 0.2 * rng.normal(size=(shape[1], shape[1])))
    record = run_fit("gmm", write_matrix(x))
    assert (record["k"], record["covariance"]) == (1, "shrinkage")
    assert get_component_values(record, "sd") == approx(x.std(0, ddof=1), rel=1e-4)


def test_correction_keeps_variances_and_improves_predictions():
    """The expected log loss of new rows is the Kullback-Leibler divergence from the truth."""
    rng, d, n = np.random.default_rng(0), 8, 40
    truth = 0.8 ** np.abs(np.subtract.outer(range(d), range(d)))
    counts, gains = np.array([n]), []
    for _ in range(50):
        sample = np.cov(rng.multivariate_normal(np.zeros(d), truth, n).T)
        corrected = sample + compute_corrections(sample[None], counts, counts, 100)[0] / (n - 1)
        assert np.diag(corrected) == approx(np.diag(sample))
        ratios = np.linalg.solve([sample, corrected], truth)
        losses = (np.trace(ratios, axis1=1, axis2=2) - np.linalg.slogdet(ratios)[1]) / 2
        gains.append(losses[0] - losses[1])
    assert np.mean(gains) > 0.15


def test_crossing_regressions_of_two_responses_are_recovered():
    rng, label = np.random.default_rng(0), np.arange(300) % 2
    x = rng.uniform(-3, 3, 300)
    slopes = np.array([[2.0, -1.0], [-2.0, 1.5]])
    noise = rng.multivariate_normal([0, 0], [[0.25, 0.15], [0.15, 0.25]], 300)
    y = slopes[label] * x[:, None] + noise + [[0.5, 0]] * label[:, None]
    path = write_csv(a=y[:, 0], b=y[:, 1], x=x)
    shrunk = run_fit("gmm", path, "-c", "a,b", "--on", "x", "--se")
    plain = run_fit("gmm", path, "-c", "a,b", "--on", "x", "-k", 2)
    assert (shrunk["covariance"], shrunk["k"]) == ("shrinkage", 2)
    assert is_monotonic(shrunk, "log_posterior")
    assert plain["log_likelihood"] - 3 < shrunk["log_likelihood"] < plain["log_likelihood"]
    assert get_component_values(shrunk, "sd") == approx(np.full((2, 2), 0.5), rel=0.12)


@pytest.mark.parametrize("separation", [30, 1e6])
def test_sds_are_unbiased_at_any_separation(separation):
    rng = np.random.default_rng(1)
    groups = [rng.normal(0, 1, (200, 2)), rng.normal(separation, 3, (200, 2))]
    record = run_fit("gmm", write_matrix(np.vstack(groups)))
    expected = np.array([group.std(0, ddof=1) for group in groups])
    assert get_component_values(record, "sd") == approx(expected, rel=0.04)


def test_parallel_elongated_clusters_are_separated():
    rng = np.random.default_rng(2)
    size, offset = rng.normal(0, 20, 200), rng.normal(np.repeat([0, 6], 100))
    path = write_csv(a=size + offset, b=size - offset, group=np.repeat(["p", "q"], 100))
    assert run_fit("gmm", path, "--compare", "group")["compare"]["adjusted_rand_index"] > 0.95


def test_tied_values_stop_at_the_rounding_variance():
    rng = np.random.default_rng(0)
    tied = np.r_[np.full(150, 3.0), rng.normal(40, 6, 150).round()]
    path = write_csv(a=rng.normal(np.repeat([0, 8], 150)), b=tied)
    record = run_fit("gmm", path, "--masses", "none", "--se")
    assert (record["k"], record["converged"]) == (2, True)
    assert record["components"][0]["sd"][1] == approx(12**-0.5, rel=0.01)


def test_large_k_is_reached_in_geometric_steps():
    rng = np.random.default_rng(0)
    centers = np.stack(np.meshgrid(range(6), range(4)), -1).reshape(-1, 2) * 10.0
    x = rng.normal(centers + rng.normal(size=centers.shape), size=(25, 24, 2)).reshape(-1, 2)
    record = run_fit("gmm", write_matrix(x))
    assert (record["k"], get_warning_codes(record)) == (24, [])
    assert len(record["selection"]) < 24


def test_search_that_exceeds_its_budget_warns(monkeypatch):
    monkeypatch.setattr(policy, "BASE_BUDGET", 60_000)
    record = run_fit("gmm", write_matrix(draw_clusters(600, 2, 12, apart=30.0)))
    assert 1 < record["k"] < 12
    assert get_warning_codes(record) == ["k-at-limit"]


def test_errors_include_the_uncertainty_of_the_target():
    """With equal covariances, each sd's error is between those of the pooled and its own."""
    x = np.random.default_rng(4).normal(np.repeat([0, 15, 30], 200)[:, None], size=(600, 2))
    record = run_fit("gmm", write_matrix(x), "--se", "--bootstrap", 60)
    errors = get_component_values(record, "sd", "se")
    assert (0.9 / np.sqrt(2 * 600) < errors).all()
    assert (errors < 1.1 / np.sqrt(2 * 200)).all()
    assert get_component_values(record, "mean", "se") == approx(200**-0.5, rel=0.1)
    widths = np.subtract(
        *(get_component_values(record, "sd", end) for end in ("ci_high", "ci_low"))
    )
    assert widths.mean() == approx(2 * 1.96 * errors.mean(), rel=0.3)


def test_mixed_table_with_missing_values_point_masses_and_logarithms():
    path = write_csv(draw_customers())
    record = run_fit("mix", path, "--exclude", "months", "--compare", "segment", "-o", "fit.json")
    assert (record["covariance"], record["k"], record["log"]) == ("shrinkage", 2, ["spend"])
    assert record["compare"]["adjusted_rand_index"] > 0.9
    scored = run_expecting_success("predict", "fit.json", path).table
    assert scored.log_density.sum() == approx(record["log_likelihood"])
    resumed = run_fit("mix", path, "--init", "fit.json")
    assert resumed["covariance"] == "shrinkage"
    assert resumed["log_likelihood"] == approx(record["log_likelihood"], abs=0.5)


@pytest.mark.parametrize(
    "flags",
    [["--dist", "t"], ["--known", "part"], ["--weights-on", "z"], ["--noise"], ["--memory", 1]],
    ids=lambda flags: flags[0],
)
def test_three_clusters_are_found_beside(flags):
    rng, label = np.random.default_rng(0), np.arange(300) % 3
    x = rng.normal(np.array([[0, 0], [8, 0], [4, 8]])[label])
    part = np.where((np.arange(300) < 30) & (label < 2), label.astype(str), "")
    path = write_csv(a=x[:, 0], b=x[:, 1], z=rng.normal(size=300), part=part)
    record = run_fit("mix", path, "-c", "a,b", "--se", *flags)
    assert (record["covariance"], record["k"]) == ("shrinkage", 3)
    means = sorted(get_component_values(record, "mean").tolist())
    assert means == approx(np.array([[0, 0], [4, 8], [8, 0]]), abs=0.3)


@pytest.mark.parametrize(
    ("flags", "is_shrunk", "criterion"),
    [
        ([FAITHFUL, "-k", "1-3"], True, "evidence"),
        ([FAITHFUL, "-k", 2, "--covariance", "shrinkage"], True, None),
        ([FAITHFUL, "--covariance", "shrinkage", "--criterion", "icl"], True, "icl"),
        ([HEIGHTS, "-k", "1-2", "--covariance", "shrinkage"], True, "evidence"),
        ([FAITHFUL, "-k", 2], False, None),
        ([HEIGHTS, "-k", "1-2"], False, "bic"),
        ([FAITHFUL, "-k", "1-2", "--criterion", "bic"], False, "bic"),
        ([FAITHFUL, "-k", "1-2", "--prior"], False, "bic"),
        ([FAITHFUL, "-k", "1-2", "--lrt", 2], False, "bic"),
        ([HEIGHTS, "-k", "1-2", "--criterion", "evidence"], False, "evidence"),
    ],
)  # fmt: skip
def test_default_model(flags, is_shrunk, criterion):
    record = run_fit("gmm", *flags)
    assert ("shrinkage" in record, record.get("criterion")) == (is_shrunk, criterion)
    assert record["k"] > 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["shrinkage,full"], "give shrinkage alone"),
        (["shrinkage", "--prior"], "two priors"),
        (["shrinkage", "--lrt", 9], "maximum likelihoods"),
    ],
)
def test_unsupported_combinations(flags, message):
    assert message in run_expecting_error("gmm", FAITHFUL, "--covariance", *flags, code=2)


def test_fewer_rows_than_columns_is_an_error():
    path = write_matrix(np.random.default_rng(0).normal(size=(5, 6)))
    assert "needs at least 7 distinct rows" in run_expecting_error(
        "gmm", path, "--covariance", "shrinkage"
    )


def test_square_is_not_logged_beside_its_root():
    root = np.random.default_rng(0).lognormal(2, 0.8, 300).round(2)
    record = run_fit("mix", write_csv(root=root, square=root**2), "-k", 1)
    assert record["log"] == ["root"]


def test_nearly_collinear_columns_with_missing_values_are_fitted():
    record = run_fit("gmm", write_csv(load_r_dataset("DAAG", "bomregions2021")), "-k", "1-2")
    assert (record["covariance"], record["converged"]) == ("shrinkage", True)


def test_smallest_k_of_a_range_is_fitted_to_few_rows():
    path = write_csv(a=[1.5, 2.2, 3.1, 4.7, 5.1], b=[2.1, 3.9, 1.2, 8.8, 3.3])
    assert run_fit("gmm", path, "-k", "2-3")["k"] == 2


def test_component_on_one_outlier_gives_way_to_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(np.repeat([0, 10], 200)[:, None], size=(400, 2))
    x[:4] = [[-4, 14], [-4.5, 14.5], [-5, 14], [14, -4]]
    record = run_fit("gmm", write_matrix(x))
    is_large = get_component_values(record, "weight") > 0.1
    assert get_component_values(record, "sd")[is_large] == approx(np.ones((2, 2)), rel=0.12)


@pytest.mark.parametrize("flags", [["-c", "x0"], ["--covariance", "diag"]])
def test_search_by_bic_is_bounded_too(monkeypatch, flags):
    monkeypatch.setattr(policy, "BASE_BUDGET", 60_000)
    record = run_fit("gmm", write_matrix(draw_clusters(600, 2, 12, apart=30.0)), *flags)
    assert 1 < record["k"] < 8
    assert "k-at-limit" in get_warning_codes(record)


def test_component_without_values_in_a_column_keeps_a_bounded_variance():
    """Nothing resists a correction in a column where a component has only the point mass."""
    rng, label = np.random.default_rng(0), np.repeat([0, 1, 2], 1000)
    x = rng.normal(size=(3000, 1)) + rng.normal(0, 0.5, (3000, 3)) + 12 * label[:, None] + 10
    x[label == 0, 2] = 0
    record = run_fit("gmm", write_matrix(x))
    assert record["k"] == 3
    assert not np.any(record["shrinkage"]["corrections"][0])
    assert get_component_values(record, "rows") == approx([1000] * 3)


def test_common_axes_do_not_stall_near_a_singular_scatter():
    """18 rows lie on a hyperplane, toward whose normal pairwise rotations barely move an axis."""
    columns = ["age", "networth", "interest", "points", "margin", "liability", "liquid"]
    path = write_csv(load_r_dataset("AER", "Mortgage")[columns])
    flags = ["--covariance", "all", "--masses", "none", "--no-noise", "--max-iter", 1000]
    assert run_fit("gmm", path, *flags)["converged"]
