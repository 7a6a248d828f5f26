"""Encodes batches of text and of chat records as arrays of token ids, with their loss masks."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import NamedTuple, cast

import numpy as np

from jaxkv.config.sources import expand_path
from jaxkv.data.chat_records import drop_null_fields, parse_chat_record, parse_token_record
from jaxkv.data.chat_template import ChatEncoder, add_default_template, count_common_prefix
from jaxkv.data.continuous_text import encode_continuous_text
from jaxkv.data.reader import DataBatch, Record
from jaxkv.data.tokenizers import ByteTokenizer, CharTokenizer, HuggingFaceTokenizer, Tokenizer, get_bos_ids
from jaxkv.errors import JaxkvError
from jaxkv.huggingface import hub
from jaxkv.reporting.logs import logger

# A placeholder for the document separator, whose id is unknown until a vocabulary has been fitted.
SEPARATOR = -1
_UNKNOWN_ID = -2


class TokenBatch(NamedTuple):
    """Consecutive tokens of text, or whole chat or tokenized records. One source never yields both kinds.

    A record is a sequence of its own and already has any BOS token. `truncate_records` locates it in `ids`.
    """

    ids: np.ndarray  # may contain SEPARATOR
    loss_mask: np.ndarray | None = None  # for records: whether each of `ids` is a target of the loss
    record_sizes: np.ndarray | None = None  # [records, 2]: the index of the first target, and the length


class BatchTokenizer:
    """With `fit_vocabulary`, unknown characters are added to a `CharTokenizer` instead of rejected."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, fit_vocabulary: bool = False) -> None:
        self.tokenizer, self.vocab_size, self._fit_vocabulary = tokenizer, vocab_size, fit_vocabulary
        self.has_text = self.has_token_arrays = self.has_separators = self.uses_default_template = False
        self.final_ids: set[int] = set()  # the special tokens that end a run of targets, as at a turn's end
        self._chat_encoder: ChatEncoder | None = None
        if isinstance(tokenizer, CharTokenizer):
            self._id_by_code_point = np.full(sys.maxunicode + 1, _UNKNOWN_ID, np.int32)
            self._id_by_code_point[_to_code_points(tokenizer.characters)] = np.arange(
                len(tokenizer.characters)
            )

    def encode_masked(self, batches: Iterable[DataBatch], lines: bool = False) -> Iterator[TokenBatch]:
        """The tokens of one source, with SEPARATOR between documents and, with `lines`, at both ends too."""
        has_text = has_records = False
        for (is_records, is_text, is_documents), group in itertools.groupby(
            (batch for batch in batches if batch.items),
            lambda x: (isinstance(x.items[0], Mapping), isinstance(x.items[0], str), x.is_documents),
        ):
            if has_text if is_records else has_records:
                raise JaxkvError("the data mixes chat or tokenized records with text: use only one kind")
            if is_records:
                has_records = True
                yield from (self._encode_records(cast(list[Record], batch.items)) for batch in group)
            elif is_text and not is_documents and isinstance(self.tokenizer, HuggingFaceTokenizer):
                has_text = self.has_text = True
                yield from map(TokenBatch, self._encode_chunks(cast(list[str], x.items) for x in group))
            else:
                for batch in group:
                    items = self._strip_delimiters(batch) if is_text else batch.items
                    if not items:
                        continue
                    ids, lengths = self._encode_items(cast(list[str] | list[np.ndarray], items))
                    if is_documents:
                        starts = (np.cumsum(lengths) - lengths)[0 if has_text or lines else 1 :]
                        ids = np.insert(ids, starts, SEPARATOR)
                        self.has_separators |= bool(len(starts))
                    has_text = True
                    yield TokenBatch(ids)
        if has_text and lines:
            yield TokenBatch(np.array([SEPARATOR], np.int32))

    def _encode_chunks(self, batches: Iterator[list[str]]) -> Iterator[np.ndarray]:
        first, *rest = next(batches)
        batches = itertools.chain([[first.removeprefix(self._get_bos_text()), *rest]], batches)
        return map(self._validate_ids, encode_continuous_text(self._encode_texts, batches))

    def _strip_delimiters(self, batch: DataBatch) -> list[str]:
        """Documents without their own BOS and EOS tokens, which would duplicate the added ones."""
        texts = cast(list[str], batch.items)
        if not isinstance(self.tokenizer, HuggingFaceTokenizer):
            return texts
        separator = self.tokenizer.pretrained.convert_ids_to_tokens(get_separator_id(self.tokenizer))
        bos_text = self._get_bos_text()
        if separator in self.tokenizer.special_ids:
            texts = [
                x.rstrip().removesuffix(separator) if x.rstrip().endswith(separator) else x for x in texts
            ]
            texts = [text.removeprefix(separator) for text in texts]
        return list(filter(None, (text.removeprefix(bos_text) for text in texts)))

    def _get_bos_text(self) -> str:
        tokenizer = cast(HuggingFaceTokenizer, self.tokenizer)
        return "" if tokenizer.bos_id is None else tokenizer.pretrained.bos_token

    def _encode_records(self, records: list[Record]) -> TokenBatch:
        all_ids, masks, sizes = [], [], []
        special_ids = set(self.tokenizer.special_ids.values()) if self.tokenizer else set()
        for record in records:
            try:
                sequences = list(self._encode_record(drop_null_fields(record)))
            except JaxkvError as error:
                raise JaxkvError(f"{record.location} is not a usable record: {error}") from None
            for ids, loss_mask in sequences or [(np.zeros(0, np.int32), np.zeros(0, bool))]:
                loss_mask[:1] = False  # nothing predicts the first token
                targets = np.flatnonzero(loss_mask)
                first_target, length = (targets[0], targets[-1] + 1) if len(targets) else (0, 0)
                is_final = loss_mask & ~np.append(loss_mask[1:], False)
                self.final_ids |= special_ids.intersection(ids[is_final].tolist())
                all_ids.append(ids[:length])
                masks.append(loss_mask[:length])
                sizes.append((first_target, length))
        return TokenBatch(np.concatenate(all_ids), np.concatenate(masks), np.array(sizes, np.int64))

    def _encode_record(self, record: Mapping[str, object]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and the loss mask of each of the record's sequences."""
        tokenizer = self.tokenizer
        has_template = isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.pretrained.chat_template
        match record:
            case {"input_ids": _}:
                ids, loss_mask = parse_token_record(record)
                yield self._encode_items([ids])[0], loss_mask
            case {"prompt": str(prompt), "completion": str(completion)} if not has_template:
                yield self._encode_completion(prompt, completion)
            case _ if isinstance(tokenizer, HuggingFaceTokenizer):
                if self._chat_encoder is None:
                    if not has_template:
                        self.uses_default_template, tokenizer = True, add_default_template(tokenizer)
                    self.has_text, self._chat_encoder = True, ChatEncoder(tokenizer)
                for ids, loss_mask in self._chat_encoder.encode(parse_chat_record(record)):
                    yield self._validate_ids(ids), loss_mask
            case _:
                raise JaxkvError("a conversation needs a Hugging Face tokenizer: set model or tokenizer")

    def _encode_completion(self, prompt: str, completion: str) -> tuple[np.ndarray, np.ndarray]:
        """Without a template, a record is its prompt, its completion and a separator."""
        if any("\ud800" <= character <= "\udfff" for character in {*prompt, *completion}):
            raise JaxkvError("it is not valid UTF-8 text")
        prefix = [SEPARATOR]
        if isinstance(self.tokenizer, HuggingFaceTokenizer):
            prefix = get_bos_ids(self.tokenizer) or ([] if prompt else prefix)
            prompt = prompt.removeprefix(self._get_bos_text())
            completion = completion.removesuffix(self.tokenizer.pretrained.eos_token or "")
        ids, (prompt_length, _) = self._encode_items([prompt, prompt + completion])
        prompt_ids, ids = ids[:prompt_length], ids[prompt_length:]
        # A token that spans the end of the prompt belongs to the completion.
        first_target = count_common_prefix(prompt_ids.tolist(), ids.tolist())
        ids, self.has_separators = np.concatenate([prefix, ids, [SEPARATOR]]).astype(np.int32), True
        return ids, np.arange(len(ids)) >= len(prefix) + first_target

    def _encode_items(self, items: list[str] | list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The concatenated ids of `items`, and the number of ids of each."""
        tokenizer = self.tokenizer
        is_text = isinstance(items[0], str)
        self.has_text, self.has_token_arrays = self.has_text or is_text, self.has_token_arrays or not is_text
        if self._fit_vocabulary and self.has_text and self.has_token_arrays:
            raise JaxkvError(
                "the data mixes texts and token arrays: set tokenizer to the one that encoded the arrays"
            )
        if not is_text:
            return self._validate_ids(np.concatenate(items)), _get_lengths(items)
        texts = cast(list[str], items)
        if isinstance(tokenizer, CharTokenizer):
            return self._encode_characters(tokenizer, "".join(texts)), _get_lengths(texts)
        if isinstance(tokenizer, ByteTokenizer):
            encoded = [text.encode() for text in texts]
            return np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32), _get_lengths(encoded)
        if isinstance(tokenizer, HuggingFaceTokenizer):
            id_lists = self._encode_texts(texts)
            return self._validate_ids(np.concatenate(id_lists)), _get_lengths(id_lists)
        raise JaxkvError("this model has no tokenizer: give the data as token arrays")

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return cast(HuggingFaceTokenizer, self.tokenizer).pretrained(texts, **options)["input_ids"]

    def _encode_characters(self, tokenizer: CharTokenizer, text: str) -> np.ndarray:
        code_points = _to_code_points(text)
        ids = self._id_by_code_point[code_points]
        if ids.min(initial=0) != _UNKNOWN_ID:
            return ids
        # In order of first appearance, which does not depend on the batch boundaries.
        new_characters = "".join(dict.fromkeys(map(chr, code_points[ids == _UNKNOWN_ID].tolist())))
        if not self._fit_vocabulary:
            tokenizer.encode(new_characters)  # raises the tokenizer's own error
        self._id_by_code_point[_to_code_points(new_characters)] = len(tokenizer.characters) + np.arange(
            len(new_characters)
        )
        self.tokenizer = CharTokenizer(tokenizer.characters + new_characters)
        return self._id_by_code_point[code_points]

    def _validate_ids(self, ids: np.ndarray) -> np.ndarray:
        if (invalid_ids := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            raise JaxkvError(
                f"token id {int(invalid_ids[0])} is out of range: the model's vocab_size is {self.vocab_size}"
            )
        return ids.astype(np.int32)


def limit_tokens(batches: Iterable[TokenBatch], token_count: int) -> Iterator[TokenBatch]:
    """Yield whole batches until they total at least `token_count` ids. The rest is never read."""
    for batch in batches:
        yield batch
        if (token_count := token_count - len(batch.ids)) <= 0:
            return


def truncate_records(record_sizes: np.ndarray, max_length: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The start index and the length of each record that has a target among its first `max_length` tokens.

    Args:
        record_sizes: The concatenated `TokenBatch.record_sizes` of a source.
        name: Of the source, for the log of what was truncated or dropped.
    """
    first_targets, lengths = record_sizes.T
    if not lengths.any():
        raise JaxkvError(f"{name} has no assistant message or unmasked token to compute a loss on")
    is_kept = (lengths > 0) & (first_targets < max_length)
    if not is_kept.any():
        raise JaxkvError(
            f"{name} has only prompts that fill the context: the shortest has "
            f"{first_targets[lengths > 0].min():,} tokens"
        )
    changes = {
        "dropped {} with no assistant message or unmasked token": lengths == 0,
        "dropped {} whose prompt fills the context": first_targets >= max_length,
        "truncated {} to the context": is_kept & (lengths > max_length),
    }
    if notes := [text.format(f"{x.sum():,}") for text, x in changes.items() if x.any()]:
        logger.warning(
            f"{name}: of {len(lengths):,} sequences, {', '.join(notes)}; "
            f"the longest has {lengths.max():,} tokens"
        )
    return (np.cumsum(lengths) - lengths)[is_kept], np.minimum(lengths[is_kept], max_length)


def find_line_starts(ids: np.ndarray, context: int) -> np.ndarray:
    """The start index of each sequence: at each separator, and every `context` tokens within a long line."""
    if ids[0] != SEPARATOR:
        raise JaxkvError("lines applies to text, not to token arrays")
    starts = np.flatnonzero(ids == SEPARATOR)
    line_offsets = np.arange(len(ids)) - np.repeat(starts, np.diff(starts, append=len(ids)))
    return np.flatnonzero(line_offsets % context == 0).astype(np.int64)


def get_separator_id(tokenizer: Tokenizer | None) -> int:
    """The id that replaces SEPARATOR: EOS, or else the start token, or else a newline."""
    assert tokenizer is not None  # only texts have separators
    special_id = tokenizer.pretrained.eos_token_id if isinstance(tokenizer, HuggingFaceTokenizer) else None
    special_id = tokenizer.start_id if special_id is None else special_id
    return tokenizer.encode("\n", special=False)[-1] if special_id is None else special_id


def create_tokenizer(name: str) -> Tokenizer:
    """`"char"` (with an empty vocabulary), `"byte"`, or a Hugging Face tokenizer's directory or Hub id."""
    if name in ("char", "byte"):
        return CharTokenizer("") if name == "char" else ByteTokenizer()
    directory = expand_path(name)
    if not directory.is_dir():
        directory = hub.download_files(name, ["config.json", *HuggingFaceTokenizer.FILES])
    return HuggingFaceTokenizer(directory)


def _to_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _get_lengths(items: Sequence[Sized]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))
