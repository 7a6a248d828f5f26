import dataclasses
import string

import pytest

from jaxkv.data.tokenizers import CharTokenizer
from jaxkv.engine import conversation
from jaxkv.errors import JaxkvError
from tests.helpers import create_tiny_config, create_tiny_lm, generate_uncached, interrupt_compiled_calls

pytestmark = pytest.mark.slow


class ChatTokenizer(CharTokenizer):
    """Like real templates, it trims the turns, so a reply's tokens can differ from the sampled ones."""

    def encode_chat(self, messages, add_generation_prompt=True):
        return self.encode(
            "".join(f"{m['role'][0]}{m['content'].strip()[:12]}." for m in messages)
            + "a" * add_generation_prompt
        )


TOKENIZER = ChatTokenizer(string.ascii_letters + " .0123456")
TURNS = ["Hello my dear", "And then what", "Why is it so"]


def create_chat_model(**changes):
    options = changes.pop("options", {})
    return create_tiny_lm(create_tiny_config(max_context=320, **changes), TOKENIZER, **options)


@pytest.mark.parametrize(
    "changes",
    [{}, {"window": 8, "global_layers": [1]}, {"options": {"page_size": 4}}],
    ids=["contiguous", "ring", "paged"],
)
def test_turns_equal_the_uncached_model_and_prefill_only_new_tokens(changes):
    lm = create_chat_model(**changes)
    chat, cached = lm.conversation("Be very brief", temperature=0, max_new_tokens=15), 0
    for turn in TURNS:
        reply = chat.send(turn)
        prompt = lm.encode(chat.messages[:-1]).tolist()
        assert reply.tokens == generate_uncached(lm, prompt, 15)
        assert chat.messages[-1] == {"role": "assistant", "content": reply.text}
        assert reply.stats.prefill_tokens <= len(prompt) - 1 - cached
        cached = len(prompt) - 1


def test_a_conversation_that_outgrows_its_cache_keeps_its_contents(monkeypatch):
    monkeypatch.setattr(conversation, "DEFAULT_CAPACITY", 1)
    lm = create_chat_model()
    chat = lm.conversation("Be very brief", temperature=0)
    first = chat.send(TURNS[0], max_new_tokens=5)
    second = chat.send(TURNS[1], max_new_tokens=230)
    assert (first.stats.cache_slots, second.stats.cache_slots) == (256, 320)
    assert second.stats.reused_tokens >= 28
    assert second.tokens[:10] == generate_uncached(lm, lm.encode(chat.messages[:-1]).tolist(), 10)


def test_an_abandoned_turn_leaves_the_history_unchanged():
    chat = create_chat_model().conversation(temperature=0, max_new_tokens=15)
    expected = create_chat_model().conversation(temperature=0, max_new_tokens=15).send(TURNS[1])
    next(chat.stream(TURNS[0]))
    assert chat.messages == []
    assert "".join(chat.stream(TURNS[1])) == expected.text


def test_a_new_turn_cancels_an_overlapping_stream():
    chat = create_chat_model().conversation(temperature=0, max_new_tokens=15)
    first = chat.stream(TURNS[0])
    next(first)
    reply = chat.send(TURNS[1])
    with pytest.raises(JaxkvError, match="another turn"):
        list(first)
    assert [message["content"] for message in chat.messages] == [TURNS[1], reply.text]


def test_a_turn_works_after_an_interrupted_one(monkeypatch):
    chat = create_chat_model().conversation(temperature=0, max_new_tokens=15)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_compiled_calls(patch)
        chat.send(TURNS[0])
    assert chat.send(TURNS[1]) == dataclasses.replace(
        create_chat_model().conversation(temperature=0, max_new_tokens=15).send(TURNS[1]), seed=chat.last.seed
    )


def test_a_full_context_is_reported():
    chat = create_chat_model(options={"context": 24}).conversation()
    reply = chat.send(TURNS[0])
    assert (reply.finish_reason, len(reply.tokens)) == ("length", 9)
    assert "the context is full" in str(reply.stats)
    with pytest.raises(JaxkvError, match="the context is full"):
        chat.send(TURNS[1])
    assert len(chat.messages) == 2
