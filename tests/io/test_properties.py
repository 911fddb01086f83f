"""Property tests on seeded random tables: dialects, corruption and invariance."""

import csv
import io
import random

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from emcli.errors import EmcliError
from emcli.io.options import ReadOptions
from emcli.io.sources import ParseJob, delimited
from tests.io.samples import join_lines, use_small_parts
from tests.support import (
    get_component_values,
    run_emcli,
    run_expecting_success,
    run_fit,
    write_file,
)

NAMES = ["height", "body mass", "x1", "Größe", "mass [kg]", "a, b, c", "v", "t;s", "p (%)"]


def generate_table(rng):
    """Return text in a random dialect, and its values."""
    n, d = rng.randint(6, 40), rng.randint(1, 4)
    delimiter, decimal = rng.choice(",;\t| "), rng.choice("..,")
    decimals = [rng.choice([0, 1, 2, 3, 6]) for _ in range(d)]
    scales = [rng.choice([30, 300, 1e5]) for _ in range(d)]
    values = [
        [round(rng.gauss(s, s), p) for s, p in zip(scales, decimals, strict=True)] for _ in range(n)
    ]
    group = rng.choice(["", "", ","]) if min(decimals) else ""
    marks = str.maketrans(".,", ",." if decimal == "," else ".,")
    rows = [
        [f"{v:{group}.{p}f}".translate(marks) for v, p in zip(row, decimals, strict=True)]
        for row in values
    ]
    header = rng.sample(NAMES, d) if rng.random() < 0.8 else None
    if rng.random() < 0.4:
        index = rng.randint(0, d)
        for row in rows:
            row.insert(index, rng.choice(["Ann", "de la Cruz, B.", 'say "hi"', "a;b"]))
        header = header and [*header[:index], "who", *header[index:]]
    text = io.StringIO()
    terminator = rng.choice(["\n", "\r\n", "\r"])
    text.write(
        rng.choice(["", "", f"# note{terminator}", f"Survey of things{terminator}{terminator}"])
    )
    quoting = rng.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=delimiter, lineterminator=terminator, quoting=quoting)
    writer.writerows([header] * bool(header) + rows)
    return text.getvalue(), np.array(values)


@pytest.mark.parametrize("seed", range(2))
def test_a_random_dialect_is_parsed_correctly_or_rejected(seed):
    rng, rejected_count = random.Random(seed), 0
    for _ in range(50):
        text, values = generate_table(rng)
        result = run_emcli(
            "mle",
            "--json",
            "--covariance",
            "diag",
            stdin=text.encode(rng.choice(["utf-8", "utf-16", "cp1252"])),
        )
        rejected_count += result.exit_code == 1
        if result.exit_code != 1:
            assert result.records[0]["n"] == len(values), text
            assert get_component_values(result.records[0], "mean") == approx(
                values.mean(0).squeeze(), rel=1e-9
            ), text
    assert rejected_count < 5


FRAGMENTS = [
    *',;\t|" \n\r#\x00-.e1',
    "sep=",
    "Total",
    "\n\n",
    "NA",
    "−",
    "\udcff",
    "1e400",
    "9" * 30,
]


def corrupt_text(text, rng, fragments=FRAGMENTS):
    characters = list(text)
    for _ in range(rng.randint(1, 8)):
        index = rng.randrange(len(characters) + 1)
        characters[index : index + rng.randint(0, 3)] = rng.choice(fragments)
    return "".join(characters)


@pytest.mark.parametrize("seed", range(2))
def test_corrupt_text_gives_a_result_or_one_error(seed):
    rng = random.Random(seed)
    commands = [
        ["mle"],
        ["coins", "--starts", 1],
        ["mle", "--dist", "categorical"],
        ["mle", "--no-header"],
    ]
    for _ in range(50):
        text = corrupt_text(generate_table(rng)[0][: rng.choice([8, 40, 400])], rng)
        result = run_emcli(*rng.choice(commands), stdin=text.encode(errors="surrogateescape"))
        assert result.exit_code in (0, 1, 3)
        assert result.err.count("Error: ") == (result.exit_code == 1), text


NOTES = ["ok", "ok", "ok", "", '"a, b; c"', '"two\nlines"', '"see\n# 2\n\nbelow"', '"5"" nail"']


