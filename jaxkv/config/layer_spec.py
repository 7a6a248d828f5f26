"""The settings that may differ between a model's layers."""

import dataclasses
from typing import Annotated, Literal

from msgspec import Meta

from jaxkv.config.validation import PositiveFloat, TokenCount, validate_fields
from jaxkv.errors import JaxkvError


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    """Rotary position embeddings, and how their frequencies are scaled for a longer context."""

    theta: Annotated[float, Meta(ge=2, le=1e30)] = 10_000.0
    scaling: Literal["none", "linear", "llama3", "yarn", "longrope", "proportional"] = "none"
    factor: PositiveFloat = 1.0
    original_context: TokenCount | None = None
    # A frequency with more than `fast_turns` rotations within the original context is unchanged, one with
    # fewer than `slow_turns` is divided by `factor`, and those between are interpolated.
    slow_turns: PositiveFloat = 1.0
    fast_turns: PositiveFloat = 32.0
    whole_channels: bool = True  # YaRN rounds the ends of the interpolation to whole channels
    amplitude: PositiveFloat = 1.0  # multiplies the rotated channels (YaRN's attention factor)
    fraction: Annotated[float, Meta(ge=0.01, le=1)] = 1.0  # the fraction of a head's channels that rotate
    # LongRoPE divides each frequency by its own factor: the long one if the model's `max_context` exceeds
    # `original_context`, and otherwise the short one.
    short_factors: tuple[PositiveFloat, ...] | None = None
    long_factors: tuple[PositiveFloat, ...] | None = None

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.scaling in ("llama3", "yarn", "longrope") and self.original_context is None:
            raise JaxkvError(f"{self.scaling} RoPE scaling needs original_context")
        if {self.short_factors is not None, self.long_factors is not None} != {self.scaling == "longrope"}:
            raise JaxkvError('scaling="longrope", short_factors and long_factors must be set together')

    @property
    def extended_context(self) -> int:
        return round(self.factor * (self.original_context or 0))


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """Everything that may differ between a model's layers. Layers with equal specs share one trace."""

    num_kv_heads: int
    window: int | None
    rope: RopeConfig | None
    kv_lora_rank: int = 0  # 0 without a latent cache
    reuses_kv: bool = False  # the layer has no cache, and attends to an earlier layer's keys and values
    is_recurrent: bool = False  # the layer has a Gated DeltaNet instead of attention
    head_dim: int = dataclasses.field(kw_only=True)
    mlp_size: int = dataclasses.field(kw_only=True)
