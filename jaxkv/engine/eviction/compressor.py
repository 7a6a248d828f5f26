"""Prefills one prompt into a full cache, scores its tokens, and copies those that each head keeps."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxkv.cache import Buffers, KVCache
from jaxkv.config.cache_layout import (
    SINK_COUNT,
    BudgetedShape,
    CacheLayout,
    LayerShape,
    cache_layout,
    get_layer_shapes,
)
from jaxkv.config.kv_budget import apply_budget, get_block_size
from jaxkv.config.load_options import LoadOptions
from jaxkv.data.tokenizers import Tokenizer
from jaxkv.engine.cache_planner import get_prompt_capacity
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.engine.eviction.cached_prompt import CachedPrompt, get_head_counts
from jaxkv.engine.eviction.calibration import load_head_shares
from jaxkv.engine.eviction.scorers import get_scorer_class
from jaxkv.engine.eviction.selection import select_positions
from jaxkv.engine.prefix_cache import Prefix
from jaxkv.errors import JaxkvError
from jaxkv.model import Decoder, Variables
from jaxkv.ops.kv_addressing import to_buffer_order
from jaxkv.runtime.sharding import adapt_layout


@dataclasses.dataclass(frozen=True, eq=False)
class CompressedPrefix(Prefix):
    """A prefix under a `kv_budget`. Its `updates` are the whole buffers of one sequence."""

    slot_positions: tuple[np.ndarray, ...] = dataclasses.field(repr=False)

    @property
    def kept_positions(self) -> list[list[Int[np.ndarray, " kept"]]]:
        """For each layer with a cache and each of its KV heads, the positions that it holds, ascending."""
        return [
            [
                np.sort(head[head >= 0])
                for head in (positions[_get_owners(layer) == index] for index in range(layer.kv_heads))
            ]
            for layer, positions in zip(self.layout.layers, self.slot_positions, strict=True)
        ]


class Compressor:
    def __init__(
        self, functions: CompiledFunctionCache, tokenizer: Tokenizer | None, options: LoadOptions
    ) -> None:
        assert options.kv_budget
        self._budget, self._scorer = options.kv_budget, get_scorer_class(options.eviction)()
        block_size = get_block_size(self._budget, options.mesh_shape.model)
        self.mean_capacity = self._budget // block_size * block_size
        self._functions, self._tokenizer, self._options = functions, tokenizer, options
        self._config = config = functions.model.config
        self._layer_boundaries = np.cumsum(get_head_counts(config))[:-1]

    @functools.cached_property
    def layers(self) -> tuple[LayerShape, ...]:
        """The shapes of the budgeted cache. The first use calibrates the model, unless that is stored."""
        shares = None
        if self._scorer.is_calibrated:
            head_shares = load_head_shares(
                self._functions,
                self._tokenizer,
                self._scorer,
                lambda tokens: self._score_tokens(self._cache_prompt(tokens, None)),
            )
            shares = [x.tolist() for x in np.split(head_shares, self._layer_boundaries)]
        return apply_budget(
            get_layer_shapes(self._config),
            self._budget,
            self._options.get_max_length(self._config.max_context),
            self._options.mesh_shape.model,
            shares,
            self._scorer.pinned_fraction,
        )

    def compress(self, tokens: Int[np.ndarray, " length"], layout: CacheLayout) -> CompressedPrefix:
        """`tokens` as one sequence of the budgeted `layout`. The full cache is freed on return."""
        prompt = self._cache_prompt(tokens, self._options.kv_dtype, layout.context)
        layer_scores = np.split(self._score_tokens(prompt), self._layer_boundaries)
        positions = tuple(map(select_positions, layout.layers, layer_scores))
        target = prompt.cache.replace(layers=(), layout=dataclasses.replace(layout, batch=1))
        updates = self._functions(_gather_tokens, prompt.cache, target, positions, donate=False)
        # As in a ring buffer, only the last token can be removed again.
        return CompressedPrefix(tokens.copy(), updates, layout, self._functions, len(tokens) - 1, positions)

    def _cache_prompt(
        self, tokens: np.ndarray, kv_dtype: str | None, limit: int | None = None
    ) -> CachedPrompt:
        capacity = min(get_prompt_capacity(len(tokens)), limit or self._config.max_context)
        layout = cache_layout(self._config, 1, capacity, kv_dtype).prefill_layout
        layout = adapt_layout(layout, self._functions.model.backend.merges_heads, self._options.mesh_shape)
        return CachedPrompt(self._functions, self._tokenizer, layout, tokens)

    def _score_tokens(self, prompt: CachedPrompt) -> Float[np.ndarray, "heads length"]:
        head_counts, length = get_head_counts(self._config), len(prompt.tokens)
        shape = sum(head_counts), length
        if length <= SINK_COUNT:
            return np.zeros(shape)
        scores = np.asarray(self._scorer.score_tokens(prompt), np.float32)
        if scores.shape not in (shape, shape[1:]):
            raise JaxkvError(
                f"{type(self._scorer).__name__}.score_tokens must return an array of shape {shape} or "
                f"{shape[1:]}, not {scores.shape}"
            )
        # NaN counts as 0: if the model's overflow caused it, the request alone fails in its next step.
        # No later query can attend to a token outside its layer's sliding window.
        windows = np.repeat([x.window or length + 1 for x in get_layer_shapes(self._config)], head_counts)
        return np.where(length - np.arange(length) < windows[:, None], np.nan_to_num(scores), -np.inf)


def _get_owners(layer: LayerShape) -> np.ndarray:
    """The head of each row of `select_positions`."""
    return np.array(layer.owners if isinstance(layer, BudgetedShape) else range(layer.kv_heads))


def _gather_tokens(
    model: Decoder, variables: Variables, source: KVCache, target: KVCache, positions: tuple[Array, ...]
) -> tuple[Buffers, ...]:
    """Buffers of `target`'s layout with the tokens of `source` at `positions`. Nothing is requantized."""
    layers = []
    for index, (shape, slot_positions) in enumerate(zip(target.layout.layers, positions, strict=True)):
        layer = source.get_layer(index)
        capacity, heads = layer.addressing.segment_size, _get_owners(shape)
        copy_count = layer.layout.layers[0].kv_heads // shape.kv_heads  # a mesh can repeat the source's heads
        arrays = {
            name: array[:, copy_count * heads[:, None], jnp.maximum(slot_positions, 0) % capacity]
            for name, array in layer.read_slots(0, capacity, model.backend).items()
        } | {"positions": slot_positions[None, :, :, None]}
        layers.append({k: to_buffer_order(arrays[k], x) for k, x in target.layout.get_buffers(shape).items()})
    return tuple(layers)
