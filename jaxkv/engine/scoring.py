"""`score`: the log-probabilities of given continuations, as requests to an engine."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxkv.config.generation import Settings
from jaxkv.engine.completion import Completion
from jaxkv.engine.engine_config import EngineConfig
from jaxkv.engine.generation import generate_completions
from jaxkv.engine.loaded_model import LoadedModel
from jaxkv.engine.prefix_cache import Prefix
from jaxkv.engine.prompts import PromptKwargs, encode_pair, is_batch
from jaxkv.engine.requests import Request, check_option_names, describe_capacity, label_errors
from jaxkv.errors import ContextLengthError, JaxkvError

_SCORING_SETTINGS = Settings(temperature=0)  # nothing is sampled


class ScoreKwargs(PromptKwargs, total=False):
    """The keyword arguments of `LM.score`."""

    prefix: Prefix | None


@dataclasses.dataclass(frozen=True)
class Score:
    tokens: list[int]
    """The continuation's token ids."""
    token_logprobs: list[float]
    """The natural logarithm of each token's probability, given the context and the tokens before it."""
    token_is_greedy: list[bool]
    """Whether each token is the most probable one at its position."""

    @property
    def logprob(self) -> float:
        """The log-probability of the whole continuation."""
        return math.fsum(self.token_logprobs)

    @property
    def is_greedy(self) -> bool:
        """Whether the most probable token at every position gives this continuation."""
        return all(self.token_is_greedy)


def score_continuations(
    lm: LoadedModel, contexts: Any, continuations: Any, **options: Any
) -> Score | list[Score]:
    """Implements `LM.score`. `options` are unvalidated `ScoreKwargs`."""
    if not is_batch(continuations):
        if is_batch(contexts):
            raise JaxkvError("a list of contexts needs a list of continuations, one for each")
        return dict(score_pairs(lm, [(contexts, continuations)], **options))[0]
    contexts = contexts if is_batch(contexts) else [contexts] * len(continuations)
    if len(contexts) != len(continuations):
        raise JaxkvError(f"{len(continuations)} continuations were given for {len(contexts)} contexts")
    scores = dict(score_pairs(lm, list(zip(contexts, continuations, strict=True)), **options))
    return [scores[index] for index in range(len(scores))]


def score_pairs(
    lm: LoadedModel, pairs: Sequence[tuple[Any, Any]], prefix: Prefix | None = None, **options: Any
) -> Iterator[tuple[int, Score]]:
    """Yield the index and the score of each (context, continuation), in the order of computation."""
    check_option_names("score option", options, ScoreKwargs)
    config, requests = EngineConfig(lm, prefix=prefix), []
    for index, (context, continuation) in enumerate(pairs):
        with label_errors("pair", index, len(pairs)):
            ids = encode_pair(
                context, continuation, lm.tokenizer, lm.config.vocab_size, lm.max_length, **options
            )
            requests.append(_create_request(lm, index, *ids))
    # Contexts that share a prefix become adjacent, so that it is still cached when it is needed again.
    requests.sort(key=lambda request: request.prompt.tobytes())
    for completion in generate_completions(config, requests, allows_failures=False):
        yield completion.prompt_index, _create_score(completion)


def _create_request(lm: LoadedModel, index: int, context: np.ndarray, continuation: np.ndarray) -> Request:
    # The last token is only predicted, so it needs neither a position nor a slot.
    if (length := len(context) + len(continuation)) - 1 > lm.max_length:
        raise ContextLengthError(
            f"a context of {len(context)} tokens and a continuation of {len(continuation)} exceed "
            f"{describe_capacity(lm.max_length, lm.config)}"
        )
    return Request(
        context, _SCORING_SETTINGS, min(length, lm.max_length), index, logprobs=1, continuation=continuation
    )


def _create_score(completion: Completion) -> Score:
    entries = completion.logprobs or []
    return Score(completion.tokens, [x.logprob for x in entries], [x.token in x.top for x in entries])
