"""Tells the form of a record, and reads it as a text, a prompt with its completion, a chat, or token ids."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ep_moe.hf.chat.messages import Chat, arguments_of, normalize_messages, read_chat
from ep_moe.trainer.data.conversions import (
    BESIDE_IDS,
    alpaca_messages,
    from_json,
    sharegpt_messages,
    sharegpt_tools,
    token_ids,
)

# The fields that make each form. Data sets often keep what their text or chat was made from, so the first three win.
FORMS = {
    "text": ("text",),
    "messages": ("messages",),
    "prompt and completion": ("prompt", "completion"),
    "ShareGPT": ("conversations",),
    "Alpaca": ("instruction", "output"),
    "token ids": ("input_ids",),
}
_BESIDE_CHATS = ("system", "tools", "chat_template_kwargs")
# The other fields that each form applies or refuses.
_OPTIONAL = dict.fromkeys(("messages", "prompt and completion", "ShareGPT"), _BESIDE_CHATS) | {
    "Alpaca": ("input", "history", *_BESIDE_CHATS),
    "token ids": BESIDE_IDS,
}
_READ = {form: {*needed, *_OPTIONAL.get(form, ())} for form, needed in FORMS.items()}
FIELDS = (*(field for fields in FORMS.values() for field in fields), "input", "system", "history", "tools", "labels")
EXPECTED = '"text", "messages", "prompt" and "completion", "conversations", "instruction" and "output", or "input_ids"'
NAME_COLUMNS = "name other columns as in DATA,text=COLUMN or DATA,instruction=COLUMN,output=COLUMN"

# Other trainers act on these fields, so ignoring them would mislead. Any other field is the user's own column.
_UNSUPPORTED_FIELDS = {
    "system": "make it the first message",
    "functions": 'write it as "tools"',
    "documents": 'put it in "chat_template_kwargs", or rename it',
    "weight": 'put "weight": 0 or 1 on a message, or rename it',
} | dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "only text is supported")
# In data for KTO, these are false or 0 for a bad answer.
_VERDICTS = {"prompt and completion": ("label",)} | dict.fromkeys(
    ("messages", "ShareGPT", "Alpaca"), ("label", "kto_tag")
)


class Completion(NamedTuple):
    prompt: str
    completion: str


def forms_with(fields: Collection[str]) -> list[str]:
    """The forms that read all of these fields."""
    return [form for form, read in _READ.items() if read.issuperset(fields)]


def unread_columns(record: dict[str, Any], form: str, columns: Mapping[str, str]) -> set[str]:
    """The columns that hold something, but play no part when the record is read as `form`."""
    read = {columns.get(field, field) for field in _READ[form]}
    return {name for name, value in record.items() if name not in read and value not in (None, "", [], {})}


def with_columns(record: Any, columns: Mapping[str, str]) -> Any:
    """Read each field from the column that `columns` names. That hides the forms that lack such a field."""
    if not columns or not isinstance(record, dict):
        return record
    if missing := [column for column in columns.values() if column not in record]:
        raise ValueError(f'there is no column "{missing[0]}", only {list(record)!r:.200}')
    forms = forms_with(columns)
    hidden = {*columns.values(), *(field for form in FORMS if form not in forms for field in FORMS[form])}
    own = {name: value for name, value in record.items() if name not in hidden}
    own |= {field: record[column] for field, column in columns.items()}
    if not any(own.keys() >= set(FORMS[form]) for form in forms):
        needed = " or ".join(" and ".join(f'"{field}"' for field in FORMS[form]) for form in forms)
        raise ValueError(
            f"naming {', '.join(columns)} needs a record with {needed}, "
            f"but it has {list(record)!r:.200}: {NAME_COLUMNS}"
        )
    return own


def read_record(record: Any) -> tuple[str, str | Completion | Chat | np.ndarray]:
    """The form's name, and the content. A null field counts as absent."""
    fields = {key: value for key, value in record.items() if value is not None} if isinstance(record, dict) else {}
    if "messages" in fields:
        fields = _without_repeats(fields | {"messages": from_json("messages", fields["messages"])})
    found = [form for form, needed in FORMS.items() if fields.keys() >= set(needed)]
    found = [form for form in found if form in [*FORMS][:3]] or found
    if len(found) != 1:
        has = f"it has {sorted(fields)!r:.200}: {NAME_COLUMNS}" if isinstance(record, dict) else f"it is {record!r:.40}"
        raise ValueError(f"expected an object with one of {EXPECTED}, but {has}")
    return found[0], _content(found[0], fields)


