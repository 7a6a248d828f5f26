"""Parses and formats human-readable counts and byte sizes."""

import numbers
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated

from msgspec import Meta

from jaxkv.config.validation import validate_value
from jaxkv.errors import JaxkvError

Quantity = int | float | str
Bytes = Annotated[int, Meta(ge=1, le=2**60)]

# A 32k context is 32,768 tokens, but a 7B model has 7,000,000,000 parameters.
_COUNT_UNITS = {"": 1, "k": 2**10, "m": 2**20}
_PARAMETER_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_MAX_CHARACTERS = 40
_THOUSANDS_SEPARATOR = r"[,_'\u2019\s]"
_NUMBER = re.compile(
    rf"(?P<whole>[+-]?(?:[1-9]\d{{0,2}}(?:{_THOUSANDS_SEPARATOR}\d{{3}})+|\d+))"
    r"(?:[.,](?P<fraction>\d+))?(?P<exponent>e[+-]?\d{1,2})?\s*(?P<unit>[a-z]*)"
)


def parse_count(name: str, value: Quantity, annotation: object) -> int:
    """An integer within the bounds of `annotation`, given as `4096`, `"4,096"`, `"4 096"` or `"4k"`."""
    return _parse_quantity(name, value, annotation, _COUNT_UNITS, "a whole number, such as 4096 or 32k")


def parse_parameters(name: str, value: Quantity) -> int:
    """A parameter count, given as a number or with a decimal suffix, as `"7B"`."""
    return _parse_quantity(name, value, Bytes, _PARAMETER_UNITS, "a count, such as 135M or 7B")


def parse_bytes(name: str, value: Quantity) -> int:
    """Bytes, given as a number, as `"16GB"` (powers of 1,000) or as `"16 GiB"` (powers of 1,024)."""
    size = _parse_quantity(name, value, Bytes, _BYTE_UNITS, "a size, such as 16GB or 16 GiB")
    if isinstance(value, str) and value.strip()[-1].isdigit() and size < 10**4:
        raise JaxkvError(f"{name} needs a unit: give a memory size such as 24GB, not {value.strip()}")
    return size


def _parse_quantity(
    name: str, value: Quantity, annotation: object, units: Mapping[str, int], expected: str
) -> int:
    if isinstance(value, numbers.Integral):
        return validate_value(name, value, annotation)
    text = str(value).strip().lower()
    match = _NUMBER.fullmatch(text) if len(text) <= _MAX_CHARACTERS else None
    if match is None or match["unit"] not in units:
        raise JaxkvError(f"{name} must be {expected}, not {value!r}")
    whole, fraction = re.sub(_THOUSANDS_SEPARATOR, "", match["whole"]), match["fraction"] or "0"
    number = Fraction(f"{whole}.{fraction}{match['exponent'] or ''}") * units[match["unit"]]
    # Without a unit, "4.000" is 4 or 4,000 depending on the locale. A size such as 1.1 GiB is rounded down.
    is_ambiguous = len(fraction) == 3 and not match["unit"] and not match["exponent"]
    if is_ambiguous or (number.denominator > 1 and (units is _COUNT_UNITS or not match["unit"])):
        raise JaxkvError(f"{name} must be {expected}, not {value!r}")
    return validate_value(name, int(number), annotation)


def format_bytes(size: float, *, binary: bool = False) -> str:
    """Three significant digits and a unit: `2.15 GB`, or `2.00 GiB` if `binary`."""
    base, units = (1024, ("KiB", "MiB", "GiB", "TiB")) if binary else (1000, ("kB", "MB", "GB", "TB"))
    if size < base:
        return f"{size:.0f} B"
    for unit in units:  # noqa: B007 (used after the loop)
        size /= base
        if round(size) < base:
            break
    return f"{size:,.{2 if size < 9.995 else 1 if size < 99.95 else 0}f} {unit}"


def format_count(count: int, noun: str) -> str:
    """`count` with thousands separators, and `noun` in the singular or plural: `4,096 tokens`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
