"""Assemble the report from its sections."""

from emcli.report.styled_text import Line
from emcli.report.text.clusters import render_clusters
from emcli.report.text.estimates import render_correlations, render_estimates
from emcli.report.text.explanation import render_derivation, render_worked_steps
from emcli.report.text.header import render_flags, render_header
from emcli.report.text.iterations import render_iterations
from emcli.report.text.latent_classes import render_outcomes, render_residuals
from emcli.report.text.membership import render_membership
from emcli.report.text.profiles import render_comparison, render_overview, render_profile
from emcli.report.text.selection import render_selection
from emcli.report.text.shared_parameters import render_random_effects, render_transitions
from emcli.report.text.summary import render_quantiles, render_summary
from emcli.report.text.tables import ReportStyle
from emcli.results.format import FitRecord

# A section that does not apply to the record returns no lines.
SECTIONS = (
    render_flags,
    render_overview,
    render_selection,
    render_derivation,
    render_worked_steps,
    render_iterations,
    render_estimates,
    render_transitions,
    render_random_effects,
    render_membership,
    render_correlations,
    render_summary,
    render_clusters,
    render_quantiles,
    render_residuals,
    render_outcomes,
    render_profile,
    render_comparison,
)


def render_report(record: FitRecord, source: str, style: ReportStyle) -> list[Line]:
    lines = render_header(record, source, style)
    for render_section in SECTIONS:
        lines += render_section(record, style)
    return lines
