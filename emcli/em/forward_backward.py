"""The forward-backward and Viterbi recursions of b Markov chains, with no Python loop over time.

The m rows are cut into B segments of L consecutive steps, which advance side by side:

1. Multiply the k x k transfer matrices within each segment.
2. Combine the products pairwise, to get the forward and backward vectors at the segments' ends.
3. Run the usual recursions within each segment.

Several sequences are one chain, which restarts from the initial probabilities at each new one.
"""

import math
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import compute_weighted_sums
from emcli.em.estep import MAX_EXPONENT
from emcli.rows import Array

# With no smaller probability, a path through a density that is clipped at exp(-MAX_EXPONENT) is
# negligible, and STEPS_PER_RESCALING steps cannot underflow.
MIN_SCALED_PROBABILITY = 1e-50
STEPS_PER_RESCALING = 4
MIN_STEPS, MAX_STEPS = 4, 16  # in a segment; more for over 4 states


class Semiring(NamedTuple):
    """The arithmetic of the recursions: on probabilities, or on their logarithms."""

    add: np.ufunc
    multiply: np.ufunc
    invert: np.ufunc

    def encode(self, probabilities: Array) -> Array:
        return probabilities if self is SCALED else np.log(probabilities)

    def decode(self, values: Array) -> Array:
        return values if self is SCALED else np.exp(values)

    def matmul(self, left: Array, right: Array) -> Array:
        if self is SCALED:
            return left @ right
        return self.add.reduce(left[..., None] + right[..., None, :, :], -2)

    def sum_products(self, left: Array, right: Array) -> Array:
        """Return the sums (b, k, k) of the outer products of vectors (b, k, B)."""
        if self is SCALED and len(left) == 1:
            return compute_weighted_sums(right[0], left[0])[None]
        return self.matmul(left, right.mT)

    def compose(self, left: Array, right: Array) -> Array:
        """Return the normalized products of matrices (b, i, j, B) and (b, j, l, B)."""
        if self is SCALED:
            return self.normalize(np.einsum("bijn,bjln->biln", left, right))
        return self.normalize(self.add.reduce(left[:, :, :, None] + right[:, None], 2))

    def normalize(self, matrices: Array) -> Array:
        """Scale each of `matrices` (b, i, j, B) in place to a total of 1."""
        b, _, _, count = matrices.shape
        totals = self.add.reduce(matrices.reshape(b, -1, count), 1)
        return self.multiply(matrices, self.invert(totals)[:, None, None], out=matrices)


SCALED = Semiring(np.add, np.multiply, np.reciprocal)
LOGARITHMIC = Semiring(np.logaddexp, np.add, np.negative)  # slow, but exact beside zeros
MAX_PLUS = Semiring(np.maximum, np.add, np.negative)


class Segments(NamedTuple):
    """The arrangement of m rows as (L, B). The last segment is padded."""

    size: int
    order: Array  # (L * B,) the index of each row
    restarts: list[Array]  # for each step, the segments in which a sequence starts

    @classmethod
    def from_starts(cls, is_start: Array, step_count: int) -> Segments:
        m = len(is_start)
        grid = np.arange(math.ceil(m / step_count) * step_count).reshape(-1, step_count).T
        segments, steps = np.divmod(np.flatnonzero(is_start), step_count)
        return cls(
            m, grid.ravel().clip(max=m - 1), [segments[steps == t] for t in range(len(grid))]
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.restarts), len(self.order) // len(self.restarts)

    @property
    def first_padded_step(self) -> int:
        return self.size - len(self.order) + len(self.restarts)

    def restore_order(self, values: Array) -> Array:
        """Convert `values` (..., L, B) to (..., m)."""
        return values.mT.reshape(*values.shape[:-2], -1)[..., : self.size]


