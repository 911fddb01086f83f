"""The E-step: one pass over the rows that accumulates the statistics for the M-step.

`EStep._iter_tile_statistics` processes one cache-sized tile of rows at a time:

1. The model's kernel evaluates joint_ik = log w_k + log f(x_i | theta_k).
2. A softmax over k gives the responsibilities r_ik, multiplied by the row weight c_i.
3. The kernel reduces those to statistics, which are summed over the tiles.

Rows that are not independent go to the model's `LatentKernel` instead.

For a normal, the statistics are the sums of c r, c r (x - mean) and c r (x - mean)(x - mean)'.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from emcli.distributions.base import Kernel, Summarize
from emcli.distributions.parameters import Params, Stats, sum_stats
from emcli.em.dataset import Dataset
from emcli.em.latent import BlockSummary, Boundaries, LatentKernel
from emcli.em.model import Mixture
from emcli.parallel.executor import map_in_threads
from emcli.rows import Array, Rows
lazy from emcli.em.stack import Stack

# Pairs of (max rows, max floats). A tile is the largest that satisfies any one pair.
# The last pair fits the cache. The others keep wide tiles long enough to amortize NumPy's overhead.
TILE_LIMITS = ((256, 1 << 22), (12_288, 1 << 19), (1 << 16, 1 << 18))
TILES_PER_TASK = 4
# Exponents are clipped to plus or minus this, since denormal numbers are 100 times slower.
MAX_EXPONENT = 300.0
MAX_LOG_PRODUCT, MAX_FACTORS = 700.0, 32  # keep a product within the float64 range
LONG_TILE_ROWS = 4096  # rows from which the log and exp shortcuts are worth their checks


class Posterior(NamedTuple):
    rows: Rows
    resp: Array  # (b, components, m) responsibilities
    log_density: Array  # (b, m)


def e_step(
    model: Mixture, params: Params, data: Dataset | Stack, weight_indices: Array | None = None
) -> Stats:
    """Return the statistics of `data` under `params`, including "log_likelihood" (b,)."""
    if not isinstance(data, Dataset):
        return data.compute_statistics(model, params)
    step = EStep(model, params, weight_indices).bind(data)
    return sum_stats(data.map_blocks(step.compute_statistics, step.compute_task_size(data)))


def compute_stack_log_joint(model: Mixture, params: Params, stack: Stack) -> Array:
    """Return log(weight * density) (b, k, m) of each run's own rows, and 0 for the padding."""
    coefficients = model.make_linear_form(params, stack.centers[stack.owners]).coefficients
    tiles = stack.iter_tiles(coefficients.shape[1])
    return np.concatenate([coefficients[runs] @ features for runs, features, _ in tiles])


def softmax_in_place(joint: Array, weights: Array | None = None) -> Array:
    """Overwrite `joint` (b, k, m) with weighted responsibilities. Return log-densities (b, m)."""
    log_scale, scaled_density = _to_responsibilities(joint, weights)
    return log_scale + np.log(scaled_density)


def _to_responsibilities(joint: Array, weights: Array | None) -> tuple[Array, Array]:
    """Apply the softmax in place. Return (a, s), where a row's density is exp(a) * s, s >= 1."""
    log_scale = _exponentiate_shifted(joint)
    scaled_density = joint.sum(1)
    joint *= ((1 if weights is None else weights) / scaled_density)[:, None]
    return log_scale, scaled_density


def _sum_logs(values: Array) -> Array:
    """Return log(values).sum(1) for `values` (b, m) >= 1, multiplying groups to save log calls."""
    b, m = values.shape
    if m < LONG_TILE_ROWS or not np.isfinite(largest := values.max()):
        return np.log(values).sum(1)
    factors = int(MAX_LOG_PRODUCT / max(np.log(largest), MAX_LOG_PRODUCT / MAX_FACTORS))
    grouped_count = m - m % factors
    products = values[:, :grouped_count].reshape(b, factors, -1).prod(1)
    return np.log(products).sum(1) + np.log(values[:, grouped_count:]).sum(1)


def _exponentiate_shifted(joint: Array) -> Array:
    """Overwrite `joint` with exp(joint - reference), and return the references (b, m).

    The reference is the row's largest term, to avoid overflow. If the last component's term is
    within MAX_EXPONENT of that, it is used instead, which saves one exp() per row.
    """
    peak, last = joint.max(1), joint[:, -1]
    is_single_component, is_long = joint.shape[1] == 1, joint.shape[2] >= LONG_TILE_ROWS
    can_use_last = is_single_component or (is_long and (peak - last).max() < MAX_EXPONENT)
    reference, terms = (last.copy(), joint[:, :-1]) if can_use_last else (peak, joint)
    terms -= reference[:, None]
    np.exp(terms.clip(-MAX_EXPONENT, MAX_EXPONENT, out=terms), out=terms)
    if can_use_last:
        last[:] = 1
    return reference


