"""Tail probabilities for predict --outliers: P(density(X) <= density(row)) under the fit.

Rows are drawn by stratified importance sampling with a fixed seed. Their sorted log-densities form
a lookup table. Each missing-value pattern has its own table, and so has each point of a grid of
trials or exposures. `conditional_outliers.py` handles covariates.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from emcli.distributions.marginals import ScoreMap
from emcli.distributions.parameters import Params
from emcli.em.estep import EStep
from emcli.em.model import Mixture
from emcli.rows import EXPOSURE, KNOWN, LOWER, TRIALS, UPPER, Array, Rng, Rows

DRAWS, UNIVARIATE_DRAWS, MIN_STRATUM_DRAWS = 1 << 16, 1 << 13, 32
# With more than MANY_COLUMNS there are many missing-value patterns. A small table screens them, and
# a full one is built only for tail probabilities below SCREENING_LEVEL.
MANY_COLUMNS, SCREENING_DRAWS, PATTERN_DRAWS, SCREENING_LEVEL = 6, 1 << 10, 1 << 14, 0.05
TAIL_DEPTHS = np.array([0, 0, 1, 4, 12, 30])  # each stratum targets tails of exp(-depth)
GRID_STEPS = 8  # grid points per doubling of the trials or exposure
TIE_TOLERANCE = 1e-9  # log-densities closer than this are tied
MAX_OMITTED_PROBABILITY = 1e-10  # a sum that omits less probability is treated as exact
MAX_SUMMED_COUNT = 256  # off-grid tails are summed over the counts below this
CACHED_DRAWS = 1 << 23

type Condition = tuple[tuple[str, float], ...]  # a row's trials and exposure, where it has them


class TailTable(NamedTuple):
    log_densities: Array  # ascending
    tails: Array  # cumulative probabilities

    def look_up(self, log_density: Array) -> Array:
        """Return P(log-density <= `log_density`), and at least the table's smallest entry."""
        ranks = np.searchsorted(self.log_densities, log_density + TIE_TOLERANCE, side="right")
        return self.tails[np.maximum(ranks - 1, 0)]


class TailProbability(ABC):
    """Computes tail probabilities. A row's result is independent of the rest of its batch."""

    def __init__(self, model: Mixture, params: Params) -> None:
        self.truncation, self.model, self.params = model.truncation, model.drop_truncation(), params
        self.distribution, self.step = model.distribution, EStep(self.model, params)

    def __call__(self, rows: Rows) -> Array:
        """Return the (m,) tail probabilities. Every row must have an observed value."""
        rows = rows.drop_array(KNOWN)._replace(cache=None)
        log_density = self._compute_max_log_density(rows)
        tails = self._compute_tails(rows, log_density)
        if self.truncation:
            kernel = self.model.make_kernel(self.params, has_missing=True)
            tails /= np.exp(self.truncation.compute_log_probability(kernel, rows)[0])
        if self.model.extras.has_cure and UPPER in rows.arrays:  # such a row may be cured
            tails[rows.arrays[UPPER][0] == np.inf] = 1
        return np.where(log_density > -np.inf, np.fmin(tails, 1), 0)

    @abstractmethod
    def _compute_tails(self, rows: Rows, log_density: Array) -> Array:
        """Return P(X is within the truncation limits, and log f(X) <= `log_density`), (m,)."""

    def _compute_log_density(self, rows: Rows) -> Array:
        """Return the untruncated log-density, with zero noise density outside the noise's box."""
        result, noise = np.empty(rows.size), self.model.extras.noise
        for block in rows._replace(row_ids=np.arange(rows.size), cache=None).split_by_pattern():
            for tile, joint, _ in self.step.evaluate_tiles(block):
                if noise:
                    is_outside = (noise.low > tile.x.T) | (noise.high < tile.x.T)
                    joint[0, -1, is_outside.any(1)] = -np.inf
                result[tile.row_ids] = np.logaddexp.reduce(joint[0])
        return result

    def _compute_max_log_density(self, rows: Rows) -> Array:
        """Return the log-density, evaluating each interval at its point nearest a mean."""
        exact = rows.drop_array(LOWER).drop_array(UPPER)
        highest = self._compute_log_density(exact)
        if LOWER not in rows.arrays:
            return highest
        is_censored = ~np.isnan(rows.arrays[LOWER])
        if not (indices := np.flatnonzero(is_censored.any(0))).size:
            return highest
        lower = np.nextafter(rows.arrays[LOWER][:, indices], np.inf)
        upper = rows.arrays[UPPER][:, indices]
        masked = exact.take(indices).with_values(
            rows.get_exact_values()[:, indices], has_missing=True
        )
        count_columns = [
            b.positions for b in self.distribution.blocks if b.distribution.is_discrete
        ]
        for resp in np.eye(self.model.count_components(self.params)):
            means = self.distribution.impute(
                self.params, masked, np.tile(resp[:, None], indices.size)
            )
            nearest = np.clip(means, lower, upper)
            for j in count_columns:
                lowest, highest_count = np.ceil(lower[j]), np.floor(upper[j])
                nearest[j] = np.clip(means[j].round(), lowest, highest_count)
            filled = exact.take(indices).with_values(
                np.where(is_censored[:, indices], nearest, masked.x)
            )
            highest[indices] = np.fmax(highest[indices], self._compute_log_density(filled))
        return highest


