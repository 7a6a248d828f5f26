"""Combines prompts and settings into requests, and rejects invalid ones before any work."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NotRequired, cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxkv.config.generation import DEFAULT_NEW_TOKENS, OutputOptions, Settings, SettingsKwargs
from jaxkv.config.model import ModelConfig
from jaxkv.config.validation import Table, drop_unset
from jaxkv.data.messages import continues_final_message
from jaxkv.data.tokenizers import Tokenizer
from jaxkv.engine.loaded_model import LoadedModel
from jaxkv.engine.prompts import Prompt, PromptKwargs, is_indexable, parse_prompt
from jaxkv.errors import ContextLengthError, JaxkvError, create_unknown_name_error

# An item of a batch: a prompt, or a dict of "prompt" and settings for that prompt alone.
type BatchItem = Prompt | Mapping[str, object]

# SplitMix64's increment. With a stride of 1, consecutive seeds would share samples.
_SAMPLE_KEY_STRIDE = 0x9E3779B97F4A7C15


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: np.ndarray
    settings: Settings
    max_length: int  # includes the prompt, as `min_length` does
    prompt_index: int  # in the call's list of prompts
    min_length: int = 0  # before which no EOS token is sampled
    is_context_limited: bool = False  # `max_length` was reduced to fit the context
    seed: int = 0
    stream_index: int = 0  # selects one of the seed's independent random streams
    sample_index: int = 0  # among the `n` samples of a prompt
    eos_ids: tuple[int, ...] = ()
    starts_message: bool = False  # the output is a chat reply, so its text does not continue the prompt's
    logprobs: int | None = None  # the number of most probable tokens to report, as in `OutputOptions`
    history_length: int | None = None  # in a conversation, the leading tokens that the next turn repeats
    # If set, these tokens are scored and none is generated. The last, which is never cached, may lie one
    # position past a `max_length` that is the model's limit.
    continuation: np.ndarray | None = None

    @property
    def random_stream(self) -> tuple[int, int, int]:
        """The sequence's `Sampler.stream`. A sample's does not depend on `n`."""
        key = (self.seed + self.sample_index * _SAMPLE_KEY_STRIDE) % 2**64
        return *divmod(key, 2**32), self.stream_index


class RequestKwargs(SettingsKwargs, PromptKwargs, total=False):
    """The keyword arguments that can differ between the requests of one engine."""

    logprobs: int | None


class PromptTable(RequestKwargs):
    """An item of a batch with its own settings."""

    prompt: Prompt
    n: NotRequired[int | None]


def create_requests(
    lm: LoadedModel,
    prompts: Sequence[BatchItem],
    options: Mapping[str, Any],
    capacity: int | None = None,
    allows_n: bool = False,
) -> list[Request]:
    """One request for each sample, of at most `capacity` tokens, which defaults to `lm.max_length`.

    `options` are unvalidated `RequestKwargs`, and `n`, which must be 1 unless `allows_n`.
    """
    prompts, options, capacity = list(prompts), drop_unset(options), capacity or lm.max_length
    has_seed_list = is_indexable(options.get("seed")) and not isinstance(options["seed"], str)
    seeds = options.pop("seed") if has_seed_list else None
    if seeds is not None and len(seeds) != len(prompts):
        raise JaxkvError(f"{len(seeds)} seeds were given for {len(prompts)} prompts")
    shared_prompt_options = pop_options(options, PromptKwargs)
    shared_output = OutputOptions(**pop_options(options, OutputOptions))
    shared_settings = lm.defaults.with_changes(options)
    shared_seed = secrets.randbits(32) if shared_settings.seed is None else shared_settings.seed

    def create_samples(index: int, prompt: Any) -> list[Request]:
        overrides = {} if seeds is None else {"seed": seeds[index]}
        if isinstance(prompt, Mapping) and "prompt" in prompt:
            prompt, overrides = prompt["prompt"], overrides | drop_unset({**prompt, "prompt": None})
        prompt_options = cast(PromptKwargs, shared_prompt_options | pop_options(overrides, PromptKwargs))
        output = dataclasses.replace(shared_output, **pop_options(overrides, OutputOptions))
        if (sample_count := output.n or 1) > 1 and not allows_n:
            raise JaxkvError(
                f"n={sample_count} needs generate or completions: a stream, a conversation and add_request "
                "have one output"
            )
        settings, explicit_names = shared_settings.with_changes(overrides), {*options, *overrides}
        _check_settings(settings, lm)
        ids, messages = parse_prompt(prompt, lm.tokenizer, lm.config.vocab_size, capacity, prompt_options)
        max_length, is_exact = _resolve_max_length(len(ids), settings, [overrides, options])
        check_length(len(ids), max_length - len(ids) if is_exact else None, capacity, lm.config)
        # A prompt with its own seed samples the same tokens as it would alone.
        seed, stream = (shared_seed, index) if overrides.get("seed") is None else (int(overrides["seed"]), 0)
        request = Request(
            ids,
            settings,
            max_length=min(max_length, capacity),
            prompt_index=index,
            min_length=len(ids) + (settings.min_new_tokens or 0),
            is_context_limited=max_length > capacity,
            seed=seed,
            stream_index=stream,
            eos_ids=_get_eos_ids(settings, lm.tokenizer, bool(messages) and "eos_ids" not in explicit_names),
            starts_message=messages is not None
            and not (continues_final_message(messages) and messages[-1]["content"]),
            logprobs=output.logprobs and min(output.logprobs, lm.config.vocab_size),
        )
        return [dataclasses.replace(request, sample_index=i) for i in range(sample_count)]

    requests = []
    for index, prompt in enumerate(prompts):
        with label_errors("prompt", index, len(prompts)):
            requests += create_samples(index, prompt)
    return _broadcast_seeds(requests) if lm.options.mesh and jax.process_count() > 1 else requests


@contextlib.contextmanager
def label_errors(item_name: str, index: int, item_count: int) -> Iterator[None]:
    """If there are several items, start the message of a `JaxkvError` with the invalid one's number."""
    try:
        yield
    except JaxkvError as error:
        raise type(error)(f"{item_name} {index + 1}: {error}" if item_count > 1 else str(error)) from None


