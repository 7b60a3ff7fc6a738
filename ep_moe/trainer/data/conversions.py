"""Rewrites the records of other trainers: ShareGPT and Alpaca as messages, and token ids with their masks."""

import json
from typing import Any

import numpy as np

from ep_moe.hf.chat.messages import Message
from ep_moe.kernels.dense.cross_entropy import IGNORE_INDEX

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
}
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
BESIDE_IDS = ("labels", "attention_mask", "position_ids", "seq_lengths", *_MASKS)


def from_json(name: str, value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f'"{name}" is a string that is not JSON ({error.msg}, column {error.colno})') from error


def sharegpt_messages(turns: Any, system: Any = "") -> Any:
    """Turns that already have a role stay as they are, and so does anything that `read_chat` will refuse."""
    if not isinstance(turns := from_json("conversations", turns), list):
        return turns
    messages = [_turn(number, turn) for number, turn in enumerate(turns, start=1)]
    match messages:
        case [{"role": "system", "content": content}, *_] if system:
            if content != system:
                raise ValueError('"system" differs from the system turn that opens the conversation: keep one')
            return messages
    return _opening(system) + messages


def sharegpt_tools(tools: Any) -> Any:
    """ShareGPT lists bare functions, and templates expect OpenAI's wrapper around each."""
    if not isinstance(tools := from_json("tools", tools), list):
        return tools
    is_bare = [isinstance(tool, dict) and "name" in tool and "type" not in tool for tool in tools]
    return [{"type": "function", "function": tool} if bare else tool for tool, bare in zip(tools, is_bare, strict=True)]


def alpaca_messages(fields: dict[str, Any], system: Any) -> list[Message]:
    for name in ("instruction", "input", "output"):
        if not isinstance(fields.get(name, ""), str):
            raise ValueError(f'"{name}" is {fields[name]!r:.40}, expected a string')
    history = from_json("history", fields.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError(f'"history" is {history!r:.40}, expected a list of pairs of an instruction and its output')
    question = "\n\n".join(part for part in (fields["instruction"], fields.get("input", "")) if part.strip())
    messages = _opening(system)
    for asked, answered in (*history, (question, fields["output"])):
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return messages


def token_ids(fields: dict[str, Any]) -> np.ndarray:
    """The ids without their padding, with `~id` for those that are no targets."""
    ids = _integers("input_ids", fields, 0, 2**31 - 1)
    for name in ("label", "label_ids"):  # transformers' collators take them for "labels"
        if "labels" not in fields and isinstance(from_json(name, fields.get(name)), list):
            raise ValueError(f'"{name}" would have no effect: name it as in DATA,labels={name}')
    is_target = np.ones(len(ids), dtype=bool)
    is_real = _integers("attention_mask", {"attention_mask": [1] * len(ids)} | fields, 0, 1, len(ids)) == 1
    if np.count_nonzero(np.diff(is_real, prepend=False, append=False)) > 2:
        raise ValueError('"attention_mask" has a 0 between its 1s, expected padding only at the ends')
    for name in fields.keys() & _MASKS:
        is_target &= _integers(name, fields, 0, 1, len(ids)) == 1
    if "labels" in fields:
        labels = _integers("labels", fields, IGNORE_INDEX, 2**31 - 1, len(ids))
        is_target &= labels != IGNORE_INDEX
        if len(wrong := np.flatnonzero(is_real & is_target & (labels != ids))):
            at = wrong[0]
            raise ValueError(
                f'"labels" has {labels[at]} at index {at}, expected {IGNORE_INDEX} or the id there, {ids[at]}: '
                "labels must not be shifted"
            )
    restarts = "position_ids" in fields and (
        np.diff(_integers("position_ids", fields, 0, 2**31, len(ids))[is_real]) < 1
    )
    if np.any(restarts) or ("seq_lengths" in fields and len(_integers("seq_lengths", fields, 0, 2**31)) > 1):
        raise ValueError('"position_ids" or "seq_lengths" shows several packed documents: give each its own record')
    return np.where(is_target, ids, ~ids)[is_real].astype(np.int32)


def _turn(number: int, turn: Any) -> Any:
    if not isinstance(turn, dict) or turn.get("role") is not None or "from" not in turn:
        return turn
    speaker, value = str(turn["from"]).lower(), turn.get("value")
    if speaker not in _ROLES:
        raise ValueError(f"turn {number} is from {turn['from']!r:.40}, expected {', '.join(_ROLES)}")
    message = {key: item for key, item in turn.items() if key not in ("from", "value")} | {"role": _ROLES[speaker]}
    if speaker != "function_call":
        return message | {"content": value}
    calls = from_json(f"value of turn {number}", value)
    return message | {"tool_calls": calls if isinstance(calls, list) else [calls]}


def _opening(system: Any) -> list[Message]:
    return [] if system == "" else [{"role": "system", "content": system}]


def _integers(name: str, fields: dict[str, Any], least: int, most: int, length: int | None = None) -> np.ndarray:
    values = from_json(name, fields[name])
    if not isinstance(values, list):
        raise ValueError(f'"{name}" is {values!r:.40}, expected a list of integers')
    for value in values:
        if not (type(value) is int or (most == 1 and type(value) is bool)) or not least <= value <= most:
            raise ValueError(f'"{name}" holds {value!r:.40}, expected integers from {least} to {most}')
    if length not in (None, len(values)):
        raise ValueError(f'"{name}" has {len(values)} values, but "input_ids" has {length}')
    return np.array(values, dtype=np.int64)
