"""Two real processes on loopback, decoding over one mesh. Run as a script, this file is one of them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.helpers import create_random_tokens, create_tiny_config, create_tiny_lm, generate_uncached

CONFIG = create_tiny_config(num_layers=1)
PROMPTS = [create_random_tokens(9), [4], create_random_tokens(5, 1)]
NEW_TOKENS = 20  # more than the hosts decode in one step


def run_host(address, index):
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    lm = create_tiny_lm(CONFIG, mesh={"data": 2, "model": 2}, max_batch=2)
    greedy = lm.generate(PROMPTS, temperature=0, max_new_tokens=NEW_TOKENS)
    sampled = lm.generate(PROMPTS, max_new_tokens=NEW_TOKENS)
    if index == 0:  # without a mesh, a host waits for no other
        create_tiny_lm(CONFIG).completions(PROMPTS)
    print(json.dumps([[x.tokens for x in greedy], [x.tokens for x in sampled], sampled[0].seed]))


@pytest.mark.slow
def test_two_hosts_decode_the_same_tokens_as_one():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "no_proxy": "127.0.0.1"}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.runtime.test_hosts", address, str(index)],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in hosts]
    finally:
        for process in hosts:
            process.kill()
    assert [process.returncode for process in hosts] == [0, 0]

    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    greedy, sampled, seed = first
    lm = create_tiny_lm(CONFIG, max_batch=2)
    assert first == second
    assert greedy == [generate_uncached(lm, prompt, NEW_TOKENS) for prompt in PROMPTS]
    assert greedy != sampled == [x.tokens for x in lm.generate(PROMPTS, max_new_tokens=NEW_TOKENS, seed=seed)]


if __name__ == "__main__":
    run_host(sys.argv[1], int(sys.argv[2]))
