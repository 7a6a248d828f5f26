"""Compares GPT-2, SmolLM2 and Pythia from the Hub with transformers in float32."""

import subprocess
import sys

import numpy as np
import pytest

import jaxkv
from jaxkv.loading import open_checkpoint

pytestmark = pytest.mark.reference

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TEXT = "In a café in 東京 🙂, the history of the printing press began when"


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_logits_and_64_greedy_tokens_match(name):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    lm, tokenizer = jaxkv.load(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer.encode(TEXT)
    completion = lm.generate(TEXT, max_new_tokens=64, temperature=0, ignore_eos=True)
    # With teacher forcing, each greedy token must be the argmax of transformers' logits.
    with torch.no_grad():
        expected = reference(torch.tensor([prompt + completion.tokens])).logits[0].numpy()
    assert completion.tokens == expected[len(prompt) - 1 : -1].argmax(-1).tolist()
    assert len(completion.tokens) == 64
    assert completion.text == tokenizer.decode(completion.tokens, skip_special_tokens=True)
    error = np.abs(lm.logits(prompt + completion.tokens) - expected).max() / np.abs(expected).max()
    print(f"{name}: largest error {error:.1e} of the largest logit")
    assert error <= 2e-5


def test_pythia_logits_match_within_float32_rounding():
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "EleutherAI/pythia-160m"
    tokens = torch.tensor([AutoTokenizer.from_pretrained(name).encode(TEXT)])
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # This model amplifies rounding errors, so float64 is the reference, and transformers' error is the scale.
    with torch.no_grad():
        rounded, exact = (reference.to(x)(tokens).logits[0].numpy() for x in (torch.float32, torch.float64))
    lm = jaxkv.load(name, dtype="float32")
    logits = lm.logits(TEXT)
    error, reference_error = (np.abs(x - exact).max() for x in (logits, rounded))
    print(f"{name}: largest error {error:.1e}, and {reference_error:.1e} for transformers in float32")
    assert error <= 4 * reference_error
    assert logits.argmax(-1).tolist() == exact.argmax(-1).tolist()
    expected = reference.generate(tokens, max_new_tokens=8, do_sample=False)[0, tokens.shape[1] :]
    assert lm.generate(TEXT, max_new_tokens=8, temperature=0).tokens == expected.tolist()


def test_chat_prompt_matches_transformers():
    from transformers import AutoTokenizer

    lm, tokenizer = jaxkv.load(SMOLLM2), AutoTokenizer.from_pretrained(SMOLLM2)
    turns = [{"role": role, "content": TEXT} for role in ("system", "user", "assistant", "user")]
    for tokens, messages in ((lm.encode(TEXT, chat=True), turns[-1:]), (lm.encode(turns), turns)):
        assert (
            tokens.tolist()
            == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    assert (lm.config.dtype, lm.defaults.eos_ids) == ("bfloat16", (tokenizer.eos_token_id,))


@pytest.mark.parametrize(("platform", "kernel_count"), [("gpu", 0), ("tpu", 2)])
def test_chat_completion_on_emulated_accelerator_matches_transformers(monkeypatch, platform, kernel_count):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    monkeypatch.setenv("JAXKV_EMULATE", platform)
    lm = jaxkv.load(SMOLLM2, dtype="float32")
    assert len(lm.model.backend.kernels) == kernel_count  # the GPU's kernels need a 16-bit dtype
    prompt = lm.encode("Why is the sky blue? " * 8, chat=True).tolist()  # a prefill step of 128 tokens
    completion = lm.generate(prompt, max_new_tokens=24, temperature=0)
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
    assert completion.tokens == expected[0, len(prompt) :].tolist()


PEAK_MEMORY_SCRIPT = """
import re, sys, pathlib
from jaxkv.loading import open_checkpoint
def read_memory_bytes(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
checkpoint = open_checkpoint(sys.argv[1])
before = read_memory_bytes("VmRSS")
variables = checkpoint.read_variables("float32")
print((read_memory_bytes("VmHWM") - before) / (4 * checkpoint.config.parameters))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cached_model_loads_silently_with_one_copy_of_weights():
    open_checkpoint(GPT2)
    result = subprocess.run(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, GPT2], capture_output=True, text=True, check=True
    )
    print(f"peak memory: {float(result.stdout):.2f} copies")
    assert 0.9 < float(result.stdout) < 1.15
    assert "Fetching" not in result.stderr
