"""The marginal distributions of a block, and maps from normal scores to its values.

Standard normal scores give draws from a component. Overdispersed scores reach its tails, with
importance weights that depend only on the scores. An independent column maps one score through its
quantile function. A multivariate normal or t block maps one score to a Mahalanobis distance.
"""

from collections.abc import Callable, Iterator

import numpy as np
lazy from scipy import special

from emcli.distributions import intervals
from emcli.distributions.base import MASS_PROBABILITIES, Block, Distribution
from emcli.distributions.capabilities import HasLocation, HasUnivariateCdf
from emcli.distributions.parameters import Domain, Params
from emcli.rows import Array, Rng, Rows
lazy from emcli.distributions.categorical import Categorical
lazy from emcli.distributions.combinators.log_transform import LogTransformedDistribution
lazy from emcli.distributions.combinators.regression import Regression
lazy from emcli.distributions.normal.elliptical import Elliptical

SCORE_NODES = np.linspace(-12, 12, 241)  # at which quantiles are tabulated: tails to 1e-33
MAX_SCORE = 40.0  # stands for a tail of 0
CONSECUTIVE_COUNTS = 256  # the smallest counts are all tabulated
LINK_STEPS = np.sinh(np.linspace(-4, 4, 81))  # in standard errors of one row
END_COUNTS = 8  # nodes at each end of the support, where steps on a link scale are coarse
MAX_COUNT = 2.0**53 - 1

# Writes values into x (d, m), given a component index, scores (m,) and a generator.
type Filler = Callable[[Array, int, Array, Rng], None]


class ScoreMap:
    """Maps scores to values, for one mixture and the trials or exposure of one `template` row."""

    def __init__(self, distribution: Distribution, params: Params, template: Rows) -> None:
        self.distribution, self.params, self.template = distribution, params, template
        self._public_params = distribution.to_public_params(params)
        self._by_column = {
            int(position): filler
            for block in distribution.blocks
            if not _is_joint(block)
            for position, filler in zip(
                block.positions, self._make_column_fillers(block), strict=True
            )
        }

    def get_fillers(self, is_observed: Array) -> list[Filler]:
        """Return one filler per score of the observed columns. Point masses overwrite, last."""
        blocks = [b for b in self.distribution.blocks if is_observed[b.positions].any()]
        return [
            *(filler for column, filler in self._by_column.items() if is_observed[column]),
            *(self._make_joint_filler(block, is_observed) for block in blocks if _is_joint(block)),
            *(filler for block in blocks for filler in self._make_mass_fillers(block, is_observed)),
        ]

    def _make_column_fillers(self, block: Block) -> Iterator[Filler]:
        params, family = block.extract_params(self.params), block.distribution
        if isinstance(family, Categorical):
            by_column = np.split(params["probabilities"][0], family.levels.starts[1:], axis=1)
            for position, probabilities in zip(block.positions, by_column, strict=True):
                yield _make_choice_filler(
                    position, np.arange(probabilities.shape[1]), probabilities
                )
            return
        scores, values = tabulate_quantiles(*self._get_marginals(block))
        for j, position in enumerate(block.positions):
            yield _make_table_filler(
                position, scores[:, j], values[:, j], family.support.is_discrete
            )

    def _get_marginals(self, block: Block) -> tuple[HasUnivariateCdf, Params]:
        """Return the marginals of `block`, and their parameters for the template row."""
        marginals = build_marginal_distribution(block)
        assert marginals
        return marginals, marginals.get_row_params(block.extract_params(self.params), self.template)

    def _make_joint_filler(self, block: Block, is_observed: Array) -> Filler:
        family, params = block.distribution, block.extract_params(self.params)
        assert isinstance(family, Elliptical)
        observed = np.flatnonzero(is_observed[block.positions])
        roots = np.linalg.cholesky(
            family.representation.to_matrix(params["covariance"])[0][:, observed][..., observed]
        )
        # The lower nodes stop at -6, beyond which the upper tail would round to 1.
        tails = special.ndtr(-SCORE_NODES[np.abs(SCORE_NODES) < 6 + 6 * (SCORE_NODES > 0)])
        log_distances = np.log(_compute_distance_quantiles(params, observed.size, tails)) / 2
        nodes = -special.ndtri(tails)
        is_logged = np.array([family.columns[j] in block.logged for j in observed])
        means = self._get_marginals(block)[1]["mean"][0][:, observed]

        def fill(x: Array, component: int, scores: Array, rng: Rng) -> None:
            direction = rng.standard_normal((observed.size, scores.size))
            log_distance = np.interp(scores, nodes, log_distances[component])
            distance = np.exp(log_distance)
            direction *= distance / np.linalg.norm(direction, axis=0)
            draws = means[component] + roots[component] @ direction
            draws[is_logged] = np.exp(draws[is_logged])
            x[block.positions[observed]] = draws

        return fill

    def _make_mass_fillers(self, block: Block, is_observed: Array) -> Iterator[Filler]:
        for column in dict.fromkeys(mass.column for mass in block.masses):
            if is_observed[position := self.distribution.columns.index(column)]:
                indices = [j for j, mass in enumerate(block.masses) if mass.column == column]
                mass_probabilities = self._public_params[block.prefix + MASS_PROBABILITIES][0][
                    :, indices
                ]
                probabilities = np.column_stack([mass_probabilities, 1 - mass_probabilities.sum(1)])
                values = np.array([*(block.masses[j].value for j in indices), np.nan])
                yield _make_choice_filler(position, values, probabilities)


