"""Timing, input files and Markdown tables for the benchmarks."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

from emcli.parallel.limits import get_core_count
from emcli.report.csv_output import encode_number_rows

EMCLI = str(Path(sys.executable).with_name("emcli"))


def time_call(function, repeats=3):
    """Return the minimum seconds over `repeats` calls of `function`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def time_command(command, repeats=3):
    """Return the seconds and stdout of the shell `command`, with this environment on PATH."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    outputs = []

    def run_once():
        process = subprocess.run(
            command, shell=True, capture_output=True, env=os.environ | {"PATH": path}
        )
        if process.returncode:
            raise RuntimeError(f"{command}: {process.stderr.decode()}")
        outputs.append(process.stdout)

    return time_call(run_once, repeats), outputs[-1]


def time_process(arguments, timeout):
    """Return the seconds and the result of one run. The result is None after `timeout` seconds."""
    start = time.perf_counter()
    try:
        process = subprocess.run(arguments, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        process = None
    return time.perf_counter() - start, process


def map_in_parallel(function, cases):
    """Return `function(*case)` for each of `cases`, with one process for each core."""
    with multiprocessing.get_context("fork").Pool(get_core_count()) as pool:
        return pool.starmap(function, cases, 1)


def measure_peak_memory(arguments, stdin=None):
    """Return emcli's seconds, peak MB and stdout. A small parent isolates the measurement."""
    start = time.perf_counter()
    probe = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    )
    command = [sys.executable, "-c", probe, EMCLI, *arguments.split()]
    process = subprocess.run(command, stdin=stdin, capture_output=True, check=True)
    return time.perf_counter() - start, int(process.stderr.split()[-1]) * 1024 / 1e6, process.stdout


def save_csv(x, name):
    """Write `x` (n, d) to the file `name`, with six decimals."""
    with open(name, "wb") as file:
        file.write(",".join(f"x{j + 1}" for j in range(x.shape[1])).encode() + b"\n")
        for start in range(0, len(x), 100_000):
            file.write(
                encode_number_rows(x[start : start + 100_000].round(6).T).replace(b"null", b"")
            )
    return name


def format_size(n):
    return f"{n // 10**6}M" if n >= 10**6 else f"{n // 1000}k"


def format_target(value, target):
    return mark_missed(f"{target}x", value >= target)


def mark_missed(target, is_met):
    return target + ("" if is_met else ", **missed**")


def format_fraction(flags):
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / max(len(flags), 1):.0%})"


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
