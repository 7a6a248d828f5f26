"""The effect of each feature, as ratios of interleaved runs: `python benchmarks/features.py [NAME ...]`."""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tyro

import jaxkv
from jaxkv.benchmarking.timing import time_decode
from jaxkv.data.builtin_text import get_builtin_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"temperature": 0, "ignore_eos": True}


@functools.cache
def get_model(**options) -> jaxkv.LM:
    return get_model().with_options(**options) if options else jaxkv.load(MODEL)


def get_passages(count: int, tokens: int) -> list[list[int]]:
    ids = get_model().encode(get_builtin_text()).tolist()
    return [ids[start : start + tokens] for start in np.linspace(0, len(ids) - tokens, count, dtype=int)]


def measure_decode_speed(lm: jaxkv.LM, prompts, **settings) -> float:
    lm.generate(prompts, **{"max_new_tokens": 48} | GREEDY | settings)
    return lm.stats.decode_speed


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def compare_interleaved(
    title: str, measure: Callable[[], float], baseline: Callable[[], float], rounds: int = 5
) -> None:
    """Median speeds and their median ratio, after a round that compiles."""
    print_row(title, [(measure(), baseline()) for _ in range(1 + rounds)][1:])


def print_row(title: str, pairs: list[tuple[float, float]]) -> None:
    value, baseline = np.median(pairs, axis=0)
    print(
        f"| {title} | {value:,.2f} | {baseline:,.2f} | {statistics.median(a / b for a, b in pairs):.2f}x |",
        flush=True,
    )


def measure_capacity() -> None:
    prompts = get_passages(1, 128)
    large, small = (
        functools.partial(measure_decode_speed, get_model(context=size), prompts) for size in (8192, 256)
    )
    compare_interleaved("128 tokens filled: 8,192 slots against 256", large, small)


def measure_sampling() -> None:
    for batch in (1, 32):
        speed = functools.partial(
            measure_decode_speed, get_model(), get_passages(batch, 16), max_new_tokens=32
        )
        compare_interleaved(
            f"Top-p 0.9 against greedy, batch {batch}",
            functools.partial(speed, temperature=1, top_p=0.9),
            speed,
        )


def measure_ragged_prefill() -> None:
    def measure_speed(lengths: list[int]) -> float:
        passages = get_passages(len(lengths), max(lengths))
        get_model().generate([x[:n] for x, n in zip(passages, lengths, strict=True)], max_new_tokens=1)
        return get_model().stats.prefill_speed

    for lengths in ([90] * 6, [20, 333, 71, 140, 9]):
        speeds = (functools.partial(measure_speed, x) for x in (lengths, [sum(lengths)]))
        compare_interleaved(f"Prefill of {lengths} against one prompt with as many tokens", *speeds, rounds=3)


def measure_quantized_cache() -> None:
    for kv_dtype in ("int8", "fp8", "int4"):
        speeds = (
            functools.partial(time_decode, lm, 8, 4096, 3)
            for lm in (get_model(kv_dtype=kv_dtype), get_model())
        )
        compare_interleaved(f"{kv_dtype} cache against bfloat16, 8 x 4,096", *speeds, rounds=3)


def measure_int8_weights() -> None:
    for batch in (1, 8):
        speeds = (
            functools.partial(time_decode, lm, batch, 128) for lm in (get_model(weights="int8"), get_model())
        )
        compare_interleaved(f"int8 weights against bfloat16, {batch} x 128", *speeds, rounds=3)


def _create_workload(seed: int) -> list[dict]:
    new_token_counts = np.exp(np.random.default_rng(seed).uniform(np.log(8), np.log(256), 64)).round()
    return [
        {"prompt": ids, "max_new_tokens": int(n)}
        for ids, n in zip(get_passages(64, 128), new_token_counts, strict=True)
    ]


