"""Clusters: the modes of a fitted density, against SciPy and known bimodality thresholds."""

import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, stats
from sklearn.metrics import adjusted_rand_score

import emcli
from emcli.inference import clusters as clusters_module
from emcli.inference.clusters import find_clusters
from emcli.results.codec import decode_model
from emcli.rows import KNOWN, Rows
from tests.support import (
    ROOT,
    run_emcli,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

FORMAT_1_DIRECTORY = ROOT / "tests/distributions/format-1"
WEIGHTS = [0.3, 0.2, 0.3, 0.2]
MEANS = np.array([[0, 0], [1, 0.5], [6, 5], [6.5, 4]])
MATRICES = np.array(
    [[[1, 0.5], [0.5, 1]], [[2, -0.6], [-0.6, 1]], [[1, 0.3], [0.3, 2]], [[3, 0], [0, 1]]]
)


def make_record(weights, means, matrices, df=None, **keys):
    """Return a saved normal fit or, given `df`, a t fit."""
    means = np.reshape(means, (len(weights), -1)).astype(float)
    d = means.shape[1]
    components = [
        {"weight": weight, "mean": mean.tolist()}
        | (
            {"scale": matrix.tolist(), "df": df + index}
            if df
            else {"covariance": matrix.tolist(), "sd": np.sqrt(matrix.diagonal()).tolist()}
        )
        for index, (weight, mean, matrix) in enumerate(
            zip(weights, means, np.reshape(matrices, (-1, d, d)).astype(float), strict=True)
        )
    ]
    return {
        "format": 1,
        "distribution": "t" if df else "normal",
        "columns": [f"x{j + 1}" for j in range(d)],
        "k": len(weights),
        "covariance": "full",
        "components": components,
    } | keys


def get_clusters(record):
    fitted = decode_model(record)
    return find_clusters(fitted.model, fitted.params, fitted.order[: fitted.k]).clusters


def get_members(record):
    return [cluster.components for cluster in get_clusters(record)]


def maximize_density(weights, densities, start):
    def compute_loss(x):
        return -np.log(np.dot(weights, [np.squeeze(density.pdf(x)) for density in densities]))

    options = {"xatol": 1e-8, "fatol": 1e-14}
    return optimize.minimize(compute_loss, start, method="Nelder-Mead", options=options).x


def predict_clusters(record, table):
    saved = write_file(json.dumps(record), "fit.json")
    return run_expecting_success("predict", saved, write_csv(table), "--clusters").table


def draw_heavy_tailed_groups():
    """Return two groups, each of which is a narrow normal and a wide one with the same mean."""
    index = np.arange(400)
    x = np.random.default_rng(0).normal(size=(400, 2)) * np.where(index % 4 < 2, 0.3, 2)[:, None]
    x += 20 + 15 * (index % 2)[:, None]
    return pd.DataFrame({"x1": x[:, 0], "x2": x[:, 1], "label": np.where(index % 2, "b", "a")})


@pytest.mark.parametrize("df", [None, 3])
@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_modes_match_scipy(covariance, df):
    matrices = MATRICES if covariance == "full" else MATRICES * np.eye(2)
    densities = [
        stats.multivariate_t(mean, matrix, df + j)
        if df
        else stats.multivariate_normal(mean, matrix)
        for j, (mean, matrix) in enumerate(zip(MEANS, matrices, strict=True))
    ]
    clusters = get_clusters(make_record(WEIGHTS, MEANS, matrices, df, covariance=covariance))
    assert [cluster.components for cluster in clusters] == [[0, 1], [2, 3]]
    for cluster in clusters:
        assert cluster.weight == approx(0.5)
        for start in MEANS[cluster.components]:
            assert cluster.mode == approx(maximize_density(WEIGHTS, densities, start), abs=1e-5)


@pytest.mark.parametrize("d", [1, 3])
@pytest.mark.parametrize("distance", [0, 1, 1.99, 2, 2.01, 3, 100])
def test_equal_normals_are_bimodal_beyond_two_sds(distance, d):
    means = [np.zeros(d), np.full(d, distance / d**0.5)]
    expected = [[0], [1]] if distance > 2 else [[0, 1]]
    assert get_members(make_record([0.5, 0.5], means, [np.eye(d)] * 2)) == expected


def test_mode_count_matches_a_grid_in_one_column():
    rng, grid = np.random.default_rng(0), np.linspace(-1, 7, 8001)
    for _ in range(50):
        weight, means, sds = rng.uniform(0.1, 0.9), [0, rng.uniform(0, 6)], rng.uniform(0.3, 2, 2)
        density = stats.norm.pdf(grid[:, None], means, sds) @ [weight, 1 - weight]
        modes = grid[1:-1][(density[1:-1] > density[:-2]) & (density[1:-1] > density[2:])]
        clusters = get_clusters(make_record([weight, 1 - weight], means, sds**2))
        assert [cluster.mode[0] for cluster in clusters] == approx(modes, abs=2e-3)


def test_a_mean_at_a_minimum_is_not_a_mode():
    assert len(get_clusters(make_record([0.45, 0.1, 0.45], [-2, 0, 2], [1, 9, 1]))) == 2


def test_modes_do_not_depend_on_units_or_batches(monkeypatch):
    expected = get_clusters(make_record(WEIGHTS, MEANS, MATRICES))
    monkeypatch.setattr(clusters_module, "MAX_BATCH_FLOATS", 1)
    scale, shift = np.array([1e-9, 1e9]), np.array([1e-3, -1e15])
    record = make_record(WEIGHTS, MEANS * scale + shift, MATRICES * np.outer(scale, scale))
    for cluster, original in zip(get_clusters(record), expected, strict=True):
        assert cluster.components == original.components
        assert (cluster.mode - shift) / scale == approx(original.mode, abs=1e-5)


def test_a_logged_mode_is_in_the_data_units():
    (cluster,) = get_clusters(make_record([0.5, 0.5], [1, 2], [1, 1], log=["x1"]))
    assert cluster.mode == approx([np.exp(1.5)], rel=1e-5)


def test_point_masses_separate_components():
    record = make_record(
        WEIGHTS, MEANS % 2, MATRICES, masses=[{"column": "x1", "value": 9.0}], log=["x1"]
    )
    probabilities = np.array([0.1, 0.3, 0.8, 1.0])
    for component, probability in zip(record["components"], probabilities.tolist(), strict=True):
        component["mass_probabilities"] = [probability]
    continuous, at_mass = get_clusters(record)
    assert (continuous.components, at_mass.components) == ([0, 1], [2, 3])
    joint = [*map(stats.multivariate_normal, MEANS % 2, MATRICES, strict=True)]
    x1, x2 = maximize_density(WEIGHTS * (1 - probabilities), joint, [0.1, 0.1])
    assert continuous.mode == approx([np.exp(x1), x2], abs=1e-5)
    marginal = [*map(stats.norm, MEANS[:, 1] % 2, MATRICES[:, 1, 1] ** 0.5, strict=True)]
    (x2,) = maximize_density(WEIGHTS * probabilities, marginal, [0.1])
    assert at_mass.mode == approx([9, x2], abs=1e-5)


def test_point_mass_components_and_noise_stay_separate():
    record = make_record([0.3, 0.3], [5, 6], [1, 1], k=3)
    record["components"].insert(0, {"weight": 0.3, "point_mass": True, "point": 0.0})
    record["noise"] = {"weight": 0.1, "density": 0.01, "low": [0.0], "high": [100.0]}
    assert [cluster.mode[0] for cluster in get_clusters(record)] == approx([0, 5.5], abs=1e-5)
    scored = predict_clusters(record, np.array([0, 4, 7, 90]))
    assert scored.component.tolist() == ["1", "2", "3", "noise"]
    assert scored.cluster.tolist() == ["1", "2", "2", "noise"]


def test_a_row_takes_the_largest_summed_posterior():
    x = np.linspace(0, 5, 201)
    scored = predict_clusters(make_record([0.25, 0.25, 0.5], [0, 0.1, 5], [1, 1, 1]), x)
    assert scored.cluster.tolist() == np.where(scored.p_1 + scored.p_2 > scored.p_3, 1, 2).tolist()
    assert ((scored.component == 3) & (scored.cluster == 1)).any()


def test_a_broad_component_is_shared_by_the_modes_that_it_spans():
    means = [[-5, 0], [0, 0], [0, 0], [5, 3]]
    matrices = np.eye(2) * np.array([0.1, 0.1, 25, 0.1])[:, None, None]
    record = make_record([0.25] * 4, means, matrices)
    rows = np.array([[-7, 3], [1, -3], [7, 6], [-9, np.nan], [np.nan, 7]])
    scored = predict_clusters(record, rows)
    assert scored.component.tolist() == [3] * 5
    assert scored.cluster.tolist() == [1, 2, 3, 1, 3]
    fitted, resp = decode_model(record), np.eye(4)[:, [2, 2, 2]]
    known = Rows(rows[:3].T, arrays={KNOWN: np.full(3, 2)})
    clustering = find_clusters(fitted.model, fitted.params, fitted.order)
    assert clustering.assign_rows(known, resp).tolist() == [0, 1, 2]
    table = write_csv(np.random.default_rng(0).normal(size=(50, 2)) * 4)
    result = run_emcli("gmm", table, "--init", "fit.json", "--max-iter", 0, "--json")
    assert [cluster["shared_components"] for cluster in result.records[0]["clusters"]] == [[3]] * 3
    assert "whose rows go to the nearest: 3." in emcli.Fit(result.records[0]).summary()


def test_the_record_report_and_predictions_agree():
    table = draw_heavy_tailed_groups()
    table.loc[::25, "x2"] = np.nan
    flags = "-k", 4, "--covariance", "spherical", "--compare", "label", "--starts", 10
    record = run_fit("gmm", write_csv(table), *flags)
    assert [cluster["components"] for cluster in record["clusters"]] == [[1, 2], [3, 4]]
    modes = np.array([cluster["mode"] for cluster in record["clusters"]])
    assert modes == approx(np.array([[20, 20], [35, 35]]), abs=0.1)
    assert record["compare"]["adjusted_rand_index"] < 0.6
    assert record["compare"]["cluster_adjusted_rand_index"] == 1
    report = emcli.Fit(record).summary()
    assert "Clusters: the 4 components have 2 modes" in report
    assert "for the clusters, 1.0000." in report

    del record["clusters"]  # as in a fit saved by an older release
    table.loc[0, ["x1", "x2"]] = np.nan
    for scored in predict_clusters(record, table), emcli.Fit(record).predict(table, clusters=True):
        assert list(scored.columns[3:6]) == ["component", "cluster", "p_1"]
        assert pd.isna(scored.cluster[0])
        assert adjusted_rand_score(table.label[1:], scored.cluster[1:]) == 1


def test_one_mode_is_one_line():
    path = write_csv(np.linspace(-2, 3, 30))
    flags = "--init-means", "0,1", "--init-sds", "1,1", "--max-iter", 0
    report = run_emcli("gmm", path, *flags).out
    assert "The density has one mode, at 0.50000, so the components form one cluster.\n" in report


def test_separated_components_are_their_own_clusters_in_each_group():
    table = draw_heavy_tailed_groups().assign(half=np.arange(400) // 200)
    fits = emcli.fit_groups(table, by="half", k=2, covariance="full", starts=4, compare="label")
    for fit in fits.values():
        assert "clusters" not in fit.to_dict()
        assert "cluster_adjusted_rand_index" not in fit.compare
    scored = fits.predict(table, clusters=True, prefix="em_")
    assert scored.em_cluster.tolist() == scored.em_component.tolist() == [1, 2] * 200


@pytest.mark.parametrize("name", ["normal", "t"])
def test_format_1_fits_have_clusters(name):
    saved = FORMAT_1_DIRECTORY / f"{name}.json"
    rows = run_expecting_success("simulate", "--model", saved, "--n", 50).out
    scored = run_expecting_success("predict", saved, "-", "--clusters", stdin=rows).table
    assert scored.cluster.tolist() == scored.component.tolist()


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        (FORMAT_1_DIRECTORY / "poisson.json", "not all normal or all t"),
        (FORMAT_1_DIRECTORY / "mixed.json", "not all normal or all t"),
        (ROOT / "tests/data/covariates-format-1.json", "covariates"),
    ],
)
def test_unsupported_models_are_refused(saved, reason):
    message = run_expecting_error("predict", saved, write_csv(x=[1]), "--clusters", code=2)
    assert "--clusters is not supported with" in message
    assert reason in message
