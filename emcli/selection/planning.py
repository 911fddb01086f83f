"""Resolves the options and the prepared data into a `ModelSpec`, and a `Plan` for each group."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from emcli.data.prepared import Group, PreparedData
from emcli.distributions import AUTO, SHRINKAGE, STRUCTURES, get_family
from emcli.distributions.base import COUNTS
from emcli.distributions.capabilities import HasCovarianceStructure
from emcli.em.convergence import MAX_ITERATIONS, StoppingRule
from emcli.em.model import MAX_PARAMETER_FLOATS
from emcli.em.weights import INITIAL_PROBABILITIES, TRANSITIONS
from emcli.errors import UsageError
from emcli.rows import EXPOSURE, TRIALS, Rows, concatenate_rows
from emcli.selection.given_start import resolve_fixed, resolve_start
from emcli.selection.plan import Plan
from emcli.selection.search.sampling import WeightedRows, draw_pool
from emcli.spec.fitted import FittedModel
from emcli.spec.model import ModelSpec
from emcli.spec.options import MAX_COMPONENTS, FitOptions
from emcli.spec.unsupported import check_spec, supports_shrinkage
from emcli.text import format_count, format_list
lazy from emcli.data.covariates import add_designs
lazy from emcli.selection.families import select_families

DEFAULT_KS = {"mle": range(1, 2), "coins": range(2, 3)}
# An M-step for these costs d times as much as for the others.
ROTATED = ("EVE", "VVE", "EEV", "VEV")
MAX_ROTATED_COLUMNS = 30
DIAGONAL = tuple(code for code in STRUCTURES if code.endswith("I"))
MIN_SHRUNK_ROWS_PER_COLUMN = 2  # with fewer, even the one target matrix is mostly noise
MAX_POOLED_GROUPS = 200  # from whose rows the columns' families are selected


class Planner:
    """Resolves once what all groups share, so that their fits can be compared."""

    def __init__(self, options: FitOptions, prepared: PreparedData, saved: FittedModel | None):
        """`saved` is the fit in --init, if any."""
        self.options, self.saved = options, saved
        spec = _resolve_spec(options, prepared)
        is_structure_open = options.model.dist.default == AUTO and not options.model.covariance
        if saved:
            is_full = saved.spec.covariance == SHRINKAGE and not supports_shrinkage(spec, options)
            spec = replace(
                spec,
                covariance="full" if is_full else saved.spec.covariance,
                is_noise_weight_constant=saved.spec.is_noise_weight_constant,
                has_masses_by_component=saved.spec.has_masses_by_component,
            )
        elif is_structure_open and spec.find_dependent_columns():
            spec = replace(spec, covariance="diag")
        check_spec(spec, options, options.model.covariance or [spec.covariance])
        if unlogged := sorted(set(spec.logged) - set(spec.find_columns(HasCovarianceStructure))):
            raise UsageError(
                f"--log is for normal and t columns, which {format_list(unlogged)} is not."
            )
        self.start = resolve_start(options.start, spec, saved)
        if saved:
            pairs = zip(spec.column_specs, saved.spec.column_specs, strict=True)
            spec = spec.replace_columns(new._replace(masses=old.masses) for new, old in pairs)
            chain = (saved.params.get(key, 1) for key in (TRANSITIONS, INITIAL_PROBABILITIES))
            spec = replace(spec, zero_count=sum(int(np.sum(p == 0)) for p in chain))
        self.spec = replace(spec, fixed=resolve_fixed(options, spec, self.start, saved))
        self.class_names = spec.schema.known.levels if spec.schema.known else ()
        self.ks = self._resolve_ks()
        # Subjects or states may explain the overdispersion that a column shows on its own.
        is_open = spec.schema.has_units and not (spec.schema.by or saved or options.model.fix)
        self.may_be_poisson = tuple(
            given.name
            for given in prepared.schema.column_specs
            if is_open and (given.distribution, spec.families[given.name]) == (AUTO, "negbin")
        )

    def make_plan(self, group: Group) -> Plan:
        model, run = self.options.model, self.options.run
        accelerate = run.accelerate
        if accelerate is None:
            accelerate = not (self.start or self.options.inference.explain)
        max_iter = MAX_ITERATIONS if run.max_iter is None else run.max_iter
        spec = replace(self.spec, trials=self._get_max_trials(group))
        if spec.schema.exposure and spec.schema.by:
            spec = replace(spec, exposure=_compute_mean_exposure([group]))
        structures = self._resolve_structures(group)
        return Plan(
            add_designs(spec, group.data) if spec.has_covariates else spec,
            self.ks,
            structures,
            has_default_structures=not (model.covariance or self.start),
            tries_every_structure=bool(model.covariance and self.ks),
            criterion=model.criterion or ("evidence" if SHRINKAGE in structures else "bic"),
            detects_masses=self.options.detects_masses,
            may_be_poisson=self.may_be_poisson,
            noise=self._resolve_noise(),
            cure=self._resolve_cure(),
            prior=model.prior,
            class_names=self.class_names,
            start=self.start,
            starts=run.starts,
            rule=StoppingRule(run.stop, run.tol, max_iter),
            accelerate=accelerate,
            seed=run.seed,
        )

    def _resolve_ks(self) -> range | None:
        """Return the numbers of components to try. None continues while the criterion improves."""
        requested, class_count = self.options.model.k, len(self.class_names)
        ks = None if requested == "auto" else requested or DEFAULT_KS.get(self.options.command)
        if start := self.start:
            if requested and ks != range(start.k, start.k + 1):
                raise UsageError(
                    f"The start has {format_count(start.k, 'component')}, but -k differs. "
                    "Leave -k out."
                )
            if len(self.options.model.covariance) > 1:
                raise UsageError("A given start is for one model. Give one --covariance.")
            ks = range(start.k, start.k + 1)
        elif ks and not requested and class_count > ks.start:
            ks = range(class_count, class_count + 1)
        if ks and ks[-1] > MAX_COMPONENTS:
            raise UsageError(f"-k {ks[-1]} is above the limit, {MAX_COMPONENTS}.")
        if ks and ks[-1] < class_count:
            raise UsageError(
                f"--known names {class_count} classes, so k must be {class_count} to "
                f"{MAX_COMPONENTS}."
            )
        return ks

    def _resolve_structures(self, group: Group) -> tuple[str, ...]:
        """Return the given structures, or the default ones for this group's rows."""
        given, default = self.options.model.covariance, self.spec.covariance
        d = len(self.spec.find_columns(HasCovarianceStructure))
        if given == STRUCTURES and d == 1:
            return ("tied", "full")  # in one column, the 14 reduce to these two
        if given:
            return given
        if self.saved or d < 2 or (self.ks and len(self.ks) == 1):
            return (default,)
        has_too_few_rows = group.data.size <= d and not self.options.model.prior
        has_too_many_columns = 4 * d**2 > MAX_PARAMETER_FLOATS
        if default == "diag" or has_too_few_rows or has_too_many_columns:  # for correlations
            return DIAGONAL
        is_criterion_open = self.options.model.criterion in (None, "evidence")
        has_enough_rows = group.data.size > MIN_SHRUNK_ROWS_PER_COLUMN * d
        if self.spec.schema.has_units:
            return ("full", "tied", "diag")
        if is_criterion_open and has_enough_rows and self._supports_shrinkage:
            return (SHRINKAGE,)
        if d > MAX_ROTATED_COLUMNS:
            return tuple(code for code in STRUCTURES if code not in ROTATED)
        return STRUCTURES

    @cached_property
    def _supports_shrinkage(self) -> bool:
        return supports_shrinkage(self.spec, self.options)

    def _resolve_noise(self) -> bool | None:
        """Return whether the model has noise. None makes it a candidate."""
        options = self.options
        if options.model.noise is not None:
            return options.model.noise
        if self.saved:
            return self.saved.spec.noise_range is not None
        is_free_search = options.is_mixture and not (self.start or options.model.fix)
        is_free_search &= not self.spec.schema.has_units
        has_density = any(not get_family(b.family).support.is_discrete for b in self.spec.blocks)
        return None if is_free_search and has_density else False

    def _resolve_cure(self) -> bool | None:
        """Return whether the model has a cure fraction. None makes it a candidate."""
        model, censoring = self.options.model, self.spec.schema.censoring
        if model.cure is not None:
            return model.cure
        if self.saved:
            return self.saved.spec.has_cure
        is_k_chosen = self.ks is None or len(self.ks) > 1
        is_binned = censoring.class_gaps or censoring.bin_width  # whose top class may be open
        is_candidate = is_k_chosen and censoring.columns and len(self.spec.columns) == 1
        is_candidate = is_candidate and not self.spec.schema.has_units
        return None if is_candidate and not (is_binned or model.fix or self.class_names) else False

    def _get_max_trials(self, group: Group) -> float:
        if isinstance(trials := self.spec.schema.trials, float | int):
            return trials
        if not any(column.counts_successes for column in self.spec.column_specs):
            return 1.0
        return max([1.0, *group.data.map_blocks(_get_max_trials)])


