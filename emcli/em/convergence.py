"""Convergence of a batch of b runs: stopping rules and acceleration. Vectors have shape (b, p).

Acceleration is quasi-Newton (Jamshidian and Jennrich, 1997), in limited-memory form. An EM step is
the gradient times the inverse complete-data information. L-BFGS uses that matrix as its initial
inverse Hessian, and estimates the remaining curvature from past steps. Only products of a gradient
and a step are formed, so the method is scale invariant.
"""

import math
from typing import NamedTuple

import numpy as np

from emcli.rows import Array


class Iterate(NamedTuple):
    theta: Array
    log_likelihood: Array
    objective: Array  # the log-likelihood plus any log prior
    em_target: Array  # theta after a plain EM step
    em_step: Array
    gradient: Array
    predicted_gain: Array  # gradient . em_step: the first-order gain of that step

    def take(self, runs: Array) -> Iterate:
        return Iterate._make(field[runs] for field in self)

    def select_where(self, is_chosen: Array, other: Iterate) -> Iterate:
        """Return this iterate for the runs in the mask `is_chosen`, and `other` for the rest."""
        if is_chosen.all():
            return self
        fields = zip(self, other, strict=True)
        return Iterate._make(np.where(is_chosen, first.T, second.T).T for first, second in fields)


class Trial(NamedTuple):
    """One attempted step in each run."""

    before: Iterate
    after: Iterate
    is_plain: Array  # an EM step, as opposed to a quasi-Newton one
    step_length: Array
    actual_gain: Array  # in the objective
    slack: Array  # the decrease in the objective that rounding error can explain
    is_accepted: Array


MAX_ITERATIONS = 10_000
# Under `auto`, this leaves each parameter within about 1e-7 of the optimum, relative to its scale.
TOLERANCE_PER_ROW = 1e-14
# From this many values, passes are expensive and 0.001 standard errors is accurate enough.
LARGE_DATA_VALUES, LARGE_DATA_TOLERANCE = 500_000, 1e-6
STEP_CHANGE_TOLERANCE = 1e-8
NEGLIGIBLE_GAIN = 1e-7  # fraction of the tolerance that no convergence rate can make relevant
MAX_STALLED_STEPS = 20  # steps without gain, after which rounding error is assumed to dominate
# Likewise if a plain step predicted to gain under TINY_GAIN loses this many times its prediction.
TINY_GAIN, ROUNDING_LOSS_FACTOR = 1e-4, 100


class StoppingRule(NamedTuple):
    """`auto` tests the estimated remaining gain; loglik, params and q test one step's change."""

    stop: str = "auto"
    tol: float | None = None
    max_iter: int = MAX_ITERATIONS
    relax_after: float = math.inf  # passes, after which ever larger steps count as converged

    def get_tolerance(self, n: float, d: int) -> float:
        if self.tol is not None:
            return self.tol
        if self.stop != "auto":
            return STEP_CHANGE_TOLERANCE
        return max(TOLERANCE_PER_ROW * n, LARGE_DATA_TOLERANCE if n * d >= LARGE_DATA_VALUES else 0)


