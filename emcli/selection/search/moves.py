"""Split and merge moves: starts made by adding, removing or replacing one component of a fit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import TINY, Params, concatenate_batches
from emcli.em.estep import EStep, softmax_in_place
from emcli.em.model import Mixture
from emcli.rows import Array, Rng
from emcli.selection.search import partitions, policy
from emcli.selection.search.degeneracy import DegeneracyCheck, RemovalEffect
from emcli.selection.search.initialization import Initializer
from emcli.selection.search.sampling import Sample


class DenseRegion(NamedTuple):
    log_ratio: float  # Poisson, of the observed against the expected count
    rows: Array


def find_dense_regions(
    sample: Sample, log_density: Array, min_rows: float, widths: Sequence[float], rng: Rng
) -> list[DenseRegion]:
    """Return cells of randomly shifted grids with more rows than expected, by likelihood ratio."""
    points, weights = sample.standardized, sample.rows.counts / sample.expansion_factor
    density = np.exp(log_density - log_density.max())
    max_rows = max(policy.MAX_DENSE_FRACTION * sample.rows.size, 3 * min_rows)
    finest_step = (sample.steps / sample.scaling.sd).min()
    # Irrational weights, so that the hashes of different cells do not collide.
    hash_weights = np.pi ** np.linspace(0, 1, len(points) + 1)[1:]
    regions: list[DenseRegion] = []
    for width in (width for width in widths if width > finest_step):
        corners = np.floor(points / width + rng.random())
        cell = np.unique(hash_weights @ corners, return_inverse=True)[1]
        rows, observed = np.bincount(cell), np.bincount(cell, weights)
        if rows.max() < min_rows:  # finer grids have even fewer rows per cell
            break
        # A row's expected neighbor count is proportional to its density; `rate` is the factor.
        rate = weights @ (observed[cell] - weights) / (weights @ density)
        expected = rate * np.bincount(cell, weights * density) / observed + observed / rows
        log_ratio = observed * np.log(observed / expected) - observed + expected
        log_ratio *= (observed > expected) & (rows >= min_rows) & (rows <= max_rows)
        best_two = np.argpartition(-log_ratio, min(1, len(rows) - 1))[:2]
        regions += [
            DenseRegion(log_ratio[best], cell == best) for best in best_two if log_ratio[best] > 0
        ]
    return sorted(regions, key=lambda region: -region.log_ratio)


def draw_neighborhoods(
    sample: Sample, log_density: Array, sizes: tuple[float, float], count: int, rng: Rng
) -> list[Array]:
    """Return `count` sets of nearest neighbors of low-density and random rows, within `sizes`."""
    points, (min_size, max_size) = sample.whitened, sizes
    centers = rng.integers(sample.rows.size, size=count)
    worst = np.argsort(log_density)[: (count + 2) // 3]
    centers[: len(worst)] = worst
    row_counts = (min_size * (max(max_size, min_size) / min_size) ** rng.random(count)).astype(int)
    last_ranks = np.minimum(row_counts, sample.rows.size) - 1
    distances = partitions.compute_squared_distances(points, points.T[centers])
    return [
        distance <= np.partition(distance, last)[last]
        for distance, last in zip(distances, last_ranks, strict=True)
    ]


# Methods of splitting a component. The first uses standardized rows, and the second whitened.
SPLIT_METHODS = ("principal axis", "principal axis", "core", "random axis")
POWER_ITERATIONS = 4  # to approximate the principal axis


class Transfer(NamedTuple):
    """A new component, which takes the donors' responsibilities for the selected rows."""

    is_donor: Array  # (k,)
    is_selected: Array  # (m,)


