"""The HTML page of --report."""

import base64
import json
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import emcli
from emcli.display import format_page
from emcli.distributions import REGISTRY
from emcli.report.html.elements import convert_sections
from emcli.report.html.page import render_page
from emcli.report.styled_text import render_heading, render_paragraph
from emcli.report.text.tables import Column, ReportStyle, render_table
from tests.report.samples import FAST_FIT_FLAGS, GROUP, make_customers
from tests.support import (
    FAITHFUL,
    ROOT,
    run_expecting_error,
    run_expecting_success,
    write_file,
)

VOID_TAGS = {"meta", "img"}


class ParsedPage(HTMLParser):
    """The start tags and the text of a page, whose tags must be balanced."""

    def __init__(self, page):
        super().__init__()
        self.open_tags, self.start_tags, self.texts = [], [], []
        self.feed(page)
        assert not self.open_tags

    def handle_starttag(self, tag, attrs):
        self.start_tags.append((tag, dict(attrs)))
        if tag not in VOID_TAGS:
            self.open_tags.append(tag)

    def handle_endtag(self, tag):
        assert self.open_tags.pop() == tag

    def handle_data(self, data):
        if data.strip():
            self.texts.append((self.open_tags[-1], data))

    def get_texts(self, tag):
        return [text for parent, text in self.texts if parent == tag]


def test_page_is_self_contained_and_keeps_names_as_text():
    script, math, entity = "<script>alert(1)</script>", "$x_{1$", "&amp;"
    table = make_customers()[["age", "visits", "region"]].replace("north", '"><b>n')
    table = table.rename(columns={"age": script, "visits": math})
    table["kind"] = np.where(GROUP, entity, "<i>$a$")
    path = write_file(table.to_csv(index=False), "<u>.csv")
    flags = "--known", "kind", "--report", "a.html", "--figure", "a.svg"
    report = run_expecting_success("mix", path, *FAST_FIT_FLAGS, *flags).out
    page = ParsedPage(Path("a.html").read_text())

    assert not {tag for tag, _ in page.start_tags} & {"script", "link", "b", "i", "u"}
    (source,) = (a[key] for _, a in page.start_tags for key in a.keys() & {"src", "href"})
    assert base64.b64decode(source.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
    assert {script, entity, 'region = "><b>n'} <= {*page.get_texts("th")}
    assert "from <u>.csv" in page.get_texts("p")[0]
    assert page.get_texts("h2") == ["Summary", "Figure", "Details"]
    assert {*page.get_texts("h3")[:2]} == {entity, "<i>$a$"}
    assert "40.0%, about 120 rows" in page.get_texts("p")
    assert any(item.startswith(f"Higher mean {script}: 5") for item in page.get_texts("li"))
    assert {"0.60000", "0.40000"} <= {*page.get_texts("td")} & {*report.split()}
    figure_texts = ParsedPage(Path("a.svg").read_text().partition("?>")[2]).get_texts("text")
    assert {math, entity, "<i>$a$"} <= {*figure_texts}


def test_any_text_section_becomes_unwrapped_elements():
    sentence, label = "A sentence that is wrapped. " * 3 + "End.", "a long label " * 5 + "end"
    columns = [Column(f"c{j}", ["1.5", "20"], "group") for j in range(8)]
    lines = [
        *render_heading("Heading", 40),
        *render_table([Column("", [label, "b"], is_text=True)], columns, 40, bold_row=1),
    ]
    lines += render_paragraph(sentence, 40) + render_paragraph(sentence, 40) + [[("a < b", "")]]
    page = ParsedPage("".join(convert_sections(lines)))
    assert page.get_texts("h3") == ["Heading"]
    assert page.get_texts("p") == [sentence] * 2
    assert label in page.get_texts("th")
    assert sorted(page.get_texts("td")) == ["1.5"] * 8 + ["20"] * 8
    assert page.get_texts("pre") == ["a < b"]


@pytest.mark.parametrize("name", [*REGISTRY, "mixed"])
def test_page_renders_for_every_family(name):
    record = json.loads((ROOT / f"tests/distributions/format-1/{name}.json").read_text())
    page = ParsedPage(render_page(record, "a.csv", ReportStyle(80, 5), b"", ["a note"]))
    assert "Note: a note" in page.get_texts("p")
    assert page.get_texts("li")
    assert not any("nan" in text.split() for _, text in page.texts)


def test_python_page_names_keywords_in_warnings():
    record = emcli.fit(FAITHFUL, k=2, max_iter=1, starts=2).to_dict()
    page = format_page(record, "a table", Figure(figsize=(1, 1)))
    assert page.index("`max_iter`") < page.index("<img")


def test_report_never_replaces_an_input_or_another_output():
    path = write_file("x\n1\n2\n4\n", "data.html")
    Path("link.html").symlink_to("a.png")
    for flags, message in [
        (["--report", path], "is also an input"),
        (["--report", "a.html", "-o", "./a.html"], "must differ from -o"),
        (["--report", "link.html", "--figure", "a.png"], "must differ from --figure"),
        (["--report", "a.csv"], "must end in .html"),
    ]:
        assert message in run_expecting_error("mle", path, *flags, code=2)
    assert path.read_text() == "x\n1\n2\n4\n"


def test_report_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "--report needs the 'plot' extra" in run_expecting_error(
        "mle", FAITHFUL, "--report", "a.html"
    )
    assert not Path("a.html").exists()
