"""`jaxkv.evaluate_recall`: whether a model retrieves what a cached context states."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, Unpack

import numpy as np
from msgspec import Meta

from jaxkv.config.load_options import LoadKwargsWithoutContext
from jaxkv.config.sources import Source, expand_path
from jaxkv.config.training import SyntheticData
from jaxkv.config.validation import Count, to_list, validate_value
from jaxkv.data.builtin_text import get_encodable_text
from jaxkv.data.reader import Data, DataReader, list_data_files
from jaxkv.engine.eviction.calibration import TEXT_FRACTION
from jaxkv.errors import JaxkvError
from jaxkv.evaluation.api import DEFAULT_CONTEXT
from jaxkv.evaluation.recall_results import Outcome, RecallEvaluation
from jaxkv.evaluation.recall_tasks import DEFAULT_SAMPLES, SYNTHETIC_TASKS, RecallTask, Sample, SampleFactory
from jaxkv.evaluation.sequences import AtLeastTwo, read_tokens, validate_context
from jaxkv.lm import LM
from jaxkv.loading import ensure_loaded
from jaxkv.reporting.progress import ProgressBar
from jaxkv.storage.hashing import hash_json
from jaxkv.storage.records import RUN_FILE, read_record

_TEXT_TASKS: tuple[RecallTask, ...] = ("needle", "multi-key", "copy")
_FILLER_TOKENS = 2**18  # read from the data, unless a context is longer


def evaluate_recall(
    model: LM | Source,
    context: int | Sequence[int] | None = None,
    *,
    tasks: RecallTask | Sequence[RecallTask] | None = None,
    samples: int = DEFAULT_SAMPLES,
    questions: int | None = None,
    seed: int = 0,
    data: Data | None = None,
    text_field: str = "text",
    progress: bool = False,
    **load_options: Unpack[LoadKwargsWithoutContext],
) -> RecallEvaluation:
    """The accuracy of `model` on questions about a context, which is cached before any question is seen.

    An answer is correct if greedy decoding gives all of its tokens.

    Args:
        model: An `LM`, or a source for `jaxkv.load`, with `load_options` such as `dtype` and `kv_dtype`.
        context: The most tokens in a context, a question and its answer together, or a list of such lengths.
            The default is 1,024, or the model's limit if that is less.
        tasks: By default "needle", "multi-key" and "copy", or for a model with no tokenizer the task of the
            synthetic data that it was trained on: "associative" or "sequence-copy".
        samples: The number of contexts for each task and length.
        questions: The number of questions on each context, except that "needle" has one. The default is 20,
            or fewer in a short context.
        seed: Seeds the filler's offset, the keys, the answers and their depths.
        data: The filler text, as for `jaxkv.evaluate`. The default is the built-in text.
        text_field: The field of a record that holds its text.
    """
    lengths = _validate_list("context", context, AtLeastTwo)
    task_names = _validate_list("tasks", tasks, RecallTask)
    samples = validate_value("samples", samples, Count)
    questions = validate_value("questions", questions, Count | None)
    seed = validate_value("seed", seed, Annotated[int, Meta(ge=0, le=2**32 - 1)])
    if data is not None:
        list_data_files(data, "test")  # reports a missing file before the model is loaded
    lm = ensure_loaded(model, **load_options).extend_context(max(lengths or [0]))
    lengths = [validate_context(x, lm.max_length) for x in lengths or [min(DEFAULT_CONTEXT, lm.max_length)]]
    task_names = task_names or list(
        _TEXT_TASKS if lm.tokenizer else [SYNTHETIC_TASKS[find_synthetic_data(model)]]
    )
    if data is not None and set(task_names) <= set(SYNTHETIC_TASKS.values()):
        raise JaxkvError(f"the {task_names[0]} task has no filler, so data does not apply: set tasks")
    filler = _read_filler(lm, data, max(_FILLER_TOKENS, *lengths), text_field)
    factories = [
        SampleFactory(lm.tokenizer, lm.config.vocab_size, filler, x, questions, seed) for x in lengths
    ]
    # All samples are created first, so that a task that cannot run is reported before any is scored.
    cases = [
        (task, factory.max_length, factory.create_sample(task, index))
        for task, factory, index in itertools.product(task_names, factories, range(samples))
    ]
    outcomes: list[Outcome] = []
    with ProgressBar("evaluating", len(cases), visible=progress) as bar:
        for completed_count, (task, length, sample) in enumerate(cases, 1):
            outcomes += score_sample(lm, task, length, sample)
            bar.update(completed_count, f"{task}, context {length:,}")
    return RecallEvaluation(tuple(outcomes))


def find_synthetic_data(model: LM | Source) -> SyntheticData:
    """What the run in the directory `model` was trained on. The default is associative recall."""
    record = None if isinstance(model, LM) else read_record(expand_path(model) / RUN_FILE)
    return validate_value(
        "synthetic_data", (record or {}).get("synthetic_data", "associative-recall"), SyntheticData
    )


def _validate_list(name: str, value: object, item_type: Any) -> list[Any]:
    """The distinct items of a list or of a single value. None gives an empty list."""
    if not (items := to_list(value)) and value is not None:
        raise JaxkvError(f"{name} must not be empty")
    return list(dict.fromkeys(validate_value(name, item, item_type) for item in items))


def _read_filler(lm: LM, data: Data | None, max_tokens: int, text_field: str) -> np.ndarray:
    if data is None:
        if lm.tokenizer is None:
            return np.zeros(0, np.int32)
        text = get_encodable_text(lm.tokenizer)
        data = [text[int(len(text) * TEXT_FRACTION) :]]  # eviction is calibrated on the first part
    return read_tokens(lm, data, max_tokens, DataReader(False, text_field, "test"))


def score_sample(lm: LM, task: RecallTask, length: int, sample: Sample) -> list[Outcome]:
    scores = lm.score(sample.context, [x.prompt + x.answer for x in sample.questions])
    sample_hash, outcomes = hash_json(sample), []
    for question, score in zip(sample.questions, scores, strict=True):
        start, depth = len(question.prompt), question.position / len(sample.context)
        is_correct, logprob = all(score.token_is_greedy[start:]), float(sum(score.token_logprobs[start:]))
        outcomes.append(Outcome(task, length, sample_hash, depth, is_correct, logprob))
    return outcomes
