"""The inputs of every plot: the rows, an axis for each column, and the fitted densities."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import BINARY, COUNTS, LEVELS, Block, Support
from emcli.distributions.capabilities import HasFiniteOutcomes, HasHeavyTails
from emcli.distributions.parameters import TINY
from emcli.em.estep import EStep
from emcli.report.components import has_ranked_columns
from emcli.report.plots.axis import Axis, choose_axis
from emcli.report.plots.nonparametric import Bins, ObservedIntervals, detect_bins
from emcli.results.format import FitRecord
from emcli.rows import (
    EXPOSURE,
    LIMITS,
    LOWER,
    TRIALS,
    UPPER,
    Array,
    Rows,
    concatenate_rows,
    count_values,
)
from emcli.selection.result import FitResult
lazy from emcli.em.viterbi import ViterbiPath

MAX_POINTS = 4000
DENOMINATOR_UNITS = {EXPOSURE: "unit of exposure", TRIALS: "trial"}
MIN_OUTCOMES_TO_PLOT = 5
OUTLIER_DISTANCE = 1.5  # from the other rows, in multiples of their range
TRIMMED_PROPORTION = 0.01  # the proportion trimmed from each end under a heavy-tailed family


EXACT, BELOW, ABOVE, BETWEEN = range(4)  # where a true value is, relative to its plotted one


class PointSample(NamedTuple):
    """A sample of the rows. Components are in display order."""

    x: Array  # (d, m), NaN if missing; a censored value is at its bound or its interval's midpoint
    censoring: Array  # (d, m), EXACT, BELOW, ABOVE or BETWEEN
    counts: Array  # (m,)
    resp: Array  # (components, m)

    @property
    def assignments(self) -> Array:
        return self.resp.argmax(0)


def describe_omitted_columns(
    drawn: Sequence[int], columns: Sequence[int], record: FitRecord
) -> str:
    if len(drawn) == len(columns):
        return ""
    count = len(drawn)
    subset = f"{count} most important" if has_ranked_columns(record) else f"first {count}"
    return f"Only the {subset} of {len(columns):,} numeric columns are drawn."


class PlotContext:
    """A fit, prepared for plotting. A `column` is an index into the fitted columns."""

    def __init__(self, result: FitResult) -> None:
        self.result, self.distribution = result, result.model.distribution
        self.rows, self.marginal_params = result.sampler.pool.rows, result.params
        if self.rows.has_units:
            self.rows = self.rows.drop_units().take(~np.isnan(self.rows.x).all(0))
        if result.model.latent and not result.plan.spec.weight_design:
            # The weights are proportions of subjects, and a histogram counts rows.
            proportions = result.assessment.rows / result.assessment.rows.sum()
            self.marginal_params = result.params | {"weight": proportions[None]}
        self._step = EStep(result.model, self.marginal_params)
        self._blocks = {int(j): b for b in self.distribution.blocks for j in b.positions}
        self._axes: dict[int, Axis] = {}
        self._bins: dict[int, Bins | None] = {}

    def sort_by_importance(self, columns: Iterable[int], record: FitRecord) -> list[int]:
        """Return `columns` by decreasing importance, or unchanged unless `has_ranked_columns`."""
        entries = record["column_importance"] if has_ranked_columns(record) else []
        scores = {entry["column"]: entry["score"] for entry in entries}
        return sorted(columns, key=lambda j: -scores.get(self.distribution.columns[j], 0))

    def get_block(self, column: int) -> Block:
        return self._blocks[column]

    def get_support(self, column: int) -> Support:
        return self.get_block(column).distribution.support

    def get_levels(self, name: str) -> Sequence[str]:
        """Return the levels of the categorical or binary column `name`."""
        return self.result.plan.spec.levels.get(name, ("0", "1"))

    def is_discrete(self, column: int) -> bool:
        return self.get_support(column).is_discrete

    def get_limits(self, column: int) -> tuple[float, float]:
        """Return the truncation limits of `column`; infinite unless all rows share them."""
        truncation = self.result.model.truncation
        if not (truncation and truncation.is_limited[column]) or LIMITS in self.rows.arrays:
            return -np.inf, np.inf
        return truncation.limits

    def is_censored(self, column: int) -> bool:
        """Return whether `column` has censored values or per-row truncation limits."""
        if self.distribution.columns[column] not in self.result.plan.spec.censored:
            return False
        arrays = self.rows.arrays
        return LIMITS in arrays or (LOWER in arrays and not np.isnan(arrays[LOWER][column]).all())

    def has_histogram(self, column: int) -> bool:
        return not self.is_censored(column) or self.get_bins(column) is not None

    def get_intervals(self, column: int, use_sample: bool = False) -> ObservedIntervals:
        rows = self.point_rows if use_sample else self.rows
        rows = rows.take(~np.isnan(rows.x[column]))
        x = rows.x[column]
        limits = rows.arrays.get(LIMITS, np.array(self.get_limits(column))[:, None])
        lower, upper = np.nextafter(x, -np.inf), x
        if LOWER in rows.arrays:
            is_censored = ~np.isnan(rows.arrays[LOWER][column])
            lower = np.where(is_censored, rows.arrays[LOWER][column], lower)
            upper = np.where(is_censored, rows.arrays[UPPER][column], upper)
        lowest, highest = np.broadcast_to(limits, (2, x.size))
        return ObservedIntervals(lower, upper, rows.counts, np.nextafter(lowest, -np.inf), highest)

    def get_bins(self, column: int) -> Bins | None:
        """Return the bins of `column`, if its data are binned."""
        if not self.is_censored(column) or LIMITS in self.rows.arrays:
            return None
        if column not in self._bins:
            support = self.get_support(column)
            self._bins[column] = detect_bins(
                self.get_intervals(column), support.ends, support.is_discrete
            )
        return self._bins[column]

    @cached_property
    def categorical_columns(self) -> list[int]:
        """The columns for a profile plot. A single binary column gets a histogram instead."""
        has_profiles = self.distribution.d > 1 and not self.distribution.n_slopes
        supports = (LEVELS, BINARY) if has_profiles else (LEVELS,)
        return [j for j in sorted(self._blocks) if self.get_support(j) in supports]

    @cached_property
    def numeric_columns(self) -> list[int]:
        """The non-categorical columns: continuous ones first, then counts."""
        return sorted(
            self._blocks.keys() - self.categorical_columns, key=lambda j: (self.is_discrete(j), j)
        )

    @cached_property
    def continuous_columns(self) -> list[int]:
        return [j for j in self.numeric_columns if not self.is_discrete(j)]

    @property
    def is_plotted_by_default(self) -> bool:
        """Whether one small plot shows the whole fit, so that it is drawn without --plot."""
        if self.distribution.d > 2 or self.categorical_columns:
            return False
        blocks = [block.distribution for block in self.distribution.blocks]
        return not any(
            isinstance(block, HasFiniteOutcomes) and block.count_outcomes() < MIN_OUTCOMES_TO_PLOT
            for block in blocks
        )

    @cached_property
    def _viterbi_path(self) -> ViterbiPath:
        return ViterbiPath(self.result.model, self.result.params, self.result.data)

    def iter_states(self) -> Iterator[tuple[Rows, Array]]:
        """Yield each block of a Markov chain, and its Viterbi states (m,) in display order."""
        ranks = np.argsort(self.result.full_order)
        for block, states in self._viterbi_path.iter_states():
            yield block, ranks[states]

    @cached_property
    def subject_posterior(self) -> tuple[Rows, Array]:
        """The pool's rows with their subjects, and their responsibilities (components, m)."""
        return self._attach_responsibilities(self.result.sampler.pool.rows)

    def _attach_responsibilities(self, rows: Rows) -> tuple[Rows, Array]:
        posterior = EStep(self.result.model, self.result.params).compute_posterior(rows)
        return rows, posterior.resp[0, self.result.full_order]

    @cached_property
    def _point_posterior(self) -> tuple[Rows, Array]:
        if not self.result.plan.spec.schema.is_markov:
            return self._attach_responsibilities(self.result.sampler.get_sample(MAX_POINTS).rows)
        # The sampler's windows lack their neighbors, on which their states depend.
        rng, rate = np.random.default_rng(0), MAX_POINTS / self.result.data.sample_size
        blocks, states = [], []
        for block, block_states in self.iter_states():
            is_drawn = (rng.random(block.size) < rate) & ~np.isnan(block.x).all(0)
            blocks.append(block.take(is_drawn).drop_units())
            states.append(block_states[is_drawn])
        one_hot = np.eye(len(self.result.full_order))[:, np.concatenate(states)]
        return concatenate_rows(blocks), one_hot

    @property
    def point_rows(self) -> Rows:
        """The rows of `points`."""
        return self._point_posterior[0]

    @cached_property
    def points(self) -> PointSample:
        rows, resp = self._point_posterior
        return PointSample(*self.locate_values(rows), rows.counts, resp)

    def locate_values(self, rows: Rows) -> tuple[Array, Array]:
        """Return the plotted values of `rows` and their censoring, as in `PointSample`."""
        if LOWER not in rows.arrays:
            return rows.x, np.full(rows.x.shape, EXACT)
        lower, upper = rows.arrays[LOWER], rows.arrays[UPPER]
        ends = [self.get_support(j).ends for j in range(len(rows.x))]
        lowest, highest = np.array(ends).T[..., None]
        kinds = [np.isnan(lower), upper >= highest, lower <= lowest]
        with np.errstate(invalid="ignore"):
            x = np.select(kinds, [rows.x, lower, upper], (lower + upper) / 2)
        censoring = np.select(kinds, [EXACT, ABOVE, BELOW], BETWEEN)
        return np.where(np.isfinite(x), x, np.nan), censoring

    def _find_denominator(self, column: int) -> str | None:
        names = self.get_block(column).distribution.array_names
        return next((n for n in DENOMINATOR_UNITS if n in names and n in self.rows.arrays), None)

    def get_denominators(self, rows: Rows, column: int) -> Array | float:
        """Return the trials or exposure (m,) that make the counts of `column` comparable, or 1."""
        name = self._find_denominator(column)
        return np.where(rows.arrays[name] > 0, rows.arrays[name], 1) if name else 1.0

    def get_response_label(self, column: int) -> str:
        """Return the name of `column` after division by `get_denominators`."""
        label, name = self.distribution.columns[column], self._find_denominator(column)
        return f"{label} per {DENOMINATOR_UNITS[name]}" if name else label

    def compute_log_joint(
        self, columns: Sequence[int], values: Array, conditions: Mapping[str, float] | None = None
    ) -> Array:
        """Return log(weight * marginal density), (components, m), of `values` in `columns`.

        The other columns are marginalized. `conditions` holds the trials or exposure.
        """
        x = np.full((self.distribution.d, values.shape[1]), np.nan)
        x[list(columns)] = values
        arrays = {name: np.full(x.shape[1], value) for name, value in (conditions or {}).items()}
        low, high = np.array([*map(self.get_limits, range(len(x)))]).T[..., None]
        # Truncation of the other columns also affects each component's observed weight.
        if (is_limited := np.isnan(x) & ((low > -np.inf) | (high < np.inf))).any():
            arrays[LOWER] = np.where(is_limited, np.nextafter(low, -np.inf), np.nan)
            arrays[UPPER] = np.where(is_limited, high, np.nan)
            x = np.where(is_limited, np.clip(0.5, low, high), x)
        with np.errstate(all="ignore"):  # a curve may run past the end of the support
            rows = Rows(x, arrays=arrays, has_missing=len(columns) < len(x))
            joint = self._step.compute_log_joint(rows)[0]
        is_truncated = ((x < low) | (x > high)).any(0)
        return np.where(np.isnan(joint) | is_truncated, -np.inf, joint)[self.result.full_order]

    def has_density(self, column: int, values: Array) -> Array:
        """Return a mask of the `values` that are in the support, and are not point masses."""
        support = self.get_support(column)
        return support.contains(values) & ~np.isin(values, self.get_axis(column).masses)

    def get_point_masses(self, column: int) -> tuple[float, ...]:
        name = self.distribution.columns[column]
        in_block = (mass.value for mass in self.get_block(column).masses if mass.column == name)
        return (*self.result.model.extras.masses, *in_block)

    def get_axis(self, column: int) -> Axis:
        if column not in self._axes:
            self._axes[column] = self._build_axis(column)
        return self._axes[column]

    def _build_axis(self, column: int) -> Axis:
        block = self.get_block(column)
        # An inflated count stays in its bar, since the distribution also gives it probability.
        masses = () if self.is_discrete(column) else self.get_point_masses(column)
        if bins := self.get_bins(column):
            return Axis(float(bins.edges[0]), float(bins.edges[-1]))
        values, counts = count_values(self.rows.x[column], self.rows.counts)
        if self.is_censored(column):  # the axis spans the intervals' ends
            intervals = self.get_intervals(column)
            ends = np.r_[
                np.where(intervals.is_exact, intervals.upper, intervals.lower), intervals.upper
            ]
            is_end = np.isfinite(ends) & (ends >= block.distribution.support.ends[0])
            values, counts = count_values(ends[is_end], np.tile(intervals.counts, 2)[is_end])
        is_kept = ~np.isin(values, masses) & ~self._is_outlier(column, values, masses)
        axis = choose_axis(
            values[is_kept],
            counts[is_kept],
            masses,
            is_count=block.distribution.support is COUNTS,
            is_logged=self.distribution.columns[column] in block.logged,
        )
        is_bounded_count = self.is_discrete(column) and block.distribution.support is not COUNTS
        return axis._replace(is_log=False) if is_bounded_count else axis

    def _is_outlier(self, column: int, values: Array, masses: tuple[float, ...]) -> Array:
        """Return a mask of the outliers in `values`, which would compress the rest of the axis."""
        x, has_noise = self.points.x[column], bool(self.result.model.extras.noise)
        has_heavy_tails = isinstance(self.get_block(column).distribution, HasHeavyTails)
        is_assigned = self.points.assignments < len(self.result.order)
        assigned = x[is_assigned & ~np.isnan(x) & ~np.isin(x, masses)]
        if not ((has_noise or has_heavy_tails) and assigned.size):
            return np.zeros(values.shape, bool)
        tail = TRIMMED_PROPORTION if has_heavy_tails else 0
        low, high = np.quantile(assigned, [tail, 1 - tail], method="nearest")
        margin = OUTLIER_DISTANCE * (high - low)
        return (values < low - margin) | (values > high + margin)

    def compute_component_grids(self, column: int, steps: Array) -> Array:
        """Return positions (k, len(steps)) at `steps` sds from each component's mean position.

        These resolve narrow components, which a uniform grid would miss.
        """
        axis, (x, _, counts, resp) = self.get_axis(column), self.points
        is_used = ~np.isnan(x[column]) & ~np.isin(x[column], axis.masses)
        positions = axis.to_positions(x[column, is_used])
        weights = (resp * counts)[: len(self.result.order), is_used]
        weights = weights / np.maximum(weights.sum(1, keepdims=True), TINY)
        mean = (weights @ positions)[:, None]
        sd = np.sqrt((weights * (positions - mean) ** 2).sum(1, keepdims=True))
        return mean + sd * steps

    def format_axis_label(self, column: int, name: str) -> str:
        axis, notes = self.get_axis(column), []
        if axis.is_log:
            notes.append("log scale")
        elif axis.displaced_masses:
            notes.append("point masses not to scale")
        if np.isfinite(self.get_limits(column)).any():
            notes.append("truncated")
        is_off_scale = axis.is_off_scale(self.rows.get_exact_values()[column])
        if off_scale_count := np.count_nonzero(is_off_scale):
            notes.append(f"{off_scale_count:,} off scale")
        return f"{name} ({', '.join(notes)})" if notes else name
