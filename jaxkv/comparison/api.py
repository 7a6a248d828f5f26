"""`jaxkv.compare`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack, cast

from jaxkv.comparison.conversion_experiment import SIZE_SETTINGS, create_conversion_experiment
from jaxkv.comparison.experiments import create_speed_experiment
from jaxkv.comparison.labels import assign_names, find_baseline
from jaxkv.comparison.matching import create_variants
from jaxkv.comparison.model_experiment import create_model_experiment
from jaxkv.comparison.options import CompareKwargs
from jaxkv.comparison.provenance import Setup, format_call
from jaxkv.comparison.results import Comparison
from jaxkv.comparison.runner import ComparisonRunner
from jaxkv.comparison.speed import choose_batch_size
from jaxkv.comparison.store import IDENTITY_FILE
from jaxkv.comparison.training_experiment import create_training_experiment
from jaxkv.comparison.variants import Overrides, expand_axes
from jaxkv.config.conversion import ConversionMethod
from jaxkv.config.dtypes import KVDTypeLike
from jaxkv.config.sources import Source, expand_path
from jaxkv.config.units import Quantity
from jaxkv.config.validation import (
    Count,
    PositiveFloat,
    Table,
    TokenCount,
    drop_unset,
    to_list,
    validate_value,
)
from jaxkv.data.reader import Data
from jaxkv.errors import JaxkvError
from jaxkv.evaluation.recall_tasks import RecallTask
from jaxkv.lm import LM
from jaxkv.runtime.startup import start_runtime
from jaxkv.sizer import Device
from jaxkv.sizer.devices import find_device
from jaxkv.storage.io_errors import report_io_errors
from jaxkv.storage.records import read_record
from jaxkv.training.job import DEFAULT_CONFIG, ConfigLike, has_weights

Resource = Literal["parameters", "cache"]

_SYNTHETIC_CONFIG = "sequence-copy"
_SPEED_ONLY_CONTEXTS, _PROJECTED_CONTEXT = (128, 1024, 4096), 4096


@report_io_errors("compare")
def compare(
    config: ConfigLike | LM | None = None,
    data: Data | None = None,
    out: Source | None = None,
    *,
    model: LM | Source | Sequence[LM | Source] | None = None,
    kv_heads: Sequence[int | Sequence[int]] | None = None,
    kv_dtype: Sequence[KVDTypeLike] | None = None,
    window: Sequence[int | None] | None = None,
    kv_budget: Sequence[int | None] | None = None,
    eviction: Sequence[str] | None = None,
    method: ConversionMethod | Sequence[ConversionMethod] | None = None,
    variants: Sequence[Overrides] | None = None,
    names: Sequence[str] | None = None,
    baseline: str | int = 0,
    equal: Resource | Sequence[Resource] | None = None,
    cache_bytes: Quantity | Sequence[Quantity] | None = None,
    equal_parameters: bool = True,
    seeds: int = 3,
    learning_rate: float | Sequence[float] | None = None,
    recall: bool | RecallTask | None = None,
    recall_samples: int = 20,
    speed: bool = True,
    speed_only: bool = False,
    speed_contexts: Sequence[int] = (),
    speed_batch: int | None = None,
    device: Device | str | int = "v5e",
    progress: bool = True,
    command: str | None = None,
    **settings: Unpack[CompareKwargs],
) -> Comparison:
    """Compare variants by loss, recall, cache bytes and speed at one context, and write a report into `out`.

    Repeating a call resumes it. A call with more variants, seeds or metrics measures only what is new.

    Args:
        config, data, out: As for `jaxkv.train`. With neither config nor data, the config is "sequence-copy".
        model: A finished model to compare without training, or several. Variants with `kv_heads` or
            `kv_rank` are converted from the first, as by `jaxkv.convert`.
        kv_heads, kv_dtype, window: Axes. Every combination is a variant. A window of 0 is full attention. The
            default axis is `kv_heads` from MHA to MQA; for MLA, `kv_lora_rank`; and with `model`, `kv_dtype`.
        kv_budget, eviction: Axes, as for `jaxkv.load`. A budget of 0 evicts nothing. If any variant has a
            budget, the first three quarters of each sequence are a prompt, and the loss is that of the rest.
        method: The method of conversion, or several as an axis.
        variants: Overrides of any settings, as in `[{"kv_heads": 8}, {"kv_heads": 2, "num_layers": 4}]`.
            None or 0 removes an attention setting, such as `kv_lora_rank`.
        names: A name for each variant, in place of labels such as "GQA-4 int8".
        baseline: The name or the index of the variant that the others are tested against.
        equal: "cache" resizes the variants to equal cache bytes. "parameters" are matched by default.
        cache_bytes: The byte budget of one sequence's cache, or several as an axis. With `equal="cache"`,
            it defaults to the first variant's bytes, or with `model` to the smallest's.
        equal_parameters: False leaves each variant's `mlp_size` as it is.
        seeds: The number of training runs per variant.
        learning_rate: One for all variants, or several, of which each variant takes its best.
        recall: Measure recall, or the name of its task. By default it is measured on synthetic data.
        recall_samples: The number of contexts that recall is measured on.
        speed: Measure decoding throughput.
        speed_only: Measure only decoding throughput, with random weights.
        speed_contexts: Further contexts for memory and speed, which the report labels as projections. By
            default 4,096. With `speed_only` they are all the contexts: by default 128, 1,024 and 4,096.
        speed_batch: The batch size at which throughput is measured. By default 32, or the most that fits.
        device: A device name or a memory size, for which the largest batch is computed.
        progress: Show progress bars and log each stage.
        command: The command that the report records. By default this call.
        settings: Shared by all variants. For training: the overrides of `jaxkv.train`, `val_data` and `mesh`.
            With `model`: `context`, `max_tokens`, `lines`, `text_field` and `dtype`, as for `jaxkv.evaluate`;
            and if a variant is converted, the settings of `jaxkv.convert`.
    """
    arguments = {name: value for name, value in locals().items() if name != "settings"} | dict(settings)
    start_runtime()
    device, seeds = find_device(device), validate_value("seeds", seeds, Count)
    speed_contexts = validate_value("speed_contexts", speed_contexts, tuple[TokenCount, ...])
    speed_batch = validate_value("speed_batch", speed_batch, Count | None)
    resources = {validate_value("equal", x, Resource) for x in to_list(equal)}
    if "parameters" in resources and not equal_parameters:
        raise JaxkvError('equal="parameters" contradicts equal_parameters=False')
    directory = None if out is None else expand_path(out)
    stored = (directory and read_record(directory / IDENTITY_FILE)) or {}

    shared_settings, models = drop_unset(settings), to_list(model)
    rates = sorted({validate_value("learning_rate", x, PositiveFloat) for x in to_list(learning_rate)})
    rates = _split_axis("learning_rate", rates, shared_settings, stored)
    axes = {
        "model": models if len(models) > 1 else None,
        "kv_heads": kv_heads,
        "method": _split_axis("method", to_list(method), shared_settings, stored),
        "kv_dtype": kv_dtype,
        "window": window,
        "kv_budget": kv_budget,
        "eviction": eviction,
    }
    all_overrides = expand_axes(axes, variants)
    config, models = _find_models(config, models, all_overrides)
    if rates and (models or speed_only):
        raise JaxkvError("this comparison does not train its variants, so learning_rate cannot be tuned")
    if models and "parameters" in resources:
        raise JaxkvError('a finished model cannot be resized, so equal="parameters" does not apply')
    if speed_only and any("model" in overrides for overrides in all_overrides):
        raise JaxkvError("speed_only compares variants of one model: pass only one as model")

    if speed_only:
        speed_contexts = speed_contexts or _SPEED_ONLY_CONTEXTS
        source = models[0] if models else config or DEFAULT_CONFIG
        experiment = create_speed_experiment(source, max(speed_contexts), progress, shared_settings)
    elif models:
        is_converted = any(name in overrides for name in SIZE_SETTINGS for overrides in all_overrides)
        create_experiment = create_conversion_experiment if is_converted else create_model_experiment
        experiment = create_experiment(models[0], data, progress, shared_settings)
    else:
        config = config or _get_default_config(data, shared_settings, stored)
        experiment = create_training_experiment(config, data, seeds, shared_settings, rates, progress)

    if not variants and not any(all_overrides):
        all_overrides = expand_axes(experiment.default_axes, None)
    all_overrides = expand_axes({"cache_bytes": cache_bytes}, all_overrides)
    all_variants = create_variants(
        experiment, all_overrides, "cache" in resources, equal_parameters and not models
    )
    all_variants = assign_names(all_variants, names)
    if budgets := [variant.kv_budget for variant in all_variants if variant.kv_budget]:
        experiment = experiment.with_prompt_tokens(max(budgets))
    if recall or (recall is None and experiment.synthetic_data):
        task = None if recall in (True, None) else validate_value("recall", recall, RecallTask)
        experiment = experiment.with_recall(task, validate_value("recall_samples", recall_samples, Count))
    experiment = experiment.match_stored_comparison(all_variants, directory)

    context = experiment.context
    projected_contexts = sorted(set(speed_contexts or [max(context, _PROJECTED_CONTEXT)]) - {context})
    baseline_index = find_baseline(all_variants, baseline)
    longest_context = max([context, *projected_contexts])
    speed_batch = (
        choose_batch_size(all_variants, longest_context, speed_batch) if speed or speed_only else None
    )
    command = command or format_call(compare, arguments)
    setup = Setup.from_experiment(experiment, all_variants, data, settings.get("val_data"), command)
    runner = ComparisonRunner(
        experiment, all_variants, baseline_index, projected_contexts, speed_batch, device
    )
    return runner.run(directory, setup)


def _find_models(
    config: ConfigLike | LM | None, models: list[LM | Source], all_overrides: Sequence[Mapping[str, Any]]
) -> tuple[ConfigLike | None, list[LM | Source]]:
    """The config to train, or else the finished models, which `config` or a variant may also name."""
    if not models and has_weights(config):
        return None, [config]
    models = models or [overrides["model"] for overrides in all_overrides if "model" in overrides]
    if models and config is not None:
        raise JaxkvError("pass either config (to train) or model (finished), not both")
    return cast(ConfigLike | None, config), models


def _get_default_config(data: Data | None, shared_settings: Table, stored: Table) -> str:
    is_text = data is not None or any(name in shared_settings for name in ("val_data", "tokenizer"))
    # A stored comparison on the built-in text continues on it.
    return DEFAULT_CONFIG if is_text or (stored and "synthetic_data" not in stored) else _SYNTHETIC_CONFIG


def _split_axis(name: str, values: list[Any], shared_settings: Table, stored: Table) -> list[Any]:
    """`values` if there are several. One value is no axis, and is added to `shared_settings`."""
    if len(values) == 1:
        shared_settings[name] = values[0]
        return []
    if values and name in stored:  # the comparison keeps its identity, and what it has measured
        shared_settings[name] = stored[name]
    return values
