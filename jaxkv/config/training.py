"""The `[train]` table of a config, and overrides of the `[model]` and `[train]` tables."""

import dataclasses
import math
import tomllib
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from msgspec import Meta

from jaxkv.config.dtypes import DTypeLike, parse_model_dtype
from jaxkv.config.files import parse_toml
from jaxkv.config.generation import Fraction
from jaxkv.config.model import ModelConfig
from jaxkv.config.model_kwargs import ModelConfigKwargs, ModelKwargsWithoutWindow
from jaxkv.config.validation import Count, PositiveFloat, Table, TokenCount, parse_table, validate_fields
from jaxkv.errors import JaxkvError, create_unknown_name_error

DEFAULT_CONTEXT = 256
MAX_DEFAULT_RECORD_CONTEXT = 2048
_MIN_VAL_TOKENS, _MAX_VAL_TOKENS = 2**14, 2**18
# These affect how a run executes or is monitored but not its result, so a resumed run may change them.
NON_IDENTITY_FIELDS = ("accumulate", "remat", "attention", "eval_every", "save_every")
SHORT_NAMES = {"kv_heads": "num_kv_heads", "heads": "num_heads", "layers": "num_layers"}

OptimizerName = Literal["muon", "adamw"]
DecaySchedule = Literal["linear", "cosine", "none"]
SyntheticData = Literal["associative-recall", "sequence-copy"]
TrainingAttention = Literal["auto", "xla", "cudnn", "splash"]


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """Training hyperparameters. `resolve_defaults` sets the defaults that depend on the model."""

    steps: TokenCount = 1000
    """The number of optimizer steps."""
    batch: Annotated[int, Meta(ge=1, le=2**20)] = 16
    """Sequences per step, over all devices."""
    context: TokenCount | None = None
    """Tokens per sequence. By default 256, or for chat records the longest, up to 2,048 and max_context."""
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    """Seeds the weight initialization and the data order."""

    optimizer: OptimizerName | None = None
    """By default muon, or adamw when fine-tuning."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate. By default it follows the optimizer and the width, or is 1e-4 to fine-tune."""
    warmup: Fraction = 0.05
    """The fraction of the steps with linear warmup."""
    decay: DecaySchedule = "linear"
    """How the learning rate decays to zero after warmup."""
    weight_decay: Annotated[float, Meta(ge=0, le=100)] = 0.1
    """Decoupled weight decay of the layers' matrices."""
    clip: PositiveFloat = 1.0
    """The maximum global norm of the gradient."""

    precision: Literal["float32", "bfloat16"] | None = None
    """The dtype of matmuls; master weights are float32. By default bfloat16 on accelerators that have it."""
    accumulate: Count = 1
    """The minimum number of microbatches per step. It is raised if a step does not fit in memory."""
    remat: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    attention: TrainingAttention = "auto"
    """auto uses cudnn (GPU) or splash (TPU) if it passes a check on this device, and xla uses no kernel."""

    tokenizer: str | None = None
    """char, byte, or a Hugging Face tokenizer's Hub id or directory. By default char."""
    lines: bool = False
    """Treat each line as a document."""
    text_field: str = "text"
    """The key of the text in a JSON Lines record."""
    val_fraction: Annotated[float, Meta(ge=1e-6, le=0.9)] = 0.1
    """The fraction of the data that is held out, unless validation data is given."""
    val_tokens: TokenCount | None = None
    """The approximate token limit of the final validation. By default 16,384 to 262,144."""

    eval_every: TokenCount | None = None
    """Steps between validations. By default a tenth of the run, and at least 10."""
    save_every: TokenCount | None = None
    """Steps between checkpoints. By default checkpoints are two minutes apart."""
    epochs: Annotated[float, Meta(gt=0, le=10**6)] | None = None
    """Passes over the training data, in place of steps."""
    synthetic_data: SyntheticData | None = None
    """Train on generated token ids, in place of data."""

    def __post_init__(self) -> None:
        if self.precision is not None:
            object.__setattr__(self, "precision", parse_model_dtype(self.precision))
        validate_fields(self)
        if self.synthetic_data and (self.tokenizer or self.lines):
            raise JaxkvError("synthetic_data generates token ids, so tokenizer and lines do not apply")

    @property
    def sequence_length(self) -> int:
        """`context`, or its default."""
        return self.context or DEFAULT_CONTEXT

    @property
    def eval_interval(self) -> int:
        """`eval_every`, or its default."""
        return self.eval_every or max(10, self.steps // 10)

    @property
    def val_sequence_count(self) -> int:
        """The maximum number of sequences in the final validation."""
        return -(-(self.val_tokens or _MAX_VAL_TOKENS) // self.sequence_length)

    def resolve_epochs(self, sequence_count: int) -> "TrainConfig":
        """A copy in which `steps` replaces `epochs`, for a training set of `sequence_count` sequences."""
        if self.epochs is None:
            return self
        steps = max(1, math.ceil(round(self.epochs * sequence_count / self.batch, 6)))
        return dataclasses.replace(self, steps=steps, epochs=None)

    def resolve_defaults(self, model: ModelConfig, pretrained: bool) -> "TrainConfig":
        """A copy in which each unset hyperparameter has its default for `model`."""
        if (self.context or 0) > model.max_context:
            raise JaxkvError(
                f"context ({self.context}) exceeds the model's max_context ({model.max_context})"
            )
        # Muon converges faster from scratch, but weights pretrained with AdamW fine-tune best with AdamW.
        optimizer = self.optimizer or ("adamw" if pretrained else "muon")
        pretraining_rate = (0.01 if optimizer == "muon" else 0.003) * min(1, 128 / model.hidden_size) ** 0.75
        context = self.context or min(DEFAULT_CONTEXT, model.max_context)
        # A short run of a large model should not spend most of its time on validation.
        val_tokens = max(_MIN_VAL_TOKENS, 2**41 // model.parameters, self.steps * self.batch * context // 8)
        return dataclasses.replace(
            self,
            context=context,
            val_tokens=self.val_tokens or min(_MAX_VAL_TOKENS, val_tokens),
            optimizer=optimizer,
            learning_rate=self.learning_rate or (1e-4 if pretrained else float(f"{pretraining_rate:.2g}")),
            precision=self.precision or "float32",
            eval_every=self.eval_interval,
        )


class SharedTrainKwargs(ModelKwargsWithoutWindow, total=False):
    """The keys of `TrainKwargs` that `jaxkv.compare` does not take as lists."""

    heads: int | None
    layers: int | None

    steps: int | None
    epochs: float | None
    batch: int | None
    context: int | None
    seed: int | None
    optimizer: OptimizerName | None
    warmup: float | None
    decay: DecaySchedule | None
    weight_decay: float | None
    clip: float | None
    precision: DTypeLike | None
    accumulate: int | None
    remat: bool | None
    attention: TrainingAttention | None
    tokenizer: str | None
    lines: bool | None
    text_field: str | None
    val_fraction: float | None
    val_tokens: int | None
    eval_every: int | None
    save_every: int | None
    synthetic_data: SyntheticData | None


class TrainKwargs(SharedTrainKwargs, ModelConfigKwargs, total=False):
    """The overrides of `jaxkv.train`: the fields of `ModelConfig` and `TrainConfig`, and `SHORT_NAMES`."""

    kv_heads: int | None
    learning_rate: float | None


def split_overrides(overrides: Mapping[str, object]) -> tuple[Table, Table]:
    """The overrides of `[model]` and those of `[train]`, by their full names. None means unset."""
    model: Table = {}
    train: Table = {}
    model_fields, train_fields = ModelConfig.__dataclass_fields__, TrainConfig.__dataclass_fields__
    for name, value in overrides.items():
        name = SHORT_NAMES.get(name, name)
        if name not in model_fields and name not in train_fields:
            raise create_unknown_name_error("setting", name, [*SHORT_NAMES, *model_fields, *train_fields])
        if value is not None:
            (model if name in model_fields else train)[name] = value
    return model, train


def parse_train_config(table: Table, overrides: Table) -> TrainConfig:
    """An override of either `steps` or `epochs` replaces both in `table`."""
    if overrides.keys() & {"steps", "epochs"}:
        table = {name: value for name, value in table.items() if name not in ("steps", "epochs")}
    if (table | overrides).keys() >= {"steps", "epochs"}:
        raise JaxkvError("steps and epochs both set the length of the run: set only one")
    return parse_table(TrainConfig, table | overrides, "[train]")


def parse_overrides(pairs: Iterable[str]) -> Table:
    """As `parse_settings`, but only for `[model]` and `[train]`, and with short names expanded."""
    model, train = split_overrides(parse_settings(pairs))
    return model | train


def parse_settings(pairs: Iterable[str]) -> Table:
    """Parse `name=value` pairs. A value is TOML, except that a string needs no quotes."""
    settings = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise JaxkvError(f"a setting is written name=value, not {pair!r}")
        try:
            value = parse_toml(f"value = {text}", f"the setting {name}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        settings[name.replace("-", "_")] = value
    return settings
