"""Fit warnings. Each message gives the symptom, its cause and a remedy."""

from collections.abc import Iterator, Sequence

import numpy as np

from emcli.distributions.capabilities import HasFiniteOutcomes, HasScale, find_blocks
from emcli.distributions.parameters import TINY, concatenate_batches
from emcli.em.estep import EStep, compute_stack_log_joint
from emcli.errors import FitWarning
from emcli.inference.batches import get_batch_key, map_by_key
from emcli.rows import Array
from emcli.selection.result import FitResult
from emcli.selection.search.degeneracy import DegeneracyCheck
from emcli.selection.validation import find_collapsing_column
from emcli.text import format_count
lazy from emcli.em.stack import Stack
lazy from emcli.inference.identifiability import (
    check_censored_components,
    check_separation,
    check_truncation_boundary,
)
lazy from emcli.selection.search.budget import SearchBudget
lazy from emcli.selection.search.halving import run_successive_halving
lazy from emcli.selection.search.initialization import Initializer
lazy from emcli.selection.search.moves import SplitMergeMoves

type Pair = tuple[int, int]


def diagnose_fit(result: FitResult, duplicates: Pair | None) -> tuple[FitResult, list[FitWarning]]:
    """Return `result` and its warnings. A fit at a saddle point is marked as not converged.

    `duplicates` is its entry of `find_duplicate_pairs`.
    """
    warnings = [*_check_identifiability(result)] or [*_check_duplicates(result, duplicates)]
    is_saddle = any(warning.code == "saddle" for warning in warnings)
    if is_saddle and result.plan.rule.stop == "auto":
        result = result._replace(run=result.run._replace(has_converged=False))
    else:
        warnings += _check_convergence(result)
    if result.k > 1 and result.plan.spec.censored:
        warnings += check_censored_components(result)
    if result.model.truncation and not result.model.has_prior:
        warnings += check_truncation_boundary(result)
    if result.plan.spec.has_covariates:
        warnings += check_separation(result)
    for check in (
        _check_degeneracy,
        _check_point_masses,
        _check_empty_components,
        _check_rejected_fits,
        _check_stability,
        _check_k_limit,
        _check_weight_sum,
    ):
        warnings += check(result)
    return result, warnings


def _check_identifiability(result: FitResult) -> Iterator[FitWarning]:
    distribution = result.model.distribution
    parameter_count = result.assessment.criteria.n_parameters
    finite = list(find_blocks(HasFiniteOutcomes, distribution))
    if len(finite) < len(distribution.blocks) or result.plan.class_names:
        return
    if result.plan.spec.has_covariates or result.model.latent:  # either adds outcomes
        return
    if parameter_count >= np.prod([part.count_outcomes() for _, part in finite]):
        block, first = finite[0]
        params = block.extract_params(result.params) | {"weight": result.params["weight"]}
        cause = first.explain_nonidentifiability(params, parameter_count)
        yield FitWarning("not-identifiable", f"The model is not identifiable: {cause}")


def _check_convergence(result: FitResult) -> Iterator[FitWarning]:
    rule = result.plan.rule
    if not result.run.has_converged and rule.tol != 0:
        hint = "" if result.plan.accelerate else " or add --accelerate"
        yield FitWarning(
            "not-converged",
            f"EM did not converge in {format_count(rule.max_iter, 'iteration')}, so the estimates "
            f"are not final. Raise --max-iter{hint}.",
        )


def _check_degeneracy(result: FitResult) -> Iterator[FitWarning]:
    pool, search = result.sampler.pool, result.search_result
    check = DegeneracyCheck(result.model, pool)
    if not check.blocks or any(_check_empty_components(result)):
        return
    if search and search.best:
        is_nondegenerate = search.best.is_nondegenerate
    else:
        is_nondegenerate = not result.run.has_converged or bool(
            check.is_nondegenerate(result.params, pool)[0]
        )
    if not is_nondegenerate:
        column = find_collapsing_column(result.model, search.collapse_counts) if search else None
        location = f" in '{column}'" if column else ""
        remedy = "no start found a fit without one. Try" if search else "try another start or"
        yield FitWarning(
            "spike",
            f"A component is degenerate: it has so few rows, or so small a variance{location}, "
            f"that it may be an artifact of sampling or rounding; {remedy} a smaller -k.",
        )