def measure_continuous_batching() -> None:
    """64 requests in a batch of 8, prefill included. Only the tokens that were requested count."""
    from engines import Transformers

    lm, peer = get_model(max_batch=8, context=512), Transformers(MODEL, "bfloat16", "")

    def run_jaxkv(requests: list[dict]) -> None:
        lm.generate(requests, **GREEDY)

    def run_transformers(requests: list[dict]) -> None:
        peer.generate([x["prompt"] for x in requests], max(x["max_new_tokens"] for x in requests))

    def measure_speed(run: Callable[[list[dict]], None], requests: list[dict], call_size: int) -> float:
        tokens = sum(request["max_new_tokens"] for request in requests)
        return tokens / measure_seconds(
            lambda: [run(requests[i : i + call_size]) for i in range(0, 64, call_size)]
        )

    warm_up = [request | {"max_new_tokens": 2} for request in _create_workload(0)[:9]]
    run_jaxkv(warm_up), run_transformers(warm_up[:8])
    methods = (run_jaxkv, 64), (run_jaxkv, 8), (run_transformers, 8)
    speeds = np.array(
        [
            [measure_speed(run, _create_workload(seed), call_size) for run, call_size in methods]
            for seed in range(5)
        ]
    )
    print_row("Continuous batching against static batches", speeds[:, [0, 1]])
    print_row("Continuous batching against transformers' batches", speeds[:, [0, 2]])


def measure_conversation() -> None:
    lm, question = get_model(), "Thank you. Can you say that again in fewer words?"
    chat = lm.conversation(max_new_tokens=16, **GREEDY)
    chat.send("Summarize this.\n" + lm.tokenizer.decode(get_passages(1, 1960)[0]))

    def measure_cold() -> float:
        return 1 / measure_seconds(lambda: lm.generate(chat.messages[:-1], max_new_tokens=1))

    compare_interleaved(
        "First tokens per second after 2,000: kept cache against cold",
        lambda: 1 / measure_seconds(lambda: chat.send(question, max_new_tokens=1)),
        measure_cold,
        3,
    )


def measure_pages() -> None:
    lengths = np.clip(np.random.default_rng(0).lognormal(np.log(128), 1, 1000), 16, 2048).astype(int).tolist()
    available_bytes = jaxkv.cache_size(get_model().config, context=2048, batch=8).allocated_bytes

    def count_requests(first: int) -> int:
        sizes = (
            jaxkv.cache_size(get_model().config, context=2048, lengths=lengths[first : first + n])
            for n in range(1, 500)
        )
        return next(count for count, size in enumerate(sizes) if size.paging.paged_bytes > available_bytes)

    print_row(
        "Requests held in the memory of 8 x 2,048: paged against contiguous",
        [(count_requests(i), 8) for i in range(0, 500, 100)],
    )
    prompts = [ids[: length - 8] for ids, length in zip(get_passages(8, 2048), lengths, strict=False)]
    speeds = (
        functools.partial(measure_decode_speed, lm, prompts) for lm in (get_model(page_size=16), get_model())
    )
    compare_interleaved("Decoding 8 of those requests: paged against contiguous", *speeds, rounds=7)


def measure_speculation() -> None:
    code = Path(statistics.__file__).read_text().partition("def fmean")[2].partition("\ndef ")[0]
    paragraph = max(get_builtin_text().split("\n")[:60], key=len)
    tasks = {
        "quoting": f"Repeat this text word for word.\n\n{paragraph}",
        "editing": f"Rewrite this with `values` in place of `data`.\n\n```python\ndef fmean{code}```",
        "a story": "Write a story about a lighthouse keeper.",
        "an explanation": "Why is the sky blue?",
    }
    for name, prompt in tasks.items():
        speed = functools.partial(
            measure_decode_speed, get_model(), prompt, chat=True, max_new_tokens=160, ignore_eos=False
        )
        compare_interleaved(
            f"Lookup speculation against plain, {name}", functools.partial(speed, draft="lookup"), speed, 3
        )


