"""The EM loop: `BatchedEM` takes one step in a batch of runs, and `run_em` is its only driver."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from emcli.distributions.parameters import ParamLayout, Params
from emcli.em.convergence import Curvature, Iterate, QuasiNewton, RemainingGain, Trial
from emcli.em.dataset import Dataset
from emcli.em.estep import e_step
from emcli.em.model import Mixture
from emcli.rows import Array
lazy from emcli.em.stack import Stack

EPS = np.finfo(float).eps
# A decrease in the objective below this proportion of it is rounding error.
QUASI_NEWTON_SLACK, PLAIN_SLACK = 1e-14, 1e-9
MAX_REJECTIONS = 24  # consecutive, ever shorter steps that lower the objective; the run then fails


class BatchedEM:
    """The state of b runs of EM. A step that lowers a run's objective is rejected."""

    def __init__(
        self,
        model: Mixture,
        data: Dataset | Stack,
        start: Params,
        accelerate: bool = True,
        curvature: Curvature | None = None,
        history_size: int | None = None,
    ) -> None:
        """`curvature` is from a run that led to `start`, on a sample of the same rows.

        A given `history_size` makes a run's steps independent of the size of the batch.
        """
        self.model, self.data, self.layout = model, data, ParamLayout(start)
        b = len(start["weight"])
        self.members = np.arange(b)  # each run's index in `start`
        self.passes = 0
        self.current = self._evaluate_iterate(self.layout.flatten(start))
        self.has_failed = ~np.isfinite(self.current.objective)
        self.has_moved = np.zeros(b, bool)  # in the last step
        self.step_length, self.rejections = np.ones(b), np.zeros(b, int)
        self.accelerator = (
            QuasiNewton(self.current, curvature, history_size) if accelerate else None
        )
        self.remaining_gain = RemainingGain(b)

    @property
    def params(self) -> Params:
        return self.layout.unflatten(self.current.theta)

    def has_converged(self, tolerance: Array | float) -> Array:
        return self.remaining_gain.is_below(tolerance, self.current)

    def keep_runs(self, members: Array) -> None:
        """Discard the runs outside the mask `members`."""
        self.current, self.data = self.current.take(members), self.data.select_runs(members)
        self.members, self.has_failed = self.members[members], self.has_failed[members]
        self.step_length, self.rejections = self.step_length[members], self.rejections[members]
        self.remaining_gain.keep_runs(members)
        if self.accelerator:
            self.accelerator.keep_runs(members)

    def take_step(self) -> None:
        """Try one step in every run."""
        trial = self._try_step()
        self.current = trial.after.select_where(trial.is_accepted, trial.before)
        is_nonfinite = ~np.isfinite(trial.actual_gain + trial.after.predicted_gain)
        self.rejections = np.where(trial.is_accepted, 0, self.rejections + 1)
        self.has_failed = (trial.is_plain & is_nonfinite) | (self.rejections > MAX_REJECTIONS)

        next_gain = self.current.predicted_gain
        step_length = np.where(trial.is_accepted, 1, np.minimum(self.step_length, 1) / 2)
        if self.accelerator:
            step_length, next_gain = self.accelerator.update(trial, self.current, step_length)
        self.step_length = step_length
        self.remaining_gain.update(trial, next_gain)
        self.has_moved = trial.is_accepted

    def _try_step(self) -> Trial:
        before = self.current
        # A plain step is shortened only where the M-step is approximate, and overshot.
        theta = before.em_target + np.minimum(self.step_length - 1, 0)[:, None] * before.em_step
        is_plain = np.ones(len(theta), bool)
        if self.accelerator and (is_ready := self.accelerator.is_ready(self.passes)).any():
            is_plain = ~is_ready
            quasi_newton = self._propose_quasi_newton_step(self.accelerator.direction)
            theta = np.where(is_plain[:, None], theta, quasi_newton)
        after = self._evaluate_iterate(theta)
        gain = after.objective - before.objective
        slack = np.where(is_plain, PLAIN_SLACK, QUASI_NEWTON_SLACK)
        slack *= np.abs(before.objective) + self.data.n
        is_taken = (gain >= -slack) & np.isfinite(after.predicted_gain)
        return Trial(before, after, is_plain, self.step_length, gain, slack, is_taken)

    def _propose_quasi_newton_step(self, direction: Array) -> Array:
        unflatten = self.layout.unflatten
        proposed = unflatten(self.current.theta + self.step_length[:, None] * direction)
        feasible = self.model.project_to_feasible(proposed, unflatten(self.current.em_target))
        return self.layout.flatten(feasible)

    def _evaluate_iterate(self, theta: Array) -> Iterate:
        """Run the E-step at `theta` (b, p), and derive the M-step and the gradient from it."""
        self.passes += 1
        params, flatten = self.layout.unflatten(theta), self.layout.flatten
        stats = e_step(self.model, params, self.data, self.members)
        stats, log_prior = self.model.add_prior(params, stats)
        maximised = self.model.maximize(params, stats)
        target = flatten(maximised)
        gradient = flatten(self.model.compute_feasible_gradient(params, stats, maximised))
        step = target - theta
        # Ignore a parameter that is fixed, on its bound, or converged to machine precision.
        is_stationary = np.abs(step) <= 2 * EPS * np.abs(theta)
        step[is_stationary] = gradient[is_stationary] = 0
        log_likelihood, predicted_gain = stats["log_likelihood"], np.abs(np.vecdot(gradient, step))
        objective = log_likelihood + log_prior
        return Iterate(theta, log_likelihood, objective, target, step, gradient, predicted_gain)


class Runs(Protocol):
    """A batch of runs that `run_em` can drive."""

    def keep_runs(self, members: Array) -> None: ...
    def take_step(self) -> None: ...


def run_em[EM: Runs](em: EM, select_active: Callable[[EM], Array]) -> None:
    """Advance `em` until no run is active. `select_active` gives that mask before each step."""
    while (is_active := select_active(em)).any():
        if not is_active.all():
            em.keep_runs(is_active)
        em.take_step()


class BatchResult(NamedTuple):
    """Where each of b runs stopped."""

    params: Params
    objective: Array
    has_converged: Array
    has_failed: Array


def run_to_convergence(
    em: BatchedEM,
    tolerance: float,
    max_passes: int,
    is_collapsed: Callable[[Params], Array] | None = None,
) -> BatchResult:
    """Run each member of `em` until it converges, fails or has used `max_passes`."""
    theta, objective = em.current.theta.copy(), em.current.objective.copy()
    has_converged, has_failed = np.zeros((2, len(theta)), bool)

    def select_active(em: BatchedEM) -> Array:
        members = em.members
        theta[members], objective[members] = em.current.theta, em.current.objective
        has_failed[members] = em.has_failed | (is_collapsed(em.params) if is_collapsed else False)
        has_converged[members] = ~has_failed[members] & em.has_converged(tolerance)
        return ~(has_failed | has_converged)[members] & (em.passes < max_passes)

    run_em(em, select_active)
    return BatchResult(em.layout.unflatten(theta), objective, has_converged, has_failed)
