"""The categorical distribution, for latent class analysis. Values are level codes.

The levels of all columns are concatenated, so "probabilities" is (b, k, total levels).
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from emcli.distributions.base import LEVELS, DistributionFamily, FamilySpec, Kernel, Summarize
from emcli.distributions.capabilities import (
    Derivation,
    HasExplanation,
    HasFiniteOutcomes,
    HasLinearForm,
    HasPrior,
    LinearForm,
)
from emcli.distributions.parameters import (
    TINY,
    Domain,
    LocalCoordinates,
    Params,
    Stats,
    compute_weighted_sums,
    make_simplex_coordinates,
)
from emcli.rows import Array, Rng, Rows, mix_bits

# Columns with up to this many levels are one-hot encoded. Others use table lookups.
MAX_INDICATORS = 32


class _LevelIndex:
    """The indices of each column's levels among the concatenated levels."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes, self.total = np.array(sizes), sum(sizes)
        self.starts = np.cumsum(sizes) - self.sizes
        # The column and the code of each level.
        self.column = np.repeat(np.arange(len(sizes)), sizes)
        self.code = np.arange(self.total) - self.starts[self.column]
        self.indicator_levels = np.flatnonzero(self.sizes[self.column] <= MAX_INDICATORS)  # levels
        self.lookup_columns = np.flatnonzero(self.sizes > MAX_INDICATORS)  # columns

    def sum_by_column(self, by_level: Array) -> Array:
        return np.add.reduceat(by_level, self.starts, axis=-1)

    def make_indicators(self, x: Array) -> Array:
        return x[self.column[self.indicator_levels]] == self.code[self.indicator_levels, None]

    def make_features(self, rows: Rows) -> tuple[Array, Array]:
        """Return the intercept and indicator features, and lookup indices (`total` if missing)."""
        features = np.vstack([np.ones(rows.size), self.make_indicators(rows.x)])
        levels = rows.x[self.lookup_columns] + self.starts[self.lookup_columns, None]
        return features, np.where(np.isnan(levels), self.total, levels).astype(np.intp)


# Cached, so that models of the same columns share the rows' cached features.
_get_level_index = lru_cache(8)(_LevelIndex)


