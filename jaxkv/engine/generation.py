"""`generate` and `stream`, as loops over an engine that is sized for one call's requests."""

import collections
import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from jaxkv.config.cache_layout import CacheLayout
from jaxkv.engine.completion import Completion
from jaxkv.engine.core import STREAMING_STEP_SECONDS, Engine, RequestOutput
from jaxkv.engine.engine_config import EngineConfig, EngineKwargs
from jaxkv.engine.loaded_model import LoadedModel
from jaxkv.engine.requests import BatchItem, Request, RequestKwargs, create_requests, pop_options
from jaxkv.errors import JaxkvError, create_not_finite_error
from jaxkv.reporting.logs import logger

# When the host does not need the text at once, a step is limited only so that Ctrl-C stays responsive.
_BATCH_STEP_SECONDS = 0.5


class GenerateKwargs(RequestKwargs, EngineKwargs):
    """The keyword arguments of `LM.generate`."""


def parse_call(
    lm: LoadedModel, prompts: Sequence[BatchItem], allows_n: bool = False, /, **options: Any
) -> tuple[EngineConfig, list[Request]]:
    """Validate the prompts and `GenerateKwargs` of one call."""
    engine_options = pop_options(options, EngineKwargs)
    requests = create_requests(lm, prompts, options, allows_n=allows_n)
    return EngineConfig(lm, **engine_options), requests


def run_requests(engine: Engine, requests: Sequence[Request], is_streaming: bool) -> Iterator[RequestOutput]:
    """Submit `requests`, and step until all have finished."""
    seeds = {request.seed for request in requests if request.continuation is None}
    engine.stats.seed = seeds.pop() if len(seeds) == 1 else None
    for request in requests:
        engine.submit_request(request)
    needs_text = is_streaming or any(request.settings.stop for request in requests)
    while engine.has_unfinished_requests:
        yield from engine.step(STREAMING_STEP_SECONDS if needs_text else _BATCH_STEP_SECONDS)


def create_engine(config: EngineConfig, requests: Sequence[Request], max_batch: int | None = None) -> Engine:
    return Engine(config, _plan_cache(config, requests, max_batch))


def _plan_cache(
    config: EngineConfig, requests: Sequence[Request], max_batch: int | None = None
) -> CacheLayout:
    max_lengths, max_prompt_length = [x.max_length for x in requests], max(len(x.prompt) for x in requests)
    return config.plan_cache(max_lengths, max_batch, max_prompt_length=max_prompt_length)


def generate_completions(
    config: EngineConfig, requests: Sequence[Request], allows_failures: bool = True
) -> Iterator[Completion]:
    """Yield the completions in order. With `allows_failures`, an error is raised only if all fail."""
    finished: dict[int, Completion] = {}
    next_index, has_success, error = 0, False, create_not_finite_error(config.lm.config.dtype)
    with contextlib.closing(_finish_requests(config, requests)) as results:
        for index, completion in results:
            if not allows_failures:
                require_success(config.lm, completion)
            finished[index] = completion
            has_success |= completion.finish_reason != "error"
            while has_success and next_index in finished:
                if finished[next_index].finish_reason == "error":
                    logger.warning("prompt %d failed: %s", requests[next_index].prompt_index + 1, error)
                yield finished.pop(next_index)
                next_index += 1
    if requests and not has_success:
        raise error


def _finish_requests(config: EngineConfig, requests: Sequence[Request]) -> Generator[tuple[int, Completion]]:
    """Yield each request's index and completion as it finishes.

    Requests within a `kv_budget` get a full cache of their own: in a budgeted one, some heads are smaller.
    """
    groups, stats = collections.defaultdict(list), None
    for index, request in enumerate(requests):
        groups[config.lm.options.requires_eviction(request.max_length)].append(index)
    # Both caches are planned first, so that one that does not fit is reported before any work.
    layouts = [_plan_cache(config, [requests[i] for i in indices]) for indices in groups.values()]
    for indices, layout in zip(groups.values(), layouts, strict=True):
        with contextlib.closing(Engine(config, layout, stats=stats)) as engine:
            stats, outputs = engine.stats, run_requests(engine, [requests[i] for i in indices], False)
            yield from ((indices[x.request_id], x.completion) for x in outputs if x.completion.finish_reason)


def stream_text(config: EngineConfig, requests: Sequence[Request]) -> Iterator[str]:
    """The text deltas of one request."""
    if requests[0].logprobs is not None:
        raise JaxkvError("stream yields only text: for logprobs, use generate or an engine")
    return _yield_text_deltas(config, requests)


def _yield_text_deltas(config: EngineConfig, requests: Sequence[Request]) -> Iterator[str]:
    with contextlib.closing(create_engine(config, requests)) as engine:
        for output in run_requests(engine, requests, is_streaming=True):
            require_success(config.lm, output.completion)
            if output.text_delta:
                yield output.text_delta


def require_success(lm: LoadedModel, completion: Completion) -> None:
    if completion.finish_reason == "error":
        raise create_not_finite_error(lm.config.dtype)
