import csv
import dataclasses
import html
import json
import re
import shutil
import types

import numpy as np
import pytest

import jaxkv
from jaxkv.cli import main
from jaxkv.comparison import runner, speed
from jaxkv.comparison.training_experiment import create_training_experiment
from jaxkv.data.tokenizers import ByteTokenizer
from jaxkv.errors import JaxkvError
from jaxkv.training import metrics, run
from jaxkv.training.job import prepare_job
from tests.helpers import compute_uncached_logits, create_random_tokens, create_tiny_config, create_tiny_lm

pytestmark = pytest.mark.slow

CONFIG = create_tiny_config(num_layers=1, hidden_size=16, mlp_size=16, max_context=16)
TEXT = [" ".join(np.random.default_rng(0).choice(["key", "value", "query", "head"], 400))]
OPTIONS = {"kv_heads": [4, 1], "seeds": 2, "steps": 10, "batch": 8, "optimizer": "adamw", "speed": False}


@pytest.fixture(scope="module", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    from jaxkv.runtime.startup import start_runtime

    start_runtime()  # fixes the compilation cache's directory before JAXKV_CACHE overrides
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXKV_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(metrics, "plot_loss_curve", lambda *arguments: None)
        yield


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    return jaxkv.compare(CONFIG, TEXT, tmp_path_factory.mktemp("comparison"), **OPTIONS)


def create_config_stub(config, **options):
    """Replaces `random_model`, so that a mocked `measure_decode_speeds` receives the config."""
    return types.SimpleNamespace(extend_context=lambda _: config)


@pytest.fixture
def skip_reports(monkeypatch):
    monkeypatch.setattr(runner, "write_reports", lambda comparison: None)


def test_variant_derives_same_settings_as_train(tmp_path):
    config = tmp_path / "plain.toml"
    config.write_text("[model]\nnum_layers = 1\nhidden_size = 16\nnum_heads = 4\nmax_context = 16\n")
    experiment = create_training_experiment(config, TEXT, 1, {})
    overrides = [{"heads": 2}, {"hidden_size": 256, "optimizer": "adamw"}]
    for variant in map(experiment.create_variant, overrides):
        job, standalone = experiment.create_job(variant, 0), prepare_job(config, TEXT, **variant.overrides)
        assert (job.config, job.train.learning_rate) == (standalone.config, standalone.train.learning_rate)


def test_variant_loss_matches_standalone_training(comparison, tmp_path):
    mha, mqa = comparison.variants
    options = {"steps": 10, "batch": 8, "optimizer": "adamw", "seed": 1}
    standalone = jaxkv.train(CONFIG, TEXT, tmp_path, kv_heads=1, mlp_size=mqa.mlp_size, **options)
    assert (mqa.losses[1], mqa.parameters, mqa.epochs) == (
        standalone.val_loss,
        standalone.parameters,
        standalone.epochs,
    )
    assert mqa.parameters == mha.parameters and mqa.losses[0] != mqa.losses[1]
    assert (mha.bytes_per_token, mqa.bytes_per_token) == (2 * 4 * 4 * 4, 2 * 1 * 4 * 4)
    assert mqa.difference.mean == pytest.approx(mqa.val_loss - mha.val_loss)


def test_reports_agree_and_html_is_self_contained(comparison):
    losses = [variant.val_loss for variant in comparison.variants]
    stored = json.loads((comparison.folder / "results.json").read_text())
    assert [variant["val_loss"] for variant in stored["variants"]] == losses
    with (comparison.folder / "results.csv").open() as file:
        assert [float(row["val_loss"]) for row in csv.DictReader(file)] == losses
    report = (comparison.folder / "report.html").read_text(encoding="utf-8")
    assert all(f"{loss:.4f}" in report and f"{loss:.4f}" in str(comparison) for loss in losses)
    assert "no verdict from 2 seeds" in report and f"jax: {comparison.machine['jax']}" in report
    assert re.findall(r'(?:src|href)="(\w+)', report) == ["data"]
    assert stored["setup"]["optimizer"]["optimizer"] == "adamw" and "optimizer=adamw" in report
    assert stored["setup"]["loss_unit"] == "nats per character" and "nats per character" in report
    assert re.fullmatch(
        r"jaxkv.compare\(config=<ModelConfig>, data=<list>, out='.+', kv_heads=\[4, 1\], "
        r"seeds=2, speed=False, steps=10, batch=8, optimizer='adamw'\)",
        stored["setup"]["command"],
    )
    assert html.escape(report) in comparison._repr_html_()


@pytest.fixture
def started_jobs(monkeypatch):
    jobs, trainer = [], run.Trainer
    monkeypatch.setattr(run, "Trainer", lambda job, sharding: jobs.append(job) or trainer(job, sharding))
    return jobs


def test_extending_trains_only_what_is_new(comparison, tmp_path, started_jobs, skip_reports):
    directory = shutil.copytree(comparison.folder, tmp_path / "copy")
    resumed = jaxkv.compare(CONFIG, TEXT, directory, **OPTIONS | {"seeds": 3, "baseline": "MQA"})
    assert [job.name for job in started_jobs] == ["kv4-seed2", "kv1-seed2"]
    assert resumed["MQA"].losses[:2] == comparison["MQA"].losses and resumed["MQA"].difference is None
    assert resumed["MHA"].difference.mean == pytest.approx(resumed["MHA"].val_loss - resumed["MQA"].val_loss)

    changes = {"kv_heads": [4], "kv_dtype": ["float32", "int4"], "seeds": 1}
    float32, int4 = jaxkv.compare(CONFIG, TEXT, directory, **OPTIONS | changes).variants
    assert len(started_jobs) == 2 and float32.model_directories == int4.model_directories
    assert float32.val_loss == pytest.approx(comparison["MHA"].losses[0], abs=1e-5) != int4.val_loss
    with pytest.raises(JaxkvError, match="another comparison"):
        jaxkv.compare(CONFIG, TEXT, directory, **OPTIONS | {"steps": 11})


def test_default_directories_share_runs_and_keep_their_reports(
    tmp_path, monkeypatch, started_jobs, skip_reports
):
    monkeypatch.chdir(tmp_path)
    first, second = (
        jaxkv.compare(CONFIG, TEXT, **OPTIONS | {"kv_heads": x, "seeds": 1}) for x in ([4], [4, 1])
    )
    assert [job.name for job in started_jobs] == ["kv4-seed0", "kv1-seed0"] and first.folder != second.folder
    assert second["MHA"].model_directories == first["MHA"].model_directories


def test_learning_rate_is_chosen_on_other_sequences_than_the_loss(
    comparison, tmp_path, started_jobs, monkeypatch, skip_reports
):
    require_finite = run._TrainingLoop._require_finite
    monkeypatch.setattr(  # the highest learning rate diverges
        run._TrainingLoop,
        "_require_finite",
        lambda loop, value, step: require_finite(
            loop, np.nan if loop.train.learning_rate == 9 else value, step
        ),
    )
    directory, options = shutil.copytree(comparison.folder, tmp_path / "copy"), OPTIONS | {"kv_heads": [4]}
    stored_rate = comparison["MHA"].learning_rate
    tuned = jaxkv.compare(CONFIG, TEXT, directory, learning_rate=[0.03, stored_rate], **options)
    assert [(x.train.learning_rate, x.train.seed) for x in started_jobs] == [(0.03, 0), (0.03, 1)]
    assert "MHA, 0.03, is at the edge of the grid. Add a higher one" in str(tuned)

    val, variant = started_jobs[0].corpus.val, tuned["MHA"]
    lm, halves = jaxkv.load(variant.model_directories[0]), np.split(np.arange(len(val)), [len(val) // 2])
    for indices, loss in zip(halves, (variant.tuning.losses[1], variant.losses[0]), strict=True):
        tokens, mask = val.get_batch(indices)
        logits = np.stack([compute_uncached_logits(lm.config, lm.variables, ids[:-1]) for ids in tokens])
        expected = (
            np.logaddexp.reduce(logits, -1) - np.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
        )
        assert loss == pytest.approx(expected[mask].mean(), abs=1e-5)

    wider = jaxkv.compare(CONFIG, TEXT, directory, learning_rate=[stored_rate, 0.03, 9], **options)
    assert wider["MHA"].tuning.losses == [*variant.tuning.losses, None] and "edge" not in str(wider)


def test_recall_of_runs_and_of_finished_models_matches_evaluate_recall(tmp_path, started_jobs, skip_reports):
    sizes = {
        "steps": 60,
        "context": 8,
        "vocab_size": 8,
        "hidden_size": 16,
        "heads": 2,
        "head_dim": 4,
        "val_tokens": 256,
    }
    options = {"speed": False, "recall_samples": 5}
    arguments = {"out": tmp_path / "a", "kv_heads": [2], "seeds": 2} | options | sizes
    assert jaxkv.compare(recall=False, **arguments)["MHA"].recall is None
    (trained,) = jaxkv.compare(**arguments).variants
    expected = [jaxkv.evaluate_recall(x, samples=5).accuracy for x in trained.model_directories]
    assert trained.recalls == pytest.approx(expected) and min(expected) > 0.25 and len(started_jobs) == 2

    finished = jaxkv.compare(out=tmp_path / "b", model=trained.model_directories, max_tokens=256, **options)
    assert [x.name for x in finished.variants] == trained.model_directories
    assert [x.recall for x in finished.variants] == pytest.approx(expected)
    assert [x.val_loss for x in finished.variants] == pytest.approx(trained.losses, abs=1e-5)


def test_pretrained_variant_losses_match_evaluate(tmp_path, skip_reports):
    tokens, options = np.array(create_random_tokens(48)), {"context": 16, "speed": False}
    variants = jaxkv.compare(create_tiny_lm(), tokens, tmp_path, window=[0, 4], **options).variants
    expected = [
        jaxkv.evaluate(create_tiny_lm(create_tiny_config(window=size)), tokens, context=16).loss
        for size in (None, 4)
    ]
    assert [variant.val_loss for variant in variants] == pytest.approx(expected)
    assert variants[1].cache_bytes - 4 == (variants[0].cache_bytes - 4) / 4 and len(variants[1].losses) == 3


@pytest.mark.slow
def test_losses_on_masked_records_match_evaluate_and_train(tmp_path, skip_reports):
    records = [
        {"input_ids": create_random_tokens(n, n), "loss_mask": [0] * 3 + [1] * (n - 3)} for n in (9, 5, 16, 7)
    ]
    lm, options = create_tiny_lm(), {"kv_dtype": ["float32"], "speed": False}
    (pretrained,) = jaxkv.compare(None, records, tmp_path / "a", model=lm, **options).variants
    assert pretrained.val_loss == pytest.approx(jaxkv.evaluate(lm, records).loss, abs=1e-5)
    settings = {"val_data": records, "steps": 2, "batch": 2, "context": 16}
    (trained,) = jaxkv.compare(
        create_tiny_config(), records, tmp_path / "b", seeds=1, **options, **settings
    ).variants
    expected = jaxkv.train(create_tiny_config(), records, tmp_path / "c", **settings).val_loss
    assert trained.val_loss == pytest.approx(expected, abs=1e-5)


def test_bytes_and_speed_are_at_the_context_of_the_loss(tmp_path, skip_reports, monkeypatch):
    monkeypatch.setattr(speed, "random_model", create_config_stub)
    # A mocked speed is centered on the length at the last step.
    monkeypatch.setattr(
        speed,
        "measure_decode_speeds",
        lambda _, batch, cached, steps: [cached + steps + x for x in (0.0, 1.0, 2.0)],
    )
    tokens, config = np.array(create_random_tokens(48)), create_tiny_config()
    comparison = jaxkv.compare(create_tiny_lm(), tokens, tmp_path, window=[0, 32, 4], context=16)
    full, inactive, active = comparison.variants
    assert inactive.val_loss == pytest.approx(full.val_loss, abs=1e-6) != active.val_loss
    assert inactive.cache_bytes == full.cache_bytes == jaxkv.cache_size(config, context=16).allocated_bytes
    assert [dataclasses.astuple(x) for x in full.speeds] == [
        (1, 16, 16, 1),
        (32, 16, 16, 1),
        (32, 4096, 4096, 1),
    ]
    assert inactive.projections[0].cache_bytes < full.projections[0].cache_bytes / 100
    assert [
        x for x in comparison.findings if "masks no token" in x and "window=32" in x
    ] == comparison.findings[2:]


def test_command_compares_attention_kinds_at_equal_parameters(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "random_model", create_config_stub)
    monkeypatch.setattr(speed, "measure_decode_speeds", lambda *_: [1.0, 1.0])
    variants = ["", "kv_heads=[4, 1, 1] tie_kv=true", "kv_lora_rank=56 rope_head_dim=8", "kv_share=3"]
    main(["compare", "tiny-gqa", "--speed-only", "--variants", *variants, "--out", str(tmp_path)])
    with (tmp_path / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(x["name"], x["kv_heads"], x["attention"], int(x["bytes_per_token"]) // 4) for x in rows] == [
        ("GQA-2", "2", "standard", 3 * 2 * 16 * 2),
        ("GQA-[4,1,1] tie_kv=True", "[4,1,1]", "tie_kv=True", 6 * 16),
        ("MLA", "2", variants[2], 3 * 64),
        ("GQA-2 CLA-3", "2", "kv_share=3", 2 * 16 * 2),
    ]
    # An mlp_size is a multiple of 16, and each channel has 3 x 128 weights in each of 3 layers.
    assert all(abs(int(x["parameters"]) - int(rows[0]["parameters"])) <= 8 * 9 * 128 for x in rows)
    assert "<td>[4,1,1]</td>" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_default_axis_of_mla_is_the_rank(tmp_path, monkeypatch, skip_reports):
    monkeypatch.setattr(runner, "measure_speeds", lambda *_, **__: [])
    variants = jaxkv.compare("tiny-mla", out=tmp_path, speed_only=True).variants
    assert [variant.bytes_per_token for variant in variants] == [12 * (rank + 8) for rank in (56, 28, 14)]


def test_speed_only_command_stores_and_reuses_timings(tmp_path, capsys, monkeypatch):
    config = tmp_path / "<b>$x$.toml"
    config.write_text("[model]\nnum_layers = 1\nhidden_size = 16\nnum_heads = 2\nmax_context = 16\n")
    timing = ["--speed-only", "--speed-contexts", "32", "--speed-batch", "1", "--device", "1MB"]
    command = [
        "compare",
        str(config),
        *timing,
        "--variants",
        "kv_heads=1",
        "--out",
        f"{tmp_path}/out",
        "--json",
    ]
    main(command)
    printed = capsys.readouterr().out
    (variant,) = json.loads(printed)["variants"]
    assert (variant["kv_heads"], variant["val_loss"], variant["bytes_per_token"]) == (1, None, 64)
    assert variant["speeds"][-1]["tokens_per_second"] > 0
    assert variant["largest_batch"] == (10**6 - 4 * variant["parameters"]) // (32 * 64 + 4)
    assert "<b>" not in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    monkeypatch.setattr(speed, "measure_decode_speeds", None)
    main(command)
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (CONFIG, {"kv_heads": [4, 3]}, "must divide"),
        (CONFIG, {"kv_heads": [2, 2]}, "given twice"),
        (CONFIG, {"kv_dtype": ["int3"]}, "unknown kv_dtype"),
        (CONFIG, {"variants": [{}, {"tie_kv": True}], "kv_dtype": ["int8/int4"]}, "must be one dtype"),
        (CONFIG, {"variants": [{}, {"context": 8}]}, "must share their context"),
        (CONFIG, {"variants": [{}, {"steps": 0}]}, "steps must be between"),
        (CONFIG, {"variants": [{}, {"hidden_size": 256}]}, "no mlp_size is small enough"),
        (CONFIG, {"speed_only": True, "steps": 5}, "remove steps"),
        (CONFIG, {"device": "abacus"}, "unknown device"),
        (CONFIG, {"model": "other"}, "not both"),
        (None, {"variants": [{"num_layers": 1}]}, "changes the model's weight shapes"),
        (CONFIG, {"baseline": "GQA-3"}, "unknown baseline 'GQA-3'"),
        (CONFIG, {"names": ["one"]}, "one name for each variant"),
        (CONFIG, {"equal": "bytes"}, "unknown equal 'bytes'"),
        (CONFIG, {"cache_bytes": "10B"}, "no head_dim is small enough"),
        (CONFIG, {"window": ["auto"]}, "needs a byte budget"),
        (CONFIG, {"variants": [{"steps": "auto"}], "cache_bytes": "9kB"}, "steps cannot be auto"),
        (CONFIG, {"recall": "multi-key"}, "cannot run the multi-key task"),
        (CONFIG, {"speed_only": True, "recall": True}, "cannot measure recall"),
        (None, {"learning_rate": [0.1, 0.2]}, "cannot be tuned"),
        (
            None,
            {"variants": [{}, {"model": create_tiny_lm(tokenizer=ByteTokenizer())}]},
            "different tokenizers",
        ),
        (None, {"batch": 4}, "without training"),
        (None, {"equal": "parameters"}, "cannot be resized"),
        (None, {"method": ["mean", "first"]}, "method needs a finished model"),
        (CONFIG, {"variants": [{"kv_rank": 8}]}, "use kv_lora_rank"),
        (None, {"variants": [{}, {"model": "other"}], "speed_only": True}, "variants of one model"),
        (CONFIG, {"variants": [{"steps": 5, "epochs": 1}]}, "set only one"),
        (CONFIG, {"speed_contexts": [10**9], "speed_batch": 4096}, "lower speed_batch"),
    ],
)
def test_invalid_variants_raise_before_writing_output(tmp_path, config, options, message):
    with pytest.raises(JaxkvError, match=message):
        jaxkv.compare(
            config or create_tiny_lm(), np.array(create_random_tokens(200)), tmp_path / "out", **options
        )
    assert not (tmp_path / "out").exists()


def test_budgets_are_compared_on_the_tokens_after_a_prompt(tmp_path, skip_reports):
    lm, tokens = create_tiny_lm(), create_random_tokens(96)
    options = {"model": lm, "data": [np.array(tokens)], "context": 48, "speed": False}
    full, recent, snapkv = jaxkv.compare(
        out=tmp_path / "a", kv_budget=[0, 16], eviction=["recent", "snapkv"], **options
    ).variants
    for variant, changes in ((full, {}), (recent, {"kv_budget": 16, "eviction": "recent"})):
        scores = lm.with_options(**changes).score([tokens[:36], tokens[48:84]], [tokens[36:48], tokens[84:]])
        np.testing.assert_allclose(variant.losses, [-score.logprob / 12 for score in scores], atol=1e-5)
    assert snapkv.losses != recent.losses
    assert snapkv.cache_bytes == jaxkv.cache_size(lm.config, context=48, kv_budget=16).allocated_bytes
    with pytest.raises(JaxkvError, match="evicts no token"):
        jaxkv.compare(out=tmp_path / "b", kv_budget=[0, 48], **options)


def test_equal_cache_evicts_from_a_finished_model_until_it_fits(tmp_path, skip_reports):
    options = {"data": [np.array(create_random_tokens(96))], "context": 48, "speed": False}
    variants = [{"kv_dtype": "bfloat16"}, {"eviction": "recent"}]
    half, evicted = jaxkv.compare(
        create_tiny_lm(), out=tmp_path, variants=variants, equal="cache", **options
    ).variants
    assert (half.kv_budget, evicted.name) == (None, "GQA-2 recent-22")
    assert 0.9 * half.cache_bytes < evicted.cache_bytes <= half.cache_bytes