def check_length(prompt_length: int, new_token_count: int | None, capacity: int, config: ModelConfig) -> None:
    """Require capacity for a prompt and `new_token_count` more tokens, or at least one if that is None."""
    if prompt_length + (1 if new_token_count is None else new_token_count) > capacity:
        output = "even one new token" if new_token_count is None else f"{new_token_count} new tokens"
        limit = describe_capacity(capacity, config)
        raise ContextLengthError(f"a prompt of {prompt_length} tokens and {output} exceed {limit}")


def describe_capacity(capacity: int, config: ModelConfig) -> str:
    if capacity == config.max_context:
        return f"the model's context limit of {capacity}{config.context_hint}"
    return f"the cache's capacity of {capacity}"


def _resolve_max_length(prompt_length: int, settings: Settings, scopes: Sequence[Table]) -> tuple[int, bool]:
    """A request's maximum length with its prompt, and whether exceeding the capacity is an error.

    `scopes` are the settings that the caller gave, in order of precedence: the prompt's, then the call's.
    The first that has `max_new_tokens` or `max_length` decides, and otherwise the model's defaults do. Only
    the caller's `max_new_tokens` must fit. Any other length is reduced to the capacity.
    """
    for scope in scopes:
        if "max_new_tokens" in scope and settings.max_new_tokens is not None:
            return prompt_length + settings.max_new_tokens, True
        if "max_length" in scope and settings.max_length is not None:
            if prompt_length >= settings.max_length:
                raise ContextLengthError(
                    f"the prompt has {prompt_length} tokens, and max_length is {settings.max_length}"
                )
            return settings.max_length, False
    if settings.max_new_tokens is not None:
        return prompt_length + settings.max_new_tokens, False
    # A checkpoint's max_length is often its whole context, which would size the cache, so it is only a bound.
    length = prompt_length + DEFAULT_NEW_TOKENS
    if settings.max_length and settings.max_length > prompt_length:
        length = min(length, settings.max_length)
    return length, False


def check_option_names(kind: str, options: Mapping[str, object], options_class: type) -> None:
    """Require that every key of `options` is a field of `options_class`."""
    for name in options.keys() - options_class.__annotations__.keys():
        raise create_unknown_name_error(kind, name, options_class.__annotations__)


def pop_options(options: Table, options_class: type) -> Table:
    """Remove and return the entries that are fields of `options_class`."""
    return {name: options.pop(name) for name in options_class.__annotations__ if name in options}


def _check_settings(settings: Settings, lm: LoadedModel) -> None:
    if settings.stop and lm.tokenizer is None:
        raise JaxkvError("stop strings need a tokenizer, and this model has none")
    suppressed_ids, vocab_size = set(settings.suppress_tokens or ()), lm.config.vocab_size
    if max(suppressed_ids, default=0) >= vocab_size:
        raise JaxkvError(
            f"suppress_tokens has id {max(suppressed_ids)}, and the vocabulary size is {vocab_size}"
        )
    if len(suppressed_ids | {*(settings.eos_ids if settings.min_new_tokens else ())}) >= vocab_size:
        raise JaxkvError("suppress_tokens leaves no token to sample")
    if settings.unsupported and not settings.ignore_unsupported:
        raise JaxkvError(
            f"the model's generation_config.json sets {settings.unsupported:.200}, which jaxkv does not "
            "implement; to generate without that, pass ignore_unsupported=True (--ignore-unsupported)"
        )


def _get_eos_ids(
    settings: Settings, tokenizer: Tokenizer | None, adds_tokenizer_eos: bool
) -> tuple[int, ...]:
    eos_ids = settings.eos_ids
    # A fine-tuned chat model's config often keeps the base model's EOS id.
    if adds_tokenizer_eos and tokenizer and tokenizer.eos_id is not None:
        eos_ids += (tokenizer.eos_id,)
    # A special token decodes to no text, so as a stop string it is matched by its id.
    special_ids = tokenizer.special_ids if tokenizer else {}
    stop_ids = (special_ids[string] for string in settings.stop if string in special_ids)
    return (*(() if settings.ignore_eos else eos_ids), *stop_ids)


def _broadcast_seeds(requests: list[Request]) -> list[Request]:
    """Give every process the first one's seeds, since each has generated its own random default."""
    words = np.array([divmod(request.seed, 2**32) for request in requests], np.uint32)
    return [
        dataclasses.replace(request, seed=int(high) << 32 | int(low))
        for request, (high, low) in zip(requests, multihost_utils.broadcast_one_to_all(words), strict=True)
    ]
