"""A jaxkv directory: a versioned `jaxkv.toml`, `weights.safetensors`, and any tokenizer files."""

from pathlib import Path

import numpy as np
import tomli_w
from flax import traverse_util
from safetensors.numpy import save_file

from jaxkv.checkpoints.weights import Checkpoint, TensorFiles, TensorMapping, get_weight_shapes
from jaxkv.config.files import FORMAT_VERSION, read_config, read_tables
from jaxkv.config.generation import Settings
from jaxkv.config.model import ModelConfig
from jaxkv.config.sources import MODEL_CONFIG_FILE
from jaxkv.config.validation import parse_table, to_table
from jaxkv.data.tokenizers import Tokenizer, load_tokenizer
from jaxkv.model import Variables
from jaxkv.storage.files import stage_directory

WEIGHTS_FILE = "weights.safetensors"


def open_model_directory(directory: Path) -> Checkpoint:
    tables, config = read_tables(directory), read_config(directory)
    return Checkpoint(
        config,
        load_tokenizer(directory, tables["tokenizer"]) if "tokenizer" in tables else None,
        parse_table(Settings, tables.get("generation", {}), "[generation]"),
        TensorFiles([directory / WEIGHTS_FILE]),
        {name: TensorMapping((name,)) for name in get_weight_shapes(config)},
    )


def write_model_directory(
    directory: Path,
    config: ModelConfig,
    variables: Variables,
    tokenizer: Tokenizer | None,
    defaults: Settings,
) -> None:
    """Write a model into `directory`, replacing any existing model."""
    with stage_directory(directory, MODEL_CONFIG_FILE) as staging:
        tables = {
            "format_version": FORMAT_VERSION,
            "model": to_table(config),
            "generation": to_table(defaults),
        }
        if tokenizer is not None:
            tables["tokenizer"] = tokenizer.save(staging)
        weights = traverse_util.flatten_dict(variables["params"], sep=".")
        save_file(
            {name: np.ascontiguousarray(array) for name, array in weights.items()}, staging / WEIGHTS_FILE
        )
        (staging / MODEL_CONFIG_FILE).write_text(tomli_w.dumps(tables), encoding="utf-8")
