"""Local stores: in memory up to a budget, and spilled to a temporary file beyond it."""

import io
import mmap
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple
lazy import tempfile
lazy import weakref

import numpy as np

from emcli.errors import EmcliError
from emcli.parallel import Store, map_pieces
from emcli.parallel.executor import map_in_threads


class _InMemory(NamedTuple):
    item: Any
    size: int


class _Spilled(NamedTuple):
    """A pickled item and its arrays, one after another in `file`."""

    file: io.FileIO
    offset: int
    sizes: list[int]


Slot = _InMemory | _Spilled


class LocalBackend:
    """A backend whose stores share a memory `budget` in bytes, and spill the rest to disk.

    Forked processes share the offset of an inherited file. So each process appends to its own file,
    and items are read through a memory map, which uses no offset.
    """

    is_remote = False

    def __init__(self, budget: float = np.inf) -> None:
        self.free_bytes = budget
        self._files: dict[int, io.FileIO] = {}  # by process ID
        self._lock = threading.Lock()

    def gather[T, R](self, function: Callable[[T], R], sources: Iterable[T]) -> Store[R]:
        return LocalStore(self, [self.put(item) for item in map_in_threads(function, sources)])

    def put(self, item: object) -> Slot:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(item, protocol=5, buffer_callback=buffers.append)
        parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
        size = sum(part.nbytes for part in parts)
        with self._lock:
            if size > self.free_bytes:
                return self._spill_parts(parts)
            self.free_bytes -= size
            return _InMemory(item, size)

    def _spill_parts(self, parts: list[memoryview]) -> _Spilled:
        try:
            if (pid := os.getpid()) not in self._files:
                # The file has no name, so the system removes it however the process ends.
                self._files[pid] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._files[pid].close)
            file = self._files[pid]
            slot = _Spilled(file, file.seek(0, os.SEEK_END), [part.nbytes for part in parts])
            for part in parts:
                while part.nbytes:
                    part = part[file.write(part) :]
        except OSError as error:
            raise EmcliError(
                "Rows that exceed --memory cannot be written to a temporary file: "
                f"{error.strerror}. Free some space, set TMPDIR to a directory on a larger disk, "
                "or raise --memory."
            ) from None
        return slot

    def get(self, slot: Slot) -> Any:
        if isinstance(slot, _InMemory):
            return slot.item
        position = slot.offset % mmap.ALLOCATIONGRANULARITY
        length, map_offset = position + sum(slot.sizes), slot.offset - position
        parts = []
        with mmap.mmap(
            slot.file.fileno(), length, access=mmap.ACCESS_READ, offset=map_offset
        ) as mapping:
            for size in slot.sizes:  # copied, so that each array is aligned and writable
                parts.append(np.frombuffer(mapping, np.uint8, size, position).copy().data)
                position += size
        return pickle.loads(parts[0], buffers=parts[1:])

    def take(self, slot: Slot) -> Any:
        self.release(slot)
        return self.get(slot)

    def release(self, slot: Slot) -> None:
        if isinstance(slot, _InMemory):
            with self._lock:
                self.free_bytes += slot.size


class LocalStore[T](Store[T]):
    def __init__(self, backend: LocalBackend, slots: list[Slot]) -> None:
        self.backend, self.slots = backend, slots

    @classmethod
    def from_item(cls, item: T) -> LocalStore[T]:
        return cls(LocalBackend(), [_InMemory(item, 0)])

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def is_in_memory(self) -> bool:
        return all(isinstance(slot, _InMemory) for slot in self.slots)

    def append(self, item: T) -> None:
        self.slots.append(self.backend.put(item))

    def map[R](
        self, function: Callable[[T], R], split: Callable[[T], list[T]] | None = None
    ) -> Iterator[R]:
        def generate_tasks() -> Iterator[Slot]:
            for slot in self.slots:
                if split and isinstance(slot, _InMemory):
                    yield from (_InMemory(item, 0) for item in split(slot.item))
                else:
                    yield slot

        def run_task(slot: Slot) -> list[R]:
            is_spilled = isinstance(slot, _Spilled)
            return map_pieces(function, split if is_spilled else None, self.backend.get(slot))

        return chain.from_iterable(map_in_threads(run_task, generate_tasks()))

    def transform[R](self, function: Callable[[T, int], R], consume: bool = False) -> Store[R]:
        def generate_sources() -> Iterator[tuple[T, int]]:
            for index in range(len(self.slots)):
                slot = self.slots.pop(0) if consume else self.slots[index]
                if consume:
                    self.backend.release(slot)
                yield self.backend.get(slot), index

        return self.backend.gather(lambda source: function(*source), generate_sources())

    def discard(self) -> None:
        while self.slots:
            self.backend.release(self.slots.pop())
