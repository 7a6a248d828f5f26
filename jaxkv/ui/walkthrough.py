"""Greedy decoding one token at a time, with each step run both with and without the KV cache."""

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkv.cache import KVCache, allocate
from jaxkv.decode import step
from jaxkv.engine.prompts import Prompt
from jaxkv.errors import JaxkvError
from jaxkv.lm import LM
from jaxkv.model import Decoder, Variables
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.buckets import get_bucket

MAX_SLOTS = 256  # the cache's heatmap cannot resolve more
_RESERVED_NEW_TOKENS = 32


@dataclasses.dataclass(frozen=True)
class StepResult:
    """The token that one forward pass selected, and the cost of that pass."""

    token: int
    query_length: int
    score_count: int  # attention scores, over all layers and heads
    seconds: float  # excludes compilation


class Walkthrough:
    """One generation, with the history of its cached and uncached steps."""

    def __init__(self, lm: LM, prompt: Prompt) -> None:
        if lm.options.kv_budget:
            raise JaxkvError("the walkthrough shows a full cache: load the model without kv_budget")
        self.lm, self.prompt = lm, prompt
        self.tokens: list[int] = lm.encode(prompt).tolist()
        self.prompt_length = len(self.tokens)
        max_length = min(MAX_SLOTS, lm.options.context or MAX_SLOTS, lm.config.max_context)
        self.capacity = min(get_bucket(self.prompt_length + _RESERVED_NEW_TOKENS), max_length)
        if self.prompt_length >= self.capacity:
            raise JaxkvError(
                f"the prompt has {self.prompt_length} tokens, and the maximum is {self.capacity - 1}"
            )
        self.cache = allocate(lm.get_cache_layout(1, self.capacity))
        self.cached_length = 0
        # One row for each layer that caches keys. NaN marks an empty slot.
        self.key_norms = np.full((len(_list_key_layers(self.cache)), self.capacity), np.nan)
        self.cached_steps: list[StepResult] = []
        self.uncached_steps: list[StepResult] = []

    @property
    def is_finished(self) -> bool:
        reached_eos = bool(self.cached_steps) and self.tokens[-1] in self.lm.defaults.eos_ids
        return reached_eos or len(self.tokens) == self.capacity

    def advance(self) -> None:
        """Generate one token: by prefilling the prompt on the first call, and by a decode step afterwards."""
        if self.is_finished:
            return
        # The uncached pass runs first, so that non-finite logits raise before the cache is donated.
        uncached = self.lm.generate(
            self.tokens, max_new_tokens=1, temperature=0, repetition_penalty=1, stop=(), use_cache=False
        )
        self.uncached_steps.append(self._create_result(uncached.tokens[0], 0, uncached.stats.decode_seconds))

        new_tokens = self.tokens[self.cached_length :]
        padded = np.zeros((1, 1 if self.cached_length else get_bucket(len(new_tokens), 16)), np.int32)
        padded[0, : len(new_tokens)] = new_tokens
        arguments = self.cache, padded, np.array([len(new_tokens)], np.int32)
        compiled_step = self.lm.functions.compile(_run_greedy_step, *arguments)
        start_time = time.perf_counter()
        token, self.cache = jax.block_until_ready(compiled_step(self.lm.variables, *arguments))
        seconds = time.perf_counter() - start_time
        self.cached_steps.append(self._create_result(int(token), self.cached_length, seconds))
        self.key_norms = np.asarray(_compute_key_norms(self.cache, self.lm.model.backend))
        self.cached_length = len(self.tokens)
        self.tokens.append(int(token))

    def _create_result(self, token: int, start_position: int, seconds: float) -> StepResult:
        """The result of a forward pass whose queries are `self.tokens[start_position:]`."""
        kv_lengths = np.arange(start_position, len(self.tokens)) + 1
        scores_per_head = sum(
            np.minimum(kv_lengths, spec.window or self.capacity).sum()
            for spec in self.lm.config.layer_specs
            if not spec.is_recurrent
        )
        return StepResult(token, len(kv_lengths), int(scores_per_head) * self.lm.config.num_heads, seconds)


def _run_greedy_step(
    model: Decoder,
    variables: Variables,
    cache: KVCache,
    tokens: Int[Array, "1 query_length"],
    token_counts: Int[Array, " 1"],
) -> tuple[Int[Array, ""], KVCache]:
    logits, cache = step(model, variables, cache, tokens, token_counts)
    return logits[0, token_counts[0] - 1].argmax(), cache


def _list_key_layers(cache: KVCache) -> list[int]:
    return [index for index, buffers in enumerate(cache.layers) if "keys" in buffers]


@jax.jit(static_argnums=1)
def _compute_key_norms(cache: KVCache, backend: Backend) -> Float[Array, "layers capacity"]:
    """The L2 norm of the cached key or latent in each slot, or NaN for an empty slot."""
    layer_norms = []
    for layer in map(cache.get_layer, _list_key_layers(cache)):
        block = layer.read_block(0, layer.slot_count, backend)
        norms = jnp.sqrt(jnp.square(block.keys.dequantize(jnp.float32)[0]).sum((0, 2)))
        norms = jnp.where(block.positions[0] >= 0, norms, jnp.nan)
        layer_norms.append(jnp.pad(norms, (0, cache.layout.context - len(norms)), constant_values=jnp.nan))
    return jnp.stack(layer_norms)
