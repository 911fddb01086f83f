"""Detection of degenerate components. docs/method.md explains the tests.

A component is non-degenerate if it passes all of these:

1. Rounding. Its variance in each column is at least the rounding variance, step^2 / 12, and its
   rows do not lie exactly on a hyperplane.
2. Size. It has enough rows to estimate a variance.
3. Spurious cluster. If it is much narrower than its neighbors, its gain in log-likelihood exceeds
   what a search would find by chance. Tied values and a single outlier do not count.

The checks, from strictest to most lenient:

- `is_nondegenerate` applies all three tests, to optima and at each rung of successive halving.
- `is_collapsed` is the variance part of test 1. It is cheap, and runs after each pass of a search.
- `is_diverging` is a far weaker bound, for runs from a given start and for the bootstrap.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import Block
from emcli.distributions.capabilities import HasHeavyTails, HasScale, find_blocks
from emcli.distributions.normal.covariance import DENSE, DIAGONAL, CovarianceRepresentation
from emcli.distributions.parameters import Params, select_members
from emcli.em.estep import EStep
from emcli.em.model import Mixture
from emcli.rows import Array
from emcli.selection.search import policy
from emcli.selection.search.sampling import Sample

EPS = np.finfo(float).eps
MAX_FLOATS = 1 << 19  # of responsibilities at a time, so that they stay in the cache


class RemovalEffect(NamedTuple):
    """The effect of removing each component without refitting. Shapes start with (b, components).

    Removing component j and renormalizing the weights multiplies the density of row i by
    (1 - r_ij) / (1 - w_j).
    """

    loss: Array  # in log-likelihood, excluding the largest row's term, which may be an outlier
    largest_row_loss: Array
    reassigned_rows: Array  # (b, from, to)

    @classmethod
    def from_responsibilities(cls, resp: Array, counts: Array) -> RemovalEffect:
        """`counts` is (m,), or (b, m) if each run has its own rows."""
        other_resp = np.maximum(1 - resp, EPS)
        largest = -np.log(other_resp.min(-1))
        n = counts.sum(-1, keepdims=True)
        weights = np.matvec(resp, counts) / n
        gain_from_scaling = -n * np.log(np.maximum(1 - weights, 1e-9))
        loss = -np.matvec(np.log(other_resp), counts) - largest - gain_from_scaling
        return cls(loss, largest, (resp / other_resp * counts[..., None, :]) @ resp.mT)

    def depends_on_one_row(self, min_loss: float) -> Array:
        """Return whether one row's loss exceeds both `min_loss` and that of all other rows."""
        return self.largest_row_loss > np.maximum(self.loss, min_loss)


