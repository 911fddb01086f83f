"""Base classes of the univariate families. Parameters have shape (b, k, d).

An `ExponentialFamily` has sufficient statistics, so its E-step is one matrix product. An
`ElementwiseFamily` is evaluated for every component and value.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from emcli.distributions.base import DistributionFamily, FamilySpec, Kernel, Summarize
from emcli.distributions.capabilities import (
    HasExplanation,
    HasLinearForm,
    HasLocation,
    HasPrior,
    HasUnivariateCdf,
    LinearForm,
)
from emcli.distributions.parameters import (
    TINY,
    Domain,
    LocalCoordinates,
    Params,
    Stats,
    compute_weighted_sums,
    concatenate_coordinates,
    make_elementwise_coordinates,
)
from emcli.rows import Array, Rows

# A component with fewer values than this in a column keeps its parameters for that column.
MIN_OBSERVATIONS = 1e-8
MAX_LINK_UNIT = 100.0  # near a bound, one row has almost no information on the link scale


class Univariate(DistributionFamily, HasExplanation, HasUnivariateCdf):
    parameters: ClassVar[Mapping[str, Domain]]

    def __init__(self, spec: FamilySpec) -> None:
        super().__init__(spec)
        self.domains = self.row_param_domains = self.parameters

    @abstractmethod
    def estimate(self, params: Params, stats: Stats) -> Params:
        """Run the M-step, assuming that every component has observed values."""

    @abstractmethod
    def compute_unit_errors(self, params: Params) -> Params:
        """Return each parameter's approximate standard error from a single row."""

    def count_observations(self, stats: Stats) -> Array:
        """Return the effective number of observations (b, k, d)."""
        return stats["rows"]

    def maximize(self, params: Params, stats: Stats) -> Params:
        estimates = self.estimate(params, stats)
        has_no_values = self.count_observations(stats) < MIN_OBSERVATIONS
        if not has_no_values.any():
            return estimates
        return {key: np.where(has_no_values, params[key], new) for key, new in estimates.items()}

    def get_distances_to_bounds(self, params: Params) -> Params:
        return {
            key: domain.get_distance_to_bound(params[key]) for key, domain in self.domains.items()
        }

    def make_local_coordinates(self, params: Params, count: Array) -> LocalCoordinates:
        errors, distances = self.compute_unit_errors(params), self.get_distances_to_bounds(params)

        def make_coordinates(key: str) -> LocalCoordinates:
            unit = errors[key] / np.sqrt(count[:, None])
            return make_elementwise_coordinates(key, params[key], unit, distances[key])

        return concatenate_coordinates([make_coordinates(key) for key in self.domains])

    def compute_expected_values(self, params: Params, rows: Rows) -> Array:
        """Return the expected values (b, k, d, m or 1) of `rows` under each component."""
        return self.compute_moments(params)[0][..., None]

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        return (self.compute_expected_values(params, rows)[0] * resp[:, None]).sum(0)

    def get_row_params(self, params: Params, rows: Rows) -> Params:
        arrays = {name: rows.arrays[name] for name in self.array_names if name in rows.arrays}
        return {key: params[key][..., None] for key in self.domains} | arrays

    def get_link_units(self, row_params: Params) -> Params:
        errors = self.compute_unit_errors(row_params)
        return {
            key: np.fmin(
                errors[key] / domain.compute_link_derivative(row_params[key]), MAX_LINK_UNIT
            )
            for key, domain in self.domains.items()
        }