def choose_step_count(value_count: int, k: int) -> int:
    """Return L, which balances NumPy's overhead for each step against the pairwise products."""
    return min(max(2 ** (value_count.bit_length() // 2) // 8, MIN_STEPS), max(MAX_STEPS, 4 * k))


class Smoothing(NamedTuple):
    resp: Array  # (b, k, L, B) posterior state probabilities, times the row weights
    log_density: Array  # (b, L, B) of each row, given the earlier ones
    transition_counts: Array  # (b, k, k)
    initial_counts: Array  # (b, k)


class Chain:
    """The recursions over one block of rows. Vectors are (b, k), and arrays (b, k, L, B)."""

    def __init__(
        self,
        semiring: Semiring,
        transitions: Array,
        initial: Array,
        segments: Segments,
        logs: Array,
    ) -> None:
        """This consumes `logs` (b, k, L * B), the log-densities in the order of `segments`."""
        self.semiring, self.segments = semiring, segments
        self.transitions, self.initial = semiring.encode(transitions), semiring.encode(initial)
        logs = logs.reshape(*initial.shape, *segments.shape)
        logs[:, :, segments.first_padded_step :, -1] = 0
        self.log_scale = logs.max(1)
        logs -= self.log_scale[:, None]
        if semiring is SCALED:
            np.exp(logs.clip(-MAX_EXPONENT, 0, out=logs), out=logs)
        self.emissions = logs

    def _advance(self, values: Array, t: int) -> Array:
        """Return row vectors (b, i, k, B) after the transition into step `t`, and its emission."""
        add, multiply, _ = self.semiring
        moved = self.semiring.matmul(self.transitions.mT[:, None], values)
        if (restarts := self.segments.restarts[t]).size:
            totals = add.reduce(values[..., restarts], 2, keepdims=True)
            moved[..., restarts] = multiply(totals, self.initial[:, None, :, None])
        if t >= self.segments.first_padded_step:
            moved[..., -1] = values[..., -1]
        return multiply(moved, self.emissions[:, None, :, t], out=moved)

    def multiply_segments(self) -> Array:
        """Return each segment's transfer matrix (b, k, k, B), up to a factor."""
        b, k, step_count, count = self.emissions.shape
        products = np.tile(self.semiring.encode(np.eye(k))[..., None], (b, 1, 1, count))
        for t in range(step_count):
            products = self._advance(products, t)
            if (step_count - 1 - t) % STEPS_PER_RESCALING == 0:
                self.semiring.normalize(products)
        return products

    def run_forward(self, incoming: Array) -> tuple[Array, Array]:
        """Return the forward vectors (b, k, 1 + L, B), which sum to 1, and their scale factors.

        `incoming` (b, 1, k, B) are the vectors before the segments.
        """
        add, multiply, invert = self.semiring
        b, k, step_count, count = self.emissions.shape
        forward, factors = np.empty((b, k, 1 + step_count, count)), np.empty((b, step_count, count))
        forward[:, :, 0] = incoming[:, 0]
        for t in range(step_count):
            joint = self._advance(forward[:, None, :, t], t)[:, 0]
            invert(add.reduce(joint, 1), out=factors[:, t])
            multiply(joint, factors[:, None, t], out=forward[:, :, t + 1])
        return forward, factors

    def smooth(self, incoming: Array, outgoing: Array, weights: Array | None) -> Smoothing:
        """Run both recursions, between the vectors `incoming` and `outgoing`.

        `weights` (b or 1, L, B) must be constant within a sequence.
        """
        semiring, segments = self.semiring, self.segments
        add, multiply, invert = semiring
        before, after = propagate_vectors(semiring, self.multiply_segments(), incoming, outgoing)
        forward, factors = self.run_forward(before)
        backward = after[:, :, 0]
        totals = add.reduce(multiply(forward[:, :, -1], backward), 1, keepdims=True)
        backward = multiply(backward, invert(totals))
        if weights is not None:
            weights = semiring.encode(weights)[:, None]

        zero = semiring.encode(np.zeros(1))
        pair_sums = np.full(self.transitions.shape, zero)
        initial_counts = np.zeros(self.initial.shape)
        for t in reversed(range(len(segments.restarts))):
            # With u = emission * backward / scale, P(i, j) = forward(i) transition(i, j) u(j).
            posterior, restarts = forward[:, :, t + 1], segments.restarts[t]
            multiply(posterior, backward, out=posterior)
            u = multiply(backward, self.emissions[:, :, t], out=backward)
            multiply(u, factors[:, None, t], out=u)
            backward = semiring.matmul(self.transitions, u)
            if restarts.size:
                backward[..., restarts] = semiring.matmul(self.initial[:, None], u[..., restarts])
            if t >= segments.first_padded_step:
                backward[..., -1], u[..., -1], posterior[..., -1] = u[..., -1], zero, zero
            if weights is not None:
                multiply(u, weights[:, :, t], out=u)
                multiply(posterior, weights[:, :, t], out=posterior)
            if restarts.size:
                u[..., restarts] = zero
                initial_counts += semiring.decode(posterior[..., restarts]).sum(-1)
            add(pair_sums, semiring.sum_products(forward[:, :, t], u), out=pair_sums)

        self.log_scale -= np.log(factors, out=factors) if semiring is SCALED else factors
        self.log_scale[:, segments.first_padded_step :, -1] = 0
        return Smoothing(
            semiring.decode(forward[:, :, 1:]),
            self.log_scale,
            semiring.decode(multiply(pair_sums, self.transitions)),
            initial_counts,
        )

    def find_predecessors(self, incoming: Array) -> tuple[Array, Array]:
        """Return Viterbi's back pointers (m, k), and the last forward vector. b must be 1."""
        before, _ = propagate_vectors(MAX_PLUS, self.multiply_segments(), incoming, incoming)
        forward = self.run_forward(before)[0][0]
        pointers = np.empty(self.emissions.shape[1:], np.uint8)
        for t, restarts in enumerate(self.segments.restarts):
            pointers[:, t] = (forward[:, None, t] + self.transitions[0, ..., None]).argmax(0)
            pointers[:, t, restarts] = forward[:, t, restarts].argmax(0)
        return self.segments.restore_order(pointers).T, forward[None, :, -1, -1]


def _multiply_pairs(semiring: Semiring, matrices: Array) -> Array:
    """Return the products of adjacent `matrices` (b, k, k, B), followed by any odd one."""
    end = matrices.shape[-1] // 2 * 2
    products = semiring.compose(matrices[..., :end:2], matrices[..., 1:end:2])
    return np.concatenate([products, matrices[..., end:]], -1)


def multiply_matrices(semiring: Semiring, matrices: Array) -> Array:
    """Return the product (b, k, k, 1) of `matrices` (b, k, k, B), up to a factor."""
    while matrices.shape[-1] > 1:
        matrices = _multiply_pairs(semiring, matrices)
    return matrices


def propagate_vectors(
    semiring: Semiring, matrices: Array, incoming: Array, outgoing: Array
) -> tuple[Array, Array]:
    """Return the forward vector before each of `matrices`, and the backward vector after it.

    Their shapes are (b, 1, k, B) and (b, k, 1, B). `incoming` and `outgoing` (b, k) are the ends.
    """
    count = matrices.shape[-1]
    if count == 1:
        return incoming[:, None, :, None], outgoing[:, :, None, None]
    of_pairs = propagate_vectors(semiring, _multiply_pairs(semiring, matrices), incoming, outgoing)
    before, after = (vectors.repeat(2, -1)[..., :count] for vectors in of_pairs)
    first, second = np.s_[..., : count - 1 : 2], np.s_[..., 1::2]
    before[second] = semiring.compose(before[first], matrices[first])
    after[first] = semiring.compose(matrices[second], after[second])
    return before, after


def follow_maps(maps: Array, state: int) -> Array:
    """Return the state (m,) after each of `maps` (m, k), which are applied to `state` in turn."""
    m = len(maps)
    states = np.empty(m, maps.dtype)
    if m > 1:
        states[1::2] = follow_maps(_compose_pairs(maps), state)
    previous = np.r_[state, states[1 : m - 1 : 2]]
    states[::2] = maps[::2][np.arange(len(previous)), previous]
    return states


def compose_maps(maps: Array) -> Array:
    """Return the map (k,) that applies each of `maps` (m, k) in turn."""
    while (m := len(maps)) > 1:
        maps = np.concatenate([_compose_pairs(maps), maps[m // 2 * 2 :]])
    return np.asarray(maps[0])


def _compose_pairs(maps: Array) -> Array:
    return np.take_along_axis(maps[1::2], maps[: len(maps) - 1 : 2], 1)
