import errno
import json
from unittest import mock

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.cli import main
from jaxkv.config.conversion import ConversionConfig, ConversionTarget
from jaxkv.conversion import converter, refit
from jaxkv.conversion.converter import Converter
from jaxkv.conversion.dataset import read_conversion_data
from jaxkv.data.reader import DataReader
from jaxkv.data.tokenizers import ByteTokenizer, CharTokenizer
from jaxkv.errors import JaxkvError
from tests.helpers import (
    GPT2_KIND,
    compute_uncached_logits,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
    create_tiny_lm,
)

pytestmark = pytest.mark.slow

SHAPE = {"num_kv_heads": 4, "max_context": 32}
CONFIG = create_tiny_config(**SHAPE | GPT2_KIND)
GEMMA_OVERRIDES = {
    "post_norms": True,
    "qk_norm": True,
    "norm_offset": True,
    "attention_softcap": 5.0,
    "window": 8,
}
TOKENS = np.array(create_random_tokens(32 * 60))
OPTIONS = {"max_tokens": 64, "progress": False}


def compute_kl_divergence(original, converted):
    """The mean KL divergence from the original's predictions, on held-out tokens."""
    sequences = [create_random_tokens(32, seed) for seed in range(1, 9)]
    expected, actual = (
        jax.nn.log_softmax(np.stack([compute_uncached_logits(lm.config, lm.variables, x) for x in sequences]))
        for lm in (original, converted)
    )
    return (np.exp(expected) * (expected - actual)).sum(-1).mean()


def convert_model(lm, kv_heads, **settings):
    config = ConversionConfig(max_tokens=64, **settings)
    return Converter.from_model(lm, TOKENS, None, config, progress=False).convert_model(
        ConversionTarget(kv_heads)
    )


@pytest.mark.parametrize(
    "config", [CONFIG, create_tiny_config(**SHAPE | GEMMA_OVERRIDES, num_heads=8)], ids=["MHA", "GQA"]
)
def test_projection_and_refit_each_reduce_divergence(config, monkeypatch):
    lm = create_tiny_lm(config)
    mean, refitted = (
        compute_kl_divergence(lm, convert_model(lm, 2, method=method)) for method in ("mean", "calibrated")
    )
    monkeypatch.setattr(refit, "_solve_correction", lambda equations, token_count: 0)
    projected = compute_kl_divergence(lm, convert_model(lm, 2))
    assert refitted < 0.9 * projected and projected < 0.7 * mean


def test_distillation_reduces_divergence_of_a_latent_cache():
    lm, options = create_tiny_lm(CONFIG), OPTIONS | {"kv_rank": 4, "learning_rate": 0.003, "batch": 8}
    start, distilled = (jaxkv.convert(lm, data=TOKENS, steps=n, **options).model for n in (0, 40))
    assert compute_kl_divergence(lm, distilled) < 0.97 * compute_kl_divergence(lm, start)


def test_distillation_reduces_divergence_and_deletes_its_run(tmp_path):
    lm = create_tiny_lm(CONFIG)
    start, distilled = (
        convert_model(lm, 2, method="mean", steps=n, learning_rate=0.01, batch=8) for n in (0, 30)
    )
    assert compute_kl_divergence(lm, distilled) < 0.7 * compute_kl_divergence(lm, start)
    assert distilled.config == start.config and not any((tmp_path / "cache" / "distilling").iterdir())


