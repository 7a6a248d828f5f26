"""Runs the stages of a conversion: calibration or a baseline, then optional distillation."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from jaxkv.checkpoints.model_directory import open_model_directory, write_model_directory
from jaxkv.config.conversion import ConversionConfig, ConversionTarget
from jaxkv.config.model import ModelConfig
from jaxkv.config.sources import MODEL_CONFIG_FILE
from jaxkv.config.validation import to_table
from jaxkv.conversion.allocation import Candidate, allocate_sizes
from jaxkv.conversion.baselines import pool_heads
from jaxkv.conversion.dataset import ConversionData, read_conversion_data
from jaxkv.conversion.latent import estimate_rank_losses, factorize_layer, summarize_latent
from jaxkv.conversion.layer_checkpoints import Arrays, LayerPass
from jaxkv.conversion.layer_hook import Weights
from jaxkv.conversion.projection import estimate_merge_losses, project_heads, summarize_heads
from jaxkv.conversion.refit import refit_layers
from jaxkv.conversion.sensitivity import measure_moments
from jaxkv.conversion.targets import (
    count_layer_bytes,
    create_target_config,
    is_lossless,
    list_sizes,
    validate_target,
)
from jaxkv.data.reader import Data, DataReader
from jaxkv.data.tokenizers import get_bos_ids, get_tokenizer_fingerprint
from jaxkv.errors import JaxkvError
from jaxkv.evaluation.api import DEFAULT_CONTEXT, compute_sequence_losses
from jaxkv.lm import LM
from jaxkv.model import Variables
from jaxkv.runtime.devices import get_gradient_dtype
from jaxkv.storage.files import get_cache_directory
from jaxkv.storage.filesystem import delete_path, path_exists
from jaxkv.storage.hashing import hash_arrays, hash_json
from jaxkv.storage.io_errors import read_unless_damaged
from jaxkv.storage.locks import lock_directory
from jaxkv.training.job import compute_model_fingerprint, prepare_job
from jaxkv.training.resuming import find_default_directory
from jaxkv.training.run import TrainResult, run_job

_SENSITIVITY_TOKENS, _REFIT_TOKENS = 4096, 16384
_LATENT_REFIT_TOKENS = 8192  # a latent leaves a smaller error to correct, and takes longer to factorize
_TOKENS_PER_STEP = 1024
_MIN_WARMUP_STEPS = 10  # Adam's first steps at the peak learning rate would undo much of the calibration


@dataclasses.dataclass(frozen=True)
class Converter:
    """Converts one model to any `ConversionTarget`. Calibration statistics are cached between calls."""

    original: LM
    data: ConversionData
    config: ConversionConfig  # with `context` and `batch` resolved
    progress: bool = False
    # By `size_name`. They do not depend on `config`, so a copy with other settings shares them.
    _moments: dict[str, list[Arrays]] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def from_model(
        cls, lm: LM, data: Data | None, val_data: Data | None, config: ConversionConfig, progress: bool
    ) -> "Converter":
        """Resolve the defaults of `config` for `lm`, and tokenize the data."""
        lm.require_full_weights("convert")
        context = config.context or min(DEFAULT_CONTEXT, lm.config.max_context)
        batch = config.batch or max(1, _TOKENS_PER_STEP // context)
        reader, train_tokens = DataReader(config.lines, config.text_field), config.steps * batch * context
        splits = read_conversion_data(lm, data, val_data, reader, context, config.max_tokens, train_tokens)
        return cls(lm, splits, dataclasses.replace(config, context=context, batch=batch), progress)

    def convert_model(self, target: ConversionTarget, output_directory: Path | None = None) -> LM:
        """Reduce the cache, distill if `config.steps` is positive, and save to any `output_directory`."""
        with self.convert_and_save(target, output_directory) as lm:
            return lm

    @contextlib.contextmanager
    def convert_and_save(self, target: ConversionTarget, output_directory: Path | None) -> Iterator[LM]:
        """As `convert_model`, but yield the model before it is saved.

        Finished stages remain in the cache directory until the model is saved, so a repeated call resumes.
        """
        validate_target(self.original, target, self.config.method)
        config = self.original.config
        if target.sizes and create_target_config(config, target, target.sizes) == config:
            yield self.original
            if output_directory:
                _write_model(self.original, output_directory)
            return
        merged_directory = self._get_stage_directory("merged", self._get_target_key(target))
        with lock_directory(merged_directory) if self.config.steps else contextlib.nullcontext():
            stored = self._read_merged_model(merged_directory)
            lm = stored or self._convert_weights(target)
            stage_directories = [*self._get_calibration_directories(target), merged_directory]
            if self.config.steps and lm is not self.original:
                # Another device would round the merged weights differently, and so start another run.
                if stored is None:
                    _write_model(lm, merged_directory)
                result = self.distill_model(lm)
                lm = self._load_model(result.folder)
                stage_directories.append(result.folder)
            try:
                yield lm
                if output_directory:
                    _write_model(lm, output_directory)
            except OSError:
                if stored is None and not self.config.steps:
                    with contextlib.suppress(OSError):
                        _write_model(lm, merged_directory)
                raise
            with contextlib.suppress(OSError):  # the conversion has succeeded
                for directory in reversed(stage_directories):
                    delete_path(directory)

    def _get_stage_directory(self, name: str, target_key: object) -> Path:
        data_hash = hash_arrays([self.data.train_sequences, self.data.val_sequences])
        key = hash_json([self._model_fingerprint, data_hash, to_table(self.config), target_key])
        return get_cache_directory() / "distilling" / f"{name}-{key}"

    def _get_calibration_directories(self, target: ConversionTarget) -> tuple[Path, Path]:
        """Those of the moments, which do not depend on the sizes, and of the refitted layers."""
        return (
            self._get_stage_directory("moments", target.size_name),
            self._get_stage_directory("refit", self._get_target_key(target)),
        )

    def _get_target_key(self, target: ConversionTarget) -> object:
        """A count of KV heads is its own key, as in stored stages. A budget depends on the cache's dtype."""
        return target.kv_heads or [to_table(target), self.original.options.kv_dtype]

    @functools.cached_property
    def _model_fingerprint(self) -> list[object]:
        lm = self.original
        return [compute_model_fingerprint(lm), get_tokenizer_fingerprint(lm.tokenizer), to_table(lm.defaults)]

    def _read_merged_model(self, directory: Path) -> LM | None:
        if path_exists(directory / MODEL_CONFIG_FILE):
            with contextlib.suppress(JaxkvError):  # a damaged model is merged again
                return self._load_model(directory)
        return None

    def _load_model(self, directory: Path) -> LM:
        checkpoint = read_unless_damaged(directory, lambda: open_model_directory(directory))
        return self._create_model(checkpoint.config, checkpoint.read_variables(self.original.config.dtype))

    def _create_model(self, config: ModelConfig, variables: Variables) -> LM:
        """A model with the original's tokenizer, sampling defaults and load options."""
        original = self.original
        return LM(config, variables, original.tokenizer, original.defaults, **to_table(original.options))

    def _convert_weights(self, target: ConversionTarget) -> LM:
        original = self.original
        config = create_target_config(original.config, target, target.sizes or self._allocate_sizes(target))
        if config == original.config:  # the byte budget covers the whole cache
            return original
        is_calibrated = self.config.method == "calibrated"
        converted = self._convert_calibrated(target, config) if is_calibrated else self._merge_pooled(config)
        layers = {f"layer_{index}": weights for index, weights in enumerate(converted)}
        return self._create_model(config, {"params": self._non_layer_weights | layers})

    def distill_model(self, student: LM) -> TrainResult:
        """Distill the original into `student`, in the cache directory."""
        config = self.config
        bos_length = len(get_bos_ids(student.tokenizer))  # the trainer adds BOS to its own sequences
        job = prepare_job(
            data=self.data.train_sequences[:, bos_length:],
            val_data=self.data.val_sequences[:, bos_length:],
            model=student,
            teacher=self.original,
            steps=config.steps,
            batch=config.batch,
            context=config.context,
            seed=config.seed,
            learning_rate=config.learning_rate,
            precision=get_gradient_dtype(),
            weight_decay=0,
            warmup=min(0.5, max(0.05, _MIN_WARMUP_STEPS / config.steps)),
            eval_every=max(100, config.steps // 10),
        )
        # The precision is the device's default, so a stored run may override it.
        job = dataclasses.replace(job, unset_dtypes=frozenset({"precision"}))
        job, run_directory = find_default_directory(job, get_cache_directory() / "distilling")
        return run_job(job, run_directory, student.options.mesh, progress=self.progress)

    def compute_val_loss(self, lm: LM) -> float:
        """The loss of `lm` on the validation split, in nats per token."""
        data = self.data
        losses = compute_sequence_losses(lm, data.val_sequences, data.val_lengths, self.progress)
        return float(losses.sum() / data.val_target_count)

    @property
    def _non_layer_weights(self) -> Weights:
        params = self.original.variables["params"]
        return {name: weight for name, weight in params.items() if not isinstance(weight, dict)}

    @functools.cached_property
    def _layer_weights(self) -> list[Weights]:
        params = jax.device_put(self.original.get_stored_variables()["params"])
        return [params[f"layer_{index}"] for index in range(self.original.config.num_layers)]

    def _get_moments(self, target: ConversionTarget) -> list[Arrays]:
        if target.size_name not in self._moments:
            config, directory = self.original.config, self._get_calibration_directories(target)[0]
            self._moments[target.size_name] = measure_moments(
                config,
                self._non_layer_weights,
                self._layer_weights,
                self.data.sample_train_sequences(_SENSITIVITY_TOKENS),
                summarize_latent if target.is_latent else summarize_heads,
                LayerPass("measuring layers", config.num_layers, directory, self.progress),
            )
        return self._moments[target.size_name]

    def _allocate_sizes(self, target: ConversionTarget) -> tuple[int, ...]:
        assert target.bytes_per_token is not None
        config, rotary_size, candidates = self.original.config, target.rope_head_dim, []
        count_bytes = functools.cache(functools.partial(count_layer_bytes, self.original, target))
        for index, moments in enumerate(self._get_moments(target)):
            sizes = list_sizes(config, target, index)
            if target.is_latent:
                by_rank = estimate_rank_losses(
                    config, index, self._layer_weights[index], moments, rotary_size
                )
                losses = [by_rank[size - (rotary_size or 0)] for size in sizes]
            else:
                losses = estimate_merge_losses(config, index, moments, sizes)
            candidates.append(list(map(Candidate, sizes, map(count_bytes, sizes), losses)))
        return allocate_sizes(candidates, target.bytes_per_token)

    def _convert_calibrated(self, target: ConversionTarget, converted: ModelConfig) -> list[Weights]:
        config, moments = self.original.config, self._get_moments(target)

        def convert_layer(index: int) -> Weights:
            weights, spec = self._layer_weights[index], converted.get_layer_spec(index)
            if target.is_latent:
                return factorize_layer(config, converted, index, weights, moments[index])
            if spec == config.get_layer_spec(index):
                return weights
            return project_heads(config, index, weights, moments[index], spec.num_kv_heads)

        if is_lossless(config, converted):  # a refit would only fit its own rounding errors
            return [convert_layer(index) for index in range(config.num_layers)]
        directory = self._get_calibration_directories(target)[1]
        return refit_layers(
            (config, converted),
            self._non_layer_weights,
            self._layer_weights,
            convert_layer,
            self.data.sample_train_sequences(_LATENT_REFIT_TOKENS if target.is_latent else _REFIT_TOKENS),
            LayerPass("converting layers", config.num_layers, directory, self.progress),
        )

    def _merge_pooled(self, converted: ModelConfig) -> list[Weights]:
        config, generator = self.original.config, np.random.default_rng(self.config.seed)
        return [
            weights
            if spec == original_spec
            else pool_heads(config, weights, spec.num_kv_heads, self.config.method, generator)
            for weights, spec, original_spec in zip(
                self._layer_weights, converted.layer_specs, config.layer_specs, strict=True
            )
        ]


def _write_model(lm: LM, directory: Path) -> None:
    write_model_directory(directory, lm.config, lm.get_stored_variables(), lm.tokenizer, lm.defaults)
