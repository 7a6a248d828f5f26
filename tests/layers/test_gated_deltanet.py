"""A recurrent state in every feature that uses the cache. `tests/reference` checks the layer's maths."""

import functools

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.benchmarking.compile_report import OfflineCompiler
from jaxkv.comparison.variants import create_variant
from jaxkv.data.tokenizers import ByteTokenizer
from jaxkv.decode import step
from jaxkv.sizer.sweep import list_sweep_variants
from jaxkv.training.optimizer import _label_params
from jaxkv.ui.walkthrough import Walkthrough
from tests.helpers import (
    compute_uncached_logits,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
    generate_uncached,
    run_engine,
)
from tests.training.fixtures import no_plot  # noqa: F401

SIZES = {"deltanet_key_heads": 2, "deltanet_key_dim": 12, "deltanet_value_dim": 6}
CONFIG = create_tiny_config(deltanet_layers=[0], vocab_size=256, max_context=128, **SIZES)
GREEDY = {"temperature": 0, "max_new_tokens": 6}
SHARED = create_random_tokens(20)
# With two sequences at a time, the last prompts start in buffers that hold another state.
PROMPTS = [[*SHARED, 1, 2], [*SHARED, *create_random_tokens(9, 1)], [5], SHARED[:18], [7, 8]]


def create_lm(config=CONFIG, seed=0, tokenizer=None, **options):
    """The state decays slowly, so that an error in it changes all later logits."""
    variables = create_random_variables(config, seed)
    variables["params"]["layer_0"]["deltanet_step_offset"] -= 4
    return jaxkv.LM(config, variables, tokenizer, **{"max_batch": 2} | options)


@pytest.fixture(scope="module")
def lm():
    return create_lm(tokenizer=ByteTokenizer())


def assert_generates_exactly(lm, prompts, reference=None, **options):
    completions = lm.generate(prompts, **GREEDY | options)
    count = options.get("max_new_tokens", GREEDY["max_new_tokens"])
    expected = [generate_uncached(reference or lm, x, count) for x in prompts]
    assert [x.tokens for x in completions] == [x for x in expected for _ in range(options.get("n", 1))]


def run_step(model, variables, cache, tokens, counts):
    """As `jaxkv.decode.step`, but the forward pass does not know `counts`, as in verifying a draft."""
    hidden, cache = model.apply(variables, tokens, cache, method="compute_hidden")
    return model.apply(variables, hidden, method="compute_logits"), cache.commit(counts, model.backend)


@pytest.mark.parametrize("function", [run_step, step], ids=["late counts", "early counts"])
def test_step_commits_exactly_the_kept_tokens(lm, function):
    cache = jaxkv.allocate(lm.get_cache_layout(4, 32))
    cache = cache.replace(layers=(jax.tree.map(lambda x: x + np.nan, cache.layers[0]), cache.layers[1]))
    # The last sequence is padding, which refers to the batch index of the one before it.
    cache = cache.replace(batch_indices=np.int32([2, 0, 0]), lengths=np.zeros(3, np.int32))
    kept = [[], []]
    for seed, counts in enumerate([(5, 0), (2, 1), (0, 5), (1, 3), (5, 5)]):
        tokens = np.int32(create_random_tokens(15, seed)).reshape(3, 5)
        logits, cache = lm.functions(function, cache, tokens, np.int32([*counts, 0]))
        for index, count in enumerate(counts):
            expected = compute_uncached_logits(CONFIG, lm.variables, [*kept[index], *tokens[index]])
            np.testing.assert_allclose(np.asarray(logits)[index], expected[-5:], atol=1e-4)
            kept[index] += tokens[index, :count].tolist()
    assert all(np.isnan(np.asarray(x)[1::2]).all() for x in cache.layers[0].values())


def test_step_updates_the_state_in_place():
    lm = create_lm(
        CONFIG.replace(num_layers=3, deltanet_layers=[0, 1], deltanet_key_dim=128, deltanet_value_dim=128)
    )
    cache = jaxkv.allocate(lm.get_cache_layout(4, 8))
    compiled = lm.functions.compile(run_step, cache, np.zeros((4, 1), np.int32), np.ones(4, np.int32))
    assert compiled.memory_analysis().temp_size_in_bytes < cache.layers[0]["recurrent_state"].nbytes / 2


@pytest.mark.slow
def test_common_prefix_is_reused_and_a_part_of_it_is_recomputed(lm):
    assert_generates_exactly(lm, PROMPTS[:2])
    assert lm.stats.reused_tokens == 20
    assert_generates_exactly(lm, PROMPTS)


@pytest.mark.parametrize(
    ("prompt", "reused_count"), [([*SHARED, 3], 20), (SHARED, 0), ([*SHARED[:19], 200, 3], 0)]
)
def test_saved_prefix_is_reused_only_at_its_length(lm, prompt, reused_count):
    assert_generates_exactly(lm, [prompt, [5]], prefix=lm.prefix(SHARED))
    assert lm.stats.reused_tokens == reused_count


