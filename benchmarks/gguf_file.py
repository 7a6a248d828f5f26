"""Writes a Llama or GPT-2 model as GGUF, with no tokenizer, so that llama.cpp runs the same weights."""

from pathlib import Path

import gguf
import numpy as np

from jaxkv.benchmarking.api import load_or_create_model
from jaxkv.config.model import ModelConfig

_MODEL_NAMES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
}
_LAYER_NAMES = {
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "qkv": "attn_qkv",
    "output": "attn_output",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}
_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


def write_gguf(model: str, dtype: str, path: Path) -> ModelConfig:
    lm = load_or_create_model(model, dtype="float32")
    config, is_llama = lm.config, lm.config.positions == "rope"
    writer = gguf.GGUFWriter(path, "llama" if is_llama else "gpt2")
    writer.add_context_length(config.max_context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.mlp_size)
    writer.add_block_count(config.num_layers)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    if is_llama:
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_rope_freq_base(config.rope.theta)
    else:
        writer.add_layer_norm_eps(config.norm_eps)

    def add_tensors(names: dict[str, str], prefix: str, weights: dict[str, np.ndarray]) -> None:
        for name, weight in weights.items():
            kind = "bias" if name.endswith("_bias") else "weight"
            stored = gguf.GGMLQuantizationType[
                _TYPES[dtype] if weight.ndim == 2 and name != "positions" else "F32"
            ]
            full_name = f"{prefix}{names[name.removesuffix('_bias')]}.{kind}"
            writer.add_tensor(full_name, gguf.quants.quantize(weight, stored), raw_dtype=stored)

    params = dict(lm.get_stored_variables()["params"])
    for index in range(config.num_layers):
        layer = {name: np.asarray(weight) for name, weight in params.pop(f"layer_{index}").items()}
        if is_llama:  # llama.cpp rotates adjacent channels
            for name in ("query", "key"):
                halves = layer[name].reshape(-1, 2, config.head_dim // 2, config.hidden_size)
                layer[name] = halves.swapaxes(1, 2).reshape(-1, config.hidden_size)
        else:
            for kind in ("", "_bias"):
                layer[f"qkv{kind}"] = np.concatenate(
                    [layer.pop(name + kind) for name in ("query", "key", "value")]
                )
        add_tensors(_LAYER_NAMES, f"blk.{index}.", layer)
    add_tensors(_MODEL_NAMES, "", {name: np.asarray(weight) for name, weight in params.items()})
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return config
