"""The recall tasks. Each creates a context, and questions whose answers only that context gives."""

import dataclasses
import string
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxkv.data.chat_template import count_common_prefix
from jaxkv.data.synthetic import count_pairs, generate_copy_sequences, generate_pairs
from jaxkv.data.tokenizers import CharTokenizer, Tokenizer, get_bos_ids
from jaxkv.errors import JaxkvError

RecallTask = Literal["needle", "multi-key", "copy", "associative", "sequence-copy"]
# The task that measures what each kind of `synthetic_data` trains.
SYNTHETIC_TASKS: dict[str, RecallTask] = {
    "associative-recall": "associative",
    "sequence-copy": "sequence-copy",
}

DEFAULT_SAMPLES, DEPTH_BIN_COUNT = 10, 5
_MAX_DEFAULT_QUESTIONS, _TOKENS_PER_DEFAULT_QUESTION = 20, 48
_CODE_LENGTH, _COPY_PROMPT_LENGTH, _COPY_ANSWER_LENGTH = 5, 24, 6
_KEYS = """
    apple bamboo banana basket beach bear bicycle bottle bread bridge butter cabin camel candle canyon carpet
    carrot castle cheese cherry chicken circus cloud coffee copper coral cotton crown desert diamond dolphin
    dragon eagle elephant falcon feather forest fox garden garlic ginger glacier goat grape guitar hammer
    harbor helmet honey horse island ivory jacket jungle kitchen ladder lemon lion lizard magnet mango maple
    marble meadow mirror monkey moon mountain mushroom ocean olive onion orange owl palace peach pearl pencil
    pepper piano pillow planet potato pumpkin rabbit rainbow river robot rocket saddle salmon shark sheep
    silver snow spider sugar temple thunder tiger tomato tower train tunnel turtle umbrella valley velvet
    violin volcano wagon walnut whale wheat willow winter wolf zebra
""".split()  # noqa: SIM905


class Question(NamedTuple):
    prompt: list[int]
    answer: list[int]
    position: int  # of the answer's first token in the context


class Sample(NamedTuple):
    context: list[int]
    questions: list[Question]