def test_samples_and_scores_share_the_state_of_their_prompt(lm):
    assert_generates_exactly(lm, [SHARED], n=3)
    assert lm.stats.reused_tokens == 2 * 19
    continuations = [[1, 2, 3], [1, 2], [4], [5, 6]]
    for tokens, score in zip(continuations, lm.score(SHARED, continuations), strict=True):
        logprobs = jax.nn.log_softmax(compute_uncached_logits(CONFIG, lm.variables, SHARED + tokens))
        expected = np.asarray(logprobs)[19 + np.arange(len(tokens)), tokens]
        np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-4)
    assert lm.stats.reused_tokens == 3 * 19


def assert_finished_sequence_keeps_its_state(lm):
    engine = lm.engine()
    engine.add_request(SHARED, temperature=0, max_new_tokens=1)
    engine.add_request([7], **GREEDY)
    run_engine(engine)
    request_id = engine.add_request([*SHARED, 3], **GREEDY)
    assert run_engine(engine)[request_id].tokens == generate_uncached(lm, [*SHARED, 3], 6)
    assert engine.stats.reused_tokens == 20


def test_finished_sequence_keeps_its_state_while_another_decodes(lm):
    assert_finished_sequence_keeps_its_state(lm)


class ChatTokenizer(ByteTokenizer):
    def encode_chat(self, messages, add_generation_prompt=True):
        """As Qwen3.5's template, it omits the generation prompt from the history."""
        history = "".join(f"{x['content'][:16]}\n" for x in messages)
        return self.encode(history + "<t>" * add_generation_prompt)


@pytest.mark.slow
def test_conversation_reuses_its_state_until_the_history_is_edited():
    lm = create_lm(tokenizer=ChatTokenizer())
    conversation, reused_counts = lm.conversation("A system prompt.", **GREEDY), []
    for text in ("First", "Second", "Third"):
        if text == "Third":
            conversation.messages[1]["content"] = "Edited"
        reply = conversation.send(text)
        assert reply.tokens == generate_uncached(lm, lm.encode(conversation.messages[:-1]), 6)
        reused_counts.append(lm.stats.reused_tokens)
    assert reused_counts[1] >= 22 and reused_counts[2] == 0


def test_non_finite_state_fails_only_its_own_request():
    lm = create_lm()
    lm.variables["params"]["embedding"] = lm.variables["params"]["embedding"].at[255].set(np.nan)
    prompts = [[*SHARED, 255, 1], [255, 2], [*SHARED, 3], [5]]
    assert [(x.finish_reason, x.tokens) for x in lm.generate(prompts, **GREEDY)] == [
        ("error", []) if 255 in x else ("length", generate_uncached(lm, x, 6)) for x in prompts
    ]


@pytest.mark.slow
def test_lookup_commits_only_accepted_tokens(lm):
    assert_generates_exactly(lm, [[1, 2, 3] * 5, SHARED], draft="lookup")


@pytest.mark.slow
def test_recurrent_draft_model_rewinds_its_state(lm):
    """A draft that differs only in its head is accepted where the two heads agree on the exact state."""
    draft, count = create_lm(), 40
    head = draft.variables["params"]["head"]
    draft.variables["params"]["head"] = head + 0.3 * head[::-1]
    assert_generates_exactly(lm, [SHARED], draft=draft, max_new_tokens=count)
    tokens = generate_uncached(lm, SHARED, count)
    agrees = compute_uncached_logits(CONFIG, draft.variables, SHARED + tokens)[19:-1].argmax(-1) == tokens
    index = step_count = 0
    while index < count:
        index, step_count = index + 1 + np.cumprod(agrees[index : index + 4]).sum(), step_count + 1
    assert count / 5 < step_count < count and lm.stats.accepted_draft_tokens == count - step_count
    assert lm.stats.proposed_draft_tokens == 4 * step_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "options"),
    [("tpu", {"page_size": 8}), ("gpu", {"mesh": {"data": 2, "model": 2}})],
    ids=["pages", "mesh"],
)
def test_accelerator_paths_equal_the_uncached_model(lm, monkeypatch, platform, options):
    monkeypatch.setenv("JAXKV_EMULATE", platform)
    assert_generates_exactly(emulated := create_lm(**options), [*PROMPTS[:2], [*SHARED, 9]], reference=lm)
    assert emulated.stats.reused_tokens == 40
    assert_finished_sequence_keeps_its_state(emulated)


@pytest.mark.slow
def test_quantization_leaves_the_state_and_the_convolution_in_floats(lm):
    quantized = create_lm(kv_dtype="fp8", weights="int8")
    assert list(quantized.variables["smoothing"]) == ["layer_1"]
    assert quantized.variables["params"]["layer_0"]["deltanet_conv"].dtype == np.float32
    assert {x.dtype.name for x in jaxkv.allocate(quantized.get_cache_layout(1, 8)).layers[0].values()} == {
        "float32"
    }
    assert quantized.weight_bytes == jaxkv.cache_size(CONFIG, weights="int8").weight_bytes
    actual, expected = quantized.logits(SHARED), compute_uncached_logits(CONFIG, lm.variables, SHARED)
    assert 0 < np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize(("value_heads", "model_axis"), [(4, 1), (4, 2), (6, 4)])
