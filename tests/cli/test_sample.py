import datetime
import io
import json
import string

import pyarrow.parquet
import pytest
import tomli_w

from jaxkv import Settings
from jaxkv.cli import main
from jaxkv.config.files import read_tables
from jaxkv.data.tokenizers import CharTokenizer
from tests.helpers import create_tiny_lm, generate_uncached

TOKENIZER = CharTokenizer(string.ascii_letters + " .\né12345")
GREEDY = ["--temperature", "0", "--max-new-tokens", "6"]


@pytest.fixture(scope="module")
def lm():
    return create_tiny_lm(tokenizer=TOKENIZER)


@pytest.fixture(scope="module")
def model_directory(lm, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    lm.save(path)
    return str(path)


def generate_reference(lm, prompt, token_count=6):
    return TOKENIZER.decode(generate_uncached(lm, TOKENIZER.encode(prompt), token_count))


@pytest.mark.parametrize("flags", [[], ["--no-cache"]])
def test_text_goes_to_stdout_and_statistics_to_stderr(lm, model_directory, capsys, flags):
    main(["sample", "--model", model_directory, "--prompt", "Hello", *GREEDY, *flags])
    out, err = capsys.readouterr()
    assert out == generate_reference(lm, "Hello") + "\n"
    assert err.count("\n") == 1
    assert all(word in err for word in ("decode 6 tokens", "compile", "seed"))
    assert ("prefill 4 tokens" in err) == (not flags)
    assert ("no cache" if flags else "10/64 slots filled") in err


def test_json_has_one_line_per_prompt(lm, model_directory, capsys):
    main(["sample", "--model", model_directory, "--prompt", "a", "--prompt", "b c", "--json", *GREEDY])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    texts = [generate_reference(lm, "a"), generate_reference(lm, "b c")]
    assert lines == [{"text": x, "tokens": TOKENIZER.encode(x), "finish_reason": "length"} for x in texts]


@pytest.mark.parametrize(
    ("name", "content", "second_length"),
    [
        ("prompts.txt", "\ufeffone\r\n\r\nthé two \r\n", 6),
        ("prompts.jsonl", '"one"\n{"prompt": "thé two", "max_new_tokens": 2, "id": 7}', 2),
    ],
)
def test_prompts_file_produces_json_lines(
    lm, model_directory, capsys, tmp_path, name, content, second_length
):
    (tmp_path / name).write_bytes(content.encode())
    main(["sample", "--model", model_directory, "--prompts", str(tmp_path / name), *GREEDY])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["text"] for line in lines] == [
        generate_reference(lm, "one"),
        generate_reference(lm, "thé two", second_length),
    ]
    assert lines[1].get("id") == (7 if name.endswith("jsonl") else None)


def test_parquet_prompts_keep_a_date_id_and_accept_integral_floats(model_directory, tmp_path, capsys):
    record = {"id": datetime.date(2020, 1, 2), "prompt": "a", "max_new_tokens": 2.0, "top_q": 1}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "prompts.parquet")
    main(["sample", "--model", model_directory, "--prompts", str(tmp_path / "prompts.parquet")])
    output, log = capsys.readouterr()
    assert (json.loads(output)["id"], len(json.loads(output)["tokens"])) == ("2020-01-02", 2)
    assert "ignored 'top_q'" in log


@pytest.mark.parametrize(("flags", "expected"), [([], "length"), (["--no-ignore-eos"], "stop")])
def test_saved_ignore_eos_applies_unless_overridden(tmp_path, capsys, flags, expected):
    create_tiny_lm(None, TOKENIZER, Settings(eos_ids=tuple(range(61)), ignore_eos=True)).save(tmp_path)
    main(["sample", "--model", str(tmp_path), "--prompt", "a", "--json", *GREEDY, *flags])
    assert json.loads(capsys.readouterr().out)["finish_reason"] == expected


