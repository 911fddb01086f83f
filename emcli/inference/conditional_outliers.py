"""Tail probabilities under covariates: P(f(Y | x) <= f(y | x) | x), for each row's own x.

With one numeric value, the set {f > f(y)} is found by bisection, and the CDF gives the probability
outside it. With several, one sample is drawn for all rows and moved to each row's locations.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from scipy import special

from emcli.distributions import intervals
from emcli.distributions.base import COEFFICIENTS, COUNTS, Block
from emcli.distributions.capabilities import HasLocation, HasUnivariateCdf
from emcli.distributions.marginals import (
    MAX_COUNT,
    MAX_SCORE,
    Filler,
    ScoreMap,
    build_marginal_distribution,
    make_count_nodes,
    tabulate_quantiles,
)
from emcli.distributions.parameters import Params
from emcli.em.marginal import Marginal
from emcli.em.model import Mixture
from emcli.inference.outliers import (
    TIE_TOLERANCE,
    TailProbability,
    draw_by_component,
    group_columns,
)
from emcli.rows import LOWER, TRIALS, UPPER, Array, Rows

# Pairs of (draws, level). A row whose estimate is below the level is estimated again by the next.
SAMPLING_STAGES = ((384, 0.2), (2048, 0.02), (8192, 0.0))
QUANTILE_STRIDE = 3  # every third tabulated quantile brackets the crossings: 0.3 apart in score
BISECTED_ROWS = 2048
BATCH_FLOATS = 1 << 19


class RowScoreMap(ScoreMap):
    """Maps scores to values where all coefficients are 0, and moves those to each row's locations.

    A continuous family is a location or scale family, so its values are shifted or scaled. A count
    is neither: it keeps its score until a row gives its CDF.
    """

    def __init__(self, model: Mixture, params: Params, array_names: set[str]) -> None:
        """`array_names` are the keys of the rows' arrays."""
        self.fitted_params = params
        self.k = model.count_components(params)
        self.array_names = array_names
        distribution = model.distribution
        origin = {key: 0 * v for key, v in params.items() if key.endswith(COEFFICIENTS)}
        super().__init__(distribution, params | origin, Rows(np.zeros((distribution.d, 1))))
        self._get_quantiles = lru_cache(self._tabulate_block)

    def _has_row_cdf(self, block: Block) -> bool:
        """Whether `block` holds counts whose distribution depends on the row."""
        varies = block.design or not self.array_names.isdisjoint(block.distribution.array_names)
        return bool(varies) and block.distribution.is_discrete

    def _make_column_fillers(self, block: Block) -> Iterator[Filler]:
        if self._has_row_cdf(block):
            return map(_make_score_filler, block.positions)
        return super()._make_column_fillers(block)

    def _get_row_params(self, block: Block, rows: Rows) -> tuple[HasLocation, Params]:
        """Return the marginals of `block` without its covariates, and their parameters by row."""
        family = build_marginal_distribution(block._replace(design=None))
        marginals = build_marginal_distribution(block)
        assert marginals
        assert isinstance(family, HasLocation)
        return family, marginals.get_row_params(block.extract_params(self.fitted_params), rows)

    def _tabulate_block(self, index: int) -> Array:
        _, values = tabulate_quantiles(*self._get_marginals(self.distribution.blocks[index]))
        return values[..., ::QUANTILE_STRIDE]

    def make_nodes(self, index: int, rows: Rows) -> Array:
        """Return values (k, d, m, nodes) that span each component of the block at `index`."""
        block = self.distribution.blocks[index]
        if block.distribution.is_discrete:
            nodes = make_count_nodes(*self._get_row_params(block, rows))[0]
        else:
            nodes = self._move_continuous(block, self._get_quantiles(index), rows)
        return np.broadcast_to(nodes, (*nodes.shape[:2], rows.size, nodes.shape[-1]))

    def move_draws(self, draws: Array, rows: Rows) -> Array:
        """Return `draws` (d, components, n) given each of `rows`: (d, m, components, n)."""
        x = draws[:, None].repeat(rows.size, 1)
        for block in self.distribution.blocks:
            if not (block.design or self._has_row_cdf(block)):
                continue
            standard = draws[block.positions, : self.k].swapaxes(0, 1)
            move = self._move_counts if self._has_row_cdf(block) else self._move_continuous
            moved = move(block, standard, rows)
            for column, value in block.masses:
                j = block.distribution.columns.index(column)
                np.copyto(moved[:, j], value, where=standard[:, j, None] == value)
            x[block.positions, :, : self.k] = moved.transpose(1, 2, 0, 3)
        return x

    def _move_continuous(self, block: Block, values: Array, rows: Rows) -> Array:
        """Shift or scale `values` (k, d, n) as the rows' means are, to (k, d, m or 1, n)."""
        if not block.design:
            return values[:, :, None]
        family, row_params = self._get_row_params(block, rows)
        origin = family.compute_row_mean(self._get_marginals(block)[1])[0]
        mean = family.compute_row_mean(row_params)[0]
        is_scaled = _get_lowest_values(block)[:, None] == 0
        scale, shift = np.where(is_scaled, mean / origin, 1), np.where(is_scaled, 0, mean - origin)
        return values[:, :, None] * scale[..., None] + shift[..., None]

    def _move_counts(self, block: Block, scores: Array, rows: Rows) -> Array:
        """Return the counts (k, d, m, n) that have the normal `scores` (k, d, n) in each row."""
        family, row_params = self._get_row_params(block, rows)
        nodes = make_count_nodes(family, row_params)
        is_new = np.diff(nodes, prepend=-1) > 0  # small counts repeat, and are evaluated once
        is_high = nodes + 0.5 > family.compute_row_mean(row_params)[..., None]
        node_scores = np.full(nodes.shape, -MAX_SCORE)
        for is_upper, sign in ((False, 1), (True, -1)):  # each from its smaller tail
            mask = is_new & (is_high == is_upper)
            params = {
                key: np.broadcast_to(value[..., None], mask.shape)[mask]
                for key, value in row_params.items()
            }
            log_tail = intervals.compute_log_tail(family, params, nodes[mask], is_upper)
            node_scores[mask] = sign * special.ndtri_exp(log_tail).clip(-MAX_SCORE, MAX_SCORE)
        node_scores = np.fmax.accumulate(node_scores[0], -1)
        counts = np.empty((*nodes.shape[1:-1], scores.shape[-1]))
        for j, column, row in np.ndindex(counts.shape[:-1]):
            cell = j, column, row
            counts[cell] = np.interp(scores[j, column], node_scores[cell], nodes[0][cell])
        return np.ceil(counts)


