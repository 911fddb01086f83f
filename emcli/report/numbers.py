"""Number formatting for the report."""

import math
from typing import TypeGuard

UNDEFINED = "-"
MIN_PROBABILITY = 1e-9  # below this, a probability is EM approaching 0, and is printed as 0


def is_defined(value: float | None) -> TypeGuard[float]:
    """Return whether `value` is finite. Undefined values are NaN, or None in a loaded record."""
    return value is not None and math.isfinite(value)


def format_number(value: float | None, digits: int, resolution: float | None = None) -> str:
    """Format to `digits` significant digits, or more if needed to show `resolution` / 100."""
    if not is_defined(value):
        return UNDEFINED
    if value == 0:
        return "0"
    magnitude = int(f"{value:.{digits - 1}e}".partition("e")[2])
    if is_defined(resolution) and resolution > 0:
        digits = max(digits, min(magnitude - math.floor(math.log10(resolution)) + 3, 17))
    if -4 <= magnitude < max(digits, 9):
        return f"{value:.{max(digits - 1 - magnitude, 0)}f}"
    return f"{value:.{digits - 1}e}"


def format_probability(value: float | None, digits: int) -> str:
    """Format to `digits` decimals, or in scientific notation if that would round to 0."""
    if not is_defined(value):
        return UNDEFINED
    rounds_to_zero = MIN_PROBABILITY < value < 10**-digits
    return f"{value:.0e}" if rounds_to_zero else f"{value:z.{digits}f}"


def format_fixed(value: float | None, decimals: int) -> str:
    return f"{value:.{decimals}f}" if is_defined(value) else UNDEFINED


def format_percent(proportion: float | None) -> str:
    return f"{proportion:.1%}" if is_defined(proportion) else UNDEFINED


def format_p_value(p_value: float | None) -> str:
    return "<0.0001" if is_defined(p_value) and p_value < 1e-4 else format_fixed(p_value, 4)


def format_whole_percent(proportion: float) -> str:
    """Format without decimals. A `proportion` above 0.99 is never rounded up to 100%."""
    return "over 99%" if proportion > 0.99 else f"{proportion:.0%}"


def format_exact(value: float) -> str:
    """Format `value` in the fewest digits that round-trip."""
    return repr(float(value)).removesuffix(".0")
