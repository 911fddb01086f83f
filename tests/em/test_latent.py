"""Likelihoods and posteriors of dependent rows, against enumeration and plain recursions."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

from emcli.data.units import number_steps
from emcli.distributions.design import Design
from emcli.distributions.parameters import ParamLayout, concatenate_batches
from emcli.em import dataset, markov
from emcli.em.dataset import Dataset
from emcli.em.estep import EStep, e_step
from emcli.em.forward_backward import follow_maps
from emcli.em.viterbi import ViterbiPath
from emcli.rows import COVARIATES, STEP, SUBJECT, Rows
from emcli.spec.model import ModelSpec, build_model
from emcli.spec.schema import Covariate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def make_spec(**fields):
    spec = ModelSpec.from_families({"x": "normal"})
    return replace(spec, schema=spec.schema._replace(**fields))


CHAIN = build_model(make_spec(is_markov=True))


def draw_chain_params(rng, k, zero_rate=0.0, spacing=1.0):
    transitions = rng.dirichlet(np.ones(k), k) * (rng.random((k, k)) >= zero_rate) + np.eye(k)
    return {
        "weight": np.full((1, k), 1 / k),
        "transitions": (transitions / transitions.sum(1, keepdims=True))[None],
        "initial_probabilities": rng.dirichlet(np.ones(k), 1),
        "mean": spacing * np.arange(k, dtype=float)[None, :, None],
        "covariance": rng.uniform(0.5, 2, (1, k, 1)),
    }


def make_sequences(x, lengths):
    arrays = {SUBJECT: np.arange(len(lengths)).repeat(lengths) * 1.0, STEP: np.zeros(len(x))}
    return number_steps(Rows(x[None], None, arrays, np.arange(len(x)), bool(np.isnan(x).any())))


def compute_log_densities(params, x):
    sds = np.sqrt(params["covariance"][0])
    return np.nan_to_num(stats.norm.logpdf(x, params["mean"][0], sds), nan=0)


@pytest.mark.parametrize("seed", range(12))
def test_chain_matches_enumeration(seed):
    rng, k = np.random.default_rng(seed), 2 + seed % 2
    lengths = [[1], [7], [3, 1, 3], [1, 1, 4], [5, 2], [6]][seed // 2]
    params, m = draw_chain_params(rng, k, zero_rate=seed % 3 / 4), sum(lengths)
    x = np.where((rng.random(m) < 0.2) & (m > 1), np.nan, rng.normal(1, 2, m))
    rows, paths = make_sequences(x, lengths), np.array([*product(range(k), repeat=m)])
    is_start = rows.arrays[STEP] == 0
    previous = np.roll(paths, 1, 1)
    priors = np.where(
        is_start,
        params["initial_probabilities"][0][paths],
        params["transitions"][0][previous, paths],
    )
    logs = (np.log(priors) + compute_log_densities(params, x)[paths, np.arange(m)]).sum(1)
    posterior, states = special.softmax(logs), np.eye(k)

    result = e_step(CHAIN, params, Dataset.from_rows(rows))
    assert result["log_likelihood"] == approx([special.logsumexp(logs)])
    pairs = np.einsum("p,t,pti,ptj->ij", posterior, ~is_start, states[previous], states[paths])
    assert result["transitions"][0] == approx(pairs)
    marginals = np.einsum("p,ptk->kt", posterior, states[paths])
    assert result["initial_probabilities"][0] == approx(marginals @ is_start)
    assert EStep(CHAIN, params).compute_posterior(rows).resp[0] == approx(marginals)
    path = ViterbiPath(CHAIN, params, Dataset.from_rows(rows)).collect_states()
    assert logs[(paths == path).all(1)] == approx([logs.max()])


def run_plain_recursion(params, x, add):
    """Return the log forward variables (m, k), one row at a time."""
    logs, log_transitions = compute_log_densities(params, x).T, np.log(params["transitions"][0])
    forward = [np.log(params["initial_probabilities"][0]) + logs[0]]
    for row in logs[1:]:
        forward.append(add.reduce(forward[-1][:, None] + log_transitions) + row)
    return np.array(forward)


@pytest.mark.parametrize(
    ("zero_rate", "spacing"), [(0, 1), (0, 0.01), (0, 60), (0.7, 1), (0.7, 60)]
)
def test_blocks_of_a_long_sequence_agree_with_the_plain_recursion(zero_rate, spacing, monkeypatch):
    rng = np.random.default_rng(1)
    params = draw_chain_params(rng, 3, zero_rate, spacing)
    x = rng.normal(spacing * rng.integers(3, size=50).repeat(31))
    rows = make_sequences(x, [len(x)])
    whole = e_step(CHAIN, params, Dataset.from_rows(rows))
    expected = special.logsumexp(run_plain_recursion(params, x, np.logaddexp)[-1])
    assert whole["log_likelihood"] == approx([expected], rel=1e-12)

    monkeypatch.setattr(dataset, "MAX_SMALL_VALUES", 300)
    monkeypatch.setattr(dataset, "MAX_SEQUENCE_BLOCK_VALUES", 300)
    monkeypatch.setattr(dataset, "MIN_SEQUENCE_BLOCK_ROWS", 1)
    monkeypatch.setattr(markov, "WINDOW_ROWS", 8)
    data = Dataset.from_rows(rows)
    assert len(data.collect_blocks()) == 6
    in_blocks = e_step(CHAIN, concatenate_batches([params, params]), data)
    for key in ("log_likelihood", "transitions", "initial_probabilities", "first"):
        assert in_blocks[key][1] == approx(whole[key][0], rel=1e-8, abs=1e-8)

    path = ViterbiPath(CHAIN, params, data).collect_states()
    score = compute_log_densities(params, x)[path, np.arange(len(x))].sum()
    score += np.log(
        np.r_[
            params["initial_probabilities"][0, path[0]],
            params["transitions"][0, path[:-1], path[1:]],
        ]
    ).sum()
    assert score == approx(run_plain_recursion(params, x, np.maximum)[-1].max(), rel=1e-12)


@pytest.mark.parametrize("m", [1, 2, 3, 8, 101])
def test_follow_maps(m):
    maps, state, expected = np.random.default_rng(m).integers(4, size=(m, 4)), 2, []
    for row in maps:
        expected.append(state := row[state])
    assert follow_maps(maps, 2).tolist() == expected


def make_growth_problem(random_effects):
    rng, sizes = np.random.default_rng(0), [1, 4, 2, 6]
    t, x = rng.normal(3, 2, (2, 13))
    x[3] = np.nan
    arrays = {SUBJECT: np.arange(4.0).repeat(sizes), COVARIATES: t[None]}
    spec = make_spec(
        subject="id", location_covariates=(Covariate("t"),), random_effects=random_effects
    )
    model = build_model(
        replace(spec, design=Design(COVARIATES, ("t",), np.ones(1), np.full((1, 1), 4)))
    )
    q = len(random_effects)
    public = {
        "coefficients": np.array([[[1.0, 0.5], [3, -0.2]]]),
        "sd": np.array([[[1.0], [2]]]),
        "random_covariance": np.tile(np.array([[2, 0.3], [0.3, 0.5]])[:q, :q], (1, 2, 1, 1)),
    }
    params = {"weight": np.array([[0.3, 0.7]])} | model.distribution.from_public_params(public)
    return model, params, public, Rows(x[None], None, arrays, has_missing=True)


@pytest.mark.parametrize("random_effects", [(), ("intercept",), ("intercept", "t")])
def test_subjects_match_the_multivariate_normal(random_effects):
    model, params, public, rows = make_growth_problem(random_effects)
    expected = 0
    for subject in range(4):
        own = rows.take((rows.arrays[SUBJECT] == subject) & ~np.isnan(rows.x[0]))
        design = np.c_[np.ones(own.size), own.arrays[COVARIATES].T]
        z = design[:, : len(random_effects)]
        shared = z @ public["random_covariance"][0, 0] @ z.T
        densities = [
            stats.multivariate_normal(design @ beta, shared + sd**2 * np.eye(own.size)).pdf(
                own.x[0]
            )
            for beta, sd in zip(public["coefficients"][0], public["sd"][0], strict=True)
        ]
        expected += np.log(params["weight"][0] @ densities)
    assert e_step(model, params, Dataset.from_rows(rows))["log_likelihood"] == approx([expected])
    assert EStep(model, params).compute_posterior(rows).log_density.sum() == approx(expected)


@pytest.mark.parametrize("kind", ["chain", "subjects", "random effects"])
def test_gradient_matches_finite_differences(kind):
    rng = np.random.default_rng(0)
    model, params, rows = (
        CHAIN,
        draw_chain_params(rng, 3),
        make_sequences(rng.normal(size=30), [9, 21]),
    )
    if kind != "chain":
        model, params, _, rows = make_growth_problem(
            ("intercept", "t") if kind != "subjects" else ()
        )
    data, layout = Dataset.from_rows(rows), ParamLayout(params)
    size, to_params = model.make_local_coordinates(params, 100, rows)
    up, down = (to_params(sign * 1e-5 * np.eye(size)) for sign in (1, -1))
    expected = np.subtract(*(e_step(model, each, data)["log_likelihood"] for each in (up, down)))
    gradient = layout.flatten(model.compute_gradient(params, e_step(model, params, data)))[0]
    assert size == model.count_parameters(params["weight"].size)
    assert (layout.flatten(up) - layout.flatten(down)) @ gradient == approx(
        expected, rel=1e-5, abs=1e-12
    )