def test_interactive_chat_keeps_history_until_reset(lm, model_directory, capsys, monkeypatch):
    def encode_chat(self, messages):
        return self.encode(".".join(message["content"] for message in messages) + ".")

    monkeypatch.setattr(CharTokenizer, "encode_chat", encode_chat)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n/reset\nMore\n"))
    main(["sample", "--model", model_directory, "--chat", *GREEDY])
    first_reply = generate_reference(lm, "Hi.")
    later_replies = [generate_reference(lm, prompt) for prompt in (f"Hi.{first_reply}.More.", "More.")]
    assert capsys.readouterr().out == "\n".join([first_reply, *later_replies, ""])


def test_checkpoint_settings_apply_unless_a_flag_overrides_them(lm, tmp_path, capsys):
    lm.save(tmp_path)
    tables = read_tables(tmp_path) | {"generation": {"temperature": 0, "max_new_tokens": 3}}
    (tmp_path / "jaxkv.toml").write_text(tomli_w.dumps(tables), encoding="utf-8")
    command = ["sample", "--model", str(tmp_path), "--prompt", "Hello"]
    main(command)
    assert capsys.readouterr().out == generate_reference(lm, "Hello", 3) + "\n"
    main([*command, "--max-new-tokens", "6"])
    assert capsys.readouterr().out == generate_reference(lm, "Hello") + "\n"


@pytest.mark.slow
def test_trained_model_is_reused(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JAXKV_CACHE", str(tmp_path / "cache"))
    config, data = tmp_path / "small.toml", tmp_path / "my.txt"
    config.write_text("[model]\nnum_layers = 1\nhidden_size = 16\nnum_heads = 2\nmax_context = 16\n")
    data.write_text("abcdefg\n" * 200)
    command = ["sample", "--model", str(config), "--data", str(data), "--steps", "150", *GREEDY]
    main(command)
    assert capsys.readouterr().out == "abcdef\n"
    (weights,) = (tmp_path / "cache/models").glob("*/weights.safetensors")
    modification_time = weights.stat().st_mtime_ns
    main(command)
    assert capsys.readouterr().out == "abcdef\n"
    assert weights.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "./no/such/directory"], "no such model"),
        (["--model", "llama-3.1-8b"], "config with no weights"),
        (["--chat"], "requires a chat model"),
        (["--top-p", "2"], "top_p must be between 0 and 1"),
        (["--kv-dtype", "int3"], "unknown kv_dtype"),
        (["--prompts", "missing.txt"], "missing.txt"),
        (["--model", "MODEL", "--prompt", ""], "no BOS token"),
        (["--model", "MODEL", "--prompt", "a?"], "lacks '?'"),
        (["--model", "MODEL", "--chat"], "no chat template"),
        (["--model", "MODEL", "--data", "my.txt"], "jaxkv train"),
        (["--model", "MODEL", "--steps", "0"], "jaxkv train"),
        (
            ["--model", "MODEL", "--prompt", "a" * 12, "--context", "16", "--max-new-tokens", "10"],
            "capacity of 16",
        ),
    ],
)
def test_invalid_input_exits_with_one_line_message(model_directory, capsys, arguments, message):
    with pytest.raises(SystemExit) as exit_info:
        main(["sample", *(model_directory if argument == "MODEL" else argument for argument in arguments)])
    assert message in exit_info.value.code
    assert "\n" not in exit_info.value.code
    assert capsys.readouterr().out == ""


def test_logprobs_imply_json_and_samples_name_their_prompt(lm, model_directory, capsys):
    main(["sample", "--model", model_directory, "--prompt", "a", "--n", "2", "--logprobs", "2", *GREEDY])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    text = generate_reference(lm, "a")
    assert [(line["prompt_index"], line["text"]) for line in lines] == [(0, text)] * 2
    entries = lines[1]["logprobs"]
    assert "".join(entry["text"] for entry in entries) == text
    assert [x["logprob"] for x in entries] == pytest.approx(lm.score("a", text).token_logprobs, abs=1e-4)
    best, second = entries[0].pop("top")
    assert best == entries[0]
    assert second["logprob"] < best["logprob"]


def test_interactive_chat_rejects_n_before_loading():
    with pytest.raises(SystemExit, match="--n needs --prompt"):
        main(["sample", "--model", "missing", "--chat", "--n", "2"])
