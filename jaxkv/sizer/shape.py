"""The dimensions of a model that determine its cache size, independent of the config's format."""

import dataclasses
from collections.abc import Sequence

from jaxkv.config.cache_layout import LayerShape, RecurrentShape, get_layer_shapes
from jaxkv.config.layer_spec import RopeConfig
from jaxkv.config.model import ModelConfig
from jaxkv.errors import JaxkvError

UNNAMED_MODEL = "The model"


@dataclasses.dataclass(frozen=True)
class LatentShape(LayerShape):
    """The cache of multi-head latent attention (MLA): one vector per token, shared by all heads."""


@dataclasses.dataclass(frozen=True)
class IndexKeyShape(LayerShape):
    """The indexer's keys, by which sparse attention selects tokens."""

    tokens_per_key: int = 1

    def count_slots(self, context: int) -> int:
        return -(-context // self.tokens_per_key)


@dataclasses.dataclass(frozen=True)
class ModelShape:
    name: str
    layers: tuple[tuple[LayerShape, ...], ...]  # each layer's caches; none if it reuses KV or is recurrent
    heads: int | None = None  # query heads
    dtype: str | None = None
    max_context: int | None = None
    config: ModelConfig | None = None  # set if jaxkv can run the model; gives the weights' size
    notes: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, config: ModelConfig, name: str) -> "ModelShape":
        shape_class = LatentShape if config.kv_lora_rank else LayerShape
        caches = (shape_class(*dataclasses.astuple(x)) for x in get_layer_shapes(config) if x.kv_heads)
        layers = tuple(() if x.reuses_kv or x.is_recurrent else (next(caches),) for x in config.layer_specs)
        max_context = config.select_rope_factors(config.rope.extended_context).max_context
        return cls(name, layers, config.num_heads, config.dtype, max_context, config)

    @property
    def caches(self) -> tuple[LayerShape, ...]:
        return tuple(cache for layer in self.layers for cache in layer)

    @property
    def states(self) -> tuple[RecurrentShape, ...]:
        """The recurrent layers' states, which are known only if jaxkv can run the model."""
        shapes = get_layer_shapes(self.config) if self.config else ()
        return tuple(shape for shape in shapes if isinstance(shape, RecurrentShape))

    @property
    def has_latents(self) -> bool:
        return any(isinstance(cache, LatentShape) for cache in self.caches)

    @property
    def kv_heads(self) -> int | None:
        """The number of KV heads, or None if layers differ in it or cache latents."""
        counts = self._list_kv_head_counts()
        return counts[0] if len(counts) == 1 and not self.has_latents else None

    @property
    def head_dim(self) -> int | None:
        """The channels of each head, or None if the caches differ in them or hold latents."""
        if self.config and not self.has_latents and not self.config.global_head_dim:
            return self.config.head_dim
        caches = (cache for cache in self.caches if not isinstance(cache, IndexKeyShape))
        sizes = {size for cache in caches for size in (cache.key_dim, cache.value_dim)}
        return sizes.pop() if len(sizes) == 1 else None

    def override(
        self,
        layers: int | None = None,
        heads: int | None = None,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        window: int | None = None,
    ) -> "ModelShape":
        """A copy with these dimensions. `window` applies to the sliding-window layers, or else to all."""
        if (kv_heads or head_dim) and self.has_latents:
            raise JaxkvError(f"kv_heads and head_dim do not apply: {self.name} caches latents (MLA)")
        heads = heads or self.heads
        for count in [kv_heads] if kv_heads else self._list_kv_head_counts():
            if heads and heads % count:
                raise JaxkvError(f"kv_heads ({count}) must divide the query heads ({heads})")
        has_window = any(cache.window for cache in self.caches)
        if config := self.config:
            if self.has_latents and config.num_kv_heads == config.num_heads:
                kv_heads = heads  # the latent still expands to every query head
            config = config.replace(
                num_heads=heads,
                num_kv_heads=kv_heads or config.num_kv_heads,
                head_dim=head_dim or config.head_dim,
                global_head_dim=None if head_dim else config.global_head_dim,
                rope=RopeConfig() if head_dim else config.rope,  # LongRoPE has a factor for each channel pair
                window=window or config.window,
                global_layers=() if window and not has_window else config.global_layers,
            )
            config = self._repeat_config_layers(config, layers)
            return dataclasses.replace(
                self, layers=self.from_config(config, self.name).layers, heads=heads, config=config
            )

        replacements = {
            cache: dataclasses.replace(
                cache,
                kv_heads=kv_heads or cache.kv_heads,
                key_dim=head_dim or cache.key_dim,
                value_dim=head_dim or cache.value_dim,
                window=(window or cache.window) if cache.window or not has_window else None,
            )
            for cache in set(self.caches)
            if not isinstance(cache, IndexKeyShape)
        }
        new_layers = tuple(
            tuple(replacements.get(cache, cache) for cache in layer)
            for layer in self._repeat_layers(self.layers, layers)
        )
        if not any(new_layers):
            raise JaxkvError(f"layers is too small: none of {self.name}'s first {layers} has a cache")
        return dataclasses.replace(self, layers=new_layers, heads=heads)

    def _list_kv_head_counts(self) -> list[int]:
        """The distinct KV head counts of the layers that cache no latent."""
        if self.config:
            specs = self.config.layer_specs
            return sorted({x.num_kv_heads for x in specs if not (x.kv_lora_rank or x.is_recurrent)})
        return sorted({cache.kv_heads for cache in self.caches if cache.value_dim})

    def _repeat_config_layers(self, config: ModelConfig, layer_count: int | None) -> ModelConfig:
        """`config` with `layer_count` layers. `kv_share` has its own period, so it is not in the pattern."""
        if config.kv_shared_layers and layer_count not in (None, config.num_layers):
            raise JaxkvError(f"layers cannot be overridden: {self.name} has kv_shared_layers")
        specs = [dataclasses.replace(spec, reuses_kv=False) for spec in config.layer_specs]
        repeated = self._repeat_layers(specs, layer_count)
        if all(spec.is_recurrent for spec in repeated):
            raise JaxkvError(f"layers is too small: none of {self.name}'s first {layer_count} has attention")
        return config.replace(
            num_layers=len(repeated),
            num_kv_heads=[spec.num_kv_heads for spec in repeated],
            kv_lora_rank=[spec.kv_lora_rank for spec in repeated] if config.kv_lora_rank else None,
            global_layers=[index for index, spec in enumerate(repeated) if config.window and not spec.window],
            layers_without_rope=config.layers_without_rope
            and [index for index, spec in enumerate(repeated) if not spec.rope],
            deltanet_layers=[index for index, spec in enumerate(repeated) if spec.is_recurrent],
        )

    def _repeat_layers[T](self, layers: Sequence[T], layer_count: int | None) -> Sequence[T]:
        """The periodic pattern of `layers`, extended or truncated to `layer_count` layers."""
        if layer_count is None or layer_count == len(layers):
            return layers
        for period in range(1, max(len(layers) // 2, 1) + 1):
            if layers[period:] == layers[:-period]:
                return [layers[index % period] for index in range(layer_count)]
        raise JaxkvError(f"layers cannot be overridden: the layers of {self.name} have no repeating pattern")
