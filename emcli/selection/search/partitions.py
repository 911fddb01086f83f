"""Random partitions of the rows, for b starts at once: by k-means, and by regression lines.

For a regression, `points` (1 + p, m) are standardized: the response, and then the covariates.
Lines are fitted by least squares for every distribution, since they are only starts.
"""

from itertools import combinations

import numpy as np

from emcli.distributions.parameters import TINY
from emcli.rows import Array, Rng


def draw_indices(weights: Array, count: int, rng: Rng) -> Array:
    """Return indices (b, count) drawn with probability proportional to `weights` (b, m)."""
    totals = np.cumsum(weights, axis=-1)
    thresholds = rng.random((len(weights), count)) * totals[:, -1:]
    picks = [
        np.searchsorted(row, row_thresholds)
        for row, row_thresholds in zip(totals, thresholds, strict=True)
    ]
    return np.minimum(picks, weights.shape[-1] - 1)


def compute_squared_distances(points: Array, centers: Array) -> Array:
    """Return the squared distances (..., m) from `centers` (..., e) to `points` (e, m)."""
    distances = (-2 * centers.reshape(-1, len(points)) @ points).reshape(*centers.shape[:-1], -1)
    distances += np.einsum("em,em->m", points, points)
    distances += np.vecdot(centers, centers)[..., None]
    return distances


def find_nearest_centers(points: Array, centers: Array) -> tuple[Array, Array]:
    """Return each point's squared distance (m,) to its nearest center, and indicators (k, m)."""
    distances = compute_squared_distances(points, centers)
    minimum = distances.min(0)
    return np.maximum(minimum, 0), (distances == minimum).astype(float)


def draw_centers(points: Array, weights: Array, b: int, k: int, rng: Rng) -> Array:
    """Return centers (b, k, e) chosen by greedy k-means++."""
    trial_count = 1 + k // 4 if k < 12 else 4
    centers = np.empty((b, k, len(points)))
    closest = np.ones((b, len(weights)))
    for j in range(k):
        candidates = points.T[draw_indices(closest * weights, trial_count if j else 1, rng)]
        distances = compute_squared_distances(points, candidates).clip(
            0, closest[:, None] if j else None
        )
        best = np.arange(b), (distances @ weights).argmin(1)
        centers[:, j], closest = candidates[best], distances[best]
    return centers


def run_k_means(points: Array, weights: Array, centers: Array, iterations: int) -> Array:
    """Return memberships (b, k, m) after `iterations` of Lloyd's algorithm.

    The arguments and the result may all have one more leading axis, of data sets.
    """
    *leading, b, k, e = centers.shape
    weights = weights[..., None, :]
    weighted = np.concatenate([points * weights, weights], -2).mT
    while True:
        closeness = (centers.reshape(*leading, -1, e) @ points).reshape(*leading, b, k, -1)
        closeness -= np.vecdot(centers, centers)[..., None] / 2
        memberships = (closeness == closeness.max(-2, keepdims=True)).astype(float)
        if not iterations:
            return memberships
        sums = (memberships.reshape(*leading, b * k, -1) @ weighted).reshape(*leading, b, k, -1)
        centers = sums[..., :e] / np.maximum(sums[..., e:], TINY)
        iterations -= 1


def compute_min_separation(points: Array, weights: Array, memberships: Array) -> float:
    """Return the minimum distance between two clusters, in sds along the line that joins them."""
    proportions = memberships * weights / np.maximum(memberships @ weights, TINY)[:, None]
    projections = proportions @ points.T @ points  # of each row on each center
    separations = []
    for i, j in combinations(range(len(memberships)), 2):
        along = projections[i] - projections[j]
        means = proportions[[i, j]] @ along
        variance = np.mean(proportions[[i, j]] @ along**2 - means**2)
        separations.append((means[0] - means[1]) / np.sqrt(variance))
    return float(np.min(separations))


RIDGE = 1e-6  # relative to one row's weight, for a subset that lacks some factor level


def compute_residuals(points: Array, weights: Array) -> Array:
    """Return the least-squares residuals (..., m) under each set of `weights` (..., m)."""
    z = np.vstack([np.ones(points.shape[1]), points[1:]])
    flat = weights.reshape(-1, points.shape[1])
    gram = np.array([z * row_weights @ z.T for row_weights in flat])
    gram += RIDGE * (flat.max(1)[:, None, None] + 1e-100) * np.eye(len(z))
    coefficients = np.linalg.solve(gram, (flat @ (z * points[0]).T)[..., None])[..., 0]
    return (points[0] - coefficients @ z).reshape(weights.shape)


