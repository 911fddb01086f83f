"""Ordered parallel maps, which run serially outside `use_threads`.

Threads process blocks of rows. Forked processes run independent jobs on small arrays, whose
operations hold the GIL.
"""

import os
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any
lazy import multiprocessing
lazy from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
lazy from threadpoolctl import threadpool_limits

from emcli.errors import EmcliError
from emcli.parallel import limits


class _ThreadContext:
    def __init__(self, count: int, may_fork: bool, stack: ExitStack) -> None:
        self.count, self.may_fork, self.stack = count, may_fork, stack

    @cached_property
    def pool(self) -> ThreadPoolExecutor:
        """The thread pool, created lazily because small tables never need it."""
        pool = ThreadPoolExecutor(self.count, initializer=np.seterr, initargs=("ignore",))
        self.stack.callback(pool.shutdown, cancel_futures=True)
        return pool


_current_context = ContextVar[_ThreadContext | None]("threads", default=None)


@contextmanager
def use_threads(count: int | None, may_fork: bool = False) -> Iterator[None]:
    """Use `count` threads (default: one per core), and restore all settings on exit.

    NumPy's floating-point warnings are disabled, because a failed run is expected to produce NaN.
    """
    raise_mmap_threshold()
    with ExitStack() as stack, np.errstate(all="ignore"):
        if os.environ.get("OPENBLAS_NUM_THREADS") != "1":  # BLAS threads would oversubscribe
            with preserve_environment():  # importing threadpoolctl sets KMP_DUPLICATE_LIB_OK
                stack.enter_context(threadpool_limits(1, "blas"))
        stack.callback(
            _current_context.reset,
            _current_context.set(_ThreadContext(count or limits.get_core_count(), may_fork, stack)),
        )
        yield


@contextmanager
def disable_parallelism() -> Iterator[None]:
    """Disable the thread pool and forking, while other processes use the other cores."""
    token = _current_context.set(None)
    try:
        yield
    finally:
        _current_context.reset(token)


def get_process_count() -> int:
    """Return the number of processes that may run concurrently."""
    context = _current_context.get()
    return min(context.count, limits.get_core_count()) if context and context.may_fork else 1


@cache
def raise_mmap_threshold() -> None:
    """Raise glibc's mmap threshold by allocating and freeing one large block.

    Otherwise every tile's arrays are unmapped when freed, and page-faulted in again.
    """
    np.empty(3 << 20)


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map `function` over `items` in order on the thread pool, with bounded read-ahead."""
    items, context = iter(items), _current_context.get()
    first = list(islice(items, 2))
    if len(first) < 2 or not context or context.count == 1:
        yield from map(function, chain(first, items))
        return
    pending: deque[Future[R]] = deque()
    for item in chain(first, items):
        pending.append(context.pool.submit(function, item))
        if len(pending) > context.count + 1:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@contextmanager
def preserve_environment() -> Iterator[None]:
    """Restore `os.environ` on exit."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original.items() - os.environ.items())


type _Outcome = tuple[Any, Exception | None]


def map_in_processes[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Map `function` over `items` in order, round-robin on this process and forked workers.

    Forked workers start immediately and inherit the data. Only the CLI enables forking: a notebook
    or server that calls the API may have threads, which make a fork unsafe.
    """
    process_count = min(get_process_count(), len(items))
    if process_count < 2 or sys.platform != "linux":
        yield from map(function, items)
        return
    context = multiprocessing.get_context("fork")
    with ExitStack() as stack:
        pipes = []
        for first in range(1, process_count):
            receiver, sender = context.Pipe(duplex=False)
            pipes.append(stack.enter_context(receiver))
            worker = context.Process(
                target=_run_worker, args=(function, items[first::process_count], pipes, sender)
            )
            # Python warns on fork in a multithreaded process. The only threads here are the pool,
            # which workers do not use, and the progress bar's.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
            sender.close()
        local_items, local_outcomes = deque(items[::process_count]), deque[_Outcome]()
        for index in range(len(items)):
            pipe = pipes[index % process_count - 1] if index % process_count else None
            # Process local items while the next result is not ready.
            while local_items and not (pipe.poll() if pipe else local_outcomes):
                local_outcomes.append(_call_catching(function, local_items.popleft()))
            result, error = _receive_outcome(pipe) if pipe else local_outcomes.popleft()
            if error:
                raise error
            yield result


def _call_catching[T, R](function: Callable[[T], R], item: T) -> _Outcome:
    """Return `function(item)` or its exception, so that errors can be raised in item order."""
    try:
        with disable_parallelism():
            return function(item), None
    except Exception as error:
        return None, error


def _run_worker[T, R](
    function: Callable[[T], R], items: Sequence[T], receivers: list[Any], pipe: Any
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C and kills workers
    for receiver in receivers:  # so that send() fails, rather than blocks, if the parent dies
        receiver.close()
    with suppress(BrokenPipeError):
        sending = None
        for count, item in enumerate(items, 1):
            outcome = _call_catching(function, item)
            if sending:
                sending.result()
            if count == len(items):
                pipe.send(outcome)
            else:  # a large result blocks until the parent has finished its own item
                sending = _get_sender_thread().submit(pipe.send, outcome)


@cache
def _get_sender_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)


def _receive_outcome(pipe: Any) -> _Outcome:
    try:
        return pipe.recv()
    except EOFError:
        raise EmcliError(
            "A worker process was killed, perhaps for lack of memory. Try --threads 1."
        ) from None
