"""A loaded model, and its methods for generation."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack, overload

import jax
import numpy as np
from jaxtyping import Float

from jaxkv.checkpoints.device_weights import place_variables
from jaxkv.checkpoints.model_directory import write_model_directory
from jaxkv.checkpoints.weight_fusion import split_weights
from jaxkv.checkpoints.weights import Checkpoint
from jaxkv.config.cache_layout import CacheLayout, cache_layout
from jaxkv.config.generation import Settings
from jaxkv.config.load_options import BatchSize, LoadOptions, LoadOptionsKwargs
from jaxkv.config.model import ModelConfig
from jaxkv.config.sources import Source, expand_path
from jaxkv.config.validation import TokenCount, parse_table, validate_value
from jaxkv.data.messages import Message
from jaxkv.data.tokenizers import Tokenizer, have_same_vocabulary
from jaxkv.engine.cache_planner import check_cache_fits
from jaxkv.engine.cache_pool import CachePool
from jaxkv.engine.calibration import add_smoothing_statistics
from jaxkv.engine.chunked_prefill import compute_cached_logits
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.engine.completion import Completion
from jaxkv.engine.conversation import DEFAULT_CAPACITY, Conversation
from jaxkv.engine.core import Engine
from jaxkv.engine.engine_config import EngineConfig, EngineKwargs
from jaxkv.engine.eviction.compressor import Compressor
from jaxkv.engine.generation import (
    GenerateKwargs,
    create_engine,
    generate_completions,
    parse_call,
    run_requests,
    stream_text,
)
from jaxkv.engine.loaded_model import LoadedModel
from jaxkv.engine.prefix_cache import Prefix
from jaxkv.engine.prompts import (
    Continuation,
    Prompt,
    Tools,
    encode_history,
    encode_prompt,
    get_chat_messages,
    is_batch,
)
from jaxkv.engine.requests import BatchItem, PromptTable, check_length, check_option_names
from jaxkv.engine.scoring import Score, ScoreKwargs, score_continuations
from jaxkv.engine.speculative import SpeculativePair
from jaxkv.engine.stats import Stats
from jaxkv.errors import JaxkvError, create_not_finite_error
from jaxkv.kernels.selection import select_kernels
from jaxkv.kernels.workload import Workload
from jaxkv.model import Decoder, Variables
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.buckets import get_tight_bucket
from jaxkv.runtime.sharding import adapt_layout, make_mesh
from jaxkv.storage.files import reserve_empty_directory

_DEFAULT_ENGINE_BATCH = 8


class LM:
    """Weights, tokenizer and sampling defaults. `jaxkv.load` creates it, and describes the options."""

    def __init__(
        self,
        config: ModelConfig,
        variables: Variables,
        tokenizer: Tokenizer | None = None,
        defaults: Settings | None = None,
        **options: Unpack[LoadOptionsKwargs],
    ) -> None:
        self.options = parse_table(LoadOptions, options, "load")
        config = config.select_rope_factors(self.options.context)
        self.config, self.tokenizer, self.defaults = config, tokenizer, defaults or Settings()
        self.options.check_config(config)
        mesh = make_mesh(self.options.mesh) if self.options.mesh else None
        kernels = select_kernels(self.options.attention, Workload.for_inference(config, self.options), mesh)
        self.model = Decoder(config, Backend(mesh=mesh, kernels=kernels))
        self._streaming_model = Decoder(config, Backend(mesh=mesh, kernels=kernels, streams_matmuls=True))
        self.variables = place_variables(config, self.options, mesh, variables)
        self.weight_bytes = sum(weight.nbytes for weight in jax.tree.leaves(self.variables))
        layout = cache_layout(config, 1, 1, self.options.kv_dtype)
        if layout.is_quantized and config.has_grouped_attention:
            self.variables = add_smoothing_statistics(
                CompiledFunctionCache(self._streaming_model, self.variables), tokenizer, layout
            )
        self.functions = CompiledFunctionCache(self._streaming_model, self.variables)
        self.compressor = (
            Compressor(self.functions, tokenizer, self.options) if self.options.kv_budget else None
        )
        self.cache_pool = CachePool(self.model.backend)
        self.max_length = self.options.get_max_length(config.max_context)
        self.stats: Stats | None = None  # of the latest call
        self.exact_checkpoint: Checkpoint | None = None  # set if this device rounded its weights to float16
        self._speculative_functions = weakref.WeakKeyDictionary[LM, CompiledFunctionCache]()

    @overload
    def generate(
        self, prompts: BatchItem | Sequence[BatchItem], *, n: int, **settings: Unpack[GenerateKwargs]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompts: list[PromptTable], **settings: Unpack[GenerateKwargs]
    ) -> list[Completion]: ...
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompts: str | Sequence[int] | Sequence[Message], **settings: Unpack[GenerateKwargs]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompts: Sequence[BatchItem], **settings: Unpack[GenerateKwargs]
    ) -> list[Completion]: ...
    @overload  # the result depends on the array's number of dimensions
    def generate(self, prompts: np.ndarray | jax.Array, **settings: Unpack[GenerateKwargs]) -> Any: ...

    def generate(
        self, prompts: Any, *, n: int | None = None, **settings: Unpack[GenerateKwargs]
    ) -> Completion | list[Completion]:
        """The completion of a prompt (text, token ids or chat messages), or a list of them for a list.

        A prompt in a list may be a dict of `"prompt"` and settings for that prompt alone.

        Args:
            settings: The fields of `Settings`, and the following. `seed` may be a list, one for each prompt.
            n: Return a list with this many samples of each prompt in turn, which share its prefill.
            logprobs: Report each token's log-probability, and those of this many most probable tokens.
            chat: Treat text as a user message, and apply the model's chat template.
            tools: JSON schemas or functions, for the chat template.
            chat_template_kwargs: Other variables of the chat template, such as `enable_thinking`.
            use_cache: False recomputes the whole sequence at every step, as a reference.
            prefix: From `LM.prefix`. Prompts that start with its tokens skip their prefill.
            draft: Speculative decoding, by prompt "lookup" or with a smaller `LM`. The output is the same.
        """
        batch = prompts if is_batch(prompts) else [prompts]
        completions = list(self.completions(batch, n=n, **settings))
        has_n = n or (isinstance(prompts, Mapping) and prompts.get("n"))
        return completions if batch is prompts or has_n else completions[0]

    def completions(
        self, prompts: Sequence[BatchItem], *, n: int | None = None, **settings: Unpack[GenerateKwargs]
    ) -> Iterator[Completion]:
        """As `generate` on a list, yielding each completion in order as soon as it is ready."""
        if isinstance(prompts, str | Mapping):
            raise JaxkvError("completions takes a list of prompts: for one, use generate or stream")
        return generate_completions(*parse_call(self, prompts, True, n=n, **settings))

    def stream(self, prompt: Prompt, **settings: Unpack[GenerateKwargs]) -> Iterator[str]:
        """The text of `generate(prompt)`, as text deltas."""
        if self.tokenizer is None:
            raise JaxkvError("this model has no tokenizer, so it has no text to stream: use generate")
        return stream_text(*parse_call(self, [prompt], **settings))

    @overload
    def score(  # type: ignore[overload-overlap]
        self, contexts: Prompt, continuations: str | Sequence[int], **options: Unpack[ScoreKwargs]
    ) -> Score: ...
    @overload
    def score(
        self,
        contexts: Prompt | Sequence[Prompt],
        continuations: Sequence[Continuation],
        **options: Unpack[ScoreKwargs],
    ) -> list[Score]: ...
    @overload  # the result depends on the array's number of dimensions
    def score(
        self,
        contexts: Prompt | Sequence[Prompt],
        continuations: np.ndarray | jax.Array,
        **options: Unpack[ScoreKwargs],
    ) -> Any: ...

    def score(self, contexts: Any, continuations: Any, **options: Unpack[ScoreKwargs]) -> Score | list[Score]:
        """The log-probability of a continuation (text or token ids) after a context, or a list for a list.

        Args:
            contexts: A prompt, or a list with one for each continuation. A shared one is computed once.
            options: `prefix`, `chat`, `tools` and `chat_template_kwargs`, as for `generate`.
        """
        return score_continuations(self, contexts, continuations, **options)

    def conversation(self, system: str | None = None, **settings: Unpack[GenerateKwargs]) -> Conversation:
        """A chat that keeps its cache between turns. `settings` are each turn's defaults."""
        return Conversation(self, system, **settings)

    def engine(
        self, max_batch: int | None = None, context: int | None = None, **options: Unpack[EngineKwargs]
    ) -> Engine:
        """An engine with its own cache, for requests that arrive while others run.

        Args:
            max_batch: The most requests that run at once. By default the model's option, or 8.
            context: The most tokens in a request. By default the model's option, or 4,096.
            options: `use_cache`, `prefix` and `draft`, as for `generate`.
        """
        check_option_names("engine option", options, EngineKwargs)
        validate_value("max_batch", max_batch, BatchSize | None)
        if (validate_value("context", context, TokenCount | None) or 0) > self.max_length:
            raise JaxkvError(
                f"context ({context}) exceeds this model's maximum length of {self.max_length}"
                + self.config.context_hint
            )
        context = min(context or self.options.context or DEFAULT_CAPACITY, self.max_length)
        config = EngineConfig(self, **options)
        max_lengths = [context] * (max_batch or self.options.max_batch or _DEFAULT_ENGINE_BATCH)
        return Engine(config, config.plan_cache(max_lengths, max_batch, context))

    def prefix(self, prompt: Prompt, draft: "LM | None" = None) -> Prefix:
        """The keys and values of `prompt`, for any number of calls of `generate` with `prefix=`.

        If it fills a `kv_budget`, it is compressed, and has `kept_positions`.
        """
        if (self.compressor or self.config.deltanet_layers) and get_chat_messages(prompt, chat=False):
            # Such a prefix must match whole, and another message will replace the generation prompt.
            prompt = encode_history(prompt, self.tokenizer, self.config.vocab_size, self.max_length, {})
        ids = self._encode_within(prompt, None, self.max_length)
        if self.compressor and self.options.requires_eviction(len(ids) + 1):
            layout = EngineConfig(self, draft=draft).plan_cache([len(ids) + 1])
            if layout.is_budgeted:
                return self.compressor.compress(ids, layout)
        # Prefill caches all of a prompt but its last token, so one is appended.
        config, requests = parse_call(
            self, [np.pad(ids, (0, 1))], max_new_tokens=0, draft=draft, ignore_unsupported=True
        )
        with contextlib.closing(create_engine(config, requests)) as engine:
            list(run_requests(engine, requests, is_streaming=False))
            return engine.runner.extract_prefix(0)

    def logits(self, prompt: Prompt, use_cache: bool | None = None) -> Float[np.ndarray, "tokens vocabulary"]:
        """The logits after each token.

        Args:
            use_cache: Compute them through the cache, so that `kv_dtype` and `kv_budget` have their effect.
                By default true if either is set. Otherwise they come from one uncached pass.
        """
        ids = self._encode_within(prompt, 0, self.config.max_context)
        length = self.options.limit_capacity(get_tight_bucket(len(ids), 32), len(ids))
        if (self.options.kv_dtype or self.options.kv_budget) if use_cache is None else use_cache:
            layout = self.get_cache_layout(self.options.mesh_shape.pad_batch_size(1), length)
            check_cache_fits(layout, self.options.mesh_shape, self.weight_bytes)
            logits = compute_cached_logits(self.functions, layout, ids)
        else:
            padded = np.pad(ids, (0, length - len(ids)))[None]
            logits = np.asarray(self.functions(_compute_uncached_logits, None, padded))[0, : len(ids)]
        if not np.isfinite(logits).all():
            raise create_not_finite_error(self.config.dtype)
        return logits

    def encode(
        self,
        prompt: Prompt,
        chat: bool = False,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> np.ndarray:
        """The token ids that `generate` would pass to the model."""
        return encode_prompt(
            prompt,
            self.tokenizer,
            self.config.vocab_size,
            chat=chat,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )

    def get_cache_layout(self, batch: int, context: int) -> CacheLayout:
        """This model's cache for `batch` sequences of `context` tokens, without pages."""
        layout = cache_layout(self.config, batch, context, self.options.kv_dtype)
        if self.compressor and self.options.requires_eviction(context):
            layout = dataclasses.replace(layout, layers=self.compressor.layers)
        return adapt_layout(layout, self.model.backend.merges_heads, self.options.mesh_shape)

    def with_options(self, **options: Unpack[LoadOptionsKwargs]) -> "LM":
        """The same weights under other options of `jaxkv.load`, such as another `kv_dtype`."""
        if options.get("weights", self.options.weights) is None:
            self.require_full_weights("run")
        inherited = vars(self.options) | ({} if options.get("kv_budget", True) else {"eviction": None})
        merged: Any = inherited | options
        lm = LM(self.config, self.variables, self.tokenizer, self.defaults, **merged)
        lm.exact_checkpoint = self.exact_checkpoint
        return lm

    def extend_context(self, context: int | None) -> "LM":
        """This model, or a copy with LongRoPE's long factors if sequences of `context` tokens need them."""
        validate_value("context", context, int | None)
        is_extended = self.config.select_rope_factors(context).max_context > self.config.max_context
        return self.with_options(context=context) if is_extended else self

    def save(self, folder: Source) -> None:
        """Write a jaxkv model directory, which must be new or empty."""
        self.require_full_weights("save")
        directory, checkpoint = expand_path(folder), self.exact_checkpoint
        with reserve_empty_directory(directory):
            config = checkpoint.config if checkpoint else self.config
            variables = (
                checkpoint.read_variables(config.dtype, lambda _, array: array)
                if checkpoint
                else self.get_stored_variables()
            )
            write_model_directory(directory, config, variables, self.tokenizer, self.defaults)

    def get_stored_variables(self) -> Variables:
        """The weights under their stored names. In `variables`, QKV and gate/up are fused."""
        return split_weights(self.config, self.variables)

    def require_full_weights(self, action: str) -> None:
        if self.options.weights:
            raise JaxkvError(
                f"the weights were quantized while loading: to {action} the model in full precision, "
                'load it without weights="int8"'
            )

    def get_speculative_functions(self, draft: LoadedModel) -> CompiledFunctionCache:
        """The compiled functions of this model paired with a draft model."""
        assert isinstance(draft, LM)
        if draft in self._speculative_functions:
            return self._speculative_functions[draft]
        # Models of one family can pad the same vocabulary to different sizes.
        if draft.config.vocab_size != self.config.vocab_size and not have_same_vocabulary(
            self.tokenizer, draft.tokenizer
        ):
            raise JaxkvError(
                f"the draft model has {draft.config.vocab_size} token ids and this one "
                f"{self.config.vocab_size}: they must share a vocabulary"
            )
        if draft.options.mesh != self.options.mesh:
            raise JaxkvError("the draft model must be loaded on the same mesh")
        pair = SpeculativePair(self._streaming_model, draft._streaming_model)
        self._speculative_functions[draft] = CompiledFunctionCache(pair, (self.variables, draft.variables))
        return self._speculative_functions[draft]

    def _encode_within(self, prompt: Prompt, new_token_count: int | None, capacity: int) -> np.ndarray:
        ids = encode_prompt(prompt, self.tokenizer, self.config.vocab_size, capacity)
        check_length(len(ids), new_token_count, capacity, self.config)
        return ids


def _compute_uncached_logits(
    model: Decoder, variables: Variables, cache: None, tokens: jax.Array
) -> jax.Array:
    return model.apply(variables, tokens)
