"""The process's entry point."""

import gc
import os
import sys

lazy from emcli.cli.main import run

# Importing a module has no side effect that these packages rely on.
LAZY_PACKAGES = sys.stdlib_module_names | {
    "emcli",
    "charset_normalizer",
    "click",
    "msgspec",
    "numpy",
    "rich",
    "scipy",
}


def may_defer_import(importer: str | None, name: str, fromlist: tuple[str, ...] | None) -> bool:
    """Whether the module `importer` may defer its imports until their first use."""
    # NumPy's top level imports a distributor's hook, which may load the BLAS library.
    return importer != "numpy" and (importer or "").partition(".")[0] in LAZY_PACKAGES


def main() -> None:
    """Configure the process, run the command, and exit."""
    # emcli parallelizes over rows itself, so BLAS threads would only add start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.set_lazy_imports_filter(may_defer_import)
    sys.set_lazy_imports("all")
    gc.set_threshold(200_000)  # imports make many objects and almost no garbage
    os.environ.pop("MPLBACKEND", None)  # figures need none, and a notebook's may not be installed
    if not any(
        word.lower().endswith((".parquet", ".pq")) or os.path.isdir(word) for word in sys.argv
    ):
        sys.modules["pyarrow"] = None  # type: ignore[assignment]  # pandas imports it eagerly
    try:
        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = 130
    os._exit(code)  # output is flushed, and tearing pandas down takes longer than a small fit


if __name__ == "__main__":
    main()
