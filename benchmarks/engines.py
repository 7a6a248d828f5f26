"""One inference engine, timed in a process of its own. `start_engine` starts one.

Each engine generates greedily, ignoring EOS, and reports when its first and its last token arrived.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from workers import Worker

from jaxkv.config.files import read_config
from jaxkv.config.sources import resolve_source

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Engine:
    version: str

    def get_version(self) -> str:
        return self.version


class Jaxkv(Engine):
    MODES: ClassVar = {
        "": {},
        "int8": {"weights": "int8"},
        "int8-cache": {"kv_dtype": "int8"},
        "pages": {"page_size": 64},
    }

    def __init__(self, model: str, dtype: str, mode: str) -> None:
        import jax

        from jaxkv.benchmarking.api import load_or_create_model

        self.lm = load_or_create_model(model, dtype=dtype, **self.MODES[mode])
        self.version = f"jax {jax.__version__} on {jax.devices()[0].device_kind}"

    def generate(self, prompts: list[list[int]], new_token_count: int) -> tuple[float, float, list[int]]:
        start_time = time.perf_counter()
        first, *_ = self.lm.generate(prompts, max_new_tokens=new_token_count, temperature=0, ignore_eos=True)
        seconds = time.perf_counter() - start_time
        # The first token takes the prefill and one step. All of the host's time counts against the steps.
        step = (seconds - first.stats.prefill_seconds) / new_token_count
        return first.stats.prefill_seconds + step, seconds, first.tokens


class Transformers(Engine):
    """Its default `generate`, or in the mode "compiled" a static cache under `torch.compile`.

    The modes "float32" and "compiled-float32" upcast the weights, for a CPU without 16-bit instructions.
    """

    def __init__(self, model: str, dtype: str, mode: str) -> None:
        import torch
        import transformers

        dtype = "float32" if mode.endswith("float32") else dtype
        self.torch, loader = torch, transformers.AutoModelForCausalLM
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if not resolve_source(model).has_weights:
            with device:
                self.model = loader.from_config(create_hugging_face_config(model), dtype=dtype).eval()
        else:
            self.model = loader.from_pretrained(model, dtype=dtype).to(device)
        self.model.generation_config.eos_token_id = None
        self.options: dict[str, Any] = {"do_sample": False, "pad_token_id": 0}
        if mode.startswith("compiled"):
            config = transformers.CompileConfig(
                dynamic=False, mode="reduce-overhead" if device.type == "cuda" else "default"
            )
            config._compile_all_devices = True  # or it would compile only on a GPU
            self.options |= {"cache_implementation": "static", "compile_config": config}
        self.version = f"transformers {transformers.__version__}, torch {torch.__version__} on {device.type}"

    def generate(self, prompts: list[list[int]], new_token_count: int) -> tuple[float, float, list[int]]:
        ids, times = self.torch.tensor(prompts, device=self.model.device), []

        def record_first_token(_: Any, scores: Any) -> Any:
            if not times:
                scores[0, 0].item()  # waits for the device
                times.append(time.perf_counter())
            return scores

        start_time = time.perf_counter()
        out = self.model.generate(
            ids,
            attention_mask=self.torch.ones_like(ids),
            max_new_tokens=new_token_count,
            logits_processor=[record_first_token],
            **self.options,
        )
        tokens = out[0, ids.shape[1] :].tolist()
        seconds = time.perf_counter() - start_time
        self.torch.cuda.empty_cache()  # a long prefill's activations would crowd out the other engines
        return times[0] - start_time, seconds, tokens


class LlamaCpp(Engine):
    """llama.cpp through its C API, with flash attention in the mode "flash"."""

    def __init__(self, model: str, dtype: str, mode: str) -> None:
        import llama_cpp
        from gguf_file import write_gguf

        self.api, self.dtype, self.flash = llama_cpp, dtype, mode == "flash"
        llama_cpp.llama_backend_init()
        self._directory = tempfile.TemporaryDirectory()
        path = Path(self._directory.name) / "model.gguf"
        self.vocab_size = write_gguf(model, dtype, path).vocab_size
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self.version = f"llama-cpp-python {llama_cpp.__version__}"

    def generate(self, prompts: list[list[int]], new_token_count: int) -> tuple[float, float, list[int]]:
        api, batch_size, length = self.api, len(prompts), len(prompts[0])
        settings = api.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = (
            batch_size,
            batch_size * -(-(length + new_token_count) // 256) * 256,
        )
        settings.n_batch, settings.n_threads, settings.n_threads_batch = batch_size * length, THREADS, THREADS
        settings.flash_attn_type = int(self.flash)
        if self.dtype == "float32":  # otherwise its own 16-bit default
            settings.type_k = settings.type_v = api.GGML_TYPE_F32
        context, batch = (
            api.llama_init_from_model(self.model, settings),
            api.llama_batch_init(batch_size * length, 0, 1),
        )

        def run_step(tokens: list[list[int]], start: int) -> list[list[int]]:
            n = len(tokens[0])
            batch.n_tokens = batch_size * n
            for i, (sequence, j) in enumerate(np.ndindex(batch_size, n)):
                batch.token[i], batch.pos[i], batch.logits[i] = tokens[sequence][j], start + j, j == n - 1
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            if api.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            logits = (api.llama_get_logits_ith(context, (i + 1) * n - 1) for i in range(batch_size))
            return [[int(np.ctypeslib.as_array(x, (self.vocab_size,)).argmax())] for x in logits]

        start_time = time.perf_counter()
        generated = [run_step(prompts, 0)]
        first = time.perf_counter() - start_time
        for step in range(new_token_count - 1):
            generated.append(run_step(generated[-1], length + step))
        last = time.perf_counter() - start_time
        api.llama_batch_free(batch)
        api.llama_free(context)
        return first, last, [step[0][0] for step in generated]


ENGINES = {
    "jaxkv": "engines:Jaxkv",
    "transformers": "engines:Transformers",
    "llama.cpp": "engines:LlamaCpp",
    "cuda_graph": "cuda_graph:CudaGraph",
}


def create_hugging_face_config(preset: str) -> Any:
    from transformers import AutoConfig

    from jaxkv.huggingface.config_export import export_config

    return AutoConfig.for_model(**export_config(read_config(preset), None).hf_config)


def start_engine(name: str, model: str, dtype: str) -> Worker:
    """`name` is ENGINE[:MODE][@PYTHON]."""
    engine, _, python = name.partition("@")
    kind, _, mode = engine.partition(":")
    return Worker(ENGINES[kind], model, dtype, mode, python=python)