def compute_tile_size(kernel: Kernel) -> int:
    return max(1, *(min(rows, floats // kernel.floats_per_row) for rows, floats in TILE_LIMITS))


class EStep:
    """A mixture at fixed parameters. It is picklable, so threads and cluster workers can run it."""

    def __init__(self, model: Mixture, params: Params, weight_indices: Array | None = None) -> None:
        """`weight_indices` (b,) selects each run's row weights, if blocks have several sets."""
        self.model, self.params, self.weight_indices = model, params, weight_indices
        self._kernels: dict[bool, Kernel] = {}
        self._boundaries: Boundaries = {}

    def bind(self, data: Dataset) -> Self:
        """Prepare for the blocks of `data`, which a sequence may span."""
        latent = self.model.latent
        if latent and latent.spans_blocks and not data.is_small:
            summaries = [*data.map_blocks(self._summarize_block, self.compute_task_size(data))]
            self._boundaries = latent.link_blocks(self.params, summaries)
        return self

    def _summarize_block(self, block: Rows) -> BlockSummary:
        return self.model.make_latent_kernel(self.params, block.has_missing, {}).summarize_block(
            block
        )

    def _make_latent_kernel(self, block: Rows) -> LatentKernel | None:
        if not (self.model.latent and block.has_units):
            return None
        return self.model.make_latent_kernel(self.params, block.has_missing, self._boundaries)

    def _select_weights(self, rows: Rows) -> Array | None:
        is_by_run = rows.weights is not None and rows.weights.ndim == 2
        return rows.counts[self.weight_indices] if is_by_run else rows.weights

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kernels": {}}

    def _get_kernel(self, has_missing: bool) -> Kernel:
        if has_missing not in self._kernels:
            self._kernels[has_missing] = self.model.make_kernel(self.params, has_missing)
        return self._kernels[has_missing]

    def evaluate_tiles(self, block: Rows) -> Iterator[tuple[Rows, Array, Summarize]]:
        """Yield each tile, its log(weight * density), and the function that sums its statistics."""
        kernel, tiles = self._split_block(block)
        for tile in tiles:
            yield tile, *kernel.evaluate(tile)

    def _split_block(self, block: Rows) -> tuple[Kernel, list[Rows]]:
        kernel = self._get_kernel(block.has_missing)
        return kernel, block.split(compute_tile_size(kernel))

    def compute_statistics(self, block: Rows) -> Stats:
        """Return the M-step statistics of `block`, including "log_likelihood" (b,)."""
        if latent := self._make_latent_kernel(block):
            weights = self._select_weights(block)
            return sum_stats(
                latent.iter_statistics(block, None if weights is None else np.atleast_2d(weights))
            )
        sums = sum_stats(self._iter_tile_statistics(block))
        return self._get_kernel(block.has_missing).finish(sums) | {
            "log_likelihood": sums["log_likelihood"]
        }

    def _iter_tile_statistics(self, block: Rows) -> Iterator[Stats]:
        for tile, joint, summarize in self.evaluate_tiles(block):
            weights = self._select_weights(tile)
            log_scale, scaled_density = _to_responsibilities(joint, weights)
            weighted_resp = joint  # overwritten by the softmax
            if weights is None:
                log_likelihood = log_scale.sum(1) + _sum_logs(scaled_density)
            else:
                log_likelihood = np.vecdot(log_scale + np.log(scaled_density), weights)
            yield summarize(weighted_resp) | {"log_likelihood": log_likelihood}

    def compute_statistics_given(self, block: Rows, resp: Array) -> Stats:
        """Return the statistics under the given weighted responsibilities (b, components, m)."""
        if latent := self._make_latent_kernel(block):
            return latent.compute_statistics_given(block, resp)
        kernel, tiles = self._split_block(block.drop_units())

        def sum_tile(index: int) -> Stats:
            start, tile = index * tiles[0].size, tiles[index]
            return kernel.evaluate(tile)[1](resp[..., start : start + tile.size])

        return kernel.finish(sum_stats(map_in_threads(sum_tile, range(len(tiles)))))

    def compute_log_joint(self, block: Rows) -> Array:
        """Return log(weight * density), (b, components, m). `block` must fit in memory."""
        if latent := self._make_latent_kernel(block):
            return np.concatenate([joint for _, joint in latent.iter_log_joints(block)], -1)
        kernel, tiles = self._split_block(block)
        evaluations = map_in_threads(kernel.evaluate, tiles)
        return np.concatenate([joint for joint, _ in evaluations], -1)

    def compute_posterior(self, block: Rows) -> Posterior:
        joint = self.compute_log_joint(block)
        return Posterior(block, joint, softmax_in_place(joint))

    def iter_posteriors(self, block: Rows) -> Iterator[Posterior]:
        """Yield the posterior of each tile of `block`."""
        latent = self._make_latent_kernel(block)
        for tile, joint, *_ in (
            latent.iter_log_joints(block) if latent else self.evaluate_tiles(block)
        ):
            yield Posterior(tile, joint, softmax_in_place(joint))

    def compute_task_size(self, data: Dataset) -> int | None:
        """Return the rows per thread task, or None if `data` is too small to split."""
        if data.is_small:
            return None
        tile = compute_tile_size(self._get_kernel(False))
        return None if data.size < tile else min(TILES_PER_TASK * tile, (data.size + 1) // 2)