class DegeneracyCheck:
    def __init__(self, model: Mixture, sample: Sample) -> None:
        """`sample` provides the rounding step of each coordinate."""
        self.model, self.sample, self.steps = model, sample, sample.steps
        self.blocks = [
            (block, distribution)
            for block, distribution in find_blocks(HasScale, model.distribution)
            if not distribution.is_scale_fixed
        ]
        # --prior is on one block, and does not bound the scales of the others.
        specs = [block.distribution.spec for block, _ in self.blocks]
        self.has_prior = model.has_prior and all(s.shrinkage or s.prior is not None for s in specs)

    def with_steps(self, steps: Array) -> DegeneracyCheck:
        """Return the check of b runs that each have their own rows, with `steps` (b, e)."""
        check = copy.copy(self)
        check.steps = steps[:, None]
        return check

    def _get_covariances(
        self, params: Params
    ) -> list[tuple[Block, CovarianceRepresentation, Array]]:
        covariances = [
            (block, family.compute_variance(block.extract_params(params)))
            for block, family in self.blocks
        ]
        return [(block, DENSE if s.ndim == 4 else DIAGONAL, s) for block, s in covariances]

    def find_collapsed_columns(self, params: Params, step_fraction: float = 1) -> Array:
        """Return a mask (b, e) of the coordinates in which some component fails test 1."""
        is_below = np.zeros((len(params["weight"]), self.steps.shape[-1]), bool)
        for block, form, covariance in self._get_covariances(params):
            rounding_variance = (self.steps[..., block.span] * step_fraction) ** 2 / 12
            is_narrow = form.get_variances(covariance) < rounding_variance
            if self.sample.has_open_intervals and is_narrow.any():
                resp = EStep(self.model, params).compute_posterior(self.sample.unexpanded).resp
                is_narrow &= self._has_bounded_values(
                    resp[:, : covariance.shape[1]], block, self.sample
                )
            is_below[:, block.span] = is_narrow.any(1)
        return is_below

    @staticmethod
    def _has_bounded_values(resp: Array, block: Block, sample: Sample) -> Array:
        """Return a mask (..., d), false where a component has only left- or right-censored values.

        Its likelihood is then bounded, and its variance is not identified.
        """
        is_bounded = ~sample.is_open_interval[block.positions]
        return resp @ (is_bounded * sample.unexpanded.counts).T >= 0.5

    def is_collapsed(self, params: Params) -> Array:
        """Return a mask (b,) of the runs that a search should abandon."""
        is_single_component = params["weight"].shape[1] == 1  # its variance is that of the data
        if is_single_component or self.has_prior:
            return self.is_diverging(params)
        return np.asarray(self.find_collapsed_columns(params).any(1))

    def is_diverging(self, params: Params) -> Array:
        """Return a mask (b,) of the runs whose likelihood is diverging to infinity."""
        is_bounded = self.has_prior
        is_below = self.find_collapsed_columns(params, 0 if is_bounded else policy.DIVERGENCE_RATIO)
        return np.asarray(is_below.any(1))

    @property
    def minimum_rows(self) -> int:
        """The minimum rows per component (test 2): 0 under a prior, and more for each slope."""
        if self.has_prior:
            return 0
        for_variance = max((family.minimum_rows for _, family in self.blocks), default=0)
        slopes = self.model.distribution.n_slopes
        if slopes and not for_variance:
            return slopes + 2  # one more than the coefficients
        return for_variance + policy.ROWS_PER_SLOPE * slopes

    def is_nondegenerate(self, params: Params, sample: Sample) -> Array:
        """Return a mask (b,) of the mixtures whose components all pass on `sample`."""
        b, components = params["weight"].shape
        if components == 1:
            return np.ones(b, bool)
        batch = max(MAX_FLOATS // (components * sample.rows.size), 1)
        batches = (
            select_members(params, slice(start, start + batch)) for start in range(0, b, batch)
        )
        return np.concatenate([self._check_batch(subset, sample) for subset in batches])

    def _check_batch(self, params: Params, sample: Sample) -> Array:
        resp = EStep(self.model, params).compute_posterior(sample.unexpanded).resp
        return self.check_posterior(params, resp, sample.unexpanded.counts, [sample] * len(resp))

    def check_posterior(
        self, params: Params, resp: Array, counts: Array, samples: Sequence[Sample]
    ) -> Array:
        """Return `is_nondegenerate`, given `resp` (b, components, m) on each run's sample.

        `counts` is (m,), or (b, m) if the samples differ. They must then have no missing values.
        """
        is_nondegenerate = np.asarray(~self.find_collapsed_columns(params).any(1))
        is_nondegenerate &= ~self._is_singular(params)
        is_nondegenerate &= self._has_enough_rows(params, resp, counts, samples[0]).all(1)
        has_own_variance = any(distribution.minimum_rows > 0 for _, distribution in self.blocks)
        if self.model.count_components(params) > 1 and has_own_variance and is_nondegenerate.any():
            runs = np.flatnonzero(is_nondegenerate)
            is_nondegenerate[runs] = self._is_significant(
                select_members(params, runs),
                resp[runs],
                counts[runs] if counts.ndim == 2 else counts,
                [samples[run] for run in runs.tolist()],
            )
        return is_nondegenerate

    def _is_singular(self, params: Params) -> Array:
        """Return a mask (b,) of the mixtures with collinear columns within a component."""
        is_singular = np.zeros(len(params["weight"]), bool)
        for block, form, covariance in self._get_covariances(params):
            if form is DENSE and not self.has_prior:
                conditional_variance = 1 / form.get_variances(form.factorize(covariance).precision)
                min_variance = (policy.MIN_CONDITIONAL_SD * self.steps[..., block.span]) ** 2
                is_singular |= ~(conditional_variance >= min_variance).all((1, 2))
        return is_singular

    def _has_enough_rows(self, params: Params, resp: Array, counts: Array, sample: Sample) -> Array:
        """Apply test 2, and return a mask (b, k)."""
        k, rows = self.model.count_components(params), sample.unexpanded
        # An incomplete row counts as the fraction of column pairs that it has observed.
        completeness = (
            (~np.isnan(rows.x)).mean(0) ** 2 if rows.has_missing and self.minimum_rows else 1
        )
        effective_rows = np.matvec(resp[:, :k], counts * completeness)
        is_large = params["weight"][:, :k] >= policy.LARGE_WEIGHT
        required_rows = np.maximum(self.minimum_rows - is_large, 1)
        has_enough_rows = effective_rows.round() >= required_rows
        for block, distribution in (pair for pair in self.blocks if pair[0].masses):
            # Apart from point masses, a component needs enough values for a variance, or none.
            values = (resp[:, :k] @ (counts * ~np.isnan(sample.points[block.span])).T).round()
            required_values = 0 if self.has_prior else distribution.minimum_rows
            has_enough_rows &= ((values == 0) | (values >= required_values)).all(-1)
        return has_enough_rows

    def _is_significant(
        self, params: Params, resp: Array, counts: Array, samples: Sequence[Sample]
    ) -> Array:
        """Apply test 3, and return a mask (b,)."""
        k = self.model.count_components(params)
        removal = RemovalEffect.from_responsibilities(resp, counts)
        sd_ratio = self._compute_min_sd_ratio(params, removal)
        is_narrow = ~(sd_ratio > policy.NARROW_SD_RATIO)  # or NaN
        surplus = removal.loss[:, :k] - self._compute_required_loss(k, sd_ratio, counts)
        passes = ~is_narrow | (surplus > 0)
        if any(find_blocks(HasHeavyTails, self.model.distribution)):
            # An outlier belongs in a tail, not in a component of its own.
            passes &= ~removal.depends_on_one_row(np.log(resp.shape[-1]))[:, :k]
        for member, j in np.argwhere(is_narrow & passes.all(1, keepdims=True)).tolist():
            if (sample := samples[member]).has_ties:
                passes[member, j] = surplus[member, j] > self._compute_tie_loss(
                    resp[member, j, : sample.rows.size], sample
                )
        return np.asarray(passes.all(1))

    def _compute_min_sd_ratio(self, params: Params, removal: RemovalEffect) -> Array:
        """Return the minimum ratio (b, k) of a component's sd to its neighbors', by direction."""
        k = self.model.count_components(params)
        proportions = removal.reassigned_rows[:, :k, :k] + 1e-9 * params["weight"][:, None, :k]
        proportions *= 1 - np.eye(k)
        proportions /= proportions.sum(2, keepdims=True)
        ratios = [
            form.compute_min_sd_ratio(
                covariance, np.einsum("bkj,bj...->bk...", proportions, covariance)
            )
            for _, form, covariance in self._get_covariances(params)
        ]
        return np.minimum.reduce(ratios)

    def _compute_required_loss(self, k: int, sd_ratio: Array, counts: Array) -> Array | float:
        """Return the BIC penalty of a component, plus the log count of equally thin slabs.

        A slab has one offset and d - 1 angles. A prior already penalizes narrow components.
        """
        if self.has_prior:
            return 0.0
        parameter_count = self.model.count_parameters(k) - self.model.count_parameters(k - 1)
        d = sum(block.distribution.d for block, _ in self.blocks)
        d += self.model.distribution.n_slopes
        return (
            parameter_count / 2 * np.log(counts.sum(-1, keepdims=True))
            + np.log(policy.REQUIRED_ODDS)
            - d * np.log(sd_ratio)
        )

    def _compute_tie_loss(self, resp: Array, sample: Sample) -> float:
        """Return the loss due to one tied value, if it holds most of the component's rows."""
        members = np.flatnonzero(resp > 1e-3)
        counts = sample.unexpanded.counts[members]
        other_resp = np.maximum(1 - resp[members], EPS)
        weighted_resp, loss = resp[members] * counts, -np.log(other_resp) * counts
        tie_loss = 0.0
        for block, _ in self.blocks:
            has_values = self._has_bounded_values(resp, block, sample)
            for codes in sample.value_codes[block.span, members][has_values]:
                by_value = np.bincount(codes, weighted_resp, 1)
                if by_value.max() > weighted_resp.sum() / 2:
                    tie_loss = max(tie_loss, loss[codes == by_value.argmax()].sum())
        return tie_loss
