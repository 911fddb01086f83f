"""The loop and the E-step, called directly."""

import numpy as np
import pytest
from pytest import approx
from scipy.special import logsumexp
from scipy.stats import norm

from emcli.em.dataset import Dataset
from emcli.em.estep import e_step
from emcli.em.evaluation import predict
from emcli.em.loop import BatchedEM
from emcli.rows import Rows
from emcli.spec.model import ModelSpec, build_model
from tests.support import draw_clusters

pytestmark = pytest.mark.usefixtures("quiet_numpy")


@pytest.fixture
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def make_problem(x, k, structure):
    model = build_model(
        ModelSpec.from_families(dict.fromkeys("abcd"[: x.shape[1]], "normal"), covariance=structure)
    )
    start = model.distribution.initialize_params(x[None, :k], np.tile(x.var(0), (1, k, 1)))
    return model, Dataset.from_rows(Rows(x.T.copy())), {"weight": np.full((1, k), 1 / k), **start}


@pytest.mark.parametrize("separation", [0, 3, 15, 60])
def test_long_tile_likelihood_matches_scipy(separation):
    x = np.random.default_rng(0).normal(np.arange(10_007) % 3 * separation)[:, None]
    model, data, params = make_problem(x, 3, "full")
    params["covariance"][:] = 1
    expected = logsumexp(norm.logpdf(x, x[:3, 0]) - np.log(3), 1).sum()
    assert e_step(model, params, data)["log_likelihood"][0] == approx(expected, rel=1e-12)


@pytest.mark.parametrize("structure", ["VEI", "EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV"])
def test_the_feasible_gradient_vanishes_at_a_constrained_optimum(structure):
    model, data, start = make_problem(draw_clusters(300, 3, 2, seed=2, apart=2), 2, structure)
    em = BatchedEM(model, data, start)
    while not em.has_converged(1e-12)[0]:
        em.take_step()
    stats = e_step(model, em.params, data)
    feasible = model.compute_feasible_gradient(em.params, stats, model.maximize(em.params, stats))
    assert np.abs(model.compute_gradient(em.params, stats)["covariance"]).max() > 0.1
    assert np.abs(feasible["covariance"]).max() < 1e-3


def test_run_fails_when_every_step_lowers_the_objective(monkeypatch):
    em = BatchedEM(*make_problem(draw_clusters(100, 2, 2), 2, "full"))
    monkeypatch.setattr(em.model, "add_prior", lambda params, stats: (stats, -1e6))
    for _ in range(30):
        em.take_step()
        assert not em.has_moved[0]
    assert em.has_failed[0]


def test_predict_ignores_the_row_ids_of_cached_tiles():
    """A wide block is split into tiles, which its cache holds with their original IDs."""
    x = np.random.default_rng(0).normal(size=(1, 60_000))
    model = build_model(ModelSpec.from_families({"x": "normal"}))
    params = model.distribution.initialize_params(np.arange(8.0)[None, :, None], np.ones((1, 8, 1)))
    params["weight"] = np.full((1, 8), 1 / 8)
    data = Dataset.from_rows(Rows(x, row_ids=np.arange(60_000) + 2))
    expected = e_step(model, params, data)["log_likelihood"].item()
    (prediction,) = data.map_blocks(lambda rows: predict(model, params, rows, impute=False))
    assert prediction.log_density.sum() == approx(expected)
