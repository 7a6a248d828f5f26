"""Seconds for each feature at a typical size and at ten times that: `python benchmarks/width.py [NAME ...]`.

A command is timed as a whole process with nothing compiled beforehand. Then the same work is timed from
Python, with a loaded model and compiled programs, as it is when a notebook's cell is run again.
"""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import pyarrow.csv
import pyarrow.parquet
import tyro
from features import GREEDY, MODEL, get_model, get_passages, measure_seconds

import jaxkv
from jaxkv.data.builtin_text import get_builtin_text

# What the size counts, a command's arguments, and the same work in Python.
Case = tuple[str, list, Callable[[], object]]
SAMPLE = ["sample", "--model", MODEL, "--temperature", 0, "--ignore-eos"]

DATA_SUFFIXES = ("txt", "jsonl", "json", "csv", "parquet", "arrow", "jsonl.gz", "jsonl.bz2", "jsonl.zst")
ARCHITECTURES = {
    "mha": {"num_kv_heads": 8},
    "gqa": {},
    "mqa": {"num_kv_heads": 1},
    "per_layer": {"num_kv_heads": (4, 2, 1, 1)},
    "shared": {"kv_share": 2},
    "tied": {"tie_kv": True},
    "gated": {"attention_gate": True},
    "mla": {"num_kv_heads": 8, "kv_lora_rank": 96, "rope_head_dim": 32},
    "mla_expanded": {"kv_lora_rank": 128},
}
FAMILY_PRESETS = (
    *("llama-3.2-1b", "mistral-7b", "qwen3-0.6b", "qwen3.5-0.8b", "gemma-3-1b", "gemma-4-e2b", "phi-4-mini"),
    *("ministral-8b", "ministral-3-3b", "smollm3-3b", "granite-3.3-2b", "olmo-1b", "olmo-2-1b", "olmo-3-7b"),
    *("pythia-160m", "opt-125m", "gpt2"),
)


def create_path(suffix: str = "") -> Path:
    return Path(uuid.uuid4().hex + suffix)


def write_file(text: str, suffix: str = ".txt") -> Path:
    (path := create_path(suffix)).write_text(text, encoding="utf-8")
    return path


def get_texts(count: int, tokens: int) -> list[str]:
    return [get_model().tokenizer.decode(ids) for ids in get_passages(count, tokens)]


def format_flags(**options) -> list:
    return [x for name, value in options.items() for x in (f"--{name.replace('_', '-')}", value)]


def shrink_preset(preset: str) -> jaxkv.ModelConfig:
    """Four layers of a common width, with the preset's dtype, `head_dim` and each of its kinds of layer."""
    config = jaxkv.read_config(preset)
    return config.replace(
        num_layers=4,
        hidden_size=512,
        num_heads=8,
        num_kv_heads=8 * config.num_kv_heads // config.num_heads,
        mlp_size=1536,
        vocab_size=8192,
        max_context=4096,
        global_layers=config.global_layers and (1, 3),
        layers_without_rope=config.layers_without_rope and (3,),
        deltanet_layers=config.deltanet_layers and (0, 1, 2),
        kv_shared_layers=config.kv_shared_layers and 2,
        kv_shared_mlp_size=config.kv_shared_mlp_size and 3072,
    )


def write_documents(documents: list[str], suffix: str) -> Path:
    path, records = create_path(f".{suffix}"), [{"id": i, "text": x} for i, x in enumerate(documents)]
    with pyarrow.output_stream(path) as stream:  # compresses by the suffix
        table = pyarrow.Table.from_pylist(records)
        match suffix:
            case "txt":
                stream.write("".join(documents).encode())
            case "json":
                stream.write(json.dumps(records).encode())
            case "csv":
                pyarrow.csv.write_csv(table, stream)
            case "parquet":
                pyarrow.parquet.write_table(table, stream)
            case "arrow":
                with pyarrow.ipc.new_stream(stream, table.schema) as writer:
                    writer.write_table(table, max_chunksize=1000)
            case _:
                stream.write("\n".join(map(json.dumps, records)).encode())
    return path


def write_chats(count: int, turns: int) -> Path:
    """Each turn is a question and a reply, of 20 tokens each."""
    roles, texts = itertools.cycle(["user", "assistant"]), get_texts(2 * turns * count, 20)
    messages = ({"role": role, "content": text} for role, text in zip(roles, texts, strict=False))
    chats = itertools.batched(messages, 2 * turns, strict=True)
    return write_file("\n".join(json.dumps({"messages": chat}) for chat in chats), ".jsonl")


def save_model(scale: int) -> tuple[str, Path]:
    lm = jaxkv.random_model("smollm2-135m" if scale == 1 else "llama-3.2-1b", dtype="bfloat16")
    lm.save(directory := create_path())
    return f"{lm.weight_bytes / 1e6:,.0f} MB", directory


def create_load_case(scale: int) -> Case:
    size, directory = save_model(scale)
    prompts = write_file('{"prompt": [1], "max_new_tokens": 1}', ".jsonl")
    return size, ["sample", "--model", directory, "--prompts", prompts], lambda: jaxkv.load(directory)