class TabulatedTailProbability(TailProbability):
    """For models without covariates, in which many rows share a distribution and so a table."""

    def __init__(self, model: Mixture, params: Params) -> None:
        super().__init__(model, params)
        self._get_score_map = lru_cache(256)(self._build_score_map)
        self._tables = {
            draws: lru_cache(CACHED_DRAWS // draws)(self._build_table)
            for draws in (DRAWS, UNIVARIATE_DRAWS, SCREENING_DRAWS, PATTERN_DRAWS)
        }

    def _compute_tails(self, rows: Rows, log_density: Array) -> Array:
        tails = np.zeros(rows.size)
        for is_observed, condition, indices in _group_by_table(rows):
            tails[indices] = np.maximum(
                tails[indices], self._look_up_tails(is_observed, condition, log_density[indices])
            )
        return self._add_ties(rows, log_density, tails) if self.distribution.is_discrete else tails

    def _add_ties(self, rows: Rows, log_density: Array, tails: Array) -> Array:
        """Return `tails` for discrete rows, increased by tied outcomes that the tables may omit."""
        is_off_grid = np.zeros(rows.size, bool)
        for name in rows.arrays.keys() & {TRIALS, EXPOSURE}:
            is_off_grid |= _round_to_grid(rows.arrays[name], np.floor) != rows.arrays[name]
        # A row ties with itself even if it was never drawn. Off the grid, one more outcome of
        # similar probability may fall in the tail.
        probability = np.exp(log_density)
        tails = np.where(is_off_grid, tails + probability, np.maximum(tails, probability))
        if self.distribution.d == 1 and not self.truncation:
            candidates = np.flatnonzero(is_off_grid & (tails < 2 * SCREENING_LEVEL))
            for start in range(0, candidates.size, MAX_SUMMED_COUNT):
                indices = candidates[start : start + MAX_SUMMED_COUNT]
                summed = self._sum_exact_tails(rows.take(indices), log_density[indices])
                tails[indices] = np.where(np.isnan(summed), tails[indices], summed)
        return tails

    def _sum_exact_tails(self, rows: Rows, log_density: Array) -> Array:
        """Return exact tails for one count column; NaN where the truncated sum is incomplete."""
        repeated = (
            rows.drop_array(LOWER)
            .drop_array(UPPER)
            .take(np.arange(rows.size).repeat(MAX_SUMMED_COUNT))
        )
        counts = np.tile(np.arange(float(MAX_SUMMED_COUNT)), rows.size)
        log_p = self._compute_log_density(repeated.with_values(counts[None]))
        log_p[counts > repeated.arrays.get(TRIALS, np.inf)] = -np.inf
        log_p = log_p.reshape(rows.size, -1)
        p = np.exp(log_p)
        is_in_tail = log_p <= log_density[:, None] + TIE_TOLERANCE
        tails = np.maximum(np.vecdot(p, is_in_tail), np.exp(log_density))
        return np.where(p.sum(1) > 1 - MAX_OMITTED_PROBABILITY, tails, np.nan)

    def _look_up_tails(
        self, is_observed: tuple[bool, ...], condition: Condition, log_density: Array
    ) -> Array:
        def look_up(draws: int) -> Array:
            return self._tables[draws](is_observed, condition, draws).look_up(log_density)

        if sum(is_observed) == 1:
            return look_up(UNIVARIATE_DRAWS)
        if all(is_observed) or len(is_observed) <= MANY_COLUMNS:
            return look_up(PATTERN_DRAWS if condition else DRAWS)
        screened = look_up(SCREENING_DRAWS)
        is_typical = screened >= SCREENING_LEVEL
        return (
            screened if is_typical.all() else np.where(is_typical, screened, look_up(PATTERN_DRAWS))
        )

    def _build_score_map(self, condition: Condition) -> ScoreMap:
        template = _build_rows(np.zeros((self.distribution.d, 1)), condition)
        return ScoreMap(self.distribution, self.params, template)

    def _build_table(
        self, is_observed: tuple[bool, ...], condition: Condition, draws: int
    ) -> TailTable:
        score_map = self._get_score_map(condition)
        x, weights = draw_by_component(self.model, score_map, np.array(is_observed), draws)
        is_finite = ~np.isnan(weights)
        x, weights = x[:, is_finite], (self.params["weight"].T * weights)[is_finite]
        log_density = self._compute_log_density(_build_rows(x, condition))
        if self.distribution.is_discrete and draws > SCREENING_DRAWS:
            distinct = group_columns(x[np.array(is_observed)])[0]
            if (exact := np.exp(log_density[distinct])).sum() > 1 - MAX_OMITTED_PROBABILITY:
                x, log_density, weights = x[:, distinct], log_density[distinct], exact
        if self.truncation:  # per-row limits are ignored here, so they give an upper bound
            low, high = self.truncation.limits
            limited = x[np.array(self.truncation.is_limited)]
            weights = np.where(((limited < low) | (limited > high)).any(0), 0, weights)
        order = np.argsort(log_density)
        return TailTable(log_density[order], weights[order].cumsum())


def draw_by_component(
    model: Mixture, score_map: ScoreMap, is_observed: Array, draws: int
) -> tuple[Array, Array]:
    """Return values (d, components, m), and their probabilities (components, m) in a component.

    An infinite draw, such as a cured row, is never in the tail. Its probability is NaN.
    """
    rng, fillers = np.random.default_rng(0), score_map.get_fillers(is_observed)
    k = model.count_components(score_map.params)
    size = max(draws // k // len(TAIL_DEPTHS), MIN_STRATUM_DRAWS)
    scores, weights = _draw_stratified_scores(len(fillers), size, rng)
    x = np.zeros((k, model.distribution.d, weights.size))
    for component in range(k):
        for fill, column_of_scores in zip(fillers, scores, strict=True):
            fill(x[component], component, column_of_scores, rng)
    extra_draws = [extra.draw(rng, weights.size) for extra in model.extras.components]
    uniform = np.full(weights.size, 1 / weights.size)
    values = np.stack([*x, *extra_draws], 1)
    probabilities = np.array([weights] * k + [uniform] * len(extra_draws))
    is_finite = np.isfinite(values).all(0)
    values[~is_observed] = np.nan
    return values, np.where(is_finite, probabilities, np.nan)


def _draw_stratified_scores(d: int, size: int, rng: Rng) -> tuple[Array, Array]:
    """Return normal scores (d, m), a Latin hypercube per variance stratum, and weights (m,)."""
    # P(chi-squared(d) > d * variance) < exp(-depth) (Laurent and Massart).
    variances = 1 + 2 * np.sqrt(TAIL_DEPTHS / d) + 2 * TAIL_DEPTHS / d
    offsets = (np.arange(len(TAIL_DEPTHS))[:, None] + 0.5) / len(TAIL_DEPTHS)
    quantiles = special.ndtri((np.arange(size) + offsets) / size) * np.sqrt(variances)[:, None]
    scores = rng.permuted(np.tile(quantiles, (d, 1, 1)), axis=2).reshape(d, -1)
    # Importance weight = 1 / mean over strata of (stratum density / standard normal density).
    log_ratios = np.outer(1 - 1 / variances, (scores**2).sum(0)) - d * np.log(variances)[:, None]
    weights = 1 / np.exp(log_ratios / 2).sum(0)
    return scores, weights / weights.sum()


def _build_rows(x: Array, condition: Condition) -> Rows:
    arrays = {name: np.full(x.shape[1], value) for name, value in condition}
    return Rows(x, arrays=arrays, has_missing=bool(np.isnan(x).any()))


def group_columns(keys: Array) -> tuple[Array, list[Array]]:
    """Return the first index, and all indices, of each set of equal columns of `keys`."""
    order = np.lexsort(keys)
    starts = np.flatnonzero(np.diff(keys[:, order]).any(0)) + 1
    return order[np.r_[0, starts]], np.split(order, starts)


def _group_by_table(rows: Rows) -> Iterator[tuple[tuple[bool, ...], Condition, Array]]:
    """Yield the row indices for each table. An off-grid row is yielded for both neighbors."""
    is_observed = ~np.isnan(rows.x)
    names = [name for name in (TRIALS, EXPOSURE) if name in rows.arrays]
    for round_function in (np.floor, np.ceil) if names else (np.floor,):
        points = {name: _round_to_grid(rows.arrays[name], round_function) for name in names}
        keys = np.vstack([np.packbits(is_observed, axis=0), *points.values()])
        for first, members in zip(*group_columns(keys), strict=True):
            condition = tuple((name, float(values[first])) for name, values in points.items())
            yield tuple(is_observed[:, first].tolist()), condition, members


def _round_to_grid(values: Array, round_function: np.ufunc) -> Array:
    """Round `values` to the grid, which includes every integer below 4 * GRID_STEPS."""
    step = 2 ** np.floor(np.log2(values)) / GRID_STEPS
    is_small_integer = (values < 4 * GRID_STEPS) & (values == values.round())
    return np.where(is_small_integer, values, round_function(values / step) * step)
