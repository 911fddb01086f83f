"""The gamma and exponential distributions.

The gamma is stored as shape and mean, whose estimates are uncorrelated. With t = log(x / mean) and
u = exp(t) - 1, the shape multiplies only u - t. That is small where the shape is large, which
avoids cancellation.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
lazy from scipy.special import digamma, gammaln, zeta

from emcli.distributions.base import COEFFICIENTS, NON_NEGATIVES, POSITIVES
from emcli.distributions.capabilities import Derivation, HasLocation, HasScale
from emcli.distributions.intervals import compute_log_gamma_tail
from emcli.distributions.parameters import Domain, Params, Stats
from emcli.distributions.univariate.base import (
    ElementwiseFamily,
    RateFamily,
    compute_logs,
    mark_observed,
)
from emcli.rows import Array, Rng, Rows

MIN_ASYMPTOTIC_SHAPE = 1e4  # from this shape, asymptotic series are more accurate than differences


def _log_minus_digamma(shape: Array) -> Array:
    series = (0.5 + 1 / shape / 12) / shape
    return np.where(shape < MIN_ASYMPTOTIC_SHAPE, np.log(shape) - digamma(shape), series)


def trigamma(x: Array) -> Array:
    return zeta(2, np.where(x > 0, x, np.nan))  # zeta can take minutes for a negative number


def solve_shape(difference: Array) -> Array:
    """Solve log(a) - digamma(a) = `difference` by Newton's method on 1/a (Minka, 2002)."""
    shape = (3 - difference + np.sqrt((difference - 3) ** 2 + 24 * difference)) / (12 * difference)
    for _ in range(3):
        slope = np.where(shape < MIN_ASYMPTOTIC_SHAPE, shape**2 * trigamma(shape) - shape, 0.5)
        shape = 1 / (1 / shape - (_log_minus_digamma(shape) - difference) / slope)
    return shape


def _compute_log_normalizer(shape: Array) -> Array:
    series = np.log(shape / (2 * np.pi)) / 2 - 1 / shape / 12
    return np.where(
        shape < MIN_ASYMPTOTIC_SHAPE, shape * np.log(shape) - shape - gammaln(shape), series
    )


