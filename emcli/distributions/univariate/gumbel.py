"""The Gumbel distribution of maxima. exp(-X) is Weibull, so the two share their Newton step."""

from typing import ClassVar

import numpy as np

from emcli.distributions.capabilities import Derivation, HasLocation, HasScale
from emcli.distributions.parameters import Domain, Params, Stats
from emcli.distributions.univariate import weibull
from emcli.distributions.univariate.base import ElementwiseFamily
from emcli.rows import Array, Rng, Rows

STANDARD_VARIANCE = np.pi**2 / 6  # at scale 1
MAX_LOCATION_STEP = 4.0  # of a regression, in units of the scale


class Gumbel(ElementwiseFamily, HasLocation, HasScale):
    name = "gumbel"
    title = "Gumbel"
    parameters: ClassVar = {"location": Domain.REAL, "scale": Domain.POSITIVE}
    location = public_location = "location"
    link_name = "identity"
    formulas: ClassVar = {"": "with the old values, t = (location - x) / scale and z = exp(t)"}
    derivation = Derivation(
        "sum t - sum z - n log(scale), where t = (location - x) / scale and z = exp(t)",
        ("dL/d location = (n - sum z) / scale", "dL/d scale = (sum z t - sum t - n) / scale"),
        (),
    )

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        scale = np.sqrt(variance / STANDARD_VARIANCE)
        return {"location": mean - np.euler_gamma * scale, "scale": scale}

    def evaluate_terms(self, params: Params, rows: Rows) -> tuple[Array, Stats]:
        t = (params["location"] - rows.x) / params["scale"]
        log_density, terms = weibull.evaluate_extreme_value(t)
        log_density -= np.log(params["scale"])
        return log_density, terms

    def estimate(self, params: Params, stats: Stats) -> Params:
        growth, shift = weibull.compute_newton_step(stats)
        scale = params["scale"] / (1 + growth)
        return {"location": params["location"] - shift * scale, "scale": scale}

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        return {
            "location": (stats["rows"] - stats["z"]) / params["scale"],
            "scale": (stats["z t"] - stats["t"] - stats["rows"]) / params["scale"],
        }

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        t = (row_params["location"] - x) / row_params["scale"]
        return weibull.compute_log_extreme_value_tail(t, not is_upper)

    def compute_quantile_derivatives(self, row_params: Params, x: Array) -> Params:
        return {"location": np.ones(1), "scale": x - row_params["location"]}

    def get_link_units(self, row_params: Params) -> Params:
        return {"location": row_params["scale"], "scale": np.ones(1)}

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        z = 1 - scores["location"] * row_params["scale"]
        return weibull.compute_terms_from_scores(-scores["scale"], z)

    def compute_scores(self, row_params: Params, x: Array) -> Params:
        terms = self.evaluate_terms(row_params, Rows(x))[1]
        return {
            "location": (1 - terms["z"]) / row_params["scale"],
            "scale": terms["z t"] - terms["t"] - 1,
        }

    def compute_location_information(self, row_params: Params) -> Array:
        return row_params["scale"] ** -2.0

    def compute_step_weights(self, row_params: Params, scores: Params) -> Array:
        # The score grows exponentially below the location, and so does the observed information.
        z = 1 - scores["location"] * row_params["scale"]
        return self.compute_location_information(row_params) * np.maximum(z / MAX_LOCATION_STEP, 1)

    def compute_row_mean(self, row_params: Params) -> Array:
        return row_params["location"] + np.euler_gamma * row_params["scale"]

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        return self.compute_row_mean(params), self.compute_variance(params)

    def compute_variance(self, params: Params) -> Array:
        return STANDARD_VARIANCE * params["scale"] ** 2

    def compute_unit_errors(self, params: Params) -> Params:
        return {"location": params["scale"], "scale": params["scale"]}

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        return rng.gumbel(
            component["location"][:, None], component["scale"][:, None], template.x.shape
        )
