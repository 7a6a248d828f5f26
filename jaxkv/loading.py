"""Creates an `LM` from a checkpoint, or from a config with random weights."""

import functools
import math
from collections.abc import Callable
from typing import Unpack

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxkv import kernels
from jaxkv.checkpoints import huggingface
from jaxkv.checkpoints.device_weights import fuse_if_unsharded, place_weight
from jaxkv.checkpoints.model_directory import open_model_directory
from jaxkv.checkpoints.weights import Checkpoint, get_weight_shapes
from jaxkv.config.dtypes import DTypeLike
from jaxkv.config.files import read_config
from jaxkv.config.load_options import LoadKwargs, LoadOptions, LoadOptionsKwargs
from jaxkv.config.model import ModelConfig
from jaxkv.config.sources import Source, add_revision, resolve_source
from jaxkv.config.validation import parse_table, to_table
from jaxkv.engine.cache_planner import check_weights_fit
from jaxkv.engine.eviction.scorers import get_scorer_class
from jaxkv.errors import JaxkvError
from jaxkv.huggingface import hub
from jaxkv.huggingface.config_files import CONFIG_FILES
from jaxkv.layers.initialization import get_initial_distribution
from jaxkv.lm import LM
from jaxkv.model import Variables
from jaxkv.runtime.devices import get_native_dtype
from jaxkv.runtime.sharding import make_mesh
from jaxkv.runtime.startup import start_runtime


def load(
    source: Source,
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    **options: Unpack[LoadOptionsKwargs],
) -> LM:
    """Load a Hub id, a Hugging Face directory or a jaxkv model directory.

    Args:
        revision: A branch, tag or commit hash of a Hub model. A `source` of "ID@REVISION" is equivalent.
        dtype: The model's precision. The default is the checkpoint's own.
        kv_dtype: The cache's precision: a float, "int8", "fp8", "int4", or two as "keys/values".
        context: The cache's capacity in tokens per sequence. The default is fitted to each call.
        max_batch: The most sequences to decode at once. The default is fitted to each call and the memory.
        page_size: Tokens per page, for paged attention. The default is a contiguous cache.
        pages: Pages in the pool. The default is fitted to each call and the memory.
        weights: "int8" quantizes the weights.
        mesh: Devices along each axis, as in {"data": 2, "model": 4}.
        attention: "auto" uses the kernels that pass a check on this device. Or "xla", or one kernel's name.
        kv_budget: Evict tokens, to keep this many slots per KV head on average. The default keeps all.
        eviction: The scorer under a `kv_budget`: "reconstruction" (the default), "snapkv" or "recent".
    """
    start_runtime()
    checkpoint = open_checkpoint(add_revision(source, revision))
    config, transfer_weight = _prepare_loading(checkpoint.config, dtype, options)
    variables = _fuse_weights(config, checkpoint.read_variables(config.dtype, transfer_weight), options)
    lm = LM(config, variables, checkpoint.tokenizer, checkpoint.defaults, **options)
    if dtype is None and config.dtype != checkpoint.config.dtype:
        lm.exact_checkpoint = checkpoint
    return lm


def load_in_stored_dtype(model: LM | Source) -> LM:
    """For weights that will be saved again. A GPU without bfloat16 would round them to float16 by default."""
    if not isinstance(model, LM):
        return load(model, dtype=open_checkpoint(model).config.dtype)
    if (checkpoint := model.exact_checkpoint) is None:
        return model
    variables = checkpoint.read_variables(checkpoint.config.dtype)
    return LM(checkpoint.config, variables, model.tokenizer, model.defaults, **to_table(model.options))


def ensure_loaded(model: LM | Source, **options: Unpack[LoadKwargs]) -> LM:
    """`model` if it is an `LM`, or else the result of `load`."""
    if not isinstance(model, LM):
        return load(model, **options)
    if given := [name for name, value in options.items() if value is not None]:
        raise JaxkvError(f"the model is loaded already: give {', '.join(given)} to jaxkv.load")
    return model


def open_checkpoint(source: Source) -> Checkpoint:
    """A stored model's config, tokenizer and defaults. Its weights are read by `read_variables`."""
    kind, path = resolve_source(source, prefer_weights=True)
    if kind == "jaxkv":
        return open_model_directory(path)
    if kind == "config":
        raise JaxkvError(
            f"{source} is a config, with no weights: train it first, with `jaxkv train {source}`"
        )
    if kind == "file":
        raise JaxkvError(f"{source} is a file: give the model's directory")
    return huggingface.open_huggingface(
        huggingface.download_model(path.as_posix()) if kind == "hub" else path
    )


def read_model_config(source: Source) -> ModelConfig:
    """The config of a preset, a TOML file or a model. No weights are read or downloaded."""
    kind, path = resolve_source(source)
    if kind in ("config", "jaxkv"):
        return read_config(source)
    return huggingface.read_config(
        hub.download_files(path.as_posix(), CONFIG_FILES) if kind == "hub" else path, str(source)
    )


def random_model(
    config: ModelConfig | Source,
    *,
    dtype: DTypeLike | None = None,
    seed: int = 0,
    **options: Unpack[LoadOptionsKwargs],
) -> LM:
    """A model of this shape with random weights and no tokenizer, for timing. Options are as for `load`."""
    start_runtime()
    config, transfer_weight = _prepare_loading(
        config if isinstance(config, ModelConfig) else read_config(config), dtype, options
    )
    # Sampling billions of values would take minutes, so each matrix tiles a random slice of a small pool.
    generator = np.random.default_rng(seed)
    pool, params = generator.standard_normal(2**20, np.float32), {}
    for name, shape in get_weight_shapes(config).items():
        mean, standard_deviation = get_initial_distribution(config, name, shape)
        values = mean + standard_deviation * pool[generator.integers(2**19) :][: math.prod(shape)]
        params[name] = transfer_weight(name, np.resize(values.astype(jnp.dtype(config.dtype)), shape))
    params = traverse_util.unflatten_dict(params, sep=".")
    return LM(config, _fuse_weights(config, {"params": params}, options), **options)


def _fuse_weights(config: ModelConfig, variables: Variables, options: LoadOptionsKwargs) -> Variables:
    """Fuses `variables` in place. `LM` would fuse a copy, while the caller still held the unfused weights."""
    return fuse_if_unsharded(config, parse_table(LoadOptions, options, "load"), variables)


def _prepare_loading(
    config: ModelConfig, dtype: DTypeLike | None, option_values: LoadOptionsKwargs
) -> tuple[ModelConfig, Callable[[str, np.ndarray], object]]:
    """Validate the options before any weight is read. Returns the config and a weight transfer function."""
    options = parse_table(LoadOptions, option_values, "load")
    config, mesh = config.replace(dtype=dtype or get_native_dtype(config.dtype)), options.mesh_shape
    options.check_config(config)
    get_scorer_class(options.eviction)
    kernels.require_kernel(options.attention, config)
    check_weights_fit(config.count_weight_bytes(int8=bool(options.weights)), mesh)
    return config, functools.partial(place_weight, config, options, make_mesh(mesh) if options.mesh else None)