def _content(form: str, fields: dict[str, Any]) -> str | Completion | Chat | np.ndarray:
    if form == "text":
        if not isinstance(fields["text"], str):
            raise ValueError(f'"text" is {fields["text"]!r:.40}, expected a string')
        _check_no_template(fields)
        return fields["text"]
    if form == "ShareGPT":
        messages = sharegpt_messages(fields["conversations"], fields.pop("system", ""))
        fields |= {"messages": messages, "tools": sharegpt_tools(fields.get("tools"))}
    elif form == "Alpaca":
        fields["messages"] = alpaca_messages(fields, fields.pop("system", ""))
    for name, advice in _UNSUPPORTED_FIELDS.items():
        if fields.get(name, "") not in ("", []):
            raise ValueError(f'"{name}" would have no effect: {advice}')
    for name in _VERDICTS.get(form, ()):
        if (verdict := str(fields.get(name)).strip().lower()) in ("false", "0", "0.0"):  # a table's cell is text
            raise ValueError(
                f'"{name}" is {verdict}, which marks a completion not to learn: remove the line, or rename the field'
            )
    if form == "token ids":
        return token_ids(fields)
    if form != "prompt and completion":
        return _chat(sharegpt_messages(fields["messages"]), fields)

    prompt, completion = fields["prompt"], fields["completion"]
    if isinstance(prompt, list) and isinstance(completion, list):
        messages = normalize_messages(prompt + completion)
        return _chat([message | {"weight": 0} for message in messages[: len(prompt)]] + messages[len(prompt) :], fields)
    if not isinstance(prompt, str) or not isinstance(completion, str):
        raise ValueError('"prompt" and "completion" must both be strings, or both be lists of messages')
    _check_no_template(fields)
    return Completion(prompt, completion)


def _without_repeats(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the columns that only repeat the chat. Data sets often keep those that their chats were made from."""
    repeats: dict[str, Any] = {"weight": 1}
    match fields["messages"]:
        case [{"role": "system" | "developer", "content": content}, *_]:
            repeats["system"] = content
    match fields["messages"]:
        case [*_, {"role": "assistant", "content": content}]:
            repeats["completion"] = content
    return {name: value for name, value in fields.items() if value != repeats.get(name)}


def _check_no_template(fields: dict[str, Any]) -> None:
    for name in ("tools", "chat_template_kwargs"):
        if fields.get(name) not in (None, "", [], {}, "[]", "{}"):
            raise ValueError(f'"{name}" needs lists of messages: plain strings do not go through the chat template')


def _chat(messages: Any, fields: dict[str, Any]) -> Chat:
    chat = read_chat(messages, fields.get("tools"), fields.get("chat_template_kwargs"))
    if chat.messages[0]["role"] == "assistant":
        raise ValueError("the chat starts with the assistant: expected a message before its first")
    if not any(message["role"] == "assistant" for message in chat.messages):
        raise ValueError("the chat has no assistant message to learn from")
    arguments = [arguments_of(call) for message in chat.messages for call in message.get("tool_calls", ())]
    json.dumps([arguments, chat.tools, chat.variables], default=_refuse_typed_value)
    return chat


def _refuse_typed_value(value: object) -> None:
    """Arrow's readers take strings that look like dates for timestamps, and the spelling is then lost."""
    raise ValueError(
        f"a tool or a call holds the {type(value).__name__} {value!s:.40}, whose spelling the file does not keep: "
        'store "arguments" and "tools" as JSON strings, or use the JSON that the file was made from'
    )
