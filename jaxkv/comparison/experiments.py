"""What all variants of a comparison share. Subclasses define how a variant gets its weights."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Self, cast

import numpy as np

from jaxkv.comparison.evaluation_set import EvaluationSet
from jaxkv.comparison.measurements import Quality
from jaxkv.comparison.recall import RecallSet
from jaxkv.comparison.store import Store
from jaxkv.comparison.variants import Axes, Overrides, Variant, create_variant, list_kv_head_counts
from jaxkv.config.model import ModelConfig
from jaxkv.config.training import SyntheticData, split_overrides
from jaxkv.config.validation import Table, parse_table, to_table
from jaxkv.data.tokenizers import Tokenizer
from jaxkv.errors import JaxkvError
from jaxkv.evaluation.recall_tasks import SYNTHETIC_TASKS, RecallTask, SampleFactory
from jaxkv.lm import LM
from jaxkv.loading import open_checkpoint
from jaxkv.storage.hashing import hash_json
from jaxkv.training.job import ConfigLike, get_source_name, has_weights, read_config_tables

DERIVABLE_SETTINGS = frozenset({"num_kv_heads", "head_dim", "mlp_size", "learning_rate"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """This base class has no weights, and so compares only speed and memory."""

    name: str
    config: ModelConfig
    context: int  # the tokens per sequence that loss, recall, bytes and speed all refer to
    # The settings that the user left unset, which are derived again for each variant.
    derived_settings: frozenset[str] = frozenset()
    tokenizer: Tokenizer | None = None
    tokenizer_source: str = ""  # the model that a Hugging Face tokenizer is from
    synthetic_data: SyntheticData | None = None
    evaluation_set: EvaluationSet | None = None  # of the reported loss
    # The leading tokens of each sequence that are cached, and compressed under a budget, but not counted.
    prompt_tokens: int = 0
    recall_set: RecallSet | None = None
    learning_rates: Sequence[float] = ()  # ascending. Each variant that is trained takes its best
    progress: bool = False

    trial_unit = "trial"  # what differs between a variant's losses
    recall_unit = "trial"  # and between its accuracies

    @property
    def identity(self) -> Table:
        """Everything that the losses depend on, except the variant. Its keys are a stored format."""
        return to_table(self.config)

    @property
    def default_axes(self) -> Axes:
        if rank := self.config.kv_lora_rank:  # the size of a latent cache does not depend on the KV heads
            return {"kv_lora_rank": [np.maximum(np.array(rank) // x, 1).tolist() for x in (1, 2, 4)]}
        return {"kv_heads": list_kv_head_counts(self.config.num_heads)}

    def describe_optimizer(self, variants: Sequence[Variant]) -> Table | None:
        """The shared hyperparameters, if any of `variants` is trained."""
        return None

    def create_variant(self, overrides: Overrides) -> Variant:
        """Raises an error if the variant cannot be run. All are created before any is measured."""
        return reject_training(create_variant(self.config, overrides, self.derived_settings))

    def is_converted(self, overrides: Overrides) -> bool:
        return False

    def get_size_setting(self, variant: Variant) -> str:
        """The setting that is adjusted to fit `variant` in a byte budget."""
        return "kv_lora_rank" if variant.config.kv_lora_rank else "head_dim"

    def get_default_budget(self, cache_bytes: Sequence[int]) -> int:
        """The byte budget for variants of these sizes."""
        return cache_bytes[0]

    def with_prompt_tokens(self, max_budget: int) -> Self:
        """The experiment for variants that evict: a scorer acts only on a prompt."""
        if self.evaluation_set is None:
            return self
        if max_budget >= self.evaluation_set.lengths.max() - 1:
            raise JaxkvError(
                f"a kv_budget of {max_budget:,} evicts no token at the context of the loss "
                f"({self.context:,} tokens): use a smaller budget or a longer context"
            )
        self.evaluation_set.count_targets(prompt_tokens := self.context * 3 // 4)  # raises if there are none
        return dataclasses.replace(self, prompt_tokens=prompt_tokens)

    def with_recall(self, task: RecallTask | None, sample_count: int) -> Self:
        """The experiment with recall samples at its context, whose filler is the text of its loss."""
        if self.evaluation_set is None:
            raise JaxkvError("speed_only has no weights, so it cannot measure recall")
        default_task: RecallTask = "multi-key" if self.tokenizer else "associative"
        task = task or SYNTHETIC_TASKS.get(self.synthetic_data or "", default_task)
        filler = self.evaluation_set.concatenate_tokens()
        factory = SampleFactory(self.tokenizer, self.config.vocab_size, filler, self.context, None, seed=0)
        samples = [factory.create_sample(task, index) for index in range(sample_count)]
        return dataclasses.replace(self, recall_set=RecallSet(task, self.context, samples))

    def match_stored_comparison(self, variants: Sequence[Variant], directory: Path | None) -> Self:
        """The experiment with the defaults of the device that began the comparison."""
        return self

    def get_directory_name(self, variants: Sequence[Variant]) -> str:
        """Each set of variants has its own default directory, so that one report does not replace another."""
        key = self.identity | {
            "variants": [*(variant.fingerprint for variant in variants), *self.learning_rates]
        }
        return f"compare-{self.name}-{hash_json(key)[:10]}"

    def describe_method(self) -> str:
        prompt = f" Each sequence's first {self.prompt_tokens:,} tokens are a prompt, outside the loss."
        recall = f" {self.recall_set.describe()}" if self.recall_set else ""
        return self.describe_loss() + (prompt if self.prompt_tokens else "") + recall

    def describe_loss(self) -> str:
        return "Nothing was trained: only speed and memory are compared."

    def measure_quality(self, variant: Variant, store: Store) -> Quality:
        return Quality([], [])


def reject_training(variant: Variant) -> Variant:
    if variant.train_overrides:
        names = ", ".join(variant.train_overrides)
        raise JaxkvError(f"this comparison does not train its variants, so {names} cannot vary")
    return variant


def create_speed_experiment(
    source: ConfigLike | LM, context: int, progress: bool, settings: Table
) -> Experiment:
    if has_weights(source):
        table = to_table((source if isinstance(source, LM) else open_checkpoint(source)).config)
    else:
        table = read_config_tables(cast(ConfigLike, source))["model"]
    model_overrides, train_overrides = split_overrides(settings)
    if train_overrides:
        raise JaxkvError(f"speed_only trains nothing: remove {', '.join(train_overrides)}")
    table = table | model_overrides
    return Experiment(
        name=get_source_name(source),
        config=parse_table(ModelConfig, table, "[model]"),
        context=context,
        progress=progress,
        derived_settings=DERIVABLE_SETTINGS - set(table),
    )
