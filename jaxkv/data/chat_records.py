"""Recognizes the record formats of fine-tuning datasets, and parses them."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxkv.config.json_text import decode_json
from jaxkv.data.messages import Message, normalize_messages
from jaxkv.errors import JaxkvError

# The keys that identify each format.
_FORMATS = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
)
_CONTEXT_FIELDS = ("system", "tools", "chat_template_kwargs")
_MASK_FIELDS = ("loss_mask", "completion_mask", "assistant_masks")
_IGNORED_LABEL = -100
_ROLE_ALIASES = {
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}


@dataclasses.dataclass(frozen=True)
class ChatExample:
    messages: list[Message]
    template_variables: Mapping[str, object]  # including "tools"
    prompt_message_count: int = 0  # these leading messages are not in the loss, whatever their role

    def list_reply_indices(self) -> list[int]:
        """The assistant messages that are in the loss. One that precedes all user input is only context."""
        roles = [message["role"] for message in self.messages]
        first = next((i for i, role in enumerate(roles) if role not in ("system", "assistant")), 1)
        return [
            index
            for index in range(max(first, self.prompt_message_count), len(roles))
            if roles[index] == "assistant" and self.messages[index].get("weight") != 0
        ]


def get_format_fields(record: object) -> tuple[str, ...]:
    """The fields that identify `record` as a conversation or as token ids, or () if it is neither."""
    names = record.keys() if isinstance(record, Mapping) else ()
    return next((keys for keys in _FORMATS if all(key in names for key in keys)), ())


def is_chat_record(record: object) -> bool:
    return bool(get_format_fields(record))


def select_conversation(record: Mapping[str, object], field: str) -> dict[str, object] | None:
    """A record whose conversation is the list of messages under `field`, or None if that is no such list."""
    match record.get(field):
        case [{"role": role} | {"from": role}, *_] as messages:
            others = {name: value for name, value in record.items() if name in _CONTEXT_FIELDS}
            # A preference dataset may keep the prompt apart from each reply.
            if _ROLE_ALIASES.get(str(role), role) == "assistant" and record.get("prompt"):
                return others | {"prompt": record["prompt"], "completion": messages}
            return others | {"messages": messages}
    return None


def parse_token_record(record: Mapping[str, object]) -> tuple[np.ndarray, np.ndarray]:
    """`input_ids` and its loss mask, without the padding that `attention_mask` marks."""
    ids = _parse_integers(record, "input_ids")

    def parse_field(name: str) -> np.ndarray:
        if len(values := _parse_integers(record, name)) != len(ids):
            raise JaxkvError(f"{name} has {len(values)} values, and input_ids has {len(ids)}")
        if name != "labels" and not np.isin(values, (0, 1)).all():
            raise JaxkvError(f"each value of {name} must be 0 or 1")
        return values

    loss_mask = np.ones(len(ids), bool)
    if "labels" in record:
        loss_mask = (labels := parse_field("labels")) != _IGNORED_LABEL
        if (labels != ids)[loss_mask].any():
            raise JaxkvError("each of labels must be -100 or the input id at its index: do not shift labels")
    for name in filter(record.__contains__, _MASK_FIELDS):
        loss_mask &= parse_field(name) == 1
    is_token = parse_field("attention_mask") == 1 if "attention_mask" in record else slice(None)
    return ids[is_token], loss_mask[is_token]


def parse_chat_record(record: Mapping[str, object]) -> ChatExample:
    """The conversation in a record that has no null fields."""
    prompt = []
    match record:
        case {"messages": turns} | {"conversations": turns}:
            messages = _parse_messages(turns)
        case {"prompt": question, "completion": answer}:
            prompt, messages = _parse_messages(question, "user"), _parse_messages(answer, "assistant")
        case {"instruction": str(question), "output": answer}:
            for pair in _parse_list(record.get("history", []), "history"):
                for text, role in zip(_parse_list(pair, "history"), ("user", "assistant"), strict=False):
                    prompt += _parse_messages(text, role)
            question = "\n\n".join(str(text) for text in (question, record.get("input", "")) if text != "")
            messages = [*_parse_messages(question, "user"), *_parse_messages(answer, "assistant")]
        case _:
            raise JaxkvError("a field of its conversation is null or has the wrong type")
    if record.get("system") and all(message["role"] != "system" for message in prompt + messages):
        prompt = _parse_messages(record["system"], "system") + prompt
    variables = _decode_json(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, Mapping):
        raise JaxkvError(f"chat_template_kwargs must be an object, not {variables!r:.100}")
    if tools := _parse_list(record.get("tools", []), "tools"):
        variables = {**variables, "tools": tools}
    return ChatExample(prompt + messages, drop_null_fields(variables), len(prompt))


def drop_null_fields(record: Mapping[str, object]) -> dict[str, object]:
    """A columnar file gives every record the fields of all the others, as nulls."""
    return {name: value for name, value in record.items() if value is not None}


def _parse_messages(value: object, role: str | None = None) -> list[Message]:
    """A list of messages or, if `role` is given, the text of one message."""
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    return list(normalize_messages([_parse_message(item) for item in _parse_list(value, "a conversation")]))


def _parse_message(item: object) -> Message:
    if not isinstance(item, Mapping):
        raise JaxkvError(f"a chat message must be an object, not {item!r:.100}")
    message = drop_null_fields(item)
    if "role" not in message and "from" in message:  # ShareGPT
        message["role"] = str(message.pop("from")).lower()
        if "value" in message:
            message["content"] = message.pop("value")
    if message.get("role") == "function_call":
        calls = _decode_json(message.pop("content", None), "a function_call message")
        functions = calls if isinstance(calls, list) else [calls]
        message |= {
            "role": "assistant",
            "tool_calls": [{"type": "function", "function": x} for x in functions],
        }
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLE_ALIASES.get(role, role)
    if calls := _parse_list(message.pop("tool_calls", []), "tool_calls"):  # templates test for the key
        message["tool_calls"] = calls
    return message


def _parse_list(value: object, name: str) -> list[object]:
    items = _decode_json(value or [], name) if isinstance(value, str) else value
    if not isinstance(items, list | tuple | np.ndarray):
        raise JaxkvError(f"{name} must be a list, not {value!r:.100}")
    return list(items)


def _decode_json(value: object, name: str) -> object:
    """A CSV file holds a nested value as JSON text."""
    return decode_json(value, name) if isinstance(value, str) else value


def _parse_integers(record: Mapping[str, object], name: str) -> np.ndarray:
    try:
        values = np.asarray(_decode_json(record[name], name))
        if values.ndim == 1 and values.dtype.kind in "biuf" and (values % 1 == 0).all():
            return values.astype(np.int64)
    except ValueError:  # a ragged list
        pass
    raise JaxkvError(f"{name} must be a flat list of integers")
