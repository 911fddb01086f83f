"""Parameters and statistics, and local coordinates for numerical differentiation.

Both are dicts of arrays with shape (b, k, ...): a batch of b mixtures with k components each, so
that many starts or bootstrap replicates take one call. A failed member of the batch is NaN, and
does not affect the others.

One unit of a local coordinate is roughly one complete-data standard error, so one step size suits
all parameters.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from emcli.rows import Array, find_distinct_values

type Params = dict[str, Array]
type Stats = dict[str, Array]

TINY = 1e-300
# An accelerated step may move a bounded parameter this factor closer to its bound than EM does.
MAX_EXTRAPOLATION = 10.0
MAX_LINK = 200.0  # so that sums of its exponential stay finite
MAX_VECTOR_PRODUCTS, MIN_VECTOR_LENGTH = 100, 4096


class Domain(Enum):
    """The range of a parameter. Each has a link function, which maps it to the real line."""

    REAL = auto()  # identity
    POSITIVE = auto()  # log
    PROBABILITY = auto()  # logit

    def project_to_feasible(self, proposed: Array, safe: Array) -> Array:
        """Clip `proposed` to within a factor MAX_EXTRAPOLATION of `safe`."""
        if self is Domain.REAL:
            return proposed
        if self is Domain.POSITIVE:
            ceiling = safe * MAX_EXTRAPOLATION
        else:
            ceiling = 1 - (1 - safe) / MAX_EXTRAPOLATION
        floor = safe / MAX_EXTRAPOLATION
        above_floor = np.maximum(proposed, floor)
        return np.minimum(above_floor, ceiling)

    def get_distance_to_bound(self, value: Array) -> Array:
        if self is Domain.REAL:
            return np.full_like(value, np.inf)
        return value if self is Domain.POSITIVE else np.minimum(value, 1 - value)

    def apply_link_step(self, value: Array, step: Array | float) -> Array:
        """Return `value` after a `step` on the link scale."""
        if self is Domain.REAL:
            return value + step
        scaled = value * np.exp(step)
        return scaled if self is Domain.POSITIVE else scaled / (scaled + (1 - value))

    def apply_link(self, value: Array) -> Array:
        """Map `value` to the real line. A value on a bound is first moved just inside."""
        if self is Domain.REAL:
            return value
        if self is Domain.POSITIVE:
            return np.log(value + TINY)
        return np.log((value + 1e-9) / (1 - value + 1e-9))

    def apply_inverse_link(self, linked: Array) -> Array:
        if self is Domain.REAL:
            return linked
        value = np.exp(linked.clip(-MAX_LINK, MAX_LINK))
        return value if self is Domain.POSITIVE else value / (1 + value)

    def compute_link_derivative(self, value: Array) -> Array | float:
        """Return the derivative of the inverse link, as a function of `value`."""
        if self is Domain.REAL:
            return 1.0
        return value if self is Domain.POSITIVE else value * (1 - value)


def select_members(params: Params, members: Array | slice | list[int]) -> Params:
    """Return the given `members` of a batch."""
    return {key: value[members] for key, value in params.items()}


def concatenate_batches(batches: Sequence[Params]) -> Params:
    """Concatenate `batches`."""
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def sum_stats(summands: Iterable[Stats]) -> Stats:
    """Sum statistics in the given order, so that the result is independent of the thread count."""
    summands = iter(summands)
    total = next(summands)
    for stats in summands:
        total = {key: value + stats[key] for key, value in total.items()}
    return total


def compute_weighted_sums(features: Array, resp: Array) -> Array:
    """Return resp @ features.T. It uses `dot`, because `@` holds the GIL for small results."""
    are_few_and_long = (
        len(features) * len(resp) <= MAX_VECTOR_PRODUCTS and resp.shape[1] >= MIN_VECTOR_LENGTH
    )
    if are_few_and_long:  # a matrix product would be dominated by copying
        return np.array([np.dot(features, component_resp) for component_resp in resp])
    return np.dot(resp, features.T)


class ParamLayout:
    """Converts between parameters shaped like a template and vectors (b, p)."""

    def __init__(self, template: Params) -> None:
        self.shapes = {key: value.shape[1:] for key, value in template.items()}
        ends = list(accumulate((value[0].size for value in template.values()), initial=0))
        self.spans = {key: slice(*span) for key, span in zip(template, pairwise(ends), strict=True)}
        self.size = ends[-1]

    def flatten(self, params: Params) -> Array:
        return np.concatenate(
            [params[key].reshape(-1, span.stop - span.start) for key, span in self.spans.items()], 1
        )

    def unflatten(self, vectors: Array) -> Params:
        return {
            key: vectors[:, span].reshape(-1, *self.shapes[key]) for key, span in self.spans.items()
        }


# A parameter within this many units of a bound is on the boundary, and gets no coordinate.
BOUNDARY_TOLERANCE = 0.05


class LocalCoordinates(NamedTuple):
    size: int
    to_params: Callable[[Array], Params]  # coordinates (b, size) -> parameters (b, k, ...)


def concatenate_coordinates(parts: Sequence[LocalCoordinates]) -> LocalCoordinates:
    """Concatenate the coordinates in `parts`."""
    ends = np.cumsum([part.size for part in parts])

    def to_params(z: Array) -> Params:
        params: Params = {}
        for part, part_of_z in zip(parts, np.split(z, ends[:-1], axis=1), strict=True):
            params |= part.to_params(part_of_z)
        return params

    return LocalCoordinates(int(ends[-1]), to_params)


def drop_parameter(key: str, whole: LocalCoordinates) -> LocalCoordinates:
    """Return `whole` without the parameter `key` and the coordinates that change it."""
    moved = whole.to_params(np.eye(whole.size + 1, whole.size))[key]  # the last row is z = 0
    is_unchanged = (moved[:-1] == moved[-1]).all(tuple(range(1, moved.ndim)))
    kept = np.eye(whole.size)[is_unchanged]

    def to_params(z: Array) -> Params:
        return {name: v for name, v in whole.to_params(z @ kept).items() if name != key}

    return LocalCoordinates(len(kept), to_params)


def make_linear_coordinates(key: str, value: Array, directions: Array) -> LocalCoordinates:
    """Return coordinates that add multiples of `directions` (size, value.size) to `value`."""
    return LocalCoordinates(
        len(directions), lambda z: {key: value + (z @ directions).reshape(-1, *value.shape[1:])}
    )


def make_elementwise_coordinates(
    key: str, value: Array, unit: Array, distance_to_bound: Array | float = np.inf
) -> LocalCoordinates:
    """Return one coordinate for each element of `value` that is not on the boundary."""
    unit = np.broadcast_to(unit, value.shape)
    is_free = (unit > 0) & (distance_to_bound > BOUNDARY_TOLERANCE * unit)
    return make_linear_coordinates(key, value, np.diag(unit.ravel())[is_free.ravel()])


def make_simplex_coordinates(
    key: str, value: Array, groups: Array, count: Array | float
) -> LocalCoordinates:
    """Return coordinates for probabilities that sum to 1 in `groups`, offset by the largest."""
    proportions, groups = value.ravel(), groups.ravel()
    unit = np.sqrt(value / count).ravel()
    is_free = proportions > BOUNDARY_TOLERANCE * unit
    directions = np.diag(unit)
    for group in find_distinct_values(groups):
        members = np.flatnonzero(groups == group)
        largest = members[proportions[members].argmax()]
        directions[members, largest] = -unit[members]
        is_free[largest] = False
    return make_linear_coordinates(key, value, directions[is_free])
