"""The columns, blocks and components of a `FitRecord`, with their labels and colors."""

import colorsys
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from emcli.distributions import get_family
from emcli.distributions.base import BINARY, LEVELS, Support
from emcli.results.format import Component, FitRecord

# The keys and indices of a value nested in a component.
type Path = tuple[str | int, ...]

MANY_COLUMNS = 3  # from this many columns, the report starts with an overview


class RecordBlock(NamedTuple):
    """Columns that share one distribution."""

    distribution: str
    columns: list[str]
    path: Path  # of its parameters in a component

    @property
    def support(self) -> Support:
        return get_family(self.distribution).support


def get_fitted_columns(record: FitRecord) -> list[str]:
    """Return the modeled columns. Binary columns summed into one count are named "heads"."""
    return ["heads"] if "rounds" in record else record["columns"]


def get_axis_name(record: FitRecord, column: int) -> str:
    """Return the name of a fitted column. An --interval is named by both of its ends."""
    columns = get_fitted_columns(record)
    is_interval = "interval" in record and columns[column] == record["interval"][0]
    return " to ".join(record["interval"]) if is_interval else columns[column]


def has_many_columns(record: FitRecord) -> bool:
    return len(get_fitted_columns(record)) >= MANY_COLUMNS


def has_ranked_columns(record: FitRecord) -> bool:
    """Whether plots choose and order the columns by importance."""
    return has_many_columns(record) and "column_importance" in record


def has_subject_components(record: FitRecord) -> bool:
    """Whether components are assigned to subjects, and not to rows."""
    return "subject" in record and "transitions" not in record


def has_latent_classes(record: FitRecord) -> bool:
    has_categories = any(block.support in (LEVELS, BINARY) for block in get_blocks(record))
    return has_categories and len(get_fitted_columns(record)) > 1


def has_warning(record: FitRecord, code: str) -> bool:
    return any(warning["code"] == code for warning in record["warnings"])


def get_blocks(record: FitRecord) -> list[RecordBlock]:
    if "blocks" not in record:
        return [RecordBlock(record["distribution"], get_fitted_columns(record), ())]
    return [
        RecordBlock(block["distribution"], block["columns"], ("blocks", index))
        for index, block in enumerate(record["blocks"])
    ]


def get_point_mass_columns(record: FitRecord) -> set[str]:
    return {mass["column"] for mass in record.get("masses", [])}


def get_nested(component: Mapping[str, Any], path: Path) -> Any:
    """Return the value at `path` in `component`. Raise KeyError if absent, as for noise."""
    value: Any = component
    for key in path:
        value = value[key]
    return value


def get_scale(block: Mapping[str, Any], column: int) -> float | None:
    """Return the sd, or a t's scale, for `column` of a block's parameters."""
    if "sd" in block:
        return block["sd"][column]
    if isinstance(block.get("scale"), list) and isinstance(block["scale"][column], list):
        return math.sqrt(block["scale"][column][column])
    return None


def get_extra_components(record: FitRecord) -> dict[str, Component]:
    """Return the components that k does not count, by label."""
    extras = {"cure": record.get("cure"), "noise": record.get("noise")}
    return {label: component for label, component in extras.items() if component}


def get_all_components(record: FitRecord) -> list[Component]:
    return [*record["components"], *get_extra_components(record).values()]


def get_component_labels(record: FitRecord) -> list[str]:
    """Return each component's number, or its class under --known. Cure and noise come last."""
    names = [c.get("name", str(number)) for number, c in enumerate(record["components"], 1)]
    return [*names, *get_extra_components(record)]


def get_component_noun(record: FitRecord) -> str:
    return "state" if "transitions" in record else "component"


def get_component_titles(record: FitRecord) -> list[str]:
    """Return self-contained component names: 'component 2', 'setosa', 'noise'."""
    noun = get_component_noun(record)
    names = [c.get("name", f"{noun} {n}") for n, c in enumerate(record["components"], 1)]
    return [*names, *get_extra_components(record)]


# Okabe and Ito's colorblind-safe palette.
OKABE_ITO = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#B8A800")
NOISE_COLOR, LIGHT_GRAY, DARK_GRAY = "#888888", "#D4D4D4", "#222222"
LIGHTNESSES = (0.28, 0.42, 0.56)  # cycled, so that adjacent hues also differ in lightness


def build_palette(k: int) -> list[str]:
    """Return `k` distinct colors, as #rrggbb."""
    if k <= len(OKABE_ITO):
        return list(OKABE_ITO[:k])
    colors = []
    for j in range(k):
        rgb = colorsys.hls_to_rgb((0.6 + j / k) % 1, LIGHTNESSES[j % len(LIGHTNESSES)], 0.75)
        colors.append("#" + "".join(f"{round(255 * channel):02X}" for channel in rgb))
    return colors


def get_component_colors(record: FitRecord) -> list[str]:
    """Return the components' colors in display order, with cure and noise last."""
    return build_palette(record["k"]) + [NOISE_COLOR] * len(get_extra_components(record))
