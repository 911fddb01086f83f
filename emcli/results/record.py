"""Builds the record of a fit: the JSON, the saved fit, and all that the report is made from."""

import math
from typing import Any, cast

import numpy as np

from emcli.data.prepared import Group, PreparedData
from emcli.em.evaluation import Assessment, Criteria, compute_adjusted_rand_index
from emcli.errors import FitWarning
from emcli.inference.analysis import Analysis
from emcli.inference.goodness_of_fit import Deviance, KuiperDistance
from emcli.io.locations import LineSummary, Locator, split_row_id
from emcli.results.estimates import encode_model, encode_moments, get_uncertainties, to_int_if_whole
from emcli.results.format import (
    FORMAT,
    BoundaryEntry,
    CandidateEntry,
    ClusterEntry,
    ColumnProfile,
    Comparison,
    FailedGroup,
    FitRecord,
    GoodnessOfFit,
    Identity,
    InputSummary,
    LeftOutLines,
    OutcomeEntry,
    QuantileEntry,
    WarningCode,
)
from emcli.results.parameters import to_shared_parameters
from emcli.results.trace import encode_derivation, encode_trace
from emcli.rows import Rows
from emcli.selection import outliers
from emcli.selection.result import FitResult
from emcli.spec.model import ModelSpec
from emcli.spec.schema import ClassColumn, DataSchema
from emcli.text import format_count
lazy from emcli.distributions.combinators.shrunk_block import ShrunkBlock
lazy from emcli.inference.classification import compute_profiles
lazy from emcli.inference.clusters import Clustering, tabulate_clusters
lazy from emcli.inference.importance import compute_column_importance
lazy from emcli.inference.outcomes import DistalOutcome


def _identify_group(prepared: PreparedData, group: Group) -> Identity:
    if prepared.schema.by and group.name is not None:
        return {"format": FORMAT, "by": prepared.schema.by.column, "group": group.name}
    return {"format": FORMAT}


def make_failure_record(prepared: PreparedData, group: Group, error: str) -> FailedGroup:
    return {**_identify_group(prepared, group), "error": error}


def make_fit_record(
    analysis: Analysis, prepared: PreparedData, group: Group, trace: str
) -> FitRecord:
    result = analysis.result
    schema = prepared.schema
    criteria = result.assessment.criteria
    warnings = [*prepared.warnings, *analysis.warnings, *_warn_of_outliers(result)]
    model = encode_model(_identify_group(prepared, group), analysis)
    record: FitRecord = {
        **model,  # type: ignore[typeddict-item]  # mypy asks for the optional keys too
        "n": group.rows if schema.has_units else to_int_if_whole(result.data.n),
        "log_likelihood": criteria.log_likelihood,
        "n_parameters": criteria.n_parameters,
        "aic": criteria.aic,
        "bic": criteria.bic,
        "icl": criteria.icl,
        "converged": result.run.has_converged,
        "iterations": len(result.run.trace) - 1,
        "accelerated": result.plan.accelerate,
        "seed": result.plan.seed,
        "input": _encode_input(prepared, group),
        "selection": _encode_selection(analysis),
        "warnings": [{"code": cast(WarningCode, code), "message": text} for code, text in warnings],
    }
    _add_settings(record, analysis, schema)
    _add_descriptions(record, analysis, schema)
    _add_checks(record, analysis)
    _add_intervals(record, analysis)
    for key, public in get_uncertainties(analysis).items():
        if shared := to_shared_parameters(schema, public, result.order):
            record[key] = shared
    if test := analysis.ratio_tests.get(result.k):
        record["lrt"] = cast(Any, test._asdict())
    if derivation := encode_derivation(analysis):
        record["derivation"] = derivation
    if trace != "none":
        record["trace"] = encode_trace(analysis, with_matrices=trace == "all")
    return record


def _add_settings(record: FitRecord, analysis: Analysis, schema: DataSchema) -> None:
    result = analysis.result
    model = result.model
    if model.has_prior:
        record["log_posterior"] = result.run.end.objective
    if (prior := result.plan.spec.prior) is not None:
        record["prior"] = dict(prior)
    if shrinkage := result.plan.spec.shrinkage:
        fitted = ShrunkBlock(model.distribution).fit_hyperparameters(shrinkage, result.params)
        order = [j for j in result.order if j < result.k]
        record["shrinkage"] = {
            "degrees_of_freedom": shrinkage.df,
            "target": fitted.target[0].tolist(),
            "volumes": fitted.volumes[0, order].tolist(),
            "corrections": shrinkage.corrections[order].tolist(),
        }
    if model.fixed:
        record["fixed"] = [fixed.word for fixed in model.fixed.parameters]
    if schema.weights:
        record["sampling_weights" if schema.has_sampling_weights else "row_weights"] = (
            schema.weights
        )
    if schema.known:
        record["known"] = schema.known.column
    if result.plan.has_choice or analysis.alternatives is not None:
        record["criterion"] = result.plan.criterion
    found = result.search_result
    if found and result.k > 1:
        record["search"] = {
            "starts": found.starts,
            "reached_best": found.reached_best,
            "failed": found.failed,
        }


