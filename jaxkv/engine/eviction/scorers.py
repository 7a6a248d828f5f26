"""Scorers rank a prompt's tokens in each head, and compression keeps the highest ranked."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from jaxkv.config.cache_layout import MAX_SCORER_QUERIES
from jaxkv.data.tokenizers import CharTokenizer
from jaxkv.engine.eviction.cached_prompt import CachedPrompt
from jaxkv.errors import JaxkvError, create_unknown_name_error

DEFAULT_SCORER = "reconstruction"


class Scorer:
    """The base class of a scorer. The attention sinks and the most recent tokens are kept by all."""

    is_calibrated = True
    """Whether each head's capacity follows its share of the highest scores. Otherwise all are equal."""
    pinned_fraction = 0.5
    """The part of a head's capacity in which generated tokens never replace the prompt's."""

    def score_tokens(self, prompt: CachedPrompt) -> Float[np.ndarray, "#heads length"]:
        """A score for each head and token, or one for each token. Higher scores are kept."""
        raise NotImplementedError


_SCORERS: dict[str, type[Scorer]] = {}


def register_scorer[Class: type[Scorer]](name: str) -> Callable[[Class], Class]:
    """A decorator for a subclass of `jaxkv.Scorer`, which `load(..., eviction=name)` then uses."""
    if not isinstance(name, str):
        raise JaxkvError(f'register_scorer takes a name, as in @register_scorer("mine"), not {name!r}')

    def register_class(scorer_class: Class) -> Class:
        if not isinstance(scorer_class, type) or not issubclass(scorer_class, Scorer):
            raise JaxkvError(f"{scorer_class.__name__} must be a subclass of jaxkv.Scorer")
        if scorer_class.score_tokens is Scorer.score_tokens:
            raise JaxkvError(f"{scorer_class.__name__} must define score_tokens")
        if name in _SCORERS and _SCORERS[name].__module__ == __name__:
            raise JaxkvError(f"{name!r} is a built-in scorer: choose another name")
        if not 0 <= scorer_class.pinned_fraction <= 1:
            raise JaxkvError(f"pinned_fraction must be between 0 and 1, not {scorer_class.pinned_fraction}")
        _SCORERS[name] = scorer_class
        return scorer_class

    return register_class


def get_scorer_class(name: str | None) -> type[Scorer]:
    if (name := name or DEFAULT_SCORER) not in _SCORERS:
        raise create_unknown_name_error("eviction", name, _SCORERS)
    return _SCORERS[name]


@register_scorer("recent")
class RecentScorer(Scorer):
    """Attention sinks and a sliding window, as in StreamingLLM (Xiao et al., 2023)."""

    is_calibrated, pinned_fraction = False, 0.0

    def score_tokens(self, prompt: CachedPrompt) -> np.ndarray:
        return np.arange(len(prompt.tokens))


@register_scorer("snapkv")
class SnapKVScorer(Scorer):
    """The mean attention from the prompt's last tokens, pooled over neighbors (Li et al., 2024)."""

    query_count, pool_size = 32, 7

    def score_tokens(self, prompt: CachedPrompt) -> np.ndarray:
        start = len(prompt.tokens) - min(self.query_count, len(prompt.tokens) // 2)
        weights = prompt.measure_attention(prompt.tokens[start:], start).mean
        padded = np.pad(weights, [(0, 0), (self.pool_size // 2,) * 2])
        return sliding_window_view(padded, self.pool_size, 1).max(-1)


@register_scorer("reconstruction")
class ReconstructionScorer(Scorer):
    """The largest attention weight while the model repeats the prompt, as in KVzip (Kim et al., 2025)."""

    instruction = "\n\nRepeat the previous text exactly.\n\n"
    overlap = 8  # each chunk starts with this many tokens of the previous one, by which the model locates it

    def score_tokens(self, prompt: CachedPrompt) -> np.ndarray:
        tokens, tokenizer, max_context = prompt.tokens, prompt.tokenizer, prompt.config.max_context
        # Near the model's context limit the chunks get shorter, and then take the last tokens' positions.
        query_count = min(MAX_SCORER_QUERIES, max(max_context - len(tokens), min(64, max_context // 4)))
        start, instruction = min(len(tokens), max_context - query_count), []
        if tokenizer and not isinstance(tokenizer, CharTokenizer):
            instruction = tokenizer.encode(self.instruction, special=False)[: query_count // 4]
        overlap, chunks = min(self.overlap, query_count // 4), []
        for first in range(0, len(tokens), size := query_count - len(instruction) - overlap):
            observed = range(first, min(first + size, len(tokens)))
            queries = [*instruction, *tokens[max(0, first - overlap) : observed.stop]]
            chunks.append(prompt.measure_attention(queries, start, observed).max)
        return np.where(np.arange(len(tokens)) < start, np.hstack(chunks), 1)
