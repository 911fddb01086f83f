"""Starts for EM. Each is an M-step from memberships (b, k, m) of a sample's rows."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from emcli.distributions.capabilities import HasCovarianceStructure, HasHeavyTails, find_blocks
from emcli.distributions.parameters import TINY, Params, concatenate_batches
from emcli.em.dataset import Dataset
from emcli.em.estep import EStep
from emcli.em.loop import BatchedEM, run_to_convergence
from emcli.em.model import Mixture
from emcli.rows import KNOWN, UNKNOWN, UPPER, Array, Rng
from emcli.selection.search import partitions, policy
from emcli.selection.search.sampling import Sample

MAX_FLOATS = 1 << 19  # in one batch of memberships, so that it stays in the cache


class Initializer:
    def __init__(self, model: Mixture, sample: Sample) -> None:
        self.model, self.sample, self.m = model, sample, sample.rows.size

    @classmethod
    def get_cached(cls, model: Mixture, sample: Sample) -> Initializer:
        """Return the cached instance for `model` and `sample`."""
        return sample.initializers.setdefault(model, cls(model, sample))

    def compute_batch_sizes(self, count: int, k: int) -> list[int]:
        """Return batch sizes that sum to `count`, such that each batch fits in the cache."""
        max_size = max(MAX_FLOATS // (k * self.m), 1)
        return [min(max_size, count - offset) for offset in range(0, count, max_size)]

    def get_points(self, index: int) -> Array:
        """Return standardized points for even `index`, whitened for odd, unscaled if spherical.

        For rows that are not independent, an odd `index` gives `_pooled_points`.
        """
        distribution, sample = self.model.distribution, self.sample
        if index % 2 and self.model.latent:
            return self._pooled_points
        is_spherical = any(
            family.is_spherical for _, family in find_blocks(HasCovarianceStructure, distribution)
        )
        if is_spherical and len(distribution.blocks) == 1:
            return sample.standardized * sample.scaling.sd[:, None]
        has_several_axes = distribution.d + distribution.n_slopes > 1
        return sample.whitened if index % 2 and has_several_axes else sample.standardized

    @cached_property
    def _pooled_points(self) -> Array:
        """The level, scale and any slopes of the responses, averaged over related rows."""
        assert self.model.latent
        distribution, standard = self.model.distribution, self.sample.standardized
        levels, slopes = standard, standard[:0]
        if distribution.n_slopes:
            levels = _compute_all_residuals(self)
            terms = self.sample.get_regression_points(0)[1:]
            slopes = (levels[:, None] * terms).reshape(-1, self.m)
        features = np.vstack([levels, np.abs(levels), slopes])
        return self.model.latent.average_related_rows(features, self.sample.rows)

    @cached_property
    def _has_heavy_tails(self) -> bool:
        return any(find_blocks(HasHeavyTails, self.model.distribution))

    @cached_property
    def single_component(self) -> Params:
        """The parameters of a one-component fit, with any fixed components."""
        model, (mean, sd) = self.model, self.sample.scaling
        weight = np.r_[1, np.full(model.extras.size, policy.INIT_NOISE_WEIGHT)]
        params = model.distribution.initialize_params(mean[None, None], sd[None, None] ** 2)
        params = model.weights.from_public_params({"weight": weight[None] / weight.sum()}) | params
        # Heavy tails and noise need several steps to downweight the outliers.
        if not (self._has_heavy_tails or model.extras.noise):
            return params
        steps = policy.HEAVY_TAIL_INIT_STEPS if self._has_heavy_tails else policy.NOISE_INIT_STEPS
        data = Dataset.from_rows(self.sample.unlabeled)
        # A shrinkage prior holds one correction for each component of its own fit.
        em = BatchedEM(model.drop_prior(), data, params, accelerate=False)
        return run_to_convergence(em, tolerance=1, max_passes=steps + 1).params

    @cached_property
    def _fixed_resp(self) -> Array:
        """The initial responsibilities (extras, m) of the fixed components."""
        if not self.model.extras.size:
            return np.zeros((0, self.m))
        step = EStep(self.model, self.single_component)
        return step.compute_posterior(self.sample.unlabeled).resp[0, 1:]

    @cached_property
    def weights(self) -> Array:
        """The row weights (m,) that the fixed components leave to the other k."""
        is_excluded = self.sample.geometry.is_excluded(self.sample.rows)
        return self.sample.rows.counts * (1 - self._fixed_resp.sum(0)).clip(0) * ~is_excluded

    def from_memberships(self, memberships: Array) -> Params:
        """Return starts from `memberships` (b, k, m), which need not be normalized."""
        memberships = memberships / np.maximum(memberships.sum(1, keepdims=True), TINY)
        return self._run_m_step(memberships, self.weights, self._fixed_resp[None])

    def from_responsibilities(self, resp: Array) -> Params:
        """Return starts from `resp` (b, k, m). The remainder of each row goes to fixed components.

        Unlike `from_memberships`, this lets a component take rows from the noise.
        """
        if not self.model.extras.noise:
            return self.from_memberships(resp)
        in_components, in_others = resp.sum(1, keepdims=True), self._fixed_resp[:-1]
        in_noise = (1 - in_components - in_others.sum(0)).clip(0)
        in_others = np.broadcast_to(in_others, (len(resp), *in_others.shape))
        weights = in_components * self.sample.rows.counts
        memberships = resp / np.maximum(in_components, TINY)
        return self._run_m_step(memberships, weights, np.concatenate([in_others, in_noise], 1))

    def _run_m_step(self, memberships: Array, weights: Array, fixed_resp: Array) -> Params:
        """Run the M-step, with `weights` for the k components and `fixed_resp` for the fixed."""
        model, rows = self.model.drop_truncation(), self.sample.rows
        if KNOWN in rows.arrays:
            memberships = _apply_known_labels(memberships, rows.arrays[KNOWN])
        resp = memberships * weights + self.smoothing * self.weights
        params = self._guess_parameters(resp)
        if model.extras.size:
            extras = fixed_resp * rows.counts
            if model.extras.noise and not self.sample.geometry.inlier_range:
                extras[:, -1] += policy.INIT_NOISE_WEIGHT * self.weights
            extras = np.broadcast_to(extras, (len(resp), *extras.shape[1:]))
            resp = np.concatenate([resp, extras], 1)
        params |= model.weights.make_initial_params(resp.sum(-1))
        steps = policy.REGRESSION_INIT_STEPS if model.distribution.n_slopes else 1
        has_cancellation = self.sample.local_scale < policy.CANCELLATION_SCALE
        for _ in range(steps + has_cancellation):
            stats = EStep(model, params).compute_statistics_given(self.sample.unlabeled, resp)
            params = model.maximize(params, model.add_prior(params, stats)[0])
        return params

    @cached_property
    def smoothing(self) -> float:
        """The small membership that every row adds to every component of a start."""
        distribution = self.model.distribution
        pseudocount = (
            policy.REGRESSION_PSEUDOCOUNT if distribution.n_slopes else policy.INIT_PSEUDOCOUNT
        )
        pseudocount *= min(self.sample.local_scale / policy.NARROW_CLUSTER_SCALE, 1) ** 2
        if distribution.is_discrete:
            pseudocount = policy.DISCRETE_PSEUDOCOUNT
        return pseudocount / max(self.sample.raw_counts.sum(), self.m)

    def _guess_parameters(self, resp: Array) -> Params:
        """Return the M-step's starting point, which matters only without a closed form."""
        sample, (b, k, _), distribution = self.sample, resp.shape, self.model.distribution
        has_closed_form = all(block.distribution.has_closed_form for block in distribution.blocks)
        has_closed_form &= not distribution.n_slopes
        if self._has_heavy_tails or (has_closed_form and not sample.has_missing):
            single = self.single_component
            return {key: value[:, :1].repeat(k, 1).repeat(b, 0) for key, value in single.items()}
        standard, observed = sample.standardized, resp @ ~np.isnan(sample.points).T + TINY
        mean = resp @ standard.T / observed
        variance = np.maximum(resp @ (standard**2).T / observed - mean**2, 1e-12)
        center, sd = sample.scaling
        return distribution.initialize_params(center + mean * sd, variance * sd**2)

    def make_quantile_start(self, k: int) -> Params:
        """Return one start from `k` equal-weight quantile bins of the first column."""
        return self.from_memberships(self.partition_by_quantile(k, self.weights)[None])

    def partition_by_quantile(self, k: int, weights: Array) -> Array:
        """Return memberships (k, m) of equal total `weights`, ordered by the first column."""
        order = np.argsort(self.sample.standardized[0], kind="stable")
        lengths, ends = weights / weights.sum() * k, np.empty(self.m)
        ends[order] = np.cumsum(lengths[order])
        bins = np.arange(k)[:, None]
        return (np.minimum(ends, bins + 1) - np.maximum(ends - lengths, bins)).clip(0)