def test_sizer_equals_the_allocation_on_each_device(value_heads, model_axis):
    config, mesh = CONFIG.replace(deltanet_value_heads=value_heads), {"data": 2, "model": model_axis}
    lm = create_lm(config, mesh=mesh)
    cache = jaxkv.allocate(lm.get_cache_layout(4, 32), lm.model.backend)
    size = jaxkv.cache_size(config, batch=4, context=32, mesh=mesh)
    assert size.device_bytes == sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(cache))
    assert size.state_bytes == sum(x.nbytes for x in cache.layers[0].values())


def test_sizer_reports_the_state_apart_from_keys_and_values():
    size = jaxkv.cache_size("qwen3.5-0.8b", context=1000, batch=2)
    assert size.bytes_per_token == 6 * 2 * 256 * 2 * 2 and size.kv_bytes == 2000 * size.bytes_per_token
    assert size.allocated_bytes - size.kv_bytes - 8 == size.state_bytes == 36 * (16 * 128**2 + 3 * 6144) * 4
    assert "2 sequences x 18 layers x (16 x 128 x 128 + 3 x 6,144 for the convolution) x 4 B" in str(size)
    current = next(x for x in list_sweep_variants(size) if x.kv_heads == 2)
    assert current.allocated_bytes["bfloat16"] == size.allocated_bytes
    assert jaxkv.cache_size("qwen3.5-0.8b", layers=5).shape.config.deltanet_layers == (0, 1, 2, 4)


@pytest.mark.slow
@pytest.mark.usefixtures("no_plot")
def test_fine_tuning_updates_every_weight(lm, tmp_path):
    options = {
        "steps": 1,
        "batch": 2,
        "context": 16,
        "weight_decay": 0,
        "optimizer": "adamw",
        "progress": False,
    }
    tuned = jaxkv.load(
        jaxkv.train(lm, np.array(create_random_tokens(400)), tmp_path / "run", **options).folder
    )
    assert tuned.config == CONFIG
    changes = jax.tree.map(
        lambda x, y: abs(x - y).max(), tuned.get_stored_variables(), lm.get_stored_variables()
    )
    assert all(0 < change < 1 for change in jax.tree.leaves(changes))


def test_muon_and_weight_decay_apply_only_to_projections():
    labels = _label_params(create_random_variables(CONFIG)["params"])["layer_0"]
    assert {name for name, label in labels.items() if label == "adam" and "deltanet" in name} == {
        f"deltanet_{name}" for name in ("conv", "log_rate", "step_offset", "norm")
    }


@pytest.mark.slow
def test_walkthrough_shows_only_attention_layers(lm):
    walkthrough = Walkthrough(lm, "abc")
    walkthrough.advance()
    assert np.isfinite(walkthrough.key_norms).sum(1).tolist() == [3]
    assert walkthrough.cached_steps[0].score_count == 4 * (1 + 2 + 3)
    assert walkthrough.tokens[3:] == generate_uncached(lm, b"abc", 1)


def test_comparison_adds_and_removes_deltanet_layers():
    plain, hybrid = (create_variant(CONFIG, {"deltanet_layers": x}) for x in (None, [1]))
    assert plain.config == create_tiny_config(vocab_size=256, max_context=128)
    assert [spec.is_recurrent for spec in hybrid.config.layer_specs] == [False, True]


@pytest.mark.parametrize(
    "function",
    [
        create_lm,
        jaxkv.random_model,
        jaxkv.cache_size,
        functools.partial(OfflineCompiler, gpu="h100"),
        lambda config, **overrides: create_variant(config, overrides),
    ],
)
def test_kv_budget_is_rejected(function):
    with pytest.raises(jaxkv.JaxkvError, match="kv_budget cannot be combined with deltanet_layers"):
        function(CONFIG, kv_budget=16)


@pytest.mark.parametrize("target", [{"kv_heads": 1}, {"kv_rank": 8}])
def test_conversion_is_rejected(lm, target):
    with pytest.raises(jaxkv.JaxkvError, match=r"deltanet_layers .*: .*keys and values in every layer"):
        jaxkv.convert(lm, **target)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deltanet_layers": [0, 1]}, "at least one needs attention"),
        ({"deltanet_layers": [2]}, "deltanet_layers must be below num_layers"),
        ({"deltanet_layers": []}, "deltanet_key_heads needs deltanet_layers"),
        ({"deltanet_key_heads": 3}, r"deltanet_key_heads \(3\) must divide deltanet_value_heads \(4\)"),
        ({"deltanet_conv_size": 1}, "deltanet_conv_size must be between 2 and 64"),
        ({"kv_share": 2}, "deltanet_layers and kv_share cannot be combined"),
    ],
)
def test_invalid_config_is_rejected(changes, message):
    with pytest.raises(jaxkv.JaxkvError, match=message):
        CONFIG.replace(**changes)
