"""Every distribution and combinator, called directly and compared with independent results."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import logsumexp

from emcli.distributions import REGISTRY, get_family, takes_trials
from emcli.distributions.parameters import (
    ParamLayout,
    concatenate_batches,
    select_members,
    sum_stats,
)
from emcli.em.dataset import Dataset
from emcli.em.estep import EStep, e_step
from emcli.em.evaluation import predict
from emcli.em.model import Mixture
from emcli.em.stack import Stack
from emcli.results.parameters import from_components, to_components
from emcli.rows import EXPOSURE, Rows
from emcli.spec.model import ModelSpec, build_model
from emcli.spec.schema import ColumnSpec, DataSchema
from tests import oracle

K, LEVELS = 2, ("u", "v", "w")


class Case(NamedTuple):
    names: str  # of the columns a, b, c and so on
    masses: str = ""
    logged: str = ""
    covariance: str = "full"
    has_exposure: bool = False
    has_noise: bool = False


CASES = {name: Case(f"{name} {name}") for name in REGISTRY} | {
    "diagonal normal": Case("normal normal", covariance="diag"),
    "poisson, exposure": Case("poisson poisson", has_exposure=True),
    "negbin, exposure": Case("negbin negbin", has_exposure=True),
    "product": Case("normal poisson categorical normal gamma"),
    "logarithms": Case("normal normal normal", logged="a c"),
    "diagonal logarithms": Case("normal normal", logged="b", covariance="diag"),
    "masses": Case("normal normal normal", "a=0 a=5 c=1"),
    "diagonal masses": Case("normal normal", "b=0", covariance="diag"),
    "masses, logarithms": Case("normal normal", "a=0", "a"),
    "masses, t": Case("t t", "b=0"),
    "masses, weibull": Case("weibull weibull", "a=0"),
    "masses, lognormal": Case("lognormal lognormal", "b=0"),
    "masses, beta": Case("beta beta", "a=0 a=1"),
    "inflated poisson": Case("poisson poisson", "a=0 b=0 b=2"),
    "inflated poisson, exposure": Case("poisson poisson", "a=0 b=0", has_exposure=True),
    "inflated negbin": Case("negbin negbin", "b=0"),
    "inflated negbin, exposure": Case("negbin negbin", "a=0 a=1", has_exposure=True),
    "inflated binomial": Case("binomial binomial", "a=0"),
    "inflated betabinomial": Case("betabinomial betabinomial", "a=0"),
    "point mass": Case("gamma", "a=0"),
    "point mass, counts": Case("poisson", "a=0", has_exposure=True),
    "noise": Case("normal normal", has_noise=True),
    "all at once": Case("normal negbin normal categorical", "a=0 b=0", "a", "full", True, True),
}
for_each_case = pytest.mark.parametrize("name", CASES)
with_and_without_missing = pytest.mark.parametrize(
    "has_missing", [False, True], ids=["complete", "missing"]
)


@pytest.fixture(autouse=True)
def _ignore_float_errors():
    with np.errstate(all="ignore"):
        yield


class Example(NamedTuple):
    model: Mixture
    params: dict
    rows: Rows
    spec: ModelSpec


def build_spec(case):
    names = dict(zip("abcde", case.names.split(), strict=False))
    masses = [text.split("=") for text in case.masses.split()]
    columns = tuple(
        ColumnSpec(
            column,
            distribution=name,
            levels=LEVELS if name == "categorical" else (),
            is_logged=column in case.logged.split(),
            masses=tuple(float(value) for owner, value in masses if owner == column),
        )
        for column, name in names.items()
    )
    return ModelSpec(
        DataSchema(columns),
        case.covariance,
        trials=6 if any(map(takes_trials, names.values())) else 1,
    )


def draw_column(name, is_logged, n, rng):
    if name in ("poisson", "negbin"):
        return rng.negative_binomial(2, 0.4, n)
    if name in ("bernoulli", "binomial", "categorical"):
        return rng.binomial({"bernoulli": 1, "binomial": 6, "categorical": 2}[name], 0.4, n)
    if name == "betabinomial":
        return rng.binomial(6, rng.beta(2, 3, n))
    if name == "beta":
        return rng.beta(2, 3, n)
    if name in ("normal", "t") and not is_logged:
        return rng.normal(2, 1, n)
    return rng.gamma(5, 0.5, n)


@cache
def build_example(name, has_missing=False, n=60):
    """Return rows, and the parameters after one M-step from random responsibilities."""
    case, rng = CASES[name], np.random.default_rng(0)
    spec = build_spec(case)
    columns = spec.families.items()
    x = np.array([draw_column(family, c in spec.logged, n, rng) for c, family in columns], float)
    for column, value in spec.masses:
        x[spec.columns.index(column), rng.random(n) < 0.2] = value
    arrays = {EXPOSURE: rng.uniform(0.5, 2, n)} if case.has_exposure else {}
    rows = Rows(x, arrays=arrays)

    model = build_model(replace(spec, noise_range=(x.min(1), x.max(1))) if case.has_noise else spec)
    components, shape = K + model.extras.size, (1, K, model.distribution.n_coordinates)
    params = model.distribution.initialize_params(np.full(shape, 0.5), np.ones(shape))
    params["weight"] = np.full((1, components), 1 / components)
    resp = rng.dirichlet(np.full(components, 0.3), n).T[None]
    params = model.maximize(params, EStep(model, params).compute_statistics_given(rows, resp))
    if has_missing and len(x) > 1:
        is_missing = (rng.random(x.shape) < 0.25) & (np.arange(len(x))[:, None] != np.arange(n) % 2)
        rows = rows.with_values(np.where(is_missing, np.nan, x), has_missing=True)
    return Example(model, params, rows, spec)


def compute_log_joint(model, params, rows):
    return EStep(model, params).compute_log_joint(rows)


@pytest.mark.parametrize(
    "name",
    [
        "normal",
        "diagonal normal",
        "lognormal",
        "logarithms",
        "categorical",
        "binomial",
        "beta",
        "exponential",
        "poisson, exposure",
    ],
)
def test_each_run_of_a_stack_has_the_statistics_of_its_own_rows(name):
    model, params, rows, _ = build_example(name)
    data = [rows.take(slice(25)), rows.take(slice(20, None))._replace(weights=np.arange(1.0, 41))]
    centers = np.array([model.distribution.compute_coordinates(each).mean(1) for each in data])
    owners = np.array([1, 0, 1])
    stack = Stack.from_rows(model.distribution, data, centers).with_owners(owners)
    assert model.is_linear
    stats = e_step(model, select_members(params, [0, 0, 0]), stack)
    for run, owner in enumerate(owners):
        for key, expected in e_step(model, params, Dataset.from_rows(data[owner])).items():
            assert stats[key][run] == approx(expected[0])


def compute_scipy_log_joint(name, rows):
    """Return the log joint densities (components, m), from the saved parameters."""
    model, params, _, spec = build_example(name)
    blocks = model.distribution.blocks
    components = to_components(model, model.to_public_params(params), range(K + model.extras.size))
    for component, value in zip(components[K:], model.extras.masses, strict=False):
        component |= {"point_mass": True, "point": value}
    record = {
        "distribution": model.distribution.name,
        "columns": list(spec.columns),
        "blocks": [
            {"distribution": b.distribution.name, "columns": list(b.distribution.columns)}
            for b in blocks
        ],
        "masses": [mass._asdict() for block in blocks for mass in block.masses],
        "log": spec.logged,
        "trials": spec.trials,
        "components": components[: K + len(model.extras.masses)],
    }
    table = pd.DataFrame(rows.x.T, columns=spec.columns)
    for column in spec.levels:
        table[column] = table[column].map(dict(enumerate(LEVELS)))
    if rows.arrays:
        record["exposure"], table["time"] = "time", rows.arrays[EXPOSURE]
    densities = [oracle.log_density(record, c, table) for c in record["components"]]
    if noise := model.extras.noise:
        record["noise"] = {"low": noise.low, "high": noise.high}
        densities.append(oracle.noise_log_density(record, table))
    return np.log(params["weight"].T) + densities


@for_each_case
@with_and_without_missing
def test_log_densities_match_scipy(name, has_missing):
    model, params, rows, _ = build_example(name, has_missing)
    expected = compute_scipy_log_joint(name, rows)
    np.testing.assert_allclose(compute_log_joint(model, params, rows)[0], expected, rtol=1e-9)


@for_each_case
@with_and_without_missing
def test_gradient_matches_finite_differences(name, has_missing):
    model, params, rows, _ = build_example(name, has_missing)
    coordinates = model.make_local_coordinates(params, rows.size, rows)
    layout = ParamLayout(params)
    assert coordinates.size == model.count_parameters(K)
    steps = 1e-4 * np.eye(coordinates.size)
    up, down = coordinates.to_params(steps), coordinates.to_params(-steps)
    above, below = (EStep(model, p).compute_statistics(rows)["log_likelihood"] for p in (up, down))
    gradient = model.compute_gradient(params, EStep(model, params).compute_statistics(rows))
    displacements = layout.flatten(up) - layout.flatten(down)
    assert displacements @ layout.flatten(gradient)[0] == approx(above - below, rel=1e-5, abs=1e-9)


@for_each_case
@with_and_without_missing
def test_statistics_are_additive_and_weights_equal_repeats(name, has_missing):
    model, params, rows, _ = build_example(name, has_missing)
    step, counts = EStep(model, params), np.arange(rows.size) % 3 + 1
    weighted = step.compute_statistics(rows._replace(weights=counts.astype(float)))
    pieces = rows.take(np.arange(rows.size).repeat(counts)).split(35)
    summed = sum_stats(
        step.compute_statistics(block) for piece in pieces for block in piece.split_by_pattern()
    )
    assert summed.keys() == weighted.keys()
    for key in weighted:
        if not key.endswith("value/count"):  # a block's count under zero inflation is never read
            np.testing.assert_allclose(summed[key], weighted[key], 1e-9, 1e-9, err_msg=key)


@for_each_case
@with_and_without_missing
def test_m_step_increases_q(name, has_missing):
    model, params, rows, _ = build_example(name, has_missing)
    for _ in range(8):
        before = compute_log_joint(model, params, rows)
        resp = np.exp(before - logsumexp(before, 1, keepdims=True))
        params = model.maximize(params, EStep(model, params).compute_statistics(rows))
        gains = resp * (compute_log_joint(model, params, rows) - before)
        assert gains[resp > 0].sum() > -1e-10


@for_each_case
def test_nan_batch_member_does_not_affect_others(name):
    model, params, rows, _ = build_example(name, True)
    batch = concatenate_batches([{key: value * np.nan for key, value in params.items()}, params])
    alone, together = (
        model.maximize(p, EStep(model, p).compute_statistics(rows)) for p in (params, batch)
    )
    for key, value in select_members(together, [1]).items():
        np.testing.assert_allclose(value, alone[key], rtol=1e-8)


@for_each_case
def test_draws_match_moments(name):
    model, params, _, spec = build_example(name)
    n, distribution = 20_000, model.distribution
    template = Rows(np.empty((distribution.d, n)))
    x = model.draw(params, np.random.default_rng(1), template, np.ones(n, int))
    mean, variance = (moment[0, 1] for moment in distribution.compute_moments(params))
    assert (np.abs(x.mean(1) - mean) < 5 * x.std(1) / np.sqrt(n)).all()
    if "t" not in spec.families.values():  # whose `compute_moments` gives the scale
        assert x.var(1) == approx(variance, rel=0.08)


def test_noise_draws_match_its_mean_and_bounds():
    noise = build_example("all at once").model.extras.noise
    x = noise.draw(np.random.default_rng(1), 20_000)
    assert x.mean(1)[:3] == approx(noise.get_mean()[:3], rel=0.03)
    assert ((noise.low <= x.T) & (x.T <= noise.high)).all()
    assert np.mean(x[0] == 0) == approx(0.5, abs=0.02)
    assert set(x[3]) == {0, 1, 2}


def make_quadrature_grid(spec, column):
    """Return quadrature nodes and weights that cover the support of `column`."""
    name = spec.families[column]
    support = get_family(name).support
    if support.is_discrete:
        values = np.arange({"bernoulli": 2, "categorical": 3}.get(name, 150), dtype=float)
        return values, np.ones(len(values))
    if name == "beta":
        edges = (1 - np.cos(np.linspace(0, np.pi, 1500))) / 2
    elif name in ("normal", "t", "gumbel") and column not in spec.logged:
        edges = 2 + np.sinh(np.linspace(-5, 5, 1500))
    else:
        edges = np.geomspace(1e-5, 100, 1500)
    masses = [mass.value for mass in spec.masses if mass.column == column]
    return np.r_[(edges[1:] + edges[:-1]) / 2, masses], np.r_[np.diff(edges), np.ones(len(masses))]


@pytest.mark.parametrize("name", [name for name in CASES if " " in CASES[name].names])
def test_imputed_value_is_the_conditional_mean(name):
    model, params, rows, spec = build_example(name)
    for j, column in enumerate(spec.columns):
        values, lengths = make_quadrature_grid(spec, column)
        completions = rows.take(np.full(len(values), j))
        completions.x[j] = values
        joint = np.exp(compute_log_joint(model, params, completions)[0]) * lengths
        if noise := model.extras.noise:  # it is evaluated outside its bounds, but has no mass there
            joint[-1] *= (noise.low[j] <= values) & (values <= noise.high[j])
        probabilities = np.nan_to_num(joint).sum(0)

        incomplete = completions.take(np.array([0]))._replace(has_missing=True)
        incomplete.x[j] = np.nan
        prediction = predict(model, params, incomplete, impute=True)
        assert np.exp(prediction.log_density[0]) == approx(probabilities.sum(), rel=2e-3)
        mean = (
            probabilities.argmax()
            if column in spec.levels
            else values @ probabilities / probabilities.sum()
        )
        assert prediction.imputed[j, 0] == approx(mean, rel=3e-3)


@for_each_case
def test_public_parameters_round_trip(name):
    model, params, _, _ = build_example(name)
    components = to_components(model, model.to_public_params(params), range(K))
    restored = model.distribution.from_public_params(
        from_components(model.distribution, components)
    )
    assert restored.keys() == params.keys() - {"weight"}
    for key, value in restored.items():
        np.testing.assert_allclose(value, params[key], rtol=1e-12)