def generate_messy_table(rng):
    """Return text with every kind of non-data line, and the values of its data rows."""
    mark, delimiter = rng.choice([(".", ","), (",", ";"), (".", "\t")])

    def format_row(*cells):
        return delimiter.join(
            f"{c:.2f}".replace(".", mark) if isinstance(c, float) else c for c in cells
        )

    preamble = rng.choice([[], ["# by a script"], ["A survey", ""], ["", "# one", "# two"]])
    text = [
        *preamble,
        format_row("name", "x", "note"),
        *rng.choice([[], [format_row("", "kg", "")], ["-----"]]),
    ]
    values = []
    for _ in range(groups := rng.randint(1, 3)):
        group = [round(rng.uniform(10, 90), 2) for _ in range(rng.randint(12, 30))]
        for x in group:
            text.append(format_row(f"p{len(text)}", x, rng.choice(NOTES)))
            if rng.random() < 0.15:
                text.append(
                    rng.choice(
                        ["", format_row("", "", ""), "# checked", format_row("q", "NA", "ok")]
                    )
                )
        text += [format_row("Subtotal", sum(group), "")] * (groups > 1)
        values += group
    text += rng.choice([[], [format_row("Total", sum(values), "")]])
    text += rng.choice([[], [""], ["", "Source: a survey"], [f"({len(values)} rows)"]])
    return join_lines(*text).replace("\n", rng.choice(["\n", "\r\n"])), values


@pytest.mark.parametrize("seed", range(3))
def test_fitted_rows_plus_left_out_lines_equal_the_line_count(seed, monkeypatch):
    rng = random.Random(seed)
    for _ in range(10):
        use_small_parts(monkeypatch, rng.choice([150, 400, 1 << 16]))
        texts, values = zip(
            *(generate_messy_table(rng) for _ in range(rng.choice([1, 1, 2]))), strict=True
        )
        record = run_fit("mle", *map(write_file, texts))
        values, summary = np.concatenate(values), record["input"]
        assert (summary["rows"], get_component_values(record, "mean")) == (
            len(values),
            approx(values.mean()),
        ), texts
        left_out = sum(entry["count"] for entry in summary["left_out_lines"].values())
        assert summary["rows"] + left_out == "".join(texts).count("\n"), texts


def generate_ambiguous_table(rng):
    """Return a header and rows, few of which determine the decimal mark or the meaning of T."""
    amounts = [f"{rng.randint(200, 2500):,}".replace(",", ".") for _ in range(140)]
    amounts[0], amounts[1] = "812,5", "-999"
    columns = {
        "name": [f"p{i}" for i in range(140)],
        "amount": amounts,
        "ok": ["F" if i < 3 else "T" for i in range(140)],
        "grade": [rng.choice(["1", "1,0", "2", "3", "NA"]) for _ in range(140)],
        "note": [rng.choice(NOTES) for _ in range(140)],
    }
    rows = [*zip(*columns.values(), strict=True)]
    rng.shuffle(rows)
    return [*columns], rows


def generate_arrangements(rows, rng):
    """Yield `rows` in several orders and splits into files, each with a part size."""
    large_size, by_truth = 1 << 16, sorted(rows, key=lambda row: row[2], reverse=True)
    split_index = rng.randint(10, 130)
    yield [rows], large_size
    yield [rows], rng.randint(300, 900)
    yield [by_truth], rng.randint(300, 900)
    yield [sorted(rows, key=lambda row: ("," in row[1], len(row[1]), row[1]))], 700
    yield [by_truth[:split_index], by_truth[split_index:]], large_size
    yield [rows[:1], rows[1:split_index], rows[split_index:]], 900


@pytest.mark.parametrize(
    "flags",
    [["-c", "amount", "--na-value=-999"], ["-c", "ok"], ["-c", "grade", "--dist", "categorical"]],
    ids=["numbers", "tosses", "levels"],
)
@pytest.mark.parametrize("seed", range(2))
def test_the_fit_is_invariant_to_row_order_file_split_and_part_size(flags, seed, monkeypatch):
    rng, results = random.Random(seed), []
    header, rows = generate_ambiguous_table(rng)
    for files, size in generate_arrangements(rows, rng):
        use_small_parts(monkeypatch, size)
        paths = [
            write_file(join_lines(*map("\t".join, [header, *file_rows]))) for file_rows in files
        ]
        record = run_fit("mle", *paths, *flags, "-o", "fit.json")
        run_expecting_success("predict", "fit.json", *paths, "-o", "scored.csv")
        scored = pd.read_csv("scored.csv", sep="\t", dtype=str, index_col="name").sort_index()
        densities = scored.pop("log_density").str.replace(",", ".").astype(float)
        results.append((record, scored[header[1:]], densities))

    first_record, first_cells, first_densities = results[0]
    assert first_densities.sum() == approx(first_record["log_likelihood"])
    for record, cells, densities in results[1:]:
        for key in ("n", "columns", "reading"):
            assert record[key] == first_record[key]
        assert record["log_likelihood"] == approx(first_record["log_likelihood"], rel=1e-10)
        pd.testing.assert_frame_equal(cells, first_cells)
        pd.testing.assert_series_equal(densities, first_densities, rtol=1e-9)


