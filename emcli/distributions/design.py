"""The design matrix of a linear predictor, and the Fisher scoring step for its coefficients.

Covariates are centered and whitened internally, so that their units and offsets do not affect the
fit. Coefficients are converted to the data's units only for output.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from emcli.distributions.parameters import TINY
from emcli.rows import Array, Rows

INTERCEPT = "intercept"
MAX_PAIRED_TERMS = 12  # with more, the pairwise products use too much memory
RIDGE = 1e-13  # relative to the trace; leaves a coefficient without data unchanged
MAX_LINK_STEP = 5.0  # from 0, on a log or logit scale


class Design:
    """An intercept and p terms, each a numeric covariate or the indicator of a level."""

    def __init__(
        self,
        source: str,
        terms: tuple[str, ...],
        mean: Array | None = None,
        covariance: Array | None = None,
    ) -> None:
        """`source` is the key in `Rows.arrays`. The default moments leave the terms unscaled."""
        self.source, self.terms, self.size = source, terms, 1 + len(terms)
        self.mean = np.zeros(len(terms)) if mean is None else mean
        covariance = np.eye(len(terms)) if covariance is None else covariance
        self.sd = np.sqrt(np.diag(covariance))
        self._root = np.linalg.cholesky(covariance / np.outer(self.sd, self.sd))
        self._whitener = np.linalg.inv(self._root) / self.sd

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the coefficients."""
        return (INTERCEPT, *self.terms)

    def get_terms(self, rows: Rows) -> Array:
        """Return the terms (p, m) in the data's units, or their means if `rows` has none."""
        if self.source in rows.arrays:
            return rows.arrays[self.source]
        return self.mean[:, None].repeat(rows.size, 1)

    def build_matrix(self, rows: Rows) -> Array:
        """Return the design matrix (1 + p, m): ones and the whitened terms."""
        return rows.get_cached(self._build_matrix)

    def _build_matrix(self, rows: Rows) -> Array:
        whitened = self._whitener @ (self.get_terms(rows) - self.mean[:, None])
        return np.vstack([np.ones(rows.size), whitened])

    def compute_linear_predictor(self, coefficients: Array, rows: Rows) -> Array:
        """Return the linear predictor (..., m) for `coefficients` (..., 1 + p)."""
        flat = coefficients.reshape(-1, self.size) @ self.build_matrix(rows)
        return flat.reshape(*coefficients.shape[:-1], rows.size)

    def compute_sums(self, weights: Array, rows: Rows) -> Array:
        """Return the sum of weight * z (..., 1 + p) over the rows, for `weights` (..., m)."""
        flat = weights.reshape(-1, rows.size) @ self.build_matrix(rows).T
        return flat.reshape(*weights.shape[:-1], self.size)

    def sum_outer_products(self, weights: Array, rows: Rows) -> Array:
        """Return the sum of weight * z z' (..., 1 + p, 1 + p), for `weights` (..., m)."""
        flat, z = weights.reshape(-1, rows.size), self.build_matrix(rows)
        if self.size <= MAX_PAIRED_TERMS and len(flat) > self.size:
            sums = flat @ rows.get_cached(self._build_pair_products).T
        else:
            sums = np.array([z * row_weights @ z.T for row_weights in flat])
        return sums.reshape(*weights.shape[:-1], self.size, self.size)

    def _build_pair_products(self, rows: Rows) -> Array:
        z = self.build_matrix(rows)
        return (z[:, None] * z).reshape(-1, rows.size)

    def get_standardizer(self) -> Array:
        """Return the matrix (p, 1 + p) that maps coefficients to the slopes per sd of each term."""
        return np.c_[np.zeros(len(self.terms)), (self._whitener * self.sd).T]

    def to_public_params(self, coefficients: Array) -> Array:
        """Convert `coefficients` (..., 1 + p) to the data's units."""
        slopes = coefficients[..., 1:] @ self._whitener
        return np.concatenate([coefficients[..., :1] - slopes @ self.mean[:, None], slopes], -1)

    def from_public_params(self, public: Array) -> Array:
        intercept = public[..., :1] + public[..., 1:] @ self.mean[:, None]
        return np.concatenate([intercept, public[..., 1:] * self.sd @ self._root], -1)

    def to_json(self, public: Array, responses: Sequence[str] = ()) -> dict[str, Any]:
        """Key one component's coefficients by term, and first by response if any are given."""
        if responses:
            return dict(
                zip(responses, map(self.to_json, public.reshape(-1, self.size)), strict=True)
            )
        return dict(zip(self.names, public.tolist(), strict=True))

    def from_json(self, entry: Mapping[str, Any], key: str, responses: Sequence[str] = ()) -> Array:
        """Invert `to_json` for `entry[key]`. Raise ValueError if it has other terms."""
        by_response = [entry[key][name] for name in responses] or [entry[key]]
        if any(set(terms) != set(self.names) for terms in by_response):
            raise ValueError(f"'{key}' does not match the covariates")
        public = np.array([terms[name] for terms in by_response for name in self.names], float)
        if not (responses or np.isfinite(public).all()):  # point masses may fill one of several
            raise ValueError(f"'{key}' lacks a number")
        return public


def solve_scoring_step(information: Array, score: Array, start: Array | None = None) -> Array:
    """Solve information @ step = score for the step (..., q).

    If the current coefficients `start` are given, apply Levenberg damping, which log and logit
    links need. The damping vanishes with the score.
    """
    ridge = RIDGE * np.abs(np.trace(information, axis1=-2, axis2=-1)) + TINY
    if start is not None:
        max_length = MAX_LINK_STEP + np.linalg.norm(start, axis=-1)
        ridge = ridge + np.linalg.norm(score, axis=-1) / max_length
    damped = information + ridge[..., None, None] * np.eye(score.shape[-1])
    try:
        return np.linalg.solve(damped, score[..., None])[..., 0]
    except np.linalg.LinAlgError:  # one singular matrix must not fail the whole batch
        is_singular = ~(np.abs(np.linalg.slogdet(damped)[0]) == 1)
        damped[is_singular] = np.nan
        return np.linalg.solve(damped, score[..., None])[..., 0]
