"""Schedules the groups of --by: small ones in stacks, and the others singly."""

import math
import mmap
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from emcli.data.prepared import Group
from emcli.distributions import ALL
from emcli.errors import Progress
from emcli.parallel.executor import get_process_count, map_in_processes
from emcli.selection.plan import Plan
from emcli.selection.planning import Planner
from emcli.selection.search.sample_stack import count_stackable, is_stackable
from emcli.selection.stacked_fit import PlainFit, find_plain_fits, get_stack_key
from emcli.spec.model import build_model


class _Batch(NamedTuple):
    indices: tuple[int, ...]  # of its groups
    stacked_plan: Plan | None = None


class _ProgressCounter:
    """The completed groups of each batch, in memory that forked workers share with their parent."""

    def __init__(self, progress: Progress, sizes: list[int]) -> None:
        self.progress, self.sizes, self.total = progress, sizes, sum(sizes)
        self.completed = np.frombuffer(mmap.mmap(-1, 8 * (len(sizes) + 1)))

    def set_fraction(self, batch_index: int, fraction: float) -> None:
        self.completed[batch_index] = fraction * self.sizes[batch_index]
        self.report_progress()

    def report_progress(self) -> None:
        self.progress("Fitting groups", float(self.completed.sum()) / max(self.total, 1))


def map_groups[Result](
    function: Callable[[Sequence[Group], Sequence[PlainFit | None]], Iterable[Result]],
    planner: Planner,
    groups: list[Group],
    progress: Progress,
) -> list[Result]:
    """Apply `function` to each batch of groups, and to their fits in a stack, if they have any.

    It yields a result for each group. Batches run in forked processes if all rows are in memory.
    """
    batches, results = _make_batches(planner, groups), dict[int, Result]()
    counter = _ProgressCounter(progress, [len(batch.indices) for batch in batches])

    def process_batch(batch_index: int) -> list[Result]:
        indices, plan = batches[batch_index]
        members = [groups[index] for index in indices]

        def report_fractions(searched: float, finished: float = 0) -> None:
            counter.set_fraction(batch_index, (searched + finished) / 2)

        datasets, outcome = [group.data for group in members], list[Result]()
        fits = find_plain_fits(plan, datasets, report_fractions) if plan else [None]
        for result in function(members, fits):
            outcome.append(result)
            report_fractions(1, len(outcome) / len(members))
        return outcome

    are_in_memory = all(group.data.parts.is_in_memory for group in groups)
    counter.report_progress()
    outcomes = (map_in_processes if are_in_memory else map)(process_batch, range(len(batches)))
    for batch, outcome in zip(batches, outcomes, strict=True):
        results.update(zip(batch.indices, outcome, strict=True))
        counter.report_progress()
    return [results[index] for index in range(len(groups))]


def _make_batches(planner: Planner, groups: list[Group]) -> list[_Batch]:
    """Return the batches. A group's result does not depend on them, so they suit the core count."""
    may_stack = planner.options.model.dist.default != ALL and not planner.spec.has_covariates
    by_key: dict[Hashable, list[int]] = {}
    for index, group in enumerate(groups):
        is_eligible = may_stack and group.rows and not group.empty_columns
        key = get_stack_key(planner.make_plan(group), group.data) if is_eligible else None
        by_key.setdefault(key, []).append(index)

    singles, stacks = by_key.pop(None, []), []
    process_count = get_process_count()
    for indices in by_key.values():
        first = groups[indices[0]]
        plan = planner.make_plan(first)
        model = build_model(*plan.make_specs(first.data).values())
        if not is_stackable(model, first.data.size):
            singles += indices
            continue
        round_count = math.ceil(
            len(indices) / count_stackable(model, first.data.size) / process_count
        )
        size = math.ceil(len(indices) / (round_count * process_count))
        stacks += [_Batch(members, plan) for members in batched(indices, size, strict=False)]
    return [*stacks, *(_Batch((index,)) for index in sorted(singles))]
