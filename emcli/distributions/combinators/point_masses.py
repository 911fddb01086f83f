"""Point masses with a probability of their own in each component, such as zeros or a cap.

A cell is first one of its column's point masses, or "other": that is a categorical variable. Only
an "other" cell comes from the inner distribution, which sees the rest as missing values. Some cells
are ambiguous, and are shared between the two: a count that equals a point mass (zero inflation),
and an interval that holds one.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import (
    MASS_PROBABILITIES,
    Block,
    Distribution,
    FamilySpec,
    Kernel,
    PointMass,
    Summarize,
    add_key_prefix,
    strip_key_prefix,
)
from emcli.distributions.categorical import Categorical
from emcli.distributions.combinators.composite import FactorizedDistribution
from emcli.distributions.parameters import TINY, Params, Stats, sum_stats
from emcli.rows import LOWER, UPPER, Array, Rng, Rows

VALUE, WHICH = "value/", "which/"  # prefixes of the two factors' parameters


class _MassColumn(NamedTuple):
    column_index: int  # within the block
    bounds_index: int  # among all the fitted columns, and so in the rows' LOWER and UPPER
    values: tuple[float, ...]


class WithPointMasses(FactorizedDistribution):
    def __init__(
        self, inner: Distribution, masses: Sequence[PointMass], positions: tuple[int, ...]
    ) -> None:
        """`masses` are in column order. `positions` index `inner`'s columns among the fitted."""
        self.inner, self.masses = inner, tuple(masses)
        self.name, self.columns = inner.name, inner.columns
        names = tuple(dict.fromkeys(mass.column for mass in masses))
        self.indices = [inner.columns.index(name) for name in names]
        self.mass_columns = tuple(
            _MassColumn(index, positions[index], tuple(m.value for m in masses if m.column == name))
            for name, index in zip(names, self.indices, strict=True)
        )
        levels = tuple((*map(str, column.values), "other") for column in self.mass_columns)
        self.which = Categorical(FamilySpec(names, levels=levels))
        # Among all the levels: each column's "other", and the point masses.
        self.other_levels = self.which.levels.starts + self.which.levels.sizes - 1
        self.mass_levels = np.delete(np.arange(self.which.levels.total), self.other_levels)
        self.values = np.array([mass.value for mass in masses])
        super().__init__({VALUE: inner, WHICH: self.which})

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        (block,) = self.inner.blocks
        return (block._replace(prefix=VALUE + block.prefix, masses=self.masses),)

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        proportions = mean[..., self.spans[1]] + 0.01  # the coordinates there are indicators
        probabilities = self.which.maximize({}, {"answers": proportions})
        return super().initialize_params(mean, variance) | add_key_prefix(probabilities, WHICH)

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        inner = self.inner.make_kernel(
            strip_key_prefix(params, VALUE), np.zeros_like(offset), has_missing=True
        )
        which = self.which.make_kernel(strip_key_prefix(params, WHICH), offset, has_missing=True)
        arguments = self.mass_columns, self.inner.is_discrete
        product = self._make_product_kernel(
            [inner, which], lambda rows: rows.get_cached(_split_cells, *arguments)
        )
        log_p = np.log(params[WHICH + "probabilities"] + TINY)[..., None]

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            joint, summarize_rest = product.evaluate(rows)  # in which ambiguous cells are missing
            shared = []
            for cells in rows.get_cached(_group_ambiguous_cells, *arguments):
                log_inner, summarize_cells = inner.evaluate(cells.rows)
                log_total, as_other, by_mass = _apportion_probability(cells, log_p, log_inner)
                joint += cells.scatter(log_total)
                shared.append((cells, as_other, by_mass, summarize_cells))

            def summarize(resp: Array) -> Stats:
                stats = summarize_rest(resp)
                counts, value_sums = stats[WHICH + "answers"], [strip_key_prefix(stats, VALUE)]
                for cells, as_other, by_mass, summarize_cells in shared:
                    cell_resp = cells.gather(resp)
                    other_resp = cell_resp * as_other
                    counts[..., cells.other_level] += other_resp.sum(-1)
                    counts[..., cells.levels] += (cell_resp - other_resp).sum(-1)[
                        ..., None
                    ] * by_mass
                    value_sums.append(summarize_cells(other_resp))
                return stats | add_key_prefix(sum_stats(value_sums), VALUE)

            return joint, summarize if shared else summarize_rest

        return product._replace(evaluate=evaluate)

    def compute_coordinates(self, rows: Rows) -> Array:
        others, which = _split_cells(rows, self.mass_columns, is_discrete=False)
        values = self.inner.compute_coordinates(rows if self.inner.is_discrete else others)
        return np.vstack([values, self.which.compute_coordinates(which)])

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        mean, variance = self.inner.compute_moments(strip_key_prefix(params, VALUE))
        p_other, to_columns = self._get_other_probabilities(params)
        p = params[WHICH + "probabilities"][..., self.mass_levels]
        overall = p_other * mean + (p * self.values) @ to_columns
        mass_terms = (p * (self.values - overall @ to_columns.T) ** 2) @ to_columns
        return overall, p_other * (variance + (mean - overall) ** 2) + mass_terms

    def _get_other_probabilities(self, params: Params) -> tuple[Array, Array]:
        """Return P(no point mass) (b, k, d), and each point mass's column as an indicator."""
        probabilities = params[WHICH + "probabilities"]
        p_other = np.ones((*probabilities.shape[:2], self.d))
        p_other[..., self.indices] = probabilities[..., self.other_levels]
        columns = np.array(self.indices)[self.which.levels.column[self.mass_levels]]
        return p_other, (columns[:, None] == np.arange(self.d)).astype(float)

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        inner_params = strip_key_prefix(params, VALUE)
        probabilities = params[WHICH + "probabilities"]
        others = _split_cells(rows, self.mass_columns, is_discrete=False)[0]
        p_other, to_columns = self._get_other_probabilities(params)
        mass_means = (probabilities[0][:, self.mass_levels] * self.values) @ to_columns
        # Each cell's probability of being no point mass, and the point masses' part of its mean.
        as_other, from_masses = (
            v[..., None].repeat(rows.size, -1) for v in (p_other[0], mass_means)
        )
        for index, bounds_index, _ in self.mass_columns if LOWER in rows.arrays else ():
            is_interval = ~np.isnan(rows.arrays[LOWER][bounds_index])
            as_other[:, index, is_interval], from_masses[:, index, is_interval] = 1, 0
            others.x[index, is_interval] = rows.x[index, is_interval]
        inner = self.inner.make_kernel(inner_params, np.zeros(p_other.shape[:2]), has_missing=True)
        log_p = np.log(probabilities + TINY)[..., None]
        for cells in _group_ambiguous_cells(rows, self.mass_columns, is_discrete=False):
            _, cell_as_other, by_mass = _apportion_probability(
                cells, log_p, inner.evaluate(cells.rows)[0]
            )
            at = np.s_[:, cells.column_index, cells.is_member]
            as_other[at] = cell_as_other[0]
            from_masses[at] = (1 - cell_as_other[0]) * (by_mass[0] @ cells.values)[:, None]

        expected = (from_masses * resp[:, None]).sum(0)
        for j, is_component in enumerate(np.eye(len(resp))):
            means = self.inner.impute(inner_params, others, resp * is_component[:, None])
            expected += as_other[j] * means
        return expected

    def draw(self, component: Params, rng: Rng, like: Rows) -> Array:
        x = self.inner.draw(strip_key_prefix(component, VALUE), rng, like).astype(float)
        codes = self.which.draw(strip_key_prefix(component, WHICH), rng, like)
        for (position, _, values), column_codes in zip(self.mass_columns, codes, strict=True):
            is_mass = column_codes < len(values)
            x[position, is_mass] = np.array(values)[column_codes[is_mass]]
        return x

    def to_public_params(self, params: Params) -> Params:
        mass_terms = params[WHICH + "probabilities"][..., self.mass_levels]
        public = self.inner.to_public_params(strip_key_prefix(params, VALUE)) | {
            MASS_PROBABILITIES: mass_terms
        }
        return add_key_prefix(public, VALUE)

    def from_public_params(self, public: Params) -> Params:
        mass_terms = public[VALUE + MASS_PROBABILITIES]
        probabilities = np.zeros((*mass_terms.shape[:2], self.which.levels.total))
        probabilities[..., self.mass_levels] = mass_terms
        totals = np.add.reduceat(probabilities, self.which.levels.starts, axis=-1)
        probabilities[..., self.other_levels] = np.maximum(1 - totals, 0)
        params = add_key_prefix(
            self.inner.from_public_params(strip_key_prefix(public, VALUE)), VALUE
        )
        return params | {WHICH + "probabilities": probabilities}


