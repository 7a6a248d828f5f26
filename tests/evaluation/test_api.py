import itertools
import json
import math

import numpy as np
import pytest

import jaxkv
from jaxkv.cli import main
from jaxkv.data.tokenizers import CharTokenizer
from jaxkv.errors import JaxkvError
from jaxkv.evaluation import batch_losses
from jaxkv.evaluation.api import compute_sequence_losses
from tests.helpers import compute_uncached_logits, create_random_tokens, create_tiny_lm

TOKENS = np.array(create_random_tokens(45))
LETTERS = CharTokenizer("".join(map(chr, range(63, 123))), boundary=True)


def compute_uncached_token_losses(lm, sequence):
    logits = compute_uncached_logits(lm.config, lm.variables, sequence[:-1])
    return np.logaddexp.reduce(logits, -1) - logits[np.arange(len(logits)), sequence[1:]]


def compute_uncached_loss(lm, sequences):
    return np.concatenate([compute_uncached_token_losses(lm, sequence) for sequence in sequences]).mean()


@pytest.mark.parametrize(("chunk", "mesh"), [(None, None), (1, None), (4, {"data": 2, "model": 2})], ids=str)
def test_the_loss_equals_that_of_the_uncached_model(chunk, mesh):
    result = jaxkv.evaluate(create_tiny_lm(mesh=mesh), TOKENS, context=16, chunk=chunk)
    assert result.loss == pytest.approx(
        compute_uncached_loss(create_tiny_lm(), np.split(TOKENS, [16, 32])), abs=1e-5
    )
    assert (result.tokens, result.perplexity) == (42, math.exp(result.loss))


def test_each_batch_starts_with_an_empty_cache(monkeypatch):
    one_batch = jaxkv.evaluate(create_tiny_lm(), TOKENS, context=16).loss
    monkeypatch.setattr(batch_losses, "_MAX_CACHED_TOKENS", 32)
    assert jaxkv.evaluate(create_tiny_lm(), TOKENS, context=16).loss == pytest.approx(one_batch, abs=1e-5)


def test_sequences_of_different_lengths_each_get_their_own_loss(monkeypatch):
    monkeypatch.setattr(batch_losses, "_MAX_CACHED_TOKENS", 32)
    lm, sequences, lengths = create_tiny_lm(), TOKENS.reshape(3, 15), np.array([4, 15, 9])
    expected = [
        compute_uncached_loss(lm, [tokens[:n]]) * (n - 1)
        for tokens, n in zip(sequences, lengths, strict=True)
    ]
    np.testing.assert_allclose(compute_sequence_losses(lm, sequences, lengths), expected, atol=1e-4)


def test_a_bos_token_starts_every_sequence(monkeypatch):
    monkeypatch.setattr(CharTokenizer, "bos_id", 7)
    result = jaxkv.evaluate(create_tiny_lm(tokenizer=LETTERS), TOKENS, context=16)
    sequences = np.insert(TOKENS.reshape(3, 15), 0, 7, 1)
    assert (result.tokens, result.loss) == (
        45,
        pytest.approx(compute_uncached_loss(create_tiny_lm(), sequences), abs=1e-5),
    )


@pytest.mark.slow
def test_cache_quantization_changes_the_loss():
    exact, int4 = (
        jaxkv.evaluate(create_tiny_lm(kv_dtype=name), TOKENS, context=16).loss for name in (None, "int4")
    )
    assert 1e-4 < abs(int4 - exact) < 0.2


def test_data_past_max_tokens_is_not_read():
    result_of_infinite_data = jaxkv.evaluate(
        create_tiny_lm(), itertools.repeat(TOKENS), context=16, max_tokens=45
    )
    assert result_of_infinite_data == jaxkv.evaluate(create_tiny_lm(), TOKENS, context=16)


def test_the_command_reads_lines_as_documents(tmp_path, capsys):
    lm = create_tiny_lm(tokenizer=LETTERS)
    lm.save(tmp_path / "model")
    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbfAda\r\n\r\nGrace\r\n")
    main(["eval", "--model", f"{tmp_path}/model", "--data", f"{tmp_path}/names.txt", "--lines", "--json"])
    printed, lines = (
        json.loads(capsys.readouterr().out),
        [[*lm.encode(name), 60] for name in ("Ada", "Grace")],
    )
    assert (printed["tokens"], printed["loss"]) == (
        10,
        pytest.approx(compute_uncached_loss(lm, lines), abs=1e-5),
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([""], {}, "the data is empty"),
        (["a"], {}, "too short"),
        (["aéb"], {}, "lacks 'é'"),
        ([[1, 61]], {}, "token id 61 is out of range"),
        (["abc"], {"context": 65}, "exceeds the model's limit of 64"),
        (["abc"], {"context": 1}, "context must be between"),
        (["abc"], {"kv_dtype": "int8"}, "loaded already"),
        (["abc"], {"prompt_tokens": 3}, "leaves no token to predict: the longest sequence has 3"),
        (["abc"], {"prompt_tokens": -1}, "prompt_tokens must be at least 0"),
        (["abc"], {"prompt_tokens": 1, "chunk": 1}, "chunk cannot be combined"),
        (
            [{"input_ids": [1] * 9, "loss_mask": [0, 1, 0, 0, 0, 0, 0, 0, 1]}],
            {"prompt_tokens": 3, "context": 6},
            "no target token follows",
        ),
    ],
)
def test_invalid_input_error_names_the_cause(data, options, message):
    with pytest.raises(JaxkvError, match=message):
        jaxkv.evaluate(create_tiny_lm(tokenizer=LETTERS), data, **options)


