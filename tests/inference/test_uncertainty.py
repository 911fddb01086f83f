import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

from emcli.distributions.parameters import concatenate_batches
from emcli.inference import bootstrap
from emcli.inference.bootstrap import align_components
from emcli.rows import Rows
from emcli.spec.model import ModelSpec, build_model
from tests.support import (
    FAITHFUL,
    HEIGHTS,
    IRIS,
    draw_two_normals,
    get_component_values,
    get_warning_codes,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)

WAITING = pd.read_csv(FAITHFUL).waiting.to_numpy(float)


def compute_numerical_errors(compute_log_likelihood, theta):
    """Return standard errors from a finite-difference Hessian, independently of emcli."""
    steps = np.diag(np.maximum(np.abs(theta), 0.1) * 1e-4)
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [
        [
            sum(s * t * compute_log_likelihood(theta + s * a + t * b) for s, t in signs)
            / (4 * a.sum() * b.sum())
            for a in steps
        ]
        for b in steps
    ]
    return np.sqrt(np.diag(np.linalg.inv(-np.array(hessian))))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1.7e9)])
def test_standard_errors_are_scale_equivariant(scale, shift):
    record = run_fit("gmm", write_csv(WAITING * scale + shift), "-k", 2, "--se")
    assert get_component_values(record, "weight", "se") == approx([0.03116] * 2, abs=1e-5)
    assert get_component_values(record, "mean", "se") / scale == approx(
        [0.69967, 0.50459], abs=2e-5
    )
    assert get_component_values(record, "sd", "se") / scale == approx([0.53732, 0.40096], abs=2e-5)


@pytest.mark.parametrize(
    ("dist", "keys", "make_distribution"),
    [
        ("gamma", ("shape", "scale"), lambda a, s: stats.gamma(a, scale=s)),
        ("weibull", ("shape", "scale"), lambda a, s: stats.weibull_min(a, scale=s)),
        ("lognormal", ("meanlog", "sdlog"), lambda m, s: stats.lognorm(s, scale=np.exp(m))),
        ("t", ("mean", "scale", "df"), lambda m, s, df: stats.t(df, m, np.sqrt(s))),
    ],
)
def test_standard_errors_of_non_normal_mixtures(dist, keys, make_distribution):
    x = np.random.default_rng(0).standard_t(5, 800) + np.repeat([20, 26], 400)
    record = run_fit("mix", write_csv(x), "--dist", dist, "-k", 2, "--se")

    def compute_log_likelihood(theta):
        return np.log(
            make_distribution(*theta[1:].reshape(-1, 2)).pdf(x[:, None]) @ [theta[0], 1 - theta[0]]
        ).sum()

    theta, se = (
        np.r_[
            get_component_values(record, "weight", part)[0],
            np.ravel([get_component_values(record, k, part) for k in keys]),
        ]
        for part in (None, "se")
    )
    assert se == approx(compute_numerical_errors(compute_log_likelihood, theta), rel=5e-3)


def test_standard_errors_under_nonlinear_constraint():
    x = pd.read_csv(IRIS).to_numpy()[:, [0, 2]].astype(float)
    record = run_fit("gmm", write_csv(x), "-k", 2, "--covariance", "EEV", "--se")
    variances, axes = np.linalg.eigh(get_component_values(record, "covariance"))

    def compute_log_likelihood(theta):
        density = 0
        for weight, mean, angle in zip(
            (theta[0], 1 - theta[0]), theta[1:5].reshape(2, 2), theta[7:], strict=True
        ):
            rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            density += weight * stats.multivariate_normal(
                mean, rotation * theta[5:7] @ rotation.T
            ).pdf(x)
        return np.log(density).sum()

    angles = np.arctan2(axes[:, 1, 0], axes[:, 0, 0])
    theta = np.r_[
        get_component_values(record, "weight")[0],
        get_component_values(record, "mean").ravel(),
        variances[0],
        angles,
    ]
    assert compute_log_likelihood(theta) == approx(record["log_likelihood"])
    expected = compute_numerical_errors(compute_log_likelihood, theta)[1:5]
    assert get_component_values(record, "mean", "se").ravel() == approx(expected, rel=1e-3)