def _apply_known_labels(memberships: Array, known: Array) -> Array:
    """Assign labeled rows to their classes. In some starts, those classes get no other rows."""
    n_classes = known.max() + 1
    has_only_classes = n_classes == memberships.shape[1]
    memberships[slice(1) if has_only_classes else slice(None, None, 2), :n_classes] = 0
    class_indicators = known == np.arange(memberships.shape[1])[:, None]
    return np.where(known == UNKNOWN, memberships, class_indicators)


SDS_IN_RANGE, SDS_BEYOND = 10, 15  # of a component that starts beyond the censored values
LINE_PARTITIONS = {
    "lines": partitions.partition_by_lines,
    "slab": partitions.partition_by_slab,
    "bands": partitions.partition_by_residuals,
}


def make_random_starts(initializer: Initializer, k: int, count: int, rng: Rng) -> Params:
    """Return `count` starts, cycling through the policy's initialization methods."""
    methods: Sequence[str]
    methods = (
        policy.REGRESSION_START_METHODS
        if initializer.model.distribution.n_slopes
        else policy.START_METHODS
    )
    if initializer.model.distribution.n_slopes and initializer.model.latent:
        methods = policy.DEPENDENT_START_METHODS
    elif initializer.model.distribution.n_slopes and initializer.model.distribution.d > 1:
        methods = ("residuals", *methods)
    if initializer.model.weights.design:
        methods = (*methods, "slices")
    memberships = _draw_memberships(initializer, k, count, rng, methods)
    if count * k * initializer.m <= MAX_FLOATS:
        return initializer.from_memberships(np.concatenate(list(memberships)))
    return concatenate_batches([initializer.from_memberships(batch) for batch in memberships])


