"""Incremental detokenization: emits only whole characters, and nothing from a stop string on."""

from collections.abc import Sequence

from jaxkv.data.tokenizers import Tokenizer

_REPLACEMENT_CHARACTER = "\ufffd"
_MAX_CONTEXT_TOKENS = 8


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str] = ()) -> None:
        self.is_stopped = False
        self._decode = tokenizer.decode
        self._stop_strings = [string for string in stop if string]
        self._buffered_text = ""  # may be the start of a stop string
        # A token's text can depend on earlier tokens (a leading space), so some are decoded along with it.
        suffixes = (list(prompt[-count:]) for count in range(_MAX_CONTEXT_TOKENS, 0, -1))
        self._context_tokens = next(
            (x for x in suffixes if _REPLACEMENT_CHARACTER not in self._decode(x)), []
        )
        self._pending_tokens: list[int] = []

    def add_token(self, token: int) -> str:
        """The text that `token` makes final."""
        self._pending_tokens.append(token)
        text = self._decode_pending()
        if not text or text.endswith(_REPLACEMENT_CHARACTER):
            return ""
        self._context_tokens, self._pending_tokens = self._pending_tokens, []
        return self._match_stop_strings(text)

    def flush(self) -> str:
        """All text that is still pending or buffered."""
        return (
            "" if self.is_stopped else self._match_stop_strings(self._decode_pending()) + self._buffered_text
        )

    def _decode_pending(self) -> str:
        context_length = len(self._decode(self._context_tokens))
        return self._decode(self._context_tokens + self._pending_tokens)[context_length:]

    def _match_stop_strings(self, text: str) -> str:
        """The text before a stop string, or before a suffix that may start one, which is buffered."""
        text, self._buffered_text = self._buffered_text + text, ""
        if matches := [text.index(string) for string in self._stop_strings if string in text]:
            self.is_stopped = True
            return text[: min(matches)]
        starts = (i for i in range(len(text)) if any(x.startswith(text[i:]) for x in self._stop_strings))
        end = next(starts, len(text))
        self._buffered_text = text[end:]
        return text[:end]
