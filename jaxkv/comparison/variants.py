"""Creates the variants of a comparison from its axes and overrides."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence, Set

from jaxkv.config.cache_layout import cache_layout
from jaxkv.config.dtypes import parse_kv_dtypes
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.model import DELTANET_SIZE_FIELDS, ModelConfig
from jaxkv.config.training import split_overrides
from jaxkv.config.validation import Table, drop_unset, to_list, to_table
from jaxkv.engine.eviction.scorers import get_scorer_class
from jaxkv.errors import JaxkvError
from jaxkv.sizer import CacheSize, cache_size
from jaxkv.storage.hashing import hash_json

MAX_VARIANTS = 256
# Losses are comparable only over the same tokens, split into the same sequences.
_SHARED_SETTINGS = (
    "tokenizer", "vocab_size", "lines", "text_field", "val_fraction", "val_tokens", "context",
    "synthetic_data",
)  # fmt: skip
_LATENT_SETTINGS = ("kv_lora_rank", "rope_head_dim", "q_lora_rank", "value_head_dim", "latent_norm")
_ATTENTION_SETTINGS = (
    *_LATENT_SETTINGS,
    "kv_share",
    "tie_kv",
    "attention_gate",
    "attention_kind",
    "deltanet_layers",
)

type Overrides = Mapping[str, object]  # values by setting name
type Axes = Mapping[str, object]  # the values to compare, by setting name


@dataclasses.dataclass(frozen=True)
class Variant:
    overrides: Overrides  # as the user gave them, with any value that was matched to a byte budget
    config: ModelConfig
    train_overrides: Table
    kv_dtype: str | None  # None selects the model's dtype
    kv_budget: int | None = None
    eviction: str | None = None
    # What the weights depend on besides `config`: a conversion's own settings, or a model's fingerprint.
    weights_key: Table = dataclasses.field(default_factory=dict)
    name: str = ""

    @property
    def load_options(self) -> Table:
        return {"kv_dtype": self.kv_dtype, "kv_budget": self.kv_budget, "eviction": self.eviction}

    @property
    def fingerprint(self) -> str:
        """Identifies the variant in a stored comparison."""
        eviction = [self.kv_budget, self.eviction] if self.kv_budget else []
        weights = [self.weights_key] if self.weights_key else []
        return hash_json([to_table(self.config), self.train_overrides, self.kv_dtype, *eviction, *weights])

    def get_cache_size(self, context: int) -> CacheSize:
        """Of one sequence."""
        return cache_size(self.config, context=context, kv_dtype=self.kv_dtype, kv_budget=self.kv_budget)


def describe_attention(config: ModelConfig) -> str:
    """The attention settings other than `num_kv_heads`, or "standard" if none is set."""
    return format_settings(drop_unset({x: getattr(config, x) for x in _ATTENTION_SETTINGS})) or "standard"


def format_value(value: object) -> str:
    """A setting's value. A list has no spaces, since spaces separate the settings in a variant's name."""
    return f"[{','.join(map(str, value))}]" if isinstance(value, list | tuple) else str(value)


def format_settings(settings: Overrides) -> str:
    return " ".join(f"{name}={format_value(value)}" for name, value in settings.items())


def expand_axes(axes: Axes, variants: Sequence[Overrides] | None) -> list[Overrides]:
    """The Cartesian product of `variants` and the axes that are not empty."""
    if variants and not all(isinstance(overrides, Mapping) for overrides in variants):
        raise JaxkvError('variants must be a list of overrides, such as [{"kv_heads": 2}, {"window": 64}]')
    factors = [[{name: value} for value in to_list(values)] for name, values in axes.items()]
    product = itertools.product(variants or [{}], *filter(None, factors))
    if len(combinations := list(itertools.islice(product, MAX_VARIANTS + 1))) > MAX_VARIANTS:
        raise JaxkvError(f"the axes and overrides give more than {MAX_VARIANTS} variants")
    return [{name: value for part in parts for name, value in part.items()} for parts in combinations]


def drop_unused_setting(
    all_overrides: Sequence[Overrides], name: str, is_used: Callable[[Overrides], object]
) -> list[Overrides]:
    """Remove the setting `name` where it has no effect, and list variants that then become equal once.

    If no variant uses the setting, it is kept, so that creating a variant reports it.
    """
    if not any(map(is_used, all_overrides)):
        return list(all_overrides)
    result: list[Overrides] = []
    for overrides in all_overrides:
        if name not in overrides or is_used(overrides):
            result.append(overrides)
        elif (remaining := {key: value for key, value in overrides.items() if key != name}) not in result:
            result.append(remaining)
    return result


def list_kv_head_counts(num_heads: int) -> list[int]:
    """KV head counts from MHA to MQA, each the largest proper divisor of the previous one."""
    if num_heads == 1:
        return [1]
    smallest_factor = next(factor for factor in range(2, num_heads + 1) if num_heads % factor == 0)
    return [num_heads, *list_kv_head_counts(num_heads // smallest_factor)]


def create_variant(
    base: ModelConfig, overrides: Overrides, derived_settings: Set[str] = frozenset()
) -> Variant:
    """`base` with `overrides`. The fields in `derived_settings` are derived again."""
    settings: Table = {
        name: value for name, value in overrides.items() if name not in ("name", "cache_bytes")
    }
    if "method" in settings:
        raise JaxkvError("method needs a finished model and a variant that sets kv_heads or kv_rank")
    if "kv_rank" in settings:
        raise JaxkvError("kv_rank converts a finished model: with a config or speed_only, use kv_lora_rank")
    kv_dtype = settings.pop("kv_dtype", None)
    options = LoadOptions(
        kv_budget=settings.pop("kv_budget", None) or None, eviction=settings.pop("eviction", None)
    )
    get_scorer_class(options.eviction)  # raises for an unknown name
    # None or 0 removes an attention setting of `base`. For `latent_norm`, False is a value.
    removed = [x for x in _ATTENTION_SETTINGS if x != "latent_norm" and settings.get(x, 1) in (0, None)]
    model_overrides, train_overrides = split_overrides(settings | dict.fromkeys(removed))
    removed += _LATENT_SETTINGS if "kv_lora_rank" in removed else ()
    removed += DELTANET_SIZE_FIELDS if "deltanet_layers" in removed else ()
    removed += ["attention_gate_bias"] if "attention_gate" in removed else ()
    if settings.get("window", 1) in (0, None):
        # `window_rope` applies only to sliding-window layers, so those get a window of the whole context.
        model_overrides["window"] = base.max_context if base.window_rope else None
    derived_fields = derived_settings & ModelConfig.__dataclass_fields__.keys()
    model_overrides = dict.fromkeys([*derived_fields, *removed]) | model_overrides
    if shared := [name for name in _SHARED_SETTINGS if name in settings]:
        raise JaxkvError(f"variants must share their {shared[0]} for their losses to be comparable")
    kv_dtype = kv_dtype and "/".join(dict.fromkeys(parse_kv_dtypes(kv_dtype)))
    config = base.replace(**model_overrides)
    cache_layout(config, 1, 1, kv_dtype)  # raises if `kv_dtype` does not apply to this cache
    config.check_kv_budget(options.kv_budget)
    return Variant(overrides, config, train_overrides, kv_dtype, options.kv_budget, options.eviction)
