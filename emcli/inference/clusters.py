"""Clusters: sets of components whose means ascend to the same mode of the fitted density.

The ascent is modal EM (Li, Ray and Lindsay 2007), which does not depend on the columns' units.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import MASS_PROBABILITIES
from emcli.distributions.capabilities import HasHeavyTails
from emcli.distributions.normal.covariance import DIAGONAL, CovarianceRepresentation
from emcli.distributions.normal.elliptical import Elliptical
from emcli.distributions.parameters import (
    TINY,
    Params,
    Stats,
    concatenate_batches,
    select_members,
    sum_stats,
)
from emcli.em.evaluation import assign_components, predict
from emcli.em.model import Mixture
from emcli.inference.batches import map_by_key
from emcli.rows import CLASSES, KNOWN, Array, Rows
lazy from emcli.selection.result import FitResult

STEP_TOLERANCE = 1e-6  # in sds
MAX_ITERATIONS = 1000
MAX_MULTIPLICATIONS = 2e9  # in the ascent of one batch, which bounds the cost of wide fits
MAX_BATCH_FLOATS = 2**20
LOG_DENSITY_TOLERANCE = 1e-9  # a smaller decrease is rounding error
MIN_STRATUM_PROBABILITY = 1e-6
MOMENT_KEYS = "mean", "covariance"
# Fractions of a segment. They are dense near 0, where the minimum beside a shallow mode is.
SEGMENT_GRID = np.r_[0, 2.0 ** np.arange(-12, -3), np.arange(1, 8) / 8]
# A component spans the modes within this many sds. It is shared if it spans several other modes.
SPAN_RADIUS, MIN_SPANNED_MODES = 3.0, 2


class Cluster(NamedTuple):
    components: list[int]  # indices in the mixture, in printed order
    weight: float
    mode: Array  # (d,) in the data's units


class SharedComponent(NamedTuple):
    """A broad component. A row's posterior for it counts toward the nearest mode that it spans."""

    component: int
    clusters: list[int]  # its own, and then the others that it spans
    params: Params  # an equal mixture of its copies, centered on those clusters' modes


class Clustering(NamedTuple):
    model: Mixture
    clusters: list[Cluster]  # sorted by their first component
    shared: list[SharedComponent]

    @property
    def labels(self) -> list[str]:
        """The clusters' numbers, followed by any cure and noise, which join no cluster."""
        return [*map(str, range(1, len(self.clusters) + 1)), *self.model.extras.labels]

    def assign_rows(self, rows: Rows, resp: Array) -> Array:
        """Return indices (m,) into `labels`, by the largest sum of `resp` (components, m)."""
        unshared = resp.copy()
        unshared[[shared.component for shared in self.shared]] = 0
        sums = [unshared[cluster.components].sum(0) for cluster in self.clusters]
        posterior = np.vstack([*sums, resp[len(resp) - len(self.model.extras.labels) :]])
        rows = rows.drop_array(KNOWN)  # a class indexes the components, not their copies
        for component, clusters, params in self.shared:
            # The E-step measures the distance, so missing and censored values are integrated out.
            by_mode = predict(Mixture(self.model.distribution), params, rows, impute=False).resp
            nearest = np.array(clusters)[assign_components(by_mode)[0]]
            posterior[nearest, np.arange(rows.size)] += resp[component]
        return assign_components(posterior)[0]


def find_clusters(model: Mixture, params: Params, order: Sequence[int]) -> Clustering:
    """Group the components in `order`, which is the printed order without cure and noise.

    `model` is one normal or t block without covariates. Noise is uniform, so it moves no mode.
    """
    return find_clusterings([(model, params, order)])[0]


def find_clusterings(fits: Sequence[tuple[Mixture, Params, Sequence[int]]]) -> list[Clustering]:
    """Return `find_clusters` of each of `fits`. Densities of equal shapes ascend in one batch."""
    strata = [_list_strata(model, params) for model, params, _ in fits]
    densities = [
        _Density.from_stratum(model, params, stratum)
        for (model, params, _), fit_strata in zip(fits, strata, strict=True)
        for stratum in fit_strata
        if np.isnan(stratum.values).any()
    ]
    ascents = iter(map_by_key(_find_modes_in_batch, densities, _Density.get_shape))
    return [_make_clustering(*fit, each, ascents) for fit, each in zip(fits, strata, strict=True)]