class Categorical(DistributionFamily, HasFiniteOutcomes, HasExplanation, HasPrior, HasLinearForm):
    name = "categorical"
    title = "Latent class"
    support = LEVELS
    formulas: ClassVar = {
        "": "a level's probability = its proportion of its column's sum r answers"
    }
    derivation = Derivation(
        "the total, over the levels, of sum answers log p, where the p of a column sum to 1",
        ("dL/dp = sum answers / p - n, where n is the Lagrange multiplier",),
        ("p = sum answers / n",),
    )

    def __init__(self, spec: FamilySpec) -> None:
        super().__init__(spec)
        self.domains = {"probabilities": Domain.PROBABILITY}
        self.levels = _get_level_index(tuple(map(len, spec.levels)))

    def _normalize_counts(self, by_level: Array) -> Params:
        by_level = by_level + TINY  # a component may have no observed value in a column
        return {
            "probabilities": by_level / self.levels.sum_by_column(by_level)[..., self.levels.column]
        }

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        return self._normalize_counts(np.ones((*mean.shape[:2], self.levels.total)))

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        b, k = offset.shape
        log_p = np.log(params["probabilities"] + TINY).reshape(b * k, -1)
        coefficients = np.column_stack([offset.ravel(), log_p[:, self.levels.indicator_levels]])
        log_p_or_0 = np.column_stack([log_p, np.zeros(b * k)])  # the last is for a missing value

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            features, looked_up = rows.get_cached(self.levels.make_features)
            joint = coefficients @ features
            for level in looked_up:
                joint += log_p_or_0.take(level, 1)

            def summarize(resp: Array) -> Stats:
                resp = resp.reshape(b * k, -1)
                sums = compute_weighted_sums(features, resp)
                level_counts = np.zeros(log_p_or_0.shape)
                level_counts[:, self.levels.indicator_levels] = sums[:, 1:]
                for level in looked_up:
                    level_counts += [np.bincount(level, r, self.levels.total + 1) for r in resp]
                return {
                    "count": sums[:, 0].reshape(b, k),
                    "answers": level_counts[:, :-1].reshape(b, k, -1),
                }

            return joint.reshape(b, k, -1), summarize

        return Kernel(evaluate, b * k + coefficients.shape[1])

    @property
    def is_linear(self) -> bool:
        return not self.levels.lookup_columns.size

    def compute_features(self, rows: Rows, center: Array) -> Array:
        return self.levels.make_features(rows)[0]

    def make_linear_form(self, params: Params, offset: Array, centers: Array) -> LinearForm:
        log_p = np.log(params["probabilities"] + TINY)
        return LinearForm(
            np.concatenate([offset[..., None], log_p], -1),
            lambda sums: {"count": sums[..., 0], "answers": sums[..., 1:]},
        )

    def maximize(self, params: Params, stats: Stats) -> Params:
        return self._normalize_counts(stats["answers"])

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        column_counts = self.levels.sum_by_column(stats["answers"])[..., self.levels.column]
        return {
            "probabilities": stats["answers"] / (params["probabilities"] + TINY) - column_counts
        }

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        return self._normalize_counts(super().project_to_feasible(proposed, safe)["probabilities"])

    @staticmethod
    def make_default_prior(n: float, mean: Array, covariance: Array) -> dict[str, Any]:
        return {"alpha": 2.0}

    def add_prior(
        self, prior: Mapping[str, Any], params: Params, stats: Stats
    ) -> tuple[Stats, Array]:
        pseudocount = prior["alpha"] - 1
        log_prior = pseudocount * np.log(params["probabilities"] + TINY).sum((1, 2))
        return stats | {"answers": stats["answers"] + pseudocount}, log_prior

    def count_parameters(self, k: int) -> int:
        return k * (self.levels.total - self.d)

    def count_outcomes(self) -> float:
        return float(np.prod(self.levels.sizes, dtype=float))

    def compute_coordinates(self, rows: Rows) -> Array:
        """Return level indicators, or 8 hash bits for a column with over MAX_INDICATORS levels."""
        columns = self.levels.column[self.levels.indicator_levels]
        nan_if_missing = 0 * rows.x[columns]
        points = [self.levels.make_indicators(rows.x) + nan_if_missing]
        for codes in rows.x[self.levels.lookup_columns]:
            hashes = mix_bits((codes + 1).view(np.uint64))
            bits = hashes >> np.arange(8, dtype=np.uint64)[:, None] & np.uint64(1)
            points.append(bits + 0 * codes)  # NaN stays NaN
        return np.vstack(points)

    def make_local_coordinates(self, params: Params, count: Array) -> LocalCoordinates:
        groups = np.arange(len(count))[:, None] * self.d + self.levels.column
        probabilities = params["probabilities"]
        return make_simplex_coordinates("probabilities", probabilities, groups, count[:, None])

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        mean = self.levels.sum_by_column(params["probabilities"] * self.levels.code)
        return mean, self.levels.sum_by_column(
            params["probabilities"] * self.levels.code**2
        ) - mean**2

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        """Return the most probable level of each column."""
        by_column = np.split(params["probabilities"][0], self.levels.starts[1:], axis=1)
        return np.array([(probabilities.T @ resp).argmax(0) for probabilities in by_column], float)

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        by_column = np.split(component["probabilities"], self.levels.starts[1:])
        return np.array([rng.choice(len(p), template.size, p=p / p.sum()) for p in by_column])

    def get_explained_sums(self, params: Params, stats: Stats) -> Params:
        return {"sum r answers": stats["answers"]}

    def to_json(self, value: Array) -> Any:
        numbers = iter(value.tolist())
        columns = zip(self.columns, self.spec.levels, strict=True)
        return {name: {level: next(numbers) for level in levels} for name, levels in columns}

    def from_json(self, value: Any) -> Array:
        columns = zip(self.columns, self.spec.levels, strict=True)
        return np.array([value[name][level] for name, levels in columns for level in levels], float)
