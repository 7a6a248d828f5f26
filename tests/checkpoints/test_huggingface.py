import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sentencepiece

from jaxkv import JaxkvError, Settings, cache_size, load
from jaxkv.loading import open_checkpoint, read_model_config
from tests.checkpoints.fakes import EMBEDDING, HEAD, KEY, LLAMA, create_llama_tensors, write_llama

TENSORS = create_llama_tensors()
TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize("shards", [1, 3])
def test_tensors_map_to_weights(tmp_path, shards):
    params = load(write_llama(tmp_path, shards=shards)).get_stored_variables()["params"]
    np.testing.assert_array_equal(params["layer_0"]["key"], TENSORS[KEY])
    assert sorted(x.tobytes() for x in jax.tree.leaves(params)) == sorted(
        x.tobytes() for x in TENSORS.values()
    )


def test_loaded_weights_are_donatable_and_independent_of_file(tmp_path):
    embedding = load(write_llama(tmp_path)).variables["params"]["embedding"]
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    np.testing.assert_array_equal(jax.jit(jnp.negative, donate_argnums=0)(embedding), -TENSORS[EMBEDDING])


@pytest.mark.parametrize(
    "changes",
    [{}, {HEAD: TENSORS[EMBEDDING]}, {HEAD: TENSORS[EMBEDDING], EMBEDDING: None}],
    ids=["embedding", "both", "head"],
)
def test_tied_embedding_loads_once_under_either_name(tmp_path, changes):
    lm = load(write_llama(tmp_path, TENSORS | changes))
    assert lm.config.tie_embeddings
    assert "head" not in lm.variables["params"]
    np.testing.assert_array_equal(lm.variables["params"]["embedding"], TENSORS[EMBEDDING])


@pytest.mark.parametrize("tied", [True, False])
def test_distinct_head_is_untied(tmp_path, tied):
    lm = load(write_llama(tmp_path, TENSORS | {HEAD: -TENSORS[EMBEDDING]}, tie_word_embeddings=tied))
    assert not lm.config.tie_embeddings
    np.testing.assert_array_equal(lm.variables["params"]["head"], -TENSORS[EMBEDDING])


@pytest.mark.parametrize(
    ("outer", "decoder", "has_head"),
    [({}, {}, True), ({}, TIED, False), (TIED, {}, False), ({"tie_word_embeddings": False}, TIED, True)],
)
def test_multimodal_config_alone_predicts_the_stored_parameters(tmp_path, outer, decoder, has_head):
    tensors = TENSORS | ({HEAD: -TENSORS[EMBEDDING]} if has_head else {})
    write_llama(tmp_path, {f"language_model.{name}": array for name, array in tensors.items()})
    text_config = {key: value for key, value in LLAMA.items() if key not in TIED}
    text_config |= {"model_type": "ministral3", "head_dim": 4, "pad_token_id": None} | decoder
    hf_config = {"model_type": "mistral3", "text_config": text_config} | outer
    (tmp_path / "config.json").write_text(json.dumps(hf_config))
    assert cache_size(tmp_path).parameters == sum(array.size for array in tensors.values())
    assert read_model_config(tmp_path) == load(tmp_path).config


@pytest.mark.parametrize("name", ["inv_freq", "cos_cached", "sin_cached"])
def test_known_buffer_is_ignored(tmp_path, name):
    buffer = {f"model.layers.0.self_attn.rotary_emb.{name}": np.ones(2)}
    assert len(jax.tree.leaves(load(write_llama(tmp_path, TENSORS | buffer)).get_stored_variables())) == len(
        TENSORS
    )


