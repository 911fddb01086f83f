"""Compute a column's histogram and expected counts, with edges aligned to any rounding."""

from typing import NamedTuple

import numpy as np

from emcli.report.plots.axis import Axis
from emcli.report.plots.context import PlotContext
from emcli.report.plots.nonparametric import Bins
from emcli.rows import TRIALS, Array, count_values, estimate_rounding_steps

DENSITY_POINTS = 400
MAX_CONDITIONS = 60  # distinct trials or exposures to average probabilities over
POINTS_PER_BIN = 8  # evaluation points in a wide bin of counts
FREQUENT_PROPORTION = 0.8  # of the rows, whose values reveal the grid
MIN_GRID_COHERENCE = 0.6  # the mean of cos(2π offset / step); 1 if every value is on the grid
MIN_VISIBLE_STEP = 0.05  # relative to a bin's width; a finer grid causes no visible aliasing


class PointMassBar(NamedTuple):
    value: float
    position: float
    observed: float
    expected: Array  # (components,)


class Histogram(NamedTuple):
    """`edges` and `grid` are axis positions. Components are in display order."""

    edges: Array
    observed: Array
    grid: Array
    expected: Array  # (components, len(grid)), expected rows per bin width
    masses: list[PointMassBar]
    unit: str  # of `observed` and `expected`


def compute_histogram(context: PlotContext, column: int, max_bins: int) -> Histogram:
    if bins := context.get_bins(column):
        return _compute_binned_histogram(context, column, bins)
    axis = context.get_axis(column)
    values, counts = count_values(context.rows.x[column], context.rows.counts)
    n = counts.sum()
    masses = _compute_point_mass_bars(context, column, values, counts)
    is_binned = ~np.isin(values, axis.masses) & ~axis.is_off_scale(values)
    values, counts = values[is_binned], counts[is_binned]
    rounding, limits = estimate_grid(values, counts), context.get_limits(column)
    if context.is_discrete(column):
        bounds = choose_count_edges(axis, rounding, max_bins)
        edges = axis.transform(bounds)
    else:
        bin_count = min(max_bins, int(4 * counts.sum() ** (1 / 3)) + 1)
        edges = choose_edges(axis, rounding, bin_count, limits)
    # Areas, not heights, are proportional to rows if the widths differ.
    widths = np.diff(edges)
    width = np.median(widths)
    is_uniform = np.allclose(widths, width, rtol=1e-3, atol=0)
    scales = 1.0 if is_uniform else width / widths
    if context.is_discrete(column):
        grid = (edges[1:] + edges[:-1]) / 2
        expected = n * scales * _compute_bin_probabilities(context, column, bounds)
    else:
        start, end = axis.transform(np.array(limits))
        grid, density = _compute_density_curves(
            context, column, np.fmax(start, edges[0]), np.fmin(end, edges[-1])
        )
        expected = n * width * density
    observed = scales * np.histogram(axis.transform(values), edges, weights=counts)[0]
    unit = "rows" if is_uniform else "rows, rescaled"
    return Histogram(edges, observed, grid, expected, masses, unit)


def _compute_binned_histogram(context: PlotContext, column: int, bins: Bins) -> Histogram:
    """Return the histogram of binned data, in rows per width of the narrowest bin."""
    edges, widths, n = bins.edges, np.diff(bins.edges), bins.counts.sum()
    if context.is_discrete(column):
        grid = (edges[1:] + edges[:-1]) / 2
        density = _compute_bin_probabilities(context, column, edges) / widths
    else:
        grid, density = _compute_density_curves(context, column, edges[0], edges[-1])
    unit = "rows" if np.allclose(widths, widths[0]) else f"rows per {widths.min():.4g}"
    observed = bins.counts * widths.min() / widths
    return Histogram(edges, observed, grid, n * widths.min() * density, [], unit)


