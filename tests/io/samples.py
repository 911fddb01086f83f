"""A sample of 30 values, and writers for the file formats under test."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from compression import zstd
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd
import xlwt
from pytest import approx

from emcli.io.sources import dataframe, delimited
from tests.support import get_component_values

X = np.random.default_rng(0).normal(50, 4, 30).round(2)
ROWS = [f"p{i},{x}" for i, x in enumerate(X)]  # under the header name,x


def join_lines(*texts):
    return "".join(text + "\n" for text in texts)


def assert_fits_sample(record):
    """Assert that `record` is a fit of exactly the values in X."""
    assert (record["columns"], record["n"]) == (["x"], 30)
    assert get_component_values(record, "mean") == approx(X.mean(), rel=1e-12)


def get_left_out_lines(record):
    """Return the first left-out line numbers in `record`, by reason."""
    return {
        reason: summary["lines"] for reason, summary in record["input"]["left_out_lines"].items()
    }


def use_small_parts(monkeypatch, size):
    """Limit parts, and the layout sample, to about `size` characters or cells."""
    monkeypatch.setattr(delimited, "HEAD_SIZE", size)
    monkeypatch.setattr(delimited, "PART_SIZE", size)
    monkeypatch.setattr(dataframe, "CELLS_PER_PART", size)


def create_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def create_tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstd.compress,
}
ARCHIVERS = {
    "zip": create_zip,
    "tar": create_tar,
    "tgz": lambda members: gzip.compress(create_tar(members)),
    "tar.gz": lambda members: gzip.compress(create_tar(members)),
    "tar.bz2": lambda members: bz2.compress(create_tar(members)),
    "tar.xz": lambda members: lzma.compress(create_tar(members)),
}


def write_workbook(rows, name="book.xlsx"):
    """Write `rows` to one sheet, in the format of `name`'s extension. None is an empty cell."""
    if name.endswith(".xls"):
        book = xlwt.Workbook()
        sheet = book.add_sheet("data")
        for i, row in enumerate(rows):
            for j, cell in enumerate(row):
                sheet.write(i, j, cell)
        book.save(name)
    elif name.endswith(".ods"):
        write_ods({"Sheet1": rows}, name)
    else:
        pd.DataFrame(rows, dtype=object).to_excel(name, header=False, index=False)
    return Path(name)


def write_ods(sheets, name):
    """Write a minimal OpenDocument spreadsheet. odfpy, which pandas would use, has no wheel."""

    def format_cell(value):
        if value is None:
            return "<table:table-cell/>"
        kind = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
        text = f"<text:p>{escape(str(value))}</text:p>"
        return f"<table:table-cell office:value-type={kind}>{text}</table:table-cell>"

    def format_xmlns(prefix):
        return f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"'

    def format_sheet(title, rows):
        cells = ("".join(map(format_cell, row)) for row in rows)
        content = "".join(f"<table:table-row>{row}</table:table-row>" for row in cells)
        return f'<table:table table:name="{title}">{content}</table:table>'

    body = "".join(format_sheet(*sheet) for sheet in sheets.items())
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": f"<manifest:manifest {format_xmlns('manifest')}/>",
        "content.xml": (
            f"<office:document-content {' '.join(map(format_xmlns, ['office', 'table', 'text']))}>"
            f"<office:body><office:spreadsheet>{body}"
            "</office:spreadsheet></office:body></office:document-content>"
        ),
    }
    Path(name).write_bytes(create_zip(members))


def to_rows(frame):
    """Return the header and rows of `frame` as lists of Python values."""
    return [[*frame], *frame.astype(object).where(frame.notna(), None).to_numpy().tolist()]
