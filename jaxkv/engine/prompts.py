"""Validates prompts, and encodes them as token ids."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
from jax import Array

from jaxkv.config.validation import Table
from jaxkv.data.messages import Message, normalize_messages
from jaxkv.data.tokenizers import Tokenizer
from jaxkv.errors import ContextLengthError, JaxkvError

# Text, token ids, or the messages of a chat.
type Prompt = str | Sequence[int] | Sequence[Message] | np.ndarray | Array
type Continuation = str | Sequence[int] | np.ndarray | Array
# JSON schemas, or functions with annotations and docstrings, from which transformers derives them.
type Tools = Sequence[Mapping[str, object] | Callable[..., object]]

_MIN_CHECKED_CHARACTERS = 2**18


class PromptKwargs(TypedDict, total=False):
    """How a prompt goes through the chat template."""

    chat: bool
    tools: Tools | None
    chat_template_kwargs: Mapping[str, object] | None


def is_batch(prompts: Any) -> bool:
    """Whether `prompts` is several prompts, rather than one made of token ids or messages."""
    if isinstance(prompts, str | Mapping) or not is_indexable(prompts):
        return False
    if len(prompts) == 0:
        return isinstance(prompts, list | tuple)
    first = next(iter(prompts))
    return "role" not in first if isinstance(first, Mapping) else is_indexable(first)


def is_indexable(value: object) -> bool:
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and getattr(value, "ndim", 1) > 0


def get_chat_messages(prompt: Any, chat: bool) -> list[Table] | None:
    """The normalized messages of an unvalidated `Prompt`, if it is a chat."""
    if not is_indexable(prompt) or isinstance(prompt, bytes | Mapping):
        raise JaxkvError(f"a prompt is text, token ids or chat messages, not {prompt!r:.200}")
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if chat else None
    return normalize_messages(prompt) if len(prompt) and isinstance(prompt[0], Mapping) else None


def encode_prompt(
    prompt: Any,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    max_tokens: int | None = None,
    **options: Unpack[PromptKwargs],
) -> np.ndarray:
    """The token ids of an unvalidated `Prompt`. A text far above `max_tokens` is rejected early."""
    return parse_prompt(prompt, tokenizer, vocab_size, max_tokens, options)[0]


def parse_prompt(
    prompt: Any, tokenizer: Tokenizer | None, vocab_size: int, max_tokens: int | None, options: PromptKwargs
) -> tuple[np.ndarray, list[Table] | None]:
    """The result of `encode_prompt`, and the normalized messages if the prompt is a chat."""
    messages = get_chat_messages(prompt, bool(options.get("chat")))
    variables = _get_template_variables(options)
    if variables and not messages:
        raise JaxkvError("tools and chat_template_kwargs need chat messages, or chat=True")
    if messages or isinstance(prompt, str):
        if tokenizer is None:
            raise JaxkvError("this model has no tokenizer: give the prompt as token ids")
        _check_text("".join(x["content"] for x in messages) if messages else prompt, tokenizer, max_tokens)
        prompt = tokenizer.encode_chat(messages, **variables) if messages else tokenizer.encode(prompt)
    if not len(prompt):
        if tokenizer is None or tokenizer.start_id is None:
            raise JaxkvError("the prompt is empty, and this model has no BOS token: give it some text")
        prompt = [tokenizer.start_id]
    return validate_ids(prompt, vocab_size), messages


def encode_history(
    messages: Any, tokenizer: Tokenizer | None, vocab_size: int, max_tokens: int, options: PromptKwargs
) -> np.ndarray:
    """As `encode_prompt` for a chat, without the generation prompt, which a further message replaces."""
    variables = _get_template_variables(options) | {"add_generation_prompt": False}
    return encode_prompt(messages, tokenizer, vocab_size, max_tokens, chat_template_kwargs=variables)


def encode_pair(
    context: Any,
    continuation: Any,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    max_tokens: int,
    **options: Unpack[PromptKwargs],
) -> tuple[np.ndarray, np.ndarray]:
    """The token ids of an unvalidated `Prompt` and `Continuation`.

    Two texts are split as lm-evaluation-harness splits them: the context's trailing whitespace moves to the
    continuation, whose tokens are those of the joined text after as many as the context has.
    """
    if not is_indexable(continuation) or isinstance(continuation, bytes | Mapping):
        raise JaxkvError(f"a continuation is text or token ids, not {continuation!r:.200}")
    if not len(continuation):
        raise JaxkvError("the continuation is empty")
    if not isinstance(continuation, str):
        context_ids = encode_prompt(context, tokenizer, vocab_size, max_tokens, **options)
        return context_ids, validate_ids(continuation, vocab_size)
    if tokenizer is None:
        raise JaxkvError("this model has no tokenizer: give the continuation as token ids")
    _check_text(continuation, tokenizer, max_tokens)
    is_text = isinstance(context, str) and not options.get("chat")
    if is_text and (context.strip() or tokenizer.start_id is not None):
        context, continuation = context.rstrip(), context[len(context.rstrip()) :] + continuation
    context_ids = encode_prompt(context, tokenizer, vocab_size, max_tokens, **options)
    if is_text and context:
        ids = encode_prompt(context + continuation, tokenizer, vocab_size, max_tokens)[len(context_ids) :]
    else:
        ids = np.array(tokenizer.encode(continuation, special=False), int)
        if is_text and ids[:1].tolist() == [tokenizer.start_id]:  # the context is that token already
            ids = ids[1:]
    if not len(ids):
        raise JaxkvError(
            f"the continuation {continuation!r:.200} adds no token to the context: give token ids"
        )
    return context_ids, validate_ids(ids, vocab_size)


def validate_ids(tokens: Any, vocab_size: int) -> np.ndarray:
    if (
        not (hasattr(tokens, "dtype") or all(map(np.isscalar, {type(x): x for x in tokens}.values())))
        or (ids := np.asarray(tokens)).ndim != 1
    ):
        raise JaxkvError("token ids must be a flat list of integers")
    if ids.dtype.kind not in "iu":
        raise JaxkvError("token ids must be integers")
    if (invalid_ids := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise JaxkvError(
            f"token id {invalid_ids[0]} is out of range: the vocabulary has ids 0 to {vocab_size - 1}"
        )
    return ids.astype(np.int32)


def _get_template_variables(options: PromptKwargs) -> Table:
    tools, variables = options.get("tools"), options.get("chat_template_kwargs") or {}
    if not isinstance(variables, Mapping):
        raise JaxkvError(f"chat_template_kwargs must be a dict, not {variables!r:.200}")
    if not isinstance(tools, list | tuple | None):
        raise JaxkvError(f"tools must be a list of JSON schemas or functions, not {tools!r:.200}")
    return {**variables, "tools": list(tools)} if tools else dict(variables)


def _check_text(text: str, tokenizer: Tokenizer, max_tokens: int | None) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise JaxkvError("the prompt is not valid UTF-8 text") from None
    # Tokenization takes over 100 bytes per character, so growing prefixes of a long text are tried first.
    length = _MIN_CHECKED_CHARACTERS
    while max_tokens and 2 * length < len(text):
        if len(tokenizer.encode(text[:length])) > 2 * max_tokens:
            raise ContextLengthError(
                f"a prompt of {len(text):,} characters exceeds the maximum length of {max_tokens:,} tokens"
            )
        length *= 2