def create_sample_case(scale: int) -> Case:
    (prompt,) = get_texts(1, 300 * scale)
    return (
        f"{300 * scale:,} + 50 tokens",
        [*SAMPLE, f"--prompt={prompt}", "--max-new-tokens", 50, "--json"],
        lambda: get_model().generate(prompt, max_new_tokens=50, **GREEDY),
    )


def create_stream_case(scale: int) -> Case:
    return (
        f"{100 * scale:,} new tokens",
        [*SAMPLE, "--prompt", "Once upon a time", "--max-new-tokens", 100 * scale],
        lambda: list(get_model().stream("Once upon a time", max_new_tokens=100 * scale, **GREEDY)),
    )


def create_prompts_case(scale: int) -> Case:
    batch = get_texts(25 * scale, 20)
    return (
        f"{len(batch)} of 20 + 20 tokens",
        [
            *SAMPLE,
            "--prompts",
            write_file("\n".join(map(json.dumps, batch)), ".jsonl"),
            "--max-new-tokens",
            20,
        ],
        lambda: get_model().generate(batch, max_new_tokens=20, **GREEDY),
    )


def create_evaluate_case(scale: int, lines: bool = False) -> Case:
    data, tokens = write_file(get_builtin_text()), 2000 * scale
    return (
        f"{tokens:,} tokens",
        ["eval", "--model", MODEL, "--data", data, "--max-tokens", tokens, *["--lines"] * lines],
        lambda: jaxkv.evaluate(get_model(), data, max_tokens=tokens, lines=lines),
    )


def create_train_case(scale: int) -> Case:
    data, steps = write_file(get_builtin_text() * 3 * scale), 50 * scale
    return (
        f"{steps} steps, {data.stat().st_size / 1e6:.1f} MB",
        ["train", "--data", data, "--steps", steps],
        lambda: jaxkv.train(data=data, steps=steps, out=create_path(), progress=False),
    )


def create_data_case(size: str, data: Path, **options) -> Case:
    """Reads and tokenizes all of `data`, for one step of a minimal model."""
    config = write_file("[model]\nnum_layers = 1\nhidden_size = 16\nnum_heads = 1", ".toml")
    options |= {"data": data, "steps": 1, "batch": 1, "context": 64, "val_tokens": 64}

    def run() -> None:
        with mock.patch.dict(os.environ, JAXKV_CACHE=str(create_path())):  # has no cached tokens
            jaxkv.train(config, out=create_path(), progress=False, **options)

    return size, ["train", config, *format_flags(**options)], run


def create_format_case(suffix: str, scale: int) -> Case:
    text = get_builtin_text()[:250_000]
    documents = [text[start : start + 1000] for start in range(0, len(text), 1000)] * 20 * scale
    return create_data_case(f"{5 * scale} MB", write_documents(documents, suffix))


def create_chat_data_case(count: int, turns: int) -> Case:
    return create_data_case(f"{count:,} of {turns} turns", write_chats(count, turns), tokenizer=MODEL)


def create_finetune_case(scale: int) -> Case:
    lm, variables = get_model(), get_model().get_stored_variables()["params"]
    params = {k: v for k, v in variables.items() if not k.startswith("layer_") or k in ("layer_0", "layer_1")}
    jaxkv.LM(lm.config.replace(num_layers=2), {"params": params}, lm.tokenizer).save(model := create_path())
    options = {"model": model, "data": write_chats(5 * scale, 1), "epochs": 1, "batch": 4}
    return (
        f"{5 * scale} conversations",
        ["train", *format_flags(**options)],
        lambda: jaxkv.train(out=create_path(), progress=False, **options),
    )


