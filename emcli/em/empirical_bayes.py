"""EM under covariance shrinkage, whose hyperparameters are estimated along with the parameters."""

import numpy as np

from emcli.distributions.combinators.shrunk_block import ShrunkBlock
from emcli.distributions.normal.covariance import DENSE
from emcli.distributions.normal.shrinkage import Hyperparameters
from emcli.distributions.parameters import Params, select_members
from emcli.em.dataset import Dataset
from emcli.em.estep import e_step
from emcli.em.model import Mixture
from emcli.rows import Array
lazy from emcli.em.stack import Stack

PASSES_PER_UPDATE = 4  # of the hyperparameters, which cost more than a pass over a small table
TARGET_STEPS = 2  # in each update


class EmpiricalBayesEM:
    """The state of b runs. No objective is monotonic, so the caller decides when they end."""

    def __init__(
        self,
        model: Mixture,
        data: Dataset | Stack,
        start: Params,
        min_variances: Array,
        hyperparameters: Hyperparameters | None = None,
        weight: float = 1,
    ) -> None:
        """`model` has no prior. `weight` multiplies each row's, to undo a sample's expansion.

        `min_variances` is (d,), or (b, d) if each run has its own rows.
        """
        self.model, self.data, self.params, self.weight = model, data, start, weight
        self.block = ShrunkBlock(model.distribution)
        shape = len(start["weight"]), min_variances.shape[-1]
        self.rounding_covariance = DENSE.from_variances(np.broadcast_to(min_variances, shape))
        self.passes = 0
        self.hyperparameters = hyperparameters
        self.log_evidence = np.full(len(start["weight"]), -np.inf)  # as of the last update

    def keep_runs(self, members: Array) -> None:
        """Discard the runs outside `members`."""
        self.params = select_members(self.params, members)
        self.log_evidence, self.data = self.log_evidence[members], self.data.select_runs(members)
        self.rounding_covariance = self.rounding_covariance[members]
        if self.hyperparameters:
            self.hyperparameters = self.hyperparameters.take(members)

    def take_step(self, forces_update: bool = False) -> None:
        """Take one step in every run, and periodically update the hyperparameters and evidence."""
        self.passes += 1
        block, params = self.block, self.params
        stats = e_step(self.model, params, self.data)
        if self.weight != 1:
            stats = {key: value * self.weight for key, value in stats.items()}
        sums = block.compute_sums(params, stats)
        # Each value is spread over its rounding interval, so that ties cannot raise the evidence.
        rounding_scatter = DENSE.broadcast(sums.row_counts) * self.rounding_covariance[:, None]
        sums = sums._replace(scatter=sums.scatter + rounding_scatter)

        fitted = self.hyperparameters or Hyperparameters.from_pooled(sums)
        if forces_update or self.passes % PASSES_PER_UPDATE == 0:
            for _ in range(TARGET_STEPS):
                fitted = fitted.update_target(sums)
            mean_rows = sums.row_counts.mean(1)
            if isinstance(self.data, Dataset):  # runs on the same rows try the same values of nu
                mean_rows = np.nanmax(mean_rows, initial=0, keepdims=True)
            fitted, log_marginal = fitted.select_df(sums, mean_rows)
            # Replace the joint block's part of Q by its integral over the parameters.
            log_evidence = stats["log_likelihood"] - block.compute_q(params, stats) + log_marginal
            log_evidence += fitted.compute_log_occam_factor(sums) - self._compute_bic_penalty()
            self.log_evidence = np.where(np.isfinite(log_evidence), log_evidence, -np.inf)
        self.hyperparameters = fitted

        pseudo_scatter = fitted.get_pseudo_scatter() + rounding_scatter
        added = block.add_pseudo_rows(stats, fitted.df[:, None] - 1, pseudo_scatter)
        self.params = self.model.maximize(params, added)

    def _compute_bic_penalty(self) -> Array | float:
        """Return Schwarz's penalty on the parameters that are not integrated out."""
        k, d = self.model.count_components(self.params), self.block.family.d
        integrated_count = k * (1 + d + d * (d + 1) // 2) - 1
        other_count = self.model.count_parameters(k) - integrated_count
        return other_count / 2 * np.log(self.data.n * self.weight)
