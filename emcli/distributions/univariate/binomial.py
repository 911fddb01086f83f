"""The binomial and Bernoulli distributions."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from emcli.distributions.base import BINARY, SUCCESSES
from emcli.distributions.capabilities import Derivation, HasFiniteOutcomes, HasLocation, HasPrior
from emcli.distributions.parameters import TINY, Domain, Params, Stats
from emcli.distributions.univariate.base import ExponentialFamily
from emcli.distributions.univariate.counts import compute_log_factorial
from emcli.rows import TRIALS, Array, Rng, Rows
lazy from emcli.distributions.intervals import compute_log_beta_tail


class Binomial(ExponentialFamily, HasLocation, HasPrior, HasFiniteOutcomes):
    name = "binomial"
    title = "Binomial"
    support = SUCCESSES
    array_names = (TRIALS,)
    parameters: ClassVar = {"p": Domain.PROBABILITY}
    location = public_location = "p"
    link_name = "logit(p)"
    term_names = ("heads", "tails")
    formulas: ClassVar = {"p": "p = sum r heads / (sum r heads + sum r tails)"}
    derivation = Derivation(
        "sum heads log p + sum tails log(1 - p) + constant",
        ("dL/dp = sum heads / p - sum tails / (1 - p)",),
        ("p = sum heads / (sum heads + sum tails)",),
    )
    prior_description = "First, the prior adds one head and one tail to each coin's sums."
    prior_rank = 0

    def get_trials(self, rows: Rows) -> Array:
        return rows.arrays.get(TRIALS, np.array([self.spec.trials]))

    def compute_coordinates(self, rows: Rows) -> Array:
        return rows.x / np.maximum(self.get_trials(rows), 1)

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        return {"p": mean}

    def compute_terms(self, rows: Rows) -> Sequence[Array]:
        return rows.x, self.get_trials(rows) - rows.x

    def compute_coefficients(self, params: Params) -> Sequence[Array]:
        return np.log(params["p"] + TINY), np.log(1 - params["p"] + TINY)

    def compute_log_base(self, rows: Rows) -> Array | None:
        if self.spec.trials == 1 and TRIALS not in rows.arrays:
            return None
        successes, failures = self.compute_terms(rows)
        return (
            compute_log_factorial(self.get_trials(rows))
            - compute_log_factorial(successes)
            - compute_log_factorial(failures)
        )

    def count_observations(self, stats: Stats) -> Array:
        return stats["heads"] + stats["tails"]

    def estimate(self, params: Params, stats: Stats) -> Params:
        return {"p": stats["heads"] / self.count_observations(stats)}

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        p = params["p"]
        return {"p": stats["heads"] / (p + TINY) - stats["tails"] / (1 - p + TINY)}

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        p, failures = row_params["p"], row_params.get(TRIALS, self.spec.trials) - x
        tail = compute_log_beta_tail(x + 1, np.maximum(failures, 1), p, 1 - p, not is_upper)
        return np.where(failures > 0, tail, -np.inf if is_upper else 0)

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        trials = row_params.get(TRIALS, self.spec.trials)
        successes = np.clip(trials * row_params["p"] + scores["p"], 0, trials)
        return {"heads": successes, "tails": trials - successes}

    def compute_scores(self, row_params: Params, x: Array) -> Params:
        return {"p": x - self.compute_row_mean(row_params)}

    def compute_location_information(self, row_params: Params) -> Array:
        return self.compute_row_mean(row_params) * (1 - row_params["p"])

    def compute_row_mean(self, row_params: Params) -> Array:
        return row_params["p"] * row_params.get(TRIALS, self.spec.trials)

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        mean = self.spec.trials * params["p"]
        return mean, mean * (1 - params["p"])

    def compute_expected_values(self, params: Params, rows: Rows) -> Array:
        return params["p"][..., None] * self.get_trials(rows)

    def compute_unit_errors(self, params: Params) -> Params:
        return {"p": np.sqrt(params["p"] * (1 - params["p"]) / self.spec.trials)}

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        return rng.binomial(
            self.get_trials(template).astype(int), component["p"][:, None], template.x.shape
        )

    @staticmethod
    def make_default_prior(n: float, mean: Array, covariance: Array) -> dict[str, Any]:
        return {"alpha": 2.0, "beta": 2.0}

    def add_prior(
        self, prior: Mapping[str, Any], params: Params, stats: Stats
    ) -> tuple[Stats, Array]:
        successes, failures = prior["alpha"] - 1, prior["beta"] - 1
        log_p, log_q = self.compute_coefficients(params)
        extended = {"heads": stats["heads"] + successes, "tails": stats["tails"] + failures}
        return stats | extended, (successes * log_p + failures * log_q).sum((1, 2))

    def count_outcomes(self) -> float:
        return np.float64(self.spec.trials + 1) ** self.d

    def explain_nonidentifiability(self, params: Params, n_parameters: int) -> str:
        if self.d > 1:
            return super().explain_nonidentifiability(params, n_parameters)
        k, trials = params["p"].shape[1], self.spec.trials
        remedy = f"{k} coins need rounds of at least {n_parameters} tosses, or --fix."
        if trials > 1:
            return f"rounds of {trials:g} tosses determine only {trials:g} numbers. {remedy}"
        quantity = "pi p + (1 - pi) q" if k == 2 else "the overall chance of heads"
        value = float(params["weight"][0, :k] @ params["p"][0, :, 0])
        return f"single tosses determine only {quantity} = {value:.4g}. {remedy}"


class Bernoulli(Binomial):
    name = "bernoulli"
    title = "Bernoulli"
    support = BINARY
