"""Compressed files and archives are read completely or rejected."""

import gzip
import zipfile
from compression import zstd
from pathlib import Path

import pytest

from tests.io.samples import (
    ARCHIVERS,
    COMPRESSORS,
    ROWS,
    assert_fits_sample,
    create_tar,
    join_lines,
)
from tests.support import run_expecting_error, run_fit, write_file

TEXT = join_lines("name,x", *ROWS).encode()
MACOS_METADATA = b"\0\5\x16\7\0\2\0\0Mac OS X"


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_concatenated_streams_are_read_as_one(extension):
    compress = COMPRESSORS[extension]
    assert_fits_sample(
        run_fit(
            "mle", write_file(compress(TEXT[:100]) + compress(TEXT[100:]), f"a.csv.{extension}")
        )
    )


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize("length", [6, 60, -1])
def test_a_truncated_stream_is_rejected(extension, length):
    compress = COMPRESSORS[extension]
    first, second = join_lines("name,x", *ROWS[:15]).encode(), join_lines(*ROWS[15:]).encode()
    path = write_file(compress(first) + compress(second)[:length], f"a.csv.{extension}")
    assert f"{path} is truncated" in run_expecting_error("mle", path)


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_truncation_after_the_layout_sample_is_rejected(extension):
    compress = COMPRESSORS[extension]
    path = write_file(
        compress(TEXT + join_lines(*ROWS).encode() * 600) + compress(TEXT)[:60], f"a.{extension}"
    )
    assert "is truncated" in run_expecting_error("mle", path)


@pytest.mark.parametrize("extension", ARCHIVERS)
def test_hidden_archive_members_are_ignored(extension):
    members = {
        "data/": b"",
        "data/.DS_Store": MACOS_METADATA,
        "data/a.csv": TEXT,
        "__MACOSX/data/._a.csv": MACOS_METADATA,
    }
    assert_fits_sample(
        run_fit("mle", write_file(ARCHIVERS[extension](members), f"A.{extension.upper()}"))
    )


@pytest.mark.parametrize("extension", ARCHIVERS)
def test_a_truncated_archive_is_rejected(extension):
    archive = ARCHIVERS[extension]({"a.csv": TEXT})
    length = 512 + len(TEXT) // 2 if extension == "tar" else len(archive) // 2
    assert "is truncated" in run_expecting_error(
        "mle", write_file(archive[:length], f"a.{extension}")
    )


@pytest.mark.parametrize("extension", ["zip", "tgz"])
def test_an_archive_must_contain_one_table(extension):
    pack, name = ARCHIVERS[extension], f"a.{extension}"
    several = write_file(pack({"a.csv": TEXT, "b.csv": TEXT}), name)
    assert "contains several files: a.csv, b.csv" in run_expecting_error("mle", several)
    assert "contains no file" in run_expecting_error("mle", write_file(pack({"data/": b""}), name))


def flip_bit(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def compress_with_checksum(data, extension):
    if extension == "zst":
        return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})
    return COMPRESSORS[extension](data)


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize("index", [0, 40])
def test_a_corrupt_later_stream_is_rejected(extension, index):
    second = flip_bit(compress_with_checksum(join_lines(*ROWS).encode(), extension), index)
    path = write_file(COMPRESSORS[extension](TEXT) + second, f"a.csv.{extension}")
    assert "corrupt" in run_expecting_error("mle", path)


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_uncompressed_rows_after_a_stream_are_rejected(extension):
    path = write_file(COMPRESSORS[extension](TEXT) + b"q,50.5\n", f"a.csv.{extension}")
    assert "corrupt" in run_expecting_error("mle", path)


@pytest.mark.parametrize("extension", ["gz", "xz"])
@pytest.mark.parametrize("size", [4, 200_000])
def test_padding_between_streams_loses_no_rows(extension, size):
    streams = [COMPRESSORS[extension](text) + bytes(size) for text in (TEXT[:100], TEXT[100:])]
    assert_fits_sample(run_fit("mle", write_file(b"".join(streams), f"a.csv.{extension}")))


def test_a_corrupt_value_fails_the_checksum_of_an_archive():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.csv", TEXT)
    tar = gzip.compress(create_tar({"a.csv": TEXT}), compresslevel=0)
    for name, data in {"a.zip": Path("a.zip").read_bytes(), "a.tar.gz": tar}.items():
        assert "CRC" in run_expecting_error(
            "mle", write_file(flip_bit(data, data.index(b"p7,") + 3), name)
        )


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_compressed_tar_is_read_to_its_trailer(extension):
    data = compress_with_checksum(create_tar({"a.csv": TEXT}) + bytes(300_000), extension)
    assert_fits_sample(run_fit("mle", write_file(data, f"a.tar.{extension}")))
    assert "truncated" in run_expecting_error("mle", write_file(data[:-2], f"a.tar.{extension}"))


def test_a_tar_member_that_tarfile_would_skip_is_rejected():
    both = create_tar({"a.csv": TEXT, "b.csv": TEXT})
    for data in (flip_bit(both, both.index(b"b.csv")), create_tar({"a.csv": TEXT}) * 2):
        assert "last readable member" in run_expecting_error("mle", write_file(data, "a.tar"))


def test_truncated_utf_16_is_rejected():
    text = join_lines("x,name", "1.5,a", "2.5,b", "4,c").encode("utf-16")
    assert "truncated" in run_expecting_error("mle", "--encoding", "utf-16", stdin=text[:-1])
