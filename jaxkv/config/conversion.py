"""The settings of `jaxkv.convert`."""

import dataclasses
from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from jaxkv.config.units import Bytes
from jaxkv.config.validation import TokenCount, Width, validate_fields
from jaxkv.errors import JaxkvError

ConversionMethod = Literal["calibrated", "mean", "first", "random"]
SizeName = Literal["kv_rank", "kv_heads"]


@dataclasses.dataclass(frozen=True)
class ConversionTarget:
    """The cache to convert to. `jaxkv.convert` describes the fields."""

    kv_heads: int | tuple[int, ...] | None = None
    kv_rank: int | tuple[int, ...] | None = None
    rope_head_dim: Width | None = None
    bytes_per_token: Bytes | None = None
    allocate: SizeName | None = None

    def __post_init__(self) -> None:
        validate_fields(self)
        names = [x for x in ("kv_heads", "kv_rank", "bytes_per_token") if getattr(self, x) is not None]
        if len(names) != 1:
            given = f", not {' and '.join(names)}" if names else ""
            raise JaxkvError(f"convert needs one of kv_heads, kv_rank and bytes_per_token{given}")
        if self.allocate and not self.bytes_per_token:
            raise JaxkvError("allocate needs bytes_per_token")
        if self.rope_head_dim and not self.is_latent:
            raise JaxkvError("rope_head_dim needs a latent cache, and cannot be combined with kv_heads")

    @property
    def size_name(self) -> SizeName:
        """Which size of the cache is reduced."""
        return self.allocate or ("kv_rank" if self.kv_heads is None else "kv_heads")

    @property
    def is_latent(self) -> bool:
        return self.size_name == "kv_rank"

    @property
    def sizes(self) -> int | tuple[int, ...] | None:
        """The value of `size_name`, or None if `bytes_per_token` determines it."""
        return self.kv_rank if self.is_latent else self.kv_heads


# The field names and values are part of a stored comparison's identity. A new field must default to None.
@dataclasses.dataclass(frozen=True)
class ConversionConfig:
    """How the cache is reduced, and how the result is distilled and evaluated."""

    method: ConversionMethod = "calibrated"
    """How KV heads are merged. mean, first and random are the baselines of the GQA paper."""
    steps: Annotated[int, Meta(ge=0, le=2**30)] = 0
    """Steps of distillation from the original model, after converting."""
    batch: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    """Sequences per distillation step. By default about 1,024 tokens in total."""
    learning_rate: Annotated[float, Meta(ge=1e-30, le=1)] = 1e-4
    """The peak learning rate of distillation."""
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    """Seeds the random method and the data order of distillation."""
    context: Annotated[int, Meta(ge=2, le=2**30)] | None = None
    """Tokens per sequence. By default 1,024, or the model's max_context if that is less."""
    max_tokens: TokenCount = 4096
    """The number of validation tokens on which the losses are measured."""
    lines: bool = False
    """Treat each line as a document."""
    text_field: str = "text"
    """The field of a JSON record that contains its text."""

    def __post_init__(self) -> None:
        validate_fields(self)


class ConversionKwargs(TypedDict, total=False):
    """`ConversionConfig`'s fields as keyword arguments. None selects the default."""

    method: ConversionMethod | None
    steps: int | None
    batch: int | None
    learning_rate: float | None
    seed: int | None
    context: int | None
    max_tokens: int | None
    lines: bool | None
    text_field: str | None
