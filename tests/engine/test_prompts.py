"""Chat prompts, through a SentencePiece-style tokenizer and a template with tools."""

import numpy as np
import pytest

from jaxkv import JaxkvError
from jaxkv.data.tokenizers import HuggingFaceTokenizer
from jaxkv.huggingface.hub import import_transformers
from tests.helpers import create_bigram_lm

PIECES = ["<unk>", "<s>", "</s>", "▁", *"abcdefghijklmnopqrstuvwxyz:", "▁a"]
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.role + ': ' + message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}{% endfor %}"
    "{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking is false %}x{% endif %}{% endif %}"
)
USER = {"role": "user", "content": "hi"}
TOOL = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    """Samples "▁a" after any token, but EOS after "x". Its config has no EOS id."""
    directory, vocabulary = tmp_path_factory.mktemp("tokenizer"), {x: i for i, x in enumerate(PIECES)}
    tokenizer = import_transformers().LlamaTokenizer(
        vocab=vocabulary, merges=[("▁", "a")], add_bos_token=True
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(directory)
    logits = np.zeros((len(PIECES), len(PIECES)))
    logits[:, vocabulary["▁a"]], logits[vocabulary["x"], vocabulary["</s>"]] = 100, 200
    return create_bigram_lm(logits, HuggingFaceTokenizer(directory))


@pytest.mark.parametrize(
    ("messages", "options", "text"),
    [
        ([USER], {"tools": [TOOL]}, "clock user: hi</s>assistant:"),
        ([USER], {"chat_template_kwargs": {"enable_thinking": False}}, "user: hi</s>assistant:x"),
        (
            [{"role": "user", "content": [{"type": "text", "text": x} for x in "hi"]}],
            {},
            "user: hi</s>assistant:",
        ),
        ([USER, {"role": "assistant", "content": "so"}], {}, "user: hi</s>assistant: so"),
        ([USER, {"role": "assistant", "content": ""}], {}, "user: hi</s>assistant:"),
        (
            [
                {"role": "assistant", "content": None, "tool_calls": [TOOL]},
                {"role": "tool", "content": "ten"},
            ],
            {},
            "assistant: clock</s>tool: ten</s>assistant:",
        ),
    ],
)
def test_messages_are_rendered_by_the_template(lm, messages, options, text):
    expected = lm.tokenizer.pretrained.encode(f"<s>{text}", add_special_tokens=False)
    assert lm.encode(messages, **options).tolist() == expected
    assert lm.encode(f"<s>{text}").tolist() == expected  # a rendered prompt gets no second BOS token


def test_a_reply_has_no_leading_space_but_a_continuation_does(lm):
    assert lm.generate([USER], max_new_tokens=2).text == "a a"
    assert lm.conversation(max_new_tokens=2).send("hi").text == "a a"
    assert lm.generate([USER, {"role": "assistant", "content": "so"}], max_new_tokens=2).text == " a a"
    assert lm.generate("hi", max_new_tokens=2).text == " a a"


def test_a_chat_stops_on_the_tokenizers_eos_token(lm):
    options = {"chat_template_kwargs": {"enable_thinking": False}, "max_new_tokens": 2}
    assert lm.generate("hi", chat=True, **options).finish_reason == "stop"
    assert lm.conversation(**options).send("hi").finish_reason == "stop"
    assert lm.generate([{"prompt": [USER], **options}])[0].finish_reason == "stop"
    assert lm.generate("hi", chat=True, eos_ids=(), **options).finish_reason == "length"
    assert lm.generate("x", max_new_tokens=2).finish_reason == "length"


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"role": "user", "content": [{"type": "image_url"}]}, "a content part must be"),
        ({"role": "user", "content": 5}, 'needs a "content"'),
        ({"role": "user", "content": "a", "tool_calls": 5}, "chat template rejected"),
    ],
)
def test_invalid_message_error_names_the_cause(lm, message, error):
    with pytest.raises(JaxkvError, match=error):
        lm.encode([message])
