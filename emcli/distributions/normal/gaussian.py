"""The multivariate normal distribution, under any covariance structure."""

import math
from functools import partial
from typing import ClassVar

import numpy as np
lazy from scipy.special import log_ndtr

from emcli.distributions.base import Kernel
from emcli.distributions.capabilities import (
    Derivation,
    HasClosedFormErrors,
    HasLightTails,
    HasLinearForm,
    LinearForm,
)
from emcli.distributions.normal.conditional import compute_deviations
from emcli.distributions.normal.covariance import DENSE
from emcli.distributions.normal.elliptical import DeviationEvaluator, Elliptical
from emcli.distributions.normal.kernel import (
    LOG_2_PI,
    Expansion,
    evaluate_deviations,
    make_features,
    make_normal_kernel,
)
from emcli.distributions.parameters import Params
from emcli.rows import Array, Rng, Rows

MULTIVARIATE_DERIVATION = Derivation(
    "-n log det(2 pi C) / 2 - trace(C^-1 S) / 2, where C is the covariance and "
    "S = sum (x - mean)(x - mean)'",
    ("dL/d mean = C^-1 (sum x - n mean)", "dL/dC = C^-1 (S - n C) C^-1 / 2"),
    ("mean = sum x / n", "C = S / n"),
)


class Normal(Elliptical, HasClosedFormErrors, HasLightTails, HasLinearForm):
    name = "normal"
    title = "Gaussian"
    formulas: ClassVar = {
        "means": "mean = sum r x / sum r",
        "sds": "sd^2 = sum r (x - mean)^2 / sum r",
    }
    derivation = Derivation(
        "-n log(sd) - sum (x - mean)^2 / (2 sd^2) - n log(2 pi) / 2",
        ("dL/d mean = (sum x - n mean) / sd^2", "dL/d sd = sum (x - mean)^2 / sd^3 - n / sd"),
        ("mean = sum x / n", "sd = sqrt(sum (x - mean)^2 / n)"),
    )
    prior_rank = 0

    def get_derivation(self) -> Derivation | None:
        if self.d == 1 or not (self.has_correlations or self.is_spherical):
            return self.derivation
        return MULTIVARIATE_DERIVATION if self.structure.is_affine_invariant else None

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        factors = self.factorize(params)
        return make_normal_kernel(
            self.representation, params["mean"], params["covariance"], factors, offset, has_missing
        )

    def compute_features(self, rows: Rows, center: Array) -> Array:
        return make_features(self.representation, center, rows)

    def make_linear_form(self, params: Params, offset: Array, centers: Array) -> LinearForm:
        mean, factors = params["mean"] - centers[:, None], self.factorize(params)
        return Expansion(
            self.representation, centers, mean, params["covariance"], factors, offset
        ).make_linear_form()

    def make_deviation_evaluator(self, params: Params, offset: Array) -> DeviationEvaluator:
        return partial(evaluate_deviations, self.representation, offset)

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        return component["mean"][:, None] + self.draw_normal_deviations(
            component, rng, template.size
        )

    def compute_log_density(self, row_params: Params, x: Array) -> Array:
        return (
            LOG_2_PI + np.log(row_params["variance"]) + self.standardize(row_params, x) ** 2
        ) / -2

    def compute_scores(self, row_params: Params, x: Array) -> Params:
        residual = x - row_params["mean"]
        by_mean = residual * (1 / row_params["variance"])
        return {"mean": by_mean, "variance": (by_mean * residual - 1) * 0.5}

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        z = self.standardize(row_params, x)
        return log_ndtr(-z if is_upper else z)

    def compute_cdf(self, row_params: Params, x: Array) -> Array:
        erfc = np.vectorize(math.erfc, otypes=[float])
        return erfc(-self.standardize(row_params, x) / math.sqrt(2)) / 2

    @property
    def has_independent_columns(self) -> bool:
        return self.d == 1 or not self.has_correlations

    def to_public_params(self, params: Params) -> Params:
        covariance = params["covariance"]
        sd = np.sqrt(self.representation.get_variances(covariance))
        matrix = (
            {"covariance": self.representation.to_matrix(covariance)}
            if self.has_public_matrices
            else {}
        )
        return {"mean": params["mean"], "sd": sd, **matrix}

    def from_public_params(self, public: Params) -> Params:
        if "covariance" not in public:
            return self.initialize_params(public["mean"], public["sd"] ** 2)
        return {
            "mean": public["mean"],
            "covariance": self.representation.from_matrix(public["covariance"]),
        }

    def compute_closed_form_errors(self, params: Params, n: float) -> Params | None:
        if not (self.structure.is_affine_invariant or self.d == 1):
            return None
        _, sd, covariance = self.to_public_params(params).values()
        return {
            "mean": sd / np.sqrt(n),
            "sd": sd / np.sqrt(2 * n),
            "covariance": np.hypot(DENSE.outer(sd, sd), covariance) / np.sqrt(n),
        }

    def compute_squared_distances(self, params: Params, points: Array) -> Array:
        factors = self.factorize(params)
        return compute_deviations(
            self.representation, params["mean"], factors, Rows(points, has_missing=True)
        ).distance
