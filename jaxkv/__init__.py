"""A JAX/Flax decoder with a static KV cache, and a sizer for that cache.

Names are imported on first use, so `import jaxkv` and the sizer never import JAX.
"""

import importlib
from typing import TYPE_CHECKING

_MODULES = {
    "bench": "benchmarking.api",
    "KVCache": "cache",
    "allocate": "cache",
    "compare": "comparison.api",
    "cache_layout": "config.cache_layout",
    "read_config": "config.files",
    "Settings": "config.generation",
    "ModelConfig": "config.model",
    "RopeConfig": "config.model",
    "TrainConfig": "config.training",
    "convert": "conversion.api",
    "export": "conversion.export",
    "Completion": "engine.completion",
    "Conversation": "engine.conversation",
    "Engine": "engine.core",
    "Scorer": "engine.eviction.scorers",
    "register_scorer": "engine.eviction.scorers",
    "Score": "engine.scoring",
    "JaxkvError": "errors",
    "evaluate": "evaluation.api",
    "evaluate_recall": "evaluation.recall",
    "RecallEvaluation": "evaluation.recall_results",
    "LM": "lm",
    "Attention": "layers.attention_base",
    "register_attention": "config.attention_registry",
    "load": "loading",
    "random_model": "loading",
    "Decoder": "model",
    "cache_size": "sizer",
    "device_fit": "sizer",
    "train": "training.api",
    "launch_ui": "ui",
}

if TYPE_CHECKING:
    from jaxkv.benchmarking.api import bench as bench
    from jaxkv.cache import KVCache as KVCache
    from jaxkv.cache import allocate as allocate
    from jaxkv.comparison.api import compare as compare
    from jaxkv.config.attention_registry import register_attention as register_attention
    from jaxkv.config.cache_layout import cache_layout as cache_layout
    from jaxkv.config.files import read_config as read_config
    from jaxkv.config.generation import Settings as Settings
    from jaxkv.config.layer_spec import RopeConfig as RopeConfig
    from jaxkv.config.model import ModelConfig as ModelConfig
    from jaxkv.config.training import TrainConfig as TrainConfig
    from jaxkv.conversion.api import convert as convert
    from jaxkv.conversion.export import export as export
    from jaxkv.engine.completion import Completion as Completion
    from jaxkv.engine.conversation import Conversation as Conversation
    from jaxkv.engine.core import Engine as Engine
    from jaxkv.engine.eviction.scorers import Scorer as Scorer
    from jaxkv.engine.eviction.scorers import register_scorer as register_scorer
    from jaxkv.engine.scoring import Score as Score
    from jaxkv.errors import JaxkvError as JaxkvError
    from jaxkv.evaluation.api import evaluate as evaluate
    from jaxkv.evaluation.recall import evaluate_recall as evaluate_recall
    from jaxkv.evaluation.recall_results import RecallEvaluation as RecallEvaluation
    from jaxkv.layers.attention_base import Attention as Attention
    from jaxkv.lm import LM as LM
    from jaxkv.loading import load as load
    from jaxkv.loading import random_model as random_model
    from jaxkv.model import Decoder as Decoder
    from jaxkv.sizer import cache_size as cache_size
    from jaxkv.sizer import device_fit as device_fit
    from jaxkv.training.api import train as train
    from jaxkv.ui import launch_ui as launch_ui
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'jaxkv' has no attribute {name!r}")
        return getattr(importlib.import_module(f"jaxkv.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