def _make_score_filler(position: int) -> Filler:
    def fill(x: Array, component: int, scores: Array, rng: object) -> None:
        x[position] = scores

    return fill


def _get_lowest_values(block: Block) -> Array:
    """Return the lower end (d,) of each column's support."""
    is_logged = np.isin(block.distribution.columns, block.logged)
    return np.where(is_logged, 0, block.distribution.support.ends[0])


class ConditionalTailProbability(TailProbability):
    """For models with covariates, in which each row has its own distribution."""

    def __init__(self, model: Mixture, params: Params) -> None:
        super().__init__(model, params)
        self._get_score_map = lru_cache(self._build_score_map)
        self.is_count = np.zeros(self.distribution.d, bool)
        for block in self.distribution.blocks:
            self.is_count[block.positions] = block.distribution.support is COUNTS
        self._get_draws = lru_cache(self._draw_sample)

    def _build_score_map(self, array_names: tuple[str, ...]) -> RowScoreMap:
        return RowScoreMap(self.model, self.params, set(array_names))

    def _draw_sample(
        self, score_map: RowScoreMap, is_observed: tuple[bool, ...], draws: int
    ) -> tuple[Array, Array]:
        return draw_by_component(self.model, score_map, np.array(is_observed), draws)

    def _compute_tails(self, rows: Rows, log_density: Array) -> Array:
        rows = rows.drop_array(LOWER).drop_array(UPPER)
        levels, is_observed = log_density + TIE_TOLERANCE, ~np.isnan(rows.x)
        score_map, tails = self._get_score_map(tuple(rows.arrays)), np.zeros(rows.size)
        for first, members in zip(*group_columns(np.packbits(is_observed, axis=0)), strict=True):
            column, *others = np.flatnonzero(is_observed[:, first]).tolist()
            index = next(i for i, b in enumerate(self.distribution.blocks) if column in b.positions)
            family = self.distribution.blocks[index].distribution
            if not others and isinstance(family, HasUnivariateCdf):
                for batch in _split_indices(members, BISECTED_ROWS):
                    part = rows.take(batch)
                    nodes = self._make_nodes(score_map, index, column, part)
                    tails[batch] = self._integrate_tails(index, column, part, levels[batch], nodes)
                continue
            pattern, pending = tuple(is_observed[:, first].tolist()), members
            for draws, level in SAMPLING_STAGES:
                x, weights = self._get_draws(score_map, pattern, draws)
                for batch in _split_indices(pending, BATCH_FLOATS // x.size + 1):
                    part = rows.take(batch)
                    moved = score_map.move_draws(x, part)
                    tails[batch] = self._estimate_tails(part, levels[batch], moved, weights)
                if not (pending := pending[tails[pending] < level]).size:
                    break
        # A row ties with itself, even if it was never drawn.
        return np.maximum(tails, np.exp(log_density)) if self.distribution.is_discrete else tails

    def _estimate_tails(self, rows: Rows, levels: Array, x: Array, weights: Array) -> Array:
        """Sum the `weights` (components, n) of the draws `x` (d, m, components, n) in each tail."""
        is_finite = ~np.isnan(weights)
        component = np.nonzero(is_finite)[0]
        weights = (
            self.model.weights.get_row_weights(self.params, rows)[0].T[:, component]
            * (weights[is_finite])
        )
        x = x.reshape(len(x), rows.size, -1) if is_finite.all() else x[:, :, is_finite]
        repeated = rows.take(np.arange(rows.size).repeat(component.size))
        log_density = self._compute_log_density(repeated.with_values(x.reshape(len(x), -1)))
        log_density = log_density.reshape(weights.shape)
        # Extreme covariates can move a draw out of the range of floats or counts. It is dropped.
        has_overflow = (x[self.is_count] >= MAX_COUNT).any(0) | np.isinf(log_density)
        log_density[has_overflow] = np.nan
        if self.truncation:
            lower, upper = (end[:, None] for end in self.truncation.get_interval(rows))
            limited = x[np.array(self.truncation.is_limited)]
            is_outside = ((limited <= lower) | (limited > upper)).any(0)
            log_density[is_outside] = np.nan
        # Beyond every draw, the weight of the least likely one is the estimate's resolution.
        is_lowest = log_density == np.fmin.reduce(log_density, 1, keepdims=True)
        resolution = weights.min(1, where=is_lowest, initial=1) * is_lowest.any(1)
        tails = np.where(log_density <= levels[:, None], weights, 0).sum(1)
        return np.maximum(tails, resolution)

    def _make_nodes(self, score_map: RowScoreMap, index: int, column: int, rows: Rows) -> Array:
        """Return ascending values (m, nodes), between which the density is about monotonic."""
        block, noise = self.distribution.blocks[index], self.model.extras.noise
        by_component = score_map.make_nodes(index, rows)[:, block.positions.tolist().index(column)]
        jumps = [*self.model.extras.masses, *(mass.value for mass in block.masses)]
        jumps += [noise.low[column], noise.high[column]] if noise else []
        y, at_jumps = rows.x[column][:, None], np.tile(jumps, (rows.size, 1))
        if block.distribution.is_discrete:
            centers = np.hstack([y, at_jumps])
            neighbors = [centers - 1, centers + 1]
        else:
            # The row's value is one crossing. A value just beside it brackets the next.
            step = np.diff(by_component)[..., by_component.shape[-1] // 2].min(0)[:, None] / 100
            neighbors = [
                y - step,
                y + step,
                *(np.nextafter(at_jumps, e) for e in (-np.inf, np.inf)),
            ]
        ends = np.tile([-np.inf, np.inf], (rows.size, 1))
        return np.sort(np.hstack([*by_component, y, at_jumps, *neighbors, ends]))

    def _is_above(self, index: int, column: int, rows: Rows, levels: Array, y: Array) -> Array:
        """Return whether the log-density exceeds `levels`, if `column` has the values `y` (m,)."""
        block, x = self.distribution.blocks[index], rows.x.copy()
        family, name = block.distribution, self.distribution.columns[column]
        y = np.floor(y) if family.is_discrete else y
        is_possible = family.support.contains(y) & np.isfinite(y)
        if TRIALS in family.array_names:
            is_possible &= y <= rows.arrays.get(TRIALS, family.spec.trials)
        if name in block.logged:
            is_possible &= y > 0
        masses = [mass.value for mass in block.masses if mass.column == name]
        is_possible |= np.isin(y, [*masses, *self.model.extras.masses])
        x[column] = np.where(is_possible, y, x[column])
        return is_possible & (self._compute_log_density(rows.with_values(x)) > levels)

    def _integrate_tails(
        self, index: int, column: int, rows: Rows, levels: Array, nodes: Array
    ) -> Array:
        """Return the probability that the log-density of `column` is at most `levels`."""
        is_new = np.diff(nodes, prepend=np.nan) != 0
        owners, nodes = np.nonzero(is_new)[0], nodes[is_new]
        is_above = self._is_above(index, column, rows.take(owners), levels[owners], nodes)
        # A row's first and last nodes are not above, so its crossings alternate: up, then down.
        after = np.flatnonzero(np.diff(is_above)) + 1
        owners, is_rising = owners[after], is_above[after]
        crossing_rows, crossing_levels = rows.take(owners), levels[owners]
        crossings = intervals.bisect_floats(
            lambda y: self._is_above(index, column, crossing_rows, crossing_levels, y) == is_rising,
            nodes[after - 1],
            nodes[after],
            self.distribution.blocks[index].distribution.is_discrete,
        )
        bounds = np.nextafter(crossings, -np.inf)  # intervals are (lower, upper]
        owners, rises, falls = owners[::2], bounds[::2], bounds[1::2]
        first_rise, last_fall = np.full((2, rows.size), np.inf)
        np.minimum.at(first_rise, owners, rises)
        is_last = np.diff(owners, append=-1) != 0
        last_fall[owners[is_last]] = falls[is_last]
        infinity, valleys = np.full(rows.size, np.inf), np.flatnonzero(~is_last)
        tails = self._compute_probability(column, rows, -infinity, first_rise)
        tails += self._compute_probability(column, rows, last_fall, infinity)
        if valleys.size:
            valley_rows = rows.take(owners[valleys])
            within = self._compute_probability(
                column, valley_rows, falls[valleys], rises[valleys + 1]
            )
            np.add.at(tails, owners[valleys], within)
        return tails

    def _compute_probability(self, column: int, rows: Rows, lower: Array, upper: Array) -> Array:
        """Return P(lower < Y <= upper, and Y is within the truncation limits), (m,)."""
        if self.truncation and self.truncation.is_limited[column]:
            lowest, highest = self.truncation.get_interval(rows)
            lower, upper = np.maximum(lower, lowest), np.minimum(upper, highest)
        if self.is_count[column]:  # a component beyond the largest count has no crossings
            upper = np.minimum(upper, MAX_COUNT)
        marginal = Marginal(self.model, self.params, column, rows)
        marginal.masses.pop(np.inf, None)  # a cured row is never in the tail
        return np.where(lower < upper, np.exp(marginal.compute_log_probability(lower, upper)[0]), 0)


def _split_indices(indices: Array, size: int) -> list[Array]:
    return np.split(indices, range(size, len(indices), size))