def _check_point_masses(result: FitResult) -> Iterator[FitWarning]:
    if result.model.distribution.is_discrete or not result.plan.detects_masses:
        return
    for index, value in enumerate(result.model.extras.masses, result.k):
        rows = format_count(round(result.assessment.rows[index]), "row")
        yield FitWarning(
            "point-mass",
            f"{rows} are exactly {value:.15g}, "
            f"far more than rounding explains, so component {result.get_label(index)} is a point "
            f"mass. If {value:.15g} is a missing-value code, pass --na-value={value:.15g}.",
        )


def _check_empty_components(result: FitResult) -> Iterator[FitWarning]:
    for index in result.order:
        if result.assessment.rows[index] < min(1e-6 * result.data.n, 0.01):
            yield FitWarning(
                "empty-component",
                f"Component {result.get_label(index)} is empty, so its parameters are undefined. "
                "Try a smaller -k, or a start nearer the data.",
            )


def _check_rejected_fits(result: FitResult) -> Iterator[FitWarning]:
    larger = [candidate for candidate in result.candidates if candidate.k == result.k + 1]
    if not larger or any(candidate.is_nondegenerate for candidate in larger):
        return
    collapses = sum(candidate.search_result.collapse_counts for candidate in larger)
    criterion = result.plan.criterion
    scores = [c.assessment.criteria.get_value(criterion) for c in larger if c.assessment]
    may_be_better = np.any(collapses) or min(scores, default=np.inf) < result.score
    if may_be_better and (column := _find_most_tied_column(result, collapses)):
        yield FitWarning(
            "rejected-fits",
            f"With k = {len(result.order) + 1}, every fit had a degenerate component on a few "
            f"tied or close values of '{column}', so k may be underestimated. Try "
            "--masses, --covariance tied, mix with its default --dist, or --exclude.",
        )


def _find_most_tied_column(result: FitResult, collapses: np.ndarray | int) -> str | None:
    """Return the column with the most collapsed runs, and then the fewest distinct values."""
    sample = result.sampler.get_sample()
    keys = np.broadcast_to(collapses, len(sample.points)), -sample.value_codes.max(1)
    by_column = {
        column: (keys[0][j], keys[1][j])
        for block, _ in find_blocks(HasScale, result.model.distribution)
        for j, column in enumerate(block.distribution.columns, block.span.start)
    }
    return max(by_column, key=by_column.__getitem__, default=None)


def _check_stability(result: FitResult) -> Iterator[FitWarning]:
    if not result.search_outcome.is_stable:
        yield FitWarning(
            "unstable",
            "Independent searches reached different local optima, so the result may depend on "
            "--seed. Try more --starts, fewer "
            "columns, a smaller -k, or a simpler --covariance.",
        )


def _check_k_limit(result: FitResult) -> Iterator[FitWarning]:
    ks = result.plan.ks
    if ks and len(ks) > 1 and len(result.order) == ks[-1]:
        yield FitWarning(
            "k-at-limit",
            f"The best k is the largest tried, {ks[-1]}, so a larger one may be better. "
            "Widen the range, or use -k auto.",
        )
    elif result.search_outcome.is_at_limit:
        k = len(result.order)
        yield FitWarning(
            "k-at-limit",
            f"The search stopped at k = {k}, where more components gained little for their cost. "
            f"The data may have no distinct number of groups. To go on, try -k {k}-{2 * k}.",
        )


def _check_weight_sum(result: FitResult) -> Iterator[FitWarning]:
    data = result.data
    if result.plan.spec.schema.frequencies and data.n < data.size / 2:
        yield FitWarning(
            "small-weights",
            f"The weights of {format_count(data.size, 'row')} sum to only {data.n:.4g}, which "
            "the criteria and standard errors use as the sample size. If they are proportions, "
            "scale them to sum to the number of observations, or pass them to --sampling-weights.",
        )


