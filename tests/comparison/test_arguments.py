"""What `compare` derives from its arguments. Nothing is measured."""

from unittest import mock

import numpy as np
import pytest

import jaxkv
from jaxkv.cli import main
from jaxkv.comparison import model_experiment
from jaxkv.comparison.runner import ComparisonRunner
from tests.helpers import create_random_tokens, create_tiny_config, create_tiny_lm

TOKENS = np.array(create_random_tokens(960))


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """`compare` returns its runner and its setup, which are also appended to this list."""
    calls = []
    monkeypatch.setattr(
        ComparisonRunner, "run", lambda runner, _, setup: calls.append((runner, setup)) or calls[-1]
    )
    return calls


def compare_finished_model(**options):
    return jaxkv.compare(create_tiny_lm(), TOKENS, context=48, **options)


def test_byte_budget_sets_the_rank_of_a_conversion():
    variants = [{"kv_rank": 0, "kv_dtype": "bfloat16"}, {"kv_rank": "auto"}]
    runner, _ = compare_finished_model(variants=variants, equal="cache")
    half, latent = runner.variants
    assert (half.name, latent.name, latent.overrides["kv_rank"]) == ("GQA-2 bfloat16", "MLA", 2 * 2 * 8 // 2)


def test_variant_whose_full_cache_fits_is_listed_once_for_all_scorers():
    runner, _ = compare_finished_model(
        kv_dtype=["fp32", "bf16"], eviction=["recent", "snapkv"], cache_bytes="7kB"
    )
    assert [variant.eviction for variant in runner.variants] == ["recent", "snapkv", None]


def test_kv_budget_of_zero_is_not_resized():
    runner, _ = compare_finished_model(kv_budget=[0, 16], equal="cache")
    assert [variant.kv_budget for variant in runner.variants] == [None, 16]


def test_setup_has_an_optimizer_only_if_a_variant_is_distilled():
    assert compare_finished_model(kv_heads=[2, 1])[1].optimizer is None
    _, setup = compare_finished_model(variants=[{}, {"kv_heads": 1, "steps": 5}])
    assert setup.optimizer["learning_rate"] == 1e-4


def test_each_of_several_models_is_loaded_once(tmp_path, monkeypatch):
    directories = [tmp_path / "a", tmp_path / "b"]
    for seed, directory in enumerate(directories):
        create_tiny_lm(seed=seed).save(directory)
    monkeypatch.setattr(model_experiment, "load", load := mock.Mock(wraps=model_experiment.load))
    jaxkv.compare(data=TOKENS, model=directories, window=[0, 4], context=48)
    assert [call.args[0] for call in load.call_args_list] == directories


def test_shared_epochs_apply_at_each_batch_size():
    variants = [{}, {"batch": 1}, {"batch": 1, "steps": 7}]
    runner, _ = jaxkv.compare(create_tiny_config(), TOKENS, variants=variants, epochs=4, batch=4, context=16)
    jobs = [runner.experiment.create_job(variant, 0) for variant in runner.variants]
    sequence_count = len(jobs[0].corpus.train)
    assert [job.train.steps for job in jobs] == [sequence_count, 4 * sequence_count, 7]


def test_numpy_array_is_an_axis():
    runner, setup = jaxkv.compare(kv_heads=np.array([8, 1]), learning_rate=np.array([0.5, 0.25]))
    assert (len(runner.variants), runner.experiment.learning_rates) == (2, [0.25, 0.5])
    assert "learning_rate=[0.5, 0.25]" in setup.command


def test_tokenizer_selects_the_builtin_text():
    assert jaxkv.compare(tokenizer="byte")[0].experiment.name == "tiny-gqa"


def test_names_stay_text_and_do_not_change_the_default_baseline(calls):
    variants = ["name=1.10", "name=0", "name='a b' kv_heads=1", "name=Bob's"]
    main(["compare", "tiny-gqa", "--speed-only", "--variants", *variants])
    ((runner, _),) = calls
    assert [variant.name for variant in runner.variants] == ["1.10", "0", "a b", "Bob's"]
    assert runner.baseline_index == 0
