"""The scikit-learn estimator."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from emcli.sklearn import MixtureModel
from tests.support import FAITHFUL

GEYSER = pd.read_csv(FAITHFUL)


def test_estimator_checks():
    results = check_estimator(MixtureModel(2, starts=2), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


def test_scores_match_gaussian_mixture():
    model = MixtureModel(2, starts=2).fit(GEYSER)
    expected = GaussianMixture(2, reg_covar=0, tol=1e-12, random_state=0).fit(GEYSER)
    order = expected.means_[:, 0].argsort()
    assert model.weights_ == approx(expected.weights_[order], abs=1e-4)
    assert model.predict_proba(GEYSER) == approx(expected.predict_proba(GEYSER)[:, order], abs=1e-3)
    assert order[model.predict(GEYSER)].tolist() == expected.predict(GEYSER).tolist()
    for method in ("score", "score_samples", "aic", "bic"):
        assert getattr(model, method)(GEYSER) == approx(getattr(expected, method)(GEYSER), abs=1e-2)
    assert model.fit_.columns == list(GEYSER)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), MixtureModel(starts=2))
    search = GridSearchCV(pipeline, {"mixturemodel__n_components": [1, 2]}, cv=2).fit(GEYSER)
    assert search.best_params_ == {"mixturemodel__n_components": 2}
    assert np.bincount(search.predict(GEYSER)).tolist() == [97, 175]


def test_missing_values_are_marginalized():
    model = MixtureModel(1).fit(GEYSER.to_numpy())
    expected = norm.logpdf(60, GEYSER.waiting.mean(), GEYSER.waiting.std(ddof=0))
    rows = [[np.nan, 60], [np.nan, np.nan], [1e200, 1e200]]
    assert model.score_samples(rows) == approx([expected, 0, -np.inf])
    assert model.predict_proba(rows).tolist() == [[1], [1], [1]]


def test_noise_is_the_last_component():
    rows = np.r_[GEYSER.to_numpy(), [[9, 20], [-4, 140]]]
    model = MixtureModel(2, noise=True, starts=2).fit(rows)
    assert model.predict(rows[-2:]).tolist() == [2, 2]
    assert model.predict_proba(rows).sum(1) == approx(1)
    samples, components = model.sample(5000)
    assert np.bincount(components) / 5000 == approx(model.weights_, abs=0.02)
    assert samples[components == 1].mean(0) == approx(model.fit_.components[1]["mean"], rel=0.01)


def test_samples_keep_the_order_of_mixed_type_features():
    rng = np.random.default_rng(0)
    rows = np.c_[rng.normal(50, 1, 200), rng.poisson(3, 200), rng.normal(-50, 1, 200)]
    model = MixtureModel(1, dist={"x0": "normal", "x1": "poisson", "x2": "normal"}).fit(rows)
    assert model.sample(500)[0].mean(0) == approx(rows.mean(0), abs=0.3)


def test_errors_and_warnings_follow_scikit_learn():
    with pytest.raises(ValueError, match="covariance='round'"):
        MixtureModel(2, covariance="round").fit(GEYSER)
    with pytest.raises(ValueError, match=r"^n_components=0: "):
        MixtureModel(0).fit(GEYSER)
    with pytest.raises(ValueError, match=r"^random_state=-1: "):
        MixtureModel(1, random_state=-1).fit(GEYSER)
    with pytest.warns(ConvergenceWarning):
        MixtureModel(3, starts=2, max_iter=1).fit(GEYSER)
