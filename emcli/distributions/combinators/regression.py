"""Regression: the link of each response's location is linear in the covariates.

"coefficients" (b, k, d * q) replaces the location among the parameters: q = 1 + p coefficients for
each of the d responses in turn. The other parameters keep the inner distribution's M-step, with
its covariance structure and bounds.
"""

from functools import cached_property

import numpy as np

from emcli.distributions import intervals
from emcli.distributions.base import (
    COEFFICIENTS,
    IS_LOCATION_FIXED,
    Block,
    Distribution,
    Kernel,
    Summarize,
)
from emcli.distributions.capabilities import HasLocation, HasUnivariateCdf
from emcli.distributions.combinators.censoring import CensoredValues, group_censored_values
from emcli.distributions.combinators.log_transform import LogTransform
from emcli.distributions.design import Design, solve_scoring_step
from emcli.distributions.normal.conditional import Deviations, compute_deviations
from emcli.distributions.normal.elliptical import Elliptical
from emcli.distributions.parameters import (
    TINY,
    Domain,
    LocalCoordinates,
    Params,
    Stats,
    concatenate_coordinates,
    drop_parameter,
    make_elementwise_coordinates,
)
from emcli.rows import Array, Rng, Rows

# Statistics of the coefficients: (b, k, d, q), and (b, k, d or 1, q, q).
SCORE, INFORMATION = "score", "information"
# Cap on a coordinate's unit under a log or logit link, which is measured at the covariate means.
MAX_LINK_UNIT = 3.0


def build_regression(inner: Distribution, design: Design, positions: tuple[int, ...]) -> Regression:
    """Return the regression of `inner`, whose columns have `positions` among the responses."""
    assert isinstance(inner, HasLocation)
    regression_class = Regression if inner.has_independent_columns else JointRegression
    return regression_class(inner, design, positions)