DUPLICATE_TOLERANCE = 0.01  # in the responsibility-weighted mean |log-density difference|
MAX_COMPARED_ROWS = 200


def _check_duplicates(result: FitResult, duplicates: Pair | None) -> Iterator[FitWarning]:
    if not duplicates or not result.run.has_converged or result.plan.class_names:
        return
    pair = "Components {} and {}".format(*sorted(result.order.index(j) + 1 for j in duplicates))
    if _is_saddle(result, duplicates[1]):
        yield FitWarning(
            "saddle",
            f"{pair} are identical, and EM cannot separate them: this is a saddle point, not a "
            "maximum. Start them further apart, or omit the initial values.",
        )
    else:
        yield FitWarning(
            "redundant", f"{pair} are identical, so one is redundant. Try a smaller -k."
        )


def _is_saddle(result: FitResult, component: int) -> bool:
    """Return whether separating `component` from its duplicate increases the likelihood.

    The search escapes saddle points, so only a user-supplied start can end at one.
    """
    if not result.plan.start or result.model.fixed:
        return False
    return _is_improved_by_restart(result, component)


def find_duplicate_pairs(results: Sequence[FitResult]) -> list[Pair | None]:
    """Return each fit's two most similar components, if they are nearly identical."""
    return map_by_key(_find_duplicates_in_batch, results, get_batch_key)


def _find_duplicates_in_batch(results: list[FitResult]) -> list[Pair | None]:
    if (k := results[0].k) < 2:
        return [None] * len(results)
    joint, is_compared = _compute_log_joints(results)
    joint = np.where(is_compared[:, None], joint, 0)
    log_density = joint - np.log([result.params["weight"][0, :k, None] for result in results])
    resp = np.exp(joint - joint.max(1, keepdims=True))
    resp /= resp.sum(1, keepdims=True)
    first, second = np.triu_indices(k, 1)
    # Distant rows would make any two differ, so each row counts by its responsibilities.
    weights = (resp[:, first] + resp[:, second] + TINY) * is_compared[:, None]
    differences = np.abs(log_density[:, first] - log_density[:, second])
    distances = np.vecdot(differences, weights) / weights.sum(-1)  # (b, pairs)
    return [
        (int(first[pair]), int(second[pair])) if distance < DUPLICATE_TOLERANCE else None
        for pair, distance in zip(distances.argmin(1), distances.min(1), strict=True)
    ]


def _compute_log_joints(results: list[FitResult]) -> tuple[Array, Array]:
    """Return log(weight * density) (b, k, m) of each fit's rows, and a mask (b, m) of the valid."""
    first, samples = results[0], [result.sampler.get_sample() for result in results]
    params = concatenate_batches([result.params for result in results])
    if first.search_outcome.is_stacked:
        centers = np.array([sample.scaling.mean for sample in samples])
        stack = Stack.from_rows(first.model.distribution, [s.rows for s in samples], centers)
        return compute_stack_log_joint(first.model, params, stack), stack.weights > 0
    rows = samples[0].rows
    subsample = rows.take(slice(None, None, rows.size // MAX_COMPARED_ROWS + 1)).drop_units()
    joint = EStep(first.model, params).compute_log_joint(subsample)[:, : first.k]
    return joint, np.isfinite(joint).all(1)


def _is_improved_by_restart(result: FitResult, component: int) -> bool:
    """Return whether reinitializing `component` increases the objective."""
    sample, params = result.sampler.get_sample(), result.params
    check = DegeneracyCheck(result.model, sample)
    moves = SplitMergeMoves(Initializer(result.model, sample), np.random.default_rng(0))
    starts = moves.add_component(params, 12, without=component)
    restarted = run_successive_halving(check, sample, starts, 2, SearchBudget()).optima
    current = run_successive_halving(check, sample, params, 1, SearchBudget(passes=1)).optima
    margin = sample.optimum_tolerance
    return bool(restarted and current and restarted[0].objective > current[0].objective + margin)