def _is_joint(block: Block) -> bool:
    return isinstance(block.distribution, Elliptical) and len(block.positions) > 1


def _compute_distance_quantiles(params: Params, d: int, tails: Array) -> Array:
    """Return the squared distances (k, m) with upper `tails`: chi-squared, or d times F."""
    if "tail" not in params:
        return np.tile(special.chdtri(d, tails), (params["covariance"].shape[1], 1))
    df = 1 / params["tail"][0, :, None]
    return df * (1 / special.betaincinv(df / 2, d / 2, tails) - 1)


def _make_choice_filler(position: int, values: Array, probabilities: Array) -> Filler:
    """Return a filler that maps low scores to rare `values`. NaN keeps the existing value."""
    order = np.argsort(probabilities, axis=1, kind="stable")
    cumulative = np.take_along_axis(probabilities, order, 1).cumsum(1)[:, :-1]
    thresholds = special.ndtri(cumulative.clip(0, 1))

    def fill(x: Array, component: int, scores: Array, rng: Rng) -> None:
        ranks = np.searchsorted(thresholds[component], scores)
        chosen = values[order[component, ranks]]
        is_unknown = np.isnan(chosen)
        x[position] = np.where(is_unknown, x[position], chosen)

    return fill


def _make_table_filler(position: int, nodes: Array, values: Array, is_discrete: bool) -> Filler:
    def fill(x: Array, component: int, scores: Array, rng: Rng) -> None:
        draws = np.interp(scores, nodes[component], values[component])
        x[position] = np.ceil(draws) if is_discrete else draws

    return fill


def tabulate_quantiles(distribution: HasUnivariateCdf, row_params: Params) -> tuple[Array, Array]:
    """Return ascending scores and their quantiles, (k, d, m) each."""
    is_discrete = distribution.support.is_discrete
    if isinstance(distribution, HasLocation) and not distribution.has_closed_form_cdf:
        values = make_count_nodes(distribution, row_params)[..., 0, :]
    else:
        shape = np.broadcast_shapes(*(v.shape for v in row_params.values()), SCORE_NODES.shape)
        ends = np.full(shape, np.inf)

        def is_reached(x: Array) -> Array:
            return ~(_compute_normal_scores(distribution, row_params, x) < SCORE_NODES)

        values = intervals.bisect_floats(is_reached, -ends, ends, is_discrete)
    if not is_discrete:
        return np.broadcast_to(SCORE_NODES, values.shape[1:]), values[0]
    # Between two consecutive counts, rounding up is exact.
    lowest, highest = values[..., :1], values[..., -1:]
    consecutive = np.minimum(lowest + np.arange(CONSECUTIVE_COUNTS), highest)
    values = np.sort(np.concatenate([values, consecutive], -1))
    return _compute_normal_scores(distribution, row_params, values)[0], values[0]


def make_count_nodes(family: HasLocation, row_params: Params) -> Array:
    """Return ascending counts (b, k, d, m, nodes) that span each row's distribution.

    They are the means after steps of the location on its link scale, so they need no CDF.
    """
    expanded = {key: value[..., None] for key, value in row_params.items()}
    steps = LINK_STEPS * np.fmin(family.compute_location_information(expanded) ** -0.5, 1)
    link = family.row_param_domains[family.location]
    moved = link.apply_link_step(expanded[family.location], steps)
    nodes = family.compute_row_mean(expanded | {family.location: moved}).round()
    is_bounded = link is Domain.PROBABILITY
    highest = family.compute_row_mean(expanded | {family.location: np.ones(1)}) if is_bounded else 0
    ends = np.arange(END_COUNTS) + np.zeros_like(nodes[..., :1])
    nodes = np.sort(np.concatenate([nodes, ends, highest - ends], -1))
    return nodes.clip(0, highest if is_bounded else MAX_COUNT)


def _compute_normal_scores(distribution: HasUnivariateCdf, row_params: Params, x: Array) -> Array:
    """Return the normal score of P(X <= x), computed from the smaller tail."""
    below, above = (
        intervals.compute_log_tail(distribution, row_params, x, is_upper)
        for is_upper in (False, True)
    )
    scores = special.ndtri_exp(np.minimum(below, above)) * np.where(below < above, 1, -1)
    return scores.clip(-MAX_SCORE, MAX_SCORE)


def build_marginal_distribution(block: Block) -> HasUnivariateCdf | None:
    """Return the marginals of `block` with its transform and covariates, but no point masses."""
    if block.design:
        inner = build_marginal_distribution(block._replace(design=None))
        assert isinstance(inner, Distribution)
        return Regression(inner, block.design, tuple(block.positions))
    if block.logged:
        assert isinstance(block.distribution, Elliptical)
        return LogTransformedDistribution(block.distribution, block.logged)
    return block.distribution if isinstance(block.distribution, HasUnivariateCdf) else None
