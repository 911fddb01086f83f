"""The CPU and memory limits of this process."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
lazy import resource

CGROUP_ROOT, CGROUP_MEMBERSHIP_FILE = "/sys/fs/cgroup", "/proc/self/cgroup"
MEMORY_FRACTION = 1 / 3


def get_core_count() -> int:
    """Return the number of cores in the affinity mask, capped by any cgroup CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        *_read_cgroup_limits("", "cpu.max"),
        *_read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min([allowed or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def get_memory_budget() -> float:
    """Return `MEMORY_FRACTION` of the lowest physical, cgroup or address-space limit."""
    if os.name != "posix":
        return 2e9
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        resource.getrlimit(resource.RLIMIT_AS)[0] // 2,  # libraries and stacks map the other half
        *(limit for (limit,) in _read_cgroup_limits("", "memory.max")),
        *(limit for (limit,) in _read_cgroup_limits("memory", "memory.limit_in_bytes")),
    ]
    return MEMORY_FRACTION * min(limit for limit in limits if limit > 0)


def _read_cgroup_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the integers in the files `names`, for each cgroup of `controller` that sets them."""
    for directory in _list_cgroup_directories(controller):
        with suppress(OSError, ValueError):  # 'max' is no limit
            numbers = [
                int(word) for name in names for word in _read_file(f"{directory}/{name}").split()
            ]
            if numbers and min(numbers) > 0:
                yield numbers


def _list_cgroup_directories(controller: str) -> Iterator[str]:
    """Yield the directories of this process's cgroup and its ancestors.

    `controller` is '' for cgroup v2.
    """
    group = ""
    with suppress(OSError, ValueError):
        for line in _read_file(CGROUP_MEMBERSHIP_FILE).splitlines():
            _, controllers, path = line.split(":", 2)
            group = path.rstrip("/") if controller in controllers.split(",") else group
    components = group.split("/")
    for depth in range(len(components)):
        yield "/".join([CGROUP_ROOT, controller, *components[: depth + 1]])


def _read_file(path: str) -> str:
    with open(path) as file:
        return file.read()
