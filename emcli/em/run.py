"""One run from a start to its end, under a stopping rule, with its trace."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import Params, select_members
from emcli.em.convergence import TOLERANCE_PER_ROW, Curvature, StoppingRule
from emcli.em.dataset import Dataset
from emcli.em.evaluation import compute_jensen_bound
from emcli.em.loop import BatchedEM, run_em
from emcli.em.model import Mixture
from emcli.parallel.local import LocalStore
from emcli.rows import Array
lazy from emcli.em.stack import Stack

MAX_STEPS_ON_SAMPLE = 50
MAX_CACHED_COORDINATES = 1 << 23  # over all rows, which bounds the memory of the caches of a run
ROWS_PER_PARAMETER = 20  # with fewer, a sample's curvature is not that of the data
REMAINING_GAIN_FACTOR = 2  # a run is assumed to gain at most this multiple of its estimate
RELAXED_GAIN_PER_ROW, RELAXED_STEPS = 1e-4, 5  # in each of that many steps, on average


class State(NamedTuple):
    params: Params  # b = 1
    log_likelihood: float
    objective: float


class Run(NamedTuple):
    trace: list[State]  # the start, then every iteration
    has_converged: bool  # or was stopped by `Runner.to_beat` or `Runner.target`
    has_collapsed: bool  # the step after the last left the parameter space
    curvature: Curvature | None

    @property
    def end(self) -> State:
        return self.trace[-1]


def has_slowed(trace: list[State], n: float, factor: float = 1) -> bool:
    """Return whether the last steps over `n` rows meet `factor` times the relaxed tolerance."""
    if len(trace) <= RELAXED_STEPS:
        return False
    gain = trace[-1].objective - trace[-1 - RELAXED_STEPS].objective
    return gain < RELAXED_STEPS * RELAXED_GAIN_PER_ROW * n * factor


class Runner(NamedTuple):
    model: Mixture
    rule: StoppingRule
    is_collapsed: Callable[[Params], Array]
    accelerate: bool = True
    tick: Callable[[], None] = lambda: None  # called at each step, to show progress
    to_beat: float = -math.inf  # a run that cannot reach this objective stops early
    target: float = math.inf  # a run that reaches this log-likelihood stops early

    def run(self, data: Dataset, start: Params, curvature: Curvature | None = None) -> Run:
        data = _enable_caches(data, self.model)
        em = BatchedEM(self.model, data, start, self.accelerate, curvature)
        trace = [_get_state(em)]
        has_collapsed = has_converged = False

        def select_active(em: BatchedEM) -> Array:
            nonlocal has_collapsed, has_converged
            self.tick()
            is_start = em.passes == 1
            has_collapsed = bool(
                em.has_failed[0] or (not is_start and self.is_collapsed(em.params)[0])
            )
            if em.has_moved[0] and not has_collapsed:
                trace.append(_get_state(em))
            # Plain EM always takes one step, as a student would to see that nothing changes.
            if not has_collapsed and (self.accelerate or not is_start):
                has_converged = self._is_finished(em, data, trace)
            is_over = has_converged or has_collapsed or len(trace) > self.rule.max_iter
            return np.array([not is_over])

        run_em(em, select_active)
        curvature = em.accelerator.curvature if em.accelerator else None
        return Run(trace, has_converged, has_collapsed, curvature)

    def run_after_sample(self, data: Dataset, sample: Dataset, start: Params) -> Run:
        """Learn the curvature on `sample`, where passes are cheap, and then run on `data`."""
        if sample.size < ROWS_PER_PARAMETER * self.model.count_parameters(
            self.model.count_components(start)
        ):
            return self.run(data, start)
        rule = StoppingRule(tol=1e-6, max_iter=min(self.rule.max_iter, MAX_STEPS_ON_SAMPLE))
        on_sample = self._replace(rule=rule, accelerate=True, to_beat=-math.inf).run(sample, start)
        if on_sample.has_collapsed or not self.accelerate:
            return self.run(data, start)
        return self.run(data, on_sample.end.params, on_sample.curvature)

    def _is_finished(self, em: BatchedEM, data: Dataset, trace: list[State]) -> bool:
        tolerance = self.rule.get_tolerance(data.n, self.model.distribution.d)
        overrun = em.passes / self.rule.relax_after
        if trace[-1].log_likelihood > self.target:
            return True
        if overrun > 1 and has_slowed(trace, data.n, overrun**3):
            return True
        if self.rule.stop == "auto":
            required_gain = (self.to_beat - trace[-1].objective) / REMAINING_GAIN_FACTOR
            return bool(
                em.has_converged(tolerance)[0] or em.remaining_gain.latest[0] < required_gain
            )
        return (
            len(trace) > 1 and tolerance > 0 and self._measure_change(data, *trace[-2:]) < tolerance
        )

    def _measure_change(self, data: Dataset, before: State, after: State) -> float:
        """Return the size of a step under --stop loglik, q or params."""
        if self.rule.stop == "loglik":
            return after.objective - before.objective
        if self.rule.stop == "q":
            bound = compute_jensen_bound(self.model, data, before.params, after.params)
            return abs(bound.q - bound.q_before)
        old = self.model.to_public_params(before.params)
        new = self.model.to_public_params(after.params)
        keys = [key for key in old if not key.endswith("covariance")]
        return float(np.sqrt(sum(((new[key] - old[key]) ** 2).sum() for key in keys)))


def run_stack(
    model: Mixture,
    stack: Stack,
    starts: Params,
    max_passes: int,
    history_size: int,
    is_collapsed: Callable[[Params, Array], Array],
) -> list[Run]:
    """Run each of `starts` on its own rows, under the default stopping rule.

    `is_collapsed` takes the parameters of the active runs, and their owners in `stack`.
    """
    em = BatchedEM(model, stack, starts, history_size=history_size)
    traces: list[list[State]] = [[] for _ in stack.owners]
    has_converged, has_collapsed = np.zeros((2, len(traces)), bool)

    def select_active(em: BatchedEM) -> Array:
        members, current, params = em.members, em.current, em.params
        has_collapsed[members] = em.has_failed | is_collapsed(params, stack.owners[members])
        has_converged[members] = em.has_converged(TOLERANCE_PER_ROW * em.data.n)
        values = zip(current.log_likelihood.tolist(), current.objective.tolist(), strict=True)
        for run, (member, value) in enumerate(zip(members.tolist(), values, strict=True)):
            if em.passes == 1 or (em.has_moved[run] and not has_collapsed[member]):
                traces[member].append(State(select_members(params, slice(run, run + 1)), *value))
        return ~(has_converged | has_collapsed)[members] & (em.passes < max_passes)

    run_em(em, select_active)
    flags = zip((has_converged & ~has_collapsed).tolist(), has_collapsed.tolist(), strict=True)
    return [Run(trace, *pair, None) for trace, pair in zip(traces, flags, strict=True)]


def _enable_caches(data: Dataset, model: Mixture) -> Dataset:
    """Return `data` with blocks that keep what every pass derives from them, such as indicators."""
    coordinate_count = data.size * model.distribution.n_coordinates
    if data.is_small or not data.parts.is_in_memory or coordinate_count > MAX_CACHED_COORDINATES:
        return data
    blocks = list(data.map_blocks(lambda block: block._replace(cache={})))
    return data._replace(parts=LocalStore.from_item(blocks))


def _get_state(em: BatchedEM) -> State:
    return State(em.params, float(em.current.log_likelihood[0]), float(em.current.objective[0]))
