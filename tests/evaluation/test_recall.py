import json
import re
import string
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import jaxkv
from jaxkv.cli import main
from jaxkv.data.builtin_text import get_builtin_text
from jaxkv.data.tokenizers import ByteTokenizer, CharTokenizer
from jaxkv.errors import JaxkvError
from tests.helpers import compute_uncached_logits, create_tiny_config, create_tiny_lm

LETTERS = CharTokenizer(string.ascii_letters + " \n")


def create_lookup_lm(tokenizer=None, window=2**20):
    """An `LM` whose `score` predicts by string search in the context's last `window` tokens.

    A token is greedy if it follows the longest suffix of the continuation so far that occurs there.
    """

    def score_continuations(context, continuations):
        text, scores = "".join(map(chr, context[-window:])), []
        for ids in continuations:
            continuation, flags = "".join(map(chr, ids)), [False]
            for end in range(1, len(ids)):
                suffixes = (continuation[start:end] for start in range(end))
                suffix = next((x for x in suffixes if x in text[:-1]), None)
                flags.append(
                    suffix is not None and text[text.index(suffix) + len(suffix)] == continuation[end]
                )
            scores.append(SimpleNamespace(token_is_greedy=flags, token_logprobs=[-1.0] * len(ids)))
        return scores

    lm = create_tiny_lm(create_tiny_config(vocab_size=256, max_context=1024), tokenizer)
    lm.score = mock.Mock(side_effect=score_continuations)
    return lm


@pytest.mark.parametrize("tokenizer", [ByteTokenizer(), LETTERS])
def test_exact_lookup_answers_every_question_of_every_task_and_length(tokenizer):
    lm = create_lookup_lm(tokenizer)
    result = jaxkv.evaluate_recall(lm, [256, 1024], samples=5)
    assert result.accuracy == 1
    assert {task: len(x.outcomes) for task, x in result.by_task.items()} == {
        "needle": 10,
        "multi-key": 125,
        "copy": 125,
    }
    assert [len(x.outcomes) for x in result.by_context.values()] == [55, 205]
    lengths = [len(call.args[0]) + max(map(len, call.args[1])) for call in lm.score.call_args_list]
    assert lengths == ([256] * 5 + [1024] * 5) * 3
    assert list(result.by_task["needle"].by_depth) == [0, 0.2, 0.4, 0.6, 0.8]


def test_accuracy_by_depth_shows_a_sliding_window():
    result = jaxkv.evaluate_recall(create_lookup_lm(ByteTokenizer(), window=500), samples=5)
    for task_result in result.by_task.values():
        accuracies = {depth: x.accuracy for depth, x in task_result.by_depth.items()}
        assert [accuracies[depth] for depth in (0, 0.2, 0.6, 0.8)] == [0, 0, 1, 1]
    header, *rows = (line.split() for line in str(result).splitlines())
    assert header[-5:] == ["0-20%", "20-40%", "40-60%", "60-80%", "80-100%"]
    assert [row[0] for row in rows] == ["needle", "multi-key", "copy", "all"]
    assert rows[-1][1:4] == ["1024", "205", f"{result.accuracy:.3f}"]
    assert rows[-1][5:7] + rows[-1][8:] == ["0.00", "0.00", "1.00", "1.00"]


def test_a_sample_depends_only_on_its_seed_task_length_and_index():
    lm = create_lookup_lm(ByteTokenizer())
    full = jaxkv.evaluate_recall(lm, [128, 256], samples=3, questions=2).by_task["copy"].by_context[256]
    subset, reseeded = (
        jaxkv.evaluate_recall(lm, 256, tasks="copy", samples=2, questions=2, seed=seed) for seed in (0, 1)
    )
    assert subset.outcomes == full.outcomes[:4]
    with pytest.raises(JaxkvError, match="needs the same questions"):
        subset.compute_difference(reseeded)


def test_difference_is_paired_by_question():
    full, windowed = (
        jaxkv.evaluate_recall(create_lookup_lm(ByteTokenizer(), x), tasks="multi-key", samples=3)
        for x in (1024, 500)
    )
    assert windowed.compute_difference(full).mean == pytest.approx(windowed.accuracy - 1)
    assert windowed.compute_difference(windowed) == (0, 0)


