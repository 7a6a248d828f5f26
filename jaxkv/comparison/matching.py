"""Resizes variants to one cache size, or to one parameter count."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import cast

from jaxkv.comparison.experiments import Experiment
from jaxkv.comparison.variants import Overrides, Variant, drop_unused_setting, format_settings
from jaxkv.config.cache_layout import SINK_COUNT
from jaxkv.config.units import Quantity, parse_bytes
from jaxkv.errors import JaxkvError
from jaxkv.runtime.buckets import get_bucket

_AUTO = "auto"
_TEXT_SETTINGS = ("attention", "name", "model")  # for these, "auto" is an ordinary value
_RANK_SETTINGS = ("kv_lora_rank", "kv_rank")
_MAX_HEAD_DIM, _MAX_RANK = 1024, 2**14


def create_variants(
    experiment: Experiment, all_overrides: Sequence[Overrides], equal_cache: bool, equal_parameters: bool
) -> list[Variant]:
    """One variant for each of `all_overrides`. The first one's parameter count is that to match.

    Args:
        equal_cache: Give each variant that has no `cache_bytes` the experiment's default budget.
    """
    all_overrides = drop_unused_setting(all_overrides, "method", experiment.is_converted)
    all_overrides = drop_unused_setting(
        all_overrides, "eviction", lambda x: x.get("kv_budget", equal_cache or "cache_bytes" in x)
    )
    if equal_cache and any("cache_bytes" not in overrides for overrides in all_overrides):
        fixed = [experiment.create_variant(x) for x in all_overrides if not _list_free_settings(x)]
        if not fixed:
            raise JaxkvError("every variant's size depends on the byte budget: set cache_bytes")
        budget = experiment.get_default_budget([_count_bytes(experiment, variant) for variant in fixed])
        all_overrides = [{**x, "cache_bytes": x.get("cache_bytes", budget)} for x in all_overrides]
    variants: list[Variant] = []
    for overrides in all_overrides:
        variant = _create_matched_variant(experiment, overrides)
        # If the full cache fits in the byte budget, every `eviction` gives the same variant.
        if "eviction" not in overrides or variant not in variants:
            variants.append(variant)
    if not equal_parameters:
        return variants
    target = variants[0].config.parameters
    # The heads that fill a byte budget can have more weights than the whole first variant.
    if any(
        "cache_bytes" in x.overrides and x.config.replace(mlp_size=1).parameters > target for x in variants
    ):
        target = max(variant.config.parameters for variant in variants)
    return [_match_parameter_count(variant, target) for variant in variants]


def _list_free_settings(overrides: Overrides) -> list[str]:
    """The settings whose value the variant leaves to the byte budget."""
    names = [name for name, value in overrides.items() if value == _AUTO and name not in _TEXT_SETTINGS]
    return names or (["kv_budget"] if overrides.get("eviction") and not overrides.get("kv_budget") else [])


def _count_bytes(experiment: Experiment, variant: Variant) -> int:
    return variant.get_cache_size(experiment.context).allocated_bytes


def _create_matched_variant(experiment: Experiment, overrides: Overrides) -> Variant:
    """The variant with the largest value of its size setting that is within any `cache_bytes`."""
    names = _list_free_settings(overrides)
    if "cache_bytes" not in overrides:
        if names and overrides.get(names[0]) == _AUTO:
            raise JaxkvError(f'{names[0]}=auto needs a byte budget: set equal="cache" or cache_bytes')
        return experiment.create_variant(overrides)
    budget = parse_bytes("cache_bytes", cast(Quantity, overrides["cache_bytes"]))
    overrides = {**overrides, "cache_bytes": budget}
    if len(names) > 1:
        raise JaxkvError(f"only one setting of a variant can be auto, not {' and '.join(names)}")
    if not names:
        variant = experiment.create_variant(overrides)
        names = [experiment.get_size_setting(variant)]
        # A rank is how a variant asks for a latent cache, so it is replaced. Any other explicit size is kept.
        is_explicit = overrides.get(names[0]) is not None and names[0] not in _RANK_SETTINGS
        if is_explicit or _count_bytes(experiment, variant) == budget:
            return variant
    (name,) = names
    if name == "kv_budget":
        full = experiment.create_variant({k: v for k, v in overrides.items() if k not in (name, "eviction")})
        if _count_bytes(experiment, full) <= budget:
            return full

    def count_bytes(value: int) -> int:
        return _count_bytes(experiment, experiment.create_variant({**overrides, name: value}))

    values = _list_values(experiment, overrides, name)
    if not (count := bisect.bisect_right(values, budget, key=count_bytes)):
        raise JaxkvError(
            f"no {name} is small enough to fit the variant {format_settings(overrides)} in its cache_bytes"
            + (f": {name}={values[0]} takes {count_bytes(values[0]):,}" if values else "")
        )
    # A `kv_budget` is rounded down to whole blocks, so the smallest value with these bytes is the true one.
    index = bisect.bisect_left(values, count_bytes(values[count - 1]), hi=count - 1, key=count_bytes)
    return experiment.create_variant({**overrides, name: values[index if name == "kv_budget" else count - 1]})


def _list_values(experiment: Experiment, overrides: Overrides, name: str) -> range:
    config, context = experiment.config, experiment.context
    kv_heads = min(spec.num_kv_heads for spec in config.layer_specs)
    rotary_size = overrides.get("rope_head_dim")
    values = {
        "head_dim": range(2, _MAX_HEAD_DIM + 1, 2),  # RoPE rotates pairs of channels
        "kv_lora_rank": range(1, _MAX_RANK + 1),
        "kv_rank": range(
            1 + (rotary_size if isinstance(rotary_size, int) else 0), 2 * kv_heads * config.head_dim + 1
        ),
        "window": range(1, context + 1),
        "kv_budget": range(2 * SINK_COUNT, context - 1),
    }
    if name not in values:
        raise JaxkvError(f"{name} cannot be auto: choose from {', '.join(values)}")
    return values[name]


def _match_parameter_count(variant: Variant, target: int) -> Variant:
    """`variant` with the hardware-aligned `mlp_size` whose parameter count is nearest to `target`."""
    config = variant.config
    if config.parameters == target or "mlp_size" in variant.overrides:
        return variant
    parameters_per_channel = config.replace(mlp_size=config.mlp_size + 1).parameters - config.parameters
    exact_size = config.mlp_size + (target - config.parameters) / parameters_per_channel
    alignment = min(128, get_bucket(config.mlp_size, 256) // 32)
    if exact_size < 1:
        raise JaxkvError(
            f"no mlp_size is small enough to reduce a variant's {config.parameters:,} parameters to the "
            f"first variant's {target:,}: raise mlp_size, or pass --no-equal-parameters"
        )
    mlp_size = max(1, round(exact_size / alignment)) * alignment
    return dataclasses.replace(variant, config=config.replace(mlp_size=mlp_size))