def _make_clustering(
    model: Mixture,
    params: Params,
    order: Sequence[int],
    strata: list[_Stratum],
    ascents: Iterator[tuple[Array, Array, Array]],
) -> Clustering:
    """Consume one of `ascents` for each of `strata` that has a column without a point mass."""
    (block,) = model.distribution.blocks
    k, weight = model.count_components(params), params["weight"][0]
    roots = np.arange(len(order))  # the component whose end point is each component's mode
    modes = np.empty((len(order), model.distribution.d))
    modes[k:, 0] = model.extras.masses  # a point-mass component is its own mode
    centers = block.extract_params(params)["mean"][0].copy()  # the modes on the fitted scale
    is_spanned = np.zeros((k, k), bool)  # by component, and by root
    is_logged = np.array([column in block.logged for column in model.distribution.columns])
    for stratum in strata:
        members, is_free = stratum.members, np.isnan(stratum.values)
        modes[members] = stratum.values
        if not is_free.any():
            roots[members] = members[0]
            continue
        points, indices, distance = next(ascents)
        roots[members] = members[indices]
        is_spanned[members[:, None], members] = distance.T < SPAN_RADIUS**2
        cells = members[:, None], is_free
        centers[cells] = points
        np.exp(points, out=points, where=is_logged[is_free])
        modes[cells] = points

    by_root: dict[int, list[int]] = {}
    for index in order:
        by_root.setdefault(int(roots[index]), []).append(index)
    clusters = [
        Cluster(components, float(weight[components].sum()), modes[root])
        for root, components in by_root.items()
    ]
    shared, cluster_roots = [], list(by_root)
    for index in range(k) if len(clusters) < len(order) else ():  # else clusters are components
        own = int(roots[index])
        others = [root for root in by_root if root < k and root != own and is_spanned[index, root]]
        if len(others) >= MIN_SPANNED_MODES:
            spanned = [own, *others]
            copies = {key: params[key][:, [index] * len(spanned)] for key in params}
            copies["weight"] = np.full((1, len(spanned)), 1 / len(spanned))
            copies |= block.add_prefix({"mean": centers[None, spanned]})
            shared.append(SharedComponent(index, [*map(cluster_roots.index, spanned)], copies))
    return Clustering(model, clusters, shared)


def tabulate_clusters(result: FitResult, clustering: Clustering) -> Array:
    """Return the row counts (classes, labels) for --compare."""
    count = partial(_count_rows, clustering, result.params, len(result.assessment.cross_table))
    return sum_stats(result.data.map_blocks(count))["table"][1:]  # row 0 has no class


def _count_rows(clustering: Clustering, params: Params, class_count: int, rows: Rows) -> Stats:
    size, resp = len(clustering.labels), predict(clustering.model, params, rows, impute=False).resp
    cell = clustering.assign_rows(rows, resp) + (rows.arrays[CLASSES] + 1) * size
    return {"table": np.bincount(cell, rows.counts, (class_count + 1) * size).reshape(-1, size)}


class _Stratum(NamedTuple):
    """The rows with given point masses in some columns, and with none in the other columns."""

    values: Array  # (d,) the point masses, and NaN in the other columns
    probability: Array  # (k,) under each component
    members: Array  # the components whose most probable stratum it is


def _list_strata(model: Mixture, params: Params) -> list[_Stratum]:
    """No continuous path joins two strata, so each has its own modes."""
    distribution, k = model.distribution, model.count_components(params)
    (block,) = distribution.blocks
    masses = block.masses
    if not masses:
        return [_Stratum(np.full(distribution.d, np.nan), np.ones(k), np.arange(k))]
    mass_probabilities = block.extract_params(distribution.to_public_params(params))[
        MASS_PROBABILITIES
    ][0]
    values, factors = np.full((k, distribution.d), np.nan), []
    for column in dict.fromkeys(mass.column for mass in masses):
        indices = [index for index, mass in enumerate(masses) if mass.column == column]
        by_mass = mass_probabilities[:, indices]
        by_level = np.column_stack([1 - by_mass.sum(1), by_mass])
        level = by_level.argmax(1)
        level_values = np.array([np.nan, *(masses[index].value for index in indices)])
        values[:, distribution.columns.index(column)] = level_values[level]
        factors.append(by_level[:, level])
    probability = np.prod(factors, 0)  # [i, j]: of component j's stratum under component i
    members: dict[bytes, list[int]] = {}
    for index in range(k):
        members.setdefault(values[index].tobytes(), []).append(index)
    return [
        _Stratum(values[group[0]], probability[:, group[0]], np.array(group))
        for group in members.values()
    ]


