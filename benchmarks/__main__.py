"""`python -m benchmarks [SECTION...]` runs benchmarks and rewrites docs/performance.md's tables."""

import contextlib
import importlib
import platform
import re
import sys
import tempfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from threadpoolctl import threadpool_info

from emcli.parallel.limits import get_core_count
from tests.support import ROOT

SECTIONS = (
    "default",
    "structures",
    "simulations",
    "large",
    "mixed",
    "sweep",
    "heuristics",
    "steps",
    "commands",
    "quality",
    "covariates",
    "subjects",
    "markov",
    "coverage",
    "false_alarms",
    "incomplete",
    "features",
    "growth",
    "scaling",
    "size",
)
PAGE = ROOT / "docs/performance.md"


def describe_machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    libraries = []
    for name in ("numpy", "pandas", "scikit-learn", "mlpack"):
        with contextlib.suppress(PackageNotFoundError):
            libraries.append(f"{name} {version(name)}")
    kernels = ", ".join(
        sorted(
            {library["architecture"] for library in threadpool_info() if "architecture" in library}
        )
    )
    return (
        f"{get_core_count()} cores of {model[1] if model else platform.processor()}, "
        f"{platform.system()}, Python {platform.python_version()}, BLAS kernels {kernels}; "
        f"{', '.join(libraries)}.\n"
    )


def update_page(name, text):
    print(text, flush=True)
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(pattern.sub(lambda match: match[1] + text + match[2], PAGE.read_text()))


if __name__ == "__main__":
    update_page("machine", describe_machine())
    for name in sys.argv[1:] or SECTIONS:
        module = importlib.import_module(f"benchmarks.{name}")
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            update_page(name, module.build_section())
