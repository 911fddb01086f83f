"""The Poisson and negative binomial distributions, and helpers for all count families."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
lazy from scipy.special import digamma, gammaln

from emcli.distributions.base import COUNTS
from emcli.distributions.capabilities import Derivation, HasLocation
from emcli.distributions.intervals import compute_log_beta_tail
from emcli.distributions.parameters import TINY, Domain, Params, Stats
from emcli.distributions.univariate.base import ElementwiseFamily, RateFamily, mark_observed
from emcli.rows import EXPOSURE, Array, Rng, Rows
lazy from emcli.distributions.intervals import compute_log_gamma_tail

_SMALL_LOG_FACTORIALS = np.array([math.lgamma(n + 1) for n in range(1024)])


def compute_log_factorial(n: Array) -> Array:
    """Return log(n!). Small `n` use a table, which avoids importing SciPy."""
    if not (n >= len(_SMALL_LOG_FACTORIALS)).any():
        return _SMALL_LOG_FACTORIALS[np.fmax(n, 0).astype(np.intp)] + 0 * n  # NaN stays NaN
    return gammaln(n + 1)


def get_exposure(rows: Rows) -> Array:
    """Return the factor (m or 1,) on each row's mean count."""
    return rows.arrays.get(EXPOSURE, np.ones(1))


def evaluate_by_count(function: Callable[[Array], Array], x: Array, offset: Array) -> Array:
    """Return function(x + offset), evaluated once per distinct count if rows share `offset`."""
    if offset.shape[-1] > 1 or x.size > x.shape[-1]:
        return function(x + offset)
    counts, codes = np.unique(x, return_inverse=True)
    return function(counts + offset).take(codes.ravel(), -1)


EXPOSURE_DERIVATION = Derivation(
    "sum x log(rate) - rate sum exposure + constant",
    ("dL/d rate = sum x / rate - sum exposure",),
    ("rate = sum x / sum exposure",),
)


class Poisson(RateFamily):
    name = "poisson"
    title = "Poisson"
    support = COUNTS
    array_names = (EXPOSURE,)
    event_term, time_term = "x", "rows"  # under --exposure, a row counts as its exposure
    formulas: ClassVar = {"": "rate = sum r x / sum r"}
    derivation = Derivation(
        "sum x log(rate) - n rate - sum log(x!)",
        ("dL/d rate = sum x / rate - n",),
        ("rate = sum x / n",),
    )

    def compute_coordinates(self, rows: Rows) -> Array:
        return rows.x / get_exposure(rows)

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        return {"rate": mean}

    def get_explained_sums(self, params: Params, stats: Stats) -> Params:
        exposure = {} if self.spec.exposure == 1 else {"sum r exposure": stats["rows"]}
        return super().get_explained_sums(params, stats) | exposure

    def get_derivation(self) -> Derivation | None:
        return self.derivation if self.spec.exposure == 1 else EXPOSURE_DERIVATION

    def compute_terms(self, rows: Rows) -> Sequence[Array]:
        return mark_observed(rows.x) * get_exposure(rows), rows.x

    def compute_coefficients(self, params: Params) -> Sequence[Array]:
        return -params["rate"], np.log(params["rate"] + TINY)

    def compute_log_base(self, rows: Rows) -> Array:
        return rows.x * np.log(get_exposure(rows)) - compute_log_factorial(rows.x)

    def count_observations(self, stats: Stats) -> Array:
        return stats["rows"] / self.spec.exposure

    @staticmethod
    def make_default_prior(n: float, mean: Array, covariance: Array) -> dict[str, Any]:
        return {"shape": 2.0, "rate": (1 / np.maximum(mean, 1 / n)).tolist()}

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        return compute_log_gamma_tail(
            x + 1, row_params["rate"] * row_params.get(EXPOSURE, 1), not is_upper
        )

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        row_exposure = row_params.get(EXPOSURE, np.ones(1))
        return {
            "rows": row_exposure,
            "x": np.maximum(row_params["rate"] * row_exposure + scores["rate"], 0),
        }

    def compute_scores(self, row_params: Params, x: Array) -> Params:
        return {"rate": x - self.compute_row_mean(row_params)}

    def compute_location_information(self, row_params: Params) -> Array:
        return self.compute_row_mean(row_params)

    def compute_row_mean(self, row_params: Params) -> Array:
        return (
            row_params["rate"] * row_params[EXPOSURE]
            if EXPOSURE in row_params
            else row_params["rate"]
        )

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        return params["rate"], params["rate"]

    def compute_expected_values(self, params: Params, rows: Rows) -> Array:
        return params["rate"][..., None] * get_exposure(rows)

    def compute_unit_errors(self, params: Params) -> Params:
        return {"rate": np.sqrt(params["rate"] / self.spec.exposure)}

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        return rng.poisson(component["rate"][:, None] * get_exposure(template), template.x.shape)


