"""Validates settings against their annotations with msgspec, and words its errors for users."""

import dataclasses
import functools
import numbers
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, inspect

from jaxkv.errors import JaxkvError, create_unknown_name_error

# A parsed TOML or JSON object, or keyword arguments, before validation.
type Table = dict[str, Any]

Count = Annotated[int, Meta(ge=1, le=4096)]
Width = Annotated[int, Meta(ge=1, le=2**22)]
TokenCount = Annotated[int, Meta(ge=1, le=2**30)]
PositiveFloat = Annotated[float, Meta(ge=1e-30, le=1e30)]

_TYPE_NAMES: dict[object, str] = {
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.BoolType: "true or false",
    inspect.StrType: "text",
    inspect.VarTupleType: "a list",
}


def validate_fields(settings: Any) -> None:
    """Validate a frozen dataclass in place. Lists become tuples, and tables become dataclasses."""
    for name, annotation in get_annotations(settings.__class__).items():
        value = getattr(settings, name)
        if value is not None or settings.__dataclass_fields__[name].default is not None:
            object.__setattr__(settings, name, validate_value(name, value, annotation))


def validate_value(name: str, value: object, annotation: Any) -> Any:
    """`value` converted to `annotation`, or an error that names it."""
    expected = get_type_info(annotation)
    if value is not None and isinstance(expected, inspect.DataclassType):
        return value if isinstance(value, expected.cls) else parse_table(expected.cls, value, name)
    value = _to_builtin(value)
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        if isinstance(value, list) and (match := re.search(r"\$\[(\d+)\]", str(error))):  # an item is invalid
            expected, value = getattr(expected, "item_type", expected), value[int(match[1])]
        raise _create_error(name, value, expected, is_wrong_type=", got `" in str(error)) from None


def parse_table[T](settings_class: type[T], table: object, name: str) -> T:
    """Create the dataclass `settings_class` from the table `name`, rejecting unknown and missing keys."""
    if not isinstance(table, Mapping):
        raise JaxkvError(f"{name} must be a table of settings, not {table!r}")
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, settings_class))}
    for key in table:
        if key not in fields:
            raise create_unknown_name_error(f"{name} setting", key, fields)
    for key, field in fields.items():
        if key not in table and field.default is dataclasses.MISSING:
            raise JaxkvError(f"{name} lacks the setting {key}")
    return settings_class(**table)


def to_table(settings: Any) -> Table:
    """The inverse of `parse_table`. Fields that are None are omitted, since TOML has no null."""
    return dataclasses.asdict(settings, dict_factory=lambda items: drop_unset(dict(items)))


def drop_unset(table: Mapping[str, object]) -> Table:
    """`table` without the entries that are None, which selects a default."""
    return {name: value for name, value in table.items() if value is not None}


def to_list(values: Any) -> list[Any]:
    """The items of a list, a tuple, a range or an array. One value is one item, and None has none."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, list | tuple | range):
        return list(values)
    return [] if values is None else [values]


def _to_builtin(value: object) -> object:
    """msgspec accepts no NumPy scalars."""
    if isinstance(value, list | tuple):
        return list(map(_to_builtin, value))
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _create_error(name: str, value: Any, expected: Any, is_wrong_type: bool) -> JaxkvError:
    if isinstance(expected, inspect.LiteralType):
        return create_unknown_name_error(name, value, map(str, expected.values))
    if is_wrong_type:
        return JaxkvError(
            f"{name} must be {_TYPE_NAMES.get(type(expected), 'a table of settings')}, not {value!r}"
        )
    if isinstance(value, int) and value.bit_length() > 1000:
        return JaxkvError(f"{name} is too large")
    if expected.gt is not None:
        return JaxkvError(f"{name} must be above {expected.gt:,} and at most {expected.le:,}, not {value:,}")
    bounds = (
        f"at least {expected.ge:,}" if expected.le is None else f"between {expected.ge:,} and {expected.le:,}"
    )
    return JaxkvError(f"{name} must be {bounds}, not {value:,}")


@functools.cache
def get_type_info(annotation: Any) -> inspect.Type:
    """Of a union, such as `X | None` or `X | tuple[X, ...]`, that of X."""
    info = inspect.type_info(annotation)
    return info.types[0] if isinstance(info, inspect.UnionType) else info


@functools.cache
def get_annotations(settings_class: type) -> dict[str, Any]:
    return typing.get_type_hints(settings_class, include_extras=True)
