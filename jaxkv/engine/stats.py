"""The token counts, timings and cache usage of one call."""

import dataclasses


@dataclasses.dataclass
class Stats:
    device: str
    seed: int | None = None  # None if the prompts had different seeds
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    reused_tokens: int = 0  # prompt tokens that were in the cache already
    new_tokens: int = 0
    decode_seconds: float = 0.0
    compile_seconds: float = 0.0
    cache_bytes: int = 0
    cache_slots: int = 0  # over all sequences
    context_full: bool = False  # the context limit ended a request before its default length
    filled_slots: int = 0  # the maximum over the call
    proposed_draft_tokens: int = 0
    accepted_draft_tokens: int = 0  # the part of `new_tokens` that speculative decoding saved a step for

    @property
    def prefill_speed(self) -> float:
        """Tokens per second, over all sequences, without compilation."""
        return self.prefill_tokens / (self.prefill_seconds or 1)

    @property
    def decode_speed(self) -> float:
        """Tokens per second, over all sequences, without prefill and compilation."""
        return self.new_tokens / (self.decode_seconds or 1)

    @property
    def acceptance_rate(self) -> float | None:
        """The fraction of the proposed draft tokens that was accepted, or None if none was proposed."""
        return self.accepted_draft_tokens / self.proposed_draft_tokens if self.proposed_draft_tokens else None

    def __str__(self) -> str:
        reused = f" (+{self.reused_tokens:,} reused)" if self.reused_tokens else ""
        cache = (
            f"cache {self.cache_bytes / 1e6:,.2f} MB, {self.filled_slots:,}/{self.cache_slots:,} slots filled"
        )
        prefill = f"prefill {self.prefill_tokens:,} tokens{reused} at {self.prefill_speed:,.0f}/s"
        parts = [prefill] if self.prefill_tokens or self.reused_tokens else []
        rate = self.acceptance_rate
        drafted = (
            "" if rate is None else f" ({self.accepted_draft_tokens:,} from drafts, {rate:.0%} accepted)"
        )
        parts += [
            f"decode {self.new_tokens:,} tokens{drafted} at {self.decode_speed:,.1f}/s",
            f"compile {self.compile_seconds:.1f} s",
            cache if self.cache_slots else "no cache",
            self.device,
        ]
        if self.context_full:
            parts.append("stopped: the context is full")
        return " | ".join(parts if self.seed is None else [*parts, f"seed {self.seed}"])
