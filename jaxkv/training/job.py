"""Resolves what determines a run's result: the config, the data, the base model and the teacher."""

import dataclasses
import functools
from typing import TypeGuard, Unpack

import jax

from jaxkv import kernels
from jaxkv.checkpoints.weights import get_weight_shapes
from jaxkv.config.files import read_tables
from jaxkv.config.generation import Settings
from jaxkv.config.model import ModelConfig
from jaxkv.config.sources import Source, expand_path, resolve_source
from jaxkv.config.training import (
    DEFAULT_CONTEXT,
    MAX_DEFAULT_RECORD_CONTEXT,
    NON_IDENTITY_FIELDS,
    TrainConfig,
    TrainKwargs,
    parse_train_config,
    split_overrides,
)
from jaxkv.config.validation import Table, parse_table, to_table
from jaxkv.data.builtin_text import get_builtin_text
from jaxkv.data.corpus import Corpus, read_corpus
from jaxkv.data.reader import Data
from jaxkv.data.synthetic import generate_corpus
from jaxkv.data.tokenization import create_tokenizer, get_separator_id
from jaxkv.data.tokenizers import CharTokenizer, get_tokenizer_fingerprint, have_same_vocabulary
from jaxkv.errors import JaxkvError
from jaxkv.lm import LM
from jaxkv.loading import load_in_stored_dtype
from jaxkv.runtime.devices import get_gradient_dtype, get_platform
from jaxkv.runtime.startup import start_runtime
from jaxkv.storage.hashing import hash_arrays, hash_json

DEFAULT_CONFIG = "tiny-gqa"
ConfigLike = ModelConfig | Source


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    name: str
    config: ModelConfig
    train: TrainConfig
    corpus: Corpus
    base_defaults: Settings  # `defaults` without the data's stop tokens
    base_model: LM | None = None  # the model that is fine-tuned
    teacher: LM | None = None
    # What `jaxkv.training.resuming` may change to match a stored run: which of "precision" and "dtype" the
    # user left unset, and where `base_model` and `teacher` were loaded from, by field name.
    unset_dtypes: frozenset[str] = frozenset()
    checkpoint_sources: dict[str, LM | Source] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        # A comparison's variant may set `epochs` in a copy of a job.
        object.__setattr__(self, "train", self.train.resolve_epochs(len(self.corpus.train)))

    @property
    def defaults(self) -> Settings:
        """For sampling from the result, which stops at the end of a document or of a reply."""
        eos_ids = dict.fromkeys([*self.base_defaults.eos_ids, *self.corpus.stop_ids])
        return dataclasses.replace(self.base_defaults, eos_ids=tuple(eos_ids))

    @functools.cached_property
    def identity(self) -> Table:
        """Two jobs with the same identity give the same model, so either can resume or reuse the other.

        The keys and values are part of the stored format.
        """
        train = {
            name: value for name, value in to_table(self.train).items() if name not in NON_IDENTITY_FIELDS
        }
        return (
            to_table(self.config)
            | train
            | {
                "data": self.corpus.fingerprint,
                "tokenizer": get_tokenizer_fingerprint(self.corpus.tokenizer),
                "generation": hash_json(to_table(self.base_defaults)),
                "starting model": self.base_model and compute_model_fingerprint(self.base_model),
                "teacher": self.teacher and compute_model_fingerprint(self.teacher),
            }
        )

    def count_epochs(self, step_count: int) -> float:
        return step_count * self.train.batch / len(self.corpus.train)

    @property
    def directory_name(self) -> str:
        return f"{self.name}-{hash_json(self.identity)[:10]}"


