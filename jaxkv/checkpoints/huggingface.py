"""Opens a Hugging Face checkpoint, from a directory or the Hub. It reads only JSON and safetensors."""

import dataclasses
from pathlib import Path

from jaxkv.checkpoints.weights import Checkpoint, TensorFiles, TensorMapping, get_weight_shapes
from jaxkv.config.files import read_json
from jaxkv.config.model import ModelConfig
from jaxkv.config.sources import ADAPTER_CONFIG_FILE, create_not_a_model_error, split_revision
from jaxkv.config.validation import Table
from jaxkv.data.tokenizers import HuggingFaceTokenizer
from jaxkv.errors import JaxkvError
from jaxkv.huggingface import hub
from jaxkv.huggingface.config_files import CONFIG_FILES, get_declared_dtype, read_hf_config
from jaxkv.huggingface.config_import import import_config, predict_config
from jaxkv.huggingface.families import Family
from jaxkv.huggingface.generation_config import read_generation_config

_WEIGHTS_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
# The tensor name prefixes of a multimodal model: two variants for the text decoder, and the other modules.
_TEXT_PREFIXES = ("language_model.model.", "model.language_model.")
_NON_TEXT_PREFIXES = (
    *("vision_tower.", "multi_modal_projector.", "embed_vision.", "vision_embedder."),
    *("audio_tower.", "embed_audio.", "visual."),
    "mtp.",  # Qwen3.5's multi-token prediction head
)


def download_model(source: str) -> Path:
    """Download a model unless it is cached. The config is validated before the weights are downloaded."""
    directory = hub.download_files(
        source, [*CONFIG_FILES, "generation_config.json", _INDEX_FILE, *HuggingFaceTokenizer.FILES]
    )
    import_config(_read_model_hf_config(directory, source))
    weight_files = _list_weight_files(directory)
    if not all(path.is_file() for path in weight_files):
        # By commit, since another process may move the revision meanwhile.
        pinned_source = f"{split_revision(source)[0]}@{directory.name}"
        hub.download_files(pinned_source, [path.name for path in weight_files])
    return directory


def read_config(directory: Path, source_name: str) -> ModelConfig:
    hf_config = read_hf_config(directory, source_name)
    return predict_config(hf_config).replace(dtype=get_declared_dtype(hf_config) or "float32")


def open_huggingface(directory: Path) -> Checkpoint:
    hf_config = _read_model_hf_config(directory, str(directory))
    family, config = import_config(hf_config)
    if not (directory / _WEIGHTS_FILE).is_file() and not (directory / _INDEX_FILE).is_file():
        raise JaxkvError(
            f"{directory} has no {_WEIGHTS_FILE}; jaxkv does not read pickled weights (.bin, .pt)"
        )
    files = TensorFiles(_list_weight_files(directory))
    # A base model's checkpoint, such as GPT-2's, omits the prefix from its tensor names.
    prefixes = (
        prefix
        for prefix in (*_TEXT_PREFIXES, family.tensor_prefix)
        if any(name.startswith(prefix) for name in files.names)
    )
    prefix, family_head = next(prefixes, ""), f"{family.head_module}.weight"
    head = next(
        (x for x in ("language_model.lm_head.weight", "lm_head.weight") if x in files.names), family_head
    )
    tensors = map_tensor_names(family, hf_config, config, prefix)
    if family_head in tensors:
        tensors[head] = tensors.pop(family_head)
    # Checkpoints may have key and value weights in the layers that reuse another layer's cache.
    unused_modules = tuple(
        f"{prefix}{family.layer_prefix}.{layer}.{hf_module}."
        for layer, spec in enumerate(config.layer_specs)
        for hf_module, weight in family.layer_modules.items()
        if spec.reuses_kv and weight in ("key", "value", "key_norm")
    )
    ignored = {
        name
        for name in files.names
        if name.endswith(family.buffer_suffixes)
        or name.startswith(unused_modules)
        or name.removeprefix("model.").startswith(_NON_TEXT_PREFIXES)
    }
    embedding = next(iter(tensors))
    if config.tie_embeddings and head in files.names:
        if embedding not in files.names:
            embedding, tensors[head] = head, tensors.pop(embedding)
        elif files.are_equal(head, embedding):
            ignored.add(head)
        else:  # as in transformers, a head that differs from the embedding is untied
            config, tensors[head] = config.replace(tie_embeddings=False), TensorMapping(("head",))
    # As in transformers, the config's dtype takes precedence over the stored dtype.
    if dtype := get_declared_dtype(hf_config):
        config = config.replace(dtype=dtype)
    elif embedding in files.names:
        config = config.replace(dtype=files.get_dtype(embedding))
    tokenizer = (
        HuggingFaceTokenizer(directory) if HuggingFaceTokenizer.has_vocabulary_file(directory) else None
    )
    return Checkpoint(
        config, tokenizer, read_generation_config(directory, hf_config), files, tensors, ignored
    )


def map_tensor_names(
    family: Family, hf_config: Table, config: ModelConfig, prefix: str
) -> dict[str, TensorMapping]:
    """The expected tensors of a checkpoint of this family and config, by name. The embedding is first."""
    modules = {
        prefix + hf_module: TensorMapping(
            (weight,), unused_rows=family.position_offset * (weight == "positions")
        )
        for hf_module, weight in family.model_modules.items()
    }
    modules[family.head_module] = TensorMapping(("head",))
    module_names = family.low_rank_module_names if config.q_lora_rank else {}
    interleaved_rows = (config.rope_head_dim or 0) * family.has_interleaved_rope(hf_config)
    for layer, spec in enumerate(config.layer_specs):
        group_counts = dict.fromkeys(family.head_major_weights, spec.num_kv_heads)
        group_counts |= dict.fromkeys(family.query_head_major_weights, config.num_heads)
        for hf_module, weight_names in family.layer_modules.items():
            name = f"{prefix}{family.layer_prefix}.{layer}.{module_names.get(hf_module, hf_module)}"
            modules[name] = TensorMapping(
                tuple(f"layer_{layer}.{weight}" for weight in weight_names.split()),
                family.transposed,
                group_count=group_counts.get(weight_names, 1),
                interleaved_rows=interleaved_rows if weight_names in ("query", "latent") else 0,
            )
    shapes = get_weight_shapes(config)
    return {
        module if module.endswith(family.unsuffixed_tensors) else f"{module}.{kind}": dataclasses.replace(
            mapping, weights=tuple(weight + suffix for weight in mapping.weights)
        )
        for module, mapping in modules.items()
        for kind, suffix in (("weight", ""), ("bias", "_bias"))
        if mapping.weights[0] + suffix in shapes
    }


def _read_model_hf_config(directory: Path, source_name: str) -> Table:
    if (directory / ADAPTER_CONFIG_FILE).is_file():  # any weights beside it would be the base model's
        raise create_not_a_model_error(source_name, directory)
    return read_hf_config(directory, source_name)


def _list_weight_files(directory: Path) -> set[Path]:
    if (directory / _WEIGHTS_FILE).is_file() or not (directory / _INDEX_FILE).is_file():
        return {directory / _WEIGHTS_FILE}
    weight_map = read_json(directory / _INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise JaxkvError(f"{directory / _INDEX_FILE} has no weight_map")
    return {directory / Path(str(name)).name for name in weight_map.values()}