@pytest.mark.reference
def test_gpt2_gives_the_loss_of_transformers(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from jaxkv.data.builtin_text import get_builtin_text

    name, path = "openai-community/gpt2", tmp_path / "text.txt"
    path.write_text(get_builtin_text())
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(name).encode(get_builtin_text())[:640]
    ).view(2, -1)
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item()
    assert jaxkv.evaluate(name, path, context=320, max_tokens=640).loss == pytest.approx(expected, abs=1e-4)


def test_final_sequence_of_one_token_is_ignored(monkeypatch):
    monkeypatch.setattr(batch_losses, "_MAX_CACHED_TOKENS", 32)  # it would be alone in its batch
    assert jaxkv.evaluate(create_tiny_lm(), TOKENS[:33], context=16) == jaxkv.evaluate(
        create_tiny_lm(), TOKENS[:32], context=16
    )


def test_only_unmasked_tokens_of_records_count():
    lm, losses = create_tiny_lm(), []
    sequences, masks = [TOKENS[:9], TOKENS[9:]], [np.arange(9) >= 4, np.arange(36) % 3 == 0]
    for ids, mask in zip(sequences, masks, strict=True):
        losses.extend(compute_uncached_token_losses(lm, ids[:16])[mask[1:16]])
    records = [{"input_ids": ids, "loss_mask": mask} for ids, mask in zip(sequences, masks, strict=True)]
    result = jaxkv.evaluate(lm, records, context=16, chunk=4)
    assert (result.tokens, result.loss) == (10, pytest.approx(np.mean(losses), abs=1e-5))
    assert jaxkv.evaluate(lm, records, context=16, max_tokens=20).tokens == 5


def test_test_split_of_directory_is_evaluated(tmp_path):
    (tmp_path / "train.csv").write_text("id,name\n1,Ada\n")
    (tmp_path / "test.csv").write_text("id,name\n2,Grace\n")
    lm = create_tiny_lm(tokenizer=LETTERS)
    assert jaxkv.evaluate(lm, tmp_path, text_field="name") == jaxkv.evaluate(lm, ["Grace"])


@pytest.mark.slow
@pytest.mark.parametrize(("prompt_tokens", "bin_width"), [(0, 2), (5, 2), (13, 1)])
def test_loss_by_position_equals_the_uncached_loss_after_the_prompt(monkeypatch, prompt_tokens, bin_width):
    monkeypatch.setattr(batch_losses, "_MAX_CACHED_TOKENS", 32)
    lm, losses = create_tiny_lm(), np.full((3, 16), np.nan)
    for index, sequence in enumerate(np.split(TOKENS, [16, 32])):  # the last has 13 tokens
        losses[index, 1 : len(sequence)] = compute_uncached_token_losses(lm, sequence)
    result = jaxkv.evaluate(lm, TOKENS, context=16, prompt_tokens=prompt_tokens)
    assert result.loss == pytest.approx(np.nanmean(losses[:, prompt_tokens:]), abs=1e-5)
    assert result.tokens == np.isfinite(losses[:, prompt_tokens:]).sum()
    assert [x.start for x in result.by_position] == list(range(prompt_tokens, 16, bin_width))
    for position_bin in result.by_position:
        expected = losses[:, position_bin.start : position_bin.stop]
        assert position_bin.tokens == np.isfinite(expected).sum()
        assert position_bin.loss == pytest.approx(np.nanmean(expected), abs=1e-5)


def test_prompt_tokens_combines_with_loss_masks():
    lm, mask = create_tiny_lm(), np.arange(16) % 3 == 0
    result = jaxkv.evaluate(lm, [{"input_ids": TOKENS[:16], "loss_mask": mask}], prompt_tokens=5)
    expected = compute_uncached_token_losses(lm, TOKENS[:16])[[5, 8, 11, 14]].mean()
    assert (result.tokens, result.loss) == (4, pytest.approx(expected, abs=1e-5))


def test_the_command_prints_the_summary_and_then_the_loss_by_position(tmp_path, capsys):
    lm, path = create_tiny_lm(tokenizer=LETTERS), tmp_path / "text.txt"
    lm.save(tmp_path / "model")
    path.write_text(LETTERS.decode(TOKENS[:16] % 60))
    main(["eval", "--model", f"{tmp_path}/model", "--data", str(path), "--prompt-tokens", "13"])
    summary, _, header, *rows = capsys.readouterr().out.splitlines()
    losses = compute_uncached_token_losses(lm, TOKENS[:16] % 60)[12:]
    assert summary.endswith("over 3 tokens in sequences of 64, after prompts of 13")
    assert header.split() == ["positions", "tokens", "loss"]
    assert [row.split()[0] for row in rows] == ["13-13", "14-14", "15-15"]
    assert [float(row.split()[2]) for row in rows] == pytest.approx(losses, abs=1e-4)
