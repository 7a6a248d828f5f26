import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from jaxkv.data.tokenizers import ByteTokenizer
from jaxkv.engine.detokenizer import Detokenizer

# Tokenizers whose tokens are their own text. The second decodes as Llama 2's and Phi-3's do.
LITERAL = types.SimpleNamespace(decode="".join)
SENTENCEPIECE = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
)
PROPERTY_SETTINGS = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def get_text_deltas(tokenizer, tokens, prompt=(), stop=()):
    detokenizer, result = Detokenizer(tokenizer, prompt, stop), []
    for token in tokens:
        result.append(detokenizer.add_token(token))
        if detokenizer.is_stopped:
            break
    return [*result, detokenizer.flush()]


def test_a_character_is_emitted_when_its_last_byte_arrives():
    assert get_text_deltas(ByteTokenizer(), "é日🙂".encode()) == ["", "é", "", "", "日", "", "", "", "🙂", ""]


@PROPERTY_SETTINGS
@given(st.lists(st.sampled_from([b"a", b"\xff", b"\xe6", b"\x97", *map(str.encode, "é日🙂\ufffd")])))
def test_text_deltas_join_to_the_decoded_text_even_for_invalid_utf8(parts):
    data = b"".join(parts)
    assert "".join(get_text_deltas(ByteTokenizer(), data, "日本語".encode())) == data.decode(errors="replace")


@pytest.mark.parametrize(
    ("prompt", "tokens", "text"),
    [
        (["▁Hi"], ["▁there", "▁", "▁you"], " there  you"),
        ([], ["▁there"], "there"),
        (["<0xC3>", "<0xA9>"] * 5, ["<0xE6>", "<0x97>", "<0xA5>", "<0xC3>", "<0xA9>", "▁a"], "日é a"),
    ],
)
def test_a_words_leading_space_and_byte_tokens_are_preserved(prompt, tokens, text):
    assert "".join(get_text_deltas(SENTENCEPIECE, tokens, prompt)) == text


def test_a_word_keeps_its_space_after_a_prompt_that_ends_in_special_tokens():
    skipping = types.SimpleNamespace(decode=lambda tokens: SENTENCEPIECE.decode([t for t in tokens if t]))
    assert "".join(get_text_deltas(skipping, ["", "▁there", "", "▁you"], ["▁Hi", ""])) == " there you"


def test_a_stop_string_prefix_is_buffered_until_it_is_resolved():
    assert get_text_deltas(LITERAL, ["ok E", "N", "D!"], stop=["END"]) == ["ok ", "", "", ""]
    assert get_text_deltas(LITERAL, ["ok E", "N"], stop=["END"]) == ["ok ", "", "EN"]


def test_a_stop_string_in_the_prompt_does_not_count():
    assert "".join(get_text_deltas(LITERAL, ["D", "!"], prompt=["END", "EN"], stop=["END"])) == "D!"


@PROPERTY_SETTINGS
@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_at_the_first_stop_string_to_appear(tokens, stop):
    text = ""
    for token in tokens:
        text += token
        if found := [text.find(string) for string in stop if string in text]:
            text = text[: min(found)]
            break
    assert "".join(get_text_deltas(LITERAL, tokens, stop=stop)) == text
