"""Converts public parameters to and from the components of a record."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from emcli.distributions.base import (
    COEFFICIENTS,
    MASS_PROBABILITIES,
    RANDOM_COVARIANCE,
    RANDOM_KEYS,
    RANDOM_SD,
    Block,
    Distribution,
)
from emcli.distributions.design import INTERCEPT
from emcli.distributions.parameters import Params
from emcli.em.model import Mixture
from emcli.em.weights import INITIAL_PROBABILITIES, TRANSITIONS, WEIGHT_COEFFICIENTS, Weights
from emcli.inference.undefined_parameters import find_undefined_parameters
from emcli.results.format import Parameters, SharedParameters
from emcli.rows import Array
from emcli.spec.schema import DataSchema


def to_components(model: Mixture, public: Params, order: Sequence[int]) -> list[Parameters]:
    """Encode `public` (b = 1). An extra component has only its weight's keys."""
    return to_component_lists(model, public, order)[0]


def to_component_lists(
    model: Mixture, public: Params, order: Sequence[int]
) -> list[list[Parameters]]:
    """Return `to_components` of each mixture of a batch."""
    by_component = [_encode_component(model, public, index) for index in order]
    return [[each[member] for each in by_component] for member in range(len(public["weight"]))]


def _encode_component(model: Mixture, public: Params, index: int) -> list[Parameters]:
    """Return the component `index` of each mixture of a batch."""
    values: dict[str, Iterable[Any]] = {"weight": public["weight"][:, index].tolist()}
    if (design := model.weights.design) and index < public[WEIGHT_COEFFICIENTS].shape[1]:
        values[WEIGHT_COEFFICIENTS] = map(design.to_json, public[WEIGHT_COEFFICIENTS][:, index])
    if index >= model.count_components(public):
        return _transpose_dict(values)
    blocks = model.distribution.blocks
    by_block = [block.extract_params(public) for block in blocks]
    parts = [
        {
            key: map(_get_encoder(block, key, model.distribution.d), value[:, index])
            for key, value in part.items()
            if key not in (*Weights.public_domains, *RANDOM_KEYS, MASS_PROBABILITIES)
        }
        for block, part in zip(blocks, by_block, strict=True)
    ]
    if len(parts) == 1:
        values |= parts[0]
    else:
        encoded = [_transpose_dict(part) or [{} for _ in public["weight"]] for part in parts]
        values["blocks"] = map(list, zip(*encoded, strict=True))
    if masses := [p[MASS_PROBABILITIES][:, index] for p in by_block if MASS_PROBABILITIES in p]:
        values[MASS_PROBABILITIES] = np.concatenate(masses, 1).tolist()
    return _transpose_dict(values)


def _transpose_dict(values: Mapping[str, Iterable[Any]]) -> list[Parameters]:
    """Convert a dict of sequences to a list of dicts."""
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def _get_encoder(block: Block, key: str, column_count: int) -> Callable[[Array], Any]:
    if key == COEFFICIENTS and block.design:
        return partial(block.design.to_json, responses=_list_responses(block, column_count))
    return block.distribution.to_json


def _list_responses(block: Block, column_count: int) -> tuple[str, ...]:
    """Return the columns by which coefficients are keyed: none in a model of one column."""
    return block.distribution.columns if column_count > 1 else ()


def to_shared_parameters(
    schema: DataSchema, public: Params, order: Sequence[int]
) -> SharedParameters:
    """Encode the parameters in `public` (b = 1) that belong to no one component."""
    shared = SharedParameters()
    if TRANSITIONS in public:
        shared["transitions"] = public[TRANSITIONS][0][np.ix_(order, order)].tolist()
        shared["initial_probabilities"] = public[INITIAL_PROBABILITIES][0, order].tolist()
    if RANDOM_COVARIANCE in public:
        shared["random_effects"] = {
            "terms": [INTERCEPT, *schema.random_terms],
            "sd": public[RANDOM_SD][0, 0].tolist(),
            "covariance": public[RANDOM_COVARIANCE][0, 0].tolist(),
        }
    return shared


def from_shared_parameters(shared: SharedParameters, k: int) -> Params:
    """Invert `to_shared_parameters`, for components in the record's order."""
    public: Params = {}
    if "transitions" in shared:
        public[TRANSITIONS] = np.array(shared["transitions"], float).reshape(1, k, k)
        public[INITIAL_PROBABILITIES] = np.array(shared["initial_probabilities"], float).reshape(
            1, k
        )
    if effects := shared.get("random_effects"):
        public[RANDOM_COVARIANCE] = np.tile(np.array(effects["covariance"], float), (1, k, 1, 1))
    return public


def mask_unestimated(
    distribution: Distribution, public: Params, estimates: Params, n: float
) -> Params:
    """Return `public` with NaN where a component has only point masses in a column."""
    masks = find_undefined_parameters(distribution, estimates, n)
    return public | {key: np.where(mask, np.nan, public[key]) for key, mask in masks.items()}


def from_components(distribution: Distribution, components: Sequence[Mapping[str, Any]]) -> Params:
    """Return the public parameters (1, k, ...). Raise ValueError if their shapes are wrong."""
    shape = (1, 1, distribution.n_coordinates)
    template = distribution.to_public_params(
        distribution.initialize_params(np.full(shape, 0.5), np.ones(shape))
    )
    public: Params = {}
    masses_before = 0
    for number, block in enumerate(distribution.blocks):
        parts = [c["blocks"][number] if len(distribution.blocks) > 1 else c for c in components]
        span = slice(masses_before, masses_before + len(block.masses))
        masses_before = span.stop
        for key, template_value in block.extract_params(template).items():
            if key in RANDOM_KEYS:
                continue
            if key == MASS_PROBABILITIES:
                value = np.array([[component[key][span] for component in components]], float)
            elif key == COEFFICIENTS and block.design:
                responses = _list_responses(block, distribution.d)
                value = np.array([[block.design.from_json(p, key, responses) for p in parts]])
            else:
                value = np.array([[block.distribution.from_json(part[key]) for part in parts]])
            if value.shape[2:] != template_value.shape[2:]:
                raise ValueError(f"'{key}' does not match the columns")
            public[block.prefix + key] = _fill_unestimated(block, value, template_value)
    return public


def _fill_unestimated(block: Block, value: Array, template_value: Array) -> Array:
    """Insert valid placeholders where a component has only point masses in a column."""
    is_unestimated = np.isnan(value)
    if not (block.masses and is_unestimated.any()):
        return value
    n_estimated = (~is_unestimated).sum(1, keepdims=True)
    mean_of_others = np.nansum(value, 1, keepdims=True) / np.maximum(n_estimated, 1)
    placeholder = np.where(n_estimated, mean_of_others, template_value)
    if template_value.ndim == 4:  # a matrix stays positive definite if the column is uncorrelated
        placeholder = placeholder * np.eye(template_value.shape[-1])
    return np.where(is_unestimated, placeholder, value)
