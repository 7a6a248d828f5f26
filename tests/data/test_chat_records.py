"""Records as the trainer sees them. In the expected strings, brackets enclose the targets of the loss."""

import itertools
import json

import numpy as np
import pytest

from jaxkv.config.training import TrainConfig
from jaxkv.data import chat_template
from jaxkv.data.chat_records import parse_chat_record
from jaxkv.data.corpus import read_corpus
from jaxkv.data.tokenizers import CharTokenizer
from jaxkv.errors import JaxkvError
from tests.data.chat_fixtures import PROMPT, SYMBOLS, TEMPLATE, create_record, create_tokenizer

TWO_TURNS = create_record("a", "b", "c", "d")
TOOL = {"type": "function", "function": {"name": "f"}}
TOOL_CALL_MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}], "tool_calls": None},
    {"role": "assistant", "content": None, "tool_calls": [TOOL]},
    {"role": "tool", "content": "b"},
    {"role": "assistant", "content": "c"},
]
TOOL_CALL_TEXT = "<s>f;<user>a<end> <assistant>[f()<end>] <tool>b<end> <assistant>[c<end>]"


def create_sharegpt_turns(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


def format_sequences(dataset):
    indices, texts = np.arange(len(dataset)), []
    tokens, counts = dataset.get_sequences(indices)
    for ids, count, loss_mask in zip(tokens, counts, dataset.get_batch(indices)[1], strict=True):
        assert not loss_mask[count:].any()
        pairs = zip([False, *loss_mask[:count]], ids[: count + 1], strict=True)
        groups = itertools.groupby(pairs, lambda pair: pair[0])
        runs = [(is_target, "".join(SYMBOLS[index] for _, index in group)) for is_target, group in groups]
        texts.append("".join(f"[{text}]" if is_target else text for is_target, text in runs))
    return texts


@pytest.fixture
def read_records(tmp_path):
    def read_records(data, template=TEMPLATE, context=64):
        tokenizer = create_tokenizer(tmp_path / "tokenizer", template)
        return read_corpus(data, data, TrainConfig(context=context), tokenizer, len(SYMBOLS))

    return read_records


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (TWO_TURNS, "<s><user>a<end> <assistant>[b<end>] <user>c<end> <assistant>[d<end>]"),
        (create_record("a", "b", "unanswered"), "<s><user>a<end> <assistant>[b<end>]"),
        ({"messages": json.dumps(create_record("a", "")["messages"])}, "<s><user>a<end> <assistant>[<end>]"),
        (
            create_record("a", "b", chat_template_kwargs={"style": "x"}),
            "<s>x<user>a<end> <assistant>[b<end>]",
        ),
        ({"messages": TOOL_CALL_MESSAGES, "tools": [TOOL]}, TOOL_CALL_TEXT),
        (
            {
                "conversations": create_sharegpt_turns(
                    ("human", "a"), ("function_call", '{"name": "f"}'), ("observation", "b"), ("gpt", "c")
                ),
                "tools": json.dumps([TOOL]),
            },
            TOOL_CALL_TEXT,
        ),
        ({"prompt": "a", "completion": "b", "messages": None}, "<s><user>a<end> <assistant>[b<end>]"),
        (
            {"prompt": TWO_TURNS["messages"][:3], "completion": TWO_TURNS["messages"][3:]},
            "<s><user>a<end> <assistant>b<end> <user>c<end> <assistant>[d<end>]",
        ),
        (
            {"messages": [x | {"weight": int(x["content"] != "b")} for x in TWO_TURNS["messages"]]},
            "<s><user>a<end> <assistant>b<end> <user>c<end> <assistant>[d<end>]",
        ),
        (
            {"instruction": "a", "input": "b", "output": "c", "system": "s"},
            "<s><system>s<end> <user>a\n\nb<end> <assistant>[c<end>]",
        ),
        ({"input_ids": [7, 8, 9]}, "a[bc]"),
        ({"input_ids": [7, 8, 9, 10], "labels": [7, -100, 9, -100]}, "ab[c]"),
        ({"input_ids": np.array([7, 8, 9, 10]), "loss_mask": np.array([0, 1, 0, 1], bool)}, "a[b]c[d]"),
        ({"input_ids": [1, 7, 8, 1], "attention_mask": [0, 1, 1, 0]}, "a[b]"),
    ],
)
def test_loss_is_on_replies_and_unmasked_tokens(read_records, record, expected):
    assert format_sequences(read_records([record]).train) == [expected]