MIN_DISPERSION = 1e-5  # below this, rounding error dominates the gradient
MAX_DISPERSION = 1e5
MAX_STEP_FACTOR = 4.0


class NegativeBinomial(ElementwiseFamily, HasLocation):
    """Overdispersed counts, with variance mean + mean^2 / size.

    It is stored as the mean and "dispersion" = 1 / size, in which the likelihood is smooth at the
    Poisson limit. The dispersion takes a scoring step, which the EM loop shortens if it overshoots.
    """

    name = "negbin"
    title = "Negative binomial"
    support = COUNTS
    array_names = (EXPOSURE,)
    parameters: ClassVar = {"mean": Domain.POSITIVE, "dispersion": Domain.POSITIVE}
    link_name = "log(mean)"
    formulas: ClassVar = {
        "": "with the old values, w = size / (size + mean), and s is the score of 1 / size"
    }
    derivation = Derivation(
        "sum [log C(x + size - 1, x) + size log w + x log(1 - w)], where w = size / (size + mean)",
        (
            "dL/d mean = (sum w x - sum w mean) / mean",
            "dL/d size = sum [digamma(x + size) - digamma(size) + log w + w (mean - x) / size] = "
            "-sum s / size^2, where s is a row's derivative by 1 / size",
        ),
        (),
    )

    def compute_coordinates(self, rows: Rows) -> Array:
        return rows.x / get_exposure(rows)

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        mean = np.maximum(mean, 1e-9)
        excess = variance - mean / self.spec.exposure
        return {"mean": mean, "dispersion": (excess / mean**2).clip(0.02, 20)}

    def evaluate_terms(self, params: Params, rows: Rows) -> tuple[Array, Stats]:
        x, size = rows.x, 1 / params["dispersion"]
        mean = params["mean"] * get_exposure(rows)
        w, log_w = size / (size + mean), -np.log1p(mean / size)

        # Evaluate the special functions once for each distinct count in a column.
        counts, columns, codes = rows.get_cached(_find_distinct_counts)
        sizes = size[:, :, columns, 0]
        log_density = _compute_log_binomial(counts, sizes).take(codes, -1) + size * log_w
        log_density += x * (np.log(mean / size + TINY) + log_w)

        w_x, w_mean = w * x, np.broadcast_to(w * mean, log_density.shape).copy()
        by_size = (digamma(counts + sizes) - digamma(sizes)).take(codes, -1)
        score = -size * (size * (by_size + log_w) + w_mean - w_x)
        return log_density, {"w x": w_x, "w mean": w_mean, "s": score, "s^2": score * score}

    def estimate(self, params: Params, stats: Stats) -> Params:
        old = params["dispersion"]
        # With few rows, the squared scores can be far below the expected information.
        expected_information = stats["w mean"] ** 2 / (2 * (1 + old) * stats["rows"] + TINY)
        scoring_step = stats["s"] / (np.maximum(stats["s^2"], expected_information) + TINY)
        new = (old + scoring_step).clip(old / MAX_STEP_FACTOR, old * MAX_STEP_FACTOR)
        return {
            "mean": params["mean"] * stats["w x"] / (stats["w mean"] + TINY),
            "dispersion": new.clip(MIN_DISPERSION, MAX_DISPERSION),
        }

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        by_mean = (stats["w x"] - stats["w mean"]) / (params["mean"] + TINY)
        return {"mean": by_mean, "dispersion": stats["s"]}

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        projected = super().project_to_feasible(proposed, safe)
        dispersion = projected["dispersion"].clip(MIN_DISPERSION, MAX_DISPERSION)
        return projected | {"dispersion": dispersion}

    def compute_log_density(self, row_params: Params, x: Array) -> Array:
        size, odds = 1 / row_params["dispersion"], _compute_odds(row_params)
        return (
            _compute_log_binomial(x, size) + x * np.log(odds + TINY) - (size + x) * np.log1p(odds)
        )

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        size, odds = 1 / row_params["dispersion"], _compute_odds(row_params)
        return compute_log_beta_tail(size, x + 1, 1 / (1 + odds), odds / (1 + odds), is_upper)

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        w_mean = row_params["mean"] * row_params.get(EXPOSURE, 1) / (1 + _compute_odds(row_params))
        return {
            "rows": np.ones(1),
            "w x": np.maximum(w_mean + scores["mean"], 0),
            "w mean": w_mean,
            "s": scores["dispersion"] / row_params["dispersion"],
            "s^2": w_mean**2 / 2,  # its approximate mean; it affects only the step size
        }

    def compute_scores(self, row_params: Params, x: Array) -> Params:
        size, odds = 1 / row_params["dispersion"], _compute_odds(row_params)
        by_mean = (x - self.compute_row_mean(row_params)) / (1 + odds)
        by_size = evaluate_by_count(digamma, x, size) - digamma(size) - np.log1p(odds)
        return {"mean": by_mean, "dispersion": by_mean - size * by_size}

    def compute_location_information(self, row_params: Params) -> Array:
        return self.compute_row_mean(row_params) / (1 + _compute_odds(row_params))

    def compute_row_mean(self, row_params: Params) -> Array:
        return row_params["mean"] * row_params.get(EXPOSURE, 1)

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        return params["mean"], params["mean"] * (1 + params["mean"] * params["dispersion"])

    def compute_expected_values(self, params: Params, rows: Rows) -> Array:
        return params["mean"][..., None] * get_exposure(rows)

    def compute_unit_errors(self, params: Params) -> Params:
        squared_cv = 1 / (params["mean"] * self.spec.exposure + TINY) + params["dispersion"]
        return {"mean": params["mean"] * np.sqrt(squared_cv), "dispersion": squared_cv}

    def get_distances_to_bounds(self, params: Params) -> Params:
        return {"mean": params["mean"], "dispersion": params["dispersion"] - MIN_DISPERSION}

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        mean = component["mean"][:, None] * get_exposure(template)
        size = 1 / component["dispersion"][:, None]
        return rng.poisson(rng.gamma(size, mean / size, template.x.shape))

    def to_public_params(self, params: Params) -> Params:
        return {"mean": params["mean"], "size": 1 / params["dispersion"]}

    def from_public_params(self, public: Params) -> Params:
        return {"mean": public["mean"], "dispersion": 1 / public["size"]}


def _compute_log_binomial(x: Array, size: Array) -> Array:
    return evaluate_by_count(gammaln, x, size) - gammaln(size) - gammaln(x + 1)


def _compute_odds(row_params: Params) -> Array:
    """Return the odds of a failure, where X counts the failures before `size` successes."""
    return row_params["mean"] * row_params.get(EXPOSURE, 1) * row_params["dispersion"]


def _find_distinct_counts(rows: Rows) -> tuple[Array, Array, Array]:
    """Return all columns' distinct counts, the column of each, and each value's index in them."""
    counts, codes = zip(*(np.unique(column, return_inverse=True) for column in rows.x), strict=True)
    sizes = np.array([len(distinct) for distinct in counts])
    indices = np.array(codes) + (np.cumsum(sizes) - sizes)[:, None]
    return np.concatenate(counts), np.arange(len(sizes)).repeat(sizes), indices
