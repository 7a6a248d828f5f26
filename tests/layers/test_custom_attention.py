"""A user's own subclass of `jaxkv.Attention`."""

import numpy as np
import pytest

import jaxkv
from jaxkv import JaxkvError
from jaxkv.config import attention_registry
from tests.helpers import create_random_tokens, create_tiny_config, create_tiny_lm, generate_uncached

SOURCE = """
import functools, types, jax.numpy as jnp, flax.linen as nn
import jaxkv

KEY_CHANNELS = 4

@jaxkv.register_attention("narrow")
class NarrowKeys(jaxkv.Attention):
    @staticmethod
    def get_cache_shape(config, spec):
        return spec.num_kv_heads, KEY_CHANNELS, config.head_dim

    def project_heads(self, x, positions):
        q = self.project_to_heads("query", x, self.config.num_heads, KEY_CHANNELS)
        k = self.project_to_heads("key", x, self.spec.num_kv_heads, KEY_CHANNELS)
        v = self.project_to_heads("value", x, self.spec.num_kv_heads, self.config.head_dim)
        return self.apply_positions(scale_queries(q), positions), self.apply_positions(k, positions), v

    @property
    def gain(self):
        return 3.0

def scale_queries(q):
    return scale(q) * SETTINGS.gain * 1.0

scale = functools.partial(jnp.multiply, 5.0)
SETTINGS = types.SimpleNamespace(gain=0.25)
"""


@pytest.fixture
def define_class(monkeypatch):
    """Runs source text as a notebook's cell would, and returns a config that uses its class."""
    monkeypatch.setattr(attention_registry, "_CLASSES", {})

    def define_class(source=SOURCE):
        exec(source, {"__name__": "__main__"})
        return create_tiny_config(attention_kind="narrow")

    return define_class


def test_custom_attention_decodes_and_is_sized(define_class):
    lm, prompt = create_tiny_lm(define_class(), page_size=4), create_random_tokens(20)
    assert lm.generate(prompt, temperature=0, max_new_tokens=8).tokens == generate_uncached(lm, prompt, 8)
    size = jaxkv.cache_size(lm.config)
    assert (size.bytes_per_token, size.weight_bytes) == (2 * 2 * (4 + 8) * 4, lm.weight_bytes)


def test_saved_model_needs_its_class_to_be_registered(define_class, tmp_path):
    create_tiny_lm(define_class()).save(tmp_path / "model")
    attention_registry._CLASSES.clear()
    with pytest.raises(JaxkvError, match="attention_kind 'narrow' is not registered"):
        jaxkv.load(tmp_path / "model")
    assert define_class() == jaxkv.load(tmp_path / "model").config


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ("import jaxkv", "import jaxkv\n\n# a comment", True),
        ("KEY_CHANNELS = 4", "KEY_CHANNELS = 6", False),
        ("gain * 1.0", "gain * 2.0", False),
        ("self.apply_positions(k, positions)", "k", False),
        ("return 3.0", "return 4.0", False),
        ("5.0", "6.0", False),
        ("gain=0.25", "gain=0.5", False),
    ],
)
def test_config_changes_with_the_code(define_class, old, new, is_equal):
    assert (define_class() == define_class(SOURCE.replace(old, new))) == is_equal


@pytest.mark.slow
def test_stored_run_is_not_reused_after_the_code_changes(define_class, tmp_path):
    def train_model(config):
        tokens = np.array(create_random_tokens(400))
        return jaxkv.train(config, tokens, tmp_path / "run", steps=2, batch=2, context=16, progress=False)

    assert train_model(define_class()) == train_model(define_class())
    with pytest.raises(JaxkvError, match="attention_kind"):
        train_model(define_class(SOURCE.replace("gain * 1.0", "gain * 2.0")))


def test_undeclared_cache_shape_is_rejected(define_class):
    config = define_class(SOURCE.replace("return spec.num_kv_heads, KEY_CHANNELS", "return 1, KEY_CHANNELS"))
    with pytest.raises(
        JaxkvError, match=r"returns .* = \(2, 4, 8\), and get_cache_shape declares \(1, 4, 8\)"
    ):
        jaxkv.random_model(config)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scale_queries(q),", 'self.apply_norm("q_ln", q),', 'must end in "norm"'),
        ("scale_queries(q),", "nn.Dense(4)(q),", "has the submodule Dense_0"),
        ("scale_queries(q),", 'q * self.param("gain", nn.initializers.ones, (4,)),', "calls self.param"),
        ("scale_queries(q),", 'q * self.get_weight("gain"),', "must be a vector or a matrix"),
        ('"key"', '"down"', "named 'down', which the decoder uses"),
        ("@staticmethod", "", "must be a @staticmethod"),
        ("x, self.spec.num_kv_heads, self.config", "x, 1, self.config", "2 key heads and 1 value heads"),
    ],
)
def test_unsupported_declaration_is_rejected(define_class, old, new, message):
    with pytest.raises(JaxkvError, match=message):
        jaxkv.random_model(define_class(SOURCE.replace(old, new)))


def test_get_weight_gives_floats_for_int8_weights(define_class):
    config = define_class(SOURCE.replace("scale_queries(q),", 'q @ self.get_weight("mix", 4, 4),'))
    exact, quantized = (create_tiny_lm(config, weights=x).logits([1, 2, 3]) for x in (None, "int8"))
    assert 0 < np.abs(exact - quantized).max() < 0.2


def test_model_in_memory_is_rejected_after_the_code_changes(define_class):
    lm = create_tiny_lm(define_class())
    define_class(SOURCE.replace("gain * 1.0", "gain * 2.0"))
    with pytest.raises(JaxkvError, match="has changed: load the model"):
        lm.generate([1])
