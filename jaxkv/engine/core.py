"""The engine: requests are added and aborted at any time, and each step returns their new text."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Unpack

from jaxkv.config.cache_layout import CacheLayout
from jaxkv.engine.completion import Completion, CompletionBuilder
from jaxkv.engine.compressing_allocator import CompressingAllocator
from jaxkv.engine.engine_config import EngineConfig
from jaxkv.engine.model_runner import ModelRunner
from jaxkv.engine.prefix_cache import Prefix
from jaxkv.engine.prompts import Prompt
from jaxkv.engine.requests import Request, RequestKwargs, create_requests
from jaxkv.engine.scheduler import Scheduler
from jaxkv.engine.sequence_allocator import SequenceAllocator
from jaxkv.engine.stats import Stats
from jaxkv.errors import JaxkvError
from jaxkv.runtime.devices import get_device_name

STREAMING_STEP_SECONDS = 0.03


class RequestOutput(NamedTuple):
    request_id: int
    text_delta: str
    completion: Completion
    """The result so far. Later steps update the same object."""


class Engine:
    """Continuous batching over one preallocated cache. `LM.engine` creates it. It is not thread-safe."""

    def __init__(
        self,
        config: EngineConfig,
        layout: CacheLayout,
        prefixes: Sequence[Prefix | None] = (),
        saves_prompts: bool = False,
        stats: Stats | None = None,
    ) -> None:
        """Give `stats` to continue the counts of an earlier engine of the same call."""
        self.config, self.layout, lm = config, layout, config.lm
        self.max_length = min(layout.context, layout.token_capacity, lm.max_length)
        self.is_usable = True
        cache_pool = lm.cache_pool if config.use_cache else None
        self.runner = ModelRunner(
            config.functions, config.decode_loop, layout, cache_pool, self._create_stats(stats)
        )
        usable = [x for x in (config.prefix, *prefixes) if x and x.layout.is_budgeted == layout.is_budgeted]
        allocator = (
            CompressingAllocator(self.runner, usable, lm.compressor)
            if lm.compressor and layout.is_budgeted
            else SequenceAllocator(self.runner, usable)
        )
        self.scheduler = Scheduler(self.runner, allocator, saves_prompts)
        self._builders: dict[int, CompletionBuilder] = {}
        self._request_ids = itertools.count()

    @property
    def stats(self) -> Stats:
        return self.runner.stats

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._builders)

    def add_request(self, prompt: Prompt, **settings: Unpack[RequestKwargs]) -> int:
        """Queue a prompt, and return its request id. The arguments are `LM.generate`'s, without `n`."""
        return self.submit_request(*create_requests(self.config.lm, [prompt], settings, self.max_length))

    def submit_request(self, request: Request) -> int:
        """Queue a validated request. Request ids count from 0."""
        self._require_usable()
        request_id = next(self._request_ids)
        self._builders[request_id] = CompletionBuilder(request, self.config.lm.tokenizer, self.stats)
        self.scheduler.add_request(request_id, request)
        return request_id

    def step(self, max_seconds: float = STREAMING_STEP_SECONDS) -> list[RequestOutput]:
        """Prefill a chunk of any new prompts, decode for about `max_seconds`, and return what is new."""
        self._require_usable()
        self.is_usable = False  # an exception can leave the cache donated
        outputs = []
        for request_id, tokens, finish_reason, logprobs in self.scheduler.step(max_seconds):
            builder = self._builders[request_id]
            text_delta = builder.add_tokens(tokens, finish_reason, logprobs)
            outputs.append(RequestOutput(request_id, text_delta, builder.completion))
            if builder.completion.finish_reason:
                del self._builders[request_id]
                self.scheduler.abort(request_id)  # the device does not detect stop strings
        self.is_usable = True
        return outputs

    def abort(self, request_id: int) -> Completion | None:
        """Cancel a request, and return its output so far. Returns None if it is not waiting or running."""
        if (builder := self._builders.pop(request_id, None)) is None:
            return None
        self.scheduler.abort(request_id)
        builder.add_tokens([], "abort")
        return builder.completion

    def reset(self) -> None:
        """Abort all requests, and start new statistics. Cached prefixes are kept."""
        for request_id in list(self._builders):
            self.abort(request_id)
        self.runner.stats = self._create_stats()

    def close(self) -> None:
        """Return the cache to the model, for its next call."""
        if self.is_usable and self.runner.cache is not None:
            self.config.lm.cache_pool.release(self.runner.cache)
        self.is_usable, self.runner.cache = False, None

    def _require_usable(self) -> None:
        if not self.is_usable:
            raise JaxkvError("this engine is closed, or a step was interrupted: create a new one")

    def _create_stats(self, stats: Stats | None = None) -> Stats:
        lm = self.config.lm
        lm.stats = stats = stats or Stats(get_device_name(lm.options.mesh_shape.device_count))
        if self.config.use_cache:
            stats.cache_bytes, stats.cache_slots = self.layout.nbytes, self.layout.token_capacity
        if lm.compressor and self.layout.is_budgeted:
            stats.cache_slots = self.layout.batch * lm.compressor.mean_capacity
        return stats
