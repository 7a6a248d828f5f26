"""Byte budgets, and resuming an interrupted calibration."""

import itertools
from unittest import mock

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.conversion import refit, sensitivity
from jaxkv.conversion.allocation import Candidate, allocate_sizes
from jaxkv.conversion.layer_checkpoints import LayerPass
from tests.conversion.test_convert import CONFIG, OPTIONS, TOKENS
from tests.helpers import create_random_variables, create_tiny_lm


@pytest.mark.parametrize("budget", [30, 55, 90, 500])
def test_allocation_matches_exhaustive_search_for_convex_losses(budget):
    candidates = [[Candidate(size, 10 * size, scale / size) for size in range(1, 6)] for scale in (1, 7, 3)]
    feasible = [x for x in itertools.product(*candidates) if sum(y.bytes_per_token for y in x) <= budget]
    expected = min(feasible, key=lambda choice: sum(x.loss for x in choice))
    assert allocate_sizes(candidates, budget) == tuple(x.size for x in expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("allocate", "budget", "expected"), [("kv_rank", 150, (4, 32)), ("kv_heads", 350, (1, 4))]
)
def test_budget_goes_to_the_layer_that_affects_the_loss(allocate, budget, expected):
    variables = create_random_variables(CONFIG)
    variables["params"]["layer_0"]["output"] *= 1e-3
    lm = jaxkv.LM(CONFIG, variables)
    result = jaxkv.convert(lm, data=TOKENS[:320], bytes_per_token=budget, allocate=allocate, **OPTIONS)
    assert getattr(result.after, allocate) == expected and result.after.bytes_per_token <= budget
    assert result.after.loss == pytest.approx(result.before.loss, abs=0.02)
    assert f"by layer: {expected[0]},{expected[1]}" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize("target", [{"kv_heads": 2}, {"kv_rank": 4}], ids=["heads", "latent"])
def test_interrupted_calibration_resumes_at_its_layer(tmp_path, monkeypatch, target):
    def convert_model():
        return jaxkv.convert(create_tiny_lm(CONFIG), data=TOKENS[:320], **target, **OPTIONS).model

    def interrupt_after_write(*arguments):
        write_checkpoint(*arguments)
        raise KeyboardInterrupt

    spies = []
    for module, name in ((sensitivity, "_backpropagate_layer"), (refit, "_run_teacher")):
        spies.append(mock.Mock(wraps=getattr(module, name)))
        monkeypatch.setattr(module, name, spies[-1])
    expected, write_checkpoint = convert_model(), LayerPass._write_checkpoint
    call_counts = [spy.call_count for spy in spies]
    with mock.patch.object(LayerPass, "_write_checkpoint", interrupt_after_write):
        for _ in range(2 * CONFIG.num_layers - 1):
            with pytest.raises(KeyboardInterrupt):
                convert_model()
    jax.tree.map(np.testing.assert_array_equal, convert_model().variables, expected.variables)
    assert [spy.call_count for spy in spies] == [2 * count for count in call_counts]
    assert not any((tmp_path / "cache" / "distilling").iterdir())


def run_counting_pass(directory):
    """The results of a pass whose state is a counter, and the number of steps that ran."""
    run_step = mock.Mock(side_effect=lambda _, state: (state, {"count": state["count"] + 1}))
    results = LayerPass("counting", 3, directory, False).run_steps(lambda: {"count": np.zeros(4)}, run_step)
    return [result["count"][0] for result in results], run_step.call_count


@pytest.mark.parametrize("length", [0, 20])
def test_truncated_checkpoint_is_recomputed(tmp_path, length):
    assert [run_counting_pass(tmp_path) for _ in range(2)] == [([0, 1, 2], 3), ([0, 1, 2], 0)]
    (tmp_path / "result-1").write_bytes((tmp_path / "result-1").read_bytes()[:length])
    assert run_counting_pass(tmp_path) == ([0, 1, 2], 3)


def test_unwritable_checkpoint_directory_warns_once(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxkv.conversion.layer_checkpoints.logger", logger := mock.Mock())
    (tmp_path / "file").touch()
    assert run_counting_pass(tmp_path / "file" / "checkpoints") == ([0, 1, 2], 3)
    logger.warning.assert_called_once()