def test_filler_is_the_data_or_the_builtin_text_after_its_first_fifth():
    lm, text = create_lookup_lm(ByteTokenizer()), get_builtin_text()
    jaxkv.evaluate_recall(lm, tasks="copy", samples=30, questions=1)
    assert all(bytes(x.args[0]) in text[len(text) // 5 :].encode() for x in lm.score.call_args_list)
    jaxkv.evaluate_recall(lm, 128, tasks="needle", samples=1, data=["#" * 200])
    assert re.fullmatch(rb"#*\n[a-z]+=\d{5}\n#*", bytes(lm.score.call_args.args[0]))


def test_model_without_tokenizer_gets_the_associative_task():
    lm = create_lookup_lm()
    result = jaxkv.evaluate_recall(lm, 48, samples=2)
    assert (list(result.by_task), len(result.outcomes), result.accuracy) == (["associative"], 24, 1)
    context, questions = lm.score.call_args.args
    assert np.reshape(context, (12, 2)).tolist() == [question[-2:] for question in questions]
    assert sorted(len(context + question) for question in questions) == list(range(26, 49, 2))


def test_sequence_copy_asks_for_each_token_after_those_before_it():
    lm = create_lookup_lm()
    assert len(jaxkv.evaluate_recall(lm, 16, tasks="sequence-copy", samples=1).outcomes) == 8
    context, questions = lm.score.call_args.args
    assert questions == [context[: index + 1] for index in range(8)]


def test_outcomes_equal_those_of_the_uncached_model():
    lm = create_tiny_lm(tokenizer=LETTERS)
    with mock.patch.object(lm, "score", wraps=lm.score) as score:
        result = jaxkv.evaluate_recall(lm, tasks="multi-key", samples=1)
    context, continuations = score.call_args.args
    for outcome, ids in zip(result.outcomes, continuations, strict=True):
        logits = compute_uncached_logits(lm.config, lm.variables, context + ids)[-6:-1]
        logprobs = logits[range(5), ids[-5:]] - np.logaddexp.reduce(logits, -1)
        assert outcome.logprob == pytest.approx(logprobs.sum(), abs=1e-4)
        assert outcome.is_correct == (logits.argmax(-1).tolist() == ids[-5:])


@pytest.mark.slow
def test_the_command_prints_json_that_restores_the_result(tmp_path, capsys):
    lm = create_tiny_lm(tokenizer=LETTERS)
    lm.save(tmp_path / "model")
    main(
        [
            "eval",
            "--model",
            f"{tmp_path}/model",
            "--task",
            "recall",
            "--context",
            "63,64",
            "--samples",
            "1",
            "--json",
        ]
    )
    printed, expected = json.loads(capsys.readouterr().out), jaxkv.evaluate_recall(lm, [63, 64], samples=1)
    assert jaxkv.RecallEvaluation.from_dict(printed) == expected
    assert printed["by_context"]["64"]["questions"] == 5


@pytest.mark.parametrize(
    ("tokenizer", "options", "message"),
    [
        (LETTERS, {"context": [64, 1025]}, "exceeds the model's limit of 1024"),
        (LETTERS, {"context": []}, "context must not be empty"),
        (LETTERS, {"tasks": "multikey"}, "did you mean 'multi-key'"),
        (LETTERS, {"samples": 0}, "samples must be between"),
        (LETTERS, {"context": 128, "questions": 20}, "multi-key task at context 128: it needs .* tokens"),
        (LETTERS, {"questions": 500}, "exceeds the number of keys"),
        (LETTERS, {"data": ["abc"]}, "tokens of filler, and has 3"),
        (LETTERS, {"data": ["ab" * 1000]}, "copy task .* unique spans"),
        (CharTokenizer(string.ascii_letters), {}, r"needle task .* lacks '\\n', ' '"),
        (None, {"tasks": "needle"}, "has no tokenizer"),
        (None, {"context": 1024}, "twice vocab_size"),
        (None, {"context": 48, "questions": 13}, "exceeds the number of pairs"),
        (None, {"data": [[1, 2]]}, "data does not apply"),
    ],
)
def test_invalid_input_is_rejected_before_scoring(tokenizer, options, message):
    lm = create_lookup_lm(tokenizer)
    with pytest.raises(JaxkvError, match=message):
        jaxkv.evaluate_recall(lm, **options)
    lm.score.assert_not_called()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task recal", "did you mean 'recall'"),
        ("--task loss copy", "cannot be combined"),
        ("--task recall --prompt-tokens 4", "--prompt-tokens does not apply to --task recall"),
        ("--data d --seed 1", "--seed does not apply to --task loss"),
        ("--data d --context 8,16", "context must be a whole number"),
    ],
)
def test_the_command_rejects_flags_of_another_task(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["eval", "--model", "m", *flags.split()])
