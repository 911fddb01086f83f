"""The scale of a plot's axis: linear or logarithmic, with positions for the point masses."""

from typing import NamedTuple

import numpy as np

from emcli.rows import Array

MAX_LINEAR_SKEWNESS = 1.5  # a greater skewness suggests a log scale
MIN_LOG_RANGE = 8  # max / min; a narrower range looks the same on either scale
MAX_LINEAR_COUNT = 60
POINT_MASS_OFFSET = 0.1  # offset of a displaced point mass, as a fraction of the axis length
MAX_TICKS = 6


class Axis(NamedTuple):
    """The scale of one axis. `low` and `high` exclude point masses and outliers."""

    low: float
    high: float
    masses: tuple[float, ...] = ()
    is_log: bool = False
    shift: float = 0.0  # added before the logarithm: 1 for counts, so that 0 can be drawn

    def transform(self, values: Array) -> Array:
        if not self.is_log:
            return np.array(values, float)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(values + self.shift)

    def inverse_transform(self, positions: Array) -> Array:
        return np.exp(positions) - self.shift if self.is_log else positions

    def compute_jacobian(self, values: Array) -> Array:
        """Return d(value) / d(position), which converts a density of values to the axis."""
        return values + self.shift if self.is_log else np.ones_like(values)

    @property
    def ends(self) -> tuple[float, float]:
        """The positions of `low` and `high`."""
        start, end = self.transform(np.array([self.low, self.high])).tolist()
        return start, end

    @property
    def displaced_masses(self) -> dict[float, float]:
        """Positions just beyond the ends, for point masses that are distant or have no log."""
        start, end = self.ends
        gap = POINT_MASS_OFFSET * (end - start or 1)
        positions = dict(zip(self.masses, self.transform(np.array(self.masses)), strict=True))
        below = sorted((m for m in self.masses if not positions[m] >= start - gap), reverse=True)
        above = sorted(m for m in self.masses if positions[m] > end + gap)
        return {mass: start - gap * slot for slot, mass in enumerate(below, 1)} | {
            mass: end + gap * slot for slot, mass in enumerate(above, 1)
        }

    def to_positions(self, values: Array) -> Array:
        """Return the positions of `values`, with outliers clipped to the nearer end."""
        is_mass = np.isin(values, self.masses)
        positions = self.transform(np.where(is_mass, values, np.clip(values, self.low, self.high)))
        for mass, position in self.displaced_masses.items():
            positions[values == mass] = position
        return positions

    @property
    def limits(self) -> tuple[float, float]:
        """The first and last positions, including the point masses."""
        positions = self.to_positions(np.array([self.low, self.high, *self.masses]))
        return float(positions.min()), float(positions.max())

    def is_off_scale(self, values: Array) -> Array:
        return ((values < self.low) | (values > self.high)) & ~np.isin(values, self.masses)

    def compute_log_ticks(self) -> list[float]:
        """Return at most about MAX_TICKS ticks, at 1, 2 and 5 times the powers of ten."""
        lowest = max(self.low, self.shift)
        powers = 10.0 ** np.arange(np.floor(np.log10(lowest)), np.log10(self.high) + 1)
        for factors in ((1, 2, 5), (1, 3), (1,)):
            ticks = [t for t in np.outer(powers, factors).flat if lowest <= t <= self.high]
            if len(ticks) <= MAX_TICKS:
                break
        ticks = ticks[:: len(ticks) // (MAX_TICKS + 1) + 1]
        return [0.0, *ticks] if self.low == 0 else ticks


def choose_axis(
    values: Array, counts: Array, masses: tuple[float, ...], is_count: bool, is_logged: bool
) -> Axis:
    """Return an axis for `values`, logarithmic if they were log-transformed or are skewed."""
    if not values.size:
        return Axis(min(masses, default=0.0), max(masses, default=1.0), masses)
    linear = Axis(float(values.min()), float(values.max()), masses)
    logarithmic = linear._replace(is_log=True, shift=1.0 if is_count else 0.0)
    lowest, highest = linear.low + logarithmic.shift, linear.high + logarithmic.shift
    is_wide = lowest > 0 and highest >= MIN_LOG_RANGE * lowest
    if not is_wide or (is_count and linear.high <= MAX_LINEAR_COUNT):
        return linear
    skewness = _compute_skewness(values, counts)
    log_reduces_skewness = skewness > max(
        MAX_LINEAR_SKEWNESS, abs(_compute_skewness(logarithmic.transform(values), counts))
    )
    return logarithmic if is_logged or log_reduces_skewness else linear


def _compute_skewness(values: Array, counts: Array) -> float:
    deviations = (values - np.average(values, weights=counts)) / np.ptp(values)
    variance, third_moment = (np.average(deviations**power, weights=counts) for power in (2, 3))
    return float(third_moment / variance**1.5)


def make_linear_axis(values: Array) -> Axis:
    """Return the axis that spans `values`, ignoring NaN."""
    return Axis(float(np.nanmin(values)), float(np.nanmax(values)))
