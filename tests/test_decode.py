"""The decode loop, in the caller's own `jax.jit`."""

import functools
import re

import jax
import numpy as np
import pytest

from jaxkv import Decoder, allocate, cache_layout
from jaxkv.decode import MAX_LENGTH, RUNNING, STOPPED, DecodeState, decode, prefill
from jaxkv.engine.packed_prefill import prefill_rows
from jaxkv.ops.sampling import Sampler
from jaxkv.runtime.backend import Backend
from tests.helpers import (
    STREAMING_BACKEND,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
)

PROMPTS = [create_random_tokens(length, length) for length in (1, 9, 5)]
CONFIG = create_tiny_config(window=8, global_layers=[1])


def create_greedy_state(prompts, new_token_counts, eos=-1):
    count, lengths = len(prompts), np.int32([len(prompt) for prompt in prompts])
    tokens = np.int32([prompt + [0] * (32 - len(prompt)) for prompt in prompts])
    zeros, ones = np.zeros(count, np.float32), np.ones(count, np.float32)
    sampler = Sampler(zeros, np.int32(zeros), ones, zeros, ones, np.zeros((count, 3), np.uint32))
    status, eos = np.full(count, RUNNING, np.int32), np.full((count, 1), eos, np.int32)
    return DecodeState(tokens, lengths, lengths + np.int32(new_token_counts), status, eos, sampler)


@pytest.fixture(scope="module")
def lm():
    return create_tiny_lm(CONFIG)


@pytest.fixture(scope="module")
def run_loop(lm):
    """Prefills `state`, then calls the loop once for each (max_steps, min_running)."""
    first, loop = (
        jax.jit(functools.partial(f, Decoder(CONFIG)), donate_argnums=1) for f in (prefill, decode)
    )

    def run_loop(state, *calls):
        cache = allocate(cache_layout(CONFIG, len(PROMPTS), 32))
        cache = first(lm.variables, cache, state.tokens[:, :8], state.lengths - 1)
        for call in calls:
            cache, state = loop(lm.variables, cache, state, *call)
        np.testing.assert_array_equal(cache.lengths, state.lengths - 1)
        ends = zip(np.asarray(state.tokens), PROMPTS, state.lengths.tolist(), strict=True)
        return [sequence[len(prompt) : end].tolist() for sequence, prompt, end in ends], state.status.tolist()

    return run_loop


@pytest.mark.parametrize("calls", [[(100, 1)], [(1, 1)] * 23, [(7, 1)] * 4])
def test_the_loop_equals_uncached_greedy_in_one_call_or_many(lm, run_loop, calls):
    new_token_counts = [20, 23, 3]  # the second sequence fills its 32 slots
    tokens, status = run_loop(create_greedy_state(PROMPTS, new_token_counts), *calls)
    assert tokens == [generate_uncached(lm, *pair) for pair in zip(PROMPTS, new_token_counts, strict=True)]
    assert status == [MAX_LENGTH] * 3


def test_a_sequence_stops_at_eos_while_the_others_continue(lm, run_loop):
    whole = [generate_uncached(lm, prompt, 12) for prompt in PROMPTS]
    eos = next(token for token in whole[0][2:] if token not in whole[1])
    tokens, status = run_loop(create_greedy_state(PROMPTS, [12] * 3, eos), (100, 1))
    assert tokens[:2] == [whole[0][: whole[0].index(eos) + 1], whole[1]]
    assert status[:2] == [STOPPED, MAX_LENGTH]


def test_the_loop_returns_when_too_few_sequences_are_running(run_loop):
    tokens, status = run_loop(create_greedy_state(PROMPTS, [20, 4, 2]), (100, 2))
    assert [len(sequence) for sequence in tokens] == [4, 4, 2]
    assert status == [RUNNING, MAX_LENGTH, MAX_LENGTH]


# Sizes that no other axis has, and that are larger than any block that attention reads.
CAPACITY, WINDOW = 3001, 1999
IN_PLACE = {"parameter", "get-tuple-element", "bitcast", "dynamic-update-slice", "scatter", "fusion"}