def _find_possible_masses(rows: Rows, column: _MassColumn) -> tuple[Array, Array]:
    """Return which point masses (masses, m) each cell can be, and the intervals' mask (m,)."""
    x, values = rows.x[column.column_index], np.array(column.values)[:, None]
    if LOWER not in rows.arrays:
        return x == values, np.zeros(rows.size, bool)
    lower, upper = rows.arrays[LOWER][column.bounds_index], rows.arrays[UPPER][column.bounds_index]
    is_interval = ~np.isnan(lower + 0 * x)
    return np.where(is_interval, (lower < values) & (values <= upper), x == values), is_interval


def _split_cells(
    rows: Rows, columns: tuple[_MassColumn, ...], is_discrete: bool
) -> tuple[Rows, Rows]:
    """Return the rows' "other" values, and each cell's level. Ambiguous cells have neither."""
    others, codes = rows.x.copy(), np.empty((len(columns), rows.size))
    for column_codes, column in zip(codes, columns, strict=True):
        is_possible, is_interval = _find_possible_masses(rows, column)
        column_codes[:] = len(column.values) + 0 * rows.x[column.column_index]  # "other", or NaN
        for code, is_mass in enumerate(is_possible):
            others[column.column_index, is_mass] = np.nan
            column_codes[is_mass] = np.nan if is_discrete else code
        column_codes[is_interval & is_possible.any(0)] = np.nan
    return rows.with_values(others, has_missing=True), rows.with_values(codes, has_missing=True)


