"""Components beside a distribution's k own: point masses, a cure fraction and noise.

Each has a weight, and no other parameter.
"""

from typing import NamedTuple

import numpy as np

from emcli.distributions.base import LEVELS, Distribution, Kernel, Summarize
from emcli.distributions.parameters import Stats
from emcli.rows import LOWER, UPPER, Array, Rng, Rows


def is_value_possible(value: float, rows: Rows, index: int) -> Array:
    """(m,): whether each cell of the column `index` equals `value`, or is an interval around it."""
    is_equal = rows.x[index] == value
    if LOWER not in rows.arrays:
        return is_equal
    lower, upper = rows.arrays[LOWER][index], rows.arrays[UPPER][index]
    return np.where(np.isnan(lower), is_equal, (lower < value) & (value <= upper))


class PointMassComponent(NamedTuple):
    """A single value, in a fit of one column. A cure fraction is a point mass at infinity."""

    value: float

    def compute_log_density(self, rows: Rows) -> Array:
        return np.where(is_value_possible(self.value, rows, 0) | np.isnan(rows.x[0]), 0, -np.inf)

    def get_mean(self) -> Array:
        return np.array([self.value])

    def draw(self, rng: Rng, size: int) -> Array:
        return np.full((1, size), self.value)


class NoiseComponent:
    """Uniform over the rows' bounding box, or in a discrete column over its integers.

    In a continuous column, each point mass is as likely as all the other values together.
    """

    def __init__(self, distribution: Distribution, low: Array, high: Array) -> None:
        self.low, self.high = low, high
        self.is_discrete = np.zeros(distribution.d, bool)
        self.is_level = np.zeros(distribution.d, bool)
        self.masses: dict[int, list[float]] = {}  # by column index
        for block in distribution.blocks:
            self.is_discrete[block.positions] = block.distribution.support.is_discrete
            self.is_level[block.positions] = block.distribution.support is LEVELS
            if block.distribution.is_discrete:
                continue  # its point masses are integers like any other
            for column, value in block.masses:
                self.masses.setdefault(distribution.columns.index(column), []).append(value)
        self.widths = high - low + self.is_discrete

    def compute_log_density(self, rows: Rows) -> Array:
        exact = rows.get_exact_values()
        is_observed = ~np.isnan(exact)
        log_density = -np.log(self.widths) @ is_observed
        for position, values in self.masses.items():
            log_density -= np.log(len(values) + 1) * is_observed[position]
            log_density += np.log(self.widths[position]) * np.isin(exact[position], values)
        if LOWER in rows.arrays:
            is_interval = ~(is_observed | np.isnan(rows.x))
            probability = self.compute_cdf(rows.arrays[UPPER]) - self.compute_cdf(
                rows.arrays[LOWER]
            )
            log_density += np.log(np.where(is_interval, probability, 1)).sum(0)
        return log_density

    def compute_cdf(self, x: Array) -> Array:
        """Return P(X <= x) in each column, for values (d, m)."""
        reached = np.where(self.is_discrete[:, None], np.floor(x) + 1, x)
        below = np.clip((reached - self.low[:, None]) / self.widths[:, None], 0, 1)
        for position, values in self.masses.items():
            below[position] += sum(x[position] >= value for value in values)
            below[position] /= len(values) + 1
        return below

    def get_mean(self) -> Array:
        middle = (self.low + self.high) / 2
        for position, values in self.masses.items():
            middle[position] = np.mean([middle[position], *values])
        return np.where(self.is_level, 0, middle)  # the components impute a level

    def draw(self, rng: Rng, size: int) -> Array:
        x = rng.uniform(self.low, self.low + self.widths, (size, len(self.low))).T
        x[self.is_discrete] = np.floor(x[self.is_discrete])
        for position, values in self.masses.items():
            which = rng.integers(len(values) + 1, size=size)  # the last stands for no mass
            is_mass = which < len(values)
            x[position, is_mass] = np.array(values)[which[is_mass]]
        return x


class FixedComponents(NamedTuple):
    """The components after a distribution's own, in the order of the fields."""

    masses: tuple[float, ...] = ()
    has_cure: bool = False
    noise: NoiseComponent | None = None
    class_count: int = 0  # of --known; an extra component's rows are equally likely in each class

    @property
    def components(self) -> list[PointMassComponent | NoiseComponent]:
        values = (*self.masses, np.inf) if self.has_cure else self.masses
        return [*map(PointMassComponent, values), *([self.noise] if self.noise else [])]

    @property
    def labels(self) -> list[str]:
        """The names of the components that k does not count."""
        return ["cure"] * self.has_cure + ["noise"] * (self.noise is not None)

    @property
    def size(self) -> int:
        return len(self.masses) + self.has_cure + (self.noise is not None)

    def extend_kernel(self, kernel: Kernel, offset: Array, distribution: Distribution) -> Kernel:
        """Return the kernel of all the components. `offset` (b, size) is added to the extras.

        Its statistics gain "expected_rows" (b, k + size), the sums of the responsibilities.
        """

        def finish(sums: Stats) -> Stats:
            stats = kernel.finish({key: value for key, value in sums.items() if key != "extra"})
            count = np.hstack([stats["count"], sums["extra"]]) if self.size else stats["count"]
            return stats | {"expected_rows": count}

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            log_densities, is_taken = rows.get_cached(
                self._compute_log_densities, distribution.is_discrete
            )
            inner_rows = (
                rows.get_cached(_insert_placeholders, self.masses) if is_taken.any() else rows
            )
            joint, summarize_inner = kernel.evaluate(inner_rows)
            joint[..., is_taken] = -np.inf
            k = joint.shape[1]

            def summarize(resp: Array) -> Stats:
                return summarize_inner(resp[:, :k]) | {"extra": resp[:, k:].sum(-1)}

            return np.concatenate([joint, log_densities + offset[..., None]], 1), summarize

        return Kernel(evaluate if self.size else kernel.evaluate, kernel.floats_per_row, finish)

    def _compute_log_densities(self, rows: Rows, is_discrete: bool) -> tuple[Array, Array]:
        """Return the extras' log-densities, and the mask of rows that only a point mass can have.

        Beside a density, an exact value has probability 0 under every other component.
        """
        log_densities = np.array([extra.compute_log_density(rows) for extra in self.components])
        is_taken = np.isin(rows.get_exact_values()[0], () if is_discrete else self.masses)
        log_densities[len(self.masses) :, is_taken] = -np.inf
        return log_densities, is_taken


def _insert_placeholders(rows: Rows, masses: tuple[float, ...]) -> Rows:
    """Replace point masses by a value in every support, since a gamma cannot be evaluated at 0."""
    return rows.with_values(np.where(np.isin(rows.get_exact_values(), masses), 0.5, rows.x))