@pytest.mark.parametrize(
    ("body", "expected", "stop_token"),
    [
        pytest.param(
            "<{{ m.role }}>{{ 'T' if loop.last and m.role == 'assistant' }}{{ m.content }}<end>{% endfor %}",
            [
                "<user>a<end><assistant>[Tb<end>]",
                "<user>a<end><assistant>b<end><user>c<end><assistant>[Td<end>]",
            ],
            "<end>",
            id="reasoning only in the last turn",
        ),
        pytest.param(
            "<{{ m.role }}>{{ 'S' if loop.last and m.role == 'user' }}{{ m.content }}<end>{% endfor %}",
            [
                "<user>Sa<end><assistant>[b<end>]",
                "<user>a<end><assistant>b<end><user>Sc<end><assistant>[d<end>]",
            ],
            "<end>",
            id="system message in the last user turn",
        ),
        pytest.param(
            "<{{ m.role }}>{{ m.content }}<end>{% endfor %}{{ eos_token if not add_generation_prompt }}",
            ["<user>a<end><assistant>[b<end>]<user>c<end><assistant>[d<end>]"],
            "<end>",
            id="EOS after the last turn",
        ),
        pytest.param(
            "<{{ m.role }}>{{ m.content }}{% endfor %}",
            ["<user>a<assistant>[b<user>]c<assistant>[d<user>]"],
            "<user>",
            id="the next turn's token ends a reply",
        ),
        pytest.param(
            "{{ '<assistant>' if m.role == 'assistant' else strftime_now('%Y:') }}"
            "{{ m.content }} {% endfor %}",
            ["2024:a <assistant>[b</s>]", "2024:a <assistant>b 2024:c <assistant>[d</s>]"],
            "</s>",
            id="a date and no end token",
        ),
    ],
)
def test_each_reply_follows_its_generation_prompt(read_records, body, expected, stop_token):
    corpus = read_records([TWO_TURNS], "{% for m in messages %}" + body + PROMPT)
    assert format_sequences(corpus.train) == expected
    assert corpus.stop_ids == (SYMBOLS.index(stop_token),)


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "{{ loop.index }}",
        "{{ 'T' if loop.last }}",
        "{{ 'S' if loop.index == 9 }}",
        "{{ 'L' if loop.length > 9 }}",
        "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}",
    ],
)
def test_long_conversation_equals_rendering_each_history(read_records, monkeypatch, prefix):
    record = create_record(*"abcdefghijklmnopqrst")
    record["messages"][5]["weight"] = 0
    record["messages"][8:8] = TOOL_CALL_MESSAGES
    template = TEMPLATE.replace("<{{ m.role }}>", "<{{ m.role }}>" + prefix)
    actual = format_sequences(read_records([record], template, context=256).train)
    monkeypatch.setattr(chat_template, "_MIN_LOCAL_REPLIES", 1000)
    assert actual == format_sequences(read_records([record], template, context=256).train)


def test_rendered_messages_grow_linearly_with_turns(tmp_path, monkeypatch):
    encoder, message_counts = chat_template.ChatEncoder(create_tokenizer(tmp_path)), []
    render = encoder._render
    monkeypatch.setattr(
        encoder, "_render", lambda x, *a, **k: message_counts.append(len(x)) or render(x, *a, **k)
    )
    ((_, loss_mask),) = encoder.encode(parse_chat_record(create_record(*"ab" * 200)))
    assert loss_mask.sum() == 2 * 200 and sum(message_counts) < 12 * 200


