"""The beta-binomial distribution: a binomial whose success probability is Beta(alpha, beta).

It is stored as p = alpha / concentration and "dispersion" = 1 / concentration, in which the
likelihood is smooth at the binomial limit. The M-step is one scoring step in each parameter.
"""

from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
from scipy.special import betaln, digamma, expit, gammaln, log_expit, logsumexp

from emcli.distributions.base import SUCCESSES
from emcli.distributions.capabilities import Derivation, HasFiniteOutcomes, HasLocation
from emcli.distributions.intervals import compute_log_beta_tail
from emcli.distributions.parameters import TINY, Domain, Params, Stats
from emcli.distributions.univariate.base import ElementwiseFamily
from emcli.distributions.univariate.counts import compute_log_factorial, evaluate_by_count
from emcli.rows import TRIALS, Array, Rng, Rows

MIN_DISPERSION, MAX_DISPERSION = 1e-5, 1e5  # beyond these, rounding error dominates the gradient
MAX_STEP_FACTOR = 4.0
MAX_SUMMED_TERMS = 64  # longer tails are integrated
MIN_COMPLEMENT = 1e-3  # smaller tails lose too many digits as 1 - the other tail
QUADRATURE_STEP = 0.1
QUADRATURE_NODES = np.arange(-44, 45)[:, None] * QUADRATURE_STEP
QUADRATURE_BATCH_SIZE = 2048


