"""The section on clusters: the modes of the density, if there are fewer than components."""

from emcli.report import numbers
from emcli.report.components import get_component_labels
from emcli.report.styled_text import Line, render_paragraph
from emcli.report.text.parameters import get_resolution
from emcli.report.text.tables import Column, ReportStyle, render_titled_table
from emcli.results.format import FitRecord
from emcli.text import format_list

MAX_MODE_COLUMNS = 6  # with more columns, the modes are only in the JSON


def render_clusters(record: FitRecord, style: ReportStyle) -> list[Line]:
    if not (clusters := record.get("clusters")):
        return []
    names = record["columns"] if len(record["columns"]) <= MAX_MODE_COLUMNS else []
    resolutions = [get_resolution(record, j) for j in range(len(names))]
    modes = [
        [numbers.format_number(c["mode"][j], style.digits, resolution) for c in clusters]
        for j, resolution in enumerate(resolutions)
    ]
    if len(clusters) == 1:
        location = f", at {', '.join(cells[0] for cells in modes)}" if modes else ""
        sentence = f"The density has one mode{location}, so the components form one cluster."
        return render_paragraph(sentence, style.width)

    labels = get_component_labels(record)
    members = [", ".join(labels[number - 1] for number in c["components"]) for c in clusters]
    columns = [
        Column("components", members, is_text=True),
        Column("weight", [numbers.format_probability(c["weight"], style.digits) for c in clusters]),
        *(Column(name, cells, "mode") for name, cells in zip(names, modes, strict=True)),
    ]
    stub = Column("cluster", [str(number) for number in range(1, len(clusters) + 1)])
    title = f"Clusters: the {record['k']} components have {len(clusters)} modes"
    lines = render_titled_table(title, [stub], columns, style.width)
    if shared := sorted({number for c in clusters for number in c.get("shared_components", ())}):
        listed = format_list([labels[number - 1] for number in shared])
        sentence = f"Components that span several modes, whose rows go to the nearest: {listed}."
        lines += render_paragraph(sentence, style.width)
    return lines
