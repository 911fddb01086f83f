"""Membership weights that depend on covariates, by a multinomial logit.

"logits" (b, components, 1 + p) are the coefficients. Only their differences matter, so the first
component's never move. "weight" is no free parameter: it follows each component's proportion of
the rows, which at a maximum is the average of the rows' weights.
"""

from collections.abc import Callable

import numpy as np

from emcli.distributions.base import Kernel, Summarize
from emcli.distributions.design import Design, solve_scoring_step
from emcli.distributions.parameters import (
    TINY,
    LocalCoordinates,
    Params,
    Stats,
    concatenate_coordinates,
    make_elementwise_coordinates,
)
from emcli.em.weights import WEIGHT_COEFFICIENTS, ConstantWeights, Weights
from emcli.rows import Array, Rows

LOGITS, SCORE, INFORMATION = "logits", "logit score", "logit information"
LOG_FLOOR = -150.0  # so that the product of two weights is no denormal
AVERAGE = ConstantWeights()


class LogitWeights(Weights):
    design: Design

    def __init__(self, design: Design, base: int = 0) -> None:
        """`base` is the reference component of the public coefficients."""
        self.design, self.base = design, base

    def with_reference(self, base: int) -> LogitWeights:
        return LogitWeights(self.design, base)

    def get_row_weights(self, params: Params, rows: Rows) -> Array:
        return self._compute_weights(params, rows)[0]

    def _compute_weights(self, params: Params, rows: Rows) -> tuple[Array, Array]:
        """Return (b, components, m) each. Rows that carry no covariates get the average weights."""
        if self.design.source not in rows.arrays:
            weights = AVERAGE.get_row_weights(params, rows)
            return weights, np.log(weights + TINY)
        logs = self.design.compute_linear_predictor(params[LOGITS], rows)
        logs -= logs.max(1, keepdims=True)
        weights = np.exp(np.maximum(logs, LOG_FLOOR))
        total = weights.sum(1, keepdims=True)
        weights /= total
        logs -= np.log(total)
        return weights, logs

    def make_kernel(self, params: Params, densities: Callable[[Array], Kernel]) -> Kernel:
        b, components = params["weight"].shape
        inner = densities(np.zeros_like(params["weight"]))

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            joint, summarize_inner = inner.evaluate(rows)
            weights, logs = self._compute_weights(params, rows)
            joint[:, :components] += logs  # a component after them has a constant weight

            def summarize(resp: Array) -> Stats:
                counts = resp[:, :components].sum(1, keepdims=True)
                score = self.design.compute_sums(
                    resp[:, 1:components] - counts * weights[:, 1:], rows
                )
                information = self._compute_information(weights[:, 1:], counts, rows)
                return summarize_inner(resp) | {SCORE: score, INFORMATION: information}

            return joint, summarize

        def finish(sums: Stats) -> Stats:
            of_logits = {key: sums[key] for key in (SCORE, INFORMATION)}
            return inner.finish({k: v for k, v in sums.items() if k not in of_logits}) | of_logits

        floats = inner.floats_per_row + b * components * (components + 1) + self.design.size
        return Kernel(evaluate, floats, finish)

    def _compute_information(self, weights: Array, counts: Array, rows: Rows) -> Array:
        """Sum count * (diag w - w w') kron z z' for weights (b, c, m), to (b, c q, c q)."""
        b, c, _ = weights.shape
        covariance = (counts * weights)[:, :, None] * (np.eye(c)[..., None] - weights[:, None])
        by_pair = self.design.sum_outer_products(covariance, rows)
        return by_pair.swapaxes(2, 3).reshape(b, c * self.design.size, c * self.design.size)

    def make_initial_params(self, counts: Array) -> Params:
        return self.from_public_params({"weight": counts / counts.sum(1, keepdims=True)})

    def maximize(self, params: Params, stats: Stats) -> Params:
        """Take one step of Newton's method."""
        logits, (b, free, q) = params[LOGITS].copy(), stats[SCORE].shape
        start = (logits[:, 1:] - logits[:, :1]).reshape(b, free * q)
        step = solve_scoring_step(stats[INFORMATION], stats[SCORE].reshape(b, free * q), start)
        logits[:, 1:] += step.reshape(b, free, q)
        return AVERAGE.maximize(params, stats) | {LOGITS: logits}

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        gradient = {key: np.zeros_like(params[key]) for key in ("weight", LOGITS)}
        gradient[LOGITS][:, 1:] = stats[SCORE]
        return gradient

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        return AVERAGE.project_to_feasible(proposed, safe) | {LOGITS: proposed[LOGITS]}

    def count_parameters(self, components: int) -> int:
        return (components - 1) * self.design.size

    def make_local_coordinates(self, params: Params, n: float, rows: Rows) -> LocalCoordinates:
        weight, logits, q = params["weight"], params[LOGITS], self.design.size
        unit = np.sqrt(1 / np.maximum(n * weight[0], 1)).repeat(q)
        directions = np.diag(unit)[q:]
        # The slopes of the average weights are the information's columns for the intercepts.
        information = self._compute_information(
            self.get_row_weights(params, rows), rows.counts / rows.total, rows
        )
        of_average = directions @ information[0, :, ::q]

        def to_params(z: Array) -> Params:
            moved = logits + (z @ directions).reshape(len(z), *logits.shape[1:])
            return {"weight": weight + z @ of_average, LOGITS: moved}

        return LocalCoordinates(len(directions), to_params)

    def to_public_params(self, params: Params) -> Params:
        against_base = params[LOGITS] - params[LOGITS][:, [self.base]]
        return {
            "weight": params["weight"],
            WEIGHT_COEFFICIENTS: self.design.to_public_params(against_base),
        }

    def from_public_params(self, public: Params) -> Params:
        """With no coefficients in `public`, every row has the average weights."""
        weight = public["weight"]
        coefficients = np.zeros((*weight.shape, self.design.size))
        coefficients[..., 0] = np.log(weight + TINY)
        coefficients = public.get(WEIGHT_COEFFICIENTS, coefficients)
        if coefficients.shape[1] != weight.shape[1]:  # noise has been added or taken away
            return self.from_public_params({"weight": weight})
        return {"weight": weight, LOGITS: self.design.from_public_params(coefficients)}


