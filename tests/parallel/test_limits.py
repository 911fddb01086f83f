"""CPU and memory limits, read from mock cgroup files."""

import os

import pytest
from pytest import approx

from emcli.parallel import limits

GB = 10**9


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    """Return a function that writes mock cgroup files, on a mock machine of 16 cores."""
    monkeypatch.setattr(limits, "CGROUP_ROOT", str(tmp_path))
    monkeypatch.setattr(limits, "CGROUP_MEMBERSHIP_FILE", str(tmp_path / "membership"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)

    def write_cgroups(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_cgroups


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/job", {"other/cpu.max": "100000 100000"}, 16),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 4000, "cpu/cpu.cfs_period_us": 1000}, 4),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, 16),
        ("garbled", {"cpu.max": ""}, 16),
    ],
)
def test_a_cpu_quota_limits_the_core_count(mock_cgroups, membership, files, cores):
    mock_cgroups(membership, files)
    assert limits.get_core_count() == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": GB}),
        ("0::/job/step", {"job/memory.max": GB, "job/step/memory.max": "max"}),
        ("0::/job/step", {"job/memory.max": 2 * GB, "job/step/memory.max": GB}),
        ("0::/seen/from/the/host", {"memory.max": GB}),
        ("3:cpu:/\n4:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": GB}),
    ],
)
def test_the_lowest_memory_limit_applies(mock_cgroups, membership, files):
    mock_cgroups(membership, files)
    assert limits.get_memory_budget() == approx(GB / 3)


def test_without_cgroups_the_hardware_limits_apply(mock_cgroups):
    assert limits.get_core_count() == 16
    assert 0 < limits.get_memory_budget() < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
