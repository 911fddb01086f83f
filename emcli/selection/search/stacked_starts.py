"""Starts for many samples at once: s for each of g samples, with memberships (g, s, k, m).

Every sample gets the same random numbers, so its starts do not depend on the other samples.
"""

import math
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import TINY, Params, concatenate_batches, select_members
from emcli.em.estep import softmax_in_place
from emcli.rows import Array, Rng
from emcli.selection.search import partitions, policy
from emcli.selection.search.degeneracy import RemovalEffect
from emcli.selection.search.sample_stack import SampleStack

MAX_FLOATS = 1 << 19  # in the trials of all subsets at a time, so that they stay in the cache
MAX_LOG_RATIO = 60  # keeps a density ratio within float32's range


class Draws(NamedTuple):
    """The random choices of one round."""

    subset_count: int
    trial_counts: tuple[int, ...]  # for each subset: at first, and after each refit
    removed_rank: int  # of the component that an exchange removes, from the least useful
    seed: list[int]


def make_stacked_starts(
    stack: SampleStack, indices: Array, k: int, sources: Params, draws: Draws
) -> Params:
    """Return one round of starts with `k` components, for each of the samples at `indices`.

    Some are random partitions. The others add a component to the sample's fit in `sources`, by a
    split or on a subset. If that fit has `k` components, one of them is removed first.
    """
    size = max(MAX_FLOATS // (draws.subset_count * draws.trial_counts[0] * k * stack.size), 1)
    batches = []
    for first in range(0, len(indices), size):
        chunk = slice(first, first + size)
        generator = _StartGenerator(stack, indices[chunk], draws, np.random.default_rng(draws.seed))
        memberships = generator.draw_memberships(k, select_members(sources, chunk))
        batches.append(stack.make_starts(indices[chunk], memberships))
    return concatenate_batches(batches)


class _StartGenerator(NamedTuple):
    stack: SampleStack
    indices: Array  # (g,)
    draws: Draws
    rng: Rng

    def draw_memberships(self, k: int, sources: Params) -> Array:
        resp, log_density = self._compute_posterior(k - 1, sources)
        subsets = resp[:, None] * self._find_subsets(log_density)[:, :, None]
        moved = np.concatenate([self._split_components(resp), subsets], 1)
        grown = np.concatenate([resp[:, None] - moved, moved.sum(2, keepdims=True)], 2)
        return np.concatenate([*self._draw_partitions(k), grown], 1)

    def _compute_posterior(self, k: int, sources: Params) -> tuple[Array, Array]:
        """Return the responsibilities and log-densities under `k` of the components."""
        stack, indices = self.stack, self.indices
        resp, log_density = stack.compute_posterior(sources, indices)
        if resp.shape[1] == k:
            return resp, log_density
        loss = RemovalEffect.from_responsibilities(resp, stack.counts[indices]).loss
        kept = np.delete(loss.argsort(1), self.draws.removed_rank, 1)
        joint = np.take_along_axis(stack.compute_log_joint(sources, indices), kept[..., None], 1)
        kept_weight = np.take_along_axis(sources["weight"], kept, 1).sum(1, keepdims=True)
        return joint, softmax_in_place(joint) - np.log(kept_weight)

    def _draw_partitions(self, k: int) -> list[Array]:
        """Return k-means partitions of the standardized rows, and Voronoi cells of the whitened."""
        stack, indices, memberships = self.stack, self.indices, []
        for view, iterations in zip(stack.views, (3, 0), strict=True):
            # One center from each of k * k strata of the rows, for k partitions.
            fractions = (self.rng.permutation(k * k) + self.rng.random(k * k)) / (k * k)
            points, rows = view[indices], (fractions * stack.sizes[indices, None]).astype(np.intp)
            centers = _take_points(points, rows).reshape(len(points), k, k, -1)
            weights = stack.data.weights[indices]
            memberships.append(partitions.run_k_means(points, weights, centers, iterations))
        return memberships

    def _split_components(self, resp: Array) -> Array:
        """Return the responsibilities (g, 2k, k, m) of a half and a core of each component."""
        k, points = resp.shape[1], self.stack.views[1][self.indices]
        weights = resp * self.stack.data.weights[self.indices, None] + TINY
        weights /= weights.sum(-1, keepdims=True)
        delta = points[:, None] - (weights @ points.mT)[..., None]  # (g, k, e, m)
        axes = self.rng.standard_normal((k, points.shape[1]))
        axes = np.matvec(delta, np.vecmat(axes, delta) * weights)  # toward the principal axis
        distance = np.square(delta).sum(2)
        is_core = distance < np.vecdot(distance, weights)[..., None] / 2
        is_selected = np.concatenate([np.vecmat(axes, delta) > 0, is_core], 1)
        is_donor = np.tile(np.eye(k, dtype=bool), (2, 1))
        return resp[:, None] * (is_donor[..., None] & is_selected[:, :, None])

    def _find_subsets(self, log_density: Array) -> Array:
        """Return masks (g, count, m) of rows that one more component would fit far better.

        Each is the best of several trials of one size. A trial fits a component to its rows, and
        then takes the rows with the highest density ratios, as in least trimmed squares.
        """
        stack, indices, count = self.stack, self.indices, self.draws.subset_count
        sizes, weights = stack.sizes[indices, None], stack.data.weights[indices].astype(np.float32)
        min_rank = max(stack.check.minimum_rows - 1, 1)
        growth = np.maximum(policy.MAX_SUBSET_FRACTION * sizes / min_rank, 1)
        spread = min_rank * growth ** ((np.arange(count) + self.rng.random(count)) / count)
        ranks = np.minimum(spread.astype(np.intp), sizes - 1)[..., None, None]  # of the last row
        proportions = ((ranks + 1) / (sizes[..., None, None] + 1)).astype(np.float32)
        background = np.where(weights > 0, log_density, np.inf)
        g, m = weights.shape

        masks = self._draw_trials(background, ranks)
        for kept_count in self.draws.trial_counts[1:]:
            fitted = stack.fit_subsets(indices, masks.reshape(g, -1, m))
            deficits = (background[:, None] - fitted).astype(np.float32).reshape(masks.shape)
            # Adding the component multiplies each row's density by 1 - w + w * ratio.
            factors = np.exp(-deficits.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO))
            factors *= proportions
            factors += 1 - proportions
            gains = np.matvec(np.log(factors), weights[:, None])
            best = np.argsort(-gains, kind="stable")[..., :kept_count]
            deficits = deficits[np.arange(g)[:, None, None], np.arange(count)[:, None], best]
            masks = _select_lowest(deficits, ranks)
        return masks.reshape(g, -1, m)

    def _draw_trials(self, log_density: Array, ranks: Array) -> Array:
        """Return masks (g, count, trials, m): of nearest neighbors, and of e + 1 random rows."""
        (g, m), count, trial_count = log_density.shape, ranks.shape[1], self.draws.trial_counts[0]
        points, sizes = self.stack.views[1][self.indices], self.stack.sizes[self.indices, None]
        by_density = log_density.argsort(1, kind="stable")

        def draw_rows(*shape: int) -> Array:
            fractions = self.rng.random(math.prod(shape)) ** policy.LOW_DENSITY_POWER
            rows = np.take_along_axis(by_density, (fractions * sizes).astype(np.intp), 1)
            return rows.reshape(g, *shape)

        near_count = max(trial_count // (len(points[0]) + 1), 1)
        centers = _take_points(points, draw_rows(count * near_count))
        norms = np.where(np.isinf(log_density), np.inf, np.square(points).sum(1))
        distances = (norms[:, None] - 2 * centers @ points).astype(np.float32)
        near = _select_lowest(distances.reshape(g, count, near_count, m), ranks)
        scattered = np.zeros((g, count, trial_count - near_count, m), bool)
        rows = draw_rows(count, trial_count - near_count, len(points[0]) + 1)
        np.put_along_axis(scattered, rows, True, -1)
        return np.concatenate([near, scattered], 2)


def _select_lowest(values: Array, ranks: Array) -> Array:
    """Return a mask of the entries of `values` (..., m) up to `ranks` (..., 1), from the lowest."""
    return values <= np.take_along_axis(np.sort(values), ranks, -1)


def _take_points(points: Array, rows: Array) -> Array:
    """Return the points (g, s, e) at `rows` (g, s) of `points` (g, e, m)."""
    return points[np.arange(len(points))[:, None], :, rows]
