"""The settings of one generation request."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, TypedDict

from msgspec import Meta

from jaxkv.config.validation import drop_unset, parse_table, to_table, validate_fields
from jaxkv.errors import JaxkvError

DEFAULT_NEW_TOKENS = 256
Fraction = Annotated[float, Meta(ge=0, le=1)]
TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]


@dataclasses.dataclass(frozen=True)
class Settings:
    """A checkpoint's own settings replace these defaults, and a call's settings replace both."""

    max_new_tokens: Annotated[int, Meta(ge=0, le=2**30)] | None = None
    """The most tokens to generate. By default 256, or as many as fit the context."""
    temperature: Annotated[float, Meta(ge=0, le=10**6)] = 1.0
    """Divides the logits. 0 is greedy decoding."""
    top_k: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0
    """Sample among this many most probable tokens. 0 is off."""
    top_p: Fraction = 1.0
    """Sample among the most probable tokens that reach this cumulative probability."""
    min_p: Fraction = 0.0
    """Exclude tokens whose probability is below this fraction of the largest."""
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1000)] = 1.0
    """Above 1, lowers the probability of tokens that the sequence already contains."""
    seed: Annotated[int, Meta(ge=0)] | None = None
    """By default a random one, which is reported."""
    stop: tuple[str, ...] = ()
    """Strings that end the output, and are omitted from its text."""
    eos_ids: tuple[TokenId, ...] = ()
    """Token ids that end the output."""
    ignore_eos: bool = False
    """Continue after an end-of-sequence token."""
    max_length: Annotated[int, Meta(ge=1, le=2**40)] | None = None
    """The most tokens in the prompt and the output together. max_new_tokens takes precedence."""
    min_new_tokens: Annotated[int, Meta(ge=0, le=2**30)] | None = None
    """Sample no end-of-sequence token before the output has this many tokens."""
    suppress_tokens: tuple[TokenId, ...] | None = None
    """Token ids that are never sampled."""
    ignore_unsupported: bool | None = None
    """Generate although the checkpoint has generation settings that jaxkv does not implement."""
    unsupported: str | None = None
    """Those settings, as a JSON object. They are kept for export."""

    def __post_init__(self) -> None:
        for name, item_type in (("stop", str), ("eos_ids", int)):
            if isinstance(getattr(self, name), item_type):
                object.__setattr__(self, name, (getattr(self, name),))
        validate_fields(self)
        if self.seed and self.seed >= 2**64:  # msgspec has no bounds above 2**63
            raise JaxkvError("seed must be below 2**64")

    def with_changes(self, changes: Mapping[str, object]) -> "Settings":
        """A validated copy with those of `changes` that are not None."""
        changes = drop_unset(changes)
        return parse_table(Settings, to_table(self) | changes, "generation") if changes else self


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """What a call returns for a prompt. Unlike `Settings`, a checkpoint has no defaults for these."""

    n: Annotated[int, Meta(ge=1, le=2**16)] | None = None
    """The number of independent samples for each prompt. They share its prefill. By default one."""
    logprobs: Annotated[int, Meta(ge=0, le=256)] | None = None
    """Return each generated token's log-probability, and those of this many most probable tokens."""

    def __post_init__(self) -> None:
        validate_fields(self)


class SettingsKwargs(TypedDict, total=False):
    """`Settings` as keyword arguments. None selects the default."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | Sequence[int] | None  # or one for each prompt
    stop: str | Sequence[str] | None
    eos_ids: int | Sequence[int] | None
    ignore_eos: bool | None
    max_length: int | None
    min_new_tokens: int | None
    suppress_tokens: Sequence[int] | None
    ignore_unsupported: bool | None
