"""`map_in_processes` gives the same results and errors as `map`."""

import os

import numpy as np
import pytest

from emcli.errors import EmcliError
from emcli.parallel import executor
from emcli.parallel.local import LocalBackend

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux forks")


@pytest.fixture(autouse=True)
def _use_three_processes(monkeypatch):
    monkeypatch.setattr(executor, "get_process_count", lambda: 3)


def test_results_come_in_order_from_every_process():
    results = list(executor.map_in_processes(lambda item: (item, os.getpid()), range(50)))
    assert [item for item, _ in results] == list(range(50))
    assert len({pid for _, pid in results}) == 3


def test_the_first_error_is_raised_even_if_a_later_one_happens_first():
    read_fd, write_fd = os.pipe()

    def run_item(item):
        if item == 1:
            os.read(read_fd, 1)
        if item == 3:  # runs in the parent, which must not block on item 1
            os.write(write_fd, b".")
        if item:
            raise ValueError(f"item {item}")

    with pytest.raises(ValueError, match="item 1"):
        list(executor.map_in_processes(run_item, range(6)))
    os.close(read_fd)
    os.close(write_fd)


def test_a_worker_that_is_killed_is_an_error():
    with pytest.raises(EmcliError, match="killed"):
        list(executor.map_in_processes(lambda item: item and os._exit(9), range(2)))


def test_processes_read_and_write_spilled_items_concurrently():
    backend = LocalBackend(budget=0)
    slots = [backend.put(np.full(100 + value, value)) for value in range(20)]

    def count_corrupt_reads(process_index):
        corrupt_count = 0
        for value, slot in list(enumerate(slots)) * 50:
            inherited = backend.get(slot)
            own = backend.get(backend.put(inherited + process_index))
            corrupt_count += own.tolist() != [value + process_index] * (100 + value)
        return corrupt_count

    assert list(executor.map_in_processes(count_corrupt_reads, range(3))) == [0, 0, 0]
