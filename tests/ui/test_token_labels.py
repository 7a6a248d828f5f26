import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxkv.data.tokenizers import ByteTokenizer, CharTokenizer, HuggingFaceTokenizer
from jaxkv.ui.token_labels import format_token


def list_labels(tokenizer, tokens):
    return [format_token(tokenizer, token) for token in tokens]


def create_tokenizer(directory, pieces, decoder):
    """A tokenizer whose ids are the indices of `pieces`, followed by one special token."""
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.decoder = decoder
    backend.add_special_tokens(["<|im_end|>"])
    backend.save(str(directory / "tokenizer.json"))
    return HuggingFaceTokenizer(directory)


def test_symbol_tokens_show_bytes_control_characters_and_the_separator():
    tokenizer = ByteTokenizer(boundary=True)
    expected = ["<separator>", "a", r"\xc3", r"\xa9", "\u21b5", r"\x00"]
    assert list_labels(tokenizer, tokenizer.encode("a\xe9\n\0")) == expected
    assert list_labels(CharTokenizer("\xe9\ufffd"), range(3)) == ["\xe9", "\ufffd", "<unused id 2>"]
    assert format_token(None, 7) == "7"


@pytest.mark.slow
def test_byte_level_tokens_show_partial_characters_and_special_names(tmp_path):
    ((piece, _),) = pre_tokenizers.ByteLevel(use_regex=False).pre_tokenize_str(" \u20ac")
    tokenizer = create_tokenizer(tmp_path, [piece[:3], piece[3:], piece], decoders.ByteLevel())
    assert list_labels(tokenizer, range(4)) == [r" \xe2\x82", r"\xac", " \u20ac", "<|im_end|>"]


@pytest.mark.slow
def test_sentencepiece_tokens_keep_leading_spaces_and_show_fallback_bytes(tmp_path):
    steps = [
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(left=1),
    ]
    tokenizer = create_tokenizer(tmp_path, ["\u2581the", "\u2581", "re", "<0xE2>"], decoders.Sequence(steps))
    assert list_labels(tokenizer, range(4)) == [" the", " ", "re", r"\xe2"]
