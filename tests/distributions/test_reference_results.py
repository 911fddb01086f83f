"""Each family compared with scikit-learn, SciPy or published results."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, special, stats
from sklearn.mixture import GaussianMixture

from emcli.distributions.normal import kernel
from tests.support import (
    FAITHFUL,
    IRIS,
    draw_clusters,
    draw_two_normals,
    get_component_values,
    is_monotonic,
    load_r_dataset,
    run_expecting_error,
    run_fit,
    write_csv,
    write_file,
)

# mclust's, started from the species: log-likelihood and parameters for k = 3.
IRIS_STRUCTURES = {
    "EII": (-401.8022, 15), "VII": (-384.3141, 17), "EEI": (-361.4255, 18), "VEI": (-339.4687, 20),
    "EVI": (-340.0856, 24), "VVI": (-306.8605, 26), "EEE": (-256.3540, 24), "VEE": (-237.5602, 26),
    "EVE": (-234.1402, 30), "VVE": (-215.2409, 32), "EEV": (-214.8504, 36), "VEV": (-186.0733, 38),
    "EVV": (-205.5359, 42), "VVV": (-180.1855, 44),
}  # fmt: skip


@pytest.mark.parametrize("method", ["moments", "deviations"])
@pytest.mark.parametrize("d", [1, 3, 14])
@pytest.mark.parametrize("structure", ["full", "tied", "diag", "spherical"])
def test_every_iteration_matches_scikit_learn(structure, d, method, monkeypatch):
    if method == "deviations":
        monkeypatch.setattr(kernel.Expansion, "build", lambda *_: None)
    x = draw_clusters(900, d, 3, apart=1.5)
    means, weights = x[:3], [0.2, 0.3, 0.5]
    unit = {
        "full": np.tile(np.eye(d), (3, 1, 1)),
        "tied": np.eye(d),
        "diag": np.ones((3, d)),
        "spherical": np.ones(3),
    }
    start = ["--init-weights", "0.2,0.3,0.5"]
    for flag, values in (("--init-means", means), ("--init-sds", np.full((3, d), 2.0))):
        start += [flag, "/".join(",".join(map(repr, row)) for row in values.tolist())]
    trace = run_fit(
        "gmm",
        write_csv(x),
        *start,
        "--covariance",
        structure,
        "--tol",
        0,
        "--max-iter",
        6,
        "--trace",
        "all",
    )["trace"]
    reference = GaussianMixture(
        3, covariance_type=structure, reg_covar=0, max_iter=1, warm_start=True, tol=0,
        weights_init=weights, means_init=means, precisions_init=unit[structure] / 4,
    )  # fmt: skip
    for step in trace[1:]:
        with warnings.catch_warnings(action="ignore"):
            reference.fit(x)
        full = (
            reference.covariances_
            if structure in ("full", "tied")
            else reference.covariances_.reshape(3, -1, 1) * np.eye(d)
        )
        assert get_component_values(step, "weight") == approx(reference.weights_, abs=1e-10)
        assert get_component_values(step, "mean") == approx(reference.means_.squeeze(), abs=1e-10)
        assert get_component_values(step, "covariance") == approx(
            np.broadcast_to(full, (3, d, d)).squeeze(), abs=1e-10
        )
        assert step["log_likelihood"] == approx(reference.score(x) * len(x), abs=1e-8)


@pytest.mark.parametrize("code", IRIS_STRUCTURES)
def test_structures_on_iris_satisfy_their_constraints(code):
    record = run_fit("gmm", IRIS, "-k", 3, "--covariance", code)
    min_log_likelihood, parameters = IRIS_STRUCTURES[code]
    assert record["log_likelihood"] >= min_log_likelihood - 1e-3
    assert record["n_parameters"] == parameters
    assert is_monotonic(record)

    matrices = get_component_values(record, "covariance")
    volume = np.linalg.det(matrices) ** (1 / 4)
    unit = matrices / volume[:, None, None]
    shape = np.linalg.eigvalsh(unit)
    assert (volume == approx([volume[0]] * 3)) == (code[0] == "E")
    assert (shape == approx(np.ones((3, 4)))) == (code[1] == "I")
    assert (shape == approx(shape[[0, 0, 0]])) == (code[1] != "V")
    assert (not (unit * (1 - np.eye(4))).any()) == (code[2] == "I")
    assert (unit @ unit[0] == approx(unit[0] @ unit, abs=1e-9)) == (code[2] != "V")


@pytest.mark.parametrize("code", ["EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV"])
def test_nonconvex_structures_converge_despite_rounding(code):
    for columns in ("1,3", "2,4", "1,2,3"):
        for flag in ("--plain", "--accelerate"):
            record = run_fit(
                "gmm", IRIS, "-c", columns, "-k", 2, "--covariance", code, "--starts", 4, flag
            )
            assert record["iterations"] < 500


def test_all_structures_at_once_on_iris():
    for entry in run_fit("gmm", IRIS, "-k", 3, "--covariance", "all")["selection"]:
        assert entry["log_likelihood"] >= IRIS_STRUCTURES[entry["covariance"]][0] - 0.01


def test_precipitation():
    path = write_csv(load_r_dataset("datasets", "precip"))
    ranked = {
        entry["distribution"]: entry["log_likelihood"]
        for entry in run_fit("mle", path, "--dist", "all")["selection"]
    }
    expected = {
        "normal": -282.0738,
        "weibull": -282.4063,
        "gamma": -288.4646,
        "lognormal": -295.1425,
    }
    assert {name: ranked[name] for name in expected} == approx(expected, abs=6e-5)
    assert next(iter(ranked)) == "normal"
    for name, values in (("gamma", (4.71708, 7.39562)), ("weibull", (2.82878, 39.08438))):
        record = run_fit("mle", path, "--dist", name)
        assert (
            get_component_values(record, "shape"),
            get_component_values(record, "scale"),
        ) == approx(values, abs=2e-5)


def test_counts_are_not_ranked_against_densities():
    counts = write_csv(np.random.default_rng(0).poisson(3, 200))
    ranking = run_fit("mle", counts, "--dist", "all")["selection"]
    assert [entry["distribution"] for entry in ranking] == ["poisson", "negbin"]


@pytest.mark.parametrize(
    ("dist", "reference", "shapes"),
    [
        ("gamma", stats.gamma, [0.2]),
        ("gamma", stats.gamma, [900]),
        ("weibull", stats.weibull_min, [0.4]),
        ("weibull", stats.weibull_min, [40]),
        ("lognormal", stats.lognorm, [2]),
        ("gumbel", stats.gumbel_r, []),
        ("exponential", stats.expon, []),
        ("t", stats.t, [1]),
        ("t", stats.t, [8]),
    ],
)
def test_mle_agrees_with_scipy(dist, reference, shapes):
    x = reference.rvs(*shapes, scale=3, size=1000, random_state=0)
    expected = reference.logpdf(
        x, *reference.fit(x, **({} if dist in ("t", "gumbel") else {"floc": 0}))
    ).sum()
    assert -1e-8 < run_fit("mle", write_csv(x), "--dist", dist)["log_likelihood"] - expected < 1e-4


@pytest.mark.parametrize("mean", [1e4, 1e7])
def test_gamma_with_large_shape_approaches_normal(mean):
    path = write_csv(np.random.default_rng(0).normal(mean, 1, 1000))
    gamma, normal = (run_fit("mle", path, "--dist", name) for name in ("gamma", "normal"))
    assert gamma["log_likelihood"] == approx(normal["log_likelihood"], abs=100 / mean)


def test_huge_counts_converge():
    x = np.random.default_rng(0).poisson(1e9, 1000)
    assert get_component_values(
        run_fit("mle", write_csv(x), "--dist", "poisson"), "rate"
    ) == approx(x.mean(), rel=1e-14)


def test_discrete_likelihoods_include_normalizing_constants():
    trials = np.random.default_rng(0).integers(1, 3000, 100)
    successes = np.random.default_rng(1).binomial(trials, 0.3)
    path = write_csv(successes=successes, trials=trials)
    record = run_fit("mle", path, "--trials", "trials")
    assert record["log_likelihood"] == approx(
        stats.binom.logpmf(successes, trials, successes.sum() / trials.sum()).sum()
    )
    record = run_fit("mle", path, "-c", "successes", "--dist", "poisson")
    assert record["log_likelihood"] == approx(
        stats.poisson.logpmf(successes, successes.mean()).sum()
    )


def test_beta_binomial_is_ranked_when_there_are_trials():
    rng = np.random.default_rng(0)
    trials = rng.integers(5, 300, 200)
    path = write_csv(successes=rng.binomial(trials, rng.beta(2, 6, 200)), trials=trials)
    ranking = run_fit("mle", path, "--trials", "trials", "--dist", "all")["selection"]
    names = [entry["distribution"] for entry in ranking]
    assert names[0] == "betabinomial"
    assert "binomial" in names


def test_beta_binomial_mixture_of_read_counts_is_a_maximum_of_scipys_likelihood():
    rng = np.random.default_rng(0)
    depth, p = rng.integers(20, 180, 500), rng.choice([0.15, 0.45], 500)
    alt = rng.binomial(depth, rng.beta(30 * p, 30 * (1 - p)))

    def compute_loss(theta):
        (weight, *p), concentration = special.expit(theta[:3]), np.exp(theta[3:])
        shapes = np.array([p, 1 - np.array(p)]) * concentration
        return -np.log(
            stats.betabinom.pmf(alt[:, None], depth[:, None], *shapes) @ [weight, 1 - weight]
        ).sum()

    expected = optimize.minimize(compute_loss, [0, -1.7, -0.2, 3.4, 3.4])
    path = write_csv(alt=alt, depth=depth)
    record = run_fit("mix", path, "--trials", "depth", "--dist", "betabinomial", "-k", 2)
    assert record["log_likelihood"] == approx(-expected.fun, abs=1e-4)
    assert get_component_values(record, "p") == approx(special.expit(expected.x[1:3]), abs=1e-3)


def test_beta_binomial_concentration_is_bounded_without_overdispersion():
    record = run_fit("mle", "4,5,5,6,5,5", "--trials", 10, "--dist", "betabinomial")
    assert (
        get_component_values(record, "p"),
        get_component_values(record, "concentration"),
    ) == approx((0.5, 1e5))
    assert record["converged"]


def test_beta_binomial_rejects_single_trials():
    for source in ("HTTH", write_file("x\n0\n1\n1\n")):
        assert "several trials per row" in run_expecting_error(
            "mle", source, "--dist", "betabinomial", code=2
        )


def test_default_prior_on_old_faithful():
    record = run_fit("gmm", FAITHFUL, "-k", 2, "--prior")
    assert get_component_values(record, "mean").ravel() == approx(
        [2.03703, 54.48527, 4.29005, 79.97283], abs=2e-5
    )
    assert record["log_likelihood"] == approx(-1130.5093, abs=1e-4)
    assert is_monotonic(record, "log_posterior")


def test_beta_prior_is_laplaces_rule():
    assert get_component_values(run_fit("mle", "HHHH", "--prior"), "p") == approx(5 / 6)


def test_a_fixed_mean():
    x = np.random.default_rng(0).normal(size=1000)
    record = run_fit("gmm", write_csv(x), "--init-means", 2, "--fix", "means", "--se")
    assert (
        get_component_values(record, "mean"),
        record["n_parameters"],
        get_component_values(record, "mean", "se"),
    ) == (2, 1, 0)
    assert get_component_values(record, "covariance") == approx(((x - 2) ** 2).mean())


def test_fixed_weights_and_sds():
    start = ("--init-weights", "0.3,0.7", "--init-means", "5,1", "--init-sds", "1.5,0.5")
    record = run_fit(
        "gmm", write_csv(draw_two_normals()), *start, "--fix", "weights,sds", "--accelerate"
    )
    assert (
        *get_component_values(record, "weight"),
        *get_component_values(record, "sd"),
        record["n_parameters"],
    ) == (
        0.3,
        0.7,
        1.5,
        0.5,
        2,
    )
    assert get_component_values(record, "mean") == approx([6, 0], abs=0.6)


def test_known_classes_are_fixed_and_name_their_components():
    iris = pd.read_csv(IRIS)
    full = run_fit("gmm", IRIS, "--known", "Species", "-k", 3)
    assert get_component_values(full, "mean") == approx(iris.groupby("Species").mean().to_numpy())
    iris["truth"], iris["Species"] = iris.Species, iris.Species.where(iris.index % 10 == 0)
    record = run_fit("gmm", write_csv(iris), "--known", "Species", "--compare", "truth", "-k", 3)
    assert [entry["name"] for entry in record["components"]] == [
        "setosa",
        "versicolor",
        "virginica",
    ]
    assert np.trace(record["compare"]["table"]) >= 144
    iris["Species"] = iris.Species.where(iris.Species == "virginica")
    record = run_fit("gmm", write_csv(iris), "--known", "Species", "-k", 3)
    assert record["components"][0]["mean"][2] == approx(5.5, abs=0.1)


def test_noise_needs_no_initial_values():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=(350, 2)), rng.normal(8, 1, (350, 2)), rng.uniform(-20, 30, (300, 2))]
    record = run_fit("gmm", write_csv(x), "--noise")
    assert (record["k"], record["noise"]["weight"]) == (2, approx(0.3, abs=0.02))
    assert record["noise"]["density"] == approx(1 / np.ptp(x, axis=0).prod())


def test_thousands_of_categorical_columns_do_not_underflow():
    rng = np.random.default_rng(0)
    x = (rng.random((200, 3000)) < rng.uniform(0.2, 0.8, (2, 3000)).repeat(100, 0)).astype(int)
    record = run_fit(
        "mix",
        write_csv(x, truth=np.repeat(["a", "b"], 100)),
        "--dist",
        "categorical",
        "-k",
        2,
        "--compare",
        "truth",
        "--trace",
        "none",
    )
    assert record["compare"]["adjusted_rand_index"] == 1


def test_latent_classes_of_text_with_missing_values():
    record = run_fit("mle", "--dist", "categorical", stdin='a,b\nNone,"x, y"\n007,z\n007,\nNA,z\n')
    expected = {"a": {"007": 2 / 3, "None": 1 / 3}, "b": {"x, y": 1 / 3, "z": 2 / 3}}
    assert json.dumps(record["components"][0]["probabilities"]) == json.dumps(expected)


@pytest.mark.parametrize(
    ("dist", "value"),
    [
        ("poisson", "2.5"),
        ("poisson", "-1"),
        ("exponential", "-1"),
        ("gamma", "0"),
        ("lognormal", "0"),
        ("weibull", "-3"),
    ],
)
def test_value_outside_support_is_rejected_with_its_line_number(dist, value):
    assert f"line 4, column 'x': {value} is outside" in run_expecting_error(
        "mle", write_file(f"x\n1\n7\n{value}\n4\n"), "--dist", dist
    )
