"""The types of `ModelConfig`'s fields as keyword arguments, for type checkers."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from jaxkv.config.dtypes import DTypeLike
from jaxkv.config.layer_spec import RopeConfig
from jaxkv.config.validation import Table


class ModelKwargsWithoutWindow(TypedDict, total=False):
    """For `jaxkv.compare`, whose `window` is a list."""

    num_layers: int | None
    hidden_size: int | None
    num_heads: int | None
    num_kv_heads: int | Sequence[int] | None
    head_dim: int | None
    mlp_size: int | None
    vocab_size: int | None
    max_context: int | None
    dtype: DTypeLike | None
    norm: Literal["rms", "layer"] | None
    norm_eps: float | None
    norm_offset: bool | None
    activation: Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"] | None
    gated_mlp: bool | None
    positions: Literal["rope", "learned"] | None
    rope: RopeConfig | Table | None
    qkv_bias: bool | None
    out_bias: bool | None
    mlp_bias: bool | None
    tie_embeddings: bool | None
    global_layers: Sequence[int] | None
    window_rope: RopeConfig | Table | None
    qk_norm: bool | None
    post_norms: bool | None
    embed_scale: float | None
    attention_scale: float | None
    attention_softcap: float | None
    logit_softcap: float | None
    kv_share: int | None
    tie_kv: bool | None
    attention_gate: bool | None
    kv_lora_rank: int | Sequence[int] | None
    rope_head_dim: int | None
    q_lora_rank: int | None
    value_head_dim: int | None
    latent_norm: bool | None
    attention_kind: str | None
    norm_position: Literal["input", "residual", "none"] | None
    norm_weights: bool | None
    final_norm: bool | None
    parallel_residual: bool | None
    residual_scale: float | None
    output_scale: bool | None
    logit_scale: float | None
    embedding_size: int | None
    per_layer_embedding_size: int | None
    qkv_clip: float | None
    qk_norm_across_heads: bool | None
    value_norm: bool | None
    layers_without_rope: Sequence[int] | None
    query_scale_slope: float | None
    query_scale_interval: int | None
    global_head_dim: int | None
    global_shared_kv_projection: bool | None
    kv_shared_layers: int | None
    kv_shared_mlp_size: int | None
    attention_gate_bias: bool | None
    deltanet_layers: Sequence[int] | None
    deltanet_key_heads: int | None
    deltanet_value_heads: int | None
    deltanet_key_dim: int | None
    deltanet_value_dim: int | None
    deltanet_conv_size: int | None


class ModelConfigKwargs(ModelKwargsWithoutWindow, total=False):
    """`ModelConfig`'s fields as keyword arguments. None leaves a field unset."""

    window: int | None
