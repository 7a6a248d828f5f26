"""Tokenizes a long text in chunks, with the result of tokenizing it at once."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

_OVERLAP = 64  # in characters

type EncodeTexts = Callable[[list[str]], list[list[int]]]


def encode_continuous_text(encode: EncodeTexts, batches: Iterable[list[str]]) -> Iterator[np.ndarray]:
    """The ids of the concatenated chunks, in about one array per batch.

    The text is split again at token boundaries. Each part is encoded after the end of the previous one, whose
    ids are then removed, since a tokenizer may prepend a space to its input.
    """
    prefix = pending = ""
    for chunks in batches:
        prefixes, texts = [], []
        for chunk in chunks:
            pending += chunk
            if end := _find_token_boundary(encode, pending):
                prefixes.append(prefix)
                texts.append(prefix + pending[:end])
                prefix, pending = pending[end - _OVERLAP : end], pending[end:]
        if texts:
            yield _encode_without_prefixes(encode, texts, prefixes)
    yield _encode_without_prefixes(encode, [prefix + pending], [prefix])


def _find_token_boundary(encode: EncodeTexts, text: str) -> int | None:
    """An index near the end of `text`, such that the text after it changes no token before it."""
    for index in range(len(text) - _OVERLAP, max(_OVERLAP, len(text) - 2 * _OVERLAP), -1):
        before, across = encode([text[index - _OVERLAP : index], text[index - _OVERLAP :]])
        if across[: len(before)] == before:
            return index
    return None


def _encode_without_prefixes(encode: EncodeTexts, texts: list[str], prefixes: list[str]) -> np.ndarray:
    pairs = zip(encode(texts), encode(prefixes), strict=True)
    return np.concatenate([np.array(ids[len(prefix_ids) :], np.int32) for ids, prefix_ids in pairs])