def _draw_line_distances(points: Array, weights: Array, count: int, rng: Rng) -> Array:
    """Return the distances (count, m) from lines through minimal random subsets of rows."""
    subsets = np.zeros((count, len(weights)))
    picked = draw_indices(weights[None], count * len(points), rng).reshape(count, -1)
    np.put_along_axis(subsets, picked, 1, axis=1)
    return np.abs(compute_residuals(points, subsets))


def partition_by_lines(points: Array, weights: Array, b: int, k: int, rng: Rng) -> Array:
    """Return memberships (b, k, m) that assign each row to the nearest of k random lines."""
    distances = _draw_line_distances(points, weights, b * k, rng).reshape(b, k, -1)
    return (distances == distances.min(1, keepdims=True)).astype(float)


def partition_by_residuals(points: Array, weights: Array, b: int, k: int, rng: Rng) -> Array:
    """Return memberships (b, k, m) that cut the overall residuals at random quantiles."""
    return _cut_at_random(compute_residuals(points, weights)[None], weights, b, k, rng)


def partition_by_slab(points: Array, weights: Array, b: int, k: int, rng: Rng) -> Array:
    """Return memberships (b, k, m): one slab about a line, and residual bands for the rest."""
    in_slab = np.array(find_slabs(points, weights, 2 * len(points), b, rng))[:, None]
    return np.concatenate(
        [in_slab, partition_by_residuals(points, weights, b, k - 1, rng) * ~in_slab], 1
    )


def partition_by_covariate(terms: Array, weights: Array, b: int, k: int, rng: Rng) -> Array:
    """Return memberships (b, k, m) that cut one of `terms` (p, m) at random quantiles."""
    values = terms[rng.integers(len(terms), size=b)]
    return 0.1 / k + _cut_at_random(values, weights, b, k, rng)  # soft, to avoid separation


def _cut_at_random(values: Array, weights: Array, b: int, k: int, rng: Rng) -> Array:
    cut_rows = draw_indices(weights[None], b * (k - 1), rng).reshape(b, k - 1)
    cuts = np.take_along_axis(values, cut_rows, 1)
    slices = (values[:, None] > cuts[..., None]).sum(1)
    return (slices[:, None] == np.arange(k)[:, None]).astype(float)


def split_regression(points: Array, weights: Array, method_index: int, rng: Rng) -> Array:
    """Return a mask (m,) of the rows to split from the component with row `weights` (m,).

    `method_index` cycles through: above its line, along a crossing line, small residuals, and
    beyond a random value of one covariate.
    """
    weights = weights / weights.sum()
    residual, term = compute_residuals(points, weights), points[rng.integers(1, len(points))]
    split = ("above", "crossing", "core", "beyond")[method_index % 4]
    if split == "above":
        return residual > 0
    if split == "crossing":
        return residual * (term - term @ weights) > 0
    if split == "core":
        return residual**2 < residual**2 @ weights / 4
    return term > term[draw_indices(weights[None], 1, rng)[0, 0]]


def find_slabs(points: Array, weights: Array, min_rows: int, count: int, rng: Rng) -> list[Array]:
    """Return `count` masks (m,) of rows close to one line, each the tightest of several trials.

    Each is refined as in least trimmed squares (Rousseeuw and Van Driessen, 2006).
    """
    m, trial_count = len(weights), 4
    min_rows = min(2 * min_rows, m)
    sizes = min_rows * (max(m / 2, min_rows) / min_rows) ** rng.random(count)
    last_ranks = sizes.astype(int).repeat(trial_count)[:, None] - 1

    def compute_widths(distances: Array) -> Array:
        return np.take_along_axis(np.sort(distances), last_ranks, 1)

    distances = _draw_line_distances(points, weights, count * trial_count, rng)
    for _ in range(2):
        distances = np.abs(
            compute_residuals(points, weights * (distances <= compute_widths(distances)))
        )
    widths = compute_widths(distances)
    tightest = widths.reshape(count, trial_count).argmin(1) + trial_count * np.arange(count)
    return list((distances <= widths)[tightest])
