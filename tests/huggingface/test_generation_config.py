import json

import pytest

import jaxkv
from jaxkv import JaxkvError, Settings
from jaxkv.huggingface.generation_config import export_generation_config, read_generation_config
from tests.helpers import create_tiny_lm


def read_settings(directory, table):
    (directory / "generation_config.json").write_text(json.dumps(table))
    return read_generation_config(directory, {})


@pytest.mark.parametrize(
    "settings",
    [
        Settings(),
        Settings(7, 0.5, 3, 0.9, 0.1, 1.2, 5, ("a", "b"), (), True, 90, 2, (4, 5)),
        Settings(temperature=0, top_k=3, unsupported='{"num_beams": 4}', ignore_unsupported=True),
    ],
)
def test_export_and_load_keep_every_setting(tmp_path, settings):
    assert read_settings(tmp_path, export_generation_config(settings)) == settings


def test_fields_at_their_neutral_values_are_supported(tmp_path):
    table = {
        "num_beams": 1,
        "typical_p": 1.0,
        "no_repeat_ngram_size": 0,
        "bad_words_ids": None,
        "max_length": 20,
    }
    assert read_settings(tmp_path, table) == Settings()


@pytest.mark.parametrize(
    "table", [{"no_repeat_ngram_size": 3}, {"forced_eos_token_id": 0}, {"typical_p": 0.5}]
)
def test_an_unsupported_field_is_rejected_by_name_unless_overridden(tmp_path, table):
    lm = create_tiny_lm(defaults=read_settings(tmp_path, table))
    with pytest.raises(JaxkvError, match=f"{next(iter(table))}.*ignore_unsupported"):
        lm.generate([1])
    assert len(lm.generate([1], max_new_tokens=2, ignore_unsupported=True).tokens) == 2


@pytest.mark.reference
def test_exported_settings_give_the_same_tokens_in_transformers(tmp_path):
    import torch
    import transformers

    plain = create_tiny_lm().generate([1, 2], temperature=0, max_new_tokens=12).tokens
    defaults = Settings(
        temperature=0, eos_ids=plain[0], min_new_tokens=5, suppress_tokens=plain[1:4], max_length=14
    )
    jaxkv.export(create_tiny_lm(defaults=defaults), tmp_path / "model")
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    expected = reference.generate(torch.tensor([[1, 2]]))[0, 2:].tolist()
    assert jaxkv.load(tmp_path / "model").generate([1, 2]).tokens == expected != plain