def list_whole_buffer_operations(compiled):
    """Every kind of instruction, within fusions too, whose result is as long as a buffer of the cache."""
    instructions = re.findall(r"= \w+\[([\d,]*)\]\S* ([\w-]+)\(", compiled.as_text())
    return {kind for shape, kind in instructions if {str(CAPACITY), str(WINDOW)} & set(shape.split(","))}


def lower_function(function, kv_dtype, batch, backend=STREAMING_BACKEND, **view):
    config = create_tiny_config(window=WINDOW, global_layers=[1], max_context=4096)
    cache, state = (
        allocate(cache_layout(config, batch, CAPACITY, kv_dtype)),
        create_greedy_state([[1]] * batch, 5),
    )
    arguments = (state, 5) if function is decode else (state.tokens, state.lengths)
    jitted = jax.jit(functools.partial(function, Decoder(config, backend)), donate_argnums=1)
    return jitted.lower(create_random_variables(config), cache.replace(**view), *arguments), cache


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads XLA:CPU's output")
@pytest.mark.parametrize(
    ("function", "kv_dtype", "batch"),
    [
        (decode, "float16/bfloat16", 1),
        (decode, "float16/fp8", 2),
        (decode, "int4/int8", 2),
        (prefill, "bfloat16/int4", 2),
    ],
)
def test_compiled_programs_alias_the_cache_and_never_copy_it(function, kv_dtype, batch):
    for backend, options in ((Backend("cpu"), {}), (STREAMING_BACKEND, STREAMING_BACKEND.compiler_options)):
        program, cache = lower_function(function, kv_dtype, batch, backend)
        compiled = program.compile(options)
        assert {"dynamic-update-slice"} <= list_whole_buffer_operations(compiled) <= IN_PLACE
        buffers = sum(buffer.nbytes for buffer in jax.tree.leaves(cache.layers))
        assert compiled.memory_analysis().alias_size_in_bytes >= buffers


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads XLA:CPU's output")
@pytest.mark.parametrize(("kv_dtype", "batch"), [("float32", 1), ("float32/bfloat16", 2), ("bfloat16", 1)])
def test_a_cache_that_is_read_whole_is_not_copied(kv_dtype, batch):
    compiled = lower_function(decode, kv_dtype, batch)[0].compile(STREAMING_BACKEND.compiler_options)
    # Scores are now as long as the cache too, but have no axis of 8 channels.
    instructions = re.findall(r"= \w+\[([\d,]*)\]\S* ([\w-]+)\(", compiled.as_text())
    kinds = {kind for shape, kind in instructions if {str(CAPACITY), "8"} <= set(shape.split(","))}
    assert {"dynamic-update-slice"} <= kinds <= IN_PLACE
    # Scores over every slot must stay in their branch: beside the loops, every step would pay for them.
    beside_loops = "".join(part for part in compiled.as_text().split("\n\n") if " while(" in part)
    scores = re.findall(rf"= f32\[[\d,]*{CAPACITY}(?:,[1-7])?\]\S* (?:fusion|dot)\(", beside_loops)
    assert beside_loops and not scores


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads XLA:CPU's output")
@pytest.mark.parametrize("function", [prefill, prefill_rows])
def test_prefill_of_selected_sequences_copies_no_bfloat16_buffer(function):
    program, _ = lower_function(function, "bfloat16", 2, batch_indices=np.int32([1, 0]))
    assert {"dynamic-update-slice"} <= list_whole_buffer_operations(program.compile()) <= IN_PLACE


def test_the_hlo_check_detects_a_copy():
    undonated = jax.jit(lambda buffer: jax.lax.fori_loop(0, 9, lambda i, x: x.at[i].set(x[i + 1]), buffer))
    assert (
        list_whole_buffer_operations(undonated.lower(np.zeros((CAPACITY, 4), np.float32)).compile())
        - IN_PLACE
    )