def _add_descriptions(record: FitRecord, analysis: Analysis, schema: DataSchema) -> None:
    result = analysis.result
    if by_component := encode_moments(result):
        record["moments"] = by_component
    if (entropy := result.assessment.relative_entropy) is not None:
        record["entropy"] = entropy
    if analysis.boundaries:
        record["boundaries"] = [
            {"value": value, "below": analysis.get_label(below), "above": analysis.get_label(above)}
            for value, below, above in analysis.boundaries
        ]
    if result.k > 1 and len(columns := result.plan.spec.columns) > 1:
        scores = compute_column_importance(result).tolist()
        ranked = sorted(zip(columns, scores, strict=True), key=lambda pair: -pair[1])
        record["column_importance"] = [{"column": name, "score": score} for name, score in ranked]
    if analysis.clustering:
        record["clusters"] = _encode_clusters(analysis.clustering, result.order)
    if schema.compare:
        record["compare"] = _encode_comparison(result, schema.compare)
        if analysis.clustering:
            table = tabulate_clusters(result, analysis.clustering)
            record["compare"]["cluster_adjusted_rand_index"] = compute_adjusted_rand_index(table)
    if schema.profiled:
        record["profile"] = _encode_profile(result, schema)


def _encode_clusters(clustering: Clustering, order: list[int]) -> list[ClusterEntry]:
    entries = []
    for index, (components, weight, mode) in enumerate(clustering.clusters):
        numbers = [order.index(component) + 1 for component in components]
        entry = ClusterEntry(components=numbers, weight=weight, mode=mode.tolist())
        if shared := [each.component for each in clustering.shared if index in each.clusters]:
            entry["shared_components"] = sorted(order.index(component) + 1 for component in shared)
        entries.append(entry)
    return entries


def _encode_comparison(result: FitResult, compared: ClassColumn) -> Comparison:
    is_present = result.assessment.cross_table.sum(1) > 0
    table = result.assessment.cross_table[is_present][:, result.full_order]
    return {
        "column": compared.column,
        "classes": [name for name, here in zip(compared.levels, is_present, strict=True) if here],
        "table": [[*map(to_int_if_whole, row)] for row in table.tolist()],
        "adjusted_rand_index": compute_adjusted_rand_index(table),
    }


def _encode_profile(result: FitResult, schema: DataSchema) -> list[ColumnProfile]:
    entries = []
    found = compute_profiles(result, [len(variable.levels) for variable in schema.profiled])
    for variable, table in zip(schema.profiled, found, strict=True):
        means = table if variable.levels else table[:, 0]
        components = means[result.full_order].tolist()
        overall = means[-1].tolist()
        entry: ColumnProfile = {
            "column": variable.name,
            "overall": overall,
            "components": components,
        }
        if variable.levels:
            entry["levels"] = list(variable.levels)
        entries.append(entry)
    return entries


def _encode_input(prepared: PreparedData, group: Group) -> InputSummary:
    reasons = sorted(group.left_out_lines.items(), key=lambda item: item[1].first_row_ids)
    return {
        "rows": group.rows,
        "dropped_rows": group.dropped_rows,
        "empty_cells": group.empty_cells,
        "left_out": [
            {"column": column, "reason": why} for column, why in prepared.excluded_columns.items()
        ],
        "left_out_lines": {
            why: _encode_lines(summary, prepared.locator) for why, summary in reasons
        },
    }


def _encode_lines(summary: LineSummary, locator: Locator) -> LeftOutLines:
    sources, lines = zip(*map(split_row_id, summary.first_row_ids), strict=True)
    entry: LeftOutLines = {"count": summary.total, "lines": list(lines)}
    if len(locator) > 1:
        entry["files"] = [locator[source].name for source in sources]
    return entry


def _add_checks(record: FitRecord, analysis: Analysis) -> None:
    if analysis.goodness:
        record["goodness_of_fit"] = _encode_goodness(analysis.goodness)
    if analysis.residuals:
        record["bivariate_residuals"] = [
            {"columns": list(columns), "statistic": statistic, "df": df}
            for columns, statistic, df, _ in analysis.residuals
        ]
    if analysis.outcomes:
        record["outcomes"] = [*map(_encode_outcome, analysis.outcomes)]
    if analysis.quantiles:
        probabilities, settings, estimands = analysis.quantiles
        record["quantiles"] = [
            QuantileEntry(probability=p, at=at, value=x)
            if at
            else QuantileEntry(probability=p, value=x)
            for p, at, x in zip(probabilities, settings, estimands.values.tolist(), strict=True)
        ]


def _encode_outcome(outcome: DistalOutcome) -> OutcomeEntry:
    column, means, se, statistic, df, p_value = outcome
    entry: OutcomeEntry = {
        "column": column.name,
        "means": (means if column.levels else means[:, 0]).tolist(),
        "se": (se if column.levels else se[:, 0]).tolist(),
        "statistic": statistic,
        "df": df,
        "p_value": p_value,
    }
    if column.levels:
        entry["levels"] = list(column.levels)
    return entry


