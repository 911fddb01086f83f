"""Encodes a fit's iterations, and the working that --explain adds, for the record."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from emcli.distributions.parameters import Params, concatenate_batches, select_members
from emcli.em.run import State
from emcli.inference.analysis import Analysis
from emcli.results.estimates import add_point_masses
from emcli.results.format import Component, DerivationEntry, Iteration, WorkedRow, Working
from emcli.results.parameters import to_component_lists, to_components, to_shared_parameters
from emcli.rows import TRIALS, Rows
from emcli.selection.result import FitResult
lazy from emcli.inference.explanation import Explanation, WorkedEstimate, WorkedStep

# In a longer trace the middle iterations have only weights, except under --trace all.
MAX_NUMBERS = 500_000
FULL_ITERATIONS_AT_EACH_END = 14


def encode_trace(analysis: Analysis, with_matrices: bool) -> list[Iteration]:
    result, trace = analysis.result, list[Iteration]()
    states, end_count = result.run.trace, FULL_ITERATIONS_AT_EACH_END
    parts = [(states, False)]
    if len(states) * result.assessment.criteria.n_parameters > MAX_NUMBERS and not with_matrices:
        head, rest = states[:end_count], states[end_count:]
        parts = [(head, False), (rest[:-end_count], True), (rest[-end_count:], False)]
    batch_size = max(MAX_NUMBERS // (result.k * result.model.distribution.d**2), 1)
    for part, has_only_weights in parts:
        for batch in (
            part[start : start + batch_size] for start in range(0, len(part), batch_size)
        ):
            public = result.model.to_public_params(concatenate_batches([s.params for s in batch]))
            if has_only_weights:
                public = {"weight": public["weight"]}
            elif not with_matrices:
                public = {
                    key: public[key] for key in public if key.rpartition("/")[2] != "covariance"
                }
            trace += _encode_states(result, batch, public, len(trace))
    if analysis.explanation and isinstance(analysis.explanation, Explanation):
        _add_explanation(trace[1:], result, analysis.explanation)
    return trace


def _encode_states(
    result: FitResult, states: Sequence[State], public: Params, first_number: int
) -> list[Iteration]:
    """`public` is the batch of the public parameters of `states`."""
    model, entries = result.model, []
    by_state = to_component_lists(model, public, result.order)
    for member, (state, components) in enumerate(zip(states, by_state, strict=True)):
        if model.extras.masses:
            add_point_masses(result, components)
        entry: Iteration = {
            "iteration": first_number + member,
            "log_likelihood": state.log_likelihood,
            "components": cast("list[Component]", components),
        }
        if model.latent:
            single = select_members(public, [member])
            entry.update(to_shared_parameters(result.plan.spec.schema, single, result.order))  # type: ignore[typeddict-item]
        if model.has_prior:
            entry["log_posterior"] = state.objective
        if model.extras.has_cure:
            entry["cure_weight"] = public["weight"][member, len(result.order)].item()
        if model.extras.noise:
            entry["noise_weight"] = public["weight"][member, -1].item()
        entries.append(entry)
    return entries


def _add_explanation(steps: list[Iteration], result: FitResult, explanation: Explanation) -> None:
    """Add Q and the lower bound to each step, and the working to the first few."""
    for entry, state, bound in zip(steps, result.run.trace[1:], explanation.bounds, strict=False):
        log_prior = state.objective - state.log_likelihood
        entry["q"] = bound.q
        entry["lower_bound"] = bound.lower_bound + log_prior
    for entry, step in zip(steps, explanation.worked_steps, strict=False):
        by_component = to_components(result.model, step.sums, result.full_order)
        entry["working"] = Working(
            rows=_encode_worked_rows(result, explanation.rows, step),
            sums=[{"sum r": totals.pop("weight"), **totals} for totals in by_component],
            formulas=explanation.formulas,
        )
        if step.recursions:
            counts = to_shared_parameters(result.plan.spec.schema, step.sums, result.order)
            entry["working"]["expected_counts"] = counts
            entry["working"]["scaled"] = step.recursions.are_scaled


def _encode_worked_rows(result: FitResult, rows: Rows, step: WorkedStep) -> list[WorkedRow]:
    spec = result.plan.spec

    def decode_value(column: str, value: float) -> float | str | None:
        if np.isnan(value):
            return None
        return spec.levels[column][int(value)] if column in spec.levels else value

    worked = []
    for i in range(rows.size):
        row: WorkedRow = {
            "values": [*map(decode_value, spec.columns, rows.x[:, i].tolist(), strict=True)],
            "count": rows.counts[i].item(),
            "densities": step.densities[result.full_order, i].tolist(),
            "responsibilities": step.resp[result.full_order, i].tolist(),
        }
        if step.recursions:
            row["forward"] = step.recursions.forward[result.order, i].tolist()
            row["backward"] = step.recursions.backward[result.order, i].tolist()
        if TRIALS in rows.arrays:
            row["trials"] = rows.arrays[TRIALS][i].item()
        worked.append(row)
    return worked


def encode_derivation(analysis: Analysis) -> DerivationEntry | None:
    if not (analysis.explanation and isinstance(analysis.explanation, WorkedEstimate)):
        return None
    (log_likelihood, derivatives, solution), sums = analysis.explanation
    (totals,) = to_components(analysis.result.model, sums, [0])
    return {
        "log_likelihood": log_likelihood,
        "derivatives": list(derivatives),
        "solution": list(solution),
        "sums": {"n": totals.pop("weight"), **totals},
    }