def test_closed_form_and_numerical_errors_agree():
    exact, numeric = (
        run_fit("mle", FAITHFUL, "--covariance", structure) for structure in ("full", "VEV")
    )
    for key in ("mean", "sd", "covariance"):
        assert get_component_values(numeric, key, "se") == approx(
            get_component_values(exact, key, "se"), rel=1e-4
        )


def test_unidentified_parameters_have_no_error_or_interval():
    record = run_fit("coins", "1101001011", "--init", "0.4,0.6,0.7", "--se", "--bootstrap", 20)
    for part in ("se", "ci_low", "ci_high"):
        assert np.isnan(
            [get_component_values(record, "p", part), get_component_values(record, "weight", part)]
        ).all()
    assert get_warning_codes(record) == ["not-identifiable"]


def test_duplicate_components_have_no_standard_errors():
    counts = write_csv(np.random.default_rng(0).binomial(10, 0.3, 1000))
    record = run_fit("mix", counts, "--dist", "poisson", "-k", 2, "--se")
    assert (
        np.isnan(get_component_values(record, "rate", "se")).all(),
        get_warning_codes(record),
    ) == (
        True,
        ["redundant", "poor-fit"],
    )


def test_boundary_estimate_has_no_standard_error():
    record = run_fit("mle", "HHHH")
    assert (record["components"][0]["se"]["p"], get_warning_codes(record)) == (None, ["boundary"])
    mixed = run_fit("coins", ",".join(["0"] * 30 + list("456573") * 5), "--trials", 10, "--se")
    assert np.isnan(get_component_values(mixed, "p", "se")).tolist() == [True, False]


def test_bootstrap_intervals():
    record = run_fit("gmm", write_csv(draw_two_normals()), "-k", 2, "--bootstrap", 400)
    low, high = (
        get_component_values(record, "mean", "ci_low"),
        get_component_values(record, "mean", "ci_high"),
    )
    assert high - low == approx([0.18, 0.18], abs=0.025)
    assert (
        (low < get_component_values(record, "mean")) & (get_component_values(record, "mean") < high)
    ).all()


def test_label_switching_is_undone():
    model = build_model(ModelSpec.from_families({"x": "normal"}))
    params = {"weight": np.full((1, 2), 0.5), "mean": np.array([[[0.0], [6]]])}
    params["covariance"] = np.ones((1, 2, 1))
    swapped = model.reorder_components(params, np.array([[1, 0]]))
    with np.errstate(all="ignore"):
        replicates = align_components(
            model, params, concatenate_batches([swapped, params]), Rows(draw_two_normals()[None])
        )
    assert (replicates["mean"] == params["mean"]).all()


def test_lrt_rejects_one_component_but_not_two():
    path = write_csv(draw_two_normals()[::5])
    one, two = (run_fit("gmm", path, "-k", k, "--lrt", 19) for k in (1, 2))
    assert one["lrt"]["statistic"] == approx(
        2 * (two["log_likelihood"] - one["log_likelihood"]), abs=0.01
    )
    assert one["lrt"]["p_value"] == 0.05
    assert two["lrt"]["p_value"] > 0.05
    assert "k = 1 against 2" in run_expecting_success("gmm", path, "-k", 1, "--lrt", 3).out


def test_replicate_fails_at_the_pass_limit(monkeypatch):
    arguments = "gmm", HEIGHTS, "--init-means", "64,70", "--accelerate", "--bootstrap", 20
    unlimited = run_fit(*arguments)["bootstrap"]["failed"]
    monkeypatch.setattr(bootstrap, "MAX_PASSES", 16)
    assert unlimited < run_fit(*arguments)["bootstrap"]["failed"] < 20
    monkeypatch.setattr(bootstrap, "MAX_PASSES", 1)
    assert "No bootstrap replicate converged" in run_expecting_error(*arguments)