def _add_intervals(record: FitRecord, analysis: Analysis) -> None:
    """Add the method, and the limits of quantiles and boundaries. Components have their own."""
    if not (intervals := analysis.intervals):
        return
    record["intervals"] = {"level": intervals.level, "method": intervals.method}
    if intervals.replicates:
        record["bootstrap"] = {
            "level": intervals.level,
            "replicates": intervals.replicates,
            "failed": intervals.failed,
        }
    entries: list[QuantileEntry | BoundaryEntry] = [
        *record.get("quantiles", ()),
        *record.get("boundaries", ()),
    ]
    limits = (pair for each in intervals.derived for pair in each.T.tolist())
    for entry, (low, high) in zip(entries, limits, strict=False):
        entry["ci_low"], entry["ci_high"] = low, high


def _encode_goodness(found: KuiperDistance | Deviance) -> GoodnessOfFit:
    if isinstance(found, Deviance):
        n = to_int_if_whole(found.n)
        return {"measure": "g-squared", "statistic": found.g_squared, "df": found.df, "n": n}
    # Fifteen digits undo the step by which a closed end was made an open one.
    low, high = (float(f"{x:.15g}") if math.isfinite(x) else None for x in (found.low, found.high))
    return {
        "measure": "kuiper",
        "statistic": found.distance,
        "threshold": found.threshold,
        "worst_range": {
            "low": low,
            "high": high,
            "scale": found.scale,
            "observed": found.observed,
            "expected": found.expected,
        },
    }


def _encode_selection(analysis: Analysis) -> list[CandidateEntry]:
    """Return an entry for each family if they were ranked, or else for each k and structure."""
    best = analysis.result
    if analysis.alternatives is not None or len(best.candidates) < 2:
        estimates = [best, *(analysis.alternatives or ())]
        return [
            _encode_candidate(fit, fit.k, fit.plan.spec.covariance, fit.assessment)
            for fit in estimates
        ]
    entries = []
    structures = best.plan.structures
    for candidate in sorted(best.candidates, key=lambda c: (c.k, structures.index(c.structure))):
        is_eligible = candidate.is_nondegenerate or candidate is best.candidates[0]
        assessment = candidate.assessment if is_eligible else None
        entry = _encode_candidate(best, candidate.k, candidate.structure, assessment)
        if analysis.ratio_tests and best.plan.ks:
            test = analysis.ratio_tests.get(candidate.k - 1)
            entry["lrt_p_value"] = test.p_value if test else None
        entries.append(entry)
    return entries


def _encode_candidate(
    result: FitResult, k: int, structure: str, assessment: Assessment | None
) -> CandidateEntry:
    """A model whose fits were all degenerate has no `assessment`."""
    k += len(result.model.extras.masses)
    criteria = assessment.criteria._asdict() if assessment else dict.fromkeys(Criteria._fields)
    entry = {
        "k": k,
        "distribution": result.model.distribution.name,
        "covariance": structure if result.plan.spec.has_structure else None,
        **criteria,
        "entropy": assessment and assessment.relative_entropy,
        "smallest_weight": assessment
        and float(assessment.units[:k].min() / assessment.units.sum()),
    }
    return cast(CandidateEntry, entry)


MAX_NAMED_ROWS = 3
MAX_NAMED_CELLS = 4


def _warn_of_outliers(result: FitResult) -> list[FitWarning]:
    has_noise = bool(result.model.extras.noise)
    asked_for_noise = result.plan.noise and not result.plan.is_noise_automatic
    if asked_for_noise or not result.run.has_converged:
        return []
    rows = outliers.find_noise_rows(result) if has_noise else outliers.find_improbable_rows(result)
    if not rows.size or rows.row_ids is None:
        return []
    named = _describe_rows(rows, result.plan.spec)
    if has_noise:
        message = (
            f"Far from all other rows, and so set aside in a noise component: {named}. "
            "Check the data. To fit without noise, pass --no-noise."
        )
    else:
        remedy = "--dist t" if result.model.latent else "--noise or mix --dist t"
        message = (
            f"Far from every component, and so stretching one: {named}. "
            f"No row was dropped. Check the data, or try {remedy}."
        )
    return [FitWarning("outlier", message)]


def _describe_rows(rows: Rows, spec: ModelSpec) -> str:
    """Return the line numbers of the first few `rows`, each with its first few values."""
    assert rows.row_ids is not None
    is_number = [column not in spec.levels for column in spec.columns]
    named = []
    for row_id, x in zip(rows.row_ids[:MAX_NAMED_ROWS].tolist(), rows.x[is_number].T, strict=False):
        numbers = [
            "missing" if np.isnan(value) else f"{value:.15g}" for value in x[:MAX_NAMED_CELLS]
        ]
        if len(x) > MAX_NAMED_CELLS:
            numbers.append("...")
        named.append(f"line {split_row_id(row_id)[1]} ({', '.join(numbers)})")
    more = (
        f" and {format_count(rows.size - len(named), 'more row')}" if rows.size > len(named) else ""
    )
    return ", ".join(named) + more
