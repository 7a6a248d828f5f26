"""Reads a checkpoint's config.json, together with the files beside it that change its meaning."""

import json
from pathlib import Path

from jaxkv.config.dtypes import FLOAT_DTYPES
from jaxkv.config.files import read_json
from jaxkv.config.sources import ADAPTER_CONFIG_FILE, create_not_a_model_error
from jaxkv.config.validation import Table
from jaxkv.huggingface.families import HFConfig

# ModelOpt, AutoGPTQ and AutoAWQ can declare quantization in these files alone.
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")  # the last is MLX's
CONFIG_FILES = ("config.json", ADAPTER_CONFIG_FILE, *_QUANTIZATION_FILES)


def read_hf_config(directory: Path, source_name: str) -> Table:
    """The contents of config.json. A separate quantization file becomes its `quantization_config`."""
    if not (directory / "config.json").is_file():
        raise create_not_a_model_error(source_name, directory)
    hf_config = read_json(directory / "config.json")
    for name in _QUANTIZATION_FILES:
        if (directory / name).is_file():
            hf_config["quantization_config"] = read_json(directory / name)
    return hf_config


def decode_floats(hf_config: HFConfig) -> Table:
    """A mutable deep copy, with transformers' encoding of infinity decoded: `{"__float__": "Infinity"}`."""
    return json.loads(
        json.dumps(dict(hf_config), default=str),
        object_hook=lambda table: float(table["__float__"]) if "__float__" in table else table,
    )


def is_quantized(hf_config: HFConfig) -> bool:
    return any(table.get(key) for table in _list_tables(hf_config) for key in _QUANTIZATION_KEYS)


def get_declared_dtype(hf_config: HFConfig) -> str | None:
    dtypes = (table.get(key) for table in _list_tables(hf_config) for key in ("dtype", "torch_dtype"))
    return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), None)


def _list_tables(hf_config: HFConfig) -> list[HFConfig]:
    """The config, and that of a multimodal model's text decoder."""
    text_config = hf_config.get("text_config")
    return [hf_config, text_config] if isinstance(text_config, dict) else [hf_config]
