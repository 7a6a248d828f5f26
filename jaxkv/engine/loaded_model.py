"""What the engine requires of a loaded model. `jaxkv.LM` implements it."""

from typing import Protocol, runtime_checkable

from jaxkv.config.cache_layout import CacheLayout
from jaxkv.config.generation import Settings
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.model import ModelConfig
from jaxkv.data.tokenizers import Tokenizer
from jaxkv.engine.cache_pool import CachePool
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.engine.eviction.compressor import Compressor
from jaxkv.engine.stats import Stats


@runtime_checkable
class LoadedModel(Protocol):
    config: ModelConfig
    options: LoadOptions
    defaults: Settings
    tokenizer: Tokenizer | None
    functions: CompiledFunctionCache
    cache_pool: CachePool
    compressor: Compressor | None
    weight_bytes: int
    max_length: int
    stats: Stats | None

    def get_cache_layout(self, batch: int, context: int) -> CacheLayout: ...

    def get_speculative_functions(self, draft: "LoadedModel") -> CompiledFunctionCache: ...