class Regression(Distribution, HasUnivariateCdf):
    """Conditionally independent responses, whose values may be exact or intervals.

    The coefficients take one step of Fisher scoring, which for a normal is weighted least squares.
    """

    def __init__(
        self, inner: Distribution, design: Design, positions: tuple[int, ...] = (0,)
    ) -> None:
        assert isinstance(inner, HasLocation)
        self.univariate: HasLocation = inner
        self.inner: Distribution = inner
        self.design, self.positions = design, positions
        self.name, self.columns = inner.name, inner.columns
        self.location = self.univariate.location
        self.link = self.univariate.row_param_domains[self.univariate.location]
        self.other_keys = [key for key in inner.domains if key != self.location]
        self.domains = {COEFFICIENTS: Domain.REAL} | {k: inner.domains[k] for k in self.other_keys}
        self.row_param_domains = self.univariate.row_param_domains
        self.support = self.univariate.support  # type: ignore[misc]  # a ClassVar in the other classes

    def get_centered_params(self, params: Params) -> Params:
        """Return the inner distribution's parameters at the means of the covariates."""
        location = self.link.apply_inverse_link(params[COEFFICIENTS][..., :: self.design.size])
        return self._get_other_params(params) | {self.location: location}

    def _get_other_params(self, params: Params) -> Params:
        return {key: params[key] for key in self.other_keys}

    def split_by_response(self, coefficients: Array) -> Array:
        """Reshape (b, k, d * q) to (b, k, d, q)."""
        return coefficients.reshape(*coefficients.shape[:-1], self.d, self.design.size)

    def _get_linear_predictor(self, params: Params, rows: Rows) -> Array:
        """Return the linear predictor (b, k, d, m)."""
        return self.design.compute_linear_predictor(
            self.split_by_response(params[COEFFICIENTS]), rows
        )

    # EM

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        """Return intercept-only parameters."""
        marginal = self.inner.initialize_params(mean[..., : self.d], variance[..., : self.d])
        coefficients = np.zeros((*mean.shape[:2], self.d * self.design.size))
        coefficients[..., :: self.design.size] = self.link.apply_link(marginal[self.location])
        return {COEFFICIENTS: coefficients} | self._get_other_params(marginal)

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            cell = self.get_row_params(params, rows)
            log_density = self.univariate.compute_log_density(cell, rows.x)
            if rows.has_missing:
                log_density[..., np.isnan(rows.x)] = 0
            groups = rows.get_cached(group_censored_values, self.positions)
            censored = [
                (group, group.compute_log_probability(self.univariate, cell)) for group in groups
            ]
            for group, log_p in censored:
                log_density[:, :, group.column, group.indices] = log_p
            joint = log_density.sum(2) if self.d > 1 else log_density[:, :, 0]
            joint += offset[..., None]

            def summarize(resp: Array) -> Stats:
                scores = self._compute_scores(cell, rows, censored)
                return self._compute_sums(cell, scores, rows, resp)

            return joint, summarize

        def finish(sums: Stats) -> Stats:
            if not self.other_keys:
                return sums
            # The expected terms are relative to a missing value's statistics, so add those.
            kernel = self.inner.make_kernel(self.get_centered_params(params), offset, True)
            _, summarize = kernel.evaluate(Rows(np.full((self.d, 1), np.nan), has_missing=True))
            stats = kernel.finish(summarize(sums["count"][..., None]))
            for name in stats.keys() & sums.keys() - {"count"}:
                stats[name] = stats[name] + sums[name].reshape(stats[name].shape)
            return sums | stats

        return Kernel(evaluate, 6 * offset.size * self.d + 2 * self.design.size, finish)

    def _compute_scores(
        self, cell: Params, rows: Rows, censored: list[tuple[CensoredValues, Array]]
    ) -> Params:
        """Return the link-scale scores (b, k, d, m). `censored` pairs groups with their log P."""
        scores = self.univariate.compute_scores(cell, rows.x)
        if rows.has_missing:
            for score in scores.values():
                score[..., np.isnan(rows.x)] = 0
        for group, log_p in censored:
            bounds = group.lower, group.upper
            interval_scores = intervals.compute_link_scores(
                self.univariate, group.extract_params(cell), *bounds, log_p
            )
            for key, score in interval_scores.items():
                scores[key][:, :, group.column, group.indices] = score
        return scores

    def _compute_sums(self, cell: Params, scores: Params, rows: Rows, resp: Array) -> Stats:
        weights, cell_resp = self.univariate.compute_step_weights(cell, scores), resp[:, :, None]
        if weights.shape[-1] == 1:  # constant over the rows
            information = weights[..., None] * self.design.sum_outer_products(cell_resp, rows)
        else:
            information = self.design.sum_outer_products(cell_resp * weights, rows)
        score = self.design.compute_sums(cell_resp * scores[self.location], rows)
        sums = {"count": resp.sum(-1), SCORE: score, INFORMATION: information}
        terms = self.univariate.compute_expected_terms(cell, scores) if self.other_keys else {}
        for name, term in terms.items():
            sums[name] = np.vecdot(np.broadcast_to(term, scores[self.location].shape), cell_resp)
        return sums

    def maximize(self, params: Params, stats: Stats) -> Params:
        current, step = params[COEFFICIENTS], self._solve_step(params, stats)
        others = {}
        if self.other_keys:
            others = self.inner.maximize(*self.get_inner_problem(params, stats, step))
        coefficients = current + step.reshape(current.shape)
        return {COEFFICIENTS: coefficients} | self._get_other_params(others)

    def _solve_step(self, params: Params, stats: Stats) -> Array:
        """Return the M-step's change in the coefficients, (b, k, d, q)."""
        current = self.split_by_response(params[COEFFICIENTS])
        damping_origin = None if self.link is Domain.REAL else current
        step = solve_scoring_step(stats[INFORMATION], stats[SCORE], damping_origin)
        if IS_LOCATION_FIXED in stats:
            step[:, stats[IS_LOCATION_FIXED]] = 0
        return step

    def get_inner_problem(
        self, params: Params, stats: Stats, step: Array | None = None
    ) -> tuple[Params, Stats]:
        """Return the arguments of the inner distribution's M-step."""
        step = self._solve_step(params, stats) if step is None else step
        return self.get_centered_params(params), self._get_inner_statistics(stats, step)

    def _get_inner_statistics(self, stats: Stats, step: Array) -> Stats:
        """Return the statistics for the inner M-step, once the coefficients have taken `step`."""
        return stats

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        centered = self.get_centered_params(params)
        others = self.inner.compute_gradient(centered, stats) if self.other_keys else {}
        return self._get_coefficient_gradient(params, stats) | self._get_other_params(others)

    def compute_feasible_gradient(self, params: Params, stats: Stats, target: Params) -> Params:
        if self.d == 1 or not self.other_keys:  # no curved constraint
            return self.compute_gradient(params, stats)
        others = self.inner.compute_feasible_gradient(
            self.get_centered_params(params), stats, target
        )
        return self._get_coefficient_gradient(params, stats) | self._get_other_params(others)

    def _get_coefficient_gradient(self, params: Params, stats: Stats) -> Params:
        return {COEFFICIENTS: stats[SCORE].reshape(params[COEFFICIENTS].shape)}

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        projected = self.inner.project_to_feasible(*map(self.get_centered_params, (proposed, safe)))
        return {COEFFICIENTS: proposed[COEFFICIENTS]} | self._get_other_params(projected)

    # Description

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return (self.inner.blocks[0]._replace(design=self.design),)

    def count_parameters(self, k: int) -> int:
        return self.inner.count_parameters(k) + k * self.d * len(self.design.terms)

    def compute_coordinates(self, rows: Rows) -> Array:
        """Return the responses' coordinates, followed in the model's first block by the terms."""
        points = self.inner.compute_coordinates(rows)
        points = np.where(np.isinf(points), np.nan, points)
        return np.vstack([points, self.design.get_terms(rows)]) if 0 in self.positions else points

    def make_local_coordinates(self, params: Params, count: Array) -> LocalCoordinates:
        centered = self.get_centered_params(params)
        cell = self.univariate.get_row_params(centered, Rows(np.zeros((self.d, 1))))
        unit = self.univariate.get_link_units(cell)[self.location][..., 0]
        unit = unit if self.link is Domain.REAL else np.fmin(unit, MAX_LINK_UNIT)
        unit = (unit / np.sqrt(count)[:, None]).repeat(self.design.size, -1)
        others = drop_parameter(self.location, self.inner.make_local_coordinates(centered, count))
        return concatenate_coordinates(
            [make_elementwise_coordinates(COEFFICIENTS, params[COEFFICIENTS], unit), others]
        )

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        """Return each component's mean and variance at the means of the covariates."""
        return self.inner.compute_moments(self.get_centered_params(params))

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        cell = self.get_row_params(params, rows)
        means = self.univariate.compute_row_mean(cell).copy()
        sd = np.sqrt(self.compute_moments(params)[1])
        for group in group_censored_values(rows, self.positions):
            index = np.s_[:, :, group.column, group.indices]
            bounds, column_sd = (group.lower, group.upper), sd[..., group.column, None]
            means[index] = intervals.compute_conditional_mean(
                self.univariate, group.extract_params(cell), *bounds, means[index], column_sd
            )
        return (means[0] * resp[:, None]).sum(0)

    def draw(self, component: Params, rng: Rng, like: Rows) -> Array:
        """Draw values by inverse transform sampling, which needs only the family's CDF."""
        cell = self.get_row_params({key: v[None, None] for key, v in component.items()}, like)
        probability = rng.random((self.d, like.size)) + TINY
        lower, upper = np.full(1, -np.inf), np.full(1, np.inf)
        return intervals.compute_quantile(self.univariate, cell, probability, lower, upper)[0, 0]

    def to_public_params(self, params: Params) -> Params:
        others = self.inner.to_public_params(self.get_centered_params(params))
        del others[self.univariate.public_location]
        coefficients = params[COEFFICIENTS]
        public = self.design.to_public_params(coefficients.reshape(-1, self.design.size))
        return {COEFFICIENTS: public.reshape(coefficients.shape)} | others

    def from_public_params(self, public: Params) -> Params:
        coefficients = public[COEFFICIENTS]
        placeholder = np.full((*coefficients.shape[:-1], self.d), 0.5)
        others = self.inner.from_public_params(
            public | {self.univariate.public_location: placeholder}
        )
        whitened = self.design.from_public_params(coefficients.reshape(-1, self.design.size))
        return {COEFFICIENTS: whitened.reshape(coefficients.shape)} | self._get_other_params(others)

    # HasUnivariateCdf: the inner distribution's, at each row's location

    def get_row_params(self, params: Params, rows: Rows) -> Params:
        location = self.link.apply_inverse_link(self._get_linear_predictor(params, rows))
        cell = self.univariate.get_row_params(self.get_centered_params(params), rows)
        return cell | {self.location: location}

    def compute_log_density(self, cell: Params, x: Array) -> Array:
        return self.univariate.compute_log_density(cell, x)

    def compute_log_tail(self, cell: Params, x: Array, is_upper: bool) -> Array:
        return self.univariate.compute_log_tail(cell, x, is_upper)

    def compute_cdf(self, cell: Params, x: Array) -> Array:
        return self.univariate.compute_cdf(cell, x)

    def get_link_units(self, cell: Params) -> Params:
        return self.univariate.get_link_units(cell)

    def compute_expected_terms(self, cell: Params, scores: Params) -> Stats:
        return self.univariate.compute_expected_terms(cell, scores)


