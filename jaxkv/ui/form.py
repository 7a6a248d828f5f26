"""The calculator's fields: their labels, their values for a model, and their conversion to a `CacheSize`."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping

from jaxkv.config.dtypes import FLOAT_DTYPES, parse_model_dtype
from jaxkv.config.sources import expand_path
from jaxkv.config.units import parse_count
from jaxkv.config.validation import Table
from jaxkv.errors import JaxkvError, create_unknown_name_error
from jaxkv.sizer import CacheSize, cache_size
from jaxkv.sizer.shape import ModelShape
from jaxkv.sizer.sources import read_shape

NO_MODEL, DEFAULT_DTYPE, NO_DEVICE = "(none: enter the dimensions)", "default", "none"
WEIGHT_DTYPES = (*FLOAT_DTYPES, "int8")
# The label of each field, by its parameter name in `cache_size`.
LABELS = {
    "config": "Model",
    "context": "Context",
    "batch": "Batch size",
    "kv_dtype": "Cache dtype",
    "dtype": "Weight dtype",
    "device": "Device or memory",
    "mesh": "Mesh",
    "layers": "Layers",
    "heads": "Query heads",
    "kv_heads": "KV heads",
    "head_dim": "Head dimension",
    "window": "Sliding window",
    "parameters": "Parameters",
    "weight_bytes": "Weight size",
    "kv_budget": "KV budget",
}
WEIGHT_FIELDS = ("parameters", "weight_bytes")
_UNSET_VALUES = {"config": NO_MODEL, "kv_dtype": DEFAULT_DTYPE, "dtype": DEFAULT_DTYPE, "device": NO_DEVICE}
# A name without an underscore is also an English word. It matches only as the subject of a message, or where
# it precedes another parameter name in a list.
_SUBJECT_PATTERN = r"(?:^|(?<=unknown )|(?<=missing: )|(?<=give a ))"
_NAME_PATTERN = "|".join(
    rf"\b(?:num_)?{name}\b" if "_" in name else rf"{_SUBJECT_PATTERN}{name}\b|\b{name}(?=(?:,| or) \w+_)"
    for name in LABELS
)
_QUOTED_PATTERN = r"""(?<!\w)(?:'.*'|".*")"""
# The form is evaluated on every keystroke, so presets and Hub ids are memoized. Local files can change.
_read_shape_cached = functools.lru_cache(read_shape)


def read_model_shape(source: str | None) -> ModelShape | None:
    """The shape of the model that the Model field names, or None if it names none."""
    source = (source or "").strip()
    if source in ("", NO_MODEL):
        return None
    return read_shape(source) if os.path.exists(expand_path(source)) else _read_shape_cached(source)


def get_dimensions(shape: ModelShape | None) -> dict[str, int | None]:
    """The value of each dimension field for `shape`. It is None if the shape has no value, or several."""
    if shape is None:
        return dict.fromkeys(("layers", "heads", "kv_heads", "head_dim", "window"))
    windows = {cache.window for cache in shape.caches if cache.window}
    return {
        "layers": len(shape.layers),
        "heads": shape.heads,
        "kv_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "window": windows.pop() if len(windows) == 1 else None,
    }


def evaluate_form(fields: Mapping[str, str | None]) -> tuple[CacheSize, list[str]]:
    """The cache size for `fields`, and a description of each field that modifies the model."""
    options: Table = {
        name: text
        for name, value in fields.items()
        if (text := (value or "").strip()) not in ("", _UNSET_VALUES.get(name))
    }
    shape = read_model_shape(options.pop("config", None))  # its errors name a file's keys, not fields
    try:
        if "dtype" in options:
            options |= _parse_weight_dtype(options.pop("dtype"))
        modifications: list[str] = []
        if shape:
            options, modifications = _diff_options(shape, options)
            if modifications:
                shape = dataclasses.replace(shape, name=f"{shape.name} (modified)")
        return cache_size(shape, **options), modifications
    except JaxkvError as error:
        raise JaxkvError(replace_parameter_names(str(error), shape)) from None


def replace_parameter_names(message: str, shape: ModelShape | None) -> str:
    """`message` with field labels for parameter names, except in quoted input and in the model's name."""
    literal_pattern = _QUOTED_PATTERN + (rf"|(?<!\w){re.escape(shape.name)}(?!\w)" if shape else "")
    return re.sub(
        f"{literal_pattern}|(?P<name>{_NAME_PATTERN})",
        lambda match: LABELS[match["name"].removeprefix("num_")] if match["name"] else match[0],
        message,
    )


def _parse_weight_dtype(text: str) -> Table:
    """The `cache_size` option that the Weight dtype field stands for."""
    if text.lower() == "int8":
        return {"weights": "int8"}
    try:
        return {"dtype": parse_model_dtype(text)}
    except JaxkvError:
        raise create_unknown_name_error("dtype", text, WEIGHT_DTYPES) from None


def _diff_options(shape: ModelShape, options: Table) -> tuple[Table, list[str]]:
    """`options` without the dimensions that equal those of `shape`, and a description of each override."""
    options, modifications = dict(options), []
    for name, original in get_dimensions(shape).items():
        if name not in options:
            continue
        if (value := parse_count(name, options[name], int)) == original:
            del options[name]
        else:
            modifications.append(
                f"{LABELS[name]} {value:,}" + (f" instead of {original:,}" if original else "")
            )
    if shape.config:  # otherwise these fields supply an unknown size
        modifications += [f"{LABELS[name]} {options[name]}" for name in WEIGHT_FIELDS if name in options]
    return options, modifications
