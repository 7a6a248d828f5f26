import numpy as np
import pytest

from jaxkv import JaxkvError
from jaxkv.data.tokenizers import ByteTokenizer
from jaxkv.ui.walkthrough import Walkthrough
from tests.helpers import create_tiny_config, create_tiny_lm


def test_walkthrough_fills_cache_and_counts_attention_scores(small_lm):
    walkthrough = Walkthrough(small_lm, "abc")
    walkthrough.advance()
    assert np.isfinite(walkthrough.key_norms).sum(1).tolist() == [3, 3]
    while not walkthrough.is_finished:
        walkthrough.advance()
    walkthrough.advance()

    cached, uncached = walkthrough.cached_steps, walkthrough.uncached_steps
    assert len(walkthrough.tokens) == 16
    assert len(set(walkthrough.tokens[3:])) > 1
    assert walkthrough.tokens[3:] == [step.token for step in uncached]
    assert np.isfinite(walkthrough.key_norms).sum(1).tolist() == [4, 15]
    assert [step.query_length for step in cached] == [3] + [1] * 12
    assert [step.query_length for step in uncached] == list(range(3, 16))
    assert cached[-1].score_count == 2 * (4 + 15)
    assert sum(step.score_count for step in cached) == uncached[-1].score_count


def test_prompt_that_fills_the_context_is_rejected(small_lm):
    with pytest.raises(JaxkvError, match="16 tokens, and the maximum is 15"):
        Walkthrough(small_lm, "x" * 16)


@pytest.mark.reference
def test_shared_latent_has_one_row_and_scores_in_every_layer():
    from jaxkv.ui.stepper import render_walkthrough  # needs Gradio

    config = create_tiny_config(kv_share=2, kv_lora_rank=8, rope_head_dim=4, vocab_size=256)
    walkthrough = Walkthrough(create_tiny_lm(config, ByteTokenizer()), "abc")
    walkthrough.advance()
    walkthrough.advance()
    assert np.isfinite(walkthrough.key_norms).sum(1).tolist() == [4]
    assert walkthrough.cached_steps[-1].score_count == 2 * 4 * 4  # layers x heads x tokens
    assert walkthrough.tokens[3:] == [step.token for step in walkthrough.uncached_steps]
    (axes,) = render_walkthrough(walkthrough)[1].axes
    assert axes.get_ylabel() == "Group of 2 layers" and axes.get_title("left").startswith("Latent norms")
