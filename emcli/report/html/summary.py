"""The page's summary, for a reader who does not know mixture models."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from emcli.report import numbers
from emcli.report.components import (
    get_all_components,
    get_component_colors,
    get_component_titles,
    has_many_columns,
    has_subject_components,
    has_warning,
)
from emcli.report.features import (
    FEATURE_DIGITS,
    Feature,
    describe_state,
    find_distinguishing_features,
    format_component_size,
    list_separating_columns,
)
from emcli.report.html.elements import escape_text, format_element
from emcli.report.text.parameters import Values, list_parameters
from emcli.results.format import FitRecord
from emcli.text import format_count

MAX_LISTED_PARAMETERS = 8
# Thresholds of the lowest average posterior probability among the components.
MIN_SEPARATED_POSTERIOR, MIN_MODERATE_POSTERIOR = 0.9, 0.8


class Noun(NamedTuple):
    singular: str
    plural: str


def format_findings(record: FitRecord) -> Iterator[str]:
    """Yield a paragraph on the whole fit, and a card for each component."""
    yield format_element("p", " ".join(_describe_fit(record)), "lead")
    components = get_all_components(record)
    if len(components) == 1:
        yield _format_list(_describe_parameters(record, components[0]))
        return
    yield '<div class="segments">'
    for title, color, component, sentences in zip(
        get_component_titles(record),
        get_component_colors(record),
        components,
        _describe_components(record),
        strict=True,
    ):
        size = format_component_size(record, component)
        yield f'<div class="segment" style="border-top-color:{color}">'
        yield format_element("h3", title)
        yield format_element("p", f"{numbers.format_percent(component['weight'])}, about {size}")
        yield _format_list(sentences) + "</div>"
    yield "</div>"


def format_messages(record: FitRecord, notes: Sequence[str]) -> Iterator[str]:
    for warning in record["warnings"]:
        label = format_element("strong", f"Warning [{warning['code']}]:")
        yield f'<p class="warning">{label} {escape_text(warning["message"])}</p>'
    for note in notes:
        yield format_element("p", f"Note: {note}", "note")


def _format_list(items: Sequence[str]) -> str:
    return f"<ul>{''.join(format_element('li', item) for item in items)}</ul>" if items else ""


def _get_segment_noun(record: FitRecord) -> Noun:
    if "transitions" in record:
        return Noun("state", "states")
    return Noun("class", "classes") if "subject" in record else Noun("segment", "segments")


def _describe_random_effects(record: FitRecord) -> Iterator[str]:
    if effects := record.get("random_effects"):
        names = ["intercept", *(f"slope on {term}" for term in effects["terms"][1:])]
        sds = [numbers.format_number(sd, FEATURE_DIGITS) for sd in effects["sd"]]
        listed = " and ".join(f"{name} (sd {sd})" for name, sd in zip(names, sds, strict=True))
        yield f"Each subject has its own {listed}. The sd below is that within a subject."


def _describe_fit(record: FitRecord) -> Iterator[str]:
    k, rows = record["k"], format_count(round(record["n"]), "row")
    noun = _get_segment_noun(record)
    if "subject" in record:
        unit = "subject" if has_subject_components(record) else "sequence"
        rows += f" of {format_count(record['n_subjects'], unit)}"
    if k == 1:
        model = "regression" if "on" in record else "distribution"
        exception = ", apart from those below" if len(get_all_components(record)) > 1 else ""
        yield f"One {model} was fitted to the {rows}{exception}."
    elif "transitions" in record:
        yield f"The model describes the {rows} as switching among {k} hidden states."
    elif "subject" in record:
        subjects = format_count(record["n_subjects"], "subject")
        yield f"The model divides the {subjects} into {k} classes, which it calls components."
    else:
        yield f"The model divides the {rows} into {k} segments, which it calls components."
    if len(k_values := {candidate["k"] for candidate in record["selection"]}) > 1:
        yield f"Of {min(k_values)} to {max(k_values)} {noun.plural}, the data support {k} best."
    # Equally good fits of an unidentifiable model assign the rows differently.
    if k > 1 and not has_warning(record, "not-identifiable"):
        yield from _describe_overlap(record)
    if has_many_columns(record) and (names := list_separating_columns(record)):
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        yield f"The {noun.plural} differ most in {listed}."
    yield from _describe_random_effects(record)
    if record["warnings"]:
        yield f"Note the {'warning' if len(record['warnings']) == 1 else 'warnings'} below."


def _describe_overlap(record: FitRecord) -> Iterator[str]:
    components = get_all_components(record)
    # The average posterior probability is undefined if no row is assigned to the component.
    values = [component["certainty"] for component in components]
    posteriors = [value if numbers.is_defined(value) else 0.0 for value in values]
    sizes = [component["assigned"] for component in components]
    average = sum(c * size for c, size in zip(posteriors, sizes, strict=True)) / sum(sizes)
    lowest = min(posteriors[: record["k"]])
    if lowest >= MIN_SEPARATED_POSTERIOR:
        yield "They are well separated."
    else:
        degree = "somewhat" if lowest >= MIN_MODERATE_POSTERIOR else "considerably"
        yield f"{'Some of them' if record['k'] > 2 else 'They'} overlap {degree}."
    percent = numbers.format_whole_percent(average)
    # Under --subject the posteriors are still averages over rows.
    noun = _get_segment_noun(record).singular
    yield f"By the model's own estimate, {percent} of the rows are assigned to the right {noun}."


def _describe_components(record: FitRecord) -> Iterator[list[str]]:
    """Yield the sentences about each component, with cure and noise last."""
    has_features = record["k"] > 1 and not record.keys() & {"on", "random_effects"}
    features = find_distinguishing_features(record) if has_features else []
    for j, component in enumerate(record["components"]):
        if "point" in component:
            sentences = [f"Always exactly {numbers.format_exact(component['point'])}"]
        elif not (has_features and (features[j] or has_many_columns(record))):
            sentences = _describe_parameters(record, component)
        else:
            sentences = [_describe_feature(feature, j) for feature in features[j]]
            sentences = sentences or ["No single column clearly distinguishes it"]
        yield [*sentences, *(text[0].upper() + text[1:] for text in describe_state(record, j))]
    if "cure" in record:
        yield ["Never has the event"]
    if "noise" in record:
        yield ["Outliers, which fit no segment"]


def _describe_feature(feature: Feature, component: int) -> str:
    own, others = feature.format_values(component)
    if feature.scale is None:
        direction = "More often" if feature.is_high(component) else "Less often"
    else:
        direction = "Higher" if feature.is_high(component) else "Lower"
    return f"{direction} {feature.label}: {own} (others {others})"


def _describe_parameters(record: FitRecord, component: Values) -> list[str]:
    """Return the parameters of `component` other than its weight, if they are few."""
    parameters = [p for p in list_parameters(record, component)[1:] if not p.is_off_diagonal]
    if len(parameters) > MAX_LISTED_PARAMETERS:
        return []
    return [f"{p.label}: {p.format_value(component, FEATURE_DIGITS)}" for p in parameters]
