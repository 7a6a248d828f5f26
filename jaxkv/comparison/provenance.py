"""What a reader needs to repeat a comparison: its data, tokenizer, model, optimizer, command and machine."""

import dataclasses
import importlib.metadata
import inspect
import os
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from jaxkv.comparison.experiments import Experiment
from jaxkv.comparison.variants import Variant
from jaxkv.config.validation import Table, to_table
from jaxkv.data.reader import Data, describe_data
from jaxkv.data.tokenizers import ByteTokenizer, CharTokenizer, get_tokenizer_fingerprint
from jaxkv.runtime.devices import get_device_name, read_cpu_info

_MAX_PATHS = 5
_SYMBOL_NAMES: dict[type, str] = {CharTokenizer: "character", ByteTokenizer: "byte"}


@dataclasses.dataclass(frozen=True)
class Setup:
    data: str | None
    tokenizer: str | None
    model: Table  # the config that the variants override
    optimizer: Table | None
    loss_unit: str | None
    command: str

    @classmethod
    def from_experiment(
        cls,
        experiment: Experiment,
        variants: Sequence[Variant],
        data: Data | None,
        val_data: Data | None,
        command: str,
    ) -> Self:
        model = to_table(experiment.config)
        tokenizer, sequences = experiment.tokenizer, experiment.evaluation_set
        if sequences is None:
            return cls(None, None, model, None, None, command)
        default_name = (
            f"generated {experiment.synthetic_data} sequences"
            if experiment.synthetic_data
            else "the built-in text"
        )
        data_name = default_name if data is None else describe_data(data, _MAX_PATHS)
        if val_data is not None:
            data_name += f", with {describe_data(val_data, _MAX_PATHS)} for validation"
        symbol = _SYMBOL_NAMES.get(type(tokenizer))
        tokenizer_name = f"one token per {symbol}" if symbol else f"that of {experiment.tokenizer_source}"
        tokenizer_name += f" (hash {get_tokenizer_fingerprint(tokenizer)})"
        return cls(
            f"{data_name} (hash {experiment.identity['data']}). "
            f"The loss is over {sequences.count_targets(experiment.prompt_tokens):,} target tokens.",
            f"{tokenizer_name}, with {tokenizer.vocab_size:,} ids"
            if tokenizer
            else f"none: {experiment.config.vocab_size:,} token ids",
            model,
            experiment.describe_optimizer(variants),
            f"nats per {symbol or 'token'}",
            command,
        )


def describe_machine() -> dict[str, str]:
    match = re.search(r"model name\s*: (.+)", read_cpu_info())
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "device": get_device_name(),
        "processor": f"{match[1] if match else platform.machine()}, {core_count} cores",
        "python": platform.python_version(),
        **{name: _get_version(name) for name in ("jaxkv", "jax", "jaxlib", "flax", "optax")},
    }


def _get_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # imported from a checkout
        return "unknown"


def format_call(function: Callable[..., object], arguments: Table) -> str:
    """The call of `jaxkv.compare` with those of `arguments` that differ from their defaults."""
    defaults = {name: x.default for name, x in inspect.signature(function).parameters.items()}
    formatted = {name: _format_argument(value, name.endswith("data")) for name, value in arguments.items()}
    given = (f"{name}={text}" for name, text in formatted.items() if text != repr(defaults.get(name)))
    return f"jaxkv.compare({', '.join(given)})"


def _format_argument(value: object, is_data: bool = False) -> str:
    """Texts, arrays and models in memory are shown by their type."""
    match value:
        case np.ndarray() if not is_data:
            return repr(value.tolist())
        case os.PathLike():
            return repr(os.fspath(value))
        case str() | int() | float() | range() | None:
            return repr(value)
        case list() | tuple() if not is_data:
            return f"[{', '.join(map(_format_argument, value))}]" if value else repr(value)
        case Mapping() if not is_data:
            return f"{{{', '.join(f'{name!r}: {_format_argument(x)}' for name, x in value.items())}}}"
    return f"<{type(value).__name__}>"
