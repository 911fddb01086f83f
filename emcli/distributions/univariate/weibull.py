"""The Weibull distribution. The M-step is a Newton step on the profile likelihood."""

from typing import ClassVar

import numpy as np
from scipy.special import gamma

from emcli.distributions.base import POSITIVES
from emcli.distributions.capabilities import Derivation, HasLocation, HasScale
from emcli.distributions.parameters import Domain, Params, Stats
from emcli.distributions.univariate.base import ElementwiseFamily, compute_logs
from emcli.rows import Array, Rng, Rows

VARIANCE_OF_LOG = np.pi**2 / 6  # at shape 1
MAX_EXPONENT = 200  # so that sums of exponentials stay finite


class Weibull(ElementwiseFamily, HasLocation, HasScale):
    name = "weibull"
    title = "Weibull"
    support = POSITIVES
    parameters: ClassVar = {"shape": Domain.POSITIVE, "scale": Domain.POSITIVE}
    location = public_location = "scale"
    link_name = "log(scale)"
    formulas: ClassVar = {"": "with the old values, t = shape log(x / scale) and z = exp(t)"}
    derivation = Derivation(
        "n log(shape) + sum t - sum z - sum log x, where t = shape log(x / scale) and z = exp(t)",
        ("dL/d shape = (n + sum t - sum z t) / shape", "dL/d scale = (sum z - n) shape / scale"),
        (),
    )

    def compute_coordinates(self, rows: Rows) -> Array:
        return compute_logs(rows)

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        shape = np.sqrt(VARIANCE_OF_LOG / variance)
        return {"shape": shape, "scale": np.exp(mean + np.euler_gamma / shape)}

    def evaluate_terms(self, params: Params, rows: Rows) -> tuple[Array, Stats]:
        log_x = rows.get_cached(compute_logs)
        t = params["shape"] * (log_x - np.log(params["scale"]))
        log_density, terms = evaluate_extreme_value(t)
        log_density += np.log(params["shape"])
        log_density -= log_x
        return log_density, terms

    def estimate(self, params: Params, stats: Stats) -> Params:
        growth, log_mean_z = compute_newton_step(stats)
        shape = params["shape"] * (1 + growth)
        return {"shape": shape, "scale": params["scale"] * np.exp(log_mean_z / shape)}

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        return {
            "shape": (stats["rows"] + stats["t"] - stats["z t"]) / params["shape"],
            "scale": (stats["z"] - stats["rows"]) * params["shape"] / params["scale"],
        }

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        t = row_params["shape"] * (np.log(x) - np.log(row_params["scale"]))
        return compute_log_extreme_value_tail(t, is_upper)

    def compute_quantile_derivatives(self, row_params: Params, x: Array) -> Params:
        return {"shape": x * (np.log(row_params["scale"]) - np.log(x)), "scale": x}

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        return compute_terms_from_scores(scores["shape"], 1 + scores["scale"] / row_params["shape"])

    def compute_scores(self, row_params: Params, x: Array) -> Params:
        terms = self.evaluate_terms(row_params, Rows(x))[1]
        return {
            "shape": 1 + terms["t"] - terms["z t"],
            "scale": row_params["shape"] * (terms["z"] - 1),
        }

    def compute_location_information(self, row_params: Params) -> Array:
        return row_params["shape"] ** 2

    def compute_row_mean(self, row_params: Params) -> Array:
        return self.compute_moments(row_params)[0]

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        mean = params["scale"] * gamma(1 + 1 / params["shape"])
        return mean, params["scale"] ** 2 * gamma(1 + 2 / params["shape"]) - mean**2

    def compute_variance(self, params: Params) -> Array:
        return VARIANCE_OF_LOG / params["shape"] ** 2

    def compute_unit_errors(self, params: Params) -> Params:
        return {"shape": params["shape"], "scale": params["scale"] / params["shape"]}

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        return component["scale"][:, None] * rng.weibull(
            component["shape"][:, None], template.x.shape
        )


# t has the standard minimum extreme value distribution, here and in the Gumbel family.


def evaluate_extreme_value(t: Array) -> tuple[Array, Stats]:
    """Return the log-density of `t`, and the terms of the statistics, where z = exp(t)."""
    z = np.exp(np.minimum(t, MAX_EXPONENT))
    z_t = z * t
    return t - z, {"t": t, "z": z, "z t": z_t, "z t^2": z_t * t}


def compute_log_extreme_value_tail(t: Array, is_upper: bool) -> Array:
    z = np.exp(np.minimum(t, MAX_EXPONENT))
    return -z if is_upper else np.where(t < -MAX_EXPONENT, t, np.log(-np.expm1(-z)))


def compute_newton_step(stats: Stats) -> tuple[Array, Array]:
    """Return (growth, shift) such that the updated t is (1 + growth) t - shift."""
    # The mean and variance of t under weights r z give the profile likelihood's derivatives.
    mean = stats["z t"] / stats["z"]
    variance = stats["z t^2"] / stats["z"] - mean**2
    growth = np.clip((1 + stats["t"] / stats["rows"] - mean) / (1 + variance), -0.5, 1)
    return growth, np.log(stats["z"] / stats["rows"]) + growth * (mean + growth * variance / 2)


def compute_terms_from_scores(shape_score: Array, z: Array) -> Stats:
    """Return terms that match `z` and `shape_score` = 1 + t - z t.

    The remaining terms only affect the step size, and take their expected values.
    """
    mean, variance = 1 - np.euler_gamma, VARIANCE_OF_LOG - 1  # of t, under weights z
    t = shape_score - 1 + z * mean
    return {"rows": np.ones(1), "t": t, "z": z, "z t": z * mean, "z t^2": z * (mean**2 + variance)}