CELLS = ["1", "007", "-2.5", "1.234", "1,234", "2,5", " 3", "4 ", "+.5", "6.", "1e3", "1_0", "１２"]
CELLS += [
    "",
    " ",
    "NA",
    "NA ",
    "-",
    ".",
    "+nan",
    "inf",
    "-Infinity",
    "e",
    "0x1",
    "-999",
    "é",
    '"7"',
]


def generate_unusual_cells(rng):
    """Return a table whose columns each draw on a few of CELLS."""
    delimiter = rng.choice(";\t|，")
    choices = [["8", *rng.sample(CELLS, rng.randint(1, 3))] for _ in range(rng.randint(1, 5))]
    rows = [NAMES[: len(choices)], *([*map(rng.choice, choices)] for _ in range(12))]
    return join_lines(*map(delimiter.join, rows))


def parse_to_lists(path, options, label_step):
    """Return the only part of the file at `path`, or the error, as comparable Python values."""

    def list_texts(labels):
        return labels and [labels.levels[code] for code in labels.codes]

    def list_numbers(values):
        # pandas may round the last bit of a long decimal differently.
        return None if values is None else [f"{value + 0:.12g}" for value in values]

    try:
        with delimited.open_delimited(str(path), options, False) as source:
            job = ParseJob(0, source.layout, options, source.layout.names[1::label_step], True)
            results = [unparsed.parse(job) for unparsed in source.parts]
    except EmcliError as error:
        return str(error)
    return [
        {
            "values": [list_numbers(column.values) for column in part.numbers.values()],
            "comma_values": [list_numbers(column.comma_values) for column in part.numbers.values()],
            "raw_text": [list_texts(column.raw_text) for column in part.numbers.values()],
            "labels": [*map(list_texts, part.labels.values())],
            "rows": [*map(list_numbers, (part.row_ids, part.is_blank, part.ragged_counts))],
            "lines": (part.records, left_out, error),
        }
        for part, left_out, error in results
    ]


@pytest.mark.parametrize("seed", range(2))
def test_the_small_and_large_csv_readers_give_the_same_table(seed, monkeypatch):
    rng, table_count = random.Random(seed), 0
    for _ in range(60):
        texts = generate_table(rng)[0], generate_messy_table(rng)[0], generate_unusual_cells(rng)
        text = rng.choice(texts)
        if rng.random() < 0.5:
            text = corrupt_text(text, rng, [*FRAGMENTS[:-2], *CELLS])
        path = write_file(text.encode(errors="surrogateescape"))
        options = ReadOptions(
            encoding="utf-8",
            decimal=rng.choice([None, None, None, ".", ","]),
            na_values=rng.choice([(), ("-999", "ok")]),
        )
        label_step, tables = rng.choice([1, 3, 99]), []
        for size in (1 << 20, -1):
            monkeypatch.setattr(delimited, "MAX_SMALL_SIZE", size)
            tables.append(parse_to_lists(path, options, label_step))
        assert tables[0] == tables[1], text
        table_count += isinstance(tables[0], list)
    assert table_count > 45


@pytest.mark.parametrize("command", [["mle"], ["gmm", "-k", 1, "--by", "note"]])
def test_the_small_and_large_csv_readers_give_the_same_output(command, monkeypatch):
    rng = random.Random(0)
    for _ in range(4):
        path, outputs = write_file(generate_messy_table(rng)[0]), []
        for size in (1 << 20, -1):
            monkeypatch.setattr(delimited, "MAX_SMALL_SIZE", size)
            result = run_emcli(*command, path, "--json")
            outputs.append((result.records, result.err))
        assert outputs[0][0]
        assert outputs[0] == outputs[1]
