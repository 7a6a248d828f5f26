"""Compares variants of a finished model that are converted to fewer KV heads or to a latent cache."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from jaxkv.comparison.evaluation_set import EvaluationSet
from jaxkv.comparison.model_experiment import ModelExperiment, create_weight_preserving_variant, load_model
from jaxkv.comparison.store import Store
from jaxkv.comparison.variants import Overrides, Variant
from jaxkv.config.conversion import ConversionConfig, ConversionTarget
from jaxkv.config.sources import MODEL_CONFIG_FILE, Source
from jaxkv.config.validation import Table, parse_table, to_table
from jaxkv.conversion.converter import Converter
from jaxkv.conversion.targets import create_target_config, validate_target
from jaxkv.data.reader import Data
from jaxkv.errors import JaxkvError
from jaxkv.lm import LM
from jaxkv.loading import load
from jaxkv.reporting.logs import logger
from jaxkv.storage.filesystem import path_exists
from jaxkv.storage.hashing import hash_arrays, hash_json

SIZE_SETTINGS = ("kv_heads", "num_kv_heads", "kv_rank")
_METHOD_SETTINGS = ("method", "steps", "learning_rate", "batch", "seed")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConversionExperiment(ModelExperiment):
    """Converts the model once for each target and method, and stores the results under `models/`."""

    converter: Converter

    @functools.cached_property
    def identity(self) -> Table:
        calibration_hash = hash_arrays([self.converter.data.train_sequences])
        return to_table(self.converter.config) | super().identity | {"calibration data": calibration_hash}

    def describe_optimizer(self, variants: Sequence[Variant]) -> Table | None:
        config = to_table(self.converter.config)
        if not config["steps"] and not any(variant.weights_key.get("steps") for variant in variants):
            return None
        return {"optimizer": "adamw"} | {name: config[name] for name in _METHOD_SETTINGS if name != "method"}

    def describe_loss(self) -> str:
        config = self.converter.config
        training = f"{config.steps:,} steps of distillation" if config.steps else "no training"
        return (
            f"{super().describe_loss()} Unless a variant's settings differ, it was converted by the "
            f"{config.method} method, with {training}. Calibration used other sequences than the loss."
        )

    def is_converted(self, overrides: Overrides) -> bool:
        if overrides.get("kv_rank"):  # it may still be "auto"
            return True
        target = _get_target(overrides)
        return target is not None and target.kv_heads != self.config.num_kv_heads

    def create_variant(self, overrides: Overrides) -> Variant:
        if (target := _get_target(overrides)) is None:
            return super().create_variant({k: v for k, v in overrides.items() if k != "kv_rank"})
        if "model" in overrides and self._register_model(overrides["model"]) != self.fingerprint:  # type: ignore[arg-type]
            raise JaxkvError("only the first model can be converted: run `jaxkv convert` on the others")
        shared = to_table(self.converter.config)
        changes = {x: overrides[x] for x in _METHOD_SETTINGS if overrides.get(x, shared[x]) != shared[x]}
        validate_target(self.lm, target, dataclasses.replace(self.converter.config, **changes).method)  # type: ignore[arg-type]
        assert target.sizes is not None
        excluded = (*SIZE_SETTINGS, *_METHOD_SETTINGS, "rope_head_dim", "model")
        variant = create_weight_preserving_variant(
            create_target_config(self.config, target, target.sizes),
            {name: value for name, value in overrides.items() if name not in excluded},
        )
        overrides = {name: value for name, value in overrides.items() if name != "model"}
        return dataclasses.replace(variant, overrides=overrides, weights_key=changes)

    def load_weights(self, variant: Variant, store: Store) -> LM:
        if not self.is_converted(variant.overrides):
            return super().load_weights(variant, store)
        (directory,), target = self.list_model_directories(variant, store), _get_target(variant.overrides)
        if target and not path_exists(directory / MODEL_CONFIG_FILE):
            if self.progress:
                logger.info(f"converting to {target.size_name}={target.sizes}")
            converter = self.converter
            if variant.weights_key:
                config = dataclasses.replace(converter.config, **variant.weights_key)
                converter = dataclasses.replace(converter, config=config)
            converter.convert_model(target, directory)
        return load(directory, dtype=self.lm.config.dtype, **to_table(self.lm.options))

    def list_model_directories(self, variant: Variant, store: Store) -> list[Path]:
        if not (target := _get_target(variant.overrides)) or not self.is_converted(variant.overrides):
            return []
        sizes = "-".join(map(str, target.sizes)) if isinstance(target.sizes, tuple) else target.sizes
        name = f"{'rank' if target.is_latent else 'kv'}{sizes}"
        if variant.weights_key or target.rope_head_dim:
            name += f"-{hash_json([variant.weights_key, target.rope_head_dim])[:10]}"
        return [store.locate(f"models/{name}")]


def create_conversion_experiment(
    model: LM | Source, data: Data | None, progress: bool, settings: Table
) -> ConversionExperiment:
    table = dict(settings)
    val_data, dtype = table.pop("val_data", None), table.pop("dtype", None)
    conversion_config = parse_table(ConversionConfig, table, "convert")
    lm, config = load_model(model, dtype, conversion_config.context)
    converter = Converter.from_model(lm, data, val_data, conversion_config, progress)
    evaluation_set = EvaluationSet(converter.data.val_sequences, converter.data.val_lengths)
    return ConversionExperiment.from_model(
        model, lm, config, evaluation_set, dtype=dtype, progress=progress, converter=converter
    )


def _get_target(overrides: Overrides) -> ConversionTarget | None:
    """None if the variant sets no size. A `kv_rank` of 0 keeps the model's keys and values."""
    table: Table = {
        "kv_heads": overrides.get("kv_heads", overrides.get("num_kv_heads")),
        "kv_rank": overrides.get("kv_rank") or None,
    }
    if all(value is None for value in table.values()):
        return None
    return ConversionTarget(**table, rope_head_dim=overrides.get("rope_head_dim"))  # type: ignore[arg-type]
