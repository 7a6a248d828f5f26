"""The eviction policy as Python lists, and an uncached NumPy pass that masks what it evicts."""

import numpy as np

import jaxkv
from jaxkv.config.cache_layout import BudgetedShape
from jaxkv.engine.eviction.cached_prompt import get_head_counts
from tests.numpy_reference import compute_numpy_logits


def create_scores(config, tokens):
    """Random scores. Even heads score higher, so calibration gives them larger capacities."""
    head_count = sum(get_head_counts(config))
    scores = np.random.default_rng(list(tokens)).random((head_count, len(tokens)), np.float32)
    return scores * np.where(np.arange(head_count) % 3, 0.7, 1)[:, None]


@jaxkv.register_scorer("random")
class RandomScorer(jaxkv.Scorer):
    def score_tokens(self, prompt):
        return create_scores(prompt.config, prompt.tokens)


def simulate_head(scores, capacity, budget, length):
    """[length, length]: the tokens that each query sees, if the first `len(scores)` are compressed."""
    prompt_length = len(scores)
    max_pinned_count = max(4, min(capacity // 2, capacity - budget // 4))
    pinned_count = min(max(4, prompt_length), max_pinned_count)
    recent_count = max(0, min(budget // 4, prompt_length - pinned_count))
    old_positions = range(prompt_length - recent_count)
    ranked = sorted(old_positions, key=lambda position: (position < 4, scores[position]))
    pinned = ranked[-pinned_count:]
    queue = [*ranked[:-pinned_count], *range(prompt_length - recent_count, prompt_length)]
    mask = np.tri(length, dtype=bool)
    for position in range(prompt_length, length):
        (pinned if len(pinned) < pinned_count else queue).append(position)
        queue = queue[-(capacity - pinned_count) :]
        mask[position] = np.isin(np.arange(length), pinned + queue)
    return mask


def compute_masked_logits(lm, tokens, prompt_length):
    """The logits of a model with `eviction="random"` that compresses its first `prompt_length` tokens."""
    config, head_counts = lm.config, get_head_counts(lm.config)
    scores = np.split(create_scores(config, tokens[:prompt_length]), np.cumsum(head_counts)[:-1])

    def get_mask(layer_index, query_head):
        index = layer_index // (config.kv_share or 1)
        layer, head = lm.compressor.layers[index], query_head * head_counts[index] // config.num_heads
        if not isinstance(layer, BudgetedShape):
            return 1
        is_in_window = prompt_length - np.arange(prompt_length) < (layer.window or np.inf)
        head_scores = np.where(is_in_window, scores[index][head], -1)
        return simulate_head(head_scores, layer.capacities[head], lm.options.kv_budget, len(tokens))

    return compute_numpy_logits(config, lm.get_stored_variables(), tokens, get_mask)


def generate_masked(lm, prompt, count, prompt_length=None):
    """Greedy tokens. By default all of the prompt but its last token is compressed, as in `generate`."""
    tokens = list(prompt)
    for _ in range(count):
        logits = compute_masked_logits(lm, tokens, prompt_length or len(prompt) - 1)
        tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :]
