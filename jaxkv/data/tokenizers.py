"""Character-level, byte-level and Hugging Face tokenizers."""

import abc
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from jaxkv.config.validation import Table, parse_table, to_table, validate_fields, validate_value
from jaxkv.data.messages import Message, continues_final_message
from jaxkv.errors import JaxkvError, create_unknown_name_error
from jaxkv.huggingface.hub import import_transformers
from jaxkv.storage.hashing import hash_json

_CodePoint = Annotated[int, Meta(ge=0, le=0x10FFFF)]


class Tokenizer(abc.ABC):
    @property
    @abc.abstractmethod
    def vocab_size(self) -> int: ...

    @property
    @abc.abstractmethod
    def start_id(self) -> int | None:
        """The token that replaces an empty prompt, if there is one."""

    @abc.abstractmethod
    def encode(self, text: str, special: bool = True) -> list[int]:
        """The ids of `text`; with `special`, also the special tokens that the tokenizer adds, such as BOS."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    @abc.abstractmethod
    def save(self, directory: Path) -> Table:
        """Write any tokenizer files into `directory`, and return the table for `load_tokenizer`."""

    @property
    def bos_id(self) -> int | None:
        """The start token if the model expects it at the start of every sequence, and else None."""
        return None

    @property
    def special_ids(self) -> Mapping[str, int]:
        """The ids of the special tokens, which `decode` skips, by their text."""
        return {}

    @property
    def eos_id(self) -> int | None:
        """The tokenizer's own EOS token, which ends a chat model's turn."""
        return None

    def encode_chat(self, messages: Sequence[Message], /, **template_variables: Any) -> list[int]:
        """The prompt for the reply to normalized `messages`, or for the rest of a final assistant message."""
        raise JaxkvError("this model has no chat template: give it a plain prompt")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SymbolTokenizer(Tokenizer):
    """One token per symbol. With `boundary`, the last id is a separator that starts and ends documents."""

    boundary: bool = False

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def start_id(self) -> int | None:
        return self.vocab_size - 1 if self.boundary else None

    def _add_special_tokens(self, ids: list[int], special: bool) -> list[int]:
        return [self.vocab_size - 1, *ids] if special and self.boundary else ids


@dataclasses.dataclass(frozen=True)
class CharTokenizer(_SymbolTokenizer):
    characters: str

    @property
    def vocab_size(self) -> int:
        return len(self.characters) + self.boundary

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {character: index for index, character in enumerate(self.characters)}

    def encode(self, text: str, special: bool = True) -> list[int]:
        if unknown := sorted(set(text) - self._ids.keys()):
            raise JaxkvError(
                f"the model's tokenizer lacks {', '.join(map(repr, unknown[:10]))}: "
                'its vocabulary is the characters of its training text; tokenizer "byte" encodes any text'
            )
        return self._add_special_tokens([self._ids[character] for character in text], special)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.characters[index : index + 1] for index in ids)

    def save(self, directory: Path) -> Table:
        # As code points: TOML readers may normalize line endings inside strings.
        return {"kind": "char", "boundary": self.boundary, "characters": list(map(ord, self.characters))}


@dataclasses.dataclass(frozen=True)
class ByteTokenizer(_SymbolTokenizer):
    @property
    def vocab_size(self) -> int:
        return 256 + self.boundary

    def encode(self, text: str, special: bool = True) -> list[int]:
        return self._add_special_tokens(list(text.encode()), special)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(index for index in ids if index < 256).decode(errors="replace")

    def save(self, directory: Path) -> Table:
        return {"kind": "byte", **to_table(self)}


class HuggingFaceTokenizer(Tokenizer):
    """The tokenizer in a local directory, read by transformers. `pretrained` is transformers' own object."""

    VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
    FILES = (
        "tokenizer*",
        "vocab.*",
        "merges.txt",
        "special_tokens*",
        "added_tokens*",
        "chat_template.*",
        "additional_chat_templates/*.jinja",
    )

    @classmethod
    def has_vocabulary_file(cls, directory: Path) -> bool:
        return any((directory / name).is_file() for name in cls.VOCABULARY_FILES)

    def __init__(self, directory: Path) -> None:
        if not self.has_vocabulary_file(directory):  # transformers would create an empty tokenizer
            raise JaxkvError(f"the tokenizer file {directory / 'tokenizer.json'} is missing")
        auto_tokenizer = import_transformers().AutoTokenizer
        try:
            self.pretrained: Any = auto_tokenizer.from_pretrained(directory, trust_remote_code=False)
            self._backend = self.pretrained.backend_tokenizer
        except Exception as error:  # the tokenizers library raises plain Exceptions
            reason = str(error).strip().partition("\n")[0]
            raise JaxkvError(f"cannot read the tokenizer in {directory}: {reason}") from None

    @property
    def vocab_size(self) -> int:
        return len(self.pretrained)

    @property
    def start_id(self) -> int | None:
        return self.pretrained.bos_token_id

    @property
    def bos_id(self) -> int | None:
        return self.start_id if self.encode("")[:1] == [self.start_id] else None

    @functools.cached_property
    def special_ids(self) -> Mapping[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    @property
    def eos_id(self) -> int | None:
        return self.pretrained.eos_token_id

    def encode(self, text: str, special: bool = True) -> list[int]:
        has_bos = self.pretrained.bos_token and text.startswith(self.pretrained.bos_token)
        return self.pretrained.encode(text, add_special_tokens=special and not has_bos, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=True)

    def encode_chat(self, messages: Sequence[Message], /, **template_variables: Any) -> list[int]:
        if not self.pretrained.chat_template:
            return super().encode_chat(messages)
        if (is_continued := continues_final_message(messages)) and not messages[-1]["content"]:
            messages, is_continued = messages[:-1], False  # the generation prompt starts an empty message
        options = {"add_generation_prompt": not is_continued, "continue_final_message": is_continued}
        try:
            text = self.pretrained.apply_chat_template(
                messages, tokenize=False, **options | template_variables
            )
        except Exception as error:  # a template can raise any exception
            raise JaxkvError(f"the model's chat template rejected these messages: {error}") from None
        return self.encode(text, special=False)

    def save(self, directory: Path) -> Table:
        self.pretrained.save_pretrained(directory)
        return {"kind": "huggingface"}


def get_tokenizer_fingerprint(tokenizer: Tokenizer | None) -> str:
    """Part of a stored run's identity, so a symbol tokenizer's class and field names must not change."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return hash_json(ascii(tokenizer))
    # transformers sets padding and truncation on each call.
    definition = json.loads(tokenizer.pretrained.backend_tokenizer.to_str()) | {"padding": 0, "truncation": 0}
    return hash_json([definition, tokenizer.pretrained.eos_token_id, tokenizer.start_id])


def have_same_vocabulary(first: Tokenizer | None, second: Tokenizer | None) -> bool:
    """Whether the ids that both tokenizers have decode to the same text."""
    if first is None or second is None:
        return False
    ids = range(min(first.vocab_size, second.vocab_size))
    return first.decode(ids) == second.decode(ids)


def get_bos_ids(tokenizer: Tokenizer | None) -> list[int]:
    """The prefix of every sequence: the BOS token, or nothing."""
    return [] if tokenizer is None or tokenizer.bos_id is None else [tokenizer.bos_id]


def load_tokenizer(directory: Path, table: Table) -> Tokenizer:
    """The inverse of `Tokenizer.save`."""
    if not isinstance(table, dict):
        raise JaxkvError(f"[tokenizer] must be a table of settings, not {table!r}")
    options = dict(table)
    kind = options.pop("kind", None)
    if kind == "huggingface":
        return HuggingFaceTokenizer(directory)
    if kind == "byte":
        return parse_table(ByteTokenizer, options, "[tokenizer]")
    if kind == "char":
        code_points = validate_value("characters", options.get("characters"), tuple[_CodePoint, ...])
        return parse_table(
            CharTokenizer, options | {"characters": "".join(map(chr, code_points))}, "[tokenizer]"
        )
    raise create_unknown_name_error("tokenizer kind", kind, ("char", "byte", "huggingface"))
