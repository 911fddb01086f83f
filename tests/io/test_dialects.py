"""Common CSV dialects and export formats give the same fit as a clean file."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from compression import zstd

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from tests.support import get_component_values, run_expecting_success, run_fit, write_file

_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"height": _rng.normal(1.7, 0.1, 40).round(2), "change": _rng.normal(0, 3000, 40).round(1)}
)
CLEAN = TABLE.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)
NAMED = TABLE.set_axis([f"p{i}" for i in range(40)]).to_csv()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def map_lines(transform, text=CLEAN):
    return "".join(transform(line) + "\n" for line in text.splitlines())


def format_changes(pattern):
    return TABLE.assign(change=TABLE.change.map(pattern.format))


DIALECTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "single spaces": CLEAN.replace(",", " "),
    "aligned": TABLE.to_string(index=False),
    "aligned with an index": TABLE.to_string(),
    "aligned with spaces in text": TABLE.assign(town="New York").to_string(
        index=False, col_space=12
    ),
    "markdown": map_lines(
        lambda line: f"| {line.replace(',', ' | ')} |", f"{HEADER}\n---,---\n{BODY}"
    ),
    "fenced": f"```csv\n{CLEAN}```\n",
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "quotes": TABLE.to_csv(index=False, quoting=1),
    "quoted line ends": TABLE.assign(note='a,\n"b"').to_csv(index=False),
    "inch marks": map_lines(lambda line: line + ",5'10\"", BODY).join([HEADER + ",size\n", ""]),
    "spaces around cells": map_lines(lambda line: f" {line.replace(',', ' , ')} "),
    "trailing separator": map_lines(lambda line: line + ","),
    "trailing separator on rows": HEADER + "\n" + map_lines(lambda line: line + ",", BODY),
    "trailing separator on the header": f"{HEADER},\n{BODY}",
    "trailing separator on one row": CLEAN.rstrip() + ",\n",
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "thousands": format_changes("{:,.1f}").to_csv(index=False),
    "German thousands": format_changes("{:,.1f}")
    .to_csv(index=False, sep=";")
    .translate(str.maketrans(".,", ",.")),
    "French thousands": format_changes("{:_.1f}")
    .to_csv(index=False, sep=";")
    .translate(str.maketrans("._", ",\u202f")),
    "Swiss thousands": format_changes("{:_.1f}").to_csv(index=False, sep=";").replace("_", "'"),
    "exponents": format_changes("{:+.6E}").to_csv(index=False),
    "Unicode minus": CLEAN.replace("-", "−"),
    "full-width": CLEAN.translate(str.maketrans("0123456789.-,", "０１２３４５６７８９．－，")),
    "title": "Heights, measured in 2024\n\n" + CLEAN,
    "padded title": "Heights,\n,\n" + CLEAN,
    "export details": "Instrument,XR 7\nRows,40\nExported:,2024-01-02\n\n" + CLEAN,
    "comments": "# made by a script\n#x=1, y=2\n" + CLEAN + "# the end\n",
    "commented header": "# " + CLEAN.replace(",", " "),
    "units": f"{HEADER}\nm,kg\n{BODY}",
    "bracketed units": f"{HEADER}\n[m],(per year)\n{BODY}",
    "empty rows": CLEAN.replace("\n", "\n\n,\n   \n", 5) + "\n\n",
    "pandas index": TABLE.to_csv(),
    "filtered index": TABLE.set_axis(np.arange(40) ** 2).to_csv(),
    "R row names": '"height","change"\n'
    + "".join(f'"{i}",{row}\n' for i, row in enumerate(BODY.split(), 1)),
    "totals": NAMED + "Total,68.1,500\nMean,1.7,12\n",
    "statistics": NAMED + "\nN,40,40\nAverage,1.7,12\nSD,0.1,3000\nMax,1.9,7000\n",
    "subtotals": NAMED.replace("p20,", "North Total,34,7\np20,") + "Grand Total,68.1,500\n",
    "unlabelled sum": NAMED + f",{TABLE.height.sum():.2f},\n",
    "total in a numeric column": CLEAN + "\nTotal,500\n",
    "source line": CLEAN + "\nSource: a survey\n",
    "UTF-8 with BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-le"),
}


def assert_clean(record, columns=("height", "change")):
    assert (record["columns"], record["n"]) == (list(columns), 40)
    assert get_component_values(record, "mean") == approx(
        TABLE.mean().to_numpy()[: len(columns)].squeeze(), rel=1e-12
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_gives_the_same_fit(dialect):
    assert_clean(run_fit("mle", write_file(DIALECTS[dialect])))
    assert_clean(run_fit("mle", stdin=DIALECTS[dialect]))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_predict_output_round_trips_in_every_dialect(dialect):
    expected = run_fit("mle", "-o", "fit.json", stdin=CLEAN)
    scored = run_expecting_success("predict", "fit.json", stdin=DIALECTS[dialect]).out_bytes
    assert_clean(run_fit("mle", stdin=scored))
    assert 40 * get_component_values(
        run_fit("mle", "-c", "log_density", stdin=scored), "mean"
    ) == approx(expected["log_likelihood"])


def test_a_headerless_file_keeps_every_row():
    assert_clean(run_fit("mle", stdin=BODY), ["column1", "column2"])
    assert_clean(run_fit("mle", stdin="A title\n" + BODY), ["column1", "column2"])
    assert_clean(
        run_fit("mle", stdin="A title\n" + GERMAN.split("\n", 1)[1]), ["column1", "column2"]
    )
    assert_clean(run_fit("mle", stdin="0,1\n" + BODY), ["0", "1"])
    assert_clean(run_fit("mle", stdin="2019,2020\n" + BODY), ["2019", "2020"])


@pytest.mark.parametrize(
    ("header", "delimiter", "mark", "name"),
    [
        ("value\n", "\n", ".", "value"),
        ("body height\n", "\n", ".", "body height"),
        ("value\n", "\n", ",", "value"),
        ("height\nm\n", "\n", ".", "height"),
        ("", "\n", ".", "column1"),
        ("", ",", ".", "column1"),
        ("", ", ", ".", "column1"),
        ("", " ", ".", "column1"),
        ("", ";", ",", "column1"),
    ],
)
def test_one_column_or_one_line_is_a_single_variable(header, delimiter, mark, name):
    text = header + delimiter.join(f"{value:.2f}".replace(".", mark) for value in TABLE.height)
    assert_clean(run_fit("mle", stdin=text), [name])


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("身高", "gbk"),
        ("身高", "utf-8"),
        ("身高", "utf-16"),
        ("Größe", "cp1252"),
        ("µg", "cp1252"),
        ("Temp (°C)", "cp1252"),
    ],
)
def test_the_encoding_is_detected(name, encoding):
    result = run_expecting_success(
        "mle", write_file(CLEAN.replace("height", name).encode(encoding)), "-c", name, "--json"
    )
    assert_clean(result.records[0], [name])
    assert ("read as" in result.err) == (encoding != "utf-8")


def _create_zip(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", data)
    return buffer.getvalue()


def _create_tar(data):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.add(write_file(data))
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstd.compress,
    "zip": _create_zip,
    "tar.gz": _create_tar,
}


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_compressed_file_is_read(extension):
    assert_clean(
        run_fit("mle", write_file(COMPRESSORS[extension](GERMAN.encode()), f"a.csv.{extension}"))
    )


def test_a_workbook_and_parquet_are_read():
    TABLE.to_parquet("a.parquet")
    assert_clean(run_fit("mle", "a.parquet"))
    TABLE.to_excel("one.xlsx", startrow=2, startcol=1, index=False)
    assert_clean(run_fit("mle", "one.xlsx"))
    with pd.ExcelWriter("two.xlsx") as book:
        (TABLE * 2).to_excel(book, sheet_name="double")
        TABLE.to_excel(book, sheet_name="real")
    assert_clean(run_fit("mle", "two.xlsx", "--sheet", "real"))


def test_several_files_are_one_table():
    second = TABLE.iloc[15:, ::-1].to_csv(index=False, sep=";", decimal=",")
    assert_clean(run_fit("mle", write_file(TABLE[:15].to_csv(index=False)), write_file(second)))


@pytest.mark.parametrize(
    "word", ["", "NA", "n/a", "NaN", "null", "None", "#N/A", ".", "-", "?", " NA ", "-999", "gone"]
)
@pytest.mark.parametrize("first", [True, False])
def test_missing_value_tokens_are_recognized(word, first):
    text = f"{HEADER}\n{word},{word}\n{BODY}" if first else f"{CLEAN}{word},{word}\n"
    assert_clean(run_fit("mle", "--na-value=-999", "--na-value", "gone", stdin=text))


def test_left_out_lines_are_reported():
    assert re.search(
        "line 42: left out as a total", run_expecting_success("mle", stdin=DIALECTS["totals"]).err
    )
    assert "2 (units)" in run_expecting_success("mle", stdin=DIALECTS["units"]).out
    assert not run_expecting_success("mle", "-q", stdin=DIALECTS["totals"]).err


def test_a_label_that_starts_like_a_comment_is_data():
    assert run_fit("mle", stdin="tag,x\n# 1,1.5\nb,2.5\n# a remark\n# 3,4\nd,3\ne,9\n")["n"] == 5
    assert run_fit("mle", stdin="x,y\n1.5,2\n# 9.5,9\n2.5,7\n4,3\n3,1\n")["n"] == 4


def test_names_that_resemble_summaries_are_data():
    assert run_fit("mle", stdin="name,x\nAnn,1.5\nBo,2.5\nCy,4\nMax,3\nTotal,11\n")["n"] == 4
    assert run_fit("mle", stdin="rating,x\nGood,1.5\nAverage,2.5\nPoor,4\nAverage,3\n")["n"] == 4


@pytest.mark.parametrize(
    ("heads", "tails"),
    [
        ("1", "0"),
        ("H", "t"),
        ("TRUE", "false"),
        ("T", "F"),
        ("yes", "No"),
        ("正", "反"),
        ("1.0", "0.0"),
    ],
)
@pytest.mark.parametrize("header", ["toss\n", ""])
def test_binary_outcome_spellings_are_recognized(header, heads, tails):
    text = header + "".join(f"{heads if toss == '1' else tails}\n" for toss in "1101001011")
    for command in (["mle"], ["coins", "-k", 1]):
        record = run_fit(*command, stdin=text)
        assert (record["distribution"], record["n"], get_component_values(record, "p")) == (
            "bernoulli",
            10,
            approx(0.6),
        )


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("round\n0011\n0001\n1111\n", []),
        ("0011\n0001\n1111\n", []),
        ("id,tosses\n1,tthh\n2,TTTH\n3,H H H H\n", []),
        ("a,b,c,d\n0,0,1,1\n0,0,0,1\n1,1,1,1\n", []),
        ("T T H H\nT T T H\nH H H H\n", []),
        ("heads\n2\n1\n4\n", ["--trials", 4]),
        ("heads,of\n2,4\n1,4\n4,4\n", ["--trials", "of"]),
    ],
)
def test_binomial_layouts_are_equivalent(text, flags):
    typed = run_fit("coins", "0011", "0001", "1111")
    assert run_fit("coins", *flags, stdin=text)["log_likelihood"] == approx(typed["log_likelihood"])


@pytest.mark.parametrize(
    "typed", ["1101001011", "1,1,0,1,0,0,1,0,1,1", "hhthtththh", "正正反正反反正反正正"]
)
def test_tosses_from_arguments_and_stdin_are_equivalent(typed):
    for command in (["mle"], ["coins", "-k", 1]):
        assert run_fit(*command, typed)["log_likelihood"] == approx(-6.7301, abs=1e-4)
        assert run_fit(*command, stdin=typed)["log_likelihood"] == approx(-6.7301, abs=1e-4)


def test_numeric_labels_keep_their_text():
    rows = "g,x\n007,1\n007,2\n7,4\n7,9\n1.50,3\n1.50,8\n"
    records = run_expecting_success("mle", "--by", "g", "--json", stdin=rows).records
    assert [record["group"] for record in records] == ["1.50", "007", "7"]


def test_a_file_name_takes_precedence_over_tosses():
    assert run_fit("mle", write_file(CLEAN, "1101"))["n"] == 40