def make_start_beyond_censoring(initializer: Initializer, k: int) -> Params | None:
    """Return a start whose last component lies far above the right-censored values of one column.

    A component that starts on their censoring time collapses there, or onto the last event.
    """
    model, sample = initializer.model, initializer.sample
    if model.distribution.d > 1 or model.extras.has_cure or UPPER not in sample.rows.arrays:
        return None
    is_censored = sample.rows.arrays[UPPER][0] == np.inf
    if is_censored.all() or not is_censored.any():
        return None
    event_memberships = initializer.partition_by_quantile(k - 1, initializer.weights * ~is_censored)
    start = initializer.from_memberships(
        np.vstack([event_memberships * ~is_censored, is_censored])[None]
    )
    low, high = np.nanmin(sample.points, 1), np.nanmax(sample.points, 1)
    sd = (high - low) / SDS_IN_RANGE
    beyond = model.distribution.initialize_params(
        (high + SDS_BEYOND * sd)[None, None], sd[None, None] ** 2
    )
    return start | {key: np.concatenate([start[key][:, :-1], beyond[key]], 1) for key in beyond}


def _draw_memberships(
    initializer: Initializer, k: int, count: int, rng: Rng, methods: Sequence[str]
) -> Iterator[Array]:
    weights = initializer.weights
    for index, method in enumerate(methods):
        points = initializer.get_points(index)
        for b in initializer.compute_batch_sizes(len(range(index, count, len(methods))), k):
            if method == "k-means":
                centers = partitions.draw_centers(points, weights, b, k, rng)
                yield partitions.run_k_means(points, weights, centers, iterations=3)
            elif method == "voronoi":
                centers = points.T[partitions.draw_indices(weights[None], b * k, rng)]
                yield partitions.run_k_means(
                    points, weights, centers.reshape(b, k, -1), iterations=0
                )
            elif method == "residuals":
                residuals = _compute_all_residuals(initializer)
                centers = partitions.draw_centers(residuals, weights, b, k, rng)
                yield partitions.run_k_means(residuals, weights, centers, iterations=3)
            elif partition := LINE_PARTITIONS.get(method):
                # With several responses, each start uses a random one.
                for size in [1] * b if initializer.model.distribution.d > 1 else [b]:
                    line_points = initializer.sample.draw_regression_points(rng)
                    yield partition(line_points, weights, size, k, rng)
            elif method == "slices" and (design := initializer.model.weights.design):
                yield partitions.partition_by_covariate(
                    design.get_terms(initializer.sample.rows), weights, b, k, rng
                )
            else:  # "random"; the power gives most of each row to one component
                yield rng.random((b, k, initializer.m)) ** 4


def _compute_all_residuals(initializer: Initializer) -> Array:
    """Return the standardized least-squares residuals (d, m) of every response."""
    points = map(initializer.sample.get_regression_points, range(initializer.model.distribution.d))
    residuals = np.array([partitions.compute_residuals(one, initializer.weights) for one in points])
    return residuals / (residuals.std(1, keepdims=True) + TINY)


def find_best_k_means(initializer: Initializer, k: int, run_count: int, rng: Rng) -> Array:
    """Return the memberships (2, k, m) of the best two of `run_count` k-means runs."""
    points, weights = initializer.get_points(0), initializer.weights
    best: list[tuple[float, Array]] = []
    for b in initializer.compute_batch_sizes(run_count, k):
        centers = partitions.draw_centers(points, weights, b, k, rng)
        memberships = partitions.run_k_means(points, weights, centers, iterations=6)
        between = ((memberships * weights @ points.T) ** 2).sum(-1) / (memberships @ weights + TINY)
        best += zip(between.sum(1), memberships, strict=True)
        best = sorted(best, key=lambda run: -run[0])[:2]
    return np.array([memberships for _, memberships in best])
