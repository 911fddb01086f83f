"""What --explain prints: the E-steps and M-steps of a mixture, or the derivation of an MLE."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from emcli.distributions.capabilities import Derivation, HasExplanation, HasPrior, find_blocks
from emcli.distributions.parameters import Params
from emcli.em.estep import EStep, e_step
from emcli.em.evaluation import JensenBound, compute_jensen_bound
from emcli.em.weights import INITIAL_PROBABILITIES, TRANSITIONS
from emcli.errors import Progress
from emcli.rows import STEP, TRIALS, Array, Rows
from emcli.selection.result import FitResult

WORKED_ITERATIONS = 3
WORKED_ROWS = 12
MAX_UNIT_ROWS = 40  # of the first subject or sequence, which is then shown whole


class Recursions(NamedTuple):
    """The forward and backward variables (states, m). Scaled, the forward ones sum to 1."""

    forward: Array
    backward: Array
    are_scaled: bool


class WorkedStep(NamedTuple):
    densities: Array  # (components, m), for the displayed rows
    resp: Array
    recursions: Recursions | None  # of a Markov chain
    sums: Params  # M-step sums by name; "weight" is the sum of the responsibilities


class Explanation(NamedTuple):
    bounds: list[JensenBound]  # from iteration 1
    rows: Rows
    worked_steps: list[WorkedStep]  # the first WORKED_ITERATIONS iterations
    formulas: str


class WorkedEstimate(NamedTuple):
    derivation: Derivation
    sums: Params  # at the estimate, by name; "weight" is n


def explain_fit(result: FitResult, progress: Progress) -> Explanation | WorkedEstimate:
    """Derive the estimates if nothing is latent, and otherwise show EM's steps."""
    model, spec = result.model, result.plan.spec
    has_latent_values = result.params["weight"].size > 1 or result.sampler.pool.has_missing
    is_modified = model.has_prior or model.fixed or spec.logged or spec.masses or model.latent
    family = model.distribution.blocks[0].distribution
    if not (has_latent_values or is_modified or len(spec.blocks) > 1):
        assert isinstance(family, HasExplanation)
        if derivation := family.get_derivation():
            sums = _compute_sums(result, result.params)
            return WorkedEstimate(derivation, {k.replace(" r ", " "): v for k, v in sums.items()})
    return _explain_iterations(result, progress)


def _explain_iterations(result: FitResult, progress: Progress) -> Explanation:
    states, bounds = [state.params for state in result.run.trace], list[JensenBound]()
    for before, after in () if result.model.latent else pairwise(states):
        progress("Computing Q", len(bounds) / len(states))
        bounds.append(compute_jensen_bound(result.model, result.data, before, after))
    rows = _select_displayed_rows(result)
    steps = [
        _compute_worked_step(result, params, rows) for params in states[:-1][:WORKED_ITERATIONS]
    ]
    return Explanation(bounds, rows, steps, _format_formulas(result))


def _compute_worked_step(result: FitResult, params: Params, rows: Rows) -> WorkedStep:
    step = EStep(result.model, params)
    densities = np.exp(step.compute_log_joint(rows.drop_units())[0]) / params["weight"].T
    # Dependent rows are the first ones of a block, and their posteriors depend on the others.
    context = next(result.data.map_blocks(Rows.merge_duplicates)) if rows.has_units else rows
    resp = step.bind(result.data).compute_posterior(context).resp[0, :, : rows.size]
    recursions = None
    if TRANSITIONS in params:
        is_whole = context.size == rows.size or context.arrays[STEP][rows.size] == 0
        recursions = _compute_recursions(params, densities, None if is_whole else resp)
    return WorkedStep(densities, resp, recursions, _compute_sums(result, params))


def _compute_recursions(params: Params, densities: Array, resp: Array | None) -> Recursions:
    """Return the textbook's variables or, given `resp` for part of a sequence, scaled ones."""
    transitions = params[TRANSITIONS][0]
    forward = [params[INITIAL_PROBABILITIES][0] * densities[:, 0]]
    for density in densities.T[1:]:
        forward.append(forward[-1] @ transitions * density)
    if resp is not None:
        filtered = np.transpose(forward) / np.sum(forward, 1)
        return Recursions(filtered, resp / filtered, True)
    backward = [np.ones(len(transitions))]
    for density in densities.T[:0:-1]:
        backward.append(transitions @ (density * backward[-1]))
    return Recursions(np.transpose(forward), np.transpose(backward[::-1]), False)


def _compute_sums(result: FitResult, params: Params) -> Params:
    stats = result.model.fixed.add_masks(e_step(result.model, params, result.data))
    sums = {"weight": stats["count" if result.model.latent else "expected_rows"]}
    sums |= {key: stats[key] for key in stats.keys() & {TRANSITIONS, INITIAL_PROBABILITIES}}
    for block, distribution in find_blocks(HasExplanation, result.model.distribution):
        sums |= block.add_prefix(
            distribution.get_explained_sums(
                block.extract_params(params), block.extract_params(stats)
            )
        )
    return sums


def _format_formulas(result: FitResult) -> str:
    model, formulas = result.model, []
    of_weights = (
        "weight = the mean of r over the subjects" if model.latent else "weight = sum r / n"
    )
    if result.plan.spec.schema.is_markov:
        of_weights = "a transition's probability = its expected count / its row's total"
    formulas.append("weights held fixed" if "weight" in model.fixed else of_weights)
    for _, distribution in find_blocks(HasExplanation, model.distribution):
        for name, formula in distribution.formulas.items():
            formulas.append(f"{name} held fixed" if name in model.fixed else formula)
    others = (f"{fixed.word} held fixed" for fixed in model.fixed.parameters)
    formulas += [text for text in others if text not in formulas]
    families = (block.distribution for block in model.distribution.blocks)
    priors = [f.prior_description for f in families if isinstance(f, HasPrior) and f.spec.prior]
    if result.plan.spec.shrinkage:
        priors.append("Shrinkage adds pseudo-rows to the covariances' sums.")
    return " ".join(["; ".join(formulas) + ".", *priors])


def _select_displayed_rows(result: FitResult) -> Rows:
    """Return the distinct rows in sorted order if there are few, else the first WORKED_ROWS."""
    if result.model.latent:
        rows = next(result.data.map_blocks(Rows.merge_duplicates))
        size = int(rows.subjects.sizes[0])
        return rows.take(slice(size if size <= MAX_UNIT_ROWS else WORKED_ROWS))
    has_all_rows = result.sampler.pool.is_whole
    rows = (
        result.data.collect_rows()
        if has_all_rows
        else next(result.data.map_blocks(Rows.merge_duplicates))
    )
    if rows.row_ids is None or (rows.size <= WORKED_ROWS and TRIALS not in rows.arrays):
        return rows.take(np.lexsort(rows.x[::-1])[:WORKED_ROWS])
    return rows.take(np.argsort(rows.row_ids)[:WORKED_ROWS])
