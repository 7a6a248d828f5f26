"""Names the variants of a comparison, as in "GQA-4 int8"."""

import collections
import dataclasses
from collections.abc import Sequence

from jaxkv.comparison.variants import Variant, format_settings, format_value
from jaxkv.config.units import format_bytes
from jaxkv.config.validation import to_list
from jaxkv.engine.eviction.scorers import DEFAULT_SCORER
from jaxkv.errors import JaxkvError, create_unknown_name_error

# `_create_label` shows these in its own way, or they follow from the byte budget.
_LABELED_SETTINGS = {
    *("kv_heads", "num_kv_heads", "kv_lora_rank", "kv_rank", "rope_head_dim", "kv_share", "attention_kind"),
    *("kv_dtype", "window", "kv_budget", "eviction", "model", "cache_bytes"),
}


def assign_names(variants: Sequence[Variant], names: Sequence[str] | None) -> list[Variant]:
    """`variants` with `names`, or else with labels. Equal labels get the settings in which they differ."""
    if names is not None and len(to_list(names)) != len(variants):
        raise JaxkvError(f"names must have one name for each variant ({len(variants)}), not {names!r}")
    has_several_budgets = len({variant.overrides.get("cache_bytes") for variant in variants} - {None}) > 1
    labels = [str(x).strip() for x in to_list(names)] or [
        _create_label(x, has_several_budgets) for x in variants
    ]
    groups = collections.defaultdict(list)
    for label, variant in zip(labels, variants, strict=True):
        groups[label].append(variant.overrides)
    named: dict[str, Variant] = {}
    for label, variant in zip(labels, variants, strict=True):
        differing = {k: v for k, v in variant.overrides.items() if any(x.get(k) != v for x in groups[label])}
        name = label if names else f"{label} {format_settings(differing)}".strip()
        if not name or not name.isprintable():
            raise JaxkvError(f"a variant's name must be one line of text, not {name!r}")
        if name in named:
            raise JaxkvError(f"the variant {name} is given twice")
        named[name] = dataclasses.replace(variant, name=name)
    return list(named.values())


def find_baseline(variants: Sequence[Variant], baseline: str | int) -> int:
    """The index of the variant with this name, these settings or this index."""
    names = [variant.name for variant in variants]
    settings = [format_settings(variant.overrides) for variant in variants]
    indices = [str(index) for index in range(len(variants))]
    for keys in (names, settings, indices) if isinstance(baseline, str) else (indices,):
        if str(baseline) in keys:
            return keys.index(str(baseline))
    raise create_unknown_name_error("baseline", baseline, names)


def _create_label(variant: Variant, shows_budget: bool) -> str:
    config, overrides = variant.config, variant.overrides
    if "name" in overrides:
        return str(overrides["name"])
    # GQA-4 has four KV heads (Ainslie et al., 2023), and CLA-2 shares them in pairs of layers.
    heads = {1: "MQA", config.num_heads: "MHA"}.get(config.num_kv_heads)  # type: ignore[arg-type]
    kind = "MLA" if config.kv_lora_rank else heads or f"GQA-{format_value(config.num_kv_heads)}"
    hidden = _LABELED_SETTINGS | ({"head_dim"} if "cache_bytes" in overrides else set())
    parts = [
        overrides.get("model") or config.attention_kind or kind,
        config.kv_share and f"CLA-{config.kv_share}",
        overrides.get("window") and f"window={config.window}",
        variant.kv_dtype,
        variant.kv_budget and f"{variant.eviction or DEFAULT_SCORER}-{variant.kv_budget}",
        format_settings({name: value for name, value in overrides.items() if name not in hidden}),
        shows_budget and "cache_bytes" in overrides and format_bytes(int(str(overrides["cache_bytes"]))),
    ]
    return " ".join(map(str, filter(None, parts)))
