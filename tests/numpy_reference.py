"""A plain NumPy decoder in float64, one head at a time, with no cache."""

import math

import jax
import numpy as np

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


def compute_numpy_logits(config, variables, tokens, get_mask=None, probabilities=None):
    """`get_mask(layer, head)` hides keys from queries. `probabilities` collects each head's weights."""
    params = jax.tree.map(lambda x: np.asarray(x, float), variables["params"])
    n, dim = len(tokens), config.head_dim
    distance = np.arange(n)[:, None] - np.arange(n)

    def apply_linear(weights, name, x):
        return x @ weights[name].T + weights.get(f"{name}_bias", 0)

    def apply_norm(weights, name, x):
        if name not in weights:
            return x
        x = x - x.mean(-1, keepdims=True) * (config.norm == "layer")
        epsilon = 1e-6 if name.endswith("latent_norm") else config.norm_eps
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon)
        return x * (weights[name] + config.norm_offset) + weights.get(f"{name}_bias", 0)

    def apply_rope(x, rope):
        if rope is None:
            return x
        dim = x.shape[1]
        angles = np.arange(n)[:, None] * rope.theta ** (-np.arange(0, dim, 2) / dim)
        rotated = (x[:, : dim // 2] + 1j * x[:, dim // 2 :]) * np.exp(1j * angles)
        return np.hstack([rotated.real, rotated.imag])

    def apply_softcap(x, cap):
        return cap * np.tanh(x / cap) if cap else x

    def project_heads(weights, y, source, source_input, head, kv_heads, rope):
        """One head's queries, keys and values. `source` has the weights of the layer that caches them."""
        if config.q_lora_rank:
            y = apply_norm(weights, "query_latent_norm", apply_linear(weights, "query_latent", y))
        q = apply_linear(weights, "query", y).reshape(n, config.num_heads, -1)[:, head]
        q, q_rotary = apply_norm(weights, "query_norm", q[:, :dim]), q[:, dim:]
        if config.kv_lora_rank:
            rank = weights["key_up"].shape[1]
            latent, k_rotary = np.split(apply_linear(source, "latent", source_input), [rank], 1)
            k, v = (
                apply_linear(weights, x, apply_norm(source, "latent_norm", latent))
                for x in ("key_up", "value_up")
            )
        else:
            k, v = (
                apply_linear(source, x, source_input) for x in ("value" if config.tie_kv else "key", "value")
            )
        kv_head = head * kv_heads // config.num_heads  # six on two: 0, 0, 0, 1, 1, 1
        k, v = (z.reshape(n, kv_heads, -1)[:, kv_head] for z in (k, v))
        k = apply_norm(weights if config.kv_lora_rank or config.tie_kv else source, "key_norm", k)
        if config.rope_head_dim:
            return np.hstack([q, apply_rope(q_rotary, rope)]), np.hstack([k, apply_rope(k_rotary, rope)]), v
        return apply_rope(q, rope), apply_rope(k, rope), v

    x = params["embedding"][tokens] * config.embed_scale + params.get("positions", np.zeros((n, 1)))[:n]
    for layer in range(config.num_layers):
        weights, rope = params[f"layer_{layer}"], config.get_layer_spec(layer).rope
        y = apply_norm(weights, "attention_norm", x)
        if layer % (config.kv_share or 1) == 0:
            source, source_input = weights, y
        kv_heads, heads = np.broadcast_to(config.num_kv_heads, config.num_layers)[layer], []
        for head in range(config.num_heads):
            q, k, v = project_heads(weights, y, source, source_input, head, kv_heads, rope)
            scores = apply_softcap(
                q @ k.T * (config.attention_scale or q.shape[1] ** -0.5), config.attention_softcap
            )
            exponentials = np.exp(scores) * (
                (distance >= 0) & (distance < (config.get_layer_spec(layer).window or n))
            )
            exponentials *= get_mask(layer, head) if get_mask else 1
            exponentials /= exponentials.sum(-1, keepdims=True)
            heads.append(exponentials @ v)
            if probabilities is not None:
                probabilities.append(exponentials)
        gate = 1 / (1 + np.exp(-apply_linear(weights, "output_gate", y))) if config.attention_gate else 1
        x = x + apply_norm(
            weights, "attention_post_norm", apply_linear(weights, "output", np.hstack(heads) * gate)
        )
        y, activation = apply_norm(weights, "mlp_norm", x), ACTIVATIONS[config.activation]
        up = apply_linear(weights, "up", y)
        y = up * activation(apply_linear(weights, "gate", y)) if config.gated_mlp else activation(up)
        x = x + apply_norm(weights, "mlp_post_norm", apply_linear(weights, "down", y))
    head = "embedding" if config.tie_embeddings else "head"
    return apply_softcap(
        apply_linear(params, head, apply_norm(params, "final_norm", x)), config.logit_softcap
    )
