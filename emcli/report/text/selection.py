"""The model selection table."""

import math
from collections.abc import Mapping
from typing import Any

from emcli.report import numbers
from emcli.report.components import has_latent_classes
from emcli.report.styled_text import Line
from emcli.report.text.tables import Column, ReportStyle, count_panels, render_titled_table
from emcli.results.format import CandidateEntry, FitRecord

CRITERIA = ("aic", "icl", "bic")  # in the order in which a narrow table drops them


def get_criterion_key(criterion: str) -> str:
    """Return the key of `criterion` in the record's `selection`."""
    return "log_evidence" if criterion == "evidence" else criterion


def describe_criterion(criterion: str) -> str:
    if criterion == "evidence":
        return "log evidence (higher is better)"
    return f"{criterion.upper()} (lower is better)"


def render_selection(record: FitRecord, style: ReportStyle) -> list[Line]:
    if "criterion" not in record:
        return []
    candidates, criterion = record["selection"], record["criterion"]
    selected = get_selected_candidate(record)
    varying_keys = ["distribution"] if style.ranks_distributions else get_varying_keys(candidates)
    shown, notes = candidates, []
    if varying_keys == ["k", "covariance"]:
        shown = _select_best_per_k(candidates, selected, criterion)
        notes.append(f"The best structure for each k; all {len(candidates)} fits are in --json.")
    if any(_get_score(candidate, criterion) == math.inf for candidate in shown):
        notes.append("A dash: every start failed or gave a degenerate fit.")

    stub = _build_candidate_stub(shown, varying_keys)
    if _is_class_enumeration(record):
        columns = _build_enumeration_columns(shown, selected, criterion)
        notes.append("* Selected. Smallest: the weight of the smallest component.")
        if "lrt_p_value" in selected:
            notes.append("p: the bootstrap likelihood-ratio test against k - 1.")
    else:
        columns = _build_criterion_columns(shown, selected, criterion, style)
        for optional_title in (name.upper() for name in CRITERIA if name != criterion):
            if count_panels(stub, columns, style.width) > 1:
                columns = [column for column in columns if column.title != optional_title]
    title = f"Choice of {' and '.join(varying_keys)} by {describe_criterion(criterion)}"
    return render_titled_table(
        title, stub, columns, style.width, " ".join(notes), bold_row=shown.index(selected)
    )


def _is_class_enumeration(record: FitRecord) -> bool:
    """Whether to print the table that is customary in latent class analysis."""
    first, criterion = record["selection"][0], record["criterion"]
    is_requested = "lrt_p_value" in first or criterion == "sabic"
    is_default = has_latent_classes(record) and criterion in ("aic", "bic")
    return "sabic" in first and (is_requested or is_default)


def get_selected_candidate(record: FitRecord) -> CandidateEntry:
    model = record["k"], record["distribution"], record.get("covariance")
    return next(
        c for c in record["selection"] if (c["k"], c["distribution"], c["covariance"]) == model
    )


def get_varying_keys(candidates: list[CandidateEntry]) -> list[str]:
    """Return the keys that were selected over. A ranking has one fit for each distribution."""
    if len({candidate["distribution"] for candidate in candidates}) > 1:
        return ["distribution"]
    if len({candidate["covariance"] for candidate in candidates}) == 1:
        return ["k"]
    has_one_k = len({candidate["k"] for candidate in candidates}) == 1
    return ["covariance"] if has_one_k else ["k", "covariance"]


def _get_score(candidate: Mapping[str, Any], criterion: str) -> float:
    """Return a sort key, lowest first, or infinity if `candidate` had no non-degenerate fit."""
    value = candidate[get_criterion_key(criterion)]
    if not numbers.is_defined(value):
        return math.inf
    return -value if criterion == "evidence" else value


def _select_best_per_k(
    candidates: list[CandidateEntry], selected: CandidateEntry, criterion: str
) -> list[CandidateEntry]:
    best = []
    for k in sorted({candidate["k"] for candidate in candidates}):
        same_k = [selected] if k == selected["k"] else [c for c in candidates if c["k"] == k]
        best_for_k = min(same_k, key=lambda candidate: _get_score(candidate, criterion))
        is_nondegenerate = _get_score(best_for_k, criterion) < math.inf
        best.append(best_for_k if is_nondegenerate else best_for_k | {"covariance": None})
    return best


def _build_candidate_stub(shown: list[CandidateEntry], varying_keys: list[str]) -> list[Column]:
    is_ranking, stub = "distribution" in varying_keys, []
    if is_ranking:
        stub.append(Column("distribution", [c["distribution"] for c in shown], is_text=True))
    if "k" in varying_keys or (is_ranking and any(c["k"] > 1 for c in shown)):
        stub.append(Column("k", [str(c["k"]) for c in shown]))
    has_structures = any(c["covariance"] not in (None, "full") for c in shown)
    if "covariance" in varying_keys or (is_ranking and has_structures):
        structures = [c["covariance"] or numbers.UNDEFINED for c in shown]
        stub.append(Column("covariance", structures, is_text=True))
    return stub


def _build_criterion_columns(
    shown: list[CandidateEntry], selected: CandidateEntry, criterion: str, style: ReportStyle
) -> list[Column]:
    def build_column(title: str, values: list[float | None], decimals: int) -> Column:
        return Column(title, [numbers.format_fixed(value, decimals) for value in values])

    evidence = [build_column("log evidence", [c.get("log_evidence") for c in shown], 2)]
    return [
        build_column("log-likelihood", [c["log_likelihood"] for c in shown], style.decimals),
        build_column("parameters", [c["n_parameters"] for c in shown], 0),
        build_column("AIC", [c["aic"] for c in shown], 2),
        build_column("BIC", [c["bic"] for c in shown], 2),
        build_column("ICL", [c["icl"] for c in shown], 2),
        *(evidence if criterion == "evidence" else []),
        Column("", ["best" if c is selected else "" for c in shown]),
    ]


def _build_enumeration_columns(
    shown: list[CandidateEntry], selected: CandidateEntry, criterion: str
) -> list[Column]:
    def build_column(title: str, key: str, decimals: int) -> Column:
        entries: list[Mapping[str, Any]] = [*shown]
        return Column(title, [numbers.format_fixed(entry[key], decimals) for entry in entries])

    criteria = dict.fromkeys(["aic", "bic", "sabic", get_criterion_key(criterion)])
    return [
        build_column("LL", "log_likelihood", 2),
        build_column("npar", "n_parameters", 0),
        *(build_column(key.upper(), key, 2) for key in criteria),
        build_column("entropy", "entropy", 3),
        Column("smallest", [numbers.format_percent(c["smallest_weight"]) for c in shown]),
        *([build_column("p", "lrt_p_value", 3)] if "lrt_p_value" in selected else []),
        Column("", ["*" if c is selected else "" for c in shown]),
    ]
