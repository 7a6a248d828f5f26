"""Times the engine's prefill and decode functions, and the memory bandwidth that limits them."""

import time

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.engine.core import Engine
from jaxkv.engine.engine_config import EngineConfig
from jaxkv.engine.generation import create_engine, parse_call
from jaxkv.engine.host_state import enable_features
from jaxkv.engine.requests import Request
from jaxkv.lm import LM
from jaxkv.runtime.devices import get_local_device

_MIN_SECONDS = 0.3


def time_decode(lm: LM, batch: int, context: int, steps: int = 16) -> float:
    """The best of `measure_decode_speeds`."""
    return max(measure_decode_speeds(lm, batch, context, steps))


def measure_decode_speeds(lm: LM, batch: int, context: int, steps: int) -> list[float]:
    """Greedy tokens per second over the batch, with `context` tokens cached, in each of several runs.

    The cache is only marked as filled, since a step's cost does not depend on its values.
    """
    engine, requests = _create_engine(lm, batch, context, steps)

    def run_decode(step_count: int) -> float:
        _load_requests(engine, requests)
        engine.runner.decode(step_count)
        return engine.stats.decode_speed

    run_decode(1)  # compiles
    speeds: list[float] = []
    # A small model's runs are so short that one disturbance could affect three of them.
    deadline = time.perf_counter() + (_MIN_SECONDS if jax.process_count() == 1 else 0)
    while len(speeds) < 3 or time.perf_counter() < deadline:
        speeds.append(run_decode(steps))
    return speeds


def time_prefill(lm: LM, batch: int, tokens: int) -> float:
    """Prompt tokens per second over the batch, with any compression: the better of two runs."""
    engine, requests = _create_engine(lm, batch, tokens, 1)
    runner, ends, speeds = engine.runner, dict.fromkeys(range(batch), tokens), []
    for _ in range(2):
        _load_requests(engine, requests)
        if lm.compressor and engine.layout.is_budgeted:
            with runner.record_time("prefill_seconds"):
                jax.block_until_ready(
                    [lm.compressor.compress(x.prompt[:-1], engine.layout).updates for x in requests]
                )
            runner.cached_lengths[:batch], engine.stats.prefill_tokens = tokens, batch * tokens
        while runner.get_unprefilled(ends):
            runner.prefill_chunk(ends, runner.plan_prefill([tokens] * batch))
        speeds.append(engine.stats.prefill_speed)
    return max(speeds)


def measure_memory_bandwidth() -> float:
    """The peak bytes per second that one device reads from an array far larger than its caches."""
    row_count = min(2**30, get_local_device().memory // 16) // 4096
    array = jnp.ones((row_count, 1024), jnp.float32)
    # Which of these XLA runs at full speed depends on the device and the version.
    readers = jax.jit(jnp.sum), jax.jit(lambda x: x @ x[0]), jax.jit(lambda x: x.max(1))
    passes = 2 if jax.default_backend() == "cpu" else 50
    seconds = []
    for reader in readers * 3:
        reader(array).block_until_ready()
        start_time = time.perf_counter()
        jax.block_until_ready([reader(array) for _ in range(passes)])
        seconds.append((time.perf_counter() - start_time) / passes)
    return array.nbytes / min(seconds)


def _create_engine(lm: LM, batch_size: int, context: int, steps: int) -> tuple[Engine, list[Request]]:
    """An engine of exactly `batch_size` sequences, and a request with a random prompt for each."""
    EngineConfig(lm).plan_cache([context + 1 + steps] * batch_size, batch_size)  # raises if it cannot fit
    prompts = list(np.random.default_rng(0).integers(lm.config.vocab_size, size=(batch_size, context + 1)))
    config, requests = parse_call(
        lm,
        prompts,
        max_new_tokens=steps,
        temperature=0,
        ignore_eos=True,
        suppress_tokens=(),
        ignore_unsupported=True,
    )
    engine = create_engine(config, requests, batch_size)
    engine.runner.state = enable_features(engine.runner.state, requests, reset=True)
    return engine, requests


def _load_requests(engine: Engine, requests: list[Request]) -> None:
    """Reset the statistics, and restart every sequence, bypassing the scheduler."""
    engine.reset()
    runner = engine.runner
    runner.cached_lengths[:] = 0
    for batch_index, request in enumerate(requests):
        runner.load_request(batch_index, request)
        runner.start_decoding(batch_index)
        if runner.pages:
            runner.pages.release(batch_index)
            runner.pages.allocate(batch_index, request.max_length, np.zeros(0, np.int32))