def create_generate_case(config: jaxkv.ModelConfig, scale: int, scorer: str | None = None) -> Case:
    """Generation with random weights. A `scorer` keeps a quarter of the prompt."""
    prompt, new_tokens = list(range(200 * scale)), 20 * scale
    options = {"kv_budget": len(prompt) // 4, "eviction": scorer} if scorer else {}
    jaxkv.random_model(config).save(model := create_path())
    lm, prompts = jaxkv.load(model, **options), write_file(json.dumps({"prompt": prompt}), ".jsonl")
    flags = format_flags(model=model, prompts=prompts, max_new_tokens=new_tokens, temperature=0, **options)
    return (
        f"{len(prompt):,} + {new_tokens} tokens",
        ["sample", *flags],
        lambda: lm.generate(prompt, max_new_tokens=new_tokens, temperature=0),
    )


def create_score_case(scale: int) -> Case:
    contexts = [ids for ids in get_passages(8 * scale, 30) for _ in range(4)]
    choices = get_passages(len(contexts), 5)
    return f"{8 * scale} of 30 + 4 x 5 tokens", [], lambda: get_model().score(contexts, choices)


def create_score_text_case(scale: int) -> Case:
    data = write_file(get_builtin_text())
    options = {"data": data, "context": 128, "prompt_tokens": 96, "max_tokens": 384 * scale}
    return (
        f"{3 * scale} of 96 + 32 tokens",
        ["eval", "--model", MODEL, *format_flags(**options)],
        lambda: jaxkv.evaluate(get_model(), **options),
    )


def create_recall_case(scale: int) -> Case:
    return (
        f"{scale} x 384 tokens",
        ["eval", *format_flags(model=MODEL, task="multi-key", context=384, samples=scale)],
        lambda: jaxkv.evaluate_recall(get_model(), context=384, tasks="multi-key", samples=scale),
    )


def create_compare_case(scale: int) -> Case:
    options = {"steps": 70 * scale, "seeds": 1}
    return (
        f"2 variants, {70 * scale} steps",
        ["compare", "sequence-copy", "--kv-heads", 8, 1, *format_flags(**options)],
        lambda: jaxkv.compare("sequence-copy", kv_heads=[8, 1], out=create_path(), progress=False, **options),
    )


def create_convert_case(scale: int, **target) -> Case:
    trained = jaxkv.train("tiny-mha", out=create_path(), steps=2, num_layers=3 * scale, progress=False)
    return (
        f"{trained.parameters / 1e6:.1f}M parameters",
        ["convert", "--model", trained.folder, *format_flags(**target)],
        lambda: jaxkv.convert(trained.folder, progress=False, **target),
    )


def create_export_case(scale: int) -> Case:
    size, directory = save_model(scale)
    return (
        size,
        ["export", "--model", directory, "--out", create_path()],
        lambda: jaxkv.export(directory, create_path()),
    )


def create_size_case(scale: int) -> Case:
    lengths = [1 + index * 37 % 8000 for index in range(1000 * scale)]
    return (
        f"{len(lengths):,} requests",
        ["size", "llama-3.1-8b", "--device", "h100", "--table", "--lengths", *lengths],
        lambda: jaxkv.cache_size("llama-3.1-8b", device="h100", lengths=lengths).paging,
    )


def create_page_calculator_case(scale: int) -> Case:
    from jaxkv.ui.calculator import render_calculator

    def run() -> None:
        _, plot, _ = render_calculator(config="llama-3.1-8b", layers=str(32 * scale), device="h100")
        plot.savefig(create_path(".png"))

    return f"{32 * scale} layers", [], run


def create_page_step_case(scale: int) -> Case:
    from jaxkv.ui.stepper import render_walkthrough
    from jaxkv.ui.walkthrough import Walkthrough

    walkthrough = Walkthrough(get_model(), get_passages(1, 20 * scale)[0])
    walkthrough.advance()
    return (
        f"{20 * scale} tokens",
        [],
        lambda: (
            walkthrough.advance(),
            [x.savefig(create_path(".png")) for x in render_walkthrough(walkthrough)[1:3]],
        ),
    )


BY_NAME = {
    "load": create_load_case,
    "sample": create_sample_case,
    "stream": create_stream_case,
    "prompts": create_prompts_case,
    "evaluate": create_evaluate_case,
    "evaluate_lines": partial(create_evaluate_case, lines=True),
    "score": create_score_case,
    "score_text": create_score_text_case,
    "recall": create_recall_case,
    "train": create_train_case,
    "finetune_chat": create_finetune_case,
    "compare": create_compare_case,
    "convert": partial(create_convert_case, kv_heads=2),
    "convert_latent": partial(create_convert_case, kv_rank=64),
    "export": create_export_case,
    "size": create_size_case,
    "page_calculator": create_page_calculator_case,
    "page_step": create_page_step_case,
    **{f"data_{suffix}": partial(create_format_case, suffix) for suffix in DATA_SUFFIXES},
    "data_chat": lambda scale: create_chat_data_case(500 * scale, 2),
    "data_chat_turns": lambda scale: create_chat_data_case(100, 10 * scale),
    **{
        f"attention_{name}": partial(create_generate_case, shrink_preset("smollm2-135m").replace(**changes))
        for name, changes in ARCHITECTURES.items()
    },
    **{
        f"eviction_{scorer}": partial(create_generate_case, shrink_preset("smollm2-135m"), scorer=scorer)
        for scorer in ("recent", "snapkv", "reconstruction")
    },
    **{f"family_{name}": partial(create_generate_case, shrink_preset(name)) for name in FAMILY_PRESETS},
}


def time_command(arguments: list) -> float:
    command = [sys.executable, "-m", "jaxkv", *map(str, arguments)]
    shutil.rmtree(os.environ["JAXKV_CACHE"], ignore_errors=True)
    return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def run_case(case: Callable[[int], Case], scale: int) -> str:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        size, arguments, run = case(scale)
        command = f"{time_command(arguments):.1f}" if arguments else ""
        run()
        return f"{size} | {command} | {measure_seconds(run):.2f}"


def main(names: tyro.conf.Positional[tuple[str, ...]] = ()) -> None:
    """Print a Markdown table of seconds.

    Args:
        names: The features to time, by default all. Those of the web UI need Gradio.
    """
    print("| Feature | Typical size | Command | Python | Ten times | Command | Python |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAXKV_CACHE"] = f"{directory}/cache"  # each command empties it, and Python then reuses it
        for name in names or BY_NAME:
            print(f"| `{name}` | {run_case(BY_NAME[name], 1)} | {run_case(BY_NAME[name], 10)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