class ExponentialFamily(Univariate, HasLinearForm):
    """log f(x) = the sum of coefficient * term(x), plus base(x). The terms' sums are sufficient."""

    term_names: ClassVar[tuple[str, ...]]

    @abstractmethod
    def compute_terms(self, rows: Rows) -> Sequence[Array]:
        """Return one (d, m) array for each of `term_names`, with NaN for missing values."""

    @abstractmethod
    def compute_coefficients(self, params: Params) -> Sequence[Array]:
        """Return one (b, k, d) array for each of `term_names`."""

    def compute_log_base(self, rows: Rows) -> Array | None:
        """Return the log base measure (d, m), or None if it is 0."""
        return None

    def compute_log_density(self, row_params: Params, x: Array) -> Array:
        rows = Rows(x, arrays=row_params)
        base = self.compute_log_base(rows)
        products = map(
            np.multiply,
            self.compute_coefficients(row_params),
            self.compute_terms(rows),
            strict=True,
        )
        return sum(products, np.zeros(1) if base is None else base)

    def compute_features(self, rows: Rows, center: Array | None = None) -> Array:
        base = self.compute_log_base(rows)
        constant = np.zeros(rows.size) if base is None else np.nansum(base, 0)
        features = np.vstack([np.ones(rows.size), constant, *self.compute_terms(rows)])
        if rows.has_missing:
            features[np.isnan(features)] = 0
        return features

    def make_linear_form(
        self, params: Params, offset: Array, centers: Array | None = None
    ) -> LinearForm:
        b, k = offset.shape
        parts = [offset[..., None], np.ones((b, k, 1)), *self.compute_coefficients(params)]

        def finish(sums: Array) -> Stats:
            by_term = np.moveaxis(sums[..., 2:].reshape(*sums.shape[:2], -1, self.d), 2, 0)
            return {"count": sums[..., 0], **dict(zip(self.term_names, by_term, strict=True))}

        return LinearForm(np.concatenate(parts, -1), finish)

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        (b, k), form = offset.shape, self.make_linear_form(params, offset)
        coefficients = form.coefficients.reshape(b * k, -1)

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            features = rows.get_cached(self.compute_features)
            joint = (coefficients @ features).reshape(b, k, -1)
            return joint, lambda resp: {
                "sums": compute_weighted_sums(features, resp.reshape(b * k, -1))
            }

        def finish(stats: Stats) -> Stats:
            return form.finish(stats["sums"].reshape(b, k, -1))

        return Kernel(evaluate, b * k + coefficients.shape[1], finish)

    def get_explained_sums(self, params: Params, stats: Stats) -> Params:
        return {f"sum r {name}": stats[name] for name in self.term_names if name != "rows"}


class RateFamily(ExponentialFamily, HasLocation, HasPrior):
    """A family of Poisson processes, whose likelihood is rate^events * exp(-rate * time)."""

    parameters: ClassVar = {"rate": Domain.POSITIVE}
    location = public_location = "rate"
    link_name = "log(rate)"
    term_names = ("rows", "x")
    event_term: ClassVar[str]
    time_term: ClassVar[str]

    def estimate(self, params: Params, stats: Stats) -> Params:
        return {"rate": stats[self.event_term] / stats[self.time_term]}

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        return {"rate": stats[self.event_term] / (params["rate"] + TINY) - stats[self.time_term]}

    def add_prior(
        self, prior: Mapping[str, Any], params: Params, stats: Stats
    ) -> tuple[Stats, Array]:
        """Add a gamma prior on the rate."""
        events, time, rate = prior["shape"] - 1, np.array(prior["rate"]), params["rate"]
        extended = {
            self.event_term: stats[self.event_term] + events,
            self.time_term: stats[self.time_term] + time,
        }
        return stats | extended, (events * np.log(rate + TINY) - time * rate).sum((1, 2))


class ElementwiseFamily(Univariate):
    has_closed_form = False

    @abstractmethod
    def evaluate_terms(self, params: Params, rows: Rows) -> tuple[Array, Stats]:
        """Return the log-densities, and the terms whose weighted sums are the statistics.

        `params` have shape (b, k, d, 1), and the results (b, k, d, m).
        """

    def compute_log_density(self, row_params: Params, x: Array) -> Array:
        return self.evaluate_terms(row_params, Rows(x, arrays=row_params))[0]

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        row_params = {key: params[key][..., None] for key in self.domains}

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            is_observed = ~np.isnan(rows.x)
            log_density, terms = self.evaluate_terms(row_params, rows)
            if has_missing:
                for values in (log_density, *terms.values()):
                    np.copyto(values, 0, where=~is_observed)

            def summarize(resp: Array) -> Stats:
                sums = {name: np.vecdot(term, resp[:, :, None]) for name, term in terms.items()}
                return {"count": resp.sum(-1), "rows": resp @ is_observed.T, **sums}

            return log_density.sum(2) + offset[..., None], summarize

        return Kernel(evaluate, 4 * offset.size * self.d)

    def get_explained_sums(self, params: Params, stats: Stats) -> Params:
        row_params = {key: params[key][..., None] for key in self.domains}
        terms = self.evaluate_terms(row_params, Rows(np.ones((self.d, 1))))[1]
        return {f"sum r {name}": stats[name] for name in terms}


def compute_logs(rows: Rows) -> Array:
    return np.log(rows.x)


def mark_observed(x: Array) -> Array:
    """Return 1 where `x` is observed, and NaN where it is missing."""
    return x * 0 + 1
