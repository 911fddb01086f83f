"""Distributions that delegate to others: wrappers, and products of independent blocks."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from emcli.distributions import MIXED
from emcli.distributions.base import (
    Block,
    Distribution,
    Kernel,
    Summarize,
    add_key_prefix,
    strip_key_prefix,
)
from emcli.distributions.capabilities import (
    HasLinearForm,
    LinearForm,
    has_linear_form,
    require_linear_form,
)
from emcli.distributions.parameters import LocalCoordinates, Params, Stats, concatenate_coordinates
from emcli.rows import Array, Rng, Rows


class DistributionWrapper(Distribution):
    """A combinator that delegates its parameters, statistics and M-step to `inner`."""

    inner: Distribution

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        return self.inner.initialize_params(mean, variance)

    def maximize(self, params: Params, stats: Stats) -> Params:
        return self.inner.maximize(params, stats)

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        return self.inner.compute_gradient(params, stats)

    def compute_feasible_gradient(self, params: Params, stats: Stats, target: Params) -> Params:
        return self.inner.compute_feasible_gradient(params, stats, target)

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        return self.inner.project_to_feasible(proposed, safe)

    def count_parameters(self, k: int) -> int:
        return self.inner.count_parameters(k)

    def make_local_coordinates(self, params: Params, count: Array) -> LocalCoordinates:
        return self.inner.make_local_coordinates(params, count)

    def to_public_params(self, params: Params) -> Params:
        return self.inner.to_public_params(params)

    def from_public_params(self, public: Params) -> Params:
        return self.inner.from_public_params(public)


class FactorizedDistribution(Distribution):
    """Distributions with disjoint parameters, stored in one dict under key prefixes.

    A subclass defines how their densities combine.
    """

    def __init__(self, factors: dict[str, Distribution]) -> None:
        self.factors = factors  # by prefix
        self.domains = {
            prefix + key: domain
            for prefix, factor in factors.items()
            for key, domain in factor.domains.items()
        }
        ends = accumulate((factor.n_coordinates for factor in factors.values()), initial=0)
        self.spans = [slice(*span) for span in pairwise(ends)]

    def _map_factors(self, method: Callable[..., Params], *arguments: Params) -> Params:
        """Apply `method` to each factor and its part of `arguments`, and merge the results."""
        result: Params = {}
        for prefix, factor in self.factors.items():
            parts = [strip_key_prefix(argument, prefix) for argument in arguments]
            result |= add_key_prefix(method(factor, *parts), prefix)
        return result

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        params: Params = {}
        for (prefix, factor), span in zip(self.factors.items(), self.spans, strict=True):
            params |= add_key_prefix(
                factor.initialize_params(mean[..., span], variance[..., span]), prefix
            )
        return params

    def maximize(self, params: Params, stats: Stats) -> Params:
        return self._map_factors(lambda factor, *parts: factor.maximize(*parts), params, stats)

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        return self._map_factors(
            lambda factor, *parts: factor.compute_gradient(*parts), params, stats
        )

    def compute_feasible_gradient(self, params: Params, stats: Stats, target: Params) -> Params:
        return self._map_factors(
            lambda factor, *parts: factor.compute_feasible_gradient(*parts), params, stats, target
        )

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        return self._map_factors(
            lambda factor, *parts: factor.project_to_feasible(*parts), proposed, safe
        )

    def count_parameters(self, k: int) -> int:
        return sum(factor.count_parameters(k) for factor in self.factors.values())

    def make_local_coordinates(self, params: Params, count: Array) -> LocalCoordinates:
        def get_factor_coordinates(prefix: str, factor: Distribution) -> LocalCoordinates:
            size, to_params = factor.make_local_coordinates(strip_key_prefix(params, prefix), count)
            return LocalCoordinates(size, lambda z: add_key_prefix(to_params(z), prefix))

        return concatenate_coordinates(
            [get_factor_coordinates(*item) for item in self.factors.items()]
        )

    def to_public_params(self, params: Params) -> Params:
        return self._map_factors(lambda factor, part: factor.to_public_params(part), params)

    def from_public_params(self, public: Params) -> Params:
        return self._map_factors(lambda factor, part: factor.from_public_params(part), public)

    def _make_product_kernel(
        self, kernels: Sequence[Kernel], split_rows: Callable[[Rows], Sequence[Rows]]
    ) -> Kernel:
        """Return the product of `kernels`, each evaluated on its element of `split_rows(rows)`."""
        prefixes = list(self.factors)

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            views = zip(kernels, split_rows(rows), strict=True)
            evaluations = [kernel.evaluate(view) for kernel, view in views]
            (joint, *others), summarizers = zip(*evaluations, strict=True)
            for log_density in others:
                joint += log_density

            def summarize(resp: Array) -> Stats:
                stats: Stats = {}
                for prefix, summarizer in zip(prefixes, summarizers, strict=True):
                    stats |= add_key_prefix(summarizer(resp), prefix)
                return stats

            return joint, summarize

        def finish(sums: Stats) -> Stats:
            pairs = zip(prefixes, kernels, strict=True)
            return self._merge_statistics(
                [kernel.finish(strip_key_prefix(sums, prefix)) for prefix, kernel in pairs]
            )

        return Kernel(evaluate, sum(kernel.floats_per_row for kernel in kernels), finish)

    def _merge_statistics(self, by_factor: Sequence[Stats]) -> Stats:
        stats: Stats = {}
        for prefix, factor_stats in zip(self.factors, by_factor, strict=True):
            stats |= add_key_prefix(factor_stats, prefix)
        return stats | {"count": by_factor[-1]["count"]}


class ProductDistribution(FactorizedDistribution, HasLinearForm):
    name = MIXED

    def __init__(self, columns: tuple[str, ...], factors: Sequence[Distribution]) -> None:
        super().__init__({f"{number}/": factor for number, factor in enumerate(factors)})
        self.columns = columns
        self.positions = tuple(tuple(map(columns.index, factor.columns)) for factor in factors)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(
            block._replace(
                positions=np.array(positions)[block.positions],
                span=slice(span.start + block.span.start, span.start + block.span.stop),
                prefix=prefix + block.prefix,
            )
            for (prefix, factor), positions, span in zip(
                self.factors.items(), self.positions, self.spans, strict=True
            )
            for block in factor.blocks
        )

    def _split_by_factor(
        self, params: Params, rows: Rows
    ) -> list[tuple[Distribution, Params, Rows]]:
        views = _split_columns(rows, self.positions)
        return [
            (factor, strip_key_prefix(params, prefix), view)
            for (prefix, factor), view in zip(self.factors.items(), views, strict=True)
        ]

    def _merge_columns(self, by_factor: Sequence[Array], axis: int = 0) -> Array:
        order = np.argsort(np.concatenate(self.positions))
        return np.concatenate(by_factor, axis).take(order, axis)

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        kernels = []
        for prefix, factor in self.factors.items():
            kernels.append(
                factor.make_kernel(strip_key_prefix(params, prefix), offset, has_missing)
            )
            offset = np.zeros_like(offset)  # only the first factor adds the log weights
        return self._make_product_kernel(
            kernels, lambda rows: rows.get_cached(_split_columns, self.positions)
        )

    @property
    def is_linear(self) -> bool:
        return all(map(has_linear_form, self.factors.values()))

    def compute_features(self, rows: Rows, center: Array) -> Array:
        parts = zip(self._split_by_factor({}, rows), self.spans, strict=True)
        return np.vstack(
            [
                require_linear_form(factor).compute_features(view, center[span])
                for (factor, _, view), span in parts
            ]
        )

    def make_linear_form(self, params: Params, offset: Array, centers: Array) -> LinearForm:
        forms = []
        for (prefix, factor), span in zip(self.factors.items(), self.spans, strict=True):
            part = strip_key_prefix(params, prefix)
            forms.append(
                require_linear_form(factor).make_linear_form(part, offset, centers[:, span])
            )
            offset = np.zeros_like(offset)
        ends = list(accumulate(form.coefficients.shape[-1] for form in forms))

        def finish(sums: Array) -> Stats:
            pairs = zip(forms, np.split(sums, ends[:-1], -1), strict=True)
            return self._merge_statistics([form.finish(part) for form, part in pairs])

        return LinearForm(np.concatenate([form.coefficients for form in forms], -1), finish)

    def compute_coordinates(self, rows: Rows) -> Array:
        return np.vstack(
            [
                factor.compute_coordinates(view)
                for factor, _, view in self._split_by_factor({}, rows)
            ]
        )

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        by_factor = [
            factor.compute_moments(strip_key_prefix(params, prefix))
            for prefix, factor in self.factors.items()
        ]
        means, variances = zip(*by_factor, strict=True)
        return self._merge_columns(means, -1), self._merge_columns(variances, -1)

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        parts = self._split_by_factor(params, rows)
        return self._merge_columns(
            [factor.impute(part, view, resp) for factor, part, view in parts]
        )

    def draw(self, component: Params, rng: Rng, like: Rows) -> Array:
        parts = self._split_by_factor(component, like)
        return self._merge_columns([factor.draw(part, rng, view) for factor, part, view in parts])


def _split_columns(rows: Rows, positions: tuple[tuple[int, ...], ...]) -> list[Rows]:
    return [rows.with_values(rows.x[list(columns)]) for columns in positions]
