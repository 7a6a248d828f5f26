"""Checks exported and converted models against transformers."""

import numpy as np
import pytest

import jaxkv
from jaxkv.config.conversion import ConversionConfig, ConversionTarget
from jaxkv.conversion.converter import Converter
from tests.conversion.test_export import CASES
from tests.helpers import compute_uncached_logits, create_random_tokens, create_tiny_config, create_tiny_lm

pytestmark = pytest.mark.reference

TEXT = "The value of a name, 12 times.\n"


def compute_hf_logits(directory, tokens):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    # Only eager attention applies Gemma 2's softcap. In float32, PyTorch's own rounding on a converted model
    # can exceed the tolerance.
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        directory, attn_implementation="eager", dtype="float64", output_loading_info=True
    )
    assert not any(loading_info.values())
    return model(torch.tensor([tokens])).logits[0].detach().numpy()


def assert_export_matches(model, directory, text):
    from transformers import AutoTokenizer

    jaxkv.export(model, directory)
    lm, tokens = (
        jaxkv.load(model, dtype="float32"),
        AutoTokenizer.from_pretrained(directory)(text)["input_ids"],
    )
    assert tokens == lm.encode(text).tolist()
    hf_logits = compute_hf_logits(directory, tokens)
    assert np.abs(lm.logits(text) - hf_logits).max() < 2e-5 * np.abs(hf_logits).max()


@pytest.mark.parametrize("case", CASES)
def test_exported_architecture_matches_transformers_logits(tmp_path, case):
    lm, tokens = create_tiny_lm(create_tiny_config(**CASES[case][0])), create_random_tokens(30)
    jaxkv.export(lm, tmp_path)
    expected = compute_uncached_logits(lm.config, lm.variables, tokens)
    np.testing.assert_allclose(compute_hf_logits(tmp_path, tokens), expected, atol=1e-4, rtol=0)


def test_exported_trained_model_matches_transformers(tmp_path):
    settings = {"steps": 5, "batch": 2, "optimizer": "adamw", "val_tokens": 64, "progress": False}
    jaxkv.train(create_tiny_config(num_layers=1), out=tmp_path / "jaxkv", **settings)
    assert_export_matches(tmp_path / "jaxkv", tmp_path / "hf", TEXT)


def test_exported_tiny_mla_preset_matches_transformers(tmp_path):
    settings = {"steps": 5, "batch": 2, "context": 32, "optimizer": "adamw", "val_tokens": 64}
    jaxkv.train("tiny-mla", out=tmp_path / "jaxkv", progress=False, **settings)
    assert_export_matches(tmp_path / "jaxkv", tmp_path / "hf", TEXT)


def test_exported_converted_smollm2_matches_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxkv.conversion.converter._SENSITIVITY_TOKENS", 256)
    monkeypatch.setattr("jaxkv.conversion.converter._REFIT_TOKENS", 512)
    options = {"context": 256, "max_tokens": 256, "progress": False}
    jaxkv.convert("HuggingFaceTB/SmolLM2-135M-Instruct", 1, out=tmp_path / "jaxkv", **options)
    assert_export_matches(tmp_path / "jaxkv", tmp_path / "hf", f"<|im_start|>{TEXT}  é日🙂")


def test_mean_pooled_gpt2_matches_reference_loss(shared_data):
    text = shared_data / "data" / "wikitext-2-test.txt"
    options = {"method": "mean", "context": 512, "max_tokens": 2048}
    converter = Converter.from_model(
        jaxkv.load("openai-community/gpt2"), text, None, ConversionConfig(**options), False
    )
    assert converter.compute_val_loss(converter.convert_model(ConversionTarget(6))) == pytest.approx(
        6.53, abs=0.01
    )