class SplitMergeMoves:
    def __init__(self, initializer: Initializer, rng: Rng) -> None:
        self.initializer = initializer
        self.model = initializer.model
        self.sample = initializer.sample
        self.rng = rng

    def compute_memberships(
        self, model: Mixture, params: Params, without: int | None = None
    ) -> Array:
        """Return the responsibilities (k, m) under `model`, omitting the component `without`."""
        joint = EStep(model, params).compute_log_joint(self.sample.unlabeled)
        k = model.count_components(params)
        if without is not None:
            joint, k = np.delete(joint, without, 1), k - 1
        softmax_in_place(joint)
        return joint[0, :k]

    def rank_components(self, params: Params) -> Array:
        """Return the component indices, in increasing order of the loss from removing each."""
        rows = self.sample.unexpanded
        loss = RemovalEffect.from_responsibilities(
            EStep(self.model, params).compute_posterior(rows).resp, rows.counts
        ).loss
        return np.argsort(loss[0, : self.model.count_components(params)])

    def remove_component(self, params: Params, count: int) -> Params:
        """Return starts with k - 1 components, each without one of the `count` least useful."""
        weakest = self.rank_components(params)[:count]
        memberships = [self.compute_memberships(self.model, params, without) for without in weakest]
        return self.initializer.from_responsibilities(np.array(memberships))

    def add_component(
        self, params: Params, count: int, without: int | None = None, model: Mixture | None = None
    ) -> Params:
        """Return about `count` starts with one more component, from a split or a small subset.

        `model` is the model of `params`, if it differs from the one being searched.
        """
        model = model or self.model
        memberships = self.compute_memberships(model, params, without)
        k = len(memberships)
        n_splits = min(int(count * policy.SPLIT_FRACTION), len(SPLIT_METHODS) * k)
        first_method = int(self.rng.integers(len(SPLIT_METHODS))) if n_splits < k else 0
        transfers = [
            Transfer(
                np.arange(k) == donor,
                self._split_component(memberships[donor], first_method + i // k),
            )
            for i, donor in enumerate(np.resize(self.rng.permutation(k), n_splits))
        ]
        subsets = self._propose_subsets(model, params, count - n_splits) if count > n_splits else []
        transfers += [Transfer(np.ones(k, bool), rows) for rows in subsets]
        starts = self._apply_transfers(memberships, transfers)
        if self.has_large_noise(model, params):
            return concatenate_batches([starts, self.grow_from_noise(model, params, memberships)])
        return starts

    def split_components(self, model: Mixture, params: Params, k: int) -> Params:
        """Return a start with `k` components, from splitting the largest of `params` in turn."""
        memberships = self.compute_memberships(model, params)
        while len(memberships) < k:
            largest = int((memberships @ self.sample.rows.counts).argmax())
            moved = memberships[largest] * self._split_component(memberships[largest], 0)
            memberships[largest] -= moved
            memberships = np.vstack([memberships, moved])
        return self.initializer.from_responsibilities(memberships[None])

    def has_large_noise(self, model: Mixture, params: Params) -> bool:
        """Return whether the noise has enough rows for another component."""
        if not model.extras.noise:
            return False
        return bool(self.sample.unexpanded.counts @ self._is_noise(model, params) >= self._min_rows)

    def _is_noise(self, model: Mixture, params: Params) -> Array:
        return EStep(model, params).compute_posterior(self.sample.unlabeled).resp[0, -1] > 0.5

    def grow_from_noise(self, model: Mixture, params: Params, memberships: Array) -> Params:
        """Return starts with a new component on all of the noise's rows, or the central ones."""
        rows, in_noise = self.sample.unlabeled, self._is_noise(model, params)
        points = self.sample.scaling.standardize(model.distribution.compute_coordinates(rows))
        center = np.median(points[:, in_noise], 1)
        distances = np.where(in_noise, np.abs(points.T - center).max(1), np.inf)
        radii = np.quantile(distances[in_noise], policy.NOISE_QUANTILES, method="higher")
        is_selected = distances <= np.unique(radii)[:, None, None]
        return self.initializer.from_responsibilities(
            np.concatenate([memberships * ~is_selected, is_selected], 1)
        )

    def move_to_dense_regions(self, params: Params) -> Params | None:
        """Return starts that move the least useful component to a significantly dense region."""
        log_density = self._compute_log_density(self.model, params)
        fine_widths = policy.GRID_WIDTHS[3::2]
        regions = find_dense_regions(
            self.sample, log_density, self._min_rows, fine_widths, self.rng
        )
        significant = [
            region.rows
            for region in regions[:2]
            if region.log_ratio > 2 * np.log(self.initializer.m)
        ]
        if not significant:
            return None
        memberships = self.compute_memberships(self.model, params, self.rank_components(params)[0])
        return self._apply_transfers(
            memberships, [Transfer(np.ones(len(memberships), bool), rows) for rows in significant]
        )

    def _apply_transfers(self, memberships: Array, transfers: list[Transfer]) -> Params:
        starts, offset = [], 0
        for b in self.initializer.compute_batch_sizes(len(transfers), len(memberships) + 1):
            is_donor, is_selected = map(np.array, zip(*transfers[offset : offset + b], strict=True))
            is_moved = is_donor[..., None] * is_selected[:, None]
            moved = memberships * is_moved
            kept, added = memberships - moved, moved.sum(1, keepdims=True)
            after = np.concatenate([kept, added], 1)
            starts.append(self.initializer.from_responsibilities(after))
            offset += b
        return concatenate_batches(starts)

    def _split_component(self, membership: Array, method_index: int) -> Array:
        """Return a mask (m,) of the rows to split off, by one of SPLIT_METHODS."""
        points = self.initializer.get_points(method_index)
        weights = membership * self.sample.rows.counts + TINY
        if self.model.distribution.n_slopes:
            points = self.sample.draw_regression_points(self.rng)
            return partitions.split_regression(points, weights, method_index, self.rng)
        weights /= weights.sum()
        delta = points - (points @ weights)[:, None]
        is_by_column = points is not self.sample.whitened and len(points) == len(self.sample.points)
        if self.sample.has_missing and is_by_column:
            # Missing values are at the overall mean, which may be far from this component's.
            is_observed = ~np.isnan(self.sample.points)
            mean = points @ weights / (is_observed @ weights + TINY)
            delta = (points - mean[:, None]) * is_observed
        split = SPLIT_METHODS[method_index % len(SPLIT_METHODS)]
        if split == "core":
            distance = (delta**2).sum(0)
            return distance < distance @ weights / 2
        axis = delta[:, partitions.draw_indices(weights[None], 1, self.rng)[0, 0]]
        for _ in range(POWER_ITERATIONS if split == "principal axis" else 0):
            axis = delta @ (axis @ delta * weights)
            axis /= np.abs(axis).max() + TINY
        return axis @ delta > 0

    def _compute_log_density(self, model: Mixture, params: Params) -> Array:
        return EStep(model, params).compute_posterior(self.sample.unlabeled).log_density[0]

    @property
    def _min_rows(self) -> int:
        """The minimum number of rows for a new component."""
        return DegeneracyCheck(self.model, self.sample).minimum_rows + 1

    def _propose_subsets(self, model: Mixture, params: Params, count: int) -> list[Array]:
        log_density, min_rows = self._compute_log_density(model, params), self._min_rows
        regions = find_dense_regions(
            self.sample, log_density, min_rows, policy.GRID_WIDTHS, self.rng
        )
        dense = [region.rows for region in regions[: (count + 1) // 2]]
        if model.distribution.n_slopes:  # small components lie along lines
            points, weights = self.sample.draw_regression_points(self.rng), self.initializer.weights
            dense = partitions.find_slabs(points, weights, min_rows, (2 * count + 2) // 3, self.rng)
        sizes = min_rows + 1, self.initializer.m / (2 * model.count_components(params) + 2)
        count = max(count - len(dense), 1)
        return [
            *dense,
            *draw_neighborhoods(self.sample, log_density, sizes, count, self.rng),
        ]
