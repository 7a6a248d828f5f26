"""Compares finished models, and variants of them that keep their weights."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from jaxkv.checkpoints.weights import get_weight_shapes
from jaxkv.comparison.evaluation_set import EvaluationSet
from jaxkv.comparison.experiments import Experiment, reject_training
from jaxkv.comparison.measurements import Quality, Trial
from jaxkv.comparison.store import Store
from jaxkv.comparison.variants import Axes, Overrides, Variant, create_variant, format_settings
from jaxkv.config.dtypes import DTypeLike
from jaxkv.config.model import ModelConfig
from jaxkv.config.sources import Source
from jaxkv.config.training import TrainConfig
from jaxkv.config.validation import Table, to_table
from jaxkv.data.builtin_text import get_builtin_text
from jaxkv.data.reader import Data, DataReader
from jaxkv.data.synthetic import generate_corpus
from jaxkv.data.tokenizers import have_same_vocabulary
from jaxkv.errors import JaxkvError
from jaxkv.evaluation.recall import find_synthetic_data
from jaxkv.evaluation.sequences import read_sequences, validate_context
from jaxkv.lm import LM
from jaxkv.loading import load
from jaxkv.storage.hashing import hash_arrays
from jaxkv.training.job import compute_model_fingerprint, get_source_name

_DEFAULT_SETTINGS: Table = {
    "context": None,
    "max_tokens": 4096,
    "lines": False,
    "text_field": "text",
    "dtype": None,
    "synthetic_data": None,
}
_EVALUATION_CONTEXT = 512
_STORED_KEY = 3  # format version 1 keys these losses by the default of `seeds`


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelExperiment(Experiment):
    """Evaluates variants of `lm`, or of a variant's own `model`. Each sequence of the data is a trial."""

    lm: LM
    evaluation_set: EvaluationSet
    fingerprint: str  # of `lm`
    # By fingerprint, the source and the config of each model. Besides `lm`, only one is loaded at a time.
    models: dict[str, tuple[LM | Source, ModelConfig]]
    dtype: DTypeLike | None = None

    trial_unit, recall_unit = "sequence", "context"

    @classmethod
    def from_model(
        cls, source: LM | Source, lm: LM, config: ModelConfig, evaluation_set: EvaluationSet, **fields: Any
    ) -> Self:
        """`lm` and `config` are the result of `load_model(source)`."""
        name, fingerprint = get_source_name(source), compute_model_fingerprint(lm)
        return cls(
            name=name,
            config=config,
            context=int(evaluation_set.lengths.max()),
            tokenizer=lm.tokenizer,
            tokenizer_source=name,
            evaluation_set=evaluation_set,
            lm=lm,
            fingerprint=fingerprint,
            models={fingerprint: (source, config)},
            **fields,
        )

    @property
    def identity(self) -> Table:
        tokens, target_mask = self.evaluation_set.tokens, self.evaluation_set.target_mask
        return {
            "model": self.fingerprint,
            "data": hash_arrays([tokens] if target_mask is None else [tokens, target_mask]),
            "context": tokens.shape[1],
        }

    @property
    def default_axes(self) -> Axes:
        return {"kv_dtype": [self.config.dtype, "int8", "fp8", "int4"]}

    def describe_loss(self) -> str:
        return (
            f"Finished models, evaluated through the KV cache on {len(self.evaluation_set):,} sequences. "
            "Intervals cover the choice of text, and not the seed that a model was trained with. Whether a "
            "model was trained on this text is not checked."
        )

    def get_size_setting(self, variant: Variant) -> str:
        return "kv_rank" if variant.overrides.get("kv_rank") else "kv_budget"

    def get_default_budget(self, cache_bytes: Sequence[int]) -> int:
        return min(cache_bytes)  # a finished model's cache can only shrink

    def create_variant(self, overrides: Overrides) -> Variant:
        settings, config, weights_key = dict(overrides), self.config, {}
        if (source := cast(LM | Source | None, settings.pop("model", None))) is not None:
            fingerprint = self._register_model(source)
            config = self.models[fingerprint][1]
            weights_key = {} if fingerprint == self.fingerprint else {"model": fingerprint}
            number = 1 + list(self.models).index(fingerprint)
            overrides = {**overrides, "model": f"model-{number}" if isinstance(source, LM) else str(source)}
        variant = create_weight_preserving_variant(config, settings)
        return dataclasses.replace(variant, overrides=overrides, weights_key=weights_key)

    def measure_quality(self, variant: Variant, store: Store) -> Quality:
        @functools.cache
        def load_variant() -> LM:
            base = self.load_weights(variant, store)
            options: Table = to_table(base.options) | variant.load_options
            return LM(variant.config, base.variables, base.tokenizer, base.defaults, **options)

        def run_trials() -> list[Trial]:
            losses = self.evaluation_set.compute_losses(load_variant(), self.prompt_tokens, self.progress)
            return list(map(Trial, losses.tolist()))

        recall, key = self.recall_set, [self.prompt_tokens] if self.prompt_tokens else _STORED_KEY
        trials = store.read_or_measure("trials", Trial, variant, key, run_trials)
        accuracies = recall and store.read_or_measure(
            "recall",
            float,
            variant,
            recall.key,
            lambda: recall.measure_accuracies(load_variant(), self.progress),
        )
        return Quality(trials, accuracies or [], self.list_model_directories(variant, store))

    def load_weights(self, variant: Variant, store: Store) -> LM:
        """The model whose weights `variant` uses."""
        if fingerprint := variant.weights_key.get("model"):
            return load_model(self.models[fingerprint][0], self.dtype, self.context)[0]
        return self.lm

    def list_model_directories(self, variant: Variant, store: Store) -> list[Path]:
        """Of the weights that the comparison creates for `variant`."""
        return []

    def _register_model(self, source: LM | Source) -> str:
        """The fingerprint of a variant's `model`, whose losses must be comparable with the others."""
        for fingerprint, (known_source, _) in self.models.items():
            if known_source == source:
                return fingerprint
        lm, config = load_model(source, self.dtype, self.context)
        is_same = lm.tokenizer is self.tokenizer or have_same_vocabulary(lm.tokenizer, self.tokenizer)
        name = get_source_name(source)
        if not is_same or self.evaluation_set.tokens.max() >= config.vocab_size:
            raise JaxkvError(
                f"{name} and {self.name} have different tokenizers, so their losses are not comparable"
            )
        if self.context > config.max_context:
            raise JaxkvError(
                f"context ({self.context:,}) exceeds the max_context of {name} ({config.max_context:,})"
            )
        fingerprint = compute_model_fingerprint(lm)
        self.models.setdefault(fingerprint, (source, config))
        return fingerprint


