"""Tests on a sample of the new rows that remain valid if the model is only approximate.

A maximum-likelihood fit makes each score average 0 over the fitted rows, whatever their true
distribution. The scores of new rows from the same source also average about 0.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from emcli.distributions import intervals
from emcli.distributions.capabilities import HasCovarianceStructure, HasLightTails, find_blocks
from emcli.distributions.parameters import Params
from emcli.em.evaluation import Prediction, predict
from emcli.inference.drift.probabilities import ColumnDistribution
from emcli.inference.drift.proportions import compute_normal_tail
from emcli.inference.drift.tally import compute_effective_size, subsample_rows
from emcli.rows import LOWER, UPPER, Array, Rows
from emcli.spec.fitted import FittedModel

SCORE_STEP = 1e-4  # of the central differences, in one row's standard errors
MIN_SCORE_VARIANCE = 0.5  # that of a normal's log-variance; new rows may lack the fitted outliers
SIMULATED_ROWS = 4096
SCREENED_PAIRS = 20
DEGENERATE_PROPORTION = 0.9  # of a degenerate component's weight, at a single value
# The fitted rows' log-likelihood exceeds new rows' by 1 per parameter asymptotically (Akaike), and
# by more in small samples and under a wrong model.
OPTIMISM_PER_PARAMETER = 3.0


class MeanTest(NamedTuple):
    difference: float  # of the new rows' mean from its expected value
    shift: float  # `difference` in standard deviations of one row
    p_value: float  # two-sided


class CorrelationTest(NamedTuple):
    columns: tuple[int, int]
    expected: float  # the mean correlation within a component
    observed: float
    test: MeanTest


class LikelihoodTests:
    def __init__(
        self, fit: FittedModel, baseline_size: float, sample: Rows, is_complete: bool
    ) -> None:
        """`is_complete` is whether `sample` holds all the new rows."""
        self.fit, self.baseline_size, self.sample = fit, baseline_size, sample
        self.is_complete = is_complete
        self.k = fit.model.count_components(fit.params)

    @cached_property
    def prediction(self) -> Prediction:
        return predict(self.fit.model, self.fit.params, self.sample, impute=False)

    def _test_mean(self, values: Array, min_variance: float, n_parameters: int = 0) -> MeanTest:
        """Test that `values` (m,) average between -optimism and 0. NaN is a missing value."""
        is_observed = ~np.isnan(values)
        if not is_observed.any():
            return MeanTest(0.0, 0.0, 1.0)
        values, weights = values[is_observed].clip(-1e50, 1e50), self.sample.counts[is_observed]
        size = compute_effective_size(weights)
        if not self.is_complete:  # a row's repetitions are sampled together
            size = min(size, float(weights.sum() ** 2 / (weights @ weights)))
        mean = float(np.average(values, weights=weights))
        variance = float(np.average((values - mean) ** 2, weights=weights))
        # Under the hypothesis both samples share a mean between theirs. Tilting the new rows to it
        # changes their variance by the distance times (third moment / variance), to first order.
        third_moment = float(np.average((values - mean) ** 3, weights=weights))
        distance = mean * self.baseline_size / (self.baseline_size + size)
        if variance:
            variance = max(variance - distance * (third_moment / variance), variance / 2)
        optimism = OPTIMISM_PER_PARAMETER * n_parameters / self.baseline_size
        excess = mean if mean > 0 else min(mean + optimism, 0)
        shift = excess / math.sqrt(max(variance, min_variance))
        z = abs(shift) / math.sqrt(1 / size + 1 / (self.baseline_size * float(is_observed.mean())))
        return MeanTest(mean, shift, 2 * compute_normal_tail(z))

    @cached_property
    def weight_tests(self) -> list[MeanTest]:
        """For each component, the test that its responsibilities average to its weight."""
        if len(self.prediction.resp) == 1:
            return []
        prior = self.fit.model.compute_truncated_weights(self.fit.params, self.sample)
        # The floor allows for a component of which a sample has few rows.
        floors = prior.mean(1) * (1 - prior.mean(1)) / 2 + 1 / self.baseline_size
        return [*map(self._test_mean, self.prediction.resp - prior, floors, strict=True)]

    def test_scores(self, column: int) -> list[MeanTest]:
        """Test each parameter of `column`, in all components at once.

        The first is the location, with a positive `shift` for higher values.
        """
        distribution = ColumnDistribution(self.fit.model, self.fit.params, column, self.sample)
        x = self.sample.x[column]
        resp = self.prediction.resp[: self.k] * self._compute_family_fractions(distribution)
        if self.k > 1:  # a degenerate component's scores do not average 0, due to its scale floor
            resp = resp * ~_find_degenerate_components(x, resp * self.sample.counts)[:, None]
        scores = []
        for by_component in self._compute_scores(distribution).values():
            score = np.where(resp > 0, np.nan_to_num(by_component) * resp, 0).sum(0)
            scores.append(np.where(np.isnan(x), np.nan, score))
        tests = [self._test_mean(score, MIN_SCORE_VARIANCE) for score in scores]
        # The location's score is the one that increases or decreases most consistently with x.
        is_observed = ~np.isnan(x)
        ranks = np.argsort(np.argsort(x[is_observed], kind="stable"))
        trends = np.nan_to_num([np.corrcoef(s[is_observed], ranks)[0, 1] for s in scores])
        index = int(np.abs(trends).argmax())
        location = tests.pop(index)
        return [location._replace(shift=location.shift * float(np.sign(trends[index]))), *tests]

    def _compute_scores(self, distribution: ColumnDistribution) -> Params:
        """Return the derivatives (k, m) of each component's log-density, in link units."""
        family, row_params = distribution.family, distribution.row_params
        column, rows = distribution.column, self.sample
        x = np.nan_to_num(rows.x[column])
        is_censored = ~np.isnan(rows.arrays[LOWER][column]) if LOWER in rows.arrays else np.False_

        def compute_log_density(params: Params) -> Array:
            result = family.compute_log_density(params, x[None])
            if is_censored.any():
                bounds = rows.arrays[LOWER][column], rows.arrays[UPPER][column]
                lower, upper = np.where(is_censored, bounds, [[-np.inf], [np.inf]])
                log_p = intervals.compute_log_probability(family, params, lower, upper)
                result = np.where(is_censored, log_p, result)
            if distribution.limits is not None:
                lower, upper = np.nextafter(distribution.limits[0], -np.inf), distribution.limits[1]
                result = result - intervals.compute_log_probability(family, params, lower, upper)
            return result[0, :, 0]

        scores, units = {}, family.get_link_units(row_params)
        for key, domain in family.row_param_domains.items():
            step = SCORE_STEP * np.atleast_1d(units[key]).mean(-1, keepdims=True)  # for all rows
            up, down = (
                compute_log_density(row_params | {key: domain.apply_link_step(row_params[key], s)})
                for s in (step, -step)
            )
            scores[key] = (up - down) / (2 * SCORE_STEP)
        return scores

    def _compute_family_fractions(self, distribution: ColumnDistribution) -> Array | float:
        """Return the probabilities (k, m) that a value is from the family, and not a point mass."""
        x = self.sample.x[distribution.column]
        is_mass = np.isin(x, [*distribution.masses])
        if not (is_mass.any() and distribution.is_discrete):
            return ~is_mass
        weights = self.fit.model.weights.get_row_weights(self.fit.params, self.sample)[0, : self.k]
        log_p = distribution.family.compute_log_density(distribution.row_params, x[None])[0, :, 0]
        from_family = distribution.weight[0] * np.exp(log_p)
        fractions = from_family / (from_family + weights - distribution.weight[0])
        return np.where(is_mass, np.nan_to_num(fractions), 1)

    def iter_correlation_tests(self) -> Iterator[CorrelationTest]:
        """Test the pairs of columns whose correlation in a normal component is a parameter."""
        model, params = self.fit.model, self.fit.params
        for block, family in find_blocks(HasCovarianceStructure, model.distribution):
            if len(block.positions) < 2 or model.truncation:
                continue
            if not (family.has_correlations and isinstance(family, HasLightTails)):
                continue
            public = block.extract_params(model.distribution.to_public_params(params))
            covariance = public["covariance"][0]
            sd = np.sqrt(np.diagonal(covariance, 0, 1, 2))
            correlations = covariance / (sd[:, :, None] * sd[:, None])
            positions = block.positions.tolist()
            residuals = [self._standardize_column(column) for column in positions]
            resp = self.prediction.resp[: self.k]
            for i, j in _screen_pairs(residuals, resp * self.sample.counts, correlations):
                pair, correlation = (positions[i], positions[j]), correlations[:, i, j, None]
                if test := self._test_correlation(pair, residuals[i], residuals[j], correlation):
                    yield test

    def _test_correlation(
        self, columns: tuple[int, int], a: Array, b: Array, correlation: Array
    ) -> CorrelationTest | None:
        """Test the standardized residuals `a` and `b` (k, m) against `correlation` (k, 1)."""
        resp = self.prediction.resp[: self.k]
        # The mean of `values` is the change in correlation, and is 0 if only the scales change.
        values = (resp * (a * b - correlation * (a * a + b * b) / 2)).sum(0)
        floor = float((resp * (1 - correlation**2) ** 2).sum(0).mean())
        test = self._test_mean(values, max(floor, 1e-6))
        if not test.difference:  # as when no row has both values
            return None
        expected = float(np.average((resp * correlation).sum(0), weights=self.sample.counts))
        variances = [np.nanmean((resp * z * z).sum(0)) for z in (a, b)]
        scaled = test.difference / math.sqrt(variances[0] * variances[1])
        return CorrelationTest(columns, expected, min(max(expected + scaled, -1), 1), test)

    def _standardize_column(self, column: int) -> Array:
        """Return a normal column's residuals (k, m) in standard deviations, or NaN."""
        distribution = ColumnDistribution(self.fit.model, self.fit.params, column, self.sample)
        spec, x = self.fit.spec.column_specs[column], self.sample.get_exact_values()[column]
        x = np.where(np.isin(x, spec.masses), np.nan, x)
        mean, variance = (distribution.row_params[key][0, :, 0] for key in ("mean", "variance"))
        return ((np.log(x) if spec.is_logged else x) - mean) / np.sqrt(variance)

    def test_log_density(self, fitted_mean: float, n_parameters: int) -> MeanTest:
        """Test the mean log-density against the fitted rows', which is `fitted_mean`."""
        floor = len(self.sample.x) / 2  # the variance of a multivariate normal's log-density
        floor = MIN_SCORE_VARIANCE / 10 if self.fit.model.distribution.is_discrete else floor
        return self._test_mean(self.prediction.log_density - fitted_mean, floor, n_parameters)

    def test_simulated_log_density(self, n_parameters: int) -> MeanTest:
        """Test the mean log-density against draws with the same covariates and missing values."""
        model, params = self.fit.model, self.fit.params

        def mask_values(rows: Rows, x: Array) -> Rows:
            masked = np.where(np.isnan(rows.get_exact_values()), np.nan, x)
            return rows.drop_array(LOWER).drop_array(UPPER).with_values(masked, True)

        template = subsample_rows(self.sample, SIMULATED_ROWS)
        template = template.take(np.tile(np.arange(template.size), SIMULATED_ROWS // template.size))
        rng = np.random.default_rng(0)
        draws = model.draw(params, rng, template, model.draw_components(params, rng, template))
        simulated = predict(model, params, mask_values(template, draws), False).log_density
        observed = predict(model, params, mask_values(self.sample, self.sample.x), False)
        differences = observed.log_density - np.average(simulated, weights=template.counts)
        return self._test_mean(differences, max(float(simulated.var()), 1e-6), n_parameters)


def _find_degenerate_components(x: Array, weights: Array) -> Array:
    """Return a mask (k,) of the components whose `weights` (k, m) concentrate at one of `x`."""
    is_observed = ~np.isnan(x)
    codes = np.unique(x[is_observed], return_inverse=True)[1]
    by_value = np.array([np.bincount(codes, row[is_observed], 1) for row in weights])
    return by_value.max(1) > DEGENERATE_PROPORTION * by_value.sum(1)


def _screen_pairs(residuals: list[Array], weights: Array, correlations: Array) -> list[list[int]]:
    """Return the SCREENED_PAIRS pairs whose correlations (k, d, d) changed most.

    It computes the statistic of `_test_correlation` for all pairs by matrix products.
    """
    sums, variances = np.zeros((2, *correlations.shape[1:]))
    for component, correlation in enumerate(correlations):
        z = np.array([column[component] for column in residuals])  # (d, m)
        is_observed, z = ~np.isnan(z) * 1.0, np.nan_to_num(z)
        weighted = z * weights[component]
        squares = (weighted * z) @ is_observed.T
        sums += weighted @ z.T - correlation * (squares + squares.T) / 2
        variances += (is_observed * weights[component]) @ is_observed.T * (1 - correlation**2) ** 2
    pairs = np.array(np.triu_indices(len(residuals), 1))
    scores = np.nan_to_num(sums**2 / variances)[*pairs]
    return pairs.T[np.argsort(-scores, kind="stable")[:SCREENED_PAIRS]].tolist()
