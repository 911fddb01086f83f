"""Encodes a fit's model and its estimates for the record."""

import math
from typing import Any, Literal, cast

import numpy as np

from emcli.distributions.base import COEFFICIENTS, LEVELS
from emcli.distributions.capabilities import HasCovarianceStructure
from emcli.distributions.parameters import Params
from emcli.em.dataset import find_subject_ids
from emcli.em.weights import TRANSITIONS, WEIGHT_COEFFICIENTS
from emcli.inference.analysis import Analysis
from emcli.results.codec import encode_spec
from emcli.results.format import (
    CensoredColumn,
    Component,
    Identity,
    ModelRecord,
    Moments,
    NoiseEntry,
    Parameters,
)
from emcli.results.parameters import mask_unestimated, to_components, to_shared_parameters
from emcli.rows import TRIALS, Array
from emcli.selection.result import FitResult
from emcli.selection.validation import CensoringCounts
from emcli.spec.schema import POOLED

MIN_EXPECTED_EXITS = 1e-3


def to_int_if_whole(value: float) -> float:
    return int(value) if value.is_integer() and value < 2**53 else value


def encode_model(identity: Identity, analysis: Analysis) -> ModelRecord:
    result = analysis.result
    spec, k, components = result.plan.spec, len(result.order), _encode_components(analysis)
    record: ModelRecord = {
        **identity,  # type: ignore[typeddict-item]  # mypy asks for the optional keys too
        "distribution": result.model.distribution.name,
        "columns": list(spec.columns if spec.schema.combination == POOLED else spec.schema.columns),
        "k": k,
        "covariance": spec.covariance if spec.has_structure else None,
        "components": cast(list[Component], components[:k]),
    }
    if spec.has_cure:
        record["cure"] = cast(Component, components[k])
    if noise := result.model.extras.noise:
        box = {"low": noise.low.tolist(), "high": noise.high.tolist()}
        density = np.prod(1 / noise.widths).item()
        record["noise"] = cast(NoiseEntry, components[-1] | {"density": density, **box})
    if spec.schema.censoring.columns:
        record["censoring"] = _encode_censored_columns(result)
    public = result.model.to_public_params(result.params)
    record.update(cast(Any, to_shared_parameters(spec.schema, public, result.order)))
    if spec.schema.subject:
        count = record["n_subjects"] = len(find_subject_ids(result.data))
        record["rows_per_subject"] = result.data.size / count
    trials = result.sampler.pool.rows.arrays.get(TRIALS)
    encode_spec(spec, record, has_equal_trials=trials is None or trials.min() == spec.trials)
    return record


def _encode_censored_columns(result: FitResult) -> list[CensoredColumn]:
    counts, schema = CensoringCounts.from_dataset(result.data), result.plan.spec.schema
    censored, gaps = {*schema.censoring.columns}, schema.censoring.class_gaps
    entries = []
    for index, name in enumerate(result.plan.spec.columns):
        if sources := censored if schema.combination == POOLED else {name} & censored:
            exact, left, right, interval = (round(float(c[index]), 9) for c in counts[:4])
            entry = CensoredColumn(
                column=name, exact=exact, left=left, right=right, interval=interval
            )
            for source in gaps.keys() & sources:
                entry["class_gap"] = gaps[source]
            entries.append(entry)
    return entries


def add_point_masses(result: FitResult, components: list[Parameters]) -> list[Parameters]:
    """Add its value to each point mass among `components`, which are in output order."""
    has_covariance = any("covariance" in component for component in components)
    for index, value in enumerate(result.model.extras.masses, result.k):
        point = components[result.order.index(index)]
        point |= {"point_mass": True, "point": value, "mean": [value], "sd": [0.0]}
        if has_covariance:
            point["covariance"] = [[0.0]]
    return components


