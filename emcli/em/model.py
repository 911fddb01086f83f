"""A mixture model: mixing weights times a component distribution.

It has k components of the distribution, followed by any extra components (point masses, a cure
fraction and noise). Weight parameters are (b, k + extras, ...), and the others (b, k, ...).
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from emcli.distributions.base import Block, Distribution, Kernel
from emcli.distributions.capabilities import (
    HasPrior,
    LinearForm,
    find_blocks,
    has_linear_form,
    require_linear_form,
)
from emcli.distributions.combinators.fixed_components import FixedComponents, NoiseComponent
from emcli.distributions.parameters import (
    TINY,
    LocalCoordinates,
    Params,
    Stats,
    concatenate_coordinates,
)
from emcli.em.fixed import FixedParameter, FixedParameters
from emcli.em.latent import Boundaries, LatentKernel, LatentStructure
from emcli.em.weights import ConstantWeights, Weights, apply_known_classes
from emcli.rows import Array, Rng, Rows
lazy from emcli.distributions.combinators.regression import Regression
lazy from emcli.distributions.combinators.regression_prior import add_regression_prior
lazy from emcli.distributions.combinators.shrunk_block import ShrunkBlock
lazy from emcli.distributions.marginals import build_marginal_distribution
lazy from emcli.em.truncation import Truncation

MAX_PARAMETER_FLOATS = 2_000_000  # limit on the number of floats in the parameters of one model
NO_EXTRAS = FixedComponents()

type AddPrior = Callable[[Params, Stats], tuple[Stats, Array]]


def _add_conjugate_prior(
    block: Block, add: AddPrior, params: Params, stats: Stats
) -> tuple[Stats, Array]:
    added, log_prior = add(block.extract_params(params), block.extract_params(stats))
    return stats | block.add_prefix(added), log_prior


def _make_prior_adder(distribution: Distribution) -> AddPrior | None:
    """Return the function that adds the prior of `distribution`. At most one block has one."""
    for block, family in find_blocks(HasPrior, distribution):
        spec = block.distribution.spec
        if spec.shrinkage:
            return partial(ShrunkBlock(distribution).add_prior, spec.shrinkage)
        if spec.prior is not None:
            add = partial(family.add_prior, spec.prior)
            if block.design and isinstance(inner := build_marginal_distribution(block), Regression):
                add = partial(add_regression_prior, inner, spec.prior)
            return partial(_add_conjugate_prior, block, add)
    return None


class Mixture:
    def __init__(
        self,
        distribution: Distribution,
        extras: FixedComponents = NO_EXTRAS,
        fixed: Sequence[FixedParameter] = (),
        truncation: Truncation | None = None,
        weights: Weights | None = None,
        latent: LatentStructure | None = None,
    ) -> None:
        """A `latent` structure excludes extra components and truncation."""
        self.latent = latent
        self.distribution, self.extras, self.truncation = distribution, extras, truncation
        self.weights = weights or ConstantWeights()
        self.fixed = FixedParameters(distribution, fixed)
        self._add_prior = _make_prior_adder(distribution)

    @property
    def has_prior(self) -> bool:
        return self._add_prior is not None

    def count_components(self, params: Params) -> int:
        """Return the number of components, without the extra ones."""
        return int(params["weight"].shape[1]) - self.extras.size

    def count_parameters(self, k: int) -> int:
        n_weights = k + self.extras.size
        total = self.weights.count_parameters(n_weights) + self.distribution.count_parameters(k)
        return total - self.fixed.count_parameters(k, n_weights) if self.fixed else total

    def drop_truncation(self) -> Mixture:
        """Return the model of the population before truncation."""
        if not self.truncation:
            return self
        return Mixture(self.distribution, self.extras, self.fixed.parameters, None, self.weights)

    def drop_prior(self) -> Mixture:
        """Return the model that is fitted by maximum likelihood."""
        model = copy.copy(self)
        model._add_prior = None
        return model

    def with_noise(self, noise: NoiseComponent) -> Mixture:
        extras = self.extras._replace(noise=noise)
        return Mixture(
            self.distribution, extras, self.fixed.parameters, self.truncation, self.weights
        )

    def with_reference(self, base: int) -> Mixture:
        """Return the model with `base` as the reference component of its weight coefficients."""
        if (weights := self.weights.with_reference(base)) is self.weights:
            return self
        return Mixture(
            self.distribution,
            self.extras,
            self.fixed.parameters,
            self.truncation,
            weights,
            self.latent,
        )

    # EM

    def make_kernel(self, params: Params, has_missing: bool) -> Kernel:
        """Return the mixture's kernel, whose `evaluate` gives log(weight * density)."""
        k = self.count_components(params)

        def make_density_kernel(has_missing: bool, offset: Array) -> Kernel:
            kernel = self.distribution.make_kernel(params, offset[:, :k], has_missing)
            return self.extras.extend_kernel(kernel, offset[:, k:], self.distribution)

        kernel = self.weights.make_kernel(params, partial(make_density_kernel, has_missing))
        if self.truncation:
            missing_kernel = self.weights.make_kernel(params, partial(make_density_kernel, True))
            kernel = self.truncation.truncate_kernel(kernel, missing_kernel)
        return apply_known_classes(kernel, k, self.extras.class_count)

    def make_latent_kernel(
        self, params: Params, has_missing: bool, boundaries: Boundaries
    ) -> LatentKernel:
        assert self.latent
        offset = np.zeros_like(params["weight"])
        kernel = self.distribution.make_kernel(params, offset, has_missing)
        kernel = self.extras.extend_kernel(kernel, offset[:, :0], self.distribution)
        kernel = apply_known_classes(kernel, offset.shape[1], self.extras.class_count)
        return self.latent.make_kernel(self.weights, params, kernel, boundaries)

    @property
    def is_linear(self) -> bool:
        """Whether the model has a `LinearForm`, and so can be fitted to a `Stack`."""
        has_constraints = bool(
            self.fixed or self.truncation or self.extras.class_count or self.latent
        )
        has_plain_weights = isinstance(self.weights, ConstantWeights) and not self.extras.size
        return has_plain_weights and not has_constraints and has_linear_form(self.distribution)

    def make_linear_form(self, params: Params, centers: Array) -> LinearForm:
        """Return the form of log(weight * density), for features about `centers` (b, e)."""
        offset = np.log(params["weight"] + TINY)
        form = require_linear_form(self.distribution).make_linear_form(params, offset, centers)

        def finish(sums: Array) -> Stats:
            stats = form.finish(sums)
            return stats | {"expected_rows": stats["count"]}

        return LinearForm(form.coefficients, finish)

    def add_prior(self, params: Params, stats: Stats) -> tuple[Stats, Array | float]:
        """Return `stats` plus the priors' pseudo-observations, and the log prior density (b,)."""
        return self._add_prior(params, stats) if self._add_prior else (stats, 0.0)

    def maximize(self, params: Params, stats: Stats) -> Params:
        """Return the M-step from `params`, given any fixed parameters."""
        stats = self.fixed.add_masks(stats)
        estimates = self.weights.maximize(params, stats) | self.distribution.maximize(params, stats)
        return self.fixed.constrain_m_step(estimates, params, stats) if self.fixed else estimates

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        return self.weights.compute_gradient(params, stats) | self.distribution.compute_gradient(
            params, stats
        )

    def compute_feasible_gradient(self, params: Params, stats: Stats, target: Params) -> Params:
        weight_gradient = self.weights.compute_gradient(params, stats)
        return weight_gradient | self.distribution.compute_feasible_gradient(params, stats, target)

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        projected = self.weights.project_to_feasible(proposed, safe)
        projected |= self.distribution.project_to_feasible(proposed, safe)
        return self.fixed.restore(projected, safe)

    # Description

    def make_local_coordinates(self, params: Params, n: float, rows: Rows) -> LocalCoordinates:
        """Return coordinates for the free parameters of one fit to n rows, sampled in `rows`."""
        count = np.maximum(n * params["weight"][0, : self.count_components(params)], 1)
        if self.latent:
            units = self.latent.select_unit_rows(rows)
            n, rows = n * units.total / rows.total, units
        if self.fixed.weight_components:
            weights = self.fixed.get_weight_coordinates(params, n)
        else:
            weights = self.weights.make_local_coordinates(params, n, rows)
        components = self.distribution.make_local_coordinates(params, count)
        return concatenate_coordinates(
            [weights, self.fixed.restrict_coordinates(components, params)]
        )

    def to_public_params(self, params: Params) -> Params:
        return self.weights.to_public_params(params) | self.distribution.to_public_params(params)

    def reorder_components(self, params: Params, order: Array) -> Params:
        """Permute the components by `order` (b, k). Extra components keep their indices."""
        b, k = order.shape
        order = np.hstack([order, np.tile(np.arange(k, k + self.extras.size), (b, 1))])
        batch = np.arange(b)[:, None]
        permuted = {key: value[batch, order[:, : value.shape[1]]] for key, value in params.items()}
        return self.weights.reorder_params(permuted, order)

    def compute_truncated_weights(self, params: Params, like: Rows) -> Array:
        """Return the mixing weights (components, m) after truncation, for the rows `like`."""
        if not self.truncation:
            return self.weights.get_row_weights(params, like)[0]
        log_p = self.truncation.compute_log_joint(
            self.drop_truncation().make_kernel(params, True), like
        )[0]
        weights = np.exp(log_p - np.logaddexp.reduce(log_p))
        return np.broadcast_to(weights, (len(weights), like.size))

    def draw_components(self, params: Params, rng: Rng, like: Rows) -> Array:
        """Draw a component index (m,) for each row of `like`."""
        if self.latent and like.has_units:
            return self.latent.draw_components(self.weights, params, rng, like)
        cumulative = self.compute_truncated_weights(params, like).cumsum(0)
        return (rng.random(like.size) >= cumulative[:-1]).sum(0)

    def draw(self, params: Params, rng: Rng, like: Rows, components: Array) -> Array:
        """Draw values (d, m) for the rows `like`, each from its entry in `components`."""
        k, x = self.count_components(params), np.empty(like.x.shape)
        for j in range(k):
            indices = np.flatnonzero(components == j)
            component = {key: value[0, j] for key, value in params.items()}
            x[:, indices] = self.distribution.draw(component, rng, like.take(indices))
            if self.truncation:
                drawn = like.take(indices).with_values(x[:, indices])
                x[:, indices] = self.truncation.redraw(self.distribution, component, rng, drawn)
        for j, extra in enumerate(self.extras.components, k):
            x[:, components == j] = extra.draw(rng, int(np.count_nonzero(components == j)))
        return x

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        """Return `rows.x` with missing and censored values at their means given `resp`."""
        k = self.count_components(params)
        expected = self.distribution.impute(params, rows, resp[:k])
        for extra, extra_resp in zip(self.extras.components, resp[k:], strict=True):
            expected = expected + np.where(
                extra_resp > 0, extra.get_mean()[:, None] * extra_resp, 0
            )
        return np.where(np.isnan(rows.get_exact_values()), expected, rows.x)