class RemainingGain:
    """An estimate of how much each run's objective can still increase.

    Gains that shrink by a ratio r per step sum to gain / (1 - r), as in Aitken's acceleration.
    Gains that do not shrink, as near a saddle point, give infinity.
    """

    def __init__(self, b: int) -> None:
        self.latest = np.full(b, np.inf)
        self.previous = np.full(b, np.inf)
        self.stalled_steps = np.zeros(b, int)  # accepted steps without gain
        self.is_precision_limited = np.zeros(b, bool)

    def keep_runs(self, runs: Array) -> None:
        self.latest, self.previous = self.latest[runs], self.previous[runs]
        self.stalled_steps = self.stalled_steps[runs]
        self.is_precision_limited = self.is_precision_limited[runs]

    def update(self, trial: Trial, next_gain: Array) -> None:
        """Update the estimate after `trial`. It is at least `next_gain`, the next prediction."""
        gain_before, gain = trial.before.predicted_gain, trial.after.predicted_gain
        rate = gain / gain_before
        shrinkage = np.maximum(1 - rate, 0)
        estimate = np.fmax(gain / shrinkage, next_gain)
        self.previous = np.where(trial.is_accepted, self.latest, self.previous)
        self.latest = np.where(trial.is_accepted, estimate, self.latest)

        self.stalled_steps += trial.is_accepted & (trial.actual_gain <= 0)
        if not trial.is_accepted.all():
            # An overshoot loses about its predicted gain. A far larger loss is rounding error.
            is_tiny = gain_before < TINY_GAIN
            is_large_loss = -trial.actual_gain > ROUNDING_LOSS_FACTOR * gain_before
            self.is_precision_limited |= (
                trial.is_plain & ~trial.is_accepted & is_tiny & is_large_loss
            )

    def is_below(self, tolerance: Array | float, current: Iterate) -> Array:
        """Return a mask (b,) of the runs within `tolerance`, or limited by float64 precision."""
        was_below_twice = np.maximum(self.latest, self.previous) < tolerance
        is_negligible = current.predicted_gain < tolerance * NEGLIGIBLE_GAIN
        has_stalled = (self.stalled_steps >= MAX_STALLED_STEPS) | self.is_precision_limited
        return was_below_twice | is_negligible | (has_stalled & (tolerance > 0))


BATCH_HISTORY_SIZE, SINGLE_RUN_HISTORY_SIZE = 12, 40  # L-BFGS steps stored per run
MAX_HISTORY_FLOATS = 1 << 21  # caps the history of very large models
WARMUP_STEPS = 2
MAX_POOR_STEPS = 2  # consecutive poor steps before falling back to a plain EM step
POOR_GAIN_RATIO = 1 / 4  # a step is poor below this fraction of a plain step's predicted gain
# The step length grows by STEP_GROWTH while a step retains STEEP_SLOPE_RATIO of its initial slope.
STEEP_SLOPE_RATIO, STEP_GROWTH = 0.9, 3


