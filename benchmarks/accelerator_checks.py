"""Correctness checks on the local device, with default settings and no download, for `accelerator.py`.

Each returns what it measured, and whether that passes.
"""

import math
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxkv
from jaxkv.benchmarking.timing import measure_memory_bandwidth
from jaxkv.config.load_options import LoadOptions
from jaxkv.kernels.selection import select_kernels
from jaxkv.kernels.workload import Workload
from jaxkv.runtime.devices import get_device_name, get_native_dtype
from jaxkv.runtime.startup import start_runtime

_SHAPE = {"num_layers": 2, "hidden_size": 256, "num_heads": 8, "num_kv_heads": 2, "head_dim": 64}
_CONFIG = jaxkv.ModelConfig(**_SHAPE, vocab_size=512, tie_embeddings=False, window=256, global_layers=(1,))
_NEW_TOKENS = 48
# The most by which a greedy token's reference logit may fall short of the best, in standard deviations.
_TOLERANCES = {"float32": 1e-3, None: 0.1, "int8": 0.2, "fp8": 0.5, "int4": 1.5}


class Checks:
    def __init__(self) -> None:
        start_runtime()

    def describe_device(self) -> str:
        return f"{get_device_name()}, jax {jax.__version__}"

    def select_kernels(self, preset: str, options: dict) -> str:
        """Store the verdict that `attention="auto"` will read for this preset in bfloat16."""
        workload = Workload.for_inference(
            jaxkv.read_config(preset).replace(dtype="bfloat16"), LoadOptions(**options)
        )
        return _describe_kernels(select_kernels("auto", workload, None))

    def measure_bandwidth(self) -> float:
        return measure_memory_bandwidth()

    def check_generation(self, options: dict) -> tuple[str, bool]:
        """Greedy tokens of a ragged batch with a shared prefix, against the uncached pass in float32."""
        dtype, draft = options.pop("dtype", get_native_dtype("bfloat16")), options.pop("draft", None)
        lm = _create_model(dtype, **options)
        reference = jaxkv.LM(_CONFIG, lm.variables, attention="xla")
        tokens = np.random.default_rng(0).integers(_CONFIG.vocab_size, size=1300).tolist()
        prompts = [tokens, [*tokens[:200], 1], tokens[5:8]]
        completions = lm.generate(prompts, max_new_tokens=_NEW_TOKENS, temperature=0, draft=draft)
        shortfalls = []
        for prompt, completion in zip(prompts, completions, strict=True):
            padded = np.resize(prompt + completion.tokens, len(tokens) + _NEW_TOKENS)
            logits = reference.logits(padded)[len(prompt) - 1 :][:_NEW_TOKENS]
            shortfalls.extend((logits.max(1) - logits[range(_NEW_TOKENS), completion.tokens]) / logits.std(1))
        kernels = _describe_kernels(lm.model.backend.kernels)
        equal_count, tolerance = (
            shortfalls.count(0),
            _TOLERANCES[dtype if dtype == "float32" else options.get("kv_dtype")],
        )
        summary = (
            f"{equal_count}/{len(shortfalls)} tokens equal, worst shortfall {max(shortfalls):.2g} ({kernels})"
        )
        return summary, bool(max(shortfalls) <= tolerance)

    def check_transformers(self) -> tuple[str, bool]:
        """Float32 logits against transformers on the CPU, which reads an export of the same weights."""
        import torch
        import transformers

        lm = _create_model("float32", _CONFIG.replace(window=None, global_layers=()))
        tokens = np.random.default_rng(0).integers(_CONFIG.vocab_size, size=300)
        with tempfile.TemporaryDirectory() as directory, torch.no_grad():
            jaxkv.export(lm, directory)
            expected = transformers.AutoModelForCausalLM.from_pretrained(directory)(
                torch.tensor(tokens)[None]
            ).logits[0]
        error = float(np.abs(lm.logits(tokens) - expected.numpy()).max() / expected.abs().max())
        return f"logits differ by {error:.2g} of the largest", error < 1e-4

    def check_sample_script(self) -> tuple[str, bool]:
        """Default training beats a unigram model, and `scripts/sample.py` samples from the result."""
        from jaxkv.data.builtin_text import get_builtin_text

        with tempfile.TemporaryDirectory() as directory:
            result = jaxkv.train(out=Path(directory, "run"), steps=300, progress=False)
            script = Path(__file__).parents[1] / "scripts" / "sample.py"
            command = [
                sys.executable,
                script,
                "--model",
                result.folder,
                "--max-new-tokens",
                "40",
                "--seed",
                "0",
            ]
            text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        frequencies = np.unique(list(get_builtin_text()), return_counts=True)[1] / len(get_builtin_text())
        unigram_loss = -sum(x * math.log(x) for x in frequencies.tolist())
        return (
            f"validation loss {result.val_loss:.3f}, sample {text.strip()!r}",
            result.val_loss < 0.8 * unigram_loss,
        )


def _describe_kernels(kernels: tuple) -> str:
    return ", ".join(type(kernel).__name__ for kernel in kernels) or "XLA attention"


def _create_model(dtype: str, config: jaxkv.ModelConfig = _CONFIG, **options) -> jaxkv.LM:
    """Random weights, scaled so that attention is far from uniform and affects the logits."""
    variables = jaxkv.random_model(config, attention="xla").variables
    variables = jax.tree.map(
        lambda x: np.asarray(x) * (0.08 / float(x.std()) if x.ndim == 2 else 1), variables
    )
    return jaxkv.LM(config.replace(dtype=dtype), variables, **options)
