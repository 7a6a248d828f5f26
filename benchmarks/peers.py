"""Times jaxkv beside transformers and llama.cpp, interleaved in one run: `python benchmarks/peers.py`."""

import contextlib
import statistics
import sys
from collections.abc import Iterator

import numpy as np
import tyro
from engines import start_engine
from workers import Worker

import jaxkv
from jaxkv.config.sources import resolve_source
from jaxkv.data.builtin_text import get_builtin_text
from jaxkv.loading import open_checkpoint


def measure_speeds(
    worker: Worker, prompts: list[list[int]], new_token_count: int
) -> tuple[float, float, list[int]]:
    """Tokens per second up to the first token and after it, and the first sequence's tokens."""
    first, last, tokens = worker.call("generate", prompts, new_token_count)
    return (
        len(prompts) * len(prompts[0]) / first,
        len(prompts) * (new_token_count - 1) / (last - first),
        tokens,
    )


def main(
    models: tuple[str, ...] = ("HuggingFaceTB/SmolLM2-135M-Instruct",),
    dtypes: tuple[str, ...] = ("bfloat16", "float32"),
    engines: tuple[str, ...] = ("jaxkv", "transformers"),
    cells: tuple[str, ...] = ("1x128", "8x128", "32x128", "1x4096"),
    new_tokens: int = 32,
    rounds: int = 3,
) -> None:
    """Print Markdown tables of the median speeds, in tokens per second over the batch.

    Args:
        models: Hub ids or directories; or presets, which get random weights and need no download.
        dtypes: The precision of weights and cache.
        engines: jaxkv, jaxkv:int8, transformers, transformers:compiled, transformers:float32,
            transformers:compiled-float32, llama.cpp, llama.cpp:flash. Add @PYTHON to run one in another
            environment. Ratios are the first one's speed over each other's.
        cells: Batch size x prompt tokens. A prompt too long for the model is cut to 7/8 of its limit.
        new_tokens: Decoded in each sequence.
        rounds: Each round times every engine once, after one round that warms up and compiles.
    """
    names = [name.partition("@")[0] for name in engines]
    for model in models:
        for dtype in dtypes:
            with contextlib.ExitStack() as stack:
                workers = [
                    stack.enter_context(contextlib.closing(start_engine(x, model, dtype))) for x in engines
                ]
                versions = [worker.call("get_version") for worker in workers]
                print(f"\n## {model}, {dtype}\n", *map("- {}: {}".format, names, versions), sep="\n")
                results = {}
                for prompts in _create_prompts(model, cells):
                    runs = [
                        [measure_speeds(x, prompts, new_tokens) for x in workers] for _ in range(1 + rounds)
                    ][1:]
                    results[f"{len(prompts)} x {len(prompts[0]):,}"] = runs
                    print(f"timed {len(prompts)} x {len(prompts[0]):,}", file=sys.stderr)
            for column, title in ((1, "Decode"), (0, "Prefill")):
                _print_table(title, names, results, column)
            _print_agreement(names, results)


def _create_prompts(model: str, cells: tuple[str, ...]) -> Iterator[list[list[int]]]:
    """Different passages for each sequence, so that no engine can share a prefix."""
    if not resolve_source(model).has_weights:
        config = jaxkv.read_config(model)
        ids = np.random.default_rng(0).integers(config.vocab_size, size=2**20).tolist()
    else:
        checkpoint = open_checkpoint(model)
        config, ids = checkpoint.config, checkpoint.tokenizer.encode(get_builtin_text())
    for case in cells:
        batch_size, length = map(int, case.split("x"))
        length = min(length, config.max_context * 7 // 8)
        yield [
            ids[start : start + length] for start in np.linspace(0, len(ids) - length, batch_size, dtype=int)
        ]


def _print_table(title: str, names: list[str], results: dict[str, list], column: int) -> None:
    print(f"\n| {title} | {' | '.join(names)} |\n{'|---' * (1 + len(names))}|")
    all_ratios = []
    for case, runs in results.items():
        speeds = np.array([[result[column] for result in run] for run in runs])
        all_ratios.append(np.median(speeds[:, :1] / speeds, axis=0))
        entries = [
            f"{speed:,.{int(speed < 100)}f} ({ratio:.2f}x)"
            for speed, ratio in zip(np.median(speeds, 0), all_ratios[-1], strict=True)
        ]
        print(f"| {case} | {' | '.join(entries).replace(' (1.00x)', '', 1)} |")
    means = [f"{statistics.geometric_mean(ratios):.2f}x" for ratios in np.transpose(all_ratios)[1:]]
    print(f"| geometric mean | | {' | '.join(means)} |", flush=True)


def _print_agreement(names: list[str], results: dict[str, list]) -> None:
    """A check that the engines do the same work. Random weights differ, and 16-bit ones drift apart."""
    tokens = np.array([result[2] for result in next(iter(results.values()))[0]])
    agreed = np.logical_and.accumulate(tokens == tokens[0], axis=1).sum(1)
    print(
        "\nLeading tokens equal to the first engine's:", ", ".join(map("{} {}".format, names[1:], agreed[1:]))
    )


if __name__ == "__main__":
    tyro.cli(main)
