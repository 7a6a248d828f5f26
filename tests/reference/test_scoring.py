"""Compares `LM.score` with transformers, and the lm-eval adapter with the harness's transformers backend."""

import json
import sys

import numpy as np
import pytest

import jaxkv

pytestmark = pytest.mark.reference

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "In a café in 東京, the history of the printing press began when a goldsmith cast letters in metal. "
ROWS = [
    {"text": "The capital of France is", "choices": ["Paris", "Rome", "a large city"], "answer": 0},
    {"text": "Two and two make ", "choices": ["five", "four"], "answer": 1},
    {"text": STORY * 5, "choices": ["He sold books.", "It rained."], "answer": 0},  # exceeds max_length
    {"text": "Water is", "choices": ["dry", "wet"], "answer": 1},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "no_context": {"output_type": "loglikelihood", "doc_to_text": "", "doc_to_target": "{{text[:40]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["ing"], "max_gen_toks": 8, "do_sample": False, "num_beams": 1},
    },
}


def test_logprobs_match_transformers():
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    lm, tokenizer = jaxkv.load(SMOLLM2, dtype="float32"), AutoTokenizer.from_pretrained(SMOLLM2)
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    messages = [{"role": "user", "content": "Why?"}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    pairs = [  # each pair, and the texts into which it must be split
        ((STORY, "He sold books."), (STORY.rstrip(), " He sold books.")),
        (("", "The capital of France is Paris"), (tokenizer.bos_token, "The capital of France is Paris")),
        ((messages, "Because it is."), (chat, "Because it is.")),
        ((STORY, "It was 1440."), (STORY.rstrip(), " It was 1440.")),
    ]
    scores = lm.score(*zip(*(pair for pair, _ in pairs), strict=True))
    for score, (_, texts) in zip(scores, pairs, strict=True):
        context, continuation = map(tokenizer.encode, texts)
        with torch.no_grad():
            logits = reference(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1]
        expected = logits.double().log_softmax(-1)[range(len(continuation)), continuation].numpy()
        print(f"largest error {np.abs(score.token_logprobs - expected).max():.1e}")
        assert score.tokens == continuation
        np.testing.assert_allclose(score.token_logprobs, expected, rtol=0, atol=1e-4)
        assert score.token_is_greedy == (logits.argmax(-1).numpy() == continuation).tolist()


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A random two-layer Llama with a context of 64 tokens, and SmolLM2's tokenizer and chat template."""
    torch = pytest.importorskip("torch")
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    directory, tokenizer = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained(SMOLLM2)
    shape = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=64, initializer_range=0.3, **shape
    )
    LlamaForCausalLM(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    datasets, directory = pytest.importorskip("datasets"), tmp_path_factory.mktemp("tasks")
    pytest.importorskip("lm_eval")
    (directory / "rows.json").write_text(json.dumps(ROWS))
    files = {"data_files": {"test": str(directory / "rows.json")}, "cache_dir": str(directory / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "text"}
    for name, task in TASKS.items():  # JSON is YAML
        (directory / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield directory


def evaluate_tasks(model, task_directory, names, **options):
    from lm_eval import evaluate
    from lm_eval.tasks import TaskManager

    tasks = TaskManager(include_path=str(task_directory), include_defaults=False).load(names)
    return evaluate(model, tasks, bootstrap_iters=0, **options)


@pytest.mark.parametrize(
    ("names", "is_chat"), [(list(TASKS), False), (["choice", "generation"], True)], ids=["plain", "chat"]
)
def test_tasks_score_as_through_transformers(model_directory, task_directory, names, is_chat):
    from lm_eval.models.huggingface import HFLM

    from jaxkv.evaluation.harness import HarnessLM

    actual, expected = (
        evaluate_tasks(model, task_directory, names, apply_chat_template=is_chat)
        for model in (HarnessLM(model_directory), HFLM(model_directory, device="cpu"))
    )
    for name in names:
        metrics = {key: x for key, x in expected["results"][name].items() if isinstance(x, float)}
        assert metrics
        assert {key: actual["results"][name][key] for key in metrics} == pytest.approx(metrics, rel=1e-4)
        assert len(actual["samples"][name]) == len(ROWS)
        for sample, reference in zip(actual["samples"][name], expected["samples"][name], strict=True):
            assert sample["arguments"] == reference["arguments"]
            if name == "generation":
                assert sample["resps"] == reference["resps"]
            else:
                np.testing.assert_allclose(sample["resps"], reference["resps"], rtol=1e-6, atol=1e-4)


def test_command_passes_load_options(model_directory, task_directory, tmp_path, monkeypatch):
    from lm_eval.models.huggingface import HFLM

    from jaxkv.cli.harness import main

    def run_command(model_arguments):
        tasks = ["--tasks", str(task_directory / "rolling.yaml"), "--output_path", str(tmp_path)]
        monkeypatch.setattr(sys, "argv", ["", "--model", "jaxkv", "--model_args", model_arguments, *tasks])
        main()

    run_command(f"pretrained={model_directory},context=16")
    (path,) = tmp_path.rglob("results*.json")
    actual = json.loads(path.read_text())["results"]["rolling"]["bits_per_byte,none"]
    reference = evaluate_tasks(
        HFLM(model_directory, device="cpu", max_length=16), task_directory, ["rolling"]
    )
    assert actual == pytest.approx(reference["results"]["rolling"]["bits_per_byte,none"], rel=1e-5)
    with pytest.raises(SystemExit, match=r"jaxkv: .*'kv_type'.*kv_dtype"):
        run_command(f"pretrained={model_directory},kv_type=int8")


def test_invalid_requests_are_rejected_by_name(model_directory):
    from lm_eval.api.instance import Instance

    from jaxkv.evaluation.harness import HarnessLM

    model = HarnessLM(model_directory)
    for settings, message in [({"num_beams": 4, "max_gen_toks": 8}, "num_beams"), ({}, "max_length=64")]:
        with pytest.raises(jaxkv.JaxkvError, match=message):
            model.generate_until([Instance("generate_until", {}, ("a", settings), 0)])
    with pytest.raises(jaxkv.JaxkvError, match=r"max_length \(65\)"):
        HarnessLM(model.lm, max_length=65)
