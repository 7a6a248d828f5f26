import shutil
import socket
import subprocess
import sys
import textwrap

import chex
import jax
import pytest

import jaxkv
from jaxkv.training.job import prepare_job
from jaxkv.training.sharding import TrainingSharding
from jaxkv.training.trainer import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_plot")]

WORKER_SCRIPT = """
    import sys
    import jax, jaxkv
    from jaxkv.training import collectives, memory_fitting

    address, index, *arguments = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    # Only the second process lacks memory for 16 sequences of 100 bytes.
    memory_fitting.get_available_bytes = lambda: [10_000, 1000][int(index)]
    plan, _ = memory_fitting.fit_step(
        lambda plan, max_bytes: 1600 / plan.accumulate, memory_fitting.MemoryPlan(1, False), 16, 0, 0, 1
    )
    assert plan == (2, False)
    assert collectives.all_reduce_max(int(index), 2**40 + 1 - int(index), -1) == [1, 2**40 + 1, -1]
    memory_fitting.get_available_bytes = lambda: 10**9
    jaxkv.train(*arguments, mesh={"model": 2}, stop_at=5)
    print(jaxkv.train(*arguments, mesh={"model": 2}).val_loss)
"""


def assert_close(actual, expected):
    assert actual.val_loss == pytest.approx(expected.val_loss, abs=1e-4)
    chex.assert_trees_all_close(actual.metrics(), expected.metrics(), atol=1e-4, rtol=1e-4)
    chex.assert_trees_all_close(actual.load().variables, expected.load().variables, atol=1e-3)


@pytest.mark.parametrize(
    ("kv_heads", "mesh"), [(4, {"data": 8}), (2, {"data": 2, "model": 4}), (1, {"model": 8})], ids=str
)
def test_eight_devices_match_one_device(config_file, text_file, tmp_path, kv_heads, mesh):
    one = jaxkv.train(config_file, text_file, tmp_path / "one", kv_heads=kv_heads)
    # Eight sequences are padded to sixteen, so some devices get only padding.
    accumulate = 2 if kv_heads == 2 else 1
    eight = jaxkv.train(
        config_file, text_file, tmp_path / "8", kv_heads=kv_heads, mesh=mesh, accumulate=accumulate
    )
    assert_close(eight, one)


def test_model_axis_shards_weights_and_optimizer_state(config_file, text_file):
    trainer = Trainer(prepare_job(config_file, text_file), TrainingSharding.create({"data": 2, "model": 4}))
    trainer.initialize()
    matrices = [x for x in jax.tree.leaves(trainer.state) if x.ndim > 1]
    assert len(matrices) > 10 and all(4 * x.addressable_shards[0].data.size == x.size for x in matrices)


def test_checkpoint_of_four_devices_resumes_on_one_and_two(config_file, text_file, tmp_path, capsys):
    uninterrupted = jaxkv.train(config_file, text_file, tmp_path / "uninterrupted")
    four = jaxkv.train(config_file, text_file, tmp_path / "four", mesh={"model": 4}, stop_at=5).folder
    for devices in (1, 2):
        directory = shutil.copytree(four, tmp_path / str(devices))
        assert_close(jaxkv.train(config_file, text_file, directory, mesh={"model": devices}), uninterrupted)
        assert "resuming at step 5" in capsys.readouterr().err


def test_two_processes_match_one_process_across_a_resume(config_file, text_file, tmp_path):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-c", textwrap.dedent(WORKER_SCRIPT), address]
    paths = config_file, text_file, tmp_path / "two"
    processes = [subprocess.Popen([*command, index, *paths], stdout=subprocess.PIPE) for index in "01"]
    try:
        losses = [float(process.communicate(timeout=300)[0].split()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    two = jaxkv.train(*paths)
    assert losses == [two.val_loss] * 2
    assert_close(two, jaxkv.train(config_file, text_file, tmp_path / "one"))
