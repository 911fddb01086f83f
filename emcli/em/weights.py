"""Membership weights: the prior probability of each component.

"weight" is (b, components), and includes any extra components.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from emcli.distributions import parameters
from emcli.distributions.base import Kernel, Summarize
from emcli.distributions.design import Design
from emcli.distributions.parameters import TINY, Domain, Params, Stats
from emcli.rows import KNOWN, UNKNOWN, Array, Rows

WEIGHT_COEFFICIENTS = "weight_coefficients"  # among the public parameters, under covariates
TRANSITIONS, INITIAL_PROBABILITIES = "transitions", "initial_probabilities"  # of a Markov chain


class Weights(ABC):
    """The methods with no docstring are as those of a `Distribution`."""

    design: Design | None = None  # of the covariates on which they depend
    public_domains: ClassVar = {WEIGHT_COEFFICIENTS: Domain.REAL} | dict.fromkeys(
        ("weight", TRANSITIONS, INITIAL_PROBABILITIES), Domain.PROBABILITY
    )

    @abstractmethod
    def get_row_weights(self, params: Params, rows: Rows) -> Array:
        """Return each row's weights, (b, components, m)."""

    @abstractmethod
    def make_kernel(self, params: Params, densities: Callable[[Array], Kernel]) -> Kernel:
        """Return the kernel of log(weight * density). `densities` maps an offset to a kernel."""

    @abstractmethod
    def make_initial_params(self, counts: Array) -> Params:
        """Return initial parameters, given each component's rows `counts` (b, components)."""

    @abstractmethod
    def maximize(self, params: Params, stats: Stats) -> Params: ...

    @abstractmethod
    def compute_gradient(self, params: Params, stats: Stats) -> Params: ...

    @abstractmethod
    def project_to_feasible(self, proposed: Params, safe: Params) -> Params: ...

    @abstractmethod
    def count_parameters(self, components: int) -> int: ...

    @abstractmethod
    def make_local_coordinates(
        self, params: Params, n: float, rows: Rows
    ) -> parameters.LocalCoordinates:
        """Return coordinates for the weights of one mixture of n rows; `rows` are a sample."""

    def to_public_params(self, params: Params) -> Params:
        return {"weight": params["weight"]}

    def from_public_params(self, public: Params) -> Params:
        return {"weight": public["weight"]}

    def reorder_params(self, params: Params, order: Array) -> Params:
        """Permute any further axes of components by `order` (b, k), once the first one has been."""
        return params

    def with_reference(self, base: int) -> Weights:
        """Return the same weights, with `base` as the reference of any coefficients."""
        return self


class ConstantWeights(Weights):
    """The same weights for every row. Each is estimated by its proportion of the rows."""

    def get_row_weights(self, params: Params, rows: Rows) -> Array:
        return params["weight"][..., None].repeat(rows.size, -1)

    def make_kernel(self, params: Params, densities: Callable[[Array], Kernel]) -> Kernel:
        return densities(np.log(params["weight"] + TINY))

    def make_initial_params(self, counts: Array) -> Params:
        """Return equal weights, at which fixed ones stay if they have no given start."""
        return {"weight": np.full(counts.shape, 1 / counts.shape[1])}

    def maximize(self, params: Params, stats: Stats) -> Params:
        return {"weight": stats["expected_rows"] / stats["expected_rows"].sum(1, keepdims=True)}

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        n = stats["expected_rows"].sum(1, keepdims=True)  # the multiplier that keeps their sum at 1
        return {"weight": stats["expected_rows"] / (params["weight"] + TINY) - n}

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        weight = Domain.POSITIVE.project_to_feasible(proposed["weight"], safe["weight"])
        return {"weight": weight / weight.sum(1, keepdims=True)}

    def count_parameters(self, components: int) -> int:
        return components - 1

    def make_local_coordinates(
        self, params: Params, n: float, rows: Rows
    ) -> parameters.LocalCoordinates:
        weight = params["weight"]
        return parameters.make_simplex_coordinates("weight", weight, np.zeros(weight.shape), n)


def apply_known_classes(kernel: Kernel, k: int, class_count: int) -> Kernel:
    """Return `make_kernel` for the joint likelihood of a row's values and its class, where known.

    The first `class_count` of the k components are the classes. An extra component, such as noise,
    gives its rows each class with equal probability.
    """

    def evaluate(rows: Rows) -> tuple[Array, Summarize]:
        joint, summarize = kernel.evaluate(rows)
        if (known := rows.arrays.get(KNOWN)) is not None:
            is_allowed = (known == UNKNOWN) | (known == np.arange(k)[:, None])
            joint[:, :k] += np.where(is_allowed, 0, -np.inf)
            joint[:, k:] -= np.log(max(class_count, 1)) * (known != UNKNOWN)
        return joint, summarize

    return Kernel(evaluate, kernel.floats_per_row, kernel.finish)