@dataclasses.dataclass(frozen=True)
class SampleFactory:
    """Creates samples in which the context and any one question and its answer fit `max_length`."""

    tokenizer: Tokenizer | None
    vocab_size: int
    filler: np.ndarray
    max_length: int
    question_count: int | None
    seed: int

    def create_sample(self, task: RecallTask, index: int) -> Sample:
        # A sample does not depend on the other tasks, lengths and samples of the evaluation.
        generator = np.random.default_rng([self.seed, self.max_length, index, *task.encode()])
        # Consecutive samples put a single needle in consecutive depth bins.
        offset = (index % DEPTH_BIN_COUNT + generator.random()) / DEPTH_BIN_COUNT
        default_count = min(max(2, self.max_length // _TOKENS_PER_DEFAULT_QUESTION), _MAX_DEFAULT_QUESTIONS)
        count = self.question_count or default_count
        try:
            match task:
                case "needle" | "multi-key":
                    return self._create_fact_sample(generator, offset, 1 if task == "needle" else count)
                case "copy":
                    return self._create_copy_sample(generator, offset, count)
                case "associative":
                    return self._create_associative_sample(generator, offset)
                case "sequence-copy":
                    return self._create_sequence_copy_sample(generator, offset)
        except JaxkvError as error:
            raise JaxkvError(f"cannot run the {task} task at context {self.max_length:,}: {error}") from None

    def _create_fact_sample(self, generator: np.random.Generator, offset: float, count: int) -> Sample:
        if self.tokenizer is None:
            raise JaxkvError("the model has no tokenizer")
        if count > len(_KEYS):
            raise JaxkvError(f"questions ({count:,}) exceeds the number of keys ({len(_KEYS)})")
        facts = [_create_fact(self.tokenizer, generator, x) for x in generator.choice(_KEYS, count, False)]
        suffix = self.tokenizer.encode("\n", special=False)
        lengths = [len(prompt) + len(answer) for prompt, answer in facts]
        filler = self._sample_filler(generator, sum(lengths) + count * len(suffix) + max(lengths))
        chunks = np.split(filler, _space_indices(count, len(filler), offset))
        context, questions = get_bos_ids(self.tokenizer) + chunks[0].tolist(), []
        for (prompt, answer), chunk in zip(facts, chunks[1:], strict=True):
            questions.append(Question(prompt, answer, len(context) + len(prompt)))
            context += prompt + answer + suffix + chunk.tolist()
        return Sample(context, questions)

    def _create_copy_sample(self, generator: np.random.Generator, offset: float, count: int) -> Sample:
        separator = self.tokenizer.encode("\n\n", special=False) if self.tokenizer else []
        span_length = _COPY_PROMPT_LENGTH + _COPY_ANSWER_LENGTH
        filler = self._sample_filler(generator, len(separator) + span_length, min_length=span_length)
        # A prompt that occurs twice may have two answers.
        prompts = sliding_window_view(filler, _COPY_PROMPT_LENGTH)
        _, starts, occurrences = np.unique(prompts, axis=0, return_index=True, return_counts=True)
        starts = np.sort(starts[(occurrences == 1) & (starts + span_length <= len(filler))])
        if len(starts) < count:
            raise JaxkvError(
                f"questions ({count:,}) exceeds the number of unique spans in the filler ({len(starts):,})"
            )
        bos_ids, questions = get_bos_ids(self.tokenizer), []
        for start in starts[_space_indices(count, len(starts), offset)].tolist():
            prompt, answer = np.split(filler[start : start + span_length], [_COPY_PROMPT_LENGTH])
            position = len(bos_ids) + start + len(prompt)
            questions.append(Question(separator + prompt.tolist(), answer.tolist(), position))
        return Sample(bos_ids + filler.tolist(), questions)

    def _create_associative_sample(self, generator: np.random.Generator, offset: float) -> Sample:
        pair_count = count_pairs(self.max_length, self.vocab_size)
        if (count := self.question_count or min(pair_count, _MAX_DEFAULT_QUESTIONS)) > pair_count:
            raise JaxkvError(f"questions ({count:,}) exceeds the number of pairs ({pair_count:,})")
        context = generate_pairs(_sample_seed(generator), pair_count, self.vocab_size).ravel().tolist()
        # As in training, the pairs recur in a random order, so that the questions extend to `max_length`.
        order = generator.permutation(pair_count)
        repeated, questions = np.reshape(context, (-1, 2))[order].ravel().tolist(), []
        for index in _space_indices(count, pair_count, offset).tolist():
            prompt = repeated[: 2 * int(np.flatnonzero(order == index)[0]) + 1]
            questions.append(Question(prompt, [context[2 * index + 1]], 2 * index + 1))
        return Sample(context, questions)

    def _create_sequence_copy_sample(self, generator: np.random.Generator, offset: float) -> Sample:
        tokens, _ = generate_copy_sequences(_sample_seed(generator), self.max_length, self.vocab_size)
        context = tokens[0, : self.max_length // 2].tolist()
        if (count := self.question_count or min(len(context), _MAX_DEFAULT_QUESTIONS)) > len(context):
            raise JaxkvError(f"questions ({count:,}) exceeds the number of tokens to copy ({len(context):,})")
        indices = _space_indices(count, len(context), offset).tolist()
        return Sample(context, [Question(context[:index], [context[index]], index) for index in indices])

    def _sample_filler(
        self, generator: np.random.Generator, reserved: int, min_length: int = 0
    ) -> np.ndarray:
        """A random slice of the filler, which leaves `reserved` tokens of `max_length`, and any BOS."""
        length = self.max_length - reserved - len(get_bos_ids(self.tokenizer))
        if length < min_length:
            raise JaxkvError(
                f"it needs {self.max_length - length + min_length:,} tokens: raise context or lower questions"
            )
        if length > len(self.filler):
            raise JaxkvError(
                f"it needs {length:,} tokens of filler, and has {len(self.filler):,}: "
                "pass a longer text as data"
            )
        return self.filler[generator.integers(len(self.filler) - length + 1) :][:length]


def _sample_seed(generator: np.random.Generator) -> np.ndarray:
    """The seed of one synthetic sequence. Those of training are below 2**32."""
    return generator.integers(2**32, 2**64, size=1, dtype=np.uint64)


def _space_indices(count: int, limit: int, offset: float) -> np.ndarray:
    """`count` evenly spaced indices below `limit`, shifted by the fraction `offset` of their spacing."""
    return ((np.arange(count) + offset) / count * limit).astype(int)


def _create_fact(
    tokenizer: Tokenizer, generator: np.random.Generator, key: str
) -> tuple[list[int], list[int]]:
    """The prompt and the answer of a line such as "apple=40213". A token that spans both is the answer's."""
    delimiter, alphabet = "=", string.digits
    if isinstance(tokenizer, CharTokenizer) and not set(delimiter + alphabet) <= set(tokenizer.characters):
        delimiter, alphabet = " ", string.ascii_lowercase
    prompt, code = f"\n{key}{delimiter}", "".join(generator.choice(list(alphabet), _CODE_LENGTH))
    ids = tokenizer.encode(prompt + code, special=False)
    prompt_length = count_common_prefix(tokenizer.encode(prompt, special=False), ids)
    return ids[:prompt_length], ids[prompt_length:]