class BetaBinomial(ElementwiseFamily, HasLocation, HasFiniteOutcomes):
    name = "betabinomial"
    title = "Beta-binomial"
    support = SUCCESSES
    array_names = (TRIALS,)
    parameters: ClassVar = {"p": Domain.PROBABILITY, "dispersion": Domain.POSITIVE}
    location = public_location = "p"
    link_name = "logit(p)"
    has_closed_form_cdf = False
    formulas: ClassVar = {
        "": "scores u of logit(p) and s of 1 / concentration have variances near i and j"
    }
    derivation = Derivation(
        "sum [log C(trials, x) + log B(x + a, trials - x + b) - log B(a, b)], where a = p "
        "concentration and b = (1 - p) concentration",
        ("dL/d logit(p) = sum u", "dL/d (1 / concentration) = sum s"),
        (),
    )

    def _get_trials(self, arrays: Mapping[str, Array]) -> Array:
        return arrays.get(TRIALS, np.array([float(self.spec.trials)]))

    def compute_coordinates(self, rows: Rows) -> Array:
        return rows.x / np.maximum(self._get_trials(rows.arrays), 1)

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        p = mean.clip(1e-9, 1 - 1e-9)
        excess = variance / (p * (1 - p)) - 1 / self.spec.trials
        return {"p": p, "dispersion": excess.clip(0.1 / max(self.spec.trials, 10), 1)}

    def get_row_params(self, params: Params, rows: Rows) -> Params:
        return super().get_row_params(params, rows) | {TRIALS: self._get_trials(rows.arrays)}

    def evaluate_terms(self, params: Params, rows: Rows) -> tuple[Array, Stats]:
        row_params = params | {TRIALS: self._get_trials(rows.arrays)}
        log_density = self.compute_log_density(row_params, rows.x)
        terms = self.compute_expected_terms(row_params, self.compute_scores(row_params, rows.x))
        del terms["rows"]
        return log_density, {
            name: np.broadcast_to(term, log_density.shape).copy() for name, term in terms.items()
        }

    def estimate(self, params: Params, stats: Stats) -> Params:
        p, dispersion = params["p"], params["dispersion"]
        new_p = p + p * (1 - p) * stats["u"] / (stats["i"] + TINY)
        step = stats["s"] / (np.maximum(stats["s^2"], stats["j"]) + TINY)
        step_bounds = dispersion / MAX_STEP_FACTOR, dispersion * MAX_STEP_FACTOR
        proposed = {"p": new_p, "dispersion": (dispersion + step).clip(*step_bounds)}
        return self.project_to_feasible(proposed, params)

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        p = params["p"]
        return {"p": stats["u"] / (p * (1 - p) + TINY), "dispersion": stats["s"]}

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        params = super().project_to_feasible(proposed, safe)
        return params | {"dispersion": params["dispersion"].clip(MIN_DISPERSION, MAX_DISPERSION)}

    def compute_log_density(self, row_params: Params, x: Array) -> Array:
        (alpha, beta), trials = _to_shapes(row_params), row_params[TRIALS]
        failures = np.maximum(trials - x, 0)
        log_density = (
            _subtract_at_zero(gammaln, x, alpha)
            + _subtract_at_zero(gammaln, failures, beta)
            - _subtract_at_zero(gammaln, trials, 1 / row_params["dispersion"])
            + (
                compute_log_factorial(trials)
                - compute_log_factorial(x)
                - compute_log_factorial(failures)
            )
        )
        return np.where(x > trials, -np.inf, log_density)

    def compute_scores(self, row_params: Params, x: Array) -> Params:
        (alpha, beta), trials, p = _to_shapes(row_params), row_params[TRIALS], row_params["p"]
        by_alpha = alpha * _subtract_at_zero(digamma, x, alpha)
        by_beta = beta * _subtract_at_zero(digamma, np.maximum(trials - x, 0), beta)
        by_total = (
            _subtract_at_zero(digamma, trials, 1 / row_params["dispersion"])
            / row_params["dispersion"]
        )
        return {"p": (1 - p) * by_alpha - p * by_beta, "dispersion": by_total - by_alpha - by_beta}

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        p, dispersion = row_params["p"], row_params["dispersion"]
        score = scores["dispersion"] / dispersion
        # Approximates the information from below. It guards against a small sum of squared scores.
        variance = p * (1 - p)
        information = (row_params[TRIALS] / (1 + row_params[TRIALS] * dispersion)) ** 2 / 2
        return {
            "rows": np.ones(1),
            "u": scores["p"],
            "i": self.compute_location_information(row_params),
            "s": score,
            "s^2": score * score,
            "j": information * (variance / (variance + dispersion / 2)),
        }

    def compute_location_information(self, row_params: Params) -> Array:
        """Interpolate between two bounds on the information in logit(p).

        The quasi-likelihood lower bound is tight unless counts of 0 or `trials` are common.
        """
        p, dispersion, trials = row_params["p"], row_params["dispersion"], row_params[TRIALS]
        lower = trials * (1 + dispersion) / (1 + trials * dispersion)
        upper = _subtract_at_zero(digamma, trials, 1 / dispersion) / dispersion
        return p * (1 - p) * (lower + (upper - lower) * np.exp(-np.minimum(p, 1 - p) * upper / 2))

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        alpha, beta, trials, x = np.broadcast_arrays(*_to_shapes(row_params), row_params[TRIALS], x)
        result, is_inside = np.full(x.shape, -np.inf if is_upper else 0.0), x < trials
        shapes = alpha[is_inside], beta[is_inside]
        counts = x[is_inside] + 1, (trials - x)[is_inside]  # of the outcomes in the two tails
        if is_upper:  # P(X > x) is a lower tail of the number of failures
            shapes, counts = shapes[::-1], counts[::-1]
        result[is_inside] = _compute_log_lower_tail(np.array([*shapes, *counts]))
        return result

    def compute_row_mean(self, row_params: Params) -> Array:
        return row_params["p"] * row_params[TRIALS]

    def compute_expected_values(self, params: Params, rows: Rows) -> Array:
        return self.compute_row_mean(self.get_row_params(params, rows))

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        p, dispersion, trials = params["p"], params["dispersion"], self.spec.trials
        return trials * p, trials * p * (1 - p) * (1 + trials * dispersion) / (1 + dispersion)

    def compute_unit_errors(self, params: Params) -> Params:
        dispersion, trials = params["dispersion"], self.spec.trials
        sd = np.sqrt(self.compute_moments(params)[1])
        return {"p": sd / trials, "dispersion": 1 / trials + dispersion}

    def get_distances_to_bounds(self, params: Params) -> Params:
        dispersion = params["dispersion"]
        distance = np.minimum(dispersion - MIN_DISPERSION, MAX_DISPERSION - dispersion)
        return super().get_distances_to_bounds(params) | {"dispersion": distance}

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        alpha, beta = _to_shapes(component)
        p = rng.beta(alpha[:, None], beta[:, None], template.x.shape)
        return rng.binomial(self._get_trials(template.arrays).astype(int), p)

    def count_outcomes(self) -> float:
        return np.float64(self.spec.trials + 1) ** self.d

    def explain_nonidentifiability(self, params: Params, n_parameters: int) -> str:
        if self.d > 1:
            return super().explain_nonidentifiability(params, n_parameters)
        return (
            f"{n_parameters} parameters need at least {n_parameters} trials per row, not "
            f"{self.spec.trials:g}. Use --dist binomial or a smaller -k."
        )

    def to_public_params(self, params: Params) -> Params:
        return {"p": params["p"], "concentration": 1 / params["dispersion"]}

    def from_public_params(self, public: Params) -> Params:
        return {"p": public["p"], "dispersion": 1 / public["concentration"]}