@pytest.mark.parametrize("steps", [0, 30])
def test_finished_stages_survive_a_failed_save(tmp_path, monkeypatch, steps):
    out, write_model = tmp_path / "out", converter.write_model_directory
    options = OPTIONS | {"method": "mean", "steps": steps, "learning_rate": 0.01, "batch": 8}
    expected = jaxkv.convert(create_tiny_lm(CONFIG), 2, TOKENS, **options)

    def fail_in_output_directory(directory, *arguments):
        if directory == out:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_model(directory, *arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left on device"):
        patch.setattr(converter, "write_model_directory", fail_in_output_directory)
        jaxkv.convert(create_tiny_lm(CONFIG), 2, TOKENS, out, **options)
    monkeypatch.setattr(Converter, "_convert_weights", None)
    monkeypatch.setattr("jaxkv.training.run.Trainer", None)
    assert jaxkv.convert(create_tiny_lm(CONFIG), 2, TOKENS, out, **options).after == expected.after
    jax.tree.map(np.testing.assert_array_equal, jaxkv.load(out).variables, expected.model.variables)
    assert not any((tmp_path / "cache" / "distilling").iterdir())


def test_file_that_appears_in_the_output_directory_does_not_prevent_the_save(tmp_path, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.setattr(Converter, "compute_val_loss", mock.Mock(side_effect=lambda _: (out / "a").touch()))
    jaxkv.convert(create_tiny_lm(CONFIG), 2, TOKENS, out, method="mean", **OPTIONS)
    assert jaxkv.load(out).config.num_kv_heads == 2 and (out / "a").exists()


def test_bfloat16_model_is_saved_as_bfloat16_on_a_t4(tmp_path, monkeypatch):
    config = CONFIG.replace(dtype="bfloat16")
    variables = create_random_variables(config)
    variables["params"]["embedding"] = embedding = variables["params"]["embedding"].at[0, 0].set(70000)
    jaxkv.LM(config, variables).save(tmp_path / "source")
    with monkeypatch.context() as patch:
        patch.setattr("jaxkv.runtime.devices.get_cuda_generation", lambda: 7)
        jaxkv.convert(tmp_path / "source", 1, TOKENS, tmp_path / "converted", method="mean", **OPTIONS)
        jaxkv.export(tmp_path / "converted", tmp_path / "exported")
    for name in ("converted", "exported"):
        stored = jaxkv.load(tmp_path / name).variables["params"]["embedding"]
        np.testing.assert_array_equal(stored, embedding, strict=True)


@pytest.mark.parametrize("method", ["calibrated", "mean", "first", "random"])
def test_same_head_count_returns_unchanged_model(method):
    result = jaxkv.convert(create_tiny_lm(CONFIG), 4, TOKENS, method=method, steps=5, **OPTIONS)
    assert result.before == result.after
    assert str(result).endswith("Losses are over 62 held-out tokens.")  # nothing was saved
    np.testing.assert_array_equal(result.model.logits([5, 6, 7]), create_tiny_lm(CONFIG).logits([5, 6, 7]))


def test_convert_command_reports_metrics_and_preserves_source(tmp_path, capsys, monkeypatch):
    alphabet, source = "".join(map(chr, range(65, 126))), tmp_path / "source"
    create_tiny_lm(CONFIG, CharTokenizer(alphabet)).save(source)
    (tmp_path / "text.txt").write_text("".join(alphabet[token] for token in TOKENS))
    files = {path: path.read_bytes() for path in source.iterdir()}
    monkeypatch.chdir(tmp_path)
    command = ["convert", "--model", "source", "--kv-heads", "2", "--max-tokens", "64"]
    main([*command, "--data", "text.txt", "--json"])
    printed = json.loads(capsys.readouterr().out)
    for metrics, directory in ((printed["before"], source), (printed["after"], "runs/source-kv2")):
        assert metrics["loss"] == pytest.approx(jaxkv.evaluate(directory, "text.txt", max_tokens=64).loss)
        assert metrics["bytes_per_token"] == 2 * 2 * metrics["kv_heads"] * 8 * 4
    for out in ([], ["--out", "source"]):
        with pytest.raises(SystemExit, match="is not empty"):
            main(command + out)
    main([*command, "--out", "from-builtin", "--method", "first"])
    assert "62 held-out tokens" in capsys.readouterr().out
    assert files == {path: path.read_bytes() for path in source.iterdir()}


def test_calibration_sequences_cover_each_line_about_once():
    lm = create_tiny_lm(tokenizer=ByteTokenizer(boundary=True), config=create_tiny_config(vocab_size=257))
    lines = ["x" * 60, *(f"{number:03}" for number in range(400))]
    sequences = read_conversion_data(lm, lines, lines[:2], DataReader(lines=True), 64, 100, 0).train_sequences
    assert 1400 < sequences.size < 1700 and sequences.all()  # of 1,662 tokens, and with no padding


def test_val_loss_uses_one_sequence_per_line():
    lm, names = (
        create_tiny_lm(CONFIG, CharTokenizer("abcdefghij", boundary=True)),
        ["abc", "de", "fghij"] * 30,
    )
    result = jaxkv.convert(lm, 2, names, val_data=names[:3], lines=True, method="mean", **OPTIONS)
    expected = jaxkv.evaluate(result.model, names[:3], lines=True)
    assert (result.tokens, result.after.loss) == (13, pytest.approx(expected.loss))


def test_splits_are_disjoint_and_infinite_stream_is_truncated():
    lm = create_tiny_lm(CONFIG.replace(vocab_size=500))
    splits = read_conversion_data(lm, np.arange(330), None, DataReader(), 32, val_tokens=4096, train_tokens=0)
    assert (splits.val_sequences.ravel().tolist(), splits.train_sequences.ravel().tolist()) == (
        [*range(96)],
        [*range(96, 320)],
    )
    assert splits.sample_train_sequences(64)[:, 0].tolist() == [96, 192]
    infinite_stream = (TOKENS for _ in iter(int, 1))
    splits = read_conversion_data(
        lm, infinite_stream, np.arange(100), DataReader(), 32, val_tokens=64, train_tokens=2**19
    )
    assert splits.val_sequences.ravel().tolist() == [*range(64)] and splits.train_sequences.size == 2**19


def test_compare_converts_each_head_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxkv.comparison.runner.write_reports", lambda comparison: None)
    lm, out = create_tiny_lm(CONFIG), tmp_path / "out"
    jaxkv.compare(lm, TOKENS, out, kv_dtype=["float32"], speed=False, **OPTIONS)  # conversion extends it
    variants = jaxkv.compare(lm, TOKENS, out, kv_heads=[4, 2], speed=False, **OPTIONS).variants
    expected = jaxkv.convert(lm, 2, TOKENS, **OPTIONS)
    for variant, metrics in zip(variants, (expected.before, expected.after), strict=True):
        assert (variant.val_loss, variant.bytes_per_token) == (
            pytest.approx(metrics.loss),
            metrics.bytes_per_token,
        )
    stored = jaxkv.load(variants[1].model_directories[0])
    jax.tree.map(np.testing.assert_array_equal, stored.variables, expected.model.variables)
    with pytest.raises(JaxkvError, match="method"):
        jaxkv.compare(lm, TOKENS, out, kv_heads=[4, 2], speed=False, method="mean", **OPTIONS)
    overrides = [{"kv_heads": 4}, {"kv_heads": 2}, {"kv_heads": 2, "method": "mean"}, {"kv_rank": 8}]
    *known, mean, latent = jaxkv.compare(lm, TOKENS, out, variants=overrides, speed=False, **OPTIONS).variants
    assert [(x.losses, x.model_directories) for x in known] == [
        (x.losses, x.model_directories) for x in variants
    ]
    assert (mean.name, latent.name) == ("GQA-2 method=mean", "MLA")
    assert mean.val_loss == pytest.approx(jaxkv.convert(lm, 2, TOKENS, method="mean", **OPTIONS).after.loss)
    assert latent.val_loss == pytest.approx(jaxkv.convert(lm, data=TOKENS, kv_rank=8, **OPTIONS).after.loss)
    with pytest.raises(JaxkvError, match="must divide the model's 2"):
        jaxkv.compare(stored, TOKENS, tmp_path / "other", kv_heads=[4, 2], speed=False, **OPTIONS)


def test_compare_measures_moments_once_for_variants_with_other_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxkv.comparison.runner.write_reports", lambda comparison: None)
    monkeypatch.setattr(converter, "measure_moments", spy := mock.Mock(wraps=converter.measure_moments))
    variants = [{"kv_heads": 2}, {"kv_heads": 2, "seed": 1}]  # without distillation, `seed` has no effect
    first, second = jaxkv.compare(
        create_tiny_lm(CONFIG), TOKENS, tmp_path / "out", variants=variants, speed=False, **OPTIONS
    ).variants
    assert spy.call_count == 1 and first.losses == second.losses
    assert first.model_directories != second.model_directories


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kv_heads": 3}, r"kv_heads \(3\) must divide the model's 4: choose from 4, 2, 1"),
        ({"kv_heads": 0}, "must divide"),
        ({"kv_heads": 8}, "must divide"),
        ({"method": "meen"}, "did you mean 'mean'"),
        ({"step": 3}, "did you mean 'steps'"),
        ({"steps": -1}, "steps must be between"),
        ({"context": 33}, "exceeds the model's limit"),
        ({"data": TOKENS[:70]}, "too short: it has 70 tokens, and conversion needs 96"),
        ({"data": None}, "no tokenizer"),
        ({"val_data": "missing.txt"}, "no such file"),
    ],
)
def test_invalid_input_raises_before_writing_output(tmp_path, arguments, message):
    with pytest.raises(JaxkvError, match=message):
        jaxkv.convert(
            create_tiny_lm(CONFIG), **{"kv_heads": 2, "data": TOKENS, "out": tmp_path / "out"} | arguments
        )
    assert not (tmp_path / "out").exists()
