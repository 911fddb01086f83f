"""The beta distribution, for proportions between 0 and 1."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from scipy.special import betaln, digamma

from emcli.distributions.base import PROPORTIONS
from emcli.distributions.capabilities import Derivation, HasScale
from emcli.distributions.intervals import compute_log_beta_tail
from emcli.distributions.parameters import Domain, Params, Stats
from emcli.distributions.univariate.base import ExponentialFamily, mark_observed
from emcli.distributions.univariate.gamma import trigamma
from emcli.rows import Array, Rng, Rows

NEWTON_STEPS = 4


class Beta(ExponentialFamily, HasScale):
    name = "beta"
    title = "Beta"
    support = PROPORTIONS
    has_closed_form = False
    parameters: ClassVar = {"alpha": Domain.POSITIVE, "beta": Domain.POSITIVE}
    term_names = ("rows", "log x", "log(1 - x)")
    formulas: ClassVar = {"": "alpha and beta are those that expect these means of the logarithms"}
    derivation = Derivation(
        "(alpha - 1) sum log x + (beta - 1) sum log(1 - x) - n log B(alpha, beta)",
        (
            "dL/d alpha = sum log x + n digamma(alpha + beta) - n digamma(alpha)",
            "dL/d beta = sum log(1 - x) + n digamma(alpha + beta) - n digamma(beta)",
        ),
        (),
    )

    def compute_coordinates(self, rows: Rows) -> Array:
        return np.log(rows.x) - np.log1p(-rows.x)

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        # A logit has a mean near log(alpha / beta), and a variance near 1/alpha + 1/beta.
        return {"alpha": (1 + np.exp(mean)) / variance, "beta": (1 + np.exp(-mean)) / variance}

    def compute_terms(self, rows: Rows) -> Sequence[Array]:
        return mark_observed(rows.x), np.log(rows.x), np.log1p(-rows.x)

    def compute_coefficients(self, params: Params) -> Sequence[Array]:
        return -betaln(params["alpha"], params["beta"]), params["alpha"] - 1, params["beta"] - 1

    def estimate(self, params: Params, stats: Stats) -> Params:
        alpha, beta = params["alpha"], params["beta"]
        for _ in range(NEWTON_STEPS):
            gradient = self.compute_gradient({"alpha": alpha, "beta": beta}, stats)
            by_alpha, by_beta = gradient["alpha"] / stats["rows"], gradient["beta"] / stats["rows"]
            # One row's information is [[a, -c], [-c, b]].
            c = trigamma(alpha + beta)
            a, b = trigamma(alpha) - c, trigamma(beta) - c
            determinant = a * b - c * c
            alpha = np.maximum(alpha + (b * by_alpha + c * by_beta) / determinant, alpha / 4)
            beta = np.maximum(beta + (c * by_alpha + a * by_beta) / determinant, beta / 4)
        return {"alpha": alpha, "beta": beta}

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        digamma_total = digamma(params["alpha"] + params["beta"])
        return {
            "alpha": stats["log x"] + stats["rows"] * (digamma_total - digamma(params["alpha"])),
            "beta": stats["log(1 - x)"] + stats["rows"] * (digamma_total - digamma(params["beta"])),
        }

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        return compute_log_beta_tail(row_params["alpha"], row_params["beta"], x, 1 - x, is_upper)

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        digamma_total = digamma(row_params["alpha"] + row_params["beta"])
        log_x, log_complement = (
            digamma(row_params[p]) - digamma_total + scores[p] / row_params[p] for p in self.domains
        )
        return {"rows": np.ones(1), "log x": log_x, "log(1 - x)": log_complement}

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        total = params["alpha"] + params["beta"]
        mean = params["alpha"] / total
        return mean, mean * (1 - mean) / (total + 1)

    def compute_variance(self, params: Params) -> Array:
        return trigamma(params["alpha"]) + trigamma(params["beta"])

    def compute_unit_errors(self, params: Params) -> Params:
        return {key: 1 / np.sqrt(trigamma(params[key])) for key in self.domains}

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        draws = rng.beta(component["alpha"][:, None], component["beta"][:, None], template.x.shape)
        return draws.clip(np.finfo(float).tiny, np.nextafter(1, 0))  # rounding can reach an end
