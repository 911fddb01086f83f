"""`SampleStack`: the M-step from memberships and the degeneracy check, for many samples at once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from emcli.distributions.parameters import TINY, Params, select_members
from emcli.em.estep import compute_stack_log_joint, softmax_in_place
from emcli.em.model import Mixture
from emcli.em.stack import Stack, compute_padded_size, pad_arrays
from emcli.rows import Array
from emcli.selection.search import policy
from emcli.selection.search.degeneracy import EPS, DegeneracyCheck
from emcli.selection.search.initialization import Initializer
from emcli.selection.search.sampling import Sample

MAX_FLOATS = 1 << 17  # of responsibilities at a time, so that they stay in the cache


def is_stackable(model: Mixture, row_count: int) -> bool:
    """Return whether a stack can hold `row_count` rows under `model`, and would save time."""
    distribution = model.distribution
    return (
        model.is_linear
        and not model.has_prior
        and row_count <= policy.MAX_STACKED_ROWS
        and distribution.n_coordinates <= policy.MAX_STACKED_COORDINATES
        and distribution.count_parameters(1) <= policy.MAX_STACKED_PARAMETERS
    )


def is_stackable_sample(sample: Sample) -> bool:
    """Return whether the features of `sample` are complete, and accurate about its mean."""
    return not sample.has_missing and sample.local_scale >= policy.MIN_STACKED_SCALE


def can_screen_in_float32(total_weight: float) -> bool:
    return 1 <= total_weight <= policy.MAX_FLOAT32_WEIGHT


def count_stackable(model: Mixture, row_count: int) -> int:
    """Return how many data sets of `row_count` rows one stack may hold."""
    size = compute_padded_size(row_count) + policy.MAX_STACKED_ROWS // 16  # for the runs' state
    return max(policy.MAX_STACK_VALUES // (size * model.distribution.n_coordinates), 8)


class SampleStack:
    """g whole samples. `owners` (b,) give the index of each run's sample."""

    def __init__(self, model: Mixture, samples: Sequence[Sample]) -> None:
        self.model, self.samples = model, samples
        centers = np.array([sample.scaling.mean for sample in samples])
        self.data = Stack.from_rows(model.distribution, [s.rows for s in samples], centers)
        self.sizes = np.array([sample.rows.size for sample in samples])
        self.size = self.data.weights.shape[1]
        self.steps = np.array([sample.steps for sample in samples])
        self.check = DegeneracyCheck(model, samples[0])
        is_float32 = all(can_screen_in_float32(sample.data.n) for sample in samples)
        self.screening_data = self.data._replace(dtype=np.float32) if is_float32 else self.data

    @cached_property
    def _initializers(self) -> list[Initializer]:
        return [Initializer(self.model, sample) for sample in self.samples]

    @cached_property
    def views(self) -> tuple[Array, Array]:
        """The standardized and the whitened points, (g, e, m) each."""
        shape = self.steps.shape[1], self.size
        first, second = (
            pad_arrays([initializer.get_points(index) for initializer in self._initializers], shape)
            for index in range(2)
        )
        return first, second

    @cached_property
    def counts(self) -> Array:
        """The number of input rows (g, m) that each row stands for."""
        unit_weights = np.array([sample.unit_weight for sample in self.samples])
        return self.data.weights / unit_weights[:, None]

    @cached_property
    def _smoothing(self) -> Array:
        return np.array([initializer.smoothing for initializer in self._initializers])

    @cached_property
    def _single_component(self) -> Params:
        sds = np.array([sample.scaling.sd for sample in self.samples])
        params = self.model.distribution.initialize_params(
            self.data.centers[:, None], sds[:, None] ** 2
        )
        return {"weight": np.ones((len(sds), 1))} | params

    def make_starts(self, indices: Array, memberships: Array) -> Params:
        """Return the M-steps from `memberships` (g, s, k, m) of the samples at `indices` (g,)."""
        resp = memberships / np.maximum(memberships.sum(2, keepdims=True), TINY)
        return self._run_m_step(indices, resp)

    def fit_subsets(self, indices: Array, masks: Array) -> Array:
        """Fit one component to each of `masks` (g, s, m), and return its log-densities."""
        g, s, _ = masks.shape
        params = self._run_m_step(indices, masks[:, :, None].astype(float))
        form = self.model.make_linear_form(params, self.data.centers[indices].repeat(s, 0))
        return form.coefficients.reshape(g, s, -1) @ self.data.features[indices]

    def _run_m_step(self, indices: Array, resp: Array) -> Params:
        """Run the M-step from `resp` (g, s, k, m) plus the pseudocount of a start.

        All s * k components of a sample start from its one-component fit, and share that form.
        """
        g, s, k, m = resp.shape
        weighted = self.data.features[indices] * self.data.weights[indices, None]
        sums = resp.reshape(g, s * k, m) @ weighted.mT
        sums += self._smoothing[indices, None, None] * weighted.sum(-1)[:, None]
        single = select_members(self._single_component, indices)
        stats = self.model.make_linear_form(single, self.data.centers[indices]).finish(sums)
        guess = {key: value.repeat(s * k, 1) for key, value in single.items()}
        guess, stats = (
            {key: value.reshape(g * s, k, *value.shape[2:]) for key, value in arrays.items()}
            for arrays in (guess, stats)
        )
        return self.model.maximize(guess, stats)

    def compute_log_joint(self, params: Params, owners: Array) -> Array:
        return compute_stack_log_joint(self.model, params, self.data.with_owners(owners))

    def compute_posterior(self, params: Params, owners: Array) -> tuple[Array, Array]:
        """Return the responsibilities (b, k, m), which are 0 for padding, and log-densities."""
        joint = self.compute_log_joint(params, owners)
        return joint, softmax_in_place(joint, self.data.weights[owners] > 0)

    def estimate_rounding_errors(self, params: Params, owners: Array) -> Array:
        """Return bounds (b,) on the error of each run's log-likelihood, per row.

        The terms of a log-density cancel if its component is narrow, and far from the center.
        """
        form = self.model.make_linear_form(params, self.data.centers[owners])
        resp = self.compute_posterior(params, owners)[0] * self.data.weights[owners, None]
        magnitudes = np.abs(form.coefficients) @ np.abs(self.data.features[owners])
        return EPS * np.vecdot(resp, magnitudes).sum(1) / self.data.totals[owners]

    def get_check(self, owners: Array) -> DegeneracyCheck:
        return self.check.with_steps(self.steps[owners])

    def is_collapsed(self, params: Params, owners: Array) -> Array:
        return self.get_check(owners).is_collapsed(params)

    def is_nondegenerate(self, params: Params, owners: Array) -> Array:
        k, is_nondegenerate = self.model.count_components(params), np.ones(len(owners), bool)
        size = max(MAX_FLOATS // (k * self.size), 1)
        for start in range(0, len(owners) if k > 1 else 0, size):
            runs = slice(start, start + size)
            subset, indices = select_members(params, runs), owners[runs]
            resp = self.compute_posterior(subset, indices)[0]
            samples = [self.samples[index] for index in indices.tolist()]
            is_nondegenerate[runs] = self.get_check(indices).check_posterior(
                subset, resp, self.counts[indices], samples
            )
        return is_nondegenerate
