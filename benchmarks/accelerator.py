"""Checks jaxkv on the local GPU, then times it beside PyTorch: `python benchmarks/accelerator.py`.

It downloads nothing: the models have random weights. Each engine has a process of its own. As many as fit
the GPU's memory compile together, and then take turns to be timed while the others are idle.
"""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that it runs from a checkout

import numpy as np
import tyro
from engines import Jaxkv, start_engine
from workers import Worker, WorkerError

import jaxkv
from jaxkv.sizer.fit import count_lookup_bytes

CHECKS = {
    "float32, contiguous and ring": ["check_generation", {"dtype": "float32"}],
    "16 bits": ["check_generation", {}],
    "16 bits, pages, prompt lookup": ["check_generation", {"page_size": 16, "draft": "lookup"}],
    "int8, pages": ["check_generation", {"kv_dtype": "int8", "page_size": 64}],
    "fp8": ["check_generation", {"kv_dtype": "fp8"}],
    "int4": ["check_generation", {"kv_dtype": "int4"}],
    "against transformers": ["check_transformers"],
    "training and scripts/sample.py": ["check_sample_script"],
}
ENGINES = ("jaxkv", "cuda_graph", "transformers", "transformers:compiled")
CACHE_VARIANTS = {"jaxkv:int8-cache": "int8", "jaxkv:pages": None}  # each with its kv_dtype
_PROCESS_BYTES = 1e9  # a CUDA context and the libraries' workspaces


@dataclasses.dataclass
class Job:
    name: str
    start: Callable[[], Worker]
    request: list[Any]
    is_timed: bool = True
    results: list[Any] = dataclasses.field(default_factory=list)
    error: str | None = None

    def run(self, worker: Worker, timeout: float) -> Any:
        """The result of the request, or None once the worker has failed or timed out."""
        timer, deadline = threading.Timer(timeout, worker.kill), time.monotonic() + timeout
        timer.start()
        try:
            return None if self.error else worker.call(*self.request)
        except WorkerError as error:
            self.error = "timed out" if time.monotonic() >= deadline else "failed"
            print(f"{self.name} {self.error}:\n{error}", file=sys.stderr)
            return None
        finally:
            timer.cancel()


@dataclasses.dataclass
class Group:
    """Jobs that are compared with each other, and so are resident together."""

    title: str
    jobs: list[Job]
    memory_bytes: float  # an estimate
    step_bytes: dict[str, float] = dataclasses.field(default_factory=dict)  # that each job must read per step


