"""Compares the sizer with the cache that each of transformers' language models allocates."""

import contextlib

import pytest

from jaxkv import JaxkvError, cache_size

pytestmark = pytest.mark.reference

TOKEN_COUNT = 7
# Most default configs are MHA without a sliding window, and so leave those rules untested.
NONDEFAULT_VALUES = {
    "num_hidden_layers": 6,
    "num_key_value_heads": 2,
    "head_dim": 96,
    "sliding_window": 33,
    "multi_query": False,
    "kv_lora_rank": 48,
}
# Values that these families require and have no default for.
REQUIRED_VALUES = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
}


def measure_cache_layers(config, auto_class):
    """Each layer's window and element count, after TOKEN_COUNT tokens on the meta device."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class ZeroScalars(TorchDispatchMode):
        """Meta tensors have no values, but some models' assertions read scalars."""

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function is torch.ops.aten._local_scalar_dense.default and arguments[0].is_meta:
                return False if arguments[0].dtype == torch.bool else 0
            return function(*arguments, **(options or {}))

    with torch.device("meta"):
        model = auto_class.from_config(config, attn_implementation="eager", dtype=torch.bfloat16).eval()
    with torch.no_grad(), ZeroScalars():
        output = model(
            input_ids=torch.zeros((1, TOKEN_COUNT), dtype=torch.long, device="meta"), use_cache=True
        )
    layers = []
    for layer in output.past_key_values.layers:
        tensors = [getattr(layer, "keys", None), getattr(layer, "values", None)]
        tensors += getattr(layer, "compressed_states", {}).values()
        if values := sum(tensor.numel() for tensor in tensors if tensor is not None):
            layers.append((getattr(layer, "sliding_window", None), values))
    if config.model_type == "gpt_neo":  # its cache keeps every token, and its mask applies the window
        masks = [
            type(block.attn)(config, index).attention.bias for index, block in enumerate(model.transformer.h)
        ]
        windows = [None if mask[0, 0, -1].all() else int(mask[0, 0, -1].sum()) for mask in masks]
        return [(window, values) for window, (_, values) in zip(windows, layers, strict=True)]
    return layers


def predict_cache_layers(path):
    def count_elements(cache):
        return cache.kv_heads * (cache.key_dim + cache.value_dim) * cache.count_slots(TOKEN_COUNT)

    layers = filter(None, cache_size(path, context=TOKEN_COUNT).shape.layers)
    return [(layer[0].window, sum(map(count_elements, layer))) for layer in layers]


def compare_families(families, auto_class, changes, path):
    """The families that build a cache, split into those sized correctly, incorrectly, and rejected."""
    from transformers import CONFIG_MAPPING

    correct, incorrect, rejected = [], {}, {}
    for family in families:
        config_class, expected = CONFIG_MAPPING[family], None
        known_keys = {*config_class.__dataclass_fields__, *config_class.attribute_map}
        options = {key: value for key, value in changes.items() if key in known_keys}
        if changes and not options:
            continue
        with contextlib.suppress(Exception):  # some need other inputs, other libraries or concrete values
            config_class(**options, **REQUIRED_VALUES.get(family, {})).to_json_file(path)
            expected = measure_cache_layers(config_class.from_json_file(path), auto_class)
        if expected:
            try:
                predicted = predict_cache_layers(path)
            except JaxkvError as error:
                rejected[family] = str(error)
                continue
            if predicted == expected:
                correct.append(family)
            else:
                incorrect[family] = {
                    "predicted": (len(predicted), set(predicted)),
                    "expected": (len(expected), set(expected)),
                }
    print(
        f"{len(correct)} correct, {len(incorrect)} incorrect, {len(rejected)} rejected: {', '.join(rejected)}"
    )
    return correct, incorrect, rejected


@pytest.mark.parametrize("changes", [{}, NONDEFAULT_VALUES], ids=["defaults", "nondefault"])
def test_causal_lm_cache_sizes_match_transformers(changes, tmp_path):
    from transformers import AutoModelForCausalLM
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    correct, incorrect, rejected = compare_families(
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM, changes, tmp_path / "config.json"
    )
    assert not incorrect, str(incorrect)
    assert len(correct) >= 100
    assert len(correct) >= 0.9 * (len(correct) + len(rejected)), rejected


def test_multimodal_decoder_cache_sizes_match_transformers(tmp_path):
    from transformers import CONFIG_MAPPING, AutoModelForMultimodalLM
    from transformers.models.auto import modeling_auto

    families = {}
    for family in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        with contextlib.suppress(Exception):
            decoder = CONFIG_MAPPING[family]().get_text_config(decoder=True).model_type
            if decoder not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
                families.setdefault(decoder, family)
    correct, incorrect, _ = compare_families(
        families.values(), AutoModelForMultimodalLM, {}, tmp_path / "config.json"
    )
    assert not incorrect, str(incorrect)
    assert len(correct) >= 10