def _compute_point_mass_bars(
    context: PlotContext, column: int, values: Array, counts: Array
) -> list[PointMassBar]:
    axis, bars = context.get_axis(column), []
    for mass, position in zip(axis.masses, axis.to_positions(np.array(axis.masses)), strict=True):
        expected = counts.sum() * np.exp(context.compute_log_joint([column], np.array([[mass]])))
        bars.append(PointMassBar(mass, position, counts[values == mass].sum(), expected[:, 0]))
    return bars


def _compute_density_curves(
    context: PlotContext, column: int, start: float, end: float
) -> tuple[Array, Array]:
    """Return a grid of positions, and each component's weighted density on the axis scale."""
    axis = context.get_axis(column)
    component_points = context.compute_component_grids(column, np.linspace(-4, 4, 41)).ravel()
    grid = np.unique([*np.linspace(start, end, DENSITY_POINTS), *component_points.clip(start, end)])
    values = axis.inverse_transform(grid)
    is_drawn = context.has_density(column, values)
    grid, values = grid[is_drawn], values[is_drawn]
    densities = np.exp(context.compute_log_joint([column], values[None]))
    return grid, densities * axis.compute_jacobian(values)


def _compute_bin_probabilities(context: PlotContext, column: int, bounds: Array) -> Array:
    """Return (components, bins) probabilities: exact for narrow bins, sampled for wide ones."""
    sizes = np.diff(bounds).round()
    n_points = np.minimum(sizes, POINTS_PER_BIN).astype(int)
    # Evaluate a bin's first count separately, since it may be an inflated zero.
    counts, weights = [], []
    for first, size, n_others in zip(bounds[:-1] + 0.5, sizes, n_points - 1, strict=True):
        stride = (size - 1) / max(n_others, 1)
        counts += [first, *np.floor(first + 1 + stride * (np.arange(n_others) + 0.5))]
        weights += [1.0] + [stride] * n_others
    by_count = _compute_count_probabilities(context, column, np.array(counts)) * weights
    return np.add.reduceat(by_count, np.cumsum(n_points) - n_points, axis=1)


def _compute_count_probabilities(context: PlotContext, column: int, counts: Array) -> Array:
    """Return the joint probabilities of `counts`, averaged over any trials or exposures."""
    distribution = context.get_block(column).distribution

    def compute_joint(condition: dict[str, float]) -> Array:
        reads_trials = TRIALS in distribution.array_names
        highest = condition.get(TRIALS, distribution.spec.trials) if reads_trials else np.inf
        joint = context.compute_log_joint([column], np.minimum(counts, highest)[None], condition)
        return np.where(counts <= highest, np.exp(joint), 0)

    name = next((name for name in distribution.array_names if name in context.rows.arrays), None)
    if name is None:
        return compute_joint({})
    values, rows = count_values(context.rows.arrays[name], context.rows.counts)
    if len(values) > MAX_CONDITIONS:
        quantiles = (np.arange(MAX_CONDITIONS) + 0.5) / MAX_CONDITIONS
        values = values[np.searchsorted(np.cumsum(rows), quantiles * rows.sum())]
        rows = np.ones(MAX_CONDITIONS)
    return np.average([compute_joint({name: value}) for value in values], axis=0, weights=rows)


class Grid(NamedTuple):
    """The values origin + i step, for integers i."""

    origin: float
    step: float

    def find_cell_starts(self, values: Array) -> Array:
        """Return the lower end of the rounding interval that contains each of `values`."""
        indices = np.floor((values - self.origin) / self.step + 0.5)
        return self.origin + (indices - 0.5) * self.step


