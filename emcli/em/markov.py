"""Hidden Markov models: a row's component, its state, depends on that of the row before it.

"transitions" is (b, from, to), and "initial_probabilities" (b, k). "weight" is no free parameter:
it follows each state's proportion of the rows. A long sequence is stored as several blocks, which
exchange only vectors.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import Kernel, Summarize
from emcli.distributions.parameters import (
    TINY,
    Domain,
    LocalCoordinates,
    Params,
    Stats,
    concatenate_coordinates,
    make_simplex_coordinates,
)
from emcli.em.forward_backward import (
    LOGARITHMIC,
    MAX_PLUS,
    MIN_SCALED_PROBABILITY,
    SCALED,
    Chain,
    Segments,
    Semiring,
    Smoothing,
    choose_step_count,
    follow_maps,
    multiply_matrices,
    propagate_vectors,
)
from emcli.em.latent import BlockSummary, Boundaries, LatentKernel, LatentStructure
from emcli.em.weights import INITIAL_PROBABILITIES, TRANSITIONS, ConstantWeights, Weights
from emcli.rows import STEP, Array, Rng, Rows

KEYS = TRANSITIONS, INITIAL_PROBABILITIES  # of the parameters, and of their expected counts
MIN_PROBABILITY = 1e-40  # of an estimate, which keeps the scaled recursions exact
WINDOW_ROWS, WINDOW_GROWTH = 128, 8  # at a block's end, within which a chain usually forgets
FORGETTING_TOLERANCE = 1e-13
AVERAGED_ROWS = 9  # odd


class MarkovWeights(ConstantWeights):
    """The parameters of the chain. A probability that starts at exactly 0 stays there."""

    def __init__(self, zero_count: int = 0) -> None:
        """`zero_count` probabilities start at 0, and so are not free parameters."""
        self.zero_count = zero_count

    def make_initial_params(self, counts: Array) -> Params:
        return self.from_public_params(super().make_initial_params(counts))

    def maximize(self, params: Params, stats: Stats) -> Params:
        estimates = super().maximize(params, stats)
        for key in KEYS:
            totals = stats[key].sum(-1, keepdims=True)
            proportions = np.where(totals < TINY, params[key], stats[key] / totals)
            estimates[key] = np.maximum(proportions, MIN_PROBABILITY) * (params[key] > 0)
        return estimates

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        return {"weight": np.zeros_like(params["weight"])} | {
            key: stats[key] / (params[key] + TINY) - stats[key].sum(-1, keepdims=True)
            for key in KEYS
        }

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        projected = super().project_to_feasible(proposed, safe)
        for key in KEYS:
            values = Domain.POSITIVE.project_to_feasible(proposed[key], safe[key])
            projected[key] = values / values.sum(-1, keepdims=True)
        return projected

    def count_parameters(self, components: int) -> int:
        return (components + 1) * (components - 1) - self.zero_count

    def make_local_coordinates(self, params: Params, n: float, rows: Rows) -> LocalCoordinates:
        weight, transitions, initial = (params[key] for key in ("weight", *KEYS))
        states = np.arange(weight.size).repeat(weight.size)
        sequence_count = float(rows.counts @ (rows.arrays[STEP] == 0))
        counts = np.maximum(n * weight.T, 1), max(sequence_count, 1)
        of_chain = concatenate_coordinates(
            [
                make_simplex_coordinates(TRANSITIONS, transitions, states, counts[0]),
                make_simplex_coordinates(INITIAL_PROBABILITIES, initial, 0 * initial, counts[1]),
            ]
        )
        length = round(n / counts[1])
        at_fit = _compute_occupancy(params, length)

        def to_params(z: Array) -> Params:
            """The weights, on which quantiles depend, change with the chain."""
            chain = of_chain.to_params(z)
            moved = weight * (_compute_occupancy(chain, length) + TINY) / (at_fit + TINY)
            return chain | {"weight": moved / moved.sum(1, keepdims=True)}

        return LocalCoordinates(of_chain.size, to_params)

    def to_public_params(self, params: Params) -> Params:
        return {key: params[key] for key in ("weight", *KEYS)}

    def from_public_params(self, public: Params) -> Params:
        """With no transitions in `public`, the states are independent."""
        weight = public["weight"]
        independent = weight[:, None].repeat(weight.shape[1], 1), weight
        return {"weight": weight} | {
            key: public.get(key, default) for key, default in zip(KEYS, independent, strict=True)
        }

    def reorder_params(self, params: Params, order: Array) -> Params:
        return params | {TRANSITIONS: np.take_along_axis(params[TRANSITIONS], order[:, None], 2)}


def _compute_occupancy(params: Params, length: int) -> Array:
    """Return the expected rows (b, k) in each state, in a sequence of `length` rows."""
    transitions = params[TRANSITIONS]
    identity = np.broadcast_to(np.eye(k := transitions.shape[1]), transitions.shape)
    # The top right block of [[A, I], [0, I]]^n is I + A + ... + A^(n - 1).
    blocks = np.block([[transitions, identity], [0 * identity, identity]])
    sums = np.linalg.matrix_power(blocks, length)[:, :k, k:]
    return np.vecmat(params[INITIAL_PROBABILITIES], sums)


def find_sequence_starts(rows: Rows) -> Array:
    """Return a mask (m,) of the rows that do not follow the one before, as in a sample."""
    steps = rows.arrays[STEP]
    return np.r_[steps[0] == 0, steps[1:] != steps[:-1] + 1]


def _choose_semiring(params: Params) -> Semiring:
    has_zeros = any((params[key] < MIN_SCALED_PROBABILITY).any() for key in KEYS)
    return LOGARITHMIC if has_zeros else SCALED


class MarkovChain(LatentStructure):
    spans_blocks = True

    def make_kernel(
        self, weights: Weights, params: Params, densities: Kernel, boundaries: Boundaries
    ) -> ChainKernel:
        return ChainKernel(params, densities, boundaries)

    def link_blocks(self, params: Params, summaries: Sequence[BlockSummary]) -> Boundaries:
        keys, heads, tails = zip(*summaries, strict=True)
        semiring = _choose_semiring(params)
        ends = [_make_uniform_vectors(semiring, params)] * 2
        before, _ = propagate_vectors(semiring, np.concatenate(tails, -1), *ends)
        _, after = propagate_vectors(semiring, np.concatenate(heads, -1), *ends)
        return {key: (before[:, 0, :, i], after[:, :, 0, i]) for i, key in enumerate(keys)}

    def draw_components(self, weights: Weights, params: Params, rng: Rng, like: Rows) -> Array:
        """A first row that continues a sequence has the probabilities `params["weight"]`."""
        uniform, is_start = rng.random(like.size), find_sequence_starts(like)

        def choose_states(probabilities: Array, uniform: Array) -> Array:
            return np.searchsorted(probabilities.cumsum()[:-1], uniform, "right").astype(np.uint8)

        maps = np.column_stack([choose_states(row, uniform) for row in params[TRANSITIONS][0]])
        maps[0] = choose_states(params["weight"][0], uniform[:1])
        maps[is_start] = choose_states(params[INITIAL_PROBABILITIES][0], uniform[is_start, None])
        return follow_maps(maps, 0).astype(np.intp)

    def average_related_rows(self, values: Array, rows: Rows) -> Array:
        padding = [(0, 0)] * (values.ndim - 1) + [(AVERAGED_ROWS // 2 + 1, AVERAGED_ROWS // 2)]
        sums = np.pad(values, padding, "edge").cumsum(-1)
        return (sums[..., AVERAGED_ROWS:] - sums[..., :-AVERAGED_ROWS]) / AVERAGED_ROWS


def _make_uniform_vectors(semiring: Semiring, params: Params) -> Array:
    return semiring.encode(np.full(params["weight"].shape, 1 / params["weight"].shape[1]))


def _arrange_rows(rows: Rows, step_count: int) -> tuple[Segments, Rows]:
    segments = Segments.from_starts(find_sequence_starts(rows), step_count)
    return segments, rows.drop_units()._replace(weights=None, row_ids=None).take(segments.order)


class _Evaluation(NamedTuple):
    chain: Chain
    summarize: Summarize  # of responsibilities in the order of the chain's segments


class ChainKernel(LatentKernel):
    def __init__(self, params: Params, densities: Kernel, boundaries: Boundaries) -> None:
        self.params, self.densities, self.boundaries = params, densities, boundaries
        self.semiring = _choose_semiring(params)

    def _evaluate(self, block: Rows, semiring: Semiring) -> _Evaluation:
        b, k = self.params["weight"].shape
        step_count = choose_step_count(block.size * b, k)
        segments, arranged = block.get_cached(_arrange_rows, step_count)
        log_densities, summarize = self.densities.evaluate(arranged)
        transitions, initial = (self.params[key] for key in KEYS)
        return _Evaluation(
            Chain(semiring, transitions, initial, segments, log_densities), summarize
        )

    def _smooth(self, block: Rows, chain: Chain, weights: Array | None) -> Smoothing:
        uniform = _make_uniform_vectors(self.semiring, self.params)
        ends = self.boundaries[_get_key(block)] if self.boundaries else (uniform, uniform)
        return chain.smooth(*ends, weights)

    def iter_statistics(self, block: Rows, weights: Array | None) -> Iterator[Stats]:
        chain, summarize = self._evaluate(block, self.semiring)
        if weights is not None:
            weights = weights[:, chain.segments.order].reshape(-1, *chain.segments.shape)
        resp, log_density, *counts = self._smooth(block, chain, weights)
        stats = self.densities.finish(summarize(resp.reshape(*resp.shape[:2], -1)))
        log_likelihood = (log_density if weights is None else log_density * weights).sum((1, 2))
        yield stats | dict(zip(KEYS, counts, strict=True)) | {"log_likelihood": log_likelihood}

    def compute_statistics_given(self, block: Rows, resp: Array) -> Stats:
        """Successive rows' responsibilities stand in for the probabilities of their pairs."""
        stats = self.densities.finish(self.densities.evaluate(block.drop_units())[1](resp))
        is_start = find_sequence_starts(block)
        pair_counts = resp[..., :-1] * (~is_start / block.counts)[1:] @ resp[..., 1:].mT
        return stats | {
            TRANSITIONS: pair_counts + block.counts[0] / resp.shape[1],
            INITIAL_PROBABILITIES: resp @ is_start + block.counts[0],
        }

    def iter_log_joints(self, block: Rows) -> Iterator[tuple[Rows, Array]]:
        chain, _ = self._evaluate(block, self.semiring)
        resp, log_density, *_ = self._smooth(block, chain, None)
        yield block, chain.segments.restore_order(np.log(resp + TINY) + log_density[:, None])

    def summarize_block(self, block: Rows) -> BlockSummary:
        """Return transfer matrices that act as the block's does, backward and forward.

        Once the product over a window at one end has rank 1, the other rows cannot matter there.
        """
        size = WINDOW_ROWS
        while 4 * size < block.size and self.semiring is SCALED:
            head, tail = (self._multiply_rows(block.take(end)) for end in np.s_[:size, -size:])
            if _has_rank_one(head) and _has_rank_one(tail):
                return _get_key(block), head, tail
            size *= WINDOW_GROWTH
        whole = self._multiply_rows(block)
        return _get_key(block), whole, whole

    def _multiply_rows(self, rows: Rows) -> Array:
        chain, _ = self._evaluate(rows, self.semiring)
        return multiply_matrices(self.semiring, chain.multiply_segments())

    def find_predecessors(self, block: Rows, scores: Array) -> tuple[Array, Array]:
        """Return Viterbi's back pointers (m, k), and the `scores` (1, k) after `block`."""
        return self._evaluate(block, MAX_PLUS).chain.find_predecessors(scores)


def _get_key(block: Rows) -> int:
    assert block.row_ids is not None
    return int(block.row_ids[0])


def _has_rank_one(matrices: Array) -> bool:
    """Whether the rows of each of `matrices` (b, k, k, 1) are proportional. A NaN run passes."""
    rows = matrices / matrices.sum(2, keepdims=True)
    return not (np.ptp(rows, 1) > FORGETTING_TOLERANCE * rows.min(1)).any()
