"""Small Hugging Face directories, written without PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 24,
    "vocab_size": 10,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
EMBEDDING, HEAD, KEY = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.k_proj.weight"
WORDS = ["<s>", "</s>", "<unk>", "user", "assistant", "hello", "world"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    " {{ m.role }} {{ m.content }}{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"
)


def create_llama_tensors(dtype=np.float32):
    layer = {
        "input_layernorm": (16,),
        "post_attention_layernorm": (16,),
        **{f"self_attn.{name}_proj": (size, 16) for name, size in zip("qkvo", (16, 8, 8, 16), strict=True)},
        "mlp.gate_proj": (24, 16),
        "mlp.up_proj": (24, 16),
        "mlp.down_proj": (16, 24),
    }
    shapes = {EMBEDDING: (10, 16), "model.norm.weight": (16,)}
    shapes |= {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()}
    generator = np.random.default_rng(0)
    return {name: generator.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def write_llama(directory, tensors=None, shards=1, **config):
    """Write a checkpoint of `tensors`, omitting those that are None."""
    tensors = {
        name: array for name, array in (tensors or create_llama_tensors()).items() if array is not None
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(LLAMA | config))
    names = [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    weight_map = {name: names[index % shards] for index, name in enumerate(tensors)}
    for file in names:
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, directory / file)
    if shards > 1:
        (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def write_tokenizer(directory):
    """Write a word-level tokenizer. Both its post-processor and its chat template prepend BOS."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return directory