class ConstantNoiseWeights(Weights):
    """A last component of constant weight e, beside others that share 1 - e by `inner`.

    A few outliers could not determine coefficients of their own.
    """

    def __init__(self, inner: Weights) -> None:
        self.inner, self.design = inner, inner.design

    @staticmethod
    def _split_params(params: Params) -> tuple[Params, Array]:
        """Return the parameters of `inner`, and e (b, 1)."""
        others, noise = params["weight"][:, :-1], params["weight"][:, -1:]
        return params | {"weight": others / others.sum(1, keepdims=True)}, noise

    @staticmethod
    def _join_params(inner: Params, noise: Array) -> Params:
        return inner | {"weight": np.hstack([inner["weight"] * (1 - noise), noise])}

    def with_reference(self, base: int) -> Weights:
        return ConstantNoiseWeights(self.inner.with_reference(base))

    def get_row_weights(self, params: Params, rows: Rows) -> Array:
        inner, noise = self._split_params(params)
        others = self.inner.get_row_weights(inner, rows) * (1 - noise[..., None])
        return np.concatenate([others, noise[..., None].repeat(rows.size, -1)], 1)

    def make_kernel(self, params: Params, densities: Callable[[Array], Kernel]) -> Kernel:
        inner, noise = self._split_params(params)
        log_rest, log_noise = np.log1p(-noise), np.log(noise + TINY)
        return self.inner.make_kernel(
            inner, lambda offset: densities(np.hstack([offset + log_rest, log_noise]))
        )

    def make_initial_params(self, counts: Array) -> Params:
        return self._join_params(
            self.inner.make_initial_params(counts[:, :-1]),
            AVERAGE.make_initial_params(counts)["weight"][:, -1:],
        )

    def maximize(self, params: Params, stats: Stats) -> Params:
        return self.inner.maximize(params, stats)  # whose "weight" is each proportion of the rows

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        gradient, noise = self.inner.compute_gradient(params, stats), params["weight"][:, -1]
        in_noise, in_others = stats["expected_rows"][:, -1], stats["expected_rows"][:, :-1].sum(1)
        gradient["weight"][:, -1] = in_noise / (noise + TINY) - in_others / (1 - noise)
        return gradient

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        return self.inner.project_to_feasible(proposed, safe)

    def count_parameters(self, components: int) -> int:
        return self.inner.count_parameters(components - 1) + 1

    def make_local_coordinates(self, params: Params, n: float, rows: Rows) -> LocalCoordinates:
        inner, noise = self._split_params(params)
        of_noise = make_elementwise_coordinates("noise", noise, np.sqrt(noise / n), noise)
        size, to_params = concatenate_coordinates(
            [self.inner.make_local_coordinates(inner, n, rows), of_noise]
        )

        def join_at(z: Array) -> Params:
            moved = to_params(z)
            moved_noise = moved.pop("noise")
            return self._join_params(moved, moved_noise)

        return LocalCoordinates(size, join_at)

    def to_public_params(self, params: Params) -> Params:
        return self.inner.to_public_params(params)

    def from_public_params(self, public: Params) -> Params:
        inner, noise = self._split_params(public)
        return self._join_params(self.inner.from_public_params(inner), noise)
