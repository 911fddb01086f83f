"""--dist auto: selects a family for each numeric column, and zero inflation for counts.

Each column is scored on its own. Every candidate is fitted to it as a small mixture, so that groups
are not mistaken for skew or for overdispersion, and the candidates are compared by BIC.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from emcli.distributions import AUTO
from emcli.distributions.base import COUNTS
from emcli.em.evaluation import Criteria
from emcli.em.loop import BatchedEM, run_to_convergence
from emcli.em.model import Mixture
from emcli.rows import EXPOSURE, LIMITS, LOWER, UPPER, Array, Rows
from emcli.selection.outliers import find_inlier_range
from emcli.selection.plan import make_geometry
from emcli.selection.point_masses import find_frequent_values
from emcli.selection.search.degeneracy import DegeneracyCheck
from emcli.selection.search.initialization import Initializer
from emcli.selection.search.sampling import Sample, Scaling, WeightedRows
from emcli.spec.model import ModelSpec, build_model
from emcli.spec.schema import CensoringSpec, ColumnSpec, DataSchema

# Of the quick fits that compare the candidates.
MAX_COMPONENTS = 3
MAX_PASSES = 20
TOLERANCE = 0.1
MAX_ROWS = 3000  # more would separate the candidates by differences that do not matter

MIN_BIC_GAIN = 10.0  # for a log scale, or for a density in place of counts
MIN_RESIDUAL_VARIANCE = 1e-5  # relative, of a logarithm given the other columns
LARGEST_SMALL_COUNT = 30  # larger integers may be rounded measurements


class _Score(NamedTuple):
    column: ColumnSpec
    bic: float


def select_families(
    spec: ModelSpec, pool: WeightedRows, finds_masses: bool, finds_inflation: bool
) -> ModelSpec:
    """Return `spec` with a family for each AUTO column, and the point masses that it needs."""

    def select(index: int, column: ColumnSpec) -> ColumnSpec:
        if column.distribution == AUTO and column.is_logged:
            return column._replace(distribution="normal")
        if column.distribution == AUTO or (finds_inflation and column.support is COUNTS):
            return _ColumnScorer(spec, pool, index).select(finds_masses, finds_inflation)
        return column

    columns = [select(*item) for item in enumerate(spec.column_specs)]
    for index in _find_dependent_logarithms(spec, columns, pool):
        columns[index] = columns[index]._replace(is_logged=False)
    return spec.replace_columns(columns)


def _find_dependent_logarithms(
    spec: ModelSpec, columns: list[ColumnSpec], pool: WeightedRows
) -> Iterator[int]:
    """Yield the newly logged `columns` whose logarithms are linear in the other normal columns.

    That holds of a square, a ratio, or a column whose logarithm is in the table too.
    """
    normal = [index for index, column in enumerate(columns) if column.distribution == "normal"]
    logged = [i for i in normal if columns[i].is_logged and not spec.column_specs[i].is_logged]
    if not logged or len(normal) < 2:
        return
    x = pool.rows.x[:, :: pool.rows.size // MAX_ROWS + 1]
    is_complete = np.all([~np.isnan(x[i]) & ~np.isin(x[i], columns[i].masses) for i in normal], 0)
    if is_complete.sum() < 2 * len(normal):
        return
    x = x[:, is_complete]

    def standardize(index: int, is_logged: bool) -> Array:
        values = (np.log(x[index]) if is_logged else x[index])[None]
        return Scaling.from_points(values, np.ones(values.size)).standardize(values)[0]

    basis = [standardize(i, columns[i].is_logged) for i in normal if i not in logged]
    for index in logged:
        values = standardize(index, is_logged=True)
        design = np.transpose([np.zeros_like(values), *basis])
        residuals = values - design @ np.linalg.lstsq(design, values)[0]
        if is_dependent := residuals.var() < MIN_RESIDUAL_VARIANCE * values.var():
            yield index
        basis.append(standardize(index, not is_dependent))


class _ColumnScorer:
    """Scores the candidates for one column, without its missing values."""

    def __init__(self, spec: ModelSpec, pool: WeightedRows, index: int) -> None:
        self.spec, self.column = spec, spec.column_specs[index]
        self.has_exposure = EXPOSURE in pool.rows.arrays
        self.is_only_count = self.has_exposure and _find_count_columns(spec, pool) == [index]
        self.is_censored = self.column.name in spec.censored
        arrays = {
            key: pool.rows.arrays[key] for key in pool.rows.arrays.keys() & {EXPOSURE, LIMITS}
        }
        if self.is_censored and LOWER in pool.rows.arrays:
            arrays |= {key: pool.rows.arrays[key][index][None] for key in (LOWER, UPPER)}
        rows = Rows(pool.rows.x[index][None], pool.rows.counts, arrays)
        exact = rows.get_exact_values()[~np.isnan(rows.get_exact_values())]
        self.is_integer = bool(exact.size and COUNTS.contains(exact).all())
        self.limits = spec.schema.fixed_limits
        if self.is_censored and self.is_integer:
            rows, self.limits = _apply_continuity_correction(rows, self.limits)
        self.pool = WeightedRows(rows, pool.raw_counts, pool.is_whole).take(~np.isnan(rows.x[0]))
        self.x = self.pool.rows.x[0]

    def select(self, finds_masses: bool, finds_inflation: bool) -> ColumnSpec:
        column = self.column
        if not self.x.size:
            return column._replace(distribution="normal") if column.distribution == AUTO else column
        may_inflate = bool(
            finds_inflation and (self.pool.rows.get_exact_values() == 0).any() and not column.masses
        )
        if column.distribution != AUTO:
            return self._score_counts([column.distribution], may_inflate).column

        density = self._score_density(finds_masses)
        is_small = self.x.min() <= 1 or self.x.max() <= LARGEST_SMALL_COUNT
        if not (self.is_integer and (is_small or self.has_exposure)):
            return density.column
        counts = self._score_counts(["poisson", "negbin"], may_inflate)
        needs_exposure = self.has_exposure and (is_small or self.is_only_count)
        # At integers a density approximates a probability, so the two can be compared.
        is_density_better = not needs_exposure and density.bic < counts.bic - MIN_BIC_GAIN
        return density.column if is_density_better else counts.column

    def _score_counts(self, families: list[str], may_inflate: bool) -> _Score:
        inflations = [self.column.masses, (0.0,)] if may_inflate else [self.column.masses]
        best = self._score_best(
            self.column._replace(distribution=family, masses=masses)
            for family in families
            for masses in inflations
        )
        if best.column.masses or not may_inflate or self.spec.has_mass_components:
            return best
        # Alone, the column can spend a component on its zeros, but beside others it may not. So
        # zeros that one component cannot explain are inflated, and the joint fit tests that.
        inflated = best.column._replace(masses=(0.0,))
        score_one_component = partial(self._compute_bic, max_components=1)
        return best._replace(column=min(best.column, inflated, key=score_one_component))

    def _score_density(self, finds_masses: bool) -> _Score:
        masses = self.column.masses
        if finds_masses:
            masses = find_frequent_values(self.pool.rows.get_exact_values()[0], self.pool, masses)
        plain = self._score_best([self.column._replace(distribution="normal", masses=masses)])
        if not (self.x[~np.isin(self.x, masses)] > 0).all():
            return plain
        logged = self._score_best([plain.column._replace(is_logged=True)])
        return logged if logged.bic < plain.bic - MIN_BIC_GAIN else plain

    def _score_best(self, candidates: Iterable[ColumnSpec]) -> _Score:
        scores = [_Score(column, self._compute_bic(column)) for column in candidates]
        return min(scores, key=attrgetter("bic"))

    def _compute_bic(self, column: ColumnSpec, max_components: int = MAX_COMPONENTS) -> float:
        """Return the BIC of the best mixture of up to `max_components`."""
        model = build_model(self._make_spec(column))
        sample = Sample(make_geometry(model), self._scored_rows)
        best = np.inf
        for k in range(1, min(max_components, sample.rows.size // 3) + 1):
            bic = _compute_quick_bic(model, k, sample)
            if not bic < best:
                break
            best = bic
        return best

    def _make_spec(self, column: ColumnSpec) -> ModelSpec:
        censoring = CensoringSpec((column.name,) if self.is_censored else (), limits=self.limits)
        return ModelSpec(DataSchema((column,), censoring=censoring), exposure=self.spec.exposure)

    @cached_property
    def _scored_rows(self) -> WeightedRows:
        """The rows without outliers, thinned to evenly spaced quantiles if there are many."""
        rows = self.pool.rows.take(np.argsort(self.x, kind="stable"))
        family = "negbin" if self.x.min() >= 0 else "normal"  # the first tolerates skew
        spec = self._make_spec(ColumnSpec(self.column.name, distribution=family))
        if inlier_range := find_inlier_range(spec, self.pool):
            low, high = inlier_range
            rows = rows.take((low <= rows.x[0]) & (rows.x[0] <= high))
        rows = rows._replace(weights=rows.counts / self.pool.unit_weight)
        if rows.total > MAX_ROWS:
            ranks = (np.arange(MAX_ROWS) + 0.5) * rows.total / MAX_ROWS
            rows = rows.take(np.searchsorted(np.cumsum(rows.counts), ranks))._replace(weights=None)
        rows = rows.merge_duplicates()
        return WeightedRows(rows, rows.counts, is_whole=True)


def _find_count_columns(spec: ModelSpec, pool: WeightedRows) -> list[int]:
    """Return the indices of the columns that are counts, or are AUTO and hold only counts."""
    columns = zip(spec.column_specs, pool.rows.get_exact_values(), strict=True)
    return [
        index
        for index, (column, x) in enumerate(columns)
        if (column.distribution == AUTO or column.support is COUNTS)
        and COUNTS.contains(x[~np.isnan(x)]).all()
    ]


def _apply_continuity_correction(
    rows: Rows, limits: tuple[float, float] | None
) -> tuple[Rows, tuple[float, float] | None]:
    """Move bounds and limits to half-integers, which leaves the same integers within them.

    A density at x stands for (x - 1/2, x + 1/2], and would otherwise overlap the cell `<x`.
    """

    def widen(closed_limits: Array) -> Array:
        return np.array([np.ceil(closed_limits[0]) - 0.5, np.floor(closed_limits[1]) + 0.5])

    arrays = dict(rows.arrays)
    for key in arrays.keys() & {LOWER, UPPER}:
        arrays[key] = np.floor(arrays[key]) + 0.5
    if LIMITS in arrays:
        arrays[LIMITS] = widen(arrays[LIMITS])
    return rows._replace(arrays=arrays), limits and tuple(widen(np.array(limits)).tolist())


def _compute_quick_bic(model: Mixture, k: int, sample: Sample) -> float:
    em = BatchedEM(model, sample.data, Initializer(model, sample).make_quantile_start(k))
    params, objective, _, has_failed = run_to_convergence(em, TOLERANCE, MAX_PASSES)
    # A density narrower than the rounding step would exceed any probability.
    is_too_narrow = DegeneracyCheck(model, sample).find_collapsed_columns(params, 2.0).any()
    if has_failed[0] or (is_too_narrow and k > 1):
        return np.inf
    return Criteria.from_log_likelihood(
        float(objective[0]), model.count_parameters(k), sample.data.n
    ).bic
