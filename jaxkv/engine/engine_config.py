"""How an engine decodes: with or without a cache, a saved prefix and speculative decoding."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, TypedDict

from jaxkv.config.cache_layout import CacheLayout, cache_layout
from jaxkv.decode import decode
from jaxkv.engine.cache_planner import plan_cache, plan_uncached_shape
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.engine.loaded_model import LoadedModel
from jaxkv.engine.model_runner import DecodeLoop
from jaxkv.engine.prefix_cache import Prefix
from jaxkv.engine.speculative import decode_with_draft, decode_with_lookup
from jaxkv.errors import JaxkvError

type Draft = LoadedModel | Literal["lookup"] | None


class EngineKwargs(TypedDict, total=False):
    """`EngineConfig` as keyword arguments."""

    use_cache: bool
    prefix: Prefix | None
    draft: Draft


@dataclasses.dataclass(frozen=True)
class EngineConfig:
    lm: LoadedModel
    use_cache: bool = True
    prefix: Prefix | None = None
    draft: Draft = None

    def __post_init__(self) -> None:
        if not self.use_cache and (self.prefix or self.draft):
            raise JaxkvError("prefix and draft need use_cache=True")
        if self.draft not in (None, "lookup") and self.draft_model is None:
            raise JaxkvError(f'draft must be "lookup" or a loaded model, not {self.draft!r}')
        if self.draft_model and (self.lm.compressor or self.draft_model.compressor):
            raise JaxkvError('a draft model cannot be combined with a kv_budget: use draft="lookup"')
        functions = self.functions  # validates the draft model
        if self.prefix is not None and getattr(self.prefix, "functions", None) is not functions:
            raise JaxkvError("prefix must come from this model's `prefix` method, with the same draft model")

    @property
    def draft_model(self) -> LoadedModel | None:
        return self.draft if isinstance(self.draft, LoadedModel) else None

    @property
    def functions(self) -> CompiledFunctionCache:
        return self.lm.get_speculative_functions(draft) if (draft := self.draft_model) else self.lm.functions

    @property
    def decode_loop(self) -> DecodeLoop:
        return decode_with_draft if self.draft_model else decode_with_lookup if self.draft else decode

    def plan_cache(
        self,
        max_lengths: Sequence[int],
        max_batch: int | None = None,
        context: int | None = None,
        max_prompt_length: int | None = None,
    ) -> CacheLayout:
        """The layout for requests of these `max_lengths`. `max_batch` and `context` override the options."""
        lm, draft = self.lm, self.draft_model
        options = lm.options
        if max_batch or context:
            options = dataclasses.replace(
                options, max_batch=max_batch or options.max_batch, context=context or options.context
            )

        def create_layout(batch_size: int, context: int) -> CacheLayout:
            layout = lm.get_cache_layout(batch_size, context)
            # A ring buffer could not undo rejected draft tokens, so the draft's windows are only masks.
            draft_layers = draft.get_cache_layout(batch_size, context).layers if draft else ()
            draft_layers = tuple(dataclasses.replace(layer, window=None) for layer in draft_layers)
            return dataclasses.replace(layout, layers=layout.layers + draft_layers)

        if not self.use_cache:  # the layout then only gives the shape of the token buffer
            return cache_layout(
                lm.config, *plan_uncached_shape(max_lengths, options, context or lm.max_length)
            )
        weight_bytes = lm.weight_bytes + (draft.weight_bytes if draft else 0)
        max_context = options.limit_capacity(lm.config.max_context, max(max_lengths))
        max_prompt_length = max_prompt_length or max(max_lengths)
        return plan_cache(create_layout, max_lengths, options, max_context, weight_bytes, max_prompt_length)