class JointRegression(Regression):
    """Multivariate normal or t regression, in which missing responses are integrated out.

    With residuals e, design vectors z and row weights w, SCORE is sum w e z' and INFORMATION is
    sum w z z'. All responses share z, so the M-step is least squares under any covariance.
    """

    def __init__(self, inner: Distribution, design: Design, positions: tuple[int, ...]) -> None:
        super().__init__(inner, design, positions)
        family = inner.blocks[0].distribution
        assert isinstance(family, Elliptical)
        self.family = family
        self.log_transform = inner if isinstance(inner, LogTransform) else None

    def _get_residuals(self, params: Params, rows: Rows) -> tuple[Array, Deviations, Array | float]:
        """Return the means (b, k, d, m), the deviations from them, and the log Jacobian."""
        mean, factors = self._get_linear_predictor(params, rows), self.family.factorize(params)
        rows, log_jacobian = self.log_transform.take_logs(rows) if self.log_transform else (rows, 0)
        return (
            mean,
            compute_deviations(self.family.representation, mean, factors, rows),
            log_jacobian,
        )

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        evaluate_residuals = self.family.make_deviation_evaluator(params, offset)

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            _, residuals, log_jacobian = self._get_residuals(params, rows)
            joint, summarize_residuals = evaluate_residuals(residuals)
            joint += log_jacobian

            def summarize(resp: Array) -> Stats:
                weights = (resp * self.family.get_precision_weights(params, residuals))[:, :, None]
                return summarize_residuals(resp) | {
                    SCORE: self.design.compute_sums(weights * residuals.delta, rows),
                    INFORMATION: self.design.sum_outer_products(weights, rows),
                }

            return joint, summarize

        return Kernel(evaluate, (4 * self.d + 4) * offset.size + 2 * self.design.size)

    def _get_inner_statistics(self, stats: Stats, step: Array) -> Stats:
        """Return the scatter about the updated regression: sum w e e' - step SCORE'."""
        explained = self.family.representation.compute_scatter(step, stats[SCORE])
        return stats | {"first": 0 * stats["first"], "second": stats["second"] - explained}

    def _get_coefficient_gradient(self, params: Params, stats: Stats) -> Params:
        precision = self.family.representation.to_matrix(self.family.factorize(params).precision)
        return {COEFFICIENTS: (precision @ stats[SCORE]).reshape(params[COEFFICIENTS].shape)}

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        """Return each missing response's mean, given the covariates and the other responses."""
        mean, residuals, _ = self._get_residuals(params, rows)
        mean = mean + residuals.delta
        if self.log_transform:
            variance = residuals.conditional.get_variances() if residuals.conditional else 0.0
            mean = self.log_transform.back_transform_mean(mean, variance)
        return (mean[0] * resp[:, None]).sum(0)

    def draw(self, component: Params, rng: Rng, like: Rows) -> Array:
        residuals = self.family.draw(component | {"mean": np.zeros(self.d)}, rng, like)
        x = self._get_linear_predictor(component, like) + residuals
        return self.log_transform.exponentiate(x) if self.log_transform else x