def main(
    decode: tuple[str, ...] = (
        "llama-3.2-1b:1x128",
        "llama-3.2-1b:32x128",
        "llama-3.2-1b:32x4096",
        "llama-3.1-8b:1x128",
    ),
    train: tuple[str, ...] = ("gpt2:16x1024",),
    engines: tuple[str, ...] = ENGINES,
    checks: tuple[str, ...] = tuple(CHECKS),
    new_tokens: int = 256,
    rounds: int = 2,
    compile_timeout: float = 150,
    memory_gb: float | None = None,
    output: Path | None = None,
) -> None:
    """Print Markdown tables. The exit status is non-zero if a check or one of jaxkv's cases fails.

    Args:
        decode: Cases as preset:BATCHxPROMPT_TOKENS. The largest cache is also timed as int8 and as pages.
        train: Cases as preset:BATCHxCONTEXT, for presets of the GPT-2 family.
        engines: The engines that decode.
        checks: The correctness checks to run.
        new_tokens: Generated greedily in each sequence.
        rounds: Each round times every engine once, after one call that compiles.
        compile_timeout: Seconds that an engine may take to load and compile.
        memory_gb: The GPU memory to fill. By default, what nvidia-smi reports.
        output: A JSON file for every measurement.
    """
    start_time, memory_bytes = time.monotonic(), 1e9 * memory_gb if memory_gb else _query_gpu_memory()
    cache_directory = tempfile.TemporaryDirectory()
    # This allocator holds only what is in use. XLA's own grows in doubling regions that it never frees.
    os.environ.update(JAXKV_CACHE=cache_directory.name, XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async")
    probe = Worker("accelerator_checks:Checks")
    check_jobs = [
        Job(name, lambda: Worker("accelerator_checks:Checks"), CHECKS[name], False) for name in checks
    ]
    largest = max(decode, key=lambda case: np.prod(_parse_case(case)[1:]), default=None)
    decoding = [
        _create_decode_group(x, (*engines, *[*CACHE_VARIANTS] * (x == largest)), new_tokens) for x in decode
    ]
    training = [_create_training_group(case) for case in train]
    pending, bandwidths = (
        [Group("checks", check_jobs, len(checks) * _PROCESS_BYTES), *training, *decoding],
        [],
    )
    for group in [group for group in pending if group.memory_bytes > memory_bytes]:
        print(f"skipped {group.title}: its engines need about {group.memory_bytes / 1e9:.0f} GB together")
        pending.remove(group)
    for group in [group for group in decoding if group in pending]:  # kernels are timed on an idle GPU
        for mode in [x.name.partition(":")[2] for x in group.jobs if x.name.startswith("jaxkv")]:
            kernels = probe.call("select_kernels", _parse_case(group.title)[0], Jaxkv.MODES[mode])
            print(
                f"{group.title} {mode} uses {kernels} ({time.monotonic() - start_time:.0f} s)",
                file=sys.stderr,
            )
    while pending:
        resident = []
        while pending and sum(x.memory_bytes for x in [*resident, pending[0]]) <= memory_bytes:
            resident.append(pending.pop(0))
        _run_jobs([job for group in resident for job in group.jobs], rounds, compile_timeout)
        bandwidths.append(probe.call("measure_bandwidth"))
        print(
            f"finished {', '.join(x.title for x in resident)} at {time.monotonic() - start_time:.0f} s",
            file=sys.stderr,
        )
        if output:
            records = {x.title: {job.name: job.results for job in x.jobs} for x in (*training, *decoding)}
            output.write_text(
                json.dumps(
                    records | {"checks": {x.name: x.results for x in check_jobs}, "bandwidths": bandwidths}
                )
            )

    print(f"\n{probe.call('describe_device')}; reads {max(bandwidths) / 1e9:,.0f} GB/s\n")
    probe.close()
    passed = _print_checks(check_jobs)
    _print_decoding(decoding, new_tokens, max(bandwidths))
    _print_training(training)
    failed = [
        job for x in (*training, *decoding) for job in x.jobs if job.error and job.name.startswith("jaxkv")
    ]
    sys.exit(0 if passed and not failed else 1)


def _query_gpu_memory() -> float:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        return int(subprocess.check_output(query)) * 2**20
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"no NVIDIA GPU was found ({error}); on another device, give --memory-gb")


def _parse_case(case: str) -> tuple[str, int, int]:
    preset, _, shape = case.partition(":")
    batch_size, length = map(int, shape.split("x"))
    return preset, batch_size, length


