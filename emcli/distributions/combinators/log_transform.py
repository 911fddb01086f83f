"""A normal or t distribution in which some columns are log-transformed.

The density includes the Jacobian, 1 / x, so that likelihoods stay in the data's units.
"""

from functools import cached_property

import numpy as np

from emcli.distributions.base import REALS, Block, Kernel, Summarize
from emcli.distributions.capabilities import (
    HasLinearForm,
    HasLocation,
    LinearForm,
    has_linear_form,
    require_linear_form,
)
from emcli.distributions.combinators.composite import DistributionWrapper
from emcli.distributions.normal.elliptical import Elliptical
from emcli.distributions.parameters import Params, Stats
from emcli.rows import Array, Rng, Rows


class LogTransform(DistributionWrapper, HasLocation, HasLinearForm):
    """The log transform that --log and the lognormal family share."""

    inner: Elliptical
    link_name = "identity, for the log-transformed values"

    def __init__(self, inner: Elliptical, logged: tuple[str, ...]) -> None:
        self.inner, self.logged = inner, logged
        self.columns, self.domains = inner.columns, inner.domains
        self.row_param_domains = inner.row_param_domains
        self.positions = tuple(j for j, name in enumerate(self.columns) if name in logged)
        self.is_logged = np.isin(self.columns, logged)

    def take_logs(self, rows: Rows) -> tuple[Rows, Array]:
        """Return the transformed rows and their log Jacobian (m,), cached with `rows`."""
        return rows.get_cached(_transform_rows, self.positions)

    def exponentiate(self, x: Array) -> Array:
        """Invert the transform of `x` (d, m) in place, and return it."""
        x[self.is_logged] = np.exp(x[self.is_logged])
        return x

    def back_transform_mean(self, mean: Array, variance: Array | float) -> Array:
        """Return means (..., d, m) in the data's units, from normal moments of the logarithms."""
        lognormal_mean = np.exp(mean + variance / 2)
        return np.where(self.is_logged[:, None], lognormal_mean, mean)

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        inner = self.inner.make_kernel(params, offset, has_missing)

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            logged_rows, log_jacobian = self.take_logs(rows)
            joint, summarize = inner.evaluate(logged_rows)
            joint += log_jacobian
            return joint, summarize

        return inner._replace(evaluate=evaluate)

    @property
    def is_linear(self) -> bool:
        return has_linear_form(self.inner)

    def compute_features(self, rows: Rows, center: Array) -> Array:
        logged_rows, log_jacobian = self.take_logs(rows)
        features = require_linear_form(self.inner).compute_features(logged_rows, center)
        return np.vstack([features, log_jacobian])

    def make_linear_form(self, params: Params, offset: Array, centers: Array) -> LinearForm:
        inner = require_linear_form(self.inner).make_linear_form(params, offset, centers)
        coefficients = np.concatenate([inner.coefficients, np.ones((*offset.shape, 1))], -1)
        return LinearForm(coefficients, lambda sums: inner.finish(sums[..., :-1]))

    def compute_coordinates(self, rows: Rows) -> Array:
        return _transform_rows(rows, self.positions)[0].x

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        mean, variance = self.inner.compute_moments(params)
        lognormal_mean = np.exp(mean + variance / 2)
        return (
            np.where(self.is_logged, lognormal_mean, mean),
            np.where(self.is_logged, lognormal_mean**2 * np.expm1(variance), variance),
        )

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        moments = self.inner.compute_conditional_moments(params, self.take_logs(rows)[0])
        return (self.back_transform_mean(*moments)[0] * resp[:, None]).sum(0)

    def draw(self, component: Params, rng: Rng, like: Rows) -> Array:
        return self.exponentiate(self.inner.draw(component, rng, like))

    # HasUnivariateCdf

    def get_row_params(self, params: Params, rows: Rows) -> Params:
        return self.inner.get_row_params(params, rows) | {"is_logged": self.is_logged[:, None]}

    def compute_log_density(self, cell: Params, x: Array) -> Array:
        z = _transform_values(cell, x)
        return self.inner.compute_log_density(cell, z) - np.where(cell["is_logged"], z, 0)

    def compute_log_tail(self, cell: Params, x: Array, is_upper: bool) -> Array:
        return self.inner.compute_log_tail(cell, _transform_values(cell, x), is_upper)

    def compute_cdf(self, cell: Params, x: Array) -> Array:
        return self.inner.compute_cdf(cell, _transform_values(cell, x))

    def get_link_units(self, cell: Params) -> Params:
        return self.inner.get_link_units(cell)

    def compute_quantile_derivatives(self, cell: Params, x: Array) -> Params:
        slopes = self.inner.compute_quantile_derivatives(cell, _transform_values(cell, x))
        return {key: slope * np.where(cell["is_logged"], x, 1) for key, slope in slopes.items()}

    def compute_expected_terms(self, cell: Params, scores: Params) -> Stats:
        return self.inner.compute_expected_terms(cell, scores)

    @property
    def has_independent_columns(self) -> bool:
        return self.inner.has_independent_columns

    # HasLocation

    def compute_scores(self, cell: Params, x: Array) -> Params:
        return self.inner.compute_scores(cell, _transform_values(cell, x))

    def compute_location_information(self, cell: Params) -> Array:
        return self.inner.compute_location_information(cell)

    def compute_row_mean(self, cell: Params) -> Array:
        return self.back_transform_mean(cell["mean"], cell["variance"])


class LogTransformedDistribution(LogTransform):
    """The distribution under --log. Its public parameters are on the log scale."""

    support = REALS  # the union of its columns' supports

    def __init__(self, inner: Elliptical, logged: tuple[str, ...]) -> None:
        super().__init__(inner, logged)
        self.name = inner.name

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return (self.inner.blocks[0]._replace(logged=self.logged),)


def _transform_values(cell: Params, x: Array) -> Array:
    return np.where(cell["is_logged"], np.log(np.maximum(x, 0)), x)


def _transform_rows(rows: Rows, positions: tuple[int, ...]) -> tuple[Rows, Array]:
    """Return `rows` with the columns at `positions` log-transformed, and the log Jacobian."""
    x, logarithms = rows.x.copy(), np.log(rows.x[list(positions)])
    x[list(positions)] = logarithms
    return rows.with_values(x), -np.nansum(logarithms, 0)
