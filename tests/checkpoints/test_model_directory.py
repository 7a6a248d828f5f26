import shutil
from pathlib import Path

import chex
import numpy as np
import pytest

from jaxkv import JaxkvError, Settings, load
from jaxkv.data.tokenizers import ByteTokenizer
from tests.checkpoints.fakes import write_llama, write_tokenizer
from tests.helpers import GPT2_KIND, create_tiny_config, create_tiny_lm

# Written by jaxkv 0.1.0, with its logits. Never regenerate it: it tests backward compatibility.
VERSION_1 = Path(__file__).parent / "version_1"


def test_version_1_directory_gives_stored_logits():
    lm = load(VERSION_1)
    np.testing.assert_allclose(lm.logits("abé\nbaab\néab"), np.loadtxt(VERSION_1 / "logits.txt"), atol=1e-4)
    assert lm.defaults == Settings(temperature=0.5, eos_ids=4)


@pytest.mark.parametrize(
    ("changes", "tokenizer"),
    [
        ({"dtype": "bfloat16", "window": 4, "global_layers": [1], "window_rope": {"theta": 50}}, None),
        (GPT2_KIND | {"tie_embeddings": True, "vocab_size": 256}, ByteTokenizer()),
    ],
)
def test_save_and_load_round_trip(tmp_path, changes, tokenizer):
    lm = create_tiny_lm(
        create_tiny_config(**changes), tokenizer, Settings(top_k=3, stop=("\r\n",), eos_ids=(1, 2))
    )
    lm.save(tmp_path / "new" / "model")
    reloaded = load(tmp_path / "new" / "model")
    assert (reloaded.config, reloaded.tokenizer, reloaded.defaults) == (lm.config, lm.tokenizer, lm.defaults)
    chex.assert_trees_all_equal(reloaded.variables, lm.variables, strict=True)


def test_hugging_face_model_saves_as_jaxkv_directory(tmp_path):
    lm = load(write_tokenizer(write_llama(tmp_path / "huggingface")))
    lm.save(tmp_path / "jaxkv")
    reloaded = load(tmp_path / "jaxkv")
    chex.assert_trees_all_equal(reloaded.variables, lm.variables)
    assert reloaded.encode("hello", chat=True).tolist() == [0, 3, 5, 4]
    assert len({file.stat().st_mode for file in (tmp_path / "jaxkv").iterdir()}) == 1


def test_save_rejects_non_empty_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("existing")
    for target, message in ((tmp_path, "is not empty"), (tmp_path / "notes.txt", "is a file")):
        with pytest.raises(JaxkvError, match=message):
            create_tiny_lm().save(target)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("notes.txt", "existing")]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("jaxkv.toml", b"format_version = 1", b"format_version = 2", "upgrade jaxkv"),
        ("jaxkv.toml", b"num_layers = 2", b"num_layers = 3", "is missing the tensor layer_2"),
        ("weights.safetensors", b'"embedding"', b"", "truncated"),
    ],
)
def test_modified_directory_is_rejected(tmp_path, name, old, new, message):
    file = shutil.copytree(VERSION_1, tmp_path / "copy") / name
    file.write_bytes(file.read_bytes().replace(old, new))
    with pytest.raises(JaxkvError, match=message):
        load(file.parent)
