"""Reads a model's shape from a config, a file, a directory or a Hub id."""

import contextlib
import dataclasses
from collections.abc import Mapping

from jaxkv.config.files import read_config, read_json
from jaxkv.config.model import ModelConfig
from jaxkv.config.sources import Source, resolve_source
from jaxkv.errors import JaxkvError
from jaxkv.huggingface import hub
from jaxkv.huggingface.config_files import CONFIG_FILES, get_declared_dtype, is_quantized, read_hf_config
from jaxkv.huggingface.config_import import predict_config
from jaxkv.huggingface.families import HFConfig
from jaxkv.sizer.shape import UNNAMED_MODEL, ModelShape

ShapeSource = ModelShape | ModelConfig | HFConfig | Source


def read_shape(source: ShapeSource) -> ModelShape:
    """The shape of a `ModelConfig`, preset, TOML file, jaxkv directory or Hugging Face config.

    A Hugging Face config is a config.json, its parsed contents, its directory, or a Hub id. For a Hub id,
    only config.json and any quantization config are downloaded.
    """
    if isinstance(source, ModelShape):
        return source
    if isinstance(source, ModelConfig):
        return ModelShape.from_config(source, UNNAMED_MODEL)
    if isinstance(source, Mapping):
        return _create_shape_from_hf_config(source, str(source.get("model_type")))
    resolved = resolve_source(source)
    if resolved.toml_path:
        return ModelShape.from_config(read_config(source), str(source))
    kind, path = resolved
    if kind == "hub":
        path = hub.download_files(path.as_posix(), CONFIG_FILES)
    if kind != "file":
        hf_config = read_hf_config(path, str(source))
    else:
        hf_config = (
            read_hf_config(path.parent, str(source)) if path.name == "config.json" else read_json(path)
        )
    try:
        return _create_shape_from_hf_config(hf_config, str(source))
    except JaxkvError as error:
        raise JaxkvError(f"{source}: {error}") from None


def _create_shape_from_hf_config(hf_config: HFConfig, name: str) -> ModelShape:
    # Lazy imports: transformers takes a second to import, and only Hugging Face configs need it.
    from jaxkv.sizer import hf_layers
    from jaxkv.sizer.hf_config import parse_decoder_config

    decoder = parse_decoder_config(hf_config)
    layers = hf_layers.list_layer_caches(decoder)
    decoder_dtype = {"dtype": str(decoder.dtype).removeprefix("torch.")}  # it may be nested under any key
    dtype = get_declared_dtype(hf_config) or get_declared_dtype(decoder_dtype)
    # If jaxkv can run the model, its `ModelConfig` also gives the size of the weights.
    with contextlib.suppress(JaxkvError):
        return dataclasses.replace(ModelShape.from_config(predict_config(hf_config), name), dtype=dtype)
    heads, max_context = hf_layers.count_query_heads(decoder), hf_layers.get_max_context(decoder)
    notes = hf_layers.list_caveats(decoder)
    if is_quantized(hf_config):
        notes += ("The checkpoint is quantized, so its config does not determine the size of the weights.",)
    return ModelShape(name, layers, heads, dtype, max_context, notes=notes)
