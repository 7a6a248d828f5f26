"""The default text for training and calibration. It is package data, so that nothing is downloaded."""

from importlib import resources

from jaxkv.data.tokenizers import CharTokenizer, Tokenizer


def get_encodable_text(tokenizer: Tokenizer | None) -> str:
    """The built-in text, without the characters that are not in `tokenizer`'s vocabulary."""
    if not isinstance(tokenizer, CharTokenizer):
        return get_builtin_text()
    return "".join(filter(set(tokenizer.characters).__contains__, get_builtin_text()))


def get_builtin_text() -> str:
    """The prose of Python's language reference, one paragraph per line. texts/LICENSE has its license.

    Changing it would change the identity of every run on the default data, and quantized caches' statistics.
    """
    return resources.files("jaxkv.data").joinpath("texts/language_reference.txt").read_text("utf-8")
