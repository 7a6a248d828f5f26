"""The model's shape: the config that the decoder, the trainer and the sizer all read."""

import dataclasses
import itertools
from typing import Annotated, Any, Literal, Unpack

from msgspec import Meta

from jaxkv.config import weight_shapes
from jaxkv.config.attention_registry import get_attention_class, resolve_attention_kind
from jaxkv.config.dtypes import parse_model_dtype
from jaxkv.config.layer_spec import LayerSpec, RopeConfig
from jaxkv.config.model_kwargs import ModelConfigKwargs
from jaxkv.config.validation import Count, PositiveFloat, TokenCount, Width, validate_fields
from jaxkv.config.weight_shapes import Shapes
from jaxkv.errors import JaxkvError

LayerIndex = Annotated[int, Meta(ge=0, le=4095)]

# The default of a field that is derived from the others, and so is never None after validation.
DERIVED: Any = None
_OPTIONAL_DEFAULTS = {
    **dict.fromkeys(("kv_share", "residual_scale", "logit_scale"), 1),
    **dict.fromkeys(("latent_norm", "norm_weights", "final_norm"), True),
    **dict.fromkeys(("tie_kv", "attention_gate", "parallel_residual", "qk_norm_across_heads"), False),
    **dict.fromkeys(("value_norm", "global_shared_kv_projection", "output_scale"), False),
    "attention_gate_bias": False,
    "norm_position": "input",
    "layers_without_rope": (),
}
DELTANET_SIZE_FIELDS = tuple(
    f"deltanet_{name}" for name in ("key_heads", "value_heads", "key_dim", "value_dim", "conv_size")
)
# Fields that have a meaning only if another one is set.
_PREREQUISITES = {
    **dict.fromkeys(("rope_head_dim", "q_lora_rank", "value_head_dim", "latent_norm"), "kv_lora_rank"),
    "qk_norm_across_heads": "qk_norm",
    "query_scale_slope": "query_scale_interval",
    "query_scale_interval": "query_scale_slope",
    "kv_shared_mlp_size": "kv_shared_layers",
    "attention_gate_bias": "attention_gate",
    **dict.fromkeys(DELTANET_SIZE_FIELDS, "deltanet_layers"),
}
_GROUPED_ATTENTION_FIELDS = ("qkv_clip", "value_norm", "global_head_dim", "global_shared_kv_projection")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A decoder. The defaults give the Llama architecture; `num_kv_heads` chooses MHA, GQA or MQA."""

    num_layers: Count
    hidden_size: Width
    num_heads: Count
    num_kv_heads: Count | tuple[Count, ...] = DERIVED  # one count, or one per layer; by default num_heads
    head_dim: Width = DERIVED  # hidden_size / num_heads
    mlp_size: Width = DERIVED  # 4 x hidden_size, or about 8/3 x when gated
    vocab_size: Width = 256
    max_context: TokenCount = 2048
    dtype: str = "float32"

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: PositiveFloat = 1e-5
    norm_offset: bool = False  # a norm multiplies by 1 + its weight, as in Gemma
    activation: Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"] = "silu"
    gated_mlp: bool = True
    positions: Literal["rope", "learned"] = "rope"
    rope: RopeConfig = RopeConfig()  # noqa: RUF009 (it is frozen)
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tie_embeddings: bool = True

    window: TokenCount | None = None  # a sliding-window layer attends to this many tokens, its own included
    global_layers: tuple[LayerIndex, ...] = ()  # these layers have no window
    window_rope: RopeConfig | None = None  # replaces `rope` in sliding-window layers

    qk_norm: bool = False  # normalize each head's query and key
    post_norms: bool = False  # normalize the outputs of attention and the MLP too
    embed_scale: PositiveFloat = 1.0
    attention_scale: PositiveFloat | None = None  # 1 / sqrt(head_dim) when unset
    attention_softcap: PositiveFloat | None = None
    logit_softcap: PositiveFloat | None = None

    # These default to None, which a stored run's identity omits.
    kv_share: Count | None = None  # each group of this many layers uses its first layer's keys and values
    tie_kv: bool | None = None  # the keys are the values, with any norm and RoPE applied
    attention_gate: bool | None = None  # a sigmoid of the layer's input multiplies the attention output
    kv_lora_rank: Width | tuple[Width, ...] | None = None  # MLA: the latent's size, or one size per layer
    rope_head_dim: Width | None = None  # MLA: the channels of the rotary key, in addition to head_dim
    q_lora_rank: Width | None = None  # MLA: the rank of the query projection
    value_head_dim: Width | None = None  # MLA: head_dim when unset
    latent_norm: bool | None = None  # MLA: false omits the latent's norm
    attention_kind: str | None = None  # the name of a class given to `register_attention`

    # "residual" normalizes the sum after attention and after the MLP (post-LN), instead of their inputs.
    norm_position: Literal["input", "residual", "none"] | None = None
    norm_weights: bool | None = None  # false makes every norm non-parametric
    final_norm: bool | None = None  # false omits the norm after the last layer
    parallel_residual: bool | None = None  # the MLP reads the layer's input, as attention does
    residual_scale: PositiveFloat | None = None  # multiplies the outputs of attention and the MLP
    output_scale: bool | None = None  # a learned scalar multiplies each layer's output
    logit_scale: PositiveFloat | None = None  # multiplies the logits, before any softcap
    embedding_size: Width | None = None  # linear maps connect embeddings of this size to the residual stream
    per_layer_embedding_size: Width | None = None  # each layer adds a gated token embedding of this size

    qkv_clip: PositiveFloat | None = None  # bounds the magnitude of the query, key and value projections
    qk_norm_across_heads: bool | None = None  # `qk_norm` normalizes all heads as one vector
    value_norm: bool | None = None  # normalize each head's value, with no weight
    layers_without_rope: tuple[LayerIndex, ...] | None = None
    # A query is multiplied by 1 + slope x ln(1 + position // interval).
    query_scale_slope: PositiveFloat | None = None
    query_scale_interval: TokenCount | None = None
    global_head_dim: Width | None = None  # replaces `head_dim` in layers without a window
    global_shared_kv_projection: bool | None = None  # in those layers, the key matrix also gives the values
    # This many final layers use the keys and values of the last other layer with the same window.
    kv_shared_layers: Count | None = None
    kv_shared_mlp_size: Width | None = None  # replaces `mlp_size` in those layers
    attention_gate_bias: bool | None = None

    # These layers have a Gated DeltaNet instead of attention. Without any, the five sizes stay None.
    deltanet_layers: tuple[LayerIndex, ...] | None = None
    deltanet_key_heads: Count = DERIVED  # of queries and keys; deltanet_value_heads
    deltanet_value_heads: Count = DERIVED  # num_heads
    deltanet_key_dim: Width = DERIVED  # head_dim
    deltanet_value_dim: Width = DERIVED  # head_dim
    deltanet_conv_size: Annotated[int, Meta(ge=2, le=64)] = DERIVED  # the tokens that it convolves; 4

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", parse_model_dtype(self.dtype))
        validate_fields(self)
        if self.head_dim is None and self.hidden_size % self.num_heads:
            raise JaxkvError(
                f"num_heads ({self.num_heads}) must divide hidden_size ({self.hidden_size}), "
                "unless head_dim is given"
            )
        gated_size = -(-self.hidden_size // 12) * 32
        for name, value in {
            "num_kv_heads": self._normalize_per_layer("num_kv_heads", self.num_heads),
            "kv_lora_rank": self._normalize_per_layer("kv_lora_rank", None),
            "attention_kind": self.attention_kind and resolve_attention_kind(self.attention_kind),
            # A value that equals the default becomes None, so that equal models have equal configs.
            **{name: None for name, default in _OPTIONAL_DEFAULTS.items() if getattr(self, name) == default},
            "head_dim": self.head_dim or self.hidden_size // self.num_heads,
            "mlp_size": self.mlp_size or (gated_size if self.gated_mlp else 4 * self.hidden_size),
            "deltanet_layers": tuple(sorted(set(self.deltanet_layers or ()))) or None,
        }.items():
            object.__setattr__(self, name, value)
        for name in ("global_layers", "layers_without_rope", "deltanet_layers"):
            if any(layer >= self.num_layers for layer in getattr(self, name) or ()):
                raise JaxkvError(f"{name} must be below num_layers ({self.num_layers})")
        for name, prerequisite in _PREREQUISITES.items():
            if getattr(self, name) is not None and not getattr(self, prerequisite):
                raise JaxkvError(f"{name} needs {prerequisite}")
        if self.deltanet_layers:
            self._resolve_deltanet()
        self._check_attention()
        self._check_rope()
        self._check_kv_sharing()

    def replace(self, **changes: Unpack[ModelConfigKwargs]) -> "ModelConfig":
        """A validated copy. Fields that were derived keep their values unless they are reset to None."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]  # validation converts them

    def select_rope_factors(self, context: int | None) -> "ModelConfig":
        """With LongRoPE, a copy whose `max_context` selects the factors for sequences of `context` tokens.

        Cached keys and values depend on the factors, so they are fixed for all sequences and positions.
        """
        if self.rope.scaling != "longrope":
            return self
        original, extended = self.rope.original_context or 0, self.rope.extended_context
        return self.replace(max_context=extended if (context or 0) > original else min(original, extended))

    @property
    def context_hint(self) -> str:
        """The end of an error message about a sequence that exceeds `max_context`."""
        if self.rope.scaling != "longrope" or self.max_context >= self.rope.extended_context:
            return ""
        return (
            f"; load the model with a context above {self.max_context} to select LongRoPE's long factors, "
            f"for up to {self.rope.extended_context} tokens"
        )

    def get_layer_spec(self, index: int) -> LayerSpec:
        is_recurrent = index in (self.deltanet_layers or ())
        window = None if is_recurrent or index in self.global_layers else self.window
        rope = self.window_rope if self.window_rope and window else self.rope
        if rope.long_factors and self.max_context > (rope.original_context or 0):
            rope = dataclasses.replace(rope, short_factors=rope.long_factors)
        kv_heads, rank = (
            x[index] if isinstance(x, tuple) else x for x in (self.num_kv_heads, self.kv_lora_rank or 0)
        )
        reuses_kv = index % (self.kv_share or 1) > 0 or index >= self.num_layers - (
            self.kv_shared_layers or 0
        )
        has_rope = self.positions == "rope" and index not in (self.layers_without_rope or ())
        return LayerSpec(
            kv_heads,
            window,
            rope if has_rope and not is_recurrent else None,
            rank,
            reuses_kv,
            is_recurrent,
            head_dim=self.global_head_dim if self.global_head_dim and not window else self.head_dim,
            mlp_size=self.kv_shared_mlp_size if self.kv_shared_mlp_size and reuses_kv else self.mlp_size,
        )

    @property
    def layer_specs(self) -> list[LayerSpec]:
        return [self.get_layer_spec(index) for index in range(self.num_layers)]

    @property
    def cache_indices(self) -> list[int]:
        """For each layer, the index of the cache that it reads, among the layers that have their own."""
        indices, latest_by_window, new_indices = [], {}, itertools.count()
        for spec in self.layer_specs:
            if not spec.reuses_kv:
                latest_by_window[spec.window] = next(new_indices)
            indices.append(latest_by_window[spec.window])
        return indices

    @property
    def has_grouped_attention(self) -> bool:
        """Whether the cache holds ordinary keys and values: those of MHA, GQA or MQA."""
        return not (self.kv_lora_rank or self.tie_kv or self.attention_kind)

    def get_cache_shape(self, spec: LayerSpec) -> tuple[int, int, int]:
        """The heads, key channels and value channels that a layer caches per token. Tied values have 0."""
        if self.attention_kind:
            return tuple(get_attention_class(self.attention_kind).get_cache_shape(self, spec))
        if spec.kv_lora_rank:
            return 1, spec.kv_lora_rank + (self.rope_head_dim or 0), 0
        return spec.num_kv_heads, spec.head_dim, 0 if self.tie_kv else spec.head_dim

    @property
    def value_size(self) -> int:
        return self.value_head_dim or self.head_dim

    @property
    def deltanet_qkv_size(self) -> int:
        """The channels of a Gated DeltaNet's queries, keys and values together."""
        key_size = self.deltanet_key_heads * self.deltanet_key_dim
        return 2 * key_size + self.deltanet_value_heads * self.deltanet_value_dim

    @property
    def score_scale(self) -> float:
        return self.attention_scale or (self.head_dim + (self.rope_head_dim or 0)) ** -0.5

    @property
    def parameters(self) -> int:
        """The number of weights."""
        return weight_shapes.count_parameters(self)

    def count_weight_bytes(self, int8: bool = False) -> int:
        return weight_shapes.count_weight_bytes(self, int8)

    def get_fused_sizes(self, spec: LayerSpec) -> dict[str, dict[str, int]]:
        return weight_shapes.get_fused_sizes(self, spec)

    def get_layer_weight_shapes(self, spec: LayerSpec) -> Shapes:
        return weight_shapes.get_layer_weight_shapes(self, spec)

    def get_non_layer_weight_shapes(self) -> Shapes:
        return weight_shapes.get_non_layer_weight_shapes(self)

    def check_kv_budget(self, kv_budget: object) -> None:
        if kv_budget and self.deltanet_layers:
            raise JaxkvError(
                "kv_budget cannot be combined with deltanet_layers: eviction's scorers rewind the cache, "
                "which a recurrent state does not allow"
            )

    def _normalize_per_layer(self, name: str, default: int | None) -> int | tuple[int, ...] | None:
        """The field's value, as one integer if it is the same in every layer."""
        if not isinstance(value := getattr(self, name), tuple):
            return value or default
        if len(value) != self.num_layers:
            raise JaxkvError(f"{name} has {len(value)} values, and num_layers is {self.num_layers}")
        return value[0] if len(set(value)) == 1 else value

    def _resolve_deltanet(self) -> None:
        """Derive the sizes that are unset, and validate them."""
        heads = self.deltanet_value_heads or self.num_heads
        for name, default in zip(
            DELTANET_SIZE_FIELDS, (heads, heads, self.head_dim, self.head_dim, 4), strict=True
        ):
            object.__setattr__(self, name, getattr(self, name) or default)
        if heads % self.deltanet_key_heads:
            raise JaxkvError(
                f"deltanet_key_heads ({self.deltanet_key_heads}) must divide deltanet_value_heads ({heads})"
            )
        if len(self.deltanet_layers or ()) == self.num_layers:
            raise JaxkvError(
                f"deltanet_layers has all {self.num_layers} layers: at least one needs attention"
            )
        for name in ("kv_share", "kv_shared_layers"):
            if getattr(self, name):
                raise JaxkvError(f"deltanet_layers and {name} cannot be combined")

    def _check_attention(self) -> None:
        kinds = [name for name in ("kv_lora_rank", "tie_kv", "attention_kind") if getattr(self, name)]
        sharing = [name for name in ("kv_share", "kv_shared_layers") if getattr(self, name)]
        grouped = [name for name in _GROUPED_ATTENTION_FIELDS if getattr(self, name)]
        for names in (kinds + grouped[:1], ["attention_kind"] * bool(self.attention_kind) + sharing):
            if len(names) > 1:
                raise JaxkvError(f"{names[0]} and {names[1]} cannot be combined")
        for count in self.num_kv_heads if isinstance(self.num_kv_heads, tuple) else (self.num_kv_heads,):
            if self.num_heads % count:
                raise JaxkvError(f"num_kv_heads ({count}) must divide num_heads ({self.num_heads})")

    def _check_rope(self) -> None:
        if self.positions != "rope":
            if self.rope_head_dim or self.rope.scaling == "longrope":
                raise JaxkvError(
                    f'{"rope_head_dim" if self.rope_head_dim else "longrope"} needs positions="rope"'
                )
            return
        if self.window_rope and self.window_rope.scaling == "longrope":
            raise JaxkvError('window_rope cannot have scaling="longrope"')
        for name in ("rope_head_dim" if self.rope_head_dim else "head_dim", "global_head_dim"):
            if (size := getattr(self, name) or 0) % 2:
                raise JaxkvError(f"{name} ({size}) must be even: RoPE rotates channels in pairs")
            pair_count = (int(size * self.rope.fraction) + 1) // 2
            for factors in (self.rope.short_factors, self.rope.long_factors):
                if size and factors is not None and len(factors) != pair_count:
                    raise JaxkvError(
                        f"short_factors and long_factors need {pair_count} values each, one for each rotated "
                        f"pair of channels, not {len(factors)}"
                    )

    def _check_kv_sharing(self) -> None:
        for index in range(1, self.num_layers if self.kv_share else 0):
            spec, previous = self.get_layer_spec(index), self.get_layer_spec(index - 1)
            if spec.reuses_kv and spec != dataclasses.replace(previous, reuses_kv=True):
                raise JaxkvError(
                    f"with kv_share={self.kv_share}, layers {index - 1} and {index} share a cache, so they "
                    "need the same num_kv_heads, kv_lora_rank and window, and the same use of RoPE"
                )
        sources = {}
        for index, spec in enumerate(self.layer_specs if self.kv_shared_layers else ()):
            attention = spec.num_kv_heads, spec.kv_lora_rank, spec.rope
            if not spec.reuses_kv:
                sources[spec.window] = attention
            elif sources.get(spec.window) != attention:
                raise JaxkvError(
                    f"with kv_shared_layers={self.kv_shared_layers}, layer {index} needs an earlier layer "
                    "with its own cache and the same window, num_kv_heads, kv_lora_rank and use of RoPE"
                )
