"""Deterministic starts: splits of a fit's components, and k-means grown by splitting."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import TINY
from emcli.rows import Array
from emcli.selection.search import partitions

MIN_SIDE_ROWS = 2
NORMAL_SPLIT_SCORE = 2 / np.pi  # the fraction of a normal's variance that lies between its halves
RIDGE = 1e-9  # relative to the largest variance, since indicator columns are collinear
K_MEANS_ITERATIONS, POWER_ITERATIONS = 8, 8


class Split(NamedTuple):
    score: float  # the rows' weight times the excess of the between-group fraction of variance
    component: int
    rows: Array  # the indices of those that leave the component


def find_splits(points: Array, weights: Array, resp: Array) -> list[list[Split]]:
    """Return, for each kind of axis, the best cut of each component along it, best first.

    `points` (e, m) are standardized, and `resp` is (k, m).
    """
    labels, weights = resp.argmax(0), weights * resp.sum(0)
    means = resp * weights @ points.T / (resp @ weights + TINY)[:, None]
    deviations = points - means[labels].T
    pooled_whitener = _make_whitener(deviations * weights @ deviations.T)
    by_kind: dict[str, list[Split]] = {}
    for component in range(len(resp)):
        rows = np.flatnonzero((labels == component) & (weights > 0))
        if len(rows) < 2 * MIN_SIDE_ROWS:
            continue
        projections = _project_rows(points[:, rows], weights[rows], pooled_whitener)
        if len(resp) == 1:  # whose covariance is the pooled one
            del projections["relative"]
        scores, is_above = _cut_projections(np.array([*projections.values()]), weights[rows])
        for kind, score, side in zip(projections, scores, is_above, strict=True):
            by_kind.setdefault(kind, []).append(Split(score, component, rows[side]))
    return [sorted(splits, key=lambda split: -split.score) for splits in by_kind.values()]


def apply_splits(resp: Array, splits: list[Split]) -> Array:
    """Return `resp` (k, m) with one more component for each of `splits`."""
    grown = np.vstack([resp, np.zeros((len(splits), resp.shape[1]))])
    for new, (_, component, rows) in enumerate(splits, len(resp)):
        grown[new, rows], grown[component, rows] = resp[component, rows], 0
    return grown


def _make_whitener(covariance: Array) -> Array:
    """Return W (e, e), such that W `covariance` W' is the identity on its range."""
    variances, axes = np.linalg.eigh(covariance)
    return (axes / np.sqrt(variances.clip(0) + RIDGE * variances[-1] + TINY)).T


def _project_rows(points: Array, weights: Array, pooled_whitener: Array) -> dict[str, Array]:
    """Return one component's rows (m,) along each kind of axis that may separate two groups."""
    proportions = weights / weights.sum()
    centered = points - (points @ proportions)[:, None]
    covariance = centered * proportions @ centered.T
    principal_axes = np.linalg.eigh(covariance)[1]
    relative_axes = np.linalg.eigh(pooled_whitener @ covariance @ pooled_whitener.T)[1]
    white = _make_whitener(covariance) @ centered
    squared_radius = np.vecdot(white.T, white.T)
    # Equal groups have a low kurtosis along their axis, and unequal ones are skewed along it.
    kurtoses, kurtosis_axes = np.linalg.eigh(white * (proportions * squared_radius) @ white.T)
    lowest_kurtosis = np.argmax(kurtoses > 0.5)  # it is at least 1, except in the null space
    return {
        "principal": principal_axes[:, -1] @ centered,
        "second": principal_axes[:, -min(2, len(points))] @ centered,
        "relative": relative_axes[:, -1] @ pooled_whitener @ centered,
        "kurtosis": kurtosis_axes[:, lowest_kurtosis] @ white,
        "skewness": white @ (proportions * squared_radius) @ white,
        "radius": np.sqrt(squared_radius),
    }


def _cut_projections(projections: Array, weights: Array) -> tuple[Array, Array]:
    """Cut each of `projections` (a, m) by 2-means. Return the scores (a,) and one side (a, m)."""
    total = weights.sum()
    projections = projections - (projections @ weights / total)[:, None]
    order = projections.argsort(1)
    ordered = np.take_along_axis(projections, order, 1)
    cuts = slice(MIN_SIDE_ROWS - 1, len(weights) - MIN_SIDE_ROWS)
    weight_below = weights[order].cumsum(1)[:, cuts]
    sum_below = (weights[order] * ordered).cumsum(1)[:, cuts]
    between = sum_below**2 * total / (weight_below * (total - weight_below) + TINY)
    best = between.argmax(1)[:, None]
    fractions = between.max(1) / (projections**2 @ weights + TINY)
    is_above = projections > np.take_along_axis(ordered[:, cuts], best, 1)
    return total * (fractions - NORMAL_SPLIT_SCORE), is_above


def iter_k_means(points: Array, weights: Array) -> Iterator[Array]:
    """Yield memberships (k, m) for k = 1, 2, ..., by splitting the cluster of most scatter."""
    memberships, squared_norms = np.ones((1, len(weights))), np.vecdot(points.T, points.T)
    while True:
        yield memberships
        weighted = memberships * weights
        counts = weighted.sum(1) + TINY
        centers = weighted @ points.T / counts[:, None]
        widest = (weighted @ squared_norms - counts * np.vecdot(centers, centers)).argmax()
        deviations = points - centers[widest, :, None]
        # Power iteration from the most distant row is defined even for whitened points.
        reach = np.vecdot(deviations.T, deviations.T) * memberships[widest]
        axis = deviations[:, reach.argmax()]
        for _ in range(POWER_ITERATIONS):
            axis = deviations @ (axis @ deviations * weighted[widest])
            axis /= np.abs(axis).max() + TINY
        step = 1e-3 * np.sqrt(reach.max()) * axis
        centers = np.vstack([centers, centers[widest] + step])
        centers[widest] -= step
        memberships = partitions.run_k_means(points, weights, centers[None], K_MEANS_ITERATIONS)[0]
