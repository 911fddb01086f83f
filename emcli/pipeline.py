"""From inputs and options to records: read, resolve the spec, select a model, infer, and record."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from emcli.data.inline import convert_typed_numbers, parse_inline_tosses
from emcli.data.prepared import Group, PreparedData
from emcli.distributions import ALL, takes_trials
from emcli.errors import EmcliError, Progress, UsageError, ignore_progress
from emcli.inference.analysis import analyze_fit, compute_geometries
from emcli.io.options import ReadOptions
from emcli.parallel import Backend, executor
from emcli.parallel.limits import get_core_count, get_memory_budget
from emcli.parallel.local import LocalBackend
from emcli.results.format import FailedGroup, FitRecord
from emcli.results.record import make_failure_record, make_fit_record
from emcli.selection.fit import select_model
from emcli.selection.given_start import get_default_columns, merge_saved_options
from emcli.selection.planning import Planner
from emcli.selection.result import FitResult
from emcli.spec.fitted import FittedModel
from emcli.spec.options import ColumnOptions, FitOptions, RunOptions, StartOptions
from emcli.spec.unsupported import check_options
from emcli.text import format_list
lazy from emcli.data.load import load_data
lazy from emcli.io.sources import Input
lazy from emcli.parallel.cluster import connect_cluster
lazy from emcli.results.codec import decode_model, read_model
lazy from emcli.selection.groups import map_groups
lazy from emcli.selection.ranking import rank_families
lazy from emcli.selection.stacked_fit import PlainFit

PARSE_BUFFER_BYTES = 24e6  # that one thread holds as text and numbers while it parses


class Outcome[Plot](NamedTuple):
    source: str
    notes: tuple[str, ...]
    results: list[tuple[FitRecord, Plot] | FailedGroup]  # one, or one for each group

    @property
    def records(self) -> list[FitRecord | FailedGroup]:
        return [result[0] if isinstance(result, tuple) else result for result in self.results]


def fit_inputs[Plot](
    inputs: Sequence[Input],
    options: FitOptions,
    draw: Callable[[FitResult, FitRecord], Plot],
    progress: Progress = ignore_progress,
    may_fork: bool = False,
) -> Outcome[Plot]:
    """Fit `inputs`, or each of their groups. `draw` is called on each fit while its rows exist."""
    if saved := _read_saved_start(options.start):
        options = merge_saved_options(options, saved.spec)
    check_options(options)
    words = [word for word in inputs if isinstance(word, str)]
    if typed := len(words) == len(inputs) and convert_typed_numbers(words, options):
        inputs, options = [typed[0]], typed[1]
    may_fork = may_fork and not options.run.cluster  # whose client has threads and sockets
    with executor.use_threads(options.run.threads, may_fork), _open_backend(options.run) as backend:
        default_columns = get_default_columns(saved.spec) if saved else ()
        prepared = _parse_typed_trials(inputs, options) or load_data(
            inputs, options, backend, progress, default_columns
        )
        planner = Planner(options, prepared, saved)
        if prepared.schema.by:
            fit_batch = partial(_fit_groups, planner, prepared, draw, ignore_progress)
            results = map_groups(fit_batch, planner, prepared.groups, progress)
        else:
            results = [*_fit_groups(planner, prepared, draw, progress, prepared.groups, [None])]
        return Outcome(prepared.source, prepared.notes, results)


def _fit_groups[Plot](
    planner: Planner,
    prepared: PreparedData,
    draw: Callable[[FitResult, FitRecord], Plot],
    progress: Progress,
    groups: Sequence[Group],
    plain_fits: Sequence[PlainFit | None],
) -> Iterator[tuple[FitRecord, Plot] | FailedGroup]:
    """Take all of `groups` through each stage, so that their checks can run in batches."""
    options, failures = planner.options, dict[int, FailedGroup]()
    inference = options.inference._replace(se=options.inference.se or options.command == "mle")

    @contextmanager
    def record_failure(index: int) -> Iterator[None]:
        try:
            yield
        except EmcliError as error:
            if isinstance(error, UsageError) or not prepared.schema.by:
                raise
            failures[index] = make_failure_record(prepared, groups[index], str(error))

    selections: dict[int, tuple[FitResult, list[FitResult] | None]] = {}
    for index, (group, plain) in enumerate(zip(groups, plain_fits, strict=True)):
        with record_failure(index):
            selections[index] = _select_fit(planner, group, progress, plain)
    geometries = iter(compute_geometries([result for result, _ in selections.values()]))
    for index, group in enumerate(groups):
        if index in selections:
            with record_failure(index):
                result, rivals = selections.pop(index)
                analysis = analyze_fit(result, next(geometries), rivals, inference, progress)
                record = make_fit_record(analysis, prepared, group, inference.trace)
                plot = draw(analysis.result, record)
        yield failures.get(index) or (record, plot)


def _select_fit(
    planner: Planner, group: Group, progress: Progress, plain: PlainFit | None
) -> tuple[FitResult, list[FitResult] | None]:
    """Return the best fit of `group`, and under --dist all those of the other families."""
    _check_has_values(group)
    plan = planner.make_plan(group)
    if planner.options.model.dist.default != ALL:
        return select_model(plan, group.data, progress, plain), None
    result, *rivals = rank_families(plan, group.data, progress)
    return result, rivals


def _read_saved_start(start: StartOptions) -> FittedModel | None:
    """Return the fit in --init. Text is a path, unless it is numbers and no such file exists."""
    init = start.init
    if not isinstance(init, str):
        return decode_model(init) if isinstance(init, Mapping) else None
    is_numbers = not os.path.exists(init) and not init.strip("0123456789.,eE+- ")
    return None if is_numbers else read_model(init)


def _open_backend(run: RunOptions) -> AbstractContextManager[Backend]:
    worker_count = run.threads or get_core_count()
    if run.cluster:
        return connect_cluster(run.cluster, worker_count)
    budget = get_memory_budget() if run.memory is None else run.memory
    return nullcontext(LocalBackend(budget - PARSE_BUFFER_BYTES * worker_count))


def _parse_typed_trials(inputs: Sequence[Input], options: FitOptions) -> PreparedData | None:
    """Return the data if `inputs` are the trials themselves, and None if they are files."""
    words = [word for word in inputs if isinstance(word, str)]
    columns, family = options.columns, options.model.dist.default
    is_grouped = takes_trials(family)
    if (
        len(words) < len(inputs)
        or options.command == "hmm"
        or not (is_grouped or family in (None, ALL, "bernoulli"))
    ):
        return None
    ignores_rounds = options.command == "mle" and not is_grouped and not columns.trials
    prepared = parse_inline_tosses(words, columns.trials, ignores_rounds, family)
    names_columns = columns._replace(trials=None) != ColumnOptions()
    if prepared and (names_columns or options.reading != ReadOptions()):
        raise UsageError("Typed trials have no columns, so the Input options do not apply.")
    return prepared


def _check_has_values(group: Group) -> None:
    if not group.rows:
        raise EmcliError(
            "None of its rows has the values to fit. Check them, or try --missing use."
        )
    if group.empty_columns:
        raise EmcliError(
            f"No row has a value in {format_list(group.empty_columns)}, so there is nothing to "
            "estimate from. Leave it out with --exclude."
        )