def estimate_grid(values: Array, counts: Array) -> Grid:
    """Return the grid of most rows, given the ascending distinct `values` and their `counts`.

    The smallest gap is only the fallback, since one imputed mean makes it arbitrarily small.
    """
    if values.size < 2:
        return Grid(float(values[0]) if values.size else 0.0, 1.0)
    finest = Grid(float(values[0]), float(estimate_rounding_steps(values[None])[0]) or 1.0)
    descending = np.sort(counts)[::-1]
    min_count = descending[np.searchsorted(descending.cumsum(), FREQUENT_PROPORTION * counts.sum())]
    gaps = np.diff(values[counts >= max(min_count, 2)])
    if gaps.size < 2:
        return finest
    # Averaging the gaps finds 2.54 in inches that were converted and rounded to centimeters.
    median = np.sort(gaps)[(gaps.size - 1) // 2]
    typical_gap = gaps[np.abs(gaps / median - 1) < 0.51].mean()
    step = float(gaps.sum() / np.round(gaps / typical_gap).sum())
    origin = float(values[counts.argmax()])
    phase = np.average(np.exp(2j * np.pi * (values - origin) / step), weights=counts)
    if abs(phase) < MIN_GRID_COHERENCE or step < finest.step * (1 + 1e-6):
        return finest
    return Grid(origin + step * float(np.angle(phase)) / (2 * np.pi), step)


def choose_edges(axis: Axis, grid: Grid, bin_count: int, limits: tuple[float, float]) -> Array:
    """Return bin edges as axis positions, within the truncation `limits`.

    The bins have equal widths, unless `grid` prevents it on a log axis or at a limit.
    """
    if axis.is_log:
        start, end = axis.ends
        edges = np.linspace(start, np.nextafter(end, np.inf), bin_count + 1)
        bounds = axis.inverse_transform(edges)
        if grid.step < MIN_VISIBLE_STEP * (bounds[1] - bounds[0]):
            return edges
        bounds = grid.find_cell_starts(np.r_[axis.low, bounds[1:-1], axis.high + grid.step])
        return axis.transform(np.unique(np.maximum(bounds, axis.low / 2)))
    first = float(grid.find_cell_starts(np.array(axis.low)))
    edges = _choose_linear_edges(first, axis.high, grid.step, bin_count)
    width, (low, high) = edges[1] - edges[0], limits
    if low <= edges[0] and edges[-1] <= high:
        return edges
    if grid.step >= MIN_VISIBLE_STEP * width:
        end = float(grid.find_cell_starts(np.array(high + grid.step)))
        return np.r_[edges[edges < end - grid.step / 2], end] if end < edges[-1] else edges
    start, end = max(edges[0], low), min(edges[-1], high)
    return np.linspace(start, end, max(round((end - start) / width), 1) + 1)


def choose_count_edges(axis: Axis, grid: Grid, bin_count: int) -> Array:
    """Return bin edges in data units, each halfway between two integers."""
    # A few distinct counts, such as 0, 3 and 6, are not evidence of rounding.
    step = max(round(grid.step), 1) if axis.high - axis.low > bin_count / 2 else 1
    if not axis.is_log:
        return _choose_linear_edges(axis.low - 0.5, axis.high, step, bin_count)
    starts = axis.inverse_transform(np.linspace(*axis.ends, bin_count // 3, endpoint=False))
    starts = np.r_[axis.low + step * np.round((starts - axis.low) / step), axis.high + step]
    zero_bin = [0, 1] if axis.low == 0 else []  # zeros are often inflated
    return np.unique([*zero_bin, *np.maximum(starts - step // 2, 0)]) - 0.5


def _choose_linear_edges(first: float, high: float, step: float, bin_count: int) -> Array:
    """Return edges from `first` to beyond `high`, whose spacing is a multiple of `step`."""
    width = step * np.ceil(_round_bin_width((high + step / 2 - first) / bin_count) / step - 1e-6)
    return first + width * np.arange(np.floor((high - first) / width) + 2)


def _round_bin_width(width: float) -> float:
    """Round `width` up to 1, 2 or 5 times a power of ten, to match digit preference."""
    power = 10 ** np.floor(np.log10(width))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= width)