def measure_startup(peer_python: str = sys.executable) -> None:
    """Whole processes, as first tokens per minute. The round that warms up fills the compilation cache."""
    jaxkv_command = [
        sys.executable,
        "-m",
        "jaxkv",
        "sample",
        "--model",
        MODEL,
        "--prompt",
        "Hello there",
        "--max-new-tokens",
        "1",
    ]
    script = (
        "from transformers import AutoModelForCausalLM as M, AutoTokenizer as T\n"
        f"t, m = (x.from_pretrained({MODEL!r}, local_files_only=True) for x in (T, M))\n"
        "print(t.decode(m.generate(**t('Hello there', return_tensors='pt'), max_new_tokens=1)[0]))"
    )

    def measure_rate(command: list[str]) -> float:
        return 60 / measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))

    compare_interleaved(
        "Processes per minute, to the first token: against transformers",
        lambda: measure_rate(jaxkv_command),
        lambda: measure_rate([peer_python, "-c", script]),
    )


def measure_memory() -> None:
    """Peaks above a process that has imported everything and has compiled and run a tiny model."""
    script = (
        "import jaxkv, pathlib, psutil, transformers\n"
        "transformers.AutoTokenizer, jaxkv.random_model('tiny-gqa').generate([1, 2])\n"
        "bare, own = psutil.Process().memory_info().rss, pathlib.Path('/proc/self')\n"
        "lm = jaxkv.load({!r})\n"
        "for call in range(2):\n"
        "    lm.generate([[i + 1] * 128 for i in range({})], max_new_tokens=32, ignore_eos=True)\n"
        "    peak = int((own / 'status').read_text().split('VmHWM:')[1].split()[0]) * 1024\n"
        "    print(peak - bare, lm.weight_bytes + lm.stats.cache_bytes)\n"
        "    (own / 'clear_refs').write_text('5')  # resets the peak"
    )
    for batch in (1, 32):
        command = [sys.executable, "-c", script.format(MODEL, batch)]
        runs = [subprocess.run(command, check=True, capture_output=True).stdout.split() for _ in range(3)]
        megabytes = np.array(runs, float).reshape(3, 2, 2) / 1e6
        for call, title in enumerate(("loading and compiling", "a later call")):
            print_row(f"Peak MB against weights and cache, batch {batch}, {title}", megabytes[:, call])


def plot_cache_speedup() -> None:
    """Draws docs/images/cached-uncached.png."""
    from jaxkv.reporting.plotting import create_figure, save_figure

    lengths, (figure, (axes,)) = [16, 48, 112, 240, 496, 1008], create_figure(size=(6, 3.6))
    for label, use_cache, new in (("No cache", False, 3), ("Static cache", True, 8)):
        speed = functools.partial(measure_decode_speed, get_model(), use_cache=use_cache, max_new_tokens=new)
        times = [1000 / max(speed(get_passages(1, length)) for _ in range(2)) for length in lengths]
        axes.loglog(lengths, times, marker="o", label=label)
    axes.set(
        xlabel="Sequence length",
        ylabel="Milliseconds per token",
        title="SmolLM2-135M, bfloat16, batch size 1",
    )
    axes.legend()
    save_figure(figure, Path(__file__).parent.parent / "docs/images/cached-uncached.png")


DEFAULT_BENCHMARKS = {
    "capacity": measure_capacity,
    "sampling": measure_sampling,
    "ragged": measure_ragged_prefill,
    "quantised_cache": measure_quantized_cache,
    "int8_weights": measure_int8_weights,
    "conversation": measure_conversation,
    "pages": measure_pages,
    "speculation": measure_speculation,
    "memory": measure_memory,
}
BY_NAME = DEFAULT_BENCHMARKS | {
    "refill": measure_continuous_batching,
    "startup": measure_startup,
    "cache_plot": plot_cache_speedup,
}


def main(names: tyro.conf.Positional[tuple[str, ...]] = (), peer_python: Path | None = None) -> None:
    """Print a Markdown table. Speeds are decoded tokens per second, unless a line says otherwise.

    Args:
        names: The benchmarks to run. By default, all but `startup` and `refill`, which need
            PyTorch, and `cache_plot`.
        peer_python: Where `startup` runs transformers, if PyTorch is in another environment.
    """
    print("| What | With | Against | Ratio |\n|---|---|---|---|")
    for function in [BY_NAME[name] for name in names or DEFAULT_BENCHMARKS]:
        function(str(peer_python)) if function is measure_startup and peer_python else function()


if __name__ == "__main__":
    tyro.cli(main)
