"""`jaxkv.export`: writes a model as a Hugging Face model directory."""

import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from safetensors.numpy import save_file

from jaxkv.checkpoints.huggingface import map_tensor_names
from jaxkv.checkpoints.tokenizer_export import save_portable_tokenizer, to_pretrained_tokenizer
from jaxkv.checkpoints.weights import get_weight_shapes
from jaxkv.config.sources import Source, expand_path
from jaxkv.huggingface.config_export import ExportedConfig, export_config
from jaxkv.huggingface.generation_config import export_generation_config
from jaxkv.lm import LM
from jaxkv.loading import open_checkpoint
from jaxkv.model import Variables
from jaxkv.storage.files import reserve_empty_directory, stage_directory
from jaxkv.storage.io_errors import report_io_errors


@report_io_errors("export")
def export(model: LM | Source, out: Source) -> str:
    """Write a model in the format of transformers, and return the name of its architecture.

    Args:
        model: An `LM`, or a source that `jaxkv.load` accepts.
        out: A new or empty directory.
    """
    output_directory = expand_path(out)
    with reserve_empty_directory(output_directory):
        return _write_model(model, output_directory)


def _write_model(model: LM | Source, output_directory: Path) -> str:
    if isinstance(model, LM):
        model.require_full_weights("export")
    source = model if isinstance(model, LM) else open_checkpoint(model)
    if isinstance(source, LM) and source.exact_checkpoint:
        source = dataclasses.replace(
            source.exact_checkpoint, tokenizer=source.tokenizer, defaults=source.defaults
        )
    tokenizer = None if source.tokenizer is None else to_pretrained_tokenizer(source.tokenizer)
    exported = export_config(source.config, None if tokenizer is None else type(tokenizer).__name__)
    if isinstance(source, LM):
        variables = source.get_stored_variables()
    else:
        variables = source.read_variables(source.config.dtype, lambda _, array: array)
    token_ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id", None) for kind in ("bos", "pad")}
    token_ids["eos_token_id"] = list(source.defaults.eos_ids) or None
    tables = {
        "config.json": exported.hf_config,
        "generation_config.json": export_generation_config(source.defaults),
    }
    with stage_directory(output_directory, "config.json") as staging:
        if tokenizer is not None:
            save_portable_tokenizer(tokenizer, staging)
        tensors = _export_tensors(exported, variables)
        save_file(tensors, staging / "model.safetensors", metadata={"format": "pt"})
        for name, table in tables.items():
            (staging / name).write_text(json.dumps(table | token_ids, indent=2) + "\n", encoding="utf-8")
    return exported.family.architecture


def _export_tensors(exported: ExportedConfig, variables: Variables) -> dict[str, np.ndarray]:
    """The inverse of `Checkpoint.read_variables`. Biases that `variables` lacks are zero."""
    family, shapes = exported.family, get_weight_shapes(exported.config)
    weights = traverse_util.flatten_dict(variables["params"], sep=".")
    for name in shapes.keys() - weights.keys():
        weights[name] = np.zeros(shapes[name], jnp.dtype(exported.hf_config["dtype"]))
    tensors = {}
    mappings = map_tensor_names(family, exported.hf_config, exported.config, family.tensor_prefix)
    for name, layout in mappings.items():
        splits = [np.split(np.asarray(weights[weight]), layout.group_count) for weight in layout.weights]
        chunks = [chunk for group in zip(*splits, strict=True) for chunk in group]
        if layout.interleaved_rows:
            chunks = [chunk[np.argsort(layout.get_row_order(len(chunk)))] for chunk in chunks]
        tensor = np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
        if layout.unused_rows:
            tensor = np.pad(tensor, [(layout.unused_rows, 0), (0, 0)])
        tensors[name] = np.ascontiguousarray(tensor.T if layout.transposed else tensor)
    return tensors
