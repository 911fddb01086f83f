"""Applies covariance shrinkage to a model's joint block, with or without covariates."""

from emcli.distributions.base import Distribution
from emcli.distributions.capabilities import find_blocks
from emcli.distributions.normal.covariance import DENSE
from emcli.distributions.normal.elliptical import Elliptical, compute_q
from emcli.distributions.normal.shrinkage import ComponentSums, Hyperparameters, ShrinkagePrior
from emcli.distributions.parameters import Params, Stats
from emcli.rows import Array
lazy from emcli.distributions.combinators.regression import build_regression


class ShrunkBlock:
    """Its methods take and return the parameters and statistics of the whole model."""

    def __init__(self, distribution: Distribution) -> None:
        self.block, self.family = next(find_blocks(Elliptical, distribution))
        design = self.block.design
        self.regression = build_regression(self.family, design, (0,)) if design else None

    def get_covariances(self, params: Params) -> Array:
        """Return full matrices (b, k, d, d)."""
        return self.family.representation.to_matrix(params[self.block.prefix + "covariance"])

    def compute_sums(self, params: Params, stats: Stats) -> ComponentSums:
        """Return the scatters about the means or regressions that the M-step gives."""
        params, stats = self.block.extract_params(params), self.block.extract_params(stats)
        if self.regression:
            params, stats = self.regression.get_inner_problem(params, stats)
        shift, scatter = self.family.center_statistics(stats)
        matrices = self.family.representation.to_matrix(scatter)
        return ComponentSums(stats["count"], params["mean"] + shift, matrices)

    def compute_q(self, params: Params, stats: Stats) -> Array:
        """Return the block's part (b,) of Q at `params`."""
        params, stats = self.block.extract_params(params), self.block.extract_params(stats)
        factors = self.family.factorize(params)
        return compute_q(self.family.representation, factors, stats["second"], stats["count"])

    def add_pseudo_rows(self, stats: Stats, count: Array | float, scatter: Array) -> Stats:
        added = self.family.add_pseudo_rows(self.block.extract_params(stats), count, scatter)
        return stats | self.block.add_prefix(added)

    def fit_hyperparameters(self, prior: ShrinkagePrior, params: Params) -> Hyperparameters:
        precision = self.family.factorize(self.block.extract_params(params)).precision
        return prior.fit_hyperparameters(self.family.representation.to_matrix(precision))

    def add_prior(self, prior: ShrinkagePrior, params: Params, stats: Stats) -> tuple[Stats, Array]:
        """Return `stats` plus the pseudo-rows of `prior`, and the log prior density (b,)."""
        fitted = self.fit_hyperparameters(prior, params)
        factors = self.family.factorize(self.block.extract_params(params))
        precision = self.family.representation.to_matrix(factors.precision)
        correction_trace = (precision * prior.corrections).sum((1, 2, 3))
        log_prior = fitted.compute_log_prior(factors.log_det) - correction_trace / 2
        pseudo_scatter = fitted.get_pseudo_scatter() + prior.corrections
        # The deficit is the floor's Lagrange multiplier: with it, the M-step obeys the floor.
        sums = self.compute_sums(params, stats)
        total = DENSE.broadcast(sums.row_counts + prior.df - 1)
        deficit = total * prior.compute_deficit((sums.scatter + pseudo_scatter) / total)
        return self.add_pseudo_rows(stats, prior.df - 1, pseudo_scatter + deficit), log_prior

    def apply_variance_floor(self, prior: ShrinkagePrior, params: Params) -> Params:
        floored = self.family.apply_variance_floor(prior, self.block.extract_params(params))
        return params | self.block.add_prefix(floored)
