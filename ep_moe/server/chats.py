"""Rewrites what OpenAI's API allows into what chat templates take, where both mean the same."""

from itertools import groupby
from typing import Any

from ep_moe.hf.chat.messages import Chat, Message
from ep_moe.hf.chat.template import CALL, USER, ChatEncoder

_INSTRUCTIONS = "system", "developer"


def fitted(chat: Chat, chats: ChatEncoder, source: str) -> dict[str, Any]:
    """The fields "messages" and "tools". `source` is the chat template's text."""
    messages, template = _in_order_of_calls(chat.messages), chats.template(chat)
    if "developer" not in source:
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    count = next((at for at, each in enumerate(messages) if each["role"] not in _INSTRUCTIONS), len(messages))
    if count > 1 and not ((probe := template.probe(*messages[:count], USER)) and not probe.missing()):
        joined = "\n\n".join(each["content"] for each in messages[:count])
        messages = [messages[0] | {"content": joined}, *messages[count:]]
    both = [
        at for at, each in enumerate(messages) if all(map(each.get, ("content", "reasoning_content", "tool_calls")))
    ]
    # gpt-oss writes both before a call, but its template takes either, and writes that as the reasoning.
    if both and template.probe(USER, CALL | {"content": "a", "reasoning_content": "t"}) is None:
        for at in both:
            joined = "{reasoning_content}\n\n{content}".format_map(messages[at])
            messages[at] = messages[at] | {"content": "", "reasoning_content": joined}
    return {"messages": messages, "tools": chat.tools and [_described(tool) for tool in chat.tools]}


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """A result names its call by an id, but most templates write no ids, so the model pairs them by their order."""
    ordered: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        own = list(run)
        if role == "tool" and ordered:
            places = {str(call.get("id")): at for at, call in enumerate(ordered[-1].get("tool_calls", ()))}
            if all(str(result.get("tool_call_id")) in places for result in own):
                own.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += own
    return ordered


def _described(tool: dict[str, Any]) -> dict[str, Any]:
    """The description is optional, but some templates fail without one."""
    if not isinstance(function := tool.get("function"), dict) or "description" in function:
        return tool
    return tool | {"function": function | {"description": ""}}
