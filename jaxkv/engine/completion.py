"""A request's result, built from the scheduler's token updates."""

import dataclasses
from collections.abc import Sequence

from jaxkv.data.tokenizers import Tokenizer
from jaxkv.engine.detokenizer import Detokenizer
from jaxkv.engine.logprobs import TokenLogprob
from jaxkv.engine.requests import Request
from jaxkv.engine.scheduler import FinishReason
from jaxkv.engine.stats import Stats


@dataclasses.dataclass
class Completion:
    text: str
    """The generated text, without the EOS token or stop string that ended it."""
    tokens: list[int]
    """The generated token ids, including the one that ended the output."""
    finish_reason: FinishReason | None
    """None while the request runs. "error" means that its logits were not finite."""
    seed: int
    stats: Stats = dataclasses.field(compare=False, repr=False)
    """The statistics of the whole call."""
    logprobs: list[TokenLogprob] | None = dataclasses.field(default=None, repr=False)
    """One for each of `tokens`, if `logprobs` was requested."""
    prompt_index: int = dataclasses.field(default=0, compare=False, repr=False)
    """The index of its prompt in the call's list. The `n` samples of a prompt have the same."""


class CompletionBuilder:
    def __init__(self, request: Request, tokenizer: Tokenizer | None, stats: Stats) -> None:
        logprobs: list[TokenLogprob] | None = None if request.logprobs is None else []
        self.completion = Completion("", [], None, request.seed, stats, logprobs, request.prompt_index)
        self._request = request
        self._tokenizer = tokenizer if request.continuation is None else None  # a score has no text
        self._detokenizer: Detokenizer | None = None

    def add_tokens(
        self, tokens: list[int], finish_reason: FinishReason | None, logprobs: Sequence[TokenLogprob] = ()
    ) -> str:
        """Extend the completion, and return the text delta that has become final."""
        request, text_delta = self._request, ""
        if self._tokenizer:
            self._detokenizer = detokenizer = self._detokenizer or Detokenizer(
                self._tokenizer,
                [] if request.starts_message else request.prompt.tolist(),
                request.settings.stop,
            )
            for count, token in enumerate(tokens[:-1] if finish_reason == "stop" else tokens, 1):
                text_delta += detokenizer.add_token(token)
                if detokenizer.is_stopped:
                    tokens = tokens[:count]
                    break
            if finish_reason:
                text_delta += detokenizer.flush()
            finish_reason = "stop" if detokenizer.is_stopped else finish_reason
        self.completion.tokens += tokens
        if self.completion.logprobs is not None:
            self.completion.logprobs += logprobs[: len(tokens)]
        self.completion.text += text_delta
        self.completion.finish_reason = finish_reason
        self.completion.stats.context_full |= finish_reason == "length" and request.is_context_limited
        return text_delta