@pytest.mark.parametrize(
    ("stored", "config", "option", "expected"),
    [
        ("bfloat16", {}, None, "bfloat16"),
        ("float16", {"torch_dtype": None}, None, "float16"),
        ("float32", {"torch_dtype": "bfloat16"}, None, "bfloat16"),
        ("bfloat16", {"dtype": "float32"}, None, "float32"),
        ("bfloat16", {"dtype": "bfloat16"}, jnp.float16, "float16"),
    ],
)
def test_dtype_precedence_is_option_then_config_then_tensors(tmp_path, stored, config, option, expected):
    tensors = create_llama_tensors(jnp.dtype(stored))
    lm = load(write_llama(tmp_path, tensors, **config), dtype=option)
    assert {lm.config.dtype, *(str(x.dtype) for x in jax.tree.leaves(lm.variables))} == {expected}
    assert lm.variables["params"]["embedding"].tobytes() == tensors[EMBEDDING].astype(expected).tobytes()


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, Settings(eos_ids=1)),
        ({"eos_token_id": [1, 8, 9], "top_k": None}, Settings(eos_ids=(1, 8, 9))),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, Settings(None, 0.6, top_p=0.9, eos_ids=1)),
        ({"do_sample": False, "temperature": 0.6}, Settings(temperature=0, eos_ids=1)),
    ],
)
def test_sampling_defaults_come_from_generation_config(tmp_path, generation, expected):
    (write_llama(tmp_path) / "generation_config.json").write_text(json.dumps(generation))
    assert load(tmp_path).defaults == expected


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({KEY: None}, {}, f"is missing the tensor {KEY}"),
        ({}, {"tie_word_embeddings": False}, f"is missing the tensor {HEAD}"),
        ({KEY.replace("weight", "bias"): np.ones(8)}, {}, "unexpected tensor .*k_proj.bias"),
        (
            {KEY: np.ones((16, 8), np.float32)},
            {},
            rf"{KEY} has shape \(16, 8\), but the config requires \(8, 16\)",
        ),
        ({HEAD: np.ones((0, 16), np.float32)}, {}, f"{HEAD} has shape"),
        ({KEY: TENSORS[KEY].astype(np.int8)}, {}, f"{KEY} is stored as I8"),
    ],
)
def test_invalid_tensor_error_names_tensor(tmp_path, changes, config, message):
    with pytest.raises(JaxkvError, match=message):
        load(write_llama(tmp_path, TENSORS | changes, **config))


@pytest.mark.parametrize(
    ("shards", "name", "content", "message"),
    [
        (1, "model.safetensors", slice(-1), "truncated"),
        (1, "model.safetensors", slice(20), "truncated"),
        (1, "model.safetensors", b"", "truncated"),
        (1, "model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        (1, "model.safetensors", None, "does not read pickled weights"),
        (2, "model-1.safetensors", None, "model-1.safetensors is missing"),
        (2, "model.safetensors.index.json", b'{"weight_map": []}', "no weight_map"),
        (1, "config.json", None, "is not a model"),
        (1, "config.json", slice(-1), "not valid JSON"),
        (1, "config.json", b"[]", "JSON object"),
        (1, "generation_config.json", b'{"top_p": 2}', "generation_config.json: top_p"),
    ],
)
def test_corrupt_file_error_names_cause(tmp_path, shards, name, content, message):
    file = write_llama(tmp_path, shards=shards) / name
    if content is None:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[content] if isinstance(content, slice) else content)
    with pytest.raises(JaxkvError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("has_base_model", [False, True])
def test_adapter_directory_is_rejected(tmp_path, has_base_model):
    if has_base_model:
        write_llama(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(JaxkvError, match="is a PEFT adapter"):
        load(tmp_path)


@pytest.mark.parametrize("add_bos", [False, True])
def test_sentencepiece_model_alone_gives_sentencepiece_ids(tmp_path, add_bos):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "that cat ate the hat"] * 20),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    tokenizer_config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": add_bos}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    tokenizer = open_checkpoint(write_llama(tmp_path)).tokenizer
    text = "the cat ate  the mat\né日🙂"
    assert tokenizer.encode(text) == reference.encode(text, add_bos=add_bos)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sources_without_weights_are_rejected(tmp_path):
    with pytest.raises(JaxkvError, match="no such model"):
        load(tmp_path / "absent")
    with pytest.raises(JaxkvError, match="give the model's directory"):
        load(write_llama(tmp_path) / "model.safetensors")
    with pytest.raises(JaxkvError, match="no weights"):
        load("tiny-gqa")


def test_read_model_config_includes_dtype_and_needs_no_weights(tmp_path):
    directory = write_llama(tmp_path, torch_dtype="bfloat16")
    expected = load(directory).config
    (directory / "model.safetensors").unlink()
    assert read_model_config(directory) == expected and expected.dtype == "bfloat16"