def _to_shapes(params: Params) -> tuple[Array, Array]:
    """Return (alpha, beta), which are positive even if p is 0 or 1."""
    p, dispersion = params["p"], params["dispersion"]
    return p / dispersion + TINY, (1 - p) / dispersion + TINY


def _subtract_at_zero(function: Callable[[Array], Array], counts: Array, shape: Array) -> Array:
    """Return function(counts + shape) - function(shape)."""
    return evaluate_by_count(function, counts, shape) - function(shape)


# Below, `tails` (4, m) holds alpha, beta and the numbers of outcomes in the lower and upper tail.
SWAP_TAILS = [1, 0, 3, 2]


def _compute_log_lower_tail(tails: Array) -> Array:
    """Sum the tail with fewer outcomes if it is short, and integrate the smaller tail otherwise."""
    result = np.full(tails.shape[1], np.inf)
    is_short = np.minimum(tails[2], tails[3]) <= MAX_SUMMED_TERMS
    is_swapped = tails[3] < tails[2]
    result[is_short] = _sum_lower_tail(np.where(is_swapped, tails[SWAP_TAILS], tails)[:, is_short])
    is_pending = np.isinf(result) | (is_swapped & (result > -MIN_COMPLEMENT))
    pending = np.flatnonzero(is_pending)
    for start in range(0, pending.size, QUADRATURE_BATCH_SIZE):
        indices = pending[start : start + QUADRATURE_BATCH_SIZE]
        alpha, beta, below, above = batch = tails[:, indices]
        is_swapped[indices] = (below - 0.5) * beta > (above - 0.5) * alpha  # x is above the mean
        oriented = np.where(is_swapped[indices], batch[SWAP_TAILS], batch)
        result[indices] = _integrate_lower_tail(oriented)
    result = np.minimum(result, 0)
    return np.where(is_swapped, np.log(-np.expm1(result)), result)


def _sum_lower_tail(tails: Array) -> Array:
    """Return the log lower tails, from the recurrence for P(X = j + 1) / P(X = j)."""
    alpha, beta, below, above = tails
    trials = below + above - 1
    term, total = np.ones_like(alpha), np.ones_like(alpha)
    for j in range(int(below.max(initial=1)) - 1):
        ratio = (trials - j) * (alpha + j) / ((j + 1) * (beta + (trials - j - 1)))
        term *= np.where(j + 1 < below, ratio, 0)
        total += term
    return betaln(alpha, beta + trials) - betaln(alpha, beta) + np.log(total)


def _integrate_lower_tail(tails: Array) -> Array:
    """Return log P(U < V), for U ~ Beta(alpha, beta) and V ~ Beta(below, above).

    That equals the log lower tail. The integrand, the density of the narrower variable times a
    tail of the other, is log-concave in the logit, and the trapezoid rule after a sinh
    substitution converges exponentially.
    """
    # P(U < V) = P(1 - V < 1 - U), so the variables can be exchanged to make V the narrower.
    is_u_narrower = 1 / tails[0] + 1 / tails[1] < 1 / tails[2] + 1 / tails[3]
    u_alpha, u_beta, v_alpha, v_beta = np.where(is_u_narrower, tails[::-1], tails)
    alpha, beta = u_alpha + v_alpha, u_beta + v_beta  # they locate the integrand's mode
    width = np.sqrt(1 / alpha + 1 / beta)
    logit = np.log(alpha / beta) + width * np.sinh(QUADRATURE_NODES)
    log_integrand = compute_log_beta_tail(
        u_alpha, u_beta, expit(logit), expit(-logit), is_upper=False
    )
    log_integrand += v_alpha * log_expit(logit) + v_beta * log_expit(-logit)
    log_sum = logsumexp(log_integrand + np.log(np.cosh(QUADRATURE_NODES)), 0)
    return log_sum + np.log(width * QUADRATURE_STEP) - betaln(v_alpha, v_beta)
