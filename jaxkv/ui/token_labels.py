"""The text that the web UI shows for a single token."""

import re

from jaxkv.data.tokenizers import ByteTokenizer, HuggingFaceTokenizer, Tokenizer

_BYTE_FALLBACK_PATTERN = re.compile(r"<0x([0-9A-F]{2})>")


def format_token(tokenizer: Tokenizer | None, token: int) -> str:
    r"""A special token's name, or the token's text. A partial character's bytes are escaped, as `\xe2`."""
    if tokenizer is None:
        return str(token)
    for name, special_id in tokenizer.special_ids.items():
        if special_id == token:
            return name
    # SentencePiece drops the leading space of the first token, so the text is that of a second occurrence.
    text = tokenizer.decode([token, token])[len(tokenizer.decode([token])) :]
    if "\ufffd" in tokenizer.decode([token]):
        text = _get_token_bytes(tokenizer, token).decode(errors="backslashreplace")
    if not text:
        return "<separator>" if token == tokenizer.start_id else f"<unused id {token}>"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text.replace("\n", "\u21b5"))


def _get_token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    if isinstance(tokenizer, ByteTokenizer):
        return bytes([token])
    if isinstance(tokenizer, HuggingFaceTokenizer):
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        piece = tokenizer.pretrained.convert_ids_to_tokens(token)
        if match := _BYTE_FALLBACK_PATTERN.fullmatch(piece):
            return bytes.fromhex(match[1])
        byte_values = {char: value for value, char in bytes_to_unicode().items()}  # byte-level BPE's alphabet
        if set(piece) <= byte_values.keys():
            return bytes(byte_values[char] for char in piece)
    return tokenizer.decode([token]).encode()  # the token's text contains U+FFFD itself