def _encode_components(analysis: Analysis) -> list[Parameters]:
    """Return each component's estimates, row counts, and any errors and intervals."""
    result = analysis.result
    model = result.model
    estimates = model.to_public_params(result.params)
    order = result.full_order

    def encode(public: Params) -> list[Parameters]:
        masked = mask_unestimated(model.distribution, public, estimates, result.data.n)
        return to_components(model, masked, order)

    components = add_point_masses(result, encode(estimates))
    assessment = result.assessment
    for component, index in zip(components, order, strict=True):
        component["rows"] = assessment.rows[index].item()
        component["assigned"] = to_int_if_whole(assessment.assigned[index].item())
        component["certainty"] = assessment.average_posterior[index].item()
        if TRANSITIONS in estimates:
            component["expected_duration"] = _compute_duration(estimates, index, result.data.n)
        elif model.latent:
            component["subjects"] = assessment.units[index].item()
        if index < len(result.plan.class_names):
            component["name"] = result.plan.class_names[index]
    for component, name in zip(components, analysis.names, strict=False):
        component["name"] = name
    for key, public in get_uncertainties(analysis).items():
        for component, uncertainty in zip(components, encode(public), strict=False):
            component[key] = uncertainty
    if analysis.se and result.plan.spec.has_covariates:
        p_values = {key: _compute_p_values(estimates[key], se) for key, se in analysis.se.items()}
        for component, values in zip(components, encode(p_values), strict=False):
            component["p_value"] = _select_coefficients(values)
    return components


def get_uncertainties(analysis: Analysis) -> dict[Literal["se", "ci_low", "ci_high"], Params]:
    uncertainties: dict[Literal["se", "ci_low", "ci_high"], Params] = {}
    if analysis.se:
        uncertainties["se"] = analysis.se
    if analysis.intervals and analysis.intervals.parameters:
        uncertainties["ci_low"], uncertainties["ci_high"] = analysis.intervals.parameters
    return uncertainties


def _compute_duration(estimates: Params, state: int, n: float) -> float:
    """Return the mean length of a visit to `state`, or infinity if none of `n` rows leaves it."""
    leaving = float(np.delete(estimates[TRANSITIONS][0, state], state).sum())
    return 1 / leaving if n * leaving > MIN_EXPECTED_EXITS else math.inf


def _compute_p_values(estimates: Array, se: Array) -> Array:
    """Return the two-sided p-values of Wald's tests against 0."""
    z = np.where(se > 0, np.abs(estimates) / se, np.nan)
    return np.vectorize(math.erfc, otypes=[float])(z / math.sqrt(2))


def _select_coefficients(values: Parameters) -> Parameters:
    selected = {key: values[key] for key in (COEFFICIENTS, WEIGHT_COEFFICIENTS) if key in values}
    if "blocks" in values:
        selected["blocks"] = [*map(_select_coefficients, values["blocks"])]
    return selected


def encode_moments(result: FitResult) -> list[Moments]:
    """Return each reported component's mean and sd, unless the parameters already give them."""
    distribution = result.model.distribution
    supports = {block.distribution.support for block in distribution.blocks}
    is_transformed = any(block.masses or block.logged for block in distribution.blocks)
    if distribution.n_slopes:  # each row has its own
        return []
    has_means = len(result.plan.spec.find_columns(HasCovarianceStructure)) == distribution.d
    if supports == {LEVELS} or (has_means and not is_transformed):
        return []
    mean, variance = (moment[0].copy() for moment in distribution.compute_moments(result.params))
    for block in distribution.blocks:
        if block.distribution.support is LEVELS:
            mean[:, block.positions] = variance[:, block.positions] = np.nan
    entries: list[Moments] = [
        {"mean": means, "sd": sds}
        for means, sds in zip(mean.tolist(), np.sqrt(variance).tolist(), strict=True)
    ]
    entries += [{"mean": [value], "sd": [0.0]} for value in result.model.extras.masses]
    return [entries[index] for index in result.order]
