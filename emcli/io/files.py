"""Opening of files, pipes and archives as text streams, and translation of read errors.

Reading a decompressed stream to its end verifies the whole file.
"""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any, NamedTuple
lazy import difflib
lazy import tarfile
lazy import zipfile
lazy from compression import bz2, gzip, lzma, zstd

lazy from charset_normalizer import from_bytes

from emcli.errors import EmcliError
from emcli.text import format_list

STDIN = "-"


class InlineText(str):
    """A path that stands for `content`, which was typed on the command line."""

    content = ""


def get_display_name(path: str) -> str:
    return "stdin" if path == STDIN else path


def check_exists(path: str) -> None:
    if path == STDIN or isinstance(path, InlineText) or os.path.exists(path):
        return
    directory, name = os.path.split(path)
    names = os.listdir(directory or ".") if os.path.isdir(directory or ".") else []
    suggestions = [
        os.path.join(directory, match) for match in difflib.get_close_matches(name, names, 1)
    ]
    hint = f"Did you mean {suggestions[0]}?" if suggestions else "Check the path."
    if "://" in path:
        hint = "emcli does not fetch URLs: download it first, or pipe it in."
    raise EmcliError(f"{path}: no such file. {hint}")


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert any exception from reading the file `name` to EmcliError.

    Each decompressor and parser raises its own exception types for a corrupt file.
    """
    try:
        yield
    except EmcliError, MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise EmcliError(f"{name} cannot be read: {error.strerror}.") from None
        cause = " ".join(str(error).split())
        raise EmcliError(
            f"{name} is truncated, corrupt or not in the format of its extension ({cause}). "
            "Copy or export it again."
        ) from None


HEAD_SIZE = 1 << 16  # bytes for encoding detection, and characters for layout detection
# Detected encoding -> codec. Detecting GBK itself would misread "µg" and "°C" as Chinese.
ENCODINGS = {
    "ascii": "utf-8",
    "utf_8": "utf-8",
    "utf_16": "utf-16",
    "utf_16_le": "utf-16-le",
    "utf_16_be": "utf-16-be",
    "cp1252": "cp1252",
    "gb2312": "gb18030",
}
_NOT_ASCII = bytes(range(128, 256))  # may be a partial character at the end of the head


class TextFile(NamedTuple):
    stream: IO[str]  # with universal newlines
    encoding: str
    plain_size: int | None  # in bytes, for an uncompressed regular file


@contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[TextFile]:
    if isinstance(path, InlineText):
        yield TextFile(io.StringIO(path.content), "utf-8", None)
        return
    name = get_display_name(path)
    with ExitStack() as stack:
        with translate_read_errors(name):
            if path == STDIN and sys.stdin is None:
                raise EmcliError("stdin is closed. Name a file to read.")
            file = sys.stdin.buffer if path == STDIN else stack.enter_context(open(path, "rb"))
            unpacked = open_extracted(file, path, stack)
            data = io.BufferedReader(unpacked, HEAD_SIZE)
            encoding = encoding or _detect_encoding(data.peek(HEAD_SIZE), name)
        is_plain = unpacked is file and os.path.isfile(path)
        size = os.path.getsize(path) if is_plain else None
        yield TextFile(decode_stream(data, encoding), encoding, size)


def decode_stream(data: IO[bytes], encoding: str) -> IO[str]:
    # Undecodable bytes make a number invalid, and pass through a text cell unchanged.
    return io.TextIOWrapper(data, encoding, "surrogateescape")


def _detect_encoding(head: bytes, name: str) -> str:
    has_null = b"\0" in head
    sample = head if len(head) < HEAD_SIZE or has_null else head.rstrip(_NOT_ASCII)
    matches = from_bytes(sample, threshold=1, cp_isolation=[*ENCODINGS], preemptive_behaviour=False)
    candidates = [encoding for match in matches for encoding in match.could_be_from_charset]
    if not candidates and has_null:
        raise make_binary_error(name)
    if not candidates:
        raise EmcliError(
            f"{name} is not text in UTF-8, UTF-16, cp1252 or GBK. Name its encoding, such as "
            "--encoding cp1251 or --encoding shift_jis, or save it as UTF-8."
        )
    # The best match is not enough: it reads the UTF-8 of "é" or "°C" as GBK.
    return "utf-8" if "utf_8" in candidates and not has_null else ENCODINGS[candidates[0]]


def make_binary_error(name: str) -> EmcliError:
    return EmcliError(
        f"{name} contains binary data, not text. If it is compressed, a workbook or Parquet, pass "
        "a file with the matching extension (.gz, .xlsx, .parquet); otherwise export it as CSV."
    )


BUFFER_SIZE = 1 << 16  # bytes
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_SHORT_SUFFIXES = {".tgz": ".tar.gz", ".tbz2": ".tar.bz2", ".txz": ".tar.xz"}


def open_extracted(file: IO[bytes], path: str, stack: ExitStack) -> Any:
    """Return `file` itself, or the content of the compression and archive that `path` names."""
    stem, suffix = os.path.splitext(path.lower())
    stem, suffix = os.path.splitext(stem + _SHORT_SUFFIXES.get(suffix, suffix))
    open_stream = partial(_open_decompressed, file, suffix)
    if suffix in _COMPRESSED_SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    if suffix == ".zip":
        archive = stack.enter_context(zipfile.ZipFile(open_stream()))
        names = [member.filename for member in archive.infolist() if not member.is_dir()]
        return archive.open(_select_member(names, path))
    if suffix == ".tar":
        name = _select_member(_verify_tar(open_stream()), path)
        file.seek(0)
        return stack.enter_context(tarfile.open(fileobj=file)).extractfile(name)
    return open_stream()


def _open_decompressed(file: IO[bytes], suffix: str) -> Any:
    match suffix:
        case ".gz":
            return gzip.open(file)
        case ".zst":
            return zstd.open(file)
        case ".bz2":
            return _MultiStreamReader(file, bz2.BZ2Decompressor)
        case ".xz":
            return _MultiStreamReader(file, partial(lzma.LZMADecompressor, lzma.FORMAT_XZ), b"\0")
    return file


class _MultiStreamReader(io.RawIOBase):
    """Concatenated streams. `bz2.open` and `lzma.open` ignore a later one that is corrupt."""

    def __init__(
        self, file: IO[bytes], create_decompressor: Callable[[], Any], padding: bytes = b""
    ) -> None:
        """`padding` is the byte that the format allows after a stream."""
        self._file, self._create_decompressor, self._padding = file, create_decompressor, padding
        self._decompressor = create_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        while size < len(buffer):
            compressed = b""
            if self._decompressor.eof:
                if not (compressed := self._read_next_stream_start()):
                    break
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input and not (
                compressed := self._file.read(BUFFER_SIZE)
            ):
                raise EOFError("the file ends before the end-of-stream marker")
            data = self._decompressor.decompress(compressed, len(buffer) - size)
            buffer[size : size + len(data)] = data
            size += len(data)
        return size

    def _read_next_stream_start(self) -> bytes:
        start: bytes = self._decompressor.unused_data.lstrip(self._padding)
        while not start and (block := self._file.read(BUFFER_SIZE)):
            start = block.lstrip(self._padding)
        return start


def _verify_tar(stream: IO[bytes]) -> list[str]:
    """Read `stream` to its end, which checks any compression trailer, and return the file names."""
    with tarfile.open(fileobj=stream, mode="r|", bufsize=BUFFER_SIZE) as archive:
        names = [member.name for member in archive if member.isfile()]
        # tarfile treats a corrupt header as the end of the archive.
        while block := archive.fileobj.read(BUFFER_SIZE):
            if block.strip(b"\0"):
                raise tarfile.ReadError("data follows the last readable member")
    return names


def _select_member(names: list[str], path: str) -> str:
    """Return the only name that is not a hidden file, such as those that macOS adds."""
    visible = [name for name in names if not os.path.basename(name).startswith(".")]
    if len(visible) != 1:
        content = f"several files: {format_list(visible)}" if visible else "no file"
        raise EmcliError(f"{path} contains {content}. Extract it, and name the files to read.")
    return visible[0]
