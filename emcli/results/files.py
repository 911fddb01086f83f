"""Reads and writes saved fits. Output paths are checked first, and replaced atomically."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any
lazy import shutil
lazy from json import detect_encoding

import numpy as np
lazy import msgspec

from emcli.errors import EmcliError, UsageError
from emcli.io.files import STDIN, check_exists, get_display_name
from emcli.results.format import FORMAT


def to_json(records: Sequence[Mapping[str, Any]]) -> bytes:
    """Encode one fit indented, or one line for each group."""
    indent = -1 if "by" in records[0] else 2
    return b"".join(msgspec.json.format(_encode_record(r), indent=indent) + b"\n" for r in records)


def to_indented_json(record: Mapping[str, Any]) -> bytes:
    return msgspec.json.format(_encode_record(record), indent=2) + b"\n"


def to_json_types(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return `record` as it would be read from its JSON, with None in place of NaN."""
    return msgspec.json.decode(_encode_record(record))


def _encode_record(record: Mapping[str, Any]) -> bytes:
    encoder = msgspec.json.Encoder(enc_hook=lambda numpy_value: numpy_value.tolist())
    try:
        return encoder.encode(record)
    except UnicodeEncodeError:  # rare, so other records are not traversed in Python
        return encoder.encode(_escape_surrogates(record))


def _escape_surrogates(value: Any) -> Any:
    """Return `value` with the undecodable bytes of file names and cells escaped, as on stderr."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, Mapping):
        return {_escape_surrogates(key): _escape_surrogates(item) for key, item in value.items()}
    return [*map(_escape_surrogates, value)] if isinstance(value, list | tuple) else value


def read_records(path: str) -> list[dict[str, Any]]:
    """Read one record, or one for each group. Only their format version is checked."""
    check_exists(path)
    name = get_display_name(path)
    with translate_load_errors(name):
        with open(sys.stdin.fileno() if path == STDIN else path, "rb") as file:
            data = file.read()
        text = data.decode(detect_encoding(data)).strip()  # PowerShell's > writes UTF-16
        lines = text.split("\n")
        is_json_lines = lines[0].rstrip().endswith("}")
        documents = lines if is_json_lines else [text]
        records = [msgspec.json.decode(document) for document in documents if document.strip()]
        if (newest := max(record["format"] for record in records)) > FORMAT:
            raise EmcliError(
                f"{name} is a fit of format {newest}, newer than this emcli, which reads format "
                f"{FORMAT}. Upgrade emcli."
            )
        if all("error" in record for record in records):
            raise ValueError("it holds no fit")
    return records


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Translate any exception from a corrupt fit into an `EmcliError` that names `name`."""
    try:
        yield
    except OSError as error:
        raise EmcliError(f"{name} cannot be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, np.linalg.LinAlgError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        cause = cause.replace("Object missing required field", "it lacks").replace("`", "'")
        raise EmcliError(
            f"{name} is not a saved fit, or is damaged: {cause}. "
            f"Save one with -o FILE when you fit."
        ) from None


_BINARY_SUFFIXES = (".gz", ".bz2", ".xz", ".zip", ".zst", ".xlsx", ".xls", ".ods", ".parquet")


def check_output(flag: str, path: str | None, inputs: Iterable[str | None]) -> None:
    if path is None or path == "-":
        return
    directory = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path):
        problem = "is a directory. Name a file."
    elif not os.path.isdir(directory):
        problem = "is in a directory that does not exist. Make the directory first."
    elif path.lower().endswith(_BINARY_SUFFIXES):
        problem = "would hold plain text. End it in .csv or .json, or pipe the output through gzip."
    elif any(_is_same_file(path, name) or _is_inside(path, name) for name in inputs if name):
        problem = "is also an input, and would be lost. Choose another name."
    elif not all(os.access(name, os.W_OK) for name in _list_written_paths(path, directory)):
        problem = "cannot be written. Check the permissions, or choose another path."
    else:
        return
    raise UsageError(f"{flag} {path} {problem}")


def is_same_path(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second) or _is_same_file(first, second)


def _is_special(path: str) -> bool:
    """Whether `path` is a device or a pipe, which is written to and never replaced."""
    return (path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")) or (
        os.path.exists(path) and not os.path.isfile(path)
    )


def _is_inside(path: str, directory: str) -> bool:
    return os.path.exists(path) and os.path.realpath(path).startswith(
        os.path.realpath(directory) + os.sep
    )


def _list_written_paths(path: str, directory: str) -> list[str]:
    return [path] * os.path.exists(path) + [directory] * (not _is_special(path))


def _is_same_file(output: str, source: str) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        read = os.fstat(sys.stdin.fileno()) if source == "-" else os.stat(source)
        return stat.S_ISREG(read.st_mode) and os.path.samestat(read, os.stat(output))
    return False


@contextmanager
def open_output(path: str | None) -> Iterator[IO[bytes]]:
    if path is None or path == "-":
        sys.stdout.flush()
        yield sys.stdout.buffer
        return
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".emcli-{os.urandom(6).hex()}")
    try:
        if _is_special(path):
            with open(path, "ab") as file:
                yield file
            return
        old = os.stat(target) if os.path.exists(target) else None
        mode = 0o600 if old else 0o666
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        if old:
            with suppress(OSError, AttributeError):  # not every group can be given
                os.chown(temporary, -1, old.st_gid)
            os.chmod(temporary, stat.S_IMODE(old.st_mode))
    except BaseException as error:
        with suppress(OSError):
            os.remove(temporary)
        if isinstance(error, BrokenPipeError) or not isinstance(error, OSError):
            raise
        raise EmcliError(f"{path} cannot be written: {error.strerror}. It is unchanged.") from None
    try:
        _move_file(temporary, target)
    except OSError as error:
        raise EmcliError(
            f"{path} cannot be written: {error.strerror}. The complete output is in {temporary}."
        ) from None


def _move_file(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except OSError:  # a bind-mounted file can be overwritten, but not replaced
        shutil.copyfile(source, target)
        os.remove(source)