def test_tokenizer_without_template_gets_one_only_for_conversations(read_records):
    corpus = read_records([{"prompt": "a", "completion": "b"}], template=None)
    assert format_sequences(corpus.train) == ["<s>a[b</s>]"] and corpus.stop_ids == (1,)
    assert corpus.tokenizer.pretrained.chat_template is None
    corpus = read_records([create_record("a", "b")], template=None)
    assert format_sequences(corpus.train) == ["<s>User:\na\n\nAssistant:\n[b</s>]"]
    prompt_ids = corpus.tokenizer.encode_chat(create_record("a")["messages"])
    assert "".join(SYMBOLS[index] for index in prompt_ids) == "<s>User:\na\n\nAssistant:\n"


def test_character_tokenizer_is_fitted_to_completions_and_rejects_conversations():
    records, train = [{"prompt": "ab", "completion": "c"}], TrainConfig(context=5)
    corpus = read_corpus(records, records, train, CharTokenizer(""), 256)
    tokens, loss_mask = corpus.train.get_batch(np.arange(1))
    assert tokens[0, :5].tolist() == [3, 0, 1, 2, 3] and loss_mask.tolist() == [[0, 0, 1, 1, 0]]
    with pytest.raises(JaxkvError, match="needs a Hugging Face tokenizer"):
        read_corpus([TWO_TURNS], None, train, CharTokenizer(""), 256)


def test_truncated_and_dropped_records_are_logged_when_cached_too(read_records, tmp_path, caplog):
    records = [
        create_record("a", "bcd"),
        create_record("a", "b"),
        create_record("abc", "d"),
        create_record("a"),
    ]
    (path := tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, records)))
    for _ in range(2):
        caplog.clear()
        assert format_sequences(read_records(path, context=7).train) == [
            "<s><user>a<end> <assistant>[bc]",
            "<s><user>a<end> <assistant>[b<end>]",
        ]
        for note in ("read 4 chat", "dropped 1 with no assistant", "dropped 1 whose prompt", "truncated 1"):
            assert note in caplog.text
    assert format_sequences(read_records(path, "x" + TEMPLATE).train)[0].startswith("x<s>")


@pytest.mark.parametrize(
    ("records", "template", "message"),
    [
        ([TWO_TURNS, {"messages": [{"content": "a"}]}], TEMPLATE, 'item 2 .* needs a "role"'),
        ([{"messages": "hello"}], TEMPLATE, "not valid JSON"),
        ([{"messages": 5}], TEMPLATE, "must be a list"),
        ([{"prompt": "a", "completion": None}], TEMPLATE, "is null"),
        ([create_record("a", "\ud800")], TEMPLATE, "surrogates"),
        ([create_record("a")], TEMPLATE, "no assistant message"),
        ([create_record("a" * 80, "b")], TEMPLATE, "the shortest has 85 tokens"),
        ([TWO_TURNS, "text"], TEMPLATE, "mixes chat"),
        ([TWO_TURNS], "{{ raise_exception('no thanks') }}", "chat template rejected .* no thanks"),
        ([TWO_TURNS], TEMPLATE + "{{ '<think>' if add_generation_prompt }}", "opens <think>"),
        (
            [TWO_TURNS],
            TEMPLATE.replace("m.content", "m.content | replace('b', '')"),
            "omits .*'b' in message 2",
        ),
        ([{"messages": TOOL_CALL_MESSAGES}], TEMPLATE.replace("m.tool_calls", "[]"), "omits .*'f'"),
        ([{"input_ids": [7, 8, 9], "labels": [8, 9, -100]}], TEMPLATE, "do not shift labels"),
        ([{"input_ids": [7, 8], "loss_mask": [1]}], TEMPLATE, "loss_mask has 1 values"),
        ([{"input_ids": [7, 8], "loss_mask": [1, 2]}], TEMPLATE, "0 or 1"),
        ([{"input_ids": [7, [8]]}], TEMPLATE, "flat list of integers"),
        ([{"input_ids": [7, 999]}], TEMPLATE, "token id 999 is out of range"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_invalid_record_error_names_the_cause(read_records, records, template, message):
    with pytest.raises(JaxkvError, match=message):
        read_records(records, template)
