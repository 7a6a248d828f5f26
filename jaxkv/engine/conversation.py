"""A multi-turn chat that keeps its cache, so that a turn prefills only its own tokens."""

import dataclasses
from collections.abc import Iterator
from typing import Unpack

from jaxkv.data.messages import Message
from jaxkv.engine.completion import Completion
from jaxkv.engine.core import Engine, RequestOutput
from jaxkv.engine.engine_config import EngineConfig
from jaxkv.engine.generation import GenerateKwargs, parse_call, require_success, run_requests
from jaxkv.engine.loaded_model import LoadedModel
from jaxkv.engine.prefix_cache import count_common_tokens
from jaxkv.engine.prompts import encode_history
from jaxkv.errors import ContextLengthError, JaxkvError

# Unused capacity costs little time, while growing the cache costs a compilation.
DEFAULT_CAPACITY = 4096


class Conversation:
    """`messages` is the history, which may be edited. A failed or abandoned turn does not change it."""

    def __init__(
        self, lm: LoadedModel, system: str | None = None, **settings: Unpack[GenerateKwargs]
    ) -> None:
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.last: Completion | None = None
        self._lm, self._settings = lm, settings
        self._engine: Engine | None = None
        self._turn_count = 0

    def send(self, text: str, **settings: Unpack[GenerateKwargs]) -> Completion:
        """The reply to a user message. The settings are those of `LM.generate`."""
        *_, output = self._run_turn(text, settings, is_streaming=False)
        return output.completion

    def stream(self, text: str, **settings: Unpack[GenerateKwargs]) -> Iterator[str]:
        """The reply as text deltas. Starting another turn cancels an unfinished one."""
        return (x.text_delta for x in self._run_turn(text, settings, is_streaming=True) if x.text_delta)

    def _run_turn(self, text: str, settings: GenerateKwargs, is_streaming: bool) -> Iterator[RequestOutput]:
        lm, messages = self._lm, [*self.messages, {"role": "user", "content": text}]
        if settings.get("max_length"):  # overrides the conversation's max_new_tokens
            settings = {"max_new_tokens": None, **settings}
        settings = self._settings | settings
        try:
            config, requests = parse_call(lm, [messages], **settings)
        except ContextLengthError as error:
            raise JaxkvError(f"the context is full: {error}") from None
        if lm.config.deltanet_layers:
            # A state cannot be truncated, and later turns may omit the generation prompt's <think> block.
            history = encode_history(messages, lm.tokenizer, lm.config.vocab_size, lm.max_length, settings)
            history_length = int(count_common_tokens(history, requests[0].prompt))
            requests = [dataclasses.replace(requests[0], history_length=history_length)]
        self._turn_count = turn_number = self._turn_count + 1
        self._engine = engine = self._prepare_engine(config, requests[0].max_length)
        for output in run_requests(engine, requests, is_streaming):
            require_success(lm, output.completion)
            if output.completion.finish_reason:
                self.messages = [*messages, {"role": "assistant", "content": output.completion.text}]
                self.last = output.completion
                yield output
                return
            yield output
            if turn_number != self._turn_count:
                raise JaxkvError("this turn was canceled: another turn of the conversation has started")

    def _prepare_engine(self, config: EngineConfig, max_length: int) -> Engine:
        """The previous turn's engine if it fits, or else a larger one that starts with its contents."""
        previous, prefixes, options = self._engine, [], self._lm.options
        if (
            previous
            and previous.is_usable
            and previous.runner.cache
            and previous.runner.functions is config.functions
        ):
            previous.reset()
            if (
                previous.config == config
                and max_length <= previous.max_length
                and (options.requires_eviction(max_length) or not previous.layout.is_budgeted)
            ):
                return previous
            if config.use_cache and previous.runner.can_extract_prefix:
                prefixes = [previous.scheduler.allocator.saved_prefix, previous.runner.extract_prefix(0)]
        # Free the previous cache before the next is allocated.
        self._engine = previous = None
        capacity = min(options.context or max(DEFAULT_CAPACITY, 2 * max_length), self._lm.max_length)
        try:
            layout = config.plan_cache([options.limit_capacity(capacity, max_length)])
        except JaxkvError:  # the memory suffices for this turn at most
            layout = config.plan_cache([max_length])
        return Engine(config, layout, prefixes, saves_prompts=True)
