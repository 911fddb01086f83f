"""Properties of every distribution and every covariance structure."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from emcli.distributions import REGISTRY, STRUCTURES, takes_trials
from emcli.em.estep import EStep
from emcli.rows import Rows
from emcli.spec.model import ModelSpec, build_model
from tests.support import (
    ROOT,
    CommandResult,
    get_component_values,
    is_monotonic,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

FIXTURE_DIRECTORY = ROOT / "tests/distributions/format-1"
MODELS = (
    [(name, None) for name in REGISTRY]
    + [("normal", code) for code in STRUCTURES]
    + [("t", "diag")]
)
for_each_model = pytest.mark.parametrize(("dist", "structure"), MODELS)
for_each_family = pytest.mark.parametrize("dist", REGISTRY)


def make_flags(dist, structure=None):
    extra = ["--covariance", structure] if structure else ["--trials", 20] * takes_trials(dist)
    return ["--dist", dist, *extra]


def simulate_rows(dist, n, seed=0):
    return run_expecting_success(
        "simulate", "--model", FIXTURE_DIRECTORY / f"{dist}.json", "--n", n, "--seed", seed
    )


def flatten_parameters(record, part=None):
    """Return all component parameters in `record`, or in its `part`, as one vector."""

    def flatten(value):
        if isinstance(value, dict | list):
            return [
                x
                for entry in (value.values() if isinstance(value, dict) else value)
                for x in flatten(entry)
            ]
        return [value]

    skip = ("rows", "assigned", "certainty", "se", "ci_low", "ci_high")
    chosen = [entry[part] if part else entry for entry in record["components"]]
    return np.array(
        flatten([{k: v for k, v in entry.items() if k not in skip} for entry in chosen]), float
    )


@for_each_family
def test_format_1_fit_loads_all_parameters(dist):
    path = FIXTURE_DIRECTORY / f"{dist}.json"
    (saved,) = CommandResult(0, path.read_bytes(), "").records
    start = run_fit(
        "mix",
        *make_flags(dist),
        "--init",
        path,
        "--tol",
        0,
        "--max-iter",
        0,
        stdin=simulate_rows(dist, 200).out_bytes,
    )
    assert flatten_parameters(start) == approx(flatten_parameters(saved), rel=1e-12)


@for_each_model
def test_simulate_fit_recover_save_and_load(dist, structure):
    model = make_flags(dist, structure)
    truth = run_fit(
        "mix",
        *model,
        "-k",
        2,
        "--starts",
        4,
        "-o",
        "truth.json",
        stdin=simulate_rows(dist, 1500).out_bytes,
    )
    path = write_file(
        run_expecting_success(
            "simulate", "--model", "truth.json", "--n", 3000, "--seed", 1
        ).out_bytes
    )
    record = run_fit("mix", path, *model, "-k", 2, "--starts", 4, "--se", "-o", "fit.json")
    assert record["converged"]
    assert is_monotonic(record)
    assert (
        np.abs(flatten_parameters(record) - flatten_parameters(truth))
        <= 4.5 * flatten_parameters(record, "se") + 1e-12
    ).all()
    assert json.loads(Path("fit.json").read_text()) == record
    assert run_expecting_success("predict", "fit.json", path).table.log_density.sum() == approx(
        record["log_likelihood"]
    )


@for_each_model
def test_plain_em_is_monotonic_with_missing_values(dist, structure):
    table = simulate_rows(dist, 300).table
    table = table.mask(np.random.default_rng(0).random(table.shape) < 0.1)
    steps = ("--plain", "--tol", 0, "--max-iter", 25, "--starts", 2)
    assert is_monotonic(
        run_fit(
            "mix", write_csv(table.convert_dtypes()), *make_flags(dist, structure), "-k", 2, *steps
        )
    )


@for_each_family
def test_weights_equal_repeats(dist):
    table = simulate_rows(dist, 250).table
    counts = np.random.default_rng(0).integers(4, size=len(table))
    arguments = (*make_flags(dist), "-k", 2, "--starts", 4, "--se")
    weighted = run_fit("mix", write_csv(table.assign(w=counts)), "--row-weights", "w", *arguments)
    repeated = run_fit("mix", write_csv(table.loc[table.index.repeat(counts)]), *arguments)
    for key in ("n", "log_likelihood", "bic", "icl"):
        assert weighted[key] == approx(repeated[key])
    for part in (None, "se"):
        assert flatten_parameters(weighted, part) == approx(
            flatten_parameters(repeated, part), rel=1e-3, abs=1e-6, nan_ok=True
        )


@for_each_family
def test_one_component_is_the_mle(dist):
    rows = simulate_rows(dist, 200).out_bytes
    assert flatten_parameters(run_fit("mix", *make_flags(dist), "-k", 1, stdin=rows)) == approx(
        flatten_parameters(run_fit("mle", *make_flags(dist), stdin=rows))
    )


@pytest.mark.parametrize("scale", [1e-9, 1e9])
@pytest.mark.parametrize(
    "dist", ["normal", "exponential", "gamma", "lognormal", "weibull", "gumbel", "t"]
)
def test_fit_is_scale_equivariant(dist, scale):
    table = simulate_rows(dist, 400).table
    plain, scaled = (
        run_fit("mix", write_csv(rows), "--dist", dist, "-k", 2, "--starts", 4)
        for rows in (table, table * scale)
    )
    assert scaled["log_likelihood"] + table.size * np.log(scale) == approx(plain["log_likelihood"])
    assert get_component_values(scaled, "weight") == approx(
        get_component_values(plain, "weight"), abs=1e-5
    )


@for_each_family
def test_every_family_supports_every_feature(dist):
    table = run_expecting_success(
        "simulate",
        "--model",
        FIXTURE_DIRECTORY / f"{dist}.json",
        "--n",
        240,
        "--seed",
        2,
        "--labels",
    ).table
    table["hint"] = table.true_component.where(table.index < 20).map({1: "one", 2: "two"})
    table["half"] = np.where(table.index % 2, "odd", "even")
    columns = ("-c", ",".join(table.columns[:-3]))
    arguments = ("mix", write_csv(table), *make_flags(dist), *columns, "--starts", 3)
    assert run_fit(*arguments, "--known", "hint", "-k", "2-3")["k"] == 2
    assert len(run_expecting_success(*arguments, "-k", 2, "--by", "half", "--json").records) == 2
    inference = ("--explain", "--bootstrap", 10, "--lrt", 1, "--compare", "true_component")
    report = run_expecting_success(
        *arguments, "-k", 2, *inference, "--plot", "--figure", "fit.svg"
    ).out
    for phrase in ("E-step", "97.5%", "against 3", "Adjusted Rand", "●"):
        assert phrase in report
    assert max(map(len, report.splitlines())) <= 80
    assert "log-likelihood" in Path("fit.svg").read_text()


@for_each_family
def test_impute_fills_only_missing_values(dist):
    table = simulate_rows(dist, 60).table.astype(str)
    incomplete = table.mask(np.random.default_rng(0).random(table.shape) < 0.2)
    filled = pd.read_csv(
        write_file(
            run_expecting_success(
                "predict", FIXTURE_DIRECTORY / f"{dist}.json", write_csv(incomplete), "--impute"
            ).out_bytes
        ),
        dtype=str,
    )
    assert filled[table.columns].notna().all(axis=None)
    assert filled[table.columns].where(incomplete.notna()).equals(incomplete)


def test_diagonal_e_step_with_missing_values_survives_pickling():
    model = build_model(ModelSpec.from_families(dict.fromkeys("ab", "normal"), covariance="diag"))
    params = model.distribution.initialize_params(np.zeros((1, 1, 2)), np.ones((1, 1, 2)))
    step = EStep(model, {"weight": np.ones((1, 1)), **params})
    rows = Rows(np.array([[1.0, np.nan], [2, 3]]), has_missing=True)
    unpickled = pickle.loads(pickle.dumps(step))
    assert unpickled.compute_posterior(rows).log_density == approx(
        step.compute_posterior(rows).log_density
    )


def test_a_very_wide_diagonal_fit_is_saved_without_its_matrix():
    path = write_csv(np.random.default_rng(0).normal(size=(12, 600)))
    record = run_fit("gmm", path, "--covariance", "diag", "-k", 1, "-o", "fit.json")
    assert "covariance" not in record["components"][0]
    scored = run_expecting_success("predict", "fit.json", path).table
    assert scored.log_density.sum() == approx(record["log_likelihood"])