class _AmbiguousCells(NamedTuple):
    """The cells of one column that may be "other" or the same point masses."""

    column_index: int
    values: Array  # of those point masses
    levels: Array  # theirs, among all the levels
    other_level: int
    is_member: Array  # (m,)
    rows: Rows  # one for each cell, with the other columns missing; one for all if they are alike

    def scatter(self, by_cell: Array) -> Array:
        """Expand (b, k, cells) to (b, k, m), with 0 for the other rows."""
        if self.rows.size == 1:
            return by_cell * self.is_member
        by_row = np.zeros((*by_cell.shape[:2], len(self.is_member)))
        by_row[..., self.is_member] = by_cell
        return by_row

    def gather(self, resp: Array) -> Array:
        """Reduce responsibilities (b, k, m) to those of `rows`."""
        if self.rows.size == 1:
            return (resp @ self.is_member.astype(float))[..., None]
        return resp[..., self.is_member]


def _group_ambiguous_cells(
    rows: Rows, columns: tuple[_MassColumn, ...], is_discrete: bool
) -> list[_AmbiguousCells]:
    if not (is_discrete or LOWER in rows.arrays):
        return []
    groups, first_level = [], 0
    for column in columns:
        is_possible, is_interval = _find_possible_masses(rows, column)
        is_possible &= is_interval | is_discrete
        other_level = first_level + len(column.values)
        is_ungrouped = is_possible.any(0)
        while is_ungrouped.any():
            pattern = is_possible[:, is_ungrouped.argmax()]
            is_member = (pattern[:, None] == is_possible).all(0)
            is_ungrouped &= ~is_member
            members = rows.take(np.flatnonzero(is_member)[: None if rows.arrays else 1])
            x = np.full(members.x.shape, np.nan)
            x[column.column_index] = members.x[column.column_index]
            codes, members = np.flatnonzero(pattern), members.with_values(x, has_missing=True)
            values, levels = np.array(column.values)[codes], first_level + codes
            groups.append(
                _AmbiguousCells(
                    column.column_index, values, levels, other_level, is_member, members
                )
            )
        first_level = other_level + 1
    return groups


def _apportion_probability(
    cells: _AmbiguousCells, log_p: Array, log_inner: Array
) -> tuple[Array, Array, Array]:
    """Apply Bayes' rule to `cells`, given the levels' `log_p` (b, k, levels, 1).

    Return their log-probability and P("other"), (b, k, cells) each, and the point masses'
    proportions (b, k, masses) of the rest.
    """
    log_masses = log_p[:, :, cells.levels]
    log_any_mass = np.logaddexp.reduce(log_masses, 2)
    log_other = log_inner + log_p[:, :, cells.other_level]
    log_total = np.logaddexp(log_any_mass, log_other)
    return log_total, np.exp(log_other - log_total), np.exp(log_masses[..., 0] - log_any_mass)
