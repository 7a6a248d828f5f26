"""Tiny seeded models in which an error in any weight changes the logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxkv.checkpoints.weights import get_weight_shapes
from jaxkv.config.model import ModelConfig
from jaxkv.data.tokenizers import ByteTokenizer
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.lm import LM
from jaxkv.model import Decoder
from jaxkv.runtime.backend import Backend

STREAMING_BACKEND = Backend("cpu", streams_matmuls=True)  # as `LM` compiles for a CPU
# The changes that turn the default Llama architecture into that of GPT-2.
GPT2_KIND = {"norm": "layer", "positions": "learned", "gated_mlp": False, "activation": "gelu_tanh"} | (
    dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), True)
)
LONGROPE = {"scaling": "longrope", "original_context": 16, "factor": 4} | {
    "short_factors": (1, 1.2, 1.4, 1.6),
    "long_factors": (2, 3, 5, 9),
}
# Together, these set every config field that only pretrained families use.
DECODER_OPTIONS = {
    "post-LN": GPT2_KIND | {"norm_position": "residual", "final_norm": False, "embedding_size": 20},
    "parallel": {"parallel_residual": True, "norm": "layer", "norm_weights": False, "qkv_clip": 2}
    | {"residual_scale": 0.5, "logit_scale": 2, "query_scale_slope": 0.5, "query_scale_interval": 4},
    "output norms": {"norm_position": "none", "post_norms": True, "qk_norm": True}
    | {"qk_norm_across_heads": True, "layers_without_rope": (1,)},
    "per-layer": {"num_layers": 3, "window": 8, "global_layers": (1,), "global_head_dim": 16}
    | {"kv_shared_layers": 1, "kv_shared_mlp_size": 24, "global_shared_kv_projection": True}
    | {"value_norm": True, "per_layer_embedding_size": 4, "output_scale": True},
}


def create_tiny_config(**changes):
    """Two GQA layers. The head is untied: a tied random model only ever repeats its last token."""
    shape = {"num_layers": 2, "hidden_size": 32, "num_heads": 4, "num_kv_heads": 2, "mlp_size": 48}
    return ModelConfig(**shape | {"vocab_size": 61, "max_context": 64, "tie_embeddings": False} | changes)


def create_random_variables(config, seed=0):
    """Weights that keep activations near 1 and attention uneven, with no bias 0 and no norm weight 1."""
    generator = np.random.default_rng(seed)
    params = {}
    for name, shape in sorted(get_weight_shapes(config).items()):
        values = generator.normal(size=shape)
        if name.endswith("norm"):
            values = 0.3 * values + (not config.norm_offset)
        elif len(shape) == 1:
            values *= 0.3
        elif name not in ("embedding", "positions"):
            values *= 1.5 / np.sqrt(shape[1])
        params[name] = jax.device_put(values.astype(jnp.dtype(config.dtype)))
    return {"params": traverse_util.unflatten_dict(params, sep=".")}


def create_tiny_lm(config=None, tokenizer=None, defaults=None, seed=0, **options):
    """An `LM` with `create_random_variables`. Equal configs share their compiled programs."""
    config = config or create_tiny_config()
    return LM(config, create_random_variables(config, seed), tokenizer, defaults, **options)


def create_random_tokens(count, seed=0, vocab_size=61):
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()


@functools.cache
def _uncached(config):
    return jax.jit(Decoder(config, Backend("cpu")).apply)


def compute_uncached_logits(config, variables, tokens):
    """[tokens, vocabulary] from one pass with no cache. It compiles once per config, at `max_context`."""
    padded = np.pad(np.asarray(tokens, np.int32), (0, config.max_context - len(tokens)))
    return np.asarray(_uncached(config)(variables, padded[None]))[0, : len(tokens)]


def generate_uncached(lm, prompt, count):
    """The next `count` greedy tokens, with no cache, no loop on the device and no sampler."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(compute_uncached_logits(lm.config, lm.variables, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def run_engine(engine):
    """Step until every request has finished, and return the completions by request id."""
    completions = {}
    while engine.has_unfinished_requests:
        completions |= {output.request_id: output.completion for output in engine.step()}
    return completions


def interrupt_compiled_calls(monkeypatch):
    """Raise KeyboardInterrupt after a compiled function has run, when its cache is donated."""
    call = CompiledFunctionCache.__call__

    def call_and_interrupt(*arguments, **options):
        call(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(CompiledFunctionCache, "__call__", call_and_interrupt)


def create_bigram_lm(logits, tokenizer=None, defaults=None, **options):
    """An `LM` whose logits after token i are row i of the square array `logits`, whatever came before."""
    size = len(logits)
    shape = {"hidden_size": size, "vocab_size": size, "num_heads": 1, "num_kv_heads": 1, "head_dim": 2}
    config = create_tiny_config(num_layers=1, mlp_size=2, norm_eps=1e-12, **shape)
    params = {name: np.zeros(shape) for name, shape in get_weight_shapes(config).items()}
    params |= {"embedding": np.eye(size), "final_norm": np.full(size, size**-0.5), "head": logits.T}
    params = {name: jax.device_put(array.astype(np.float32)) for name, array in params.items()}
    return LM(
        config, {"params": traverse_util.unflatten_dict(params, sep=".")}, tokenizer, defaults, **options
    )


def create_scripted_lm(*scripts, **options):
    """A byte-level `LM` that follows each byte of a script with the next. No byte may have two successors."""
    logits = np.zeros((256, 256))
    for script in scripts:
        logits[list(script[:-1]), list(script[1:])] = 100
    return create_bigram_lm(logits, ByteTokenizer(), **options)