def _resolve_spec(options: FitOptions, prepared: PreparedData) -> ModelSpec:
    """Return the spec with its mean exposure, each column's family, and any zero inflation."""
    # A point mass that was a component of its own would say nothing of its rows' known classes.
    spec = ModelSpec(prepared.schema, has_masses_by_component=bool(prepared.schema.known))
    groups = [group for group in prepared.groups if group.rows]
    if spec.schema.exposure:
        spec = replace(spec, exposure=_compute_mean_exposure(groups))

    # In one column with a given k, a component of rate 0 can do what inflation would.
    column_count = len(spec.columns)
    has_one_k = isinstance(options.model.k, range) and len(options.model.k) == 1
    is_k_given = has_one_k or not options.is_mixture
    finds_inflation = options.detects_masses and not (spec.has_mass_components and is_k_given)
    has_counts = any(column.support is COUNTS for column in spec.column_specs)
    if AUTO not in spec.families.values() and not (finds_inflation and has_counts):
        return spec
    pool = _draw_common_pool(groups, column_count, options.run.seed)
    finds_masses = options.detects_masses and (options.is_mixture or column_count > 1)
    return select_families(spec, pool, finds_masses, finds_inflation)


def _compute_mean_exposure(groups: list[Group]) -> float:
    total = sum(sum(group.data.map_blocks(_sum_exposure)) for group in groups)
    return total / sum(group.data.n for group in groups)


def _draw_common_pool(groups: list[Group], column_count: int, seed: int) -> WeightedRows:
    """Return a sample of the rows of evenly spaced groups."""
    selected = groups[:: math.ceil(len(groups) / MAX_POOLED_GROUPS)]
    pools = [draw_pool(group.data, column_count * len(selected), seed) for group in selected]
    rows = concatenate_rows([pool.rows.drop_units() for pool in pools])
    raw_counts = np.concatenate([pool.raw_counts for pool in pools])
    return WeightedRows(rows, raw_counts, all(pool.is_whole for pool in pools))


def _get_max_trials(rows: Rows) -> float:
    return float(rows.arrays[TRIALS].max()) if TRIALS in rows.arrays else 1.0


def _sum_exposure(rows: Rows) -> float:
    return float(rows.arrays[EXPOSURE] @ rows.counts)