def create_weight_preserving_variant(config: ModelConfig, settings: Overrides) -> Variant:
    variant = reject_training(create_variant(config, settings))
    if get_weight_shapes(variant.config) != get_weight_shapes(config):
        raise JaxkvError(
            f"{format_settings(settings)} changes the model's weight shapes: vary kv_heads, kv_rank, "
            "kv_dtype, kv_budget or window"
        )
    return variant


def create_model_experiment(
    model: LM | Source, data: Data | None, progress: bool, settings: Table
) -> ModelExperiment:
    if unsupported := [name for name in settings if name not in _DEFAULT_SETTINGS]:
        raise JaxkvError(f"these variants are compared without training: remove {', '.join(unsupported)}")
    context, max_tokens, lines, text_field, dtype, synthetic_data = (_DEFAULT_SETTINGS | settings).values()
    lm, config = load_model(model, dtype, context)
    context = min(_EVALUATION_CONTEXT, config.max_context) if context is None else context
    if data is None and lm.tokenizer is None:
        synthetic_data = synthetic_data or find_synthetic_data(model)
    if synthetic_data:
        if data is not None:
            raise JaxkvError(f"synthetic_data is {synthetic_data!r}, so data does not apply")
        context = validate_context(context, config.max_context)
        train = TrainConfig(context=context, val_tokens=max_tokens, synthetic_data=synthetic_data)
        val = generate_corpus(train, None, config.vocab_size).val
        evaluation_set = EvaluationSet.from_dataset(val, train.val_sequence_count)
    else:
        data, reader = [get_builtin_text()] if data is None else data, DataReader(lines, text_field, "test")
        sequences, lengths = read_sequences(lm, data, context, max_tokens, reader)
        # A continuous text's partial last sequence is dropped.
        indices = np.flatnonzero((lengths == lengths[0]) | sequences.is_documents)
        has_mask = sequences.loss_mask is not None
        target_mask = sequences.get_target_mask(indices, sequences.shape[1] - 1) if has_mask else None
        evaluation_set = EvaluationSet(sequences[indices], lengths[indices], target_mask)
    return ModelExperiment.from_model(
        model, lm, config, evaluation_set, dtype=dtype, synthetic_data=synthetic_data, progress=progress
    )


def load_model(model: LM | Source, dtype: DTypeLike | None, context: int | None) -> tuple[LM, ModelConfig]:
    """The model, and the base config of its variants, to which `dtype` applies even for a loaded model."""
    lm = (model if isinstance(model, LM) else load(model, dtype=dtype)).extend_context(context)
    return lm, lm.config.replace(dtype=dtype or lm.config.dtype)
