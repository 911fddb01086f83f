"""A scikit-learn estimator for emcli's mixture models. It requires the `sklearn` extra."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from emcli import api
from emcli.errors import EmcliError, import_extra
from emcli.rows import Array

import_extra("sklearn", "sklearn", "emcli.sklearn")

from sklearn.base import BaseEstimator, DensityMixin  # noqa: E402
from sklearn.exceptions import ConvergenceWarning  # noqa: E402
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data  # noqa: E402

_SCORE_PREFIX = "emcli_"  # avoids a collision with a feature named component or p_1
_PARAMETER_BY_KEYWORD = {"k": "n_components", "seed": "random_state"}


def _rename_keywords(message: str) -> str:
    """Replace the keywords of `emcli.fit` in `message` with the estimator's parameter names."""
    pattern = r"(?<![\w'])(k|seed)(?=[=`])"
    return re.sub(pattern, lambda match: _PARAMETER_BY_KEYWORD[match[0]], message)


class MixtureModel(DensityMixin, BaseEstimator):  # type: ignore[misc]  # sklearn is untyped
    """A mixture model of numeric features, which may contain NaN.

    `n_components` is `k` in `emcli.fit`: an integer, a range, or "auto". `random_state` is an
    integer, a RandomState, or None for NumPy's global one. The other parameters are keywords of
    `emcli.fit`. With `noise`, the noise is the last component.

    Fitted attributes: `fit_` (the `emcli.Fit`), `n_components_`, `weights_`, `converged_`,
    `n_iter_`, `n_features_in_` and, for a DataFrame, `feature_names_in_`.
    """

    def __init__(
        self,
        n_components: int | range | str = "auto",
        *,
        dist: str | Mapping[str, str] = "normal",
        covariance: Sequence[str] | None = None,
        criterion: str | None = None,
        prior: bool = False,
        noise: bool = False,
        starts: int | None = None,
        tol: float | None = None,
        max_iter: int | None = None,
        threads: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.n_components = n_components
        self.dist = dist
        self.covariance = covariance
        self.criterion = criterion
        self.prior = prior
        self.noise = noise
        self.starts = starts
        self.tol = tol
        self.max_iter = max_iter
        self.threads = threads
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit every feature of `X`, of shape (n_samples, n_features). `y` is ignored."""
        frame = self._validate_features(X, reset=True)
        keywords = self.get_params()
        keywords["k"], keywords["seed"] = keywords.pop("n_components"), self._draw_seed()
        del keywords["random_state"]
        try:
            # Point masses would make the scores of different fits incomparable.
            self.fit_ = api.fit(frame, columns="*", keep_rows=True, masses="none", **keywords)
        except EmcliError as error:
            raise ValueError(_rename_keywords(str(error))) from error
        components = [*self.fit_.components, *([self.fit_.noise] if self.noise else [])]
        self.weights_ = np.array([component["weight"] for component in components])
        self.n_components_ = self.fit_.k
        self.converged_, self.n_iter_ = self.fit_.converged, max(self.fit_.iterations, 1)
        if not self.converged_ and self.tol != 0:
            warnings.warn("EM did not converge. Raise max_iter or tol.", ConvergenceWarning, 2)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> Array:
        """Fit `X`, and return the component of each of its rows."""
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> Array:
        """Return the index, from 0, of the most probable component of each row of `X`."""
        return self.predict_proba(X).argmax(1)

    def predict_proba(self, X: Any) -> Array:
        """Return the posterior probabilities of `X`, of shape (n_samples, len(weights_))."""
        return self._score_rows(X)[0]

    def score_samples(self, X: Any) -> Array:
        """Return the log-density of each row of `X`, with missing values marginalized out."""
        return self._score_rows(X)[1]

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log-density of the rows of `X`."""
        return float(self.score_samples(X).mean())

    def bic(self, X: Any) -> float:
        """Return the Bayesian information criterion on `X`. Lower is better."""
        log_densities = self.score_samples(X)
        return self.fit_.n_parameters * math.log(len(log_densities)) - 2 * log_densities.sum()

    def aic(self, X: Any) -> float:
        """Return the Akaike information criterion on `X`. Lower is better."""
        return -2 * self.score_samples(X).sum() + 2 * self.fit_.n_parameters

    def sample(self, n_samples: int = 1) -> tuple[Array, Array]:
        """Return `n_samples` rows drawn from the model, and the component index of each."""
        check_is_fitted(self)
        try:
            rows = self.fit_.simulate(n_samples, seed=self._draw_seed(), labels=True)
        except EmcliError as error:
            raise ValueError(str(error)) from error
        labels = rows.iloc[:, -1].to_numpy(object)
        components = np.where(labels == "noise", len(self.weights_), labels).astype(np.intp) - 1
        return rows.iloc[:, :-1].to_numpy(float), components

    def _draw_seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _validate_features(self, X: Any, reset: bool) -> pd.DataFrame:
        array = validate_data(
            self,
            X,
            reset=reset,
            dtype=np.float64,
            ensure_all_finite="allow-nan",
            ensure_min_samples=2 if reset else 1,
        )
        default_names = [f"x{index}" for index in range(array.shape[1])]
        return pd.DataFrame(array, columns=getattr(self, "feature_names_in_", default_names))

    def _score_rows(self, X: Any) -> tuple[Array, Array]:
        """Return the posterior probabilities and the log-densities of the rows of `X`."""
        check_is_fitted(self)
        frame = self._validate_features(X, reset=False)
        try:
            scored = self.fit_.predict(frame, prefix=_SCORE_PREFIX)
        except EmcliError as error:
            raise ValueError(str(error)) from error
        scores = scored.iloc[:, frame.shape[1] + 1 :].to_numpy(float, copy=True)
        probabilities, log_densities = scores[:, :-1], scores[:, -1]
        if len(self.weights_) > self.n_components_:
            probabilities = np.c_[probabilities, (1 - probabilities.sum(1)).clip(0)]
        # A row is unscored if all its values are missing, or if its density underflows.
        is_unscored = np.isnan(log_densities)
        probabilities[is_unscored] = self.weights_
        log_densities[is_unscored] = np.where(frame[is_unscored].isna().all(axis=1), 0, -np.inf)
        return probabilities, log_densities
