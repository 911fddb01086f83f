"""The codec between a `ModelSpec` and the saved JSON, and the loading of a whole saved fit."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
lazy import msgspec

from emcli.distributions import MIXED, REGISTRY, STRUCTURE_NAMES, STRUCTURES, get_family
from emcli.distributions.base import BINARY
from emcli.distributions.capabilities import HasLocation
from emcli.distributions.parameters import Params
from emcli.em.model import Mixture
from emcli.em.weights import INITIAL_PROBABILITIES, TRANSITIONS, WEIGHT_COEFFICIENTS
from emcli.errors import EmcliError
from emcli.io.files import get_display_name
from emcli.results.files import read_records, translate_load_errors
from emcli.results.format import FORMAT, BlockEntry, CovariateEntry, ModelRecord, Reading
from emcli.results.parameters import from_components, from_shared_parameters
from emcli.rows import TRIALS, Rows
from emcli.spec.fitted import FittedModel
from emcli.spec.model import ModelSpec, add_unscaled_designs, build_model
from emcli.spec.options import INDICATOR_KINDS
from emcli.spec.schema import (
    DIMENSIONS,
    LEVEL,
    NUMBER,
    POOLED,
    ROUND,
    TRIAL,
    CensoringIndicator,
    CensoringSpec,
    ColumnSpec,
    Covariate,
    DataSchema,
    get_terms,
)

# Encoding


def encode_spec(spec: ModelSpec, record: ModelRecord, has_equal_trials: bool) -> None:
    """Add the optional keys of `spec` to `record`. The components hold the rest."""
    schema = spec.schema
    if len(spec.blocks) > 1:
        record["blocks"] = [
            {"distribution": block.family, "columns": list(block.columns)} for block in spec.blocks
        ]
    if spec.logged:
        record["log"] = list(spec.logged)
    if spec.masses and not spec.has_mass_components:
        record["masses"] = [
            {"column": column.name, "value": value}
            for block in spec.blocks
            for column in block.column_specs
            for value in column.masses
        ]
    if any(TRIALS in get_family(block.family).array_names for block in spec.blocks):
        _encode_trials(spec, record, has_equal_trials)
    if schema.combination == POOLED:
        record["pooled"] = list(schema.columns)
    if schema.failures_column:
        record["tails"] = schema.failures_column
    if schema.exposure:
        record["exposure"], record["mean_exposure"] = schema.exposure, spec.exposure
    if reading := _encode_reading(schema):
        record["reading"] = reading
    _encode_censoring(schema.censoring, record)
    if schema.location_covariates:
        record["on"] = _encode_covariates(schema.location_covariates)
    if schema.weight_covariates:
        record["weights_on"] = _encode_covariates(schema.weight_covariates)
    if schema.subject:
        record["subject"] = schema.subject
    if schema.order_by:
        record["order_by"] = schema.order_by


def _encode_trials(spec: ModelSpec, record: ModelRecord, has_equal_trials: bool) -> None:
    column = spec.schema.trials if isinstance(spec.schema.trials, str) else None
    if column or not has_equal_trials:
        record["trials"], record["most_trials"] = column, int(spec.trials)
    else:
        record["trials"] = int(spec.trials)
    if spec.schema.combination == ROUND:
        record["rounds"] = True


def _encode_reading(schema: DataSchema) -> Reading:
    reading = {
        "decimal": schema.decimal,
        "na_values": list(schema.na_values),
        "heads": {c.name: c.heads for c in schema.column_specs if c.heads},
        "tails": {c.name: c.tails for c in schema.column_specs if c.tails is not None},
    }
    return cast(Reading, {key: value for key, value in reading.items() if value})


def _encode_censoring(censoring: CensoringSpec, record: ModelRecord) -> None:
    if censoring.interval:
        record["interval"] = list(censoring.interval)
    for kind, column, value in censoring.indicators:
        record[kind] = {"column": column, "value": value}
    if censoring.bin_width:
        record["bin_width"] = censoring.bin_width
    if censoring.limits:
        low, high = (None if end in (-math.inf, math.inf) else end for end in censoring.limits)
        record["truncated"] = {"low": low, "high": high}


def _encode_covariates(covariates: Sequence[Covariate]) -> list[CovariateEntry]:
    return [
        {"column": column, "levels": list(levels)} if levels else {"column": column}
        for column, levels in covariates
    ]


# Decoding


def decode_spec(record: ModelRecord, component: Mapping[str, Any]) -> ModelSpec:
    """Return the spec of `record`, one of whose ordinary components is `component`."""
    schema = _decode_schema(record, component)
    covariance = record.get("covariance") or "full"
    _check_field(covariance in (*STRUCTURE_NAMES, *STRUCTURES), "its covariance is unknown")
    noise_range = None
    if noise := record.get("noise"):
        _check_field(
            len(noise["low"]) == len(noise["high"]) == len(schema.dimensions),
            "its noise does not match",
        )
        noise_range = np.array(noise["low"]), np.array(noise["high"])
    spec = ModelSpec(
        schema,
        covariance,
        trials=float(record.get("most_trials") or record.get("trials") or 1),
        exposure=record.get("mean_exposure", 1.0),
        has_cure="cure" in record,
        noise_range=noise_range,
        is_noise_weight_constant=not (noise and WEIGHT_COEFFICIENTS in noise),
        has_masses_by_component="masses" in record,
    )
    has_locations = len(spec.columns) == len(spec.find_columns(HasLocation))
    _check_field(
        has_locations or not schema.location_covariates, "its covariates do not match its columns"
    )
    is_consistent = {*spec.censored} <= {*spec.columns} and not spec.find_dependent_columns()
    _check_field(is_consistent, "its censoring does not match its columns")
    has_extras = spec.has_cure or noise_range or schema.censoring.limits
    _check_field(not (schema.has_units and has_extras), "its rows are not independent")
    is_normal = [*spec.families.values()] == ["normal"] and schema.subject
    _check_field(is_normal or not schema.random_effects, "its random effects do not match")
    return add_unscaled_designs(spec)


def _decode_schema(record: ModelRecord, component: Mapping[str, Any]) -> DataSchema:
    columns, reading = _decode_columns(record, component), record.get("reading", {})
    combination = ROUND if record.get("rounds") else DIMENSIONS
    if "pooled" in record:
        combination = POOLED
        columns = [columns[0]._replace(name=name) for name in record["pooled"]]
    heads, tails = reading.get("heads", {}), reading.get("tails", {})
    covariates = _decode_covariates(record.get("on", ()))
    terms = record["random_effects"]["terms"] if "random_effects" in record else []
    slopes = [each.column for each in covariates if get_terms((each,))[0] in terms[1:]]
    has_trials = any(column.kind == NUMBER and column.counts_successes for column in columns)
    return DataSchema(
        tuple(c._replace(heads=heads.get(c.name), tails=tails.get(c.name)) for c in columns),
        combination,
        trials=record["trials"] if has_trials and "tails" not in record else None,
        failures_column=record.get("tails"),
        exposure=record.get("exposure"),
        na_values=tuple(reading.get("na_values", ())),
        decimal=reading.get("decimal"),
        censoring=_decode_censoring(record),
        location_covariates=covariates,
        subject=record.get("subject"),
        is_markov="transitions" in record,
        order_by=record.get("order_by"),
        random_effects=(*terms[:1], *slopes),
        weight_covariates=_decode_covariates(record.get("weights_on", ())),
    )


def _decode_columns(record: ModelRecord, component: Mapping[str, Any]) -> list[ColumnSpec]:
    names, is_mixed = record["columns"], record["distribution"] == MIXED
    only_block = BlockEntry(distribution=record["distribution"], columns=names)
    blocks = record["blocks"] if is_mixed else [only_block]
    families = {name: block["distribution"] for block in blocks for name in block["columns"]}
    _check_field(set(families.values()) <= set(REGISTRY), "its distribution is unknown")
    _check_field(
        names and sorted(families) == sorted(names), "its columns are not those of its blocks"
    )
    levels = {
        name: tuple(probabilities)
        for part in (component["blocks"] if is_mixed else [component])
        for name, probabilities in part.get("probabilities", {}).items()
    }
    masses = dict.fromkeys(names, tuple[float, ...]())
    masses[names[0]] = tuple(c["point"] for c in record["components"] if c.get("point_mass"))
    for mass in record.get("masses", ()):
        masses[mass["column"]] += (mass["value"],)
    logged = set(record.get("log", ()))

    def get_kind(name: str) -> str:
        if name in levels:
            return LEVEL
        is_trial = record.get("rounds") or get_family(families[name]).support is BINARY
        return TRIAL if is_trial else NUMBER

    return [
        ColumnSpec(
            name,
            get_kind(name),
            families[name],
            levels.get(name, ()),
            is_logged=name in logged,
            masses=masses[name],
        )
        for name in names
    ]


def _decode_censoring(record: ModelRecord) -> CensoringSpec:
    # The one entry of a pooled sample is that of each of its columns.
    by_column = {
        name: entry
        for entry in record.get("censoring", ())
        for name in record.get("pooled", [entry["column"]])
    }
    interval, limits = record.get("interval"), None
    if truncated := record.get("truncated"):
        low, high = truncated["low"], truncated["high"]
        limits = -math.inf if low is None else low, math.inf if high is None else high
    return CensoringSpec(
        tuple(by_column),
        {name: entry["class_gap"] for name, entry in by_column.items() if "class_gap" in entry},
        (interval[0], interval[1]) if interval else None,
        tuple(
            CensoringIndicator(kind, record[kind]["column"], record[kind]["value"])
            for kind in INDICATOR_KINDS
            if kind in record
        ),
        record.get("bin_width"),
        limits,
    )


def _decode_covariates(entries: Sequence[CovariateEntry]) -> tuple[Covariate, ...]:
    covariates = tuple(Covariate(e["column"], tuple(e.get("levels", ()))) for e in entries)
    _check_field(
        all(len(levels) != 1 for _, levels in covariates), "a covariate has only one level"
    )
    return covariates


# Loading


def read_models(path: str) -> list[FittedModel]:
    """Read the fit at `path`, or that of each group that has one."""
    records = read_records(path)
    return [
        decode_model(record, get_display_name(path)) for record in records if "error" not in record
    ]


def read_model(path: str) -> FittedModel:
    first, *others = read_models(path)
    if others:
        raise EmcliError(
            f"{get_display_name(path)} holds a fit for each of {len(others) + 1} groups. "
            "Copy the line of the one that you want to a file of its own."
        )
    return first


def decode_model(record: Mapping[str, Any], source: str = "The fit") -> FittedModel:
    """Decode and validate `record`. Errors name `source`."""
    with translate_load_errors(source), np.errstate(all="ignore"):
        return _decode_validated(msgspec.convert(record, ModelRecord), record["components"])


def _decode_validated(record: ModelRecord, components: Sequence[Mapping[str, Any]]) -> FittedModel:
    """`components` are those of `record`, with the parameters that its type does not name."""
    _check_field(record["format"] == FORMAT, "its format is unknown")
    _check_field(len(components) == record["k"] > 0, "k is not the number of components")
    ordinary = [component for component in components if not component.get("point_mass")]
    spec = decode_spec(record, ordinary[0])
    model = build_model(spec)

    # The mixture has its point masses after the ordinary components.
    indices = np.argsort([bool(c.get("point_mass")) for c in components], kind="stable").tolist()
    extras = [extra for extra in (record.get("cure"), record.get("noise")) if extra]
    entries: list[Mapping[str, Any]] = [*(components[i] for i in indices), *extras]
    labels = [str(components[i].get("name", i + 1)) for i in indices] + model.extras.labels
    order = [*np.argsort(indices).tolist(), *range(len(components), len(entries))]

    weights = {"weight": np.array([[entry["weight"] for entry in entries]], float)}
    if design := spec.weight_design:
        has_constant_noise = spec.noise_range and spec.is_noise_weight_constant
        varying = entries[:-1] if has_constant_noise else entries
        log_odds = [design.from_json(entry, WEIGHT_COEFFICIENTS) for entry in varying]
        weights[WEIGHT_COEFFICIENTS] = np.array([log_odds])
    shared = from_shared_parameters(record, len(ordinary))
    public = from_components(model.distribution, ordinary) | shared
    params = model.weights.from_public_params(
        weights | shared
    ) | model.distribution.from_public_params(public)
    _check_ranges(model, params)
    return FittedModel(
        spec,
        params,
        order,
        labels,
        record.get("by"),
        record.get("group"),
        record.get("rows_per_subject"),
    )


def _check_ranges(model: Mixture, params: Params) -> None:
    distribution = model.distribution
    for key in params.keys() & {"weight", TRANSITIONS, INITIAL_PROBABILITIES}:
        totals, name = params[key].sum(-1, keepdims=True), "weights" if key == "weight" else key
        is_valid = (params[key] >= 0).all() and (abs(totals - 1) < 1e-3).all()
        _check_field(is_valid, f"its {name} do not sum to 1")
        params[key] /= totals
    for key, domain in distribution.domains.items():
        is_inside = np.isfinite(params[key]) & (domain.get_distance_to_bound(params[key]) >= 0)
        _check_field(is_inside.all(), "a parameter is out of its range")
    probe = np.empty((distribution.d, 1))
    for block in distribution.blocks:
        probe[block.positions] = 0 if block.distribution.support.is_discrete else 0.5
    joint, _ = model.make_kernel(params, has_missing=False).evaluate(Rows(probe))
    _check_field(not np.isnan(joint).any(), "a variance is not positive")


def _check_field(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