class Gamma(ElementwiseFamily, HasLocation, HasScale):
    name = "gamma"
    title = "Gamma"
    support = POSITIVES
    parameters: ClassVar = {"shape": Domain.POSITIVE, "mean": Domain.POSITIVE}
    public_location = "scale"
    link_name = "log(mean)"
    formulas: ClassVar = {
        "": "mean = sum r x / sum r; shape solves log(shape) - digamma(shape) = log(mean) - "
        "sum r log x / sum r; scale = mean / shape"
    }
    derivation = Derivation(
        "(shape - 1) sum log x - sum x / scale - n shape log(scale) - n log Gamma(shape)",
        (
            "dL/d scale = sum x / scale^2 - n shape / scale",
            "dL/d shape = sum log x - n log(scale) - n digamma(shape)",
        ),
        (),
    )

    def compute_coordinates(self, rows: Rows) -> Array:
        return compute_logs(rows)

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        return {"shape": 1 / variance, "mean": np.exp(mean + np.log1p(variance) / 2)}

    def evaluate_terms(self, params: Params, rows: Rows) -> tuple[Array, Stats]:
        log_x = rows.get_cached(compute_logs)
        # With t = log(x / mean) and u = x / mean - 1, a large shape causes no cancellation.
        t = log_x - np.log(params["mean"])
        u = np.expm1(t)
        difference = u - t
        log_density = _compute_log_normalizer(params["shape"]) - params["shape"] * difference
        log_density -= log_x
        return log_density, {"u": u, "(u - t)": difference}

    def estimate(self, params: Params, stats: Stats) -> Params:
        u = stats["u"] / stats["rows"]
        difference = stats["(u - t)"] / stats["rows"] - (u - np.log1p(u))
        return {"shape": solve_shape(difference), "mean": params["mean"] * (1 + u)}

    def get_explained_sums(self, params: Params, stats: Stats) -> Params:
        n, mean = stats["rows"], params["mean"]
        sum_of_logs = n * np.log(mean) + stats["u"] - stats["(u - t)"]
        return {"sum r x": mean * (n + stats["u"]), "sum r log x": sum_of_logs}

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        return {
            "shape": stats["rows"] * _log_minus_digamma(params["shape"]) - stats["(u - t)"],
            "mean": params["shape"] / params["mean"] * stats["u"],
        }

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        return compute_log_gamma_tail(
            row_params["shape"], x * (row_params["shape"] / row_params["mean"]), is_upper
        )

    def compute_quantile_derivatives(self, row_params: Params, x: Array) -> Params:
        return {"mean": x}

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        difference = _log_minus_digamma(row_params["shape"]) - scores["shape"] / row_params["shape"]
        return {
            "rows": np.ones(1),
            "u": scores["mean"] / row_params["shape"],
            "(u - t)": difference,
        }

    def compute_scores(self, row_params: Params, x: Array) -> Params:
        shape, terms = row_params["shape"], self.evaluate_terms(row_params, Rows(x))[1]
        by_shape = _log_minus_digamma(shape) - terms["(u - t)"]
        return {"shape": shape * by_shape, "mean": shape * terms["u"]}

    def compute_location_information(self, row_params: Params) -> Array:
        return row_params["shape"]

    def compute_row_mean(self, row_params: Params) -> Array:
        return row_params["mean"]

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        return params["mean"], params["mean"] ** 2 / params["shape"]

    def compute_variance(self, params: Params) -> Array:
        return trigamma(params["shape"])

    def compute_unit_errors(self, params: Params) -> Params:
        return {"shape": params["shape"], "mean": params["mean"] / np.sqrt(params["shape"])}

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        shape, scale = self.to_public_params(component).values()
        return rng.gamma(shape[:, None], scale[:, None], template.x.shape)

    def to_public_params(self, params: Params) -> Params:
        return {"shape": params["shape"], "scale": params["mean"] / params["shape"]}

    def from_public_params(self, public: Params) -> Params:
        return {"shape": public["shape"], "mean": public["shape"] * public["scale"]}


class Exponential(RateFamily, HasScale):
    name = "exponential"
    title = "Exponential"
    support = NON_NEGATIVES
    event_term, time_term = "rows", "x"
    formulas: ClassVar = {"": "rate = sum r / sum r x"}
    derivation = Derivation(
        "n log(rate) - rate sum x", ("dL/d rate = n / rate - sum x",), ("rate = n / sum x",)
    )

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        return {"rate": 1 / mean}

    def compute_terms(self, rows: Rows) -> Sequence[Array]:
        return mark_observed(rows.x), rows.x

    def compute_coefficients(self, params: Params) -> Sequence[Array]:
        return np.log(params["rate"]), -params["rate"]

    @staticmethod
    def make_default_prior(n: float, mean: Array, covariance: Array) -> dict[str, Any]:
        return {"shape": 2.0, "rate": mean.tolist()}

    def compute_scores(self, row_params: Params, x: Array) -> Params:
        return {"rate": 1 - row_params["rate"] * x}

    def compute_location_information(self, row_params: Params) -> Array:
        return np.ones_like(row_params["rate"])

    def compute_row_mean(self, row_params: Params) -> Array:
        return 1 / row_params["rate"]

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        return -row_params["rate"] * x if is_upper else np.log(-np.expm1(-row_params["rate"] * x))

    def compute_quantile_derivatives(self, row_params: Params, x: Array) -> Params:
        return {"rate": -x}

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        return {"rows": np.ones(1), "x": (1 - scores["rate"]) / row_params["rate"]}

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        return 1 / params["rate"], self.compute_variance(params)

    def compute_variance(self, params: Params) -> Array:
        if (coefficients := params.get(COEFFICIENTS)) is None:
            return params["rate"] ** -2.0
        intercepts = coefficients[..., :: coefficients.shape[-1] // self.d]
        return np.exp(-2 * intercepts)  # at the means of the covariates

    def compute_unit_errors(self, params: Params) -> Params:
        return params

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        return rng.exponential(1 / component["rate"][:, None], template.x.shape)
