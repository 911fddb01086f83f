"""Stores on a Dask cluster. Items stay on the workers, and only results are returned.

Dask keeps each item's task graph, so it recomputes the items of a worker that dies.
"""

import logging
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np

from emcli.errors import EmcliError, import_extra
from emcli.parallel import Store, executor, map_pieces
from emcli.parallel.executor import preserve_environment
from emcli.text import format_list

CONNECT_TIMEOUT = 4  # seconds
WORKER_TIMEOUT = 10  # seconds


@contextmanager
def connect_cluster(address: str, worker_count: int) -> Iterator[ClusterBackend]:
    """Connect to a Dask cluster for the duration of the context.

    `address` is a scheduler's, or 'local' to start `worker_count` processes on this machine.
    """
    with ExitStack() as stack:
        stack.enter_context(preserve_environment())  # Dask sets its workers' variables here too
        distributed = import_extra("distributed", "cluster", "--cluster")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)  # Dask's log is not emcli's output
        try:
            scheduler = address
            if address == "local":
                scheduler = stack.enter_context(_start_local_cluster(distributed, worker_count))
            client = stack.enter_context(distributed.Client(scheduler, timeout=CONNECT_TIMEOUT))
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            if address == "local":
                raise EmcliError(
                    f"--cluster local could not start its workers ({error}). In a Python script, "
                    "call emcli under `if __name__ == '__main__':`. Or remove --cluster."
                ) from None
            raise EmcliError(
                f"No Dask scheduler with a worker responds at {address} ({error}). Check the "
                "address, such as tcp://host:8786, or use --cluster local."
            ) from None
        try:
            _check_worker_versions(client)
            yield ClusterBackend(client)
            _check_worker_versions(client)  # a worker may have joined during the fit
        except (distributed.KilledWorker, distributed.CancelledError, ImportError) as error:
            raise EmcliError(
                f"The cluster at {address} could not finish ({type(error).__name__}). Check that "
                "its workers are alive, have enough memory and run this version of emcli."
            ) from None


def _check_worker_versions(client: Any) -> None:
    """Raise EmcliError unless every worker has this process's emcli.

    Source files are compared, because clones at different commits have the same version number.
    """

    # Nested, so that Dask sends its code, and the worker's own emcli need not have it.
    def hash_source() -> str | None:
        import hashlib
        from importlib.util import find_spec
        from pathlib import Path

        spec = find_spec("emcli")
        if not (spec and spec.origin):
            return None
        sources = sorted(path.read_text("utf-8") for path in Path(spec.origin).parent.rglob("*.py"))
        return hashlib.sha256("".join(sources).encode()).hexdigest()

    expected = hash_source()
    hashes = client.run(hash_source, on_error="ignore")  # Dask replaces a worker that has died
    if mismatched := sorted(address for address, actual in hashes.items() if actual != expected):
        raise EmcliError(
            f"emcli is missing or has another version on these workers: {format_list(mismatched)}. "
            "Install the same emcli as on this machine, and restart them."
        )


def _start_local_cluster(distributed: ModuleType, worker_count: int) -> Any:
    import_extra("cryptography", "cluster", "--cluster local")
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # required by signal()
            # Workers inherit SIG_IGN, so only the main process handles Ctrl-C, and closes them.
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGINT, handler)
        return distributed.LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,  # temporary TLS keys, so that other local users cannot submit code
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        )


class ClusterBackend:
    is_remote = True

    def __init__(self, client: Any) -> None:
        self.client = client

    def gather[T, R](self, function: Callable[[T], R], sources: Iterable[T]) -> Store[R]:
        futures = [self.client.submit(_Task(function, source), pure=False) for source in sources]
        return ClusterStore(self.client, futures)


class _Task:
    """An opaque callable. Dask would otherwise interpret tuples in the arguments as tasks."""

    def __init__(self, function: Callable[..., Any], *last_arguments: object) -> None:
        self.function, self.last_arguments = function, last_arguments

    def __call__(self, *items: object) -> Any:
        executor.raise_mmap_threshold()
        with np.errstate(all="ignore"):
            return self.function(*items, *self.last_arguments)


class ClusterStore[T](Store[T]):
    def __init__(self, client: Any, futures: list[Any]) -> None:
        self.client, self.futures = client, futures

    def __len__(self) -> int:
        return len(self.futures)

    @property
    def is_in_memory(self) -> bool:
        return False

    def map[R](
        self, function: Callable[[T], R], split: Callable[[T], list[T]] | None = None
    ) -> Iterator[R]:
        task = _Task(partial(map_pieces, function, split))
        futures = self.client.map(task, self.futures, pure=False)
        _wait_for_futures(self.client, futures)
        return chain.from_iterable(self.client.gather(futures))

    def transform[R](self, function: Callable[[T, int], R], consume: bool = False) -> Store[R]:
        futures = [
            self.client.submit(_Task(function, index), future, pure=False)
            for index, future in enumerate(self.futures)
        ]
        if consume:
            self.discard()
        return ClusterStore(self.client, futures)

    def discard(self) -> None:
        self.futures = []


def _wait_for_futures(client: Any, futures: list[Any]) -> None:
    """Wait for `futures`, or raise EmcliError if no worker is left. Dask would wait forever."""
    wait = import_extra("distributed", "cluster", "--cluster").wait
    while True:
        with suppress(TimeoutError):
            wait(futures, timeout=1)
            return
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
        except OSError:
            raise EmcliError(
                "The cluster has no worker left. Check that its workers have enough memory, or "
                "remove --cluster."
            ) from None
