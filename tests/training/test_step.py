"""The step's gradients against `jax.grad` of a reference loss."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxkv.config.training import TrainConfig
from jaxkv.model import Decoder
from jaxkv.runtime.backend import Backend
from jaxkv.training import step
from jaxkv.training.optimizer import create_optimizer, create_schedule
from jaxkv.training.sharding import TrainingSharding
from jaxkv.training.step import Batch, TrainState, TrainStep
from jaxkv.training.trainer import describe_state, jit_steps
from tests.helpers import GPT2_KIND, create_random_variables, create_tiny_config

TOKENS = np.random.default_rng(0).integers(56, size=(4, 8), dtype=np.int32)
LOSS_MASK = np.array([[1] * 7, [0, 1, 1, 0, 0, 1, 0], [0] * 7, [1] * 5 + [0] * 2], bool)
CONFIG = create_tiny_config(num_layers=1)


def create_train_config(**changes):
    return TrainConfig(**changes).resolve_defaults(CONFIG, pretrained=False)


def compute_reference(config, params, teacher_logits=None):
    def compute_loss(params):
        logits = Decoder(config).apply({"params": params}, TOKENS[:, :-1])
        if teacher_logits is None:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:])
        else:
            probabilities = jax.nn.softmax(teacher_logits[..., : config.vocab_size])
            padding = [(0, 0), (0, 0), (0, config.vocab_size - probabilities.shape[-1])]
            losses = optax.losses.kl_divergence(jax.nn.log_softmax(logits), jnp.pad(probabilities, padding))
        return losses.mean(where=LOSS_MASK)

    return jax.device_get(jax.jit(jax.value_and_grad(compute_loss))(params))


@pytest.fixture
def run_step(monkeypatch):
    """The loss and the gradients of a step, recovered from an SGD update with learning rate 1."""
    monkeypatch.setattr(step, "create_optimizer", lambda train, matmul_dtype: optax.sgd(1.0))
    monkeypatch.setattr(step, "get_learning_rate", lambda train, state: 1.0)

    def run_step(train_step, params, microbatch_count=1, teacher=None):
        batch = Batch(TOKENS.reshape(microbatch_count, -1, 8), LOSS_MASK.reshape(microbatch_count, -1, 7))
        state, metrics = jax.jit(train_step.run_step)(
            TrainState(params, optax.sgd(1.0).init(params)), batch, teacher
        )
        return metrics[0], jax.tree.map(np.subtract, *jax.device_get((params, state.params)))

    return run_step


def test_accumulation_remat_and_chunked_logits_preserve_gradients(run_step, monkeypatch):
    config = create_tiny_config(num_layers=1, tie_embeddings=True, logit_softcap=20.0, **GPT2_KIND)
    params = create_random_variables(config)["params"]
    monkeypatch.setattr(step, "MAX_LOGITS", 300)  # three chunks, which do not divide the seven positions
    actual = run_step(
        TrainStep(Decoder(config, remat=True), create_train_config()), params, microbatch_count=2
    )
    chex.assert_trees_all_close(actual, compute_reference(config, params), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "changes", [{"tie_embeddings": False}, {"logit_softcap": 20.0, **GPT2_KIND}], ids=["llama", "gpt2"]
)
def test_fused_weights_and_padded_head_preserve_gradients(run_step, monkeypatch, changes):
    config = create_tiny_config(num_layers=1, **changes)
    params = create_random_variables(config)["params"]
    monkeypatch.setattr(step, "MAX_LOGITS", 80)  # three chunks on an accelerator
    actual = run_step(
        TrainStep(Decoder(config, Backend("gpu")), create_train_config(), fuses_weights=True), params
    )
    chex.assert_trees_all_close(actual, compute_reference(config, params), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("platform", "teacher_vocab_size"), [("cpu", 56), ("gpu", 72)])
def test_distillation_gives_the_gradient_of_the_kl_divergence(run_step, platform, teacher_vocab_size):
    teacher_config = create_tiny_config(
        num_layers=1, hidden_size=48, num_kv_heads=4, vocab_size=teacher_vocab_size
    )
    teacher, params = (
        create_random_variables(teacher_config, seed=1),
        create_random_variables(CONFIG)["params"],
    )
    train_step = TrainStep(
        Decoder(CONFIG, Backend(platform)), create_train_config(), Decoder(teacher_config, Backend(platform))
    )
    actual = run_step(train_step, params, teacher=teacher)
    expected = compute_reference(
        CONFIG, params, jax.jit(Decoder(teacher_config).apply)(teacher, TOKENS[:, :-1])
    )
    chex.assert_trees_all_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_bfloat16_matmuls_approximate_float32_gradients(run_step):
    params = create_random_variables(CONFIG)["params"]
    _, actual = run_step(TrainStep(Decoder(CONFIG.replace(dtype="bfloat16")), create_train_config()), params)
    _, expected = compute_reference(CONFIG, params)
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype("float32")}
    actual, expected = (np.concatenate(jax.tree.leaves(tree), axis=None) for tree in (actual, expected))
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.05


def test_logits_of_a_large_vocabulary_are_never_materialized_at_once():
    config = create_tiny_config(num_layers=1, vocab_size=50_000, max_context=512)
    train_step = TrainStep(Decoder(config), create_train_config(optimizer="adamw"), Decoder(config))
    state = describe_state(train_step, TrainingSharding.create(None))
    batch = Batch(np.zeros((1, 32, 513), np.int32), np.zeros((1, 32, 512), bool))
    compiled = jax.jit(train_step.run_step).lower(state, batch, {"params": state.params}).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * 512 * 50_000 * 4 / 3


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_updates_match_optax_optimizers(name):
    config = create_tiny_config(mlp_size=32)
    params, gradients = (create_random_variables(config, seed)["params"] for seed in (0, 1))
    train = create_train_config(optimizer=name, learning_rate=0.1, warmup=0, decay="none", clip=2.0)
    matrices = jax.tree.map_with_path(lambda path, x: len(path) == 2 and x.ndim == 2, params)
    axes = jax.tree.map(
        lambda is_matrix: optax.contrib.MuonDimensionNumbers(1, 0) if is_matrix else None, matrices
    )
    muon = {"beta": 0.9, "adam_b2": 0.99, "consistent_rms": 0.2, "muon_weight_dimension_numbers": axes}
    reference = (
        optax.contrib.muon(0.1, weight_decay=0.1, **muon)
        if name == "muon"
        else optax.adamw(0.1, b2=0.99, weight_decay=0.1, mask=matrices)
    )

    def compute_first_update(optimizer):
        updates = jax.jit(lambda: optimizer.update(gradients, optimizer.init(params), params)[0])()
        # Optax's Muon gives the other weights Nesterov's Adam.
        return jax.tree.map(
            lambda x, is_matrix: x if is_matrix or name == "adamw" else 0.0, updates, matrices
        )

    expected = compute_first_update(optax.chain(optax.clip_by_global_norm(2.0), reference))
    chex.assert_trees_all_close(compute_first_update(create_optimizer(train)), expected, atol=2e-5)


@pytest.mark.slow
def test_bfloat16_muon_approximates_float32_update_with_equal_state():
    config = create_tiny_config(num_layers=1, mlp_size=96)
    params, gradients = (create_random_variables(config, seed)["params"] for seed in (0, 1))
    train = create_train_config(optimizer="muon", weight_decay=0)
    (actual, actual_state), (expected, expected_state) = (
        jax.device_get(jax.jit(optimizer.update)(gradients, optimizer.init(params), params))
        for optimizer in (create_optimizer(train, "bfloat16"), create_optimizer(train))
    )
    chex.assert_trees_all_equal(actual_state, expected_state, strict=True)
    for name in ("query", "key", "up", "down"):  # square, wide and tall
        x, y = actual["layer_0"][name], expected["layer_0"][name]
        assert x.dtype == np.float32 and 1e-4 < np.linalg.norm(x - y) / np.linalg.norm(y) < 0.05


def test_learning_rate_warms_up_and_decays():
    steps = np.arange(10)
    rates = {
        decay: create_schedule(create_train_config(steps=10, warmup=0.2, learning_rate=3.0, decay=decay))(
            steps
        )
        for decay in ("linear", "cosine", "none")
    }
    np.testing.assert_allclose(rates["linear"], [1, 2, *(3 * np.arange(8, 0, -1) / 8)], rtol=1e-6)
    np.testing.assert_allclose(rates["cosine"][2:], 1.5 + 1.5 * np.cos(np.pi * steps[:8] / 8), rtol=1e-5)
    np.testing.assert_allclose(rates["none"], [1, 2, *[3] * 8])


@pytest.mark.parametrize(("backend", "platform"), [("tpu", "tpu"), ("gpu", "cuda")])
def test_sharded_loop_lowers_for_accelerators(backend, platform):
    sharding = TrainingSharding.create({"data": 2, "model": 2})
    model = Decoder(CONFIG.replace(dtype="bfloat16"), Backend(backend), remat=True)
    train_step = TrainStep(model, create_train_config(), device_count=4)
    batch = sharding.shard_batches(TOKENS, LOSS_MASK, step_count=2, batch_size=4, microbatch_count=2)
    traced = jit_steps(train_step, sharding).trace(
        describe_state(train_step, sharding), batch, jnp.int32(1), None
    )
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text and "bf16" in text and "callback" not in text