class _Density(NamedTuple):
    """The densities of b mixtures, each within a stratum. Points are (b, m, d), of free columns.

    No operation combines two mixtures, so each one's modes do not depend on the batch.
    """

    form: CovarianceRepresentation
    starts: Array  # (m,) the components that are members of the stratum
    arrays: Params  # (b, k, ...): mean, covariance, precision, offset, and a t's df

    @classmethod
    def from_stratum(cls, model: Mixture, params: Params, stratum: _Stratum) -> _Density:
        (block,) = model.distribution.blocks
        weight = params["weight"][:, : len(stratum.probability)]
        family, params = block.distribution, block.extract_params(params)
        assert isinstance(family, Elliptical)
        # A component that is absent from the stratum may have no estimates for its columns.
        relative = stratum.probability / stratum.probability[stratum.members].min()
        (components,) = (relative > MIN_STRATUM_PROBABILITY).nonzero()
        form, (free,) = family.representation, np.isnan(stratum.values).nonzero()
        if len(free) == len(stratum.values) and len(components) == weight.size:
            mean, covariance = params["mean"], params["covariance"]
            factors = family.factorize(params)  # cached by the fit
        else:
            mean, covariance = (params[key][:, components][:, :, free] for key in MOMENT_KEYS)
            covariance = covariance if form is DIAGONAL else covariance[..., free]
            factors = form.factorize(covariance)
        offset = np.log(weight * stratum.probability + TINY)[:, components] - factors.log_det / 2
        arrays = {"mean": mean, "covariance": covariance, "precision": factors.precision}
        if isinstance(family, HasHeavyTails):
            arrays["df"] = 1 / params["tail"][:, components]
            offset += [_compute_t_constant(df, len(free)) for df in arrays["df"][0].tolist()]
        return cls(form, components.searchsorted(stratum.members), arrays | {"offset": offset})

    def get_shape(self) -> Hashable:
        return self.form, self.starts.tobytes(), self.arrays["mean"].shape, *self.arrays

    def find_modes(self) -> tuple[Array, Array, Array]:
        """Ascend from the means of the stratum's m members.

        Return the end points (b, m, d), the index of the end point that is each one's mode, and
        the squared distances (b, m, m) from the end points to the members.
        """
        starts, size = self.starts, max(MAX_BATCH_FLOATS // self.arrays["mean"][0].size, 1)
        chunks = [slice(first, first + size) for first in range(0, len(starts), size)]
        ascents = [self._ascend_to_modes(starts[chunk]) for chunk in chunks]
        points, distance = (np.concatenate(each, 1) for each in zip(*ascents, strict=True))

        # A point is no mode if the density never falls on the way to the nearest higher point.
        # Unlike a distance threshold, this also merges unconverged ascents of one flat mode.
        descending = np.argsort(-self._compute_posterior(distance)[0], kind="stable")
        fits = np.arange(len(points))
        parents, roots = np.tile(np.arange(len(starts)), (2, len(fits), 1))
        for rank, index in enumerate(descending.T[1:], 1):
            higher = descending[:, :rank]
            delta = points[fits[:, None], higher] - points[fits, index, None]
            scaled = self._apply_precision(self.arrays["precision"][fits, starts[index]], delta)
            parents[fits, index] = descending[fits, np.vecdot(delta, scaled).argmin(1)]
        targets = points[fits[:, None], parents]
        is_mode = np.hstack([self._detect_decrease(points[:, c], targets[:, c]) for c in chunks])
        for index in descending.T:
            inherited = roots[fits, parents[fits, index]]
            is_root = is_mode[fits, index]
            roots[fits, index] = np.where(is_root, index, inherited)
        return points, roots, distance[..., starts]

    def _ascend_to_modes(self, starts: Array) -> tuple[Array, Array]:
        """Return the end points of modal EM from the means of `starts`, and distances (b, m, k).

        A step solves (sum r u P) step = sum r u P (mean - x), for responsibilities r, precisions
        P and the t's weights u. The right side is the gradient of the log-density.
        """
        b, k, d = self.arrays["mean"].shape
        points, covariance = (self.arrays[key].take(starts, 1) for key in MOMENT_KEYS)
        ends, density, active = points.copy(), self, np.arange(b)
        step_cost = 2 * self.arrays["precision"][0].size + (self.form is not DIAGONAL) * d**3 // 3
        step_counts = np.zeros(b, int)
        for _ in range(MAX_ITERATIONS):
            scores, distance = density._compute_scores(points)
            resp = density._compute_posterior(distance)[1]
            if (df := density.arrays.get("df")) is not None:
                resp *= (df[:, None] + d) / (df[:, None] + distance)
            gradient = np.vecmat(resp, scores.swapaxes(1, 2))
            # Testing the gradient, not the step, saves a solve for each isolated component.
            scaled = self.form.apply_matrix(covariance, gradient)
            is_moving = np.vecdot(gradient, scaled) > STEP_TOLERANCE**2
            is_moving &= step_counts[:, None] * step_cost <= MAX_MULTIPLICATIONS
            if not is_moving.any():
                break
            step_counts += is_moving.sum(1)
            curvature = (resp @ density.arrays["precision"].reshape(len(active), k, -1))[is_moving]
            if self.form is DIAGONAL:
                points[is_moving] += gradient[is_moving] / curvature
            else:
                matrices = curvature.reshape(-1, d, d)
                points[is_moving] += np.linalg.solve(matrices, gradient[is_moving, :, None])[..., 0]
            ends[active] = points
            if not (is_active := is_moving.any(1)).all():
                density = density._replace(arrays=select_members(density.arrays, is_active))
                active, step_counts = active[is_active], step_counts[is_active]
                points, covariance = points[is_active], covariance[is_active]
        return ends, self._compute_scores(ends)[1]

    def _detect_decrease(self, origins: Array, targets: Array) -> Array:
        """Return whether the density falls below each origin's on the segment to its target."""
        scores, distance = self._compute_scores(origins)
        direction, t = (targets - origins)[:, None], SEGMENT_GRID[:, None, None, None]
        linear = np.vecdot(scores, direction).mT
        scaled = self._apply_precision(self.arrays["precision"], direction)
        quadratic = np.vecdot(scaled, direction).mT
        log_density, _ = self._compute_posterior(distance + t * (t * quadratic - 2 * linear))
        return log_density.min(0) < log_density[0] - LOG_DENSITY_TOLERANCE

    def _apply_precision(self, precision: Array, vectors: Array) -> Array:
        return vectors * precision[..., None, :] if self.form is DIAGONAL else vectors @ precision

    def _compute_scores(self, points: Array) -> tuple[Array, Array]:
        """Return P (mean - x) as (b, k, m, d), and the squared Mahalanobis distances (b, m, k)."""
        delta = self.arrays["mean"][:, :, None] - points[:, None]
        scores = self._apply_precision(self.arrays["precision"], delta)
        return scores, np.ascontiguousarray(np.vecdot(delta, scores).mT)

    def _compute_posterior(self, distance: Array) -> tuple[Array, Array]:
        """Return log-densities up to a constant, and responsibilities, from `distance`.

        That is (..., b, m, k).
        """
        if (df := self.arrays.get("df")) is not None:
            d = self.arrays["mean"].shape[-1]
            distance = (df[:, None] + d) * np.log1p(distance.clip(0) / df[:, None])
        joint = self.arrays["offset"][:, None] - distance / 2
        largest = joint.max(-1)
        terms = np.exp(joint - largest[..., None])
        total = terms.sum(-1)
        return largest + np.log(total), terms / total[..., None]


def _find_modes_in_batch(densities: list[_Density]) -> Iterator[tuple[Array, Array, Array]]:
    arrays = concatenate_batches([density.arrays for density in densities])
    return zip(*densities[0]._replace(arrays=arrays).find_modes(), strict=True)


def _compute_t_constant(df: float, d: int) -> float:
    return math.lgamma((df + d) / 2) - math.lgamma(df / 2) - d / 2 * math.log(df)