def prepare_job(
    config: ConfigLike | LM | None = None,
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    model: LM | Source | None = None,
    teacher: LM | Source | None = None,
    **overrides: Unpack[TrainKwargs],
) -> TrainingJob:
    """Read the config and the models, and tokenize the data. The arguments are those of `jaxkv.train`."""
    start_runtime()
    model_overrides, train_overrides = split_overrides(overrides)
    if model is None and has_weights(config):
        config, model = None, config
    config = config or (DEFAULT_CONFIG if model is None else None)
    if isinstance(config, LM):
        raise JaxkvError("config and model both name a model to fine-tune: pass only one")
    tables = read_config_tables(config)
    train = parse_train_config(tables["train"], train_overrides)
    if train.synthetic_data and not (data is None and val_data is None):
        raise JaxkvError(f"synthetic_data is {train.synthetic_data!r}, so data and val_data do not apply")
    models = {"base_model": model, "teacher": teacher}
    sources = {field: source for field, source in models.items() if source is not None}
    base_model, teacher = (
        None if source is None else load_in_stored_dtype(source) for source in (model, teacher)
    )

    table = (to_table(base_model.config) if base_model else tables["model"]) | model_overrides
    model_config = parse_table(ModelConfig, table, "[model]")
    if "max_context" not in table:
        model_config = model_config.replace(max_context=train.context or DEFAULT_CONTEXT)
    model_config = model_config.select_rope_factors(
        max(train.context or 0, base_model.config.max_context if base_model else 0)
    )
    unset_dtypes = frozenset({"precision", "dtype"} - to_table(train).keys() - model_overrides.keys())
    if train.precision is None and (model_config.dtype == "bfloat16" or get_platform() != "cpu"):
        train = dataclasses.replace(train, precision=get_gradient_dtype())
    requested, train = train, train.resolve_defaults(model_config, pretrained=base_model is not None)
    kernels.require_kernel(train.attention, model_config.replace(dtype=train.precision))
    if base_model:
        base_model.require_full_weights("train")
    if base_model and get_weight_shapes(model_config) != get_weight_shapes(base_model.config):
        raise JaxkvError(
            f"fine-tuning cannot change the weights' shapes: remove {', '.join(model_overrides)}"
        )

    if pretrained := base_model or teacher:
        if train.tokenizer:
            raise JaxkvError("a pretrained model has its own tokenizer: remove the tokenizer setting")
        tokenizer, vocab_size, defaults = (
            pretrained.tokenizer,
            pretrained.config.vocab_size,
            pretrained.defaults,
        )
    else:
        tokenizer, defaults = create_tokenizer(train.tokenizer or "char"), Settings()
        vocab_size = model_config.vocab_size if isinstance(tokenizer, CharTokenizer) else tokenizer.vocab_size
    if base_model and teacher:
        _require_same_vocabulary(base_model, teacher)
    teacher = teacher and teacher.extend_context(train.context)
    if teacher and teacher.config.max_context < (train.context or 0):
        raise JaxkvError(
            f"context ({train.context}) exceeds the teacher's max_context ({teacher.config.max_context})"
        )

    if data is None and train.lines:
        raise JaxkvError("this config trains on one document per line: pass such a file as data")
    max_record_context = min(
        MAX_DEFAULT_RECORD_CONTEXT,
        model_config.max_context if "max_context" in table else MAX_DEFAULT_RECORD_CONTEXT,
        teacher.config.max_context if teacher else MAX_DEFAULT_RECORD_CONTEXT,
    )
    max_vocab_size = min(vocab_size, teacher.config.vocab_size) if teacher else vocab_size
    if train.synthetic_data:
        corpus = generate_corpus(train, tokenizer if pretrained else None, max_vocab_size)
    else:
        corpus = read_corpus(
            [get_builtin_text()] if data is None else data,
            val_data,
            train,
            tokenizer,
            max_vocab_size,
            max_record_context=None if requested.context else max_record_context,
        )
    if "max_context" not in table:  # quality degrades past the training length
        model_config = model_config.replace(max_context=corpus.train.context)
    train = dataclasses.replace(requested, context=corpus.train.context).resolve_epochs(len(corpus.train))
    train = train.resolve_defaults(model_config, pretrained=base_model is not None)
    if corpus.tokenizer and not pretrained:
        vocab_size = corpus.tokenizer.vocab_size
        defaults = Settings(eos_ids=(get_separator_id(corpus.tokenizer),) if corpus.has_separators else ())
    defaults = defaults.with_changes(tables["generation"])
    if "eos_ids" in tables["generation"]:
        corpus = dataclasses.replace(corpus, stop_ids=())
    name = get_source_name(model or config or DEFAULT_CONFIG)
    model_config = model_config.replace(vocab_size=vocab_size)
    return TrainingJob(
        name, model_config, train, corpus, defaults, base_model, teacher, unset_dtypes, sources
    )


def read_config_tables(config: ConfigLike | None) -> dict[str, Table]:
    """The `model`, `train` and `generation` tables of a config, each empty if it is absent."""
    if isinstance(config, ModelConfig):
        tables = {"model": to_table(config)}
    else:
        tables = {} if config is None else read_tables(config)
    sections = {name: tables.get(name, {}) for name in ("model", "train", "generation")}
    for name, table in sections.items():
        if not isinstance(table, dict):
            raise JaxkvError(f"{name} must be a table of settings, under the heading [{name}]")
    return sections


def has_weights(source: ConfigLike | LM | None) -> TypeGuard[LM | Source]:
    """Whether `source` is a model (loaded, a directory or a Hub id) rather than a config."""
    if source is None or isinstance(source, ModelConfig | LM):
        return isinstance(source, LM)
    return resolve_source(source).has_weights


def get_source_name(source: ConfigLike | LM) -> str:
    if isinstance(source, LM | ModelConfig):
        return "model"
    return expand_path(source).resolve().name.removesuffix(".toml")


def compute_model_fingerprint(lm: LM) -> str:
    return hash_json([to_table(lm.config), hash_arrays(jax.tree.leaves(lm.get_stored_variables()["params"]))])


def _require_same_vocabulary(student: LM, teacher: LM) -> None:
    """Each model may pad its embedding to a different size."""
    if student.tokenizer is None and teacher.tokenizer is None:
        is_same = student.config.vocab_size == teacher.config.vocab_size
    else:
        is_same = have_same_vocabulary(student.tokenizer, teacher.tokenizer)
    if not is_same:
        raise JaxkvError("the teacher must have the same tokenizer as the student")
