"""The marginal distribution of one column under a mixture: its CDF, tails and quantiles."""

import numpy as np

from emcli.distributions import intervals
from emcli.distributions.base import MASS_PROBABILITIES
from emcli.distributions.marginals import build_marginal_distribution
from emcli.distributions.parameters import Params
from emcli.em.model import Mixture
from emcli.rows import WEIGHT_COVARIATES, Array, Rows

ROUNDING_ERROR = 1e-12  # a probability this near to a step of a discrete CDF has reached it
NO_ROWS = Rows(np.empty((1, 0)))


class Marginal:
    """One numeric column's distribution under each of b mixtures, before any truncation.

    `like` gives the trials, exposure or covariates of each value. By default they are the largest
    number of trials, one unit of exposure, and the means of the covariates.
    """

    def __init__(
        self, model: Mixture, params: Params, column: int = 0, like: Rows = NO_ROWS
    ) -> None:
        block = next(block for block in model.distribution.blocks if column in block.positions)
        family = build_marginal_distribution(block)
        assert family
        self.family = family
        self.row_params = family.get_row_params(block.extract_params(params), like)
        self.is_discrete = family.support.is_discrete
        self.column, self.column_in_block = column, block.positions.tolist().index(column)
        k, self.noise = model.count_components(params), model.extras.noise
        are_by_row = WEIGHT_COVARIATES in like.arrays
        weights = (
            model.weights.get_row_weights(params, like)
            if are_by_row
            else params["weight"][..., None]
        )
        self.weight, self.noise_weight = weights[:, :k], weights[:, -1]
        self.extra_count = model.extras.size

        # Each point mass's value, and its probability (b, m or 1).
        values = [*model.extras.masses, *[np.inf] * model.extras.has_cure]
        self.masses = {value: weights[:, index] for index, value in enumerate(values, k)}
        name = model.distribution.columns[column]
        if indices := [i for i, mass in enumerate(block.masses) if mass.column == name]:
            public = block.extract_params(model.distribution.to_public_params(params))
            by_component = public[MASS_PROBABILITIES][..., None]
            for index in indices:
                probability = (self.weight * by_component[:, :, index]).sum(1)
                self.masses[block.masses[index].value] = probability
            self.weight = self.weight * (1 - by_component[:, :, indices].sum(2))

    def compute_cdf(self, x: Array) -> Array:
        """Return P(X <= x), (b, m), for values (m,)."""
        by_component = intervals.compute_cdf(self.family, self.row_params, x)[
            :, :, self.column_in_block
        ]
        return (self.weight * by_component).sum(1) + self._compute_extra_tail(x, is_upper=False)

    def compute_tail(self, x: Array, is_upper: bool) -> Array:
        """Return P(X > x) or P(X <= x) to full precision, for values (m,) or (b, m)."""
        log_tail = intervals.compute_log_tail(
            self.family, self.row_params, x[..., None, None, :], is_upper
        )
        by_component = np.exp(log_tail[:, :, self.column_in_block])
        return (self.weight * by_component).sum(1) + self._compute_extra_tail(x, is_upper)

    def compute_log_joint(self, x: Array) -> Array:
        """Return log(weight * density) (b, components, m) of `x` (b or 1, m), off point masses."""
        log_density = self.family.compute_log_density(self.row_params, x[:, None, None])
        joint = np.log(self.weight) + log_density[:, :, self.column_in_block]
        extras = np.full((len(joint), self.extra_count, x.shape[1]), -np.inf)
        if self.noise:
            extras[:, -1] = np.log(self.noise_weight / self.noise.widths[self.column])
        return np.concatenate([joint, extras], 1)

    def compute_truncated_cdf(self, x: Array, lowest: Array, highest: Array) -> Array:
        """Return P(X <= x | lowest <= X <= highest), (b, m)."""
        lower = np.nextafter(lowest, -np.inf)
        log_below = self.compute_log_probability(lower, np.clip(x, lower, highest))
        log_total = self.compute_log_probability(lower, highest)
        return np.where(x <= lower, 0, np.exp(log_below - log_total))

    def compute_log_probability(self, lower: Array, upper: Array) -> Array:
        """Return log P(lower < X <= upper), (b, m). An infinite `upper` includes any cure."""
        log_p = intervals.compute_log_probability(self.family, self.row_params, lower, upper)
        log_joint = np.log(self.weight) + log_p[:, :, self.column_in_block]
        extra = self._compute_extra_tail(upper, False) - self._compute_extra_tail(lower, False)
        return np.logaddexp(np.logaddexp.reduce(log_joint, 1), np.log(extra))

    def compute_quantiles(self, probabilities: Array) -> Array:
        """Return the least values (b, m) at which the CDF reaches `probabilities` (m,)."""

        def is_reached(x: Array) -> Array:
            # Each is judged in its smaller tail. A tail is NaN only at an extremely large value.
            upper, lower = self.compute_tail(x, is_upper=True), self.compute_tail(x, is_upper=False)
            is_short_above = upper > (1 - probabilities) * (1 + ROUNDING_ERROR)
            is_short_below = lower < probabilities * (1 - ROUNDING_ERROR)
            return ~np.where(probabilities > 0.5, is_short_above, is_short_below)

        ends = np.full((len(self.weight), len(probabilities)), np.inf)
        return intervals.bisect_floats(is_reached, -ends, ends)

    def _compute_extra_tail(self, x: Array, is_upper: bool) -> Array | float:
        """Return the part of a tail that is due to point masses and noise."""
        parts: list[tuple[Array, Array]] = [(p, x >= value) for value, p in self.masses.items()]
        if self.noise:
            in_every_column = np.tile(x.ravel(), (len(self.noise.low), 1))
            below = self.noise.compute_cdf(in_every_column)[self.column].reshape(x.shape)
            parts.append((self.noise_weight, below))
        return sum((p * (1 - below if is_upper else below) for p, below in parts), 0.0)