def _create_decode_group(case: str, engines: tuple[str, ...], new_tokens: int) -> Group:
    preset, batch_size, length = _parse_case(case)
    config = jaxkv.read_config(preset).replace(dtype="bfloat16")
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(batch_size, length)).tolist()
    weight_bytes, jobs, step_bytes = config.count_weight_bytes(), [], {}
    for name in engines:
        jobs.append(
            Job(
                name,
                lambda name=name: start_engine(name, preset, "bfloat16"),
                ["generate", prompts, new_tokens],
            )
        )
        cache = jaxkv.cache_layout(config, batch_size, length + new_tokens // 2, CACHE_VARIANTS.get(name))
        step_bytes[name] = weight_bytes - count_lookup_bytes(config, weight_bytes) + cache.nbytes
    cache_bytes = jaxkv.cache_layout(config, batch_size, length + new_tokens).nbytes
    return Group(case, jobs, len(jobs) * (_PROCESS_BYTES + 1.1 * weight_bytes + 2 * cache_bytes), step_bytes)


def _create_training_group(case: str) -> Group:
    preset, batch_size, context = _parse_case(case)
    shape = preset, str(batch_size), str(context)
    jobs = [
        Job("jaxkv, AdamW", lambda: Worker("trainers:JaxkvTrainer", *shape, "adamw"), ["time_step"]),
        Job(
            "jaxkv, Muon (the default)",
            lambda: Worker("trainers:JaxkvTrainer", *shape, "muon"),
            ["time_step"],
        ),
        Job("compiled PyTorch, AdamW", lambda: Worker("trainers:TorchTrainer", *shape), ["time_step"]),
    ]
    config = jaxkv.read_config(preset)
    activation_bytes = 70 * batch_size * context * config.hidden_size * config.num_layers
    return Group(case, jobs, len(jobs) * (_PROCESS_BYTES + 16 * config.parameters + activation_bytes))


def _run_jobs(jobs: list[Job], rounds: int, timeout: float) -> None:
    workers = [job.start() for job in jobs]
    try:
        with ThreadPoolExecutor(len(jobs) or 1) as pool:
            first_results = list(pool.map(lambda job, worker: job.run(worker, timeout), jobs, workers))
        for job, result in zip(jobs, first_results, strict=True):
            job.results += [result] * (not job.is_timed and not job.error)
        # The first round is a second warm-up: `torch.compile` records its CUDA graphs on the second call.
        for round_index in range(1 + rounds):
            for job, worker in zip(jobs, workers, strict=True):
                if job.is_timed and (result := job.run(worker, timeout)) and round_index:
                    job.results.append(result)
    finally:
        for worker in workers:
            worker.kill()


def _print_checks(jobs: list[Job]) -> bool:
    results = [job.results[0] if job.results else (job.error or "skipped", False) for job in jobs]
    print("| Check | Result | |\n|---|---|---|")
    for job, (summary, passed) in zip(jobs, results, strict=True):
        print(f"| {job.name} | {summary} | {'passed' if passed else 'FAILED'} |")
    return all(passed for _, passed in results)


def _print_decoding(groups: list[Group], new_tokens: int, bandwidth: float) -> None:
    print(
        "\n| Case | Engine | ms per step | Of bandwidth | jaxkv's speedup | ms to the first token |\n"
        + "|---" * 6
        + "|"
    )
    speedups: dict[str, list[float]] = {}
    for group in groups:
        seconds = {
            job.name: statistics.median((last - first) / (new_tokens - 1) for first, last, _ in job.results)
            for job in group.jobs
            if job.results
        }
        for job in group.jobs:
            if job.name not in seconds:
                print(f"| {group.title} | {job.name} | {job.error or 'skipped'} | | | |")
                continue
            step, first_token = seconds[job.name], statistics.median(first for first, _, _ in job.results)
            speedups.setdefault(job.name, []).append(speedup := step / seconds.get("jaxkv", np.nan))
            share = group.step_bytes[job.name] / step / bandwidth
            cells = f"{1e3 * step:.3f} | {share:.0%} | {speedup:.2f}x | {1e3 * first_token:,.1f}"
            print(f"| {group.title} | {job.name} | {cells} |")
    for name in [name for name in speedups if not name.startswith("jaxkv")]:
        mean = np.exp(np.log(speedups[name]).mean())
        print(f"| geometric mean of {len(speedups[name])} | {name} | | | {mean:.2f}x | |")


def _print_training(groups: list[Group]) -> None:
    print("\n| Training | Engine | ms per step | Tokens per second |\n" + "|---" * 4 + "|")
    for group in groups:
        _, batch_size, context = _parse_case(group.title)
        for job in group.jobs:
            step = statistics.median(job.results) if job.results else None
            cells = (
                f"{1e3 * step:.1f} | {batch_size * context / step:,.0f}"
                if step
                else f"{job.error or 'skipped'} |"
            )
            print(f"| {group.title} | {job.name} | {cells} |")


if __name__ == "__main__":
    tyro.cli(main)
