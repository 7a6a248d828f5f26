"""Converts a jaxkv tokenizer to a transformers tokenizer, and saves it for transformers 4 and 5."""

import importlib
import json
import typing
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from jaxkv.config.files import read_json
from jaxkv.data.tokenizers import CharTokenizer, HuggingFaceTokenizer, Tokenizer
from jaxkv.huggingface.hub import import_transformers

if typing.TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DOCUMENT_SEPARATOR = "<|endoftext|>"


def to_pretrained_tokenizer(tokenizer: Tokenizer) -> "PreTrainedTokenizerBase":
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.pretrained
    transformers = import_transformers()
    if isinstance(tokenizer, CharTokenizer):
        backend = _create_symbol_tokenizer(list(tokenizer.characters))
        backend.decoder = decoders.Fuse()
    else:
        byte_symbols = importlib.import_module("transformers.convert_slow_tokenizer").bytes_to_unicode()
        backend = _create_symbol_tokenizer([byte_symbols[byte] for byte in range(256)])
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
    special_tokens = {}
    if tokenizer.start_id is not None:
        backend.add_special_tokens([_DOCUMENT_SEPARATOR])
        bos = _DOCUMENT_SEPARATOR, tokenizer.start_id
        backend.post_processor = processors.TemplateProcessing(
            f"{_DOCUMENT_SEPARATOR} $A", special_tokens=[bos]
        )
        special_tokens = {"bos_token": _DOCUMENT_SEPARATOR, "eos_token": _DOCUMENT_SEPARATOR}
    # As in jaxkv, a literal "<|endoftext|>" in the input is encoded as ordinary text.
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, split_special_tokens=True, **special_tokens
    )


def save_portable_tokenizer(tokenizer: "PreTrainedTokenizerBase", directory: Path) -> None:
    """`save_pretrained`, with a tokenizer_config.json that transformers 4 reads as version 5 does."""
    tokenizer.save_pretrained(directory)
    path = directory / "tokenizer_config.json"
    config = read_json(path) | {
        # Version 4 has no TokenizersBackend, and its model-specific classes override tokenizer.json.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 requires a dict under this name
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _create_symbol_tokenizer(symbols: list[str]) -> tokenizers.Tokenizer:
    # BPE with no merges. `unk_token` has no id, so an unknown symbol raises instead of being dropped.
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    return tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token="<unknown character>"))
