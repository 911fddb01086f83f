"""Run the diagnostics, and the inference that `InferenceOptions` requests, on a fit."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from emcli.distributions.parameters import Params
from emcli.errors import EmcliError, FitWarning, Progress
from emcli.inference.batches import map_by_key
from emcli.inference.classification import Boundary, find_decision_boundaries
from emcli.inference.diagnostics import Pair, diagnose_fit, find_duplicate_pairs
from emcli.inference.goodness_of_fit import (
    Deviance,
    KuiperDistance,
    check_goodness_of_fit,
    compute_goodness_of_fit,
)
from emcli.selection.result import FitResult
from emcli.spec.options import DEFAULT_CONFIDENCE, InferenceOptions
from emcli.spec.unsupported import supports_clusters
from emcli.text import format_count
lazy from emcli.inference.clusters import Clustering, find_clusterings
lazy from emcli.inference.confidence_intervals import (
    Intervals,
    compute_analytic_intervals,
    compute_bootstrap_intervals,
    is_small_problem,
)
lazy from emcli.inference.estimands import make_boundary_estimands
lazy from emcli.inference.explanation import Explanation, WorkedEstimate, explain_fit
lazy from emcli.inference.likelihood_ratio import LikelihoodRatioTest, run_likelihood_ratio_tests
lazy from emcli.inference.local_dependence import (
    BivariateResidual,
    check_local_dependence,
    compute_bivariate_residuals,
)
lazy from emcli.inference.outcomes import DistalOutcome, compute_distal_outcomes
lazy from emcli.inference.quantiles import Quantiles, resolve_quantiles
lazy from emcli.inference.standard_errors import compute_standard_errors


class Analysis(NamedTuple):
    result: FitResult
    alternatives: Sequence[FitResult] | None  # fits of the other distributions, under --dist all
    warnings: list[FitWarning]
    boundaries: list[Boundary]
    se: Params | None = None
    intervals: "Intervals | None" = None  # whose `derived` are the quantiles, then the boundaries
    ratio_tests: "Mapping[int, LikelihoodRatioTest]" = MappingProxyType({})  # by the null model's k
    explanation: "Explanation | WorkedEstimate | None" = None
    goodness: KuiperDistance | Deviance | None = None
    quantiles: "Quantiles | None" = None
    residuals: "Sequence[BivariateResidual]" = ()
    outcomes: "Sequence[DistalOutcome]" = ()
    names: tuple[str, ...] = ()  # of --names
    clustering: "Clustering | None" = None  # if there are fewer modes than components

    def get_label(self, index: int) -> int | str:
        """Return the number or name under which the component `index` is reported."""
        label = self.result.get_label(index)
        return self.names[label - 1] if self.names and isinstance(label, int) else label


class Geometry(NamedTuple):
    """How the components of a fit lie relative to each other."""

    duplicates: Pair | None
    boundaries: list[Boundary]
    clustering: "Clustering | None"


def compute_geometries(results: Sequence[FitResult]) -> list[Geometry]:
    """Return each fit's geometry, which is computed in batches and does not depend on them."""
    clusterings = map_by_key(_find_merged_clusters, results, _has_clusters)
    duplicates, boundaries = find_duplicate_pairs(results), find_decision_boundaries(results)
    return [*map(Geometry, duplicates, boundaries, clusterings, strict=True)]


def _has_clusters(result: FitResult) -> bool:
    return result.k > 1 and supports_clusters(result.plan.spec)


def _find_merged_clusters(results: list[FitResult]) -> "list[Clustering | None]":
    """Return the clustering of each fit that has fewer modes than components."""
    if not _has_clusters(results[0]):
        return [None] * len(results)
    clusterings = find_clusterings([(each.model, each.params, each.order) for each in results])
    return [
        clustering if len(clustering.clusters) < len(result.order) else None
        for result, clustering in zip(results, clusterings, strict=True)
    ]


def analyze_fit(
    result: FitResult,
    geometry: Geometry,
    alternatives: Sequence[FitResult] | None,
    inference: InferenceOptions,
    progress: Progress,
) -> Analysis:
    """Diagnose `result`, and compute the results that `inference` requests."""
    result, warnings = diagnose_fit(result, geometry.duplicates)
    goodness = compute_goodness_of_fit(result)
    warnings += check_goodness_of_fit(result, goodness)
    _, boundaries, clustering = geometry
    analysis = Analysis(
        result, alternatives, warnings, boundaries, goodness=goodness, clustering=clustering
    )
    is_conditional = result.plan.spec.design or result.model.latent
    if result.k > 1 and result.model.distribution.d > 1 and not is_conditional:
        analysis = analysis._replace(residuals=compute_bivariate_residuals(result))
        warnings += check_local_dependence(analysis.residuals)
    if inference.names:
        analysis = analysis._replace(names=_check_names(inference.names, len(result.order)))
    if inference.quantiles:
        quantiles = resolve_quantiles(result, inference.quantiles, inference.at)
        analysis = analysis._replace(quantiles=quantiles)
    if inference.se or inference.bootstrap:
        analysis = _add_uncertainty(analysis, inference, progress)
    if result.plan.spec.schema.outcomes:
        analysis = analysis._replace(outcomes=compute_distal_outcomes(result))
    if inference.lrt:
        tests = run_likelihood_ratio_tests(result, inference.lrt, progress)
        analysis = analysis._replace(ratio_tests=tests)
    if inference.explain:
        analysis = analysis._replace(explanation=explain_fit(result, progress))
    return analysis


def _check_names(names: tuple[str, ...], k: int) -> tuple[str, ...]:
    if len(names) != k:
        raise EmcliError(
            f"--names gives {format_count(len(names), 'name')}, and the fit has "
            f"{format_count(k, 'component')}. Give one name for each, or set -k."
        )
    return names


def _add_uncertainty(
    analysis: Analysis, inference: InferenceOptions, progress: Progress
) -> Analysis:
    """Add standard errors and intervals. `mle` alone gives intervals only for quantiles."""
    result, level = analysis.result, inference.confidence
    derived = [analysis.quantiles.estimands] if analysis.quantiles else []
    if level and analysis.boundaries:
        derived.append(make_boundary_estimands(result, analysis.boundaries))
    needs_coordinates = bool(derived or (level and is_small_problem(result)))
    codes = {warning.code for warning in analysis.warnings}
    errors = compute_standard_errors(result, codes, needs_coordinates, progress)
    if inference.se or errors.are_available:
        analysis.warnings.extend(errors.warnings)
    intervals = None
    if level and inference.bootstrap:
        count = inference.bootstrap
        intervals = compute_bootstrap_intervals(result, errors, derived, level, count, progress)
    elif level or derived:
        intervals = compute_analytic_intervals(
            result, errors, derived, level or DEFAULT_CONFIDENCE, includes_parameters=bool(level)
        )
    return analysis._replace(se=errors.se if inference.se else None, intervals=intervals)