class Curvature:
    """The L-BFGS history of b runs with p parameters, in a ring buffer.

    It uses the compact form of Byrd, Nocedal and Schnabel (1994). The rows of S are the steps, and
    those of Y the decreases in the gradient g. The initial inverse Hessian H0 is never formed:
    H0 g is the EM step, so H0 y is approximated by the decrease in the EM step.
    """

    def __init__(self, b: int, p: int, size: int | None = None) -> None:
        """By default, the `size` of the history depends on b and p."""
        self.size = size or min(
            BATCH_HISTORY_SIZE if b > 1 else SINGLE_RUN_HISTORY_SIZE,
            max(MAX_HISTORY_FLOATS // (b * p), 2),
        )
        # Steps s, gradient decreases y, and decreases in the EM step.
        self.history = np.zeros((b, 3, self.size, p))
        # The inverse of R, where R_ij = s_i . y_j if step i is no later than step j, else 0.
        self.inverse = np.zeros((b, self.size, self.size))
        self.slot = 0

    def keep_runs(self, runs: Array) -> None:
        self.history, self.inverse = self.history[runs], self.inverse[runs]

    def reset(self, runs: Array) -> None:
        self.inverse[runs] = 0

    def add_step(self, step: Array, gradient_decrease: Array, em_step_decrease: Array) -> None:
        slot = self.slot = (self.slot + 1) % self.size
        curvature = np.vecdot(step, gradient_decrease)
        is_concave = (curvature > 0) & np.isfinite(curvature + em_step_decrease.sum(1))
        latest = self.history[:, :, slot]
        latest[:, 0], latest[:, 1], latest[:, 2] = step, gradient_decrease, em_step_decrease
        latest[~is_concave] = 0
        self.inverse[:, slot] = self.inverse[:, :, slot] = 0
        products = np.matvec(self.history[:, 0], latest[:, 1])
        column = -np.matvec(self.inverse, products)
        column[:, slot] = 1
        self.inverse[:, :, slot] = column / np.where(is_concave, curvature, np.inf)[:, None]

    def compute_direction(self, gradient: Array, em_step: Array) -> Array:
        """Return the quasi-Newton step H g (b, p). Each L-BFGS loop is one triangular solve.

        alpha = inv(R) S g,  r = H0 (g - Y' alpha),  H g = r + S' inv(R)' (diag(R) alpha - Y r)
        """
        steps, gradient_decreases, em_step_decreases = self.history.swapaxes(0, 1)
        alpha = np.matvec(self.inverse, np.matvec(steps, gradient))
        r = em_step - np.vecmat(alpha, em_step_decreases)
        target = alpha * np.vecdot(steps, gradient_decreases) - np.matvec(gradient_decreases, r)
        return r + np.vecmat(np.vecmat(target, self.inverse), steps)


class QuasiNewton:
    """The search direction of each run, with safeguards that fall back to plain EM steps."""

    def __init__(
        self, start: Iterate, curvature: Curvature | None, history_size: int | None
    ) -> None:
        self.warmup_steps = 0 if curvature else WARMUP_STEPS
        self.curvature = curvature or Curvature(
            len(start.theta), start.theta.shape[1], history_size
        )
        self.direction = (
            curvature.compute_direction(start.gradient, start.em_step)
            if curvature
            else start.em_step
        )
        self.poor_steps = np.zeros(len(start.theta), int)  # consecutive

    def keep_runs(self, runs: Array) -> None:
        self.curvature.keep_runs(runs)
        self.direction, self.poor_steps = self.direction[runs], self.poor_steps[runs]

    def is_ready(self, passes: int) -> Array:
        """Return a mask (b,) of the runs whose next step is quasi-Newton."""
        return (self.poor_steps < MAX_POOR_STEPS) & (passes > self.warmup_steps)

    def update(self, trial: Trial, current: Iterate, step_length: Array) -> tuple[Array, Array]:
        """Update the direction after `trial`. Return the next step length and predicted gain."""
        before, after, is_quasi_newton = trial.before, trial.after, ~trial.is_plain
        step = after.theta - before.theta
        self.curvature.add_step(
            step, before.gradient - after.gradient, before.em_step - after.em_step
        )

        # Lengthen the step where the slope barely decreased, as near a saddle point.
        slope_before = np.vecdot(before.gradient, step)
        is_still_steep = np.vecdot(after.gradient, step) > STEEP_SLOPE_RATIO * slope_before
        should_lengthen = is_still_steep & is_quasi_newton & trial.is_accepted
        step_length = np.where(
            should_lengthen, STEP_GROWTH * np.maximum(trial.step_length, 1), step_length
        )

        min_gain = POOR_GAIN_RATIO * before.predicted_gain - trial.slack
        is_poor = is_quasi_newton & ~(trial.actual_gain >= min_gain)
        is_successful = trial.is_accepted & (trial.step_length >= 1) & ~is_poor
        self.poor_steps = (self.poor_steps + is_poor) * ~is_successful
        self._restart_runs(is_poor & (self.poor_steps == MAX_POOR_STEPS), step_length)

        direction = self.curvature.compute_direction(current.gradient, current.em_step)
        predicted_gain = np.vecdot(current.gradient, direction)
        is_descent = ~(predicted_gain > 0)
        if is_descent.any():
            self._restart_runs(is_descent & (self.poor_steps < MAX_POOR_STEPS), step_length)
            direction = np.where(is_descent[:, None], current.em_step, direction)
        self.direction = direction
        return step_length, predicted_gain

    def _restart_runs(self, runs: Array, step_length: Array) -> None:
        if runs.any():
            self.curvature.reset(runs)
            step_length[runs] = 1
