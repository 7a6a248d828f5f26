"""Validates chat messages, and converts them to the form that every chat template accepts."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxkv.errors import JaxkvError

# As in {"role": "user", "content": "..."}. Other keys, such as "tool_calls", go to the template unchanged.
type Message = Mapping[str, Any]


def normalize_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies of `messages` whose content is text: content parts are joined, and null becomes empty."""
    return [{**message, "content": _get_content(message)} for message in map(_require_role, messages)]


def continues_final_message(messages: Sequence[Message]) -> bool:
    """Whether generation extends the last message, instead of starting a reply."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def _require_role(message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise JaxkvError(f'a chat message needs a "role" that is text, not {message!r:.200}')
    return message


def _get_content(message: Message) -> str:
    match message:
        case {"content": str(text)}:
            return text
        case {"content": [*parts]}:
            return "".join(map(_get_part_text, parts))
        case {"content": None} | {"tool_calls": [_, *_]} if message.get("content") is None:
            return ""
    raise JaxkvError(f'a chat message needs a "content" that is text or a list of parts: {message!r:.200}')


def _get_part_text(part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    raise JaxkvError(f'a content part must be {{"type": "text", "text": ...}}, not {part!r:.200}')
